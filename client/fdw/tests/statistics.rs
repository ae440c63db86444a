//! Trends, filters, histograms and extremes: each agrees with the plaintext twin, and comes from digests.

use crate::twin::Reads::{Rows, Statistics};
use crate::twin::{Twin, assert_fails};
use timecrypt_testkit::{connect, text_rows};

pub const DECLARED: &str = "trend(bpm); trend(steps); histogram(bpm, linear 60 180 6); filter(bpm > 160); \
    filter(watts, bpm > 160); filter(bpm >= 70 and bpm <= 90.5); filter(time, moving = true); \
    filter(steps, moving = true); filter(steps <> 3 and moving = false); filter(dose < 1.5); filter(watts > 0.7)";

/// Six days of three patients, with NULLs and values on the edges. Only p1 goes over 160, and not every day.
pub fn heart(twin: &mut Twin, options: &str) {
    let columns =
        "time timestamptz, patient text, bpm float8, steps int, watts float4, dose numeric, moving boolean, seen date";
    twin.create("heart", columns, options);
    twin.on_both(
        "INSERT INTO heart SELECT timestamptz '2024-03-01Z' + n * interval '10 min' + (p - 1) * interval '1 s', 'p' || p,
             CASE WHEN n % 11 > 0 THEN 50 + n * 37 % 100 + n / 144 * CASE p WHEN 1 THEN 8 ELSE 0.5 END END, n * p % 17 + n / 50,
             CASE WHEN n < 500 THEN n % 13 / 10.0 END, n % 7 * 0.50, CASE WHEN n % 5 > 0 THEN n % 3 = 0 END, date '2000-01-01' + n % 9
         FROM generate_series(0, 863) n, generate_series(1, 3) p",
    );
    twin.run("SELECT timecrypt.maintain('heart')");
}

pub fn declared(mut twin: Twin) -> Twin {
    heart(&mut twin, &format!("WITH (timecrypt.statistics = '{DECLARED}')"));
    twin
}

impl Twin {
    #[track_caller]
    pub fn agrees_without_chunks(&mut self, sql: &str) -> usize {
        let rows = self.agree(sql);
        assert!(rows > 0, "{sql}");
        assert_eq!(self.reads(sql), Some(Statistics), "{sql}\n{}", self.explain("VERBOSE", sql));
        assert_eq!(self.count(sql, "Chunks Read"), 0, "{sql}");
        rows
    }

    #[track_caller]
    fn agrees_from_rows(&mut self, sql: &str, why: &str) {
        self.agree(sql);
        let plan = self.explain("VERBOSE", sql);
        assert!(self.reads(sql) == Some(Rows) && plan.contains(why), "{sql}\n{plan}");
    }

    /// The rows of a query, as one line.
    pub fn listed(&mut self, sql: &str) -> String {
        let line =
            |row: Vec<Option<String>>| row.into_iter().map(Option::unwrap_or_default).collect::<Vec<_>>().join("|");
        text_rows(&mut self.sql, sql).into_iter().map(line).collect::<Vec<_>>().join("; ")
    }
}

#[test]
fn trends() {
    let mut twin = declared(Twin::empty());
    let line = |y: &str, x: &str| format!("regr_slope({y}, {x}), regr_intercept({y}, {x}), regr_r2({y}, {x})");
    let (epoch, part) = ("extract(epoch FROM time)", "date_part('epoch', time)");
    for sql in [
        format!("SELECT {}, avg(bpm) FROM heart", line("bpm", epoch)),
        format!("SELECT patient, {} FROM heart WHERE time >= '2024-03-02Z' GROUP BY 1", line("steps", part)),
        format!(
            "SELECT time_bucket('2 days', time), {} FROM heart WHERE bpm IS NOT NULL GROUP BY 1",
            line("bpm", part)
        ),
        format!("SELECT {} FROM heart WHERE patient = 'nobody'", line("bpm", epoch)),
    ] {
        twin.agrees_without_chunks(&sql);
    }
    // One that is not declared comes from points, and so does a single time, which has no line.
    for sql in [
        format!("SELECT {}, {} FROM heart", line("dose", epoch), line("watts", epoch)),
        format!("SELECT {} FROM heart WHERE time = '2024-03-01 00:10Z'", line("bpm", epoch)),
    ] {
        twin.agree(&sql);
        assert!(twin.reads(&sql) == Some(Statistics) && twin.count(&sql, "Chunks Read") > 0, "{sql}");
    }
    twin.agrees_from_rows("SELECT regr_slope(bpm, steps) FROM heart", "against something other");
    twin.agrees_from_rows("SELECT regr_slope(bpm, extract(hour FROM time)) FROM heart", "against something other");
    twin.agrees_from_rows(&format!("SELECT regr_slope({epoch}, bpm) FROM heart"), "other than a field");
    twin.agrees_from_rows(&format!("SELECT regr_r2(bpm, {epoch}) FROM heart WHERE bpm > 160"), "condition on values");
    twin.agrees_from_rows(
        &format!("SELECT regr_r2(bpm, {epoch}) FILTER (WHERE moving) FROM heart"),
        "condition on values",
    );
}

