//! Every decoder as a function of bytes, for `fuzz/` and the test vectors. Not part of the API.
//!
//! Each says whether it accepts its input, then uses the value as a reader would. It panics only on
//! a bug, such as a value that has a second encoding. Where a signature or a seal comes first, the
//! input is what lies inside: a writer may be hostile too.

mod oblivious;
mod public_key;
#[cfg(test)]
mod vectors;

use super::*;
use crate::audit::Checkpoint;
use crate::home::keyed_log;
use openssl::pkey::{Id, PKey};
use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use timecrypt_core::codec::{self, Format, Reader};
use timecrypt_core::digest;
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::field::Element;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::{ChainId, ColumnId, Nonce, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_core::record::Row;
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::{Branch, Proof};
use timecrypt_seal::crypto::erasure::ErasureKey;
use timecrypt_seal::crypto::identity::Identity;
use timecrypt_seal::crypto::keychain::Keychain;
use timecrypt_seal::crypto::keys::{Purpose, StreamKeys};
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::crypto::merkle;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::data::moments::{Moments, Precision};
use timecrypt_seal::data::tally::Extremes;
use timecrypt_seal::directory::log::{HeadVerifier, decode_leaves};
use timecrypt_seal::directory::{Directory, FORMAT};
use timecrypt_seal::feed::slab::Slab;
use timecrypt_seal::feed::tracks::Tracks;
use timecrypt_seal::record::chunk;
use timecrypt_seal::record::cipher::{self, Scratch, StreamCipher};
use timecrypt_seal::schema::statistics::Known;
use timecrypt_seal::schema::stream::TagColumns;
use timecrypt_seal::schema::{Attribute, Definition};
use timecrypt_seal::verify::SeenState;

/// `None` if it refuses the bytes.
pub type Decoder = fn(&[u8]) -> Option<()>;

const DECODERS: &[(&str, Decoder)] = &[
    ("link", |bytes| same(&Link::decode(bytes).ok()?.encode(), bytes)),
    ("digest", sums),
    ("digest-text", |bytes| sums(&digest::from_text(bytes).ok()?)),
    ("sealed-digest", sealed_digest),
    ("lanes", lanes),
    ("chunk", points),
    ("sealed-chunk", |bytes| cipher().open_chunk(field(), &link(2), bytes, &mut Scratch::default()).ok().map(drop)),
    ("extremes", sealed_extremes),
    ("proof", proof),
    ("children", |bytes| same(&Branch::encode_children(&parent().children(bytes).ok()?), bytes)),
    ("piece", |bytes| series(Format::PIECE, bytes, Row::read, Row::write)),
    ("reply", |bytes| series(Format::FRAME, bytes, Item::read, Item::write)),
    ("request", request),
    ("manifest", oblivious::manifest),
    ("page", oblivious::page),
    ("batch", oblivious::batch),
    ("head", head),
    ("head-1", |bytes| timecrypt_core::first_format::decode_any(bytes).ok().map(drop)),
    ("signed-head", signed_head),
    ("slab", slab),
    ("signed-slab", signed_slab),
    ("leaves", |bytes| decode_leaves(bytes).ok().map(|leaves| merkle::Tree::new(leaves).root()).map(drop)),
    ("entry", |bytes| empty_directory().apply(bytes).ok()),
    ("facts", facts),
    ("definition", definition),
    ("tags", |bytes| whole(bytes, |reader| Stream::read_tags(reader, &TagColumns::of(&DEFINITION))).map(drop)),
    ("keys", keys),
    ("group", |bytes| Group::verified(&signed(Label::GROUP, bytes), OWNER.public_key()).map(drop)),
    ("ciphertext", public_key::ciphertext),
    ("ciphertext-text", public_key::ciphertext_text),
    ("share-token", public_key::share_token),
    ("update-token", public_key::update_token),
    ("column-key", public_key::record),
    ("encryption-key", printed::<crate::public_key::EncryptionKey>),
    ("home-log", home_log),
    ("identity", |bytes| Keychain::from_file(text(bytes)?, &mut || Err(Error::usage("no passphrase"))).ok().map(drop)),
    ("lineage", |bytes| same(Lineage::verified(bytes).ok()?.as_bytes(), bytes)),
    ("owners", |bytes| same(empty_directory().owners.read(bytes).ok()?.as_bytes(), bytes)),
    ("erasure-key", |bytes| ErasureKey::decode(&with_checksum(bytes)).ok().map(drop)),
    ("receipt", |bytes| text(bytes)?.parse::<crate::Receipt>().ok().map(drop)),
    ("public-key", printed::<PublicKey>),
    ("checkpoint", printed::<Checkpoint>),
    ("policy", |bytes| text(bytes)?.parse::<Policy>().ok().map(drop)),
    ("cohort", |bytes| text(bytes)?.parse::<Cohort>().ok().map(drop)),
    ("retention", retention),
    ("declaration", declarations),
    ("buckets", |bytes| text(bytes)?.parse::<Buckets>().ok().map(|buckets| buckets.start(NOW)).map(drop)),
    ("time", |bytes| text(bytes)?.parse::<Timestamp>().ok().map(|time| time.to_string()).map(drop)),
    ("address", |bytes| StoreAddress::parse_with(text(bytes)?, |_| None).ok().map(|to| to.to_string()).map(drop)),
];

/// The decoder of this name.
pub fn decoder(name: &str) -> Option<Decoder> {
    DECODERS.iter().find(|(known, _)| *known == name).map(|&(_, decoder)| decoder)
}

const NOW: Timestamp = Timestamp(1_700_000_000_000_000);

/// Its Ed25519 secret is 32 ones, and its X25519 secret 32 times 0x40.
static OWNER: LazyLock<Arc<Identity>> = LazyLock::new(|| {
    let key = |byte, id| PKey::private_key_from_raw_bytes(&[byte; 32], id).unwrap();
    Arc::new(Identity::from_keys(key(1, Id::ED25519), key(0x40, Id::X25519)).unwrap())
});

static DEFINITION: LazyLock<Definition> = LazyLock::new(|| {
    let fields =
        [("n", Kind::BigInt), ("x", Kind::Float8), ("d", Kind::Numeric)].map(|(n, kind)| Column::field(n, kind));
    let spec = TableSpec::new("t", [&[Column::time("time"), Column::tag("host", Kind::Text)][..], &fields].concat());
    let statistics = Declaration::parse_list("histogram(x, edges 1 2); trend(x); filter(n > 0)").unwrap();
    Definition::new(&statistics.into_iter().fold(spec, TableSpec::statistic)).unwrap()
});

/// That of the stream with the tag `host=a`, in a table with one entry.
static DIRECTORY: LazyLock<(Directory, StreamId)> = LazyLock::new(|| {
    let mut directory = empty_directory();
    directory.apply(&first_entry()).unwrap();
    (directory, STREAM)
});

const STREAM: StreamId = StreamId([0x51; 16]);

const TAGS: &[u8] = b"\x01\x01\x01a";

fn empty_directory() -> Directory {
    Directory::new(
        timecrypt_seal::directory::listing::table_id(OWNER.public_key(), "t", &[3; 32]),
        OWNER.public_key(),
        Arc::new(Identity::clone(&OWNER).into()),
        None,
    )
}

fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    [bytes, &timecrypt_seal::crypto::prf::hash(Label::CHECKSUM, &[bytes])[..8]].concat()
}

