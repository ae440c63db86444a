//! A value as bytes that say its kind, for rows that wait on the client.

use super::time::Timestamp;
use super::value::Value;
use timecrypt_core::codec::{Reader, Result, Writer};

/// The bytes are equal only for values that are the same bit for bit.
pub fn write(out: &mut Vec<u8>, value: &Value<'_>) {
    let (kind, word, text) = match value {
        Value::Null => (0, None, None),
        Value::Int(n) => (1, Some(*n), None),
        Value::Float(x) => (2, Some(if x.is_nan() { f64::NAN } else { *x }.to_bits() as i64), None),
        Value::Bool(b) => (3, Some(i64::from(*b)), None),
        Value::Time(time) => (4, Some(time.0), None),
        Value::Numeric(text) => (5, None, Some(text)),
        Value::Text(text) => (6, None, Some(text)),
    };
    out.push(kind);
    word.inspect(|&word| out.put_signed(word));
    text.inspect(|text| out.put_bytes(text.as_bytes()));
}

pub fn read(reader: &mut Reader<'_>) -> Result<Value<'static>> {
    Ok(match reader.byte()? {
        1 => Value::Int(reader.signed()?),
        2 => Value::Float(f64::from_bits(reader.signed()? as u64)),
        3 => Value::Bool(reader.signed()? != 0),
        4 => Value::Time(Timestamp(reader.signed()?)),
        5 => Value::Numeric(reader.text()?.to_owned().into()),
        6 => Value::Text(reader.text()?.to_owned().into()),
        _ => Value::Null,
    })
}
