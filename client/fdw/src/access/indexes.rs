//! Keeps an encrypted table's indexes empty, and answers the look-ups of ON CONFLICT in their place.
//!
//! Each entry of the relation cache has its own copy of its access method's callbacks. A statement has its table's
//! indexes open before it gives the table a row or looks one up, and two callbacks of each are replaced then.

use super::method::is_own;
use super::statements::with_target;
use crate::pg::{self, Datum, Ref};
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{self, IndexScanDesc, IndexUniqueCheck, Oid, Relation};
use std::cell::Cell;

thread_local! {
    /// Set while a speculative insertion must fail, so that ON CONFLICT looks again.
    pub static HAS_RACED: Cell<bool> = const { Cell::new(false) };
}

pub fn take_over(relation: Oid) {
    pg::each_index(relation, |index| {
        // SAFETY: the index is open, and the callbacks are its own copy.
        let callbacks = unsafe { &mut *(*index.as_ptr()).rd_indam };
        callbacks.aminsert = Some(insert);
        callbacks.amgettuple.iter_mut().for_each(|callback| *callback = next_row);
    });
}

// Called without pgrx's guard, as is what it gives.
unsafe extern "C-unwind" {
    fn GetIndexAmRoutine(handler: Oid) -> *mut pg_sys::IndexAmRoutine;
}

/// The table may have become an ordinary one since its indexes were taken over.
///
/// # Safety
/// The index must be open, and no frame up to PostgreSQL's have anything to drop.
unsafe fn give_back(index: Relation) -> pg_sys::IndexAmRoutine {
    // SAFETY: the caller's promise.
    unsafe {
        let original = GetIndexAmRoutine((*index).rd_amhandler).read();
        ((*(*index).rd_indam).aminsert, (*(*index).rd_indam).amgettuple) = (original.aminsert, original.amgettuple);
        original
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn insert(
    index: Relation,
    values: *mut pg_sys::Datum,
    nulls: *mut bool,
    row: pg_sys::ItemPointer,
    table: Relation,
    check: IndexUniqueCheck::Type,
    is_unchanged: bool,
    info: *mut pg_sys::IndexInfo,
) -> bool {
    // SAFETY: these are the callback's arguments, and this frame has nothing to drop.
    unsafe {
        if is_own(Ref::new(table)) {
            return !(HAS_RACED.get() && (*(*index).rd_index).indimmediate);
        }
        give_back(index)
            .aminsert
            .is_some_and(|insert| insert(index, values, nulls, row, table, check, is_unchanged, info))
    }
}

fn find(table: Ref<'_, pg_sys::RelationData>, index: Oid, keys: &[pg_sys::ScanKeyData]) -> Option<u64> {
    let (columns, indexes) = (pg::columns(table.rd_id()), pg::indexes(table.rd_id()));
    let numbers = &indexes.iter().find(|known| known.oid == index)?.columns;
    let value = |(key, &number): (&pg_sys::ScanKeyData, &i16)| {
        // SAFETY: the executor has taken the value from this column of the new row.
        let datum = || unsafe { Datum::new(key.sk_argument, columns[number as usize - 1].atttypid) };
        (key.sk_flags & pg_sys::SK_ISNULL as i32 == 0).then(datum)
    };
    pg::with_active_snapshot(|local| {
        pg::in_temporary_memory(|memory| {
            let values: Vec<_> = keys.iter().zip(numbers).map(value).collect();
            with_target(table, local.curcid(), |target| target.find(index, &values, memory, local))
        })
    })
}

/// ON CONFLICT asks once. No plan scans an encrypted table's index.
unsafe extern "C-unwind" fn next_row(scan: IndexScanDesc, direction: pg_sys::ScanDirection::Type) -> bool {
    // SAFETY: this is the callback's argument, with `numberOfKeys` keys. This frame has nothing to drop.
    unsafe {
        let index = (*scan).indexRelation;
        if !Ref::nullable((*scan).heapRelation).is_some_and(is_own) {
            return give_back(index).amgettuple.is_some_and(|next| next(scan, direction));
        }
        let keys = std::slice::from_raw_parts((*scan).keyData, (*scan).numberOfKeys as usize);
        let found = pgrx_extern_c_guard(|| find(Ref::new((*scan).heapRelation), (*index).rd_id, keys));
        // Its writer has ended, so there is nobody to wait for.
        ((*(*scan).xs_snapshot).xmin, (*(*scan).xs_snapshot).xmax) = Default::default();
        ((*scan).xs_heaptid, (*scan).xs_recheck) = (pg::row_pointer(found.unwrap_or(0)), false);
        found.is_some()
    }
}
