//! A part of a read that takes one request: some streams, one range and one kind of key.

use super::columns::Columns;
use super::note::Note;
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::spool::removals::unremoved;
use crate::spool::{Mark, Spool};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_core::request::{Grain, Plan, Request, Source};
use timecrypt_seal::data::buckets::{Buckets, Cut};
use timecrypt_seal::data::time::{Timestamp, WindowLength, intersect, union};
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::{Outcome, ReadCounts};

/// The finest thing that a subread can open.
#[derive(Clone)]
pub enum Granularity {
    Points,
    /// A downsampled range, for a reader of points, who can add up a tail there.
    Downsampled(Cut),
    /// The digests of the streams themselves.
    Windows(Cut),
    /// With the number of their resolution.
    Envelopes(u32, Cut),
}

impl Granularity {
    pub fn has_chunk_keys(&self) -> bool {
        matches!(self, Self::Points | Self::Downsampled(_))
    }

    pub fn cut(&self) -> Option<&Cut> {
        match self {
            Self::Points => None,
            Self::Downsampled(cut) | Self::Windows(cut) | Self::Envelopes(_, cut) => Some(cut),
        }
    }
}

pub struct Subread {
    /// Each with the id under which its records are read, in the order of those ids. One stands for
    /// all of a pool.
    pub streams: Vec<(StreamId, Arc<Stream>)>,
    /// Without points, it is whole buckets.
    pub range: Range<Timestamp>,
    pub granularity: Granularity,
    /// A summary's key takes one grant of all its windows, which two views that touch are not.
    pub takes_summaries: bool,
    /// Whether all records that have points come as those.
    pub is_unsummed: bool,
    plan: Option<Plan>,
}

impl Subread {
    pub fn new(ledger: &Ledger, streams: &[Arc<Stream>], range: Range<Timestamp>, granularity: Granularity) -> Self {
        let id = |stream: &Stream| match granularity {
            Granularity::Envelopes(resolution, _) => ledger.envelope_id(stream.id, resolution),
            _ => stream.id,
        };
        let mut streams: Vec<_> = streams.iter().map(|stream| (id(stream), stream.clone())).collect();
        streams.sort_unstable_by_key(|(id, _)| *id);
        streams.dedup_by_key(|(id, _)| *id);
        Self { streams, range, granularity, takes_summaries: true, is_unsummed: false, plan: None }
    }

    /// The same, from `time` on.
    pub fn since(&self, time: Timestamp) -> Self {
        let range = time.clamp(self.range.start, self.range.end.max(self.range.start))..self.range.end;
        Self { streams: self.streams.clone(), range, granularity: self.granularity.clone(), plan: None, ..*self }
    }

    fn ids(&self) -> Vec<StreamId> {
        self.streams.iter().map(|(id, _)| *id).collect()
    }

    /// The request without its columns. Where buckets must be listed, this may read the heads first.
    pub fn request(
        &mut self,
        table: &Table,
        session: &mut Session,
        state: &State,
        buckets: Option<&Buckets>,
        columns: &Columns,
        read: &mut ReadCounts,
    ) -> Result<Request> {
        let window = state.definition.window;
        let mut planner = Planner { window, range: self.range.clone(), buckets };
        let mut extent = |session: &mut Session| -> Result<Option<Range<Window>>> {
            let outcome = session.survey(table, self.ids())?;
            *read += outcome.counts;
            Ok(outcome.windows())
        };
        let plan = match (self.plan.clone(), self.granularity.cut()) {
            (Some(plan), _) => plan,
            (None, None) if !columns.have_digests() => planner.points_only(),
            (None, None) if !planner.needs_extent() => planner.plan(&Timestamp::STORABLE),
            (None, None) => {
                extent(session)?.map_or_else(|| planner.points_only(), |all| planner.plan(&window.times(&all)))
            }
            (None, Some(cut)) => match planner.regular(cut) {
                Some(plan) => plan,
                None => {
                    if planner.has_many_buckets() {
                        // Nothing outside the extent is asked for, so it must not change.
                        session.isolate();
                        let all = extent(session)?.unwrap_or(Window(0)..Window(0));
                        planner.range = intersect(&self.range, &cut.around(&window.times(&all)));
                    }
                    planner.listed(cut)?
                }
            },
        };
        self.plan = Some(plan.clone());
        let grain = if self.takes_summaries { Grain::Nodes } else { Grain::Records };
        Ok(Request { plan, grain, ..Request::heads(self.ids()) })
    }

