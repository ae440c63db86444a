//! Deletes ranges, and writes all of a table's rows again under other columns.
//!
//! A column's kind and role never change in the store. So one that must is replaced: a new column gets the values under
//! a name of its own, and the commit that stores those drops the old one and gives the new one its name.

use crate::declared::{self, Attribute};
use crate::error::{self, report};
use crate::rows::{self, Layout, Record, Sink};
use crate::shape::Shape;
use crate::transaction::{self, Change, Reshaped};
use crate::{label, origin, pg};
use pgrx::pg_sys::{AttrNumber, CommandId, Oid};
use std::collections::HashSet;
use std::ops::Range;
use timecrypt::{Alteration, Deletion, Mark, Role, Selection, Snapshot, Spool, Timestamp, Value};

/// In the name that a column has until the commit.
pub const NEW: &str = " (new";

/// Deletes a range of some streams as `command`, and gives the number of rows.
pub fn delete_range(shape: &Shape, deletion: Deletion, command: CommandId) -> u64 {
    origin::check_own(shape.relation, "delete rows of");
    let pending = shape.start_writing();
    let mut pending = pending.borrow_mut();
    pending.enter(command, pg::subtransaction());
    shape.remote.check(deletion.apply(&mut pending.spool))
}

/// Deletes a range of all streams.
pub fn delete_times(shape: &Shape, snapshot: &Snapshot, times: Range<Timestamp>, command: CommandId) {
    let pending = shape.start_writing();
    let all = || Selection::all().from(times.start).to(times.end);
    let deletion = snapshot.deletion(&shape.table, &all().with_pending(&pending.borrow().spool, Mark::END));
    delete_range(shape, shape.remote.check(deletion), command);
}

/// For a table that the transaction has to itself.
pub fn delete_all(relation: Oid) {
    let shape = Shape::load(relation, pg::current_user());
    delete_times(&shape, &shape.remote.client.snapshot(), Timestamp::STORABLE, pg::writing_command());
}

/// Deletes all rows, so that they can be added again.
pub fn begin(before: &Shape, snapshot: &Snapshot, command: CommandId) {
    if !before.table.decayed().is_empty() {
        report(
            error::DOWNSAMPLED,
            format!("cannot rewrite \"{}\", whose older rows are downsampled", before.table.name()),
        )
        .hint("Add a column without a default instead.")
        .raise();
    }
    delete_times(before, snapshot, Timestamp::STORABLE, command);
    transaction::record(Change::Reshape(before.relation, Reshaped::Rewritten));
}

