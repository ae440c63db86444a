//! Histograms, and what follows from their counts.

use super::Definition;
use super::statistics::Declaration;
use crate::data::moments::{Extra, Moments};
use crate::data::points::Series;
use crate::data::sketch::Quantile;
use crate::data::value::{Value, compare_floats};
use crate::error::{Error, Result};
use crate::limits;
use std::ops::Range;

/// The edges of a histogram. A bin holds its lower edge and not its upper one, as in PostgreSQL's
/// `width_bucket`. There is one more bin below all edges, and one above, which also takes NaN.
///
/// | Text | Edges |
/// |---|---|
/// | `linear 40 200 16` | 40, 50, … 200 |
/// | `log 1 1000 3` | 1, 10, 100, 1000 |
/// | `edges 0 60 100` | as listed |
#[derive(Debug, Clone, PartialEq)]
pub struct Bins(Vec<f64>);

/// No edge is NaN.
impl Eq for Bins {}

/// Keeps 15 digits, so that a computed edge is the number that one would write.
fn tidy(edge: f64) -> f64 {
    format!("{edge:.14e}").parse().unwrap_or(edge)
}

impl Bins {
    /// Bins between edges that are finite and ascend.
    pub fn new(edges: impl Into<Vec<f64>>) -> Result<Self> {
        let edges: Vec<f64> = edges.into();
        if !(1..=limits::BINS + 1).contains(&edges.len()) {
            Err(Error::limit(format!("a histogram must have from 1 to {} edges", limits::BINS + 1)))
        } else if !edges.is_sorted_by(|a, b| a < b) || !edges.iter().all(|edge| edge.is_finite()) {
            Err(Error::usage("the edges of a histogram must be finite and ascend"))
        } else {
            Ok(Self(edges))
        }
    }

    fn spread(count: usize, edge: impl Fn(f64) -> f64) -> Result<Self> {
        Self::new((0..=count.min(limits::BINS + 1)).map(|at| tidy(edge(at as f64 / count as f64))).collect::<Vec<_>>())
    }

    /// `count` bins of equal width.
    pub fn linear(from: f64, to: f64, count: usize) -> Result<Self> {
        // Rounded to the scale of the whole, or an edge that should be 0 would be nearly 0.
        let step = 1e-15 * from.abs().max(to.abs());
        let digits = (-step.log10()).clamp(0.0, 330.0) as usize;
        Self::spread(count, |part| {
            format!("{:.digits$}", from + (to - from) * part).parse().map_or(f64::NAN, |edge: f64| edge + 0.0)
        })
    }

    /// `count` bins whose edges have equal ratios. `from` must be positive.
    pub fn logarithmic(from: f64, to: f64, count: usize) -> Result<Self> {
        Self::spread(count, |part| 10_f64.powf(from.log10() * (1.0 - part) + to.log10() * part))
    }

    /// Its edges.
    pub fn edges(&self) -> &[f64] {
        &self.0
    }

    /// Which bin holds `value`, counted from the one below all edges.
    pub fn position(&self, value: f64) -> usize {
        self.0.partition_point(|&edge| compare_floats(edge, value).is_le())
    }

    #[doc(hidden)]
    pub fn count(&self, series: &Series, rows: Range<usize>) -> Moments {
        let mut counts = vec![0; self.0.len() + 1];
        for value in series.present(rows).filter_map(|row| series.get(row).as_f64()) {
            counts[self.position(value)] += 1;
        }
        Moments { count: counts.iter().sum(), extra: Some(Box::new(Extra::Bins(counts))), ..Moments::default() }
    }
}

