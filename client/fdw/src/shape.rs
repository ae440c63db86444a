//! How a foreign table's columns map to those of its encrypted table.
//!
//! A column's role is settled at its first write. Until then the role follows the foreign table: the
//! columns in the option `tags` or with the comment `tag` are tags, and if there are none of
//! either, the text columns are. A virtual generated column has no values, and is not in the store.

use crate::error::{self, OrRaise, report};
use crate::remote::Remote;
use crate::transaction::{self, Pending};
use crate::types::{self, Codec};
use crate::{options, pg};
use pgrx::pg_sys::{self, AttrNumber, Oid};
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;
use timecrypt::{Column, Declaration, ErrorKind, Kind, Role, Table, TableSpec, View};

pub struct Attribute {
    pub number: AttrNumber,
    pub column: Column,
    pub codec: Codec,
    pub collation: Oid,
}

/// A foreign table as it is declared.
pub struct Declared {
    pub server: Oid,
    pub spec: TableSpec,
    pub attributes: Vec<Attribute>,
}

fn no_time_column(table: &str) -> ! {
    report(error::INVALID_TABLE_DEFINITION, format!("encrypted table \"{table}\" needs a time column"))
        .hint("Add a timestamptz, timestamp or date column. In Telegraf, set tags_as_foreign_keys = false. For a plaintext table, use a schema that is not encrypted, such as \"local\".")
        .raise()
}

impl Declared {
    /// The caller holds a lock on `relation`. `settled` gives the role of a column that has one.
    pub fn load(relation: Oid, settled: impl Fn(&str) -> Option<Column>) -> Self {
        let (server, options) = (pg::table_server(relation), pg::table_options(relation));
        let (descriptor, table) = (pg::columns(relation), pg::relation_name(relation));
        let live: Vec<_> =
            descriptor.iter().filter(|attribute| !attribute.is_dropped() && !pg::is_virtual(attribute)).collect();
        let stored_name = |attribute: &pg_sys::FormData_pg_attribute| {
            let options = pg::column_options(relation, attribute.attnum);
            pg::option(&options, "column_name").unwrap_or(attribute.name()).to_owned()
        };
        let named: Vec<_> = live
            .iter()
            .map(|&attribute| (attribute, stored_name(attribute)))
            .map(|(a, name)| (a, settled(&name), name))
            .collect();

        let is_open = named.iter().any(|(_, settled, _)| settled.is_none());
        let listed: Option<Vec<&str>> =
            pg::option(&options, "tags").map(|tags| tags.split(',').map(str::trim).collect());
        let is_listed =
            |attribute: &pg_sys::FormData_pg_attribute| listed.iter().flatten().any(|&tag| tag == attribute.name());
        let is_marked = |attribute: &pg_sys::FormData_pg_attribute| {
            is_listed(attribute) || pg::column_comment(relation, attribute.attnum).split(' ').next() == Some("tag")
        };
        let marked: Vec<_> =
            live.iter().filter(|attribute| is_open && is_marked(attribute)).map(|attribute| attribute.attnum).collect();
        let base = |attribute: &pg_sys::FormData_pg_attribute| pg::base_type(attribute.atttypid);
        let times = || live.iter().filter(|attribute| pg::is_time_type(base(attribute)));
        let time = match pg::option(&options, "time") {
            Some(name) => times().find(|attribute| attribute.name() == name),
            None => times().min_by_key(|attribute| (base(attribute) == pg_sys::DATEOID, attribute.name() != "time")),
        };
        let time = named
            .iter()
            .find(|(_, settled, _)| settled.as_ref().is_some_and(|column| column.role == Role::Time))
            .map(|(a, ..)| a)
            .or(time);
        let time = time.unwrap_or_else(|| no_time_column(&table));
        let (time, counts_days) = (time.attnum, base(time) == pg_sys::DATEOID);

        let attribute = |(attribute, settled, name): (&pg_sys::FormData_pg_attribute, Option<Column>, String)| {
            let (number, oid) = (attribute.attnum, attribute.atttypid);
            let sql_type = || pg::type_name(oid, attribute.atttypmod);
            let kind = if number == time && pg::is_time_type(base(attribute)) {
                Some(Kind::Time)
            } else {
                types::kind_of(oid)
            };
            let kind = kind.unwrap_or_else(|| {
                report(
                    error::NOT_SUPPORTED,
                    format!("column \"{name}\" of an encrypted table cannot be of type {}", sql_type()),
                )
                .hint("Its values would mean nothing outside this database. Store their names as text.")
                .raise()
            });
            let column = settled.unwrap_or_else(|| {
                // Telegraf's `tags_as_jsonb` marks a column that can only be a field.
                let is_tag = (marked.contains(&number) && (kind != Kind::Json || is_listed(attribute)))
                    || (marked.is_empty() && listed.is_none() && pg::is_text_type(base(attribute)));
                let role = if is_tag { Role::Tag } else { Role::Field };
                let mut column = Column::new(name, kind, if kind == Kind::Time { Role::Time } else { role });
                column.sql_type = Some(sql_type());
                column
            });
            if column.kind != kind {
                report(
                    error::DATATYPE_MISMATCH,
                    format!("column \"{}\" of \"{table}\" is of type {}", column.name, sql_type()),
                )
                .detail(format!("In the store it is of type {}.", column.kind))
                .hint("Drop the foreign table, and make it again with IMPORT FOREIGN SCHEMA.")
                .raise();
            }
            Attribute { number, column, codec: Codec::new(oid, kind), collation: attribute.attcollation }
        };
        let attributes: Vec<_> = named.into_iter().map(attribute).collect();

        let columns: Vec<_> = attributes.iter().map(|attribute| attribute.column.clone()).collect();
        let mut spec = TableSpec::new(stored_table_name(relation), columns).drafts();
        let duration = |name: &str| pg::option(&options, name).map(|text| timecrypt::parse_duration(text).or_raise());
        let usual = if counts_days { Duration::from_micros(types::DAY as u64) } else { spec.window };
        (spec.window, spec.epoch) = (duration("window").unwrap_or(usual), duration("epoch"));
        spec.chunk_bytes = pg::option(&options, "chunk_bytes").map(options::chunk_bytes);
        spec.compact_chunks = pg::option(&options, "compact_chunks") == Some("true");
        spec.erasable = pg::option(&options, "erasable") == Some("true");
        spec.statistics = Declaration::parse_list(pg::option(&options, "statistics").unwrap_or_default()).or_raise();
        spec.retention = pg::option(&options, "retention").map(|policy| policy.parse().or_raise());
        Self { server, spec, attributes }
    }
}

