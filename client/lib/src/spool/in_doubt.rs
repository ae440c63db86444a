//! Finds out whether a batch took effect.
//!
//! A batch that was sent may take effect, whatever the store replied. So the store is not asked:
//! the next signed heads say. Writing the rows again on a head that holds them would count them twice.

use crate::home::tracks::Turn;
use std::sync::Arc;
use timecrypt_core::feed::{Tip, Track};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::link::Node;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::feed::tracks::Tracks;

/// What a batch would make of one stream.
pub struct Change {
    pub stream: StreamId,
    /// The hash of the signed batch.
    pub batch: Hash,
    pub version: u64,
    /// The writer, and its counter in the new head.
    pub counter: (u32, u32),
    /// A record that the batch added.
    pub record: Option<Node>,
}

impl Change {
    /// Whether `now` descends from this change, if that can be told.
    pub fn is_in(&self, now: Option<&VerifiedHead>) -> Option<bool> {
        let Some(VerifiedHead { head, batch, .. }) = now else { return Some(false) };
        if head.counter(self.counter.0) < self.counter.1 {
            Some(false)
        } else if head.version() == self.version {
            Some(*batch == self.batch)
        } else if head.version() == self.version + 1 {
            Some(head.previous == self.batch)
        } else {
            // The record may also have been there, and been compacted since.
            self.record.is_some_and(|node| head.spans.iter().any(|span| span.has(&node))).then_some(true)
        }
    }
}

/// A batch whose commit was not acknowledged.
pub struct Attempt {
    pub changes: Vec<Change>,
    pub slab: Option<(Track, Tip)>,
    /// The number of rows that the spool had.
    pub rows: u64,
    pub written: super::Written,
}

/// A spool's attempts. One that did not take effect is kept too, for the store can still apply it
/// in place of a later one.
#[derive(Default)]
pub struct SentBatches {
    /// The attempt that no head has told about yet.
    open: Option<Attempt>,
    refuted: Vec<Attempt>,
    /// That of their slabs. While the spool has it, the home adds no slab after them, so they stay to be found.
    pub turn: Option<Arc<Turn>>,
}

impl Attempt {
    fn took_effect<'a>(
        &self,
        head_of: impl Fn(StreamId) -> Option<&'a VerifiedHead>,
        tracks: &Tracks,
    ) -> Result<Option<bool>> {
        let of_slab = self.slab.and_then(|(track, tip)| tracks.has_unacknowledged(track, tip));
        let of_heads = self.changes.iter().filter_map(|change| change.is_in(head_of(change.stream)));
        let verdicts: Vec<bool> = of_heads.chain(of_slab).collect();
        match (verdicts.contains(&true), verdicts.contains(&false)) {
            (true, true) => Err(Error::unverified("The store has applied a batch to some of its streams only.")),
            (false, false) => Ok(None),
            (took_effect, _) => Ok(Some(took_effect)),
        }
    }
}

impl SentBatches {
    /// Notes an attempt, after [`Self::resolve`] has found that no earlier one took effect.
    pub fn add(&mut self, attempt: Attempt) {
        self.open = Some(attempt);
    }

    /// Takes the open attempt not to have taken effect. It is still looked for before the next.
    pub fn refute(&mut self) {
        self.refuted.extend(self.open.take());
    }

    /// For an attempt that changed no head, the directory has shown that it has not taken effect.
    pub fn refute_if_headless(&mut self) {
        self.refuted.extend(self.open.take_if(|attempt| attempt.changes.is_empty() && attempt.slab.is_none()));
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.open.iter().chain(&self.refuted)
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// The attempt that took effect, given the present heads under lock and the feeds of its slabs.
    pub fn resolve<'a>(
        &mut self,
        head_of: impl Fn(StreamId) -> Option<&'a VerifiedHead>,
        tracks: &Tracks,
    ) -> Result<Option<&Attempt>> {
        let verdict = |attempt: &Attempt| attempt.took_effect(&head_of, tracks);
        let open = self.open.as_ref().map_or(Ok(Some(false)), verdict)?;
        let refuted = self.refuted.iter().map(verdict).collect::<Result<Vec<_>>>()?;
        match (open, refuted.iter().position(|&verdict| verdict == Some(true))) {
            (_, Some(index)) => Ok(self.refuted.get(index)),
            (Some(true), _) => Ok(self.open.as_ref()),
            (Some(false), _) => {
                self.refute();
                Ok(None)
            }
            (None, _) => Err(in_doubt("Other writes with this identity have changed its streams since.")),
        }
    }
}

pub fn in_doubt(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InDoubt, "a batch was sent, and it is not known whether the store kept it")
        .with_detail(why)
        .with_hint("It is there whole or not at all. Importing the same rows again adds only what is missing.")
}
