//! What the library is to compute for each aggregate of a query, and under which condition on values.

use super::bucket::is_epoch;
use super::expression::{Expressions, is_constant};
use super::filters::Filters;
use crate::declared::Attribute;
use crate::pg::{self, Node, Ref};
use crate::recipe::{Measure, Output};
use crate::shape::Shape;
use crate::toolkit::Summary;
use crate::types::{self, Codec};
use pgrx::pg_sys::{self, Aggref, AttrNumber, BoolExprType, BoolTestType, Oid};
use timecrypt::{Condition, Declaration, Role, Statistic, Value};

/// Why an aggregate is not pushed down, as the end of a sentence.
pub type Refusal = String;

fn check_plain(call: Ref<'_, Aggref>) -> Result<(), Refusal> {
    if !call.aggdistinct().is_empty() || !call.aggorder().is_empty() {
        return Err(format!("{}() has DISTINCT or ORDER BY", pg::function_name(call.aggfnoid())));
    }
    Ok(())
}

/// The column and the statistic that an aggregate is, but for its FILTER. Counting rows is counting times.
pub fn statistic(call: Ref<'_, Aggref>, shape: &Shape) -> Result<(AttrNumber, Statistic), Refusal> {
    let name = pg::known_function(call.aggfnoid()).unwrap_or_default();
    let shown = || pg::function_name(call.aggfnoid());
    let statistic = match name.as_str() {
        "var_samp" => Statistic::Variance,
        "stddev_samp" => Statistic::Stddev,
        "first" => Statistic::FirstRow,
        "last" => Statistic::LastRow,
        name => name.parse().map_err(|_| format!("{}() needs the rows", shown()))?,
    };
    check_plain(call)?;
    let arguments: Vec<_> = call.args().iter().map(|entry| entry.expr()).collect();
    let time = shape.time().number;
    let of = match arguments[..] {
        [] => Some(time),
        [value] if statistic == Statistic::Count && value.constant().is_some() => Some(time),
        [value] => value.column(),
        [value, order] => value.column().filter(|_| order.column() == Some(time)),
        _ => None,
    };
    let attribute = of.and_then(|of| shape.attribute(of)).filter(|attribute| attribute.column.role != Role::Tag);
    let attribute = attribute.ok_or_else(|| format!("{}() is of something other than a field", shown()))?;
    if !statistic.applies_to(attribute.column.kind) {
        return Err(format!("{}() of {} needs the rows", shown(), attribute.column.kind));
    }
    Ok((attribute.number, statistic))
}

fn field<'s>(expression: Node<'_>, shape: &'s Shape) -> Option<&'s Attribute> {
    shape.attribute(expression.column()?).filter(|attribute| attribute.column.role == Role::Field)
}

/// A number field and a constant, on either side of one of PostgreSQL's own operators.
fn comparison(call: Ref<'_, pg_sys::OpExpr>, shape: &Shape) -> Option<Condition> {
    let [left, right] = call.args().to_vec()[..] else { return None };
    let (operator, left, right) =
        if left.column().is_some() { (call.opno(), left, right) } else { (pg::commutator(call.opno()), right, left) };
    let (field, constant) = (field(left, shape)?, right.constant()?);
    // Dates and timestamps are kept as integers, but do not compare like them.
    let are_numbers = [field.codec.oid(), constant.oid()].map(pg::is_number_type) == [true; 2];
    if !pg::is_built_in(operator) || !are_numbers || !field.column.kind.is_number() {
        return None;
    }
    let codec = Codec::new(constant.oid(), types::kind_of(constant.oid())?);
    let value = pg::in_temporary_memory(|memory| codec.value(constant, memory).into_owned());
    Condition::new(&field.column.name, &pg::operator_name(operator), &value).ok()
}

fn recognise(clause: Node<'_>, shape: &Shape) -> Option<Condition> {
    let is =
        |flag: Node<'_>, truth: bool| Condition::new(&field(flag, shape)?.column.name, "=", &Value::Bool(truth)).ok();
    if let Some(call) = clause.cast::<pg_sys::OpExpr>() {
        comparison(call, shape)
    } else if let Some(logic) = clause.cast::<pg_sys::BoolExpr>() {
        match (logic.boolop(), &logic.args().to_vec()[..]) {
            (BoolExprType::AND_EXPR, clauses) => condition_of(clauses, shape),
            (BoolExprType::NOT_EXPR, &[flag]) => is(flag, false),
            _ => None,
        }
    } else if let Some(test) = clause.cast::<pg_sys::BooleanTest>() {
        match test.booltesttype() {
            BoolTestType::IS_TRUE => is(test.arg(), true),
            BoolTestType::IS_FALSE => is(test.arg(), false),
            _ => None,
        }
    } else {
        is(clause, true)
    }
}

