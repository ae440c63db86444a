//! Erased streams and times open with nothing that is left, and deleted rows with no later grant.

use crate::hoard::{Hoard, copy_of};
use crate::scene::{kind, minute, spec, totals};
use crate::sharing::*;
use crate::succession::recovery_key_of;
use crate::twin::{Question, Twin};
use std::path::Path;
use timecrypt::audit::Reason;
use timecrypt::*;
use timecrypt_testkit::Store;

const NAME: &str = "Erika Mustermann";
const POOLED: &str = r#""fields": ["bytes"], "resolution": "1d""#;

fn erasable(hosts: &[&str], hours: i64) -> Twin {
    let mut twin = Twin::new(spec().erasable());
    twin.write(&hours_of(hosts, 0..hours));
    twin
}

fn all_hosts_daily() -> Question {
    Question { by: vec![], ..daily() }
}

impl Twin {
    fn give_erasure_key(&self, home: &Path) {
        let file = self.table.erasure_key_file().unwrap();
        std::fs::create_dir_all(home.join("erasure")).unwrap();
        std::fs::copy(&file, home.join("erasure").join(file.file_name().unwrap())).unwrap();
    }

    fn keyed_writer(&self, filter: &Filter) -> Guest {
        let writer = self.writer(filter);
        self.give_erasure_key(writer.user.home());
        writer
    }

    fn erase(&mut self, host: &str, before: Option<Timestamp>) -> Erased {
        let erased = self.table.erase(&hosts(&[host]), before).unwrap();
        let before = erased.before.unwrap_or(Timestamp::STORABLE.end);
        let deleted =
            self.plain.execute(&format!("DELETE FROM plain WHERE host = '{host}' AND time < '{before}'"), &[]);
        assert_eq!(erased.rows, deleted.unwrap());
        erased
    }

    fn delete(&mut self, host: &str, times: std::ops::Range<Timestamp>) {
        self.table.delete(&hosts(&[host]), times.clone()).unwrap();
        self.store_does(&format!(
            "DELETE FROM plain WHERE host = '{host}' AND time >= '{}' AND time < '{}'",
            times.start, times.end
        ));
    }
}

