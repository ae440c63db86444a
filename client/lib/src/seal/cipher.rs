//! Seals and opens the chunks, digests and extremes of one stream in one generation.

use super::{chunk, extremes, lanes};
use crate::crypto::aead::{Aead, padded_length};
use crate::crypto::homac::{Lanes, PartCipher};
use crate::crypto::keys::{Purpose, StreamKeys};
use crate::crypto::prf::{Key, Label};
use crate::crypto::tree::KeyTree;
use crate::data::extremes::Extremes;
use crate::data::moments::Moments;
use crate::data::points::Series;
use crate::data::value::Kind;
use crate::error::{Result, verify};
use crate::table::definition::Slot;
use smallvec::SmallVec;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::digest::{self, Group, GroupKey, Wrap};
use timecrypt_core::field::Element;
use timecrypt_core::head::Head;
use timecrypt_core::ids::ColumnId;
use timecrypt_core::link::{Link, Run};
use timecrypt_core::record::Summary;

/// What all streams can share while sealing or opening.
pub struct Scratch {
    aead: Aead,
    plain: Vec<u8>,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        Ok(Self { aead: Aead::new()?, plain: Vec::new() })
    }
}

/// A stream's keys, with the trees that have been used so far.
pub struct StreamCipher {
    pub keys: Arc<StreamKeys>,
    /// That of the span whose records it seals or opens.
    fold: u32,
    trees: BTreeMap<(ColumnId, Purpose), KeyTree>,
    parts: BTreeMap<(ColumnId, Purpose), PartCipher>,
}

impl StreamCipher {
    pub fn new(keys: Arc<StreamKeys>) -> Self {
        Self { keys, fold: 0, trees: BTreeMap::new(), parts: BTreeMap::new() }
    }

    /// A folded record holds a bucket, so its keys are those of all the bucket's windows together.
    #[must_use]
    pub fn folded(self, fold: u32) -> Self {
        Self { fold, ..self }
    }

    fn tree(&mut self, column: ColumnId, purpose: Purpose) -> Result<&mut KeyTree> {
        Ok(match self.trees.entry((column, purpose)) {
            Entry::Occupied(tree) => tree.into_mut(),
            Entry::Vacant(place) => place.insert(self.keys.tree(column, purpose)?.folded(self.fold)),
        })
    }

    /// The key of one chunk, or of one column's extremes. The node's nonce makes it fresh.
    fn cell_key(&mut self, column: ColumnId, purpose: Purpose, link: &Link) -> Result<Key> {
        let leaf = self.tree(column, purpose)?.leaf(link.node.window)?;
        Ok(leaf.derive(Label::CELL, &[&link.node.to_bytes(), &column.0.to_le_bytes()]))
    }

    /// The key of one column of a summary, and the run that it is bound to.
    fn summary_key(&mut self, column: ColumnId, summary: &Summary<'_>) -> Result<(Key, Vec<u8>)> {
        let mut run = Vec::new();
        summary.run.write(&mut run);
        Ok((
            self.tree(column, Purpose::Extremes)?.range(&summary.bucket())?.derive(Label::SUMMARY, &[&summary.salt]),
            run,
        ))
    }

    pub fn seal_summary(
        &mut self,
        slot: &Slot,
        summary: &Summary<'_>,
        of: Option<&Extremes>,
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        let (key, run) = self.summary_key(slot.id, summary)?;
        extremes::encode(of, slot.column.kind, &mut scratch.plain);
        scratch.aead.seal_padded(&key, &run, &mut scratch.plain)
    }

    pub fn open_summary(
        &mut self,
        slot: &Slot,
        summary: &Summary<'_>,
        sealed: &[u8],
        scratch: &mut Scratch,
    ) -> Result<Option<Extremes>> {
        let (key, run) = self.summary_key(slot.id, summary)?;
        Ok(extremes::decode(slot.column.kind, &scratch.aead.open(&key, &run, sealed)?)?)
    }

