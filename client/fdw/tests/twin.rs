//! Tables that exist twice: in the schema `encrypted`, and as hypertables in the schema `plain`.

use postgres::types::Type;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::proxy::Proxy;
use timecrypt_testkit::{TextRows, text, text_rows, try_text_rows};

/// How a query reads its encrypted table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reads {
    Statistics,
    Rows,
    Sorted,
    Edges,
}

pub struct Twin {
    pub sql: postgres::Client,
    pub gateway: Gateway,
    _shares_cluster: Option<RwLockReadGuard<'static, ()>>,
}

/// A test that changes a setting of the whole gateway cluster holds this for writing.
pub static CLUSTER: RwLock<()> = RwLock::new(());

/// Asserts that `result` is an error with this SQLSTATE, whose message, detail or hint has `mention`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, postgres::Error>, state: &str, mention: &str) {
    let error = result.err().unwrap_or_else(|| panic!("no error {state} with {mention:?}"));
    let error = error.as_db_error().unwrap_or_else(|| panic!("{error:?}"));
    assert!(error.code().code() == state && error.to_string().contains(mention), "{:?}: {error}", error.code());
}

/// Asks until the answer is yes.
#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let pause = |_: &u32| std::thread::sleep(std::time::Duration::from_millis(50));
    assert!((0..2400).inspect(pause).any(|_| holds()), "it did not happen");
}

/// Three weeks around a 23-hour day and a few days around a 25-hour day, with gaps, NULLs, a NaN,
/// equal times and a stream without tags. Some rows come late, some are in the tail, and the
/// rollups are stale.
const CPU: &str = "
    SELECT setseed(0.5);
    CREATE TABLE plain.source AS
    SELECT t + (h || ' seconds')::interval AS time, nullif('host_' || h, 'host_4') AS host, (ARRAY['eu', 'us'])[1 + h % 2] AS region,
           CASE WHEN random() < 0.9 THEN round((100 * random())::numeric, 2)::float8 END AS usage, random() * 1e-3 AS tiny,
           (random() * 9e18)::bigint AS bytes, (random() * 100)::int AS procs, random()::float4 AS ratio,
           CASE WHEN random() < 0.5 THEN round((random() * 50)::numeric, 2) END AS price, random() < 0.5 AS up,
           CASE WHEN random() < 0.2 THEN 'note ' || h END AS note
    FROM generate_series(0, 4) h, (
        SELECT generate_series('2024-03-20Z'::timestamptz, '2024-04-10Z', '11 min') UNION ALL
        SELECT generate_series('2024-10-25Z'::timestamptz, '2024-10-29Z', '7 min')) AS times(t)
    WHERE NOT (h = 3 AND t > '2024-03-25Z' AND t < '2024-04-02Z') AND NOT (h = 2 AND t > '2024-10-27Z');
    UPDATE plain.source SET usage = 'NaN' WHERE host = 'host_1' AND time = '2024-04-05 00:06:01Z';
    INSERT INTO plain.source SELECT * FROM plain.source WHERE host = 'host_0' AND time < '2024-03-20 03:00Z'";

impl Twin {
    pub fn empty() -> Self {
        let guard = CLUSTER.read().unwrap_or_else(PoisonError::into_inner);
        Self { _shares_cluster: Some(guard), ..Self::unguarded() }
    }

    /// For a caller that holds [`CLUSTER`].
    pub fn unguarded() -> Self {
        let gateway = Gateway::new();
        let mut sql = gateway.sql();
        sql.batch_execute("CREATE SCHEMA plain").unwrap();
        Self { sql, gateway, _shares_cluster: None }
    }

    /// With the empty table `t`.
    pub fn with_table() -> Self {
        let mut twin = Self::empty();
        twin.create("t", "time timestamptz, host text, n int", "");
        twin
    }

    /// Sends the gateway's traffic to the store through a proxy.
    pub fn proxy(&self) -> Proxy {
        let proxy = Proxy::to(&self.gateway.store.owner.url);
        let (_, port) = proxy.address().settings().into_iter().find(|(key, _)| key == "port").unwrap();
        self.gateway
            .database
            .admin()
            .batch_execute(&format!("ALTER SERVER store OPTIONS (SET port '{port}')"))
            .unwrap();
        proxy
    }

