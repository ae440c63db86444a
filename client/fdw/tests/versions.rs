//! What newer versions of PostgreSQL have added, or plan in another way.

use crate::twin::{Reads, Twin};
use std::process::Command;
use timecrypt_testkit::program;

const ROWS: &str = "INSERT INTO t (time, host, n) SELECT '2025-01-01Z'::timestamptz + i * interval '7 min', \
                    chr(97 + i % 3), nullif(i % 50, 0) FROM generate_series(1, 900) i";

#[test]
fn redundant_keys_sorted_aggregates_and_outer_joins_agree() {
    let mut twin = Twin::with_table();
    twin.on_both(ROWS);
    twin.run("CREATE TABLE public.hosts (name text PRIMARY KEY); INSERT INTO public.hosts VALUES ('a'), ('z')");
    for sql in [
        "SELECT host, sum(n) FROM t WHERE host = 'a' GROUP BY host",
        "SELECT host, sum(n) FROM t WHERE host = 'nobody' GROUP BY host",
        "SELECT upper(host), date_trunc('day', time), sum(n) FROM t GROUP BY 2, host, host HAVING host > 'a' AND sum(n) > 9",
        "SELECT host, sum(n) FROM t LEFT JOIN hosts ON name = host GROUP BY host",
        "SELECT name, total FROM hosts LEFT JOIN (SELECT host, sum(n) AS total FROM t GROUP BY 1) s ON host = name",
        "SELECT host, sum(n) FROM t GROUP BY 1 UNION SELECT host, count(n) FROM t GROUP BY 1",
    ] {
        twin.agree(sql);
        assert_eq!(twin.reads(sql), Some(Reads::Statistics), "{sql}");
    }
    for sql in [
        "SELECT array_agg(n ORDER BY time DESC), count(DISTINCT host) FROM t",
        "SELECT host, array_agg(n ORDER BY time) FROM t WHERE host = 'b' GROUP BY host",
        "SELECT host, date_trunc('day', time), sum(n) FROM t GROUP BY ROLLUP (1, 2) HAVING host IS NULL OR host = 'a'",
        "SELECT DISTINCT host FROM t WHERE host = 'a'",
        "SELECT DISTINCT ON (host) host, n FROM t WHERE host = 'c' ORDER BY host, time DESC",
        "SELECT name, time FROM hosts LEFT JOIN t ON host = name AND n = 3 ORDER BY time DESC, name LIMIT 4",
        "SELECT name, count(time), max(time) FROM hosts LEFT JOIN t ON host = name GROUP BY name",
        "SELECT host, count(*) FROM t WHERE host IN (VALUES ('a'), ('c')) AND time IS NOT NULL GROUP BY 1",
        "SELECT time FROM t WHERE n = 1 UNION SELECT time FROM t WHERE n = 2 ORDER BY time",
    ] {
        assert!(twin.agree(sql) > 0, "{sql}");
    }
}

#[test]
fn a_branch_of_a_union_is_read_in_order() {
    let mut twin = Twin::with_table();
    twin.on_both(ROWS);
    let sql = "SELECT time, n FROM t UNION ALL SELECT time, n FROM t ORDER BY time DESC LIMIT 9";
    assert_eq!((twin.agree(sql), twin.reads(sql)), (9, Some(Reads::Sorted)));
}

