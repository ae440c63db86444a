//! Random histories and random queries. `TIMECRYPT_SEEDS=from..to` runs other seeds.

use crate::twin::{Question, Row, Twin, at};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::ops::Range;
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

const STATISTICS: [&str; 11] = [
    "histogram(load, linear -50 50 10)",
    "histogram(bytes, log 1 1e18 6)",
    "histogram(price, edges -100 0 0.5)",
    "trend(load)",
    "trend(bytes)",
    "trend(price)",
    "trend(small)",
    "filter(load, load > 0.5)",
    "filter(price, up = true and bytes <> 7)",
    "filter(time, price <= 0)",
    "filter(bytes, small >= 0)",
];

struct History {
    rng: StdRng,
    /// For a reader's pauses, whose number differs from run to run.
    pause: StdRng,
    twin: Twin,
    writers: Vec<Table>,
    start: i64,
    length: i64,
    now: i64,
    /// Whether some values are beyond what digests carry.
    is_wild: bool,
    /// What has been downsampled, and to which length.
    rolled: Vec<(Range<Timestamp>, Duration)>,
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
        spec.statistics = STATISTICS[..6].choose_multiple(&mut rng, 2).map(|text| text.parse().unwrap()).collect();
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
        let (is_wild, pause) = (rng.random_bool(0.4), rng.clone());
        Self { is_wild, rng, pause, twin, writers, start, length, now: start, rolled: Vec::new() }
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

    fn range(&mut self) -> Range<Timestamp> {
        let (start, length) = (self.time(), self.length / *[3, 20, 200].choose(&mut self.rng).unwrap());
        start..Timestamp::from_micros(start.micros() + length)
    }

    /// The start of the bucket around `time`, by the plaintext side's reckoning.
    fn floor(&mut self, time: Timestamp, every: Duration) -> Timestamp {
        let (every, window) = (every.as_secs(), self.twin.table.window().as_secs());
        let origin = format!("time_bucket('{window} s', '2000-01-03Z'::timestamptz, 'epoch'::timestamptz)");
        let start = format!("time_bucket('{every} s', '{time}'::timestamptz, {origin})");
        Timestamp::from_seconds(
            self.twin.store_says(&format!("SELECT extract(epoch FROM {start})::int8")).parse().unwrap(),
        )
    }

    fn tier_at(&self, time: Timestamp) -> Option<Duration> {
        self.rolled.iter().filter(|(times, _)| times.contains(&time)).map(|&(_, every)| every).max()
    }

    fn is_rolled(&self, range: &Range<Timestamp>) -> bool {
        self.rolled.iter().any(|(times, _)| times.start < range.end && range.start < times.end)
    }

    /// Makes a change to both tables. A reader who asks meanwhile must see all of it or none.
    fn change<T: Send>(&mut self, encrypted: impl FnOnce() -> T + Send, plain: impl FnOnce(&mut Self, T)) {
        let (reader, question) = (self.writers.choose(&mut self.rng).unwrap().clone(), self.question());
        let (done, mut answers) = std::thread::scope(|scope| {
            let (change, mut answers) = (scope.spawn(encrypted), Vec::new());
            while answers.len() < 5 && !change.is_finished() {
                answers.push(reader.query(&question.query()));
                std::thread::sleep(Duration::from_millis(self.pause.random_range(0..20)));
            }
            (change.join().unwrap(), answers)
        });
        answers.dedup_by(|a, b| format!("{a:?}") == format!("{b:?}"));
        answers.retain(|answer| self.judge(&question, answer).is_err());
        plain(self, done);
        for answer in &answers {
            self.judge(&question, answer).unwrap_or_else(|difference| panic!("meanwhile {question:?}: {difference}"));
        }
    }

    fn write(&mut self, writer: &Table) {
        let (rows, style) = (self.rows(), self.rng.random_range(0..8));
        let times = rows.iter().map(|row| row.0.micros());
        let [start, end] = [times.clone().min().unwrap(), times.max().unwrap() + 1].map(Timestamp::from_micros);
        let (replaces, mut spool) = (style == 0 && !self.is_rolled(&(start..end)), self.twin.spool(&rows));
        let options = move || match style {
            _ if replaces => WriteOptions::new().existing(Existing::Replace),
            1..4 => WriteOptions::new().tail(),
            _ => WriteOptions::new(),
        };
        self.change(
            || writer.write_with(&mut spool, &options()).unwrap(),
            |history, written| {
                let deleted = if replaces { history.twin.clear_plain(&rows) } else { 0 };
                assert_eq!((written.rows, written.deleted), (rows.len() as u64, deleted));
                history.twin.insert_plain(&rows);
            },
        );
    }

