//! `contrib/migrate.sh`, with the store's cluster as the other server.

use crate::twin::{Reads, Twin};
use std::process::{Command, Output};
use timecrypt_testkit::{Database, text_rows, variable};

fn migrate(twin: &Twin, source: &Database, table: &str) -> (bool, String) {
    migrate_into("encrypted", twin, source, table)
}

fn migrate_into(schema: &str, twin: &Twin, source: &Database, table: &str) -> (bool, String) {
    let path = format!("{}:{}", variable("TIMECRYPT_TEST_BIN"), variable("PATH"));
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../contrib/migrate.sh"));
    script.args([&source.admin_url(), table, "timecrypt.tags = 'Host'"]).env("SCHEMA", schema);
    let Output { status, stderr, .. } =
        script.env("PATH", path).env("TIMECRYPT_GATEWAY", &twin.gateway.url).output().unwrap();
    (status.success(), String::from_utf8(stderr).unwrap())
}

#[test]
fn a_hypertable_moves_resumably() {
    move_hypertable(false);
}

#[test]
#[ignore = "needs TimescaleDB's Community edition"]
fn its_aggregates_become_views_needs_community() {
    move_hypertable(true);
}

fn move_hypertable(has_aggregates: bool) {
    let (mut twin, source) = (Twin::empty(), Database::new("TIMECRYPT_TEST_GATEWAY"));
    let mut old = source.admin();
    old.batch_execute(
        "CREATE EXTENSION timescaledb; CREATE SCHEMA metrics; SET search_path = metrics, public;
         CREATE TABLE cpu (booted timestamptz, at timestamptz NOT NULL, \"Host\" text, n int, note text, raw json);
         SELECT create_hypertable('cpu', 'at');
         INSERT INTO cpu SELECT '2024-01-01Z', timestamptz '2025-01-01Z' + n * interval '5 min', 'h' || n % 2, n, E'a,\"\\n', '{ }'
         FROM generate_series(0, 1151) n",
    )
    .unwrap();
    if has_aggregates {
        for view in [
            "hourly WITH (timescaledb.continuous) AS SELECT time_bucket('1 hour', at) AS hour, \"Host\", sum(n) AS total, max(n) AS peak FROM cpu GROUP BY 1, 2",
            "daily WITH (timescaledb.continuous) AS SELECT time_bucket('1 day', hour) AS day, sum(total) AS total FROM hourly GROUP BY 1",
        ] {
            old.batch_execute(&format!("CREATE MATERIALIZED VIEW {view} WITH NO DATA")).unwrap();
        }
    }

    // The first attempt stops at the third day.
    twin.run("CREATE TABLE cpu (booted timestamptz, at timestamptz NOT NULL, \"Host\" text, n int CONSTRAINT stop CHECK (n < 700), note text, raw json) WITH (timecrypt.time = 'at', timecrypt.tags = 'Host')");
    let (succeeded, said) = migrate(&twin, &source, "metrics.cpu");
    assert!(!succeeded && said.contains("\"stop\""), "{said}");
    assert_eq!(twin.text("SELECT count(*) FROM cpu"), "576");

    // Meanwhile the first day gets a late row and a repeated one.
    twin.run("ALTER TABLE cpu DROP CONSTRAINT stop");
    old.batch_execute(
        "INSERT INTO cpu SELECT * FROM cpu WHERE n = 7; INSERT INTO cpu (at, n) VALUES ('2025-01-01 00:01Z', -1)",
    )
    .unwrap();
    let rows = "SELECT cpu::text FROM cpu ORDER BY at, n";
    for (days, before) in [(3, ""), (0, ""), (4, "DROP TABLE cpu CASCADE")] {
        twin.run(before);
        let (succeeded, said) = migrate(&twin, &source, "metrics.cpu");
        assert!(succeeded && said.matches("in the source").count() == days && said.contains("has 1154 rows"), "{said}");
        assert_eq!(text_rows(&mut twin.sql, rows), text_rows(&mut old, rows));
    }
    assert_eq!(twin.stored(), "cpu(booted, at, #Host, n, note, raw)");
    assert!(migrate(&twin, &source, "pg_class").1.contains("not a hypertable"));

    if !has_aggregates {
        return;
    }
    for (view, sql) in [
        ("hourly", "SELECT * FROM hourly WHERE hour BETWEEN '2025-01-01 00:00Z' AND '2025-01-02 10:30Z' ORDER BY 1, 2"),
        ("daily", "SELECT * FROM daily WHERE day > '2025-01-01 12:00Z' ORDER BY 1"),
    ] {
        old.batch_execute(&format!("CALL refresh_continuous_aggregate('{view}', NULL, NULL)")).unwrap();
        let expected = text_rows(&mut old, sql);
        assert!(expected.len() > 2);
        assert_eq!((text_rows(&mut twin.sql, sql), twin.reads(sql)), (expected, Some(Reads::Statistics)));
    }
    old.batch_execute("DELETE FROM cpu WHERE at < '2025-01-03Z'").unwrap();
    let (succeeded, said) = migrate(&twin, &source, "metrics.cpu");
    assert!(!succeeded && said.contains("would lack the buckets"), "{said}");
}

#[test]
fn it_never_succeeds_after_skipping_a_table_or_doubling_a_row() {
    let (mut twin, source) = (Twin::empty(), Database::new("TIMECRYPT_TEST_GATEWAY"));
    let mut old = source.admin();
    old.batch_execute("CREATE EXTENSION timescaledb").unwrap();
    for (schema, n) in [("north", 1), ("south", 2)] {
        old.batch_execute(&format!(
            "CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (at timestamptz NOT NULL, \"Host\" text, n int);
             SELECT create_hypertable('{schema}.t', 'at'); INSERT INTO {schema}.t VALUES ('2025-01-01 01:00Z', 'a', {n})"
        ))
        .unwrap();
    }
    #[track_caller]
    fn ends(expected: bool, mention: &str, (succeeded, said): (bool, String)) {
        assert!(succeeded == expected && said.contains(mention), "{said}");
    }
    ends(true, "has 1 rows", migrate(&twin, &source, "north.t"));
    ends(false, "was moved from", migrate(&twin, &source, "south.t"));
    twin.run("CREATE SCHEMA south");
    twin.gateway.database.admin().batch_execute("SELECT timecrypt.encrypt_schema('south', 'store')").unwrap();
    ends(true, "has 1 rows", migrate_into("south", &twin, &source, "south.t"));
    assert_eq!(twin.listed("SELECT n FROM encrypted.t UNION ALL SELECT n FROM south.t"), "1; 2");
    assert_eq!(twin.stored(), "south.t(at, #Host, n) t(at, #Host, n)");

    // Rows of writers that have moved do not get in the way.
    twin.run("INSERT INTO t VALUES ('2025-01-01 03:00Z', 'a', 5)");
    old.batch_execute("INSERT INTO north.t VALUES ('2025-01-01 02:00Z', 'a', 3)").unwrap();
    ends(true, "has 3 rows", migrate(&twin, &source, "north.t"));

    old.batch_execute("UPDATE north.t SET n = 4 WHERE n = 1").unwrap();
    ends(false, "with other values", migrate(&twin, &source, "north.t"));
    assert_eq!(twin.listed("SELECT n FROM t ORDER BY at"), "1; 3; 5");
    old.batch_execute("ALTER TABLE north.t ADD extra float8").unwrap();
    ends(false, "has no column extra", migrate(&twin, &source, "north.t"));
}
