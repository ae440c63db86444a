//! IMPORT FOREIGN SCHEMA: a table here for each that the identity can read, and what those have gained since.

use crate::access::rewrite::NEW;
use crate::declared::UNIT_COMMENT;
use crate::error::{self, OrRaise, report};
use crate::pg::{self, Memory, Ref};
use crate::remote::Remote;
use crate::shape::Shape;
use crate::{label, life, sql, types};
use pgrx::prelude::*;
use pgrx::spi::{quote_identifier, quote_literal};
use std::collections::HashSet;
use timecrypt::{Column, ErrorKind, Key, Kind, Role, Table};

/// A name that fits PostgreSQL's 63 bytes and is not among `taken`.
fn local_name(name: &str, taken: &mut HashSet<String>) -> String {
    let suffixes = std::iter::once(String::new()).chain((2_u32..).map(|number| format!("_{number}")));
    let mut candidates =
        suffixes.map(|suffix| name[..name.floor_char_boundary(63 - suffix.len())].to_owned() + &suffix);
    candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default()
}

/// The declared type, which another owner may have written, and so never goes into SQL as it is.
fn sql_type(column: &Column) -> String {
    let declared = column.sql_type.as_deref().map(pg::parse_type).filter(|&(oid, _)| pg::valid(oid).is_some());
    let fits = |&(oid, _): &(pg_sys::Oid, i32)| {
        if column.kind == Kind::Time { pg::is_time_type(oid) } else { types::kind_of(oid) == Some(column.kind) }
    };
    declared.filter(fits).map_or_else(|| column.kind.name().to_owned(), |(oid, modifier)| pg::type_name(oid, modifier))
}

const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

fn column_definition(column: &Column, local: &str) -> String {
    let options = if local == column.name {
        String::new()
    } else {
        format!(" OPTIONS (column_name {})", quote_literal(&column.name))
    };
    format!("{} {}{options}", quote_identifier(local), sql_type(column))
}

/// `names` has each column's name in the store and here. `None` if a column of the key is not among them.
fn key_definition(key: &Key, time: &str, names: &[(String, String)]) -> Option<String> {
    let local = |name: &String| names.iter().find(|(stored, _)| stored == name).map(|(_, local)| local.as_str());
    let mut columns: Vec<_> = key.columns().iter().map(local).collect::<Option<_>>()?;
    columns.retain(|name| *name != time);
    let columns: Vec<_> = columns.into_iter().chain([time]).map(quote_identifier).collect();
    Some(format!("UNIQUE {}({})", if key.has_equal_nulls() { "NULLS NOT DISTINCT " } else { "" }, columns.join(", ")))
}

/// The unit of a field that is an integer time.
fn unit_of(column: &Column) -> Option<&str> {
    column.sql_type.as_deref()?.split_once(UNIT_COMMENT)?.1.strip_suffix(" */").filter(|_| column.kind.is_integer())
}

/// A column that is still to be given its name is left out.
fn shown_columns(table: &Table) -> Vec<Column> {
    let (mut columns, all) = (table.readable_columns(), table.columns());
    let has_clock = columns.iter().any(|column| unit_of(column).is_some());
    let is_passing =
        |name: &str| name.split_once(NEW).is_some_and(|(stem, _)| all.iter().any(|other| other.name == stem));
    columns.retain(|column| !(is_passing(&column.name) || has_clock && column.role == Role::Time));
    columns
}

fn definition(table: &Table, name: &str, server: &str) -> String {
    let mut taken = SYSTEM_COLUMNS.map(String::from).into();
    let (mut parts, mut names, mut tags, mut time) = (Vec::new(), Vec::new(), Vec::new(), String::new());
    let mut options =
        vec![("table_name", table.name().to_owned()), ("revision", label::revision().1.unwrap_or_default())];
    for column in shown_columns(table) {
        let (local, is_time) =
            (local_name(&column.name, &mut taken), column.role == Role::Time || unit_of(&column).is_some());
        parts.push(column_definition(&column, &local) + if is_time { " NOT NULL" } else { "" });
        options.extend(unit_of(&column).map(|unit| ("unit", unit.to_owned())));
        tags.extend((column.role == Role::Tag).then(|| local.clone()));
        time = if is_time { local.clone() } else { time };
        names.push((column.name, local));
    }
    parts.extend(table.keys().iter().filter_map(|key| key_definition(key, &time, &names)));
    options.extend([("time", time), ("tags", tags.join(","))]);
    let options: Vec<_> = options.iter().map(|(name, value)| format!("{name} {}", quote_literal(value))).collect();
    let (name, server) = (quote_identifier(name), quote_identifier(server));
    format!("CREATE FOREIGN TABLE {name} ({}) SERVER {server} OPTIONS ({})", parts.join(", "), options.join(", "))
}

