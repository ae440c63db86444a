//! Recognises a GROUP BY expression that is constant within buckets of time.
//!
//! The expression itself gives each bucket its name, so its meaning is never imitated. What is
//! recognised here only tells the library where to cut.

use super::expression::{Expressions, is_constant, stable_columns};
use crate::pg::{self, Call, Memory, Node};
use crate::recipe::Bucket;
use crate::types;
use pgrx::pg_sys::{self, AttrNumber};

/// The executor tells labels apart by their bits, or for `numeric` by their digits.
const LABEL_TYPES: [pg_sys::Oid; 7] = [
    pg_sys::TIMESTAMPTZOID,
    pg_sys::TIMESTAMPOID,
    pg_sys::DATEOID,
    pg_sys::NUMERICOID,
    pg_sys::FLOAT8OID,
    pg_sys::INT8OID,
    pg_sys::INT4OID,
];

/// Whether `expression` is `extract(epoch FROM time)`.
pub fn is_epoch(expression: Node<'_>, time: AttrNumber) -> bool {
    let Some(Call { function, arguments }) = expression.call() else { return false };
    let [unit, source] = arguments[..] else { return false };
    matches!(pg::known_function(function).as_deref(), Some("extract" | "date_part"))
        && source.column() == Some(time)
        && unit.constant().and_then(|unit| unit.string()).is_some_and(|unit| unit.eq_ignore_ascii_case("epoch"))
}

/// The bucket that `call` itself makes.
fn recognise<'a>(call: &Call<'a>, time: AttrNumber, expressions: &mut Expressions<'a>) -> Option<Bucket> {
    let (name, arguments) = (pg::known_function(call.function)?, &call.arguments[..]);
    let is_zoned = |source: Node<'_>| source.result_type() == pg_sys::TIMESTAMPTZOID;
    match (name.as_str(), arguments) {
        ("date", &[source]) if source.column() == Some(time) => {
            Some(Bucket { in_session_zone: is_zoned(source), ..Bucket::default() })
        }
        ("floor", &[quotient]) => {
            let Call { function, arguments } = quotient.call()?;
            let [epoch, seconds] = arguments[..] else { return None };
            let divides = matches!(pg::known_function(function).as_deref(), Some("numeric_div" | "float8div"));
            (divides && is_epoch(epoch, time) && is_constant(seconds))
                .then(|| Bucket { width: Some(expressions.add(seconds)), ..Bucket::default() })
        }
        ("time_bucket" | "time_bucket_gapfill" | "date_bin" | "date_trunc", &[width, source, ref rest @ ..])
            if source.column() == Some(time)
                && is_constant(width)
                && rest.iter().all(|&argument| is_constant(argument)) =>
        {
            let in_session_zone = name == "date_trunc" && rest.is_empty() && is_zoned(source);
            let mut bucket = Bucket { width: Some(expressions.add(width)), in_session_zone, ..Bucket::default() };
            for &argument in rest {
                match argument.result_type() {
                    pg_sys::TEXTOID => bucket.zone = Some(expressions.add(argument)),
                    pg_sys::INTERVALOID => bucket.offset = Some(expressions.add(argument)),
                    // The times that gapfill takes are where it starts and finishes.
                    oid if pg::is_time_type(oid) && name != "time_bucket_gapfill" => {
                        bucket.origin = Some(expressions.add(argument))
                    }
                    _ => {}
                }
            }
            Some(bucket)
        }
        _ => None,
    }
}

/// Whether the width is known now to be under a second, so that there may be a bucket for each row.
fn is_too_fine(width: Node<'_>) -> bool {
    width.constant().and_then(types::fixed_micros).is_some_and(|micros| micros < types::SECOND)
}

/// Whether a time zone has a say in `expression`, if the expression rounds the time down, once or repeatedly.
pub fn rounding(expression: Node<'_>, time: AttrNumber) -> Option<bool> {
    if expression.column() == Some(time) {
        return Some(false);
    }
    let Call { function, arguments } = expression.call()?;
    let name = pg::known_function(function)?;
    let (source, others) = match (name.as_str(), &arguments[..]) {
        ("date", &[source]) => (source, Vec::new()),
        ("time_bucket" | "date_bin" | "date_trunc", &[width, source, ref rest @ ..]) => {
            (source, [&[width], rest].concat())
        }
        _ => return None,
    };
    let is_zoned = name == "date" || others.iter().any(|&argument| argument.result_type() == pg_sys::TEXTOID);
    // An offset is taken off before the rounding and put back after it. Months and days differ in
    // length, so with such an offset the buckets go back and forth.
    let is_fixed = |&offset: &Node<'_>| {
        let has_days = source.result_type() == pg_sys::TIMESTAMPTZOID && !is_zoned;
        let interval = offset.constant().and_then(|offset| offset.interval());
        offset.result_type() != pg_sys::INTERVALOID
            || (offset.cast::<pg_sys::Const>().is_some()
                && interval.is_none_or(|interval| interval.month == 0 && (interval.day == 0 || !has_days)))
    };
    let rises = others.iter().skip(1).all(is_fixed) && others.iter().all(|&argument| is_constant(argument));
    rises.then_some(rounding(source, time)? || is_zoned)
}

/// A bucket that grows with the time, as a view of an aggregate has it in a condition: its
/// expression with a stand-in for the time, and whether it can step back where clocks change.
pub fn rising<'a>(expression: Node<'a>, time: AttrNumber, memory: Memory<'a>) -> Option<(Node<'a>, bool)> {
    let (is_zoned, copy) = (rounding(expression, time)?, expression.copy(memory));
    copy.replace_time(memory).then_some((copy, is_zoned))
}

/// The bucket of a GROUP BY expression, which may compute anything from one bucket function.
pub fn of<'a>(
    expression: Node<'a>,
    time: AttrNumber,
    expressions: &mut Expressions<'a>,
    memory: Memory<'a>,
) -> Result<Bucket, &'static str> {
    const UNKNOWN: &str = "it groups by something other than tags and a known bucket of time";
    let label = expression.copy(memory);
    let (mut found, mut stray_columns) = (Vec::new(), 0);
    label.walk(|node| {
        let bucket = node.call().and_then(|call| recognise(&call, time, expressions));
        found.extend(bucket.map(|bucket| (node, bucket)));
        // A CASE would take the stand-in for the time as its own.
        stray_columns += usize::from(node.column().is_some() || node.type_() == pg_sys::NodeTag::T_CaseExpr);
        bucket.is_none()
    });
    // Gapfill is marked volatile only to keep the planner from folding it.
    let is_stable = |call: Node<'a>| call == label || stable_columns(label).is_some();
    let (call, bucket) = match found[..] {
        [(call, bucket)] if stray_columns == 0 && is_stable(call) && LABEL_TYPES.contains(&label.result_type()) => {
            (call, bucket)
        }
        _ => return Err(UNKNOWN),
    };
    if bucket.width.is_some_and(|width| is_too_fine(expressions.0[width])) {
        return Err("its buckets are shorter than a second");
    }
    if !call.replace_time(memory) {
        return Err(UNKNOWN);
    }
    Ok(Bucket { label: expressions.add(label), ..bucket })
}
