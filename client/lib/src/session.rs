//! A connection on loan from the client, perhaps within a transaction.

use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::home::seen::Memory;
use crate::oblivious::{Image, StandIn};
use crate::store::connection::{Connection, Row, Started, Statement};
use crate::sync::lock;
use crate::table::definition::Definition;
use crate::table::log::VerifiedHead;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use timecrypt_core::ids::{Hash, StreamId};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Each statement stands alone.
    Plain,
    /// All reads see one state.
    Snapshot,
    /// The streams that are read have been locked.
    Writing,
}

pub(crate) struct Session {
    client: Client,
    mode: Mode,
    connection: Option<Connection>,
    /// What has been sent on an idle connection that has not answered yet. It may have been dead.
    unconfirmed: Option<Vec<Statement>>,
    memory: Option<Memory>,
    /// Within a transaction, the head that the store has shown for each stream.
    pub heads: HashMap<StreamId, Option<Arc<VerifiedHead>>>,
    /// The length of the directory in the last reply.
    pub directory_length: u64,
    /// While a read is being planned and made: the definition whose tiers it relies on.
    pub planned: Option<Arc<Definition>>,
    /// During an oblivious query: what answers its reads in place of the store.
    pub stand_in: Option<Arc<StandIn>>,
    /// By table, the image that its oblivious queries see.
    pub images: HashMap<Hash, Arc<Image>>,
}

impl Session {
    pub fn new(client: &Client) -> Self {
        let (client, heads) = (client.clone(), HashMap::new());
        Self {
            client,
            mode: Mode::Plain,
            connection: None,
            unconfirmed: None,
            memory: None,
            heads,
            directory_length: 0,
            planned: None,
            stand_in: None,
            images: HashMap::new(),
        }
    }

    pub fn writing(client: &Client) -> Self {
        let mut session = Self::new(client);
        session.mode = Mode::Writing;
        session
    }

    /// Hands the transaction on, and leaves a session that has no connection.
    pub fn take(&mut self) -> Self {
        let unused = Self::new(&self.client);
        std::mem::replace(self, unused)
    }

