//! Decides how much of a query the library can answer: its GROUP BY and aggregates, or else which rows suffice.
//!
//! Some queries can use only their latest buckets, or only each stream's latest or earliest rows. The scan then
//! returns just those, and PostgreSQL's own plan above the scan picks the same result.

use super::bucket;
use super::expression::{DATETIME_OPS, Expressions, is_constant, uses_only_tags};
use super::filters::Filters;
use super::measure::{Refusal, Restriction, statistic};
use crate::pg::{self, List, Memory, Node, Ref};
use crate::recipe::{Output, Rows, Top, Work};
use crate::shape::Shape;
use pgrx::pg_sys::{self, Aggref, AttrNumber, PlannerInfo, Query, RelOptInfo, SortGroupClause};
use timecrypt::{Role, Statistic};

/// A query's groups and aggregates, as the library is to compute them.
pub struct Pushdown<'a> {
    pub work: Work,
    /// The expression behind each output.
    pub targets: Vec<Node<'a>>,
    pub expressions: Expressions<'a>,
    pub having: Vec<Node<'a>>,
}

fn clause_expressions<'a>(clauses: List<'a, SortGroupClause>, query: Ref<'a, Query>) -> Vec<Node<'a>> {
    clauses.iter().map(|clause| query.expression_of(clause)).collect()
}