/// The condition that all of `clauses` hold, if there are any and the library can state it.
fn condition_of(clauses: &[Node<'_>], shape: &Shape) -> Option<Condition> {
    let conditions = clauses.iter().map(|&clause| recognise(clause, shape)).collect::<Option<Vec<_>>>()?;
    conditions.into_iter().reduce(Condition::and)
}

/// Refuses a filter that digests do not hold. The library would give the same answer from points,
/// which is what keeps a plan right if the table is replaced by one without the filter.
fn check_declared(of: AttrNumber, statistic: Statistic, condition: &Condition, shape: &Shape) -> Result<(), Refusal> {
    let name = &shape.planned(of, &[Role::Time, Role::Field]).column.name;
    let is_declared = || shape.table.has_filter(name, statistic, condition);
    // Another client may have declared the filter since. A store that is out of reach is reported by the scan.
    if is_declared() || (shape.remote.refresh(&shape.table).is_ok() && is_declared()) {
        return Ok(());
    }
    Err(format!("{} is not declared", Declaration::Filter(name.clone(), condition.clone())))
}

/// What a query's WHERE asks of the fields of a row.
pub struct Restriction<'s> {
    shape: &'s Shape,
    condition: Option<Condition>,
    /// A field that must not be NULL, beside the fields that the condition compares.
    not_null: Option<AttrNumber>,
}

