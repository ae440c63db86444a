//! Fetches the rows of records.

use super::layout::{Fetch, Layout, Wanted};
use super::{Group, Output, Task};
use crate::spi::{Plan, Row};
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use timecrypt_core::codec::Reader;
use timecrypt_core::ids::{ChainId, Hash, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::record::Cells;
use timecrypt_core::tree::{Branch, Part, Proof};

/// A kept plan can miss a partition that is newer than it, and then one is made anew.
pub const PLANS: [Plan; 2] = [Plan::Kept, Plan::Once];
/// A record's row begins with its stream, chain and position.
pub const KEY_COLUMNS: usize = 3;

/// A proof and the `count` cells after it, from the row's column `at` on.
pub fn proven<'a>(row: &Row<'a>, at: usize, count: usize) -> (&'a [u8], Cells<'a>) {
    (row.bytes(at), row.cells(at + 1, count))
}

/// A record's stream, chain and position.
type Key = (StreamId, ChainId, u64);

fn key(row: &Row<'_>) -> Option<Key> {
    Some((row.stream(0)?, ChainId(row.get(1)?), row.get::<i64>(2)?.unsigned_abs()))
}

/// Finds tasks by the last record of their branch, each once.
pub struct Unfound<'t> {
    tasks: Vec<(Key, Option<&'t Task>)>,
    /// Rows mostly come in order.
    next: usize,
}

impl<'t> Unfound<'t> {
    pub fn new(group: &Group<'_>, tasks: impl Iterator<Item = &'t Task>) -> Self {
        let key = |task: &Task| (group.streams[task.stream].head.stream, task.branch.last.chain, task.branch.last.seq);
        let mut tasks: Vec<_> = tasks.map(|task| (key(task), Some(task))).collect();
        tasks.sort_by_key(|(key, _)| *key);
        Self { tasks, next: 0 }
    }

    #[inline]
    fn take(&mut self, key: Key) -> Option<&'t Task> {
        let is_next = self.tasks.get(self.next).is_some_and(|(next, _)| *next == key);
        let at = if is_next { self.next } else { self.tasks.binary_search_by_key(&key, |(key, _)| *key).ok()? };
        self.next = at + 1;
        self.tasks[at].1.take()
    }

    /// The task whose digests have this hash. It is for a few tasks only.
    #[inline]
    pub fn take_summed(&mut self, hash: &Hash) -> Option<&'t Task> {
        let is_it =
            |&at: &usize| self.tasks[at].1.is_some_and(|task| task.branch.hashes[Part::Digests as usize] == *hash);
        let at = (self.next..self.tasks.len()).chain(0..self.next).find(is_it)?;
        self.next = at + 1;
        self.tasks[at].1.take()
    }

    pub fn left(&self) -> impl Iterator<Item = &'t Task> {
        self.tasks.iter().filter_map(|(_, task)| *task)
    }

    /// The windows of the rows that are left, where a row's time is the start of `width` windows.
    pub fn wanted(&self, width: i64) -> Vec<Wanted> {
        let (mut wanted, mut last) = (Vec::<Wanted>::new(), None);
        for (key, branch) in self.tasks.iter().filter_map(|(key, task)| Some((*key, &task.as_ref()?.branch))) {
            let start = branch.first_window.floor(width, timecrypt_core::ids::Window(0));
            match wanted.last_mut().filter(|_| last == Some((key.0, key.1, branch.first_seq - 1))) {
                Some((_, windows)) => windows.end = start.plus(width),
                None => wanted.push((key.0, start..start.plus(width))),
            }
            last = Some(key);
        }
        wanted
    }
}

impl Group<'_> {
    /// Visits the row that each of `tasks` has in `relation`. `select` follows its key.
    pub(super) fn for_each_record<'t>(
        &self,
        (relation, select): (&str, &str),
        tasks: impl Iterator<Item = &'t Task>,
        mut visit: impl FnMut(&Task, &Row<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let (mut unfound, select) = (Unfound::new(self, tasks), &format!(", chain, seq{select}"));
        PLANS.into_iter().try_for_each(|plan| {
            self.layout.fetch(Fetch { relation, select, plan, is_backward: false }, unfound.wanted(1), |row| {
                let task = key(row).and_then(|key| unfound.take(key));
                task.map_or(ControlFlow::Continue(()), |task| visit(task, row))
            })
        })
    }

    /// Breaks if the budget runs out.
    pub(super) fn send_records(&self, tasks: &[Task], out: &mut Output) -> ControlFlow<()> {
        let [chunks, digests, extremes] = Part::ALL.map(|part| self.request.columns(part));
        let of_chunks = |task: &&Task| task.parts[Part::Below as usize];
        let select = format!(", link{}", self.layout.select(chunks));
        self.for_each_record(("chunks", &select), tasks.iter().filter(of_chunks), |task, row| {
            self.send(task, Part::Below, proven(row, KEY_COLUMNS, chunks.len()), out)
        })?;

        let (of_digests, of_extremes) = (self.layout.select(digests), Layout::select_from("extremes", extremes));
        let select = format!(", digests_proof{of_digests}, extremes_proof{of_extremes}");
        self.for_each_record(("digests", &select), tasks.iter().filter(|task| !of_chunks(task)), |task, row| {
            if !digests.is_empty() {
                out.digests += 1;
                self.send(task, Part::Digests, proven(row, KEY_COLUMNS, digests.len()), out)?;
            }
            if !extremes.is_empty() {
                self.send(task, Part::Extremes, proven(row, KEY_COLUMNS + 1 + digests.len(), extremes.len()), out)?;
            }
            ControlFlow::Continue(())
        })
    }

    /// Sends each tail from its last record back to the first in the plan. Breaks if the budget runs out.
    pub(super) fn send_tails(&self, out: &mut Output) -> ControlFlow<()> {
        let (start, select) = (self.request.plan.windows().start, self.layout.select(&self.request.chunks));
        let select = &format!(", chain, seq, link{select}");
        let task = |stream: usize, span, branch| {
            let key = |branch: &Branch| (self.streams[stream].head.stream, branch.last.chain, branch.last.seq);
            (key(&branch), Task { stream, span, branch, parts: [true, false, false], sum: 0 })
        };
        let tails = self.spans().filter(|(.., span)| span.tail);
        let mut next: BTreeMap<_, _> = tails.map(|(stream, at, span)| task(stream, at, span.root)).collect();
        let span_of = |task: &Task| &self.streams[task.stream].head.spans[task.span];
        PLANS.into_iter().try_for_each(|plan| {
            let windows = |task: &Task| start.max(span_of(task).first_window)..task.branch.last.window.plus(1);
            let wanted = next.iter().map(|((stream, ..), task)| (*stream, windows(task))).collect();
            self.layout.fetch(Fetch { relation: "chunks", select, plan, is_backward: true }, wanted, |row| {
                let Some(found) = key(row).and_then(|key| next.remove(&key)) else { return ControlFlow::Continue(()) };
                let is_wanted = self.request.parts(span_of(&found), &found.branch).is_some();
                let (proof, cells) = proven(row, KEY_COLUMNS, if is_wanted { self.request.chunks.len() } else { 0 });
                if let Ok(Link { previous, .. }) =
                    Proof::decode(proof).and_then(|of| Link::read(&mut Reader::new(of.context)))
                    && previous.seq >= span_of(&found).first_seq
                    && previous.window >= start
                {
                    next.extend([task(found.stream, found.span, Branch::record(previous, Default::default()))]);
                }
                self.send(&found, Part::Below, (proof, cells), out)
            })
        })
    }
}
