//! Which columns a query reads, and which of their keys that takes.

use super::courses::Untangling;
use super::gather::Gathering;
use super::query::{Measure, Query};
use super::reach::{Needs, Reach};
use super::selection::Selection;
use super::subread::{Granularity, Subread};
use crate::handle::session::Session;
use crate::handle::{State, Table};
use std::ops::Range;
use timecrypt_core::request::{Grain, Request};
use timecrypt_seal::crypto::keys::Purpose;
use timecrypt_seal::data::buckets::{Buckets, Cut};
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::tally::{Statistic, Tally};
use timecrypt_seal::data::time::{Ranges, Timestamp};
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::schema::statistics::{Declaration, Form};
use timecrypt_seal::schema::{Attribute, Definition, Role};
use timecrypt_seal::verify::ReadCounts;
use timecrypt_seal::verify::opener::Wanted;

/// The lists of indices point into `attributes`.
pub struct Columns {
    /// What is tallied, in the order of the ids, so time is first.
    pub attributes: Vec<Attribute>,
    /// The columns whose points all that follows from, likewise.
    pub chunks: Vec<Attribute>,
    pub moments: Vec<usize>,
    pub extremes: Vec<usize>,
    pub measures: Vec<(usize, Statistic)>,
    pub histograms: Vec<usize>,
    with_squares: bool,
}

/// The column whose tally gives a measure.
pub fn measured(definition: &Definition, Measure { column, statistic, condition }: &Measure) -> Result<Attribute> {
    let attribute = definition.attribute_as(column, false)?;
    if let (Statistic::DurationIn | Statistic::Course, Some(condition)) = (statistic, condition) {
        return definition.derive(&Declaration::DurationIn(condition.clone()));
    }
    if !statistic.applies_to(attribute.column.kind) {
        return Err(Error::usage(format!("{column:?} is of type {}, which has no {statistic}", attribute.column.kind)));
    }
    let Some(condition) = condition else {
        let sketch = || definition.derive(&Declaration::Sketch(column.clone()));
        return match statistic {
            Statistic::DurationIn => Err(Error::usage("duration_in needs a condition")),
            _ if statistic.is_of_trend() => definition.derive(&Declaration::Trend(column.clone())),
            _ if statistic.is_of_course() => definition.derive(&Declaration::TimeWeight(column.clone())),
            _ if statistic.fraction().is_some() && !sketch()?.has_digests() => {
                definition.derive_as(column, Form::Values)
            }
            _ if statistic.is_of_sketch() => sketch(),
            _ => Ok(attribute.clone()),
        };
    };
    let is_of_another_form = statistic.is_of_trend() || statistic.is_of_sketch() || statistic.is_of_course();
    if is_of_another_form || matches!(statistic, Statistic::FirstRow | Statistic::LastRow) {
        return Err(Error::usage(format!("{statistic} cannot have a condition")));
    }
    // Where the condition holds, its own fields have a value in every row.
    let counts_rows = attribute.column.role == Role::Time && *statistic == Statistic::Count;
    let filter = |field: &str| definition.derive(&Declaration::Filter(field.to_owned(), condition.clone()));
    let declared =
        condition.fields().filter(|_| counts_rows).filter_map(|field| filter(field).ok()).find(Attribute::has_digests);
    declared.map_or_else(|| filter(column), Ok)
}

