//! The slots of an access method that has no tuples, and row numbers as `ctid`s.

use super::{Memory, Row, Tuple, in_temporary_memory};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, ItemPointerData, Oid, TupleTableSlot, TupleTableSlotOps};
use std::marker::PhantomData;
use std::sync::OnceLock;

/// The bit of a row's number that says it was locked before it was replaced, as an upsert does.
pub const WAS_LOCKED: u64 = 1 << 45;

/// The `ctid` of the row with this number.
#[inline]
pub fn row_pointer(number: u64) -> ItemPointerData {
    let ip_blkid = pg_sys::BlockIdData { bi_hi: (number >> 31) as u16, bi_lo: (number >> 15) as u16 };
    ItemPointerData { ip_blkid, ip_posid: (number & 0x7fff) as u16 + 1 }
}

pub fn row_number(pointer: ItemPointerData) -> u64 {
    let (high, low) = (u64::from(pointer.ip_blkid.bi_hi), u64::from(pointer.ip_blkid.bi_lo));
    high << 31 | low << 15 | u64::from(pointer.ip_posid.saturating_sub(1))
}

/// Such a slot has a row only on its way into a table or out of it, so the row counts as this transaction's.
/// `RETURNING xmax = 0` tells whether an upsert has inserted.
#[pg_guard]
unsafe extern "C-unwind" fn system_column(slot: *mut TupleTableSlot, column: i32, is_null: *mut bool) -> pg_sys::Datum {
    // SAFETY: PostgreSQL passes a slot, and a variable to write to.
    let was_locked = unsafe {
        *is_null = false;
        row_number((*slot).tts_tid) & WAS_LOCKED != 0
    };
    let is_own = column == pg_sys::MinTransactionIdAttributeNumber
        || (column == pg_sys::MaxTransactionIdAttributeNumber && was_locked);
    if is_own { super::transaction_id().into_inner() } else { 0 }.into()
}

/// Those of a virtual slot, with system columns.
pub fn slot_operations() -> &'static TupleTableSlotOps {
    static OPERATIONS: OnceLock<TupleTableSlotOps> = OnceLock::new();
    OPERATIONS.get_or_init(|| {
        // SAFETY: reads a constant.
        let operations = TupleTableSlotOps { getsysattr: Some(system_column), ..unsafe { pg_sys::TTSOpsVirtual } };
        super::major::with_own_rows(operations)
    })
}

/// A slot that a callback of an access method is given.
pub struct Slot<'a>(*mut TupleTableSlot, PhantomData<&'a ()>);

impl Slot<'_> {
    /// # Safety
    /// The slot must be valid, and used through nothing else during the handle's lifetime.
    #[inline]
    pub unsafe fn new(slot: *mut TupleTableSlot) -> Self {
        Self(slot, PhantomData)
    }

    /// Panics if the slot is empty.
    #[inline]
    pub fn tuple(&self) -> Tuple<'_> {
        // SAFETY: the slot is valid and has a row, which only a call through `&mut self` changes.
        unsafe {
            assert!(u32::from((*self.0).tts_flags) & pg_sys::TTS_FLAG_EMPTY == 0, "a slot has no row");
            Tuple::new(self.0)
        }
    }

    pub fn number(&self) -> u64 {
        // SAFETY: the slot is valid.
        row_number(unsafe { (*self.0).tts_tid })
    }

    #[inline]
    pub fn set_place(&mut self, relation: Oid, number: u64) {
        // SAFETY: the slot is valid.
        unsafe { ((*self.0).tts_tableOid, (*self.0).tts_tid) = (relation, row_pointer(number)) };
    }

    pub fn clear(&mut self) {
        // SAFETY: the slot is valid.
        unsafe { pg_sys::ExecClearTuple(self.0) };
    }

    /// Gives it the row that `fill` makes, as a copy of its own.
    pub fn fill(&mut self, fill: impl FnOnce(&mut Row<'_>)) {
        self.clear();
        in_temporary_memory(|memory: Memory<'_>| {
            // SAFETY: the slot is valid, and has copied the row before its memory goes.
            let mut row = unsafe { Row::new(self.0, memory) };
            fill(&mut row);
            row.store();
            // SAFETY: the slot has a row.
            unsafe { pg_sys::ExecMaterializeSlot(self.0) };
        });
    }
}
