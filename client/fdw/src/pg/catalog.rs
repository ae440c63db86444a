//! Look-ups in the catalogs. Each takes any OID, and gives a copy or raises PostgreSQL's error.

use super::{List, c_string, major, text};
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, AttrNumber, FormData_pg_attribute, Oid};
use pgrx::{FromDatum, PgRelation};
use std::ffi::CStr;
use std::ptr::null_mut;

// pgrx has no bindings for these.
unsafe extern "C-unwind" {
    fn find_all_inheritors(parent: Oid, lock: i32, parents: *mut *mut pg_sys::List) -> *mut pg_sys::List;
    fn SetMatViewPopulatedState(view: pg_sys::Relation, is_populated: bool);
}

/// The names and values of an object's options.
pub type Options = Vec<(String, String)>;

pub fn option<'a>(options: &'a [(String, String)], name: &str) -> Option<&'a str> {
    options.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

/// Wraps look-ups that take and give only OIDs and numbers.
macro_rules! plain_look_ups {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $function:ident;)*) => { $(
        $(#[$doc])*
        pub fn $name($($argument: $type),*) -> $result {
            // SAFETY: the look-up follows no pointer, and answers or raises an error for any OID.
            unsafe { pg_sys::$function($($argument),*) }
        }
    )* };
}

plain_look_ups! {
    fn base_type(oid: Oid) -> Oid = getBaseType;
    /// Invalid if the operator has none.
    fn commutator(operator: Oid) -> Oid = get_commutator;
    /// Invalid unless the type is an array.
    fn element_type(oid: Oid) -> Oid = get_base_element_type;
    fn has_privileges_of(member: Oid, role: Oid) -> bool = has_privs_of_role;
    fn is_deterministic(collation: Oid) -> bool = get_collation_isdeterministic;
    fn is_enum(oid: Oid) -> bool = type_is_enum;
    fn is_leakproof(function: Oid) -> bool = get_func_leakproof;
    fn is_multirange(oid: Oid) -> bool = type_is_multirange;
    fn is_range(oid: Oid) -> bool = type_is_range;
    fn is_row_type(oid: Oid) -> bool = type_is_rowtype;
    fn operator_function(operator: Oid) -> Oid = get_opcode;
    fn result_type(function: Oid) -> Oid = get_func_rettype;
    fn row_type(relation: Oid) -> Oid = get_rel_type_id;
    fn schema_of(relation: Oid) -> Oid = get_rel_namespace;
    /// 0 if the operator is not in the family.
    fn strategy(operator: Oid, family: Oid) -> i32 = get_op_opfamily_strategy;
    /// Invalid if the family has none.
    fn support_function(family: Oid, left: Oid, right: Oid, number: i16) -> Oid = get_opfamily_proc;
}

pub fn is_built_in(object: Oid) -> bool {
    (1..pg_sys::FirstGenbkiObjectId).contains(&object.to_u32())
}

pub fn is_number_type(oid: Oid) -> bool {
    // SAFETY: the look-up takes any OID.
    unsafe { pg_sys::TypeCategory(oid) as u8 == pg_sys::TYPCATEGORY_NUMERIC }
}

pub fn is_pseudo_type(oid: Oid) -> bool {
    // SAFETY: the look-up takes any OID.
    unsafe { pg_sys::get_typtype(oid) as u8 == pg_sys::TYPTYPE_PSEUDO }
}

/// For a domain, that of its base.
pub fn type_name(oid: Oid, mut modifier: i32) -> String {
    // SAFETY: the first look-up writes to the variable that it is given. The second gives a string or raises an error.
    unsafe {
        let base = pg_sys::getBaseTypeAndTypmod(oid, &mut modifier);
        text(pg_sys::format_type_with_typemod(base, modifier))
    }
}

/// Empty if there is no such operator.
pub fn operator_name(operator: Oid) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::get_opname(operator)) }
}

/// Empty if there is no such function.
pub fn function_name(function: Oid) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::get_func_name(function)) }
}

/// The name of a function, if it belongs to the extension called `name`.
pub fn function_of(name: &CStr, function: Oid) -> Option<String> {
    let extension = extension(name)?;
    // SAFETY: the look-up takes any OID.
    let owner = unsafe { pg_sys::getExtensionOfObject(pg_sys::ProcedureRelationId, function) };
    (owner == extension).then(|| function_name(function))
}

