//! An encrypted table: its signed state, and changes to its definition.

pub mod amendment;
pub mod ciphers;
pub mod definition;
pub mod directory;
pub mod filter;
pub mod freshness;
mod index;
pub mod keyring;
pub mod ledger;
pub mod log;
pub mod reset;
pub mod stream;
pub mod terms;
pub mod token;

use crate::client::Client;
use crate::crypto::identity::PublicKey;
use crate::derived::Declaration;
use crate::error::{Error, ErrorKind, Result};
use crate::session::Session;
use crate::store::connection::Statement;
use crate::sync::lock;
use amendment::Amendment;
use definition::{Column, Definition, Role};
use directory::Directory;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stream::Stream;
use timecrypt_core::ids::Hash;
use tokio_postgres::types::Type;

/// How often to start again when another client got in the way.
pub(crate) const ATTEMPTS: usize = 8;

/// What a role of the store may do with a table. Reading ciphertext opens nothing without keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    None,
    /// Read it.
    Read,
    /// Read it and append batches.
    Append,
}

/// An open table. Clones share what they have verified, and can be used from several threads.
#[derive(Clone)]
pub struct Table(Arc<Inner>);

struct Inner {
    client: Client,
    name: String,
    is_stored: bool,
    /// The longest directory that has been verified, and its definition.
    state: Mutex<State>,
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
        let directory = Directory::new(id.unwrap_or_default(), owner, client.home().identity().clone())?;
        let state = Mutex::new(State { directory: Arc::new(directory), definition: Arc::new(definition) });
        Ok(Self(Arc::new(Inner { client, name: name.to_owned(), is_stored: id.is_some(), state })))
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
        if (directory.ledger.reset, directory.len()) > (state.directory.ledger.reset, state.directory.len()) {
            *state = State { definition: directory.definition()?.clone(), directory: directory.clone() };
        }
        Ok(())
    }

    /// A call of the store's `function`, whose first argument is this table's id.
    pub(crate) fn call(&self, function: &str) -> Statement {
        Statement::new(format!("SELECT * FROM timecrypt.{function}")).bytes(self.id())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The hash of its owner's key, its name and a salt.
    pub fn id(&self) -> [u8; 32] {
        lock(&self.0.state).directory.table
    }

    /// Its owner.
    pub fn owner(&self) -> PublicKey {
        lock(&self.0.state).directory.owner
    }

    /// Whether this identity is its owner.
    pub fn is_own(&self) -> bool {
        self.owner() == self.client().home().public_key()
    }

    pub(crate) fn check_own(&self, action: &str) -> Result<()> {
        let refusal = || Error::new(ErrorKind::NotGranted, format!("only the owner of {:?} can {action}", self.name()));
        self.is_own().then_some(()).ok_or_else(refusal)
    }

    /// The fixed size of its chunks.
    pub fn chunk_bytes(&self) -> Option<u32> {
        self.state().definition.chunk_bytes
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
        self.state().definition.slots.iter().map(|slot| slot.column.clone()).collect()
    }

    /// Those of [`Self::columns`] that are not drafts, and so keep their kind and role.
    #[cfg(feature = "internals")]
    pub fn settled_columns(&self) -> Vec<Column> {
        self.state().definition.settled().into_iter().map(|slot| slot.column.clone()).collect()
    }

    /// The streams that this identity can read, as of the last exchange with the store. Some may
    /// have no rows.
    pub fn streams(&self) -> Vec<Arc<Stream>> {
        let directory = self.state().directory;
        let reach = crate::read::reach::Reach::of(&directory);
        directory.streams.iter().filter(|stream| reach.holds(stream.id)).cloned().collect()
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

    /// Adds the tags and fields that it lacks. They are NULL in the rows that it has.
    pub fn add_columns(&self, columns: &[Column]) -> Result<()> {
        self.redefine(columns, false)
    }

    /// Like [`Self::add_columns`], but a draft's kind and role can change until it has a value.
    #[cfg(feature = "internals")]
    pub fn add_drafts(&self, columns: &[Column]) -> Result<()> {
        self.redefine(columns, true)
    }

    fn redefine(&self, columns: &[Column], as_drafts: bool) -> Result<()> {
        self.change_definition("add columns to it", |definition| definition.with(columns, as_drafts))
    }

    /// Its declared statistics, as of the last exchange with the store.
    pub fn statistics(&self) -> Vec<Declaration> {
        self.state().definition.declarations()
    }

    /// Declares statistics, and computes them for the rows that still have their points. If that is
    /// cut short, [`Self::maintain`] does the rest.
    pub fn add_statistics(&self, declarations: &[Declaration]) -> Result<()> {
        self.refresh()?;
        self.change_definition("add statistics to it", |definition| definition.with_statistics(declarations))?;
        self.backfill()
    }

    pub(crate) fn change_definition(
        &self,
        action: &str,
        change: impl Fn(&Definition) -> Result<Definition>,
    ) -> Result<()> {
        let mut failure = Error::new(ErrorKind::Unavailable, "other clients keep changing the table's columns");
        for _ in 0..ATTEMPTS {
            let before = self.state().definition;
            let definition = change(&before)?;
            if definition == *before {
                return Ok(());
            }
            self.check_own(action)?;
            if !definition.keeps_promises(Some(&before)) {
                let message =
                    "an append-only table cannot have a retention policy, be rolled up or get a longer grace period";
                return Err(Error::new(ErrorKind::NotGranted, message));
            }
            match self.replace_definition(&before, &definition) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                // The store has chosen between this and a refresh of the rollups, which a new column rebuilds.
                Err(error) if error.kind() == ErrorKind::Unavailable && error.sqlstate().is_some() => failure = error,
                Err(error) => return Err(error),
            }
        }
        Err(failure)
    }

    /// False if the definition is no longer `before`.
    fn replace_definition(&self, before: &Definition, definition: &Definition) -> Result<bool> {
        let mut session = Session::writing(self.client());
        if definition.width() > before.width() {
            session.queue(bind_columns(self.call("add_columns($1, $2, $3)"), definition, before.width()))?;
        }
        session.queue(self.call("lock_streams($1, '{}', with_directory => true)"))?;
        session.heads(self, Vec::new())?;
        let now = self.state();
        if *now.definition != *before {
            return Ok(false);
        }
        let mut amendment = Amendment::new(now.directory)?;
        amendment.define(definition)?;
        self.commit_definition(session, amendment).map(|()| true)
    }

    /// Appends `amendment` to the directory, unless that has grown meanwhile.
    pub(crate) fn commit_definition(&self, mut session: Session, mut amendment: Amendment) -> Result<()> {
        amendment.queue(self, &mut session)?;
        session.drain()?;
        session.commit()?;
        self.refresh()?;
        let is_there = self.state().directory.hash_at(amendment.directory.len()) == Some(amendment.directory.tip());
        crate::error::verify(is_there, "The store took a definition and does not show it.")
    }

    /// Issues the store's ordinary GRANTs that give `role` this access, and no more.
    pub fn set_access(&self, role: &str, access: Access) -> Result<()> {
        self.change_access("set_access($1, $2, $3)", role, access)
    }

    /// Like [`Self::set_access`], but takes nothing away: a role that appends goes on doing so.
    pub fn add_access(&self, role: &str, access: Access) -> Result<()> {
        self.change_access("add_access($1, $2, $3)", role, access)
    }

    fn change_access(&self, function: &str, role: &str, access: Access) -> Result<()> {
        let access = ["none", "read", "append"][access as usize];
        let call = self.call(function).bind(Type::NAME, role.to_owned()).bind(Type::TEXT, access);
        Session::new(self.client()).execute(call)
    }
}

/// Binds the names of the columns from id `first` on, and whether each has digests.
pub(crate) fn bind_columns(statement: Statement, definition: &Definition, first: u16) -> Statement {
    let added = definition.numbered().into_iter().filter(|slot| slot.id.0 >= first);
    let describe = |slot: &definition::Slot| {
        ((slot.column.role == Role::Field).then(|| slot.column.name.clone()), slot.has_digests())
    };
    let (names, summed): (Vec<_>, Vec<_>) = added.map(describe).unzip();
    statement.bind(Type::TEXT_ARRAY, names).bind(Type::BOOL_ARRAY, summed)
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("name", &self.name()).field("owner", &self.owner()).finish_non_exhaustive()
    }
}
