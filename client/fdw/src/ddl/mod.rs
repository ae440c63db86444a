//! Makes ordinary DDL act on encrypted tables, and refuses what would silently do something else.
//!
//! Each statement gets a [`Plan`]: what PostgreSQL is to run in its place, and what is to follow.

mod aggregates;
mod alter;
mod checks;
mod create;
mod drop;
mod encrypt;
mod import;
mod timescale;
mod turn;

pub use encrypt::{encrypt_due, guards};
pub use import::import_schema;
pub use timescale::{ANSWERED, guard_hypertable_calls};

use crate::pg::{self, Memory, Name, Node, Ref};
use crate::{access, label, version};
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{CopyStmt, DeclareCursorStmt, Oid, PlannedStmt, SubTransactionId};
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use std::ffi::c_char;
use std::sync::OnceLock;

static PREVIOUS: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();

type Sequel = Option<Box<dyn FnOnce()>>;

struct Plan<'a> {
    statement: Option<Node<'a>>,
    sequel: Sequel,
}

impl<'a> Plan<'a> {
    fn run(statement: Ref<'a, impl pg::Tagged>) -> Self {
        Self { statement: Some(statement.node()), sequel: None }
    }

    const NOTHING: Self = Self { statement: None, sequel: None };

    fn then(self, sequel: impl FnOnce() + 'static) -> Option<Self> {
        Some(Self { sequel: Some(Box::new(sequel)), ..self })
    }
}

/// The encrypted table of this name. This takes no lock: the statement does, once it has checked its rights.
fn encrypted_table(name: Name<'_>) -> Option<Oid> {
    name.look_up().filter(|&relation| label::is_encrypted(relation))
}

/// The rows are in the store, and restoring them would add them to it again.
fn is_left_out_of_dump(relation: Oid) -> bool {
    let is_left_out = pg::is_dumping() && label::is_encrypted(relation);
    if is_left_out {
        notice!("the rows of encrypted table {} stay in the store, and are not dumped", pg::qualified_name(relation));
    }
    is_left_out
}

/// COPY TO gets the plan of a query.
fn copy<'a>(statement: Ref<'a, CopyStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    if statement.is_from() {
        let first = pg::current_command();
        return Plan::run(statement).then(move || access::end_statements_from(first));
    }
    let relation = encrypted_table(statement.relation()?)?;
    let mut columns: Vec<_> = statement.attlist().iter().map(|name| quote_identifier(name.sval())).collect();
    if columns.is_empty() {
        let _lock = pg::open(relation);
        // COPY FROM would not take generated columns back.
        let given = pg::columns(relation).into_iter().filter(|column| !column.is_dropped() && column.attgenerated == 0);
        columns.extend(given.map(|column| quote_identifier(column.name())));
    }
    let condition = if is_left_out_of_dump(relation) { " WHERE false" } else { "" };
    let query = format!("SELECT {} FROM ONLY {}{condition}", columns.join(", "), pg::qualified_name(relation));
    Some(Plan::run(statement.of_query(memory, &query)))
}

/// With `--inserts`, pg_dump reads through a cursor.
fn cursor<'a>(statement: Ref<'a, DeclareCursorStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let table = statement.query().rtable().get(0).filter(|_| statement.portalname() == "_pg_dump_cursor")?;
    let copy = is_left_out_of_dump(table.relid()).then(|| statement.copy(memory))?;
    copy.query().make_false(memory);
    Some(Plan::run(copy))
}

