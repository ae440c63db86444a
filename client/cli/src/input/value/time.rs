//! Turns a written time into microseconds since 1970, once the column's habits are known.

use jiff::civil::{self, Date};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{Timestamp, fmt::strtime};

use super::number::{Mark, Number};
use super::stamp::{self, Day, Order, SECOND, Stamp, Zone};
use crate::error::{Error, Result};
use crate::terminal::quoted;

/// The years 1 to 9998.
const RANGE: std::ops::Range<i64> = -62_135_596_800 * SECOND..253_370_764_800 * SECOND;
const EPOCH: Date = civil::date(1970, 1, 1);

/// What a time that is just a number counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Unit {
    /// Seconds since 1970
    S,
    /// Milliseconds since 1970
    Ms,
    /// Microseconds since 1970
    Us,
    /// Nanoseconds since 1970
    Ns,
    /// A spreadsheet's serial days, in local time
    Excel,
}

impl Unit {
    pub const UNIX: [Self; 4] = [Self::S, Self::Ms, Self::Us, Self::Ns];

    /// The unit in which `number` falls between 1973 and 2103. There is at most one.
    pub fn plausible(number: Number) -> Option<Self> {
        let value = number.to_float()?;
        let fits = |per_second: f64| (1e8 * per_second..4.2e9 * per_second).contains(&value);
        Self::UNIX.into_iter().zip([1.0, 1e3, 1e6, 1e9]).find(|(_, scale)| fits(*scale)).map(|(unit, _)| unit)
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::S => "Unix seconds",
            Self::Ms => "Unix milliseconds",
            Self::Us => "Unix microseconds",
            Self::Ns => "Unix nanoseconds",
            Self::Excel => "spreadsheet days",
        }
    }
}

#[derive(Debug, Clone, Default)]
pub enum Notation {
    /// Any form that [`Stamp`] knows.
    #[default]
    Written,
    /// A number in a unit that the user gave.
    Count(Unit),
    /// A number in a unit that was inferred from its size, which every row must then have.
    PlausibleCount(Unit),
    /// A `strptime` format.
    Pattern(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    At(i64),
    /// The clocks were put back and showed this time twice.
    Repeated {
        earlier: i64,
        later: i64,
    },
}

#[derive(Debug, Clone, Default)]
pub struct TimeReader {
    pub notation: Notation,
    pub order: Option<Order>,
    /// The zone of times that state none. `None` is UTC.
    pub zone: Option<TimeZone>,
}

/// A time that is only a number, with either decimal mark.
pub fn count(text: &str) -> Option<Number<'_>> {
    Number::parse(text, Mark::Point).or_else(|| Number::parse(text, Mark::Comma))
}

/// Reads a zone's name or a fixed offset.
pub fn parse_zone(text: &str) -> std::result::Result<TimeZone, String> {
    let mut rest = text.as_bytes();
    match stamp::offset(&mut rest).filter(|_| rest.is_empty()) {
        Some(seconds) => Offset::from_seconds(seconds).map(TimeZone::fixed),
        None => TimeZone::get(text),
    }
    .map_err(|_| "expected a zone such as Europe/Berlin or UTC, or an offset such as +01:00".into())
}

impl TimeReader {
    /// The time in `text`, and whether it had to be rounded to a microsecond.
    #[inline]
    pub fn read(&self, text: &str) -> Result<(Moment, bool)> {
        let (moment, rounded) = match &self.notation {
            Notation::Written => self.written(text)?,
            Notation::Count(unit) | Notation::PlausibleCount(unit) => self.counted(text, *unit)?,
            Notation::Pattern(pattern) => self.patterned(text, pattern)?,
        };
        let (Moment::At(time) | Moment::Repeated { later: time, .. }) = moment;
        if RANGE.contains(&time) { Ok((moment, rounded)) } else { Err(out_of_range(text)) }
    }

