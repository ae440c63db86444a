//! Scans of verified points.

use super::note::{Gone, Note};
use super::pager::{Page, Pager, window_too_large};
use super::query::Query;
use super::reach::{Needs, Reach, by_time};
use super::search::{Search, Stretches, Top};
use super::selection::Selection;
use crate::handle::client::{Client, Concealed, Concealer, Round, not_oblivious};
use crate::handle::session::{Session, Snapshot};
use crate::handle::{State, Table};
use crate::spool::spill::SpoolReader;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::Window;
use timecrypt_core::ladder::index_width;
use timecrypt_core::request::{Plan, Request, Source};
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::tally::Statistic;
use timecrypt_seal::data::time::{Timestamp, WindowLength};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::schema::condition::{Clause, Condition};
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Attribute, Definition};
use timecrypt_seal::verify::ReadCounts;
use timecrypt_seal::verify::opener::{Event, Record, Wanted};

/// Without an order, streams are read this many at a time, so that one window of them fits memory.
const STREAMS_AT_ONCE: usize = 2048;

/// The latest rows are in the first page, or just after a window has begun in the second.
const CACHED_PAGES: u8 = 2;

/// The order of a scan's rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Whichever is fastest.
    Any,
    /// By time.
    Ascending,
    /// By time, latest first. The first rows do not read the history.
    Descending,
    /// Only the rows at each stream's latest time, in any order. Pending rows all come as well.
    Latest,
    /// Like [`Self::Latest`], for each stream's earliest time.
    Earliest,
}

impl Order {
    fn is_edge(self) -> bool {
        matches!(self, Self::Latest | Self::Earliest)
    }
}

/// Points of one stream, of which some rows are still to come.
struct Block {
    stream: Arc<Stream>,
    points: Arc<Points>,
    rows: Range<usize>,
    /// Where more comes from, for pending rows.
    source: Option<SpoolReader>,
}

/// One row of a scan.
pub struct ScanRow<'a> {
    block: &'a Block,
    fields: &'a [usize],
    row: usize,
}

impl<'a> ScanRow<'a> {
    /// Its time.
    #[inline]
    pub fn time(&self) -> Timestamp {
        Timestamp(self.block.points.times()[self.row])
    }

    /// Its stream, which has its tags.
    #[inline]
    pub fn stream(&self) -> &'a Arc<Stream> {
        &self.block.stream
    }

    /// Whether it is from a spool, and not from the store.
    #[doc(hidden)]
    pub fn is_pending(&self) -> bool {
        self.block.source.is_some()
    }

    /// The value of the field at `index` among those that were asked for.
    #[inline]
    pub fn field(&self, index: usize) -> Value<'a> {
        self.block.points.columns[self.fields[index]].get(self.row)
    }
}

/// Turns pages into rows. It borrows a session only to fetch, so a writer can use it too.
pub(crate) struct Cursor {
    order: Order,
    range: Range<Timestamp>,
    window: WindowLength,
    /// For each field that was asked for, its index among the pagers' columns.
    fields: Vec<usize>,
    row_filter: RowFilter,
    client: Client,
    pagers: VecDeque<Pager>,
    notes: Vec<Note>,
    /// The downsampled rows that it must not pass. A stream leaves once its edge is found before them.
    gone: Gone,
    definition: Arc<Definition>,
    page: VecDeque<(usize, Record)>,
    /// The blocks of the current window or record.
    blocks: Vec<Block>,
    pending: Vec<Block>,
    /// In a scan by time: each block's next time, negated if ascending, and where the block is.
    heap: BinaryHeap<(i64, bool, std::cmp::Reverse<usize>)>,
    /// How many of `blocks` are in the heap.
    live: usize,
    /// The block whose row was returned last, in a scan by time.
    last: Option<(bool, usize)>,
    counts: ReadCounts,
}

type Fetch<'f> = &'f mut dyn FnMut(&mut Pager) -> Result<Option<Page>>;

/// What a scan has to read.
struct Planned {
    /// Time first.
    columns: Vec<Attribute>,
    stretches: Stretches,
    takes_summaries: bool,
}

