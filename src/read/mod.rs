//! `timecrypt.read`: everything that a reader needs for one query, in one snapshot.
//!
//! A row that is malformed, dead or out of place is passed over. The reader then finds records
//! missing, and reports that the store's answer does not verify.

pub mod frames;
pub mod layout;
mod records;
mod sums;

use crate::error::OrRaise;
use crate::spi::{Argument, Plan};
use frames::Frames;
use layout::Layout;
use pgrx::prelude::*;
use std::ops::{ControlFlow, Range};
use timecrypt_core::coverage::Coverage;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;

/// Streams are read in groups of this size. The reader opens one group while the store reads the next,
/// and what either holds of a group fits the processor's cache.
const STREAMS_AT_ONCE: usize = 128;

/// A requested stream that has a head.
struct Stream {
    /// Its index in the request.
    index: usize,
    head: Head,
    /// What has been sent of each span.
    coverage: Vec<Coverage>,
    /// Extremes must cover the same records again. It is empty if none are asked for.
    of_extremes: Vec<Coverage>,
}

impl Stream {
    /// Chunks and successors count in each.
    fn tilings(&mut self, span: usize) -> impl Iterator<Item = &mut Coverage> {
        self.coverage.get_mut(span).into_iter().chain(self.of_extremes.get_mut(span))
    }
}

/// The bytes of chunks that may still be sent, and the rows that have been summed.
struct Totals {
    budget: u64,
    rollups: u64,
    digests: u64,
}

/// The read of one group of streams.
struct Reading<'a> {
    layout: &'a Layout,
    request: &'a Request,
    frames: &'a mut Frames,
    /// In the order of their ids.
    streams: &'a mut [Stream],
}

impl Reading<'_> {
    /// Sends all but the sums, as far as it has not been sent. Breaks if the chunks outgrow the budget.
    fn send_records(&mut self, totals: &mut Totals) -> ControlFlow<()> {
        self.send_chunks(&mut totals.budget)?;
        self.send_successors();
        self.send_extremes();
        ControlFlow::Continue(())
    }

    fn is_complete(&self) -> bool {
        let has_only_extremes = self.request.digests.is_empty() && !self.request.extremes.is_empty();
        self.streams.iter().all(|stream| {
            let mut tilings = stream.coverage.iter().filter(|_| !has_only_extremes).chain(&stream.of_extremes);
            tilings.all(|coverage| coverage.missing().is_empty())
        })
    }
}

fn find(streams: &mut [Stream], id: Option<StreamId>) -> Option<&mut Stream> {
    let at = streams.binary_search_by_key(&id?, |stream| stream.head.stream).ok()?;
    Some(&mut streams[at])
}

fn send_directory(layout: &Layout, known: u64, frames: &mut Frames) {
    let table = layout.relation("directory");
    let sql = format!(
        "SELECT position, entry FROM {table} WHERE position >= least($1, (SELECT max(position) FROM {table})) \
         ORDER BY position"
    );
    let known = i64::try_from(known).unwrap_or(i64::MAX);
    let mut length = 0;
    Plan::Kept.for_all_rows(&sql, &[Argument::new(known)], |row| {
        let position: i64 = row.get(0).unwrap_or_default();
        if position >= known {
            frames.send(&Item::Entry(row.bytes(1)));
        }
        length = position.unsigned_abs() + 1;
    });
    frames.send(&Item::Directory(length));
}

fn send_heads(layout: &Layout, request: &Request, group: Range<usize>, frames: &mut Frames) -> Vec<Stream> {
    let sql = format!("SELECT stream, head FROM {} WHERE stream = ANY ($1)", layout.relation("heads"));
    let mut streams = Vec::new();
    Plan::Kept.for_all_rows(&sql, &[Argument::streams(request.streams[group].iter().copied())], |row| {
        let Some(index) = row.stream(0).and_then(|id| request.streams.binary_search(&id).ok()) else { return };
        let signed = row.bytes(1);
        frames.send(&Item::Head { stream: index, head: signed });
        if let Ok(mut head) = SignedHead::decode(signed).and_then(|signed| Head::decode(signed.head)) {
            head.spans.retain(|span| request.reads(span));
            let coverage: Vec<_> = head.spans.iter().map(|span| Coverage::new(*span, request.plan.windows())).collect();
            let of_extremes = if request.extremes.is_empty() { Vec::new() } else { coverage.clone() };
            streams.push(Stream { index, head, coverage, of_extremes });
        }
    });
    streams.sort_by_key(|stream| stream.head.stream);
    streams
}

/// The frames of a reply. Each step is taken when those of the one before have been returned.
struct Reply {
    layout: Layout,
    request: Request,
    frames: Frames,
    totals: Totals,
    /// The streams that have been begun, the current group of them, and the windows that it has yet to sum.
    begun: usize,
    group: Vec<Stream>,
    slices: Vec<Range<Window>>,
    has_ended: bool,
}

impl Reply {
    /// Sends a slice of a group's sums, and before the first all else. Breaks if the chunks outgrow the budget.
    fn send_more(&mut self) -> ControlFlow<()> {
        let Self { layout, request, frames, totals, begun, group, slices, .. } = self;
        let (start, is_new) = (*begun, slices.is_empty());
        if is_new {
            *begun = request.streams.len().min(start + STREAMS_AT_ONCE);
            *group = send_heads(layout, request, start..*begun, frames);
        }
        if request.plan.windows().is_empty() {
            return ControlFlow::Continue(());
        } else if start == 0 {
            layout.check_snapshot();
        }
        let mut reading = Reading { layout, request, frames, streams: group };
        if is_new {
            layout.plan.set(Plan::Kept);
            reading.send_records(totals)?;
            *slices = reading.slices();
        }
        slices.pop().into_iter().for_each(|slice| reading.send_sums(&slice, totals));
        if slices.is_empty() && !reading.is_complete() {
            layout.plan.set(Plan::Once);
            reading.send_records(totals)?;
            reading.send_sums(&Window::ALL, totals);
        }
        ControlFlow::Continue(())
    }

    fn step(&mut self) {
        let is_left = |reply: &Self| reply.begun < reply.request.streams.len() || !reply.slices.is_empty();
        let last = if is_left(self) && self.send_more().is_break() {
            Item::OverBudget
        } else if is_left(self) {
            return;
        } else {
            Item::End { rollups: self.totals.rollups, digests: self.totals.digests }
        };
        self.frames.send(&last);
        self.has_ended = true;
    }
}

impl Iterator for Reply {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        loop {
            match self.frames.next() {
                None if !self.has_ended => self.step(),
                frame => return frame,
            }
        }
    }
}

#[pg_extern(sql = false)]
fn read(table_id: &[u8], request: &[u8], fcinfo: pg_sys::FunctionCallInfo) -> SetOfIterator<'static, Vec<u8>> {
    let (known_entries, request) = Request::decode(request).or_raise("request");
    // SAFETY: it may be called at any time. A transaction that holds its locks already would keep outdated plans.
    unsafe { pg_sys::AcceptInvalidationMessages() };
    let (layout, mut frames) = (Layout::load(table_id), Frames::returned_by(fcinfo));
    send_directory(&layout, known_entries, &mut frames);
    let totals = Totals { budget: request.budget, rollups: 0, digests: 0 };
    let mut reply =
        Reply { layout, request, frames, totals, begun: 0, group: Vec::new(), slices: Vec::new(), has_ended: false };
    reply.step();
    SetOfIterator::new(reply)
}
