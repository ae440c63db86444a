//! The columns of a file whose rows or tables bring their own names.

use std::collections::HashMap;

/// The names that InfluxDB's formats get for what they do not name themselves.
pub const TIME: &str = "time";
pub const MEASUREMENT: &str = "measurement";

/// The name for a tag or field of InfluxDB, which must not be one of those.
pub fn own_name(key: &str) -> &str {
    match key {
        TIME => "time_2",
        MEASUREMENT => "measurement_2",
        _ => key,
    }
}

/// The names seen so far. Each is a column.
#[derive(Default, Clone)]
pub struct Keys {
    names: Vec<String>,
    columns: HashMap<String, usize>,
}

impl Keys {
    /// A name that comes twice stands for its first column.
    pub fn new(names: &[String]) -> Self {
        Self { names: names.into(), columns: names.iter().cloned().zip(0..names.len()).rev().collect() }
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The column of `key`, which is most often `expected`.
    pub fn column(&mut self, key: &str, expected: usize) -> usize {
        if self.names.get(expected).is_some_and(|name| name == key) {
            return expected;
        }
        self.columns.get(key).copied().unwrap_or_else(|| {
            self.columns.insert(key.into(), self.names.len());
            self.names.push(key.into());
            self.names.len() - 1
        })
    }

    /// A row that is cut off or garbled must not leave columns behind.
    pub fn truncate(&mut self, count: usize) {
        for key in self.names.drain(count..) {
            self.columns.remove(&key);
        }
    }
}
