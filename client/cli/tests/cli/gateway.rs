//! `timecrypt gateway`, run from the private PostgreSQL's folder as the user that may run servers.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use timecrypt_testkit::cluster::wait_until;
use timecrypt_testkit::{connect, program, text};

use crate::machine::Machine;
use crate::user::{Run, User};

#[test]
fn it_sets_up_serves_and_stops() {
    let user = User::new();
    let machine = Machine::new(user);
    let import = |table: &str| {
        machine.user.pipe("time,host,n\n2025-01-01,a,1\n2025-01-02,b,2\n", &format!("import {table} - --tag host")).ok()
    };
    import("first");
    machine.run("--url").says(1, &["there is no gateway"]);
    machine.run("--bindir /").says(2, &["no initdb"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    machine.run(&format!("--port {}", taken.local_addr().unwrap().port())).says(1, &["cannot listen", "--port"]);

    let url = machine.run("--detach --port 0").ok();
    let mut sql = connect(url.trim());
    assert_eq!(text(&mut sql, "SELECT sum(n) FROM first"), "3");
    sql.batch_execute("CREATE TABLE made (time timestamptz, n int); INSERT INTO made VALUES (now(), 5); ALTER TABLE first RENAME TO renamed").unwrap();
    assert_eq!(machine.user.run("query made --stat sum --format csv").ok(), "n_sum\n5\n");
    assert!(
        !text(&mut sql, "SELECT umoptions FROM pg_user_mappings WHERE usename = current_user").contains("password")
    );
    let mut guess = Command::new(program("psql"));
    Run::new(guess.arg(url.trim().replace('@', "0@")), "").says(2, &["password authentication failed"]);

    machine.run("").says(1, &["running already"]);
    import("second");
    assert_eq!(machine.run("--detach").ok(), url);
    let mut reader = connect(machine.run("--url reader").ok().trim());
    let tables = "SELECT string_agg(table_name, ' ' ORDER BY table_name) FROM information_schema.tables WHERE table_schema = 'encrypted'";
    assert_eq!(
        (text(&mut reader, tables), text(&mut reader, "SELECT max(n) FROM second")),
        ("made renamed second".into(), "2".into())
    );
    assert_eq!(reader.batch_execute("INSERT INTO made VALUES (now())").unwrap_err().code().unwrap().code(), "42501");
    let share = r#"SELECT timecrypt.create_view('{"name": "all", "table": "made"}')"#;
    assert_eq!(reader.batch_execute(share).unwrap_err().code().unwrap().code(), "42501");
    sql.batch_execute(share).unwrap();
    machine.run("--stop").ok();
    assert!(sql.batch_execute("SELECT").is_err());

    // In the foreground, and with the store that it remembers.
    let mut foreground = machine.command("--port 0");
    let mut child =
        foreground.env_remove("TIMECRYPT_STORE").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(text(&mut connect(&url), "SELECT sum(n) FROM made"), "5");
    Run::new(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]), "").ok();
    Run::of(child).ok();
    machine.run("--stop").says(0, &["not running"]);
}

