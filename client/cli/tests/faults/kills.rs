//! SIGKILL for the command, the gateway and the store, in the middle of their work.
//!
//! `TIMECRYPT_KILLS` sets how many, of which half come with a loss of power. `TIMECRYPT_SEED` picks the rows, and the statement after which
//! each kill comes; the scheduler decides the rest.

use std::collections::HashMap;
use std::process::Child;
use std::thread::JoinHandle;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;
use timecrypt::*;
use timecrypt_testkit::cluster::{Cluster, wait_until};
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::proxy::Proxy;
use timecrypt_testkit::{Store, connect, postgres, text, variable};

use crate::disk::Disk;
use crate::scene::*;

/// A table's rows start this many days ago, where retention moves its border day by day.
const DAYS: i64 = 62;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Process {
    Command,
    Gateway,
    Store,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Work {
    Ingest,
    Compaction,
    Decay,
}

/// What the user was told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Told {
    Done,
    Failed,
    Nothing,
}

enum Running {
    Command(Child),
    Sql(JoinHandle<Result<(), postgres::Error>>),
}

impl Running {
    fn has_ended(&mut self) -> bool {
        match self {
            Self::Command(child) => child.try_wait().unwrap().is_some(),
            Self::Sql(thread) => thread.is_finished(),
        }
    }

    /// Any failure but that of a server that went away fails the test.
    fn told(self) -> Told {
        match self {
            Self::Command(child) => match Run::of(child) {
                Run { status: Some(0), .. } => Told::Done,
                Run { status: None, .. } => Told::Nothing,
                Run { status: Some(1), err, .. } if err.contains("Nothing was imported") => Told::Failed,
                run => {
                    run.says(1, "the store");
                    Told::Nothing
                }
            },
            Self::Sql(thread) => match thread.join().unwrap() {
                Ok(()) => Told::Done,
                Err(error) => match error.code().map(|code| code.code()) {
                    None | Some("08007") => Told::Nothing,
                    Some("57P03") => Told::Failed,
                    Some(_) => panic!("{error:?}"),
                },
            },
        }
    }
}

struct Scene {
    gateway: Gateway,
    /// It counts the statements of the command and the gateway.
    proxy: Proxy,
    /// On a machine of its own, which remembers every state that it has read.
    witness: (Table, timecrypt_testkit::User),
    truth: Truth,
    journals: TempDir,
    /// The command's.
    home: TempDir,
    /// The first day without rows, and the first that is to keep its points.
    day: i64,
    border: i64,
}

impl Scene {
    fn new(store: &Cluster, gateway: &Cluster, disk: Option<&Disk>) -> Self {
        let gateway = Gateway::within(gateway.database(), Store::within(store.database()));
        let (proxy, witness) = (Proxy::to(&gateway.store.owner.url), gateway.store.owner.on_new_machine());
        let (_, port) = proxy.address().settings().into_iter().find(|(key, _)| key == "port").unwrap();
        gateway.database.admin().batch_execute(&format!("ALTER SERVER store OPTIONS (SET port '{port}')")).unwrap();
        let (table, journals) = (create(&witness), tempfile::tempdir_in(variable("XDG_RUNTIME_DIR")).unwrap());
        import_into(&mut gateway.sql());
        let home = tempfile::tempdir_in(disk.map_or(std::env::temp_dir(), |disk| disk.path().into())).unwrap();
        std::fs::copy(witness.home().join("identity"), home.path().join("identity")).unwrap();
        disk.inspect(|disk| disk.sync());
        Self {
            home,
            gateway,
            proxy,
            witness: (table, witness),
            truth: Truth::new(),
            journals,
            day: today() - DAYS,
            border: 0,
        }
    }

