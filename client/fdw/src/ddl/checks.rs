//! Checks that what a statement declares of a table is true of the table in the store.
//!
//! A table's parameters say how to create it, so a table that the store already has must agree with them.
//! Its constraints must hold for the rows, which PostgreSQL has not seen.

use crate::access::reshape;
use crate::error::{self, OrRaise, report};
use crate::shape::Shape;
use crate::{declared, label, options, pg};
use pgrx::pg_sys::Oid;
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use timecrypt::{Declaration, Retention, Role, Timestamp, parse_duration};

/// The parameters that only the store's table can answer for.
pub const STORE_PARAMETERS: [&str; 7] =
    ["window", "epoch", "chunk_bytes", "compact_chunks", "erasable", "statistics", "retention"];

/// Fails if one of a table's options that `is_given` differs from the table that it shows.
pub fn check_parameters(shape: &Shape, is_given: impl Fn(&str) -> bool) {
    let table = &shape.table;
    shape.remote.check(shape.remote.refresh(table));
    let named = |role: Role| -> Vec<String> {
        let columns = shape.attributes.iter().filter(|attribute| attribute.column.role == role);
        columns.map(|attribute| pg::column_name(shape.relation, attribute.number)).collect()
    };
    for (name, value) in label::options(shape.relation).into_iter().filter(|(name, _)| is_given(name)) {
        let holds = match name.as_str() {
            "window" => parse_duration(&value).or_raise() == table.window(),
            "epoch" => Some(parse_duration(&value).or_raise()) == table.epoch(),
            "chunk_bytes" => Some(options::chunk_bytes(&value)) == table.chunk_bytes(),
            "compact_chunks" => (value == "true") == table.has_compact_chunks(),
            "erasable" => (value == "true") == table.erasure_key_file().is_some(),
            "statistics" => {
                Declaration::parse_list(&value).or_raise().iter().all(|one| table.statistics().contains(one))
            }
            "retention" => Some(value.parse::<Retention>().or_raise()) == table.retention(),
            "time" => pg::column_name(shape.relation, shape.time_number()) == value,
            "tags" => {
                let (listed, tags): (Vec<_>, _) = (declared::listed(&value).collect(), named(Role::Tag));
                // An empty list leaves the tags to comments.
                listed.is_empty()
                    || (listed.len() == tags.len() && tags.iter().all(|tag| listed.contains(&tag.as_str())))
            }
            _ => true,
        };
        if !holds {
            report(error::INVALID_PARAMETER, format!("encrypted table \"{}\" does not have {name} '{value}'", table.name()))
                .detail("It is in the store already, and a parameter does not change it.")
                .hint("Leave the parameter out. For statistics and retention, call timecrypt.add_statistics or timecrypt.set_retention.")
                .raise();
        }
    }
}

/// Has the store's table get the keys that it lacks.
pub fn check_keys(shape: &Shape) {
    super::encrypt::check_keys(shape.relation, &pg::column_name(shape.relation, shape.time_number()));
    reshape::check(shape, &[]);
}

/// For a table that CREATE TABLE has found in the store.
pub fn check_attached(relation: Oid, is_time_given: bool) {
    let shape = Shape::load(relation, pg::current_user());
    check_parameters(&shape, |name| name != "time" || is_time_given);
    let time = pg::column_name(relation, shape.time_number());
    let partial = shape.table.columns().len() > shape.attributes.len() + usize::from(shape.clock.is_some());
    label::change(
        relation,
        [
            ("time", Some(time)),
            ("origin", None),
            ("partial", (partial || !shape.hidden.is_empty()).then(|| "true".into())),
        ],
    );
    check_keys(&shape);
    check_constraints(&shape);
}

/// Something that PostgreSQL takes to hold for every row.
struct Constraint {
    kind: String,
    name: String,
    condition: String,
}

fn constraints_of(relation: Oid) -> Vec<Constraint> {
    let read = || -> pgrx::spi::Result<Vec<Constraint>> {
        Spi::connect_mut(|spi| {
            let rows = spi.update("SELECT * FROM timecrypt._constraints($1)", None, &[relation.into()])?;
            let constraint = |row: pgrx::spi::SpiHeapTupleData<'_>| {
                let text = |column: usize| row.get::<String>(column).map(Option::unwrap_or_default);
                Ok(Constraint { kind: text(1)?, name: text(2)?, condition: text(3)? })
            };
            rows.map(constraint).collect()
        })
    };
    read().unwrap_or_else(|cause| error!("cannot list the constraints: {cause}"))
}

/// Conditions that between them select the times which still have their rows.
fn intact(shape: &Shape) -> Vec<String> {
    if shape.clock.is_some() {
        return vec!["true".into()];
    }
    let time = quote_identifier(pg::column_name(shape.relation, shape.time().number));
    let downsampled = shape.table.decayed();
    let starts = [Timestamp::STORABLE.start].into_iter().chain(downsampled.iter().map(|range| range.times.end));
    let ends = downsampled.iter().map(|range| range.times.start).chain([Timestamp::STORABLE.end]);
    let ranges = starts.zip(ends).filter(|(start, end)| start < end);
    ranges.map(|(start, end)| format!("{time} >= '{start}' AND {time} < '{end}'")).collect()
}

fn check_constraints(shape: &Shape) {
    let relation = shape.relation;
    let (name, table) = (pg::relation_name(relation), pg::qualified_name(relation));
    for Constraint { kind, name: constraint, condition } in constraints_of(relation) {
        // Every row has a time, and a reader of statistics could not look.
        if kind == "not null" && constraint == pg::column_name(relation, shape.time_number()) {
            continue;
        }
        let is_violated = |times: &String| {
            let sql = format!("SELECT EXISTS (SELECT FROM ONLY {table} WHERE {times} AND ({condition}) IS FALSE)");
            Spi::get_one::<bool>(&sql).unwrap_or_else(|cause| error!("cannot check the rows: {cause}")) == Some(true)
        };
        if intact(shape).iter().any(is_violated) {
            match kind.as_str() {
                "not null" => report(
                    error::NOT_NULL_VIOLATION,
                    format!("column \"{constraint}\" of relation \"{name}\" contains null values"),
                ),
                "check" => report(
                    b"23514",
                    format!("check constraint \"{constraint}\" of relation \"{name}\" is violated by some row"),
                ),
                _ => report(b"23514", format!("partition constraint of relation \"{name}\" is violated by some row")),
            }
            .raise();
        }
    }
}
