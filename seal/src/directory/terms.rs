//! What a view or a writer is for: its streams, times, key trees and buckets, also in words.

use super::Directory;
use super::ledger::Holder;
use crate::crypto::aead;
use crate::crypto::keys::{Purpose, Salted};
use crate::crypto::prf::Key;
use crate::data::buckets::Cut;
use crate::data::time::{Timestamp, describe_ranges};
use crate::data::value::{Kind, Value};
use crate::error::{Error, ErrorKind, Result};
use crate::schema::alteration::Alteration;
use crate::schema::stream::{Stream, TagColumns, Tags};
use crate::schema::{Definition, Role};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::fact::{Opens, ViewTerms};
use timecrypt_core::ids::{ColumnId, StreamId};

pub fn times(view: &ViewTerms) -> Range<Timestamp> {
    Timestamp(view.times.start)..Timestamp(view.times.end)
}

pub fn trees(view: &ViewTerms, definition: &Definition) -> Vec<(Salted, Purpose)> {
    let attributes = definition
        .numbered()
        .into_iter()
        .filter(|attribute| attribute.column.role != Role::Tag && !attribute.is_dropped);
    let all = attributes.flat_map(|attribute| attribute.purposes().map(move |purpose| (attribute, purpose)));
    all.filter(|(attribute, purpose)| attribute.is_open_to(view, *purpose))
        .map(|(attribute, purpose)| (attribute.salted(), purpose))
        .collect()
}

/// The statistics that a view opens, by their names.
pub fn statistics(opens: Opens) -> Vec<&'static str> {
    let names: [(Opens, &[&str]); 4] = [
        (Opens::POINTS, &["points"]),
        (Opens::TOTALS, &["count", "sum", "avg"]),
        (Opens::SQUARES, &["variance", "stddev"]),
        (Opens::EXTREMES, &["min", "max", "first", "last"]),
    ];
    // A view of all statistics has whatever is declared, now or later.
    let declared: [(Opens, &[&str]); 6] = [
        (Opens::HISTOGRAMS, &["histogram"]),
        (Opens::SKETCHES, &["sketch"]),
        (Opens::TRENDS, &["trend"]),
        (Opens::COURSES, &["time_weight"]),
        (Opens::FILTERS, &["filters"]),
        (Opens::COURSES.with(Opens::FILTERS), &["duration_in"]),
    ];
    let all = names.into_iter().chain(declared.into_iter().filter(|_| !opens.has(Opens::STATISTICS)));
    all.filter(|(part, _)| opens.has(*part)).flat_map(|(_, names)| names).copied().collect()
}

impl Directory {
    /// The buckets that a view's keys follow.
    pub fn cut(&self, view: &ViewTerms) -> Result<Cut> {
        let window = self.definition()?.window;
        Ok(view.resolution.map_or_else(|| Cut::windows_of(window), |number| self.ledger.resolution(number).cut.clone()))
    }

    /// The names of some columns; `None` stands for all.
    pub fn names(&self, ids: Option<&[ColumnId]>) -> Result<Option<Vec<String>>> {
        let attributes = &self.definition()?.attributes;
        let named = |ids: &[ColumnId]| {
            let listed = attributes.iter().filter(|attribute| ids.contains(&attribute.id));
            listed.map(|attribute| attribute.column.name.clone()).collect()
        };
        Ok(ids.map(named))
    }

    /// Such as "count, sum, avg of bpm per 1h from A to B".
    pub fn describe(&self, view: &ViewTerms) -> Result<String> {
        let fields = self.names(view.fields.as_deref())?.map_or("all fields".into(), |names| names.join(", "));
        let (times, mut has_tags) = (describe_ranges(&[times(view)]), self.definition()?.live());
        let hides_some = has_tags.any(|tag| tag.column.role == Role::Tag && !view.shows(tag.id));
        let tags = match self.names(view.tags.as_deref())?.filter(|_| hides_some) {
            None => String::new(),
            Some(names) if names.is_empty() => ", with no tag".into(),
            Some(names) => format!(", with no tag but {}", names.join(", ")),
        };
        Ok(if view.opens.has(Opens::POINTS) {
            format!("the points of {fields} {times}{tags}")
        } else {
            format!("{} of {fields} per {} {times}{tags}", statistics(view.opens).join(", "), self.cut(view)?.name)
        })
    }
}

// Which streams a view or a writer is for.

/// A choice of streams by their tags. The default is all of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter(BTreeMap<String, BTreeSet<Value<'static>>>);