    /// Makes work, and gives the rows that are yet to be written.
    fn prepare(&mut self, work: Work, random: &mut StdRng) -> Vec<Row> {
        let (table, new) = (&self.witness.0, format!("new{}", self.day));
        let rows = rows(self.day, &["a", "b", &new][..random.random_range(2..=3)], random.random_range(20..60));
        self.day += 1;
        match work {
            Work::Ingest => return rows,
            Work::Compaction => {
                for rows in rows.chunks(rows.len().div_ceil(3)) {
                    table.write_with(&mut spool(table, rows), &WriteOptions::new().tail()).unwrap();
                }
                self.truth.add(&rows);
            }
            Work::Decay => {
                self.truth.write(table, &rows);
                let policy = format!("points {}d, 1d forever", today() - self.day);
                table.set_retention(Some(&policy.parse().unwrap())).unwrap();
                // A day is left empty, in case midnight comes.
                (self.border, self.day) = (self.day, self.day + 1);
            }
        }
        Vec::new()
    }

    /// A query of the store for how much of the work is left.
    fn left(&self, work: Work) -> String {
        match work {
            Work::Ingest => "SELECT 0".into(),
            Work::Compaction => {
                let head = if timecrypt_testkit::is_stock() { "spans" } else { "head" };
                let slabs = "SELECT count(*) - count(DISTINCT track) FROM tc_t.slabs";
                format!("SELECT count(*) + ({slabs}) FROM tc_t.heads, timecrypt.spans({head}) WHERE tail")
            }
            Work::Decay => format!("SELECT count(*) FROM tc_t.chunks WHERE time < '{}'", midnight(self.border)),
        }
    }

    fn start(&self, worker: Process, work: Work, rows: &[Row]) -> Running {
        if worker == Process::Command {
            let line = if work == Work::Ingest { IMPORT } else { "maintain --compact-all" };
            let mut command = timecrypt(&self.gateway.store.owner, line);
            command.env("TIMECRYPT_STORE", self.proxy.url()).env("XDG_RUNTIME_DIR", self.journals.path());
            command.env("TIMECRYPT_HOME", self.home.path());
            return Running::Command(start(&mut command, csv(rows)));
        }
        let sql = if work == Work::Ingest { insert(rows) } else { "SELECT timecrypt.maintain('t')".into() };
        let mut session = self.gateway.sql();
        Running::Sql(std::thread::spawn(move || session.batch_execute(&sql)))
    }

    /// A commit that was on its way can still take effect.
    fn wait_for_transactions(&self) {
        let mut store = connect(&self.gateway.store.owner.url);
        let open = "SELECT count(xact_start) FROM pg_stat_activity WHERE usename = user AND pid <> pg_backend_pid()";
        wait_until("the store's transactions end", || text(&mut store, open) == "0");
    }

    /// Checks what an attempt has left, and finishes the work as a user would.
    fn settle(&mut self, worker: Process, work: Work, rows: &[Row], told: Told) {
        self.wait_for_transactions();
        let is_stored = count(&self.witness.0).unwrap() > self.truth.count();
        if work == Work::Ingest {
            assert_ne!(told, if is_stored { Told::Failed } else { Told::Done }, "the user was told wrong");
            if is_stored {
                self.truth.add(rows);
            }
        }
        if told != Told::Done {
            self.truth.check(&self.witness.0);
            // An import can always be repeated, and an INSERT only if it did not take effect.
            if !is_stored || worker == Process::Command {
                assert_eq!(self.start(worker, work, rows).told(), Told::Done);
            }
            if work == Work::Ingest && !is_stored {
                self.truth.add(rows);
            }
        }
        self.gateway.store.collect_garbage();
        assert_eq!(text(&mut self.gateway.store.owner.sql(), &self.left(work)), "0");
        self.truth.check(&self.witness.0);
    }

