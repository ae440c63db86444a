//! Runs read-only queries in the caller's snapshot, and hands over each row as it is found.
//!
//! pgrx's own SPI client copies every row, and keeps it and its detoasted values until it disconnects.
//! It also plans each query anew, which would be most of a small read's cost.

use crate::pg::{bytes_of, scratch_context};
use pgrx::Uuid;
use pgrx::prelude::*;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
use std::ops::ControlFlow;
use std::rc::Rc;
use timecrypt_core::ids::StreamId;
use timecrypt_core::record::Cells;

const MOST_PLANS: usize = 256;
/// What visits palloc is freed after this many rows.
const ROWS_PER_RESET: usize = 64;

thread_local! {
    /// Generic plans by their SQL. One that is running has a second reference.
    static PLANS: RefCell<HashMap<String, Rc<pg_sys::SPIPlanPtr>>> = RefCell::default();
}

/// A query parameter.
pub struct Argument(pg_sys::Oid, pg_sys::Datum);

impl Argument {
    pub fn new<T: IntoDatum>(value: T) -> Self {
        Self(T::type_oid(), value.into_datum().unwrap_or_else(|| error!("a query parameter is null")))
    }

    pub fn streams(streams: impl Iterator<Item = StreamId>) -> Self {
        Self::new(streams.map(|stream| Uuid::from_bytes(stream.0)).collect::<Vec<_>>())
    }
}

/// One row of a result. A table's owner can alter it, so each access checks the column's type.
pub struct Row<'a> {
    types: &'a [pg_sys::Oid],
    values: &'a [pg_sys::Datum],
    nulls: &'a [bool],
}

/// What a column can be read as. pgrx would lend a datum's bytes for any lifetime, and this names the row's.
pub trait Value<'row>: FromDatum + IntoDatum {}

impl Value<'_> for bool {}
impl Value<'_> for i32 {}
impl Value<'_> for i64 {}
impl Value<'_> for Uuid {}
impl Value<'_> for String {}
impl Value<'_> for Vec<Option<String>> {}
impl<'row> Value<'row> for &'row [u8] {}

impl<'a> Row<'a> {
    pub fn get<T: Value<'a>>(&self, column: usize) -> Option<T> {
        if self.types[column] != T::type_oid() {
            error!("a column of an encrypted table has been given another type");
        }
        // SAFETY: the datum has T's type, and a T borrows it for no longer than the row lives.
        unsafe { T::from_datum(self.values[column], self.nulls[column]) }
    }

    /// A `bytea`, with NULL as empty.
    pub fn bytes(&self, column: usize) -> &'a [u8] {
        if self.types[column] != pg_sys::BYTEAOID || self.nulls[column] {
            return self.get(column).unwrap_or_default();
        }
        // SAFETY: as for `get`.
        unsafe { bytes_of(self.values[column]) }
    }

    /// `count` values of `bytea`, from `first` on.
    pub fn cells(&self, first: usize, count: usize) -> Cells<'a> {
        (first..first + count).map(|column| self.bytes(column)).collect()
    }

    pub fn stream(&self, column: usize) -> Option<StreamId> {
        self.get::<Uuid>(column).map(|uuid| StreamId(*uuid.as_bytes()))
    }
}

#[repr(C)]
struct Receiver<'a> {
    base: pg_sys::DestReceiver,
    visit: &'a mut dyn FnMut(&Row<'_>) -> ControlFlow<()>,
    flow: ControlFlow<()>,
    types: Vec<pg_sys::Oid>,
    scratch: pg_sys::MemoryContext,
    rows: usize,
}

