//! Statistics by bucket and tag.

use super::columns::Columns;
use super::courses::Untangling;
use super::gather::{Finished, Gathered, Gathering, tangled};
use super::note::{Gone, Note};
use super::reach::Reach;
use super::selection::{Selection, check_age};
use super::subread::{Granularity, Subread};
use crate::handle::client::{Concealed, Round};
use crate::handle::session::{Session, Snapshot};
use crate::handle::{State, Table};
use std::ops::Range;
use timecrypt_seal::data::buckets::Buckets;
use timecrypt_seal::data::tally::Statistic;
use timecrypt_seal::data::time::{Timestamp, WindowLength};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{ErrorKind, Result};
use timecrypt_seal::schema::condition::Condition;
use timecrypt_seal::schema::histogram::{Bins, Histogram};
use timecrypt_seal::verify::ReadCounts;

#[derive(Debug, Clone)]
pub struct Measure {
    pub column: String,
    pub statistic: Statistic,
    pub condition: Option<Condition>,
}

/// Statistics to compute, like `SELECT … GROUP BY time_bucket(…), tags`.
#[derive(Clone, Default)]
pub struct Query<'a> {
    pub(crate) selection: Selection<'a>,
    pub(super) measures: Vec<Measure>,
    pub(super) histograms: Vec<(String, Option<Bins>)>,
    pub(super) by: Vec<String>,
    pub(super) buckets: Option<Buckets>,
    latest: Option<usize>,
    /// Whether quantiles come from points although there is a sketch.
    pub(super) is_exact: bool,
    pub(super) label: Option<&'a (dyn Fn(Range<Timestamp>) -> Timestamp + Sync)>,
}

impl<'a> Query<'a> {
    /// A query of the rows in `selection`.
    pub fn new(selection: Selection<'a>) -> Self {
        Self { selection, ..Self::default() }
    }

    /// Adds a statistic of a field, or of the time column.
    #[must_use]
    pub fn measure(mut self, column: &str, statistic: Statistic) -> Self {
        self.measures.push(Measure { column: column.to_owned(), statistic, condition: None });
        self
    }

    /// Like [`Self::measure`] with SQL's `FILTER (WHERE …)`. It reads points unless the filter is declared.
    /// For [`Statistic::DurationIn`] the condition is the state, and any column will do.
    #[must_use]
    pub fn measure_where(mut self, column: &str, statistic: Statistic, condition: Condition) -> Self {
        self.measures.push(Measure { column: column.to_owned(), statistic, condition: Some(condition) });
        self
    }

    /// Adds a histogram of a field, by default the one that was declared last. It reads points
    /// unless these bins are declared.
    #[must_use]
    pub fn histogram(mut self, field: &str, bins: Option<Bins>) -> Self {
        self.histograms.push((field.to_owned(), bins));
        self
    }

    /// Groups by a tag.
    #[must_use]
    pub fn by(mut self, tag: &str) -> Self {
        self.by.push(tag.to_owned());
        self
    }

    /// Groups by time.
    #[must_use]
    pub fn every(self, buckets: Buckets) -> Self {
        Self { buckets: Some(buckets), ..self }
    }

