//! TimescaleDB's functions and parameters for hypertables, where they meet an encrypted table. Each
//! does the matching thing or is refused.
//!
//! Parameters are seen to after parsing, since TimescaleDB is the first to see a statement that is
//! run, and takes its own parameters out of the statement.

use super::create;
use crate::error::{self, report};
use crate::pg::{self, Memory, Node, Ref};
use crate::remote::is_encrypted;
use crate::version;
use pgrx::pg_sys::{DefElem, FuncExpr, Oid, REGCLASSOID};
use pgrx::prelude::*;
use std::sync::OnceLock;

const NEEDLESS: &str = "The store partitions and compresses it already. Leave this statement out; in Telegraf, remove it from create_templates.";

static PREVIOUS: OnceLock<pg_sys::post_parse_analyze_hook_type> = OnceLock::new();

fn instead_of(function: &str) -> &'static str {
    match function {
        "drop_chunks" => {
            "Delete the range once with DELETE ... WHERE time < ..., which leaves the retention policy as it is."
        }
        "add_retention_policy" | "remove_retention_policy" => {
            "timecrypt.retention() shows the table's one policy, and timecrypt.set_retention() replaces all of it."
        }
        "approximate_row_count" => "Use count(*), which reads no rows.",
        _ if function.contains("size") || function.ends_with("_stats") => {
            "The store's view timecrypt.tables has its sizes."
        }
        _ => NEEDLESS,
    }
}

/// Gives back `relation`, unless TimescaleDB's `function` must not have that table.
#[pg_extern(sql = false)]
fn for_timescaledb(relation: Oid, function: &str) -> Oid {
    let name = pg::relation_name(relation);
    if is_encrypted(relation) {
        report(error::NOT_SUPPORTED, format!("{function}() does not apply to encrypted table \"{name}\""))
            .hint(instead_of(function))
            .raise();
    } else if function == "create_hypertable" && create::guards(relation) {
        create::refuse_series(&name);
    }
    relation
}

/// Has each relation that `call` gives to one of TimescaleDB's functions pass through `for_timescaledb`.
/// Many of those functions would answer for an encrypted table with 0 or NULL.
fn guard_call<'a>(call: Ref<'a, FuncExpr>, memory: Memory<'a>) {
    if call.funcid().to_u32() < pg_sys::FirstNormalObjectId {
        return;
    }
    call.replace_arguments(|argument| {
        if argument.result_type() != REGCLASSOID || !version::is_current() {
            return None;
        }
        let function = Node::text_constant(memory, &pg::function_of(c"timescaledb", call.funcid())?);
        Some(Node::function_call(memory, ["timecrypt", "_for_timescaledb"], &[argument, function]))
    });
}

/// Applies `guard_call` to a query that is about to be planned.
#[pg_guard]
pub unsafe extern "C-unwind" fn guard_hypertable_calls(query: *mut pg_sys::Query) {
    // SAFETY: the planner may change its query, and keeps what it adds in the current memory.
    let (query, memory) = unsafe { (Ref::new(query), Memory::current()) };
    query.walk_all(|node| {
        node.cast().into_iter().for_each(|call| guard_call(call, memory));
        true
    });
}

fn is_of_timescaledb(option: &Ref<'_, DefElem>) -> bool {
    matches!(&*option.defnamespace(), "tsdb" | "timescaledb")
}

/// Turns TimescaleDB's parameters of a table that is to be encrypted into the gateway's.
fn translate_parameters<'a>(statement: Ref<'a, pg_sys::CreateStmt>, memory: Memory<'a>) {
    let options: Vec<_> = statement.options().iter().filter(is_of_timescaledb).collect();
    // A utility statement is parsed without a snapshot.
    if options.is_empty() || !version::is_current() || pg::with_snapshot(|| create::server_for(statement)).is_none() {
        return;
    }
    for option in options {
        let (namespace, name) = (option.defnamespace(), option.defname());
        let own = match name.as_str() {
            "hypertable" if option.is_true() => create::HYPERTABLE,
            "partition_column" | "partitioning_column" => "time",
            _ => report(error::NOT_SUPPORTED, format!("parameter \"{namespace}.{name}\" does not apply to an encrypted table"))
                .hint("The store partitions and compresses it already. To say which columns name a series, set timecrypt.tags.")
                .raise(),
        };
        option.rename(memory, "timecrypt", own);
    }
}

fn check_statement<'a>(statement: Node<'a>, memory: Memory<'a>) {
    if let Some(create) = statement.cast() {
        translate_parameters(create, memory);
    } else if let Some(alter) = statement.cast::<pg_sys::AlterTableStmt>()
        && alter.cmds().iter().any(|command| command.subtype() == pg_sys::AlterTableType::AT_SetRelOptions)
        && super::encrypted_table(alter.relation()).is_some()
    {
        report(error::NOT_SUPPORTED, "cannot set storage parameters of an encrypted table").hint(NEEDLESS).raise();
    }
}

unsafe extern "C-unwind" fn after_analysis(
    parser: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    jumble: *mut pg_sys::JumbleState,
) {
    if let Some(hook) = PREVIOUS.get().copied().flatten() {
        // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop.
        unsafe { hook(parser, query, jumble) };
    }
    // SAFETY: the hook may change the query, whose new parts PostgreSQL keeps in the current memory.
    let (query, memory) = unsafe { (Ref::new(query), Memory::current()) };
    if let Some(statement) = query.utilityStmt() {
        // SAFETY: this frame has nothing to drop when the guard throws an error.
        unsafe { pg_sys::panic::pgrx_extern_c_guard(|| check_statement(statement, memory)) };
    }
}

/// Call once, while the library is preloaded.
pub fn install_hook() {
    // SAFETY: only this thread uses the variable.
    PREVIOUS.get_or_init(|| unsafe { (&raw mut pg_sys::post_parse_analyze_hook).replace(Some(after_analysis)) });
}
