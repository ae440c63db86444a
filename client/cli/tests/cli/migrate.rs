//! `timecrypt migrate`, from a database of the gateway's cluster.

use std::process::Command;

use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::{Database, program, text, text_rows, variable};

const SOURCE: &str = r#"
    CREATE EXTENSION timescaledb; CREATE SCHEMA "Old Metrics"; CREATE TYPE mood AS ENUM ('calm', 'busy');
    CREATE TABLE hosts (id serial PRIMARY KEY, added timestamptz, name text);
    CREATE TABLE cpu (booted timestamptz, at timestamptz NOT NULL, host int REFERENCES hosts, n int, note text, raw json,
                      moods mood[], twice int GENERATED ALWAYS AS (2 * n) STORED, UNIQUE (host, at));
    SELECT create_hypertable('cpu', 'at', chunk_time_interval => interval '1 day');
    CREATE TABLE "Old Metrics".cpu (ms bigint NOT NULL, "it's" text, x float8);
    SELECT create_hypertable('"Old Metrics".cpu', 'ms', 'it''s', 2, chunk_time_interval => 1000);
    CREATE VIEW latest AS SELECT name, max(at) FROM cpu JOIN hosts ON id = host GROUP BY 1;
    CREATE MATERIALIZED VIEW total AS SELECT sum(n) FROM cpu WITH NO DATA;
    INSERT INTO hosts (name) VALUES ('a'), ('b');
    INSERT INTO cpu SELECT '2024-01-01Z', timestamptz '2025-01-01Z' + n * interval '5 min', 1 + n % 2, n, E'a,"\n\\.\n', '{ }', '{busy}'
    FROM generate_series(0, 1151) n;
    INSERT INTO "Old Metrics".cpu SELECT n * 100, n % 3, n / 7.0 FROM generate_series(-5, 9) n;
    CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := NEW.n + 1; RETURN NEW; END';
    REVOKE ALL ON FUNCTION bump FROM PUBLIC;
    CREATE TRIGGER bump BEFORE INSERT ON cpu FOR EACH ROW EXECUTE FUNCTION bump()"#;

struct Move {
    gateway: Gateway,
    source: Database,
}

impl Move {
    fn new() -> Self {
        let (gateway, source) = (Gateway::new(), Database::new("TIMECRYPT_TEST_GATEWAY"));
        let sql = format!("SELECT timecrypt.encrypt_database('store'); ALTER ROLE {} SUPERUSER", gateway.role);
        gateway.database.admin().batch_execute(&sql).unwrap();
        source.admin().batch_execute(SOURCE).unwrap();
        Self { gateway, source }
    }

    /// Gives all that it prints.
    #[track_caller]
    fn run(&self, flags: &[&str], succeeds: bool) -> String {
        let mut command = Command::new(program("timecrypt"));
        command.args(["migrate", &self.source.admin_url(), "--gateway", &self.gateway.url]).args(flags);
        let output = command.env("PATH", variable("TIMECRYPT_TEST_BIN")).output().unwrap();
        let said = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        assert_eq!(output.status.success(), succeeds, "{said}");
        said
    }

    #[track_caller]
    fn agree(&self, queries: &[&str]) {
        for sql in queries {
            let expected = text_rows(&mut self.source.admin(), sql);
            assert!(!expected.is_empty());
            assert_eq!(text_rows(&mut self.gateway.sql(), sql), expected, "{sql}");
        }
    }
}

