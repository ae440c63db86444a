//! Identities that are rotated, stolen, lost and recovered, and tables with several owners.

use crate::hoard::{Hoard, copy_of};
use crate::scene::{kind, spec, totals};
use crate::sharing::*;
use crate::twin::Twin;
use std::path::Path;
use tempfile::TempDir;
use timecrypt::*;
use timecrypt_testkit::{Store, User};

fn no_passphrase() -> Result<Zeroizing<String>> {
    unreachable!()
}

/// Gives `user` a recovery key, which is the file `key` in the folder.
pub fn recovery_key_of(user: &User) -> TempDir {
    let safe = tempfile::tempdir().unwrap();
    user.client().home().add_recovery_key(Some(&safe.path().join("key")), no_passphrase).unwrap();
    safe
}

fn recoverable() -> (Twin, TempDir) {
    let store = Store::new();
    let safe = recovery_key_of(&store.owner);
    let mut twin = Twin::within(store, spec());
    twin.write(&hours_of(&["a", "b"], 0..3));
    (twin, safe)
}

fn client_in(home: &Path, user: &User) -> Client {
    Client::new(Home::open(home).unwrap(), user.address())
}

fn rotate(client: &Client) -> Client {
    let succeeded = client.rotate_identity(no_passphrase).unwrap();
    assert!(succeeded.tables.iter().all(Result::is_ok), "{:?}", succeeded.tables);
    succeeded.client
}

fn recover(home: &Path, user: &User, safe: &TempDir, options: &RecoverOptions) -> Succeeded {
    Client::recover_identity(home, user.address(), safe.path().join("key"), options, no_passphrase).unwrap()
}

impl Twin {
    fn rotate_owner(&mut self) -> Client {
        let client = rotate(&self.store.owner.client());
        self.table = client.table("t").unwrap();
        client
    }

    /// Like [`Self::save`], with the history.
    pub fn save_all(&mut self, name: &str) {
        self.save(name);
        for relation in ["history", "tree", "queued"] {
            self.store_does(&format!("CREATE TEMP TABLE {name}_{relation} AS TABLE $.{relation}"));
        }
    }

    pub fn restore_all(&mut self, name: &str) {
        self.restore(name);
        for relation in ["history", "tree", "queued"] {
            self.store_does(&format!(
                "DELETE FROM $.{relation}; INSERT INTO $.{relation} OVERRIDING SYSTEM VALUE TABLE {name}_{relation}"
            ));
        }
    }
}

#[test]
fn everyone_follows_a_rotation_and_the_stolen_file_opens_no_later_row() {
    let (mut twin, _safe) = recoverable();
    let (reader, wide, narrow) = (twin.reader("v", ""), twin.writer(&Filter::all()), twin.writer(&hosts(&["a"])));
    let member = twin.guest(Access::Read);
    twin.store.owner.client().join_group("staff", &[member.key], Leaks::Refuse).unwrap();
    twin.table.grant("v", &Grantee::Group("staff".into()), Leaks::Refuse).unwrap();
    let (open, id, stolen) =
        ([&reader, &wide, &narrow].map(Guest::table), twin.table.id(), copy_of(twin.store.owner.home()));
    let (checkpoint, _) = twin.store.owner.client().auditor("t").unwrap().checkpoint().unwrap();
    let mut hoard = Hoard::of(&mut twin);

    let owner = twin.rotate_owner();
    assert_eq!((twin.table.id(), twin.table.owner()), (id, owner.home().public_key()));
    twin.write(&hours_of(&["a", "newcomer"], 3..4));
    twin.write_by(&open[1], &hours_of(&["b"], 4..5));
    twin.write_by(&open[2], &hours_of(&["a"], 5..6));
    twin.table.maintain().unwrap();
    for table in [&open[0], &open[1], &reader.table(), &member.table(), &twin.table.clone()] {
        twin.check_on(table, &hourly());
    }
    assert_eq!(owner.auditor("t").unwrap().audit(Some(&checkpoint)).unwrap().faults, []);
    owner.leave_group("staff", &[member.key]).unwrap();

    hoard.watch(&mut twin);
    let loot = hoard.open(&[stolen.path()]);
    assert_eq!(["a", "b", "newcomer"].map(|host| loot.hours(twin.id_of(host))), [vec![0, 1, 2], vec![0, 1, 2], vec![]]);
    assert!(!loot.has_text("newcomer") && hoard.open(&[twin.store.owner.home()]).has_text("newcomer"));
    assert_has(
        &refusal(client_in(stolen.path(), &twin.store.owner).table("t"), ErrorKind::NotGranted),
        "has been replaced",
    );

    // A table of the new key needs no new trust, and the new key alone is enough for the old tables.
    let later = owner.create_table(&TableSpec::new("later", spec().columns)).unwrap();
    later.set_access(&reader.user.role, Access::Read).unwrap();
    assert_eq!(reader.user.client().auditor("later").unwrap().audit(None).unwrap().faults, []);
    let newcomer = twin.store.add_user();
    newcomer.client().home().accept_writing(owner.home().public_key(), "t").unwrap();
    twin.table.set_access(&newcomer.role, Access::Append).unwrap();
    twin.table.add_writer(newcomer.client().home().public_key(), &Filter::all(), Writer::LIFETIME).unwrap();
    twin.write_by(&newcomer.client().table("t").unwrap(), &hours_of(&["b"], 6..7));
    twin.check_all();
}

