//! Downsampling: which times of a table have lost their points, and the policies that say so by age.

use super::Definition;
use crate::data::buckets::{Cut, describe_seconds, parse_duration};
use crate::data::time::{self, Ranges, SECOND, Timestamp, describe_ranges, intersect, union, without};
use crate::error::{Error, ErrorKind, Result};
use std::ops::Range;
use std::time::Duration;
use timecrypt_core::codec::{self, Reader, Writer, require};

/// Ten years.
pub const MAX_DOWNSAMPLED_SECONDS: u64 = 3660 * 86_400;

/// Whole buckets of `width` windows, which have statistics only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DownsampledRange {
    pub times: Range<Timestamp>,
    pub width: u32,
}

/// A range whose points are gone.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decayed {
    /// The range.
    pub times: Range<Timestamp>,
    /// Its statistics are kept for buckets of this length.
    pub every: Duration,
}

/// Such as "before T only statistics per 1h are kept".
impl std::fmt::Display for Decayed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (times, every) =
            (describe_ranges(std::slice::from_ref(&self.times)), describe_seconds(self.every.as_secs()));
        write!(f, "{times} only statistics per {every} are kept")
    }
}

impl Definition {
    pub fn downsampled_cut(&self, width: u32) -> Cut {
        Cut::downsampled(self.window, width)
    }

    /// In windows.
    pub fn downsampled_width(&self, every: Option<Duration>) -> Result<u32> {
        let window = Duration::from_secs(self.window.seconds().into());
        let every = every.unwrap_or(window);
        if every.is_zero()
            || !every.as_nanos().is_multiple_of(window.as_nanos())
            || every.as_secs() > MAX_DOWNSAMPLED_SECONDS
        {
            let window = describe_seconds(window.as_secs());
            return Err(Error::usage(format!(
                "statistics can be kept for a multiple of the window, {window}, of up to ten years"
            )));
        }
        Ok((every.as_secs() / window.as_secs()) as u32)
    }

    pub fn decayed(&self) -> Vec<Decayed> {
        let every = |coarse: &DownsampledRange| Duration::from_secs(self.window.seconds().into()) * coarse.width;
        self.downsampled.iter().map(|coarse| Decayed { times: coarse.times.clone(), every: every(coarse) }).collect()
    }

    pub fn downsampled_times(&self) -> Ranges {
        time::union(self.downsampled.iter().map(|coarse| coarse.times.clone()))
    }

    /// The bucket that `time` is kept in, which is its window unless it has been downsampled.
    pub fn kept_bucket(&self, time: Timestamp) -> Range<Timestamp> {
        let width =
            self.downsampled.iter().find(|coarse| coarse.times.contains(&time)).map_or(1, |coarse| coarse.width);
        self.downsampled_cut(width).around(&(time..Timestamp(time.0 + 1)))
    }

    /// The error for something that needs more of `times` than is kept.
    pub fn too_fine(&self, what: &str, times: &[Range<Timestamp>]) -> Error {
        let met = self
            .decayed()
            .into_iter()
            .filter(|decayed| times.iter().any(|times| !intersect(times, &decayed.times).is_empty()));
        let met: Vec<_> = met.take(8).map(|decayed| decayed.to_string()).collect();
        Error::new(ErrorKind::Decayed, format!("{what} needs more than is kept of that time"))
            .with_detail(format!("Rows have been downsampled: {}.", met.join("; ")))
    }

    /// Fails if an end of `range` lies within a bucket that is kept only whole.
    pub fn check_borders(&self, what: &str, range: &Range<Timestamp>) -> Result<()> {
        let splits = |coarse: &DownsampledRange, time: Timestamp| {
            coarse.times.contains(&time) && !self.downsampled_cut(coarse.width).is_border(time)
        };
        if self.downsampled.iter().any(|coarse| splits(coarse, range.start) || splits(coarse, range.end)) {
            return Err(self
                .too_fine(what, std::slice::from_ref(range))
                .with_hint("Start and end on the borders of those buckets."));
        }
        Ok(())
    }

