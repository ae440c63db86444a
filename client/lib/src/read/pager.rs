//! Reads records page by page, in bounded memory.
//!
//! A page is a range of whole windows and is verified by itself. The tree says where each stream
//! goes on, so a gap costs nothing. All pages come from one transaction, and from one head.

use crate::handle::Table;
use crate::handle::session::Session;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_core::link::Positions;
use timecrypt_core::request::{Plan, Request, Source};
use timecrypt_seal::data::time::{hull, intersect};
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::{Error, Result, verify};
use timecrypt_seal::limits;
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::opener::{Event, Record, Wanted};
use timecrypt_seal::verify::walk::Extent;
use timecrypt_seal::verify::{Outcome, ReadCounts};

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
    /// In windows. `None` tries everything at once, which answers a small scan in one round trip.
    width: Option<i64>,
    pub backward: bool,
    /// Keeps every page to one window.
    pub is_narrow: bool,
    /// Of each window before this one, only the latest rows matter.
    pub only_latest_before: Option<Window>,
    /// Makes the first page one window, for a reader that may want no more, unless there is little in all.
    pub starts_small: bool,
    /// If not empty, the only records to read, in order.
    pub only: Vec<Positions>,
    /// How many more pages go to the cache. A long scan would only push all else out of it.
    pub cached_pages: u8,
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
fn beyond(extent: &Extent, page: &Range<Window>, backward: bool) -> Range<Window> {
    let span = extent.span.windows();
    if backward {
        intersect(&span, &(span.start..extent.before.map_or(page.start, |branch| branch.last.window.plus(1))))
    } else {
        intersect(&span, &(extent.after.map_or(page.end, |branch| branch.first_window)..span.end))
    }
}

/// The windows within `windows` from the first to the last that a stream's feeds may have rows in.
fn fed(verified: &Option<Arc<VerifiedHead>>, outcome: &Outcome, windows: &Range<Window>) -> Option<Range<Window>> {
    verified.as_ref().filter(|verified| !verified.head.feeds.is_empty()).and_then(|_| outcome.fed_within(windows))
}

fn hull_within(ranges: impl Iterator<Item = Range<Window>>, within: &Range<Window>) -> Range<Window> {
    let ranges = ranges.map(|range| intersect(&range, within)).filter(|range| !range.is_empty());
    ranges.reduce(hull).unwrap_or(within.start..within.start)
}

impl Pager {
    pub fn new(table: &Table, columns: Vec<Attribute>, streams: Vec<Arc<Stream>>, windows: Range<Window>) -> Self {
        let (table, left, counts) = (table.clone(), vec![windows; streams.len()], ReadCounts::default());
        Self {
            table,
            columns,
            streams,
            left,
            width: None,
            backward: false,
            is_narrow: false,
            only_latest_before: None,
            starts_small: false,
            only: Vec::new(),
            cached_pages: 0,
            counts,
        }
    }

    /// Whether its range is so short that all of it is likely to fit a page.
    pub fn is_short(&self) -> bool {
        self.left.iter().map(|left| length(left) as f64).sum::<f64>() * self.columns.len() as f64 <= PAGE_CHUNKS
    }

    /// Reads the heads, to narrow each stream's range and to guess a width.
    pub fn survey(&mut self, session: &mut Session) -> Result<()> {
        let outcome = session.survey(&self.table, self.streams.iter().map(|stream| stream.id).collect())?;
        self.counts += outcome.counts;
        let (request, mut records, mut records_per_window) =
            (Request { only: self.only.clone(), ..Request::heads(Vec::new()) }, 0.0, 0.0);
        for (left, verified) in self.left.iter_mut().zip(&outcome.heads) {
            let spans = verified.iter().flat_map(|verified| &verified.head.spans).filter(|span| span.overlaps(left));
            let spans: Vec<_> = spans.filter(|span| request.reads(span)).collect();
            records_per_window +=
                spans.iter().map(|span| span.records() as f64 / length(&span.windows()) as f64).sum::<f64>();
            records += spans.iter().map(|span| span.records() as f64).sum::<f64>();
            *left = hull_within(spans.iter().map(|span| span.windows()).chain(fed(verified, &outcome, left)), left);
        }
        let guess = PAGE_CHUNKS / self.columns.len() as f64 / records_per_window;
        self.width = Some(match () {
            () if self.starts_small && (self.is_narrow || records * self.columns.len() as f64 > PAGE_CHUNKS / 2.0) => 1,
            () if self.starts_small => length(&hull_within(self.left.iter().cloned(), &Window::ALL)).max(1),
            () => (guess as i64).max(1),
        });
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

    /// A page and its size, or `None` if the store says that it is larger than `budget`.
    fn read(&mut self, session: &mut Session, windows: &Range<Window>, budget: usize) -> Result<Option<(Page, usize)>> {
        let asked: Vec<usize> =
            (0..self.streams.len()).filter(|&at| !intersect(&self.left[at], windows).is_empty()).collect();
        let request = Request {
            plan: Plan::uniform(windows.clone(), Source::Points),
            only: self.only.clone(),
            budget: budget as u64,
            ..Request::heads(asked.iter().map(|&at| self.streams[at].id).collect())
        };
        let mut wanted = Wanted::new(request, &[], &[], &self.columns);
        wanted.only_latest = Some(windows.end) <= self.only_latest_before;
        let (mut page, mut bytes, mut left) = (Page::new(), 0, vec![windows.start..windows.start; asked.len()]);
        let mut sent = 0;
        let sink = |index: usize, event: Event<'_>| {
            match event {
                Event::Record(record) => {
                    bytes += record.bytes();
                    sent += if record.is_compressed() { record.bytes() } else { 0 };
                    page.push((asked[index], record));
                }
                Event::Complete(extents) => {
                    let rest = extents.iter().map(|extent| beyond(extent, windows, self.backward));
                    left[index] = hull_within(rest, &self.left[asked[index]]);
                }
                _ => {}
            }
            verify(sent <= 2 * budget, "A reply is larger than was asked for.")?;
            if bytes <= 2 * limits::WINDOW_BYTES { Ok(()) } else { Err(window_too_large()) }
        };
        let outcome = match self.cached_pages {
            0 => session.read(&self.table, &wanted, sink)?,
            _ => session.read_cached(&self.table, &wanted, sink)?,
        };
        self.counts += outcome.counts;
        if outcome.is_over_budget {
            return Ok(None);
        }
        self.cached_pages = self.cached_pages.saturating_sub(1);
        let unread = if self.backward { Window::ALL.start..windows.start } else { windows.end..Window::ALL.end };
        for ((at, left), verified) in asked.into_iter().zip(left).zip(&outcome.heads) {
            let rest = fed(verified, &outcome, &intersect(&self.left[at], &unread));
            self.left[at] = hull_within(rest.into_iter().chain([left]), &self.left[at]);
        }
        page.sort_unstable_by_key(|(stream, record)| (record.node.window, *stream, record.node));
        if self.backward {
            page.reverse();
        }
        Ok(Some((page, bytes)))
    }
}