    fn delete(&mut self, writer: &Table) {
        let (mut range, is_aligned) = (self.range(), self.rng.random_bool(0.7));
        let mut splits = false;
        for end in [&mut range.start, &mut range.end] {
            let border = self.tier_at(*end).map_or(*end, |every| self.floor(*end, every));
            *end = if is_aligned { border } else { *end };
            splits |= *end != border;
        }
        let host = self.rng.random_bool(0.5).then_some("a");
        let streams = host.map_or(Filter::all(), |host| Filter::all().tag("host", [host]));
        let only = host.map(|host| ("host", vec![host.into()]));
        let gone = Question { from: Some(range.start), to: Some(range.end), only, ..Question::default() };
        self.change(
            || writer.delete(&streams, range),
            |history, deleted| match deleted {
                Err(error) => assert!(splits && error.kind() == ErrorKind::Decayed, "{error}"),
                Ok(deleted) => {
                    let sql = format!("DELETE FROM plain WHERE {}", gone.filter());
                    assert_eq!(deleted, history.twin.plain.execute(&sql, &[]).unwrap());
                    assert!(!splits || deleted == 0);
                }
            },
        );
    }

    /// Of the rows with points in some range, deletes those that are not up, or changes those that are.
    fn edit(&mut self, writer: &Table) {
        let (range, deletes) = (self.range(), self.rng.random_bool(0.3));
        let except = self.rolled.iter().map(|(times, _)| times.clone()).collect();
        let question = Question { from: Some(range.start), to: Some(range.end), except, ..Question::default() };
        let column = |name: &str| self.twin.columns.iter().position(|column| column.name == name).unwrap();
        let (up, bytes) = (column("up"), column("bytes"));
        let Ok(mut old) = self.twin.scan(writer, &question.selection(), Order::Any) else {
            return assert!(self.is_rolled(&range));
        };
        old.retain(|(_, values)| values[up] == Value::Bool(!deletes));
        let mut new = if deletes { Vec::new() } else { old.clone() };
        for (time, values) in &mut new {
            (*time, values[bytes]) = (Timestamp::from_micros(time.micros() + SECOND), Value::Int(5));
        }
        let sql = if deletes {
            format!("DELETE FROM plain WHERE NOT up AND {}", question.filter())
        } else {
            format!("UPDATE plain SET time = time + '1 s', bytes = 5 WHERE up AND {}", question.filter())
        };
        let mut spool = writer.spool().unwrap();
        self.twin.edit(&old, &new, &mut spool).unwrap();
        self.change(
            || writer.write(&mut spool).unwrap(),
            |history, _| assert_eq!(history.twin.plain.execute(&sql, &[]).unwrap(), old.len() as u64),
        );
    }

    fn roll_up(&mut self, writer: &Table) {
        let (mut range, every) = (self.range(), writer.window() * *[1, 6, 30].choose(&mut self.rng).unwrap());
        let first = self.floor(range.start, every);
        range.end = range.end.min(at("2025-01-01T00:00:00Z"));
        range = if self.rng.random_bool(0.3) { Timestamp::STORABLE.start } else { first }..self.floor(range.end, every);
        if !range.is_empty() {
            self.rolled.push((range.clone(), every));
            self.change(|| writer.roll_up(range.clone(), Some(every)).unwrap(), |_, rolled| assert_eq!(rolled, range));
        }
    }

