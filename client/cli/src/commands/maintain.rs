//! `timecrypt maintain`

use std::time::Duration;

use timecrypt::{Client, ErrorKind, Listing, MaintainOptions, Table};

use super::share::cohort;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::terminal::{counted, printable, quoted, say};

#[derive(clap::Args)]
pub struct Maintain {
    /// The tables [default: all that this identity owns or is a writer of]
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Compact every small write, also the most recent ones
    #[arg(long)]
    compact_all: bool,
    /// Also move the store's partitions of this age to the columnstore (TimescaleDB's Community edition)
    #[arg(long, value_name = "AGE", value_parser = timecrypt::parse_duration)]
    columnstore_after: Option<Duration>,
}

impl Maintain {
    /// One table's failure does not keep the others from their turn.
    pub fn run(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        let mut tables = self.tables.clone();
        if tables.is_empty() {
            let listings = client.tables()?.into_iter();
            let writable = listings.filter(|listing| may_be_writer(&client, listing));
            tables = writable.map(|listing| listing.name).collect();
            tables.dedup();
        }
        let maintained = tables
            .iter()
            .map(|name| self.maintain(&client, name).map_err(|error| error.at(format_args!("table {}", quoted(name)))));
        Error::gravest(maintained)
    }

    fn maintain(&self, client: &Client, name: &str) -> Result<()> {
        let table = client.table(name)?;
        let options = if self.compact_all { MaintainOptions::new().compact_all() } else { MaintainOptions::new() };
        let (decayed, maintained) = (table.decayed(), table.maintain_with(&options)?);
        say(format_args!("{}: compacted {}", printable(name), counted(maintained.compacted.rows, "row")));
        for range in table.decayed().iter().filter(|range| !decayed.contains(range)) {
            say(format_args!("{}: {range}", printable(name)));
        }
        maintained.published.iter().for_each(|published| cohort::tell(&published.cohort, &published.times));
        if let Some(age) = self.columnstore_after {
            let moved = counted(table.move_to_columnstore(age)?, "partition");
            say(format_args!("{}: moved {moved} to the columnstore", printable(name)));
        }
        Ok(table.audit_some(Table::AUDIT_INTERVAL)?)
    }
}

/// A table that fails for another reason than a lack of keys is taken on, so that this is reported.
fn may_be_writer(client: &Client, listing: &Listing) -> bool {
    let is_writer = || client.table(&listing.name).and_then(|table| Ok(table.is_own() || !table.writers()?.is_empty()));
    listing.owner == client.home().first_key()
        || is_writer().unwrap_or_else(|error| error.kind() != ErrorKind::NotGranted)
}