/// A value of a tag of this kind, which may be given as text.
fn typed(name: &str, kind: Kind, value: &Value<'_>) -> Result<Value<'static>> {
    let text = value.to_string();
    let typed = match kind {
        _ if value.is_null() => Some(Value::Null),
        Kind::Text => Some(text.clone().into()),
        Kind::Boolean => text.parse().ok().map(Value::Bool),
        _ => text.parse().ok().map(Value::Int),
    };
    typed.ok_or_else(|| {
        Error::new(ErrorKind::BadValue, format!("the tag {name:?} is of type {kind}, and {text:?} is not"))
    })
}

impl Filter {
    /// Every stream.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only streams whose tag `name` has one of `values`, or of those given for it before.
    /// [`Value::Null`] matches a missing tag.
    #[must_use]
    pub fn tag<'v>(mut self, name: &str, values: impl IntoIterator<Item = impl Into<Value<'v>>>) -> Self {
        self.0.entry(name.to_owned()).or_default().extend(values.into_iter().map(|value| value.into().into_owned()));
        self
    }

    /// Each tag that it restricts, with the values that it allows.
    pub fn tags(&self) -> impl Iterator<Item = (&str, &BTreeSet<Value<'static>>)> {
        self.0.iter().map(|(name, values)| (name.as_str(), values))
    }

    #[doc(hidden)]
    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    /// This filter with each value in its tag's type.
    #[doc(hidden)]
    pub fn checked(&self, definition: &Definition) -> Result<Self> {
        let check = |(name, values): (&str, &BTreeSet<Value<'_>>)| {
            let kind = definition.attribute_as(name, true)?.column.kind;
            if values.is_empty() {
                return Err(Error::usage(format!("no stream can match, since the tag {name:?} is given no value")));
            }
            Ok((name.to_owned(), values.iter().map(|value| typed(name, kind, value)).collect::<Result<_>>()?))
        };
        self.tags().map(check).collect::<Result<_>>().map(Self)
    }

    #[doc(hidden)]
    pub fn matches(&self, stream: &Stream) -> bool {
        self.tags().all(|(name, values)| values.contains(stream.tag(name)))
    }

    /// This filter without the values that `gone` names; `None` if it could then match no stream.
    #[doc(hidden)]
    pub fn without(&self, gone: &Self) -> Option<Self> {
        let left = |(name, values): (&String, &BTreeSet<Value<'static>>)| {
            let left = gone.0.get(name).map_or_else(|| values.clone(), |gone| values - gone);
            (!left.is_empty()).then(|| (name.clone(), left))
        };
        self.0.iter().map(left).collect::<Option<_>>().map(Self)
    }

    /// Whether some stream could match both.
    #[doc(hidden)]
    pub fn meets(&self, other: &Self) -> bool {
        self.tags().all(|(name, values)| other.0.get(name).is_none_or(|others| !values.is_disjoint(others)))
    }

    /// The tags of every stream that matches and has no other tag, unless there are more than `most`.
    #[doc(hidden)]
    pub fn combinations(&self, most: usize) -> Option<Vec<Tags>> {
        self.tags().try_fold(vec![Tags::new()], |all, (name, values)| {
            let with = |tags: &Tags, value: &Value<'static>| {
                tags.iter().cloned().chain((!value.is_null()).then(|| (name.into(), value.clone()))).collect()
            };
            let longer = all.iter().flat_map(|tags| values.iter().map(move |value| with(tags, value)));
            (all.len() * values.len() <= most).then(|| longer.collect())
        })
    }

    /// Each value is written as the tags of a stream that has only this one.
    #[doc(hidden)]
    pub fn seal(&self, definition: &Definition, key: &Key) -> Result<Vec<u8>> {
        let mut plain = Vec::new();
        plain.put_unsigned(self.0.len() as u64);
        for (name, values) in self.tags() {
            plain.put_bytes(name.as_bytes());
            plain.put_unsigned(values.len() as u64);
            for value in values {
                let tags = (!value.is_null()).then(|| (name.into(), value.clone())).into_iter().collect();
                plain.extend(Stream { id: StreamId([0; 16]), tags, listed: 0 }.encode_tags(definition)?);
            }
        }
        aead::seal_padded(key, &[], &mut plain)
    }
}

impl Directory {
    pub fn filter(&self, holder: &Holder) -> Result<Filter> {
        let key = self.keys.filter_key(&self.ledger, holder)?;
        let (plain, columns) = (aead::open(&key, &[], &holder.filter)?, TagColumns::of(self.definition()?));
        let value = |reader: &mut Reader<'_>| {
            Ok(Stream::read_tags(reader, &columns)?.pop().map_or(Value::Null, |(_, value)| value))
        };
        Ok(Filter(Reader::new(&plain).list(|reader| Ok((reader.text()?.to_owned(), reader.list(value)?)))?))
    }
}

impl Directory {
    /// Fails if a view or a writer would lose what it was given. A filter is sealed with the names of its tags.
    pub fn check_alteration(&self, alteration: &Alteration) -> Result<()> {
        let names = alteration.dropped.iter().chain(alteration.renamed.iter().map(|(name, _)| name));
        for attribute in names.filter_map(|name| self.definition().ok()?.attribute(name).ok()) {
            let (name, is_tag) = (&attribute.column.name, attribute.column.role == Role::Tag);
            let is_listed =
                |view: &ViewTerms| view.fields.iter().chain(&view.tags).any(|ids| ids.contains(&attribute.id));
            for holder in self.ledger.holders() {
                let is_lost =
                    alteration.dropped.contains(name) && holder.is_live() && holder.view().is_some_and(is_listed);
                if is_lost || (is_tag && self.filter(holder).is_ok_and(|filter| filter.0.contains_key(name))) {
                    return Err(Error::usage(format!(
                        "cannot change the column {name:?}, which a view or a writer names"
                    )));
                }
            }
        }
        Ok(())
    }
}

/// Such as `patient=p1|p2, ward=3`.
impl std::fmt::Display for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let show = |(name, values): (&str, &BTreeSet<Value<'_>>)| {
            format!("{name}={}", values.iter().map(Value::to_string).collect::<Vec<_>>().join("|"))
        };
        if self.is_all() {
            f.write_str("all")
        } else {
            f.write_str(&self.tags().map(show).collect::<Vec<_>>().join(", "))
        }
    }
}

impl Directory {
    pub fn view(&self, name: &str) -> Option<(&Holder, &ViewTerms)> {
        let live = self.ledger.holders().filter(|holder| holder.is_live());
        live.filter_map(|holder| Some((&**holder, holder.view()?))).find(|(_, view)| view.name == name)
    }
}
