//! Asking about values: quantiles, thresholds, time in a state, searches and `watch`.

use std::io::{BufRead, BufReader};
use std::process::Command;

use serde_json::Value;
use timecrypt_testkit::proxy::Proxy;

use crate::user::{Run, User};

const FREEZER: &str = "time,room,celsius,kwh\n2025-03-01T00:00Z,a,-18,5\n2025-03-01T01:00Z,a,-12,9\n2025-03-01T01:30Z,a,-20,2\n2025-03-01T04:00Z,a,-18,3\n";

#[test]
fn query_and_export_answer_questions_about_values() {
    let user = User::new();
    user.pipe(
        FREEZER,
        "import t - --tag room --window 1h --statistic sketch(celsius);time_weight(celsius);duration_in(celsius>-15)",
    )
    .ok();
    let csv = |line: &str| {
        user.run(&format!("query t {line} --format csv")).ok().lines().skip(1).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(csv("--field celsius --stat median,time_weight,integral"), "-18,-18.5,-266400");
    assert_eq!(csv("--field kwh --stat delta,num_resets,p95"), "7,1,8.399999999999999");
    assert_eq!(
        csv("--stat duration_in --filter celsius>-15 --every 2h"),
        "2025-03-01T00:00:00Z,1800 2025-03-01T04:00:00Z,0"
    );
    assert_eq!(csv("--sketch celsius --above -15,-19"), "-15,1,1,-12,-12 -19,3,3,-48,-48");
    assert_eq!(csv("--sketch celsius --quantile 1"), "1,-12,-12,-12");
    user.run("query t --stat duration_in").says(2, &["needs a condition"]);
    user.run("query t --sketch celsius").says(2, &["--quantile"]);

    assert_eq!(user.run("search t").ok(), "off\n");
    user.run("search t on").says(1, &["which windows match", "--confirm"]);
    user.run("search t on --confirm").ok();
    assert_eq!(user.run("search t").ok(), "on\n");
    assert_eq!(
        user.run("export t --field kwh --filter celsius>-15").ok(),
        "time,room,kwh\n2025-03-01T01:00:00.000000Z,a,9\n"
    );
}

#[test]
fn watch_prints_each_match_once_and_tells_silence_from_a_store_that_withholds() {
    let user = User::new();
    user.pipe(FREEZER, "import t - --tag room --window 1h").ok();
    let line = "watch t --when celsius>-15 --from 2025-01-01";
    let events = |text: String| Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let first = events(user.run(&format!("{line} --once")).ok());
    assert_eq!(
        [&first[0]["event"], &first[0]["time"], &first[0]["room"], &first[1]["event"]],
        ["match", "2025-03-01T01:00:00Z", "a", "current"]
    );
    assert_eq!((&first[0]["celsius"], first.len()), (&(-12).into(), 2));

    let proxy = Proxy::to(&user.store.owner.url);
    user.run("heartbeat t 1s").ok();
    let mut child = user.start(&format!("{line} --every 1s --store {}", proxy.url()));
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| events(line.unwrap()).remove(0));
    let mut wait_for = |event: &str| lines.find(|line| line["event"] == event || line["event"] == "match").unwrap();
    // Nobody signs the stream now, which is how a store that withholds newer heads looks.
    assert_eq!(wait_for("stale")["event"], "stale");
    user.run(&format!("{line} --once")).says(1, &["running already"]);
    user.run("heartbeat t 1h").ok();
    assert_eq!(wait_for("current")["event"], "current");
    proxy.cut();
    assert_eq!(wait_for("unreachable")["event"], "unreachable");
    user.pipe("time,room,celsius\n2025-03-01T00:10Z,a,-3\n2025-03-01T00:20Z,a,-30\n", "import t -").ok();
    proxy.resume();
    assert_eq!(wait_for("match")["celsius"], -3);
    assert_eq!(wait_for("current")["event"], "current");
    assert!(Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status().unwrap().success());
    Run::of(child).ok();
    assert_eq!(events(user.run(&format!("{line} --once")).ok()).len(), 1);

    user.pipe("time,room,celsius\n2025-03-02T00:00Z,a,-1\n", "import t -").ok();
    user.sql("DELETE FROM tc_t.chunks WHERE time >= '2025-03-02Z'");
    assert_eq!(user.run(&format!("{line} --once")).says(3, &["did not verify"]).out, "");
}
