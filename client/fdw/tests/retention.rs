//! Downsampling and retention. The plaintext twin keeps its rows, and so shows what the statistics must stay.

use crate::statistics::{DECLARED, declared, heart};
use crate::twin::{CLUSTER, Twin, wait_until};
use std::sync::{Arc, Mutex};
use timecrypt_testkit::text_rows;

const DAILY: &str = "SELECT time_bucket('1 day', time), patient, count(*), avg(bpm), stddev(bpm), max(steps), last(dose, time), \
    count(*) FILTER (WHERE bpm > 160), regr_slope(steps, extract(epoch FROM time)), \
    timecrypt.histogram(bpm, timecrypt.edges('linear 60 180 6')) FROM heart GROUP BY 1, 2";

/// The one value of a query in a new session, and its notices.
fn with_notices(twin: &Twin, sql: &str) -> (String, String) {
    let (mut config, notices) =
        (twin.gateway.url.parse::<postgres::Config>().unwrap(), Arc::new(Mutex::new(String::new())));
    let heard = notices.clone();
    config.notice_callback(move |notice| heard.lock().unwrap().push_str(notice.message()));
    let value = text_rows(&mut config.connect(postgres::NoTls).unwrap(), sql).remove(0).remove(0).unwrap();
    (value, notices.lock().unwrap().clone())
}

#[test]
fn a_range_that_is_rolled_up_keeps_its_statistics() {
    let mut twin = declared(Twin::empty());
    twin.run("SET timezone = 'UTC'");
    let rolled = twin.listed("SELECT * FROM timecrypt.roll_up('heart', '2024-03-02 22:30Z', '2024-03-05 00:20Z')");
    assert_eq!(rolled, "2024-03-02 23:00:00+00|2024-03-05 00:00:00+00");
    twin.run("SELECT timecrypt.roll_up('heart', '-infinity', '2024-03-03Z', '1 day')");
    assert_eq!(
        twin.listed("SELECT * FROM timecrypt.rolled_up('heart')"),
        "-infinity|2024-03-03 00:00:00+00|1 day; 2024-03-03 00:00:00+00|2024-03-05 00:00:00+00|01:00:00"
    );
    for sql in [
        DAILY,
        "SELECT time_bucket('1 hour', time), max(bpm) FROM heart WHERE time >= '2024-03-03Z' AND bpm > 160 GROUP BY 1",
        "SELECT min(time), max(time) FROM heart",
        "SELECT patient, first(steps, time), min(time) FROM heart GROUP BY 1",
    ] {
        twin.agrees_without_chunks(sql);
    }
    twin.agree("SELECT * FROM heart WHERE time >= '2024-03-05Z'");

    twin.refuses("SELECT * FROM heart WHERE time < '2024-03-04Z'", "TC003", "only statistics per 1d are kept");
    let hourly = "SELECT time_bucket('1 hour', time), avg(bpm) FROM heart WHERE time < '2024-03-02Z' GROUP BY 1";
    twin.refuses(hourly, "TC003", "needs more than is kept");
    // The count must not depend on what else a query asks for.
    twin.agree("SELECT count(*) FROM heart");
    let median = "SELECT count(*), percentile_cont(0.5) WITHIN GROUP (ORDER BY bpm) FROM heart";
    twin.refuses(median, "TC003", "Start at 2024-03-05T00:00:00Z");
    twin.agree(&format!("{median} WHERE time >= '2024-03-05Z'"));
    twin.agree("SELECT time FROM heart ORDER BY time DESC LIMIT 5");

    // What a dashboard sends.
    let sum =
        "SELECT sum(s) FROM (SELECT time_bucket('7200.000s', time), sum(steps) AS s FROM heart WHERE time BETWEEN";
    let (snapped, notices) =
        with_notices(&twin, &format!("{sum} '2024-03-03T10:07:13.123Z' AND '2024-03-05T16:41:00Z' GROUP BY 1) b"));
    let plain =
        twin.text("SELECT sum(steps) FROM plain.heart WHERE time BETWEEN '2024-03-03 11:00Z' AND '2024-03-05 16:41Z'");
    assert!(snapped == plain && notices.contains("moved on to 2024-03-03T11:00:00Z"), "{snapped} {plain} {notices}");

    twin.on_both("INSERT INTO heart (time, patient, bpm, steps) VALUES ('2024-03-01 05:05Z', 'p2', 199, 40)");
    twin.agree(DAILY);
    twin.run("SELECT timecrypt.maintain('heart')");
    twin.agrees_without_chunks(DAILY);

    for (arguments, state, mention) in [
        ("NULL, now()", "22004", "bounds"),
        ("now(), 'infinity'", "22023", "no whole bucket"),
        ("'-infinity', now(), '1 month'", "22023", "months"),
        ("'-infinity', now(), '-1 day'", "22023", "positive"),
        ("'-infinity', now(), '90 min'", "22023", "multiple of the window"),
    ] {
        twin.refuses(&format!("SELECT timecrypt.roll_up('heart', {arguments})"), state, mention);
    }
    twin.refuses("BEGIN; SELECT timecrypt.roll_up('heart', '-infinity', now())", "25001", "transaction block");
    twin.run("ROLLBACK");
    assert_eq!(twin.agree("SELECT * FROM heart WHERE time >= '2024-03-05Z'"), 864);
}

