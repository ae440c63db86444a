//! The functions that declare statistics, set retention, downsample ranges and maintain a table, and the
//! functions that list what was declared, set and downsampled.

use crate::declared::check_spec;
use crate::error::{self, OrRaise, report, required};
use crate::label::is_encrypted;
use crate::shape::Shape;
use crate::types::{library_time, postgres_time};
use crate::{origin, pg, transaction};
use pgrx::PgRelation;
use pgrx::datetime::{Interval, TimestampWithTimeZone};
use pgrx::prelude::*;
use std::time::Duration;
use timecrypt::{Decayed, Declaration, MaintainOptions, Retention, Table, TableSpec, Timestamp};

fn check_encrypted(relation: &PgRelation) {
    if !is_encrypted(relation.oid()) {
        report(error::UNDEFINED_TABLE, format!("\"{}\" is not an encrypted table", relation.name())).raise();
    }
}

pub fn check_owner(relation: pg_sys::Oid) {
    if !pg::owns(relation) {
        report(error::INSUFFICIENT_PRIVILEGE, format!("must be owner of table {}", pg::relation_name(relation)))
            .raise();
    }
}

/// Fails unless the caller owns the table.
pub fn owned(relation: &PgRelation) -> Shape {
    check_encrypted(relation);
    check_owner(relation.oid());
    let shape = Shape::load(relation.oid(), pg::current_user());
    shape.remote.check_may_act();
    shape
}

/// The table as the store has it now, for a caller who may read it.
pub fn current(relation: &PgRelation) -> Shape {
    check_encrypted(relation);
    if !pg::may_select(pg::current_user(), relation.oid()) {
        report(error::INSUFFICIENT_PRIVILEGE, format!("permission denied for table {}", relation.name())).raise();
    }
    let shape = Shape::load(relation.oid(), pg::current_user());
    if !transaction::creates(relation.oid()) {
        shape.remote.check(shape.remote.refresh(&shape.table));
    }
    shape
}

fn change<T>(function: &str, relation: &PgRelation, work: impl FnOnce(&Shape) -> timecrypt::Result<T>) -> T {
    transaction::check_immediate(function);
    let shape = owned(relation);
    let result = shape.remote.check(work(&shape));
    // Another way to read may be better now.
    pg::invalidate_plans_of(relation.oid());
    result
}

/// After a change, which stands even if this fails.
fn refresh_rollups(table: &Table) -> timecrypt::Result<()> {
    let hint = "The change was made, but the rollups were not refreshed. No answer depends on them.";
    table.refresh_rollups().map_err(|error| error.with_hint(hint))
}

#[pg_extern(sql = false)]
fn add_statistics(relation: PgRelation, statistics: &str) {
    let declarations = Declaration::parse_list(statistics).or_raise();
    change("add_statistics", &relation, |Shape { table, attributes, drafts, .. }| {
        let columns: Vec<_> = attributes.iter().map(|attribute| attribute.column.clone()).collect();
        check_spec(&declarations.iter().cloned().fold(TableSpec::new(table.name(), columns), TableSpec::statistic));
        // The store may not know yet that a comment has made a column a field.
        table.add_drafts(drafts)?;
        table.add_statistics(&declarations)?;
        refresh_rollups(table)
    });
}

#[pg_extern(sql = false)]
fn allow_search(relation: PgRelation, allowed: bool, confirm: bool) {
    let leaks = if confirm { timecrypt::Leaks::Accept } else { timecrypt::Leaks::Refuse };
    change("allow_search", &relation, |shape| shape.table.allow_search(allowed, leaks));
}

#[pg_extern(sql = false)]
fn statistics(relation: PgRelation) -> SetOfIterator<'static, String> {
    SetOfIterator::new(current(&relation).table.statistics().into_iter().map(|declaration| declaration.to_string()))
}

/// As an aggregate's argument this function is called for each row, so it asks the store only once.
#[pg_extern(sql = false)]
unsafe fn edges_of_field(relation: pg_sys::Oid, field: &str, call: pg_sys::FunctionCallInfo) -> Vec<f64> {
    // SAFETY: PostgreSQL passes the call, and nothing else uses this function's `fn_extra`.
    let mut known = unsafe { pgrx::pg_func_extra(call, Vec::new) };
    declared_edges(relation, field, &mut known)
}

