//! What differs between the major versions of PostgreSQL.

use super::{Ref, c_string};
use pgrx::pg_sys::{self, AlterTableType, EState, FormData_pg_attribute, Oid, PathKey, RelOptInfo, ResultRelInfo};

#[cfg(feature = "pg15")]
super::node::fields! {
    ResultRelInfo { ri_RootResultRelInfo: Option<Self>, ri_RangeTableIndex: u32 }
    EState { es_range_table: super::List<'a, pg_sys::RangeTblEntry> }
    RangeTblEntry { checkAsUser: Oid }
}

impl<'a> Ref<'a, ResultRelInfo> {
    /// The user whose mapping counts for a write: through a view, its owner.
    pub fn acting_user(self, estate: Ref<'a, EState>) -> Oid {
        #[cfg(feature = "pg15")]
        {
            let index = self.ri_RootResultRelInfo().unwrap_or(self).ri_RangeTableIndex() as usize;
            let entry = index.checked_sub(1).and_then(|index| estate.es_range_table().get(index));
            entry.and_then(|entry| super::valid(entry.checkAsUser())).unwrap_or_else(super::current_user)
        }
        #[cfg(not(feature = "pg15"))]
        // SAFETY: both structs are valid.
        unsafe {
            pg_sys::ExecGetResultRelCheckAsUser(self.as_ptr(), estate.as_ptr())
        }
    }
}

/// A type and its modifier. The type is invalid if this database has none of that name.
pub fn parse_type(name: &str) -> (Oid, i32) {
    #[cfg(feature = "pg15")]
    let if_missing = true;
    #[cfg(not(feature = "pg15"))]
    let mut saved = pg_sys::ErrorSaveContext { type_: pg_sys::NodeTag::T_ErrorSaveContext, ..Default::default() };
    #[cfg(not(feature = "pg15"))]
    let if_missing = (&raw mut saved).cast();
    let (name, mut oid, mut modifier) = (c_string(name), Oid::INVALID, -1);
    // SAFETY: the parser writes to the variables that it is given, or raises an error.
    unsafe { pg_sys::parseTypeString(name.as_ptr(), &mut oid, &mut modifier, if_missing) };
    (oid, modifier)
}

impl Ref<'_, PathKey> {
    pub fn is_ascending(self) -> bool {
        // SAFETY: the key is valid.
        let key = unsafe { self.as_ptr().read() };
        cfg_select! {
            feature = "pg18" => key.pk_cmptype == pg_sys::CompareType::COMPARE_LT,
            _ => key.pk_strategy == pg_sys::BTLessStrategyNumber as i32,
        }
    }
}

/// `ALTER COLUMN … SET EXPRESSION`.
pub const SET_EXPRESSION: Option<AlterTableType::Type> = cfg_select! {
    any(feature = "pg15", feature = "pg16") => None,
    _ => Some(AlterTableType::AT_SetExpression),
};

/// Whether `transaction_timeout` has passed, which sets none of the older flags.
pub(super) fn is_transaction_overdue() -> bool {
    cfg_select! {
        any(feature = "pg15", feature = "pg16") => false,
        _ => {
            // SAFETY: a plain flag that a signal handler sets.
            unsafe { (&raw const pg_sys::TransactionTimeoutPending).read_volatile() != 0 }
        }
    }
}

/// Whether the planner puts a column's expression in its place, as it can from version 18.
pub fn is_virtual(column: &FormData_pg_attribute) -> bool {
    column.attgenerated as u8 == b'v'
}

/// The first of a descriptor's attributes. From version 18, their compact forms come before them.
///
/// # Safety
/// The descriptor must be valid.
#[inline]
pub(super) unsafe fn attributes(descriptor: pg_sys::TupleDesc) -> *const FormData_pg_attribute {
    // SAFETY: the caller's promise. The arrays are within the descriptor's allocation.
    unsafe {
        cfg_select! {
            feature = "pg18" => {
                let compact = (&raw const (*descriptor).compact_attrs).cast::<pg_sys::CompactAttribute>();
                compact.add((*descriptor).natts as usize).cast()
            }
            _ => (&raw const (*descriptor).attrs).cast(),
        }
    }
}

