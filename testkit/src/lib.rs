//! Databases, roles and identities on the servers that `scripts/test.sh` starts.

pub mod cluster;
pub mod gateway;
pub mod proxy;
pub mod tape;
mod wire;

pub use postgres;

use postgres::{NoTls, SimpleQueryMessage};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use tempfile::TempDir;
use timecrypt::{Client, Home, StoreAddress, admin};

/// A variable that `scripts/test.sh` sets.
pub fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run `make test`, or `scripts/test.sh cargo test …`"))
}

/// Whether this run's stores lack the extension.
pub fn is_stock() -> bool {
    ["stock", "shards"].contains(&variable("TIMECRYPT_TEST_KIND").as_str())
}

pub fn has_shards() -> bool {
    variable("TIMECRYPT_TEST_KIND") == "shards"
}

/// It takes nothing from the environment.
pub fn address(url: &str) -> StoreAddress {
    StoreAddress::parse_with(url, |_| None).unwrap()
}

/// A program of the private PostgreSQL, such as `psql`.
pub fn program(name: &str) -> PathBuf {
    Path::new(&variable("TIMECRYPT_TEST_BIN")).join(name)
}

pub fn connect(url: &str) -> postgres::Client {
    postgres::Client::connect(url, NoTls).unwrap()
}

/// Rows as PostgreSQL prints them, with `None` for NULL.
pub type TextRows = Vec<Vec<Option<String>>>;

/// Runs SQL over the simple protocol.
pub fn try_text_rows(connection: &mut postgres::Client, sql: &str) -> Result<TextRows, postgres::Error> {
    let row = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => Some((0..row.len()).map(|column| row.get(column).map(str::to_owned)).collect()),
        _ => None,
    };
    Ok(connection.simple_query(sql)?.iter().filter_map(row).collect())
}

pub fn text_rows(connection: &mut postgres::Client, sql: &str) -> TextRows {
    try_text_rows(connection, sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
}

/// The one value of a query, with NULL as empty.
pub fn text(connection: &mut postgres::Client, sql: &str) -> String {
    text_rows(connection, sql).remove(0).remove(0).unwrap_or_default()
}

/// A database that is dropped with this value.
pub struct Database {
    server: String,
    pub name: String,
}

impl Database {
    /// On the server whose superuser's URL is in the variable `server`.
    pub fn new(server: &str) -> Self {
        Self::at(variable(server))
    }

    /// On the server with this superuser's URL.
    pub fn at(server: String) -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _guard = ONE_AT_A_TIME.lock();
        let name = format!("test_{}", &admin::random_password().unwrap()[..12]);
        connect(&server).batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0")).unwrap();
        Self { server, name }
    }

    /// The superuser's URL.
    pub fn admin_url(&self) -> String {
        format!("{}/{}", self.server.rsplit_once('/').unwrap().0, self.name)
    }

    pub fn admin(&self) -> postgres::Client {
        connect(&self.admin_url())
    }

    /// The URL for another role.
    pub fn url_of(&self, role: &str, password: &str) -> String {
        format!("postgresql://{role}:{password}@{}", self.admin_url().rsplit_once('@').unwrap().1)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let Ok(mut server) = postgres::Client::connect(&self.server, NoTls) {
            let _ = server.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.name));
        }
    }
}

/// An identity with an ordinary role on the store.
pub struct User {
    pub role: String,
    pub url: String,
    home: TempDir,
}

impl User {
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn address(&self) -> StoreAddress {
        address(&self.url)
    }

    /// A client as a new process would have it.
    pub fn client(&self) -> Client {
        let client = Client::new(Home::open(self.home()).unwrap(), self.address());
        if !has_caches() {
            client.set_cache_size(0);
        }
        client
    }

    /// The same identity and role on a machine that has seen nothing and has no journal.
    pub fn on_new_machine(&self) -> Self {
        let home = tempfile::tempdir().unwrap();
        std::fs::copy(self.home().join("identity"), home.path().join("identity")).unwrap();
        Self { role: self.role.clone(), url: self.url.clone(), home }
    }

    /// Plain SQL on the store, in this role.
    pub fn sql(&self) -> postgres::Client {
        connect(&self.url)
    }
}

/// A store of its own for one test, with one user.
pub struct Store {
    pub database: Database,
    pub owner: User,
    pub is_community: bool,
    /// For a stock store: the URL of the ordinary role that owns the database, and has prepared it.
    pub keeper: Option<String>,
}

