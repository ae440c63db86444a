//! The gateway's PostgreSQL: making it, whom it lets in, starting and stopping it, and running SQL there.

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::Command;

use serde::de::DeserializeOwned;
use timecrypt::admin;

use super::folder::{DATABASE, Folder, Login, file_error};
use super::programs::{Programs, run, with_tail};
use super::settings::Settings;
use super::tls;
use crate::error::{Error, Result};

const DEFAULT_PORT: u16 = 7432;
/// Its members log in with a certificate.
pub const CERTIFIED: &str = "timecrypt_certified";

const DEFAULTS: &str = "
unix_socket_directories = ''
timezone = 'UTC'
shared_preload_libraries = 'timescaledb, timecrypt_fdw'
max_worker_processes = 32
timescaledb.telemetry_level = off
# A statement that fails may hold values.
log_min_error_statement = panic
";
const INCLUDE: &str = "include 'gateway.conf'";

/// The database's owner must not choose what a superuser's scripts mean.
const PINNED: &str = "-c search_path=pg_catalog,pg_temp -c client_min_messages=error -c statement_timeout=0 -c role=none \
    -c standard_conforming_strings=on -c quote_all_identifiers=off -c array_nulls=on -c transform_null_equals=off \
    -c default_transaction_read_only=off -c default_transaction_isolation=read\\ committed \
    -c datestyle=iso -c intervalstyle=postgres -c extra_float_digits=3";

/// These programs see to the turn themselves, and tell faults apart by their words.
const AS_KEEPER: &str = " -c timecrypt.takes_turns=off -c lc_messages=C";

/// A balancer on this machine makes every client look local, so loopback needs TLS too.
const RULES: &str = "
hostssl all       postgres 127.0.0.1/32 scram-sha-256
hostssl all       postgres all          reject
hostssl timecrypt all      all          scram-sha-256
hostnossl all     all      all          reject";

pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The port that was bound, which for 0 is the system's choice.
fn try_port(host: &str, port: u16) -> io::Result<u16> {
    Ok(TcpListener::bind((if host == "*" { "0.0.0.0" } else { host }, port))?.local_addr()?.port())
}

pub struct Cluster {
    pub folder: Folder,
    programs: Programs,
    /// Whether the server logs to this program's standard error, and not to its file.
    pub logs_here: bool,
}

