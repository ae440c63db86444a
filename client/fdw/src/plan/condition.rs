//! Recognises conditions on the values of fields, as a declared filter has them.

use super::aggregate::Refusal;
use super::filters::column;
use crate::pg;
use crate::shape::{Attribute, Shape};
use crate::types::{self, Codec};
use pgrx::pg_sys::{self, AttrNumber, BoolExprType, BoolTestType, Node};
use timecrypt::{Condition, Declaration, Role, Statistic, Value};

unsafe fn field(expression: *mut Node, shape: &Shape) -> Option<&Attribute> {
    shape.attribute(column(expression)?).filter(|attribute| attribute.column.role == Role::Field)
}

/// A number field and a constant, on either side of one of PostgreSQL's own operators.
unsafe fn comparison(call: &pg_sys::OpExpr, shape: &Shape) -> Option<Condition> {
    let [left, right] = pg::items::<Node>(call.args)[..] else { return None };
    let (operator, left, right) = if column(left).is_some() {
        (call.opno, left, right)
    } else {
        (pg_sys::get_commutator(call.opno), right, left)
    };
    let (field, constant) = (field(left, shape)?, pg::node::<pg_sys::Const>(right)?);
    // Dates and timestamps are kept as integers, but do not compare like them.
    let is_number = |oid| pg_sys::TypeCategory(oid) as u8 == pg_sys::TYPCATEGORY_NUMERIC;
    let is_built_in = (1..pg_sys::FirstGenbkiObjectId).contains(&operator.to_u32());
    if !is_built_in || constant.constisnull || !is_number(field.codec.oid) || !is_number(constant.consttype) {
        return None;
    }
    let value = Codec::new(constant.consttype, types::kind_of(constant.consttype)?).value(constant.constvalue);
    Condition::new(&field.column.name, &pg::text(pg_sys::get_opname(operator)), &value).ok()
}

unsafe fn recognise(clause: *mut Node, shape: &Shape) -> Option<Condition> {
    let is =
        |flag: *mut Node, truth: bool| Condition::new(&field(flag, shape)?.column.name, "=", &Value::Bool(truth)).ok();
    if let Some(call) = pg::node::<pg_sys::OpExpr>(clause) {
        comparison(call, shape)
    } else if let Some(logic) = pg::node::<pg_sys::BoolExpr>(clause) {
        match (logic.boolop, &pg::items::<Node>(logic.args)[..]) {
            (BoolExprType::AND_EXPR, clauses) => all(clauses, shape),
            (BoolExprType::NOT_EXPR, &[flag]) => is(flag, false),
            _ => None,
        }
    } else if let Some(test) = pg::node::<pg_sys::BooleanTest>(clause) {
        match test.booltesttype {
            BoolTestType::IS_TRUE => is(test.arg.cast(), true),
            BoolTestType::IS_FALSE => is(test.arg.cast(), false),
            _ => None,
        }
    } else {
        is(clause, true)
    }
}

/// The condition that all of `clauses` hold, if there are any and the library can state it.
pub unsafe fn all(clauses: &[*mut Node], shape: &Shape) -> Option<Condition> {
    let conditions = clauses.iter().map(|&clause| recognise(clause, shape)).collect::<Option<Vec<_>>>()?;
    conditions.into_iter().reduce(Condition::and)
}

/// Refuses a filter that digests do not hold. The library would give the same answer from points,
/// which is what keeps a plan right if the table is replaced by one without the filter.
pub fn check_declared(
    of: AttrNumber,
    statistic: Statistic,
    condition: &Condition,
    shape: &Shape,
) -> Result<(), Refusal> {
    let name = &shape.planned(of, &[Role::Time, Role::Field]).column.name;
    let is_declared = || shape.table.has_filter(name, statistic, condition);
    // Another client may have declared it since. A store that is out of reach is reported by the scan.
    if is_declared() || (shape.remote.refresh(&shape.table).is_ok() && is_declared()) {
        return Ok(());
    }
    Err(format!("{} is not declared", Declaration::Filter(name.clone(), condition.clone())))
}
