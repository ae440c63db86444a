//! What the current transaction has done to encrypted tables. `commit` takes that to the store.
//!
//! Rows and changes wait in a spool, which bounds their memory and lets the transaction's own scans see them.
//! No lock is held in the store meanwhile, and rolling back needs no network.

use crate::error::{self, OrRaise, report};
use crate::pg;
use crate::remote::Remote;
use pgrx::pg_sys::{AttrNumber, CommandId, Oid, SubTransactionId};
use std::cell::RefCell;
use std::rc::Rc;
use timecrypt::{Column, ErrorKind, Key, Mark, Retention, Role, Spool, Table};

/// A change to the tables of a store.
#[derive(Clone)]
pub enum Change {
    Create(Oid),
    /// The table's columns or their comments changed.
    Alter(Oid),
    Reshape(Oid, Reshaped),
    Drop(Rc<Remote>, String),
    /// The commit fails if the table has been given a stream.
    FindUnused(Rc<Remote>, Table),
    /// The commit fails unless the table still has this many rows.
    FindRows(Rc<Remote>, Table, i64),
    Retain(Oid, Option<Retention>),
}

/// A change that the store's table gets with the rows. Until then its columns keep the names that they have there.
#[derive(Clone)]
pub enum Reshaped {
    /// A column's name in the store until the commit, and the role that it must have.
    Named(AttrNumber, String, Option<Role>),
    Redeclared(AttrNumber),
    Dropped(String),
    /// A key, and whether it is added.
    Keyed(Key, bool),
    /// All rows have been deleted and added again.
    Rewritten,
}

/// One table's rows.
pub struct Pending {
    pub relation: Oid,
    pub remote: Rc<Remote>,
    pub spool: Spool,
    /// Who wrote first.
    pub user: Oid,
    /// Where in the spool each command's rows begin, with the latest command so far.
    commands: Vec<(CommandId, SubTransactionId, Mark, CommandId)>,
    /// Whether ON CONFLICT has relied on the absence of a row, so that a duplicate at commit is another client's.
    pub has_upserts: bool,
    /// How many of the spool's streams are known to be writable.
    checked: usize,
}

impl Pending {
    /// Call before each row.
    #[inline]
    pub fn enter(&mut self, command: CommandId, subtransaction: SubTransactionId) {
        if self.commands.last().is_none_or(|&(c, s, ..)| (c, s) != (command, subtransaction)) {
            let mark = if self.commands.is_empty() { Mark::START } else { self.spool.mark() };
            let latest = self.commands.last().map_or(command, |&(.., latest)| latest.max(command));
            self.commands.push((command, subtransaction, mark, latest));
        }
    }

    /// A number that changes whenever another command begins to write.
    pub fn turn(&self) -> usize {
        self.commands.len()
    }