fn signed(label: Label, message: &[u8]) -> Vec<u8> {
    [message, &OWNER.sign(label, message).unwrap()].concat()
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

/// Its root is derived, as in a table that was upgraded, since a sealed one would not be the same twice.
fn first_entry() -> Vec<u8> {
    let (mut directory, salt) = (empty_directory(), [4; 16]);
    let definition = Fact::Definition(written(|out| DEFINITION.write(out)));
    directory.take(&definition, 0).unwrap();
    let key = directory.keys.tags_key(0, &salt).unwrap();
    let tags = timecrypt_seal::crypto::aead::seal_padded(&key, &directory.table, &mut TAGS.to_vec()).unwrap();
    let ids = vec![STREAM];
    let column = Fact::Column { id: field().id, salt: [10; 16], declaration: Vec::new() };
    let facts = [column, definition, Fact::Format(FORMAT), Fact::Streams { ids, salt, tags }];
    signed(Label::ENTRY, &Entry::unsigned(directory.table, 0, NOW.0, &facts))
}

fn field() -> &'static Attribute {
    static SALTED: LazyLock<Attribute> =
        LazyLock::new(|| Attribute { salt: Some([10; 16]), ..DEFINITION.attribute("n").unwrap().clone() });
    &SALTED
}

fn stored_columns() -> Vec<Attribute> {
    DEFINITION
        .stored()
        .into_iter()
        .map(|column| if column.id == field().id { field().clone() } else { column })
        .collect()
}