#[test]
fn filters() {
    let mut twin = declared(Twin::empty());
    for sql in [
        "SELECT count(*), sum(bpm), stddev(bpm), min(bpm), first(bpm, time), max(watts) FROM heart WHERE 160 < bpm",
        "SELECT count(*), max(bpm) FROM heart WHERE bpm > 160 AND patient = 'p2'",
        "SELECT patient FROM heart WHERE bpm > 160 AND bpm IS NOT NULL GROUP BY 1",
        "SELECT date_trunc('day', time, 'UTC'), avg(watts) FROM heart WHERE bpm > 160 GROUP BY 1",
        "SELECT date_trunc('day', time, 'UTC'), count(*) FROM heart WHERE bpm > 160 AND watts IS NOT NULL GROUP BY 1",
        "SELECT patient, count(*), last(bpm, time) FROM heart WHERE bpm BETWEEN 70 AND 90.5 GROUP BY 1",
        "SELECT count(*) FILTER (WHERE bpm <= 90.5) FROM heart WHERE bpm >= 70",
        "SELECT patient, count(*) FILTER (WHERE bpm > 160), avg(bpm) FILTER (WHERE bpm BETWEEN 70 AND 90.5), avg(bpm) FROM heart GROUP BY 1",
        "SELECT patient, max(bpm) FILTER (WHERE bpm > 160) FROM heart GROUP BY 1",
        "SELECT patient, max(time) FILTER (WHERE moving) FROM heart GROUP BY 1",
        "SELECT patient, sum(steps), count(*), min(time) FROM heart WHERE moving IS TRUE GROUP BY 1 HAVING count(*) > 1",
        "SELECT sum(steps), count(*) FROM heart WHERE NOT moving AND steps != 3",
        "SELECT sum(dose), count(*) FROM heart WHERE dose < 1.50",
        "SELECT count(*), min(watts) FROM heart WHERE watts > 0.7",
    ] {
        twin.agrees_without_chunks(sql);
    }
    let groups = "SELECT time_bucket('1 day', time), patient, count(*) FROM heart WHERE bpm > 160 GROUP BY 1, 2";
    assert_eq!(twin.agrees_without_chunks(groups), 4, "of 18");
    assert!(twin.explain("COSTS OFF", groups).contains("Pushed Filters: bpm > 160"));
    let ragged = groups.replace("WHERE", "WHERE time > '2024-03-04 10:25Z' AND");
    assert!(twin.agree(&ragged) == 3 && twin.count(&ragged, "Chunks Read") > 0);

    for (sql, why) in [
        ("SELECT avg(bpm) FROM heart WHERE bpm >= 160", "filter(bpm, bpm >= 160) is not declared"),
        ("SELECT avg(steps) FILTER (WHERE bpm > 160) FROM heart", "filter(steps, bpm > 160) is not declared"),
        ("SELECT count(*) FROM heart WHERE watts > 0.7::float4", "is not declared"),
        ("SELECT count(*) FROM heart WHERE bpm > 160 AND bpm < steps * 10", "a condition needs the rows"),
        ("SELECT count(*) FROM heart WHERE bpm > 160 OR moving", "a condition needs the rows"),
        ("SELECT count(*) FROM heart WHERE moving IS NOT FALSE", "a condition needs the rows"),
        ("SELECT count(*) FROM heart WHERE seen > '2000-01-04'", "a condition needs the rows"),
        ("SELECT count(*) FILTER (WHERE patient = 'p1') FROM heart", "the FILTER of count()"),
        ("SELECT last(watts, time) FROM heart WHERE bpm > 160", "does not compare"),
    ] {
        twin.agrees_from_rows(sql, why);
    }

    twin.run("BEGIN");
    twin.on_both("INSERT INTO heart (time, patient, bpm) VALUES ('2024-03-01 01:00Z', 'p2', 170), ('2024-03-01 01:00Z', 'p3', 160)");
    assert_eq!(twin.agrees_without_chunks(groups), 5);
}

