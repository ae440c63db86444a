//! The bulk writer: all rows of a spool, as one batch.

use super::alter::is_altered;
use super::batch::{Batch, MISNAMED, not_authorised};
use super::existing::{Comparison, Existing};
use super::feeding::{all_of, is_small, takes_feeds};
use super::keys::{Check, keys_for};
use super::rebase::changed_meanwhile;
use super::taken::apply_taken;
use super::upkeep::Due;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::handle::{ATTEMPTS, State, Table};
use crate::home::tracks::Turn;
use crate::spool::in_doubt::{Attempt, SentBatches, in_doubt};
use crate::spool::spill::SpoolReader;
use crate::spool::{Mark, Spool, Written};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::feed::{Progress, Track};
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::{Timestamp, hull};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::feed::tracks::Tracks;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Column, Definition};

/// A digest for a single point costs many times the point. Fewer rows than this can go to the tail.
const TAIL_ROWS: u64 = 64;

/// How to write.
#[derive(Clone, Default)]
pub struct WriteOptions<'a> {
    existing: Existing,
    tail: bool,
    progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl<'a> WriteOptions<'a> {
    /// Every row is added, with digests.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what to do about rows that are stored already.
    #[must_use]
    pub fn existing(self, existing: Existing) -> Self {
        Self { existing, ..self }
    }

    /// Lets a stream with only a few rows go to its writer's feed or to its tail, which have no digests until
    /// they are compacted. This is for frequent small writes.
    #[must_use]
    pub fn tail(self) -> Self {
        Self { tail: true, ..self }
    }

    /// Calls `progress` now and then with the number of rows that have been dealt with.
    #[must_use]
    pub fn progress(self, progress: &'a (dyn Fn(u64) + Sync)) -> Self {
        Self { progress: Some(progress), ..self }
    }
}

impl Table {
    /// An empty spool with all columns of this table.
    pub fn spool(&self) -> Result<Spool> {
        Spool::new(&self.columns())
    }

    /// Adds all rows of `spool`, or none, and empties it.
    pub fn write(&self, spool: &mut Spool) -> Result<Written> {
        self.write_with(spool, &WriteOptions::new())
    }

    /// Like [`Self::write`]. After an error the spool keeps its rows, and it is safe to write it
    /// again as it is, also after [`ErrorKind::InDoubt`]: no row is added twice.
    pub fn write_with(&self, spool: &mut Spool, options: &WriteOptions<'_>) -> Result<Written> {
        write_spools(std::iter::once((self, spool)), options)
    }

    /// Fails unless the table is this identity's own, or one that it has agreed to write to.
    pub(super) fn check_accepted(&self) -> Result<()> {
        if self.client().home().accepts_writing(self.creator(), self.name())? {
            return Ok(());
        }
        let message =
            format!("the table {:?} is another owner's, and writing to it has not been accepted here", self.name());
        Err(Error::new(ErrorKind::NotGranted, message)
            .with_detail(format!("Its owner, who can read all that is written to it, is {}.", self.owner()))
            .with_hint("If these rows are meant for that owner, run `timecrypt trust KEY --write TABLE`.")
            .temporary())
    }

    /// Settles the drafts that get their first value, and gives the spool's streams their ids.
    pub(super) fn prepare(&self, spool: &Spool) -> Result<Vec<Arc<Stream>>> {
        let used = spool.used_columns();
        let is_unknown = |column: &Column| self.state().definition.attribute(&column.name).is_err();
        if used.iter().any(is_unknown) || self.state().directory.signer(Timestamp::now()).is_err() {
            self.refresh()?;
            self.state().directory.signer(Timestamp::now())?;
        }
        self.check_accepted()?;
        used.iter().try_for_each(|column| self.state().definition.attribute(&column.name).map(drop))?;
        self.add_columns(&used)?;
        self.name_streams(spool).or_else(|_| self.refresh().and_then(|()| self.name_streams(spool)))
    }

