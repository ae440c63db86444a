//! Ways in which a read does less work. None changes an answer, or lets a change of the store through.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::twin::{Question, Twin};
use rand::{Rng, SeedableRng, distr::Alphanumeric, rngs::StdRng};
use timecrypt::Statistic::*;
use timecrypt::*;

fn by_minutes(every: &'static str, interval: &'static str, to: Option<i64>) -> Question {
    let question = Question::of("load", &[Count, Avg, Max]);
    Question { by: vec!["host"], every: Some((every, interval, "UTC")), to: to.map(minute), ..question }
}

#[test]
fn the_latest_buckets_are_those_of_the_whole_answer() {
    let mut twin = Twin::eventful().without_cache();
    twin.write(&rows("c", [-100_000, 3000]));
    for (every, interval) in [("10m", "10 min"), ("1h", "1 h"), ("1d", "1 day")] {
        for to in [None, Some(100_000), Some(5801), Some(1505), Some(30), Some(-200_000)] {
            let question = by_minutes(every, interval, to);
            let all = twin.check(&question).rows;
            let buckets: Vec<_> = all.chunk_by(|a, b| a.time == b.time).collect();
            for count in [0, 1, 3, 40, usize::MAX] {
                let latest = twin.table.query(&question.query().latest(count)).unwrap();
                assert_eq!(
                    latest.rows,
                    buckets[buckets.len().saturating_sub(count)..].concat(),
                    "{every} {to:?} {count}"
                );
            }
        }
    }

    let query = by_minutes("10m", "10 min", Some(3050)).query();
    let [all, latest] = [query.clone(), query.clone().latest(2)].map(|query| twin.table.query(&query).unwrap().read);
    assert!(20 * latest.chunks < 2 * all.chunks, "{latest:?} {all:?}");
    // Earlier buckets must not move up in their place.
    twin.store_does(&format!("DELETE FROM $.chunks WHERE time = '{}'", minute(3000)));
    assert_eq!(kind(twin.table.query(&query.latest(2))), Some(ErrorKind::Unverified));
}

fn scan_where(twin: &Twin, selection: &Selection, order: Order, condition: &str) -> Result<Vec<(Timestamp, String)>> {
    let snapshot = twin.store.owner.client().snapshot();
    let mut scan = snapshot.scan_where(&twin.table, selection, &["load", "bytes"], order, &condition.parse()?)?;
    let mut found = Vec::new();
    while let Some(row) = scan.next_row()? {
        found.push((row.time(), row.stream().tag("host").to_string()));
    }
    Ok(found)
}

#[test]
fn a_scan_with_a_condition_has_the_rows_that_meet_it() {
    let mut twin = Twin::eventful();
    twin.write(&[
        (minute(7), vec!["a".into(), Value::Null, 0.into()]),
        (minute(8), vec!["a".into(), f64::NAN.into(), Value::Null]),
    ]);
    let (pending, mut spool) = (rows("p", 0..300), twin.spool(&rows("p", 0..300)));
    twin.insert_plain(&pending);
    let mark = spool.mark();
    let selection = Selection::all().from(minute(5)).with_pending(&spool, mark);
    for condition in ["load > 260", "load <= 25 and bytes <> 98", "bytes = 0", "bytes >= 0", "load < 0"] {
        let sql = format!("SELECT time, host FROM plain WHERE time >= '{}' AND {condition} ORDER BY 1, 2", minute(5));
        let of_row = |row: &postgres::Row| {
            let since = row.get::<_, std::time::SystemTime>(0).duration_since(std::time::UNIX_EPOCH).unwrap();
            (Timestamp::from_micros(since.as_micros() as i64), row.get(1))
        };
        let expected: Vec<(Timestamp, String)> = twin.plain.query(&sql, &[]).unwrap().iter().map(of_row).collect();
        assert_eq!(expected.is_empty(), condition == "load < 0");
        for order in [Order::Any, Order::Ascending, Order::Descending] {
            let mut found = scan_where(&twin, &selection, order, condition).unwrap();
            assert!(order != Order::Ascending || found.is_sorted_by_key(|row| row.0));
            found.sort();
            assert_eq!(found, expected, "{condition} {order:?}");
        }
    }
    let snapshot = twin.store.owner.client().snapshot();
    let unlisted = snapshot.scan_where(&twin.table, &selection, &["load"], Order::Any, &"bytes > 1".parse().unwrap());
    assert_eq!(kind(unlisted), Some(ErrorKind::Usage));
}