#[test]
fn a_plan_outlives_changes_of_its_table() {
    let mut twin = Twin::empty();
    heart(&mut twin, "");
    let sql = "SELECT patient, count(*), max(bpm) FROM encrypted.heart WHERE bpm > 160 GROUP BY 1";
    let expected = twin.listed(&sql.replace("encrypted", "plain"));
    twin.run(&format!("PREPARE before AS {sql}"));
    assert_eq!((twin.listed("EXECUTE before"), twin.reads("EXECUTE before")), (expected.clone(), Some(Rows)));

    let elsewhere = twin.gateway.store.owner.client();
    elsewhere.table("heart").unwrap().add_statistics(&["filter(bpm > 160)".parse().unwrap()]).unwrap();
    twin.run(&format!("PREPARE after AS {sql}"));
    assert_eq!((twin.listed("EXECUTE after"), twin.count("EXECUTE after", "Chunks Read")), (expected.clone(), 0));
    assert_eq!(twin.listed("EXECUTE before"), expected);
    twin.run("SELECT timecrypt.add_statistics('heart', 'trend(bpm)')");
    assert_eq!(twin.reads("EXECUTE before"), Some(Statistics));

    // A plan with a parameter holds for any value.
    twin.run(
        "SET plan_cache_mode = force_generic_plan; PREPARE above(float8) AS SELECT count(*) FROM heart WHERE bpm > $1",
    );
    for limit in [160, 100] {
        let plain = twin.text(&format!("SELECT count(*) FROM plain.heart WHERE bpm > {limit}"));
        assert_eq!(twin.text(&format!("EXECUTE above({limit})")), plain);
    }

    twin.run("DROP TABLE encrypted.heart; DROP TABLE plain.heart");
    heart(&mut twin, "");
    assert_eq!((twin.listed("EXECUTE after"), twin.reads("EXECUTE after")), (expected, Some(Rows)));
}

#[test]
fn histograms() {
    let mut twin = declared(Twin::empty());
    let (edges, histogram) = (
        "'{60,80,100,120,140,160,180}'::float8[]",
        "timecrypt.histogram(bpm, timecrypt.edges('encrypted.heart', 'bpm'))",
    );
    for sql in [
        format!("SELECT time_bucket('1 day', time), patient, {histogram}, count(*) FROM heart GROUP BY 1, 2"),
        format!("SELECT timecrypt.histogram(bpm, {edges}) FROM heart WHERE patient = 'nobody'"),
        "SELECT (timecrypt.top_bins(timecrypt.histogram(bpm, timecrypt.edges('linear 60 180 6')), 2)).low FROM heart"
            .into(),
    ] {
        twin.agrees_without_chunks(&sql);
    }
    let other = "SELECT patient, timecrypt.histogram(steps, timecrypt.edges('log 1 100 2')), timecrypt.histogram(dose, '{1.5}'), \
                 timecrypt.histogram(watts, '{0.7}') FROM heart GROUP BY 1";
    assert!(twin.agree(other) == 3 && twin.reads(other) == Some(Statistics) && twin.count(other, "Chunks Read") > 0);
    twin.agrees_from_rows(&format!("SELECT {histogram} FROM heart WHERE moving"), "condition on values");
    twin.agrees_from_rows(&format!("SELECT timecrypt.histogram(bpm / 2, {edges}) FROM heart"), "other than a field");

    // The plaintext twin shares the aggregate, so these are checked against PostgreSQL's own functions.
    twin.on_both("INSERT INTO heart (time, patient, bpm) SELECT '2024-03-02Z', 'p4', unnest('{NaN,Infinity,-Infinity}'::float8[])");
    let counted = |order: &str| {
        format!(
            "SELECT coalesce(({edges})[bin], '-Infinity'), coalesce(({edges})[bin + 1], 'Infinity'), count(*), count(*)::float8 / sum(count(*)) OVER ()
             FROM plain.heart, width_bucket(bpm, {edges}) bin WHERE bpm IS NOT NULL GROUP BY bin ORDER BY bin {order}"
        )
    };
    for schema in ["plain", "encrypted"] {
        for (function, order) in
            [("frequencies(h)", ""), ("top_bins(h, 3)", "DESC LIMIT 3"), ("bottom_bins(h, 2)", "LIMIT 2")]
        {
            let sql =
                format!("SELECT f.* FROM (SELECT {histogram} AS h FROM {schema}.heart) s, timecrypt.{function} f");
            assert_eq!(twin.listed(&sql), twin.listed(&counted(order)), "{sql}");
        }
    }
    let exact = "SELECT percentile_cont(0.9) WITHIN GROUP (ORDER BY bpm) FROM heart";
    twin.agrees_from_rows(exact, "percentile_cont()");
    let bounded = format!(
        "SELECT count(*) FILTER (WHERE exact BETWEEN low AND high AND estimate BETWEEN low AND high),
                max(high - low) FILTER (WHERE f BETWEEN 0.2 AND 0.8) <= 40
         FROM (SELECT {histogram} AS h FROM encrypted.heart WHERE patient = 'p1') s, generate_series(0, 1, 0.05) f,
              timecrypt.approx_quantile(h, f),
              LATERAL (SELECT percentile_cont(f) WITHIN GROUP (ORDER BY bpm) AS exact FROM plain.heart WHERE patient = 'p1') p"
    );
    assert_eq!(twin.listed(&bounded), "21|t");
    assert_eq!(twin.text("SELECT timecrypt.approx_quantile(('{0,10}', '{0,5,0}'), 0.5)"), "(5,0,10)");

    for schema in ["plain", "encrypted"] {
        for (edges, mention) in
            [("'{2,1}'", "ascend"), ("'{1,NULL}'", "null"), ("NULL", "null"), ("ARRAY[steps]", "the same")]
        {
            twin.refuses(&format!("SELECT timecrypt.histogram(bpm, {edges}) FROM {schema}.heart"), "22023", mention);
        }
    }
    twin.refuses("SELECT timecrypt.edges('heart', 'steps')", "42704", "no histogram is declared");
    twin.refuses("SELECT timecrypt.edges('linear 1 2')", "22023", "not a set of bins");
    twin.refuses("SELECT timecrypt.approx_quantile(('{1}', '{1,1}'), 95)", "22003", "between 0 and 1");
    twin.refuses("SELECT timecrypt.top_bins(('{1}', '{1,1}'), -1)", "22023", "negative");
    for counts in ["{1}", "{1,-1}", "{1,NULL}", "{9223372036854775807,1}"] {
        twin.refuses(&format!("SELECT timecrypt.frequencies(('{{1}}', '{counts}'))"), "22023", "one count more");
    }
}

