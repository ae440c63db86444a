//! A store that has every key of every stream, in all generations, and the identities of all readers
//! and revoked writers. What it forges is well formed: it opens under the right keys.

use crate::mutations::{Items, decode, encode};
use crate::twin::Twin;
use rand::prelude::*;
use std::sync::Arc;
use timecrypt_core::digest::{self, GroupKey};
use timecrypt_core::head::{Head, SignedHead, Span};
use timecrypt_core::ids::{ColumnId, Hash, Nonce, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::reply::{Item, Shown};
use timecrypt_core::tree::{Branch, Part, Proof, cell_hash, part_hash};
use timecrypt_seal::crypto::keychain::Keychain;
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::points::{Points, Series};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::{Kind, Value};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::log::{BatchTree, Intent, SignedBatch, signed_batch_hash};
use timecrypt_seal::record::chunk;
use timecrypt_seal::record::cipher::{Scratch, StreamCipher};
use timecrypt_seal::record::proof::link_in;
use timecrypt_seal::schema::Attribute;
use timecrypt_testkit::User;

/// How far up a forgery is made to agree with itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Cell,
    Proof,
    /// Every list of children above it.
    Tree,
    /// The root in the head, under the old signature.
    Head,
    /// A new head, with a new signature.
    Signed,
}

/// An identity, the number under which it signs, and the length of the directory that it names.
pub type Signer = (Arc<Keychain>, u32, usize);

pub struct Forger {
    /// As of each length, from 1.
    directories: Vec<Directory>,
    pub signers: Vec<Signer>,
}

fn identity_of(user: &User) -> Arc<Keychain> {
    let file = std::fs::read_to_string(user.home().join("identity")).unwrap();
    Arc::new(Keychain::from_file(&file, &mut || unreachable!()).unwrap())
}

fn greater(value: Value<'_>) -> Value<'static> {
    match value {
        Value::Int(n) => Value::Int(n + 6),
        Value::Float(x) => Value::Float(x + 6.0),
        Value::Time(time) => Value::Time(Timestamp(time.0 + 1)),
        other => other.into_owned(),
    }
}

fn shown(item: &[u8]) -> Option<Shown<'_>> {
    if let Item::Part(shown) = decode(item)? { Some(shown) } else { None }
}

fn signed_head(item: &[u8], of: usize) -> Option<SignedHead<'_>> {
    match decode(item)? {
        Item::Head { stream, head } if stream == of => SignedHead::decode(head).ok(),
        _ => None,
    }
}

/// The branches from a span's root down to the one that `target` is a part of, each with the place of the
/// item that has its hashes. The root's are in the head.
fn path(items: &Items, target: &Shown<'_>, span: &Span) -> Option<Vec<(Branch, Option<usize>)>> {
    let (at, level, seq) = target.address;
    let mut path = vec![(span.root, None)];
    while let Some(&(above, _)) = path.last().filter(|(branch, _)| (branch.level, branch.last.seq) != (level, seq)) {
        let is_it = |other: &Shown<'_>| {
            (other.stream, other.part, other.address) == (target.stream, Part::Below, (at, above.level, above.last.seq))
        };
        let (place, below) =
            items.iter().enumerate().find_map(|(place, item)| Some((place, shown(item).filter(is_it)?)))?;
        let next = if span.tail {
            let (link, mut rest) = link_in(Proof::decode(below.bytes).ok()?.context, &above).ok()?;
            Branch::in_tail(link.previous, rest.array().ok()?)
        } else {
            above.children(below.bytes).ok()?.into_iter().find(|child| child.last.seq >= seq)?
        };
        path.push((next, Some(place)));
    }
    Some(path)
}

fn replaced(bytes: &[u8], old: &Hash, new: &Hash) -> Option<Vec<u8>> {
    let at = bytes.windows(32).position(|piece| piece == old)?;
    Some([&bytes[..at], new, &bytes[at + 32..]].concat())
}

impl Forger {
    /// Its signers are all of the twin's guests that may not write now, in every guise.
    pub fn new(twin: &mut Twin) -> Self {
        let mut directory = Directory::new(twin.table.id(), twin.table.owner(), identity_of(&twin.store.owner), None);
        let mut directories = Vec::new();
        for row in twin.plain.query("SELECT entry FROM tc_t.directory ORDER BY position", &[]).unwrap() {
            directory.apply(row.get(0)).unwrap();
            directories.push(directory.clone());
        }
        let (mut signers, now, length) = (Vec::new(), Timestamp::now(), directories.len());
        for identity in twin.guests.lock().unwrap().iter().map(|user| identity_of(user)) {
            let key = identity.public_key();
            for holder in directory.ledger.holders().filter(|holder| holder.delivered.contains_key(&key)) {
                let was_valid =
                    |at: &usize| directory.ledger.valid_certificate(holder.number, *at as u64, now).is_some();
                if !was_valid(&length) {
                    let lengths = (1..length).filter(was_valid).chain([length]);
                    signers.extend(lengths.map(|at| (identity.clone(), holder.number, at)));
                    signers.push((identity.clone(), 0, length));
                }
            }
        }
        Self { directories, signers }
    }

