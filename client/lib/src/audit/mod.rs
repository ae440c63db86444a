//! Audits: checking everything that a store keeps of a table, and all that was ever signed for it.
//!
//! It takes no key, only a role that may read the table and the owner's public key. With the keys
//! of a stream, its digests are computed again from its points as well. Start at [`Client::auditor`].

mod checkpoint;
mod envelopes;
mod gradual;
mod records;
pub(crate) mod replay;
mod report;

use crate::handle::client::Client;
use crate::handle::feeds::Subscriber;
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::home::health::Audits;
use checkpoint::Frontier;
pub use checkpoint::{Checkpoint, Event, Proof};
use records::Records;
use replay::Replay;
pub use report::{Change, Decision, Fault, Reason, Report};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use timecrypt_core::fact::Fact;
use timecrypt_core::head::Head;
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::token::token_hash;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};

/// Audits one table.
#[derive(Debug)]
pub struct Auditor(Table);

impl Client {
    /// An auditor of a table of this identity, or of an owner that it trusts. It needs no grant.
    pub fn auditor(&self, table: &str) -> Result<Auditor> {
        self.without_cache().table_without_keys(table).map(Auditor)
    }
}

impl Table {
    /// Has the store give new entries and batches their places in the history.
    pub(crate) fn extend_history(&self) -> Result<()> {
        Session::new(self.client()).store.extend_history(self.id()).map(drop)
    }

    /// Checks the history, and then has the store delete what comes before the restatement at position `events`.
    pub(crate) fn prune(&self, events: u64) -> Result<()> {
        let auditor = self.client().auditor(self.name())?;
        let (mut session, state) = auditor.begin()?;
        let Replay { report, restatements, .. } = auditor.replay(&mut session, &state, None)?;
        drop(session);
        report.check_sound()?;
        let Some(pruned) = restatements.into_iter().find(|restatement| restatement.events == events) else {
            return Ok(());
        };
        self.change("prune its history", |batch| {
            let ledger = &batch.state.directory.ledger;
            let is_later =
                ledger.pruned.is_none_or(|known| known.events < events) && ledger.reset == state.directory.ledger.reset;
            if !is_later || batch.state.definition.append_only.is_some() {
                return Ok(());
            }
            batch.amendment.add(Fact::Pruned(pruned))?;
            batch.session.store.queue_pruning(self.id(), &pruned)
        })
    }
}

