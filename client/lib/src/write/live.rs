//! The live writer: takes rows one by one, and writes them in the background by size and by age.

use super::existing::Existing;
use super::writer::WriteOptions;
use crate::handle::Table;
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

impl Shared {
    fn wait<'a>(&self, state: MutexGuard<'a, State>, most: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, most).unwrap_or_else(PoisonError::into_inner).0
    }

    fn run(&self, table: &Table, mut sending: Spool, existing: Existing) {
        let options = WriteOptions::new().tail().existing(existing);
        let mut state = lock(&self.state);
        while !state.is_closed {
            if sending.rows() == 0 {
                let wait = state.due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
                if !wait.is_zero() {
                    state = self.wait(state, wait);
                    continue;
                }
                std::mem::swap(&mut sending, &mut state.waiting);
                state.due = None;
            }
            drop(state);
            let (rows, result) = (sending.rows(), table.write_with(&mut sending, &options));
            state = lock(&self.state);
            self.changed.notify_all();
            match result {
                Ok(written) => {
                    state.written += written;
                    (state.done, state.failure) = (state.done + rows, None);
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

/// Writes rows as they come. Each flush is atomic, and small ones go to the tail.
///
/// While the store is out of reach or its certificate has expired, it keeps the rows and tries
/// again every second. Any other failure stops it, and every later call returns that error. Call
/// [`Self::close`] to learn that all rows have arrived: dropping it tries once, and cannot say.
pub struct LiveWriter {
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
        state.waiting.push(time, tags, fields)?;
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
        while state.done < target {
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
    /// Starts a live writer for rows with these columns, in the sense of [`Spool::new`].
    pub fn live_writer(&self, columns: &[Column], options: LiveOptions) -> Result<LiveWriter> {
        let (waiting, sending, written) = (Spool::new(columns)?, Spool::new(columns)?, Written::default());
        let state =
            State { waiting, due: None, pushed: 0, done: 0, written, failure: None, failures: 0, is_closed: false };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
        let (table, worker, existing) = (self.clone(), shared.clone(), options.existing);
        let thread = std::thread::Builder::new()
            .name("timecrypt writer".into())
            .spawn(move || worker.run(&table, sending, existing));
        let thread = thread.map_err(|cause| Error::new(ErrorKind::Local, format!("cannot start a thread: {cause}")))?;
        Ok(LiveWriter { shared, options, thread: Some(thread) })
    }
}

impl std::fmt::Debug for LiveWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LiveWriter").field("options", &self.options).finish_non_exhaustive()
    }
}
