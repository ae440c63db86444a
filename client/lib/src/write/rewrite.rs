//! Rewriting: read old records, drop them from the spans, and append what replaces them.

use super::batch::Batch;
use super::upkeep::{Due, MAX_SPANS};
use crate::handle::session::Session;
use crate::handle::{ATTEMPTS, State, Table};
use crate::read::pager::Pager;
use crate::spool::removals::{PendingRemoval, Records};
use crate::spool::{Mark, Spool};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::head::Span;
use timecrypt_core::ids::{ChainId, StreamId, Window};
use timecrypt_core::link::{Node, Positions};
use timecrypt_core::request::{Plan, Request, Source, join_positions};
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::{Timestamp, WindowLength, intersect, union};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::directory::log::Intent;
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Column, Role};
use timecrypt_seal::verify::opener::{Event, Wanted};
use timecrypt_seal::verify::walk::Extent;

/// The windows that `range` covers, and those that it cuts.
pub fn whole_and_edges(window: WindowLength, range: &Range<Timestamp>) -> (Range<Window>, BTreeSet<Window>) {
    let (touched, within) = (window.touched(range), window.within(range));
    let start = if range.start <= Timestamp::STORABLE.start { touched.start } else { within.start };
    let whole = start..if range.end >= Timestamp::STORABLE.end { touched.end } else { within.end }.max(start);
    let is_cut = |edge: &Window| touched.contains(edge) && !whole.contains(edge);
    let edges = [touched.start, touched.end.plus(-1)].into_iter().filter(is_cut).collect();
    (whole, edges)
}

/// Calls `visit` for each stream and range with the number of its rows, and with what each span has
/// of it, and the windows that feeds have rows in. Streams with the same range share a round trip. It reads no chunks but those of the tail,
/// and does not count the rows of envelopes, whose keys a writer may lack.
pub fn count_and_find(
    table: &Table,
    session: &mut Session,
    wanted: Vec<(StreamId, Range<Window>)>,
    visit: impl FnMut(StreamId, u64, &[Extent], &[Window]),
) -> Result<()> {
    find(table, session, (wanted, true), visit)
}

/// Without `counts`, that takes no key and reads no feed.
fn find(
    table: &Table,
    session: &mut Session,
    (wanted, counts): (Vec<(StreamId, Range<Window>)>, bool),
    mut visit: impl FnMut(StreamId, u64, &[Extent], &[Window]),
) -> Result<()> {
    let (State { definition, directory }, mut by_range) = (table.state(), BTreeMap::<_, BTreeSet<StreamId>>::new());
    for (stream, windows) in wanted {
        let counts = counts && !directory.ledger.derived.contains_key(&stream);
        by_range.entry((windows.start, windows.end, counts)).or_default().insert(stream);
    }
    for ((start, end, counts), streams) in by_range {
        let (mut rows, streams) = (vec![(0, None, Vec::new()); streams.len()], Vec::from_iter(streams));
        let time = Vec::from_iter(counts.then(|| definition.time()));
        let request = Request { plan: Plan::uniform(start..end, Source::Total), ..Request::heads(streams.clone()) };
        session.read(table, &Wanted::new(request, &time, &[], &time), |at, event| {
            let (rows, extents, fed) = &mut rows[at];
            match event {
                Event::Moments { moments, .. } => *rows += moments.count,
                Event::Record(record) => {
                    fed.extend((record.node.chain == ChainId::FED).then_some(record.node.window));
                    *rows += record.shared_points(&time, definition.window)?.len() as u64;
                }
                Event::Complete(found) => *extents = Some(found.to_vec()),
                Event::Extremes { .. } | Event::Sealed(_) => {}
            }
            Ok(())
        })?;
        for (stream, (rows, extents, fed)) in streams.into_iter().zip(rows) {
            extents.inspect(|extents| visit(stream, rows, extents, &fed));
        }
    }
    Ok(())
}

impl Batch {
    /// Calls `visit` with the points of each record that `pager` finds.
    pub(super) fn for_each_record(
        &mut self,
        mut pager: Pager,
        mut visit: impl FnMut(usize, Points) -> Result<()>,
    ) -> Result<()> {
        while let Some(page) = pager.next(&mut self.session)? {
            for (stream, record) in page {
                visit(stream, record.points(&self.columns, self.state.definition.window)?)?;
            }
        }
        Ok(())
    }

    /// Moves all records of some chains, in order of their streams, and the rows of those streams' feeds to as
    /// few records as hold them.
    /// Nothing must have been appended yet. Gives the number of rows.
    pub fn compact(&mut self, chosen: &[(StreamId, Vec<ChainId>)]) -> Result<u64> {
        self.intent = Intent::Compaction;
        self.merge(chosen)
    }

