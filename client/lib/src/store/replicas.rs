//! Reading from replicas. A probe goes ahead of each read, and gives the server's latency and how far it has got.
//!
//! A replica's answers are checked against what the home has seen, like the primary's. One that fails that, or is
//! behind the primary, is passed over. Only the primary is ever accused.

use super::balance::Balance;
use super::connection::{Connection, Statement, Waiting};
use super::conninfo::StoreAddress;
use super::transaction::{Mode, Pool, Transaction};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::sync::lock;

/// A replica that has replayed a commit this recently counts as up to date. Any other is compared with the primary.
const MOST_LAG: Duration = Duration::from_secs(2);
/// How long the primary's position is remembered, and how long its failure to give one.
const POSITION_LASTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// In seconds. Another server can answer, so none is waited for long.
const CONNECT_TIMEOUT: &str = "2";

const PROBE: &str = "SELECT (CASE WHEN pg_catalog.pg_is_in_recovery() THEN pg_catalog.pg_last_wal_replay_lsn() \
                     ELSE pg_catalog.pg_current_wal_flush_lsn() END - '0/0')::bigint, NOT pg_catalog.pg_is_in_recovery() \
                     OR coalesce(pg_catalog.pg_last_xact_replay_timestamp() > pg_catalog.now() - $1 * interval '1 s', false)";

fn probe() -> Statement {
    Statement::new(PROBE).bind(tokio_postgres::types::Type::FLOAT8, MOST_LAG.as_secs_f64())
}

struct Probed {
    latency: Duration,
    position: i64,
    is_recent: bool,
}

/// A transaction's use of one server.
pub struct Visit {
    at: usize,
    pub pool: Arc<Pool>,
    probed: Arc<Mutex<Option<Probed>>>,
}

impl Visit {
    pub fn probe(&self, connection: &mut Connection) {
        let (start, probed) = (Instant::now(), self.probed.clone());
        connection.ask(probe(), move |row| {
            let (position, is_recent) = (row.get(0).unwrap_or_default(), row.get(1).unwrap_or_default());
            *lock(&probed) = Some(Probed { latency: start.elapsed(), position, is_recent });
        });
    }
}

pub struct Replicas {
    /// The replicas, and then the primary.
    pools: Vec<Arc<Pool>>,
    balance: Mutex<Balance>,
    /// Until when it holds, and the primary's position in its log if it has given one.
    position: Mutex<Option<(Instant, Option<i64>)>>,
}

impl Replicas {
    pub fn of(address: &StoreAddress, waiting: &Waiting) -> Option<Self> {
        let replicas = address.replicas().ok().filter(|replicas| !replicas.is_empty())?;
        let threshold = address.number("overflow_latency").ok()?.map(|millis| Duration::from_millis(millis.into()));
        let balance = Mutex::new(Balance::new(replicas.len(), threshold));
        let pool = |address: StoreAddress| {
            let address = address.with("replicas", "")?.with("connect_timeout", CONNECT_TIMEOUT)?;
            Ok(Pool::new(address, waiting.clone()))
        };
        let pools = replicas.into_iter().chain([address.clone()]).map(pool).collect::<Result<_>>().ok()?;
        Some(Self { pools, balance, position: Mutex::default() })
    }

    /// Until one has been measured, the nearest is the one that lets a client in first.
    fn race(&self) -> Result<()> {
        let present = lock(&self.balance).present(Instant::now());
        if present.len() < 2 || lock(&self.balance).nearest.is_some() {
            return Ok(());
        }
        let addresses: Vec<_> = present.iter().map(|&at| &self.pools[at].address).collect();
        match Connection::open_first(&addresses, self.pools[0].waiting.clone()) {
            Ok((first, connection)) => {
                self.pools[present[first]].take_back(connection);
                lock(&self.balance).nearest = Some(present[first]);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(_) => present.into_iter().for_each(|at| lock(&self.balance).pass_over(at, Instant::now())),
        }
        Ok(())
    }

    /// A connection to the server whose turn it is, with whether it was idle. `None` if no replica can be had.
    pub fn lend(&self) -> Result<Option<(Visit, (Connection, bool))>> {
        self.race()?;
        for _ in &self.pools {
            let Some(at) = lock(&self.balance).choose(Instant::now()) else { break };
            match self.pools[at].lend() {
                Ok(lent) => {
                    return Ok(Some((Visit { at, pool: self.pools[at].clone(), probed: Arc::default() }, lent)));
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(_) => lock(&self.balance).pass_over(at, Instant::now()),
            }
        }
        Ok(None)
    }

    /// While the primary is out of reach, no replica is behind it.
    fn primary_position(&self) -> Option<i64> {
        if let Some((_, position)) = lock(&self.position).filter(|(until, _)| Instant::now() < *until) {
            return position;
        }
        let mut primary = Transaction::new(self.pools.last()?.clone(), Mode::Plain, Ok(()));
        let position = primary.one(probe(), |row| row.get(0)).ok();
        *lock(&self.position) = Some((Instant::now() + POSITION_LASTS[usize::from(position.is_none())], position));
        position
    }

    /// Call after an exchange. It fails if the probe has shown that the server lags.
    pub fn judge(&self, visit: &Visit) -> Result<()> {
        let Some(Probed { latency, position, is_recent }) = lock(&visit.probed).take() else { return Ok(()) };
        if !is_recent && self.primary_position().is_some_and(|primary| position < primary) {
            return Err(Error::new(ErrorKind::Unavailable, "it is behind the primary"));
        }
        lock(&self.balance).observe(visit.at, latency, Instant::now());
        Ok(())
    }

    /// What to report in place of `error`, if that may be the fault of a replica.
    pub fn pass_over(&self, visit: &Visit, error: &Error) -> Option<Error> {
        let is_its = match error.kind() {
            ErrorKind::Unavailable => true,
            // The primary's word is final.
            _ if visit.at + 1 == self.pools.len() => false,
            ErrorKind::Unverified | ErrorKind::Stale | ErrorKind::NeedsUpgrade | ErrorKind::Store => true,
            _ => error.sqlstate().is_some(),
        };
        is_its.then(|| {
            lock(&self.balance).pass_over(visit.at, Instant::now());
            let message = format!("the server at {} is behind, or out of reach", visit.pool.address);
            Error::new(ErrorKind::Unavailable, message).with_hint("Try again, which goes to another.")
        })
    }
}
