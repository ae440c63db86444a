//! An open table: its verified state, and the client and sessions through which it reaches the store.

pub mod cache;
pub mod client;
pub mod feeds;
mod owners;
mod reads;
pub mod session;

use client::Client;
use session::Session;
use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::alteration::Key;
use timecrypt_seal::schema::statistics::Declaration;
use timecrypt_seal::schema::{Column, Definition};
use timecrypt_seal::sync::lock;

/// How often to start again when another client got in the way.
pub(crate) const ATTEMPTS: usize = 8;

/// An open table. Clones share what they have verified, and can be used from several threads.
#[derive(Clone)]
pub struct Table(Arc<Inner>);

struct Inner {
    client: Client,
    name: String,
    is_stored: bool,
    /// The longest directory that has been verified, and its definition.
    state: Mutex<State>,
    slabs: Mutex<feeds::KnownSlabs>,
}

#[derive(Clone)]
pub(crate) struct State {
    pub directory: Arc<Directory>,
    pub definition: Arc<Definition>,
}

impl Table {
    /// `definition` stands in until the directory has been read. Without an id, the table is empty
    /// and the store is never asked.
    pub(crate) fn new(
        client: Client,
        name: &str,
        id: Option<Hash>,
        owner: PublicKey,
        definition: Definition,
    ) -> Result<Self> {
        let home = client.home();
        let directory = Directory::new(id.unwrap_or_default(), owner, home.identity().clone(), Some(home.vault()));
        let state = Mutex::new(State { directory: Arc::new(directory), definition: Arc::new(definition) });
        Ok(Self(Arc::new(Inner {
            client,
            name: name.to_owned(),
            is_stored: id.is_some(),
            state,
            slabs: Mutex::default(),
        })))
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.0.is_stored
    }

    pub(crate) fn state(&self) -> State {
        lock(&self.0.state).clone()
    }

