//! The planner's callbacks and hooks.

mod bucket;
mod expression;
mod filters;
mod measure;
mod pushdown;

use crate::ddl;
use crate::pg::{self, List, Memory, Node, Path, Ref, ScanPlan};
use crate::recipe::{Recipe, Rows, Work};
use crate::remote::is_encrypted;
use crate::shape::Shape;
use filters::Filters;
use measure::Refusal;
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{
    AttrNumber, CmdType, ForeignPath, ForeignScan, Index, ModifyTable, Oid, PathKey, Plan, PlannedStmt, PlannerInfo,
    Query, RelOptInfo, RestrictInfo, TargetEntry,
};
use pgrx::prelude::*;
use pushdown::Pushdown;
use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

/// The store does not know how many rows a table has. This number is large enough for PostgreSQL to
/// prefer hashing and a LIMIT to matter, and small enough not to call for JIT compilation.
const ASSUMED_ROWS: f64 = 1e6;
/// The least estimate, however selective a table's conditions look. Less would call for nested loops that
/// ask the store for each row, and for reading a range whole where its ends would do.
const FEWEST_ROWS: f64 = 2e4;
const ASSUMED_STREAMS: f64 = 100.0;
const ROUND_TRIP_COST: f64 = 50.0;
const ROW_COST: f64 = 0.01;

/// What is known of a table while its query is planned.
struct Planning<'a> {
    root: Ref<'a, PlannerInfo>,
    rel: Ref<'a, RelOptInfo>,
    memory: Memory<'a>,
    shape: Shape,
    filters: Filters<'a>,
    edge: Option<Rows>,
    pushdown: RefCell<Option<Result<Pushdown<'a>, Refusal>>>,
}

/// A path of `rows` rows, each of which costs `row_cost`.
fn path<'a>(rows: f64, row_cost: f64) -> Path<'a> {
    Path {
        rows,
        startup_cost: ROUND_TRIP_COST,
        total_cost: ROUND_TRIP_COST + rows * row_cost,
        order: None,
        parameters: None,
    }
}

impl<'a> Planning<'a> {
    /// Also estimates the table's rows.
    fn new(root: Ref<'a, PlannerInfo>, rel: Ref<'a, RelOptInfo>, relation: Oid, memory: Memory<'a>) -> Self {
        let shape = Shape::load(relation, pg::valid(rel.userid()).unwrap_or_else(pg::current_user));
        let filters = Filters::of(rel, &shape, memory);
        let edge = pushdown::edge(root, &shape, &filters).filter(|_| rel.is_base());
        // Without points, the ends of a stream are statistics like any other.
        let edge = edge.filter(|_| !root.parse().hasAggs() || !shape.lacks_points());
        let tuples = if edge.is_some() { ASSUMED_STREAMS } else { ASSUMED_ROWS };
        rel.estimate_rows(root, tuples, tuples.min(FEWEST_ROWS));
        Self { root, rel, memory, shape, filters, edge, pushdown: RefCell::default() }
    }

