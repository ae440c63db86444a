//! A coordinator whose shards are added, asked, cut off and killed. With `TIMECRYPT_KILLS`, that is at every statement.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use timecrypt::*;
use timecrypt_testkit::cluster::{Cluster, run, wait_until};
use timecrypt_testkit::proxy::{Loss, Proxy};
use timecrypt_testkit::{Database, Store, address, program, text};

use crate::scene::*;

/// So many that every slot has some.
fn hosts() -> Vec<String> {
    (0..96).map(|host| format!("host{host}")).collect()
}

fn day(day: i64) -> Vec<Row> {
    rows(START + day, &hosts().iter().map(String::as_str).collect::<Vec<_>>(), 12)
}

/// A server that the coordinator reaches through a proxy.
struct Shard {
    proxy: Proxy,
    server: Cluster,
}

impl Shard {
    fn new() -> Self {
        let server = Cluster::stock("");
        Self { proxy: Proxy::to(&format!("{}?sslmode=disable", server.url())), server }
    }

    fn records(&self) -> i64 {
        let count = "SELECT coalesce(sum((xpath('//n/text()', query_to_xml('SELECT count(*) AS n FROM ' || oid::regclass, false, true, '')))[1]
                     ::text::int), 0) FROM pg_class WHERE relname ~ '^chunks_' AND relkind = 'r'";
        self.server.ask(count).parse().unwrap()
    }

    /// Kills it once it has been sent so many statements of `work`. Says whether that took so many.
    fn kill_during<T: Send>(&mut self, statements: u64, work: impl FnOnce() -> T + Send) -> (T, bool) {
        self.proxy.stall_after(statements);
        let outcome = std::thread::scope(|scope| {
            let working = scope.spawn(work);
            wait_until("the shard is reached", || self.proxy.is_stalled() || working.is_finished());
            let is_killed = self.proxy.is_stalled();
            if is_killed {
                // Long enough for that statement, which may be its commit.
                std::thread::sleep(std::time::Duration::from_millis(30));
                self.server.kill();
                self.proxy.cut();
            }
            (working.join().unwrap(), is_killed)
        });
        self.server.start();
        self.proxy.resume();
        outcome
    }
}

struct Scene {
    table: Table,
    truth: Truth,
    store: Store,
    shards: Vec<Shard>,
}

impl Scene {
    /// Its first day is written before it has shards.
    fn new(shards: usize) -> Self {
        let store = Store::stock(Database::new("TIMECRYPT_TEST_STORE"));
        let mut scene = Self { table: create(&store.owner), truth: Truth::new(), store, shards: Vec::new() };
        scene.truth.write(&scene.table, &day(0));
        (0..shards).for_each(|_| scene.add_shard());
        scene.store.rebalance().unwrap();
        scene
    }

    fn add_shard(&mut self) {
        self.store.add_shard(self.shards.push_mut(Shard::new()).proxy.url());
    }

    /// The answers are right, and once garbage is collected the shards have each live record once and no other.
    fn check(&mut self) {
        self.truth.check(&self.table);
        audit(&self.store.owner);
        let mut sql = self.store.owner.sql();
        self.store.rebalance().unwrap();
        self.store.collect_garbage();
        let live = text(&mut sql, "SELECT sum(last_seq - first_seq + 1) FROM tc_t.heads, timecrypt.spans(spans)");
        assert_eq!(self.shards.iter().map(Shard::records).sum::<i64>().to_string(), live);
    }
}

fn export(table: &Table, host: &str) -> Result<usize> {
    let (mut scan, mut rows) = (table.scan(&Selection::all().tag("host", [host]), &["n"], Order::Any)?, 0);
    while scan.next_row()?.is_some() {
        rows += 1;
    }
    Ok(rows)
}

fn stride(usual: usize) -> usize {
    if std::env::var("TIMECRYPT_KILLS").is_ok() { 1 } else { usual }
}