    /// Names buckets by `label` in place of their start. It is called with each stretch of time
    /// that has rows, one bucket and no change of the clocks. Stretches with one label are joined.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn labelled(self, label: &'a (dyn Fn(Range<Timestamp>) -> Timestamp + Sync)) -> Self {
        Self { label: Some(label), ..self }
    }

    /// Keeps only the latest `count` buckets that have rows. A reader of points reads little more than those.
    #[must_use]
    pub fn latest(self, count: usize) -> Self {
        Self { latest: Some(count), ..self }
    }

    pub(crate) fn run(&self, table: &Table, session: &mut Session) -> Result<Answer> {
        let Some(concealer) = table.client().concealer().filter(|_| table.is_stored() && session.source.is_none())
        else {
            return self.answer(table, session).map_err(|error| error.in_table(table.name()));
        };
        let mut last = None;
        let mut read = |session: &mut Session, _| self.answer(table, session).map(|answer| last = Some(answer));
        let Concealed { requests, bytes, as_of, lacks_streams } =
            concealer.run((table, session), self.selection.max_age, &[Round::Whole], &mut read)?;
        let mut answer = last.unwrap_or_else(|| unreachable!("a concealer that succeeds has read"));
        (answer.read.requests, answer.read.bytes, answer.read.as_of) = (requests, bytes, as_of);
        answer.notes.extend(lacks_streams.then_some(Note::NewerThanImage));
        Ok(answer)
    }

    pub(super) fn answer(&self, table: &Table, session: &mut Session) -> Result<Answer> {
        let mut read = ReadCounts::default();
        if self.selection.max_age.is_some() && session.source.is_none() {
            session.isolate();
        }
        let (mut rows, notes) = self.selection.resolve(table, session, |session, state, streams| {
            let columns = Columns::new(self, &state.definition)?;
            let mut needs = columns.needs(self.buckets.as_ref());
            needs.tags = self.selection.clone().showing(&self.by).tags_used(&state.definition);
            let (subreads, mut notes) =
                Reach::of(&state.directory).subreads(table, &streams, &self.selection.range, &needs)?;
            let gone =
                Gone::find((table, state, session), (&self.selection, &streams), &mut notes, self.buckets.is_none())?;
            let mut subreads = self.selection.unremoved(subreads, state);
            let is_exact = self.measures.iter().any(|measure| measure.statistic == Statistic::Median)
                && session.source.is_none()
                && subreads.iter().all(|subread| matches!(subread.granularity, Granularity::Points));
            let columns =
                if is_exact { Columns::new(&Self { is_exact, ..self.clone() }, &state.definition)? } else { columns };
            let mut gather =
                |subreads: &mut [Subread]| match self.gather(table, session, (state, &columns), subreads, &mut read) {
                    Err(error)
                        if matches!(error.kind(), ErrorKind::Decayed | ErrorKind::NotGranted)
                            && error.sqlstate().is_none() =>
                    {
                        self.gather_with_extremes(table, session, state, subreads, &mut read)?.ok_or(error)
                    }
                    gathered => gathered,
                };
            let gathered = match (&mut subreads[..], self.buckets.as_ref().zip(self.latest)) {
                ([subread], Some(latest))
                    if matches!(subread.granularity, Granularity::Points) && self.selection.pending.is_none() =>
                {
                    search_latest(subread, latest, state.definition.window, gather)?
                }
                (subreads, _) => gather(subreads)?,
            };
            if let Some(gone) = gone.times().filter(|gone| self.reaches_back_to(&gathered.rows, gone.end)) {
                return Err(Gone::error(&state.definition, gone));
            }
            // The latest slabs may have rows of other times only.
            if check_age(read.as_of, self.selection.max_age).is_err() && session.source.is_none() {
                let ids: std::collections::BTreeSet<_> =
                    subreads.iter().flat_map(|subread| &subread.streams).map(|(id, _)| *id).collect();
                read.as_of = self.selection.check_vouched(table, session, Vec::from_iter(ids))?;
            }
            notes.extend(gathered.notes);
            Ok((gathered.rows, notes))
        })?;
        rows.drain(..self.latest.map_or(0, |count| start_of_latest(&rows, count)));
        check_age(read.as_of, self.selection.max_age).map(|()| Answer { rows, notes, read })
    }

    /// Whether rows before `time` would count in an answer that has `rows` without them.
    fn reaches_back_to(&self, rows: &[AnswerRow], time: Timestamp) -> bool {
        let Some(count) = self.latest else { return true };
        let first = rows.chunk_by(|a, b| a.time == b.time).rev().nth(count.saturating_sub(1));
        first.and_then(|rows| rows[0].time).is_none_or(|start| start < time)
    }

    /// For sums over a bucket that has no points and holds NaN or an infinity. `None` if extremes do not help.
    fn gather_with_extremes(
        &self,
        table: &Table,
        session: &mut Session,
        state: &State,
        subreads: &mut [Subread],
        read: &mut ReadCounts,
    ) -> Result<Option<Gathered>> {
        let (mut wider, of_sums) =
            (self.clone(), self.measures.iter().filter(|measure| measure.statistic.is_of_sums()));
        wider.measures.extend(of_sums.map(|measure| Measure { statistic: Statistic::Max, ..measure.clone() }));
        match wider.gather(table, session, (state, &Columns::new(&wider, &state.definition)?), subreads, read) {
            Ok(mut gathered) => {
                gathered.rows.iter_mut().for_each(|row| row.values.truncate(self.measures.len()));
                Ok(Some(gathered))
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::Decayed | ErrorKind::NotGranted | ErrorKind::NotOblivious) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn gather(
        &self,
        table: &Table,
        session: &mut Session,
        (state, columns): (&State, &Columns),
        subreads: &mut [Subread],
        read: &mut ReadCounts,
    ) -> Result<Gathered> {
        // The first reply can show that some sums are not close enough. Those buckets are then
        // read from points, with all others again so that the answer is of one moment.
        let mut untangling = if session.source.is_some() { Untangling::at_once() } else { Untangling::default() };
        let mut attempts = 0;
        while attempts < 3 {
            let mut gathering = Gathering::new(self, columns, state, &untangling);
            gathering.read(table, session, subreads, read)?;
            gathering.add_pending()?;
            match gathering.finish()? {
                Finished::Answer(gathered) => return Ok(gathered),
                Finished::Inexact(inexact) => {
                    subreads.iter_mut().for_each(|subread| subread.read_points((attempts == 0).then_some(&inexact)));
                    attempts += 1;
                }
                Finished::Tangled(tangles) => {
                    if !untangling.refine(&tangles, subreads, state.definition.window, columns.have_digests()) {
                        return Err(tangled(&tangles, state));
                    }
                }
            }
        }
        Err(timecrypt_seal::error::Error::unverified("The store sent sums where points were asked for."))
    }
}

/// One group of an answer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AnswerRow {
    /// The start of its bucket, if the query has buckets.
    pub time: Option<Timestamp>,
    /// The tags that the query groups by.
    pub tags: Vec<Value<'static>>,
    /// The query's statistics, each of the type that PostgreSQL gives it.
    pub values: Vec<Value<'static>>,
    /// The query's histograms.
    pub histograms: Vec<Histogram>,
}

