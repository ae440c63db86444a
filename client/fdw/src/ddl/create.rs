//! CREATE TABLE where it encrypts, and CREATE FOREIGN TABLE.
//!
//! All tables of an *encrypted* schema are encrypted, and the tables with a time column in a *guarded* one.
//! In an encrypted database, every schema of a user's but `local` is guarded.

use super::{Runner, checks, encrypted_table, timescale};
use crate::error::{self, OrRaise, report};
use crate::pg::{self, Name, Node, Ref};
use crate::remote::{self, Remote};
use crate::shape::{self, Declared, Shape};
use crate::transaction::{self, Change};
use crate::{options, origin, version};
use pgrx::Spi;
use pgrx::pg_sys::{self, ConstrType, CreateForeignTableStmt, CreateStmt, Oid};
use timecrypt::{Table, TableSpec};

fn server_from_view(view: &str, schema: Oid) -> Option<String> {
    let sql = format!("SELECT server::pg_catalog.text FROM timecrypt.{view} WHERE id OPERATOR(pg_catalog.=) $1");
    let found = Spi::connect(|spi| spi.select(&sql, None, &[schema.into()])?.next().map_or(Ok(None), |row| row.get(1)));
    found.unwrap_or_else(|cause| pgrx::error!("cannot read timecrypt.{view}: {cause}"))
}

/// The server for a new table in `schema`, if it is to be encrypted.
fn server_of(schema: Oid, is_series: bool) -> Option<String> {
    let guarded = || (is_series && version::is_current()).then(|| server_from_view("_guarded_schemas", schema))?;
    server_from_view("_encrypted_schemas", schema).or_else(guarded)
}

/// Whether a time series must be encrypted where `relation` is.
pub fn guards(relation: Oid) -> bool {
    server_of(pg::schema_of(relation), true).is_some()
}

/// Whether a column of this type makes a table a time series.
fn is_time(oid: Oid) -> bool {
    pg::is_time_type(pg::base_type(oid))
}

pub fn refuse_series(name: &str) -> ! {
    report(error::NOT_SUPPORTED, format!("\"{name}\" would be a time series in plaintext"))
        .hint("Make an encrypted table with CREATE TABLE and fill it with INSERT, or use the schema \"local\".")
        .raise()
}

fn server_in(name: Name<'_>, is_series: bool) -> Option<String> {
    let is_temporary = name.relpersistence() as u8 == pg_sys::RELPERSISTENCE_TEMP;
    if is_temporary { None } else { server_of(name.creation_schema(), is_series) }
}

/// The server on which the table is to be encrypted.
pub fn server_for(statement: Ref<'_, CreateStmt>) -> Option<String> {
    let columns = statement.tableElts().iter().filter_map(Node::cast::<pg_sys::ColumnDef>);
    let has_time = columns.filter_map(|column| column.typeName()?.look_up()).any(is_time);
    let has_parameters = statement
        .options()
        .iter()
        .any(|option| matches!(&*option.defnamespace(), "timecrypt" | "tsdb" | "timescaledb" | timescale::NAMESPACE));
    server_in(statement.relation(), has_time || has_parameters)
}

/// The constraints of a column definition, or the table constraint that `element` is.
pub fn constraints(element: Node<'_>) -> Vec<ConstrType::Type> {
    let elements =
        element.cast::<pg_sys::ColumnDef>().map_or_else(|| vec![element], |column| column.constraints().to_vec());
    elements.into_iter().filter_map(Node::cast::<pg_sys::Constraint>).map(|constraint| constraint.contype()).collect()
}

fn check_form(statement: Ref<'_, CreateStmt>) {
    let is_unlogged = statement.relation().relpersistence() as u8 == pg_sys::RELPERSISTENCE_UNLOGGED;
    if is_unlogged
        || !statement.inhRelations().is_empty()
        || statement.partspec().is_some()
        || statement.ofTypename().is_some()
    {
        report(error::NOT_SUPPORTED, "an encrypted table cannot be unlogged, typed, partitioned or inherit")
            .hint("The store partitions it by time.")
            .raise();
    }
    if !statement.tablespacename().is_empty() || !statement.accessMethod().is_empty() {
        report(error::NOT_SUPPORTED, "an encrypted table has no tablespace or access method")
            .hint("Its rows are in the store.")
            .raise();
    }
    // Where PostgreSQL allows LIKE, it leaves out keys without a word.
    if statement.tableElts().iter().any(|element| element.type_() == pg_sys::NodeTag::T_TableLikeClause) {
        report(error::NOT_SUPPORTED, "an encrypted table cannot be created with LIKE")
            .hint("List its columns.")
            .raise();
    }
    let is_key = |kind: ConstrType::Type| {
        matches!(
            kind,
            ConstrType::CONSTR_PRIMARY
                | ConstrType::CONSTR_UNIQUE
                | ConstrType::CONSTR_FOREIGN
                | ConstrType::CONSTR_EXCLUSION
        )
    };
    if statement.tableElts().iter().flat_map(constraints).any(is_key) {
        report(error::NOT_SUPPORTED, "an encrypted table cannot have primary, unique or foreign keys")
            .hint("Leave the key out. In Telegraf, set tags_as_foreign_keys = false. For a plaintext table, use a schema that is not encrypted, such as \"local\".")
            .raise();
    }
}

