//! The access method of encrypted tables. It keeps no row: what it is given goes to the transaction's spool.
//!
//! So PostgreSQL's own executor runs INSERT, COPY, UPDATE, DELETE and MERGE, with their triggers, constraints, policies
//! and `ON CONFLICT`. A stored row has no address. One that a statement may come back to gets a number in a log, and
//! that is its `ctid` until the transaction ends.

mod analyze;
mod indexes;
pub mod log;
mod method;
mod nearby;
pub mod reshape;
pub mod rewrite;
mod statements;
mod target;

pub use statements::{end_statements_from, install_hooks};

use pgrx::pg_sys::SubTransactionId;

/// Call at pre-commit, before the store is written to.
pub fn before_commit() {
    statements::roll_back(0);
    analyze::run_due();
    nearby::check_held_rows();
}

/// Undoes a subtransaction and all within it. 0 forgets the whole transaction, however it has ended.
pub fn roll_back(aborted: SubTransactionId) {
    statements::roll_back(aborted);
    analyze::roll_back(aborted);
    reshape::roll_back(aborted);
    log::roll_back(aborted);
}
