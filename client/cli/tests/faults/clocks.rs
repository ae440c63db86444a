//! Clocks that jump, by way of libfaketime.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use timecrypt::*;
use timecrypt_testkit::cluster::wait_until;
use timecrypt_testkit::{Store, User};

use crate::scene::*;

/// The time of day that the commands see. It can be set while they run.
pub struct Clock {
    library: PathBuf,
    offset: tempfile::NamedTempFile,
}

impl Clock {
    pub fn new() -> Self {
        let folders = std::fs::read_dir("/usr/lib").unwrap().flatten().map(|entry| entry.path());
        let folders = folders.chain(["/usr/lib", "/usr/lib64"].map(PathBuf::from));
        let library = folders.map(|folder| folder.join("faketime/libfaketimeMT.so.1")).find(|path| path.exists());
        Self { library: library.expect("libfaketime is installed"), offset: tempfile::NamedTempFile::new().unwrap() }
    }

    pub fn set(&self, days_ahead: i64) {
        std::fs::write(&self.offset, format!("{days_ahead:+}d\n")).unwrap();
    }

    pub fn timecrypt(&self, user: &User, line: &str) -> Command {
        let mut command = timecrypt(user, line);
        command.env("LD_PRELOAD", &self.library).env("FAKETIME_TIMESTAMP_FILE", self.offset.path());
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn a_feed_goes_on_while_its_clock_jumps_both_ways_needs_faketime() {
    let clock = Clock::new();
    let (store, mut truth) = (Store::new(), Truth::new());
    let table = create(&store.owner);
    clock.set(0);
    let mut child = clock.timecrypt(&store.owner, &format!("{IMPORT} --follow")).spawn().unwrap();
    let mut feed = child.stdin.take().unwrap();
    for (round, days_ahead) in [0, 4000, -4000, 0].into_iter().enumerate() {
        clock.set(days_ahead);
        // The rows bear the wrong time too.
        let rows = rows(START + days_ahead + round as i64, &["a"], 10);
        csv(&rows).lines().skip(round.min(1)).for_each(|line| writeln!(feed, "{line}").unwrap());
        truth.add(&rows);
        wait_until("the rows arrive", || count(&table).unwrap() == truth.count());
        let signed = table.query(&Query::default().measure("n", Statistic::Count)).unwrap().read.as_of.unwrap();
        assert!((midnight(today() + days_ahead - 1)..midnight(today() + days_ahead + 1)).contains(&signed));
        Run::new(&mut clock.timecrypt(&store.owner, "maintain")).says(0, "");
        truth.check(&table);
    }
    drop(feed);
    Run::of(child).says(0, "imported 40 rows");
    audit(&store.owner);
}

#[test]
#[ignore = "needs libfaketime"]
fn a_wrong_clock_stops_a_writer_for_a_while_and_expires_no_row_needs_faketime() {
    let clock = Clock::new();
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, device) = (create(&store.owner), store.add_user());
    table.add_writer(admit(&table, &device, Access::Append), &Filter::all(), Writer::LIFETIME).unwrap();
    table.set_retention(Some(&"points 30d".parse().unwrap())).unwrap();
    table.write(&mut spool(&table, &rows(today() - 100, &["a"], 10))).unwrap();
    for (day, days_ahead) in (today() - 9..).zip([400, -400, 0]) {
        let rows = rows(day, &["a"], 10);
        clock.set(days_ahead);
        if days_ahead > 0 {
            Run::with(&mut clock.timecrypt(&device, IMPORT), &rows).says(4, "expired");
            Run::with(&mut timecrypt(&device, IMPORT), &rows).says(0, "imported 10 rows");
        } else {
            Run::with(&mut clock.timecrypt(&device, IMPORT), &rows).says(0, "imported 10 rows");
        }
        truth.add(&rows);
        Run::new(&mut clock.timecrypt(&store.owner, "maintain")).says(0, "");
        truth.check(&table);
    }
    audit(&store.owner);
}
