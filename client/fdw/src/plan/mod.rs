//! The planner's hooks, which give an encrypted table and its groups paths of their own and no other.

mod bucket;
mod expression;
mod filters;
mod measure;
mod pushdown;

use crate::access::reshape;
use crate::error::{self, report};
use crate::pg::{self, List, Memory, Methods, Node, Path, Ref, ScanPlan};
use crate::recipe::{Numbered, Operator, Recipe, Rows, Work};
use crate::shape::Shape;
use crate::{ddl, exec, label};
use filters::Filters;
use measure::Refusal;
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{
    AttrNumber, CmdType, CustomPath, CustomScan, Index, ModifyTable, Oid, PathKey, Plan, PlannedStmt, PlannerInfo,
    Query, RangeTblEntry, RelOptInfo, RestrictInfo, TargetEntry, UpperRelationKind,
};
use pgrx::prelude::*;
use pushdown::Pushdown;
use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

/// The least estimate, however selective a table's conditions look. Less would call for nested loops that
/// ask the store for each row, and for reading a range whole where its ends would do.
const FEWEST_ROWS: f64 = 2e4;
/// In a join, a scan of all streams is taken to give at least this many rows of each, or it would look cheaper than
/// asking for a few.
const FEWEST_ROWS_PER_STREAM: f64 = 200.0;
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

thread_local! {
    /// The tables that are being planned, each with its `Planning`. A relation's own field for that is TimescaleDB's.
    static PLANNINGS: RefCell<Vec<(*mut RelOptInfo, *const c_void)>> = RefCell::default();
}

impl Drop for Planning<'_> {
    fn drop(&mut self) {
        PLANNINGS.with_borrow_mut(|all| all.retain(|&(_, planning)| planning != (&raw const *self).cast()));
    }
}

static METHODS: Methods<pg_sys::CustomPathMethods> = Methods(pg_sys::CustomPathMethods {
    CustomName: exec::NAME.as_ptr(),
    PlanCustomPath: Some(make_plan),
    ReparameterizeCustomPathByChild: None,
});

