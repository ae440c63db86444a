//! Times, windows, and sets of times.

use crate::error::{Error, Result};
use std::fmt;
use std::ops::Range;
use std::time::Duration;
use timecrypt_core::codec::{self, Reader, Writer, require};
use timecrypt_core::ids::Window;

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;

/// Microseconds since 1970-01-01 00:00 UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(#[doc(hidden)] pub i64);

impl Timestamp {
    /// The times that a table can hold: the years 1 to 9998.
    pub const STORABLE: Range<Self> = Self(-62_135_596_800 * SECOND)..Self(253_370_764_800 * SECOND);

    /// The instant this many microseconds after 1970.
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// The instant this many seconds after 1970.
    pub const fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(SECOND))
    }

    /// Microseconds since 1970.
    pub const fn micros(self) -> i64 {
        self.0
    }

    /// The time by this machine's clock.
    #[cfg(feature = "clock")]
    pub fn now() -> Self {
        jiff::Timestamp::now().into()
    }

    /// The nearest instant that `jiff` can hold.
    pub fn to_jiff(self) -> jiff::Timestamp {
        let nearest = if self.0 < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
        jiff::Timestamp::from_microsecond(self.0).unwrap_or(nearest)
    }
}

/// Rounds down to the microsecond.
impl From<jiff::Timestamp> for Timestamp {
    fn from(time: jiff::Timestamp) -> Self {
        Self(time.as_nanosecond().div_euclid(1000) as i64)
    }
}

/// RFC 3339, in UTC.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_jiff().fmt(f)
    }
}

/// Reads RFC 3339.
impl std::str::FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let time: jiff::Timestamp = text.parse().map_err(|_| {
            Error::usage(format!("{text:?} is not a time")).with_hint("Write it like 2025-01-31T08:00:00Z.")
        })?;
        Ok(time.into())
    }
}

/// The part of two ranges that lies in both. If there is none, its end is its start.
pub fn intersect<T: Ord + Copy>(a: &Range<T>, b: &Range<T>) -> Range<T> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The smallest range that holds both.
pub fn hull<T: Ord + Copy>(a: Range<T>, b: Range<T>) -> Range<T> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// The length of a table's windows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WindowLength(u32);

impl WindowLength {
    pub fn new(length: Duration) -> Result<Self> {
        match u32::try_from(length.as_secs()) {
            Ok(seconds @ 1..=31_622_400) if length.subsec_nanos() == 0 => Ok(Self(seconds)),
            _ => Err(Error::usage("a window must be a whole number of seconds, from 1 second to 366 days")),
        }
    }

    pub fn seconds(self) -> u32 {
        self.0
    }

    pub fn micros(self) -> i64 {
        i64::from(self.0) * SECOND
    }

    /// The window that holds `time`.
    pub fn window(self, time: Timestamp) -> Window {
        Window(time.0.div_euclid(self.micros()))
    }

    /// The first window that starts at or after `time`.
    fn next_window(self, time: Timestamp) -> Window {
        self.window(Timestamp(time.0 - 1)).plus(1)
    }

    pub fn start(self, window: Window) -> Timestamp {
        Timestamp(window.0.saturating_mul(self.micros()))
    }

    pub fn times(self, windows: &Range<Window>) -> Range<Timestamp> {
        self.start(windows.start)..self.start(windows.end)
    }

    /// The windows that have some time in `range`.
    pub fn touched(self, range: &Range<Timestamp>) -> Range<Window> {
        let start = self.window(range.start);
        start..if range.is_empty() { start } else { self.next_window(range.end) }
    }

    /// The windows that lie wholly in `range`.
    pub fn within(self, range: &Range<Timestamp>) -> Range<Window> {
        self.next_window(range.start)..self.window(range.end)
    }
}

// Sets of times, as ranges that are in order and do not touch.

pub type Ranges = Vec<Range<Timestamp>>;

pub fn union(ranges: impl IntoIterator<Item = Range<Timestamp>>) -> Ranges {
    let mut ranges: Ranges = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

pub fn common(a: &[Range<Timestamp>], b: &[Range<Timestamp>]) -> Ranges {
    union(a.iter().flat_map(|a| b.iter().map(move |b| intersect(a, b))))
}

pub fn without(a: &[Range<Timestamp>], b: &[Range<Timestamp>]) -> Ranges {
    let outside = |b: &Range<Timestamp>| [Timestamp(i64::MIN)..b.start, b.end..Timestamp(i64::MAX)];
    b.iter().fold(a.to_vec(), |left, b| common(&left, &outside(b)))
}

/// Closes the shortest gaps that `may_close`, until at most `most` ranges are left or no such gap is.
pub fn join_closest(ranges: Ranges, most: usize, may_close: impl Fn(&Range<Timestamp>) -> bool) -> Ranges {
    let mut gaps: Ranges = ranges.windows(2).map(|pair| pair[0].end..pair[1].start).filter(may_close).collect();
    gaps.sort_by_key(|gap| gap.end.0 - gap.start.0);
    gaps.truncate(ranges.len().saturating_sub(most));
    union(ranges.into_iter().chain(gaps))
}

/// For a message: "from A to B", with an open end left out.
pub fn describe_ranges(ranges: &[Range<Timestamp>]) -> String {
    const SHOWN: usize = 4;
    let one =
        |range: &Range<Timestamp>| match (range.start > Timestamp::STORABLE.start, range.end < Timestamp::STORABLE.end)
        {
            (true, true) => format!("from {} to {}", range.start, range.end),
            (true, false) => format!("from {} on", range.start),
            (false, true) => format!("before {}", range.end),
            (false, false) => "at any time".to_owned(),
        };
    let more = (ranges.len() > SHOWN).then(|| format!("in {} more ranges", ranges.len() - SHOWN));
    ranges.iter().take(SHOWN).map(one).chain(more).collect::<Vec<_>>().join(" and ")
}

pub fn write_ranges(ranges: &[Range<Timestamp>], out: &mut Vec<u8>) {
    out.put_list(ranges, |out, range| [range.start, range.end].iter().for_each(|time| out.put_signed(time.0)));
}

/// Reads ranges of storable times that are in order. They may touch.
pub fn read_ranges(reader: &mut Reader<'_>) -> codec::Result<Ranges> {
    let ranges: Ranges = reader.list(|r| Ok(Timestamp(r.signed()?)..Timestamp(r.signed()?)))?;
    let borders = ranges.iter().flat_map(|range| [range.start, range.end]);
    let is_sound = [Timestamp::STORABLE.start].into_iter().chain(borders).chain([Timestamp::STORABLE.end]).is_sorted();
    require(is_sound, "ranges").map(|()| ranges)
}
