//! Cutting time into buckets, as TimescaleDB's `time_bucket` does.

use super::time::{DAY, SECOND, Timestamp, WindowLength, intersect};
use crate::error::{Error, Result};
use jiff::tz::{Offset, TimeZone};
use std::ops::Range;
use timecrypt_core::ids::Window;

/// `time_bucket` counts fixed widths from Monday 2000-01-03, and months from January 2000.
pub const DEFAULT_ORIGIN: Timestamp = Timestamp(10_959 * DAY);
const MAX_MICROS: i64 = 3_660_000 * DAY;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Width {
    Micros(i64),
    Months(i64),
}

/// A way to cut time into buckets.
///
/// ```
/// # use timecrypt_seal::data::{buckets::Buckets, time::Timestamp};
/// # use jiff::tz::TimeZone;
///
/// let days = "1d".parse::<Buckets>()?.in_zone(TimeZone::get("Europe/Berlin").unwrap());
/// let time: Timestamp = "2025-03-30T12:00:00Z".parse()?;
/// assert_eq!(days.start(time).to_string(), "2025-03-29T23:00:00Z");
/// # Ok::<(), timecrypt_seal::error::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Buckets {
    width: Width,
    /// On the local clock.
    origin: Timestamp,
    zone: TimeZone,
    /// The offset of a zone that never changes its clocks.
    fixed: Option<Offset>,
}

fn month_of(local: Timestamp) -> i64 {
    let date = Offset::UTC.to_datetime(local.to_jiff());
    i64::from(date.year()) * 12 + i64::from(date.month()) - 1
}

/// The start of a month, by Hinnant's days-from-civil, which holds for any year.
fn month_start(month: i64) -> i64 {
    let (year, from_march) = ((month - 2).div_euclid(12), (month - 2).rem_euclid(12));
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    (365 * year + leap_days + (153 * from_march + 2) / 5 - 719_468) * DAY
}

impl Buckets {
    fn new(width: Width) -> Result<Self> {
        match width {
            Width::Micros(1..=MAX_MICROS) | Width::Months(1..=120_000) => {
                Ok(Self { width, origin: DEFAULT_ORIGIN, zone: TimeZone::UTC, fixed: Some(Offset::UTC) })
            }
            _ => Err(Error::usage("a bucket must be from 1 microsecond to 10,000 years wide")),
        }
    }

    /// Buckets of a fixed number of microseconds.
    pub fn micros(micros: i64) -> Result<Self> {
        Self::new(Width::Micros(micros))
    }

    /// Buckets of a number of calendar months.
    pub fn months(months: i64) -> Result<Self> {
        Self::new(Width::Months(months))
    }

    /// Lets a bucket start when the local clock shows what a UTC clock shows at `origin`. Buckets
    /// of months take only its month.
    #[must_use]
    pub fn with_origin(self, origin: Timestamp) -> Self {
        let origin = match self.width {
            Width::Micros(width) => Timestamp(origin.0.rem_euclid(width)),
            Width::Months(_) => origin,
        };
        Self { origin, ..self }
    }

    /// Cuts by the clocks of `zone`, so that a day can have 23 or 25 hours.
    #[must_use]
    pub fn in_zone(self, zone: TimeZone) -> Self {
        Self { fixed: zone.to_fixed_offset().ok(), zone, ..self }
    }

    /// The bucket around a time, on the local clock.
    fn local_bucket(&self, local: i64) -> Range<i64> {
        match self.width {
            Width::Micros(width) => {
                let start = local - (local - self.origin.0).rem_euclid(width);
                start..start + width
            }
            Width::Months(width) => {
                let month = month_of(Timestamp(local));
                let first = month - (month - month_of(self.origin)).rem_euclid(width);
                month_start(first)..month_start(first + width)
            }
        }
    }

    fn offset(&self, time: Timestamp) -> i64 {
        let offset = self.fixed.unwrap_or_else(|| self.zone.to_offset(whole_second(time, 0)));
        i64::from(offset.seconds()) * SECOND
    }

