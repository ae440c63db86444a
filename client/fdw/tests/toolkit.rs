//! Toolkit's aggregates and searches by value: each agrees with the plaintext twin, and with what plain SQL computes.

use crate::statistics::heart;
use crate::twin::Reads::{Rows, Statistics};
use crate::twin::Twin;

const DAYS: &str = "FROM heart GROUP BY patient, time_bucket('1 day', time) ORDER BY patient, min(time)";

fn declared() -> Twin {
    let mut twin = Twin::empty();
    let statistics =
        "sketch(bpm); time_weight(bpm); time_weight(steps); duration_in(bpm > 120); duration_in(moving = true)";
    heart(&mut twin, &format!("WITH (timecrypt.statistics = '{statistics}')"));
    twin
}

#[test]
fn its_aggregates_come_from_sealed_statistics_and_equal_those_of_rows() {
    let mut twin = declared();
    let (sketch, held, line) =
        ("percentile_agg(bpm)", "time_weight('LOCF', time, bpm)", "time_weight('Linear', time, bpm)");
    let counter = "counter_agg(time, steps)";
    let all = [
        format!("approx_percentile(0.95, {sketch}), num_vals({sketch}), mean({sketch}), error({sketch})"),
        format!(
            "approx_percentile_array('{{0.1,0.5}}', {sketch}), approx_percentile_rank(100, {sketch}), timecrypt.above({sketch}, 130)"
        ),
        format!(
            "average({held}), average({line}), integral({held}, 'hour'), integral({line}), first_val({held}), last_time({line})"
        ),
        format!("delta({counter}), rate({counter}), num_resets({counter}), time_delta({counter})"),
        "duration_in(state_agg(time, (bpm > 120)::int), 1), duration_in(state_agg(time, (bpm > 120)::text), 'false')"
            .into(),
        "integral(time_weight('LOCF', time, moving::int))".into(),
    ];
    for select in &all {
        twin.agrees_without_chunks(&format!("SELECT patient, {select} {DAYS}"));
    }
    twin.on_both("INSERT INTO heart (time, patient, bpm, steps) VALUES ('2024-03-02 10:05Z', 'p1', 200, 0); DELETE FROM heart WHERE steps = 9");
    for select in all.iter().chain(&["average(time_weight('locf', time, watts)), mean(percentile_agg(dose))".into()]) {
        for rest in
            [DAYS, "FROM heart", "FROM heart WHERE time > '2024-03-02 03:05Z' GROUP BY patient ORDER BY patient"]
        {
            let sql = format!("SELECT {select} {rest}");
            assert!(twin.agree(&sql) > 0 && twin.reads(&sql) == Some(Statistics), "{sql}");
        }
    }
    let filtered = format!("SELECT average({held}) FROM heart WHERE steps > 3");
    assert!(twin.agree(&filtered) > 0 && twin.reads(&filtered) == Some(Rows));
    twin.agree(&format!("SELECT {sketch} IS NULL, {held} IS NULL FROM heart WHERE patient = 'nobody'"));

    let by_hand = format!(
        "SELECT abs(sum(bpm * dt) / sum(dt) / average({held}) - 1) < 1e-9,
                extract(epoch FROM duration_in(state_agg(time, (bpm > 120)::int), 1)) = sum(dt) FILTER (WHERE bpm > 120),
                delta(counter_agg(time, bpm)) = sum(CASE WHEN next < bpm THEN next ELSE next - bpm END),
                abs(approx_percentile(0.95, {sketch}) / percentile_cont(0.95) WITHIN GROUP (ORDER BY bpm) - 1) <= error({sketch}),
                count(*) FILTER (WHERE bpm < 99) BETWEEN (timecrypt.below({sketch}, 99)).count_low AND (timecrypt.below({sketch}, 99)).count_high,
                last_time({held}) = max(time)
         FROM (SELECT *, lead(bpm) OVER w AS next, extract(epoch FROM lead(time) OVER w - time) AS dt FROM heart
               WHERE patient = 'p1' AND bpm IS NOT NULL WINDOW w AS (ORDER BY time)) AS steps"
    );
    assert_eq!(twin.listed(&by_hand), "t|t|t|t|t|t");
    let rolled = format!(
        "SELECT approx_percentile(0.5, rollup(s)), round(average(rollup(w))::numeric, 6), delta(rollup(c))
         FROM (SELECT {sketch} AS s, {line} AS w, {counter} AS c FROM heart WHERE patient = 'p2' GROUP BY time_bucket('1 day', time)) AS days"
    );
    let whole = format!(
        "SELECT approx_percentile(0.5, {sketch}), round(average({line})::numeric, 6), delta({counter}) FROM heart WHERE patient = 'p2'"
    );
    assert_eq!(twin.listed(&rolled), twin.listed(&whole));
    twin.refuses(
        &format!("SELECT rollup(w) FROM (SELECT {held} AS w FROM heart GROUP BY patient) AS each"),
        "22023",
        "overlap",
    );
    twin.refuses("SELECT time_weight('cubic', time, bpm) FROM heart", "22023", "LOCF");
    twin.refuses(&format!("SELECT approx_percentile(95, {sketch}) FROM heart"), "22003", "between 0 and 1");
    twin.refuses("SELECT mean('1 2'::uddsketch)", "22023", "not the text of a sketch");

    twin.run(&format!(
        "CREATE MATERIALIZED VIEW daily WITH (timescaledb.continuous) AS
         SELECT time_bucket('1 day', time) AS day, patient, {sketch} AS s FROM heart GROUP BY 1, 2"
    ));
    let kept = twin.listed("SELECT approx_percentile(0.99, rollup(s)) FROM daily");
    assert_eq!(kept, twin.listed(&format!("SELECT approx_percentile(0.99, {sketch}) FROM heart")));
}

