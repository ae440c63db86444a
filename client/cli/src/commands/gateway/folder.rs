//! The gateway's folder: its passwords, its port, its locks, and whether its server runs.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, test_kill_process};
use timecrypt::Home;

use crate::error::{Error, Result};

pub const DATABASE: &str = "timecrypt";
/// The process that looks after a running server holds a lock on this file, which has its id.
pub const KEEPER: &str = "keeper.lock";
/// The root that clients verify the gateway by, unless it was given a certificate.
pub const ROOT: &str = "tls/root.crt";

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

    pub fn file(self) -> String {
        format!("{}.password", self.name())
    }
}

/// What the folder says of its server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Server {
    /// Since this second of the Unix epoch.
    Running(i64),
    Stopped,
    Died,
}

pub fn file_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("cannot use {}: {cause}", path.display()))
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|cause| file_error(path, cause))
}

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    /// By default it is `gateway` in the identity's folder.
    pub fn at(given: Option<&Path>) -> Result<Self> {
        absolute(
            &given.map_or_else(|| Home::default_folder().map(|home| home.join("gateway")), |path| Ok(path.into()))?,
        )
        .map(Self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    pub fn missing(&self) -> Error {
        Error::failed(format!("there is no gateway in {}", self.0.display()))
            .hint("Run `timecrypt gateway` to set one up.")
    }

    pub fn read_if_there(&self, name: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.join(name)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(|text| Some(text.trim().to_owned())).map_err(|cause| file_error(&self.join(name), cause)),
        }
    }

    pub fn read(&self, name: &str) -> Result<String> {
        self.read_if_there(name)?.ok_or_else(|| self.missing())
    }

    /// Replaces a file with one that only this user can read.
    pub fn write(&self, name: &str, line: &str) -> Result<PathBuf> {
        let path = self.join(name);
        let write = || {
            let parent = path.parent().unwrap_or(&self.0);
            DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
            let mut file = tempfile::NamedTempFile::new_in(parent)?;
            writeln!(file, "{line}")?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(parent)?.sync_all()
        };
        write().map_err(|cause| file_error(&path, cause)).map(|()| path)
    }

    /// A file to take a lock on.
    pub fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.join(name);
        File::options().write(true).create(true).truncate(false).open(&path).map_err(|cause| file_error(&path, cause))
    }

    /// Waits for a lock, which lasts until the result is dropped.
    pub fn locked(&self, name: &str) -> Result<File> {
        let failed = |cause| file_error(self.path(), cause);
        DirBuilder::new().recursive(true).mode(0o700).create(self.path()).map_err(failed)?;
        let file = self.lock_file(name)?;
        file.lock().map(|()| file).map_err(failed)
    }

    pub fn port(&self) -> Option<u16> {
        self.read("port").ok()?.parse().ok()
    }

    pub fn server(&self) -> Server {
        let Ok(text) = self.read("data/postmaster.pid") else { return Server::Stopped };
        let number = |line: usize| text.lines().nth(line)?.trim().parse::<i64>().ok();
        let process = number(0).and_then(|id| Pid::from_raw(id.try_into().ok()?));
        // A process that nobody has waited for keeps its id, but not its port.
        let listens = || {
            let address = (Ipv4Addr::LOCALHOST, u16::try_from(number(3)?).ok()?);
            let refusal = TcpStream::connect_timeout(&address.into(), Duration::from_secs(1)).err();
            Some(refusal.is_none_or(|cause| cause.kind() != io::ErrorKind::ConnectionRefused))
        };
        let is_alive = process.is_some_and(|id| test_kill_process(id) != Err(rustix::io::Errno::SRCH));
        number(2).filter(|_| is_alive && listens() == Some(true)).map_or(Server::Died, Server::Running)
    }

    /// The process that looks after the server.
    pub fn keeper(&self) -> Option<Pid> {
        let is_held = File::open(self.join(KEEPER)).ok()?.try_lock_shared().is_err();
        Pid::from_raw(self.read(KEEPER).ok().filter(|_| is_held)?.parse().ok()?)
    }
}
