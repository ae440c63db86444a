//! Recognises a DELETE that takes a whole range of some streams, and so needs no rows.

use super::recipe::{Recipe, Work};
use crate::pg;
use pgrx::PgRelation;
use pgrx::pg_sys::{CmdType, ForeignScan, Index, ModifyTable, PlannerInfo};
use pgrx::prelude::*;

#[pg_guard]
pub unsafe extern "C-unwind" fn plan_deletion(
    root: *mut PlannerInfo,
    plan: *mut ModifyTable,
    target: Index,
    _index: i32,
) -> bool {
    let (root, plan) = (&*root, &*plan);
    // Another part of the statement might add rows to the range, which must stay.
    let is_alone = root.parent_root.is_null() && !(*root.parse).hasModifyingCTE;
    let Some(scan) = pg::node::<ForeignScan>(plan.plan.lefttree) else { return false };
    let is_whole = scan.scan.scanrelid == target && scan.scan.plan.qual.is_null();
    if plan.operation != CmdType::CMD_DELETE || !plan.returningLists.is_null() || !is_alone || !is_whole {
        return false;
    }
    let recipe = Recipe::from_list(scan.fdw_private);
    if !PgRelation::open(recipe.relation).trigdesc.is_null() {
        return false;
    }
    scan.fdw_private = Recipe { work: Work::Delete { is_counted: plan.canSetTag }, ..recipe }.to_list();
    (scan.operation, scan.resultRelation) = (CmdType::CMD_DELETE, target);
    true
}
