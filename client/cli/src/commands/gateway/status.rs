//! `timecrypt status`

use std::path::PathBuf;

use serde_json::{Value, json};
use timecrypt::{TableStatus, Timestamp};

use super::folder::{Folder, Server};
use super::settings::SettingsFile;
use super::site::Site;
use super::survey::{Survey, Surveyor};
use super::{metrics, setup};
use crate::context::{Context, impatient};
use crate::error::{Error, Result, Status};
use crate::output::{self, Line, Printer, Sort, print, text};
use crate::terminal::{counted, printable};

/// With more tables than this, the screen shows those that have problems and then the busiest.
const SHOWN: usize = 15;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One screen for people
    Text,
    /// One object
    Json,
    /// Metrics, as for the textfile collector of Prometheus's node exporter
    Prometheus,
}

#[derive(clap::Args)]
pub struct StatusCommand {
    /// How to print it
    #[arg(long, default_value = "text")]
    format: Format,
    /// The gateway's folder [default: "gateway" in the identity's folder, if there is one]
    #[arg(long, value_name = "FOLDER")]
    folder: Option<PathBuf>,
}

impl StatusCommand {
    fn surveyor(&self, context: &Context) -> Result<(Surveyor, String)> {
        let folder = Folder::at(self.folder.as_deref())?;
        if self.folder.is_some() && !setup::is_done(&folder) {
            return Err(folder.missing());
        }
        let site = Site::new(folder.clone(), SettingsFile::read(&folder)?.settings()?)?;
        let named = context.names_store().then(|| context.address()).transpose()?;
        let is_its =
            |store: &timecrypt::StoreAddress| named.as_ref().is_none_or(|named| named.to_string() == store.to_string());
        Ok(match site.settings.store()?.filter(|store| setup::is_done(&folder) && is_its(store)) {
            Some(store) if named.is_none() || site.settings.is_oblivious() => {
                (Surveyor::new(site.client(&site.home)?, Some(site)), store.to_string())
            }
            store => {
                let address = context.address()?;
                (Surveyor::new(impatient(context.home()?, address.clone()), store.map(|_| site)), address.to_string())
            }
        })
    }

    pub fn run(self, context: &Context) -> Result<()> {
        let (mut surveyor, store) = self.surveyor(context)?;
        let survey = surveyor.survey(|_| {})?;
        let printed = match self.format {
            Format::Text => screen(&survey, &store),
            Format::Json => print(format!("{:#}", object(&survey, &store))),
            Format::Prometheus => print(metrics::text(&survey)?.trim_end()),
        };
        if survey.concerns.is_empty() {
            return printed;
        }
        let is_unverified = survey.concerns.iter().any(|concern| concern.kind == "unverified");
        let status = if is_unverified { Status::NotVerified } else { Status::Failed };
        let error = Error::new(status, format!("found {}", counted(survey.concerns.len() as u64, "problem")));
        Err(survey.concerns.iter().fold(error, |error, of| error.detail(format!("{}: {}", of.subject, of.text))))
    }
}

/// Such as "5m ago" or "in 12d".
fn distance(time: Timestamp, now: Timestamp) -> String {
    let seconds = now.micros().abs_diff(time.micros()) / 1_000_000;
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
    let length = if seconds == 0 { "0s".into() } else { text::length(seconds / unit * unit) };
    if time <= now || seconds == 0 { format!("{length} ago") } else { format!("in {length}") }
}

fn from_seconds(seconds: i64) -> Timestamp {
    Timestamp::from_micros(seconds * 1_000_000)
}

fn screen(survey: &Survey, store: &str) -> Result<()> {
    let away = |time: Timestamp| distance(time, Timestamp::now());
    print(format!("store:   {} {}", printable(store), if survey.is_reachable { "answers" } else { "cannot be used" }))?;
    if let Some(gateway) = &survey.gateway {
        let server = match gateway.server {
            Server::Running(since) => format!("started {}", away(from_seconds(since))),
            Server::Stopped => "stopped".into(),
            Server::Died => "has died".into(),
        };
        let tls = gateway.certificate_ends.map(|end| format!("; its certificate ends {}", away(from_seconds(end))));
        print(format!("gateway: {server}{}", tls.unwrap_or_default()))?;
    }
    let mut tables: Vec<_> = survey.tables.iter().collect();
    if tables.len() > SHOWN {
        tables.sort_by_key(|table| (table.problems.is_empty(), std::cmp::Reverse(table.newest_row)));
    } else if tables.is_empty() {
        return print("tables:  none");
    }
    print("")?;
    let names = ["table", "newest row", "waiting", "certificate ends", "audit", "checkpoint", "failures"];
    let (mut printer, mut line) =
        (Printer::new(output::Format::Table, names.map(String::from).into(), false), Line::default());
    for table in tables.iter().take(SHOWN) {
        let waiting = table.waiting.map(|waiting| match (waiting.rows, waiting.records) {
            (rows, 0) => counted(rows, "row"),
            (rows, records) => format!("{}, {}", counted(rows, "row"), counted(records, "record")),
        });
        line.push(Sort::Name, &table.name);
        line.push_optional(table.newest_row.map(away).as_deref());
        line.push_optional(waiting.as_deref());
        line.push_optional(table.certificates.first().map(|certificate| away(certificate.ends)).as_deref());
        for time in [table.last_audit, table.last_checkpoint] {
            line.push(Sort::Text, &time.map_or("never".into(), away));
        }
        line.push(Sort::Number, &table.failed_verifications.to_string());
        printer.row(&mut line)?;
    }
    printer.finish()?;
    let more = tables.len().saturating_sub(SHOWN) as u64;
    if more > 0 { print(format!("and {}; --format json lists all", counted(more, "more table"))) } else { Ok(()) }
}

fn object(survey: &Survey, store: &str) -> Value {
    let text = |time: Option<Timestamp>| time.map(|time| time.to_string());
    let table = |table: &TableStatus| {
        let certificates =
            table.certificates.iter().map(|of| json!({"writer": of.writer.to_string(), "ends": of.ends.to_string()}));
        json!({
            "name": table.name,
            "newest_row": text(table.newest_row),
            "waiting_rows": table.waiting.map(|waiting| waiting.rows),
            "waiting_records": table.waiting.map(|waiting| waiting.records),
            "certificates": Value::from_iter(certificates),
            "last_audit": text(table.last_audit),
            "last_checkpoint": text(table.last_checkpoint),
            "failed_verifications": table.failed_verifications,
        })
    };
    let gateway = survey.gateway.as_ref().map(|gateway| {
        let (state, since) = match gateway.server {
            Server::Running(since) => ("running", Some(from_seconds(since))),
            Server::Stopped => ("stopped", None),
            Server::Died => ("died", None),
        };
        json!({"state": state, "since": text(since), "certificate_ends": text(gateway.certificate_ends.map(from_seconds))})
    });
    let problems = survey.concerns.iter().map(|of| json!({"kind": of.kind, "table": of.table, "text": of.text}));
    json!({
        "time": survey.time.to_string(),
        "store": {"address": store, "reachable": survey.is_reachable, "failed_verifications": survey.failed_verifications},
        "gateway": gateway,
        "tables": Value::from_iter(survey.tables.iter().map(table)),
        "problems": Value::from_iter(problems),
    })
}
