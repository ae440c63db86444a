//! Whose tables a client takes, and which table a name means.

use crate::scene::{kind, rows, spec, totals};
use crate::twin::Twin;
use timecrypt::ErrorKind::*;
use timecrypt::*;

#[test]
fn a_table_of_another_owner_is_listed_once_trusted_and_never_opened() {
    let twin = Twin::new(spec());
    let user = twin.store.add_user();
    let other = user.client();
    assert_eq!((other.tables().unwrap().len(), kind(other.table("t"))), (0, Some(NotFound)));
    other.home().trust(twin.table.owner()).unwrap();
    assert_eq!(user.client().tables().unwrap()[0].id, twin.table.id());
    assert_eq!((kind(other.table("t")), kind(other.drop_table("t"))), (Some(NotGranted), Some(NotGranted)));
}

#[test]
fn a_name_is_pinned_to_its_table() {
    let mut twin = Twin::new(spec());
    let (client, elsewhere) = (twin.store.owner.client(), twin.store.owner.on_new_machine());
    assert_eq!(kind(client.create_table(&spec())), Some(AlreadyExists));
    let stranger = twin.store.add_user();
    assert_ne!(stranger.client().create_table(&spec()).unwrap().id(), twin.table.id());
    assert_eq!(elsewhere.client().table("t").unwrap().id(), twin.table.id());

    // Another table of the same owner cannot be passed off under the name.
    client.create_table(&TableSpec::new("u", [Column::time("time")])).unwrap();
    elsewhere.client().drop_table("t").unwrap();
    twin.store_does("UPDATE timecrypt.catalog SET name = 't' WHERE name = 'u'");
    assert_eq!((kind(client.table("t")), kind(elsewhere.client().table("t"))), (Some(NotFound), Some(NotFound)));

    twin.store_does("UPDATE timecrypt.catalog SET name = 'u' WHERE schema_name = 'tc_u'");
    let second = elsewhere.client().create_table(&spec()).unwrap();
    assert_eq!(client.table("t").unwrap().id(), second.id());

    // Without a tombstone, a table that is gone is the store's doing.
    twin.store_does("SELECT timecrypt.drop_table(id) FROM timecrypt.catalog WHERE name = 't'");
    assert_eq!(kind(client.table("t")), Some(Unverified));
    assert!(client.forget_table("t").unwrap());
    assert_eq!(kind(client.table("t")), Some(NotFound));
}

#[test]
fn the_keys_do_not_replace_the_stores_grants() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..100));
    let role = twin.store.add_user();
    let client = Client::new(Home::open(twin.store.owner.home()).unwrap(), role.address());
    assert_eq!(kind(client.table("t")), Some(NotGranted));

    twin.table.set_access(&role.role, Access::Read).unwrap();
    let (table, new) = (client.table("t").unwrap(), [rows("a", 100..200), rows("b", 0..5)].concat());
    twin.check_on(&table, &totals());
    assert_eq!(kind(table.write(&mut twin.spool(&new))), Some(NotGranted));

    twin.table.set_access(&role.role, Access::Append).unwrap();
    table.write_with(&mut twin.spool(&new), &WriteOptions::new().tail()).unwrap();
    assert_eq!(table.compact(Due::All).unwrap().rows, 5);
    assert_eq!(kind(table.refresh_rollups()), (!timecrypt_testkit::is_stock()).then_some(NotGranted));
    twin.insert_plain(&new);
    twin.check_all();
}

#[test]
fn a_dropped_table_does_not_come_back_in_place_of_its_successor() {
    let mut twin = Twin::new(spec());
    twin.reader("all", "");
    // The store keeps the table when it is asked to drop it, and later shows it alone.
    twin.store_does(
        "CREATE TEMP TABLE old AS TABLE timecrypt.catalog;
         CREATE OR REPLACE FUNCTION timecrypt.drop_table(table_id bytea) RETURNS void LANGUAGE sql
         AS 'DELETE FROM timecrypt.catalog WHERE id = table_id'",
    );
    let owner = twin.store.owner.on_new_machine();
    twin.store.owner.client().drop_table("t").unwrap();
    twin.store_does("DO 'BEGIN DELETE FROM timecrypt.tombstones; EXCEPTION WHEN undefined_table THEN END'");
    let bring_back = "DELETE FROM timecrypt.catalog; INSERT INTO timecrypt.catalog TABLE old";
    twin.store_does(bring_back);
    assert_eq!(kind(twin.store.owner.client().table("t")), Some(Unverified));
    assert_eq!(kind(twin.table.write(&mut twin.spool(&rows("a", 0..5)))), Some(NotFound));

    // A machine that has opened the successor knows of the table before it.
    twin.store_does("DELETE FROM timecrypt.catalog");
    twin.store.owner.client().create_table(&spec()).unwrap();
    owner.client().table("t").unwrap();
    twin.store_does(bring_back);
    assert_eq!(kind(owner.client().table("t")), Some(Unverified));
    let moved = Client::new(Home::open(owner.home()).unwrap(), owner.address().with("host", "localhost").unwrap());
    assert_eq!(kind(moved.table("t")), Some(Unverified));
}

#[test]
fn trusting_an_owner_does_not_send_it_rows() {
    let twin = Twin::new(spec());
    let victim = twin.store.add_user();
    let home = Home::open(victim.home()).unwrap();
    home.trust(twin.table.owner()).unwrap();
    twin.table.add_writer(home.public_key(), &Filter::all(), Writer::LIFETIME).unwrap();
    twin.table.set_access(&victim.role, Access::Append).unwrap();

    let write = || victim.client().table("t")?.write(&mut twin.spool(&rows("a", 0..5)));
    assert_eq!(kind(write()), Some(NotGranted));
    home.accept_writing(twin.table.owner(), "another").unwrap();
    assert_eq!(kind(write()), Some(NotGranted));
    home.accept_writing(twin.table.owner(), "t").unwrap();
    assert_eq!(write().unwrap().rows, 5);
}