/// Whether the top rows of a selection start with some that have no value.
fn ranks_nulls(table: &Table, session: &mut Session, selection: &Selection<'_>) -> Result<bool> {
    let Some(top) = selection.top.filter(|top| top.nulls_first) else { return Ok(false) };
    let counts = Query::new(selection.clone()).measure(&table.state().definition.time().column.name, Statistic::Count);
    let answer = counts.measure(&top.field, Statistic::Count).answer(table, session)?;
    Ok(answer.rows.iter().any(|row| row.values[0] != row.values[1]))
}

impl Cursor {
    pub fn open(
        table: &Table,
        session: &mut Session,
        selection: &Selection<'_>,
        fields: &[&str],
        order: Order,
    ) -> Result<Self> {
        let is_search =
            (selection.condition.is_some() || selection.top.is_some()) && !order.is_edge() && selection.only.is_empty();
        let mut cursor = match table.client().concealer().filter(|_| is_search && table.is_stored()) {
            Some(concealer) => Self::conceal((table, session), concealer, selection, fields, order)?,
            None => selection.resolve(table, session, |session, state, streams| {
                selection.check_vouched(table, session, streams.iter().map(|stream| stream.id).collect())?;
                Self::start(table, session, state, streams, selection, fields, order)
            })?,
        };
        if selection.pending.is_some() {
            let columns = cursor.pagers[0].columns.clone();
            for (stream, mut reader) in selection.pending_rows(&columns)? {
                if order == Order::Descending {
                    reader.reverse();
                }
                cursor.pending.push(Block {
                    stream,
                    points: Arc::new(Points::new([])),
                    rows: 0..0,
                    source: Some(reader),
                });
                if cursor.is_by_time() {
                    cursor.enqueue(true, cursor.pending.len() - 1)?;
                }
            }
        }
        Ok(cursor)
    }

    /// A cursor without pagers, and what those are to read.
    fn plan(
        (table, session): (&Table, &mut Session),
        (state, streams): (&State, Vec<Arc<Stream>>),
        selection: &Selection<'_>,
        fields: &[&str],
        order: Order,
    ) -> Result<(Self, Planned)> {
        let (definition, range) = (&state.definition, selection.range.clone());
        let asked = fields
            .iter()
            .map(|name| definition.attribute_as(name, false).cloned())
            .collect::<Result<Vec<Attribute>>>()?;
        let mut columns: Vec<Attribute> = asked.iter().cloned().chain([definition.time()]).collect();
        columns.sort_by_key(|attribute| attribute.id);
        columns.dedup();
        let fields = asked.iter().map(|attribute| columns.partition_point(|other| other.id < attribute.id)).collect();

        let row_filter =
            selection.condition.map_or(Ok(RowFilter::default()), |of| RowFilter::new(of, definition, &columns))?;

        let needs = Needs { columns: &columns, trees: None, buckets: None, tags: selection.tags_used(definition) };
        let (subreads, mut notes) = Reach::of(&state.directory).subreads(table, &streams, &range, &needs)?;
        let mut gone = Gone::default();
        if selection.is_whole {
            gone = Gone::find((table, state, session), (selection, &streams), &mut notes, true)?;
        }
        if let Some(times) = gone.times().filter(|_| order == Order::Any) {
            return Err(Gone::error(definition, times));
        } else if let (Some(times), false) = (gone.times(), order.is_edge()) {
            // A scan by time ends at the first such row of any stream.
            gone.0 = gone.0.into_keys().take(1).map(|stream| (stream, times.clone())).collect();
        }
        let subreads = selection.unremoved(subreads, state);
        let takes_summaries = subreads.iter().all(|subread| subread.takes_summaries);
        let cursor = Self {
            order,
            window: definition.window,
            fields,
            row_filter,
            client: table.client().clone(),
            pagers: VecDeque::new(),
            notes,
            gone,
            definition: definition.clone(),
            range,
            page: VecDeque::new(),
            blocks: Vec::new(),
            pending: Vec::new(),
            heap: BinaryHeap::new(),
            live: 0,
            last: None,
            counts: ReadCounts::default(),
        };
        Ok((cursor, Planned { columns, stretches: by_time(subreads), takes_summaries }))
    }

    fn search(&self, selection: &Selection<'_>, planned: &Planned) -> Result<Option<Search>> {
        let clauses = self.row_filter.0.iter().map(|(_, clause)| clause.clone()).collect();
        Search::new(&self.definition, &planned.stretches, clauses, selection.top)
    }