    fn step(&mut self, may_decay: bool) {
        let writer = &self.writers.choose(&mut self.rng).unwrap().clone();
        match self.rng.random_range(0..30) {
            0..3 => self.change(|| writer.refresh_rollups().unwrap(), |_, ()| {}),
            3 => {
                let due = *[Due::All, Due::Ripe].choose(&mut self.rng).unwrap();
                self.change(|| writer.compact(due).unwrap(), |_, _| {});
            }
            4 => self.change(|| writer.maintain().unwrap(), |_, _| {}),
            5 | 6 => {
                let later = [
                    Column::field("small", Kind::Integer),
                    Column::tag("rack", Kind::SmallInt),
                    Column::field("ratio", Kind::Float4),
                ];
                if let Some(column) = later.iter().find(|column| !self.twin.columns.contains(column)) {
                    let add = || writer.add_columns(std::slice::from_ref(column)).unwrap();
                    self.change(add, |history, ()| history.twin.add_column(column));
                }
            }
            7 | 8 => {
                let has_small = self.twin.columns.iter().any(|column| column.name == "small");
                let some = STATISTICS.choose_multiple(&mut self.rng, 2).filter(|s| has_small || !s.contains("small"));
                let some: Vec<_> = some.map(|text| text.parse().unwrap()).collect();
                self.change(|| writer.add_statistics(&some).unwrap(), |_, ()| {});
            }
            9 | 10 => self.delete(writer),
            11 | 12 => self.edit(writer),
            13..16 if may_decay => self.roll_up(writer),
            _ => self.write(writer),
        }
    }

    /// Whether `result` agrees with the plaintext table, and leaves out only what has been downsampled.
    fn judge(&mut self, question: &Question, result: &Result<Answer>) -> Result<(), String> {
        let asked = question.from.unwrap_or(Timestamp::STORABLE.start)..question.to.unwrap_or(Timestamp::STORABLE.end);
        let may_lack = self.is_rolled(&asked) && !self.survives_decay(question);
        let answer = match result {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::Decayed && self.is_rolled(&asked) => {
                let is_narrow = question.from.is_some_and(|from| self.tier_at(from).is_some());
                return if may_lack || is_narrow || self.is_wild { Ok(()) } else { Err(error.to_string()) };
            }
            Err(error) => return Err(error.to_string()),
        };
        let noted = question.noted(&answer.notes);
        let is_gone = |times: &Range<Timestamp>| may_lack && self.tier_at(times.start).is_some();
        let is_near = |(asked, moved): (Option<Timestamp>, Option<Timestamp>)| {
            let step = |(asked, moved): (Timestamp, Timestamp)| (self.tier_at(asked), moved.micros() - asked.micros());
            asked.zip(moved).map(step).is_none_or(|(every, step)| step <= every.unwrap_or_default().as_micros() as i64)
        };
        if !noted.except.iter().all(is_gone)
            || ![(question.from, noted.from), (question.to, noted.to)].into_iter().all(is_near)
        {
            return Err(format!("{:?}", answer.notes));
        }
        self.twin.compare(&noted, answer).or_else(|difference| {
            let is_rounded = self.is_wild && self.is_rolled(&asked) && answer.notes.contains(&Note::Rounded);
            if is_rounded { Ok(()) } else { Err(format!("{difference}\n{:?}", answer.notes)) }
        })
    }

    /// Whether every tier has what it takes: plain statistics of numbers, by whole buckets.
    fn survives_decay(&self, question: &Question) -> bool {
        let is_kept = |(field, statistic): &(String, Statistic)| {
            !["up", "note"].contains(&field.as_str()) && ![Slope, Intercept, R2].contains(statistic)
        };
        let is_whole = |(width, _, zone): (&str, &str, &str)| {
            let divides = |width: Duration| {
                self.rolled.iter().all(|(_, every)| width.as_millis().is_multiple_of(every.as_millis()))
            };
            zone == "UTC" && parse_duration(width).is_ok_and(divides) && self.twin.table.window().as_secs() != 7
        };
        let is_plain = question.filtered.is_empty() && question.histograms.is_empty();
        is_plain && question.measures.iter().all(is_kept) && question.every.is_none_or(is_whole)
    }

