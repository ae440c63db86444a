//! A gateway as its commands see it: its folder, its settings, its identities and its store.

use std::path::{Path, PathBuf};

use timecrypt::{Client, Home, StoreAddress, Zeroizing, read_passphrase};

use super::folder::{DATABASE, Folder, Login, ROOT, absolute};
use super::settings::{FILE, Settings, SettingsFile};
use super::tls;
use crate::context::impatient;
use crate::error::{Error, Result};

/// A part of a URL, with all but its plain characters escaped.
fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'/' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

#[derive(Clone)]
pub struct Site {
    pub folder: Folder,
    pub settings: Settings,
    /// The folder of the gateway's own identity.
    pub home: PathBuf,
}

impl Site {
    pub fn new(folder: Folder, settings: Settings) -> Result<Self> {
        let home = absolute(&settings.identity.clone().map_or_else(Home::default_folder, Ok)?)?;
        Ok(Self { folder, settings, home })
    }

    /// The site as it is now. `timecrypt gateway --detach` can point a running gateway at another store.
    pub fn current(&self) -> Self {
        let stored = SettingsFile::read(&self.folder).and_then(|file| file.settings());
        let settings = stored.map_or(self.settings.clone(), |stored| self.settings.clone().with_access_of(&stored));
        Self { settings, ..self.clone() }
    }

    pub fn store(&self) -> Result<StoreAddress> {
        self.settings.store()?.ok_or_else(|| {
            Error::usage(format!("{} names no store", self.folder.join(FILE).display()))
                .hint("Start the gateway with --store, or add it there.")
        })
    }

    pub fn passphrase(&self) -> Result<Option<Zeroizing<String>>> {
        Ok(self.settings.passphrase_file.as_ref().map(read_passphrase).transpose()?)
    }

    /// The gateway's own identity, or a user's. Its server cannot ask for a passphrase, so neither does this.
    pub fn open(&self, home: &Path) -> Result<Home> {
        let opened = match &self.settings.passphrase_file {
            Some(file) => Home::open_with(home, || read_passphrase(file)),
            None => Home::open(home),
        };
        Ok(opened?)
    }

    pub fn client(&self, home: &Path) -> Result<Client> {
        let client = impatient(self.open(home)?, self.store()?);
        match self.settings.second_store()? {
            #[cfg(feature = "oblivious")]
            Some(second) => Ok(client.oblivious(second, self.settings.batch_pages)?),
            _ => Ok(client),
        }
    }

    /// `host` is this machine, or else what other machines know it by.
    fn url_at(&self, host: &str, role: &str, password: Option<&str>) -> Result<String> {
        let password = password.map(|password| format!(":{password}")).unwrap_or_default();
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let tls = match (&self.settings.listen, &self.settings.certificate) {
            (None, _) => String::new(),
            (_, None) => {
                format!("?sslmode=verify-full&sslrootcert={}", escaped(&self.folder.join(ROOT).to_string_lossy()))
            }
            (_, Some(_)) if host == "127.0.0.1" => "?sslmode=require".to_owned(),
            (_, Some(_)) => "?sslmode=verify-full".to_owned(),
        };
        Ok(format!("postgresql://{}{password}@{host}:{}/{DATABASE}{tls}", escaped(role), self.folder.read("port")?))
    }

    pub fn url(&self, login: Login) -> Result<String> {
        self.url_at("127.0.0.1", login.name(), Some(&self.folder.read(&login.file())?))
    }

    pub fn url_of_user(&self, role: &str, password: Option<&str>) -> Result<String> {
        let names = self.settings.listen.as_ref().map(|_| tls::names(&self.settings)).unwrap_or_default();
        self.url_at(names.iter().find(|name| !name.contains('*')).map_or("127.0.0.1", |name| name), role, password)
    }
}
