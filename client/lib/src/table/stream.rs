//! A stream: the rows of a table with one combination of tags.

use super::definition::{Definition, Role};
use crate::data::value::{Kind, Value};
use crate::error::Result;
use std::sync::Arc;
use timecrypt_core::codec::{self, FormatError, Reader, Writer};
use timecrypt_core::ids::{ColumnId, StreamId};

pub(crate) type Tags = Vec<(Arc<str>, Value<'static>)>;

/// The rows of a table with one combination of tags.
#[derive(Debug, Clone)]
pub struct Stream {
    pub(crate) id: StreamId,
    /// Those that are not NULL.
    pub(crate) tags: Tags,
    /// The position of the directory entry that lists it.
    pub(crate) listed: u64,
}

impl Stream {
    /// Its id, which is the `uuid` that the store knows it by.
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// The value of a tag.
    pub fn tag(&self, name: &str) -> &Value<'static> {
        self.tags().find(|(tag, _)| *tag == name).map_or(&Value::Null, |(_, value)| value)
    }

    /// Its tags that are not NULL.
    pub fn tags(&self) -> impl Iterator<Item = (&str, &Value<'static>)> {
        self.tags.iter().map(|(name, value)| (&**name, value))
    }

    /// The bytes that the id is a hash of. NULLs are left out, so a new tag changes no id.
    pub(crate) fn encode_tags(&self, definition: &Definition) -> Result<Vec<u8>> {
        let tags = self.tags().map(|(name, value)| Ok((definition.slot_as(name, true)?.id, value)));
        let mut tags = tags.collect::<Result<Vec<_>>>()?;
        tags.sort();
        let mut out = Vec::new();
        out.put_list(tags, |out, (id, value)| {
            out.put_unsigned(id.0.into());
            put_tag(out, value);
        });
        Ok(out)
    }

    pub(crate) fn read_tags(reader: &mut Reader<'_>, columns: &TagColumns) -> codec::Result<Tags> {
        reader.list(|reader| {
            let id = ColumnId(reader.number()?);
            let (_, name, kind) = columns.0.iter().find(|column| column.0 == id).ok_or(FormatError::Invalid("tag"))?;
            let value = match kind {
                Kind::Text => reader.text()?.to_owned().into(),
                Kind::Boolean => Value::Bool(reader.flag()?),
                _ => Value::Int(reader.signed()?),
            };
            Ok((name.clone(), value))
        })
    }
}

/// Appends a tag's value.
pub(crate) fn put_tag(out: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::Int(n) => out.put_signed(*n),
        Value::Bool(b) => out.push((*b).into()),
        Value::Text(text) => out.put_bytes(text.as_bytes()),
        _ => unreachable!("a tag is text, an integer or a boolean"),
    }
}

/// A table's tags, with names that all its streams share.
pub(crate) struct TagColumns(Vec<(ColumnId, Arc<str>, Kind)>);

impl TagColumns {
    pub fn of(definition: &Definition) -> Self {
        let tags = definition.slots.iter().filter(|slot| slot.column.role == Role::Tag);
        Self(tags.map(|slot| (slot.id, slot.column.name.as_str().into(), slot.column.kind)).collect())
    }
}

/// The tags as `name=value` pairs.
impl std::fmt::Display for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs: Vec<_> = self.tags().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}
