//! Adds what a reply holds to the buckets and groups of a query.

use super::cells::Cells;
use super::columns::Columns;
use super::leg::{Grain, Leg};
use super::note::Note;
use super::opener::Event;
use super::query::{AnswerRow, Query};
use super::verify::ReadCounts;
use crate::data::moments::{Extra, Moments, Precision};
use crate::data::points::Points;
use crate::data::tally::{Statistic, Tally};
use crate::data::time::{Timestamp, WindowLength, hull, intersect};
use crate::data::value::Value;
use crate::derived::Form;
use crate::derived::histogram::Histogram;
use crate::error::{Error, ErrorKind, Result};
use crate::session::Session;
use crate::table::definition::Slot;
use crate::table::stream::Stream;
use crate::table::{State, Table};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use timecrypt_core::ids::Window;

pub struct Gathered {
    pub rows: Vec<AnswerRow>,
    pub notes: Vec<Note>,
    /// The windows from the streams' first record to their last, whatever the range.
    pub extent: Option<Range<Window>>,
}

/// An answer, or else the windows for which digests are not close enough.
type Finished = std::result::Result<Gathered, Vec<Range<Window>>>;

/// A row of the answer: its bucket, its group's rank, and its cell.
type Place = (Option<Timestamp>, usize, usize);

pub struct Gathering<'a> {
    query: &'a Query<'a>,
    columns: &'a Columns,
    state: &'a State,
    window: WindowLength,
    /// How to add up points.
    pub precision: Precision,
    /// Each group's number, by its tags.
    groups: BTreeMap<Vec<Value<'static>>, usize>,
    cells: Cells<'a>,
    notes: Vec<Note>,
    extent: Option<Range<Window>>,
    /// A declared statistic that some records lack.
    unfilled: Option<&'a Slot>,
}

impl<'a> Gathering<'a> {
    pub fn new(query: &'a Query<'a>, columns: &'a Columns, state: &'a State) -> Self {
        let (groups, cells, notes) = (BTreeMap::new(), Cells::new(columns, query.buckets.as_ref()), Vec::new());
        let (window, precision) = (state.definition.window, Precision::Exact);
        Self { query, columns, state, window, precision, groups, cells, notes, extent: None, unfilled: None }
    }

    /// Makes a round trip for each leg, all in one state of the store.
    pub fn read(
        &mut self,
        table: &Table,
        session: &mut Session,
        legs: &mut [Leg],
        read: &mut ReadCounts,
    ) -> Result<()> {
        if legs.len() > 1 {
            session.isolate();
        } else if legs.is_empty() {
            // There may be new streams or grants.
            *read += session.heads(table, Vec::new())?.counts;
        }
        let columns = self.columns;
        for leg in legs {
            let request = leg.request(table, session, self.state, self.query.buckets.as_ref(), columns, read)?;
            let (wanted, lists) = columns.wanted(request, leg.grain.has_chunk_keys());
            let groups: Vec<_> = leg.streams.iter().map(|(_, stream)| self.group(stream)).collect();
            let outcome = session.read(table, &wanted, |stream, event| self.add(leg, &lists, groups[stream], event))?;
            *read += outcome.counts;
            self.unfilled = self.unfilled.or(leg.unfilled(&outcome.heads, columns, self.state));
            self.notes.extend(leg.notes(&outcome.heads, self.window));
            let extents = outcome.heads.iter().flatten().filter_map(|verified| verified.head.windows());
            self.extent = extents.chain(self.extent.take()).reduce(hull);
        }
        Ok(())
    }

    fn group(&mut self, stream: &Stream) -> usize {
        let next = self.groups.len();
        *self.groups.entry(self.query.by.iter().map(|tag| stream.tag(tag).clone()).collect()).or_insert(next)
    }