    /// Leaves out the rows that a search has shown to be below the top ones.
    fn follow(&mut self, search: &Search, columns: &[Attribute]) {
        let place = |clause: Clause| Some((columns.iter().position(|column| column.id == clause.column)?, clause));
        self.row_filter.0.extend(search.bound().and_then(place));
        self.counts += search.counts;
    }

    /// Makes the first round trip.
    pub fn start(
        table: &Table,
        session: &mut Session,
        state: &State,
        streams: Vec<Arc<Stream>>,
        selection: &Selection<'_>,
        fields: &[&str],
        order: Order,
    ) -> Result<Self> {
        let (mut cursor, mut planned) = Self::plan((table, session), (state, streams), selection, fields, order)?;
        let may_search = state.definition.allows_search && !order.is_edge() && selection.only.is_empty();
        if let Some(mut search) = may_search.then(|| cursor.search(selection, &planned)).transpose()?.flatten() {
            search.survey(table, session)?;
            // The owner may just have changed its mind.
            if table.allows_search() && !ranks_nulls(table, session, selection)? {
                search.descend(table, session, planned.takes_summaries)?;
                planned.stretches = search.stretches(true);
                cursor.follow(&search, &planned.columns);
            }
        }
        let (Planned { columns, mut stretches, .. }, window) = (planned, cursor.window);
        let backward = matches!(order, Order::Descending | Order::Latest);
        let pager = |streams: &[Arc<Stream>], times: &Range<Timestamp>| {
            let mut pager = Pager::new(table, columns.clone(), streams.to_vec(), window.touched(times));
            (pager.backward, pager.is_narrow, pager.cached_pages) = (backward, order.is_edge(), CACHED_PAGES);
            pager.only_latest_before = (order == Order::Latest).then(|| window.window(times.end));
            pager.starts_small =
                order.is_edge() || order != Order::Any && !pager.is_short() && selection.only.is_empty();
            pager.only.clone_from(&selection.only);
            pager
        };
        let size = if order == Order::Any { STREAMS_AT_ONCE } else { usize::MAX };
        if backward {
            stretches.reverse();
        }
        let pagers = stretches.iter().flat_map(|(times, streams)| streams.chunks(size).map(|some| pager(some, times)));
        cursor.pagers = pagers.collect();
        if cursor.pagers.is_empty() {
            cursor.pagers.push_back(pager(&[], &cursor.range));
        }
        let page = if cursor.pagers[0].starts_small { None } else { cursor.pagers[0].next(session)? };
        if page.is_none() {
            cursor.pagers[0].survey(session)?;
        }
        cursor.page = page.unwrap_or_default().into();
        Ok(cursor)
    }

    /// Searches obliviously, in the same rounds whatever it finds: wide buckets, records, and then all that is left
    /// at once. Where NULL ranks first, a count comes before them.
    fn conceal(
        (table, session): (&Table, &mut Session),
        concealer: &dyn Concealer,
        selection: &Selection<'_>,
        fields: &[&str],
        order: Order,
    ) -> Result<Self> {
        let rounds = [Round::Whole, Round::Index, Round::Index, Round::Whole];
        let first = usize::from(selection.top.is_none_or(|top| !top.nulls_first));
        // A round is read twice, each time from what the one before has left.
        let (mut searches, mut found) = ([None, None], None);
        let mut read = |session: &mut Session, round: usize| match (first + round, &mut found, &searches) {
            (0, ..) if ranks_nulls(table, session, selection)? => {
                Err(not_oblivious("NULL ranks first, and extremes do not show where it is.")
                    .with_hint("Add NULLS LAST."))
            }
            (1, ..) => selection.resolve(table, session, |session, state, streams| {
                let (cursor, planned) = Self::plan((table, session), (state, streams), selection, fields, order)?;
                let mut search = cursor
                    .search(selection, &planned)?
                    .ok_or_else(|| not_oblivious("The condition is on no number field."))?;
                search.survey(table, session)?;
                if planned.takes_summaries {
                    search.narrow(table, session, index_width(cursor.window.seconds()))?;
                }
                (searches[0], found) = (Some(search), Some((cursor, planned)));
                Ok(())
            }),
            (2, _, [Some(search), _]) => {
                let mut search = search.clone();
                search.narrow(table, session, 1).map(|()| searches[1] = Some(search))
            }
            (3, Some((cursor, planned)), [_, Some(search)]) => {
                cursor.load_all((table, session), search, &planned.columns)
            }
            _ => Ok(()),
        };
        let Concealed { requests, bytes, as_of, lacks_streams } =
            concealer.run((table, session), selection.max_age, &rounds[first..], &mut read)?;
        let ((mut cursor, planned), search) =
            found.zip(searches[1].take()).unwrap_or_else(|| unreachable!("a concealer that succeeds has read"));
        cursor.follow(&search, &planned.columns);
        (cursor.counts.requests, cursor.counts.bytes, cursor.counts.as_of) = (requests, bytes, as_of);
        cursor.notes.extend(lacks_streams.then_some(Note::NewerThanImage));
        Ok(cursor)
    }

