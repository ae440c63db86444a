//! A newer format or another version gets a message that says to upgrade, and never an answer.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use timecrypt_testkit::gateway::home_for_server;
use timecrypt_testkit::{Store, program};

use crate::release::Release;
use crate::scene::Scene;
use crate::server::{CURRENT, GATEWAY, Installation, STORE, Server, psql};
use crate::user::Run;

const UPGRADE: &str = "pgrade timecrypt";

fn scene() -> Scene {
    Release::all().pop().unwrap().upgrade()
}

/// Runs `check` while the values of a column claim format 200.
fn while_newer(scene: &Scene, relation: &str, column: &str, check: impl FnOnce()) {
    let flip = format!("UPDATE {relation} SET {column} = set_byte({column}, 0, get_byte({column}, 0) # 201)");
    scene.store("postgres", &flip).ok();
    check();
    scene.store("postgres", &flip).ok();
}

#[test]
fn values_in_the_store() {
    let scene = scene();
    for (relation, column, line) in [
        ("tc_heart.directory", "entry", "query heart"),
        ("tc_heart.heads", "head", "query heart"),
        ("timecrypt.groups", "members", "group list"),
        ("timecrypt.column_keys", "record", "column list"),
        ("timecrypt.contributions", "envelope", "cohort query cohort.json"),
    ] {
        while_newer(&scene, relation, column, || {
            assert!(scene.run("owner", line).says(3, &[UPGRADE]).out.lines().count() <= 1, "{line}");
        });
    }
    for (relation, column) in [("batches", "batch"), ("batches", "leaves"), ("pieces", "leaves")] {
        while_newer(&scene, &format!("tc_heart.{relation}"), column, || {
            let audit = scene.run("owner", "audit heart");
            assert!(audit.says(3, &[]).out.contains(UPGRADE), "{relation}.{column}: {}{}", audit.out, audit.err);
        });
    }
    // A signed hash names each of these, so that one which only claims a newer format is known to be forged.
    for (relation, column) in [("tokens", "token"), ("chunks", "bpm"), ("chunks", "link"), ("nodes", "children")] {
        while_newer(&scene, &format!("tc_heart.{relation}"), column, || {
            scene.run("nurse", "export heart").says(3, &["not the one"]);
        });
    }
    while_newer(&scene, "tc_heart.heads", "head", || {
        _ = scene.gateway("TABLE daily").says(3, &["did not verify", UPGRADE])
    });

    // An owner that sees another role's rows is not stopped by a list there that claims a newer format.
    let forged = "GRANT former TO owner;
                  INSERT INTO timecrypt.groups (owner_key, name, version, role, members)
                  SELECT owner_key, name, version + 1, 'former', set_byte(members, 0, 200) FROM timecrypt.groups";
    scene.store("postgres", forged).ok();
    assert!(scene.run("owner", "group list").ok().contains("ward"));

    for (kind, source) in [
        ("digest", "bpm FROM tc_heart.digests"),
        ("elgamal", "items FROM shop.sales"),
        ("shareable", "amount FROM shop.sales"),
        ("shared", "amount FROM shop.kept"),
        ("verdict", "is_return FROM shop.kept"),
    ] {
        let csv = scene.store("owner", &format!("SELECT {source} LIMIT 1")).ok().replacen(":01", ":c8", 1);
        let value = csv.lines().nth(1).unwrap();
        for cast in [format!("'{value}'"), format!(r"'\x{}'::bytea", &value[kind.len() + 1..])] {
            scene.store("owner", &format!("SELECT {cast}::timecrypt.{kind}")).says(3, &["Upgrade pg_timecrypt"]);
        }
        scene
            .pipe("owner", &csv, if kind == "digest" { "decrypt" } else { "decrypt --unverified" })
            .says(3, &[UPGRADE]);
    }
    for call in [
        r"spans('\xc8')",
        r"read(timecrypt.table_id('heart'), '\xc8')",
        r"share(amount, '\xc8'::bytea) FROM shop.sales",
        r"rekey(amount, '\xc8') FROM shop.sales",
    ] {
        scene.store("owner", &format!("SELECT timecrypt.{call}")).says(3, &["Upgrade pg_timecrypt"]);
    }
}

