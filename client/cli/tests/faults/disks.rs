//! Full disks: the store's, the home's and the spool's.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::Path;
use std::process::Command;

use timecrypt::*;
use timecrypt_testkit::cluster::Cluster;
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::{Store, cluster};

use crate::disk::Disk;
use crate::scene::*;

#[test]
#[ignore = "needs the right to mount a tmpfs"]
fn a_full_store_refuses_a_write_whole_and_takes_it_later_needs_mounts() {
    let disk = Disk::new("96m");
    let mut cluster = Cluster::new(disk.path(), "");
    let (store, mut truth) = (Store::within(cluster.database()), Truth::new());
    let table = create(&store.owner);
    truth.write(&table, &rows(START, &["a"], 100));
    let rows = rows(START + 1, &["a", "b"], 2000);
    let (mut spool, ballast) = (spool(&table, &rows), disk.fill());
    // Without room for its log, the server stops.
    let refusal = table.write(&mut spool).unwrap_err();
    assert!(matches!(refusal.kind(), ErrorKind::Unavailable | ErrorKind::InDoubt), "{refusal}");
    drop(ballast);
    cluster.start();
    truth.check(&table);
    table.write(&mut spool).unwrap();
    truth.add(&rows);
    table.maintain().unwrap();
    truth.check(&table);
    audit(&store.owner);
}

#[test]
#[ignore = "needs the right to mount a tmpfs"]
fn a_full_home_stops_what_it_cannot_remember_and_loses_nothing_needs_mounts() {
    let disk = Disk::new("256k");
    let (store, mut truth) = (Store::new(), Truth::new());
    let table = create(&store.owner);
    cluster::run(Command::new("cp").arg("-p").arg(store.owner.home().join("identity")).arg(disk.path()));
    let import = |rows: &[Row]| Run::with(timecrypt(&store.owner, IMPORT).env("TIMECRYPT_HOME", disk.path()), rows);
    // More streams than the last block of a file has room for.
    let hosts: Vec<_> = (0..100).map(|n| format!("h{n:02}")).collect();
    let rows = |day| rows(day, &hosts.iter().map(String::as_str).collect::<Vec<_>>(), 1);
    import(&rows(START)).says(0, "");
    truth.add(&rows(START));

    let ballast = disk.fill();
    import(&rows(START + 1)).says(0, "imported 100 rows");
    truth.add(&rows(START + 1));
    import(&rows(START + 2)).says(1, "No space left");
    truth.check(&table);
    drop(ballast);
    import(&rows(START + 2)).says(0, "imported 100 rows");
    truth.add(&rows(START + 2));
    truth.check(&Client::new(Home::open(disk.path()).unwrap(), store.owner.address()).table("t").unwrap());
}

#[test]
#[ignore = "needs the right to mount a tmpfs"]
fn a_transaction_that_committed_is_not_reported_as_failed_by_a_gateway_with_a_full_home_needs_mounts() {
    let disk = Disk::new("256k");
    let (gateway, mut truth) = (Gateway::new(), Truth::new());
    let home =
        "SELECT option_value FROM pg_user_mapping, pg_options_to_table(umoptions) WHERE option_name = 'identity'";
    let home = timecrypt_testkit::text(&mut gateway.database.admin(), home);
    let seen = disk.path().join("seen");
    File::create(&seen).unwrap();
    chown(&seen, Some(Path::new(&home).metadata().unwrap().uid()), None).unwrap();
    symlink(&seen, Path::new(&home).join("seen")).unwrap();
    let mut sql = gateway.sql();
    sql.batch_execute(
        "CREATE TABLE t (time timestamptz, host text, n bigint); CREATE TABLE u (time timestamptz, n int)",
    )
    .unwrap();
    let hosts: Vec<_> = (0..100).map(|n| format!("h{n:02}")).collect();
    let rows = |day| rows(day, &hosts.iter().map(String::as_str).collect::<Vec<_>>(), 1);
    let mut write =
        |day| sql.batch_execute(&format!("{}; INSERT INTO u VALUES (now(), 1)", insert(&rows(day)))).unwrap();
    write(START);
    let ballast = disk.fill();
    write(START + 1);
    drop(ballast);
    truth.add(&[rows(START), rows(START + 1)].concat());
    truth.check_gateway(&mut sql);
}

#[test]
#[ignore = "needs the right to mount a tmpfs"]
fn an_import_without_room_for_its_spool_stores_nothing_needs_mounts() {
    let disk = Disk::new("1m");
    let (store, mut truth) = (Store::new(), Truth::new());
    let table = create(&store.owner);
    truth.write(&table, &rows(START, &["a"], 10));
    // Each cell takes eight bytes of a spool, even an empty one.
    let names: String = (0..390).map(|n| format!(",f{n}")).collect();
    let lines =
        (0..17_000).map(|n| format!("{},a,1{}\n", START * DAY + n, (if n == 0 { ",1" } else { "," }).repeat(390)));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("time,host,n{names}\n{}", lines.collect::<String>())).unwrap();
    let import = format!("import t {} --tag host --append", file.path().display());
    Run::new(timecrypt(&store.owner, &import).env("TMPDIR", disk.path())).says(1, "Set TMPDIR");
    assert_eq!(disk.path().read_dir().unwrap().count(), 0);
    truth.check(&table);
}

#[test]
fn a_gateway_passes_on_that_the_store_is_full() {
    let gateway = Gateway::new();
    let mut sql = gateway.sql();
    sql.batch_execute("CREATE TABLE t (time timestamptz, host text, n bigint)").unwrap();
    let full = "CREATE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
                CREATE TRIGGER refuse BEFORE INSERT ON tc_t.batches EXECUTE FUNCTION public.refuse()";
    gateway.store.database.admin().batch_execute(full).unwrap();
    assert_eq!(sql.batch_execute(&insert(&rows(START, &["a"], 1))).unwrap_err().code().unwrap().code(), "53100");
}

#[test]
fn what_a_home_must_remember_is_synced_and_a_dead_peer_is_noticed() {
    let (store, folder) = (Store::new(), tempfile::tempdir().unwrap());
    let (home, trace) = (folder.path().canonicalize().unwrap().join("new/home"), folder.path().join("trace"));
    let calls = |line: &str, rows: &[Row]| {
        let (inner, mut strace) = (timecrypt(&store.owner, line), Command::new("strace"));
        strace.args(["-fy", "-e", "trace=fsync,fdatasync,setsockopt", "-o"]).arg(&trace).arg(inner.get_program());
        strace.args(inner.get_args()).env("TIMECRYPT_HOME", &home).env("TIMECRYPT_STORE", &store.owner.url);
        let piped = std::process::Stdio::piped;
        Run::with(strace.stdin(piped()).stdout(piped()).stderr(piped()), rows).says(0, "");
        std::fs::read_to_string(&trace).unwrap()
    };
    let has = |calls: &str, path: &Path| calls.contains(&format!("<{}>)", path.display()));
    let made = calls("keygen", &[]);
    assert!(home.ancestors().take(3).all(|folder| has(&made, folder)), "{made}");
    let written = calls(IMPORT, &rows(START, &["a"], 1));
    assert!([home.join("seen"), home.join("pins"), home.clone()].iter().all(|path| has(&written, path)), "{written}");
    assert!(
        ["TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT"].iter().all(|option| written.contains(option)),
        "{written}"
    );
}
