//! Splits a line of InfluxDB's line protocol into one cell per key.

use influxdb_line_protocol::{FieldValue, ParsedLine, parse_lines, split_lines};
use timecrypt::Kind;

use super::keys::{Keys, MEASUREMENT, TIME, own_name};
use super::rows::{self, Cells, Form};
use crate::error::Error;

/// InfluxDB's exports begin with a statement for each database.
fn is_comment(line: &str) -> bool {
    rows::is_comment(line) || line.starts_with("CREATE DATABASE ")
}

fn is_point(line: &str) -> bool {
    parse_lines(line.trim_end()).next().is_some_and(|point| point.is_ok())
}

/// Whether the first line of `head` with any content is a point.
pub fn begins(head: &str) -> bool {
    let lines = head.split_inclusive(['\n', '\r']).take_while(|line| line.trim().is_empty() || is_comment(line));
    let rest = &head[lines.map(str::len).sum()..];
    line_end(rest, true).is_some_and(|end| is_point(&rest[..end]))
}

/// The length of the first line, or `None` if more of it may come. A string may hold line ends.
pub fn line_end(text: &str, ended: bool) -> Option<usize> {
    let first = rows::line_end(text, ended)?;
    let line = &text[..first];
    // The library takes only LF for a line end.
    if is_comment(line) || !line.contains('"') || text[first..].starts_with('\r') && is_point(line) {
        return Some(first);
    }
    split_lines(text).next().map(str::len).filter(|&end| ended || end < text.len())
}

pub fn split(line: &str, keys: &mut Keys, cells: &mut Cells) {
    let (line, known) = (line.trim_start_matches('\u{feff}').trim_end(), keys.names().len());
    let Some(point) = parse_lines(line).next().filter(|_| !is_comment(line)) else { return };
    if let Err(cause) = point.map_err(|error| error.to_string()).and_then(|point| place(&point, keys, cells)) {
        keys.truncate(known);
        let cause: String = cause.chars().take(200).collect();
        let hint = "A line is like `climate,room=hall celsius=20.5,co2=610i 1740816000000000000`.";
        cells.fault = Some(Error::failed(format!("not a point in line protocol: {cause}")).hint(hint));
    }
}

fn place(point: &ParsedLine<'_>, keys: &mut Keys, cells: &mut Cells) -> Result<(), String> {
    let (mut expected, mut whole, mut float) = (0, itoa::Buffer::new(), zmij::Buffer::new());
    let mut put = |key: &str, text: &str, form: Form| {
        let column = keys.column(key, expected);
        expected = column + 1;
        cells.make_room(column, key).map(|()| cells.spans[column] = cells.copy(text, form))
    };
    put(TIME, point.timestamp.map_or("", |time| whole.format(time)), Form::JsonScalar)?;
    put(MEASUREMENT, &point.series.measurement, Form::Measurement)?;
    point.series.tag_set.iter().flatten().try_for_each(|(key, value)| put(own_name(key), value, Form::Tag))?;
    point.field_set.iter().try_for_each(|(key, value)| {
        let (text, kind) = match value {
            FieldValue::I64(number) => (whole.format(*number), Kind::BigInt),
            FieldValue::U64(number) if i64::try_from(*number).is_ok() => (whole.format(*number), Kind::BigInt),
            FieldValue::U64(number) => (whole.format(*number), Kind::Numeric),
            FieldValue::F64(number) => (float.format(*number), Kind::Float8),
            FieldValue::Boolean(truth) => (if *truth { "true" } else { "false" }, Kind::Boolean),
            FieldValue::String(text) => (text.as_str(), Kind::Text),
        };
        put(own_name(key), text, Form::Typed(kind))
    })
}
