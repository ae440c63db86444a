//! Random histories and random queries. `TIMECRYPT_SEEDS=from..to` runs other seeds.

use crate::twin::{Question, Row, Twin, at};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::*;

const SECOND: i64 = 1_000_000;

/// Buckets in a zone are whole days, since TimescaleDB's versions differ on a repeated hour.
const BUCKETS: [(&str, &str, &str); 14] = [
    ("250ms", "250 ms", "UTC"),
    ("7s", "7 s", "UTC"),
    ("10s", "10 s", "UTC"),
    ("5m", "5 min", "UTC"),
    ("1h", "1 h", "UTC"),
    ("90m", "90 min", "UTC"),
    ("1d", "1 day", "UTC"),
    ("1w", "7 days", "UTC"),
    ("1mo", "1 month", "UTC"),
    ("1y", "1 year", "UTC"),
    ("1h", "1 h", "Asia/Kathmandu"),
    ("1d", "1 day", "Europe/Berlin"),
    ("1w", "7 days", "America/New_York"),
    ("3mo", "3 months", "Australia/Lord_Howe"),
];

struct History {
    rng: StdRng,
    twin: Twin,
    writers: Vec<Table>,
    start: i64,
    length: i64,
    now: i64,
    /// Whether some values are beyond what digests carry.
    is_wild: bool,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let window = *[1, 10, 7, 60, 3600, 86_400].choose(&mut rng).unwrap();
        let columns = [
            Column::time("time"),
            Column::tag("host", Kind::Text),
            Column::field("load", Kind::Float8),
            Column::field("bytes", Kind::BigInt),
            Column::field("price", Kind::Numeric),
            Column::field("up", Kind::Boolean),
            Column::field("note", Kind::Text),
        ];
        let mut spec = TableSpec::new("history", columns).window(Duration::from_secs(window));
        spec.epoch = rng.random_bool(0.4).then(|| spec.window * 50);
        let twin = Twin::new(spec);
        let owner = &twin.store.owner;
        let without_journal = Client::new(Home::open(owner.home()).unwrap().with_private_journal(), owner.address());
        let writers = vec![
            twin.table.clone(),
            owner.client().table("history").unwrap(),
            without_journal.table("history").unwrap(),
        ];