    /// The longest stretch around `time` that has one bucket and no change of the clocks.
    #[doc(hidden)]
    pub fn stretch(&self, time: Timestamp) -> Range<Timestamp> {
        let offset = self.offset(time);
        let local = self.local_bucket(time.0 + offset);
        let (mut start, mut end) = (Timestamp(local.start - offset), Timestamp(local.end - offset));
        if self.fixed.is_none() {
            if let Some(change) = self.zone.preceding(whole_second(time, 1)).next() {
                start = start.max(change.timestamp().into());
            }
            if let Some(change) = self.zone.following(whole_second(time, 0)).next() {
                end = end.min(change.timestamp().into());
            }
        }
        start..end
    }

    /// The start of the bucket that holds `time`. An hour that the clocks repeat has its own.
    pub fn start(&self, time: Timestamp) -> Timestamp {
        let time = time.clamp(Timestamp(Timestamp::STORABLE.start.0 - 400 * DAY), Timestamp::STORABLE.end);
        let offset = self.offset(time);
        let local = self.local_bucket(time.0 + offset).start;
        let Some(clock) = jiff::Timestamp::from_microsecond(local).ok().filter(|_| self.fixed.is_none()) else {
            return Timestamp(local - offset);
        };
        let candidates = self.zone.to_ambiguous_timestamp(Offset::UTC.to_datetime(clock));
        let started =
            |start: Result<jiff::Timestamp, _>| start.ok().map(Timestamp::from).filter(|start| *start <= time);
        started(candidates.later()).or_else(|| started(candidates.earlier())).unwrap_or(Timestamp(local - offset))
    }

    /// The width and one start, if all buckets are equally long.
    #[doc(hidden)]
    pub fn regular(&self) -> Option<(i64, i64)> {
        match (self.width, self.fixed) {
            (Width::Micros(width), Some(offset)) => Some((width, self.origin.0 - i64::from(offset.seconds()) * SECOND)),
            _ => None,
        }
    }

    /// About how long a bucket is, in microseconds.
    #[doc(hidden)]
    pub fn typical_width(&self) -> i64 {
        match self.width {
            Width::Micros(width) => width,
            Width::Months(months) => months * 30 * DAY,
        }
    }
}

/// Clocks change on whole seconds.
fn whole_second(time: Timestamp, later: i64) -> jiff::Timestamp {
    Timestamp::from_seconds(time.0.div_euclid(SECOND) + later).to_jiff()
}

/// Reads a number and a unit: `us`, `ms`, `s`, `m`, `h`, `d`, `w`, `mo` or `y`.
impl std::str::FromStr for Buckets {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let count: Option<i64> = text[..text.len() - unit.len()].parse().ok();
        let micros = |each: i64| count.map(|count| Self::micros(count.saturating_mul(each)));
        let months = |each: i64| count.map(|count| Self::months(count.saturating_mul(each)));
        let buckets = match unit {
            "us" => micros(1),
            "ms" => micros(1000),
            "s" => micros(SECOND),
            "m" => micros(60 * SECOND),
            "h" => micros(3600 * SECOND),
            "d" => micros(DAY),
            "w" => micros(7 * DAY),
            "mo" => months(1),
            "y" => months(12),
            _ => None,
        };
        buckets.unwrap_or_else(|| {
            Err(Error::usage(format!("{text:?} is not a length of time"))
                .with_hint("Write it like 10s, 5m, 1h, 1d, 1w, 1mo or 1y."))
        })
    }
}

/// Reads a fixed length of time such as `10s`, `5m`, `1h`, `1d` or `1w`.
pub fn parse_duration(text: &str) -> Result<std::time::Duration> {
    match text.parse::<Buckets>()?.width {
        Width::Micros(micros) => Ok(std::time::Duration::from_micros(micros.unsigned_abs())),
        Width::Months(_) => {
            Err(Error::usage(format!("{text:?} has no fixed length")).with_hint("Give it in days, like 30d."))
        }
    }
}

// Buckets as the units of a grant: where their borders are, and which windows stand for them.

/// Enough months, weeks or days to meet both changes of the clocks.
const SAMPLED_BUCKETS: i64 = 400;

/// A resolution, or a table's own windows.
///
/// A bucket's envelope lies in the window that holds the bucket's start, so envelopes use the same
/// hypertables, rollups and key trees as other records.
#[derive(Debug, Clone)]
pub struct Cut {
    pub buckets: Buckets,
    /// Such as `1h`, or `1d in Europe/Berlin`.
    pub name: String,
    window: WindowLength,
}

