//! Policies that say how coarse data becomes with age.

use super::tiers::MAX_FOLD_SECONDS;
use crate::data::buckets::parse_duration;
use crate::data::cut::describe_seconds;
use crate::data::ranges::{union, without};
use crate::data::time::{SECOND, Timestamp};
use crate::error::{Error, Result};
use crate::table::definition::Definition;
use std::time::Duration;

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
                    while wider(width) <= MAX_FOLD_SECONDS && age < 200 * 366 * DAY {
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
    /// This definition with the tiers that its policy calls for at `now`, and the time before which
    /// everything has expired.
    pub fn aged(&self, now: Timestamp) -> Result<(Self, Option<Timestamp>)> {
        let Some((widths, lifetime)) = self.retention.as_ref().map(Retention::schedule) else {
            return Ok((self.clone(), None));
        };
        let border = |width: u32, age: u64| {
            let seconds = u64::from(width) * u64::from(self.window.seconds());
            let step = width * ((age / STEPS_PER_AGE).min(MAX_FOLD_SECONDS) / seconds).max(1) as u32;
            self.fold_cut(step).floor(Timestamp(now.0 - age as i64 * SECOND).max(Timestamp::STORABLE.start))
        };
        let mut aged = self.clone();
        for (seconds, age) in widths {
            let width = self.fold_width(Some(Duration::from_secs(seconds)))?;
            let cut = self.fold_cut(width);
            // What was rolled up to buckets that do not nest with these stays as it is.
            let misfits = aged.tiers.iter().filter(|tier| tier.width.max(width) % tier.width.min(width) != 0);
            let misfits: Vec<_> = misfits.map(|tier| cut.around(&tier.times)).collect();
            for times in without(&union([Timestamp::STORABLE.start..border(width, age)]), &misfits) {
                aged = aged.with_tier(&times, width)?;
            }
        }
        let expired = lifetime.map(|age| {
            let time = border(1, age);
            aged.tiers
                .iter()
                .find(|tier| tier.times.contains(&time))
                .map_or(time, |tier| self.fold_cut(tier.width).floor(time))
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
