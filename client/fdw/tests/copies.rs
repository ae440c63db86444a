//! A copy of a gateway shows the tables of the original, and must remove none of their rows.

use crate::twin::{Twin, assert_fails};
use std::process::Command;
use timecrypt_testkit::cluster::run;
use timecrypt_testkit::{Database, connect, program, text};

#[test]
fn a_restored_dump_removes_nothing_until_it_adopts_its_tables() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, n int); INSERT INTO t VALUES ('2025-01-01Z', 1), ('2025-01-02Z', 2)");
    let (dump, copy) = (tempfile::NamedTempFile::new().unwrap(), Database::new("TIMECRYPT_TEST_GATEWAY"));
    run(Command::new(program("pg_dump"))
        .args(["-Fc", "-d", &twin.gateway.database.admin_url(), "-f"])
        .arg(dump.path()));
    copy.admin().batch_execute("CREATE EXTENSION timescaledb; SELECT timescaledb_pre_restore()").unwrap();
    run(Command::new(program("pg_restore")).args(["-d", &copy.admin_url()]).arg(dump.path()));
    copy.admin().batch_execute("SELECT timescaledb_post_restore()").unwrap();

    let mut sql = connect(&copy.url_of(&twin.gateway.role, "x"));
    sql.batch_execute("SET search_path = encrypted").unwrap();
    assert_eq!(text(&mut sql, "SELECT sum(n) FROM t"), "3");
    for removal in [
        "DROP TABLE t",
        "TRUNCATE t",
        "DELETE FROM t",
        "DELETE FROM t WHERE n = 1",
        "UPDATE t SET n = 0",
        "SELECT timecrypt.set_retention('t', 'points 1d')",
        "SELECT timecrypt.roll_up('t', '-infinity', now())",
    ] {
        assert_fails(sql.batch_execute(removal), "55000", "in a copy of its gateway");
    }
    assert_eq!(twin.listed("SELECT n FROM t ORDER BY 1"), "1; 2");

    sql.batch_execute("SELECT timecrypt.adopt()").unwrap();
    sql.batch_execute("DROP TABLE t").unwrap();
    assert_eq!(twin.stored(), "");
}
