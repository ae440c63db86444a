//! CREATE TABLE in all its forms, and CREATE FOREIGN TABLE.
//!
//! A table is made as an ordinary one and then looked at, so that `LIKE`, inheritance and types count as they should.

use super::{Plan, checks, encrypt, encrypted_table, timescale};
use crate::access::rewrite;
use crate::declared::{self, Declared};
use crate::error::{self, report};
use crate::pg::{self, List, Memory, Name, Node, Options, Ref};
use crate::remote::Remote;
use crate::shape::Shape;
use crate::transaction::{self, Change};
use crate::{label, options, origin, sql};
use pgrx::pg_sys::{self, CreateForeignTableStmt, CreateStmt, CreateTableAsStmt, DefElem, Oid};
use std::cell::RefCell;

thread_local! {
    /// The label of the table that CREATE TABLE AS is about to make and fill.
    pub static EXPECTED: RefCell<Option<Options>> = RefCell::default();
}

pub fn is_own(parameter: &Ref<'_, DefElem>) -> bool {
    matches!(&*parameter.defnamespace(), "timecrypt" | timescale::NAMESPACE)
}

/// Whether a series of this name must be encrypted.
pub fn guards(name: Name<'_>) -> bool {
    name.relpersistence() as u8 != pg_sys::RELPERSISTENCE_TEMP && encrypt::server_of(name.creation_schema()).is_some()
}

/// The options that the parameters `timecrypt.*` give.
pub fn options_of<'a>(parameters: impl Iterator<Item = Ref<'a, DefElem>>) -> Options {
    let mut options = Options::new();
    for parameter in parameters.filter(|parameter| parameter.defnamespace() == "timecrypt") {
        let (name, value) = (parameter.defname(), parameter.value());
        if !options::PARAMETERS.contains(&name.as_str()) {
            report(error::INVALID_PARAMETER, format!("unrecognized parameter \"{name}\" for an encrypted table"))
                .hint(format!("The parameters are timecrypt.{}.", options::PARAMETERS.join(", timecrypt.")))
                .raise();
        }
        match pg::option(&options, &name) {
            None => options.push((name, value)),
            Some(earlier) if earlier == value => {}
            Some(_) => {
                report(error::INVALID_PARAMETER, format!("parameter \"{name}\" specified more than once")).raise()
            }
        }
    }
    options
}

/// The schema and the name of a relation that is about to be made, unless there is one.
fn place_of(name: Name<'_>) -> Option<(Oid, String)> {
    Some((name.creation_schema(), name.relname())).filter(|(schema, name)| pg::relation_named(*schema, name).is_none())
}

fn refuse_other_method(method: &str) {
    if !matches!(method, "" | "heap" | "timecrypt") {
        report(error::NOT_SUPPORTED, "an encrypted table has no other access method")
            .hint("Its rows are in the store.")
            .raise();
    }
}

