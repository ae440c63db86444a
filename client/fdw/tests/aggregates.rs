//! Continuous aggregates. Only the Community edition has plaintext ones to compare with.

use crate::twin::Twin;

const TABLE: &str = "
    CREATE TABLE t (time timestamptz NOT NULL, host text, n int);
    SELECT created FROM create_hypertable('t', by_range('time', interval '1 day'));
    INSERT INTO t SELECT timestamptz '2025-03-01Z' + n * interval '20 min', 'h' || n % 2, n FROM generate_series(0, 499) n;";
const HOURLY: &str = "CREATE MATERIALIZED VIEW hourly WITH (timescaledb.continuous)
                      AS SELECT time_bucket('1 hour', time) AS hour, host, sum(n) AS total, avg(n) FROM t GROUP BY 1, 2";

#[test]
#[ignore = "needs TimescaleDB's Community edition"]
fn an_aggregate_lives_as_it_does_on_a_hypertable_needs_community() {
    let twin = Twin::empty();
    twin.script(TABLE);
    twin.script(&format!(
        "{HOURLY} WITH NO DATA;
         TABLE hourly;
         CALL refresh_continuous_aggregate('hourly', '2025-03-01 10:30Z', '2025-03-03 05:30Z');
         TABLE hourly;
         CALL refresh_continuous_aggregate('hourly', '2025-03-01 10:30Z', '2025-03-01 10:40Z'); -- 22023
         ALTER MATERIALIZED VIEW hourly SET (timescaledb.materialized_only = false);
         TABLE hourly;
         CALL refresh_continuous_aggregate('hourly', NULL, NULL);
         CREATE MATERIALIZED VIEW daily (day, total) WITH (timescaledb.continuous, timescaledb.materialized_only)
             AS SELECT time_bucket('1 day', hour, 'Asia/Tokyo'), sum(total) FROM hourly GROUP BY 1;
         UPDATE t SET n = 0 WHERE n % 50 = 1;
         DELETE FROM t WHERE n BETWEEN 300 AND 310;
         TABLE hourly;
         CALL refresh_continuous_aggregate('hourly', '2025-03-02Z', NULL);
         CALL refresh_continuous_aggregate('daily', NULL, '2025-03-06Z');
         SELECT count(*) FROM drop_chunks('t', older_than => timestamptz '2025-03-04Z');
         TABLE hourly;
         TABLE daily;
         SELECT add_continuous_aggregate_policy('hourly', interval '3 days', interval '1 hour', interval '1 hour') <> -1;
         SELECT add_retention_policy('daily', interval '100 years') <> -1;
         SELECT proc_name, hypertable_name FROM timescaledb_information.jobs WHERE hypertable_schema = current_schema();
         SELECT remove_continuous_aggregate_policy('hourly');
         SELECT view_name, materialized_only, hypertable_name = 't' FROM timescaledb_information.continuous_aggregates WHERE view_schema = current_schema();
         ALTER MATERIALIZED VIEW daily RENAME TO days;
         DROP TABLE t; -- 2BP01
         DROP MATERIALIZED VIEW days;
         DROP TABLE t CASCADE;
         SELECT to_regclass('hourly');"
    ));
    assert_eq!(twin.stored(), "");
}

#[test]
fn a_policy_refreshes_an_encrypted_table_that_outlives_the_rows() {
    let mut twin = Twin::empty();
    twin.script(TABLE);
    twin.run(&format!("{HOURLY} WITH NO DATA; SELECT add_continuous_aggregate_policy('hourly', NULL, interval '1 hour', interval '1 day')"));
    twin.run("SELECT timecrypt.catch_up()");
    twin.run("TRUNCATE t; SELECT timecrypt.catch_up()");
    let expected = twin
        .listed("SELECT time_bucket('1 hour', time), host, sum(n), avg(n) FROM plain.t GROUP BY 1, 2 ORDER BY 1, 2");
    assert_eq!(twin.listed("SELECT * FROM hourly ORDER BY 1, 2"), expected);
    assert_eq!(twin.stored(), "hourly(hour, #host, total, avg) t(time, #host, n)");
    twin.run("DROP FOREIGN TABLE t CASCADE");
    assert_eq!(twin.stored(), "hourly(hour, #host, total, avg) t(time, #host, n)");
    assert_eq!(
        twin.text("SELECT count(*) FROM pg_class WHERE relnamespace = '_timecrypt_internal'::regnamespace"),
        "0"
    );
}

#[test]
fn the_policies_of_an_integer_time_go_by_its_clock() {
    let mut twin = Twin::empty();
    twin.run(
        "CREATE TABLE t (time bigint, n int); SELECT create_hypertable('t', by_range('time', 100));
         INSERT INTO t SELECT n, 1 FROM generate_series(0, 999) n;
         CREATE MATERIALIZED VIEW sums WITH (tsdb.continuous) AS SELECT time_bucket(50, time) AS start, sum(n) FROM t GROUP BY 1 WITH NO DATA",
    );
    twin.refuses("SELECT add_retention_policy('t', 250)", "22023", "set_integer_now_func");
    twin.run(
        "CREATE FUNCTION clock() RETURNS bigint LANGUAGE sql STABLE RETURN 1000; SELECT set_integer_now_func('t', 'clock');
         SELECT add_continuous_aggregate_policy('sums', 220, 60, interval '1 hour'), add_retention_policy('t', 250)",
    );
    twin.run("SELECT timecrypt.catch_up()");
    assert_eq!(twin.listed("SELECT * FROM sums ORDER BY 1"), "800|50; 850|50");
    assert_eq!(twin.listed("SELECT min(time), count(*) FROM t"), "700|300");
}
