//! Decides whether a table is a time series, and turns an ordinary table into an encrypted one or back.
//!
//! A table is a series if it has a date or timestamp column that all its keys have. It must then be encrypted in an
//! *encrypted* schema, and in an encrypted database in every schema of a user's but `local`.

use super::checks;
use crate::access::reshape::{self, Need};
use crate::declared::{self, Declared};
use crate::error::{self, OrRaise, report, required};
use crate::pg::{self, Options};
use crate::remote::Remote;
use crate::shape::Shape;
use crate::transaction::{self, Change};
use crate::{keys, label, life, origin, rows, sql, version};
use pgrx::pg_sys::{self, Oid, SubTransactionId};
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use std::cell::RefCell;
use timecrypt::{Table, TableSpec};

thread_local! {
    /// Ordinary tables with rows that have become series, each with its user. Another statement may yet add a key.
    static DUE: RefCell<Vec<(SubTransactionId, Oid, Oid)>> = RefCell::default();
}

/// The server on which the series of `schema` are encrypted.
pub fn server_of(schema: Oid) -> Option<String> {
    version::is_current().then(|| sql::query("SELECT timecrypt._server_of($1)", &[schema.into()]).pop())?
}

/// Whether a time series must be encrypted where `relation` is.
pub fn guards(relation: Oid) -> bool {
    let has_rows = |class: pg_sys::FormData_pg_class| {
        matches!(class.relkind as u8, pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW)
    };
    pg::class(relation).is_some_and(has_rows) && server_of(pg::schema_of(relation)).is_some()
}

/// The column that makes a table a series, or why it is none.
pub fn time_of(relation: Oid) -> Result<String, &'static str> {
    let _lock = pg::open(relation);
    let (live, indexes) = (declared::live_columns(relation), pg::indexes(relation));
    let times = declared::time_candidates(&live);
    let is_in_keys = |number: i16| indexes.iter().all(|index| !index.is_key || index.columns.contains(&number));
    let time = times.iter().find(|time| is_in_keys(time.attnum)).map(|time| time.name().to_owned());
    time.ok_or(if times.is_empty() { "has no time column" } else { "has a key that leaves out its time" })
}

pub fn is_plaintext_series(relation: Oid) -> bool {
    !label::is_encrypted(relation) && guards(relation) && time_of(relation).is_ok()
}

pub fn say_ordinary(relation: Oid, reason: &str) {
    let name = pg::relation_name(relation);
    report(error::NOTICE, format!("table \"{name}\" {reason}, so it stays on the gateway in plaintext"))
        .hint("Back it up with pg_dump of the gateway. create_hypertable encrypts it.")
        .notify();
}

/// The error for a key that leaves out the column `time`.
fn key_without_time(time: &str) -> error::Report {
    report(b"TS103", format!("cannot create a unique index without the column \"{time}\" (used in partitioning)"))
}

pub fn check_keys(relation: Oid, time: &str) {
    let _lock = pg::open(relation);
    let column = declared::live_columns(relation).into_iter().find(|column| column.name() == time);
    let number = column.unwrap_or_else(|| report(b"42703", format!("column \"{time}\" does not exist")).raise()).attnum;
    if pg::indexes(relation).iter().any(|index| index.is_key && !index.columns.contains(&number)) {
        key_without_time(time).hint("Every key of a hypertable must have its time.").raise();
    }
}

fn is_empty(relation: Oid) -> bool {
    !sql::holds(&format!("SELECT EXISTS (SELECT FROM ONLY {})", pg::qualified_name(relation)), &[])
}

/// `given` with all that a new table's label has beside. `name` is the table's, in `schema`.
pub fn complete(mut given: Options, (schema, name): (Oid, &str)) -> Options {
    let mut unless_given = |option: &str, value: &dyn Fn(&Options) -> Option<String>| {
        if pg::option(&given, option).is_none() {
            given.extend(value(&given).map(|value| (option.to_owned(), value)));
        }
    };
    unless_given("server", &|_| server_of(schema));
    unless_given("origin", &|_| Some("created".into()));
    unless_given("table_name", &|given| {
        let arguments = [label::server_in(given).into(), schema.into(), name.into()];
        sql::query("SELECT timecrypt._free_name($1, $2, $3)", &arguments).pop()
    });
    unless_given(origin::OPTION, &|_| Some(origin::gateway_id()));
    unless_given("revision", &|_| label::revision().1);
    label::check(&given, &Options::new());
    given
}

fn set_method(relation: Oid, method: &str) {
    sql::run(&format!("ALTER TABLE {} SET ACCESS METHOD {method}", pg::qualified_name(relation)), &[]);
}

/// Gives a table that has no rows its label and its access method, and leaves the store alone.
pub fn show(relation: Oid, options: &Options) {
    label::put(relation, options);
    pg::next_command();
    set_method(relation, "timecrypt");
    note_shown(options);
}

/// Keeps the worker from showing the store's table a second time.
pub fn note_shown(options: &Options) {
    let arguments = [pg::option(options, "server").into(), pg::option(options, "table_name").into()];
    sql::run("SELECT timecrypt._hide($1, $2, false)", &arguments);
}

