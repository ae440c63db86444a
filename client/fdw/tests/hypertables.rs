//! TimescaleDB's parameters and functions: each does what it does on a hypertable, or is refused.

use crate::twin::Twin;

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
        ("WITH (tsdb.hypertable, tsdb.segmentby = 'n')", "0A000", "segmentby"),
        ("WITH (timescaledb.chunk_interval = '1 day')", "0A000", "chunk_interval"),
        ("WITH (tsdb.partition_column = 'time', timecrypt.time = 'other')", "22023", "more than once"),
        ("WITH (timecrypt.window = '1h', timecrypt.window = '1d')", "22023", "more than once"),
        ("USING heap", "0A000", "access method"),
        ("TABLESPACE pg_default", "0A000", "tablespace"),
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

#[test]
fn the_hint_for_drop_chunks_deletes_a_range_and_keeps_the_policy() {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2020-01-01Z', 'a', 1), ('2200-01-01Z', 'a', 2)");
    twin.run("SELECT timecrypt.set_retention('t', 'points 36500d')");
    twin.refuses(
        "SELECT drop_chunks('t', older_than => '2021-01-01Z'::timestamptz)",
        "0A000",
        "DELETE ... WHERE time <",
    );
    twin.on_both("DELETE FROM t WHERE time < '2021-01-01Z'");
    assert_eq!((twin.agree("TABLE t"), twin.text("SELECT timecrypt.retention('t')")), (1, "points 36500d".into()));
}

#[test]
fn a_size_function_never_answers_for_an_encrypted_table_with_zero_or_null() {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', 'a', 1)");
    for function in ["hypertable_size", "approximate_row_count", "hypertable_detailed_size", "chunks_detailed_size"] {
        for sql in [
            "SELECT f(t) FROM (VALUES ('t'::regclass)) v (t)",
            "SELECT * FROM pg_class, f(oid) WHERE oid = 't'::regclass",
            "SELECT (SELECT count(*) FROM f(('t' || left(now()::text, 0))::regclass))",
        ] {
            twin.refuses(&sql.replace("f(", &format!("{function}(")), "0A000", "does not apply to encrypted table");
        }
    }
    assert_eq!(twin.text("SELECT hypertable_size(t) > 0 FROM (VALUES ('plain.t'::regclass)) v (t)"), "t");
}
