//! The planner's callbacks.

mod aggregate;
mod bucket;
mod condition;
mod direct;
mod edges;
mod filters;
mod hooks;
mod limit;
mod measure;
pub mod recipe;

pub use direct::plan_deletion;
pub use hooks::install_hooks;

use crate::shape::Shape;
use crate::{major, pg};
use aggregate::{Pushdown, Refusal};
use filters::Filters;
use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{ForeignPath, ForeignScan, List, Node, Oid, Plan, PlannerInfo, RelOptInfo};
use pgrx::prelude::*;
use recipe::{Recipe, Rows, Work};
use std::ptr::null_mut;

/// The store does not know how many rows a table has. This is large enough for PostgreSQL to
/// prefer hashing and a LIMIT to matter, and small enough not to call for JIT compilation.
const ASSUMED_ROWS: f64 = 1e6;
/// However selective its conditions look. Less would call for nested loops that ask the store for
/// each row, and for reading a range whole where its ends would do.
const FEWEST_ROWS: f64 = 2e4;
const ASSUMED_STREAMS: f64 = 100.0;
const ROUND_TRIP_COST: f64 = 50.0;
const ROW_COST: f64 = 0.01;

/// What is known of a table while its query is planned.
struct Planning {
    shape: Shape,
    filters: Filters,
    edge: Option<Rows>,
    pushdown: Option<Result<Pushdown, Refusal>>,
}

/// `rel` must have this wrapper's `fdw_private`, and no other reference to that be in use.
unsafe fn planning<'a>(rel: *mut RelOptInfo) -> &'a mut Planning {
    &mut *(*rel).fdw_private.cast()
}

