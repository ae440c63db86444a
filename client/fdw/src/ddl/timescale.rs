//! TimescaleDB's functions and parameters for hypertables, where they meet an encrypted table. Each
//! does the matching thing or is refused.
//!
//! Parameters are seen to after parsing, since TimescaleDB is the first to see a statement that is
//! run, and takes its own parameters out of the statement.

use super::{aggregates, create, encrypted_table};
use crate::error::{self, report};
use crate::pg::{self, Memory, Node, Options, Ref};
use crate::{label, sql, version};
use pgrx::pg_sys::{DefElem, FuncExpr, Oid, REGCLASSOID, RangeTblEntry};
use pgrx::prelude::*;
use std::sync::OnceLock;

/// The functions that the module `hypertables` answers for an encrypted table.
pub const ANSWERED: [&str; 28] = [
    "create_hypertable",
    "add_dimension",
    "set_chunk_time_interval",
    "set_partitioning_interval",
    "set_number_partitions",
    "set_integer_now_func",
    "show_chunks",
    "drop_chunks",
    "compress_chunk",
    "decompress_chunk",
    "convert_to_columnstore",
    "convert_to_rowstore",
    "add_retention_policy",
    "remove_retention_policy",
    "add_compression_policy",
    "remove_compression_policy",
    "add_columnstore_policy",
    "remove_columnstore_policy",
    "add_continuous_aggregate_policy",
    "remove_continuous_aggregate_policy",
    "refresh_continuous_aggregate",
    "approximate_row_count",
    "hypertable_size",
    "hypertable_approximate_size",
    "hypertable_detailed_size",
    "hypertable_approximate_detailed_size",
    "hypertable_index_size",
    "chunks_detailed_size",
];
/// The views of `timescaledb_information` that list encrypted tables too.
const LISTINGS: [&str; 8] = [
    "hypertables",
    "dimensions",
    "chunks",
    "continuous_aggregates",
    "jobs",
    "compression_settings",
    "hypertable_compression_settings",
    "hypertable_columnstore_settings",
];
/// Where TimescaleDB's parameters are put, so that it leaves them in their statement.
pub const NAMESPACE: &str = "timecrypt_hypertable";

const NEEDLESS: &str = "The store partitions and compresses it already. Leave this statement out.";

static PREVIOUS: OnceLock<pg_sys::post_parse_analyze_hook_type> = OnceLock::new();

/// Gives back `relation`, unless TimescaleDB's `function` must not have that table.
#[pg_extern(sql = false)]
fn for_timescaledb(relation: Oid, function: &str) -> Oid {
    if (label::is_encrypted(relation) || label::is_aggregate(relation)) && !ANSWERED.contains(&function) {
        let name = pg::relation_name(relation);
        report(error::NOT_SUPPORTED, format!("{function}() does not apply to encrypted table \"{name}\""))
            .hint(NEEDLESS)
            .raise();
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

/// Adds the rows of `information.sql` to one of TimescaleDB's views, whatever columns its version has.
fn extend_listing<'a>(entry: Ref<'a, RangeTblEntry>, memory: Memory<'a>) {
    let Some(view) = entry.view().filter(|&view| pg::schema_name(pg::schema_of(view)) == "timescaledb_information")
    else {
        return;
    };
    let name = pg::relation_name(view);
    if LISTINGS.contains(&name.as_str()) && version::is_current() {
        let view = format!("timescaledb_information.{name}");
        let own = format!("pg_catalog.jsonb_populate_recordset(NULL::{view}, timecrypt._information('{name}'))");
        entry.replace_subquery(memory, &format!("TABLE {view} UNION ALL SELECT * FROM {own}"));
    }
}

/// Applies `guard_call` and `extend_listing` to a query that is about to be planned.
#[pg_guard]
pub unsafe extern "C-unwind" fn guard_hypertable_calls(query: *mut pg_sys::Query) {
    // SAFETY: the planner may change its query, and keeps what it adds in the current memory.
    let (query, memory) = unsafe { (Ref::new(query), Memory::current()) };
    query.walk_all(|node| {
        node.cast().into_iter().for_each(|call| guard_call(call, memory));
        node.cast().into_iter().for_each(|entry| extend_listing(entry, memory));
        true
    });
}

pub fn is_of_timescaledb(option: &Ref<'_, DefElem>) -> bool {
    matches!(&*option.defnamespace(), "tsdb" | "timescaledb")
}

/// The parameters that were TimescaleDB's.
pub fn parameters<'a>(all: impl Iterator<Item = Ref<'a, DefElem>>) -> Options {
    let value = |parameter: Ref<'_, DefElem>| parameter.arg().map_or_else(|| "true".into(), |_| parameter.value());
    all.filter(|parameter| parameter.defnamespace() == NAMESPACE)
        .map(|parameter| (parameter.defname(), value(parameter)))
        .collect()
}

pub fn set_parameters(relation: Oid, parameters: Options) {
    let (names, values): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
    if !names.is_empty() {
        sql::run(
            "SELECT timecrypt._set_parameters($1::pg_catalog.regclass, $2, $3)",
            &[relation.into(), names.into(), values.into()],
        );
    }
}

/// Turns TimescaleDB's parameters of a table that is or will be encrypted into the gateway's.
fn check_statement<'a>(statement: Node<'a>, memory: Memory<'a>) {
    let (table, table_as, alter) = (
        statement.cast::<pg_sys::CreateStmt>(),
        statement.cast::<pg_sys::CreateTableAsStmt>(),
        statement.cast::<pg_sys::AlterTableStmt>(),
    );
    let commands = alter.iter().flat_map(|alter| alter.cmds().iter());
    let commands = commands.filter(|command| command.subtype() == pg_sys::AlterTableType::AT_SetRelOptions);
    let mut given: Vec<_> =
        commands.filter_map(|command| command.def()).flat_map(Node::items).filter_map(Node::cast).collect();
    given.extend(
        table
            .map(|table| table.options())
            .or(table_as.map(|table| table.into().options()))
            .iter()
            .flat_map(|list| list.iter()),
    );
    given.retain(is_of_timescaledb);
    // A utility statement is parsed without a snapshot.
    let is_ours = || {
        let is_altered =
            |name: pg::Name<'_>| encrypted_table(name).is_some() || name.look_up().is_some_and(label::is_aggregate);
        alter.is_some_and(|alter| is_altered(alter.relation()))
            || table_as.is_some_and(|table| aggregates::source_of(table).is_some())
            || table.is_some_and(|table| pg::with_snapshot(|| create::guards(table.relation())))
    };
    if given.is_empty() || !version::is_current() || !is_ours() {
        return;
    }
    for option in given {
        match option.defname().as_str() {
            "partition_column" | "partitioning_column" if table.is_some() => option.rename(memory, "timecrypt", "time"),
            "hypertable" if !option.is_true() => {
                report(error::NOT_SUPPORTED, "an encrypted table is always a hypertable").hint(NEEDLESS).raise()
            }
            name => option.rename(memory, NAMESPACE, name),
        }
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
