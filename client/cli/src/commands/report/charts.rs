//! Reads what a view allows, as finely as a page can hold it.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::tz::TimeZone;
use serde_json::{Value as Json, json};
use timecrypt::{Buckets, Column, Order, Query, Role, Selection, Statistic, Table, Timestamp, Value, View};

use super::Report;
use crate::allowance::split_resolution;
use crate::buckets::bucket_length;
use crate::calendar::Calendar;
use crate::context::time_name;
use crate::error::{Error, Result};
use crate::input::value::time::parse_zone;
use crate::output::text;
use crate::terminal::{counted, listed};

/// A page has about this many points or buckets, in all its lines together.
const MOST_POINTS: usize = 300_000;
const MOST_LINES: usize = 3000;

/// One field of one series: times in milliseconds, and a list of values for each statistic.
#[derive(Default, Clone)]
struct Line {
    times: Vec<f64>,
    values: [Vec<f64>; 3],
}

/// A line for each field, by the series' tags. Streams whose tags the view hides also differ by their ids.
type Lines = BTreeMap<(Vec<Value<'static>>, Option<timecrypt::StreamId>), Vec<Line>>;

pub struct Charts {
    pub charts: Vec<Json>,
    /// `None` for points.
    pub every: Option<String>,
    pub zone: String,
    pub as_of: Option<Timestamp>,
    pub notes: Vec<String>,
}

struct Reader<'a> {
    table: &'a Table,
    selection: Selection<'static>,
    tags: Vec<Column>,
    fields: Vec<Column>,
    lines: Lines,
    not_finite: u64,
    notes: Vec<String>,
}

/// The rows that both the flags and the view take.
fn selection(report: &Report, table: &Table, view: &View) -> Result<Selection<'static>> {
    let (range, flagged) = (report.rows.range()?, report.rows.streams(table)?);
    let from = view.from.map_or(range.start, |from| from.max(range.start));
    let mut tags: BTreeMap<_, _> = view.filter.tags().map(|(tag, values)| (tag, values.clone())).collect();
    for (tag, values) in flagged.tags() {
        tags.entry(tag).or_insert_with(|| values.clone()).retain(|value| values.contains(value));
    }
    let times = Selection::all().from(from).to(view.to.map_or(range.end, |to| to.min(range.end)).max(from));
    Ok(report.age.limit(tags.into_iter().fold(times, |selection, (tag, values)| selection.tag(tag, values))))
}

impl Charts {
    pub fn read(report: &Report, table: &Table, view: &View) -> Result<Self> {
        let of_role = |role: Role, names: &Option<Vec<String>>| {
            let is_shown = |column: &Column| {
                column.role == role && names.as_ref().is_none_or(|names| names.contains(&column.name))
            };
            Vec::from_iter(table.readable_columns().into_iter().filter(is_shown))
        };
        let tags = of_role(Role::Tag, &view.tags);
        let (fields, others): (Vec<_>, Vec<_>) = of_role(Role::Field, &view.fields)
            .into_iter()
            .partition(|field| field.kind.is_number() && Calendar::of(field).is_none());
        let statistics = [Statistic::Avg, Statistic::Min, Statistic::Max].into_iter();
        let statistics: Vec<_> = statistics.filter(|statistic| view.stats.contains(&statistic.name())).collect();
        let (Some(field), Some(&statistic)) = (fields.first(), statistics.first()) else {
            return Err(Error::usage("the view has no numbers, averages or extremes to chart")
                .hint("`timecrypt query` and `timecrypt export` read the rest."));
        };
        let (resolution, own_zone) = view.resolution.as_deref().map(split_resolution).unzip();
        let own_zone = own_zone.flatten().and_then(|name| parse_zone(name).ok());
        let zone = own_zone.or(report.rows.times.timezone.clone()).unwrap_or(TimeZone::UTC);
        let selection = selection(report, table, view)?.showing(tags.iter().map(|tag| &tag.name));

        let (time, has_points) = (time_name(table), resolution.is_none());
        let measure = if has_points { (&*time, Statistic::Count) } else { (&*field.name, statistic) };
        let survey = tags.iter().fold(Query::new(selection.clone()), |query, tag| query.by(&tag.name));
        let survey = table.query(&survey.measure(measure.0, measure.1))?;
        let lines = survey.rows.len().max(1) * fields.len();
        if lines > MOST_LINES {
            return Err(Error::usage(format!(
                "that is {}, and a page holds {MOST_LINES}",
                counted(lines as u64, "line")
            ))
            .hint("Choose some streams with --where."));
        }
        let rows: f64 = survey.rows.iter().filter_map(|row| row.values[0].as_f64()).sum();
        let fits = has_points && rows * fields.len() as f64 <= MOST_POINTS as f64 && table.decayed().is_empty();
        let every = match &report.every {
            Some(length) => Some(length.as_str()),
            None if fits => None,
            None => Some(bucket_length(
                table,
                &selection,
                (&field.name, statistic),
                resolution,
                &zone,
                MOST_POINTS / lines,
            )?),
        };

        let notes = (!others.is_empty())
            .then(|| format!("only numbers are charted, and not {}", listed(others.iter().map(|field| &field.name))));
        let mut reader =
            Reader { table, selection, tags, fields, lines: Lines::new(), not_finite: 0, notes: Vec::from_iter(notes) };
        if !report.rows.is_everything() {
            let (Range { start, end }, streams) = (report.rows.range()?, report.rows.streams(table)?);
            let parts = [
                (!streams.is_all()).then(|| streams.to_string()),
                (start > Timestamp::STORABLE.start).then(|| format!("from {start}")),
                (end < Timestamp::STORABLE.end).then(|| format!("before {end}")),
            ];
            reader.notes.push(format!(
                "this is only a part of the view: {}",
                Vec::from_iter(parts.into_iter().flatten()).join(", ")
            ));
        }
        let names = match every {
            Some(length) => reader.read_buckets(length.parse::<Buckets>()?.in_zone(zone.clone()), &statistics)?,
            None => reader.read_points()?,
        };
        if reader.not_finite > 0 {
            reader.notes.push(format!("left out {} of NaN or infinity", counted(reader.not_finite, "point")));
        }
        // Months have no fixed length.
        let step = |length: &str| {
            let months = length
                .strip_suffix("mo")
                .map(|count| (count, 31))
                .or(length.strip_suffix('y').map(|count| (count, 366)));
            let days = months.and_then(|(count, days)| Some(count.trim().parse::<u64>().ok()? * days));
            days.map(|days| days as f64 * 864e5)
                .or(timecrypt::parse_duration(length).ok().map(|length| length.as_secs_f64() * 1e3))
        };
        Ok(Self {
            charts: reader.charts(&names, every.and_then(step)),
            every: every.map(String::from),
            zone: text::zone(&zone),
            as_of: survey.read.as_of,
            notes: reader.notes,
        })
    }
}

