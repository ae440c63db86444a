//! Sets of times, as ranges that are in order and do not touch.

use super::time::{Timestamp, intersect};
use std::ops::Range;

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

/// For a message: "from A to B", with an open end left out.
pub fn describe(ranges: &[Range<Timestamp>]) -> String {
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
