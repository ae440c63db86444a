//! A store that hangs, goes away or lies.

use crate::twin::{Twin, assert_fails, wait_until};
use timecrypt_testkit::proxy::Loss;
use timecrypt_testkit::text;

const FILL: &str =
    "INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '1 min', 'a', n FROM generate_series(1, 300) n";
const WRITE: &str = "INSERT INTO t VALUES ('2025-02-01Z', 'a', 1)";
const READS: [&str; 2] = ["SELECT sum(n) FROM t", "SELECT * FROM t"];

#[test]
fn a_timeout_ends_the_wait_for_a_store_that_hangs() {
    let mut twin = Twin::with_table();
    let proxy = twin.proxy();
    twin.on_both(FILL);
    for sql in [READS[0], READS[1], WRITE, "CREATE TABLE u (time timestamptz)"] {
        // One session has a connection to the store, and the other has yet to make one.
        proxy.stall();
        for session in [&mut twin.gateway.sql(), &mut twin.sql] {
            session.batch_execute("SET statement_timeout = 200").unwrap();
            assert_fails(session.batch_execute(sql), "57014", "statement timeout");
        }
        proxy.resume();
        twin.run("SET statement_timeout = 0");
        assert_eq!(READS.map(|sql| twin.agree(sql)), [1, 300]);
    }
}

#[test]
fn a_session_that_waits_can_be_cancelled_or_terminated() {
    let mut twin = Twin::with_table();
    let (proxy, mut admin) = (twin.proxy(), twin.gateway.database.admin());
    twin.on_both(FILL);
    for (signal, sql, state) in
        [("cancel", READS[0], "57014"), ("cancel", WRITE, "57014"), ("terminate", READS[1], "57P01")]
    {
        let mut session = twin.gateway.sql();
        let backend = text(&mut session, "SELECT pg_backend_pid() FROM t LIMIT 1");
        proxy.stall();
        let waiting = std::thread::spawn(move || session.batch_execute(sql));
        wait_until(|| {
            text(&mut admin, &format!("SELECT state FROM pg_stat_activity WHERE pid = {backend}")) == "active"
        });
        admin.batch_execute(&format!("SELECT pg_{signal}_backend({backend})")).unwrap();
        match waiting.join().unwrap() {
            // This driver drops the last message if the connection's end comes with it.
            Err(error) if signal == "terminate" && error.is_closed() => {}
            result => assert_fails(result, state, ""),
        }
        proxy.resume();
    }
    assert_eq!(twin.agree(READS[1]), 300);
}

#[test]
fn the_next_query_reconnects() {
    let mut twin = Twin::with_table();
    let proxy = twin.proxy();
    twin.on_both(FILL);
    proxy.cut();
    READS.iter().for_each(|sql| twin.refuses(sql, "57P03", "store"));
    proxy.resume();
    assert_eq!(twin.agree(READS[1]), 300);

    // After a restart, the connections that the gateway keeps are dead without its knowing.
    let (mut store, others) =
        (twin.gateway.store.database.admin(), "datname = current_database() AND pid <> pg_backend_pid()");
    let mut restart = || {
        store
            .batch_execute(&format!("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE {others}"))
            .unwrap()
    };
    restart();
    assert_eq!(twin.agree(READS[0]), 1);
    restart();
    twin.on_both(WRITE);
    assert_eq!(twin.agree(READS[1]), 301);
}

#[test]
fn a_commit_whose_answer_is_lost_is_settled_or_reported() {
    let mut twin = Twin::with_table();
    let proxy = twin.proxy();
    twin.on_both(FILL);
    proxy.lose_commit(Loss::Acknowledgement, false);
    twin.on_both(WRITE);
    assert_eq!((proxy.awaits_commit(), twin.agree(READS[1])), (false, 301));

    // The wait for the outcome ends only when it is cancelled.
    proxy.lose_commit(Loss::Request, true);
    twin.run("SET statement_timeout = '3s'");
    twin.refuses(WRITE, "08007", "");
    twin.run("RESET statement_timeout");
    proxy.resume();
    assert_eq!(twin.agree(READS[1]), 301);
}

#[test]
fn an_answer_that_does_not_verify_has_its_own_sqlstate() {
    let mut twin = Twin::with_table();
    twin.on_both(FILL);
    let mut store = twin.gateway.store.database.admin();
    let schema = text(&mut store, "SELECT schema_name FROM timecrypt.catalog");
    for relation in ["chunks", "digests"] {
        store.batch_execute(&format!("DELETE FROM {schema}.{relation} WHERE time = '2025-01-01 02:00Z'")).unwrap();
    }
    store.batch_execute(&format!("UPDATE {schema}.nodes SET digests = NULL")).unwrap();
    READS.iter().for_each(|sql| twin.refuses(sql, "TC001", "verif"));
    twin.refuses("SELECT * FROM t WHERE host = (SELECT max(host) FROM t)", "TC001", "verif");
    twin.refuses("EXPLAIN ANALYZE TABLE t", "TC001", "verif");
    let mut copied = twin.sql.copy_out("COPY t TO STDOUT").unwrap();
    let error = std::io::copy(&mut copied, &mut std::io::sink()).unwrap_err();
    assert_fails(Err::<(), _>(error.downcast().unwrap()), "TC001", "verif");
    drop(copied);
    twin.run("DO $$ BEGIN PERFORM sum(n) FROM t; RAISE 'no error'; EXCEPTION WHEN SQLSTATE 'TC001' THEN END $$");
    assert_eq!(twin.agree("SELECT * FROM t WHERE time < '2025-01-01 01:00Z'"), 59);
}
