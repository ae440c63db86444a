//! Quantiles, thresholds and statistics over time, against the plaintext table through a seeded history.

use crate::scene::{kind, minute, row, rows, spec};
use crate::sharing::{NOT_GRANTED, hosts, hours_of};
use crate::twin::{Question, Row, Twin};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use timecrypt::Statistic::*;
use timecrypt::*;
use timecrypt_testkit::text_rows;

pub const DECLARED: &str = "sketch(load); time_weight(load); time_weight(bytes); duration_in(load > 120)";
const OVER_TIME: [(&str, Statistic); 7] = [
    ("load", TimeWeight),
    ("load", TimeWeightLinear),
    ("load", Integral),
    ("load", IntegralLinear),
    ("bytes", Delta),
    ("bytes", Rate),
    ("bytes", NumResets),
];

pub fn declared() -> TableSpec {
    Declaration::parse_list(DECLARED).unwrap().into_iter().fold(spec(), TableSpec::statistic)
}

/// Rows of two hosts at random minutes of `hours`, some at the same time and some without a load.
pub fn scattered(random: &mut StdRng, hours: std::ops::Range<i64>, count: usize) -> Vec<Row> {
    let one = |_| {
        let load = Value::Float(random.random_range(100..25_000) as f64 / 100.0);
        let (host, load) =
            (*["a", "b"].choose(random).unwrap(), if random.random_ratio(1, 12) { Value::Null } else { load });
        let time = minute(random.random_range(hours.start * 60..hours.end * 60));
        (time, vec![host.into(), load, random.random_range(0..1000_i64).into()])
    };
    (0..count).map(one).collect()
}

fn is_near(value: &Value, text: &Option<String>) -> bool {
    match (value.as_f64(), text.as_ref().map(|text| text.parse::<f64>().unwrap())) {
        (Some(ours), Some(exact)) => (ours - exact).abs() <= 1e-9 * exact.abs().max(1.0),
        (ours, exact) => ours == exact,
    }
}

impl Question {
    fn keys(&self) -> String {
        let bucket = self.every.map_or("0".into(), |(_, interval, _)| format!("time_bucket('{interval}', time)"));
        format!("{bucket} AS bucket, {} AS whose", self.by.first().unwrap_or(&"''"))
    }

    pub fn over_time(&self) -> Query<'static> {
        let query = OVER_TIME.iter().fold(self.query(), |query, &(field, statistic)| query.measure(field, statistic));
        query.measure_where("load", DurationIn, "load > 120".parse().unwrap())
    }
}

