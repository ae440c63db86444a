//! What the current transaction has done to encrypted tables. It reaches the store at pre-commit.
//!
//! Rows and changes wait in a spool, which bounds their memory and lets the transaction's own scans see them.
//! No lock is held in the store meanwhile, and rolling back needs no network.

use crate::commit::{self, Step};
use crate::error::{self, OrRaise, report};
use crate::modify::OpenEdit;
use crate::remote::{DEADLINE, Remote};
use crate::shape::{Declared, Shape};
use crate::{pg, snapshots};
use pgrx::pg_sys::{self, CommandId, Oid, SubTransactionId, SubXactEvent, XactEvent};
use pgrx::prelude::*;
use std::cell::RefCell;
use std::ffi::c_void;
use std::rc::Rc;
use timecrypt::{Column, ErrorKind, Mark, Spool, Table};

/// A change to the tables of a store.
#[derive(Clone)]
pub enum Change {
    Create(Oid),
    /// Its columns or their comments changed.
    Alter(Oid),
    Drop(Rc<Remote>, String),
}

/// One table's rows.
pub struct Pending {
    relation: Oid,
    remote: Rc<Remote>,
    pub spool: Spool,
    /// Where in the spool each command's rows begin.
    commands: Vec<(CommandId, SubTransactionId, Mark)>,
    /// Of the statements that are running.
    pub edits: Vec<Rc<RefCell<OpenEdit>>>,
    /// How many of the spool's streams are known to be writable.
    checked: usize,
}

impl Pending {
    /// Call before each row.
    #[inline]
    pub fn enter(&mut self, command: CommandId, subtransaction: SubTransactionId) {
        if self.commands.last().is_none_or(|&(c, s, _)| (c, s) != (command, subtransaction)) {
            let mark = if self.commands.is_empty() { Mark::START } else { self.spool.mark() };
            self.commands.push((command, subtransaction, mark));
        }
    }

    /// Call when a statement has given its rows, so that it fails where the commit would for good.
    pub fn check_ahead(&mut self, table: &Table) {
        // SAFETY: this only looks at the state of the transaction.
        if !unsafe { pg_sys::IsTransactionBlock() } || creates(self.relation) || self.commands.is_empty() {
            return;
        }
        // Only the store knows of a table that was dropped, or of a privilege that was taken.
        let probed = if self.checked == 0 && self.remote.has_failed.get() { table.probe_write() } else { Ok(()) };
        match probed.and_then(|()| table.check_write(&self.spool, self.checked)) {
            Err(error) if error.is_temporary() || matches!(error.kind(), ErrorKind::Unverified | ErrorKind::Local) => {}
            checked => self.remote.check(checked),
        }
        self.checked = self.spool.streams();
    }

    /// The end of the rows that a snapshot taken at `command` sees.
    pub fn visible_at(&self, command: CommandId) -> Mark {
        self.commands.iter().find(|&&(later, ..)| later >= command).map_or(Mark::END, |&(.., mark)| mark)
    }
}

#[derive(Default)]
struct Transaction {
    changes: Vec<(SubTransactionId, Oid, Change)>,
    pending: Vec<(Oid, Rc<Remote>, Rc<RefCell<Pending>>)>,
}

impl Transaction {
    /// Unless a statement is still filling it, an empty spool goes, and the columns that it had.
    fn drop_empty_spools(&mut self) {
        self.pending.retain(|(.., pending)| Rc::strong_count(pending) > 1 || !pending.borrow().commands.is_empty());
    }
}

thread_local! {
    static TRANSACTION: RefCell<Transaction> = RefCell::default();
}

/// PostgreSQL looks for a serialization failure only after the store has committed, and a client
/// answers one by sending its rows again.
pub fn check_may_change(remote: &Remote) {
    remote.check_may_act();
    // SAFETY: reads a variable.
    if unsafe { pg_sys::XactIsoLevel } == pg_sys::XACT_SERIALIZABLE as i32 {
        report(error::NOT_SUPPORTED, "cannot change an encrypted table in a SERIALIZABLE transaction")
            .hint("Use REPEATABLE READ or READ COMMITTED.")
            .raise();
    }
}

pub fn record(change: Change) {
    let subtransaction = pg::subtransaction();
    TRANSACTION.with_borrow_mut(|transaction| transaction.changes.push((subtransaction, pg::current_user(), change)));
}

/// For a function that takes effect in the store at once, and so could not be rolled back.
pub fn check_immediate(function: &str) {
    let name = pg::c_text(&format!("timecrypt.{function}()"));
    // SAFETY: both only look at the state of the transaction, and may raise an error.
    unsafe {
        pg_sys::PreventCommandIfReadOnly(name);
        pg_sys::PreventInTransactionBlock(true, name);
    }
}

fn has_change(matches: impl Fn(&Change) -> bool) -> bool {
    TRANSACTION.with_borrow(|transaction| transaction.changes.iter().any(|(.., change)| matches(change)))
}

/// Whether this transaction is to create the encrypted table behind `relation`.
pub fn creates(relation: Oid) -> bool {
    has_change(|change| matches!(change, Change::Create(created) if *created == relation))
}

pub fn drops(remote: &Rc<Remote>, name: &str) -> bool {
    has_change(|change| matches!(change, Change::Drop(at, dropped) if Rc::ptr_eq(at, remote) && dropped == name))
}

/// The rows that this transaction has for a table.
pub fn pending(relation: Oid, remote: &Rc<Remote>) -> Option<Rc<RefCell<Pending>>> {
    TRANSACTION.with_borrow_mut(|transaction| {
        transaction.drop_empty_spools();
        transaction
            .pending
            .iter()
            .find(|(of, at, _)| *of == relation && Rc::ptr_eq(at, remote))
            .map(|(.., pending)| pending.clone())
    })
}