    fn check_scan(&mut self, reader: &Table) {
        let order = *[Order::Any, Order::Ascending, Order::Descending, Order::Latest].choose(&mut self.rng).unwrap();
        let except = self.rolled.iter().map(|(times, _)| times.clone()).collect();
        let question = Question { except, ..self.question() };
        let rows = self.twin.scan(reader, &question.selection(), order).unwrap_or_else(|error| {
            assert_eq!(error.kind(), ErrorKind::Decayed, "{question:?}: {error}");
            Vec::new()
        });
        let verdict = self.twin.compare_rows(&question, order, &rows);
        verdict.unwrap_or_else(|difference| panic!("{question:?} {order:?}: {difference}"));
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
            let statistics = [Count, Sum, Avg, Variance, Stddev, VarPop, StddevPop, Min, Max, First, Last];
            let statistic = *statistics.choose(&mut self.rng).unwrap();
            let is_number = Sum.applies_to(field.kind);
            if statistic.applies_to(field.kind) && (is_number || ![First, Last].contains(&statistic)) {
                question.measures.push((field.name.clone(), statistic));
            }
        }
        // These may or may not have been declared.
        while self.rng.random_bool(0.4) {
            let text = STATISTICS.choose(&mut self.rng).unwrap();
            if text.contains("small") && fields.iter().all(|field| field.name != "small") {
                continue;
            }
            match text.parse().unwrap() {
                Declaration::Histogram(field, bins) => question.histograms.push((field, bins)),
                Declaration::Trend(field) => {
                    question.measures.extend([Slope, Intercept, R2].map(|s| (field.clone(), s)))
                }
                Declaration::Filter(field, _) => {
                    let statistics = [Count, Max, First, Sum, Variance];
                    let statistic = *statistics[..if field == "time" { 3 } else { 5 }].choose(&mut self.rng).unwrap();
                    question.filtered.push((field, statistic, text.split_once(", ").unwrap().1.trim_end_matches(')')));
                }
                _ => unreachable!(),
            }
        }
        question
    }
}

#[test]
fn random_histories_agree_with_a_plaintext_table() {
    let seeds = std::env::var("TIMECRYPT_SEEDS").unwrap_or_else(|_| "0..5".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let (mut read, mut from_tiers) = (ReadCounts::default(), 0);
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        println!("seed {seed}");
        let mut history = History::new(seed);
        // The audit at the end compares their envelopes with the rows.
        for (name, by) in [("each", r#"["host"]"#), ("all", "[]")].into_iter().take(seed as usize % 3) {
            let every = 4 * history.twin.table.window().as_secs();
            let policy = format!(r#"{{"name": "{name}", "table": "history", "by": {by}, "resolution": "{every}s"}}"#);
            history.twin.table.create_view(&policy.parse().unwrap()).unwrap();
        }
        for step in 0..60 {
            history.step(step >= 25);
            let reader = history.writers.choose(&mut history.rng).unwrap().clone();
            for _ in 0..3 {
                let question = history.question();
                let result = reader.query(&question.query());
                history.judge(&question, &result).unwrap_or_else(|difference| panic!("{question:?}:\n{difference}"));
                let Ok(answer) = result else { continue };
                read += answer.read;
                let is_old = |row: &AnswerRow| row.time.is_some_and(|time| history.tier_at(time).is_some());
                from_tiers +=
                    usize::from(question.noted(&answer.notes).except.is_empty() && answer.rows.iter().any(is_old));
            }
            history.check_scan(&reader);
        }

        history.twin.table.maintain().unwrap();
        history.twin.force_refresh();
        let whole =
            Question { by: vec!["host"], ..Question::of("bytes", &[Count, Sum, Variance, Min, Max, First, Last]) };
        assert_eq!(history.twin.check(&whole).notes, []);
        let live = timecrypt_testkit::text(
            &mut history.twin.store.owner.sql(),
            "SELECT records - tail_records || ' ' || records FROM timecrypt.tables",
        );
        let stored = history.twin.store_says(
            "SELECT (SELECT count(*) FROM $.digests) || ' ' \
             || count(*) + (SELECT count(*) - count(DISTINCT track) FROM $.slabs WHERE sheet = -1) \
             FROM (SELECT stream, chain, seq FROM $.chunks UNION SELECT stream, chain, seq FROM $.digests) AS records",
        );
        assert_eq!(live, stored, "dead records are deleted");
        assert_eq!(history.twin.store.owner.client().auditor("history").unwrap().audit(None).unwrap().faults, []);
        for (Range { start, end }, _) in history.rolled {
            let points = format!("SELECT count(*) FROM $.chunks WHERE time >= '{start}' AND time < '{end}'");
            assert_eq!(history.twin.store_says(&points), "0");
        }
    }
    let counts = [read.rollups, read.digests, read.extremes, read.summaries, read.chunks, from_tiers as u64];
    assert!(counts.iter().all(|&count| count > 0), "{counts:?}");
}
