//! Minimum, maximum, first and last. They are points, and do not add.

use super::points::Series;
use super::time::Timestamp;
use super::value::{Kind, Value, compare_floats};
use std::ops::Range;

/// The extremes of values that are not NULL.
#[derive(Debug, Clone)]
pub struct Extremes {
    pub min: Value<'static>,
    pub max: Value<'static>,
    pub first: (Timestamp, Value<'static>),
    pub last: (Timestamp, Value<'static>),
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
        Some(Self { min, max, first: point(first), last: point(last) })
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
