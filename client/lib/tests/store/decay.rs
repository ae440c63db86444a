//! Ranges that have lost their points.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::sharing::{NOT_GRANTED, UNVERIFIED, assert_has, daily, during, hosts, hour, hourly, hours_of, refusal};
use crate::statistics::{declared, everything, histogram};
use crate::twin::{Question, Twin};
use std::ops::Range;
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::*;

pub const DECAYED: Option<ErrorKind> = Some(ErrorKind::Decayed);

impl Twin {
    pub fn roll_up(&self, hours: Range<i64>, every: u64) {
        let times = hour(hours.start)..hour(hours.end);
        assert_eq!(self.table.roll_up(times.clone(), Some(Duration::from_secs(3600 * every))).unwrap(), times);
    }

    /// The rows of the store's `relation` in these hours.
    fn stored(&mut self, relation: &str, hours: Range<i64>) -> u64 {
        let (from, to) = (hour(hours.start), hour(hours.end));
        self.store_says(&format!("SELECT count(*) FROM $.{relation} WHERE time >= '{from}' AND time < '{to}'"))
            .parse()
            .unwrap()
    }

    /// Two days by the day, two by the hour, and one with points.
    fn aged() -> Self {
        let twin = Self::with_statistics(0..120);
        twin.table.refresh_rollups().unwrap();
        twin.roll_up(0..96, 1);
        twin.roll_up(0..48, 24);
        twin
    }
}

#[test]
fn statistics_outlast_their_points_and_any_refresh() {
    let mut twin = Twin::aged().without_cache();
    assert_eq!(
        [twin.stored("chunks", 0..96), twin.stored("digests", 0..48), twin.stored("digests", 48..96)],
        [0, 4, 96]
    );
    let monthly = Question { every: Some(("1mo", "1 month", "UTC")), ..everything() };
    let questions = [everything(), everything().per("1d"), everything().per("1h").during(48..120), monthly];
    let answer = |twin: &mut Twin| {
        questions.each_ref().map(|question| twin.check(question)).map(|answer| (answer.rows, answer.notes))
    };
    let before = answer(&mut twin);
    assert!(before.iter().all(|(_, notes)| notes.is_empty()));
    twin.force_refresh();
    assert_eq!(answer(&mut twin), before);
    assert!(twin.check(&everything()).read.rollups > 0);
    if timecrypt_testkit::is_stock() {
        return;
    }

    let sum = twin.store_says("SELECT timecrypt.sum(bytes) FROM $.digests");
    let opened = DigestOpener::new(&twin.store.owner.client()).open(&sum).unwrap();
    assert_eq!(opened.statistic(Sum).unwrap().to_string(), twin.store_says("SELECT sum(bytes) FROM plain"));
    assert_eq!((opened.times, opened.left_out), (hour(0)..hour(120), 0));
}

#[test]
fn a_bucket_with_more_records_than_one_read_takes() {
    let mut twin = Twin::new(declared().into_iter().fold(spec(), TableSpec::statistic).window(Duration::from_secs(60)));
    twin.write(&rows("a", 0..4320));
    for (every, records) in [(24, 3), (168, 1)] {
        // The first of March 2024 is a Friday, and weeks start on Monday.
        twin.roll_up(-96..72, every);
        assert_eq!(twin.stored("digests", -96..72), records);
        twin.check(&everything().per(if every == 24 { "1d" } else { "1w" }));
    }
}