    /// The store's tables and their columns, as another client sees them: `t(time, #tag, field)`.
    pub fn stored(&self) -> String {
        let user = self.gateway.store.owner.on_new_machine();
        let client = user.client();
        let describe = |listing: timecrypt::Listing| {
            let mark = |role| if role == timecrypt::Role::Tag { "#" } else { "" };
            let columns = client.table(&listing.name).unwrap().columns();
            let names: Vec<_> = columns.iter().map(|column| format!("{}{}", mark(column.role), column.name)).collect();
            format!("{}({})", listing.name, names.join(", "))
        };
        client.tables().unwrap().into_iter().map(describe).collect::<Vec<_>>().join(" ")
    }

    pub fn text(&mut self, sql: &str) -> String {
        text(&mut self.sql, sql)
    }

    #[track_caller]
    pub fn refuses(&mut self, sql: &str, state: &str, mention: &str) {
        println!("{sql}");
        assert_fails(self.sql.batch_execute(sql), state, mention);
    }

    pub fn create(&mut self, name: &str, columns: &str, options: &str) {
        self.run(&format!("CREATE TABLE encrypted.{name} ({columns}) {options}"));
        self.run(&format!("CREATE TABLE plain.{name} ({columns}); SELECT create_hypertable('plain.{name}', 'time')"));
    }

    /// With `cpu`, and with `net`, whose time is a `timestamp` and whose tag is an integer.
    pub fn with_metrics() -> Self {
        let mut twin = Self::empty();
        twin.run(CPU);
        let columns = "time timestamptz NOT NULL, host text, region varchar(8), usage float8, tiny float8, bytes bigint, \
                       procs int, ratio float4, price numeric(6, 2), up boolean, note text";
        twin.create("cpu", columns, "WITH (timecrypt.tags = 'host, region')");
        let (late, tail) = ("time BETWEEN '2024-03-27Z' AND '2024-03-28 10:30Z'", "time > '2024-10-28 23:00Z'");
        twin.on_both(&format!("INSERT INTO cpu SELECT * FROM plain.source WHERE NOT ({late} OR {tail})"));
        twin.run("SELECT timecrypt.maintain('encrypted.cpu')");
        twin.on_both(&format!("INSERT INTO cpu SELECT * FROM plain.source WHERE {late}"));
        twin.on_both(&format!("INSERT INTO cpu SELECT * FROM plain.source WHERE {tail}"));

        twin.create(
            "net",
            "time timestamp, port int, sent bigint, info jsonb",
            "WITH (timecrypt.tags = 'port', timecrypt.window = '10m')",
        );
        twin.on_both("INSERT INTO net SELECT time AT TIME ZONE 'UTC', procs % 2, procs, jsonb_build_object('up', up) FROM plain.source WHERE host = 'host_1'");
        twin.run("CREATE TABLE public.hosts AS SELECT 'host_' || n AS name, n AS rack FROM generate_series(0, 5) n");
        twin
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        if let Err(error) = self.sql.batch_execute(sql) {
            panic!("{sql}: {error:?}");
        }
    }

    pub fn use_schema(&mut self, schema: &str) {
        self.run(&format!("SET search_path = {schema}, public"));
    }

    pub fn on_both(&mut self, sql: &str) {
        for schema in ["plain", "encrypted"] {
            self.use_schema(schema);
            self.run(sql);
        }
    }

    pub fn session(&self, schema: &str) -> postgres::Client {
        let mut sql = self.gateway.sql();
        sql.batch_execute(&format!("SET search_path = {schema}, public")).unwrap();
        sql
    }

    /// A session with other tables for the same rows, which shares no lock with these, as another gateway's would not.
    pub fn far(&self) -> postgres::Client {
        let mut sql = self.session("far");
        sql.batch_execute("CREATE SCHEMA far; IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO far").unwrap();
        sql
    }