/// The commands of ALTER TABLE that bring a table up to what other clients have made of the store's.
#[pg_extern(sql = false)]
fn differences(relation: pgrx::PgRelation) -> Vec<String> {
    life::check_owner(relation.oid());
    let shape = Shape::load_as_it_is(relation.oid(), pg::current_user());
    shape.remote.check(shape.remote.refresh(&shape.table));
    let shape = Shape::load_as_it_is(shape.relation, shape.user);
    let (mut commands, mut names, mut taken) =
        (Vec::new(), Vec::new(), HashSet::from(SYSTEM_COLUMNS.map(String::from)));
    taken.extend(pg::columns(shape.relation).iter().map(|column| column.name().to_owned()));
    // The table cannot be used until all of these are made, so they are one statement.
    let mut overdue = Vec::new();
    for attribute in &shape.attributes {
        let (column, mut local) = (&attribute.column, pg::column_name(shape.relation, attribute.number));
        if shape.is_gone(attribute) {
            overdue.push(format!("DROP {}", quote_identifier(&local)));
        } else if attribute.is_misfit() {
            overdue.push(format!("ALTER {} TYPE {} USING NULL", quote_identifier(&local), sql_type(column)));
        } else if attribute.final_name == local && column.name != local {
            let old = std::mem::replace(&mut local, local_name(&column.name, &mut taken));
            commands.extend(
                (local == column.name)
                    .then(|| format!("RENAME {} TO {}", quote_identifier(old), quote_identifier(&local))),
            );
        }
        names.push((column.name.clone(), local));
    }
    if pg::family(shape.relation).len() > 1 && !overdue.is_empty() {
        // Its children would lose the columns' values.
        return Vec::new();
    }
    commands.splice(..0, (!overdue.is_empty()).then(|| overdue.join(", ")));
    if !label::has(shape.relation, "partial") {
        for column in shown_columns(&shape.table) {
            if column.role != Role::Time && !names.iter().any(|(stored, _)| *stored == column.name) {
                let local = local_name(&column.name, &mut taken);
                commands.push(format!("ADD {}", column_definition(&column, &local)));
                names.push((column.name, local));
            }
        }
    }
    let time = shape
        .attribute(shape.time_number())
        .and_then(|time| names.iter().find(|(stored, _)| *stored == time.column.name));
    let keys = shape.table.keys().into_iter().filter(|key| shape.keys.iter().all(|(_, declared)| declared != key));
    commands.extend(keys.filter_map(|key| key_definition(&key, &time?.1, &names)).map(|key| format!("ADD {key}")));
    commands
}

/// The statements that create the tables.
fn commands(statement: Ref<'_, pg_sys::ImportForeignSchemaStmt>, server: pg_sys::Oid) -> Vec<String> {
    if statement.remote_schema() != "timecrypt" || !statement.options().is_empty() {
        report(b"HV00Q", "a store has one schema, \"timecrypt\", and its import takes no options").raise();
    }
    let (remote, mut taken, mut commands) = (Remote::of(server, pg::current_user()), HashSet::new(), Vec::new());
    let mut names: Vec<_> = remote.client.tables().or_raise().into_iter().map(|listing| listing.name).collect();
    names.dedup();
    // Its lock waits for the worker's import.
    sql::run("SELECT timecrypt._hide('', '', false)", &[]);
    let schema = statement.target_schema();
    for name in names {
        let local = local_name(&name, &mut taken);
        // The worker may have been quicker.
        let shown = pg::relation_named(schema, &local).map(label::options).unwrap_or_default();
        let is_shown = pg::option(&shown, "table_name") == Some(&name) && label::server_in(&shown) == server;
        if statement.includes(&local) && !is_shown {
            match remote.client.table(&name) {
                Err(error) if error.kind() == ErrorKind::NotGranted => {
                    notice!("skipping \"{local}\": {}", error.message())
                }
                Err(error) if error.kind() == ErrorKind::Unverified => {
                    error::report_as(error::WARNING, &error).hint(format!("The table \"{local}\" is left out.")).warn()
                }
                table => commands.push(definition(&table.or_raise(), &local, &statement.server_name())),
            }
        }
    }
    commands
}

#[pg_guard]
pub unsafe extern "C-unwind" fn import_schema(
    statement: *mut pg_sys::ImportForeignSchemaStmt,
    server: pg_sys::Oid,
) -> *mut pg_sys::List {
    // SAFETY: the statement outlasts the callback, and the current memory lasts until the commands have run.
    let (statement, memory) = unsafe { (Ref::new(statement), Memory::current()) };
    pg::text_list(memory, &commands(statement, server)).as_ptr()
}
