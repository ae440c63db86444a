//! `timecrypt query`

mod arrow;
mod histogram;
mod plots;
mod sketch;

use std::cmp::Ordering;

use jiff::tz::TimeZone;
use timecrypt::{AnswerRow, Buckets, Column, Condition, Kind, ReadCounts, Role, Statistic, Table, Value};

use crate::allowance::{Allowance, readable_fields};
use crate::buckets::bucket_length;
use crate::calendar::Calendar;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::input::value::time::parse_zone;
use crate::oblivious::Oblivious;
use crate::output::{Format, Line, Printer, Sort};
use crate::selection::Age;
use crate::selection::{Rows, pick, tell_age};
use crate::terminal::{note, quoted};
pub use arrow::Answer;
use histogram::Histograms;
use sketch::Sketches;

#[derive(clap::Args)]
pub struct Query {
    /// The table
    table: String,
    /// The fields [default: all that hold numbers]
    #[arg(long = "field", value_name = "FIELD", num_args = 1..)]
    fields: Vec<String>,
    /// Any of count, sum, avg, min, max, stddev, variance, stddev_pop, var_pop, first, last, median, p95, p99, slope, intercept,
    /// r2, time_weight, time_weight_linear, integral, integral_linear, delta, rate, num_resets and, with --filter, duration_in
    /// [default: those of count,sum,avg,min,max that this identity may read; no min or max with --oblivious; avg with --plot]
    #[arg(long = "stat", value_name = "STAT,...", value_delimiter = ',')]
    statistics: Vec<String>,
    /// Group by time, in buckets such as 10s, 5m, 1h, 1d, 1w, 1mo, 1y
    #[arg(long, value_name = "LENGTH")]
    every: Option<String>,
    /// Group by a tag; repeat it for more
    #[arg(long, value_name = "TAG")]
    by: Vec<String>,
    #[command(flatten)]
    rows: Rows,
    /// Only rows that meet a condition on fields, such as 'bpm > 100 and bpm <= 160'
    #[arg(long = "filter", value_name = "CONDITION")]
    condition: Option<String>,
    #[command(flatten)]
    age: Age,
    /// How to print the answer
    #[arg(long, default_value = "table")]
    format: Format,
    /// Draw each statistic over time, or the histogram, instead
    #[arg(long, conflicts_with = "format")]
    plot: bool,
    /// Print text in CSV byte for byte, even if a spreadsheet would run it as a formula
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    histograms: Histograms,
    #[command(flatten)]
    sketches: Sketches,
    #[command(flatten)]
    oblivious: Oblivious,
}

/// A statistic of a field.
struct Measure {
    field: Column,
    statistic: Statistic,
}

impl Measure {
    fn name(&self) -> String {
        format!("{}_{}", self.field.name, self.statistic.name())
    }

    /// Sums of `float4` are `float8`, while its extremes are values of the field.
    fn push(&self, line: &mut Line, value: &Value, zone: Option<&TimeZone>) {
        if is_a_value(self.statistic) {
            line.push_cell(value, &self.field, zone)
        } else {
            line.push_value(value, Kind::Float8)
        }
    }
}

fn is_a_value(statistic: Statistic) -> bool {
    use Statistic::{First, FirstRow, Last, LastRow, Max, Min};
    matches!(statistic, Min | Max | First | Last | FirstRow | LastRow)
}

impl Query {
    pub fn run(self, context: &Context) -> Result<()> {
        let (Answered { mut rows, by, zone, read, notes }, asked) = self.answer(context)?;
        tell_age(&read);
        notes.iter().for_each(|text| note(text.to_string()));
        let measures = match asked {
            Asked::Histogram(field) if self.plot => return self.histograms.draw(&rows, &field, &by, &zone),
            Asked::Histogram(_) => return self.print_histograms(&rows, &by),
            Asked::Sketch => return self.print_sketches(&rows, &by),
            Asked::Measures(measures) => measures,
        };
        if self.plot {
            rows.sort_by(by_tags);
            return plots::draw(&rows, &measures, &by, &zone);
        }
        if let ([totals], Format::Table, None, []) = (&rows[..], self.format, &self.every, &by[..]) {
            return print_totals(totals, &measures, self.rows.times.timezone.as_ref());
        }
        self.print(&rows, &measures, &by)
    }

