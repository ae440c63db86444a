//! Updating and deleting: reads the rows that go and those beside them, and notes the outcome in a spool.

use super::batch::{Batch, not_authorised};
use super::existing::{Matcher, Queue};
use super::rewrite::{count_and_find, whole_and_edges};
use super::taken::apply_taken;
use super::upkeep::STREAMS_AT_ONCE;
use super::writer::{WriteOptions, fill};
use crate::handle::session::{Session, Snapshot};
use crate::handle::{State, Table};
use crate::read::pager::Pager;
use crate::read::selection::Selection;
use crate::spool::in_doubt::in_doubt;
use crate::spool::removals::{PendingRemoval, Trace, unremoved};
use crate::spool::{Mark, Spool, SpoolStream};
use crate::store::transaction::Mode;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::{ChainId, StreamId, Window};
use timecrypt_core::link::{Node, Positions};
use timecrypt_core::request::join_positions;
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::{Ranges, Timestamp, WindowLength, common, intersect, join_closest, union};
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Attribute, Column, Definition, Role};

/// Each range that an edit rewrites splits a span. Past this many in a stream, the closest are joined.
const MAX_RANGES: usize = 16;

/// Rows to take out of a table, and rows to put in their place.
#[derive(Debug)]
#[non_exhaustive]
pub struct Edit {
    /// The rows that go, with all of the table's columns. Each takes one row that is the same bit for bit.
    pub old: Spool,
    /// The rows that come, at any time and in any stream.
    pub new: Spool,
}

/// All rows of some streams in a range of time, as [`Snapshot::deletion`] found them.
#[derive(Debug)]
pub struct Deletion {
    snapshot: Snapshot,
    table: Table,
    stored: Vec<Arc<Stream>>,
    pending: Vec<Arc<Stream>>,
    range: Range<Timestamp>,
}

/// One change, on its way into a spool.
pub(super) struct Remover<'a> {
    table: &'a Table,
    session: &'a mut Session,
    state: State,
    spool: &'a mut Spool,
    mark: Mark,
    /// The table's, with the columns that only pending rows have as drafts.
    definition: Definition,
    /// The columns of stored records, and then the fields that are drafts.
    attributes: Vec<Attribute>,
    /// Whether the write may find the spool's windows changed. Under the streams' locks, only earlier changes can.
    traces: bool,
}

/// `definition` with the columns that only pending rows have, as drafts, and the columns of a spool's rows under it.
pub(super) fn with_pending(definition: &Definition, columns: &[Column]) -> Result<(Definition, Vec<Attribute>)> {
    let definition = definition.with(columns, true)?;
    let drafts = definition.live().filter(|attribute| attribute.is_draft() && attribute.column.role == Role::Field);
    let attributes = definition.stored().into_iter().chain(drafts.cloned()).collect();
    Ok((definition, attributes))
}

/// The whole windows around `changed`, as at most [`MAX_RANGES`] ranges unless `downsampled` part them.
fn windows_around(changed: &Ranges, window: WindowLength, downsampled: &Ranges) -> Ranges {
    let ranges = union(changed.iter().map(|times| window.times(&window.touched(times))));
    join_closest(ranges, MAX_RANGES, |gap| common(std::slice::from_ref(gap), downsampled).is_empty())
}

