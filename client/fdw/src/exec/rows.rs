//! Returns verified rows.

use super::context::Context;
use crate::access::log::{self, Fingerprint, Origin};
use crate::pg::{DatumCache, Memory, Row};
use crate::recipe::{Comparison, Numbered, Operator, Rows, Top};
use crate::rows::{Layout, Record, time_of};
use crate::types::{self, Codec};
use pgrx::pg_sys::AttrNumber;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use timecrypt::{Column, Condition, Kind, Order, Role, Scan, Stream, Timestamp, Value};

pub struct RowScan {
    pub scan: Scan,
    /// The columns to fill, each with its index in the row.
    time: Option<(usize, Codec)>,
    tags: Vec<(usize, String, Codec)>,
    /// Each also with its index among the scan's fields.
    fields: Vec<(usize, usize, Codec)>,
    /// The stream of the last row, and where in the cache of datums its tags start.
    current: *const Stream,
    start: usize,
    /// The same for all streams so far. Holding the streams keeps their addresses unique.
    known: HashMap<*const Stream, (Arc<Stream>, usize)>,
    returned: u64,
    recorder: Option<Recorder>,
}

/// Logs the rows that a scan returns.
struct Recorder {
    layout: Rc<Layout>,
    is_whole: bool,
    last: (Record<'static>, Origin),
    /// How often each row of the latest time has been returned. A rescan counts alike, and so names the same rows.
    copies: (Timestamp, HashMap<Fingerprint, u32>),
}

/// A condition that holds wherever `comparison` does. A bound that `field` cannot hold is moved to
/// the nearest value that it can, which then passes too.
fn early_filter(
    context: &Context<'_>,
    comparison: &Comparison,
    field: &Column,
    memory: Memory<'_>,
) -> Option<Condition> {
    let oid = context.node.type_of(comparison.expression);
    let bound =
        Codec::new(oid, types::kind_of(oid)?).value(context.node.evaluate(comparison.expression, memory)?, memory);
    let nearest = match (field.kind, &bound) {
        (Kind::Float4, &Value::Float(x)) => Value::Float((x as f32).into()),
        (Kind::SmallInt, &Value::Int(n)) => Value::Int(n.clamp(i16::MIN.into(), i16::MAX.into())),
        (Kind::Integer, &Value::Int(n)) => Value::Int(n.clamp(i32::MIN.into(), i32::MAX.into())),
        _ => bound.clone(),
    };
    let operator = match comparison.operator {
        Operator::Less if nearest != bound => Operator::LessOrEqual,
        Operator::Greater if nearest != bound => Operator::GreaterOrEqual,
        operator => operator,
    };
    Condition::new(&field.name, operator.symbol(), &nearest).ok()
}

impl RowScan {
    pub fn start(
        context: &Context<'_>,
        (columns, numbered): (&[AttrNumber], Numbered),
        rows: Rows,
        (prefilters, top): (&[Comparison], Option<Top>),
    ) -> Self {
        let attributes =
            columns.iter().map(|&number| context.shape.planned(number, &[Role::Time, Role::Tag, Role::Field]));
        let with = |role: Role| {
            attributes
                .clone()
                .filter(move |attribute| attribute.column.role == role)
                .map(|a| (a.number as usize - 1, a))
        };
        let (shape, is_whole) = (&context.shape, numbered == Numbered::Whole);
        let layout = if is_whole { Layout::whole(shape) } else { Layout::of(shape, |of| columns.contains(&of), &[]) };
        let names = layout.fields();
        let place = |name: &str| names.iter().take_while(|other| **other != name).count();
        let fields: Vec<_> = with(Role::Field).map(|(index, of)| (place(&of.column.name), index, of.codec)).collect();
        let loosened = |comparison: &Comparison| {
            let (_, field) = with(Role::Field).find(|(_, attribute)| attribute.number == comparison.column)?;
            context.node.briefly(|memory| early_filter(context, comparison, &field.column, memory))
        };
        let condition = prefilters.iter().filter_map(loosened).reduce(Condition::and);

        let order = match rows {
            // Equal rows are counted an instant at a time.
            Rows::All if is_whole => Order::Ascending,
            Rows::All => Order::Any,
            Rows::Ascending => Order::Ascending,
            Rows::Descending => Order::Descending,
            Rows::Latest => Order::Latest,
            Rows::Earliest => Order::Earliest,
        };
        let filter_tags = context.filter_tags();
        let must_be_exact = matches!(rows, Rows::Latest | Rows::Earliest) || top.is_some();
        let ranked = top.map(|Top { field, count, is_highest, nulls_first }| {
            let end = if is_highest { timecrypt::Top::highest } else { timecrypt::Top::lowest };
            let ranked = end(&shape.planned(field, &[Role::Field]).column.name, count);
            if nulls_first { ranked.nulls_first() } else { ranked }
        });
        let scan = context.select(&filter_tags, must_be_exact, |snapshot, selection| {
            let selection = selection.showing(layout.columns[..layout.tags].iter().map(|tag| &tag.name));
            match (&condition, &ranked) {
                (Some(condition), _) => snapshot.scan_where(&context.shape.table, &selection, &names, order, condition),
                (_, Some(top)) => snapshot.scan_top(&context.shape.table, &selection, &names, top),
                _ => snapshot.scan(&context.shape.table, &selection, &names, order),
            }
        });
        if is_whole && layout.is_outdated(shape) {
            return Self::start(context, (columns, numbered), rows, (prefilters, top));
        }
        context.tell(scan.notes());
        let (last, copies) = ((Vec::new(), Origin::Partial), (Timestamp::STORABLE.end, HashMap::new()));
        Self {
            scan,
            recorder: (numbered != Numbered::No).then(|| Recorder { layout: Rc::new(layout), is_whole, last, copies }),
            time: with(Role::Time).map(|(index, attribute)| (index, attribute.codec)).next(),
            tags: with(Role::Tag)
                .map(|(index, attribute)| (index, attribute.column.name.clone(), attribute.codec))
                .collect(),
            fields,
            current: std::ptr::null(),
            start: 0,
            known: HashMap::new(),
            returned: 0,
        }
    }

