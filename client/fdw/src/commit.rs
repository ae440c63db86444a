//! Takes a transaction's changes and rows to the store, at pre-commit.

use crate::error::{self, report, report_as};
use crate::pg;
use crate::remote::{self, DEADLINE, Remote};
use crate::shape::{Declared, Shape, stored_table_name};
use crate::transaction::{self, Change, Contents};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Oid, SubTransactionId, SubXactEvent, XactEvent};
use std::ffi::c_void;
use std::rc::Rc;
use std::time::{Duration, Instant};
use timecrypt::{Column, Error, ErrorKind, Result, Retention, Spool, Table, TableSpec, WriteOptions};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A change to a store's tables, as it is at commit.
enum Step {
    Create(TableSpec),
    Alter(Table, Vec<Column>),
    Drop(String),
    FindUnused(Table),
    Retain(String, Option<Retention>),
}

impl Step {
    fn take(&self, remote: &Remote, is_repeat: bool) -> Result<()> {
        let unless = |kind: ErrorKind| move |error: Error| if error.kind() == kind { Ok(()) } else { Err(error) };
        match self {
            Self::Create(spec) if is_repeat => {
                remote.client.create_table(spec).map(drop).or_else(unless(ErrorKind::AlreadyExists))
            }
            Self::Create(spec) => remote.client.create_table(spec).map(drop),
            Self::Alter(table, drafts) => table.add_drafts(drafts),
            Self::Drop(name) => {
                remote.forget_tables();
                remote.client.drop_table(name).or_else(unless(ErrorKind::NotFound))
            }
            Self::FindUnused(table) => table.refresh().and_then(|()| match table.streams().is_empty() {
                true => Ok(()),
                false => Err(Error::new(ErrorKind::Concurrent, format!("{:?} has just been given rows", table.name()))),
            }),
            Self::Retain(name, policy) => remote.client.table(name)?.set_retention(policy.as_ref()),
        }
    }
}