/// The name of a function of PostgreSQL itself or of TimescaleDB. A user's function has none here,
/// whatever it is called.
pub fn known_function(function: Oid) -> Option<String> {
    if is_built_in(function) { Some(function_name(function)) } else { function_of(c"timescaledb", function) }
}

/// `None` for the invalid OID.
pub fn valid(oid: Oid) -> Option<Oid> {
    (oid != Oid::INVALID).then_some(oid)
}

pub fn extension(name: &CStr) -> Option<Oid> {
    // SAFETY: the name ends in a NUL.
    valid(unsafe { pg_sys::get_extension_oid(name.as_ptr(), true) })
}

/// Read without SPI, since a commit has no snapshot to run a query in.
pub fn extension_version(extension: Oid) -> Option<String> {
    // SAFETY: the row is a copy, and its column `extversion` is text.
    unsafe {
        let catalog = pg_sys::table_open(pg_sys::ExtensionRelationId, pg_sys::AccessShareLock as i32);
        let row = pg_sys::get_catalog_object_by_oid(catalog, pg_sys::Anum_pg_extension_oid as i16, extension);
        let (column, mut is_null) = (pg_sys::Anum_pg_extension_extversion as i32, false);
        let datum = (!row.is_null()).then(|| pg_sys::heap_getattr(row, column, (*catalog).rd_att, &mut is_null));
        pg_sys::table_close(catalog, pg_sys::AccessShareLock as i32);
        String::from_datum(datum?, is_null)
    }
}

/// The databases that take connections, but for templates.
pub fn databases() -> Vec<Oid> {
    let catalog = open(pg_sys::DatabaseRelationId);
    // SAFETY: the catalog is open, and the scan has no keys.
    let scan = unsafe { pg_sys::systable_beginscan(catalog.as_ptr(), Oid::INVALID, false, null_mut(), 0, null_mut()) };
    // SAFETY: a row is one of `pg_database`, and is read before the next is fetched.
    let next = || unsafe {
        let row =
            &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(pg_sys::systable_getnext(scan).as_mut()?);
        // A limit of -2 marks a database that is half dropped.
        Some((row.datallowconn && !row.datistemplate && row.datconnlimit != -2).then_some(row.oid))
    };
    let databases = std::iter::from_fn(next).flatten().collect();
    // SAFETY: the scan is not used again.
    unsafe { pg_sys::systable_endscan(scan) };
    databases
}

/// Holds an ACCESS SHARE lock until the result is dropped.
pub fn open(relation: Oid) -> PgRelation {
    // SAFETY: this takes the lock, or raises an error.
    unsafe { PgRelation::with_lock(relation, pg_sys::AccessShareLock as _) }
}

/// Keeps others from changing a relation's definition until the transaction ends.
pub fn lock_definition(relation: Oid) {
    // SAFETY: this takes the lock, or raises an error.
    unsafe { pg_sys::LockRelationOid(relation, pg_sys::ShareUpdateExclusiveLock as _) }
}

/// A relation's columns, with the dropped ones. They stay true only while the transaction has a lock on it.
pub fn columns(relation: Oid) -> Vec<FormData_pg_attribute> {
    // SAFETY: opening pins the cache's entry, and nothing can invalidate that while its columns are copied.
    unsafe {
        let opened = PgRelation::open(relation);
        std::slice::from_raw_parts(major::attributes(opened.rd_att), (*opened.rd_att).natts as usize).to_vec()
    }
}

/// Whether a trigger of a table needs the rows that a DELETE takes.
pub fn has_delete_triggers(relation: Oid) -> bool {
    // SAFETY: opening pins the cache's entry, of which this reads some flags.
    let triggers = unsafe { PgRelation::open(relation).trigdesc.as_ref().copied() };
    triggers.is_some_and(|of| {
        of.trig_delete_before_row
            || of.trig_delete_after_row
            || of.trig_delete_old_table
            || of.trig_delete_before_statement
    })
}

/// Whether the current user has the rights of a relation's owner.
pub fn owns(relation: Oid) -> bool {
    class(relation).is_some_and(|class| has_privileges_of(super::current_user(), class.relowner))
}

/// Whether policies hide rows of a table from the current user.
pub fn has_row_security(relation: Oid) -> bool {
    // SAFETY: the check takes any OIDs.
    unsafe {
        pg_sys::check_enable_rls(relation, Oid::INVALID, true) == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
    }
}