/// A path of `rows` rows, each of which costs `row_cost`.
fn path<'a>(rows: f64, row_cost: f64) -> Path<'a> {
    Path {
        methods: &METHODS.0,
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
        let tuples = if edge.is_some() { ASSUMED_STREAMS } else { rel.tuples() };
        let is_joined = root.count_base_relations() > 1 && filters.tag_filters.is_empty();
        let streams = if is_joined { shape.table.count_streams() } else { 0 };
        rel.estimate_rows(root, tuples, tuples.min(FEWEST_ROWS.max(streams as f64 * FEWEST_ROWS_PER_STREAM)));
        Self { root, rel, memory, shape, filters, edge, pushdown: RefCell::default() }
    }

    /// The query's first sort key, if that is the time.
    fn time_key(&self) -> Option<Ref<'a, PathKey>> {
        let key = self.root.query_pathkeys().get(0)?;
        let is_of_time =
            self.shape.clock.is_none() && self.rel.is_column_of_key(self.shape.relation, self.shape.time().number, key);
        (is_of_time && key.pk_opfamily() == expression::DATETIME_OPS).then_some(key)
    }

    fn add_paths(&self) {
        let Self { root, rel, memory, .. } = *self;
        let parameters = rel.lateral_parameters(memory, root);
        rel.drop_paths();
        rel.add_path(memory, Path { parameters, ..path(rel.rows(), ROW_COST) });
        if let Some(key) = self.time_key().filter(|_| self.edge.is_none()) {
            rel.add_path(memory, Path { parameters, order: Some(key), ..path(rel.rows(), 1.5 * ROW_COST) });
        }
        // An oblivious scan is slow, and their number would tell of the other table.
        if rel.is_base() && !self.shape.remote.client.is_oblivious() {
            rel.join_parameters(memory, root).into_iter().for_each(|parameters| self.add_joined_path(parameters));
        }
    }

    /// A scan for each row of another table, if that row names streams or an instant.
    fn add_joined_path(&self, parameters: Ref<'a, pg_sys::ParamPathInfo>) {
        let Self { rel, memory, filters, .. } = self;
        let joined = filters.joined(
            (*rel, parameters.ppi_clauses().iter()),
            |clause| rel.bind(clause, None, *memory),
            &self.shape,
            *memory,
        );
        let streams = if filters.listed.is_empty() { self.shape.table.count_streams().max(1) as f64 } else { 1.0 };
        let is_instant = joined.bounds[filters.bounds.len()..]
            .iter()
            .any(|bound| bound.operator == Operator::Equal && bound.bucket.is_none());
        let rows = match (joined.listed.len() > filters.listed.len(), is_instant) {
            (true, true) => 1.0,
            (true, false) => (rel.rows() / streams).max(1.0),
            (false, true) => streams,
            (false, false) => return,
        };
        rel.add_path(*memory, Path { parameters: Some(parameters), ..path(rows.min(rel.rows()), ROW_COST) });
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

    fn recipe(&self, rel: Ref<'a, RelOptInfo>, filters: &Filters<'a>, work: Work) -> List<'a> {
        let Filters { bounds, tag_filters, fallible, filter_tags, listed, .. } = filters.clone();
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
            private: self.recipe(rel, &self.filters, pushdown.work.clone()),
        })
    }

    /// The columns that a scan must give, if PostgreSQL checks `conditions`. Also those of the system, and 0 for all.
    fn used_columns(&self, conditions: &[Node<'a>]) -> Vec<AttrNumber> {
        let mut used = Vec::new();
        for expression in self.rel.reltarget().exprs().iter().chain(conditions.iter().copied()) {
            expression.walk(|node| {
                let var = node.cast::<pg_sys::Var>().filter(|var| var.varno() as u32 == self.rel.relid());
                used.extend(var.map(|var| var.varattno()));
                true
            });
        }
        used
    }

    fn plan_rows(
        &self,
        targets: List<'a, TargetEntry>,
        conditions: List<'a, RestrictInfo>,
        is_sorted: bool,
    ) -> ScanPlan<'a> {
        let own = self.rel.baserestrictinfo().to_vec();
        let of_join = conditions.iter().filter(|condition| !own.contains(condition));
        let bind = |clause| self.rel.bind(clause, Some(self.root), self.memory);
        let filters = self.filters.joined((self.rel, of_join), bind, &self.shape, self.memory);
        let local =
            conditions.iter().filter(|condition| self.filters.local.contains(condition) || !own.contains(condition));
        // PostgreSQL checks a pseudoconstant once, above the scan.
        let conditions: Vec<_> = local.filter(|local| !local.pseudoconstant()).map(|local| local.clause()).collect();
        let order = self.time_key().filter(|_| is_sorted);
        let order = order.map(|key| if key.is_ascending() { Rows::Ascending } else { Rows::Descending });
        let (used, all) =
            (self.used_columns(&conditions), self.shape.attributes.iter().map(|attribute| attribute.number));
        let work = Work::Scan {
            columns: all.filter(|number| used.contains(number) || used.contains(&0)).collect(),
            numbered: match () {
                () if self.root.claims(self.rel.relid()) => Numbered::Whole,
                () if used.contains(&pg::CTID) && !self.root.rowMarks().is_empty() => Numbered::Partly,
                () => Numbered::No,
            },
            rows: order.or(self.edge).unwrap_or(Rows::All),
            prefilters: self.filters.prefilters.clone(),
            top: pushdown::top(self.root, &self.shape, &self.filters).filter(|_| self.rel.is_base() && order.is_none()),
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
            private: self.recipe(self.rel, &filters, work),
            expressions: filters.expressions.0,
        }
    }
}

