//! The gateway: a table access method whose rows are in a store, and a foreign data wrapper for that store's
//! servers and user mappings.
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

mod sql;

mod types;

mod version;

mod options;

mod label;

mod origin;

mod remote;

mod transaction;

mod declared;

mod shape;

mod rows;

mod keys;

mod access;

mod histogram;

mod life;
mod toolkit;

mod sharing;

mod status;

mod ddl;

mod commit;

mod hypertables;

mod recipe;

mod exec;

mod plan;

mod leaks;

mod worker;

use pgrx::prelude::*;

pgrx::pg_module_magic!();

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

extension_sql_file!("extension.sql", name = "extension", bootstrap);
extension_sql_file!("guards.sql", name = "guards");
extension_sql_file!("sharing.sql", name = "sharing");
extension_sql_file!("statistics.sql", name = "statistics");
extension_sql_file!("hypertables.sql", name = "hypertables");
extension_sql_file!("chunks.sql", name = "chunks");
extension_sql_file!("aggregates.sql", name = "aggregates");
extension_sql_file!("information.sql", name = "information");
extension_sql_file!("status.sql", name = "status");
extension_sql_file!("fingerprints.sql", name = "fingerprints");
extension_sql_file!("jobs.sql", name = "jobs");
extension_sql_file!("saved.sql", name = "saved");
extension_sql_file!("privileges.sql", name = "privileges", requires = ["saved"]);
extension_sql_file!("toolkit.sql", name = "toolkit", requires = ["statistics"]);

#[pg_guard]
extern "C-unwind" fn _PG_init() {
    // Without the hooks, CREATE TABLE in an encrypted schema could not be translated.
    if !pg::is_preloading() {
        error::report(error::NOT_IN_PREREQUISITE_STATE, "timecrypt_fdw must be preloaded")
            .hint("Add it to shared_preload_libraries and restart the server.")
            .raise();
    }
    label::register();
    access::install_hooks();
    ddl::install_hooks();
    hypertables::install_hooks();
    plan::install_hooks();
    leaks::redact_log();
    leaks::keep_temporary_files_in_memory();
    commit::install_callbacks();
    exec::register();
    worker::register();
}

#[pg_extern(sql = false)]
fn handler() -> PgBox<pg_sys::FdwRoutine> {
    // SAFETY: all zeros is a routine without callbacks.
    let mut routine = unsafe { PgBox::<pg_sys::FdwRoutine>::alloc_node(pg_sys::NodeTag::T_FdwRoutine) };
    routine.GetForeignRelSize = Some(refuse_foreign_table);
    routine.ImportForeignSchema = Some(ddl::import_schema);
    routine.into_pg_boxed()
}

/// Only a database whose extension is an earlier release's has foreign tables of this wrapper.
#[pg_guard]
extern "C-unwind" fn refuse_foreign_table(
    _root: *mut pg_sys::PlannerInfo,
    _rel: *mut pg_sys::RelOptInfo,
    _relation: pg_sys::Oid,
) {
    version::check();
    error::report(error::NOT_IN_PREREQUISITE_STATE, "timecrypt_fdw has no foreign tables").raise()
}
