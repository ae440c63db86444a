//! Deleting and editing rows.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::twin::{Question, Row, Twin};
use timecrypt::*;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_testkit::User;

impl Twin {
    fn delete_plain(&mut self, condition: &str) -> u64 {
        self.plain.execute(&format!("DELETE FROM plain WHERE {condition}"), &[]).unwrap()
    }

    /// Notes in `spool` that `old` goes and `new` comes.
    pub fn edit(&self, old: &[Row], new: &[Row], spool: &mut Spool) -> Result<()> {
        let snapshot = self.store.owner.client().snapshot();
        let mut edit = Edit::new(&[])?;
        (edit.old, edit.new) = (self.spool(old), self.spool(new));
        edit.apply(&snapshot, &self.table, spool)
    }

    pub fn most_spans(&mut self) -> usize {
        let spans =
            |row: &postgres::Row| Head::decode(SignedHead::decode(row.get(0)).unwrap().head).unwrap().spans.len();
        self.plain.query("SELECT head FROM tc_t.heads", &[]).unwrap().iter().map(spans).max().unwrap()
    }

    /// The table as another user has it.
    fn opened_by(&self, user: &User, access: Access) -> Table {
        let client = user.client();
        self.table.set_access(&user.role, access).unwrap();
        client.home().accept_writing(self.table.owner(), "t").unwrap();
        client.table("t").unwrap()
    }
}

#[test]
fn a_range_of_some_streams_goes_and_nothing_else() {
    let mut twin = Twin::eventful();
    let cases =
        [("a", 120, 600), ("b", 1490, 1502), ("a", 1499, 4001), ("b", 5801, 6000), ("a", 125, 130), ("c", 0, 9000)];
    for (host, from, to) in cases {
        let (from, to) = (minute(from), minute(to));
        let deleted = twin.table.delete(&Filter::all().tag("host", [host]), from..to).unwrap();
        assert_eq!(deleted, twin.delete_plain(&format!("host = '{host}' AND time >= '{from}' AND time < '{to}'")));
        twin.check_all();
    }
    assert_eq!(kind(twin.table.delete(&Filter::all().tag("load", ["1"]), Timestamp::STORABLE)), Some(ErrorKind::Usage));
    assert_eq!(twin.table.delete(&Filter::all(), Timestamp::STORABLE).unwrap(), twin.delete_plain("true"));
    assert_eq!(twin.store_says("SELECT (SELECT count(*) FROM $.chunks) + (SELECT count(*) FROM $.digests)"), "0");
    twin.write(&rows("a", 0..100));
    twin.check_all();
}

#[test]
fn whole_windows_go_without_their_chunks() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..600));
    twin.store_does(&format!("DELETE FROM $.chunks WHERE time < '{}'", minute(300)));
    assert_eq!(kind(twin.table.delete(&Filter::all(), minute(0)..minute(290))), Some(ErrorKind::Unverified));
    assert_eq!(twin.table.delete(&Filter::all(), minute(0)..minute(300)).unwrap(), 300);
    twin.delete_plain(&format!("time < '{}'", minute(300)));
    twin.check_all();
}

#[test]
fn scattered_edits_leave_few_spans() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", (0..12_000).step_by(30)));
    let mut spool = twin.table.spool().unwrap();
    // Many edits of one row, and then one edit of many.
    (0..6000).step_by(120).for_each(|at| twin.edit(&rows("a", [at]), &[], &mut spool).unwrap());
    twin.table.write(&mut spool).unwrap();
    assert!(twin.most_spans() <= 32);
    twin.edit(&rows("a", (6000..12_000).step_by(120)), &[], &mut spool).unwrap();
    twin.table.write(&mut spool).unwrap();
    assert!(twin.most_spans() <= 32);
    assert_eq!(twin.delete_plain("extract(epoch FROM time) % 7200 = 0"), 100);
    twin.check_all();
}

