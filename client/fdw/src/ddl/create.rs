//! CREATE TABLE where it encrypts, and CREATE FOREIGN TABLE.

use super::{Run, constraints, encrypted_table, parameters, schemas};
use crate::error::{self, OrRaise, report};
use crate::remote::Remote;
use crate::shape::{Declared, Shape};
use crate::transaction::{self, Change};
use crate::{options, origin, pg};
use pgrx::Spi;
use pgrx::pg_sys::{self, ConstrType, CreateStmt, Node, Oid, RangeVar};
use timecrypt::Table;

/// What `tsdb.hypertable` becomes. It says only that the table is a time series.
pub const HYPERTABLE: &str = "hypertable";

unsafe fn server_in(name: *const RangeVar, is_series: bool) -> Option<String> {
    let is_temporary = (*name).relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP;
    if is_temporary { None } else { schemas::server_of(pg_sys::RangeVarGetCreationNamespace(name), is_series) }
}

/// The server on which the table is to be encrypted.
pub unsafe fn server_for(statement: &CreateStmt) -> Option<String> {
    let has_time = pg::items::<Node>(statement.tableElts).into_iter().any(|element| {
        let name = pg::node::<pg_sys::ColumnDef>(element).map(|column| column.typeName).filter(|name| !name.is_null());
        name.is_some_and(|name| schemas::is_time(pg_sys::LookupTypeNameOid(std::ptr::null_mut(), name, true)))
    });
    let has_parameters = pg::items::<pg_sys::DefElem>(statement.options)
        .into_iter()
        .any(|option| matches!(&*pg::text((*option).defnamespace), "timecrypt" | "tsdb" | "timescaledb"));
    server_in(statement.relation, has_time || has_parameters)
}

/// The constraints of a column definition, or the table constraint that `element` is.
pub unsafe fn constraints(element: *mut Node) -> Vec<ConstrType::Type> {
    let elements =
        pg::node::<pg_sys::ColumnDef>(element).map_or_else(|| vec![element], |column| pg::items(column.constraints));
    elements
        .into_iter()
        .filter_map(|element| pg::node::<pg_sys::Constraint>(element))
        .map(|constraint| constraint.contype)
        .collect()
}

