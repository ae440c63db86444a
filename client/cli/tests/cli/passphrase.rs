//! Identities with a passphrase.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::user::Run;

const PROGRAM: &str = env!("CARGO_BIN_EXE_timecrypt");

/// Runs in a session of its own, which has no terminal to ask on.
fn run(folder: &Path, file: &str, line: &str) -> Run {
    let mut command = Command::new("setsid");
    command.args(["--wait", PROGRAM]).args(line.split(' ')).current_dir(folder);
    Run::new(command.env("TIMECRYPT_HOME", "home").env("TIMECRYPT_PASSPHRASE_FILE", file), "")
}

/// Types each of `answers` at a prompt, and gives all that the terminal showed.
fn on_terminal(folder: &Path, line: &str, answers: &[&str]) -> String {
    let mut script = Command::new("script");
    script.args(["-qec", &format!("'{PROGRAM}' {line}"), "/dev/null"]).current_dir(folder);
    script.env("TIMECRYPT_HOME", "home").env_remove("TIMECRYPT_PASSPHRASE_FILE");
    let mut child = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keyboard, mut screen, mut shown) =
        (child.stdin.take().unwrap(), child.stdout.take().unwrap(), String::new());
    for (count, answer) in answers.iter().enumerate() {
        while shown.matches(": ").count() <= count {
            let mut byte = [0];
            screen.read_exact(&mut byte).expect(&shown);
            shown.push(byte[0].into());
        }
        writeln!(keyboard, "{answer}").unwrap();
    }
    screen.read_to_string(&mut shown).unwrap();
    child.wait().unwrap();
    shown
}

#[test]
fn a_passphrase_is_set_changed_and_removed() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, files) = (folder.path(), [("first", "one two\n"), ("second", "three"), ("empty", "\n")]);
    files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
    let is_plain = || std::fs::read_to_string(folder.join("home/identity")).unwrap().contains("PRIVATE KEY");

    run(folder, "", "keygen --passphrase").says(2, &["no terminal", "TIMECRYPT_PASSPHRASE_FILE"]);
    run(folder, "empty", "keygen --passphrase").says(2, &["is empty"]);
    let key = run(folder, "first", "keygen --passphrase").ok();
    assert!(!is_plain());
    run(folder, "", "whoami").says(1, &["no terminal", "TIMECRYPT_PASSPHRASE_FILE"]);
    run(folder, "first", "passphrase --new-file second").ok();
    run(folder, "first", "whoami").says(1, &["the passphrase is wrong"]);
    run(folder, "second", "passphrase --remove").ok();
    assert!(is_plain());
    assert_eq!(run(folder, "", "whoami").ok(), key);
}

#[test]
fn a_terminal_asks_without_echo() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    assert!(on_terminal(folder, "keygen --passphrase", &["sesame", "sesami"]).contains("differ"));
    let made = on_terminal(folder, "keygen --passphrase", &["sesame", "sesame"]);
    let opened = on_terminal(folder, "whoami", &["sesame"]);
    let key = opened.lines().last().unwrap();
    assert!(key.starts_with("timecrypt1") && made.contains(key), "{made}{opened}");
    assert!(!made.contains("sesame") && !opened.contains("sesame"), "{made}{opened}");
}