    fn answer(&self, context: &Context) -> Result<(Answered, Asked)> {
        let statistics =
            self.statistics.iter().map(|name| name.trim().parse()).collect::<timecrypt::Result<Vec<_>>>()?;
        let mut buckets = self.every.as_deref().map(str::parse::<Buckets>).transpose()?;
        let condition = self.condition.as_deref().map(str::parse::<Condition>).transpose()?;
        let client = self.oblivious.client(context)?;
        let table = client.table(&self.table)?;
        let selection = self.age.limit(self.rows.selection(&table)?);
        let by = pick(&table, Role::Tag, &self.by)?;
        let mut zone = self.rows.times.timezone.clone().unwrap_or(TimeZone::UTC);
        if let Some((field, bins)) = self.histograms.wanted(&table)? {
            let query = timecrypt::Query::new(selection).histogram(&field.name, bins);
            let mut answered = Answered::ask(&table, query, by, buckets, zone)?;
            answered.rows.retain(|row| row.histograms[0].count() > 0);
            return Ok((answered, Asked::Histogram(field)));
        } else if let Some(field) = self.sketches.wanted(&table)? {
            let query = timecrypt::Query::new(selection).measure(&field.name, Statistic::Sketch);
            return Ok((Answered::ask(&table, query, by, buckets, zone)?, Asked::Sketch));
        }
        let allowance = Allowance::of(&table)?;
        // A state is of its condition's fields, and lasts through buckets in which no row meets it.
        let is_of_state = statistics.contains(&Statistic::DurationIn);
        let state =
            condition.iter().filter(|_| is_of_state && self.fields.is_empty()).flat_map(|of| of.fields().take(1));
        let fields: Vec<_> = state.map(String::from).chain(self.fields.clone()).collect();
        let measures = self.measures((&table, &fields), &allowance, &statistics, client.is_oblivious())?;
        if self.plot && buckets.is_none() {
            if client.is_oblivious() {
                return Err(Error::usage("an oblivious plot needs --every"));
            }
            let fields: Vec<_> = measures.iter().map(|measure| measure.field.name.as_str()).collect();
            let (resolution, own_zone) = allowance.resolution(&fields).unzip();
            let own_zone = own_zone.flatten().filter(|_| self.rows.times.timezone.is_none());
            zone = own_zone.and_then(|name| parse_zone(name).ok()).unwrap_or(zone);
            let measure = (&*measures[0].field.name, measures[0].statistic);
            let length = bucket_length(&table, &selection, measure, resolution, &zone, plots::MOST_BUCKETS)?;
            let in_zone = own_zone.map(|name| format!(" --timezone {name}")).unwrap_or_default();
            note(format!("plotting --every {length}{in_zone}"));
            buckets = Some(length.parse()?);
        }

        let (query, is_grouped) = (timecrypt::Query::new(selection), buckets.is_some() || !by.is_empty());
        let mut asked: Vec<_> = measures.iter().map(|measure| (&measure.field.name, measure.statistic)).collect();
        if condition.is_some() && is_grouped && !is_of_state {
            // These show which groups have nothing that meets the condition.
            asked.extend(measures.iter().map(|measure| (&measure.field.name, Statistic::Count)));
        }
        let query = asked.iter().fold(query, |query, &(field, statistic)| match &condition {
            Some(condition) => query.measure_where(field, statistic, condition.clone()),
            None => query.measure(field, statistic),
        });
        let mut answered = Answered::ask(&table, query, by, buckets, zone)?;
        answered.rows.retain_mut(|row| {
            let counts = row.values.split_off(measures.len());
            counts.is_empty() || counts.iter().any(|count| *count != Value::Int(0))
        });
        Ok((answered, Asked::Measures(measures)))
    }

    fn measures(
        &self,
        (table, fields): (&Table, &[String]),
        allowance: &Allowance,
        statistics: &[Statistic],
        is_oblivious: bool,
    ) -> Result<Vec<Measure>> {
        use Statistic::{Avg, Count, Max, Min, Sum};
        let mut fields = pick(table, Role::Field, fields)?;
        if fields.is_empty() {
            fields = readable_fields(table)
                .into_iter()
                .filter(|field| field.kind.is_number() && Calendar::of(field).is_none())
                .collect();
        }
        if fields.is_empty() {
            return Err(Error::usage("the table has no field of numbers").hint("Name a field to count with --field."));
        }
        let mut measures = Vec::new();
        for field in fields {
            let calendar = Calendar::of(&field);
            let chosen = match statistics {
                [] if calendar.is_some() && !is_oblivious => allowance.statistics(&field.name, &[Count, Min, Max]),
                [] if !field.kind.is_number() => vec![Count],
                [] if self.plot => allowance.statistics(&field.name, &[Avg, Max]).into_iter().take(1).collect(),
                [] if is_oblivious => allowance.statistics(&field.name, &[Count, Sum, Avg]),
                [] => allowance.statistics(&field.name, &[Count, Sum, Avg, Min, Max]),
                chosen => chosen.to_vec(),
            };
            if let Some(statistic) = chosen.iter().find(|statistic| !statistic.applies_to(field.kind)) {
                return Err(Error::usage(format!(
                    "{} is {}, which has no {}",
                    quoted(&field.name),
                    field.kind,
                    statistic.name()
                ))
                .hint("Such a field has count, first and last."));
            }
            let is_of_sums = |statistic: &&Statistic| **statistic != Count && !is_a_value(**statistic);
            if let Some((calendar, statistic)) = calendar.zip(chosen.iter().find(is_of_sums)) {
                return Err(Error::usage(format!(
                    "{} is {}, which has no {statistic}",
                    quoted(&field.name),
                    calendar.name()
                ))
                .hint("Such a field has count, min, max, first and last."));
            }
            measures.extend(chosen.iter().map(|&statistic| Measure { field: field.clone(), statistic }));
        }
        if measures.is_empty() {
            return Err(Error::usage("the views allow none of the usual statistics").hint("Name one with --stat."));
        }
        Ok(measures)
    }