impl Columns {
    pub fn new(query: &Query<'_>, definition: &Definition) -> Result<Self> {
        query.by.iter().try_for_each(|tag| definition.attribute_as(tag, true).map(drop))?;
        let of = |measure: &Measure| match measured(definition, measure)? {
            _ if query.is_exact && measure.statistic.fraction().is_some() => {
                definition.derive_as(&measure.column, Form::Values)
            }
            attribute => Ok(attribute),
        };
        let measured = query.measures.iter().map(of).collect::<Result<Vec<_>>>()?;
        let histogram = |(field, bins): &(String, Option<timecrypt_seal::schema::histogram::Bins>)| {
            let bins = bins.clone().map_or_else(|| definition.declared_bins(field), Ok)?;
            definition.derive(&Declaration::Histogram(field.clone(), bins))
        };
        let counted = query.histograms.iter().map(histogram).collect::<Result<Vec<_>>>()?;

        let mut attributes = vec![definition.time()];
        for attribute in measured.iter().chain(&counted) {
            attributes.extend((!attributes.contains(attribute)).then(|| attribute.clone()));
        }
        attributes.sort_by_key(|attribute| attribute.id);
        let index = |attribute: &Attribute| attributes.iter().position(|other| other == attribute).unwrap_or(0);
        let measures: Vec<_> =
            measured.iter().zip(&query.measures).map(|(attribute, m)| (index(attribute), m.statistic)).collect();
        let histograms: Vec<_> = counted.iter().map(index).collect();

        let list = |of_moments: bool, more: &[usize]| {
            let listed = measures
                .iter()
                .filter(|(_, s)| (s.needs_moments() || s.is_of_trend() || s.is_of_sketch()) == of_moments);
            let mut list: Vec<_> = listed.map(|&(at, _)| at).chain(more.iter().copied()).collect();
            list.sort_unstable();
            list.dedup();
            list
        };
        let needs_rows = measures.iter().any(|(_, s)| matches!(s, Statistic::FirstRow | Statistic::LastRow));
        Ok(Self {
            moments: list(true, if measures.is_empty() && histograms.is_empty() { &[0] } else { &histograms }),
            extremes: list(false, if needs_rows { &[0] } else { &[] }),
            with_squares: measures.iter().any(|(_, statistic)| statistic.needs_squares()),
            chunks: chunks(&attributes, definition),
            attributes,
            measures,
            histograms,
        })
    }

    /// All that digests and extremes hold.
    pub fn summed(definition: &Definition) -> Self {
        let (attributes, (measures, histograms)) = (definition.summed(), Default::default());
        let (moments, extremes) = (
            (0..attributes.len()).collect(),
            (0..attributes.len()).filter(|&at| attributes[at].is_like_field()).collect(),
        );
        Self {
            chunks: chunks(&attributes, definition),
            moments,
            extremes,
            attributes,
            measures,
            histograms,
            with_squares: true,
        }
    }

    pub fn have_digests(&self) -> bool {
        self.attributes.iter().all(Attribute::has_digests)
    }

    pub fn needs<'a>(&'a self, buckets: Option<&'a Buckets>) -> Needs<'a> {
        let of = |list: &'a [usize], purpose: Purpose| list.iter().map(move |&at| (&self.attributes[at], purpose));
        let squares = of(&self.moments, Purpose::Squares)
            .filter(|(attribute, squares)| self.with_squares && attribute.purposes().any(|p| p == *squares));
        let trees = of(&self.moments, Purpose::Totals).chain(squares).chain(of(&self.extremes, Purpose::Extremes));
        Needs { columns: &self.chunks, trees: self.have_digests().then(|| trees.collect()), buckets, tags: Vec::new() }
    }

    /// Completes a request. Also gives the columns whose digests and whose extremes it asks for.
    pub fn wanted(&self, mut request: Request, has_points: bool) -> (Wanted, [Vec<usize>; 2]) {
        let since = |list: &Vec<usize>| list.iter().map(|&at| self.attributes[at].since).min();
        let mut lists =
            [&self.moments, &self.extremes].map(|list| if self.have_digests() { list.clone() } else { Vec::new() });
        if has_points {
            let derived = lists
                .iter()
                .flatten()
                .map(|&at| &self.attributes[at])
                .filter(|attribute| attribute.derivation.is_some());
            request.points_before = derived.map(|attribute| attribute.since).max().unwrap_or(0);
        } else {
            request.digests_since = Some(lists.iter().filter_map(since).min().unwrap_or(1));
        }
        if lists[1].is_empty() {
            request.grain = Grain::Nodes;
        }
        // Time gives a row to the buckets whose records are older than every other column of a list.
        // A view may lack its count, and digests can do without: a record that lacks them counts nothing.
        let oldest = Some(request.oldest_summed());
        for list in lists.iter_mut().skip(usize::from(!has_points)).filter(|list| since(list) > oldest) {
            list.insert(0, 0);
        }
        let [moments, extremes] =
            lists.each_ref().map(|list| list.iter().map(|&at| self.attributes[at].clone()).collect::<Vec<_>>());
        let mut wanted = Wanted::new(request, &moments, &extremes, if has_points { &self.chunks } else { &[] });
        wanted.with_squares = self.with_squares;
        (wanted, lists)
    }
}

