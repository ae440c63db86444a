//! Changes of a table's columns, the kinds of tables, and what other clients make of both.

use crate::twin::Twin;
use timecrypt::{Column, Kind, TableSpec};
use timecrypt_testkit::text;

const TABLE: &str = "
    CREATE TABLE t (time timestamptz NOT NULL, host text, rack text, n int, x float8);
    INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '20 min', 'h' || n % 3, n % 2, n, n / 4.0 FROM generate_series(1, 200) n;";

fn audit(twin: &Twin) {
    let user = twin.gateway.store.owner.on_new_machine();
    let report = user.client().auditor("t").unwrap().audit(None).unwrap();
    assert_eq!(report.faults, []);
    assert!(report.decisions.iter().any(|decision| decision.what.contains("renamed the column")));
}

#[test]
fn columns_are_added_dropped_renamed_and_retyped() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    for (change, stored) in [
        ("RENAME n TO count", "t(time, #host, #rack, count, x)"),
        ("RENAME host TO name", "t(time, #name, #rack, count, x)"),
        ("RENAME time TO at", "t(at, #name, #rack, count, x)"),
        ("DROP x", "t(at, #name, #rack, count)"),
        ("ADD x text[]", "t(at, #name, #rack, count, x)"),
        ("ADD ok boolean NOT NULL DEFAULT true", "t(at, #name, #rack, count, x, ok)"),
        ("ALTER count TYPE numeric USING count / 3.0", "t(at, #name, #rack, x, ok, count)"),
        ("ALTER name TYPE varchar(9)", "t(at, #name, #rack, x, ok, count)"),
        ("ALTER rack TYPE int USING rack::int + 1", "t(at, #name, x, ok, count, #rack)"),
        ("ADD twice numeric GENERATED ALWAYS AS (2 * count) STORED, DROP ok", "t(at, #name, x, count, #rack, twice)"),
        ("DROP name", "t(at, x, count, #rack, twice)"),
        ("ALTER at TYPE timestamp USING at AT TIME ZONE 'Asia/Tokyo'", "t(at, x, count, #rack, twice)"),
    ] {
        twin.script(&format!(
            "BEGIN;\nALTER TABLE t {change};\nTABLE t;\nROLLBACK;\nTABLE t;\nALTER TABLE t {change};\nTABLE t;"
        ));
        assert_eq!(twin.stored(), stored, "{change}");
    }
    twin.script(
        "SELECT rack, count(*), sum(count), max(twice) FROM t GROUP BY 1;
         ALTER TABLE t ALTER rack TYPE smallint USING rack * 100000; -- 22003
         ALTER TABLE t ADD y int NOT NULL; -- 23502
         ALTER TABLE t ADD id serial;
         SELECT count(DISTINCT id) FROM t;",
    );
    twin.refuses("ALTER TABLE t DROP at", "42P16", "partition key");
    twin.run("SELECT timecrypt.maintain('t')");
    audit(&twin);
}

#[test]
fn one_transaction_changes_rows_and_columns_in_any_order() {
    let twin = Twin::empty();
    twin.script(TABLE);
    twin.script(
        "BEGIN;
         INSERT INTO t VALUES ('2025-02-01Z', 'new', '9', 1, 1);
         ALTER TABLE t RENAME n TO old;
         ALTER TABLE t ADD n bigint DEFAULT 5;
         UPDATE t SET n = old * 2 WHERE host = 'h1';
         SAVEPOINT s;
         ALTER TABLE t DROP x;
         ROLLBACK TO s;
         ALTER TABLE t DROP old;
         ALTER TABLE t RENAME host TO swap;
         ALTER TABLE t RENAME rack TO host;
         ALTER TABLE t RENAME swap TO rack;
         INSERT INTO t VALUES ('2025-02-02Z', 'newer', '8', 2, 2);
         TABLE t;
         COMMIT;
         TABLE t;
         SELECT host, sum(n), sum(x) FROM t GROUP BY 1;",
    );
    assert_eq!(twin.stored(), "t(time, #rack, #host, x, n)");
    audit(&twin);
}