pub fn time_zone(name: &str) -> Result<TimeZone> {
    let fixed = || jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(name);
    TimeZone::get(name).or_else(|_| fixed()).map_err(|_| {
        Error::usage(format!("there is no time zone {name:?}")).with_hint("Write it like Europe/Berlin or +05:45.")
    })
}

/// A length of time in the largest unit that divides it.
pub fn describe_seconds(seconds: u64) -> String {
    let units = [(86_400, "d"), (3600, "h"), (60, "m")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds.is_multiple_of(*length)).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / length)
}

impl Cut {
    pub fn windows_of(window: WindowLength) -> Self {
        Self::downsampled(window, 1)
    }

    /// Buckets of `width` windows, which start where `time_bucket`'s do if windows can.
    pub fn downsampled(window: WindowLength, width: u32) -> Self {
        let buckets = Buckets::micros(window.micros() * i64::from(width));
        let buckets = buckets.unwrap_or_else(|_| unreachable!("a downsampled bucket is at most ten years"));
        let name = describe_seconds(u64::from(window.seconds()) * u64::from(width));
        Self { buckets: buckets.with_origin(window.start(window.window(DEFAULT_ORIGIN))), name, window }
    }

    /// An empty `zone` is UTC.
    pub fn new(every: &str, zone: &str, window: WindowLength) -> Result<Self> {
        let (mut buckets, mut name) = (every.parse::<Buckets>()?, every.to_owned());
        if !zone.is_empty() {
            (buckets, name) = (buckets.in_zone(time_zone(zone)?), format!("{every} in {zone}"));
        }
        let (width, is_regular) = (buckets.typical_width(), buckets.regular().is_some());
        if !is_regular && width % crate::data::time::DAY != 0 {
            return Err(Error::usage("a resolution in a zone that changes its clocks must be whole days or months")
                .with_hint("Leave the time zone out, or give a fixed offset such as +05:30."));
        }
        // No window may hold the starts of two buckets.
        if width < window.micros() * if is_regular { 1 } else { 2 } {
            return Err(Error::usage(format!("the resolution {name} is too fine for the table's window"))
                .with_detail(format!("The window is {}.", Self::windows_of(window).name))
                .with_hint("A resolution is at least a window, and a calendar resolution at least two."));
        }
        Ok(Self { buckets, name, window })
    }

    /// The last border at or before `time`.
    pub fn floor(&self, time: Timestamp) -> Timestamp {
        match self.buckets.regular() {
            Some((width, origin)) if Timestamp::STORABLE.contains(&time) => {
                Timestamp(time.0 - (time.0 - origin).rem_euclid(width))
            }
            _ => self.buckets.start(time),
        }
    }

    /// The first border at or after `time`.
    pub fn ceil(&self, time: Timestamp) -> Timestamp {
        let mut time = time.clamp(Timestamp::STORABLE.start, Timestamp::STORABLE.end);
        let start = self.floor(time);
        while time != start && time < Timestamp::STORABLE.end && self.floor(time) == start {
            time = self.buckets.stretch(time).end;
        }
        time.min(Timestamp::STORABLE.end)
    }

    pub fn is_border(&self, time: Timestamp) -> bool {
        time <= Timestamp::STORABLE.start || time >= Timestamp::STORABLE.end || self.floor(time) == time
    }

    fn border_after(&self, time: Timestamp) -> Timestamp {
        if self.is_border(time) { time } else { self.ceil(time) }
    }

    /// The whole buckets that start within `range`.
    pub fn starting_in(&self, range: &Range<Timestamp>) -> Range<Timestamp> {
        self.border_after(range.start)..self.border_after(range.end)
    }

    /// The whole buckets that lie within `range`.
    pub fn within(&self, range: &Range<Timestamp>) -> Range<Timestamp> {
        let (start, end) = (self.border_after(range.start), range.end);
        start..if self.is_border(end) { end } else { self.floor(end) }.max(start)
    }

