//! Results as Arrow's batches.

use std::sync::Arc;

use arrow_array::builder::*;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use jiff::tz::TimeZone;
use timecrypt::{Column, Kind, Role, Value};

use crate::calendar::Calendar;
use crate::error::{Error, Result};
use crate::input::arrays::{KIND, ROLE};

const BATCH_ROWS: usize = 1 << 16;
/// A batch ends once it has this much text.
const BATCH_BYTES: usize = 32 << 20;

enum Builder {
    Float8(Float64Builder),
    Float4(Float32Builder),
    SmallInt(Int16Builder),
    Integer(Int32Builder),
    BigInt(Int64Builder),
    Boolean(BooleanBuilder),
    /// Also for `numeric`, whose scale may differ in each row.
    Text(StringBuilder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
}

impl Builder {
    fn new(column: &Column, zone: &str) -> Self {
        let timestamps = |zone: Option<&str>| {
            let data_type = DataType::Timestamp(TimeUnit::Microsecond, zone.map(Arc::from));
            Self::Timestamp(TimestampMicrosecondBuilder::new().with_data_type(data_type))
        };
        match (column.kind, Calendar::of(column)) {
            (Kind::Time, _) | (_, Some(Calendar::TimestampTz)) => timestamps(Some(zone)),
            (_, Some(Calendar::Timestamp)) => timestamps(None),
            (_, Some(Calendar::Date)) => Self::Date(Date32Builder::new()),
            (Kind::Float8, _) => Self::Float8(Float64Builder::new()),
            (Kind::Float4, _) => Self::Float4(Float32Builder::new()),
            (Kind::SmallInt, _) => Self::SmallInt(Int16Builder::new()),
            (Kind::Integer, _) => Self::Integer(Int32Builder::new()),
            (Kind::BigInt, _) => Self::BigInt(Int64Builder::new()),
            (Kind::Boolean, _) => Self::Boolean(BooleanBuilder::new()),
            _ => Self::Text(StringBuilder::new()),
        }
    }

    /// Gives the bytes of text that it has taken.
    #[inline]
    fn push(&mut self, value: &Value) -> usize {
        let whole = if let Value::Int(whole) = value { Some(*whole) } else { None };
        match (self, value) {
            (Self::Float8(out), _) => out.append_option(value.as_f64()),
            (Self::Float4(out), _) => out.append_option(value.as_f64().map(|float| float as f32)),
            (Self::SmallInt(out), _) => out.append_option(whole.map(|whole| whole as i16)),
            (Self::Integer(out), _) => out.append_option(whole.map(|whole| whole as i32)),
            (Self::BigInt(out), _) => out.append_option(whole),
            (Self::Boolean(out), _) => out.append_option((!value.is_null()).then(|| *value == Value::Bool(true))),
            (Self::Date(out), _) => out.append_option(whole.map(|days| Calendar::Date.since_1970(days) as i32)),
            (Self::Timestamp(out), Value::Time(time)) => out.append_value(time.micros()),
            (Self::Timestamp(out), _) => out.append_option(whole.map(|micros| Calendar::Timestamp.since_1970(micros))),
            (Self::Text(out), Value::Text(text) | Value::Numeric(text)) => {
                out.append_value(text);
                return text.len();
            }
            (Self::Text(out), _) => out.append_option((!value.is_null()).then(|| value.to_string())),
        }
        0
    }

    fn finish(&mut self) -> ArrayRef {
        let builder: &mut dyn ArrayBuilder = match self {
            Self::Float8(out) => out,
            Self::Float4(out) => out,
            Self::SmallInt(out) => out,
            Self::Integer(out) => out,
            Self::BigInt(out) => out,
            Self::Boolean(out) => out,
            Self::Text(out) => out,
            Self::Date(out) => out,
            Self::Timestamp(out) => out,
        };
        builder.finish()
    }
}

/// Collects rows into batches.
pub struct Batcher {
    pub schema: SchemaRef,
    builders: Vec<Builder>,
    rows: usize,
    bytes: usize,
}

impl Batcher {
    /// Times are to be shown in `zone`.
    pub fn new(columns: &[Column], zone: Option<&TimeZone>) -> Self {
        let zone = super::text::zone(zone.unwrap_or(&TimeZone::UTC));
        let mut builders: Vec<_> = columns.iter().map(|column| Builder::new(column, &zone)).collect();
        let field = |(column, builder): (&Column, &mut Builder)| {
            let role = (column.role != Role::Field).then(|| (ROLE, super::text::role(column.role)));
            let kind = matches!(column.kind, Kind::Numeric | Kind::Json).then(|| (KIND, column.kind.name()));
            let metadata = role.into_iter().chain(kind).map(|(key, value)| (key.to_owned(), value.to_owned()));
            Field::new(&column.name, builder.finish().data_type().clone(), true)
                .with_metadata(std::collections::HashMap::from_iter(metadata))
        };
        let schema = Schema::new(columns.iter().zip(&mut builders).map(field).collect::<Vec<_>>());
        Self { schema: schema.into(), builders, rows: 0, bytes: 0 }
    }

    /// Adds a row, and says whether the batch is full.
    #[inline]
    pub fn push<'a>(&mut self, values: impl Iterator<Item = Value<'a>>) -> bool {
        self.bytes += self.builders.iter_mut().zip(values).map(|(builder, value)| builder.push(&value)).sum::<usize>();
        self.rows += 1;
        self.rows >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    /// The rows since the last call, if there are any.
    pub fn take(&mut self) -> Result<Option<RecordBatch>> {
        self.bytes = 0;
        let batch =
            || RecordBatch::try_new(self.schema.clone(), self.builders.iter_mut().map(Builder::finish).collect());
        (std::mem::take(&mut self.rows) > 0).then(batch).transpose().map_err(|cause| Error::failed(cause.to_string()))
    }
}