impl Cluster {
    pub fn at(folder: &Folder, settings: &Settings) -> Result<Self> {
        let programs = Programs::find(settings.bindir.as_deref(), folder.read("data/PG_VERSION").ok().as_deref())?;
        Ok(Self { folder: folder.clone(), programs, logs_here: false })
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    fn append_to_configuration(data: &std::path::Path, text: &str) -> io::Result<()> {
        let mut file = fs::File::options().append(true).open(data.join("postgresql.conf"))?;
        writeln!(file, "\n{text}").and_then(|()| file.sync_all())
    }

    /// Does nothing if the cluster exists. It gets its name last, so an interrupted attempt leaves none.
    pub fn create(&self) -> Result<()> {
        let (folder, failed) = (&self.folder, |cause| file_error(self.folder.path(), cause));
        if folder.join("data/PG_VERSION").exists() {
            return Ok(());
        }
        for login in [Login::Gateway, Login::Reader, Login::Postgres] {
            folder.write(&login.file(), &admin::random_password()?)?;
        }
        let draft = tempfile::tempdir_in(folder.path()).map_err(failed)?;
        let (data, mut initdb) = (draft.path().join("data"), self.programs.command("initdb"));
        initdb.args(["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C.UTF-8"]);
        run(initdb.arg("--pwfile").arg(folder.join(Login::Postgres.file())).arg(&data), "")?;
        Self::append_to_configuration(&data, DEFAULTS)
            .and_then(|()| fs::rename(&data, folder.join("data")))
            .and_then(|()| fs::File::open(folder.path())?.sync_all())
            .map_err(failed)
    }

    /// Writes the settings for PostgreSQL. Those that decide who gets in come last, and so count.
    fn configure(&self, settings: &Settings) -> Result<()> {
        let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let mut lines: Vec<_> = settings.postgresql.iter().map(|(name, value)| (name.as_str(), text(value))).collect();
        let addresses = match settings.listen.as_deref() {
            Some(all @ ("*" | "0.0.0.0")) => all.to_owned(),
            Some("::") => "*".to_owned(),
            Some("127.0.0.1") | None => "127.0.0.1".to_owned(),
            Some(one) => format!("127.0.0.1,{one}"),
        };
        lines.extend([("listen_addresses", addresses), ("timecrypt.takes_turns", "on".into())]);
        if settings.listen.is_some() {
            tls::renew(&self.folder, settings)?;
            let certified = settings.client_ca.as_ref().map(|_| format!("hostssl timecrypt +{CERTIFIED} all cert"));
            let rules = self.folder.write("data/gateway_hba.conf", &(certified.unwrap_or_default() + RULES))?;
            let [certificate, key] = tls::files(&self.folder, settings);
            let files = [("hba_file", rules), ("ssl_cert_file", certificate), ("ssl_key_file", key)].into_iter();
            let files = files.chain(settings.client_ca.clone().map(|file| ("ssl_ca_file", file)));
            lines.extend(files.map(|(name, file)| (name, file.display().to_string())).chain([("ssl", "on".into())]));
        }
        let line = |(name, value): &(&str, String)| format!("{name} = {}\n", &literal(value)[1..].replace('\n', r"\n"));
        let text =
            "# Written at each start, from gateway.toml.\n".to_owned() + &lines.iter().map(line).collect::<String>();
        self.folder.write("data/gateway.conf", &text)?;
        if !self.folder.read("data/postgresql.conf")?.contains(INCLUDE) {
            let data = self.folder.join("data");
            Self::append_to_configuration(&data, INCLUDE).map_err(|cause| file_error(&data, cause))?;
        }
        Ok(())
    }

    fn pg_ctl(&self, action: &str) -> Command {
        let mut command = self.programs.command("pg_ctl");
        command.args([action, "--silent", "--pgdata"]).arg(self.folder.join("data"));
        command
    }

    /// An error with the end of the server's log.
    pub fn failure(&self, message: &str) -> Error {
        let log = fs::read(self.log()).ok().filter(|_| !self.logs_here);
        with_tail(Error::failed(message), &log.unwrap_or_default())
    }

    /// With `takes_any_port`, a free one stands in for one that is taken.
    pub fn start(&self, settings: &Settings, takes_any_port: bool) -> Result<()> {
        let host = settings.listen.clone().unwrap_or(Ipv4Addr::LOCALHOST.to_string());
        let wanted = settings.port.or(self.folder.port()).unwrap_or(if takes_any_port { 0 } else { DEFAULT_PORT });
        let port =
            try_port(&host, wanted).or_else(|cause| if takes_any_port { try_port(&host, 0) } else { Err(cause) });
        let port = port.map_err(|cause| {
            Error::failed(format!("cannot listen on {host}, port {wanted}: {cause}"))
                .hint("Choose another with --listen or --port.")
        })?;
        self.configure(settings)?;
        self.folder.write("port", &port.to_string())?;
        let mut start = self.pg_ctl("start");
        start.args(["-o", &format!("-p {port}")]);
        let is_started = match self.logs_here {
            true => start.stdout(io::stderr()).status().is_ok_and(|status| status.success()),
            false => run(start.arg("--log").arg(self.log()), "").is_ok(),
        };
        is_started.then_some(()).ok_or_else(|| {
            self.failure("the gateway's server did not start")
                .hint("Check gateway.toml, and that its PostgreSQL has the extensions timescaledb and timecrypt_fdw.")
        })
    }

    pub fn reload(&self) -> Result<()> {
        run(&mut self.pg_ctl("reload"), "").map(drop)
    }

    pub fn stop(&self) -> Result<()> {
        let is_running = || run(&mut self.pg_ctl("status"), "").is_ok();
        // Another process may be stopping it too.
        let stopped = run(self.pg_ctl("stop").arg("--mode=fast"), "").map(drop);
        stopped.or_else(|error| if is_running() { Err(error) } else { Ok(()) })
    }

    /// One of PostgreSQL's clients, set up to reach the server.
    pub fn client(&self, program: &str, login: Login, database: &str) -> Result<Command> {
        let mut command = self.programs.command(program);
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.folder.read("port")?).env("PGDATABASE", database);
        command.env("PGUSER", login.name()).env("PGPASSWORD", self.folder.read(&login.file())?);
        // The files in ~/.postgresql are meant for the store. SCRAM proves the server.
        command.env("PGSSLROOTCERT", "/nonexistent").env("PGSSLCERT", "/nonexistent");
        command.env("PGOPTIONS", PINNED.to_owned() + if matches!(login, Login::Postgres) { AS_KEEPER } else { "" });
        command.env("PGCLIENTENCODING", "UTF8").env("PGCONNECT_TIMEOUT", "10");
        Ok(command)
    }

    /// Runs a script of psql's, and gives its rows without headings.
    pub fn run(&self, login: Login, database: &str, script: &str) -> Result<String> {
        let mut psql = self.client("psql", login, database)?;
        psql.args(["--no-psqlrc", "--no-password", "--quiet", "--set=ON_ERROR_STOP=1", "--set=SHOW_CONTEXT=never"]);
        run(psql.args(["--no-align", "--tuples-only", "--set=VERBOSITY=terse"]), script)
    }

    /// Likewise as the superuser, in the gateway's database.
    pub fn administer(&self, script: &str) -> Result<String> {
        self.run(Login::Postgres, DATABASE, script)
    }

    /// Runs `script`, and then gives the value of `expression`.
    pub fn ask<T: DeserializeOwned>(&self, script: &str, expression: &str, sequel: &str) -> Result<T> {
        let rows = self.administer(&format!("{script}\nSELECT coalesce(to_jsonb({expression}), 'null');\n{sequel}"))?;
        serde_json::from_str(rows.lines().last().unwrap_or_default())
            .map_err(|cause| Error::failed(format!("cannot read the answer of the gateway's server: {cause}")))
    }
}