    #[inline]
    fn written(&self, text: &str) -> Result<(Moment, bool)> {
        let Some(Stamp { day: Some(day), clock, rounded, zone }) = Stamp::parse(text) else {
            return Err(not_a_time(text).hint("If it is one, describe its form with --time-format."));
        };
        let date = match (day, self.order) {
            (Day::Known(date), _) => date,
            (_, Some(order)) => day.in_order(order).ok_or_else(|| {
                Error::failed(format!("{} is not a date in the file's order of day and month", quoted(text)))
            })?,
            (_, None) => day.only_reading().ok_or_else(|| {
                Error::failed(format!("the order of day and month in {} is not known", quoted(text)))
                    .hint("Give --date-order dmy or --date-order mdy.")
            })?,
        };
        Ok((self.place(midnight(date) + clock.unwrap_or(0), zone, text)?, rounded))
    }

    fn counted(&self, text: &str, unit: Unit) -> Result<(Moment, bool)> {
        let number = count(text).ok_or_else(|| not_a_time(text))?;
        if matches!(self.notation, Notation::PlausibleCount(_)) && Unit::plausible(number) != Some(unit) {
            return Err(Error::failed(format!(
                "{} is far from the other times, which are {}",
                quoted(text),
                unit.describe()
            ))
            .hint("If it is meant, give --time-unit."));
        }
        let scaled = |factor, shift| number.scaled(factor, shift).ok_or_else(|| out_of_range(text));
        let (micros, exact) = match unit {
            Unit::S => scaled(1, 6)?,
            Unit::Ms => scaled(1, 3)?,
            Unit::Us => scaled(1, 0)?,
            Unit::Ns => scaled(1, -3)?,
            Unit::Excel => {
                // Spreadsheets keep milliseconds. Finer digits are noise from the fraction of a day.
                let local =
                    scaled(86_400, 3)?.0.saturating_mul(1000).saturating_add(midnight(civil::date(1899, 12, 30)));
                return Ok((self.place(local, Zone::Unstated, text)?, false));
            }
        };
        Ok((Moment::At(micros), !exact))
    }

    fn patterned(&self, text: &str, pattern: &str) -> Result<(Moment, bool)> {
        let mismatch =
            |error: jiff::Error| Error::failed(format!("{} does not match --time-format: {error}", quoted(text)));
        let mut parts = strtime::parse(pattern, text).map_err(mismatch)?;
        if let Some(timestamp) = parts.timestamp() {
            return Ok((Moment::At(timestamp.as_microsecond()), timestamp.subsec_nanosecond() % 1000 != 0));
        }
        // A year or a month stands for its first day.
        if parts.to_date().is_err() && parts.day().is_none() {
            parts.set_month(parts.month().or(Some(1))).and_then(|()| parts.set_day(Some(1))).map_err(mismatch)?;
        }
        let local = parts.to_datetime().map_err(mismatch)?;
        let nanos = local.time().duration_since(civil::Time::midnight()).as_nanos() as i64;
        let zone = parts.offset().map_or(Zone::Unstated, |offset| Zone::Offset(offset.seconds()));
        Ok((self.place(midnight(local.date()) + (nanos + 500) / 1000, zone, text)?, nanos % 1000 != 0))
    }

    /// Finds the moment at which the clocks of a zone showed `local`.
    #[inline]
    fn place(&self, local: i64, stated: Zone, text: &str) -> Result<Moment> {
        match (stated, &self.zone) {
            (Zone::Offset(seconds), _) => Ok(Moment::At(local - i64::from(seconds) * SECOND)),
            (Zone::Unstated, None) => Ok(Moment::At(local)),
            (Zone::Unstated, Some(zone)) => in_zone(local, zone, || text.into()),
            (Zone::Abbreviation(name), zone) => {
                let found = zone.as_ref().map(|zone| abbreviated(local, zone, name, text)).transpose()?.flatten();
                found.map(Moment::At).ok_or_else(|| {
                    Error::failed(format!("the zone {name} in {} has no certain offset", quoted(text))).hint(format!(
                        "Give the --timezone that uses {name} on that day, such as Europe/Paris for CET."
                    ))
                })
            }
        }
    }
}