impl Twin {
    /// Of several values at one time, the least counts.
    pub fn check_over_time(&mut self, table: &Table, question: &Question) -> Answer {
        let (keys, filter) = (question.keys(), question.filter());
        let steps = |value: &str| {
            format!(
                "(SELECT *, lead(x) OVER w AS y, extract(epoch FROM lead(time) OVER w - time)::float8 AS dt
                  FROM (SELECT {keys}, time, min({value})::float8 AS x FROM plain WHERE {filter} AND {value} IS NOT NULL GROUP BY 1, 2, 3) AS p
                  WINDOW w AS (PARTITION BY bucket, whose ORDER BY time)) AS s WHERE (s.bucket, s.whose) = (g.bucket, g.whose)"
            )
        };
        let (load, bytes, state) = (steps("load"), steps("bytes"), steps("(load > 120)::int"));
        let (zero, growth) =
            ("0 * count(*) + CASE WHEN count(*) > 0 THEN", "sum(CASE WHEN y < x THEN y ELSE y - x END)");
        let sql = format!(
            "SELECT l.*, b.*, d.* FROM (SELECT DISTINCT {keys} FROM plain WHERE {filter}) AS g,
             LATERAL (SELECT sum(x * dt) / sum(dt), sum((x + y) / 2 * dt) / sum(dt), {zero} coalesce(sum(x * dt), 0) END,
                             {zero} coalesce(sum((x + y) / 2 * dt), 0) END FROM {load}) AS l,
             LATERAL (SELECT coalesce({growth}, 0), {growth} / sum(dt), count(*) FILTER (WHERE y < x) FROM {bytes}) AS b,
             LATERAL (SELECT {zero} coalesce(sum(x * dt), 0) END FROM {state}) AS d ORDER BY bucket, whose"
        );
        let expected = text_rows(&mut self.plain, &sql);
        let answer = table.query(&question.over_time()).unwrap_or_else(|error| panic!("{question:?}: {error}"));
        let rows = Vec::from_iter(answer.rows.iter().filter(|row| !row.values[6].is_null()));
        assert_eq!(rows.len(), expected.len(), "{question:?}");
        for (row, expected) in rows.into_iter().zip(&expected) {
            assert!(
                row.values.iter().zip(expected).all(|(value, text)| is_near(value, text)),
                "{question:?}\n{row:?}\n{expected:?}"
            );
        }
        answer
    }

    pub fn check_sketches(&mut self, table: &Table, question: &Question) -> Answer {
        let sql = format!(
            "SELECT {}, percentile_cont(0.95) WITHIN GROUP (ORDER BY load), avg(load), count(*) FILTER (WHERE load > 180.5),
                    coalesce(sum(load) FILTER (WHERE load > 180.5), 0), count(*) FILTER (WHERE load < 64)
             FROM plain WHERE {} AND load IS NOT NULL GROUP BY 1, 2 ORDER BY 1, 2",
            question.keys(),
            question.filter()
        );
        let expected = text_rows(&mut self.plain, &sql);
        let answer = table.query(&question.query().measure("load", P95).measure("load", Statistic::Sketch));
        let answer = answer.unwrap_or_else(|error| panic!("{question:?}: {error}"));
        let rows = Vec::from_iter(answer.rows.iter().filter(|row| !row.values[0].is_null()));
        assert_eq!(rows.len(), expected.len(), "{question:?}");
        let stated =
            answer.notes.iter().find_map(|note| if let Note::Approximate(parts) = note { *parts } else { None });
        assert!(stated <= Some(16), "{:?}", answer.notes);
        for (row, expected) in rows.into_iter().zip(&expected) {
            let [p95, mean, above, sum, below] =
                [2, 3, 4, 5, 6].map(|at| expected[at].as_ref().unwrap().parse::<f64>().unwrap());
            let sketch: timecrypt::Sketch = row.values[1].to_string().parse().unwrap();
            let (error, bounds) = ((row.values[0].as_f64().unwrap() / p95 - 1.0).abs(), sketch.above(180.5));
            assert!(
                error <= f64::from(stated.unwrap_or(0)) / 1000.0 + 1e-12,
                "{question:?}: {} for {p95}",
                row.values[0]
            );
            assert!(bounds.count.contains(&(above as u64)), "{bounds:?} for {above}");
            assert!(bounds.sum.start() - 1e-6 <= sum && sum <= bounds.sum.end() + 1e-6, "{bounds:?} for {sum}");
            assert_eq!(sketch.below(64.0).count, below as u64..=below as u64);
            assert!((sketch.mean() / mean - 1.0).abs() < 1e-9);
        }
        answer
    }
}

pub fn by_host() -> Question {
    Question { by: vec!["host"], ..Question::default() }
}

#[test]
fn they_agree_with_plaintext_through_late_rows_feeds_deletes_and_downsampling() {
    for seed in 0..2 {
        let (mut random, mut twin) =
            (StdRng::seed_from_u64(seed), Twin::new(if seed == 0 { declared() } else { spec() }));
        let table = twin.table.clone();
        for step in 0..10 {
            match step {
                0 | 4 => twin.write(&scattered(&mut random, step * 15..step * 15 + 60, 300)),
                1 | 7 => twin.write(&scattered(&mut random, 0..60, 8)),
                2 => twin.feed(&scattered(&mut random, 30..62, 10)),
                3 => twin.write_to_tail(&scattered(&mut random, 50..64, 6)),
                5 => {
                    let (from, to) = (minute(random.random_range(600..900)), minute(random.random_range(900..2000)));
                    table.delete(&hosts(&["a"]), from..to).unwrap();
                    twin.plain
                        .batch_execute(&format!(
                            "DELETE FROM plain WHERE host = 'a' AND time >= '{from}' AND time < '{to}'"
                        ))
                        .unwrap();
                }
                6 => table.add_statistics(&Declaration::parse_list(DECLARED).unwrap()).unwrap(),
                8 => drop(table.compact(Due::All).and_then(|_| table.maintain()).unwrap()),
                _ => twin.roll_up(0..48, 6),
            }
            let ragged = Question { from: Some(minute(48 * 60 + 20)), to: Some(minute(100 * 60 + 7)), ..by_host() };
            let mut questions = vec![by_host(), by_host().per("1d"), by_host().per("6h"), ragged.per("30m")];
            // Two streams in one group have no course once their points are gone.
            questions.push(Question::default().per("1d").during(if step == 9 { 48 } else { 0 }..120));
            for question in &questions {
                twin.check_over_time(&table, question);
                if seed == 0 || step >= 6 {
                    twin.check_sketches(&table, question);
                }
            }
        }
        assert_eq!(kind(table.query(&Question::default().over_time())), Some(ErrorKind::Decayed));
        assert_eq!(twin.client.auditor("t").unwrap().audit(None).unwrap().faults, []);
        // A row between two that are gone has no place in their course.
        twin.write(&[row("a", 3 * 60, 7)]);
        assert_eq!(kind(table.query(&by_host().over_time())), Some(ErrorKind::Decayed));
        twin.check_over_time(&table, &by_host().during(6..120));
        twin.check_sketches(&table, &by_host());
    }
}

