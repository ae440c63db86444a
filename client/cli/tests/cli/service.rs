//! The gateway as a service: TLS, users, settings, a second gateway and a rebuilt one.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use timecrypt_testkit::cluster::wait_until;

use crate::machine::Machine;
use crate::user::{Run, User};

const QUICK: &str = "interval = '1s'\n[postgresql]\nfsync = false\n'timecrypt.maintenance_interval' = 1\n";

/// Starts a gateway that follows changes quickly, and gives the URL of its role `gateway`.
fn start(machine: &Machine, flags: &str) -> String {
    machine.write("gateway/gateway.toml", QUICK);
    machine.run(&format!("--detach --port 0 {flags}")).ok()
}

/// The same URL for the gateway of another machine, and with the root certificate that it had.
pub fn at(machine: &Machine, url: &str) -> String {
    let (login, rest) = url.split_once('@').unwrap();
    format!("{login}@localhost:{}/{}", machine.read("gateway/port").trim(), rest.split_once('/').unwrap().1)
}

fn wait_for(machine: &Machine, url: &str, script: &str, expected: &str) {
    wait_until(script, || machine.sql(url, script).out.trim() == expected);
}

fn openssl(machine: &Machine, line: &str) -> String {
    Run::new(machine.program("openssl").args(line.split(' ')), "").ok()
}

fn certify(machine: &Machine, name: &str, flags: &str) {
    let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
    openssl(machine, &format!("req -x509 {key} -out {name}.crt -subj /CN={name} {flags}"));
}

#[test]
fn each_user_has_its_own_keys_and_gets_in_only_over_tls() {
    let machine = Machine::new(User::new());
    certify(&machine, "ca", "-days 2");
    let owner = start(&machine, "--listen 127.0.0.1 --client-ca ca.crt");
    let rows = "CREATE TABLE heart (time timestamptz, patient text, bpm int, weight int);
        INSERT INTO heart VALUES ('2025-01-01', 'a', 60, 70), ('2025-01-01', 'b', 90, 80);
        SELECT timecrypt.create_view('{\"name\": \"a\", \"table\": \"heart\", \"where\": {\"patient\": [\"a\"]}, \"fields\": [\"bpm\"]}')";
    machine.sql(&owner, rows).ok();
    let plain = format!("{}?sslmode=disable", owner.split_once('?').unwrap().0);
    machine.sql(&plain, "SELECT").says(2, &["no encryption"]);

    let doctor = machine.run("user add doctor --view a").ok();
    assert_eq!(machine.sql(&doctor, "TABLE heart").ok(), "2025-01-01 00:00:00+00|a|60\n");
    machine.sql(&doctor, "TABLE encrypted.heart").says(3, &["permission denied"]);
    machine.sql(&doctor, "CREATE TABLE own (time timestamptz)").says(3, &["only for reading"]);
    machine.sql(&doctor.replace('@', "0@"), "SELECT").says(2, &["password authentication failed"]);
    let sensor = machine.run("user add sensor-1 --write heart --where patient=b").ok();
    machine.sql(&sensor, "INSERT INTO heart VALUES ('2025-01-02', 'b', 1)").ok();
    machine.sql(&sensor, "INSERT INTO heart VALUES ('2025-01-02', 'a', 1)").says(3, &["ERROR"]);
    assert_eq!(machine.sql(&owner, "SELECT sum(bpm) FROM heart").ok(), "151\n");

    // A user's own table is closed even to the gateway's identity, and can be shared with another user.
    let alice = machine.run("user add alice --certificate").ok();
    certify(&machine, "alice", "-CA ca.crt -CAkey ca.key");
    certify(&machine, "mallory", "-CA ca.crt -CAkey ca.key");
    let with = |name: &str| format!("{}&sslcert={name}.crt&sslkey={name}.key", alice.trim());
    machine.sql(&alice, "SELECT").says(2, &["certificate"]);
    machine.sql(&with("mallory"), "SELECT").says(2, &["certificate authentication failed"]);
    let own = "CREATE TABLE steps (time timestamptz, n int); INSERT INTO steps VALUES (now(), 7);
        SELECT timecrypt.create_view('{\"name\": \"steps\", \"table\": \"steps\"}')";
    machine.sql(&with("alice"), own).ok();
    machine.user.run("query steps").says(1, &["does not trust"]);
    assert_eq!(machine.run("user add doctor --view steps").ok(), "");
    assert_eq!(machine.sql(&doctor, "SELECT n FROM steps").ok(), "7\n");

    let listed = machine.run("user list --format csv").ok();
    let listed: Vec<_> = listed.lines().map(|line| line.rsplit_once(',').unwrap().0.replace("\"\"", "")).collect();
    let expected = ["alice,certificate,steps,,", "doctor,password,,,\"a,steps\"", "sensor-1,password,,heart,"];
    assert_eq!(listed[1..], expected);
    machine.run("user add doctor").says(1, &["already"]);
    machine.run("user add encrypted --view a").says(1, &["already"]);
    machine.run("user add ../x").says(2, &["cannot be a user's name"]);
    machine.run("user add nurse --view missing").says(1, &["missing"]);
    machine.run("user remove alice").says(1, &["only keys", "steps"]);
    machine.run("user remove doctor").ok();
    machine.sql(&doctor, "SELECT").says(2, &["authentication failed"]);
    assert!(machine.user.run("view show a").ok().contains("revoked"));
    machine.run("user remove doctor").says(1, &["no user"]);

    // What the gateway saves of itself has its users' keys, and is run as a superuser.
    let saved = "CREATE FOREIGN TABLE saved (time timestamptz, body text) SERVER store OPTIONS (table_name 'timecrypt.gateways'); TABLE saved";
    machine.sql(&owner, saved).says(3, &["closed to SQL"]);
    assert!(!machine.user.run("tables").ok().contains("gateways"));
}