#[test]
fn a_store_cannot_make_a_record_fail_a_condition() {
    let mut twin = Twin::new(spec()).without_cache();
    twin.write(&[row("a", 0, 1), row("a", 60, 1000), row("a", 120, 1)]);
    let scan = |twin: &Twin, order| scan_where(twin, &Selection::all(), order, "load > 100");
    assert_eq!(scan(&twin, Order::Any).unwrap(), [(minute(60), "a".into())]);
    assert_eq!(scan(&twin, Order::Latest).unwrap(), []);
    twin.save("good");
    for sql in [
        "UPDATE $.chunks SET load = (SELECT load FROM $.chunks WHERE seq = 1) WHERE seq = 2",
        "UPDATE $.chunks SET load = NULL WHERE seq = 2",
        "DELETE FROM $.chunks WHERE seq = 2",
        // Of a record that fails the condition. Silence would tell the store so.
        "UPDATE $.chunks SET rows = set_byte(rows, 3, get_byte(rows, 3) # 1) WHERE seq = 1",
    ] {
        twin.store_does(sql);
        assert_eq!(kind(scan(&twin, Order::Any)), Some(ErrorKind::Unverified), "{sql}");
        twin.restore("good");
    }
}

#[test]
fn many_buckets_come_in_slices_that_miss_nothing() {
    let mut twin = Twin::new(spec());
    twin.write(&[rows("a", (0..90_000).step_by(50)), rows("b", (20_000..70_000).step_by(70))].concat());
    twin.table.refresh_rollups().unwrap();
    twin.write(&rows("a", [7, 30_000, 30_001, 89_000]));
    for (every, interval) in [("1h", "1 h"), ("3h", "3 h")] {
        assert_eq!(twin.check(&by_minutes(every, interval, None)).read.requests, 1);
        twin.check(&Question { from: Some(minute(95)), ..by_minutes(every, interval, Some(80_007)) });
    }
    twin.store_does(&format!("DELETE FROM $.digests WHERE time = '{}'", minute(60_000)));
    let hourly = Question { every: Some(("1h", "1 h", "UTC")), ..totals() };
    assert_eq!(kind(twin.table.query(&hourly.query())), Some(ErrorKind::Unverified));
}

#[test]
fn kept_plans_follow_new_partitions_columns_and_privileges() {
    let mut twin = Twin::new(spec());
    // The first and the last partition come first, so the bounds of the plans stay the same.
    for minutes in [[0, 2_000_000], [1_000_000, 1_500_000]] {
        twin.write(&rows("a", minutes));
        twin.check_all();
    }
    twin.add_column(&Column::field("more", Kind::Integer));
    twin.write(&[(minute(5), vec!["a".into(), Value::Null, Value::Null, 5.into()])]);
    twin.check(&Question::of("more", &[Sum]));
    twin.check_all();

    let role = twin.store.owner.role.clone();
    twin.store_does(&format!("REVOKE SELECT ON $.heads FROM {role}"));
    crate::sharing::refusal(twin.table.query(&totals().query()), ErrorKind::NotGranted);
}

#[test]
fn streams_are_found_by_tag_as_they_are_added() {
    let mut twin = Twin::new(spec());
    let elsewhere = twin.store.owner.client().table("t").unwrap();
    let listed = ["h3", "h40", "h3", "nobody"].map(Value::from).into_iter().chain([Value::Null]);
    let question = Question { only: Some(("host", listed.collect())), ..totals() };
    for (hosts, found) in [(0..30, 1), (30..60, 2)] {
        twin.write(&hosts.map(|n| row(&format!("h{n}"), n, n)).collect::<Vec<_>>());
        assert_eq!(twin.check_on(&elsewhere, &question).rows.len(), found);
    }
    twin.write(&[(minute(0), vec![Value::Null, 1.0.into(), 1.into()])]);
    assert_eq!(twin.check_on(&elsewhere, &question).rows.len(), 3);
}

#[test]
fn a_reply_that_outgrows_the_stores_memory_is_whole() {
    let mut twin = Twin::new(TableSpec::new("t", [Column::time("time"), Column::field("note", Kind::Text)]));
    let mut random = StdRng::seed_from_u64(1);
    let note: String = (0..1 << 20).map(|_| char::from(random.sample(Alphanumeric))).collect();
    twin.write(&(0..40).map(|hour| (minute(60 * hour), vec![note.clone().into()])).collect::<Vec<_>>());
    assert!(twin.check(&Question::of("note", &[Count])).read.bytes > 40 << 20);
}