fn user(rel: &RelOptInfo) -> Option<Oid> {
    Some(rel.userid).filter(|&user| user != Oid::INVALID)
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_rel_size(root: *mut PlannerInfo, rel: *mut RelOptInfo, relation: Oid) {
    let rel = &mut *rel;
    let shape = Shape::load(relation, user(rel).unwrap_or_else(pg::current_user));
    let filters = Filters::of(rel, &shape);
    let edge = edges::of(&*root, &shape, &filters).filter(|_| rel.reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL);
    // Without points, the ends of a stream are statistics like any other.
    let edge = edge.filter(|_| !(*(*root).parse).hasAggs || !shape.lacks_points());
    rel.tuples = if edge.is_some() { ASSUMED_STREAMS } else { ASSUMED_ROWS };
    pg_sys::set_baserel_size_estimates(root, rel);
    rel.rows = rel.rows.max(rel.tuples.min(FEWEST_ROWS));
    let planning = Planning { shape, filters, edge, pushdown: None };
    rel.fdw_private = PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(planning).cast();
}

/// The query's first sort key and its direction, if that is the time.
unsafe fn time_order(root: &PlannerInfo, rel: &RelOptInfo, shape: &Shape) -> Option<(*mut pg_sys::PathKey, Rows)> {
    let key = *pg::items::<pg_sys::PathKey>(root.query_pathkeys).first()?;
    let (number, mut oid, mut modifier, mut collation) = (shape.time().number, Oid::INVALID, -1, Oid::INVALID);
    pg_sys::get_atttypetypmodcoll(shape.relation, number, &mut oid, &mut modifier, &mut collation);
    // This finds a partition's column too, and not one that an outer join can make NULL.
    let time = pg_sys::makeVar(rel.relid as i32, number, oid, modifier, collation, 0);
    let member = pg_sys::find_ec_member_matching_expr((*key).pk_eclass, time.cast(), rel.relids);
    let is_by_time = (*key).pk_opfamily == filters::DATETIME_OPS && !member.is_null();
    is_by_time.then_some((key, if major::is_ascending(&*key) { Rows::Ascending } else { Rows::Descending }))
}

/// Adds a path of `rows` rows, each of which costs `row_cost`.
unsafe fn add_path(
    rel: *mut RelOptInfo,
    rows: f64,
    row_cost: f64,
    keys: *mut List,
    param_info: *mut pg_sys::ParamPathInfo,
) -> *mut ForeignPath {
    // Built by hand, since the functions for it take other arguments in each major version.
    let path = PgBox::<ForeignPath>::alloc_node(pg_sys::NodeTag::T_ForeignPath).into_pg();
    let base = &mut (*path).path;
    (base.pathtype, base.parent, base.pathtarget) = (pg_sys::NodeTag::T_ForeignScan, rel, (*rel).reltarget);
    (base.rows, base.startup_cost, base.total_cost) = (rows, ROUND_TRIP_COST, ROUND_TRIP_COST + rows * row_cost);
    (base.pathkeys, base.param_info) = (keys, param_info);
    pg_sys::add_path(rel, base);
    path
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_paths(root: *mut PlannerInfo, rel: *mut RelOptInfo, _relation: Oid) {
    let Planning { shape, edge, .. } = planning(rel);
    let param_info = pg_sys::get_baserel_parampathinfo(root, rel, (*rel).lateral_relids);
    add_path(rel, (*rel).rows, ROW_COST, null_mut(), param_info);
    if let Some((key, _)) = time_order(&*root, &*rel, shape).filter(|_| edge.is_none()) {
        add_path(rel, (*rel).rows, 1.5 * ROW_COST, pg::list([key]), param_info);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_upper_paths(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    grouped: *mut RelOptInfo,
    _extra: *mut std::ffi::c_void,
) {
    let is_whole_table = (*input).reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL && !(*input).fdw_private.is_null();
    if stage != pg_sys::UpperRelationKind::UPPERREL_GROUP_AGG || !is_whole_table || planning(input).edge.is_some() {
        return;
    }
    let (query, Planning { shape, filters, pushdown, .. }) = (&*(*root).parse, planning(input));
    // PostgreSQL answers min(time) and max(time) by itself, from the first row of a sorted scan.
    let is_of_time = |path: &*mut pg_sys::Path| {
        pg::node::<pg_sys::MinMaxAggPath>(*path).is_some_and(|path| {
            let calls = pg::items::<pg_sys::MinMaxAggInfo>(path.mmaggregates);
            calls.into_iter().all(|call| filters::column((*call).target.cast()) == Some(shape.time().number))
        })
    };
    if let Some(path) = pg::items((*grouped).pathlist).into_iter().find(is_of_time).filter(|_| !shape.lacks_points()) {
        (*grouped).pathlist = pg::list([path]);
        return;
    }
    if pushdown.insert(Pushdown::of(query, &*grouped, shape, filters)).is_ok() {
        // Digests beat rows whatever the estimates say, and an ordered scan below a LIMIT might look cheaper.
        (*grouped).pathlist = null_mut();
        (*grouped).fdw_private = (*input).fdw_private;
        add_path(grouped, if query.groupClause.is_null() { 1.0 } else { 1000.0 }, ROW_COST, null_mut(), null_mut());
    }
}

/// The columns that a scan must fill.
unsafe fn needed_columns(rel: &RelOptInfo, local: *mut List, shape: &Shape) -> Vec<pg_sys::AttrNumber> {
    let mut used = Vec::new();
    pg::walk(pg::list([(*rel.reltarget).exprs, local]).cast(), &mut |node| {
        used.extend(pg::node::<pg_sys::Var>(node).filter(|var| var.varno as u32 == rel.relid).map(|var| var.varattno));
        true
    });
    let all = shape.attributes.iter().map(|attribute| attribute.number);
    all.filter(|number| used.contains(number) || used.contains(&0)).collect()
}

#[pg_guard]
pub unsafe extern "C-unwind" fn get_plan(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    _relation: Oid,
    path: *mut ForeignPath,
    targets: *mut List,
    conditions: *mut List,
    outer: *mut Plan,
) -> *mut ForeignScan {
    let (Planning { shape, filters, edge, pushdown }, rel) = (planning(rel), &*rel);
    let recipe = |work: Work| {
        let Filters { bounds, tag_filters, fallible, filter_tags, listed, .. } = filters.clone();
        Recipe { relation: shape.relation, user: user(rel), bounds, tag_filters, fallible, filter_tags, listed, work }
            .to_list()
    };
    let copies = |expressions: &[*mut Node]| pg::list(expressions.iter().map(|&expression| pg::copy(expression)));
    if let Some(Ok(pushdown)) = pushdown.as_ref().filter(|_| rel.reloptkind == pg_sys::RelOptKind::RELOPT_UPPER_REL) {
        let entry = |(&target, number): (&*mut Node, i16)| {
            pg_sys::makeTargetEntry(pg::copy(target).cast(), number, null_mut(), false)
        };
        let (scan_targets, expressions) =
            (pg::list(pushdown.targets.iter().zip(1..).map(entry)), copies(&pushdown.expressions.0));
        return pg_sys::make_foreignscan(
            targets,
            pushdown.having,
            0,
            expressions,
            recipe(pushdown.work.clone()),
            scan_targets,
            null_mut(),
            outer,
        );
    }

    let own = pg::items::<pg_sys::RestrictInfo>(rel.baserestrictinfo);
    let local = pg::items(conditions)
        .into_iter()
        .filter(|condition| filters.local.contains(condition) || !own.contains(condition));
    let local = pg_sys::extract_actual_clauses(pg::list(local), false);
    let sorted = time_order(&*root, rel, shape).filter(|_| !(*path).path.pathkeys.is_null());
    let work = Work::Scan {
        columns: needed_columns(rel, local, shape),
        rows: sorted.map(|(_, rows)| rows).or(*edge).unwrap_or(Rows::All),
        prefilters: filters.prefilters.clone(),
        refusal: match pushdown {
            Some(Err(refusal)) => Some(refusal.clone()),
            None if (*(*root).parse).hasAggs && pg_sys::bms_num_members((*root).all_baserels) > 1 => {
                Some("it is over a join".into())
            }
            _ => None,
        },
    };
    pg_sys::make_foreignscan(
        targets,
        local,
        rel.relid,
        copies(&filters.expressions.0),
        recipe(work),
        null_mut(),
        null_mut(),
        outer,
    )
}
