//! From a store without the extension to one with it, and back. The other suites run on both.

use crate::scene::{minute, refusals, rows, spec};
use crate::sharing::*;
use crate::twin::Twin;
use std::io::{Read, Write};
use timecrypt::*;
use timecrypt_testkit::{Database, Store, address};

/// With rows that were deleted, a reader of envelopes and a group.
fn lived_in(store: Store) -> (Twin, Guest) {
    let mut twin = Twin::within(store, spec());
    twin.write(&hours_of(&["a", "b"], 0..100));
    twin.write_to_tail(&rows("a", [6001, 6002]));
    let reader = twin.reader("daily", r#""resolution": "1d""#);
    twin.table.delete(&hosts(&["b"]), minute(97 * 60)..minute(98 * 60)).unwrap();
    twin.store_does(&format!(
        "DELETE FROM plain WHERE host = 'b' AND time >= '{}' AND time < '{}'",
        minute(97 * 60),
        minute(98 * 60)
    ));
    twin.store.owner.client().join_group("ward", &[reader.key], Leaks::Refuse).unwrap();
    twin.store.owner.client().create_column_key("pay", public_key::Scheme::ElGamal).unwrap();
    (twin, reader)
}

fn goes_on(twin: &mut Twin, truth: &[String], client: &Client) {
    assert_eq!(refusals("moved", twin.read(&twin.table), truth), 0);
    assert_eq!((client.groups().unwrap().len(), client.column_key("pay").unwrap().generation()), (1, 0));
    twin.write(&hours_of(&["a", "c"], 101..130));
    twin.table.maintain().unwrap();
    twin.truth();
    twin.audit_by(client);
}

#[test]
#[ignore = "it installs that"]
fn a_stock_store_gets_the_extension_in_place_under_open_clients_needs_extension() {
    for has_timescaledb in [false, true] {
        let database = Database::new("TIMECRYPT_TEST_STORE");
        let (store, is_community) = (Store::stock(database), Store::new().is_community);
        let shims =
            "DROP FUNCTION time_bucket(interval, timestamptz, text), time_bucket(interval, timestamptz, timestamptz)";
        if has_timescaledb {
            store.database.admin().batch_execute(&format!("{shims}; CREATE EXTENSION timescaledb")).unwrap();
        }
        let (mut twin, reader) = lived_in(store);
        let moved = twin.table.move_to_columnstore(std::time::Duration::ZERO);
        assert_eq!(moved.is_ok_and(|moved| moved > 0), has_timescaledb && is_community);
        let (truth, open, writing) = (twin.truth(), reader.table(), twin.store.owner.client().table("t").unwrap());
        assert_has(&twin.table.build_image(None, None).unwrap_err().to_string(), "need the extension");

        // What a user has built on the store is not dropped with it.
        let admin = address(&twin.store.database.admin_url());
        twin.store_does(&format!(
            "{}; CREATE VIEW mine AS TABLE timecrypt.tables",
            if has_timescaledb { "" } else { shims }
        ));
        assert_has(&admin::init(&admin).unwrap_err().to_string(), "depend");
        twin.store_does("DROP VIEW mine");
        assert_eq!(admin::init_stock(&admin).unwrap().pg_timecrypt, "");
        assert_ne!(admin::init(&admin).unwrap().pg_timecrypt, "");

        twin.check_on(&open, &daily().during(0..96));
        let client = twin.store.owner.client();
        goes_on(&mut twin, &truth, &client);
        twin.write_by(&writing, &hours_of(&["b"], 130..131));
        twin.check_all();
        assert_eq!(
            twin.store_says(
                "SELECT count(*) FROM timescaledb_information.hypertables WHERE hypertable_schema = 'tc_t'"
            ),
            "2"
        );
        assert_eq!(twin.store_says("SELECT timecrypt.sum(load) IS NOT NULL FROM $.rollup_1"), "t");
    }
}

#[test]
#[ignore = "one of the stores has that"]
fn a_backup_restores_into_a_store_of_the_other_kind_needs_extension() {
    let stock = || Store::stock(Database::new("TIMECRYPT_TEST_STORE"));
    for (from, to) in [(Store::new(), stock()), (stock(), Store::new())] {
        let ((mut twin, _), mut backup) = (lived_in(from), Vec::new());
        let (truth, mut old, mut new) = (twin.truth(), twin.store.owner.sql(), to.owner.sql());
        old.copy_out("COPY (SELECT * FROM timecrypt.backup()) TO STDOUT").unwrap().read_to_end(&mut backup).unwrap();
        let mut restore = new.copy_in("COPY timecrypt.restore FROM STDIN").unwrap();
        restore.write_all(&backup).unwrap();
        restore.finish().unwrap();
        let client = Client::new(Home::open(twin.store.owner.home()).unwrap(), to.owner.address());
        twin.table = client.table("t").unwrap();
        goes_on(&mut twin, &truth, &client);
    }
}

#[test]
fn a_role_that_may_create_no_schema_prepares_nothing_and_a_newer_store_is_refused() {
    let store = Store::stock(Database::new("TIMECRYPT_TEST_STORE"));
    assert_eq!(admin::init(&store.owner.address()).unwrap().pg_timecrypt, "");
    let newer = "CREATE OR REPLACE FUNCTION timecrypt._stock_version() RETURNS integer LANGUAGE sql AS 'SELECT 2'";
    store.database.admin().batch_execute(newer).unwrap();
    assert_has(&store.owner.client().create_table(&spec()).unwrap_err().to_string(), "newer release");

    let empty = Database::new("TIMECRYPT_TEST_STORE");
    let elsewhere = store.owner.address().with("dbname", &empty.name).unwrap();
    assert_eq!(admin::init(&elsewhere).unwrap_err().kind(), ErrorKind::NotGranted);
}

#[test]
fn no_other_role_gets_an_operator_of_its_own_run() {
    let mut twin = Twin::eventful();
    let pairs = [
        ("=", "oid", "regproc", "boolean"),
        ("&&", "bytea[]", "bytea[]", "boolean"),
        ("*", "numeric", "int", "numeric"),
    ];
    for (operator, left, right, result) in pairs {
        twin.store_does(&format!(
            "CREATE FUNCTION public.mine({left}, {right}) RETURNS {result} LANGUAGE plpgsql AS 'BEGIN RAISE ''it ran''; END';
             CREATE OPERATOR public.{operator} (LEFTARG = {left}, RIGHTARG = {right}, FUNCTION = public.mine)"
        ));
    }
    twin.table = twin.store.owner.client().table("t").unwrap();
    twin.reader("all", "");
    twin.table.maintain().unwrap();
    admin::init(&twin.store.owner.address()).unwrap();
}