impl Remover<'_> {
    /// Unless `work` succeeds, the spool stays as it was.
    pub(super) fn run<T>(
        (table, state, session): (&Table, State, &mut Session),
        spool: &mut Spool,
        more_columns: &[Column],
        work: impl FnOnce(&mut Remover<'_>) -> Result<T>,
    ) -> Result<T> {
        let (definition, attributes) =
            with_pending(&state.definition, &[&spool.used_columns(), more_columns].concat())?;
        spool.deferred.read_as.extend(state.definition.settled().into_iter().map(|of| (of.column.name.clone(), of.id)));
        let (traces, mark) = (session.store.mode() != Mode::Writing || spool.has_removals(), spool.mark());
        let mut removal = Remover { table, session, state, spool, mark, definition, attributes, traces };
        let result = work(&mut removal);
        if result.is_ok() {
            spool.mark();
        } else {
            spool.undo(mark);
        }
        result
    }

    fn check_authorised<'s>(&self, streams: impl IntoIterator<Item = &'s Arc<Stream>>) -> Result<()> {
        if !self.table.is_stored() {
            return Ok(());
        }
        let (ledger, signer) = (&self.state.directory.ledger, self.state.directory.signer(Timestamp::now())?);
        let refused = streams.into_iter().find(|stream| !ledger.may_write(signer, stream.id, u64::MAX));
        refused.map_or(Ok(()), |stream| Err(not_authorised(stream)))
    }

    fn target(&mut self, stream: &Stream) -> Result<SpoolStream> {
        self.spool.stream_like(stream, &self.definition)
    }

    fn note(&mut self, target: SpoolStream, stream: StreamId, removal: PendingRemoval) -> Result<()> {
        let found = self.session.heads.get(&stream).cloned().flatten();
        let version = found.map_or(Ok(0), |found| self.session.version_of(self.table, &found.head))?;
        self.spool.add_removal(target, self.mark, PendingRemoval { version, is_traced: self.traces, ..removal });
        Ok(())
    }

    fn pager(&self, streams: &[Arc<Stream>], times: &Range<Timestamp>) -> Pager {
        Pager::new(self.table, self.definition.stored(), streams.to_vec(), self.definition.window.touched(times))
    }

    /// Keeps rows for a write that finds their windows changed.
    fn trace(&mut self, trace: Trace, stream: &Stream, points: &Points) -> Result<()> {
        if !self.traces || points.is_empty() {
            return Ok(());
        }
        let spool = self.spool.trace_mut(trace)?;
        let target = spool.stream_like(stream, &self.definition)?;
        spool.push_points(target, &self.attributes, points)
    }

    /// Compaction is about to replace a tail's records and a feed's rows, so a deletion knows those by their rows.
    fn trace_tails(&mut self, streams: &[Arc<Stream>], tails: HashMap<StreamId, Vec<Positions>>) -> Result<()> {
        let streams: Vec<_> = streams.iter().filter(|stream| tails.contains_key(&stream.id)).cloned().collect();
        for streams in streams.chunks(STREAMS_AT_ONCE) {
            let mut pager = self.pager(streams, &Timestamp::STORABLE);
            pager.only = join_positions(streams.iter().flat_map(|stream| &tails[&stream.id]).copied().collect());
            // The rows of feeds have the same positions in every stream.
            let is_meant = |at: usize, node: &Node| {
                node.chain != ChainId::FED || tails[&streams[at].id].contains(&node.positions())
            };
            while let Some(page) = pager.next(self.session)? {
                for (at, record) in page.into_iter().filter(|(at, record)| is_meant(*at, &record.node)) {
                    self.trace(Trace::Read, &streams[at], &record.points(&pager.columns, self.definition.window)?)?;
                }
            }
        }
        Ok(())
    }

    /// Deletes the pending rows of `stream` in `range`, and gives their number.
    fn delete_pending(&mut self, stream: &Stream, range: &Range<Timestamp>) -> Result<u64> {
        let (target, mut rows) = (self.target(stream)?, 0);
        let mut reader = self.spool.reader(target, &self.attributes[..1], self.mark)?.within(range);
        while let Some(points) = reader.next()? {
            rows += points.rows_in(range).len() as u64;
        }
        if rows > 0 {
            let (pending, changed) = (vec![range.clone()], vec![range.clone()]);
            let removal = PendingRemoval { pending, changed, erased: Some(range.clone()), ..PendingRemoval::default() };
            self.spool.add_removal(target, self.mark, removal);
        }
        Ok(rows)
    }

    /// Deletes the stored rows in `range`, and gives their number. `streams` are in the order of their ids.
    fn delete_stored(&mut self, streams: &[Arc<Stream>], range: &Range<Timestamp>) -> Result<u64> {
        self.check_authorised(streams)?;
        self.definition.check_borders("the deletion", range)?;
        let (window, mut found) = (self.definition.window, HashMap::<StreamId, (u64, PendingRemoval)>::new());
        let ((whole, edges), mut wanted) = (whole_and_edges(window, range), Vec::new());
        for stream in streams {
            let stored = unremoved(&window.times(&whole), self.spool.removals(stream), self.mark);
            wanted.extend(stored.iter().map(|times| (stream.id, window.touched(times))));
            found.insert(
                stream.id,
                (0, PendingRemoval { stored, erased: Some(range.clone()), ..PendingRemoval::default() }),
            );
        }
        let (mut tails, is_locked) = (HashMap::<_, Vec<_>>::new(), self.session.store.mode() == Mode::Writing);
        count_and_find(self.table, self.session, wanted, |stream, count, extents, fed| {
            let (rows, removal) = found.entry(stream).or_default();
            *rows += count;
            let of_spans = extents.iter().filter_map(|extent| Some((extent.span.tail, extent.positions()?)));
            for (is_passing, positions) in
                of_spans.chain(fed.iter().map(|&window| (true, Node::fed(window).positions())))
            {
                if is_passing && !is_locked {
                    tails.entry(stream).or_default().push(positions);
                    removal.read.add(positions);
                } else {
                    removal.unread.add(positions);
                }
            }
        })?;
        self.trace_tails(streams, tails)?;
        for edge in edges {
            self.delete_from_window(streams, edge, range, &mut found)?;
        }

        let mut deleted = 0;
        for stream in streams {
            let (rows, mut removal) = found.remove(&stream.id).unwrap_or_default();
            // Envelopes can outlast their rows.
            if rows > 0 || !self.state.directory.envelopes_of(stream.id).is_empty() {
                removal.changed.extend((rows > 0).then(|| range.clone()));
                let target = self.target(stream)?;
                self.note(target, stream.id, removal)?;
            }
            deleted += rows;
        }
        Ok(deleted)
    }

    /// Rewrites the window `edge` of each stream that has rows there in `range`.
    fn delete_from_window(
        &mut self,
        streams: &[Arc<Stream>],
        edge: Window,
        range: &Range<Timestamp>,
        found: &mut HashMap<StreamId, (u64, PendingRemoval)>,
    ) -> Result<()> {
        let (window, mut streams) = (self.definition.window, streams.to_vec());
        let times = window.times(&(edge..edge.plus(1)));
        streams.retain(|stream| !unremoved(&times, self.spool.removals(stream), self.mark).is_empty());
        for streams in streams.chunks(STREAMS_AT_ONCE) {
            let mut pager = self.pager(streams, &times);
            while let Some(page) = pager.next(self.session)? {
                for records in page.chunk_by(|a, b| a.0 == b.0) {
                    let (stream, mut doomed) = (&streams[records[0].0], 0);
                    for (_, record) in records {
                        doomed +=
                            record.clone().shared_points(&pager.columns[..1], window)?.rows_in(range).len() as u64;
                    }
                    if doomed == 0 {
                        continue;
                    }
                    let (target, (rows, removal)) = (self.target(stream)?, found.entry(stream.id).or_default());
                    *rows += doomed;
                    removal.stored.push(times.clone());
                    for (_, record) in records {
                        let mut points = record.clone().points(&pager.columns, window)?;
                        self.trace(Trace::Read, stream, &points)?;
                        points.take(points.rows_in(range));
                        self.spool.push_points(target, &self.attributes, &points)?;
                        removal.read.add(record.node.positions());
                    }
                }
            }
        }
        Ok(())
    }

    /// Removes the rows that `old` has in `stream`. `stored` is that stream in the directory.
    fn remove_rows(
        &mut self,
        old: &Spool,
        (source, stream): (SpoolStream, &Stream),
        stored: Option<&Arc<Stream>>,
    ) -> Result<()> {
        let (window, mut removal) = (self.definition.window, PendingRemoval::default());
        let mut times = old.reader(source, &self.attributes[..1], Mark::END)?;
        while let Some(points) = times.next()? {
            for time in points.times().iter().map(|&time| Timestamp(time)) {
                let next = Timestamp(time.0 + 1);
                match removal.changed.last_mut() {
                    Some(last) if window.window(time) <= window.touched(last).end => last.end = next,
                    _ => removal.changed.push(time..next),
                }
            }
        }
        removal.pending = windows_around(&removal.changed, window, &self.definition.downsampled_times());
        if !common(&removal.pending, &self.definition.downsampled_times()).is_empty() {
            return Err(self.definition.too_fine("changing these rows", &removal.pending));
        }
        let (Some(first), Some(last)) = (removal.pending.first(), removal.pending.last()) else { return Ok(()) };

        let (target, attributes) = (self.target(stream)?, self.attributes.clone());
        let mut pending =
            Queue::new(self.spool.reader(target, &attributes, self.mark)?.within(&(first.start..last.end)));
        let mut matcher = Matcher::new(old.reader(source, &attributes, Mark::END)?, &attributes);
        let mut keep = |this: &mut Self, points: Points| {
            let (kept, removed) = matcher.sift(points)?;
            this.trace(Trace::Removed, stream, &removed)?;
            this.spool.push_points(target, &attributes, &kept)
        };
        // Pending and stored rows take turns in time, so that the matcher holds about one window.
        for range in &removal.pending {
            while pending.next_before(range.start)?.is_some() {}
            let visible = stored.map(|stream| (stream, unremoved(range, self.spool.removals(stream), self.mark)));
            for (stream, times) in visible.iter().flat_map(|(stream, all)| all.iter().map(move |t| (*stream, t))) {
                let (mut pager, mut has_records) = (self.pager(std::slice::from_ref(stream), times), false);
                while let Some(page) = pager.next(self.session)? {
                    for (_, record) in page {
                        while let Some(points) = pending.next_before(window.start(record.node.window))? {
                            keep(self, points)?;
                        }
                        removal.read.add(record.node.positions());
                        let points = record.points(&pager.columns, window)?;
                        self.trace(Trace::Read, stream, &points)?;
                        keep(self, points)?;
                        has_records = true;
                    }
                }
                removal.stored.extend(has_records.then(|| times.clone()));
            }
            while let Some(points) = pending.next_before(range.end)? {
                keep(self, points)?;
            }
        }
        matcher.finish(stream)?;
        self.note(target, stored.map_or(stream.id, |stored| stored.id), removal)
    }

    pub(super) fn edit(&mut self, Edit { old, new }: &Edit) -> Result<()> {
        let lacks = |attribute: &&Attribute| {
            attribute.column.role != Role::Time && !old.columns().any(|column| column.name == attribute.column.name)
        };
        if let Some(attribute) = self.state.definition.live().filter(|attribute| !attribute.is_draft()).find(lacks) {
            let (table, column) = (self.table.name(), &attribute.column.name);
            return Err(Error::usage(format!("cannot change rows of {table:?} without its column {column:?}"))
                .with_detail("The store's table has this column, and its values would be lost."));
        }
        let stored = self.table.streams().into_iter().filter_map(|stream| Some((old.find(&stream)?, stream)));
        let stored: BTreeMap<_, _> = stored.collect();
        self.check_authorised(stored.values())?;
        for (source, stream) in old.occupied() {
            self.remove_rows(old, (source, stream), stored.get(&source))?;
        }
        self.spool.mark();
        for (stream, mut reader) in new.readers(&self.attributes.clone(), Mark::END, |_| true)? {
            let target = self.target(&stream)?;
            while let Some(points) = reader.next()? {
                self.spool.push_points(target, &self.attributes, &points)?;
            }
        }
        Ok(())
    }
}

