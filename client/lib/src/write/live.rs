//! The live writer: takes rows one by one, and writes them in the background by size and by age.

use super::existing::Existing;
use super::writer::WriteOptions;
use crate::handle::Table;
use crate::handle::session::Session;
use crate::home::waiting::WaitingRows;
use crate::spool::Spool;
use crate::spool::Written;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::Column;
use timecrypt_seal::sync::lock;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// By the numbers that a file of waiting rows has for them.
const MODES: [Existing; 4] = [Existing::Ignore, Existing::Skip, Existing::Append, Existing::Replace];

/// When a [`LiveWriter`] writes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LiveOptions {
    /// Once this many rows wait. The default is 10,000.
    pub flush_rows: u64,
    /// Once a row has waited this long. The default is 1 second.
    pub flush_age: Duration,
    /// While this many rows wait, a push waits too, or fails if the store is out of reach. The
    /// default is 1,000,000.
    pub max_rows: u64,
    /// What to do about rows that are stored already. The default is not to look.
    pub existing: Existing,
}

impl Default for LiveOptions {
    fn default() -> Self {
        Self { flush_rows: 10_000, flush_age: Duration::from_secs(1), max_rows: 1_000_000, existing: Existing::Ignore }
    }
}

struct State {
    waiting: Spool,
    /// The same rows on disk.
    file: Option<WaitingRows>,
    /// Set until the rows of dead writers have been written.
    is_recovering: bool,
    /// When the waiting rows are due.
    due: Option<Instant>,
    /// Rows that have been pushed, and of those, how many are in the store.
    pushed: u64,
    done: u64,
    written: Written,
    /// Why the last attempt failed, and how many have.
    failure: Option<Error>,
    failures: u64,
    is_closed: bool,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// Whether it is the rows that are at fault.
fn is_refusal(error: &Error) -> bool {
    use ErrorKind::{BadValue, Conflict, Decayed, Duplicate, Limit, Usage};
    matches!(error.kind(), BadValue | Conflict | Decayed | Duplicate | Limit | Usage)
}

impl Shared {
    fn wait<'a>(&self, state: MutexGuard<'a, State>, most: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, most).unwrap_or_else(PoisonError::into_inner).0
    }

    fn run(&self, table: &Table, mut sending: Spool, existing: Existing) {
        let options = WriteOptions::new().tail().existing(existing);
        let (mut state, mut file) = (lock(&self.state), None);
        while !state.is_closed {
            if sending.rows() == 0 && !state.is_recovering {
                let wait = state.due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
                if !wait.is_zero() {
                    state = self.wait(state, wait);
                    continue;
                }
                std::mem::swap(&mut sending, &mut state.waiting);
                (state.due, file) = (None, state.file.take());
            }
            let (rows, is_recovering) = (sending.rows(), state.is_recovering);
            drop(state);
            let result = match is_recovering {
                true => table.recover_rows().map(|()| Written::default()),
                false => file
                    .iter_mut()
                    .try_for_each(WaitingRows::note_sent)
                    .and_then(|()| table.write_with(&mut sending, &options)),
            };
            // Rows that the table refuses would stop each later writer, and their own is told so.
            if result.as_ref().map_or_else(is_refusal, |_| true) {
                // One that stays is compared with the stored rows.
                let _ = file.take().map(WaitingRows::remove);
            }
            state = lock(&self.state);
            self.changed.notify_all();
            match result {
                Ok(written) => {
                    state.written += written;
                    (state.done, state.failure, state.is_recovering) = (state.done + rows, None, false);
                }
                Err(error) => {
                    let may_pass = error.may_pass();
                    (state.failure, state.failures) = (Some(error), state.failures + 1);
                    if !may_pass {
                        return;
                    }
                    state = self.wait(state, RETRY_PAUSE);
                }
            }
        }
    }
}

/// Writes rows as they come. Each flush is atomic, and small ones go to a feed.
///
/// A row that has been pushed outlasts the process: it waits in the home, encrypted, and the table's next live
/// writer or round of maintenance in that home writes it. Only a flush makes it outlast a loss of power.
///
/// While the store is out of reach or its certificate has expired, it keeps the rows and tries
/// again every second. Any other failure stops it, and every later call returns that error. Call
/// [`Self::close`] to learn that all rows have arrived: dropping it tries once, and cannot say.
pub struct LiveWriter {
    table: Table,
    shared: Arc<Shared>,
    options: LiveOptions,
    thread: Option<JoinHandle<()>>,
}

