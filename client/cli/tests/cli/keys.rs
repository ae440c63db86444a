//! What the commands for rotating, recovering and erasing refuse and say. The manual's page runs the usual way.

use crate::user::{Run, User};

const ROWS: &str = "time,patient,bpm\n2025-01-01 08:00,p1,60\n2025-01-01 09:00,p1,62\n2025-01-01 08:00,p2,70\n";

#[test]
fn a_guarded_identity_stays_guarded_through_a_rotation_and_a_recovery() {
    let user = User::new();
    user.file("secret", "sesame\n");
    let run = |home: &str, line: &str| {
        Run::new(user.command(line).env("TIMECRYPT_HOME", home).env("TIMECRYPT_PASSPHRASE_FILE", "secret"), ROWS)
    };
    let first = run("old", "keygen --passphrase").says(0, &["move old/recovery-key off this machine"]).ok();
    run("old", "import heart - --tag patient").ok();
    let second = run("old", "identity rotate").says(0, &["heart: is under the new key", "still in the home"]).ok();
    assert!(
        second != first && second == run("old", "whoami").ok() && second == run("old", "identity rotate --resume").ok()
    );

    run("new", "identity recover old/identity").says(1, &["not a recovery key"]);
    user.run("identity recover old/recovery-key").says(1, &["passphrase"]);
    run("new", "identity recover old/recovery-key --new-recovery-file next").ok();
    for file in ["old/identity", "old/recovery-key", "new/identity"] {
        assert!(!user.read(file).contains("PRIVATE"), "{file}");
    }
    assert_eq!(run("new", "export heart").ok().lines().count(), 4);
    run("old", "export heart").says(4, &["has been replaced"]);
    run("old", "identity rotate").says(1, &["replaced already", "identity recover"]);
    run("old", "identity recover old/recovery-key").says(4, &["has been replaced by another"]);
    user.run("identity recover next").says(1, &["holds another identity"]);
    run("new", "identity recovery-key more").says(1, &["has a recovery key already"]);
}

#[test]
fn a_rotation_with_the_store_out_of_reach_changes_nothing() {
    let user = User::new();
    let key = user.run("whoami").ok();
    user.run("identity rotate --store host=/nowhere").says(1, &["store"]);
    assert_eq!(user.run("whoami").ok(), key);
}

#[test]
fn erasing_is_asked_for_in_so_many_words() {
    let user = User::new();
    user.pipe(ROWS, "import heart - --tag patient --window 1h").ok();
    user.run("erase heart --where patient=p1 --yes").says(2, &["not erasable", "timecrypt erasable"]);
    user.pipe(ROWS, "import heart - --erasable").says(1, &["not erasable"]);
    user.run("erasable heart").says(0, &["back up", "no erasure reaches"]);
    user.run("erase heart --yes").says(2, &["no rows are chosen"]);
    user.pipe("yes\n", "erase heart --where patient=p1").says(1, &["1 stream of", "--yes"]);
    assert_eq!(user.run("export heart").ok().lines().count(), 4);

    let run = user.run("erase heart --where patient=p1 --before 2025-01-01T09:30 --yes");
    user.file("receipt", run.says(0, &["erased 1 row of 1 stream", "only before 2025-01-01T09:00"]).ok());
    assert_eq!(user.run("receipt receipt").ok(), user.run("whoami").ok());
    user.file("receipt", user.read("receipt").replace("p1", "p2"));
    user.run("receipt receipt").says(2, &["not the one that was signed"]);
    user.pipe(ROWS, "import heart -").says(1, &["are erased"]);
    assert_eq!(user.run("export heart").ok().lines().count(), 3);
}
