//! Recognises a GROUP BY expression that is constant within buckets of time.
//!
//! The expression itself gives each bucket its name, so its meaning is never imitated. What is
//! recognised here only tells the library where to cut.

use super::filters::{Expressions, column, is_constant, stable_columns};
use super::recipe::Bucket;
use crate::pg::{self, Call};
use crate::types;
use pgrx::FromDatum;
use pgrx::pg_sys::{self, AttrNumber, Node};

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
pub unsafe fn is_epoch(expression: *mut Node, time: AttrNumber) -> bool {
    let Some(Call { function, arguments }) = Call::of(expression) else { return false };
    let [unit, source] = arguments[..] else { return false };
    let is_epoch = |unit: &mut pg_sys::Const| {
        unit.consttype == pg_sys::TEXTOID
            && <&str>::from_datum(unit.constvalue, unit.constisnull)
                .is_some_and(|unit| unit.eq_ignore_ascii_case("epoch"))
    };
    matches!(pg::known_function(function).as_deref(), Some("extract" | "date_part"))
        && column(source) == Some(time)
        && pg::node::<pg_sys::Const>(unit).is_some_and(is_epoch)
}

/// The bucket that `call` itself makes.
unsafe fn recognise(call: &Call, time: AttrNumber, expressions: &mut Expressions) -> Option<Bucket> {
    let (name, arguments) = (pg::known_function(call.function)?, &call.arguments[..]);
    let is_zoned = |source: *mut Node| pg_sys::exprType(source) == pg_sys::TIMESTAMPTZOID;
    match (name.as_str(), arguments) {
        ("date", &[source]) if column(source) == Some(time) => {
            Some(Bucket { in_session_zone: is_zoned(source), ..Bucket::default() })
        }
        ("floor", &[quotient]) => {
            let Call { function, arguments } = Call::of(quotient)?;
            let [epoch, seconds] = arguments[..] else { return None };
            let divides = matches!(pg::known_function(function).as_deref(), Some("numeric_div" | "float8div"));
            (divides && is_epoch(epoch, time) && is_constant(seconds))
                .then(|| Bucket { width: Some(expressions.add(seconds)), ..Bucket::default() })
        }
        ("time_bucket" | "time_bucket_gapfill" | "date_bin" | "date_trunc", &[width, source, ref rest @ ..])
            if column(source) == Some(time)
                && is_constant(width)
                && rest.iter().all(|&argument| is_constant(argument)) =>
        {
            let in_session_zone = name == "date_trunc" && rest.is_empty() && is_zoned(source);
            let mut bucket = Bucket { width: Some(expressions.add(width)), in_session_zone, ..Bucket::default() };
            for &argument in rest {
                match pg_sys::exprType(argument) {
                    pg_sys::TEXTOID => bucket.zone = Some(expressions.add(argument)),
                    pg_sys::INTERVALOID => bucket.offset = Some(expressions.add(argument)),
                    // The times that gapfill takes are where it starts and finishes.
                    oid if types::is_time_type(oid) && name != "time_bucket_gapfill" => {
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
unsafe fn is_too_fine(width: *mut Node) -> bool {
    let width = pg::node::<pg_sys::Const>(width).filter(|width| !width.constisnull);
    width.is_some_and(|width| {
        crate::exec::fixed_micros(width.consttype, width.constvalue).is_some_and(|micros| micros < 1_000_000)
    })
}

/// Puts a `CaseTestExpr` in the place of each column that is an argument of a function.
unsafe fn replace_time(call: *mut Node) {
    pg::walk(call, &mut |node| {
        let Some(arguments) = pg::node::<pg_sys::FuncExpr>(node).and_then(|call| call.args.as_ref()) else {
            return true;
        };
        for index in 0..arguments.length as usize {
            let cell = arguments.elements.add(index);
            if let Some(var) = pg::node::<pg_sys::Var>((*cell).ptr_value) {
                let stand_in = pg::new_node::<pg_sys::CaseTestExpr>();
                (stand_in.typeId, stand_in.typeMod) = (var.vartype, var.vartypmod);
                (*cell).ptr_value = std::ptr::from_mut(stand_in).cast();
            }
        }
        true
    });
}

/// Whether a time zone has a say in `expression`, if that rounds the time down, once or repeatedly.
unsafe fn rounding(expression: *mut Node, time: AttrNumber) -> Option<bool> {
    if column(expression) == Some(time) {
        return Some(false);
    }
    let Call { function, arguments } = Call::of(expression)?;
    let name = pg::known_function(function)?;
    let (source, others) = match (name.as_str(), &arguments[..]) {
        ("date", &[source]) => (source, Vec::new()),
        ("time_bucket" | "date_bin" | "date_trunc", &[width, source, ref rest @ ..]) => {
            (source, [&[width], rest].concat())
        }
        _ => return None,
    };
    let is_zoned = name == "date" || others.iter().any(|&argument| pg_sys::exprType(argument) == pg_sys::TEXTOID);
    // An offset is taken off before the rounding and put back after it. Months and days differ in
    // length, so with those the buckets go back and forth.
    let is_fixed = |&offset: &*mut Node| {
        pg_sys::exprType(offset) != pg_sys::INTERVALOID
            || pg::node::<pg_sys::Const>(offset).is_some_and(|offset| {
                let interval = offset.constvalue.cast_mut_ptr::<pg_sys::Interval>();
                let has_days = pg_sys::exprType(source) == pg_sys::TIMESTAMPTZOID && !is_zoned;
                offset.constisnull || ((*interval).month == 0 && ((*interval).day == 0 || !has_days))
            })
    };
    let rises = others.iter().skip(1).all(is_fixed) && others.iter().all(|&argument| is_constant(argument));
    rises.then_some(rounding(source, time)? || is_zoned)
}

/// A bucket that grows with the time, as a view of an aggregate has it in a condition: its
/// expression with a stand-in for the time, and whether it can step back where clocks change.
pub unsafe fn rising(expression: *mut Node, time: AttrNumber) -> Option<(*mut Node, bool)> {
    let (is_zoned, copy) = (rounding(expression, time)?, pg::copy(expression));
    replace_time(copy);
    Some((copy, is_zoned))
}

/// The bucket of a GROUP BY expression, which may compute anything from one bucket function.
pub unsafe fn of(
    expression: *mut Node,
    time: AttrNumber,
    expressions: &mut Expressions,
) -> Result<Bucket, &'static str> {
    const UNKNOWN: &str = "it groups by something other than tags and a known bucket of time";
    let label = pg::copy(expression);
    let (mut found, mut stray_columns) = (Vec::new(), 0);
    pg::walk(label, &mut |node| {
        let bucket = Call::of(node).and_then(|call| recognise(&call, time, expressions));
        found.extend(bucket.map(|bucket| (node, bucket)));
        // A CASE would take the stand-in for the time as its own.
        stray_columns += usize::from(column(node).is_some() || (*node).type_ == pg_sys::NodeTag::T_CaseExpr);
        bucket.is_none()
    });
    // Gapfill is marked volatile only to keep the planner from folding it.
    let is_stable = |call: *mut Node| call == label || stable_columns(label).is_some();
    let (call, bucket) = match found[..] {
        [(call, bucket)] if stray_columns == 0 && is_stable(call) && LABEL_TYPES.contains(&pg_sys::exprType(label)) => {
            (call, bucket)
        }
        _ => return Err(UNKNOWN),
    };
    if bucket.width.is_some_and(|width| is_too_fine(expressions.0[width])) {
        return Err("its buckets are shorter than a second");
    }
    replace_time(call);
    Ok(Bucket { label: expressions.add(label), ..bucket })
}
