//! What an audit finds.

use crate::crypto::identity::PublicKey;
use crate::data::ranges::describe;
use crate::data::time::{Timestamp, intersect};
use crate::table::directory::Directory;
use std::ops::Range;
use timecrypt_core::ids::StreamId;

/// A report lists this many faults, and as many changes. It counts all.
const LISTED: usize = 10_000;

/// Something that no authorised writer signed, or that is missing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The stream's tags if this identity knows them, and else its id.
    pub stream: Option<String>,
    /// The times that it concerns.
    pub times: Option<Range<Timestamp>>,
    /// What is wrong, as a sentence.
    pub what: String,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stream.iter().try_for_each(|stream| write!(f, "stream {stream}: "))?;
        self.times.iter().try_for_each(|times| write!(f, "{}: ", describe(std::slice::from_ref(times))))?;
        f.write_str(&self.what)
    }
}

/// Why rows changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Rows were added to a time that the checkpoint had passed.
    LateRows,
    /// Rows were updated, deleted or replaced.
    Correction,
    /// Rows were rolled up or have expired, in a range for which the owner had signed that.
    Retention,
    /// Signed as retention, but the heads leave room for rows outside the owner's range to have gone
    /// too. A gap in the rows beside that range looks the same.
    ClaimedRetention,
    /// Rows were sealed again. That they are the same rows is their signer's word.
    Compaction,
    /// Envelopes were sealed again or dropped.
    Envelopes,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::LateRows => "late rows",
            Self::Correction => "correction",
            Self::Retention => "retention",
            Self::ClaimedRetention => "claimed retention",
            Self::Compaction => "compaction",
            Self::Envelopes => "envelopes",
        })
    }
}

/// A signed change to rows that were there before.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// When it was signed, by the signer's clock.
    pub time: Timestamp,
    /// Who signed it.
    pub signer: PublicKey,
    /// As in [`Fault::stream`].
    pub stream: String,
    /// Times that contain all rows concerned.
    pub times: Range<Timestamp>,
    /// How many records it dropped or, for late rows, added.
    pub records: u64,
    /// Why.
    pub reason: Reason,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { time, signer, stream, records, reason, .. }, times) = (self, std::slice::from_ref(&self.times));
        let plural = if *records == 1 { "" } else { "s" };
        write!(f, "{time} {reason}: stream {stream} {}, {records} record{plural}, by {signer}", describe(times))
    }
}

/// A signed decision about who may read or write, or about what is kept.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// When it was signed, by the owner's clock.
    pub time: Timestamp,
    /// What was decided, in words.
    pub what: String,
    /// Whether it follows the checkpoint in the history, whatever its time says.
    pub is_after_checkpoint: bool,
}

/// The result of an audit. The table is sound if it has no faults.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// Events that have their place in the history.
    pub events: u64,
    /// Later ones that wait for it, and that no checkpoint covers.
    pub queued: u64,
    /// Records that were checked against the signed log.
    pub records: u64,
    /// Those whose digests and extremes were also computed again from their points.
    pub recomputed: u64,
    /// Rollup rows and summaries that were computed again from their records.
    pub rollups: u64,
    /// Envelopes that were compared with their rows.
    pub envelopes: u64,
    /// The first faults.
    pub faults: Vec<Fault>,
    /// How many there are.
    pub fault_count: u64,
    /// The first changes: to what the checkpoint covered, or without one, all corrections and retention.
    pub changes: Vec<Change>,
    /// How many there are.
    pub change_count: u64,
    /// Grants, revocations and policies, in order.
    pub decisions: Vec<Decision>,
}

impl Report {
    pub(super) fn fault(&mut self, stream: Option<String>, times: Option<Range<Timestamp>>, what: impl Into<String>) {
        let times = times.map(|times| intersect(&times, &Timestamp::STORABLE));
        self.fault_count += 1;
        self.faults.extend((self.faults.len() < LISTED).then(|| Fault { stream, times, what: what.into() }));
    }

    pub(super) fn change(&mut self, change: Change) {
        let change = Change { times: intersect(&change.times, &Timestamp::STORABLE), ..change };
        self.change_count += 1;
        self.changes.extend((self.changes.len() < LISTED).then_some(change));
    }
}

impl Directory {
    pub(super) fn stream_name(&self, id: StreamId) -> String {
        let source = self.ledger.source(id);
        let name = self
            .stream(source)
            .map(ToString::to_string)
            .filter(|tags| !tags.is_empty())
            .unwrap_or_else(|| source.to_string());
        let resolution =
            self.ledger.derived.get(&id).map(|derived| &self.ledger.resolution(derived.resolution).cut.name);
        resolution.map_or_else(|| name.clone(), |resolution| format!("{name} (envelopes per {resolution})"))
    }
}
