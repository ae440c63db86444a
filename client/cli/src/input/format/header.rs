//! Finds the table in the first rows of a delimited file, and the row that names its columns.
//!
//! The rows of data are found first, by a column that holds times. The header is the row above
//! them that looks most like names. Whatever lies between the two is read as data, so it is
//! reported if it is none.

use std::collections::BTreeMap;

use super::rows::Row;
use crate::error::{Error, Result};
use crate::input::value::stamp::Stamp;
use crate::input::value::time::{self, Unit};
use crate::names::folded;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Empty,
    Word,
    Number,
    /// A date, with or without a time of day, or a number of the size of a Unix time.
    Time,
}

impl Class {
    fn of(text: &str) -> Self {
        match time::count(text) {
            _ if text.is_empty() => Self::Empty,
            _ if Stamp::parse(text).is_some_and(|stamp| stamp.day.is_some()) => Self::Time,
            Some(number) if Unit::plausible(number).is_some() => Self::Time,
            Some(_) => Self::Number,
            None => Self::Word,
        }
    }
}

/// Whether a column with this name is likely to hold the rows' times.
pub fn is_time_name(name: &str) -> bool {
    const STEMS: [&str; 8] = ["time", "date", "epoch", "unix", "zeit", "datum", "fecha", "horodat"];
    // As in eventTime.
    let pairs = name.chars().zip(" ".chars().chain(name.chars()));
    let spaced =
        pairs.flat_map(|(c, before)| (c.is_uppercase() && before.is_lowercase()).then_some('_').into_iter().chain([c]));
    let name = folded(&spaced.collect::<String>());
    ["t", "ts", "dt"].contains(&&*name)
        || name.ends_with("_at")
        || name
            .split(|c: char| !c.is_alphabetic())
            .any(|word| word == "ts" || STEMS.iter().any(|stem| word.starts_with(stem)))
}

/// A header's first cell without the mark that NumPy puts before it.
pub fn uncommented(cell: &str) -> &str {
    cell.strip_prefix("# ").unwrap_or(cell)
}

/// Whether a cell looks like a unit of measure, or like the form of a time.
fn is_unit(cell: &str) -> bool {
    const UNITS: &str = "s ms sec min h hz m mm cm km kg g l w kw mw wh kwh mwh v mv volts a ma pa hpa kpa bar mbar \
                         c f k ppm lux db bpm rpm utc ts rn";
    let cell = folded(cell);
    cell.starts_with(['[', '('])
        || cell.starts_with("deg")
        || cell.chars().count() <= 6 && cell.contains(['°', '%', '/', '²', '³'])
        || cell.contains("yyyy")
        || UNITS.split(' ').any(|unit| unit == cell)
}

/// One of a file's first rows.
pub struct Sampled {
    pub line: u64,
    pub raw: String,
    pub cells: Vec<String>,
    classes: Vec<Class>,
    used_width: usize,
}

impl Sampled {
    pub fn new(row: &Row) -> Self {
        Self {
            line: row.line,
            raw: row.raw.into(),
            cells: row.cells().map(|cell| cell.text.into()).collect(),
            classes: row.cells().map(|cell| Class::of(cell.text.trim())).collect(),
            used_width: row.used_width(),
        }
    }

    fn class(&self, column: usize) -> Class {
        self.classes.get(column).copied().unwrap_or(Class::Empty)
    }

    fn count(&self, class: Class) -> usize {
        self.classes.iter().filter(|found| **found == class).count()
    }

    fn typed(&self) -> usize {
        self.count(Class::Number) + self.count(Class::Time)
    }

    fn is_of_units(&self) -> bool {
        self.cells.iter().filter(|cell| is_unit(cell)).count() * 2 > self.count(Class::Word)
    }

    fn names_a_time(&self, column: usize) -> bool {
        self.cells.get(column).is_some_and(|name| is_time_name(name))
    }
}

/// The first rows, split by one separator.
pub struct Grid {
    pub rows: Vec<Sampled>,
    /// How many cells a row of data needs for its values.
    pub width: usize,
    /// The column that best tells data from other rows, and what it holds in data.
    anchor: Option<(usize, Class)>,
    /// The first row that is certainly data.
    first_data: usize,
}

/// The key with the most votes.
fn elect<K: Ord>(votes: impl Iterator<Item = (K, usize)>) -> Option<K> {
    let mut tally = BTreeMap::new();
    for (key, weight) in votes {
        *tally.entry(key).or_insert(0) += weight;
    }
    tally.into_iter().rev().max_by_key(|(_, total)| *total).map(|(key, _)| key)
}

impl Grid {
    pub fn new(rows: Vec<Sampled>) -> Self {
        // Later rows weigh more, since titles and settings come first. So do times.
        let weight = |index: usize, time: bool| (index + 1) * if time { 4 } else { 1 };
        let typed = || rows.iter().enumerate().filter(|(_, row)| row.typed() > 0);
        let usual = elect(typed().map(|(index, row)| (row.cells.len(), weight(index, row.count(Class::Time) > 0))));
        let regular = || typed().filter(|(_, row)| Some(row.cells.len()) == usual);
        let anchor = elect(regular().flat_map(|(index, row)| {
            let cells = row.classes.iter().copied().enumerate().filter(|(_, class)| *class >= Class::Number);
            cells.map(move |(column, class)| ((column, class), weight(index, class == Class::Time)))
        }));
        let widest = || rows.iter().map(|row| row.used_width).max();
        let width = regular().map(|(_, row)| row.used_width).max().or_else(widest).unwrap_or(0);
        let typical = elect(regular().map(|(index, row)| (row.typed(), index + 1))).unwrap_or(0);
        let is_data = |row: &Sampled| {
            anchor.is_some_and(|(column, class)| row.class(column) >= class)
                && row.cells.len() >= width
                && row.typed() >= typical.min(2)
        };
        let first_data = rows.iter().position(is_data).unwrap_or(rows.len());
        Self { rows, width, anchor, first_data }
    }

