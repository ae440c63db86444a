//! Makes ordinary DDL act on encrypted tables, and refuses what would silently do something else.

mod alter;
mod constraints;
mod create;
mod import;
mod parameters;
mod schemas;
mod timescale;

pub use import::import_schema;
pub use timescale::guard_hypertable_calls;

use crate::remote::{Remote, is_encrypted};
use crate::transaction::{self, Change};
use crate::{origin, pg, shape};
use pgrx::PgRelation;
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{Node, ObjectType, Oid, PlannedStmt, RangeVar};
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use std::ffi::c_char;
use std::sync::OnceLock;

static PREVIOUS: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();

/// Runs a statement in place of the user's. A function that takes one says whether it has dealt
/// with the statement.
type Run<'a> = &'a mut dyn FnMut(*mut Node);

/// The encrypted table of this name. It takes no lock: the statement does, once it has checked its rights.
unsafe fn encrypted_table(name: *const RangeVar) -> Option<Oid> {
    let flags = pg_sys::RVROption::RVR_MISSING_OK;
    let relation =
        pg_sys::RangeVarGetRelidExtended(name.as_ref()?, pg_sys::NoLock as i32, flags, None, std::ptr::null_mut());
    is_encrypted(relation).then_some(relation)
}

/// Where CREATE TABLE encrypts, DROP TABLE drops the data too. DROP FOREIGN TABLE never does.
unsafe fn drop_tables(statement: &mut pg_sys::DropStmt, run: Run<'_>) -> bool {
    let (mut encrypted, mut others, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for name in pg::items::<pg_sys::List>(statement.objects) {
        let table = encrypted_table(pg_sys::makeRangeVarFromNameList(name));
        let Some(relation) = table.filter(|&relation| schemas::guards(relation)) else {
            others.push(name);
            continue;
        };
        if !transaction::creates(relation) {
            let remote = Remote::of_table(relation, pg::current_user());
            transaction::check_may_change(&remote);
            origin::check_own(relation, "drop");
            changes.push(Change::Drop(remote, shape::stored_table_name(relation)));
        }
        encrypted.push(name);
    }
    if encrypted.is_empty() {
        return false;
    }
    for (names, kind) in [(encrypted, ObjectType::OBJECT_FOREIGN_TABLE), (others, ObjectType::OBJECT_TABLE)] {
        if !names.is_empty() {
            let part = pg::copy(statement);
            ((*part).objects, (*part).removeType) = (pg::list(names), kind);
            run(part.cast());
        }
    }
    changes.into_iter().for_each(transaction::record);
    true
}

/// PostgreSQL copies from a foreign table only through a query.
unsafe fn copy_out(statement: &pg_sys::CopyStmt, relation: Oid) -> *mut Node {
    let named = pg::items::<pg_sys::String>(statement.attlist);
    let mut columns: Vec<_> = named.into_iter().map(|name| quote_identifier(pg::text((*name).sval))).collect();
    if columns.is_empty() {
        // COPY FROM would not take generated columns back.
        let opened = PgRelation::with_lock(relation, pg_sys::AccessShareLock as _);
        let descriptor = opened.tuple_desc();
        let given = descriptor.iter().filter(|column| !column.is_dropped() && column.attgenerated == 0);
        columns.extend(given.map(|column| quote_identifier(column.name())));
    }
    let schema = pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation));
    let table = pg::text(pg_sys::quote_qualified_identifier(schema, pg_sys::get_rel_name(relation)));
    let sql = format!("SELECT {} FROM {table}", columns.join(", "));
    let copy = pg::copy(statement);
    (*copy).query = (*pg::items::<pg_sys::RawStmt>(pg_sys::pg_parse_query(pg::c_text(&sql)))[0]).stmt;
    ((*copy).relation, (*copy).attlist) = (std::ptr::null_mut(), std::ptr::null_mut());
    copy.cast()
}

/// Gives the statement that is still to be run.
unsafe fn translate(statement: *mut Node, run: Run<'_>) -> Option<*mut Node> {
    let is_done = if let Some(create) = pg::node(statement) {
        create::table(create, run)
    } else if let Some(create) = pg::node(statement) {
        create::foreign_table(create, run)
    } else if let Some(drop) =
        pg::node::<pg_sys::DropStmt>(statement).filter(|drop| drop.removeType == ObjectType::OBJECT_TABLE)
    {
        drop_tables(drop, run)
    } else if let Some(alter) = pg::node(statement) {
        alter::table(alter, run)
    } else if let Some(comment) = pg::node(statement) {
        alter::comment(comment, run)
    } else if let Some(copy) = pg::node::<pg_sys::CopyStmt>(statement).filter(|copy| !copy.is_from) {
        return Some(encrypted_table(copy.relation).map_or(statement, |relation| copy_out(copy, relation)));
    } else {
        alter::refuse_renamed_column(statement);
        create::refuse_table_as(statement);
        false
    };
    (!is_done).then_some(statement)
}

unsafe fn matters(statement: *mut Node) -> bool {
    use pg_sys::NodeTag::*;
    // Any other statement may come in a failed transaction, where the catalogs cannot be read.
    let kinds = [
        T_CreateStmt,
        T_CreateForeignTableStmt,
        T_CreateTableAsStmt,
        T_ExplainStmt,
        T_DropStmt,
        T_AlterTableStmt,
        T_RenameStmt,
        T_CommentStmt,
        T_CopyStmt,
    ];
    kinds.contains(&(*statement).type_) && !pg_sys::IsBinaryUpgrade && {
        let extension = pg_sys::get_extension_oid(c"timecrypt_fdw".as_ptr(), true);
        extension != Oid::INVALID && !(pg_sys::creating_extension && pg_sys::CurrentExtensionObject == extension)
    }
}

unsafe extern "C-unwind" {
    fn standard_ProcessUtility(
        planned: *mut PlannedStmt,
        source: *const c_char,
        is_read_only: bool,
        context: pg_sys::ProcessUtilityContext::Type,
        parameters: pg_sys::ParamListInfo,
        environment: *mut pg_sys::QueryEnvironment,
        destination: *mut pg_sys::DestReceiver,
        completion: *mut pg_sys::QueryCompletion,
    );
}

/// Only the translation is guarded, so the errors of all other statements pass through unchanged.
#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn process_utility(
    planned: *mut PlannedStmt,
    source: *const c_char,
    is_read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    destination: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    let (original, next) =
        ((*planned).utilityStmt, PREVIOUS.get().copied().flatten().unwrap_or(standard_ProcessUtility));
    let run = |statement: *mut Node| {
        let mut replaced = PlannedStmt { utilityStmt: statement, ..*planned };
        let planned = if statement == original { planned } else { &raw mut replaced };
        next(planned, source, is_read_only, context, parameters, environment, destination, completion);
    };
    let mut guarded = |statement: *mut Node| pg_sys::ffi::pg_guard_ffi_boundary(|| run(statement));
    let left =
        pgrx_extern_c_guard(|| if matters(original) { translate(original, &mut guarded) } else { Some(original) });
    if let Some(statement) = left {
        run(statement);
    }
}

/// Call once, while the library is preloaded.
pub unsafe fn install_hooks() {
    PREVIOUS.get_or_init(|| pg_sys::ProcessUtility_hook);
    pg_sys::ProcessUtility_hook = Some(process_utility);
    timescale::install_hook();
}
