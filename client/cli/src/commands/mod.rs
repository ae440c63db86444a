//! The commands, one in each file.

mod decrypt;
mod delete;
mod export;
mod gateway;
mod import;
mod keygen;
mod maintain;
mod query;
mod store;
mod tables;
mod trust;
mod whoami;

use crate::context::Context;
use crate::error::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an identity, and print its public key
    Keygen,
    /// Print this identity's public key
    Whoami,
    /// Accept tables that are owned by a public key
    Trust(trust::Trust),
    /// Prepare a server, and manage its roles
    #[command(subcommand)]
    Store(store::Store),
    /// List, describe, drop or forget tables
    Tables(tables::Tables),
    /// Encrypt and store the rows of a CSV or JSON Lines file
    Import(Box<import::Import>),
    /// Compute verified statistics
    Query(query::Query),
    /// Print a table's rows
    Export(export::Export),
    /// Delete a range of time, some streams or all rows
    Delete(delete::Delete),
    /// Replace the digests in the output of `psql --csv` with verified statistics
    Decrypt(decrypt::Decrypt),
    /// Compact small writes and refresh rollups
    Maintain(maintain::Maintain),
    /// Set up and run a PostgreSQL on this machine that shows encrypted tables as ordinary ones
    Gateway(gateway::Gateway),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Keygen => keygen::run(),
            Self::Whoami => whoami::run(context),
            Self::Trust(command) => command.run(context),
            Self::Store(command) => command.run(context),
            Self::Tables(command) => command.run(context),
            Self::Import(command) => command.run(context),
            Self::Query(command) => command.run(context),
            Self::Export(command) => command.run(context),
            Self::Delete(command) => command.run(context),
            Self::Decrypt(command) => command.run(context),
            Self::Maintain(command) => command.run(context),
            Self::Gateway(command) => command.run(context),
        }
    }
}