pub fn table<'a>(statement: Ref<'a, CreateStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let (mut given, hypertable) =
        (options_of(statement.options().iter()), timescale::parameters(statement.options().iter()));
    let (method, is_restored) =
        (statement.accessMethod(), pg::is_restoring() && pg::default_access_method() == "timecrypt");
    let is_asked = !given.is_empty() || !hypertable.is_empty() || method == "timecrypt";
    if is_restored || !(guards(statement.relation()) || pg::option(&given, "server").is_some() || method == "timecrypt")
    {
        return None;
    } else if statement.partspec().is_some() {
        // Each partition is a table of its own.
        return is_asked.then(|| {
            report(error::NOT_SUPPORTED, "an encrypted table cannot be partitioned")
                .hint("The store partitions it by time.")
                .raise()
        });
    }
    let copy = statement.copy(memory);
    copy.set_options(List::of(memory, copy.options().iter().filter(|parameter| !is_own(parameter))));
    if matches!(&*method, "" | "timecrypt") {
        copy.set_method((memory, "heap"));
    }
    let (Some((schema, name)), may_attach) = (place_of(statement.relation()), statement.if_not_exists()) else {
        return Some(Plan::run(copy));
    };
    Plan::run(copy).then(move || {
        let Some(relation) = pg::relation_named(schema, &name) else { return };
        let time = match (pg::option(&given, "time"), encrypt::time_of(relation)) {
            (Some(time), _) => time.to_owned(),
            (None, Ok(time)) => time,
            (None, Err(reason)) if !is_asked => return encrypt::say_ordinary(relation, reason),
            (None, Err(_)) => {
                let live = declared::live_columns(relation);
                declared::time_candidates(&live)
                    .first()
                    .map_or_else(|| declared::no_time_column(&name), |time| time.name().to_owned())
            }
        };
        refuse_other_method(&method);
        encrypt::check_keys(relation, &time);
        if pg::option(&given, "unit").is_none() {
            let arguments = [relation.into(), time.into(), pg::option(&hypertable, "chunk_interval").into()];
            let unit =
                sql::query::<String>("SELECT timecrypt._unit($1::pg_catalog.regclass, $2, $3)", &arguments).pop();
            given.extend(unit.map(|unit| ("unit".into(), unit)));
        }
        encrypt::table(relation, given, may_attach);
        timescale::set_parameters(relation, hypertable);
    })
}

/// The options that name a column in the store.
pub fn take_column_options<'a>(column: Ref<'a, pg_sys::ColumnDef>, memory: Memory<'a>) -> Options {
    let given = column.fdwoptions().to_options();
    column.set_options(List::of(memory, []));
    given.into_iter().map(|(name, value)| (column_option(&column.colname(), &name), value)).collect()
}

pub fn column_option(column: &str, option: &str) -> String {
    if option != "column_name" {
        report(error::INVALID_OPTION, format!("invalid option \"{option}\""))
            .hint("The options here are column_name.")
            .raise();
    }
    format!("{}{column}", label::COLUMN)
}

/// Shows a table that the store has, and marks it as this gateway's. A dump is restored as it is, and without the store.
pub fn foreign_table<'a>(statement: Ref<'a, CreateForeignTableStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    pg::server_named(&statement.servername()).filter(|&server| label::is_store(server))?;
    let (table, mut options) = (statement.base(memory), statement.options().to_options());
    table.set_method((memory, "heap"));
    let has_parameters = options.iter().any(|(name, _)| checks::STORE_PARAMETERS.contains(&name.as_str()));
    options.push(("server".into(), statement.servername()));
    options
        .extend(table.tableElts().iter().filter_map(Node::cast).flat_map(|column| take_column_options(column, memory)));
    let Some((schema, name)) = place_of(table.relation()) else { return Some(Plan::run(table)) };
    let own = [("table_name", Some(name.clone())), (origin::OPTION, (!pg::is_restoring()).then(origin::gateway_id))];
    for (option, value) in own {
        options
            .extend(value.filter(|_| pg::option(&options, option).is_none()).map(|value| (option.to_owned(), value)));
    }
    label::check(&options, &Options::new());
    Plan::run(table).then(move || {
        let Some(relation) = pg::relation_named(schema, &name) else { return };
        encrypt::show(relation, &options);
        if pg::option(&options, "revision").is_none() {
            // Its columns were chosen, unless IMPORT FOREIGN SCHEMA has written the statement.
            label::change(relation, [("partial", Some("true".into()))]);
        }
        let has_keys = pg::indexes(relation).iter().any(|index| index.is_key);
        if !pg::is_restoring() && (has_parameters || has_keys) {
            let shape = Shape::load(relation, pg::current_user());
            checks::check_parameters(&shape, |_| has_parameters);
            checks::check_keys(&shape);
        }
    })
}

