//! Adds what a reply holds to the buckets and groups of a query.

use super::columns::Columns;
use super::courses::{Parts, Untangling};
use super::note::Note;
use super::query::{AnswerRow, Query};
use super::subread::{Granularity, Subread};
use crate::handle::session::Session;
use crate::handle::{State, Table};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use timecrypt_core::ids::Window;
use timecrypt_seal::data::buckets::Buckets;
use timecrypt_seal::data::moments::{Extra, Moments, Precision};
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::tally::{Extremes, Statistic, Tally};
use timecrypt_seal::data::time::{Ranges, Timestamp, WindowLength, describe_ranges, hull, intersect};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::histogram::Histogram;
use timecrypt_seal::schema::statistics::Form;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::ReadCounts;
use timecrypt_seal::verify::opener::Event;

pub struct Gathered {
    pub rows: Vec<AnswerRow>,
    pub notes: Vec<Note>,
    /// The windows from the streams' first record to their last, whatever the range.
    pub extent: Option<Range<Window>>,
}

pub enum Finished {
    Answer(Gathered),
    /// The windows for which digests are not close enough.
    Inexact(Vec<Range<Window>>),
    /// The times in which parts of a course overlap.
    Tangled(Ranges),
}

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
    unfilled: Option<&'a Attribute>,
    untangling: &'a Untangling,
    tangles: Ranges,
    /// How many values are kept one by one.
    held: u64,
}

impl<'a> Gathering<'a> {
    pub fn new(query: &'a Query<'a>, columns: &'a Columns, state: &'a State, untangling: &'a Untangling) -> Self {
        let (groups, cells, notes) = (BTreeMap::new(), Cells::new(columns, query.buckets.as_ref()), Vec::new());
        let (window, precision) = (state.definition.window, Precision::Exact);
        let (extent, unfilled, tangles, held) = Default::default();
        Self {
            query,
            columns,
            state,
            window,
            precision,
            groups,
            cells,
            notes,
            extent,
            unfilled,
            untangling,
            tangles,
            held,
        }
    }

    /// Makes a round trip for each subread, all in one state of the store.
    pub fn read(
        &mut self,
        table: &Table,
        session: &mut Session,
        subreads: &mut [Subread],
        read: &mut ReadCounts,
    ) -> Result<()> {
        if subreads.len() > 1 {
            session.isolate();
        } else if subreads.is_empty() {
            // There may be new streams or grants.
            *read += session.heads(table, Vec::new())?.counts;
        }
        let columns = self.columns;
        for subread in subreads {
            let request = subread.request(table, session, self.state, self.query.buckets.as_ref(), columns, read)?;
            let (mut wanted, lists) = columns.wanted(request, subread.granularity.has_chunk_keys());
            if subread.is_unsummed {
                wanted.request.points_before = self.state.definition.schema + 1;
            }
            let groups: Vec<_> = subread.streams.iter().map(|(_, stream)| self.group(stream)).collect();
            let outcome = session
                .read_cached(table, &wanted, |stream, event| self.add(subread, &lists, groups[stream], event))?;
            *read += outcome.counts;
            self.unfilled = self.unfilled.or(subread.unfilled(&outcome.heads, columns, self.state));
            self.notes.extend(subread.notes(&outcome, self.window));
            self.extent = outcome.windows().into_iter().chain(self.extent.take()).reduce(hull);
        }
        Ok(())
    }

    fn group(&mut self, stream: &Stream) -> usize {
        let next = self.groups.len();
        *self.groups.entry(self.query.by.iter().map(|tag| stream.tag(tag).clone()).collect()).or_insert(next)
    }

