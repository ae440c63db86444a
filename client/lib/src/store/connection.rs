//! A blocking, interruptible connection that can send statements ahead of their answers.
//!
//! It drives tokio-postgres on a runtime of its own and starts no thread, so it can live inside a
//! PostgreSQL backend.

use super::conninfo::StoreAddress;
use super::dial::{Dialed, dial};
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use timecrypt_seal::error::{Error, ErrorKind, Result, printable};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Runtime;
use tokio_postgres::types::{FromSql, ToSql, Type};

/// What to call while waiting for the store.
#[derive(Clone)]
pub struct Waiting {
    /// Says whether to stop.
    pub interrupt: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Is told which store has been silent for long.
    pub on_silence: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Default for Waiting {
    fn default() -> Self {
        Self { interrupt: Arc::new(|| false), on_silence: Arc::new(|_| {}) }
    }
}

const INTERRUPT_CHECK: Duration = Duration::from_millis(50);
/// This many checks make ten seconds.
const SILENT_CHECKS: u32 = 200;
/// A sender waits once so many statements are unanswered, since it holds their values until then.
const MOST_UNANSWERED: usize = 96;
const CANCEL_TIMEOUT: Duration = Duration::from_millis(200);

/// SQL with its parameters.
#[derive(Clone)]
pub struct Statement {
    sql: String,
    parameters: Vec<(Arc<dyn ToSql + Send + Sync>, Type)>,
}

impl Statement {
    pub fn new(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), parameters: Vec::new() }
    }

    #[must_use]
    pub fn bind(mut self, kind: Type, value: impl ToSql + Send + Sync + 'static) -> Self {
        self.parameters.push((Arc::new(value), kind));
        self
    }

    #[must_use]
    pub fn bytes(self, value: impl Into<Vec<u8>>) -> Self {
        self.bind(Type::BYTEA, value.into())
    }

    #[must_use]
    pub fn byte_arrays(self, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        self.bind(Type::BYTEA_ARRAY, values.into_iter().map(|value| value.as_ref().to_vec()).collect::<Vec<_>>())
    }

    async fn start(&self, client: &tokio_postgres::Client) -> Result<tokio_postgres::RowStream, tokio_postgres::Error> {
        let parameters: Vec<_> =
            self.parameters.iter().map(|(value, kind)| (&**value as &(dyn ToSql + Sync), kind.clone())).collect();
        client.query_typed_raw(&self.sql, parameters).await
    }
}

/// A row of an answer.
pub struct Row(tokio_postgres::Row);

impl Row {
    pub fn get<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<T> {
        self.0.try_get(column).map_err(|_| Error::unverified("A reply has other columns than were asked for."))
    }
}

/// An error and its causes, in one line.
pub fn describe(error: &tokio_postgres::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    printable(&causes.take(2).map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// The database lacks a function or a relation that every store of this release has.
fn lacking(message: &str) -> Error {
    Error::new(ErrorKind::Store, format!("the store says: {message}")).with_hint(
        "Run `timecrypt store init`. If its pg_timecrypt is older than this client, upgrade it on the server first.",
    )
}

pub fn from_driver(error: tokio_postgres::Error, meter: &Meter) -> Error {
    let Some(report) = error.as_db_error() else {
        if meter.is_exceeded() {
            return Error::unverified("A message from the store is larger than any that it has reason to send.");
        }
        return Error::new(ErrorKind::Unavailable, format!("lost the connection to the store: {}", describe(&error)));
    };
    let (code, message) = (report.code().code(), printable(report.message()));
    let kind = match code {
        "22P03" | "XX001" | "XX002" => {
            let error = Error::unverified(format!("The store found its own data damaged: {message}."));
            return report.hint().map(printable).into_iter().fold(error, Error::with_hint);
        }
        // Without the schema, a call of a function misses that, and a query misses its relation.
        "3F000" | "42P01" if message.contains("\"timecrypt\"") || message.contains("\"timecrypt.catalog\"") => {
            return Error::new(ErrorKind::Store, "the database is not prepared as a store")
                .with_hint("Run `timecrypt store init`, as its owner or a superuser.");
        }
        "42883" if message.contains("timecrypt") => return lacking(&message),
        "42P01" if message.contains("\"timecrypt.") => return lacking(&message),
        "42501" => ErrorKind::NotGranted,
        "54000" => ErrorKind::Limit,
        "42P01" => ErrorKind::NotFound,
        "42P07" | "42710" => ErrorKind::AlreadyExists,
        // A server that has become a replica, a transaction that it has timed out, and a lock.
        "25006" | "25P03" | "25P04" | "55P03" => ErrorKind::Unavailable,
        // TimescaleDB changes its catalog under no lock that a rebuild of the rollups would wait for.
        "XX000" if message.starts_with("tuple concurrently") => ErrorKind::Unavailable,
        _ if ["08", "40", "53", "57"].iter().any(|class| code.starts_with(class)) => ErrorKind::Unavailable,
        _ => ErrorKind::Store,
    };
    let mut error = Error::new(kind, format!("the store says: {message}")).with_sqlstate(code);
    if let Some(detail) = report.detail() {
        error = error.with_detail(printable(detail));
    }
    report.hint().into_iter().fold(error, |error, hint| error.with_hint(printable(hint)))
}

type Queued<T = ()> = Pin<Box<MaybeDone<BoxFuture<'static, Result<T, tokio_postgres::Error>>>>>;

/// A statement that has been sent, and whose rows have not been read.
#[cfg(feature = "oblivious")]
pub struct Started(Queued<tokio_postgres::RowStream>);

pub struct Connection {
    queued: VecDeque<Queued>,
    dialed: Dialed,
    waiter: Waiter,
    /// False from the start of an exchange until it has ended well.
    is_sound: bool,
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "interrupted while waiting for the store")
}

struct Waiter {
    runtime: Runtime,
    waiting: Waiting,
    store: String,
}

impl Waiter {
    fn wait<T>(&self, meter: &Meter, future: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut future, mut silent) = (pin!(future), 0_u32);
        self.runtime.block_on(async {
            loop {
                match tokio::time::timeout(INTERRUPT_CHECK, &mut future).await {
                    Ok(result) => return result,
                    Err(_) if (self.waiting.interrupt)() => return Err(interrupted()),
                    Err(_) => silent = if meter.take_heard() { 0 } else { silent.saturating_add(1) },
                }
                if silent == SILENT_CHECKS {
                    (self.waiting.on_silence)(&self.store);
                }
            }
        })
    }
}

