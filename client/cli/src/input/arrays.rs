//! The values of Arrow's arrays, and the kinds of column that hold them.

use std::borrow::Cow;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_schema::{DataType, Field, TimeUnit};
use timecrypt::{Kind, Timestamp, Value};

use crate::calendar::Calendar;

/// The keys of a field's metadata for what its type does not show. An export sets them.
pub const ROLE: &str = "timecrypt.role";
pub const KIND: &str = "timecrypt.kind";

const DAY: i64 = 86_400_000_000;

fn plain(data_type: &DataType) -> &DataType {
    if let DataType::Dictionary(_, values) = data_type { values } else { data_type }
}

/// `None` for a type that no column holds.
pub fn kind_of(field: &Field) -> Option<(Kind, Option<Calendar>)> {
    use DataType::*;
    let marked = field.metadata().get(KIND);
    let marked = [Kind::Numeric, Kind::Json].into_iter().find(|kind| marked.is_some_and(|name| name == kind.name()));
    Some(match plain(field.data_type()) {
        Float64 => (Kind::Float8, None),
        Float16 | Float32 => (Kind::Float4, None),
        Int8 | UInt8 | Int16 => (Kind::SmallInt, None),
        UInt16 | Int32 => (Kind::Integer, None),
        UInt32 | Int64 | UInt64 => (Kind::BigInt, None),
        Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => (Kind::Numeric, None),
        Boolean => (Kind::Boolean, None),
        Utf8 | LargeUtf8 | Utf8View => (marked.unwrap_or(Kind::Text), None),
        Time32(_) | Time64(_) => (Kind::Text, None),
        Date32 | Date64 => (Kind::Integer, Some(Calendar::Date)),
        Timestamp(_, None) => (Kind::BigInt, Some(Calendar::Timestamp)),
        Timestamp(_, Some(_)) => (Kind::BigInt, Some(Calendar::TimestampTz)),
        _ => return None,
    })
}

/// How many of its times have digits below a microsecond.
pub fn count_rounded(array: &dyn Array) -> usize {
    let nanos = array.as_primitive_opt::<TimestampNanosecondType>();
    nanos.map_or(0, |nanos| nanos.iter().flatten().filter(|time| time % 1000 != 0).count())
}

type Put<'a> = dyn Fn(usize, &mut Value<'a>) + 'a;

/// Gives the value in a row. Dates and timestamps come as times, as if they were in UTC.
pub struct Getter<'a>(Box<Put<'a>>);

impl<'a> Getter<'a> {
    /// Moving each value to its place would take longer than all else that is done with it.
    #[inline]
    pub fn put(&self, row: usize, place: &mut Value<'a>) {
        self.0(row, place)
    }

    pub fn get(&self, row: usize) -> Value<'a> {
        let mut value = Value::Null;
        self.put(row, &mut value);
        value
    }
}

fn getter_with<'a>(array: &'a dyn Array, get: impl Fn(usize) -> Value<'a> + 'a) -> Getter<'a> {
    let nulls = array.nulls();
    Getter(Box::new(move |row, place| {
        if nulls.is_some_and(|nulls| nulls.is_null(row)) { *place = Value::Null } else { *place = get(row) }
    }))
}

fn mapped<'a, T: ArrowPrimitiveType>(array: &'a dyn Array, map: impl Fn(T::Native) -> Value<'a> + 'a) -> Getter<'a> {
    let values = array.as_primitive::<T>().values();
    getter_with(array, move |row| map(values[row]))
}

fn whole<'a, T: ArrowPrimitiveType<Native: Into<i64>>>(array: &'a dyn Array) -> Getter<'a> {
    mapped::<T>(array, |number| Value::Int(number.into()))
}

fn times<'a, T: ArrowPrimitiveType<Native: Into<i64>>>(array: &'a dyn Array, micros: i64) -> Getter<'a> {
    mapped::<T>(array, move |count| Value::Time(Timestamp::from_micros(count.into().saturating_mul(micros))))
}

