//! `timecrypt audit`, `checkpoint`, `append-only`, `heartbeat` and `reset`

use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};
use timecrypt::audit::{Change, Decision, Fault, Report};
use timecrypt::{ErrorKind, Restored, Timestamp};

use crate::context::Context;
use crate::error::{Error, Result, Status};
use crate::output::{print, text};
use crate::terminal::{counted, note, printable, quoted, say, warn};

/// A checkpoint is about 500 bytes.
const MAX_CHECKPOINT_BYTES: u64 = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Lines for people
    Text,
    /// One object
    Json,
}

#[derive(clap::Args)]
pub struct Audit {
    /// The table
    table: String,
    /// Also list every change to what this checkpoint covered
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// How to print the report
    #[arg(long, default_value = "text")]
    format: Format,
}

fn read_checkpoint(path: &Path) -> Result<timecrypt::audit::Checkpoint> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_CHECKPOINT_BYTES).read_to_end(&mut bytes))
        .map_err(|error| Error::failed(format!("cannot read {}: {error}", path.display())))?;
    String::from_utf8_lossy(&bytes).parse().map_err(|error| Error::from(error).at(path.display()))
}

impl Audit {
    fn audit(&self, context: &Context) -> Result<(Report, Option<timecrypt::audit::Checkpoint>)> {
        let checkpoint = self.checkpoint.as_deref().map(read_checkpoint).transpose()?;
        let audited = context.client()?.auditor(&self.table).and_then(|auditor| auditor.audit(checkpoint.as_ref()));
        let report = audited.map_err(|error| match error.kind() {
            // The checkpoint proves that there was one.
            ErrorKind::NotFound if checkpoint.is_some() && error.detail().is_none() => {
                Error::new(Status::NotVerified, "the table that the checkpoint covers is gone").detail(error.message())
            }
            _ => error.into(),
        })?;
        Ok((report, checkpoint))
    }

    fn verdict(&self, report: &Report) -> Result<()> {
        let faults = counted(report.fault_count, "fault");
        let message = format!("the audit of {} found {faults}", quoted(&self.table));
        if report.fault_count > 0 { Err(Error::new(Status::NotVerified, message)) } else { Ok(()) }
    }

    /// The report as JSON. Faults are an error, with the first of them as its details.
    pub fn json(&self, context: &Context) -> Result<String> {
        let (report, _) = self.audit(context)?;
        let with_faults = |error| report.faults.iter().map(Fault::to_string).fold(error, Error::detail);
        self.verdict(&report).map_err(with_faults).map(|()| object(&report).to_string())
    }

    pub fn run(self, context: &Context) -> Result<()> {
        let (report, checkpoint) = self.audit(context)?;
        let printed = print(match self.format {
            Format::Text => text(&report, checkpoint.as_ref()),
            Format::Json => format!("{:#}", object(&report)),
        });
        // A reader that has closed the pipe must not turn faults into success.
        self.verdict(&report).and(printed)
    }
}

fn text(report: &Report, checkpoint: Option<&timecrypt::audit::Checkpoint>) -> String {
    let section = |title: String, total: u64, lines: Vec<String>| {
        let more = total - lines.len() as u64;
        let lines = lines.into_iter().chain((more > 0).then(|| format!("and {more} more")));
        let lines: String = lines.map(|line| format!("\n  {}", printable(&line))).collect();
        format!("{title}:{}", if total == 0 { " none" } else { &lines })
    };
    let decision = |Decision { time, what, is_after_checkpoint, .. }: &Decision| {
        format!("{time} {what}{}", if *is_after_checkpoint { " (after the checkpoint)" } else { "" })
    };
    let checked = vec![
        format!("{} of the history", counted(report.events + report.queued, "event")),
        format!("{}, {} of them recomputed from points", counted(report.records, "record"), report.recomputed),
        format!("{}, and {}", counted(report.rollups, "rollup"), counted(report.envelopes, "envelope")),
    ];
    let since =
        checkpoint.map(|checkpoint| format!(" since the checkpoint of {}", checkpoint.time)).unwrap_or_default();
    [
        section("Checked".into(), checked.len() as u64, checked),
        section("Decisions".into(), report.decisions.len() as u64, report.decisions.iter().map(decision).collect()),
        section(format!("Changes{since}"), report.change_count, report.changes.iter().map(Change::to_string).collect()),
        section("Faults".into(), report.fault_count, report.faults.iter().map(Fault::to_string).collect()),
    ]
    .join("\n")
}

