//! Query shapes: each agrees with the plaintext twin, and is read in the way that is listed.

use crate::twin::Reads::{self, *};
use crate::twin::Twin;

/// What Grafana's `$__timeFilter` becomes.
const RANGE: &str = "time BETWEEN '2024-03-26T10:07:13.123Z' AND '2024-04-01T16:41:00.456Z'";

/// A `$` after a space stands for `RANGE`. Every one of these has rows.
const SHAPES: &[(Reads, &str)] = &[
    // Grafana's macros, without and with its TimescaleDB switch
    (
        Statistics,
        "SELECT floor(extract(epoch from time)/300)*300 AS \"time\", avg(usage) FROM cpu WHERE $ GROUP BY 1 ORDER BY 1",
    ),
    (
        Statistics,
        "SELECT floor(extract(epoch from time)/7200)*7200 AS \"time\", host, sum(usage) FROM cpu WHERE $ AND host IN ('host_0','host_3') GROUP BY 1, 2",
    ),
    (
        Statistics,
        "SELECT floor(extract(epoch from time)/2.592e+06)*2.592e+06 AS \"time\", count(*) FROM cpu GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT to_timestamp(floor(date_part('epoch', time)/86400)*86400), max(usage) FROM cpu WHERE $ GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT time_bucket('300.000s',time) AS \"time\", host AS metric, avg(usage) FROM cpu WHERE $ GROUP BY 1, 2 ORDER BY 1, 2",
    ),
    (
        Statistics,
        "SELECT time_bucket('86400.000s',time) AS \"time\", 'all' AS metric, stddev(usage) FROM cpu WHERE $ GROUP BY 1, 2",
    ),
    (Rows, "SELECT time_bucket('300.000s',time) AS \"time\", avg(usage) FROM cpu WHERE $ GROUP BY time"),
    (Rows, "SELECT time_bucket('0.020s',time), avg(usage) FROM cpu WHERE $ GROUP BY 1"),
    // TSBS's DevOps queries
    (
        Statistics,
        "SELECT time_bucket('60 seconds', time) AS minute, max(usage) FROM cpu WHERE host IN ('host_1') AND time >= '2024-03-21 02:16:22.646325 +0000' AND time < '2024-03-21 14:16:22.646325 +0000' GROUP BY minute ORDER BY minute ASC",
    ),
    (
        Statistics,
        "SELECT time_bucket('3600 seconds', time) AS hour, max(usage), max(procs), max(bytes), max(price), max(ratio) FROM cpu WHERE host IN ('host_1', 'host_2') AND $ GROUP BY hour ORDER BY hour",
    ),
    (
        Statistics,
        "WITH cpu_avg AS (SELECT time_bucket('3600 seconds', time) AS hour, host, avg(usage) AS mean FROM cpu WHERE $ GROUP BY 1, 2) SELECT hour, host, mean FROM cpu_avg ORDER BY hour, host",
    ),
    (Rows, "SELECT * FROM cpu WHERE usage > 90.0 AND $ AND host IN ('host_0')"),
    (Edges, "SELECT DISTINCT ON (host) * FROM cpu ORDER BY host, time DESC"),
    (
        Statistics,
        "SELECT time_bucket('60 seconds', time) AS minute, max(usage) FROM cpu WHERE time < '2024-03-22 12:00Z' GROUP BY minute ORDER BY minute DESC LIMIT 5",
    ),
    // Aggregates and their types
    (Statistics, "SELECT count(*), count(1), count(usage), count(note), count(up), count(time) FROM cpu"),
    (
        Statistics,
        "SELECT sum(bytes), avg(bytes), variance(bytes), stddev(bytes), var_pop(bytes), stddev_pop(bytes) FROM cpu",
    ),
    (
        Statistics,
        "SELECT host, sum(procs), avg(procs), var_samp(procs), stddev_samp(procs), min(procs), max(procs) FROM cpu GROUP BY host",
    ),
    (
        Statistics,
        "SELECT region, sum(price), avg(price), variance(price), stddev(price), min(price), max(price) FROM cpu GROUP BY region",
    ),
    (
        Statistics,
        "SELECT region, sum(ratio), avg(ratio), stddev(ratio), min(ratio), sum(tiny), variance(tiny) FROM cpu GROUP BY region",
    ),
    (Statistics, "SELECT host, sum(usage), avg(usage), stddev(usage), min(usage), max(usage) FROM cpu GROUP BY host"),
    (
        Statistics,
        "SELECT time_bucket('1 day', time), host, first(usage, time), last(usage, time), last(price, time), min(time), max(time) FROM cpu WHERE host <> 'host_0' GROUP BY 1, 2",
    ),
    (
        Statistics,
        "SELECT time_bucket('1 day', time), first(price, time), last(price, time), count(*) FROM cpu WHERE price IS NOT NULL AND host = 'host_2' GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT time_bucket('1 day', time), last(note, time), last(up, time) FROM cpu WHERE host = 'host_2' GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT time_bucket('10 min', time), host, avg(price), count(*) FROM cpu WHERE price IS NOT NULL AND $ GROUP BY 1, 2",
    ),
    // Buckets
    (Statistics, "SELECT time_bucket('1 week', time), avg(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT time_bucket('1 month', time), avg(procs) FROM cpu GROUP BY 1"),
    (
        Statistics,
        "SELECT time_bucket('90 min', time, origin => '2024-01-01 00:10Z'), sum(procs) FROM cpu WHERE $ GROUP BY 1",
    ),
    (Statistics, "SELECT time_bucket('1 day', time, interval '6 hours'), sum(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT time_bucket('1 month', time, interval '3 days'), sum(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT time_bucket('1 day', time, 'Europe/Berlin'), count(*), sum(procs) FROM cpu GROUP BY 1"),
    (
        Statistics,
        "SELECT time_bucket('30 min', time, 'Europe/Berlin'), count(*) FROM cpu WHERE time > '2024-10-26Z' GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT time_bucket('1 day', time, 'Europe/Berlin', '2024-01-01 06:00+01', '2 hours'), count(*) FROM cpu GROUP BY 1",
    ),
    (Statistics, "SELECT time_bucket('1 day', time, 'Asia/Kathmandu'), count(*), avg(usage) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT time_bucket('1 month', time, '+05:45'), count(*) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT date_bin('15 min', time, '2001-01-01 00:02:30Z'), sum(procs) FROM cpu WHERE $ GROUP BY 1"),
    (Statistics, "SELECT date_trunc('hour', time), sum(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT date_trunc('day', time), region, sum(procs) FROM cpu GROUP BY 1, 2"),
    (Statistics, "SELECT date_trunc('week', time, 'America/New_York'), sum(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT date_trunc('quarter', time)::date, sum(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT time::date, sum(procs) FROM cpu GROUP BY 1"),
    (Statistics, "SELECT extract(dow FROM date_trunc('day', time)), avg(procs) FROM cpu GROUP BY 1"),
    (Rows, "SELECT extract(hour FROM time), avg(procs) FROM cpu GROUP BY 1"),
    // Filters
    (Statistics, "SELECT count(*), sum(procs) FROM cpu WHERE time > now() - interval '100 years' AND time <= now()"),
    (Statistics, "SELECT count(*) FROM cpu WHERE time >= date '2024-03-31' AND '2024-04-01 12:00'::timestamp > time"),
    (Statistics, "SELECT count(*), sum(procs) FROM cpu WHERE time = '2024-03-20 00:11:00Z'"),
    (Statistics, "SELECT count(*) FROM cpu WHERE time > '-infinity' AND time < 'infinity'"),
    (
        Statistics,
        "SELECT count(*), sum(procs), max(usage) FROM cpu WHERE time >= '2024-06-01Z' AND time < '2024-07-01Z'",
    ),
    (Statistics, "SELECT count(*), avg(usage) FROM cpu WHERE time > '2024-04-01Z' AND time < '2024-03-25Z'"),
    (Statistics, "SELECT count(*) FROM cpu WHERE time > (SELECT max(time) - interval '1 day' FROM plain.source)"),
    (Statistics, "SELECT count(*) FROM cpu WHERE time > (SELECT NULL::timestamptz)"),
    (
        Statistics,
        "SELECT host, count(*) FROM cpu WHERE upper(host) LIKE 'HOST%' AND (region = 'eu' OR host ~ '3$') GROUP BY host",
    ),
    (Statistics, "SELECT count(*) FROM cpu WHERE host IS NULL"),
    (Statistics, "SELECT count(*) FROM cpu WHERE host = ANY (ARRAY(SELECT name FROM hosts WHERE rack < 2))"),
    (Statistics, "SELECT count(*) FROM cpu WHERE now() < '2000-01-01'"),
    (
        Statistics,
        "SELECT count(*) FROM cpu WHERE host = (SELECT host FROM cpu WHERE region = 'us' ORDER BY time DESC LIMIT 1)",
    ),
    (
        Statistics,
        "SELECT count(*) FROM cpu WHERE EXISTS (SELECT FROM net WHERE sent > 50) AND time > (SELECT min(time) FROM net)",
    ),
    (
        Statistics,
        "SELECT time_bucket('1 day', time), count(*) FROM cpu WHERE host = busiest() AND time < '2024-03-20 00:20Z' GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT time_bucket('1 day', time) + (SELECT count(*) FROM net) * interval '1 s', count(*) FROM cpu GROUP BY 1",
    ),
    (
        Statistics,
        "SELECT rack, (SELECT avg(procs) FROM cpu WHERE host = name AND time > '2024-04-01Z'::timestamptz + rack * interval '1 day') FROM hosts",
    ),
    (Rows, "SELECT count(*) FROM cpu WHERE usage >= 'NaN' OR 3 > procs"),
    (Rows, "SELECT host, count(*) FROM cpu WHERE usage > 99.5 AND 50 >= procs AND ratio < 0.7 GROUP BY host"),
    (Rows, "SELECT avg(procs) FROM cpu WHERE price IS NOT NULL"),
    (Rows, "SELECT count(*) FROM cpu WHERE time < '2024-03-21Z' OR time > '2024-10-28Z'"),
    // Conditions on buckets, as a view in the place of a continuous aggregate gets them
    (
        Statistics,
        "SELECT * FROM (SELECT time_bucket('1 hour', time) AS time, host, avg(procs) FROM cpu GROUP BY 1, 2) v WHERE $",
    ),
    (
        Statistics,
        "SELECT * FROM (SELECT date_trunc('day', time) AS b, sum(procs) FROM cpu GROUP BY 1) v WHERE date '2024-03-31' = b",
    ),
    (
        Statistics,
        "SELECT * FROM (SELECT time_bucket('1 day', time) AS time, max(peak) FROM (SELECT time_bucket('1 hour', time) AS time, max(procs) AS peak FROM cpu GROUP BY 1) h GROUP BY 1) d WHERE $",
    ),
    (Rows, "SELECT count(*), sum(procs) FROM cpu WHERE time::date = '2024-10-27'"),
    (
        Rows,
        "SELECT DISTINCT ON (host) host, time FROM cpu WHERE time_bucket('1 day', time) < '2024-04-03 12:00Z' ORDER BY host, time DESC LIMIT 9",
    ),
    // Around the aggregates
    (
        Statistics,
        "SELECT host, round(avg(procs) * 2, 3), max(bytes) - min(bytes) FROM cpu GROUP BY host HAVING count(*) > 3000 AND sum(procs) > 0",
    ),
    (
        Statistics,
        "SELECT time_bucket('1 day', time) + interval '12 hours', sum(sum(procs)) OVER (ORDER BY time_bucket('1 day', time)) FROM cpu GROUP BY time_bucket('1 day', time) ORDER BY 1",
    ),
    (
        Statistics,
        "SELECT a.region, a.n, b.n FROM (SELECT region, count(*) n FROM cpu GROUP BY 1) a JOIN (SELECT region, count(usage) n FROM cpu WHERE $ GROUP BY 1) b USING (region)",
    ),
    (
        Rows,
        "SELECT host, percentile_cont(0.95) WITHIN GROUP (ORDER BY procs) FROM cpu WHERE $ GROUP BY host ORDER BY host",
    ),
    (Rows, "SELECT avg(procs * 2), count(DISTINCT host), count(*) FILTER (WHERE up) FROM cpu"),
    (Rows, "SELECT region, host, count(*) FROM cpu GROUP BY ROLLUP (region, host)"),
    (Rows, "SELECT rack, sum(procs) FROM cpu JOIN hosts ON name = host WHERE $ GROUP BY rack"),
    (Sorted, "SELECT time, procs - lag(procs) OVER (ORDER BY time) FROM cpu WHERE host = 'host_1' AND $ ORDER BY time"),
    // Rows, and the latest of them
    (Rows, "SELECT cpu::text, tableoid > 0 FROM cpu WHERE $ AND host = 'host_3' OR note = 'note 1'"),
    (Sorted, "SELECT * FROM cpu WHERE $ ORDER BY time"),
    (Sorted, "SELECT * FROM cpu ORDER BY time DESC LIMIT 7"),
    (Sorted, "SELECT time, usage FROM cpu WHERE host = 'host_2' AND usage < 1 ORDER BY time DESC LIMIT 3"),
    (Sorted, "SELECT min(time), max(time) FROM cpu WHERE region = 'us'"),
    (
        Sorted,
        "SELECT name, last.* FROM hosts, LATERAL (SELECT time, usage FROM cpu WHERE host = name ORDER BY time DESC LIMIT 1) last ORDER BY name",
    ),
    (Edges, "SELECT DISTINCT host FROM cpu"),
    (Edges, "SELECT DISTINCT region, host FROM cpu WHERE time BETWEEN '2024-03-26Z' AND '2024-03-27Z'"),
    (Edges, "SELECT DISTINCT ON (region) region, time, procs FROM cpu WHERE $ ORDER BY region, time"),
    (Edges, "SELECT host, max(time), last(procs, time) FROM cpu GROUP BY host"),
    (Edges, "SELECT region, min(time) FROM cpu GROUP BY region"),
    // A timestamp column, an integer tag and JSON
    (Statistics, "SELECT time_bucket('1 hour', time), port, sum(sent) FROM net WHERE $ GROUP BY 1, 2"),
    (
        Statistics,
        "SELECT date_trunc('day', time), avg(sent) FROM net WHERE port = 1 AND time > '2024-10-27 03:00+01'::timestamptz GROUP BY 1",
    ),
    (Statistics, "SELECT floor(extract(epoch from time)/3600)*3600, count(*) FROM net WHERE time < now() GROUP BY 1"),
    (Rows, "SELECT * FROM net WHERE info @> '{\"up\": true}' AND time > '2024-03-31 03:10+02'::timestamptz"),
];

