//! Finding the store, logging in, and losing the connection.

use crate::scene::{kind, rows, spec, totals};
use crate::twin::Twin;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use timecrypt::*;
use timecrypt_testkit::proxy::Proxy;
use timecrypt_testkit::{Store, text, variable};

/// The password and the port in the owner's URL.
fn login(store: &Store) -> (&str, &str) {
    let parts: Vec<_> = store.owner.url.split([':', '@', '/']).collect();
    (parts[4], parts[6])
}

fn connect(store: &Store, text: &str, variables: &[(&str, &str)]) -> Result<Client> {
    let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned());
    let client = Client::new(Home::open(store.owner.home())?, StoreAddress::parse_with(text, variable)?);
    client.tables().map(|_| client)
}

#[test]
fn the_address_comes_from_a_url_variables_or_files() {
    let store = Store::new();
    let ((password, port), role, database) = (login(&store), &store.owner.role[..], &store.database.name[..]);
    let place = [("PGHOST", "127.0.0.1"), ("PGPORT", port), ("PGUSER", role), ("PGDATABASE", database)];
    connect(&store, "", &[&place[..], &[("PGPASSWORD", password)]].concat()).unwrap();
    let refused = connect(&store, "password=guessed", &place).err().unwrap();
    assert!(refused.kind() == ErrorKind::Store && !refused.to_string().contains("guessed"), "{refused}");

    let folder = tempfile::tempdir().unwrap();
    let (file, home) = (folder.path().join(".pgpass"), [("HOME", folder.path().to_str().unwrap())]);
    std::fs::write(&file, format!("# first\n*:*:*:other:wrong\n127.0.0.1:{port}:*:{role}:{password}\n")).unwrap();
    for (mode, is_used) in [(0o644, false), (0o600, true)] {
        std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        assert_eq!(connect(&store, &format!("postgres://{role}@127.0.0.1:{port}/{database}"), &home).is_ok(), is_used);
    }
    let service = format!("[store]\nhost=127.0.0.1\nport={port}\nuser={role}\ndbname={database}\n");
    std::fs::write(folder.path().join(".pg_service.conf"), service).unwrap();
    connect(&store, "service=store", &home).unwrap();

    // The first of two servers is down, and neither is a standby.
    let down = Proxy::to(&store.owner.url);
    down.cut();
    let both = down.url().replace(&format!("/{database}"), &format!(",127.0.0.1:{port}/{database}"));
    connect(&store, &both, &[]).unwrap();
    assert_eq!(kind(connect(&store, &both, &[("PGTARGETSESSIONATTRS", "standby")])), Some(ErrorKind::Unavailable));
}

#[test]
fn tls_checks_what_sslmode_says() {
    let store = Store::new();
    let ((password, port), role) = (login(&store), &store.owner.role);
    let root = format!("sslrootcert={}", variable("TIMECRYPT_TEST_CERTIFICATE"));
    let cases = [
        (format!("host=localhost sslmode=verify-full {root} channel_binding=require"), Ok("t")),
        (format!("host=other.invalid sslmode=verify-full {root}"), Err(ErrorKind::Unavailable)),
        (format!("host=127.0.0.1 sslmode=verify-full {root}"), Err(ErrorKind::Unavailable)),
        (format!("host=other.invalid sslmode=verify-ca {root}"), Ok("t")),
        // With hostaddr the connection is over TCP, although the host names a socket's folder.
        (format!("host=/nowhere sslmode=verify-full {root}"), Err(ErrorKind::Unavailable)),
        ("host=localhost sslrootcert=system".into(), Err(ErrorKind::Unavailable)),
        ("host=localhost sslmode=verify-full".into(), Err(ErrorKind::Usage)),
        ("host=localhost".into(), Ok("t")),
        ("host=localhost sslmode=disable".into(), Ok("f")),
    ];
    for (number, (settings, expected)) in cases.into_iter().enumerate() {
        let name = format!("{role}_{number}");
        let address = format!(
            "{settings} hostaddr=127.0.0.1 port={port} user={role} password={password} dbname={} application_name={name}",
            store.database.name
        );
        let sql =
            format!("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = '{name}'");
        let uses_tls = connect(&store, &address, &[]).map(|_client| text(&mut store.database.admin(), &sql));
        assert_eq!(uses_tls.as_deref().map_err(Error::kind), expected, "{settings}");
    }
}

#[test]
fn a_client_connects_again_by_itself() {
    let mut twin = Twin::new(spec());
    let (proxy, table) = twin.behind_proxy();
    let restart = || {
        proxy.cut();
        proxy.resume();
    };
    restart();
    table.write(&mut twin.spool(&rows("a", 0..100))).unwrap();
    twin.insert_plain(&rows("a", 0..100));
    restart();
    twin.check_on(&table, &totals());
    proxy.cut();
    assert_eq!(kind(table.query(&totals().query())), Some(ErrorKind::Unavailable));
    proxy.resume();
    twin.check_on(&table, &totals());
}

