//! Sorts a table's conditions into those that choose times, those that choose streams, and the rest.

use super::bucket;
use super::recipe::{Comparison, Listed, Operator};
use crate::pg;
use crate::shape::Shape;
use pgrx::pg_sys::{self, AttrNumber, Node, Oid, RelOptInfo, RestrictInfo};
use timecrypt::Role;

/// PostgreSQL's B-tree families for dates and times, floats and integers.
pub const DATETIME_OPS: Oid = Oid::from_u32(434);
const FLOAT_OPS: Oid = Oid::from_u32(1970);
const INTEGER_OPS: Oid = Oid::from_u32(1976);

/// The column that `expression` is.
pub unsafe fn column(expression: *mut Node) -> Option<AttrNumber> {
    pg::node::<pg_sys::Var>(expression).filter(|var| var.varlevelsup == 0).map(|var| var.varattno)
}

/// The columns that `expression` uses, if it gives one result for the same values throughout a scan.
pub unsafe fn stable_columns(expression: *mut Node) -> Option<Vec<AttrNumber>> {
    let (mut columns, mut is_plain) = (Vec::new(), true);
    pg::walk(expression, &mut |node| {
        columns.extend(column(node));
        is_plain &= pg::node::<pg_sys::PlaceHolderVar>(node).is_none();
        true
    });
    (is_plain && !pg_sys::contain_volatile_functions(expression) && !pg_sys::contain_subplans(expression))
        .then_some(columns)
}

pub unsafe fn is_constant(expression: *mut Node) -> bool {
    stable_columns(expression).is_some_and(|columns| columns.is_empty())
}

pub unsafe fn uses_only_tags(expression: *mut Node, shape: &Shape) -> bool {
    stable_columns(expression)
        .is_some_and(|columns| columns.iter().all(|&column| shape.role(column) == Some(Role::Tag)))
}

