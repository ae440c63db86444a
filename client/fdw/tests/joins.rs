//! Joins that name streams, and scans that are repeated. Each agrees with the plaintext twin.

use crate::twin::Twin;

/// 300 hosts with 40 rows each, some of them at equal times, and a table of their racks.
fn fleet() -> Twin {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, host varchar(9), n int", "");
    twin.on_both(
        "INSERT INTO t SELECT timestamptz '2025-01-01Z' + n / 2 * interval '7 min', nullif('h' || h, 'h0'), h * n
         FROM generate_series(0, 299) h, generate_series(1, 40) n",
    );
    twin.run(
        "CREATE INDEX ON plain.t (host, time); SELECT timecrypt.maintain('t');
         CREATE TABLE public.hosts AS SELECT nullif('h' || h, 'h0') AS name, h / 3 AS rack, h FROM generate_series(0, 400) h;
         ANALYZE hosts",
    );
    twin
}

#[test]
fn a_join_reads_only_the_streams_that_it_names() {
    let mut twin = fleet();
    let all = twin.count("TABLE t", "Chunks Read");
    for sql in [
        "SELECT rack, time_bucket('1 hour', time), sum(n) FROM t JOIN hosts ON name = host WHERE rack = 7 GROUP BY 1, 2",
        "SELECT * FROM t WHERE host IN (SELECT name FROM hosts WHERE rack = 0)",
        "SELECT name, count(n) FROM hosts LEFT JOIN t ON host = name AND n > h * 30 WHERE h IN (0, 5, 400) GROUP BY 1",
        "SELECT name FROM hosts WHERE h IN (0, 5, 400) AND NOT EXISTS (SELECT FROM t WHERE host = name AND time > '2025-01-01 02:00Z')",
        "SELECT n FROM hosts JOIN t ON host = 'h' || h + 1 AND time < timestamptz '2025-01-01Z' + h * interval '9 min' WHERE rack = 1",
    ] {
        assert!(twin.agree(sql) > 0, "{sql}");
        assert!(twin.count(sql, "Chunks Read") < all / 20, "{}", twin.explain("ANALYZE", sql));
    }
    for sql in [
        "MERGE INTO t USING (VALUES ('h5', timestamptz '2025-01-01 00:07Z'), ('h6', '2025-01-01 00:08Z')) s (name, at) ON (host, time) = (name, at)
         WHEN MATCHED THEN UPDATE SET n = -n WHEN NOT MATCHED THEN INSERT VALUES (at, name, 0)",
        "DELETE FROM t USING (SELECT name FROM hosts WHERE h = 9 UNION ALL SELECT name FROM hosts WHERE h = 9) s WHERE host = name AND n > 99",
    ] {
        assert!(twin.explain("COSTS OFF", sql).contains("Streams:"), "{sql}");
        twin.on_both(sql);
        twin.agree("TABLE t");
    }
}

#[test]
fn a_repeated_scan_stops_asking_the_store() {
    let mut twin = fleet();
    twin.on_both(
        "BEGIN; UPDATE t SET n = 0 WHERE host = 'h1' AND n = 9; INSERT INTO t VALUES ('2025-01-01 00:30Z', 'h2', 77)",
    );
    let each = |inner: &str| {
        format!(
            "SELECT host, time, ({inner}) FROM t o WHERE host IN ('h1', 'h2', 'h3') OR host IS NULL ORDER BY 1, 2, 3"
        )
    };
    for inner in [
        "SELECT time FROM t WHERE host = o.host AND time < o.time ORDER BY time DESC LIMIT 1",
        "SELECT time FROM t WHERE host = o.host AND time >= o.time AND time < '2025-01-01 02:00Z' ORDER BY time OFFSET 2 LIMIT 1",
        "SELECT sum(n * 2) FROM t WHERE host = ANY (ARRAY[o.host, 'h7']) AND n > o.n AND time BETWEEN o.time - interval '20 min' AND o.time",
        "SELECT sum(n * 2) FROM t WHERE host LIKE 'h11_' AND time_bucket('1 hour', time) = time_bucket('1 hour', o.time)",
    ] {
        assert!(twin.agree(&each(inner)) > 160);
        let lookups = twin.count(&each(inner), "Round Trips");
        assert!(lookups < 100, "{inner}: {lookups}");
    }
    twin.agree(&each("SELECT sum(n * 2) FROM t WHERE host > o.host AND host < 'h20' AND time = o.time"));
}
