//! Follows a statement that changes an encrypted table's columns or indexes.
//!
//! PostgreSQL changes its catalogs, and checks or converts the rows through the access method. What the store's table
//! must become follows from the columns before and after.

use super::rewrite;
use crate::declared::{self, Attribute, key_of};
use crate::error::{self, report};
use crate::pg::{self, Index};
use crate::rows::{self, Layout};
use crate::shape::Shape;
use crate::transaction::{self, Change, Reshaped};
use crate::types::{self, Codec};
use crate::{keys, label, origin};
use pgrx::pg_sys::{self, AttrNumber, FormData_pg_attribute, Oid, SubTransactionId};
use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use timecrypt::{Key, Kind, Mark, Role, Scan, Selection, Snapshot, Value};

/// What a statement needs of a table.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// No row can fail what it checks.
    Nothing,
    Rows,
    /// It may add, drop, rename or retype columns, and has the table to itself.
    Columns,
}

struct Altering {
    relation: Oid,
    subtransaction: SubTransactionId,
    need: Need,
    columns: Vec<FormData_pg_attribute>,
    indexes: Vec<Index>,
    before: Option<Rc<Shape>>,
    /// What its scans have seen, which a rewrite deletes.
    snapshot: RefCell<Option<Snapshot>>,
    /// Once its changes are noted: if the rows must be written again, the values of new columns.
    noted: OnceCell<Option<Vec<(AttrNumber, Value<'static>)>>>,
    is_rewritten: Cell<bool>,
}

thread_local! {
    static ALTERING: RefCell<Vec<Rc<Altering>>> = RefCell::default();
}

fn altering(relation: Oid) -> Option<Rc<Altering>> {
    ALTERING.with_borrow(|all| all.iter().find(|altering| altering.relation == relation).cloned())
}

pub fn is_altering(relation: Oid) -> bool {
    altering(relation).is_some()
}

pub fn roll_back(aborted: SubTransactionId) {
    ALTERING.with_borrow_mut(|all| all.retain(|altering| altering.subtransaction < aborted));
}

/// Call before the statement.
pub fn begin(relation: Oid, need: Need) {
    let before = (need == Need::Columns).then(|| {
        let shape = Shape::load_as_it_is(relation, pg::current_user());
        // What is known may be old, and a store that is out of reach is reported by whatever needs it.
        let is_newer = !transaction::creates(relation) && shape.remote.refresh(&shape.table).is_ok();
        Rc::new(if is_newer { Shape::load_as_it_is(relation, shape.user) } else { shape })
    });
    let _lock = pg::open(relation);
    let (columns, indexes, subtransaction) = (pg::columns(relation), pg::indexes(relation), pg::subtransaction());
    let (snapshot, noted, is_rewritten) = Default::default();
    let altering = Altering { relation, subtransaction, need, columns, indexes, before, snapshot, noted, is_rewritten };
    ALTERING.with_borrow_mut(|all| all.push(Rc::new(altering)));
}

/// All rows that still have their points, and the number of columns that the table had before the statement.
pub fn scan(relation: Oid) -> (Option<(Rc<Shape>, Layout, Scan)>, usize) {
    let altering = altering(relation);
    let width = altering.as_ref().map_or_else(|| pg::columns(relation).len(), |altering| altering.columns.len());
    if altering.as_ref().is_some_and(|altering| altering.need == Need::Nothing) {
        return (None, width);
    }
    let before = altering.as_ref().and_then(|altering| altering.before.clone());
    let shape = before.unwrap_or_else(|| Rc::new(Shape::load(relation, pg::current_user())));
    // Another client has retyped or dropped a column, and the statement only catches up with that.
    if shape.attributes.iter().any(|of| of.is_misfit() || shape.is_gone(of)) {
        return (None, width);
    }
    let (layout, snapshot) = (Layout::of(&shape, |_| true, &[]), shape.remote.client.snapshot());
    let scan = rows::scan((&shape, &snapshot), &layout, Selection::all(), |_| Mark::END);
    altering.inspect(|altering| drop(altering.snapshot.replace(Some(snapshot))));
    (Some((shape, layout, scan)), width)
}

/// Call before PostgreSQL gives the first of a table's rows back.
pub fn begin_rewriting(relation: Oid) {
    let altering = altering(relation);
    let Some((altering, before)) = altering.as_ref().and_then(|altering| Some((altering, altering.before.as_ref()?)))
    else {
        let is_refreshed = pg::class(relation).is_some_and(|class| class.relkind as u8 == pg_sys::RELKIND_MATVIEW);
        if label::is_encrypted(relation) && !is_refreshed {
            report(error::NOT_SUPPORTED, "this statement cannot rewrite an encrypted table").raise();
        }
        return;
    };
    altering.note(before);
    let dropped = before.alteration(&before.hidden).dropped;
    if let Some(column) = before.hidden.iter().find(|column| !dropped.contains(&column.name)) {
        report(
            error::NOT_SUPPORTED,
            format!("cannot rewrite \"{}\" without its column \"{}\"", before.table.name(), column.name),
        )
        .hint("The store's table has that column. Add it here first, in a statement of its own.")
        .raise();
    }
    if let Some(snapshot) = altering.snapshot.take().filter(|_| !altering.is_rewritten.replace(true)) {
        rewrite::begin(before, &snapshot, pg::writing_command());
    }
}

/// Has the rows follow the table's columns, if a statement has changed those. Call before a query reads them.
pub fn settle(relation: Oid) {
    let Some(altering) = altering(relation) else { return };
    let Some(before) = altering.before.as_ref().filter(|_| altering.has_changed_columns()) else { return };
    if let Some(added) = altering.note(before).filter(|_| !altering.is_rewritten.replace(true)) {
        rewrite::all_rows(before, added, pg::writing_command());
        pg::next_command();
    }
}

fn record(relation: Oid, change: Reshaped) {
    transaction::record(Change::Reshape(relation, change));
}

/// Has the options that name a column follow its new name, or its end.
fn follow_name(relation: Oid, old: &str, new: Option<&str>) {
    let (options, own) = (label::options(relation), |name: &str| format!("{}{name}", label::COLUMN));
    let renamed = |option: &str| {
        let names = declared::listed(pg::option(&options, option)?)
            .filter_map(|name| if name == old { new } else { Some(name) });
        Some(names.collect::<Vec<_>>().join(","))
    };
    let time =
        pg::option(&options, "time").and_then(|time| if time == old { new } else { Some(time) }).map(str::to_owned);
    let (old_option, new_option, mapped) = (own(old), new.map(own), pg::option(&options, &own(old)).map(str::to_owned));
    let changes = ["tags", "dimensions", "segmentby"].map(|option| (option, renamed(option)));
    let changes = changes.into_iter().chain([("time", time), (&old_option, None)]);
    label::change(relation, changes.chain(new_option.as_deref().map(|option| (option, mapped))));
}

impl Altering {
    fn has_changed_columns(&self) -> bool {
        let describe = |column: &FormData_pg_attribute| (column.name().to_owned(), column.atttypid, column.atttypmod);
        !pg::columns(self.relation).iter().map(describe).eq(self.columns.iter().map(describe))
    }

