//! Says why a batch dropped records, as far as its heads bear out its signer's word.
//!
//! A head gives the windows at the ends of its spans only. Records that go from the middle of a span
//! lie somewhere between the kept ones on either side.

use super::report::Reason;
use crate::crypto::identity::PublicKey;
use crate::data::ranges::without;
use crate::data::time::{Timestamp, hull, intersect};
use crate::table::definition::Definition;
use crate::table::log::{Intent, SignedBatch};
use std::ops::Range;
use timecrypt_core::head::{Dead, Head, Span};
use timecrypt_core::ids::Window;

/// Records that came after the checkpoint, and whose heads do not show whether any of them is late.
pub struct Unplaced {
    pub time: Timestamp,
    pub signer: PublicKey,
    /// A record before this window is late,
    pub horizon: Window,
    /// unless it stands for those that its batch dropped here.
    pub replaced: Option<Range<Window>>,
}

impl Unplaced {
    pub fn is_late(&self, windows: &Range<Window>) -> bool {
        windows.start < self.horizon && self.replaced.as_ref().is_none_or(|old| intersect(old, windows).is_empty())
    }
}

/// The span of `head` that holds `records`, which are what [`Head::dead_in`] gave for it.
pub fn span_of<'a>(head: &'a Head, records: &Dead) -> Option<&'a Span> {
    head.spans.iter().find(|span| span.last.chain == records.chain && *records.seqs.end() <= span.last.seq)
}

pub fn count(records: &Dead) -> u64 {
    records.seqs.end() - records.seqs.start() + 1
}

/// One head's step to the next.
pub struct Step<'a> {
    pub definition: &'a Definition,
    pub batch: &'a SignedBatch,
    pub old: &'a Head,
    pub new: &'a Head,
    pub added: &'a [Dead],
}

impl Step<'_> {
    /// The windows of what was added with points, or else folded.
    fn refilled(&self, folded: bool) -> Option<Range<Window>> {
        let is_alike = |added: &&Dead| span_of(self.new, added).is_some_and(|span| (span.fold > 0) == folded);
        self.added.iter().filter(is_alike).map(|added| added.windows.clone()).reduce(hull)
    }

    fn retention(&self, dead: &Dead) -> Reason {
        // Or a batch dated far ahead could expire everything.
        let time = self.batch.time.min(Timestamp::now()).max(Timestamp::STORABLE.start);
        let expired = self.definition.aged(time).ok().and_then(|(_, expired)| expired);
        let mut allowed = if self.refilled(true).is_some() { self.definition.tier_times() } else { Vec::new() };
        allowed.extend(expired.map(|expired| Timestamp::STORABLE.start..expired));
        let times = |windows: Range<Window>| intersect(&self.definition.window.times(&windows), &Timestamp::STORABLE);
        let is_allowed = |windows| without(&[times(windows)], &allowed).iter().all(Range::is_empty);

        let (Range { start, end }, span) = (dead.windows.clone(), span_of(self.old, dead));
        let starts = span.is_none_or(|span| span.first_seq == *dead.seqs.start());
        let ends = span.is_none_or(|span| span.last.seq == *dead.seqs.end());
        let is_possible = allowed.iter().any(|allowed| !intersect(allowed, &times(start..end)).is_empty())
            && (!starts || is_allowed(start..start.plus(1)))
            && (!ends || is_allowed(end.plus(-1)..end));
        match (is_possible, is_allowed(start.plus(1)..end.plus(-1))) {
            (false, _) => Reason::Correction,
            (true, false) => Reason::ClaimedRetention,
            (true, true) => Reason::Retention,
        }
    }

    pub fn reason(&self, dead: &Dead) -> Reason {
        let is_within = |all: Range<Window>| intersect(&all, &dead.windows) == dead.windows;
        match self.batch.intent {
            Intent::Compaction if self.refilled(false).is_some_and(is_within) => Reason::Compaction,
            Intent::Retention => self.retention(dead),
            _ => Reason::Correction,
        }
    }
}
