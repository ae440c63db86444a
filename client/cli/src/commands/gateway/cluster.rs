//! The gateway's PostgreSQL: the installed programs, and a cluster on loopback with its passwords, port and log.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use timecrypt::admin;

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
                .hint("Install it with `make install`, or name the folder of initdb with --bindir.")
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

/// Feeds `input` to a program. An error holds the end of what it said.
pub fn run(command: &mut Command, input: &str) -> Result<()> {
    let name = Path::new(command.get_program()).display().to_string();
    let failed = |cause| Error::failed(format!("cannot run {name}: {cause}"));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().map_err(failed)?;
    // A program that stops reading says why by itself.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output().map_err(failed)?;
    if output.status.success() {
        Ok(())
    } else {
        Err(with_tail(Error::failed(format!("{name} failed")), &output.stderr))
    }
}

pub fn with_tail(error: Error, text: &[u8]) -> Error {
    let text = String::from_utf8_lossy(text);
    text.lines().skip(text.lines().count().saturating_sub(5)).fold(error, Error::detail)
}

pub const DATABASE: &str = "timecrypt";
const DEFAULT_PORT: u16 = 7432;

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
timezone = 'UTC'
shared_preload_libraries = 'timescaledb, timecrypt_fdw'
max_worker_processes = 32
timescaledb.telemetry_level = off
# A statement that fails may hold values.
log_min_error_statement = panic
";

/// The roles that a gateway starts with.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Login {
    /// Creates, writes and reads tables
    Gateway,
    /// Reads them, as a dashboard does
    Reader,
    /// The superuser
    Postgres,
}

impl Login {
    pub fn name(self) -> &'static str {
        ["gateway", "reader", "postgres"][self as usize]
    }

    fn file(self) -> String {
        format!("{}.password", self.name())
    }
}

fn file_error(path: &Path, cause: io::Error) -> Error {
    Error::failed(format!("cannot use {}: {cause}", path.display()))
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|cause| file_error(path, cause))
}

fn read(folder: &Path, name: &str) -> Result<String> {
    let path = folder.join(name);
    fs::read_to_string(&path).map(|text| text.trim().to_owned()).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::failed(format!("there is no gateway in {}", folder.display()))
            .hint("Run `timecrypt gateway` to set one up."),
        _ => file_error(&path, cause),
    })
}

pub fn url(folder: &Path, login: Login) -> Result<String> {
    let (password, port) = (read(folder, &login.file())?, read(folder, "port")?);
    Ok(format!("postgresql://{}:{password}@127.0.0.1:{port}/{DATABASE}", login.name()))
}

/// The port that was bound, which for 0 is the system's choice.
fn try_port(port: u16) -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.local_addr()?.port())
}

pub struct Cluster {
    folder: PathBuf,
    programs: Programs,
}

impl Cluster {
    pub fn at(folder: PathBuf, bindir: Option<&Path>) -> Result<Self> {
        Ok(Self { programs: Programs::find(bindir, read(&folder, "data/PG_VERSION").ok().as_deref())?, folder })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    pub fn port(&self) -> Option<u16> {
        read(&self.folder, "port").ok()?.parse().ok()
    }

    pub fn password(&self, login: Login) -> Result<String> {
        read(&self.folder, &login.file())
    }

    /// Replaces a file with one that only this user can read.
    pub fn write(&self, name: &str, line: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            writeln!(file, "{line}")?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            fs::File::open(&self.folder)?.sync_all()
        };
        write().map_err(|cause| file_error(&path, cause)).map(|()| path)
    }

    /// Does nothing if the cluster exists. It gets its name last, so an interrupted attempt leaves none.
    pub fn create(&self) -> Result<()> {
        let (data, failed) = (self.folder.join("data"), |cause| file_error(&self.folder, cause));
        if data.join("PG_VERSION").exists() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).map_err(failed)?;
        for login in [Login::Gateway, Login::Reader, Login::Postgres] {
            self.write(&login.file(), &admin::random_password()?)?;
        }
        let draft = tempfile::tempdir_in(&self.folder).map_err(failed)?;
        let mut initdb = self.programs.command("initdb");
        initdb.args(["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C.UTF-8"]);
        initdb.arg("--pwfile").arg(self.folder.join(Login::Postgres.file())).arg(draft.path().join("data"));
        run(&mut initdb, "")?;
        let settings = fs::File::options().append(true).open(draft.path().join("data/postgresql.conf"));
        settings
            .and_then(|mut file| file.write_all(SETTINGS.as_bytes()).and_then(|()| file.sync_all()))
            .map_err(failed)?;
        fs::rename(draft.path().join("data"), data)
            .and_then(|()| fs::File::open(&self.folder)?.sync_all())
            .map_err(failed)
    }

    fn pg_ctl(&self, action: &str) -> Command {
        let mut command = self.programs.command("pg_ctl");
        command.args([action, "--silent", "--pgdata"]).arg(self.folder.join("data"));
        command
    }

    pub fn is_running(&self) -> bool {
        run(&mut self.pg_ctl("status"), "").is_ok()
    }

    /// Of a server that is not running.
    pub fn has_crashed(&self) -> bool {
        self.folder.join("data/postmaster.pid").exists()
    }

    /// An error with the end of the server's log.
    pub fn failure(&self, message: &str) -> Error {
        with_tail(Error::failed(message), &fs::read(self.log()).unwrap_or_default())
    }

    pub fn start(&self, port: Option<u16>) -> Result<()> {
        let wanted = port.filter(|&port| port != 0).or(self.port()).or(port).unwrap_or(DEFAULT_PORT);
        let port = try_port(wanted).or_else(|cause| if port == Some(0) { try_port(0) } else { Err(cause) });
        let port = port.map_err(|cause| {
            Error::failed(format!("cannot listen on port {wanted}: {cause}")).hint("Choose another with --port.")
        })?;
        self.write("port", &port.to_string())?;
        run(self.pg_ctl("start").args(["-o", &format!("-p {port}"), "--log"]).arg(self.log()), "").map_err(|_| {
            self.failure("the gateway's server did not start")
                .hint("Its PostgreSQL needs the extensions timescaledb and timecrypt_fdw.")
        })
    }

    pub fn stop(&self) -> Result<()> {
        if self.is_running() { run(self.pg_ctl("stop").arg("--mode=fast"), "") } else { Ok(()) }
    }

    /// Runs a script of psql's.
    pub fn run(&self, login: Login, database: &str, script: &str) -> Result<()> {
        let mut psql = self.programs.command("psql");
        psql.args(["--no-psqlrc", "--no-password", "--quiet", "--set=ON_ERROR_STOP=1", "--set=SHOW_CONTEXT=never"]);
        psql.args(["--host=127.0.0.1", "--port", &read(&self.folder, "port")?, database, login.name()]);
        psql.env("PGPASSWORD", self.password(login)?).env("PGCLIENTENCODING", "UTF8");
        // The database's owner must not choose what a superuser's names mean.
        run(psql.env("PGOPTIONS", "-c search_path=pg_catalog,pg_temp -c client_min_messages=error"), script)
    }
}
