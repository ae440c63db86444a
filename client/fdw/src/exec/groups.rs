//! Returns the groups of an aggregate that was pushed down.

use super::context::Context;
use super::{cuts, presence};
use crate::callback::Callback;
use crate::error::OrRaise;
use crate::histogram;
use crate::plan::recipe::{Bucket, Measure, Output};
use crate::types::{self, Codec};
use pgrx::pg_sys::{self, AttrNumber};
use pgrx::{AnyNumeric, FromDatum, IntoDatum, PgTupleDesc};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use timecrypt::{
    Answer, AnswerRow, Bins, Buckets, Condition, Kind, Query, ReadCounts, Role, Statistic, Timestamp, Value,
};

/// Where an attribute of the scan tuple comes from.
enum Source {
    Bucket(usize),
    Tag(usize, Codec),
    Statistic(usize, Codec),
    /// With the type of the result.
    Histogram(usize, pg_sys::Oid),
    Nothing,
}

/// A column, a statistic and a condition.
type Asked<'a> = (&'a str, Statistic, Option<Condition>);

fn asked<'a>(context: &'a Context, measure: &Measure) -> Asked<'a> {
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
    Bits(usize),
    Digits(String),
}

/// Names each stretch of time by the first time that had the same label.
struct Labeller<'a> {
    context: &'a Context,
    expression: usize,
    oid: pg_sys::Oid,
    firsts: RefCell<HashMap<Label, Timestamp>>,
    /// Set if the expression was found to change within a stretch.
    has_missed: Cell<bool>,
}

impl Labeller<'_> {
    unsafe fn label(&self, time: Timestamp) -> Label {
        match (self.oid, self.context.evaluate_at(self.expression, time)) {
            (_, None) => Label::Null,
            (pg_sys::NUMERICOID, Some(datum)) => AnyNumeric::from_datum(datum, false)
                .map_or(Label::Null, |number| Label::Digits(number.normalize().into())),
            (pg_sys::FLOAT8OID, Some(datum)) => {
                Label::Bits((f64::from_bits(datum.value() as u64) + 0.0).to_bits() as usize)
            }
            (_, Some(datum)) => Label::Bits(datum.value()),
        }
    }

    unsafe fn name(&self, stretch: Range<Timestamp>) -> Timestamp {
        let last = Timestamp::from_micros(stretch.end.micros() - 1);
        let (label, at_end) = self.context.briefly(|| (self.label(stretch.start), self.label(last)));
        self.has_missed.set(self.has_missed.get() || label != at_end);
        *self.firsts.borrow_mut().entry(label).or_insert(stretch.start)
    }
}

impl Groups {
    /// `outputs` must describe the attributes of the context's slot, in order.
    pub unsafe fn start(
        context: &Context,
        outputs: &[Output],
        required: Option<&Measure>,
        latest: Option<usize>,
    ) -> Self {
        let descriptor = PgTupleDesc::from_pg_unchecked((*context.slot.0).tts_tupleDescriptor);
        let (mut by, mut measures, mut filter_tags, mut sources, mut bucket) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), None);
        let mut histograms = Vec::new();
        for (index, (output, attribute)) in outputs.iter().zip(descriptor.iter()).enumerate() {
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
                    let kind = types::kind_of(attribute.atttypid).filter(|_| !is_time).unwrap_or(Kind::Time);
                    Source::Statistic(measures.len() - 1, Codec::new(attribute.atttypid, kind))
                }
                Output::Histogram { of, edges } => {
                    let edges = || context.evaluate(*edges).and_then(|edges| FromDatum::from_datum(edges, false));
                    let bins = context.briefly(|| histogram::bins_of(edges()));
                    histograms.push((context.shape.planned(*of, &[Role::Field]).column.name.as_str(), bins));
                    Source::Histogram(histograms.len() - 1, attribute.atttypid)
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

    /// Leaves the slot empty after the last group. `context` must be the one that this was started with.
    pub unsafe fn next(&mut self, context: &Context) {
        context.slot.clear();
        let Some(row) = self.rows.next() else { return };
        for (index, source) in self.sources.iter().enumerate() {
            let datum = match source {
                Source::Bucket(label) => row.time.and_then(|time| context.evaluate_at(*label, time)),
                Source::Tag(tag, codec) => codec.datum(&row.tags[*tag]),
                Source::Statistic(measure, codec) => codec.datum(&row.values[*measure]),
                Source::Histogram(at, oid) => histogram::counts(*oid, &row.histograms[*at]).into_datum(),
                Source::Nothing => None,
            };
            context.slot.set(index, datum);
        }
        context.slot.store();
    }
}

type Name<'a> = &'a dyn Fn(Range<Timestamp>) -> Timestamp;

unsafe fn ask(
    context: &Context,
    filter_tags: &[(usize, AttrNumber)],
    by: &[&str],
    measures: &[Asked<'_>],
    histograms: &[(&str, Bins)],
    bucket: Option<Bucket>,
    latest: Option<usize>,
) -> Answer {
    let probes =
        if measures.is_empty() && histograms.is_empty() { presence::probes(&context.shape) } else { Vec::new() };
    let run = |cut: Option<(Buckets, Name<'_>)>, latest: Option<usize>| {
        context.select(filter_tags, true, |snapshot, selection| {
            let cut = cut.map(|(buckets, label)| (buckets, Callback(label)));
            let cut = cut.as_ref().map(|(buckets, label)| (buckets, |times| label.call(times)));
            let query = by.iter().fold(Query::new(selection), |query, tag| query.by(tag));
            let query = measures.iter().fold(query, |query, (of, statistic, condition)| match condition {
                Some(condition) => query.measure_where(of, *statistic, condition.clone()),
                None => query.measure(of, *statistic),
            });
            let query = histograms.iter().fold(query, |query, (of, bins)| query.histogram(of, Some(bins.clone())));
            let query =
                cut.iter().fold(query, |query, (buckets, label)| query.every(Buckets::clone(buckets)).labelled(label));
            let query = latest.into_iter().fold(query, Query::latest);
            presence::ask(&probes, &query, |query| snapshot.query(&context.shape.table, query))
        })
    };
    let Some(bucket) = bucket else { return run(None, None) };
    let (expression, oid) = (bucket.label, context.type_of(bucket.label));
    let labeller = Labeller { context, expression, oid, firsts: RefCell::default(), has_missed: Cell::new(false) };
    let name = |stretch: Range<Timestamp>| labeller.name(stretch);
    // Where clocks go back over midnight, so does the day.
    let latest = latest.filter(|_| context.briefly(|| cuts::has_steady_clock(context, &bucket)));
    let guessed = context.briefly(|| cuts::guess(context, &bucket)).map(|buckets| run(Some((buckets, &name)), latest));
    if guessed.is_some() && labeller.has_missed.get() {
        crate::oblivious::refuse_second_try(&context.shape);
    }
    guessed
        .filter(|_| !labeller.has_missed.get())
        .unwrap_or_else(|| run(Some((Buckets::micros(1).or_raise(), &name)), None))
}