    /// Makes all that `search` has left its one page.
    fn load_all(
        &mut self,
        (table, session): (&Table, &mut Session),
        search: &Search,
        columns: &[Attribute],
    ) -> Result<()> {
        let (mut all, mut page) = (Vec::new(), Page::new());
        for (times, streams) in search.stretches(false) {
            let plan = Plan::uniform(self.window.touched(&times), Source::Points);
            let request = Request { plan, ..Request::heads(streams.iter().map(|stream| stream.id).collect()) };
            session.read(table, &Wanted::new(request, &[], &[], columns), |at, event| {
                if let Event::Record(record) = event {
                    page.push((all.len() + at, record));
                }
                Ok(())
            })?;
            all.extend(streams);
        }
        page.sort_unstable_by_key(|(stream, record)| (record.node.window, *stream, record.node));
        let mut pager = Pager::new(table, columns.to_vec(), all, Window(0)..Window(0));
        pager.backward = self.order == Order::Descending;
        if pager.backward {
            page.reverse();
        }
        (self.counts.chunks, self.page, self.pagers) =
            ((page.len() * columns.len()) as u64, page.into(), [pager].into());
        Ok(())
    }

    fn is_by_time(&self) -> bool {
        matches!(self.order, Order::Ascending | Order::Descending)
    }

    /// Replaces `blocks` by the next records that belong together. False after the last.
    fn load(&mut self, fetch: Fetch<'_>) -> Result<bool> {
        self.blocks.clear();
        while self.page.is_empty() {
            let Some(pager) = self.pagers.front_mut() else {
                return self.gone.times().map_or(Ok(false), |times| Err(Gone::error(&self.definition, times)));
            };
            match fetch(pager)? {
                Some(page) => self.page = page.into(),
                None => self.counts += self.pagers.pop_front().map(|pager| pager.counts).unwrap_or_default(),
            }
        }
        let key = |(stream, record): &(usize, Record)| (record.node.window, *stream);
        let (Some(pager), Some((window, stream))) = (self.pagers.front_mut(), self.page.front().map(key)) else {
            return Ok(false);
        };
        let gone =
            if self.order.is_edge() { self.gone.0.get(&pager.streams[stream].id).cloned() } else { self.gone.times() };
        let start = self.window.start(window);
        if let Some(times) = gone.filter(|times| if pager.backward { start < times.end } else { times.start <= start })
        {
            return Err(Gone::error(&self.definition, times));
        }
        let count = match self.order {
            Order::Any => 1,
            Order::Latest | Order::Earliest => self.page.partition_point(|record| key(record) == (window, stream)),
            _ => self.page.partition_point(|record| key(record).0 == window),
        };
        let mut bytes = 0;
        for (stream, record) in self.page.drain(..count) {
            // A stream's edge is that of all its rows.
            if !self.order.is_edge() && !self.row_filter.may_pass(&record, &pager.columns)? {
                continue;
            }
            let points = record.shared_points(&pager.columns, self.window)?;
            bytes += points.bytes(0..points.len());
            if bytes > limits::WINDOW_BYTES {
                return Err(window_too_large());
            }
            let rows = points.rows_in(&self.range);
            if !rows.is_empty() {
                self.blocks.push(Block { stream: pager.streams[stream].clone(), points, rows, source: None });
            }
        }
        let edge = match self.order {
            Order::Latest => self.blocks.iter().map(|block| block.points.times()[block.rows.end - 1]).max(),
            Order::Earliest => self.blocks.iter().map(|block| block.points.times()[block.rows.start]).min(),
            _ => None,
        };
        if let Some(edge) = edge {
            let stream = pager.streams[stream].id;
            self.pagers.iter_mut().for_each(|pager| pager.skip(stream));
            self.gone.0.remove(&stream);
            for block in &mut self.blocks {
                block.rows = block.points.rows_in(&(Timestamp(edge)..Timestamp(edge + 1)));
            }
        }
        self.blocks.iter_mut().for_each(|block| self.row_filter.apply(&mut block.points, &mut block.rows));
        Ok(true)
    }

