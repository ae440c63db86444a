//! The second pass: turns a row into a time and values, or says what is wrong with it.

use std::borrow::Cow;

use indicatif::ProgressBar;
use timecrypt::{Kind, Value};

use super::Survey;
use super::format::layout::Layout;
use super::format::rows::{Cell, Form, Row, Step};
use super::format::source::Source;
use super::infer::Tally;
use super::infer::extent::{Extent, stream_of};
use super::infer::folds::Folds;
use super::infer::plan::{Column, Plan, doubtful_mark};
use super::infer::time::TimeColumns;
use super::options::{Pass, ReadOptions};
use super::rejects::Rejects;
use super::value::number::{self, Mark, Number};
use super::value::time::{Moment, TimeReader};
use super::value::{boolean, is_missing};
use crate::error::{Error, Result};
use crate::formula;
use crate::terminal::{counted, quoted, shell_word};

pub struct Converter<'a> {
    pub plan: Plan,
    pub extent: Extent,
    /// Which columns hold the time and how it is read, in words.
    pub time_description: String,
    options: &'a ReadOptions,
    /// `None` for a live feed, which cannot be read again.
    source: Option<&'a Source>,
    layout: Layout,
    time: TimeColumns,
    time_label: String,
    reader: TimeReader,
    joined: String,
    /// Worked out when the first repeated time is met, which most files never have.
    folds: Option<Folds>,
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
        let (reader, form) = survey.times.reader(options, &mut plan.notes).map_err(|error| error.at(&time_label))?;
        Ok(Self {
            time_description: if labels == [&plan.time_name] { form } else { format!("from {time_label}; {form}") },
            plan,
            extent: Extent::default(),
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
        let mut data = self.layout.read(source.read(progress)?);
        let mut spare = Vec::new();
        while data.advance()? == Step::Row {
            let (row, mut values) = (data.row(), recycle(spare));
            match self.convert(&row, &mut values) {
                Ok(_) if rejects.doomed() => {}
                Ok(time) => keep(time, &values).map_err(|error| error.at(format_args!("line {}", row.line)))?,
                Err(fault) => progress.suspend(|| rejects.add(row.raw, fault))?,
            }
            spare = recycle(values);
        }
        rejects.check()
    }

    /// Returns the row's time, and puts its tags and then its fields in `values`.
    #[inline]
    pub fn convert<'r>(&mut self, row: &Row<'r>, values: &mut Vec<Value<'r>>) -> Result<i64> {
        let line = row.line;
        if let Some(fault) = row.fault() {
            return Err(fault.clone().at(format_args!("line {line}")));
        }
        let stream = self.stream(row);
        let time =
            self.time(row, stream).map_err(|error| error.at(format_args!("line {line}, {}", self.time_label)))?;
        for column in self.plan.tags.iter().chain(&self.plan.fields) {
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
                && cell.form != Form::JsonString
                && let Some(text) = formula::unguarded(cell.text).filter(|text| !text.contains('\0'))
            {
                self.unguarded.add(line, cell.text);
                values.push(Value::Text(text.into()));
                continue;
            }
            let value = match column.calendar {
                Some(_) if is_missing(cell.text.trim()) => Ok(Value::Null),
                Some(calendar) => calendar.parse(cell.text.trim(), self.reader.zone.as_ref()),
                None => value(column, cell),
            };
            match value {
                Ok(value) => values.push(value),
                Err(error) => return Err(error.at(format_args!("line {line}, column {}", quoted(&column.label)))),
            }
        }
        self.extent.add(stream, time);
        Ok(time)
    }

    #[inline]
    fn stream(&self, row: &Row) -> u64 {
        stream_of(row, self.plan.tags.iter().map(|tag| tag.source))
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
            Some(source) => self.folds(source)?.pass(stream, row.line),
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
            None => Err(Error::failed(format!(
                "the clocks showed {} twice, and the rows do not tell which this is",
                quoted(&text)
            ))
            .hint("Give --repeated-hour earlier or later. If the file holds several series, --tag may settle it.")),
        }
    }

    fn folds(&mut self, source: &Source) -> Result<&Folds> {
        if let Some(folds) = self.folds.take() {
            return Ok(self.folds.insert(folds));
        }
        let (mut folds, mut data) = (Folds::default(), self.layout.read(source.read(&ProgressBar::hidden())?));
        while data.advance()? == Step::Row {
            let row = data.row();
            if let Ok((moment, _)) = self.reader.read(self.time.text(&row, &mut self.joined)) {
                folds.add(self.stream(&row), row.line, moment);
            }
        }
        Ok(self.folds.insert(folds.finish()))
    }

    /// Whether the row has a value in a column that the plan has no place for.
    pub fn outgrows_plan(&self, row: &Row) -> bool {
        let unplanned = |column| self.plan.empty.get(column).copied().unwrap_or(true);
        row.fault().is_none()
            && row.cells().enumerate().any(|(column, cell)| unplanned(column) && !is_missing(cell.text))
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
    }
}

