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

/// The functions that the module `hypertables` answers for an encrypted table.
pub const ANSWERED: [&str; 12] = [
    "create_hypertable",
    "add_dimension",
    "set_chunk_time_interval",
    "set_partitioning_interval",
    "drop_chunks",
    "add_retention_policy",
    "remove_retention_policy",
    "add_compression_policy",
    "remove_compression_policy",
    "add_columnstore_policy",
    "remove_columnstore_policy",
    "approximate_row_count",
];
/// Where TimescaleDB's parameters are put, so that it leaves them in their statement.
pub const NAMESPACE: &str = "timecrypt_hypertable";

const NEEDLESS: &str = "The store partitions and compresses it already. Leave this statement out.";

static PREVIOUS: OnceLock<pg_sys::post_parse_analyze_hook_type> = OnceLock::new();

/// Gives back `relation`, unless TimescaleDB's `function` must not have that table.
#[pg_extern(sql = false)]
fn for_timescaledb(relation: Oid, function: &str) -> Oid {
    let name = pg::relation_name(relation);
    if is_encrypted(relation) && !ANSWERED.contains(&function) {
        let is_of_size = function.contains("size") || function.ends_with("_stats");
        report(error::NOT_SUPPORTED, format!("{function}() does not apply to encrypted table \"{name}\""))
            .hint(if is_of_size { "The store's view timecrypt.tables has its sizes." } else { NEEDLESS })
            .raise();
    } else if function == "create_hypertable" && !is_encrypted(relation) && create::guards(relation) {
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
        match option.defname().as_str() {
            "partition_column" | "partitioning_column" => option.rename(memory, "timecrypt", "time"),
            "hypertable" if !option.is_true() => {
                report(error::NOT_SUPPORTED, "an encrypted table is always a hypertable").hint(NEEDLESS).raise()
            }
            name => option.rename(memory, NAMESPACE, name),
        }
    }
}

/// Those that a command of ALTER TABLE sets.
pub fn parameters(command: Ref<'_, pg_sys::AlterTableCmd>) -> Vec<Ref<'_, DefElem>> {
    let list = command.def().filter(|_| command.subtype() == pg_sys::AlterTableType::AT_SetRelOptions);
    list.into_iter().flat_map(Node::items).filter_map(Node::cast).collect()
}

/// Applies the parameters that were TimescaleDB's.
pub fn set_parameters<'a>(relation: Oid, parameters: impl Iterator<Item = Ref<'a, DefElem>>) {
    let own = parameters.filter(|parameter| parameter.defnamespace() == NAMESPACE);
    let value = |parameter: Ref<'_, DefElem>| parameter.arg().map_or_else(|| "true".into(), |_| parameter.value());
    let (names, values): (Vec<_>, Vec<_>) = own.map(|parameter| (parameter.defname(), value(parameter))).unzip();
    if !names.is_empty() {
        let arguments = [relation.into(), names.into(), values.into()];
        Spi::run_with_args("SELECT timecrypt._set_parameters($1::pg_catalog.regclass, $2, $3)", &arguments)
            .unwrap_or_else(|cause| error!("cannot set the parameters: {cause}"));
    }
}

fn check_statement<'a>(statement: Node<'a>, memory: Memory<'a>) {
    if let Some(create) = statement.cast() {
        return translate_parameters(create, memory);
    }
    let Some(alter) = statement.cast::<pg_sys::AlterTableStmt>() else { return };
    let given: Vec<_> = alter.cmds().iter().flat_map(parameters).collect();
    if given.is_empty() || super::encrypted_table(alter.relation()).is_none() {
        return;
    } else if alter.cmds().get(1).is_some() || !given.iter().all(is_of_timescaledb) {
        report(error::NOT_SUPPORTED, "cannot set storage parameters of an encrypted table")
            .hint("Only TimescaleDB's can be set, in a statement of their own.")
            .raise();
    }
    given.into_iter().for_each(|parameter| parameter.rename(memory, NAMESPACE, &parameter.defname()));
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
