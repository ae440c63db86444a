//! The identity and the store that a command works with.

use timecrypt::{Client, Column, ErrorKind, Home, Role, StoreAddress, Table};

use crate::error::Result;
use crate::passphrase;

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
}

impl Context {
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
        Ok(Client::new(self.home()?, self.address()?))
    }
}

/// The tables for which this identity has any keys.
pub fn open_tables(client: &Client) -> Result<Vec<Table>> {
    let mut names: Vec<_> = client.tables()?.into_iter().map(|listing| listing.name).collect();
    names.dedup();
    let is_closed = |error: &timecrypt::Error| error.kind() == ErrorKind::NotGranted;
    let opened = names.iter().map(|name| client.table(name)).filter(|table| !table.as_ref().is_err_and(is_closed));
    Ok(opened.collect::<timecrypt::Result<_>>()?)
}

/// A table's columns of one role, in their order.
pub fn columns(table: &Table, role: Role) -> Vec<Column> {
    table.columns().into_iter().filter(|column| column.role == role).collect()
}

pub fn time_name(table: &Table) -> String {
    columns(table, Role::Time).into_iter().map(|column| column.name).collect()
}