    /// Without the tables after the first, which may have more rows and be wider.
    pub fn first_table(mut self) -> Self {
        let Some((header, column)) = self.header().ok().flatten().zip(self.time_column()) else { return self };
        let name = header.cells.get(column).map_or("", |name| uncommented(name));
        let is_header = |row: &Sampled| {
            row.typed() == 0 && !name.is_empty() && row.cells.iter().any(|cell| uncommented(cell) == name)
        };
        let mut rows = self.rows.iter().enumerate().take_while(|(_, row)| row.line <= header.line);
        let has_rows = rows.any(|(_, row)| is_header(row)) && rows.any(|(_, row)| row.count(Class::Time) > 0);
        let Some((second, _)) = rows.find(|(_, row)| has_rows && is_header(row)) else { return self };
        self.rows.truncate(second);
        Self::new(self.rows)
    }

    /// A row above `line` that looks like data, if there are several.
    pub fn data_above(&self, line: u64) -> Option<&Sampled> {
        let mut rows = self.rows.iter().filter(|row| row.line < line && row.class(0) == Class::Time && row.typed() > 1);
        rows.next().filter(|_| rows.next().is_some())
    }

    /// Higher if the separator is more likely to be the right one.
    pub fn merit(&self) -> impl Ord + use<> {
        let timed = self.width > 1 && matches!(self.anchor, Some((_, Class::Time)));
        let named = self.width > 1 && self.candidates().any(|row| row.cells.len() >= self.width);
        let typed = self.rows.get(self.first_data).map_or(0, Sampled::typed);
        (timed, named, typed, self.width)
    }

    pub fn above_data(&self) -> impl Iterator<Item = &Sampled> {
        self.rows[..self.first_data].iter()
    }

    pub fn time_column(&self) -> Option<usize> {
        self.anchor.filter(|(_, class)| *class == Class::Time).map(|(column, _)| column)
    }

    fn candidates(&self) -> impl Iterator<Item = &Sampled> {
        self.above_data().filter(|row| {
            row.cells.len() + 1 >= self.width
                && row.count(Class::Word) > 0
                && self.anchor.is_none_or(|(column, class)| row.class(column) < class)
        })
    }

    /// The row that names the columns, if there is one.
    pub fn header(&self) -> Result<Option<&Sampled>> {
        // Campbell's loggers write a line about themselves, the names, the units and how each value was made.
        if let [logger, names, ..] = &self.rows[..]
            && logger.cells.first().is_some_and(|format| format == "TOA5")
        {
            return Ok(Some(names));
        }
        let Some((column, _)) = self.anchor else {
            return Ok(self.candidates().find(|row| row.used_width >= self.width));
        };
        let merit = |row: &Sampled| {
            let names = row.classes.iter().take(self.width).filter(|class| **class != Class::Empty).count();
            let shifted = row.cells.len() < self.width && column > 0 && row.names_a_time(column - 1);
            let timed = (row.names_a_time(column) || shifted) && names * 2 > self.width;
            (timed, row.used_width <= self.width, names, row.count(Class::Word).min(self.width))
        };
        let best = self.candidates().map(merit).max();
        let tied: Vec<_> = self.candidates().filter(|row| Some(merit(row)) == best).collect();
        match tied[..] {
            [.., upper, lower] if upper.line + 1 == lower.line && lower.is_of_units() && !upper.is_of_units() => {
                Ok(Some(upper))
            }
            [.., upper, lower] if upper.line + 1 == lower.line && upper.cells != lower.cells => {
                Err(Error::failed(format!("lines {} and {} both look like the header", upper.line, lower.line))
                    .hint("Say which it is with --header-line, and where the rows start with --data-line."))
            }
            _ => Ok(tied.last().copied()),
        }
    }

    /// The column that a header with one name too few leaves out, if the position of the times shows it.
    /// It is mostly the first, as R and pandas write it.
    pub fn unnamed_column(&self, header: &Sampled) -> Option<usize> {
        const PERIODS: [&str; 10] =
            ["when", "stamp", "start", "period", "day", "week", "month", "tag", "monat", "jour"];
        let time = self.time_column()?;
        let names = header.cells.len();
        if header.names_a_time(time) {
            (time + 1 == names).then_some(names)
        } else if time == 0 {
            let named = (0..names).any(|column| header.names_a_time(column));
            (!named && !PERIODS.contains(&&*folded(&header.cells[0]))).then_some(0)
        } else {
            let numbered = || self.rows[self.first_data..].iter().all(|row| row.class(0) == Class::Number);
            (header.names_a_time(time - 1) && (time == 1 || numbered())).then_some(0)
        }
    }

    /// Whether the rows may be one cell too wide because a decimal comma was not quoted.
    pub fn may_split_decimals(&self) -> bool {
        let digits = |cell: &String| !cell.is_empty() && cell.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let split = |row: &Sampled| row.cells.windows(2).any(|pair| pair.iter().all(digits));
        self.rows.get(self.first_data).is_some_and(split)
    }
}