/// Lets the scan of a DELETE that takes a whole range of some streams delete that itself, and give no rows.
fn delete_directly<'a>(planned: Ref<'a, PlannedStmt>, memory: Memory<'a>) -> Option<()> {
    // Another part of the statement might add rows to the range, which must stay.
    let plan = planned.planTree()?.cast::<ModifyTable>().filter(|_| !planned.hasModifyingCTE())?;
    let scan = plan.lefttree().cast::<CustomScan>().filter(|scan| std::ptr::eq(scan.methods(), &exec::METHODS.0))?;
    let recipe = Recipe::from_list(scan.custom_private());
    let is_whole = matches!(recipe.work, Work::Scan { numbered: Numbered::Whole, .. }) && scan.qual().is_empty();
    let is_plain = plan.operation() == CmdType::CMD_DELETE && plan.returningLists().is_empty();
    (is_whole && is_plain && !pg::has_delete_triggers(recipe.relation) && plan.rootRelation() == 0).then(|| {
        let work = Work::Delete { is_counted: plan.canSetTag(), scan: Box::new(recipe.work) };
        scan.set_private(Recipe { work, ..recipe }.to_list(memory));
    })
}

/// `WHERE ctid IN (SELECT ctid …)` would choose other rows than it means to.
fn refuse_choice_by_ctid(root: Ref<'_, PlannerInfo>, relation: Oid) {
    let has_rows_of_it = |var: Ref<'_, pg_sys::Var>| {
        let entry = root.parse().rtable().get((var.varno() as usize).wrapping_sub(1));
        entry.and_then(|entry| pg::valid(entry.relid())).is_some_and(|table| pg::family(table).contains(&relation))
    };
    root.parse().jointree().node().walk(|node| {
        if node.cast::<pg_sys::Var>().is_some_and(|var| var.varattno() == pg::CTID && has_rows_of_it(var)) {
            report(error::NOT_SUPPORTED, "rows of an encrypted table cannot be chosen by ctid")
                .hint("Choose them by their time, tags and fields.")
                .raise();
        }
        true
    });
}

/// `None` for a relation that is not planned here, such as a join.
///
/// # Safety
/// PostgreSQL must have passed `rel` to the current hook or callback, and the result must end with that.
unsafe fn planning<'a>(rel: *mut RelOptInfo) -> Option<&'a Planning<'a>> {
    let found = PLANNINGS.with_borrow(|all| all.iter().rfind(|(of, _)| *of == rel).map(|&(_, planning)| planning));
    // SAFETY: a `Planning` is listed until it is dropped. All that it has handles to is the planner's.
    found.map(|planning| unsafe { &*planning.cast::<Planning<'a>>() })
}

fn plan_table<'a>(
    root: Ref<'a, PlannerInfo>,
    rel: Ref<'a, RelOptInfo>,
    entry: Ref<'a, RangeTblEntry>,
    memory: Memory<'a>,
) {
    if entry.rtekind() != pg_sys::RTEKind::RTE_RELATION
        || entry.inh()
        || !label::is_encrypted(entry.relid())
        || rel.is_empty()
    {
        return;
    } else if entry.tablesample().is_some() {
        report(error::NOT_SUPPORTED, "an encrypted table has no TABLESAMPLE").hint("Use WHERE random() < ....").raise();
    }
    refuse_choice_by_ctid(root, entry.relid());
    reshape::settle(entry.relid());
    let planning = Planning::new(root, rel, entry.relid(), memory);
    planning.add_paths();
    // SAFETY: dropping a `Planning` follows none of its handles.
    let kept = unsafe { memory.keep(planning) };
    PLANNINGS.with_borrow_mut(|all| all.push((rel.as_ptr(), kept)));
}

unsafe extern "C-unwind" fn add_paths(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    index: Index,
    entry: *mut RangeTblEntry,
) {
    // SAFETY: the arguments are passed on as they came, and last until the query is planned. This frame has nothing
    // to drop.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.paths).inspect(|hook| hook(root, rel, index, entry));
        pgrx_extern_c_guard(|| plan_table(Ref::new(root), Ref::new(rel), Ref::new(entry), Memory::current()));
    }
}