    /// Likewise in a batch with any intent. Without chains, it does not matter what has been appended.
    pub(super) fn merge(&mut self, chosen: &[(StreamId, Vec<ChainId>)]) -> Result<u64> {
        let fields =
            self.columns.iter().map(|attribute| attribute.column.clone()).filter(|column| column.role == Role::Field);
        // The spool's one tag is the index of the stream.
        let name = (0..)
            .map(|n| format!("stream {n}"))
            .find(|name| self.state.definition.attribute(name).is_err())
            .unwrap_or_default();
        let mut spool = Spool::new(
            &fields.chain([Column::tag(&name, timecrypt_seal::data::value::Kind::BigInt)]).collect::<Vec<_>>(),
        )?;
        let streams = chosen.iter().map(|(stream, _)| self.chains(*stream).stream.clone()).collect();
        let mut pager = Pager::new(&self.table, self.columns.clone(), streams, Window::ALL);
        let chains: BTreeSet<ChainId> = chosen.iter().flat_map(|(_, chains)| chains).copied().collect();
        pager.only = chains.iter().map(|&chain| (chain, 0, u64::MAX)).collect();
        let mut take = |stream: usize, points: Points| {
            let stream = spool.stream(&[Value::Int(stream as i64)])?;
            spool.extend(stream, &points)
        };
        if !chains.is_empty() {
            self.for_each_record(pager, &mut take)?;
        }
        for (stream, _) in chosen.iter().filter(|(_, chains)| !chains.is_empty()) {
            self.chains(*stream).drop_chains(|chain| chains.contains(&chain));
        }
        let place = |id: StreamId| chosen.partition_point(|(stream, _)| *stream < id);
        self.absorb(chosen.iter().map(|(stream, _)| *stream), |stream, points| take(place(stream), points))?;
        self.survey(&spool)?;
        let index = |stream: &Stream| {
            if let Value::Int(index) = *stream.tag(&name) { chosen[index as usize].0 } else { chosen[0].0 }
        };
        self.order = spool.occupied().map(|(_, stream)| index(stream)).collect();
        for (stream, mut reader) in spool.readers(&self.columns.clone(), Mark::END, |_| true)? {
            self.append_all(index(&stream), false, |_| reader.next())?;
        }
        Ok(spool.rows())
    }

    /// Deletes a stream's rows in `range`. Nothing must have been appended to it yet. Gives their
    /// number, and the other rows of the windows that it cuts, which the caller must append again.
    pub fn delete(&mut self, stream: StreamId, range: &Range<Timestamp>) -> Result<(u64, [Points; 2])> {
        let (window, listed) = (self.state.definition.window, self.chains(stream).stream.clone());
        let (touched, mut kept) = (
            window.touched(range),
            [(); 2].map(|()| Points::new(self.columns[1..].iter().map(|attribute| attribute.column.kind))),
        );
        // A downsampled record holds rows of windows that its span does not name.
        let reach = |span: &Span| span.first_window..span.last.window.plus(span.downsampled_width.max(1).into());
        let head = &self.chains(stream).head;
        if head.feeds.is_empty() && head.spans.iter().all(|span| intersect(&reach(span), &touched).is_empty()) {
            return Ok((0, kept));
        }
        self.state.definition.check_borders("replacing these rows", range)?;
        for edge in whole_and_edges(window, range).1 {
            let pager = Pager::new(&self.table, self.columns.clone(), vec![listed.clone()], edge..edge.plus(1));
            self.for_each_record(pager, |_, points| {
                let deleted = points.rows_in(range);
                kept[0].extend(&points, 0..deleted.start);
                kept[1].extend(&points, deleted.end..points.len());
                Ok(())
            })?;
        }
        kept.iter_mut().for_each(Points::sort);
        let rows = self.drop_windows(vec![(stream, touched)], |_, _| {})?;
        Ok((rows.saturating_sub((kept[0].len() + kept[1].len()) as u64), kept))
    }

