//! The views, grants and writers that a table's directory names. None of it is secret, and the
//! store cannot verify it.

use crate::clock::bound;
use pgrx::prelude::*;
use std::collections::{BTreeMap, BTreeSet};
use timecrypt_core::codec;
use timecrypt_core::fact::{Entry, Fact, Grantee, Opens, RawKey, Terms};
use timecrypt_core::ids::StreamId;

const OPENS: [(Opens, &str); 5] = [
    (Opens::POINTS, "points"),
    (Opens::ROWS, "rows"),
    (Opens::TOTALS, "totals"),
    (Opens::SQUARES, "squares"),
    (Opens::EXTREMES, "extremes"),
];

struct Holder {
    terms: Terms,
    streams: BTreeSet<StreamId>,
    grantees: BTreeSet<Grantee>,
    /// Everyone who was ever given its keys.
    delivered: BTreeSet<RawKey>,
    expires: Option<i64>,
    has_ended: bool,
}

#[derive(Default)]
struct Directory {
    resolutions: Vec<String>,
    holders: Vec<Holder>,
    groups: BTreeMap<String, Vec<RawKey>>,
}

/// PostgreSQL's text cannot hold a NUL.
fn text(name: &str) -> String {
    name.replace('\0', "?")
}

/// A public key without its checksum: it can be recognised, and no client takes it.
fn key_text(key: &RawKey) -> String {
    format!("timecrypt1{}", hex::encode(key))
}

impl Directory {
    /// Any role that appends can add a malformed entry, and that must not hide the others.
    fn of(entries: &Array<'_, &[u8]>) -> Self {
        let mut directory = Self::default();
        for (position, entry) in entries.iter().enumerate() {
            check_for_interrupts!();
            let decoded = Entry::decode(entry.unwrap_or_default())
                .and_then(|entry| Ok((entry.signer, entry.facts().collect::<codec::Result<Vec<_>>>()?)));
            match decoded {
                Ok((signer, facts)) => {
                    let counts = |fact: &Fact| signer == 0 || matches!(fact, Fact::Token { .. });
                    facts.into_iter().filter(counts).for_each(|fact| _ = directory.apply(fact));
                }
                Err(cause) => warning!("skipping entry {position} of a directory, which is malformed: {cause}"),
            }
        }
        directory
    }

    fn holder(&mut self, number: u32) -> Option<&mut Holder> {
        self.holders.get_mut((number as usize).checked_sub(1)?)
    }

    /// `None` if the fact names a holder that is not there.
    fn apply(&mut self, fact: Fact) -> Option<()> {
        match fact {
            Fact::Resolution { every, zone, .. } => {
                self.resolutions.push(if zone.is_empty() { every } else { format!("{every} in {zone}") });
            }
            Fact::Holder { terms, .. } => {
                let (streams, grantees, delivered) = Default::default();
                self.holders.push(Holder { terms, streams, grantees, delivered, expires: None, has_ended: false });
            }
            Fact::Grant { holder, grantee, is_granted: true } => _ = self.holder(holder)?.grantees.insert(grantee),
            Fact::Grant { holder, grantee, is_granted: false } => _ = self.holder(holder)?.grantees.remove(&grantee),
            Fact::Members { group, keys, .. } => _ = self.groups.insert(group, keys),
            Fact::Expiry { holder, time } => self.holder(holder)?.expires = Some(time),
            Fact::End { holder } => self.holder(holder)?.has_ended = true,
            Fact::Token { holder, streams, .. } => self.holder(holder)?.streams.extend(streams),
            Fact::Keys { holder, recipient, .. } => _ = self.holder(holder)?.delivered.insert(recipient),
            _ => {}
        }
        Some(())
    }
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn views(
    entries: Array<'_, &[u8]>,
) -> TableIterator<
    'static,
    (
        name!(name, String),
        name!(streams, i64),
        name!(column_ids, Option<Vec<i32>>),
        name!(from_time, Option<TimestampWithTimeZone>),
        name!(to_time, Option<TimestampWithTimeZone>),
        name!(resolution, Option<String>),
        name!(opens, Vec<String>),
        name!(dropped, bool),
    ),
> {
    let Directory { resolutions, holders, .. } = Directory::of(&entries);
    TableIterator::new(holders.into_iter().filter_map(move |holder| {
        let Terms::View(view) = holder.terms else { return None };
        Some((
            text(&view.name),
            holder.streams.len() as i64,
            view.fields.map(|ids| ids.iter().map(|id| id.0.into()).collect()),
            bound(view.times.start),
            bound(view.times.end),
            view.resolution.and_then(|number| resolutions.get(number as usize)).map(|name| text(name)),
            OPENS.iter().filter(|(part, _)| view.opens.has(*part)).map(|&(_, name)| name.to_owned()).collect(),
            holder.has_ended,
        ))
    }))
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn grants(
    entries: Array<'_, &[u8]>,
) -> TableIterator<
    'static,
    (name!(view_name, String), name!(reader, String), name!(group_name, Option<String>), name!(revoked, bool)),
> {
    let Directory { groups, holders, .. } = Directory::of(&entries);
    TableIterator::new(holders.into_iter().flat_map(move |mut holder| {
        let Terms::View(view) = &holder.terms else { return Vec::new() };
        let mut rows = Vec::new();
        for grantee in holder.grantees.iter().filter(|_| !holder.has_ended) {
            let (keys, group) = match grantee {
                Grantee::Key(key) => (std::slice::from_ref(key), None),
                Grantee::Group(name) => (groups.get(name).map_or(&[][..], Vec::as_slice), Some(name)),
            };
            for key in keys {
                holder.delivered.remove(key);
                rows.push((text(&view.name), key_text(key), group.map(|name| text(name)), false));
            }
        }
        rows.extend(holder.delivered.iter().map(|key| (text(&view.name), key_text(key), None, true)));
        rows
    }))
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn writers(
    entries: Array<'_, &[u8]>,
) -> TableIterator<
    'static,
    (
        name!(writer, String),
        name!(streams, Option<i64>),
        name!(expires, Option<TimestampWithTimeZone>),
        name!(lifetime, i64),
        name!(revoked, bool),
    ),
> {
    TableIterator::new(Directory::of(&entries).holders.into_iter().filter_map(|holder| {
        let Terms::Writer(writer) = holder.terms else { return None };
        let streams = (!writer.is_table_wide).then_some(holder.streams.len() as i64);
        Some((key_text(&writer.key), streams, holder.expires.and_then(bound), writer.lifetime.into(), holder.has_ended))
    }))
}