/// The foreign table's options, from the statement's WITH clause.
fn table_options(statement: Ref<'_, CreateStmt>) -> pg::Options {
    let mut options = pg::Options::new();
    for option in statement.options().iter() {
        let (name, is_own) = (option.defname(), option.defnamespace() == "timecrypt");
        if option.defnamespace() == timescale::NAMESPACE {
            continue;
        } else if !is_own || !options::TABLE.contains(&name.as_str()) || options::NOTED.contains(&name.as_str()) {
            report(error::INVALID_PARAMETER, format!("unrecognized parameter \"{name}\" for an encrypted table"))
                .hint("The parameters are timecrypt.window, timecrypt.epoch, timecrypt.chunk_bytes, timecrypt.compact_chunks, timecrypt.erasable, timecrypt.tags, timecrypt.time, timecrypt.statistics, timecrypt.retention and timecrypt.table_name.")
                .raise();
        }
        let value = option.value();
        match pg::option(&options, &name) {
            None => options.push((name, value)),
            Some(earlier) if earlier == value => {}
            Some(_) => {
                report(error::INVALID_PARAMETER, format!("parameter \"{name}\" specified more than once")).raise()
            }
        }
    }
    if pg::option(&options, "table_name").is_none() {
        options.insert(0, ("table_name".to_owned(), statement.relation().relname()));
    }
    options.push((origin::OPTION.to_owned(), origin::gateway_id()));
    options
}

/// Runs a statement, and gives the table that it has created, unless there was one already.
fn create<'a>(statement: Ref<'a, CreateForeignTableStmt>, runner: Runner<'a>) -> Option<Oid> {
    let name = statement.relation().in_creation_schema(runner.memory);
    let existed = encrypted_table(name).is_some();
    runner.run(statement);
    pg::next_command();
    encrypted_table(name).filter(|_| !existed)
}

/// Marks the table as this gateway's. A dump is restored as it is, and without the store.
pub fn foreign_table<'a>(statement: Ref<'a, CreateForeignTableStmt>, runner: Runner<'a>) -> bool {
    if pg::is_restoring()
        || !version::is_current()
        || !pg::server_named(&statement.servername()).is_some_and(remote::is_store)
    {
        return false;
    }
    let given = statement.options().to_options();
    let marked = match pg::option(&given, origin::OPTION) {
        Some(_) => statement.copy(runner.memory),
        None => statement.with_option(runner.memory, origin::OPTION, &origin::gateway_id()),
    };
    let has_parameters = given.iter().any(|(name, _)| checks::STORE_PARAMETERS.contains(&name.as_str()));
    if let Some(relation) = create(marked, runner).filter(|_| has_parameters) {
        checks::check_parameters(&Shape::load(relation, pg::current_user()), |_| true);
    }
    true
}

/// Another table of the same owner, in an encrypted schema, with the same name in the store. Dropping
/// either would take the rows of both.
fn namesake(relation: Oid, declared: &Declared) -> Option<String> {
    let arguments = [relation.into(), declared.spec.name.as_str().into()];
    Spi::get_one_with_args("SELECT timecrypt._namesake($1, $2)", &arguments)
        .unwrap_or_else(|cause| pgrx::error!("cannot list the encrypted tables: {cause}"))
}

pub fn table<'a>(statement: Ref<'a, CreateStmt>, runner: Runner<'a>) -> bool {
    let Some(server) = server_for(statement) else { return false };
    let name = statement.relation();
    if pg::has_relation(name.creation_schema(), &name.relname()) {
        // PostgreSQL says so, with an error or a notice.
        runner.run(statement.without_options(runner.memory));
        return true;
    }
    check_form(statement);
    if let Some(relation) = create(statement.on_server(runner.memory, &server, &table_options(statement)), runner) {
        create_or_attach(relation, statement.if_not_exists());
        timescale::set_parameters(relation, statement.options().iter());
    }
    true
}