    /// As if the store had the owner's identity too, under which its forgeries do verify.
    pub fn with_owners_identity(mut self, twin: &Twin) -> Self {
        self.signers = vec![(identity_of(&twin.store.owner), 0, self.directories.len())];
        self
    }

    fn directory(&self) -> &Directory {
        self.directories.last().unwrap()
    }

    pub fn attribute(&self, id: ColumnId) -> &Attribute {
        self.directory().definition().unwrap().numbered()[usize::from(id.0)]
    }

    pub fn cipher(&self, stream: StreamId, generation: u32) -> StreamCipher {
        StreamCipher::new(self.directory().stream_keys(stream, generation).unwrap())
    }

    /// With a greater last value.
    pub fn chunk(cipher: &mut StreamCipher, attribute: &Attribute, link: &Link, cell: &[u8]) -> Option<Vec<u8>> {
        let (mut scratch, kind) = (Scratch::default(), attribute.column.kind);
        let mut series: Series =
            chunk::decode(kind, &cipher.open_chunk(attribute, link, cell, &mut scratch).ok()?).ok()?;
        let (rows, last) = (series.len(), greater(series.get(series.len() - 1)));
        series.truncate(rows - 1);
        series.push(&last);
        chunk::encode(&series, 0..rows, &mut scratch.plain).ok()?;
        cipher.seal_chunk(attribute, link, &mut scratch).ok()
    }

    /// With one more row, whose numbers are 600. Pads cancel between two digests of one link, and tags are linear.
    pub fn digest(&self, cell: &[u8]) -> Option<Vec<u8>> {
        let (group, columns) = (digest::groups(cell).ok()?[0], self.directory().definition().ok()?.stored());
        let GroupKey { stream, column, scheme } = group.key;
        let (attribute, mut cipher) = (self.attribute(column), self.cipher(stream, scheme.generation));
        // A link that starts a run would get a random seed each time.
        let link = Link { starts_run: false, ..group.first_run().first };
        let mut points = Points::new(columns[1..].iter().map(|field| field.column.kind));
        for series in &mut points.columns {
            let value = match series.kind {
                Kind::Time => Value::Time(self.directory().definition().ok()?.window.start(link.node.window)),
                Kind::Float8 => Value::Float(600.0),
                _ => Value::Int(600),
            };
            (0..2).for_each(|_| series.push(&value));
        }
        let [one, two] = [1, 2].map(|rows| {
            let moments = attribute.tally((&columns, &points), 0..rows, Precision::Fixed, [true; 2]).moments;
            let sealed = cipher.seal_digest(&group.key, attribute, &link, &moments).unwrap();
            digest::groups(&sealed).unwrap()[0].elements().collect::<Vec<_>>()
        });
        let elements: Vec<_> = group.elements().zip(one).zip(two).map(|((sum, one), two)| sum + two - one).collect();
        let (runs, mut out) =
            (group.runs().map(|(run, wraps)| (run, wraps.to_vec())).collect::<Vec<_>>(), digest::begin(1));
        digest::write_group(
            &mut out,
            &group.key,
            group.shape,
            &elements,
            runs.iter().map(|(run, wraps)| (run, &wraps[..])),
        );
        Some(out)
    }

    /// With a greater maximum.
    pub fn extremes(
        cipher: &mut StreamCipher,
        attribute: &Attribute,
        of: (&Branch, &[u8]),
        cell: &[u8],
    ) -> Option<Vec<u8>> {
        let (scratch, link) = (&mut Scratch::default(), link_in(of.1, of.0).ok().map(|(link, _)| link));
        let opened = match &link {
            Some(link) => cipher.open_extremes(attribute, link, cell, scratch),
            None => cipher.open_summary(attribute, of, cell),
        };
        let mut extremes = opened.ok()??;
        extremes.max = (0..1000).fold(extremes.max, |max, _| greater(max));
        match &link {
            Some(link) => cipher.seal_extremes(attribute, link, Some(&extremes), scratch).ok(),
            None => cipher.seal_summary(attribute, of, Some(&extremes), scratch).ok(),
        }
    }