impl Connection {
    pub fn open(address: &StoreAddress, waiting: Waiting) -> Result<Self> {
        Self::open_first(&[address], waiting).map(|(_, connection)| connection)
    }

    /// To the one of `addresses` that is the first to let it in, with its index.
    pub fn open_first(addresses: &[&StoreAddress], waiting: Waiting) -> Result<(usize, Self)> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|cause| Error::new(ErrorKind::Local, format!("cannot start a connection: {cause}")))?;
        let mut waiter = Waiter { runtime, waiting, store: addresses[0].to_string() };
        let dials = addresses
            .iter()
            .enumerate()
            .map(|(at, address)| Box::pin(dial(address).map_ok(move |dialed| (at, dialed))));
        let ((at, dialed), _) = waiter.wait(&Meter::default(), futures_util::future::select_ok(dials))?;
        waiter.store = addresses[at].to_string();
        Ok((at, Self { queued: VecDeque::new(), dialed, waiter, is_sound: true }))
    }

    /// Whether nothing has failed, so that the connection can be used for something else.
    pub fn is_sound(&self) -> bool {
        self.is_sound && !self.dialed.client.is_closed()
    }

    /// Awaits the queued statements and then `future`, whose request follows theirs at once.
    fn exchange<T>(&mut self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let (queued, meter) = (std::mem::take(&mut self.queued), &self.dialed.meter);
        let was_sound = std::mem::replace(&mut self.is_sound, false);
        let earlier = async {
            for mut statement in queued {
                statement.as_mut().await;
                statement.as_mut().take_output().transpose().map_err(|cause| from_driver(cause, meter))?;
                meter.row_arrived();
            }
            Ok(())
        };
        let both = futures_util::future::try_join(earlier, future).map(|both| both.map(|((), value)| value));
        let result = self.waiter.wait(meter, both);
        match &result {
            Ok(_) => self.is_sound = was_sound,
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                let _ = self
                    .waiter
                    .runtime
                    .block_on(async { tokio::time::timeout(CANCEL_TIMEOUT, self.dialed.cancel()).await });
            }
            Err(_) => {}
        }
        result
    }

    /// Lines a statement up behind the others. Its failure is reported by a later call.
    pub fn queue(&mut self, statement: Statement) {
        self.ask(statement, drop);
    }

    /// Likewise. `take` gets its first row, during the call that finds it answered.
    pub fn ask(&mut self, statement: Statement, take: impl FnOnce(Row) + Send + 'static) {
        let mut take = Some(take);
        self.ask_all(statement, move |row| take.take().into_iter().zip([row]).for_each(|(take, row)| take(row)));
    }

    /// Likewise with each row. All of them together count as one against the limit of a row's size.
    pub fn ask_all(&mut self, statement: Statement, mut take: impl FnMut(Row) + Send + 'static) {
        let client = self.dialed.client.clone();
        let each = move |row| {
            take(Row(row));
            async { Ok(()) }
        };
        let run = async move { statement.start(&client).await?.try_for_each(each).await };
        let mut queued = Box::pin(maybe_done(run.boxed()));
        // The first poll hands the request to the driver, which fixes its place in the order.
        let _ = queued.as_mut().now_or_never();
        self.queued.push_back(queued);
    }

    /// Waits for the answers to all queued statements.
    pub fn drain(&mut self) -> Result<()> {
        self.exchange(async { Ok(()) })
    }

    /// Sends the queued statements, so that the store works on them while the caller goes on.
    pub fn send(&mut self) -> Result<()> {
        let Dialed { meter, client, .. } = &self.dialed;
        let sent = self.waiter.wait(meter, async {
            // A store that keeps up causes no wait that would ask.
            if (self.waiter.waiting.interrupt)() {
                return Err(interrupted());
            }
            tokio::task::yield_now().await;
            while meter.is_write_blocked() && !client.is_closed() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        });
        self.is_sound &= sent.is_ok();
        let is_answered = |statement: &mut Queued| {
            let _ = statement.as_mut().now_or_never();
            statement.as_mut().output_mut().map(|outcome| outcome.is_ok())
        };
        while sent.is_ok()
            && let Some(is_done) = self.queued.front_mut().and_then(is_answered)
        {
            if !is_done {
                return self.drain();
            }
            self.queued.pop_front();
            self.dialed.meter.row_arrived();
        }
        sent.and_then(|()| if self.queued.len() > MOST_UNANSWERED { self.drain() } else { Ok(()) })
    }

    /// Sends a statement, for [`Self::finish`] to read its rows.
    #[cfg(feature = "oblivious")]
    pub fn start(&mut self, statement: Statement) -> Result<Started> {
        let client = self.dialed.client.clone();
        let mut rows = Box::pin(maybe_done(async move { statement.start(&client).await }.boxed()));
        let _ = rows.as_mut().now_or_never();
        self.send().map(|()| Started(rows))
    }

    #[cfg(feature = "oblivious")]
    pub fn finish(&mut self, Started(mut rows): Started, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let rows = async move {
            rows.as_mut().await;
            rows.as_mut().take_output().unwrap_or_else(|| unreachable!("it is finished once"))
        };
        self.visit(rows, visit)
    }

    /// Runs a statement, and calls `visit` with each row as it arrives.
    pub fn query(&mut self, statement: &Statement, visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let client = self.dialed.client.clone();
        self.visit(statement.start(&client), visit)
    }

    fn visit(
        &mut self,
        rows: impl Future<Output = Result<tokio_postgres::RowStream, tokio_postgres::Error>>,
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let (meter, interrupt) = (self.dialed.meter.clone(), self.waiter.waiting.interrupt.clone());
        self.exchange(async {
            let failed = |cause| from_driver(cause, &meter);
            let mut rows = pin!(rows.await.map_err(failed)?);
            while let Some(row) = rows.try_next().await.map_err(failed)? {
                meter.row_arrived();
                if interrupt() {
                    return Err(interrupted());
                }
                visit(Row(row))?;
            }
            Ok(())
        })
    }
}

