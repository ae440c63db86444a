//! Keeping tails short, spans few and rollups fresh. None of it changes an answer.

use super::batch::Batch;
use super::envelopes::Closing;
use crate::data::time::{SECOND, Timestamp};
use crate::error::{ErrorKind, Result};
use crate::session::Session;
use crate::store::connection::Statement;
use crate::table::filter::Filter;
use crate::table::log::VerifiedHead;
use crate::table::stream::Stream;
use crate::table::{ATTEMPTS, Table};
use std::collections::BTreeMap;
use std::sync::Arc;
use timecrypt_core::head::Span;
use timecrypt_core::ids::{ChainId, StreamId};

/// A writer compacts a stream before it adds to this many spans, or this many records of tail.
pub const MAX_SPANS: usize = 24;
const MAX_TAIL_RECORDS: u64 = 256;
/// Maintenance compacts a tail of this many records, or one that has not grown for this long.
const RIPE_TAIL_RECORDS: u64 = 64;
const IDLE_MICROS: i64 = 600 * SECOND;
/// Maintenance locks this many streams at a time.
pub const STREAMS_AT_ONCE: usize = 256;

/// Which tails to compact.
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

/// The chains of a stream that should be merged.
fn chains_due(verified: &VerifiedHead, due: Due) -> Vec<ChainId> {
    let spans = &verified.head.spans;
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
        let chosen = of_rows.filter_map(|(id, chains)| Some((*id, chains_due(chains.base.as_ref()?, due))));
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
        let signer = directory.signer()?;
        let may_write = |stream: &&Arc<Stream>| directory.ledger.may_write(signer, stream.id, u64::MAX);
        let mut streams: Vec<_> = directory.streams.iter().filter(may_write).cloned().collect();
        streams.sort_by_key(|stream| stream.id);
        Ok(streams)
    }

    /// Merges tails into records with digests, and the smallest spans where there are too many.
    pub fn compact(&self, due: Due) -> Result<Compacted> {
        let streams = self.writable_streams()?;
        let heads = Session::new(self.client()).heads(self, streams.iter().map(|stream| stream.id).collect())?.heads;
        let is_due =
            |head: &Option<Arc<VerifiedHead>>| head.as_ref().is_some_and(|head| !chains_due(head, due).is_empty());
        let streams: Vec<_> =
            streams.into_iter().zip(heads).filter(|(_, head)| is_due(head)).map(|(stream, _)| stream).collect();

        let mut compacted = Compacted::default();
        for streams in streams.chunks(STREAMS_AT_ONCE) {
            let batch = Batch::begin(self, streams.iter().cloned())?;
            let chosen = batch.due(due);
            compacted.rows += batch.commit_compaction(&chosen)?;
            compacted.streams += chosen.len() as u64;
        }
        Ok(compacted)
    }

    /// Writes everything of an earlier generation again in the present one. The store can keep
    /// what this replaces, and a revoked reader what it has fetched.
    pub fn rekey(&self) -> Result<Compacted> {
        let mut rekeyed = Compacted::default();
        for streams in self.writable_streams()?.chunks(STREAMS_AT_ONCE) {
            let mut batch = Batch::begin(self, streams.iter().cloned())?;
            let ledger = &batch.state.directory.ledger;
            let stale = batch.locked.streams.iter().map(|(id, chains)| {
                let stale = chains.head.spans.iter().filter(|span| span.scheme.generation < ledger.generation_of(*id));
                (*id, stale.map(|span| span.last.chain).collect::<Vec<_>>())
            });
            let (envelopes, rows): (Vec<_>, Vec<_>) =
                stale.filter(|(_, chains)| !chains.is_empty()).partition(|(id, _)| ledger.derived.contains_key(id));
            rekeyed.rows += batch.compact(&rows)?;
            envelopes.iter().try_for_each(|(id, _)| batch.rewrite_envelopes(*id, false))?;
            batch.commit()?;
            rekeyed.streams += rows.len() as u64;
        }
        Ok(rekeyed)
    }

    /// Has the store bring its rollups up to date. Its role must own the table there.
    pub fn refresh_rollups(&self) -> Result<()> {
        let mut attempt = 1;
        loop {
            match Session::new(self.client())
                .execute(Statement::new("CALL timecrypt.refresh_rollups($1)").bytes(self.id()))
            {
                // A continuous aggregate refuses a second refresh while its policy runs one.
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && attempt < ATTEMPTS
                        && !self.client().is_interrupted() =>
                {
                    std::thread::sleep(std::time::Duration::from_millis(10 << attempt));
                    attempt += 1;
                }
                done => return done,
            }
        }
    }

    /// Compacts what is ripe and seals the envelopes that are due. For the owner, it also renews
    /// certificates, brings groups and tokens up to date and refreshes the rollups. Run it every
    /// few minutes.
    pub fn maintain(&self) -> Result<Compacted> {
        if self.is_own() {
            self.maintain_sharing()?;
        }
        let compacted = self.compact(Due::Ripe)?;
        self.seal_envelopes(&Filter::all(), Closing::Passed)?;
        match self.refresh_rollups() {
            Err(error) if error.kind() == ErrorKind::NotGranted && !self.is_own() => Ok(compacted),
            refreshed => refreshed.map(|()| compacted),
        }
    }
}
