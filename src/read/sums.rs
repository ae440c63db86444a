//! Finds the digests of closed nodes: in the rollups, or else by adding up what is below them.
//!
//! A rollup's row counts only if its proof has the hash that its node's branch gives. Any
//! sum of the same records has the same bytes, so the answer does not depend on how fresh a rollup is.

use super::layout::{Fetch, Layout};
use super::records::Unfound;
use super::{Group, NODES_AT_ONCE, Output, Task, nodes, records};
use crate::error::OrRaise;
use crate::spi::Plan;
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use timecrypt_core::record::Cells;
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::{Part, part_hash};

fn add(sums: &mut [Sum], cells: &Cells<'_>) {
    let present = sums.iter_mut().zip(cells).filter(|(_, cell)| !cell.is_empty());
    present.for_each(|(sum, cell)| sum.add(cell).or_raise("digest"));
}

impl Group<'_> {
    /// Visits the proof and the digests of each node that has a fresh row in a rollup, and gives the others.
    fn for_each_rollup(&self, tasks: &[Task], mut visit: impl FnMut(&Task, (&[u8], Cells<'_>))) -> Vec<Task> {
        let (select, mut left) = (&format!(", digests_proof{}", self.layout.select(&self.request.digests)), Vec::new());
        for level in tasks.iter().map(|task| task.branch.level).collect::<BTreeSet<_>>() {
            let mut unfound = Unfound::new(self, tasks.iter().filter(|task| task.branch.level == level));
            if let Some((number, width)) = self.levels.rollup(level) {
                let fetch =
                    Fetch { relation: &format!("rollup_{number}"), select, plan: Plan::Kept, is_backward: false };
                let _ = self.layout.fetch(fetch, unfound.wanted(width), |row| {
                    let proven = records::proven(row, 1, self.request.digests.len());
                    if let Some(task) = unfound.take_summed(&part_hash(level, Part::Digests, proven.0)) {
                        visit(task, proven);
                    }
                    ControlFlow::Continue(())
                });
            }
            left.extend(unfound.left());
        }
        left
    }

    /// Sends the digests that the rollups have for these nodes, and gives the other nodes.
    pub(super) fn send_rollups(&self, tasks: &[Task], out: &mut Output) -> Vec<Task> {
        self.for_each_rollup(tasks, |task, (proof, cells)| {
            out.rollups += 1;
            let _ = self.send(task, Part::Digests, (proof, Cells::from_slice(&cells)), out);
        })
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
            let left = self.for_each_rollup(nodes, |task, (_, cells)| {
                out.rollups += 1;
                add(&mut sums[task.sum], &cells);
            });
            self.add_up(&left, sums, out);
        }
    }

    /// Sends the digests of nodes that have left them out, and that no rollup has. `proofs` are by each task's sum.
    pub(super) fn send_sums(&self, left: &[Task], proofs: &[Vec<u8>], out: &mut Output) {
        let mut sums = vec![Vec::new(); proofs.len()];
        left.iter().for_each(|task| sums[task.sum].resize(self.request.digests.len(), Sum::default()));
        self.add_up(left, &mut sums, out);
        for task in left {
            let cells: Vec<_> = sums[task.sum].iter_mut().map(|sum| sum.encode().unwrap_or_default()).collect();
            let _ = self.send(task, Part::Digests, (&proofs[task.sum], cells.iter().map(Vec::as_slice).collect()), out);
        }
    }
}
