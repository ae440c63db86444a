//! A database on the gateway cluster, set up for a store of its own.

use crate::{Database, Store, User, connect, variable};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tempfile::TempDir;
use timecrypt::admin;

/// A copy of a user's identity that the gateway's server can use.
pub fn home_for_server(user: &User) -> TempDir {
    let server = Path::new(&variable("TIMECRYPT_TEST_STORE_FOLDER")).metadata().unwrap().uid();
    let home = tempfile::tempdir_in("/tmp").unwrap();
    std::fs::copy(user.home().join("identity"), home.path().join("identity")).unwrap();
    for path in [home.path().join("identity"), home.path().to_owned()] {
        std::os::unix::fs::chown(path, Some(server), None).unwrap();
    }
    home
}

/// It has the server `store` and the encrypted schema `encrypted`, which is first on the path.
pub struct Gateway {
    pub database: Database,
    pub store: Store,
    /// An ordinary role, which is mapped to the store's owner.
    pub role: String,
    pub url: String,
    homes: Vec<TempDir>,
}

impl Gateway {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::within(Database::new("TIMECRYPT_TEST_GATEWAY"), Store::new())
    }

    pub fn within(database: Database, store: Store) -> Self {
        let settings = store.owner.address().settings();
        let server = settings.iter().filter(|(key, _)| ["host", "port", "dbname", "sslmode"].contains(&key.as_str()));
        let options: Vec<_> = server.map(|(key, value)| format!("{key} '{value}'")).collect();
        let sql = format!(
            "CREATE EXTENSION timescaledb; CREATE EXTENSION timecrypt_fdw;
             CREATE SERVER store FOREIGN DATA WRAPPER timecrypt_fdw OPTIONS ({});
             CREATE SCHEMA encrypted; GRANT ALL ON SCHEMA encrypted, public TO PUBLIC;
             SELECT timecrypt.encrypt_schema('encrypted', 'store');
             ALTER DATABASE {} SET search_path = encrypted, public",
            options.join(", "),
            database.name,
        );
        database.admin().batch_execute(&sql).unwrap();
        if !crate::has_caches() {
            database
                .admin()
                .batch_execute(&format!("ALTER DATABASE {} SET timecrypt.cache_size = 0", database.name))
                .unwrap();
        }
        let mut gateway = Self { database, store, role: String::new(), url: String::new(), homes: Vec::new() };
        (gateway.role, gateway.url) = gateway.add_role(&gateway.store.owner.on_new_machine());
        gateway
    }

    /// A new role that is mapped to `user`, and its URL.
    pub fn add_role(&mut self, user: &User) -> (String, String) {
        let (role, home) = (format!("user_{}", &admin::random_password().unwrap()[..12]), home_for_server(user));
        let (_, password) = user.address().settings().into_iter().find(|(key, _)| key == "password").unwrap();
        let sql = format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT USAGE ON FOREIGN SERVER store TO {role};
             GRANT CREATE ON DATABASE {} TO {role};
             CREATE USER MAPPING FOR {role} SERVER store OPTIONS (identity '{}', user '{}', password '{password}')",
            self.database.name,
            home.path().display(),
            user.role,
        );
        self.database.admin().batch_execute(&sql).unwrap();
        self.homes.push(home);
        (role.clone(), self.database.url_of(&role, "x"))
    }

    /// A new session of the ordinary role.
    pub fn sql(&self) -> postgres::Client {
        connect(&self.url)
    }
}
