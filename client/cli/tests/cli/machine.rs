//! A machine with a copy of a user's identity, on which `timecrypt gateway` runs as the user that may run servers.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;

use tempfile::TempDir;
use timecrypt_testkit::gateway::home_for_server;
use timecrypt_testkit::program;

use crate::user::{Run, User};

/// Stops the gateway when it is dropped.
pub struct Machine {
    pub user: Rc<User>,
    pub home: TempDir,
}

impl Machine {
    pub fn new(user: impl Into<Rc<User>>) -> Self {
        let user = user.into();
        Self { home: home_for_server(&user.store.owner), user }
    }

    pub fn command(&self, flags: &str) -> Command {
        self.timecrypt(&format!("gateway {flags}"))
    }

    pub fn program(&self, name: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(name);
        command.current_dir(self.home.path()).uid(self.home.path().metadata().unwrap().uid());
        command.env("HOME", self.home.path());
        command
    }

    pub fn timecrypt(&self, line: &str) -> Command {
        let mut command = self.program(program("timecrypt"));
        command.args(line.split_whitespace());
        command.env("TIMECRYPT_HOME", self.home.path()).env("TIMECRYPT_STORE", &self.user.store.owner.url);
        // Meant for the store, and must not lead the gateway's own programs astray.
        command.env("PGDATABASE", "nowhere");
        command
    }

    pub fn run(&self, flags: &str) -> Run {
        Run::new(&mut self.command(flags), "")
    }

    /// Writes a file of the home, as its owner.
    pub fn write(&self, name: &str, text: &str) {
        let script = format!("umask 077; mkdir -p $(dirname {name}); cat > {name}");
        Run::new(self.program("sh").args(["-c", &script]), text).ok();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.home.path().join(name)).unwrap()
    }

    /// Runs a script in psql, which prints rows alone.
    pub fn sql(&self, url: &str, script: &str) -> Run {
        Run::new(self.program(program("psql")).args(["-XAtqw", "-vON_ERROR_STOP=1", url.trim()]), script)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.run("--stop");
    }
}
