//! What makes a table an encrypted one: its access method, and a security label with its options.
//!
//! The label is a JSON object of strings. It is transactional, goes with its table, and is in every dump.

use crate::error::{self, report};
use crate::pg::{self, Options, Ref};
use crate::{options, sql};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Oid};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};

/// The name of the access method, and of the labels' provider.
pub const NAME: &CStr = c"timecrypt";
/// Before a column's name, it makes the option with that column's name in the store.
pub const COLUMN: &str = "column:";
/// The one option of a view that is a continuous aggregate. It names the table with its rows.
pub const AGGREGATE: &str = "aggregate";

pub fn is_encrypted(relation: Oid) -> bool {
    let method = pg::class(relation).map(|class| class.relam);
    method.is_some_and(|method| !pg::is_built_in(method) && Some(method) == pg::access_method(NAME))
}

pub fn is_aggregate(relation: Oid) -> bool {
    pg::class(relation).is_some_and(|class| class.relkind as u8 == pg_sys::RELKIND_VIEW) && has(relation, AGGREGATE)
}

fn parse(label: &str) -> Option<Options> {
    serde_json::from_str::<BTreeMap<String, String>>(label).ok().map(Vec::from_iter)
}

/// None if the relation has no label.
pub fn options(relation: Oid) -> Options {
    parse(&pg::label(relation, NAME)).unwrap_or_default()
}

pub fn get(relation: Oid, name: &str) -> Option<String> {
    pg::option(&options(relation), name).map(str::to_owned)
}

pub fn has(relation: Oid, name: &str) -> bool {
    get(relation, name).is_some()
}

pub fn server_in(options: &Options) -> Oid {
    let server = pg::option(options, "server").and_then(pg::server_named).filter(|&server| is_store(server));
    server.unwrap_or_else(|| {
        report(b"42704", "an encrypted table needs a server of timecrypt_fdw")
            .hint("Make it with CREATE TABLE in an encrypted schema, or with IMPORT FOREIGN SCHEMA.")
            .raise()
    })
}

/// Whether `server` is a server of this wrapper.
pub fn is_store(server: Oid) -> bool {
    pg::wrapper_name(server) == "timecrypt_fdw"
}

pub fn stored_name(relation: Oid) -> String {
    get(relation, "table_name").unwrap_or_else(|| pg::relation_name(relation))
}

/// Fails unless the current user may give a table `options`, in place of those from `before`.
pub fn check(options: &Options, before: &Options) {
    options::check_table(options);
    let server = server_in(options);
    let may_use = || sql::holds("SELECT pg_catalog.has_server_privilege($1, 'USAGE')", &[server.into()]);
    if pg::option(before, "server") != pg::option(options, "server") && !may_use() {
        let name = pg::option(options, "server").unwrap_or_default();
        report(error::INSUFFICIENT_PRIVILEGE, format!("permission denied for foreign server {name}")).raise();
    }
}

/// Stores options that have been checked. No options remove the label.
pub fn put(relation: Oid, options: &Options) {
    let label = serde_json::Value::from_iter(options.iter().cloned()).to_string();
    pg::set_label(relation, NAME, (!options.is_empty()).then_some(&label));
    pg::depend_on_server(relation, (!options.is_empty()).then(|| server_in(options)));
}

/// Sets or removes options of a table whose owner the caller has checked.
pub fn change<'a>(relation: Oid, changes: impl IntoIterator<Item = (&'a str, Option<String>)>) {
    pg::lock_definition(relation);
    let before = options(relation);
    let mut after = before.clone();
    for (name, value) in changes {
        after.retain(|(key, _)| key != name);
        after.extend(value.map(|value| (name.to_owned(), value)));
    }
    after.sort();
    if after != before {
        check(&after, &before);
        put(relation, &after);
        pg::invalidate_plans_of(relation);
        pg::next_command();
    }
}

/// A new value for the option `revision`, which has every session look its table up again.
pub fn revision() -> (&'static str, Option<String>) {
    ("revision", Some(timecrypt::Timestamp::now().micros().to_string()))
}

fn owns_aggregate(name: &str) -> bool {
    let table = sql::query::<Oid>(
        "SELECT pg_catalog.to_regclass(pg_catalog.format('_timecrypt_internal.%I', $1))::pg_catalog.oid",
        &[name.into()],
    );
    table.into_iter().any(pg::owns)
}

/// A dump is restored with SECURITY LABEL.
fn relabel(object: pg_sys::ObjectAddress, label: Option<&str>) {
    let (relation, given) = (object.objectId, label.and_then(parse).unwrap_or_default());
    let kind = pg::class(relation).filter(|_| (object.classId, object.objectSubId) == (pg_sys::RelationRelationId, 0));
    match kind.map(|class| class.relkind as u8) {
        Some(pg_sys::RELKIND_VIEW)
            if matches!(&given[..], [(name, _)] if name == AGGREGATE) && owns_aggregate(&given[0].1) => {}
        Some(_) if is_encrypted(relation) && !given.is_empty() => {
            check(&given, &options(relation));
            pg::depend_on_server(relation, Some(server_in(&given)));
            pg::invalidate_plans_of(relation);
        }
        _ => report(error::INVALID_PARAMETER, "a label of timecrypt is the options of an encrypted table").raise(),
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_label(object: *const pg_sys::ObjectAddress, label: *const c_char) {
    // SAFETY: PostgreSQL passes an address, and a string or NULL.
    let (object, label) = unsafe { (*object, Ref::nullable(label.cast_mut()).map(|_| CStr::from_ptr(label))) };
    relabel(object, label.and_then(|label| label.to_str().ok()));
}

/// Call once, while the library is preloaded.
pub fn register() {
    // SAFETY: the name is static.
    unsafe { pg_sys::register_label_provider(NAME.as_ptr(), Some(on_label)) };
}
