//! What a query has gathered of one column in one bucket, and the statistics that follow.

use super::course::Course;
use super::moments::{self, Extra, Moments};
use super::points::Series;
use super::sketch::between;
use super::time::Timestamp;
use super::value::{Kind, Value, compare_floats};
use crate::error::{Error, Result};
use std::ops::Range;

/// Something to compute from the values of a column. Each means what PostgreSQL's aggregate does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Statistic {
    /// How many are not NULL. Of the time column: how many rows.
    Count,
    /// Their sum.
    Sum,
    /// Their mean.
    Avg,
    /// The variance of the sample.
    Variance,
    /// The standard deviation of the sample.
    Stddev,
    /// The variance of the population.
    VarPop,
    /// The standard deviation of the population.
    StddevPop,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The earliest that is not NULL.
    First,
    /// The latest that is not NULL.
    Last,
    /// The value in the earliest row, like TimescaleDB's `first`. It may be NULL.
    FirstRow,
    /// The value in the latest row, like TimescaleDB's `last`. It may be NULL.
    LastRow,
    /// The slope of the least-squares line over time, per second.
    Slope,
    /// That line's value at the start of 1970.
    Intercept,
    /// The share of the variance that the line explains.
    R2,
    /// `percentile_cont(0.5)`. It is exact for a reader of all the points, and otherwise comes from a sketch.
    Median,
    /// `percentile_cont(0.95)`. It comes from the field's sketch if there is one, and is otherwise exact.
    P95,
    /// Likewise for 0.99.
    P99,
    /// A whole sketch, as text that `Sketch` parses.
    Sketch,
    /// The average over time from the first value to the last, each held until the next.
    TimeWeight,
    /// The same with straight lines between the values.
    TimeWeightLinear,
    /// The area under the held values, in their unit times seconds.
    Integral,
    /// The area under those lines.
    IntegralLinear,
    /// How much a counter has grown, if it starts at 0 wherever it has fallen.
    Delta,
    /// That per second.
    Rate,
    /// How often it has fallen.
    NumResets,
    /// For how many seconds a condition has held, each row until the next. It takes that condition.
    DurationIn,
    /// All that those follow from, as text that `Course` parses. With a condition, its values are 1 and 0.
    Course,
}

impl Statistic {
    const NAMES: [(Self, &str); 29] = [
        (Self::Count, "count"),
        (Self::Sum, "sum"),
        (Self::Avg, "avg"),
        (Self::Variance, "variance"),
        (Self::Stddev, "stddev"),
        (Self::VarPop, "var_pop"),
        (Self::StddevPop, "stddev_pop"),
        (Self::Min, "min"),
        (Self::Max, "max"),
        (Self::First, "first"),
        (Self::Last, "last"),
        (Self::FirstRow, "first_row"),
        (Self::LastRow, "last_row"),
        (Self::Slope, "slope"),
        (Self::Intercept, "intercept"),
        (Self::R2, "r2"),
        (Self::Median, "median"),
        (Self::P95, "p95"),
        (Self::P99, "p99"),
        (Self::Sketch, "sketch"),
        (Self::TimeWeight, "time_weight"),
        (Self::TimeWeightLinear, "time_weight_linear"),
        (Self::Integral, "integral"),
        (Self::IntegralLinear, "integral_linear"),
        (Self::Delta, "delta"),
        (Self::Rate, "rate"),
        (Self::NumResets, "num_resets"),
        (Self::DurationIn, "duration_in"),
        (Self::Course, "course"),
    ];

    /// Its name, which `parse` reads.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// Whether it is defined for a column of `kind`.
    pub fn applies_to(self, kind: Kind) -> bool {
        match self {
            Self::Count | Self::First | Self::Last | Self::FirstRow | Self::LastRow | Self::DurationIn => true,
            Self::Min | Self::Max => kind.is_number() || kind == Kind::Time,
            _ => kind.is_number(),
        }
    }

    #[doc(hidden)]
    pub fn needs_squares(self) -> bool {
        matches!(self, Self::Variance | Self::Stddev | Self::VarPop | Self::StddevPop)
    }

