//! What a table's indexes and foreign keys say of its columns.

use super::List;
use pgrx::PgRelation;
use pgrx::pg_sys::{self, AttrNumber, Oid};

#[derive(Clone, PartialEq)]
pub struct Index {
    pub oid: Oid,
    /// Without those that are only included. 0 stands for an expression.
    pub columns: Vec<AttrNumber>,
    pub collations: Vec<Oid>,
    /// Whether it is unique, or an exclusion constraint's.
    pub is_key: bool,
    /// Whether it is partial, or an exclusion constraint's.
    pub is_special: bool,
    pub is_deferrable: bool,
    pub has_equal_nulls: bool,
}

/// Calls `visit` with each of a table's indexes. The caller holds a lock on the table.
pub fn each_index<T>(relation: Oid, visit: impl Fn(&PgRelation) -> T) -> Vec<T> {
    // SAFETY: opening pins an entry of the cache. The list is a copy that holds `length` OIDs, or is NULL.
    unsafe {
        let list = pg_sys::RelationGetIndexList(PgRelation::open(relation).as_ptr());
        let oids =
            (0..list.as_ref().map_or(0, |list| list.length as usize)).map(|at| (*(*list).elements.add(at)).oid_value);
        oids.map(|index| visit(&PgRelation::open(index))).collect()
    }
}

pub fn indexes(relation: Oid) -> Vec<Index> {
    // SAFETY: an open index has its row of `pg_index`, and a column and a collation for each of its keys.
    each_index(relation, |index| unsafe {
        let (form, width) = (index.rd_index, (*index.rd_index).indnkeyatts as usize);
        let columns = (&raw const (*form).indkey.values).cast::<AttrNumber>();
        Index {
            oid: index.oid(),
            columns: std::slice::from_raw_parts(columns, width).to_vec(),
            collations: std::slice::from_raw_parts(index.rd_indcollation, width).to_vec(),
            is_key: (*form).indisunique || (*form).indisexclusion,
            is_special: (*form).indisexclusion || !pg_sys::RelationGetIndexPredicate(index.as_ptr()).is_null(),
            is_deferrable: !(*form).indimmediate,
            has_equal_nulls: (*form).indnullsnotdistinct,
        }
    })
}

/// `None` unless `index` is one.
pub fn table_of_index(index: Oid) -> Option<Oid> {
    // SAFETY: the look-up takes any OID.
    super::valid(unsafe { pg_sys::IndexGetRelation(index, true) })
}

/// The columns that are in one of a table's foreign keys.
pub fn referring_columns(relation: Oid) -> Vec<AttrNumber> {
    // SAFETY: opening pins the cache's entry, and nothing can invalidate its list while that is copied.
    unsafe {
        let opened = PgRelation::open(relation);
        let keys = List::<pg_sys::ForeignKeyCacheInfo>::new(pg_sys::RelationGetFKeyList(opened.as_ptr()));
        keys.iter()
            .map(|key| key.as_ptr().read())
            .flat_map(|key| key.conkey.into_iter().take(key.nkeys as usize))
            .collect()
    }
}
