//! TimescaleDB's parameters and functions: each does what it does on a hypertable, or is refused.

use crate::twin::{Twin, assert_fails};
use timecrypt_testkit::try_text_rows;

#[test]
fn retention_goes_by_the_partition_column() {
    let mut twin = Twin::empty();
    twin.run(
        "CREATE TABLE visits (born timestamptz, recorded timestamptz NOT NULL, weight float8)
         WITH (tsdb.hypertable, tsdb.partition_column = 'recorded', timecrypt.retention = 'points 365d');
         INSERT INTO visits VALUES ('1950-05-01Z', now(), 71.5), (now(), '2020-03-01Z', 4.1)",
    );
    twin.run("SELECT timecrypt.maintain('visits')");
    assert_eq!(twin.listed("SELECT weight FROM visits WHERE recorded > now() - interval '1 day'"), "71.5");
    assert_eq!(twin.text("SELECT count(*) FROM visits"), "1");
}

#[test]
fn no_parameter_is_accepted_and_ignored() {
    let mut twin = Twin::with_table();
    for (clause, state, mention) in [
        ("WITH (tsdb.hypertable, tsdb.segmentby = 'nope')", "42703", "nope"),
        ("WITH (tsdb.hypertable, tsdb.nope = 1)", "0A000", "nope"),
        ("WITH (timescaledb.chunk_interval = '-1 day')", "22023", "positive"),
        ("WITH (timecrypt.chunk_interval = '1 day')", "22023", "unrecognized"),
        ("WITH (tsdb.partition_column = 'time', timecrypt.time = 'other')", "22023", "more than once"),
        ("WITH (timecrypt.window = '1h', timecrypt.window = '1d')", "22023", "more than once"),
    ] {
        twin.refuses(&format!("CREATE TABLE u (time timestamptz, other timestamptz, n int) {clause}"), state, mention);
    }
    twin.refuses("ALTER FOREIGN TABLE t OPTIONS (ADD \"window\" '1d')", "0A000", "window");

    // The store has the table, so a parameter could not change it.
    twin.run("DROP FOREIGN TABLE t");
    let attach = "CREATE TABLE IF NOT EXISTS t (time timestamptz, host text, n int)";
    twin.refuses(&format!("{attach} WITH (timecrypt.retention = 'points 1d')"), "22023", "does not have retention");
    twin.refuses(&format!("{attach} WITH (timecrypt.window = '1d')"), "22023", "does not have window");
    twin.run(&format!("{attach} WITH (timecrypt.window = '1h')"));
}

/// Asserts that a statement gives the same rows or SQLSTATE in both schemas.
#[track_caller]
fn both(twin: &mut Twin, sql: &str) -> String {
    let [expected, actual] = ["plain", "encrypted"].map(|schema| {
        twin.use_schema(schema);
        try_text_rows(&mut twin.sql, sql).map_err(|error| {
            println!("in {schema}: {error:?}");
            error.code().unwrap().code().to_owned()
        })
    });
    assert_eq!(actual, expected, "{sql}");
    actual.map_or_else(|state| state, |rows| rows.into_iter().flatten().flatten().collect::<Vec<_>>().join(" "))
}

#[test]
fn create_hypertable_chooses_the_time_and_the_tags() {
    let mut twin = Twin::empty();
    for name in ["a", "b", "c"] {
        twin.on_both(&format!(
            "CREATE TABLE {name} (born timestamptz, seen timestamptz, device int, note text, x float8)"
        ));
    }
    assert_eq!(both(&mut twin, "SELECT table_name, created FROM create_hypertable('a', 'seen', 'device', 4)"), "a t");
    assert_eq!(
        both(&mut twin, "SELECT (public.create_hypertable('b', by_range('born', interval '1 day'))).created"),
        "t"
    );
    assert_eq!(both(&mut twin, "SELECT created FROM add_dimension('b', by_hash('device', 2))"), "t");
    assert_eq!(both(&mut twin, "SELECT created FROM add_dimension('a', by_range('born', interval '1 day'))"), "t");
    assert_eq!(both(&mut twin, "SELECT created FROM create_hypertable('a', 'seen', if_not_exists => true)"), "f");
    assert_eq!(both(&mut twin, "SELECT create_hypertable('a', 'seen')"), "TS110");
    assert_eq!(both(&mut twin, "SELECT create_hypertable('c', 'nope')"), "42703");
    assert_eq!(both(&mut twin, "INSERT INTO a (born) VALUES (now())"), "23502");
    twin.on_both(
        "INSERT INTO a VALUES ('1950-01-01Z', '2025-01-01Z', 1, 'a', 1); INSERT INTO c VALUES (now(), now(), 1, 'a', 1)",
    );
    assert_eq!(twin.agree("TABLE a"), 1);
    twin.refuses(
        "SELECT create_hypertable('c', 'seen', migrate_data => true)",
        "0A000",
        "in use with the time \"born\"",
    );
    twin.run("ALTER TABLE b SET (timescaledb.compress, timescaledb.compress_segmentby = '\"device\"', timescaledb.compress_orderby = 'born')");
    twin.run("ALTER TABLE c SET (timescaledb.compress, timescaledb.compress_segmentby = 'device')");
    twin.run(
        "BEGIN; CREATE TABLE d (born timestamptz, seen date, device int, note text) WITH (tsdb.segmentby = 'device');
              SELECT create_hypertable('d', 'seen'); INSERT INTO d (seen) VALUES ('2025-01-01'); COMMIT",
    );
    assert_eq!(
        twin.stored(),
        "a(born, seen, #device, #note, x) b(born, seen, #device, note, x) c(born, seen, device, #note, x) d(born, seen, #device, note)"
    );
}

