//! A client's connections, and one of them on loan, perhaps within a transaction.

#[cfg(feature = "oblivious")]
use super::connection::Started;
use super::connection::{Connection, Row, Statement, Waiting};
use super::conninfo::StoreAddress;
use super::replicas::{Replicas, Visit};
use super::stock;
use std::sync::{Arc, Mutex};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::sync::lock;

const IDLE_CONNECTIONS: usize = 4;

/// How to reach one server, and the idle connections to it.
pub struct Pool {
    pub address: StoreAddress,
    pub waiting: Waiting,
    idle: Mutex<Vec<Connection>>,
    /// What [`stock::version`] last gave.
    stock_version: Arc<Mutex<Option<String>>>,
    replicas: Option<Replicas>,
}

impl Pool {
    pub fn new(address: StoreAddress, waiting: Waiting) -> Arc<Self> {
        let (replicas, (idle, stock_version)) = (Replicas::of(&address, &waiting), Default::default());
        Arc::new(Self { address, waiting, idle, stock_version, replicas })
    }

    /// The first exchange on it also finds out what kind of store this is.
    fn connect(&self) -> Result<Connection> {
        let (mut connection, version) =
            (Connection::open(&self.address, self.waiting.clone())?, self.stock_version.clone());
        if lock(&version).is_none() {
            connection.ask(stock::version(), move |row| *lock(&version) = row.get(0).ok());
        }
        Ok(connection)
    }

    /// An idle connection, or else a new one, with whether it was idle.
    pub(super) fn lend(&self) -> Result<(Connection, bool)> {
        let idle = lock(&self.idle).pop();
        idle.map_or_else(|| Ok((self.connect()?, false)), |connection| Ok((connection, true)))
    }

    /// Whether the store has become one of another kind since it was last asked.
    fn has_changed(self: &Arc<Self>) -> bool {
        let known = lock(&self.stock_version).take();
        known.is_some()
            && Transaction::new(self.clone(), Mode::Plain, Ok(())).is_stock().is_ok()
            && *lock(&self.stock_version) != known
    }

    pub(super) fn take_back(&self, connection: Connection) {
        let mut idle = lock(&self.idle);
        if connection.is_sound() && idle.len() < IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Each statement stands alone.
    Plain,
    /// All reads see one state.
    Snapshot,
    /// The streams that are read have been locked.
    Writing,
}

pub struct Transaction {
    pool: Arc<Pool>,
    pub mode: Mode,
    permission: Result<()>,
    pub connection: Option<Connection>,
    /// What has been sent on an idle connection that has not answered yet. It may have been dead.
    unconfirmed: Option<Vec<Statement>>,
    /// How many more replicas it may try.
    replicas_to_try: u8,
    /// Set if the connection was chosen among replicas.
    visit: Option<Visit>,
    may_start_over: bool,
}

impl Transaction {
    pub fn new(pool: Arc<Pool>, mode: Mode, permission: Result<()>) -> Self {
        Self {
            pool,
            mode,
            permission,
            connection: None,
            unconfirmed: None,
            replicas_to_try: 0,
            visit: None,
            may_start_over: false,
        }
    }

    pub fn allow_replicas(&mut self) {
        self.replicas_to_try = 2;
    }

    pub fn excuse(&mut self, error: Error) -> Error {
        let Some((replicas, visit)) = self.pool.replicas.as_ref().zip(self.visit.as_ref()) else { return error };
        replicas.pass_over(visit, &error).inspect(|_| self.may_start_over = true).unwrap_or(error)
    }

    pub fn start_over(&mut self) -> bool {
        if !std::mem::take(&mut self.may_start_over) {
            return false;
        }
        self.release();
        self.permission = Ok(());
        self.replicas_to_try = self.replicas_to_try.saturating_sub(1);
        true
    }

    pub fn is_stock(&mut self) -> Result<bool> {
        let known = lock(&self.pool.stock_version).clone();
        let version = match known {
            Some(version) => version,
            None => self.one(stock::version(), |row| row.get(0))?,
        };
        stock::is_stock(lock(&self.pool.stock_version).insert(version))
    }

    /// The server that the connection is to.
    fn server(&self) -> &Pool {
        self.visit.as_ref().map_or(&self.pool, |visit| &visit.pool)
    }

    pub fn isolate(&mut self) {
        if self.mode == Mode::Plain {
            self.release();
            self.mode = Mode::Snapshot;
        }
    }