impl Ref<'_, RelOptInfo> {
    /// Keeps the planner from relying on a table's `NOT NULL`s, as it does from version 17.
    pub fn forget_not_null(self) {
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        // SAFETY: the struct is valid, and NULL is the empty set.
        unsafe {
            (*self.as_ptr()).notnullattnums = std::ptr::null_mut();
        }
    }
}

cfg_select! {
    feature = "pg15" => {
        pub type Storage = pg_sys::RelFileNode;
        /// Which indexes are to get an updated row. Zero says none.
        pub type Updated = bool;
    }
    _ => {
        pub type Storage = pg_sys::RelFileLocator;
        /// Which indexes are to get an updated row. Zero says none.
        pub type Updated = pg_sys::TU_UpdateIndexes::Type;
    }
}

type NewStorage = unsafe extern "C-unwind" fn(
    pg_sys::Relation,
    *const Storage,
    std::ffi::c_char,
    *mut pg_sys::TransactionId,
    *mut pg_sys::MultiXactId,
);

/// Has an access method give ANALYZE and bitmaps no blocks, and call `new_storage`. Gives the callback that this replaces.
pub fn fill_routine(routine: &mut pg_sys::TableAmRoutine, new_storage: NewStorage) -> Option<NewStorage> {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    extern "C-unwind" fn no_block(
        _: pg_sys::TableScanDesc,
        _: pg_sys::BlockNumber,
        _: pg_sys::BufferAccessStrategy,
    ) -> bool {
        false
    }
    #[cfg(not(any(feature = "pg15", feature = "pg16")))]
    extern "C-unwind" fn no_block(_: pg_sys::TableScanDesc, _: *mut pg_sys::ReadStream) -> bool {
        false
    }
    routine.scan_analyze_next_block = Some(no_block);
    routine.scan_bitmap_next_tuple = None;
    #[cfg(not(feature = "pg18"))]
    routine.scan_bitmap_next_block.take();
    cfg_select! {
        feature = "pg15" => routine.relation_set_new_filenode.replace(new_storage),
        _ => routine.relation_set_new_filelocator.replace(new_storage),
    }
}

/// From version 17, a slot says itself whether its row is this transaction's.
pub(super) fn with_own_rows(operations: pg_sys::TupleTableSlotOps) -> pg_sys::TupleTableSlotOps {
    cfg_select! {
        any(feature = "pg15", feature = "pg16") => operations,
        _ => {
            extern "C-unwind" fn always(_: *mut pg_sys::TupleTableSlot) -> bool {
                true
            }
            pg_sys::TupleTableSlotOps { is_current_xact_tuple: Some(always), ..operations }
        }
    }
}

impl Ref<'_, pg_sys::RangeTblEntry> {
    /// The view that this subquery was.
    pub fn view(self) -> Option<Oid> {
        let query = self.subquery()?;
        // Version 15 keeps the view as the subquery's first entry.
        let first = query.rtable().get(0).filter(|first| first.rtekind() == pg_sys::RTEKind::RTE_RELATION);
        let entry = if cfg!(feature = "pg15") { first? } else { self };
        Some(entry.relid()).filter(|_| entry.relkind() as u8 == pg_sys::RELKIND_VIEW)
    }
}

impl<'a> Ref<'a, pg_sys::Query> {
    /// One of its targets in terms of its tables. From version 18, a target only refers to what is grouped by.
    pub fn ungrouped(self, target: super::Node<'a>) -> super::Node<'a> {
        #[cfg(feature = "pg18")]
        // SAFETY: both nodes are valid, the planner's state may be NULL, and the result is in the current memory.
        let target =
            unsafe { Ref::new(pg_sys::flatten_group_exprs(std::ptr::null_mut(), self.as_ptr(), target.as_ptr())) };
        target
    }
}
