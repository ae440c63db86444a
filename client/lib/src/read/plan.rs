//! Decides which windows of a query come from digests, and which from points.
//!
//! A window that lies wholly within the range and within one bucket comes from digests. A ragged
//! edge, and a bucket finer than a window, comes from points.

use crate::data::buckets::Buckets;
use crate::data::cut::Cut;
use crate::data::time::{Timestamp, WindowLength, intersect};
use crate::error::{Error, ErrorKind, Result};
use std::ops::Range;
use timecrypt_core::ids::Window;
use timecrypt_core::request::{Plan, Source};

/// Listing this many buckets costs less than asking the store where the data is.
const FEW_BUCKETS: i64 = 2000;
/// Past this many, the points are read instead.
const MOST_BUCKETS: i64 = 1_000_000;

pub struct Planner<'a> {
    pub window: WindowLength,
    pub range: Range<Timestamp>,
    pub buckets: Option<&'a Buckets>,
}

impl Planner<'_> {
    pub fn points_only(&self) -> Plan {
        Plan::uniform(self.window.touched(&self.range), Source::Points)
    }

    /// How the store can cut the whole range by itself, if it can.
    fn source(&self) -> Option<Source> {
        let Some(buckets) = self.buckets else { return Some(Source::Total) };
        let length = self.window.micros();
        match buckets.regular() {
            Some((width, origin)) if width % length == 0 && origin % length == 0 => {
                Some(Source::Buckets { width: width / length, origin: Window(origin / length) })
            }
            _ if buckets.typical_width() < length => Some(Source::Points),
            _ => None,
        }
    }

    fn count(&self, range: &Range<Timestamp>) -> i64 {
        self.buckets.map_or(1, |buckets| (range.end.0 - range.start.0) / buckets.typical_width())
    }

    /// Whether [`Self::plan`] should be told where the data is.
    pub fn needs_extent(&self) -> bool {
        self.source().is_none() && self.count(&self.range) > FEW_BUCKETS
    }

    /// Outside `extent` it asks for points, so a wrong extent costs time and nothing else.
    pub fn plan(&self, extent: &Range<Timestamp>) -> Plan {
        let all = self.window.touched(&self.range);
        let mut plan = Plan::starting_at(all.start);
        let mut sum = |times: Range<Timestamp>, source: Source| {
            let whole = self.window.within(&intersect(&times, &self.range));
            if !whole.is_empty() {
                plan.extend_to(whole.start, Source::Points);
                plan.extend_to(whole.end, source);
            }
        };
        let listed = intersect(extent, &self.range);
        match (self.source(), self.buckets) {
            (Some(source), _) => sum(self.range.clone(), source),
            (None, Some(buckets)) if self.count(&listed) <= MOST_BUCKETS => {
                let mut time = listed.start;
                while time < listed.end {
                    let stretch = buckets.stretch(time);
                    time = stretch.end;
                    sum(stretch, Source::Total);
                }
            }
            _ => {}
        }
        plan.extend_to(all.end, Source::Points);
        plan
    }
}

/// For a reader without points, whose range is whole buckets of a cut.
impl Planner<'_> {
    /// A plan that the store can cut by itself.
    pub fn regular(&self, cut: &Cut) -> Option<Plan> {
        let source = match self.buckets.map(Buckets::regular) {
            None => Source::Total,
            Some(Some((width, origin))) if width % self.window.micros() == 0 && cut.buckets.regular().is_some() => {
                Source::Buckets { width: width / self.window.micros(), origin: self.window.window(Timestamp(origin)) }
            }
            Some(_) => return None,
        };
        Some(Plan::uniform(cut.windows(&self.range), source))
    }

    pub fn has_many_buckets(&self) -> bool {
        self.count(&self.range) > FEW_BUCKETS
    }

    /// A plan that lists each bucket.
    pub fn listed(&self, cut: &Cut) -> Result<Plan> {
        if self.count(&self.range) > MOST_BUCKETS {
            return Err(Error::limit(format!("the range has more than {MOST_BUCKETS} buckets of a calendar")));
        }
        let borders = self.buckets.and_then(|buckets| cut.borders_of(buckets, &self.range)).ok_or_else(|| {
            Error::new(
                ErrorKind::NotGranted,
                format!("the query's buckets would split the view's, which are {}", cut.name),
            )
            .with_hint("Use the view's time zone and origin.")
        })?;
        let all = cut.windows(&self.range);
        let mut plan = Plan::starting_at(all.start);
        for border in borders {
            plan.extend_to(cut.window(border), Source::Total);
        }
        plan.extend_to(all.end, Source::Total);
        Ok(plan)
    }
}

/// `plan`, but with points for `windows`.
pub fn with_points(plan: &Plan, mut windows: Vec<Range<Window>>) -> Plan {
    let all = plan.windows();
    windows.sort_by_key(|range| range.start);
    let mut changed = Plan::starting_at(all.start);
    for points in windows.into_iter().chain(std::iter::once(all.end..all.end)) {
        for (stretch, source) in plan.stretches(changed.windows().end..points.start) {
            changed.extend_to(stretch.end, source);
        }
        changed.extend_to(points.end.min(all.end), Source::Points);
    }
    changed
}