#[test]
fn a_table_is_not_replaced_once_another_client_has_written_to_it() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (born timestamptz, seen timestamptz)");
    twin.run("BEGIN; SELECT create_hypertable('t', 'seen')");
    let table = twin.gateway.store.owner.client().table("t").unwrap();
    let mut spool = timecrypt::Spool::new(&[]).unwrap();
    spool.push(timecrypt::Timestamp::from_seconds(0), &[], &[]).unwrap();
    table.write(&mut spool).unwrap();
    twin.refuses("COMMIT", "40001", "given rows");
    assert_eq!(twin.text("SELECT count(born) FROM t"), "1");

    // Nor is one whose parameters the gateway was not told.
    twin.run("CREATE TABLE u (born timestamptz, seen timestamptz) WITH (timecrypt.chunk_bytes = 512)");
    twin.run("DROP FOREIGN TABLE u; IMPORT FOREIGN SCHEMA timecrypt LIMIT TO (u) FROM SERVER store INTO encrypted");
    twin.refuses("SELECT create_hypertable('u', 'seen')", "0A000", "in use");
}

#[test]
fn drop_chunks_deletes_the_rows_that_it_does_from_a_hypertable() {
    let mut twin = Twin::empty();
    twin.run("SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'SQL, DMY'");
    for (kind, width) in [("timestamptz", "interval '1 day'"), ("timestamp", "129600000000"), ("date", "NULL::bigint")]
    {
        twin.on_both(&format!(
            "CREATE TABLE t (time {kind}, n int); SELECT create_hypertable('t', 'time', chunk_time_interval => {width});
             INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '5 hours', n FROM generate_series(0, 400) n;
             INSERT INTO t VALUES (current_date - 50, -1), (current_date, -2);
             CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END';
             CREATE TRIGGER refuse BEFORE DELETE ON t FOR EACH ROW EXECUTE FUNCTION refuse()"
        ));
        for bounds in [
            "older_than => '2025-01-10 03:00'".to_owned(),
            "date '2025-01-18'".into(),
            format!("older_than => {kind} '2025-03-01', newer_than => {kind} '2025-02-06'"),
            "interval '30 days'".into(),
        ] {
            assert!(
                both(&mut twin, &format!("SELECT count(*) FROM drop_chunks('t', {bounds})")).parse::<u32>().unwrap()
                    > 0
            );
            assert!(twin.agree("TABLE t") > 0);
        }
        assert_eq!(both(&mut twin, "SELECT drop_chunks('t', interval '30 days')"), "");
        assert_eq!(both(&mut twin, "SELECT drop_chunks('t')"), "22023");
        assert_eq!(both(&mut twin, "SELECT drop_chunks('t', 5)"), "22023");
        twin.refuses("SELECT drop_chunks('t', created_before => now())", "0A000", "created_before");
        twin.run("BEGIN; SELECT drop_chunks('t', newer_than => interval '20 days')");
        assert_eq!(twin.text("SELECT approximate_row_count('t')"), "0");
        twin.run("ROLLBACK");
        assert_eq!(twin.text("SELECT approximate_row_count('t')"), "1");
        twin.on_both("DROP TABLE t");
    }
}

