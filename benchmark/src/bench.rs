//! What a suite is given: how much to do, ways to time it, and a place for its rows.

use std::fmt;
use std::rc::Rc;

use crate::Result;
use crate::answers::Answer;
use crate::health::{self, Loaded};
use crate::report::{Line, Row};
use crate::samples::{Samples, Unit, timed};

/// A quick query is repeated this often for each run of its peer, since one hiccup outweighs it.
const REPEATS: u32 = 5;
const QUICK_SECONDS: f64 = 0.1;

#[derive(Clone, Copy, clap::Args)]
pub struct Effort {
    /// The share of the full workloads to use. The targets are meant for 1.
    #[arg(long, default_value_t = 1.0)]
    pub scale: f64,
    /// How often each load is timed
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub loads: u32,
    /// How often each query is timed, at least
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    pub queries: u32,
}

impl fmt::Display for Effort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`--scale {} --loads {} --queries {}`", self.scale, self.loads, self.queries)
    }
}

pub struct Bench {
    effort: Effort,
    /// What has been reported since it was last taken.
    pub lines: Vec<Line>,
    health: Option<Rc<Loaded>>,
}

impl Bench {
    pub fn new(effort: Effort) -> Self {
        Self { effort, lines: Vec::new(), health: None }
    }

    /// The health workload in the store and in its peer. Suites share it, and must not change it.
    pub fn health(&mut self) -> Result<Rc<Loaded>> {
        let loaded = match self.health.take() {
            Some(loaded) => loaded,
            None => Rc::new(Loaded::load(self.scaled(health::POINTS))?),
        };
        Ok(self.health.insert(loaded).clone())
    }

    /// Spares [`Self::health`] its load.
    pub fn keep_health(&mut self, loaded: Loaded) {
        self.health = Some(Rc::new(loaded));
    }

    pub fn scaled(&self, full: usize) -> usize {
        ((full as f64 * self.effort.scale) as usize).max(1)
    }

    /// Repeats a round of loads, and gathers each of its figures. Peers take turns within a round,
    /// so that a busy spell of the machine slows both.
    pub fn loads<const N: usize>(
        &self,
        units: [Unit; N],
        mut round: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<[Samples; N]> {
        let mut all = units.map(Samples::new);
        for _ in 0..self.effort.loads {
            all.iter_mut().zip(round()?).for_each(|(samples, figure)| samples.add(figure));
        }
        Ok(all)
    }

    /// Times a query and its peer in turn, once both have warmed the caches. Every answer is checked.
    pub fn queries(
        &self,
        mut encrypted: impl FnMut() -> Result<Answer>,
        mut peer: impl FnMut() -> Result<Answer>,
    ) -> Result<[Samples; 2]> {
        let expected = peer()?;
        encrypted()?.assert_agrees(&expected);
        self.rivals([&mut encrypted, &mut peer], [&expected; 2])
    }

    /// Times two queries in turn, each of which must give its expected answer.
    pub fn rivals(
        &self,
        mut sides: [&mut dyn FnMut() -> Result<Answer>; 2],
        expected: [&Answer; 2],
    ) -> Result<[Samples; 2]> {
        let mut both = [Unit::Seconds; 2].map(Samples::new);
        for _ in 0..self.effort.queries {
            for ((query, samples), expected) in sides.iter_mut().zip(&mut both).zip(expected) {
                for _ in 0..REPEATS {
                    let (seconds, answer) = timed(&mut **query)?;
                    answer.assert_agrees(expected);
                    samples.add(seconds);
                    if seconds > QUICK_SECONDS {
                        break;
                    }
                }
            }
        }
        Ok(both)
    }

    /// Reports a query with an empty cache and with a warm one, each with the most that it should take of its peer's time.
    pub fn report_both(&mut self, measure: &str, times: [[Samples; 2]; 2], most: [f64; 2]) {
        for ((times, most), state) in times.into_iter().zip(most).zip(["cold", "warm"]) {
            self.report(Row::within(&format!("{measure} ({state})"), times, most));
        }
    }

    pub fn report(&mut self, row: Row) {
        println!("{}", self.lines.push_mut(row.line()));
    }
}
