//! `contrib/migrate.sh`, with the store's cluster as the other server.

use crate::twin::{Reads, Twin, skipped};
use std::process::{Command, Output};
use timecrypt_testkit::{Database, text_rows, variable};

fn migrate(twin: &Twin, source: &Database, table: &str) -> (bool, String) {
    let path = format!("{}:{}", variable("TIMECRYPT_TEST_BIN"), variable("PATH"));
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../contrib/migrate.sh"));
    script.args([&source.admin_url(), table, "timecrypt.tags = 'Host'"]);
    let Output { status, stderr, .. } =
        script.env("PATH", path).env("TIMECRYPT_GATEWAY", &twin.gateway.url).output().unwrap();
    (status.success(), String::from_utf8(stderr).unwrap())
}

#[test]
fn a_hypertable_moves_resumably_and_its_aggregates_become_views() {
    let (mut twin, source) = (Twin::empty(), Database::new("TIMECRYPT_TEST_STORE"));
    let mut old = source.admin();
    old.batch_execute(
        "CREATE EXTENSION timescaledb; CREATE SCHEMA metrics; SET search_path = metrics, public;
         CREATE TABLE cpu (booted timestamptz, at timestamptz NOT NULL, \"Host\" text, n int, note text, raw json);
         SELECT create_hypertable('cpu', 'at');
         INSERT INTO cpu SELECT '2024-01-01Z', timestamptz '2025-01-01Z' + n * interval '5 min', 'h' || n % 2, n, E'a,\"\\n', '{ }'
         FROM generate_series(0, 1151) n",
    )
    .unwrap();
    let has_aggregates = twin.gateway.store.is_community;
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
        return skipped("continuous aggregates to migrate need TimescaleDB's Community edition");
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
}
