//! Maintenance in the background: a round of the library's for each table that a mapping reaches, and then the
//! database's own jobs.
//!
//! A launcher starts a short-lived worker for each database in turn, so none is held open. That starts another for
//! the audits that are due, since one large stream would hold up the next round.

use crate::remote::{self, Remote, Settings};
use crate::{error, label, leaks, pg, sql, version};
use pgrx::bgworkers::{
    BackgroundWorker, BackgroundWorkerBuilder, BgWorkerStartTime, DynamicBackgroundWorker, SignalWakeFlags,
};
use pgrx::pg_sys::{Datum, Oid};
use pgrx::prelude::*;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use timecrypt::{ErrorKind, Table};

const AUDITOR: &str = "timecrypt audit";

static INTERVAL: GucSetting<i32> = GucSetting::<i32>::new(30);
static AUDIT_INTERVAL: GucSetting<i32> = GucSetting::<i32>::new(Table::AUDIT_INTERVAL.as_secs() as i32);

fn builder(name: &str, function: &str) -> BackgroundWorkerBuilder {
    let builder = BackgroundWorkerBuilder::new(name).set_library("timecrypt_fdw").set_function(function);
    builder.enable_spi_access().set_start_time(BgWorkerStartTime::RecoveryFinished)
}

pub fn register() {
    let (name, about) =
        (c"timecrypt.maintenance_interval", c"Time between rounds of compacting tails and refreshing rollups.");
    GucRegistry::define_int_guc(
        name,
        about,
        c"0 turns them off.",
        &INTERVAL,
        0,
        86_400,
        GucContext::Sighup,
        GucFlags::UNIT_S,
    );
    GucRegistry::define_int_guc(
        c"timecrypt.audit_interval",
        c"Time between the end of a table's audit and the start of its next.",
        c"The worker audits a little in each round. 0 turns that off.",
        &AUDIT_INTERVAL,
        0,
        i32::MAX,
        GucContext::Sighup,
        GucFlags::UNIT_S,
    );
    builder("timecrypt launcher", "timecrypt_launcher").set_restart_time(Some(Duration::from_secs(10))).load();
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn timecrypt_launcher(_argument: Datum) {
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGHUP | SignalWakeFlags::SIGTERM);
    BackgroundWorker::connect_worker_to_spi(None, None);
    let mut last_round = Instant::now();
    // Waiting for a worker resets the latch, so the signals are looked at before each wait.
    while !remote::is_interrupted() {
        check_for_interrupts!();
        if BackgroundWorker::sighup_received() {
            pg::reload_settings();
        }
        let interval = (INTERVAL.get() > 0).then(|| Duration::from_secs(INTERVAL.get() as u64));
        let rest = interval.map(|interval| interval.saturating_sub(last_round.elapsed()));
        if rest == Some(Duration::ZERO) {
            round();
            last_round = Instant::now();
        } else if !BackgroundWorker::wait_latch(rest.map(|rest| rest + Duration::from_millis(1))) {
            break;
        }
    }
}

fn round() {
    for database in BackgroundWorker::transaction(pg::databases).into_iter().take_while(|_| !remote::is_interrupted()) {
        let worker = builder("timecrypt maintenance", "timecrypt_worker")
            .set_argument(database.into_datum())
            .set_notify_pid(pg::process_id());
        start(worker).map(DynamicBackgroundWorker::wait_for_shutdown);
    }
}

fn start(worker: BackgroundWorkerBuilder) -> Option<DynamicBackgroundWorker> {
    let lacks_room =
        |_: &_| warning!("no background worker is free for timecrypt's maintenance; raise max_worker_processes");
    worker.load_dynamic().inspect_err(lacks_room).ok()
}