#[test]
fn shapes_agree_and_are_pushed_down_as_listed() {
    let mut twin = Twin::with_metrics();
    twin.run("CREATE FUNCTION public.busiest() RETURNS text STABLE LANGUAGE sql AS 'SELECT host FROM cpu GROUP BY 1 ORDER BY sum(procs) DESC, 1 LIMIT 1'");
    for zone in ["UTC", "Europe/Berlin", "Asia/Kathmandu"] {
        twin.run(&format!("SET timezone = '{zone}'"));
        for (reads, shape) in SHAPES {
            let sql = shape.replace(" $", &format!(" {RANGE}"));
            assert!(twin.agree(&sql) > 0, "{sql}");
            assert_eq!(twin.reads(&sql), Some(*reads), "{}", twin.explain("VERBOSE", &sql));
        }
    }
    for sql in [
        "SELECT host, count(*) FROM cpu WHERE time > now() GROUP BY 1",
        "SELECT 'all', count(*) FROM cpu WHERE host = '' GROUP BY 1",
    ] {
        assert_eq!((twin.agree(sql), twin.reads(sql)), (0, Some(Statistics)));
    }
}

#[test]
fn bounds_on_buckets_hold_where_clocks_change() {
    let mut twin = Twin::empty();
    // A hypertable takes a bound on a bucket for one on the time, and so loses rows here.
    twin.on_both("CREATE TABLE zoned (time timestamptz, n int); CREATE TABLE naive (time timestamp, n int)");
    twin.on_both(
        "INSERT INTO zoned SELECT day + n * interval '7 min', n FROM unnest('{2024-03-31Z, 2024-10-27Z}'::timestamptz[]) day, generate_series(-60, 60) n;
         INSERT INTO naive SELECT time AT TIME ZONE 'UTC', n FROM zoned",
    );
    twin.run("SET timezone = 'Europe/Berlin'");
    for (table, bucket) in [
        ("zoned", "time_bucket('25 min', time, 'Europe/Berlin')"),
        ("zoned", "date_trunc('hour', time)"),
        ("naive", "time_bucket('25 min', time)"),
    ] {
        for (day, minutes) in
            ["03-31", "10-27"].into_iter().flat_map(|day| (-20..160).step_by(20).map(move |minutes| (day, minutes)))
        {
            for operator in ["<", "<=", ">", ">="] {
                let bound = format!("timestamptz '2024-{day}Z' + interval '{minutes} min'");
                let sql = format!(
                    "SELECT * FROM (SELECT {bucket} AS b, sum(n) FROM {table} GROUP BY 1) v WHERE b {operator} {bound}"
                );
                assert!(twin.agree(&sql) > 0 && twin.reads(&sql) == Some(Statistics), "{sql}");
            }
        }
    }

    // In the hour after the clocks go forward, no range of timestamps is what a zoned bound selects.
    for minutes in (31..150).step_by(4) {
        let rest = format!("FROM naive WHERE time >= timestamptz '2024-03-31Z' + interval '{minutes} min'");
        assert!(twin.agree(&format!("SELECT * {rest}")) > 0);
        if (60..120).contains(&minutes) {
            twin.refuses(&format!("SELECT sum(n) {rest}"), "0A000", "clocks go forward");
        } else {
            twin.agree(&format!("SELECT sum(n) {rest}"));
        }
    }
}