    /// `lists` are the columns whose digests and whose extremes were asked for.
    fn add(&mut self, subread: &Subread, lists: &[Vec<usize>; 2], group: usize, event: Event<'_>) -> Result<()> {
        let (columns, length) = (self.columns, self.window);
        // A cell's first window may have no record, but lies in the same bucket.
        let time = |window: Window| match &subread.granularity {
            Granularity::Envelopes(_, cut) => cut.start(window),
            _ => length.start(window).max(Timestamp::STORABLE.start),
        };
        match event {
            Event::Moments { window, column, moments } => {
                let at = self.cells.at(group, time(window))?;
                let cell = &mut self.cells.list[at];
                cell.can_refine |=
                    matches!(subread.granularity, Granularity::Points) && (moments.rounded || moments.incomplete);
                cell.is_spoilt |= matches!(subread.granularity, Granularity::Downsampled(_)) && moments.incomplete;
                self.cells.add_moments(at, lists[0][column], moments);
            }
            Event::Extremes { window, column, extremes } => {
                let at = self.cells.at(group, time(window))?;
                self.cells.add_extremes(at, lists[1][column], extremes);
            }
            Event::Record(record) => {
                self.add_points(group, &*record.shared_points(&columns.chunks, length)?, &subread.range)?
            }
            Event::Complete(_) | Event::Sealed(_) => {}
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
            for (at, attribute) in columns.attributes.iter().enumerate() {
                let wanted = [&columns.moments, &columns.extremes].map(|list| list.binary_search(&at).is_ok());
                if wanted != [false; 2] {
                    let mut tally = attribute.tally((&columns.chunks, points), rows.clone(), precision, wanted);
                    if attribute.has_course()
                        && self
                            .untangling
                            .holds_any(&(Timestamp(times[rows.start])..Timestamp(times[rows.end - 1] + 1)))
                    {
                        let points = attribute.course_points((&columns.chunks, points), rows.clone());
                        (self.held, tally.extremes) = (self.held + points.len() as u64, None);
                        self.cells.parts.entry((cell, at)).or_default().points.extend(points);
                    }
                    self.held += if attribute.form() == Some(&Form::Values) { tally.moments.count } else { 0 };
                    self.cells.add_moments(cell, at, tally.moments);
                    self.cells.add_extremes(cell, at, tally.extremes);
                }
            }
            left.start = rows.end;
        }
        if self.held > limits::HELD_VALUES {
            return Err(Error::limit(format!("the query would hold more than {} values", limits::HELD_VALUES))
                .with_hint(
                    "Ask for a shorter range. For quantiles, declare a sketch; for weights in time, group by all tags.",
                ));
        }
        Ok(())
    }

    pub fn add_pending(&mut self) -> Result<()> {
        let selection = &self.query.selection;
        for (stream, mut reader) in selection.pending_rows(&self.columns.chunks)? {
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
        for ((cell, at), parts) in std::mem::take(&mut self.cells.parts) {
            self.cells.extremes[at][cell] = parts.settle(self.window, &mut self.tangles);
        }
        places
    }

    /// Each bucket's start and tallies, for a query that groups by nothing else. Also the times in which courses overlap.
    pub fn into_tallies(mut self) -> (Vec<(Timestamp, Vec<Tally>)>, Ranges) {
        let places = self.joined_cells().into_iter();
        (places.filter_map(|(start, _, cell)| Some((start?, self.cells.take(cell)))).collect(), self.tangles)
    }

    pub fn finish(mut self) -> Result<Finished> {
        if let Some(attribute) = self.unfilled {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("{:?} has not been computed for older rows yet", attribute.column.name),
            )
            .with_hint("The table's owner finishes that with `timecrypt maintain`."));
        }
        if self.cells.list.is_empty() && self.query.by.is_empty() && self.query.buckets.is_none() {
            self.groups.insert(Vec::new(), 0);
            self.cells.at(0, Timestamp(0))?;
        }
        let places = self.joined_cells();
        if !self.tangles.is_empty() {
            return Ok(Finished::Tangled(self.tangles));
        }
        let Self { query, columns, window, cells, mut notes, extent, .. } = self;
        let (tags, none): (Vec<_>, _) = (self.groups.into_keys().collect(), Moments::default());
        let moments = |cell: usize, attribute: usize| cells.moments(cell, attribute).unwrap_or(&none);

