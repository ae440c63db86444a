//! Devices that write with a certificate.

use crate::scene::{kind, row, rows, spec, totals};
use crate::sharing::*;
use crate::twin::{Question, Twin};
use std::sync::Barrier;
use std::time::Duration;
use timecrypt::*;
use timecrypt_testkit::proxy::Loss;

#[test]
fn a_writer_for_some_streams_writes_reads_and_deletes_only_those() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..3);
    let device = twin.writer(&hosts(&["a", "c"]));
    let table = device.table();
    twin.write_by(&table, &hours_of(&["a", "c"], 3..5));
    let corrected = [row("a", 30, 1), row("a", 150, 2)];
    table.write_with(&mut twin.spool(&corrected), &WriteOptions::new().existing(Existing::Replace)).unwrap();
    twin.clear_plain(&corrected);
    twin.insert_plain(&corrected);
    for host in ["b", "d"] {
        let both = [row("a", 400, 1), row(host, 400, 1)];
        assert_has(&refusal(table.write(&mut twin.spool(&both)), ErrorKind::NotGranted), "not authorised");
    }
    table.maintain().unwrap();
    twin.check_all();
    twin.check_as(&table, &hourly(), &hourly().of_hosts(&["a", "c"]));

    let other = twin.guest(Access::Append).key;
    assert_eq!(kind(table.add_writer(other, &Filter::all(), Writer::LIFETIME)), NOT_GRANTED);
    assert_eq!(kind(table.add_columns(&[Column::field("more", Kind::Float8)])), NOT_GRANTED);
    assert_eq!(kind(table.renew_writers()), NOT_GRANTED);
    assert_eq!(
        kind(twin.table.add_writer(device.key, &Filter::all(), Writer::LIFETIME)),
        Some(ErrorKind::AlreadyExists)
    );
    assert_eq!(kind(twin.table.add_writer(other, &Filter::all(), Duration::ZERO)), Some(ErrorKind::Usage));
    assert_eq!(kind(twin.table.revoke_writer(other)), Some(ErrorKind::NotFound));
    let listed = twin.table.writers().unwrap();
    assert_eq!(listed.iter().map(|writer| (writer.key, writer.streams)).collect::<Vec<_>>(), [(device.key, 2)]);
}