    /// Drops whole windows, tells `dropped` of their records, and gives the number of their rows.
    /// Nothing must have been appended to those streams yet.
    pub fn drop_windows(
        &mut self,
        mut wanted: Vec<(StreamId, Range<Window>)>,
        mut dropped: impl FnMut(StreamId, Positions),
    ) -> Result<u64> {
        wanted.retain(|(stream, windows)| self.chains(*stream).head.may_have(windows));
        let State { definition, directory } = &self.state;
        for (_, windows) in wanted.iter().filter(|(stream, _)| !directory.ledger.derived.contains_key(stream)) {
            definition.check_borders("the change", &definition.window.times(windows))?;
        }
        let (mut rows, counts) = (0, !directory.lacks_erasure());
        for (stream, windows) in wanted.iter().filter(|_| !counts) {
            let chains = self.locked.chains(*stream);
            if !chains.head.feeds.is_empty() {
                chains.drop_fed(windows.clone(), directory.ledger.generation_of(*stream));
            }
        }
        find(&self.table, &mut self.session, (wanted, counts), |stream, count, extents, fed| {
            rows += count;
            let of_feeds = fed.iter().map(|&window| Node::fed(window).positions());
            extents
                .iter()
                .filter_map(Extent::positions)
                .chain(of_feeds)
                .for_each(|positions| dropped(stream, positions));
            let (chains, generation) = (self.locked.chains(stream), directory.ledger.generation_of(stream));
            chains.drop_extents(extents, generation);
            fed.iter().for_each(|&window| chains.drop_fed(window..window.plus(1), generation));
        })?;
        Ok(rows)
    }

    /// The streams that this batch leaves with too many spans, of rows or of envelopes.
    pub(super) fn crowded_streams(&self) -> Vec<Arc<Stream>> {
        let crowded = self.locked.streams.values().filter(|chains| chains.head.spans.len() >= MAX_SPANS);
        crowded.map(|chains| chains.stream.clone()).collect()
    }
}

impl Table {
    /// Compacts streams whose spans a change has split. Doing that first would replace the records
    /// that the change has read. It is committed by now, so a failure here is left to the next write.
    pub(super) fn compact_after_change(&self, streams: &[Arc<Stream>]) {
        let has_compacted = || -> Result<bool> {
            let mut batch = Batch::begin(self, streams.iter().cloned())?;
            batch.compact(&batch.due(Due::Overgrown))?;
            let of_envelopes = batch.locked.streams.iter().filter(|(id, chains)| **id != chains.stream.id);
            let crowded = of_envelopes.filter(|(_, chains)| chains.head.spans.len() >= MAX_SPANS).map(|(id, _)| *id);
            let crowded = crowded.filter(|id| batch.state.directory.ledger.can_seal(batch.amendment.signer, *id));
            crowded.collect::<Vec<_>>().into_iter().try_for_each(|id| batch.rewrite_envelopes(id, false))?;
            let is_changed = batch.is_changed();
            batch.commit().map(|()| is_changed)
        };
        for _ in 0..ATTEMPTS {
            if streams.is_empty() || !has_compacted().unwrap_or(false) {
                break;
            }
        }
    }
}

impl Batch {
    /// Drops the stored rows that `spool` hides, and gives their number. Nothing must have been appended yet. For
    /// a stream where they are not those that were read, it also gives the rows to write in place of the spool's.
    pub(super) fn apply_removals(&mut self, spool: &Spool, streams: &[Arc<Stream>]) -> Result<(u64, Spool)> {
        let with_removals =
            streams.iter().map(|stream| (stream, spool.removals(stream))).filter(|(_, removals)| !removals.is_empty());
        let (window, mut of_rows, mut gone) = (self.state.definition.window, Vec::new(), Vec::new());
        for (stream, removals) in with_removals.clone() {
            let all = |part: fn(&PendingRemoval) -> &[Range<Timestamp>]| {
                union(removals.iter().flat_map(|(_, m)| part(m)).cloned())
            };
            of_rows.extend(all(|removal| &removal.stored).iter().map(|times| (stream.id, window.touched(times))));
            gone.push((stream.id, all(|removal| &removal.changed), all(|m| m.erased.as_slice())));
        }
        let of_envelopes = self.note_removals(&gone);
        let mut dropped = HashMap::<StreamId, Vec<Positions>>::new();
        let rows =
            self.drop_windows(of_rows, |stream, positions| dropped.entry(stream).or_default().push(positions))?;
        let mut rebased = Spool::new(&[])?;
        for (stream, removals) in with_removals {
            let found = join_positions(dropped.remove(&stream.id).unwrap_or_default());
            // A window of a feed keeps its name as it grows.
            let is_fed = found.iter().any(|(chain, ..)| *chain == ChainId::FED)
                && removals.iter().any(|(_, removal)| removal.is_traced);
            if is_fed
                || found != Records::joined(removals.iter().flat_map(|(_, removal)| [&removal.read, &removal.unread]))
            {
                self.rebase(spool, (stream, found), &mut rebased)?;
            }
        }
        self.drop_windows(of_envelopes, |_, _| {}).map(|_| (rows, rebased))
    }
}
