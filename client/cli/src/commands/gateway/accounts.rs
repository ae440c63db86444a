//! The roles that have an identity of their own. Each has a home, a server and a schema, where the worker shows
//! the tables that it has keys for.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use timecrypt::{Health, Home};

use super::cluster::{Cluster, identifier, literal};
use super::folder::{Folder, file_error};
use super::setup;
use super::site::Site;
use crate::error::{Error, Result};
use crate::terminal::quoted;

/// With this, its server's name fits PostgreSQL's 63 bytes.
const LONGEST_NAME: usize = 54;

/// What a user's home is set up with. Its keys to tables are in the store.
#[derive(Serialize, Deserialize, Clone, Default)]
pub struct Account {
    /// Its public key.
    pub key: String,
    pub only_reads: bool,
    /// The keys of the owners whose tables it accepts.
    pub trusts: BTreeSet<String>,
    /// The tables that it has agreed to write to, each after its owner's key.
    pub writes: BTreeSet<(String, String)>,
}

/// The name is that of a folder too.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.@-".contains(c));
    if is_plain && name.len() <= LONGEST_NAME && name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(Error::usage(format!("{} cannot be a user's name", quoted(name)))
        .hint(format!("Use up to {LONGEST_NAME} letters and digits, and between them _ . @ or -.")))
}

pub fn home(folder: &Folder, name: &str) -> PathBuf {
    folder.join("users").join(name)
}

/// Likewise, once it notes its failed verifications and audits where the gateway's status looks.
fn reporting_home(site: &Site, name: &str) -> Result<PathBuf> {
    site.folder.write(&format!("users/{name}/{}", Health::SHARED), &site.home.to_string_lossy())?;
    Ok(home(&site.folder, name))
}

fn file(name: &str) -> String {
    format!("users/{name}/account.json")
}

/// The account of a role, if it has one.
pub fn read(folder: &Folder, name: &str) -> Result<Option<Account>> {
    let text = check_name(name).ok().map(|()| folder.read_if_there(&file(name))).transpose()?.flatten();
    text.map(|text| serde_json::from_str(&text).map_err(|cause| file_error(&folder.join(file(name)), cause)))
        .transpose()
}

pub fn names(folder: &Folder) -> BTreeSet<String> {
    let entries = folder.join("users").read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| folder.join(file(name)).exists()).collect()
}

fn server(name: &str) -> String {
    format!("store of {name}")
}

/// Puts an identity in a user's home, under the gateway's present passphrase.
pub fn put_identity(site: &Site, name: &str, secret: &str) -> Result<()> {
    check_name(name)?;
    let failed = |cause| file_error(site.folder.path(), cause);
    let draft = tempfile::tempdir_in(site.folder.path()).map_err(failed)?;
    let key = Home::create_from(draft.path(), secret, site.passphrase()?.as_deref().map(String::as_str))?.public_key();
    if read(&site.folder, name)?.is_some_and(|known| known.key != key.to_string()) {
        retire(&site.folder, name)?;
    }
    let text = fs::read_to_string(draft.path().join("identity")).map_err(failed)?;
    site.folder.write(&format!("users/{name}/identity"), text.trim_end()).map(drop)
}

/// A script that gives a role, whose home has its identity, all else that an account has.
pub fn script(site: &Site, name: &str, account: &Account) -> Result<String> {
    let folder = reporting_home(site, name)?;
    let home = site.open(&folder)?;
    for owner in &account.trusts {
        home.trust(owner.parse()?)?;
    }
    for (owner, table) in &account.writes {
        home.accept_writing(owner.parse()?, table)?;
    }
    site.folder.write(&file(name), &serde_json::json!(account).to_string())?;
    let (role, schema, server) = (identifier(name), literal(&identifier(name)), server(name));
    Ok(format!(
        "{}
         CREATE SCHEMA IF NOT EXISTS {role} AUTHORIZATION {role};
         GRANT USAGE ON FOREIGN SERVER {} TO {role};
         SELECT timecrypt.encrypt_schema({schema}, {named});
         SET LOCAL ROLE {role}; SELECT timecrypt.follow({named}, {schema}); RESET ROLE;",
        setup::mapping(site, &server, &folder, &[(name, account.only_reads)])?,
        identifier(&server),
        named = literal(&server),
    ))
}

/// Points every account at the store that the settings have now.
pub fn point_all(cluster: &Cluster, site: &Site) -> Result<()> {
    let roles: BTreeSet<String> = cluster.ask("", "ARRAY(SELECT rolname FROM pg_roles)", "")?;
    let mut script = String::new();
    for name in names(&site.folder).intersection(&roles) {
        let only_reads = read(&site.folder, name)?.is_none_or(|account| account.only_reads);
        script += &setup::mapping(site, &server(name), &reporting_home(site, name)?, &[(name, only_reads)])?;
    }
    cluster.administer(&format!("BEGIN; {script} COMMIT;")).map(drop)
}

/// Shows a user's tables now, as the worker would soon. It runs no code that the user can have written.
pub fn show_tables(cluster: &Cluster, name: &str) -> Result<()> {
    let (role, server, schema) = (identifier(name), literal(&server(name)), literal(name));
    cluster
        .administer(&format!("SET ROLE {role}; SELECT timecrypt._follow_tables({server}, {schema}, true);"))
        .map(drop)
}

/// Ends a role's sessions, and lets it begin no others.
pub fn lock_out(cluster: &Cluster, name: &str) -> Result<()> {
    let name = literal(name);
    let script = format!(
        "SELECT format('ALTER ROLE %I NOLOGIN', rolname) FROM pg_roles WHERE rolname = {name} AND NOT rolsuper \\gexec
         SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity JOIN pg_roles r ON r.oid = usesysid
         WHERE rolname = {name} AND NOT rolsuper;"
    );
    cluster.administer(&script).map(drop)
}

/// Sets aside the home of a role that has gone. It may have made a table just before, which no other key opens.
pub fn retire(folder: &Folder, name: &str) -> Result<()> {
    let (home, removed) = (home(folder, name), folder.join("removed"));
    if check_name(name).is_err() || !home.exists() {
        return Ok(());
    }
    let place = removed.join(format!("{name}-{}", timecrypt::Timestamp::now().micros()));
    fs::create_dir_all(&removed).and_then(|()| fs::rename(&home, place)).map_err(|cause| file_error(&home, cause))
}
