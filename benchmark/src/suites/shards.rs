//! What the coordinator and each shard do and keep of the DevOps workload. All share this machine, so
//! their processor time says more than the time that it takes.

use timecrypt::{Order, Query, Selection, Statistic, Table, WriteOptions};
use timecrypt_testkit::Store;
use timecrypt_testkit::cluster::Cluster;

use crate::Result;
use crate::bench::Bench;
use crate::devops::{self, FIELDS, HOSTS, STEPS_PER_HOUR};
use crate::report::Row;
use crate::samples::{Samples, Unit};

const HOURS: usize = 6;
const COMMITS: usize = 30;
const SETTINGS: &str = "shared_buffers = 256MB\nmax_wal_size = 2GB\nautovacuum = off";

fn rows(table: &Table) -> Result<usize> {
    let (mut scan, mut rows) = (table.scan(&Selection::all(), &FIELDS, Order::Any)?, 0);
    while scan.next_row()?.is_some() {
        rows += 1;
    }
    Ok(rows)
}

pub fn run(bench: &mut Bench) -> Result {
    let (loaded, commits) = (HOURS * STEPS_PER_HOUR, bench.scaled(COMMITS));
    let grid = devops::grid(bench.scaled(HOSTS), loaded + commits);
    let hourly = Query::new(Selection::all()).measure(FIELDS[0], Statistic::Count).every("1h".parse()?);
    let daily = hourly.clone().every("1d".parse()?);
    for count in [0, 1, 2, 4] {
        let servers: Vec<_> = (0..=count).map(|_| Cluster::stock(SETTINGS)).collect();
        let store = Store::stock(servers[0].database());
        servers[1..].iter().for_each(|shard| store.add_shard(&shard.url()));
        let table = store.owner.client().create_table(&grid.spec())?;
        let mut report = |what: &str, unit: Unit, figures: Vec<f64>| {
            let (name, mut of_shards) = (format!("Shards, {count}: {what}"), Samples::new(unit));
            figures[1..].iter().for_each(|&figure| of_shards.add(figure));
            bench.report(Row::alone(&format!("{name}, of the coordinator"), Samples::one(unit, figures[0])));
            if count > 0 {
                bench.report(Row::alone(&format!("{name}, of a shard"), of_shards));
            }
        };
        let cpu = |work: &dyn Fn() -> Result| -> Result<Vec<f64>> {
            let before: Vec<_> = servers.iter().map(Cluster::cpu_seconds).collect();
            work().map(|()| servers.iter().zip(before).map(|(server, before)| server.cpu_seconds() - before).collect())
        };
        let size = "SELECT sum(pg_database_size(oid)) FROM pg_database";
        let sizes =
            || servers.iter().map(|server| server.ask(size).parse()).collect::<std::result::Result<Vec<f64>, _>>();
        let empty = sizes()?;
        report("CPU time for the load", Unit::Seconds, cpu(&|| grid.write(&table, 0..loaded))?);
        report("bytes", Unit::Bytes, sizes()?.into_iter().zip(empty).map(|(size, empty)| size - empty).collect());
        let scan = || rows(&table).map(|rows| assert_eq!(rows, loaded * grid.streams.len()));
        report("CPU time for reading every row", Unit::Seconds, cpu(&scan)?);
        for (what, query) in [("ten queries by the hour", &hourly), ("ten queries by the day", &daily)] {
            let ask = || (0..10).try_for_each(|_| Ok(table.query(query).map(drop)?));
            report(&format!("CPU time for {what}"), Unit::Seconds, cpu(&ask)?);
        }
        let feed = || {
            (loaded..loaded + commits)
                .try_for_each(|step| grid.write_with(&table, step..step + 1, &WriteOptions::new().tail()))
        };
        report("CPU time for 30 commits of a row for each host", Unit::Seconds, cpu(&feed)?);
        assert_eq!(rows(&table)?, grid.steps().end * grid.streams.len());
    }
    Ok(())
}
