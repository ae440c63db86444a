//! IMPORT FOREIGN SCHEMA: a foreign table for each table that the identity can read.

use crate::error::{self, OrRaise, report};
use crate::pg::{self, Memory, Ref};
use crate::remote::Remote;
use crate::types;
use pgrx::prelude::*;
use pgrx::spi::{quote_identifier, quote_literal};
use std::collections::HashSet;
use timecrypt::{Column, ErrorKind, Kind, Role, Table};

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

fn definition(table: &Table, name: &str, server: &str) -> String {
    let mut taken = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"].map(String::from).into();
    let (mut columns, mut tags, mut time) = (Vec::new(), Vec::new(), String::new());
    for column in table.readable_columns() {
        let local = local_name(&column.name, &mut taken);
        let options = if local == column.name {
            String::new()
        } else {
            format!(" OPTIONS (column_name {})", quote_literal(&column.name))
        };
        let not_null = if column.role == Role::Time { " NOT NULL" } else { "" };
        columns.push(format!("{} {}{options}{not_null}", quote_identifier(&local), sql_type(&column)));
        match column.role {
            Role::Time => time = local,
            Role::Tag => tags.push(local),
            Role::Field => {}
        }
    }
    let options = [table.name(), &time, &tags.join(",")].map(quote_literal);
    let (name, server, [stored, time, tags]) = (quote_identifier(name), quote_identifier(server), options);
    format!(
        "CREATE FOREIGN TABLE {name} ({}) SERVER {server} OPTIONS (table_name {stored}, time {time}, tags {tags})",
        columns.join(", ")
    )
}

/// The statements that create the foreign tables.
fn commands(statement: Ref<'_, pg_sys::ImportForeignSchemaStmt>, server: pg_sys::Oid) -> Vec<String> {
    if statement.remote_schema() != "timecrypt" || !statement.options().is_empty() {
        report(b"HV00Q", "a store has one schema, \"timecrypt\", and its import takes no options").raise();
    }
    let (remote, mut taken, mut commands) = (Remote::of(server, pg::current_user()), HashSet::new(), Vec::new());
    let mut names: Vec<_> = remote.client.tables().or_raise().into_iter().map(|listing| listing.name).collect();
    names.dedup();
    for name in names {
        let local = local_name(&name, &mut taken);
        if statement.includes(&local) {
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
