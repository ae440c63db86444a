//! An encrypted table as this database declares it: its columns' kinds and roles, its time and its keys.
//!
//! A column's role is settled at its first write. Until then it follows the declaration: the columns in the option
//! `tags` or with the comment `tag` are tags, and if there are none of either, they are *implied* by types, keys and
//! indexes. A virtual generated column has no values, and is not in the store.

use crate::error::{self, OrRaise, report};
use crate::pg::{self, Index};
use crate::transaction::{self, Reshaped};
use crate::types::{self, Codec};
use crate::{label, options};
use pgrx::pg_sys::{self, AttrNumber, FormData_pg_attribute, Oid};
use std::time::Duration;
use timecrypt::{Column, Declaration, ErrorKind, Key, Kind, Role, TableSpec, Timestamp};

/// The store's time column beside an integer time, and a number for it that no column of PostgreSQL's has.
const DERIVED_TIME: (&str, AttrNumber) = ("_time", -100);
/// In the declared type of an integer time, this comes before its unit.
pub const UNIT_COMMENT: &str = " /* time in ";

#[derive(Clone)]
pub struct Attribute {
    pub number: AttrNumber,
    pub column: Column,
    pub codec: Codec,
    pub collation: Oid,
    /// Its name in the store once this transaction has committed.
    pub final_name: String,
    /// Its type here, as the store is told it.
    pub sql_type: String,
}

impl Attribute {
    /// Whether its type here does not fit the one that it has in the store.
    pub fn is_misfit(&self) -> bool {
        self.codec.kind() != self.column.kind
    }
}

/// An integer time. It is a field, and the store's time follows from it. So it holds any number, and its unit decides
/// only how well rows are spread over windows.
#[derive(Clone, Copy, PartialEq)]
pub struct Clock {
    pub number: AttrNumber,
    ticks_per_second: i64,
}

impl Clock {
    pub fn time(self, ticks: i64) -> Timestamp {
        let micros = (i128::from(ticks) * i128::from(types::SECOND)).div_euclid(self.ticks_per_second.into());
        let (first, last) = (Timestamp::STORABLE.start.micros(), Timestamp::STORABLE.end.micros() - 1);
        Timestamp::from_micros(micros.clamp(first.into(), last.into()) as i64)
    }
}

#[derive(Clone)]
pub struct Declared {
    pub server: Oid,
    pub spec: TableSpec,
    pub attributes: Vec<Attribute>,
    pub time: Attribute,
    pub clock: Option<Clock>,
    /// The unique indexes that have the time, each as the store knows it.
    pub keys: Vec<(Index, Key)>,
}

/// The columns that have values.
pub fn live_columns(relation: Oid) -> Vec<FormData_pg_attribute> {
    let mut columns = pg::columns(relation);
    columns.retain(|column| !column.is_dropped() && !pg::is_virtual(column));
    columns
}

/// The columns that could be the time, the likeliest first.
pub fn time_candidates(live: &[FormData_pg_attribute]) -> Vec<&FormData_pg_attribute> {
    let mut times: Vec<_> = live.iter().filter(|column| pg::is_time_type(pg::base_type(column.atttypid))).collect();
    times.sort_by_key(|column| (pg::base_type(column.atttypid) == pg_sys::DATEOID, column.name() != "time"));
    times
}

pub fn is_integer(oid: Oid) -> bool {
    matches!(pg::base_type(oid), pg_sys::INT2OID | pg_sys::INT4OID | pg_sys::INT8OID)
}

/// The names in the option `tags`.
pub fn listed(tags: &str) -> impl Iterator<Item = &str> {
    tags.split(',').map(str::trim).filter(|tag| !tag.is_empty())
}

/// Whether a comment makes a column a tag, as Telegraf's do.
pub fn is_commented(relation: Oid, column: AttrNumber) -> bool {
    pg::column_comment(relation, column).split(' ').next() == Some("tag")
}

