//! Lines that stand with a table and are not its rows: units, settings, titles, totals and footers.
//!
//! They have no time, so they cannot be stored. Each is reported. A row without a time that looks like
//! its neighbours is no aside, but a bad row.

use std::ops::RangeInclusive;

use super::format::rows::{Row, is_comment};
use super::infer::time::TimeColumns;
use super::value::is_missing;
use crate::names::folded;
use crate::terminal::{counted, quoted};

/// More than this many in a row mean that the times are not what they were taken for.
const MOST_TOGETHER: u64 = 100;
const SHOWN: usize = 20;

pub struct Asides {
    /// The lines from the first row with a time to the last.
    timed: RangeInclusive<u64>,
    shown: Vec<String>,
    count: u64,
    /// The numbers of the first and the last row of the latest run of them.
    run: (u64, u64),
}

const TOTALS: &str = "total totals subtotal summe gesamt totaal totale somme suma";
/// In place of a time these name a total too. In another column they may be a value, such as someone's name.
const SUMMARIES: &str = "grand sum average avg mean min max";

fn starts_with_word(cell: &str, words: &str) -> bool {
    let cell = folded(cell);
    cell.split(|c: char| !c.is_alphabetic()).next().is_some_and(|first| words.split(' ').any(|word| word == first))
}

impl Asides {
    pub fn new(timed: RangeInclusive<u64>) -> Self {
        Self { timed, shown: Vec::new(), count: 0, run: (0, 0) }
    }

    /// Takes a row whose time could not be read, if it is an aside.
    pub fn take(&mut self, row: &Row, time: &TimeColumns) -> bool {
        let times = || time.0.iter().map(|&column| row.cell(column).text.trim());
        let mut filled = row.cells().map(|cell| cell.text.trim()).filter(|text| !text.is_empty());
        let (first, is_alone) = (filled.next().unwrap_or_default(), filled.next().is_none());
        let has_digits = times().any(|text| text.contains(|c: char| c.is_ascii_digit()));
        let is_label =
            |text: &str| text.starts_with(|c: char| c.is_alphabetic() || "([*".contains(c)) && !is_missing(text);
        let has_label = row.cells().any(|cell| is_label(cell.text));
        // A spreadsheet's errors, such as #REF!, are no comments. psql ends a table with "(3 rows)".
        let is_number = !is_alone && first.starts_with('#') && first[1..].starts_with(|c: char| c.is_ascii_digit());
        let is_remark = is_comment(first) && !is_missing(first) && !first.ends_with('!') && !is_number
            || is_alone && is_label(first) && !times().any(|text| text.starts_with(|c: char| c.is_ascii_digit()));
        let is_above = row.follows_header() || row.line < *self.timed.start();
        let is_below = row.line > *self.timed.end() && has_label;
        let is_total = times().any(|text| starts_with_word(text, TOTALS) || starts_with_word(text, SUMMARIES))
            || !has_digits && TOTALS.split(' ').any(|word| word == folded(first).trim_end_matches(':'));
        let is_aside = is_remark || is_total || !has_digits && row.fault().is_none() && (is_above || is_below);

        self.run = (if row.number == self.run.1 + 1 { self.run.0 } else { row.number }, row.number);
        if !is_aside || row.number - self.run.0 >= MOST_TOGETHER {
            return false;
        }
        self.count += 1;
        if self.shown.len() < SHOWN {
            self.shown.push(format!("left out line {}, which has no time: {}", row.line, quoted(row.raw)));
        }
        true
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let more = self.count - self.shown.len() as u64;
        let more = (more > 0).then(|| {
            format!("left out {} without a time; --skip-bad-rows FILE keeps them all", counted(more, "more line"))
        });
        self.shown.iter().cloned().chain(more)
    }
}
