//! Answers TimescaleDB's functions for an encrypted table, through `hypertables.sql`.
//!
//! They are taken over in the function manager, so that `CALL` and every schema-qualified name come here too.

use crate::access::rewrite;
use crate::ddl::{self, ANSWERED};
use crate::declared::Attribute;
use crate::error::{OrRaise, required};
use crate::life::{current, owned};
use crate::pg::{self, Memory, Ref};
use crate::transaction::{self, Change};
use crate::types::{Codec, library_time};
use crate::{label, origin, version};
use pgrx::PgRelation;
use pgrx::datetime::TimestampWithTimeZone;
use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{Datum, FmgrHookEventType, FmgrInfo, FunctionCallInfo, FunctionCallInfoBaseData, Oid};
use pgrx::prelude::*;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::OnceLock;
use timecrypt::{Kind, Role, Timestamp, Value};

/// The numbers that `show_chunks` gives are from this on, and name no relation.
const FIRST_CHUNK: u32 = 0xf000_0000;

#[pg_extern(sql = false)]
fn columns(relation: PgRelation, role: &str) -> Vec<String> {
    let shape = current(&relation);
    let is_it =
        |of: &&Attribute| if role == "time" { of.number == shape.time_number() } else { of.column.role == Role::Tag };
    shape.attributes.iter().filter(is_it).map(|attribute| pg::column_name(shape.relation, attribute.number)).collect()
}

/// The store's word for it, which nothing verifies.
#[pg_extern(sql = false)]
fn stored_bytes(relation: PgRelation) -> i64 {
    let shape = current(&relation);
    shape.remote.check(shape.table.stored_bytes())
}

/// Unlike a DELETE, it fires no trigger.
#[pg_extern(sql = false)]
fn drop_range(relation: PgRelation, from: TimestampWithTimeZone, to: TimestampWithTimeZone) {
    pg::check_may_write("drop_chunks()");
    let (shape, all) = (owned(&relation), Timestamp::STORABLE);
    let [from, to] = [from, to].map(|time| library_time(time.into_inner()).clamp(all.start, all.end));
    pg::next_command();
    pg::with_active_snapshot(|local| {
        rewrite::delete_times(&shape, &shape.remote.snapshot(local), from..to, pg::writing_command())
    });
}

/// Like `set_retention`, but at commit.
#[pg_extern(sql = false)]
fn retain(relation: Option<PgRelation>, policy: Option<&str>) {
    pg::check_may_write("a change of retention");
    let shape = owned(&required("table", relation));
    pg::lock_definition(shape.relation);
    origin::check_own(shape.relation, "set the retention of");
    transaction::check_may_change(&shape.remote);
    transaction::record(Change::Retain(shape.relation, policy.map(|policy| policy.parse().or_raise())));
}

type Function = unsafe extern "C-unwind" fn(FunctionCallInfo) -> Datum;

static PREVIOUS: OnceLock<(pg_sys::needs_fmgr_hook_type, pg_sys::fmgr_hook_type)> = OnceLock::new();

thread_local! {
    /// TimescaleDB's own code of each function that has been taken over.
    static ORIGINALS: RefCell<HashMap<Oid, Function>> = RefCell::default();
}

fn is_answered(function: Oid) -> bool {
    pg::takes_relation(function)
        && pg::function_of(c"timescaledb", function).is_some_and(|name| ANSWERED.contains(&name.as_str()))
}

/// `timecrypt._answer` and its arguments, unless the call is TimescaleDB's to answer.
fn question<'a>(call: Ref<'a, FunctionCallInfoBaseData>, memory: Memory<'a>) -> Option<(Oid, [Datum; 4])> {
    let arguments = call.arguments();
    let relation = Oid::from(arguments.first()?.1?.word() as u32);
    let is_chunk = relation.to_u32() >= FIRST_CHUNK && pg::class(relation).is_none();
    let is_known = [relation].into_iter().chain(pg::table_of_index(relation)).any(label::is_encrypted)
        || label::is_aggregate(relation);
    if !(is_known || is_chunk || (pg::function_name(call.function()) == "create_hypertable" && ddl::guards(relation))) {
        return None;
    }
    version::check();
    let text = |&(oid, datum): &(Oid, Option<pg::Datum<'a>>)| match Codec::new(oid, Kind::Text).value(datum?, memory) {
        Value::Text(text) => Some(text.into_owned()),
        _ => None,
    };
    // So that the name of a function has its schema.
    let printed = || arguments.iter().map(|argument| (text(argument), argument.0)).unzip();
    let (texts, types): (Vec<_>, Vec<_>) = pg::with_settings(&[(c"search_path", c"pg_catalog")], printed);
    let signature = [pg_sys::OIDOID, pg_sys::REGCLASSOID, pg_sys::TEXTARRAYOID, pg_sys::OIDARRAYOID];
    let datums = [call.function().into(), relation.into(), texts.into_datum()?, types.into_datum()?];
    Some((pg::function_named(memory, ["timecrypt", "_answer"], &signature), datums))
}

// Called without pgrx's guard, so that an error keeps TimescaleDB's SQLSTATE.
unsafe extern "C-unwind" {
    fn OidFunctionCall4Coll(function: Oid, collation: Oid, a: Datum, b: Datum, c: Datum, d: Datum) -> Datum;
}

unsafe extern "C-unwind" fn dispatch(info: FunctionCallInfo) -> Datum {
    // SAFETY: the call and the current memory outlast this function, whose frame has nothing to drop. `_answer`
    // gets arguments of its types, and gives a `text[]`.
    unsafe {
        let (call, memory) = (Ref::new(info), Memory::current());
        let Some((function, [a, b, c, d])) = pgrx_extern_c_guard(|| question(Ref::new(info), Memory::current())) else {
            return ORIGINALS.with_borrow(|originals| originals[&call.function()])(info);
        };
        let answer = OidFunctionCall4Coll(function, pg_sys::DEFAULT_COLLATION_OID, a, b, c, d);
        pgrx_extern_c_guard(|| call.result(&Vec::from_datum(answer, false).unwrap_or_default(), memory))
    }
}

unsafe extern "C-unwind" fn needs_hook(function: Oid) -> bool {
    // SAFETY: the argument is passed on as it came, and this frame has nothing to drop.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.0).is_some_and(|hook| hook(function))
            || pgrx_extern_c_guard(|| is_answered(function))
    }
}

unsafe extern "C-unwind" fn on_call(event: FmgrHookEventType::Type, function: *mut FmgrInfo, state: *mut Datum) {
    // SAFETY: the arguments are passed on as they came, and this frame has nothing to drop. `function` is the
    // function manager's own copy, through which it is about to call.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.1).inspect(|hook| hook(event, function, state));
        let (oid, own) = ((*function).fn_oid, dispatch as Function);
        if event == FmgrHookEventType::FHET_START
            && let Some(original) = (*function).fn_addr.filter(|&address| !std::ptr::fn_addr_eq(address, own))
            && pgrx_extern_c_guard(|| is_answered(oid))
        {
            ORIGINALS.with_borrow_mut(|originals| originals.insert(oid, original));
            (*function).fn_addr = Some(own);
        }
    }
}

/// Call once, while the library is preloaded.
pub fn install_hooks() {
    // SAFETY: only this thread uses the variables.
    PREVIOUS.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::needs_fmgr_hook).replace(Some(needs_hook)),
            (&raw mut pg_sys::fmgr_hook).replace(Some(on_call)),
        )
    });
}
