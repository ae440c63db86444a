//! Maintenance in the background: a round of the library's for each table that a mapping reaches.
//!
//! A launcher starts a short-lived worker for each database in turn, so none is held open.

use crate::pg;
use crate::remote::{self, Remote, Settings};
use crate::shape::{self, Shape};
use pgrx::bgworkers::{BackgroundWorker, BackgroundWorkerBuilder, BgWorkerStartTime, SignalWakeFlags};
use pgrx::pg_sys::{Datum, Oid};
use pgrx::prelude::*;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use timecrypt::{ErrorKind, MaintainOptions};

static INTERVAL: GucSetting<i32> = GucSetting::<i32>::new(30);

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
    builder("timecrypt launcher", "timecrypt_launcher").set_restart_time(Some(Duration::from_secs(10))).load();
}

unsafe fn databases() -> Vec<Oid> {
    let catalog = pg_sys::table_open(pg_sys::DatabaseRelationId, pg_sys::AccessShareLock as i32);
    let scan = pg_sys::systable_beginscan(catalog, Oid::INVALID, false, std::ptr::null_mut(), 0, std::ptr::null_mut());
    let rows = std::iter::from_fn(|| pg_sys::systable_getnext(scan).as_mut())
        .map(|tuple| &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(tuple));
    // A limit of -2 marks a database that is half dropped.
    let open = rows
        .filter(|database| database.datallowconn && !database.datistemplate && database.datconnlimit != -2)
        .map(|database| database.oid)
        .collect();
    pg_sys::systable_endscan(scan);
    pg_sys::table_close(catalog, pg_sys::AccessShareLock as i32);
    open
}

#[pg_guard]
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn timecrypt_launcher(_argument: Datum) {
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGHUP | SignalWakeFlags::SIGTERM);
    BackgroundWorker::connect_worker_to_spi(None, None);
    let mut last_round = Instant::now();
    // Waiting for a worker resets the latch, so the signals are looked at before each wait.
    while !remote::is_interrupted() {
        check_for_interrupts!();
        if BackgroundWorker::sighup_received() {
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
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

unsafe fn round() {
    for database in BackgroundWorker::transaction(|| databases()).into_iter().take_while(|_| !remote::is_interrupted())
    {
        let worker = builder("timecrypt maintenance", "timecrypt_worker")
            .set_argument(database.into_datum())
            .set_notify_pid(pg_sys::MyProcPid);
        match worker.load_dynamic() {
            Ok(worker) => drop(worker.wait_for_shutdown()),
            Err(_) => warning!("no background worker is free for timecrypt's maintenance; raise max_worker_processes"),
        }
    }
}

/// The names of the encrypted tables that this database shows, by the mappings that reach them.
unsafe fn tables() -> BTreeMap<Settings, BTreeSet<String>> {
    let sql = "SELECT t.ftrelid, t.ftserver, m.umuser FROM pg_foreign_table t JOIN pg_user_mapping m ON m.umserver = t.ftserver \
               JOIN pg_foreign_server s ON s.oid = t.ftserver JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw \
               WHERE w.fdwname = 'timecrypt_fdw'";
    let mut tables = BTreeMap::<_, BTreeSet<_>>::new();
    let listed = Spi::connect_mut(|spi| {
        // The database's owner may have set a path, and this runs as a superuser.
        spi.update("SET search_path = pg_catalog, pg_temp", None, &[])?;
        for row in spi.select(sql, None, &[])? {
            let [relation, server, user] =
                [1, 2, 3].map(|column| row.get::<Oid>(column).ok().flatten().unwrap_or(Oid::INVALID));
            tables.entry(remote::settings(server, user)).or_default().insert(shape::stored_table_name(relation));
        }
        Ok::<_, pgrx::spi::Error>(())
    });
    listed.unwrap_or_else(|cause| error!("cannot list the encrypted tables: {cause}"));
    tables.retain(|settings, _| {
        pg::option(settings, "identity").is_some()
            && !crate::oblivious::is_on(settings)
            && !remote::is_read_only(settings)
    });
    tables
}

#[pg_guard]
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn timecrypt_worker(database: Datum) {
    // The default handler for SIGTERM would run the exit code inside the handler, perhaps within malloc.
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGTERM);
    pg_sys::BackgroundWorkerInitializeConnectionByOid(Oid::from(database.value() as u32), Oid::INVALID, 0);
    for (settings, names) in BackgroundWorker::transaction(|| tables()) {
        let remote = Remote::open(&settings);
        for name in names {
            let maintained =
                remote.as_ref().map_err(Clone::clone).and_then(|remote| remote.client.table(&name)?.maintain());
            check_for_interrupts!();
            if remote::is_interrupted() {
                return;
            }
            // A mapping may be of an identity that only reads the table, or has nothing to do with it.
            if let Some(error) =
                maintained.err().filter(|error| !matches!(error.kind(), ErrorKind::NotGranted | ErrorKind::NotFound))
            {
                warning!("could not maintain encrypted table \"{name}\": {}", error.message());
            }
        }
    }
}

#[pg_extern(sql = false)]
fn maintain(relation: pgrx::PgRelation) -> i64 {
    let Shape { remote, table, .. } = crate::life::owned(&relation);
    remote.check(table.maintain_with(&MaintainOptions::new().compact_all())).compacted.rows as i64
}
