//! Which state of the store a scan sees.
//!
//! Each of PostgreSQL's snapshots stands for one of the store's. So all scans of a statement agree,
//! with those of the STABLE functions that it calls. Above READ COMMITTED, so do all of a transaction.

use crate::remote::Remote;
use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, Portal};
use std::cell::RefCell;
use std::rc::{Rc, Weak};
use timecrypt::Snapshot;

struct Entry {
    /// Registered, so that no later one has its address. NULL for the whole transaction.
    local: pg_sys::Snapshot,
    remote: Rc<Remote>,
    snapshot: Weak<Snapshot>,
    /// Holds it between scans, at most until this portal ends.
    kept: Option<(Portal, Rc<Snapshot>)>,
}

thread_local! {
    static ENTRIES: RefCell<Vec<Entry>> = RefCell::default();
    static WATCHED: RefCell<Vec<Portal>> = RefCell::default();
}

unsafe extern "C" {
    static ActivePortal: Portal;
}

/// Ends with a portal, so that an idle transaction holds none open in the store.
struct Watch(Portal);

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHED.with_borrow_mut(|portals| portals.retain(|&portal| portal != self.0));
        ENTRIES.with_borrow_mut(|entries| {
            entries.iter_mut().for_each(|entry| drop(entry.kept.take_if(|(portal, _)| *portal == self.0)));
        });
    }
}

fn key(local: pg_sys::Snapshot) -> pg_sys::Snapshot {
    // SAFETY: reads a variable.
    let is_repeatable = unsafe { pg_sys::XactIsoLevel } >= pg_sys::XACT_REPEATABLE_READ as i32;
    if is_repeatable { std::ptr::null_mut() } else { local }
}

fn find(remote: &Remote, local: pg_sys::Snapshot) -> Option<Rc<Snapshot>> {
    ENTRIES.with_borrow(|entries| {
        let known = entries.iter().filter(|entry| entry.local == local && std::ptr::eq(&*entry.remote, remote));
        // One is busy if an oblivious query's filter on tags calls a function that reads an encrypted table.
        known.filter_map(|entry| entry.snapshot.upgrade()).find(|snapshot| !snapshot.is_busy())
    })
}

/// The state that goes with `local`, which must be in use.
pub unsafe fn of(remote: &Rc<Remote>, local: pg_sys::Snapshot) -> Rc<Snapshot> {
    let mut local = key(local);
    find(remote, local).unwrap_or_else(|| {
        let (snapshot, mut portal) = (Rc::new(remote.client.snapshot()), std::ptr::null_mut());
        if !local.is_null() {
            (local, portal) =
                (pg_sys::RegisterSnapshotOnOwner(local, pg_sys::TopTransactionResourceOwner), ActivePortal);
        }
        if !portal.is_null() && !WATCHED.with_borrow(|portals| portals.contains(&portal)) {
            PgMemoryContexts::For((*portal).portalContext).leak_and_drop_on_delete(Watch(portal));
            WATCHED.with_borrow_mut(|portals| portals.push(portal));
        }
        let kept = Some((portal, snapshot.clone()));
        let entry = Entry { local, remote: remote.clone(), snapshot: Rc::downgrade(&snapshot), kept };
        ENTRIES.with_borrow_mut(|entries| entries.push(entry));
        snapshot
    })
}

/// Whether the statement is a cursor's, whose first row may be fetched much later.
pub fn is_of_cursor() -> bool {
    // SAFETY: the portal that is running is valid, and has a name.
    unsafe { ActivePortal.as_ref().is_some_and(|portal| *portal.name != 0) }
}

/// The present statement's, if it has a connection. To ask for another while holding that would
/// deadlock behind a pooler.
pub fn begun(remote: &Remote) -> Option<Rc<Snapshot>> {
    // SAFETY: both only look at the stack of snapshots.
    let local = unsafe { if pg_sys::ActiveSnapshotSet() { pg_sys::GetActiveSnapshot() } else { std::ptr::null_mut() } };
    find(remote, key(local)).filter(|snapshot| snapshot.has_begun() && !remote.client.is_oblivious())
}

fn release(is_over: impl Fn(Option<&pg_sys::SnapshotData>) -> bool) {
    // SAFETY: an entry's snapshot stays registered, and so valid, until the entry is taken out here.
    unsafe {
        let over: Vec<_> =
            ENTRIES.with_borrow_mut(|entries| entries.extract_if(.., |entry| is_over(entry.local.as_ref())).collect());
        for entry in over {
            pg_sys::UnregisterSnapshotFromOwner(entry.local, pg_sys::TopTransactionResourceOwner);
        }
    }
}

/// Lets go of those whose statements have ended, within a function or a procedure that goes on.
pub fn release_ended() {
    let locals: Vec<_> = ENTRIES.with_borrow(|entries| entries.iter().map(|entry| entry.local.cast_const()).collect());
    release(|local| {
        local.is_some_and(|local| {
            local.active_count == 0
                && local.regd_count as usize == locals.iter().filter(|&&own| std::ptr::eq(own, local)).count()
        })
    });
}

/// Call before a commit, whose changes would wait for their locks in the store.
pub fn release_all() {
    release(|_| true);
}

/// Call when a transaction has ended. After an abort, PostgreSQL takes the registrations back itself.
pub fn forget() {
    drop(ENTRIES.take());
}