#[test]
#[ignore = "needs TimescaleDB's Community edition"]
fn gapfill_works_above_a_pushed_down_aggregate_needs_community() {
    let mut twin = Twin::with_metrics();
    for sql in [
        format!("SELECT time_bucket_gapfill('6 hours', time), locf(avg(usage)), interpolate(sum(tiny)) FROM cpu WHERE {RANGE} AND host IN ('host_3', 'host_0') GROUP BY 1 ORDER BY 1"),
        "SELECT time_bucket_gapfill('1 day', time, 'Europe/Berlin', '2024-03-18Z', '2024-04-12Z'), host, count(*) FROM cpu WHERE time < '2024-05-01Z' GROUP BY 1, 2".into(),
    ] {
        assert!(twin.agree(&sql) > 20);
        assert_eq!(twin.reads(&sql), Some(Statistics));
    }
}

#[test]
fn a_prepared_plan_holds_no_values_streams_or_time_zone() {
    let mut twin = Twin::with_metrics();
    twin.run("SET plan_cache_mode = force_generic_plan");
    let prepare = "SELECT time_bucket($1, time), date_trunc('day', max(time)), sum(procs) FROM cpu WHERE time >= $2 AND host = ANY ($3) GROUP BY 1 ORDER BY 1";
    for schema in ["plain", "encrypted"] {
        twin.run(&format!(
            "PREPARE by_{schema}(interval, timestamptz, text[]) AS {}",
            prepare.replace("cpu", &format!("{schema}.cpu"))
        ));
        twin.run(&format!(
            "PREPARE days_{schema} AS SELECT date_trunc('day', time), count(*) FROM {schema}.cpu GROUP BY 1 ORDER BY 1"
        ));
    }
    let mut both = |before: &str, name: &str, arguments: &str| {
        twin.on_both(before);
        let [plain, encrypted] = ["plain", "encrypted"]
            .map(|schema| timecrypt_testkit::text_rows(&mut twin.sql, &format!("EXECUTE {name}_{schema}{arguments}")));
        assert_eq!(encrypted, plain);
        plain.len()
    };
    assert!(both("", "by", "('1 day', '2024-04-01Z', '{host_1, new}')") > 10);
    assert_eq!(both("", "by", "('1 month', NULL, '{host_1}')"), 0);
    assert_eq!(both("", "by", "(NULL, '2024-04-01Z', '{host_1}')"), 1);
    assert_eq!(
        both(
            "INSERT INTO cpu (time, host, procs) VALUES ('2025-01-01Z', 'new', 3)",
            "by",
            "('1 month', '2024-01-01Z', '{new}')"
        ),
        1
    );
    for zone in ["UTC", "America/Los_Angeles", "UTC-5:45"] {
        assert!(both(&format!("SET timezone = '{zone}'"), "days", "") > 20);
    }
    assert_eq!(twin.reads("EXECUTE by_encrypted('1 day', now(), '{}')"), Some(Statistics));
}