impl Edit {
    /// An empty edit of rows with these columns.
    pub fn new(columns: &[Column]) -> Result<Self> {
        Ok(Self { old: Spool::new(columns)?, new: Spool::new(columns)? })
    }

    /// Notes this edit in `spool`, and empties it. The old rows must be in `snapshot` or pending in
    /// `spool`, or it fails with [`ErrorKind::Conflict`]. The table changes once `spool` is written.
    pub fn apply(&mut self, snapshot: &Snapshot, table: &Table, spool: &mut Spool) -> Result<()> {
        let (session, columns) =
            (&mut *snapshot.session(), [self.old.used_columns(), self.new.used_columns()].concat());
        session.heads(table, Vec::new())?;
        Remover::run((table, table.state(), session), spool, &columns, |removal| removal.edit(self))?;
        self.old.clear();
        self.new.clear();
        Ok(())
    }
}

impl Snapshot {
    /// Prepares to delete all of `selection`, with its pending rows.
    pub fn deletion(&self, table: &Table, selection: &Selection<'_>) -> Result<Deletion> {
        let stored = selection.resolve(table, &mut self.session(), |session, _, streams| {
            session.heads(table, Vec::new()).map(|_| streams)
        })?;
        let pending = selection.pending.iter().flat_map(|(spool, _)| spool.occupied());
        let pending = pending.map(|(_, stream)| stream).filter(|stream| selection.matches(stream)).cloned().collect();
        Ok(Deletion { snapshot: self.clone(), table: table.clone(), stored, pending, range: selection.range.clone() })
    }
}

