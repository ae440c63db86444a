//! Oblivious queries: their answers, what the two stores see of them, and what a store can do to them.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::sharing::*;
use crate::statistics::{histogram, trend};
use crate::twin::{Question, Twin};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::*;
use timecrypt_core::oblivious::image;
use timecrypt_testkit::proxy::{Message, Proxy};
use timecrypt_testkit::tape::{Served, Tape};
use timecrypt_testkit::{Store, User, text};

const HOUR: Duration = Duration::from_secs(3600);
const NOT_OBLIVIOUS: Option<ErrorKind> = Some(ErrorKind::NotOblivious);

/// A second store, whose operator has no keys of the table.
struct Second {
    store: Store,
    operator: Guest,
    /// Only its role is used.
    reader: User,
}

impl Second {
    fn of(twin: &Twin) -> Self {
        let store = Store::second();
        Self { operator: twin.guest(Access::Read), reader: store.add_user(), store }
    }

    fn mirror(&self) -> Result<u64> {
        let options = MirrorOptions::new().reader(&self.reader.role);
        Ok(self.operator.user.client().mirror("t", self.store.owner.address(), &options)?.records)
    }

    /// Gives the number of records that were copied.
    fn follow(&self, twin: &Twin, resolution: Duration, with_points: bool) -> u64 {
        twin.table.build_image(Some(resolution), Some(with_points)).unwrap();
        self.mirror().unwrap()
    }

    fn table_of(&self, user: &User) -> Table {
        user.client().oblivious(self.reader.address(), None).unwrap().table("t").unwrap()
    }

    /// The owner's table, with the two stores at these addresses.
    fn table_at(twin: &Twin, [first, second]: [StoreAddress; 2], pages: Option<usize>) -> Table {
        let client = Client::new(Home::open(twin.store.owner.home()).unwrap(), first);
        client.oblivious(second, pages).unwrap().table("t").unwrap()
    }

    fn watched(&self, twin: &Twin, pages: Option<usize>) -> (Watch, Table) {
        let proxies = [&twin.store.owner.url, &self.reader.url].map(|url| Proxy::to(url));
        let table = Self::table_at(twin, proxies.each_ref().map(Proxy::address), pages);
        // This logs in, and fetches the manifest.
        table.query(&totals().during(0..0).query()).unwrap();
        (Watch(proxies), table)
    }
}

struct Watch([Proxy; 2]);

impl Watch {
    /// All that passes between the client and each store during `work`.
    fn during<T>(&self, work: impl FnOnce() -> T) -> (T, [Vec<Message>; 2]) {
        self.0.iter().for_each(|proxy| drop(proxy.take_messages()));
        (work(), self.0.each_ref().map(Proxy::take_messages))
    }
}

fn moments() -> Question {
    let measures = [Question::of("load", &[Count, Avg, Stddev]), Question::of("bytes", &[Sum, Variance])];
    Question { measures: measures.map(|question| question.measures).concat(), ..totals() }
}

#[test]
fn seeded_histories_are_answered_like_the_plaintext_table_and_the_open_query() {
    const HOSTS: [&str; 3] = ["a", "b", "c"];
    for (seed, with_points) in [(1, false), (2, true)] {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut twin = Twin::new(spec().window(HOUR / 6).epoch(HOUR * 5 / 2));
        let second = Second::of(&twin);
        let mut table = None;
        for round in 0..3 {
            for _ in 0..4 {
                let (host, start) = (*HOSTS.choose(&mut rng).unwrap(), rng.random_range(0..2400));
                twin.write(&rows(host, (start..start + rng.random_range(1..1500)).step_by(rng.random_range(3..90))));
            }
            let (from, length) = (rng.random_range(0..3000), rng.random_range(1..300));
            twin.table.delete(&Filter::all(), minute(from)..minute(from + length)).unwrap();
            twin.store_does(&format!(
                "DELETE FROM plain WHERE time >= '{}' AND time < '{}'",
                minute(from),
                minute(from + length)
            ));
            if round == 1 {
                twin.table.compact(Due::All).unwrap();
            }
            twin.write_to_tail(&HOSTS.map(|host| row(host, rng.random_range(0..4000), 5)));
            second.follow(&twin, HOUR, with_points);
            let table = table.get_or_insert_with(|| second.table_of(&twin.store.owner));

            let unit = if with_points { 1 } else { 60 };
            for _ in 0..12 {
                let mut time = |hours: std::ops::Range<i64>| {
                    rng.random_bool(0.8)
                        .then(|| minute(rng.random_range(hours.start * 60 / unit..hours.end * 60 / unit) * unit))
                };
                let (from, to) = (time(-2..40), time(20..70));
                let widths = [
                    ("1h", "1 h", "UTC"),
                    ("3h", "3 h", "UTC"),
                    ("1d", "1 day", "Asia/Tokyo"),
                    ("25m", "25 min", "UTC"),
                ];
                let mut question = Question { from, to, ..moments() };
                question.every = widths[..if with_points { 4 } else { 3 }]
                    .choose(&mut rng)
                    .copied()
                    .filter(|_| rng.random_bool(0.7));
                question.by.retain(|_| rng.random());
                if with_points && rng.random_bool(0.3) {
                    question.measures.push(("load".into(), Max));
                }
                let question =
                    if rng.random() { question.of_hosts(&[HOSTS.choose(&mut rng).unwrap()]) } else { question };
                assert_eq!(twin.check_on(table, &question).rows, twin.table.query(&question.query()).unwrap().rows);
            }
        }
    }
}

