//! `timecrypt store`

use std::io;

use timecrypt::{Access, Home, StoreAddress, admin};

use super::identity::Keygen;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::input::format::source::read_error;
use crate::output::print;
use crate::terminal::{counted, note, printable, quoted, say};

#[derive(clap::Subcommand)]
pub enum Store {
    /// Prepare a database as a store, or bring that up to date
    ///
    /// Any role that owns the database can do that, on any PostgreSQL from 15 on. A superuser gets the extension
    /// pg_timecrypt if the server has it, also in place of a store that was prepared without.
    Init {
        /// Do without the extension, as a store that is to have shards must
        #[arg(long)]
        stock: bool,
        /// Also make an identity as `timecrypt keygen` does, unless there is one
        #[arg(long)]
        keygen: bool,
    },
    /// Add a server to a stock store, and move its share of the records there while writes go on
    AddShard {
        /// A database on that server, with a role that owns it and its password. The store must reach it there too
        url: String,
        /// It is a shard of the store that has moved there with all its records, as after a failover
        #[arg(long)]
        replace: bool,
    },
    /// List the shards
    Shards,
    /// Finish moving records to their shards, and find those that failed commits have left there
    Rebalance,
    /// Make an ordinary role that can log in and create tables, and print its password
    AddUser {
        /// The name of the new role
        role: String,
        /// Read the password from standard input instead of making one up
        #[arg(long)]
        password_stdin: bool,
    },
    /// Set what another role may do with a table's ciphertext; this gives it no keys
    Access {
        /// The table
        table: String,
        /// A role of the store
        role: String,
        /// What it may do from now on
        access: Level,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Level {
    /// Nothing
    None,
    /// Read it, as the reader of a view must
    Read,
    /// Read and change it, as a writer must
    Append,
}

impl Store {
    pub fn run(self, context: &Context) -> Result<()> {
        let address = context.address()?;
        match self {
            Self::Init { stock, keygen } => {
                print(printable(&describe(&if stock { admin::init_stock(&address) } else { admin::init(&address) }?)))?;
                if keygen && !Home::default_folder()?.join("identity").exists() {
                    Keygen::default().run()
                } else {
                    Ok(())
                }
            }
            Self::AddShard { url, replace } => {
                let (shard, add) =
                    (StoreAddress::parse(&url)?, if replace { admin::replace_shard } else { admin::add_shard });
                say(format_args!("{shard} is {}", add(&address, &shard)?));
                rebalance(&address)
            }
            Self::Shards => admin::shards(&address)?.into_iter().try_for_each(|shard| {
                print(format!("{} {} {}", shard.name, shard.address, counted(shard.slots.into(), "slot")))
            }),
            Self::Rebalance => rebalance(&address),
            Self::AddUser { role, password_stdin: true } => Ok(admin::add_user(&address, &role, &read_password()?)?),
            Self::AddUser { role, password_stdin: false } => {
                let password = admin::random_password()?;
                admin::add_user(&address, &role, &password)?;
                note(format!(
                    "the role {} can log in to {address} with this password, which is shown only once",
                    quoted(&role)
                ));
                print(password)
            }
            Self::Access { table, role, access } => {
                let access = match access {
                    Level::None => Access::None,
                    Level::Read => Access::Read,
                    Level::Append => Access::Append,
                };
                Ok(context.client()?.table(&table)?.set_access(&role, access)?)
            }
        }
    }
}

fn describe(store: &admin::StoreVersions) -> String {
    let kind = if store.pg_timecrypt.is_empty() {
        "a stock store".into()
    } else {
        format!("pg_timecrypt {}", store.pg_timecrypt)
    };
    let edition = if store.community { "Community" } else { "Apache" };
    let timescaledb =
        (!store.timescaledb.is_empty()).then(|| format!("TimescaleDB {} ({edition} edition) and ", store.timescaledb));
    format!("{kind} on {}PostgreSQL {}", timescaledb.unwrap_or_default(), store.postgresql)
}

fn rebalance(address: &StoreAddress) -> Result<()> {
    let unmoved = admin::rebalance(address, |table| say(format_args!("moving {}", quoted(table))))
        .map_err(|error| Error::from(error).hint("Nothing is lost. `timecrypt store rebalance` does the rest."))?;
    for admin::Unmoved { table, role, .. } in unmoved {
        note(format!(
            "{} has yet to move: run `timecrypt store rebalance` as {}, and then as the role that prepared the store",
            quoted(&table),
            quoted(&role)
        ));
    }
    Ok(())
}

pub fn read_password() -> Result<String> {
    let line = io::stdin().lines().next().transpose().map_err(read_error)?;
    line.filter(|line| !line.is_empty()).ok_or_else(|| Error::usage("standard input has no password"))
}