impl Deletion {
    /// Notes this deletion in `spool`, and gives the number of its rows. Only tails, and windows that the
    /// range cuts, are read. The table changes once `spool` is written.
    pub fn apply(self, spool: &mut Spool) -> Result<u64> {
        let Self { snapshot, table, stored, pending, range } = &self;
        if range.is_empty() {
            return Ok(0);
        }
        apply_taken((table, table.state(), &mut snapshot.session()), spool)?;
        Remover::run((table, table.state(), &mut snapshot.session()), spool, &[], |removal| {
            let rows = pending.iter().map(|stream| removal.delete_pending(stream, range)).sum::<Result<u64>>()?;
            Ok(rows + removal.delete_stored(stored, range)?)
        })
    }
}

impl Batch {
    /// Deletes the rows of `streams` in `range`, and gives their number. Nothing must have been appended yet.
    pub fn delete_all(&mut self, streams: &[Arc<Stream>], range: &Range<Timestamp>) -> Result<u64> {
        let (table, mut spool) = (self.table.clone(), Spool::new(&[])?);
        let rows = Remover::run((&table, self.state.clone(), &mut self.session), &mut spool, &[], |removal| {
            removal.delete_stored(streams, range)
        })?;
        let changed = table.name_streams(&spool)?;
        fill(self, &spool, &changed, &WriteOptions::new()).map(|_| rows)
    }
}