fn cipher() -> StreamCipher {
    StreamCipher::new(DIRECTORY.0.stream_keys(DIRECTORY.1, 0).unwrap())
}

fn node(seq: u64) -> Node {
    Node { chain: ChainId(5), seq, window: Window(472_220 + seq as i64), nonce: Nonce([6; 12]) }
}

fn link(seq: u64) -> Link {
    cipher().keys.link(node(seq - 1), node(seq), false)
}

/// The node of the records from 2 to 3, without its hashes.
fn parent() -> Branch {
    Branch { level: 5, first_seq: 2, first_window: node(2).window, last: node(3), hashes: Default::default() }
}

fn same(encoded: &[u8], bytes: &[u8]) -> Option<()> {
    assert_eq!(encoded, bytes, "a value has two encodings");
    Some(())
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

fn whole<'a, T>(bytes: &'a [u8], read: impl FnOnce(&mut Reader<'a>) -> codec::Result<T>) -> Option<T> {
    let mut reader = Reader::new(bytes);
    read(&mut reader).ok().filter(|_| reader.finish().is_ok())
}

/// A version, and any number of values.
fn series<'a, T>(
    format: Format,
    bytes: &'a [u8],
    read: fn(&mut Reader<'a>) -> codec::Result<T>,
    write: fn(&T, &mut Vec<u8>),
) -> Option<()> {
    let (mut reader, mut out) = (format.reader(bytes).ok()?, format.begin());
    while !reader.rest().is_empty() {
        write(&read(&mut reader).ok()?, &mut out);
    }
    same(&out, bytes)
}

/// Text that is read must print as text that reads the same.
fn printed<T: FromStr + Display + Debug + PartialEq>(bytes: &[u8]) -> Option<()> {
    let value: T = text(bytes)?.parse().ok()?;
    assert_eq!(value.to_string().parse().ok(), Some(value));
    Some(())
}

fn sums(bytes: &[u8]) -> Option<()> {
    let mut sum = Sum::default();
    sum.add(bytes).ok()?;
    let once = sum.encode().unwrap();
    sum.add(&once).unwrap();
    assert_eq!(digest::groups(&sum.encode().unwrap()).unwrap().len(), digest::groups(bytes).unwrap().len());
    Some(())
}

fn finish(moments: &Moments, kind: Kind) {
    moments.clone().merge(moments.clone(), kind);
    let _ = (moments.has_sum(), moments.has_variance(), moments.sum(kind), moments.average(kind));
    let _ = moments.variance(kind, true, true);
}

/// Of the field `n`, whose record at each position holds that number.
fn sealed_digest(bytes: &[u8]) -> Option<()> {
    let group = digest::groups(bytes).ok()?[0];
    let moments = cipher().open_digest(field(), &group, &Head::empty(DIRECTORY.1), true).ok()?;
    let sum: u64 = group.runs().flat_map(|(run, _)| run.first.node.seq..=run.last.seq).sum();
    assert_eq!(moments.sum, sum.into(), "a forged digest verifies");
    Some(())
}

/// The index of a column with digests, and then its opened lanes.
fn lanes(bytes: &[u8]) -> Option<()> {
    let (mut reader, attributes) = (Reader::new(bytes), DEFINITION.summed());
    let (attribute, mut parts) =
        (attributes.get(usize::from(reader.byte().ok()?))?, [(); 2].map(|()| Default::default()));
    for (part, count) in parts.iter_mut().zip(attribute.shape()) {
        *part = (0..count).map(|_| reader.array().ok().map(Element::from_bytes)).collect::<Option<_>>()?;
    }
    let moments = attribute.decode(1, &parts).ok()?;
    if attribute.column.kind.is_number() && attribute.is_like_field() && moments.count > 0 {
        finish(&moments, attribute.column.kind);
    }
    reader.finish().ok()
}

/// The number of a kind, and then a plaintext.
fn of_kind(bytes: &[u8]) -> Option<(Kind, &[u8])> {
    bytes.split_first().and_then(|(&kind, plain)| Some((Kind::ALL.get(usize::from(kind))?.0, plain)))
}

fn points(bytes: &[u8]) -> Option<()> {
    let (kind, plain) = of_kind(bytes)?;
    let series = chunk::decode(kind, plain).ok()?;
    // A few bytes can stand for 65,536 rows, and the first show as much.
    let rows = 0..series.len().min(64);
    rows.clone().for_each(|row| drop(series.get(row).to_string()));
    if kind.is_number() {
        drop(Extremes::of(&[0; 64], &series, rows.clone()));
        let all = [Precision::Fixed, Precision::Exact].map(|precision| Moments::of(&series, rows.clone(), precision));
        all.iter().filter(|moments| moments.count > 0).for_each(|moments| finish(moments, kind));
    }
    Some(())
}

fn sealed_extremes(bytes: &[u8]) -> Option<()> {
    let (kind, plain) = of_kind(bytes).filter(|(kind, _)| kind.is_number() || *kind == Kind::Time)?;
    let mut extremes = cipher::decode_extremes((kind, kind == Kind::Float8 && plain.len() >= 96), plain).ok()?;
    let other =
        extremes.clone().map(|e| Extremes { min: e.max, max: e.min, first: e.last, last: e.first, course: e.course });
    Extremes::merge(&mut extremes, other);
    extremes.inspect(|extremes| drop(format!("{} {}", extremes.min, extremes.first.0)));
    Some(())
}

fn proof(bytes: &[u8]) -> Option<()> {
    let mut proof = Proof::decode(bytes).ok()?;
    let context = proof.context;
    (0..4).chain([u16::MAX]).try_for_each(|id| proof.hash_of(ColumnId(id)).ok().map(drop))?;
    let _ = timecrypt_seal::record::proof::link_in(context, &Branch::in_tail(node(2), [0; 32]));
    Some(())
}

fn request(bytes: &[u8]) -> Option<()> {
    let (directory, request) = Request::decode(bytes).ok()?;
    for (stretch, _) in request.plan.stretches(Window::ALL) {
        assert!(request.plan.cell(stretch.start).is_none_or(|cell| cell.contains(&stretch.start)));
    }
    same(&request.encode(directory), bytes)
}

fn head(bytes: &[u8]) -> Option<()> {
    let mut head = Head::decode(bytes).ok()?;
    assert!(head.dead_in(&head).is_empty());
    assert_eq!(head.dead_in(&Head::empty(head.stream)).len(), head.spans.len());
    assert!(head.spans.iter().all(|span| span.tail || span.root.records() >= span.records()));
    head.normalize();
    same(&head.encode(), bytes)
}

fn signed_head(bytes: &[u8]) -> Option<()> {
    same(&SignedHead::decode(bytes).ok()?.encode(), bytes);
    HeadVerifier::default().verify(bytes, DIRECTORY.1, (&DIRECTORY.0, 1), None).ok().map(drop)
}

fn slab(bytes: &[u8]) -> Option<()> {
    let (slab, columns) = (Slab::decode(&[bytes, &[0; 64]].concat()).ok()?, stored_columns());
    let mut points = timecrypt_seal::data::points::Points::new(columns[1..].iter().map(|of| of.column.kind));
    let open = |parcel: timecrypt_seal::feed::parcel::Parcel<'_>| {
        timecrypt_seal::feed::open(
            &[(&slab, parcel)],
            &DIRECTORY.0,
            (&columns, parcel.rows.is_multiple_of(2)),
            &mut points,
        )
    };
    slab.held().map_or(Some(()), |sheet| slab.each_parcel((0, sheet), open).ok())
}

