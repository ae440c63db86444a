//! Which times of a table have lost their points, and how coarse they are.

use crate::data::cut::{Cut, describe_seconds};
use crate::data::ranges::{self, Ranges, describe, without};
use crate::data::time::{Timestamp, intersect};
use crate::error::{Error, ErrorKind, Result};
use crate::table::definition::Definition;
use std::ops::Range;
use std::time::Duration;
use timecrypt_core::codec::{self, Reader, Writer, require};

/// Ten years.
pub const MAX_FOLD_SECONDS: u64 = 3660 * 86_400;

/// Whole buckets of `width` windows, which have statistics only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tier {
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
        let (times, every) = (describe(std::slice::from_ref(&self.times)), describe_seconds(self.every.as_secs()));
        write!(f, "{times} only statistics per {every} are kept")
    }
}

impl Definition {
    pub fn fold_cut(&self, width: u32) -> Cut {
        Cut::folded(self.window, width)
    }

    /// In windows.
    pub fn fold_width(&self, every: Option<Duration>) -> Result<u32> {
        let window = Duration::from_secs(self.window.seconds().into());
        let every = every.unwrap_or(window);
        if every.is_zero() || !every.as_nanos().is_multiple_of(window.as_nanos()) || every.as_secs() > MAX_FOLD_SECONDS
        {
            let window = describe_seconds(window.as_secs());
            return Err(Error::usage(format!(
                "statistics can be kept for a multiple of the window, {window}, of up to ten years"
            )));
        }
        Ok((every.as_secs() / window.as_secs()) as u32)
    }

    pub fn decayed(&self) -> Vec<Decayed> {
        let every = |tier: &Tier| Duration::from_secs(self.window.seconds().into()) * tier.width;
        self.tiers.iter().map(|tier| Decayed { times: tier.times.clone(), every: every(tier) }).collect()
    }

    pub fn tier_times(&self) -> Ranges {
        ranges::union(self.tiers.iter().map(|tier| tier.times.clone()))
    }

    /// The bucket that `time` is kept in, which is its window unless it has been rolled up.
    pub fn kept_bucket(&self, time: Timestamp) -> Range<Timestamp> {
        let width = self.tiers.iter().find(|tier| tier.times.contains(&time)).map_or(1, |tier| tier.width);
        self.fold_cut(width).around(&(time..Timestamp(time.0 + 1)))
    }

    /// The error for something that needs more of `times` than is kept.
    pub fn too_fine(&self, what: &str, times: &[Range<Timestamp>]) -> Error {
        let met = self
            .decayed()
            .into_iter()
            .filter(|decayed| times.iter().any(|times| !intersect(times, &decayed.times).is_empty()));
        let met: Vec<_> = met.take(8).map(|decayed| decayed.to_string()).collect();
        Error::new(ErrorKind::Decayed, format!("{what} needs more than is kept of that time"))
            .with_detail(format!("Rows have been rolled up: {}.", met.join("; ")))
    }

    /// Fails if an end of `range` lies within a bucket that is kept only whole.
    pub fn check_borders(&self, what: &str, range: &Range<Timestamp>) -> Result<()> {
        let splits =
            |tier: &Tier, time: Timestamp| tier.times.contains(&time) && !self.fold_cut(tier.width).is_border(time);
        if self.tiers.iter().any(|tier| splits(tier, range.start) || splits(tier, range.end)) {
            return Err(self
                .too_fine(what, std::slice::from_ref(range))
                .with_hint("Start and end on the borders of those buckets."));
        }
        Ok(())
    }

    /// This definition with `times`, which is whole buckets, at least as coarse as `width`.
    pub fn with_tier(&self, times: &Range<Timestamp>, width: u32) -> Result<Self> {
        let (mut new, mut tiers) = (vec![times.clone()], Vec::new());
        for old in &self.tiers {
            if intersect(&old.times, times).is_empty() || old.width.is_multiple_of(width) {
                new = without(&new, std::slice::from_ref(&old.times));
                tiers.push(old.clone());
            } else if width.is_multiple_of(old.width) {
                let rest = without(std::slice::from_ref(&old.times), std::slice::from_ref(times));
                tiers.extend(rest.into_iter().map(|times| Tier { times, ..*old }));
            } else {
                let (new, old) = (self.fold_cut(width).name, self.fold_cut(old.width).name);
                return Err(Error::usage(format!("buckets of {new} cannot be made from those of {old} that are kept")));
            }
        }
        tiers.extend(new.into_iter().map(|times| Tier { times, width }));
        tiers.sort_by_key(|tier| tier.times.start);
        tiers.dedup_by(|next, kept| {
            let touches = (kept.times.end, kept.width) == (next.times.start, next.width);
            if touches {
                kept.times.end = next.times.end;
            }
            touches
        });
        Ok(Self { tiers, ..self.clone() })
    }

    pub fn write_tiers(&self, out: &mut Vec<u8>) {
        ranges::write(&self.tiers.iter().map(|tier| tier.times.clone()).collect::<Vec<_>>(), out);
        self.tiers.iter().for_each(|tier| out.put_unsigned(tier.width.into()));
    }

    pub fn read_tiers(&mut self, reader: &mut Reader<'_>) -> codec::Result<()> {
        for times in ranges::read(reader)? {
            let width: u32 = reader.number()?;
            require((1..=MAX_FOLD_SECONDS).contains(&(u64::from(width) * u64::from(self.window.seconds()))), "tier")?;
            self.tiers.push(Tier { times, width });
        }
        Ok(())
    }
}
