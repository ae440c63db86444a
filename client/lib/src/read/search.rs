//! Finds the windows in which a condition can hold, or the highest values lie, by descending the sealed extremes.
//!
//! Each round is a verified read of the extremes of all that is left, by buckets. So a window is passed over only on
//! its writer's word. Rows in feeds and tails have no extremes, and their windows always stay.
//!
//! The next round shows a store which buckets can match. So a search is made only obliviously, or where the table's
//! owner allows it.

use crate::handle::Table;
use crate::handle::session::Session;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::ladder::ladder;
use timecrypt_core::request::{Grain, Plan, Request, Source};
use timecrypt_seal::data::tally::Extremes;
use timecrypt_seal::data::time::{Timestamp, WindowLength, hull, intersect};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::condition::Clause;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Attribute, Definition};
use timecrypt_seal::verify::ReadCounts;
use timecrypt_seal::verify::opener::{Event, Wanted};

/// On one store, each stretch takes a round trip. Beyond this many, the closest are joined.
const MOST_STRETCHES: usize = 48;
/// A round is left out if it would read more extremes than this.
const MOST_CELLS: i64 = 20_000;

/// Times in order, each with its streams in the order of their ids.
pub type Stretches = Vec<(Range<Timestamp>, Vec<Arc<Stream>>)>;

/// The rows with the highest or the lowest values of a field, as for `ORDER BY field LIMIT count`.
#[derive(Debug, Clone)]
pub struct Top {
    pub(super) field: String,
    count: usize,
    is_highest: bool,
    pub(super) nulls_first: bool,
}

impl Top {
    /// The `count` highest values.
    pub fn highest(field: &str, count: usize) -> Self {
        Self { field: field.to_owned(), count, is_highest: true, nulls_first: false }
    }

    /// The `count` lowest.
    pub fn lowest(field: &str, count: usize) -> Self {
        Self { is_highest: false, ..Self::highest(field, count) }
    }

    /// Ranks NULL before all values. If there is one, a scan then gives every row.
    #[must_use]
    pub fn nulls_first(self) -> Self {
        Self { nulls_first: true, ..self }
    }
}

/// Windows of some streams, within one of the scan's stretches.
#[derive(Clone)]
struct Candidate {
    stretch: usize,
    windows: Range<Window>,
    streams: Vec<StreamId>,
}

#[derive(Clone)]
pub struct Search {
    stretches: Stretches,
    window: WindowLength,
    /// The number fields that it goes by, in the order of their ids.
    columns: Vec<Attribute>,
    clauses: Vec<Clause>,
    /// With the value that the top rows are known to reach.
    top: Option<(Top, Option<Value<'static>>)>,
    left: Vec<Candidate>,
    unsummarised: Vec<Candidate>,
    pub counts: ReadCounts,
}

/// Candidates that do not overlap, in order, with the same windows of each stream.
fn tidy(candidates: Vec<Candidate>) -> Vec<Candidate> {
    let mut changes = BTreeMap::<(usize, Window), Vec<(StreamId, i32)>>::new();
    for Candidate { stretch, windows, streams } in candidates.into_iter().filter(|of| !of.windows.is_empty()) {
        for (window, change) in [(windows.start, 1), (windows.end, -1)] {
            changes.entry((stretch, window)).or_default().extend(streams.iter().map(|&stream| (stream, change)));
        }
    }
    let (mut open, mut start, mut tidied) = (BTreeMap::<StreamId, i32>::new(), Window(0), Vec::<Candidate>::new());
    for ((stretch, end), changes) in changes {
        let (streams, windows) = (Vec::from_iter(open.keys().copied()), std::mem::replace(&mut start, end)..end);
        match tidied.last_mut() {
            _ if streams.is_empty() => {}
            Some(last) if (last.stretch, last.windows.end, &last.streams) == (stretch, windows.start, &streams) => {
                last.windows.end = end;
            }
            _ => tidied.push(Candidate { stretch, windows, streams }),
        }
        changes.into_iter().for_each(|(stream, change)| *open.entry(stream).or_default() += change);
        open.retain(|_, count| *count != 0);
    }
    tidied
}

/// Joins the closest of some tidy candidates.
fn join_closest(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
    let gap = |a: &Candidate, b: &Candidate| (a.stretch == b.stretch).then(|| b.windows.start.0 - a.windows.end.0);
    let mut gaps = Vec::from_iter(candidates.windows(2).filter_map(|pair| gap(&pair[0], &pair[1])));
    gaps.sort_unstable();
    let widest = gaps.len().checked_sub(MOST_STRETCHES).map(|at| gaps[at]);
    candidates.dedup_by(|next, kept| {
        let joins = gap(kept, next).is_some_and(|gap| Some(gap) <= widest);
        if joins {
            kept.windows.end = next.windows.end;
            kept.streams.append(&mut next.streams);
        }
        joins
    });
    for Candidate { streams, .. } in &mut candidates {
        streams.sort_unstable();
        streams.dedup();
    }
    candidates
}

impl Search {
    /// `None` if extremes say nothing of what is asked. `top` counts only without clauses.
    pub fn new(
        definition: &Definition,
        stretches: &Stretches,
        mut clauses: Vec<Clause>,
        top: Option<&Top>,
    ) -> Result<Option<Self>> {
        let top = top.filter(|_| clauses.is_empty());
        let has_extremes = |id: ColumnId| {
            let attribute = definition.attribute_by_id(id);
            attribute.column.kind.is_number() && !attribute.is_draft()
        };
        clauses.retain(|clause| has_extremes(clause.column));
        let ranked = top.map(|top| definition.attribute_as(&top.field, false)).transpose()?;
        let mut ids = Vec::from_iter(clauses.iter().map(|clause| clause.column).chain(ranked.map(|field| field.id)));
        ids.dedup();
        let columns = Vec::from_iter(
            ids.into_iter().filter(|&id| has_extremes(id)).map(|id| definition.attribute_by_id(id).clone()),
        );
        let (left, unsummarised, counts) = Default::default();
        let (window, top) = (definition.window, top.map(|top| (top.clone(), None)));
        Ok((!columns.is_empty()).then(|| Self {
            stretches: stretches.clone(),
            window,
            columns,
            clauses,
            top,
            left,
            unsummarised,
            counts,
        }))
    }

