//! Draws a histogram in the terminal, with a bar for each bin.

use timecrypt::{Bin, Value};

/// The end of a bar, by the eighths of a character that it fills.
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

fn label(bin: &Bin) -> String {
    match (Value::Float(bin.low), Value::Float(bin.high)) {
        (_, high) if bin.low.is_infinite() => format!("< {high}"),
        (low, _) if bin.high.is_infinite() => format!(">= {low}"),
        (low, high) => format!("{low} to {high}"),
    }
}

/// The lines fit `width` characters. The bins beyond the edges are left out while they are empty.
pub fn draw(bins: &[Bin], width: usize) -> String {
    let shown = bins.iter().filter(|bin| bin.count > 0 || (bin.low.is_finite() && bin.high.is_finite()));
    let bars: Vec<_> = shown.map(|bin| (label(bin), bin.count)).collect();
    let margin = bars.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let most = bars.iter().map(|(_, count)| *count).max().unwrap_or(0);
    let room = width.saturating_sub(margin + most.to_string().len() + 3).max(10);
    let line = |(label, count): &(String, u64)| {
        // Rounded up, so that a single value shows.
        let eighths = (u128::from(*count) * room as u128 * 8).div_ceil(most.max(1).into()) as usize;
        format!("{label:>margin$} ┤{}{} {count}", "█".repeat(eighths / 8), EIGHTHS[eighths % 8])
    };
    bars.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use timecrypt::{Bins, Histogram};

    #[test]
    fn the_fullest_bin_fills_the_width_and_a_single_value_shows() {
        let histogram = Histogram::new(&Bins::new([0.0, 0.5, 1.0, 10.0]).unwrap(), &[0, 1000, 0, 450, 1]);
        let lines = ["0 to 0.5 ┤██████████ 1000", "0.5 to 1 ┤ 0", " 1 to 10 ┤████▌ 450", "   >= 10 ┤▏ 1"];
        assert_eq!(draw(histogram.bins(), 25), lines.join("\n"));
    }
}