/// Lets a trigger's or a function's `command` see what the statements around it have changed so far.
pub fn catch_up(pending: &RefCell<Pending>, command: CommandId) {
    // It is in use while a filter on tags runs, and then the scan that has it has caught up.
    let Ok(mut pending) = pending.try_borrow_mut() else { return };
    for edit in pending.edits.clone().iter().filter(|edit| edit.borrow().command < command) {
        edit.borrow_mut().apply(&mut pending);
    }
}

pub fn spooled_columns(relation: Oid, remote: &Rc<Remote>) -> Vec<Column> {
    pending(relation, remote).map(|pending| pending.borrow().spool.columns().cloned().collect()).unwrap_or_default()
}

pub fn start_writing(shape: &Shape) -> Rc<RefCell<Pending>> {
    let (relation, remote) = (shape.relation, &shape.remote);
    crate::oblivious::refuse_writes(shape);
    check_may_change(remote);
    pending(relation, remote).unwrap_or_else(|| {
        // If the second commit failed, the first could not be taken back.
        if TRANSACTION.with_borrow(|transaction| transaction.pending.iter().any(|(_, at, _)| !Rc::ptr_eq(at, remote))) {
            report(error::NOT_SUPPORTED, "cannot write through two identities or stores in one transaction")
                .hint("Commit the rows of one before writing those of the other.")
                .raise();
        }
        let pending = Pending {
            relation,
            remote: remote.clone(),
            spool: Spool::new(&[]).or_raise(),
            commands: Vec::new(),
            edits: Vec::new(),
            checked: 0,
        };
        let pending = Rc::new(RefCell::new(pending));
        TRANSACTION
            .with_borrow_mut(|transaction| transaction.pending.push((relation, remote.clone(), pending.clone())));
        pending
    })
}

fn exists(relation: Oid) -> bool {
    !pg::relation_name(relation).is_empty()
}

/// The transaction must still hold the lock that the change took.
unsafe fn step(user: Oid, change: &Change) -> Option<(Rc<Remote>, Step)> {
    match *change {
        Change::Drop(ref remote, ref name) => Some((remote.clone(), Step::Drop(name.clone()))),
        Change::Create(relation) if exists(relation) => {
            let remote = Remote::of_table(relation, user);
            let spooled =
                pending(relation, &remote).map(|pending| pending.borrow().spool.used_columns()).unwrap_or_default();
            let declared = Declared::load(relation, |name| spooled.iter().find(|column| column.name == name).cloned());
            Some((remote, Step::Create(declared.spec)))
        }
        Change::Alter(relation) if exists(relation) && !creates(relation) => {
            let Shape { remote, table, drafts, .. } = Shape::load(relation, user);
            Some((remote, Step::Alter(table, drafts)))
        }
        _ => None,
    }
}

/// Call at pre-commit, while the catalogs can be read and an error still aborts.
unsafe fn commit() {
    snapshots::release_all();
    let (changes, pending): (_, Vec<_>) = TRANSACTION.with_borrow_mut(|transaction| {
        transaction.drop_empty_spools();
        (transaction.changes.clone(), transaction.pending.iter().map(|(.., pending)| pending.clone()).collect())
    });
    if changes.is_empty() && pending.is_empty() {
        return;
    }
    commit::keep_deadline();
    let steps = changes.iter().filter_map(|(_, user, change)| step(*user, change)).collect();
    let mut pending: Vec<_> =
        pending.iter().map(|pending| pending.borrow_mut()).filter(|pending| exists(pending.relation)).collect();
    let remote = pending.first().map(|pending| pending.remote.clone());
    let spools = pending.iter_mut().map(|pending| (pending.relation, &mut pending.spool)).collect();
    commit::run(steps, remote.map(|remote| (remote, spools)));
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT => commit(),
        XactEvent::XACT_EVENT_PRE_PREPARE => {
            snapshots::release_all();
            TRANSACTION.with_borrow_mut(Transaction::drop_empty_spools);
            if TRANSACTION.with_borrow(|transaction| !transaction.changes.is_empty() || !transaction.pending.is_empty())
            {
                report(error::NOT_SUPPORTED, "cannot PREPARE a transaction that has changed encrypted tables").raise();
            }
        }
        _ => {
            DEADLINE.set(None);
            snapshots::forget();
            drop(TRANSACTION.take());
        }
    }
}

/// A subtransaction's id is greater than those of all that began before it.
#[pg_guard]
unsafe extern "C-unwind" fn on_subtransaction(
    event: SubXactEvent::Type,
    aborted: SubTransactionId,
    _parent: SubTransactionId,
    _argument: *mut c_void,
) {
    if event != SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        return;
    }
    TRANSACTION.with_borrow_mut(|transaction| {
        transaction.changes.retain(|(subtransaction, ..)| *subtransaction < aborted);
        for (.., pending) in &transaction.pending {
            // It is in use if a filter on tags catches an error, and then it has no rows to undo.
            let Ok(mut pending) = pending.try_borrow_mut() else { continue };
            pending.edits.retain(|edit| edit.borrow().subtransaction < aborted);
            let kept = pending
                .commands
                .iter()
                .rposition(|&(_, subtransaction, _)| subtransaction < aborted)
                .map_or(0, |last| last + 1);
            match pending.commands.get(kept) {
                Some(&(.., mark)) if kept > 0 => pending.spool.undo(mark),
                Some(_) => pending.spool.clear(),
                None => {}
            }
            pending.checked = pending.checked.min(pending.spool.streams());
            pending.commands.truncate(kept);
        }
    });
}

/// Call once, while the library is preloaded.
pub unsafe fn install_callbacks() {
    pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
    pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
}
