//! Values, and the kinds of column that hold them.

use super::decimal;
use super::time::Timestamp;
use crate::error::{Error, ErrorKind, Result};
use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

/// The type of a column. The names are PostgreSQL's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// The time column.
    Time,
    /// `float8`, kept bit for bit.
    Float8,
    /// `float4`, kept bit for bit.
    Float4,
    /// `smallint`.
    SmallInt,
    /// `integer`.
    Integer,
    /// `bigint`.
    BigInt,
    /// `numeric`, kept digit for digit.
    Numeric,
    /// `boolean`.
    Boolean,
    /// `text`.
    Text,
    /// `jsonb`, kept as the text that it was given.
    Json,
}

impl Kind {
    /// A kind's place in this list is its number in the table's definition.
    #[doc(hidden)]
    pub const ALL: [(Self, &str); 10] = [
        (Self::Time, "timestamptz"),
        (Self::Float8, "float8"),
        (Self::Float4, "float4"),
        (Self::SmallInt, "smallint"),
        (Self::Integer, "integer"),
        (Self::BigInt, "bigint"),
        (Self::Numeric, "numeric"),
        (Self::Boolean, "boolean"),
        (Self::Text, "text"),
        (Self::Json, "jsonb"),
    ];

    /// PostgreSQL's name for it.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// Whether it is one of the two floating-point kinds.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Float8 | Self::Float4)
    }

    /// Whether it is one of the three integer kinds.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::SmallInt | Self::Integer | Self::BigInt)
    }

    /// Whether its values can be summed.
    pub fn is_number(self) -> bool {
        self.is_float() || self.is_integer() || self == Self::Numeric
    }

    /// Whether its values are kept as text, and not as 64-bit words.
    #[doc(hidden)]
    pub fn is_textual(self) -> bool {
        matches!(self, Self::Numeric | Self::Text | Self::Json)
    }

    /// `value` as a column of this kind holds it. Converts only where nothing is lost.
    #[inline(always)]
    pub fn accept<'a>(self, value: &'a Value<'_>) -> Result<Value<'a>> {
        match (self, value) {
            (Self::Float8, &Value::Float(x)) => Ok(Value::Float(x)),
            (Self::BigInt, &Value::Int(n)) => Ok(Value::Int(n)),
            (_, Value::Null) => Ok(Value::Null),
            (Self::Json, Value::Text(text)) => match check_jsonb(text) {
                Ok(()) => Ok(value.borrowed()),
                Err(why) => Err(Error::new(ErrorKind::BadValue, format!("{}: {why}", self.refuse(value).message()))),
            },
            _ => self.convert(value).ok_or_else(|| self.refuse(value)),
        }
    }

    #[cold]
    fn refuse(self, value: &Value<'_>) -> Error {
        let shown: String = value.to_string().chars().take(60).collect();
        Error::new(ErrorKind::BadValue, format!("{shown:?} is not a value of type {self}"))
    }

    fn convert<'a>(self, value: &'a Value<'_>) -> Option<Value<'a>> {
        let fits = match (self, value) {
            (Self::Time, Value::Time(_)) | (Self::Boolean, Value::Bool(_)) => true,
            (Self::Float4, &Value::Float(x)) => x.is_nan() || f64::from(x as f32) == x,
            (Self::SmallInt, &Value::Int(n)) => i16::try_from(n).is_ok(),
            (Self::Integer, &Value::Int(n)) => i32::try_from(n).is_ok(),
            // PostgreSQL's text cannot hold a NUL.
            (Self::Text, Value::Text(text)) => !text.contains('\0'),
            (Self::Numeric, Value::Numeric(text)) => return decimal::canonical(text).map(Value::Numeric),
            (Self::Numeric, Value::Int(n)) => return Some(Value::Numeric(n.to_string().into())),
            (Self::Float8, &Value::Int(n)) => return (n as f64 as i128 == n.into()).then_some(Value::Float(n as f64)),
            _ => false,
        };
        fits.then(|| value.borrowed())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One value of a tag, a field or a statistic.
///
/// Values of one kind are ordered and compared as in PostgreSQL: NaN equals itself and is the
/// greatest number, `1.0` equals `1.00`, and NULL comes last. Text is ordered by its bytes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Value<'a> {
    /// No value.
    Null,
    /// A value of an integer kind.
    Int(i64),
    /// A value of a floating-point kind.
    Float(f64),
    /// A `numeric`, in decimal digits, or `NaN`, `Infinity` or `-Infinity`.
    Numeric(Cow<'a, str>),
    /// A `boolean`.
    Bool(bool),
    /// Text or JSON.
    Text(Cow<'a, str>),
    /// A value of the time column.
    Time(Timestamp),
}

impl Value<'_> {
    /// Whether it is NULL.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The same value, without copying its text.
    #[inline]
    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Self::Numeric(text) => Value::Numeric(Cow::Borrowed(text)),
            Self::Text(text) => Value::Text(Cow::Borrowed(text)),
            Self::Null => Value::Null,
            &Self::Int(n) => Value::Int(n),
            &Self::Float(x) => Value::Float(x),
            &Self::Bool(b) => Value::Bool(b),
            &Self::Time(time) => Value::Time(time),
        }
    }

    /// The same value, owning its text.
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Numeric(text) => Value::Numeric(text.into_owned().into()),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Null => Value::Null,
            Self::Int(n) => Value::Int(n),
            Self::Float(x) => Value::Float(x),
            Self::Bool(b) => Value::Bool(b),
            Self::Time(time) => Value::Time(time),
        }
    }

    /// The nearest float, if it is a number.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            &Self::Int(n) => Some(n as f64),
            &Self::Float(x) => Some(x),
            Self::Numeric(text) => text.parse().ok(),
            _ => None,
        }
    }

    fn rank(&self) -> u8 {
        match self {
            Self::Int(_) => 0,
            Self::Float(_) => 1,
            Self::Numeric(_) => 2,
            Self::Bool(_) => 3,
            Self::Text(_) => 4,
            Self::Time(_) => 5,
            Self::Null => 6,
        }
    }
}