    #[doc(hidden)]
    pub fn is_of_trend(self) -> bool {
        matches!(self, Self::Slope | Self::Intercept | Self::R2)
    }

    /// That of a quantile.
    #[doc(hidden)]
    pub fn fraction(self) -> Option<f64> {
        [(Self::Median, 0.5), (Self::P95, 0.95), (Self::P99, 0.99)].iter().find(|(of, _)| *of == self).map(|of| of.1)
    }

    #[doc(hidden)]
    pub fn is_of_sketch(self) -> bool {
        self == Self::Sketch || self.fraction().is_some()
    }

    #[doc(hidden)]
    pub fn is_of_course(self) -> bool {
        self as usize >= Self::TimeWeight as usize
    }

    #[doc(hidden)]
    pub fn needs_moments(self) -> bool {
        matches!(self, Self::Count | Self::Sum | Self::Avg) || self.needs_squares()
    }

    #[doc(hidden)]
    pub fn is_of_sums(self) -> bool {
        (self.needs_moments() && self != Self::Count) || self.is_of_trend()
    }

    /// Whether moments from digests are close enough for it.
    #[doc(hidden)]
    pub fn follows_from(self, moments: &Moments) -> bool {
        match self {
            Self::Sum | Self::Avg => moments.has_sum(),
            Self::Sketch => moments.incomplete || moments.has_sum(),
            _ if self.is_of_trend() => moments::trend_is_close(moments),
            _ => !self.needs_squares() || moments.has_variance(),
        }
    }
}

impl std::fmt::Display for Statistic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl std::str::FromStr for Statistic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::NAMES
            .iter()
            .find(|(_, name)| text.eq_ignore_ascii_case(name))
            .map(|&(statistic, _)| statistic)
            .ok_or_else(|| {
                let names = Self::NAMES.map(|(_, name)| name).join(", ");
                Error::usage(format!("there is no statistic {text:?}")).with_hint(format!("There are {names}."))
            })
    }
}

#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub moments: Moments,
    pub extremes: Option<Extremes>,
}

impl Tally {
    pub fn merge(&mut self, other: Self, kind: Kind) {
        self.moments.merge(other.moments, kind);
        Extremes::merge(&mut self.extremes, other.extremes);
    }

    /// `rows` are the extremes of the time column, for the statistics that need them.
    pub fn value(&self, statistic: Statistic, kind: Kind, rows: Option<&Extremes>) -> Value<'static> {
        Self::value_of((&self.moments, self.extremes.as_ref()), statistic, kind, rows)
    }

    /// Like [`Self::value`], for one that is kept in parts.
    pub fn value_of(
        (moments, extremes): (&Moments, Option<&Extremes>),
        statistic: Statistic,
        kind: Kind,
        rows: Option<&Extremes>,
    ) -> Value<'static> {
        let point = match statistic {
            Statistic::Count => return Value::Int(moments.count as i64),
            Statistic::Sum => return moments.sum(kind),
            Statistic::Avg => return moments.average(kind),
            Statistic::Variance => return moments.variance(kind, true, false),
            Statistic::Stddev => return moments.variance(kind, true, true),
            Statistic::VarPop => return moments.variance(kind, false, false),
            Statistic::StddevPop => return moments.variance(kind, false, true),
            Statistic::Slope | Statistic::Intercept | Statistic::R2 => {
                return moments::trend_value(moments, kind, statistic);
            }
            Statistic::Median | Statistic::P95 | Statistic::P99 | Statistic::Sketch => {
                return of_distribution(moments, statistic).unwrap_or(Value::Null);
            }
            Statistic::Min => extremes.map(|e| &e.min),
            Statistic::Max => extremes.map(|e| &e.max),
            Statistic::First => extremes.map(|e| &e.first.1),
            Statistic::Last => extremes.map(|e| &e.last.1),
            Statistic::FirstRow => {
                extremes.zip(rows).filter(|(e, rows)| e.first.0 == rows.first.0).map(|(e, _)| &e.first.1)
            }
            Statistic::LastRow => {
                extremes.zip(rows).filter(|(e, rows)| e.last.0 == rows.last.0).map(|(e, _)| &e.last.1)
            }
            _ => return extremes.and_then(|e| e.course.as_ref()).map_or(Value::Null, |course| course.value(statistic)),
        };
        point.cloned().unwrap_or(Value::Null)
    }
}