impl Reader<'_> {
    /// `values` has as many for each field as a line has lists.
    fn add(
        &mut self,
        series: (Vec<Value<'static>>, Option<timecrypt::StreamId>),
        time: Timestamp,
        values: &[Option<f64>],
    ) {
        let lines = self.lines.entry(series).or_insert_with(|| vec![Line::default(); self.fields.len()]);
        for (line, values) in lines.iter_mut().zip(values.chunks(values.len() / self.fields.len())) {
            if values.iter().flatten().any(|value| !value.is_finite()) {
                self.not_finite += 1;
            } else if values.iter().all(Option::is_some) {
                line.times.push(time.micros() as f64 / 1e3);
                line.values.iter_mut().zip(values.iter().flatten()).for_each(|(list, &value)| list.push(value));
            }
        }
    }

    /// Gives the names of each line's lists.
    fn read_points(&mut self) -> Result<Vec<&'static str>> {
        let names: Vec<_> = self.fields.iter().map(|field| field.name.clone()).collect();
        let mut scan =
            self.table.scan(&self.selection, &Vec::from_iter(names.iter().map(String::as_str)), Order::Ascending)?;
        self.notes.extend(scan.notes().iter().map(ToString::to_string));
        while let Some(row) = scan.next_row()? {
            let tags = self.tags.iter().map(|tag| row.stream().tag(&tag.name).clone()).collect();
            let values: Vec<_> = (0..names.len()).map(|index| row.field(index).as_f64()).collect();
            self.add((tags, Some(row.stream().id())), row.time(), &values);
        }
        Ok(vec!["value"])
    }

    fn read_buckets(&mut self, buckets: Buckets, statistics: &[Statistic]) -> Result<Vec<&'static str>> {
        let query =
            self.tags.iter().fold(Query::new(self.selection.clone()).every(buckets), |query, tag| query.by(&tag.name));
        let measures = self.fields.iter().flat_map(|field| statistics.iter().map(move |&statistic| (field, statistic)));
        let answer = self
            .table
            .query(&measures.fold(query, |query, (field, statistic)| query.measure(&field.name, statistic)))?;
        if answer.rows.len() * self.fields.len() > 2 * MOST_POINTS {
            return Err(Error::usage(format!(
                "that is more than the {} of a page",
                counted(2 * MOST_POINTS as u64, "bucket")
            ))
            .hint("Give a longer --every, or narrow it with --from, --to or --where."));
        }
        self.notes.extend(answer.notes.iter().map(ToString::to_string));
        for row in answer.rows {
            let values: Vec<_> = row.values.iter().map(Value::as_f64).collect();
            row.time.into_iter().for_each(|time| self.add((row.tags.clone(), None), time, &values));
        }
        Ok(statistics.iter().map(|statistic| statistic.name()).collect())
    }

    /// `step` is the length of a bucket in milliseconds.
    fn charts(&self, names: &[&str], step: Option<f64>) -> Vec<Json> {
        let label = |tags: &[Value]| {
            let tagged = self.tags.iter().zip(tags).filter(|(_, value)| !value.is_null());
            Vec::from_iter(tagged.map(|(tag, value)| format!("{} = {}", tag.name, text::cell(value, tag)))).join(", ")
        };
        let chart = |(at, field): (usize, &Column)| {
            let lines = self
                .lines
                .iter()
                .map(|((tags, _), lines)| (tags, &lines[at]))
                .filter(|(_, line)| !line.times.is_empty());
            let lines = lines.map(
                |(tags, line)| json!({"label": label(tags), "times": line.times, "values": line.values[..names.len()]}),
            );
            json!({"field": field.name, "statistics": names, "step": step, "lines": Json::from_iter(lines)})
        };
        self.fields.iter().enumerate().map(chart).collect()
    }
}