pub fn may_select(user: Oid, relation: Oid) -> bool {
    // SAFETY: the check takes any OIDs.
    unsafe { pg_sys::pg_class_aclcheck(relation, user, pg_sys::ACL_SELECT as _) == pg_sys::AclResult::ACLCHECK_OK }
}

/// Empty if there is no such relation.
pub fn relation_name(relation: Oid) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::get_rel_name(relation)) }
}

/// A relation's schema and name, quoted for SQL.
pub fn qualified_name(relation: Oid) -> String {
    pgrx::spi::quote_qualified_identifier(schema_name(schema_of(relation)), relation_name(relation))
}

pub fn relation_named(schema: Oid, name: &str) -> Option<Oid> {
    let name = c_string(name);
    // SAFETY: the name ends in a NUL.
    valid(unsafe { pg_sys::get_relname_relid(name.as_ptr(), schema) })
}

pub fn column_name(relation: Oid, column: AttrNumber) -> String {
    // SAFETY: the look-up gives a string or raises an error.
    unsafe { text(pg_sys::get_attname(relation, column, false)) }
}

/// Empty if the column has no comment.
pub fn column_comment(relation: Oid, column: AttrNumber) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::GetComment(relation, pg_sys::RelationRelationId, column.into())) }
}

/// `None` if there is no such relation.
pub fn class(relation: Oid) -> Option<pg_sys::FormData_pg_class> {
    // SAFETY: the cache gives a row of `pg_class` or NULL, whose fixed part is copied before it is released.
    unsafe {
        let row = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::RELOID as i32, relation.into()).as_mut()?;
        let mut class = pg_sys::FormData_pg_class::default();
        let fixed = std::mem::offset_of!(pg_sys::FormData_pg_class, relminmxid) + size_of::<pg_sys::TransactionId>();
        (&raw mut class).cast::<u8>().copy_from(pg_sys::heap_tuple_get_struct::<u8>(row), fixed);
        pg_sys::ReleaseSysCache(row);
        Some(class)
    }
}

pub fn access_method(name: &CStr) -> Option<Oid> {
    // SAFETY: the name ends in a NUL.
    valid(unsafe { pg_sys::get_table_am_oid(name.as_ptr(), true) })
}

/// The relation, and its children and partitions at any depth. This takes no lock.
pub fn family(relation: Oid) -> Vec<Oid> {
    // SAFETY: the result is a list of OIDs with `length` cells, and has at least the relation.
    unsafe {
        let list = pg_guard_ffi_boundary(|| find_all_inheritors(relation, pg_sys::NoLock as i32, null_mut()));
        (0..(*list).length as usize).map(|at| (*(*list).elements.add(at)).oid_value).collect()
    }
}

/// Keeps all others from a relation until the transaction ends. False if that would wait and must not.
pub fn lock_exclusively(relation: Oid, may_wait: bool) -> bool {
    let mode = pg_sys::AccessExclusiveLock as i32;
    // SAFETY: these take the lock, or raise an error.
    unsafe {
        may_wait.then(|| pg_sys::LockRelationOid(relation, mode)).is_some()
            || pg_sys::ConditionalLockRelationOid(relation, mode)
    }
}

fn address_of(relation: Oid) -> pg_sys::ObjectAddress {
    pg_sys::ObjectAddress { classId: pg_sys::RelationRelationId, objectId: relation, objectSubId: 0 }
}

/// A relation's security label. Empty if it has none.
pub fn label(relation: Oid, provider: &CStr) -> String {
    // SAFETY: the name ends in a NUL. The look-up gives a string or NULL.
    unsafe { text(pg_sys::GetSecurityLabel(&address_of(relation), provider.as_ptr())) }
}

pub fn set_label(relation: Oid, provider: &CStr, label: Option<&str>) {
    let label = label.map(c_string);
    let label = label.as_ref().map_or(std::ptr::null(), |label| label.as_ptr());
    // SAFETY: both strings end in a NUL, and the label may be NULL.
    unsafe { pg_sys::SetSecurityLabel(&address_of(relation), provider.as_ptr(), label) };
}