/// What a query computes from its groups: its targets and its HAVING.
fn results(query: Ref<'_, Query>) -> impl Iterator<Item = Node<'_>> {
    query.targetList().iter().map(|target| target.expr()).chain(query.havingQual())
}

/// The aggregates in `expressions`, if columns are used only through them and through `keys`.
fn aggregates<'a>(expressions: impl IntoIterator<Item = Node<'a>>, keys: &[Node<'_>]) -> Option<Vec<Ref<'a, Aggref>>> {
    let (mut found, mut is_covered) = (Vec::new(), true);
    for expression in expressions {
        expression.walk(|node| {
            if let Some(call) = node.cast::<Aggref>() {
                found.push(call);
                return false;
            }
            let is_key = keys.iter().any(|key| key.equals(node));
            is_covered &= is_key || (node.column().is_none() && node.type_() != pg_sys::NodeTag::T_GroupingFunc);
            !is_key
        });
    }
    is_covered.then_some(found)
}

impl<'a> Pushdown<'a> {
    pub fn of(
        query: Ref<'a, Query>,
        grouped: Ref<'a, RelOptInfo>,
        shape: &Shape,
        filters: &Filters<'a>,
        memory: Memory<'a>,
    ) -> Result<Self, Refusal> {
        if !query.groupingSets().is_empty() {
            return Err("it has grouping sets".into());
        }
        let restriction = Restriction::of(filters, shape)?;
        let (time, mut expressions) = (shape.time().number, filters.expressions.clone());
        let (mut outputs, mut targets) = (Vec::new(), Vec::new());
        let is_new = |targets: &[Node<'_>], node: Node<'_>| !targets.iter().any(|target| target.equals(node));

        let keys = clause_expressions(query.groupClause(), query);
        for &key in &keys {
            if is_constant(key) || !is_new(&targets, key) {
                continue;
            }
            outputs.push(
                match key
                    .column()
                    .and_then(|key| shape.attribute(key))
                    .filter(|attribute| attribute.column.role == Role::Tag)
                {
                    // The library groups by bytes.
                    Some(tag)
                        if !tag.codec.is_exact()
                            || !(tag.collation == pg_sys::Oid::INVALID || pg::is_deterministic(tag.collation)) =>
                    {
                        return Err(format!("values of \"{}\" can be equal without being the same", tag.column.name));
                    }
                    Some(tag) => Output::Tag(tag.number),
                    None if outputs.iter().any(|output| matches!(output, Output::Bucket(_))) => {
                        return Err("it groups by more than tags and one bucket".into());
                    }
                    None => Output::Bucket(bucket::of(key, time, &mut expressions, memory)?),
                },
            );
            targets.push(key);
        }

        // A condition on the bucket that is grouped by keeps or drops whole groups.
        if filters.on_buckets.iter().any(|&condition| aggregates([condition], &keys).is_none()) {
            return Err("a condition is on a bucket that it does not group by".into());
        }
        let clauses = query.havingQual().into_iter().flat_map(Node::items);
        let having: Vec<_> = filters.on_buckets.iter().copied().chain(clauses).collect();

        for call in aggregates(results(query), &keys).ok_or("it uses a column outside its groups and aggregates")? {
            if is_new(&targets, call.node()) {
                outputs.push(restriction.output(call, &mut expressions)?);
                targets.push(call.node());
            }
        }

        // The filters on tags are evaluated on the scan tuple, so the tuple needs room for the tags that they use.
        // Below a window function, PostgreSQL also asks for a bucket's column, which it never reads.
        let tag_filters = filters.tag_filters.iter().map(|&filter| expressions.0[filter]);
        for expression in tag_filters.chain(grouped.reltarget().exprs().iter()) {
            expression.walk(|node| {
                let is_missing = is_new(&targets, node);
                if let Some(column) = node.column().filter(|_| is_missing) {
                    outputs.push(Output::Spare(column));
                    targets.push(node);
                }
                is_missing
            });
        }
        // Groups by tag or bucket exist only where there are rows. Groups by a constant need telling,
        // and so do groups whose rows may all fail a condition.
        let is_keyed = keys.iter().any(|&key| !is_constant(key));
        let needs_telling = !keys.is_empty() && (!is_keyed || !restriction.is_empty());
        let required = needs_telling.then(|| restriction.rows()).transpose()?;
        let bucket = outputs.iter().position(|output| matches!(output, Output::Bucket(_)));
        let keeps_groups = having.is_empty() && required.is_none();
        let latest = bucket.filter(|_| keeps_groups).and_then(|at| latest_buckets(query, targets[at], time));
        Ok(Self { work: Work::Aggregate { outputs, required, latest }, targets, expressions, having })
    }
}

/// A LIMIT or OFFSET that is known now.
fn count(expression: Node<'_>) -> Option<usize> {
    usize::try_from(expression.constant()?.word() as i64).ok()
}

/// How many buckets `ORDER BY bucket DESC LIMIT n` can reach, if every group gives a row.
fn latest_buckets(query: Ref<'_, Query>, bucket: Node<'_>, time: AttrNumber) -> Option<usize> {
    let first = query.sortClause().get(0)?;
    // The executor looks at the zone of the call that takes the time, and no other.
    let is_one_call = bucket.call()?.arguments.into_iter().any(|argument| argument.column() == Some(time));
    let is_latest_first = query.expression_of(first).equals(bucket)
        && pg::strategy(first.sortop(), DATETIME_OPS) == pg_sys::BTGreaterStrategyNumber as i32
        && bucket::rounding(bucket, time).is_some_and(|is_zoned| !is_zoned || is_one_call);
    let keeps_groups = query.distinctClause().is_empty() && !query.hasWindowFuncs() && !query.hasTargetSRFs();
    let offset = query.limitOffset().map_or(Some(0), count)?;
    count(query.limitCount()?)?.checked_add(offset).filter(|_| is_latest_first && keeps_groups)
}

/// `max(time)` and `last(x, time)` by tags, or their opposites.
fn edge_of_aggregates(query: Ref<'_, Query>, shape: &Shape) -> Option<Rows> {
    let keys = clause_expressions(query.groupClause(), query);
    if !keys.iter().all(|&key| uses_only_tags(key, shape)) {
        return None;
    }
    let edge = |call: Ref<'_, Aggref>| match statistic(call, shape).ok().filter(|_| call.aggfilter().is_none())? {
        (_, Statistic::LastRow) => Some(Rows::Latest),
        (_, Statistic::FirstRow) => Some(Rows::Earliest),
        (of, Statistic::Max) if of == shape.time().number => Some(Rows::Latest),
        (of, Statistic::Min) if of == shape.time().number => Some(Rows::Earliest),
        _ => None,
    };
    let edges = aggregates(results(query), &keys)?.into_iter().map(edge).collect::<Option<Vec<_>>>()?;
    let first = edges.first().copied().unwrap_or(Rows::Latest);
    edges.iter().all(|&edge| edge == first).then_some(first)
}

/// `DISTINCT tags`, and `DISTINCT ON (tags) … ORDER BY tags, time`.
fn edge_of_distinct(query: Ref<'_, Query>, shape: &Shape) -> Option<Rows> {
    if !clause_expressions(query.distinctClause(), query).into_iter().all(|key| uses_only_tags(key, shape)) {
        return None;
    }
    let distinct: Vec<_> = query.distinctClause().iter().map(|key| key.tleSortGroupRef()).collect();
    let mut order = query.sortClause().iter();
    let Some(tiebreak) = order.find(|&key| !distinct.contains(&key.tleSortGroupRef())) else {
        return Some(Rows::Latest);
    };
    if query.expression_of(tiebreak).column() != Some(shape.time().number) {
        return None;
    }
    match pg::strategy(tiebreak.sortop(), DATETIME_OPS) as u32 {
        pg_sys::BTLessStrategyNumber => Some(Rows::Earliest),
        pg_sys::BTGreaterStrategyNumber => Some(Rows::Latest),
        _ => None,
    }
}

/// The end of each stream whose rows are all that the query can use, if there is one.
pub fn edge(root: Ref<'_, PlannerInfo>, shape: &Shape, filters: &Filters<'_>) -> Option<Rows> {
    let query = root.parse();
    let is_plain =
        query.commandType() == pg_sys::CmdType::CMD_SELECT && query.groupingSets().is_empty() && !query.hasTargetSRFs();
    if !is_plain
        || root.count_base_relations() != 1
        || !filters.on_values.is_empty()
        || !filters.not_null.is_empty()
        || !filters.on_buckets.is_empty()
    {
        None
    } else if query.hasAggs() || !query.groupClause().is_empty() {
        edge_of_aggregates(query, shape)
    } else if !query.distinctClause().is_empty() && !query.hasWindowFuncs() {
        edge_of_distinct(query, shape)
    } else {
        None
    }
}

/// `ORDER BY field LIMIT n`, if every row that the scan gives with a value can be among those.
pub fn top(root: Ref<'_, PlannerInfo>, shape: &Shape, filters: &Filters<'_>) -> Option<Top> {
    let query = root.parse();
    let first = query.sortClause().get(0)?;
    let field = shape.attribute(query.expression_of(first).column()?)?;
    let is_number =
        field.column.role == Role::Field && field.column.kind.is_number() && pg::is_number_type(field.codec.oid());
    let keeps_rows = query.commandType() == pg_sys::CmdType::CMD_SELECT
        && root.count_base_relations() == 1
        && root.rowMarks().is_empty()
        && !(query.hasAggs() || query.hasWindowFuncs() || query.hasTargetSRFs())
        && query.groupClause().is_empty()
        && query.groupingSets().is_empty()
        && query.distinctClause().is_empty()
        && filters.local.len() == filters.not_null.len()
        && filters.not_null.iter().all(|&tested| tested == field.number);
    let is_highest = match pg::is_built_in(first.sortop()).then(|| pg::operator_name(first.sortop()))?.as_str() {
        ">" => true,
        "<" => false,
        _ => return None,
    };
    let count = count(query.limitCount()?)?.checked_add(query.limitOffset().map_or(Some(0), count)?)?;
    let nulls_first = first.nulls_first() && filters.not_null.is_empty();
    (is_number && keeps_rows).then_some(Top { field: field.number, count, is_highest, nulls_first })
}