impl std::str::FromStr for Bins {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut words = text.split([' ', ',']).filter(|word| !word.is_empty());
        let form = words.next().unwrap_or_default().to_ascii_lowercase();
        match (form.as_str(), words.map(str::parse).collect::<Result<Vec<f64>, _>>().as_deref()) {
            ("linear", Ok(&[from, to, count])) if count.fract() == 0.0 => Self::linear(from, to, count as usize),
            ("log", Ok(&[from, to, count])) if count.fract() == 0.0 => Self::logarithmic(from, to, count as usize),
            ("edges", Ok(edges)) => Self::new(edges),
            _ => Err(Error::usage(format!("{:?} is not a set of bins", text.trim()))
                .with_hint("Write linear FROM TO COUNT, log FROM TO COUNT, or edges and a list of numbers.")),
        }
    }
}

/// Always as a list, so that no machine computes other edges from it.
impl std::fmt::Display for Bins {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("edges")?;
        self.0.iter().try_for_each(|&edge| write!(f, " {}", Value::Float(edge)))
    }
}

impl Definition {
    #[doc(hidden)]
    pub fn bins(&self, field: &str) -> Option<Bins> {
        self.declarations().into_iter().rev().find_map(|declaration| match declaration {
            Declaration::Histogram(of, bins) if of == field => Some(bins),
            _ => None,
        })
    }
}

/// One bin of a histogram.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Bin {
    /// Its lower edge; minus infinity for the first.
    pub low: f64,
    /// Its upper edge; infinity for the last.
    pub high: f64,
    /// How many values it holds.
    pub count: u64,
}

/// The counts of one group of an answer.
#[derive(Debug, Clone, PartialEq)]
pub struct Histogram(Vec<Bin>);

impl Histogram {
    /// `counts` has one for each bin, the two outer ones included. Missing ones are 0.
    pub fn new(bins: &Bins, counts: &[u64]) -> Self {
        let edge =
            |at: usize| at.checked_sub(1).map_or(f64::NEG_INFINITY, |at| *bins.0.get(at).unwrap_or(&f64::INFINITY));
        let bin = |at: usize| Bin { low: edge(at), high: edge(at + 1), count: counts.get(at).copied().unwrap_or(0) };
        Self((0..=bins.0.len()).map(bin).collect())
    }

    /// Its bins in order.
    pub fn bins(&self) -> &[Bin] {
        &self.0
    }

    /// The number of values.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|bin| bin.count).sum()
    }

    /// The part of all values that one of its bins holds, from 0 to 1. `None` without values.
    pub fn share(&self, bin: &Bin) -> Option<f64> {
        Some(self.count()).filter(|&total| total > 0).map(|total| bin.count as f64 / total as f64)
    }

    /// The `n` highest bins that hold a value, highest first.
    pub fn top(&self, n: usize) -> Vec<Bin> {
        self.0.iter().rev().filter(|bin| bin.count > 0).take(n).copied().collect()
    }

    /// The `n` lowest bins that hold a value, lowest first.
    pub fn bottom(&self, n: usize) -> Vec<Bin> {
        self.0.iter().filter(|bin| bin.count > 0).take(n).copied().collect()
    }

    /// The bin of the value with this rank, and a guess of that value.
    fn ranked(&self, mut rank: u64) -> Option<(Bin, f64)> {
        let bin = *self.0.iter().find(|bin| rank.checked_sub(bin.count).map(|rest| rank = rest).is_none())?;
        let guess = bin.low + (bin.high - bin.low) * (rank as f64 + 0.5) / bin.count as f64;
        Some((bin, [guess, bin.low, bin.high].into_iter().find(|x| x.is_finite())?))
    }

    /// `None` without values, or unless `fraction` is from 0 to 1.
    pub fn quantile(&self, fraction: f64) -> Option<Quantile> {
        let rank = self.count().checked_sub(1).filter(|_| (0.0..=1.0).contains(&fraction))? as f64 * fraction;
        let ((below, a), (above, b)) = (self.ranked(rank.floor() as u64)?, self.ranked(rank.ceil() as u64)?);
        Some(Quantile { estimate: a + (b - a) * rank.fract(), low: below.low, high: above.high })
    }
}