/// What is not found here is a column that a statistic names.
pub fn check_spec(spec: &TableSpec) {
    match spec.check() {
        Err(error) if error.kind() == ErrorKind::NotFound => error::report_as(b"42703", &error).raise(),
        checked => checked.or_raise(),
    }
}

pub fn stored_table_name(relation: Oid) -> String {
    let options = pg::table_options(relation);
    pg::option(&options, "table_name").map_or_else(|| pg::relation_name(relation), str::to_owned)
}

/// A foreign table with its encrypted table, as one user sees it in this transaction.
pub struct Shape {
    pub relation: Oid,
    pub remote: Rc<Remote>,
    /// Not in the store yet, if this transaction creates it.
    pub table: Table,
    pub attributes: Vec<Attribute>,
    /// The columns that the store has not settled.
    pub drafts: Vec<Column>,
}

impl Shape {
    /// The caller holds a lock on `relation`.
    pub fn load(relation: Oid, user: Oid) -> Self {
        let remote = Remote::of_table(relation, user);
        let stored = (!transaction::creates(relation)).then(|| remote.table(relation, &stored_table_name(relation)));
        let pending = transaction::spooled_columns(relation, &remote);
        let load = || {
            let settled = stored.as_ref().map(Table::settled_columns).unwrap_or_default();
            let declared = Declared::load(relation, |name| {
                settled.iter().chain(&pending).find(|column| column.name == name).cloned()
            });
            let is_draft = |column: &&Column| !settled.iter().any(|other| other.name == column.name);
            let drafts: Vec<_> = declared.spec.columns.iter().filter(is_draft).cloned().collect();
            (declared, drafts)
        };
        let (mut declared, mut drafts) = load();
        // Another client may have settled the drafts since. A store that is out of reach is reported by
        // whatever needs it next, which for a write is the commit.
        if stored.as_ref().is_some_and(|table| !drafts.is_empty() && remote.refresh(table).is_ok()) {
            (declared, drafts) = load();
        }
        let table = stored.unwrap_or_else(|| remote.client.unstored_table(&declared.spec).or_raise());
        Self { relation, remote, table, attributes: declared.attributes, drafts }
    }

    /// The rows that this transaction has for the table, to add to.
    pub fn start_writing(&self) -> Rc<RefCell<Pending>> {
        transaction::start_writing(self.relation, &self.remote, &self.table)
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
        self.attributes.iter().find(|attribute| attribute.number == number)
    }

    pub fn role(&self, number: AttrNumber) -> Option<Role> {
        self.attribute(number).map(|attribute| attribute.column.role)
    }

    pub fn time(&self) -> &Attribute {
        let time = self.attributes.iter().find(|attribute| attribute.column.role == Role::Time);
        time.unwrap_or_else(|| no_time_column(self.table.name()))
    }

    /// The column that a plan refers to, which must still have one of the roles that it relied on.
    pub fn planned(&self, number: AttrNumber, roles: &[Role]) -> &Attribute {
        self.attribute(number).filter(|attribute| roles.contains(&attribute.column.role)).unwrap_or_else(|| {
            pg::invalidate_all_plans();
            report(
                b"40001",
                format!("a column of \"{}\" changed its role after the query was planned", self.table.name()),
            )
            .hint("Run the query again.")
            .raise()
        })
    }
}
