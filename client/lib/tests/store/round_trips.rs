//! A store may be far away, so a query waits for it once and a commit once or twice.

use crate::scene::{minute, rows, totals};
use crate::sharing::hours_of;
use crate::twin::Twin;
use std::time::Duration;
use timecrypt::*;

#[test]
fn a_query_takes_one_round_trip_and_a_commit_two() {
    let twin = Twin::eventful();
    let (proxy, table) = twin.behind_proxy();
    // A busy machine can only add to the count.
    let least = |work: &mut dyn FnMut(i64)| {
        let count = |attempt| {
            let before = proxy.round_trips();
            work(attempt);
            proxy.round_trips() - before
        };
        (0..3).map(count).min().unwrap()
    };
    let many: Vec<_> = (0..300).map(|host| format!("host {host}")).collect();
    let many: Vec<_> = many.iter().map(String::as_str).collect();
    table.write(&mut twin.spool(&hours_of(&many, 0..2))).unwrap();
    proxy.delay(Duration::from_millis(250));

    let hourly = Query::new(Selection::all().from(minute(70)).to(minute(5810))).measure("load", Statistic::Max);
    for query in [totals().query(), hourly.clone(), hourly.every("1h".parse().unwrap())] {
        assert_eq!(least(&mut |_| drop(table.query(&query).unwrap())), 1, "{query:?}");
    }
    let scan = |selection: Selection<'_>, order| {
        least(&mut |_| {
            let mut scan = table.scan(&selection.clone().tag("host", ["a"]), &["load"], order).unwrap();
            while scan.next_row().unwrap().is_some() {}
        })
    };
    assert_eq!(scan(Selection::all(), Order::Any), 1);
    assert_eq!(scan(Selection::all().from(minute(0)).to(minute(6000)), Order::Ascending), 1);
    // Without bounds, the heads say where to start.
    assert_eq!([Order::Descending, Order::Latest].map(|order| scan(Selection::all(), order)), [2, 2]);

    let (tail, write) = (WriteOptions::new().tail(), |rows: Vec<_>, options| {
        table.write_with(&mut twin.spool(&rows), options).unwrap();
    });
    let digests = WriteOptions::new();
    assert_eq!(least(&mut |n| write(rows(&format!("new {n}"), [0]), &tail)), 2);
    assert_eq!(least(&mut |n| write(hours_of(&many, 2 + n..3 + n), &digests)), 2);
    assert_eq!(least(&mut |n| write(hours_of(&many, 9 + n..10 + n), &tail)), 1);
    assert_eq!(least(&mut |n| write(rows("a", [7000 + n]), &tail)), 1);
    assert_eq!(least(&mut |_| drop(table.query(&totals().query()).unwrap())), 1, "with a feed");
}