    /// `lists` are the columns whose digests and whose extremes were asked for.
    fn add(&mut self, leg: &Leg, lists: &[Vec<usize>; 2], group: usize, event: Event<'_>) -> Result<()> {
        let (columns, length) = (self.columns, self.window);
        // A cell's first window may have no record, but lies in the same bucket.
        let time = |window: Window| match &leg.grain {
            Grain::Envelopes(_, cut) => cut.start(window),
            _ => length.start(window).max(Timestamp::STORABLE.start),
        };
        match event {
            Event::Moments { window, column, moments } => {
                let at = self.cells.at(group, time(window))?;
                let cell = &mut self.cells.list[at];
                cell.can_refine |= matches!(leg.grain, Grain::Points) && (moments.rounded || moments.incomplete);
                cell.is_spoilt |= matches!(leg.grain, Grain::Folded(_)) && moments.incomplete;
                self.cells.add_moments(at, lists[0][column], moments);
            }
            Event::Extremes { run, column, extremes, .. } => {
                let at = self.cells.at(group, time(run.last.window))?;
                self.cells.add_extremes(at, lists[1][column], extremes);
            }
            Event::Record(record) => self.add_points(group, &record.points(&columns.chunks, length)?, &leg.range)?,
            Event::Tiled(_) | Event::Leaf(..) => {}
        }
        Ok(())
    }

    fn add_points(&mut self, group: usize, points: &Points, range: &Range<Timestamp>) -> Result<()> {
        let (columns, times, precision) = (self.columns, points.times(), self.precision);
        let mut left = points.rows_in(range);
        while !left.is_empty() {
            let cell = self.cells.at(group, Timestamp(times[left.start]))?;
            let end = self.cells.list[cell].times.end.0;
            let rows = left.start..left.start + times[left.clone()].partition_point(|&time| time < end);
            for (at, slot) in columns.slots.iter().enumerate() {
                let wanted = [&columns.moments, &columns.extremes].map(|list| list.binary_search(&at).is_ok());
                if wanted != [false; 2] {
                    let tally = slot.tally((&columns.chunks, points), rows.clone(), precision, wanted);
                    self.cells.add_moments(cell, at, tally.moments);
                    self.cells.add_extremes(cell, at, tally.extremes);
                }
            }
            left.start = rows.end;
        }
        Ok(())
    }

    pub fn add_pending(&mut self) -> Result<()> {
        let selection = &self.query.selection;
        let Some((spool, mark)) = selection.pending else { return Ok(()) };
        for (stream, mut reader) in spool.readers(&self.columns.chunks, mark, |stream| selection.matches(stream))? {
            let group = self.group(&stream);
            while let Some(points) = reader.next()? {
                self.add_points(group, &points, &selection.range)?;
            }
        }
        Ok(())
    }

    /// The cells in order, by their bucket and their group's rank. Those with one label are joined.
    fn joined_cells(&mut self) -> Vec<Place> {
        let query = self.query;
        let mut rank = vec![0; self.groups.len()];
        self.groups.values().enumerate().for_each(|(position, &group)| rank[group] = position);

        let mut last_label = None;
        let mut label = |times: &Range<Timestamp>| {
            let buckets = query.buckets.as_ref()?;
            if last_label.is_none_or(|(start, _)| start != times.start) {
                let stored = intersect(times, &Timestamp::STORABLE);
                last_label = Some((
                    times.start,
                    query.label.map_or_else(|| buckets.start(stored.start), |label| label(stored.clone())),
                ));
            }
            last_label.map(|(_, label)| label)
        };
        let cells = self.cells.list.iter().enumerate();
        let mut places: Vec<_> = cells.map(|(at, cell)| (Some(cell.times.start), rank[cell.group], at)).collect();
        places.sort_unstable();
        places.iter_mut().for_each(|(time, _, at)| *time = label(&self.cells.list[*at].times));
        places.sort_by_key(|&(time, rank, _)| (time, rank));
        places.dedup_by(|next, kept| {
            let is_same = (next.0, next.1) == (kept.0, kept.1);
            if is_same {
                self.cells.join(kept.2, next.2);
            }
            is_same
        });
        places
    }

    /// Each bucket's start and tallies, for a query that groups by nothing else.
    pub fn into_tallies(mut self) -> Vec<(Timestamp, Vec<Tally>)> {
        self.joined_cells().into_iter().filter_map(|(start, _, cell)| Some((start?, self.cells.take(cell)))).collect()
    }

