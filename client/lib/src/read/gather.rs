//! Adds what a reply holds to the buckets and groups of a query.

use super::opener::{Event, Wanted};
use super::query::{AnswerRow, Query};
use super::tally::{Statistic, Tally};
use crate::data::extremes::Extremes;
use crate::data::moments::{Moments, Precision};
use crate::data::points::Points;
use crate::data::time::{Timestamp, WindowLength, hull, intersect};
use crate::data::value::Value;
use crate::error::{Error, Result};
use crate::limits;
use crate::table::definition::{Definition, Slot};
use crate::table::stream::Stream;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::Window;
use timecrypt_core::request::Request;

/// The columns that a query reads. The lists of indices point into `slots`.
pub struct Columns {
    /// In the order of their ids, so time is first.
    slots: Vec<Slot>,
    moments: Vec<usize>,
    extremes: Vec<usize>,
    measures: Vec<(usize, Statistic)>,
}

impl Columns {
    pub fn new(query: &Query<'_>, definition: &Definition) -> Result<Self> {
        query.by.iter().try_for_each(|tag| definition.slot_as(tag, true).map(drop))?;
        let mut slots = vec![definition.time()];
        for (name, statistic) in &query.measures {
            let slot = definition.slot_as(name, false)?;
            if !statistic.applies_to(slot.column.kind) {
                return Err(Error::usage(format!(
                    "{name:?} is of type {}, which has no {statistic}",
                    slot.column.kind
                )));
            }
            slots.push(slot.clone());
        }
        slots.sort_by_key(|slot| slot.id);
        slots.dedup();
        let index = |name: &str| slots.iter().position(|slot| slot.column.name == name).unwrap_or(0);
        let measures: Vec<_> = query.measures.iter().map(|(name, statistic)| (index(name), *statistic)).collect();

        let list = |of_moments: bool, with_time: bool| {
            let mut list: Vec<_> =
                measures.iter().filter(|(_, s)| s.needs_moments() == of_moments).map(|&(at, _)| at).collect();
            // Time accounts for the records that are older than every other column.
            if with_time || (!list.is_empty() && list.iter().all(|&at| slots[at].since > 1)) {
                list.push(0);
            }
            list.sort_unstable();
            list.dedup();
            list
        };
        let needs_rows = measures.iter().any(|(_, s)| matches!(s, Statistic::FirstRow | Statistic::LastRow));
        Ok(Self { moments: list(true, measures.is_empty()), extremes: list(false, needs_rows), slots, measures })
    }

    pub fn have_digests(&self) -> bool {
        self.slots.iter().all(Slot::has_digests)
    }

    pub fn wanted(&self, request: Request) -> Wanted {
        let pick = |list: &[usize]| -> Vec<Slot> {
            list.iter().filter(|_| self.have_digests()).map(|&at| self.slots[at].clone()).collect()
        };
        let mut wanted = Wanted::new(request, &pick(&self.moments), &pick(&self.extremes), &self.slots);
        wanted.with_squares = self.measures.iter().any(|(_, statistic)| statistic.needs_squares());
        wanted
    }
}

/// What has been gathered of one group in one stretch of time.
struct Cell {
    times: Range<Timestamp>,
    tallies: Vec<Tally>,
}

pub struct Gathering<'a> {
    query: &'a Query<'a>,
    columns: &'a Columns,
    window: WindowLength,
    /// Each group's number, by its tags.
    groups: BTreeMap<Vec<Value<'static>>, usize>,
    /// For each stream of the request.
    group_of: Vec<usize>,
    /// By the start of the stretch, and the group.
    cells: BTreeMap<(Timestamp, usize), Cell>,
    /// The last stretch that was looked up.
    stretch: Range<Timestamp>,
}

impl<'a> Gathering<'a> {
    pub fn new(query: &'a Query<'a>, columns: &'a Columns, window: WindowLength, streams: &[Arc<Stream>]) -> Self {
        let stretch =
            if query.buckets.is_some() { Timestamp(0)..Timestamp(0) } else { Timestamp(i64::MIN)..Timestamp(i64::MAX) };
        let mut gathering = Self {
            query,
            columns,
            window,
            groups: BTreeMap::new(),
            group_of: Vec::new(),
            cells: BTreeMap::new(),
            stretch,
        };
        gathering.group_of = streams.iter().map(|stream| gathering.group(stream)).collect();
        gathering
    }

    fn group(&mut self, stream: &Stream) -> usize {
        let next = self.groups.len();
        *self.groups.entry(self.query.by.iter().map(|tag| stream.tag(tag).clone()).collect()).or_insert(next)
    }

