//! `timecrypt import`

mod follow;
mod report;
mod target;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use arrow_array::RecordBatch;
use timecrypt::{ErrorKind, Existing, Spool, Timestamp, Value, WriteOptions, Written};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::input::format::columnar::Columnar;
use crate::input::format::source::{self, Source};
use crate::input::infer::plan::Plan;
use crate::input::options::ReadOptions;
use crate::input::rejects::Rejects;
use crate::input::{Converter, Frames, Reading, Survey};
use crate::terminal::{counted, note, progress, say, warn};
use report::Preview;
use target::Target;

const NO_ROWS: &str = "the input has no rows, so nothing was imported";
const NOTHING: &str = "Nothing was imported.";

#[derive(clap::Args)]
pub struct Import {
    /// The table, which is created if it is new
    table: String,
    /// CSV, JSON, Parquet, Arrow, or InfluxDB's line protocol or CSV, with gzip or not; - is standard input
    file: PathBuf,
    /// Keep both rows where a stored one has the same stream and time but other values
    #[arg(long, conflicts_with = "replace")]
    append: bool,
    /// Swap the stored rows of the file's streams and time range for the file's
    #[arg(long)]
    replace: bool,
    /// Read the whole file and show what would be stored, but store nothing
    #[arg(long)]
    dry_run: bool,
    /// Store rows as they arrive, until the pipe closes or Ctrl-C is pressed
    #[arg(long, conflicts_with_all = ["replace", "dry_run"])]
    follow: bool,
    /// Write bad rows to FILE and import the others
    #[arg(long, value_name = "FILE")]
    skip_bad_rows: Option<PathBuf>,
    /// A new table's window, the unit of its keys and grants [default: to suit the rows]
    #[arg(long, value_name = "LENGTH", value_parser = timecrypt::parse_duration)]
    window: Option<Duration>,
    /// A new table's epoch: grants on both sides of its borders do not open the sum between them [default: about 32d]
    #[arg(long, value_name = "LENGTH", value_parser = timecrypt::parse_duration)]
    epoch: Option<Duration>,
    /// A new table's fixed chunk size: chunks are padded to it, so that their size does not show their number of points
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u32).range(16..=65536))]
    chunk_bytes: Option<u32>,
    /// Do not pad a new table's chunks: they take less room, and their size shows how much their values vary
    #[arg(long, conflicts_with = "chunk_bytes")]
    compact_chunks: bool,
    /// Let `timecrypt erase` destroy a new table's keys. It then has an erasure key, which must be backed up
    #[arg(long)]
    erasable: bool,
    /// Keep a statistic in digests: 'trend(bpm)', 'histogram(bpm, linear 40 200 16)' or 'filter(bpm > 160)'
    #[arg(long = "statistic", value_name = "STATISTIC")]
    statistics: Vec<String>,
    #[command(flatten)]
    read: ReadOptions,
}

impl Import {
    pub fn run(self, context: &Context) -> Result<()> {
        let input = source::open(&self.file)?;
        let mut rejects = Rejects::new(self.skip_bad_rows.as_deref(), &input)?;
        let mut target = Target::find(&self, context)?;
        if self.follow {
            return follow::run(&self, input, &mut target, &mut rejects);
        }
        if let Some(ready) = self.read_file(input, &target, &mut rejects).map_err(|error| error.detail(NOTHING))? {
            self.store(ready, &mut target)?;
        }
        rejects.summary().iter().for_each(warn);
        Ok(())
    }

    /// Imports a program's batches in place of the file.
    pub fn run_on(self, context: &Context, batches: impl Iterator<Item = Result<RecordBatch>>) -> Result<Written> {
        let mut target = Target::find(&self, context)?;
        let ready = self.read_batches(batches, "Arrow", &target, &mut Rejects::default());
        let ready = ready.map_err(|error| error.detail(NOTHING))?;
        ready.map_or(Ok(Written::default()), |ready| self.store(ready, &mut target))
    }

    fn existing(&self) -> Existing {
        match (self.append, self.replace) {
            (true, _) => Existing::Append,
            (_, true) => Existing::Replace,
            _ => Existing::Skip,
        }
    }

    /// Checks and spools every row. Returns `None` if there is nothing to store.
    fn read_file(&self, input: File, target: &Target, rejects: &mut Rejects) -> Result<Option<Ready>> {
        let (source, stored) = (Source::new(input)?, target.stored());
        if let Some(format) = Columnar::of(&source.head(8)?) {
            return self.read_batches(format.batches(&source)?, format.name(), target, rejects);
        }
        let Some(survey) = Survey::run(&source, &self.read, &stored, &progress("checking", source.size()))? else {
            note(NO_ROWS);
            return Ok(None);
        };
        let mut converter =
            Converter::new(&survey, survey.plan(&self.read, &stored, false)?, Some(&source), &self.read)?;
        let mut intake = Intake::new(&converter.reading.plan, target)?;
        let bar = progress("reading", source.size());
        converter.convert_all(&source, &bar, rejects, |time, values| intake.add(time, values))?;
        drop(bar);
        let mut notes: Vec<_> = converter.notes().collect();
        if survey.layout.syntax.is_influx() {
            notes.extend(intake.join()?);
        }
        intake.finish(converter.reading, &notes, target, rejects)
    }

