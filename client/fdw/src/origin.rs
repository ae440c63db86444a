//! Tells the gateway that declared a table from a copy of that gateway.
//!
//! A restored dump or a cloned database shows the same tables of the same store. Whoever clears the
//! copy out takes its tables for copies too, so a copy may read them and add to them, and remove nothing.

use crate::error::{self, report};
use crate::{label, pg, sql};
use pgrx::prelude::*;
use std::cell::Cell;
use std::os::unix::fs::MetadataExt;

/// The option of a table that names its gateway.
pub const OPTION: &str = "gateway";

/// The cluster and the database. A copy of the cluster's files has the same two, but other inodes.
#[pg_extern(sql = false)]
pub fn gateway_id() -> String {
    let inode = std::fs::metadata("PG_VERSION").map_or(0, |metadata| metadata.ino());
    format!("{:x}-{inode:x}-{:x}", pg::system_identifier(), pg::database().to_u32())
}

pub fn is_own(relation: pg_sys::Oid) -> bool {
    label::get(relation, OPTION) == Some(gateway_id())
}

thread_local! {
    /// Set while `timecrypt gateway` restores a dump, which may be this gateway's own.
    static IS_IN_DUMP: Cell<bool> = const { Cell::new(false) };
}

/// Whether the table is being restored from another gateway's dump, which is done without the store.
pub fn is_restored(relation: pg_sys::Oid) -> bool {
    pg::is_restoring() && (IS_IN_DUMP.get() || !is_own(relation))
}

#[pg_extern(sql = false)]
fn run_as(owner: pg_sys::Oid, statements: &str, is_dump: bool) {
    let outer = IS_IN_DUMP.replace(is_dump);
    let run = || pg::as_user(owner, || sql::run(statements, &[]));
    PgTryBuilder::new(run).finally(|| IS_IN_DUMP.set(outer)).execute();
}

/// `action` is what would remove rows, such as "drop".
pub fn check_own(relation: pg_sys::Oid, action: &str) {
    if !is_own(relation) {
        let name = pg::relation_name(relation);
        report(error::NOT_IN_PREREQUISITE_STATE, format!("cannot {action} \"{name}\" in a copy of its gateway"))
            .detail("This database was restored or cloned, and the table's rows in the store are those of the original.")
            .hint("DROP FOREIGN TABLE removes it here alone. If this gateway replaces the original, call timecrypt.adopt().")
            .raise();
    }
}