    /// Fails if `spool` has a row at a time whose keys are destroyed.
    pub(super) fn check_not_erased(&self, spool: &Spool) -> Result<()> {
        let State { directory, definition } = self.state();
        if directory.ledger.era() == 0 {
            return Ok(());
        }
        for (stream, reader) in spool.readers(&[definition.time()], Mark::END, |_| true)? {
            let before = directory.ledger.erased_before(directory.identify(&stream, &definition)?.id);
            let is_erased = |times: &Range<Timestamp>| definition.window.window(times.start) < before;
            if is_erased(&reader.range()) && exact_range(reader)?.is_some_and(|times| is_erased(&times)) {
                let of = if stream.tags.is_empty() { String::new() } else { format!(" of {stream}") };
                let message =
                    format!("the times{of} before {} are erased, and take no rows", definition.window.start(before));
                return Err(Error::new(ErrorKind::BadValue, message).with_hint("Leave the earlier rows out."));
            }
        }
        Ok(())
    }

    pub(super) fn name_streams(&self, spool: &Spool) -> Result<Vec<Arc<Stream>>> {
        self.name_some(spool.occupied().map(|(_, stream)| stream))
    }

    pub(super) fn name_some<'a>(&self, streams: impl Iterator<Item = &'a Arc<Stream>>) -> Result<Vec<Arc<Stream>>> {
        let State { directory, definition } = self.state();
        let named = |stream: &Arc<Stream>| {
            let named = directory.identify(stream, &definition)?;
            // Without roots, there are only the streams that tokens list.
            let may_be_new = directory.keys.has_roots() || directory.keys.is_owner();
            if may_be_new || directory.stream(named.id).is_some() { Ok(named) } else { Err(not_authorised(stream)) }
        };
        streams.map(named).collect()
    }
}

/// From the first row to just after the last. Rows that were taken back must not widen a deletion.
fn exact_range(mut reader: SpoolReader) -> Result<Option<Range<Timestamp>>> {
    let mut range = None;
    while let Some(points) = reader.next()? {
        let times = Timestamp(points.times()[0])..Timestamp(points.times()[points.len() - 1] + 1);
        range = range.into_iter().chain([times]).reduce(hull);
    }
    Ok(range)
}

fn instants(points: &Points) -> impl Iterator<Item = Range<Timestamp>> + Clone {
    points.times().iter().map(|&time| Timestamp(time)..Timestamp(time + 1))
}

