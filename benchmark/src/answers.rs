//! Answers from SQL and from the library in one form, so that they can be compared.

use std::time::{SystemTime, UNIX_EPOCH};

use postgres::types::Type;
use timecrypt::{Query, Table, Value};

use crate::Result;

#[derive(Debug, Clone, PartialEq, PartialOrd)]
enum Cell {
    Null,
    /// Microseconds for a time.
    Whole(i64),
    Float(f64),
    Text(String),
}

#[derive(Debug)]
pub struct Answer(Vec<Vec<Cell>>);

impl Answer {
    /// Planning is part of the cost, as it is for a dashboard.
    pub fn of_sql(connection: &mut postgres::Client, sql: &str) -> Result<Self> {
        let cell = |row: &postgres::Row, index: usize| -> Result<Cell> {
            let cell = match *row.columns()[index].type_() {
                Type::INT8 => row.try_get::<_, Option<_>>(index)?.map(Cell::Whole),
                Type::FLOAT8 => row.try_get::<_, Option<_>>(index)?.map(Cell::Float),
                Type::TIMESTAMPTZ => match row.try_get::<_, Option<SystemTime>>(index)? {
                    Some(time) => Some(Cell::Whole(time.duration_since(UNIX_EPOCH)?.as_micros().try_into()?)),
                    None => None,
                },
                _ => row.try_get::<_, Option<_>>(index)?.map(Cell::Text),
            };
            Ok(cell.unwrap_or(Cell::Null))
        };
        let cells = |row: &postgres::Row| (0..row.len()).map(|index| cell(row, index)).collect();
        connection.query_typed(sql, &[])?.iter().map(cells).collect::<Result<_>>().map(Self)
    }

    pub fn of_query(table: &Table, query: &Query<'_>) -> Result<Self> {
        Ok(Self::of(&table.query(query)?))
    }

    /// The columns are the bucket if there is one, the tags, and the statistics.
    pub fn of(answer: &timecrypt::Answer) -> Self {
        let cell = |value: &Value<'_>| match value {
            Value::Int(whole) => Cell::Whole(*whole),
            Value::Text(text) => Cell::Text(text.to_string()),
            other => other.as_f64().map_or(Cell::Null, Cell::Float),
        };
        let cells = |row: &timecrypt::AnswerRow| {
            let time = row.time.map(|time| Cell::Whole(time.micros()));
            time.into_iter().chain(row.tags.iter().chain(&row.values).map(cell)).collect()
        };
        Self(answer.rows.iter().map(cells).collect())
    }

    pub fn of_points(points: Vec<(timecrypt::Timestamp, f64)>) -> Self {
        Self(points.into_iter().map(|(time, value)| vec![Cell::Whole(time.micros()), Cell::Float(value)]).collect())
    }

    /// For estimates, whose floats may be off by this part.
    pub fn assert_is_within(&self, exact: &Self, error: f64) {
        let is_near = |pair: (&Cell, &Cell)| match pair {
            (Cell::Float(ours), Cell::Float(exact)) => (ours / exact - 1.0).abs() <= error,
            (ours, exact) => ours == exact,
        };
        let (ours, theirs) = (self.0.concat(), exact.0.concat());
        assert!(ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_near), "{self:?} is not near {exact:?}");
    }

    /// For a query without ORDER BY.
    pub fn sorted(mut self) -> Self {
        self.0.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        self
    }

    /// Floats to nine digits, and everything else exactly.
    #[track_caller]
    pub fn assert_agrees(&self, expected: &Self) {
        assert!(!expected.0.is_empty(), "the peer's answer is empty, so there is nothing to compare");
        assert_eq!(self.0.len(), expected.0.len(), "the answers differ in their number of rows");
        let agrees = |pair: (&Cell, &Cell)| match pair {
            (Cell::Float(a), Cell::Float(b)) => (a - b).abs() <= 1e-9 * b.abs(),
            (a, b) => a == b,
        };
        for (row, expected) in self.0.iter().zip(&expected.0) {
            assert!(row.len() == expected.len() && row.iter().zip(expected).all(agrees), "{row:?} is not {expected:?}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "is not")]
    fn a_difference_in_the_eighth_digit_is_noticed() {
        Answer(vec![vec![Cell::Float(1.000_000_1)]]).assert_agrees(&Answer(vec![vec![Cell::Float(1.0)]]));
    }
}