    fn read_batches(
        &self,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        input: &str,
        target: &Target,
        rejects: &mut Rejects,
    ) -> Result<Option<Ready>> {
        let mut batches = batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        let Some(first) = batches.next().transpose()? else {
            note(NO_ROWS);
            return Ok(None);
        };
        let mut frames = Frames::new(&first, input, &self.read, &target.stored())?;
        let mut intake = Intake::new(&frames.reading.plan, target)?;
        let keep = &mut |time, values: &[Value]| intake.add(time, values);
        [Ok(first)].into_iter().chain(batches).try_for_each(|batch| frames.convert(&batch?, rejects, keep))?;
        let notes = frames.finish(rejects, keep)?;
        intake.finish(frames.reading, &notes, target, rejects)
    }

    fn store(&self, mut ready: Ready, target: &mut Target) -> Result<Written> {
        let had_table = target.table.is_some();
        let table = target.prepare(&ready.plan, ready.window).map_err(|error| error.detail(NOTHING))?;
        let bar = progress("storing", ready.spool.rows());
        let advance = |rows| bar.set_position(rows);
        let written =
            table.write_with(&mut ready.spool, &WriteOptions::new().existing(self.existing()).progress(&advance));
        drop(bar);
        let (kind, mut error) = match written {
            Ok(written) => {
                say(format_args!("imported {}", report::written(written)));
                if written.rows > 0 || !self.statistics.is_empty() {
                    super::refresh_rollups(&table);
                }
                return Ok(written);
            }
            Err(error) => (error.kind(), Error::from(error)),
        };
        if matches!(kind, ErrorKind::InDoubt | ErrorKind::Unverified) {
            return Err(
                error.detail("Either all rows were imported or none. Importing the file again adds no row twice.")
            );
        }
        error = error.detail(NOTHING);
        if ready.plan.tags.iter().chain(&ready.plan.fields).any(|column| column.new) {
            error = error.detail(if had_table {
                "The new columns remain, empty."
            } else {
                "The new table remains, empty."
            });
        }
        if kind == ErrorKind::Conflict {
            error = error.hint("--replace swaps the file's range for the file's rows. --append keeps both rows.");
        } else if kind == ErrorKind::Duplicate {
            error = error.hint("Unless the file has both rows, --replace swaps the file's range for the file's rows.");
        }
        Err(error)
    }
}

/// Takes the good rows of the input.
struct Intake {
    spool: Spool,
    tags: usize,
    /// In a dry run, which spools no row.
    preview: Option<Preview>,
}

impl Intake {
    fn new(plan: &Plan, target: &Target) -> Result<Self> {
        target.check_statistics(plan)?;
        let preview = target.import.dry_run.then(|| Preview::new(plan));
        Ok(Self { spool: Spool::new(&target::columns(plan))?, tags: plan.tags.len(), preview })
    }

    #[inline]
    fn add(&mut self, time: i64, values: &[Value]) -> Result<()> {
        let (tags, fields) = values.split_at(self.tags);
        let Some(preview) = &mut self.preview else {
            return Ok(self.spool.push(Timestamp::from_micros(time), tags, fields)?);
        };
        preview.add(time, values);
        Ok(self.spool.stream(tags).map(drop)?)
    }

    /// Makes one row of the fields of each point, and says so if that changes anything.
    fn join(&mut self) -> Result<Option<String>> {
        if self.preview.is_some() {
            return Ok(Some("an import joins the rows that have different fields of one stream and time".into()));
        }
        let before = self.spool.rows();
        self.spool = self.spool.joined()?;
        let (rows, joined) = (counted(before, "row"), counted(self.spool.rows(), "row"));
        Ok((self.spool.rows() < before)
            .then(|| format!("joined the fields of {rows} by stream and time, into {joined}")))
    }

    fn finish(self, reading: Reading, notes: &[String], target: &Target, rejects: &Rejects) -> Result<Option<Ready>> {
        if reading.extent.rows == 0 {
            return Err(Error::failed("every row is bad").detail(rejects.summary().unwrap_or_default()));
        }
        let window = target.window(&reading.extent);
        report::inferred(&reading, target, window);
        notes.iter().for_each(note);
        report::extent(&reading);
        let Some(preview) = self.preview else {
            return Ok(Some(Ready { plan: reading.plan, spool: self.spool, window }));
        };
        preview.print()?;
        note("this was a dry run, so nothing was imported");
        Ok(None)
    }
}

/// Input that has proved good.
struct Ready {
    plan: Plan,
    spool: Spool,
    window: Duration,
}
