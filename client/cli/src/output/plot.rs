//! Draws a series in the terminal, with the two by four dots of Braille characters.

use std::fmt::Write;

use jiff::{Timestamp, tz::TimeZone};

const ROWS: usize = 12;
/// The bit of each dot in a Braille character, by row and column.
const DOTS: [[u8; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];

struct Canvas {
    columns: usize,
    cells: Vec<u8>,
}

impl Canvas {
    /// Joins two dots, which count from the top left.
    fn line(&mut self, from: (f64, f64), to: (f64, f64)) {
        let steps = (to.0 - from.0).abs().max((to.1 - from.1).abs()).ceil().max(1.0);
        for step in 0..=steps as usize {
            let between = |from: f64, to: f64| (from + (to - from) * step as f64 / steps).round() as usize;
            let (x, y) = (between(from.0, to.0), between(from.1, to.1));
            self.cells[y / 4 * self.columns + x / 2] |= DOTS[y % 4][x % 2];
        }
    }
}

/// Plots `points`, which are in time order, in `width` characters. Neighbours are joined unless
/// they are much further apart than most. Returns `None` if no value is finite.
pub fn draw(points: &[(i64, f64)], width: usize, zone: &TimeZone) -> Option<String> {
    let points: Vec<_> = points.iter().copied().filter(|(_, value)| value.is_finite()).collect();
    let (start, end) = (points.first()?.0, points.last()?.0);
    let values = || points.iter().map(|(_, value)| *value);
    let (low, high) = (values().reduce(f64::min)?, values().reduce(f64::max)?);
    // Halves, since the distance between two floats may be too large for one.
    let half_range = high / 2.0 - low / 2.0;
    let labels = if half_range > 0.0 {
        [high, low / 2.0 + high / 2.0, low].map(|value| label(value, half_range))
    } else {
        [String::new(), label(low, low.abs()), String::new()]
    };
    let margin = labels.iter().map(String::len).max()?;
    let columns = width.saturating_sub(margin + 2).max(20);

    let mut steps: Vec<_> = points.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
    steps.sort_unstable();
    let gap = steps.get(steps.len().saturating_sub(1) / 2).map_or(0, |usual| usual * 3);

    let mut canvas = Canvas { columns, cells: vec![0; columns * ROWS] };
    let share = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.5 };
    let dot = |(time, value): (i64, f64)| {
        let across = share((time - start) as f64, (end - start) as f64);
        (across * (columns * 2 - 1) as f64, share(high / 2.0 - value / 2.0, half_range) * (ROWS * 4 - 1) as f64)
    };
    for (index, &point) in points.iter().enumerate() {
        let previous = points[index.saturating_sub(1)];
        canvas.line(dot(if point.0 - previous.0 <= gap { previous } else { point }), dot(point));
    }

    let mut text = String::new();
    for (row, cells) in canvas.cells.chunks(columns).enumerate() {
        let label = [0, ROWS / 2, ROWS - 1].iter().position(|at| *at == row).map_or("", |index| &labels[index]);
        let braille = |dots: &u8| char::from_u32(0x2800 + u32::from(*dots)).filter(|_| *dots != 0).unwrap_or(' ');
        let cells: String = cells.iter().map(braille).collect();
        writeln!(text, "{label:>margin$} {}{}", if label.is_empty() { '│' } else { '┤' }, cells.trim_end()).ok()?;
    }
    let pattern = match (end - start) / 1_000_000 {
        ..3600 => "%F %T",
        3600..864_000 => "%F %R",
        _ => "%F",
    };
    let date = |time| Some(zone.to_datetime(Timestamp::from_microsecond(time).ok()?).strftime(pattern).to_string());
    let (first, last) = (date(start)?, date(end)?);
    let room = columns.saturating_sub(first.len() + 1);
    write!(text, "{0:margin$} └{1}\n{0:margin$}  {first} {last:>room$}", "", "─".repeat(columns)).ok()?;
    Some(text)
}

/// `value` with enough digits to tell it from others that are `spread` away.
fn label(value: f64, spread: f64) -> String {
    let magnitude = |size: f64| if size > 0.0 { size.log10().floor() as i32 } else { 0 };
    let decimals = 2 - magnitude(spread);
    if decimals > 8 || value.abs() >= 1e12 {
        format!("{value:.*e}", (magnitude(value.abs()) + decimals).clamp(0, 16) as usize)
    } else {
        format!("{value:.*}", decimals.max(0) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400_000_000;

    #[test]
    fn a_ramp_runs_from_corner_to_corner() {
        let points: Vec<_> = (0..=20).map(|day| (day * DAY, day as f64)).collect();
        let plot = draw(&points, 40, &TimeZone::UTC).unwrap();
        let lines: Vec<_> = plot.lines().collect();
        assert!(lines[0].starts_with("20.0 ┤ ") && lines[0].chars().count() == 40, "{plot}");
        assert!(lines[11].starts_with(" 0.0 ┤") && !lines[11].starts_with(" 0.0 ┤ "), "{plot}");
        assert_eq!(lines[13], "      1970-01-01              1970-01-21");
    }

    #[test]
    fn gaps_stay_empty_and_extremes_fit() {
        let dots = |points: &[_]| draw(points, 40, &TimeZone::UTC).map(|plot| plot.matches(|c| c > '\u{2800}').count());
        assert_eq!(dots(&[(0, f64::MIN), (1, f64::MIN), (DAY, f64::MAX)]), Some(2));
        assert_eq!(dots(&[(0, 5.0), (DAY, f64::NAN)]), Some(1));
        assert_eq!(dots(&[(0, f64::INFINITY)]), None);
    }
}
