//! The commands, in a file for each job.

#[cfg(feature = "public-key")]
mod column;
mod decrypt;
mod erasure;
pub mod export;
mod gateway;
mod help_files;
pub mod history;
mod identity;
pub mod import;
mod maintain;
mod migrate;
#[cfg(feature = "oblivious")]
mod oblivious;
pub mod query;
mod removal;
mod report;
mod share;
mod store;
mod succession;
mod tables;
mod upgrade;
mod watch;

use timecrypt::Table;

use crate::context::Context;
use crate::error::Result;
use crate::terminal::note;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an identity, and print its public key
    Keygen(identity::Keygen),
    /// Set, change or remove the passphrase of the identity
    Passphrase(identity::Passphrase),
    /// Rotate, recover or lock the identity
    #[command(subcommand)]
    Identity(identity::Identity),
    /// Print this identity's public key
    Whoami,
    /// Accept tables that are owned by a public key
    Trust(identity::Trust),
    /// Prepare a server, and manage its roles
    #[command(subcommand)]
    Store(store::Store),
    /// List, describe, drop or forget tables
    Tables(tables::Tables),
    /// Encrypt and store the rows of a file: CSV, JSON, Parquet, Arrow or line protocol
    Import(Box<import::Import>),
    /// Compute verified statistics
    Query(Box<query::Query>),
    /// Print a table's rows
    Export(export::Export),
    /// Print each new row that meets a condition, once and verified, as JSON Lines
    Watch(watch::Watch),
    /// Let conditions on values fetch only the windows that can match, on one store
    Search(watch::Search),
    /// Write a page with charts of a view, which any browser shows without a network
    Report(report::Report),
    /// Delete a range of time, some streams or all rows
    Delete(removal::Delete),
    /// Delete streams or their old rows, destroy their keys, and print a signed receipt
    Erase(erasure::Erase),
    /// Let the keys of what is written to a table from now on be destroyed
    Erasable(erasure::Erasable),
    /// Check the signature of an erasure's receipt, and print who signed it
    Receipt(erasure::CheckReceipt),
    /// Keep histograms, trends and filters in digests
    #[command(subcommand)]
    Statistics(tables::Statistics),
    /// Say how long points and statistics are kept
    #[command(subcommand)]
    Retention(removal::Retention),
    /// Delete the points of a range for good, and keep their statistics
    RollUp(removal::RollUp),
    /// Open the digests or public-key values in the output of `psql --csv`
    Decrypt(decrypt::Decrypt),
    /// Encrypt numbers of ordinary tables with a public key; these cannot be verified
    #[command(subcommand)]
    #[cfg(feature = "public-key")]
    Column(column::Column),
    /// Check everything that the store keeps of a table against its signed history
    Audit(history::Audit),
    /// Sign a table's history so far, for someone else to keep and audit against
    Checkpoint(history::Checkpoint),
    /// Promise for good that a table's rows never change once they reach an age
    AppendOnly(history::AppendOnly),
    /// Have idle streams signed regularly, so that readers can require a maximum age
    Heartbeat(history::Heartbeat),
    /// Share a part of a table: some streams, fields, times, statistics or a resolution
    #[command(subcommand)]
    View(share::view::View),
    /// Let devices write to a table without the owner's identity
    #[command(subcommand)]
    Writer(share::writer::Writer),
    /// Give a table more owners, so that it does not depend on one person
    #[command(subcommand)]
    Owner(share::owner::Owner),
    /// Keep named lists of readers that views can be granted to
    #[command(subcommand)]
    Group(share::group::Group),
    /// Let an analyst read the totals of several owners, and nothing of one
    #[command(subcommand)]
    Cohort(share::cohort::Cohort),
    /// Close buckets for the readers of views with a resolution
    Seal(share::rewrite::Seal),
    /// Seal buckets again whose rows changed after they closed
    Reseal(share::rewrite::Reseal),
    /// Rewrite the rows that revoked keys still open
    Rekey(share::rewrite::Rekey),
    /// Pack a table's present state into an image, from which oblivious queries are answered
    #[cfg(feature = "oblivious")]
    Image(oblivious::Image),
    /// Copy each table's newest image to the second store
    #[cfg(feature = "oblivious")]
    Mirror(oblivious::Mirror),
    /// Do the periodic work of an owner or a writer
    ///
    /// It upgrades tables, compacts small writes, seals the buckets that have closed, signs idle streams, renews certificates, applies
    /// retention, shrinks the log, refreshes rollups, publishes to cohorts and audits a little. Run it every few minutes, unless a gateway does.
    Maintain(maintain::Maintain),
    /// Say how the store, the tables and the gateway are doing, and fail if something needs a person
    Status(gateway::StatusCommand),
    /// Bring tables that an earlier release wrote to the present format
    ///
    /// Their owner runs it, after `timecrypt store init`. It can be stopped and run again.
    Upgrade(upgrade::Upgrade),
    /// Accept a table as it was restored from an older backup, for all its clients
    Reset(history::Reset),
    /// Set up and run a PostgreSQL that shows encrypted tables as ordinary ones
    Gateway(Box<gateway::Gateway>),
    /// Move a TimescaleDB database to the gateway, and compare both sides
    ///
    /// It can be stopped and run again. It needs psql, pg_dump and pg_restore.
    Migrate(migrate::Migrate),
    /// Print a script that completes these commands in a shell
    Completions(help_files::Completions),
    /// Write a manual page for each of these commands
    ManPages(help_files::ManPages),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Keygen(command) => command.run(),
            Self::Passphrase(command) => command.run(context),
            Self::Identity(command) => command.run(context),
            Self::Whoami => identity::whoami(context),
            Self::Trust(command) => command.run(context),
            Self::Store(command) => command.run(context),
            Self::Tables(command) => command.run(context),
            Self::Import(command) => command.run(context),
            Self::Query(command) => command.run(context),
            Self::Export(command) => command.run(context),
            Self::Watch(command) => command.run(context),
            Self::Search(command) => command.run(context),
            Self::Report(command) => command.run(context),
            Self::Delete(command) => command.run(context),
            Self::Erase(command) => command.run(context),
            Self::Erasable(command) => command.run(context),
            Self::Receipt(command) => command.run(),
            Self::Owner(command) => command.run(context),
            Self::Statistics(command) => command.run(context),
            Self::Retention(command) => command.run(context),
            Self::RollUp(command) => command.run(context),
            Self::Decrypt(command) => command.run(context),
            #[cfg(feature = "public-key")]
            Self::Column(command) => command.run(context),
            Self::Audit(command) => command.run(context),
            Self::Checkpoint(command) => command.run(context),
            Self::AppendOnly(command) => command.run(context),
            Self::Heartbeat(command) => command.run(context),
            Self::View(command) => command.run(context),
            Self::Writer(command) => command.run(context),
            Self::Group(command) => command.run(context),
            Self::Cohort(command) => command.run(context),
            Self::Seal(command) => command.run(context),
            Self::Reseal(command) => command.run(context),
            Self::Rekey(command) => command.run(context),
            #[cfg(feature = "oblivious")]
            Self::Image(command) => command.run(context),
            #[cfg(feature = "oblivious")]
            Self::Mirror(command) => command.run(context),
            Self::Maintain(command) => command.run(context),
            Self::Status(command) => command.run(context),
            Self::Upgrade(command) => command.run(context),
            Self::Reset(command) => command.run(context),
            Self::Migrate(command) => command.run(),
            Self::Gateway(command) => command.run(context),
            Self::Completions(command) => command.run(),
            Self::ManPages(command) => command.run(),
        }
    }
}

/// After a large write, which has succeeded even if this fails.
fn refresh_rollups(table: &Table) {
    if let Err(error) = table.refresh_rollups() {
        note(format!("the rollups were not refreshed, which changes no answer: {}", error.message()));
    }
}
