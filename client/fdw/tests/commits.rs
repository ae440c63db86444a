//! A client that is told that its commit failed sends its rows again. So a commit fails only if
//! nothing was stored, and only if another try can succeed.

use crate::twin::{Twin, assert_fails, wait_until};
use timecrypt::Access;
use timecrypt_testkit::proxy::Loss;

const ROW: &str = "INSERT INTO t VALUES ('2025-02-01Z', 'a', 1)";

#[test]
fn a_serializable_transaction_is_refused_before_it_stores_anything() {
    let mut twin = Twin::with_table();
    for change in [ROW, "DELETE FROM t", "DROP TABLE t", "CREATE TABLE u (time timestamptz)", "ALTER TABLE t ADD x int"]
    {
        twin.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM t");
        twin.refuses(change, "0A000", "SERIALIZABLE");
        twin.run("ROLLBACK");
    }
    assert_eq!((twin.agree("TABLE t"), twin.stored()), (0, "t(time, #host, n)".into()));
}

#[test]
fn a_commit_of_several_tables_that_is_in_doubt_waits_and_stores_each_row_once() {
    let mut twin = Twin::with_table();
    twin.create("u", "time timestamptz, host text, n int", "");
    let (proxy, both) = (twin.proxy(), format!("BEGIN; {ROW}; {}", ROW.replace(" t ", " u ")));
    twin.on_both(&format!("{both}; COMMIT"));
    for (rows, loss) in (2..).zip([Loss::Acknowledgement, Loss::Request]) {
        twin.run(&format!("SET search_path = plain; {both}; COMMIT; SET search_path = encrypted, public"));
        twin.run(&both);
        proxy.lose_commit(loss, true);
        std::thread::scope(|scope| {
            let commit = scope.spawn(|| twin.sql.batch_execute("COMMIT"));
            wait_until(|| !proxy.awaits_commit());
            std::thread::sleep(std::time::Duration::from_secs(1));
            proxy.resume();
            commit.join().unwrap().unwrap();
        });
        assert_eq!(["TABLE t", "TABLE u"].map(|sql| twin.agree(sql)), [rows; 2]);
    }
}

#[test]
fn a_column_that_is_added_during_an_outage_fails_at_its_statement() {
    let mut twin = Twin::with_table();
    let proxy = twin.proxy();
    twin.on_both(ROW);
    proxy.cut();
    twin.run("BEGIN");
    twin.refuses("ALTER TABLE t ADD fresh int", "57P03", "store");
    twin.run("ROLLBACK");
    proxy.resume();

    // An outage that begins after the statement is waited out, since Telegraf now counts on the column.
    twin.run("BEGIN; ALTER TABLE t ADD fresh int; INSERT INTO t VALUES ('2025-02-02Z', 'a', 2, 3)");
    proxy.cut();
    std::thread::scope(|scope| {
        let commit = scope.spawn(|| twin.sql.batch_execute("COMMIT"));
        std::thread::sleep(std::time::Duration::from_secs(1));
        proxy.resume();
        commit.join().unwrap().unwrap();
    });
    assert_eq!(twin.text("SELECT sum(fresh) FROM t"), "3");
}

#[test]
fn what_would_fail_every_commit_fails_at_its_statement() {
    let mut twin = Twin::with_table();
    twin.on_both(ROW);
    let (owner, guest) = (twin.gateway.store.owner.client(), twin.gateway.store.add_user());
    let (role, url) = twin.gateway.add_role(&guest);
    crate::sharing::accept(&twin, &role, "t");
    let (table, key) = (owner.table("t").unwrap(), guest.client().home().public_key());
    table.add_writer(key, &timecrypt::Filter::all().tag("host", ["a"]), timecrypt::Writer::LIFETIME).unwrap();
    table.set_access(&guest.role, Access::Append).unwrap();
    twin.run(&format!("GRANT ALL ON t TO {role}"));

    let mut sql = timecrypt_testkit::connect(&url);
    sql.batch_execute("BEGIN; SAVEPOINT s").unwrap();
    assert_fails(sql.batch_execute(&ROW.replace("'a'", "'b'")), "42501", "not authorised");
    sql.batch_execute(&format!("ROLLBACK TO s; {ROW}; COMMIT")).unwrap();

    // Only the store knows of this, so one commit fails. The next try is told at its statement.
    table.set_access(&guest.role, Access::Read).unwrap();
    sql.batch_execute(&format!("BEGIN; {ROW}")).unwrap();
    assert_fails(sql.batch_execute("COMMIT"), "42501", "");
    sql.batch_execute("BEGIN").unwrap();
    assert_fails(sql.batch_execute(ROW), "42501", "");
    assert_eq!(twin.text("SELECT count(*) FROM t"), "2");
}
