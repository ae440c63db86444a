//! Keeping tails short, spans few and rollups fresh. None of it changes an answer.

use super::absorb::Backlog;
use super::batch::Batch;
use crate::handle::session::Session;
use crate::handle::{ATTEMPTS, State, Table};
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{ChainId, StreamId};
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::{ErrorKind, Result};
use timecrypt_seal::schema::Definition;
use timecrypt_seal::schema::stream::Stream;

/// A writer compacts a stream before it adds to this many spans, or this many records of tail.
pub const MAX_SPANS: usize = 24;
pub(super) const MAX_TAIL_RECORDS: u64 = 256;
/// Maintenance compacts a tail of this many records, or one that has not grown for this long. With
/// half as many, digests and log together take more room than plaintext rows.
pub(super) const RIPE_TAIL_RECORDS: u64 = 128;
pub(super) const IDLE_MICROS: i64 = 600 * SECOND;
/// Maintenance locks this many streams at a time.
pub const STREAMS_AT_ONCE: usize = 256;

/// Which feeds and tails to compact.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Due {
    /// Only those at their limit. A write does this by itself.
    Overgrown,
    /// Also those that are long, that reach back into an earlier window, or whose stream is idle.
    Ripe,
    /// All.
    All,
}

/// What a compaction did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compacted {
    /// Streams that were changed.
    pub streams: u64,
    /// Rows that were written again.
    pub rows: u64,
}

/// The small writes that wait for compaction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiting {
    /// Rows in feeds.
    pub rows: u64,
    /// Records in tails.
    pub records: u64,
    /// When the oldest feed began or the oldest tail last grew, by its writer's clock.
    pub since: Option<Timestamp>,
}

/// The chains of a stream that should be merged.
fn chains_due(definition: &Definition, verified: &VerifiedHead, due: Due) -> Vec<ChainId> {
    let spans = definition.rewritable(&verified.head, Timestamp::now());
    let tail = || spans.iter().filter(|span| span.tail);
    let records: u64 = tail().map(Span::records).sum();
    let is_ripe = || {
        let reaches_back =
            tail().any(|span| verified.head.windows().is_some_and(|all| span.first_window.plus(1) < all.end));
        records >= RIPE_TAIL_RECORDS
            || reaches_back
            || Timestamp::now().0.saturating_sub(verified.signed_at.0) > IDLE_MICROS
    };
    let takes_tail = records >= MAX_TAIL_RECORDS || due == Due::All || (due == Due::Ripe && is_ripe());
    let mut chosen: Vec<ChainId> = tail().filter(|_| takes_tail).map(|span| span.last.chain).collect();

    if spans.len() >= MAX_SPANS {
        // Smallest first, so that a row is rewritten only a logarithmic number of times.
        let mut sizes = BTreeMap::<ChainId, (u64, usize)>::new();
        for span in spans {
            let (records, count) = sizes.entry(span.last.chain).or_default();
            (*records, *count) = (*records + span.records(), *count + 1);
        }
        let mut sizes: Vec<_> = sizes.into_iter().collect();
        sizes.sort_by_key(|&(_, (records, count))| records / count as u64);
        let (mut merged, mut total) = (0, 0);
        for (chain, (records, count)) in sizes {
            if merged >= MAX_SPANS / 4 && records > total / 2 {
                break;
            }
            (merged, total) = (merged + count, total + records);
            chosen.push(chain);
        }
    }
    chosen
}

impl Batch {
    pub(super) fn due(&self, due: Due) -> Vec<(StreamId, Vec<ChainId>)> {
        let of_rows = self.locked.streams.iter().filter(|(id, chains)| **id == chains.stream.id);
        let chosen = of_rows
            .filter_map(|(id, chains)| Some((*id, chains_due(&self.state.definition, chains.base.as_ref()?, due))));
        chosen.filter(|(_, chains)| !chains.is_empty()).collect()
    }

    /// If this fails halfway, the rows are there once either way.
    pub(super) fn commit_compaction(mut self, chosen: &[(StreamId, Vec<ChainId>)]) -> Result<u64> {
        let rows = self.compact(chosen)?;
        self.commit().map(|()| rows)
    }
}

impl Table {
    /// The streams that this identity may write, in the order of their ids.
    pub(crate) fn writable_streams(&self) -> Result<Vec<Arc<Stream>>> {
        self.refresh()?;
        let directory = self.state().directory;
        let signer = directory.signer(Timestamp::now())?;
        let may_write = |stream: &&Arc<Stream>| directory.ledger.may_write(signer, stream.id, u64::MAX);
        let mut streams: Vec<_> = directory.streams.iter().filter(may_write).cloned().collect();
        streams.sort_by_key(|stream| stream.id);
        Ok(streams)
    }

    /// Commits what `change` does to the writable streams for whose head, or for that of one of whose
    /// envelopes, `is_due` holds. It locks a few at a time.
    pub(crate) fn for_streams_where(
        &self,
        is_due: impl Fn(&State, &VerifiedHead) -> bool,
        mut change: impl FnMut(&mut Batch, &[Arc<Stream>]) -> Result<()>,
    ) -> Result<()> {
        let (mut streams, state) = (self.writable_streams()?, self.state());
        let ledger = &state.directory.ledger;
        let heads = Session::new(self.client()).heads(self, ledger.with_envelopes(&streams))?.heads;
        let due = heads.iter().flatten().filter(|verified| is_due(&state, verified));
        let due: HashSet<_> = due.flat_map(|verified| ledger.members(&verified.head.stream)).collect();
        streams.retain(|stream| due.contains(&stream.id));
        streams.chunks(STREAMS_AT_ONCE).try_for_each(|streams| {
            let mut batch = Batch::begin(self, streams.iter().cloned())?;
            change(&mut batch, streams).and_then(|()| batch.commit())
        })
    }

