//! Makes ordinary DDL act on encrypted tables, and refuses what would silently do something else.

mod alter;
mod checks;
mod create;
mod import;
mod timescale;

pub use create::is_as_new;
pub use import::import_schema;
pub use timescale::{ANSWERED, guard_hypertable_calls};

use crate::pg::{self, Memory, Name, Node, Ref};
use crate::remote::{Remote, is_encrypted};
use crate::transaction::{self, Change};
use crate::{origin, shape};
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{CopyStmt, DropStmt, ObjectType, Oid, PlannedStmt};
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use std::ffi::c_char;
use std::sync::OnceLock;

static PREVIOUS: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();

/// Runs statements in place of the user's. A function that takes a runner says whether it has dealt with
/// the user's statement.
#[derive(Clone, Copy)]
struct Runner<'a> {
    /// Where to make the statements.
    memory: Memory<'a>,
    next: &'a dyn Fn(Node<'_>),
}

impl Runner<'_> {
    fn run(self, statement: Ref<'_, impl pg::Tagged>) {
        (self.next)(statement.node());
    }
}

/// The encrypted table of this name. This takes no lock: the statement does, once it has checked its rights.
fn encrypted_table(name: Name<'_>) -> Option<Oid> {
    name.look_up().filter(|&relation| is_encrypted(relation))
}

/// Where CREATE TABLE encrypts, DROP TABLE drops the data too. DROP FOREIGN TABLE never does.
fn drop_tables<'a>(statement: Ref<'a, DropStmt>, runner: Runner<'a>) -> bool {
    let (mut encrypted, mut others, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for name in statement.objects().iter() {
        let table = encrypted_table(Name::of_parts(runner.memory, &name.name_parts()));
        let Some(relation) = table.filter(|&relation| create::guards(relation)) else {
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
            runner.run(statement.of_relations(runner.memory, kind, names));
        }
    }
    changes.into_iter().for_each(transaction::record);
    true
}

/// PostgreSQL copies from a foreign table only through a query.
fn copy_out<'a>(statement: Ref<'a, CopyStmt>, relation: Oid, memory: Memory<'a>) -> Node<'a> {
    let mut columns: Vec<_> = statement.attlist().iter().map(|name| quote_identifier(name.sval())).collect();
    if columns.is_empty() {
        let _lock = pg::open(relation);
        // COPY FROM would not take generated columns back.
        let given = pg::columns(relation).into_iter().filter(|column| !column.is_dropped() && column.attgenerated == 0);
        columns.extend(given.map(|column| quote_identifier(column.name())));
    }
    statement.of_query(memory, &format!("SELECT {} FROM {}", columns.join(", "), pg::qualified_name(relation))).node()
}

/// Gives the statement that is still to be run.
fn translate<'a>(statement: Node<'a>, runner: Runner<'a>) -> Option<Node<'a>> {
    if !matters(statement) {
        return Some(statement);
    }
    alter::refuse_changed_type(statement);
    let is_done = if let Some(create) = statement.cast() {
        create::table(create, runner)
    } else if let Some(create) = statement.cast() {
        create::foreign_table(create, runner)
    } else if let Some(drop) = statement.cast::<DropStmt>() {
        drop.removeType() == ObjectType::OBJECT_TABLE && drop_tables(drop, runner)
    } else if let Some(alter) = statement.cast() {
        alter::table(alter, runner)
    } else if let Some(comment) = statement.cast() {
        alter::comment(comment, runner)
    } else if let Some(copy) = statement.cast::<CopyStmt>().filter(|copy| !copy.is_from()) {
        let relation = copy.relation().and_then(encrypted_table);
        return Some(relation.map_or(statement, |relation| copy_out(copy, relation, runner.memory)));
    } else {
        alter::refuse_renamed_column(statement);
        create::refuse_table_as(statement);
        false
    };
    (!is_done).then_some(statement)
}

fn matters(statement: Node<'_>) -> bool {
    use pg_sys::NodeTag::*;
    // Any other statement may come in a failed transaction, where the catalogs cannot be read.
    let kinds = [
        T_CreateStmt,
        T_CreateForeignTableStmt,
        T_CreateTableAsStmt,
        T_ExplainStmt,
        T_DropStmt,
        T_AlterTableStmt,
        T_AlterEnumStmt,
        T_AlterDomainStmt,
        T_RenameStmt,
        T_CommentStmt,
        T_CopyStmt,
    ];
    kinds.contains(&statement.type_())
        && !pg::is_binary_upgrade()
        && pg::extension(c"timecrypt_fdw").is_some_and(|extension| pg::extension_in_creation() != Some(extension))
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
    let next = PREVIOUS.get().copied().flatten().unwrap_or(standard_ProcessUtility);
    // SAFETY: the statement and the portal's memory outlast the hook, even if the statement commits.
    let (original, memory) = unsafe { (Node::new((*planned).utilityStmt), Memory::current()) };
    // SAFETY: the hook's arguments are passed on, with the user's statement or another that is valid.
    let run = |statement: Node<'_>| unsafe {
        let mut replaced = PlannedStmt { utilityStmt: statement.as_ptr(), ..*planned };
        let planned = if statement.as_ptr() == original.as_ptr() { planned } else { &raw mut replaced };
        next(planned, source, is_read_only, context, parameters, environment, destination, completion);
    };
    // SAFETY: `run` has nothing to drop.
    let guarded = |statement: Node<'_>| unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| run(statement)) };
    let runner = Runner { memory, next: &guarded };
    // SAFETY: this frame has nothing to drop when an error is thrown. The statement is the one above.
    let left = unsafe { pgrx_extern_c_guard(|| translate(Node::new(original.as_ptr()), runner)) };
    if let Some(statement) = left {
        run(statement);
    }
}

/// Call once, while the library is preloaded.
pub fn install_hooks() {
    // SAFETY: only this thread uses the variable.
    PREVIOUS.get_or_init(|| unsafe { (&raw mut pg_sys::ProcessUtility_hook).replace(Some(process_utility)) });
    timescale::install_hook();
}
