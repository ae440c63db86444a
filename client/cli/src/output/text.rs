//! Values, times and lengths of time as text.

use jiff::fmt::temporal::DateTimePrinter;
use jiff::{Timestamp, tz::TimeZone};
use timecrypt::{Kind, Role, Value};

use super::{Line, Sort};
use crate::calendar::{Calendar, MICROS_FROM_1970};

impl Line {
    /// Adds a value with the fewest digits that give it back exactly.
    pub fn push_value(&mut self, value: &Value, kind: Kind) {
        match value {
            Value::Null => self.push(Sort::Null, ""),
            Value::Int(whole) => self.push(Sort::Number, itoa::Buffer::new().format(*whole)),
            Value::Float(float) => {
                let mut buffer = zmij::Buffer::new();
                let text = match *float {
                    f64::INFINITY => "Infinity",
                    f64::NEG_INFINITY => "-Infinity",
                    float if kind == Kind::Float4 => buffer.format(float as f32),
                    float => buffer.format(float),
                };
                self.push(Sort::Number, text.strip_suffix(".0").unwrap_or(text));
            }
            Value::Bool(truth) => self.push(Sort::Boolean, if *truth { "true" } else { "false" }),
            Value::Time(time) => self.push_time(time.micros(), None, None),
            Value::Numeric(digits) => self.push(Sort::Number, digits),
            Value::Text(text) => self.push(if kind == Kind::Json { Sort::Json } else { Sort::Text }, text),
            other => self.push(Sort::Text, &other.to_string()),
        }
    }

    /// Adds a value of `column`. A `timestamptz` is shown in `zone`.
    pub fn push_cell(&mut self, value: &Value, column: &timecrypt::Column, zone: Option<&TimeZone>) {
        match (value, Calendar::of(column)) {
            (&Value::Int(count), Some(calendar)) => {
                let micros = count.saturating_add(MICROS_FROM_1970);
                if calendar == Calendar::TimestampTz
                    && timecrypt::Timestamp::STORABLE.contains(&timecrypt::Timestamp::from_micros(micros))
                {
                    self.push_time(micros, zone, Some(6));
                } else {
                    self.push(Sort::Time, &calendar.text(count));
                }
            }
            (Value::Text(text), _) if column.role == timecrypt::Role::Tag => self.push(Sort::Name, text),
            _ => self.push_value(value, column.kind),
        }
    }

    /// Adds a time in RFC 3339, with the given number of decimals or else as many as it needs.
    pub fn push_time(&mut self, micros: i64, zone: Option<&TimeZone>, decimals: Option<u8>) {
        self.push_with(Sort::Time, |text| write_time(text, micros, zone, decimals));
    }
}

fn write_time(text: &mut String, micros: i64, zone: Option<&TimeZone>, decimals: Option<u8>) {
    let printer = DateTimePrinter::new().precision(decimals);
    let printed = Timestamp::from_microsecond(micros).and_then(|time| {
        // RFC 3339 cannot write the offsets with seconds that zones had before standard time.
        match zone.map(|zone| zone.to_offset(time)).filter(|offset| offset.seconds() % 60 == 0 && !offset.is_zero()) {
            Some(offset) => printer.print_timestamp_with_offset(&time, offset, &mut *text),
            None => printer.print_timestamp(&time, &mut *text),
        }
    });
    if printed.is_err() {
        text.push_str(if micros < 0 { "-infinity" } else { "infinity" });
    }
}

/// A time in RFC 3339, in UTC.
pub fn time(micros: i64) -> String {
    let mut text = String::new();
    write_time(&mut text, micros, None, None);
    text
}

/// A value as it appears in a message.
pub fn value(value: &Value) -> String {
    let mut line = Line::default();
    line.push_value(value, Kind::Float8);
    match value {
        Value::Null => "NULL".into(),
        Value::Text(text) => crate::terminal::quoted(text),
        _ => line.text,
    }
}

/// A value of `column` as a result shows it.
pub fn cell(value: &Value, column: &timecrypt::Column) -> String {
    let mut line = Line::default();
    line.push_cell(value, column, None);
    line.text
}

/// A zone's name, or else its offset, such as +01:00.
pub fn zone(zone: &TimeZone) -> String {
    let minutes = zone.to_offset(Timestamp::UNIX_EPOCH).seconds() / 60;
    let offset =
        || format!("{}{:02}:{:02}", if minutes < 0 { '-' } else { '+' }, minutes.abs() / 60, minutes.abs() % 60);
    zone.iana_name().map_or_else(offset, String::from)
}

/// Seconds in the largest unit that divides them, as `--window` takes them.
pub fn length(seconds: u64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds.is_multiple_of(*size)).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

pub fn role(role: Role) -> &'static str {
    match role {
        Role::Time => "time",
        Role::Tag => "tag",
        Role::Field => "field",
    }
}