#[test]
fn conditions_and_top_rows_fetch_little_once_the_owner_allows_it() {
    let mut twin = declared();
    twin.on_both("UPDATE heart SET bpm = 250 + steps WHERE time IN ('2024-03-03 10:00:01Z', '2024-03-05 20:10:02Z', '2024-03-01 01:00Z')");
    let rare = [
        "SELECT time, patient, bpm FROM heart WHERE bpm > 240 ORDER BY time",
        "SELECT time, patient, bpm FROM heart ORDER BY bpm DESC NULLS LAST, time LIMIT 2 OFFSET 1",
        "SELECT time, bpm FROM heart WHERE bpm IS NOT NULL AND patient <> 'p1' ORDER BY bpm DESC, time LIMIT 2",
        "SELECT time, steps FROM heart WHERE patient = 'p2' ORDER BY steps DESC, time LIMIT 2",
    ];
    let all = twin.count(rare[0], "Chunks Read");
    twin.refuses("SELECT timecrypt.allow_search('heart')", "TC002", "which windows match");
    twin.run("SELECT timecrypt.allow_search('heart', confirm => true)");
    twin.run("SET timecrypt.cache_size = 0");
    for sql in rare {
        assert!(
            twin.agree(sql) > 0 && twin.count(sql, "Chunks Read") < all / 10,
            "{sql}\n{}",
            twin.explain("ANALYZE", sql)
        );
    }
    assert!(twin.explain("COSTS OFF", rare[1]).contains("Top Rows: highest 3 of bpm"));
    let others = [
        "SELECT time, bpm FROM heart ORDER BY bpm DESC, time LIMIT 5",
        "SELECT time, bpm FROM heart WHERE steps % 5 = 0 ORDER BY bpm DESC NULLS LAST, time LIMIT 5",
        "SELECT DISTINCT bpm FROM heart ORDER BY bpm LIMIT 5",
        "SELECT time, dose FROM heart ORDER BY dose, time LIMIT 500",
        "SELECT count(*) FROM heart WHERE moving AND watts > 1.1",
    ];
    twin.on_both("BEGIN");
    twin.on_both("DELETE FROM heart WHERE bpm > 240 AND patient = 'p2'; INSERT INTO heart (time, patient, bpm, steps) VALUES ('2024-03-02Z', 'p9', 300, 1)");
    rare.iter().chain(&others).for_each(|sql| assert!(twin.agree(sql) > 0));
}
