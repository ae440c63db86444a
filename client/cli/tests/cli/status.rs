//! `timecrypt status`, and the audit that maintenance does by parts.

use serde_json::{Value, json};
use timecrypt::Timestamp;

use crate::user::{Run, User};

fn status(user: &User, code: i32) -> Value {
    serde_json::from_str(&user.run("status --format json").says(code, &[]).out).unwrap()
}

fn kinds(status: &Value) -> Vec<&str> {
    status["problems"].as_array().unwrap().iter().map(|problem| problem["kind"].as_str().unwrap()).collect()
}

#[test]
fn it_shows_each_table_and_what_needs_a_person() {
    let user = User::new();
    assert!(user.run("status").ok().contains("tables:  none"));
    user.pipe("time,host,n\n2025-01-01,hidden,1\n2025-01-02T03:04:05,other,2\n", "import t - --tag host").ok();
    let table = user.store.owner.client().table("t").unwrap();
    let live = table.live_writer(&table.columns(), timecrypt::LiveOptions::default()).unwrap();
    live.push(Timestamp::from_micros(0), &["hidden".into()], &[3.0.into()]).unwrap();
    live.close().unwrap();
    let first = status(&user, 0)["tables"][0].clone();
    assert_eq!((&first["newest_row"], &first["last_audit"]), (&json!("2025-01-02T03:04:05Z"), &Value::Null));
    assert_eq!(first["waiting_rows"].as_u64().unwrap() + first["waiting_records"].as_u64().unwrap(), 1);

    user.run("maintain --compact-all").ok();
    user.run("checkpoint t").ok();
    let kept = status(&user, 0)["tables"][0].clone();
    assert!(kept["last_audit"].is_string() && kept["last_checkpoint"].is_string(), "{kept}");
    assert_eq!((&kept["waiting_rows"], &kept["waiting_records"]), (&json!(0), &json!(0)));

    let writer = user.store.add_user().client().home().public_key();
    user.run(&format!("writer add t {writer} --lifetime 1s")).ok();
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(kinds(&status(&user, 1)), ["certificate"]);
    user.run(&format!("writer revoke t {writer}")).ok();

    // A failure stays until a person's audit has passed, even if the store has mended its ways.
    let flip = "UPDATE tc_t.chunks SET n = set_byte(n, 9, get_byte(n, 9) # 1)";
    user.sql(flip);
    user.run("export t").says(3, &[]);
    user.run("audit t").says(3, &[]);
    user.sql(flip);
    let failed = user.run("status --format prometheus");
    failed.says(3, &["table \"t\"", "timecrypt audit"]);
    assert!(
        failed.out.contains("timecrypt_failed_verifications_total{table=\"t\"} 2\n") && !failed.err.contains("hidden")
    );
    user.run("audit t").ok();
    assert_eq!(status(&user, 0)["tables"][0]["failed_verifications"], 2);

    let closed = Run::new(user.command("status --format json").env("TIMECRYPT_STORE", "host=/nonexistent"), "");
    assert_eq!(kinds(&serde_json::from_str(&closed.says(1, &["store: "]).out).unwrap()), ["unreachable"]);
    // A store cannot make a table go away unnoticed.
    user.sql("SELECT timecrypt.drop_table(timecrypt.table_id('t'))");
    assert_eq!(kinds(&status(&user, 3)), ["unverified"]);
}

#[test]
fn maintenance_finds_a_fault_that_no_query_has_met() {
    let user = User::new();
    user.pipe("time,n\n2025-01-01,1\n", "import t -").ok();
    user.sql("UPDATE tc_t.chunks SET n = set_byte(n, 9, get_byte(n, 9) # 1)");
    assert_eq!(kinds(&status(&user, 0)), [""; 0]);
    user.run("maintain").says(3, &["did not verify"]);
    assert_eq!(kinds(&status(&user, 3)), ["unverified"]);
}