        // A digest counts NaN and the infinities without summing them, but the extremes show which there are.
        let non_finite = |cell: usize, at: usize| {
            let of = columns.attributes[at].derivation.as_ref().filter(|_| !columns.attributes[at].is_like_field());
            let at =
                of.map_or(Some(at), |of| columns.attributes.iter().position(|attribute| attribute.id == of.source))?;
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
                    return Err(needs_points(&columns.attributes[at].column.name, statistic, times, cell.is_spoilt));
                }
                is_rounded = true;
            }
        }
        if !inexact.is_empty() {
            return Ok(Finished::Inexact(inexact));
        }
        let error = |cell: usize, &(at, statistic): &(usize, Statistic)| match moments(cell, at).extra.as_deref() {
            Some(Extra::Sketch(sketch)) => Some(sketch.quantile(statistic.fraction()?)?.relative_error()),
            _ => None,
        };
        let errors =
            places.iter().flat_map(|&(_, _, cell)| columns.measures.iter().filter_map(move |of| error(cell, of)));
        let worst = errors.reduce(f64::max).filter(|&worst| worst > 0.0);
        notes.extend(worst.map(|worst| Note::Approximate((worst < 1e6).then(|| (worst * 1000.0).ceil() as u32))));
        notes.extend(is_rounded.then_some(Note::Rounded));
        let row = |(time, rank, cell): Place| {
            let value = |&(at, statistic): &(usize, Statistic)| {
                let (column, mut sums) = (&columns.attributes[at].column, Cow::Borrowed(moments(cell, at)));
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
            let histogram = |&at: &usize| match (columns.attributes[at].form(), moments(cell, at).extra.as_deref()) {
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
        Ok(Finished::Answer(Gathered { rows: places.into_iter().map(row).collect::<Result<_>>()?, notes, extent }))
    }
}

/// For parts of a course that overlap in `tangles`, and cannot be read any finer.
pub fn tangled(tangles: &Ranges, state: &State) -> Error {
    let times = tangles.iter().min_by_key(|times| times.start).map(|times| intersect(times, &Timestamp::STORABLE));
    let are_gone =
        state.definition.downsampled.iter().any(|coarse| times.iter().any(|times| coarse.times.contains(&times.start)));
    let (kind, hint) = if are_gone {
        (ErrorKind::Decayed, "Group by all tags, or leave that time out: its points have been downsampled.")
    } else {
        (ErrorKind::NotGranted, "Group by all tags, leave that time out, or ask the owner for a view with points.")
    };
    Error::new(kind, "a statistic over time cannot be had without the points")
        .with_detail(format!(
            "Late rows, or those of several streams, lie between others {}.",
            describe_ranges(times.as_slice())
        ))
        .with_hint(hint)
}

fn needs_points(field: &str, statistic: Statistic, times: Range<Timestamp>, are_gone: bool) -> Error {
    let times = describe_ranges(&[times]);
    let (kind, hint) = if are_gone {
        (ErrorKind::Decayed, "Leave that time out: its points have been downsampled.")
    } else {
        (ErrorKind::NotGranted, "Leave that time out, or ask the owner for a view with points.")
    };
    Error::new(kind, format!("the {statistic} of {field:?} cannot be had without its points"))
        .with_detail(format!("A value {times} is NaN, infinite or out of scale, and is counted but not summed."))
        .with_hint(hint)
}

// What a query has gathered, for each group and stretch of time.

/// One group in one stretch of time.
pub struct Cell {
    pub times: Range<Timestamp>,
    pub group: usize,
    /// Whether some sums are not exact, and their points can be read instead.
    pub can_refine: bool,
    /// Whether some sums lack a value whose point has been deleted.
    pub is_spoilt: bool,
    /// The cell that was last asked for after this one. The next stream of a group goes the same way.
    next: usize,
}

/// Cells are known by their place in `list`.
pub struct Cells<'a> {
    columns: &'a Columns,
    buckets: Option<&'a Buckets>,
    pub list: Vec<Cell>,
    /// By attribute and then by cell, for the attributes that the query needs them of.
    moments: Vec<Vec<Option<Moments>>>,
    extremes: Vec<Vec<Option<Extremes>>>,
    /// Of courses, by cell and attribute, until they are put in order.
    parts: HashMap<(usize, usize), Parts>,
    current: usize,
    /// Where each group's latest cell ends. A time from there on has no cell yet.
    ends: Vec<Timestamp>,
    /// The first cells, by start and group. It catches up only when records come out of order.
    index: HashMap<(Timestamp, usize), usize>,
}

impl<'a> Cells<'a> {
    pub fn new(columns: &'a Columns, buckets: Option<&'a Buckets>) -> Self {
        let (moments, extremes) =
            (vec![Vec::new(); columns.attributes.len()], vec![Vec::new(); columns.attributes.len()]);
        Self {
            columns,
            buckets,
            list: Vec::new(),
            moments,
            extremes,
            parts: HashMap::new(),
            current: 0,
            ends: Vec::new(),
            index: HashMap::new(),
        }
    }