    pub fn finish(mut self) -> Result<Finished> {
        if let Some(slot) = self.unfilled {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("{:?} has not been computed for older rows yet", slot.column.name),
            )
            .with_hint("The table's owner finishes that with `timecrypt maintain`."));
        }
        if self.cells.list.is_empty() && self.query.by.is_empty() && self.query.buckets.is_none() {
            self.groups.insert(Vec::new(), 0);
            self.cells.at(0, Timestamp(0))?;
        }
        let places = self.joined_cells();
        let Self { query, columns, window, cells, mut notes, extent, .. } = self;
        let (tags, none): (Vec<_>, _) = (self.groups.into_keys().collect(), Moments::default());
        let moments = |cell: usize, slot: usize| cells.moments(cell, slot).unwrap_or(&none);

        // A digest counts NaN and the infinities without summing them, but the extremes show which there are.
        let non_finite = |cell: usize, at: usize| {
            let of = columns.slots[at].derivation.as_ref().filter(|_| !columns.slots[at].is_like_field());
            let at = of.map_or(Some(at), |of| columns.slots.iter().position(|slot| slot.id == of.source))?;
            cells.extremes(cell, at)?.non_finite()
        };
        let (mut inexact, mut is_rounded) = (Vec::new(), false);
        for &(_, _, place) in &places {
            let is_inexact = |&&(at, statistic): &&(usize, Statistic)| !statistic.follows_from(moments(place, at));
            for &(at, statistic) in columns.measures.iter().filter(is_inexact) {
                let cell = &cells.list[place];
                let times = intersect(&cell.times, &query.selection.range);
                if non_finite(place, at).is_some() {
                    continue;
                } else if cell.can_refine {
                    inexact.push(window.touched(&times));
                    break;
                } else if moments(place, at).incomplete {
                    return Err(needs_points(&columns.slots[at].column.name, statistic, times, cell.is_spoilt));
                }
                is_rounded = true;
            }
        }
        if !inexact.is_empty() {
            return Ok(Err(inexact));
        }
        notes.extend(is_rounded.then_some(Note::Rounded));
        let row = |(time, rank, cell): Place| {
            let value = |&(at, statistic): &(usize, Statistic)| {
                let (column, mut sums) = (&columns.slots[at].column, Cow::Borrowed(moments(cell, at)));
                if let Some(sum) = sums.incomplete.then(|| non_finite(cell, at)).flatten() {
                    sums.to_mut().non_finite = sum;
                }
                let tally = (&*sums, cells.extremes(cell, at));
                match Tally::value_of(tally, statistic, column.kind, cells.extremes(cell, 0)) {
                    Value::Float(x) if x.is_infinite() && statistic.is_of_sums() && sums.non_finite == 0.0 => {
                        Err(Error::new(ErrorKind::Overflow, "value out of range: overflow")
                            .with_detail(format!("The {statistic} of {:?} is too large for a float8.", column.name)))
                    }
                    value => Ok(value),
                }
            };
            let histogram = |&at: &usize| match (columns.slots[at].form(), moments(cell, at).extra.as_deref()) {
                (Some(Form::Histogram(bins)), Some(Extra::Bins(counts))) => Some(Histogram::new(bins, counts)),
                (Some(Form::Histogram(bins)), _) => Some(Histogram::new(bins, &[])),
                _ => None,
            };
            Ok(AnswerRow {
                histograms: columns.histograms.iter().filter_map(histogram).collect(),
                time,
                tags: tags[rank].clone(),
                values: columns.measures.iter().map(value).collect::<Result<_>>()?,
            })
        };
        Ok(Ok(Gathered { rows: places.into_iter().map(row).collect::<Result<_>>()?, notes, extent }))
    }
}

fn needs_points(field: &str, statistic: Statistic, times: Range<Timestamp>, are_gone: bool) -> Error {
    let times = crate::data::ranges::describe(&[times]);
    let (kind, hint) = if are_gone {
        (ErrorKind::Decayed, "Leave that time out: its points have been rolled up.")
    } else {
        (ErrorKind::NotGranted, "Leave that time out, or ask the owner for a view with points.")
    };
    Error::new(kind, format!("the {statistic} of {field:?} cannot be had without its points"))
        .with_detail(format!("A value {times} is NaN, infinite or out of scale, and is counted but not summed."))
        .with_hint(hint)
}
