//! The directory, the log and the partitions follow the live data, and checkpoints still hold.

use crate::scene::{kind, rows, spec, totals};
use crate::sharing::*;
use crate::twin::Twin;
use timecrypt::audit::{Checkpoint, Reason};
use timecrypt::*;

impl Twin {
    /// Enough commits for maintenance to restate and to prune.
    fn chatter(&mut self, hours: i64) {
        let rows = rows("a", (0..1100).map(|n| hours * 60 + n % 60));
        let _turns = self.take_all_tracks();
        for row in rows.chunks(1) {
            self.table.write_with(&mut self.spool(row), &WriteOptions::new().tail()).unwrap();
        }
        self.insert_plain(&rows);
    }

    fn count_of(&mut self, relation: &str) -> u64 {
        self.store_says(&format!("SELECT count(*) FROM $.{relation}")).parse().unwrap()
    }

    fn checkpoint_now(&self) -> Checkpoint {
        self.store.owner.client().auditor("t").unwrap().checkpoint().unwrap().0
    }

    fn delete_before(&mut self, hours: i64) {
        self.table.delete(&Filter::all(), Timestamp::STORABLE.start..hour(hours)).unwrap();
        self.store_does(&format!("DELETE FROM plain WHERE time < '{}'", hour(hours)));
    }
}

#[test]
fn streams_that_are_gone_leave_nothing_behind_and_everyone_goes_on() {
    let names: Vec<_> = (0..1500).map(|n| format!("pod{n}")).collect();
    let mut twin = Twin::with_hours(&names.iter().map(String::as_str).collect::<Vec<_>>(), 0..1);
    twin.write(&hours_of(&["a", "b"], 5000..5050));
    let (reader, days) =
        (twin.reader("v", ""), twin.reader("pooled", r#""fields": ["bytes"], "by": ["host"], "resolution": "1d""#));
    let (wide, narrow, revoked) =
        (twin.writer(&Filter::all()), twin.writer(&hosts(&["a", "pod0"])), twin.guest(Access::Read));
    twin.grant("v", &revoked).unwrap();
    twin.table.revoke("v", &revoked.key.into()).unwrap();
    let (open, snapshot) = ([&reader, &wide, &narrow].map(Guest::table), twin.store.owner.client().snapshot());
    twin.check_on(&open[0], &totals());
    snapshot.query(&twin.table, &totals().query()).unwrap();
    let seen = |user: &timecrypt_testkit::User| user.home().join("seen").metadata().unwrap().len();
    let had_seen = seen(&reader.user);

    twin.delete_before(1);
    twin.table.maintain().unwrap();
    assert_eq!(kind(snapshot.query(&twin.table, &totals().query())), Some(ErrorKind::Unavailable));
    drop(snapshot);
    twin.table.maintain().unwrap();
    // The stream of a writer for some streams stays, since it could not make it again.
    assert_eq!((twin.table.streams().len(), twin.count_of("heads")), (3, 6));
    assert_eq!(twin.store_says("SELECT sum(length(entry)) < 10000 FROM $.directory"), "t");
    let partitions = "SELECT count(*) FROM timescaledb_information.chunks WHERE hypertable_name = 'chunks'";
    assert!(timecrypt_testkit::is_stock() || twin.store_says(partitions) == "1");

    twin.write_by(&open[1], &hours_of(&["pod1", "b"], 5050..5100));
    twin.write_by(&open[2], &hours_of(&["pod0", "a"], 5050..5100));
    twin.table.maintain().unwrap();
    twin.check_all();
    twin.check_on(&open[0], &hourly());
    twin.check_on(&days.table(), &daily().during(4992..5088));
    assert!(seen(&reader.user) < had_seen / 20);
    assert!(twin.table.views().unwrap()[0].grants.iter().any(|grant| grant.reader == revoked.key && grant.is_revoked));
    twin.audit_by(&twin.store.owner.client());
    twin.audit_by(&reader.user.client());
}

#[test]
fn a_checkpoint_keeps_the_history_of_its_rows_and_still_holds_once_that_is_pruned() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..2);
    let (owner, first) = (twin.store.owner.client(), twin.checkpoint_now());
    twin.chatter(2);
    twin.table.delete(&hosts(&["b"]), hour(0)..hour(1)).unwrap();
    twin.store_does(&format!("DELETE FROM plain WHERE host = 'b' AND time < '{}'", hour(1)));
    twin.table.maintain().unwrap();
    assert!(twin.count_of("batches") > 1100);
    let report = owner.auditor("t").unwrap().audit(Some(&first)).unwrap();
    assert!(report.faults.is_empty() && report.changes.iter().any(|change| change.reason == Reason::Correction));

    let second = twin.checkpoint_now();
    twin.chatter(3);
    twin.delete_before(3);
    twin.table.maintain().unwrap();
    assert!(twin.count_of("batches") < 5 && twin.count_of("tree") < 80 && twin.count_of("pieces") < 5);
    twin.write(&hours_of(&["a", "b"], 4..6));
    twin.check_all();
    let (auditor, third) = (owner.auditor("t").unwrap(), twin.checkpoint_now());
    for checkpoint in [&first, &second, &third] {
        assert_eq!(auditor.audit(Some(checkpoint)).unwrap().faults, []);
        auditor.prove_consistency(checkpoint, &third).unwrap();
    }

    // The pruned part can be neither changed nor widened, and an old record still has to be the signed one.
    twin.save_all("sound");
    for meddling in [
        "UPDATE $.tree SET hash = sha256(hash) WHERE index = 0",
        "DELETE FROM $.history WHERE position = (SELECT min(position) FROM $.history)",
        "UPDATE $.chunks SET load = set_byte(load, 5, get_byte(load, 5) # 1) WHERE time = (SELECT min(time) FROM $.chunks)",
    ] {
        twin.store_does(meddling);
        assert!(!auditor.audit(Some(&first)).is_ok_and(|report| report.faults.is_empty()), "{meddling}");
        twin.restore_all("sound");
    }
}