    fn finish(mut self) {
        self.truth.check_gateway(&mut self.gateway.sql());
        audit(&self.witness.1);
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn nothing_acknowledged_is_lost_and_nothing_is_stored_twice() {
    kill_repeatedly(Cluster::store(), None);
}

#[test]
#[ignore = "needs the right to mount an ext4"]
fn nor_when_the_store_or_the_commands_home_loses_what_was_not_synced_needs_loops() {
    let (store, home) = (Disk::with_cache(1 << 30), Disk::with_cache(32 << 20));
    let cluster = Cluster::new(store.path(), "");
    store.sync();
    kill_repeatedly(cluster, Some((&store, &home)));
}

fn kill_repeatedly(mut store: Cluster, disks: Option<(&Disk, &Disk)>) {
    let wanted = setting("TIMECRYPT_KILLS", 18).div_ceil(2);
    let seed = setting("TIMECRYPT_SEED", 1) + u64::from(disks.is_some());
    let (mut random, mut gateway, (store_disk, home_disk)) =
        (StdRng::seed_from_u64(seed), Cluster::gateway(), disks.unzip());
    let mut scene = Scene::new(&store, &gateway, home_disk);
    // About how many statements each piece of work takes. A kill that comes too late corrects it.
    let mut lengths = HashMap::new();
    let (mut kills, mut late, mut kills_of) = (0, 0, [0; 3]);
    while kills < wanted {
        if scene.day > today() - 4 {
            std::mem::replace(&mut scene, Scene::new(&store, &gateway, home_disk)).finish();
        }
        let victim = [Process::Command, Process::Gateway, Process::Store][kills as usize % 3];
        let work = [Work::Ingest, Work::Compaction, Work::Decay][kills as usize / 3 % 3];
        let worker = if victim == Process::Store {
            [Process::Command, Process::Gateway][random.random_range(0..2)]
        } else {
            victim
        };
        let rows = scene.prepare(work, &mut random);
        if random.random_ratio(1, 4) {
            scene.journals = tempfile::tempdir_in(variable("XDG_RUNTIME_DIR")).unwrap();
        }

        let length: &mut u64 = lengths.entry((worker, work)).or_insert(if work == Work::Ingest { 16 } else { 32 });
        let (after, pause) = (1 + (random.random::<f64>() * *length as f64) as u64, random.random_range(0..3000));
        let before = scene.proxy.statements();
        let mut running = scene.start(worker, work, &rows);
        while scene.proxy.statements() < before + after && !running.has_ended() {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_micros(pause));
        // Killing a server takes longer than some of the work.
        scene.proxy.stall();
        let sent = scene.proxy.statements() - before;
        match (victim, &mut running) {
            (Process::Command, Running::Command(child)) => child.kill().unwrap(),
            (Process::Gateway, _) => gateway.kill(),
            _ => store.kill(),
        }
        scene.proxy.resume();
        store_disk.filter(|_| victim == Process::Store).inspect(|disk| disk.lose_power());
        if worker == Process::Gateway {
            // A commit that is in doubt waits for the store.
            store.start();
        }
        let told = running.told();
        if let (Some(disk), Process::Command) = (home_disk, victim) {
            disk.lose_power();
            scene.journals = tempfile::tempdir_in(variable("XDG_RUNTIME_DIR")).unwrap();
        }
        store.start();
        gateway.start();
        eprintln!("seed {seed}: killed {victim:?} after {sent} statements of {work:?} by {worker:?}; told: {told:?}");
        scene.settle(worker, work, &rows, told);

        let is_late = told == Told::Done;
        *length = if is_late { sent } else { *length + 1 };
        *(if is_late { &mut late } else { &mut kills }) += 1;
        kills_of[victim as usize] += u64::from(!is_late);
    }
    scene.finish();
    let [command, gateway, store] = kills_of;
    let power = if disks.is_some() { ", where the command and the store lost power" } else { "" };
    println!(
        "{kills} kills during work ({command} of the command, {gateway} of the gateway, {store} of the store{power}) \
         and {late} once it was acknowledged: nothing lost, doubled or refused"
    );
}
