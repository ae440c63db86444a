//! Whole rows as the library's values: how they come from a slot or a scan, and go to a slot or a spool.

use crate::declared::Clock;
use crate::error::{self, OrRaise, report};
use crate::pg::{self, Memory, Row, Tuple};
use crate::shape::Shape;
use crate::transaction::Pending;
use crate::types::Codec;
use pgrx::pg_sys::AttrNumber;
use std::cell::RefCell;
use std::rc::Rc;
use timecrypt::{
    Column, Mark, Order, Query, Result, Role, Scan, ScanRow, Selection, Snapshot, Spool, Statistic, Timestamp, Value,
};

/// The time, and then the columns of a [`Layout`].
pub type Record<'a> = Vec<Value<'a>>;

pub fn time_of(record: &[Value<'_>]) -> Timestamp {
    let Some(&Value::Time(time)) = record.first() else { unreachable!("a record begins with its time") };
    time
}

/// Where in a slot a column is, unless it is hidden.
type Place = Option<(usize, Codec)>;

#[derive(PartialEq)]
pub struct Layout {
    /// The tags, and then the fields.
    pub columns: Vec<Column>,
    pub tags: usize,
    /// Of the time, and then of each column.
    places: Vec<Place>,
    /// With its place in a record.
    clock: Option<(Clock, usize)>,
    time_name: String,
}

impl Layout {
    /// With all that a row of the table may have, as far as that is known by now.
    pub fn whole(shape: &Shape) -> Self {
        let known = || shape.attributes.iter().map(|attribute| &attribute.column).chain(&shape.hidden);
        let is_new = |column: &Column| column.role != Role::Time && known().all(|other| other.name != column.name);
        let hidden = shape.hidden.iter().cloned().chain(shape.table.settled_columns().into_iter().filter(is_new));
        Self::of(shape, |_| true, &hidden.collect::<Vec<_>>())
    }

    /// For a whole layout: whether a read has shown that another client has added columns.
    pub fn is_outdated(&self, shape: &Shape) -> bool {
        Self::whole(shape).columns.len() > self.columns.len()
    }

    pub fn of(shape: &Shape, is_wanted: impl Fn(AttrNumber) -> bool, hidden: &[Column]) -> Self {
        let shown = shape.attributes.iter().filter(|of| of.column.role != Role::Time && is_wanted(of.number));
        let shown = shown.map(|of| (of.column.clone(), Some((of.number as usize - 1, of.codec))));
        let mut all: Vec<_> = shown.chain(hidden.iter().map(|column| (column.clone(), None))).collect();
        all.sort_by_key(|(column, _)| column.role != Role::Tag);
        let time = shape.clock.is_none().then(|| (shape.time().number as usize - 1, shape.time().codec));
        let places: Vec<_> = std::iter::once(time).chain(all.iter().map(|(_, place)| *place)).collect();
        let mut layout = Self {
            tags: all.iter().filter(|(column, _)| column.role == Role::Tag).count(),
            columns: all.into_iter().map(|(column, _)| column).collect(),
            places,
            clock: None,
            time_name: shape.attribute(shape.time_number()).map(|of| of.final_name.clone()).unwrap_or_default(),
        };
        layout.clock = shape.clock.and_then(|clock| Some((clock, layout.place_of(clock.number)?)));
        layout
    }

    /// Where in a record a declared column is.
    pub fn place_of(&self, number: AttrNumber) -> Option<usize> {
        self.places.iter().position(|place| place.is_some_and(|(index, _)| index + 1 == number as usize))
    }

    /// Where in a record a tag or field is.
    pub fn place_named(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name).map(|at| at + 1)
    }

    pub fn fields(&self) -> Vec<&str> {
        self.columns[self.tags..].iter().map(|column| column.name.as_str()).collect()
    }

    /// Fills the empty `record` with the values that `get` gives for a slot's columns.
    #[inline]
    pub fn gather<'a>(&self, record: &mut Record<'a>, mut get: impl FnMut(usize, &Codec) -> Value<'a>) {
        record.extend(
            self.places.iter().map(|place| place.as_ref().map_or(Value::Null, |(index, codec)| get(*index, codec))),
        );
        if let Some((clock, at)) = self.clock
            && let Value::Int(ticks) = record[at]
        {
            record[0] = Value::Time(clock.time(ticks));
        }
    }

    /// Fills the empty `record` with a new row.
    #[inline]
    pub fn read<'a>(&self, record: &mut Record<'a>, row: &Tuple<'a>, memory: Memory<'a>) {
        self.gather(record, |index, codec| row.get(index).map_or(Value::Null, |datum| codec.value(datum, memory)));
        if record[0].is_null() {
            let name = &self.time_name;
            report(error::NOT_NULL_VIOLATION, format!("null value in column \"{name}\" violates not-null constraint"))
                .detail("The time column of an encrypted table cannot be NULL.")
                .raise()
        } else if !Timestamp::STORABLE.contains(&time_of(record)) {
            report(error::TIME_OUT_OF_RANGE, "an encrypted table holds only times in the years 1 to 9998").raise();
        }
    }

    /// A row of a scan of [`Self::fields`].
    pub fn record_of(&self, row: &ScanRow<'_>) -> Record<'static> {
        let tags = self.columns[..self.tags].iter().map(|tag| row.stream().tag(&tag.name).clone());
        let fields = (0..self.columns.len() - self.tags).map(|index| row.field(index).into_owned());
        std::iter::once(Value::Time(row.time())).chain(tags).chain(fields).collect()
    }

    /// While ALTER TABLE checks its rows, they have the columns from after it. Those may be fewer or more, and of
    /// types whose values are the same.
    pub fn fill(&self, record: &[Value<'_>], row: &mut Row<'_>) {
        for ((index, codec), value) in
            self.places.iter().zip(record).filter_map(|(place, value)| Some(((*place)?, value)))
        {
            let Some(oid) = row.type_at(index).and_then(pg::valid) else { continue };
            let codec = if oid == codec.oid() { codec } else { Codec::new(oid, codec.kind()) };
            row.set(index, codec.datum(value, row.memory()));
        }
    }

    /// A record of the same table under another layout, as it is under this one.
    pub fn convert(&self, from: &Self, record: Record<'static>) -> Record<'static> {
        if std::ptr::eq(self, from) || self.columns == from.columns {
            return record;
        }
        let value = |(column, place): (&Column, &Place)| {
            let shown = place.and_then(|(index, _)| from.place_of(index as AttrNumber + 1));
            let hidden = || from.place_named(&column.name).filter(|&at| from.places[at].is_none());
            shown.or_else(hidden).map_or(Value::Null, |at| record[at].clone())
        };
        record.first().cloned().into_iter().chain(self.columns.iter().zip(&self.places[1..]).map(value)).collect()
    }

    /// Gives `new` the values of `old` that no slot has.
    pub fn carry_hidden<'a>(&self, old: &[Value<'a>], new: &mut [Value<'a>]) {
        (1..new.len()).filter(|&at| self.places[at].is_none()).for_each(|at| new[at] = old[at].clone());
    }
}

/// Puts records of one layout in a transaction's spool.
pub struct Sink {
    pub pending: Rc<RefCell<Pending>>,
    /// For each of the spool's columns, its place in a record. Empty if those are in the same order.
    places: Vec<Option<usize>>,
    widths: (usize, usize),
}

impl Sink {
    /// Gives the spool the layout's columns.
    pub fn new(shape: &Shape, layout: &Layout) -> Self {
        let pending = shape.start_writing();
        for column in &layout.columns {
            let spool = &mut pending.borrow_mut().spool;
            if !spool.columns().any(|known| known.name == column.name) {
                spool.add_column(column).or_raise();
            }
        }
        Self { pending, places: Vec::new(), widths: (usize::MAX, 0) }
    }

    /// Calls `put` with the spool, and with a record's time, tags and fields as the spool has them.
    #[inline]
    pub fn put(
        &mut self,
        (layout, record): (&Layout, &[Value<'_>]),
        (command, subtransaction): (pgrx::pg_sys::CommandId, pgrx::pg_sys::SubTransactionId),
        put: impl FnOnce(&mut Spool, Timestamp, &[Value<'_>], &[Value<'_>]) -> Result<()>,
    ) {
        let mut pending = self.pending.borrow_mut();
        pending.enter(command, subtransaction);
        if self.widths != pending.spool.widths() {
            self.widths = pending.spool.widths();
            self.places = pending.spool.columns().map(|column| layout.place_named(&column.name)).collect();
            if self.places.iter().copied().eq((1..record.len()).map(Some)) {
                self.places.clear();
            }
        }
        let moved: Vec<_> =
            self.places.iter().map(|place| place.map_or(Value::Null, |at| record[at].borrowed())).collect();
        let (tags, fields) = if self.places.is_empty() { &record[1..] } else { &moved[..] }.split_at(self.widths.0);
        put(&mut pending.spool, time_of(record), tags, fields).or_raise();
    }
}

/// Calls `read` with `selection`, and with this transaction's rows up to the mark that `end` gives.
pub fn with_pending<T>(
    (shape, snapshot): (&Shape, &Snapshot),
    selection: Selection<'_>,
    end: impl FnOnce(&Pending) -> Mark,
    read: impl FnOnce(Selection<'_>) -> Result<T>,
) -> T {
    let (pending, drafts) = (shape.pending(), shape.unsettled());
    let selection = selection.with_drafts(&drafts);
    let Some(pending) = pending.as_ref().map(|pending| pending.borrow()) else {
        return shape.remote.check(read(selection));
    };
    let selection = selection.with_pending(&pending.spool, end(&pending));
    let copy = shape.remote.check(snapshot.without_taken(&shape.table, &selection));
    shape.remote.check(read(copy.iter().fold(selection, |selection, copy| selection.with_pending(copy, Mark::END))))
}

/// Begins a scan for [`Layout::record_of`].
pub fn scan(
    of: (&Shape, &Snapshot),
    layout: &Layout,
    selection: Selection<'_>,
    end: impl FnOnce(&Pending) -> Mark,
) -> Scan {
    let selection = selection.showing(layout.columns[..layout.tags].iter().map(|tag| &tag.name));
    with_pending(of, selection, end, |selection| of.1.scan(&of.0.table, &selection, &layout.fields(), Order::Any))
}

fn counting<'a>(time: &str, selection: Selection<'a>) -> Query<'a> {
    Query::new(selection).measure(time, Statistic::Count)
}

fn total(answer: &timecrypt::Answer) -> i64 {
    answer.rows.iter().flat_map(|row| &row.values).map(|rows| if let Value::Int(rows) = rows { *rows } else { 0 }).sum()
}

pub fn count(of: (&Shape, &Snapshot)) -> i64 {
    let query = |selection: Selection<'_>| of.1.query(&of.0.table, &counting(&of.0.time().column.name, selection));
    total(&with_pending(of, Selection::all(), |_| Mark::END, query))
}

/// As the store has them now, without this transaction's changes.
pub fn count_stored(table: &timecrypt::Table) -> Result<i64> {
    let time = table.columns().into_iter().find(|column| column.role == Role::Time).map(|column| column.name);
    table.query(&counting(&time.unwrap_or_default(), Selection::all())).map(|answer| total(&answer))
}