#[test]
fn a_second_gateway_follows_the_first_and_a_lost_one_is_rebuilt() {
    let first = Machine::new(User::new());
    let owner = start(&first, "--listen 127.0.0.1");
    let schema = "CREATE TYPE mood AS ENUM ('calm', 'wild');
        CREATE TABLE hosts (name text PRIMARY KEY); INSERT INTO hosts VALUES ('a');
        CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql IMMUTABLE RETURN 2 * n;
        CREATE TABLE old (time timestamptz, id bigserial, host text, n int DEFAULT twice(4) CHECK (n > 0), mood mood, PRIMARY KEY (id, time));
        SELECT FROM create_hypertable('old', 'time'); CREATE INDEX ON old (host, time DESC);
        INSERT INTO old (time, host) SELECT '2025-01-01'::timestamptz + n * interval '20 min', 'a' FROM generate_series(1, 6) n;
        ALTER TABLE old RENAME TO \"Cpu \"\"1\"\"\"; CREATE VIEW cpu AS TABLE \"Cpu \"\"1\"\"\";
        CREATE MATERIALIZED VIEW hourly WITH (timescaledb.continuous) AS
            SELECT time_bucket('1h', time) AS hour, host, sum(n) FROM \"Cpu \"\"1\"\"\" GROUP BY 1, 2;
        CREATE MATERIALIZED VIEW frozen AS SELECT time, n FROM cpu;
        CREATE VIEW total AS SELECT twice(sum(n)::int) FROM cpu";
    first.sql(&owner, schema).ok();
    let app = first.run("user add app --owner").ok();
    first.sql(&owner, "SELECT timecrypt.create_view('{\"name\": \"all\", \"table\": \"old\"}')").ok();
    let viewer = first.run("user add viewer --view all").ok();

    let second = Machine::new(first.user.clone());
    second.write("gateway/gateway.toml", QUICK);
    second.run("--detach --port 0 --listen 127.0.0.1").says(0, &["ordinary tables are empty", "hosts"]);
    let described = "\\d+ \"Cpu \"\"1\"\"\"\n\\d+ total\n\\dp encrypted.*\nTABLE total; TABLE hourly ORDER BY 1; SELECT sum(n) FROM frozen";
    let expected = first.sql(&app, described).ok();
    assert!(expected.contains("96\n"), "{expected}");
    for url in [&app, &owner] {
        assert_eq!(second.sql(&at(&second, url), described).ok(), expected);
    }
    assert_eq!(second.sql(&at(&second, &viewer), "SELECT sum(n) FROM old").ok(), "48\n");
    let app_there = at(&second, &app);
    assert_eq!(second.sql(&app_there, "INSERT INTO cpu (time) VALUES (now()) RETURNING id, n").ok(), "7|8\n");
    second.sql(&app_there, "DELETE FROM cpu WHERE id = 7").ok();

    // Each takes the other's changes, and no table loses a row by that.
    let changes = "ALTER TABLE \"Cpu \"\"1\"\"\" ADD extra int DEFAULT 3; ALTER TYPE mood ADD VALUE 'tired' BEFORE 'wild';
        CREATE OR REPLACE FUNCTION twice(n int) RETURNS int LANGUAGE sql IMMUTABLE RETURN 20 * n; DROP MATERIALIZED VIEW frozen";
    second.sql(&app_there, changes).ok();
    first
        .sql(&app, "CREATE TABLE fresh (time timestamptz PRIMARY KEY, n int DEFAULT 5); CREATE VIEW one AS SELECT 1")
        .ok();
    let seen = "SELECT (TABLE total), (TABLE one), enum_range(NULL::mood), to_regclass('frozen'), (SELECT sum(sum) FROM hourly),
        (SELECT string_agg(column_default, ' ' ORDER BY column_default) FROM information_schema.columns
         WHERE column_name = 'extra' OR table_name = 'fresh')";
    for url in [&app, &app_there] {
        wait_for(&first, url, seen, "960|1|{calm,tired,wild}||48|3 5");
    }
    second.run("user remove viewer").ok();
    wait_until("the user is gone from both", || first.sql(&viewer, "SELECT").status == Some(2));
    // They come to rest, and do not pass a part back and forth.
    wait_until("both are at rest", || {
        let before = [&first, &second].map(|machine| machine.read("gateway/saved.json"));
        std::thread::sleep(std::time::Duration::from_secs(3));
        before == [&first, &second].map(|machine| machine.read("gateway/saved.json"))
    });
    Run::new(&mut second.timecrypt("status"), "").ok();

    // What is changed just before a stop is saved too.
    first.sql(&app, "CREATE VIEW last AS SELECT 9").ok();
    [&first, &second].into_iter().for_each(|machine| _ = machine.run("--stop").ok());
    let rebuilt = Machine::new(first.user.clone());
    let url = start(&rebuilt, "");
    assert_eq!(rebuilt.sql(&url, &format!("{seen}; TABLE last")).ok(), "960|1|{calm,tired,wild}||48|3 5\n9\n");
    let apart = Machine::new(first.user.clone());
    apart.sql(&start(&apart, "--group laptop"), "TABLE last").says(3, &["does not exist"]);
}

