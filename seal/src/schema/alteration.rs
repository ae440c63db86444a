//! Unique keys, and changes that drop or rename columns.
//!
//! Records and streams know a column by its id, so neither change touches a row. A dropped column keeps its id and
//! loses its name. Its values stay in old records until those are rewritten, and no later grant opens them.

use super::{Attribute, Definition, Role, check_name};
use crate::error::{Error, ErrorKind, Result};
use std::collections::HashSet;
use timecrypt_core::codec::{self, Reader, Writer, require};
use timecrypt_core::ids::ColumnId;

const MAX_KEYS: usize = 32;
const MAX_FORMER_NAMES: usize = 100;

/// Columns whose values, with the time, are in no two rows. Numbers are compared by value, and text by its bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    columns: Vec<String>,
    nulls_are_equal: bool,
}

impl Key {
    /// Of the time and these tags or fields. As in SQL, a row with a NULL in one conflicts with no other.
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut columns: Vec<String> = columns.into_iter().map(Into::into).collect();
        columns.sort();
        columns.dedup();
        Self { columns, nulls_are_equal: false }
    }

    /// Sets whether NULL counts as a value, as with SQL's `NULLS NOT DISTINCT`.
    #[must_use]
    pub fn with_equal_nulls(self, nulls_are_equal: bool) -> Self {
        Self { nulls_are_equal, ..self }
    }

    /// Its tags and fields, in the order of their names.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// Whether NULL counts as a value.
    pub fn has_equal_nulls(&self) -> bool {
        self.nulls_are_equal
    }
}

/// Changes to a table's columns and keys that take effect together. All names are those from before.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Alteration {
    /// The keys that have one of these go too.
    pub dropped: Vec<String>,
    /// Each with its new name.
    pub renamed: Vec<(String, String)>,
    /// Each with its new [`sql_type`](super::Column::sql_type).
    pub redeclared: Vec<(String, String)>,
    /// These are checked against the rows.
    pub added_keys: Vec<Key>,
    /// A key that the table does not have is passed over.
    pub dropped_keys: Vec<Key>,
}

impl Alteration {
    /// What it makes of `keys`, under the names from before.
    #[doc(hidden)]
    pub fn keys_after(&self, keys: &[Key]) -> Vec<Key> {
        let mut after: Vec<Key> = Vec::new();
        for key in keys.iter().filter(|key| !self.dropped_keys.contains(key)).chain(&self.added_keys) {
            if !after.contains(key) && !key.columns.iter().any(|name| self.dropped.contains(name)) {
                after.push(key.clone());
            }
        }
        after
    }
}

impl Attribute {
    fn rename(&mut self, name: String) -> (String, ColumnId) {
        (std::mem::replace(&mut self.column.name, name), self.id)
    }
}

impl Definition {
    /// The columns that have not been dropped, in the order of their declaration.
    pub fn live(&self) -> impl Iterator<Item = &Attribute> {
        self.attributes.iter().filter(|attribute| !attribute.is_dropped)
    }

    /// The column that last had `name`, which no column has now.
    pub fn formerly(&self, name: &str) -> Option<&Attribute> {
        let (_, id) = self.former_names.iter().find(|(former, _)| former == name)?;
        self.attributes.iter().find(|attribute| attribute.id == *id)
    }