#[test]
fn a_change_is_pending_until_written_and_fails_if_overtaken() {
    let mut twin = Twin::eventful();
    let (mut spool, snapshot) = (twin.table.spool().unwrap(), twin.store.owner.client().snapshot());
    twin.edit(&rows("a", [20, 1501]), &[row("c", 21, 5)], &mut spool).unwrap();
    let late = Selection::all().from(minute(3010)).with_pending(&spool, Mark::END);
    let deleted = snapshot.deletion(&twin.table, &late).unwrap().apply(&mut spool).unwrap();
    assert_eq!(kind(twin.edit(&rows("a", [40, 20]), &[], &mut spool)), Some(ErrorKind::Conflict));
    twin.check_all();

    assert_eq!(deleted, twin.delete_plain(&format!("time >= '{}'", minute(3010))));
    twin.delete_plain(&format!("host = 'a' AND time IN ('{}', '{}')", minute(20), minute(1501)));
    twin.insert_plain(&[row("c", 21, 5)]);
    let pending = twin.scan(&twin.table, &Selection::all().with_pending(&spool, Mark::END), Order::Descending).unwrap();
    twin.compare_rows(&Question::default(), Order::Descending, &pending).unwrap();
    twin.table.write(&mut spool).unwrap();
    twin.check_all();

    twin.edit(&rows("a", [40]), &[], &mut spool).unwrap();
    twin.write(&rows("a", [41]));
    twin.table.write(&mut spool).unwrap();
    assert_eq!(twin.delete_plain(&format!("host = 'a' AND time = '{}'", minute(40))), 1);
    twin.check_all();

    twin.edit(&rows("a", [41]), &[], &mut spool).unwrap();
    twin.table.delete(&Filter::all(), minute(41)..minute(42)).unwrap();
    twin.delete_plain(&format!("time = '{}'", minute(41)));
    assert_eq!(kind(twin.table.write(&mut spool)), Some(ErrorKind::Concurrent));
    twin.check_all();
}

#[test]
fn envelopes_go_with_their_buckets_or_are_marked() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", (0..2880).step_by(10)));
    let user = twin.store.add_user();
    let policy = r#"{"name": "coarse", "table": "t", "resolution": "2h", "stats": ["count", "sum"]}"#;
    twin.store.owner.client().create_view(&policy.parse().unwrap()).unwrap();
    twin.table.grant("coarse", &user.client().home().public_key().into(), Leaks::Refuse).unwrap();
    twin.table.seal_envelopes(&Filter::all(), Closing::Idle).unwrap();
    let theirs = twin.opened_by(&user, Access::Append);
    let seen = || {
        let query = Query::new(Selection::all().to(minute(2880))).measure("bytes", Statistic::Count);
        let answer = theirs.query(&query).unwrap();
        (answer.rows[0].values[0].clone(), answer.notes)
    };
    let incomplete =
        |starts: &[i64]| vec![Note::Incomplete(starts.iter().map(|&at| minute(at)..minute(at + 120)).collect())];
    assert_eq!(kind(theirs.delete(&Filter::all(), Timestamp::STORABLE)), Some(ErrorKind::NotGranted));

    assert_eq!(twin.table.delete(&Filter::all(), minute(210)..minute(600)).unwrap(), 39);
    assert_eq!(seen(), (Value::Int(288 - 48), incomplete(&[120])));
    assert_eq!(twin.table.delete(&Filter::all(), minute(120)..minute(240)).unwrap(), 9);
    assert_eq!(seen(), (Value::Int(288 - 48), Vec::new()));

    let mut spool = twin.table.spool().unwrap();
    twin.edit(&rows("a", [1000]), &[row("a", 300, 1)], &mut spool).unwrap();
    twin.table.write(&mut spool).unwrap();
    assert_eq!(seen(), (Value::Int(288 - 60), incomplete(&[240, 960])));

    // A row that comes while its bucket is being deleted stays, and its reader is told of it.
    let snapshot = twin.store.owner.client().snapshot();
    let bucket = Selection::all().from(minute(1200)).to(minute(1320));
    assert_eq!(snapshot.deletion(&twin.table, &bucket).unwrap().apply(&mut spool).unwrap(), 12);
    drop(snapshot);
    twin.write(&rows("a", [1201]));
    twin.table.write(&mut spool).unwrap();
    assert_eq!(seen(), (Value::Int(288 - 72), incomplete(&[240, 960, 1200])));
    assert_eq!(twin.table.delete(&Filter::all(), Timestamp::STORABLE).unwrap(), 288 - 59);
    assert_eq!(seen(), (Value::Int(0), Vec::new()));
    assert_eq!(twin.store_says("SELECT count(*) FROM $.digests"), "0");
}

#[test]
fn a_writer_deletes_within_its_streams() {
    let mut twin = Twin::eventful();
    let user = twin.store.add_user();
    let key = user.client().home().public_key();
    twin.table.add_writer(key, &Filter::all().tag("host", ["a"]), Writer::LIFETIME).unwrap();
    let deleted = twin.opened_by(&user, Access::Append).delete(&Filter::all(), minute(30)..minute(2000)).unwrap();
    assert_eq!(
        deleted,
        twin.delete_plain(&format!("host = 'a' AND time >= '{}' AND time < '{}'", minute(30), minute(2000)))
    );
    assert_eq!(twin.check(&totals()).rows.len(), 2);
}
