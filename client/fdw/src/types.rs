//! PostgreSQL's types and datums, and the library's kinds and values.

use crate::error::{self, report};
use crate::pg::{self, Datum, Memory, Type};
use pgrx::pg_sys::{self, Oid};
use timecrypt::{Kind, Timestamp, Value};

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;
const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

/// A time as PostgreSQL counts it. A `timestamp` without a zone counts as UTC.
#[inline]
pub fn postgres_time(time: Timestamp) -> i64 {
    time.micros() - MICROS_FROM_1970_TO_2000
}

#[inline]
pub fn library_time(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros.saturating_add(MICROS_FROM_1970_TO_2000))
}

/// The length of an interval without months, or of a number of seconds.
pub fn fixed_micros(datum: Datum<'_>) -> Option<i64> {
    if let Some(interval) = datum.interval() {
        return i64::from(interval.day).checked_mul(DAY)?.checked_add(interval.time).filter(|_| interval.month == 0);
    }
    let seconds = match datum.oid() {
        pg_sys::FLOAT8OID => f64::from_bits(datum.word()),
        _ => datum.numeric()?.to_string().parse().ok()?,
    };
    Some((seconds * 1e6).round() as i64)
}

/// What a type's text is printed and parsed under, so that it means the same in every session.
const FIXED_SETTINGS: pg::Settings = &[
    (c"lc_monetary", c"C"),
    (c"DateStyle", c"ISO, MDY"),
    (c"IntervalStyle", c"postgres"),
    (c"TimeZone", c"UTC"),
    (c"extra_float_digits", c"1"),
    (c"bytea_output", c"hex"),
    (c"array_nulls", c"on"),
    (c"xmloption", c"content"),
];

/// The type of an array's elements or of a domain's values, however they are nested.
fn innermost(oid: Oid) -> Oid {
    pg::valid(pg::element_type(oid)).map_or_else(|| pg::base_type(oid), innermost)
}

/// Whether the text of a type's values depends on no setting, and equal values have the same.
fn has_one_spelling(base: Oid) -> bool {
    use pg_sys::{CIDROID, INETOID, MACADDROID, TEXTOID, UUIDOID, VARCHAROID};
    matches!(base, TEXTOID | VARCHAROID | UUIDOID | INETOID | CIDROID | MACADDROID) || pg::is_enum(base)
}

/// The settings that a type's text may depend on. Changing the locale is slow, so few types get that.
fn settings_of(oid: Oid, kind: Kind) -> pg::Settings {
    if kind != Kind::Text || has_one_spelling(pg::base_type(oid)) {
        return &[];
    }
    let element = innermost(oid);
    let has_parts = pg::is_row_type(element) || pg::is_range(element) || pg::is_multirange(element);
    let may_hold_money = element == pg_sys::MONEYOID || (has_parts && !pg::is_built_in(element));
    &FIXED_SETTINGS[usize::from(!may_hold_money)..]
}

/// How a tag or field of this type is kept. `None` for `regclass` and its like, which name objects of one gateway.
pub fn kind_of(oid: Oid) -> Option<Kind> {
    Some(match pg::base_type(oid) {
        pg_sys::FLOAT8OID => Kind::Float8,
        pg_sys::FLOAT4OID => Kind::Float4,
        pg_sys::INT2OID => Kind::SmallInt,
        pg_sys::INT4OID | pg_sys::DATEOID => Kind::Integer,
        pg_sys::INT8OID | pg_sys::TIMESTAMPTZOID | pg_sys::TIMESTAMPOID => Kind::BigInt,
        pg_sys::NUMERICOID => Kind::Numeric,
        pg_sys::BOOLOID => Kind::Boolean,
        pg_sys::JSONBOID | pg_sys::JSONOID => Kind::Json,
        base if pg::is_text_type(base) => Kind::Text,
        base => {
            let element = innermost(base);
            let is_alias = pg::is_built_in(element) && pg::type_name(element, -1).starts_with("reg");
            return (!is_alias && !pg::is_pseudo_type(base)).then_some(Kind::Text);
        }
    })
}

/// Converts the values of one column or result.
#[derive(Clone, Copy, PartialEq)]
pub struct Codec {
    sql_type: Type,
    kind: Kind,
    /// Whether it is the time, and counts days.
    is_date: bool,
}

