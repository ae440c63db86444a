//! Keeps the rows of streams that one query asks for again and again, as a correlated subquery or a join does.
//!
//! Asking the store costs as much as reading some thousand rows. Once the look-ups of some streams have cost as much as
//! all their rows would, those are read, and later look-ups choose among them.

use super::context::Context;
use crate::pg::Row;
use crate::recipe::Rows;
use crate::rows::{Layout, Record, time_of};
use pgrx::pg_sys::AttrNumber;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use timecrypt::{Order, Value};

const ROWS_PER_LOOKUP: usize = 2_000;
/// The rows are tried at this many look-ups, and at each power of it.
const PATIENCE: usize = 4;
/// For each scan of a plan.
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Streams {
    lookups: usize,
    /// In the order of their time.
    records: Option<Rc<[Record<'static>]>>,
}

pub struct Kept {
    layout: Rc<Layout>,
    /// By the values that the plan's conditions list.
    streams: BTreeMap<Vec<Vec<Value<'static>>>, Streams>,
    bytes: usize,
}

fn size(values: &[Value<'_>]) -> usize {
    let text =
        |value: &Value<'_>| if let Value::Text(text) | Value::Numeric(text) = value { text.len() + 16 } else { 0 };
    size_of::<Record<'_>>() + size_of_val(values) + values.iter().map(text).sum::<usize>()
}

impl Kept {
    /// `None` if runs of the scan can differ in more than their listed tags and their bounds, or if it must not read
    /// beyond those bounds.
    pub fn new(context: &Context<'_>, columns: &[AttrNumber]) -> Option<Self> {
        let Context { recipe, shape, node, .. } = context;
        let is_listed = |filter: usize| recipe.listed.iter().any(|listed| listed.filter == filter);
        let is_steady = recipe.fallible.is_empty()
            && recipe.tag_filters.iter().all(|&filter| is_listed(filter) || !node.varies(filter));
        let is_whole = shape.table.is_own() && shape.table.decayed().is_empty() && !shape.remote.client.is_oblivious();
        let layout = || Rc::new(Layout::of(shape, |number| columns.contains(&number), &[]));
        (is_steady && is_whole).then(|| Self { layout: layout(), streams: BTreeMap::new(), bytes: 0 })
    }

    /// The rows of this run of the scan, if they are kept.
    pub fn look_up(&mut self, context: &Context<'_>, rows: Rows) -> Option<KeptScan> {
        let key = context.listed();
        if !self.streams.contains_key(&key) {
            self.bytes += size_of::<Streams>() + key.iter().map(|values| size(values)).sum::<usize>();
            (self.bytes < MOST_BYTES).then_some(())?;
        }
        let streams = self.streams.entry(key).or_default();
        streams.lookups += 1;
        if streams.records.is_none()
            && streams.lookups >= PATIENCE
            && PATIENCE.pow(streams.lookups.ilog(PATIENCE)) == streams.lookups
        {
            streams.records = read(context, &self.layout, streams.lookups * ROWS_PER_LOOKUP, &mut self.bytes);
        }
        let (records, times) = (streams.records.clone()?, context.bounded());
        let place = |time: i64| records.partition_point(|record| time_of(record).micros() < time);
        Some(KeptScan {
            left: place(times.start)..place(times.end),
            records,
            layout: self.layout.clone(),
            is_descending: rows == Rows::Descending,
        })
    }
}

/// All rows that any run with the present tags can select, unless those are too many.
fn read(context: &Context<'_>, layout: &Layout, most_rows: usize, bytes: &mut usize) -> Option<Rc<[Record<'static>]>> {
    let mut scan = context.select_for_all_runs(|snapshot, selection| {
        let selection = selection.showing(layout.columns[..layout.tags].iter().map(|tag| &tag.name));
        snapshot.scan(&context.shape.table, &selection, &layout.fields(), Order::Ascending)
    });
    let (mut records, mut total) = (Vec::new(), *bytes);
    while let Some(row) = context.shape.remote.check(scan.next_row()) {
        let record = layout.record_of(&row);
        total += size(&record);
        (records.len() < most_rows && total < MOST_BYTES).then(|| records.push(record))?;
    }
    *bytes = total;
    Some(records.into())
}

pub struct KeptScan {
    layout: Rc<Layout>,
    records: Rc<[Record<'static>]>,
    left: Range<usize>,
    is_descending: bool,
}

impl KeptScan {
    /// Leaves `output` empty after the last row.
    pub fn next(&mut self, mut output: Row<'_>) {
        if let Some(at) = if self.is_descending { self.left.next_back() } else { self.left.next() } {
            self.layout.fill(&self.records[at], &mut output);
            output.store();
        }
    }
}
