//! `timecrypt.read`: everything that a reader needs for one query, in one snapshot.
//!
//! It goes down each span's tree, and sends the parts that the request says are owed. A row that is
//! malformed or missing is passed over. The reader then reports that the answer does not verify.

mod frames;
pub mod layout;
mod nodes;
mod records;
mod sums;

use crate::error::OrRaise;
use crate::spi::{Argument, Plan};
use frames::Frames;
use layout::Layout;
use pgrx::prelude::*;
use std::ops::{ControlFlow, Range};
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::record::Cells;
use timecrypt_core::reply::{Item, Shown};
use timecrypt_core::request::{Parts, Request};
use timecrypt_core::tree::{Branch, Levels, Part};

/// Streams are read in groups of this size. The reader opens one group while the store reads the next,
/// and what either holds of a group fits the processor's cache.
const STREAMS_AT_ONCE: usize = 128;
/// Likewise for nodes. It also bounds the branches that wait, on both sides.
const NODES_AT_ONCE: usize = 192;

/// A requested stream that has a head.
struct Stream {
    /// Its index in the request.
    index: usize,
    head: Head,
}

/// A branch whose parts are to be fetched.
#[derive(Clone, Copy)]
struct Task {
    /// Indices into the group of streams, and into that stream's spans.
    stream: usize,
    span: usize,
    branch: Branch,
    parts: Parts,
    /// While digests are added up: the sum that it goes into.
    sum: usize,
}

/// What reading a group of streams needs.
#[derive(Clone, Copy)]
struct Group<'a> {
    layout: &'a Layout,
    levels: &'a Levels,
    request: &'a Request,
    /// In the order of their ids.
    streams: &'a [Stream],
}

/// The reply so far.
struct Output {
    frames: Frames,
    /// The bytes of chunks and children that may still be sent.
    budget: u64,
    /// The rows that digests were taken from.
    rollups: u64,
    digests: u64,
}

impl Group<'_> {
    /// The task for a branch of one of a stream's spans, if any part of it is owed.
    fn task(&self, stream: usize, span: usize, branch: Branch) -> Option<Task> {
        let parts = self.request.parts(&self.streams[stream].head.spans[span], &branch);
        parts.filter(|parts| *parts != [false; 3]).map(|parts| Task { stream, span, branch, parts, sum: 0 })
    }

    /// The spans that have records to read, each with the indices of its stream and of itself.
    fn spans(&self) -> impl Iterator<Item = (usize, usize, &timecrypt_core::head::Span)> {
        let all = self.streams.iter().enumerate();
        let all =
            all.flat_map(|(stream, of)| of.head.spans.iter().enumerate().map(move |(at, span)| (stream, at, span)));
        all.filter(|(.., span)| self.request.reads(span) && span.overlaps(&self.request.plan.windows()))
    }

    /// Breaks if the budget runs out.
    #[inline]
    fn send<'r>(
        &self,
        task: &Task,
        part: Part,
        (bytes, cells): (&'r [u8], Cells<'r>),
        out: &mut Output,
    ) -> ControlFlow<()> {
        if part == Part::Below {
            let size = bytes.len() + cells.iter().map(|cell| cell.len()).sum::<usize>();
            let Some(left) = out.budget.checked_sub(size as u64) else { return ControlFlow::Break(()) };
            out.budget = left;
        }
        let (stream, address) = (self.streams[task.stream].index, (task.span, task.branch.level, task.branch.last.seq));
        out.frames.send(&Item::Part(Shown { stream, address, part, bytes, cells }));
        ControlFlow::Continue(())
    }
}

/// Stacks tasks in batches, so that each is done before anything that is below another.
fn schedule(mut tasks: Vec<Task>, stack: &mut Vec<Vec<Task>>) {
    let records: Vec<_> = tasks.extract_if(.., |task| task.branch.level == 0).collect();
    stack.extend(tasks.chunks(NODES_AT_ONCE).rev().map(<[Task]>::to_vec));
    stack.extend((!records.is_empty()).then_some(records));
}