#[test]
fn the_stolen_file_signs_nothing_that_a_client_accepts_who_has_seen_the_new_key() {
    let (mut twin, _safe) = recoverable();
    let (reader, stolen) = (twin.reader("v", ""), copy_of(twin.store.owner.home()));
    twin.save_all("before");
    let owner = twin.rotate_owner();
    let seen = reader.table();
    twin.save_all("after");

    // The store gives the thief the past, in which it writes, resets the table and makes another.
    twin.restore_all("before");
    let thief = client_in(stolen.path(), &twin.store.owner);
    thief.table("t").unwrap().write(&mut twin.spool(&hours_of(&["a"], 9..10))).unwrap();
    thief.reset_table("t", Restored::KeepGrants).unwrap();
    thief
        .create_table(&TableSpec::new("planted", spec().columns))
        .unwrap()
        .set_access(&reader.user.role, Access::Read)
        .unwrap();
    assert_eq!([kind(reader.open()), kind(seen.query(&totals().query())), kind(owner.table("t"))], [UNVERIFIED; 3]);
    assert_eq!(kind(reader.user.client().auditor("planted")), UNVERIFIED);
    let elsewhere = twin.store.owner.on_new_machine();
    assert_eq!(kind(elsewhere.client().table("planted")), Some(ErrorKind::Stale));
    let (planted, own) = (thief.table("planted").unwrap(), tempfile::tempdir().unwrap());
    Home::create(own.path()).unwrap().accept_writing(planted.owner(), "planted").unwrap();
    let own = client_in(own.path(), &twin.store.owner);
    planted.add_owner(own.home().public_key()).unwrap();
    own.table("planted").unwrap().remove_owner(planted.owner()).unwrap();
    assert_eq!([kind(reader.user.client().auditor("planted")), kind(owner.auditor("planted"))], [UNVERIFIED; 2]);

    // Nor does its tombstone end a table that is there.
    twin.store_does("CREATE TEMP TABLE listed AS TABLE timecrypt.catalog");
    twin.restore_all("after");
    let listing = thief.tables().unwrap().into_iter().find(|listing| listing.name == "t").unwrap();
    let file = std::fs::read_to_string(stolen.path().join("identity")).unwrap();
    let old = timecrypt_seal::crypto::keychain::Keychain::from_file(&file, &mut no_passphrase).unwrap();
    let insert =
        "INSERT INTO timecrypt.tombstones SELECT id, name, owner_key, salt, 'thief', $1 FROM listed WHERE name = 't'";
    twin.plain.execute(insert, &[&listing.tombstone(&old).unwrap()]).unwrap();
    assert!(reader.user.client().tables().unwrap().iter().any(|listing| listing.name == "t"));
    twin.store_does("DELETE FROM timecrypt.catalog");
    assert_has(&refusal(reader.open(), ErrorKind::Unverified), "no longer lists");
}