#[inline]
pub fn compare_floats(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

impl Ord for Value<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(b),
            (Self::Float(a), Self::Float(b)) => compare_floats(*a, *b),
            (Self::Numeric(a), Self::Numeric(b)) => decimal::compare(a, b),
            (Self::Bool(a), Self::Bool(b)) => a.cmp(b),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Time(a), Self::Time(b)) => a.cmp(b),
            _ => self.rank().cmp(&other.rank()),
        }
    }
}

impl PartialOrd for Value<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Value<'_> {}

/// Text that PostgreSQL reads back as the same value. NULL is empty.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Null => Ok(()),
            Self::Int(n) => n.fmt(f),
            Self::Float(x) if x.is_infinite() => f.write_str(if x < 0.0 { "-Infinity" } else { "Infinity" }),
            Self::Float(x) if x != 0.0 && !(1e-5..1e21).contains(&x.abs()) => write!(f, "{x:e}"),
            Self::Float(x) => x.fmt(f),
            Self::Numeric(ref text) | Self::Text(ref text) => f.write_str(text),
            Self::Bool(b) => b.fmt(f),
            Self::Time(time) => time.fmt(f),
        }
    }
}

impl From<i64> for Value<'_> {
    fn from(n: i64) -> Self {
        Self::Int(n)
    }
}

impl From<f64> for Value<'_> {
    fn from(x: f64) -> Self {
        Self::Float(x)
    }
}

impl From<bool> for Value<'_> {
    fn from(b: bool) -> Self {
        Self::Bool(b)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl<T: Into<Self>> From<Option<T>> for Value<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

// Which JSON PostgreSQL's `jsonb` takes. One value that it refuses would fail every read of its column in SQL.

/// PostgreSQL parses by recursion, until its stack is full. Its usual stack holds several times this.
const MAX_DEPTH: usize = 1000;

/// Says why not, as the end of a sentence.
pub fn check_jsonb(text: &str) -> Result<(), &'static str> {
    serde_json::from_str::<&serde_json::value::RawValue>(text).map_err(|_| "it is not JSON")?;
    let (mut rest, mut depth) = (text, 0);
    while let Some(start) = rest.find(['"', '[', '{', ']', '}', '-', '0', '1', '2', '3', '4', '5', '6', '7', '8', '9'])
    {
        rest = &rest[start..];
        let length = match rest.as_bytes()[0] {
            b'"' => {
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                match strings.next() {
                    Some(Ok(string)) if string.contains('\0') => return Err("it has the escape \\u0000"),
                    Some(Ok(_)) => strings.byte_offset(),
                    _ => return Err("it has half of a surrogate pair"),
                }
            }
            b'[' | b'{' if depth == MAX_DEPTH => return Err("it is nested more than 1000 deep"),
            bracket @ (b'[' | b'{' | b']' | b'}') => {
                depth = if matches!(bracket, b'[' | b'{') { depth + 1 } else { depth - 1 };
                1
            }
            _ => {
                let length = rest.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(rest.len());
                decimal::canonical(&rest[..length]).ok_or("a number in it is out of range")?;
                length
            }
        };
        rest = &rest[length..];
    }
    Ok(())
}
