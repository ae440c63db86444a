//! The identity and the store that a command works with.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use timecrypt::{Client, Column, Home, Role, StoreAddress, Table};

use crate::error::{Error, Result};
use crate::passphrase;
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Context {
    /// The store, as psql takes it: a URL or key=value pairs [default: the PG* variables]
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "TIMECRYPT_STORE",
        hide_env_values = true,
        help_heading = "Connection"
    )]
    store: Option<String>,
    /// That of a program which embeds the commands.
    #[arg(skip)]
    client: Option<Client>,
}

impl Context {
    pub fn of(client: &Client) -> Self {
        Self { store: None, client: Some(client.clone()) }
    }

    pub fn home(&self) -> Result<Home> {
        Ok(Home::open_with(Home::default_folder()?, passphrase::present)?)
    }

    /// Whether `--store` or `TIMECRYPT_STORE` names a store.
    pub fn names_store(&self) -> bool {
        self.store.as_ref().is_some_and(|store| !store.is_empty())
    }

    pub fn address(&self) -> Result<StoreAddress> {
        Ok(StoreAddress::parse(self.store.as_deref().unwrap_or_default())?)
    }

    pub fn client(&self) -> Result<Client> {
        self.client.clone().map_or_else(|| self.client_of(self.home()?), Ok)
    }

    pub fn client_of(&self, home: Home) -> Result<Client> {
        let tell =
            |store: &str| note(format!("the store at {store} has not answered for 10 s; still waiting, Ctrl-C stops"));
        Ok(Client::new(home, self.address()?).on_silence(tell))
    }
}

/// A client whose calls fail once the store has been silent for ten seconds.
pub fn impatient(home: Home, store: StoreAddress) -> Client {
    let is_silent = Arc::new(AtomicBool::new(false));
    let noted = is_silent.clone();
    Client::interruptible(home, store, move || is_silent.swap(false, Relaxed))
        .on_silence(move |_| noted.store(true, Relaxed))
}

/// Calls `work` with the tables for which this identity has any keys. One that cannot be opened
/// fails the command once that is done.
pub fn with_tables(client: &Client, work: impl FnOnce(&[Table]) -> Result<()>) -> Result<()> {
    let opened = client.open_tables()?;
    let done = work(&opened.iter().flatten().cloned().collect::<Vec<_>>());
    Error::gravest(opened.into_iter().map(|table| Ok(table.map(drop)?)).chain([done]))
}

/// A table's columns of one role, in their order.
pub fn columns(table: &Table, role: Role) -> Vec<Column> {
    table.columns().into_iter().filter(|column| column.role == role).collect()
}

pub fn time_name(table: &Table) -> String {
    columns(table, Role::Time).into_iter().map(|column| column.name).collect()
}