/// Has a relation depend on this server and no other.
pub fn depend_on_server(relation: Oid, server: Option<Oid>) {
    let (class, kind) = (pg_sys::ForeignServerRelationId, pg_sys::DependencyType::DEPENDENCY_NORMAL);
    // SAFETY: both only change rows of `pg_depend`, and keep no pointer.
    unsafe {
        pg_sys::deleteDependencyRecordsForClass(pg_sys::RelationRelationId, relation, class, kind as _);
        if let Some(server) = server {
            let server = pg_sys::ObjectAddress { classId: class, objectId: server, objectSubId: 0 };
            pg_sys::recordDependencyOn(&address_of(relation), &server, kind);
        }
    }
}

/// Calls `work` with the value that a column which was added with a default has in older rows, unless that is NULL.
pub fn with_missing_value<'a, T>(
    relation: Oid,
    column: AttrNumber,
    _: super::Memory<'a>,
    work: impl FnOnce(super::Datum<'a>) -> T,
) -> Option<T> {
    let (opened, mut is_null) = (open(relation), true);
    let oid = columns(relation)[column as usize - 1].atttypid;
    // SAFETY: the relation has the column. The value is of its type, and lasts while the relation is open and unchanged.
    let datum = unsafe { super::Datum::new(pg_sys::getmissingattr(opened.rd_att, column.into(), &mut is_null), oid) };
    (!is_null).then(|| work(datum))
}

/// Sets a table's number of rows, and leaves its columns only these numbers of distinct values.
pub fn set_statistics(relation: Oid, rows: f32, distinct: &[(AttrNumber, f32)]) {
    let lock = pg_sys::RowExclusiveLock as i32;
    // SAFETY: each row is a copy with the columns of its catalog, which is open until it has been stored.
    unsafe {
        let classes = pg_sys::table_open(pg_sys::RelationRelationId, lock);
        let key = pg_sys::Datum::from(relation);
        let row =
            pg_sys::SearchSysCacheCopy(pg_sys::SysCacheIdentifier::RELOID as i32, key, 0.into(), 0.into(), 0.into());
        if let Some(row) = row.as_mut() {
            (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(row)).reltuples = rows;
            pg_sys::CatalogTupleUpdate(classes, &raw mut row.t_self, row);
        }
        pg_sys::table_close(classes, lock);

        pg_sys::RemoveStatistics(relation, 0);
        let statistics = pg_sys::table_open(pg_sys::StatisticRelationId, lock);
        for &(column, count) in distinct {
            // The slots' arrays are NULL, and all else is zero.
            let mut values = [pg_sys::Datum::null(); pg_sys::Natts_pg_statistic as usize];
            let mut nulls: [bool; pg_sys::Natts_pg_statistic as usize] =
                std::array::from_fn(|at| at + 1 >= pg_sys::Anum_pg_statistic_stanumbers1 as usize);
            (values[0], values[1]) = (key, column.into());
            values[pg_sys::Anum_pg_statistic_stadistinct as usize - 1] = count.to_bits().into();
            let row = pg_sys::heap_form_tuple((*statistics).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
            pg_sys::CatalogTupleInsert(statistics, row);
        }
        pg_sys::table_close(statistics, lock);
    }
}

pub fn mark_populated(relation: Oid) {
    let opened = open(relation);
    let view = opened.as_ptr();
    // SAFETY: the relation is open.
    unsafe { pg_guard_ffi_boundary(|| SetMatViewPopulatedState(view, true)) };
}

/// Empty if there is no such schema.
pub fn schema_name(schema: Oid) -> String {
    // SAFETY: the look-up gives a string or NULL.
    unsafe { text(pg_sys::get_namespace_name(schema)) }
}

pub fn server_named(name: &str) -> Option<Oid> {
    let name = c_string(name);
    // SAFETY: the name ends in a NUL.
    valid(unsafe { pg_sys::get_foreign_server_oid(name.as_ptr(), true) })
}

pub fn server_options(server: Oid) -> Options {
    // SAFETY: the look-up gives a valid struct or raises an error.
    unsafe { List::new((*pg_sys::GetForeignServer(server)).options) }.to_options()
}

pub fn mapping_options(user: Oid, server: Oid) -> Options {
    // SAFETY: the look-up gives a valid struct or raises an error.
    unsafe { List::new((*pg_sys::GetUserMapping(user, server)).options) }.to_options()
}

pub fn wrapper_name(server: Oid) -> String {
    // SAFETY: each look-up gives a valid struct or raises an error.
    unsafe { text((*pg_sys::GetForeignDataWrapper((*pg_sys::GetForeignServer(server)).fdwid)).fdwname) }
}
