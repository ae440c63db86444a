//! What readers get from their views, and what they are refused.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::sharing::*;
use crate::twin::{Question, Twin, at};
use rand::prelude::*;
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::*;

const DOCTOR: &str = r#""where": {"host": ["a"]}, "fields": ["bytes"], "resolution": "2h", "stats": ["count", "avg"]"#;

fn every_two_hours() -> Question {
    Question { every: Some(("2h", "2 h", "UTC")), ..hourly() }
}

#[test]
fn a_view_of_points_has_its_streams_and_range_and_says_what_it_clipped() {
    let mut twin = Twin::eventful();
    let table = twin.reader("v", &format!(r#""where": {{"host": "a"}}, {}"#, during(10..97))).table();
    assert_eq!(table.streams().iter().map(ToString::to_string).collect::<Vec<_>>(), ["host=a"]);

    let all = Question { by: vec!["host"], ..Question::of("load", &[Count, Avg, Variance, Min, Max]) };
    let fine = Question { every: Some(("10m", "10 min", "UTC")), ..all.clone() };
    for question in [all, fine, daily()] {
        let notes = twin.check_as(&table, &question.during(0..100), &question.during(10..97).of_hosts(&["a"]));
        assert_eq!(notes, [Note::Clipped(vec![hour(0)..hour(10), hour(97)..hour(100)])]);
    }
    let ragged = Question { from: Some(minute(625)), to: Some(minute(1502)), ..totals() };
    assert_eq!(twin.check_as(&table, &ragged, &ragged.of_hosts(&["a"])), []);
    for outside in [hourly().of_hosts(&["b"]), hourly().during(0..10)] {
        assert_eq!(table.query(&outside.query()).unwrap().rows, []);
    }
    for order in [Order::Any, Order::Ascending, Order::Descending, Order::Latest] {
        let rows = twin.scan(&table, &Selection::all(), order).unwrap();
        twin.compare_rows(&Question::default().during(10..97).of_hosts(&["a"]), order, &rows).unwrap();
    }
    assert_eq!(kind(table.write(&mut twin.spool(&rows("a", 700..701)))), NOT_GRANTED);
    assert_eq!(kind(table.create_view(&policy("mine", ""))), NOT_GRANTED);
}

#[test]
fn a_view_with_a_resolution_answers_whole_buckets_and_refuses_the_rest() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..60);
    let table = twin.reader("doctor", &format!("{DOCTOR}, {}", during(4..52))).table();
    let average = Question { measures: vec![("bytes".into(), Avg)], ..every_two_hours() };
    for question in [every_two_hours(), average, daily(), totals()] {
        twin.check_as(&table, &question, &question.during(4..52).of_hosts(&["a"]));
    }
    // A time filter takes the whole buckets that start in it.
    let ragged = Question { from: Some(minute(6 * 60 + 1)), to: Some(minute(12 * 60 + 1)), ..every_two_hours() };
    assert_eq!(twin.check_as(&table, &ragged, &every_two_hours().during(8..14).of_hosts(&["a"])), []);

    let with = |field, statistic| Question { measures: vec![(String::from(field), statistic)], ..daily() };
    let refused = [
        (hourly(), "only per 2h"),
        (Question { every: Some(("3h", "3 h", "UTC")), ..hourly() }, "only per 2h"),
        (Question { every: Some(("1d", "1 day", "Asia/Kolkata")), ..hourly() }, "only per 2h"),
        (with("load", Avg), "does not have t.load"),
        (with("bytes", Max), "does not allow min, max"),
        (with("bytes", Stddev), "does not allow variance"),
    ];
    for (question, why) in refused {
        let text = refusal(table.query(&question.query()), ErrorKind::NotGranted);
        assert_has(&text, why);
        assert_has(&text, r#"View "doctor" allows count, sum, avg of bytes per 2h from 2024-03-01T04:00:00Z"#);
    }
    assert_has(
        &refusal(table.scan(&Selection::all(), &["bytes"], Order::Any), ErrorKind::NotGranted),
        "needs its rows",
    );
    assert_eq!(table.readable_columns().iter().map(|c| c.name.as_str()).collect::<Vec<_>>(), ["time", "host", "bytes"]);
}

#[test]
fn statistics_are_granted_apart_from_each_other_and_from_points() {
    let mut twin = Twin::with_hours(&["a"], 0..30);
    let cases: [(&str, &[Statistic], Statistic); 3] =
        [("max", &[Min, Max], Count), ("stddev", &[Count, Avg, Stddev], Min), ("sum", &[Sum], Variance)];
    for (resolution, (granted, open, closed)) in ["null", r#""1h""#].into_iter().flat_map(|r| cases.map(|c| (r, c))) {
        let members = format!(r#""stats": ["{granted}"], "resolution": {resolution}"#);
        let table = twin.reader(&format!("{granted} {}", resolution.trim_matches('"')), &members).table();
        twin.check_on(&table, &Question { every: hourly().every, ..Question::of("load", open).during(0..29) });
        assert_eq!(kind(table.query(&Question::of("load", &[closed]).query())), NOT_GRANTED);
        assert_eq!(kind(table.scan(&Selection::all(), &["load"], Order::Any)), NOT_GRANTED);
    }

    let table = twin.reader("windows", r#""stats": ["count"]"#).table();
    twin.write_to_tail(&rows("a", 1800..1803));
    assert_eq!(twin.check_as(&table, &totals(), &totals().during(0..30)), [Note::Uncompacted(hour(30))]);
    twin.table.compact(Due::All).unwrap();
    assert_eq!(twin.check_on(&table, &totals()).notes, []);
}

#[test]
fn several_views_of_one_reader_add_up_and_count_nothing_twice() {
    let mut twin = Twin::with_hours(&["a", "b", "c"], 0..73);
    let reader =
        twin.reader("days", &format!(r#""where": {{"host": ["a", "b"]}}, "resolution": "1d", {}"#, during(0..72)));
    let more = [
        ("hours", format!(r#""where": {{"host": "a"}}, "resolution": "1h", {}"#, during(24..48))),
        ("workout", format!(r#""where": {{"host": "b"}}, {}"#, during(5..9))),
        ("longer", format!(r#""where": {{"host": "b"}}, {}"#, during(7..50))),
    ];
    let table = reader.table();
    for (name, members) in more {
        twin.view(name, &members);
        twin.table.grant(name, &reader.key.into(), Leaks::Accept).unwrap();
    }
    for question in [daily(), totals(), Question { by: vec![], ..daily() }, Question::of("load", &[Min, Stddev])] {
        twin.check_as(&table, &question, &question.during(0..72).of_hosts(&["a", "b"]));
    }
    twin.check_as(&table, &hourly().of_hosts(&["a"]), &hourly().during(24..48).of_hosts(&["a"]));
    twin.check_as(&table, &hourly().of_hosts(&["b"]), &hourly().during(5..50).of_hosts(&["b"]));
    let scanned = twin.scan(&table, &Selection::all(), Order::Ascending).unwrap();
    twin.compare_rows(&Question::default().during(5..50).of_hosts(&["b"]), Order::Ascending, &scanned).unwrap();
    assert_eq!(table.views().unwrap().len(), 4);
}

#[test]
fn fields_of_two_views_are_read_together() {
    let mut twin = Twin::with_hours(&["a"], 0..12);
    let reader = twin.reader("load", &format!(r#""fields": ["load"], "by": "host", {}"#, during(0..8)));
    assert_eq!(kind(twin.scan(&reader.table(), &Selection::all(), Order::Any)), NOT_GRANTED);
    twin.view("bytes", &format!(r#""fields": ["bytes"], "by": "host", {}"#, during(4..12)));
    twin.grant("bytes", &reader).unwrap();
    let scanned = twin.scan(&reader.table(), &Selection::all(), Order::Descending).unwrap();
    twin.compare_rows(&Question::default().during(4..8), Order::Descending, &scanned).unwrap();
}

#[test]
fn calendar_days_and_months_follow_both_changes_of_the_clocks() {
    let mut twin = Twin::new(spec());
    let around = |time| {
        let middle = (at(time).micros() - minute(0).micros()) / 60_000_000;
        rows("a", (middle - 3 * 1440..middle + 7 * 1440).step_by(50))
    };
    twin.write(&around("2024-03-31T01:00:00Z"));
    let zone = r#""timezone": "Europe/Berlin", "from": "2024-03-01""#;
    let days = twin.reader("days", &format!(r#""resolution": "1d", {zone}"#)).table();
    let months = twin.reader("months", &format!(r#""resolution": "1mo", {zone}"#)).table();
    twin.write(&around("2024-10-27T01:00:00Z"));

    let by = |every, interval, zone| Question {
        every: Some((every, interval, zone)),
        to: Some(at("2024-10-31T23:00:00Z")),
        ..Question::of("bytes", &[Count, Sum, Max])
    };
    let (day, month) = (by("1d", "1 day", "Europe/Berlin"), by("1mo", "1 month", "Europe/Berlin"));
    let starts: Vec<_> = twin.check_on(&days, &day).rows.iter().map(|row| row.time.unwrap().micros()).collect();
    for hours in [23, 25] {
        assert!(starts.windows(2).any(|pair| pair[1] - pair[0] == hours * 3_600_000_000));
    }
    let year = by("1y", "1 year", "Europe/Berlin");
    for (table, closed) in [(&days, "2024-11-02T23:00:00Z"), (&months, "2024-10-31T23:00:00Z")] {
        assert_eq!(twin.check_on(table, &month).rows.len(), 3);
        twin.check_as(
            table,
            &Question { to: None, ..year.clone() },
            &Question { to: Some(at(closed)), ..year.clone() },
        );
        assert_eq!(kind(table.query(&by("1mo", "1 month", "UTC").query())), NOT_GRANTED);
    }
    for finer in [day, by("1w", "1 week", "Europe/Berlin")] {
        assert_eq!(kind(months.query(&finer.query())), NOT_GRANTED);
    }
}

#[test]
fn a_view_takes_in_future_streams_and_fields() {
    let mut twin = Twin::new(spec());
    let readers = [("points", "null"), ("hours", r#""1h""#)].map(|(name, resolution)| {
        twin.reader(name, &format!(r#""where": {{"host": ["a", "c"]}}, "resolution": {resolution}"#)).table()
    });
    let named = twin.reader("named", r#""fields": ["bytes"], "by": "host""#).table();
    twin.write(&hours_of(&["a", "b"], 0..4));
    twin.add_column(&Column::field("errors", Kind::Integer));
    let mut wider = hours_of(&["a", "b", "c"], 4..9);
    wider.iter_mut().zip(0_i64..).for_each(|((_, values), n)| values.push(n.into()));
    twin.write(&wider);

    let errors = Question { every: hourly().every, by: vec!["host"], ..Question::of("errors", &[Count, Sum, Max]) };
    for table in &readers {
        twin.check_as(table, &hourly().during(0..8), &hourly().during(0..8).of_hosts(&["a", "c"]));
        twin.check_as(table, &errors.during(4..8), &errors.during(4..8).of_hosts(&["a", "c"]));
        let overall = Question::of("errors", &[Count, Sum]).during(0..8);
        twin.check_as(table, &overall, &overall.of_hosts(&["a", "c"]));
    }
    twin.check_on(&named, &hourly());
    assert_eq!(kind(named.query(&errors.query())), NOT_GRANTED);
}

#[test]
fn bounds_are_rounded_inward_and_an_empty_view_is_refused() {
    let mut twin = Twin::with_hours(&["a"], 0..12);
    let bounds = |from, to| format!(r#""from": "{}", "to": "{}""#, minute(from), minute(to));
    for (name, resolution, hours) in [("points", "null", 1..9), ("buckets", r#""2h""#, 2..8)] {
        let members = format!(r#"{}, "resolution": {resolution}"#, bounds(1, 599));
        let notes = twin.view(name, &members).join("; ");
        assert_has(&notes, &format!(r#""from" is rounded inward to {}"#, hour(hours.start)));
        assert_has(&notes, &format!(r#""to" is rounded inward to {}"#, hour(hours.end)));
        twin.check_as(&twin.reader(name, &members).table(), &totals(), &totals().during(hours));
    }
    assert_has(&twin.view("avg", r#""resolution": "1h", "stats": ["avg"]"#)[0], "also open count, sum");

    let entries = twin.store_says("SELECT count(*) FROM $.directory");
    let bad = [
        (bounds(10, 110), "would be empty"),
        (bounds(120, 60), "would be empty"),
        (format!(r#"{}, "resolution": "1d""#, during(1..47)), "would be empty"),
        (r#""fields": []"#.into(), "would be empty"),
        (r#""stats": []"#.into(), "would be empty"),
        (r#""where": {"host": []}"#.into(), "no stream can match"),
        (r#""where": {"load": [1]}"#.into(), "not a tag"),
        (r#""resolution": "10m""#.into(), "too fine"),
        (r#""resolution": "1h", "stats": ["points"]"#.into(), "cannot have points"),
        (r#""resolution": "1d", "timezone": "Mars/Olympus""#.into(), "no time zone"),
        (r#""resolutoin": "1d""#.into(), "no key"),
    ];
    for (members, why) in bad {
        let policy = format!(r#"{{"name": "bad", "table": "t", {members}}}"#).parse::<Policy>();
        assert_has(&refusal(policy.and_then(|policy| twin.table.create_view(&policy)), ErrorKind::Usage), why);
    }
    assert_eq!(kind(twin.table.create_view(&policy("points", ""))), Some(ErrorKind::AlreadyExists));
    assert_eq!(kind(twin.table.create_view(&policy("bad", r#""fields": ["nope"]"#))), Some(ErrorKind::NotFound));
    assert_eq!(twin.store_says("SELECT count(*) FROM $.directory"), entries);
}

#[test]
fn a_value_that_digests_leave_out_is_an_error_without_points() {
    let mut twin = Twin::with_hours(&["a"], 0..6);
    twin.write(&[(minute(130), vec!["a".into(), f64::INFINITY.into(), 1_i64.into()])]);
    let table = twin.reader("v", r#""resolution": "1h""#).table();
    let average = Question::of("load", &[Avg]);
    twin.check_on(&table, &average.during(0..5));
    // Only the extremes show which value it is.
    let sums = twin.reader("sums", r#""resolution": "1h", "stats": ["avg"]"#).table();
    assert_has(&refusal(sums.query(&average.during(0..5).query()), ErrorKind::NotGranted), "infinite");
    twin.check_on(&table, &average.during(3..5));
    twin.check_on(&table, &Question::of("load", &[Count, Max]).during(0..5));
}

#[test]
fn revoking_ends_one_grant_and_rekeying_moves_the_past() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..6);
    let (gone, stays) = (twin.reader("v", r#""where": {"host": "a"}"#), twin.guest(Access::Read));
    assert_eq!(kind(stays.open()), NOT_GRANTED);
    twin.grant("v", &stays).unwrap();
    let tables = [stays.table(), twin.reader("hours", r#""resolution": "1h""#).table()];
    let (open, a) = (gone.table(), format!("stream = {}", twin.stream("a")));

    twin.table.revoke("v", &gone.key.into()).unwrap();
    assert_eq!(kind(twin.table.revoke("v", &gone.key.into())), Some(ErrorKind::NotFound));
    twin.write(&hours_of(&["a", "b"], 6..9));
    assert_has(&refusal(open.query(&totals().query()), ErrorKind::NotGranted), "revoked");
    assert_eq!(kind(gone.open()), NOT_GRANTED);
    let grants = twin.table.views().unwrap().remove(0).grants;
    assert_eq!(
        grants.iter().map(|g| (g.reader, g.is_revoked)).collect::<Vec<_>>(),
        [(stays.key, false), (gone.key, true)]
    );

    let b = format!("stream = {}", twin.stream("b"));
    for generations in [vec![0, 1], vec![1]] {
        assert_eq!((twin.generations(&a), twin.generations(&b)), (generations, vec![0]));
        tables.iter().for_each(|table| drop(twin.check_on(table, &hourly().during(0..8).of_hosts(&["a"]))));
        twin.check_all();
        twin.table.rekey().unwrap();
    }
    assert_eq!(twin.table.rekey().unwrap().rows, 0);

    twin.grant("v", &gone).unwrap();
    twin.check_as(&open, &totals(), &totals().of_hosts(&["a"]));
    twin.table.drop_view("v").unwrap();
    twin.write(&[row("a", 600, 1)]);
    assert_eq!(twin.generations(&a), [1, 2]);
    assert_eq!([kind(gone.open()), kind(stays.open())], [NOT_GRANTED; 2]);
}

#[test]
fn a_grant_that_opens_a_gap_must_be_confirmed_unless_an_epoch_border_lies_in_it() {
    for epoch in [None, Some(Duration::from_secs(86_400))] {
        let mut twin = Twin::new(epoch.into_iter().fold(spec(), TableSpec::epoch));
        twin.write(&hours_of(&["a", "b"], 0..40));
        let of = |host: &str, hours| format!(r#""where": {{"host": "{host}"}}, {}"#, during(hours));
        let reader = twin.reader("first", &of("a", 2..4));
        for (name, members) in [("next", of("a", 4..6)), ("other", of("b", 10..12))] {
            twin.view(name, &members);
            assert_eq!(twin.grant(name, &reader).unwrap().len(), 1);
        }
        // A revoked grant counts, since its keys may have been kept.
        twin.table.revoke("first", &reader.key.into()).and_then(|_| twin.table.drop_view("next")).unwrap();
        twin.view("same day", &of("a", 20..23));
        let text = refusal(twin.grant("same day", &reader), ErrorKind::Unconfirmed);
        assert_has(&text, &format!("the totals from {} to {}", hour(6), hour(20)));
        assert_eq!(reader.table().views().unwrap().len(), 1);

        twin.view("next day", &of("a", 24..26));
        assert_eq!(kind(twin.grant("next day", &reader)), epoch.map_or(UNCONFIRMED, |_| None));
        let accepted = twin.table.grant("same day", &reader.key.into(), Leaks::Accept).unwrap();
        assert_has(&accepted.join("; "), "no epoch border");
        twin.check_on(&reader.table(), &totals().during(20..23).of_hosts(&["a"]));
    }
}

#[test]
fn a_grant_that_cuts_through_the_buckets_of_another_must_be_confirmed() {
    let twin = Twin::with_hours(&["a"], 0..50);
    let reader = twin.reader("days", r#""resolution": "1d", "fields": ["bytes"], "stats": ["avg"]"#);
    let cases = [
        (r#""resolution": "1d", "timezone": "Europe/Berlin""#.to_owned(), "parts of buckets"),
        (r#""resolution": "5h""#.into(), "parts of buckets"),
        (format!(r#""resolution": "1h", {}"#, during(0..23)), "less than a bucket"),
        (during(1..24), "less than a bucket"),
    ];
    for (index, (members, why)) in cases.iter().enumerate() {
        twin.view(&index.to_string(), members);
        assert_has(&refusal(twin.grant(&index.to_string(), &reader), ErrorKind::Unconfirmed), why);
    }
    for (name, members) in
        [("whole", during(0..24)), ("apart", r#""resolution": "5h", "fields": ["load"], "stats": ["avg"]"#.into())]
    {
        let reader = twin.guest(Access::Read);
        twin.view(name, &members);
        assert_eq!(twin.grant("days", &reader).and_then(|_| twin.grant(name, &reader)).unwrap().len(), 1);
    }
    twin.view("hours", r#""resolution": "1h""#);
    assert_has(&twin.grant("hours", &reader).unwrap()[1], "rows that come after the finer bucket has closed");
}

#[test]
fn the_store_cannot_change_or_hide_a_token_a_grant_or_a_stream() {
    let mut twin = Twin::with_hours(&["a"], 0..3);
    let reader = twin.reader("v", r#""resolution": "1h""#);
    twin.write(&[hours_of(&["a"], 3..4), hours_of(&["b"], 0..4)].concat());
    let envelopes = format!("stream NOT IN ({}, {})", twin.stream("a"), twin.stream("b"));
    twin.save("honest");
    let flip = |column: &str| format!("{column} = set_byte({column}, 60, get_byte({column}, 60) # 1)");
    let tricks = [
        format!("UPDATE $.tokens SET {}", flip("token")),
        "UPDATE $.tokens SET token = (SELECT token FROM $.tokens ORDER BY hash LIMIT 1)".into(),
        "DELETE FROM $.tokens WHERE hash = (SELECT hash FROM $.tokens LIMIT 1)".into(),
        format!("UPDATE $.directory SET {} WHERE position = 3", flip("entry")),
        "DELETE FROM $.directory WHERE position = 4".into(),
        format!("DELETE FROM $.heads WHERE stream = (SELECT stream FROM $.heads WHERE {envelopes} LIMIT 1)"),
        format!("DELETE FROM $.digests WHERE time = '{}' AND {envelopes}", hour(1)),
    ];
    let ask = |twin: &Twin| {
        let client = reader.user.on_new_machine();
        client.client().home().trust(twin.table.owner())?;
        client.client().table("t")?.query(&hourly().query())
    };
    for trick in tricks {
        twin.store_does(&trick);
        assert_eq!(kind(ask(&twin)), UNVERIFIED, "{trick}");
        twin.restore("honest");
    }
    let answer = ask(&twin).unwrap();
    twin.compare(&hourly().during(0..3), &answer).unwrap();
}

#[test]
fn a_token_is_logarithmic_and_the_directory_is_read_once() {
    let mut twin = Twin::with_hours(&["a"], 0..2);
    let size = |twin: &mut Twin| twin.store_says("SELECT max(length(token)) FROM $.tokens").parse::<u64>().unwrap();
    let members = |hours| format!(r#""fields": ["bytes"], "by": "host", "stats": ["avg"], {}"#, during(hours));
    let reader = twin.reader("v", &members(1..50 * 8760));
    let client = reader.user.client();
    client.set_cache_size(0);
    let table = client.table("t").unwrap();
    // At most 2 · 19 nodes of 32 bytes, with their places.
    assert!((400..38 * 40 + 200).contains(&size(&mut twin)));

    let before = table.query(&totals().query()).unwrap().read;
    (0..5).for_each(|n| drop(twin.view(&n.to_string(), "")));
    let [learning, after] = [(); 2].map(|()| table.query(&totals().query()).unwrap().read);
    assert!(learning.bytes > before.bytes + 500);
    assert_eq!((after.requests, after.bytes), (1, before.bytes));
}

#[test]
fn chunks_of_a_fixed_size_do_not_show_activity() {
    let sizes = [spec(), spec().chunk_bytes(512)].map(|spec| {
        let mut twin = Twin::new(spec);
        twin.write(&rows("a", (0..60).chain([70])));
        twin.write_to_tail(&rows("a", 130..131));
        twin.check_all();
        twin.store_says(
            "SELECT count(DISTINCT length(bytes)) || ' sizes, ' || count(*) - (SELECT count(*) FROM $.digests) \
             || ' in the tail' FROM $.chunks",
        )
    });
    assert_eq!(sizes, ["2 sizes, 1 in the tail", "1 sizes, 0 in the tail"]);
}

#[test]
fn any_mix_of_views_answers_all_that_it_does_not_call_clipped() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut twin = Twin::new(spec().window(Duration::from_secs(1800)).epoch(Duration::from_secs(8 * 3600)));
    twin.write(&rows("a", (0..200 * 60).step_by(37)));
    twin.table.refresh_rollups().unwrap();
    let grains = [
        r#""stats": ["points"]"#,
        r#""stats": ["count", "max"]"#,
        r#""resolution": "1h""#,
        r#""resolution": "45m""#,
        r#""resolution": "6h""#,
        r#""resolution": "1d""#,
        r#""resolution": "1d", "timezone": "+05:45""#,
        r#""resolution": "1d", "timezone": "America/New_York""#,
    ];
    let buckets =
        [None, hourly().every, Some(("3h", "3 h", "UTC")), daily().every, Some(("1d", "1 day", "America/New_York"))];
    let mut answered = 0;
    for round in 0..6 {
        let (reader, mut views) = (twin.guest(Access::Read), Vec::new());
        for index in 0..4 {
            let (name, from) = (format!("{round}.{index}"), rng.random_range(0..100));
            views.push(format!(
                "{}, {}",
                grains.choose(&mut rng).unwrap(),
                during(from..from + rng.random_range(48..72))
            ));
            twin.view(&name, &views[index]);
            twin.table.grant(&name, &reader.key.into(), Leaks::Accept).unwrap();
        }
        let table = reader.table();
        for every in buckets {
            let question = Question { every, ..Question::of("bytes", &[Count, Sum, Max]) };
            let answer = match table.query(&question.query()) {
                Err(error) if error.kind() == ErrorKind::NotGranted && every.is_some() => continue,
                answer => answer.unwrap_or_else(|error| panic!("{views:?}, {every:?}: {error}")),
            };
            let clipped =
                answer.notes.iter().filter_map(|note| if let Note::Clipped(all) = note { Some(all) } else { None });
            twin.store_does("BEGIN");
            for times in clipped.flatten() {
                let (from, to) = (times.start.max(hour(0)), times.end.min(hour(200)));
                twin.store_does(&format!("DELETE FROM plain WHERE time >= '{from}' AND time < '{to}'"));
            }
            twin.compare(&question, &answer).unwrap_or_else(|how| panic!("{views:?}, {every:?}: {how}"));
            twin.store_does("ROLLBACK");
            answered += usize::from(!answer.rows.is_empty());
        }
    }
    assert!(answered > 6);
}
