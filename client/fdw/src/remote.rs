//! This backend's clients, their open tables, and which state of a store a scan sees.
//!
//! Each of PostgreSQL's snapshots stands for one of the store's. So all scans of a statement agree,
//! with the scans of the STABLE functions that it calls. Above READ COMMITTED, so do all of a transaction.

use crate::error::{self, OrRaise, report};
use crate::pg::{self, PortalId, Ref, SnapshotId};
use crate::{label, options, version};
use pgrx::pg_sys::{Oid, SnapshotData};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::Instant;
use timecrypt::{Client, Error, ErrorKind, Home, Result, Snapshot, StoreAddress, Table};

/// The options of a server and a user mapping. A changed option thus means a new client.
pub type Settings = pg::Options;

thread_local! {
    static REMOTES: RefCell<HashMap<Settings, Rc<Remote>>> = RefCell::default();
    /// PostgreSQL stops the statement's timer before it commits, so a commit keeps its own.
    pub static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    static SNAPSHOTS: RefCell<Vec<OpenSnapshot>> = RefCell::default();
    /// The portals that have a `PortalWatch`.
    static WATCHED: RefCell<Vec<PortalId>> = RefCell::default();
}

static CACHE_KILOBYTES: GucSetting<i32> = GucSetting::<i32>::new(64 << 10);

pub fn register_cache_size() {
    GucRegistry::define_int_guc(
        c"timecrypt.cache_size",
        c"Memory that a session keeps verified results in, for each identity.",
        c"0 turns the cache off.",
        &CACHE_KILOBYTES,
        0,
        i32::MAX,
        GucContext::Userset,
        GucFlags::UNIT_KB,
    );
}

fn cache_bytes() -> usize {
    (CACHE_KILOBYTES.get() as usize) << 10
}

/// One identity at one store.
pub struct Remote {
    pub client: Client,
    pub is_read_only: bool,
    /// Whether the last commit of rows failed.
    pub has_failed: Cell<bool>,
    tables: RefCell<HashMap<Oid, Opened>>,
}

/// A table with its name in the store and the revision of its label.
type Opened = (String, Option<String>, Table);

/// Whether to stop waiting for the store.
pub fn is_interrupted() -> bool {
    pg::has_interrupt() || DEADLINE.get().is_some_and(|deadline| Instant::now() > deadline)
}

/// Raises an error if `user` has no mapping.
pub fn settings(server: Oid, user: Oid) -> Settings {
    [pg::server_options(server), pg::mapping_options(user, server)].concat()
}

pub fn is_oblivious(settings: &Settings) -> bool {
    pg::option(settings, "oblivious") == Some("true")
}

/// The store whose options `name_of` picks and names. The server's own environment is not the user's, so it has no say.
fn address(settings: &Settings, name_of: impl Fn(&str) -> Option<&str>) -> Result<StoreAddress> {
    let pairs = settings.iter().filter_map(|(key, value)| Some((name_of(key)?, value.as_str())));
    StoreAddress::from_settings(std::iter::once(("application_name", "timecrypt_fdw")).chain(pairs))
}

/// Whether the mapping lends its identity for reading alone.
pub fn is_read_only(settings: &Settings) -> bool {
    pg::option(settings, "read_only") == Some("true")
}

impl Remote {
    /// Calls nothing of PostgreSQL's.
    pub fn open(settings: &Settings) -> Result<Self> {
        let first = address(settings, |name| options::is_of_address(name).then_some(name))?;
        let unset = || {
            Error::new(ErrorKind::Local, "it has a passphrase")
                .with_hint("A privileged role sets the user mapping's option \"passphrase_file\" to a file with it.")
        };
        let passphrase = || timecrypt::read_passphrase(pg::option(settings, "passphrase_file").ok_or_else(unset)?);
        let folder = pg::option(settings, "identity").unwrap_or_default();
        let home = Home::open_with(folder, passphrase)?;
        let mut client = Client::interruptible(home, first, is_interrupted).lent();
        if is_oblivious(settings) {
            let batch_pages = pg::option(settings, "batch_pages").map(|pages| pages.parse().unwrap_or(0));
            client = client.oblivious(address(settings, options::of_second)?, batch_pages)?;
        }
        Ok(Self {
            client,
            is_read_only: is_read_only(settings),
            has_failed: Cell::default(),
            tables: RefCell::default(),
        })
    }

    pub fn of(server: Oid, user: Oid) -> Rc<Self> {
        release_ended_snapshots();
        let settings = settings(server, user);
        // A session follows a rotation of its identity, once no transaction has rows or a snapshot under the old one.
        let is_current = |remote: &&Rc<Self>| Rc::strong_count(remote) > 1 || !remote.client.home().is_replaced();
        if let Some(remote) = REMOTES.with_borrow(|remotes| remotes.get(&settings).filter(is_current).cloned()) {
            remote.begin_use();
            return remote;
        }
        if !pg::is_utf8() {
            report(error::NOT_SUPPORTED, "timecrypt_fdw needs a database with the encoding UTF8").raise();
        }
        version::check();
        if pg::option(&settings, "identity").is_none() {
            report(error::INSUFFICIENT_PRIVILEGE, "the user mapping names no identity")
                .hint("A privileged role sets its option \"identity\" to a timecrypt home folder.")
                .raise();
        }
        let remote = Rc::new(Self::open(&settings).or_raise());
        remote.begin_use();
        REMOTES.with_borrow_mut(|remotes| remotes.insert(settings, remote.clone()));
        remote
    }

    fn begin_use(&self) {
        self.client.set_cache_size(cache_bytes());
        error::report_to(self.client.home().health());
    }

    pub fn of_table(relation: Oid, user: Oid) -> Rc<Self> {
        Self::of(label::server_in(&label::options(relation)), user)
    }

