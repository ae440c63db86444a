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
fn no_series_in_an_encrypted_schema_stays_in_plaintext() {
    let mut twin = Twin::with_table();
    twin.run("CREATE TABLE plain.p AS SELECT now(); CREATE MATERIALIZED VIEW plain.x AS SELECT now()");
    for (sql, kind) in [
        ("CREATE TABLE x AS SELECT now()", "TABLE"),
        ("SELECT now() INTO x", "TABLE"),
        ("EXPLAIN ANALYZE CREATE TABLE x AS SELECT now()", "TABLE"),
        ("EXPLAIN ANALYZE SELECT now() INTO x", "TABLE"),
        ("PREPARE q AS SELECT now(); CREATE TABLE x AS EXECUTE q", "TABLE"),
        ("DO $$ BEGIN CREATE TABLE encrypted.x AS SELECT now(); END $$", "TABLE"),
        ("CREATE MATERIALIZED VIEW x AS SELECT now()", "MATERIALIZED VIEW"),
        ("ALTER TABLE plain.p SET SCHEMA encrypted; ALTER TABLE p RENAME TO x", "TABLE"),
        ("ALTER MATERIALIZED VIEW plain.x SET SCHEMA encrypted", "MATERIALIZED VIEW"),
        ("CREATE UNLOGGED TABLE x (now timestamptz); INSERT INTO x VALUES (now())", "TABLE"),
        (
            "CREATE TABLE x (now timestamptz PRIMARY KEY) USING heap WITH (fillfactor = 50); INSERT INTO x VALUES (now())",
            "TABLE",
        ),
    ] {
        twin.run(sql);
        assert_eq!(twin.listed("SELECT count(*), pg_table_size('x') FROM x"), "1|0", "{sql}");
        assert_eq!(twin.stored(), "t(time, #host, n) x(now)", "{sql}");
        twin.run(&format!("DROP {kind} x"));
    }
    twin.refuses("ALTER TABLE t SET ACCESS METHOD heap", "0A000", "access method");
    twin.refuses("ALTER TABLE plain.t RENAME TO h; ALTER TABLE plain.h SET SCHEMA encrypted", "0A000", "plaintext");
    twin.refuses("CREATE TABLE x (time timestamptz, v regclass[])", "0A000", "regclass[]");
    twin.refuses("CREATE TABLE x (n int) WITH (timecrypt.window = '1h')", "42P16", "time column");
    twin.refuses("CREATE TABLE x (time timestamptz) WITH (timecrypt.window = 'soon')", "22023", "soon");
    twin.refuses("CREATE TABLE x (time timestamptz) WITH (timecrypt.tags = 'nope')", "42703", "nope");
    twin.refuses("CREATE TABLE x (time timestamptz, v float8) WITH (timecrypt.tags = 'v')", "22023", "tag");
    twin.refuses("CREATE TABLE x (time timestamptz, d jsonb) WITH (timecrypt.tags = 'd')", "22023", "tag");
    let occupied = twin.gateway.database.admin().batch_execute("SELECT timecrypt.encrypt_schema('plain', 'store')");
    assert_fails(occupied, "0A000", "plaintext");
}

#[test]
fn a_table_in_the_store_is_shown_once_and_only_when_asked_for() {
    let mut twin = Twin::with_table();
    // Two names for one table would let DROP TABLE of one take the rows of the other.
    twin.run("ALTER TABLE t RENAME TO old; INSERT INTO old VALUES (now(), 'a', 1)");
    twin.refuses("CREATE TABLE t (time timestamptz) WITH (timecrypt.table_name = 't')", "42P07", "encrypted.old");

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

#[test]
fn a_renamed_server_keeps_its_tables() {
    let mut twin = Twin::with_table();
    twin.gateway.database.admin().batch_execute("ALTER SERVER store RENAME TO vault").unwrap();
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', 'a', 1)");
    assert_eq!(twin.agree("TABLE t"), 1);
}

#[test]
fn a_statement_that_has_waited_follows_the_table_that_has_its_name_by_then() {
    let mut twin = Twin::with_table();
    twin.run("CREATE TABLE new (time timestamptz); INSERT INTO new VALUES (now())");
    twin.run("BEGIN; ALTER TABLE t RENAME TO old; ALTER TABLE new RENAME TO t");
    let mut other = twin.gateway.sql();
    let alter = std::thread::spawn(move || other.batch_execute("ALTER TABLE t ADD c int DEFAULT 5").unwrap());
    wait_until(|| twin.text("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'old'::regclass") == "1");
    twin.run("COMMIT");
    alter.join().unwrap();
    assert_eq!(twin.text("SELECT c FROM t"), "5");
}

#[test]
fn no_key_or_type_takes_a_table_s_rows_or_their_meaning() {
    let mut twin = Twin::empty();
    twin.run(
        "CREATE TYPE reading AS (time timestamptz, id int); CREATE TABLE t OF reading; INSERT INTO t VALUES (now(), 1)",
    );
    twin.refuses("ALTER TYPE reading RENAME ATTRIBUTE id TO other CASCADE", "0A000", "encrypted table");
    twin.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY");
    twin.refuses("CREATE UNIQUE INDEX ON t (id)", "TS103", "time");
    // Without SELECT, PostgreSQL checks a new foreign key row by row.
    twin.run("CREATE TABLE ids (id int PRIMARY KEY); INSERT INTO ids VALUES (2)");
    twin.gateway
        .database
        .admin()
        .batch_execute("ALTER TABLE ids OWNER TO postgres; GRANT REFERENCES ON ids TO PUBLIC")
        .unwrap();
    twin.refuses("ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES ids", "23503", "t_id_fkey");
    twin.run("DROP TYPE reading CASCADE");
    assert_eq!(twin.stored(), "");
}

#[test]
fn another_role_s_label_cannot_turn_a_drop_against_the_caller_s_tables() {
    let mut twin = Twin::with_table();
    twin.run("CREATE MATERIALIZED VIEW daily WITH (tsdb.continuous) AS SELECT time_bucket('1 day', time), sum(n) FROM t GROUP BY 1");
    let (role, url) = twin.gateway.add_role(&twin.gateway.store.add_user());
    twin.gateway.database.admin().batch_execute(&format!("GRANT {role} TO {}", twin.gateway.role)).unwrap();
    let mut other = timecrypt_testkit::connect(&url);
    other.batch_execute("CREATE FOREIGN TABLE _timecrypt_internal.x (time timestamptz) SERVER store OPTIONS (table_name 't', bucket '{}')").unwrap();
    let label = twin.text("SELECT label FROM pg_seclabel WHERE objoid = 'daily'::regclass");
    assert_fails(
        other.batch_execute(&format!("CREATE VIEW v AS SELECT; SECURITY LABEL FOR timecrypt ON VIEW v IS '{label}'")),
        "22023",
        "label",
    );
    twin.run("DROP TABLE plain.t");
    assert_eq!(twin.stored(), "daily(time_bucket, sum) t(time, #host, n)");
}
