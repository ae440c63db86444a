//! Reads records page by page, in bounded memory, and finds them in the signed log.
//!
//! A page is a range of whole windows and is verified by itself. Its links say where each stream
//! goes on, so a gap costs nothing. All pages come from one transaction, and from one head.
//!
//! Readers have the key of links, so a link alone must not let the store skip records. Positions
//! are counted: each page begins where the one before ended, and the last ends where the head does.

use crate::handle::Table;
use crate::handle::session::Session;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use timecrypt_core::coverage::Coverage;
use timecrypt_core::ids::Nonce;
use timecrypt_core::ids::{ChainId, Hash, StreamId, Window};
use timecrypt_core::link::Link;
use timecrypt_core::request::{Plan, Request, Source};
use timecrypt_seal::data::time::{hull, intersect};
use timecrypt_seal::directory::log::{SignedBatch, decode_leaves, piece_leaf, pieces_in};
use timecrypt_seal::error::{Error, Result, verify};
use timecrypt_seal::limits;
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::ReadCounts;
use timecrypt_seal::verify::opener::{Event, Record, Wanted};

/// Pages grow towards this size, and one that is several times larger is cut.
const PAGE_BYTES: RangeInclusive<usize> = 2 << 20..=12 << 20;
/// Each page takes the head and the keys of each stream anew, so many streams get larger pages.
const BYTES_PER_STREAM: usize = 12 << 10;
/// A guess of how many chunks make a page.
const PAGE_CHUNKS: f64 = 1000.0;

/// Records, each with the index of its stream, by window in the direction of the pager.
pub type Page = Vec<(usize, Record)>;

pub struct Pager {
    table: Table,
    /// Time first.
    pub columns: Vec<Attribute>,
    /// In the order of their ids.
    pub streams: Vec<Arc<Stream>>,
    /// For each stream, windows that contain all its records that have not been read.
    left: Vec<Range<Window>>,
    windows: Range<Window>,
    /// For each stream that has been begun: where in each of its spans the next page must take up.
    borders: Vec<Vec<Option<u64>>>,
    /// In windows. `None` tries everything at once, which answers a small scan in one round trip.
    width: Option<i64>,
    pub backward: bool,
    /// Keeps every page to one window.
    pub is_narrow: bool,
    /// Makes the first page one window, for a reader that may want no more.
    pub starts_small: bool,
    /// If not empty, the only chains to read, in order.
    pub chains: Vec<ChainId>,
    pub with_leaves: bool,
    pub counts: ReadCounts,
}

pub fn window_too_large() -> Error {
    Error::limit(format!("one window holds more than {} MiB of points", limits::WINDOW_BYTES >> 20))
        .with_hint("Select fewer streams or fields.")
}

fn length(windows: &Range<Window>) -> i64 {
    windows.end.0 - windows.start.0
}

/// The windows of a span's records beyond `page`, on the side that has not been read.
fn beyond(coverage: &Coverage, page: &Range<Window>, backward: bool) -> Range<Window> {
    let span = coverage.span().windows();
    if backward {
        let first = coverage.whole().map(|run| &run.first).or(coverage.successor());
        intersect(&span, &(span.start..first.map_or(page.start, |link| link.previous.window.plus(1).min(page.start))))
    } else {
        intersect(&span, &(coverage.successor().map_or(page.end, |link| link.node.window)..span.end))
    }
}

fn hull_within(ranges: impl Iterator<Item = Range<Window>>, within: &Range<Window>) -> Range<Window> {
    let ranges = ranges.map(|range| intersect(&range, within)).filter(|range| !range.is_empty());
    ranges.reduce(hull).unwrap_or(within.start..within.start)
}

impl Pager {
    pub fn new(table: &Table, columns: Vec<Attribute>, streams: Vec<Arc<Stream>>, windows: Range<Window>) -> Self {
        let (table, left, counts) = (table.clone(), vec![windows.clone(); streams.len()], ReadCounts::default());
        Self {
            table,
            columns,
            windows,
            borders: vec![Vec::new(); streams.len()],
            streams,
            left,
            width: None,
            backward: false,
            is_narrow: false,
            starts_small: false,
            chains: Vec::new(),
            with_leaves: false,
            counts,
        }
    }

