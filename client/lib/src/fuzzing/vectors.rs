//! Checks the code against `vectors.txt`, and with `TIMECRYPT_WRITE_VECTORS=1` writes that anew.

use super::*;
use rand::prelude::*;
use timecrypt_core::codec::{Format, Writer};
use timecrypt_core::digest::GroupKey;
use timecrypt_core::fact::{Grantee, Opens, Pruned, Terms, ViewTerms, WriterTerms};
use timecrypt_core::feed::{Progress, Subscription, Tip, Track};
use timecrypt_core::head::{Sealed, Span};
use timecrypt_core::ids::{ColumnId, Scheme};
use timecrypt_core::record::Cells;
use timecrypt_core::reply::Shown;
use timecrypt_core::request::{Plan, Source};
use timecrypt_core::tree::{Part, cell_hash, part_hash};
use timecrypt_seal::data::points::Series;
use timecrypt_seal::directory::log::{BatchTree, Intent, SignedBatch, record_leaf};
use timecrypt_seal::feed::slab::SeenTip;
use timecrypt_seal::record::proof::{context_of, prove};

const VECTORS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/vectors.txt");
/// Inputs that once broke a decoder, in the same form.
const FINDINGS: &str = include_str!("../../findings.txt");
const SCHEME: Scheme = Scheme { generation: 0, schema: 1 };
const TRACK: Track = Track { writer: 0, index: 1 };
const TIP: Tip = Tip { number: 4, hash: [7; 32] };

#[derive(Default)]
struct Lines(String);

impl Lines {
    fn add(&mut self, verdict: &str, name: &str, what: &str, bytes: &[u8]) {
        let plain = text(bytes).filter(|text| text.chars().all(|c| c == '\n' || (c != '\\' && !c.is_control())));
        let value = plain.map_or_else(|| hex::encode(bytes), |text| format!("text:{}", text.replace('\n', "\\n")));
        self.0 += &format!("{verdict}|{name}|{what}|{value}\n");
    }

    fn derived(&mut self, name: &str, what: &str, bytes: &[u8]) {
        self.0 += &format!("derived|{name}|{what}|{}\n", hex::encode(bytes));
    }

    fn both(&mut self, name: &str, valid: (&str, impl AsRef<[u8]>), invalid: (&str, impl AsRef<[u8]>)) {
        self.add("valid", name, valid.0, valid.1.as_ref());
        self.add("invalid", name, invalid.0, invalid.1.as_ref());
    }

    fn cut_short(&mut self, name: &str, what: &str, bytes: &[u8]) {
        self.both(name, (what, bytes), ("cut short", &bytes[..bytes.len() - 1]));
    }

    /// `bytes` with `change` at one place.
    fn spoilt(&mut self, name: &str, what: &str, bytes: &[u8], at: usize, change: u8) {
        let mut bytes = bytes.to_vec();
        bytes[at] ^= change;
        self.add("invalid", name, what, &bytes);
    }

    fn versioned(&mut self, name: &str, what: &str, bytes: &[u8]) {
        self.both(name, (what, bytes), ("a trailing byte", [bytes, &[0xff]].concat()));
        self.spoilt(name, "the next version", bytes, 0, bytes[0] ^ (bytes[0] + 1));
    }
}

fn series_of(kind: Kind, values: impl IntoIterator<Item = Value<'static>>) -> Series {
    let mut series = Series::new(kind);
    values.into_iter().for_each(|value| series.push(&value));
    series
}

fn digest_at(seq: u64) -> Vec<u8> {
    let moments = Moments::of(&series_of(Kind::BigInt, [Value::Int(seq as i64)]), 0..1, Precision::Fixed);
    let key = GroupKey { stream: DIRECTORY.1, column: field().id, scheme: SCHEME };
    cipher().seal_digest(&key, field(), &link(seq), &moments).unwrap()
}

