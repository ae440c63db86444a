//! Loading the health workload through the library and through the gateway, and the room that it takes.

use timecrypt::{Query, Selection, Statistic};
use timecrypt_testkit::Store;
use timecrypt_testkit::gateway::Gateway;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health::{self, COLUMNS, Loaded, TABLE};
use crate::profile::{cryptography_share, peak_bytes};
use crate::report::Row;
use crate::samples::{Samples, Unit};
use crate::servers::{Plain, copy, stored_bytes, timed_load};

pub fn run(bench: &mut Bench) -> Result {
    let (store, gateway, mut plain) = (Store::new(), Gateway::new(), Plain::new(TABLE, COLUMNS)?);
    let (client, mut sql) = (store.owner.client(), gateway.sql());
    let points = health::points(bench.scaled(health::POINTS));
    let binary = health::binary(&points);

    let [library, through_gateway, peer] = bench.loads([Unit::Seconds; 3], || {
        plain.empty()?;
        let table = health::create_anew(&client)?;
        let library = timed_load(|| health::write(&table, &points))?;

        let window = health::WINDOW.as_secs();
        sql.batch_execute(&format!("DROP TABLE IF EXISTS {TABLE}"))?;
        sql.batch_execute(&format!("CREATE TABLE {TABLE} ({COLUMNS}) WITH (timecrypt.window = '{window}s')"))?;
        // A home that had pinned the last round's table would refuse this one.
        let owner = gateway.store.owner.on_new_machine();
        let through_gateway = timed_load(|| {
            copy(&mut sql, &format!("COPY {TABLE} FROM STDIN (FORMAT binary)"), &binary[..])?;
            // The gateway's worker would do this within minutes.
            Ok(owner.client().table(TABLE)?.refresh_rollups()?)
        })?;
        Ok([library, through_gateway, plain.timed_copy("FORMAT binary", &binary[..])?])
    })?;
    let expected = plain.answer(health::HOURLY)?;
    let hourly = Query::new(Selection::all()).measure("bpm", Statistic::Avg).every("1h".parse()?);
    Answer::of_query(&client.table(TABLE)?, &hourly)?.assert_agrees(&expected);
    Answer::of_sql(&mut sql, health::HOURLY)?.assert_agrees(&expected);
    bench.report(Row::faster("Ingest: bulk through the library, against binary COPY", [library, peer.clone()], 30.0));
    bench.report(Row::faster("Ingest: binary COPY through the gateway", [through_gateway, peer], 8.0));

    let bytes = [stored_bytes(&store, TABLE)?, plain.bytes()?].map(|bytes| bytes / points.len() as f64);
    bench.report(Row::smaller("Size: a point, against plaintext rows", bytes, None));
    let mut spec = health::spec().compact_chunks();
    spec.name = "compact".into();
    health::write(&client.create_table(&spec)?, &points)?;
    let compact = stored_bytes(&store, &spec.name)? / points.len() as f64;
    bench.report(Row::alone("Size: that point with compact chunks", Samples::one(Unit::Bytes, compact)));
    let backend: i32 = sql.query_one("SELECT pg_backend_pid()", &[])?.try_get(0)?;
    let peak = peak_bytes(backend.try_into()?).ok_or("/proc does not show the gateway's memory")?;
    bench.report(Row::alone("Memory: the gateway's backend in that COPY", Samples::one(Unit::Bytes, peak)));

    let table = health::create_anew(&client)?;
    let writing = cryptography_share(|| health::write(&table, &points))?;
    let queries = || (0..bench.scaled(1000)).try_for_each(|_| Answer::of_query(&table, &hourly).map(drop));
    let reading = writing.map(|_| cryptography_share(queries)).transpose()?.flatten();
    for (what, share) in [("bulk ingest", writing), ("hourly averages", reading)] {
        let measure = format!("Cryptography: its share of the time of {what}");
        match share {
            Some(share) => bench.report(Row::alone(&measure, Samples::one(Unit::Share, share))),
            None => eprintln!("SKIPPED: {measure}, because `perf record` does not run here"),
        }
    }
    bench.keep_health(Loaded::new(points, gateway, plain)?);
    Ok(())
}