#[inline(always)]
fn value<'r>(column: &Column, cell: Cell<'r>) -> Result<Value<'r>> {
    let text = if cell.form == Form::Bare { cell.text } else { cell.text.trim() };
    let parsed = match column.kind {
        Kind::Text if cell.text.contains('\0') => {
            return Err(Error::failed("the text has a NUL character, which PostgreSQL cannot hold"));
        }
        Kind::Text => Some(Value::Text(cell.text.into())),
        Kind::Json => {
            let value = json(cell).map(Value::Text);
            value.iter().try_for_each(|value| Kind::Json.accept(value).map(drop))?;
            value
        }
        Kind::Boolean => boolean(text).map(Value::Bool),
        _ => match parse_number(column, cell.form, text)? {
            Some(number) => return numeric_value(column, text, number),
            None if column.kind.is_float() => number::special_float(text).map(Value::Float),
            None if column.kind == Kind::Numeric => number::special_float(text).map(|_| Value::Numeric(text.into())),
            None => None,
        },
    };
    parsed.or_else(|| is_missing(text).then_some(Value::Null)).ok_or_else(|| unreadable(column, text))
}

#[inline(always)]
fn parse_number<'r>(column: &Column, form: Form, text: &'r str) -> Result<Option<Number<'r>>> {
    Ok(match column.mark {
        _ if form == Form::JsonScalar => Number::parse(text, Mark::Point),
        Some(mark) => Number::parse(text, mark),
        None if number::is_ambiguous(text) && text.contains(',') => return Err(doubtful_mark(&quoted(text))),
        None => Number::parse(text, Mark::Point).or_else(|| Number::parse(text, Mark::Comma)),
    })
}

#[inline(always)]
fn numeric_value<'r>(column: &Column, text: &str, number: Number<'r>) -> Result<Value<'r>> {
    let kind = column.kind;
    let misfit = || {
        Error::failed(format!("{} does not fit the kind {kind}", quoted(text)))
            .hint("A new column takes another kind with --type. A stored one needs a new name from --rename too.")
    };
    let (float, kept) = match kind {
        Kind::Numeric => {
            let value = Value::Numeric(number.canonical());
            // Only an exponent or thousands of digits can pass the limits of a numeric.
            let risky = text.len() > 1000 || text.contains(['e', 'E']);
            return if risky && kind.accept(&value).is_err() { Err(misfit()) } else { Ok(value) };
        }
        Kind::Float8 => (number.to_float().ok_or_else(misfit)?, !column.guard_digits || number.survives_float()),
        Kind::Float4 => {
            let float = number.to_float4().ok_or_else(misfit)?;
            (float.into(), !column.guard_digits || number.has_digits_of(zmij::Buffer::new().format_finite(float)))
        }
        _ => {
            let fits = |whole: &i64| match kind {
                Kind::SmallInt => i16::try_from(*whole).is_ok(),
                Kind::Integer => i32::try_from(*whole).is_ok(),
                _ => true,
            };
            return number.to_integer().filter(fits).map(Value::Int).ok_or_else(misfit);
        }
    };
    if kept || number.is_print_of(float) {
        return Ok(Value::Float(float));
    }
    let flag = shell_word(&format!("{}={kind}", column.label));
    Err(Error::failed(format!("{} has more digits than a {kind} keeps", quoted(text)))
        .hint(format!("--type {flag} allows rounding. To keep every digit, store it in a new column with --rename.")))
}

fn json(cell: Cell<'_>) -> Option<Cow<'_, str>> {
    match cell.form {
        Form::JsonNested | Form::JsonScalar => Some(cell.text.into()),
        Form::JsonString => serde_json::to_string(cell.text).ok().map(Cow::from),
        Form::Bare | Form::Quoted => {
            let text = formula::unguarded(cell.text).map_or(cell.text.into(), Cow::from);
            serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok().then_some(text)
        }
    }
}

fn unreadable(column: &Column, text: &str) -> Error {
    let what = match (column.kind, column.mark) {
        (Kind::Boolean, _) => "true or false",
        (Kind::Json, _) => "JSON",
        _ if number::special_float(text).is_some() => "a finite number",
        (_, Some(Mark::Point)) if Number::parse(text, Mark::Comma).is_some() => "a number with a decimal point",
        (_, Some(Mark::Comma)) if Number::parse(text, Mark::Point).is_some() => "a number with a decimal comma",
        _ => "a number",
    };
    let mut hint = format!(
        "If it means that the value is missing, give --null {}.",
        shell_word(&text.chars().take(80).collect::<String>())
    );
    if column.new {
        hint += &format!(" If the column is text, give --type {}.", shell_word(&format!("{}=text", column.label)));
    }
    Error::failed(format!("{} is not {what}", quoted(text))).hint(hint)
}
