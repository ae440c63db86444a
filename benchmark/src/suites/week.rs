//! A week of the DevOps feed, on a tenth of its hosts. Its last hour takes turns with the first hour of a new table.

use timecrypt::{Order, Query, Selection, Statistic, Table, WriteOptions};
use timecrypt_testkit::Store;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::devops::{self, FIELDS, HOSTS, STEPS_PER_HOUR};
use crate::grid::{Grid, after};
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};

const HOURS: usize = 7 * 24;
/// Maintenance runs every five minutes.
const COMMITS_PER_ROUND: usize = 30;
const MEASURES: [&str; 4] =
    ["a commit", "one host's maxima by the minute", "each host's latest row", "a round of maintenance"];

/// The seconds of a commit, and of each of the other measures if they are due.
fn step(grid: &Grid, table: &Table, step: usize, hour: Option<&Selection<'_>>) -> Result<(Vec<f64>, Vec<Answer>)> {
    let mut seconds = vec![timed(|| grid.write_with(table, step..step + 1, &WriteOptions::new().tail()))?.0];
    let mut answers = Vec::new();
    if let Some(hour) = hour {
        let maxima = Query::new(hour.clone().tag(grid.tag, [grid.streams[0].as_str()])).every("1m".parse()?);
        let (query, answer) = timed(|| Answer::of_query(table, &maxima.clone().measure(FIELDS[0], Statistic::Max)))?;
        let (scan, rows) = timed(|| {
            let (mut scan, mut rows) = (table.scan(&Selection::all(), &FIELDS, Order::Latest)?, 0);
            while let Some(row) = scan.next_row()? {
                rows += usize::from(row.time() == after(step as i64 * grid.step_seconds));
            }
            Ok(rows)
        })?;
        assert_eq!(rows, grid.streams.len());
        seconds.extend([query, scan]);
        answers.push(answer);
    }
    if (step + 1).is_multiple_of(COMMITS_PER_ROUND) {
        seconds.push(timed(|| Ok(table.maintain()?))?.0);
    }
    Ok((seconds, answers))
}

pub fn run(bench: &mut Bench) -> Result {
    let hours = bench.scaled(HOURS).max(2);
    let grid = devops::grid(bench.scaled(HOSTS / 10), hours * STEPS_PER_HOUR);
    let stores = [Store::new(), Store::new()];
    let [old, new] =
        [stores[0].owner.client().create_table(&grid.spec())?, stores[1].owner.client().create_table(&grid.spec())?];
    let last_hour = (hours - 1) * STEPS_PER_HOUR;
    (0..last_hour).try_for_each(|at| step(&grid, &old, at, None).map(drop))?;
    // Then both have as many slabs waiting at each step.
    old.compact(timecrypt::Due::All)?;

    let hour = Selection::all().from(after(last_hour as i64 * grid.step_seconds));
    let mut samples = MEASURES.map(|_| [Unit::Seconds; 2].map(Samples::new));
    for at in last_hour..grid.steps().end {
        let [(ours, answers), (first, expected)] =
            [step(&grid, &old, at, Some(&hour))?, step(&grid, &new, at, Some(&hour))?];
        answers[0].assert_agrees(&expected[0]);
        for (both, seconds) in samples.iter_mut().zip(ours.into_iter().zip(first)) {
            both.iter_mut().zip(<[f64; 2]>::from(seconds)).for_each(|(samples, seconds)| samples.add(seconds));
        }
    }
    for (what, times) in MEASURES.into_iter().zip(samples) {
        let most = (what != MEASURES[3]).then_some(1.2);
        bench.report(Row::within(&format!("Week: {what}, against the first hour's"), times, most));
    }
    Ok(())
}
