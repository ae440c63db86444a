//! Erasing in SQL, and sessions that outlast a rotation.

use crate::twin::{Twin, assert_fails};
use std::os::unix::fs::MetadataExt;
use timecrypt::{Client, Home};
use timecrypt_testkit::text;

#[test]
fn a_stream_is_erased_in_sql() {
    let mut twin = Twin::with_table();
    let mut sql = twin.gateway.sql();
    assert_fails(sql.batch_execute(r#"SELECT timecrypt.erase('t', '{"host": "a"}')"#), "22023", "not erasable");
    twin.run("CREATE TABLE heart (time timestamptz NOT NULL, patient text, bpm int) WITH (timecrypt.erasable = true)");
    twin.run("INSERT INTO heart SELECT '2025-01-01'::timestamptz + n * interval '1h', 'p' || n % 3, n FROM generate_series(0, 29) AS n");
    assert_eq!(text(&mut sql, "SELECT count(*) FROM heart"), "30");
    twin.refuses("SELECT timecrypt.erase('heart')", "22023", "no rows are chosen");
    twin.refuses(r#"BEGIN; SELECT timecrypt.erase('heart', '{"patient": "p1"}')"#, "25001", "transaction");
    twin.run("ROLLBACK");

    let receipt = text(&mut twin.gateway.sql(), r#"SELECT timecrypt.erase('heart', '{"patient": "p1"}')"#);
    assert!(receipt.contains("rows 10\n") && receipt.parse::<timecrypt::Receipt>().is_ok(), "{receipt}");
    twin.run("SELECT timecrypt.erase('heart', before => '2025-01-01 06:00+00')");
    let expected = "SELECT sum(n) FROM generate_series(6, 29) AS n WHERE n % 3 <> 1";
    assert_eq!(text(&mut sql, "SELECT sum(bpm) FROM heart"), text(&mut sql, expected));
    sql.batch_execute("BEGIN").unwrap();
    assert_fails(sql.batch_execute("INSERT INTO heart VALUES ('2025-01-01', 'p0', 1)"), "22023", "are erased");
}

#[test]
fn an_open_session_follows_a_rotation_of_its_identity() {
    let mut twin = Twin::with_table();
    twin.run("INSERT INTO t VALUES (now(), 'a', 1)");
    let option =
        "SELECT option_value FROM pg_user_mappings, pg_options_to_table(umoptions) WHERE option_name = 'identity'";
    let home = std::path::PathBuf::from(text(&mut twin.gateway.database.admin(), option));
    let client = Client::new(Home::open(&home).unwrap(), twin.gateway.store.owner.address());
    let rotated = client.rotate_identity(|| unreachable!()).unwrap().client;
    for file in home.read_dir().unwrap() {
        std::os::unix::fs::chown(file.unwrap().path(), Some(home.metadata().unwrap().uid()), None).unwrap();
    }
    twin.run("INSERT INTO t VALUES (now(), 'b', 2)");
    assert_eq!(text(&mut twin.gateway.sql(), "SELECT count(*) FROM t"), "2");
    assert_eq!(rotated.table("t").unwrap().owner(), rotated.home().public_key());
}