fn derivations(lines: &mut Lines) {
    let ((directory, stream), keys) = (&*DIRECTORY, cipher().keys);
    let mut tree = keys.tree(field().salted(), Purpose::Totals).unwrap();
    let of_envelopes = written(|out| keys.envelopes("1d").unwrap().write(out));
    lines.derived("public keys", "of the secrets 32 × 01 (Ed25519) and 32 × 40 (X25519)", &OWNER.public_key().0);
    lines.derived("owner's secret", "", OWNER.owner_secret().unwrap().expose());
    lines.derived("table id", "name t, salt 32 × 03", &directory.table);
    lines.derived("stream id", "the random id of the stream with the tags 01010161, which are host=a", &stream.0);
    lines.derived("key of new streams' tags", "salt 16 × 04", directory.keys.tags_key(0, &[4; 16]).unwrap().expose());
    lines.derived(
        "holder's key",
        "salt 16 × 04",
        directory.keys.derive_holder_key(&directory.ledger, 0, &[4; 16]).unwrap().expose(),
    );
    lines.derived("stream key", "generation 0", &written(|out| keys.write(out))[1..33]);
    lines.derived("stream key of envelopes", "1d", &of_envelopes[1..33]);
    lines.derived(
        "integrity key",
        "column 2 with the salt 16 × 0a, purpose 2",
        keys.part(field().salted(), Purpose::Totals).unwrap().1.expose(),
    );
    lines.derived("leaf", "of that tree, window 472222", tree.leaf(node(2).window).unwrap().expose());
    lines.derived("leaf before 1970", "window -1", tree.leaf(Window(-1)).unwrap().expose());
    let range = tree.range(&(node(1).window..node(9).window)).unwrap();
    lines.derived("key of a range", "windows 472221 to 472228", range.expose());
    lines.derived("key of a declaration", "salt 16 × 04", directory.keys.statistic_key(0, &[4; 16]).unwrap().expose());
    let pair = OWNER.pair_key(OWNER.public_key(), &[7; 32]).unwrap();
    lines.derived("pair key", "of the owner with itself, cohort id 32 × 07", pair.expose());
    lines.derived("hash of an entry", "the entry below", &directory.tip());
    let leaf = record_leaf(Label::CHUNKS, *stream, &link(2), [(field().id, &[8; 300][..])].into_iter());
    lines.derived("leaf of a row", "chunks, the link below, 300 × 08 in column 2", &leaf);
    lines.derived(
        "leaf of a piece",
        "of the rows 32 × 01 and 32 × 02",
        &timecrypt_seal::directory::log::piece_leaf(&[[1; 32], [2; 32]]),
    );
    let root = merkle::Tree::new(&[[1; 32], [2; 32], [3; 32]]).root();
    lines.derived("Merkle root", "of the leaves 32 × 01, 32 × 02 and 32 × 03", &root);
}

fn erasure(lines: &mut Lines) {
    let (mut key, subject) = (ErasureKey::from_seed(timecrypt_seal::crypto::prf::Key::new([12; 32])), (STREAM, 0));
    let pepper = key.pepper(subject).unwrap();
    lines.derived("name pepper", "of that stream in era 0, whose seed is 32 × 0c", pepper.name.expose());
    let table = timecrypt_seal::crypto::erasure::TABLE;
    let keys = StreamKeys::clone(&cipher().keys).peppered(vec![key.pepper(table).unwrap().windows, pepper.windows]);
    let mut tree = keys.tree(field().salted(), Purpose::Totals).unwrap();
    lines.derived("peppered leaf", "the leaf above, in an erasable table", tree.leaf(node(2).window).unwrap().expose());
    let range = tree.range(&(node(1).window..node(9).window)).unwrap();
    lines.derived("peppered key of a range", "the range above, likewise", range.expose());
    key.reach(1);
    lines.derived("check of an era", "era 1", &key.check(1).unwrap());
    let after = key.after(1, [(table, Window::ALL.start), (subject, Window(0))].into_iter()).unwrap().encode();
    lines.versioned(
        "erasure-key",
        "era 1, with that stream from window 0, without its checksum",
        &after[..after.len() - 8],
    );
}

