//! The gateway's roles, servers, mappings and schema. Each step can be run again.

use std::collections::BTreeMap;
use std::path::Path;

use timecrypt::StoreAddress;

use super::cluster::{Cluster, identifier, literal};
use super::folder::{DATABASE, Folder, Login};
use super::settings::{FILES, SettingsFile};
use super::site::Site;
use crate::error::{Error, Result};

/// The version of this set-up. The file is written last.
const MARKER: (&str, u32) = ("version", 2);

pub fn is_done(folder: &Folder) -> bool {
    [MARKER.0, "data/PG_VERSION"].iter().all(|name| folder.join(name).exists())
}

fn version(folder: &Folder) -> Option<u32> {
    Some(folder.read(MARKER.0).ok()?.parse().unwrap_or(u32::MAX))
}

/// Refuses a folder that a later release has set up.
pub fn check_version(folder: &Folder) -> Result<()> {
    match version(folder) {
        Some(version) if version > MARKER.1 => {
            Err(Error::failed(format!("the gateway in {} has a newer format", folder.path().display()))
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
    let updated = cluster.administer("ALTER EXTENSION timescaledb UPDATE;\nALTER EXTENSION timecrypt_fdw UPDATE;");
    updated
        .map_err(|error| error.hint("If a newer release has run this gateway, upgrade its extensions' packages."))?;
    if version(&cluster.folder) == Some(1) {
        cluster.administer(&format!("{ENCRYPT_ALL} {LIMIT_READER}"))?;
        cluster.folder.write(MARKER.0, &MARKER.1.to_string())?;
    }
    Ok(())
}

/// Gives the file what it lacks of a gateway that has its stores only in its catalog, as one of release 0.1.0 does.
pub fn recall(cluster: &Cluster, file: &mut SettingsFile) -> Result<()> {
    let options = "(SELECT jsonb_object_agg(option_name, option_value) FROM pg_foreign_server JOIN pg_user_mappings USING (srvname),
                    pg_options_to_table(srvoptions || umoptions) WHERE srvname = 'store' AND usename = 'gateway')";
    let mut options: BTreeMap<String, String> = cluster.ask("", options, "")?;
    let is_oblivious = options.remove("oblivious").is_some_and(|value| value == "true");
    let [pages, passphrase, home] = ["batch_pages", "passphrase_file", "identity"].map(|key| options.remove(key));
    home.filter(|_| !file.has("identity")).map(|home| file.set_home(Path::new(&home))).transpose()?;
    file.set("batch_pages", pages.and_then(|pages| pages.parse::<i64>().ok()).filter(|_| !file.has("batch_pages")));
    file.set("passphrase_file", passphrase.filter(|_| !file.has("passphrase_file")));
    for (key, prefix) in [("store", ""), ("second_store", "second_")] {
        let own = options.iter().filter_map(|(name, value)| Some((name.strip_prefix(prefix)?, value.as_str())));
        if !file.has(key) && (prefix.is_empty() || is_oblivious) {
            file.set_store(key, &StoreAddress::from_settings(own.filter(|(name, _)| !name.starts_with("second_")))?)?;
        }
    }
    Ok(())
}

/// Options of a server and of its user mappings.
#[derive(Default)]
struct Options {
    server: Vec<(String, String)>,
    mapping: Vec<(String, String)>,
}

impl Options {
    /// Adds those for one store. Its password goes in `passfile`, since a role can read its own mapping.
    fn add_store(&mut self, folder: &Folder, store: &StoreAddress, prefix: &str, passfile: &str) -> Result<()> {
        for (key, mut value) in store.settings().into_iter().filter(|(key, _)| key != "application_name") {
            let mut key = key.as_str();
            if key == "password" {
                let line = format!("*:*:*:*:{}", value.replace('\\', r"\\").replace(':', r"\:"));
                (key, value) = ("passfile", folder.write(passfile, &line)?.display().to_string());
            } else if FILES.contains(&key) && value != "system" {
                value = folder.join(value).display().to_string();
            }
            let is_of_mapping = ["user", "passfile", "sslcert", "sslkey"].contains(&key);
            if is_of_mapping { &mut self.mapping } else { &mut self.server }.push((format!("{prefix}{key}"), value));
        }
        Ok(())
    }
}

fn listed(options: &[(String, String)]) -> String {
    options.iter().map(|(key, value)| format!("{key} {}", literal(value))).collect::<Vec<_>>().join(", ")
}

/// A script that points `server` at the store, and maps `roles` and the superuser to the identity in `home`. A role
/// comes with whether it only reads.
pub fn mapping(site: &Site, server: &str, home: &Path, roles: &[(&str, bool)]) -> Result<String> {
    let (mut options, path) = (Options::default(), |path: &Path| path.display().to_string());
    options.mapping.push(("identity".into(), path(home)));
    options.mapping.extend(site.settings.passphrase_file.iter().map(|file| ("passphrase_file".into(), path(file))));
    options.add_store(&site.folder, &site.store()?, "", "store.pgpass")?;
    if let Some(second) = site.settings.second_store()? {
        options.server.push(("oblivious".into(), "true".into()));
        options.server.extend(site.settings.batch_pages.map(|pages| ("batch_pages".into(), pages.to_string())));
        options.add_store(&site.folder, &second, "second_", "second.pgpass")?;
    }
    let (name, server) = (literal(server), identifier(server));
    let mut script = format!(
        "CREATE SERVER IF NOT EXISTS {server} FOREIGN DATA WRAPPER timecrypt_fdw;
         SELECT format('ALTER SERVER %I OPTIONS (%s)', srvname, string_agg(format('DROP %I', option_name), ', '))
         FROM pg_foreign_server, pg_options_to_table(srvoptions) WHERE srvname = {name} GROUP BY srvname \\gexec
         ALTER SERVER {server} OPTIONS ({});",
        listed(&options.server)
    );
    for &(role, only_reads) in roles.iter().chain(&[(Login::Postgres.name(), false)]) {
        let (role, limit) = (identifier(role), if only_reads { ", read_only 'true'" } else { "" });
        script += &format!(
            "DROP USER MAPPING IF EXISTS FOR {role} SERVER {server};
             CREATE USER MAPPING FOR {role} SERVER {server} OPTIONS ({}{limit});",
            listed(&options.mapping)
        );
    }
    Ok(script)
}

/// Points the gateway at its store, and the first time makes its roles and its database.
pub fn run(cluster: &Cluster, site: &Site) -> Result<()> {
    let roles = [(Login::Gateway.name(), false), (Login::Reader.name(), true)];
    let mapping = mapping(site, "store", &site.home, &roles)?;
    if is_done(&site.folder) {
        return cluster.administer(&format!("BEGIN; {mapping} COMMIT;")).map(drop);
    }
    let unless =
        |exists: &str, sql: &str| format!("SELECT {} WHERE NOT EXISTS (SELECT FROM {exists}) \\gexec\n", literal(sql));
    let mut script = String::new();
    for login in [Login::Gateway, Login::Reader] {
        let (role, password) = (login.name(), literal(&site.folder.read(&login.file())?));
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
    cluster.administer(&format!(
        "BEGIN;
         CREATE EXTENSION IF NOT EXISTS timescaledb SCHEMA public;
         CREATE EXTENSION IF NOT EXISTS timecrypt_fdw SCHEMA public;
         {mapping}
         CREATE SCHEMA IF NOT EXISTS encrypted AUTHORIZATION gateway;
         SELECT timecrypt.encrypt_schema('encrypted', 'store');
         GRANT USAGE ON FOREIGN SERVER store TO gateway;
         GRANT USAGE ON SCHEMA encrypted TO reader;
         ALTER DEFAULT PRIVILEGES FOR ROLE gateway IN SCHEMA encrypted GRANT SELECT ON TABLES TO reader;
         ALTER DATABASE {DATABASE} SET search_path = encrypted, public;
         {ENCRYPT_ALL}
         COMMIT;"
    ))?;
    site.folder.write(MARKER.0, &MARKER.1.to_string()).map(drop)
}

/// Shows the store's tables in the schema `encrypted`, but for those that are shown anywhere, under any name.
pub fn import(cluster: &Cluster) -> Result<()> {
    let script = "SELECT timecrypt._follow_tables('store', 'encrypted', shows_hidden => true);";
    cluster.administer(&format!("SELECT timecrypt._run_as('gateway', {}, false);", literal(script))).map(drop)
}