    /// The query's first sort key, if that is the time.
    fn time_key(&self) -> Option<Ref<'a, PathKey>> {
        let key = self.root.query_pathkeys().get(0)?;
        let is_of_time = self.rel.is_column_of_key(self.shape.relation, self.shape.time().number, key);
        (is_of_time && key.pk_opfamily() == expression::DATETIME_OPS).then_some(key)
    }

    fn add_paths(&self) {
        let Self { root, rel, memory, .. } = *self;
        let parameters = rel.lateral_parameters(memory, root);
        rel.add_path(memory, Path { parameters, ..path(rel.rows(), ROW_COST) });
        if let Some(key) = self.time_key().filter(|_| self.edge.is_none()) {
            rel.add_path(memory, Path { parameters, order: Some(key), ..path(rel.rows(), 1.5 * ROW_COST) });
        }
    }

    /// Says whether the library is to compute the groups of `grouped`.
    fn add_grouped_path(&self, grouped: Ref<'a, RelOptInfo>) -> bool {
        let (query, shape) = (self.root.parse(), &self.shape);
        // PostgreSQL answers min(time) and max(time) by itself, from the first row of a sorted scan.
        let are_of_time = |calls: List<'a, pg_sys::MinMaxAggInfo>| {
            calls.iter().all(|call| call.target().column() == Some(shape.time().number)) && !shape.lacks_points()
        };
        if self.edge.is_some() || grouped.keep_only_min_max_path(self.memory, are_of_time) {
            return false;
        }
        let pushdown = Pushdown::of(query, grouped, shape, &self.filters, self.memory);
        let is_pushed = pushdown.is_ok();
        self.pushdown.replace(Some(pushdown));
        if is_pushed {
            // Digests beat rows whatever the estimates say, and an ordered scan below a LIMIT might look cheaper.
            grouped.drop_paths();
            grouped.add_path(self.memory, path(if query.groupClause().is_empty() { 1.0 } else { 1000.0 }, ROW_COST));
        }
        is_pushed
    }

    fn recipe(&self, rel: Ref<'a, RelOptInfo>, work: Work) -> List<'a> {
        let Filters { bounds, tag_filters, fallible, filter_tags, listed, .. } = self.filters.clone();
        let (relation, user) = (self.shape.relation, pg::valid(rel.userid()));
        Recipe { relation, user, bounds, tag_filters, fallible, filter_tags, listed, work }.to_list(self.memory)
    }

    /// `None` unless `rel` is the groups of this table, and the library computes them.
    fn plan_groups(&self, rel: Ref<'a, RelOptInfo>, targets: List<'a, TargetEntry>) -> Option<ScanPlan<'a>> {
        let pushdown = self.pushdown.borrow();
        let pushdown = pushdown.as_ref()?.as_ref().ok().filter(|_| rel != self.rel)?;
        Some(ScanPlan {
            targets,
            conditions: pushdown.having.clone(),
            relation: 0,
            outputs: pushdown.targets.clone(),
            expressions: pushdown.expressions.0.clone(),
            private: self.recipe(rel, pushdown.work.clone()),
        })
    }

    /// The columns that a scan must fill, if PostgreSQL checks `conditions`.
    fn needed_columns(&self, conditions: &[Node<'a>]) -> Vec<AttrNumber> {
        let mut used = Vec::new();
        for expression in self.rel.reltarget().exprs().iter().chain(conditions.iter().copied()) {
            expression.walk(|node| {
                let var = node.cast::<pg_sys::Var>().filter(|var| var.varno() as u32 == self.rel.relid());
                used.extend(var.map(|var| var.varattno()));
                true
            });
        }
        let all = self.shape.attributes.iter().map(|attribute| attribute.number);
        all.filter(|number| used.contains(number) || used.contains(&0)).collect()
    }

    fn plan_rows(
        &self,
        targets: List<'a, TargetEntry>,
        conditions: List<'a, RestrictInfo>,
        is_sorted: bool,
    ) -> ScanPlan<'a> {
        let own = self.rel.baserestrictinfo().to_vec();
        let local =
            conditions.iter().filter(|condition| self.filters.local.contains(condition) || !own.contains(condition));
        // PostgreSQL checks a pseudoconstant once, above the scan.
        let conditions: Vec<_> = local.filter(|local| !local.pseudoconstant()).map(|local| local.clause()).collect();
        let order = self.time_key().filter(|_| is_sorted);
        let order = order.map(|key| if key.is_ascending() { Rows::Ascending } else { Rows::Descending });
        let work = Work::Scan {
            columns: self.needed_columns(&conditions),
            rows: order.or(self.edge).unwrap_or(Rows::All),
            prefilters: self.filters.prefilters.clone(),
            refusal: match &*self.pushdown.borrow() {
                Some(Err(refusal)) => Some(refusal.clone()),
                None if self.root.parse().hasAggs() && self.root.count_base_relations() > 1 => {
                    Some("it is over a join".into())
                }
                _ => None,
            },
        };
        ScanPlan {
            targets,
            conditions,
            relation: self.rel.relid(),
            outputs: Vec::new(),
            expressions: self.filters.expressions.0.clone(),
            private: self.recipe(self.rel, work),
        }
    }
}

/// Turns a DELETE that takes a whole range of some streams, and so needs no rows, into a direct one.
fn delete_directly<'a>(
    root: Ref<'a, PlannerInfo>,
    plan: Ref<'a, ModifyTable>,
    target: Index,
    memory: Memory<'a>,
) -> bool {
    // Another part of the statement might add rows to the range, which must stay.
    let is_alone = root.parent_root().is_none() && !root.parse().hasModifyingCTE();
    let Some(scan) = plan.lefttree().cast::<ForeignScan>() else { return false };
    let is_whole = scan.scanrelid() == target && scan.qual().is_empty();
    if plan.operation() != CmdType::CMD_DELETE || !plan.returningLists().is_empty() || !is_alone || !is_whole {
        return false;
    }
    let recipe = Recipe::from_list(scan.fdw_private());
    if pg::has_triggers(recipe.relation) {
        return false;
    }
    scan.make_direct_delete(Recipe { work: Work::Delete { is_counted: plan.canSetTag() }, ..recipe }.to_list(memory));
    true
}

/// `None` for a relation that is not planned here, such as a join.
///
/// # Safety
/// PostgreSQL must have passed `rel` to a callback of this wrapper, and the result must end with that callback.
unsafe fn planning<'a>(rel: *mut RelOptInfo) -> Option<&'a Planning<'a>> {
    // SAFETY: the wrapper's relations have a `Planning` or NULL here. All that it has handles to is the planner's.
    unsafe { (*rel).fdw_private.cast::<Planning<'a>>().as_ref() }
}

const NOT_SIZED: &str = "a table is planned before its size is estimated";

