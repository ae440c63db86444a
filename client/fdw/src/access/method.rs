//! The callbacks of the table access method. A table's file is a heap's, and stays empty.

use super::log::{self, Origin};
use super::statements::{end_where, with_target};
use super::target::Fate;
use super::{analyze, indexes, reshape, rewrite};
use crate::label;
use crate::pg::{self, Claim, Memory, Methods, Ref, Slot};
use crate::rows::Layout;
use crate::shape::Shape;
use pgrx::pg_sys::{
    BulkInsertStateData, CommandId, IndexFetchTableData, IndexInfo, ItemPointer, LockTupleMode, LockWaitPolicy,
    MultiXactId, Relation, RelationData, Snapshot, SnapshotData, TM_FailureData, TM_Result, TableAmRoutine,
    TableScanDesc, TableScanDescData, TransactionId, TupleTableSlot,
};
use pgrx::prelude::*;
use std::ffi::{c_char, c_int, c_void};
use std::rc::Rc;
use std::sync::OnceLock;

/// Until a table has been analyzed. This is large enough for PostgreSQL to prefer hashing and a LIMIT to matter, and
/// small enough not to call for JIT compilation.
const ASSUMED_ROWS: f32 = 1e6;
/// A table that was small may have grown since.
const FEWEST_ROWS: f32 = 1e3;

/// The number of each row of a whole scan.
const UNLOGGED: u64 = pg::WAS_LOCKED - 1;

type Table<'a> = Ref<'a, RelationData>;
type Local<'a> = Ref<'a, SnapshotData>;

static ROUTINE: OnceLock<Methods<TableAmRoutine>> = OnceLock::new();

pub fn is_own(table: Table<'_>) -> bool {
    ROUTINE.get().is_some_and(|routine| std::ptr::eq(table.rd_tableam(), &routine.0))
}

fn heap() -> TableAmRoutine {
    // SAFETY: gives a constant.
    unsafe { pg_sys::GetHeapamTableAmRoutine().read() }
}

#[pg_extern(sql = false)]
fn access_method() -> pgrx::Internal {
    let routine = ROUTINE.get_or_init(|| {
        let mut routine = TableAmRoutine {
            slot_callbacks: Some(slot_callbacks),
            scan_begin: Some(scan_begin),
            scan_end: Some(scan_end),
            scan_rescan: Some(scan_again),
            scan_getnextslot: Some(scan_next),
            scan_set_tidrange: None,
            scan_getnextslot_tidrange: None,
            index_fetch_begin: Some(index_fetch_begin),
            index_fetch_reset: Some(index_fetch_reset),
            index_fetch_end: Some(index_fetch_end),
            index_fetch_tuple: Some(index_fetch),
            tuple_fetch_row_version: Some(fetch),
            tuple_tid_valid: Some(is_valid),
            tuple_satisfies_snapshot: Some(is_visible),
            tuple_insert: Some(insert),
            tuple_insert_speculative: Some(reserve),
            tuple_complete_speculative: Some(complete),
            multi_insert: Some(insert_many),
            tuple_delete: Some(delete),
            tuple_update: Some(update),
            tuple_lock: Some(lock),
            finish_bulk_insert: Some(finish_inserts),
            relation_nontransactional_truncate: Some(truncate),
            relation_copy_for_cluster: Some(cluster),
            index_build_range_scan: Some(build_index),
            index_validate_scan: Some(validate_index),
            relation_needs_toast_table: Some(needs_toast),
            relation_estimate_size: Some(estimate),
            ..heap()
        };
        pg::fill_routine(&mut routine, new_storage);
        Methods(routine)
    });
    Some(pg_sys::Datum::from(&raw const routine.0)).into()
}

extern "C-unwind" fn slot_callbacks(_: Relation) -> *const pg_sys::TupleTableSlotOps {
    pg::slot_operations()
}

// Whole scans, for the commands that check or rewrite a table. Queries have plans of their own.

#[repr(C)]
struct WholeScan {
    base: TableScanDescData,
    /// `None` if there is nothing to read.
    rows: Option<(Rc<Shape>, Layout, timecrypt::Scan)>,
    /// How many columns the table had before the statement.
    width: usize,
}

