//! Takes a transaction's changes and rows to the store, at pre-commit.

use crate::declared::Declared;
use crate::error::{self, OrRaise, report, report_as};
use crate::label::{self, is_encrypted};
use crate::remote::{self, DEADLINE, Remote};
use crate::shape::Shape;
use crate::transaction::{self, Change, Contents, Reshaped};
use crate::{access, ddl, keys, pg, rows};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Oid, SubTransactionId, SubXactEvent, XactEvent};
use std::ffi::c_void;
use std::rc::Rc;
use std::time::{Duration, Instant};
use timecrypt::{Column, Error, ErrorKind, Mark, Result, Retention, Spool, Table, TableSpec, WriteOptions};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A change to a store's tables, as it is at commit.
enum Step {
    Create(TableSpec),
    Alter(Table, Vec<Column>),
    Drop(String),
    FindUnused(Table),
    FindRows(Table, i64),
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
            Self::FindRows(table, count) => match rows::count_stored(table)? == *count {
                true => Ok(()),
                false => Err(Error::new(
                    ErrorKind::Concurrent,
                    format!("the rows of {:?} have just been changed", table.name()),
                )),
            },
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
                let (table, mut used) = (remote.table(*relation)?, spool.used_columns());
                // A column that has just lost its name must not be made anew.
                used.retain(|column| table.formerly(&column.name).is_none() && !spool.is_in_doubt());
                table.add_columns(&used)?;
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

/// `rows` are of one identity at one store. Any failure is raised, but that of a unique key.
fn run(mut steps: Vec<(Rc<Remote>, Step)>, mut rows: Option<(Rc<Remote>, Spools<'_>)>) -> Result<()> {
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
        match write(remote, spools, is_patient) {
            Err(error) if error.kind() == ErrorKind::Duplicate => return Err(error),
            written => remote.check(written),
        }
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
    Ok(())
}

/// The transaction must still hold the lock that the change took.
fn step(user: Oid, change: &Change) -> Option<(Rc<Remote>, Step)> {
    match *change {
        Change::Drop(ref remote, ref name) => Some((remote.clone(), Step::Drop(name.clone()))),
        Change::FindUnused(ref remote, ref table) => Some((remote.clone(), Step::FindUnused(table.clone()))),
        Change::FindRows(ref remote, ref table, count) => Some((remote.clone(), Step::FindRows(table.clone(), count))),
        // Maintenance could apply a policy that the transaction has taken back.
        Change::Retain(relation, ref policy)
            if is_encrypted(relation)
                && (policy.is_none() || transaction::retention(relation).as_ref() == Some(policy)) =>
        {
            Some((Remote::of_table(relation, user), Step::Retain(label::stored_name(relation), policy.clone())))
        }
        Change::Create(relation) if is_encrypted(relation) => {
            let remote = Remote::of_table(relation, user);
            let spooled = transaction::pending(relation, &remote)
                .map(|pending| pending.borrow().spool.used_columns())
                .unwrap_or_default();
            let declared = Declared::load(relation, |name| spooled.iter().find(|column| column.name == name).cloned());
            Some((remote, Step::Create(declared.spec)))
        }
        Change::Alter(relation) if is_encrypted(relation) && !transaction::creates(relation) => {
            let Shape { remote, table, drafts, .. } = Shape::load(relation, user);
            Some((remote, Step::Alter(table, drafts)))
        }
        _ => None,
    }
}

/// Has a table's spool take the changes of its columns and keys along.
fn add_alteration(relation: Oid, user: Oid) {
    let shape = Shape::load(relation, user);
    let used = shape.pending().map(|pending| pending.borrow().spool.used_columns()).unwrap_or_default();
    let alteration = shape.alteration(&[shape.table.columns(), shape.drafts.clone(), used].concat());
    let is_whole = transaction::reshaped(relation).iter().any(|change| matches!(change, Reshaped::Rewritten));
    if is_whole || alteration != Default::default() {
        transaction::record_as(user, Change::Alter(relation));
        let pending = shape.start_writing();
        pending.borrow_mut().enter(pg::writing_command(), pg::subtransaction());
        pending.borrow_mut().spool.alter(alteration, is_whole);
    }
}

/// Finds the violation that the store's check has met, to report it under the name of its constraint.
fn raise_duplicate(error: Error, tables: Vec<(Oid, Oid, bool)>) {
    if tables.iter().all(|&(.., has_upserts)| has_upserts) {
        report(error::SERIALIZATION_FAILURE, "another client has inserted a row that ON CONFLICT did not find")
            .hint("Nothing was changed. Try again from the start.")
            .raise();
    }
    for (relation, user, _) in tables {
        let shape = Shape::load(relation, user);
        for (index, key) in keys::all(&shape) {
            keys::check(&shape, &shape.remote.client.snapshot(), (index.as_ref(), &key), Some(Mark::START));
        }
    }
    Err(error).or_raise()
}

/// Call at pre-commit, while the catalogs can be read and an error still aborts.
fn commit() {
    ddl::encrypt_due();
    access::before_commit();
    remote::release_snapshots();
    let Some(Contents { changes, .. }) = transaction::contents() else { return };
    DEADLINE.set(pg::statement_time_left().map(|left| Instant::now() + left));
    let mut done = Vec::new();
    for (user, change) in changes {
        if let Change::Reshape(relation, _) = change
            && is_encrypted(relation)
            && !done.contains(&relation)
        {
            done.push(relation);
            add_alteration(relation, user);
        }
    }
    let Some(Contents { mut changes, pending }) = transaction::contents() else { return };
    // A table is created or given its drafts once, as it is now.
    let mut known = Vec::new();
    changes.reverse();
    changes.retain(|(_, change)| match *change {
        Change::Create(relation) | Change::Alter(relation) => {
            let kind = (relation, matches!(change, Change::Create(_)));
            !known.contains(&kind) && (known.push(kind), true).1
        }
        _ => true,
    });
    let steps = changes.iter().rev().filter_map(|(user, change)| step(*user, change)).collect();
    let mut pending: Vec<_> =
        pending.iter().map(|pending| pending.borrow_mut()).filter(|pending| is_encrypted(pending.relation)).collect();
    let tables = pending.iter().map(|pending| (pending.relation, pending.user, pending.has_upserts)).collect();
    let remote = pending.first().map(|pending| pending.remote.clone());
    let spools = pending.iter_mut().map(|pending| (pending.relation, &mut pending.spool)).collect();
    if let Err(error) = run(steps, remote.map(|remote| (remote, spools))) {
        drop(pending);
        raise_duplicate(error, tables);
    }
}

#[pg_guard]
extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT => commit(),
        XactEvent::XACT_EVENT_PRE_PREPARE => {
            ddl::encrypt_due();
            access::before_commit();
            remote::release_snapshots();
            if transaction::contents().is_some() {
                report(error::NOT_SUPPORTED, "cannot PREPARE a transaction that has changed encrypted tables").raise();
            }
        }
        _ => {
            DEADLINE.set(None);
            access::roll_back(0);
            ddl::roll_back(0);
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
        access::roll_back(subtransaction);
        ddl::roll_back(subtransaction);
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