    /// Ends the snapshot that [`Self::isolate`] began.
    pub fn end_isolation(&mut self) {
        self.release();
        (self.mode, self.permission) = (Mode::Plain, Ok(()));
    }

    /// Gives its connection to a new transaction. It must be in none itself.
    pub fn begin_writing(&mut self) -> Self {
        self.release();
        Self::new(self.pool.clone(), Mode::Writing, self.permission.clone())
    }

    pub(super) fn connection(&mut self) -> Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                self.permission.clone()?;
                let replicas = self.pool.replicas.as_ref().filter(|_| self.replicas_to_try > 0);
                let chosen = replicas.map(Replicas::lend).transpose()?.flatten();
                let (visit, lent) = chosen.unzip();
                let (connection, was_idle) = lent.map_or_else(|| self.pool.lend(), Ok)?;
                (self.visit, self.unconfirmed) = (visit, was_idle.then(Vec::new));
                self.begin(connection)
            }
        };
        Ok(self.connection.insert(connection))
    }

    fn begin(&self, mut connection: Connection) -> Connection {
        self.visit.iter().for_each(|visit| visit.probe(&mut connection));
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
        let result = match (self.unconfirmed.take(), result) {
            (Some(statements), Err(error)) if error.kind() == ErrorKind::Unavailable && !has_answered => {
                let connection = self.connection.insert(self.begin(self.server().connect()?));
                statements.into_iter().for_each(|statement| connection.queue(statement));
                exchange(connection, &mut has_answered)
            }
            (_, result) => result,
        };
        result.map_err(|error| self.explain(error))?;
        self.pool.replicas.iter().zip(&self.visit).try_for_each(|(replicas, visit)| replicas.judge(visit))
    }

    /// The functions of one kind of store fail in any number of ways once it has become the other.
    fn explain(&mut self, error: Error) -> Error {
        if error.kind() != ErrorKind::Store {
            return error;
        }
        // A pooler may have no second connection. A transaction that has failed is of no more use.
        if self.connection.take().is_some() && self.mode != Mode::Plain {
            self.permission = Err(error.clone());
        }
        if !self.pool.has_changed() {
            return error;
        }
        self.may_start_over = true;
        Error::new(ErrorKind::Unavailable, "the store has just been upgraded")
    }

    /// Lines a statement up, within a transaction. Its failure is reported by a later call.
    pub fn queue(&mut self, statement: Statement) -> Result<()> {
        self.connection()?.queue(statement.clone());
        self.unconfirmed.iter_mut().for_each(|statements| statements.push(statement.clone()));
        Ok(())
    }

    /// Lets the store work on the queued statements while the caller goes on.
    pub fn send(&mut self) -> Result<()> {
        self.connection()?.send().map_err(|error| self.explain(error))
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
            verify(rows == 1, "A call has more than one result.")
        })
    }

    /// Like [`Self::query`], for a statement with exactly one row.
    pub fn one<T>(&mut self, statement: Statement, read: impl FnOnce(Row) -> Result<T>) -> Result<T> {
        let (mut only, wrong) = (None, || Error::unverified("A call has no result, or more than one."));
        self.query(statement, |row| only.replace(row).map_or(Ok(()), |_| Err(wrong())))?;
        read(only.ok_or_else(wrong)?)
    }

    /// Has the store work on a statement while the caller goes on.
    #[cfg(feature = "oblivious")]
    pub fn start(&mut self, statement: Statement) -> Result<Started> {
        self.connection()?.start(statement)
    }

    /// Reads the rows of a statement that was started.
    #[cfg(feature = "oblivious")]
    pub fn finish(&mut self, started: Started, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        self.connection()?.finish(started, visit)
    }

    /// Calls `visit` with the first column of each row.
    pub fn values(&mut self, statement: Statement, visit: super::EachValue<'_>) -> Result<()> {
        self.query(statement, |row| visit(row.get(0)?))
    }

    pub fn commit(&mut self) -> Result<()> {
        let connection = self.connection()?;
        connection.queue(Statement::new("COMMIT"));
        connection.drain().map_err(|error| self.explain(error))?;
        self.mode = Mode::Plain;
        Ok(())
    }

    fn release(&mut self) {
        let Some(mut connection) = self.connection.take().filter(Connection::is_sound) else { return };
        if self.mode != Mode::Plain {
            connection.queue(Statement::new("ROLLBACK"));
            // A failure makes the connection unsound, and closing it rolls back as well.
            let _ = if self.mode == Mode::Writing { connection.drain() } else { connection.send() };
        }
        self.server().take_back(connection);
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.release();
    }
}
