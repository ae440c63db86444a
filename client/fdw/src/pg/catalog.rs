//! Look-ups in the catalogs. Each takes any OID, and gives a copy or raises PostgreSQL's error.

use super::{List, c_string, major, text};
use pgrx::pg_sys::{self, AttrNumber, FormData_pg_attribute, Oid};
use pgrx::{FromDatum, PgRelation};
use std::ffi::CStr;
use std::ptr::null_mut;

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

pub fn has_triggers(relation: Oid) -> bool {
    // SAFETY: opening pins the cache's entry, of which this reads one field.
    !unsafe { PgRelation::open(relation) }.trigdesc.is_null()
}

pub fn owner(relation: &PgRelation) -> Oid {
    // SAFETY: an open relation has its row of `pg_class`.
    unsafe { (*relation.rd_rel).relowner }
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
    // SAFETY: the look-up gives a string or NULL.
    let schema = unsafe { text(pg_sys::get_namespace_name(schema_of(relation))) };
    pgrx::spi::quote_qualified_identifier(schema, relation_name(relation))
}

pub fn has_relation(schema: Oid, name: &str) -> bool {
    let name = c_string(name);
    // SAFETY: the name ends in a NUL.
    unsafe { pg_sys::get_relname_relid(name.as_ptr(), schema) != Oid::INVALID }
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

pub fn column_options(relation: Oid, column: AttrNumber) -> Options {
    // SAFETY: the look-up gives a list of `DefElem`s or raises an error.
    unsafe { List::new(pg_sys::GetForeignColumnOptions(relation, column)) }.to_options()
}

pub fn is_foreign_table(relation: Oid) -> bool {
    // SAFETY: the look-up takes any OID.
    unsafe { pg_sys::get_rel_relkind(relation) as u8 == pg_sys::RELKIND_FOREIGN_TABLE }
}

pub fn table_server(relation: Oid) -> Oid {
    // SAFETY: the look-up gives a valid struct or raises an error.
    unsafe { (*pg_sys::GetForeignTable(relation)).serverid }
}

pub fn table_options(relation: Oid) -> Options {
    // SAFETY: the look-up gives a valid struct or raises an error.
    unsafe { List::new((*pg_sys::GetForeignTable(relation)).options) }.to_options()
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
