//! IMPORT FOREIGN SCHEMA: a foreign table for each table that the identity can read.

use crate::error::{self, OrRaise, report};
use crate::remote::Remote;
use crate::{major, pg, types};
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
    let declared = column.sql_type.as_deref().map(major::parse_type);
    let fits = |&(oid, _): &(pg_sys::Oid, i32)| {
        if column.kind == Kind::Time { types::is_time_type(oid) } else { types::kind_of(oid) == Some(column.kind) }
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

#[pg_guard]
pub unsafe extern "C-unwind" fn import_schema(
    statement: *mut pg_sys::ImportForeignSchemaStmt,
    server: pg_sys::Oid,
) -> *mut pg_sys::List {
    if pg::text((*statement).remote_schema) != "timecrypt" || !(*statement).options.is_null() {
        report(b"HV00Q", "a store has one schema, \"timecrypt\", and its import takes no options").raise();
    }
    let (remote, mut taken, mut commands) = (Remote::of(server, pg::current_user()), HashSet::new(), Vec::new());
    let mut names: Vec<_> = remote.client.tables().or_raise().into_iter().map(|listing| listing.name).collect();
    names.dedup();
    for name in names {
        let local = local_name(&name, &mut taken);
        if pg_sys::IsImportableForeignTable(pg::c_text(&local), statement) {
            match remote.client.table(&name) {
                Err(error) if error.kind() == ErrorKind::NotGranted => {
                    notice!("skipping \"{local}\": {}", error.message())
                }
                Err(error) if error.kind() == ErrorKind::Unverified => {
                    error::report_as(error::WARNING, &error).hint(format!("The table \"{local}\" is left out.")).warn()
                }
                table => commands.push(pg::c_text(&definition(
                    &table.or_raise(),
                    &local,
                    &pg::text((*statement).server_name),
                ))),
            }
        }
    }
    pg::list(commands)
}
