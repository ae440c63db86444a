//! How a spool notes the rows that are to go.
//!
//! A batch that is signed may take effect, so a change that can still be taken back signs nothing.
//! It hides whole windows of stored rows, and puts those that stay in the spool. Reads leave the
//! hidden windows out, and the write drops them if they still hold the records that were read.

use super::Mark;
use std::collections::BTreeMap;
use std::ops::Range;
use timecrypt_core::link::Positions;
use timecrypt_seal::data::time::{Ranges, Timestamp, union};

/// Some records of one stream. A position in a chain is sealed once, so it names a record.
#[derive(Default)]
pub struct Records(pub Vec<Positions>);

impl Records {
    pub fn add(&mut self, (chain, first, last): Positions) {
        match self.0.last_mut() {
            Some(known) if (known.0, known.2 + 1) == (chain, first) => known.2 = last,
            _ => self.0.push((chain, first, last)),
        }
    }
}

/// What one change takes from one stream.
#[derive(Default)]
pub struct PendingRemoval {
    /// It hides the spool's earlier rows at these times.
    pub pending: Ranges,
    /// It hides the stored rows of these whole windows, which no earlier removal does.
    pub stored: Ranges,
    /// The records that those windows held.
    pub seen: Records,
    /// Times that hold all rows that go.
    pub changed: Ranges,
    /// A range in which no row stays.
    pub erased: Option<Range<Timestamp>>,
}

/// A stream's removals, oldest first. The rows that stay have the same mark as their removal.
pub type PendingRemovals = [(Mark, PendingRemoval)];

fn before(removals: &PendingRemovals, mark: Mark) -> &PendingRemovals {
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