/// Writes the rows of `before` again under the columns that the table has now. `added` are the values of new columns.
pub fn all_rows(before: &Shape, added: &[(AttrNumber, Value<'static>)], command: CommandId) {
    let (old, snapshot) = (Layout::whole(before), before.remote.client.snapshot());
    let mut scan = rows::scan((before, &snapshot), &old, Selection::all(), |_| Mark::END);
    begin(before, &snapshot, command);
    let after = Shape::load(before.relation, before.user);
    let (new, by) = (Layout::whole(&after), (command, pg::subtransaction()));
    let added: Vec<_> = added.iter().filter_map(|(number, value)| Some((new.place_of(*number)?, value))).collect();
    let mut sink = Sink::new(&after, &new);
    while let Some(row) = before.remote.check(scan.next_row()) {
        pgrx::check_for_interrupts!();
        let mut record = new.convert(&old, old.record_of(&row));
        added.iter().for_each(|&(at, value)| record[at] = value.clone());
        sink.put((&new, &record), by, Spool::push);
    }
}

/// A name that no column of the store's table has, has had or is about to get.
pub fn new_name(shape: &Shape, name: &str) -> String {
    let mut taken: HashSet<_> =
        shape.table.columns().into_iter().chain(shape.hidden.clone()).map(|column| column.name).collect();
    for change in transaction::reshaped(shape.relation) {
        taken.extend(if let Reshaped::Named(_, name, _) = change { Some(name) } else { None });
    }
    let mut names =
        (1_u32..).map(|number| if number == 1 { format!("{name}{NEW})") } else { format!("{name}{NEW} {number})") });
    names.find(|name| !taken.contains(name) && shape.table.formerly(name).is_none()).unwrap_or_default()
}

/// Has a new column with `role` take the place of `old` in the store.
pub fn replace(shape: &Shape, old: &Attribute, role: Role) {
    let named = Reshaped::Named(old.number, new_name(shape, &old.final_name), Some(role));
    for change in [Reshaped::Dropped(old.column.name.clone()), named] {
        transaction::record(Change::Reshape(shape.relation, change));
    }
}

/// Makes tags of some fields or fields of some tags. The transaction has the table to itself.
pub fn change_roles(before: &Shape, changed: &[&Attribute], command: CommandId) {
    // A view of all fields would show what was a tag that it hid.
    if !transaction::creates(before.relation) && !before.remote.check(before.table.views()).is_empty() {
        report(error::NOT_SUPPORTED, format!("cannot change the tags of \"{}\", which has views", before.table.name()))
            .raise();
    }
    for old in changed {
        replace(before, old, if old.column.role == Role::Tag { Role::Field } else { Role::Tag });
    }
    label::change(before.relation, [label::revision()]);
    super::reshape::note_keys(before, &Shape::load(before.relation, before.user));
    all_rows(before, &[], command);
}

// An implied tag becomes a field once its values show that it names no streams.

const LONGEST_TAG: usize = 1024;
/// The tags are looked at whenever the number of streams reaches a power of two in this range.
const STREAMS: std::ops::RangeInclusive<usize> = 256..=16_384;
/// A larger table is not rewritten unasked.
const MOST_ROWS: i64 = 1_000_000;

/// Watches one statement's rows.
pub struct Prose {
    tags: usize,
    stored_streams: usize,
    spooled_streams: usize,
}

impl Prose {
    pub fn new(shape: &Shape, layout: &Layout) -> Self {
        let spooled_streams = shape.pending().map_or(0, |pending| pending.borrow().spool.streams());
        Self { tags: layout.tags, stored_streams: shape.table.count_streams(), spooled_streams }
    }

    #[inline]
    pub fn is_too_long(&self, record: &[Value<'_>]) -> bool {
        record[1..=self.tags].iter().any(is_long)
    }

    #[inline]
    pub fn is_due(&mut self, spool: &Spool) -> bool {
        let streams = self.stored_streams + spool.streams();
        std::mem::replace(&mut self.spooled_streams, spool.streams()) < spool.streams()
            && streams.is_power_of_two()
            && STREAMS.contains(&streams)
    }
}

#[inline]
fn is_long(value: &Value<'_>) -> bool {
    matches!(value, Value::Text(text) if text.len() > LONGEST_TAG)
}

fn implied_tags(shape: &Shape) -> Vec<&Attribute> {
    let is_named = || shape.attributes.iter().any(|attribute| declared::is_commented(shape.relation, attribute.number));
    let is_implied = label::has(shape.relation, "origin") && !label::has(shape.relation, "tags") && !is_named();
    shape.attributes.iter().filter(|attribute| is_implied && attribute.column.role == Role::Tag).collect()
}

fn demote(shape: &Shape, tags: &[&Attribute], (most_rows, may_wait): (i64, bool), command: CommandId) -> bool {
    let (table, mut alteration) = (&shape.table, Alteration::default());
    alteration.dropped.extend(tags.iter().map(|tag| tag.column.name.clone()));
    let is_free = || {
        let is_private = transaction::creates(shape.relation) || table.views().is_ok_and(|views| views.is_empty());
        let is_plain = table.decayed().is_empty() && table.append_only().is_none() && origin::is_own(shape.relation);
        is_plain && is_private && table.check_alteration(&alteration, &shape.unsettled()).is_ok()
    };
    let is_small = || rows::count((shape, &shape.remote.client.snapshot())) <= most_rows;
    if tags.is_empty() || !is_free() || !is_small() || !pg::lock_exclusively(shape.relation, may_wait) {
        return false;
    }
    let shape = &Shape::load(shape.relation, shape.user);
    let tags: Vec<_> =
        tags.iter().filter_map(|tag| shape.attribute(tag.number)).filter(|of| of.column.role == Role::Tag).collect();
    if !tags.is_empty() {
        change_roles(shape, &tags, command);
    }
    for tag in tags {
        report(
            error::NOTICE,
            format!("\"{}\" of \"{}\" becomes a field, since its values name no streams", tag.final_name, table.name()),
        )
        .hint("To choose the tags yourself, set timecrypt.tags.")
        .notify();
    }
    true
}

/// Demotes the tags that are too long in `record`, and says whether it has.
pub fn demote_long(shape: &Shape, layout: &Layout, record: &Record<'_>, command: CommandId) -> bool {
    let mut tags = implied_tags(shape);
    tags.retain(|tag| layout.place_of(tag.number).is_some_and(|at| is_long(&record[at])));
    demote(shape, &tags, (MOST_ROWS, true), command)
}

/// Demotes the tags whose values are mostly sentences, or never come again, and says whether it has.
pub fn demote_many(shape: &Shape, command: CommandId) -> bool {
    let (mut tags, Some(pending)) = (implied_tags(shape), shape.pending()) else { return false };
    let streams: Vec<_> = shape.table.streams().into_iter().chain(pending.borrow().spool.tag_sets().cloned()).collect();
    let count = |tag: &Attribute, counts: fn(&Value<'_>) -> bool| {
        let values = streams.iter().map(|stream| stream.tag(&tag.column.name)).filter(|value| counts(value));
        values.collect::<std::collections::BTreeSet<_>>().len()
    };
    let is_sentence =
        |value: &Value<'_>| matches!(value, Value::Text(text) if text.split_whitespace().nth(2).is_some());
    let prose: Vec<_> = tags.extract_if(.., |tag| count(tag, is_sentence) > streams.len() / 2).collect();
    // A fleet's first readings name as many devices, and come within a window.
    let is_spread = || {
        pending.borrow().spool.streams() == 1
            || pending.borrow().spool.reach() > shape.table.window().as_micros() as i64
    };
    tags.retain(|tag| streams.len() >= *STREAMS.end() && count(tag, |_| true) > streams.len() * 9 / 10 && is_spread());
    demote(shape, &prose, (MOST_ROWS, false), command)
        || demote(shape, &tags, (streams.len() as i64 * 11 / 10, false), command)
}