unsafe fn check_form(statement: &CreateStmt) {
    let is_unlogged = (*statement.relation).relpersistence as u8 == pg_sys::RELPERSISTENCE_UNLOGGED;
    if is_unlogged
        || !statement.inhRelations.is_null()
        || !statement.partspec.is_null()
        || !statement.ofTypename.is_null()
    {
        report(error::NOT_SUPPORTED, "an encrypted table cannot be unlogged, typed, partitioned or inherit")
            .hint("The store partitions it by time.")
            .raise();
    }
    if !statement.tablespacename.is_null() || !statement.accessMethod.is_null() {
        report(error::NOT_SUPPORTED, "an encrypted table has no tablespace or access method")
            .hint("Its rows are in the store.")
            .raise();
    }
    // Where PostgreSQL allows it, it leaves out keys without a word.
    if pg::items::<Node>(statement.tableElts)
        .into_iter()
        .any(|element| pg::node::<pg_sys::TableLikeClause>(element).is_some())
    {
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
    if pg::items(statement.tableElts).into_iter().flat_map(|element| constraints(element)).any(is_key) {
        report(error::NOT_SUPPORTED, "an encrypted table cannot have primary, unique or foreign keys")
            .hint("Leave the key out. In Telegraf, set tags_as_foreign_keys = false. For a plaintext table, use a schema that is not encrypted, such as \"local\".")
            .raise();
    }
}

/// The foreign table's options, from the statement's WITH clause.
unsafe fn table_options(statement: &CreateStmt) -> *mut pg_sys::List {
    let mut options = Vec::<(String, String)>::new();
    for option in pg::items::<pg_sys::DefElem>(statement.options) {
        let (name, is_own) = (pg::text((*option).defname), pg::text((*option).defnamespace) == "timecrypt");
        if is_own && name == HYPERTABLE {
            continue;
        } else if !is_own || !options::TABLE.contains(&name.as_str()) || name == origin::OPTION {
            report(error::INVALID_PARAMETER, format!("unrecognized parameter \"{name}\" for an encrypted table"))
                .hint("The parameters are timecrypt.window, timecrypt.epoch, timecrypt.chunk_bytes, timecrypt.tags, timecrypt.time, timecrypt.statistics, timecrypt.retention and timecrypt.table_name.")
                .raise();
        }
        let value = pg::text(pg_sys::defGetString(option));
        match pg::option(&options, &name) {
            None => options.push((name, value)),
            Some(earlier) if earlier == value => {}
            Some(_) => {
                report(error::INVALID_PARAMETER, format!("parameter \"{name}\" specified more than once")).raise()
            }
        }
    }
    if pg::option(&options, "table_name").is_none() {
        options.insert(0, ("table_name".to_owned(), pg::text((*statement.relation).relname)));
    }
    options.push((origin::OPTION.to_owned(), origin::gateway_id()));
    pg::list(options.iter().map(|(name, value)| option(name, value)))
}

unsafe fn option(name: &str, value: &str) -> *mut pg_sys::DefElem {
    pg_sys::makeDefElem(pg::c_text(name), pg_sys::makeString(pg::c_text(value)).cast(), -1)
}

/// Runs a statement that creates the foreign table `name`, and gives that unless there was one.
unsafe fn create(statement: *mut Node, name: *const RangeVar, run: Run<'_>) -> Option<Oid> {
    let name = pg::copy(name);
    (*name).schemaname = pg_sys::get_namespace_name(pg_sys::RangeVarGetCreationNamespace(name));
    let existed = encrypted_table(name).is_some();
    run(statement);
    pg_sys::CommandCounterIncrement();
    encrypted_table(name).filter(|_| !existed)
}

/// Marks the table as this gateway's. A dump, which turns off the check of functions, is restored
/// as it is and without the store.
pub unsafe fn foreign_table(statement: &mut pg_sys::CreateForeignTableStmt, run: Run<'_>) -> bool {
    let server = pg_sys::GetForeignServerByName(statement.servername, true);
    if !pg_sys::check_function_bodies
        || !crate::version::is_current()
        || !server.as_ref().is_some_and(crate::remote::is_store)
    {
        return false;
    }
    let (given, marked) = (pg::options(statement.options), pg::copy(statement));
    if pg::option(&given, origin::OPTION).is_none() {
        (*marked).options = pg_sys::lappend((*marked).options, option(origin::OPTION, &origin::gateway_id()).cast());
    }
    let created = create(marked.cast(), statement.base.relation, run);
    if let Some(relation) =
        created.filter(|_| given.iter().any(|(name, _)| parameters::OF_STORE.contains(&name.as_str())))
    {
        parameters::check(&Shape::load(relation, pg::current_user()), |_| true);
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

pub unsafe fn table(statement: &mut CreateStmt, run: Run<'_>) -> bool {
    let Some(server) = server_for(statement) else { return false };
    let schema = pg_sys::RangeVarGetCreationNamespace(statement.relation);
    if pg_sys::get_relname_relid((*statement.relation).relname, schema) != Oid::INVALID {
        // PostgreSQL says so, with an error or a notice.
        let bare = pg::copy(statement);
        (*bare).options = std::ptr::null_mut();
        run(bare.cast());
        return true;
    }
    check_form(statement);
    let foreign = pg::new_node::<pg_sys::CreateForeignTableStmt>();
    foreign.base = CreateStmt { type_: foreign.base.type_, options: std::ptr::null_mut(), ..*pg::copy(statement) };
    (foreign.servername, foreign.options) = (pg::c_text(&server), table_options(statement));

    let Some(relation) = create(std::ptr::from_mut(foreign).cast(), statement.relation, run) else { return true };

    let declared = Declared::load(relation, |_| None);
    let (_, options) = pg::foreign_table(relation);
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
    crate::life::check_spec(&declared.spec);
    let wanted = remote.client.unstored_table(&declared.spec).or_raise();
    let stored = if transaction::drops(&remote, &declared.spec.name) {
        None
    } else {
        remote.client.table_if_exists(&declared.spec.name).or_raise()
    };
    // An empty one may be left from a transaction that failed between the store's commit and its own.
    let is_left_over = |table: &Table| {
        let spec = &declared.spec;
        table.is_own()
            && table.streams().is_empty()
            && (table.window(), table.epoch(), table.chunk_bytes()) == (spec.window, spec.epoch, spec.chunk_bytes)
            && (table.statistics(), table.retention()) == (wanted.statistics(), wanted.retention())
    };
    match stored {
        None => {
            remote.client.check_may_create().or_raise();
            transaction::record(Change::Create(relation));
        }
        Some(table) if statement.if_not_exists || is_left_over(&table) => {
            pgrx::notice!("encrypted table \"{}\" is already in the store, attaching it", declared.spec.name);
            let shape = Shape::load(relation, pg::current_user());
            parameters::check(&shape, |_| true);
            shape.remote.check(shape.table.check_drafts(&shape.drafts));
            constraints::validate(relation, &[]);
            transaction::record(Change::Alter(relation));
        }
        Some(_) => report(
            error::DUPLICATE_TABLE,
            format!("encrypted table \"{}\" already exists in the store", declared.spec.name),
        )
        .hint("Attach it with IMPORT FOREIGN SCHEMA or CREATE TABLE IF NOT EXISTS.")
        .raise(),
    }
    true
}

/// Stops CREATE TABLE AS before it writes anything, also under EXPLAIN ANALYZE, which fires no event trigger.
pub unsafe fn refuse_table_as(mut statement: *mut Node) {
    if let Some(explained) =
        pg::node::<pg_sys::ExplainStmt>(statement).and_then(|explain| pg::node::<pg_sys::Query>(explain.query))
    {
        statement = explained.utilityStmt;
    }
    let Some(create) = pg::node::<pg_sys::CreateTableAsStmt>(statement) else { return };
    let name = (*create.into).rel;
    // The columns of a prepared statement are not known here.
    let is_series = pg::node::<pg_sys::Query>(create.query).is_none_or(|query| {
        let mut columns =
            pg::items::<pg_sys::TargetEntry>(query.targetList).into_iter().filter(|&entry| !(*entry).resjunk);
        !query.utilityStmt.is_null() || columns.any(|entry| schemas::is_time(pg_sys::exprType((*entry).expr.cast())))
    });
    if server_in(name, false).is_some() {
        report(error::NOT_SUPPORTED, "this would make a plaintext table in an encrypted schema")
            .hint("Make an encrypted table with CREATE TABLE and fill it with INSERT, or use another schema.")
            .raise();
    } else if server_in(name, is_series).is_some() {
        schemas::refuse_series(&pg::text((*name).relname));
    }
}
