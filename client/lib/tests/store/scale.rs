//! Sizes past which the library and the store split their work.

use crate::scene::{minute, row, rows, spec, totals};
use crate::twin::{Question, Twin};
use timecrypt::Statistic::*;
use timecrypt::*;

#[test]
fn more_streams_than_one_group_holds() {
    let mut twin = Twin::new(spec());
    twin.write(&(0..2100).flat_map(|n| [0, 90].map(|at| row(&format!("host {n}"), at, n + at))).collect::<Vec<_>>());
    let new_machine = twin.store.owner.on_new_machine();
    let table = new_machine.client().table("t").unwrap();
    assert_eq!(twin.check_on(&table, &totals()).rows.len(), 2100);
    twin.check_on(&table, &Question { to: Some(minute(60)), ..Question::of("load", &[Avg, Max]) });
    for order in [Order::Any, Order::Descending, Order::Latest] {
        twin.check_scan(&table, &Question::default(), order);
    }
}

#[test]
fn more_points_in_a_window_than_one_record_holds() {
    let mut twin = Twin::new(spec());
    // Equal timestamps straddle the border between the records.
    let point = |n: i64| (Timestamp::from_micros(minute(0).micros() + n / 7), row("a", 0, n % 1000).1);
    let points: Vec<_> = (0..70_000).map(point).collect();
    twin.write(&points);
    assert_eq!(twin.store_says("SELECT count(*) FROM $.digests"), "2");
    twin.check(&Question::of("load", &[Count, Sum, Variance, Max]));
    twin.check_scan(&twin.table.clone(), &Question::default(), Order::Latest);
    let again = twin.table.write_with(&mut twin.spool(&points), &WriteOptions::new().existing(Existing::Skip));
    assert_eq!(again.unwrap().skipped, 70_000);
}

#[test]
fn spans_stay_few_in_a_newest_first_backfill() {
    let mut twin = Twin::new(spec());
    for batch in (0..80).rev() {
        twin.write(&rows("a", [120 * batch, 120 * batch + 60]));
        let spans = twin.most_spans();
        assert!(spans <= 24, "{spans} spans");
    }
    twin.check_all();
}

#[test]
fn a_writer_bounds_its_own_tail() {
    let mut twin = Twin::new(spec());
    for batch in 0..6 {
        twin.write_to_tail(&rows("a", (60 * batch..60 * batch + 60).map(|hour| 60 * hour)));
    }
    assert_eq!(
        timecrypt_testkit::text(
            &mut twin.store.owner.sql(),
            "SELECT records || ' ' || tail_records FROM timecrypt.tables"
        ),
        "360 60"
    );
    twin.check_all();
}
