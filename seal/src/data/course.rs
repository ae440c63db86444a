//! What depends on the order of a field's values: their weight in time, and a counter's resets.
//!
//! These do not add up, since the stretch between two records belongs to neither. So a course is sealed with the
//! extremes, whose first and last point bridge that stretch when one course is put after another.

use super::points::Series;
use super::tally::{Extremes, Statistic};
use super::time::{Timestamp, hull};
use super::value::{Kind, Value, compare_floats};
use crate::error::{Error, Result};
use std::ops::Range;

/// A time in microseconds, and a value.
pub type Point = (i64, f64);

/// A field from its first value to its last. Of several values at one time, the least counts.
#[derive(Debug, Clone, PartialEq)]
pub struct Course {
    first: Point,
    last: Point,
    /// The areas under it in microseconds, with each value held until the next, and with lines between them.
    held: f64,
    linear: f64,
    /// How often a value was less than the one before, and the sum of those before.
    resets: u64,
    lost: f64,
    /// Times within which parts of it overlap. It then has no statistics.
    tangle: Option<Range<Timestamp>>,
}

impl Course {
    fn at(point: Point) -> Self {
        Self { first: point, last: point, held: 0.0, linear: 0.0, resets: 0, lost: 0.0, tangle: None }
    }

    #[inline]
    fn go_to(&mut self, (time, value): Point) {
        let (length, before) = (time.abs_diff(self.last.0) as f64, self.last.1);
        self.held += before * length;
        self.linear += (before + value) / 2.0 * length;
        if value < before {
            (self.resets, self.lost) = (self.resets.saturating_add(1), self.lost + before);
        }
        self.last = (time, value);
    }

    /// Of values at times in microseconds, which it puts in order. `None` if there are none.
    pub fn of(points: &mut Vec<(i64, f64)>) -> Option<Self> {
        points.sort_by(|a, b| a.0.cmp(&b.0).then_with(|| compare_floats(a.1, b.1)));
        points.dedup_by_key(|point| point.0);
        let mut course = Self::at(*points.first()?);
        points[1..].iter().for_each(|&point| course.go_to(point));
        Some(course)
    }

    /// Goes on with `next`, which should begin after this has ended.
    pub fn extend(&mut self, next: &Self) {
        let overlap = Timestamp(next.first.0)..Timestamp(next.last.0.min(self.last.0).saturating_add(1));
        let overlap = (next.first.0 <= self.last.0).then_some(overlap);
        self.tangle = [self.tangle.take(), next.tangle.clone(), overlap].into_iter().flatten().reduce(hull);
        let last = if next.last.0 >= self.last.0 { next.last } else { self.last };
        self.go_to(next.first);
        (self.held, self.linear, self.lost) = (self.held + next.held, self.linear + next.linear, self.lost + next.lost);
        (self.resets, self.last) = (self.resets.saturating_add(next.resets), last);
    }

    /// The times within which parts of it overlapped, if any did. It then has no statistics.
    pub fn tangle(&self) -> Option<Range<Timestamp>> {
        self.tangle.clone()
    }

    /// Its first and its last value, each after its time.
    pub fn ends(&self) -> [(Timestamp, f64); 2] {
        [self.first, self.last].map(|(time, value)| (Timestamp(time), value))
    }

    /// The area under it, in its unit times microseconds.
    pub fn area(&self, is_linear: bool) -> f64 {
        if is_linear { self.linear } else { self.held }
    }

    /// One of the statistics that follow from it. Any other is NULL.
    pub fn value(&self, statistic: Statistic) -> Value<'static> {
        let micros = self.last.0.abs_diff(self.first.0) as f64;
        let per = |amount: f64, length: f64| if length > 0.0 { Value::Float(amount / length) } else { Value::Null };
        let delta = self.last.1 - self.first.1 + self.lost;
        match statistic {
            _ if self.tangle.is_some() => Value::Null,
            Statistic::TimeWeight => per(self.held, micros),
            Statistic::TimeWeightLinear => per(self.linear, micros),
            Statistic::Integral | Statistic::DurationIn => per(self.held, 1e6),
            Statistic::IntegralLinear => per(self.linear, 1e6),
            Statistic::Delta => Value::Float(delta),
            Statistic::Rate => per(delta, micros / 1e6),
            Statistic::NumResets => Value::Int(self.resets as i64),
            Statistic::Course => Value::Text(self.to_string().into()),
            _ => Value::Null,
        }
    }

    /// Whether it agrees with `other` but for the order of adding, where no value is larger than `scale`.
    #[doc(hidden)]
    pub fn is_like(&self, other: &Self, scale: f64) -> bool {
        let is_near = |a: f64, b: f64, count: u64| {
            (a - b).abs() <= 1e-9 * scale * count as f64 || !(a.is_finite() || b.is_finite())
        };
        let micros = self.last.0.abs_diff(self.first.0);
        self.tangle.is_some()
            || other.tangle.is_some()
            || self.resets == other.resets
                && is_near(self.held, other.held, micros)
                && is_near(self.linear, other.linear, micros)
                && is_near(self.lost, other.lost, self.resets)
    }

    /// What extremes keep of it beside their first and last point.
    #[doc(hidden)]
    pub fn words(&self) -> [u64; 6] {
        let (from, to) = self.tangle.as_ref().map_or((0, 0), |times| (times.start.0, times.end.0));
        [self.held.to_bits(), self.linear.to_bits(), self.resets, self.lost.to_bits(), from as u64, to as u64]
    }

    #[doc(hidden)]
    pub fn from_words([first, last]: [Point; 2], [held, linear, resets, lost, from, to]: [u64; 6]) -> Self {
        let [held, linear, lost] = [held, linear, lost].map(f64::from_bits);
        let tangle = Some(Timestamp(from as i64)..Timestamp(to as i64)).filter(|_| [from, to] != [0; 2]);
        Self { first, last, held, linear, resets, lost, tangle }
    }
}

/// The values of `points` that count, in order, and their extremes with their course.
pub fn of_points(mut points: Vec<Point>) -> (Series, Option<Extremes>) {
    let course = Course::of(&mut points).map(Box::new);
    let (mut series, times) = (Series::new(Kind::Float8), Vec::from_iter(points.iter().map(|point| point.0)));
    series.words.extend(points.iter().map(|point| point.1.to_bits() as i64));
    let extremes = Extremes::of(&times, &series, 0..times.len()).map(|extremes| Extremes { course, ..extremes });
    (series, extremes)
}

/// Its first time and value, its last, both areas, and the number and the sum of its resets.
impl std::fmt::Display for Course {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { first: (start, first), last: (end, last), held, linear, resets, lost, .. } = *self;
        let [first, last, held, linear, lost] = [first, last, held, linear, lost].map(Value::Float);
        write!(f, "{start} {first} {end} {last} {held} {linear} {resets} {lost}")
    }
}

impl std::str::FromStr for Course {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let [start, first, end, last, held, linear, resets, lost] = Vec::from_iter(text.split(' '))[..] else {
                return None;
            };
            let [first, last, held, linear, lost] = [first, last, held, linear, lost].map(|word| word.parse().ok());
            let (first, last) = ((start.parse().ok()?, first?), (end.parse().ok()?, last?));
            let resets = resets.parse::<i64>().ok()?.try_into().ok()?;
            (first.0 <= last.0).then_some(Self {
                first,
                last,
                held: held?,
                linear: linear?,
                resets,
                lost: lost?,
                tangle: None,
            })
        };
        read().ok_or_else(|| Error::usage("that is not the text of a summary over time"))
    }
}
