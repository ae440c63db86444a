//! A query's answer as Arrow's batches, with the columns that it has as CSV.

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use timecrypt::{Column, Kind, Statistic, Timestamp, Value};

use super::{Answered, Asked, Measure, Query, is_a_value};
use crate::context::Context;
use crate::error::Result;
use crate::output::arrow::Batcher;
use crate::output::distinct;
use crate::terminal::note;

/// A query's answer.
pub struct Answer {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    /// When the writers of its streams last vouched for them.
    pub as_of: Option<Timestamp>,
}

impl Measure {
    /// A sum of integers is a `bigint` if `fits` says that each one is.
    fn column(&self, fits: impl FnOnce() -> bool) -> Column {
        let kind = match self.statistic {
            Statistic::Count | Statistic::NumResets => Kind::BigInt,
            Statistic::Sketch | Statistic::Course => Kind::Text,
            Statistic::Sum if self.field.kind.is_integer() && fits() => Kind::BigInt,
            Statistic::Sum if !self.field.kind.is_float() => Kind::Numeric,
            statistic if is_a_value(statistic) => {
                let mut column = self.field.clone();
                column.name = self.name();
                return column;
            }
            _ => Kind::Float8,
        };
        Column::field(self.name(), kind)
    }
}

fn as_bigint(value: &Value) -> Option<Value<'static>> {
    if let Value::Numeric(digits) = value {
        digits.parse().ok().map(Value::Int)
    } else {
        Some(value.borrowed().into_owned())
    }
}

impl Query {
    pub fn batches(&self, context: &Context) -> Result<Answer> {
        let (Answered { rows, by, read, notes, .. }, asked) = self.answer(context)?;
        let measures = if let Asked::Measures(measures) = asked { measures } else { Vec::new() };
        notes.iter().for_each(|text| note(text.to_string()));
        let fits = |at: usize| rows.iter().all(|row| as_bigint(&row.values[at]).is_some());
        let values: Vec<_> = measures.iter().enumerate().map(|(at, measure)| measure.column(|| fits(at))).collect();
        let mut columns: Vec<_> =
            self.every.iter().map(|_| Column::time("time")).chain(by).chain(values.clone()).collect();
        let names = distinct(columns.iter().map(|column| column.name.clone()).collect());
        columns.iter_mut().zip(names).for_each(|(column, name)| column.name = name);

        let (mut batcher, mut batches) = (Batcher::new(&columns, self.rows.times.timezone.as_ref()), Vec::new());
        for row in rows {
            let fitted = |(value, column): (Value<'static>, &Column)| {
                if column.kind == Kind::BigInt { as_bigint(&value).unwrap_or(value) } else { value }
            };
            let measured = row.values.into_iter().zip(&values).map(fitted);
            if batcher.push(row.time.map(Value::Time).into_iter().chain(row.tags).chain(measured)) {
                batches.extend(batcher.take()?);
            }
        }
        batches.extend(batcher.take()?);
        Ok(Answer { schema: batcher.schema, batches, as_of: read.as_of })
    }
}