    fn note(&self, before: &Shape) -> Option<&Vec<(AttrNumber, Value<'static>)>> {
        self.noted.get_or_init(|| self.note_columns(before)).as_ref()
    }

    fn note_columns(&self, before: &Shape) -> Option<Vec<(AttrNumber, Value<'static>)>> {
        let (relation, now) = (self.relation, declared::live_columns(self.relation));
        // Until a new table has rows, it is created as it is declared at the commit.
        let is_fresh = transaction::creates(relation) && before.pending().is_none();
        let with_values =
            [before.table.settled_columns(), transaction::spooled_columns(relation, &before.remote)].concat();
        let has_values = |old: &Attribute| !is_fresh && with_values.iter().any(|column| column.name == old.column.name);
        let (mut added, mut must_rewrite) = (Vec::new(), false);
        for old in &before.attributes {
            let was = &self.columns[old.number as usize - 1];
            match now.iter().find(|new| new.attnum == old.number) {
                None => must_rewrite |= note_dropped(before, old, was.name(), is_fresh) && has_values(old),
                Some(new) if new.name() != was.name() => note_renamed(before, old, (was.name(), new.name()), is_fresh),
                Some(new) if (new.atttypid, new.atttypmod) == (was.atttypid, was.atttypmod) || !has_values(old) => {}
                Some(_) if old.is_misfit() => {}
                Some(new) => must_rewrite |= note_retyped(before, old, new),
            }
        }
        for new in now.iter().filter(|new| new.attnum as usize > self.columns.len() && !is_fresh) {
            let name =
                label::get(relation, &format!("{}{}", label::COLUMN, new.name())).unwrap_or(new.name().to_owned());
            let is_dropped = |change: &Reshaped| matches!(change, Reshaped::Dropped(dropped) if *dropped == name);
            let is_taken = before.attributes.iter().any(|old| old.column.name == name)
                || before.table.formerly(&name).is_some()
                || transaction::reshaped(relation).iter().any(is_dropped);
            if is_taken {
                record(relation, Reshaped::Named(new.attnum, rewrite::new_name(before, &name), None));
            }
            // A column that another client has added keeps its values.
            let is_shown = !is_taken && before.hidden.iter().any(|column| column.name == name);
            if let Some(kind) = types::kind_of(new.atttypid).filter(|_| new.atthasmissing && !is_shown) {
                let value = |memory: pg::Memory<'_>| {
                    let codec = Codec::new(new.atttypid, kind);
                    pg::with_missing_value(relation, new.attnum, memory, |datum| {
                        codec.value(datum, memory).into_owned()
                    })
                };
                added.extend(pg::in_temporary_memory(value).map(|value| (new.attnum, value)));
            }
        }
        if !transaction::reshaped(relation).is_empty() {
            label::change(relation, [label::revision()]);
        }
        (must_rewrite || !added.is_empty()).then_some(added)
    }
}