#[test]
fn a_wait_for_the_store_can_be_interrupted() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..100));
    let (proxy, stop) = (Proxy::to(&twin.store.owner.url), Arc::new(AtomicBool::new(false)));
    let (home, hook) = (Home::open(twin.store.owner.home()).unwrap(), stop.clone());
    let table = Client::interruptible(home, proxy.address(), move || hook.load(SeqCst)).table("t").unwrap();
    proxy.stall();
    stop.store(true, SeqCst);
    // The first waits for an answer, and the second for a new connection.
    assert_eq!(kind(table.query(&totals().query())), Some(ErrorKind::Interrupted));
    assert_eq!(kind(table.write(&mut twin.spool(&rows("a", 100..110)))), Some(ErrorKind::Interrupted));
    stop.store(false, SeqCst);
    proxy.resume();
    twin.check_on(&table, &totals());
}

#[test]
fn each_of_libpqs_variables_for_security_is_honoured_or_refused() {
    let store = Store::new();
    let ((password, port), role) = (login(&store), &store.owner.role);
    let address = |port: &str| {
        format!(
            "host=localhost hostaddr=127.0.0.1 port={port} user={role} password={password} dbname={}",
            store.database.name
        )
    };
    let outcome = |variables: &[(&str, &str)]| kind(connect(&store, &address(port), variables));
    for variable in [("PGGSSENCMODE", "require"), ("PGREQUIREAUTH", "gss"), ("PGSSLMINPROTOCOLVERSION", "none")] {
        assert_eq!(outcome(&[variable]), Some(ErrorKind::Usage), "{variable:?}");
    }
    let (certificate, empty) = (variable("TIMECRYPT_TEST_CERTIFICATE"), tempfile::tempdir().unwrap());
    let verified = [("PGSSLMODE", "verify-full"), ("PGSSLROOTCERT", &certificate[..])];
    assert_eq!(outcome(&verified), None);
    let lists = ("PGSSLCRLDIR", empty.path().to_str().unwrap());
    assert_eq!(outcome(&[verified[0], verified[1], lists]), Some(ErrorKind::Unavailable));
    let versions = [("PGSSLMINPROTOCOLVERSION", "TLSv1.3"), ("PGSSLMAXPROTOCOLVERSION", "TLSv1.2")];
    assert_eq!(outcome(&[verified[0], verified[1], versions[0], versions[1]]), Some(ErrorKind::Unavailable));

    // TLS cannot work with these, so "prefer" goes on without it, unless TLS is required.
    assert_eq!(outcome(&versions), None);
    assert_eq!(outcome(&[versions[0], versions[1], ("PGREQUIRESSL", "1")]), Some(ErrorKind::Unavailable));
}

#[test]
fn a_line_of_the_password_file_means_what_it_does_to_libpq() {
    let store = Store::new();
    let ((password, port), role) = (login(&store), &store.owner.role);
    let file = tempfile::NamedTempFile::new().unwrap();
    // An escaped star is a name, and no wildcard.
    std::fs::write(&file, format!("\\*:*:*:*:wrong\r\n127.0.0.1:*:*:{role}:{password}\r\n")).unwrap();
    let address = format!("postgres://{role}@127.0.0.1:{port}/{}", store.database.name);
    connect(&store, &address, &[("PGPASSFILE", file.path().to_str().unwrap())]).unwrap();
}

#[test]
fn the_settings_of_the_stores_role_change_no_answer() {
    let store = Store::new();
    let settings = ["DateStyle = 'German'", "standard_conforming_strings = off", "TimeZone = 'Asia/Kolkata'"];
    for setting in settings.into_iter().chain(["IntervalStyle = 'sql_standard'", "bytea_output = 'escape'"]) {
        store.database.admin().batch_execute(&format!("ALTER ROLE {} SET {setting}", store.owner.role)).unwrap();
    }
    let mut twin = Twin::within(store, spec());
    twin.write(&rows("a", (0..4000).step_by(20)));
    twin.table.maintain().unwrap();
    twin.check_all();

    twin.store_does(&format!("ALTER ROLE {} RESET ALL", twin.store.owner.role));
    twin.table = twin.store.owner.client().table("t").unwrap();
    twin.write(&rows("b", (0..4000).step_by(20)));
    twin.table.maintain().unwrap();
    twin.check_all();
    assert_eq!(twin.store.owner.client().auditor("t").unwrap().audit(None).unwrap().faults.len(), 0);
}