#[test]
fn extremes_of_whole_days_come_from_summaries() {
    let mut twin = declared(Twin::empty());
    let sql = "SELECT time_bucket('1 day', time), max(bpm), min(steps), min(bpm) FILTER (WHERE bpm > 160) FROM heart \
               WHERE time < '2024-03-06Z' GROUP BY 1";
    twin.agrees_without_chunks(sql);
    assert_eq!((twin.count(sql, "Summaries Read"), twin.count(sql, "Extremes Read")), (15, 0));
}

#[test]
fn declaring_and_listing() {
    let mut twin = Twin::empty();
    heart(&mut twin, "");
    twin.run("SELECT timecrypt.add_statistics('heart', 'trend(bpm); histogram(steps, log 1 100 2); trend(bpm)')");
    assert_eq!(twin.listed("SELECT timecrypt.statistics('heart')"), "trend(bpm); histogram(steps, edges 1 10 100)");
    twin.agrees_without_chunks(
        "SELECT regr_r2(bpm, extract(epoch FROM time)), timecrypt.histogram(steps, '{1,10,100}') FROM heart",
    );

    twin.refuses("SELECT timecrypt.add_statistics('heart', 'median(bpm)')", "22023", "is not a statistic");
    twin.refuses("SELECT timecrypt.add_statistics('heart', 'trend(moving)')", "22023", "needs a number");
    twin.refuses("SELECT timecrypt.add_statistics('heart', 'trend(pulse)')", "42703", "pulse");
    twin.refuses("SELECT timecrypt.add_statistics('plain.heart', 'trend(bpm)')", "42P01", "not an encrypted table");
    twin.refuses("SELECT 1; SELECT timecrypt.add_statistics('heart', 'trend(dose)')", "25001", "transaction block");
    twin.refuses("ALTER FOREIGN TABLE heart OPTIONS (ADD statistics 'trend(dose)')", "0A000", "add_statistics");
    let create = "CREATE TABLE u (time timestamptz, x int) WITH (timecrypt.statistics = ";
    twin.refuses(&format!("{create} 'trend')"), "22023", "is not a statistic");
    twin.refuses(&format!("{create} 'trend(y)')"), "42703", "\"y\"");
    let sql = "INSERT INTO u VALUES (now(), 1), (now(), 2); SELECT count(*) FROM u WHERE x > 1";
    assert_eq!(twin.text(&format!("{create} 'filter(x > 1)'); {sql}")), "1");

    // The same identity, in a role that does not own the foreign table.
    let identity = twin.gateway.store.owner.on_new_machine();
    let (role, url) = twin.gateway.add_role(&identity);
    let mut other = connect(&url);
    assert_fails(other.batch_execute("SELECT timecrypt.statistics('heart')"), "42501", "permission denied");
    twin.run(&format!("GRANT SELECT ON heart TO {role}"));
    assert_eq!(text_rows(&mut other, "SELECT timecrypt.statistics('heart')").len(), 2);
    for call in [
        "add_statistics('heart', 'trend(dose)')",
        "set_retention('heart', 'points 1d')",
        "roll_up('heart', '-infinity', now())",
    ] {
        assert_fails(other.batch_execute(&format!("SELECT timecrypt.{call}")), "42501", "must be owner");
    }
}
