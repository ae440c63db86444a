//! A client: one identity at one store, and its connections.

use crate::error::Result;
use crate::home::Home;
use crate::oblivious::Second;
use crate::session::Snapshot;
use crate::store::connection::{Connection, Waiting};
use crate::store::conninfo::StoreAddress;
use crate::sync::lock;
use std::sync::{Arc, Mutex};

const IDLE_CONNECTIONS: usize = 4;

/// One identity at one store. It connects when it needs to, and again after the store restarts.
/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    home: Arc<Home>,
    address: StoreAddress,
    waiting: Waiting,
    idle: Arc<Mutex<Vec<Connection>>>,
    second: Option<Arc<Second>>,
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
        Self(Arc::new(Inner {
            home: home.into(),
            address,
            waiting: Waiting { interrupt: Arc::new(interrupt), ..Waiting::default() },
            idle: Arc::default(),
            second: None,
        }))
    }

    /// A client that calls `tell` with the store's address when that has been silent for ten seconds,
    /// once in each such wait.
    #[must_use]
    pub fn on_silence(&self, tell: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let waiting = Waiting { on_silence: Arc::new(tell), ..self.0.waiting.clone() };
        Self(Arc::new(Inner { waiting, idle: Arc::default(), ..Inner::clone(&self.0) }))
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
        Self(Arc::new(Inner { home: home.into(), ..Inner::clone(&self.0) }))
    }

    /// This identity at another store.
    pub(crate) fn at(&self, address: StoreAddress) -> Self {
        Self(Arc::new(Inner { address, idle: Arc::default(), second: None, ..Inner::clone(&self.0) }))
    }

    pub(crate) fn with_second(&self, second: Second) -> Self {
        Self(Arc::new(Inner { second: Some(Arc::new(second)), ..Inner::clone(&self.0) }))
    }

    pub(crate) fn second(&self) -> Option<&Second> {
        self.0.second.as_deref()
    }

    /// Its identity.
    pub fn home(&self) -> &Home {
        &self.0.home
    }

    pub(crate) fn address(&self) -> &StoreAddress {
        &self.0.address
    }

    pub(crate) fn idle_connection(&self) -> Option<Connection> {
        lock(&self.0.idle).pop()
    }

    pub(crate) fn new_connection(&self) -> Result<Connection> {
        Connection::open(&self.0.address, self.0.waiting.clone())
    }

    pub(crate) fn release(&self, connection: Connection) {
        let mut idle = lock(&self.0.idle);
        if connection.is_sound() && idle.len() < IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        (self.0.waiting.interrupt)()
    }

    /// A state of the store that several reads can share. It is fixed by the first of them.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self)
    }

    pub(crate) fn store_name(&self) -> String {
        self.0.address.to_string()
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
