//! Returns verified rows.

use super::context::Context;
use crate::plan::recipe::{Comparison, Operator, Rows};
use crate::types::{self, Codec};
use pgrx::pg_sys::{self, AttrNumber, Datum};
use std::collections::HashMap;
use std::sync::Arc;
use timecrypt::{Order, Role, Scan, Stream, Value};

pub struct RowScan {
    pub scan: Scan,
    /// Each by its index in the slot.
    time: Option<usize>,
    tags: Vec<(usize, String, Codec)>,
    fields: Vec<(usize, Codec)>,
    /// Each by its index in `fields`. A bound of NULL lets nothing through.
    prefilters: Vec<(usize, Operator, Value<'static>)>,
    /// The stream of the last row, and where in `datums` its tags start.
    current: *const Stream,
    start: usize,
    /// The same for all streams so far. Holding them keeps their addresses unique.
    known: HashMap<*const Stream, (Arc<Stream>, usize)>,
    datums: Vec<Option<Datum>>,
    /// Holds those datums. The caller resets it when this is dropped.
    memory: pg_sys::MemoryContext,
    /// How many rows it has returned. A rescan gives them in the same order.
    returned: u64,
}

impl RowScan {
    pub unsafe fn start(
        context: &Context,
        columns: &[AttrNumber],
        rows: Rows,
        prefilters: &[Comparison],
        memory: pg_sys::MemoryContext,
    ) -> Self {
        let attributes =
            columns.iter().map(|&number| context.shape.planned(number, &[Role::Time, Role::Tag, Role::Field]));
        let with = |role: Role| {
            attributes
                .clone()
                .filter(move |attribute| attribute.column.role == role)
                .map(|a| (a.number as usize - 1, a))
        };
        let fields: Vec<_> = with(Role::Field).map(|(index, attribute)| (index, attribute.codec)).collect();
        let prefilter = |comparison: &Comparison| {
            let field = fields.iter().position(|(index, _)| index + 1 == comparison.column as usize)?;
            let oid = context.type_of(comparison.expression);
            let codec = Codec::new(oid, types::kind_of(oid)?);
            Some((
                field,
                comparison.operator,
                context.evaluate(comparison.expression).map_or(Value::Null, |datum| codec.value(datum)),
            ))
        };
        let prefilters = prefilters.iter().filter_map(prefilter).collect();

        let names: Vec<_> = with(Role::Field).map(|(_, attribute)| attribute.column.name.as_str()).collect();
        let order = match rows {
            Rows::All => Order::Any,
            Rows::Ascending => Order::Ascending,
            Rows::Descending => Order::Descending,
            Rows::Latest => Order::Latest,
            Rows::Earliest => Order::Earliest,
        };
        let filter_tags: Vec<_> =
            context.recipe.filter_tags.iter().map(|&number| (number as usize - 1, number)).collect();
        let must_be_exact = matches!(rows, Rows::Latest | Rows::Earliest);
        let scan = context.select(&filter_tags, must_be_exact, |snapshot, selection| {
            snapshot.scan(&context.shape.table, &selection, &names, order)
        });
        context.tell(scan.notes());
        Self {
            scan,
            time: with(Role::Time).map(|(index, _)| index).next(),
            tags: with(Role::Tag)
                .map(|(index, attribute)| (index, attribute.column.name.clone(), attribute.codec))
                .collect(),
            fields,
            prefilters,
            current: std::ptr::null(),
            start: 0,
            known: HashMap::new(),
            datums: Vec::new(),
            memory,
            returned: 0,
        }
    }

    /// Leaves the slot empty after the last row.
    #[inline]
    pub unsafe fn next(&mut self, context: &Context) {
        let slot = &context.slot;
        slot.clear();
        let row = loop {
            let row = match self.scan.next_row() {
                Ok(Some(row)) => row,
                Ok(None) => return,
                Err(error) => context.shape.remote.check(Err(error)),
            };
            let passes = |(field, operator, bound): &(usize, Operator, Value<'_>)| {
                let value = row.field(*field);
                !value.is_null() && !bound.is_null() && operator.holds(value.cmp(bound))
            };
            if self.prefilters.iter().all(passes) {
                break row;
            }
            pgrx::check_for_interrupts!();
        };

        if !self.tags.is_empty() && self.current != Arc::as_ptr(row.stream()) {
            self.current = Arc::as_ptr(row.stream());
            let (_, start) = self.known.entry(self.current).or_insert_with(|| {
                let (start, outer) = (self.datums.len(), pg_sys::MemoryContextSwitchTo(self.memory));
                self.datums.extend(self.tags.iter().map(|(_, name, codec)| codec.datum(row.stream().tag(name))));
                pg_sys::MemoryContextSwitchTo(outer);
                (row.stream().clone(), start)
            });
            self.start = *start;
        }
        // Set for each row, since a node above may have turned the slot into a tuple and freed that.
        for ((index, ..), datum) in self.tags.iter().zip(&self.datums[self.start..]) {
            slot.set(*index, *datum);
        }
        if let Some(index) = self.time {
            slot.set(index, Some(types::time_datum(row.time())));
        }
        for (field, (index, codec)) in self.fields.iter().enumerate() {
            slot.set(*index, codec.datum(&row.field(field)));
        }
        slot.store();
        (*slot.0).tts_tid = crate::modify::row_pointer(self.returned);
        self.returned += 1;
    }
}