#[pg_guard]
unsafe extern "C-unwind" fn scan_begin(
    table: Relation,
    snapshot: Snapshot,
    _options: c_int,
    _keys: *mut pg_sys::ScanKeyData,
    _parallel: pg_sys::ParallelTableScanDesc,
    flags: u32,
) -> TableScanDesc {
    let base = TableScanDescData { rs_rd: table, rs_snapshot: snapshot, rs_flags: flags, ..Default::default() };
    // SAFETY: the table is open, and the current memory outlasts the scan.
    let (table, memory) = unsafe { (Ref::new(table), Memory::current()) };
    if flags & pg_sys::ScanOptions::SO_TYPE_ANALYZE != 0 {
        analyze::when_due(table.rd_id());
    }
    let (rows, width) =
        if flags & pg_sys::ScanOptions::SO_TYPE_SEQSCAN == 0 { (None, 0) } else { reshape::scan(table.rd_id()) };
    // SAFETY: dropping a scan follows none of its pointers.
    unsafe { memory.keep(WholeScan { base, rows, width }) }.cast()
}

fn next_row(scan: &mut WholeScan, slot: &mut Slot<'_>) -> bool {
    slot.clear();
    let Some((shape, layout, rows)) = &mut scan.rows else { return false };
    let Some(row) = shape.remote.check(rows.next_row()) else { return false };
    slot.fill(|output| {
        layout.fill(&layout.record_of(&row), output);
        let added: Vec<_> = (scan.width..).take_while(|&index| output.type_at(index).is_some()).collect();
        added.into_iter().for_each(|index| output.set_missing(index));
    });
    slot.set_place(shape.relation, UNLOGGED);
    true
}

#[pg_guard]
unsafe extern "C-unwind" fn scan_next(
    scan: TableScanDesc,
    _direction: pg_sys::ScanDirection::Type,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: `scan_begin` has made the scan, and the slot is the callback's.
    unsafe { next_row(&mut *scan.cast(), &mut Slot::new(slot)) }
}

#[pg_guard]
extern "C-unwind" fn scan_again(
    _scan: TableScanDesc,
    _keys: *mut pg_sys::ScanKeyData,
    _sets: bool,
    _strategy: bool,
    _sync: bool,
    _pages: bool,
) {
    error!("a whole scan of an encrypted table cannot be repeated")
}

unsafe extern "C-unwind" fn scan_end(scan: TableScanDesc) {
    // SAFETY: `scan_begin` has made the scan.
    unsafe { (*scan.cast::<WholeScan>()).rows = None };
}

// Rows by their numbers.

fn load(table: Table<'_>, number: u64, slot: &mut Slot<'_>) -> bool {
    let entry = log::get(number);
    slot.fill(|row| entry.layout.fill(&entry.record, row));
    slot.set_place(table.rd_id(), number);
    true
}

#[pg_guard]
unsafe extern "C-unwind" fn fetch(
    table: Relation,
    row: ItemPointer,
    _snapshot: Snapshot,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: these are the callback's arguments.
    unsafe { load(Ref::new(table), pg::row_number(*row), &mut Slot::new(slot)) }
}

#[pg_guard]
unsafe extern "C-unwind" fn index_fetch_begin(table: Relation) -> *mut IndexFetchTableData {
    // SAFETY: the table is open.
    indexes::take_over(unsafe { Ref::new(table) }.rd_id());
    // SAFETY: a struct of zeros is valid.
    let mut state = unsafe { PgBox::<IndexFetchTableData>::alloc0() };
    state.rel = table;
    state.into_pg()
}

extern "C-unwind" fn index_fetch_reset(_: *mut IndexFetchTableData) {}

#[pg_guard]
unsafe extern "C-unwind" fn index_fetch_end(state: *mut IndexFetchTableData) {
    // SAFETY: `index_fetch_begin` has allocated it.
    unsafe { pg_sys::pfree(state.cast()) };
}