    /// Call when a statement has given its rows, so that it fails where the commit would for good.
    pub fn check_ahead(&mut self, table: &Table) {
        if !pg::is_in_transaction_block() || creates(self.relation) || self.commands.is_empty() {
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
        let first = self.commands.partition_point(|&(.., latest)| latest < command);
        self.commands.get(first).map_or(Mark::END, |&(_, _, mark, _)| mark)
    }
}

#[derive(Default)]
struct Transaction {
    /// Each with the user who made it.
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
    if pg::is_serializable() {
        report(error::NOT_SUPPORTED, "cannot change an encrypted table in a SERIALIZABLE transaction")
            .hint("Use REPEATABLE READ or READ COMMITTED.")
            .raise();
    }
}

pub fn record(change: Change) {
    record_as(pg::current_user(), change);
}

pub fn record_as(user: Oid, change: Change) {
    let subtransaction = pg::subtransaction();
    TRANSACTION.with_borrow_mut(|transaction| transaction.changes.push((subtransaction, user, change)));
}

/// For a function that takes effect in the store at once, and so could not be rolled back.
pub fn check_immediate(function: &str) {
    pg::check_writes_alone(&format!("timecrypt.{function}()"));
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

/// The policy, or the lack of one, that this transaction has last given a table.
pub fn retention(relation: Oid) -> Option<Option<Retention>> {
    TRANSACTION.with_borrow(|transaction| {
        transaction.changes.iter().rev().find_map(|(.., change)| match change {
            Change::Retain(of, policy) if *of == relation => Some(policy.clone()),
            _ => None,
        })
    })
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

/// What this transaction has changed of a table's columns and keys, in order.
pub fn reshaped(relation: Oid) -> Vec<Reshaped> {
    let of_table = |(.., change): &(_, _, Change)| match change {
        Change::Reshape(of, reshaped) if *of == relation => Some(reshaped.clone()),
        _ => None,
    };
    TRANSACTION.with_borrow(|transaction| transaction.changes.iter().filter_map(of_table).collect())
}

/// Forgets the rows of a table that is no longer encrypted.
pub fn discard(relation: Oid) {
    TRANSACTION.with_borrow_mut(|transaction| {
        let is_reshaped = |(.., change): &(_, _, Change)| matches!(change, Change::Reshape(of, _) if *of == relation);
        let is_touched =
            transaction.pending.iter().any(|(of, ..)| *of == relation) || transaction.changes.iter().any(is_reshaped);
        if is_touched && pg::is_in_subtransaction() {
            report(
                error::NOT_SUPPORTED,
                "cannot make a table that this transaction has changed an ordinary one after a savepoint",
            )
            .raise();
        }
        transaction.pending.retain(|(of, ..)| *of != relation);
        transaction.changes.retain(|change| !is_reshaped(change));
    });
}

pub fn spooled_columns(relation: Oid, remote: &Rc<Remote>) -> Vec<Column> {
    pending(relation, remote).map(|pending| pending.borrow().spool.columns().cloned().collect()).unwrap_or_default()
}

/// The rows that this transaction has for a table, to add to.
pub fn start_writing((relation, user): (Oid, Oid), remote: &Rc<Remote>, table: &Table) -> Rc<RefCell<Pending>> {
    // A write names its streams to the store.
    if remote.client.is_oblivious() {
        report(error::NOT_SUPPORTED, format!("cannot change \"{}\" through an oblivious server", table.name()))
            .hint("Write through another server, without the option \"oblivious\".")
            .raise()
    }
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
            user,
            has_upserts: false,
            checked: 0,
        };
        let pending = Rc::new(RefCell::new(pending));
        TRANSACTION
            .with_borrow_mut(|transaction| transaction.pending.push((relation, remote.clone(), pending.clone())));
        pending
    })
}

/// All that a transaction has for its stores.
pub struct Contents {
    /// Each with the user who made it.
    pub changes: Vec<(Oid, Change)>,
    pub pending: Vec<Rc<RefCell<Pending>>>,
}

/// `None` if the transaction has changed no encrypted table.
pub fn contents() -> Option<Contents> {
    TRANSACTION.with_borrow_mut(|transaction| {
        transaction.drop_empty_spools();
        let changes: Vec<_> = transaction.changes.iter().map(|(_, user, change)| (*user, change.clone())).collect();
        let pending: Vec<_> = transaction.pending.iter().map(|(.., pending)| pending.clone()).collect();
        (!changes.is_empty() || !pending.is_empty()).then_some(Contents { changes, pending })
    })
}

/// Call when the transaction has ended, either way.
pub fn forget() {
    drop(TRANSACTION.take());
}

/// Undoes a subtransaction and all within it. Its id is greater than the ids of all that began before it.
pub fn roll_back(aborted: SubTransactionId) {
    TRANSACTION.with_borrow_mut(|transaction| {
        transaction.changes.retain(|(subtransaction, ..)| *subtransaction < aborted);
        for (.., pending) in &transaction.pending {
            // The spool is in use if a filter on tags catches an error, and then it has no rows to undo.
            let Ok(mut pending) = pending.try_borrow_mut() else { continue };
            let kept = pending
                .commands
                .iter()
                .rposition(|&(_, subtransaction, ..)| subtransaction < aborted)
                .map_or(0, |last| last + 1);
            match pending.commands.get(kept) {
                Some(&(_, _, mark, _)) if kept > 0 => pending.spool.undo(mark),
                Some(_) => pending.spool.clear(),
                None => {}
            }
            pending.checked = pending.checked.min(pending.spool.streams());
            pending.commands.truncate(kept);
        }
    });
}
