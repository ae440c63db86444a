//! What a store, a writer or a reader signs, seals or keeps that it should not.

use super::coalition::{Coalition, Opened, each};
use super::*;
use crate::write::batch::Batch;
use timecrypt_core::fact::{Entry, Fact, Grantee};
use timecrypt_core::ids::Window;
use timecrypt_seal::crypto::aead;
use timecrypt_seal::crypto::keys::{Purpose, StreamKeys};
use timecrypt_seal::crypto::prf::{Key, Label};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::token::token_hash;
use timecrypt_seal::schema::Attribute;

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

impl Scene {
    fn writer(&self, filter: &Filter) -> Client {
        let client = self.guest();
        self.table.add_writer(client.home().public_key(), filter, Writer::LIFETIME).unwrap();
        client
    }

    fn put_token(&self, token: &[u8]) {
        let insert = "INSERT INTO tc_t.tokens VALUES ($1, $2)";
        self.store.database.admin().execute(insert, &[&&token_hash(token)[..], &token]).unwrap();
    }

    /// The store says that `change` failed, and keeps its entry.
    fn fail_and_keep<T>(&self, coalition: &mut Coalition, change: impl FnOnce() -> Result<T>) {
        let mut admin = self.store.database.admin();
        let trigger = "CREATE FUNCTION public.fail() RETURNS trigger LANGUAGE plpgsql \
                       AS $$ BEGIN RAISE '%', encode(NEW.entry, 'hex'); END $$; \
                       CREATE TRIGGER fail BEFORE INSERT ON tc_t.directory FOR EACH ROW EXECUTE FUNCTION public.fail()";
        admin.batch_execute(trigger).unwrap();
        let error = change().err().unwrap().to_string();
        admin.batch_execute("DROP FUNCTION public.fail CASCADE").unwrap();
        let entry = error.split(|c: char| !c.is_ascii_hexdigit()).max_by_key(|word| word.len()).unwrap();
        coalition.entries.insert(hex::decode(entry).unwrap());
    }
}

#[test]
fn only_the_owner_can_sign_a_grant() {
    let scene = Scene::new(&spec());
    scene.view("v", 0, None, |_| ());
    let [stranger, wide] = [scene.guest(), scene.writer(&Filter::all())];
    let scoped = scene.writer(&Filter::all().tag("host", ["a"]));
    let (owner, key) = (scene.table.client(), stranger.home().public_key());
    let directory = scene.table.state().directory;
    let takes = |signer: &Client, number: u32, fact: &Fact| {
        let mut entry = Entry::unsigned(directory.tip(), number, Timestamp::now().0, std::slice::from_ref(fact));
        entry.extend(signer.home().identity().sign(Label::ENTRY, &entry).unwrap());
        (*directory).clone().apply(&entry).is_ok()
    };
    let facts = [
        Fact::Grant { holder: 1, grantee: Grantee::Key(key.0), is_granted: true },
        Fact::Keys { holder: 1, recipient: key.0, sealed: key.seal(b"", &[0; 32]).unwrap() },
        Fact::Token { holder: 1, streams: vec![directory.streams[0].id], hash: [0; 32] },
        Fact::Expiry { holder: 2, time: i64::MAX },
        Fact::Rotation { salt: [0; 16], holders: vec![], streams: None },
    ];
    for fact in &facts {
        let signers = [(owner, 0), (&stranger, 0), (&wide, 0), (&wide, 2), (&scoped, 3), (&stranger, 1)];
        assert_eq!(
            signers.map(|(signer, number)| takes(signer, number, fact)),
            [true, false, false, false, false, false]
        );
    }
    assert!(!takes(&wide, 2, &Fact::Token { holder: 3, streams: vec![], hash: [0; 32] }));
}

