//! A stream: the rows of a table with one combination of tags.

use super::{Definition, Role};
use crate::data::value::{Kind, Value};
use crate::error::Result;
use crate::sync::lock;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use timecrypt_core::codec::{self, FormatError, Reader, Writer};
use timecrypt_core::ids::{ColumnId, StreamId};

pub type Tags = Vec<(Arc<str>, Value<'static>)>;

/// The rows of a table with one combination of tags.
#[derive(Debug, Clone)]
pub struct Stream {
    #[doc(hidden)]
    pub id: StreamId,
    /// Those that are not NULL.
    #[doc(hidden)]
    pub tags: Tags,
    /// The position of the directory entry that lists it, or the greatest number if none does yet.
    #[doc(hidden)]
    pub listed: u64,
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

    /// The bytes that tell it from the table's other streams. NULLs are left out, so a new tag changes none.
    #[doc(hidden)]
    pub fn encode_tags(&self, definition: &Definition) -> Result<Vec<u8>> {
        self.encode_some_tags(definition, None)
    }

    /// Like [`Self::encode_tags`], as if it had `only` these.
    #[doc(hidden)]
    pub fn encode_some_tags(&self, definition: &Definition, only: Option<&[ColumnId]>) -> Result<Vec<u8>> {
        let tags = self.tags().map(|(name, value)| Ok((definition.attribute_as(name, true)?.id, value)));
        let mut tags = tags.collect::<Result<Vec<_>>>()?;
        tags.retain(|(id, _)| only.is_none_or(|only| only.contains(id)));
        tags.sort();
        let mut out = Vec::new();
        out.put_list(tags, |out, (id, value)| {
            out.put_unsigned(id.0.into());
            put_tag(out, value);
        });
        Ok(out)
    }

    #[doc(hidden)]
    pub fn read_tags(reader: &mut Reader<'_>, columns: &TagColumns) -> codec::Result<Tags> {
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
pub fn put_tag(out: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::Int(n) => out.put_signed(*n),
        Value::Bool(b) => out.push((*b).into()),
        Value::Text(text) => out.put_bytes(text.as_bytes()),
        _ => unreachable!("a tag is text, an integer or a boolean"),
    }
}

/// A table's tags, with names that all its streams share.
pub struct TagColumns(Vec<(ColumnId, Arc<str>, Kind)>);

impl TagColumns {
    pub fn of(definition: &Definition) -> Self {
        let tags = definition.attributes.iter().filter(|attribute| attribute.column.role == Role::Tag);
        Self(
            tags.map(|attribute| (attribute.id, attribute.column.name.as_str().into(), attribute.column.kind))
                .collect(),
        )
    }
}

/// The tags as `name=value` pairs.
impl std::fmt::Display for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs: Vec<_> = self.tags().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

// Finds streams by a tag's value, without looking at each.

/// The hash of each stream's value with the stream's place, in order.
type Places = Arc<Vec<(u64, usize)>>;

/// The places for each tag that has been searched.
/// Streams are only ever added, and a search takes in those that it has not met.
#[derive(Default)]
pub struct TagIndex {
    hasher: RandomState,
    tags: Mutex<BTreeMap<String, Places>>,
}

impl Clone for TagIndex {
    fn clone(&self) -> Self {
        Self { hasher: self.hasher.clone(), tags: Mutex::new(lock(&self.tags).clone()) }
    }
}

impl TagIndex {
    fn hash(&self, value: &Value<'_>) -> u64 {
        match value {
            Value::Text(text) => self.hasher.hash_one(text),
            Value::Int(n) => self.hasher.hash_one(n),
            Value::Bool(b) => self.hasher.hash_one(b),
            _ => 0,
        }
    }

    /// The places in `streams` of all whose `tag` has one of `values`, and rarely of another.
    pub fn find(&self, streams: &[Arc<Stream>], tag: &str, values: &[Value<'_>]) -> Vec<usize> {
        let mut tags = lock(&self.tags);
        let sorted = tags.entry(tag.to_owned()).or_default();
        if sorted.len() < streams.len() {
            let sorted = Arc::make_mut(sorted);
            sorted.extend((sorted.len()..streams.len()).map(|place| (self.hash(streams[place].tag(tag)), place)));
            sorted.sort();
        }
        let mut hashes: Vec<_> = values.iter().map(|value| self.hash(value)).collect();
        hashes.sort_unstable();
        hashes.dedup();
        let with = |hash: u64| {
            sorted[sorted.partition_point(|entry| entry.0 < hash)..].iter().take_while(move |entry| entry.0 == hash)
        };
        hashes.into_iter().flat_map(with).map(|&(_, place)| place).collect()
    }
}
