//! `timecrypt query --plot`

use jiff::tz::TimeZone;
use timecrypt::{AnswerRow, Column};

use super::Measure;
use crate::error::{Error, Result};
use crate::output::{plot, print, text};
use crate::terminal::{note, printable};

/// More plots than this would scroll the first ones out of sight.
const MAX_PLOTS: usize = 24;
pub const MOST_BUCKETS: usize = 400;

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