    /// Makes all further reads see one state.
    pub fn isolate(&mut self) {
        if self.mode == Mode::Plain {
            self.release();
            self.mode = Mode::Snapshot;
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.mode != Mode::Plain
    }

    /// The address, if the user has said that it may be a replica; otherwise empty. No write builds
    /// on a state that lags, whatever the address says.
    pub fn replica(&self) -> String {
        let may_lag = self.mode != Mode::Writing && self.client.address().wants_replica();
        if may_lag { self.client.store_name() } else { String::new() }
    }

    /// What had been seen before the state that the next read will show.
    pub fn memory(&mut self) -> Result<Memory> {
        let memory = self.memory.take().map_or_else(|| self.client.home().seen.recall(), Ok)?;
        self.memory = (self.mode == Mode::Snapshot).then(|| memory.clone());
        Ok(memory)
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                if self.mode == Mode::Writing {
                    self.client.check_may_change()?;
                }
                let idle = self.client.idle_connection();
                self.unconfirmed = idle.is_some().then(Vec::new);
                self.begin(idle.map_or_else(|| self.client.new_connection(), Ok)?)
            }
        };
        Ok(self.connection.insert(connection))
    }

    fn begin(&self, mut connection: Connection) -> Connection {
        match self.mode {
            Mode::Plain => {}
            Mode::Snapshot => connection.queue(Statement::new("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")),
            Mode::Writing => connection.queue(Statement::new("BEGIN ISOLATION LEVEL READ COMMITTED")),
        }
        connection
    }

    /// Runs `exchange`, and once more on a new connection if an idle one turns out to be dead.
    /// Its second argument is for it to set once it has passed anything on.
    fn confirmed(&mut self, mut exchange: impl FnMut(&mut Connection, &mut bool) -> Result<()>) -> Result<()> {
        let mut has_answered = false;
        let result = exchange(self.connection()?, &mut has_answered);
        match (self.unconfirmed.take(), result) {
            (Some(statements), Err(error)) if error.kind() == ErrorKind::Unavailable && !has_answered => {
                let connection = self.connection.insert(self.begin(self.client.new_connection()?));
                statements.into_iter().for_each(|statement| connection.queue(statement));
                exchange(connection, &mut has_answered)
            }
            (_, result) => result,
        }
    }

    /// Lines a statement up, within a transaction. Its failure is reported by a later call.
    pub fn queue(&mut self, statement: Statement) -> Result<()> {
        self.connection()?.queue(statement.clone());
        self.unconfirmed.iter_mut().for_each(|statements| statements.push(statement.clone()));
        Ok(())
    }

    /// Lets the store work on the queued statements while the caller goes on.
    pub fn send(&mut self) -> Result<()> {
        self.connection()?.send()
    }

    /// Waits for the queued statements.
    pub fn drain(&mut self) -> Result<()> {
        self.confirmed(|connection, _| connection.drain())
    }

    /// Outside a transaction, the statement must be safe to run twice.
    pub fn query(&mut self, statement: Statement, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        self.confirmed(|connection, has_answered| {
            connection.query(&statement, |row| {
                *has_answered = true;
                visit(row)
            })
        })
    }

    pub fn execute(&mut self, statement: Statement) -> Result<()> {
        let mut rows = 0;
        self.query(statement, |_| {
            rows += 1;
            crate::error::verify(rows == 1, "A call has more than one result.")
        })
    }

    /// Like [`Self::query`], for a statement with exactly one row.
    pub fn one<T>(&mut self, statement: Statement, read: impl FnOnce(Row) -> Result<T>) -> Result<T> {
        let (mut only, wrong) = (None, || Error::unverified("A call has no result, or more than one."));
        self.query(statement, |row| only.replace(row).map_or(Ok(()), |_| Err(wrong())))?;
        read(only.ok_or_else(wrong)?)
    }

    /// Has the store work on a statement while the caller goes on.
    pub fn start(&mut self, statement: Statement) -> Result<Started> {
        self.connection()?.start(statement)
    }

    /// Reads its rows.
    pub fn finish(&mut self, started: Started, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        self.connection()?.finish(started, visit)
    }

    /// Never sent twice: after a failure the transaction may have taken effect.
    pub fn commit(mut self) -> Result<()> {
        let connection = self.connection()?;
        connection.queue(Statement::new("COMMIT"));
        connection.drain()?;
        self.mode = Mode::Plain;
        Ok(())
    }

    fn release(&mut self) {
        let Some(mut connection) = self.connection.take().filter(Connection::is_sound) else { return };
        if self.in_transaction() {
            connection.queue(Statement::new("ROLLBACK"));
            // A failure makes the connection unsound, and closing it rolls back as well.
            let _ = if self.mode == Mode::Writing { connection.drain() } else { connection.send() };
        }
        self.client.release(connection);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.release();
    }
}

/// One state of the store, for any number of queries and scans. It holds a transaction open there
/// until it and its scans are dropped.
#[derive(Clone)]
pub struct Snapshot(Arc<Mutex<Session>>);

impl Snapshot {
    pub(crate) fn new(client: &Client) -> Self {
        let mut session = Session::new(client);
        session.isolate();
        Self(Arc::new(Mutex::new(session)))
    }

    /// Whether a read is under way, as it is while a query calls a filter. Another would wait for it.
    #[cfg(feature = "internals")]
    pub fn is_busy(&self) -> bool {
        matches!(self.0.try_lock(), Err(std::sync::TryLockError::WouldBlock))
    }

    /// Whether its state is fixed, and so whether it holds a connection.
    #[cfg(feature = "internals")]
    pub fn has_begun(&self) -> bool {
        self.session().connection.is_some()
    }

    /// Like [`Client::table_if_exists`], on this snapshot's connection.
    #[cfg(feature = "internals")]
    pub fn table(&self, name: &str) -> Result<Option<crate::Table>> {
        let mut session = self.session();
        session.client.clone().table_in(&mut session, name)
    }

    /// Like [`Table::refresh`](crate::Table::refresh), on this snapshot's connection. That fixes its state.
    #[cfg(feature = "internals")]
    pub fn refresh(&self, table: &crate::Table) -> Result<()> {
        table.refresh_in(&mut self.session())
    }

    pub(crate) fn session(&self) -> MutexGuard<'_, Session> {
        lock(&self.0)
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot").finish_non_exhaustive()
    }
}