#[test]
fn a_table_is_made_in_every_way() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    twin.script(
        "CREATE TABLE a (LIKE t INCLUDING ALL);
         CREATE TABLE b AS SELECT time, n FROM t WHERE n < 9;
         SELECT time, x INTO c FROM t;
         CREATE MATERIALIZED VIEW d AS SELECT date_trunc('day', time) AS day, count(*) FROM t GROUP BY 1;
         CREATE TABLE e (extra int) INHERITS (t);
         INSERT INTO e VALUES ('2025-03-01Z', 'h', 'r', 1, 1, 1);
         REFRESH MATERIALIZED VIEW d;
         ALTER TABLE b RENAME TO f;
         CREATE TABLE b (time date);
         CREATE TABLE g (time timestamptz, n int) PARTITION BY LIST (n);
         CREATE TABLE g1 PARTITION OF g DEFAULT;
         INSERT INTO g TABLE f;
         SELECT (SELECT sum(x) FROM c), (SELECT sum(count) FROM d), (SELECT sum(n) FROM g), (SELECT count(*) FROM t);
         SELECT tablename FROM pg_tables WHERE schemaname = current_schema();
         SELECT table_name, table_type FROM information_schema.tables WHERE table_schema = current_schema();",
    );
    let stored = "a(time, #host, #rack, n, x) b(time, n) c(time, x) d(day, count) e(time, #host, #rack, n, x, extra) \
                  encrypted_b(time) g1(time, n) t(time, #host, #rack, n, x)";
    assert_eq!(twin.stored(), stored);
    assert_eq!(
        twin.text("SELECT sum(pg_relation_size(oid)) FROM pg_class WHERE relnamespace = 'encrypted'::regnamespace"),
        "0"
    );
    twin.script("DROP MATERIALIZED VIEW d;\nDROP TABLE a, b, c, f, g, t CASCADE;");
    assert_eq!(twin.stored(), "");
}

#[test]
fn an_ordinary_table_stays_here_until_it_becomes_a_series() {
    let mut twin = Twin::empty();
    twin.script(
        "CREATE TABLE users (id int PRIMARY KEY, joined timestamptz);
         CREATE TABLE late (id int, at timestamptz);
         ALTER TABLE late ADD PRIMARY KEY (id);
         CREATE TABLE grown (n int);
         INSERT INTO users VALUES (1, '2025-01-01Z');
         INSERT INTO late VALUES (1, NULL);
         INSERT INTO grown VALUES (1);",
    );
    assert_eq!(twin.stored(), "");
    twin.script(
        "ALTER TABLE grown ADD at timestamptz DEFAULT '2025-01-01Z';
         ALTER TABLE users DROP CONSTRAINT users_pkey;
         CREATE TABLE t (ms bigint NOT NULL, secret text, PRIMARY KEY (secret, ms));
         INSERT INTO t VALUES (1740787200000, 'kept from the disk');
         SELECT created FROM create_hypertable('t', 'ms', chunk_time_interval => 86400000); -- 0A000
         SELECT created FROM create_hypertable('t', 'ms', chunk_time_interval => 86400000, migrate_data => true);
         INSERT INTO t VALUES (1740787200000, 'kept from the disk'); -- 23505
         SELECT * FROM users, grown, t;",
    );
    assert_eq!(twin.stored(), "grown(n, at) t(ms, #secret, _time) users(id, joined)");
    // An empty index has its first page.
    assert_eq!(twin.listed("SELECT pg_table_size('t'), pg_relation_size('t_pkey')"), "0|8192");
}

#[test]
fn an_integer_time_holds_any_number() {
    let twin = Twin::empty();
    twin.script(
        "CREATE TABLE t (time bigint, n int);
         SELECT created FROM create_hypertable('t', by_range('time', 100));
         INSERT INTO t SELECT n * 7, n FROM generate_series(-50, 50) n;
         INSERT INTO t VALUES (-9000000000000000000, 1), (9000000000000000000, 2);
         INSERT INTO t VALUES (NULL, 1); -- 23502
         SELECT time_bucket(50, time), sum(n) FROM t WHERE time BETWEEN -70 AND 70 GROUP BY 1;
         SELECT min(time), max(time), count(*) FILTER (WHERE time > 8000000000000000000) FROM t;
         SELECT n FROM t WHERE time >= 9000000000000000000;
         UPDATE t SET n = 0 WHERE time = 14;
         DELETE FROM t WHERE time > 300 AND time < 340;
         SELECT count(*) FROM drop_chunks('t', older_than => -150);
         TABLE t;",
    );
    assert_eq!(text(&mut twin.far(), "SELECT t::text FROM t WHERE time = 21"), "(21,3)");
}

#[test]
fn free_text_makes_no_streams_and_has_no_tag_s_limit() {
    let twin = Twin::empty();
    twin.script(
        "CREATE TABLE t (time timestamptz, host text, message text);
         CREATE TABLE u (LIKE t);
         INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '1 s', 'h' || n % 2, 'request ' || n || ' has failed' FROM generate_series(1, 3000) n;
         INSERT INTO u VALUES ('2025-01-01Z', 'a', 'short');
         INSERT INTO u VALUES ('2025-01-02Z', 'a', repeat('long', 50000));
         TABLE t;
         TABLE u;",
    );
    assert_eq!(twin.stored(), "t(time, #host, message) u(time, #host, message)");
    assert_eq!(twin.gateway.store.owner.client().table("t").unwrap().streams().len(), 2);
}

