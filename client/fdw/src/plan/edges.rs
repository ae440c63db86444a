//! Recognises queries that can use only each stream's latest or earliest rows.
//!
//! The scan then returns just those, and PostgreSQL's own plan above it picks the same result.

use super::aggregate::{aggregates, clause_expressions, statistic};
use super::filters::{Filters, column, uses_only_tags};
use super::recipe::Rows;
use crate::pg;
use crate::shape::Shape;
use pgrx::pg_sys::{self, Node, PlannerInfo, Query, SortGroupClause};
use timecrypt::Statistic;

/// `max(time)` and `last(x, time)` by tags, or their opposites.
unsafe fn of_aggregates(query: &Query, shape: &Shape) -> Option<Rows> {
    let keys = clause_expressions(query.groupClause, query);
    if !keys.iter().all(|&key| uses_only_tags(key, shape)) {
        return None;
    }
    let needed = pg::list([query.targetList.cast::<Node>(), query.havingQual]);
    let edge = |call: &mut pg_sys::Aggref| match statistic(call, shape).ok().filter(|_| call.aggfilter.is_null())? {
        (_, Statistic::LastRow) => Some(Rows::Latest),
        (_, Statistic::FirstRow) => Some(Rows::Earliest),
        (of, Statistic::Max) if of == shape.time().number => Some(Rows::Latest),
        (of, Statistic::Min) if of == shape.time().number => Some(Rows::Earliest),
        _ => None,
    };
    let edges = aggregates(needed.cast(), &keys)?.into_iter().map(edge).collect::<Option<Vec<_>>>()?;
    let first = edges.first().copied().unwrap_or(Rows::Latest);
    edges.iter().all(|&edge| edge == first).then_some(first)
}

/// `DISTINCT tags`, and `DISTINCT ON (tags) … ORDER BY tags, time`.
unsafe fn of_distinct(query: &Query, shape: &Shape) -> Option<Rows> {
    if !clause_expressions(query.distinctClause, query).into_iter().all(|key| uses_only_tags(key, shape)) {
        return None;
    }
    let distinct: Vec<_> =
        pg::items::<SortGroupClause>(query.distinctClause).into_iter().map(|key| (*key).tleSortGroupRef).collect();
    let mut order = pg::items::<SortGroupClause>(query.sortClause).into_iter();
    let Some(tiebreak) = order.find(|&key| !distinct.contains(&(*key).tleSortGroupRef)) else {
        return Some(Rows::Latest);
    };
    if column(pg_sys::get_sortgroupclause_expr(tiebreak, query.targetList)) != Some(shape.time().number) {
        return None;
    }
    match pg_sys::get_op_opfamily_strategy((*tiebreak).sortop, super::filters::DATETIME_OPS) {
        1 => Some(Rows::Earliest),
        5 => Some(Rows::Latest),
        _ => None,
    }
}

pub unsafe fn of(root: &PlannerInfo, shape: &Shape, filters: &Filters) -> Option<Rows> {
    let query = &*root.parse;
    let is_plain =
        query.commandType == pg_sys::CmdType::CMD_SELECT && query.groupingSets.is_null() && !query.hasTargetSRFs;
    if !is_plain
        || pg_sys::bms_num_members(root.all_baserels) != 1
        || !filters.on_values.is_empty()
        || !filters.not_null.is_empty()
        || !filters.on_buckets.is_empty()
    {
        None
    } else if query.hasAggs || !query.groupClause.is_null() {
        of_aggregates(query, shape)
    } else if !query.distinctClause.is_null() && !query.hasWindowFuncs {
        of_distinct(query, shape)
    } else {
        None
    }
}
