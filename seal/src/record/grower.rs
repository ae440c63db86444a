//! Builds a chain's tree as its records come.
//!
//! Only the nodes above the last record are *open*. Each has the totals of all its records so far, so
//! a writer that comes back needs those nodes and that record, and nothing else of the chain.

use super::cipher::{Scratch, StreamCipher};
use super::proof::{link_in, part_hashes, prove};
use crate::data::tally::Extremes;
use crate::error::{Error, Result};
use crate::schema::Attribute;
use std::collections::BTreeMap;
use timecrypt_core::head::Span;
use timecrypt_core::ids::StreamId;
use timecrypt_core::record::{Cells, Row};
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::{Branch, Levels, Part};

/// Digests and extremes, by the grower's attributes.
type Totals<Digest> = (Vec<Digest>, Vec<Option<Extremes>>);

/// A record, or a node that is complete.
pub struct Grown {
    pub branch: Branch,
    /// `None` for a node that has none.
    pub totals: Option<Totals<Vec<u8>>>,
}

/// What a verified read has given of one branch above a chain's last record.
#[derive(Default)]
pub struct Stored {
    children: Vec<Branch>,
    digests: Vec<Vec<u8>>,
    /// The context of the extremes, and their cells.
    extremes: (Vec<u8>, Vec<Vec<u8>>),
}

/// All those branches, by level.
#[derive(Default)]
pub struct Path(BTreeMap<u8, (Branch, Stored)>);

impl Path {
    /// `context` is that of the part's proof, or a node's children.
    pub fn add(&mut self, branch: &Branch, part: Part, context: &[u8], cells: &[&[u8]]) -> Result<()> {
        let (_, stored) = self.0.entry(branch.level).or_insert_with(|| (*branch, Stored::default()));
        let cells = cells.iter().map(|cell| cell.to_vec()).collect();
        match part {
            Part::Below => stored.children = branch.children(context)?,
            Part::Digests => stored.digests = cells,
            Part::Extremes => stored.extremes = (context.to_vec(), cells),
        }
        Ok(())
    }
}

struct Open {
    level: u8,
    /// All but the last, which is still growing.
    children: Vec<Branch>,
    totals: Option<Totals<Sum>>,
    /// The node as the store has it.
    stored: Option<Branch>,
}

impl Open {
    fn new(level: u8, first: &Grown, has_totals: bool) -> Result<Self> {
        let empty = |(digests, _): &(Vec<_>, _)| (vec![Sum::default(); digests.len()], vec![None; digests.len()]);
        let totals = first.totals.as_ref().filter(|_| has_totals).map(empty);
        let mut open = Self { level, children: Vec::new(), totals, stored: None };
        open.add(first).map(|()| open)
    }

    fn add(&mut self, grown: &Grown) -> Result<()> {
        if let (Some((sums, merged)), Some((digests, extremes))) = (&mut self.totals, &grown.totals) {
            sums.iter_mut().zip(digests).try_for_each(|(sum, digest)| sum.add(digest))?;
            merged.iter_mut().zip(extremes).for_each(|(merged, extremes)| Extremes::merge(merged, extremes.clone()));
        }
        Ok(())
    }
}

/// What growers leave for the store.
#[derive(Default)]
pub struct Nodes {
    /// Encoded rows, by level. A reader fetches neighbours of one level, so they should be stored together.
    pub rows: BTreeMap<u8, Vec<u8>>,
    /// The nodes that were open, and whether each stays as a closed one. Any other has a new version.
    pub retired: Vec<(StreamId, Branch, bool)>,
    /// Whether closed nodes keep their digests too, as they must in a store without rollups.
    pub keep_sums: bool,
}

/// What a grower works with, for one chain.
pub struct Tools<'a> {
    pub stream: StreamId,
    pub levels: &'a Levels,
    /// The columns that have digests in the chain's schema version.
    pub attributes: &'a [Attribute],
    pub cipher: &'a mut StreamCipher,
    pub scratch: &'a mut Scratch,
    pub nodes: &'a mut Nodes,
}

