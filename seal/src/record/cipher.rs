//! Seals and opens the chunks, digests and extremes of one stream in one generation.

use super::lanes;
use crate::crypto::aead::{self, finish_padded};
use crate::crypto::homac::{Lanes, PartCipher};
use crate::crypto::keys::{KeyTree, Purpose, StreamKeys};
use crate::crypto::prf::{Key, Label};
use crate::data::course::Course;
use crate::data::moments::Moments;
use crate::data::points::Series;
use crate::data::tally::Extremes;
use crate::data::time::Timestamp;
use crate::data::value::{Kind, Value};
use crate::error::{Result, verify};
use crate::schema::Attribute;
use smallvec::SmallVec;
use std::sync::Arc;
use timecrypt_core::codec::{self, Reader, Writer};
use timecrypt_core::digest::{self, Group, GroupKey, Wrap};
use timecrypt_core::field::Element;
use timecrypt_core::head::Head;
use timecrypt_core::ids::ColumnId;
use timecrypt_core::link::{Link, Run};
use timecrypt_core::tree::Branch;

/// What all streams can share while sealing or opening.
#[derive(Default)]
pub struct Scratch {
    pub plain: Vec<u8>,
    /// The last link and its encoding, which all cells of a record have as associated data.
    link: (Option<Link>, Vec<u8>),
}

impl Scratch {
    fn bind(&mut self, link: &Link) {
        if self.link.0.as_ref() != Some(link) {
            self.link = (Some(*link), link.encode());
        }
    }
}

/// A stream's keys, with the trees that have been used so far.
pub struct StreamCipher {
    pub keys: Arc<StreamKeys>,
    /// That of the span whose records it seals or opens.
    downsampled_width: u32,
    trees: Kept<(ColumnId, Purpose), KeyTree>,
    parts: Kept<(ColumnId, Purpose), PartCipher>,
}

impl StreamCipher {
    pub fn new(keys: Arc<StreamKeys>) -> Self {
        Self { keys, downsampled_width: 0, trees: Kept::new(), parts: Kept::new() }
    }

    /// A downsampled record holds a bucket, so its keys are those of all the bucket's windows together.
    #[must_use]
    pub fn downsampled(self, downsampled_width: u32) -> Self {
        Self { downsampled_width, ..self }
    }

    fn tree(&mut self, attribute: &Attribute, purpose: Purpose) -> Result<&mut KeyTree> {
        let make = || Ok(self.keys.tree(attribute.salted(), purpose)?.downsampled(self.downsampled_width));
        self.trees.get_or_make((attribute.id, purpose), make)
    }

    /// The key of one chunk, or of one column's extremes. The node's nonce makes it fresh.
    fn cell_key(&mut self, attribute: &Attribute, purpose: Purpose, link: &Link) -> Result<Key> {
        let leaf = self.tree(attribute, purpose)?.leaf(link.node.window)?;
        Ok(leaf.derive(Label::CELL, &[&link.node.to_bytes(), &attribute.id.0.to_le_bytes()]))
    }

    /// The key of one column of a node's extremes, which are its *summary*. It takes a grant of all the
    /// node's windows, and a random salt makes it fresh.
    fn summary_key(&mut self, attribute: &Attribute, (node, salt): (&Branch, &[u8])) -> Result<Key> {
        let windows = node.reach(self.downsampled_width);
        Ok(Key::new(self.tree(attribute, Purpose::Extremes)?.range(&windows)?.keyed_hash(Label::SUMMARY, &[salt])))
    }

    pub fn seal_summary(
        &mut self,
        attribute: &Attribute,
        salted: (&Branch, &[u8]),
        of: Option<&Extremes>,
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        encode_extremes(of, attribute.column.kind, &mut scratch.plain);
        pad_extremes(attribute, &mut scratch.plain);
        aead::seal(&self.summary_key(attribute, salted)?, &[], &scratch.plain)
    }

    pub fn open_summary(
        &mut self,
        attribute: &Attribute,
        salted: (&Branch, &[u8]),
        sealed: &[u8],
    ) -> Result<Option<Extremes>> {
        let plain = aead::open(&self.summary_key(attribute, salted)?, &[], sealed)?;
        Ok(decode_extremes((attribute.column.kind, attribute.has_course()), &plain)?)
    }

