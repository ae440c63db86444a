//! Which state of the store a statement sees, with all that it calls.

use crate::twin::{Twin, wait_until};
use timecrypt_testkit::text;

const HUNDRED: &str = "INSERT INTO t SELECT '2025-02-01Z', 'b', n FROM generate_series(1, 100) n";

fn two_rows() -> Twin {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', 'a', 1), ('2025-01-02Z', 'a', 2)");
    twin
}

#[test]
fn a_stable_function_sees_the_state_of_its_statement() {
    let mut twin = two_rows();
    twin.run(
        "CREATE FUNCTION public.stable() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END';
         CREATE FUNCTION public.volatile() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END'",
    );
    for schema in ["plain", "encrypted"] {
        let mut other = twin.gateway.sql();
        other.batch_execute(&format!("SET search_path = {schema}; SELECT pg_advisory_lock(1)")).unwrap();
        twin.use_schema(schema);
        let seen = std::thread::scope(|scope| {
            let sql = "SELECT stable() || pg_advisory_xact_lock(1)::text || ' ' || stable() || ' ' || volatile()";
            let reading = scope.spawn(|| text(&mut twin.sql, sql));
            let waits = "SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
                         WHERE NOT granted AND datname = current_database()";
            wait_until(|| text(&mut other, waits) == "1");
            other.batch_execute(HUNDRED).unwrap();
            other.batch_execute("SELECT pg_advisory_unlock(1)").unwrap();
            reading.join().unwrap()
        });
        assert_eq!(seen, "2 2 102", "{schema}");
    }
}

#[test]
fn a_cursor_sees_the_state_at_its_declaration() {
    let mut twin = two_rows();
    for schema in ["plain", "encrypted"] {
        twin.use_schema(schema);
        twin.run("BEGIN; DECLARE c CURSOR FOR SELECT count(*) FROM t");
        twin.gateway.sql().batch_execute(&format!("SET search_path = {schema}; {HUNDRED}")).unwrap();
        assert_eq!([twin.text("SELECT count(*) FROM t"), twin.text("FETCH c")], ["102", "2"], "{schema}");
        twin.run("COMMIT");
    }
}

#[test]
fn a_condition_on_tags_is_not_tried_on_a_stream_without_rows() {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', '7', 1), ('2025-01-01Z', 'typo', 2)");
    twin.on_both("DELETE FROM t WHERE host = 'typo'");
    assert_eq!(twin.agree("SELECT * FROM t WHERE host::int = 7"), 1);
    assert_eq!(twin.agree("SELECT host, sum(n) FROM t WHERE 14 / host::int = 2 GROUP BY 1"), 1);
}

/// A pooler with one connection makes a second wait for the first to end. The store's limit refuses it instead.
#[test]
fn a_repeatable_transaction_needs_one_connection_to_the_store() {
    let mut twin = two_rows();
    twin.create("u", "time timestamptz, n int", "");
    twin.sql = twin.gateway.sql();
    let (mut store, role) = (twin.gateway.store.database.admin(), &twin.gateway.store.owner.role);
    wait_until(|| text(&mut store, &format!("SELECT count(*) FROM pg_stat_activity WHERE usename = '{role}'")) == "0");
    store.batch_execute(&format!("ALTER ROLE {role} CONNECTION LIMIT 1")).unwrap();
    twin.run("BEGIN ISOLATION LEVEL REPEATABLE READ");
    assert_eq!([twin.text("SELECT count(*) FROM t"), twin.text("SELECT count(*) FROM u")], ["2", "0"]);
    twin.run("INSERT INTO u SELECT time, n FROM t; COMMIT");
    assert_eq!(twin.text("SELECT sum(n) FROM u"), "3");
}