    fn sign(&self, mut head: Head, before: &SignedHead<'_>, rng: &mut StdRng) -> Option<Vec<u8>> {
        let (identity, writer, length) = self.signers.choose(rng)?;
        head.previous = signed_batch_hash(before.batch);
        match head.counters.binary_search_by_key(writer, |(id, _)| *id) {
            Ok(at) => head.counters[at].1 += 1,
            Err(at) => head.counters.insert(at, (*writer, 1)),
        }
        let (head, time) = (head.encode(), Timestamp::now());
        let (tree, nonce) = (BatchTree::new(&[], std::slice::from_ref(&head)), Nonce(rng.random()));
        let batch = SignedBatch {
            entries: *length as u64,
            writer: *writer,
            nonce,
            time,
            root: tree.root(),
            intent: Intent::Write,
        };
        let mut signed = batch.unsigned(&self.directories[length - 1]);
        signed.extend(identity.sign(timecrypt_seal::crypto::prf::Label::BATCH, &signed).ok()?);
        Some(tree.signed_head(0, &head, &signed))
    }

    /// Has a signer drop one span of the head at `place`, and leaves out that stream's records from there on.
    pub fn omit(&self, items: &mut Items, place: usize, rng: &mut StdRng) -> Option<()> {
        let Item::Head { stream, .. } = decode(&items[place])? else { return None };
        let before = signed_head(&items[place], stream)?;
        let mut head = Head::decode(before.head).ok()?;
        let kept = (0..head.spans.len()).choose(rng)?;
        head.spans.truncate(kept);
        items[place] = encode(&Item::Head { stream, head: &self.sign(head, &before, rng)? });
        items.retain(|item| shown(item).is_none_or(|shown| shown.stream != stream || shown.address.0 < kept));
        Some(())
    }

    /// Forges one cell of the item at `place`.
    pub fn forge(&self, items: &mut Items, place: usize, depth: Depth, rng: &mut StdRng) -> Option<()> {
        let genuine = items.clone();
        let target = shown(&genuine[place])?;
        let mut heads = genuine.iter().enumerate();
        let (of_head, before) = heads.find_map(|(at, item)| Some((at, signed_head(item, target.stream)?)))?;
        let mut head = Head::decode(before.head).ok()?;
        let span = *head.spans.get(target.address.0)?;
        let path = path(&genuine, &target, &span)?;

        let (mut proof, (branch, _)) = (Proof::decode(target.bytes).ok()?, path.last()?);
        let (index, cell) = target.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()).choose(rng)?;
        let mut ids = (0..self.directory().definition().ok()?.width()).map(ColumnId);
        let attribute = self.attribute(ids.find(|&id| proof.hash_of(id) == Ok(Some(cell_hash(cell))))?);
        let keys = self.directory().stream_keys(head.stream, span.scheme.generation).ok()?;
        let cipher = &mut StreamCipher::new(keys).downsampled(span.downsampled_width);
        let forged = match target.part {
            Part::Below => Self::chunk(cipher, attribute, &link_in(proof.context, branch).ok()?.0, cell),
            Part::Digests => self.digest(cell),
            Part::Extremes => Self::extremes(cipher, attribute, (branch, proof.context), cell),
        }?;

        let mut bytes = target.bytes.to_vec();
        if depth >= Depth::Proof {
            bytes = replaced(&bytes, &cell_hash(cell), &cell_hash(&forged))?;
        }
        let mut cells = target.cells.iter().copied().collect::<Vec<_>>();
        cells[index] = &forged;
        items[place] = encode(&Item::Part(Shown { bytes: &bytes, cells: cells.into(), ..target }));
        let mut part = target.part;
        for (branch, above) in path.into_iter().rev().filter(|_| depth >= Depth::Tree) {
            let hash = part_hash(branch.level, part, &bytes);
            let Some(above) = above else {
                head.spans[target.address.0].root.hashes[part as usize] = hash;
                break;
            };
            let parent = shown(&genuine[above])?;
            (bytes, part) = (replaced(parent.bytes, &branch.hashes[part as usize], &hash)?, Part::Below);
            items[above] = encode(&Item::Part(Shown { bytes: &bytes, cells: parent.cells.to_vec().into(), ..parent }));
        }
        let signed = match depth {
            Depth::Head => SignedHead { head: &head.encode(), ..before }.encode(),
            Depth::Signed => self.sign(head, &before, rng)?,
            _ => return Some(()),
        };
        items[of_head] = encode(&Item::Head { stream: target.stream, head: &signed });
        Some(())
    }
}