/// Says whether rows must be written again.
fn note_dropped(before: &Shape, old: &Attribute, name: &str, is_fresh: bool) -> bool {
    let relation = before.relation;
    if old.number == before.time_number() {
        report(error::INVALID_TABLE_DEFINITION, "cannot drop column named in partition key")
            .detail("It is the time of an encrypted table.")
            .raise();
    }
    follow_name(relation, name, None);
    if is_fresh || before.is_gone(old) {
        return false;
    } else if !before.table.is_own() && !transaction::creates(relation) {
        label::change(relation, [("partial", Some("true".into()))]);
        return false;
    }
    origin::check_own(relation, "drop a column of");
    record(relation, Reshaped::Dropped(old.column.name.clone()));
    old.column.role == Role::Tag
}

fn note_renamed(before: &Shape, old: &Attribute, (name, new_name): (&str, &str), is_fresh: bool) {
    let (relation, present) = (before.relation, &old.column.name);
    follow_name(relation, name, Some(new_name));
    if is_fresh || old.final_name != name {
        return;
    }
    let mut alteration = before.alteration(&[before.table.columns(), before.unsettled()].concat());
    alteration.renamed.retain(|(from, _)| from != present);
    alteration.renamed.extend((present != new_name).then(|| (present.clone(), new_name.to_owned())));
    let is_allowed =
        || origin::is_own(relation) && before.table.check_alteration(&alteration, &before.unsettled()).is_ok();
    if present == new_name || is_allowed() {
        record(relation, Reshaped::Named(old.number, present.clone(), Some(old.column.role)));
    } else {
        label::change(relation, [(format!("{}{new_name}", label::COLUMN).as_str(), Some(name.to_owned()))]);
        pgrx::notice!("the column keeps the name \"{name}\" in the store, where it cannot be renamed from here");
    }
}