#[test]
fn a_database_moves_resumably_and_is_compared() {
    let moving = Move::new();
    let (mut old, mut new) = (moving.source.admin(), moving.gateway.sql());

    // The first run stops at the last slice of a table.
    old.batch_execute("INSERT INTO cpu (at) VALUES ('10000-01-01Z')").unwrap();
    let said = moving.run(&["--live"], false);
    assert!(said.contains("public.cpu") && said.contains("years 1 to 9998"), "{said}");
    old.batch_execute("DELETE FROM cpu WHERE n IS NULL").unwrap();
    moving.run(&["--live"], true);

    old.batch_execute("UPDATE cpu SET n = -n WHERE n = 7; DELETE FROM cpu WHERE at >= '2025-01-04Z'; INSERT INTO hosts (name) VALUES ('c')").unwrap();
    let said = moving.run(&[], true);
    assert!(
        said.contains("copied 2 slices of public.cpu") && said.contains("public.cpu: 864 rows on both sides"),
        "{said}"
    );
    assert!(!moving.run(&[], true).contains("copied"));
    old.batch_execute("REFRESH MATERIALIZED VIEW total").unwrap();
    moving.agree(&[
        "SELECT cpu::text FROM cpu ORDER BY at",
        "TABLE \"Old Metrics\".cpu ORDER BY 1",
        "SELECT * FROM latest, total ORDER BY 1",
        "SELECT indexdef FROM pg_indexes WHERE tablename = 'cpu' ORDER BY 1",
        "SELECT has_function_privilege('public', 'bump()', 'EXECUTE')",
        "INSERT INTO hosts (name) VALUES ('d') RETURNING id",
    ]);
    let stored = moving.gateway.store.owner.client().tables().unwrap();
    assert_eq!(stored.iter().map(|table| &table.name).collect::<Vec<_>>(), ["cpu", "public_cpu"]);

    // What has been written to the gateway since is kept, and reported.
    assert_eq!(text(&mut new, "INSERT INTO cpu (at, n) VALUES ('2025-01-02 00:01Z', 5000) RETURNING n"), "5001");
    let said = moving.run(&[], false);
    assert!(said.contains("public.cpu differs from the source in 1 slice") && said.contains("2025-01-02"), "{said}");
    assert_eq!(text(&mut new, "SELECT max(n) FROM cpu"), "5001");

    old.batch_execute("TRUNCATE cpu; CREATE VIEW more AS SELECT").unwrap();
    assert!(moving.run(&[], false).contains("schema has changed"));
    assert!(moving.run(&["--confirm"], false).contains("differs from the source in 3 slices"));
    assert_eq!(text(&mut new, "SELECT count(*) FROM cpu"), "865");

    let other = Move { source: Move::new().source, ..moving };
    assert!(other.run(&[], false).contains("already exists"));
}

#[test]
fn a_hypertable_does_not_move_to_where_it_would_stay_in_plaintext() {
    let moving = Move::new();
    moving.gateway.database.admin().batch_execute("DELETE FROM timecrypt.encrypted_database").unwrap();
    assert!(moving.run(&[], false).contains("would be a time series in plaintext"));
    assert_eq!(text(&mut moving.gateway.sql(), "SELECT to_regclass('hosts')"), "");
}

#[test]
#[ignore = "needs TimescaleDB's Community edition"]
fn aggregates_keep_their_old_buckets_and_their_policies_needs_community() {
    let moving = Move::new();
    for sql in [
        "CREATE MATERIALIZED VIEW hourly WITH (timescaledb.continuous) AS SELECT time_bucket('1 hour', at) AS hour, host, sum(n) FROM cpu GROUP BY 1, 2",
        "CREATE MATERIALIZED VIEW daily WITH (timescaledb.continuous, timescaledb.materialized_only = false)
         AS SELECT time_bucket('1 day', hour) AS day, sum(sum) FROM hourly GROUP BY 1",
        "CREATE VIEW best AS SELECT max(sum) FROM daily; SELECT drop_chunks('cpu', timestamptz '2025-01-03Z');
         ALTER TABLE cpu SET (timescaledb.compress, timescaledb.compress_segmentby = 'host'); SELECT compress_chunk(c) FROM show_chunks('cpu') c;
         SELECT add_retention_policy('cpu', interval '90 years'), add_continuous_aggregate_policy('hourly', interval '2 days', NULL, interval '1 hour')",
    ] {
        moving.source.admin().batch_execute(sql).unwrap();
    }
    moving.run(&[], true);
    moving.agree(&[
        "TABLE hourly ORDER BY 1, 2",
        "SELECT * FROM daily, best ORDER BY 1",
        "SELECT count(*) FROM cpu",
        "SELECT proc_name, config -> 'drop_after', config -> 'start_offset' FROM timescaledb_information.jobs WHERE hypertable_name IS NOT NULL ORDER BY 1",
    ]);
}