impl Auditor {
    /// Checks the history, that it leads to the heads that readers are shown, and the tokens.
    fn replay<'a>(
        &self,
        session: &mut Session,
        state: &'a State,
        checkpoint: Option<&'a Checkpoint>,
    ) -> Result<Replay<'a>> {
        let (table, mut replay) = (&self.0, Replay::of(&self.0, session, &state.directory, checkpoint)?);
        let is_whole = state.directory.hash_at(session.directory_length) == Some(replay.directory.tip());
        verify(is_whole, "The history does not lead to the directory that readers are shown.")?;
        let (events, mut stored) = (replay.report.events, Frontier::default());
        if checkpoint.is_some_and(|checkpoint| checkpoint.events > events) {
            replay.report.fault(None, None, "The history is shorter than the one that the checkpoint covers.");
        }
        stored.extend(0..events, &mut session.subtrees(table, [0..events, 0..0])?.0.into_iter());
        if stored.root() != replay.tree.root() {
            replay.report.fault(None, None, "The store's tree of the history is not that of its events.");
        }

        let mut tokens: HashSet<Hash> = replay.tokens.iter().copied().collect();
        let (hashes, mut left): (Vec<_>, _) = (tokens.iter().copied().collect(), tokens.len() + 1);
        session.store.read_tokens(table.id(), &hashes, &mut |token| {
            tokens.remove(&token_hash(token));
            left -= 1;
            verify(left > 0, "The tokens do not end.")
        })?;
        tokens.iter().for_each(|hash| {
            replay.report.fault(None, None, format!("The token {} is missing or changed.", hex::encode(hash)))
        });

        let ledger = &replay.directory.ledger;
        let mut streams: Vec<StreamId> = ledger.listed.keys().chain(ledger.derived.keys()).copied().collect();
        streams.sort_unstable();
        self.compare_heads(session, state, &streams, &mut replay).map(|()| replay)
    }

    /// A head that does not verify ends its read and its snapshot, so it is looked for by halves
    /// on other connections.
    fn compare_heads(
        &self,
        session: &mut Session,
        state: &State,
        streams: &[StreamId],
        replay: &mut Replay<'_>,
    ) -> Result<()> {
        let mut sound = Vec::new();
        let mut left = vec![streams];
        while let Some(some) = left.pop() {
            match (Session::new(self.0.client()).heads(&self.0, some.to_vec()), some) {
                (Ok(_), _) => sound.extend(some),
                (Err(error), _) if error.kind() != ErrorKind::Unverified || some.is_empty() => return Err(error),
                (Err(error), [stream]) => {
                    replay.report.fault(Some(state.directory.stream_name(*stream)), None, error.as_fault())
                }
                (Err(_), _) => left.extend([&some[some.len() / 2..], &some[..some.len() / 2]]),
            }
        }
        for (stream, shown) in sound.iter().zip(session.heads(&self.0, sound.clone())?.heads) {
            if shown.map(|shown| shown.hash) != replay.heads.get(stream).map(|latest| latest.hash) {
                replay.report.fault(
                    Some(state.directory.stream_name(*stream)),
                    None,
                    "Its head is not the last one of its history.",
                );
            }
        }
        Ok(())
    }

    /// A snapshot, and the table as of then or later.
    fn begin(&self) -> Result<(Session, State)> {
        match self.0.extend_history() {
            Err(error) if !matches!(error.kind(), ErrorKind::NotGranted | ErrorKind::Store) => return Err(error),
            _ => {}
        }
        let mut session = Session::new(self.0.client());
        session.isolate();
        session.heads(&self.0, Vec::new()).map(|_| (session, self.0.state()))
    }

    /// Checks the whole table. With a checkpoint, also lists every change to what that covered.
    ///
    /// Faults are in the report. A directory that does not verify is an error, since nothing else
    /// can be checked without it. This holds the hashes of all records ever written in memory.
    ///
    /// The home notes it for [`Monitor`](crate::Monitor), and one without faults settles the table's failed verifications.
    pub fn audit(&self, checkpoint: Option<&Checkpoint>) -> Result<Report> {
        match checkpoint {
            Some(checkpoint) if checkpoint.table != self.0.id() => {
                return Err(Error::unverified(
                    "The checkpoint is of another table, or of one with this name that was dropped.",
                ));
            }
            Some(checkpoint) if !checkpoint.is_signed() || !self.0.client().home().trusts(checkpoint.signer)? => {
                return Err(Error::usage(format!(
                    "the checkpoint is not signed by a trusted key, but by {}",
                    checkpoint.signer
                ))
                .with_hint("If that key is right, run `timecrypt trust` with it."));
            }
            _ => {}
        }
        let (began, health) = (Timestamp::now(), self.0.client().home().health());
        let (report, _) = self.check(checkpoint, None, Duration::MAX).map_err(|error| error.in_table(self.0.name()))?;
        health.set_audits(&self.0.id(), Audits { ended: Some(began), next: None, ..health.audits(&self.0.id())? })?;
        match report.check_sound() {
            Ok(()) => health.settle(self.0.name(), began)?,
            Err(fault) => _ = health.note_failure(&fault.in_table(self.0.name()))?,
        }
        Ok(report)
    }

    /// Checks the history, and then the streams from `first` on until `budget` is spent. Also gives the next of them.
    fn check(
        &self,
        checkpoint: Option<&Checkpoint>,
        first: Option<StreamId>,
        budget: Duration,
    ) -> Result<(Report, Option<StreamId>)> {
        let (began, (mut session, state)) = (Instant::now(), self.begin()?);
        let Replay { mut report, heads, lineage, .. } = self.replay(&mut session, &state, checkpoint)?;
        let mut all: Vec<Head> = heads.into_values().map(|latest| latest.head).collect();
        all.sort_by_key(|head| head.stream);
        // Every part replays the history, which should not be most of its work.
        let (budget, start) = (budget.max(began.elapsed() * 4), all.partition_point(|head| Some(head.stream) < first));
        let mut end = start;
        while let Some(head) = all.get(end).filter(|_| end == start || began.elapsed() < budget) {
            let mut records = Records::new(&state, head, &lineage, &mut report)?;
            session.store.read_stream(self.0.id(), head.stream, &mut |row| records.row(row))?;
            records.finish();
            end += 1;
        }
        let heads = &all[start..end];
        let subscribed = heads.iter().filter(|head| !head.feeds.is_empty());
        let subscribers: Vec<_> = subscribed.map(|head| Subscriber { head, read: &[] }).collect();
        let length = session.directory_length;
        let checked = session.each_fed((&self.0, length), &subscribers, |_| true, |_, _| Ok(()));
        match checked {
            Err(error) if error.kind() == ErrorKind::Unverified => report.fault(None, None, error.as_fault()),
            checked => checked?,
        }
        // These are ordinary reads, which a fault would end.
        let (directory, signer) =
            (&state.directory, state.directory.signer(Timestamp::now()).ok().filter(|_| report.fault_count == 0));
        for envelopes in heads.iter().filter(|head| directory.ledger.derived.contains_key(&head.stream)) {
            let head = |id: &StreamId| all.get(all.binary_search_by_key(id, |head| head.stream).ok()?);
            if let Some(rows) = directory.ledger.members(&envelopes.stream).iter().map(head).collect::<Option<Vec<_>>>()
                && signer.is_some_and(|signer| directory.ledger.can_seal(signer, envelopes.stream))
            {
                report.compare_envelopes((&self.0, &state, &mut session), &rows, envelopes)?;
            }
        }
        Ok((report, all.get(end).map(|head| head.stream)))
    }

    /// Checks the history, without the records, and signs it. Also gives the number of events that it
    /// leaves out: those that wait for a role that may append to give them their places.
    ///
    /// The store notes it, and maintenance keeps the history since then for as long as any of its points are there.
    pub fn checkpoint(&self) -> Result<(Checkpoint, u64)> {
        // Rows of feeds come into the history as they are absorbed. Only a role and an identity that may write can do that.
        match self.0.absorb() {
            Err(error) if error.kind() != ErrorKind::NotGranted && error.sqlstate() != Some("25006") => {
                return Err(error);
            }
            _ => {}
        }
        let (began, (mut session, state)) = (Timestamp::now(), self.begin()?);
        let Replay { report, tree, waiting_since, heads, .. } = self.replay(&mut session, &state, None)?;
        drop(session);
        report.check_sound()?;
        let end = heads.values().filter_map(|latest| latest.head.windows()).map(|windows| windows.end).max();
        let until = end.map_or(Timestamp::STORABLE.start, |end| state.definition.window.start(end));
        match Session::new(self.0.client()).store.note_checkpoint(self.0.id(), report.events, until) {
            // A replica cannot note it.
            Err(error) if error.sqlstate() == Some("25006") => {}
            noted => noted?,
        }
        self.0.client().home().health().note_checkpoint(&self.0.id())?;
        // An audit takes every later batch to be no older than the checkpoint.
        let time = waiting_since.map_or(began, |since| since.clamp(Timestamp(0), began.max(Timestamp(0))));
        Ok((Checkpoint::sign(&self.0, report.events, tree.root(), time)?, report.queued))
    }
}
