//! The gateway: a foreign data wrapper that shows encrypted tables as ordinary ones.
//!
//! It runs in a PostgreSQL on the user's side, and translates between that and the client library,
//! which does all sealing, planning of reads and verifying.
//!
//! # Safety
//!
//! This whole crate is the boundary to PostgreSQL. Unless it says more, an `unsafe fn` here asks
//! only that it run in a backend and that its pointers be what PostgreSQL passed to the current
//! callback, or nodes reached from those. Such a function is one unsafe operation throughout.
//! Nodes are cast through `pg::node`, which checks their tag. No `Drop` here calls PostgreSQL.
//!
//! pgrx turns an error of PostgreSQL's into a panic and back, and loses its position, its context,
//! its constraint's name and an SQLSTATE of the user's on the way. So hooks, and the check of
//! constraints, call PostgreSQL directly, from frames that have nothing to drop.

#![allow(unsafe_op_in_unsafe_fn)]

mod callback;
mod commit;
mod ddl;
mod error;
mod exec;
mod histogram;
mod insert;
mod life;
mod major;
mod modify;
mod oblivious;
mod options;
mod origin;
mod pg;
mod plan;
mod redact;
mod remote;
mod scratch;
mod shape;
mod sharing;
mod snapshots;
mod transaction;
mod types;
mod version;
mod worker;

use pgrx::prelude::*;

pgrx::pg_module_magic!();

extension_sql_file!("extension.sql", name = "extension", bootstrap);
extension_sql_file!("guards.sql", name = "guards");
extension_sql_file!("sharing.sql", name = "sharing");
extension_sql_file!("statistics.sql", name = "statistics");

#[pg_guard]
extern "C-unwind" fn _PG_init() {
    // SAFETY: PostgreSQL calls this once, in the postmaster if the library is preloaded.
    unsafe {
        // Without the hooks, CREATE TABLE in an encrypted schema could not be translated.
        if !pg_sys::process_shared_preload_libraries_in_progress {
            error::report(error::NOT_IN_PREREQUISITE_STATE, "timecrypt_fdw must be preloaded")
                .hint("Add it to shared_preload_libraries and restart the server.")
                .raise();
        }
        ddl::install_hooks();
        plan::install_hooks();
        redact::install_hook();
        scratch::install();
        transaction::install_callbacks();
        exec::age::register();
        worker::register();
    }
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
    routine.BeginForeignModify = Some(insert::begin_modify);
    routine.BeginForeignInsert = Some(insert::begin_copy);
    routine.ExecForeignInsert = Some(insert::insert);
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
