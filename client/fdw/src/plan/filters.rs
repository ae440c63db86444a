//! Sorts a table's conditions into bounds on the time, filters on tags, and the rest.

use super::bucket;
use super::expression::{
    DATETIME_OPS, Expressions, FLOAT_OPS, INTEGER_OPS, is_constant, stable_columns, uses_only_tags,
};
use crate::pg::{self, Memory, Node, Ref};
use crate::recipe::{Comparison, Listed, Operator};
use crate::shape::Shape;
use pgrx::pg_sys::{self, AttrNumber, Oid, RelOptInfo, RestrictInfo};
use timecrypt::Role;

/// Whether no tag's value can make `expression` fail, and it runs no code of a user's.
fn is_infallible(expression: Node<'_>) -> bool {
    use pg_sys::NodeTag::*;
    const OF_ANY_TEXT: [&str; 10] = [
        "textlike",
        "textnlike",
        "texticlike",
        "texticnlike",
        "textregexeq",
        "textregexne",
        "texticregexeq",
        "texticregexne",
        "lower",
        "upper",
    ];
    let mut holds = true;
    expression.walk(|node| {
        let any = node.cast::<pg_sys::ScalarArrayOpExpr>().map(|any| pg::operator_function(any.opno()));
        holds &= match any.or_else(|| node.call().map(|call| call.function)) {
            Some(function) if !pg::is_built_in(function) => false,
            Some(function) => {
                pg::is_leakproof(function) || OF_ANY_TEXT.contains(&&*pg::function_name(function)) || is_constant(node)
            }
            None => {
                matches!(
                    node.type_(),
                    T_Var
                        | T_List
                        | T_BoolExpr
                        | T_NullTest
                        | T_BooleanTest
                        | T_RelabelType
                        | T_CoalesceExpr
                        | T_CollateExpr
                ) || is_constant(node)
            }
        };
        holds
    });
    holds
}

#[derive(Clone, Default)]
pub struct Filters<'a> {
    pub expressions: Expressions<'a>,
    pub bounds: Vec<Comparison>,
    pub tag_filters: Vec<usize>,
    pub fallible: Vec<usize>,
    pub filter_tags: Vec<AttrNumber>,
    pub listed: Vec<Listed>,
    pub prefilters: Vec<Comparison>,
    /// Fields that must not be NULL.
    pub not_null: Vec<AttrNumber>,
    /// The conditions that a scan leaves to PostgreSQL.
    pub local: Vec<Ref<'a, RestrictInfo>>,
    /// The local conditions that are bounds on a bucket of the time.
    pub on_buckets: Vec<Node<'a>>,
    /// The local conditions that are more than a bound or a test for NULL.
    pub on_values: Vec<Node<'a>>,
}

impl<'a> Filters<'a> {
    pub fn of(rel: Ref<'a, RelOptInfo>, shape: &Shape, memory: Memory<'a>) -> Self {
        let mut filters = Self::default();
        for condition in rel.baserestrictinfo().iter() {
            // Streams are chosen before any row is read, and so before a security condition on rows.
            let may_lead = condition.leakproof() || condition.security_level() <= rel.baserestrict_min_security();
            if !filters.take(condition.clause(), may_lead, shape, memory) {
                filters.local.push(condition);
            }
        }
        filters.filter_tags.sort_unstable();
        filters.filter_tags.dedup();
        filters
    }