    /// Refills a block of pending rows. False if the block has no rows and will get none.
    fn refill(block: &mut Block, range: &Range<Timestamp>, row_filter: &RowFilter, client: &Client) -> Result<bool> {
        while block.rows.is_empty() {
            // With a filter, this may go through all pending rows before it has one to return.
            if block.source.is_some() && client.is_interrupted() {
                return Err(Error::new(ErrorKind::Interrupted, "interrupted while reading pending rows"));
            }
            let Some(points) = block.source.as_mut().map_or(Ok(None), SpoolReader::next)? else { return Ok(false) };
            (block.rows, block.points) = (points.rows_in(range), Arc::new(points));
            row_filter.apply(&mut block.points, &mut block.rows);
        }
        Ok(true)
    }

    fn enqueue(&mut self, is_pending: bool, index: usize) -> Result<()> {
        let is_ascending = self.order == Order::Ascending;
        let block = if is_pending { &mut self.pending[index] } else { &mut self.blocks[index] };
        if Self::refill(block, &self.range, &self.row_filter, &self.client)? {
            let times = block.points.times();
            let key = if is_ascending { -times[block.rows.start] } else { times[block.rows.end - 1] };
            self.heap.push((key, is_pending, std::cmp::Reverse(index)));
            self.live += usize::from(!is_pending);
        }
        Ok(())
    }

    fn next_by_time(&mut self, fetch: Fetch<'_>) -> Result<Option<ScanRow<'_>>> {
        if let Some((is_pending, index)) = self.last.take() {
            self.enqueue(is_pending, index)?;
        }
        while self.live == 0 && self.load(fetch)? {
            (0..self.blocks.len()).try_for_each(|index| self.enqueue(false, index))?;
        }
        let Some((_, is_pending, std::cmp::Reverse(index))) = self.heap.pop() else { return Ok(None) };
        (self.last, self.live) = (Some((is_pending, index)), self.live - usize::from(!is_pending));
        let block = if is_pending { &mut self.pending[index] } else { &mut self.blocks[index] };
        let row = if self.order == Order::Ascending { block.rows.next() } else { block.rows.next_back() };
        Ok(row.map(|row| ScanRow { block, fields: &self.fields, row }))
    }

    #[inline]
    pub fn next(&mut self, fetch: Fetch<'_>) -> Result<Option<ScanRow<'_>>> {
        if self.is_by_time() {
            return self.next_by_time(fetch);
        }
        loop {
            if let Some(block) = self.blocks.last_mut() {
                if !block.rows.is_empty() || Self::refill(block, &self.range, &self.row_filter, &self.client)? {
                    break;
                }
                self.blocks.pop();
            } else if !self.load(fetch)? {
                if self.pending.is_empty() {
                    return Ok(None);
                }
                self.blocks = std::mem::take(&mut self.pending);
            }
        }
        Ok(self
            .blocks
            .last_mut()
            .and_then(|block| Some(ScanRow { row: block.rows.next()?, block, fields: &self.fields })))
    }
}

/// Verified rows of one state of a table, in bounded memory.
///
/// Each row is genuine when it is returned, and in a scan by time none before it is missing. That
/// the scan is complete is known once it returns `None`.
pub struct Scan {
    table: String,
    snapshot: Snapshot,
    cursor: Cursor,
    failure: Option<Error>,
}

impl Scan {
    /// The next row. After an error, the same error again.
    #[inline]
    pub fn next_row(&mut self) -> Result<Option<ScanRow<'_>>> {
        let Self { table, snapshot, cursor, failure } = self;
        if let Some(error) = failure {
            return Err(error.clone());
        }
        cursor
            .next(&mut |pager| pager.next(&mut snapshot.session()))
            .map_err(|error| failure.insert(error.in_table(table)).clone())
    }

    /// What its reader should know about it.
    pub fn notes(&self) -> &[Note] {
        &self.cursor.notes
    }

    /// What has been read so far.
    pub fn read(&self) -> ReadCounts {
        let mut counts = self.cursor.counts;
        self.cursor.pagers.iter().for_each(|pager| counts += pager.counts);
        counts
    }
}

impl Snapshot {
    /// Like [`Table::scan`], in this snapshot.
    pub fn scan(&self, table: &Table, selection: &Selection<'_>, fields: &[&str], order: Order) -> Result<Scan> {
        let cursor = Cursor::open(table, &mut self.session(), selection, fields, order);
        let cursor = cursor.map_err(|error| error.in_table(table.name()))?;
        Ok(Scan { table: table.name().to_owned(), snapshot: self.clone(), cursor, failure: None })
    }

