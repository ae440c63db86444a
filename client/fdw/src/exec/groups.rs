//! Returns the groups of an aggregate that was pushed down.
//!
//! Where the library should cut time is guessed from a bucket function's arguments as they are now. A wrong
//! guess costs time and not correctness: each stretch is checked against the function itself, and the fallback
//! is a bucket for each distinct time.

use super::context::{Context, ask_with_probes, probes};
use crate::error::{self, OrRaise, report};
use crate::histogram;
use crate::pg::{self, Datum, Memory, Row, ThreadBound};
use crate::recipe::{Bucket, Measure, Output};
use crate::toolkit::Summary;
use crate::types::{self, Codec, DAY, SECOND, fixed_micros, library_time, postgres_time};
use pgrx::pg_sys::{self, AttrNumber};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use timecrypt::jiff::tz::{Offset, TimeZone};
use timecrypt::{
    Answer, AnswerRow, Bins, Buckets, Condition, Kind, Query, ReadCounts, Role, Statistic, Timestamp, Value,
};

/// Where `time_bucket` counts from unless told otherwise: 2000-01-03.
const DEFAULT_ORIGIN: i64 = 10_959 * DAY;

/// Where an attribute of the scan tuple comes from.
enum Source {
    Bucket(usize),
    Tag(usize, Codec),
    Statistic(usize, Codec),
    Summary(usize, Summary, Codec),
    /// With the type of the result.
    Histogram(usize, pg_sys::Oid),
    Nothing,
}

/// A column, a statistic and a condition.
type Asked<'a> = (&'a str, Statistic, Option<Condition>);

fn asked<'a>(context: &'a Context<'_>, measure: &Measure) -> Asked<'a> {
    let of = context.shape.planned(measure.of, &[Role::Time, Role::Field]);
    (
        &of.column.name,
        measure.statistic.parse().or_raise(),
        measure.condition.as_ref().map(|text| text.parse().or_raise()),
    )
}

pub struct Groups {
    rows: std::vec::IntoIter<AnswerRow>,
    sources: Vec<Source>,
    pub read: ReadCounts,
}

/// A label in a form that is equal where the labels are.
#[derive(PartialEq, Eq, Hash)]
enum Label {
    Null,
    Bits(u64),
    Digits(String),
}

/// Names each stretch of time by the first time that had the same label.
struct Labeller<'a, 'q> {
    context: &'a Context<'q>,
    expression: usize,
    firsts: RefCell<HashMap<Label, Timestamp>>,
    /// Set if the expression was found to change within a stretch.
    has_missed: Cell<bool>,
}

impl Labeller<'_, '_> {
    fn label(&self, time: Timestamp, memory: Memory<'_>) -> Label {
        let Some(datum) = self.context.evaluate_at(self.expression, time, memory) else { return Label::Null };
        match datum.numeric() {
            Some(number) => Label::Digits(number.normalize().into()),
            None if datum.oid() == pg_sys::FLOAT8OID => Label::Bits((f64::from_bits(datum.word()) + 0.0).to_bits()),
            None => Label::Bits(datum.word()),
        }
    }

    fn name(&self, stretch: Range<Timestamp>) -> Timestamp {
        let last = Timestamp::from_micros(stretch.end.micros() - 1);
        let (label, at_end) =
            self.context.node.briefly(|memory| (self.label(stretch.start, memory), self.label(last, memory)));
        self.has_missed.set(self.has_missed.get() || label != at_end);
        *self.firsts.borrow_mut().entry(label).or_insert(stretch.start)
    }
}