    /// Reads the heads. They say where each stream has records, and where it has rows without extremes.
    pub fn survey(&mut self, table: &Table, session: &mut Session) -> Result<()> {
        let widest =
            ladder(self.window.seconds()).last().map_or(1, |&widest| widest / u64::from(self.window.seconds())) as i64;
        for (stretch, (times, streams)) in self.stretches.iter().enumerate() {
            let (all, ids) = (self.window.touched(times), Vec::from_iter(streams.iter().map(|stream| stream.id)));
            let outcome = session.survey(table, ids.clone())?;
            self.counts += outcome.counts;
            let candidate =
                |windows: Range<Window>, streams| Candidate { stretch, windows: intersect(&windows, &all), streams };
            let heads = outcome.heads.iter().flatten().map(|verified| &verified.head);
            let stored = heads.clone().filter_map(|head| head.windows()).reduce(hull);
            // Outwards to whole buckets, so that only the range's own ends are ragged.
            let whole =
                |of: Range<Window>| of.start.floor(widest, Window(0))..of.end.floor(widest, Window(0)).plus(widest);
            self.left.extend(stored.map(|windows| candidate(whole(windows), ids)));
            let fed = Vec::from_iter(heads.clone().filter(|head| !head.feeds.is_empty()).map(|head| head.stream));
            for run in outcome.fed.chunk_by(|a, b| a.plus(1) == *b) {
                self.unsummarised.push(candidate(run[0]..run[run.len() - 1].plus(1), fed.clone()));
            }
            for head in heads {
                let tails = head.spans.iter().filter(|span| span.tail);
                self.unsummarised.extend(tails.map(|span| candidate(span.windows(), vec![head.stream])));
            }
        }
        self.left = tidy(std::mem::take(&mut self.left));
        Ok(())
    }

    /// The clause that the top rows are known to meet.
    pub fn bound(&self) -> Option<Clause> {
        let (top, value) = self.top.as_ref()?;
        Some(Clause::reaching(self.columns[0].id, value.clone()?, top.is_highest))
    }

