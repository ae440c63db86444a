//! A declared table together with the store's table that it shows.

use crate::declared::{Attribute, Clock, Declared};
use crate::error::{self, OrRaise, report};
use crate::pg::{self, Index};
use crate::remote::Remote;
use crate::transaction::{self, Pending, Reshaped};
use pgrx::pg_sys::{AttrNumber, Oid};
use std::cell::RefCell;
use std::rc::Rc;
use timecrypt::{Alteration, Column, Key, Role, Table, View};

/// As one user sees it in this transaction.
pub struct Shape {
    pub relation: Oid,
    pub user: Oid,
    pub remote: Rc<Remote>,
    /// Not in the store yet, if this transaction creates it.
    pub table: Table,
    pub attributes: Vec<Attribute>,
    time: Attribute,
    pub clock: Option<Clock>,
    /// The declared keys.
    pub keys: Vec<(Index, Key)>,
    /// The columns that the store has not settled.
    pub drafts: Vec<Column>,
    /// The tags and fields that rows may have, and that are not declared here.
    pub hidden: Vec<Column>,
}

impl Shape {
    /// The caller holds a lock on `relation`.
    pub fn load(relation: Oid, user: Oid) -> Self {
        let shape = Self::load_as_it_is(relation, user);
        let name = |attribute: &Attribute| (pg::column_name(relation, attribute.number), pg::relation_name(relation));
        if let Some(misfit) = shape.attributes.iter().find(|attribute| attribute.is_misfit()) {
            let (column, table) = name(misfit);
            report(
                error::DATATYPE_MISMATCH,
                format!("column \"{column}\" of \"{table}\" is of type {}", misfit.sql_type),
            )
            .detail(format!("In the store it is of type {}.", misfit.column.kind))
            .hint("Remove the table here with DROP FOREIGN TABLE, and make it again with IMPORT FOREIGN SCHEMA.")
            .raise();
        } else if let Some((column, table)) =
            shape.attributes.iter().find(|attribute| shape.is_gone(attribute)).map(name)
        {
            report(b"42703", format!("column \"{column}\" of \"{table}\" has been dropped in the store"))
                .hint("Drop it here too, with ALTER TABLE.")
                .raise();
        }
        shape
    }

    /// Also if another client has dropped or retyped one of its columns.
    pub fn load_as_it_is(relation: Oid, user: Oid) -> Self {
        let remote = Remote::of_table(relation, user);
        let stored = (!transaction::creates(relation)).then(|| remote.table(relation).or_raise());
        let pending = transaction::spooled_columns(relation, &remote);
        let load = || {
            let settled = stored.as_ref().map(Table::settled_columns).unwrap_or_default();
            let find = |name: &str| settled.iter().chain(&pending).find(|column| column.name == name).cloned();
            // Another client may have renamed it.
            let renamed = |name: &str| find(&stored.as_ref()?.formerly(name)??);
            let declared = Declared::load(relation, |name| find(name).or_else(|| renamed(name)));
            let is_draft = |column: &&Column| !settled.iter().any(|other| other.name == column.name);
            let drafts: Vec<_> = declared.spec.columns.iter().filter(is_draft).cloned().collect();
            let mut hidden: Vec<Column> = Vec::new();
            for column in settled.iter().chain(&pending).filter(|column| column.role != Role::Time) {
                let is_known = declared.spec.columns.iter().chain(&hidden).any(|other| other.name == column.name);
                hidden.extend((!is_known).then(|| column.clone()));
            }
            (declared, drafts, hidden)
        };
        let mut loaded = load();
        // Another client may have settled the drafts since. A store that is out of reach is reported by
        // whatever needs it next, which for a write is the commit.
        let may_be_stale = !loaded.1.is_empty() || loaded.0.attributes.iter().any(Attribute::is_misfit);
        if stored.as_ref().is_some_and(|table| may_be_stale && remote.refresh(table).is_ok()) {
            loaded = load();
        }
        let (Declared { spec, attributes, time, clock, keys, .. }, drafts, hidden) = loaded;
        let table = stored.unwrap_or_else(|| remote.client.unstored_table(&spec).or_raise());
        Self { relation, user, remote, table, attributes, time, clock, keys, drafts, hidden }
    }