#[pg_guard]
unsafe extern "C-unwind" fn index_fetch(
    state: *mut IndexFetchTableData,
    row: ItemPointer,
    _snapshot: Snapshot,
    slot: *mut TupleTableSlot,
    _flag: *mut bool,
    _other_flag: *mut bool,
) -> bool {
    // SAFETY: these are the callback's arguments.
    unsafe { load(Ref::new((*state).rel), pg::row_number(*row), &mut Slot::new(slot)) }
}

extern "C-unwind" fn is_valid(_: TableScanDesc, _: ItemPointer) -> bool {
    false
}

/// A foreign key's trigger asks this, to pass over a row that has been changed since.
#[pg_guard]
unsafe extern "C-unwind" fn is_visible(table: Relation, slot: *mut TupleTableSlot, _snapshot: Snapshot) -> bool {
    // SAFETY: these are the callback's arguments.
    let (table, number) = unsafe { (Ref::new(table), Slot::new(slot).number()) };
    number == UNLOGGED || log::get(number).changed_by(table.rd_id()).is_none()
}

// New rows.

fn add(table: Table<'_>, slots: &mut [Slot<'_>], command: CommandId, local: Option<Local<'_>>) {
    with_target(table, command, |target| {
        // The statement has opened its indexes by now, so they keep the callbacks that they are given.
        if !std::mem::replace(&mut target.has_indexes, true) {
            indexes::take_over(table.rd_id());
        }
        pg::in_temporary_memory(|memory| {
            for slot in slots {
                let number = target.add((&slot.tuple(), memory), None, local);
                slot.set_place(table.rd_id(), number);
            }
        });
    });
}

#[pg_guard]
unsafe extern "C-unwind" fn insert(
    table: Relation,
    slot: *mut TupleTableSlot,
    command: CommandId,
    _options: c_int,
    bulk: *mut BulkInsertStateData,
) {
    // SAFETY: these are the callback's arguments.
    let (table, slot) = unsafe { (Ref::new(table), Slot::new(slot)) };
    pg::with_active_snapshot(|local| add(table, &mut [slot], command, bulk.is_null().then_some(local)));
}

#[pg_guard]
unsafe extern "C-unwind" fn insert_many(
    table: Relation,
    slots: *mut *mut TupleTableSlot,
    count: c_int,
    command: CommandId,
    _options: c_int,
    _bulk: *mut BulkInsertStateData,
) {
    // SAFETY: these are the callback's arguments, with `count` slots.
    let (table, slots) = unsafe { (Ref::new(table), (0..count as usize).map(|at| Slot::new(*slots.add(at)))) };
    add(table, &mut slots.collect::<Vec<_>>(), command, None);
}

#[pg_guard]
unsafe extern "C-unwind" fn finish_inserts(table: Relation, _options: c_int) {
    // SAFETY: the table is open.
    let table = unsafe { Ref::new(table) };
    end_where(|relation, _| relation == table.rd_id());
}

#[pg_guard]
unsafe extern "C-unwind" fn reserve(
    table: Relation,
    slot: *mut TupleTableSlot,
    command: CommandId,
    _options: c_int,
    _bulk: *mut BulkInsertStateData,
    _token: u32,
) {
    // SAFETY: these are the callback's arguments.
    let (table, mut slot) = unsafe { (Ref::new(table), Slot::new(slot)) };
    slot.set_place(table.rd_id(), command.into());
    indexes::take_over(table.rd_id());
    let reserve = |memory: Memory<'_>| {
        pg::with_active_snapshot(|local| {
            with_target(table, command, |target| target.reserve((&slot.tuple(), memory), local))
        })
    };
    indexes::HAS_RACED.set(!pg::in_temporary_memory(reserve));
}

#[pg_guard]
unsafe extern "C-unwind" fn complete(table: Relation, slot: *mut TupleTableSlot, _token: u32, has_succeeded: bool) {
    // SAFETY: these are the callback's arguments.
    let (table, slot) = unsafe { (Ref::new(table), Slot::new(slot)) };
    indexes::HAS_RACED.set(false);
    if has_succeeded {
        // `reserve` has left the command there.
        let command = slot.number() as CommandId;
        add(table, &mut [slot], command, None);
    }
}

