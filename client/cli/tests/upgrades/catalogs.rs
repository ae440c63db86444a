//! An extension that was upgraded equals one that was just installed.

use std::collections::BTreeSet;

use timecrypt_testkit::postgres::Client;
use timecrypt_testkit::{connect, text_rows};

use crate::release::Release;
use crate::server::{CURRENT, GATEWAY, STORE, Server};

/// An ordinary role's table, with a reader and a writer. Each version makes its own relations for it.
const TABLE: &str = r"
    SET ROLE owner;
    SELECT timecrypt.create_table(sha256(''), 't', '\x01', '\x02', 3600, '{NULL,usage,note}', '{f,t,f}');
    SELECT timecrypt.set_access(sha256(''), 'reader', 'read'), timecrypt.set_access(sha256(''), 'writer', 'append');
    RESET ROLE";

fn server() -> Server {
    let server = Server::new();
    connect(&server.cluster.url())
        .batch_execute("CREATE ROLE owner LOGIN; CREATE ROLE reader; CREATE ROLE writer")
        .unwrap();
    server
}

fn installed(server: &Server, database: &str, extension: &str, version: &str) -> Client {
    server.create(database, extension, version);
    let mut sql = connect(&server.url(database));
    sql.batch_execute(&format!(
        "GRANT CREATE ON DATABASE {database} TO owner; SET search_path = pg_catalog; SET jit = off"
    ))
    .unwrap();
    if extension == STORE {
        sql.batch_execute(TABLE).unwrap();
    }
    sql
}

fn describe(sql: &mut Client) -> BTreeSet<String> {
    text_rows(sql, include_str!("catalog.sql")).into_iter().flatten().flatten().collect()
}

/// What an update to `version` leaves otherwise than `fresh` has it. The update is rolled back.
fn differences(old: &mut Client, extension: &str, version: &str, fresh: &BTreeSet<String>) -> Vec<String> {
    old.batch_execute(&format!("BEGIN; ALTER EXTENSION {extension} UPDATE TO '{version}'")).unwrap();
    if extension == STORE {
        old.batch_execute("SET ROLE owner; SELECT timecrypt.upgrade_table(id) FROM timecrypt.catalog; RESET ROLE")
            .unwrap();
    }
    let upgraded = describe(old);
    old.batch_execute("ROLLBACK").unwrap();
    let side = |line: &String| format!("{}: {line}", if fresh.contains(line) { "fresh" } else { "upgraded" });
    fresh.symmetric_difference(&upgraded).map(side).collect()
}

#[test]
fn each_release_upgrades_to_a_fresh_catalog() {
    let server = server();
    for extension in [STORE, GATEWAY] {
        let fresh = describe(&mut installed(&server, extension, extension, CURRENT));
        for (number, release) in Release::all().iter().enumerate() {
            release.offer(&server.installation, extension);
            let mut old = installed(&server, &format!("{extension}_{number}"), extension, &release.version);
            let found = differences(&mut old, extension, CURRENT, &fresh);
            assert!(
                found.is_empty(),
                "{extension} {} does not upgrade to this build's SQL. A change needs a new version, and a script in \
                 sql/upgrades/: see docs/reference/testing.md.\n{}",
                release.version,
                found.join("\n")
            );
        }
    }
}

/// Installs a version 99 that has each of `changes`. Its upgrade script has them too, and then `migrations`.
fn assert_teeth(extension: &str, changes: &[&str], migrations: &[&str]) {
    let (server, path) = (server(), format!("{CURRENT}--99"));
    let install =
        |versions: &str, statements: &[&str]| server.installation.install(extension, versions, &statements.join(";\n"));
    install("99", &[&[&*server.installation.script(extension, CURRENT)], changes].concat());
    let fresh = describe(&mut installed(&server, "fresh", extension, "99"));
    let (mut old, all) = (installed(&server, "old", extension, CURRENT), [changes, migrations].concat());
    install(&path, &all);
    assert_eq!(differences(&mut old, extension, "99", &fresh), [""; 0]);
    for (at, left_out) in all.iter().enumerate() {
        install(&path, &[&all[..at], &all[at + 1..]].concat());
        assert!(!differences(&mut old, extension, "99", &fresh).is_empty(), "nothing misses {left_out}");
    }
}

