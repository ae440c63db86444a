//! A client: one identity at one store, and its connections.

use super::Table;
use super::cache::{Cache, DEFAULT_BYTES};
use super::session::{Session, Snapshot};
use crate::home::Home;
use crate::store::connection::Waiting;
use crate::store::conninfo::StoreAddress;
use crate::store::transaction::Pool;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::sync::lock;

/// How an oblivious client answers a query.
pub(crate) trait Concealer: Send + Sync {
    /// Calls `read` with the number of each round, perhaps several times, and with a [`Source`](super::session::Source)
    /// in `session` that tells no store what it is asked. A round's last call is the one that counts.
    fn run(
        &self,
        at: (&Table, &mut Session),
        max_age: Option<Duration>,
        rounds: &[Round],
        read: &mut dyn FnMut(&mut Session, usize) -> Result<()>,
    ) -> Result<Concealed>;
}

/// What a round of a [`Concealer`] reads from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Round {
    /// The extremes of buckets or of records, which are quicker to scan.
    Index,
    Whole,
}

/// What a [`Concealer`] really read.
pub(crate) struct Concealed {
    pub requests: u64,
    pub bytes: u64,
    pub as_of: Option<Timestamp>,
    /// Whether the query asked for streams that are newer than what answered it.
    pub lacks_streams: bool,
}

/// One identity at one store. It connects when it needs to, and again after the store restarts.
/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    home: Arc<Home>,
    pool: Arc<Pool>,
    concealer: Option<Arc<dyn Concealer>>,
    cache: Arc<Mutex<Cache>>,
    is_lent: bool,
}

fn cache_of(bytes: usize) -> Arc<Mutex<Cache>> {
    Arc::new(Mutex::new(Cache::new(bytes)))
}

impl Client {
    /// A client that waits for the store as long as it takes.
    pub fn new(home: Home, address: StoreAddress) -> Self {
        Self::interruptible(home, address, || false)
    }

    /// A client that calls `interrupt` many times a second while it waits for the store. If that
    /// returns true, the call fails with [`ErrorKind::Interrupted`].
    pub fn interruptible(
        home: Home,
        address: StoreAddress,
        interrupt: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        let waiting = Waiting { interrupt: Arc::new(interrupt), ..Waiting::default() };
        Self(Arc::new(Inner {
            home: home.into(),
            pool: Pool::new(address, waiting),
            concealer: None,
            cache: cache_of(DEFAULT_BYTES),
            is_lent: false,
        }))
    }

    /// A client that calls `tell` with the store's address when that has been silent for ten seconds,
    /// once in each such wait.
    #[must_use]
    pub fn on_silence(&self, tell: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let waiting = Waiting { on_silence: Arc::new(tell), ..self.0.pool.waiting.clone() };
        Self(Arc::new(Inner { pool: Pool::new(self.address().clone(), waiting), ..Inner::clone(&self.0) }))
    }

    /// The client for the default home and the store in `TIMECRYPT_STORE` or the `PG*` variables.
    pub fn from_environment() -> Result<Self> {
        let address = StoreAddress::parse(&std::env::var("TIMECRYPT_STORE").unwrap_or_default())?;
        Ok(Self::new(Home::open(Home::default_folder()?)?, address))
    }

    /// A client for another home that shares this one's connections, and so its role in the store.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn with_home(&self, home: Home) -> Self {
        self.for_home(home)
    }

    /// A client that acts for a gateway's role, and so keeps away from what the gateway has saved of itself.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn lent(&self) -> Self {
        Self(Arc::new(Inner { is_lent: true, ..Inner::clone(&self.0) }))
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.0.is_lent
    }

    pub(crate) fn for_home(&self, home: Home) -> Self {
        Self(Arc::new(Inner {
            home: home.into(),
            cache: cache_of(lock(self.cache()).capacity),
            ..Inner::clone(&self.0)
        }))
    }

    /// This identity at another store.
    #[cfg(feature = "oblivious")]
    pub(crate) fn at(&self, address: StoreAddress) -> Self {
        Self(Arc::new(Inner {
            pool: Pool::new(address, self.0.pool.waiting.clone()),
            concealer: None,
            cache: cache_of(0),
            ..Inner::clone(&self.0)
        }))
    }

    #[cfg(feature = "oblivious")]
    pub(crate) fn with_concealer(&self, concealer: impl Concealer + 'static) -> Self {
        Self(Arc::new(Inner { concealer: Some(Arc::new(concealer)), cache: cache_of(0), ..Inner::clone(&self.0) }))
    }

    pub(crate) fn concealer(&self) -> Option<&dyn Concealer> {
        self.0.concealer.as_deref()
    }

    /// Sets how much memory it and its clones may use for what they have opened, so that a read which comes
    /// again fetches only what has changed. The default is 64 MiB, and 0 empties the cache and turns it off.
    pub fn set_cache_size(&self, bytes: usize) {
        lock(self.cache()).resize(if self.is_oblivious() { 0 } else { bytes });
    }

    /// A client that has the store show everything anew.
    pub(crate) fn without_cache(&self) -> Self {
        Self(Arc::new(Inner { cache: cache_of(0), ..Inner::clone(&self.0) }))
    }

    pub(super) fn cache(&self) -> &Mutex<Cache> {
        &self.0.cache
    }

    /// Its identity.
    pub fn home(&self) -> &Home {
        &self.0.home
    }

    pub(crate) fn address(&self) -> &StoreAddress {
        &self.0.pool.address
    }

    pub(super) fn pool(&self) -> &Arc<Pool> {
        &self.0.pool
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        (self.0.pool.waiting.interrupt)()
    }

    /// A state of the store that several reads can share. It is fixed by the first of them.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self)
    }

    pub(crate) fn store_name(&self) -> String {
        self.address().to_string()
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client")
            .field("identity", &self.home().public_key())
            .field("store", &self.store_name())
            .finish_non_exhaustive()
    }
}

pub(crate) fn not_oblivious(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::NotOblivious, "this cannot be answered obliviously").with_detail(detail)
}

impl Client {
    /// Whether its queries are oblivious.
    pub fn is_oblivious(&self) -> bool {
        self.concealer().is_some()
    }

    /// A change names its streams to the store.
    pub(crate) fn check_may_change(&self) -> Result<()> {
        if self.is_oblivious() { Err(not_oblivious("An oblivious client changes nothing in a store.")) } else { Ok(()) }
    }
}
