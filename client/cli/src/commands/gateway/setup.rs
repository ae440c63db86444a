//! The gateway's roles, server, mappings and schema. Each step can be run again.

use std::path::Path;

use timecrypt::StoreAddress;

use super::cluster::{self, Cluster, DATABASE, Login};
use crate::error::{Error, Result};

/// The version of this set-up. The file is written last.
const MARKER: (&str, u32) = ("version", 2);

pub fn is_done(cluster: &Cluster) -> bool {
    [MARKER.0, "data/PG_VERSION"].iter().all(|name| cluster.folder().join(name).exists())
}

fn version(folder: &Path) -> Option<u32> {
    Some(std::fs::read_to_string(folder.join(MARKER.0)).ok()?.trim().parse().unwrap_or(u32::MAX))
}

/// Refuses a folder that a later release has set up.
pub fn check_version(folder: &Path) -> Result<()> {
    match version(folder) {
        Some(version) if version > MARKER.1 => {
            Err(Error::failed(format!("the gateway in {} has a newer format", folder.display()))
                .hint("Upgrade timecrypt."))
        }
        _ => Ok(()),
    }
}

/// Leaves one way to keep a time series in plaintext, lets a migration pass over triggers, and has tables that
/// other clients make appear.
const ENCRYPT_ALL: &str = "
    CREATE SCHEMA IF NOT EXISTS local AUTHORIZATION gateway;
    SELECT timecrypt.encrypt_database('store');
    GRANT SET ON PARAMETER session_replication_role TO gateway;
    SET ROLE gateway; SELECT timecrypt.follow('store', 'encrypted'); RESET ROLE;";

/// What version 1 of the set-up lacks besides.
const LIMIT_READER: &str = "
    SELECT 'ALTER USER MAPPING FOR reader SERVER store OPTIONS (ADD read_only ''true'')' FROM pg_user_mappings
    WHERE srvname = 'store' AND usename = 'reader' AND NOT 'read_only=true' = ANY (umoptions) \\gexec\n";

/// Brings the extensions up to the versions that are installed, whose libraries a server that has just
/// started has loaded. TimescaleDB's update must be a session's first statement.
pub fn update(cluster: &Cluster) -> Result<()> {
    let script = "ALTER EXTENSION timescaledb UPDATE;\nALTER EXTENSION timecrypt_fdw UPDATE;";
    let updated = cluster.run(Login::Postgres, DATABASE, script);
    updated
        .map_err(|error| error.hint("If a newer release has run this gateway, upgrade its extensions' packages."))?;
    if version(cluster.folder()) == Some(1) {
        cluster.run(Login::Postgres, DATABASE, &format!("{ENCRYPT_ALL} {LIMIT_READER}"))?;
        cluster.write(MARKER.0, &MARKER.1.to_string())?;
    }
    Ok(())
}

fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

fn options(settings: &[(String, String)]) -> String {
    settings.iter().map(|(key, value)| format!("{key} {}", literal(value))).collect::<Vec<_>>().join(", ")
}

/// The second store, and the pages of every batch.
type Second = Option<(StoreAddress, Option<usize>)>;

/// The options of the server and of the user mappings.
fn all_options(cluster: &Cluster, home: &Path, store: &StoreAddress, second: &Second) -> Result<[String; 2]> {
    let (mut server, mut mapping) = (Vec::new(), vec![("identity".to_owned(), home.display().to_string())]);
    if let Some(file) = crate::passphrase::file() {
        mapping.push(("passphrase_file".into(), cluster::absolute(&file)?.display().to_string()));
    }
    let [of_server, of_mapping] = store_options(cluster, store, "store.pgpass")?;
    server.extend(of_server);
    mapping.extend(of_mapping);
    if let Some((second, pages)) = second {
        let renamed = |(key, value): (String, String)| (format!("second_{key}"), value);
        let [of_server, of_mapping] = store_options(cluster, second, "second.pgpass")?;
        server.push(("oblivious".into(), "true".into()));
        server.extend(pages.map(|pages| ("batch_pages".into(), pages.to_string())));
        server.extend(of_server.into_iter().map(renamed));
        mapping.extend(of_mapping.into_iter().map(renamed));
    }
    Ok([options(&server), options(&mapping)])
}