#[test]
fn views_envelopes_generations_folds_and_later_columns_are_answered() {
    let mut twin = Twin::with_statistics(0..48);
    let points = twin.reader("points", &format!(r#""where": {{"host": ["a"]}}, {}"#, during(30..60)));
    let days = twin.reader("days", r#""resolution": "1d", "stats": ["sum", "count"]"#);
    let former = twin.reader("former", "");
    twin.table.revoke("former", &former.key.into()).unwrap();
    twin.add_column(&Column::field("later", Kind::BigInt));
    let mut wider = hours_of(&["a", "b"], 48..80);
    wider.iter_mut().for_each(|(_, values)| values.push(3_i64.into()));
    twin.write(&wider);
    let second = Second::of(&twin);
    second.follow(&twin, HOUR * 2, false);
    twin.roll_up(0..24, 6);
    second.follow(&twin, HOUR * 2, false);

    let table = second.table_of(&twin.store.owner);
    for question in
        [moments(), daily(), histogram().per("6h"), trend().during(6..72), Question::of("later", &[Count, Sum])]
    {
        twin.check_on(&table, &question);
    }
    let table = second.table_of(&points.user);
    let notes = twin.check_as(&table, &moments().per("2h"), &moments().per("2h").of_hosts(&["a"]).during(30..60));
    assert!(matches!(notes[..], [Note::Clipped(_)]), "{notes:?}");
    let table = second.table_of(&days.user);
    assert_eq!(twin.check_as(&table, &daily(), &daily().during(0..72)), [Note::Unsealed(hour(72))]);
    twin.check_on(&table, &totals().of_hosts(&["b"]).during(24..48));
    assert_eq!(kind(table.query(&hourly().query())), NOT_GRANTED);
    assert_eq!(kind(table.query(&moments().query())), NOT_GRANTED);
}

#[test]
fn a_record_may_fill_several_pages_and_a_table_none() {
    let mut twin = Twin::new(spec());
    let second = Second::of(&twin);
    second.follow(&twin, HOUR, true);
    let table = second.table_of(&twin.store.owner);
    twin.check_on(&table, &Question::of("load", &[Count, Sum]));

    let mut rng = StdRng::seed_from_u64(3);
    let noise = |second: i64| {
        let values = vec!["a".into(), Value::Float(rng.random()), rng.random::<i64>().into()];
        (Timestamp::from_micros(minute(60).micros() + second * 1_000_000), values)
    };
    twin.write(&[rows("a", 0..60), (0..3600).step_by(2).map(noise).collect(), rows("a", 120..130)].concat());
    second.follow(&twin, HOUR, true);
    for (from, to) in [(5, 50), (30, 90), (70, 80), (100, 125)] {
        twin.check_on(&table, &Question { from: Some(minute(from)), to: Some(minute(to)), ..moments() });
    }
}

/// Two hosts over 40 days, of which only "a" has a tail and a NaN. Its image has some 70 pages.
#[test]
fn a_search_takes_the_same_rounds_whatever_it_finds() {
    use crate::searches::{found, search, with_events};
    let (mut random, mut twin) = (StdRng::seed_from_u64(4), Twin::new(crate::values::declared()));
    twin.write(&with_events(&mut random));
    twin.write(&[row("a", 7000, 4004), row("b", 30_000, -40)]);
    twin.write_to_tail(&[row("b", 12_000, 4004)]);
    twin.roll_up(0..48, 24);
    let second = Second::of(&twin);
    second.follow(&twin, HOUR, true);
    let proxies = [&twin.store.owner.url, &second.reader.url].map(|url| Proxy::to(url));
    let first = Client::new(Home::open(twin.store.owner.home()).unwrap(), proxies[0].address());
    let (client, watch) = (first.oblivious(proxies[1].address(), Some(256)).unwrap(), Watch(proxies));
    let (table, all) = (client.table("t").unwrap(), Question::default().during(48..2000));
    let ragged = Question { from: Some(minute(100 * 60 + 30)), to: Some(minute(899 * 60 + 10)), ..all.clone() };
    for question in [&all, &ragged.of_hosts(&["b"])] {
        assert!(twin.check_searches(&client, &table, question) < 400);
    }
    twin.check_over_time(&table, &crate::values::by_host().during(48..200).per("1d"));
    twin.check_sketches(&table, &crate::values::by_host().during(0..96).per("1d"));

    let (_, expected) = watch.during(|| search(&client, &table, &all, "load > 999").unwrap());
    assert_eq!(expected[1].iter().filter(|message| message.sql.contains("read_shares")).count(), 3);
    for (question, condition, outcome) in [
        (&ragged, "load > 5000", None),
        (&all.of_hosts(&["nobody"]), "bytes < 3", None),
        (&all, "nothing > 1", Some(ErrorKind::NotFound)),
    ] {
        let (result, seen) = watch.during(|| search(&client, &table, question, condition));
        assert_eq!((kind(result), &seen), (outcome, &expected), "{condition}");
    }
    let top = Top::highest("load", 2).nulls_first();
    assert_eq!(
        kind(client.snapshot().scan_top(&table, &all.selection(), &["load", "bytes"], &top).and_then(found)),
        NOT_OBLIVIOUS
    );

    // A store cannot hide a match by changing the index, and does not learn whether there was one.
    twin.store_does("UPDATE $.pages SET page = set_byte(page, 99, get_byte(page, 99) # 1) WHERE number < 40");
    assert_eq!(
        ["load > 999", "load > 5000"].map(|condition| kind(search(&client, &table, &all, condition))),
        [UNVERIFIED; 2]
    );
}

fn long_history() -> (Twin, Second) {
    let mut twin = Twin::new(spec());
    twin.write(&["a", "b"].map(|host| rows(host, (0..960 * 60).step_by(90))).concat());
    twin.write(&[(minute(500 * 60), vec!["a".into(), Value::Float(f64::NAN), Value::Null])]);
    twin.write_to_tail(&rows("a", [7, 8]));
    let second = Second::of(&twin);
    second.follow(&twin, HOUR, false);
    (twin, second)
}

#[test]
fn each_store_sees_the_same_messages_whatever_is_asked_and_however_it_ends() {
    let (mut twin, second) = long_history();
    let (watch, table) = second.watched(&twin, None);
    let sum = |field| Question::of(field, &[Sum]);
    let answered = [
        sum("bytes").of_hosts(&["a"]).during(0..3),
        sum("load").of_hosts(&["b"]).during(700..950),
        moments().during(100..124).per("1h"),
        sum("bytes").of_hosts(&["nobody"]),
    ];
    let (_, expected) = watch.during(|| twin.check_on(&table, &answered[0]));
    let called = |messages: &[Message]| -> Vec<_> {
        messages
            .iter()
            .filter_map(|message| Some(message.sql.split_once("timecrypt.")?.1.split_once('(')?.0.to_owned()))
            .collect()
    };
    assert_eq!(called(&expected[0]), ["read_roots", "read", "read_shares"]);
    assert_eq!(called(&expected[1]), ["read_roots", "read_shares"]);
    for question in &answered {
        assert_eq!(watch.during(|| twin.check_on(&table, question)).1, expected, "{question:?}");
    }

    let refused = [
        (Question { from: Some(minute(100)), ..sum("bytes") }, ErrorKind::NotOblivious, "totals per 1h"),
        (Question::of("load", &[Max]), ErrorKind::NotOblivious, "do not add up"),
        (sum("load").during(490..510), ErrorKind::NotOblivious, "NaN"),
        (sum("nothing"), ErrorKind::NotFound, "nothing"),
    ];
    for (question, kind, mention) in refused {
        let (result, seen) = watch.during(|| table.query(&question.query()));
        assert_has(&refusal(result, kind), mention);
        assert_eq!(seen, expected, "{question:?}");
    }
    let (result, seen) = watch.during(|| twin.scan(&table, &Selection::all(), Order::Any));
    assert_eq!((kind(result), seen), (NOT_OBLIVIOUS, [vec![], vec![]]));
    let (result, seen) = watch.during(|| table.delete(&hosts(&["a"]), hour(0)..hour(1)));
    assert_eq!((kind(result), seen), (NOT_OBLIVIOUS, [vec![], vec![]]));

    // Each run of the command starts with nothing.
    let cold = |question: &Question| {
        let table = || Second::table_at(&twin, watch.0.each_ref().map(Proxy::address), None);
        let (_, mut seen) = watch.during(|| table().query(&question.query()).unwrap());
        // Whether a farewell has passed yet is a race.
        seen.iter_mut().for_each(|messages| messages.retain(|message| message.kind != 'X'));
        seen
    };
    assert_eq!(cold(&answered[0]), cold(&answered[2]));

    // Only the size class shows, and not even that once it is fixed.
    let (small, large) = (&answered[0], hourly());
    let (_, of_large) = watch.during(|| twin.check_on(&table, &large));
    assert_ne!(of_large, expected);
    let (result, seen) = watch.during(|| table.query(&Question { from: Some(minute(100)), ..hourly() }.query()));
    assert_eq!((kind(result), seen), (NOT_OBLIVIOUS, of_large));
    let (watch, table) = second.watched(&twin, Some(64));
    assert_eq!(watch.during(|| twin.check_on(&table, small)).1, watch.during(|| twin.check_on(&table, &large)).1);
    let (watch, table) = second.watched(&twin, Some(16));
    let (result, seen) = watch.during(|| table.query(&large.query()));
    assert_eq!((kind(result), seen), (NOT_OBLIVIOUS, expected));
}

#[test]
fn a_wrong_share_fails_every_query_alike_and_draws_no_further_message() {
    let (mut twin, second) = long_history();
    let tape = Tape::of(&second.reader.url);
    let proxy = Proxy::to(&twin.store.owner.url);
    let table = Second::table_at(&twin, [proxy.address(), tape.address()], None);
    let questions = [totals().of_hosts(&["a"]).during(0..3), totals().of_hosts(&["nobody"])];
    questions.iter().for_each(|question| drop(twin.check_on(&table, question)));
    proxy.take_messages();
    twin.check_on(&table, &questions[0]);
    let usual = proxy.take_messages();

    // A byte of each of the 44 buckets in turn, most of which hold no page, and then a share that is cut short.
    for bucket in 0..=44 {
        tape.play(move |reply| {
            let mut rows = Some(reply.rows.clone()).filter(|_| reply.sql.contains("read_shares"))?;
            match rows.iter_mut().flatten().flatten().nth(bucket * 8064 + bucket * 187) {
                Some(byte) => *byte ^= 1,
                None => drop(rows[0][0].pop()),
            }
            Some(Served::Bytes(reply.with_rows(&rows)))
        });
        for question in &questions {
            assert_eq!(kind(table.query(&question.query())), UNVERIFIED, "{bucket}");
            assert_eq!(proxy.take_messages(), usual);
        }
    }
}

#[test]
fn a_damaged_page_fails_queries_that_want_it_no_more_often_than_others() {
    let (mut twin, second) = long_history();
    let table = second.table_of(&twin.store.owner);
    // The tail of "a" is alone on its shelf, and so on the first of the pages that are packed last.
    let tail = "(SELECT max(number) - 3 FROM $.pages)";
    twin.store_does(&format!(
        "UPDATE $.pages SET page = set_byte(page, 40, get_byte(page, 40) # 1) WHERE number = {tail}"
    ));
    for host in ["a", "b"] {
        let question = totals().of_hosts(&[host]).during(0..3);
        let is_refused = |_: &u32| match table.query(&question.query()) {
            Ok(answer) => twin.compare(&question, &answer).map(|()| false).unwrap(),
            Err(error) => error.kind() == ErrorKind::Unverified,
        };
        // The store's own keys select the page for some bucket 15 times in 16.
        assert!((0..24).filter(is_refused).count() >= 12, "{host}");
    }
}

#[test]
fn an_image_that_both_stores_have_changed_does_not_verify() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..5);
    let second = Second::of(&twin);
    second.follow(&twin, HOUR, false);
    // A page, its hash in the manifest and the image's root all agree, so that only the signature is wrong.
    let row = twin.plain.query_one("SELECT manifest, page FROM tc_t.images, tc_t.pages WHERE number = 0", &[]).unwrap();
    let (mut manifest, mut page): (Vec<u8>, Vec<u8>) = (row.get(0), row.get(1));
    let at = manifest.windows(32).position(|piece| piece == image::page_hash(&page)).unwrap();
    page[100] ^= 1;
    manifest[at..at + 32].copy_from_slice(&image::page_hash(&page));
    let [root, manifest, page] = [&image::root(&manifest)[..], &manifest, &page].map(hex::encode);
    let forge = format!(
        "UPDATE tc_t.images SET root = '\\x{root}', manifest = '\\x{manifest}'; UPDATE tc_t.pages SET page = '\\x{page}' WHERE number = 0"
    );
    twin.store_does(&forge);
    assert_eq!(kind(second.mirror()), UNVERIFIED);
    second.store.owner.sql().batch_execute(&forge).unwrap();
    let table = second.table_of(&twin.store.owner);
    assert_has(&refusal(table.query(&totals().of_hosts(&["nobody"]).query()), ErrorKind::Unverified), "sign");
}

#[test]
fn stores_at_different_states_answer_at_a_common_one_or_not_at_all() {
    let mut twin = Twin::with_hours(&["a"], 0..5);
    let second = Second::of(&twin);
    let table = second.table_of(&twin.store.owner);
    assert_has(&refusal(table.query(&totals().query()), ErrorKind::NotFound), "timecrypt image");
    assert_eq!(second.follow(&twin, HOUR, false), 5);
    assert_eq!(second.follow(&twin, HOUR, false), 0);
    let snapshot = twin.store.owner.client().snapshot();
    let first = snapshot.query(&table, &totals().query()).unwrap().rows;

    // This home has seen the later heads openly.
    twin.write(&hours_of(&["a", "b"], 5..8));
    twin.check(&totals());
    twin.table.build_image(None, None).unwrap();
    assert_eq!(twin.check_as(&table, &totals(), &totals().during(0..5)), [Note::NewerThanImage]);
    assert_eq!(second.mirror().unwrap(), 11);
    twin.check_on(&table, &totals());
    assert_eq!(snapshot.query(&table, &totals().query()).unwrap().rows, first);

    twin.store_does(
        "CREATE TEMP TABLE newest AS SELECT * FROM $.images WHERE id = 2; DELETE FROM $.images WHERE id = 2",
    );
    assert_has(&refusal(table.query(&totals().query()), ErrorKind::Unverified), "older than");
    twin.store_does("INSERT INTO $.images TABLE newest");

    for hours in [8..9, 9..10] {
        twin.write(&hours_of(&["b"], hours));
        twin.table.build_image(None, None).unwrap();
    }
    assert_has(&refusal(table.query(&totals().query()), ErrorKind::Unavailable), "timecrypt mirror");
    second.mirror().unwrap();
    twin.check_on(&table, &totals());
    assert_eq!(twin.store_says("SELECT count(DISTINCT image) FROM $.pages"), "2");
}

#[test]
fn an_image_and_its_mirror_take_only_what_was_signed() {
    let mut twin = Twin::eventful();
    let second = Second::of(&twin);
    twin.save("good");
    for meddling in [
        "UPDATE $.digests SET load = (SELECT load FROM $.digests WHERE seq = 2 LIMIT 1) WHERE seq = 9",
        "UPDATE $.chunks SET bytes = load WHERE seq = 9",
        "DELETE FROM $.chunks WHERE seq = 9",
    ] {
        twin.store_does(meddling);
        assert_eq!(kind(twin.table.build_image(None, Some(true))), UNVERIFIED, "{meddling}");
        twin.restore("good");
    }
    for meddling in ["UPDATE $.pages SET page = set_byte(page, 45, get_byte(page, 45) # 1)", "DELETE FROM $.pages"] {
        twin.table.drop_images().and_then(|()| twin.table.build_image(None, None)).unwrap();
        twin.store_does(&format!("{meddling} WHERE number = 1"));
        assert_eq!(kind(second.mirror()), UNVERIFIED, "{meddling}");
        assert_eq!(text(&mut second.reader.sql(), "SELECT count(*) FROM timecrypt.catalog"), "0");
    }
    twin.table.drop_images().unwrap();
    second.follow(&twin, HOUR, false);
    assert_eq!(kind(second.operator.open().and_then(|table| table.build_image(None, None))), NOT_GRANTED);
    let elsewhere = twin.store.owner.on_new_machine();
    let copy = Client::new(Home::open(elsewhere.home()).unwrap(), second.reader.address());

    // With the two stores the wrong way round, it would replace the images of the first.
    assert!(copy.mirror("t", twin.store.owner.address(), &MirrorOptions::new()).is_err());
    twin.check_on(&second.table_of(&twin.store.owner), &totals());
    assert_eq!(kind(copy.oblivious(second.store.owner.address(), None)), Some(ErrorKind::Usage));
    assert_has(&refusal(twin.table.build_image(Some(HOUR * 3 / 2), None), ErrorKind::Usage), "multiple");
}

#[test]
fn a_mirror_and_its_readers_follow_a_reset() {
    let mut twin = Twin::with_hours(&["a"], 0..5);
    let second = Second::of(&twin);
    twin.save("backup");
    twin.table.write(&mut twin.spool(&hours_of(&["a", "b"], 5..8))).unwrap();
    second.follow(&twin, HOUR, false);
    second.table_of(&twin.store.owner).query(&totals().query()).unwrap();

    twin.restore("backup");
    twin.store.owner.client().reset_table("t", Restored::RefuseGrants).unwrap();
    twin.table = twin.store.owner.client().table("t").unwrap();
    twin.write(&hours_of(&["a"], 6..7));
    second.follow(&twin, HOUR, false);
    twin.check_on(&second.table_of(&twin.store.owner), &hourly());
}

#[test]
fn what_is_newer_than_the_image_is_noted_and_a_revoked_writer_ends_it() {
    let mut twin = Twin::with_hours(&["a"], 0..50);
    let (second, writer) = (Second::of(&twin), twin.writer(&hosts(&["a"])));
    second.follow(&twin, HOUR, false);
    let reader = twin.reader("days", r#""resolution": "1d""#);
    let answer = second.table_of(&reader.user).query(&daily().query()).unwrap();
    assert_eq!((answer.rows.len(), answer.notes), (0, vec![Note::NewerThanImage]));

    // Another writer gives the envelopes new heads, and the image's stay good.
    second.follow(&twin, HOUR, false);
    twin.writer(&Filter::all());
    twin.check_on(&second.table_of(&reader.user), &daily().during(0..48));

    twin.table.revoke_writer(writer.key).unwrap();
    let table = second.table_of(&twin.store.owner);
    assert_has(&refusal(table.query(&totals().query()), ErrorKind::Unavailable), "revocation of a writer");
    second.follow(&twin, HOUR, false);
    twin.check_on(&table, &totals());
}

#[test]
fn an_old_stream_makes_every_query_stale() {
    let mut twin = Twin::with_hours(&["a"], 0..2);
    let (second, between) = (Second::of(&twin), Timestamp::now());
    twin.write(&hours_of(&["b"], 0..2));
    second.follow(&twin, HOUR, false);
    let (table, of_b) = (second.table_of(&twin.store.owner), totals().of_hosts(&["b"]));
    assert!(twin.check_on(&table, &of_b).read.as_of.unwrap() < between);
    let age = Duration::from_micros(Timestamp::now().micros().abs_diff(between.micros()));
    assert_eq!(kind(table.query(&Query::new(of_b.selection().max_age(age)))), Some(ErrorKind::Stale));
}

#[test]
fn a_mirror_outlasts_compaction_and_refuses_a_new_scope_or_an_old_state() {
    let mut twin = Twin::with_hours(&["a"], 0..5);
    let second = Second::of(&twin);
    twin.table.build_image(None, None).unwrap();
    twin.store_does("CREATE TEMP TABLE early AS TABLE $.images; CREATE TEMP TABLE its_pages AS TABLE $.pages");
    for minutes in [301, 302] {
        twin.write_to_tail(&rows("a", [minutes]));
        twin.table.build_image(None, None).unwrap();
        if minutes == 302 {
            twin.table.compact(Due::All).unwrap();
        }
        second.mirror().unwrap();
        twin.check_on(&second.table_of(&twin.store.owner), &hourly());
    }
    twin.table.build_image(Some(HOUR * 24), None).unwrap();
    assert_has(&refusal(second.mirror(), ErrorKind::Unconfirmed), "per 1d");

    twin.store_does(
        "TRUNCATE $.images, $.pages; INSERT INTO $.images TABLE early; INSERT INTO $.pages TABLE its_pages",
    );
    let newcomer = twin.store.owner.on_new_machine();
    let mirrored = newcomer.client().mirror("t", second.store.owner.address(), &MirrorOptions::new());
    assert_has(&refusal(mirrored, ErrorKind::Unverified), "older than");
}
