//! Checks unique keys before the commit does, and reports a violation as PostgreSQL would.
//!
//! The keys are the store's, so they bind every gateway and the CLI. A table's indexes only declare them.

use crate::error::{self, OrRaise, report};
use crate::pg::{self, Index};
use crate::shape::Shape;
use pgrx::spi::quote_identifier;
use timecrypt::{Duplicate, Error, Key, Mark, Role, Snapshot, Spool, Value};

/// The keys that the table will have in the store, each with the index that declares it here.
pub fn all(shape: &Shape) -> Vec<(Option<Index>, Key)> {
    let mut stored = shape.table.keys();
    if !stored.is_empty() {
        stored = shape.alteration(&shape.table.columns()).keys_after(&stored);
    }
    stored.retain(|key| shape.keys.iter().all(|(_, declared)| declared != key));
    let declared = shape.keys.iter().map(|(index, key)| (Some(index.clone()), key.clone()));
    declared.chain(stored.into_iter().map(|key| (None, key))).collect()
}

/// Refuses a key that the library would enforce in another way than PostgreSQL.
pub fn check_form(shape: &Shape, index: &Index) {
    let columns = pg::columns(shape.relation);
    let is_plain = |(&number, &collation): (&i16, &_)| {
        let attribute = shape.attribute(number);
        attribute.is_some_and(|of| of.codec.can_be_in_key(columns[number as usize - 1].atttypmod, collation))
    };
    if index.is_special || !index.columns.iter().zip(&index.collations).all(is_plain) {
        report(
            error::NOT_SUPPORTED,
            format!("\"{}\" cannot be a key of an encrypted table", pg::relation_name(index.oid)),
        )
        .detail("Clients that have no PostgreSQL check such a key too, so it compares plain columns of all rows.")
        .hint("Use columns of numbers, times, booleans, text, uuid, bytea or an enum, and no expression or WHERE.")
        .raise();
    }
}

/// `(a, b)=(1, 2)`.
fn describe(shape: &Shape, index: &Index, duplicate: &Duplicate) -> String {
    let attributes = || index.columns.iter().filter_map(|&number| shape.attribute(number));
    let names: Vec<_> = attributes().map(|of| quote_identifier(pg::column_name(shape.relation, of.number))).collect();
    let shown = attributes().map(|attribute| {
        let value =
            duplicate.values.iter().find(|(name, _)| *name == attribute.column.name).map(|(_, value)| value.clone());
        let time = (attribute.column.role == Role::Time).then_some(Value::Time(duplicate.time));
        attribute.codec.shown(&time.or(value).unwrap_or(Value::Null))
    });
    format!("({})=({})", names.join(", "), shown.collect::<Vec<_>>().join(", "))
}

/// Fails if two rows have `key`: at the times of the pending rows from `since` on, or for a new key at any.
pub fn check(shape: &Shape, snapshot: &Snapshot, (index, key): (Option<&Index>, &Key), since: Option<Mark>) {
    let (pending, none) = (shape.pending(), Spool::new(&[]).or_raise());
    let pending = pending.as_ref().map(|pending| pending.borrow());
    let spool = pending.as_ref().map_or(&none, |pending| &pending.spool);
    let Some(duplicate) = shape.remote.check(snapshot.find_duplicate(&shape.table, key, spool, since)) else { return };
    let Some(index) = index else { return Err(Error::from(duplicate)).or_raise() };
    let name = pg::relation_name(index.oid);
    let (message, fault) = match since {
        Some(_) => (format!("duplicate key value violates unique constraint \"{name}\""), "already exists"),
        None => (format!("could not create unique index \"{name}\""), "is duplicated"),
    };
    let mut violation = report(error::UNIQUE_VIOLATION, message);
    if pg::may_select(pg::current_user(), shape.relation) && !pg::has_row_security(shape.relation) {
        violation = violation.detail(format!("Key {} {fault}.", describe(shape, index, &duplicate)));
    }
    violation
        .of_constraint([pg::schema_name(pg::schema_of(shape.relation)), pg::relation_name(shape.relation), name])
        .raise()
}