impl Store {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::within(Database::new("TIMECRYPT_TEST_STORE"))
    }

    /// On another server than [`Self::new`]'s, as oblivious queries need it.
    pub fn second() -> Self {
        Self::with_extension(Database::new("TIMECRYPT_TEST_GATEWAY"))
    }

    /// Of the kind that this run is for.
    pub fn within(database: Database) -> Self {
        if !is_stock() {
            return Self::with_extension(database);
        }
        let store = Self::stock(database);
        variable("TIMECRYPT_TEST_SHARDS").split_whitespace().for_each(|url| store.add_shard(url));
        store
    }

    pub fn with_extension(database: Database) -> Self {
        let is_community = admin::init(&address(&database.admin_url())).unwrap().community;
        Self { owner: add_user(&database), database, is_community, keeper: None }
    }

    pub fn stock(database: Database) -> Self {
        let keeper = add_user(&database);
        database.admin().batch_execute(&format!("ALTER DATABASE {} OWNER TO {}", database.name, keeper.role)).unwrap();
        database.admin().batch_execute(include_str!("time_bucket.sql")).unwrap();
        assert_eq!(admin::init(&keeper.address()).unwrap().pg_timecrypt, "");
        keeper.sql().batch_execute("UPDATE timecrypt.settings SET keep_garbage = '0'").unwrap();
        Self { owner: add_user(&database), database, is_community: false, keeper: Some(keeper.url) }
    }

    /// Moves nothing yet.
    pub fn add_shard(&self, url: &str) {
        admin::add_shard(&self.allow_shards(), &address(url)).unwrap();
    }

    /// Does what a host's administrator must, and gives the address of the role that can then add shards.
    pub fn allow_shards(&self) -> StoreAddress {
        let keeper = address(self.keeper.as_ref().unwrap());
        let allow = "CREATE EXTENSION IF NOT EXISTS postgres_fdw; GRANT USAGE ON FOREIGN DATA WRAPPER postgres_fdw TO";
        self.database.admin().batch_execute(&format!("{allow} {}", keeper.user())).unwrap();
        keeper
    }

    /// Moves the owner's tables to their shards.
    pub fn rebalance(&self) -> timecrypt::Result<()> {
        admin::rebalance(&self.owner.address(), |_| {})?;
        assert!(admin::rebalance(&address(self.keeper.as_ref().unwrap()), |_| {})?.is_empty());
        Ok(())
    }

    /// Waits until shards have deleted the dead records of the owner's tables, as other stores do at once.
    pub fn collect_garbage(&self) {
        let (mut sql, tables) =
            (self.owner.sql(), "FROM timecrypt.catalog t WHERE pg_has_role(timecrypt._owner(t), 'USAGE')");
        for schema in text_rows(&mut sql, &format!("SELECT schema_name {tables} AND timecrypt._is_stock()"))
            .into_iter()
            .flatten()
            .flatten()
        {
            cluster::wait_until("the garbage is collected", || {
                sql.batch_execute(&format!("SELECT timecrypt.collect_garbage(id) {tables}")).unwrap();
                text(&mut sql, &format!("SELECT count(*) FROM {schema}.garbage")) == "0"
            });
        }
    }

    /// Restores a dump of this kind of store into an empty database, as the manual says.
    pub fn restore(dump: &Path, into: &Database) {
        let around = |sql: &str| into.admin().batch_execute(if is_stock() { "" } else { sql }).unwrap();
        around("CREATE EXTENSION timescaledb; SELECT timescaledb_pre_restore()");
        cluster::run(std::process::Command::new(program("pg_restore")).args(["-d", &into.admin_url()]).arg(dump));
        around("SELECT timescaledb_post_restore()");
    }

    /// Another identity, with a role of its own.
    pub fn add_user(&self) -> User {
        add_user(&self.database)
    }
}

fn add_user(database: &Database) -> User {
    let (password, home) = (admin::random_password().unwrap(), tempfile::tempdir().unwrap());
    let role = format!("user_{}", &admin::random_password().unwrap()[..12]);
    admin::add_user(&StoreAddress::parse(&database.admin_url()).unwrap(), &role, &password).unwrap();
    Home::create(home.path()).unwrap();
    // TLS has tests of its own, and would hide the traffic from those that look at it.
    User { url: database.url_of(&role, &password) + "?sslmode=disable", role, home }
}

static HAS_CACHES: AtomicBool = AtomicBool::new(true);

/// Has all clients and gateways that are made from now on read everything anew, so that no figure is a warm one by accident.
pub fn turn_caches_off() {
    HAS_CACHES.store(false, Relaxed);
}

fn has_caches() -> bool {
    HAS_CACHES.load(Relaxed)
}