fn of_distribution(moments: &Moments, statistic: Statistic) -> Option<Value<'static>> {
    Some(match (moments.extra.as_deref().filter(|_| moments.count > 0)?, statistic.fraction()) {
        (Extra::Sketch(sketch), Some(fraction)) => Value::Float(sketch.quantile(fraction)?.estimate),
        (Extra::Sketch(sketch), None) => {
            Value::Text(sketch.clone().with_sum(moments.sum(Kind::Float8).as_f64()?).to_string().into())
        }
        (Extra::Values(values), Some(fraction)) => {
            let (mut values, rank) = (values.clone(), values.len().checked_sub(1)? as f64 * fraction);
            let (_, low, later) = values.select_nth_unstable_by(rank as usize, |a, b| compare_floats(*a, *b));
            let high = later.iter().copied().min_by(|a, b| compare_floats(*a, *b));
            Value::Float(between(*low, high.unwrap_or(*low), rank.fract()))
        }
        _ => return None,
    })
}

// Minimum, maximum, first and last. They are points, and do not add.

/// The extremes of values that are not NULL.
#[derive(Debug, Clone)]
pub struct Extremes {
    pub min: Value<'static>,
    pub max: Value<'static>,
    pub first: (Timestamp, Value<'static>),
    pub last: (Timestamp, Value<'static>),
    /// Only a column that is derived for it has one. Such extremes must be merged in the order of their times.
    pub course: Option<Box<Course>>,
}

impl Extremes {
    /// Of some rows in time order; `None` if they are all NULL.
    pub fn of(times: &[i64], series: &Series, rows: Range<usize>) -> Option<Self> {
        let present = series.present(rows);
        let (first, last) = (present.clone().next()?, present.clone().next_back()?);
        let value = |row: usize| series.get(row).into_owned();
        let (min, max) = match series.kind {
            Kind::Time => (value(first), value(last)),
            Kind::Float8 | Kind::Float4 => {
                let floats = present.map(|row| f64::from_bits(series.words[row] as u64));
                let (min, max) = least_and_greatest(floats, |a, b| compare_floats(*a, *b).is_lt())?;
                (Value::Float(min), Value::Float(max))
            }
            _ => {
                let (min, max) = least_and_greatest(present.map(|row| series.get(row)), |a, b| a < b)?;
                (min.into_owned(), max.into_owned())
            }
        };
        let point = |row: usize| (Timestamp(times[row]), value(row));
        Some(Self { min, max, first: point(first), last: point(last), course: None })
    }

    /// The sum of the values, if any is NaN or infinite. NaN is the greatest number.
    pub fn non_finite(&self) -> Option<f64> {
        let special = |value: &Value<'_>| match value {
            Value::Numeric(text) if text.ends_with(|c: char| c.is_ascii_digit()) => None,
            value => value.as_f64().filter(|x| !x.is_finite()),
        };
        [&self.min, &self.max].into_iter().filter_map(special).reduce(|a, b| a + b)
    }

    pub fn merge(into: &mut Option<Self>, other: Option<Self>) {
        let Some(other) = other else { return };
        let Some(this) = into else { return *into = Some(other) };
        if let Some((course, next)) = this.course.as_mut().zip(other.course.as_ref()) {
            course.extend(next);
        }
        if other.min < this.min {
            this.min = other.min;
        }
        if other.max > this.max {
            this.max = other.max;
        }
        if other.first.0 < this.first.0 {
            this.first = other.first;
        }
        if other.last.0 >= this.last.0 {
            this.last = other.last;
        }
    }
}

#[inline]
fn least_and_greatest<T: Clone>(mut values: impl Iterator<Item = T>, less: impl Fn(&T, &T) -> bool) -> Option<(T, T)> {
    let first = values.next()?;
    Some(values.fold((first.clone(), first), |(min, max), value| {
        if less(&value, &min) {
            (value, max)
        } else if less(&max, &value) {
            (min, value)
        } else {
            (min, max)
        }
    }))
}