#[test]
fn a_policy_takes_effect_at_commit_and_only_for_the_owner() {
    let mut twin = Twin::with_table();
    twin.run("INSERT INTO t VALUES (now() - interval '40 days', 'a', 1), (now() - interval '20 days', 'a', 2)");
    let add = "SELECT add_retention_policy('t', interval '1 month', if_not_exists => true)";
    twin.run(&format!("BEGIN; {add}"));
    assert_eq!(twin.text(add), "-1");
    twin.run("ROLLBACK");
    twin.refuses("SELECT remove_retention_policy('t')", "42704", "not found");
    twin.run(&format!("BEGIN; {add}; COMMIT; SELECT timecrypt.maintain('t')"));
    assert_eq!(
        (twin.text("SELECT timecrypt.retention('t')"), twin.text("SELECT sum(n) FROM t")),
        ("points 31d".into(), "2".into())
    );
    twin.refuses("SELECT add_retention_policy('t', interval '1 day')", "42710", "already exists");
    twin.run("SELECT remove_retention_policy('t')");
    assert_eq!(twin.text("SELECT timecrypt.retention('t')"), "");

    twin.run("SET TimeZone = 'America/Los_Angeles'; CREATE TABLE u (time timestamp) WITH (timecrypt.window = '1m')");
    twin.run("INSERT INTO u VALUES (localtimestamp), (localtimestamp - interval '1 day')");
    twin.run("SELECT add_retention_policy('u', interval '1 hour')");
    twin.run("SELECT timecrypt.maintain('u')");
    assert_eq!(twin.text("SELECT count(*) FROM u"), "1");

    twin.run("CALL add_columnstore_policy('t', after => interval '7 days')");
    twin.refuses("SELECT add_compression_policy('t', interval '7 days')", "42710", "already exists");
    let remove = "SELECT remove_compression_policy('t', if_exists => true)";
    assert_eq!([twin.text(remove), twin.text(remove)], ["t", "f"]);

    let mut admin = twin.gateway.database.admin();
    admin
        .batch_execute("GRANT USAGE ON SCHEMA encrypted TO pg_monitor; GRANT ALL ON encrypted.t TO pg_monitor")
        .unwrap();
    admin.batch_execute("SET ROLE pg_monitor; SET search_path = encrypted, public").unwrap();
    for sql in [
        add,
        "SELECT drop_chunks('t', now())",
        "SELECT timecrypt._drop_range('t', '-infinity', 'infinity')",
        "SELECT timecrypt._retain('t', 'points 1d')",
        "SELECT timecrypt._encrypt_by('t', 'time', NULL)",
        "ALTER TABLE t SET (timescaledb.compress)",
    ] {
        assert_fails(admin.batch_execute(sql), "42501", "must be owner");
    }
    twin.refuses("BEGIN READ ONLY; SELECT drop_chunks('t', now())", "25006", "read-only");
}

#[test]
fn sizes_chunks_and_listings_are_those_of_a_hypertable() {
    let mut twin = Twin::empty();
    twin.script(
        "CREATE TABLE t (time timestamptz, device int, n int);
         SELECT created FROM create_hypertable('t', 'time', chunk_time_interval => interval '1 day');
         INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '5 hours', n % 2, n FROM generate_series(0, 40) n WHERE n NOT BETWEEN 9 AND 20;
         SELECT count(DISTINCT c) FROM show_chunks('t') c;
         SELECT count(*) FROM show_chunks('t', older_than => date '2025-01-08', newer_than => date '2025-01-02');
         SELECT hypertable_size(t) > 0, (hypertable_detailed_size(t)).total_bytes > 0 FROM (VALUES ('t'::regclass)) v (t);
         SELECT count(*), min(total_bytes) > 0 FROM chunks_detailed_size('t');
         SELECT range_start, range_end, primary_dimension FROM timescaledb_information.chunks WHERE hypertable_schema = current_schema();
         SELECT hypertable_name, num_dimensions, num_chunks, compression_enabled FROM timescaledb_information.hypertables WHERE hypertable_schema = current_schema();
         SELECT column_name, column_type, dimension_type, time_interval FROM timescaledb_information.dimensions WHERE hypertable_schema = current_schema();
         SELECT indexname FROM pg_indexes WHERE schemaname = current_schema();",
    );
    assert_eq!(twin.text("SELECT count(compress_chunk(c)) FROM show_chunks('t') c"), "7");
    twin.refuses("SELECT show_tablespaces('t')", "0A000", "does not apply to encrypted table");
}