fn object(report: &Report) -> Value {
    let ends = |times: Option<&Range<Timestamp>>| times.map(|t| (t.start.to_string(), t.end.to_string())).unzip();
    let fault = |Fault { stream, times, what, .. }: &Fault| {
        let (from, to) = ends(times.as_ref());
        json!({"stream": stream, "from": from, "to": to, "what": what})
    };
    let change = |Change { time, signer, stream, times, records, reason, .. }: &Change| {
        let ((from, to), time, signer) = (ends(Some(times)), time.to_string(), signer.to_string());
        json!({"time": time, "signer": signer, "stream": stream, "from": from, "to": to, "records": records,
               "reason": reason.to_string()})
    };
    let decision = |Decision { time, what, is_after_checkpoint, .. }: &Decision| json!({"time": time.to_string(), "what": what, "after_checkpoint": is_after_checkpoint});
    json!({
        "events": report.events,
        "queued": report.queued,
        "records": report.records,
        "recomputed": report.recomputed,
        "rollups": report.rollups,
        "envelopes": report.envelopes,
        "decisions": Value::from_iter(report.decisions.iter().map(decision)),
        "change_count": report.change_count,
        "changes": Value::from_iter(report.changes.iter().map(change)),
        "fault_count": report.fault_count,
        "faults": Value::from_iter(report.faults.iter().map(fault)),
    })
}

#[derive(clap::Args)]
pub struct Checkpoint {
    /// The table
    table: String,
    /// Write it to this file, which must be new [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Checkpoint {
    pub fn run(self, context: &Context) -> Result<()> {
        let (checkpoint, left_out) = context.client()?.auditor(&self.table)?.checkpoint()?;
        match &self.output {
            None => print(checkpoint.to_string().trim_end())?,
            Some(path) => std::fs::File::create_new(path)
                .and_then(|mut file| file.write_all(checkpoint.to_string().as_bytes()).and_then(|()| file.sync_all()))
                .map_err(|error| Error::failed(format!("cannot write {}: {error}", path.display())))?,
        }
        say(format_args!("the checkpoint covers {} until {}", counted(checkpoint.events, "event"), checkpoint.time));
        if left_out > 0 {
            warn(format!(
                "it leaves out {}, which this role cannot place in the history",
                counted(left_out, "later event")
            ));
            note("`timecrypt maintain` by the owner or a writer places them");
        }
        Ok(())
    }
}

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

#[derive(clap::Args)]
pub struct Reset {
    /// The table
    table: String,
    /// Give new keys to the backup's readers and writers, also to any that was revoked since
    #[arg(long, conflicts_with = "revoke_grants")]
    keep_grants: bool,
    /// Revoke all readers and writers. Views stay, and can be granted again
    #[arg(long)]
    revoke_grants: bool,
}

impl Reset {
    pub fn run(self, context: &Context) -> Result<()> {
        let restored = match (self.keep_grants, self.revoke_grants) {
            (true, _) => Restored::KeepGrants,
            (_, true) => Restored::RevokeGrants,
            _ => Restored::RefuseGrants,
        };
        context.client()?.reset_table(&self.table, restored).map_err(|error| match error.kind() {
            ErrorKind::Unconfirmed => Error::from(error).hint("Choose --keep-grants or --revoke-grants."),
            _ => error.into(),
        })?;
        say(format_args!("reset {} to the state that the store has now", printable(&self.table)));
        if self.keep_grants {
            note("revocations since the backup are undone; check `timecrypt view list` and `timecrypt writer list`");
        }
        Ok(())
    }
}