/// Makes an ordinary table an encrypted one, with its rows.
pub fn table(relation: Oid, mut given: Options, may_attach: bool) {
    let is_time_given = pg::option(&given, "time").is_some();
    given.extend(time_of(relation).ok().filter(|_| !is_time_given).map(|time| ("time".into(), time)));
    let name = pg::relation_name(relation);
    pg::lock_exclusively(relation, true);
    if sql::holds("SELECT timecrypt._is_hypertable($1)", &[relation.into()]) {
        report(error::NOT_SUPPORTED, format!("\"{name}\" would be a time series in plaintext"))
            .hint("Make an encrypted table with CREATE TABLE and fill it with INSERT, or use the schema \"local\".")
            .raise();
    }
    let options = complete(given, (pg::schema_of(relation), &name));
    label::put(relation, &options);
    pg::next_command();
    let is_attached = create_or_attach(relation, may_attach);
    pg::set_statistics(relation, -1.0, &[]);
    pg::next_command();
    set_method(relation, "timecrypt");
    note_shown(&options);
    if is_attached {
        checks::check_attached(relation, is_time_given);
    } else {
        let shape = Shape::load(relation, pg::current_user());
        shape.keys.iter().for_each(|(index, _)| keys::check_form(&shape, index));
    }
}

/// Encrypts a table that a statement has made a series: now if it is empty, and else at commit.
pub fn when_due(relation: Oid) {
    if is_empty(relation) {
        return former_ordinary(relation);
    }
    let due = (pg::subtransaction(), relation, pg::current_user());
    DUE.with_borrow_mut(|all| all.push(due));
}

fn former_ordinary(relation: Oid) {
    let Ok(time) = time_of(relation) else { return };
    let has_nulls = format!(
        "SELECT EXISTS (SELECT FROM ONLY {} WHERE {} IS NULL)",
        pg::qualified_name(relation),
        quote_identifier(&time)
    );
    let name = pg::relation_name(relation);
    if sql::holds(&has_nulls, &[]) {
        report(error::NOT_SUPPORTED, format!("\"{name}\" would be a time series in plaintext"))
            .detail(format!("It cannot be encrypted, since some rows have no \"{time}\"."))
            .hint("Give that column a default or the table a key, or move the table to the schema \"local\".")
            .raise();
    }
    table(relation, vec![("origin".into(), "ordinary".into())], false);
    notice!("table \"{name}\" has become a time series, and is now encrypted");
}

/// Call at pre-commit.
pub fn encrypt_due() {
    for (_, relation, user) in DUE.take() {
        let encrypt = || is_plaintext_series(relation).then(|| former_ordinary(relation));
        pg::with_snapshot(|| pg::as_user(user, encrypt));
    }
}

pub fn roll_back(aborted: SubTransactionId) {
    DUE.with_borrow_mut(|all| all.retain(|(subtransaction, ..)| *subtransaction < aborted));
}

/// For a new key that leaves out the time. A table that was encrypted only for want of that key becomes what it would
/// have been with it, as in a dump or a migration that adds keys last.
pub fn give_up(relation: Oid) {
    pg::lock_exclusively(relation, true);
    let (options, shape) = (label::options(relation), Shape::load(relation, pg::current_user()));
    let (has, is_stored) = (|name: &str| pg::option(&options, name).is_some(), !transaction::creates(relation));
    let was_asked =
        checks::STORE_PARAMETERS.iter().chain(&["tags", "chunk_interval"]).any(|name| has(name)) || !has("origin");
    let was_ordinary = pg::option(&options, "origin") == Some("ordinary");
    let is_private =
        || !is_stored || (origin::is_own(relation) && is_unshared(&shape) && shape.table.decayed().is_empty());
    let is_unused = rows::count((&shape, &shape.remote.client.snapshot())) == 0 && shape.table.count_streams() == 0;
    if was_asked || !(was_ordinary || pg::is_restoring() || is_unused) || !is_private() || !shape.hidden.is_empty() {
        key_without_time(&pg::column_name(relation, shape.time_number()))
            .hint("Every key of an encrypted table must have its time. For an ordinary table, give the key in CREATE TABLE.")
            .raise();
    }
    reshape::begin(relation, Need::Columns);
    if is_stored {
        transaction::check_may_change(&shape.remote);
        // Rows that another client adds after the copy would go with the store's table.
        let (remote, table) = (shape.remote.clone(), shape.table.clone());
        transaction::record(match is_unused {
            true => Change::FindUnused(remote, table),
            false => Change::FindRows(remote, table, shape.remote.check(rows::count_stored(&shape.table))),
        });
        transaction::record(Change::Drop(shape.remote.clone(), shape.table.name().to_owned()));
    }
    label::put(relation, &Options::new());
    pg::next_command();
    set_method(relation, "heap");
    reshape::end(relation, || {});
    transaction::discard(relation);
    match time_of(relation) {
        Ok(_) => former_ordinary(relation),
        Err(reason) => say_ordinary(relation, reason),
    }
}

fn is_unshared(shape: &Shape) -> bool {
    shape.remote.check(shape.table.views()).is_empty() && shape.remote.check(shape.table.writers()).is_empty()
}