    /// Like [`Self::scan`], and leaves out the rows that fail `condition`, which compares some of `fields`.
    /// An oblivious client, and any where the table [allows a search](Table::allows_search), fetches only the windows
    /// whose extremes can meet it.
    pub fn scan_where(
        &self,
        table: &Table,
        selection: &Selection<'_>,
        fields: &[&str],
        order: Order,
        condition: &Condition,
    ) -> Result<Scan> {
        let mut selection = selection.clone();
        selection.condition = Some(condition);
        self.scan(table, &selection, fields, order)
    }

    /// Like [`Self::scan`] in any order, and may leave out rows that rank below `top`, whose field is among `fields`.
    /// Rows that tie with the last of those all come.
    pub fn scan_top(&self, table: &Table, selection: &Selection<'_>, fields: &[&str], top: &Top) -> Result<Scan> {
        let mut selection = selection.clone();
        selection.top = Some(top);
        self.scan(table, &selection, fields, Order::Any)
    }
}

impl Table {
    /// The rows of `selection`, with their time, their tags and `fields`.
    pub fn scan(&self, selection: &Selection<'_>, fields: &[&str], order: Order) -> Result<Scan> {
        self.client().snapshot().scan(self, selection, fields, order)
    }
}

impl std::fmt::Debug for Scan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scan").field("read", &self.read()).finish_non_exhaustive()
    }
}

// Keeps the rows of a scan that meet a condition, column by column.
//
// It sees only pages that have been verified whole. If it spared a chunk its authentication, the store
// could forge that chunk and learn from the reader's silence that no row of the record passes.

/// Clauses, each with the index of its column among those of the scan. The default keeps every row.
#[derive(Default)]
pub struct RowFilter(Vec<(usize, Clause)>);

impl RowFilter {
    pub fn new(condition: &Condition, definition: &Definition, columns: &[Attribute]) -> Result<Self> {
        let place = |clause: Clause| match columns.iter().position(|attribute| attribute.id == clause.column) {
            Some(index) => Ok((index, clause)),
            None => {
                let name = &definition.attribute_by_id(clause.column).column.name;
                Err(Error::usage(format!("the condition compares {name:?}, which is not among the scan's fields")))
            }
        };
        condition.clauses(definition)?.into_iter().map(place).collect::<Result<_>>().map(Self)
    }

    /// False if one column shows that no row passes, so that the others need not be decompressed.
    pub fn may_pass(&self, record: &Record, columns: &[Attribute]) -> Result<bool> {
        let Some((index, clause)) = self.0.first() else { return Ok(true) };
        record.test(*index, columns, |series| !clause.rows_of(series, 0..series.len()).is_empty())
    }

    /// Leaves those of `rows` that pass.
    pub fn apply(&self, points: &mut Arc<Points>, rows: &mut Range<usize>) {
        let Some(((index, first), rest)) = self.0.split_first() else { return };
        let mut kept = first.rows_of(&points.columns[*index], rows.clone());
        for (index, clause) in rest {
            kept = clause.rows_of(&points.columns[*index], kept.into_iter());
        }
        if kept.len() < rows.len() {
            (*points, *rows) = (Arc::new(points.pick(&kept)), 0..kept.len());
        }
    }
}