    /// The whole buckets that have some time in `range`.
    pub fn around(&self, range: &Range<Timestamp>) -> Range<Timestamp> {
        intersect(&(self.floor(range.start)..self.ceil(range.end)), &Timestamp::STORABLE)
    }

    /// The window that stands for the bucket around `time`.
    pub fn window(&self, time: Timestamp) -> Window {
        self.window.window(self.floor(time))
    }

    /// The windows that stand for a range of whole buckets. An open end takes all there are.
    pub fn windows(&self, range: &Range<Timestamp>) -> Range<Window> {
        let start = if range.start <= Timestamp::STORABLE.start { Window::ALL.start } else { self.window(range.start) };
        start..if range.end >= Timestamp::STORABLE.end { Window::ALL.end } else { self.window(range.end) }.max(start)
    }

    /// The start of the first bucket that `window`, or a later one, stands for.
    pub fn start(&self, window: Window) -> Timestamp {
        self.border_after(self.window.start(window).max(Timestamp::STORABLE.start))
    }

    /// Cuts `range` wherever `other` does. Gives `None` if that would split one of these buckets.
    pub fn borders_of(&self, other: &Buckets, range: &Range<Timestamp>) -> Option<Vec<Timestamp>> {
        let (mut borders, mut time) = (Vec::new(), range.start);
        loop {
            time = other.stretch(time).end;
            if time >= range.end {
                return Some(borders);
            } else if self.is_border(time) {
                borders.push(time);
            } else if other.start(time) != other.start(Timestamp(time.0 - 1)) {
                return None;
            }
        }
    }

    /// Whether each of `other`'s buckets is made of whole ones of these. For calendars it looks at
    /// the part of `range` that is nearest to `now`.
    pub fn divides(&self, other: &Buckets, range: &Range<Timestamp>, now: Timestamp) -> bool {
        if let (Some((width, origin)), Some((multiple, start))) = (self.buckets.regular(), other.regular()) {
            return multiple % width == 0 && (start - origin) % width == 0;
        }
        let length = other.typical_width().saturating_mul(SAMPLED_BUCKETS).min(100 * 366 * crate::data::time::DAY);
        let start = range.start.max(Timestamp(now.min(range.end).0 - length));
        other.typical_width() >= self.buckets.typical_width()
            && self.borders_of(other, &intersect(range, &(start..Timestamp(start.0 + length)))).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(width: &str, zone: &str, time: &str) -> String {
        let buckets = width.parse::<Buckets>().unwrap().in_zone(TimeZone::get(zone).unwrap());
        let time: Timestamp = time.parse().unwrap();
        let stretch = buckets.stretch(time);
        assert!(stretch.contains(&time));
        assert_eq!(buckets.start(stretch.start), buckets.start(Timestamp(stretch.end.0 - 1)));
        buckets.start(time).to_string()
    }

    #[test]
    fn buckets_start_where_time_bucket_starts_them() {
        assert_eq!(start("1w", "UTC", "1969-07-20T20:17:00Z"), "1969-07-14T00:00:00Z");
        assert_eq!(start("3mo", "UTC", "2024-02-29T12:00:00Z"), "2024-01-01T00:00:00Z");
        assert_eq!(start("1y", "UTC", "0001-06-01T00:00:00Z"), "0001-01-01T00:00:00Z");
        assert_eq!(start("1mo", "Asia/Kathmandu", "2024-02-29T18:15:00Z"), "2024-02-29T18:15:00Z");
        assert_eq!(start("1d", "Europe/Berlin", "2024-10-27T22:59:59.999999Z"), "2024-10-26T22:00:00Z");
        assert_eq!(start("1h", "Europe/Berlin", "2024-10-27T00:30:00Z"), "2024-10-27T00:00:00Z");
        assert_eq!(start("1h", "Europe/Berlin", "2024-10-27T01:00:00Z"), "2024-10-27T01:00:00Z");
        assert_eq!(start("1d", "America/Sao_Paulo", "2017-10-15T12:00:00Z"), "2017-10-15T03:00:00Z");
    }

    #[test]
    fn other_widths_are_refused() {
        for text in ["", "h", "0s", "-1h", "1.5h", "1 h", "99999999999999999999s", "20000y"] {
            assert!(text.parse::<Buckets>().is_err(), "{text}");
        }
    }
}
