//! CREATE, ALTER and DROP in an encrypted schema, and IMPORT FOREIGN SCHEMA.

use crate::twin::{Twin, assert_fails, wait_until};
use std::io::{Read, Write};
use timecrypt::{Column, Kind, TableSpec, Timestamp};

#[test]
fn tables_and_columns_reach_the_store_at_commit() {
    let mut twin = Twin::empty();
    twin.run("BEGIN; CREATE TABLE t (time timestamptz, host text, n int); INSERT INTO t VALUES (now(), 'a', 1)");
    assert_eq!((twin.text("SELECT sum(n) FROM t"), twin.stored()), ("1".into(), "".into()));
    twin.run("ROLLBACK");
    assert_eq!(twin.stored(), "");

    twin.create("t", "time timestamptz, host text, n int", "WITH (timecrypt.window = '10s', timecrypt.epoch = '1d')");
    let table = twin.gateway.store.owner.client().table("t").unwrap();
    assert_eq!((table.window().as_secs(), table.epoch().unwrap().as_secs()), (10, 86_400));
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', 'a', 1)");
    twin.on_both("ALTER TABLE t ADD COLUMN rack text, ADD COLUMN x float8; INSERT INTO t VALUES ('2025-01-02Z', 'a', 2, 'r', 0.5)");
    assert_eq!(twin.stored(), "t(time, #host, n, #rack, x)");
    assert_eq!(twin.agree("TABLE t") + twin.agree("SELECT rack, sum(n), count(x) FROM t GROUP BY rack"), 4);

    // A column that a savepoint took back can return with another type.
    twin.run("BEGIN; SAVEPOINT s; ALTER TABLE t ADD COLUMN y int");
    twin.refuses("INSERT INTO t (time, y) VALUES (now(), 1), (NULL, 2)", "23502", "time");
    twin.run("ROLLBACK TO s");
    twin.on_both("ALTER TABLE t ADD COLUMN y bool; INSERT INTO t (time, y) VALUES ('2025-01-03Z', true)");
    twin.run("COMMIT; BEGIN; DROP TABLE t; ROLLBACK");
    assert_eq!(twin.agree("TABLE t"), 3);

    twin.run(
        "BEGIN; DROP TABLE t; CREATE TABLE t (at timestamp, v numeric); INSERT INTO t VALUES (now(), 1.50); COMMIT",
    );
    assert_eq!((twin.text("SELECT sum(v) FROM t"), twin.stored()), ("1.50".into(), "t(at, v)".into()));
    twin.run("CREATE TABLE plain.p (); DROP TABLE IF EXISTS t, plain.p, missing");
    assert_eq!((twin.text("SELECT to_regclass('plain.p')"), twin.stored()), ("".into(), "".into()));
}

#[test]
fn nothing_in_an_encrypted_schema_becomes_a_plaintext_table() {
    let mut twin = Twin::with_table();
    twin.run("CREATE TABLE plain.p (time timestamptz) PARTITION BY RANGE (time); CREATE MATERIALIZED VIEW plain.m AS SELECT 1");
    for (sql, mention) in [
        ("CREATE TABLE x AS SELECT now()", "plaintext"),
        ("SELECT now() INTO x", "plaintext"),
        ("EXPLAIN ANALYZE CREATE TABLE x AS SELECT now()", "plaintext"),
        ("EXPLAIN ANALYZE SELECT now() INTO x", "plaintext"),
        ("PREPARE q AS SELECT now(); CREATE TABLE x AS EXECUTE q", "plaintext"),
        ("DO $$ BEGIN CREATE TABLE encrypted.x AS SELECT now(); END $$", "plaintext"),
        ("CREATE MATERIALIZED VIEW x AS TABLE t", "plaintext"),
        ("ALTER TABLE plain.p SET SCHEMA encrypted", "plaintext"),
        ("ALTER MATERIALIZED VIEW plain.m SET SCHEMA encrypted", "plaintext"),
        ("CREATE UNLOGGED TABLE x (time timestamptz)", "unlogged"),
        ("CREATE TABLE x (time timestamptz) PARTITION BY RANGE (time)", "partitioned"),
        ("CREATE TABLE x PARTITION OF plain.p DEFAULT", "partitioned"),
        ("CREATE TABLE x () INHERITS (t)", "inherit"),
        ("CREATE TABLE x (time timestamptz PRIMARY KEY)", "keys"),
        ("CREATE TABLE x (LIKE plain.t)", "LIKE"),
        ("CREATE TABLE x (time timestamptz, v regclass[])", "regclass[]"),
    ] {
        twin.refuses(sql, "0A000", mention);
    }
    twin.refuses("CREATE TABLE x (n int)", "42P16", "time column");
    twin.refuses("CREATE TABLE x (time timestamptz) WITH (fillfactor = 50)", "22023", "timecrypt.window");
    twin.refuses("CREATE TABLE x (time timestamptz) WITH (timecrypt.window = 'soon')", "22023", "soon");
    twin.refuses("CREATE TABLE x (time timestamptz) WITH (timecrypt.tags = 'nope')", "42703", "nope");
    twin.refuses("CREATE TABLE x (time timestamptz, v float8) WITH (timecrypt.tags = 'v')", "22023", "tag");
    twin.refuses("CREATE TABLE x (time timestamptz, d jsonb) WITH (timecrypt.tags = 'd')", "22023", "tag");
    // Newer versions of TimescaleDB take these parameters out before the gateway sees them.
    let hypertable = "CREATE TABLE x (time timestamptz) WITH (tsdb.hypertable, tsdb.partition_column = 'time')";
    if twin.sql.batch_execute(hypertable).is_ok() {
        assert_eq!(twin.stored(), "t(time, #host, n) x(time)");
        twin.run("DROP TABLE x; CREATE TABLE plain.next (time timestamptz)");
        assert_eq!(twin.text("SELECT string_agg(hypertable_name, ' ') FROM timescaledb_information.hypertables"), "t");
    }

    twin.run("CREATE TEMPORARY TABLE scratch AS TABLE t; CREATE VIEW v AS TABLE t");
    let kinds = "SELECT string_agg(relname || ' ' || relkind::text, ', ' ORDER BY relname) FROM pg_class WHERE relnamespace = 'encrypted'::regnamespace";
    assert_eq!((twin.text(kinds), twin.stored()), ("t f, v v".into(), "t(time, #host, n)".into()));
    let occupied = twin.gateway.database.admin().batch_execute("SELECT timecrypt.encrypt_schema('plain', 'store')");
    assert_fails(occupied, "0A000", "plaintext");
}

