//! The health workload through the library.

use timecrypt::{Query, Selection, Statistic};
use timecrypt_testkit::Store;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health::{self, TABLE};
use crate::report::Row;
use crate::samples::Unit;
use crate::servers::{Plain, settle, stored_bytes, timed_load};

pub fn run(bench: &mut Bench) -> Result {
    let (store, mut plain) = (Store::new(), Plain::new(TABLE, health::COLUMNS)?);
    let (client, points) = (store.owner.client(), health::points(bench.scaled(health::POINTS)));
    let binary = health::binary(&points);

    let loads = bench.loads([Unit::Seconds; 2], || {
        plain.empty()?;
        if client.table_if_exists(TABLE)?.is_some() {
            client.drop_table(TABLE)?;
        }
        let table = client.create_table(&health::spec())?;
        let ingest = timed_load(|| {
            let mut spool = table.spool()?;
            points.iter().try_for_each(|&(time, bpm)| spool.push(time, &[health::PATIENT.into()], &[bpm.into()]))?;
            table.write(&mut spool)?;
            Ok(table.refresh_rollups()?)
        })?;
        Ok([ingest, plain.timed_copy("FORMAT binary", &binary[..])?])
    })?;
    bench.report(Row::faster("Library: bulk ingest, against binary COPY", loads, 5.0));
    [&store.database, &plain.database].into_iter().try_for_each(settle)?;

    let table = client.table(TABLE)?;
    let hourly = Query::new(Selection::all()).measure("bpm", Statistic::Avg).every("1h".parse()?);
    let times = bench.queries(|| Answer::of_query(&table, &hourly), || plain.answer(health::HOURLY))?;
    bench.report(Row::faster("Library: hourly averages", times, 100.0));

    let bytes = [stored_bytes(&store, TABLE)?, plain.bytes()?];
    bench.report(Row::smaller("Library: stored size of a point", bytes.map(|bytes| bytes / points.len() as f64)));
    Ok(())
}