/// The names of the encrypted tables that this database shows, by the mappings that reach them.
fn tables() -> BTreeMap<Settings, BTreeSet<String>> {
    let sql =
        "SELECT t.id, t.server, m.umuser FROM timecrypt._tables t JOIN pg_user_mapping m ON m.umserver = t.server";
    let mut tables = BTreeMap::<_, BTreeSet<_>>::new();
    if !version::is_current() {
        return tables;
    }
    let listed = Spi::connect_mut(|spi| {
        // The database's owner may have set a path, and this runs as a superuser.
        spi.update("SET search_path = pg_catalog, pg_temp", None, &[])?;
        for row in spi.select(sql, None, &[])? {
            let [relation, server, user] =
                [1, 2, 3].map(|column| row.get::<Oid>(column).ok().flatten().unwrap_or(Oid::INVALID));
            tables.entry(remote::settings(server, user)).or_default().insert(label::stored_name(relation));
        }
        Ok::<_, pgrx::spi::Error>(())
    });
    listed.unwrap_or_else(|cause| error!("cannot list the encrypted tables: {cause}"));
    tables.retain(|settings, _| {
        pg::option(settings, "identity").is_some() && !remote::is_oblivious(settings) && !remote::is_read_only(settings)
    });
    tables
}

/// Connects a new worker to `database`, and calls `work` for each table. False if it was told to stop.
fn each_table(database: Datum, what: &str, mut work: impl FnMut(&Table) -> timecrypt::Result<()>) -> bool {
    // The default handler for SIGTERM would run the exit code inside the handler, perhaps within malloc.
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGTERM);
    // SAFETY: this process is a new background worker, which may connect to a database once.
    unsafe { pg_sys::BackgroundWorkerInitializeConnectionByOid(Oid::from(database.value() as u32), Oid::INVALID, 0) };
    for (settings, names) in BackgroundWorker::transaction(tables) {
        let remote = Remote::open(&settings);
        remote.iter().for_each(|remote| error::report_to(remote.client.home().health()));
        for name in names {
            let table = remote.as_ref().map_err(Clone::clone).and_then(|remote| remote.client.table(&name));
            let outcome = table.and_then(|table| work(&table));
            check_for_interrupts!();
            if remote::is_interrupted() {
                return false;
            }
            let Err(error) = outcome else { continue };
            error::note_failure(&error);
            // A mapping may be of an identity that only reads the table, or has nothing to do with it.
            if !matches!(error.kind(), ErrorKind::NotGranted | ErrorKind::NotFound | ErrorKind::Unverified) {
                warning!("could not {what} encrypted table \"{name}\": {}", error.message());
            }
        }
    }
    true
}

fn audit_interval() -> Option<Duration> {
    (AUDIT_INTERVAL.get() > 0).then(|| Duration::from_secs(AUDIT_INTERVAL.get() as u64))
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn timecrypt_worker(database: Datum) {
    let mut needs_audit = false;
    let maintain = |table: &Table| {
        needs_audit |= audit_interval().is_some_and(|interval| table.is_audit_due(interval).unwrap_or(true));
        table.maintain().map(drop)
    };
    if !each_table(database, "maintain", maintain) {
        return;
    }
    let others = "SELECT pid FROM pg_stat_activity WHERE backend_type = $1 AND datname = current_database()";
    if needs_audit && BackgroundWorker::transaction(|| sql::query::<i32>(others, &[AUDITOR.into()])).is_empty() {
        start(builder(AUDITOR, "timecrypt_auditor").set_argument(Some(database)));
    }
    run_jobs();
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn timecrypt_auditor(database: Datum) {
    each_table(database, "audit", |table| audit_interval().map_or(Ok(()), |interval| table.audit_some(interval)));
}

/// Runs the statements that `jobs.sql` finds due, each as its owner and in a transaction of its own.
fn run_jobs() {
    let due = || match version::is_current() {
        true => {
            sql::query::<String>("SELECT owner || ' ' || statement FROM timecrypt._due_jobs() ORDER BY random()", &[])
        }
        false => Vec::new(),
    };
    leaks::expect_statements();
    for job in BackgroundWorker::transaction(due).into_iter().take_while(|_| !remote::is_interrupted()) {
        let Some((Ok(owner), statement)) = job.split_once(' ').map(|(owner, rest)| (owner.parse::<u32>(), rest)) else {
            continue;
        };
        let run = || sql::run("SELECT timecrypt._run_job($1)", &[statement.into()]);
        BackgroundWorker::transaction(|| pg::as_user(owner.into(), run));
    }
}