#[pg_guard]
pub unsafe extern "C-unwind" fn get_rel_size(root: *mut PlannerInfo, rel: *mut RelOptInfo, relation: Oid) {
    // SAFETY: the planner's structs and its memory last until the query is planned.
    let (root, rel, memory) = unsafe { (Ref::new(root), Ref::new(rel), Memory::current()) };
    let planning = Planning::new(root, rel, relation, memory);
    // SAFETY: dropping a `Planning` follows none of its handles.
    unsafe { (*rel.as_ptr()).fdw_private = memory.keep(planning) };
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_paths(_root: *mut PlannerInfo, rel: *mut RelOptInfo, _relation: Oid) {
    // SAFETY: this is the callback's argument.
    unsafe { planning(rel) }.expect(NOT_SIZED).add_paths();
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_upper_paths(
    _root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    grouped: *mut RelOptInfo,
    _extra: *mut std::ffi::c_void,
) {
    // SAFETY: these are the callback's arguments, and both relations last until the query is planned.
    let (planning, input, grouped) = unsafe { (planning(input), Ref::new(input), Ref::new(grouped)) };
    let is_of_whole_table = stage == pg_sys::UpperRelationKind::UPPERREL_GROUP_AGG && input.is_base();
    if is_of_whole_table && planning.is_some_and(|planning| planning.add_grouped_path(grouped)) {
        // SAFETY: the struct is valid. The groups share their table's `Planning`.
        unsafe { (*grouped.as_ptr()).fdw_private = input.fdw_private() };
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_plan(
    _root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    _relation: Oid,
    path: *mut ForeignPath,
    targets: *mut pg_sys::List,
    conditions: *mut pg_sys::List,
    outer: *mut Plan,
) -> *mut ForeignScan {
    // SAFETY: these are the callback's arguments, which last until the query is planned.
    let (planning, rel, outer) = unsafe { (planning(rel).expect(NOT_SIZED), Ref::new(rel), Ref::nullable(outer)) };
    // SAFETY: as above. The lists hold `TargetEntry`s and `RestrictInfo`s.
    let (targets, conditions, is_sorted) =
        unsafe { (List::new(targets), List::new(conditions), !(*path).path.pathkeys.is_null()) };
    let plan = planning.plan_groups(rel, targets).unwrap_or_else(|| planning.plan_rows(targets, conditions, is_sorted));
    plan.build(planning.memory, outer).as_ptr()
}

#[pg_guard]
pub unsafe extern "C-unwind" fn plan_deletion(
    root: *mut PlannerInfo,
    plan: *mut ModifyTable,
    target: Index,
    _index: i32,
) -> bool {
    // SAFETY: the planner's structs and its memory outlast the callback.
    let (root, plan, memory) = unsafe { (Ref::new(root), Ref::new(plan), Memory::current()) };
    delete_directly(root, plan, target, memory)
}

static PREVIOUS: OnceLock<(pg_sys::planner_hook_type, pg_sys::get_relation_info_hook_type)> = OnceLock::new();

unsafe extern "C-unwind" {
    fn standard_planner(
        query: *mut Query,
        source: *const c_char,
        options: c_int,
        parameters: pg_sys::ParamListInfo,
    ) -> *mut PlannedStmt;
    fn NewGUCNestLevel() -> c_int;
    fn AtEOXact_GUC(is_commit: bool, level: c_int);
}

/// This hook has no guard, so the planner's errors pass through unchanged. An abort ends the level of settings too.
unsafe extern "C-unwind" fn plan(
    query: *mut Query,
    source: *const c_char,
    options: c_int,
    parameters: pg_sys::ParamListInfo,
) -> *mut PlannedStmt {
    let next = PREVIOUS.get().and_then(|hooks| hooks.0).unwrap_or(standard_planner);
    // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
    unsafe {
        ddl::guard_hypertable_calls(query);
        let level = NewGUCNestLevel();
        let planned = next(query, source, options, parameters);
        AtEOXact_GUC(true, level);
        planned
    }
}

unsafe extern "C-unwind" fn describe(root: *mut PlannerInfo, relation: Oid, is_parent: bool, rel: *mut RelOptInfo) {
    if let Some(hook) = PREVIOUS.get().and_then(|hooks| hooks.1) {
        // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
        unsafe { hook(root, relation, is_parent, rel) };
    }
    // SAFETY: the planner's struct outlasts the hook.
    let rel = unsafe { Ref::new(rel) };
    if rel.fdwroutine().is_some() {
        // SAFETY: this frame has nothing to drop when the guard throws an error.
        unsafe { pgrx_extern_c_guard(|| distrust_constraints(relation, rel)) };
    }
}

/// Other clients write to the table too, and know nothing of this gateway's constraints. So no row
/// may be skipped on a constraint's word, for as long as this query is being planned.
fn distrust_constraints(relation: Oid, rel: Ref<'_, RelOptInfo>) {
    if is_encrypted(relation) {
        pg::set_for_this_level(c"constraint_exclusion", c"off");
        rel.forget_not_null();
    }
}

/// Call once, while the library is preloaded.
pub fn install_hooks() {
    // SAFETY: only this thread uses the variables.
    PREVIOUS.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::planner_hook).replace(Some(plan)),
            (&raw mut pg_sys::get_relation_info_hook).replace(Some(describe)),
        )
    });
}
