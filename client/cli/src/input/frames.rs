//! Turns Arrow's batches into rows, in one pass. Their types give the kinds, so only the time may have to be inferred.

use std::borrow::Cow;

use arrow_array::RecordBatch;
use arrow_schema::DataType;
use jiff::tz::TimeZone;
use timecrypt::{Kind, Timestamp, Value};

use super::arrays::{self, Getter};
use super::format::layout::SAMPLE_ROWS;
use super::format::rows::{Cell, Form};
use super::infer::column::ColumnSurvey;
use super::infer::extent::{Extent, hash_of};
use super::infer::folds::{Passes, Streams, unsettled};
use super::infer::plan::{self, Column, Planner, Stored};
use super::infer::time::{self, Candidate, TimeColumns, TimeSurvey};
use super::options::{Pass, ReadOptions};
use super::rejects::Rejects;
use super::value::time::{Moment, TimeReader, in_zone};
use super::{Reading, cell};
use crate::calendar::Calendar;
use crate::error::{Error, Result};
use crate::terminal::{counted, quoted, shell_word};

/// The most rows that wait for later ones to show their pass through a repeated hour.
const MOST_WAITING: usize = 1 << 20;

type Keep<'k> = &'k mut dyn FnMut(i64, &[Value]) -> Result<()>;

/// A row in a repeated hour.
struct Waiting {
    number: u64,
    streams: Streams,
    /// Its time in either pass.
    times: [i64; 2],
    values: Vec<Value<'static>>,
}

#[inline]
fn stream_of<'v>(tags: impl Iterator<Item = &'v Value<'v>>) -> u64 {
    hash_of(tags.map(|tag| match tag {
        Value::Text(text) => (&**text, 0),
        Value::Int(number) => ("", *number),
        other => (if other.is_null() { "\0" } else { "" }, i64::from(*other == Value::Bool(true))),
    }))
}

pub struct Frames<'a> {
    pub reading: Reading,
    options: &'a ReadOptions,
    names: Vec<String>,
    /// Those of the arrays, which the table's may differ from.
    kinds: Vec<(Kind, Option<Calendar>)>,
    time: TimeColumns,
    /// `None` if the time is one column of dates or timestamps.
    reader: Option<TimeReader>,
    /// That of timestamps which have none.
    zone: Option<&'a TimeZone>,
    rows: u64,
    rounded: u64,
    folds: Passes,
    waiting: Vec<Waiting>,
}

impl<'a> Frames<'a> {
    /// `first` is the first batch that has rows, and `input` says what it is from.
    pub fn new(first: &RecordBatch, input: &str, options: &'a ReadOptions, stored: &Stored) -> Result<Self> {
        let (fields, mut notes) = (first.schema_ref().fields(), Vec::new());
        // pandas gives an index without a name this one.
        let name = |name: &String| if name.starts_with("__index_level_") { String::new() } else { name.clone() };
        let names: Vec<_> = fields.iter().map(|field| name(field.name())).collect();
        let mut wishes = plan::wishes(&names, true, options, stored)?;
        for (wish, field) in wishes.iter_mut().zip(fields) {
            let numbers_rows = field.name().starts_with("__index_level_") && field.data_type().is_integer();
            if numbers_rows && wish.name == wish.label && !wish.tag && options.time.as_ref() != Some(&wish.label) {
                wish.skip = true;
                notes.push(format!("left out pandas' unnamed index; --rename {}=NAME keeps it", wish.label));
            }
        }
        let (mut kinds, mut surveys) = (Vec::new(), Vec::new());
        for (field, wish) in fields.iter().zip(&wishes) {
            let kind = arrays::kind_of(field);
            if kind.is_none() && !wish.skip && *field.data_type() != DataType::Null {
                let (label, flag) = (quoted(&wish.label), shell_word(&wish.label));
                return Err(Error::failed(format!(
                    "column {label} is of type {}, which no field holds",
                    field.data_type()
                ))
                .hint(format!("Make it numbers or text, or leave it out with --skip {flag}.")));
            }
            let is_tag = field.metadata().get(arrays::ROLE).is_some_and(|role| role == "tag");
            surveys.push(ColumnSurvey::stated(
                kind.map(|(kind, _)| kind),
                kind.and_then(|(_, calendar)| calendar),
                is_tag,
            ));
            kinds.push(kind.unwrap_or((Kind::Text, None)));
        }

        let getters: Vec<_> = first.columns().iter().map(|array| arrays::getter(array)).collect();
        let candidate = |(getter, kind): (&Getter, &(Kind, Option<Calendar>))| {
            let (mut candidate, pattern) =
                (Candidate::default(), options.time_format.as_deref().filter(|_| kind.1.is_none()));
            (0..first.num_rows().min(SAMPLE_ROWS))
                .for_each(|row| candidate.add(&arrays::text(getter.get(row), *kind), pattern));
            candidate
        };
        let candidates: Vec<_> = getters.iter().zip(&kinds).map(candidate).collect();
        let marked =
            fields.iter().position(|field| field.metadata().get(arrays::ROLE).is_some_and(|role| role == "time"));
        let time = match marked.filter(|_| options.time.is_none()) {
            Some(column) => TimeColumns(vec![column]),
            None => time::find(&wishes, &candidates, (options, stored), &mut notes)?,
        };
        let mut plan =
            Planner { wishes: &wishes, surveys: &surveys, time: &time, stored, options, syntax: None, live: false }
                .plan()?;
        plan.notes.splice(0..0, notes);

        let calendar = if let [only] = time.0[..] { kinds[only].1 } else { None };
        let reading = Reading { plan, extent: Extent::default(), input: input.into(), time: String::new() };
        let mut frames = Self {
            reading,
            options,
            names: wishes.into_iter().map(|wish| wish.label).collect(),
            kinds,
            time,
            reader: None,
            zone: options.timezone.as_ref().filter(|_| calendar != Some(Calendar::TimestampTz)),
            rows: 0,
            rounded: 0,
            folds: Passes::default(),
            waiting: Vec::new(),
        };
        frames.reading.time = match calendar {
            Some(Calendar::TimestampTz) => "with their zones".into(),
            Some(_) => time::describe_local(frames.zone),
            None => {
                let mut times = TimeSurvey::default();
                (0..first.num_rows()).for_each(|row| _ = times.add(row as u64 + 1, &frames.time_text(&getters, row)));
                let found = times.reader(options, None, &mut frames.reading.plan.notes);
                let (reader, form) = found.map_err(|error| error.at(frames.time_label()))?;
                frames.reader = Some(reader);
                form
            }
        };
        Ok(frames)
    }

