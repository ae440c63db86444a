//! Oblivious queries, on one backend of each of two servers, beside a plain scan of the same pages.
//!
//! The images of the targets have the resolution of their window, so every query scans every record.

use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::StdRng};
use timecrypt::{Column, Kind, MirrorOptions, Query, Selection, Statistic, Table, TableSpec};
use timecrypt_core::oblivious::dpf::Key;
use timecrypt_testkit::Store;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::grid::after;
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::{Plain, copy};

const WINDOW: i64 = 15;
const RECORDS_AT_ONCE: usize = 100_000;

/// A table in two stores, and in plaintext. Each record has one point.
struct Mirrored {
    stores: [Store; 2],
    table: Table,
    plain: Plain,
    /// The seconds that the owner took to pack its image.
    packing: f64,
    bytes: u64,
}

impl Mirrored {
    fn load(streams: usize, windows: usize) -> Result<Self> {
        let stores = [Store::new(), Store::second()];
        let columns = [Column::time("time"), Column::tag("patient", Kind::Text), Column::field("bpm", Kind::BigInt)];
        let (client, second) = (stores[0].owner.client(), stores[1].owner.address());
        let table =
            client.create_table(&TableSpec::new("heart", columns).window(Duration::from_secs(WINDOW as u64)))?;
        let (mut random, mut rows) = (StdRng::seed_from_u64(9), String::new());
        for first in (0..streams * windows).step_by(RECORDS_AT_ONCE) {
            let mut spool = table.spool()?;
            for record in first..(streams * windows).min(first + RECORDS_AT_ONCE) {
                let (time, patient) = (after((record % windows) as i64 * WINDOW), format!("p{}", record / windows));
                let bpm = random.random_range(50..150_i64);
                rows += &format!("{time},{patient},{bpm}\n");
                spool.push(time, &[patient.into()], &[bpm.into()])?;
            }
            table.write(&mut spool)?;
        }
        let plain = Plain::new("heart", "")?;
        let mut sql = plain.database.admin();
        sql.batch_execute("CREATE UNLOGGED TABLE heart (time timestamptz, patient text, bpm bigint)")?;
        copy(&mut sql, "COPY heart FROM STDIN (FORMAT csv)", rows.as_bytes())?;

        let (packing, bytes) = timed(|| Ok(table.build_image(None, None)?))?;
        let table = client.oblivious(second, None)?.table("heart")?;
        Ok(Self { stores, table, plain, packing, bytes })
    }

    /// Gives the seconds that it takes.
    fn mirror(&self) -> Result<f64> {
        let (client, second) = (self.stores[0].owner.client(), self.stores[1].owner.address());
        Ok(timed(|| Ok(client.mirror("heart", second, &MirrorOptions::new().new_scope())?))?.0)
    }

    /// Times a query beside one store's reading every byte of the image: it compares each page with itself.
    fn race(&mut self, bench: &Bench, query: &Query<'_>, sql: &str) -> Result<[Samples; 2]> {
        let (expected, mut store) = (self.plain.answer(sql)?, self.stores[0].owner.sql());
        for store in &self.stores {
            store.database.admin().batch_execute("VACUUM tc_heart.pages")?;
        }
        store.batch_execute("SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off")?;
        store.batch_execute("SET max_parallel_workers_per_gather = 0")?;
        let scan =
            "SELECT count(*) FROM tc_heart.pages WHERE image = (SELECT max(id) FROM tc_heart.images) AND page >= page";
        let pages = Answer::of_sql(&mut store, "SELECT pages::int8 FROM tc_heart.images ORDER BY id DESC LIMIT 1")?;
        Answer::of_sql(&mut store, scan)?;
        Answer::of_query(&self.table, query)?.assert_agrees(&expected);
        let mut oblivious = || Answer::of_query(&self.table, query);
        bench.rivals([&mut oblivious, &mut || Answer::of_sql(&mut store, scan)], [&expected, &pages])
    }
}

fn expansion() -> Result<Samples> {
    let (keys, mut samples) = (Key::pair(1 << 20, 777, [[1; 16], [2; 16]]), Samples::new(Unit::Seconds));
    for _ in 0..25 {
        let (seconds, ours) = timed(|| Ok(keys[0].expand()))?;
        assert_eq!(ours.iter().zip(keys[1].expand()).map(|(a, b)| (a ^ b).count_ones()).sum::<u32>(), 1);
        samples.add(seconds);
    }
    Ok(samples)
}

pub fn run(bench: &mut Bench) -> Result {
    let statistics = |selection| {
        [Statistic::Count, Statistic::Avg, Statistic::Stddev]
            .into_iter()
            .fold(Query::new(selection), |q, s| q.measure("bpm", s))
    };
    let select = "count(bpm), avg(bpm)::float8, stddev(bpm)::float8 FROM heart";

    let mut month = Mirrored::load(1, bench.scaled(172_800))?;
    let mirroring = Samples::one(Unit::Seconds, month.mirror()?);
    let hourly = statistics(Selection::all()).every("1h".parse()?);
    let sql = format!("SELECT time_bucket('1 hour', time), {select} GROUP BY 1 ORDER BY 1");
    let times = month.race(bench, &hourly, &sql)?;
    bench.report(
        Row::within("Oblivious: 720 hourly buckets over 172,800 records, against a scan", times, None).limited(0.2),
    );
    month.stores[0].owner.client().table("heart")?.build_image(Some(Duration::from_secs(3600)), None)?;
    month.mirror()?;
    let times = month.race(bench, &hourly, &sql)?;
    bench.report(Row::within("Oblivious: those buckets from an image with a resolution of 1 hour", times, None));
    bench.report(Row::alone("Oblivious: mirroring 172,800 records", mirroring));
    drop(month);

    let windows = bench.scaled(10_000);
    let mut ward = Mirrored::load(100, windows)?;
    ward.mirror()?;
    let (from, to) = (after(windows as i64 / 7 * WINDOW), after((windows - windows / 9) as i64 * WINDOW));
    let range = statistics(Selection::all().tag("patient", ["p42"]).from(from).to(to));
    let times = ward.race(
        bench,
        &range,
        &format!("SELECT {select} WHERE patient = 'p42' AND time >= '{from}' AND time < '{to}'"),
    )?;
    bench.report(
        Row::within("Oblivious: a range of one stream among 1M records, against a scan", times, None).limited(0.1),
    );
    bench.report(Row::alone("Oblivious: the image of 1M records", Samples::one(Unit::Bytes, ward.bytes as f64)));
    bench.report(Row::alone("Oblivious: packing that image", Samples::one(Unit::Seconds, ward.packing)));
    bench.report(Row::alone("Oblivious: expanding a key to 2^20 outputs", expansion()?));
    Ok(())
}