    fn cell(&mut self, group: usize, time: Timestamp) -> Result<&mut Cell> {
        if let Some(buckets) = self.query.buckets.as_ref().filter(|_| !self.stretch.contains(&time)) {
            self.stretch = buckets.stretch(time);
        }
        if self.cells.len() > limits::ANSWER_ROWS {
            return Err(Error::limit(format!("the answer has more than {} rows", limits::ANSWER_ROWS))
                .with_hint("Ask for wider buckets, a shorter range or fewer groups."));
        }
        let new = || Cell { times: self.stretch.clone(), tallies: vec![Tally::default(); self.columns.slots.len()] };
        Ok(self.cells.entry((self.stretch.start, group)).or_insert_with(new))
    }

    pub fn add(&mut self, stream: usize, event: Event<'_>) -> Result<()> {
        let (columns, group) = (self.columns, self.group_of[stream]);
        match event {
            Event::Moments { window, column, moments } => {
                // A cell's first window may have no record, but lies in the same bucket.
                let (at, time) = (columns.moments[column], self.window.start(window));
                self.cell(group, time)?.tallies[at].moments.merge(moments, columns.slots[at].column.kind);
            }
            Event::Extremes { window, column, extremes } => {
                let time = self.window.start(window);
                Extremes::merge(&mut self.cell(group, time)?.tallies[columns.extremes[column]].extremes, extremes);
            }
            Event::Record(record) => self.add_points(group, &record.points(&columns.slots, self.window)?)?,
            Event::Tiled(_) => {}
        }
        Ok(())
    }

    fn add_points(&mut self, group: usize, points: &Points) -> Result<()> {
        let (columns, times) = (self.columns, points.times());
        let mut left = points.rows_in(&self.query.selection.range);
        while !left.is_empty() {
            let cell = self.cell(group, Timestamp(times[left.start]))?;
            let rows = left.start..left.start + times[left.clone()].partition_point(|&time| time < cell.times.end.0);
            for &at in &columns.moments {
                let series = &points.columns[at];
                cell.tallies[at].moments.merge(Moments::of(series, rows.clone(), Precision::Exact), series.kind);
            }
            for &at in &columns.extremes {
                Extremes::merge(&mut cell.tallies[at].extremes, Extremes::of(times, &points.columns[at], rows.clone()));
            }
            left.start = rows.end;
        }
        Ok(())
    }

    pub fn add_pending(&mut self) -> Result<()> {
        let selection = &self.query.selection;
        let Some((spool, mark)) = selection.pending else { return Ok(()) };
        for (stream, mut reader) in spool.readers(&self.columns.slots, mark, |stream| selection.matches(stream))? {
            let group = self.group(&stream);
            while let Some(points) = reader.next()? {
                self.add_points(group, &points)?;
            }
        }
        Ok(())
    }

    /// The answer, or else the windows for which digests are not close enough.
    pub fn finish(self) -> Result<Vec<AnswerRow>, Vec<Range<Window>>> {
        let Self { query, columns, window, .. } = self;
        let mut rank = vec![0; self.groups.len()];
        self.groups.values().enumerate().for_each(|(position, &group)| rank[group] = position);
        let tags: Vec<_> = self.groups.into_keys().collect();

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
        let mut cells: Vec<_> =
            self.cells.into_iter().map(|((_, group), cell)| ((label(&cell.times), rank[group]), cell)).collect();
        cells.sort_by_key(|(key, _)| *key);
        cells.dedup_by(|(key, cell), (kept_key, kept)| {
            if key == kept_key {
                kept.times = hull(kept.times.clone(), cell.times.clone());
                for ((tally, other), slot) in kept.tallies.iter_mut().zip(cell.tallies.drain(..)).zip(&columns.slots) {
                    tally.merge(other, slot.column.kind);
                }
            }
            key == kept_key
        });
        if cells.is_empty() && query.by.is_empty() && query.buckets.is_none() {
            cells.push(((None, 0), Cell { times: self.stretch, tallies: vec![Tally::default(); columns.slots.len()] }));
        }

        let is_exact = |cell: &Cell| {
            columns.measures.iter().all(|&(at, statistic)| statistic.follows_from(&cell.tallies[at].moments))
        };
        let inexact = cells.iter().filter(|(_, cell)| !is_exact(cell));
        let inexact: Vec<_> =
            inexact.map(|(_, cell)| window.touched(&intersect(&cell.times, &query.selection.range))).collect();
        if !inexact.is_empty() {
            return Err(inexact);
        }
        let row = |((time, rank), Cell { tallies, .. }): ((Option<Timestamp>, usize), Cell)| {
            let value = |&(at, statistic): &(usize, Statistic)| {
                tallies[at].value(statistic, columns.slots[at].column.kind, tallies[0].extremes.as_ref())
            };
            AnswerRow {
                time,
                tags: tags.get(rank).cloned().unwrap_or_default(),
                values: columns.measures.iter().map(value).collect(),
            }
        };
        Ok(cells.into_iter().map(row).collect())
    }
}
