//! Tables that exist twice: in the schema `encrypted`, and as hypertables in the schema `plain`.

use postgres::types::Type;
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::{TextRows, text_rows, try_text_rows};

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
        let gateway = Gateway::new();
        let mut sql = gateway.sql();
        sql.batch_execute("CREATE SCHEMA plain").unwrap();
        Self { sql, gateway }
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

    pub fn run(&mut self, sql: &str) {
        self.sql.batch_execute(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"));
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

    pub fn explain(&mut self, options: &str, sql: &str) -> String {
        text_rows(&mut self.sql, &format!("EXPLAIN ({options}) {sql}"))
            .into_iter()
            .flatten()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// A figure of EXPLAIN ANALYZE.
    pub fn count(&mut self, sql: &str, label: &str) -> u64 {
        let plan = self.explain("ANALYZE", sql);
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
