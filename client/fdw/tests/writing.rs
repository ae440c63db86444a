//! INSERT and COPY, transactions, and the tail.

use crate::twin::{CLUSTER, Twin, assert_fails, wait_until};
use std::io::Write;
use timecrypt::{Query, Selection, Statistic, Value};
use timecrypt_testkit::text;

/// One of each way to read.
const READS: [&str; 5] = [
    "SELECT * FROM t",
    "SELECT time_bucket('1 day', time), host, count(*), sum(n), max(n) FROM t GROUP BY 1, 2",
    "SELECT time, n FROM t ORDER BY time DESC LIMIT 3",
    "SELECT DISTINCT ON (host) * FROM t ORDER BY host, time DESC",
    "SELECT count(*), min(time) FROM t WHERE host = 'b'",
];

/// Inserts rows with these numbers, each at a time of its own.
pub fn insert(host: &str, from: u32, to: u32) -> String {
    format!(
        "INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '5 min', '{host}', n FROM generate_series({from}, {to}) n"
    )
}

pub fn rows(twin: &mut Twin) -> usize {
    READS.map(|sql| twin.agree(sql))[0]
}

#[test]
fn a_transaction_sees_its_own_rows_and_others_see_them_at_commit() {
    let mut twin = Twin::with_table();
    let mut other = twin.gateway.sql();
    twin.on_both(&insert("a", 1, 500));
    twin.run("BEGIN");
    twin.on_both(&insert("a", 501, 600));
    twin.on_both(&insert("b", 601, 602));
    assert_eq!((rows(&mut twin), text(&mut other, "SELECT count(*) FROM t")), (602, "500".into()));
    twin.run("COMMIT");
    assert_eq!((rows(&mut twin), text(&mut other, "SELECT count(*) FROM t")), (602, "602".into()));
    let table = twin.gateway.store.owner.client().table("t").unwrap();
    let answer = table.query(&Query::new(Selection::all()).measure("n", Statistic::Count)).unwrap();
    assert_eq!(answer.rows[0].values, [Value::Int(602)]);

    twin.run("BEGIN");
    twin.on_both(&insert("gone", 700, 900));
    twin.run("ROLLBACK");
    assert_eq!(rows(&mut twin), 602);
}

#[test]
fn savepoints_take_back_their_rows_and_no_others() {
    let mut twin = Twin::with_table();
    let steps = [
        ("BEGIN; SAVEPOINT first", ("x", 1, 5), 5),
        ("ROLLBACK TO first", ("a", 11, 20), 10),
        ("SAVEPOINT outside", ("b", 21, 120), 110),
        ("SAVEPOINT inside", ("c", 121, 125), 115),
        ("RELEASE inside; SAVEPOINT inside", ("a", 126, 130), 120),
        ("ROLLBACK TO inside", ("b", 131, 131), 116),
        ("ROLLBACK TO outside", ("d", 141, 142), 12),
    ];
    for (control, (host, from, to), expected) in steps {
        twin.run(control);
        twin.on_both(&insert(host, from, to));
        assert_eq!(rows(&mut twin), expected, "{control}");
    }
    twin.run("SAVEPOINT failing");
    twin.refuses("INSERT INTO t SELECT now(), 'e', 1 / (9 - n) FROM generate_series(1, 9) n", "22012", "zero");
    twin.run("ROLLBACK TO failing");
    twin.on_both(
        "DO $$ BEGIN FOR i IN 1..6 LOOP
             BEGIN INSERT INTO t VALUES (timestamptz '2025-02-01Z' + i * interval '1 s', 'f', i); PERFORM 1 / (i % 2);
             EXCEPTION WHEN division_by_zero THEN END;
         END LOOP; END $$",
    );
    twin.run("COMMIT");
    assert_eq!(rows(&mut twin), 15);
}

