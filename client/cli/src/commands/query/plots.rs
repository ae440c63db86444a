//! `timecrypt query --plot`

use jiff::tz::TimeZone;
use timecrypt::{AnswerRow, Buckets, Column, Selection, Statistic, Table, Value};

use super::Measure;
use crate::context::time_name;
use crate::error::{Error, Result};
use crate::output::{plot, print, text};
use crate::terminal::{note, printable};

/// More plots than this would scroll the first ones out of sight.
const MAX_PLOTS: usize = 24;

/// The shortest round buckets of which the selected rows fill no more than a plot can show. With a
/// `resolution`, they are made of whole buckets of it.
pub(super) fn length_to_plot<'a>(
    table: &Table,
    selection: &Selection,
    measure: &Measure,
    resolution: Option<&'a str>,
    zone: &TimeZone,
) -> Result<&'a str> {
    const LENGTHS: [&str; 17] = [
        "1ms", "10ms", "100ms", "1s", "5s", "10s", "30s", "1m", "5m", "10m", "30m", "1h", "3h", "6h", "12h", "1d", "1w",
    ];
    let (time, query) = (time_name(table), timecrypt::Query::new(selection.clone()));
    let ends: Vec<_> = if let Some(resolution) = resolution {
        // Such a view may lack the times of the first and the last row.
        let buckets = resolution.parse::<Buckets>()?.in_zone(zone.clone());
        let rows = table.query(&query.measure(&measure.field.name, measure.statistic).every(buckets))?.rows;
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
    let fits =
        |length: &&str| is_whole(length) && micros(length).is_some_and(|length| u128::from(span) <= length * 400);
    let longest = resolution.filter(|_| !is_whole("1d")).unwrap_or("1mo");
    Ok(resolution.into_iter().chain(LENGTHS).find(fits).unwrap_or(longest))
}

pub fn check_plots(count: usize) -> Result<()> {
    if count > MAX_PLOTS {
        return Err(Error::usage(format!("that is {count} plots, and the limit is {MAX_PLOTS}"))
            .hint("Choose fewer fields, statistics or groups."));
    }
    Ok(())
}

pub fn plot_width() -> usize {
    terminal_size::terminal_size_of(std::io::stdout()).map_or(80, |(width, _)| usize::from(width.0))
}

pub fn tags_title(row: &AnswerRow, by: &[Column]) -> String {
    by.iter().zip(&row.tags).map(|(tag, value)| format!("  {}={}", tag.name, text::value(value))).collect()
}

/// Draws a plot for each group and measure. `rows` are in the order of their tags and then of time.
pub(super) fn draw(rows: &[AnswerRow], measures: &[Measure], by: &[Column], zone: &TimeZone) -> Result<()> {
    let groups: Vec<_> = rows.chunk_by(|a, b| a.tags == b.tags).collect();
    check_plots(groups.len() * measures.len())?;
    let (width, mut plots) = (plot_width(), Vec::new());
    for group in groups {
        let tags = tags_title(&group[0], by);
        for (index, measure) in measures.iter().enumerate() {
            let point = |row: &AnswerRow| Some((row.time?.micros(), row.values[index].as_f64()?));
            let points: Vec<_> = group.iter().filter_map(point).collect();
            let title = printable(&(measure.name() + &tags)).into_owned();
            plots.extend(plot::draw(&points, width, zone).map(|plot| format!("{title}\n{plot}")));
        }
    }
    if plots.is_empty() {
        note("there are no numbers to plot");
        return Ok(());
    }
    print(plots.join("\n\n"))
}
