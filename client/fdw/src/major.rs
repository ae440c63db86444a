//! What differs between the major versions of PostgreSQL.

use crate::pg;
use pgrx::pg_sys::{self, AlterTableType, EState, Oid, PathKey, ResultRelInfo};

/// The user whose mapping counts for a write: through a view, its owner.
pub unsafe fn acting_user(estate: *mut EState, target: *mut ResultRelInfo) -> Oid {
    #[cfg(feature = "pg15")]
    {
        let index = (*target).ri_RootResultRelInfo.as_ref().unwrap_or(&*target).ri_RangeTableIndex as usize;
        let entries = pg::items::<pg_sys::RangeTblEntry>((*estate).es_range_table);
        let user = index.checked_sub(1).map(|index| (*entries[index]).checkAsUser);
        user.filter(|&user| user != Oid::INVALID).unwrap_or_else(pg::current_user)
    }
    #[cfg(not(feature = "pg15"))]
    pg_sys::ExecGetResultRelCheckAsUser(target, estate)
}

/// A type and its modifier. The type is invalid if this database has none of that name.
pub fn parse_type(name: &str) -> (Oid, i32) {
    #[cfg(feature = "pg15")]
    let if_missing = true;
    #[cfg(not(feature = "pg15"))]
    let mut saved = pg_sys::ErrorSaveContext { type_: pg_sys::NodeTag::T_ErrorSaveContext, ..Default::default() };
    #[cfg(not(feature = "pg15"))]
    let if_missing = (&raw mut saved).cast();
    let (mut oid, mut modifier) = (Oid::INVALID, -1);
    // SAFETY: it writes to the variables that it is given, or raises an error.
    unsafe { pg_sys::parseTypeString(pg::c_text(name), &mut oid, &mut modifier, if_missing) };
    (oid, modifier)
}

pub fn is_ascending(key: &PathKey) -> bool {
    cfg_select! {
        feature = "pg18" => key.pk_cmptype == pg_sys::CompareType::COMPARE_LT,
        _ => key.pk_strategy == pg_sys::BTLessStrategyNumber as i32,
    }
}

/// `ALTER COLUMN … SET EXPRESSION`.
pub const SET_EXPRESSION: Option<AlterTableType::Type> = cfg_select! {
    any(feature = "pg15", feature = "pg16") => None,
    _ => Some(AlterTableType::AT_SetExpression),
};

/// Whether `transaction_timeout` has passed, which sets none of the older flags.
pub fn is_transaction_overdue() -> bool {
    cfg_select! {
        any(feature = "pg15", feature = "pg16") => false,
        _ => {
            // SAFETY: a plain flag that a signal handler sets.
            unsafe { (&raw const pg_sys::TransactionTimeoutPending).read_volatile() != 0 }
        }
    }
}

/// Whether the planner puts a column's expression in its place, as it can from version 18.
pub fn is_virtual(column: &pg_sys::FormData_pg_attribute) -> bool {
    column.attgenerated as u8 == b'v'
}

/// Keeps the planner from relying on a table's `NOT NULL`s, as it does from version 17.
pub fn forget_not_null(rel: &mut pg_sys::RelOptInfo) {
    cfg_select! {
        any(feature = "pg15", feature = "pg16") => _ = rel,
        _ => rel.notnullattnums = std::ptr::null_mut(),
    }
}