        let length = window as i64 * SECOND * *[40, 600, 6000].choose(&mut rng).unwrap();
        let middle =
            at(["1970-01-01T00:00:00Z", "2024-10-27T01:00:00Z", "1955-03-01T00:00:00Z"].choose(&mut rng).unwrap());
        let start = middle.micros() - length / 2;
        Self { is_wild: rng.random_bool(0.4), rng, twin, writers, start, length, now: start }
    }

    fn value(&mut self, column: &Column) -> Value<'static> {
        let rng = &mut self.rng;
        let is_wild = self.is_wild && rng.random_bool(0.004);
        match column.kind {
            _ if rng.random_bool(0.1) => Value::Null,
            _ if column.name == "host" => ["a", "b", "it's ü"][rng.random_range(0..3)].into(),
            _ if column.name == "rack" => Value::Int(rng.random_range(-1..1)),
            Kind::Float8 if is_wild => {
                Value::Float(*[f64::NAN, f64::INFINITY, -1e100, 3e19, 1e-30, -0.0].choose(rng).unwrap())
            }
            Kind::Float8 => Value::Float(
                [f64::from(rng.random_range(-9999..9999)) / 100.0, rng.random(), 1e-7][rng.random_range(0..3)],
            ),
            Kind::Float4 => Value::Float(rng.random::<f32>().into()),
            Kind::BigInt => Value::Int([rng.random(), i64::MAX, i64::MIN, 7][rng.random_range(0..4)]),
            Kind::Integer => Value::Int(rng.random::<i32>().into()),
            Kind::Numeric if is_wild => {
                Value::Numeric((*["NaN", "-Infinity", "1e40", "0.00000000000000000001"].choose(rng).unwrap()).into())
            }
            Kind::Numeric => {
                Value::Numeric(format!("{}e-{}", rng.random_range(-999_999..999_999), rng.random_range(0..5)).into())
            }
            Kind::Boolean => Value::Bool(rng.random()),
            _ => "naïve, \"quoted\"\n".chars().take(rng.random_range(0..17)).collect::<String>().into(),
        }
    }

    fn time(&mut self) -> Timestamp {
        let time = self.start + self.rng.random_range(-self.length / 10..self.length * 11 / 10);
        let step = *[1, SECOND, self.twin.table.window().as_micros() as i64].choose(&mut self.rng).unwrap();
        Timestamp::from_micros(time - time.rem_euclid(step))
    }

    /// The next rows in time, after a gap or not, or late ones in any order.
    fn rows(&mut self) -> Vec<Row> {
        let count = *[1, 3, 40, 250].choose(&mut self.rng).unwrap();
        let (is_late, columns) = (self.rng.random_bool(0.35), self.twin.columns.clone());
        let from =
            if is_late { self.time().micros() } else { self.now + self.rng.random_range(0..2) * self.length / 30 };
        let width = self.length / *[2, 20, 500].choose(&mut self.rng).unwrap() / if is_late { 1 } else { 5 };
        self.now = if is_late { self.now } else { from + width };
        let step = (width / *[5, 100_000].choose(&mut self.rng).unwrap()).max(1);
        let row = |_| {
            let time = Timestamp::from_micros(from + self.rng.random_range(0..=width / step) * step);
            (time, columns.iter().map(|column| self.value(column)).collect())
        };
        (0..count).map(row).collect()
    }

    fn step(&mut self) {
        let writer = self.writers.choose(&mut self.rng).unwrap().clone();
        match self.rng.random_range(0..20) {
            0 | 1 => writer.refresh_rollups().unwrap(),
            2 => drop(writer.compact(*[Due::All, Due::Ripe].choose(&mut self.rng).unwrap()).unwrap()),
            3 => {
                let later = [
                    Column::field("small", Kind::Integer),
                    Column::tag("rack", Kind::SmallInt),
                    Column::field("ratio", Kind::Float4),
                ];
                if let Some(column) = later.iter().find(|column| !self.twin.columns.contains(column)) {
                    self.twin.add_column(column);
                }
            }
            action => {
                let rows = self.rows();
                let (options, deleted) = match action {
                    4 | 5 => (WriteOptions::new().existing(Existing::Replace), self.twin.clear_plain(&rows)),
                    6..12 => (WriteOptions::new().tail(), 0),
                    _ => (WriteOptions::new(), 0),
                };
                let written = writer.write_with(&mut self.twin.spool(&rows), &options).unwrap();
                assert_eq!((written.rows, written.deleted), (rows.len() as u64, deleted));
                self.twin.insert_plain(&rows);
            }
        }
    }

    fn question(&mut self) -> Question {
        let mut question = Question::default();
        let (a, b) = (self.time(), self.time());
        question.from = self.rng.random_bool(0.7).then_some(a.min(b));
        question.to = self.rng.random_bool(0.7).then_some(a.max(b));
        let hosts = [vec!["a".into()], vec!["b".into(), Value::Null], vec!["nobody".into()]];
        question.only = self.rng.random_bool(0.3).then(|| ("host", hosts.choose(&mut self.rng).unwrap().clone()));
        let tags = &["host", "rack"][..self.twin.tags()];
        question.by = tags.iter().copied().filter(|_| self.rng.random_bool(0.4)).collect();
        question.every = self.rng.random_bool(0.75).then(|| *BUCKETS.choose(&mut self.rng).unwrap());

        let fields: Vec<_> =
            self.twin.columns[self.twin.tags()..].iter().cloned().chain([Column::time("time")]).collect();
        while question.measures.is_empty() || self.rng.random_bool(0.5) {
            let field = fields.choose(&mut self.rng).unwrap();
            let statistic =
                *[Count, Sum, Avg, Variance, Stddev, VarPop, StddevPop, Min, Max].choose(&mut self.rng).unwrap();
            if statistic.applies_to(field.kind) {
                question.measures.push((field.name.clone(), statistic));
            }
        }
        question
    }
}

#[test]
fn random_histories_agree_with_a_plaintext_table() {
    let seeds = std::env::var("TIMECRYPT_SEEDS").unwrap_or_else(|_| "0..5".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let mut read = ReadCounts::default();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        println!("seed {seed}");
        let mut history = History::new(seed);
        for _ in 0..45 {
            history.step();
            let reader = history.writers.choose(&mut history.rng).unwrap().clone();
            for _ in 0..4 {
                let question = history.question();
                read += history.twin.check_on(&reader, &question).read;
            }
            let order =
                *[Order::Any, Order::Ascending, Order::Descending, Order::Latest].choose(&mut history.rng).unwrap();
            let question = history.question();
            history.twin.check_scan(&reader, &question, order);
        }
        let live = history.twin.store_says("SELECT records || ' ' || records - tail_records FROM timecrypt.tables");
        let stored = history
            .twin
            .store_says("SELECT (SELECT count(*) FROM $.chunks) || ' ' || (SELECT count(*) FROM $.digests)");
        assert_eq!(live, stored, "dead records are deleted");
    }
    assert!(read.rollups > 0 && read.digests > 0 && read.extremes > 0 && read.chunks > 0, "{read:?}");
}
