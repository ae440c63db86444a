//! Chooses the buckets of a chart.

use jiff::tz::TimeZone;
use timecrypt::{Buckets, Selection, Statistic, Table, Value};

use crate::context::time_name;
use crate::error::Result;

/// The shortest round buckets of which the selected rows fill no more than `most`. With a
/// `resolution`, they are made of whole buckets of it.
pub fn bucket_length<'a>(
    table: &Table,
    selection: &Selection,
    (field, statistic): (&str, Statistic),
    resolution: Option<&'a str>,
    zone: &TimeZone,
    most: usize,
) -> Result<&'a str> {
    const LENGTHS: [&str; 17] = [
        "1ms", "10ms", "100ms", "1s", "5s", "10s", "30s", "1m", "5m", "10m", "30m", "1h", "3h", "6h", "12h", "1d", "1w",
    ];
    let (time, query) = (time_name(table), timecrypt::Query::new(selection.clone()));
    let ends: Vec<_> = if let Some(resolution) = resolution {
        // Such a view may lack the times of the first and the last row.
        let buckets = resolution.parse::<Buckets>()?.in_zone(zone.clone());
        let rows = table.query(&query.measure(field, statistic).every(buckets))?.rows;
        rows.first().into_iter().chain(rows.last()).filter_map(|row| row.time).collect()
    } else {
        let rows = table.query(&query.measure(&time, Statistic::Min).measure(&time, Statistic::Max))?.rows;
        let time = |value: &Value| if let Value::Time(time) = value { Some(*time) } else { None };
        rows.iter().flat_map(|row| &row.values).filter_map(time).collect()
    };
    let span = if let [first, last] = ends[..] { last.micros().abs_diff(first.micros()) } else { 0 };

    let micros = |length: &str| timecrypt::parse_duration(length).ok().map(|length| length.as_micros());
    // Where rows are downsampled, a finer plot would leave them out.
    let is_met =
        |times: &std::ops::Range<_>| matches!(ends[..], [first, last] if first < times.end && times.start <= last);
    let kept =
        table.decayed().into_iter().filter(|range| is_met(&range.times)).map(|range| range.every.as_micros()).max();
    let is_whole = |length: &str| {
        let holds = |unit: Option<u128>| micros(length).zip(unit).is_some_and(|(a, b)| a.is_multiple_of(b));
        resolution.is_none_or(|unit| holds(micros(unit))) && (kept.is_none() || holds(kept))
    };
    let fits = |length: &&str| {
        is_whole(length) && micros(length).is_some_and(|length| u128::from(span) <= length * most as u128)
    };
    let longest = resolution.filter(|_| !is_whole("1d")).unwrap_or("1mo");
    Ok(resolution.into_iter().chain(LENGTHS).find(fits).unwrap_or(longest))
}
