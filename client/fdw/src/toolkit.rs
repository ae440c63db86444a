//! The aggregates of `toolkit.sql` over rows, and the functions on their results. Each result is text: a sketch, the
//! name of a method and a course, or a JSON object with the microseconds in each state.

use crate::error::{self, OrRaise, report};
use pgrx::prelude::*;
use pgrx::{Internal, PgMemoryContexts};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use timecrypt::{Course, Sketch, Statistic};

/// Values are added to a sketch this many at a time.
const BUFFERED: usize = 4096;
/// 2000-01-01, from which PostgreSQL counts.
const EPOCH: i64 = 946_684_800_000_000;

fn invalid(message: impl Into<String>) -> ! {
    report(error::INVALID_PARAMETER, message.into()).raise()
}

/// What an aggregate makes of a course.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Summary {
    Held,
    Linear,
    /// The time in the states 1 and 0, and in the states `true` and `false`.
    Numbers,
    Words,
}

impl Summary {
    pub fn of_method(method: &str) -> Option<Self> {
        match method.trim().to_ascii_lowercase().as_str() {
            "locf" => Some(Self::Held),
            "linear" | "trapezoidal" => Some(Self::Linear),
            _ => None,
        }
    }

    pub fn text(self, course: &Course) -> String {
        let [(start, _), (end, _)] = course.ends();
        let (all, held) = (end.micros().abs_diff(start.micros()), course.area(false) as u64);
        let states = |names: [&str; 2]| states_text(names.into_iter().zip([held, all.saturating_sub(held)]).collect());
        match self {
            Self::Held => format!("LOCF {course}"),
            Self::Linear => format!("Linear {course}"),
            Self::Numbers => states(["1", "0"]),
            Self::Words => states(["true", "false"]),
        }
    }

    fn parse(text: &str) -> (Self, Course) {
        let (method, course) = text.split_once(' ').unwrap_or_default();
        (
            Self::of_method(method).unwrap_or_else(|| invalid("that is not the text of a summary over time")),
            course.parse().or_raise(),
        )
    }
}

fn states_text(mut micros: BTreeMap<&str, u64>) -> String {
    micros.retain(|_, micros| *micros > 0);
    serde_json::json!(micros).to_string()
}

/// The state of any of the aggregates.
#[derive(Default)]
struct Rows {
    sketch: Sketch,
    values: Vec<f64>,
    method: Option<Summary>,
    points: Vec<(i64, f64)>,
    states: Vec<(i64, String)>,
}

/// # Safety
/// `state` and `call` must be what PostgreSQL passed to a step of one of these aggregates.
unsafe fn step(mut state: Internal, call: pg_sys::FunctionCallInfo, add: impl FnOnce(&mut Rows)) -> Internal {
    let mut memory = std::ptr::null_mut();
    // SAFETY: the caller's promise. Only this function makes the state, and does so in the aggregate's memory.
    unsafe {
        if pg_sys::AggCheckCallContext(call, &mut memory) == 0 {
            error!("a step was called outside its aggregate");
        } else if !state.initialized() {
            state = Some(pg_sys::Datum::from(PgMemoryContexts::For(memory).leak_and_drop_on_delete(Rows::default())))
                .into();
        }
        state.get_mut().map(add);
    }
    state
}

/// # Safety
/// `state` must be what [`step`] gave, or none.
unsafe fn finish(mut state: Internal, text: impl FnOnce(&mut Rows) -> Option<String>) -> Option<String> {
    // SAFETY: the caller's promise.
    unsafe { state.get_mut() }.and_then(text)
}

impl Rows {
    fn add_value(&mut self, value: Option<f64>, most: usize) {
        self.values.extend(value);
        if self.values.len() >= most {
            self.sketch.merge(&Sketch::of(self.values.drain(..)));
        }
    }

    fn add_point(&mut self, method: Option<&str>, time: Option<i64>, value: Option<f64>) {
        let Some(method) = method.and_then(Summary::of_method) else {
            invalid("the method must be 'LOCF' or 'Linear'")
        };
        if *self.method.get_or_insert(method) != method {
            invalid("the method must be the same for all rows of a group");
        }
        self.points.extend(time.map(|time| time.saturating_add(EPOCH)).zip(value));
    }

    fn sketch_text(&mut self) -> Option<String> {
        self.add_value(None, 0);
        (self.sketch.count() > 0).then(|| self.sketch.to_string())
    }

    /// Of several states at one time, the least counts.
    fn states_text(&mut self) -> Option<String> {
        self.states.sort();
        self.states.dedup_by_key(|(time, _)| *time);
        let mut micros = BTreeMap::<&str, u64>::new();
        self.states.windows(2).for_each(|pair| *micros.entry(&pair[0].1).or_default() += pair[1].0.abs_diff(pair[0].0));
        (!self.states.is_empty()).then(|| states_text(micros))
    }
}

#[pg_extern(sql = false)]
unsafe fn sketch_step(state: Internal, value: Option<f64>, call: pg_sys::FunctionCallInfo) -> Internal {
    // SAFETY: PostgreSQL passes these to the step of an aggregate.
    unsafe { step(state, call, |rows| rows.add_value(value, BUFFERED)) }
}

