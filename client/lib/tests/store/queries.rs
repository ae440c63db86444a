//! Queries that random histories do not ask.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::twin::{Question, Twin, at};
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::jiff::tz::TimeZone;
use timecrypt::*;

/// Each row of an answer as text.
fn lines(table: &Table, query: &Query) -> Vec<String> {
    let line = |row: &AnswerRow| {
        let cells = row.time.map(Value::Time).into_iter().chain(row.values.iter().cloned());
        cells.map(|cell| cell.to_string()).collect::<Vec<_>>().join(",")
    };
    table.query(query).unwrap().rows.iter().map(line).collect()
}

#[test]
fn first_and_last_skip_nulls_and_first_row_and_last_row_do_not() {
    let mut twin = Twin::new(spec());
    let null = |minutes| (minute(minutes), vec!["a".into(), Value::Null, Value::Null]);
    twin.write(&[row("a", 70, 2), row("b", 130, 3), null(200), row("a", 1500, 9)]);
    twin.write(&[null(0), row("b", 10, 1)]);
    twin.write_to_tail(&[row("a", 1600, 8)]);
    let query = |selection| {
        [First, Last, FirstRow, LastRow].into_iter().fold(Query::new(selection), |q, s| q.measure("bytes", s))
    };
    assert_eq!(lines(&twin.table, &query(Selection::all())), ["1,8,,8"]);
    assert_eq!(
        lines(&twin.table, &query(Selection::all()).every("1d".parse().unwrap())),
        ["2024-03-01T00:00:00Z,1,3,,", "2024-03-02T00:00:00Z,9,8,9,8"]
    );
    assert_eq!(lines(&twin.table, &query(Selection::all().from(minute(11)).to(minute(131)))), ["2,3,2,3"]);
    assert_eq!(lines(&twin.table, &query(Selection::all().from(minute(131)).to(minute(300)))), [",,,"]);
}

#[test]
fn an_hour_that_the_clocks_repeat_is_a_bucket_of_its_own() {
    let mut twin = Twin::new(spec().window(Duration::from_secs(600)));
    let start = (at("2024-10-26T22:00:00Z").micros() - minute(0).micros()) / 60_000_000;
    twin.write(&rows("a", start..start + 26 * 60));
    let counts = |width: &str, hours: i64| {
        let buckets = width.parse::<Buckets>().unwrap().in_zone(TimeZone::get("Europe/Berlin").unwrap());
        let selection = Selection::all().to(minute(start + 60 * hours));
        lines(&twin.table, &Query::new(selection).measure("time", Count).every(buckets))
    };
    let hours = ["26T22", "26T23", "27T00", "27T01", "27T02"].map(|hour| format!("2024-10-{hour}:00:00Z,60"));
    assert_eq!(counts("1h", 5), hours);
    assert_eq!(counts("1d", 26), ["2024-10-26T22:00:00Z,1500", "2024-10-27T23:00:00Z,60"]);
}

#[test]
fn a_query_is_one_statement_and_whole_days_come_from_rollups() {
    let mut twin = Twin::eventful();
    twin.table.maintain().unwrap();
    let (proxy, table) = twin.behind_proxy();
    let ragged = Question { from: Some(minute(7)), to: Some(minute(5000)), ..Question::of("load", &[Avg, Max]) };
    for every in
        [None, Some(("1h", "1 h", "UTC")), Some(("1d", "1 day", "Asia/Kathmandu")), Some(("1mo", "1 month", "UTC"))]
    {
        let before = proxy.statements();
        twin.check_on(&table, &Question { every, ..ragged.clone() });
        // Beside it are the start of its snapshot, and the end of this one and maybe of the last.
        assert!(proxy.statements() - before <= 4, "{every:?}");
    }
    let read = twin.check_on(&table, &Question { every: Some(("1d", "1 day", "UTC")), ..totals() }).read;
    // A record that is alone in its day and chain stands for itself.
    assert!(read.rollups > 0 && (read.digests, read.chunks) == (2, 0), "{read:?}");
}

#[test]
fn a_scan_steps_over_gaps_from_the_first_year_to_the_last() {
    let mut twin = Twin::new(spec().window(Duration::from_secs(1)));
    let (first, last) = (Timestamp::STORABLE.start, Timestamp::from_micros(Timestamp::STORABLE.end.micros() - 1));
    let times = [first, at("1900-01-01T00:00:00Z"), Timestamp::from_micros(-1), minute(0), last];
    twin.write(&times.map(|time| (time, row("a", 0, 1).1)));
    twin.table.refresh_rollups().unwrap();
    twin.check_all();
    twin.check(&Question { to: Some(at("1950-01-01T00:00:00Z")), every: Some(("1y", "1 year", "UTC")), ..totals() });
    for order in [Order::Any, Order::Ascending, Order::Descending] {
        let (mut scan, mut count) = (twin.table.scan(&Selection::all(), &[], order).unwrap(), 0);
        while scan.next_row().unwrap().is_some() {
            count += 1;
        }
        assert!(count == 5 && scan.read().requests <= 6, "{order:?}: {:?}", scan.read());
    }
}

#[test]
fn a_snapshot_does_not_see_later_writes_or_mistake_them_for_tampering() {
    let mut twin = Twin::eventful();
    let snapshot = twin.store.owner.client().snapshot();
    let before = snapshot.query(&twin.table, &totals().query()).unwrap().rows;
    twin.write(&[row("a", 3, 1), row("c", 3, 1)]);
    twin.table.compact(Due::All).unwrap();
    assert_ne!(twin.check(&totals()).rows, before);
    assert_eq!(snapshot.query(&twin.table, &totals().query()).unwrap().rows, before);
}

#[test]
fn a_question_that_makes_no_sense_says_so() {
    let twin = Twin::new(spec());
    let all = || Query::new(Selection::all());
    let cases = [
        (all().measure("nothing", Sum), ErrorKind::NotFound),
        (all().measure("host", Count), ErrorKind::Usage),
        (all().measure("time", Sum), ErrorKind::Usage),
        (all().by("load"), ErrorKind::Usage),
        (Query::new(Selection::all().tag("host", [1_i64])), ErrorKind::BadValue),
    ];
    for (query, expected) in cases {
        assert_eq!(kind(twin.table.query(&query)), Some(expected));
    }
    assert_eq!(lines(&twin.table, &all().measure("load", Count).measure("load", Avg)), ["0,"]);
}

#[test]
fn a_new_column_leaves_the_rollups_as_they_were() {
    let mut twin = Twin::eventful().without_cache();
    twin.table.maintain().unwrap();
    let daily = Question { every: Some(("1d", "1 day", "UTC")), ..totals() };
    let before = twin.check(&daily).read;
    for name in ["one", "two"] {
        twin.add_column(&Column::field(name, Kind::Float8));
        let after = twin.check(&daily).read;
        assert_eq!((after.rollups, after.digests), (before.rollups, before.digests));
    }
    twin.write(&[(minute(9000), vec!["a".into(), 1.5.into(), 2.into(), 3.5.into(), 4.5.into()])]);
    twin.table.refresh_rollups().unwrap();
    twin.check(&Question { measures: vec![("two".into(), Sum), ("bytes".into(), Sum)], ..daily });
}