/// Applies the spool's removals, and appends its rows. Nothing must have been appended yet.
pub(super) fn fill(
    batch: &mut Batch,
    spool: &Spool,
    streams: &[Arc<Stream>],
    options: &WriteOptions<'_>,
) -> Result<Written> {
    if spool.has_removals() && options.existing != Existing::Ignore {
        return Err(Error::usage("a spool with edits or deletions cannot be compared with stored rows"));
    }
    let (deleted, rebased) = batch.apply_removals(spool, streams)?;
    let (mut written, columns) = (Written { deleted, ..Written::default() }, batch.columns.clone());
    let names: Vec<&str> = spool.columns().map(|column| column.name.as_str()).collect();
    batch.survey(spool)?;
    let readers = spool.readers(&columns, Mark::END, |_| true)?;
    let mut times = spool.readers(&columns[..1], Mark::END, |_| true)?;
    for ((stream, (own, _)), (_, mut reader)) in streams.iter().zip(spool.occupied()).zip(readers) {
        let (rows, is_rewritten) = (spool.rows_of(own), !spool.removals(stream).is_empty());
        if is_rewritten && !batch.state.directory.ledger.resolutions.is_empty() {
            let mut given = spool.given(own, &columns[..1])?;
            while let Some(points) = given.next()? {
                batch.note_change(stream.id, instants(&points));
            }
        }
        if let Some(stream) = rebased.find(stream).filter(|_| is_rewritten) {
            reader = rebased.reader(stream, &columns, Mark::END)?;
        }
        let mut comparison = Comparison::new(batch, stream, reader.range(), &names, options.existing)?;
        if batch.can_feed(stream.id) {
            let mut points = all_of(reader)?;
            let offered = points.len();
            if let Some(comparison) = comparison.as_mut().filter(|_| offered > 0) {
                points = comparison.unstored(batch, &points)?;
            }
            (written.rows, written.skipped) =
                (written.rows + points.len() as u64, written.skipped + (offered - points.len()) as u64);
            options.progress.inspect(|progress| progress(written.rows + written.skipped));
            batch.feed(stream.id, &points)?;
            continue;
        }
        let (mut before, mut after) = (None, None);
        if options.existing == Existing::Replace {
            let Some(range) = times.next().map_or(Ok(None), |(_, times)| exact_range(times))? else { continue };
            let (deleted, [earlier, later]) = batch.delete(stream.id, &range)?;
            if deleted > 0 {
                let envelopes = batch.note_removals(&[(stream.id, vec![range], Vec::new())]);
                batch.drop_windows(envelopes, |_, _| {})?;
            }
            (before, after, written.deleted) = (Some(earlier), Some(later), written.deleted + deleted);
        }
        // Rows that had digests keep them, or readers of statistics would lose sight of them.
        let tail = options.tail && rows < TAIL_ROWS && options.existing != Existing::Replace && !is_rewritten;
        // A record in the tail would show that its stream has few rows.
        let tail = tail && batch.state.definition.chunk_bytes.is_none();
        let tail = tail
            && batch
                .state
                .definition
                .can_rewrite_from(batch.state.definition.window.window(reader.range().start), Timestamp::now());
        batch.append_all(stream.id, tail, |batch| {
            if before.is_some() {
                return Ok(before.take());
            }
            let Some(mut points) = reader.next()? else { return Ok(after.take()) };
            if let Some(comparison) = &mut comparison {
                let offered = points.len();
                points = comparison.unstored(batch, &points)?;
                written.skipped += (offered - points.len()) as u64;
            }
            if !is_rewritten {
                batch.note_change(stream.id, instants(&points));
                batch.chains(stream.id).has_new_rows = true;
            }
            written.rows += points.len() as u64;
            options.progress.inspect(|progress| progress(written.rows + written.skipped));
            Ok(Some(points))
        })?;
    }
    Ok(written)
}

impl std::fmt::Debug for WriteOptions<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WriteOptions")
            .field("existing", &self.existing)
            .field("tail", &self.tail)
            .finish_non_exhaustive()
    }
}

// Writing the spools of one or more tables in one transaction of the store.

/// After a deadlock or a lost connection, a write starts again at once, this often in all.
const TRIES: usize = 3;

struct Job<'a> {
    table: &'a Table,
    spool: &'a mut Spool,
    streams: Vec<Arc<Stream>>,
    /// The one that the streams were named under.
    definition: Arc<Definition>,
    may_use_tail: bool,
    /// Set if its rows can go to a slab, or an earlier try has put them in one.
    turn: Option<Arc<Turn>>,
    may_feed: bool,
}