fn plan<'a>(statement: Node<'a>, is_part: bool, memory: Memory<'a>) -> Option<Plan<'a>> {
    use pg_sys::NodeTag::*;
    // Any other statement may come in a failed transaction, where the catalogs cannot be read.
    let plan: fn(Node<'a>, bool, Memory<'a>) -> Option<Plan<'a>> = match statement.type_() {
        T_CreateStmt => |statement, _, memory| create::table(statement.cast()?, memory),
        T_CreateForeignTableStmt => |statement, _, memory| create::foreign_table(statement.cast()?, memory),
        T_CreateTableAsStmt | T_ExplainStmt => |statement, _, memory| {
            statement
                .cast()
                .and_then(|create| aggregates::create(create, memory))
                .or_else(|| create::table_as(statement, memory))
        },
        T_RefreshMatViewStmt => |statement, _, memory| create::refresh(statement.cast()?, memory),
        T_DropStmt => |statement, _, memory| drop::objects(statement.cast()?, memory),
        T_AlterTableStmt => |statement, is_part, memory| alter::table(statement.cast()?, is_part, memory),
        T_IndexStmt => |statement, _, memory| alter::index(statement.cast()?, memory),
        T_RenameStmt => |statement, _, memory| alter::rename(statement.cast()?, memory),
        T_AlterObjectSchemaStmt => |statement, _, memory| alter::schema(statement.cast()?, memory),
        T_AlterEnumStmt => |statement, _, _| alter::labels(statement.cast()?),
        T_CommentStmt => |statement, _, memory| alter::comment(statement.cast()?, memory),
        T_CopyStmt => |statement, _, memory| copy(statement.cast()?, memory),
        T_DeclareCursorStmt => |statement, _, memory| cursor(statement.cast()?, memory),
        _ => return None,
    };
    (!pg::is_binary_upgrade() && version::is_current()).then(|| plan(statement, is_part, memory))?
}

/// Undoes a subtransaction and all within it. 0 forgets the whole transaction, however it has ended.
pub fn roll_back(aborted: SubTransactionId) {
    encrypt::roll_back(aborted);
    create::EXPECTED.take();
    drop::DROPPING.take();
    if aborted == 0 {
        turn::end();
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

/// The statement to run or NULL, and its sequel or NULL.
fn prepare<'a>(original: Node<'a>, is_part: bool, memory: Memory<'a>) -> (*mut pg_sys::Node, *mut Sequel) {
    let Some(Plan { statement, sequel }) = plan(original, is_part, memory) else {
        return (original.as_ptr(), std::ptr::null_mut());
    };
    // SAFETY: a sequel borrows nothing.
    (statement.map_or(std::ptr::null_mut(), Node::as_ptr), unsafe { memory.keep(sequel) }.cast())
}

/// The statement itself runs without a guard, so that its errors pass through unchanged.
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
    let is_part = context == pg_sys::ProcessUtilityContext::PROCESS_UTILITY_SUBCOMMAND;
    // SAFETY: the statement and the portal's memory outlast the hook, even if the statement commits. The arguments
    // are passed on, with the user's statement or another that is valid. This frame has nothing to drop.
    unsafe {
        let original = (*planned).utilityStmt;
        let asked = (!is_part).then(|| pgrx_extern_c_guard(|| turn::take(Node::new(original), Memory::current())));
        let (statement, sequel) = pgrx_extern_c_guard(|| prepare(Node::new(original), is_part, Memory::current()));
        let mut replaced = PlannedStmt { utilityStmt: statement, ..*planned };
        if !statement.is_null() {
            let planned = if statement == original { planned } else { &raw mut replaced };
            next(planned, source, is_read_only, context, parameters, environment, destination, completion);
        }
        if !sequel.is_null() {
            pgrx_extern_c_guard(|| (*sequel).take().into_iter().for_each(follow));
        }
        if let Some(Some(first)) = asked {
            pgrx_extern_c_guard(|| turn::end_if_unused(first));
        }
    }
}

fn follow(sequel: Box<dyn FnOnce()>) {
    pg::next_command();
    sequel();
}

/// Call once, while the library is preloaded.
pub fn install_hooks() {
    // SAFETY: only this thread uses the variable.
    PREVIOUS.get_or_init(|| unsafe { (&raw mut pg_sys::ProcessUtility_hook).replace(Some(process_utility)) });
    timescale::install_hook();
    drop::install_hook();
    turn::register();
}
