//! ANALYZE of an encrypted table: its number of rows, and of each tag's values. A sample of rows would be plaintext
//! on the gateway's disk.

use crate::shape::Shape;
use crate::{label, pg, rows, sql};
use pgrx::pg_sys::{Oid, SubTransactionId};
use std::cell::RefCell;
use std::collections::BTreeSet;
use timecrypt::Role;

thread_local! {
    /// Each table with its owner. PostgreSQL is about to write that it found no rows, so they wait for the commit.
    static DUE: RefCell<Vec<(SubTransactionId, Oid, Oid)>> = RefCell::default();
}

/// Call when ANALYZE begins to scan a table.
pub fn when_due(relation: Oid) {
    let due = (pg::subtransaction(), relation, pg::current_user());
    DUE.with_borrow_mut(|all| all.push(due));
}

pub fn roll_back(aborted: SubTransactionId) {
    DUE.with_borrow_mut(|all| all.retain(|(subtransaction, ..)| *subtransaction < aborted));
}

/// Call at pre-commit.
pub fn run_due() {
    for (_, relation, owner) in DUE.take() {
        pg::next_command();
        pg::with_snapshot(|| pg::as_user(owner, || analyze(relation)));
    }
}

fn analyze(relation: Oid) {
    let has_mapping = "SELECT EXISTS (SELECT FROM timecrypt._servers() WHERE id OPERATOR(pg_catalog.=) $1)";
    if !label::is_encrypted(relation) || !sql::holds(has_mapping, &[label::server_in(&label::options(relation)).into()])
    {
        return;
    }
    let shape = Shape::load(relation, pg::current_user());
    // A view may not open the number, and an oblivious server asks nothing unbidden.
    if shape.remote.client.is_oblivious() || shape.views().iter().any(|view| !view.counts_rows) {
        return;
    }
    let (count, streams) = (rows::count((&shape, &shape.remote.client.snapshot())), shape.table.streams());
    let values = |name: &str| streams.iter().map(|stream| stream.tag(name)).collect::<BTreeSet<_>>().len() as f32;
    let tags = shape.attributes.iter().filter(|attribute| attribute.column.role == Role::Tag);
    let mut distinct: Vec<_> = tags.map(|tag| (tag.number, values(&tag.column.name))).collect();
    // A negative number is a share of the rows.
    distinct.push((shape.time_number(), -1.0 / streams.len().max(1) as f32));
    pg::set_statistics(relation, count as f32, &distinct);
    pg::next_command();
}
