//! Repeated measurements of one thing.

use std::fmt;
use std::time::Instant;

use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Bytes,
    /// Events a second. More is better.
    Rate,
    /// A part of 1.
    Share,
}

#[derive(Clone)]
pub struct Samples {
    pub unit: Unit,
    /// In ascending order.
    figures: Vec<f64>,
}

/// The seconds that `work` takes, and what it gives.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    work().map(|outcome| (start.elapsed().as_secs_f64(), outcome))
}

/// Three significant digits, or all before the point.
pub fn rounded(figure: f64) -> String {
    format!("{figure:.*}", (2.0 - figure.log10().floor()).clamp(0.0, 6.0) as usize)
}

impl Samples {
    pub fn new(unit: Unit) -> Self {
        Self { unit, figures: Vec::new() }
    }

    pub fn one(unit: Unit, figure: f64) -> Self {
        Self { unit, figures: vec![figure] }
    }

    pub fn of(unit: Unit, mut figures: Vec<f64>) -> Self {
        figures.sort_by(f64::total_cmp);
        Self { unit, figures }
    }

    pub fn add(&mut self, figure: f64) {
        self.figures.insert(self.figures.partition_point(|&other| other < figure), figure);
    }

    pub fn median(&self) -> f64 {
        let count = self.figures.len();
        self.figures[(count - 1) / 2].midpoint(self.figures[count / 2])
    }

    pub fn highest(&self) -> f64 {
        self.figures[self.figures.len() - 1]
    }
}

/// The median, then the lowest and the highest.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, name) = match (self.unit, self.median()) {
            (Unit::Seconds, 1.0..) => (1.0, "s"),
            (Unit::Seconds, 1e-3..) => (1e-3, "ms"),
            (Unit::Seconds, _) => (1e-6, "µs"),
            (Unit::Rate, _) => (1.0, "/s"),
            (Unit::Share, _) => (0.01, "%"),
            (Unit::Bytes, 1e6..) => (1e6, "MB"),
            (Unit::Bytes, _) => (1.0, "B"),
        };
        write!(f, "{} {name}", rounded(self.median() / size))?;
        match self.figures[..] {
            [lowest, .., highest] => write!(f, " ({}–{})", rounded(lowest / size), rounded(highest / size)),
            _ => Ok(()),
        }
    }
}