/// Nobody needs what comes before the latest restatement.
fn send_directory(layout: &Layout, known: u64, frames: &mut Frames) {
    let table = layout.relation("directory");
    let sql = format!(
        "SELECT position, entry FROM {table} WHERE position >= coalesce(\
         (SELECT max(position) FROM {table} WHERE position >= $1 AND timecrypt._restates(entry)), \
         least($1, (SELECT max(position) FROM {table}))) ORDER BY position"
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
        if request.known.get(index).is_some_and(|stamp| signed.ends_with(stamp)) {
            return;
        }
        frames.send(&Item::Head { stream: index, head: signed });
        let head = SignedHead::decode(signed).and_then(|signed| Head::decode(signed.head));
        streams.extend(head.map(|head| Stream { index, head }));
    });
    streams.sort_by_key(|stream| stream.head.stream);
    streams
}

/// The frames of a reply. Each step is taken when those of the one before have been returned.
struct Reply {
    layout: Layout,
    levels: Levels,
    request: Request,
    out: Output,
    /// The streams that have been begun, the current group of them, and its batches of tasks.
    begun: usize,
    group: Vec<Stream>,
    stack: Vec<Vec<Task>>,
    has_ended: bool,
}

impl Reply {
    /// Does a batch of tasks, or else begins a group. Breaks if the budget runs out.
    fn send_more(&mut self) -> ControlFlow<()> {
        let Self { layout, levels, request, out, begun, group: streams, stack, .. } = self;
        let tasks = stack.pop();
        if tasks.is_none() {
            let start = std::mem::replace(begun, request.streams.len().min(*begun + STREAMS_AT_ONCE));
            *streams = send_heads(layout, request, start..*begun, &mut out.frames);
            if start == 0 && !request.plan.windows().is_empty() {
                layout.check_snapshot();
            }
        }
        let group = Group { layout, levels, request, streams };
        match tasks {
            Some(records) if records[0].branch.level == 0 => group.send_records(&records, out)?,
            Some(nodes) => schedule(group.send_nodes(&nodes, out)?, stack),
            None => {
                group.send_tails(out)?;
                let roots = group.spans().filter(|(.., span)| !span.tail);
                schedule(roots.filter_map(|(stream, at, span)| group.task(stream, at, span.root)).collect(), stack);
            }
        }
        ControlFlow::Continue(())
    }

    fn step(&mut self) {
        let is_left = |reply: &Self| reply.begun < reply.request.streams.len() || !reply.stack.is_empty();
        let last = if is_left(self) && self.send_more().is_break() {
            Item::OverBudget
        } else if is_left(self) {
            return;
        } else {
            Item::End { rollups: self.out.rollups, digests: self.out.digests }
        };
        self.out.frames.send(&last);
        self.has_ended = true;
    }
}

impl Iterator for Reply {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        while !self.has_ended && !self.out.frames.has_full() {
            self.step();
        }
        self.out.frames.next()
    }
}

#[pg_extern(sql = false)]
fn read(table_id: &[u8], request: &[u8], fcinfo: pg_sys::FunctionCallInfo) -> SetOfIterator<'static, Vec<u8>> {
    let (known_entries, request) = Request::decode(request).or_raise("request");
    // SAFETY: it may be called at any time. A transaction that holds its locks already would keep outdated plans.
    unsafe { pg_sys::AcceptInvalidationMessages() };
    let (layout, mut frames) = (Layout::load(table_id), Frames::returned_by(fcinfo));
    send_directory(&layout, known_entries, &mut frames);
    let (levels, out) =
        (Levels::new(layout.clock.seconds()), Output { frames, budget: request.budget, rollups: 0, digests: 0 });
    let (begun, group, stack, has_ended) = Default::default();
    SetOfIterator::new(Reply { layout, levels, request, out, begun, group, stack, has_ended })
}
