//! A user with a store, an identity and a folder of their own.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use timecrypt_testkit::{Store, program};

pub struct User {
    pub store: Store,
    folder: TempDir,
}

/// A command that has ended.
pub struct Run {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl User {
    pub fn new() -> Self {
        let store = Store::new();
        // For plaintext tables.
        store.owner.sql().batch_execute("CREATE SCHEMA AUTHORIZATION current_user").unwrap();
        Self { store, folder: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in the folder where commands run, and returns its name.
    pub fn file<'a>(&self, name: &'a str, content: impl AsRef<[u8]>) -> &'a str {
        std::fs::write(self.path(name), content).unwrap();
        name
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// `timecrypt` with the words of `line`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_timecrypt"));
        command.args(line.split_whitespace()).current_dir(self.folder.path());
        command.env("TIMECRYPT_HOME", self.store.owner.home()).env("TIMECRYPT_STORE", &self.store.owner.url);
        command
    }

    pub fn start(&self, line: &str) -> Child {
        start(&mut self.command(line))
    }

    pub fn pipe(&self, input: impl AsRef<[u8]>, line: &str) -> Run {
        Run::new(&mut self.command(line), input)
    }

    pub fn run(&self, line: &str) -> Run {
        self.pipe("", line)
    }

    /// What `psql --csv` prints for a script, in this user's role.
    pub fn sql(&self, script: &str) -> String {
        let mut psql = Command::new(program("psql"));
        Run::new(psql.args(["-Xq", "--csv", "-vON_ERROR_STOP=1", &self.store.owner.url]), script).ok()
    }
}

fn start(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

impl Run {
    pub fn new(command: &mut Command, input: impl AsRef<[u8]>) -> Self {
        let mut child = start(command);
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref().to_vec());
        // A command that refuses its flags closes the pipe unread.
        std::thread::spawn(move || stdin.write_all(&input));
        Self::of(child)
    }

    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), out, err }
    }

    /// Checks the exit status, and that standard error has each of `mentions`.
    #[track_caller]
    pub fn says(&self, status: i32, mentions: &[&str]) -> &Self {
        assert_eq!(self.status, Some(status), "{}", self.err);
        for mention in mentions {
            assert!(self.err.contains(mention), "no {mention:?} in:\n{}", self.err);
        }
        self
    }

    /// The standard output of a command that succeeded.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.says(0, &[]).out.clone()
    }
}

/// Compares CSV below the header: numbers to nine digits, and everything else exactly.
#[track_caller]
pub fn assert_close(actual: &str, expected: &str) {
    assert!(expected.lines().count() > 1, "there is nothing to compare with");
    assert_eq!(actual.lines().count(), expected.lines().count());
    let close = |(a, b): (&str, &str)| match (a.parse::<f64>(), b.parse::<f64>()) {
        (Ok(a), Ok(b)) => (a - b).abs() <= 1e-9 * b.abs().max(1.0),
        _ => a == b,
    };
    for (actual, expected) in actual.lines().zip(expected.lines()).skip(1) {
        let (a, b) = (actual.split(','), expected.split(','));
        assert!(a.clone().count() == b.clone().count() && a.zip(b).all(close), "{actual} is not {expected}");
    }
}