#[pg_guard]
unsafe extern "C-unwind" fn start(receiver: *mut pg_sys::DestReceiver, _command: i32, descriptor: pg_sys::TupleDesc) {
    // SAFETY: the executor passes the `Receiver` that it was given, and its rows' descriptor.
    unsafe {
        let types = (1..=(*descriptor).natts).map(|number| pg_sys::SPI_gettypeid(descriptor, number));
        (*receiver.cast::<Receiver<'_>>()).types = types.collect();
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn receive(slot: *mut pg_sys::TupleTableSlot, receiver: *mut pg_sys::DestReceiver) -> bool {
    // SAFETY: as in `start`. The slot has that descriptor's width, and no `Row` outlives this call.
    unsafe {
        let receiver = &mut *receiver.cast::<Receiver<'_>>();
        let width = receiver.types.len();
        if ((*slot).tts_nvalid as usize) < width {
            pg_sys::slot_getsomeattrs_int(slot, width as i32);
        }
        let values = std::slice::from_raw_parts((*slot).tts_values, width);
        let nulls = std::slice::from_raw_parts((*slot).tts_isnull, width);
        let outer = pg_sys::MemoryContextSwitchTo(receiver.scratch);
        receiver.flow = (receiver.visit)(&Row { types: &receiver.types, values, nulls });
        pg_sys::MemoryContextSwitchTo(outer);
        receiver.rows += 1;
        if receiver.rows.is_multiple_of(ROWS_PER_RESET) {
            pg_sys::MemoryContextReset(receiver.scratch);
        }
        receiver.flow.is_continue()
    }
}

extern "C-unwind" fn finish(_: *mut pg_sys::DestReceiver) {}

/// Whether a query's plan is kept for its next run.
#[derive(Clone, Copy)]
pub enum Plan {
    /// It is made for these arguments.
    Once,
    /// It is generic, so the same SQL must always come with arguments of the same types. PostgreSQL
    /// checks privileges at each run, and plans again once it learns that a relation has changed.
    Kept,
}

impl Plan {
    /// The caller is connected to SPI.
    fn prepare(self, sql: &str, arguments: &[Argument]) -> Rc<pg_sys::SPIPlanPtr> {
        let prepare = |options: u32| {
            let (text, mut types) =
                (CString::new(sql).unwrap_or_default(), Vec::from_iter(arguments.iter().map(|a| a.0)));
            // SAFETY: there is a type for each argument. SPI gives a plan or raises an error.
            Rc::new(unsafe {
                pg_sys::SPI_prepare_cursor(text.as_ptr(), types.len() as i32, types.as_mut_ptr(), options as i32)
            })
        };
        if matches!(self, Self::Once) {
            return prepare(pg_sys::CURSOR_OPT_CUSTOM_PLAN);
        } else if let Some(plan) = PLANS.with_borrow(|plans| plans.get(sql).cloned()) {
            return plan;
        } else if PLANS.with_borrow(HashMap::len) >= MOST_PLANS {
            for plan in PLANS.take().into_values().filter_map(Rc::into_inner) {
                // SAFETY: nothing else refers to it. One that is running is left to the backend's end.
                unsafe { pg_sys::SPI_freeplan(plan) };
            }
        }
        let plan = prepare(pg_sys::CURSOR_OPT_GENERIC_PLAN);
        // SAFETY: the plan is new.
        unsafe { pg_sys::SPI_keepplan(*plan) };
        PLANS.with_borrow_mut(|plans| plans.insert(sql.to_owned(), plan.clone()));
        plan
    }

    /// Calls `visit` for each row until it breaks. What `visit` pallocs lasts for that row only.
    pub fn for_each_row(
        self,
        sql: &str,
        arguments: &[Argument],
        mut visit: impl FnMut(&Row<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        run(self, sql, arguments, &mut visit)
    }

    /// Calls `visit` for every row.
    pub fn for_all_rows(self, sql: &str, arguments: &[Argument], mut visit: impl FnMut(&Row<'_>)) {
        let _ = self.for_each_row(sql, arguments, |row| {
            visit(row);
            ControlFlow::Continue(())
        });
    }
}

fn run(
    plan: Plan,
    sql: &str,
    arguments: &[Argument],
    visit: &mut dyn FnMut(&Row<'_>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    // SAFETY: the calls follow SPI's protocol, and the list of parameters has room for each. The
    // memory belongs to the SPI connection, so PostgreSQL frees it after an error too.
    Spi::connect(|_| unsafe {
        let (plan, params) = (plan.prepare(sql, arguments), pg_sys::makeParamList(arguments.len() as i32));
        for (index, &Argument(ptype, value)) in arguments.iter().enumerate() {
            let pflags = pg_sys::PARAM_FLAG_CONST as u16;
            let place = (*params).params.as_mut_ptr().add(index);
            place.write(pg_sys::ParamExternData { value, isnull: false, pflags, ptype });
        }
        let scratch = scratch_context();
        let base = pg_sys::DestReceiver {
            receiveSlot: Some(receive),
            rStartup: Some(start),
            rShutdown: Some(finish),
            rDestroy: Some(finish),
            mydest: pg_sys::CommandDest::DestTuplestore,
        };
        let flow = ControlFlow::Continue(());
        let mut receiver = Receiver { base, visit, flow, types: Vec::new(), scratch, rows: 0 };
        let dest = (&raw mut receiver).cast();
        let options = pg_sys::SPIExecuteOptions { params, read_only: true, dest, ..Default::default() };
        if pg_sys::SPI_execute_plan_extended(*plan, &options) < 0 {
            error!("could not run a query of an encrypted table");
        }
        receiver.flow
    })
}
