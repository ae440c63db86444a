//! The gateway: a foreign data wrapper that shows encrypted tables as ordinary ones.
//!
//! The gateway runs in a PostgreSQL on the user's side, and translates between that server and the client library,
//! which does all sealing, planning of reads and verifying.
//!
//! # Safety
//!
//! PostgreSQL's pointers are followed in `pg`, which gives safe handles to them. Elsewhere an `unsafe fn` is
//! a callback, or a part of one. It asks that its arguments be what PostgreSQL passes to that callback, makes
//! handles of them that end when it returns, and calls safe code.
//!
//! pgrx turns an error of PostgreSQL's into a panic and back, and loses its position, its context,
//! its constraint's name and an SQLSTATE of the user's on the way. So hooks, and the check of
//! constraints, call PostgreSQL directly, from frames that have nothing to drop.

// From the bottom up: each module may use only those before it.
mod pg;

mod error;

mod types;

mod version;

mod origin;

mod options;

mod remote;

mod transaction;

mod shape;

mod commit;

mod histogram;

mod life;

mod sharing;

mod ddl;

mod modify;

mod hypertables;

mod recipe;

mod plan;

mod exec;

mod leaks;

mod worker;

use pgrx::prelude::*;

pgrx::pg_module_magic!();

extension_sql_file!("extension.sql", name = "extension", bootstrap);
extension_sql_file!("guards.sql", name = "guards");
extension_sql_file!("sharing.sql", name = "sharing");
extension_sql_file!("statistics.sql", name = "statistics");
extension_sql_file!("hypertables.sql", name = "hypertables");

#[pg_guard]
extern "C-unwind" fn _PG_init() {
    // Without the hooks, CREATE TABLE in an encrypted schema could not be translated.
    if !pg::is_preloading() {
        error::report(error::NOT_IN_PREREQUISITE_STATE, "timecrypt_fdw must be preloaded")
            .hint("Add it to shared_preload_libraries and restart the server.")
            .raise();
    }
    ddl::install_hooks();
    hypertables::install_hooks();
    plan::install_hooks();
    leaks::redact_log();
    leaks::keep_temporary_files_in_memory();
    commit::install_callbacks();
    exec::register_max_age();
    worker::register();
}

#[pg_extern(sql = false)]
fn handler() -> PgBox<pg_sys::FdwRoutine> {
    // SAFETY: all zeros is a routine without callbacks.
    let mut routine = unsafe { PgBox::<pg_sys::FdwRoutine>::alloc_node(pg_sys::NodeTag::T_FdwRoutine) };
    routine.GetForeignRelSize = Some(plan::get_rel_size);
    routine.GetForeignPaths = Some(plan::get_paths);
    routine.GetForeignUpperPaths = Some(plan::get_upper_paths);
    routine.GetForeignPlan = Some(plan::get_plan);
    routine.BeginForeignScan = Some(exec::begin);
    routine.IterateForeignScan = Some(exec::iterate);
    routine.ReScanForeignScan = Some(exec::rescan);
    routine.EndForeignScan = Some(exec::end);
    routine.ExplainForeignScan = Some(exec::explain);
    routine.BeginForeignModify = Some(modify::begin_modify);
    routine.BeginForeignInsert = Some(modify::begin_copy);
    routine.ExecForeignInsert = Some(modify::insert);
    routine.AddForeignUpdateTargets = Some(modify::add_targets);
    routine.ExecForeignUpdate = Some(modify::update);
    routine.ExecForeignDelete = Some(modify::delete);
    routine.EndForeignModify = Some(modify::end);
    routine.EndForeignInsert = Some(modify::end);
    routine.ExecForeignTruncate = Some(modify::truncate);
    routine.PlanDirectModify = Some(plan::plan_deletion);
    routine.BeginDirectModify = Some(exec::begin);
    routine.IterateDirectModify = Some(exec::iterate);
    routine.EndDirectModify = Some(exec::end);
    routine.ExplainDirectModify = Some(exec::explain);
    routine.ImportForeignSchema = Some(ddl::import_schema);
    routine.into_pg_boxed()
}