    /// The cell of `group` that holds `time`.
    #[inline]
    pub fn at(&mut self, group: usize, time: Timestamp) -> Result<usize> {
        let fits = |at: usize| self.list.get(at).is_some_and(|cell| cell.group == group && cell.times.contains(&time));
        if !fits(self.current) {
            let hint = self.list.get(self.current).map(|cell| cell.next).filter(|&next| fits(next));
            let found = hint.map_or_else(|| self.find(group, time), Ok)?;
            (self.list[self.current].next, self.current) = (found, found);
        }
        Ok(self.current)
    }

    fn find(&mut self, group: usize, time: Timestamp) -> Result<usize> {
        let times = self.buckets.map_or(Timestamp(i64::MIN)..Timestamp(i64::MAX), |buckets| buckets.stretch(time));
        self.ends.resize(self.ends.len().max(group + 1), Timestamp(i64::MIN));
        if times.start < self.ends[group] {
            let unlisted = self.list.iter().enumerate().skip(self.index.len());
            self.index.extend(unlisted.map(|(at, cell)| ((cell.times.start, cell.group), at)));
            if let Some(&at) = self.index.get(&(times.start, group)) {
                return Ok(at);
            }
        }
        if self.list.len() >= limits::ANSWER_ROWS {
            return Err(Error::limit(format!("the answer has more than {} rows", limits::ANSWER_ROWS))
                .with_hint("Ask for wider buckets, a shorter range or fewer groups."));
        }
        self.ends[group] = self.ends[group].max(times.end);
        self.columns.moments.iter().for_each(|&attribute| self.moments[attribute].push(None));
        self.columns.extremes.iter().for_each(|&attribute| self.extremes[attribute].push(None));
        self.list.push(Cell { times, group, can_refine: false, is_spoilt: false, next: 0 });
        Ok(self.list.len() - 1)
    }

    #[inline]
    pub fn add_moments(&mut self, cell: usize, attribute: usize, moments: Moments) {
        match self.moments[attribute].get_mut(cell) {
            Some(Some(known)) => known.merge(moments, self.columns.attributes[attribute].column.kind),
            Some(place) => *place = Some(moments),
            None => {}
        }
    }

    #[inline]
    pub fn add_extremes(&mut self, cell: usize, attribute: usize, extremes: Option<Extremes>) {
        match (self.extremes[attribute].get_mut(cell), extremes) {
            (Some(_), Some(part)) if part.course.is_some() => {
                self.parts.entry((cell, attribute)).or_default().whole.push(part)
            }
            (Some(known), extremes) => Extremes::merge(known, extremes),
            (None, _) => {}
        }
    }

    pub fn moments(&self, cell: usize, attribute: usize) -> Option<&Moments> {
        self.moments[attribute].get(cell)?.as_ref()
    }

    pub fn extremes(&self, cell: usize, attribute: usize) -> Option<&Extremes> {
        self.extremes[attribute].get(cell)?.as_ref()
    }

    /// Empties a cell, and gives a tally for each attribute.
    pub fn take(&mut self, cell: usize) -> Vec<Tally> {
        let tally = |(moments, extremes): (&mut Vec<Option<Moments>>, &mut Vec<Option<Extremes>>)| Tally {
            moments: moments.get_mut(cell).and_then(Option::take).unwrap_or_default(),
            extremes: extremes.get_mut(cell).and_then(Option::take),
        };
        self.moments.iter_mut().zip(&mut self.extremes).map(tally).collect()
    }

    /// Moves all that `other` has into `kept`.
    pub fn join(&mut self, kept: usize, other: usize) {
        for (attribute, tally) in self.take(other).into_iter().enumerate() {
            self.add_moments(kept, attribute, tally.moments);
            self.add_extremes(kept, attribute, tally.extremes);
            if let Some(parts) = self.parts.remove(&(other, attribute)) {
                self.parts.entry((kept, attribute)).or_default().append(parts);
            }
        }
        let Cell { ref times, can_refine, is_spoilt, .. } = self.list[other];
        let (times, kept) = (times.clone(), &mut self.list[kept]);
        kept.times = hull(kept.times.clone(), times);
        kept.can_refine |= can_refine;
        kept.is_spoilt |= is_spoilt;
    }
}