#[test]
fn files_and_keys() {
    let scene = scene();
    let refuses = |file: &str, change: &dyn Fn(Vec<u8>) -> Vec<u8>, who: &str, line: &str, status: i32| {
        let old = fs::read(scene.path(file)).unwrap();
        let newer = change(old.clone());
        scene.write(file, &newer);
        scene.run(who, line).says(status, &["newer format", UPGRADE]);
        assert!(fs::read(scene.path(file)).unwrap() == newer, "{file} was changed");
        scene.write(file, old);
    };
    let heading = |bytes| {
        String::from_utf8(bytes).unwrap().replace("format 2", "format 3").replace("format 1", "format 3").into_bytes()
    };
    refuses("owner/identity", &heading, "owner", "whoami", 1);
    refuses("gateway/identity", &heading, "gateway", "whoami", 1);
    refuses("checkpoint", &heading, "owner", "audit heart --checkpoint checkpoint", 2);

    let first_byte = |bytes: Vec<u8>| [&[200], &bytes[1..]].concat();
    let published = fs::read(scene.path("nurse/published")).unwrap();
    for (file, line) in [
        ("owner/pins", "query heart"),
        ("owner/seen", "query heart"),
        ("owner/promises", "seal heart --idle"),
        ("nurse/cohorts", "cohort list"),
        ("nurse/published.lock", "cohort publish"),
    ] {
        refuses(file, &first_byte, file.split('/').next().unwrap(), line, 1);
    }
    assert_eq!(fs::read(scene.path("nurse/published")).unwrap(), published);

    let [owner, column] = ["owner.key", "items.key"].map(|file| scene.read(file).replacen('1', "2", 1));
    scene.run("nurse", &format!("trust {owner}")).says(2, &["newer format", UPGRADE]);
    scene.pipe("nurse", "n\n1\n", &format!("column encrypt {column} --column n")).says(2, &["newer format", UPGRADE]);
}

fn set_version(extension: &str, version: &str) -> String {
    format!("UPDATE pg_extension SET extversion = '{version}' WHERE extname = '{extension}';")
}

#[test]
fn a_store_of_another_version() {
    let scene = Scene::new(Server::new(), CURRENT);
    scene.run("owner", "keygen").ok();
    scene.pipe("owner", "time,n\n2025-01-01,7\n", "import t -").ok();

    // A made-up release before the first, which lacks a function that clients call.
    scene.store("postgres", &(set_version(STORE, "0.0.1") + "ALTER FUNCTION timecrypt.read RENAME TO not_yet")).ok();
    scene.server.installation.install(
        STORE,
        &format!("0.0.1--{CURRENT}"),
        "ALTER FUNCTION timecrypt.not_yet RENAME TO read",
    );
    scene.run("owner", "query t").says(1, &["upgrade it", "timecrypt store init"]);
    scene.run("owner", "store init").says(4, &["must be owner"]);
    assert!(scene.init("metrics").ok().starts_with(&format!("pg_timecrypt {CURRENT} on")));
    scene.run("owner", "store init").ok();

    // A later release keeps what this client calls, but its catalog cannot go back.
    scene.store("postgres", &set_version(STORE, "99.0.0")).ok();
    assert_eq!(scene.run("owner", "query t --stat sum --format csv").ok(), "n_sum\n7\n");
    scene.init("metrics").says(1, &["upgrade the server's pg_timecrypt"]);

    // One that does not know the format of a client's request.
    let newer = r"ALTER FUNCTION timecrypt.read RENAME TO older;
                  CREATE FUNCTION timecrypt.read(bytea, bytea) RETURNS SETOF bytea LANGUAGE sql
                  AS 'SELECT timecrypt.older($1, set_byte($2, 0, 200))'";
    scene.store("postgres", newer).ok();
    scene.run("owner", "query t").says(3, &["Upgrade pg_timecrypt"]);
}