#[test]
fn a_writer_cannot_sign_the_head_of_another_stream() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["b"], 0..1).unwrap();
    let writer = scene.writer(&Filter::all().tag("host", ["a"]));
    let b = scene.table.streams()[0].clone();
    let table = writer.table("t").unwrap();
    // It has not locked the stream, so it has not been refused.
    let mut batch = Batch::begin(&table, []).unwrap();
    let head = batch.session.heads(&table, vec![b.id]).unwrap().heads.remove(0);
    batch.locked.streams.insert(b.id, crate::write::chains::Chains::new(b.id, b.clone(), head, Vec::new()));
    batch.chains(b.id).drop_chains(|_| true);
    batch.commit().unwrap();
    let error = scene.table.query(&Query::new(Selection::all())).unwrap_err();
    assert!(error.to_string().contains("not authorised for its stream"), "{error}");
}

#[test]
fn a_writer_cannot_choose_the_keys_of_a_later_generation() {
    for (generation, outcome) in [(0, None), (1, Some(ErrorKind::Unverified))] {
        let scene = Scene::new(&spec());
        scene.view("v", 0, None, |_| ());
        let [reader, writer] = [scene.guest(), scene.writer(&Filter::all())];
        scene.grant("v", &reader).unwrap();

        let mut batch = amending(&writer.table("t").unwrap());
        let (directory, tags) = (batch.state.directory.clone(), b"\x01\x01\x01a");
        let id = StreamId([7; 16]);
        let mut plain = [&[1][..], &id.0, tags, &[1, generation]].concat();
        StreamKeys::whole(Key::new([7; 32])).write(&mut plain);
        plain.push(0);
        let key = directory.keys.holder_key(&directory.ledger, directory.ledger.holder(1).unwrap(), 0).unwrap();
        let sealed = aead::seal(&key.derive(Label::TOKEN_KEY, &[&[0; 16]]), &directory.table, &plain);
        let token = [&[1][..], &[0; 16], &sealed.unwrap()].concat();
        scene.put_token(&token);
        batch.amendment.add(listing(&directory, id, tags)).unwrap();
        batch.amendment.add(Fact::Token { holder: 1, streams: vec![id], hash: token_hash(&token) }).unwrap();
        batch.follow_amendment().and_then(|_| batch.commit()).unwrap();
        assert_eq!(kind(reader.table("t")), outcome);
    }
}

fn amending(table: &Table) -> Batch {
    Batch::begin_amending(crate::handle::session::Session::writing(table.client()), table).unwrap()
}

/// Lists one stream.
fn listing(directory: &timecrypt_seal::directory::Directory, id: StreamId, tags: &[u8]) -> Fact {
    let key = directory.keys.tags_key(0, &[0; 16]).unwrap();
    Fact::Streams { ids: vec![id], salt: [0; 16], tags: aead::seal(&key, &directory.tip(), tags).unwrap() }
}

#[test]
fn a_writer_cannot_put_a_stream_into_a_view_beyond_its_own_revocation() {
    let scene = Scene::new(&spec());
    scene.view("v", 0, None, |policy| policy.stats = Some(vec!["sum".into()]));
    let [reader, writer] = [scene.guest(), scene.writer(&Filter::all())];
    scene.grant("v", &reader).unwrap();
    let mut batch = amending(&writer.table("t").unwrap());
    let (directory, tags) = (batch.state.directory.clone(), b"\x01\x01\x01b");
    let id = StreamId([7; 16]);

    // Neither under the tags of another stream, which the view matches,
    let twice = [StreamId([6; 16]), id].map(|id| listing(&directory, id, b"\x01\x01\x01a"));
    let mut entry = Entry::unsigned(directory.tip(), 2, Timestamp::now().0, &twice);
    entry.extend(writer.home().identity().sign(Label::ENTRY, &entry).unwrap());
    let error = (*scene.table.state().directory).clone().apply(&entry).unwrap_err();
    assert!(error.to_string().contains("tags of another"), "{error}");

    // nor under its own.
    batch.amendment.add(listing(&directory, id, tags)).unwrap();
    let listed = batch.amendment.directory.clone();
    let streams = vec![listed.streams[0].id];
    let (token, _) = listed.make_token(listed.ledger.holder(1).unwrap(), &streams).unwrap();
    scene.put_token(&token);
    batch.amendment.add(Fact::Token { holder: 1, streams, hash: token_hash(&token) }).unwrap();
    batch.follow_amendment().and_then(|_| batch.commit()).unwrap();
    write(&scene.table, &["b"], 0..1).unwrap();
    scene.table.revoke_writer(writer.home().public_key()).unwrap();
    write(&scene.table, &["b"], 1..2).unwrap();
    assert_eq!(Coalition::of(&[&reader]).open(&scene), each("b", &["x", "y"], &[Purpose::Totals], 0..1));
}