/// A verified answer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Answer {
    /// The groups that have rows, by time and then by tags. As in SQL, a query that groups by
    /// nothing has exactly one.
    pub rows: Vec<AnswerRow>,
    /// What its reader should know about it.
    pub notes: Vec<Note>,
    /// What it took.
    pub read: ReadCounts,
}

impl Table {
    /// Whether digests hold what [`Query::measure_where`] would ask for.
    #[cfg(feature = "internals")]
    pub fn has_filter(&self, column: &str, statistic: Statistic, condition: &Condition) -> bool {
        let measure = Measure { column: column.to_owned(), statistic, condition: Some(condition.clone()) };
        super::columns::measured(&self.state().definition, &measure).is_ok_and(|attribute| attribute.has_digests())
    }

    /// Answers a query, usually in one round trip.
    pub fn query(&self, query: &Query<'_>) -> Result<Answer> {
        query.run(self, &mut Session::reading(self.client()))
    }
}

impl Snapshot {
    /// Like [`Table::query`], in this snapshot.
    pub fn query(&self, table: &Table, query: &Query<'_>) -> Result<Answer> {
        query.run(table, &mut self.session())
    }
}

impl std::fmt::Debug for Query<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Query")
            .field("selection", &self.selection)
            .field("measures", &self.measures)
            .field("by", &self.by)
            .field("buckets", &self.buckets)
            .finish_non_exhaustive()
    }
}

// Finds a query's latest buckets without reading the history before them.

/// Each attempt reaches this many times as far back as the one before.
const GROWTH: i64 = 8;

/// Where the last `count` buckets begin among `rows`.
pub fn start_of_latest(rows: &[AnswerRow], count: usize) -> usize {
    rows.len() - rows.chunk_by(|a, b| a.time == b.time).rev().take(count).map(<[_]>::len).sum::<usize>()
}

/// Reads ever more of the end of `subread`, until its last `count` buckets are whole. Each attempt is a
/// read by itself, and its own heads say whether anything lies before it.
pub fn search_latest(
    subread: &Subread,
    (buckets, count): (&Buckets, usize),
    window: WindowLength,
    mut gather: impl FnMut(&mut [Subread]) -> Result<Gathered>,
) -> Result<Gathered> {
    let mut reach = buckets.typical_width().saturating_mul(count.max(1).try_into().unwrap_or(i64::MAX));
    let back = |end: Timestamp, reach: i64| buckets.start(Timestamp(end.0.saturating_sub(reach).saturating_sub(1)));
    let mut start = back(subread.range.end, reach);
    loop {
        let gathered = gather(&mut [subread.since(start)])?;
        let stored = gathered.extent.as_ref().map(|windows| window.times(windows));
        // The earliest bucket may be joined with earlier rows, so there must be one to spare.
        let is_enough = start <= subread.range.start || start_of_latest(&gathered.rows, count) > 0;
        let Some(stored) = stored.filter(|stored| stored.start < start && !is_enough) else { return Ok(gathered) };
        // The last window may have rows only at its start.
        let last = window.start(window.window(Timestamp(stored.end.min(start).0 - 1)));
        start = back(last, reach);
        reach = reach.saturating_mul(GROWTH);
    }
}

impl Table {
    /// Those of the histogram that was declared last for `field`, as of the last exchange with the
    /// store. A query that gives no bins takes these.
    pub fn bins(&self, field: &str) -> Option<Bins> {
        self.state().definition.bins(field)
    }
}
