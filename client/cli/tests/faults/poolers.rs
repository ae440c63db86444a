//! What stands before a hosted store: a pooler that lends a connection for each transaction, and a host that suspends it.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use timecrypt::*;
use timecrypt_testkit::cluster::{Cluster, run, wait_until};
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::{Store, User, address, postgres, variable};

use crate::scene::*;

/// PgBouncer in transaction mode, with two connections to the store, and each reset after every transaction.
struct Pooler {
    process: Child,
    port: u16,
    _folder: tempfile::TempDir,
}

impl Pooler {
    fn before(user: &User) -> Self {
        let (folder, settings) = (tempfile::tempdir_in(Cluster::scratch()).unwrap(), user.address().settings());
        let setting = |name: &str| &settings.iter().find(|(key, _)| key == name).unwrap().1;
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let certificate = variable("TIMECRYPT_TEST_CERTIFICATE");
        let configuration = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n\
             default_pool_size = 2\nserver_round_robin = 1\nserver_reset_query_always = 1\nclient_tls_sslmode = allow\n\
             client_tls_cert_file = {certificate}\nclient_tls_key_file = {}\n",
            setting("port"),
            certificate.replace("/certificate", "/key")
        );
        std::fs::write(folder.path().join("users"), format!("{:?} {:?}\n", user.role, setting("password"))).unwrap();
        std::fs::write(folder.path().join("settings"), configuration).unwrap();
        let server = std::fs::metadata(variable("TIMECRYPT_TEST_STORE_FOLDER")).unwrap();
        chown(&folder, Some(server.uid()), None).unwrap();
        // The server's user may not be able to reach the original. Were the copy written here, a thread that forks could keep it busy.
        run(Command::new("cp").arg(variable("TIMECRYPT_TEST_PGBOUNCER")).arg(folder.path()));
        let mut command = Command::new(folder.path().join("pgbouncer"));
        command.arg("settings").current_dir(&folder).uid(server.uid()).gid(server.gid()).stderr(Stdio::null());
        let pooler = Self { process: command.spawn().unwrap(), port, _folder: folder };
        let url = user.url.replace(&format!(":{}/", setting("port")), &format!(":{port}/"));
        wait_until("the pooler lets clients in", || postgres::Client::connect(&url, postgres::NoTls).is_ok());
        pooler
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
#[ignore = "it runs PgBouncer"]
fn everything_works_behind_a_pooler_and_over_verified_tls_needs_pgbouncer() {
    let (gateway, mut truth) = (Gateway::new(), Truth::new());
    let (owner, pooler) = (&gateway.store.owner, Pooler::before(&gateway.store.owner));
    let (certificate, port) = (variable("TIMECRYPT_TEST_CERTIFICATE"), pooler.port.to_string());
    let settings = [("host", "localhost"), ("port", &port), ("sslrootcert", &certificate), ("sslmode", "verify-full")];
    let pooled = settings.iter().fold(owner.address(), |address, (key, value)| address.with(key, value).unwrap());
    let client = Client::new(Home::open(owner.home()).unwrap(), pooled);
    let columns = [Column::time("time"), Column::tag("host", Kind::Text), Column::field("n", Kind::BigInt)];
    let table = client.create_table(&TableSpec::new("t", columns)).unwrap();
    let parts: Vec<_> = ["a", "b", "c", "d"].map(|host| rows(START, &[host], 900)).into();
    std::thread::scope(|scope| {
        for rows in &parts {
            scope.spawn(|| {
                for some in rows.chunks(100) {
                    table.write_with(&mut spool(&table, some), &WriteOptions::new().tail()).unwrap();
                    assert!(count(&table).unwrap() >= 100);
                }
            });
        }
    });
    truth.add(&parts.concat());
    table.add_columns(&[Column::field("more", Kind::Float8)]).unwrap();
    let mut daily = Policy::new("daily", "t");
    daily.resolution = Some("1d".into());
    table.create_view(&daily).unwrap();
    table.roll_up(midnight(START)..midnight(START + 1), None).unwrap();
    table.maintain().unwrap();
    truth.check(&table);
    assert_eq!(client.auditor("t").unwrap().audit(None).unwrap().faults, []);

    gateway.database.admin().batch_execute(&format!("ALTER SERVER store OPTIONS (SET port '{port}')")).unwrap();
    let (mut sql, new) = (gateway.sql(), rows(START + 9, &["a", "e"], 80));
    import_into(&mut sql);
    sql.batch_execute(&insert(&new)).unwrap();
    truth.add(&new);
    truth.check_gateway(&mut sql);
}

#[test]
fn a_client_waits_for_a_server_that_its_host_is_waking() {
    let (mut server, mut truth) = (Cluster::new(&Cluster::scratch(), "hot_standby = off"), Truth::new());
    let store = Store::within(server.database());
    let table = create(&store.owner);
    truth.write(&table, &rows(START, &["a"], 30));
    server
        .start_slowly(|| {
            let refusal = Client::new(
                Home::open(store.owner.home()).unwrap(),
                address(&store.owner.url).with("connect_timeout", "1").unwrap(),
            );
            assert_eq!(refusal.tables().unwrap_err().sqlstate(), Some("57P03"));
            let table = table.clone();
            std::thread::spawn(move || table.write(&mut spool(&table, &rows(START + 1, &["a"], 30))))
        })
        .join()
        .unwrap()
        .unwrap();
    truth.add(&rows(START + 1, &["a"], 30));
    truth.check(&table);
}