    /// Reads the heads, to narrow each stream's range and to guess a width.
    pub fn survey(&mut self, session: &mut Session) -> Result<()> {
        let outcome = session.heads(&self.table, self.streams.iter().map(|stream| stream.id).collect())?;
        self.counts += outcome.counts;
        let mut records_per_window = 0.0;
        for (left, verified) in self.left.iter_mut().zip(&outcome.heads) {
            let spans = verified.iter().flat_map(|verified| &verified.head.spans).filter(|span| span.overlaps(left));
            let spans: Vec<_> = spans
                .filter(|span| self.chains.is_empty() || self.chains.binary_search(&span.last.chain).is_ok())
                .collect();
            records_per_window +=
                spans.iter().map(|span| span.records() as f64 / length(&span.windows()) as f64).sum::<f64>();
            *left = hull_within(spans.iter().map(|span| span.windows()), left);
        }
        let guess = PAGE_CHUNKS / self.columns.len() as f64 / records_per_window;
        self.width = Some(if self.starts_small { 1 } else { (guess as i64).max(1) });
        Ok(())
    }

    /// Reads no more of a stream.
    pub fn skip(&mut self, stream: StreamId) {
        if let Ok(at) = self.streams.binary_search_by_key(&stream, |stream| stream.id) {
            self.left[at].end = self.left[at].start;
        }
    }

    /// The next page, which may be empty; `None` after the last.
    pub fn next(&mut self, session: &mut Session) -> Result<Option<Page>> {
        if self.starts_small && self.width.is_none() {
            self.survey(session)?;
        }
        let size = (self.streams.len() * BYTES_PER_STREAM).clamp(*PAGE_BYTES.start(), *PAGE_BYTES.end());
        loop {
            let all = hull_within(self.left.iter().cloned(), &Window::ALL);
            if all.is_empty() {
                return Ok(None);
            }
            let width = self.width.unwrap_or(i64::MAX).min(length(&all));
            let windows = if self.backward { all.end.plus(-width)..all.end } else { all.start..all.start.plus(width) };
            let budget = match self.width {
                _ if width == 1 => limits::WINDOW_BYTES,
                None => PAGE_BYTES.start() / 2,
                Some(_) => 4 * size,
            };
            match self.read(session, &windows, budget)? {
                Some((page, bytes)) => {
                    let growth = if self.is_narrow { 1 } else { (size / bytes.max(1)).clamp(1, 4) };
                    self.width = Some(width * growth as i64);
                    return Ok(Some(page));
                }
                None if width == 1 => {
                    return Err(window_too_large());
                }
                None if self.width.is_none() => self.survey(session)?,
                None => self.width = Some((width / 8).max(1)),
            }
        }
    }

    /// Checks that what a page has of a span follows on `border`, and gives the border after it. A
    /// border is the position of the record above it.
    fn join(
        &self,
        coverage: &Coverage,
        border: Option<u64>,
        page: &Range<Window>,
        is_last: bool,
    ) -> Result<Option<u64>> {
        let span = coverage.span();
        let ends = [(span.first_seq, span.first_window), (span.last.seq + 1, span.last.window)];
        let mut ends = ends.map(|(position, window)| self.windows.contains(&window).then_some(position));
        let above = coverage.successor().map_or(span.last.seq + 1, |link| link.node.seq);
        let mut sides = [coverage.whole().map_or(above, |run| run.first.node.seq), above];
        if self.backward {
            ends.reverse();
            sides.reverse();
        }
        let mut border = border.or(ends[0]);
        if span.overlaps(page) {
            verify(
                border.is_none_or(|border| border == sides[0]),
                "A page of records does not follow the one before.",
            )?;
            border = Some(sides[1]);
        }
        verify(!is_last || ends[1].is_none() || border == ends[1], "Fewer records came than the head calls live.")?;
        Ok(border)
    }