    fn part(&mut self, column: ColumnId, part: Purpose, lanes: u8) -> Result<&mut PartCipher> {
        Ok(match self.parts.entry((column, part)) {
            Entry::Occupied(cipher) => cipher.into_mut(),
            Entry::Vacant(place) => {
                let (tree, integrity) = self.keys.part(column, part)?;
                place.insert(PartCipher::new(tree.folded(self.fold), integrity, lanes.into()))
            }
        })
    }

    /// With a `fixed` size, the chunk is padded to a multiple of that.
    pub fn seal_chunk(
        &mut self,
        column: ColumnId,
        link: &Link,
        (series, rows): (&Series, Range<usize>),
        fixed: Option<u32>,
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        chunk::encode(series, rows, &mut scratch.plain)?;
        let length = scratch.plain.len();
        scratch
            .plain
            .resize(fixed.map_or_else(|| padded_length(length), |size| length.next_multiple_of(size as usize)), 0);
        scratch.aead.seal(&self.cell_key(column, Purpose::Chunks, link)?, &link.encode(), &scratch.plain)
    }

    /// The plaintext, for [`chunk::decode`].
    pub fn open_chunk(
        &mut self,
        column: ColumnId,
        link: &Link,
        sealed: &[u8],
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        scratch.aead.open(&self.cell_key(column, Purpose::Chunks, link)?, &link.encode(), sealed)
    }

    pub fn seal_extremes(
        &mut self,
        column: ColumnId,
        kind: Kind,
        link: &Link,
        of: Option<&Extremes>,
        scratch: &mut Scratch,
    ) -> Result<Vec<u8>> {
        extremes::encode(of, kind, &mut scratch.plain);
        scratch.aead.seal_padded(&self.cell_key(column, Purpose::Extremes, link)?, &link.encode(), &mut scratch.plain)
    }

    pub fn open_extremes(
        &mut self,
        column: ColumnId,
        kind: Kind,
        link: &Link,
        sealed: &[u8],
        scratch: &mut Scratch,
    ) -> Result<Option<Extremes>> {
        let plain = scratch.aead.open(&self.cell_key(column, Purpose::Extremes, link)?, &link.encode(), sealed)?;
        Ok(extremes::decode(kind, &plain)?)
    }

    pub fn seal_digest(&mut self, key: &GroupKey, slot: &Slot, link: &Link, moments: &Moments) -> Result<Vec<u8>> {
        let shape = &slot.shape()[..];
        let (mut elements, mut wraps) = (SmallVec::<[Element; 12]>::new(), SmallVec::<[Wrap; 2]>::new());
        for (part, &count) in lanes::PARTS.into_iter().zip(shape) {
            let mut lanes = slot.encode(moments, part);
            let (tag, wrap) = self.part(key.column, part, count)?.seal(link, &mut lanes)?;
            elements.extend(lanes.into_iter().chain([tag]));
            wraps.push(wrap);
        }
        let mut out = digest::begin(1);
        digest::write_group(&mut out, key, shape, &elements, [(&Run::from(*link), &wraps[..])].into_iter());
        Ok(out)
    }

    /// Verifies that `group` is the sum of its runs for `column`, and decrypts it. Whether those
    /// are the right runs is for the caller to check. One sum can hold records of several folds,
    /// such as a bucket and the rows that came late for it, so `head` says which each run has.
    pub fn open_digest(&mut self, slot: &Slot, group: &Group<'_>, head: &Head, with_squares: bool) -> Result<Moments> {
        let (column, shape) = (slot.id, &slot.shape()[..]);
        verify(group.shape == shape, "A digest has other parts than its schema.")?;
        let mut records = 0_u64;
        for (run, _) in group.runs() {
            self.check_link(&run.first)?;
            records = records.saturating_add(run.records());
        }
        let mut opened = [Lanes::new(), Lanes::new()];
        for (index, &count) in shape.iter().enumerate().take(if with_squares { 2 } else { 1 }) {
            let runs = group.runs().map(|(run, wraps)| (run, wraps[index], head.fold_of(&run)));
            opened[index] = self.part(column, lanes::PARTS[index], count)?.open(group.part(index).collect(), runs)?;
        }
        slot.decode(records, &opened)
    }

    pub fn check_link(&self, link: &Link) -> Result<()> {
        verify(self.keys.is_genuine(link), "A link between two records is forged.")
    }
}
