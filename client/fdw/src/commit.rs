//! Takes a transaction's changes and rows to the store.

use crate::error::{self, report, report_as};
use crate::remote::{self, DEADLINE, Remote};
use crate::shape::stored_table_name;
use pgrx::pg_sys::{self, Oid};
use std::rc::Rc;
use std::time::{Duration, Instant};
use timecrypt::{Column, ErrorKind, Result, Spool, Table, TableSpec, WriteOptions};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A change to a store's tables, as it is at commit.
pub enum Step {
    Create(TableSpec),
    Alter(Table, Vec<Column>),
    Drop(String),
}

impl Step {
    fn take(&self, remote: &Remote, is_repeat: bool) -> Result<()> {
        let unless =
            |kind: ErrorKind| move |error: timecrypt::Error| if error.kind() == kind { Ok(()) } else { Err(error) };
        match self {
            Self::Create(spec) if is_repeat => {
                remote.client.create_table(spec).map(drop).or_else(unless(ErrorKind::AlreadyExists))
            }
            Self::Create(spec) => remote.client.create_table(spec).map(drop),
            Self::Alter(table, drafts) => table.add_drafts(drafts),
            Self::Drop(name) => remote.client.drop_table(name).or_else(unless(ErrorKind::NotFound)),
        }
    }
}

/// Calls `attempt` until it succeeds, fails for good, or the statement is cancelled. Its argument
/// says whether it has been called before. A failure comes with whether it is worth waiting for.
fn patiently(mut attempt: impl FnMut(bool) -> std::result::Result<(), (timecrypt::Error, bool)>) -> Result<()> {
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

/// PostgreSQL stops a statement's timer before it commits.
pub fn keep_deadline() {
    // SAFETY: these only read variables and the clock.
    let (timeout, spent) = unsafe {
        (pg_sys::StatementTimeout, pg_sys::GetCurrentTimestamp() - pg_sys::GetCurrentStatementStartTimestamp())
    };
    let left = Duration::from_millis(timeout as u64).saturating_sub(Duration::from_micros(spent.max(0) as u64));
    DEADLINE.set((timeout > 0).then(|| Instant::now() + left));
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
pub fn run(mut steps: Vec<(Rc<Remote>, Step)>, mut rows: Option<(Rc<Remote>, Spools<'_>)>) {
    let created: Vec<_> = steps
        .iter()
        .filter_map(|(_, step)| if let Step::Create(spec) = step { Some(spec.name.clone()) } else { None })
        .collect();
    // A transaction that fails must not have dropped anything, so that comes last where it can.
    let drops: Vec<_> =
        steps.extract_if(.., |(_, step)| matches!(step, Step::Drop(name) if !created.contains(name))).collect();
    // Telegraf takes a new table or column for granted once its statement has succeeded. If the
    // commit then failed, it would go on to send rows for what is not there, and drop them.
    let is_patient = !steps.is_empty() && rows.is_some();
    for (remote, step) in &steps {
        remote.check(patiently(|is_repeat| step.take(remote, is_repeat).map_err(|error| (error, is_patient))));
    }
    if let Some((remote, spools)) = &mut rows {
        remote.check(write(remote, spools, is_patient));
    }
    for (done, (remote, step)) in drops.iter().enumerate() {
        match (step.take(remote, false), step) {
            // To fail now would disown what the store has done.
            (Err(error), Step::Drop(name)) if rows.is_some() || done > 0 => report_as(error::WARNING, &error)
                .hint(format!("The table \"{name}\" is still in the store. Drop it with `timecrypt tables drop`."))
                .warn(),
            (dropped, _) => remote.check(dropped),
        }
    }
}
