//! Reads go to the replicas that an address names, and pass over those that are slow, behind or gone.

use std::time::Duration;

use timecrypt::*;
use timecrypt_testkit::cluster::{Cluster, wait_until};
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::proxy::Proxy;
use timecrypt_testkit::{Database, Store, User};

use crate::replicas::pause;
use crate::scene::*;

/// The reads that have passed since the last call.
fn reads(proxy: &Proxy) -> usize {
    proxy.take_messages().iter().filter(|message| message.sql.contains("timecrypt.read(")).count()
}

#[test]
fn reads_go_to_the_nearest_replica_that_is_quick_and_up_to_date() {
    let (mut primary, mut truth) = (Cluster::store(), Truth::new());
    let gateway = Gateway::within(Database::new("TIMECRYPT_TEST_GATEWAY"), Store::within(primary.database()));
    let owner = &gateway.store.owner;
    truth.write(&create(owner), &rows(START, &["a", "b"], 300));
    let mut replicas = [primary.replica(), primary.replica()];
    let [home, far, near] = [&primary, &replicas[0], &replicas[1]]
        .map(|server| Proxy::to(&owner.url.replace(&format!(":{}/", primary.port()), &format!(":{}/", server.port()))));
    let listed = format!("{},{}", far.server(), near.server());
    let open = |user: &User| {
        let address = home.address().with("replicas", &listed).unwrap().with("overflow_latency", "60").unwrap();
        Client::new(Home::open(user.home()).unwrap(), address).table("t").unwrap()
    };
    let (table, other) = (open(owner), owner.on_new_machine());
    let shares = |table: &Table, queries: usize, rows: i64| {
        let _earlier = [&home, &far, &near].map(reads);
        (0..queries).for_each(|_| assert_eq!(count(table).unwrap(), rows));
        [&home, &far, &near].map(reads)
    };
    home.delay(Duration::from_millis(100));
    far.delay(Duration::from_millis(30));
    wait_until("the nearest gets the reads", || shares(&table, 20, 600)[2] >= 19);
    near.delay(Duration::from_millis(200));
    wait_until("the next gets them", || shares(&table, 20, 600)[1] >= 19);
    far.delay(Duration::from_millis(5));
    near.delay(Duration::ZERO);
    wait_until("they come back", || shares(&table, 20, 600)[2] >= 19);

    // One that lacks what this home has written is passed over at once, by queries, scans and new processes.
    home.delay(Duration::ZERO);
    let reader = open(&other);
    pause(&replicas[1]);
    truth.write(&table, &rows(START + 3, &["a", "c"], 30));
    truth.check(&table);
    truth.check(&open(owner));
    Run::new(timecrypt(owner, "export t").env("TIMECRYPT_REPLICAS", near.server())).says(0, "");
    // A home that has seen nothing newer finds out from the primary.
    wait_until("the lag is noticed", || count(&reader).unwrap() == 660);
    shares(&open(&owner.on_new_machine()), 5, 660);

    gateway.database.admin().batch_execute(&format!("ALTER SERVER store OPTIONS (replicas '{listed}')")).unwrap();
    let mut sql = gateway.sql();
    import_into(&mut sql);
    for day in 4..7 {
        let new = rows(START + day, &["a"], 3);
        sql.batch_execute(&insert(&new)).unwrap();
        truth.add(&new);
        truth.check_gateway(&mut sql);
    }
    replicas.iter_mut().for_each(Cluster::kill);
    truth.check(&table);
    truth.check_gateway(&mut sql);
}