/// Whether no tag's value can make `expression` fail, and it runs no code of a user's.
unsafe fn is_infallible(expression: *mut Node) -> bool {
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
    pg::walk(expression, &mut |node| {
        let any = pg::node::<pg_sys::ScalarArrayOpExpr>(node).map(|any| pg_sys::get_opcode(any.opno));
        holds &= match any.or_else(|| pg::Call::of(node).map(|call| call.function)) {
            Some(function) if function.to_u32() >= pg_sys::FirstGenbkiObjectId => false,
            Some(function) => {
                pg_sys::get_func_leakproof(function)
                    || OF_ANY_TEXT.contains(&&*pg::function_name(function))
                    || is_constant(node)
            }
            None => {
                matches!(
                    (*node).type_,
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

/// Expressions for the executor, each known by its index.
#[derive(Clone, Default)]
pub struct Expressions(pub Vec<*mut Node>);

impl Expressions {
    pub fn add(&mut self, expression: *mut Node) -> usize {
        self.0.push(expression);
        self.0.len() - 1
    }
}

#[derive(Clone, Default)]
pub struct Filters {
    pub expressions: Expressions,
    pub bounds: Vec<Comparison>,
    pub tag_filters: Vec<usize>,
    pub fallible: Vec<usize>,
    pub filter_tags: Vec<AttrNumber>,
    pub listed: Vec<Listed>,
    pub prefilters: Vec<Comparison>,
    /// Fields that must not be NULL.
    pub not_null: Vec<AttrNumber>,
    /// The conditions that a scan leaves to PostgreSQL.
    pub local: Vec<*mut RestrictInfo>,
    /// Those of them that are bounds on a bucket of the time.
    pub on_buckets: Vec<*mut Node>,
    /// Those of them that are more than a bound or a test for NULL.
    pub on_values: Vec<*mut Node>,
}

impl Filters {
    pub unsafe fn of(rel: &RelOptInfo, shape: &Shape) -> Self {
        let mut filters = Self::default();
        for condition in pg::items::<RestrictInfo>(rel.baserestrictinfo) {
            // Streams are chosen before any row is read, and so before a security condition on rows.
            let may_lead = (*condition).leakproof || (*condition).security_level <= rel.baserestrict_min_security;
            if !filters.take((*condition).clause.cast(), may_lead, shape) {
                filters.local.push(condition);
            }
        }
        filters.filter_tags.sort_unstable();
        filters.filter_tags.dedup();
        filters
    }

    /// Says whether a scan can rely on the library for all of `clause`.
    unsafe fn take(&mut self, clause: *mut Node, may_lead: bool, shape: &Shape) -> bool {
        if may_lead && uses_only_tags(clause, shape) {
            self.filter_tags.extend(stable_columns(clause).unwrap_or_default());
            let filter = self.expressions.add(clause);
            self.tag_filters.push(filter);
            self.fallible.extend((!is_infallible(clause)).then_some(filter));
            let listed = self.listed(clause, shape);
            self.listed.extend(listed);
            return true;
        }
        let test =
            pg::node::<pg_sys::NullTest>(clause).filter(|test| test.nulltesttype == pg_sys::NullTestType::IS_NOT_NULL);
        match test.and_then(|test| shape.attribute(column(test.arg.cast())?)) {
            Some(attribute) if attribute.column.role == Role::Time => return true,
            Some(attribute) => self.not_null.push(attribute.number),
            None => match self.comparison(clause, shape) {
                Some(bound) if shape.role(bound.column) == Some(Role::Time) => {
                    self.bounds.push(bound);
                    self.on_buckets.extend(bound.bucket.map(|_| clause));
                    return !bound.is_zoned && bound.bucket.is_none();
                }
                prefilter => {
                    self.prefilters.extend(prefilter);
                    self.on_values.push(clause);
                }
            },
        }
        false
    }

    /// A tag that must have the same bytes or number as a constant, or as an element of one.
    unsafe fn listed(&mut self, clause: *mut Node, shape: &Shape) -> Option<Listed> {
        let (operator, collation, arguments, is_array) = match pg::node::<pg_sys::ScalarArrayOpExpr>(clause) {
            Some(any) => any.useOr.then_some((any.opno, any.inputcollid, any.args, true))?,
            None => pg::node::<pg_sys::OpExpr>(clause).map(|call| (call.opno, call.inputcollid, call.args, false))?,
        };
        let [left, right] = pg::items::<Node>(arguments)[..] else { return None };
        let (tag, constant) = if is_array || is_constant(right) { (left, right) } else { (right, left) };
        let tag = pg::node::<pg_sys::RelabelType>(tag).map_or(tag, |varchar| varchar.arg.cast());
        let tag = shape.attribute(column(tag)?)?;
        let is_equality = if operator.to_u32() == pg_sys::TextEqualOperator {
            collation != Oid::INVALID && pg_sys::get_collation_isdeterministic(collation)
        } else {
            pg_sys::get_op_opfamily_strategy(operator, INTEGER_OPS) == pg_sys::BTEqualStrategyNumber as i32
        };
        (is_equality && is_constant(constant)).then(|| Listed {
            tag: tag.number,
            expression: self.expressions.add(constant),
            is_array,
        })
    }

    /// The time, a bucket of it or a number, compared with something that does not change during the scan.
    unsafe fn comparison(&mut self, clause: *mut Node, shape: &Shape) -> Option<Comparison> {
        let call = pg::node::<pg_sys::OpExpr>(clause)?;
        let [left, right] = pg::items::<Node>(call.args)[..] else { return None };
        let (operator, left, right) = if is_constant(right) {
            (call.opno, left, right)
        } else {
            (pg_sys::get_commutator(call.opno), right, left)
        };
        let (attribute, bucket) = match column(left) {
            _ if !is_constant(right) => return None,
            Some(column) => (shape.attribute(column)?, None),
            None => (shape.time(), Some(bucket::rising(left, shape.time().number)?)),
        };
        let family = match attribute.column.role {
            Role::Time => DATETIME_OPS,
            Role::Field if attribute.column.kind.is_float() => FLOAT_OPS,
            Role::Field => INTEGER_OPS,
            Role::Tag => return None,
        };
        let strategy = usize::try_from(pg_sys::get_op_opfamily_strategy(operator, family)).ok()?;
        let (operator, types) =
            (*Operator::ALL.get(strategy.checked_sub(1)?)?, (pg_sys::exprType(left), pg_sys::exprType(right)));
        let function = Some(pg_sys::get_opfamily_proc(family, types.0, types.1, 1))
            .filter(|&function| function != Oid::INVALID)?;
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
