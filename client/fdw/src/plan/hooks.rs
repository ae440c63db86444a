//! What the planner must do beyond a foreign table's callbacks.

use crate::remote::is_encrypted;
use crate::{ddl, major};
use pgrx::pg_sys::{GucAction, GucContext, GucSource, Oid, ParamListInfo, PlannedStmt, Query, RelOptInfo};
use pgrx::prelude::*;
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

static PREVIOUS: OnceLock<(pg_sys::planner_hook_type, pg_sys::get_relation_info_hook_type)> = OnceLock::new();

unsafe extern "C-unwind" {
    fn standard_planner(
        query: *mut Query,
        source: *const c_char,
        options: c_int,
        parameters: ParamListInfo,
    ) -> *mut PlannedStmt;
    fn NewGUCNestLevel() -> c_int;
    fn AtEOXact_GUC(is_commit: bool, level: c_int);
}

/// It has no guard, so the planner's errors pass through unchanged. An abort ends the level of settings too.
unsafe extern "C-unwind" fn plan(
    query: *mut Query,
    source: *const c_char,
    options: c_int,
    parameters: ParamListInfo,
) -> *mut PlannedStmt {
    ddl::guard_hypertable_calls(query);
    let level = NewGUCNestLevel();
    let planned =
        PREVIOUS.get().and_then(|hooks| hooks.0).unwrap_or(standard_planner)(query, source, options, parameters);
    AtEOXact_GUC(true, level);
    planned
}

unsafe extern "C-unwind" fn describe(
    root: *mut pg_sys::PlannerInfo,
    relation: Oid,
    is_parent: bool,
    rel: *mut RelOptInfo,
) {
    if let Some(hook) = PREVIOUS.get().and_then(|hooks| hooks.1) {
        hook(root, relation, is_parent, rel);
    }
    if !(*rel).fdwroutine.is_null() {
        distrust_constraints(relation, rel);
    }
}

/// Other clients write to the table too, and know nothing of this gateway's constraints. So no row
/// may be skipped on their word, for as long as this query is being planned.
#[pg_guard]
unsafe extern "C-unwind" fn distrust_constraints(relation: Oid, rel: *mut RelOptInfo) {
    if is_encrypted(relation) {
        let (name, off) = (c"constraint_exclusion".as_ptr(), c"off".as_ptr());
        pg_sys::set_config_option(
            name,
            off,
            GucContext::PGC_USERSET,
            GucSource::PGC_S_SESSION,
            GucAction::GUC_ACTION_SAVE,
            true,
            0,
            false,
        );
        major::forget_not_null(&mut *rel);
    }
}

/// Call once, while the library is preloaded.
pub unsafe fn install_hooks() {
    PREVIOUS.get_or_init(|| (pg_sys::planner_hook, pg_sys::get_relation_info_hook));
    pg_sys::planner_hook = Some(plan);
    pg_sys::get_relation_info_hook = Some(describe);
}
