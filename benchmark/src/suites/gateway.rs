//! The health workload through the gateway, in the same SQL as its peer.

use timecrypt_testkit::gateway::Gateway;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health::{self, COLUMNS, TABLE};
use crate::report::Row;
use crate::samples::Unit;
use crate::servers::{Plain, copy, settle, timed_load};

pub fn run(bench: &mut Bench) -> Result {
    let (gateway, mut plain) = (Gateway::new(), Plain::new(TABLE, COLUMNS)?);
    let (mut sql, points) = (gateway.sql(), health::points(bench.scaled(health::POINTS)));
    let binary = health::binary(&points);

    let loads = bench.loads([Unit::Seconds; 2], || {
        plain.empty()?;
        sql.batch_execute(&format!("DROP TABLE IF EXISTS {TABLE}"))?;
        let window = health::WINDOW.as_secs();
        sql.batch_execute(&format!("CREATE TABLE {TABLE} ({COLUMNS}) WITH (timecrypt.window = '{window}s')"))?;
        let mut store = gateway.store.owner.sql();
        let encrypted = timed_load(|| {
            copy(&mut sql, &format!("COPY {TABLE} FROM STDIN (FORMAT binary)"), &binary[..])?;
            // The gateway's worker would do this within minutes.
            Ok(store.batch_execute(&format!("CALL timecrypt.refresh_rollups(timecrypt.table_id('{TABLE}'))"))?)
        })?;
        Ok([encrypted, plain.timed_copy("FORMAT binary", &binary[..])?])
    })?;
    bench.report(Row::faster("Gateway: binary COPY", loads, 1.0));
    [&gateway.store.database, &plain.database].into_iter().try_for_each(settle)?;

    let times = bench.queries(|| Answer::of_sql(&mut sql, health::HOURLY), || plain.answer(health::HOURLY))?;
    bench.report(Row::faster("Gateway: hourly averages", times, 100.0));

    let mut values: Vec<f64> = points.iter().map(|&(_, bpm)| bpm).collect();
    let (_, threshold, _) = values.select_nth_unstable_by(points.len() * 99 / 100, f64::total_cmp);
    // The first can be filtered before PostgreSQL sees a row. The second makes it look at every one.
    for (measure, filter, most) in [
        ("Gateway: value filter `bpm > x`", format!("bpm > {threshold}"), Some(1.5)),
        ("Gateway: value filter `abs(bpm) > x`", format!("abs(bpm) > {threshold}"), None),
    ] {
        let scan = format!("SELECT count(*), avg(bpm), min(time), max(time) FROM {TABLE} WHERE {filter}");
        let times = bench.queries(|| Answer::of_sql(&mut sql, &scan), || plain.answer(&scan))?;
        bench.report(Row::within(measure, times, most));
    }
    Ok(())
}
