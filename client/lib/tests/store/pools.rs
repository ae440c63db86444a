//! Views that name their fields show no other tag, and those with a resolution only totals over the rest.

use crate::scene::{kind, minute};
use crate::sharing::*;
use crate::twin::{Question, Row, Twin};
use timecrypt::Statistic::*;
use timecrypt::*;

const NOTE: &str = "fainted on the stairs";

fn reading(patient: &str, note: Option<&str>, hours: i64, bpm: i64) -> Row {
    (hour(hours), vec![patient.to_owned().into(), note.map_or(Value::Null, |note| note.to_owned().into()), bpm.into()])
}

/// Two patients over four days. Each noted reading is a stream of its own.
fn pulse() -> Twin {
    let tags = ["host", "note"].map(|name| Column::tag(name, Kind::Text));
    let mut twin = Twin::new(TableSpec::new(
        "t",
        [&[Column::time("time")][..], &tags, &[Column::field("bytes", Kind::BigInt)]].concat(),
    ));
    let mut rows = vec![reading("p1", Some(NOTE), 9, 171), reading("p2", Some("slept"), 30, 44)];
    rows.extend(
        (0..96).step_by(8).flat_map(|hours| [reading("p1", None, hours, 60 + hours), reading("p2", None, hours, 70)]),
    );
    twin.write(&rows);
    twin
}

const DAILY: &str = r#""fields": ["bytes"], "resolution": "1d""#;

