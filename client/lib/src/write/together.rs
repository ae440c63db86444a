//! Writing several tables in one transaction of the store.

use super::batch::Batch;
use super::doubt::in_doubt;
use super::spool::Spool;
use super::upkeep::Due;
use super::writer::{WriteOptions, Written, fill};
use crate::client::Client;
use crate::error::Result;
use crate::session::Session;
use crate::table::Table;
use crate::table::stream::Stream;
use std::sync::Arc;

struct Job {
    table: Table,
    spool: Spool,
    streams: Vec<Arc<Stream>>,
}

/// Locks every job's streams. The batches are left without the transaction, which they share.
fn lock_all(client: &Client, jobs: &[Job]) -> Result<(Session, Vec<Batch>)> {
    let (mut session, mut batches) = (Session::writing(client), Vec::new());
    for job in jobs {
        let mut batch = Batch::begin_in(session, &job.table, job.streams.iter().cloned())?;
        session = batch.session.take();
        batches.push(batch);
    }
    Ok((session, batches))
}

impl Client {
    /// Writes each spool to its table, in one transaction of the store: with an honest store, all
    /// take effect or none. The tables must be of this client, and differ.
    ///
    /// It takes the spools, since after [`ErrorKind::InDoubt`](crate::ErrorKind::InDoubt) they
    /// could not safely be written again.
    pub fn write_together(
        &self,
        writes: impl IntoIterator<Item = (Table, Spool)>,
        options: &WriteOptions<'_>,
    ) -> Result<Written> {
        let job = |(table, spool): (Table, Spool)| Ok(Job { streams: table.prepare(&spool)?, table, spool });
        let mut jobs = writes.into_iter().filter(|(_, spool)| spool.size() > 0).map(job).collect::<Result<Vec<_>>>()?;
        // Tables, like streams, are locked in the order of their ids.
        jobs.sort_by_key(|job| job.table.id());
        match &mut jobs[..] {
            [] => return Ok(Written::default()),
            [job] => return job.table.write_with(&mut job.spool, options),
            jobs if jobs.windows(2).any(|pair| pair[0].table.id() == pair[1].table.id()) => {
                return Err(crate::Error::usage("one transaction cannot write to a table under two names"));
            }
            _ => {}
        }

        let (mut session, mut batches) = lock_all(self, &jobs)?;
        let is_overgrown =
            |(job, batch): (&Job, &Batch)| !job.spool.has_masks() && !batch.due(Due::Overgrown).is_empty();
        if jobs.iter().zip(&batches).any(is_overgrown) {
            drop((batches, session));
            for job in jobs.iter().filter(|job| !job.spool.has_masks()) {
                let batch = Batch::begin(&job.table, job.streams.iter().cloned())?;
                let overgrown = batch.due(Due::Overgrown);
                batch.commit_compaction(&overgrown)?;
            }
            (session, batches) = lock_all(self, &jobs)?;
        }

        let (mut written, mut signed, mut closing) = (Written::default(), Vec::new(), Vec::new());
        // A conflict in one table must be known before another's batch is signed.
        for (job, batch) in jobs.iter().zip(&mut batches) {
            batch.session = session;
            written.deleted += batch.apply_masks(&job.spool, &job.streams)?;
            session = batch.session.take();
        }
        for (job, mut batch) in jobs.iter().zip(batches) {
            batch.session = session;
            written += fill(&mut batch, &job.spool, &job.streams, options)?;
            closing.push((batch.closing_streams(), batch.crowded_streams()));
            session = batch.session.take();
            if batch.is_changed() {
                batch.session = session;
                let mut batch = batch.sign()?.unwrap_or_else(|| unreachable!("a batch with changes is signed"));
                (session, written.new_streams) = (batch.session.take(), written.new_streams + batch.new_streams);
                signed.push(batch);
            }
        }
        session.drain()?;
        session.commit().map_err(|error| in_doubt(format!("The cause: {}.", error.message())))?;
        signed.into_iter().try_for_each(|batch| batch.acknowledged())?;
        for (job, (closing, crowded)) in jobs.iter().zip(closing) {
            if job.spool.has_masks() {
                job.table.compact_after_change(&crowded);
            }
            job.table.seal_after_write(closing);
        }
        Ok(written)
    }
}
