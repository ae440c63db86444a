//! The installed programs of the gateway's PostgreSQL.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::{Error, Result};

/// The folder of `initdb`, `pg_ctl` and `psql`.
pub struct Programs(PathBuf);

fn ask(program: impl AsRef<OsStr>, flag: &str) -> Option<String> {
    let output = Command::new(program).arg(flag).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn has_wrapper(bindir: &Path) -> bool {
    let libraries = ask(bindir.join("pg_config"), "--pkglibdir").map_or_else(|| bindir.join("../lib"), PathBuf::from);
    ["so", "dylib"].iter().any(|ending| libraries.join("timecrypt_fdw").with_extension(ending).exists())
}

/// Whether the server prints something like "postgres (PostgreSQL) 15.4".
fn has_version(bindir: &Path, major: &str) -> bool {
    let version = ask(bindir.join("postgres"), "--version").unwrap_or_default();
    version.split(' ').nth(2).and_then(|number| number.split(|c: char| !c.is_ascii_digit()).next()) == Some(major)
}

/// Beside this program, where `pg_config` points, and where Debian keeps each version.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let own = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let configured = ask(std::env::var_os("PG_CONFIG").unwrap_or_else(|| "pg_config".into()), "--bindir");
    let versions = Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten();
    let mut debian: Vec<_> = versions.map(|version| version.path().join("bin")).collect();
    debian.sort();
    own.into_iter().chain(configured.map(PathBuf::from)).chain(debian.into_iter().rev())
}

impl Programs {
    /// A cluster that exists needs its `major` version.
    pub fn find(given: Option<&Path>, major: Option<&str>) -> Result<Self> {
        let has_server = |bindir: &Path| bindir.join("initdb").exists();
        if let Some(bindir) = given {
            let missing = || Error::usage(format!("there is no initdb in {}", bindir.display()));
            return has_server(bindir).then(|| Self(bindir.to_owned())).ok_or_else(missing);
        }
        let fits = |bindir: &PathBuf| {
            has_server(bindir) && has_wrapper(bindir) && major.is_none_or(|major| has_version(bindir, major))
        };
        candidates().find(fits).map(Self).ok_or_else(|| {
            let version = major.map(|major| format!(" {major}")).unwrap_or_default();
            Error::failed(format!("found no PostgreSQL{version} that has timecrypt_fdw"))
                .hint("Install the package timecrypt-gateway or run `make install`, or name the folder of initdb with --bindir.")
        })
    }

    /// The `PG*` variables are meant for the store, and so are not passed on. Nor are Rust's, with which
    /// pgrx would add a backtrace to SQL errors.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.join(name));
        for (variable, _) in std::env::vars_os() {
            let name = variable.as_encoded_bytes();
            if name.starts_with(b"PG") || name.starts_with(b"RUST_") || name == b"TIMECRYPT_STORE" {
                command.env_remove(variable);
            }
        }
        command
    }
}

/// Feeds `input` to a program. Gives what it prints, and an error holds the end of what it said.
pub fn run(command: &mut Command, input: &str) -> Result<String> {
    let name = Path::new(command.get_program()).display().to_string();
    let failed = |cause| Error::failed(format!("cannot run {name}: {cause}"));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(failed)?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A program that stops reading says why by itself.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output().map_err(failed)
    })?;
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    } else {
        Err(with_tail(Error::failed(format!("{name} failed")), &output.stderr))
    }
}

pub fn with_tail(error: Error, text: &[u8]) -> Error {
    let text = String::from_utf8_lossy(text);
    text.lines().skip(text.lines().count().saturating_sub(5)).fold(error, Error::detail)
}
