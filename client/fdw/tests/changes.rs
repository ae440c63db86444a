//! UPDATE, DELETE and TRUNCATE. `TIMECRYPT_SEEDS=from..to` runs other random histories.

use crate::twin::{Twin, assert_fails};
use crate::writing::insert;
use postgres::SimpleQueryMessage;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use timecrypt::{Column, Kind, Timestamp, Value};
use timecrypt_testkit::text;

impl Twin {
    /// With two days of the streams `a` and `b`, every 5 minutes.
    fn with_rows() -> Self {
        let mut twin = Self::with_table();
        twin.on_both(&format!("{}; {}", insert("a", 0, 575), insert("b", 0, 575)));
        twin
    }

    /// Asserts that a statement returns the same rows and count from both tables, and gives the count.
    #[track_caller]
    fn change(&mut self, sql: &str) -> u64 {
        let [expected, actual] = ["plain", "encrypted"].map(|schema| {
            self.use_schema(schema);
            let (mut returned, mut count) = (Vec::new(), 0);
            for message in self.sql.simple_query(sql).unwrap_or_else(|error| panic!("in {schema}: {sql}: {error:?}")) {
                match message {
                    SimpleQueryMessage::Row(row) => {
                        returned.push(format!("{:?}", (0..row.len()).map(|at| row.get(at)).collect::<Vec<_>>()))
                    }
                    SimpleQueryMessage::CommandComplete(rows) => count = rows,
                    _ => {}
                }
            }
            returned.sort();
            (count, returned)
        });
        assert_eq!(actual, expected, "{sql}");
        actual.0
    }

    /// Makes the plaintext `t` an ordinary table, which lets an UPDATE move a row to any time.
    fn unpartitioned(mut self) -> Self {
        self.run("ALTER TABLE plain.t RENAME TO hyper; CREATE TABLE plain.t AS TABLE plain.hyper");
        self
    }
}

/// Reads `t` in each way that there is, and gives the number of its rows.
fn rows(twin: &mut Twin) -> usize {
    twin.agree("SELECT host, max(time) FROM t GROUP BY 1");
    twin.agree("SELECT time FROM t ORDER BY time DESC LIMIT 20");
    twin.agree("SELECT time_bucket('6 hours', time), host, count(*), sum(n), max(n) FROM t GROUP BY 1, 2");
    twin.agree("TABLE t")
}

#[test]
fn every_form_of_statement_agrees_before_and_after_commit() {
    let mut twin = Twin::with_rows().unpartitioned();
    twin.run("CREATE TABLE public.names AS VALUES ('a', 1), ('a', 1), ('c', 2)");
    let statements = [
        "UPDATE t SET n = -n WHERE n % 50 = 7",
        "UPDATE t SET time = time + interval '90 min', host = 'c' WHERE host = 'b' AND n < 30 RETURNING *",
        "UPDATE t SET host = NULL, n = NULL WHERE n = 100",
        "UPDATE t SET n = n + column2 FROM names WHERE host = column1 AND n BETWEEN 10 AND 19 RETURNING n",
        "DELETE FROM t USING names WHERE host = column1 AND n = 200 RETURNING t.*, column2",
        "DELETE FROM t x USING t y WHERE x.host = 'a' AND y.host = 'b' AND x.n = y.n AND y.n > 570",
        "DELETE FROM t WHERE n IN (SELECT max(n) FROM t GROUP BY host) AND host = 'b'",
        "DELETE FROM t WHERE time >= '2025-01-01 10:20Z' AND time < '2025-01-01 15:40Z' AND host <> 'b'",
        "DELETE FROM t WHERE time BETWEEN '2025-01-02 01:10Z' AND '2025-01-02 01:15Z'",
        "DELETE FROM t WHERE host IS NULL",
        "WITH gone AS (DELETE FROM t WHERE host = 'c' RETURNING *) INSERT INTO t SELECT time, 'a', n FROM gone",
        "WITH gone AS (DELETE FROM t WHERE time < '2025-01-01 02:00Z') INSERT INTO t VALUES ('2025-01-01Z', 'a', 1)",
        "WITH one AS (UPDATE t SET n = 401 WHERE n = 400) UPDATE t SET n = 400 WHERE n = 401",
    ];
    for in_one_transaction in [true, false] {
        twin.run(if in_one_transaction { "BEGIN" } else { "ROLLBACK" });
        assert_eq!(rows(&mut twin), 1152);
        for sql in statements {
            assert!(twin.change(sql) > 0 && rows(&mut twin) > 0, "{sql}");
        }
        assert_eq!(twin.change("DELETE FROM t WHERE host = 'nobody'"), 0);
        twin.on_both("TRUNCATE t");
        assert_eq!(rows(&mut twin), 0);
    }
    assert_eq!(text(&mut twin.gateway.store.owner.sql(), "SELECT records FROM timecrypt.tables"), "0");
}

