//! How a spool notes the rows that are to go.
//!
//! A batch that is signed may take effect, so a change that can still be taken back signs nothing.
//! It hides whole windows of stored rows, and puts those that stay in the spool. Reads leave the
//! hidden windows out, and the write drops them. If they hold other records by then, the write
//! tells from the change's traces what the others have done.

use super::Mark;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use timecrypt_core::link::Positions;
use timecrypt_core::request::join_positions;
use timecrypt_seal::data::time::{Ranges, Timestamp, union};

/// Some records of one stream. A position in a chain is sealed once, so it names a record.
#[derive(Default)]
pub struct Records(Vec<Positions>);

impl Records {
    pub fn add(&mut self, (chain, first, last): Positions) {
        match self.0.last_mut() {
            Some(known) if (known.0, known.2 + 1) == (chain, first) => known.2 = last,
            _ => self.0.push((chain, first, last)),
        }
    }

    pub fn joined<'a>(all: impl Iterator<Item = &'a Self>) -> Vec<Positions> {
        join_positions(all.flat_map(|records| &records.0).copied().collect())
    }
}

/// The records of `left` that are not in `taken`.
pub fn without(left: Vec<Positions>, taken: &[Positions]) -> Vec<Positions> {
    taken.iter().fold(left, |left, &(chain, from, to)| {
        let cut = |(own, first, last): Positions| match own == chain {
            true => [
                (first < from).then(|| (own, first, last.min(from - 1))),
                (last > to).then(|| (own, first.max(to + 1), last)),
            ],
            false => [Some((own, first, last)), None],
        };
        left.into_iter().flat_map(cut).flatten().collect()
    })
}

/// Rows that a spool's changes have met, which it keeps beside its own.
#[derive(Clone, Copy)]
pub enum Trace {
    /// Those of the records in [`PendingRemoval::read`].
    Read,
    /// Those that edits took out, stored or pending.
    Removed,
    /// Those that are [taken out](super::deferred).
    Taken,
}

/// What one change takes from one stream.
#[derive(Default)]
pub struct PendingRemoval {
    /// It hides the spool's earlier rows at these times.
    pub pending: Ranges,
    /// It hides the stored rows of these whole windows, which no earlier removal does.
    pub stored: Ranges,
    /// The records that those windows held: the ones whose rows were read, and the others.
    pub read: Records,
    pub unread: Records,
    /// Whether the spool has kept the rows that were read.
    pub is_traced: bool,
    /// The version of the stream that they were found under.
    pub version: u64,
    /// Whether a read of a later version has been shown these windows as they were. What others did to them
    /// cannot then be put after the change.
    pub is_outdated: AtomicBool,
    /// Times that hold all rows that go.
    pub changed: Ranges,
    /// A range in which no row stays.
    pub erased: Option<Range<Timestamp>>,
}

/// A stream's removals, oldest first. The rows that stay have the same mark as their removal.
pub type PendingRemovals = [(Mark, PendingRemoval)];

pub fn before(removals: &PendingRemovals, mark: Mark) -> &PendingRemovals {
    &removals[..removals.partition_point(|(made, _)| *made < mark)]
}

/// The parts of `range` whose stored rows no removal before `mark` hides.
pub fn unremoved(range: &Range<Timestamp>, removals: &PendingRemovals, mark: Mark) -> Ranges {
    let hidden = union(before(removals, mark).iter().flat_map(|(_, removal)| &removal.stored).cloned());
    let starts = [range.start].into_iter().chain(hidden.iter().map(|times| times.end));
    let ends = hidden.iter().map(|times| times.start).chain([range.end]);
    union(starts.zip(ends).map(|(start, end)| start.max(range.start)..end.min(range.end)))
}

/// From each time on, the mark before which a stream's pending rows are hidden.
pub struct Overlay(BTreeMap<i64, Mark>);

impl Overlay {
    pub fn new(removals: &PendingRemovals, mark: Mark) -> Self {
        let mut overlay = Self(BTreeMap::new());
        for (made, removal) in before(removals, mark) {
            for times in &removal.pending {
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
