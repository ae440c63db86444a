//! Questions about the values of 100 million points of health: a daily quantile, and ten rare events.

use timecrypt::{Client, Declaration, Leaks, MirrorOptions, Order, Query, Selection, Statistic, Table};
use timecrypt_testkit::Store;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health;
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::{Plain, settle, stored_bytes};

const POINTS: usize = 100_000_000;
const POINTS_AT_ONCE: usize = 10_000_000;
const EVENTS: usize = 10;

fn events(client: &Client, table: &Table) -> Result<Answer> {
    let mut scan =
        client.snapshot().scan_where(table, &Selection::all(), &["bpm"], Order::Any, &"bpm > 180".parse()?)?;
    let mut rows = Vec::new();
    while let Some(row) = scan.next_row()? {
        rows.push((row.time(), row.field(0).as_f64().unwrap_or(f64::NAN)));
    }
    Ok(Answer::of_points(rows).sorted())
}

pub fn run(bench: &mut Bench) -> Result {
    let mut points = health::points(bench.scaled(POINTS));
    let step = points.len() / EVENTS;
    points.iter_mut().skip(step / 3).step_by(step).for_each(|point| point.1 += 130.0);
    let (stores, mut plain) = ([Store::new(), Store::second()], Plain::new(health::TABLE, health::COLUMNS)?);
    let client = stores[0].owner.client();
    client.set_cache_size(0);
    let table = client.create_table(&health::spec())?;
    // A sketch takes more room than ten seconds of points.
    let mut sketched = health::spec().window(6 * 10 * health::WINDOW).statistic(Declaration::Sketch("bpm".into()));
    sketched.name = "sketched".into();
    let sketched = client.create_table(&sketched)?;
    plain.fill_for_scans("FORMAT binary", &health::binary(&[])[..])?;
    for some in points.chunks(POINTS_AT_ONCE) {
        [&table, &sketched].into_iter().try_for_each(|table| health::write(table, some))?;
        plain.copy("FORMAT binary", &health::binary(some)[..])?;
    }
    let count = points.len();
    drop(points);
    [&stores[0].database, &plain.database].into_iter().try_for_each(settle)?;

    let daily = Query::new(Selection::all()).every("1d".parse()?).measure("bpm", Statistic::P95);
    let exact = "SELECT time_bucket('1 day', time), percentile_cont(0.95) WITHIN GROUP (ORDER BY bpm) FROM heart GROUP BY 1 ORDER BY 1";
    let (expected, estimated) = (plain.answer(exact)?, Answer::of_query(&sketched, &daily)?);
    estimated.assert_is_within(&expected, 0.016);
    let times = bench
        .rivals([&mut || Answer::of_query(&sketched, &daily), &mut || plain.answer(exact)], [&estimated, &expected])?;
    bench.report(Row::faster("Values: a daily p95 of 100M points, against percentile_cont", times, 200.0));
    let size = stored_bytes(&stores[0], "sketched")? / count as f64;
    bench
        .report(Row::alone("Values: a point with a sketch, in windows of 10 minutes", Samples::one(Unit::Bytes, size)));

    let expected = plain.answer("SELECT time, bpm FROM heart WHERE bpm > 180")?.sorted();
    table.build_image(Some(360 * health::WINDOW), Some(true))?;
    client.mirror(health::TABLE, stores[1].owner.address(), &MirrorOptions::new())?;
    stores.iter().try_for_each(|store| settle(&store.database))?;
    let hidden = client.oblivious(stores[1].owner.address(), None)?;
    let mirrored = hidden.table(health::TABLE)?;
    events(&hidden, &mirrored)?.assert_agrees(&expected);
    let [oblivious, scan] =
        bench.rivals([&mut || events(&hidden, &mirrored), &mut || events(&client, &table)], [&expected; 2])?;
    bench.report(Row::faster("Values: 10 rare events obliviously, against our scan", [oblivious, scan.clone()], 2.0));

    table.allow_search(true, Leaks::Accept)?;
    let mut searches = Samples::new(Unit::Seconds);
    for _ in 0..11 {
        let (seconds, answer) = timed(|| events(&client, &table))?;
        answer.assert_agrees(&expected);
        searches.add(seconds);
    }
    bench.report(Row::faster("Values: 10 rare events on one store, against our scan", [searches, scan], 20.0));
    Ok(())
}
