//! When buckets close, and that each is sealed once.

use crate::scene::{kind, minute, row, rows, spec};
use crate::sharing::*;
use crate::twin::{Question, Twin};
use timecrypt::*;
use timecrypt_testkit::proxy::Loss;

const HOURS: &str = r#""resolution": "1h""#;

impl Twin {
    /// The stored envelopes of these hours, for a table whose only host is "a".
    fn envelopes(&mut self, hours: std::ops::Range<i64>) -> String {
        let (rows, from, to) = (self.stream("a"), hour(hours.start), hour(hours.end));
        self.store_says(&format!(
            "SELECT string_agg(bytes::text, ' ' ORDER BY time) FROM $.digests \
             WHERE stream <> {rows} AND time >= '{from}' AND time < '{to}'"
        ))
    }

    /// Writes rows that the plaintext table does not get.
    fn write_late(&self, table: &Table, minutes: i64) {
        table.write(&mut self.spool(&[row("a", minutes, 1000)])).unwrap();
    }
}

#[test]
fn a_bucket_closes_when_its_own_stream_has_passed_it_or_is_idle() {
    let mut twin = Twin::new(spec());
    let table = twin.reader("v", r#""resolution": "1h", "grace": "10m""#).table();
    let of_a = hourly().of_hosts(&["a"]);
    twin.write(&[rows("a", 0..70), rows("b", 0..300)].concat());
    // The clock has long passed it, and so has another stream.
    twin.table.maintain().unwrap();
    assert_eq!(table.query(&of_a.query()).unwrap().rows, []);

    twin.write_to_tail(&[row("a", 59, 7), row("a", 70, 8)]);
    assert_eq!(twin.check_as(&table, &of_a, &of_a.during(0..1)), [Note::Unsealed(hour(1))]);
    assert_eq!(twin.table.seal_envelopes(&hosts(&["a"]), Closing::Idle).unwrap(), 1);
    assert_eq!(twin.check_on(&table, &of_a).notes, [Note::Unsealed(hour(2))]);
    assert_eq!(twin.table.seal_envelopes(&hosts(&["a"]), Closing::Idle).unwrap(), 0);
    twin.check_as(&table, &hourly(), &hourly().during(0..4));
}

#[test]
fn a_row_in_the_future_does_not_close_the_present() {
    let mut twin = Twin::with_hours(&["a"], 0..1);
    let (table, now) = (twin.reader("v", r#""resolution": "1d""#).table(), Timestamp::now());
    twin.write(&[(crate::twin::at("2999-01-01T00:00:00Z"), row("a", 0, 1).1)]);
    let notes = twin.check_as(&table, &daily(), &daily().during(0..24));
    assert!(matches!(notes[..], [Note::Unsealed(from)] if minute(0) < from && from <= now), "{notes:?}");
}

#[test]
fn late_rows_mark_a_bucket_and_only_the_owner_seals_it_again_after_a_warning() {
    let mut twin = Twin::new(spec());
    let (table, device) = (twin.reader("v", HOURS).table(), twin.writer(&hosts(&["a"])).table());
    twin.write_by(&device, &[hours_of(&["a"], 1..3), hours_of(&["a"], 4..7)].concat());
    let (sealed, question) = (twin.envelopes(0..5), hourly().during(0..6));

    // Before the first bucket, into a full one and into an empty one.
    let late = [row("a", 5, 1000), row("a", 65, 2000), row("a", 185, 3000)];
    device.write(&mut twin.spool(&late)).unwrap();
    let corrected = [row("a", 300, 4000)];
    twin.table.write_with(&mut twin.spool(&corrected), &WriteOptions::new().existing(Existing::Replace)).unwrap();
    for writer in [&device, &twin.table] {
        writer.maintain().and_then(|_| writer.seal_envelopes(&Filter::all(), Closing::Idle)).unwrap();
    }
    let marks = vec![hour(0)..hour(2), hour(3)..hour(4), hour(5)..hour(6)];
    // The envelope of a row that was replaced is gone.
    let kept = hourly().during(0..5);
    assert_eq!(twin.check_as(&table, &question, &kept), [Note::Incomplete(marks.clone())]);
    assert_eq!(twin.check_on(&table, &hourly().during(2..3)).notes, []);

    assert_eq!(kind(device.reseal_envelopes(&Filter::all(), Leaks::Accept)), NOT_GRANTED);
    assert_has(
        &refusal(twin.table.reseal_envelopes(&Filter::all(), Leaks::Refuse), ErrorKind::Unconfirmed),
        "subtract",
    );
    assert_eq!((twin.envelopes(0..6), twin.envelopes(5..6)), (sealed.clone(), String::new()));

    // Re-keying moves the old totals, and not the present ones.
    twin.reader("dropped", "");
    twin.table.drop_view("dropped").and_then(|()| twin.table.rekey()).unwrap();
    assert_ne!(twin.envelopes(0..6), sealed);
    assert_eq!(twin.check_as(&table, &question, &kept), [Note::Incomplete(marks)]);

    assert_eq!(twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap(), 1);
    twin.clear_plain(&corrected);
    twin.insert_plain(&[&late[..], &corrected].concat());
    assert_eq!(twin.check_on(&table, &question).notes, []);
    assert_eq!(twin.table.reseal_envelopes(&Filter::all(), Leaks::Refuse).unwrap(), 0);
}

#[test]
fn only_the_sealer_closes_buckets() {
    let mut twin = Twin::new(spec());
    let table = twin.reader("v", HOURS).table();
    let [sealer, second] = [(); 2].map(|()| twin.writer(&hosts(&["a"])));
    twin.write_by(&second.table(), &hours_of(&["a"], 0..2));
    twin.write(&hours_of(&["a"], 2..4));
    twin.table.maintain().and_then(|_| second.table().seal_envelopes(&Filter::all(), Closing::Idle)).unwrap();
    assert_eq!(twin.envelopes(0..9), "");
    sealer.table().maintain().unwrap();
    twin.check_as(&table, &hourly(), &hourly().during(0..3));

    twin.table.revoke_writer(sealer.key).unwrap();
    twin.write_by(&second.table(), &hours_of(&["a"], 4..6));
    twin.check_as(&table, &hourly(), &hourly().during(0..5));
}

#[test]
fn envelopes_that_the_store_failed_are_sealed_again_only_with_the_same_totals() {
    for has_late_row in [false, true] {
        let mut twin = Twin::with_hours(&["a"], 0..3);
        let table = twin.reader("v", HOURS).table();
        let (proxy, failing) = twin.behind_proxy();
        proxy.lose_commit(Loss::Request, true);
        assert_eq!(kind(failing.seal_envelopes(&Filter::all(), Closing::Idle)), Some(ErrorKind::Unavailable));
        assert_eq!(twin.envelopes(2..3), "");
        if has_late_row {
            twin.write_late(&twin.table, 121);
        }
        twin.write(&hours_of(&["a"], 3..5));

        let notes = table.query(&hourly().during(0..4).query()).unwrap().notes;
        assert_eq!(notes, Vec::from_iter(has_late_row.then(|| Note::Incomplete(vec![hour(2)..hour(3)]))));
        assert_eq!(twin.envelopes(2..3).is_empty(), has_late_row);
        twin.check_on(&table, &hourly().during(if has_late_row { 3..4 } else { 0..4 }));
    }
}

#[test]
fn a_new_sealer_is_not_shown_a_head_from_before_the_last_envelopes() {
    for filter in [hosts(&["a"]), Filter::all()] {
        let mut twin = Twin::with_hours(&["a"], 0..2);
        twin.view("v", HOURS);
        twin.save("old");
        twin.write(&hours_of(&["a"], 2..5));
        twin.write_late(&twin.table, 121);
        let (device, rows) = (twin.writer(&filter), twin.stream("a"));
        twin.store_does(&format!(
            "DELETE FROM $.heads WHERE stream <> {rows}; INSERT INTO $.heads SELECT * FROM old_heads WHERE stream <> {rows}"
        ));
        assert_eq!(kind(device.table().seal_envelopes(&Filter::all(), Closing::Passed)), UNVERIFIED);
    }
}

#[test]
fn a_sealer_that_keeps_losing_its_journal_keeps_its_head_small() {
    let mut twin = Twin::new(spec());
    let table = twin.reader("v", HOURS).table();
    for hour in 0..28 {
        let home = Home::open(twin.store.owner.home()).unwrap().with_private_journal();
        let forgetful = Client::new(home, twin.store.owner.address()).table("t").unwrap();
        twin.write_by(&forgetful, &hours_of(&["a"], hour..hour + 1));
    }
    let chains =
        "SELECT max(chains) < 25 FROM (SELECT count(DISTINCT chain) AS chains FROM $.digests GROUP BY stream) AS s";
    assert_eq!(twin.store_says(chains), "t");
    twin.table.refresh_rollups().unwrap();
    twin.check_on(&table, &hourly().during(0..27));
    twin.check_on(
        &table,
        &Question { every: daily().every, ..Question::of("load", &[Statistic::Stddev]).during(0..27) },
    );
}