fn signed_slab(bytes: &[u8]) -> Option<()> {
    let slab = Slab::decode(bytes).ok()?;
    Tracks::default().add((slab.track, vec![Arc::new(slab)]), (&DIRECTORY.0, 1), None).ok()
}

/// Those of a second entry, by the owner.
fn facts(bytes: &[u8]) -> Option<()> {
    let mut directory = DIRECTORY.0.clone();
    let entry = [&Entry::unsigned(directory.tip(), 0, 0, &[])[..], bytes, &[0; 64]].concat();
    let facts: Vec<Fact> = Entry::decode(&entry).ok()?.facts().collect::<codec::Result<_>>().ok()?;
    same(&Entry::unsigned(directory.tip(), 0, 0, &facts), &entry[..entry.len() - 64]);
    facts.iter().try_for_each(|fact| directory.take(fact, 0)).ok()
}

fn read_definition(bytes: &[u8]) -> Option<Definition> {
    whole(bytes, |reader| Definition::read(reader, &Known::default()))
}

fn definition(bytes: &[u8]) -> Option<()> {
    let definition = read_definition(bytes)?;
    let _ = (definition.width(), definition.summed(), definition.decayed(), definition.aged(NOW));
    let again = written(|out| definition.write(out));
    same(&written(|out| read_definition(&again).unwrap().write(out)), &again)
}