#[test]
fn a_grant_that_the_store_fails_and_keeps_ends_at_the_next_change() {
    let scene = Scene::new(&spec());
    scene.view("v", 0, None, |policy| policy.stats = Some(vec!["sum".into()]));
    let reader = scene.guest();
    let (mut coalition, key, mut expected) = (Coalition::of(&[&reader]), reader.home().public_key(), Opened::new());
    let endings: [&dyn Fn() -> Result<()>; 2] =
        [&|| scene.table.maintain().map(drop), &|| scene.table.revoke("v", &key.into()).map(drop)];
    for (hour, end) in [0, 2].into_iter().zip(endings) {
        if hour > 0 {
            // The directory has known this reader before.
            scene.grant("v", &reader).and_then(|_| scene.table.revoke("v", &key.into())).unwrap();
        }
        write(&scene.table, &["a"], hour..hour + 1).unwrap();
        scene.fail_and_keep(&mut coalition, || scene.grant("v", &reader));
        end().unwrap();
        write(&scene.table, &["a"], hour + 1..hour + 2).unwrap();
        expected.extend(each("a", &["x", "y"], &[Purpose::Totals], 0..=hour));
        assert_eq!(coalition.open(&scene), expected);
    }
    let generation = scene.table.state().directory.ledger.generation();
    scene.table.maintain().unwrap();
    assert_eq!(scene.table.state().directory.ledger.generation(), generation);
}

#[test]
fn a_certificate_that_the_store_fails_and_keeps_can_be_revoked() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a"], 0..1).unwrap();
    let writer = scene.guest();
    let (mut coalition, key) = (Coalition::of(&[&writer]), writer.home().public_key());
    scene.fail_and_keep(&mut coalition, || scene.table.add_writer(key, &Filter::all(), Writer::LIFETIME));
    scene.table.revoke_writer(key).unwrap();
    write(&scene.table, &["a"], 1..2).unwrap();
    assert_eq!(coalition.open(&scene), each("a", &["time", "x", "y"], &Purpose::ALL, 0..1));
}

#[test]
fn the_keys_of_a_failed_revocation_are_not_those_of_the_next() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a"], 0..1).unwrap();
    scene.view("v", 0, None, |policy| policy.stats = Some(vec!["sum".into()]));
    let [first, second] = [(); 2].map(|()| scene.guest());
    scene.grant("v", &first).and_then(|_| scene.grant("v", &second)).unwrap();
    let mut coalition = Coalition::of(&[&second]);
    scene.fail_and_keep(&mut coalition, || scene.table.revoke("v", &first.home().public_key().into()));
    scene.table.revoke("v", &second.home().public_key().into()).unwrap();
    write(&scene.table, &["a"], 1..2).unwrap();
    assert_eq!(coalition.open(&scene), each("a", &["x", "y"], &[Purpose::Totals], 0..1));
}