#[test]
fn it_keeps_no_series_in_plaintext_unasked_and_its_reader_cannot_act_as_the_owner() {
    let user = User::new();
    let machine = Machine::new(user);
    let mut sql = connect(machine.run("--detach --port 0").ok().trim());
    let mut admin = connect(machine.run("--url postgres").ok().trim());
    admin
        .batch_execute("GRANT ALL ON SCHEMA public TO gateway, reader; GRANT USAGE ON FOREIGN SERVER store TO reader")
        .unwrap();
    sql.batch_execute(
        "CREATE TABLE public.cpu (time timestamp, n int); INSERT INTO public.cpu VALUES (now(), 1);
         CREATE TABLE public.hosts (name text); CREATE TEMP TABLE scratch (time timestamptz);
         CREATE TABLE local.plain (time timestamptz NOT NULL); SELECT create_hypertable('local.plain', 'time')",
    )
    .unwrap();
    let listed = machine.user.run("tables").ok();
    assert!(
        listed.contains("cpu") && !["hosts", "scratch", "plain"].iter().any(|name| listed.contains(name)),
        "{listed}"
    );
    let state = |sql: &mut timecrypt_testkit::postgres::Client, statement: &str| {
        sql.batch_execute(statement).err().map(|error| error.code().unwrap().code().to_owned())
    };
    sql.batch_execute("CREATE TABLE public.copy (LIKE local.plain); ALTER TABLE public.hosts ADD seen timestamptz")
        .unwrap();
    let listed = machine.user.run("tables").ok();
    assert!(listed.contains("copy") && listed.contains("hosts"), "{listed}");
    for statement in ["ALTER TABLE local.plain SET SCHEMA public", "ALTER SCHEMA local RENAME TO other"] {
        assert_eq!(state(&mut sql, statement).as_deref(), Some("0A000"), "{statement}");
    }

    // What the command makes appears by itself.
    admin.batch_execute("ALTER SYSTEM SET timecrypt.maintenance_interval = 1").unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    for (rows, column) in [("time,n\n2025-01-01,7\n", "n"), ("time,more\n2025-01-02,7\n", "more")] {
        machine.user.pipe(rows, "import fresh -").ok();
        wait_until("the column appears", || sql.batch_execute(&format!("SELECT {column} FROM fresh")).is_ok());
    }

    // Whatever the gateway's own privileges allow it, the reader signs nothing.
    admin.batch_execute("GRANT ALL ON public.cpu TO reader").unwrap();
    let mut reader = connect(machine.run("--url reader").ok().trim());
    assert_eq!(text(&mut reader, "SELECT sum(n) FROM public.cpu"), "1");
    let share = r#"SELECT timecrypt.create_view('{"name": "all", "table": "cpu"}')"#;
    for statement in ["DELETE FROM public.cpu", "CREATE TABLE public.own (time timestamptz)", share] {
        assert_eq!(state(&mut reader, statement).as_deref(), Some("42501"), "{statement}");
    }
}

#[test]
fn it_passes_on_the_file_with_the_passphrase() {
    let user = User::new();
    user.pipe("time,n\n2025-01-01,7\n", "import t -").ok();
    user.run(&format!("passphrase --new-file {}", user.file("phrase", "sesame"))).ok();
    let machine = Machine::new(user);
    machine.run("--detach --port 0").says(1, &["TIMECRYPT_PASSPHRASE_FILE"]);

    let file = machine.home.path().join("phrase");
    std::fs::write(&file, "sesame").unwrap();
    std::os::unix::fs::chown(&file, Some(machine.home.path().metadata().unwrap().uid()), None).unwrap();
    let url = Run::new(machine.command("--detach --port 0").env("TIMECRYPT_PASSPHRASE_FILE", file), "").ok();
    assert_eq!(text(&mut connect(url.trim()), "SELECT sum(n) FROM t"), "7");
}

#[test]
fn its_worker_publishes_to_cohorts() {
    let user = User::new();
    user.pipe("time,n\n2025-01-01,1\n2025-01-02,2\n2025-01-03T12:00,3\n", "import t -").ok();
    let key = |of: &timecrypt_testkit::User| of.client().home().public_key().to_string();
    let members = [key(&user.store.owner), key(&user.store.add_user()), key(&user.store.add_user())];
    let terms = r#""fields": ["n"], "resolution": "1d", "from": "2025-01-01""#;
    let cohort = format!(r#"{{"name": "street", "analyst": "{}", "members": {members:?}, {terms}}}"#, members[1]);
    let machine = Machine::new(user);
    Run::new(&mut machine.timecrypt("cohort join - t --with-past"), cohort).ok();

    machine.run("--detach --port 0").ok();
    let mut admin = connect(machine.run("--url postgres").ok().trim());
    admin.batch_execute("ALTER SYSTEM SET timecrypt.maintenance_interval = 1").unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    let (mut store, sql) = (machine.user.store.database.admin(), "SELECT count(*) FROM timecrypt.contributions");
    wait_until("the two days that have closed are published", || text(&mut store, sql) == "2");
}

#[test]
#[ignore = "needs root"]
fn it_refuses_root_needs_root() {
    let user = User::new();
    user.run("gateway --detach").says(1, &["cannot run as root", "ordinary user"]);
    assert!(!user.store.owner.home().join("gateway").exists());
}
