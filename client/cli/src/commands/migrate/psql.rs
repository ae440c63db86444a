//! Runs PostgreSQL's programs, which reach a source in every way that libpq can.

use std::io::{self, Read, Seek, Write};
use std::process::{Child, Command, Stdio};

use timecrypt::StoreAddress;

use crate::commands::gateway::with_tail;
use crate::error::{Error, Result};

/// Both servers must write a row as the same text. A policy that hides rows is an error, not a smaller table.
const SETTINGS: &str = "
    SET client_min_messages = warning; SET client_encoding = UTF8; SET TimeZone = UTC; SET DateStyle = 'ISO, MDY';
    SET IntervalStyle = postgres; SET extra_float_digits = 1; SET bytea_output = hex; SET lc_monetary = 'C';
    SET standard_conforming_strings = on; SET row_security = off; SET search_path = ''; SET statement_timeout = 0;\n";

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn file_error(cause: io::Error) -> Error {
    Error::failed(format!("cannot write a temporary file: {cause}"))
}

/// A program that is running, and where its errors go.
pub struct Running {
    child: Child,
    errors: std::fs::File,
    failure: String,
}

impl Running {
    /// `failure` is what to say if it fails.
    pub fn start(command: &mut Command, input: Stdio, failure: &str) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let start = || {
            let errors = tempfile::tempfile()?;
            let child = command.stdin(input).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn()?;
            Ok(Self { child, errors, failure: failure.to_owned() })
        };
        start().map_err(|cause: io::Error| {
            Error::failed(format!("cannot run {name}: {cause}")).hint("Put PostgreSQL's client programs on the PATH.")
        })
    }

    /// Gives the rest of its output.
    pub fn finish(mut self) -> Result<String> {
        let output =
            self.child.wait_with_output().map_err(|cause| Error::failed(format!("{}: {cause}", self.failure)))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let mut errors = Vec::new();
        let _ = self.errors.rewind().and_then(|()| self.errors.read_to_end(&mut errors));
        Err(with_tail(Error::failed(self.failure), &errors))
    }
}

pub enum Server {
    Source(String),
    Gateway(StoreAddress),
}

impl Server {
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let connection = match self {
            Self::Source(url) => url.clone(),
            Self::Gateway(address) => {
                // Those are meant for the source or the store.
                for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
                    command.env_remove(name);
                }
                let mut settings = address.settings();
                command.envs(
                    settings.extract_if(.., |(key, _)| key == "password").map(|(_, value)| ("PGPASSWORD", value)),
                );
                let quoted = |(key, value): &(String, String)| {
                    format!("{key}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"))
                };
                settings.iter().map(quoted).collect()
            }
        };
        command.arg(format!("--dbname={connection}"));
        command
    }

    fn psql(&self, input: Stdio) -> Result<Running> {
        let failure = if matches!(self, Self::Source(_)) {
            "cannot read the source"
        } else {
            "a statement failed on the gateway"
        };
        let flags = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1", "--file=-"];
        Running::start(self.command("psql").args(flags), input, failure)
    }

    fn start(&self, script: &str) -> Result<Running> {
        let write = || {
            let mut file = tempfile::tempfile()?;
            write!(file, "{SETTINGS}{script}")?;
            file.rewind().map(|()| file)
        };
        self.psql(write().map_err(file_error)?.into())
    }

    /// Runs a script of psql's, and gives what it prints.
    pub fn run(&self, script: &str) -> Result<String> {
        self.start(script)?.finish()
    }

    /// Runs `before`, which ends with a COPY of what `source` prints for `query`. `after` runs only if all of that came.
    pub fn copy(&self, (before, after): (&str, &str), source: &Self, query: &str) -> Result<()> {
        let (mut reader, mut writer) = (source.start(query)?, self.psql(Stdio::piped())?);
        let (Some(mut rows), Some(mut input)) = (reader.child.stdout.take(), writer.child.stdin.take()) else {
            unreachable!("both are pipes")
        };
        let sent = write!(input, "{SETTINGS}{before}").and_then(|()| io::copy(&mut rows, &mut input));
        drop(rows);
        let read = reader.finish();
        // A program that stops reading says why by itself.
        let _ = (sent.is_ok() && read.is_ok()).then(|| write!(input, "\\.\n{after}"));
        drop(input);
        let written = writer.finish();
        if sent.is_ok() { read.and(written) } else { written.and(read) }.map(drop)
    }
}