// Changes.

fn outcome(fate: &Fate, failure: &mut TM_FailureData) -> TM_Result::Type {
    *failure = TM_FailureData::default();
    match *fate {
        Fate::Unchanged => TM_Result::TM_Ok,
        Fate::Own => TM_Result::TM_Invisible,
        Fate::ChangedBy(command) => {
            (failure.cmax, failure.xmax) = (command, pg::transaction_id());
            TM_Result::TM_SelfModified
        }
        Fate::Busy => TM_Result::TM_WouldBlock,
        Fate::Updated(_) => TM_Result::TM_Updated,
        Fate::Deleted => TM_Result::TM_Deleted,
    }
}

/// Deletes a row, or replaces it by that of `new`.
fn change(table: Table<'_>, (number, command): (u64, CommandId), new: Option<Slot<'_>>, local: Local<'_>) -> Fate {
    with_target(table, command, |target| {
        let entry = log::get(number);
        let fate = target.claim(&entry, Claim::Exclusive, local, (true, false));
        if matches!(fate, Fate::Unchanged) {
            target.note_change(&entry);
            let Some(mut slot) = new else { return (target.delete(entry), fate).1 };
            let number =
                pg::in_temporary_memory(|memory| target.add((&slot.tuple(), memory), Some(&entry), Some(local)));
            slot.set_place(table.rd_id(), number | if entry.origin == Origin::Found { pg::WAS_LOCKED } else { 0 });
        }
        fate
    })
}

#[allow(clippy::too_many_arguments)]
#[pg_guard]
unsafe extern "C-unwind" fn delete(
    table: Relation,
    row: ItemPointer,
    command: CommandId,
    snapshot: Snapshot,
    _crosscheck: Snapshot,
    _flag: bool,
    failure: *mut TM_FailureData,
    _other_flag: bool,
) -> TM_Result::Type {
    // SAFETY: these are the callback's arguments.
    unsafe {
        outcome(&change(Ref::new(table), (pg::row_number(*row), command), None, Ref::new(snapshot)), &mut *failure)
    }
}

#[allow(clippy::too_many_arguments)]
#[pg_guard]
unsafe extern "C-unwind" fn update(
    table: Relation,
    row: ItemPointer,
    slot: *mut TupleTableSlot,
    command: CommandId,
    snapshot: Snapshot,
    _crosscheck: Snapshot,
    _flag: bool,
    failure: *mut TM_FailureData,
    mode: *mut LockTupleMode::Type,
    indexes: *mut pg::Updated,
) -> TM_Result::Type {
    // SAFETY: these are the callback's arguments.
    unsafe {
        (*mode, *indexes) = (LockTupleMode::LockTupleExclusive, Default::default());
        let old = (pg::row_number(*row), command);
        outcome(&change(Ref::new(table), old, Some(Slot::new(slot)), Ref::new(snapshot)), &mut *failure)
    }
}

