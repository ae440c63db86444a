//! PostgreSQL's types and datums, and the library's kinds and values.

use crate::error::{self, report};
use crate::pg;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{FromDatum, IntoDatum};
use timecrypt::{Kind, Timestamp, Value};

const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

/// A `timestamp` without a zone counts as UTC.
#[inline]
pub fn time_datum(time: Timestamp) -> Datum {
    Datum::from(time.micros() - MICROS_FROM_1970_TO_2000)
}

#[inline]
pub fn datum_time(datum: Datum) -> Timestamp {
    Timestamp::from_micros((datum.value() as i64).saturating_add(MICROS_FROM_1970_TO_2000))
}

pub fn is_time_type(oid: Oid) -> bool {
    matches!(oid, pg_sys::TIMESTAMPTZOID | pg_sys::TIMESTAMPOID)
}

pub fn is_text_type(oid: Oid) -> bool {
    matches!(oid, pg_sys::TEXTOID | pg_sys::VARCHAROID | pg_sys::BPCHAROID)
}

/// How a tag or field of this type is kept. Types kept as text are those whose text form depends
/// on no setting.
pub fn kind_of(oid: Oid) -> Option<Kind> {
    Some(match oid {
        pg_sys::FLOAT8OID => Kind::Float8,
        pg_sys::FLOAT4OID => Kind::Float4,
        pg_sys::INT2OID => Kind::SmallInt,
        pg_sys::INT4OID | pg_sys::DATEOID => Kind::Integer,
        pg_sys::INT8OID | pg_sys::TIMESTAMPTZOID | pg_sys::TIMESTAMPOID => Kind::BigInt,
        pg_sys::NUMERICOID => Kind::Numeric,
        pg_sys::BOOLOID => Kind::Boolean,
        pg_sys::JSONBOID | pg_sys::JSONOID => Kind::Json,
        pg_sys::UUIDOID | pg_sys::INETOID | pg_sys::CIDROID | pg_sys::MACADDROID => Kind::Text,
        _ if is_text_type(oid) => Kind::Text,
        _ => return None,
    })
}

/// Converts the values of one column or result.
#[derive(Clone, Copy)]
pub struct Codec {
    pub oid: Oid,
    pub kind: Kind,
    /// The type's input and output functions and its parameter, where it goes through text.
    functions: Option<(Oid, Oid, Oid)>,
}

impl Codec {
    pub fn new(oid: Oid, kind: Kind) -> Self {
        let is_converted = matches!(kind, Kind::Numeric | Kind::Json | Kind::Text) && !is_text_type(oid);
        let functions = is_converted.then(|| {
            let (mut input, mut output, mut parameter) = (Oid::INVALID, Oid::INVALID, Oid::INVALID);
            // SAFETY: both write to the variables that they are given, or raise an error.
            unsafe {
                pg_sys::getTypeInputInfo(oid, &mut input, &mut parameter);
                pg_sys::getTypeOutputInfo(oid, &mut output, &mut false);
            }
            (input, output, parameter)
        });
        Self { oid, kind, functions }
    }

    /// `datum` must be of this type and not NULL. The value borrows from the current memory context.
    #[inline]
    pub unsafe fn value<'a>(&self, datum: Datum) -> Value<'a> {
        let word = datum.value() as u64;
        match (self.kind, self.functions) {
            (Kind::Time, _) => Value::Time(datum_time(datum)),
            (Kind::Float8, _) => Value::Float(f64::from_bits(word)),
            (Kind::Float4, _) => Value::Float(f32::from_bits(word as u32).into()),
            (Kind::SmallInt, _) => Value::Int((word as i16).into()),
            (Kind::Integer, _) => Value::Int((word as i32).into()),
            (Kind::BigInt, _) => Value::Int(word as i64),
            (Kind::Boolean, _) => Value::Bool(word as u8 != 0),
            (kind, Some((_, output, _))) => {
                let text = pg::text(pg_sys::OidOutputFunctionCall(output, datum)).into();
                if kind == Kind::Numeric { Value::Numeric(text) } else { Value::Text(text) }
            }
            _ => Value::Text(String::from_utf8_lossy(text_bytes(datum))),
        }
    }

    /// `None` for NULL. A datum that is not passed by value goes in the current memory context.
    #[inline]
    pub fn datum(&self, value: &Value<'_>) -> Option<Datum> {
        match (self.kind, value) {
            (_, Value::Null) => None,
            (Kind::Time, &Value::Time(time)) => Some(time_datum(time)),
            (Kind::Float8, &Value::Float(x)) => x.into_datum(),
            // A sum is made as a `float8`.
            (Kind::Float4, &Value::Float(x)) if x.is_finite() && (x as f32).is_infinite() => {
                report(error::OUT_OF_RANGE, "value out of range: overflow").raise()
            }
            (Kind::Float4, &Value::Float(x)) => (x as f32).into_datum(),
            (Kind::SmallInt | Kind::Integer | Kind::BigInt, &Value::Int(n)) => n.into_datum(),
            (Kind::Boolean, &Value::Bool(b)) => b.into_datum(),
            (Kind::Numeric | Kind::Text | Kind::Json, Value::Numeric(text) | Value::Text(text)) => {
                self.text_datum(text)
            }
            _ => report(error::DATATYPE_MISMATCH, format!("a value in the store is not of type {}", self.kind)).raise(),
        }
    }

    /// Stored text as it is after PostgreSQL has parsed and printed it, if this type does that.
    pub fn reprinted(&self, text: &str) -> Option<String> {
        let (_, output, _) = self.functions?;
        // SAFETY: the datum comes from the type's own input function, and what is palloc'd is not used afterwards.
        unsafe {
            let sizes = (0, pg_sys::ALLOCSET_SMALL_INITSIZE as usize, pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize);
            let (outer, name) = (pg_sys::CurrentMemoryContext, c"reprinting".as_ptr());
            let scratch = pg_sys::AllocSetContextCreateInternal(outer, name, sizes.0, sizes.1, sizes.2);
            pg_sys::MemoryContextSwitchTo(scratch);
            let printed = self.text_datum(text).map(|datum| pg::text(pg_sys::OidOutputFunctionCall(output, datum)));
            pg_sys::MemoryContextSwitchTo(outer);
            pg_sys::MemoryContextDelete(scratch);
            printed
        }
    }

    fn text_datum(&self, text: &str) -> Option<Datum> {
        match self.functions {
            Some((input, _, parameter)) => {
                // SAFETY: this is the type's own input function, which checks the text.
                Some(unsafe { pg_sys::OidInputFunctionCall(input, pg::c_text(text), parameter, -1) })
            }
            None => text.into_datum(),
        }
    }
}

/// The bytes of a text datum. Only a toasted one costs a call into PostgreSQL.
/// They last as long as the datum and the current memory context do.
#[inline]
unsafe fn text_bytes<'a>(datum: Datum) -> &'a [u8] {
    let varlena = datum.cast_mut_ptr::<pg_sys::varlena>();
    if pgrx::varatt_is_1b_e(varlena) || pgrx::varatt_is_4b_c(varlena) {
        <&[u8]>::from_datum(datum, false).unwrap_or_default()
    } else {
        pgrx::varlena_to_byte_slice(varlena)
    }
}