fn per_day(by: &[&'static str]) -> Question {
    Question { by: by.to_vec(), every: daily().every, ..Question::of("bytes", &[Count, Avg, Max]) }
}

fn tags_known(table: &Table) -> String {
    table
        .streams()
        .iter()
        .map(|stream| format!("[{stream}]"))
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

#[test]
fn a_view_of_daily_averages_has_one_number_a_day_and_no_note() {
    let mut twin = pulse();
    let reader = twin.reader("v", &format!(r#""where": {{"host": "p1"}}, {DAILY}"#)).table();
    let granted = per_day(&["host"]).of_hosts(&["p1"]).during(0..72);
    assert_eq!(twin.check_on(&reader, &granted).read.heads, 1);
    assert_eq!(tags_known(&reader), "[host=p1]");
    assert_eq!(
        reader.readable_columns().iter().map(|column| &column.name).collect::<Vec<_>>(),
        ["time", "host", "bytes"]
    );
    assert_has(&refusal(reader.query(&per_day(&["note"]).query()), ErrorKind::NotGranted), "does not show t.note");
    let noted = Question { only: Some(("note", vec![Value::Null])), ..per_day(&[]) };
    assert_eq!(kind(reader.query(&noted.query())), NOT_GRANTED);

    // Nor does it have keys that open one of the streams, were it to ask by their ids.
    for stream in reader.streams() {
        let is_it = |other: &Stream| other.id() == stream.id();
        let alone = Query::new(Selection::all().streams(&is_it)).measure("bytes", Avg);
        assert_eq!(kind(reader.query(&alone)), NOT_GRANTED);
    }
    assert_eq!(twin.store_says("SELECT count(*) FROM $.heads"), "5");
    twin.assert_sound(None);
}

#[test]
fn by_names_the_tags_that_totals_are_kept_apart_by() {
    let mut twin = pulse();
    let [all, by_host, by_both] = [("all", "[]"), ("host", r#""host""#), ("both", r#"["host", "note"]"#)]
        .map(|(name, by)| twin.reader(name, &format!(r#""by": {by}, {DAILY}"#)).table());
    twin.table.seal_envelopes(&Filter::all(), Closing::Idle).unwrap();
    twin.check_on(&all, &per_day(&[]));
    assert_eq!((tags_known(&all), kind(all.query(&per_day(&["host"]).query()))), ("[]".into(), NOT_GRANTED));
    for question in [per_day(&[]), per_day(&["host"]), per_day(&[]).of_hosts(&["p2"])] {
        twin.check_on(&by_host, &question);
    }
    twin.check_on(&by_both, &per_day(&["host", "note"]));
    assert_eq!(by_host.views().unwrap()[0].tags, Some(vec!["host".to_owned()]));
    assert_eq!(kind(twin.table.create_view(&policy("bad", r#""by": "bytes""#))), Some(ErrorKind::Usage));
}

#[test]
fn a_view_of_points_hides_tags_and_says_so() {
    let mut twin = pulse();
    let reader = twin.reader("v", r#""fields": ["bytes"], "by": "host""#).table();
    twin.check_on(&reader, &hourly());
    assert_eq!(tags_known(&reader), "[host=p1][host=p2]");
    assert_eq!(twin.scan(&reader, &Selection::all().showing(["host"]), Order::Any).unwrap().len(), 26);
    assert_eq!(kind(twin.scan(&reader, &Selection::all().showing(["note"]), Order::Any)), NOT_GRANTED);
    assert_eq!(kind(twin.scan(&reader, &Selection::all().tag("note", [NOTE]), Order::Any)), NOT_GRANTED);
}

#[test]
fn a_pool_follows_new_streams_late_rows_deletions_and_revocations() {
    let mut twin = pulse();
    let guest = twin.reader("v", &format!(r#""by": "host", {DAILY}"#));
    let (reader, writer) = (guest.table(), twin.writer(&Filter::all()).table());
    let settle = |twin: &mut Twin, until: i64| {
        twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap();
        [&writer, &twin.table].iter().for_each(|table| drop(table.maintain().unwrap()));
        twin.check_on(&reader, &per_day(&["host"]).during(0..until));
    };

    let notes = || reader.query(&per_day(&[]).of_hosts(&["p1"]).during(0..48).query()).unwrap().notes;
    // A new stream, with a row in a bucket that has closed.
    twin.write_by(&writer, &[reading("p1", Some("dizzy"), 10, 150), reading("p3", Some("new"), 100, 80)]);
    assert_eq!(notes(), [Note::Incomplete(vec![hour(0)..hour(24)])]);
    twin.write_by(&writer, &["p1", "p2", "p3"].map(|patient| reading(patient, None, 130, 61)));
    settle(&mut twin, 120);

    twin.table.delete(&Filter::all().tag("note", [NOTE]), Timestamp::STORABLE).unwrap();
    twin.store_does(&format!("DELETE FROM plain WHERE note = '{NOTE}'"));
    assert_eq!(notes(), [Note::Incomplete(vec![hour(0)..hour(24)])]);
    settle(&mut twin, 120);

    let other = twin.guest(Access::Read);
    twin.grant("v", &other).and_then(|_| twin.table.revoke("v", &other.key.into())).unwrap();
    twin.write_by(&writer, &["p1", "p2", "p3"].map(|patient| reading(patient, Some("later"), 170, 62)));
    twin.table.rekey().unwrap();
    settle(&mut twin, 168);
    // One for the grant after a deletion, and one for the revocation.
    assert_eq!(twin.generations("true"), [2]);
    twin.assert_sound(None);
}

#[test]
fn a_writer_of_a_whole_pool_seals_it_and_one_of_a_part_leaves_that_to_the_owner() {
    let mut twin = pulse();
    let [by_host, all] = [("host", r#""host""#), ("all", "[]")]
        .map(|(name, by)| twin.reader(name, &format!(r#""by": {by}, {DAILY}"#)).table());
    let watch = twin.writer(&hosts(&["p1"])).table();
    twin.write_by(&watch, &[(minute(96 * 60 + 30), reading("p1", None, 0, 66).1)]);
    let days = |table: &Table, question: Question| table.query(&question.query()).unwrap().rows.len();
    assert_eq!([days(&by_host, per_day(&[]).of_hosts(&["p1"])), days(&all, per_day(&[]))], [4, 3]);
    twin.table.maintain().unwrap();
    twin.check_on(&by_host, &per_day(&[]).of_hosts(&["p1"]).during(0..96));
    twin.check_on(&all, &per_day(&[]).during(0..96));
}

#[test]
fn granting_a_pool_and_a_part_of_it_says_what_is_left() {
    let twin = pulse();
    let reader = twin.reader("all", DAILY);
    twin.view("plain", &format!(r#""where": {{"note": null}}, {DAILY}"#));
    assert_has(&refusal(twin.grant("plain", &reader), ErrorKind::Unconfirmed), "leaves out");
}

#[test]
fn a_sealer_cannot_be_shown_one_stream_of_a_pool_without_its_latest_rows() {
    let mut twin = pulse();
    let reader = twin.reader("v", DAILY).table();
    let watch = twin.writer(&hosts(&["p2"])).table();
    twin.save("before");
    twin.write_by(&watch, &[reading("p2", None, 95, 50)]);
    twin.save("after");
    // The pool's head is the newest, and all else is as it was before that write.
    twin.restore("before");
    twin.store_does(
        "UPDATE $.heads h SET (version, head) = (a.version, a.head) FROM after_heads a
         WHERE a.stream = h.stream AND h.stream NOT IN (SELECT stream FROM $.chunks)",
    );
    assert_has(&refusal(twin.table.seal_envelopes(&Filter::all(), Closing::Idle), ErrorKind::Unverified), "one state");
    twin.restore("after");
    twin.table.seal_envelopes(&Filter::all(), Closing::Idle).unwrap();
    twin.check_on(&reader, &per_day(&[]));
}

#[test]
fn a_new_stream_that_is_edited_before_its_first_commit_marks_its_pool() {
    let twin = pulse();
    let reader = twin.reader("v", DAILY).table();
    let late = [9, 10].map(|hours| reading("p1", Some("new"), hours, 99));
    let mut spool = twin.spool(&late);
    twin.edit(&late[..1], &[], &mut spool).unwrap();
    twin.table.write(&mut spool).unwrap();
    let notes = reader.query(&per_day(&[]).during(0..48).query()).unwrap().notes;
    assert_eq!(notes, [Note::Incomplete(vec![hour(0)..hour(24)])]);
}

#[test]
fn deleting_one_stream_keeps_the_totals_of_a_pool_that_cannot_be_sealed_again() {
    let mut twin = pulse();
    let reader = twin.reader("v", r#""fields": ["bytes"], "resolution": "8h""#).table();
    twin.table.roll_up(hour(0)..hour(48), Some(std::time::Duration::from_secs(86_400))).unwrap();
    let question = Question { every: Some(("8h", "8 h", "UTC")), ..per_day(&[]).during(0..48) };
    let before = twin.check_on(&reader, &question).rows;
    twin.table.delete(&hosts(&["p2"]), hour(0)..hour(48)).unwrap();
    let after = reader.query(&question.query()).unwrap();
    assert_eq!((after.rows, after.notes), (before, vec![Note::Incomplete(vec![hour(0)..hour(48)])]));
}