/// Whether `table` has never had rows, and has the parameters that `spec` would give it.
pub fn is_as_new(remote: &Remote, table: &Table, spec: &TableSpec) -> bool {
    let wanted = remote.client.unstored_table(spec).or_raise();
    let layout = |of: &Table| (of.window(), of.epoch(), of.chunk_bytes(), of.has_compact_chunks());
    table.is_own()
        && table.streams().is_empty()
        && layout(table) == layout(&wanted)
        && table.erasure_key_file().is_some() == spec.erasable
        && (table.statistics(), table.retention()) == (wanted.statistics(), wanted.retention())
}

/// Has the commit create the encrypted table behind a new foreign table, or attaches the one that the store has.
fn create_or_attach(relation: Oid, if_not_exists: bool) {
    let declared = Declared::load(relation, |_| None);
    let options = pg::table_options(relation);
    let mut tags = pg::option(&options, "tags").unwrap_or_default().split(',').map(str::trim);
    if let Some(tag) =
        tags.find(|tag| !tag.is_empty() && !declared.spec.columns.iter().any(|column| column.name == *tag))
    {
        report(b"42703", format!("timecrypt.tags names \"{tag}\", which is not a column")).raise();
    }
    if let Some(other) = namesake(relation, &declared) {
        report(error::DUPLICATE_TABLE, format!("encrypted table \"{}\" already exists", declared.spec.name))
            .detail(format!("It is shown as {other}."))
            .hint("Give the new table another name in the store, with WITH (timecrypt.table_name = '...').")
            .raise();
    }
    let remote = Remote::of(declared.server, pg::current_user());
    transaction::check_may_change(&remote);
    shape::check_spec(&declared.spec);
    let stored = if transaction::drops(&remote, &declared.spec.name) {
        None
    } else {
        remote.client.table_if_exists(&declared.spec.name).or_raise()
    };
    match stored {
        None => {
            remote.client.check_may_create().or_raise();
            transaction::record(Change::Create(relation));
            if declared.spec.erasable {
                pgrx::notice!(
                    "after the commit, back up the folder erasure of the identity's home: the table does not open without it"
                );
            }
        }
        // An empty table may be left from a transaction that failed between the store's commit and its own.
        Some(table) if if_not_exists || is_as_new(&remote, &table, &declared.spec) => {
            pgrx::notice!("encrypted table \"{}\" is already in the store, attaching it", declared.spec.name);
            let shape = Shape::load(relation, pg::current_user());
            checks::check_parameters(&shape, |_| true);
            shape.remote.check(shape.table.check_drafts(&shape.drafts));
            checks::check_constraints(relation, &[]);
            transaction::record(Change::Alter(relation));
        }
        Some(_) => report(
            error::DUPLICATE_TABLE,
            format!("encrypted table \"{}\" already exists in the store", declared.spec.name),
        )
        .hint("Attach it with IMPORT FOREIGN SCHEMA or CREATE TABLE IF NOT EXISTS.")
        .raise(),
    }
}

/// Stops CREATE TABLE AS before it writes anything, also under EXPLAIN ANALYZE, which fires no event trigger.
pub fn refuse_table_as(statement: Node<'_>) {
    let explained = statement.cast::<pg_sys::ExplainStmt>().and_then(|explain| explain.query().cast::<pg_sys::Query>());
    let statement = explained.map_or(Some(statement), |query| query.utilityStmt());
    let Some(create) = statement.and_then(Node::cast::<pg_sys::CreateTableAsStmt>) else { return };
    let name = create.into().rel();
    // The columns of a prepared statement are not known here.
    let is_series = create.query().cast::<pg_sys::Query>().is_none_or(|query| {
        let mut columns = query.targetList().iter().filter(|entry| !entry.resjunk());
        query.utilityStmt().is_some() || columns.any(|entry| is_time(entry.expr().result_type()))
    });
    if server_in(name, false).is_some() {
        report(error::NOT_SUPPORTED, "this would make a plaintext table in an encrypted schema")
            .hint("Make an encrypted table with CREATE TABLE and fill it with INSERT, or use another schema.")
            .raise();
    } else if server_in(name, is_series).is_some() {
        refuse_series(&name.relname());
    }
}