// A socket that limits how much the store can send without completing a row.
//
// The driver buffers a message whole, however long the server says that it is.

/// Several times the largest record.
const MAX_ROW_BYTES: usize = 128 << 20;

#[derive(Debug, Default)]
pub struct Meter {
    since_row: AtomicUsize,
    write_blocked: AtomicBool,
    heard: AtomicBool,
}

impl Meter {
    pub fn row_arrived(&self) {
        self.since_row.store(0, Relaxed);
    }

    pub fn is_exceeded(&self) -> bool {
        self.since_row.load(Relaxed) > MAX_ROW_BYTES
    }

    /// Whether the store has sent or taken anything since the last call.
    pub fn take_heard(&self) -> bool {
        self.heard.swap(false, Relaxed)
    }

    /// Whether the last write found the socket full.
    pub fn is_write_blocked(&self) -> bool {
        self.write_blocked.load(Relaxed)
    }
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync + std::fmt::Debug {}

impl Socket for tokio::net::TcpStream {}

impl Socket for tokio::net::UnixStream {}

#[derive(Debug)]
pub struct Metered {
    pub socket: Box<dyn Socket>,
    pub meter: Arc<Meter>,
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.meter.is_exceeded() {
            return Poll::Ready(Err(io::ErrorKind::InvalidData.into()));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        self.meter.since_row.fetch_add(buffer.filled().len() - before, Relaxed);
        self.meter.heard.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.meter.write_blocked.store(written.is_pending(), Relaxed);
        self.meter.heard.fetch_or(written.is_ready(), Relaxed);
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