    /// Has the next request ask for the points of these windows, or of all, if it can.
    pub fn read_points(&mut self, windows: Option<&Vec<Range<Window>>>) {
        if let (Some(plan), Granularity::Points) = (&mut self.plan, &self.granularity) {
            let all = plan.windows();
            let inside = |windows: &Vec<Range<Window>>| {
                windows.iter().map(|windows| intersect(windows, &all)).filter(|windows| !windows.is_empty()).collect()
            };
            *plan = windows
                .map_or_else(|| Plan::uniform(all.clone(), Source::Points), |some| with_points(plan, inside(some)));
        }
    }

    /// A declared statistic that some of the subread's records lack, and whose points it cannot read.
    pub fn unfilled<'a>(
        &self,
        heads: &[Option<Arc<VerifiedHead>>],
        columns: &'a Columns,
        state: &State,
    ) -> Option<&'a Attribute> {
        let windows = self.granularity.cut().filter(|_| !self.granularity.has_chunk_keys())?.windows(&self.range);
        let spans =
            heads.iter().flatten().flat_map(|verified| &verified.head.spans).filter(|span| span.overlaps(&windows));
        columns
            .attributes
            .iter()
            .find(|attribute| spans.clone().any(|span| attribute.is_missing_from(span, &state.definition)))
    }

    /// What the subread's heads say that its answer lacks.
    pub fn notes(&self, outcome: &Outcome, window: WindowLength) -> Vec<Note> {
        let heads = outcome.heads.iter().flatten().map(|verified| &verified.head);
        match self.granularity {
            Granularity::Points | Granularity::Downsampled(_) => Vec::new(),
            Granularity::Windows(_) => {
                let windows = window.touched(&self.range);
                let tails = heads.flat_map(|head| &head.spans).filter(|span| span.tail && span.overlaps(&windows));
                let starts =
                    tails.map(|span| span.first_window).chain(outcome.fed_within(&windows).map(|fed| fed.start));
                let first = starts.map(|start| window.start(start).max(self.range.start)).min();
                first.map(Note::Uncompacted).into_iter().collect()
            }
            Granularity::Envelopes(..) => {
                let until = heads.clone().map(|head| head.sealed.as_ref().map_or(i64::MIN, |sealed| sealed.until));
                let until = Timestamp(until.min().unwrap_or(i64::MAX));
                let unsealed = (until < self.range.end).then(|| Note::Unsealed(until.max(self.range.start)));
                let marks = heads.flat_map(|head| &head.sealed).flat_map(|sealed| &sealed.incomplete);
                let marks =
                    union(marks.map(|times| intersect(&(Timestamp(times.start)..Timestamp(times.end)), &self.range)));
                unsealed.into_iter().chain((!marks.is_empty()).then_some(Note::Incomplete(marks))).collect()
            }
        }
    }
}

// Decides which windows of a query come from digests, and which from points.
//
// A window that lies wholly within the range and within one bucket comes from digests. A ragged
// edge, and a bucket finer than a window, comes from points.

/// Listing this many buckets costs less than asking the store where the data is.
const FEW_BUCKETS: i64 = 2000;
/// Past this many, the points are read instead.
const MOST_BUCKETS: i64 = 1_000_000;

pub struct Planner<'a> {
    pub window: WindowLength,
    pub range: Range<Timestamp>,
    pub buckets: Option<&'a Buckets>,
}