#[test]
fn explain_says_what_was_read_and_why() {
    let mut twin = Twin::with_metrics();
    let plan = twin.explain(
        "COSTS OFF",
        "SELECT time_bucket('1 day', time), avg(procs) FROM cpu WHERE host = 'a' AND time > now() GROUP BY 1",
    );
    for line in [
        "Pushed Aggregates: avg(procs)",
        "Pushed Groups: time_bucket(",
        "Time Range: (\"time\" > now())",
        "Streams: (host = 'a'::text)",
    ] {
        assert!(plan.contains(line), "{plan}");
    }
    let plan = twin.explain("COSTS OFF", "SELECT avg(procs + 1) FROM cpu");
    assert!(plan.contains("Aggregate Not Pushed Down: avg() is of something other than a field"), "{plan}");

    // Whole days of the past come from rollups, the late rows from digests unless nodes keep sums, and nothing from chunks.
    for bucket in [
        "time_bucket('1 day', time)",
        "date_trunc('day', time)",
        "floor(extract(epoch from time)/86400)",
        "time_bucket('1 day', time, 'Europe/London')",
    ] {
        let days = format!(
            "SELECT {bucket}, avg(procs) FROM cpu WHERE time >= '2024-03-01Z' AND time < '2024-05-01Z' GROUP BY 1"
        );
        let (rollups, digests) = (twin.count(&days, "Rollups Read"), twin.count(&days, "Digests Read"));
        assert!(rollups > 30 && (digests > 0 || timecrypt_testkit::is_stock()), "{bucket}: {rollups} and {digests}");
        assert_eq!((twin.count(&days, "Chunks Read"), twin.count(&days, "Round Trips")), (0, 1));
    }

    twin.run("CREATE VIEW hourly AS SELECT time_bucket('1 hour', time) AS bucket, avg(procs) FROM cpu GROUP BY 1");
    let hours = "SELECT * FROM hourly WHERE bucket BETWEEN '2024-04-03 10:07Z' AND '2024-04-03 12:07Z'";
    assert_eq!((twin.count(hours, "Digests Read"), twin.count(hours, "Chunks Read")), (2 * 5, 0));

    assert!(twin.count("SELECT time, usage FROM cpu", "Chunks Read") > 5000);
    assert!(twin.count("SELECT time FROM cpu WHERE host = 'host_1' AND time < '2024-03-21Z'", "Chunks Read") <= 24);
    for latest in [
        "SELECT time, usage FROM cpu ORDER BY time DESC LIMIT 3",
        "SELECT DISTINCT ON (host) time, usage FROM cpu ORDER BY host, time DESC",
        "SELECT min(time), max(time) FROM cpu",
        "SELECT min(time), max(time) FROM cpu WHERE host = 'host_1' AND time BETWEEN '2024-01-01Z' AND '2025-01-01Z'",
        "SELECT time FROM cpu WHERE host = 'host_1' AND time BETWEEN '2024-01-01Z' AND '2025-01-01Z' ORDER BY time DESC LIMIT 30",
        "SELECT host, min(time) FROM cpu GROUP BY host",
        "SELECT DISTINCT host FROM cpu",
    ] {
        assert!(twin.count(latest, "Chunks Read") <= 60, "{latest}");
        assert_eq!(twin.count(latest, "Extremes Read"), 0, "{latest}");
    }
}