/// Calls `attempt` until it succeeds, fails for good, or the statement is cancelled. The argument of
/// `attempt` says whether this is a repeat. A failure comes with whether it is worth waiting for.
fn patiently(mut attempt: impl FnMut(bool) -> std::result::Result<(), (Error, bool)>) -> Result<()> {
    let mut is_repeat = false;
    loop {
        let Err((error, must_wait)) = attempt(is_repeat) else { return Ok(()) };
        let is_outage = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::InDoubt) && error.is_temporary();
        if !must_wait || !is_outage || remote::is_interrupted() {
            return Err(error);
        } else if !std::mem::replace(&mut is_repeat, true) {
            report(error::WARNING, "waiting for the store to finish this commit")
                .detail(format!("The cause: {}.", error.message()))
                .hint("Cancelling ends the wait, but may leave it open whether the rows were stored.")
                .warn();
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

/// All tables commit together. While it is not known whether they have, this waits, as synchronous
/// replication does: a client that is told of a failure sends its rows again.
fn write(remote: &Remote, spools: &mut [(Oid, &mut Spool)], is_patient: bool) -> Result<()> {
    let mut doubt = None;
    let written = patiently(|_| {
        let mut attempt = || {
            let mut writes = Vec::new();
            for (relation, spool) in spools.iter_mut() {
                let table = remote.try_table(*relation, &stored_table_name(*relation))?;
                table.add_columns(&spool.used_columns())?;
                writes.push((table, &mut **spool));
            }
            remote.client.write_together(writes, &WriteOptions::new().tail()).map(drop)
        };
        attempt().map_err(|error| {
            let is_in_doubt = spools.iter().any(|(_, spool)| spool.is_in_doubt());
            doubt =
                doubt.take().or((error.kind() == ErrorKind::InDoubt).then(|| error.clone())).filter(|_| is_in_doubt);
            (error, is_patient || is_in_doubt)
        })
    });
    remote.has_failed.set(written.is_err());
    written.map_err(|error| doubt.filter(|_| error.kind() != ErrorKind::Unverified).unwrap_or(error))
}

type Spools<'a> = Vec<(Oid, &'a mut Spool)>;

/// `rows` are of one identity at one store.
fn run(mut steps: Vec<(Rc<Remote>, Step)>, mut rows: Option<(Rc<Remote>, Spools<'_>)>) {
    let created: Vec<_> = steps
        .iter()
        .filter_map(|(_, step)| if let Step::Create(spec) = step { Some(spec.name.clone()) } else { None })
        .collect();
    // A transaction that fails must not have dropped or expired anything, so those come last where they can.
    let is_last = |step: &Step| match step {
        Step::Drop(name) => !created.contains(name),
        step => matches!(step, Step::Retain(_, Some(_))),
    };
    let last: Vec<_> = steps.extract_if(.., |(_, step)| is_last(step)).collect();
    // Telegraf takes a new table or column for granted once its statement has succeeded. If the
    // commit then failed, it would go on to send rows for what is not there, and drop them.
    let is_patient = !steps.is_empty() && rows.is_some();
    for (remote, step) in &steps {
        remote.check(patiently(|is_repeat| step.take(remote, is_repeat).map_err(|error| (error, is_patient))));
    }
    if let Some((remote, spools)) = &mut rows {
        remote.check(write(remote, spools, is_patient));
    }
    for (done, (remote, step)) in last.iter().enumerate() {
        match step.take(remote, false) {
            // To fail now would disown what the store has done.
            Err(error) if rows.is_some() || done > 0 => {
                let hint = match step {
                    Step::Drop(name) => {
                        format!("The table \"{name}\" is still in the store. Drop it with `timecrypt tables drop`.")
                    }
                    _ => "The table has no retention policy. Add it again.".into(),
                };
                report_as(error::WARNING, &error).hint(hint).warn()
            }
            taken => remote.check(taken),
        }
    }
}

fn exists(relation: Oid) -> bool {
    !pg::relation_name(relation).is_empty()
}

/// The transaction must still hold the lock that the change took.
fn step(user: Oid, change: &Change) -> Option<(Rc<Remote>, Step)> {
    match *change {
        Change::Drop(ref remote, ref name) => Some((remote.clone(), Step::Drop(name.clone()))),
        Change::FindUnused(ref remote, ref table) => Some((remote.clone(), Step::FindUnused(table.clone()))),
        // Maintenance could apply a policy that the transaction has taken back.
        Change::Retain(relation, ref policy)
            if exists(relation) && (policy.is_none() || transaction::retention(relation).as_ref() == Some(policy)) =>
        {
            Some((Remote::of_table(relation, user), Step::Retain(stored_table_name(relation), policy.clone())))
        }
        Change::Create(relation) if exists(relation) => {
            let remote = Remote::of_table(relation, user);
            let spooled = transaction::pending(relation, &remote)
                .map(|pending| pending.borrow().spool.used_columns())
                .unwrap_or_default();
            let declared = Declared::load(relation, |name| spooled.iter().find(|column| column.name == name).cloned());
            Some((remote, Step::Create(declared.spec)))
        }
        Change::Alter(relation) if exists(relation) && !transaction::creates(relation) => {
            let Shape { remote, table, drafts, .. } = Shape::load(relation, user);
            Some((remote, Step::Alter(table, drafts)))
        }
        _ => None,
    }
}

/// Call at pre-commit, while the catalogs can be read and an error still aborts.
fn commit() {
    remote::release_snapshots();
    let Some(Contents { changes, pending }) = transaction::contents() else { return };
    DEADLINE.set(pg::statement_time_left().map(|left| Instant::now() + left));
    let steps = changes.iter().filter_map(|(user, change)| step(*user, change)).collect();
    let mut pending: Vec<_> =
        pending.iter().map(|pending| pending.borrow_mut()).filter(|pending| exists(pending.relation)).collect();
    let remote = pending.first().map(|pending| pending.remote.clone());
    let spools = pending.iter_mut().map(|pending| (pending.relation, &mut pending.spool)).collect();
    run(steps, remote.map(|remote| (remote, spools)));
}

#[pg_guard]
extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT => commit(),
        XactEvent::XACT_EVENT_PRE_PREPARE => {
            remote::release_snapshots();
            if transaction::contents().is_some() {
                report(error::NOT_SUPPORTED, "cannot PREPARE a transaction that has changed encrypted tables").raise();
            }
        }
        _ => {
            DEADLINE.set(None);
            remote::forget_snapshots();
            transaction::forget();
        }
    }
}

#[pg_guard]
extern "C-unwind" fn on_subtransaction(
    event: SubXactEvent::Type,
    subtransaction: SubTransactionId,
    _parent: SubTransactionId,
    _argument: *mut c_void,
) {
    if event == SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        transaction::roll_back(subtransaction);
    }
}

/// Call once, while the library is preloaded.
pub fn install_callbacks() {
    // SAFETY: neither callback uses its argument.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
    }
}