    /// Runs statements in a new session for each schema, and asserts that both give the same rows, in any order. A
    /// statement ends with its line. It must succeed, or fail with the SQLSTATE in a comment after it.
    #[track_caller]
    pub fn script(&self, script: &str) {
        let (mut sessions, mut statement) = (["plain", "encrypted"].map(|schema| self.session(schema)), String::new());
        for line in script.lines() {
            let (line, state) = line.split_once(" -- ").map_or((line, None), |(line, state)| (line, Some(state)));
            statement = format!("{statement}\n{line}");
            if !line.ends_with(';') {
                continue;
            }
            let [expected, actual] = sessions.each_mut().map(|sql| {
                let mut rows = try_text_rows(sql, &statement).inspect_err(|error| println!("{error:?}"));
                rows.iter_mut().for_each(|rows| rows.sort());
                rows.map_err(|error| error.code().unwrap().code().to_owned())
            });
            assert_eq!(expected.as_ref().err().map(String::as_str), state, "in plaintext: {statement}");
            assert_eq!(actual, expected, "{statement}");
            statement.clear();
        }
        assert_eq!(statement, "");
    }

    pub fn explain(&mut self, options: &str, sql: &str) -> String {
        text_rows(&mut self.sql, &format!("EXPLAIN ({options}) {sql}"))
            .into_iter()
            .flatten()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// The most memory that this session's backend has had.
    pub fn peak_kilobytes(&mut self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.text("SELECT pg_backend_pid()")));
        let status = status.unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        peak.unwrap().parse().unwrap()
    }

    /// A figure of EXPLAIN ANALYZE, without the cache.
    pub fn count(&mut self, sql: &str, label: &str) -> u64 {
        self.run("SET timecrypt.cache_size = 0");
        let plan = self.explain("ANALYZE", sql);
        self.run("RESET timecrypt.cache_size");
        plan.lines()
            .filter_map(|line| line.trim().strip_prefix(label)?.strip_prefix(": ")?.parse().ok())
            .reduce(|a: u64, b| a + b)
            .expect(&plan)
    }

    pub fn reads(&mut self, sql: &str) -> Option<Reads> {
        let plan = self.explain("VERBOSE", sql);
        let kinds = [
            ("statistics", Reads::Statistics),
            ("rows by time", Reads::Sorted),
            ("the ", Reads::Edges),
            ("rows", Reads::Rows),
        ];
        kinds.into_iter().find(|(words, _)| plan.contains(&format!("Reads: {words}"))).map(|(_, reads)| reads)
    }

    fn answer(&mut self, schema: &str, sql: &str) -> (Vec<Type>, TextRows) {
        self.use_schema(schema);
        let rows = try_text_rows(&mut self.sql, sql).unwrap_or_else(|error| panic!("in {schema}: {sql}: {error:?}"));
        (self.sql.prepare(sql).unwrap().columns().iter().map(|column| column.type_().clone()).collect(), rows)
    }

    /// Asserts that both tables give the same types and rows, and gives their number. Floats may
    /// differ as far as the order of summing can make them.
    pub fn agree(&mut self, sql: &str) -> usize {
        let ((types, mut expected), (actual_types, mut actual)) =
            (self.answer("plain", sql), self.answer("encrypted", sql));
        assert_eq!(actual_types, types, "{sql}");
        let tolerance = |column: usize| {
            [(Type::FLOAT8, 1e-9), (Type::FLOAT4, 1e-4)]
                .into_iter()
                .find(|(kind, _)| *kind == types[column])
                .map(|(_, t)| t)
        };
        if !sql.contains("ORDER BY") {
            let exact = |row: &Vec<Option<String>>| -> Vec<_> {
                row.iter()
                    .enumerate()
                    .filter(|(at, _)| tolerance(*at).is_none())
                    .map(|(_, cell)| cell.clone())
                    .collect()
            };
            [&mut expected, &mut actual]
                .into_iter()
                .for_each(|rows| rows.sort_by_cached_key(|row| (exact(row), row.clone())));
        }
        assert_eq!(actual.len(), expected.len(), "{sql}");
        for (actual, expected) in actual.iter().zip(&expected) {
            let agrees = |(column, (a, b)): (usize, (&Option<String>, &Option<String>))| {
                let number = |cell: &Option<String>| cell.as_ref()?.parse::<f64>().ok();
                a == b
                    || tolerance(column)
                        .zip(number(a).zip(number(b)))
                        .is_some_and(|(tolerance, (a, b))| (a - b).abs() <= tolerance * b.abs() + 1e-18)
            };
            assert!(
                actual.iter().zip(expected).enumerate().all(agrees),
                "{sql}\n  gives {actual:?}\n  not   {expected:?}"
            );
        }
        actual.len()
    }
}