    /// A page and its size, or `None` if the store says that it is larger than `budget`.
    fn read(&mut self, session: &mut Session, windows: &Range<Window>, budget: usize) -> Result<Option<(Page, usize)>> {
        let asked: Vec<usize> =
            (0..self.streams.len()).filter(|&at| !intersect(&self.left[at], windows).is_empty()).collect();
        let request = Request {
            plan: Plan::uniform(windows.clone(), Source::Points),
            chains: self.chains.clone(),
            budget: budget as u64,
            ..Request::heads(asked.iter().map(|&at| self.streams[at].id).collect())
        };
        let mut wanted = Wanted::new(request, &[], &[], &self.columns);
        wanted.with_leaves = self.with_leaves;

        let (mut page, mut bytes, mut left) = (Page::new(), 0, vec![windows.start..windows.start; asked.len()]);
        let mut borders = vec![Vec::new(); asked.len()];
        let outcome = session.read(&self.table, &wanted, |index, event| {
            match event {
                Event::Record(record) => {
                    bytes += record.bytes();
                    page.push((asked[index], record));
                }
                Event::Tiled(spans) => {
                    left[index] = hull_within(
                        spans.iter().map(|span| beyond(span, windows, self.backward)),
                        &self.left[asked[index]],
                    );
                    let join = |(at, coverage): (usize, &Coverage)| {
                        let border = self.borders[asked[index]].get(at).copied().flatten();
                        self.join(coverage, border, windows, left[index].is_empty())
                    };
                    borders[index] = spans.iter().enumerate().map(join).collect::<Result<_>>()?;
                }
                _ => {}
            }
            verify(bytes <= 2 * budget, "A reply is larger than was asked for.")
        })?;
        self.counts += outcome.counts;
        if outcome.is_over_budget {
            return Ok(None);
        }
        for ((at, left), borders) in asked.into_iter().zip(left).zip(borders) {
            (self.left[at], self.borders[at]) = (left, borders);
        }
        page.sort_unstable_by_key(|(stream, record)| (record.link.node.window, *stream, record.link.node));
        if self.backward {
            page.reverse();
        }
        Ok(Some((page, bytes)))
    }
}

// Finds records in the signed log.
//
// A record's keys are symmetric, so a reader together with the store could forge one. Without this
// check, a rewrite would put the writer's signature on that forgery, and a mirror would copy it.

/// The log comes a whole batch at a time, so it pays to check this many records at once.
const RECORDS_AT_ONCE: usize = 100_000;

/// Records that have been read with their leaves, and not yet found in the log.
#[derive(Default)]
pub struct LogCheck {
    unproven: HashMap<Option<Hash>, StreamId>,
    nonces: BTreeSet<Nonce>,
}

impl LogCheck {
    pub fn add(&mut self, page: &Page, streams: &[Arc<Stream>]) {
        page.iter().for_each(|(stream, record)| self.add_leaf(streams[*stream].id, &record.link, record.leaf));
    }

    pub fn add_leaf(&mut self, stream: StreamId, link: &Link, leaf: Option<Hash>) {
        self.unproven.insert(leaf, stream);
        self.nonces.insert(link.node.nonce);
    }

    pub fn is_full(&self) -> bool {
        self.unproven.len() >= RECORDS_AT_ONCE
    }

    /// Fails unless each record is in a batch that a writer of its stream has signed.
    pub fn settle(&mut self, table: &Table, session: &mut Session) -> Result<()> {
        let Self { mut unproven, mut nonces } = std::mem::take(self);
        if unproven.is_empty() {
            return Ok(());
        }
        let (directory, mut signed) = (table.state().directory, None);
        // The leaves of the current batch that no piece has claimed yet.
        let mut unclaimed = HashSet::new();
        session.store.read_log(table.id(), &Vec::from_iter(nonces.iter().copied()), &mut |row| {
            let leaves = decode_leaves(row.leaves)?;
            if let Some(batch) = row.batch {
                let batch = SignedBatch::verify(batch, &directory)?;
                let pieces = pieces_in(leaves, &batch.root).filter(|_| nonces.remove(&batch.nonce));
                let pieces = pieces.ok_or_else(|| Error::unverified("The log of a batch is not the signed one."))?;
                (unclaimed, signed) = (pieces.iter().copied().collect(), Some(batch));
            } else {
                verify(unclaimed.remove(&piece_leaf(leaves)), "A piece of the log is not in its batch.")?;
                for stream in leaves.iter().filter_map(|leaf| unproven.remove(&Some(*leaf))) {
                    signed.iter().try_for_each(|batch: &SignedBatch| batch.check_stream(stream, &directory))?;
                }
            }
            Ok(())
        })?;
        verify(unproven.is_empty(), "A record is not the one that its writer signed.")
    }
}
