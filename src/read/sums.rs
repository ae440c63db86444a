//! Finds the digests of closed nodes: in the rollups, or else by adding up what is below them.
//!
//! A rollup row's runs say which records it holds, and it counts only if those are its node's. Any
//! sum of the same records has the same bytes, so the answer does not depend on how fresh a rollup is.

use super::layout::{Fetch, Layout};
use super::records::Unfound;
use super::{Group, NODES_AT_ONCE, Output, Task, nodes, records};
use crate::error::OrRaise;
use crate::spi::Plan;
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use timecrypt_core::digest;
use timecrypt_core::link::Positions;
use timecrypt_core::record::Cells;
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::Part;

/// The records of a digest, if it has consecutive ones of one chain and no others.
#[inline]
fn positions(digest: &[u8]) -> Option<Positions> {
    let (mut all, mut is_whole) = (None::<Positions>, true);
    let read = digest::for_each_group(digest, |group| {
        for (chain, first, last) in group.runs().map(|(run, _)| run.positions()) {
            is_whole &= all.is_none_or(|(of, _, end)| (of, end + 1) == (chain, first));
            all = Some((chain, all.map_or(first, |(_, start, _)| start), last));
        }
        Ok(())
    });
    all.filter(|_| is_whole && read.is_ok())
}

fn add(sums: &mut [Sum], cells: &Cells<'_>) {
    let present = sums.iter_mut().zip(cells).filter(|(_, cell)| !cell.is_empty());
    present.for_each(|(sum, cell)| sum.add(cell).or_raise("digest"));
}

impl Group<'_> {
    /// Visits the rollup row of each node that has a fresh one, and gives the others.
    fn for_each_rollup(&self, tasks: &[Task], mut visit: impl FnMut(&Task, Cells<'_>)) -> Vec<Task> {
        let (select, mut left) = (&self.layout.select(&self.request.digests), Vec::new());
        for level in tasks.iter().map(|task| task.branch.level).collect::<BTreeSet<_>>() {
            let mut unfound = Unfound::new(self, tasks.iter().filter(|task| task.branch.level == level));
            if let Some((number, width)) = self.levels.rollup(level) {
                let fetch =
                    Fetch { relation: &format!("rollup_{number}"), select, plan: Plan::Kept, is_backward: false };
                let _ = self.layout.fetch(fetch, unfound.wanted(width), |row| {
                    let cells = row.cells(1, self.request.digests.len());
                    if let Some((chain, first, last)) =
                        cells.iter().find(|cell| !cell.is_empty()).and_then(|cell| positions(cell))
                        && let Some(stream) = row.stream(0)
                        && let Some(task) = unfound.take((stream, chain, last), |branch| branch.first_seq == first)
                    {
                        visit(task, cells);
                    }
                    ControlFlow::Continue(())
                });
            }
            left.extend(unfound.left());
        }
        left
    }

    /// Adds to its sum the digests of each node, which no rollup has.
    fn add_up(&self, nodes: &[Task], sums: &mut [Vec<Sum>], out: &mut Output) {
        let (columns, mut below) = (&self.request.digests, Vec::new());
        let select = format!(", children{}", Layout::select_from("digests", columns));
        let _ = self.for_each_node(&select, nodes, |task, row| {
            let kept = row.cells(nodes::KEY_COLUMNS + 1, columns.len());
            if kept.iter().all(|cell| cell.is_empty()) {
                let children = task.branch.children(row.bytes(nodes::KEY_COLUMNS)).unwrap_or_default();
                below.extend(children.into_iter().map(|branch| Task { branch, ..*task }));
            } else {
                out.rollups += 1;
                add(&mut sums[task.sum], &kept);
            }
            ControlFlow::Continue(())
        });
        let records: Vec<_> = below.extract_if(.., |task| task.branch.level == 0).collect();
        let _ = self.for_each_record(("digests", &self.layout.select(columns)), records.iter(), |task, row| {
            out.digests += 1;
            add(&mut sums[task.sum], &row.cells(records::KEY_COLUMNS, columns.len()));
            ControlFlow::Continue(())
        });
        for nodes in below.chunks(NODES_AT_ONCE) {
            let left = self.for_each_rollup(nodes, |task, cells| {
                out.rollups += 1;
                add(&mut sums[task.sum], &cells);
            });
            self.add_up(&left, sums, out);
        }
    }

    /// Sends the digests of nodes that have left them out. `proofs` are by each task's sum.
    pub(super) fn send_sums(&self, tasks: &[Task], proofs: &[Vec<u8>], out: &mut Output) {
        let left = self.for_each_rollup(tasks, |task, cells| {
            out.rollups += 1;
            let _ = self.send(task, Part::Digests, (&proofs[task.sum], Cells::from_slice(&cells)), out);
        });
        let mut sums = vec![Vec::new(); proofs.len()];
        left.iter().for_each(|task| sums[task.sum].resize(self.request.digests.len(), Sum::default()));
        self.add_up(&left, &mut sums, out);
        for task in &left {
            let cells: Vec<_> = sums[task.sum].iter_mut().map(|sum| sum.encode().unwrap_or_default()).collect();
            let _ = self.send(task, Part::Digests, (&proofs[task.sum], cells.iter().map(Vec::as_slice).collect()), out);
        }
    }
}