#[test]
fn an_incomplete_script_for_the_store_is_caught() {
    let changes = [
        "CREATE OR REPLACE FUNCTION timecrypt._digest_send(timecrypt.digest) RETURNS bytea
             AS 'textsend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE",
        "ALTER FUNCTION timecrypt.table_id SET jit = off",
        "REVOKE EXECUTE ON FUNCTION timecrypt.drop_table FROM PUBLIC",
        "COMMENT ON AGGREGATE timecrypt.sum(timecrypt.digest) IS 'another'",
        "CREATE AGGREGATE timecrypt.total(integer) (STYPE = integer, SFUNC = int4pl)",
        "ALTER TYPE timecrypt.verdict SET (ANALYZE = ts_typanalyze)",
        "DROP CAST (timecrypt.digest AS bytea); CREATE CAST (timecrypt.digest AS bytea) WITHOUT FUNCTION AS ASSIGNMENT",
        "CREATE OPERATOR timecrypt.## (LEFTARG = integer, RIGHTARG = integer, FUNCTION = int4pl)",
        "ALTER TABLE timecrypt.groups ADD note text",
        "ALTER TABLE timecrypt.groups ALTER role SET DEFAULT session_user",
        "ALTER TABLE timecrypt.groups ADD CHECK (version < 1000)",
        "CREATE INDEX ON timecrypt.groups (name)",
        "GRANT UPDATE (members) ON timecrypt.groups TO PUBLIC",
        "ALTER POLICY anyone_lists ON timecrypt.catalog USING (window_seconds > 0)",
        "CREATE TRIGGER lazy BEFORE UPDATE ON timecrypt.groups FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        "SELECT pg_extension_config_dump('timecrypt.groups', 'WHERE version > 1')",
        "CREATE VIEW timecrypt.one AS SELECT 1",
        // New tables get another column.
        "CREATE SCHEMA earlier; GRANT USAGE ON SCHEMA earlier TO PUBLIC;
         ALTER FUNCTION timecrypt.create_table SET SCHEMA earlier;
         CREATE FUNCTION timecrypt.create_table(bytea, text, bytea, bytea, integer, text[], boolean[]) RETURNS void
         LANGUAGE plpgsql AS $$ BEGIN
             EXECUTE format('ALTER TABLE %I.chunks ADD extra bytea', earlier.create_table($1, $2, $3, $4, $5, $6, $7));
         END $$",
    ];
    let migration = "DO $$ DECLARE s name; BEGIN
                         FOR s IN SELECT schema_name FROM timecrypt.catalog LOOP
                             EXECUTE format('ALTER TABLE %I.chunks ADD extra bytea', s);
                         END LOOP;
                     END $$";
    assert_teeth(STORE, &changes, &[migration]);
}

#[test]
fn an_incomplete_script_for_the_gateway_is_caught() {
    let changes = [
        "CREATE OR REPLACE FUNCTION timecrypt._fdw_handler() RETURNS fdw_handler
             AS 'MODULE_PATHNAME', 'validator_wrapper' LANGUAGE c STRICT",
        "ALTER FOREIGN DATA WRAPPER timecrypt_fdw NO VALIDATOR",
        "ALTER EVENT TRIGGER timecrypt_need_library ENABLE",
        "ALTER VIEW timecrypt.grants SET (security_barrier)",
        "ALTER EXTENSION timecrypt_fdw DROP VIEW timecrypt.views",
    ];
    assert_teeth(GATEWAY, &changes, &[]);
}
