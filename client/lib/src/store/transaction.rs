//! A client's connections, and one of them on loan, perhaps within a transaction.

#[cfg(feature = "oblivious")]
use super::connection::Started;
use super::connection::{Connection, Row, Statement, Waiting};
use super::conninfo::StoreAddress;
use std::sync::{Arc, Mutex};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::sync::lock;

const IDLE_CONNECTIONS: usize = 4;

/// How to reach one store, and the idle connections to it.
pub struct Pool {
    pub address: StoreAddress,
    pub waiting: Waiting,
    idle: Mutex<Vec<Connection>>,
}

impl Pool {
    pub fn new(address: StoreAddress, waiting: Waiting) -> Arc<Self> {
        Arc::new(Self { address, waiting, idle: Mutex::default() })
    }

    fn connect(&self) -> Result<Connection> {
        Connection::open(&self.address, self.waiting.clone())
    }

    fn take_back(&self, connection: Connection) {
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
}

impl Transaction {
    pub fn new(pool: Arc<Pool>, mode: Mode, permission: Result<()>) -> Self {
        Self { pool, mode, permission, connection: None, unconfirmed: None }
    }

    pub fn isolate(&mut self) {
        if self.mode == Mode::Plain {
            self.release();
            self.mode = Mode::Snapshot;
        }
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                self.permission.clone()?;
                let idle = lock(&self.pool.idle).pop();
                self.unconfirmed = idle.is_some().then(Vec::new);
                self.begin(idle.map_or_else(|| self.pool.connect(), Ok)?)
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
                let connection = self.connection.insert(self.begin(self.pool.connect()?));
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
        connection.drain()?;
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
        self.pool.take_back(connection);
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.release();
    }
}
