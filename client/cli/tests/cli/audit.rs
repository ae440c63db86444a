//! `timecrypt audit`, `checkpoint`, `append-only` and `heartbeat`, and the age of answers.

use crate::user::{Run, User};
use serde_json::{Value, json};

fn with_rows() -> User {
    let user = User::new();
    let rows = "time,h,v\n2024-01-01T00:10Z,x,1\n2024-01-01T01:20Z,x,2\n2024-01-02T00:00Z,y,3\n";
    user.pipe(rows, "import t - --tag h --window 1h").ok();
    user
}

#[test]
fn an_audit_lists_grants_changes_and_faults() {
    let user = with_rows();
    let (auditor, owner) = (user.store.add_user(), user.run("whoami").ok());
    let third_party = |line: &str| {
        Run::new(user.command(line).env("TIMECRYPT_HOME", auditor.home()).env("TIMECRYPT_STORE", &auditor.url), "")
    };
    user.store.owner.client().table("t").unwrap().set_access(&auditor.role, timecrypt::Access::Read).unwrap();
    third_party(&format!("trust {owner}")).ok();
    third_party("checkpoint t").says(0, &["leaves out 3 later events"]);
    user.run("checkpoint t --output kept").says(0, &["covers 3 events"]);
    user.run("checkpoint t --output kept").says(1, &["cannot write kept"]);
    assert!(user.run("audit t --checkpoint kept").ok().ends_with("Z: none\nFaults: none\n"));

    let reader = user.store.add_user().client().home().public_key();
    user.run(&format!("view create {}", user.file("v.json", r#"{"name": "v", "table": "t"}"#))).ok();
    user.run(&format!("view grant v {reader}")).ok();
    user.run("delete t --where h=y").ok();
    let text = user.run("audit t --checkpoint kept").ok();
    let granted = format!("granted view \"v\" to {reader} (after the checkpoint)");
    for part in ["2 records, 2 of them recomputed", &granted, "correction: stream h=y from 2024-01-02T00:00:00Z to"] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert!(third_party("audit t --checkpoint kept").ok().contains("2 records, 0 of them recomputed"));

    user.sql("UPDATE tc_t.chunks SET v = rows WHERE time = '2024-01-01 01:00Z'");
    third_party("audit t").says(3, &["1 fault"]);
    let report: Value = serde_json::from_str(&user.run("audit t --format json").says(3, &["1 fault"]).out).unwrap();
    let what = "A chunk is not the one that its writer signed.";
    let fault = json!({"stream": "h=x", "from": "2024-01-01T01:00:00Z", "to": "2024-01-01T02:00:00Z", "what": what});
    assert_eq!((&report["faults"], &report["changes"][0]["signer"]), (&json!([fault]), &json!(owner.trim())));

    user.file("edited", user.read("kept").replace("events 3", "events 2"));
    user.run("audit t --checkpoint edited").says(2, &["edited", "not the one that was signed"]);
    user.run("audit t --checkpoint v.json").says(2, &["not a checkpoint"]);
    user.run("audit t --checkpoint absent").says(1, &["cannot read absent"]);
    user.run("tables drop t").ok();
    user.run("audit t").says(1, &["no table"]);
    user.run("audit t --checkpoint kept").says(3, &["is gone"]);
}

#[test]
fn append_only_must_be_confirmed_and_stays() {
    let user = with_rows();
    user.run("append-only t --after 7d").says(1, &["cannot be undone", "--confirm"]);
    user.run("append-only t --after 500ms --confirm").says(2, &["whole number"]);
    assert_eq!(user.run("append-only t").ok(), "off\n");
    user.run("append-only t --after 7d --confirm").ok();
    user.run("append-only t --after 8d --confirm").says(4, &["longer grace period"]);
    user.run("delete t --all").says(4, &["append-only after 7d"]);
    assert_eq!(user.run("append-only t").ok(), "7d\n");
    assert!(user.run("audit t").ok().contains("made the table append-only after 7d"));
}

#[test]
fn answers_say_their_age_and_can_be_held_to_one() {
    let user = with_rows();
    user.run("query t --max-age 1d").says(0, &["verified as of 2"]);
    assert_eq!(user.run("export t --max-age 1d").ok().lines().count(), 4);
    for command in ["query", "export"] {
        assert_eq!(user.run(&format!("{command} t --max-age 1ms")).says(1, &["older than", "last signed"]).out, "");
        user.run(&format!("{command} t --max-age soon")).says(2, &["--max-age"]);
    }
    for setting in ["10m", "off"] {
        user.run(&format!("heartbeat t {setting}")).ok();
        assert_eq!(user.run("heartbeat t").ok().trim(), setting);
    }
}
