//! Two gateways that change definitions. They follow each other only hourly, so all that they share goes by turns.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use timecrypt_testkit::cluster::wait_until;
use timecrypt_testkit::program;

use crate::machine::Machine;
use crate::service::at;
use crate::user::{Run, User};

const SLOW: &str = "interval = '1h'\n[postgresql]\nfsync = false\n";
/// A statement that takes a turn, and so takes in the other gateway's changes.
const CATCH_UP: &str = "SET client_min_messages = warning; DROP VIEW IF EXISTS nothing;";

struct Gateway {
    machine: Machine,
    owner: String,
}

impl Gateway {
    fn new(machine: Machine) -> Self {
        machine.write("gateway/gateway.toml", SLOW);
        Self { owner: machine.run("--detach --port 0").ok(), machine }
    }

    fn another(&self) -> Self {
        self.sql(CATCH_UP).ok();
        self.exchange();
        Self::new(Machine::new(self.machine.user.clone()))
    }

    /// Saves its changes, and takes in the other's.
    fn exchange(&self) {
        self.machine.run("user list").ok();
    }

    /// Until the result is dropped. A gateway that has just started saves at a time of its own.
    fn pause_saving(&self) -> File {
        let file = File::open(self.machine.home.path().join("gateway/saved.lock")).unwrap();
        file.lock().unwrap();
        file
    }

    fn sql(&self, script: &str) -> Run {
        self.machine.sql(&self.owner, script)
    }

    fn sql_as(&self, url: &str, script: &str) -> Run {
        self.machine.sql(&at(&self.machine, url), script)
    }

    fn administer(&self, script: &str) -> Run {
        self.machine.sql(&self.machine.run("--url postgres").ok(), script)
    }

