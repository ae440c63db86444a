//! Runs the walk-through of the sharing manual from the page itself.

use std::path::Path;
use std::process::Command;

use timecrypt_testkit::Store;

use crate::user::Run;

const PAGE: &str = include_str!("../../../../docs/sharing.md");
const STEP: &str = "--- next step ---\n";

#[test]
fn the_commands_of_the_page_print_what_it_shows() {
    let section = PAGE.split("\n## ").find(|section| section.starts_with("A walk-through")).unwrap();
    let mut steps = Vec::<(&str, &str)>::new();
    for block in section.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            (_, shown) => steps.last_mut().unwrap().1 = shown,
        }
    }
    assert!(steps.iter().filter(|(_, shown)| !shown.is_empty()).count() >= 4);
    let script: Vec<_> = steps.iter().map(|(commands, _)| format!("{commands}printf %s '{STEP}'\n")).collect();

    let (store, folder) = (Store::new(), tempfile::tempdir().unwrap());
    let programs = Path::new(env!("CARGO_BIN_EXE_timecrypt")).parent().unwrap();
    let mut bash = Command::new("timeout");
    bash.args(["300", "bash", "-euo", "pipefail", "-c", &format!("exec 2>&1\n{}", script.concat())]);
    bash.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
    let run = Run::new(bash.env("TIMECRYPT_STORE", store.database.admin_url()).current_dir(folder.path()), "");
    println!("{}", run.out);

    // A step may print more than the page shows, as the device does whenever it likes.
    for ((_, shown), printed) in steps.iter().zip(run.ok().split(STEP)) {
        let mut printed = printed.lines();
        for line in shown.lines().filter(|line| *line != "…") {
            assert!(printed.any(|other| other == line), "the page shows {line:?}");
        }
    }
    let ordinary = "SELECT count(*) FROM pg_roles WHERE rolname IN ('owner', 'device', 'doctor') AND NOT rolsuper";
    assert_eq!(timecrypt_testkit::text(&mut store.database.admin(), ordinary), "3");
}
