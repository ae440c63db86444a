//! One stream of over a million windows: a month by the hour, ranges of any length, and the sum in SQL.

use rand::{Rng, SeedableRng, rngs::StdRng};
use timecrypt::{DigestOpener, Query, Selection, Statistic, Timestamp, Value};
use timecrypt_testkit::text;

use crate::answers::Answer;
use crate::bench::Bench;
use crate::grid::{Grid, after};
use crate::peers::{Encrypted, in_turn};
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::{Plain, settle};
use crate::{Result, health, pgbench};

pub const WINDOWS: usize = 1_000_000;
const BUCKETS: usize = 720;
const CASES: usize = 300;
const HOUR: i64 = 3600;

const HOURLY: &str = "SELECT time_bucket('1 hour', time) AS hour, patient, avg(bpm) AS bpm FROM heart GROUP BY 1, 2";

/// Two points in each window, so that a range can end within one, and a twentieth more to draw ranges from.
pub fn grid(windows: usize) -> Grid {
    let values = health::points(windows * 21 / 10).into_iter().map(|(_, bpm)| bpm).collect();
    let (table, streams, window) = (health::TABLE, vec![health::PATIENT.into()], health::WINDOW);
    Grid { table, tag: "patient", fields: &["bpm"], window, step_seconds: 5, streams, values }
}

pub fn average([from, to]: [Timestamp; 2]) -> Query<'static> {
    Query::new(Selection::all().tag("patient", [health::PATIENT]).from(from).to(to)).measure("bpm", Statistic::Avg)
}

/// The same question for the gateway and for the peer's sums. Each bound is an SQL expression.
fn by_the_hour([from, to]: [String; 2]) -> [String; 2] {
    let rows = |time: &str| format!("patient = '{}' AND {time} >= {from} AND {time} < {to}", health::PATIENT);
    [
        format!("SELECT time_bucket('1 hour', time), avg(bpm) FROM heart WHERE {} GROUP BY 1 ORDER BY 1", rows("time")),
        format!("SELECT hour, bpm FROM hourly WHERE {} ORDER BY 1", rows("hour")),
    ]
}

/// Ranges of 720 hours, each with its SQL and the peer's.
pub fn months(bench: &Bench, grid: &Grid) -> Vec<([Timestamp; 2], [String; 2])> {
    let (hours, mut random) = (bench.scaled(BUCKETS) as i64, StdRng::seed_from_u64(720));
    let draw = |_| {
        let first = random.random_range(0..=grid.seconds() / HOUR - hours);
        let range = [after(first * HOUR), after((first + hours) * HOUR)];
        (range, by_the_hour(range.map(|time| format!("'{time}'"))))
    };
    (0..=bench.scaled(CASES)).map(draw).collect()
}

fn buckets(bench: &mut Bench, grid: &Grid, encrypted: &mut Encrypted, plain: &mut Plain) -> Result {
    plain.sum_up("hourly", HOURLY, "patient, hour")?;
    let (hours, every): (_, timecrypt::Buckets) = (bench.scaled(BUCKETS) as i64, "1h".parse()?);
    let (latest, cases) = (grid.seconds() / HOUR - hours, months(bench, grid));
    let name = |how: &str| format!("720 buckets: {how}, against hourly sums");

    let by_library = |(range, _): &(_, _)| Answer::of_query(&encrypted.table, &average(*range).every(every.clone()));
    bench.report(Row::within(&name("library"), in_turn(&cases, by_library, |(_, sql)| plain.answer(&sql[1]))?, 2.0));
    let in_sql: Vec<_> = cases.iter().map(|(_, sql)| sql.each_ref().map(String::as_str)).collect();
    bench.report_both(&name("gateway"), encrypted.cold_and_warm(plain, &in_sql)?, [2.0, 1.0]);

    let scripts = by_the_hour([0, hours].map(|later| format!("to_timestamp(:first + {})", later * HOUR)));
    let first = format!("\\set first {} + {HOUR} * random(0, {latest})", after(0).micros() / 1_000_000);
    let (scripts, url) = (scripts.map(|sql| format!("{first}\n{sql}")), plain.database.admin_url());
    for (clients, how, most) in [(1, "pgbench with one client", Some(3.0)), (8, "pgbench with 8 clients", None)] {
        let targets = [(&encrypted.gateway.url[..], &scripts[0][..]), (&url, &scripts[1])];
        bench.report(Row::within(&name(how), pgbench::latencies(targets, clients, bench.scaled(CASES))?, most));
    }
    Ok(())
}