#[test]
fn statements_cursors_and_repeatable_reads_keep_their_snapshot() {
    let mut twin = Twin::with_table();
    twin.on_both(&insert("a", 1, 100));
    twin.run("BEGIN");
    for days in [1, 2] {
        twin.on_both(&format!("INSERT INTO t SELECT time + interval '{days} days', host, n FROM t"));
    }
    twin.run("DECLARE early CURSOR FOR SELECT count(*) FROM t");
    twin.on_both(&insert("b", 5000, 5000));
    assert_eq!(twin.text("FETCH early"), "400");
    twin.run("COMMIT");
    assert_eq!(rows(&mut twin), 401);

    twin.run("BEGIN ISOLATION LEVEL REPEATABLE READ");
    assert_eq!(rows(&mut twin), 401);
    let both = format!("{0}; SET search_path = plain; {0}", insert("new", 6000, 6100));
    twin.gateway.sql().batch_execute(&both).unwrap();
    twin.on_both(&insert("a", 7000, 7000));
    assert_eq!(rows(&mut twin), 402);
    twin.run("COMMIT");
    assert_eq!(rows(&mut twin), 503);
}

#[test]
fn constraints_defaults_and_every_type_hold() {
    let mut twin = Twin::empty();
    let columns = "time timestamp(3), id smallint NOT NULL, up bool, code char(3) DEFAULT 'x', x float4 CHECK (x <> 7), \
                   twice float8 GENERATED ALWAYS AS (x * 2) STORED, big numeric, day date, seen timestamptz, u uuid, \
                   ip inet, doc jsonb, raw json, note text";
    twin.create("t", columns, "WITH (timecrypt.tags = 'id, up')");
    twin.on_both(
        "INSERT INTO t (time, id, up, x, big, day, seen, u, ip, doc, raw, note) VALUES
         ('1969-12-31 23:59:59.9994', -32768, true, '-0', 1e40, '0001-01-01 BC', 'infinity', md5('a')::uuid, '::1/64', '{\"a\": [1.0]}', '{ }', ''),
         ('0001-01-01', 1, NULL, 'NaN', 'NaN', 'infinity', '1900-01-01Z', NULL, '10.0.0.1', 'null', 'null', repeat('é\\n', 500000)),
         ('9998-12-31', 1, false, '-Infinity', -0.000, NULL, NULL, NULL, NULL, NULL, NULL, NULL)",
    );
    assert_eq!(twin.agree("SELECT t::text FROM t"), 3);
    assert_eq!(
        twin.agree("SELECT id, sum(x), max(x), sum(big), min(big), max(day), min(seen), count(doc) FROM t GROUP BY id"),
        2
    );
    assert_eq!(twin.agree("SELECT id FROM t WHERE x >= 0"), 2);
    assert_eq!(twin.text("INSERT INTO t (time, id, x) VALUES (now(), 1, 2) RETURNING twice"), "4");

    twin.refuses("INSERT INTO t (time, id) VALUES (now(), 1), (now(), NULL)", "23502", "\"id\"");
    twin.refuses("INSERT INTO t (time, id) VALUES (NULL, 1)", "23502", "\"time\"");
    twin.refuses("INSERT INTO t (time, id, x) VALUES (now(), 1, 7)", "23514", "t_x_check");
    twin.refuses("INSERT INTO t (time, id) VALUES ('infinity', 1)", "22008", "years 1 to 9998");
    let mut copy = twin.sql.copy_in("COPY t (time, id, x) FROM STDIN (FORMAT csv)").unwrap();
    copy.write_all(b"2025-01-01,1,6\n2025-01-01,1,7\n").unwrap();
    assert_fails(copy.finish(), "23514", "t_x_check");
    assert_eq!(twin.sql.execute("UPDATE t SET id = id", &[]).unwrap(), 4);
    assert_eq!(twin.agree("SELECT t::text FROM t WHERE x IS DISTINCT FROM 2"), 3);
    assert_eq!(twin.text("SELECT count(*) FROM t"), "4");
}