/// Locks a row, or with `TUPLE_LOCK_FLAG_FIND_LAST_VERSION` the one that has replaced it. Gives that row's number.
fn lock_row(
    table: Table<'_>,
    (mut number, command, local): (u64, CommandId, Local<'_>),
    (mode, policy, flags): (LockTupleMode::Type, LockWaitPolicy::Type, u32),
) -> (Fate, u64) {
    let claim = if mode <= LockTupleMode::LockTupleShare { Claim::Shared } else { Claim::Exclusive };
    // Only `SELECT … FOR` sets this flag.
    let is_asked = flags & pg_sys::TUPLE_LOCK_FLAG_LOCK_UPDATE_IN_PROGRESS != 0;
    with_target(table, command, |target| {
        loop {
            let entry = log::get(number);
            match target.claim(&entry, claim, local, (policy == LockWaitPolicy::LockWaitBlock, is_asked)) {
                Fate::Updated(Some(latest)) if flags & pg_sys::TUPLE_LOCK_FLAG_FIND_LAST_VERSION != 0 => {
                    number = latest
                }
                Fate::Busy if policy == LockWaitPolicy::LockWaitError => {
                    let name = pg::relation_name(table.rd_id());
                    crate::error::report(b"55P03", format!("could not obtain lock on row in relation \"{name}\""))
                        .raise()
                }
                fate => {
                    let is_stored = matches!((&fate, entry.origin), (Fate::Unchanged, Origin::Stored | Origin::Latest));
                    if is_asked && is_stored && mode != LockTupleMode::LockTupleKeyShare {
                        target.hold(number);
                    }
                    return (fate, number);
                }
            }
        }
    })
}

#[allow(clippy::too_many_arguments)]
#[pg_guard]
unsafe extern "C-unwind" fn lock(
    table: Relation,
    row: ItemPointer,
    snapshot: Snapshot,
    slot: *mut TupleTableSlot,
    command: CommandId,
    mode: LockTupleMode::Type,
    policy: LockWaitPolicy::Type,
    flags: u8,
    failure: *mut TM_FailureData,
) -> TM_Result::Type {
    // SAFETY: these are the callback's arguments.
    let (table, given, failure) =
        unsafe { (Ref::new(table), (pg::row_number(*row), command, Ref::new(snapshot)), &mut *failure) };
    let (fate, number) = lock_row(table, given, (mode, policy, flags.into()));
    let result = outcome(&fate, failure);
    (failure.traversed, failure.ctid) = (number != given.0, pg::row_pointer(number));
    // SAFETY: as above.
    unsafe { (*row, _) = (pg::row_pointer(number), load(table, number, &mut Slot::new(slot))) };
    result
}

// The table as a whole.

/// A table that is being created has no label yet.
fn clear(table: Table<'_>) {
    if label::has(table.rd_id(), "server") {
        rewrite::delete_all(table.rd_id());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn truncate(table: Relation) {
    // SAFETY: the table is open.
    clear(unsafe { Ref::new(table) });
}

/// TRUNCATE calls this, unless the table's file is new.
unsafe extern "C-unwind" fn new_storage(
    table: Relation,
    storage: *const pg::Storage,
    persistence: c_char,
    oldest: *mut TransactionId,
    oldest_multi: *mut MultiXactId,
) {
    // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
    unsafe {
        pg::fill_routine(&mut heap(), new_storage)
            .inspect(|make| make(table, storage, persistence, oldest, oldest_multi));
        truncate(table);
    }
}

#[allow(clippy::too_many_arguments)]
extern "C-unwind" fn cluster(
    _: Relation,
    _: Relation,
    _: Relation,
    _: bool,
    _: TransactionId,
    _: *mut TransactionId,
    _: *mut MultiXactId,
    _: *mut f64,
    _: *mut f64,
    _: *mut f64,
) {
}

/// A negative number of rows leaves the table's statistics as they are.
#[allow(clippy::too_many_arguments)]
extern "C-unwind" fn build_index(
    _: Relation,
    _: Relation,
    _: *mut IndexInfo,
    _: bool,
    _: bool,
    _: bool,
    _: pg_sys::BlockNumber,
    _: pg_sys::BlockNumber,
    _: pg_sys::IndexBuildCallback,
    _: *mut c_void,
    _: TableScanDesc,
) -> f64 {
    -1.0
}

extern "C-unwind" fn validate_index(
    _: Relation,
    _: Relation,
    _: *mut IndexInfo,
    _: Snapshot,
    _: *mut pg_sys::ValidateIndexState,
) {
}

extern "C-unwind" fn needs_toast(_: Relation) -> bool {
    false
}

unsafe extern "C-unwind" fn estimate(
    table: Relation,
    _: *mut i32,
    pages: *mut pg_sys::BlockNumber,
    rows: *mut f64,
    visible: *mut f64,
) {
    // SAFETY: these are the callback's arguments.
    unsafe {
        let counted = Ref::new(table).rd_rel().reltuples();
        (*pages, *rows, *visible) =
            (1, if counted > 0.0 { counted.max(FEWEST_ROWS) } else { ASSUMED_ROWS }.into(), 0.0);
    }
}
