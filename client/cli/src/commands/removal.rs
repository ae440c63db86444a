//! `timecrypt delete`, `retention` and `roll-up`

use std::time::Duration;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::output::print;
use crate::selection::{Rows, Times};
use crate::terminal::{counted, note, printable, say};

#[derive(clap::Args)]
pub struct Delete {
    /// The table
    table: String,
    #[command(flatten)]
    rows: Rows,
    /// Delete every row, and keep the table
    #[arg(long, conflicts_with_all = ["from", "to", "tags"])]
    all: bool,
}

impl Delete {
    pub fn run(self, context: &Context) -> Result<()> {
        if self.rows.is_everything() && !self.all {
            return Err(
                Error::usage("no rows are chosen").hint("Give --from, --to or --where, or --all to delete every row.")
            );
        }
        let (range, table) = (self.rows.range()?, context.client()?.table(&self.table)?);
        let rows = table.delete(&self.rows.streams(&table)?, range)?;
        say(format_args!("deleted {} from {}", counted(rows, "row"), printable(&self.table)));
        Ok(())
    }
}

#[derive(clap::Subcommand)]
pub enum Retention {
    /// Sign a policy; maintenance then deletes what it does not keep, for good
    Set {
        /// The table
        table: String,
        /// What to keep, such as 'points 30d, 1h 1y, 1d forever', 'points 90d' or 'points 7d, 1h logarithmic'
        #[arg(required = true)]
        policy: Vec<String>,
    },
    /// Print a table's policy
    Show {
        /// The table
        table: String,
    },
    /// Keep everything from now on; what is gone stays gone
    Clear {
        /// The table
        table: String,
    },
}

impl Retention {
    pub fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Set { table, policy } => {
                let policy = policy.join(" ").parse()?;
                context.client()?.table(&table)?.set_retention(Some(&policy))?;
                note("the next `timecrypt maintain`, or a gateway's worker, deletes what the policy does not keep");
            }
            Self::Show { table } => match context.client()?.table(&table)?.retention() {
                Some(policy) => print(policy)?,
                None => note("the table has no retention policy"),
            },
            Self::Clear { table } => context.client()?.table(&table)?.set_retention(None)?,
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct RollUp {
    /// The table
    table: String,
    #[command(flatten)]
    times: Times,
    /// Keep statistics for buckets of this length, a multiple of the window [default: the window]
    #[arg(long, value_name = "LENGTH", value_parser = timecrypt::parse_duration)]
    every: Option<Duration>,
}

impl RollUp {
    pub fn run(self, context: &Context) -> Result<()> {
        let (Some(from), Some(to)) = self.times.bounds()? else {
            return Err(Error::usage("a roll-up needs both --from and --to")
                .detail("It deletes the points of all streams in that range, which cannot be undone."));
        };
        let table = context.client()?.table(&self.table)?;
        let times = table.roll_up(from..to, self.every)?;
        say(format_args!("downsampled {} from {} to {}", printable(&self.table), times.start, times.end));
        if times != (from..to) {
            note("the range was narrowed to whole buckets of the past");
        }
        super::refresh_rollups(&table);
        Ok(())
    }
}
