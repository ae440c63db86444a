//! Finds out whether a batch took effect.
//!
//! A batch that was sent may take effect, whatever the store replied. So the store is not asked:
//! the next signed heads say. Writing the rows again on a head that holds them would count them twice.

use crate::error::{Error, ErrorKind, Result};
use crate::table::log::VerifiedHead;
use timecrypt_core::head::Head;
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::link::Node;

/// What a batch would make of one stream.
pub struct Change {
    pub stream: StreamId,
    pub hash: Hash,
    pub version: u64,
    /// The writer, and its counter in the new head.
    pub counter: (u32, u32),
    /// A record that the batch added.
    pub record: Option<Node>,
}

impl Change {
    /// Whether `now` descends from this change, if that can be told.
    fn is_in(&self, now: Option<&VerifiedHead>) -> Option<bool> {
        let Some(VerifiedHead { head, hash, .. }) = now else { return Some(false) };
        let holds = |node: Node, head: &Head| {
            head.spans
                .iter()
                .any(|span| span.last.chain == node.chain && (span.first_seq..=span.last.seq).contains(&node.seq))
        };
        if head.counter(self.counter.0) < self.counter.1 {
            Some(false)
        } else if head.version() == self.version {
            Some(*hash == self.hash)
        } else if head.version() == self.version + 1 {
            Some(head.previous == self.hash)
        } else {
            // The record may also have been there, and been compacted since.
            self.record.is_some_and(|node| holds(node, head)).then_some(true)
        }
    }
}

/// A batch whose commit was not acknowledged.
pub struct Doubt {
    pub changes: Vec<Change>,
    /// The number of rows that the spool had.
    pub rows: u64,
    pub written: super::writer::Written,
}

impl Doubt {
    /// Whether the batch took effect, given the present heads under lock.
    pub fn resolve<'a>(&self, head_of: impl Fn(StreamId) -> Option<&'a VerifiedHead>) -> Result<bool> {
        let verdicts: Vec<bool> =
            self.changes.iter().filter_map(|change| change.is_in(head_of(change.stream))).collect();
        match (verdicts.contains(&true), verdicts.contains(&false)) {
            (true, true) => Err(Error::unverified("The store has applied a batch to some of its streams only.")),
            (false, false) => Err(in_doubt("Other writes with this identity have changed its streams since.")),
            (took_effect, _) => Ok(took_effect),
        }
    }
}

pub fn in_doubt(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InDoubt, "a batch was sent, and it is not known whether the store kept it")
        .with_detail(why)
        .with_hint("It is there whole or not at all. Importing the same rows again adds only what is missing.")
}