fn keys(bytes: &[u8]) -> Option<()> {
    let mut keys = whole(bytes, StreamKeys::read)?;
    keys.join(keys.clone());
    if let Ok(mut tree) = keys.tree(field().salted(), Purpose::Totals) {
        let _ = tree.range(&(node(1).window..node(9).window));
        [node(2).window, Window::ALL.start].into_iter().for_each(|window| drop(tree.leaf(window)));
    }
    Some(())
}

/// One update, which gets its length and checksum here. Its values are read as those of each file.
fn home_log(bytes: &[u8]) -> Option<()> {
    let _ = keyed_log::decode(&mut Reader::new(bytes));
    let mut file = written(|out| codec::Writer::put_bytes(out, bytes));
    file.extend(&hash(Label::CHECKSUM, &[bytes])[..8]);
    for (_, value) in keyed_log::decode(&mut Reader::new(&file)).ok()? {
        let _ = (SeenState::decode(value).map(|seen| seen.version()), Membership::decode(value));
        let _ = (crate::cohort::member::Progress::decode(value), Reader::new(value).list::<_, Vec<_>>(Node::read));
    }
    Some(())
}

fn retention(bytes: &[u8]) -> Option<()> {
    let _ = Definition { retention: text(bytes)?.parse().ok(), ..DEFINITION.clone() }.aged(NOW);
    printed::<Retention>(bytes)
}

/// A definition that takes them must be one that its readers can read.
fn declarations(bytes: &[u8]) -> Option<()> {
    let definition = DEFINITION.with_statistics(&Declaration::parse_list(text(bytes)?).ok()?).ok()?;
    let bytes = written(|out| definition.write(out));
    same(&written(|out| read_definition(&bytes).unwrap().write(out)), &bytes)
}
