//! The second pass: turns a row into a time and values, or says what is wrong with it.

use indicatif::ProgressBar;
use timecrypt::{Kind, Value};

use super::asides::Asides;
use super::format::data::Data;
use super::format::layout::Layout;
use super::format::rows::{Form, Row, Step, Syntax};
use super::format::source::Source;
use super::infer::Tally;
use super::infer::extent::{Extent, stream_of};
use super::infer::folds::{Passes, unsettled};
use super::infer::plan::{Plan, Share};
use super::infer::time::TimeColumns;
use super::options::{Pass, ReadOptions};
use super::rejects::Rejects;
use super::value::number::{Mark, Number};
use super::value::time::{Moment, TimeReader, Unit};
use super::value::{is_missing, is_word};
use super::{Reading, Survey, cell};
use crate::error::{Error, Result};
use crate::formula;
use crate::terminal::{counted, quoted};

pub struct Converter<'a> {
    pub reading: Reading,
    options: &'a ReadOptions,
    /// `None` for a live feed, which cannot be read again.
    source: Option<&'a Source>,
    layout: Layout,
    time: TimeColumns,
    time_label: String,
    reader: TimeReader,
    joined: String,
    /// Worked out when the first repeated time is met, which most files never have.
    folds: Option<Passes>,
    asides: Asides,
    all_quoted: bool,
    rounded: Tally,
    repeated: Tally,
    unguarded: Tally,
}

/// Empties a row's values and keeps their memory for the next row, which they may not outlive.
#[inline]
pub fn recycle<'b>(mut values: Vec<Value<'_>>) -> Vec<Value<'b>> {
    values.clear();
    values.into_iter().map(|_| Value::Null).collect()
}

impl<'a> Converter<'a> {
    pub fn new(survey: &Survey, mut plan: Plan, source: Option<&'a Source>, options: &'a ReadOptions) -> Result<Self> {
        let labels: Vec<_> = survey.time.0.iter().map(|&column| &*survey.names[column]).collect();
        let time_label = format!("column {}", quoted(&labels.join(",")));
        let usual = (survey.layout.syntax == Syntax::LineProtocol).then_some(Unit::Ns);
        let (reader, form) =
            survey.times.reader(options, usual, &mut plan.notes).map_err(|error| error.at(&time_label))?;
        plan.notes.splice(0..0, survey.notes.iter().cloned());
        let time = if labels == [&plan.time_name] { form } else { format!("from {time_label}; {form}") };
        // A live feed has no last row.
        let timed = survey.timed.map_or(0..=u64::MAX, |(first, last)| first..=source.map_or(u64::MAX, |_| last));
        Ok(Self {
            reading: Reading { plan, extent: Extent::default(), input: survey.layout.describe(), time },
            asides: Asides::new(timed),
            options,
            source,
            layout: survey.layout.clone(),
            time: survey.time.clone(),
            time_label,
            reader,
            joined: String::new(),
            folds: None,
            all_quoted: survey.all_quoted,
            rounded: Tally::default(),
            repeated: Tally::default(),
            unguarded: Tally::default(),
        })
    }

    /// Gives `keep` the time and values of every good row, until a bad one dooms the import.
    pub fn convert_all(
        &mut self,
        source: &Source,
        progress: &ProgressBar,
        rejects: &mut Rejects,
        mut keep: impl FnMut(i64, &[Value]) -> Result<()>,
    ) -> Result<()> {
        let mut data = Data::new(&self.layout, source.read(progress)?);
        let mut spare = Vec::new();
        while data.advance()? == Step::Row {
            let (row, mut values) = (data.row(), recycle(spare));
            match self.convert(&row, &mut values) {
                Ok(_) if rejects.doomed() => {}
                Ok(time) => keep(time, &values).map_err(|error| error.at(row.place()))?,
                Err(fault) => progress.suspend(|| self.refuse(&row, fault, rejects))?,
            }
            spare = recycle(values);
        }
        rejects.check()
    }

    /// Deals with a row that could not be converted.
    pub fn refuse(&mut self, row: &Row, fault: Error, rejects: &mut Rejects) -> Result<()> {
        let may_be_aside = matches!(self.layout.syntax, Syntax::Delimited(_)) && !rejects.has_file();
        let has_time = self.reader.read(self.time.text(row, &mut self.joined)).is_ok();
        if may_be_aside && !has_time && self.asides.take(row, &self.time) {
            return Ok(());
        }
        rejects.add(row.header, row.raw, fault)
    }

