//! What a store without the extension keeps in the clear beside heads and nodes, since its SQL cannot decode them.

use crate::codec::{Format, Result};
use crate::head::{Head, Span};
use crate::ids::ChainId;
use crate::tree::Branch;

/// The numbers of each run in [`of_node`].
pub const RUN: usize = 6;

fn extent(branch: &Branch) -> [i64; 4] {
    [branch.first_seq as i64, branch.last.seq as i64, branch.first_window.0, branch.last.window.0]
}

/// For each span: its chain, first and last position, first and last window, schema version and form; then its
/// root's level, first and last position, and first and last window.
pub fn of_head(head: &Head) -> Vec<i64> {
    let of_span = |span: &Span| {
        let own =
            [span.last.chain.0, span.first_seq as i64, span.last.seq as i64, span.first_window.0, span.last.window.0];
        own.into_iter()
            .chain([span.scheme.schema.into(), span.form() as i64, span.root.level.into()])
            .chain(extent(&span.root))
    };
    head.spans.iter().flat_map(of_span).collect()
}

/// For each run of children of one level: that level, their number, first and last position, and first and last window.
pub fn of_node(children: &[u8]) -> Result<Vec<i64>> {
    let (mut reader, mut runs) = (Format::CHILDREN.reader(children)?, Vec::<[i64; RUN]>::new());
    while !reader.rest().is_empty() {
        let child = Branch::read(&mut reader, ChainId(0))?;
        let (level, [first_seq, last_seq, first_window, last_window]) = (child.level.into(), extent(&child));
        match runs.last_mut().filter(|run| run[0] == level) {
            Some(run) => (run[1], run[3], run[5]) = (run[1] + 1, last_seq, last_window),
            None => runs.push([level, 1, first_seq, last_seq, first_window, last_window]),
        }
    }
    Ok(runs.into_flattened())
}