/// A time is passed as its microseconds.
#[pg_extern(sql = false)]
unsafe fn weight_step(
    state: Internal,
    method: Option<&str>,
    time: Option<i64>,
    value: Option<f64>,
    call: pg_sys::FunctionCallInfo,
) -> Internal {
    // SAFETY: as in `sketch_step`.
    unsafe { step(state, call, |rows| rows.add_point(method, time, value)) }
}

#[pg_extern(sql = false)]
unsafe fn counter_step(
    state: Internal,
    time: Option<i64>,
    value: Option<f64>,
    call: pg_sys::FunctionCallInfo,
) -> Internal {
    // SAFETY: as in `sketch_step`.
    unsafe { step(state, call, |rows| rows.add_point(Some("LOCF"), time, value)) }
}

#[pg_extern(sql = false)]
unsafe fn word_step(
    state: Internal,
    time: Option<i64>,
    word: Option<String>,
    call: pg_sys::FunctionCallInfo,
) -> Internal {
    // SAFETY: as in `sketch_step`.
    unsafe { step(state, call, |rows| rows.states.extend(time.zip(word))) }
}

#[pg_extern(sql = false)]
unsafe fn number_step(
    state: Internal,
    time: Option<i64>,
    number: Option<i64>,
    call: pg_sys::FunctionCallInfo,
) -> Internal {
    // SAFETY: as in `sketch_step`.
    unsafe { step(state, call, |rows| rows.states.extend(time.zip(number.map(|number| number.to_string())))) }
}

/// An aggregate fills only one part of its state.
#[pg_extern(sql = false)]
unsafe fn summary_final(state: Internal) -> Option<String> {
    let course = |rows: &mut Rows| Some(rows.method?.text(&Course::of(&mut rows.points)?));
    // SAFETY: PostgreSQL passes the state of the aggregate's step.
    unsafe { finish(state, |rows| course(rows).or_else(|| rows.states_text()).or_else(|| rows.sketch_text())) }
}

#[pg_extern(sql = false)]
fn add_sketches(sketch: &str, other: &str) -> String {
    let mut sketch: Sketch = sketch.parse().or_raise();
    sketch.merge(&other.parse().or_raise());
    sketch.to_string()
}

#[pg_extern(sql = false)]
fn join_courses(summaries: Vec<Option<String>>) -> Option<String> {
    let mut parts: Vec<_> = summaries.iter().flatten().map(|text| Summary::parse(text)).collect();
    parts.sort_by_key(|(_, course)| course.ends()[0].0);
    let (method, all) = parts.into_iter().reduce(|(method, mut all), (other, next)| {
        all.extend(&next);
        if other != method || all.tangle().is_some() {
            invalid("summaries must have one method, and must not overlap in time");
        }
        (method, all)
    })?;
    Some(method.text(&all))
}

fn fraction(fraction: f64) -> f64 {
    if !(0.0..=1.0).contains(&fraction) {
        report(error::OUT_OF_RANGE, format!("quantile {fraction} is not between 0 and 1")).raise();
    }
    fraction
}

/// `what` is the name of a function in SQL.
#[pg_extern(sql = false)]
fn of_sketch(sketch: &str, what: &str, argument: f64) -> Vec<f64> {
    let sketch: Sketch = sketch.parse().or_raise();
    let bounds = |timecrypt::Bounds { count, sum, .. }| {
        vec![*count.start() as f64, *count.end() as f64, *sum.start(), *sum.end()]
    };
    match what {
        "approx_quantile" => {
            sketch.quantile(fraction(argument)).iter().flat_map(|of| [of.estimate, of.low, of.high]).collect()
        }
        "above" => bounds(sketch.above(argument)),
        "below" => bounds(sketch.below(argument)),
        "mean" => vec![sketch.mean()],
        "error" => vec![sketch.relative_error()],
        _ => vec![sketch.count() as f64],
    }
}

/// Likewise.
#[pg_extern(sql = false)]
fn of_course(summary: &str, what: &str) -> Option<f64> {
    let (method, course) = Summary::parse(summary);
    let [(start, first), (end, last)] = course.ends();
    let statistic = match (what, method) {
        ("first_val", _) => return Some(first),
        ("last_val", _) => return Some(last),
        ("time_delta", _) => return Some(end.micros().abs_diff(start.micros()) as f64 / 1e6),
        ("average", Summary::Linear) => Statistic::TimeWeightLinear,
        ("average", _) => Statistic::TimeWeight,
        ("integral", Summary::Linear) => Statistic::IntegralLinear,
        _ => what.parse().or_raise(),
    };
    course.value(statistic).as_f64()
}

#[pg_extern(sql = false)]
fn end_of_course(summary: &str, is_last: bool) -> TimestampWithTimeZone {
    let micros = Summary::parse(summary).1.ends()[usize::from(is_last)].0.micros().saturating_sub(EPOCH);
    TimestampWithTimeZone::try_from(micros).unwrap_or_else(|_| invalid("a summary's time is out of range"))
}