    /// Returns the row's time, and puts its tags and then its fields in `values`.
    #[inline]
    pub fn convert<'r>(&mut self, row: &Row<'r>, values: &mut Vec<Value<'r>>) -> Result<i64> {
        let line = row.line;
        if let Some(fault) = row.fault() {
            return Err(fault.clone().at(row.place()));
        }
        let stream = self.stream(row);
        let time =
            self.time(row, stream).map_err(|error| error.at(format_args!("{}, {}", row.place(), self.time_label)))?;
        let mut text = None;
        for column in self.reading.plan.tags.iter().chain(&self.reading.plan.fields) {
            if column.share == Share::Text {
                values.push(text.take().unwrap_or(Value::Null));
                continue;
            }
            let cell = row.cell(column.source);
            let blank = cell.text.is_empty() && (cell.form == Form::Bare || self.all_quoted);
            if blank || self.options.nulls.iter().any(|null| null == cell.text) {
                values.push(Value::Null);
                continue;
            }
            // The usual cell. Passing it through the general case takes twice as long.
            if column.kind == Kind::Float8
                && !column.guard_digits
                && let Some(number) = Number::short(cell.text, column.mark.unwrap_or(Mark::Point))
                && let Some(float) = number.to_float_quickly()
            {
                values.push(Value::Float(float));
                continue;
            }
            if column.kind == Kind::Text
                && !self.options.exact
                && matches!(cell.form, Form::Bare | Form::Quoted)
                && let Some(text) = formula::unguarded(cell.text).filter(|text| !text.contains('\0'))
            {
                self.unguarded.add(line, cell.text);
                values.push(Value::Text(text.into()));
                continue;
            }
            values.push(match cell::value(column, cell, self.reader.zone.as_ref()) {
                Ok(value) => value,
                Err(_) if column.share == Share::Values && cell::is_text(column, cell.text) => {
                    text = Some(Value::Text(cell.text.trim().into()));
                    Value::Null
                }
                Err(error) => return Err(error.at(format_args!("{}, column {}", row.place(), quoted(&column.label)))),
            });
        }
        self.reading.extent.add(stream, time);
        Ok(time)
    }

    #[inline]
    fn stream(&self, row: &Row) -> u64 {
        stream_of(row, self.reading.plan.tags.iter().map(|tag| tag.source))
    }

    fn finer_stream(&self, row: &Row) -> u64 {
        let Plan { tags, fields, .. } = &self.reading.plan;
        let texts = fields.iter().filter(|field| field.kind == Kind::Text && field.share != Share::Text);
        stream_of(row, tags.iter().chain(texts).map(|column| column.source))
    }

    #[inline]
    fn time(&mut self, row: &Row, stream: u64) -> Result<i64> {
        let text = self.time.text(row, &mut self.joined);
        let (moment, rounded) = self.reader.read(text).map_err(|error| {
            if row.line == self.layout.data_line && !text.contains(|c: char| c.is_ascii_digit()) {
                error.hint(format!("If this line belongs to the header, give --data-line {}.", row.line + 1))
            } else {
                error
            }
        })?;
        if rounded {
            self.rounded.add(row.line, text);
        }
        let (earlier, later) = match moment {
            Moment::At(time) => return Ok(time),
            Moment::Repeated { earlier, later } => (earlier, later),
        };
        let text = text.to_owned();
        let shown = match self.source {
            Some(source) => {
                let streams = [stream, self.finer_stream(row)];
                self.folds(source)?.of(streams, row.number)
            }
            // A live row is most likely from just now.
            None => [(earlier, Pass::Earlier), (later, Pass::Later)]
                .into_iter()
                .find(|(time, _)| (jiff::Timestamp::now().as_microsecond() - time).abs() < (later - earlier) / 2)
                .map(|(_, pass)| pass),
        };
        if shown.is_some() {
            self.repeated.add(row.line, &text);
        }
        match shown.or(self.options.repeated_hour) {
            Some(Pass::Earlier) => Ok(earlier),
            Some(Pass::Later) => Ok(later),
            None => Err(unsettled(&text)),
        }
    }

    fn folds(&mut self, source: &Source) -> Result<&Passes> {
        if let Some(folds) = self.folds.take() {
            return Ok(self.folds.insert(folds));
        }
        let (mut folds, mut data) = (Passes::default(), Data::new(&self.layout, source.read(&ProgressBar::hidden())?));
        while data.advance()? == Step::Row {
            let row = data.row();
            if let Ok((moment, _)) = self.reader.read(self.time.text(&row, &mut self.joined)) {
                folds.add([self.stream(&row), self.finer_stream(&row)], row.number, moment);
            }
        }
        Ok(self.folds.insert(folds.finish()))
    }

    /// Whether the row has a time, and a value that the plan has no place for.
    pub fn outgrows_plan(&mut self, row: &Row) -> bool {
        let plan = &self.reading.plan;
        let unplanned = |column| plan.empty.get(column).copied().unwrap_or(true);
        let mut of_values = plan.fields.iter().filter(|field| field.share == Share::AllSoFar);
        let has_new_text = of_values.any(|field| {
            let cell = row.cell(field.source);
            let is_kept = is_word(cell.text) || !self.options.keep_text.is_empty();
            is_kept
                && !self.options.nulls.iter().any(|null| null == cell.text)
                && cell::value(field, cell, None).is_err()
        });
        row.fault().is_none()
            && (has_new_text
                || row.cells().enumerate().any(|(column, cell)| unplanned(column) && !is_missing(cell.text)))
            && self.reader.read(self.time.text(row, &mut self.joined)).is_ok()
    }

    /// What was done to the rows that the user may not expect.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        [
            (&self.rounded, "rounded", "time", "to a microsecond"),
            (&self.repeated, "placed", "row", "in a repeated hour by their order"),
            (&self.unguarded, "took the apostrophe off", "formula", "(--exact keeps it)"),
        ]
        .into_iter()
        .filter(|(tally, ..)| tally.any())
        .map(|(tally, did, noun, how)| format!("{did} {} {how}, first {}", counted(tally.count, noun), tally.example()))
        .chain(self.asides.notes())
    }
}
