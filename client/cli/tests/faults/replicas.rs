//! A streaming replica that keeps up, lags and is promoted.

use timecrypt::*;
use timecrypt_testkit::cluster::{Cluster, wait_until};
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::{Database, Store, User};

use crate::scene::*;

/// The table, at whichever of `servers` is what `target` asks for.
fn open(user: &User, servers: &[&Cluster], target: &str) -> Result<Table> {
    let ports: Vec<_> = servers.iter().map(|server| server.port().to_string()).collect();
    let address = user.address().with("host", &vec!["127.0.0.1"; ports.len()].join(","))?;
    let address = address.with("port", &ports.join(","))?.with("target_session_attrs", target)?;
    Client::new(Home::open(user.home())?, address).table("t")
}

pub fn pause(replica: &Cluster) {
    replica.ask("SELECT pg_wal_replay_pause()");
    wait_until("the replica pauses", || replica.ask("SELECT pg_get_wal_replay_pause_state()") == "paused");
}

fn promote(replica: &Cluster) {
    assert_eq!(replica.ask("SELECT pg_promote()"), "t");
}

#[test]
fn a_replica_answers_while_it_lags_and_takes_writes_once_it_is_promoted() {
    let (mut primary, mut truth) = (Cluster::store(), Truth::new());
    let gateway = Gateway::within(Database::new("TIMECRYPT_TEST_GATEWAY"), Store::within(primary.database()));
    let (owner, replica) = (&gateway.store.owner, primary.replica());
    create(owner);
    let writer = open(owner, &[&replica, &primary], "read-write").unwrap();
    truth.write(&writer, &rows(START, &["a", "b"], 600));
    writer.maintain().unwrap();
    replica.catch_up(&primary);
    let reader = open(owner, &[&primary, &replica], "standby").unwrap();
    truth.check(&reader);
    assert_eq!(kind(reader.write(&mut spool(&reader, &rows(START + 3, &["a"], 1)))), Some(ErrorKind::Unavailable));
    let options = format!("SET host '127.0.0.1,127.0.0.1', SET port '{},{}'", primary.port(), replica.port());
    let mut admin = gateway.database.admin();
    admin
        .batch_execute(&format!("ALTER SERVER store OPTIONS ({options}, target_session_attrs 'prefer-standby')"))
        .unwrap();
    let mut sql = gateway.sql();
    import_into(&mut sql);

    pause(&replica);
    let new = rows(START + 4, &["a", "c"], 30);
    writer.write(&mut spool(&writer, &new)).unwrap();
    truth.check(&reader);
    truth.check(&open(owner, &[&replica], "standby").unwrap());
    truth.check_gateway(&mut sql);
    assert_eq!(kind(open(owner, &[&replica], "any")), Some(ErrorKind::Unverified), "it was not asked for as a replica");

    replica.ask("SELECT pg_wal_replay_resume()");
    replica.catch_up(&primary);
    truth.add(&new);
    truth.check(&reader);
    truth.check_gateway(&mut sql);

    primary.kill();
    promote(&replica);
    truth.write(&writer, &rows(START + 5, &["a", "d"], 30));
    let new = rows(START + 6, &["a"], 30);
    sql.batch_execute(&insert(&new)).unwrap();
    truth.add(&new);
    writer.maintain().unwrap();
    truth.check(&writer);
    truth.check_gateway(&mut sql);
}

#[test]
fn a_failover_that_loses_a_write_is_noticed_and_takes_a_reset() {
    let (mut primary, mut truth) = (Cluster::store(), Truth::new());
    let store = Store::within(primary.database());
    truth.write(&create(&store.owner), &rows(START, &["a"], 30));
    let mut replica = primary.replica();
    let table = open(&store.owner, &[&primary, &replica], "read-write").unwrap();
    replica.kill();
    table.write(&mut spool(&table, &rows(START + 1, &["a"], 30))).unwrap();
    primary.kill();
    replica.start();
    promote(&replica);

    assert_eq!(kind(count(&table)), Some(ErrorKind::Unverified));
    // A write takes no state on trust, whatever the address says about replicas.
    let write = |table: Table| table.write(&mut spool(&table, &rows(START + 2, &["a"], 1)));
    assert_eq!(kind(open(&store.owner, &[&replica], "prefer-standby").and_then(write)), Some(ErrorKind::Unverified));
    let url = store.owner.url.replace(&format!(":{}/", primary.port()), &format!(":{}/", replica.port()));
    Run::new(timecrypt(&store.owner, "reset t").env("TIMECRYPT_STORE", url)).says(0, "reset t");
    truth.write(&table, &rows(START + 2, &["a"], 30));
    truth.check(&table);

    // The old primary comes back, and is first in the address.
    primary.start();
    assert_eq!(kind(open(&store.owner, &[&primary, &replica], "read-write")), Some(ErrorKind::Unverified));
}
