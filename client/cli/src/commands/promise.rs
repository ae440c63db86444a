//! `timecrypt append-only` and `heartbeat`

use std::time::Duration;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::output::{print, text};
use crate::terminal::{note, printable, quoted, say};

/// Prints a table's setting.
fn show(setting: Option<Duration>) -> Result<()> {
    print(setting.map_or("off".into(), |length| text::length(length.as_secs())))
}

fn seconds(text: &str) -> Result<Duration> {
    let length = Some(timecrypt::parse_duration(text)?).filter(|length| length.subsec_nanos() == 0);
    length.ok_or_else(|| Error::usage(format!("{} is not a whole number of seconds", quoted(text))))
}

#[derive(clap::Args)]
pub struct AppendOnly {
    /// The table
    table: String,
    /// How old rows may get until they can no longer change, such as 7d [default: print the present setting]
    #[arg(long, value_name = "AGE")]
    after: Option<String>,
    /// Go ahead even though this cannot be undone
    #[arg(long, requires = "after")]
    confirm: bool,
}

impl AppendOnly {
    pub fn run(self, context: &Context) -> Result<()> {
        let grace = self.after.as_deref().map(seconds).transpose()?;
        let table = context.client()?.table(&self.table)?;
        let Some(grace) = grace else { return show(table.append_only()) };
        let age = text::length(grace.as_secs());
        if !self.confirm {
            return Err(Error::failed(format!("making {} append-only cannot be undone", quoted(&self.table)))
                .detail(format!("Rows older than {age} can then never be updated, deleted, downsampled or re-keyed."))
                .hint("To accept that, add --confirm."));
        }
        table.make_append_only(grace)?;
        say(format_args!("{} is append-only after {age}", printable(&self.table)));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Heartbeat {
    /// The table
    table: String,
    /// How long a stream may go without a signature, such as 10m, or off [default: print the present setting]
    #[arg(value_name = "LENGTH")]
    every: Option<String>,
}

impl Heartbeat {
    pub fn run(self, context: &Context) -> Result<()> {
        let table = context.client()?.table(&self.table)?;
        let Some(every) = self.every else { return show(table.heartbeat()) };
        table.set_heartbeat((every != "off").then(|| seconds(&every)).transpose()?)?;
        if table.heartbeat().is_some() {
            note("`timecrypt maintain` or a gateway signs idle streams, so one of them must run at least as often");
        }
        Ok(())
    }
}