    fn time_label(&self) -> String {
        format!("column {}", quoted(&Vec::from_iter(self.time.0.iter().map(|&column| &*self.names[column])).join(",")))
    }

    fn time_text<'b>(&self, getters: &[Getter<'b>], row: usize) -> Cow<'b, str> {
        let text = |&column: &usize| arrays::text(getters[column].get(row), self.kinds[column]);
        match &self.time.0[..] {
            [only] => text(only),
            several => self.time.join(several.iter().map(text), &mut String::new()).to_owned().into(),
        }
    }

    /// Gives `keep` the time and the values of each good row, but for those that wait for [`Self::finish`].
    pub fn convert(&mut self, batch: &RecordBatch, rejects: &mut Rejects, keep: Keep<'_>) -> Result<()> {
        let getters: Vec<_> = batch.columns().iter().map(|array| arrays::getter(array)).collect();
        let mut values = vec![Value::Null; self.reading.plan.tags.len() + self.reading.plan.fields.len()];
        self.rounded += batch.columns().iter().map(|array| arrays::count_rounded(array) as u64).sum::<u64>();
        for row in 0..batch.num_rows() {
            self.rows += 1;
            let moment = match self.row(&getters, row, &mut values) {
                Ok(_) if rejects.doomed() => continue,
                Ok(moment) => moment,
                Err(fault) => {
                    let cell = |(name, (getter, kind)): (&String, (&Getter, _))| {
                        let value = Some(getter.get(row)).filter(|value| !value.is_null());
                        (name.clone(), value.map(|value| arrays::text(value, kind)).into())
                    };
                    let cells = self.names.iter().zip(getters.iter().zip(self.kinds.iter().copied())).map(cell);
                    rejects.add("", &serde_json::Value::Object(cells.collect()).to_string(), fault)?;
                    continue;
                }
            };
            let (tags, fields) = values.split_at(self.reading.plan.tags.len());
            let (stream, mut streams) = (stream_of(tags.iter()), Streams::default());
            if self.zone.is_some() {
                let texts = fields.iter().zip(&self.reading.plan.fields).filter(|(_, of)| of.kind == Kind::Text);
                streams = [stream, stream_of(tags.iter().chain(texts.map(|(value, _)| value)))];
                self.folds.add(streams, self.rows, moment);
            }
            match moment {
                Moment::At(time) => {
                    self.reading.extent.add(stream, time);
                    keep(time, &values).map_err(|error| error.at(format_args!("row {}", self.rows)))?;
                }
                Moment::Repeated { .. } if self.waiting.len() == MOST_WAITING => {
                    return Err(Error::failed(format!(
                        "more than {} lie in repeated hours",
                        counted(MOST_WAITING as u64, "row")
                    ))
                    .hint("Give the times their zone first."));
                }
                Moment::Repeated { earlier, later } => {
                    let values = values.iter().cloned().map(Value::into_owned).collect();
                    self.waiting.push(Waiting { number: self.rows, streams, times: [earlier, later], values });
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn row<'b>(&mut self, getters: &[Getter<'b>], row: usize, values: &mut [Value<'b>]) -> Result<Moment> {
        let mut time = Value::Null;
        getters[self.time.0[0]].put(row, &mut time);
        let moment = match (&self.reader, &time) {
            (None, Value::Time(time)) if Timestamp::STORABLE.contains(time) => {
                self.zone.map_or(Ok(Moment::At(time.micros())), |zone| {
                    in_zone(time.micros(), zone, || self.time_text(getters, row).into())
                })
            }
            (None, Value::Null) => Err(Error::failed("the time is missing")),
            (None, _) => Err(Error::failed("the time lies outside the years 1 to 9998")),
            (Some(reader), _) => reader.read(self.time_text(getters, row).trim()).map(|(moment, is_rounded)| {
                self.rounded += u64::from(is_rounded);
                moment
            }),
        };
        let moment = moment.map_err(|error| error.at(format_args!("row {}, {}", self.rows, self.time_label())))?;
        for (column, value) in self.reading.plan.tags.iter().chain(&self.reading.plan.fields).zip(values) {
            getters[column.source].put(row, value);
            let fits = match &*value {
                Value::Null => true,
                _ if self.kinds[column.source] != (column.kind, None) || column.calendar.is_some() => false,
                Value::Text(text) => column.kind == Kind::Text && !text.contains('\0'),
                other => !matches!(other, Value::Numeric(_)),
            };
            if !fits || !self.options.nulls.is_empty() {
                let fitted = self.fitted(column, std::mem::replace(value, Value::Null));
                *value = fitted
                    .map_err(|error| error.at(format_args!("row {}, column {}", self.rows, quoted(&column.label))))?;
            }
        }
        Ok(moment)
    }

    /// A value that its column may not take as it is goes by way of its text, as it would in a file.
    fn fitted(&self, column: &Column, value: Value<'_>) -> Result<Value<'static>> {
        let own = self.kinds[column.source];
        match (&value, own.1.filter(|_| own.1 == column.calendar)) {
            (Value::Null, _) => return Ok(Value::Null),
            (Value::Time(time), Some(calendar)) => return Ok(Value::Int(calendar.count_of(time.micros()))),
            _ => {}
        }
        let (number, text) = (value.as_f64(), arrays::text(value, own));
        if self.options.nulls.iter().any(|null| *null == text || number.is_some() && null.parse().ok() == number) {
            return Ok(Value::Null);
        }
        let form = if own.0 == Kind::Text && column.kind != Kind::Text { Form::Quoted } else { Form::Typed(own.0) };
        cell::value(column, Cell { text: &text, form }, self.options.timezone.as_ref()).map(Value::into_owned)
    }

    /// Gives `keep` the rows of repeated hours, and says what was done that the user may not expect.
    pub fn finish(&mut self, rejects: &mut Rejects, keep: Keep<'_>) -> Result<Vec<String>> {
        rejects.check()?;
        let (folds, mut placed) = (std::mem::take(&mut self.folds).finish(), 0);
        for Waiting { number, streams, times, values } in std::mem::take(&mut self.waiting) {
            let shown = folds.of(streams, number).inspect(|_| placed += 1);
            let pass = shown.or(self.options.repeated_hour).ok_or_else(|| {
                let zone = self.zone.unwrap_or(const { &TimeZone::UTC });
                unsettled(&zone.to_datetime(Timestamp::from_micros(times[0]).to_jiff()).to_string())
                    .at(format_args!("row {number}"))
            })?;
            let time = times[usize::from(pass == Pass::Later)];
            self.reading.extent.add(streams[0], time);
            keep(time, &values)?;
        }
        let rounded = (self.rounded > 0).then(|| format!("rounded {} to a microsecond", counted(self.rounded, "time")));
        let placed =
            (placed > 0).then(|| format!("placed {} in a repeated hour by their order", counted(placed, "row")));
        Ok(rounded.into_iter().chain(placed).collect())
    }
}