#[test]
fn a_second_gateway_runs_no_users_code_with_more_rights_and_follows_revocations() {
    let first = Machine::new(User::new());
    let owner = start(&first, "");
    let [alice, bob] = ["alice", "bob"].map(|name| first.run(&format!("user add {name}")).ok());
    // Reading each of these definitions runs the function, which fails for a superuser.
    let hers = "CREATE FUNCTION f() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
            BEGIN RESET ROLE; EXCEPTION WHEN OTHERS THEN END;
            ASSERT current_user IN ('alice', 'bob'); RETURN true; END $$;
        ALTER FUNCTION f() VOLATILE; CREATE DOMAIN d AS int CHECK (f()); CREATE DOMAIN list AS d[] DEFAULT '{1}';
        CREATE VIEW v AS SELECT '{2}'::d[] AS two; CREATE FUNCTION g(n d[] DEFAULT '{3}') RETURNS text LANGUAGE sql RETURN n::text || '\\';
        CREATE TABLE t (time timestamptz, n d[] DEFAULT '{4}'); INSERT INTO t VALUES (now());
        CREATE VIEW uses AS SELECT g(); REVOKE ALL ON FUNCTION g FROM PUBLIC;
        GRANT USAGE ON SCHEMA alice TO bob; GRANT EXECUTE ON FUNCTION g TO bob; GRANT SELECT (two) ON v TO bob;
        ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO bob";
    first.sql(&alice, hers).ok();
    let snapshot = "CREATE TABLE u (time timestamptz, n int); INSERT INTO u VALUES (now(), 5);
        CREATE MATERIALIZED VIEW frozen AS TABLE u; DELETE FROM u";
    first.sql(&owner, snapshot).ok();
    first.run("user list").ok();

    let second = Machine::new(first.user.clone());
    let owner_there = start(&second, "");
    second.sql(&owner_there, "ALTER DATABASE timecrypt SET quote_all_identifiers = on").ok();
    let all = "SELECT two, g(), n, to_regtype('list') IS NOT NULL FROM v, t";
    assert_eq!(second.sql(&at(&second, &alice), all).ok(), "{2}|{3}\\|{4}|t\n");
    assert_eq!(second.sql(&at(&second, &bob), "SELECT two, alice.g() FROM alice.v").ok(), "{2}|{3}\\\n");

    let revoked = "REVOKE USAGE ON SCHEMA alice FROM bob; REVOKE EXECUTE ON FUNCTION g FROM bob; REVOKE SELECT ON v FROM bob;
        ALTER DEFAULT PRIVILEGES REVOKE SELECT ON TABLES FROM bob; ALTER DEFAULT PRIVILEGES REVOKE ALL ON FUNCTIONS FROM PUBLIC";
    first.sql(&alice, revoked).ok();
    let rights = "SELECT has_schema_privilege('bob', 'alice', 'USAGE'), has_function_privilege('bob', 'g(d[])', 'EXECUTE'),
        has_any_column_privilege('bob', 'v', 'SELECT'), ARRAY(SELECT defaclacl::text FROM pg_default_acl WHERE defaclrole = 'alice'::regrole)";
    wait_for(&second, &at(&second, &alice), rights, "f|f|f|{\"{alice=X/alice}\"}");

    // The first makes its own materialized view again with the table, and leaves its rows alone.
    second.sql(&owner_there, "COMMENT ON TABLE u IS 'changed'").ok();
    wait_for(&first, &owner, "SELECT obj_description('u'::regclass), n FROM frozen", "changed|5");

    // A lock holds up nothing but its own table.
    let mut locker = first.program("psql");
    locker.stdout(Stdio::null()).stderr(Stdio::null());
    let mut locker = locker.args([alice.trim(), "-c", "BEGIN; LOCK t, v, uses; SELECT pg_sleep(100)"]).spawn().unwrap();
    wait_for(&first, &owner, "SELECT count(*) FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND relation > 0", "3");
    first.run("user remove bob").ok();
    first.sql(&first.run("--url reader").ok(), "ALTER ROLE reader PASSWORD 'new'").ok();
    wait_until("the user is gone from both", || second.sql(&at(&second, &bob), "SELECT").status == Some(2));
    wait_for(&second, &at(&second, "postgresql://reader:new@host/timecrypt"), "SELECT 1", "1");
    first.run("--stop").ok();
    locker.wait().unwrap();
    assert_eq!(std::fs::read_dir(second.home.path().join("gateway/removed")).unwrap().count(), 1);
}

