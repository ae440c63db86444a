//! A row of the Markdown table: a measure, its peer, and whether it meets its target.

use std::fmt;

use crate::samples::{Samples, Unit, rounded};

pub const HEADER: &str = "| Measure | Encrypted | Peer | Ratio | Target | Met |\n|---|--:|--:|--:|--:|---|";

enum Comparison {
    /// The peer's median over ours, and the least that it should be.
    Gain { peer: Samples, word: &'static str, least: Option<f64> },
    /// Our median over the peer's, and the most that it should be.
    Cost { peer: Samples, most: Option<f64> },
    /// What no sample should reach.
    Limit(f64),
}

pub struct Row {
    pub measure: String,
    encrypted: Samples,
    comparison: Comparison,
}

impl Row {
    fn new(measure: &str, encrypted: Samples, comparison: Comparison) -> Self {
        Self { measure: measure.into(), encrypted, comparison }
    }

    /// Should be at least `least` times as fast as the peer, if there is a target.
    pub fn faster(measure: &str, [encrypted, peer]: [Samples; 2], least: impl Into<Option<f64>>) -> Self {
        Self::new(measure, encrypted, Comparison::Gain { peer, word: "as fast", least: least.into() })
    }

    /// Should take at most `most` times as long as the peer, if there is a target.
    pub fn within(measure: &str, [encrypted, peer]: [Samples; 2], most: impl Into<Option<f64>>) -> Self {
        Self::new(measure, encrypted, Comparison::Cost { peer, most: most.into() })
    }

    pub fn smaller(measure: &str, bytes: [f64; 2]) -> Self {
        let [encrypted, peer] = bytes.map(|bytes| Samples::one(Unit::Bytes, bytes));
        Self::new(measure, encrypted, Comparison::Gain { peer, word: "smaller", least: None })
    }

    pub fn under(measure: &str, samples: Samples, limit: f64) -> Self {
        Self::new(measure, samples, Comparison::Limit(limit))
    }

    /// `None` if it has no target.
    pub fn is_met(&self) -> Option<bool> {
        match &self.comparison {
            Comparison::Gain { peer, least, .. } => least.map(|least| peer.median() >= least * self.encrypted.median()),
            Comparison::Cost { peer, most } => most.map(|most| self.encrypted.median() <= most * peer.median()),
            Comparison::Limit(limit) => Some(self.encrypted.highest() < *limit),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { measure, encrypted, comparison } = self;
        write!(f, "| {measure} | {encrypted} | ")?;
        match comparison {
            Comparison::Gain { peer, word, least } => {
                let target = least.map_or("none".into(), |least| format!("≥ {least}×"));
                write!(f, "{peer} | {}× {word} | {target}", rounded(peer.median() / encrypted.median()))
            }
            Comparison::Cost { peer, most } => {
                let target = most.map_or("none".into(), |most| format!("≤ {most}×"));
                write!(f, "{peer} | {}× the time | {target}", rounded(encrypted.median() / peer.median()))
            }
            Comparison::Limit(limit) => write!(f, "| | under {}", Samples::one(encrypted.unit, *limit)),
        }?;
        f.write_str(self.is_met().map_or(" | |", |is_met| if is_met { " | yes |" } else { " | **no** |" }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(unit: Unit, figures: &[f64]) -> Samples {
        let mut samples = Samples::new(unit);
        figures.iter().for_each(|&figure| samples.add(figure));
        samples
    }

    #[test]
    fn medians_decide_speed_and_the_worst_run_decides_memory() {
        let both = || [samples(Unit::Seconds, &[0.9, 0.1, 0.25]), samples(Unit::Seconds, &[3.0, 1.0])];
        assert_eq!(
            Row::faster("m", both(), 8.0).to_string(),
            "| m | 250 ms (100–900) | 2.00 s (1.00–3.00) | 8.00× as fast | ≥ 8× | yes |"
        );
        assert!(Row::faster("m", both(), 8.1).to_string().ends_with("| **no** |"));
        assert_eq!([0.125, 0.12].map(|most| Row::within("m", both(), most).is_met()), [Some(true), Some(false)]);
        let memory = |limit| Row::under("m", samples(Unit::Bytes, &[1.0, 5.0, 2.0]), limit).is_met();
        assert_eq!([6.0, 5.0].map(memory), [Some(true), Some(false)]);
    }
}
