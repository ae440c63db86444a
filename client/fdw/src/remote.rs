//! This backend's clients and open tables.

use crate::error::{self, OrRaise, report};
use crate::{major, oblivious, pg, snapshots};
use pgrx::pg_sys::{self, Oid};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;
use timecrypt::{Client, Error, ErrorKind, Home, Result, StoreAddress, Table};

/// The options of a server and a user mapping. A changed option thus means a new client.
pub type Settings = Vec<(String, String)>;

thread_local! {
    static REMOTES: RefCell<HashMap<Settings, Rc<Remote>>> = RefCell::default();
    /// PostgreSQL stops the statement's timer before it commits, so a commit keeps its own.
    pub static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// One identity at one store.
pub struct Remote {
    pub client: Client,
    is_read_only: bool,
    /// Whether the last commit of rows failed.
    pub has_failed: Cell<bool>,
    /// By foreign table and name in the store.
    tables: RefCell<HashMap<(Oid, String), Table>>,
}

/// Whether to stop waiting for the store.
pub fn is_interrupted() -> bool {
    let flags = [
        &raw const pg_sys::QueryCancelPending,
        &raw const pg_sys::ProcDiePending,
        &raw const pg_sys::ShutdownRequestPending,
    ];
    // SAFETY: plain flags that signal handlers set.
    flags.into_iter().any(|flag| unsafe { flag.read_volatile() } != 0)
        || major::is_transaction_overdue()
        || DEADLINE.get().is_some_and(|deadline| Instant::now() > deadline)
}

/// Raises an error if `user` has no mapping.
pub fn settings(server: Oid, user: Oid) -> Settings {
    // SAFETY: both calls return a valid struct or raise an error.
    unsafe {
        [
            pg::options((*pg_sys::GetForeignServer(server)).options),
            pg::options((*pg_sys::GetUserMapping(user, server)).options),
        ]
        .concat()
    }
}

/// Whether the mapping lends its identity for reading alone.
pub fn is_read_only(settings: &Settings) -> bool {
    pg::option(settings, "read_only") == Some("true")
}

impl Remote {
    /// Calls nothing of PostgreSQL's.
    pub fn open(settings: &Settings) -> Result<Self> {
        // The server's own environment is not the user's, so it has no say.
        let pairs = settings.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let pairs = pairs.filter(|(key, _)| oblivious::is_of_address(key));
        let address = StoreAddress::from_settings(std::iter::once(("application_name", "timecrypt_fdw")).chain(pairs))?;
        let unset = || {
            Error::new(ErrorKind::Local, "it has a passphrase")
                .with_hint("A privileged role sets the user mapping's option \"passphrase_file\" to a file with it.")
        };
        let passphrase = || timecrypt::read_passphrase(pg::option(settings, "passphrase_file").ok_or_else(unset)?);
        let home = Home::open_with(pg::option(settings, "identity").unwrap_or_default(), passphrase)?;
        let client = oblivious::client(Client::interruptible(home, address, is_interrupted), settings)?;
        Ok(Self {
            client,
            is_read_only: is_read_only(settings),
            has_failed: Cell::default(),
            tables: RefCell::default(),
        })
    }

    pub fn of(server: Oid, user: Oid) -> Rc<Self> {
        snapshots::release_ended();
        let settings = settings(server, user);
        if let Some(remote) = REMOTES.with_borrow(|remotes| remotes.get(&settings).cloned()) {
            return remote;
        }
        // SAFETY: reads a variable.
        if unsafe { pg_sys::GetDatabaseEncoding() } != pg_sys::pg_enc::PG_UTF8 as i32 {
            report(error::NOT_SUPPORTED, "timecrypt_fdw needs a database with the encoding UTF8").raise();
        }
        crate::version::check();
        if pg::option(&settings, "identity").is_none() {
            report(error::INSUFFICIENT_PRIVILEGE, "the user mapping names no identity")
                .hint("A privileged role sets its option \"identity\" to a timecrypt home folder.")
                .raise();
        }
        let remote = Rc::new(Self::open(&settings).or_raise());
        REMOTES.with_borrow_mut(|remotes| remotes.insert(settings, remote.clone()));
        remote
    }

    pub fn of_table(relation: Oid, user: Oid) -> Rc<Self> {
        Self::of(pg::foreign_table(relation).0, user)
    }

    /// Call before anything is signed, shared or listed in the identity's name.
    pub fn check_may_act(&self) {
        if self.is_read_only {
            report(error::INSUFFICIENT_PRIVILEGE, "this role's user mapping is only for reading tables").raise();
        }
    }

    pub fn table(&self, relation: Oid, name: &str) -> Table {
        self.try_table(relation, name).or_raise()
    }

    pub fn try_table(&self, relation: Oid, name: &str) -> Result<Table> {
        let key = (relation, name.to_owned());
        if let Some(table) = self.tables.borrow().get(&key) {
            return Ok(table.clone());
        }
        // A snapshot may be older than the table.
        let seen = snapshots::begun(self).and_then(|snapshot| snapshot.table(name).ok()?);
        let table = seen.map_or_else(|| self.client.table(name), Ok)?;
        self.tables.borrow_mut().insert(key, table.clone());
        Ok(table)
    }

    /// Brings what is known of a table up to the state that the present statement sees.
    pub fn refresh(&self, table: &Table) -> Result<()> {
        snapshots::begun(self).map_or_else(|| table.refresh(), |snapshot| snapshot.refresh(table))
    }

    /// Like `or_raise`. If the table has been dropped or reset, the next statement looks it up again.
    pub fn check<T>(&self, result: Result<T>) -> T {
        let is_gone = |error: &Error| match error.kind() {
            // A store would see the new look-up, and learn how an oblivious query ended.
            ErrorKind::Unverified => !self.client.is_oblivious(),
            kind => kind == ErrorKind::NotFound,
        };
        if result.as_ref().is_err_and(is_gone) {
            self.tables.borrow_mut().clear();
        }
        result.or_raise()
    }
}

/// Whether `relation` is a foreign table of this wrapper.
pub fn is_encrypted(relation: Oid) -> bool {
    // SAFETY: each look-up returns a valid struct or raises an error.
    unsafe {
        pg_sys::get_rel_relkind(relation) as u8 == pg_sys::RELKIND_FOREIGN_TABLE
            && is_store(&*pg_sys::GetForeignServer((*pg_sys::GetForeignTable(relation)).serverid))
    }
}

/// Whether it is a server of this wrapper.
pub fn is_store(server: &pg_sys::ForeignServer) -> bool {
    // SAFETY: the look-up returns a valid struct or raises an error.
    unsafe { pg::text((*pg_sys::GetForeignDataWrapper(server.fdwid)).fdwname) == "timecrypt_fdw" }
}
