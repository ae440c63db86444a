//! Checks a new constraint against a table's rows. PostgreSQL does not, for a foreign table.

use crate::error::{self, report};
use crate::pg;
use crate::shape::Shape;
use pgrx::pg_sys::{self, Oid};
use pgrx::prelude::*;
use pgrx::spi::quote_identifier;
use timecrypt::Timestamp;

/// Something that PostgreSQL takes to hold for every row.
#[derive(PartialEq, Eq)]
pub struct Constraint {
    kind: String,
    name: String,
    condition: String,
}

pub fn of(relation: Oid) -> Vec<Constraint> {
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
    crate::version::check();
    read().unwrap_or_else(|cause| error!("cannot list the constraints: {cause}"))
}

/// Conditions that between them select the times which still have their rows.
unsafe fn intact(shape: &Shape) -> Vec<String> {
    let time = quote_identifier(pg::text(pg_sys::get_attname(shape.relation, shape.time().number, false)));
    let gone = shape.table.decayed();
    let starts = [Timestamp::STORABLE.start].into_iter().chain(gone.iter().map(|range| range.times.end));
    let ends = gone.iter().map(|range| range.times.start).chain([Timestamp::STORABLE.end]);
    let ranges = starts.zip(ends).filter(|(start, end)| start < end);
    ranges.map(|(start, end)| format!("{time} >= '{start}' AND {time} < '{end}'")).collect()
}

/// Validates those that are not among `known`. The caller holds a lock on `relation`.
pub unsafe fn validate(relation: Oid, known: &[Constraint]) {
    let (name, schema) = (pg::relation_name(relation), pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation)));
    let table = pg::text(pg_sys::quote_qualified_identifier(schema, pg::c_text(&name)));
    for Constraint { kind, name: constraint, condition } in of(relation).into_iter().filter(|new| !known.contains(new))
    {
        let shape = Shape::load(relation, pg::current_user());
        // Every row has a time, and a reader of statistics could not look.
        if kind == "not null" && constraint == pg::text(pg_sys::get_attname(relation, shape.time().number, false)) {
            continue;
        }
        shape.remote.check(shape.remote.refresh(&shape.table));
        let is_violated = |times: &String| {
            let sql = format!("SELECT EXISTS (SELECT FROM ONLY {table} WHERE {times} AND ({condition}) IS FALSE)");
            Spi::get_one::<bool>(&sql).unwrap_or_else(|cause| error!("cannot check the rows: {cause}")) == Some(true)
        };
        if intact(&shape).iter().any(is_violated) {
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