    /// Leaves `output` empty after the last row. `cache` holds the datums of this scan's tags.
    #[inline]
    pub fn next<'r>(&mut self, context: &Context<'_>, cache: &'r mut DatumCache<'_>, mut output: Row<'r>) {
        let row = match self.scan.next_row() {
            Ok(Some(row)) => row,
            Ok(None) => return,
            Err(error) => context.shape.remote.check(Err(error)),
        };

        if !self.tags.is_empty() && self.current != Arc::as_ptr(row.stream()) {
            self.current = Arc::as_ptr(row.stream());
            let (_, start) = self.known.entry(self.current).or_insert_with(|| {
                let start = cache.datums().len();
                for (_, name, codec) in &self.tags {
                    cache.push(|memory| codec.datum(row.stream().tag(name), memory));
                }
                (row.stream().clone(), start)
            });
            self.start = *start;
        }
        // Set for each row, since a node above may have turned the slot into a tuple and freed that.
        for ((index, ..), datum) in self.tags.iter().zip(&cache.datums()[self.start..]) {
            output.set(*index, *datum);
        }
        if let Some((index, codec)) = &self.time {
            output.set(*index, Some(codec.time(row.time())));
        }
        for (field, index, codec) in &self.fields {
            output.set(*index, codec.datum(&row.field(*field), output.memory()));
        }
        if let Some(Recorder { layout, is_whole, last, .. }) = &mut self.recorder {
            let origin = if row.is_pending() { Origin::Pending } else { Origin::Stored };
            *last = (layout.record_of(&row), if *is_whole { origin } else { Origin::Partial });
        }
        output.store();
    }

    /// The number for the `ctid` of the last row, which is about to be returned.
    #[inline]
    pub fn number(&mut self, context: &Context<'_>) -> u64 {
        self.returned += 1;
        let Some(Recorder { layout, last: (record, origin), copies: (time, copies), .. }) = &mut self.recorder else {
            return self.returned;
        };
        if std::mem::replace(time, time_of(record)) != *time {
            copies.clear();
        }
        let copy = copies.entry(log::fingerprint(context.shape.relation, record, 0)).or_default();
        *copy += 1;
        log::add(layout, record, *origin, (*copy - 1, context.node.estate().es_snapshot().curcid()))
    }
}