    /// Whether another client has dropped the column.
    pub fn is_gone(&self, attribute: &Attribute) -> bool {
        self.table.formerly(&attribute.column.name) == Some(None)
    }

    /// The rows that this transaction has for the table, to add to.
    pub fn start_writing(&self) -> Rc<RefCell<Pending>> {
        transaction::start_writing((self.relation, self.user), &self.remote, &self.table)
    }

    pub fn pending(&self) -> Option<Rc<RefCell<Pending>>> {
        transaction::pending(self.relation, &self.remote)
    }

    /// The drafts, and the hidden columns that only pending rows have.
    pub fn unsettled(&self) -> Vec<Column> {
        let settled = if self.hidden.is_empty() { Vec::new() } else { self.table.settled_columns() };
        let pending = self.hidden.iter().filter(|column| !settled.iter().any(|other| other.name == column.name));
        self.drafts.iter().chain(pending).cloned().collect()
    }

    /// What this transaction's commit is to change of the store's table, once that has `columns`.
    pub fn alteration(&self, columns: &[Column]) -> Alteration {
        let mut alteration = Alteration::default();
        for change in transaction::reshaped(self.relation) {
            match change {
                Reshaped::Named(number, name, _) => {
                    let attribute = self.attribute(number).filter(|of| of.column.name == name && of.final_name != name);
                    let renamed = attribute.map(|attribute| (name, attribute.final_name.clone()));
                    alteration.renamed.extend(renamed.filter(|renamed| !alteration.renamed.contains(renamed)));
                }
                Reshaped::Redeclared(number) => {
                    alteration
                        .redeclared
                        .extend(self.attribute(number).map(|of| (of.column.name.clone(), of.sql_type.clone())));
                }
                Reshaped::Dropped(name) => {
                    let is_there =
                        columns.iter().any(|column| column.name == name) && !alteration.dropped.contains(&name);
                    alteration.dropped.extend(is_there.then_some(name));
                }
                Reshaped::Keyed(key, is_added) => {
                    alteration.added_keys.retain(|other| *other != key);
                    alteration.dropped_keys.retain(|other| *other != key);
                    if is_added { &mut alteration.added_keys } else { &mut alteration.dropped_keys }.push(key);
                }
                Reshaped::Rewritten => {}
            }
        }
        let (declared, stored) = (|key: &Key| self.keys.iter().any(|(_, other)| other == key), self.table.keys());
        alteration.added_keys.retain(|key| declared(key) && !stored.contains(key));
        alteration.dropped_keys.retain(|key| !declared(key));
        alteration
    }

    /// The views that this identity reads the table through. An owner has none.
    pub fn views(&self) -> Vec<View> {
        if self.table.is_own() {
            Vec::new()
        } else {
            self.remote.check(self.remote.refresh(&self.table).and_then(|()| self.table.known_views()))
        }
    }

    /// Whether rows would leave out a part of what this identity can read. This asks the store.
    pub fn lacks_points(&self) -> bool {
        self.remote.client.is_oblivious()
            || !self.table.decayed().is_empty()
            || self.views().iter().any(|view| view.resolution.is_some())
    }

    pub fn attribute(&self, number: AttrNumber) -> Option<&Attribute> {
        self.attributes.iter().chain([&self.time]).find(|attribute| attribute.number == number)
    }

    pub fn role(&self, number: AttrNumber) -> Option<Role> {
        self.attribute(number).map(|attribute| attribute.column.role)
    }

    /// The store's time. Beside an integer time, no column here shows it.
    pub fn time(&self) -> &Attribute {
        &self.time
    }

    /// The column that a statement knows as the time.
    pub fn time_number(&self) -> AttrNumber {
        self.clock.map_or(self.time.number, |clock| clock.number)
    }

    /// The column that a plan refers to, which must still have one of the roles that it relied on.
    pub fn planned(&self, number: AttrNumber, roles: &[Role]) -> &Attribute {
        self.attribute(number).filter(|attribute| roles.contains(&attribute.column.role)).unwrap_or_else(|| {
            pg::invalidate_all_plans();
            report(
                error::SERIALIZATION_FAILURE,
                format!("a column of \"{}\" changed its role after the query was planned", self.table.name()),
            )
            .hint("Run the query again.")
            .raise()
        })
    }
}
