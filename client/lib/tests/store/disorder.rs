//! Writing in the worst order, or without a journal, leaves few spans and little more to read.

use crate::scene::{rows, spec};
use crate::twin::{Question, Row, Twin};
use timecrypt::Statistic::*;
use timecrypt::*;

/// The rows that the store reads, and the values that the client opens, for some questions.
fn work(twin: &mut Twin) -> [u64; 3] {
    twin.table.maintain().unwrap();
    let whole = Question::of("bytes", &[Count, Sum, Max]);
    [whole.clone(), whole.per("1d"), whole.per("1h").during(20..68)].map(|question| {
        let read = twin.check(&question).read;
        read.rollups + read.digests + read.extremes + read.summaries + read.chunks
    })
}

/// Has `write` add each batch, and compares with the same rows written at once.
fn compare_with_order(batches: Vec<Vec<Row>>, write: impl Fn(&Twin, &mut Spool)) {
    let (mut twin, mut ordered) = (Twin::new(spec()), Twin::new(spec()));
    for (number, batch) in batches.iter().enumerate() {
        write(&twin, &mut twin.spool(batch));
        assert!(number % 7 > 0 || twin.most_spans() <= 32, "after {number} batches");
    }
    assert!(twin.most_spans() <= 32);
    twin.insert_plain(&batches.concat());
    ordered.write(&batches.concat());
    let (work, least) = (work(&mut twin), work(&mut ordered));
    // Each span has a tree of its own, with digests and extremes at its top.
    let tops = 2 * twin.most_spans() as u64;
    assert!(work.iter().zip(least).all(|(&work, least)| work <= 2 * least + tops), "{work:?} against {least:?}");
}

#[test]
fn a_newest_first_backfill_of_2000_days() {
    let days = (0..2000).rev().map(|day| rows("a", [1440 * day + 10, 1440 * day + 700]));
    compare_with_order(days.collect(), |twin, spool| assert_eq!(twin.table.write(spool).unwrap().rows, 2));
}

#[test]
fn one_row_from_each_of_5000_processes_without_a_journal() {
    // They share a connection, since making one costs more than the write.
    let connected = std::cell::OnceCell::new();
    compare_with_order((0..5000).map(|n| rows("a", [2 * n])).collect(), |twin, spool| {
        let owner = &twin.store.owner;
        let client = connected
            .get_or_init(|| owner.client())
            .with_home(Home::open(owner.home()).unwrap().with_private_journal());
        client.table("t").unwrap().write(spool).unwrap();
    });
}

#[test]
#[ignore = "it takes TimescaleDB"]
fn rows_that_are_years_apart_share_partitions_needs_extension() {
    let mut twin = Twin::new(crate::scene::spec());
    twin.write(&crate::scene::rows("a", (0..300).map(|year| year * 365 * 24 * 60)));
    twin.table.maintain().unwrap();
    twin.check_all();
    assert_eq!(twin.store_says("SELECT count(*) < 100 FROM timescaledb_information.chunks"), "t");
}
