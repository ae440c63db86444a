//! A table's parameters say how to create it. For one that the store has, they must be true of it.

use crate::error::{self, OrRaise, report};
use crate::pg;
use crate::shape::Shape;
use pgrx::pg_sys;
use timecrypt::{Declaration, Retention, Role, parse_duration};

/// Those that only the store's table can answer for.
pub const OF_STORE: [&str; 5] = ["window", "epoch", "chunk_bytes", "statistics", "retention"];

/// Fails if one of the foreign table's options that `is_given` differs from the table that it shows.
pub unsafe fn check(shape: &Shape, is_given: impl Fn(&str) -> bool) {
    let table = &shape.table;
    shape.remote.check(shape.remote.refresh(table));
    let named = |role: Role| -> Vec<String> {
        let columns = shape.attributes.iter().filter(|attribute| attribute.column.role == role);
        columns.map(|attribute| pg::text(pg_sys::get_attname(shape.relation, attribute.number, false))).collect()
    };
    for (name, value) in pg::foreign_table(shape.relation).1.into_iter().filter(|(name, _)| is_given(name)) {
        let holds = match name.as_str() {
            "window" => parse_duration(&value).or_raise() == table.window(),
            "epoch" => Some(parse_duration(&value).or_raise()) == table.epoch(),
            "chunk_bytes" => Some(crate::options::chunk_bytes(&value)) == table.chunk_bytes(),
            "statistics" => {
                Declaration::parse_list(&value).or_raise().iter().all(|one| table.statistics().contains(one))
            }
            "retention" => Some(value.parse::<Retention>().or_raise()) == table.retention(),
            "time" => named(Role::Time) == [value.clone()],
            "tags" => {
                let (listed, tags): (Vec<_>, _) =
                    (value.split(',').map(str::trim).filter(|tag| !tag.is_empty()).collect(), named(Role::Tag));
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