    fn part(&mut self, attribute: &Attribute, part: Purpose, lanes: u8) -> Result<&mut PartCipher> {
        self.parts.get_or_make((attribute.id, part), || {
            let (tree, integrity) = self.keys.part(attribute.salted(), part)?;
            Ok(PartCipher::new(tree.downsampled(self.downsampled_width), integrity, lanes.into()))
        })
    }

    /// Seals [`Scratch::plain`].
    pub fn seal_chunk(&mut self, attribute: &Attribute, link: &Link, scratch: &mut Scratch) -> Result<Vec<u8>> {
        scratch.bind(link);
        aead::seal(&self.cell_key(attribute, Purpose::Chunks, link)?, &scratch.link.1, &scratch.plain)
    }

    /// The plaintext, for [`chunk::decode`](super::chunk::decode).
    pub fn open_chunk(
        &mut self,
        attribute: &Attribute,
        link: &Link,
        sealed: &[u8],
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        scratch.bind(link);
        aead::open(&self.cell_key(attribute, Purpose::Chunks, link)?, &scratch.link.1, sealed)
    }

    pub fn seal_extremes(
        &mut self,
        attribute: &Attribute,
        link: &Link,
        of: Option<&Extremes>,
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        encode_extremes(of, attribute.column.kind, &mut scratch.plain);
        pad_extremes(attribute, &mut scratch.plain);
        scratch.bind(link);
        aead::seal(&self.cell_key(attribute, Purpose::Extremes, link)?, &scratch.link.1, &scratch.plain)
    }

    pub fn open_extremes(
        &mut self,
        attribute: &Attribute,
        link: &Link,
        sealed: &[u8],
        scratch: &mut Scratch,
    ) -> Result<Option<Extremes>> {
        scratch.bind(link);
        let plain = aead::open(&self.cell_key(attribute, Purpose::Extremes, link)?, &scratch.link.1, sealed)?;
        Ok(decode_extremes((attribute.column.kind, attribute.has_course()), &plain)?)
    }

    pub fn seal_digest(
        &mut self,
        key: &GroupKey,
        attribute: &Attribute,
        link: &Link,
        moments: &Moments,
    ) -> Result<Vec<u8>> {
        let shape = &attribute.shape()[..];
        let (mut elements, mut wraps) = (SmallVec::<[Element; 12]>::new(), SmallVec::<[Wrap; 2]>::new());
        for (part, &count) in lanes::PARTS.into_iter().zip(shape) {
            let mut lanes = attribute.encode(moments, part);
            let (tag, wrap) = self.part(attribute, part, count)?.seal(link, &mut lanes)?;
            elements.extend_from_slice(&lanes);
            elements.push(tag);
            wraps.push(wrap);
        }
        let mut out = digest::begin(1);
        digest::write_group(&mut out, key, shape, &elements, [(&Run::from(*link), &wraps[..])].into_iter());
        Ok(out)
    }

    /// Checks the tags of `group` and decrypts it. A reader can forge a tag, so the caller must know the
    /// bytes by their hash; the tag then shows that these keys are theirs. One sum can hold records of
    /// several widths, such as a bucket and the rows that came late for it, so `head` says which each run has.
    pub fn open_digest(
        &mut self,
        attribute: &Attribute,
        group: &Group<'_>,
        head: &Head,
        with_squares: bool,
    ) -> Result<Moments> {
        let shape = &attribute.shape()[..];
        verify(group.shape == shape, "A digest has other parts than its schema.")?;
        let records = group.runs().map(|(run, _)| run.records()).fold(0, u64::saturating_add);
        let (mut opened, mut elements) = ([Lanes::new(), Lanes::new()], group.elements());
        for (index, &count) in
            shape.iter().enumerate().take(if with_squares || !attribute.is_like_field() { 2 } else { 1 })
        {
            let runs = group.runs().map(|(run, wraps)| (run, wraps[index], head.width_of(&run)));
            let lanes = &mut opened[index];
            elements.by_ref().take(count.into()).for_each(|lane| lanes.push(lane));
            self.part(attribute, lanes::PARTS[index], count)?.open(lanes, elements.next().unwrap_or_default(), runs)?;
        }
        attribute.decode(records, &opened)
    }
}

