//! Fetches the rows of nodes.

use super::layout::Layout;
use super::records::proven;
use super::{Group, Output, Task};
use crate::spi::{Argument, Plan, Row};
use pgrx::Uuid;
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use timecrypt_core::tree::{Part, Proof};

/// A node's row begins with the number of its range of tasks, and its last position.
pub const KEY_COLUMNS: usize = 2;
/// For this many ranges, a plain query for each starts faster than one join.
const FEW_RANGES: usize = 2;

impl Group<'_> {
    /// Visits the row of each of `tasks`. `select` follows its key.
    pub(super) fn for_each_node(
        &self,
        select: &str,
        tasks: &[Task],
        mut visit: impl FnMut(&Task, &Row<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let are_neighbours = |a: &Task, b: &Task| {
            (a.stream, a.span, a.branch.level, a.branch.last.seq + 1)
                == (b.stream, b.span, b.branch.level, b.branch.first_seq)
        };
        let ranges: Vec<&[Task]> = tasks.chunk_by(are_neighbours).collect();
        let relation = self.layout.relation("nodes");
        let mut found = |tasks: &[Task], row: &Row<'_>| {
            let at = row
                .get::<i64>(1)
                .and_then(|seq| tasks.binary_search_by_key(&seq, |task| task.branch.last.seq as i64).ok());
            at.map_or(ControlFlow::Continue(()), |at| visit(&tasks[at], row))
        };
        if ranges.len() <= FEW_RANGES {
            let sql = format!(
                "SELECT 0, last_seq{select} FROM {relation} WHERE stream = $1 AND chain = $2 AND level = $3 AND last_seq BETWEEN $4 AND $5"
            );
            return ranges.iter().try_for_each(|tasks| {
                let (first, last) = (&tasks[0].branch, &tasks[tasks.len() - 1].branch);
                let numbers = [first.last.chain.0, first.level.into(), first.last.seq as i64, last.last.seq as i64];
                let stream = Argument::new(Uuid::from_bytes(self.streams[tasks[0].stream].head.stream.0));
                let arguments: Vec<_> = [stream].into_iter().chain(numbers.map(Argument::new)).collect();
                Plan::Kept.for_each_row(&sql, &arguments, |row| found(tasks, row))
            });
        }
        let numbers = |of: fn(&[Task]) -> i64| Argument::new(ranges.iter().map(|tasks| of(tasks)).collect::<Vec<_>>());
        let arguments = [
            Argument::streams(ranges.iter().map(|tasks| self.streams[tasks[0].stream].head.stream)),
            numbers(|tasks| tasks[0].branch.last.chain.0),
            numbers(|tasks| tasks[0].branch.level.into()),
            numbers(|tasks| tasks[0].branch.last.seq as i64),
            numbers(|tasks| tasks[tasks.len() - 1].branch.last.seq as i64),
        ];
        let sql = format!(
            "SELECT n, found.* FROM unnest($1, $2, $3, $4, $5) WITH ORDINALITY AS wanted(stream, chain, level, a, b, n), \
             LATERAL (SELECT last_seq{select} FROM {relation} AS node WHERE node.stream = wanted.stream \
             AND node.chain = wanted.chain AND node.level = wanted.level AND last_seq BETWEEN a AND b OFFSET 0) AS found"
        );
        Plan::Kept.for_each_row(&sql, &arguments, |row| found(ranges[row.get::<i64>(0).unwrap_or(1) as usize - 1], row))
    }

    /// Whether a branch with this proof has any of the digests that are asked for.
    fn has_digests(&self, proof: &[u8]) -> bool {
        let has_one =
            |mut proof: Proof<'_>| self.request.digests.iter().any(|&id| matches!(proof.hash_of(id), Ok(Some(_))));
        Proof::decode(proof).is_ok_and(has_one)
    }

    /// Gives the tasks that the children bring. Breaks if the budget runs out.
    pub(super) fn send_nodes(&self, tasks: &[Task], out: &mut Output) -> ControlFlow<(), Vec<Task>> {
        let (digests, extremes) = (&self.request.digests, &self.request.extremes);
        let (of_digests, of_extremes) =
            (Layout::select_from("digests", digests), Layout::select_from("extremes", extremes));
        let select = format!(", children, digests_proof{of_digests}, extremes_proof{of_extremes}");
        let (mut below, mut unsummed, mut proofs) = (Vec::new(), Vec::new(), Vec::new());
        // Where all are open, each has its digests in its own row.
        let is_closed = |task: &Task| task.branch.last != self.streams[task.stream].head.spans[task.span].root.last;
        let is_sum = |task: &Task| task.parts == [false, true, false];
        let rolled_up: BTreeSet<_> =
            tasks.iter().filter(|task| is_sum(task) && is_closed(task)).map(|task| task.branch.level).collect();
        let has_tried_rollup = |task: &Task| is_sum(task) && rolled_up.contains(&task.branch.level);
        let (sums, mut tasks): (Vec<Task>, Vec<_>) = tasks.iter().partition(|task| has_tried_rollup(task));
        tasks.extend(self.send_rollups(&sums, out));
        self.for_each_node(&select, &tasks, |task, row| {
            let [opens, sends_digests, sends_extremes] = task.parts;
            if opens {
                let encoded = row.bytes(KEY_COLUMNS);
                let children = task.branch.children(encoded).unwrap_or_default().into_iter();
                below.extend(children.filter_map(|child| self.task(task.stream, task.span, child)));
                self.send(task, Part::Below, (encoded, Default::default()), out)?;
            }
            if sends_extremes {
                self.send(task, Part::Extremes, proven(row, KEY_COLUMNS + 2 + digests.len(), extremes.len()), out)?;
            }
            if sends_digests {
                let (proof, cells) = proven(row, KEY_COLUMNS + 1, digests.len());
                if cells.iter().all(|cell| cell.is_empty()) && self.has_digests(proof) {
                    unsummed.push(Task { sum: proofs.len(), ..*task });
                    proofs.push(proof.to_vec());
                } else {
                    out.rollups += 1;
                    self.send(task, Part::Digests, (proof, cells), out)?;
                }
            }
            ControlFlow::Continue(())
        })?;
        let (mut left, untried): (Vec<_>, Vec<_>) = unsummed.into_iter().partition(has_tried_rollup);
        left.extend(self.send_rollups(&untried, out));
        self.send_sums(&left, &proofs, out);
        ControlFlow::Continue(below)
    }
}