fn declared_edges(relation: pg_sys::Oid, field: &str, known: &mut Vec<(pg_sys::Oid, String, Vec<f64>)>) -> Vec<f64> {
    if let Some((.., edges)) = known.iter().find(|(of, name, _)| (*of, name.as_str()) == (relation, field)) {
        return edges.clone();
    }
    let opened = pg::open(relation);
    let edges = match current(&opened).table.declared_bins(field) {
        Err(error) if error.kind() == timecrypt::ErrorKind::NotFound => {
            report(b"42704", format!("no histogram is declared for \"{field}\" of \"{}\"", opened.name()))
                .hint("Declare one with timecrypt.add_statistics, or give the edges.")
                .raise()
        }
        bins => bins.or_raise().edges().to_vec(),
    };
    known.push((relation, field.to_owned(), edges.clone()));
    edges
}

#[pg_extern(sql = false)]
fn set_retention(relation: Option<PgRelation>, policy: Option<&str>) {
    let policy = policy.map(|policy| policy.parse::<Retention>().or_raise());
    change("set_retention", &required("table", relation), |shape| {
        origin::check_own(shape.relation, "set the retention of");
        shape.table.set_retention(policy.as_ref())
    });
}

#[pg_extern(sql = false)]
fn retention(relation: PgRelation) -> Option<String> {
    let stored = current(&relation).table.retention();
    transaction::retention(relation.oid()).unwrap_or(stored).map(|policy| policy.to_string())
}

/// The start of what can be stored stands for no bound.
fn bound(time: Timestamp) -> Option<TimestampWithTimeZone> {
    TimestampWithTimeZone::try_from(if time <= Timestamp::STORABLE.start { i64::MIN } else { postgres_time(time) }).ok()
}

#[pg_extern(sql = false)]
fn roll_up(
    relation: Option<PgRelation>,
    from_time: Option<TimestampWithTimeZone>,
    to_time: Option<TimestampWithTimeZone>,
    every: Option<Interval>,
) -> TableIterator<
    'static,
    (name!(from_time, Option<TimestampWithTimeZone>), name!(to_time, Option<TimestampWithTimeZone>)),
> {
    let [from, to] = [from_time, to_time].map(|time| library_time(required("bounds", time).into_inner()));
    let every = every.map(|every| {
        let micros = u64::try_from(every.as_micros()).ok().filter(|_| every.months() == 0);
        Duration::from_micros(micros.unwrap_or_else(|| {
            report(error::INVALID_PARAMETER, "the buckets' length must be positive, and have no months or years")
                .raise()
        }))
    });
    let times = change("roll_up", &required("table", relation), |Shape { relation, table, .. }| {
        origin::check_own(*relation, "downsample");
        let times = table.roll_up(from..to, every)?;
        refresh_rollups(table).map(|()| times)
    });
    TableIterator::once((bound(times.start), bound(times.end)))
}

#[pg_extern(sql = false)]
fn rolled_up(
    relation: PgRelation,
) -> TableIterator<
    'static,
    (
        name!(from_time, Option<TimestampWithTimeZone>),
        name!(to_time, Option<TimestampWithTimeZone>),
        name!(every, Option<Interval>),
    ),
> {
    let row = |Decayed { times, every, .. }: Decayed| {
        let (days, seconds) = (every.as_secs() / 86_400, every.as_secs() % 86_400);
        (bound(times.start), bound(times.end), Interval::new(0, days as i32, seconds as i64 * 1_000_000).ok())
    };
    TableIterator::new(current(&relation).table.decayed().into_iter().map(row))
}

#[pg_extern(sql = false)]
fn maintain(relation: PgRelation) -> i64 {
    let Shape { remote, table, .. } = owned(&relation);
    if transaction::creates(relation.oid()) {
        return 0;
    }
    remote.check(table.maintain_with(&MaintainOptions::new().compact_all())).compacted.rows as i64
}
