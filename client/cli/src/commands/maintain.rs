//! `timecrypt maintain`

use timecrypt::Due;

use crate::context::Context;
use crate::error::{Error, Result, Status};
use crate::terminal::{counted, printable, quoted, say};

#[derive(clap::Args)]
pub struct Maintain {
    /// The tables [default: all that this identity owns]
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Compact every small write, also the most recent ones
    #[arg(long)]
    all: bool,
}

impl Maintain {
    /// One table's failure does not keep the others from their turn.
    pub fn run(mut self, context: &Context) -> Result<()> {
        let client = context.client()?;
        if self.tables.is_empty() {
            let own = client.tables()?.into_iter().filter(|listing| listing.owner == client.home().public_key());
            self.tables = own.map(|listing| listing.name).collect();
        }
        let mut failures = Vec::new();
        for name in &self.tables {
            let done = client.table(name).and_then(|table| {
                let early = if self.all { table.compact(Due::All)?.rows } else { 0 };
                Ok(early + table.maintain()?.rows)
            });
            match done {
                Ok(rows) => say(format_args!("{}: compacted {}", printable(name), counted(rows, "row"))),
                Err(error) => failures.push(Error::from(error).at(format_args!("table {}", quoted(name)))),
            }
        }
        // The last one sets the exit status, and one that did not verify matters most.
        failures.sort_by_key(|error| error.status == Status::NotVerified);
        let last = failures.pop();
        failures.iter().for_each(say);
        last.map_or(Ok(()), Err)
    }
}
