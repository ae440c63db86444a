//! A suite loads a workload beside its peer and reports rows. To add one, write a file and list it here.

mod churn;
mod devops;
mod digests;
mod disorder;
mod distant;
mod frames;
mod gateway;
mod growth;
mod import;
mod ingest;
mod inserts;
mod live;
mod meters;
mod mixed;
mod oblivious;
mod pgcrypto;
mod public_key;
mod ranges;
mod replicas;
mod shards;
mod sharing;
mod statistics;
mod stock;
mod streams;
mod values;
mod week;

use crate::Result;
use crate::bench::Bench;

pub struct Suite {
    pub name: &'static str,
    pub run: fn(&mut Bench) -> Result,
}

pub const ALL: &[Suite] = &[
    Suite { name: "ingest", run: ingest::run },
    Suite { name: "live", run: live::run },
    Suite { name: "inserts", run: inserts::run },
    Suite { name: "week", run: week::run },
    Suite { name: "digests", run: digests::run },
    Suite { name: "mixed", run: mixed::run },
    Suite { name: "pgcrypto", run: pgcrypto::run },
    Suite { name: "growth", run: growth::run },
    Suite { name: "churn", run: churn::run },
    Suite { name: "gateway", run: gateway::run },
    Suite { name: "ranges", run: ranges::run },
    Suite { name: "meters", run: meters::run },
    Suite { name: "devops", run: devops::run },
    Suite { name: "stock", run: stock::run },
    Suite { name: "distant", run: distant::run },
    Suite { name: "shards", run: shards::run },
    Suite { name: "replicas", run: replicas::run },
    Suite { name: "streams", run: streams::run },
    Suite { name: "import", run: import::run },
    Suite { name: "frames", run: frames::run },
    Suite { name: "sharing", run: sharing::run },
    Suite { name: "statistics", run: statistics::run },
    Suite { name: "values", run: values::run },
    Suite { name: "disorder", run: disorder::run },
    Suite { name: "public-key", run: public_key::run },
    Suite { name: "oblivious", run: oblivious::run },
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Effort;
    use std::sync::Mutex;

    /// Each suite asserts that its answers equal its peer's. Targets mean nothing at this size.
    #[test]
    fn every_suite_agrees_with_its_peer_on_a_small_workload() {
        let suites = Mutex::new(ALL.iter());
        let next = || suites.lock().unwrap().next();
        let work = || {
            while let Some(suite) = next() {
                let outcome = (suite.run)(&mut Bench::new(Effort { scale: 0.002, loads: 2, queries: 1 }));
                assert!(outcome.is_ok(), "{}: {outcome:?}", suite.name);
            }
        };
        // Some mostly wait.
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(work)));
    }
}