#[test]
fn merge_reads_and_changes_an_encrypted_table() {
    let mut twin = Twin::with_table();
    twin.on_both(ROWS);
    twin.run("CREATE TABLE public.totals (host text, total bigint)");
    twin.run(
        "MERGE INTO totals USING (SELECT host, sum(n) FROM t GROUP BY 1) s ON totals.host = s.host \
         WHEN NOT MATCHED THEN INSERT VALUES (s.host, s.sum)",
    );
    assert_eq!(twin.text("SELECT sum(total) FROM totals"), twin.text("SELECT sum(n) FROM plain.t"));
    twin.on_both("MERGE INTO t USING totals ON t.host = totals.host WHEN MATCHED AND n % 2 = 0 THEN DELETE");
    assert!(twin.agree("TABLE t") > 0);
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_virtual_column_is_computed_and_not_stored_needs_pg18() {
    let mut twin = Twin::empty();
    let columns = "(time timestamptz, loud text GENERATED ALWAYS AS (upper(host)), host text, n int, \
                   twice int GENERATED ALWAYS AS (2 * n) CHECK (twice < 500))";
    twin.on_both(&format!("CREATE TABLE t {columns}; {ROWS}"));
    assert_eq!(twin.stored(), "t(time, #host, n)");
    twin.on_both("UPDATE t SET n = n + 1 WHERE twice = 8; DELETE FROM t WHERE loud = 'B' AND twice > 50");
    twin.on_both("DELETE FROM t WHERE loud = 'C'");
    for sql in ["TABLE t", "SELECT t::text FROM t", "SELECT loud, sum(twice) FROM t GROUP BY 1"] {
        assert!(twin.agree(sql) > 0);
    }
    twin.refuses("INSERT INTO t (time, n) VALUES (now(), 250)", "23514", "twice");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn returning_gives_old_and_new_rows_needs_pg18() {
    let mut twin = Twin::with_table();
    twin.on_both(ROWS);
    for change in [
        "UPDATE t SET n = -n, host = 'x' WHERE n = 7",
        "DELETE FROM t WHERE host = 'x'",
        "INSERT INTO t VALUES ('2025-02-01Z', 'y', 1)",
    ] {
        assert!(twin.agree(&format!("{change} RETURNING old.*, new.*")) > 0);
    }
    twin.agree("TABLE t");
}

#[test]
#[ignore = "needs PostgreSQL 17"]
fn infinite_intervals_skipped_rows_and_new_expressions_needs_pg17() {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, host text, n int, twice int GENERATED ALWAYS AS (2 * n) STORED", "");
    twin.on_both(ROWS);
    twin.agree("SELECT sum(n) FROM t WHERE time > now() - interval 'infinity'");
    twin.refuses("SELECT date_bin('infinity', time, 'epoch'), sum(n) FROM t GROUP BY 1", "22008", "infinite");
    twin.refuses("SELECT timecrypt.roll_up('t', '-infinity', now(), 'infinity')", "22023", "length");
    twin.run("ALTER TABLE t ALTER twice SET EXPRESSION AS (3 * n)");
    assert_eq!(twin.text("SELECT bool_and(twice = 3 * n) FROM t"), "t");

    let mut copy = twin.sql.copy_in("COPY t FROM STDIN (FORMAT csv, ON_ERROR ignore)").unwrap();
    std::io::Write::write_all(&mut copy, b"2026-01-01Z,a,1\n2026-01-02Z,a,bad\n2026-01-03Z,a,3\n").unwrap();
    assert_eq!(copy.finish().unwrap(), 2);
    assert_eq!(twin.text("SELECT sum(twice) FROM t WHERE time >= '2026-01-01Z'"), "12");
}

#[test]
#[ignore = "needs PostgreSQL 17"]
fn transaction_timeout_ends_a_wait_for_the_store_needs_pg17() {
    let mut twin = Twin::with_table();
    twin.on_both(ROWS);
    let mut blocker = twin.gateway.store.owner.sql();
    blocker.batch_execute("BEGIN; LOCK TABLE tc_t.heads").unwrap();
    // The Rust driver drops the last message if the connection's end comes with it.
    let mut psql = Command::new(program("psql"));
    psql.args(["-X", "-vVERBOSITY=verbose", "-cSET transaction_timeout = '1s'", "-cSELECT sum(n) FROM t"]);
    let said = String::from_utf8(psql.arg(&twin.gateway.url).output().unwrap().stderr).unwrap();
    assert!(said.contains("25P04") && said.contains("transaction timeout"), "{said}");
}