#[test]
fn several_tables_commit_together_or_not_at_all() {
    let mut twin = Twin::with_table();
    twin.create("u", "time timestamptz, host text, n int", "");
    let both = format!("{}; INSERT INTO u TABLE t", insert("a", 1, 100));
    twin.on_both(&both);
    assert_eq!(twin.agree("TABLE t UNION ALL TABLE u"), 200);

    // Either table may be the one that is written second.
    for table in ["t", "u"] {
        let mut store = twin.gateway.store.database.admin();
        let schema = text(&mut store, &format!("SELECT schema_name FROM timecrypt.catalog WHERE name = '{table}'"));
        store
            .batch_execute(&format!("ALTER TABLE {schema}.batches ADD CONSTRAINT full_up CHECK (false) NOT VALID"))
            .unwrap();
        twin.run(&format!("BEGIN; {both}; INSERT INTO plain.t VALUES (now())"));
        twin.refuses("COMMIT", "HV000", "full_up");
        store.batch_execute(&format!("ALTER TABLE {schema}.batches DROP CONSTRAINT full_up")).unwrap();
        assert_eq!(twin.agree("TABLE t UNION ALL TABLE u"), 200);
    }
    twin.on_both(&both);
    assert_eq!(twin.agree("TABLE t UNION ALL TABLE u"), 500);
}

#[test]
fn a_transaction_with_encrypted_rows_cannot_be_prepared() {
    let mut twin = Twin::with_table();
    for change in [&insert("a", 1, 1), "CREATE TABLE u (time timestamptz)"] {
        twin.refuses(&format!("BEGIN; {change}; PREPARE TRANSACTION 'p'"), "0A000", "encrypted tables");
    }
    assert_eq!((rows(&mut twin), twin.stored()), (0, "t(time, #host, n)".into()));
}

#[test]
fn sessions_write_to_the_same_streams_at_once() {
    let mut twin = Twin::with_table();
    std::thread::scope(|scope| {
        for session in 0..4 {
            let mut sql = twin.gateway.sql();
            scope.spawn(move || {
                for n in (0..15).map(|step| 4 * step + session) {
                    let insert = insert(["a", "b", "c"][n as usize % 3], n, n);
                    sql.batch_execute(&format!("{insert}; {}", insert.replace("INTO t", "INTO plain.t"))).unwrap();
                }
            });
        }
    });
    assert_eq!(rows(&mut twin), 60);
}

#[test]
fn a_large_copy_and_its_scan_need_less_memory_than_their_rows() {
    const ROWS: usize = 400_000;
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, host text, n int, note text) WITH (timecrypt.tags = 'host')");
    let (note, mut copy) = ("x".repeat(1000), twin.sql.copy_in("COPY t FROM STDIN (FORMAT csv)").unwrap());
    for n in 0..ROWS {
        let (day, hour, minute) = (1 + n % 7, n % 24, n % 59);
        writeln!(copy, "2025-01-0{day} {hour}:{minute}Z,host_{},{n},{note}", n % 5).unwrap();
    }
    assert_eq!(copy.finish().unwrap(), ROWS as u64);
    let totals = twin.text("SELECT sum(n + 0) || ' ' || sum(octet_length(note)) FROM t");
    assert_eq!(totals, format!("{} {}", ROWS * (ROWS - 1) / 2, ROWS * 1000));

    let peak = twin.peak_kilobytes();
    assert!(peak < ROWS / 2, "{peak} kB");
}

#[test]
fn single_rows_go_to_a_feed_and_the_worker_compacts_it() {
    let _alone = CLUSTER.write().unwrap_or_else(std::sync::PoisonError::into_inner);
    let mut twin = Twin::unguarded();
    twin.create("t", "time timestamptz, host text, n int", "");
    (1..=40).for_each(|n| twin.on_both(&insert("a", n, n)));
    let (mut store, mut admin) = (twin.gateway.store.owner.sql(), twin.gateway.database.admin());
    let mut records = || text(&mut store, "SELECT tail_records || ' of ' || records FROM timecrypt.tables");
    assert_eq!((rows(&mut twin), records()), (40, "39 of 39".into()));

    let mut set = |change: &str| {
        admin.batch_execute(&format!("ALTER SYSTEM {change}")).unwrap();
        admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    };
    set("SET timecrypt.maintenance_interval = 1");
    wait_until(|| records().starts_with("0 "));
    set("RESET timecrypt.maintenance_interval");
    assert_eq!((rows(&mut twin), records()), (40, "0 of 4".into()));
    assert_eq!(twin.count("SELECT sum(n) FROM t", "Chunks Read"), 0);
}