impl Codec {
    pub fn new(oid: Oid, kind: Kind) -> Self {
        let sql_type = if kind.is_textual() { Type::of_text(oid, settings_of(oid, kind)) } else { Type::of_words(oid) };
        Self { sql_type, kind, is_date: kind == Kind::Time && pg::base_type(oid) == pg_sys::DATEOID }
    }

    /// Whether a tag's values are equal only where the library finds them the same, given a deterministic collation.
    pub fn is_exact(&self) -> bool {
        !self.kind.is_textual() || has_one_spelling(pg::base_type(self.oid()))
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn oid(&self) -> Oid {
        self.sql_type.oid()
    }

    /// The value of a datum of this type. Text is borrowed where it can be.
    #[inline]
    pub fn value<'a>(&self, datum: Datum<'a>, memory: Memory<'a>) -> Value<'a> {
        let word = datum.word();
        match self.kind {
            Kind::Time => Value::Time(self.timestamp(datum)),
            Kind::Float8 => Value::Float(f64::from_bits(word)),
            Kind::Float4 => Value::Float(f32::from_bits(word as u32).into()),
            Kind::SmallInt => Value::Int((word as i16).into()),
            Kind::Integer => Value::Int((word as i32).into()),
            Kind::BigInt => Value::Int(word as i64),
            Kind::Boolean => Value::Bool(word as u8 != 0),
            Kind::Numeric => Value::Numeric(self.sql_type.print(datum, memory)),
            _ => Value::Text(self.sql_type.print(datum, memory)),
        }
    }

    /// `None` for NULL.
    #[inline]
    pub fn datum<'a>(&self, value: &Value<'_>, memory: Memory<'a>) -> Option<Datum<'a>> {
        let word = match (self.kind, value) {
            (_, Value::Null) => return None,
            (Kind::Time, &Value::Time(time)) => return Some(self.time(time)),
            (Kind::Float8, &Value::Float(x)) => x.to_bits(),
            // A sum is made as a `float8`.
            (Kind::Float4, &Value::Float(x)) if x.is_finite() && (x as f32).is_infinite() => {
                report(error::OUT_OF_RANGE, "value out of range: overflow").raise()
            }
            (Kind::Float4, &Value::Float(x)) => (x as f32).to_bits().into(),
            (Kind::SmallInt | Kind::Integer | Kind::BigInt, &Value::Int(n)) => n as u64,
            (Kind::Boolean, &Value::Bool(b)) => b.into(),
            (Kind::Numeric | Kind::Text | Kind::Json, Value::Numeric(text) | Value::Text(text)) => {
                return Some(self.sql_type.parse(text, memory));
            }
            _ => report(error::DATATYPE_MISMATCH, format!("a value in the store is not of type {}", self.kind)).raise(),
        };
        Some(self.sql_type.word(word))
    }

    /// The datum of a time, in a codec of the time column.
    #[inline]
    pub fn time(&self, time: Timestamp) -> Datum<'static> {
        let micros = postgres_time(time);
        self.sql_type.word(if self.is_date { micros.div_euclid(DAY) } else { micros } as u64)
    }

    /// The reverse of [`Self::time`]. A date stands for its midnight in UTC.
    #[inline]
    pub fn timestamp(&self, datum: Datum<'_>) -> Timestamp {
        library_time(if self.is_date {
            i64::from(datum.word() as i32).saturating_mul(DAY)
        } else {
            datum.word() as i64
        })
    }

    /// Whether two values of a column with this collation are equal just where the library finds them so.
    pub fn can_be_in_key(&self, modifier: i32, collation: Oid) -> bool {
        use pg_sys::{BPCHAROID, BYTEAOID, NAMEOID, OIDOID, TIMEOID};
        let base = pg::base_type(self.oid());
        let is_plain = matches!(base, BYTEAOID | NAMEOID | OIDOID | TIMEOID) || (base == BPCHAROID && modifier >= 0);
        (self.is_exact() || is_plain || self.kind == Kind::Numeric)
            && pg::valid(collation).is_none_or(pg::is_deterministic)
    }

    /// A value as this session prints it.
    pub fn shown(&self, value: &Value<'_>) -> String {
        let print = |memory: Memory<'_>| {
            Some(Type::of_text(self.oid(), &[]).print(self.datum(value, memory)?, memory).into_owned())
        };
        pg::in_temporary_memory(print).unwrap_or_else(|| "null".into())
    }
}
