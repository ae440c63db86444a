//! `timecrypt import --follow`

use std::fs::File;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use timecrypt::{
    ErrorKind, Existing, LiveOptions, LiveWriter, Query, Selection, Statistic, Table, Timestamp, Value, Written,
};

use super::target::{self, Target};
use super::{Import, NOTHING, report};
use crate::context::time_name;
use crate::error::{Error, Result};
use crate::input::feed::Feed;
use crate::input::format::data::Data;
use crate::input::format::rows::Step;
use crate::input::format::source::Source;
use crate::input::infer::plan::Plan;
use crate::input::rejects::Rejects;
use crate::input::{Converter, Survey, recycle};
use crate::terminal::{counted, note, quoted, say, warn};

pub fn run(import: &Import, input: File, target: &mut Target, rejects: &mut Rejects) -> Result<()> {
    let mut writers = Writers::default();
    let followed = follow(import, input, target, rejects, &mut writers);
    let closed = writers.close();
    let written = report::written(writers.written);
    rejects.summary().iter().for_each(warn);
    let Err(error) = closed.and(followed) else {
        say(format_args!("imported {written}"));
        return Ok(());
    };
    Err(match writers.unconfirmed {
        0 if writers.written == Written::default() => error.detail(NOTHING),
        0 => error.detail(format!("Imported {written} before that.")),
        rows => error.detail(format!("Imported {written}. The store has not confirmed {} more.", counted(rows, "row"))),
    })
}

fn follow(
    import: &Import,
    input: File,
    target: &mut Target,
    rejects: &mut Rejects,
    writers: &mut Writers,
) -> Result<()> {
    let (options, mut feed) = (&import.read, Feed::new(input, import.file != std::path::Path::new("-"))?);
    let (head, mut survey) = loop {
        let (head, is_final) = (feed.head()?, feed.head_is_final());
        let has_digits = head.head(1 << 20)?.iter().any(u8::is_ascii_digit);
        match Survey::run(&head, options, &target.stored(), &ProgressBar::hidden()) {
            Ok(Some(survey)) => break (head, survey),
            Ok(None) if is_final => return Ok(()),
            // Until there is a digit, there is no time, and so no row.
            Err(error) if is_final || has_digits => return Err(error),
            _ => {}
        }
    };
    let mut converter = Converter::new(&survey, survey.plan(options, &target.stored(), true)?, None, options)?;
    let window = window(&survey, &converter, &head, target)?;
    report::inferred(&converter.reading, target, window);
    let table = target.prepare(&converter.reading.plan, window)?;
    writers.horizon = latest_time(&table)?;
    writers.open(&table, &converter.reading.plan, import.existing())?;

    let stop = feed.stop_flag();
    let (mut data, mut spare) = (Data::new(&survey.layout, Box::new(feed)), Vec::new());
    loop {
        match data.advance()? {
            Step::Row => {}
            Step::Idle if !stop.load(Ordering::Relaxed) => {
                writers.check()?;
                continue;
            }
            Step::Idle | Step::End => break,
        }
        let row = data.row();
        if converter.outgrows_plan(&row) {
            survey.add(&row, data.names(), options);
            converter.reading.plan =
                survey.plan(options, &target.stored(), true).map_err(|error| error.at(row.place()))?;
            let new: Vec<_> = converter.reading.plan.fields.iter().filter(|field| field.new).collect();
            new.iter().for_each(|field| {
                note(format!("line {}: new field {}, {}", row.line, quoted(&field.name), field.kind))
            });
            writers.close()?;
            writers.open(
                &target.prepare(&converter.reading.plan, window)?,
                &converter.reading.plan,
                import.existing(),
            )?;
        }
        let mut values = recycle(spare);
        match converter.convert(&row, &mut values) {
            Ok(time) => {
                writers.push(Timestamp::from_micros(time), values.split_at(converter.reading.plan.tags.len()))?
            }
            Err(fault) => converter.refuse(&row, fault, rejects).and_then(|()| rejects.check())?,
        }
        spare = recycle(values);
    }
    converter.notes().for_each(note);
    report::extent(&converter.reading);
    Ok(())
}

/// The window that suits the first rows.
fn window(survey: &Survey, converter: &Converter, head: &Source, target: &Target) -> Result<Duration> {
    let mut trial = Converter::new(survey, converter.reading.plan.clone(), None, &target.import.read)?;
    let mut data = Data::new(&survey.layout, head.read(&ProgressBar::hidden())?);
    while data.advance()? == Step::Row {
        // Bad rows are reported when the feed is read from its start.
        let _ = trial.convert(&data.row(), &mut Vec::new());
    }
    Ok(target.window(&trial.reading.extent))
}

fn latest_time(table: &Table) -> Result<Option<Timestamp>> {
    let answer = table.query(&Query::new(Selection::all()).measure(&time_name(table), Statistic::Max))?;
    Ok(answer
        .rows
        .iter()
        .flat_map(|row| &row.values)
        .find_map(|value| if let Value::Time(time) = value { Some(*time) } else { None }))
}

/// A feed that starts over repeats stored rows, so rows up to the table's latest time are compared
/// with those. Later rows are not, or a flush between two rows with one time would be a conflict.
#[derive(Default)]
struct Writers {
    horizon: Option<Timestamp>,
    /// The one for new times, and the one for old times.
    open: Vec<LiveWriter>,
    written: Written,
    unconfirmed: u64,
    /// When a check first found rows that were still waiting, and whether the store is out of reach.
    waiting_since: Option<Instant>,
    outage: bool,
}

impl Writers {
    fn open(&mut self, table: &Table, plan: &Plan, existing: Existing) -> Result<()> {
        for existing in [Existing::Ignore, existing] {
            let mut options = LiveOptions::default();
            options.existing = existing;
            self.open.push(table.live_writer(&target::columns(plan), options)?);
        }
        Ok(())
    }

    fn push(&self, time: Timestamp, (tags, fields): (&[Value], &[Value])) -> Result<()> {
        Ok(self.open[usize::from(Some(time) <= self.horizon)].push(time, tags, fields)?)
    }

    /// While the feed is idle, nothing else would notice that a writer has failed.
    fn check(&mut self) -> Result<()> {
        let waiting = self.open.iter().any(|writer| writer.progress().1 > 0);
        self.waiting_since = self.waiting_since.or(Some(Instant::now())).filter(|_| waiting);
        if waiting && self.waiting_since.is_some_and(|since| since.elapsed() < LiveOptions::default().flush_age * 2) {
            return Ok(());
        }
        self.waiting_since = None;
        match self.open.iter().try_for_each(|writer| writer.flush().map(drop)) {
            Err(error) if !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::InDoubt) => {
                return Err(error.into());
            }
            Err(error) if !self.outage => warn(format!("{}; keeping the rows and trying again", error.message())),
            Ok(()) if self.outage => note("the store is back"),
            _ => return Ok(()),
        }
        self.outage = !self.outage;
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let mut result = Ok(());
        for writer in self.open.drain(..) {
            result = result.and(writer.flush().map(drop).map_err(Error::from));
            let (written, waiting) = writer.progress();
            self.written += written;
            self.unconfirmed += waiting;
        }
        result
    }
}