// The plaintext of a record's sealed extremes. Its length follows from the kind, also when every value is NULL.

/// The word in place of the first time where there are no values.
const NONE: i64 = i64::MIN;

/// Replaces `out` by the plaintext.
pub fn encode_extremes(extremes: Option<&Extremes>, kind: Kind, out: &mut Vec<u8>) {
    out.clear();
    let times = extremes.map_or([NONE, 0], |extremes| [extremes.first.0.0, extremes.last.0.0]);
    out.extend(times.iter().flat_map(|time| time.to_le_bytes()));
    if kind == Kind::Time {
        return;
    }
    let zero = Value::Int(0);
    for value in extremes.map_or([&zero; 4], |e| [&e.min, &e.max, &e.first.1, &e.last.1]) {
        match value {
            Value::Float(x) => out.extend(x.to_le_bytes()),
            Value::Int(n) => out.extend(n.to_le_bytes()),
            other => out.put_bytes(other.to_string().as_bytes()),
        }
    }
    out.extend(extremes.iter().flat_map(|e| &e.course).flat_map(|course| course.words()).flat_map(u64::to_le_bytes));
}

/// Four values of `numeric` fit this unless they are too long for a digest.
const NUMERIC_EXTREMES_BYTES: usize = 192;
const COURSE_BYTES: usize = 96;

fn pad_extremes(attribute: &Attribute, plain: &mut Vec<u8>) {
    match plain.len() {
        _ if attribute.has_course() => plain.resize(COURSE_BYTES, 0),
        _ if attribute.column.kind != Kind::Numeric => {}
        ..=NUMERIC_EXTREMES_BYTES => plain.resize(NUMERIC_EXTREMES_BYTES, 0),
        length => plain.resize(length.next_power_of_two(), 0),
    }
}

/// Reads a padded plaintext.
pub fn decode_extremes((kind, has_course): (Kind, bool), plain: &[u8]) -> codec::Result<Option<Extremes>> {
    let mut reader = Reader::new(plain);
    let word = |reader: &mut Reader<'_>| reader.array().map(i64::from_le_bytes);
    let (first, last) = (word(&mut reader)?, word(&mut reader)?);
    if first == NONE {
        return finish_padded(&reader).map(|()| None);
    }
    let mut values = Series::new(kind);
    for time in [first, last, first, last] {
        match kind {
            Kind::Time => values.words.push(time),
            Kind::Numeric => values.push(&Value::Numeric(reader.text()?.into())),
            _ => values.words.push(word(&mut reader)?),
        }
    }
    let [min, max, first_value, last_value] = [0, 1, 2, 3].map(|index| values.get(index).into_owned());
    let mut course = None;
    if has_course {
        let ends =
            [(first, &first_value), (last, &last_value)].map(|(time, of)| (time, of.as_f64().unwrap_or(f64::NAN)));
        let bytes: [u8; 48] = reader.array()?;
        let words = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        course = Some(Box::new(Course::from_words(ends, words)));
    }
    let (first, last) = ((Timestamp(first), first_value), (Timestamp(last), last_value));
    finish_padded(&reader).map(|()| Some(Extremes { min, max, first, last, course }))
}

// Keeps keys and ciphers from their first use on.

/// In the order of `K`. Most reads use one or two, for each of many streams, and a map would allocate
/// room for a dozen. Boxed, secrets never move.
pub struct Kept<K, T>(Vec<(K, Box<T>)>);

impl<K: Ord, T> Kept<K, T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    #[inline]
    pub fn get_or_make(&mut self, name: K, make: impl FnOnce() -> Result<T>) -> Result<&mut T> {
        let at = self.0.partition_point(|(known, _)| *known < name);
        if self.0.get(at).is_none_or(|(known, _)| *known != name) {
            self.0.insert(at, (name, Box::new(make()?)));
        }
        Ok(&mut self.0[at].1)
    }
}