fn scrape(port: u16) -> String {
    let mut text = String::new();
    if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) {
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut text)).unwrap();
    }
    text
}

#[test]
fn it_renews_its_certificate_audits_unasked_and_tells_of_a_failure_once() {
    let machine = Machine::new(User::new());
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    machine.user.pipe("time,host,n\n2025-01-01,hidden,31337\n", "import t - --tag host").ok();
    machine.write("gateway/gateway.toml", &format!("{QUICK}'timecrypt.audit_interval' = 1"));
    let url = machine.run(&format!("--detach --port 0 --listen 127.0.0.1 --metrics 127.0.0.1:{port}")).ok();
    let shows = |line: &str| wait_until(line, || scrape(port).lines().any(|shown| shown.starts_with(line)));
    shows("timecrypt_newest_row_timestamp_seconds{table=\"t\"} 1735689600");
    shows("timecrypt_last_audit_timestamp_seconds{table=\"t\"}");
    shows("timecrypt_needs_attention 0");

    let authority = "-CA gateway/tls/authority.pem -CAkey gateway/tls/authority.pem";
    let names = openssl(&machine, "x509 -in gateway/tls/server.pem -noout -ext subjectAltName");
    let names = names.lines().nth(1).unwrap().replace("IP Address", "IP").replace(' ', "");
    certify(&machine, "ending", &format!("{authority} -days 3 -addext subjectAltName={names}"));
    let ending = machine.read("ending.crt") + &machine.read("ending.key");
    machine.write("gateway/tls/server.pem", &ending);
    wait_until("it is renewed", || machine.read("gateway/tls/server.pem") != ending);
    openssl(&machine, "x509 -in gateway/tls/server.pem -checkend 5000000");
    assert_eq!(
        machine.sql(&url, "SELECT newest_row, problems FROM timecrypt.status WHERE table_name = 't'").ok(),
        "2025-01-01 00:00:00+00|{}\n"
    );

    machine.user.sql("UPDATE tc_t.chunks SET n = set_byte(n, 9, get_byte(n, 9) # 1)");
    shows("timecrypt_problems{kind=\"unverified\",table=\"t\"} 1");
    for _ in 0..3 {
        machine.sql(&url, "SELECT 'a secret', * FROM t").says(3, &["did not verify"]);
    }
    let counted =
        machine.sql(&url, "SELECT failed_verifications > 3, problems FROM timecrypt.status WHERE table_name = 't'");
    assert!(counted.ok().starts_with("t|{\"An answer did not verify"));
    let log = machine.read("gateway/log");
    assert_eq!((log.matches("did not verify").count(), log.matches("timecrypt audit").count()), (1, 1), "{log}");
    let all = [log, scrape(port)].concat();
    assert!(!["hidden", "31337", "a secret", "TC001"].iter().any(|word| all.contains(word)), "{all}");
}

