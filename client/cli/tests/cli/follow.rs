//! Importing a live feed.

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::user::{Run, User};

fn wait_for_rows(user: &User, rows: usize) {
    let start = Instant::now();
    while user.run("export t").out.lines().count() != rows + 1 {
        assert!(start.elapsed() < Duration::from_secs(30), "{rows} rows did not arrive");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn rows_arrive_while_the_feed_is_open_and_may_bring_new_keys() {
    let user = User::new();
    let mut child = user.start("import t - --follow --tag host");
    let mut feed = child.stdin.take().unwrap();
    writeln!(feed, r#"{{"time": "2024-01-01T00:00:00Z", "host": "a", "v": 1}}"#).unwrap();
    wait_for_rows(&user, 1);
    writeln!(feed, r#"{{"time": "2024-01-01T00:00:01Z", "host": "b", "v": 2.5, "up": true}}"#).unwrap();
    drop(feed);
    Run::of(child).says(0, &["new field", "imported 2 rows"]);
    let expected = "time,host,v,up\n2024-01-01T00:00:00.000000Z,a,1,\n2024-01-01T00:00:01.000000Z,b,2.5,true\n";
    assert_eq!(user.run("export t").ok(), expected);
}

#[test]
fn a_growing_file_is_followed_until_a_signal_and_a_cut_row_is_not_stored() {
    let user = User::new();
    let child =
        user.start(&format!("import t {} --follow", user.file("log.csv", "time,v\n2024-01-01,1\n2024-01-02,1")));
    wait_for_rows(&user, 1);
    write!(File::options().append(true).open(user.path("log.csv")).unwrap(), "5\n2024-01-03,12").unwrap();
    wait_for_rows(&user, 2);
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    Run::of(child).says(0, &["imported 2 rows"]);
    assert_eq!(user.run("export t").ok(), "time,v\n2024-01-01T00:00:00.000000Z,1\n2024-01-02T00:00:00.000000Z,15\n");
}

#[test]
fn a_bad_row_ends_it_and_says_what_is_stored() {
    let (user, feed) = (User::new(), "time,v\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3x\n2024-01-04,4\n");
    user.pipe(feed, "import t - --follow").says(1, &["line 4", "Imported 2 rows"]);
    assert_eq!(user.run("query t --field v --stat sum --format csv").ok(), "v_sum\n3\n");
    user.pipe(feed, "import u - --follow --skip-bad-rows bad.csv").says(0, &["imported 3 rows"]);
    assert_eq!(user.read("bad.csv"), "time,v\n2024-01-03,3x\n");
}

#[test]
fn a_late_word_gets_a_field_and_line_protocol_can_be_followed() {
    let user = User::new();
    let mut child = user.start("import t - --follow");
    let mut feed = child.stdin.take().unwrap();
    write!(feed, "time,v\n,kW\n2024-01-01,1\n").unwrap();
    wait_for_rows(&user, 1);
    write!(feed, "2024-01-02,offline\n2024-01-03,3\n").unwrap();
    drop(feed);
    Run::of(child).says(0, &["new field \"v_text\"", "left out line 2", "imported 3 rows"]);
    assert_eq!(user.run("query t --field v,v_text --stat count --format csv").ok(), "v_count,v_text_count\n2,1\n");

    user.pipe("air,at=a t=1 1704067200\n", "import u - --follow").ok();
    assert_eq!(user.run("export u --format lp").ok(), "air,at=a t=1 1704067200000000000\n");
}

#[test]
fn a_feed_that_starts_over_doubles_nothing() {
    let (user, feed) = (User::new(), "time,v\n2024-01-01,1\n2024-01-01,1\n");
    user.pipe(feed, "import t - --follow").ok();
    user.pipe(format!("{feed}2024-01-02,5\n"), "import t - --follow").says(0, &["1 row; 2 were already stored"]);
    user.pipe("time,v\n2024-01-02,6\n", "import t - --follow").says(1, &["other values"]);
    assert_eq!(user.run("query t --field v --stat sum --format csv").ok(), "v_sum\n7\n");
}
