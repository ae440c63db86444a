//! A store is dumped and restored as the documentation says.

use crate::scene::{refusals, rows, spec};
use crate::twin::Twin;
use std::process::Command;
use timecrypt::*;
use timecrypt_testkit::cluster::run;
use timecrypt_testkit::{Database, Store, connect, program};

#[test]
fn a_restored_dump_answers_and_takes_writes() {
    let mut twin = Twin::eventful();
    let truth = twin.truth();
    let (folder, copy) = (tempfile::tempdir().unwrap(), Database::new("TIMECRYPT_TEST_STORE"));
    let dump = folder.path().join("dump");
    run(Command::new(program("pg_dump")).args(["-Fc", "-d", &twin.store.database.admin_url(), "-f"]).arg(&dump));
    Store::restore(&dump, &copy);

    let owner = &twin.store.owner;
    let client = Client::new(Home::open(owner.home()).unwrap(), owner.address().with("dbname", &copy.name).unwrap());
    twin.table = client.table("t").unwrap();
    assert_eq!(refusals("restored", twin.read(&twin.table), &truth), 0);
    twin.write(&rows("a", 6000..6100));
    assert_eq!(twin.table.maintain().is_err(), timecrypt_testkit::has_shards(), "a copy may not delete from shards");
    twin.check_all();
}

#[test]
fn an_ordinary_role_backs_up_its_tables_and_restores_them_on_another_store() {
    let mut twin = Twin::eventful();
    let (truth, other) = (twin.truth(), twin.store.add_user());
    twin.reader("daily", r#""resolution": "1d""#);
    other.client().create_table(&spec()).unwrap();
    let (folder, copy) = (tempfile::tempdir().unwrap(), Store::new());
    let psql = |url: &str, command: &str| {
        let mut psql = Command::new(program("psql"));
        psql.args(["-Xq", url, "-c", command]).current_dir(folder.path()).output().unwrap()
    };
    assert!(psql(&twin.store.owner.url, "\\copy (SELECT * FROM timecrypt.backup()) TO backup").status.success());
    let backup = std::fs::read_to_string(folder.path().join("backup")).unwrap();
    let half: Vec<_> = backup.lines().take(backup.lines().count() / 2).collect();
    std::fs::write(folder.path().join("half"), half.join("\n")).unwrap();
    let refusal = psql(&copy.owner.url, "\\copy timecrypt.restore FROM half").stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("cut short"));
    assert!(psql(&copy.owner.url, "\\copy timecrypt.restore FROM backup").status.success());

    let client = Client::new(Home::open(twin.store.owner.home()).unwrap(), copy.owner.address());
    twin.table = client.table("t").unwrap();
    assert_eq!(refusals("restored", twin.read(&twin.table), &truth), 0);
    assert_eq!(
        (twin.table.views().unwrap().len(), client.auditor("t").unwrap().audit(None).unwrap().faults.len()),
        (1, 0)
    );
    twin.write(&rows("a", 6000..6100));
    twin.table.maintain().unwrap();
    twin.check_all();

    // The extension's row security does not stop its pg_dump.
    if !timecrypt_testkit::is_stock() {
        let dump = ["--data-only", "--table", "timecrypt.*", "-f", "/dev/null", "-d", &twin.store.owner.url];
        run(Command::new(program("pg_dump")).args(dump));
    }
}

#[test]
#[ignore = "it takes TimescaleDB"]
fn a_session_that_began_during_a_restore_acknowledges_no_row_needs_extension() {
    let mut twin = Twin::eventful();
    let admin = twin.store.database.admin_url();
    connect(&admin).batch_execute("SELECT timescaledb_pre_restore()").unwrap();
    let client = twin.store.owner.client();
    let mut spool = twin.spool(&rows("a", 20_000..20_100));
    let error = client.table("t").and_then(|table| table.write(&mut spool)).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("being restored"), "{error}");

    connect(&admin).batch_execute("SELECT timescaledb_post_restore()").unwrap();
    client.table("t").unwrap().write(&mut spool).unwrap();
    twin.insert_plain(&rows("a", 20_000..20_100));
    twin.check_all();
}