fn records(lines: &mut Lines) {
    let (encoded, digest, mut sum) = (link(2).encode(), digest_at(2), Sum::default());
    lines.versioned("link", "chain 5, seq 2, window 472222 after 472221, nonce 12 × 06", &encoded);
    lines.spoilt("link", "seq 0", &encoded, 9, 2);
    lines.add(
        "invalid",
        "link",
        "a number that is not in its shortest form",
        &[&encoded[..9], &[0x82, 0], &encoded[10..]].concat(),
    );
    [3, 2, 6].iter().for_each(|&seq| sum.add(&digest_at(seq)).unwrap());
    let sum = sum.encode().unwrap();
    lines.versioned("digest", "of that link: one bigint, 2, in column 2", &digest);
    lines.add("valid", "digest", "the sum of seq 2, 3 and 6, which each hold their seq", &sum);
    lines.spoilt("digest", "a lane of 2^127 or more", &digest, 39, 0x80);
    lines.both("digest-text", ("", format!("digest:{}", hex::encode(&digest))), ("no prefix", hex::encode(&digest)));
    lines.add("valid", "sealed-digest", "count 3, sum 11, squares 49", &sum);
    for (what, at) in [("lane", 24), ("tag", 56), ("wrap", digest.len() - 1)] {
        lines.spoilt("sealed-digest", &format!("another {what}"), &digest, at, 1);
    }
    for (index, attribute) in (0..).zip(DEFINITION.summed()) {
        let lanes = vec![0; 16 * attribute.shape().iter().map(|&count| usize::from(count)).sum::<usize>()];
        let count = u8::from(!attribute.shape().is_empty() && attribute.is_like_field());
        lines.add("valid", "lanes", "zeros", &[&[index, count][..], &lanes[1..]].concat());
    }
    lines.add("invalid", "lanes", "a negative count", &[&[0, 0xfe][..], &[0xff; 14], &[0x7f]].concat());

    let floats = |count: i32| (0..count).map(|n| Value::Float(f64::from(n).sqrt()));
    let columns = [
        ("a stride", series_of(Kind::BigInt, [7, 9, 11].map(Value::Int))),
        ("differences and a NULL", series_of(Kind::BigInt, [7.into(), Value::Null, Value::Int(-1), Value::Int(3)])),
        ("packed integers", series_of(Kind::Integer, (0..48).map(|n| Value::Int(n * n % 7)))),
        ("pco integers", series_of(Kind::BigInt, (0..48).map(|n| Value::Int((n % 2) << 40)))),
        ("short decimals", series_of(Kind::Float8, [61.5, 0.25].map(Value::Float))),
        ("raw floats", series_of(Kind::Float8, floats(3))),
        ("pco floats", series_of(Kind::Float8, floats(48))),
        ("text", series_of(Kind::Text, ["é", ""].map(Value::from))),
        ("numeric", series_of(Kind::Numeric, ["-1.50", "NaN"].map(|text| Value::Numeric(text.into())))),
    ];
    for (what, series) in &columns {
        let (kind, rows) = ([series.kind as u8], 0..series.len());
        let plain = written(|out| chunk::encode(series, rows.clone(), out).unwrap());
        lines.add("valid", "chunk", what, &[&kind[..], &plain].concat());
        if series.kind.is_number() && series.len() < 48 {
            let of = Extremes::of(&[1, 2, 3, 4], series, rows);
            let plain = written(|out| timecrypt_seal::record::cipher::encode_extremes(of.as_ref(), series.kind, out));
            lines.add("valid", "extremes", what, &[&kind[..], &plain].concat());
        }
    }
    lines.add("invalid", "chunk", "padding that is not zero", &[5, 1, 1, 1]);
    lines.add("invalid", "chunk", "65,537 rows", &[5, 0x81, 0x80, 4, 1]);
    lines.add("invalid", "extremes", "no values", &[&[5][..], &[0; 16]].concat());
    let mut scratch = Scratch::default();
    chunk::encode(&columns[0].1, 0..3, &mut scratch.plain).unwrap();
    let chunk = cipher().seal_chunk(field(), &link(2), &mut scratch).unwrap();
    lines.versioned("sealed-chunk", "7, 9 and 11, of that link and column", &chunk);
    lines.spoilt("sealed-chunk", "another ciphertext", &chunk, 1, 1);

    let (stream, cells) = (DIRECTORY.1, || [&[][..], &[], &chunk[..]].into_iter().collect::<Cells<'_>>());
    let proof = prove(&context_of(&link(2), None), &cells());
    lines.derived("hash of a cell", "that sealed chunk", &cell_hash(&chunk));
    lines.versioned("proof", "of that link, with that chunk in column 2", &proof);
    lines.derived("hash of a proof", "that proof", &part_hash(0, Part::Below, &proof));
    let records = [2, 3].map(|seq| Branch::record(node(seq), [[1; 32], [2; 32], [3; 32]]));
    let children = Branch::encode_children(&records);
    lines.versioned("children", "records 2 and 3, each with the hashes 32 × 01, 32 × 02 and 32 × 03", &children);
    lines.add("invalid", "children", "in the wrong order", &Branch::encode_children(&[records[1], records[0]]));
    lines.derived("hash of children", "those two", &part_hash(parent().level, Part::Below, &children));

    let versioned = |format: Format, write: &dyn Fn(&mut Vec<u8>)| [format.begin(), written(write)].concat();
    let row = Row {
        stream,
        level: 0,
        first_seq: 2,
        last: node(2),
        parts: [&proof, &[], &[]],
        cells: cells(),
        extremes: Cells::new(),
    };
    lines.versioned("piece", "", &versioned(Format::PIECE, &|out| row.write(out)));
    let part = |part| Item::Part(Shown { stream: 0, address: (0, 0, 2), part, bytes: &proof, cells: cells() });
    let items = [
        Item::Entry(&[1]),
        Item::Directory(1),
        Item::Head { stream: 0, head: &[1] },
        part(Part::Below),
        part(Part::Digests),
        part(Part::Extremes),
        Item::OverBudget,
        Item::End { rollups: 1, digests: 2 },
    ];
    lines.versioned(
        "reply",
        "an item of each kind",
        &versioned(Format::FRAME, &|out| items.iter().for_each(|item| item.write(out))),
    );
    let mut plan = Plan::uniform(Window(-1)..Window(0), Source::Points);
    plan.extend_to(Window(48), Source::Buckets { width: 24, origin: Window(0) });
    let request =
        Request { plan, digests: vec![field().id], only: vec![(ChainId(5), 2, 3)], ..Request::heads(vec![stream]) };
    lines.versioned("request", "", &request.encode(1));
}

fn signed_values(lines: &mut Lines) {
    let ((directory, stream), key) = (&*DIRECTORY, OWNER.public_key());
    let span = Span {
        first_seq: 2,
        first_window: node(2).window,
        last: node(3),
        scheme: SCHEME,
        tail: false,
        downsampled_width: 0,
        root: Branch { hashes: [[1; 32], [2; 32], [3; 32]], ..parent() },
    };
    let last = Node { chain: ChainId(6), ..node(3) };
    let tail = Span { last, tail: true, root: Branch::in_tail(last, [4; 32]), ..span };
    let (times, widths) = (vec![(0, NOW.0)], vec![(field().id, 24)]);
    let head = Head { counters: vec![(0, 1)], spans: vec![span, tail], times, widths, ..Head::empty(*stream) };
    let outside = Span { root: Branch { first_seq: 3, ..span.root }, ..span };
    lines.add("invalid", "head", "a root that lacks a record", &Head { spans: vec![outside], ..head.clone() }.encode());
    lines.cut_short("head-1", "of format 1, with no spans", &[&[1], &stream.0[..], &[0; 32], &[1, 0, 1, 0]].concat());
    let closed = Sealed { until: 9, incomplete: vec![1..2, 4..5] };
    lines.versioned("head", "", &head.encode());
    lines.add("valid", "head", "of envelopes", &Head { sealed: Some(closed), ..head.clone() }.encode());
    lines.add("invalid", "head", "spans that overlap", &Head { spans: vec![span; 2], ..head.clone() }.encode());
    let (head, nonce) = (head.encode(), node(1).nonce);
    let tree = BatchTree::new(&[[1; 32]], &[vec![2], head.clone()]);
    let batch = SignedBatch { entries: 1, writer: 0, nonce, time: NOW, root: tree.root(), intent: Intent::Write };
    let head = tree.signed_head(1, &head, &batch.sign(directory).unwrap());
    lines.versioned("signed-head", "under the entry below, after the piece 32 × 01 and the head 02", &head);
    lines.spoilt("signed-head", "another head", &head, 20, 1);
    lines.spoilt("signed-head", "another signature", &head, head.len() - 9, 1);
    lines.versioned("leaves", "", &timecrypt_seal::directory::log::encode_leaves(&[[1; 32], [2; 32]]));

    let entry = first_entry();
    lines.versioned("entry", "the first: the definition and the stream", &entry);
    lines.spoilt("entry", "another signature", &entry, entry.len() - 9, 1);
    let (fields, opens) = (Some(vec![ColumnId(2)]), Opens::TOTALS);
    let view = ViewTerms { name: "v".into(), fields, tags: None, times: 0..NOW.0, resolution: Some(0), opens };
    let pooled = Terms::View(ViewTerms { tags: Some(vec![ColumnId(1)]), resolution: Some(1), ..view.clone() });
    let writer = Terms::Writer(WriterTerms { key: [9; 64], is_table_wide: true, lifetime: 60 });
    let facts = [
        Fact::Resolution { every: "1d".into(), zone: String::new(), grace: 60, by: None },
        Fact::Holder { salt: [4; 16], terms: Terms::View(view), filter: vec![1] },
        Fact::Holder { salt: [5; 16], terms: writer, filter: vec![1] },
        Fact::Grant { holder: 1, grantee: Grantee::Group("g".into()), is_granted: true },
        Fact::Members { group: "g".into(), version: 1, keys: vec![[9; 64]], keeper: None },
        Fact::Expiry { holder: 2, time: NOW.0 },
        Fact::Token { holder: 1, streams: vec![*stream], hash: [7; 32] },
        Fact::Keys { holder: 1, recipient: [9; 64], sealed: vec![1] },
        Fact::End { holder: 2 },
        Fact::Rotation { salt: [6; 16], holders: vec![1], streams: None },
        Fact::Reset { serial: 1 },
        Fact::Resolution { every: "1d".into(), zone: String::new(), grace: 60, by: Some(vec![ColumnId(1)]) },
        Fact::Holder { salt: [7; 16], terms: pooled, filter: vec![1] },
        Fact::Pooled { resolution: 1, pool: StreamId([8; 16]), streams: vec![*stream] },
        Fact::Widths(vec![(field().id, 24)]),
        Fact::Members { group: "h".into(), version: 1, keys: vec![[9; 64]], keeper: Some([8; 64]) },
        Fact::Pruned(Pruned { entries: 1, events: 2, root: [7; 32] }),
        Fact::Fence(vec![(TRACK, TIP)]),
    ];
    let start = Entry::unsigned([0; 32], 0, 0, &[]).len();
    let encode = |facts: &[Fact]| Entry::unsigned([0; 32], 0, 0, facts)[start..].to_vec();
    lines.both("facts", ("each other kind", encode(&facts)), ("a grant of no view", encode(&facts[3..4])));
    let aged =
        Definition { retention: "points 30d, 1d forever".parse().ok(), ..DEFINITION.clone() }.aged(NOW).unwrap().0;
    lines.cut_short("definition", "with statistics, a tier and retention", &written(|out| aged.write(out)));
    lines.both("tags", ("host=a", TAGS), ("a column that is no tag", b"\x01\x02\x01a"));
    let share =
        cipher().keys.restricted(&[(field().salted(), Purpose::Totals)], &(node(1).window..node(9).window)).unwrap();
    lines.cut_short("keys", "column 2, purpose 2, windows 472221 to 472228", &written(|out| share.write(out)));
    lines.versioned("group", "without its signature", &[&b"\x01\x01g\x01\x01"[..], &key.0].concat());

    let (table, root) = (hex::encode(directory.table), hex::encode([7; 32]));
    let statement =
        format!("timecrypt checkpoint, format 1\ntable {table}\nevents 2\nroot {root}\ntime {NOW}\nsigner {key}\n");
    let signature = hex::encode(OWNER.sign(Label::CHECKPOINT, statement.as_bytes()).unwrap());
    let checkpoint = format!("{statement}signature {signature}\n");
    lines.both("checkpoint", ("", &checkpoint), ("another size", checkpoint.replace("events 2", "events 3")));
}

fn feeds(lines: &mut Lines) {
    let ((directory, stream), columns) = (&*DIRECTORY, stored_columns());
    let mut points = timecrypt_seal::data::points::Points::new([]);
    points.columns = vec![
        series_of(columns[0].column.kind, [NOW, Timestamp(NOW.0 + 1)].map(Value::Time)),
        series_of(Kind::BigInt, [Value::Int(7), Value::Null]),
        series_of(Kind::Float8, [0.5, -2.0].map(Value::Float)),
        series_of(Kind::Numeric, [Value::Null, Value::Numeric("-1.50".into())]),
    ];
    let (mut packer, mut known) =
        (timecrypt_seal::feed::slab::Packer::with_salt(columns, [11; 16]), Progress::default());
    packer.add(directory, (*stream, 1), &points).unwrap();
    known.raise(1, 4);
    let slab = packer.sign((directory, NOW), (TRACK, SeenTip { tip: TIP, entries: 1, since: 2 }), &known).unwrap();
    let unsigned = &slab.signed[..slab.signed.len() - 64];
    let what = "without its signature: the rows 7, 0.5, NULL and NULL, -2, -1.50";
    lines.versioned("slab", what, unsigned);
    lines.spoilt("slab", "padding that is not zero", unsigned, unsigned.len() - 1, 1);
    lines.derived("hash of a slab", "that slab", &slab.tip.hash);
    lines.versioned("signed-slab", "that slab, under the entry above", &slab.signed);
    lines.spoilt("signed-slab", "another cell", &slab.signed, unsigned.len() - 1, 1);

    let subscription = Subscription { writer: 0, absorbed: known.clone(), hash: [7; 32], reached: known };
    let head = Head { feeds: vec![subscription.clone()], unfed: Some(Window(1)..Window(3)), ..Head::empty(*stream) };
    let twice = Head { feeds: vec![subscription; 2], ..head.clone() };
    lines.both("head", ("with a subscription", head.encode()), ("one feed twice", twice.encode()));
}

fn images(lines: &mut Lines) {
    use timecrypt_core::oblivious::{batch, dpf, image, pack::Packer};
    let span = Span {
        first_seq: 1,
        first_window: node(1).window,
        last: node(2),
        scheme: SCHEME,
        tail: false,
        downsampled_width: 0,
        root: Branch { first_seq: 1, first_window: node(1).window, last: node(2), ..parent() },
    };
    let head = Head { spans: vec![span], ..Head::empty(DIRECTORY.1) }.encode();
    let heads = vec![SignedHead { head: &head, proof: &[0], batch: &[] }.encode()];
    let scope = image::Scope { width: 1, origin: Window(0), has_points: false };
    let mut packer = Packer::new(&image::State { time: NOW.0, entries: 1, scope, heads }).unwrap();
    [1, 2].into_iter().for_each(|seq| packer.digest(DIRECTORY.1, ColumnId::TIME, &digest_at(seq)).unwrap());
    let (pages, manifest) = packer.finish().unwrap();
    lines.versioned("manifest", "an unsigned head, and a page with records 1 and 2", &manifest);
    lines.derived("root of an image", "that manifest", &image::root(&manifest));
    lines.cut_short(
        "page",
        "that page, less its padding",
        &pages[0][..=pages[0].iter().rposition(|&byte| byte != 0).unwrap()],
    );

    for key in dpf::Key::pair(256, 200, [[1; 16], [2; 16]]) {
        lines.derived("point key", "point 200 of 256, from 16 ones and 16 twos", &written(|out| key.write(out)));
        lines.derived("its outputs", "", &key.expand().iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    }
    let sevens = |bytes: &mut [u8]| -> Result<()> {
        bytes.fill(7);
        Ok(())
    };
    let batch = batch::Batch::new(batch::Class::ALL[0], oblivious::PAGES, &[2].into(), sevens).unwrap();
    lines.cut_short("batch", "page 2 of 3 for the first store, with sevens as randomness", &batch.requests[0]);
}

fn files_and_texts(lines: &mut Lines) {
    let (key, owner) = (OWNER.public_key(), Keychain::from(Identity::clone(&OWNER)));
    let file = String::from_utf8(owner.to_file(None).unwrap().to_vec()).unwrap();
    lines.both("identity", ("the owner's", &file), ("format 3", file.replace("format 2", "format 3")));
    let first = format!("timecrypt identity, format 1\n{}", file.splitn(3, '\n').last().unwrap());
    lines.add("valid", "identity", "in format 1", first.as_bytes());
    let next = Identity::from_secrets(&[2; 64]).unwrap();
    let lineage = owner.lineage().with_step(&owner, &next, None, &[]).unwrap();
    lines.versioned("lineage", "from the owner to the secrets 64 × 02", lineage.as_bytes());
    let owners = empty_directory().owners.adding(&owner, next.public_key()).unwrap();
    lines.versioned("owners", "the owner adds that identity", owners.as_bytes());
    let statement = format!("timecrypt erasure receipt, format 1\nrows 2\nsigner {key}\n");
    let receipt =
        format!("{statement}signature {}\n", hex::encode(OWNER.sign(Label::RECEIPT, statement.as_bytes()).unwrap()));
    lines.both("receipt", ("with one line", &receipt), ("another count", receipt.replace("rows 2", "rows 3")));
    lines.both("public-key", ("", key.to_string()), ("a typo", key.to_string().replacen("t1", "t10", 1)));
    let seen = [&[7; 32][..], &[1, 0, 1]].concat();
    let update =
        written(|out| out.put_list([seen], |out, value| [&[1], &value[..]].iter().for_each(|x| out.put_bytes(x))));
    lines.cut_short("home-log", "an update of `seen`", &update);
    let policy = r#"{"name": "v", "table": "t", "where": {"host": ["a", null]}, "fields": "n", "from": "2024-03-01", "timezone": "Europe/Zurich", "resolution": "1d", "grace": "5m", "stats": ["avg"]}"#;
    lines.both("policy", ("", policy), ("an unknown member", policy.replace("grace", "grease")));
    let members = [1, 2, 3].map(|byte| PublicKey([byte; 64]).to_string());
    let terms = r#""name": "c", "fields": ["x"], "resolution": "1d", "from": "2024-03-01", "stats": ["avg"]"#;
    let cohort = format!(r#"{{{terms}, "analyst": "{key}", "members": {members:?}}}"#);
    lines.both("cohort", ("", &cohort), ("a member twice", cohort.replace(&members[0], &members[1])));
    lines.both("retention", ("", "points 7d, 1h 1y, 1d logarithmic"), ("ages that shrink", "points 7d, 1h 1d"));
    let declarations =
        r#"histogram("n", log 1 1e3 4); histogram(d, linear -1 1 2); filter(x, d <= 1.5 and n != 2); trend(d)"#;
    lines.both("declaration", ("", declarations), ("edges out of order", "histogram(x, edges 2 1)"));
    lines.both("buckets", ("", "15m"), ("empty", "0s"));
    lines.both("time", ("", "2024-03-01T00:00:00.5+01:00"), ("no such day", "2023-02-29T00:00:00Z"));
    lines.both("address", ("", "postgresql://u:p%40@[::1]:5,h/d?sslmode=require"), ("an open quote", "host='h"));
    lines.add("valid", "address", "", br"host=h port=5 user='a b'");
}

fn public_key_columns(lines: &mut Lines) {
    use crate::fuzzing::public_key::{seed, value};
    use crate::public_key::{self, record::Record};
    use timecrypt_core::public_key::{Scheme::*, ShareToken};

    let shareable = seed(Shareable, 1);
    let token = shareable.share_token(&shareable.for_readers(&OWNER, &[OWNER.public_key()]).unwrap());
    lines.versioned("share-token", "from the salt of ones to the owner as a reader", &token);
    let shared = ShareToken::decode(&token).unwrap().share(&value(Shareable)).unwrap();
    for value in [value(ElGamal), value(Shareable), shared] {
        let (what, bytes) = (format!("-1.50 as {}", value.kind().name()), value.encode());
        lines.add("valid", "ciphertext", &what, &bytes);
        lines.spoilt("ciphertext", "outside its group", &bytes, bytes.len() - 32, 1);
    }
    let verdict = hex::encode(value(ElGamal).is_zero(&mut || [7; 64]).unwrap().encode());
    lines.both(
        "ciphertext-text",
        ("false", format!("verdict:{verdict}")),
        ("another type", format!("elgamal:{verdict}")),
    );
    for scheme in [ElGamal, Shareable] {
        let token = seed(scheme, 1).update_token(&seed(scheme, 2));
        lines.add("valid", "update-token", "from the salt of ones to that of twos", &token);
        lines.spoilt("update-token", "another factor", &token, token.len() - 32, 1);
    }
    let (readers, groups) = ([OWNER.public_key()].into(), [("g".to_owned(), 3)].into());
    let scheme = public_key::Scheme::Shareable;
    let record = Record { name: "k".into(), version: 2, scheme, salts: vec![[1; 16]], readers, groups };
    lines.versioned("column-key", "a reader and a group", &record.encode());
    let key = public_key::ColumnKey::new(record, &OWNER).unwrap().encryption_key().to_string();
    lines.both("encryption-key", ("", &key), ("a typo", key.replacen("n10101", "n10102", 1)));
}

/// The verdict, the name and the bytes of each line that is for a decoder.
fn inputs(file: &str) -> impl Iterator<Item = (bool, &str, Vec<u8>)> {
    file.lines().filter(|line| !line.starts_with('#') && !line.starts_with("derived")).map(|line| {
        let [verdict, name, _, value] = line.splitn(4, '|').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let plain = value.strip_prefix("text:").map(|text| text.replace("\\n", "\n").into_bytes());
        (verdict == "valid", name, plain.unwrap_or_else(|| hex::decode(value).unwrap()))
    })
}

fn committed() -> String {
    std::fs::read_to_string(VECTORS).unwrap() + FINDINGS
}

#[test]
fn the_code_writes_and_reads_the_vectors() {
    let mut lines = Lines("# verdict|name|what|value. See docs/reference/testing.md.\n".into());
    [derivations, erasure, records, signed_values, feeds, images, files_and_texts, public_key_columns]
        .iter()
        .for_each(|add| add(&mut lines));
    if std::env::var_os("TIMECRYPT_WRITE_VECTORS").is_some() {
        std::fs::write(VECTORS, &lines.0).unwrap();
    }
    let file = std::fs::read_to_string(VECTORS).unwrap();
    for (made, kept) in lines.0.split('\n').zip(file.split('\n')) {
        assert_eq!(made, kept, "a format has changed; if on purpose, run this with TIMECRYPT_WRITE_VECTORS=1");
    }
    let is_misjudged =
        |(is_valid, name, bytes): &(bool, &str, Vec<u8>)| decoder(name).unwrap()(bytes).is_some() != *is_valid;
    assert_eq!(inputs(&committed()).filter(is_misjudged).collect::<Vec<_>>(), []);
    for (name, verdict) in DECODERS.iter().flat_map(|(name, _)| [(name, true), (name, false)]) {
        assert!(inputs(&file).any(|input| (input.0, input.1) == (verdict, name)), "{name} lacks a vector");
    }
}

#[test]
fn no_decoder_breaks_on_a_damaged_vector() {
    let mut rng = StdRng::seed_from_u64(0);
    for (_, name, bytes) in inputs(&committed()).filter(|(is_valid, ..)| *is_valid) {
        for _ in 0..100 {
            let (mut bytes, at) = (bytes.clone(), rng.random_range(0..bytes.len()));
            match rng.random_range(0..4) {
                0 => bytes.truncate(at),
                1 => drop(bytes.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
                _ => bytes[at] = rng.random(),
            }
            let outcome = std::panic::catch_unwind(|| decoder(name).unwrap()(&bytes));
            assert!(outcome.is_ok(), "invalid|{name}||{}", hex::encode(&bytes));
        }
    }
}
