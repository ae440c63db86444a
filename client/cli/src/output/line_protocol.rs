//! Rows as InfluxDB's line protocol. What that cannot say is an error, since any stand-in would be another value.

use std::fmt;

use influxdb_line_protocol::LineProtocolBuilder;
use influxdb_line_protocol::builder::FieldValue;
use timecrypt::{Column, Kind, Timestamp, Value};

use super::text;
use crate::calendar::Calendar;
use crate::error::{Error, Result};
use crate::input::format::keys::MEASUREMENT;
use crate::input::value::number::{Mark, Number};
use crate::terminal::quoted;

enum Field {
    /// A number or a boolean, as it is to be written.
    Bare(String),
    Text(String),
}

impl FieldValue for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bare(text) => f.write_str(text),
            Self::Text(text) => FieldValue::fmt(&text.as_str(), f),
        }
    }
}

fn unwritable(what: String, time: Timestamp) -> Error {
    Error::failed(format!("line protocol cannot hold {what}, at {time}"))
        .hint("Leave it out, or choose another --format.")
}

/// The line of a row, or `None` if all its fields are NULL. Its measurement is the tag of that name, or else `table`.
pub fn line<'a>(
    (table, time): (&str, Timestamp),
    tags: impl Iterator<Item = (&'a Column, Value<'a>)>,
    fields: impl Iterator<Item = (&'a Column, Value<'a>)>,
) -> Result<Option<Vec<u8>>> {
    let name = |text: &str| match text.is_empty() || text.ends_with('\\') || text.contains(['\n', '\r', '\t']) {
        true => Err(unwritable(format!("the name or tag {}", quoted(text)), time)),
        false => Ok(text.to_owned()),
    };
    let tag = |(tag, value): (&Column, Value)| Ok((name(&tag.name)?, name(&text::cell(&value, tag))?));
    let mut tags = tags.filter(|(_, value)| !value.is_null()).map(tag).collect::<Result<Vec<_>>>()?;
    let measurement = tags.iter().position(|(tag, _)| tag == MEASUREMENT).map_or(table.into(), |at| tags.remove(at).1);
    if measurement.starts_with('#') {
        return Err(unwritable(format!("the measurement {}", quoted(&measurement)), time));
    }
    let field = |(column, value): (&Column, Value)| {
        let text = text::cell(&value, column);
        let is_float = || Number::parse(&text, Mark::Point).is_some_and(|number| number.survives_float());
        let field = match column.kind {
            kind if Calendar::of(column).is_some() || matches!(kind, Kind::Text | Kind::Json) => Field::Text(text),
            kind if kind.is_integer() => Field::Bare(text + "i"),
            kind if kind == Kind::Boolean || is_float() => Field::Bare(text),
            _ => return Err(unwritable(format!("{} of the field {}", quoted(&text), quoted(&column.name)), time)),
        };
        Ok((name(&column.name)?, field))
    };
    let mut fields = fields.filter(|(_, value)| !value.is_null()).map(field);
    let Some((key, first)) = fields.next().transpose()? else { return Ok(None) };
    let nanos =
        time.micros().checked_mul(1000).ok_or_else(|| unwritable("a time outside 1678 to 2261".into(), time))?;

    let tagged = tags
        .iter()
        .fold(LineProtocolBuilder::new().measurement(&measurement), |line, (key, value)| line.tag(key, value));
    let line =
        fields.try_fold(tagged.field(&key, first), |line, field| field.map(|(key, value)| line.field(&key, value)))?;
    Ok(Some(line.timestamp(nanos).close_line().build()))
}
