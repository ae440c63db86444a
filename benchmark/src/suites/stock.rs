//! A store without the extension or TimescaleDB: against plaintext, and each query against a store with both.

use timecrypt::{Query, Selection, Statistic};
use timecrypt_testkit::Database;
use timecrypt_testkit::gateway::Gateway;

use super::{devops, meters, ranges};
use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::grid::Grid;
use crate::health::{self, COLUMNS, HOURLY, TABLE};
use crate::peers::{Encrypted, in_turn, in_turn_with};
use crate::report::Row;
use crate::samples::{Samples, Unit};
use crate::servers::{Plain, settle, stock_store, stored_bytes, timed_load};

const RUNS: usize = 100;

fn report(bench: &mut Bench, what: &str, times: [Samples; 2]) {
    bench.report(Row::within(&format!("Stock: {what}, against the extension"), times, 2.0));
}

fn of_health(bench: &mut Bench) -> Result {
    let (loaded, gateway) = (bench.health()?, Gateway::within(Database::new("TIMECRYPT_TEST_GATEWAY"), stock_store()));
    let (client, binary, mut plain) =
        (gateway.store.owner.client(), health::binary(&loaded.points), Plain::new(TABLE, COLUMNS)?);
    let times = bench.loads([Unit::Seconds; 2], || {
        plain.empty()?;
        let table = health::create_anew(&client)?;
        Ok([timed_load(|| health::write(&table, &loaded.points))?, plain.timed_copy("FORMAT binary", &binary[..])?])
    })?;
    bench.report(Row::faster("Stock: bulk ingest through the library, against binary COPY", times, 15.0));
    [&gateway.store.database, &plain.database].into_iter().try_for_each(settle)?;
    let bytes = [&gateway.store, &loaded.gateway.store].map(|store| stored_bytes(store, TABLE));
    let [ours, theirs] =
        bytes.map(|bytes| bytes.map(|bytes| Samples::one(Unit::Bytes, bytes / loaded.points.len() as f64)));
    bench.report(Row::within("Stock: a point's size, against the extension", [ours?, theirs?], None));

    let ([ours, theirs], [mut sql, mut other]) = (
        [client.table(TABLE)?, loaded.gateway.store.owner.client().table(TABLE)?],
        [gateway.sql(), loaded.gateway.sql()],
    );
    sql.batch_execute("IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO encrypted")?;
    let hourly = Query::new(Selection::all()).measure("bpm", Statistic::Avg).every("1h".parse()?);
    let times = bench.queries(|| Answer::of_query(&ours, &hourly), || plain.answer(HOURLY))?;
    bench.report(Row::faster("Stock: hourly averages through the library, against rows", times, 300.0));
    let times = bench.queries(|| Answer::of_sql(&mut sql, HOURLY), || plain.answer(HOURLY))?;
    bench.report(Row::faster("Stock: hourly averages through the gateway, against rows", times, 300.0));
    let runs = vec![(); 1 + bench.scaled(RUNS)];
    let times = in_turn(&runs, |()| Answer::of_query(&ours, &hourly), |()| Answer::of_query(&theirs, &hourly))?;
    report(bench, "hourly averages through the library", times);
    let filter = format!("SELECT count(*), avg(bpm), min(time), max(time) FROM {TABLE} WHERE bpm > 80");
    for (what, query, count) in [
        ("hourly averages through the gateway", HOURLY, runs.len()),
        ("a value filter", &filter, 1 + runs.len().div_ceil(20)),
    ] {
        let times =
            in_turn(&runs[..count], |()| Answer::of_sql(&mut sql, query), |()| Answer::of_sql(&mut other, query))?;
        report(bench, what, times);
    }
    Ok(())
}

fn both(grid: &Grid) -> Result<[Encrypted; 2]> {
    Ok([Encrypted::within(stock_store(), grid)?, Encrypted::of(grid)?])
}

fn compare(bench: &mut Bench, [ours, theirs]: &mut [Encrypted; 2], what: &str, cases: &[String]) -> Result {
    let times = in_turn_with(Answer::sorted, cases, |sql| ours.answer(sql), |sql| theirs.answer(sql))?;
    report(bench, what, times);
    Ok(())
}

pub fn run(bench: &mut Bench) -> Result {
    of_health(bench)?;

    let grid = ranges::grid(bench.scaled(ranges::WINDOWS));
    let (mut stores, months, every) = (both(&grid)?, ranges::months(bench, &grid), "1h".parse::<timecrypt::Buckets>()?);
    let [ours, theirs] = stores.each_ref().map(|store| {
        |(range, _): &(_, _)| Answer::of_query(&store.table, &ranges::average(*range).every(every.clone()))
    });
    report(bench, "720 buckets through the library", in_turn(&months, ours, theirs)?);
    let cases: Vec<_> = months.into_iter().map(|(_, [sql, _])| sql).collect();
    compare(bench, &mut stores, "720 buckets through the gateway", &cases)?;

    stores = both(&crate::meters::grid(bench.scaled(crate::meters::METERS), meters::DAYS))?;
    for (what, sql, _) in meters::queries() {
        let cases = vec![sql; 1 + bench.scaled(meters::RUNS)];
        compare(bench, &mut stores, what, &cases)?;
    }

    let grid = devops::grid(bench);
    stores = both(&grid)?;
    devops::cases(bench, &grid).into_iter().try_for_each(|(name, cases)| compare(bench, &mut stores, name, &cases))
}