#[test]
#[ignore = "once is enough"]
fn shards_are_added_while_rows_are_written_read_and_deleted_needs_shards() {
    let (mut scene, is_done) = (Scene::new(0), AtomicBool::new(false));
    let (table, keeper) = (scene.table.clone(), scene.store.keeper.clone().unwrap());
    scene.store.allow_shards();
    let written = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut written = Vec::new();
            for number in (1..).take_while(|_| !is_done.load(SeqCst)) {
                let rows = rows(START + number, &["host1", "host2", "host3", &format!("new{number}")], 70);
                table.write(&mut spool(&table, &rows)).unwrap();
                table
                    .delete(
                        &Filter::all().tag("host", ["host3"]),
                        midnight(START + number)..midnight(START + number + 1),
                    )
                    .unwrap();
                written.extend(rows.into_iter().filter(|(_, host, _)| host != "host3"));
                let (mut scan, mut found) = (table.scan(&Selection::all(), &["n"], Order::Any).unwrap(), 0);
                while scan.next_row().unwrap().is_some() {
                    found += 1;
                }
                assert_eq!(found, 96 * 12 + written.len());
                drop(scan);
                table.maintain().unwrap();
                if number == 2 {
                    table.add_columns(&[Column::field("more", Kind::Float8)]).unwrap();
                }
            }
            written
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let as_keeper = |line: &str| {
                Run::new(
                    timecrypt(&scene.store.owner, line)
                        .env("TIMECRYPT_STORE", &keeper)
                        .env("TIMECRYPT_HOME", "/nowhere"),
                )
            };
            for number in 1..=3 {
                let added = as_keeper(&format!("store add-shard {}", scene.shards.push_mut(Shard::new()).proxy.url()));
                if added.says(0, &format!("is shard_{number}")).err.contains("has yet to move") {
                    assert_eq!(number, 1);
                    Run::new(&mut timecrypt(&scene.store.owner, "store rebalance")).says(0, "moving");
                }
            }
            assert_eq!(as_keeper("store shards").out.matches("4 slots").count(), 3);
        }));
        is_done.store(true, SeqCst);
        outcome.map(|()| writer.join().unwrap()).unwrap()
    });
    scene.truth.add(&written);
    scene.check();
    assert!(scene.shards.iter().all(|shard| shard.records() > 20));
    scene.store.owner.client().drop_table("t").unwrap();
    scene.store.rebalance().unwrap();
    assert!(scene.shards.iter().all(|shard| shard.records() == 0));
}

#[test]
#[ignore = "once is enough"]
fn a_stream_needs_only_its_shard_and_a_wide_read_asks_all_at_once_needs_shards() {
    let mut scene = Scene::new(3);
    // What the cache has needs no shard.
    let client = scene.store.owner.client();
    client.set_cache_size(0);
    scene.table = client.table("t").unwrap();
    let is_asked = |shard: &Shard| shard.proxy.take_messages().iter().any(|message| message.sql.contains("DECLARE"));
    assert!(!scene.shards.iter().any(is_asked));
    let mut of_shard = [const { Vec::new() }; 3];
    for host in hosts() {
        assert_eq!(export(&scene.table, &host).unwrap(), 12);
        let asked: Vec<_> = (0..3).filter(|&at| is_asked(&scene.shards[at])).collect();
        assert_eq!(asked.len(), 1);
        of_shard[asked[0]].push(host);
    }

    // No shard answers until each has been asked for rows.
    scene.shards.iter().for_each(|shard| shard.proxy.stall_at("FETCH"));
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| scene.table.scan(&Selection::all(), &["n"], Order::Any).map(drop));
        wait_until("all are asked", || scene.shards.iter().all(|shard| shard.proxy.is_stalled()));
        scene.shards.iter().for_each(|shard| shard.proxy.resume());
        reading.join().unwrap().unwrap();
    });

    scene.shards[1].server.kill();
    let (lost, kept) = (&of_shard[1][0], &of_shard[2][0]);
    let write = |host: &str| scene.table.write(&mut spool(&scene.table, &rows(START + 1, &[host], 5)));
    for error in [export(&scene.table, lost).unwrap_err(), write(lost).unwrap_err()] {
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("shard_2"), "{error}");
    }
    write(kept).unwrap();
    assert_eq!((export(&scene.table, kept).unwrap(), count(&scene.table).unwrap()), (17, 96 * 12 + 5));
    scene.truth.add(&rows(START + 1, &[kept], 5));
    scene.shards[1].server.start();
    scene.check();
}

