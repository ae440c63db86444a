//! Buckets as the units of a grant: where their borders are, and which windows stand for them.

use super::buckets::{Buckets, DEFAULT_ORIGIN};
use super::time::{Timestamp, WindowLength, intersect};
use crate::error::{Error, Result};
use jiff::tz::TimeZone;
use std::ops::Range;
use timecrypt_core::ids::Window;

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
        Self::folded(window, 1)
    }

    /// Buckets of `width` windows, which start where `time_bucket`'s do if windows can.
    pub fn folded(window: WindowLength, width: u32) -> Self {
        let buckets = Buckets::micros(window.micros() * i64::from(width));
        let buckets = buckets.unwrap_or_else(|_| unreachable!("a fold is at most ten years"));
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
        if !is_regular && width % super::time::DAY != 0 {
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
    /// the part of `range` that is nearest to the present.
    pub fn divides(&self, other: &Buckets, range: &Range<Timestamp>) -> bool {
        if let (Some((width, origin)), Some((multiple, start))) = (self.buckets.regular(), other.regular()) {
            return multiple % width == 0 && (start - origin) % width == 0;
        }
        let length = other.typical_width().saturating_mul(SAMPLED_BUCKETS).min(100 * 366 * super::time::DAY);
        let start = range.start.max(Timestamp(Timestamp::now().min(range.end).0 - length));
        other.typical_width() >= self.buckets.typical_width()
            && self.borders_of(other, &intersect(range, &(start..Timestamp(start.0 + length)))).is_some()
    }
}
