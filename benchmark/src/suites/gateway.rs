//! Queries of the whole health workload, through the library and in the same SQL as the peer.

use timecrypt::{Query, Selection, Statistic};
use timecrypt_testkit::gateway::Gateway;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health::{self, HOURLY, TABLE};
use crate::report::Row;
use crate::servers::{is_community, settle, stored_bytes};

const COLUMNSTORE: &str = "columnstore";
/// Ten times the work, and what a larger table loses in the processor's caches.
const GROWTH: f64 = 15.0;

pub fn run(bench: &mut Bench) -> Result {
    let loaded = bench.health()?;
    let (points, mut sql, mut plain) = (&loaded.points, loaded.gateway.sql(), loaded.plain.borrow_mut());
    let table = loaded.gateway.store.owner.client().table(TABLE)?;

    let hourly = Query::new(Selection::all()).measure("bpm", Statistic::Avg).every("1h".parse()?);
    let times = bench.queries(|| Answer::of_query(&table, &hourly), || plain.answer(HOURLY))?;
    bench.report(Row::faster("Hourly averages: library, against rows", times, 500.0));
    let times = bench.queries(|| Answer::of_sql(&mut sql, HOURLY), || plain.answer(HOURLY))?;
    bench.report(Row::faster("Hourly averages: gateway, against rows", times, 500.0));

    let mut values: Vec<f64> = points.iter().map(|&(_, bpm)| bpm).collect();
    let threshold = *values.select_nth_unstable_by(points.len() * 99 / 100, f64::total_cmp).1;
    let scan =
        |of: &str| format!("SELECT count(*), avg(bpm), min(time), max(time) FROM {TABLE} WHERE {of} > {threshold}");
    // The first can be filtered before PostgreSQL sees a row. The second makes it look at every one.
    for (of, most) in [("bpm", Some(1.0)), ("abs(bpm)", None)] {
        let times = bench.queries(|| Answer::of_sql(&mut sql, &scan(of)), || plain.answer(&scan(of)))?;
        bench.report(Row::within(&format!("Value filter: `{of} > x` through the gateway"), times, most));
    }

    let (smaller, tenth) = (Gateway::new(), points.len() / 10);
    health::write(&smaller.store.owner.client().create_table(&health::spec())?, &points[..tenth])?;
    settle(&smaller.store.database)?;
    let mut of_smaller = smaller.sql();
    of_smaller.batch_execute("IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO encrypted")?;
    let first_tenth = format!("FROM (SELECT * FROM {TABLE} WHERE time < '{}') AS tenth", points[tenth].0);
    for (what, query) in [("hourly averages", HOURLY.to_owned()), ("value filter", scan("bpm"))] {
        let expected = [plain.answer(&query)?, plain.answer(&query.replace(&format!("FROM {TABLE}"), &first_tenth))?];
        let times = bench.rivals(
            [&mut || Answer::of_sql(&mut sql, &query), &mut || Answer::of_sql(&mut of_smaller, &query)],
            expected.each_ref(),
        )?;
        bench.report(Row::within(&format!("Growth: {what}, ten times the points"), times, GROWTH));
    }

    if is_community() {
        let bytes =
            [stored_bytes(&loaded.gateway.store, TABLE)?, plain.copy_to_columnstore(TABLE, "patient", COLUMNSTORE)?];
        let per_point = bytes.map(|bytes| bytes / points.len() as f64);
        bench.report(Row::smaller("Size: a point, against the columnstore", per_point, 2.0));
        let of_columns = HOURLY.replace(TABLE, COLUMNSTORE);
        let times = bench.queries(|| Answer::of_sql(&mut sql, HOURLY), || plain.answer(&of_columns))?;
        bench.report(Row::faster("Hourly averages: gateway, against the columnstore", times, None));
        let of_columns = scan("bpm").replace(TABLE, COLUMNSTORE);
        let times = bench.queries(|| Answer::of_sql(&mut sql, &scan("bpm")), || plain.answer(&of_columns))?;
        bench.report(Row::within("Value filter: `bpm > x`, against the columnstore", times, 1.0));
        plain.execute(&format!("DROP TABLE {COLUMNSTORE}"))?;
    }
    Ok(())
}