/// `expression` without a cast to `float8`.
fn uncast(expression: Node<'_>) -> Node<'_> {
    let cast = expression.call().filter(|call| pg::known_function(call.function).as_deref() == Some("float8"));
    match cast.as_ref().map(|call| &call.arguments[..]) {
        Some(&[number]) => number,
        _ => expression,
    }
}

/// The condition that `expression` makes a number or a word of, and whether that is a word.
fn state(mut expression: Node<'_>, shape: &Shape) -> Option<(Condition, bool)> {
    let is_word = expression.result_type() == pg_sys::TEXTOID;
    let casts: &[_] = if is_word { &["text"] } else { &["float8", "int8", "int4"] };
    while expression.result_type() != pg_sys::BOOLOID {
        let call = expression
            .call()
            .filter(|call| pg::known_function(call.function).is_some_and(|name| casts.contains(&&*name)))?;
        [expression] = call.arguments[..].try_into().ok()?;
    }
    // These are never NULL, unlike what they test.
    let mut has_test = false;
    expression.walk(|node| {
        has_test |= node.cast::<pg_sys::BooleanTest>().is_some();
        true
    });
    recognise(expression, shape).filter(|_| !has_test).map(|condition| (condition, is_word))
}

fn trend(function: Oid) -> Option<Statistic> {
    pg::known_function(function)?
        .strip_prefix("regr_")?
        .parse()
        .ok()
        .filter(|statistic| matches!(statistic, Statistic::Slope | Statistic::Intercept | Statistic::R2))
}

fn compares(condition: Option<&Condition>, field: AttrNumber, shape: &Shape) -> bool {
    let name = shape.attribute(field).map(|attribute| attribute.column.name.as_str());
    condition.is_some_and(|condition| condition.fields().any(|compared| Some(compared) == name))
}

impl<'s> Restriction<'s> {
    pub fn of(filters: &Filters<'_>, shape: &'s Shape) -> Result<Self, Refusal> {
        let condition = condition_of(&filters.on_values, shape);
        if !filters.on_values.is_empty() && condition.is_none() {
            return Err("a condition needs the rows".into());
        }
        let mut tested = filters.not_null.iter().copied().filter(|&field| !compares(condition.as_ref(), field, shape));
        let not_null = tested.next();
        if tested.any(|field| Some(field) != not_null) {
            return Err("IS NOT NULL is on several fields".into());
        }
        Ok(Self { shape, condition, not_null })
    }

    /// Whether the restriction keeps every row.
    pub fn is_empty(&self) -> bool {
        self.condition.is_none() && self.not_null.is_none()
    }

    /// Counts the rows that the restriction keeps.
    pub fn rows(&self) -> Result<Measure, Refusal> {
        self.measure((self.shape.time().number, Statistic::Count), None)
    }

    fn check_not_null(&self, of: AttrNumber) -> Result<(), Refusal> {
        if self.not_null.is_some_and(|field| field != of) {
            return Err("IS NOT NULL is on another field than an aggregate".into());
        }
        Ok(())
    }

    fn measure(&self, asked: (AttrNumber, Statistic), filter: Option<Condition>) -> Result<Measure, Refusal> {
        let condition = self.condition.clone().into_iter().chain(filter).reduce(Condition::and);
        let time = self.shape.time().number;
        let has_value = |of| self.not_null == Some(of) || compares(condition.as_ref(), of, self.shape);
        let (of, statistic) = match asked {
            (of, Statistic::Count) if of == time => (self.not_null.unwrap_or(time), Statistic::Count),
            (of, Statistic::FirstRow) if has_value(of) => (of, Statistic::First),
            (of, Statistic::LastRow) if has_value(of) => (of, Statistic::Last),
            (_, Statistic::FirstRow | Statistic::LastRow) if condition.is_some() => {
                return Err("first() or last() is of a field that its condition does not compare".into());
            }
            asked => asked,
        };
        self.check_not_null(of)?;
        condition.iter().try_for_each(|condition| check_declared(of, statistic, condition, self.shape))?;
        Ok(Measure { of, statistic: statistic.to_string(), condition: condition.as_ref().map(Condition::to_string) })
    }

    /// The field of a trend or a histogram, and the aggregate's second argument. Neither has filters.
    fn unfiltered<'a>(&self, call: Ref<'a, Aggref>, name: &str) -> Result<(AttrNumber, Node<'a>), Refusal> {
        check_plain(call)?;
        if self.condition.is_some() || call.aggfilter().is_some() {
            return Err(format!("{name}() with a condition on values needs the rows"));
        }
        let other = || format!("{name}() is of something other than a field");
        let [value, second] = call.args().to_vec()[..] else { return Err(other()) };
        let field = uncast(value.expr()).column().filter(|&of| self.shape.role(of) == Some(Role::Field));
        let field = field.ok_or_else(other)?;
        self.check_not_null(field).map(|()| (field, second.expr()))
    }

    /// One of Toolkit's aggregates. The library computes it from points where it is not declared.
    fn summary(&self, call: Ref<'_, Aggref>, name: &str) -> Result<Output, Refusal> {
        check_plain(call)?;
        if self.condition.is_some() || call.aggfilter().is_some() {
            return Err(format!("{name}() with a condition on values needs the rows"));
        }
        let other = || format!("{name}() is of something other than the time and a field or a condition");
        let (arguments, time) =
            (Vec::from_iter(call.args().iter().map(|entry| entry.expr())), self.shape.time().number);
        let (method, value) = match arguments[..] {
            [value] => (None, value),
            [at, value] if at.column() == Some(time) => (Some(Summary::Held), value),
            [method, at, value] if at.column() == Some(time) => (
                Some(method.constant().and_then(|method| Summary::of_method(&method.string()?)).ok_or_else(other)?),
                value,
            ),
            _ => return Err(other()),
        };
        let measure = |of, statistic: Statistic, condition| Measure { of, statistic: statistic.to_string(), condition };
        if let Some(of) = field(uncast(value), self.shape).filter(|_| name != "state_agg").map(|field| field.number) {
            self.check_not_null(of)?;
            let course = |method| Output::Summary(measure(of, Statistic::Course, None), method);
            return Ok(method.map_or_else(|| Output::Statistic(measure(of, Statistic::Sketch, None)), course));
        }
        let (method, (condition, is_word)) = method.zip(state(value, self.shape)).ok_or_else(other)?;
        self.check_not_null(time)?;
        let summary = if name != "state_agg" {
            method
        } else if is_word {
            Summary::Words
        } else {
            Summary::Numbers
        };
        Ok(Output::Summary(measure(time, Statistic::Course, Some(condition.to_string())), summary))
    }

    pub fn output<'a>(&self, call: Ref<'a, Aggref>, expressions: &mut Expressions<'a>) -> Result<Output, Refusal> {
        let name = pg::function_name(call.aggfnoid());
        let own = pg::function_of(c"timecrypt_fdw", call.aggfnoid());
        if let Some(own @ ("percentile_agg" | "time_weight" | "counter_agg" | "state_agg")) = own.as_deref() {
            return self.summary(call, own);
        } else if own.as_deref() == Some("histogram") {
            let (of, edges) = self.unfiltered(call, &name)?;
            let output = is_constant(edges).then(|| Output::Histogram { of, edges: expressions.add(edges) });
            return output.ok_or_else(|| "the edges of histogram() can differ from row to row".into());
        } else if let Some(statistic) = trend(call.aggfnoid()) {
            let (of, against) = self.unfiltered(call, &name)?;
            if !is_epoch(uncast(against), self.shape.time().number) {
                return Err(format!("{name}() is against something other than extract(epoch FROM time)"));
            }
            return self.measure((of, statistic), None).map(Output::Statistic);
        }
        let (asked, filter) = (statistic(call, self.shape)?, condition_of(call.aggfilter().as_slice(), self.shape));
        if filter.is_none() && call.aggfilter().is_some() {
            return Err(format!("the FILTER of {name}() needs the rows"));
        }
        self.measure(asked, filter).map(Output::Statistic)
    }
}