/// The moment at which the clocks of `zone` showed `local`, which is written as `text`.
pub fn in_zone(local: i64, zone: &TimeZone, text: impl Fn() -> String) -> Result<Moment> {
    let shown = Offset::UTC.to_datetime(Timestamp::from_microsecond(local).map_err(|_| out_of_range(&text()))?);
    let at = |offset: Offset| local - i64::from(offset.seconds()) * SECOND;
    match zone.to_ambiguous_timestamp(shown).offset() {
        AmbiguousOffset::Unambiguous { offset } => Ok(Moment::At(at(offset))),
        AmbiguousOffset::Fold { before, after } => Ok(Moment::Repeated { earlier: at(before), later: at(after) }),
        AmbiguousOffset::Gap { before, .. } => {
            let name = zone.iana_name().unwrap_or("that zone");
            Err(Error::failed(format!("{} does not exist in {name}: the clocks skipped it", quoted(&text())))
                .hint(format!("If the file ignores summer time, give its fixed offset: --timezone={before}.")))
        }
    }
}

/// The moment at which `zone` showed `local` and went by `name`.
fn abbreviated(local: i64, zone: &TimeZone, name: &str, text: &str) -> Result<Option<i64>> {
    let candidates = match in_zone(local, zone, || text.into())? {
        Moment::At(time) => [time; 2],
        Moment::Repeated { earlier, later } => [earlier, later],
    };
    Ok(candidates.into_iter().find(|&time| {
        Timestamp::from_microsecond(time).is_ok_and(|time| zone.to_offset_info(time).abbreviation() == name)
    }))
}

#[inline]
fn midnight(date: Date) -> i64 {
    date.duration_since(EPOCH).as_secs() * SECOND
}

fn not_a_time(text: &str) -> Error {
    Error::failed(if text.is_empty() {
        "the time is missing".into()
    } else {
        format!("{} is not a time", quoted(text))
    })
}

fn out_of_range(text: &str) -> Error {
    Error::failed(format!("{} is outside the years 1 to 9998", quoted(text)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> i64 {
        text.parse::<Timestamp>().unwrap().as_microsecond()
    }

    fn read(notation: Notation, zone: &str, text: &str) -> Result<Moment> {
        TimeReader { notation, order: None, zone: parse_zone(zone).ok() }.read(text).map(|(moment, _)| moment)
    }

    #[test]
    fn numbers_and_patterns() {
        let expected = Moment::At(at("2024-03-01T12:00:00.25Z"));
        for (notation, text) in [
            (Notation::Count(Unit::S), "1709294400.25"),
            (Notation::Count(Unit::Ms), "1.70929440025e12"),
            (Notation::Count(Unit::Us), "1709294400250000"),
            (Notation::Count(Unit::Ns), "1709294400250000001"),
            (Notation::Count(Unit::Excel), "45352,541669560185"),
            (Notation::Pattern("%Y.%j %Hh%Mm%S%.f".into()), "2024.061 13h00m00.25"),
        ] {
            assert_eq!(read(notation, "+01:00", text).unwrap(), expected, "{text}");
        }
        assert_eq!(read(Notation::Pattern("%Y".into()), "", "1850").unwrap(), Moment::At(at("1850-01-01T00:00Z")));
        assert!(read(Notation::PlausibleCount(Unit::S), "", "0").is_err());
        assert!(read(Notation::Count(Unit::S), "", "1709294400250").is_err());
    }

    #[test]
    fn both_clock_changes() {
        let berlin = |text| read(Notation::Written, "Europe/Berlin", text);
        let (earlier, later) = (at("2023-10-29T00:30Z"), at("2023-10-29T01:30Z"));
        assert_eq!(berlin("2023-10-29 02:30").unwrap(), Moment::Repeated { earlier, later });
        assert_eq!(berlin("2023-10-29 02:30 CEST").unwrap(), Moment::At(earlier));
        assert_eq!(berlin("2023-10-29 02:30 CET").unwrap(), Moment::At(later));
        assert!(berlin("2023-10-29 02:30 EST").is_err());
        assert!(berlin("2023-03-26 02:30").unwrap_err().message.contains("does not exist"));
    }

    #[test]
    fn the_range_is_the_years_1_to_9998() {
        assert_eq!(RANGE, at("0001-01-01T00:00Z")..at("9999-01-01T00:00Z"));
        assert!(read(Notation::Written, "", "9999-12-31").is_err());
    }
}
