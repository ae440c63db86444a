//! Queries of a stream that was written in the worst ways, beside the same rows written at once and in order.

use std::ops::Range;
use std::time::Duration;

use timecrypt::{Home, Query, Selection, Statistic, Table, Timestamp};
use timecrypt_testkit::Store;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health;
use crate::report::Row;
use crate::servers::settle;

const DAYS: usize = 2000;
const SINGLE_WRITES: usize = 5000;
const MOST_SPANS: i64 = 32;

/// One stream with a row every `step` seconds from 2019 on.
struct Workload {
    name: String,
    step: i64,
    rows: usize,
    window: Duration,
    /// The buckets of its second query.
    every: &'static str,
}

impl Workload {
    fn write(&self, table: &Table, rows: Range<usize>) -> Result {
        let mut spool = table.spool()?;
        for row in rows.start as i64..rows.end as i64 {
            let time = Timestamp::from_seconds(1_546_300_800 + row * self.step);
            spool.push(time, &[health::PATIENT.into()], &[(60.0 + (row * row % 401) as f64 / 4.0).into()])?;
        }
        Ok(table.write(&mut spool).map(drop)?)
    }

    /// Nothing compacts the stream but its own writes.
    fn run(&self, bench: &mut Bench, load: impl FnOnce(&Store, &Table) -> Result) -> Result {
        let stores = [Store::new(), Store::new()];
        // The loads are not timed, and need not wait for the disk.
        let database = &stores[0].database;
        database.admin().batch_execute(&format!("ALTER DATABASE {} SET synchronous_commit = off", database.name))?;
        let create = |store: &Store| store.owner.client().create_table(&health::spec().window(self.window));
        let (disordered, ordered) = (create(&stores[0])?, create(&stores[1])?);
        load(&stores[0], &disordered)?;
        self.write(&ordered, 0..self.rows)?;
        [&disordered, &ordered].into_iter().try_for_each(Table::refresh_rollups)?;
        stores.iter().try_for_each(|store| settle(&store.database))?;
        let sql = format!("SELECT count(*) FROM tc_{}.heads, timecrypt.spans(head)", health::TABLE);
        let spans: i64 = stores[0].owner.sql().query_one(&sql, &[])?.try_get(0)?;
        assert!(spans <= MOST_SPANS, "{spans} spans after {}", self.name);

        let total = Query::new(Selection::all()).measure("bpm", Statistic::Avg);
        let bucketed = total.clone().measure("bpm", Statistic::Max).every(self.every.parse()?);
        for (what, query) in [("average".into(), total), (format!("average and maximum per {}", self.every), bucketed)]
        {
            let times =
                bench.queries(|| Answer::of_query(&disordered, &query), || Answer::of_query(&ordered, &query))?;
            bench.report(Row::within(&format!("Disorder: {what} after {}, in {spans} spans", self.name), times, 2.0));
        }
        Ok(())
    }
}

pub fn run(bench: &mut Bench) -> Result {
    let (days, hour) = (bench.scaled(DAYS), Duration::from_secs(3600));
    let name = format!("{days} daily batches, newest first");
    let backfill = Workload { name, step: 600, rows: days * 144, window: hour * 24, every: "1mo" };
    backfill
        .run(bench, |_, table| (0..days).rev().try_for_each(|day| backfill.write(table, day * 144..(day + 1) * 144)))?;

    let rows = bench.scaled(SINGLE_WRITES);
    let singles =
        Workload { name: format!("{rows} writes without a journal"), step: 60, rows, window: hour, every: "1h" };
    singles.run(bench, |store, _| {
        let connected = store.owner.client();
        (0..rows).try_for_each(|row| {
            let client = connected.with_home(Home::open(store.owner.home())?.with_private_journal());
            singles.write(&client.table(health::TABLE)?, row..row + 1)
        })
    })
}
