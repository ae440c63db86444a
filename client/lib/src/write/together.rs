//! Writing the spools of one or more tables in one transaction of the store.

use super::batch::Batch;
use super::doubt::{Attempt, Doubt, in_doubt};
use super::spool::Spool;
use super::upkeep::Due;
use super::writer::{WriteOptions, Written, fill};
use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::session::Session;
use crate::table::Table;
use crate::table::stream::Stream;
use std::sync::Arc;

/// After a deadlock or a lost connection, a write starts again at once, this often in all.
const TRIES: usize = 3;

struct Job<'a> {
    table: &'a Table,
    spool: &'a mut Spool,
    streams: Vec<Arc<Stream>>,
}

/// Every job's streams, locked. The batches are without the transaction, which they share.
struct Locks {
    // Dropped first, so that their tips are back when the store lets the next writer in.
    batches: Vec<Batch>,
    session: Session,
}

impl Locks {
    fn take(jobs: &[Job<'_>]) -> Result<Self> {
        let mut locks = Self { batches: Vec::new(), session: Session::writing(jobs[0].table.client()) };
        for job in jobs {
            let mut batch = Batch::begin_in(locks.session.take(), job.table, job.streams.iter().cloned())?;
            locks.session = batch.session.take();
            locks.batches.push(batch);
        }
        Ok(locks)
    }

    /// Calls `work` with each job and its batch, which has the transaction meanwhile.
    fn each(&mut self, jobs: &[Job<'_>], mut work: impl FnMut(&Job<'_>, &mut Batch) -> Result<()>) -> Result<()> {
        for (job, batch) in jobs.iter().zip(&mut self.batches) {
            batch.session = self.session.take();
            let done = work(job, batch);
            self.session = batch.session.take();
            done?;
        }
        Ok(())
    }

    /// What an earlier transaction of these spools did, if it took effect after all.
    fn resolve_doubt(&self, jobs: &mut [Job<'_>]) -> Result<Option<Written>> {
        let (mut kept, mut is_refuted, mut unknown) = (None, false, None);
        for (job, batch) in jobs.iter_mut().zip(&self.batches) {
            let rows = job.spool.size();
            let Some(doubt) = &mut job.spool.doubt else { continue };
            match doubt.resolve(|stream| batch.locked.streams.get(&stream)?.base.as_deref()) {
                Ok(Some(attempt)) if attempt.rows != rows => {
                    return Err(in_doubt("The store kept it, but the spool has been given more rows since."));
                }
                Ok(Some(attempt)) => kept = Some(attempt.written),
                Ok(None) => is_refuted = true,
                Err(error) if error.kind() == ErrorKind::InDoubt => unknown = Some(error),
                Err(error) => return Err(error),
            }
        }
        match (kept, unknown) {
            (Some(_), _) if is_refuted => {
                Err(Error::unverified("The store has applied a write to some of its tables only."))
            }
            (None, Some(error)) => Err(error),
            _ => Ok(kept),
        }
    }
}

fn try_write(jobs: &mut [Job<'_>], options: &WriteOptions<'_>) -> Result<Written> {
    let mut locks = Locks::take(jobs)?;
    if let Some(written) = locks.resolve_doubt(jobs)? {
        return Ok(written);
    }
    let is_overgrown =
        |(job, batch): (&Job<'_>, &Batch)| !job.spool.has_masks() && !batch.due(Due::Overgrown).is_empty();
    if jobs.iter().zip(&locks.batches).any(is_overgrown) {
        drop(locks);
        for job in jobs.iter().filter(|job| !job.spool.has_masks()) {
            let batch = Batch::begin(job.table, job.streams.iter().cloned())?;
            let overgrown = batch.due(Due::Overgrown);
            batch.commit_compaction(&overgrown)?;
        }
        locks = Locks::take(jobs)?;
        if let Some(written) = locks.resolve_doubt(jobs)? {
            return Ok(written);
        }
    }

    // Whatever can refuse one table's rows comes before another's batch is signed.
    let (mut written, mut upkeep) = (Written::default(), Vec::new());
    locks.each(jobs, |job, batch| {
        written.deleted += batch.apply_masks(job.spool, &job.streams)?;
        written += fill(batch, job.spool, &job.streams, options)?;
        upkeep.push((batch.closing_streams(), batch.crowded_streams()));
        Ok(())
    })?;
    let mut signed = Vec::new();
    for (job, mut batch) in jobs.iter_mut().zip(std::mem::take(&mut locks.batches)) {
        if batch.is_changed() {
            batch.session = locks.session.take();
            let mut batch = batch.sign()?.unwrap_or_else(|| unreachable!("a batch with changes is signed"));
            (locks.session, written.new_streams) = (batch.session.take(), written.new_streams + batch.new_streams);
            let attempt = Attempt { changes: std::mem::take(&mut batch.changes), rows: job.spool.size(), written };
            job.spool.doubt.get_or_insert_default().add(attempt);
            signed.push(batch);
        }
    }
    if signed.is_empty() {
        return Ok(written);
    }
    locks.session.commit()?;
    signed.into_iter().try_for_each(|batch| batch.acknowledged())?;
    for (job, (closing, crowded)) in jobs.iter().zip(upkeep) {
        if job.spool.has_masks() {
            job.table.compact_after_change(&crowded);
        }
        job.table.seal_after_write(closing);
    }
    Ok(written)
}

/// The outcome of a write that has ended in `error`. The store's word that it failed is worth
/// nothing, but its heads are.
fn settle(jobs: &mut [Job<'_>], error: Error) -> Result<Written> {
    let is_open = jobs.iter().any(|job| job.spool.doubt.as_ref().is_some_and(Doubt::is_open));
    if !is_open || matches!(error.kind(), ErrorKind::Unverified | ErrorKind::InDoubt) {
        return Err(error);
    }
    match Locks::take(jobs).and_then(|locks| locks.resolve_doubt(jobs)) {
        Ok(written) => written.ok_or(error),
        Err(second) if second.kind() == ErrorKind::Unverified => Err(second),
        Err(second) => {
            let doubt = in_doubt(format!("The cause: {}.", error.message()));
            Err(if second.kind() == ErrorKind::Unavailable { doubt.temporary() } else { doubt })
        }
    }
}

/// Writes and empties the spools. After an error they keep their rows, and can be written again.
pub(super) fn write_spools<'a>(
    writes: impl Iterator<Item = (&'a Table, &'a mut Spool)>,
    options: &WriteOptions<'_>,
) -> Result<Written> {
    let (mut jobs, mut listed) = (Vec::new(), 0);
    for (table, spool) in writes {
        let streams = table.prepare(spool)?;
        if streams.is_empty() {
            spool.clear();
            continue;
        } else if spool.doubt.is_none() {
            listed += table.make_room(spool, &streams)?;
        }
        jobs.push(Job { table, spool, streams });
    }
    // Tables, like streams, are locked in the order of their ids.
    jobs.sort_by_key(|job| job.table.id());
    if jobs.is_empty() {
        return Ok(Written::default());
    } else if jobs.windows(2).any(|pair| pair[0].table.id() == pair[1].table.id()) {
        return Err(Error::usage("one transaction cannot write to a table under two names"));
    }
    let mut tries = 1;
    let written = loop {
        match try_write(&mut jobs, options) {
            Ok(written) => break written,
            Err(error) if error.kind() == ErrorKind::Unavailable && tries < TRIES => tries += 1,
            Err(error) => break settle(&mut jobs, error)?,
        }
    };
    jobs.into_iter().for_each(|job| job.spool.clear());
    Ok(Written { new_streams: written.new_streams + listed, ..written })
}

impl Client {
    /// Writes each spool to its table, in one transaction of the store: with an honest store, all
    /// take effect or none. The tables must be of this client, and differ.
    ///
    /// Give `&mut Spool`s to keep their rows after an error. It is then safe to write them again
    /// together, also after [`ErrorKind::InDoubt`]: no row is added twice.
    pub fn write_together(
        &self,
        writes: impl IntoIterator<Item = (Table, impl std::borrow::BorrowMut<Spool>)>,
        options: &WriteOptions<'_>,
    ) -> Result<Written> {
        let mut writes: Vec<_> = writes.into_iter().collect();
        write_spools(writes.iter_mut().map(|(table, spool)| (&*table, spool.borrow_mut())), options)
    }
}
