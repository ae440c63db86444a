//! A copy of a gateway shows the tables of the original, and must remove none of their rows.

use crate::twin::{Twin, assert_fails};
use std::process::Command;
use timecrypt_testkit::cluster::run;
use timecrypt_testkit::{Database, connect, program, text};

#[test]
fn a_restored_dump_removes_nothing_until_it_adopts_its_tables() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, n int); INSERT INTO t VALUES ('2025-01-01Z', 1), ('2025-01-02Z', 2)");
    twin.run(
        "CREATE TABLE kinds (n int PRIMARY KEY); INSERT INTO kinds VALUES (1), (2);
         CREATE TABLE k (time timestamptz PRIMARY KEY, n int REFERENCES kinds); INSERT INTO k TABLE t;
         CREATE MATERIALIZED VIEW m AS TABLE k;
         CREATE MATERIALIZED VIEW a WITH (tsdb.continuous) AS SELECT time_bucket('1 day', time), sum(n) FROM k GROUP BY 1",
    );
    let (dump, copy) = (tempfile::NamedTempFile::new().unwrap(), Database::new("TIMECRYPT_TEST_GATEWAY"));
    run(Command::new(program("pg_dump"))
        .args(["-Fc", "-d", &twin.gateway.database.admin_url(), "-f"])
        .arg(dump.path()));
    copy.admin().batch_execute("CREATE EXTENSION timescaledb; SELECT timescaledb_pre_restore()").unwrap();
    run(Command::new(program("pg_restore")).args(["-d", &copy.admin_url()]).arg(dump.path()));
    copy.admin().batch_execute("SELECT timescaledb_post_restore()").unwrap();

    let mut sql = connect(&copy.url_of(&twin.gateway.role, "x"));
    sql.batch_execute("SET search_path = encrypted").unwrap();
    assert_eq!(text(&mut sql, "SELECT sum(n) FROM t"), "3");
    assert_eq!(text(&mut sql, "SELECT count(*) FROM kinds, k, m, a"), "16");
    for removal in [
        "DROP TABLE t",
        "TRUNCATE t",
        "DELETE FROM t",
        "DELETE FROM t WHERE n = 1",
        "UPDATE t SET n = 0",
        "SELECT timecrypt.set_retention('t', 'points 1d')",
        "SELECT timecrypt.roll_up('t', '-infinity', now())",
    ] {
        assert_fails(sql.batch_execute(removal), "55000", "in a copy of its gateway");
    }
    assert_eq!(twin.listed("SELECT n FROM t ORDER BY 1"), "1; 2");

    sql.batch_execute("SELECT timecrypt.adopt()").unwrap();
    sql.batch_execute("DROP TABLE t, k CASCADE").unwrap();
    assert_eq!(twin.stored(), "");
}

#[test]
fn a_plaintext_database_s_dump_restores_with_its_series_encrypted() {
    let (mut twin, plain) = (Twin::empty(), Database::new("TIMECRYPT_TEST_GATEWAY"));
    let tables = "CREATE SCHEMA encrypted; SET search_path = encrypted;
        CREATE TABLE users (id int PRIMARY KEY, joined timestamptz); INSERT INTO users VALUES (1, now());
        CREATE TABLE t (time timestamptz, id int REFERENCES users, n int, PRIMARY KEY (id, time)); INSERT INTO t VALUES (now(), 1, 7)";
    plain.admin().batch_execute(tables).unwrap();
    let dump = tempfile::NamedTempFile::new().unwrap();
    run(Command::new(program("pg_dump")).args(["-Fc", "-d", &plain.admin_url(), "-f"]).arg(dump.path()));
    run(Command::new(program("pg_restore"))
        .args(["--no-owner", "-n", "encrypted", "-d", &twin.gateway.url])
        .arg(dump.path()));
    assert_eq!(twin.text("SELECT n FROM t JOIN users USING (id)"), "7");
    assert_eq!(twin.stored(), "t(time, id, n)");
}