#[test]
fn what_other_clients_make_appears() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    twin.run("SELECT timecrypt.follow('store', 'encrypted')");
    let client = twin.gateway.store.owner.client();
    for name in ["new", "unwanted"] {
        client.create_table(&TableSpec::new(name, [Column::time("time")])).unwrap();
    }
    client.table("t").unwrap().add_columns(&[Column::field("more", Kind::Float8)]).unwrap();
    let columns = "SELECT table_name, string_agg(column_name || ' ' || udt_name, ', ' ORDER BY ordinal_position)
                   FROM information_schema.columns WHERE table_schema = 'encrypted' GROUP BY 1 ORDER BY 1";
    twin.run("SELECT timecrypt.catch_up(); DROP FOREIGN TABLE unwanted; SELECT timecrypt.catch_up()");
    assert_eq!(
        twin.listed(columns),
        "new|time timestamptz; t|time timestamptz, host text, rack text, n int4, x float8, more float8"
    );

    twin.run("IMPORT FOREIGN SCHEMA timecrypt LIMIT TO (new) FROM SERVER store INTO encrypted");

    let mut far = twin.far();
    far.batch_execute(
        "ALTER TABLE t RENAME n TO m; ALTER TABLE t DROP rack, ALTER x TYPE numeric; ALTER TABLE t ADD UNIQUE (time)",
    )
    .unwrap();
    assert_eq!(twin.text("SELECT sum(n) FROM plain.t"), text(&mut far, "SELECT sum(m) FROM t"));
    twin.run("SELECT timecrypt.catch_up()");
    assert_eq!(
        twin.listed(columns),
        "new|time timestamptz; t|time timestamptz, host text, m int4, x numeric, more float8"
    );
    assert_eq!(twin.listed("SELECT sum(m), sum(x)::float8 FROM t"), twin.listed("SELECT sum(n), sum(x) FROM plain.t"));
    twin.refuses("INSERT INTO t (time) SELECT min(time) FROM t", "23505", "t_time_key");
}

#[test]
fn the_planner_learns_counts_and_no_values() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    twin.run("ANALYZE t");
    assert_eq!(twin.text("SELECT reltuples FROM pg_class WHERE oid = 't'::regclass"), "200");
    let statistics = "SELECT attname, n_distinct, most_common_vals, histogram_bounds FROM pg_stats WHERE schemaname = 'encrypted' AND n_distinct > 0 ORDER BY 1";
    assert_eq!(twin.listed(statistics), "host|3||; rack|2||");
}

#[test]
fn a_later_view_gets_no_value_of_a_dropped_tag() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    let reader = twin.gateway.store.add_user();
    let client = reader.client();
    client.home().trust(twin.gateway.store.owner.client().home().public_key()).unwrap();
    twin.run("ALTER TABLE t DROP host");
    twin.run(r#"SELECT timecrypt.create_view('{"name": "all", "table": "t"}')"#);
    twin.run(&format!(
        "SELECT timecrypt.grant_view('all', '{}', store_role => '{}')",
        client.home().public_key(),
        reader.role
    ));
    let streams = format!("{:?}", client.table("t").unwrap().streams());
    assert!(streams.contains("rack") && !streams.contains("h1"), "{streams}");
}

#[test]
fn a_parameter_changes_the_tags_of_a_table_with_rows() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    twin.run("ALTER TABLE t SET (timecrypt.tags = 'rack, n')");
    assert_eq!(twin.stored(), "t(time, #rack, x, host, #n)");
    assert_eq!(twin.agree("TABLE t"), 200);
}

#[test]
fn a_table_does_not_become_ordinary_again_past_another_client_s_new_rows() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (id int PRIMARY KEY, at timestamptz); INSERT INTO t VALUES (1, now())");
    twin.run("ALTER TABLE t DROP CONSTRAINT t_pkey");
    let mut far = twin.far();
    twin.run("BEGIN; ALTER TABLE t ADD PRIMARY KEY (id)");
    far.batch_execute("INSERT INTO t VALUES (2, now())").unwrap();
    twin.refuses("COMMIT", "40001", "just been changed");
    twin.run("ALTER TABLE t ADD PRIMARY KEY (id)");
    assert_eq!((twin.listed("SELECT id FROM t ORDER BY 1"), twin.stored()), ("1; 2".into(), "".into()));
}