/// `timecrypt gateway` on a PostgreSQL of its own. It is stopped when this is dropped.
struct Machine {
    installation: Installation,
    home: tempfile::TempDir,
    store: Store,
}

impl Machine {
    fn run(&self, flags: &str) -> Run {
        let mut command = Command::new(program("timecrypt"));
        command.arg("gateway").args(flags.split(' ')).arg("--bindir").arg(&self.installation.programs);
        command.current_dir("/").uid(self.home.path().metadata().unwrap().uid());
        Run::new(command.env("TIMECRYPT_HOME", self.home.path()).env("TIMECRYPT_STORE", &self.store.owner.url), "")
    }

    fn sql(&self, script: &str) -> Run {
        psql(self.run("--url postgres").ok().trim(), script)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.run("--stop");
    }
}

#[test]
fn a_gateway_of_another_version() {
    let store = Store::new();
    let machine = Machine { installation: Installation::new(), home: home_for_server(&store.owner), store };
    machine.run("--detach --port 0").ok();
    machine.sql("CREATE TABLE t (time timestamptz, n int); INSERT INTO t VALUES (now(), 7)").ok();

    machine.sql(&set_version(GATEWAY, "0.0.1")).ok();
    machine.sql("SELECT n FROM t").says(3, &["0.0.1", "ALTER EXTENSION timecrypt_fdw UPDATE"]);
    // The tests restore an earlier release's foreign tables before they update its extension.
    machine.sql("CREATE FOREIGN TABLE same (time timestamptz, n int) SERVER store OPTIONS (table_name 't')").ok();
    machine.installation.install(GATEWAY, &format!("0.0.1--{CURRENT}"), "CREATE VIEW timecrypt.added AS SELECT 1");
    machine.run("--stop").ok();
    machine.run("--detach --port 0").ok();
    assert_eq!(machine.sql("SELECT n FROM t, timecrypt.added").ok(), "n\n7\n");

    machine.sql(&set_version(GATEWAY, "99.0.0")).ok();
    machine.sql("SELECT n FROM t").says(3, &["99.0.0", "Upgrade the package"]);
    fs::write(machine.home.path().join("gateway/version"), "3\n").unwrap();
    machine.run("--detach").says(1, &["newer format", UPGRADE]);
    machine.run("--stop").ok();
    fs::write(machine.home.path().join("gateway/version"), "2\n").unwrap();
    machine.run("--detach --port 0").says(1, &["upgrade its extensions"]);
}

#[test]
fn a_gateway_of_the_first_set_up_gets_the_guards_of_the_present_one() {
    let store = Store::new();
    let machine = Machine { installation: Installation::new(), home: home_for_server(&store.owner), store };
    machine.run("--detach --port 0").ok();
    let undo = "DROP SCHEMA local; DELETE FROM timecrypt.encrypted_database;
                ALTER USER MAPPING FOR reader SERVER store OPTIONS (DROP read_only); CREATE TABLE public.old (time timestamptz)";
    machine.sql(undo).ok();
    machine.run("--stop").ok();
    fs::write(machine.home.path().join("gateway/version"), "1\n").unwrap();

    machine.run("--detach --port 0").ok();
    machine.sql("CREATE TABLE local.kept AS TABLE public.old").ok();
    machine.sql("CREATE TABLE public.copy AS TABLE public.old").ok();
    assert_eq!(machine.sql("SELECT name FROM timecrypt._tables").ok(), "name\ncopy\n");
    assert!(
        machine.sql("SELECT umoptions FROM pg_user_mappings WHERE usename = 'reader'").ok().contains("read_only=true")
    );
}
