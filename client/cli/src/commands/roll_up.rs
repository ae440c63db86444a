//! `timecrypt roll-up`

use std::time::Duration;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::selection::Times;
use crate::terminal::{note, printable, say};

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
