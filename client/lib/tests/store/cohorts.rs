//! Three owners, and an analyst who gets their totals.

use crate::scene::{kind, row, spec};
use crate::sharing::*;
use crate::twin::{Question, Twin};
use timecrypt::Statistic::*;
use timecrypt::*;
use timecrypt_testkit::{Store, User, text};

struct Street {
    /// Its plaintext table has the rows of all members.
    twin: Twin,
    members: [User; 3],
    cohort: Cohort,
}

fn cohort(name: &str, analyst: &User, members: &[User]) -> Result<Cohort> {
    let key = |user: &User| user.client().home().public_key().to_string();
    let (analyst, members) = (key(analyst), members.iter().map(key).collect::<Vec<_>>());
    let terms = r#""fields": ["load"], "resolution": "1d", "from": "2024-03-01", "stats": ["stddev"]"#;
    format!(r#"{{"name": "{name}", "analyst": "{analyst}", "members": {members:?}, {terms}}}"#).parse()
}

fn question(days: std::ops::Range<i64>) -> Question {
    Question {
        every: daily().every,
        ..Question::of("load", &[Count, Sum, Avg, Stddev]).during(days.start * 24..days.end * 24)
    }
}

impl Street {
    /// Each member has three days and a bit, and a stream that it keeps out.
    fn new() -> Self {
        let mut twin = Twin::new(spec());
        let members = [(); 3].map(|()| twin.store.add_user());
        let cohort = cohort("street", &twin.store.owner, &members).unwrap();
        for (member, host) in members.iter().zip(["a", "b", "c"]) {
            let client = member.client();
            let table = client.create_table(&spec()).unwrap();
            twin.write_by(&table, &hours_of(&[host], 0..73));
            table.write(&mut twin.spool(&hours_of(&["private"], 0..2))).unwrap();
            client.join_cohort(&cohort, &table, &hosts(&[host]), true, Leaks::Refuse).unwrap();
        }
        Self { twin, members, cohort }
    }

    fn publish(member: &User) -> std::ops::Range<Timestamp> {
        let client = member.client();
        client.publish(&client.memberships().unwrap()[0], Closing::Passed).unwrap()
    }

    fn ask_as(&self, user: &User, question: &Question) -> Result<Answer> {
        let mut query = CohortQuery::default();
        (query.measures, query.from, query.to) = (question.measures.clone(), question.from, question.to);
        query.every = question.every.map(|(every, ..)| every.parse().unwrap());
        user.client().query_cohort(&self.cohort, &query)
    }

    fn ask(&self, question: &Question) -> Result<Answer> {
        self.ask_as(&self.twin.store.owner, question)
    }

    fn check(&mut self, asked: &Question, expected: &Question) -> Vec<Note> {
        let answer = self.ask(asked).unwrap();
        self.twin.compare(expected, &answer).unwrap();
        answer.notes
    }
}

#[test]
fn the_analyst_gets_totals_once_every_member_has_published() {
    let mut street = Street::new();
    for member in &street.members[..2] {
        assert_eq!(Street::publish(member), hour(0)..hour(72));
    }
    let text = refusal(street.ask(&question(0..3)), ErrorKind::Incomplete);
    assert_has(&text, "1 of 3 members have not published the bucket at 2024-03-01T00:00:00Z");
    assert_has(&text, &street.members[2].client().home().public_key().to_string());

    Street::publish(&street.members[2]);
    for asked in [question(0..3), question(1..2), Question { every: Some(("1w", "1 week", "UTC")), ..question(0..3) }] {
        assert_eq!(street.check(&asked, &asked), []);
    }
    let open_ended = Question { to: None, ..question(0..3) };
    assert_eq!(street.check(&open_ended, &question(0..3)), [Note::Unsealed(hour(72))]);
    assert_eq!(kind(street.ask(&question(0..4))), Some(ErrorKind::Incomplete));

    let with = |field: &str, statistic| Question { measures: vec![(field.into(), statistic)], ..question(0..3) };
    for refused in [with("load", Max), with("bytes", Sum), Question { every: hourly().every, ..question(0..3) }] {
        assert_eq!(kind(street.ask(&refused)), NOT_GRANTED);
    }
    assert_eq!(kind(street.ask_as(&street.members[0], &question(0..3))), NOT_GRANTED);

    // Any role can add rows, and they change nothing.
    let junk = "INSERT INTO timecrypt.contributions (cohort, bucket, member, envelope) \
                SELECT cohort, bucket + interval '2 days', member, envelope FROM timecrypt.contributions";
    street.twin.store.add_user().sql().batch_execute(junk).unwrap();
    street.check(&open_ended, &question(0..3));
    street.twin.store_does("UPDATE timecrypt.contributions SET envelope = set_byte(envelope, 30, get_byte(envelope, 30) # 1) WHERE member = 1");
    assert_eq!(kind(street.ask(&question(0..3))), UNVERIFIED);
}

#[test]
fn a_member_publishes_a_bucket_once_and_no_past_one_after_losing_its_state() {
    let mut street = Street::new();
    let (member, published) = (&street.members[0], street.members[0].home().join("published"));
    let backup =
        [published.clone(), published.with_extension("lock")].map(|path| (std::fs::read(&path).unwrap(), path));
    Street::publish(member);
    let table = member.client().table("t").unwrap();
    table.write(&mut street.twin.spool(&[row("a", 1, 1000)])).unwrap();
    // A store that wants a second version says that it has none.
    street.twin.store_does("DELETE FROM timecrypt.contributions");
    assert!(Street::publish(member).is_empty());

    backup.iter().for_each(|(bytes, path)| std::fs::write(path, bytes).unwrap());
    let join =
        |with_past| member.client().join_cohort(&street.cohort, &table, &hosts(&["a"]), with_past, Leaks::Refuse);
    assert_has(&refusal(join(true), ErrorKind::Usage), "lost track");
    let maintain = || member.client().table("t").unwrap().maintain();
    assert_has(&refusal(maintain(), ErrorKind::Local), "copied or restored");
    assert!(Street::publish(member).is_empty());
    assert!(maintain().unwrap().published[0].times.is_empty());

    let new_machine = member.on_new_machine();
    let client = new_machine.client();
    let notes = client.join_cohort(&street.cohort, &table, &hosts(&["a"]), false, Leaks::Refuse).unwrap();
    assert_has(&notes[0], "will not be published");
    assert!(Street::publish(&new_machine).is_empty());
    assert_eq!(street.twin.store_says("SELECT count(*) FROM timecrypt.contributions"), "0");
}

#[test]
fn maintenance_publishes_the_table_that_joined_and_no_namesake() {
    let mut street = Street::new();
    let member = &street.members[0];
    let other_store = Store::new();
    let elsewhere = Client::new(Home::open(member.home()).unwrap(), other_store.owner.address());
    let namesake = elsewhere.create_table(&spec()).unwrap();
    namesake.write(&mut street.twin.spool(&hours_of(&["a"], 0..200))).unwrap();
    assert!(namesake.maintain().unwrap().published.is_empty());
    let published = elsewhere.publish(&elsewhere.memberships().unwrap()[0], Closing::Passed);
    assert_has(&refusal(published, ErrorKind::Usage), "another table");

    for member in &street.members {
        let published = member.client().table("t").unwrap().maintain().unwrap().published;
        let published: Vec<_> = published.into_iter().map(|published| (published.cohort, published.times)).collect();
        assert_eq!(published, [("street".into(), hour(0)..hour(72))]);
    }
    street.check(&question(0..3), &question(0..3));
}

#[test]
fn a_cohort_that_fails_does_not_keep_its_table_from_being_maintained() {
    let mut street = Street::new();
    street.twin.store_does("REVOKE INSERT ON timecrypt.contributions FROM PUBLIC");
    let table = street.members[0].client().table("t").unwrap();
    table.write_with(&mut street.twin.spool(&[row("a", 4400, 1)]), &WriteOptions::new().tail()).unwrap();
    let records = "SELECT sum(records) FROM timecrypt.tables";
    let before: u64 = text(&mut street.members[0].sql(), records).parse().unwrap();
    let maintained = table.maintain_with(&MaintainOptions::new().compact_all());
    assert_has(&refusal(maintained, ErrorKind::NotGranted), "cohort \"street\"");
    assert_eq!(text(&mut street.members[0].sql(), records), (before + 1).to_string());
}

#[test]
fn what_the_store_refused_is_sent_again_as_it_was() {
    let mut street = Street::new();
    street.twin.store_does("REVOKE INSERT ON timecrypt.contributions FROM PUBLIC");
    let client = street.members[0].client();
    assert_eq!(kind(client.publish(&client.memberships().unwrap()[0], Closing::Passed)), NOT_GRANTED);
    client.table("t").unwrap().write(&mut street.twin.spool(&[row("a", 1, 1000)])).unwrap();
    street.twin.store_does("GRANT INSERT ON timecrypt.contributions TO PUBLIC");
    for member in &street.members {
        Street::publish(member);
    }
    street.check(&question(0..3), &question(0..3));
}

#[test]
fn joining_a_second_cohort_with_the_same_field_must_be_confirmed() {
    let street = Street::new();
    let (analyst, client) = (&street.twin.store.owner, street.members[0].client());
    let members =
        [street.members[0].on_new_machine(), street.members[1].on_new_machine(), street.twin.store.add_user()];
    assert_eq!(kind(cohort("pair", analyst, &members[..2])), Some(ErrorKind::Usage));
    let (other, table) = (cohort("block", analyst, &members).unwrap(), client.table("t").unwrap());
    let join = |leaks| client.join_cohort(&other, &table, &Filter::all(), true, leaks);
    assert_eq!(kind(join(Leaks::Refuse)), UNCONFIRMED);
    // What was published stays known after leaving.
    client.leave_cohort(&street.cohort).unwrap();
    assert_eq!(client.memberships().unwrap().len(), 0);
    assert_eq!(kind(join(Leaks::Refuse)), UNCONFIRMED);
    assert_has(&join(Leaks::Accept).unwrap()[0], "can be subtracted");

    let outsider = street.members[2].client();
    let joined = outsider.join_cohort(&other, &outsider.table("t").unwrap(), &Filter::all(), true, Leaks::Accept);
    assert_has(&refusal(joined, ErrorKind::Usage), "not a member");
}