#[test]
fn a_history_that_lacks_a_checkpoint_or_has_a_fault_is_not_passed_off_by_pruning() {
    let mut twin = Twin::with_hours(&["a"], 0..1);
    twin.save_all("old");
    twin.table.write(&mut twin.spool(&hours_of(&["a"], 1..2))).unwrap();
    let (owner, lost) = (twin.store.owner.client(), twin.checkpoint_now());
    twin.restore_all("old");
    owner.reset_table("t", Restored::KeepGrants).unwrap();
    twin.table = owner.table("t").unwrap();
    twin.chatter(2);
    twin.delete_before(2);

    twin.store_does("CREATE TEMP TABLE piece AS SELECT * FROM $.pieces LIMIT 1; DELETE FROM $.pieces WHERE nonce IN (SELECT nonce FROM piece)");
    assert_eq!(kind(twin.table.maintain()), UNVERIFIED);
    twin.store_does("INSERT INTO $.pieces TABLE piece");
    twin.table.maintain().unwrap();
    assert!(twin.count_of("batches") < 5);
    assert_has(&owner.auditor("t").unwrap().audit(Some(&lost)).unwrap().faults[0].what, "does not begin with");
}

#[test]
fn a_store_cannot_prune_by_itself_or_show_half_a_restatement() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..2);
    let reader = twin.reader("v", "");
    twin.table.delete(&hosts(&["b"]), Timestamp::STORABLE).unwrap();
    twin.table.maintain().unwrap();
    twin.save_all("sound");
    twin.store_does("DELETE FROM $.directory WHERE position = (SELECT max(position) FROM $.directory)");
    assert_eq!([kind(reader.open()), kind(twin.store.owner.on_new_machine().client().table("t"))], [UNVERIFIED; 2]);

    twin.restore_all("sound");
    twin.store_does(
        "SELECT timecrypt.prune_history(timecrypt.table_id('t'), h.entry, h.position) FROM $.history AS h
         JOIN $.directory AS d ON d.position = h.entry WHERE timecrypt._restates(d.entry)",
    );
    reader.table().query(&totals().query()).unwrap();
    assert_eq!(kind(twin.store.owner.client().auditor("t").unwrap().audit(None)), UNVERIFIED);
}

#[test]
fn the_leak_check_remembers_a_view_that_a_restatement_has_left_behind() {
    let twin = Twin::with_hours(&["a", "b"], 0..9);
    let reader = twin.reader("early", &format!(r#""where": {{"host": "a"}}, {}"#, during(0..3)));
    twin.table.drop_view("early").unwrap();
    twin.table.delete(&hosts(&["b"]), Timestamp::STORABLE).unwrap();
    twin.table.maintain().unwrap();
    twin.view("late", &during(6..9));
    assert_has(&refusal(twin.grant("late", &reader), ErrorKind::Unconfirmed), "early");
}

#[test]
fn writers_that_make_the_same_streams_at_once_make_each_only_once() {
    let mut twin = Twin::new(spec());
    let writers = [(); 4].map(|()| twin.writer(&Filter::all()).table());
    let rows_of = |writer: usize, round: i64| {
        hours_of(&[&format!("x{round}"), &format!("y{}", round + writer as i64)], round..round + 1)
    };
    let spools: Vec<Vec<_>> =
        (0..4).map(|writer| (0..20).map(|round| twin.spool(&rows_of(writer, round))).collect()).collect();
    std::thread::scope(|scope| {
        for (table, spools) in writers.iter().zip(spools) {
            scope.spawn(move || spools.into_iter().for_each(|mut spool| _ = table.write(&mut spool).unwrap()));
        }
    });
    (0..4).for_each(|writer| (0..20).for_each(|round| twin.insert_plain(&rows_of(writer, round))));
    twin.check_all();
    assert_eq!(twin.table.streams().len(), 20 + 23);
}

#[test]
fn a_long_branch_that_lacks_a_revocation_is_refused_also_once_it_is_restated() {
    let mut twin = Twin::with_hours(&["a"], 0..1);
    let (reader, writer, elsewhere) =
        (twin.reader("v", r#""where": {"host": "a"}"#), twin.writer(&Filter::all()), twin.store.owner.on_new_machine());
    twin.save_all("before");
    twin.table.revoke_writer(writer.key).unwrap();
    reader.table();
    twin.restore_all("before");
    let table = writer.table();
    (0..1100).for_each(|n| {
        table.write_with(&mut twin.spool(&rows(&format!("x{n}"), [0])), &WriteOptions::new().tail()).unwrap();
    });
    table.delete(&Filter::all(), Timestamp::STORABLE).unwrap();
    elsewhere.client().table("t").unwrap().maintain().unwrap();
    assert_eq!(kind(reader.open()), UNVERIFIED);
}