/// Says whether rows must be written again.
fn note_retyped(before: &Shape, old: &Attribute, new: &FormData_pg_attribute) -> bool {
    let is_time = old.column.role == Role::Time;
    let kind = if is_time {
        pg::is_time_type(pg::base_type(new.atttypid)).then_some(Kind::Time)
    } else {
        types::kind_of(new.atttypid)
    };
    if old.number == before.time_number()
        && !(kind == Some(Kind::Time) || !is_time && declared::is_integer(new.atttypid))
    {
        report(
            error::NOT_SUPPORTED,
            format!("cannot give the time of an encrypted table the type {}", pg::type_name(new.atttypid, -1)),
        )
        .hint("Make a new table, and copy the rows.")
        .raise();
    }
    origin::check_own(before.relation, "retype a column of");
    // SQL's `json` takes text that `jsonb` does not.
    if kind == Some(old.column.kind) && (kind != Some(Kind::Json) || new.atttypid == old.codec.oid()) {
        record(before.relation, Reshaped::Redeclared(old.number));
        return false;
    }
    let can_be_tag = kind.is_some_and(|kind| kind.is_integer() || matches!(kind, Kind::Text | Kind::Boolean));
    rewrite::replace(before, old, if can_be_tag { old.column.role } else { Role::Field });
    true
}

/// Has the store's keys follow the declared ones, whose columns may have other names there than before.
pub fn note_keys(before: &Shape, after: &Shape) {
    note_key_changes(&before.keys.iter().map(|(_, key)| key.clone()).collect::<Vec<_>>(), after);
}

fn note_key_changes(before: &[Key], after: &Shape) {
    let may_drop = after.table.is_own() && origin::is_own(after.relation);
    for key in before.iter().filter(|key| may_drop && after.keys.iter().all(|(_, other)| other != *key)) {
        record(after.relation, Reshaped::Keyed(key.clone(), false));
    }
    for (_, key) in after.keys.iter().filter(|(_, key)| !before.contains(key)) {
        record(after.relation, Reshaped::Keyed(key.clone(), true));
    }
}

/// Checks a table's new keys, columns and roles now, and has them reach the store at commit.
pub fn check(shape: &Shape, known_keys: &[Key]) {
    note_key_changes(known_keys, shape);
    let (is_stored, unsettled) = (!transaction::creates(shape.relation), shape.unsettled());
    let alteration = shape.alteration(&[shape.table.columns(), unsettled.clone()].concat());
    if alteration != timecrypt::Alteration::default() {
        transaction::check_may_change(&shape.remote);
        shape.remote.check(shape.table.check_alteration(&alteration, &unsettled));
    }
    for (index, key) in &shape.keys {
        keys::check_form(shape, index);
        if !(known_keys.contains(key) || is_stored && shape.table.keys().contains(key)) {
            keys::check(shape, &shape.remote.client.snapshot(), (Some(index), key), None);
        }
    }
    let stored = shape.table.columns();
    let is_own = shape.table.is_own() && !shape.remote.is_read_only;
    let is_news = |draft: &timecrypt::Column| {
        if is_own { !stored.contains(draft) } else { stored.iter().all(|of| of.name != draft.name) }
    };
    if is_stored && shape.drafts.iter().any(is_news) {
        transaction::check_may_change(&shape.remote);
        shape.remote.check(shape.table.check_drafts(&shape.drafts));
        transaction::record(Change::Alter(shape.relation));
    }
}

/// Call after the statement. `give_up` is called for a new key that leaves out the time.
pub fn end(relation: Oid, give_up: impl FnOnce()) {
    let Some(altering) = altering(relation) else { return };
    if label::is_encrypted(relation) {
        settle(relation);
    }
    ALTERING.with_borrow_mut(|all| all.retain(|other| other.relation != relation));
    if !label::is_encrypted(relation) || origin::is_restored(relation) {
        return;
    }
    let indexes = pg::indexes(relation);
    if indexes == altering.indexes && !altering.has_changed_columns() {
        return;
    }
    let shape = Shape::load(relation, pg::current_user());
    if indexes.iter().any(|index| index.is_key && !index.columns.contains(&shape.time_number())) {
        return give_up();
    }
    let attributes = altering.before.as_ref().map_or(&shape.attributes, |before| &before.attributes);
    check(
        &shape,
        &altering
            .indexes
            .iter()
            .filter(|index| index.is_key)
            .map(|index| key_of(index, attributes))
            .collect::<Vec<_>>(),
    );
    pg::invalidate_plans_of(relation);
}