#[test]
#[ignore = "once is enough"]
fn a_shard_that_is_killed_in_a_commit_loses_and_doubles_nothing_needs_shards() {
    let mut scene = Scene::new(3);
    // Once to open all connections, and once to count.
    scene.truth.write(&scene.table, &day(1));
    let before = scene.shards[0].proxy.statements();
    scene.truth.write(&scene.table, &day(2));
    let all = scene.shards[0].proxy.statements() - before;
    let (mut kills, mut number) = (0, 3);
    for left in (0..all).step_by(stride(all as usize / 3)) {
        let mut waiting = spool(&scene.table, &day(number));
        let (outcome, is_killed) = scene.shards[0].kill_during(all - left, || scene.table.write(&mut waiting));
        assert_eq!(kind(outcome), is_killed.then_some(ErrorKind::Unavailable));
        if is_killed {
            scene.truth.check(&scene.table);
            scene.table.write(&mut waiting).unwrap();
        }
        scene.truth.add(&day(number));
        (kills, number) = (kills + u32::from(is_killed), number + 1);
    }
    // All shards commit, and the coordinator does not.
    let stored = scene.shards[0].records();
    scene.shards[0].proxy.lose_commit(Loss::Acknowledgement, true);
    let mut waiting = spool(&scene.table, &day(number));
    assert_eq!(kind(scene.table.write(&mut waiting)), Some(ErrorKind::Unavailable));
    scene.shards[0].proxy.resume();
    assert!(scene.shards[0].records() > stored && kills >= 3);
    scene.truth.check(&scene.table);
    scene.table.write(&mut waiting).unwrap();
    scene.truth.add(&day(number));
    scene.check();
    println!("{kills} kills of a shard in a commit: nothing lost or doubled");
}

#[test]
#[ignore = "once is enough"]
fn a_shard_that_is_killed_in_a_move_loses_and_doubles_nothing_needs_shards() {
    let (mut scene, mut kills, mut number) = (Scene::new(0), 0, 1);
    for _ in 0..3 {
        scene.add_shard();
        // The new shard and the first take turns. Each try starts where the last has got, and is given longer.
        for (turn, statements) in (1..).step_by(stride(7)).enumerate() {
            let victim = if turn % 2 == 0 { scene.shards.len() - 1 } else { 0 };
            let (outcome, is_killed) = scene.shards[victim].kill_during(statements, || scene.store.rebalance());
            assert_eq!(kind(outcome), is_killed.then_some(ErrorKind::Unavailable));
            scene.truth.write(&scene.table, &rows(START + number, &["host1", "host2", "host3", "host4"], 2));
            scene.truth.check(&scene.table);
            (kills, number) = (kills + u32::from(is_killed), number + 1);
            if !is_killed {
                break;
            }
        }
        scene.check();
    }
    assert!(kills >= 6);
    println!("{kills} kills of a shard in a move: nothing lost or doubled");
}

#[test]
#[ignore = "once is enough"]
fn dead_records_outlast_every_snapshot_that_names_them_needs_shards() {
    let mut scene = Scene::new(2);
    let (snapshot, only) = (scene.store.owner.client().snapshot(), Selection::all().tag("host", ["host1"]));
    // This fixes its state, and asks no shard.
    snapshot.query(&scene.table, &Query::new(only.clone()).measure("n", Statistic::Count)).unwrap();
    scene.table.delete(&Filter::all().tag("host", ["host1"]), midnight(START)..midnight(START + 1)).unwrap();
    scene.table.maintain().unwrap();
    assert!(snapshot.scan(&scene.table, &only, &["n"], Order::Any).unwrap().next_row().unwrap().is_some());
    drop(snapshot);
    scene.truth.0.batch_execute("DELETE FROM t WHERE host = 'host1'").unwrap();
    scene.check();
}

#[test]
#[ignore = "once is enough"]
fn no_other_role_reaches_a_tables_records_needs_shards() {
    let scene = Scene::new(1);
    let (other, suffix) =
        (scene.store.add_user(), text(&mut scene.store.owner.sql(), "SELECT name FROM timecrypt.sharded"));
    admit(&scene.table, &other, Access::Read);
    for sql in [
        "DELETE FROM tc_t.chunks".to_owned(),
        format!("DELETE FROM timecrypt_shards.chunks_{suffix}"),
        format!("DELETE FROM timecrypt_shards.chunks_{suffix}_0_on_1"),
        "INSERT INTO timecrypt_shards.statements_1 VALUES ('SELECT')".into(),
        "CREATE SCHEMA mine; CREATE FOREIGN TABLE mine.any () SERVER shard_1".into(),
        "SELECT timecrypt.copy_leaving(timecrypt.table_id('t'), 'coordinator')".into(),
        "SELECT timecrypt._abandon_shards(timecrypt.table_id('t'))".into(),
        "SELECT timecrypt.add_shard(gen_random_uuid(), '', '', '', true)".into(),
    ] {
        assert_eq!(other.sql().batch_execute(&sql).unwrap_err().code().unwrap().code(), "42501", "{sql}");
    }
    assert_eq!(text(&mut other.sql(), "SELECT umoptions FROM pg_user_mappings"), "");
    assert_eq!(
        kind(admin::rebalance(&address(&scene.store.database.admin_url()), |_| {})),
        Some(ErrorKind::NotGranted)
    );
}