#[test]
fn a_question_that_is_too_fine_is_told_so() {
    let mut twin = Twin::aged();
    let (table, tiers) = (twin.table.clone(), twin.table.decayed());
    for (question, from) in [(hourly(), 48), (hourly().per("30m"), 96), (Question::of("bytes", &[Slope]), 96)] {
        assert_has(&refusal(table.query(&question.query()), ErrorKind::Decayed), &format!("Start at {}", hour(from)));
        assert_eq!(twin.check(&question.during(from..120)).notes, []);
    }
    assert_has(&refusal(table.query(&hourly().during(0..48).query()), ErrorKind::Decayed), "only statistics per 1d");
    assert_eq!(kind(table.query(&totals().during(3..20).query())), DECAYED);

    let ragged = Question { from: Some(hour(3)), to: Some(minute(3010)), ..totals() };
    assert_eq!(kind(table.query(&ragged.query())), DECAYED);
    let notes = twin.check_as(&table, &ragged.per("1d"), &daily().during(24..51));
    assert_eq!(notes, [hour(51), hour(24)].map(Note::Snapped));

    let scan = table.scan(&Selection::all(), &["load"], Order::Ascending).unwrap();
    assert_eq!(scan.notes(), [Note::Decayed(tiers)]);
    drop(scan);
    assert_eq!(kind(twin.scan(&table, &Selection::all().whole(), Order::Descending)), DECAYED);
    let rows = twin.scan(&table, &Selection::all(), Order::Descending).unwrap();
    twin.compare_rows(&Question::default().during(96..120), Order::Descending, &rows).unwrap();
    assert_eq!(kind(twin.scan(&table, &Question::default().during(0..96).selection(), Order::Any)), DECAYED);

    let roll = |hours: Range<i64>, seconds| {
        kind(table.roll_up(hour(hours.start)..hour(hours.end), Some(Duration::from_secs(seconds))))
    };
    for (hours, seconds) in [(0..120, 0), (0..120, 5400), (0..120, 16 * 3600), (97..110, 86_400), (0..120, u64::MAX)] {
        assert_eq!(roll(hours, seconds), Some(ErrorKind::Usage), "{seconds}");
    }
    assert_eq!(kind(twin.writer(&Filter::all()).table().roll_up(hour(96)..hour(120), None)), NOT_GRANTED);
}

#[test]
fn late_rows_count_at_once_and_are_folded_later() {
    let mut twin = Twin::aged();
    for round in 0..5 {
        twin.write(&rows("a", [61 + round, 3001 + 180 * round]));
        twin.write_to_tail(&[row("a", 1501 + round, 2000 + round), row("c", 70, round)]);
        assert_eq!(twin.check(&everything().per("1d")).notes, []);
        twin.table.refresh_rollups().unwrap();
        twin.check(&everything());
        twin.table.maintain().unwrap();
        assert_eq!(
            [twin.stored("chunks", 0..96), twin.stored("digests", 0..48), twin.stored("digests", 48..96)],
            [0, 5, 96]
        );
        twin.check(&everything().per("1d"));
    }
    assert!(twin.most_spans() <= 9);
    let skipping = WriteOptions::new().existing(Existing::Skip);
    assert_eq!(kind(twin.table.write_with(&mut twin.spool(&rows("a", [0, 20])), &skipping)), DECAYED);
}

#[test]
fn a_value_that_no_sum_holds_spoils_only_its_own_bucket() {
    let mut twin = Twin::with_hours(&["a"], 0..72);
    let odd = |at: i64| (hour(at), vec!["a".into(), 1e30.into(), 1.into()]);
    twin.write(&[odd(60)]);
    assert_has(&refusal(twin.table.roll_up(hour(0)..hour(72), None), ErrorKind::BadValue), "would be lost");
    twin.roll_up(0..48, 24);
    twin.write(&[odd(5)]);
    let sums = Question::of("load", &[Sum, Variance]);
    assert_has(&refusal(twin.table.query(&sums.query()), ErrorKind::Decayed), "counted but not summed");
    twin.check(&sums.during(24..72));
    twin.check(&Question::of("load", &[Count, Max]));
}