    /// Keeps `directory` unless a longer one is known.
    pub(crate) fn advance(&self, directory: &Arc<Directory>) -> Result<()> {
        let mut state = lock(&self.0.state);
        let rank = |of: &Directory| (of.ledger.reset, of.len(), of.check_erasure_key().is_ok());
        if rank(directory) > rank(&state.directory) {
            if directory.ledger.base() != state.directory.ledger.base() || state.directory.check_erasure_key().is_err()
            {
                self.client().home().follow_restatement(directory)?;
                lock(self.client().cache()).forget_before(&directory.table, directory.ledger.base());
            }
            *state = State { definition: directory.definition()?.clone(), directory: directory.clone() };
        }
        Ok(())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The hash of its creator's first key, its name and a salt.
    pub fn id(&self) -> [u8; 32] {
        lock(&self.0.state).directory.table
    }

    /// The present key of its first owner, as of the last exchange with the store.
    pub fn owner(&self) -> PublicKey {
        self.owners().first().copied().unwrap_or(self.creator())
    }

    /// Those of all its owners.
    pub fn owners(&self) -> Vec<PublicKey> {
        self.state().directory.owners.keys()
    }

    /// The key that it is listed under: the first of the identity that made it.
    pub fn creator(&self) -> PublicKey {
        lock(&self.0.state).directory.creator
    }

    /// Whether this identity is one of its owners.
    pub fn is_own(&self) -> bool {
        lock(&self.0.state).directory.keys.is_owner()
    }

    /// The file of this home that has its erasure key, if it is erasable.
    pub fn erasure_key_file(&self) -> Option<std::path::PathBuf> {
        self.state().directory.ledger.erasable.map(|_| self.client().home().erasure_file(&self.id()))
    }

    pub(crate) fn check_own(&self, action: &str) -> Result<()> {
        let refusal = || Error::new(ErrorKind::NotGranted, format!("only the owner of {:?} can {action}", self.name()));
        self.is_own().then_some(()).ok_or_else(refusal)
    }

    /// The fixed size of its chunks.
    pub fn chunk_bytes(&self) -> Option<u32> {
        self.state().definition.chunk_bytes
    }

    /// Whether its chunks are padded so little that their sizes show how much their values vary.
    pub fn has_compact_chunks(&self) -> bool {
        self.state().definition.has_compact_chunks
    }

    /// The length of its windows.
    pub fn window(&self) -> Duration {
        Duration::from_secs(self.state().definition.window.seconds().into())
    }

    /// The length of its epochs.
    pub fn epoch(&self) -> Option<Duration> {
        let seconds = |windows: i64| windows.unsigned_abs().saturating_mul(self.window().as_secs());
        self.state().definition.epoch.map(seconds).map(Duration::from_secs)
    }

    /// Its columns as of the last exchange with the store, in the order of their declaration.
    pub fn columns(&self) -> Vec<Column> {
        self.state().definition.live().map(|attribute| attribute.column.clone()).collect()
    }

    /// Its unique keys, as of the last exchange with the store.
    pub fn keys(&self) -> Vec<Key> {
        self.state().definition.keys.clone()
    }

    /// If a column has lost this name: the one that it has now, unless it has been dropped.
    #[cfg(feature = "internals")]
    pub fn formerly(&self, name: &str) -> Option<Option<String>> {
        let definition = self.state().definition;
        definition.formerly(name).map(|attribute| (!attribute.is_dropped).then(|| attribute.column.name.clone()))
    }

    /// How many streams this identity knows of.
    #[cfg(feature = "internals")]
    pub fn count_streams(&self) -> usize {
        self.state().directory.streams.len()
    }

    /// The bytes that the store says it takes for the table.
    #[cfg(feature = "internals")]
    pub fn stored_bytes(&self) -> Result<i64> {
        if self.is_stored() { Session::new(self.client()).store.size(self.id()) } else { Ok(0) }
    }

    /// Those of [`Self::columns`] that are not drafts, and so keep their kind and role.
    #[cfg(feature = "internals")]
    pub fn settled_columns(&self) -> Vec<Column> {
        let definition = self.state().definition;
        definition.live().filter(|attribute| !attribute.is_draft()).map(|attribute| attribute.column.clone()).collect()
    }

    /// Fetches new columns and streams. Queries, scans and writes do that themselves.
    /// An oblivious client leaves it to its queries, so that its traffic does not show what they are.
    pub fn refresh(&self) -> Result<()> {
        let (reset, read) = (self.state().directory.ledger.reset, || self.refresh_in(&mut Session::new(self.client())));
        read().or_else(|error| if self.state().directory.ledger.reset > reset { read() } else { Err(error) })
    }

    pub(crate) fn refresh_in(&self, session: &mut Session) -> Result<()> {
        if self.client().is_oblivious() && self.state().directory.len() > 0 {
            return Ok(());
        }
        session.heads(self, Vec::new()).map(drop)
    }

    /// Like [`Self::bins`], and says why there are none.
    #[cfg(feature = "internals")]
    pub fn declared_bins(&self, field: &str) -> Result<timecrypt_seal::schema::histogram::Bins> {
        self.state().definition.declared_bins(field)
    }

    /// Its declared statistics that this identity may know of, as of the last exchange with the store.
    pub fn statistics(&self) -> Vec<Declaration> {
        self.state().definition.declarations()
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("name", &self.name()).field("owner", &self.owner()).finish_non_exhaustive()
    }
}

/// For a call that began on the abandoned state. The next one will work.
pub fn just_reset() -> Error {
    Error::new(ErrorKind::Unavailable, "the table has just been reset")
}

impl Table {
    /// After a directory that does not follow the known one: whether that is because of a reset,
    /// which is then taken in.
    pub(crate) fn follows_reset(&self) -> bool {
        thread_local! {
            /// Reading the directory anew can fail in the same way, as often as the store likes.
            static IS_LOOKING: Cell<bool> = const { Cell::new(false) };
        }
        if IS_LOOKING.replace(true) {
            return false;
        }
        let is_reset = self.takes_reset();
        IS_LOOKING.set(false);
        is_reset
    }

    fn takes_reset(&self) -> bool {
        let known = self.state().directory;
        let fresh = Self::new(
            self.client().clone(),
            self.name(),
            Some(known.table),
            known.creator,
            Definition::clone(&self.state().definition),
        );
        let fresh = fresh.and_then(|fresh| fresh.refresh().map(|()| fresh.state().directory));
        fresh.is_ok_and(|fresh| fresh.ledger.reset > known.ledger.reset && self.advance(&fresh).is_ok())
    }
}
