//! A small table "t" that most tests use, and ways to meddle with its store.

use crate::twin::{Question, Row, Twin, at};
use timecrypt::Statistic::*;
use timecrypt::*;
use timecrypt_testkit::proxy::Proxy;

const RELATIONS: [&str; 10] =
    ["directory", "tokens", "heads", "batches", "pieces", "chunks", "digests", "nodes", "tracks", "slabs"];

pub fn spec() -> TableSpec {
    let columns = [
        Column::time("time"),
        Column::tag("host", Kind::Text),
        Column::field("load", Kind::Float8),
        Column::field("bytes", Kind::BigInt),
    ];
    TableSpec::new("t", columns)
}

pub fn minute(minutes: i64) -> Timestamp {
    Timestamp::from_micros(at("2024-03-01T00:00:00Z").micros() + minutes * 60_000_000)
}

pub fn row(host: &str, minutes: i64, value: i64) -> Row {
    (minute(minutes), vec![host.to_owned().into(), Value::Float(value as f64 / 4.0), value.into()])
}

/// A row at each of these minutes, with a value that follows from the minute and the host.
pub fn rows(host: &str, minutes: impl IntoIterator<Item = i64>) -> Vec<Row> {
    minutes.into_iter().map(|n| row(host, n, n * n % 1009 + i64::from(host.as_bytes()[0]))).collect()
}