impl Groups {
    /// `outputs` describes the attributes of the scan tuple, in order.
    pub fn start(context: &Context<'_>, outputs: &[Output], required: Option<&Measure>, latest: Option<usize>) -> Self {
        let (mut by, mut measures, mut filter_tags, mut sources, mut bucket) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), None);
        let mut histograms = Vec::new();
        for (index, (output, oid)) in outputs.iter().zip(context.node.column_types()).enumerate() {
            if let Output::Tag(tag) | Output::Spare(tag) = output {
                filter_tags.extend(context.recipe.filter_tags.contains(tag).then_some((index, *tag)));
            }
            sources.push(match output {
                Output::Bucket(cut) => Source::Bucket(bucket.insert(*cut).label),
                Output::Tag(tag) => {
                    let tag = context.shape.planned(*tag, &[Role::Tag]);
                    by.push(tag.column.name.as_str());
                    Source::Tag(by.len() - 1, tag.codec)
                }
                Output::Statistic(measure) => {
                    let (of, statistic, condition) = asked(context, measure);
                    measures.push((of, statistic, condition));
                    let is_time = measure.of == context.shape.time().number && statistic != Statistic::Count;
                    let kind = types::kind_of(oid).filter(|_| !is_time).unwrap_or(Kind::Time);
                    Source::Statistic(measures.len() - 1, Codec::new(oid, kind))
                }
                Output::Summary(measure, summary) => {
                    measures.push(asked(context, measure));
                    Source::Summary(measures.len() - 1, *summary, Codec::new(oid, Kind::Text))
                }
                Output::Histogram { of, edges } => {
                    let edges = context.node.briefly(|memory| context.node.evaluate(*edges, memory)?.floats());
                    let bins = histogram::bins_of(edges);
                    histograms.push((context.shape.planned(*of, &[Role::Field]).column.name.as_str(), bins));
                    Source::Histogram(histograms.len() - 1, oid)
                }
                Output::Spare(_) => Source::Nothing,
            });
        }
        measures.extend(required.map(|measure| asked(context, measure)));

        let Answer { mut rows, notes, read, .. } =
            ask(context, &filter_tags, &by, &measures, &histograms, bucket, latest);
        context.tell(&notes);
        rows.retain(|row| required.is_none() || row.values.last() != Some(&Value::Int(0)));
        Self { rows: rows.into_iter(), sources, read }
    }

    /// Leaves `output` empty after the last group.
    pub fn next<'r>(&mut self, context: &'r Context<'_>, mut output: Row<'r>) {
        let Some(row) = self.rows.next() else { return };
        let memory = output.memory();
        for (index, source) in self.sources.iter().enumerate() {
            let datum = match source {
                Source::Bucket(label) => row.time.and_then(|time| context.evaluate_at(*label, time, memory)),
                Source::Tag(tag, codec) => codec.datum(&row.tags[*tag], memory),
                Source::Statistic(measure, codec) => codec.datum(&row.values[*measure], memory),
                Source::Summary(measure, summary, codec) => match &row.values[*measure] {
                    Value::Text(course) => codec.datum(&summary.text(&course.parse().or_raise()).into(), memory),
                    _ => None,
                },
                Source::Histogram(at, oid) => histogram::counts(*oid, &row.histograms[*at], memory),
                Source::Nothing => None,
            };
            output.set(index, datum);
        }
        output.store();
    }
}

type Name<'a> = &'a dyn Fn(Range<Timestamp>) -> Timestamp;