#[test]
fn its_settings_are_in_one_file() {
    let machine = Machine::new(User::new());
    for (text, fault) in [("lisen = '*'", "lisen"), ("store = 'x:sesame\n", "line 1"), ("key = 'k'", "go together")] {
        machine.write("gateway/gateway.toml", text);
        assert!(!machine.run("--detach --port 0").says(2, &["gateway.toml", fault]).err.contains("sesame"));
    }
    certify(&machine, "own", "-days 3 -addext subjectAltName=IP:127.0.0.1");
    machine.write("gateway/gateway.toml", "# mine\nlisten = '127.0.0.1'\n[postgresql]\nwork_mem = '7MB'");
    let url = machine.run("--detach --port 0 --certificate own.crt --key own.key").ok();
    assert_eq!(machine.sql(&url.replace("require", "verify-full&sslrootcert=own.crt"), "SHOW work_mem").ok(), "7MB\n");
    let bare = |line: &str| Run::new(machine.timecrypt(line).env_remove("TIMECRYPT_STORE"), "");
    bare("status").says(1, &["certificate for TLS", "Replace it"]);
    machine.run("--detach --name other").says(1, &["running already"]);

    // A gateway of release 0.1.0 has its store only in its catalog.
    machine.sql(&url, "CREATE TABLE t (time timestamptz, n int); INSERT INTO t VALUES (now(), 7)").ok();
    machine.run("--stop").ok();
    assert!(machine.read("gateway/gateway.toml").contains("# mine"));
    std::fs::remove_file(machine.home.path().join("gateway/gateway.toml")).unwrap();
    assert_eq!(machine.sql(&bare("gateway --detach --port 0").ok(), "SELECT n FROM t").ok(), "7\n");
    assert!(bare("status").ok().contains("gateway: started"));
}
