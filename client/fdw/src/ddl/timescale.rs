//! TimescaleDB's functions and parameters for hypertables, where they meet an encrypted table. Each
//! does the matching thing or is refused.
//!
//! Parameters are seen to after parsing, since TimescaleDB is the first to see a statement that is
//! run, and takes its own out of it.

use super::{create, schemas};
use crate::error::{self, report};
use crate::pg;
use crate::remote::is_encrypted;
use pgrx::pg_sys::{Node, Oid, REGCLASSOID, TEXTOID};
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

/// Gives back `relation`, unless TimescaleDB's `function` must not have it.
#[pg_extern(sql = false)]
fn for_timescaledb(relation: Oid, function: &str) -> Oid {
    let name = pg::relation_name(relation);
    if is_encrypted(relation) {
        report(error::NOT_SUPPORTED, format!("{function}() does not apply to encrypted table \"{name}\""))
            .hint(instead_of(function))
            .raise();
    } else if function == "create_hypertable" && schemas::guards(relation) {
        schemas::refuse_series(&name);
    }
    relation
}

/// Has each relation that a query gives to one of TimescaleDB's functions pass through
/// `for_timescaledb`. Many of them would answer for an encrypted table with 0 or NULL.
#[pg_guard]
pub unsafe extern "C-unwind" fn guard_hypertable_calls(query: *mut pg_sys::Query) {
    pg::walk_query(query, &mut |node| {
        let Some(call) =
            pg::node::<pg_sys::FuncExpr>(node).filter(|call| call.funcid.to_u32() >= pg_sys::FirstNormalObjectId)
        else {
            return true;
        };
        for (index, argument) in pg::items::<Node>(call.args).into_iter().enumerate() {
            let place: *mut *mut Node = match pg::node::<pg_sys::NamedArgExpr>(argument) {
                Some(named) => (&raw mut named.arg).cast(),
                None => (*call.args).elements.add(index).cast(),
            };
            if pg_sys::exprType(*place) == REGCLASSOID
                && let Some(guard) = guard_function()
                && let Some(function) = pg::function_of(c"timescaledb", call.funcid)
            {
                let name = function.into_datum().unwrap_or(0.into());
                let name = pg_sys::makeConst(TEXTOID, -1, pg_sys::DEFAULT_COLLATION_OID, -1, name, false, false);
                let (arguments, form) = (pg::list([*place, name.cast()]), pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
                *place = pg_sys::makeFuncExpr(guard, REGCLASSOID, arguments, Oid::INVALID, Oid::INVALID, form).cast();
            }
        }
        true
    });
}

/// `None` in a database without the extension.
unsafe fn guard_function() -> Option<Oid> {
    let name = pg::list(["timecrypt", "_for_timescaledb"].map(|part| pg_sys::makeString(pg::c_text(part))));
    crate::version::is_current().then(|| pg_sys::LookupFuncName(name, 2, [REGCLASSOID, TEXTOID].as_ptr(), false))
}

unsafe fn is_of_timescaledb(option: *mut pg_sys::DefElem) -> bool {
    matches!(&*pg::text((*option).defnamespace), "tsdb" | "timescaledb")
}

/// Turns TimescaleDB's parameters of a table that is to be encrypted into its own.
unsafe fn translate_parameters(statement: &mut pg_sys::CreateStmt) {
    let options = pg::items::<pg_sys::DefElem>(statement.options);
    if !options.iter().any(|&option| is_of_timescaledb(option)) || !crate::version::is_current() {
        return;
    }
    // A utility statement is parsed without one.
    pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
    let server = create::server_for(statement);
    pg_sys::PopActiveSnapshot();
    if server.is_none() {
        return;
    }
    for option in options.into_iter().filter(|&option| is_of_timescaledb(option)) {
        let (namespace, name) = (pg::text((*option).defnamespace), pg::text((*option).defname));
        let own = match name.as_str() {
            "hypertable" if pg_sys::defGetBoolean(option) => create::HYPERTABLE,
            "partition_column" | "partitioning_column" => "time",
            _ => report(error::NOT_SUPPORTED, format!("parameter \"{namespace}.{name}\" does not apply to an encrypted table"))
                .hint("The store partitions and compresses it already. To say which columns name a series, set timecrypt.tags.")
                .raise(),
        };
        ((*option).defnamespace, (*option).defname) = (c"timecrypt".as_ptr().cast_mut(), pg::c_text(own));
    }
}

unsafe extern "C-unwind" fn after_analysis(
    parser: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    jumble: *mut pg_sys::JumbleState,
) {
    if let Some(hook) = PREVIOUS.get().copied().flatten() {
        hook(parser, query, jumble);
    }
    check_statement((*query).utilityStmt);
}

#[pg_guard]
unsafe extern "C-unwind" fn check_statement(statement: *mut Node) {
    if let Some(create) = pg::node(statement) {
        translate_parameters(create);
    } else if let Some(alter) = pg::node::<pg_sys::AlterTableStmt>(statement)
        && pg::items::<pg_sys::AlterTableCmd>(alter.cmds)
            .into_iter()
            .any(|command| (*command).subtype == pg_sys::AlterTableType::AT_SetRelOptions)
        && super::encrypted_table(alter.relation).is_some()
    {
        report(error::NOT_SUPPORTED, "cannot set storage parameters of an encrypted table").hint(NEEDLESS).raise();
    }
}

/// Call once, while the library is preloaded.
pub unsafe fn install_hook() {
    PREVIOUS.get_or_init(|| pg_sys::post_parse_analyze_hook);
    pg_sys::post_parse_analyze_hook = Some(after_analysis);
}
