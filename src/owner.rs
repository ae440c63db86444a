//! Runs a query as the owner of an encrypted table.
//!
//! An owner can attach code to its relations: triggers, casts, index expressions, views. Whoever
//! maintains or measures another role's table, a superuser above all, must not run that code with
//! their own privileges. So this does what `VACUUM` and `REFRESH MATERIALIZED VIEW` do.

use crate::error::raise;
use crate::spi::{Argument, Plan};
use pgrx::PgSqlErrorCode;
use pgrx::prelude::*;

/// What `pg_has_role` calls the right to `SET ROLE`.
const MAY_SET_ROLE: &str = if cfg!(feature = "pg15") { "MEMBER" } else { "SET" };

/// The `text` in the first column of the query's last row. Unlike `SET ROLE`, the change of role
/// cannot be undone from within, and no setting outlasts it.
#[pg_extern(sql = false)]
fn as_role(role: pg_sys::Oid, query: &str) -> Option<String> {
    let mut is_allowed = false;
    let arguments = [Argument::new(role), Argument::new(MAY_SET_ROLE)];
    Plan::Once
        .for_all_rows("SELECT pg_catalog.pg_has_role($1, $2)", &arguments, |row| is_allowed = row.get(0) == Some(true));
    if !is_allowed {
        let detail = "Only a role that may SET ROLE to the owner can maintain its tables.".to_owned();
        raise(PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE, "permission denied to act as owner".into(), detail, None);
    }

    let (mut caller, mut context, mut result) = (pg_sys::InvalidOid, 0, None);
    let restricted = (pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION) as i32;
    // SAFETY: the user and the settings are saved and restored in pairs. After an error, the abort
    // of the transaction or subtransaction restores both.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut caller, &mut context);
        pg_sys::SetUserIdAndSecContext(role, context | restricted);
        let level = pg_sys::NewGUCNestLevel();
        Plan::Once.for_all_rows(query, &[], |row| result = row.get(0));
        pg_sys::AtEOXact_GUC(false, level);
        pg_sys::SetUserIdAndSecContext(caller, context);
    }
    result
}