unsafe extern "C-unwind" fn add_upper_paths(
    root: *mut PlannerInfo,
    stage: UpperRelationKind::Type,
    input: *mut RelOptInfo,
    grouped: *mut RelOptInfo,
    extra: *mut c_void,
) {
    // SAFETY: as in `add_paths`. The groups share their table's `Planning`.
    unsafe {
        if stage == UpperRelationKind::UPPERREL_GROUP_AGG && Ref::new(input).is_base() {
            pgrx_extern_c_guard(|| {
                let planning = planning(input).filter(|planning| planning.add_grouped_path(Ref::new(grouped)));
                PLANNINGS.with_borrow_mut(|all| all.extend(planning.map(|of| (grouped, (&raw const *of).cast()))));
            });
        }
        PREVIOUS.get().and_then(|hooks| hooks.upper_paths).inspect(|hook| hook(root, stage, input, grouped, extra));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn make_plan(
    _root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    path: *mut CustomPath,
    targets: *mut pg_sys::List,
    conditions: *mut pg_sys::List,
    _children: *mut pg_sys::List,
) -> *mut Plan {
    // SAFETY: these are the callback's arguments, which last until the query is planned.
    let (planning, rel) = unsafe { (planning(rel).expect("a path has outlived its planning"), Ref::new(rel)) };
    // SAFETY: as above. The lists hold `TargetEntry`s and `RestrictInfo`s.
    let (targets, conditions, is_sorted) =
        unsafe { (List::new(targets), List::new(conditions), !(*path).path.pathkeys.is_null()) };
    let plan = planning.plan_groups(rel, targets).unwrap_or_else(|| planning.plan_rows(targets, conditions, is_sorted));
    plan.build(planning.memory, &exec::METHODS.0).as_ptr().cast()
}

struct Hooks {
    planner: pg_sys::planner_hook_type,
    relation_info: pg_sys::get_relation_info_hook_type,
    paths: pg_sys::set_rel_pathlist_hook_type,
    upper_paths: pg_sys::create_upper_paths_hook_type,
}

static PREVIOUS: OnceLock<Hooks> = OnceLock::new();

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
    let next = PREVIOUS.get().and_then(|hooks| hooks.planner).unwrap_or(standard_planner);
    // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
    unsafe {
        ddl::guard_hypertable_calls(query);
        let level = NewGUCNestLevel();
        let planned = next(query, source, options, parameters);
        AtEOXact_GUC(true, level);
        pgrx_extern_c_guard(|| delete_directly(Ref::new(planned), Memory::current()).is_some());
        planned
    }
}

unsafe extern "C-unwind" fn describe(root: *mut PlannerInfo, relation: Oid, is_parent: bool, rel: *mut RelOptInfo) {
    if let Some(hook) = PREVIOUS.get().and_then(|hooks| hooks.relation_info) {
        // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
        unsafe { hook(root, relation, is_parent, rel) };
    }
    // SAFETY: the planner's struct outlasts the hook, and this frame has nothing to drop when the guard throws an error.
    unsafe { pgrx_extern_c_guard(|| distrust_constraints(relation, Ref::new(rel))) };
}

/// Other clients write to the table too, and know nothing of this gateway's constraints. So no row
/// may be skipped on a constraint's word, for as long as this query is being planned. Its indexes are empty.
fn distrust_constraints(relation: Oid, rel: Ref<'_, RelOptInfo>) {
    if label::is_encrypted(relation) {
        rel.forget_indexes();
        pg::set_for_this_level(c"constraint_exclusion", c"off");
        rel.forget_not_null();
    }
}

/// Call once, while the library is preloaded.
pub fn install_hooks() {
    // SAFETY: only this thread uses the variables.
    PREVIOUS.get_or_init(|| unsafe {
        Hooks {
            planner: (&raw mut pg_sys::planner_hook).replace(Some(plan)),
            relation_info: (&raw mut pg_sys::get_relation_info_hook).replace(Some(describe)),
            paths: (&raw mut pg_sys::set_rel_pathlist_hook).replace(Some(add_paths)),
            upper_paths: (&raw mut pg_sys::create_upper_paths_hook).replace(Some(add_upper_paths)),
        }
    });
}