#[test]
fn changes_that_the_store_cannot_follow_are_refused() {
    let mut twin = Twin::with_table();
    for change in
        ["DROP COLUMN n", "ALTER COLUMN n TYPE bigint", "RENAME n TO m", "ADD m int DEFAULT 1", "ADD m serial"]
    {
        twin.refuses(&format!("ALTER TABLE t {change}"), "0A000", "of an encrypted table");
    }
    // Two names for one table would let DROP TABLE of one take the rows of the other.
    twin.run("ALTER TABLE t RENAME TO old");
    twin.refuses("CREATE TABLE t (time timestamptz, host text, n int)", "42P07", "encrypted.old");
    twin.run(
        "CREATE TABLE t (time timestamptz) WITH (timecrypt.table_name = 't2'); INSERT INTO old VALUES (now(), 'a', 1)",
    );

    twin.run("DROP FOREIGN TABLE old");
    twin.refuses(
        "CREATE TABLE u (time timestamptz) WITH (timecrypt.table_name = 't')",
        "42P07",
        "IMPORT FOREIGN SCHEMA",
    );
    twin.refuses(
        "CREATE TABLE IF NOT EXISTS u (time timestamptz, n text) WITH (timecrypt.table_name = 't')",
        "42804",
        "integer",
    );
    twin.run("CREATE TABLE IF NOT EXISTS u (time timestamptz, n int) WITH (timecrypt.table_name = 't')");
    assert_eq!(twin.text("SELECT sum(n) FROM u"), "1");
}

#[test]
fn a_schema_stays_encrypted_under_a_new_name_and_not_past_its_drop() {
    let mut twin = Twin::empty();
    let mut admin = twin.gateway.database.admin();
    admin.batch_execute("ALTER SCHEMA encrypted RENAME TO sealed; ALTER SCHEMA plain RENAME TO encrypted").unwrap();
    twin.run("CREATE TABLE sealed.t (time timestamptz); CREATE TABLE encrypted.u (time timestamptz)");
    assert_eq!(twin.stored(), "t(time)");
    admin.batch_execute("DROP SCHEMA sealed CASCADE").unwrap();
    assert_eq!(twin.text("SELECT count(*) FROM timecrypt.encrypted_schemas"), "0");
}

#[test]
fn a_rename_cannot_miss_that_its_schema_is_encrypted() {
    let mut twin = Twin::empty();
    let [mut admin, mut other] = [(); 2].map(|()| twin.gateway.database.admin());
    admin.batch_execute("CREATE SCHEMA a").unwrap();
    admin.batch_execute("BEGIN; SELECT timecrypt.encrypt_schema('a', 'store')").unwrap();
    let rename = std::thread::spawn(move || other.batch_execute("ALTER SCHEMA a RENAME TO b").unwrap());
    let waits =
        "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'timecrypt.encrypted_schemas'::regclass";
    wait_until(|| rename.is_finished() || twin.text(waits) != "0");
    admin.batch_execute("COMMIT").unwrap();
    rename.join().unwrap();
    assert_eq!(twin.text("SELECT count(*) FROM timecrypt.encrypted_schemas WHERE schema = 'b'"), "1");
    let in_snapshot = admin.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; ALTER SCHEMA b RENAME TO c");
    assert_fails(in_snapshot, "0A000", "at this isolation level");
}