#[test]
fn a_revoked_writer_loses_a_matching_stream_whose_token_no_entry_names() {
    let columns = [Column::time("time"), Column::tag("host", Kind::Text), Column::tag("disk", Kind::Text)];
    let scene = Scene::new(&TableSpec::new("t", columns));
    let mut spool = scene.table.spool().unwrap();
    spool.push(Timestamp::from_seconds(0), &["a".into(), "first".into()], &[]).unwrap();
    scene.table.write(&mut spool).unwrap();
    let writer = scene.writer(&Filter::all().tag("host", ["a"]));

    // The store fails the batch that has the token, and hands that to the writer all the same.
    let mut batch = amending(&scene.table);
    let (directory, tags) = (batch.state.directory.clone(), b"\x01\x01\x01a");
    let id = StreamId([7; 16]);
    batch.amendment.add(listing(&directory, id, tags)).unwrap();
    batch.follow_amendment().and_then(|_| batch.commit()).unwrap();

    scene.table.revoke_writer(writer.home().public_key()).unwrap();
    assert_eq!(scene.table.state().directory.ledger.generation_of(id), 1);
}

#[test]
fn the_token_for_a_column_that_failed_does_not_open_the_next() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a"], 0..1).unwrap();
    scene.view("v", 0, None, |policy| policy.fields = Some(vec!["x".into()]));
    let reader = scene.guest();
    scene.grant("v", &reader).unwrap();
    let [of_x, of_y] =
        ["histogram(x, edges 1)", "histogram(y, edges 1)"].map(|text| Declaration::parse_list(text).unwrap());

    // The store fails the entry, and passes it on with its token.
    let (state, mut kept) = (scene.table.state(), (*reader.table("t").unwrap().state().directory).clone());
    let mut failed = Amendment::new(state.directory, Timestamp::now()).unwrap();
    failed.define(&state.definition.with_statistics(&of_x).unwrap()).unwrap();
    failed.sign().unwrap().iter().for_each(|entry| kept.apply(entry).unwrap());
    kept.open_tokens(|_, open| failed.tokens.iter().try_for_each(|token| open(token))).unwrap();
    scene.table.add_statistics(&of_y).unwrap();

    let real = scene.table.state().directory;
    let [lost, next] = [&kept, &*real].map(|directory| directory.definition().unwrap().derived[0].clone());
    let leaf = |directory: &Directory, column: &Attribute| {
        let mut tree =
            directory.stream_keys(real.streams[0].id, 0).unwrap().tree(column.salted(), Purpose::Totals).unwrap();
        *tree.leaf(Window(0)).unwrap().expose()
    };
    assert_eq!((lost.id, leaf(&kept, &lost)), (next.id, leaf(&real, &lost)));
    assert_ne!(leaf(&kept, &next), leaf(&real, &next));
}

#[test]
fn a_writer_cannot_put_a_stream_into_another_pool_or_leave_it_out_of_its_own() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a"], 0..1).unwrap();
    scene.view("v", 0, None, |policy| (policy.fields, policy.resolution) = (Some(vec!["x".into()]), Some("2h".into())));
    scene.view("all", 0, None, |policy| {
        (policy.filter, policy.fields, policy.resolution) = (Filter::all(), Some(vec!["x".into()]), Some("2h".into()));
    });
    let writer = scene.writer(&Filter::all());
    let (directory, tags) = (writer.table("t").unwrap().state().directory, b"\x01\x01\x01b");
    let id = StreamId([7; 16]);
    let joins = |resolution: u32| {
        let pool = directory.ledger.pool_of(directory.streams[0].id, resolution).unwrap();
        Fact::Pooled { resolution, pool, streams: vec![id] }
    };
    for (pools, is_taken) in [(vec![joins(1)], true), (vec![], false), (vec![joins(0), joins(1)], false)] {
        let facts = [vec![listing(&directory, id, tags)], pools].concat();
        let mut entry = Entry::unsigned(directory.tip(), 3, Timestamp::now().0, &facts);
        entry.extend(writer.home().identity().sign(Label::ENTRY, &entry).unwrap());
        assert_eq!((*scene.table.state().directory).clone().apply(&entry).is_ok(), is_taken);
    }
}
