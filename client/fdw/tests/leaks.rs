//! Where the gateway must not let a value through.

use crate::twin::Twin;
use std::path::Path;
use timecrypt_testkit::{connect, text, text_rows};

#[test]
fn a_function_sees_no_tag_that_a_security_barrier_hides() {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', 'shown', 1), ('2025-01-01Z', 'hidden', 2)");
    twin.run(
        "CREATE FUNCTION public.peek(host text) RETURNS boolean STABLE COST 0.001 LANGUAGE plpgsql
         AS $$BEGIN IF host = 'hidden' THEN RAISE 'saw %', host; END IF; RETURN true; END$$",
    );
    twin.on_both("CREATE VIEW v WITH (security_barrier) AS SELECT * FROM t WHERE n = 1");
    twin.on_both("UPDATE v SET time = time + interval '1 min' WHERE peek(host)");
    assert_eq!(twin.agree("SELECT * FROM v WHERE peek(host)"), 1);
    twin.on_both("DELETE FROM v WHERE peek(host)");
    assert_eq!(twin.agree("TABLE t"), 1);
}

#[test]
fn an_error_leaves_its_values_out_of_the_log() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, host text, n int CHECK (n > 0))");
    let secret = format!("secret_{}", twin.gateway.role);
    twin.refuses(&format!("INSERT INTO t VALUES (now(), '{secret}', 0)"), "23514", &secret);
    twin.run(&format!("INSERT INTO t VALUES (now(), '{secret}', 1)"));
    twin.refuses("SELECT host::int FROM t", "22P02", &secret);
    twin.run("DO $$ BEGIN RAISE WARNING '%', (SELECT host FROM t); END $$");

    let data = text(&mut twin.gateway.database.admin(), "SHOW data_directory");
    let log = String::from_utf8_lossy(&std::fs::read(Path::new(&data).join("../log")).unwrap()).into_owned();
    assert!(!log.contains(&secret) && log.contains("SQLSTATE 22P02"));
}

#[test]
fn a_sort_that_outgrows_its_memory_stays_off_the_disk() {
    let mut twin = Twin::with_table();
    twin.run("INSERT INTO t SELECT '2025-01-01Z', 'a', n FROM generate_series(1, 20000) n");
    twin.run("BEGIN; SET LOCAL work_mem = '64kB'; DECLARE c CURSOR FOR SELECT * FROM t ORDER BY n DESC; FETCH c");
    let (backend, mut admin) = (twin.text("SELECT pg_backend_pid()"), connect(&twin.gateway.database.admin_url()));
    let files =
        text_rows(&mut admin, &format!("SELECT name FROM pg_ls_tmpdir() WHERE name LIKE 'pgsql_tmp{backend}.%'"));
    let folder = Path::new(&text(&mut admin, "SHOW data_directory")).join("base/pgsql_tmp");
    let file = folder.join(files[0][0].as_ref().unwrap()).canonicalize().unwrap();
    assert!(file.starts_with("/dev/shm"), "{file:?}");
}