    /// A session that has begun a script, and ends when its input is closed.
    fn session(&self, script: &str) -> Child {
        let mut psql = self.machine.program(program("psql"));
        psql.args(["-XAtqw", "-vON_ERROR_STOP=1", self.owner.trim()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = psql.spawn().unwrap();
        writeln!(child.stdin.as_mut().unwrap(), "{script}").unwrap();
        child
    }

    fn status(&self) -> Run {
        Run::new(&mut self.machine.timecrypt("status"), "")
    }

    fn lose_store(&self) {
        let settings = self.machine.read("gateway/gateway.toml");
        let others = settings.lines().filter(|line| !line.starts_with("store"));
        let lines = Vec::from_iter(["store = 'postgresql://nobody@127.0.0.1:1/none'"].into_iter().chain(others));
        self.machine.write("gateway/gateway.toml", &lines.join("\n"));
    }
}

#[test]
fn changes_of_one_definition_on_two_gateways_all_count() {
    let first = Gateway::new(Machine::new(User::new()));
    first.sql("CREATE TABLE t (time timestamptz, a int, b int); INSERT INTO t VALUES (now(), 1, 2)").ok();
    first.machine.run("user add bob").ok();
    let second = first.another();

    let script = |column: &str, setting: &str| {
        format!(
            "GRANT SELECT ({column}) ON t TO bob; ALTER TABLE t ALTER {column} SET DEFAULT 7; SELECT pg_sleep(0.4);
             CREATE POLICY {column} ON t USING (true); ALTER ROLE gateway SET {setting}; CREATE SCHEMA {column};
             SELECT pg_sleep(0.4); COMMENT ON COLUMN t.{column} IS 'noted'; GRANT USAGE ON SCHEMA {column} TO bob;"
        )
    };
    for session in [first.session(&script("a", "work_mem = '5MB'")), second.session(&script("b", "jit = off"))] {
        assert!(session.wait_with_output().unwrap().status.success());
    }
    let seen = "SELECT attname, has_column_privilege('bob', 't', attname, 'SELECT'), atthasdef, col_description(attrelid, attnum),
            has_schema_privilege('bob', attname, 'USAGE'), EXISTS (SELECT FROM pg_policy WHERE polname = attname)
        FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 1 ORDER BY 1;
        SELECT unnest(rolconfig) FROM pg_roles WHERE rolname = 'gateway' INTERSECT VALUES ('jit=off'), ('work_mem=5MB') ORDER BY 1;
        SELECT a + b FROM t";
    for gateway in [&first, &second] {
        let expected = "a|t|t|noted|t|t\nb|t|t|noted|t|t\njit=off\nwork_mem=5MB\n3\n";
        assert_eq!(gateway.sql(&format!("{CATCH_UP} {seen}")).ok(), expected);
    }

    // Each statement starts from the one before, wherever that ran.
    first.sql("GRANT DELETE ON t TO bob; CREATE VIEW v AS SELECT 1").ok();
    second.sql("REVOKE DELETE ON t FROM bob").ok();
    second.sql("CREATE VIEW v AS SELECT 2").says(3, &["already exists"]);
    assert_eq!(first.sql(&format!("{CATCH_UP} SELECT has_table_privilege('bob', 't', 'DELETE')")).ok(), "f\n");

    // An open transaction keeps the turn, which temporary tables do not need.
    let mut open = first.session("BEGIN; COMMENT ON TABLE t IS 'first'; SELECT 1;");
    BufReader::new(open.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let impatient = |script: &str| second.sql(&format!("SET statement_timeout = '2s'; {script}"));
    impatient("CREATE TEMP TABLE own (n int); CREATE INDEX ON own (n); ALTER TABLE own ADD m int; DROP TABLE own").ok();
    impatient("COMMENT ON TABLE t IS 'second'").says(3, &["statement timeout"]);
    writeln!(open.stdin.as_mut().unwrap(), "COMMIT;").unwrap();
    assert!(open.wait_with_output().unwrap().status.success());
    assert_eq!(second.sql(&format!("{CATCH_UP} SELECT obj_description('t'::regclass)")).ok(), "first\n");

    let mut idle = first.session(&format!("BEGIN; {CATCH_UP} SELECT 1;"));
    BufReader::new(idle.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    second.sql(CATCH_UP).ok();
    idle.wait().unwrap();

    // A transaction that has the table as it was cannot change it, and does not keep a privilege alive.
    first.sql("COMMENT ON TABLE t IS 'later'; REVOKE SELECT (a) ON t FROM bob").ok();
    let stale = "BEGIN; TABLE t; SAVEPOINT s;\n\\set ON_ERROR_STOP off
        COMMENT ON TABLE t IS 'stale'; ROLLBACK TO s; SELECT has_column_privilege('bob', 't', 'a', 'SELECT')";
    assert!(second.sql(stale).says(0, &["not this gateway's turn", "encrypted.t"]).out.ends_with("\nf\n"));
    assert_eq!(second.sql(&format!("{CATCH_UP} SELECT obj_description('t'::regclass)")).ok(), "later\n");

    // A table that cannot be restored is closed to those whom it would keep out.
    first.sql("CREATE TABLE local.open (n int)").ok();
    let policy = "CREATE POLICY c ON t AS RESTRICTIVE USING (b IN (TABLE local.open))";
    let count = "SELECT relrowsecurity, (SELECT count(*) FROM pg_policy WHERE polrelid = c.oid) FROM pg_class c WHERE oid = 't'::regclass";
    first.sql(&format!("ALTER TABLE t ENABLE ROW LEVEL SECURITY; {policy}")).ok();
    assert_eq!(second.sql(&format!("{CATCH_UP} {count}")).ok(), "t|0\n");
    first.sql("DROP POLICY c ON t").ok();
    assert_eq!(second.sql(&format!("{CATCH_UP} {count}")).ok(), "t|2\n");
    [&first, &second].into_iter().for_each(|gateway| _ = gateway.status().ok());
}

#[test]
fn a_change_out_of_turn_is_kept_and_told_of() {
    let first = Gateway::new(Machine::new(User::new()));
    first.sql("CREATE VIEW v AS SELECT 1 AS n").ok();
    let second = first.another();
    first.sql("SET timecrypt.takes_turns = off").says(3, &["permission denied"]);
    let define = |n: u32| format!("CREATE OR REPLACE VIEW encrypted.v AS SELECT {n} AS n;");
    let out_of_turn = |n: u32| second.administer(&format!("SET timecrypt.takes_turns = off; {}", define(n))).ok();
    let gave_way = |gateway: &Gateway, own: u32, other: u32| {
        gateway.exchange();
        assert_eq!([&first, &second].map(|each| each.sql("TABLE v").ok()), [other; 2].map(|n| format!("{n}\n")));
        gateway.status().says(1, &["gave way", "displaced"]);
        let files = std::fs::read_dir(gateway.machine.home.path().join("gateway/displaced")).unwrap();
        let [file] = &Vec::from_iter(files.map(|file| file.unwrap().path()))[..] else { panic!("not one file") };
        assert!(std::fs::read_to_string(file).unwrap().contains(&format!("SELECT {own} AS n")));
        std::fs::remove_file(file).unwrap();
        [&first, &second].into_iter().for_each(|gateway| _ = gateway.status().ok());
    };

    // The change that is saved first counts, whichever had the turn.
    let paused = second.pause_saving();
    out_of_turn(2);
    first.sql(&define(3)).ok();
    first.exchange();
    drop(paused);
    gave_way(&second, 2, 3);

    let mut open = first.session(&format!("BEGIN; {} SELECT 1;", define(4)));
    BufReader::new(open.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    out_of_turn(5);
    second.exchange();
    writeln!(open.stdin.as_mut().unwrap(), "COMMIT;").unwrap();
    assert!(open.wait_with_output().unwrap().status.success());
    gave_way(&first, 4, 5);
}

#[test]
fn without_its_store_only_a_gateway_that_knows_of_no_other_changes_definitions() {
    let first = Gateway::new(Machine::new(User::new()));
    first.sql("CREATE VIEW v AS SELECT 1 AS n").ok();
    let second = first.another();
    [&first, &second].into_iter().for_each(Gateway::lose_store);
    wait_until("the last turn is over", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        second.sql(CATCH_UP).status != Some(0)
    });
    second.sql("CREATE VIEW w AS SELECT 1").says(3, &["not this gateway's turn", "store"]);
    first.sql("CREATE VIEW w AS SELECT 1").ok();
}

#[test]
fn an_ordinary_tables_twin_lets_in_whom_the_table_does() {
    let first = Gateway::new(Machine::new(User::new()));
    let bob = first.machine.run("user add bob").ok();
    let rows = "INSERT INTO local.notes VALUES ('bob', 1), ('eve', 2)";
    let tables = "CREATE TABLE local.notes (who text, n int); CREATE VIEW local.v AS SELECT 1;
        CREATE TABLE local.parted (n int) PARTITION BY LIST (n); CREATE SEQUENCE local.numbers;
        GRANT USAGE ON SCHEMA local TO bob; GRANT ALL ON local.notes, local.v, local.parted, local.numbers TO bob";
    first.sql(&format!("{tables}; {rows}")).ok();
    let second = first.another();
    second.sql(&format!("{rows}; CREATE TABLE local.own AS SELECT 5 AS n")).ok();
    let change = |from: &Gateway, script: &str| {
        from.sql(script).ok();
        [&first, &second].into_iter().for_each(|gateway| _ = gateway.sql(CATCH_UP).ok());
    };
    let bob_gets = |table: &str| {
        let run = |gateway: &Gateway| gateway.sql_as(&bob, &format!("SELECT sum(n) FROM local.{table}"));
        [&first, &second]
            .map(run)
            .map(|run| if run.err.contains("permission denied") { "denied".into() } else { run.ok() })
    };
    assert_eq!(bob_gets("notes"), ["3\n"; 2]);

    change(
        &first,
        "ALTER TABLE local.notes ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON local.notes USING (who = user)",
    );
    assert_eq!(bob_gets("notes"), ["1\n"; 2]);
    change(
        &second,
        "ALTER TABLE local.notes RENAME TO memos; REVOKE ALL ON local.memos, local.parted, local.numbers FROM bob",
    );
    assert_eq!([bob_gets("memos"), bob_gets("parted")], [["denied"; 2]; 2]);
    first.sql_as(&bob, "SELECT nextval('local.numbers')").says(3, &["permission denied"]);
    change(&first, "GRANT SELECT ON local.memos TO bob");
    assert_eq!(bob_gets("memos"), ["1\n"; 2]);

    // A policy that the twin cannot have closes it, until it can.
    let column = "ALTER TABLE local.memos ADD shown boolean DEFAULT true";
    change(&first, &format!("{column}; CREATE POLICY q ON local.memos AS RESTRICTIVE USING (shown)"));
    assert_eq!(bob_gets("memos"), ["1\n", "\n"]);
    second.status().says(1, &["local.memos", "shown"]);
    change(&second, column);
    assert_eq!(bob_gets("memos"), ["1\n"; 2]);
    change(&first, "ALTER SEQUENCE local.numbers RENAME TO older; CREATE SEQUENCE local.numbers START 7");
    assert_eq!(second.sql("SELECT nextval('local.numbers'), nextval('local.older')").ok(), "7|1\n");

    // A namesake is another table, and a view goes with its privileges when a table takes its name.
    change(
        &first,
        "CREATE TABLE local.own (n int); GRANT SELECT ON local.own TO bob; DROP VIEW local.v; CREATE TABLE local.v ()",
    );
    second.sql_as(&bob, "TABLE local.own").says(3, &["permission denied"]);
    second.sql_as(&bob, "TABLE local.v").says(3, &["does not exist"]);
    assert_eq!(second.sql("SELECT sum(n) FROM local.memos; TABLE local.own").ok(), "3\n5\n");
    [&first, &second].into_iter().for_each(|gateway| _ = gateway.status().ok());

    // A twin that cannot take its new name still loses privileges, and does not pass the old ones back.
    change(&first, "DROP TABLE local.own; ALTER TABLE local.memos RENAME TO own; REVOKE ALL ON local.own FROM bob");
    change(&second, "COMMENT ON TABLE local.memos IS 'behind'");
    second.sql_as(&bob, "TABLE local.memos").says(3, &["permission denied"]);
    assert_eq!(bob_gets("own"), ["denied"; 2]);
    second.status().says(1, &["local.own", "already exists"]);
    change(&second, "DROP TABLE local.own");
    assert_eq!(second.sql("SELECT sum(n) FROM local.own").ok(), "3\n");
}