    pub fn altered(&self, alteration: &Alteration) -> Result<Self> {
        let Alteration { dropped, renamed, redeclared, .. } = alteration;
        let place = |name: &str| {
            let id = self.attribute(name)?.id;
            Ok::<_, Error>(self.attributes.iter().take_while(|attribute| attribute.id != id).count())
        };
        let mut next = self.clone();
        for (name, sql_type) in redeclared {
            next.attributes[place(name)?].column.sql_type = Some(sql_type.clone());
        }
        let mut former = Vec::new();
        for (name, new) in renamed {
            check_name("column", new)?;
            former.push(next.attributes[place(name)?].rename(new.clone()));
        }
        for name in dropped {
            let attribute = &mut next.attributes[place(name)?];
            if attribute.column.role == Role::Time {
                return Err(Error::usage("the time column cannot be dropped"));
            }
            attribute.is_dropped = true;
            former.push(attribute.rename(format!("dropped column {}", attribute.id.0)));
        }
        // A statistic's declaration is sealed with the names that it was made with.
        let inputs = self.derived.iter().flat_map(|derived| &derived.derivation).flat_map(|of| of.inputs());
        let inputs: HashSet<_> = inputs.collect();
        if let Some((name, _)) = former.iter().find(|(_, id)| inputs.contains(id)) {
            return Err(Error::usage(format!(
                "cannot drop, rename or retype {name:?}, which a statistic is declared on"
            )));
        }

        next.former_names.extend(former.into_iter().filter(|&(_, id)| !self.attribute_by_id(id).is_draft()));
        next.attributes.retain(|attribute| !(attribute.is_dropped && attribute.is_draft()));
        for (at, draft) in next.attributes.iter_mut().enumerate().filter(|(_, attribute)| attribute.is_draft()) {
            draft.id = ColumnId(u16::MAX - at as u16);
        }
        let mut names = HashSet::new();
        if let Some(twice) = next.attributes.iter().find(|attribute| !names.insert(&attribute.column.name)) {
            let message = format!("the table has a column {:?} already", twice.column.name);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        next.forget_taken_names();

        let new_name = |name: &String| renamed.iter().find(|(old, _)| old == name).map_or(name, |(_, new)| new).clone();
        let keys = alteration.keys_after(&self.keys).into_iter();
        next.keys =
            keys.map(|key| Key::new(key.columns.iter().map(new_name)).with_equal_nulls(key.nulls_are_equal)).collect();
        next.check_keys().map(|()| next)
    }

    pub(super) fn forget_taken_names(&mut self) {
        let Self { former_names, attributes, .. } = self;
        former_names.retain(|(name, _)| attributes.iter().all(|attribute| attribute.column.name != *name));
        former_names.drain(..former_names.len().saturating_sub(MAX_FORMER_NAMES));
    }

    pub(super) fn check_keys(&self) -> Result<()> {
        if self.keys.len() > MAX_KEYS {
            return Err(Error::limit(format!("a table can have at most {MAX_KEYS} unique keys")));
        }
        for name in self.keys.iter().flat_map(|key| &key.columns) {
            if self.attribute(name)?.column.role == Role::Time {
                return Err(Error::usage("every key has the time, and names only its other columns"));
            }
        }
        Ok(())
    }

    /// Writes nothing for a table that has no keys, and all its columns under their first names.
    pub(super) fn write_alterations(&self, out: &mut Vec<u8>) {
        let dropped: Vec<_> = self.attributes.iter().filter(|attribute| attribute.is_dropped).collect();
        if dropped.is_empty() && self.former_names.is_empty() && self.keys.is_empty() && !self.allows_search {
            return;
        }
        out.put_list(dropped, |out, attribute| out.put_unsigned(attribute.id.0.into()));
        out.put_list(&self.former_names, |out, (name, id)| {
            out.put_bytes(name.as_bytes());
            out.put_unsigned(id.0.into());
        });
        out.put_list(&self.keys, |out, key| {
            out.put_list(&key.columns, |out, name| out.put_bytes(name.as_bytes()));
            out.push(key.nulls_are_equal.into());
        });
        out.extend(self.allows_search.then_some(1));
    }

    pub(super) fn read_alterations(&mut self, reader: &mut Reader<'_>) -> codec::Result<()> {
        if reader.rest().is_empty() {
            return Ok(());
        }
        let dropped: HashSet<ColumnId> = reader.list(|reader| reader.number().map(ColumnId))?;
        self.attributes.iter_mut().for_each(|attribute| attribute.is_dropped = dropped.contains(&attribute.id));
        self.former_names = reader.list(|reader| Ok((reader.text()?.to_owned(), ColumnId(reader.number()?))))?;
        self.keys = reader.list(|reader| {
            let columns: Vec<&str> = reader.list(Reader::text)?;
            Ok(Key::new(columns).with_equal_nulls(reader.flag()?))
        })?;
        self.allows_search = !reader.rest().is_empty();
        require(!self.allows_search || reader.flag()?, "definition")?;
        require(!dropped.contains(&ColumnId::TIME) && self.check_keys().is_ok(), "definition")
    }
}