/// Those for one store. Its password goes in `passfile`, since a role can read its own mapping.
fn store_options(cluster: &Cluster, store: &StoreAddress, passfile: &str) -> Result<[Vec<(String, String)>; 2]> {
    let (mut server, mut mapping) = (Vec::new(), Vec::new());
    for (key, value) in store.settings() {
        let file = || cluster::absolute(Path::new(&value)).map(|path| path.display().to_string());
        match key.as_str() {
            "application_name" => {}
            "password" => {
                let line = format!("*:*:*:*:{}", value.replace('\\', r"\\").replace(':', r"\:"));
                mapping.push(("passfile".into(), cluster.write(passfile, &line)?.display().to_string()));
            }
            "user" => mapping.push((key, value)),
            "sslcert" | "sslkey" => mapping.push((key, file()?)),
            "sslrootcert" | "sslcrl" | "sslcrldir" if value != "system" => server.push((key, file()?)),
            _ => server.push((key, value)),
        }
    }
    Ok([server, mapping])
}

/// Stops a set-up that would make an oblivious gateway's queries open.
const KEEP_OBLIVIOUS: &str = "
    DO $$ BEGIN
        IF EXISTS (SELECT FROM pg_foreign_server WHERE srvname = 'store' AND 'oblivious=true' = ANY (srvoptions)) THEN
            RAISE 'this gateway is oblivious: add --oblivious, or use another --folder for open queries';
        END IF;
    END $$;";

/// Points the gateway at `store`, with the identity in `home`.
pub fn run(cluster: &Cluster, home: &Path, store: &StoreAddress, second: Second) -> Result<()> {
    let unless =
        |exists: &str, sql: &str| format!("SELECT {} WHERE NOT EXISTS (SELECT FROM {exists}) \\gexec\n", literal(sql));
    let mut script = String::new();
    for login in [Login::Gateway, Login::Reader] {
        let (role, password) = (login.name(), literal(&cluster.password(login)?));
        script += &unless(
            &format!("pg_roles WHERE rolname = '{role}'"),
            &format!("CREATE ROLE {role} LOGIN PASSWORD {password}"),
        );
    }
    script += &unless(
        &format!("pg_database WHERE datname = '{DATABASE}'"),
        &format!("CREATE DATABASE {DATABASE} OWNER gateway"),
    );
    cluster.run(Login::Postgres, "postgres", &script)?;

    let first = format!(
        "CREATE EXTENSION IF NOT EXISTS timescaledb SCHEMA public;
         CREATE EXTENSION IF NOT EXISTS timecrypt_fdw SCHEMA public;
         CREATE SERVER IF NOT EXISTS store FOREIGN DATA WRAPPER timecrypt_fdw;
         CREATE SCHEMA IF NOT EXISTS encrypted AUTHORIZATION gateway;
         SELECT timecrypt.encrypt_schema('encrypted', 'store');
         GRANT USAGE ON FOREIGN SERVER store TO gateway;
         GRANT USAGE ON SCHEMA encrypted TO reader;
         ALTER DEFAULT PRIVILEGES FOR ROLE gateway IN SCHEMA encrypted GRANT SELECT ON TABLES TO reader;
         ALTER DATABASE {DATABASE} SET search_path = encrypted, public;
         {ENCRYPT_ALL}"
    );
    let [server, mapping] = all_options(cluster, home, store, &second)?;
    let mut script = format!(
        "BEGIN; {} {}
         SELECT format('ALTER SERVER store OPTIONS (DROP %I)', option_name)
         FROM pg_foreign_server, pg_options_to_table(srvoptions) WHERE srvname = 'store' \\gexec
         ALTER SERVER store OPTIONS ({server});",
        if is_done(cluster) { "" } else { &first },
        if second.is_some() { "" } else { KEEP_OBLIVIOUS }
    );
    for role in [Login::Gateway, Login::Reader, Login::Postgres].map(Login::name) {
        let limit = if role == Login::Reader.name() { ", read_only 'true'" } else { "" };
        script += &format!(
            "DROP USER MAPPING IF EXISTS FOR {role} SERVER store;
             CREATE USER MAPPING FOR {role} SERVER store OPTIONS ({mapping}{limit});"
        );
    }
    cluster.run(Login::Postgres, DATABASE, &(script + "COMMIT;"))?;
    cluster.write(MARKER.0, &MARKER.1.to_string()).map(drop)
}

/// Shows the store's tables in the schema `encrypted`, but for those that are shown anywhere, under any name.
pub fn import(cluster: &Cluster) -> Result<()> {
    cluster.run(
        Login::Gateway,
        DATABASE,
        "SELECT timecrypt._follow_tables('store', 'encrypted', shows_hidden => true);",
    )
}