#[test]
#[ignore = "once is enough"]
fn no_copy_of_the_coordinator_deletes_what_the_original_needs_needs_shards() {
    let mut scene = Scene::new(1);
    scene.store.database.admin().batch_execute("UPDATE timecrypt.settings SET keep_garbage = '1 h'").unwrap();
    let (folder, keeper) = (tempfile::tempdir().unwrap(), scene.store.allow_shards());
    let dump = folder.path().join("dump");
    run(std::process::Command::new(program("pg_dump"))
        .args(["-Fc", "-d", &scene.store.database.admin_url(), "-f"])
        .arg(&dump));
    let (copy, elsewhere) = (Database::new("TIMECRYPT_TEST_STORE"), scene.store.owner.on_new_machine());
    Store::restore(&dump, &copy);
    let of_copy =
        Client::new(Home::open(elsewhere.home()).unwrap(), elsewhere.address().with("dbname", &copy.name).unwrap());
    let of_copy = of_copy.table("t").unwrap();
    of_copy.delete(&Filter::all(), midnight(START)..midnight(START + 1)).unwrap();
    let is_refused = |table: &Table| table.maintain().is_err_and(|error| error.message().contains("another copy"));
    assert!(is_refused(&of_copy) && !is_refused(&scene.table));

    // A snapshot of the disk would pass for the original. Each minute that goes by, the two renew their leases.
    copy.admin().batch_execute("UPDATE timecrypt.shards SET coordinator = timecrypt._coordinator()").unwrap();
    let after_a_minute = |database: &Database, table: &Table| {
        database.admin().batch_execute("UPDATE timecrypt.shards SET renewed = renewed - interval '1 min'").unwrap();
        is_refused(table)
    };
    let rounds =
        [(); 3].map(|()| [after_a_minute(&copy, &of_copy), after_a_minute(&scene.store.database, &scene.table)]);
    assert_eq!(rounds, [[false, false], [false, true], [true, true]]);
    scene.truth.check(&scene.table);
    admin::add_shard(&keeper, &scene.shards[0].proxy.address()).unwrap();
    assert!(!after_a_minute(&scene.store.database, &scene.table));

    // Neither does a copy of a shard take its place unasked.
    let direct = address(&scene.shards[0].server.url());
    assert!(admin::add_shard(&keeper, &direct).unwrap_err().message().contains("shard_1, or a copy"));
    assert_eq!(admin::replace_shard(&keeper, &direct).unwrap(), "shard_1");
    scene.check();
}

#[test]
#[ignore = "once is enough"]
fn readers_and_backups_miss_nothing_as_a_table_leaves_the_coordinator_needs_shards() {
    let mut scene = Scene::new(0);
    let backup = "SELECT md5(string_agg(content::text, '' ORDER BY content::text)) FROM timecrypt.backup() WHERE part = 'digests'";
    let (mut mover, mut old) = (scene.store.owner.sql(), scene.store.owner.sql());
    let before = text(&mut old, backup);
    scene.add_shard();
    old.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT").unwrap();
    mover.batch_execute("BEGIN; SELECT timecrypt.begin_move(timecrypt.table_id('t'))").unwrap();
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| export(&scene.table, "host1"));
        let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'tc_t.heads'::regclass";
        wait_until("the reader waits", || text(&mut mover, waiting) == "1");
        mover.batch_execute("COMMIT").unwrap();
        assert_eq!(reading.join().unwrap().unwrap(), 12);
    });
    assert_eq!(old.batch_execute(backup).unwrap_err().code().unwrap().code(), "40001");
    drop(old);
    assert_eq!(text(&mut mover, backup), before);
    audit(&scene.store.owner);
    scene.check();
}