    /// Call before anything is signed, shared or listed in the identity's name.
    pub fn check_may_act(&self) {
        if self.is_read_only {
            report(error::INSUFFICIENT_PRIVILEGE, "this role's user mapping is only for reading tables").raise();
        }
    }

    /// The store's table that `relation` shows.
    pub fn table(&self, relation: Oid) -> Result<Table> {
        let options = label::options(relation);
        let name = pg::option(&options, "table_name").map_or_else(|| pg::relation_name(relation), str::to_owned);
        let revision = pg::option(&options, "revision").map(str::to_owned);
        if let Some((.., table)) = self.tables.borrow().get(&relation).filter(|(n, r, _)| (n, r) == (&name, &revision))
        {
            return Ok(table.clone());
        }
        // A snapshot may be older than the table.
        let seen = self.begun_snapshot().and_then(|snapshot| snapshot.table(&name).ok()?);
        let table = seen.map_or_else(|| self.client.table(&name), Ok)?;
        self.tables.borrow_mut().insert(relation, (name, revision, table.clone()));
        Ok(table)
    }

    /// Brings what is known of a table up to the state that the present statement sees.
    pub fn refresh(&self, table: &Table) -> Result<()> {
        self.begun_snapshot().map_or_else(|| table.refresh(), |snapshot| snapshot.refresh(table))
    }

    /// Like `or_raise`. If the table has been dropped or reset, the next statement looks it up again.
    pub fn check<T>(&self, result: Result<T>) -> T {
        let is_gone = |error: &Error| match error.kind() {
            // A store would see the new look-up, and learn how an oblivious query ended.
            ErrorKind::Unverified => !self.client.is_oblivious(),
            kind => kind == ErrorKind::NotFound,
        };
        if result.as_ref().is_err_and(is_gone) {
            self.forget_tables();
            error::report_to(self.client.home().health());
        }
        result.or_raise()
    }

    pub fn forget_tables(&self) {
        self.tables.borrow_mut().clear();
    }

    /// The state of the store that goes with one of PostgreSQL's snapshots.
    pub fn snapshot(self: &Rc<Self>, local: Ref<'_, SnapshotData>) -> Rc<Snapshot> {
        let local = Some(local).filter(|_| !pg::has_one_snapshot());
        self.find_snapshot(local.map(|local| local.id())).unwrap_or_else(|| {
            let snapshot = Rc::new(self.client.snapshot());
            let local = local.map(|local| local.register());
            let portal = local.and(pg::active_portal());
            if let Some(portal) = portal.filter(|portal| !WATCHED.with_borrow(|portals| portals.contains(portal))) {
                pg::drop_with_active_portal(PortalWatch(portal));
                WATCHED.with_borrow_mut(|portals| portals.push(portal));
            }
            let kept = Some((portal, snapshot.clone()));
            let open = OpenSnapshot { local, remote: self.clone(), snapshot: Rc::downgrade(&snapshot), kept };
            SNAPSHOTS.with_borrow_mut(|snapshots| snapshots.push(open));
            snapshot
        })
    }

    fn find_snapshot(&self, local: Option<SnapshotId>) -> Option<Rc<Snapshot>> {
        SNAPSHOTS.with_borrow(|snapshots| {
            let known = snapshots.iter().filter(|open| open.local == local && std::ptr::eq(&*open.remote, self));
            // A snapshot is busy if an oblivious query's filter on tags calls a function that reads an encrypted table.
            known.filter_map(|open| open.snapshot.upgrade()).find(|snapshot| !snapshot.is_busy())
        })
    }

    /// The present statement's snapshot, if that has a connection. To ask for a second connection while
    /// holding one would deadlock behind a pooler.
    fn begun_snapshot(&self) -> Option<Rc<Snapshot>> {
        let local = SnapshotId::active().filter(|_| !pg::has_one_snapshot());
        self.find_snapshot(local).filter(|snapshot| snapshot.has_begun() && !self.client.is_oblivious())
    }
}

/// A snapshot of a store, and the snapshot of PostgreSQL's that it goes with.
struct OpenSnapshot {
    /// Registered while it is here. `None` for the whole transaction.
    local: Option<SnapshotId>,
    remote: Rc<Remote>,
    snapshot: Weak<Snapshot>,
    /// Holds the store's snapshot between scans, at most until this portal ends.
    kept: Option<(Option<PortalId>, Rc<Snapshot>)>,
}

/// Ends with a portal, so that an idle transaction holds no snapshot open in the store.
struct PortalWatch(PortalId);

impl Drop for PortalWatch {
    fn drop(&mut self) {
        WATCHED.with_borrow_mut(|portals| portals.retain(|&portal| portal != self.0));
        SNAPSHOTS.with_borrow_mut(|snapshots| {
            snapshots.iter_mut().for_each(|open| drop(open.kept.take_if(|(portal, _)| *portal == Some(self.0))));
        });
    }
}

fn release(is_over: impl Fn(Option<SnapshotId>) -> bool) {
    let over: Vec<_> = SNAPSHOTS.with_borrow_mut(|all| all.extract_if(.., |open| is_over(open.local)).collect());
    over.into_iter().filter_map(|open| open.local).for_each(SnapshotId::unregister);
}

/// Lets go of the snapshots whose statements have ended, within a function or a procedure that goes on.
fn release_ended_snapshots() {
    release(|local| local.is_some_and(SnapshotId::is_unused));
}

/// Call before a commit, whose changes would wait for the snapshots' locks in the store.
pub fn release_snapshots() {
    release(|_| true);
}

/// Call when a transaction has ended. After an abort, PostgreSQL takes the registrations back itself.
pub fn forget_snapshots() {
    drop(SNAPSHOTS.take());
}