    /// Adds the conditions of a join that list a tag's values or bound the time. `bind` makes parameters of the other
    /// tables' columns. PostgreSQL checks these conditions again.
    pub fn joined(
        &self,
        (rel, conditions): (Ref<'a, RelOptInfo>, impl Iterator<Item = Ref<'a, RestrictInfo>>),
        bind: impl Fn(Node<'a>) -> Node<'a>,
        shape: &Shape,
        memory: Memory<'a>,
    ) -> Self {
        let may_lead =
            |of: &Ref<'_, RestrictInfo>| of.leakproof() || of.security_level() <= rel.baserestrict_min_security();
        conditions.filter(may_lead).fold(self.clone(), |filters, condition| {
            let mut more = filters.clone();
            more.take(bind(condition.clause()), true, shape, memory);
            let is_useful = more.listed.len() > filters.listed.len() || more.bounds.len() > filters.bounds.len();
            if is_useful && more.fallible == filters.fallible { more } else { filters }
        })
    }

    /// Says whether a scan can rely on the library for all of `clause`.
    fn take(&mut self, clause: Node<'a>, may_lead: bool, shape: &Shape, memory: Memory<'a>) -> bool {
        if may_lead && uses_only_tags(clause, shape) {
            self.filter_tags.extend(stable_columns(clause).unwrap_or_default());
            let filter = self.expressions.add(clause);
            self.tag_filters.push(filter);
            self.fallible.extend((!is_infallible(clause)).then_some(filter));
            let listed = self.listed((clause, filter), shape);
            self.listed.extend(listed);
            return true;
        }
        let test =
            clause.cast::<pg_sys::NullTest>().filter(|test| test.nulltesttype() == pg_sys::NullTestType::IS_NOT_NULL);
        match test.and_then(|test| shape.attribute(test.arg().column()?)) {
            Some(attribute) if attribute.column.role == Role::Time => return true,
            Some(attribute) => self.not_null.push(attribute.number),
            None => match self.comparison(clause, shape, memory) {
                Some(bound) if shape.role(bound.column) == Some(Role::Time) => {
                    self.bounds.push(bound);
                    self.on_buckets.extend(bound.bucket.map(|_| clause));
                    return !bound.is_zoned && bound.bucket.is_none();
                }
                prefilter => {
                    let is_of_clock =
                        |bound: &Comparison| shape.clock.is_some_and(|clock| clock.number == bound.column);
                    self.bounds.extend(prefilter.filter(is_of_clock));
                    self.prefilters.extend(prefilter);
                    self.on_values.push(clause);
                }
            },
        }
        false
    }

    /// A tag that must have the same bytes or number as a constant, or as an element of one.
    fn listed(&mut self, (clause, filter): (Node<'a>, usize), shape: &Shape) -> Option<Listed> {
        let (operator, collation, arguments, is_array) = match clause.cast::<pg_sys::ScalarArrayOpExpr>() {
            Some(any) => any.useOr().then_some((any.opno(), any.inputcollid(), any.args(), true))?,
            None => {
                clause.cast::<pg_sys::OpExpr>().map(|call| (call.opno(), call.inputcollid(), call.args(), false))?
            }
        };
        let [left, right] = arguments.to_vec()[..] else { return None };
        let (tag, constant) = if is_array || is_constant(right) { (left, right) } else { (right, left) };
        let tag = tag.cast::<pg_sys::RelabelType>().map_or(tag, |varchar| varchar.arg());
        let tag = shape.attribute(tag.column()?)?;
        let is_equality = if operator.to_u32() == pg_sys::TextEqualOperator {
            tag.codec.is_exact() && collation != Oid::INVALID && pg::is_deterministic(collation)
        } else {
            tag.column.kind.is_integer() && pg::strategy(operator, INTEGER_OPS) == pg_sys::BTEqualStrategyNumber as i32
        };
        (is_equality && is_constant(constant)).then(|| Listed {
            tag: tag.number,
            expression: self.expressions.add(constant),
            is_array,
            filter,
        })
    }

    /// The time, a bucket of it or a number, compared with something that does not change during the scan.
    fn comparison(&mut self, clause: Node<'a>, shape: &Shape, memory: Memory<'a>) -> Option<Comparison> {
        let call = clause.cast::<pg_sys::OpExpr>()?;
        let [left, right] = call.args().to_vec()[..] else { return None };
        let (operator, left, right) =
            if is_constant(right) { (call.opno(), left, right) } else { (pg::commutator(call.opno()), right, left) };
        let (attribute, bucket) = match left.column() {
            _ if !is_constant(right) => return None,
            Some(column) => (shape.attribute(column)?, None),
            None => (shape.time(), Some(bucket::rising(left, shape.time().number, memory)?)),
        };
        let family = match attribute.column.role {
            Role::Time => DATETIME_OPS,
            Role::Field if attribute.column.kind.is_float() => FLOAT_OPS,
            Role::Field => INTEGER_OPS,
            Role::Tag => return None,
        };
        let strategy = usize::try_from(pg::strategy(operator, family)).ok()?;
        let (operator, types) =
            (*Operator::ALL.get(strategy.checked_sub(1)?)?, (left.result_type(), right.result_type()));
        let function = pg::valid(pg::support_function(family, types.0, types.1, 1))?;
        let is_zoned =
            types == (pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID) || bucket.is_some_and(|(_, is_zoned)| is_zoned);
        Some(Comparison {
            column: attribute.number,
            operator,
            expression: self.expressions.add(right),
            function,
            is_zoned,
            bucket: bucket.map(|(bucket, _)| self.expressions.add(bucket)),
        })
    }
}
