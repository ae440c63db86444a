//! Drops and renames columns, and adds and drops keys, in the batch that writes a spool.

use super::batch::Batch;
use super::rebase::changed_meanwhile;
use super::writer::WriteOptions;
use crate::handle::Table;
use crate::spool::Spool;
use crate::spool::in_doubt::{Change, SentBatches, in_doubt};
use std::collections::BTreeSet;
use timecrypt_core::ids::StreamId;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::alteration::Alteration;
use timecrypt_seal::schema::{Column, Role};

impl Table {
    /// Changes its columns and keys, all or none. A tag that a stream has cannot be dropped.
    pub fn alter(&self, alteration: &Alteration) -> Result<()> {
        let mut spool = Spool::new(&[])?;
        spool.deferred.alteration = Some(alteration.clone());
        self.write_with(&mut spool, &WriteOptions::new()).map(drop)
    }

    /// Fails where an alteration would, as far as that follows from what is known of the table and not of its rows.
    #[doc(hidden)]
    pub fn check_alteration(&self, alteration: &Alteration, drafts: &[Column]) -> Result<()> {
        let state = self.state();
        if self.is_stored() {
            self.check_own("alter it")?;
            state.directory.check_alteration(alteration)?;
        }
        let altered = state.definition.with(drafts, true)?.altered(alteration)?;
        if !altered.keeps_promises(Some(&state.definition)) {
            return Err(Error::new(
                ErrorKind::NotGranted,
                "the columns of an append-only table cannot be dropped or renamed",
            ));
        }
        self.check_writers_can_go_on(&altered)
    }

    /// The streams that earlier writes of `spool` would have changed, and that it still has.
    pub(super) fn sent_streams(&self, spool: &Spool) -> Vec<StreamId> {
        let (directory, attempts) = (self.state().directory, spool.sent_batches.iter().flat_map(SentBatches::attempts));
        let streams: BTreeSet<_> = attempts.flat_map(|attempt| &attempt.changes).map(|change| change.stream).collect();
        streams.into_iter().filter(|&stream| directory.stream(stream).is_some()).collect()
    }

    /// An alteration's entry is valid without the batches of its transaction, so the store could keep it alone.
    pub(super) fn check_rows_came<'a>(
        &self,
        spool: &Spool,
        head_of: impl Fn(StreamId) -> Option<&'a VerifiedHead>,
    ) -> Result<()> {
        let directory = self.state().directory;
        let is_lost = |change: &Change| {
            directory.stream(change.stream).is_some() && change.is_in(head_of(change.stream)) == Some(false)
        };
        match &spool.sent_batches {
            Some(sent) if sent.attempts().all(|attempt| attempt.changes.iter().any(is_lost)) => {
                Err(Error::unverified("The store has applied a change of columns without the rows that came with it."))
            }
            _ => Ok(()),
        }
    }

    /// Whether an earlier write of `spool` has altered it.
    pub(super) fn is_altered_by(&self, spool: &Spool) -> bool {
        let directory = self.state().directory;
        spool.deferred.altered_at.iter().any(|&(length, tip)| directory.hash_at(length) == Some(tip))
    }
}

/// Whether an earlier transaction of these spools has taken effect, if it had an alteration. That may change no head.
pub(super) fn is_altered<'a>(mut writes: impl Iterator<Item = (&'a Table, &'a Spool)> + Clone) -> Result<bool> {
    let is_forgotten = |(table, spool): (&Table, &Spool)| {
        let directory = table.state().directory;
        spool
            .deferred
            .altered_at
            .iter()
            .any(|&(length, _)| length <= directory.len() && directory.hash_at(length).is_none())
    };
    let is_altered = writes.clone().any(|(table, spool)| table.is_altered_by(spool));
    if !is_altered && writes.any(is_forgotten) {
        return Err(in_doubt("The table's directory has been restated since."));
    }
    Ok(is_altered)
}

impl Batch {
    /// Takes on the spool's alteration. Nothing must have been dropped or appended yet.
    pub(super) fn alter(&mut self, spool: &Spool) -> Result<()> {
        let Some(alteration) = &spool.deferred.alteration else { return Ok(()) };
        self.table.check_alteration(alteration, &[])?;
        let fed = if spool.deferred.is_whole { self.fed_streams()? } else { BTreeSet::new() };
        let (definition, streams) = (&self.state.definition, &self.state.directory.streams);
        if spool.deferred.is_whole {
            let has_rows = |id| {
                fed.contains(id) || self.locked.streams.get(id).is_some_and(|chains| !chains.head.spans.is_empty())
            };
            let mut unread =
                streams.iter().filter(|stream| spool.removals(stream).iter().all(|(_, of)| of.stored.is_empty()));
            if let Some(stream) = unread.find(|stream| has_rows(&stream.id)) {
                return Err(changed_meanwhile(&self.table, Some(stream)));
            }
        } else if let Some(tag) = alteration
            .dropped
            .iter()
            .find(|name| definition.attribute(name).is_ok_and(|of| of.column.role == Role::Tag && !of.is_draft()))
        {
            return Err(Error::usage(format!("the tag {tag:?} names streams, so dropping it must rewrite their rows"))
                .with_hint("ALTER TABLE on the gateway does that."));
        }
        self.alteration =
            Some(alteration.clone()).filter(|_| definition.altered(alteration).as_ref().ok() != Some(definition));
        Ok(())
    }
}
