//! Masks: how a spool notes the rows that are to go.
//!
//! A batch that is signed may take effect, so a change that can still be taken back signs nothing.
//! It hides whole windows of stored rows, and puts those that stay in the spool. Reads leave the
//! hidden windows out, and the write drops them if they still hold the records that were read.

use super::batch::Batch;
use super::spool::{Mark, Spool};
use crate::data::ranges::{Ranges, union};
use crate::data::time::Timestamp;
use crate::error::{Error, ErrorKind, Result};
use crate::read::leg::Leg;
use crate::table::ledger::Ledger;
use crate::table::stream::Stream;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::{ChainId, StreamId};
use timecrypt_core::link::Run;

/// Some records of one stream. A position in a chain is sealed once, so it names a record.
#[derive(Default, PartialEq, Eq)]
pub struct Records(Vec<(ChainId, u64, u64)>);

impl Records {
    pub fn add(&mut self, run: &Run) {
        let (chain, first) = (run.last.chain, run.first.node.seq);
        match self.0.last_mut() {
            Some(last) if (last.0, last.2 + 1) == (chain, first) => last.2 = run.last.seq,
            _ => self.0.push((chain, first, run.last.seq)),
        }
    }

    /// In the one form that equal sets share.
    fn normalized(mut self) -> Self {
        self.0.sort_unstable();
        self.0.dedup_by(|next, kept| {
            let touches = (kept.0, kept.2 + 1) == (next.0, next.1);
            if touches {
                kept.2 = next.2;
            }
            touches
        });
        self
    }
}

/// What one change takes from one stream.
#[derive(Default)]
pub struct Mask {
    /// It hides the spool's earlier rows at these times.
    pub pending: Ranges,
    /// It hides the stored rows of these whole windows, which no earlier mask does.
    pub stored: Ranges,
    /// The records that those windows held.
    pub seen: Records,
    /// Times that hold all rows that go.
    pub changed: Ranges,
    /// A range in which no row stays.
    pub erased: Option<Range<Timestamp>>,
}

/// A stream's masks, oldest first. The rows that stay have the same mark as their mask.
pub type Masks = [(Mark, Mask)];

fn before(masks: &Masks, mark: Mark) -> &Masks {
    &masks[..masks.partition_point(|(made, _)| *made < mark)]
}

/// The parts of `range` whose stored rows no mask before `mark` hides.
pub fn unmasked(range: &Range<Timestamp>, masks: &Masks, mark: Mark) -> Ranges {
    let hidden = union(before(masks, mark).iter().flat_map(|(_, mask)| &mask.stored).cloned());
    let starts = [range.start].into_iter().chain(hidden.iter().map(|times| times.end));
    let ends = hidden.iter().map(|times| times.start).chain([range.end]);
    union(starts.zip(ends).map(|(start, end)| start.max(range.start)..end.min(range.end)))
}

/// From each time on, the mark before which a stream's pending rows are hidden.
pub struct Overlay(BTreeMap<i64, Mark>);

impl Overlay {
    pub fn new(masks: &Masks, mark: Mark) -> Self {
        let mut overlay = Self(BTreeMap::new());
        for (made, mask) in before(masks, mark) {
            for times in &mask.pending {
                let after = overlay.at(times.end.0);
                while let Some((&inside, _)) = overlay.0.range(times.start.0..times.end.0).next() {
                    overlay.0.remove(&inside);
                }
                overlay.0.extend([(times.start.0, *made), (times.end.0, after)]);
            }
        }
        overlay
    }

    #[inline]
    pub fn at(&self, time: i64) -> Mark {
        self.0.range(..=time).next_back().map_or(Mark::START, |(_, mark)| *mark)
    }
}

/// `legs` without the stored rows that `pending` hides.
pub fn unmasked_legs(legs: Vec<Leg>, pending: Option<(&Spool, Mark)>, ledger: &Ledger) -> Vec<Leg> {
    let Some((spool, mark)) = pending.filter(|(spool, _)| spool.has_masks()) else { return legs };
    let mut left = Vec::new();
    for leg in legs {
        let mut by_range = BTreeMap::<_, Vec<_>>::new();
        for (_, stream) in &leg.streams {
            for times in unmasked(&leg.range, spool.masks(stream), mark) {
                by_range.entry((times.start, times.end)).or_default().push(stream.clone());
            }
        }
        let part = |((start, end), streams): (_, Vec<_>)| Leg::new(ledger, &streams, start..end, leg.grain.clone());
        left.extend(by_range.into_iter().map(part));
    }
    left
}

impl Batch {
    /// Drops the stored rows that `spool` hides, and gives their number. Nothing must have been
    /// appended yet. Fails if they are not those that were read.
    pub(super) fn apply_masks(&mut self, spool: &Spool, streams: &[Arc<Stream>]) -> Result<u64> {
        let masked = streams.iter().map(|stream| (stream, spool.masks(stream))).filter(|(_, masks)| !masks.is_empty());
        let (window, mut of_rows, mut of_envelopes) = (self.state.definition.window, Vec::new(), Vec::new());
        for (stream, masks) in masked.clone() {
            let all = |part: fn(&Mask) -> &[Range<Timestamp>]| union(masks.iter().flat_map(|(_, m)| part(m)).cloned());
            of_rows.extend(all(|mask| &mask.stored).iter().map(|times| (stream.id, window.touched(times))));
            of_envelopes.extend(self.note_removal(stream.id, all(|mask| &mask.changed), &all(|m| m.erased.as_slice())));
        }
        let mut dropped = HashMap::<StreamId, Records>::new();
        let rows = self.drop_windows(of_rows, |stream, run| dropped.entry(stream).or_default().add(run))?;
        for (stream, masks) in masked {
            let seen = Records(masks.iter().flat_map(|(_, mask)| &mask.seen.0).copied().collect());
            if seen.normalized() != dropped.remove(&stream.id).unwrap_or_default().normalized() {
                return Err(self.changed_meanwhile(stream));
            }
        }
        self.drop_windows(of_envelopes, |_, _| {}).map(|_| rows)
    }

    fn changed_meanwhile(&self, stream: &Stream) -> Error {
        let of = if stream.tags.is_empty() { String::new() } else { format!(" of {stream}") };
        Error::new(ErrorKind::Concurrent, format!("could not change {:?} due to a concurrent write", self.table.name()))
            .with_detail(format!("A window{of} that this change rewrites has been written since it was read."))
            .with_hint("Nothing was changed. Try again from the start.")
    }
}