fn clocks<'a, T: ArrowPrimitiveType<Native: Into<i64>>>(array: &'a dyn Array, nanos: i64) -> Getter<'a> {
    let since_midnight = move |count: T::Native| jiff::SignedDuration::from_nanos(count.into().saturating_mul(nanos));
    mapped::<T>(array, move |count| {
        jiff::civil::Time::midnight().saturating_add(since_midnight(count)).to_string().into()
    })
}

fn decimals<'a, T: DecimalType>(array: &'a dyn Array) -> Getter<'a> {
    let numbers = array.as_primitive::<T>();
    getter_with(array, move |row| Value::Numeric(numbers.value_as_string(row).into()))
}

/// A type that [`kind_of`] refuses gives only NULL.
pub fn getter(array: &dyn Array) -> Getter<'_> {
    use DataType::*;
    match array.data_type() {
        Float64 => mapped::<Float64Type>(array, Value::Float),
        Float32 => mapped::<Float32Type>(array, |number| Value::Float(number.into())),
        Float16 => mapped::<Float16Type>(array, |number| Value::Float(number.into())),
        Int8 => whole::<Int8Type>(array),
        Int16 => whole::<Int16Type>(array),
        Int32 => whole::<Int32Type>(array),
        Int64 => whole::<Int64Type>(array),
        UInt8 => whole::<UInt8Type>(array),
        UInt16 => whole::<UInt16Type>(array),
        UInt32 => whole::<UInt32Type>(array),
        UInt64 => mapped::<UInt64Type>(array, |number| {
            i64::try_from(number).map_or_else(|_| Value::Numeric(number.to_string().into()), Value::Int)
        }),
        Decimal32(..) => decimals::<Decimal32Type>(array),
        Decimal64(..) => decimals::<Decimal64Type>(array),
        Decimal128(..) => decimals::<Decimal128Type>(array),
        Decimal256(..) => decimals::<Decimal256Type>(array),
        Boolean => {
            let truths = array.as_boolean();
            getter_with(array, |row| Value::Bool(truths.value(row)))
        }
        Utf8 => {
            let texts = array.as_string::<i32>();
            getter_with(array, |row| Value::Text(texts.value(row).into()))
        }
        LargeUtf8 => {
            let texts = array.as_string::<i64>();
            getter_with(array, |row| Value::Text(texts.value(row).into()))
        }
        Utf8View => {
            let texts = array.as_string_view();
            getter_with(array, |row| Value::Text(texts.value(row).into()))
        }
        Time32(TimeUnit::Second) => clocks::<Time32SecondType>(array, 1_000_000_000),
        Time32(_) => clocks::<Time32MillisecondType>(array, 1_000_000),
        Time64(TimeUnit::Microsecond) => clocks::<Time64MicrosecondType>(array, 1000),
        Time64(_) => clocks::<Time64NanosecondType>(array, 1),
        Date32 => times::<Date32Type>(array, DAY),
        Date64 => times::<Date64Type>(array, 1000),
        Timestamp(TimeUnit::Second, _) => times::<TimestampSecondType>(array, 1_000_000),
        Timestamp(TimeUnit::Millisecond, _) => times::<TimestampMillisecondType>(array, 1000),
        Timestamp(TimeUnit::Microsecond, _) => times::<TimestampMicrosecondType>(array, 1),
        Timestamp(TimeUnit::Nanosecond, _) => mapped::<TimestampNanosecondType>(array, |nanos| {
            Value::Time(timecrypt::Timestamp::from_micros(nanos.saturating_add(500).div_euclid(1000)))
        }),
        Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
            let dictionary = array.as_any_dictionary();
            let (keys, values) = (dictionary.normalized_keys(), getter(dictionary.values()));
            getter_with(array, move |row| values.get(keys[row]))
        }
        _ => getter_with(array, |_| Value::Null),
    }
}

/// A value of an array with this kind as a file would have it. NULL is empty.
pub fn text<'a>(value: Value<'a>, (kind, calendar): (Kind, Option<Calendar>)) -> Cow<'a, str> {
    match (value, calendar) {
        (Value::Text(text) | Value::Numeric(text), _) => text,
        (Value::Time(time), Some(calendar)) => calendar.text(calendar.count_of(time.micros())).into(),
        (Value::Float(float), _) if kind == Kind::Float4 => (float as f32).to_string().into(),
        (other, _) => other.to_string().into(),
    }
}