fn lengths(bench: &mut Bench, grid: &Grid, encrypted: &Encrypted, plain: &mut Plain) -> Result {
    let (windows, mut random) = (bench.scaled(WINDOWS) as i64, StdRng::seed_from_u64(1));
    let mut times = [Unit::Seconds; 2].map(Samples::new);
    let mut cases = Vec::new();
    for _ in 0..=bench.scaled(CASES / 10) {
        for (side, windows) in [windows, windows / 100].into_iter().enumerate() {
            let length = windows * grid.window.as_micros() as i64;
            let start = after(0).micros() + random.random_range(0..grid.seconds() * 1_000_000 - length);
            let [from, to] = [start, start + length].map(Timestamp::from_micros);
            let sql = format!("SELECT avg(bpm) FROM heart WHERE time >= '{from}' AND time < '{to}'");
            cases.push((side, average([from, to]), plain.answer(&sql)?));
        }
    }
    // The first round warms the caches.
    for round in 0..5 {
        for (side, query, expected) in &cases {
            let (seconds, answer) = timed(|| Answer::of_query(&encrypted.table, query))?;
            answer.assert_agrees(expected);
            if round > 0 {
                times[*side].add(seconds);
            }
        }
    }
    bench.report(Row::within("Ranges: an unaligned average, 1M against 10k windows", times, 1.5));
    Ok(())
}

/// The peer has what a digest has: each window's count, sum and sum of squares.
fn sum(bench: &mut Bench, encrypted: &Encrypted, plain: &Plain) -> Result {
    plain.execute(
        "CREATE TABLE digests (time timestamptz NOT NULL, patient text, count bigint, sum bigint, squares bigint);
         SELECT create_hypertable('digests', 'time', create_default_indexes => false);
         INSERT INTO digests SELECT time_bucket('10 seconds', time), patient, count(*), sum(hundredths), sum(hundredths ^ 2)
         FROM heart, round(bpm * 100) AS hundredths GROUP BY 1, 2 ORDER BY 1",
    )?;
    settle(&plain.database)?;
    let owner = &encrypted.gateway.store.owner;
    let (mut store, mut peer, mut opener) = (owner.sql(), plain.database.admin(), DigestOpener::new(&owner.client()));
    let mut times = [Unit::Seconds; 3].map(Samples::new);
    for _ in 0..=bench.scaled(CASES / 30) {
        let (ours, digest) = timed(|| Ok(text(&mut store, "SELECT timecrypt.sum(bpm) FROM tc_heart.digests")))?;
        let sql = "SELECT sum(count)::float8, sum(sum)::float8 / 100, sum(squares)::float8 / 10000 FROM digests";
        let (theirs, row) = timed(|| Ok(peer.query_one(sql, &[])?))?;
        let (opened, [count, sum, squares]) =
            (opener.open(&digest)?, [0, 1, 2].map(|column| row.get::<_, f64>(column)));
        let variance = squares / count - (sum / count).powi(2);
        for (of, expected) in [(Statistic::Count, count), (Statistic::Sum, sum), (Statistic::VarPop, variance)] {
            let found = opened.statistic(of).as_ref().and_then(Value::as_f64);
            assert!(found.is_some_and(|x| (x - expected).abs() <= 1e-9 * expected), "{found:?} is not {expected}");
        }
        // Rows of digests are ten times as wide as the peer's. This tells the cost of that from the aggregate's.
        let (same_rows, _) =
            timed(|| Ok(text(&mut store, "SELECT sum(seq), sum(chain), sum(-seq) FROM tc_heart.digests")))?;
        times.iter_mut().zip([ours, theirs, same_rows]).for_each(|(samples, seconds)| samples.add(seconds));
    }
    let [ours, theirs, same_rows] = times;
    bench.report(Row::within("Sum in SQL: 1M digests, against three `sum(bigint)`", [ours.clone(), theirs], 1.3));
    bench.report(Row::within(
        "Sum in SQL: the same, against three `sum(bigint)` of the same rows",
        [ours, same_rows],
        1.1,
    ));
    Ok(())
}

pub fn run(bench: &mut Bench) -> Result {
    let grid = grid(bench.scaled(WINDOWS));
    let (mut encrypted, mut plain) = (Encrypted::of(&grid)?, Plain::of(&grid)?);
    buckets(bench, &grid, &mut encrypted, &mut plain)?;
    lengths(bench, &grid, &encrypted, &mut plain)?;
    sum(bench, &encrypted, &plain)
}