impl Job<'_> {
    fn track(&self) -> Result<Option<Track>> {
        let Some(turn) = &self.turn else { return Ok(None) };
        Ok(Some(Track { writer: self.table.state().directory.signer(Timestamp::now())?, index: turn.index }))
    }

    fn note_attempt(&mut self, attempt: Attempt) {
        let sent_batches = self.spool.sent_batches.get_or_insert_default();
        sent_batches.turn = sent_batches.turn.take().or(attempt.slab.and(self.turn.clone()));
        sent_batches.add(attempt);
    }

    /// The feeds that earlier tries have sent slabs to.
    fn sent_tracks(&self, session: &mut Session, length: u64) -> Result<Tracks> {
        let slabs = self.spool.sent_batches.iter().flat_map(SentBatches::attempts).filter_map(|attempt| attempt.slab);
        let needed: crate::handle::feeds::Needed =
            slabs.map(|(track, _)| (track.writer, Some(Progress::default()))).collect();
        if needed.is_empty() { Ok(Tracks::default()) } else { session.read_tracks(self.table, length, &needed) }
    }

    /// Has `batch` take the place of each earlier try, so that the store cannot keep both.
    fn supersede(&self, batch: &mut Batch) {
        let Some(sent_batches) = &self.spool.sent_batches else { return };
        batch.feeding.iter_mut().for_each(|feeding| feeding.is_due = sent_batches.turn.is_some());
        for change in sent_batches.attempts().flat_map(|attempt| &attempt.changes).filter(|_| batch.feeding.is_some()) {
            batch.locked.streams.entry(change.stream).and_modify(|chains| chains.is_changed |= chains.base.is_some());
        }
    }

    /// Applies the rows that the spool has taken out, checks its keys, and puts it in `batch`.
    fn fill(&mut self, batch: &mut Batch, options: &WriteOptions<'_>) -> Result<Written> {
        let (table, spool) = (self.table, &mut *self.spool);
        table.check_not_erased(spool)?;
        // A column that has lost its name since would be left out without a word.
        spool
            .used_columns()
            .iter()
            .try_for_each(|column| batch.state.definition.attribute(&column.name)?.expect(column))?;
        let is_renamed =
            |(name, id): &(String, _)| batch.state.definition.attribute(name).map_or(true, |now| now.id != *id);
        if spool.deferred.read_as.iter().any(is_renamed) {
            return Err(changed_meanwhile(table, None));
        }
        let before = spool.taken(Mark::END).is_some().then(|| (spool.mark(), spool.rows()));
        let written = apply_taken((table, batch.state.clone(), &mut batch.session), spool).and_then(|()| {
            for key in &keys_for(&batch.state.definition, spool) {
                let since = batch.state.definition.keys.contains(key).then_some(Mark::START);
                let check = Check { table, key, spool, since, existing: options.existing };
                check.run(&mut batch.session)?.map_or(Ok(()), |duplicate| Err(Error::from(duplicate)))?;
            }
            batch.alter(spool)?;
            batch.feeding.iter_mut().for_each(|feeding| feeding.takes_rows = self.may_feed);
            fill(batch, spool, &self.streams, options)
        });
        before.inspect(|&(mark, rows)| spool.restore(mark, rows));
        written
    }
}

/// Every job's streams, locked. The batches are without the transaction, which they share.
struct Locks {
    // Dropped first, so that their tips are back when the store lets the next writer in.
    batches: Vec<Batch>,
    session: Session,
}