#[test]
fn maintain_applies_the_policy_of_a_new_table() {
    let mut twin = Twin::empty();
    heart(
        &mut twin,
        &format!("WITH (timecrypt.statistics = '{DECLARED}', timecrypt.retention = 'points 30d, 1d forever')"),
    );
    assert_eq!(twin.text("SELECT timecrypt.retention('heart')"), "points 30d, 1d forever");
    twin.agrees_without_chunks(DAILY);
    twin.refuses("SELECT * FROM heart WHERE time < '2025-01-01Z'", "TC003", "per 1d");

    let create = "CREATE TABLE u (time timestamptz, x int) WITH (timecrypt.retention = ";
    twin.refuses(&format!("{create} '30d')"), "22023", "not a retention policy");
    twin.refuses(&format!("{create} 'points 1d, 1m forever')"), "22023", "multiple of the window");
    twin.refuses("SELECT timecrypt.set_retention('heart', 'forever')", "22023", "not a retention policy");
    twin.refuses("ALTER FOREIGN TABLE heart OPTIONS (DROP retention)", "0A000", "set_retention");
    assert!(!twin.stored().contains("u("));

    twin.run("SELECT timecrypt.set_retention('heart', 'points 30d')");
    twin.run("SELECT timecrypt.set_retention('heart', NULL)");
    twin.run("SELECT timecrypt.maintain('heart')");
    assert_eq!(twin.text("SELECT timecrypt.retention('heart') IS NULL"), "t");
    twin.agrees_without_chunks(DAILY);
}

#[test]
fn a_table_that_is_not_committed_yet_has_nothing_to_maintain() {
    let mut twin = Twin::empty();
    twin.run("BEGIN; CREATE TABLE fresh (time timestamptz, x int) WITH (timecrypt.retention = 'points 30d')");
    twin.run("INSERT INTO fresh VALUES (now(), 7)");
    assert_eq!(twin.text("SELECT timecrypt.maintain('fresh')"), "0");
    assert_eq!(twin.text("SELECT count(*) FROM timecrypt.rolled_up('fresh')"), "0");
    twin.run("COMMIT");
    assert_eq!(twin.text("SELECT sum(x) FROM fresh"), "7");
}

#[test]
fn the_worker_applies_a_policy() {
    let _alone = CLUSTER.write().unwrap_or_else(std::sync::PoisonError::into_inner);
    let mut twin = Twin::unguarded();
    twin.create("t", "time timestamptz, host text, n int", "");
    twin.run("CREATE TABLE plain.source AS SELECT now() - n * interval '1 hour' AS time, 'a', n FROM generate_series(0, 700) n WHERE n % 240 < 100");
    twin.on_both("INSERT INTO t TABLE plain.source");
    twin.run("SELECT timecrypt.set_retention('t', 'points 7d, 1d 17d')");
    twin.run("DELETE FROM plain.t WHERE time < now() - interval '17 days'");

    let mut admin = twin.gateway.database.admin();
    let mut set = |change: &str| {
        admin.batch_execute(&format!("ALTER SYSTEM {change}")).unwrap();
        admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    };
    set("SET timecrypt.maintenance_interval = 1");
    wait_until(|| twin.text("SELECT count(*) FROM timecrypt.rolled_up('t')") == "1");
    set("RESET timecrypt.maintenance_interval");
    twin.agree("SELECT time_bucket('1 day', time), count(*), sum(n), max(n) FROM t GROUP BY 1");
    assert_eq!(twin.text("SELECT count(DISTINCT n) FROM t WHERE time > now() - interval '6 days'"), "100");
}

#[test]
fn a_rolled_up_bucket_with_nan_or_an_infinity_answers_as_plaintext_does() {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, x float8", "");
    twin.on_both(
        "INSERT INTO t SELECT '2025-01-01Z'::timestamptz + day * interval '1 day', x::float8
         FROM (VALUES (0, '1'), (1, 'NaN'), (1, '2'), (2, 'Infinity'), (2, '3'), (3, 'Infinity'), (3, '-Infinity'), (4, '5')) v (day, x)",
    );
    twin.run("SELECT timecrypt.roll_up('t', '-infinity', '2025-02-01Z', '1 day')");
    assert_eq!(
        twin.agree("SELECT time_bucket('1 day', time), count(x), sum(x), avg(x), stddev(x) FROM t GROUP BY 1"),
        5
    );
    twin.agree("SELECT sum(x), count(*) FROM t");

    // A number that is too large for a digest has only its points.
    twin.on_both("INSERT INTO t VALUES ('2025-03-01Z', 1e300)");
    twin.refuses("SELECT timecrypt.roll_up('t', '-infinity', '2025-04-01Z', '1 day')", "22023", "would be lost");
    twin.agree("SELECT sum(x) FROM t WHERE time >= '2025-02-01Z'");
}