impl Planner<'_> {
    pub fn points_only(&self) -> Plan {
        Plan::uniform(self.window.touched(&self.range), Source::Points)
    }

    /// How the store can cut the whole range by itself, if it can.
    fn source(&self) -> Option<Source> {
        let Some(buckets) = self.buckets else { return Some(Source::Total) };
        let length = self.window.micros();
        match buckets.regular() {
            Some((width, origin)) if width % length == 0 && origin % length == 0 => {
                Some(Source::Buckets { width: width / length, origin: Window(origin / length) })
            }
            _ if buckets.typical_width() < length => Some(Source::Points),
            _ => None,
        }
    }

    fn count(&self, range: &Range<Timestamp>) -> i64 {
        self.buckets.map_or(1, |buckets| (range.end.0 - range.start.0) / buckets.typical_width())
    }

    /// Whether [`Self::plan`] should be told where the data is.
    pub fn needs_extent(&self) -> bool {
        self.source().is_none() && self.count(&self.range) > FEW_BUCKETS
    }

    /// Outside `extent` it asks for points, so a wrong extent costs time and nothing else.
    pub fn plan(&self, extent: &Range<Timestamp>) -> Plan {
        let all = self.window.touched(&self.range);
        let mut plan = Plan::starting_at(all.start);
        let mut sum = |times: Range<Timestamp>, source: Source| {
            let whole = self.window.within(&intersect(&times, &self.range));
            if !whole.is_empty() {
                plan.extend_to(whole.start, Source::Points);
                plan.extend_to(whole.end, source);
            }
        };
        let listed = intersect(extent, &self.range);
        match (self.source(), self.buckets) {
            (Some(source), _) => sum(self.range.clone(), source),
            (None, Some(buckets)) if self.count(&listed) <= MOST_BUCKETS => {
                let mut time = listed.start;
                while time < listed.end {
                    let stretch = buckets.stretch(time);
                    time = stretch.end;
                    sum(stretch, Source::Total);
                }
            }
            _ => {}
        }
        plan.extend_to(all.end, Source::Points);
        plan
    }
}

/// For a reader without points, whose range is whole buckets of a cut.
impl Planner<'_> {
    /// A plan that the store can cut by itself.
    pub fn regular(&self, cut: &Cut) -> Option<Plan> {
        let source = match self.buckets.map(Buckets::regular) {
            None => Source::Total,
            Some(Some((width, origin))) if width % self.window.micros() == 0 && cut.buckets.regular().is_some() => {
                Source::Buckets { width: width / self.window.micros(), origin: self.window.window(Timestamp(origin)) }
            }
            Some(_) => return None,
        };
        Some(Plan::uniform(cut.windows(&self.range), source))
    }

    pub fn has_many_buckets(&self) -> bool {
        self.count(&self.range) > FEW_BUCKETS
    }

    /// A plan that lists each bucket.
    pub fn listed(&self, cut: &Cut) -> Result<Plan> {
        if self.count(&self.range) > MOST_BUCKETS {
            return Err(Error::limit(format!("the range has more than {MOST_BUCKETS} buckets of a calendar")));
        }
        let borders = self.buckets.and_then(|buckets| cut.borders_of(buckets, &self.range)).ok_or_else(|| {
            Error::new(
                ErrorKind::NotGranted,
                format!("the query's buckets would split the view's, which are {}", cut.name),
            )
            .with_hint("Use the view's time zone and origin.")
        })?;
        let all = cut.windows(&self.range);
        let mut plan = Plan::starting_at(all.start);
        for border in borders {
            plan.extend_to(cut.window(border), Source::Total);
        }
        plan.extend_to(all.end, Source::Total);
        Ok(plan)
    }
}

/// `plan`, but with points for `windows`.
pub fn with_points(plan: &Plan, mut windows: Vec<Range<Window>>) -> Plan {
    let all = plan.windows();
    windows.sort_by_key(|range| range.start);
    let mut changed = Plan::starting_at(all.start);
    for points in windows.into_iter().chain(std::iter::once(all.end..all.end)) {
        for (stretch, source) in plan.stretches(changed.windows().end..points.start) {
            changed.extend_to(stretch.end, source);
        }
        changed.extend_to(points.end.min(all.end), Source::Points);
    }
    changed
}

/// `subreads` without the stored rows that `pending` hides.
pub fn without_removed(subreads: Vec<Subread>, pending: Option<(&Spool, Mark)>, ledger: &Ledger) -> Vec<Subread> {
    let Some((spool, mark)) = pending.filter(|(spool, _)| spool.has_removals()) else { return subreads };
    let mut left = Vec::new();
    for subread in subreads {
        let mut by_range = BTreeMap::<_, Vec<_>>::new();
        for (_, stream) in &subread.streams {
            for times in unremoved(&subread.range, spool.removals(stream), mark) {
                by_range.entry((times.start, times.end)).or_default().push(stream.clone());
            }
        }
        let part = |((start, end), streams): (_, Vec<_>)| {
            Subread::new(ledger, &streams, start..end, subread.granularity.clone())
        };
        left.extend(by_range.into_iter().map(part));
    }
    left
}