#[test]
fn streams_tokens_and_envelopes_keep_coming_while_the_owner_is_away() {
    let mut twin = Twin::new(spec());
    let points = twin.reader("points", r#""where": {"host": ["a", "c"]}"#).table();
    let hours = twin.reader("hours", r#""resolution": "1h""#).table();
    let (hub, watch) = (twin.writer(&Filter::all()).table(), twin.writer(&hosts(&["c"])).table());
    for time in [0..3, 3..5] {
        twin.write_by(&hub, &hours_of(&["a", "b"], time.clone()));
        twin.write_by(&watch, &hours_of(&["c"], time.clone()));
        twin.check_as(&points, &hourly(), &hourly().of_hosts(&["a", "c"]));
        let notes = twin.check_as(&hours, &hourly(), &hourly().during(0..time.end - 1));
        assert_eq!(notes, [Note::Unsealed(hour(time.end - 1))]);
    }
    twin.check_on(&hub, &hourly());
    twin.check_all();
}

#[test]
fn revocations_during_live_writes_stop_nobody_else() {
    let mut twin = Twin::new(spec());
    let (doctor, nurse) = (twin.reader("hours", r#""resolution": "1h""#), twin.guest(Access::Read));
    twin.grant("hours", &nurse).unwrap();
    let (nurse, trainer) = (nurse.table(), twin.reader("points", "").table());
    let devices = [("a", hosts(&["a"])), ("b", hosts(&["b"])), ("c", Filter::all()), ("d", Filter::all())];
    let devices = devices.map(|(host, filter)| (host, twin.writer(&filter)));
    let (lost_watch, lost_hub) = (twin.writer(&hosts(&["a"])), twin.writer(&Filter::all()));
    let lost = [lost_watch.table(), lost_hub.table()];

    // Each change races with one round of writes, and has another after it.
    let (round, table) = (Barrier::new(devices.len() + 1), &twin.table);
    let changes: [&dyn Fn() -> Result<()>; 5] = [
        &|| table.revoke("hours", &doctor.key.into()).map(drop),
        &|| table.revoke_writer(lost_watch.key),
        &|| table.revoke_writer(lost_hub.key),
        &|| table.rekey().map(drop),
        &|| table.maintain().map(drop),
    ];
    let feed = |host: &str, table: Table| {
        let writer = table.live_writer(&table.columns(), LiveOptions::default()).unwrap();
        let hour_of = |hour: i64| {
            round.wait();
            hours_of(&[host], hour..hour + 1).iter().try_for_each(|(time, v)| writer.push(*time, &v[..1], &v[1..]))?;
            writer.flush().map(drop)
        };
        (0..5).map(hour_of).collect::<Vec<_>>()
    };
    let results = std::thread::scope(|scope| {
        let threads = devices.each_ref().map(|(host, device)| {
            let table = device.table();
            scope.spawn(|| feed(host, table))
        });
        let change = |change: &dyn Fn() -> Result<()>| {
            round.wait();
            [change(), trainer.query(&totals().query()).map(drop), nurse.query(&hourly().query()).map(drop)]
        };
        [changes.map(change).concat(), threads.map(|thread| thread.join().unwrap()).concat()].concat()
    });
    results.into_iter().for_each(Result::unwrap);

    twin.insert_plain(&hours_of(&["a", "b", "c", "d"], 0..5));
    twin.check_all();
    twin.check_scan(&trainer, &Question::default(), Order::Ascending);
    assert_eq!(twin.check_on(&nurse, &hourly().during(0..4)).notes, []);
    assert_eq!(twin.generations("true"), [3]);
    assert_eq!(kind(doctor.open()), NOT_GRANTED);
    for table in lost {
        assert_eq!(kind(table.write(&mut twin.spool(&rows("a", 400..401)))), NOT_GRANTED);
    }
}

#[test]
fn a_hidden_revocation_lasts_only_until_the_certificate_expires() {
    let mut twin = Twin::with_hours(&["a"], 0..1);
    let (reader, device) = (twin.reader("v", ""), twin.guest(Access::Append));
    twin.table.add_writer(device.key, &hosts(&["a"]), Duration::from_secs(1)).unwrap();
    let (table, expires) = (device.table(), twin.table.writers().unwrap()[0].expires);
    twin.save("before");
    twin.table.revoke("v", &reader.key.into()).and_then(|_| twin.table.renew_writers()).unwrap();
    twin.restore("before");
    while Timestamp::now() <= expires {
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_has(&refusal(table.write(&mut twin.spool(&rows("a", 60..61))), ErrorKind::NotGranted), "expired");
}

#[test]
fn a_live_writer_keeps_its_rows_while_its_certificate_has_expired() {
    let twin = Twin::with_hours(&["a"], 0..1);
    let device = twin.guest(Access::Append);
    twin.table.add_writer(device.key, &hosts(&["a"]), Duration::from_secs(2)).unwrap();
    let (table, expires) = (device.table(), twin.table.writers().unwrap()[0].expires);
    let live = table.live_writer(&table.columns()[..2], LiveOptions::default()).unwrap();
    while Timestamp::now() <= expires {
        std::thread::sleep(Duration::from_millis(50));
    }
    live.push(Timestamp::now(), &["a".into()], &[]).unwrap();
    assert_has(&refusal(live.flush(), ErrorKind::NotGranted), "expired");
    assert!((0..20).any(|_| twin.table.renew_writers().and_then(|()| live.flush()).is_ok_and(|done| done.rows == 1)));
}

#[test]
fn maintenance_renews_a_certificate_that_is_half_spent() {
    let mut twin = Twin::with_hours(&["a"], 0..1);
    let (_, device) = (twin.writer(&hosts(&["a"])), twin.guest(Access::Append));
    twin.table.add_writer(device.key, &hosts(&["a"]), Duration::from_secs(2)).unwrap();
    let (table, before) = (device.table(), twin.table.writers().unwrap());
    while Timestamp::now() <= before[1].expires {
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut spool = twin.spool(&rows("a", 60..61));
    assert_eq!(kind(table.write(&mut spool)), NOT_GRANTED);
    // On a slow machine the renewed certificate can run out as well.
    assert!((0..20).any(|_| twin.table.maintain().and_then(|_| table.write(&mut spool)).is_ok()));
    assert_eq!(twin.table.writers().unwrap()[0].expires, before[0].expires);
    twin.insert_plain(&rows("a", 60..61));
    twin.check_all();
}

#[test]
fn a_batch_that_outlasts_its_certificate_still_verifies() {
    let mut twin = Twin::new(spec());
    let device = twin.guest(Access::Append);
    twin.table.add_writer(device.key, &Filter::all(), Duration::from_secs(1)).unwrap();
    let (table, owner) = (device.table(), twin.table.clone());
    let dawdle = |_| std::thread::sleep(Duration::from_millis(1100));
    let (mut spool, options) = (twin.spool(&rows("a", 0..1)), WriteOptions::new().progress(&dawdle));
    assert!((0..20).any(|_| owner.renew_writers().and_then(|()| table.write_with(&mut spool, &options)).is_ok()));
    twin.insert_plain(&rows("a", 0..1));
    twin.check_on(&twin.store.owner.client().table("t").unwrap(), &totals());
}

#[test]
fn a_writer_never_returns_to_an_older_generation() {
    let mut twin = Twin::with_hours(&["a"], 0..1);
    let (reader, device) = (twin.reader("v", ""), twin.writer(&hosts(&["a"])));
    twin.save("before");
    twin.table.revoke("v", &reader.key.into()).unwrap();
    let table = device.table();
    twin.restore("before");
    assert_eq!(kind(table.write(&mut twin.spool(&rows("a", 60..61)))), UNVERIFIED);
    assert_eq!(kind(device.open()), UNVERIFIED);
}

#[test]
fn what_a_revoked_writer_signs_under_its_old_directory_does_not_verify() {
    for filter in [hosts(&["a"]), Filter::all()] {
        let mut twin = Twin::with_hours(&["a"], 0..1);
        let device = twin.writer(&filter);
        let table = device.table();
        twin.save("before");
        twin.table.revoke_writer(device.key).unwrap();
        twin.save("revoked");
        twin.restore("before");
        table.write(&mut twin.spool(&rows("a", 60..61))).unwrap();
        twin.store_does("DELETE FROM $.directory; INSERT INTO $.directory TABLE revoked_directory");
        let new_machine = twin.store.owner.on_new_machine();
        let answer = new_machine.client().table("t").unwrap().query(&totals().query());
        assert_has(&refusal(answer, ErrorKind::Unverified), "older than the stream's keys");
    }
}

#[test]
fn a_change_whose_commit_is_lost_takes_effect_once() {
    let mut twin = Twin::with_hours(&["a"], 0..3);
    let (reader, device) = (twin.guest(Access::Read), twin.guest(Access::Append));
    let (proxy, table) = twin.behind_proxy();
    for loss in [Loss::Acknowledgement, Loss::Request] {
        let lossy = |change: &dyn Fn() -> Result<()>| {
            proxy.lose_commit(loss, false);
            change().unwrap();
            assert!(!proxy.awaits_commit());
        };
        lossy(&|| table.create_view(&policy("v", r#""resolution": "1h""#)).map(drop));
        lossy(&|| table.grant("v", &reader.key.into(), Leaks::Refuse).map(drop));
        lossy(&|| table.add_writer(device.key, &Filter::all(), Writer::LIFETIME));
        assert_eq!((table.views().unwrap().len(), table.writers().unwrap().len()), (1, 1));
        twin.check_on(&reader.table(), &hourly().during(0..2));
        lossy(&|| table.revoke_writer(device.key));
        lossy(&|| table.revoke("v", &reader.key.into()).map(drop));
        lossy(&|| table.drop_view("v"));
        assert_eq!([kind(reader.open()), kind(device.open())], [NOT_GRANTED; 2]);
    }
}