impl Tools<'_> {
    /// Completes a node. One that `is_closed` will get no more records.
    fn complete(&mut self, mut open: Open, last: Branch, is_closed: bool) -> Result<Grown> {
        open.children.push(last);
        let (level, Branch { first_seq, first_window, .. }) = (open.level, open.children[0]);
        let mut branch = Branch { level, first_seq, first_window, ..last };
        let encode = |sum: &mut Sum| sum.encode().unwrap_or_default();
        let totals =
            open.totals.map(|(mut sums, extremes)| (sums.iter_mut().map(encode).collect::<Vec<_>>(), extremes));
        let is_rolled_up = is_closed && !self.nodes.keep_sums && self.levels.rollup(level).is_some();
        if let Some(stored) = open.stored {
            let stays = stored.last == branch.last;
            self.nodes.retired.extend((!stays || is_rolled_up).then_some((self.stream, stored, stays)));
            if stays {
                return Ok(Grown { branch: stored, totals });
            }
        }

        let width = self.attributes.last().map_or(0, |attribute| usize::from(attribute.id.0) + 1);
        let (mut digests, mut summaries, mut proofs) = (Vec::<&[u8]>::new(), Vec::new(), [Vec::new(), Vec::new()]);
        if let Some((sums, extremes)) = &totals {
            let salt = crate::crypto::random::<16>()?;
            digests.resize(width, &[]);
            summaries.resize(width, Vec::new());
            for ((attribute, sum), extremes) in self.attributes.iter().zip(sums).zip(extremes) {
                digests[usize::from(attribute.id.0)] = sum;
                if attribute.is_like_field() {
                    summaries[usize::from(attribute.id.0)] =
                        self.cipher.seal_summary(attribute, (&branch, &salt), extremes.as_ref(), self.scratch)?;
                }
            }
            proofs = [prove(&[], &digests), prove(&salt, &summaries)];
        }
        let children = Branch::encode_children(&open.children);
        let parts = [&children[..], &proofs[0], &proofs[1]];
        branch.hashes = part_hashes(level, parts);
        let cells = if is_rolled_up { Cells::new() } else { digests.into() };
        let extremes = summaries.iter().map(Vec::as_slice).collect();
        Row { stream: self.stream, level, first_seq, last: branch.last, parts, cells, extremes }
            .write(self.nodes.rows.entry(level).or_default());
        Ok(Grown { branch, totals })
    }

    fn open(&mut self, branch: Branch, stored: &mut Stored, span: &Span) -> Result<Grown> {
        if stored.digests.is_empty() || !span.covers(&branch) {
            return Ok(Grown { branch, totals: None });
        }
        let (context, cells) = &stored.extremes;
        let (mut cells, mut extremes) = (cells.iter(), Vec::new());
        for attribute in self.attributes {
            extremes.push(match attribute.is_like_field().then(|| cells.next()).flatten() {
                None => None,
                Some(cell) if branch.level > 0 => self.cipher.open_summary(attribute, (&branch, context), cell)?,
                Some(cell) => {
                    self.cipher.open_extremes(attribute, &link_in(context, &branch)?.0, cell, self.scratch)?
                }
            });
        }
        Ok(Grown { branch, totals: Some((std::mem::take(&mut stored.digests), extremes)) })
    }
}

pub struct Grower {
    /// From the root down.
    open: Vec<Open>,
    last: Grown,
}

impl Grower {
    pub fn new(first: Grown) -> Self {
        Self { open: Vec::new(), last: first }
    }

    /// Goes on from the last record of `span`. A node that holds a dead record is left without totals.
    pub fn resume(path: Path, span: &Span, tools: &mut Tools<'_>) -> Result<Self> {
        let mut open = Vec::new();
        for (branch, mut stored) in path.0.into_values().rev().filter(|(branch, _)| branch.last == span.last) {
            let grown = tools.open(branch, &mut stored, span)?;
            if branch.level == 0 {
                return Ok(Self { open, last: grown });
            }
            stored.children.pop();
            open.push(Open {
                children: stored.children,
                stored: Some(branch),
                ..Open::new(branch.level, &grown, true)?
            });
        }
        Err(Error::unverified("A chain does not end where its head says."))
    }

    pub fn push(&mut self, record: Grown, tools: &mut Tools<'_>) -> Result<()> {
        let level = tools.levels.joining(&self.last.branch.last, &record.branch.last);
        let mut before = std::mem::replace(&mut self.last, record);
        while let Some(open) = self.open.pop_if(|open| open.level < level) {
            before = tools.complete(open, before.branch, true)?;
        }
        if self.open.last().is_none_or(|open| open.level > level) {
            self.open.push(Open::new(level, &before, tools.levels.has_totals(level))?);
        }
        self.open.last_mut().into_iter().for_each(|parent| parent.children.push(before.branch));
        self.open.iter_mut().try_for_each(|open| open.add(&self.last))
    }

    /// Gives the root.
    pub fn finish(self, tools: &mut Tools<'_>) -> Result<Branch> {
        self.open.into_iter().try_rfold(self.last.branch, |last, open| Ok(tools.complete(open, last, false)?.branch))
    }
}