/// The tags of a table that names none: what its keys have beside the time. Without such, its text columns, those that
/// refer to another table, and those that an index has before the time.
fn implied_tags(relation: Oid, live: &[FormData_pg_attribute], time: AttrNumber, indexes: &[Index]) -> Vec<AttrNumber> {
    let is_text = |column: &FormData_pg_attribute| pg::is_text_type(pg::base_type(column.atttypid));
    // A number or a uuid with a default is likely to be another in each row.
    let can_name = |column: &&FormData_pg_attribute| {
        let base = pg::base_type(column.atttypid);
        let is_id = (is_integer(base) || base == pg_sys::UUIDOID) && !column.atthasdef && column.attidentity == 0;
        column.attnum != time && (is_text(column) || pg::is_enum(base) || is_id)
    };
    let with = |holds: &dyn Fn(&FormData_pg_attribute) -> bool| -> Vec<_> {
        live.iter().filter(can_name).filter(|column| holds(column)).map(|column| column.attnum).collect()
    };
    let mut keys = indexes.iter().filter(|index| index.is_key).peekable();
    let has_keys = keys.peek().is_some();
    let of_keys = with(&|column| has_keys && keys.clone().all(|key| key.columns.contains(&column.attnum)));
    if !of_keys.is_empty() {
        return of_keys;
    }
    let referring = pg::referring_columns(relation);
    let leads = |index: &Index, number: AttrNumber| {
        index.columns.iter().position(|&other| other == time).is_some_and(|at| index.columns[..at].contains(&number))
    };
    with(&|column| {
        is_text(column) || referring.contains(&column.attnum) || indexes.iter().any(|index| leads(index, column.attnum))
    })
}

/// A unique index as the store knows it.
pub fn key_of(index: &Index, attributes: &[Attribute]) -> Key {
    let columns = attributes.iter().filter(|of| index.columns.contains(&of.number) && of.column.role != Role::Time);
    Key::new(columns.map(|attribute| &attribute.column.name)).with_equal_nulls(index.has_equal_nulls)
}

pub fn no_time_column(table: &str) -> ! {
    report(error::INVALID_TABLE_DEFINITION, format!("encrypted table \"{table}\" needs a time column"))
        .hint("Give it a timestamptz, timestamp or date column, or name an integer one with create_hypertable.")
        .raise()
}

