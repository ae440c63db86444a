//! The gateway's one file of settings.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use timecrypt::StoreAddress;
use toml_edit::DocumentMut;

use super::folder::{Folder, absolute};
use crate::error::{Error, Result};
use crate::terminal::quoted;

pub const FILE: &str = "gateway.toml";
const TEMPLATE: &str = include_str!("gateway.toml");
const INTERVAL: Duration = Duration::from_secs(5);

/// The options of a store's address that name files.
pub const FILES: [&str; 5] = ["sslcert", "sslkey", "sslrootcert", "sslcrl", "sslcrldir"];

/// `gateway.toml`, the template beside this file, says what each means.
#[derive(Deserialize, Default, Clone, PartialEq)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    store: Option<String>,
    pub identity: Option<PathBuf>,
    pub listen: Option<String>,
    pub port: Option<u16>,
    pub names: Vec<String>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub client_ca: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub group: Option<String>,
    interval: Option<String>,
    pub passphrase_file: Option<PathBuf>,
    pub bindir: Option<PathBuf>,
    second_store: Option<String>,
    pub batch_pages: Option<usize>,
    pub postgresql: BTreeMap<String, serde_json::Value>,
}

/// The `PG*` variables of whoever starts the gateway have no say in an address of the file.
fn address(text: &Option<String>) -> Result<Option<StoreAddress>> {
    let only_home = |name: &str| std::env::var(name).ok().filter(|_| name == "HOME");
    Ok(text.as_deref().map(|text| StoreAddress::parse_with(text, only_home)).transpose()?)
}

fn is_host(name: &str) -> bool {
    name.parse::<IpAddr>().is_ok()
        || !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._*".contains(c))
}

impl Settings {
    pub fn store(&self) -> Result<Option<StoreAddress>> {
        address(&self.store)
    }

    pub fn second_store(&self) -> Result<Option<StoreAddress>> {
        address(&self.second_store)
    }

    pub fn is_oblivious(&self) -> bool {
        self.second_store.is_some()
    }

    pub fn interval(&self) -> Duration {
        self.interval.as_deref().and_then(|text| timecrypt::parse_duration(text).ok()).unwrap_or(INTERVAL)
    }

    /// Whether a gateway that runs with these can go on with `other`. Its keeper follows the stores and the passphrase.
    pub fn runs_like(&self, other: &Self) -> bool {
        *other == self.clone().with_access_of(other)
    }

    /// With the ways of `other` to its stores and its identity.
    pub fn with_access_of(self, other: &Self) -> Self {
        let Self { store, identity, second_store, batch_pages, passphrase_file, bindir, port, .. } = other.clone();
        Self { store, identity, second_store, batch_pages, passphrase_file, bindir, port, ..self }
    }

    fn check(&self) -> Result<()> {
        self.store().and(self.second_store())?;
        self.interval.as_deref().map(timecrypt::parse_duration).transpose()?;
        let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        let is_simple = |value: &serde_json::Value| !value.is_object() && !value.is_array();
        let fault = if let Some(name) = self.listen.iter().chain(&self.names).find(|name| !is_host(name)) {
            format!("{} is no address or name of a host", quoted(name))
        } else if self.certificate.is_some() != self.key.is_some() {
            "a certificate and its key go together".to_owned()
        } else if self.listen.is_none() && (self.certificate.is_some() || self.client_ca.is_some()) {
            "certificates are only for a gateway that has \"listen\"".to_owned()
        } else if let Some((name, _)) =
            self.postgresql.iter().find(|(name, value)| !is_plain(name) || !is_simple(value))
        {
            format!("{} is no setting of PostgreSQL; a name with a dot goes in quotes", quoted(name))
        } else {
            return Ok(());
        };
        Err(Error::usage(fault))
    }
}

/// The file as it is written, with its comments.
pub struct SettingsFile {
    folder: Folder,
    document: DocumentMut,
    /// What it had when it was read. A gateway of release 0.1.0 has no such file.
    stored: Option<String>,
}

impl SettingsFile {
    pub fn read(folder: &Folder) -> Result<Self> {
        let stored = folder.read_if_there(FILE)?;
        let text = stored.as_deref().unwrap_or(TEMPLATE);
        let document = text.parse().map_err(|cause: toml_edit::TomlError| {
            // The library's own message quotes the line, which may have a password.
            let line = cause.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            Error::usage(format!("{}, line {line}: {}", folder.join(FILE).display(), cause.message()))
        })?;
        Ok(Self { folder: folder.clone(), document, stored })
    }

    pub fn has(&self, key: &str) -> bool {
        self.document.contains_key(key)
    }

    pub fn set(&mut self, key: &str, value: Option<impl Into<toml_edit::Value>>) {
        let Some(value) = value.map(Into::into) else { return };
        let bare = |value: &toml_edit::Value| value.clone().decorated("", "").to_string();
        if self.document.get(key).and_then(|known| known.as_value()).is_none_or(|known| bare(known) != bare(&value)) {
            self.document[key] = toml_edit::value(value);
        }
    }

    pub fn set_path(&mut self, key: &str, path: Option<&Path>) -> Result<()> {
        self.set(key, path.map(absolute).transpose()?.map(|path| path.display().to_string()));
        Ok(())
    }

    /// A home that holds the gateway's folder can be moved with it.
    pub fn set_home(&mut self, home: &Path) -> Result<()> {
        let home = absolute(home)?;
        let is_parent = self.folder.path().parent() == Some(&home);
        self.set("identity", Some(if is_parent { "..".to_owned() } else { home.display().to_string() }));
        Ok(())
    }

    /// Writes it so that it needs nothing of the present environment or folder.
    pub fn set_store(&mut self, key: &str, store: &StoreAddress) -> Result<()> {
        let known = self.document.get(key).and_then(|known| known.as_str()).map(str::to_owned);
        if address(&known).ok().flatten().is_some_and(|known| known.settings() == store.settings()) {
            return Ok(());
        }
        let mut pairs = Vec::new();
        for (name, mut value) in store.settings().into_iter().filter(|(name, _)| name != "application_name") {
            if FILES.contains(&name.as_str()) && value != "system" {
                value = absolute(Path::new(&value))?.display().to_string();
            }
            pairs.push(format!("{name}='{}'", value.replace('\\', r"\\").replace('\'', r"\'")));
        }
        self.set(key, Some(pairs.join(" ")));
        Ok(())
    }

    pub fn settings(&self) -> Result<Settings> {
        let place = |error: Error| error.at(self.folder.join(FILE).display());
        let read = toml_edit::de::from_document(self.document.clone());
        let mut settings: Settings =
            read.map_err(|cause| place(Error::usage(cause.to_string().trim().replace('\n', " "))))?;
        let Settings { identity, certificate, key, client_ca, passphrase_file, bindir, .. } = &mut settings;
        for path in [identity, certificate, key, client_ca, passphrase_file, bindir].into_iter().flatten() {
            let parent = self.folder.path().parent().filter(|_| path == Path::new(".."));
            *path = parent.map_or_else(|| self.folder.join(&*path), Path::to_owned);
        }
        settings.check().map(|()| settings).map_err(place)
    }

    pub fn save(&mut self) -> Result<()> {
        let text = self.document.to_string().trim().to_owned();
        if self.stored.as_ref() != Some(&text) {
            self.folder.write(FILE, &text)?;
            self.stored = Some(text);
        }
        Ok(())
    }
}