/// Whether `table` has never had rows, and has the parameters that `spec` would give it.
fn is_as_new(remote: &Remote, table: &Table, spec: &TableSpec) -> bool {
    let wanted = remote.client.unstored_table(spec).or_raise();
    let layout = |of: &Table| (of.window(), of.epoch(), of.chunk_bytes(), of.has_compact_chunks());
    table.is_own()
        && table.streams().is_empty()
        && layout(table) == layout(&wanted)
        && table.erasure_key_file().is_some() == spec.erasable
        && (table.statistics(), table.retention()) == (wanted.statistics(), wanted.retention())
}

/// Fails if another table of this user shows the store's table `name`. Dropping either would take the rows of both.
pub fn check_namesakes(relation: Oid, server: Oid, name: &str) {
    let arguments = [relation.into(), server.into(), name.into()];
    if let Some(other) = sql::query::<String>("SELECT timecrypt._namesake($1, $2, $3)", &arguments).pop() {
        report(error::DUPLICATE_TABLE, format!("encrypted table \"{name}\" already exists"))
            .detail(format!("It is shown as {other}."))
            .hint("Give the new table another name in the store, with WITH (timecrypt.table_name = '...').")
            .raise();
    }
}

/// The table of this name that the store has and will keep.
pub fn stored(remote: &std::rc::Rc<Remote>, name: &str) -> Option<Table> {
    transaction::check_may_change(remote);
    let stored = (!transaction::drops(remote, name)).then(|| remote.client.table_if_exists(name).or_raise()).flatten();
    if stored.is_none() {
        remote.client.check_may_create().or_raise();
    }
    stored
}

pub fn exists_in_store(name: &str) -> ! {
    report(error::DUPLICATE_TABLE, format!("encrypted table \"{name}\" already exists in the store"))
        .hint("Attach it with IMPORT FOREIGN SCHEMA or CREATE TABLE IF NOT EXISTS.")
        .raise()
}

/// Has the commit create the store's table, unless there is one to attach.
fn create_or_attach(relation: Oid, may_attach: bool) -> bool {
    let Declared { server, spec, .. } = Declared::load(relation, |_| None);
    let tags = label::get(relation, "tags").unwrap_or_default();
    if let Some(tag) = declared::listed(&tags).find(|tag| !spec.columns.iter().any(|column| column.name == *tag)) {
        report(b"42703", format!("timecrypt.tags names \"{tag}\", which is not a column")).raise();
    }
    check_namesakes(relation, server, &spec.name);
    declared::check_spec(&spec);
    let remote = Remote::of(server, pg::current_user());
    let Some(table) = stored(&remote, &spec.name) else {
        transaction::record(Change::Create(relation));
        if spec.erasable {
            notice!(
                "after the commit, back up the folder erasure of the identity's home: the table does not open without it"
            );
        }
        return false;
    };
    // An empty table may be left from a transaction that failed between the store's commit and its own.
    if !may_attach && !is_as_new(&remote, &table, &spec) {
        exists_in_store(&spec.name);
    }
    notice!("encrypted table \"{}\" is already in the store, attaching it", spec.name);
    true
}

/// What `create_hypertable` does first: has the table encrypted, with this column as its time.
#[pg_extern(sql = false)]
fn encrypt_by(relation: Option<Oid>, time: Option<String>, unit: Option<String>) {
    let (relation, time) = (required("table", relation), required("time column", time));
    pg::check_may_write("create_hypertable()");
    life::check_owner(relation);
    check_keys(relation, &time);
    let given = [("time", Some(time)), ("unit", unit)];
    if !label::is_encrypted(relation) {
        return table(
            relation,
            given.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
            false,
        );
    }
    // A stored table's time column never changes, so the commit replaces one that nothing has used yet.
    pg::lock_exclusively(relation, true);
    let shape = Shape::load(relation, pg::current_user());
    let (remote, table, is_stored) = (&shape.remote, &shape.table, !transaction::creates(relation));
    let is_replaceable = || {
        let spec = Declared::load(relation, |name| table.columns().into_iter().find(|column| column.name == name)).spec;
        is_as_new(remote, table, &spec)
            && table.columns().iter().all(|stored| spec.columns.iter().any(|column| column.name == stored.name))
            && is_unshared(&shape)
    };
    if shape.pending().is_some() || (is_stored && !is_replaceable()) {
        let (name, time) = (pg::relation_name(relation), pg::column_name(relation, shape.time_number()));
        report(error::NOT_SUPPORTED, format!("encrypted table \"{name}\" is in use with the time \"{time}\""))
            .hint("Make a new table WITH (tsdb.partition_column = '...'), and copy the rows.")
            .raise();
    } else if is_stored {
        origin::check_own(relation, "replace");
        transaction::check_may_change(remote);
        transaction::record(Change::FindUnused(remote.clone(), table.clone()));
        transaction::record(Change::Drop(remote.clone(), table.name().to_owned()));
        transaction::record(Change::Create(relation));
        transaction::discard(relation);
    }
    label::change(relation, given.into_iter().chain([label::revision()]));
}