impl LiveWriter {
    /// Adds a row, like [`Spool::push`].
    pub fn push(&self, time: Timestamp, tags: &[Value<'_>], fields: &[Value<'_>]) -> Result<()> {
        let mut state = lock(&self.shared.state);
        loop {
            let is_full = state.waiting.rows() >= self.options.max_rows.max(self.options.flush_rows);
            match &state.failure {
                Some(error) if is_full || !error.may_pass() => return Err(error.clone()),
                _ if is_full => state = self.shared.wait(state, RETRY_PAUSE),
                _ => break,
            }
        }
        let State { waiting, file, .. } = &mut *state;
        let (home, mode) = (self.table.client().home(), self.options.existing as u8);
        let begin = || home.begin_waiting(&self.table.id(), mode, &Vec::from_iter(waiting.columns().cloned()));
        let kept = file.take().map_or_else(begin, Ok)?;
        file.insert(kept).push(time, tags, fields)?;
        waiting.push(time, tags, fields)?;
        state.pushed += 1;
        let rows = state.waiting.rows();
        if rows == 1 || rows == self.options.flush_rows {
            let age = if rows >= self.options.flush_rows { Duration::ZERO } else { self.options.flush_age };
            state.due = Instant::now().checked_add(age);
            self.shared.changed.notify_all();
        }
        Ok(())
    }

    /// Waits until every row pushed so far is in the store, or until an attempt has failed.
    /// Gives the totals of all flushes.
    pub fn flush(&self) -> Result<Written> {
        let mut state = lock(&self.shared.state);
        let (target, failures) = (state.pushed, state.failures);
        if state.waiting.rows() > 0 {
            state.due = Some(Instant::now());
        }
        self.shared.changed.notify_all();
        while state.done < target || state.is_recovering {
            match &state.failure {
                Some(error) if state.failures > failures || !error.may_pass() => return Err(error.clone()),
                _ => state = self.shared.wait(state, RETRY_PAUSE),
            }
        }
        Ok(state.written)
    }

    /// The totals of the flushes so far, and how many rows are not known to be in the store.
    pub fn progress(&self) -> (Written, u64) {
        let state = lock(&self.shared.state);
        (state.written, state.pushed - state.done)
    }

    /// Flushes and stops.
    pub fn close(mut self) -> Result<Written> {
        self.stop()
    }

    fn stop(&mut self) -> Result<Written> {
        let flushed = self.flush();
        lock(&self.shared.state).is_closed = true;
        self.shared.changed.notify_all();
        self.thread.take().map(JoinHandle::join);
        // It has no rows but those that were refused.
        let mut state = lock(&self.shared.state);
        let is_empty = state.waiting.rows() == 0;
        let _ = state.file.take_if(|_| is_empty).map(WaitingRows::remove);
        flushed
    }
}

impl Drop for LiveWriter {
    fn drop(&mut self) {
        if self.thread.is_some() {
            let _ = self.stop();
        }
    }
}

impl Table {
    /// Writes the rows that live writers of this home had taken when they died.
    pub(crate) fn recover_rows(&self) -> Result<()> {
        while let Some(mut file) = self.client().home().abandoned_rows(&self.id())? {
            // A row that does not fit was refused when it was pushed.
            let start =
                |mode: u8, columns: &[Column]| Ok((Spool::new(columns)?, MODES.get(usize::from(mode)).copied()));
            let read = file.read(start, |(spool, _), time, tags, fields| {
                spool.push(time, tags, fields).or_else(|error| if is_refusal(&error) { Ok(()) } else { Err(error) })
            });
            let (may_be_stored, is_damaged) = (file.may_be_stored(), read.is_err());
            let written = read.and_then(|(mut spool, mode)| {
                if may_be_stored {
                    // Its last slab may still be on its way.
                    let mut session = Session::writing(self.client());
                    session.store.queue_feed_lock(self.id(), None)?;
                    session.commit()?;
                }
                file.note_sent()?;
                let existing =
                    mode.filter(|&mode| !may_be_stored || mode != Existing::Ignore).unwrap_or(Existing::Append);
                self.write_with(&mut spool, &WriteOptions::new().tail().existing(existing))
            });
            match written {
                Err(error) if is_damaged || is_refusal(&error) => {
                    let place = file.set_aside()?;
                    let hint =
                        format!("Its rows are in {}. To try again, have that name end in .sent.", place.display());
                    return Err(error.about(format_args!("a live writer that has died")).with_hint(hint));
                }
                written => written.and_then(|_| file.remove())?,
            }
        }
        Ok(())
    }

    /// Starts a live writer for rows with these columns, in the sense of [`Spool::new`].
    pub fn live_writer(&self, columns: &[Column], options: LiveOptions) -> Result<LiveWriter> {
        let (waiting, sending, written) = (Spool::new(columns)?, Spool::new(columns)?, Written::default());
        let state = State {
            waiting,
            file: None,
            is_recovering: true,
            due: None,
            pushed: 0,
            done: 0,
            written,
            failure: None,
            failures: 0,
            is_closed: false,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
        let (table, worker, existing) = (self.clone(), shared.clone(), options.existing);
        let thread = std::thread::Builder::new()
            .name("timecrypt writer".into())
            .spawn(move || worker.run(&table, sending, existing));
        let thread = thread.map_err(|cause| Error::new(ErrorKind::Local, format!("cannot start a thread: {cause}")))?;
        Ok(LiveWriter { table: self.clone(), shared, options, thread: Some(thread) })
    }
}

impl std::fmt::Debug for LiveWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LiveWriter").field("options", &self.options).finish_non_exhaustive()
    }
}
