//! A year of writes under 30 days' retention, with streams that come and go: its end against day 60.

use timecrypt::{Column, Kind, Policy, Query, Statistic, Table, TableSpec, Timestamp, Value, WriteOptions};
use timecrypt_testkit::Store;

use crate::Result;
use crate::bench::Bench;
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::settle;

const NEW_STREAMS_A_DAY: usize = 200;
const LASTING_STREAMS: usize = 10;
const COMMITS_A_DAY: i64 = 24;
const DAY: i64 = 86_400;
const DAYS: [i64; 2] = [60, 365];
const KEPT_DAYS: i64 = 30;
const MOST: f64 = 1.5;

/// Writes the days up to yesterday. Maintenance takes its time from the clock, so each day's policy is as much
/// longer as that day is past.
fn live_through(days: i64, [new, lasting]: [usize; 2], is_erasable: bool) -> Result<Store> {
    let (store, today) = (Store::new(), Timestamp::now().micros() / 1_000_000 / DAY);
    let mut spec = TableSpec::new(
        "pods",
        [Column::time("time"), Column::tag("pod", Kind::Text), Column::field("cpu", Kind::BigInt)],
    );
    spec.erasable = is_erasable;
    let table = store.owner.client().create_table(&spec)?;
    let mut daily = Policy::new("daily", "pods");
    daily.resolution = Some("1d".into());
    table.create_view(&daily)?;
    for day in today - days..today {
        for commit in 0..COMMITS_A_DAY {
            let (mut spool, time) = (table.spool()?, Timestamp::from_seconds(day * DAY + commit * DAY / COMMITS_A_DAY));
            let passing =
                (0..new).skip(commit as usize).step_by(COMMITS_A_DAY as usize).map(|n| format!("job-{day}-{n}"));
            for pod in passing.chain((0..lasting).map(|n| format!("node-{n}"))) {
                spool.push(time, &[pod.into()], &[Value::Int(commit)])?;
            }
            table.write_with(&mut spool, &WriteOptions::new().tail())?;
        }
        table.set_retention(Some(&format!("points {}d", KEPT_DAYS + today - day).parse()?))?;
        table.maintain_with(&timecrypt::MaintainOptions::new().compact_all())?;
        settle(&store.database)?;
    }
    Ok(store)
}

fn count(table: &Table) -> Result<i64> {
    Ok(table.query(&Query::default().measure("cpu", Statistic::Count))?.rows[0].values[0].to_string().parse()?)
}

pub fn run(bench: &mut Bench) -> Result {
    let streams = [NEW_STREAMS_A_DAY, LASTING_STREAMS].map(|count| bench.scaled(count));
    // At the smallest scale this only shows that it works.
    let days = if streams[0] < COMMITS_A_DAY as usize { [KEPT_DAYS + 2, KEPT_DAYS + 4] } else { DAYS };
    let size = |store: &Store| -> Result<f64> {
        Ok(store.owner.sql().query_one("SELECT pg_database_size(current_database())::float8", &[])?.try_get(0)?)
    };
    let empty = size(&Store::new())?;
    for (is_erasable, what) in [(false, "Churn"), (true, "Churn, erasable")] {
        let stores = [live_through(days[1], streams, is_erasable)?, live_through(days[0], streams, is_erasable)?];
        let tables = [stores[0].owner.client().table("pods")?, stores[1].owner.client().table("pods")?];
        let [mut open, mut new] = [(); 2].map(|()| [Unit::Seconds; 2].map(Samples::new));
        let a_day = streams[0] as i64 + streams[1] as i64 * COMMITS_A_DAY;
        for side in [0, 1].repeat(11) {
            let (seconds, rows) = timed(|| count(&tables[side]))?;
            assert!((KEPT_DAYS * a_day..=(KEPT_DAYS + 2) * a_day).contains(&rows), "{rows} rows");
            open[side].add(seconds);
            new[side].add(timed(|| count(&stores[side].owner.client().table("pods")?))?.0);
        }
        let sizes = [size(&stores[0])?, size(&stores[1])?].map(|bytes| Samples::one(Unit::Bytes, bytes - empty));
        bench.report(Row::within(&format!("{what}: the size after a year, against day 60"), sizes, MOST));
        bench.report(Row::within(&format!("{what}: count(*) on an open table"), open, MOST));
        bench.report(Row::within(&format!("{what}: count(*) by a new process"), new, MOST));
    }
    Ok(())
}