impl Locks {
    /// Each new attempt finds another of the streams listed or retired, so few are needed.
    fn take(jobs: &mut [Job<'_>]) -> Result<Self> {
        let mut attempts = jobs.iter().map(|job| job.streams.len()).sum::<usize>() + ATTEMPTS;
        loop {
            match Self::take_as_named(jobs) {
                Err(error) if error.message() == MISNAMED && attempts > 0 => attempts -= 1,
                taken => return taken,
            }
            for job in jobs.iter_mut() {
                job.definition = job.table.state().definition;
                job.streams = job.table.name_streams(job.spool)?;
            }
        }
    }

    fn take_as_named(jobs: &[Job<'_>]) -> Result<Self> {
        let mut locks = Self { batches: Vec::new(), session: Session::writing(jobs[0].table.client()) };
        for job in jobs {
            let sizes = job
                .streams
                .iter()
                .zip(job.spool.occupied())
                .map(|(stream, (own, _))| (stream.id, job.spool.rows_of(own)));
            // What became of an earlier try takes only the heads, which a shard that is down does not keep back.
            let is_extended =
                |&(_, rows): &(_, u64)| job.spool.sent_batches.is_none() && (!job.may_use_tail || rows >= TAIL_ROWS);
            let extended: Vec<_> = sizes.filter(is_extended).map(|(id, _)| id).collect();
            let track = job.track()?;
            if track.is_some() || job.spool.deferred.alteration.is_some() {
                locks
                    .session
                    .store
                    .queue_feed_lock(job.table.id(), track.filter(|_| job.spool.deferred.alteration.is_none()))?;
            }
            if job.spool.deferred.alteration.is_some() {
                locks.session.store.queue_directory_lock(job.table.id())?;
                locks.session.heads(job.table, Vec::new())?;
            }
            let (listed, rivals) = (job.table.state().directory.len(), job.table.rivals(job.spool, &job.streams)?);
            let streams = job.streams.iter().chain(&rivals).cloned();
            let mut batch = Batch::begin_in(locks.session.take(), job.table, streams, &extended)?;
            let has_more = || job.table.rivals(job.spool, &job.streams).map(|now| now.len() > rivals.len());
            let is_renamed = batch.state.definition != job.definition && !job.table.is_altered_by(job.spool);
            if is_renamed || (batch.state.directory.len() > listed && has_more()?) {
                return Err(Error::new(ErrorKind::Unavailable, MISNAMED));
            }
            track.into_iter().try_for_each(|track| batch.begin_feeding(track))?;
            locks.session = batch.session.take();
            locks.batches.push(batch);
        }
        Ok(locks)
    }

    /// Calls `work` with each job and its batch, which has the transaction meanwhile.
    fn each(
        &mut self,
        jobs: &mut [Job<'_>],
        mut work: impl FnMut(&mut Job<'_>, &mut Batch) -> Result<()>,
    ) -> Result<()> {
        for (job, batch) in jobs.iter_mut().zip(&mut self.batches) {
            batch.session = self.session.take();
            let done = work(job, batch);
            self.session = batch.session.take();
            done?;
        }
        Ok(())
    }

    /// What an earlier transaction of these spools did, if it took effect after all.
    fn resolve_sent_batches(&mut self, jobs: &mut [Job<'_>]) -> Result<Option<Written>> {
        if is_altered(jobs.iter().map(|job| (job.table, &*job.spool)))? {
            for (job, batch) in jobs.iter().zip(&self.batches) {
                job.table.check_rows_came(job.spool, |stream| batch.locked.streams.get(&stream)?.base.as_deref())?;
            }
            return Ok(Some(Written::default()));
        }
        jobs.iter_mut().flat_map(|job| &mut job.spool.sent_batches).for_each(SentBatches::refute_if_headless);
        let (mut kept, mut is_refuted, mut unknown) = (None, false, None);
        for (job, batch) in jobs.iter_mut().zip(&self.batches) {
            let (rows, tracks) = (job.spool.size(), job.sent_tracks(&mut self.session, batch.state.directory.len())?);
            let Some(sent_batches) = &mut job.spool.sent_batches else { continue };
            match sent_batches.resolve(|stream| batch.locked.streams.get(&stream)?.base.as_deref(), &tracks) {
                Ok(Some(attempt)) if attempt.rows != rows => {
                    return Err(in_doubt("The store kept it, but the spool has been given more rows since."));
                }
                Ok(Some(attempt)) => kept = Some(attempt.written),
                Ok(None) => {
                    // Another machine with this identity may have taken the slab's place.
                    let mut slabs = sent_batches.attempts().filter_map(|attempt| attempt.slab);
                    let is_shared = slabs.any(|(track, tip)| tip.number <= tracks.tip(track).number);
                    job.turn.iter().filter(|_| is_shared).for_each(|turn| turn.give_way());
                    is_refuted = true;
                }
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
    if let Some(written) = locks.resolve_sent_batches(jobs)? {
        return Ok(written);
    }
    let is_overgrown =
        |(job, batch): (&Job<'_>, &Batch)| !job.spool.has_removals() && !batch.due(Due::Overgrown).is_empty();
    if jobs.iter().zip(&locks.batches).any(is_overgrown) {
        drop(locks);
        for job in jobs.iter().filter(|job| !job.spool.has_removals()) {
            let batch = Batch::begin(job.table, job.streams.iter().cloned())?;
            let overgrown = batch.due(Due::Overgrown);
            batch.commit_compaction(&overgrown)?;
        }
        locks = Locks::take(jobs)?;
        if let Some(written) = locks.resolve_sent_batches(jobs)? {
            return Ok(written);
        }
    }

    // Whatever can refuse one table's rows comes before another's batch is signed.
    let (mut written, mut upkeep) = (Written::default(), Vec::new());
    locks.each(jobs, |job, batch| {
        written += job.fill(batch, options)?;
        job.supersede(batch);
        upkeep.push((batch.closing_streams(), batch.crowded_streams()));
        Ok(())
    })?;
    let mut signed = Vec::new();
    for (job, mut batch) in jobs.iter_mut().zip(std::mem::take(&mut locks.batches)) {
        if batch.is_changed() {
            batch.session = locks.session.take();
            let alters = batch.alteration.is_some();
            let mut batch = batch.sign()?.unwrap_or_else(|| unreachable!("a batch with changes is signed"));
            (locks.session, written.new_streams) = (batch.session.take(), written.new_streams + batch.new_streams);
            let (changes, slab) =
                (std::mem::take(&mut batch.changes), batch.slab.map(|(track, seen)| (track, seen.tip)));
            job.note_attempt(Attempt { changes, slab, rows: job.spool.size(), written });
            job.spool.deferred.altered_at.extend(alters.then(|| (batch.directory.len(), batch.directory.tip())));
            signed.push(batch);
        }
    }
    if signed.is_empty() {
        return Ok(written);
    }
    locks.session.commit()?;
    signed.into_iter().try_for_each(|batch| batch.acknowledged())?;
    for (job, (closing, crowded)) in jobs.iter().zip(upkeep) {
        if job.spool.has_removals() || job.spool.taken(Mark::END).is_some() {
            job.table.compact_after_change(&crowded);
        }
        job.table.seal_after_write(closing);
    }
    Ok(written)
}

/// Whether the store lets this role write nothing to the table.
fn is_barred(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotGranted | ErrorKind::NotFound) || error.sqlstate() == Some("25006")
}

/// Writes with one slab for each table and no batch, if that can be done and the store takes them.
fn try_feeding(jobs: &mut [Job<'_>], options: &WriteOptions<'_>) -> Result<Option<Written>> {
    let (client, mut slabs, mut written) = (jobs[0].table.client(), Vec::new(), Written::default());
    client.check_may_change()?;
    for Job { table, spool, streams, turn, may_feed, definition, .. } in jobs.iter() {
        let is_simple = *may_feed && spool.sent_batches.is_none() && options.existing == Existing::Ignore;
        let Some(turn) = turn.as_ref().filter(|_| is_simple) else { return Ok(None) };
        table.check_not_erased(spool)?;
        let Some((slab, rows)) = table.pack((spool, streams, definition), turn)? else { return Ok(None) };
        written.rows += rows;
        slabs.push(slab);
    }
    let mut session = if jobs.len() == 1 { Session::new(client) } else { Session::writing(client) };
    let tips: Vec<_> = slabs.iter().map(|(slab, scope)| (*scope, slab.track, slab.seen())).collect();
    for (at, (slab, _)) in slabs.into_iter().enumerate() {
        let (job, sent) = (&mut jobs[at], Some((slab.track, slab.tip)));
        job.note_attempt(Attempt { changes: Vec::new(), slab: sent, rows: job.spool.size(), written });
        match session.store.append_slab(job.table.id(), slab) {
            Ok(true) => {}
            // It could not show what became of the slab. One that lies so could as well hide the slab for a while.
            Err(error) if is_barred(&error) => {
                jobs.iter_mut().flat_map(|job| &mut job.spool.sent_batches).for_each(SentBatches::refute);
                return Err(error);
            }
            other => return other.map(|_| None),
        }
    }
    if session.in_transaction() {
        session.commit()?;
    }
    // A full disk must not make a committed slab look failed.
    tips.into_iter()
        .for_each(|(scope, track, seen)| drop(client.home().seen.remember_tips(&scope, vec![(track, seen)])));
    options.progress.inspect(|progress| progress(written.rows));
    Ok(Some(written))
}

/// The outcome of a write that has ended in `error`. The store's word that it failed is worth
/// nothing, but its heads are.
fn settle(jobs: &mut [Job<'_>], error: Error) -> Result<Written> {
    let is_open = jobs.iter().any(|job| job.spool.sent_batches.as_ref().is_some_and(SentBatches::is_open));
    if !is_open || matches!(error.kind(), ErrorKind::Unverified | ErrorKind::InDoubt) {
        return Err(error);
    }
    match Locks::take(jobs).and_then(|mut locks| locks.resolve_sent_batches(jobs)) {
        Ok(written) => written.ok_or(error),
        Err(second) if second.kind() == ErrorKind::Unverified => Err(second),
        Err(second) => {
            let unknown = in_doubt(format!("The cause: {}.", error.message()));
            Err(if second.kind() == ErrorKind::Unavailable { unknown.temporary() } else { unknown })
        }
    }
}

/// Writes and empties the spools. After an error they keep their rows, and can be written again.
pub(super) fn write_spools<'a>(
    writes: impl Iterator<Item = (&'a Table, &'a mut Spool)>,
    options: &WriteOptions<'_>,
) -> Result<Written> {
    let (mut writes, mut jobs, mut listed) = (Vec::from_iter(writes), Vec::new(), 0);
    let mut free = None;
    // After an alteration, the names in the spools mean other columns.
    writes
        .iter()
        .filter(|(_, spool)| !spool.deferred.altered_at.is_empty())
        .try_for_each(|(table, _)| table.refresh())?;
    if is_altered(writes.iter().map(|(table, spool)| (*table, &**spool)))? {
        for (table, spool) in &writes {
            let mut session = Session::writing(table.client());
            session.heads(table, table.sent_streams(spool))?;
            table.check_rows_came(spool, |stream| session.heads.get(&stream)?.as_deref())?;
        }
        writes.iter_mut().for_each(|(_, spool)| spool.clear());
        return Ok(Written::default());
    }
    for (table, spool) in writes {
        let streams = table.prepare(spool)?;
        let definition = table.state().definition;
        if streams.is_empty() && spool.deferred.alteration.is_none() {
            spool.clear();
            continue;
        } else if spool.sent_batches.is_none() {
            listed += table.make_room(spool, &streams)?;
        }
        let may_use_tail = options.tail && table.chunk_bytes().is_none();
        let may_feed =
            options.tail && options.existing != Existing::Replace && takes_feeds(&definition) && is_small(spool);
        let turn = spool.sent_batches.as_ref().and_then(|sent_batches| sent_batches.turn.clone());
        let mut take_turn = || free.get_or_insert_with(|| table.client().home().take_turn().map(Arc::new)).clone();
        // Only a stream that has a head can subscribe.
        let is_listed = may_feed && streams.iter().any(|stream| stream.listed < u64::MAX);
        let turn = turn.or_else(|| is_listed.then(&mut take_turn)?);
        jobs.push(Job { table, spool, streams, definition, may_use_tail, turn, may_feed });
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
        match try_feeding(&mut jobs, options).transpose().unwrap_or_else(|| try_write(&mut jobs, options)) {
            Ok(written) => break written,
            Err(error) if error.kind() == ErrorKind::Unavailable && tries < TRIES => tries += 1,
            Err(error) => break settle(&mut jobs, error)?,
        }
    };
    let mut fed = Vec::new();
    for Job { table, spool, .. } in jobs {
        let slab = spool.sent_batches.iter().flat_map(SentBatches::attempts).next().and_then(|attempt| attempt.slab);
        fed.extend(slab.map(|(track, tip)| (table, (track, tip.number), spool.rows())));
        spool.clear();
    }
    drop(free);
    fed.into_iter().for_each(|(table, slab, rows)| table.absorb_after_write(slab, rows));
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