pub fn totals() -> Question {
    Question { by: vec!["host"], ..Question::of("bytes", &[Count, Sum]) }
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// What a reader makes of the table: the answer to each of some questions, and each of some scans.
pub type Reading = Vec<Result<String>>;

impl Twin {
    /// Two streams over four days: each with rollups, a second chain that they lack, and a tail.
    pub fn eventful() -> Self {
        let mut twin = Self::new(spec());
        let both = |minutes: &[i64]| [rows("a", minutes.to_vec()), rows("b", minutes.to_vec())].concat();
        twin.write(&both(&(0..96 * 60).step_by(20).collect::<Vec<_>>()));
        twin.table.refresh_rollups().unwrap();
        twin.write(&both(&[1501, 1502, 1700, 4000]));
        twin.write_to_tail(&both(&[5800, 5801, 5900]));
        twin
    }

    pub fn write_to_tail(&mut self, rows: &[Row]) {
        let _turns = self.take_all_tracks();
        self.feed(rows);
    }

    /// While these are held, the owner's small writes go to tails.
    pub fn take_all_tracks(&self) -> Vec<std::fs::File> {
        let folder = self.store.owner.home().join("turns");
        std::fs::create_dir_all(&folder).unwrap();
        let take = |index: u8| {
            std::fs::File::create(folder.join(index.to_string())).and_then(|file| file.lock().map(|()| file))
        };
        (0..64).map(|index| take(index).unwrap()).collect()
    }

    /// Checks the sums and every row.
    pub fn check_all(&mut self) {
        self.check(&totals());
        self.check_scan(&self.table.clone(), &Question::default(), Order::Ascending);
    }

    /// Between them, they read every kind of row that the store has.
    fn questions() -> [Question; 5] {
        let moments = || Question { by: vec!["host"], ..Question::of("load", &[Count, Avg, Variance]) };
        let (from, to) = (Some(minute(10 * 60 + 30)), Some(minute(50 * 60 + 10)));
        let (hourly, daily) = (Some(("1h", "1 h", "UTC")), Some(("1d", "1 day", "UTC")));
        let mut two_fields = Question { every: daily, ..moments() };
        two_fields.measures.push(("bytes".into(), Sum));
        [
            moments(),
            two_fields,
            Question { every: hourly, from, to, ..moments() },
            Question { every: daily, from, ..Question::of("load", &[Min, Max, Sum]) },
            Question { from: Some(minute(12 * 60)), to: Some(minute(13 * 60)), ..moments() },
        ]
    }

    pub fn read(&self, table: &Table) -> Reading {
        let questions = Self::questions();
        let answers = questions.iter().map(|question| Ok(format!("{:?}", table.query(&question.query())?.rows)));
        let scans = [(0, Order::Any), (2, Order::Ascending), (2, Order::Latest)].into_iter().map(|(index, order)| {
            let mut rows = self.scan(table, &questions[index].selection(), order)?;
            rows.sort();
            Ok(format!("{rows:?}"))
        });
        answers.chain(scans).collect()
    }

    /// The reading of a store that nobody has meddled with, checked against the plaintext table.
    pub fn truth(&mut self) -> Vec<String> {
        Self::questions().iter().for_each(|question| drop(self.check(question)));
        self.check_all();
        self.read(&self.table).into_iter().map(Result::unwrap).collect()
    }

    /// The table by way of a proxy, for the same home.
    pub fn behind_proxy(&self) -> (Proxy, Table) {
        let proxy = Proxy::to(&self.store.owner.url);
        let client = Client::new(Home::open(self.store.owner.home()).unwrap(), proxy.address());
        (proxy, client.table("t").unwrap())
    }

    /// Plain SQL on the store as its superuser, with `$` for the table's schema.
    pub fn store_does(&mut self, sql: &str) {
        self.collect_garbage();
        self.plain.batch_execute(&sql.replace('$', "tc_t")).unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    }

    /// The tables behind the rollups, finest first. A stock store has none.
    pub fn rollup_tables(&mut self) -> Vec<String> {
        let table = |level| {
            self.store_says(&format!(
                "SELECT coalesce(max(materialization_hypertable_schema || '.' || materialization_hypertable_name), \
                 '$.rollup_{level}') FROM timescaledb_information.continuous_aggregates WHERE view_name = 'rollup_{level}'"
            ))
        };
        [1, 2].into_iter().filter(|_| !timecrypt_testkit::is_stock()).map(table).collect()
    }

    fn relations(&mut self) -> Vec<(String, String)> {
        let rollups = ["rollup_1", "rollup_2"].map(String::from).into_iter().zip(self.rollup_tables());
        RELATIONS.iter().map(|&name| (name.to_owned(), format!("$.{name}"))).chain(rollups).collect()
    }

    /// Copies each relation to a temporary table such as `name_heads`.
    pub fn save(&mut self, name: &str) {
        if timecrypt_testkit::has_shards() {
            // A hostile shard can hold a record twice.
            self.store_does(
                "SELECT timecrypt._on_shard(shard, format('ALTER TABLE timecrypt_records.%s DROP CONSTRAINT IF EXISTS %s_pkey',
                        remote, remote))
                 FROM timecrypt.sharded, unnest('{chunks_,digests_}'::text[]) AS relation, timecrypt._partitions(relation || name)",
            );
        }
        for (short, relation) in self.relations() {
            self.store_does(&format!("CREATE TEMP TABLE {name}_{short} AS TABLE {relation}"));
        }
    }

    pub fn restore(&mut self, name: &str) {
        let restore =
            |(short, relation)| format!("DELETE FROM {relation}; INSERT INTO {relation} TABLE {name}_{short};");
        let sql: String = self.relations().into_iter().map(restore).collect();
        self.store_does(&sql);
    }

    pub fn restore_only(&mut self, name: &str, relations: &[&str]) {
        relations
            .iter()
            .for_each(|of| self.store_does(&format!("DELETE FROM $.{of}; INSERT INTO $.{of} TABLE {name}_{of}")));
    }

    /// A stream's id as an SQL literal.
    pub fn stream(&self, host: &str) -> String {
        format!(
            "'{}'::uuid",
            self.table.streams().iter().find(|stream| *stream.tag("host") == host.into()).unwrap().id()
        )
    }
}

/// Fails unless each result is the truth or did not verify. Gives the number that did not.
pub fn refusals(what: &str, reading: Reading, truth: &[String]) -> usize {
    let is_refused = |(result, truth): &(Result<String>, &String)| match result {
        Ok(answer) => {
            assert!(answer == *truth, "{what}: a wrong answer:\n{answer:.600}\nfor\n{truth:.600}");
            false
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Unverified, "{what}: {error}");
            true
        }
    };
    reading.into_iter().zip(truth).filter(is_refused).count()
}
