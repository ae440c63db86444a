//! A server of one test's own, which it may kill, fill up or replicate.

use crate::{Database, connect, program, text, variable};
use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use timecrypt::admin;

/// Gives up after two minutes, so that a fault fails the test and does not hang it.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs a program that must succeed.
#[track_caller]
pub fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A process that has just ended is no failure.
fn signal(name: &str, processes: &[u32]) {
    let mut kill = Command::new("sh");
    kill.args(["-c", r#"kill "$@""#, "sh", "-s", name]).args(processes.iter().map(u32::to_string)).output().unwrap();
}

/// The state and the parent of a process.
fn status(process: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut words = stat.rsplit_once(')')?.1.split_whitespace();
    Some((words.next()?.chars().next()?, words.next()?.parse().ok()?))
}

fn children(parent: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|&other| status(other).is_some_and(|(_, of)| of == parent)).collect()
}

fn shared_store() -> PathBuf {
    variable("TIMECRYPT_TEST_STORE_FOLDER").into()
}

fn as_server(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let (owner, mut command) = (shared_store().metadata().unwrap(), Command::new(program));
    command.uid(owner.uid()).gid(owner.gid()).current_dir("/");
    command
}

/// It has the edition of the shared servers, and syncs its commits. It is stopped when it is dropped.
pub struct Cluster {
    postgres: PathBuf,
    postmaster: Option<Child>,
    folder: TempDir,
    port: u16,
    password: String,
}

impl Cluster {
    /// A folder beside the shared servers', where `scripts/test.sh` stops what a killed test has left.
    pub fn scratch() -> PathBuf {
        shared_store().parent().unwrap().to_owned()
    }

    fn unmade(parent: &Path, password: String) -> Self {
        let folder = tempfile::Builder::new().prefix("own-").tempdir_in(parent).unwrap();
        chown(&folder, Some(shared_store().metadata().unwrap().uid()), None).unwrap();
        // Below the ports of outgoing connections, one of which could take it while the server is down.
        let mut ports = std::iter::repeat_with(|| {
            10_000
                + admin::random_password().unwrap().bytes().fold(0, |port, byte| (port * 31 + u32::from(byte)) % 10_000)
                    as u16
        });
        let port = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap();
        Self { postgres: program("postgres"), postmaster: None, folder, port, password }
    }

    pub fn store() -> Self {
        Self::new(&Self::scratch(), "")
    }

    /// With neither extension.
    pub fn stock(settings: &str) -> Self {
        Self::new(&Self::scratch(), &format!("shared_preload_libraries = ''\n{settings}"))
    }

    /// It keeps no rows, so it need not sync.
    pub fn gateway() -> Self {
        let preload = "shared_preload_libraries = 'timescaledb, timecrypt_fdw'";
        Self::new(&Self::scratch(), &format!("{preload}\ntimecrypt.maintenance_interval = 0\nfsync = off"))
    }

    /// In a new folder within `parent`, with further lines for postgresql.conf.
    pub fn new(parent: &Path, settings: &str) -> Self {
        Self::of(program("postgres"), parent, settings)
    }

    /// The same with another copy of the server's program.
    pub fn of(postgres: PathBuf, parent: &Path, settings: &str) -> Self {
        let mut cluster = Self::unmade(parent, admin::random_password().unwrap());
        cluster.postgres = postgres;
        let password = cluster.folder.path().join("password");
        fs::write(&password, &cluster.password).unwrap();
        chown(&password, Some(shared_store().metadata().unwrap().uid()), None).unwrap();
        let options =
            "--username postgres --auth scram-sha-256 --encoding UTF8 --locale C.UTF-8 --no-sync --wal-segsize 1";
        run(as_server(program("initdb")).args(options.split(' ')).arg("--pwfile").arg(password).arg(cluster.data()));
        let shared = fs::read_to_string(shared_store().join("data/postgresql.conf")).unwrap();
        cluster.configure(&format!("{shared}\nfsync = on\nssl = off\nshared_buffers = 32MB\nmax_connections = 40"));
        // Syncing file by file would take seconds at each recovery.
        cluster.configure("recovery_init_sync_method = syncfs");
        // A small log suits a small disk, and a replica that lags needs some of it kept.
        cluster.configure(&format!("min_wal_size = 2MB\nmax_wal_size = 64MB\nwal_keep_size = 32MB\n{settings}"));
        cluster.start();
        cluster
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn configure(&self, lines: &str) {
        writeln!(File::options().append(true).open(self.data().join("postgresql.conf")).unwrap(), "{lines}").unwrap();
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The superuser's URL.
    pub fn url(&self) -> String {
        format!("postgresql://postgres:{}@127.0.0.1:{}/postgres", self.password, self.port)
    }

    pub fn database(&self) -> Database {
        Database::at(self.url())
    }

    /// The one value of a superuser's query.
    pub fn ask(&self, sql: &str) -> String {
        text(&mut connect(&self.url()), sql)
    }

    /// Starts it unless it runs, and waits until it has recovered.
    pub fn start(&mut self) {
        let (log, mut starts) = (self.folder.path().join("log"), 0);
        wait_until("the server takes connections", || {
            if self.postmaster.as_mut().is_none_or(|postmaster| postmaster.try_wait().unwrap().is_some()) {
                starts += 1;
                assert!(starts <= 3, "the server does not start:\n{}", fs::read_to_string(&log).unwrap());
                let log = File::options().create(true).append(true).open(&log).unwrap();
                let mut postgres = as_server(&self.postgres);
                postgres.arg("-D").arg(self.data()).args(["-p", &self.port.to_string()]);
                self.postmaster = Some(postgres.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
            }
            postgres::Client::connect(&self.url(), postgres::NoTls).is_ok()
        });
    }

    /// SIGKILL for the postmaster and all its children, none of which gets to see another die.
    pub fn kill(&mut self) {
        let mut postmaster = self.postmaster.take().expect("the server runs");
        let id = postmaster.id();
        // Stopped, it starts no child and reaps none, so the ids below stay those of its children.
        signal("STOP", &[id]);
        wait_until("the postmaster stops", || status(id).is_some_and(|(state, _)| state == 'T'));
        let children = children(id);
        signal("KILL", &children);
        wait_until("its children die", || {
            children.iter().all(|&child| status(child).is_none_or(|(state, _)| state == 'Z'))
        });
        postmaster.kill().unwrap();
        postmaster.wait().unwrap();
    }

    /// The processor time of all its processes so far, those that have ended included.
    pub fn cpu_seconds(&self) -> f64 {
        let id = self.postmaster.as_ref().expect("the server runs").id();
        let ticks = |process: u32| {
            let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
            stat.rsplit_once(')')?
                .1
                .split_whitespace()
                .skip(11)
                .take(4)
                .map(|ticks| ticks.parse::<f64>().ok())
                .sum::<Option<f64>>()
        };
        // Linux counts them in hundredths for programs.
        children(id).into_iter().chain([id]).filter_map(ticks).sum::<f64>() / 100.0
    }

    fn stop(&mut self, by: &str) {
        if let Some(mut postmaster) = self.postmaster.take()
            && postmaster.try_wait().unwrap().is_none()
        {
            signal(by, &[postmaster.id()]);
            postmaster.wait().unwrap();
        }
    }

    /// Stops it, and has it refuse connections as one that is starting does, for `meanwhile` and a second more. It needs
    /// `hot_standby = off`.
    pub fn start_slowly<T>(&mut self, meanwhile: impl FnOnce() -> T) -> T {
        self.stop("INT");
        run(as_server("touch").arg(self.data().join("standby.signal")));
        let mut postgres = as_server(&self.postgres);
        postgres.arg("-D").arg(self.data()).args(["-p", &self.port.to_string()]).stderr(std::process::Stdio::null());
        self.postmaster = Some(postgres.spawn().unwrap());
        let is_refused = |error: postgres::Error| error.code().is_some();
        wait_until("the server listens", || {
            postgres::Client::connect(&self.url(), postgres::NoTls).is_err_and(is_refused)
        });
        let outcome = meanwhile();
        std::thread::sleep(Duration::from_secs(1));
        run(as_server(program("pg_ctl")).args(["promote", "--no-wait", "-D"]).arg(self.data()));
        self.start();
        outcome
    }

    /// A streaming replica. This server restarts meanwhile.
    pub fn replica(&mut self) -> Self {
        let mut replica = Self::unmade(&Self::scratch(), self.password.clone());
        self.stop("INT");
        run(as_server("cp").arg("-a").args([self.data(), replica.data()]));
        self.start();
        run(as_server("touch").arg(replica.data().join("standby.signal")));
        replica.configure(&format!("primary_conninfo = '{}'", self.url()));
        replica.start();
        replica
    }

    /// Waits until this replica has replayed all that `primary` has committed.
    pub fn catch_up(&self, primary: &Self) {
        let replayed =
            format!("SELECT pg_last_wal_replay_lsn() >= '{}'", primary.ask("SELECT pg_current_wal_flush_lsn()"));
        wait_until("the replica catches up", || self.ask(&replayed) == "t");
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop("QUIT");
    }
}
