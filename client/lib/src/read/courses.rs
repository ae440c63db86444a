//! Puts the parts of a course in order, and finds where they overlap.
//!
//! Parts overlap where rows came late, and where several streams are in one group. The next attempt then asks for
//! smaller ones: first for each record's, and at last for the points.

use super::subread::Subread;
use timecrypt_seal::data::course::{self, Point};
use timecrypt_seal::data::tally::Extremes;
use timecrypt_seal::data::time::{Ranges, Timestamp, WindowLength, union};

/// What one cell has of the course of one column.
#[derive(Default, Clone)]
pub struct Parts {
    pub whole: Vec<Extremes>,
    /// Those of the windows in which an earlier attempt met an overlap.
    pub points: Vec<Point>,
}

impl Parts {
    pub fn append(&mut self, mut other: Self) {
        self.whole.append(&mut other.whole);
        self.points.append(&mut other.points);
    }

    /// Joins them, and adds the times in which they overlap to `tangles`.
    pub fn settle(mut self, window: WindowLength, tangles: &mut Ranges) -> Option<Extremes> {
        self.points.sort_by_key(|point| point.0);
        let windows = self.points.chunk_by(|a, b| window.window(Timestamp(a.0)) == window.window(Timestamp(b.0)));
        self.whole.extend(windows.filter_map(|points| course::of_points(points.to_vec()).1));
        self.whole.sort_by_key(|part| part.first.0);
        let mut all = None::<Extremes>;
        for part in self.whole {
            let end = all.as_ref().map(|all| all.last.0).filter(|end| part.first.0 <= *end);
            tangles.extend(end.map(|end| part.first.0..Timestamp(end.min(part.last.0).0.saturating_add(1))));
            tangles.extend(part.course.as_ref().and_then(|course| course.tangle()));
            Extremes::merge(&mut all, Some(part));
        }
        all
    }
}

/// How the attempts at one query have gone.
#[derive(Default)]
pub struct Untangling {
    attempts: u8,
    /// Whole windows, whose points are kept one by one.
    loose: Ranges,
}

impl Untangling {
    /// For a read that has one attempt, and few points.
    pub fn at_once() -> Self {
        Self { attempts: u8::MAX, loose: vec![Timestamp::STORABLE] }
    }

    pub fn holds_any(&self, times: &std::ops::Range<Timestamp>) -> bool {
        self.loose
            .get(self.loose.partition_point(|loose| loose.end <= times.start))
            .is_some_and(|loose| loose.start < times.end)
    }

    /// Makes `subreads` finer where the last attempt met `tangles`. False if they are as fine as they can be.
    pub fn refine(
        &mut self,
        tangles: &Ranges,
        subreads: &mut [Subread],
        window: WindowLength,
        has_digests: bool,
    ) -> bool {
        let stored = tangles.iter().map(|times| timecrypt_seal::data::time::intersect(times, &Timestamp::STORABLE));
        let windows = Vec::from_iter(stored.map(|times| window.touched(&times)));
        let is_wide = windows.iter().any(|windows| windows.end.0 - windows.start.0 > 8);
        let has_points = subreads.iter().any(|subread| subread.granularity.has_chunk_keys());
        self.attempts = self.attempts.saturating_add(1);
        if self.attempts == 1 && has_digests && (is_wide || !has_points) {
            subreads.iter_mut().for_each(|subread| subread.takes_summaries = false);
            return true;
        }
        // Rows may come between two attempts, so there is more than one.
        let loose = union(windows.iter().map(|windows| window.times(windows)).chain(self.loose.clone()));
        let is_finer = has_points && self.attempts < 6 && loose != self.loose;
        self.loose = loose;
        for subread in subreads {
            subread.read_points(Some(&windows));
            subread.is_unsummed = matches!(subread.granularity, super::subread::Granularity::Downsampled(_));
        }
        is_finer
    }
}
