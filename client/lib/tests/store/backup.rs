//! A store is dumped and restored as the documentation says.

use crate::scene::{refusals, rows};
use crate::twin::Twin;
use std::process::Command;
use timecrypt::*;
use timecrypt_testkit::{Database, program};

#[test]
fn a_restored_dump_answers_and_takes_writes() {
    let mut twin = Twin::eventful();
    let truth = twin.truth();
    let (folder, copy) = (tempfile::tempdir().unwrap(), Database::new("TIMECRYPT_TEST_STORE"));
    let dump = folder.path().join("dump");
    let run = |command: &mut Command| {
        let output = command.arg(&dump).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    run(Command::new(program("pg_dump")).args(["-Fc", "-d", &twin.store.database.admin_url(), "-f"]));
    copy.admin().batch_execute("CREATE EXTENSION timescaledb; SELECT timescaledb_pre_restore()").unwrap();
    run(Command::new(program("pg_restore")).args(["-d", &copy.admin_url()]));
    copy.admin().batch_execute("SELECT timescaledb_post_restore()").unwrap();

    let owner = &twin.store.owner;
    let client = Client::new(Home::open(owner.home()).unwrap(), owner.address().with("dbname", &copy.name).unwrap());
    twin.table = client.table("t").unwrap();
    assert_eq!(refusals("restored", twin.read(&twin.table), &truth), 0);
    twin.write(&rows("a", 6000..6100));
    twin.table.maintain().unwrap();
    twin.check_all();
}
