//! A store, a gateway, plaintext tables and the folder of their clients.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use timecrypt_testkit::cluster::run;
use timecrypt_testkit::proxy::Proxy;
use timecrypt_testkit::variable;

use crate::server::{GATEWAY, STORE, Server, psql};
use crate::user::Run;

/// Each has a home of its name, and "test" as its password.
pub const ROLES: [&str; 5] = ["owner", "doctor", "nurse", "former", "device"];
/// Those that are in the cohort, each with a table `meter` of its own.
pub const MEMBERS: [&str; 3] = ["doctor", "nurse", "former"];
/// Those that own a table.
pub const OWNERS: [&str; 4] = ["owner", "doctor", "nurse", "former"];

/// A home knows a store by its host, port and database, so these never change. The name is not looked up:
/// each scene has a proxy on this port at a loopback address of its own.
pub const HOST: &str = "store.invalid";
pub const PORT: u16 = 9432;

pub struct Scene {
    _proxy: Proxy,
    pub address: Ipv4Addr,
    pub server: Server,
    pub folder: TempDir,
}

impl Scene {
    /// With nothing in it but roles and this version of the extensions.
    pub fn new(server: Server, version: &str) -> Self {
        server.create("metrics", STORE, version);
        server.create("gateway", GATEWAY, version);
        let role =
            |role| format!("CREATE ROLE {role} LOGIN PASSWORD 'test'; GRANT CREATE ON DATABASE metrics TO {role};");
        psql(&server.cluster.url(), ROLES.map(role).concat()).ok();
        let listen = |address| Some((address, TcpListener::bind((address, PORT)).ok()?));
        let free = (2..255).map(|last| Ipv4Addr::new(127, 0, 0, last)).find_map(listen);
        let (address, listener) = free.expect("the port is free at some loopback address");
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        Self { _proxy: Proxy::on(listener, &server.cluster.url()), address, server, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap().trim().to_owned()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Gives the folder to the server's user, and to no other.
    pub fn hand_over(&self) {
        let server = fs::metadata(variable("TIMECRYPT_TEST_STORE_FOLDER")).unwrap().uid();
        run(Command::new("chown").args(["-R", &server.to_string()]).arg(self.folder.path()));
        run(Command::new("chmod").args(["-R", "u+w,go="]).arg(self.folder.path()));
    }

    fn url_of(&self, role: &str) -> String {
        format!(
            "host={HOST} hostaddr={} port={PORT} dbname=metrics user={role} password=test sslmode=disable",
            self.address
        )
    }

    /// `timecrypt` with the words of `line`, in the home and the role `who`.
    pub fn command(&self, who: &str, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_timecrypt"));
        command.args(line.split_whitespace()).current_dir(self.folder.path());
        command.env("TIMECRYPT_HOME", self.path(who)).env("TIMECRYPT_STORE", self.url_of(who));
        command.env("TIMECRYPT_PASSPHRASE_FILE", self.path("passphrase"));
        command.env("TIMECRYPT_SECOND_STORE", self.server.url("second"));
        command
    }

    pub fn pipe(&self, who: &str, input: &str, line: &str) -> Run {
        Run::new(&mut self.command(who, line), input)
    }

    pub fn run(&self, who: &str, line: &str) -> Run {
        self.pipe(who, "", line)
    }

    /// `timecrypt store init` on a database.
    pub fn init(&self, database: &str) -> Run {
        Run::new(self.command("owner", "store init").env("TIMECRYPT_STORE", self.server.url(database)), "")
    }

    /// SQL on the store, in a role.
    pub fn store(&self, role: &str, script: &str) -> Run {
        psql(&self.server.url("metrics"), format!("SET ROLE {role};\n{script}"))
    }

    /// SQL on the gateway, in the role that is mapped.
    pub fn gateway(&self, script: &str) -> Run {
        psql(&self.server.url("gateway"), format!("SET ROLE owner; SET search_path = encrypted, public;\n{script}"))
    }

    /// SQL on the plaintext tables.
    #[track_caller]
    pub fn plain(&self, script: &str) -> String {
        psql(&self.server.url("postgres"), script).ok()
    }

    /// Adds the rows of a query to a plaintext table, and to the encrypted one of its name.
    #[track_caller]
    pub fn add(&self, who: &str, table: &str, rows: &str, flags: &str) {
        let csv = self.plain(&format!("COPY ({rows}) TO STDOUT (FORMAT csv, HEADER)"));
        self.plain(&load(table, &csv));
        self.pipe(who, &csv, &format!("import {table} - --exact {flags}")).ok();
    }

    /// Adds a member's reading for each of some days in March.
    #[track_caller]
    pub fn add_readings(&self, who: &str, first: u32, last: u32) {
        let rows = format!(
            "SELECT make_timestamptz(2025, 3, day, 12, 0, 0) AS time, (ascii('{who}') * day / 8.0)::float8 AS kwh
             FROM generate_series({first}, {last}) day"
        );
        self.add(who, "meter", &rows, "");
    }

    /// Adds sales, which are encrypted with the keys in the folder.
    #[track_caller]
    pub fn add_sales(&self, rows: &str) {
        let mut csv = format!("region,items,amount\n{rows}\n");
        self.plain(&load("sales", &csv));
        for (column, kind) in [("items", "integer"), ("amount", "numeric:2")] {
            let key = self.read(&format!("{column}.key"));
            csv = self.pipe("nobody", &csv, &format!("column encrypt {key} --column {column} --type {kind}")).ok();
        }
        self.store("owner", &load("shop.sales", &csv)).ok();
    }
}

/// A script that copies CSV into the columns that its header names.
pub fn load(table: &str, csv: &str) -> String {
    format!("COPY {table} ({}) FROM STDIN (FORMAT csv, HEADER);\n{csv}\\.\n", csv.lines().next().unwrap())
}