#[test]
fn what_is_declared_reads_no_points_but_those_of_a_window_with_a_late_row() {
    let mut twin = Twin::new(declared()).without_cache();
    twin.write(&hours_of(&["a", "b"], 0..24 * 20));
    let table = twin.table.clone();
    let read = twin.check_over_time(&table, &by_host()).read;
    assert!(read.chunks == 0 && read.summaries + read.extremes <= 6, "{read:?}");
    assert_eq!(twin.check_sketches(&table, &by_host().per("1d")).read.chunks, 0);
    twin.write(&rows("a", [5001]));
    assert!((1..=12).contains(&twin.check_over_time(&table, &by_host()).read.chunks));
}

#[test]
fn a_median_is_exact_for_a_reader_of_points_and_views_get_what_they_name() {
    let (mut twin, mut random) = (Twin::new(declared()), StdRng::seed_from_u64(5));
    twin.write(&scattered(&mut random, 0..72, 2000));
    twin.write(&scattered(&mut random, 0..72, 20));
    twin.write(&rows("a", [100 * 60]));
    twin.write(&rows("b", [100 * 60]));
    let exact: f64 = twin
        .store_says("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY load) FROM plain WHERE time < '2024-03-04Z'")
        .parse()
        .unwrap();
    let median = |table: &Table, field| table.query(&Question::of(field, &[Median]).during(0..72).query());
    let own = median(&twin.table, "load").unwrap();
    assert_eq!((&own.rows[0].values[0], &own.notes[..]), (&Value::Float(exact), &[][..]));
    let bytes = twin.table.query(&Question::of("bytes", &[P99]).query()).unwrap().rows.remove(0).values.remove(0);
    assert!(is_near(
        &bytes,
        &Some(twin.store_says("SELECT percentile_cont(0.99) WITHIN GROUP (ORDER BY bytes) FROM plain"))
    ));

    let quantiles = twin.reader("quantiles", r#""stats": ["p95"]"#).table();
    let approximate = median(&quantiles, "load").unwrap();
    assert!((approximate.rows[0].values[0].as_f64().unwrap() / exact - 1.0).abs() < 0.016);
    assert!(matches!(approximate.notes[..], [Note::Approximate(Some(1..=16))]), "{:?}", approximate.notes);
    twin.check_sketches(&quantiles, &by_host().per("1d"));
    assert_eq!([kind(median(&quantiles, "bytes")), kind(quantiles.query(&by_host().over_time()))], [NOT_GRANTED; 2]);

    // Envelopes have the late rows in their places.
    let days = twin.reader("days", r#""resolution": "1d", "stats": ["time_weight", "duration_in"]"#).table();
    twin.check_over_time(&days, &by_host().per("1d").during(0..72));
    twin.check_over_time(&days, &by_host().during(0..72));
    assert_eq!(kind(median(&days, "load")), NOT_GRANTED);
    let counts = twin.reader("counts", r#""stats": ["histogram", "min"]"#).table();
    assert_eq!([kind(median(&counts, "load")), kind(counts.query(&by_host().over_time()))], [NOT_GRANTED; 2]);
    assert_eq!(twin.client.auditor("t").unwrap().audit(None).unwrap().faults, []);
}