    /// What waits in the streams that this identity may write.
    pub(crate) fn waiting(&self) -> Result<Waiting> {
        let (mut waiting, mut times) = (Waiting::default(), Vec::new());
        self.due_feeds(|_, backlog| {
            waiting.rows = waiting.rows.saturating_add(backlog.rows);
            times.push(backlog.times.start);
            false
        })?;
        let streams = self.writable_streams()?.iter().map(|stream| stream.id).collect();
        for verified in Session::new(self.client()).heads(self, streams)?.heads.iter().flatten() {
            let spans = self.state().definition.rewritable(&verified.head, Timestamp::now());
            let records = spans.iter().filter(|span| span.tail).map(Span::records).fold(0, u64::saturating_add);
            waiting.records = waiting.records.saturating_add(records);
            times.extend((records > 0).then_some(verified.signed_at));
        }
        Ok(Waiting { since: times.into_iter().min(), ..waiting })
    }

    /// Merges feeds and tails into records with digests, and the smallest spans where there are too many.
    pub fn compact(&self, due: Due) -> Result<Compacted> {
        self.compact_where(Some(due), |_, backlog| backlog.is_due(due))
    }

    /// `is_due` picks feeds, by their writer and their backlog. Their streams' tails go with them.
    pub(super) fn compact_where(
        &self,
        tails: Option<Due>,
        is_due: impl Fn(u32, &Backlog) -> bool,
    ) -> Result<Compacted> {
        let (mut compacted, (feeds, is_untidy)) = (Compacted::default(), self.due_feeds(is_due)?);
        let chosen = |state: &State, verified: &VerifiedHead| match feeds.has(&verified.head) {
            true => Some(chains_due(&state.definition, verified, Due::All)),
            false => tails.map(|due| chains_due(&state.definition, verified, due)).filter(|chains| !chains.is_empty()),
        };
        if tails.is_some() || !feeds.is_empty() {
            self.for_streams_where(
                |state, verified| chosen(state, verified).is_some(),
                |batch, _| {
                    let of_rows = batch.locked.streams.iter().filter(|(id, chains)| **id == chains.stream.id);
                    let due =
                        of_rows.filter_map(|(id, chains)| Some((*id, chosen(&batch.state, chains.base.as_ref()?)?)));
                    let due: Vec<_> = due.collect();
                    compacted.streams += due.len() as u64;
                    batch.compact(&due).map(|rows| compacted.rows += rows)
                },
            )?;
        }
        if is_untidy || !feeds.is_empty() {
            self.tidy_feeds()?;
        }
        Ok(compacted)
    }

    /// Writes the chains of points and of envelopes again that have a span for which `is_stale` holds.
    pub(crate) fn rewrite(&self, is_stale: impl Fn(&State, StreamId, &Span) -> bool) -> Result<Compacted> {
        let stale = |state: &State, head: &Head| -> Vec<ChainId> {
            let is_derived = state.directory.ledger.derived.contains_key(&head.stream);
            let can_seal = |me: u32| state.directory.ledger.can_seal(me, head.stream);
            let spans = match is_derived {
                true if state.directory.signer(Timestamp::now()).is_ok_and(can_seal) => head.spans.clone(),
                true => Vec::new(),
                false => state.definition.rewritable(head, Timestamp::now()),
            };
            spans.iter().filter(|span| is_stale(state, head.stream, span)).map(|span| span.last.chain).collect()
        };
        let mut rewritten = Compacted::default();
        self.for_streams_where(
            |state, verified| !stale(state, &verified.head).is_empty(),
            |batch, _| {
                let chosen = batch.locked.streams.iter().map(|(id, chains)| (*id, stale(&batch.state, &chains.head)));
                let is_derived = |(id, _): &(StreamId, _)| batch.state.directory.ledger.derived.contains_key(id);
                let (envelopes, rows): (Vec<_>, Vec<_>) =
                    chosen.filter(|(_, chains)| !chains.is_empty()).partition(is_derived);
                (rewritten.rows, rewritten.streams) =
                    (rewritten.rows + batch.compact(&rows)?, rewritten.streams + rows.len() as u64);
                envelopes.iter().try_for_each(|(id, _)| batch.rewrite_envelopes(*id, false))
            },
        )?;
        Ok(rewritten)
    }

    /// Computes declared statistics for the records that are older than they are.
    pub(crate) fn backfill(&self) -> Result<()> {
        if self.state().definition.derived.is_empty() {
            return Ok(());
        }
        self.rewrite(|State { definition, .. }, _, span| {
            definition.derived.iter().any(|attribute| attribute.is_missing_from(span, definition))
        })
        .map(drop)
    }

    /// Has the store bring its rollups up to date. For that, its role must own the table there; a writer
    /// whose role does not leaves it to the owner.
    pub fn refresh_rollups(&self) -> Result<()> {
        let mut attempt = 1;
        loop {
            match Session::new(self.client()).store.refresh_rollups(self.id()) {
                // A continuous aggregate refuses a second refresh while its policy runs one. And a new
                // column replaces the rollups, after which their refresh fails in any number of ways.
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Store | ErrorKind::NotFound)
                        && attempt < ATTEMPTS
                        && !self.client().is_interrupted() =>
                {
                    std::thread::sleep(std::time::Duration::from_millis(10 << attempt));
                    attempt += 1;
                }
                Err(error) if error.kind() == ErrorKind::NotGranted && !self.is_own() => return Ok(()),
                done => return done,
            }
        }
    }
}
