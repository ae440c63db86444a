//! Columns that are dates or timestamps in SQL. They are kept as PostgreSQL keeps them: as days or
//! microseconds since 2000, with the least and greatest integer for the infinities.

use jiff::civil::{Date, DateTime, date};
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};
use timecrypt::{Column, Kind, Value};

use crate::error::{Error, Result};
use crate::terminal::quoted;

const START: DateTime = date(2000, 1, 1).at(0, 0, 0, 0);
pub const MICROS_FROM_1970: i64 = 946_684_800_000_000;
const DAYS_FROM_1970: i64 = 10_957;
const DAY: i128 = 86_400_000_000;
/// The calendar repeats after 400 years.
const CYCLE: i128 = 146_097 * DAY;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Calendar {
    Date,
    Timestamp,
    TimestampTz,
}

impl Calendar {
    pub fn of(column: &Column) -> Option<Self> {
        match (column.kind, column.sql_type.as_deref()?) {
            (Kind::Integer, "date") => Some(Self::Date),
            (Kind::BigInt, name) if name.ends_with("without time zone") => Some(Self::Timestamp),
            (Kind::BigInt, name) if name.ends_with("with time zone") => Some(Self::TimestampTz),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["date", "timestamp", "timestamptz"][self as usize]
    }

    pub fn sql_type(self) -> &'static str {
        ["date", "timestamp without time zone", "timestamp with time zone"][self as usize]
    }

    fn infinities(self) -> [(i64, &'static str); 2] {
        let [least, greatest] =
            if self == Self::Date { [i32::MIN, i32::MAX].map(i64::from) } else { [i64::MIN, i64::MAX] };
        [(least, "-infinity"), (greatest, "infinity")]
    }

    /// The count for a time in microseconds since 1970. Whatever is out of reach is infinite.
    pub fn count_of(self, micros: i64) -> i64 {
        match (self, micros) {
            (_, i64::MIN | i64::MAX) => self.infinities()[usize::from(micros > 0)].0,
            (Self::Date, _) => micros.div_euclid(DAY as i64) - DAYS_FROM_1970,
            _ => micros.saturating_sub(MICROS_FROM_1970),
        }
    }

    /// A count from 1970 on, as Arrow has it. The infinities stay as they are.
    pub fn since_1970(self, count: i64) -> i64 {
        let [(least, _), (greatest, _)] = self.infinities();
        let shift = if self == Self::Date { DAYS_FROM_1970 } else { MICROS_FROM_1970 };
        if count == least { count } else { count.saturating_add(shift).min(greatest) }
    }

    /// As PostgreSQL reads it back, whatever its settings.
    pub fn text(self, count: i64) -> String {
        if let Some((_, word)) = self.infinities().into_iter().find(|(infinite, _)| *infinite == count) {
            return word.into();
        }
        // PostgreSQL's years reach further than jiff's.
        let micros = i128::from(count) * if self == Self::Date { DAY } else { 1 };
        let time = START.saturating_add(SignedDuration::from_micros(micros.rem_euclid(CYCLE) as i64));
        let year = i128::from(time.year()) + 400 * micros.div_euclid(CYCLE);
        let rest = time.strftime(["-%m-%d", "-%m-%dT%T%.6f", "-%m-%dT%T%.6fZ"][self as usize]);
        if year > 0 { format!("{year:04}{rest}") } else { format!("{:04}{rest} BC", 1 - year) }
    }

    /// ISO 8601. A `timestamptz` without an offset is a time in `zone`.
    pub fn parse(self, text: &str, zone: Option<&TimeZone>) -> Result<Value<'static>> {
        if let Some((count, _)) = self.infinities().into_iter().find(|(_, word)| text.eq_ignore_ascii_case(word)) {
            return Ok(Value::Int(count));
        }
        let clock = || text.parse::<DateTime>().ok();
        let time = match self {
            Self::Date => text.parse::<Date>().ok().map(DateTime::from).filter(|day| clock() == Some(*day)),
            Self::Timestamp => clock(),
            Self::TimestampTz => {
                let local = || zone?.to_ambiguous_timestamp(clock()?).unambiguous().ok();
                text.parse::<Timestamp>().ok().or_else(local).map(|time| Offset::UTC.to_datetime(time))
            }
        };
        let micros = time.map(|time| time.duration_since(START).as_micros()).ok_or_else(|| {
            let example = ["2025-01-31", "2025-01-31T08:00:00", "2025-01-31T08:00:00+01:00"][self as usize];
            Error::failed(format!("{} is not a {}", quoted(text), self.name()))
                .hint(format!("Write it like {example}."))
        })?;
        Ok(Value::Int((micros / if self == Self::Date { DAY } else { 1 }) as i64))
    }
}