fn ask(
    context: &Context<'_>,
    filter_tags: &[(usize, AttrNumber)],
    by: &[&str],
    measures: &[Asked<'_>],
    histograms: &[(&str, Bins)],
    bucket: Option<Bucket>,
    latest: Option<usize>,
) -> Answer {
    let probes = if measures.is_empty() && histograms.is_empty() { probes(&context.shape) } else { Vec::new() };
    let run = |cut: Option<(Buckets, Name<'_>)>, latest: Option<usize>| {
        context.select(filter_tags, true, |snapshot, selection| {
            let cut = cut.map(|(buckets, label)| (buckets, ThreadBound::new(label)));
            let cut = cut.as_ref().map(|(buckets, label)| (buckets, |times| label.get()(times)));
            let query = by.iter().fold(Query::new(selection), |query, tag| query.by(tag));
            let query = measures.iter().fold(query, |query, (of, statistic, condition)| match condition {
                Some(condition) => query.measure_where(of, *statistic, condition.clone()),
                None => query.measure(of, *statistic),
            });
            let query = histograms.iter().fold(query, |query, (of, bins)| query.histogram(of, Some(bins.clone())));
            let query =
                cut.iter().fold(query, |query, (buckets, label)| query.every(Buckets::clone(buckets)).labelled(label));
            let query = latest.into_iter().fold(query, Query::latest);
            ask_with_probes(&probes, &query, |query| snapshot.query(&context.shape.table, query))
        })
    };
    let Some(bucket) = bucket else { return run(None, None) };
    let labeller =
        Labeller { context, expression: bucket.label, firsts: RefCell::default(), has_missed: Cell::new(false) };
    let name = |stretch: Range<Timestamp>| labeller.name(stretch);
    // Where clocks go back over midnight, so does the day.
    let latest = latest.filter(|_| context.node.briefly(|memory| has_steady_clock(context, &bucket, memory)));
    let guessed = context
        .node
        .briefly(|memory| guess_buckets(context, &bucket, memory))
        .map(|buckets| run(Some((buckets, &name)), latest));
    // A second batch would show the store what the first one held.
    if guessed.is_some() && labeller.has_missed.get() && context.shape.remote.client.is_oblivious() {
        report(error::NOT_SUPPORTED, "these buckets cannot be answered obliviously")
            .hint("Group by time_bucket with a fixed width.")
            .raise()
    }
    guessed
        .filter(|_| !labeller.has_missed.get())
        .unwrap_or_else(|| run(Some((Buckets::micros(1).or_raise(), &name)), None))
}

/// Buckets for a unit of `date_trunc`. For a longer unit, years do.
fn of_unit(unit: &str) -> Option<Buckets> {
    let width = match unit.to_ascii_lowercase().trim_end_matches('s') {
        "millisecond" => "1ms",
        "second" => "1s",
        "minute" => "1m",
        "hour" => "1h",
        "day" => "1d",
        "week" => "1w",
        "month" => "1mo",
        "quarter" => "3mo",
        "year" | "decade" | "century" | "millennium" => "1y",
        _ => return None,
    };
    width.parse().ok()
}

/// The zone whose offsets are those that `offset_at` gives. To PostgreSQL a name may be a place,
/// an abbreviation or a POSIX rule.
fn zone_like(name: &str, offset_at: impl Fn(Timestamp) -> i64) -> Option<TimeZone> {
    let probes = [0, 7300, 7480, 19_737, 19_919]
        .map(|day| Timestamp::from_micros(day * DAY))
        .map(|time| (time, offset_at(time)));
    let fixed = Offset::from_seconds((probes[0].1 / SECOND) as i32).map(TimeZone::fixed);
    let agrees = |zone: &TimeZone| {
        probes.iter().all(|(time, offset)| i64::from(zone.to_offset(time.to_jiff()).seconds()) * SECOND == *offset)
    };
    [TimeZone::get(name), TimeZone::posix(name), fixed].into_iter().flatten().find(agrees)
}

/// The zone on whose clocks a bucket's function counts.
fn zone(context: &Context<'_>, bucket: &Bucket, memory: Memory<'_>) -> Option<TimeZone> {
    let offset = |time: Timestamp, zone: Option<&str>| {
        pg::local_time(postgres_time(time), zone).map_or(0, |local| library_time(local).micros() - time.micros())
    };
    if let Some(zone) = bucket.zone {
        let name = context.node.evaluate(zone, memory)?.string()?;
        zone_like(&name, |time| offset(time, Some(&name)))
    } else if bucket.in_session_zone {
        zone_like(&pg::session_zone(), |time| offset(time, None))
    } else {
        Some(TimeZone::UTC)
    }
}

fn has_steady_clock(context: &Context<'_>, bucket: &Bucket, memory: Memory<'_>) -> bool {
    zone(context, bucket, memory)
        .is_some_and(|zone| zone.following(Timestamp::STORABLE.start.to_jiff()).next().is_none())
}

fn guess_buckets(context: &Context<'_>, bucket: &Bucket, memory: Memory<'_>) -> Option<Buckets> {
    let evaluate = |expression: usize| context.node.evaluate(expression, memory);
    let zone = zone(context, bucket, memory)?;
    let Some(width) = bucket.width else { return Some(of_unit("day")?.in_zone(zone)) };
    let width = evaluate(width)?;
    if let Some(unit) = width.string() {
        return Some(of_unit(&unit)?.in_zone(zone));
    }
    let (buckets, default_origin) = match (width.interval(), fixed_micros(width)) {
        (Some(_), Some(micros)) => (Buckets::micros(micros), DEFAULT_ORIGIN),
        (Some(interval), None) => (Buckets::months(interval.month.into()), DEFAULT_ORIGIN),
        (None, micros) => (Buckets::micros(micros?), 0),
    };
    let on_local_clock =
        |time: Timestamp| time.micros().saturating_add(i64::from(zone.to_offset(time.to_jiff()).seconds()) * SECOND);
    let origin = bucket
        .origin
        .and_then(evaluate)
        .map_or(default_origin, |origin| on_local_clock(Codec::new(origin.oid(), Kind::Time).timestamp(origin)));
    let offset = bucket.offset.and_then(evaluate);
    // Without a zone of its own, the function counts an offset's days on the session's clocks.
    let is_of_session = bucket.zone.is_none() && context.shape.time().codec.oid() == pg_sys::TIMESTAMPTZOID;
    let has_days = offset.and_then(Datum::interval).is_some_and(|offset| offset.day != 0);
    if has_days && is_of_session && !has_steady_clock(context, &Bucket { in_session_zone: true, ..*bucket }, memory) {
        return None;
    }
    let offset = offset.map_or(Some(0), fixed_micros)?;
    Some(buckets.ok()?.with_origin(Timestamp::from_micros(origin.checked_add(offset)?)).in_zone(zone))
}
