//! `timecrypt watch` and `search`

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::json;
use timecrypt::{Column, Condition, Looked, Match, Role, Timestamp};

use super::share::Confirm;
use crate::allowance::Allowance;
use crate::context::{Context, impatient, time_name};
use crate::error::{Error, Result};
use crate::output::{Format, Line, Printer, Sort, print};
use crate::selection::{Streams, bound, pick};
use crate::signals::stop_flag;
use crate::terminal::note;

/// Without a heartbeat, a stream that has been idle for this long may as well be withheld.
const USUAL_MAX_AGE: Duration = Duration::from_secs(15 * 60);
const TICK: Duration = Duration::from_millis(50);

const AFTER_HELP: &str = "\
Each line has an \"event\". A \"match\" has an id, and the row. The others come when its state changes:
\"current\" means that no match written before \"as_of\" is missing, \"stale\" that \"as_of\" is too old, so the store may be
withholding rows, and \"unreachable\" that the store does not answer. An answer that does not verify ends it with status 3.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Watch {
    /// The table
    table: String,
    /// The condition on fields, such as 'bpm > 180'
    #[arg(long, value_name = "CONDITION")]
    when: String,
    /// How often to look
    #[arg(long, value_name = "LENGTH", default_value = "10s", value_parser = timecrypt::parse_duration)]
    every: Duration,
    /// Look once; the exit status is 1 unless that is current
    #[arg(long, conflicts_with = "every")]
    once: bool,
    /// The first time to include, counted when the watch first runs
    #[arg(long, value_name = "TIME", default_value = "now")]
    from: String,
    #[command(flatten)]
    streams: Streams,
    /// Further fields to print [default: all that this identity can read]
    #[arg(long = "field", value_name = "FIELD", num_args = 1..)]
    fields: Vec<String>,
    /// How long ago a stream may last have been signed [default: three heartbeats, or 15m]
    #[arg(long, value_name = "AGE", value_parser = timecrypt::parse_duration)]
    max_age: Option<Duration>,
    /// Tells it from another watch with the same --when, --from and --where
    #[arg(long, default_value = "", hide_default_value = true)]
    name: String,
}

fn print_matches(matches: &[Match], names: &[String], tags: &[Column], fields: &[Column]) -> Result<()> {
    let (mut printer, mut line) = (Printer::new(Format::Jsonl, names.to_vec(), false), Line::default());
    for found in matches {
        line.push(Sort::Text, "match");
        line.push(Sort::Text, &format!("{:032x}", u128::from_be_bytes(found.id)));
        line.push_time(found.time.micros(), None, None);
        tags.iter().for_each(|tag| line.push_cell(found.stream.tag(&tag.name), tag, None));
        fields.iter().zip(&found.fields).for_each(|(field, value)| line.push_cell(value, field, None));
        printer.row(&mut line)?;
    }
    printer.finish()
}

impl Watch {
    pub fn run(self, context: &Context) -> Result<()> {
        let (condition, from) =
            (self.when.parse::<Condition>()?, bound("--from", &self.from, &None, Timestamp::now())?);
        let table = impatient(context.home()?, context.address()?).table(&self.table)?;
        let allowance = Allowance::of(&table)?;
        let fields = match self.fields[..] {
            [] => allowance.fields_with_points(&table),
            _ => pick(&table, Role::Field, &self.fields)?,
        };
        let fields = super::export::with_compared(&table, fields, Some(&condition));
        let (tags, wanted) =
            (allowance.tags_with_points(&table, &fields), Vec::from_iter(fields.iter().map(|of| &*of.name)));
        let selection = self.streams.selection(&table)?.showing(tags.iter().map(|tag| &tag.name));
        let name = json!([self.name, condition.to_string(), self.from, self.streams.tags]).to_string();
        let mut watch = table.watch((&name, from), selection, &wanted, &condition)?;
        let own = ["event".into(), "id".into(), time_name(&table)].into_iter();
        let names = Vec::from_iter(own.chain(tags.iter().chain(&fields).map(|column| column.name.clone())));
        if table.heartbeat().is_none() {
            note("an idle stream counts as stale, until the table's owner sets a `timecrypt heartbeat`");
        }

        let (stop, mut told, mut told_notes) = (stop_flag()?, None, Vec::new());
        while !stop.load(Relaxed) {
            let (began, max_age) =
                (Instant::now(), self.max_age.or(table.heartbeat().map(|every| 3 * every)).unwrap_or(USUAL_MAX_AGE));
            let (event, rest) = match watch.look(max_age, |matches| print_matches(matches, &names, &tags, &fields)) {
                Ok(Looked { as_of, notes, .. }) => {
                    notes.iter().filter(|new| !told_notes.contains(*new)).for_each(|new| note(new.to_string()));
                    told_notes = notes;
                    let is_recent = |as_of: Timestamp| {
                        i128::from(Timestamp::now().micros() - as_of.micros()) <= max_age.as_micros() as i128
                    };
                    let event = if as_of.is_some_and(is_recent) { "current" } else { "stale" };
                    (event, ("as_of", json!(as_of.map(|as_of| as_of.to_string()))))
                }
                Err(error) if error.is_outage => ("unreachable", ("reason", json!(error.message))),
                Err(error) => return Err(error),
            };
            if told.replace(event) != Some(event) {
                print(format!(r#"{{"event":"{event}","{}":{}}}"#, rest.0, rest.1))?;
            }
            match (self.once, event) {
                (true, "current") => break,
                (true, _) => return Err(Error::failed(format!("matches may be missing, since the store is {event}"))),
                _ => {}
            }
            while began.elapsed() < self.every && !stop.load(Relaxed) {
                std::thread::sleep(TICK);
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Setting {
    /// They fetch only the windows that can match, which shows the store those
    On,
    /// They fetch all, unless they are oblivious
    Off,
}

#[derive(clap::Args)]
pub struct Search {
    /// The table
    table: String,
    /// What conditions on values and ORDER BY ... LIMIT may do [default: print the present setting]
    setting: Option<Setting>,
    #[command(flatten)]
    confirm: Confirm,
}

impl Search {
    pub fn run(self, context: &Context) -> Result<()> {
        let table = context.client()?.table(&self.table)?;
        match self.setting {
            Some(setting) => Ok(table.allow_search(setting == Setting::On, self.confirm.leaks())?),
            None => print(if table.allows_search() { "on" } else { "off" }),
        }
    }
}