#[test]
fn what_copy_writes_it_can_read_back() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, twice int GENERATED ALWAYS AS (2 * n) STORED, n int)");
    twin.run("INSERT INTO t (time, n) VALUES (now(), 4)");
    let mut rows = Vec::new();
    twin.sql.copy_out("COPY t TO STDOUT").unwrap().read_to_end(&mut rows).unwrap();
    let mut copy = twin.sql.copy_in("COPY t FROM STDIN").unwrap();
    copy.write_all(&rows).unwrap();
    copy.finish().unwrap();
    assert_eq!(twin.text("SELECT sum(twice) FROM t"), "16");
}

#[test]
fn errors_that_pass_the_gateway_keep_their_fields() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, n int CONSTRAINT positive CHECK (n > 0))");
    let mut error = |sql: &str| twin.sql.batch_execute(sql).unwrap_err().as_db_error().unwrap().clone();
    let own = error("DO $$ BEGIN RAISE SQLSTATE 'U0001'; END $$");
    assert_eq!((own.code().code(), own.where_().is_some()), ("U0001", true));
    assert!(error("CREATE TABLE plain.p (n nothing)").position().is_some());
    assert_eq!(error("INSERT INTO t VALUES (now(), 0)").constraint(), Some("positive"));
}

#[test]
fn importing_shows_each_table_with_its_types_and_names() {
    let mut twin = Twin::empty();
    let columns = "\"At\" timestamp(0), time timestamptz, port int, name varchar(9), price numeric(6,2), doc jsonb";
    twin.run(&format!("CREATE TABLE t ({columns}) WITH (timecrypt.time = 'At', timecrypt.tags = 'port')"));
    twin.run("INSERT INTO t VALUES ('2025-01-01', '2024-01-01Z', 80, 'web', 1.5, '[]')");
    let (long, client) = ("é".repeat(40), twin.gateway.store.owner.client());
    let mut odd = [
        Column::time("when"),
        Column::tag("a, \"b\"", Kind::Text),
        Column::field("xmin", Kind::Float8),
        Column::field(&long, Kind::BigInt),
    ];
    odd[2].sql_type = Some("a_type_of_another_database".into());
    let table = client.create_table(&TableSpec::new("it's; odd", odd)).unwrap();
    let mut spool = table.spool().unwrap();
    spool.push(Timestamp::from_seconds(0), &["x".into()], &[0.5.into(), 7.into()]).unwrap();
    table.write(&mut spool).unwrap();

    twin.run("CREATE SCHEMA copy; IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO copy");
    let describe = |table: &str| {
        format!(
            "SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0"
        )
    };
    assert_eq!(twin.text(&describe("copy.t")), twin.text(&describe("encrypted.t")));
    assert_eq!(twin.text("SELECT t::text FROM copy.t"), twin.text("SELECT t::text FROM encrypted.t"));
    let mut csv = String::new();
    twin.sql
        .copy_out("COPY copy.\"it's; odd\" TO STDOUT (FORMAT csv, HEADER)")
        .unwrap()
        .read_to_string(&mut csv)
        .unwrap();
    assert_eq!(csv, format!("when,\"a, \"\"b\"\"\",xmin_2,{}\n1970-01-01 00:00:00+00,x,0.5,7\n", "é".repeat(31)));

    twin.run("CREATE SCHEMA few; IMPORT FOREIGN SCHEMA timecrypt EXCEPT (t) FROM SERVER store INTO few");
    assert_eq!(
        twin.text("SELECT string_agg(table_name, ' ') FROM information_schema.tables WHERE table_schema = 'few'"),
        "it's; odd"
    );
    twin.refuses("IMPORT FOREIGN SCHEMA public FROM SERVER store INTO few", "HV00Q", "timecrypt");
    twin.run("DROP SCHEMA copy, few CASCADE");
    assert_eq!(client.tables().unwrap().len(), 2);
}

#[test]
fn a_temporary_table_can_take_the_comments_of_an_encrypted_one() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE source (time timestamptz, host text); COMMENT ON COLUMN source.host IS 'tag'");
    twin.run("CREATE TEMP TABLE copy (LIKE source INCLUDING COMMENTS)");
    assert_eq!(twin.text("SELECT col_description('copy'::regclass, 2)"), "tag");
}