    /// This definition with `times`, which is whole buckets, at least as coarse as `width`.
    pub fn with_downsampled(&self, times: &Range<Timestamp>, width: u32) -> Result<Self> {
        let (mut new, mut downsampled) = (vec![times.clone()], Vec::new());
        for old in &self.downsampled {
            if intersect(&old.times, times).is_empty() || old.width.is_multiple_of(width) {
                new = without(&new, std::slice::from_ref(&old.times));
                downsampled.push(old.clone());
            } else if width.is_multiple_of(old.width) {
                let rest = without(std::slice::from_ref(&old.times), std::slice::from_ref(times));
                downsampled.extend(rest.into_iter().map(|times| DownsampledRange { times, ..*old }));
            } else {
                let (new, old) = (self.downsampled_cut(width).name, self.downsampled_cut(old.width).name);
                return Err(Error::usage(format!("buckets of {new} cannot be made from those of {old} that are kept")));
            }
        }
        downsampled.extend(new.into_iter().map(|times| DownsampledRange { times, width }));
        downsampled.sort_by_key(|coarse| coarse.times.start);
        downsampled.dedup_by(|next, kept| {
            let touches = (kept.times.end, kept.width) == (next.times.start, next.width);
            if touches {
                kept.times.end = next.times.end;
            }
            touches
        });
        Ok(Self { downsampled, ..self.clone() })
    }

    pub fn write_downsampled(&self, out: &mut Vec<u8>) {
        time::write_ranges(&self.downsampled.iter().map(|coarse| coarse.times.clone()).collect::<Vec<_>>(), out);
        self.downsampled.iter().for_each(|coarse| out.put_unsigned(coarse.width.into()));
    }

    pub fn read_downsampled(&mut self, reader: &mut Reader<'_>) -> codec::Result<()> {
        for times in time::read_ranges(reader)? {
            let width: u32 = reader.number()?;
            require(
                (1..=MAX_DOWNSAMPLED_SECONDS).contains(&(u64::from(width) * u64::from(self.window.seconds()))),
                "tier",
            )?;
            self.downsampled.push(DownsampledRange { times, width });
        }
        Ok(())
    }
}

// Policies that say how coarse data becomes with age.

const DAY: u64 = 86_400;
/// A border moves in about this many steps for each lifetime, since each is a signed entry.
const STEPS_PER_AGE: u64 = 32;

/// What is kept of a table, and until what age.
///
/// | Text | Keeps |
/// |---|---|
/// | `points 30d, 1h 1y, 1d forever` | points for 30 days, hours for a year, days for ever |
/// | `points 90d` | nothing older than 90 days |
/// | `points 7d, 1h logarithmic` | hours, then wider buckets as data ages, as many of each width |
///
/// In an age, a month is 31 days and a year 366.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retention {
    /// The age until which points are kept, in seconds.
    points: u64,
    /// The seconds in a bucket, and until when those are kept.
    steps: Vec<(u64, Until)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Until {
    Age(u64),
    Forever,
    Logarithmic,
}

/// The next width that people ask for and that is made of whole buckets of `seconds`.
fn wider(seconds: u64) -> u64 {
    let usual = [10, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, DAY];
    usual.into_iter().find(|&width| width > seconds && width % seconds == 0).unwrap_or(2 * seconds)
}

impl Retention {
    /// Each width with the age at which it starts, and the age at which data is deleted.
    fn schedule(&self) -> (Vec<(u64, u64)>, Option<u64>) {
        let (mut widths, mut age) = (Vec::new(), self.points);
        for &(mut width, until) in &self.steps {
            widths.push((width, age));
            match until {
                Until::Age(until) => age = until,
                Until::Forever => return (widths, None),
                Until::Logarithmic => {
                    while wider(width) <= MAX_DOWNSAMPLED_SECONDS && age < 200 * 366 * DAY {
                        (age, width) = (age * (wider(width) / width), wider(width));
                        widths.push((width, age));
                    }
                    return (widths, None);
                }
            }
        }
        (widths, Some(age))
    }
}

