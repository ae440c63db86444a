//! Row locks, and what a session finds when it has waited for one.

use crate::twin::{Twin, assert_fails, wait_until};
use timecrypt_testkit::{text, try_text_rows};

fn with_rows() -> Twin {
    let mut twin = Twin::empty();
    twin.on_both(
        "CREATE TABLE t (time timestamptz, host text, n int);
         INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '1 min', 'a', n FROM generate_series(1, 9) n",
    );
    twin
}

#[test]
fn a_second_writer_waits_and_then_sees_the_row_as_it_has_become() {
    let mut twin = with_rows();
    let row = |minute: u8| format!("time = '2025-01-01 00:0{minute}Z'");
    for (first, end, second) in [
        (
            format!("UPDATE t SET n = n + 10 WHERE {}", row(1)),
            "COMMIT",
            format!("UPDATE t SET n = n * 2 WHERE {} RETURNING n", row(1)),
        ),
        (
            "UPDATE t SET n = -2 WHERE n = 2".into(),
            "COMMIT",
            "UPDATE t SET n = 0 WHERE n IN (2, 3) RETURNING time".into(),
        ),
        ("DELETE FROM t WHERE n = 4".into(), "COMMIT", "UPDATE t SET n = 0 WHERE n = 4 RETURNING n".into()),
        ("UPDATE t SET n = 50 WHERE n = 5".into(), "ROLLBACK", "DELETE FROM t WHERE n = 5 RETURNING n".into()),
        ("UPDATE t SET n = 60 WHERE n = 6".into(), "COMMIT", format!("SELECT n FROM t WHERE {} FOR UPDATE", row(6))),
        (
            "UPDATE t SET n = 90 WHERE n = 9".into(),
            "COMMIT",
            "MERGE INTO t USING (SELECT) s ON n > 7 WHEN MATCHED THEN UPDATE SET host = host, n = n + (n > 80)::int"
                .into(),
        ),
        ("SELECT FROM t WHERE n = 7 FOR SHARE".into(), "COMMIT", "UPDATE t SET n = 70 WHERE n = 7 RETURNING n".into()),
        (
            "UPDATE t SET n = 80 WHERE n = 8".into(),
            "COMMIT",
            "BEGIN ISOLATION LEVEL REPEATABLE READ; DELETE FROM t WHERE n = 8".into(),
        ),
    ] {
        let [expected, actual] = ["plain", "encrypted"].map(|schema| {
            twin.use_schema(schema);
            let mut other = twin.session(schema);
            let waits = format!(
                "SELECT count(*) FROM pg_locks WHERE NOT granted AND pid = {}",
                text(&mut other, "SELECT pg_backend_pid()")
            );
            twin.run(&format!("BEGIN; {first}"));
            std::thread::scope(|scope| {
                let waiter = scope.spawn(|| try_text_rows(&mut other, &second).map_err(|error| error.code().cloned()));
                wait_until(|| waiter.is_finished() || twin.text(&waits) == "1");
                let has_waited = !waiter.is_finished();
                twin.run(end);
                (has_waited, waiter.join().unwrap())
            })
        });
        assert!(expected.0);
        assert_eq!(actual, expected, "{second} after {first}");
        twin.agree("TABLE t");
    }
}

#[test]
fn a_locked_row_is_skipped_or_refused_and_no_other_client_changes_it_unnoticed() {
    let mut twin = with_rows();
    let (mut other, mut far) = (twin.gateway.sql(), twin.far());
    twin.run("BEGIN; SELECT FROM t ORDER BY time LIMIT 2 FOR UPDATE");
    assert_eq!(text(&mut other, "SELECT n FROM t ORDER BY time LIMIT 1 FOR UPDATE SKIP LOCKED"), "3");
    assert_fails(other.batch_execute("SELECT FROM t FOR UPDATE NOWAIT"), "55P03", "could not obtain lock");
    far.batch_execute("UPDATE t SET n = 0 WHERE n = 5").unwrap();
    twin.run("COMMIT; BEGIN; SELECT FROM t WHERE n = 1 FOR UPDATE");
    far.batch_execute("UPDATE t SET n = 0 WHERE n = 1").unwrap();
    twin.refuses("COMMIT", "40001", "locked row");
}

#[test]
fn counters_lose_no_update_and_need_no_retry() {
    let mut twin = with_rows();
    std::thread::scope(|scope| {
        for mut sql in [(); 4].map(|()| twin.gateway.sql()) {
            scope.spawn(move || {
                (0..15)
                    .for_each(|_| sql.batch_execute("UPDATE t SET n = n + 1 WHERE time = '2025-01-01 00:01Z'").unwrap())
            });
        }
    });
    assert_eq!(twin.text("SELECT max(n) FROM t"), "61");
}

#[test]
fn triggers_and_row_security_agree() {
    let twin = with_rows();
    twin.script(
        "CREATE TABLE log (what text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
             INSERT INTO log VALUES (concat_ws('' '', TG_WHEN, TG_OP, OLD, NEW)); NEW.n := nullif(NEW.n, 13); RETURN CASE WHEN OLD.n = 3 THEN NULL ELSE coalesce(NEW, OLD) END; END';
         CREATE FUNCTION total() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log SELECT sum(n) FROM changed; RETURN NULL; END';
         CREATE TRIGGER a BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION note();
         CREATE TRIGGER b AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION note();
         CREATE TRIGGER c AFTER DELETE ON t REFERENCING OLD TABLE AS changed EXECUTE FUNCTION total();
         INSERT INTO t VALUES ('2025-01-02Z', 'b', 13), ('2025-01-03Z', 'b', 14);
         UPDATE t SET n = n + 9 WHERE n < 6;
         DELETE FROM t WHERE time < '2025-01-01 00:03Z';
         TABLE log;
         ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
         CREATE POLICY own ON t USING (host = 'a' AND n <> 7);
         SELECT host, count(*), sum(n) FROM t GROUP BY 1;
         INSERT INTO t VALUES ('2025-01-04Z', 'b', 1); -- 42501
         UPDATE t SET host = 'b'; -- 42501
         DELETE FROM t;
         ALTER TABLE t DISABLE ROW LEVEL SECURITY;
         TABLE t;",
    );
}
