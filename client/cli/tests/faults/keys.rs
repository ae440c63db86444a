//! SIGKILL in the middle of a rotation, a recovery, an erasure and the shrinking that follows.
//!
//! Each is killed after every one of its statements in turn with `TIMECRYPT_KILLS` set, and otherwise after every few.

use std::time::Duration;

use timecrypt::*;
use timecrypt_testkit::cluster::wait_until;
use timecrypt_testkit::proxy::Proxy;
use timecrypt_testkit::{Store, User, text};

use crate::scene::*;

struct Scene {
    store: Store,
    reader: User,
    truth: Truth,
    proxy: Proxy,
    safe: tempfile::TempDir,
}

impl Scene {
    fn new() -> Self {
        let (store, safe, mut truth) = (Store::new(), tempfile::tempdir().unwrap(), Truth::new());
        Run::new(&mut timecrypt(&store.owner, &format!("identity recovery-key {}/key", safe.path().display())))
            .says(0, "off this machine");
        let first = rows(START, &["a", "b"], 400);
        Run::with(&mut timecrypt(&store.owner, &format!("{IMPORT} --erasable")), &first).says(0, "back up");
        truth.add(&first);
        let (reader, client) = (store.add_user(), store.owner.client());
        let (table, key) = (client.table("t").unwrap(), reader.client().home().public_key());
        admit(&table, &reader, Access::Read);
        table.create_view(&Policy::new("v", "t")).unwrap();
        client.join_group("staff", &[key], Leaks::Refuse).unwrap();
        table.grant("v", &Grantee::Group("staff".into()), Leaks::Refuse).unwrap();
        Self { proxy: Proxy::to(&store.owner.url), store, reader, truth, safe }
    }

    /// Whether the command came to its end before it had sent that many statements.
    fn kill_after(&self, statements: u64, line: &str) -> bool {
        let limit = self.proxy.statements() + statements;
        let mut child =
            start(timecrypt(&self.store.owner, line).env("TIMECRYPT_STORE", self.proxy.url()), String::new());
        while child.try_wait().unwrap().is_none() && self.proxy.statements() < limit {
            std::thread::sleep(Duration::from_micros(50));
        }
        child.kill().unwrap();
        let (run, mut store) = (Run::of(child), self.store.owner.sql());
        assert!(matches!(run.status, None | Some(0)), "{line}: {}", run.err);
        let open = "SELECT count(xact_start) FROM pg_stat_activity WHERE usename = user AND pid <> pg_backend_pid()";
        wait_until("the store's transactions end", || text(&mut store, open) == "0");
        run.status.is_some()
    }

    fn run(&self, line: &str) {
        Run::new(&mut timecrypt(&self.store.owner, line)).says(0, "");
    }

    /// Calls `round` with ever later points for the kill, until it says that there was none.
    fn kill_throughout(mut self, mut round: impl FnMut(&mut Self, u64) -> bool) {
        let (step, mut kills) = (if std::env::var_os("TIMECRYPT_KILLS").is_some() { 1 } else { 7 }, 0);
        while !round(&mut self, 1 + kills * step) {
            kills += 1;
            for user in [&self.store.owner, &self.reader] {
                self.truth.check(&user.client().table("t").unwrap());
            }
        }
        assert!(kills > 2);
        println!("{kills} kills lost nothing");
        audit(&self.store.owner);
    }
}

#[test]
fn a_rotation_that_is_killed_loses_nothing() {
    Scene::new().kill_throughout(|scene, statements| {
        let has_ended = scene.kill_after(statements, "identity rotate --rekey");
        scene.truth.check(&scene.reader.client().table("t").unwrap());
        scene.run("identity rotate --resume");
        has_ended
    });
}

#[test]
fn a_recovery_that_is_killed_loses_nothing() {
    Scene::new().kill_throughout(|scene, statements| {
        let recover = format!("identity recover {}/key", scene.safe.path().display());
        let has_ended = scene.kill_after(statements, &recover);
        scene.truth.check(&scene.reader.client().table("t").unwrap());
        // Every other time the home is lost as well, with whatever identity the killed command had made.
        if statements % 2 == 0 {
            std::fs::remove_file(scene.store.owner.home().join("identity")).unwrap();
        }
        scene.run(&recover);
        has_ended
    });
}

#[test]
fn an_erasure_that_is_killed_takes_all_or_nothing_of_its_stream_and_nothing_else() {
    Scene::new().kill_throughout(|scene, statements| {
        let (table, doomed) = (scene.store.owner.client().table("t").unwrap(), rows(START, &["doomed"], 400));
        table.write(&mut spool(&table, &doomed)).unwrap();
        let has_ended = scene.kill_after(statements, "erase t --where host=doomed --yes");
        let left = count(&scene.store.owner.client().table("t").unwrap()).unwrap() - scene.truth.count();
        assert!(left == 0 || (left == 400 && !has_ended), "{left}");
        scene.run("erase t --where host=doomed --yes");
        has_ended
    });
}

#[test]
fn shrinking_that_is_killed_loses_nothing() {
    Scene::new().kill_throughout(|scene, statements| {
        let (table, names) =
            (scene.store.owner.client().table("t").unwrap(), Vec::from_iter((0..1500).map(|n| format!("pod{n}"))));
        table
            .write(&mut spool(&table, &rows(START - 200, &Vec::from_iter(names.iter().map(String::as_str)), 1)))
            .unwrap();
        table.delete(&Filter::all(), midnight(0)..midnight(START)).unwrap();
        let has_ended = scene.kill_after(statements, "maintain");
        scene.run("maintain");
        assert_eq!(text(&mut scene.store.owner.sql(), "SELECT count(*) < 4 FROM tc_t.batches"), "t");
        has_ended
    });
}
