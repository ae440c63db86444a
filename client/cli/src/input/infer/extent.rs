//! How many rows and streams a file has and how dense they are, and the window that suits them.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::HashMap;

use crate::input::format::rows::Row;
use crate::input::value::stamp::SECOND;

/// How many steps between a stream's rows are kept to find the usual one.
const STEPS: usize = 100_000;

/// A hash of a row's tags, which is close enough to a stream's identity for estimates and order.
#[inline]
pub fn stream_of(row: &Row, tags: impl Iterator<Item = usize>) -> u64 {
    hash_of(tags.map(|column| row.cell(column).text))
}

#[inline]
pub fn hash_of(tags: impl Iterator<Item = impl Hash>) -> u64 {
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    tags.for_each(|tag| tag.hash(&mut hasher));
    hasher.finish()
}

#[derive(Debug, Default)]
pub struct Extent {
    pub rows: u64,
    /// The earliest and the latest time.
    pub range: Option<(i64, i64)>,
    /// Each stream's last time.
    streams: HashMap<u64, i64>,
    steps: Vec<u64>,
}

impl Extent {
    #[inline]
    pub fn add(&mut self, stream: u64, time: i64) {
        self.rows += 1;
        let (first, last) = self.range.unwrap_or((time, time));
        self.range = Some((first.min(time), last.max(time)));
        if let Some(previous) = self.streams.insert(stream, time)
            && self.steps.len() < STEPS
        {
            self.steps.push(time.abs_diff(previous));
        }
    }

    pub fn streams(&self) -> u64 {
        self.streams.len() as u64
    }

    /// Whether the tags look like ids of rows, not of things that are measured again and again.
    pub fn has_a_stream_per_row(&self) -> bool {
        self.streams() >= 20 && self.streams() * 2 > self.rows
    }

    /// Whether most rows have the time of the one before, as they do when a tag was not declared.
    pub fn repeats_times(&self) -> bool {
        self.steps.iter().filter(|step| **step == 0).count() * 2 >= self.steps.len().max(1)
    }

    /// The microseconds that a stream takes for a row: the median step, which sees through pauses,
    /// or the mean if that is less, as it is when the rows are shuffled.
    fn interval(&self) -> Option<f64> {
        let mut moves: Vec<_> = self.steps.iter().copied().filter(|step| *step > 0).collect();
        moves.sort_unstable();
        let median = *moves.get(moves.len() / 2)? as f64 * moves.len() as f64 / self.steps.len() as f64;
        let (first, last) = self.range?;
        Some(median.min((last - first) as f64 / (self.rows as f64 / self.streams() as f64 - 1.0)))
    }

    /// The window in seconds. Longer ones cost less for each point, but nothing finer than a window
    /// can be granted, so an hour is kept down to a dozen points.
    pub fn window(&self) -> u32 {
        let Some(interval) = self.interval() else { return 3600 };
        let enough = [(1, 250.0), (10, 250.0), (60, 250.0), (600, 250.0), (3600, 11.5)];
        let holds = |&(seconds, points): &(u32, f64)| (i64::from(seconds) * SECOND) as f64 / interval >= points;
        enough.into_iter().find(holds).map_or(86_400, |(seconds, _)| seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(streams: u64, times: impl Iterator<Item = i64>) -> u32 {
        let mut extent = Extent::default();
        times.for_each(|time| (0..streams).for_each(|stream| extent.add(stream, time)));
        extent.window()
    }

    #[test]
    fn the_window_follows_the_rate_of_one_stream() {
        for (step, expected) in [(1000, 1), (20_000, 10), (SECOND, 600), (300 * SECOND, 3600), (3600 * SECOND, 86_400)]
        {
            assert_eq!(window(7, (0..1000).map(|row| row * step)), expected, "{step}");
        }
        assert_eq!(window(1, [0].into_iter()), 3600);
    }

    #[test]
    fn pauses_and_shuffling_do_not_mislead() {
        assert_eq!(window(1, (0..3000).map(|row| row / 1000 * 86_400 * SECOND + row * 20_000)), 10);
        assert_eq!(window(1, (0..1000).map(|row| row * 377 % 1000 * 20_000)), 10);
    }
}