#[test]
fn after_rekeying_the_stolen_file_opens_nothing_that_the_store_still_has() {
    let (mut twin, _safe) = recoverable();
    twin.write(&hours_of(&["somebody"], 0..72));
    twin.table.add_statistics(&Declaration::parse_list("filter(bytes > 5)").unwrap()).unwrap();
    twin.table.roll_up(hour(0)..hour(24), None).unwrap();
    let (reader, stolen) =
        (twin.reader("v", r#""where": {"host": "somebody"}, "resolution": "1d""#), copy_of(twin.store.owner.home()));
    let (checkpoint, _) = twin.store.owner.client().auditor("t").unwrap().checkpoint().unwrap();
    let owner = twin.rotate_owner();
    assert_eq!(twin.table.shed_old_keys().unwrap(), [""; 0]);

    let hoard = Hoard::of(&mut twin);
    let (loot, own) = (hoard.open(&[stolen.path()]), hoard.open(&[twin.store.owner.home()]));
    assert!(loot.windows.is_empty() && !loot.has_text("somebody") && own.has_text("somebody"));
    twin.check(&daily());
    twin.check_on(&reader.table(), &daily().of_hosts(&["somebody"]).during(0..48));
    let report = owner.auditor("t").unwrap().audit(Some(&checkpoint)).unwrap();
    assert!(report.faults.is_empty() && report.changes.iter().any(|change| change.reason == audit::Reason::Pruned));
}

#[test]
fn a_recovery_key_restores_a_lost_identity_with_its_groups_and_column_keys() {
    let (mut twin, safe) = recoverable();
    let (reader, old) = (twin.reader("v", ""), twin.store.owner.client());
    old.join_group("staff", &[reader.key], Leaks::Refuse).unwrap();
    let column = old.create_column_key("pay", public_key::Scheme::ElGamal).unwrap();
    let rotated = twin.rotate_owner();
    assert_ne!(rotated.column_key("pay").unwrap().encryption_key().to_string(), column.encryption_key().to_string());
    twin.write(&hours_of(&["a"], 3..5));

    let home = tempfile::tempdir().unwrap();
    let Succeeded { client, revoked, column_keys, .. } =
        recover(&home.path().join("new"), &twin.store.owner, &safe, &RecoverOptions::new());
    assert_eq!((revoked, column_keys), (vec![], vec!["pay".to_owned()]));
    assert_eq!(
        (client.group("staff").unwrap().members, client.column_key("pay").unwrap().generation()),
        (vec![reader.key], 2)
    );
    twin.table = client_in(&home.path().join("new"), &twin.store.owner).table("t").unwrap();
    twin.write(&hours_of(&["b"], 5..6));
    twin.check_all();
    twin.check_on(&reader.table(), &hourly());
    twin.audit_by(&client);
    assert_eq!(kind(rotated.table("t")), NOT_GRANTED);
}

#[test]
fn the_thief_loses_to_the_recovery_key() {
    for keeps_home in [false, true] {
        let (mut twin, safe) = recoverable();
        let (reader, writer) = (twin.reader("v", ""), twin.writer(&Filter::all()));
        let (accomplice, partner, stolen) =
            (twin.guest(Access::Read), twin.store.owner.on_new_machine(), copy_of(twin.store.owner.home()));
        let mut hoard = Hoard::of(&mut twin);

        // The thief rotates, lets an accomplice read, re-keys all, and has a second owner remove the first.
        let table = rotate(&client_in(stolen.path(), &twin.store.owner)).table("t").unwrap();
        table.grant("v", &accomplice.key.into(), Leaks::Refuse).unwrap();
        std::fs::remove_file(partner.home().join("identity")).unwrap();
        Home::create(partner.home()).unwrap().accept_writing(table.owner(), "t").unwrap();
        table.add_owner(partner.client().home().public_key()).unwrap();
        let usurped = partner.client().table("t").unwrap();
        usurped.remove_owner(table.owner()).unwrap();
        usurped.shed_old_keys().unwrap();
        let open = [&reader, &writer].map(Guest::table);
        twin.write_by(&open[1], &hours_of(&["a"], 3..4));
        assert_eq!(kind(twin.store.owner.client().table("t")), NOT_GRANTED);

        let fresh = tempfile::tempdir().unwrap();
        let home = if keeps_home { twin.store.owner.home() } else { fresh.path() }.to_owned();
        let recovered = recover(&home, &twin.store.owner, &safe, &RecoverOptions::new());
        assert!(recovered.revoked.len() == 2 && recovered.revoked.contains(&accomplice.key), "{recovered:?}");
        twin.table = client_in(&home, &twin.store.owner).table("t").unwrap();
        assert_eq!(twin.table.owners(), [recovered.client.home().public_key()]);
        twin.write(&hours_of(&["b"], 4..5));
        twin.write_by(&writer.table(), &hours_of(&["a"], 5..6));
        twin.check_all();
        twin.check_on(&open[0], &hourly());
        twin.audit_by(&recovered.client);

        hoard.watch(&mut twin);
        let loot = hoard.open(&[stolen.path(), partner.home(), accomplice.user.home()]);
        assert_eq!(["a", "b"].map(|host| loot.hours(twin.id_of(host))), [vec![0, 1, 2, 3], vec![0, 1, 2]]);
        assert_eq!(kind(table.write(&mut twin.spool(&hours_of(&["a"], 9..10)))), NOT_GRANTED);
        assert_eq!(
            kind(client_in(stolen.path(), &twin.store.owner).rotate_identity(no_passphrase)),
            Some(ErrorKind::Conflict)
        );
    }
}

#[test]
fn a_recovery_overrules_a_thief_whose_state_readers_have_followed_and_the_store_has_lost() {
    let (mut twin, safe) = recoverable();
    let (reader, stolen) = (twin.reader("v", ""), copy_of(twin.store.owner.home()));
    twin.save_all("before");
    let thief = rotate(&client_in(stolen.path(), &twin.store.owner));
    thief.reset_table("t", Restored::KeepGrants).unwrap();
    let open = reader.table();
    twin.restore_all("before");
    twin.store_does("DELETE FROM timecrypt.lineages");
    assert_eq!(kind(reader.open()), UNVERIFIED);

    // The recovery alone makes nobody go back. A reset after it outranks any of the thief's.
    let owner = recover(twin.store.owner.home(), &twin.store.owner, &safe, &RecoverOptions::new()).client;
    assert_eq!(kind(reader.open()), UNVERIFIED);
    owner.reset_table("t", Restored::KeepGrants).unwrap();
    twin.table = owner.table("t").unwrap();
    twin.write(&hours_of(&["a"], 3..4));
    twin.check_on(&open, &hourly());
    twin.check_on(&reader.table(), &hourly());
}

#[test]
fn an_owner_that_the_thief_added_before_rotating_goes_too_and_all_readers_can() {
    let (mut twin, safe) = recoverable();
    let (accomplice, partner, stolen) =
        (twin.reader("v", ""), twin.guest(Access::Append), copy_of(twin.store.owner.home()));
    let thief = client_in(stolen.path(), &twin.store.owner);
    thief.table("t").unwrap().add_owner(partner.key).unwrap();
    rotate(&thief);
    let recovered = |options| recover(twin.store.owner.home(), &twin.store.owner, &safe, &options).revoked;
    assert_eq!(
        [RecoverOptions::new(), RecoverOptions::new().revoke_grants()].map(recovered),
        [[partner.key], [accomplice.key]]
    );
    assert_eq!([kind(partner.open()), kind(accomplice.open())], [NOT_GRANTED; 2]);
    twin.table = twin.store.owner.client().table("t").unwrap();
    twin.check_all();
}

#[test]
fn a_store_that_is_restored_to_before_a_rotation_is_reset_under_the_new_key() {
    let (mut twin, _safe) = recoverable();
    let (reader, partner) = (twin.reader("v", ""), twin.guest(Access::Append));
    twin.table.add_owner(partner.key).unwrap();
    twin.save_all("before");
    twin.table.remove_owner(partner.key).unwrap();
    let owner = twin.rotate_owner();
    reader.table();
    twin.restore_all("before");
    owner.reset_table("t", Restored::KeepGrants).unwrap();
    twin.table = owner.table("t").unwrap();
    assert_eq!(twin.table.owners(), [owner.home().public_key()]);
    twin.write(&hours_of(&["a"], 3..4));
    twin.check_on(&reader.table(), &hourly());
}

#[test]
fn readers_and_writers_rotate_and_a_readers_thief_loses_too() {
    let (mut twin, _safe) = recoverable();
    let (reader, member, writer) = (twin.reader("v", ""), twin.guest(Access::Read), twin.writer(&hosts(&["a"])));
    twin.store.owner.client().join_group("staff", &[member.key], Leaks::Refuse).unwrap();
    twin.table.grant("v", &Grantee::Group("staff".into()), Leaks::Refuse).unwrap();
    let safe = recovery_key_of(&reader.user);
    let stolen = [&reader, &member, &writer].map(|guest| copy_of(guest.user.home()));
    let mut hoard = Hoard::of(&mut twin);
    rotate(&client_in(stolen[0].path(), &reader.user));
    [&member, &writer].iter().for_each(|guest| drop(rotate(&guest.user.client())));

    // They go on under their old keys until the owner has followed.
    twin.write_by(&writer.table(), &hours_of(&["a"], 3..4));
    twin.check_on(&member.table(), &hourly());
    twin.table.maintain().unwrap();
    assert_eq!(kind(reader.open()), NOT_GRANTED);
    recover(reader.user.home(), &reader.user, &safe, &RecoverOptions::new());
    twin.table.maintain().unwrap();
    twin.write_by(&writer.table(), &hours_of(&["a"], 4..5));
    [&reader, &member].iter().for_each(|guest| drop(twin.check_on(&guest.table(), &hourly())));

    hoard.watch(&mut twin);
    assert_eq!(hoard.open(&stolen.each_ref().map(TempDir::path)).hours(twin.id_of("a")), [0, 1, 2, 3]);
    assert_eq!(kind(client_in(stolen[2].path(), &writer.user).table("t")), NOT_GRANTED);
}

#[test]
fn a_reader_that_two_claim_to_succeed_loses_its_access_until_the_owner_names_one() {
    let (mut twin, _safe) = recoverable();
    let reader = twin.reader("v", "");
    let stolen = copy_of(reader.user.home());
    let thief = rotate(&client_in(stolen.path(), &reader.user));
    twin.table.maintain().unwrap();
    let real = rotate(&reader.user.client());
    assert_has(&refusal(twin.table.maintain(), ErrorKind::Conflict), "two identities claim");
    assert_eq!([kind(thief.table("t")), kind(real.table("t"))], [NOT_GRANTED; 2]);
    twin.table.grant("v", &real.home().public_key().into(), Leaks::Refuse).unwrap();
    twin.table.maintain().unwrap();
    twin.check_on(&real.table("t").unwrap(), &hourly());
}

#[test]
fn a_second_owner_does_all_that_the_first_can_and_is_out_once_removed() {
    let (mut twin, _safe) = recoverable();
    let (first, partner, reader) = (twin.store.owner.client(), twin.guest(Access::Append), twin.guest(Access::Read));
    twin.store_does(&format!("GRANT {} TO {}", twin.store.owner.role, partner.user.role));
    first.join_group("staff", &[reader.key], Leaks::Refuse).unwrap();
    twin.view("v", "");
    twin.table.grant("v", &Grantee::Group("staff".into()), Leaks::Refuse).unwrap();
    twin.table.add_owner(partner.key).unwrap();

    let second = rotate(&partner.user.client());
    twin.table = second.table("t").unwrap();
    twin.write(&hours_of(&["a", "c"], 3..4));
    twin.add_column(&Column::field("more", Kind::BigInt));
    twin.columns.retain(|column| column.name != "more");
    let other = twin.reader("w", r#""where": {"host": "c"}"#);
    twin.table.maintain().unwrap();
    assert_eq!(second.table_of_view("w").unwrap().id(), twin.table.id());
    twin.check_on(&other.table(), &hourly().of_hosts(&["c"]));
    twin.check_on(&reader.table(), &hourly());
    assert_eq!(kind(second.drop_table("t")), NOT_GRANTED);
    let mut hoard = Hoard::of(&mut twin);
    twin.save_all("before");
    let kept = copy_of(partner.user.home());

    twin.table = first.table("t").unwrap();
    twin.table.remove_owner(partner.key).unwrap();
    twin.write(&hours_of(&["a"], 4..5));
    hoard.watch(&mut twin);
    assert_eq!(hoard.open(&[partner.user.home()]).hours(twin.id_of("a")), [0, 1, 2, 3]);
    twin.check_on(&reader.table(), &hourly());
    let decisions = twin.audit_by(&first).decisions;
    for what in ["added owner", "rotated owner", "removed owner"] {
        assert!(decisions.iter().any(|decision| decision.what.starts_with(what)), "{what}");
    }

    // Its reset of the state before does not bring it back.
    twin.restore_all("before");
    client_in(kept.path(), &partner.user).reset_table("t", Restored::KeepGrants).unwrap();
    assert_eq!(kind(reader.open()), UNVERIFIED);
}