#[test]
fn a_statistic_that_comes_after_decay_says_what_it_lacks() {
    let mut twin = Twin::with_hours(&["a"], 0..120);
    let (analyst, doctor) =
        (twin.reader("sums", r#""stats": ["histogram"]"#), twin.reader("hours", r#""resolution": "2h""#));
    twin.roll_up(48..60, 12);
    twin.table.add_statistics(&declared()).unwrap();
    let check = |twin: &mut Twin, table: &Table, lacks: Range<i64>| {
        assert_eq!(kind(table.query(&histogram().during(0..96).query())), DECAYED);
        for hours in [0..lacks.start, lacks.end..96] {
            assert_eq!(twin.check_on(table, &histogram().during(hours)).notes, []);
        }
    };
    let owner = twin.table.clone();
    [&owner, &analyst.table(), &doctor.table()].into_iter().for_each(|table| check(&mut twin, table, 48..60));
    assert_eq!(kind(owner.query(&histogram().during(48..60).query())), DECAYED);

    twin.roll_up(24..72, 24);
    [&owner, &analyst.table()].into_iter().for_each(|table| check(&mut twin, table, 48..72));
    check(&mut twin, &doctor.table(), 48..60);
    twin.check(&daily());
}

#[test]
fn a_view_has_the_folded_buckets_that_lie_wholly_in_it() {
    let mut twin = Twin::with_statistics(0..120);
    let members = |more: &str| format!("{more}{}", during(12..108));
    let points = twin.reader("points", &members(""));
    let sums = twin.reader("sums", &members(r#""stats": ["count", "sum"], "#));
    let hours = twin.reader("hours", &members(r#""resolution": "1h", "#));
    twin.roll_up(0..96, 24);

    for reader in [&points, &sums] {
        let table = reader.table();
        twin.check_on(&table, &daily().during(24..108));
        for question in [daily().during(12..108), totals().during(12..24), totals().during(24..50)] {
            assert_eq!(kind(table.query(&question.query())), DECAYED);
        }
        assert_eq!(twin.check_as(&table, &daily().during(24..50), &daily().during(24..72)), [Note::Snapped(hour(72))]);

        // Its keys fail too, whatever it asks for.
        let mut opener = DigestOpener::new(&reader.user.client());
        for (at, expected) in [(0, NOT_GRANTED), (24, None)] {
            let sum = twin.store_says(&format!(
                "SELECT 'digest:' || encode(bytes::bytea, 'hex') FROM $.digests WHERE time = '{}' AND stream = {}",
                hour(at),
                twin.stream("a")
            ));
            assert_eq!(kind(opener.open(&sum)), expected);
        }
    }
    twin.check_on(&points.table(), &everything().per("1d").during(24..108));

    // A downsampled record lies in its bucket's first window, and that window's key must not open it.
    let early = twin.reader("early", &during(0..36));
    let sum = twin.store_says(&format!(
        "SELECT 'digest:' || encode(bytes::bytea, 'hex') FROM $.digests WHERE time = '{}' AND stream = {}",
        hour(24),
        twin.stream("a")
    ));
    assert_eq!(kind(DigestOpener::new(&early.user.client()).open(&sum)), NOT_GRANTED);
    assert_eq!(kind(early.table().query(&daily().query())), DECAYED);
    twin.check_on(&early.table(), &daily().during(0..24));

    // Envelopes that were sealed before stay as they are. New ones can be made only of whole buckets.
    assert_eq!(twin.check_on(&hours.table(), &everything().per("1h").during(12..108)).notes, []);
    assert_eq!(
        twin.check_on(&twin.reader("days", r#""resolution": "1d""#).table(), &everything().per("1d").during(0..96))
            .notes,
        []
    );
    let (late, question) = (twin.reader("late", r#""resolution": "2h""#).table(), hourly().per("2h"));
    assert_eq!(
        twin.check_as(&late, &question.during(0..110), &question.during(96..110)),
        [Note::Incomplete(vec![hour(0)..hour(96)])]
    );
}

#[test]
fn envelopes_are_sealed_on_both_sides_of_a_range_that_is_too_coarse() {
    let mut twin = Twin::with_hours(&["a"], 0..96);
    twin.roll_up(24..48, 24);
    let (table, asked) = (twin.reader("hours", r#""resolution": "1h""#).table(), hourly().during(0..90));
    let gap = vec![hour(24)..hour(48)];
    let granted = Question { except: gap.clone(), ..asked.clone() };
    assert_eq!(twin.check_as(&table, &asked, &granted), [Note::Incomplete(gap.clone())]);
    twin.write(&rows("a", [61, 3001]));
    twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap();
    assert_eq!(twin.check_as(&table, &asked, &granted), [Note::Incomplete(gap)]);
}

#[test]
fn folded_records_are_rekeyed_with_the_rest() {
    let mut twin = Twin::aged();
    let (leaving, staying) = (twin.reader("leaving", ""), twin.reader("staying", ""));
    // The first grant has moved them, away from the keys of their points.
    let before = twin.generations("true");
    assert_eq!(before, [0, 1]);
    twin.table.revoke("leaving", &leaving.key.into()).unwrap();
    assert_eq!(twin.generations("true"), before);
    twin.table.rekey().unwrap();
    assert_eq!(twin.generations("true"), [before.last().unwrap() + 1]);
    assert_eq!([twin.stored("digests", 0..48), twin.stored("digests", 48..96)], [4, 96]);
    twin.check_on(&staying.table(), &everything().per("1d"));
}

#[test]
fn only_the_owners_signature_excuses_missing_records() {
    let mut twin = Twin::with_hours(&["a"], 0..72);
    twin.save("young");
    twin.store_does(&format!("DELETE FROM $.chunks WHERE time < '{}'", hour(24)));
    assert_eq!(kind(twin.scan(&twin.table, &Selection::all(), Order::Any)), UNVERIFIED);
    assert_eq!(kind(twin.table.query(&hourly().per("30m").query())), UNVERIFIED);
    twin.restore("young");

    twin.roll_up(0..48, 24);
    twin.save("old");
    for meddling in [
        format!("DELETE FROM $.digests WHERE time = '{}'", hour(24)),
        format!(
            "DELETE FROM $.digests WHERE time = '{}'; INSERT INTO $.digests SELECT * FROM young_digests WHERE time < '{}'",
            hour(0),
            hour(24)
        ),
        "DELETE FROM $.directory WHERE position = (SELECT max(position) FROM $.directory)".to_owned(),
    ] {
        twin.store_does(&meddling);
        let new_machine = twin.store.owner.on_new_machine();
        let result = new_machine.client().table("t").and_then(|table| table.query(&daily().query()));
        assert_eq!(kind(result), UNVERIFIED, "{meddling}");
        twin.restore("old");
    }
}

/// A reader's keys can forge a digest that verifies. A fold must not put the owner's name to it.
#[test]
fn a_fold_takes_only_records_that_were_signed_and_maintenance_finishes_it() {
    let mut twin = Twin::new(spec());
    twin.write(&hours_of(&["a"], 0..96));
    twin.save("genuine");
    twin.store_does("UPDATE $.digests SET extremes[3] = extremes[4]");
    let result = twin.table.roll_up(hour(0)..hour(48), Some(Duration::from_secs(2 * 3600)));
    assert_has(&refusal(result, ErrorKind::Unverified), "not the one that its writer signed");
    assert_eq!(twin.stored("digests", 0..48), 48);
    // Signed and not yet downsampled, the range reads as it will afterwards.
    twin.check(&daily());
    twin.store_does("DELETE FROM $.digests; INSERT INTO $.digests TABLE genuine_digests");
    twin.table.maintain().unwrap();
    assert_eq!([twin.stored("chunks", 0..48), twin.stored("digests", 0..48)], [0, 24]);
    twin.check(&daily());
}

#[test]
fn a_change_must_take_whole_buckets() {
    let mut twin = Twin::aged();
    for minutes in [60..1440, 0..60, 1440..2890, 2900..6000, 100..101] {
        let result = twin.table.delete(&hosts(&["a"]), minute(minutes.start)..minute(minutes.end));
        assert_has(&refusal(result, ErrorKind::Decayed), "borders");
    }
    let replace = WriteOptions::new().existing(Existing::Replace);
    for minutes in [[60, 1439], [1500, 1501], [2900, 6000], [70, 71]] {
        assert_eq!(kind(twin.table.write_with(&mut twin.spool(&rows("a", minutes)), &replace)), DECAYED);
    }
    assert_eq!(kind(twin.edit(&rows("a", [0]), &[], &mut twin.table.spool().unwrap())), DECAYED);
    twin.check(&everything().per("1d"));

    for (host, minutes) in [("a", 1440..3000), ("b", 5400..5790), ("b", -30..1440)] {
        let (from, to) = (minute(minutes.start), minute(minutes.end));
        let deleted = twin.table.delete(&hosts(&[host]), from..to).unwrap();
        let sql = format!("DELETE FROM plain WHERE host = '{host}' AND time >= '{from}' AND time < '{to}'");
        assert_eq!(deleted, twin.plain.execute(&sql, &[]).unwrap());
        twin.check(&everything().per("1d"));
    }
}

#[test]
fn scattered_edits_pass_over_a_range_without_points() {
    let mut twin = Twin::with_hours(&["a"], 0..100);
    twin.roll_up(41..42, 1);
    // The gap that holds it is the narrowest, and so the first that would be joined.
    let hours = (0..=40).step_by(4).chain((42..100).step_by(4));
    let (old, mut spool) = (rows("a", hours.map(|hour| 60 * hour)), twin.table.spool().unwrap());
    twin.edit(&old, &[], &mut spool).unwrap();
    twin.table.write(&mut spool).unwrap();
    old.iter().for_each(|(time, _)| twin.store_does(&format!("DELETE FROM plain WHERE time = '{time}'")));
    twin.check(&hourly());
}