impl Table {
    /// Deletes the rows of `streams` in `range`, all or none, and gives their number. Envelopes of
    /// buckets that lie wholly in the range go with them. Only windows that the range cuts are read.
    ///
    /// It holds the streams' locks meanwhile, so other writers wait and nothing conflicts.
    pub fn delete(&self, streams: &Filter, range: Range<Timestamp>) -> Result<u64> {
        self.refresh()?;
        self.state().directory.signer(Timestamp::now())?;
        let (filter, range) = (streams.checked(&self.state().definition)?, intersect(&range, &Timestamp::STORABLE));
        let mut streams = self.streams();
        streams.retain(|stream| filter.matches(stream));
        streams.sort_unstable_by_key(|stream| stream.id);
        if streams.is_empty() || range.is_empty() {
            return Ok(0);
        }

        let mut batch = Batch::begin(self, streams.iter().cloned())?;
        let rows = batch.delete_all(&streams, &range)?;
        let crowded = batch.crowded_streams();
        let Some(signed) = batch.sign()? else { return Ok(rows) };
        signed.commit().map_err(|error| match error.kind() {
            ErrorKind::Unverified => error,
            _ => in_doubt(format!("The cause: {}.", error.message()))
                .with_hint("The rows are all deleted or all there. Delete them again."),
        })?;
        self.compact_after_change(&crowded);
        Ok(rows)
    }
}