    /// Keeps those buckets of `width` windows that can match. What is no whole bucket stays.
    pub fn narrow(&mut self, table: &Table, session: &mut Session, width: i64) -> Result<()> {
        let (origin, mut kept, mut found, mut best) = (Window(0), Vec::new(), Vec::new(), Vec::new());
        for candidate in self.left.clone() {
            let Candidate { stretch, windows: Range { start, end }, ref streams } = candidate;
            let whole =
                intersect(&(start.plus(width - 1).floor(width, origin)..end.floor(width, origin)), &(start..end));
            if whole.is_empty() {
                kept.push(candidate);
                continue;
            }
            kept.extend([start..whole.start, whole.end..end].map(|windows| Candidate { windows, ..candidate.clone() }));
            let (plan, grain) = (
                Plan::uniform(whole, Source::Buckets { width, origin }),
                if width == 1 { Grain::Records } else { Grain::Nodes },
            );
            let request = Request { plan, grain, digests_since: Some(1), ..Request::heads(streams.clone()) };
            let mut cells = HashMap::<(Window, usize), Vec<Option<Extremes>>>::new();
            let outcome = session.read(table, &Wanted::new(request, &[], &self.columns, &[]), |stream, event| {
                if let Event::Extremes { window, column, extremes } = event {
                    let cell = cells.entry((window, stream)).or_insert_with(|| vec![None; self.columns.len()]);
                    Extremes::merge(&mut cell[column], extremes);
                }
                Ok(())
            })?;
            self.counts += outcome.counts;
            let within = self.window.within(&self.stretches[stretch].0);
            for ((window, stream), extremes) in cells {
                let windows = window..window.plus(width);
                if let Some(((top, _), of)) = self.top.as_ref().zip(extremes[0].as_ref())
                    && intersect(&windows, &within) == windows
                {
                    best.push(if top.is_highest { of.max.clone() } else { of.min.clone() });
                }
                found.push((Candidate { stretch, windows, streams: vec![streams[stream]] }, extremes));
            }
        }
        // Each bucket's best value is a row of its own.
        if let Some((top, reached)) = self.top.as_mut().filter(|(top, _)| (1..=best.len()).contains(&top.count)) {
            let better_first =
                |a: &Value<'static>, b: &Value<'static>| if top.is_highest { b.cmp(a) } else { a.cmp(b) };
            let last = best.select_nth_unstable_by(top.count - 1, better_first).1.clone();
            *reached = reached.take().into_iter().chain([last]).min_by(better_first);
        }
        let clauses = Vec::from_iter(self.clauses.iter().cloned().chain(self.bound()));
        // With too few values, the top rows may reach those without one, and those that are older than the field.
        if clauses.is_empty() {
            return Ok(());
        }
        let may_hold = |clause: &Clause, extremes: &[Option<Extremes>]| {
            let of = &extremes[self.columns.partition_point(|column| column.id < clause.column)];
            of.as_ref().is_some_and(|of| clause.may_hold(&of.min, &of.max))
        };
        found.retain(|(_, extremes)| clauses.iter().all(|clause| may_hold(clause, extremes)));
        kept.extend(found.into_iter().map(|(candidate, _)| candidate));
        self.left = tidy(kept);
        Ok(())
    }

    /// Makes as many rounds as pay, on one store. Summaries take one grant of all their windows.
    pub fn descend(&mut self, table: &Table, session: &mut Session, takes_summaries: bool) -> Result<()> {
        let seconds = self.window.seconds();
        let widths = ladder(seconds).into_iter().rev().map(|width| (width / u64::from(seconds)) as i64);
        let mut is_first = true;
        for width in widths.filter(|_| takes_summaries).chain([1]) {
            let size = |of: &Candidate| (of.windows.end.0 - of.windows.start.0).saturating_mul(of.streams.len() as i64);
            let cells = self.left.iter().map(size).fold(0, i64::saturating_add) / width;
            // The widest buckets are few however empty the range is.
            if cells >= 16 && (cells <= MOST_CELLS || width > 1 && is_first) {
                is_first = false;
                self.narrow(table, session, width)?;
                self.left = join_closest(std::mem::take(&mut self.left));
            }
        }
        Ok(())
    }

    /// What is left to read. On one store, it is in few stretches.
    pub fn stretches(&self, are_few: bool) -> Stretches {
        let all = tidy([&self.left[..], &self.unsummarised].concat());
        let stretch = |Candidate { stretch, windows, streams }: Candidate| {
            let (times, all) = &self.stretches[stretch];
            let of = |id: StreamId| all.get(all.binary_search_by_key(&id, |stream| stream.id).ok()?).cloned();
            (intersect(times, &self.window.times(&windows)), streams.into_iter().filter_map(of).collect())
        };
        if are_few { join_closest(all) } else { all }.into_iter().map(stretch).collect()
    }
}

impl Table {
    /// Whether its owner accepts that a scan with a condition shows the store which windows can match.
    pub fn allows_search(&self) -> bool {
        self.state().definition.allows_search
    }
}