    /// For the time, the tags and then these columns.
    fn printer(&self, by: &[Column], columns: impl Iterator<Item = String>) -> Printer {
        let names = self.every.iter().map(|_| "time".into()).chain(by.iter().map(|tag| tag.name.clone()));
        Printer::new(self.format, names.chain(columns).collect(), self.exact)
    }

    fn start_line(&self, row: &AnswerRow, by: &[Column]) -> Line {
        let mut line = Line::default();
        row.time.iter().for_each(|time| line.push_time(time.micros(), self.rows.times.timezone.as_ref(), None));
        row.tags.iter().zip(by).for_each(|(value, tag)| line.push_cell(value, tag, None));
        line
    }

    fn print(&self, rows: &[AnswerRow], measures: &[Measure], by: &[Column]) -> Result<()> {
        let mut printer = self.printer(by, measures.iter().map(Measure::name));
        for row in rows {
            let mut line = self.start_line(row, by);
            row.values
                .iter()
                .zip(measures)
                .for_each(|(value, measure)| measure.push(&mut line, value, self.rows.times.timezone.as_ref()));
            printer.row(&mut line)?;
        }
        printer.finish()
    }

    fn print_histograms(&self, rows: &[AnswerRow], by: &[Column]) -> Result<()> {
        let mut printer = self.printer(by, self.histograms.names());
        rows.iter()
            .try_for_each(|row| self.histograms.print(&row.histograms[0], &self.start_line(row, by), &mut printer))?;
        printer.finish()
    }

    fn print_sketches(&self, rows: &[AnswerRow], by: &[Column]) -> Result<()> {
        let mut printer = self.printer(by, self.sketches.names());
        rows.iter().try_for_each(|row| self.sketches.print(&row.values[0], &self.start_line(row, by), &mut printer))?;
        printer.finish()
    }
}

/// What the rows of an answer hold.
enum Asked {
    Measures(Vec<Measure>),
    Histogram(Column),
    Sketch,
}

struct Answered {
    /// In the order of time and then of their tags.
    rows: Vec<AnswerRow>,
    by: Vec<Column>,
    zone: TimeZone,
    read: ReadCounts,
    notes: Vec<timecrypt::Note>,
}

impl Answered {
    fn ask(
        table: &Table,
        query: timecrypt::Query,
        by: Vec<Column>,
        buckets: Option<Buckets>,
        zone: TimeZone,
    ) -> Result<Self> {
        let query = by.iter().fold(query, |query, tag| query.by(&tag.name));
        let query = buckets.into_iter().fold(query, |query, buckets| query.every(buckets.in_zone(zone.clone())));
        let timecrypt::Answer { mut rows, notes, read, .. } = table.query(&query)?;
        rows.sort_by(|a, b| a.time.cmp(&b.time).then_with(|| by_tags(a, b)));
        Ok(Self { rows, by, zone, read, notes })
    }
}

/// Prints an answer of one row with a line for each field, which is easier to read than one long line.
fn print_totals(totals: &AnswerRow, measures: &[Measure], zone: Option<&TimeZone>) -> Result<()> {
    let cells: Vec<_> = measures.iter().zip(&totals.values).collect();
    let fields = || cells.chunk_by(|(a, _), (b, _)| a.field == b.field);
    // Fields differ where some have just a count, or are in different views.
    let mut statistics = Vec::new();
    for measure in measures {
        if !statistics.contains(&measure.statistic) {
            statistics.push(measure.statistic);
        }
    }
    let names = ["field"].into_iter().chain(statistics.iter().map(|statistic| statistic.name()));
    let (mut printer, mut line) =
        (Printer::new(Format::Table, names.map(String::from).collect(), false), Line::default());
    for cells in fields() {
        line.push(Sort::Name, &cells[0].0.field.name);
        for statistic in &statistics {
            match cells.iter().find(|(measure, _)| measure.statistic == *statistic) {
                Some((measure, value)) => measure.push(&mut line, value, zone),
                None => line.push(Sort::Null, ""),
            }
        }
        printer.row(&mut line)?;
    }
    printer.finish()
}

/// Orders rows by their tags, with text that is a whole number first and by its value.
fn by_tags(a: &AnswerRow, b: &AnswerRow) -> Ordering {
    fn key<'a>(tag: &'a Value<'static>) -> (bool, Option<i64>, &'a Value<'static>) {
        let number = if let Value::Text(text) = tag { text.parse().ok() } else { None };
        (number.is_none(), number, tag)
    }
    a.tags.iter().map(key).cmp(b.tags.iter().map(key))
}