/// CREATE TABLE AS, SELECT INTO and CREATE MATERIALIZED VIEW, also under EXPLAIN ANALYZE. Their rows come with the
/// table, so it is an encrypted one from the start.
pub fn table_as<'a>(statement: Node<'a>, memory: Memory<'a>) -> Option<Plan<'a>> {
    let inner = |statement: Node<'a>| {
        let explained =
            statement.cast::<pg_sys::ExplainStmt>().and_then(|explain| explain.query().cast::<pg_sys::Query>());
        explained.map_or(Some(statement), |query| query.utilityStmt())?.cast::<CreateTableAsStmt>()
    };
    let (create, is_restored) = (inner(statement)?, pg::is_restoring() && pg::default_access_method() == "timecrypt");
    let (into, given) = (create.into(), options_of(create.into().options().iter()));
    let is_series = || {
        create
            .query()
            .cast::<pg_sys::Query>()
            .is_some_and(|query| query.result_types().into_iter().any(|oid| pg::is_time_type(pg::base_type(oid))))
    };
    if is_restored || !(guards(into.rel()) || pg::option(&given, "server").is_some()) {
        return None;
    }
    let (copy, place) = (statement.copy(memory), place_of(into.rel()));
    let (into, hypertable) = (inner(copy)?.into(), timescale::parameters(into.options().iter()));
    into.set_options(List::of(memory, into.options().iter().filter(|parameter| !is_own(parameter))));
    let plan = Plan { statement: Some(copy), sequel: None };
    let Some((schema, name)) = place else { return Some(plan) };
    if given.is_empty() && hypertable.is_empty() && !is_series() {
        return plan.then(move || {
            pg::relation_named(schema, &name)
                .into_iter()
                .for_each(|table| encrypt::say_ordinary(table, "has no time column"))
        });
    }
    refuse_other_method(&into.accessMethod());
    into.set_method((memory, "timecrypt"));
    let options = encrypt::complete(given, (schema, &name));
    let (server, stored) = (label::server_in(&options), pg::option(&options, "table_name").unwrap_or_default());
    encrypt::check_namesakes(Oid::INVALID, server, stored);
    if encrypt::stored(&Remote::of(server, pg::current_user()), stored).is_some() {
        encrypt::exists_in_store(stored);
    }
    encrypt::note_shown(&options);
    EXPECTED.set(Some(options));
    plan.then(move || {
        let Some(relation) = pg::relation_named(schema, &name).filter(|_| EXPECTED.take().is_none()) else {
            return drop(EXPECTED.take());
        };
        let declared = Declared::load(relation, |_| None);
        declared::check_spec(&declared.spec);
        let time = declared.clock.map_or(declared.time.number, |clock| clock.number);
        label::change(relation, [("time", Some(pg::column_name(relation, time)))]);
        timescale::set_parameters(relation, hypertable);
    })
}

/// Call when a relation has been made.
pub fn created(relation: Oid) {
    if let Some(options) = EXPECTED.take() {
        label::put(relation, &options);
        transaction::record(Change::Create(relation));
    }
}

/// CONCURRENTLY would make plaintext copies of the rows.
pub fn refresh<'a>(statement: Ref<'a, pg_sys::RefreshMatViewStmt>, memory: Memory<'a>) -> Option<Plan<'a>> {
    encrypted_table(statement.relation())?;
    pg::check_may_write("REFRESH MATERIALIZED VIEW");
    let relation = statement.relation().lock_as_owner(pg_sys::AccessExclusiveLock)?;
    let class = pg::class(relation)
        .filter(|class| class.relkind as u8 == pg_sys::RELKIND_MATVIEW && label::is_encrypted(relation))?;
    if origin::is_restored(relation) {
        pg::mark_populated(relation);
        return Some(Plan::NOTHING);
    }
    // PostgreSQL fills it as its owner.
    pg::as_user(class.relowner, || rewrite::delete_all(relation));
    pg::next_command();
    let copy = statement.copy(memory);
    copy.set_concurrent(false);
    Some(Plan::run(copy))
}