#[test]
fn equal_rows_are_counted_and_similar_ones_told_apart() {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, x float8, y float4, price numeric, doc jsonb", "");
    let insert = "INSERT INTO t SELECT '2025-01-01Z', x, 'NaN', price, '{\"a\":1}'
                  FROM unnest('{0,-0,0,NULL}'::float8[]) x, unnest('{1.0,1.00}'::numeric[]) price";
    twin.on_both(&format!("{insert}; {insert}"));
    twin.run("BEGIN");
    twin.on_both(insert);
    assert_eq!(twin.change("DELETE FROM t WHERE x::text = '-0' AND price::text = '1.00'"), 3);
    for join in
        ["", "SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_material = off"]
    {
        twin.run(join);
        assert_eq!(twin.change("UPDATE t SET price = price + 1 FROM unnest('{0,0,0}'::float8[]) k WHERE x = k"), 15);
    }
    twin.run("COMMIT");
    assert_eq!(twin.agree("SELECT t::text FROM t"), 21);

    // Of equal rows, as many go as the condition lets through.
    twin.run("CREATE SEQUENCE public.turns");
    assert_eq!(twin.sql.execute("DELETE FROM t WHERE x IS NULL AND nextval('turns') <= 4", &[]).unwrap(), 4);
    assert_eq!(twin.text("SELECT count(*) FROM t WHERE x IS NULL"), "2");

    // Another client's JSON is not in PostgreSQL's form.
    let table = twin.gateway.store.owner.client().table("t").unwrap();
    let (mut spool, doc) = (timecrypt::Spool::new(&[Column::field("doc", Kind::Json)]).unwrap(), r#"{"z":1,"b":2}"#);
    spool.push(Timestamp::from_seconds(0), &[], &[doc.into()]).unwrap();
    table.write(&mut spool).unwrap();
    assert_eq!(twin.text("DELETE FROM t WHERE doc ? 'z' RETURNING doc"), r#"{"b": 2, "z": 1}"#);
    assert_eq!(twin.text("SELECT count(*) FROM t"), "17");
}

#[test]
fn constraints_hold_and_what_cannot_be_done_is_refused() {
    let mut twin = Twin::empty();
    twin.run("BEGIN");
    twin.create(
        "t",
        "time timestamptz, host text NOT NULL, n int CHECK (n < 900), twice int GENERATED ALWAYS AS (2 * n) STORED",
        "",
    );
    twin.on_both(&insert("a", 1, 100));
    assert_eq!(twin.change("UPDATE t SET n = n + 1 WHERE n > 90 RETURNING twice"), 10);
    assert_eq!(twin.change("DELETE FROM t WHERE time < '2025-01-01 00:30Z'"), 5);
    twin.run("COMMIT");
    twin.refuses("UPDATE t SET n = n * 10", "23514", "t_n_check");
    twin.refuses("UPDATE t SET host = NULL WHERE n = 50", "23502", "\"host\"");
    twin.refuses("UPDATE t SET time = NULL", "23502", "\"time\"");
    twin.refuses("UPDATE t SET time = 'infinity'", "22008", "years 1 to 9998");
    twin.refuses("DELETE FROM t WHERE ctid IN (SELECT ctid FROM t WHERE n = 50)", "0A000", "ctid");
    assert_eq!(twin.change("WITH one AS (UPDATE t SET n = 0 WHERE n = 50) UPDATE t SET n = n"), 95);
    twin.refuses("BEGIN; DELETE FROM t; PREPARE TRANSACTION 'p'", "0A000", "encrypted tables");
    assert_eq!(rows(&mut twin), 95);

    // A column that only the store knows must not be lost.
    let (table, note) = (twin.gateway.store.owner.client().table("t").unwrap(), [Column::field("note", Kind::Text)]);
    table.add_columns(&note).unwrap();
    let mut spool = timecrypt::Spool::new(&note).unwrap();
    for time in ["2030-01-01T00:10:00Z", "2030-01-01T00:20:00Z"] {
        spool.push(time.parse().unwrap(), &[], &[time.into()]).unwrap();
    }
    table.write(&mut spool).unwrap();
    twin.run("UPDATE t SET n = 1, host = 'b' WHERE time > '2030-01-01Z'");
    twin.run("DROP FOREIGN TABLE t; CREATE TABLE IF NOT EXISTS t (time timestamptz, host text, n int)");
    assert_eq!(twin.sql.execute("DELETE FROM t WHERE time < '2030-01-01 00:15Z'", &[]).unwrap(), 96);
    let mut scan = table.scan(&timecrypt::Selection::all(), &["note"], timecrypt::Order::Any).unwrap();
    assert_eq!(scan.next_row().unwrap().unwrap().field(0), Value::from("2030-01-01T00:20:00Z"));
    assert!(scan.next_row().unwrap().is_none());
}

#[test]
fn triggers_functions_and_cursors_see_what_they_would_in_a_plain_table() {
    let mut twin = Twin::with_rows().unpartitioned();
    twin.on_both(
        "CREATE TABLE IF NOT EXISTS public.seen (schema text, total bigint);
         CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             BEGIN INSERT INTO t VALUES (now(), 'undone', 5); PERFORM 1 / 0; EXCEPTION WHEN division_by_zero THEN END;
             INSERT INTO public.seen SELECT tg_table_schema, sum(n) FROM t;
             RETURN coalesce(NEW, OLD);
         END $$;
         CREATE TRIGGER early BEFORE UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION look();
         CREATE TRIGGER late AFTER UPDATE OR DELETE ON t FOR EACH STATEMENT EXECUTE FUNCTION look()",
    );
    twin.run("BEGIN; DECLARE early CURSOR FOR SELECT count(*) || ' ' || sum(n + 0) FROM t");
    assert_eq!(twin.change("UPDATE t SET n = n + 1000 WHERE n < 2"), 4);
    assert_eq!(twin.change("DELETE FROM t WHERE time = '2025-01-01 01:00Z'"), 2);
    assert_eq!(twin.text("FETCH early"), format!("1152 {}", 575 * 576));
    twin.run("COMMIT");
    assert_eq!(twin.agree("SELECT total FROM seen WHERE schema = current_schema"), 8);
    assert_eq!(rows(&mut twin), 1150);
}

#[test]
fn an_encrypted_partition_is_changed_through_its_parent() {
    let mut twin = Twin::with_rows().unpartitioned();
    for schema in ["plain", "encrypted"] {
        twin.run(&format!(
            "CREATE SCHEMA of_{schema};
             CREATE TABLE of_{schema}.whole (time timestamptz, host text, n int) PARTITION BY RANGE (n);
             CREATE TABLE of_{schema}.rest PARTITION OF of_{schema}.whole DEFAULT;
             ALTER TABLE of_{schema}.whole ATTACH PARTITION {schema}.t FOR VALUES FROM (0) TO (1000);
             INSERT INTO of_{schema}.whole VALUES ('2025-01-01Z', 'a', -4);
             UPDATE of_{schema}.whole SET n = n + 1 WHERE n < 20;
             UPDATE of_{schema}.whole SET n = -1 WHERE n = 30;
             DELETE FROM of_{schema}.whole WHERE n % 7 = 0;
             DELETE FROM of_{schema}.whole WHERE time > '2025-01-02Z'"
        ));
    }
    assert_eq!(twin.listed("TABLE of_encrypted.rest ORDER BY 2, 3"), twin.listed("TABLE of_plain.rest ORDER BY 2, 3"));
    twin.refuses("DELETE FROM of_encrypted.whole WHERE ctid = '(0,1)'", "0A000", "ctid");
    assert_eq!(rows(&mut twin), 494);
}

#[test]
fn a_range_is_deleted_without_its_rows() {
    let mut twin = Twin::with_rows();
    let sql = "DELETE FROM t WHERE time >= '2025-01-01 03:00Z' AND time < '2025-01-02Z' AND host LIKE 'a%'";
    assert!(twin.explain("VERBOSE", sql).contains("Deletes: a range"));
    assert!(twin.explain("VERBOSE", &format!("{sql} AND n > 0")).contains("Reads: rows"));
    let mut store = twin.gateway.store.database.admin();
    store.batch_execute("DELETE FROM tc_t.chunks WHERE time >= '2025-01-01 03:00Z' AND time < '2025-01-02Z'").unwrap();
    twin.run("BEGIN");
    assert_eq!(twin.change(sql), 21 * 12);
    assert_eq!(twin.change("DELETE FROM t WHERE time >= '2025-01-01 03:00Z' AND time < '2025-01-02Z'"), 21 * 12);
    assert_eq!(twin.count("SELECT sum(n) FROM t", "Chunks Read"), 0);
    twin.run("COMMIT");
    assert_eq!(rows(&mut twin), 2 * 27 * 12);
}

#[test]
fn only_a_change_of_the_same_row_conflicts() {
    let mut twin = Twin::with_rows().unpartitioned();
    twin.on_both("INSERT INTO t SELECT '2025-01-01 20:01Z', 'a', n FROM generate_series(9001, 9004) n");
    twin.run("CREATE TABLE u (time timestamptz); SELECT timecrypt.maintain('t')");
    let (mut other, mut commits) = (twin.far(), 0);
    let (range, compact) = ("time < '2025-01-01 03:00Z'", "SELECT timecrypt.maintain('encrypted.t')");
    let cases: [(&str, &str, bool); _] = [
        ("UPDATE t SET n = -n WHERE n = 30", "UPDATE t SET n = -n WHERE n IN (23, 31)", false),
        ("UPDATE t SET n = 0 WHERE n = 570", &insert("a", 571, 580), false),
        ("UPDATE t SET n = 0 WHERE n = 578", compact, false),
        ("UPDATE t SET n = 0 WHERE n = 50", "DELETE FROM t WHERE n = 51", false),
        ("DELETE FROM t WHERE n = 60", &insert("a", 60, 61), false),
        ("UPDATE t SET n = 0 WHERE n = 9001", "UPDATE t SET n = 1 WHERE n = 9002", false),
        ("UPDATE t SET n = n + 1 WHERE n = 90; UPDATE t SET n = 0 WHERE n = 91", "DELETE FROM t WHERE n = 92", false),
        (
            "SAVEPOINT s; DELETE FROM t WHERE n = 99; ROLLBACK TO s; DELETE FROM t WHERE n = 98",
            "DELETE FROM t WHERE n = 99",
            false,
        ),
        ("DELETE FROM t WHERE time >= '2025-01-02 20:10Z'", &insert("a", 529, 590), false),
        (
            "DELETE FROM t WHERE time >= '2025-01-02 19:00Z'",
            &format!("{}; COMMIT; {compact}", insert("a", 591, 595)),
            false,
        ),
        ("UPDATE t SET n = n + 1 WHERE n = 40", "UPDATE t SET n = n + 2000 WHERE n = 40", true),
        ("UPDATE t SET n = n + 10 WHERE n > 9000", "UPDATE t SET n = 20 WHERE n = 9004", true),
        ("UPDATE t SET n = -n WHERE n = 70", "DELETE FROM t WHERE n = 70", true),
        ("DELETE FROM t WHERE time = '2025-01-01 06:40Z'", "UPDATE t SET n = 0 WHERE n = 80", true),
        (&format!("DELETE FROM t WHERE {range}"), "UPDATE t SET n = 7 WHERE n = 5", true),
        ("UPDATE t SET n = 0 WHERE n = 1", &format!("DELETE FROM t WHERE {range}"), true),
    ];
    for (ours, theirs, conflicts) in cases {
        println!("{ours} beside {theirs}");
        twin.run(&format!("BEGIN; INSERT INTO u VALUES (now()); {ours}"));
        if !conflicts {
            twin.run(&ours.replace(" t ", " plain.t "));
        }
        other.batch_execute(theirs).unwrap();
        other.batch_execute(&theirs.replace(" t ", " plain.t ")).unwrap();
        if conflicts {
            twin.refuses("COMMIT", "40001", "concurrent");
        } else {
            twin.run("COMMIT");
            commits += 1;
        }
        assert!(rows(&mut twin) > 900);
        assert_eq!(twin.text("SELECT count(*) FROM u"), commits.to_string());
    }

    // A later statement sees the new row, in a window that the transaction has changed.
    for later in [
        "UPDATE t SET n = -n WHERE n = 201",
        "DELETE FROM t WHERE time BETWEEN '2025-01-01 16:00Z' AND '2025-01-01 18:00Z'",
    ] {
        twin.run("BEGIN; UPDATE t SET n = n WHERE n = 200");
        for table in [" t ", " plain.t "] {
            other.batch_execute(&insert("a", 201, 201).replace(" t ", table)).unwrap();
        }
        rows(&mut twin);
        twin.change(later);
        twin.run("COMMIT");
        rows(&mut twin);
    }
    twin.run("BEGIN; UPDATE t SET n = n WHERE n = 250");
    other.batch_execute(compact).unwrap();
    twin.run("SELECT count(*) FROM t; COMMIT");

    twin.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM t");
    other.batch_execute("DELETE FROM t WHERE n = 300").unwrap();
    assert_eq!(twin.sql.execute("UPDATE t SET n = -1 WHERE n = 300", &[]).unwrap(), 2);
    assert_fails(twin.sql.batch_execute("COMMIT"), "40001", "concurrent");
    assert_eq!(twin.text("SELECT count(*) FROM t WHERE n IN (-1, 300)"), "0");
}

#[test]
fn no_change_fails_beside_a_feed_and_its_compaction() {
    let mut twin = Twin::with_table().unpartitioned();
    let row = |n: u32| format!("INSERT INTO t VALUES (timestamptz '2025-01-01Z' + interval '{n} s', 'a', {n})");
    twin.on_both(&(0..90).map(row).collect::<Vec<_>>().join(";"));
    let on_both = |sql: &mut postgres::Client, statement: String| {
        sql.batch_execute(&format!("{statement}; {}", statement.replace(" t ", " plain.t "))).unwrap()
    };
    let [mut feed, mut upkeep, one, two] = [(); 4].map(|()| twin.gateway.sql());
    std::thread::scope(|scope| {
        let feeding = scope.spawn(move || (1000..1100).for_each(|n| on_both(&mut feed, row(n))));
        for (first, mut sql) in [(0, one), (1, two)] {
            scope.spawn(move || {
                for n in (first..60).step_by(2) {
                    let change = if n % 3 == 0 { "DELETE FROM t " } else { "UPDATE t SET n = -n " };
                    on_both(&mut sql, format!("{change} WHERE n = {n}"));
                }
            });
        }
        while !feeding.is_finished() {
            upkeep.batch_execute("SELECT timecrypt.maintain('t')").unwrap();
        }
    });
    assert_eq!(rows(&mut twin), 170);
}

#[test]
fn sessions_that_retry_lose_no_update() {
    let mut twin = Twin::with_table();
    twin.run(&insert("a", 0, 0));
    std::thread::scope(|scope| {
        for mut sql in [(); 3].map(|()| twin.gateway.sql()) {
            scope.spawn(move || {
                for _ in 0..8 {
                    while let Err(error) = sql.batch_execute("UPDATE t SET n = n + 1") {
                        assert_fails(Err::<(), _>(error), "40001", "concurrent");
                    }
                }
            });
        }
    });
    assert_eq!(twin.text("SELECT string_agg(n::text, ' ') FROM t"), "24");
}

#[test]
fn a_large_update_needs_less_memory_than_its_rows() {
    const ROWS: usize = 200_000;
    let mut twin = Twin::empty();
    twin.run(&format!(
        "CREATE TABLE t (time timestamptz, n int, note text) WITH (timecrypt.tags = '');
         INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '5 s', n, repeat('x', 2000) FROM generate_series(1, {ROWS}) n"
    ));
    assert_eq!(twin.sql.execute("UPDATE t SET n = -n WHERE n % 10 > 0", &[]).unwrap(), ROWS as u64 / 10 * 9);
    let expected = format!("SELECT sum(CASE WHEN n % 10 > 0 THEN -n ELSE n END) FROM generate_series(1, {ROWS}) n");
    assert_eq!(twin.text("SELECT sum(n) FROM t"), twin.text(&expected));

    let peak = twin.peak_kilobytes();
    assert!(peak < 2 * ROWS, "{peak} kB");
}

/// A condition on rows.
fn condition(random: &mut StdRng) -> String {
    let time = |minutes: u32| format!("timestamptz '2025-01-01Z' + interval '{minutes} min'");
    let (step, host) = (*[7, 60].choose(random).unwrap(), ["a", "b", "c"].choose(random).unwrap());
    let (start, length) = (random.random_range(0..1500) / step * step, random.random_range(0..400) / step * step);
    let range = format!("time >= {} AND time < {}", time(start), time(start + length));
    match random.random_range(0..6) {
        0 => range,
        1 | 2 => format!("{range} AND host = '{host}'"),
        3 => format!("{range} AND n % 3 = 0"),
        4 => format!("n % 23 = {}", random.random_range(0..23)),
        _ => format!("host = '{host}' AND n = {}", random.random_range(0..300)),
    }
}

#[test]
fn random_histories_agree_with_the_plaintext_twin() {
    let seeds = std::env::var("TIMECRYPT_SEEDS").unwrap_or_else(|_| "0..4".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let (mut twin, mut changed) = (Twin::with_table().unpartitioned(), 0);
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        let random = &mut StdRng::seed_from_u64(seed);
        twin.on_both(&format!("TRUNCATE t; {}; {}", insert("a", 0, 300), insert("b", 100, 200)));
        twin.run("BEGIN; SAVEPOINT s");
        for _ in 0..60 {
            let sql = match random.random_range(0..20) {
                0..4 => {
                    let first = random.random_range(0..300);
                    insert(["a", "b", "c"].choose(random).unwrap(), first, first + random.random_range(0..90))
                }
                4..9 => {
                    let sets = ["n = n + 1", "n = n", "host = 'c'", "time = time + interval '47 min', n = n % 5"];
                    format!("UPDATE t SET {} WHERE {}", sets.choose(random).unwrap(), condition(random))
                }
                9..14 => format!("DELETE FROM t WHERE {}", condition(random)),
                14 => "SAVEPOINT s".into(),
                15 => "RELEASE s; SAVEPOINT s".into(),
                16 => "ROLLBACK TO s".into(),
                17 => "COMMIT; SELECT timecrypt.maintain('encrypted.t'); BEGIN; SAVEPOINT s".into(),
                _ => "COMMIT; BEGIN; SAVEPOINT s".into(),
            };
            println!("seed {seed}: {sql}");
            if sql.ends_with(" s") {
                sql.split(';').for_each(|statement| twin.run(statement));
            } else {
                changed += twin.change(&sql);
            }
            twin.agree(&format!("SELECT host, count(*), sum(n), min(n) FROM t WHERE {} GROUP BY 1", condition(random)));
            rows(&mut twin);
        }
        twin.run("COMMIT");
        twin.agree("TABLE t");
    }
    assert!(changed > 0);
}