#[test]
fn after_an_erasure_no_home_opens_anything_of_that_stream_and_the_others_answer_as_before() {
    let store = Store::new();
    let safe = recovery_key_of(&store.owner);
    let mut twin = Twin::within(store, spec().erasable());

    // A write of that stream that the store kept and then disowned.
    twin.save_all("empty");
    let elsewhere = copy_of(twin.store.owner.home());
    let table = Client::new(Home::open(elsewhere.path()).unwrap(), twin.store.owner.address()).table("t").unwrap();
    table.write(&mut twin.spool(&hours_of(&[NAME], 0..2))).unwrap();
    let mut hoard = Hoard::of(&mut twin);
    twin.restore_all("empty");

    twin.write(&[hours_of(&[NAME], 0..48), hours_of(&["b", "c"], 0..120)].concat());
    let only = format!(r#""where": {{"host": "{NAME}"}}"#);
    let [doctor, everyone, days, pooled] =
        [("doctor", &only[..]), ("all", ""), ("days", r#""resolution": "1d""#), ("pooled", POOLED)]
            .map(|(name, members)| twin.reader(name, members));
    let (gone, other) = (twin.reader("gone", &only), twin.reader("other", r#""where": {"host": "b"}"#));
    twin.table.drop_view("gone").unwrap();
    let [wide, both, own] =
        [Filter::all(), hosts(&[NAME, "b"]), hosts(&[NAME])].map(|filter| twin.keyed_writer(&filter));
    twin.write_by(&own.table(), &hours_of(&[NAME], 48..49));
    let (open, (checkpoint, _)) =
        ([&everyone, &wide].map(Guest::table), twin.store.owner.client().auditor("t").unwrap().checkpoint().unwrap());
    hoard.watch(&mut twin);
    let (backup, erased_id, had) = (copy_of(twin.store.owner.home()), twin.id_of(NAME), hoard.ids());
    let before = hoard.open(&[backup.path()]);
    assert!(before.has_text(NAME) && before.windows.len() == had.len() && had.len() == 8);

    // And an erasure of another, which sealed all else anew.
    twin.save_all("whole");
    let elsewhere = copy_of(twin.store.owner.home());
    let table = Client::new(Home::open(elsewhere.path()).unwrap(), twin.store.owner.address()).table("t").unwrap();
    table.erase(&hosts(&["c"]), Some(hour(1))).unwrap();
    hoard.watch(&mut twin);
    twin.restore_all("whole");

    let erased = twin.erase(NAME, None);
    let named: Vec<_> = erased.readers.iter().map(|(key, _)| *key).collect();
    assert!(
        [&doctor, &everyone, &days, &pooled, &gone].iter().all(|reader| named.contains(&reader.key))
            && !named.contains(&other.key)
    );
    assert_eq!((erased.streams, erased.writers.len(), erased.notes.len()), (1, 3, 3), "{:?}", erased.notes);
    let text = erased.receipt.to_string();
    assert!(
        text.contains(&gone.key.to_string())
            && text.replace('\n', "\r\n").parse::<Receipt>().unwrap() == erased.receipt
    );
    assert!(text.replace("streams 1", "streams 2").parse::<Receipt>().is_err());

    twin.write_by(&open[1], &hours_of(&["c"], 120..121));
    twin.write_by(&both.table(), &hours_of(&["b"], 120..121));
    assert_eq!([kind(own.open()), kind(doctor.open())], [NOT_GRANTED; 2]);
    twin.table.maintain().unwrap();
    hoard.watch(&mut twin);
    let loot = hoard.open(&[twin.store.owner.home(), safe.path(), wide.user.home(), both.user.home(), own.user.home()]);
    assert!(!loot.has_text(NAME) && loot.hours(erased_id).is_empty());
    // What opens is two streams, their envelopes, and the days of the pool that had no erased row.
    assert_eq!(loot.windows.len(), 5);
    assert_eq!(loot.hours(twin.id_of("b")), Vec::from_iter(0..121));
    assert!(loot.windows.keys().any(|id| loot.hours(*id) == [72, 96]), "{:?}", loot.windows);

    twin.check_all();
    twin.check_on(&open[0], &hourly());
    twin.check_on(&days.table(), &daily().during(0..96));
    twin.check_on(&pooled.table(), &all_hosts_daily().during(72..120));
    twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap();
    twin.check_on(&pooled.table(), &all_hosts_daily().during(0..96));
    let report = twin.store.owner.client().auditor("t").unwrap().audit(Some(&checkpoint)).unwrap();
    assert!(
        report.faults.is_empty() && report.changes.iter().any(|change| change.reason == Reason::Erasure),
        "{report:?}"
    );
    assert!(!format!("{report:?}").contains(NAME) && report.decisions.iter().any(|of| of.what.contains("erasure 1")));

    // The name can come back, as another stream.
    twin.write(&hours_of(&[NAME], 0..1));
    assert_ne!(twin.id_of(NAME), erased_id);
    twin.check_all();
}

#[test]
fn a_stream_is_erased_before_a_time_in_whole_windows() {
    let mut twin = erasable(&["a", "b"], 80);
    let (reader, days) = (twin.reader("v", ""), twin.reader("days", r#""resolution": "1d""#));
    let mut hoard = Hoard::of(&mut twin);
    assert_eq!(twin.erase("a", Some(minute(30 * 60 + 20))).before, Some(hour(30)));
    twin.write(&hours_of(&["a", "b"], 80..100));
    assert_has(
        &refusal(twin.table.write(&mut twin.spool(&hours_of(&["a"], 29..31))), ErrorKind::BadValue),
        "are erased",
    );
    twin.check_all();
    twin.check(&Question::of("load", &[Statistic::Min, Statistic::Variance]));
    twin.check_on(&reader.table(), &hourly());
    twin.check_on(&days.table(), &daily().during(48..96));

    // The day that it cuts has no key any more, and neither sealing nor downsampling trips on that.
    twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap();
    twin.table.roll_up(hour(0)..hour(72), Some(parse_duration("1d").unwrap())).unwrap();
    twin.table.maintain().unwrap();
    twin.check(&daily());
    twin.audit_by(&twin.store.owner.client());
    hoard.watch(&mut twin);
    let loot = hoard.open(&[twin.store.owner.home()]);
    assert_eq!(["a", "b"].map(|host| loot.hours(twin.id_of(host))), [Vec::from_iter(30..100), Vec::from_iter(0..100)]);
    assert!(loot.windows.keys().any(|id| loot.hours(*id) == [48, 72]));
}

#[test]
fn retention_erases_the_days_and_the_streams_that_have_expired() {
    let mut twin = erasable(&[NAME], 20);
    twin.write(&hours_of(&["b"], 0..100));
    let (reader, gone) = (twin.reader("v", r#""resolution": "1d""#), twin.id_of(NAME));
    let mut hoard = Hoard::of(&mut twin);
    twin.table.set_retention(Some(&"points 2d".parse().unwrap())).unwrap();
    twin.table.decay(hour(100)).unwrap();
    twin.store_does(&format!("DELETE FROM plain WHERE time < '{}'", hour(52)));
    twin.write(&hours_of(&["b"], 100..130));
    twin.check_all();
    twin.check_on(&reader.table(), &daily().during(72..120));
    twin.audit_by(&twin.store.owner.client());

    hoard.watch(&mut twin);
    let loot = hoard.open(&[twin.store.owner.home()]);
    assert!(!loot.has_text(NAME) && loot.hours(gone).is_empty());
    assert_eq!(loot.hours(twin.id_of("b")), Vec::from_iter(48..130));
}

#[test]
fn no_restore_of_the_store_or_of_the_erasure_key_loses_what_was_not_erased() {
    let mut twin = erasable(&[NAME, "b", "c"], 50);
    let (reader, pooled, writer) =
        (twin.reader("v", ""), twin.reader("pooled", POOLED), twin.keyed_writer(&hosts(&["c"])));
    twin.view("doctor", &format!(r#""where": {{"host": "{NAME}"}}"#));
    let backup = copy_of(twin.store.owner.home());
    twin.save_all("old");
    twin.erase(NAME, None);
    twin.table.write(&mut twin.spool(&hours_of(&["later"], 0..1))).unwrap();
    twin.erase("b", Some(hour(10)));
    drop([&reader, &writer].map(Guest::table));

    // The first backup of the key catches up with both erasures.
    let old = Client::new(Home::open(backup.path()).unwrap(), twin.store.owner.address()).table("t").unwrap();
    twin.check_on(&old, &hourly().of_hosts(&["b", "c"]));
    let [caught_up, present] =
        [&old, &twin.table].map(|table| std::fs::read(table.erasure_key_file().unwrap()).unwrap());
    assert!(caught_up == present);

    twin.restore_all("old");
    let owner = twin.store.owner.client();
    assert_eq!(kind(owner.table("t")), UNVERIFIED);
    owner.reset_table("t", Restored::KeepGrants).unwrap();
    twin.table = owner.table("t").unwrap();
    twin.write_by(&writer.table(), &hours_of(&["c"], 50..80));
    twin.check_all();
    twin.check_on(&reader.table(), &hourly());
    twin.table.maintain().unwrap();
    twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap();
    twin.check_on(&pooled.table(), &all_hosts_daily().during(0..72));
    assert_eq!(twin.table.views().unwrap().len(), 2);
    twin.audit_by(&owner);
    twin.erase("c", Some(hour(1)));
    twin.check_all();
}

#[test]
fn a_home_without_the_erasure_key_answers_nothing_until_it_gets_it() {
    let mut twin = Twin::with_hours(&[NAME, "b"], 0..3);
    assert_has(&refusal(twin.table.erase(&hosts(&[NAME]), None), ErrorKind::Usage), "not erasable");
    let (reader, writer) = (twin.reader("v", ""), twin.writer(&Filter::all()));
    let open = writer.table();
    twin.table.make_erasable().unwrap();
    twin.check_on(&reader.table(), &hourly());
    let elsewhere = twin.store.owner.on_new_machine();
    assert_has(&refusal(elsewhere.client().table("t"), ErrorKind::Local), "erasure key");
    assert_eq!(
        [kind(open.query(&totals().query())), kind(open.write(&mut twin.spool(&hours_of(&["b"], 3..4))))],
        [Some(ErrorKind::Local); 2]
    );

    // Another table's key is no better.
    let other = twin.store.owner.client().create_table(&TableSpec::new("other", spec().columns).erasable()).unwrap();
    twin.give_erasure_key(elsewhere.home());
    let file = elsewhere.home().join("erasure").join(twin.table.erasure_key_file().unwrap().file_name().unwrap());
    std::fs::copy(other.erasure_key_file().unwrap(), file).unwrap();
    assert_eq!(kind(elsewhere.client().table("t")), Some(ErrorKind::Local));

    twin.give_erasure_key(writer.user.home());
    twin.write_by(&open, &hours_of(&[NAME], 3..5));
    twin.check_on(&open, &hourly());
    twin.collect_garbage();
    let (hoard, id) = (Hoard::of(&mut twin), twin.id_of(NAME));
    assert_has(&twin.erase(NAME, None).receipt.to_string(), "except copies from before");
    assert_eq!(hoard.open(&[twin.store.owner.home()]).hours(id), [0; 0]);
    twin.check_all();
}

#[test]
fn a_later_grant_opens_no_deleted_row() {
    for members in ["", r#""resolution": "1d""#, POOLED] {
        let mut twin = Twin::with_hours(&[NAME, "a", "b", "c"], 0..100);
        let earlier = twin.reader("v", members);
        let (mut hoard, ids) = (Hoard::of(&mut twin), [NAME, "a", "b", "c"].map(|host| twin.id_of(host)));
        twin.delete(NAME, Timestamp::STORABLE);
        twin.delete("a", hour(30)..minute(40 * 60 + 30));
        twin.delete("b", Timestamp::STORABLE.start..hour(24));
        let chunks = |twin: &mut Twin| {
            ["b", "c"].map(|host| {
                twin.store_says(&format!(
                    "SELECT md5(string_agg(rows, '' ORDER BY time)) FROM $.chunks WHERE stream = {}",
                    twin.stream(host)
                ))
            })
        };
        let (untouched, deleted) = (chunks(&mut twin), Hoard::of(&mut twin));

        let later = twin.guest(Access::Read);
        twin.grant("v", &later).unwrap();
        assert_eq!(chunks(&mut twin), untouched);
        hoard.watch_keys(&mut twin);
        assert!(hoard.open(&[earlier.user.home()]).windows != hoard.open(&[later.user.home()]).windows);
        let (loot, live) = (hoard.open(&[later.user.home()]), deleted.open(&[twin.store.owner.home()]));
        assert!(
            !loot.has_text(NAME) && loot.hours(ids[0]).is_empty() && loot.hours(ids[1]).iter().all(|hour| *hour > 40)
        );
        assert!(loot.windows.iter().all(|(id, windows)| windows.is_subset(&live.windows[id])), "{members}");
        assert_eq!(members.is_empty(), loot.hours(ids[2]) == Vec::from_iter(24..100));

        twin.write(&hours_of(&["b"], 0..1));
        twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).unwrap();
        for reader in [&earlier, &later] {
            twin.check_on(&reader.table(), &all_hosts_daily().during(0..96));
        }
        twin.check_all();
        twin.audit_by(&twin.store.owner.client());
    }
}

#[test]
fn a_new_member_of_a_group_opens_no_downsampled_point() {
    let mut twin = Twin::with_hours(&["a"], 0..72);
    let (owner, member) = (twin.store.owner.client(), twin.guest(Access::Read));
    owner.join_group("staff", &[], Leaks::Refuse).unwrap();
    twin.view("v", "");
    twin.table.grant("v", &Grantee::Group("staff".into()), Leaks::Refuse).unwrap();
    let mut hoard = Hoard::of(&mut twin);
    twin.table.roll_up(hour(0)..hour(48), Some(parse_duration("1d").unwrap())).unwrap();
    owner.join_group("staff", &[member.key], Leaks::Refuse).unwrap();
    twin.check_on(&member.table(), &daily());
    hoard.watch_keys(&mut twin);
    let loot = hoard.open(&[member.user.home()]);
    assert_eq!(loot.hours(twin.id_of("a")), Vec::from_iter(48..72));
}