impl Definition {
    /// This definition with the downsampled ranges that its policy calls for at `now`, and the time before which
    /// everything has expired.
    pub fn aged(&self, now: Timestamp) -> Result<(Self, Option<Timestamp>)> {
        let Some((widths, lifetime)) = self.retention.as_ref().map(Retention::schedule) else {
            return Ok((self.clone(), None));
        };
        let border = |width: u32, age: u64| {
            let seconds = u64::from(width) * u64::from(self.window.seconds());
            let step = width * ((age / STEPS_PER_AGE).min(MAX_DOWNSAMPLED_SECONDS) / seconds).max(1) as u32;
            self.downsampled_cut(step).floor(Timestamp(now.0 - age as i64 * SECOND).max(Timestamp::STORABLE.start))
        };
        let mut aged = self.clone();
        for (seconds, age) in widths {
            let width = self.downsampled_width(Some(Duration::from_secs(seconds)))?;
            let cut = self.downsampled_cut(width);
            // What was downsampled to buckets that do not nest with these stays as it is.
            let misfits =
                aged.downsampled.iter().filter(|coarse| coarse.width.max(width) % coarse.width.min(width) != 0);
            let misfits: Vec<_> = misfits.map(|coarse| cut.around(&coarse.times)).collect();
            for times in without(&union([Timestamp::STORABLE.start..border(width, age)]), &misfits) {
                aged = aged.with_downsampled(&times, width)?;
            }
        }
        let expired = lifetime.map(|age| {
            let time = border(1, age);
            aged.downsampled
                .iter()
                .find(|coarse| coarse.times.contains(&time))
                .map_or(time, |coarse| self.downsampled_cut(coarse.width).floor(time))
        });
        Ok((aged, expired.filter(|time| *time > Timestamp::STORABLE.start)))
    }
}

fn age(text: &str) -> Result<u64> {
    let calendar =
        |unit: &str, days: u64| Some(text.strip_suffix(unit)?.parse::<u64>().ok()?.saturating_mul(days * DAY));
    let seconds =
        calendar("mo", 31).or(calendar("y", 366)).map_or_else(|| parse_duration(text).map(|age| age.as_secs()), Ok)?;
    if (1..=1000 * 366 * DAY).contains(&seconds) {
        Ok(seconds)
    } else {
        Err(Error::usage("an age must be from 1 second to 1000 years"))
    }
}

impl std::str::FromStr for Retention {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |why: &str| {
            Error::usage(format!("{text:?} is not a retention policy: {why}"))
                .with_hint("Write it like points 30d, 1h 1y, 1d forever.")
        };
        let parts: Vec<Vec<&str>> = text.split(',').map(|part| part.split_whitespace().collect()).collect();
        let ["points", points] = parts[0][..] else { return Err(wrong("it must start with the age of points")) };
        let mut policy = Self { points: age(points)?, steps: Vec::new() };
        for part in &parts[1..] {
            let [width, until] = part[..] else { return Err(wrong("each part is a bucket's length and an age")) };
            let until = match until {
                "forever" => Until::Forever,
                "logarithmic" => Until::Logarithmic,
                until => Until::Age(age(until)?),
            };
            let width = Some(parse_duration(width)?).filter(|width| width.subsec_nanos() == 0);
            let width = width.ok_or_else(|| wrong("a bucket is whole seconds"))?.as_secs();
            match (policy.steps.last().copied().unwrap_or((1, Until::Age(policy.points))), until) {
                ((finer, _), _) if width % finer != 0 => {
                    return Err(wrong("each bucket must be a multiple of the one before"));
                }
                ((_, Until::Age(before)), Until::Age(age)) if age <= before => return Err(wrong("the ages must grow")),
                ((_, Until::Age(_)), _) => policy.steps.push((width, until)),
                _ => return Err(wrong("only its last part can be without an age")),
            }
        }
        Ok(policy)
    }
}

impl std::fmt::Display for Retention {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "points {}", describe_seconds(self.points))?;
        self.steps.iter().try_for_each(|&(width, until)| match (describe_seconds(width), until) {
            (width, Until::Age(age)) => write!(f, ", {width} {}", describe_seconds(age)),
            (width, Until::Forever) => write!(f, ", {width} forever"),
            (width, Until::Logarithmic) => write!(f, ", {width} logarithmic"),
        })
    }
}

impl Definition {
    /// The buckets of a resolution that cannot be made from what is kept of their rows.
    pub fn lost(&self, cut: &Cut, now: Timestamp) -> Ranges {
        let is_coarse =
            |coarse: &&DownsampledRange| !self.downsampled_cut(coarse.width).divides(&cut.buckets, &coarse.times, now);
        union(self.downsampled.iter().filter(is_coarse).map(|coarse| cut.around(&coarse.times)))
    }
}
