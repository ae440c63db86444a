//! Points of one stream, column by column.

use super::time::Timestamp;
use super::value::{Kind, Value};
use std::ops::Range;

/// The values of one column.
#[derive(Debug, Clone)]
pub struct Series {
    pub kind: Kind,
    /// Each value's bits, 0 for NULL; or for a textual kind, where its text ends.
    pub words: Vec<i64>,
    pub text: String,
    /// Which values are NULL. It stops at or after the last that is.
    pub nulls: Vec<bool>,
}

impl Series {
    pub fn new(kind: Kind) -> Self {
        Self::of_nulls(kind, 0)
    }

    pub fn of_nulls(kind: Kind, length: usize) -> Self {
        Self { kind, words: vec![0; length], text: String::new(), nulls: vec![true; length] }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.get(row).is_some_and(|&null| null)
    }

    /// The rows among `rows` that are not NULL.
    #[inline]
    pub fn present(&self, rows: Range<usize>) -> impl DoubleEndedIterator<Item = usize> + Clone {
        rows.filter(|&row| !self.is_null(row))
    }

    /// How many of `rows` are not NULL.
    #[inline]
    pub fn count(&self, rows: Range<usize>) -> usize {
        let nulls = self.nulls.get(rows.start..rows.end.min(self.nulls.len())).unwrap_or_default();
        rows.len() - nulls.iter().filter(|&&null| null).count()
    }

    /// Where the text of `row` starts.
    fn offset(&self, row: usize) -> usize {
        row.checked_sub(1).filter(|_| self.kind.is_textual()).map_or(0, |before| self.words[before] as usize)
    }

    pub fn text_of(&self, rows: Range<usize>) -> &str {
        &self.text[self.offset(rows.start)..self.offset(rows.end)]
    }

    #[inline]
    pub fn get(&self, row: usize) -> Value<'_> {
        if self.is_null(row) {
            return Value::Null;
        }
        let word = self.words[row];
        match self.kind {
            Kind::Float8 | Kind::Float4 => Value::Float(f64::from_bits(word as u64)),
            Kind::SmallInt | Kind::Integer | Kind::BigInt => Value::Int(word),
            Kind::Time => Value::Time(Timestamp(word)),
            Kind::Boolean => Value::Bool(word != 0),
            Kind::Numeric => Value::Numeric(self.text_of(row..row + 1).into()),
            Kind::Text | Kind::Json => Value::Text(self.text_of(row..row + 1).into()),
        }
    }

    /// Appends a value that [`Kind::accept`] has passed.
    #[inline]
    pub fn push(&mut self, value: &Value<'_>) {
        let word = match value {
            Value::Float(x) => x.to_bits() as i64,
            Value::Int(n) => *n,
            Value::Time(time) => time.0,
            Value::Bool(b) => (*b).into(),
            Value::Numeric(text) | Value::Text(text) => {
                self.text.push_str(text);
                self.text.len() as i64
            }
            Value::Null => {
                self.nulls.resize(self.words.len(), false);
                self.nulls.push(true);
                self.text.len() as i64
            }
        };
        self.words.push(word);
    }

    pub fn truncate(&mut self, length: usize) {
        self.text.truncate(self.offset(length));
        self.words.truncate(length);
        self.nulls.truncate(length);
    }

    /// Appends some rows of another series of the same kind.
    pub fn extend(&mut self, other: &Self, rows: Range<usize>) {
        if rows.start < other.nulls.len() {
            self.nulls.resize(self.words.len(), false);
            self.nulls.extend(&other.nulls[rows.start..rows.end.min(other.nulls.len())]);
        }
        if self.kind.is_textual() {
            let shift = self.text.len() as i64 - other.offset(rows.start) as i64;
            self.text.push_str(other.text_of(rows.clone()));
            self.words.extend(other.words[rows].iter().map(|end| end + shift));
        } else {
            self.words.extend(&other.words[rows]);
        }
    }
}

/// Some rows of one stream. The first column is their time.
#[derive(Debug, Clone)]
pub struct Points {
    pub columns: Vec<Series>,
}

impl Points {
    /// No rows, of a time column and fields of these kinds.
    pub fn new(fields: impl IntoIterator<Item = Kind>) -> Self {
        Self { columns: std::iter::once(Kind::Time).chain(fields).map(Series::new).collect() }
    }

    /// No rows, of the same columns.
    pub fn emptied(&self) -> Self {
        Self { columns: self.columns.iter().map(|series| Series::new(series.kind)).collect() }
    }

    #[inline]
    pub fn times(&self) -> &[i64] {
        &self.columns[0].words
    }

    pub fn len(&self) -> usize {
        self.times().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// About how much memory some rows take.
    pub fn bytes(&self, rows: Range<usize>) -> usize {
        self.columns.iter().map(|series| 8 * rows.len() + series.text_of(rows.clone()).len()).sum()
    }

    /// How many rows from `start` on take at most `bytes`: at least one, and at most `most`.
    pub fn fitting(&self, start: usize, most: usize, bytes: usize) -> usize {
        let mut rows = most.min(self.len() - start);
        while rows > 1 && self.bytes(start..start + rows) > bytes {
            rows /= 2;
        }
        rows
    }

    /// The rows with a time in `range`, of points in time order.
    pub fn rows_in(&self, range: &Range<Timestamp>) -> Range<usize> {
        let start = self.times().partition_point(|&time| time < range.start.0);
        start..start + self.times()[start..].partition_point(|&time| time < range.end.0)
    }

    pub fn extend(&mut self, other: &Self, rows: Range<usize>) {
        for (series, other) in self.columns.iter_mut().zip(&other.columns) {
            series.extend(other, rows.clone());
        }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let mut slice = self.emptied();
        slice.extend(self, rows);
        slice
    }

    pub fn append(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
        } else {
            self.extend(&other, 0..other.len());
        }
    }

    /// Removes some rows and returns them.
    pub fn take(&mut self, rows: Range<usize>) -> Self {
        if rows.len() == self.len() {
            let none = self.emptied();
            return std::mem::replace(self, none);
        }
        let mut rest = self.slice(0..rows.start);
        rest.extend(self, rows.end..self.len());
        let mut all = std::mem::replace(self, rest);
        all.columns.iter_mut().for_each(|series| series.truncate(rows.end));
        if rows.start == 0 { all } else { all.slice(rows) }
    }

    /// The given rows, in that order.
    pub fn pick(&self, rows: &[usize]) -> Self {
        let mut picked = self.emptied();
        for (series, from) in picked.columns.iter_mut().zip(&self.columns) {
            series.words.reserve(rows.len());
            rows.iter().for_each(|&row| series.push(&from.get(row)));
        }
        picked
    }

    /// Puts the rows in time order. Rows of one time keep their order.
    pub fn sort(&mut self) {
        if !self.times().is_sorted() {
            let mut order: Vec<(i64, usize)> = self.times().iter().copied().zip(0..).collect();
            order.sort_by_key(|&(time, _)| time);
            *self = self.pick(&order.into_iter().map(|(_, row)| row).collect::<Vec<_>>());
        }
    }
}
