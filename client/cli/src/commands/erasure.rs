//! `timecrypt erase`, `erasable` and `receipt`

use std::io::{BufRead, IsTerminal};
use std::path::PathBuf;

use jiff::tz::TimeZone;
use timecrypt::{ErrorKind, Receipt, Table, Timestamp};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::input::value::time::parse_zone;
use crate::output::print;
use crate::selection::{self, Streams};
use crate::terminal::{counted, note, printable, quoted, say};

/// For a table that has just become erasable, or has got an owner or a writer.
pub fn explain_key(table: &Table, who: &str) {
    if let Some(file) = table.erasure_key_file() {
        note(format!("{who} {}: without that erasure key, no owner or writer can open the table", file.display()));
    }
}

#[derive(clap::Args)]
pub struct Erasable {
    /// The table
    table: String,
}

impl Erasable {
    pub fn run(self, context: &Context) -> Result<()> {
        let table = context.client()?.table(&self.table)?;
        table.make_erasable()?;
        super::refresh_rollups(&table);
        explain_key(&table, "back up, and copy to each other owner and writer,");
        note("no erasure reaches the copies that the store has made so far");
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Erase {
    /// The table
    table: String,
    #[command(flatten)]
    streams: Streams,
    /// Only the rows before this time, rounded down to a window: 2025-01-31, 2025-01-31T08:00Z or now-30d
    #[arg(long, value_name = "TIME")]
    before: Option<String>,
    /// The zone of --before [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true, requires = "before")]
    timezone: Option<TimeZone>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

fn confirm(what: &str) -> Result<()> {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() {
        say(format_args!("This erases {} for good, from backups too. Type yes to go on:", printable(what)));
        let _ = std::io::stdin().lock().read_line(&mut answer);
    }
    let refusal = timecrypt::Error::new(ErrorKind::Unconfirmed, "nothing was erased");
    let refusal = Error::from(refusal).detail(format!("It would erase {what} for good, from backups too."));
    if answer.trim() == "yes" { Ok(()) } else { Err(refusal.hint("Add --yes to go on.")) }
}

impl Erase {
    pub fn run(self, context: &Context) -> Result<()> {
        let before =
            self.before.as_deref().map(|text| selection::bound("--before", text, &self.timezone, Timestamp::now()));
        let (before, table) = (before.transpose()?, context.client()?.table(&self.table)?);
        let filter = self.streams.filter(&table)?;
        if filter.is_all() && before.is_none() {
            return Err(Error::usage("no rows are chosen").hint("Give --where, --before or both."));
        }
        if !self.yes && table.erasure_key_file().is_some() {
            let streams =
                counted(table.streams().iter().filter(|stream| filter.matches(stream)).count() as u64, "stream");
            let rows = before.map(|time| format!("the rows before {time} of ")).unwrap_or_default();
            confirm(&format!("{rows}{streams} of {}", quoted(&self.table)))?;
        }
        let erased = table.erase(&filter, before)?;
        print(printable_lines(&erased.receipt))?;
        say(format_args!("erased {} of {}", counted(erased.rows, "row"), counted(erased.streams, "stream")));
        if let Some(time) = erased.before.filter(|time| Some(*time) != before) {
            note(format!("keys go by whole windows or buckets, so this erased only before {time}"));
        }
        erased.notes.iter().for_each(note);
        if !erased.readers.is_empty() {
            note("the readers in the receipt had keys, and may have kept them");
        }
        if !erased.writers.is_empty() {
            note("each writer in the receipt destroys its keys when it next opens the table");
        }
        if let Some(file) = table.erasure_key_file() {
            note(format!(
                "now replace every backup of {} by that file: older ones still have the keys",
                file.display()
            ));
        }
        super::refresh_rollups(&table);
        Ok(())
    }
}

fn printable_lines(receipt: &Receipt) -> String {
    receipt.to_string().lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[derive(clap::Args)]
pub struct CheckReceipt {
    /// What `timecrypt erase` printed
    file: PathBuf,
}

impl CheckReceipt {
    pub fn run(self) -> Result<()> {
        let text = std::fs::read_to_string(&self.file).map_err(|cause| timecrypt::Error::file(&self.file, cause))?;
        let signer = text.parse::<Receipt>()?.signer();
        say("the receipt is as it was signed, by:");
        print(signer)
    }
}