fn chunks(attributes: &[Attribute], definition: &Definition) -> Vec<Attribute> {
    let inputs =
        attributes.iter().flat_map(|attribute| &attribute.derivation).flat_map(|derivation| derivation.inputs());
    let plain = attributes.iter().filter(|attribute| attribute.derivation.is_none());
    let mut chunks: Vec<_> = plain.chain(inputs.map(|id| definition.attribute_by_id(id))).cloned().collect();
    chunks.sort_by_key(|attribute| attribute.id);
    chunks.dedup();
    chunks
}

// Whole buckets in the form that a digest holds, for sealing them again.

/// The buckets that have rows, in order: each one's start, and a tally for each column with digests.
pub type Totals = Vec<(Timestamp, Vec<Tally>)>;

/// Cuts whole buckets of a stream with this many records into stretches whose totals fit in memory.
pub fn slices(cut: &Cut, times: Range<Timestamp>, records: u64) -> Ranges {
    const BUCKETS_AT_ONCE: i64 = 20_000;
    let length = times.end.0 - times.start.0;
    let count =
        (length / cut.buckets.typical_width()).min(records.try_into().unwrap_or(i64::MAX)) / BUCKETS_AT_ONCE + 1;
    let inner = (1..count).map(|n| cut.floor(Timestamp(times.start.0 + length / count * n)));
    let borders: Vec<_> = [times.start].into_iter().chain(inner).chain([times.end]).collect();
    borders.windows(2).map(|pair| pair[0]..pair[1]).filter(|times| !times.is_empty()).collect()
}

impl Session {
    /// The totals of all the subread's streams together, in fixed point. A subread of points may lie in
    /// downsampled ranges, where they are fine enough.
    pub fn totals(&mut self, table: &Table, state: &State, subread: Subread, buckets: &Buckets) -> Result<Totals> {
        let (query, columns) =
            (Query::new(Selection::all()).every(buckets.clone()), Columns::summed(&state.definition));
        let mut subreads = if matches!(subread.granularity, Granularity::Points) {
            let streams: Vec<_> = subread.streams.into_iter().map(|(_, stream)| stream).collect();
            let needs =
                Needs { columns: &columns.chunks, trees: Some(Vec::new()), buckets: Some(buckets), tags: Vec::new() };
            let (subreads, notes) = Reach::of(&state.directory).subreads(table, &streams, &subread.range, &needs)?;
            notes
                .is_empty()
                .then_some(subreads)
                .ok_or_else(|| state.definition.too_fine("a bucket", &[subread.range]))?
        } else {
            vec![subread]
        };
        // The rows of several streams have no course together, and are not read for one.
        let is_alone = subreads.iter().all(|subread| subread.streams.len() == 1);
        let mut untangling = Untangling::default();
        loop {
            let mut gathering = Gathering::new(&query, &columns, state, &untangling);
            gathering.precision = Precision::Fixed;
            gathering.read(table, self, &mut subreads, &mut ReadCounts::default())?;
            let (totals, tangles) = gathering.into_tallies();
            if tangles.is_empty()
                || !is_alone
                || !untangling.refine(&tangles, &mut subreads, state.definition.window, true)
            {
                return Ok(totals);
            }
        }
    }
}