#[test]
fn a_bucket_with_an_offset_in_months_or_days_is_no_range_of_times() {
    let mut twin = Twin::empty();
    // On a hypertable, TimescaleDB takes some of these conditions for ranges too.
    twin.on_both("CREATE TABLE t (time timestamptz, host text, n int)");
    twin.on_both("INSERT INTO t SELECT '2025-03-25Z'::timestamptz + i * interval '1 hour', 'a', i FROM generate_series(0, 239) i");
    for zone in ["UTC", "Europe/Berlin"] {
        twin.run(&format!("SET timezone = '{zone}'"));
        for offset in ["1 month", "1 day", "-3 days", "90 min"] {
            let bucket = format!("time_bucket('6 hours', time, \"offset\" => interval '{offset}')");
            for condition in ["= '2025-03-28Z'", ">= '2025-03-30 01:00Z'", "< '2025-03-31Z'"] {
                twin.agree(&format!("SELECT {bucket}, count(*) FROM t WHERE {bucket} {condition} GROUP BY 1"));
            }
            assert!(twin.agree(&format!("SELECT {bucket}, sum(n) FROM t GROUP BY 1")) > 20);
        }
    }
}

#[test]
fn a_sum_that_overflows_is_an_error() {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, x float8", "");
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', 1e308), ('2025-01-02Z', 1e308)");
    for schema in ["plain", "encrypted"] {
        twin.refuses(&format!("SELECT sum(x) FROM {schema}.t"), "22003", "overflow");
    }
    twin.on_both("UPDATE t SET x = 'Infinity' WHERE time = '2025-01-01Z'");
    twin.agree("SELECT sum(x), max(x) FROM t");
}

#[test]
fn a_bucket_function_behind_an_operator_is_answered() {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2025-01-01 10:00Z', 'a', 1), ('2025-01-03 10:00Z', 'a', 2)");
    twin.on_both("CREATE OPERATOR @@@ (function = date_trunc, leftarg = text, rightarg = timestamptz)");
    assert_eq!(twin.agree("SELECT 'day' @@@ time, count(*) FROM t GROUP BY 1"), 2);
    assert_eq!(twin.agree("SELECT * FROM t WHERE ('day' @@@ time) >= '2025-01-02Z'"), 1);
}

#[test]
fn a_repeated_query_reads_only_what_has_changed() {
    let mut twin = Twin::with_metrics();
    let days = "SELECT time_bucket('1 day', time), host, avg(procs) FROM cpu GROUP BY 1, 2";
    let rollups = |twin: &mut Twin| !twin.explain("ANALYZE", days).contains("Rollups Read: 0");
    assert_eq!([rollups(&mut twin), rollups(&mut twin)], [true, false]);
    for n in 0..3 {
        twin.on_both(&format!("INSERT INTO cpu (time, host, procs) SELECT max(time), 'host_1', {n} FROM cpu"));
        twin.agree(days);
    }
}