impl Declared {
    /// The caller holds a lock on `relation`. `settled` gives the column of that name, if it has its role.
    pub fn load(relation: Oid, settled: impl Fn(&str) -> Option<Column>) -> Self {
        let (options, live, table) = (label::options(relation), live_columns(relation), pg::relation_name(relation));
        let (reshaped, indexes) = (transaction::reshaped(relation), pg::indexes(relation));
        let named = |attribute: &FormData_pg_attribute| {
            let final_name = pg::option(&options, &format!("{}{}", label::COLUMN, attribute.name()));
            let final_name = final_name.unwrap_or(attribute.name()).to_owned();
            let mut present = reshaped.iter().rev().filter_map(|change| match change {
                Reshaped::Named(number, name, role) if *number == attribute.attnum => Some((name.clone(), *role)),
                _ => None,
            });
            let (name, role) = present.next().unwrap_or((final_name.clone(), None));
            (settled(&name), name, final_name, role)
        };
        let named: Vec<_> = live.iter().map(named).collect();

        let is_time = |(_, (settled, ..)): &(_, &(Option<Column>, _, _, _))| {
            settled.as_ref().is_some_and(|of| of.role == Role::Time)
        };
        let stored_time = live.iter().zip(&named).find(is_time).map(|(attribute, _)| attribute);
        let time = stored_time.or_else(|| match pg::option(&options, "time") {
            Some(name) => live.iter().find(|attribute| attribute.name() == name),
            None => time_candidates(&live).first().copied(),
        });
        let unit =
            pg::option(&options, "unit").and_then(|unit| options::UNITS.into_iter().find(|(name, _)| *name == unit));
        let unit = unit.filter(|_| stored_time.is_none() && time.is_some_and(|time| is_integer(time.atttypid)));
        let is_usable = |time: &&FormData_pg_attribute| {
            stored_time.is_some() || unit.is_some() || pg::is_time_type(pg::base_type(time.atttypid))
        };
        let time = time.filter(is_usable).unwrap_or_else(|| no_time_column(&table));
        let clock = unit.map(|(_, ticks_per_second)| Clock { number: time.attnum, ticks_per_second });

        let given = pg::option(&options, "tags").map(|tags| listed(tags).collect::<Vec<_>>());
        let is_listed = |attribute: &FormData_pg_attribute| given.iter().flatten().any(|&tag| tag == attribute.name());
        let mut tags = Vec::new();
        if named.iter().any(|(settled, ..)| settled.is_none()) {
            let is_marked = |of: &&FormData_pg_attribute| is_listed(of) || is_commented(relation, of.attnum);
            tags.extend(live.iter().filter(is_marked).map(|attribute| attribute.attnum));
            if tags.is_empty() && given.is_none() {
                tags = implied_tags(relation, &live, time.attnum, &indexes);
            }
        }

        let attribute = |(attribute, (settled, name, final_name, role)): (
            &FormData_pg_attribute,
            (Option<Column>, String, _, Option<Role>),
        )| {
            let (number, oid) = (attribute.attnum, attribute.atttypid);
            let mut sql_type = pg::type_name(oid, attribute.atttypmod);
            let is_time = number == time.attnum && pg::is_time_type(pg::base_type(oid));
            let kind = if is_time { Some(Kind::Time) } else { types::kind_of(oid) }.unwrap_or_else(|| {
                report(
                    error::NOT_SUPPORTED,
                    format!("column \"{name}\" of an encrypted table cannot be of type {sql_type}"),
                )
                .hint("Its values would mean nothing outside this database. Store their names as text.")
                .raise()
            });
            if let Some((unit, _)) = unit.filter(|_| number == time.attnum) {
                sql_type = format!("{sql_type}{UNIT_COMMENT}{unit} */");
            }
            let column = settled.unwrap_or_else(|| {
                // Telegraf's `tags_as_jsonb` marks a column that can only be a field.
                let is_tag =
                    tags.contains(&number) && number != time.attnum && (kind != Kind::Json || is_listed(attribute));
                let role =
                    if is_time { Role::Time } else { role.unwrap_or(if is_tag { Role::Tag } else { Role::Field }) };
                let mut column = Column::new(name, kind, role);
                column.sql_type = Some(sql_type.clone());
                column
            });
            Attribute {
                number,
                column,
                codec: Codec::new(oid, kind),
                collation: attribute.attcollation,
                final_name,
                sql_type,
            }
        };
        let attributes: Vec<_> = live.iter().zip(named).map(attribute).collect();
        let of_time =
            attributes.iter().find(|attribute| attribute.column.role == Role::Time).cloned().unwrap_or_else(|| {
                let ((name, number), codec) = (DERIVED_TIME, Codec::new(pg_sys::TIMESTAMPTZOID, Kind::Time));
                let (column, final_name, sql_type) = (Column::time(name), name.to_owned(), String::new());
                Attribute { number, column, codec, collation: Oid::INVALID, final_name, sql_type }
            });

        let keys = indexes.into_iter().filter(|index| index.is_key && index.columns.contains(&time.attnum));
        let keys: Vec<_> =
            keys.map(|index| (key_of(&index, &attributes), index)).map(|(key, index)| (index, key)).collect();

        let columns = attributes.iter().chain(clock.map(|_| &of_time)).map(|attribute| attribute.column.clone());
        let name = pg::option(&options, "table_name").map_or(table, str::to_owned);
        let mut spec = TableSpec::new(name, columns.collect::<Vec<_>>()).drafts();
        let duration = |name: &str| pg::option(&options, name).map(|text| timecrypt::parse_duration(text).or_raise());
        let counts_days = pg::base_type(time.atttypid) == pg_sys::DATEOID;
        let usual = if counts_days { Duration::from_micros(types::DAY as u64) } else { spec.window };
        (spec.window, spec.epoch) = (duration("window").unwrap_or(usual), duration("epoch"));
        spec.chunk_bytes = pg::option(&options, "chunk_bytes").map(options::chunk_bytes);
        spec.compact_chunks = pg::option(&options, "compact_chunks") == Some("true");
        spec.erasable = pg::option(&options, "erasable") == Some("true");
        spec.statistics = Declaration::parse_list(pg::option(&options, "statistics").unwrap_or_default()).or_raise();
        spec.retention = pg::option(&options, "retention").map(|policy| policy.parse().or_raise());
        for (_, key) in &keys {
            spec.keys.extend((!spec.keys.contains(key)).then(|| key.clone()));
        }
        Self { server: label::server_in(&options), spec, attributes, time: of_time, clock, keys }
    }
}

/// What is not found here is a column that a statistic names.
pub fn check_spec(spec: &TableSpec) {
    match spec.check() {
        Err(error) if error.kind() == ErrorKind::NotFound => error::report_as(b"42703", &error).raise(),
        checked => checked.or_raise(),
    }
}
