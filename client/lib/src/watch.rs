//! Reports each row that meets a condition once, however late it comes.
//!
//! A watch remembers in the home how far it has read each chain, so a look fetches only new records and the feeds. What
//! it reads does not depend on any value. Compaction writes rows again, so it also remembers each match by a keyed hash.

use crate::handle::Table;
use crate::home::keyed_log::KeyedLog;
use crate::read::note::Note;
use crate::read::scan::Order;
use crate::read::selection::Selection;
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::codec::Writer;
use timecrypt_core::ids::ChainId;
use timecrypt_core::request::join_positions;
use timecrypt_seal::crypto::prf::{Key, Label, hash};
use timecrypt_seal::crypto::random;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::condition::Condition;
use timecrypt_seal::schema::stream::Stream;

/// The first byte of each key in its file.
const START: u8 = 0;
const CHAIN: u8 = 1;
const MATCH: u8 = 2;
const GRANTS: u8 = 3;

const MATCHES_AT_ONCE: usize = 1000;

/// A verified row that meets the condition of a [`Watch`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Match {
    /// The same each time that its watch meets this row.
    pub id: [u8; 16],
    /// Its time.
    pub time: Timestamp,
    /// Its stream, which has its tags.
    pub stream: Arc<Stream>,
    /// The watch's fields.
    pub fields: Vec<Value<'static>>,
}

/// What a look of a [`Watch`] has shown beside its matches.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Looked {
    /// No match that was written before this is missing. The store may be withholding later ones. `None` without streams.
    pub as_of: Option<Timestamp>,
    /// What the look had to leave out.
    pub notes: Vec<Note>,
}

/// Finds the new rows of a table that meet a condition, and goes on where it last stopped.
pub struct Watch<'a> {
    table: Table,
    selection: Selection<'a>,
    fields: Vec<String>,
    condition: Condition,
    memory: KeyedLog,
    key: Key,
    _lock: File,
}

fn chain_key(chain: ChainId) -> Vec<u8> {
    [&[CHAIN][..], &chain.0.to_le_bytes()].concat()
}

impl Table {
    /// Opens the watch of this table that has `name` in the home, for one process at a time. A new one takes the rows from
    /// the time `from` on, and one that has run keeps its own. A name is for one selection and one condition, which
    /// compares some of `fields`.
    pub fn watch<'a>(
        &self,
        (name, from): (&str, Timestamp),
        selection: Selection<'a>,
        fields: &[&str],
        condition: &Condition,
    ) -> Result<Watch<'a>> {
        condition.clauses(&self.state().definition)?;
        let (home, id) = (self.client().home(), hash(Label::MATCH, &[&self.id(), name.as_bytes()]));
        let path = home.create_own_folder("watches")?.join(hex::encode(&id[..16]));
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Local, format!("cannot use {}: {cause}", path.display()))
        };
        let lock = File::create(path.with_extension("running")).map_err(|cause| failed(&cause))?;
        lock.try_lock().map_err(|_| {
            Error::new(ErrorKind::AlreadyExists, "the same watch is running already")
                .with_hint("Give this one another name.")
        })?;

        let mut memory = KeyedLog::durable(path.clone());
        let new = [&from.0.to_le_bytes()[..], &home.public_key().seal(&id, &random::<32>()?)?].concat();
        memory.update(|map| Vec::from_iter((!map.contains_key(&[START])).then(|| (vec![START], new))))?;
        let start = memory.read()?.get(&[START]).cloned().unwrap_or_default();
        let opened = start.split_first_chunk().and_then(|(from, sealed)| {
            let key = home.identity().all().iter().find_map(|identity| identity.open(&id, sealed).ok())?;
            Some((Timestamp(i64::from_le_bytes(*from)), Key::new(key[..].try_into().ok()?)))
        });
        let (from, key) =
            opened.ok_or_else(|| failed(&"it is another identity's").with_hint("Give the watch another name."))?;
        let (selection, fields) = (selection.from(from), fields.iter().map(|&field| field.to_owned()).collect());
        Ok(Watch { table: self.clone(), selection, fields, condition: condition.clone(), memory, key, _lock: lock })
    }
}

impl Watch<'_> {
    /// Rows of one stream and time count as one if the fields that are compared are equal.
    fn id(&self, stream: &Stream, time: Timestamp, fields: &[Value<'_>]) -> [u8; 16] {
        let compared = self.condition.fields().filter_map(|name| self.fields.iter().position(|field| field == name));
        let mut values = Vec::new();
        compared.for_each(|at| values.put_bytes(fields[at].to_string().as_bytes()));
        self.key.keyed_hash(Label::MATCH, &[&stream.id.0, &time.0.to_le_bytes(), &values]).as_chunks().0[0]
    }

    fn tell<E: From<Error>>(
        &mut self,
        matches: &mut Vec<Match>,
        report: &mut impl FnMut(&[Match]) -> Result<(), E>,
    ) -> Result<(), E> {
        if !matches.is_empty() {
            report(matches)?;
            self.memory.update(|_| matches.drain(..).map(|of| ([&[MATCH][..], &of.id].concat(), vec![1])).collect())?;
        }
        Ok(())
    }

    /// Another grant may open rows of records that have been read.
    fn start_over_after_grant(&mut self) -> Result<()> {
        let mut grants = vec![0];
        self.table.state().directory.own_holders().iter().for_each(|holder| grants.put_unsigned(holder.number.into()));
        self.memory.update(|map| match map.get(&[GRANTS]) {
            Some(known) if known[..] == grants[..] => Vec::new(),
            _ => {
                let chains = map.keys().filter(|key| key.first() == Some(&CHAIN));
                chains.map(|key| (key.to_vec(), Vec::new())).chain([(vec![GRANTS], grants)]).collect()
            }
        })?;
        Ok(())
    }

    /// Notes how far each chain has been read, and forgets those that are gone.
    fn remember(&mut self, ends: &BTreeMap<Vec<u8>, u64>) -> Result<()> {
        self.memory.update(|map| {
            let gone = map.keys().filter(|key| key.first() == Some(&CHAIN) && !ends.contains_key(&key[..]));
            let changes = ends.iter().map(|(key, end)| (key.clone(), end.to_le_bytes().to_vec()));
            let changes = changes.filter(|(key, end)| map.get(key).is_none_or(|known| known[..] != end[..]));
            gone.map(|key| (key.to_vec(), Vec::new())).chain(changes).collect()
        })?;
        Ok(())
    }

    /// Looks once, and gives `report` the new matches in the order of their times. They are remembered once it has
    /// returned, so only a crash just then repeats some. A feed's word counts for [`Looked::as_of`] if it is within `recent`.
    pub fn look<E: From<Error>>(
        &mut self,
        recent: Duration,
        mut report: impl FnMut(&[Match]) -> Result<(), E>,
    ) -> Result<Looked, E> {
        let (table, snapshot) = (self.table.clone(), self.table.client().snapshot());
        let since = Timestamp(Timestamp::now().0.saturating_sub(recent.as_micros().try_into().unwrap_or(i64::MAX)));
        let surveyed = self.selection.resolve(&table, &mut snapshot.session(), |session, _, streams| {
            let ids = Vec::from_iter(streams.iter().map(|stream| stream.id));
            Ok((session.heads(&table, ids.clone())?.heads, session.as_of(&table, ids, since)?))
        });
        let (heads, as_of) = surveyed.map_err(|error| error.in_table(table.name()))?;

        self.start_over_after_grant()?;
        let (known, mut ends, mut new) = (self.memory.read()?, BTreeMap::new(), vec![(ChainId::FED, 0, u64::MAX)]);
        for span in heads.iter().flatten().flat_map(|verified| &verified.head.spans) {
            let (key, last) = (chain_key(span.last.chain), span.last.seq);
            let read = known.get(&key).and_then(|seq| seq[..].try_into().ok()).map_or(0, u64::from_le_bytes);
            new.extend((read < last).then_some((span.last.chain, span.first_seq.max(read + 1), last)));
            ends.entry(key).and_modify(|end: &mut u64| *end = last.max(*end)).or_insert(last.max(read));
        }
        let (mut selection, fields) = (self.selection.clone(), self.fields.clone());
        selection.only = join_positions(new);
        let fields = Vec::from_iter(fields.iter().map(String::as_str));
        let mut scan = snapshot.scan_where(&table, &selection, &fields, Order::Ascending, &self.condition)?;
        let (mut matches, mut instant) = (Vec::new(), (Timestamp::STORABLE.end, HashSet::new()));
        while let Some(row) = scan.next_row()? {
            let (time, stream) = (row.time(), row.stream().clone());
            let fields = Vec::from_iter((0..fields.len()).map(|at| row.field(at).into_owned()));
            let id = self.id(&stream, time, &fields);
            if instant.0 != time {
                instant = (time, HashSet::new());
            }
            if !known.contains_key(&[&[MATCH][..], &id].concat()) && instant.1.insert(id) {
                matches.push(Match { id, time, stream, fields });
            }
            if matches.len() == MATCHES_AT_ONCE {
                self.tell(&mut matches, &mut report)?;
            }
        }
        self.tell(&mut matches, &mut report)?;
        drop(known);
        self.remember(&ends)?;
        Ok(Looked { as_of, notes: scan.notes().to_vec() })
    }
}

impl std::fmt::Debug for Watch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Watch").field("selection", &self.selection).finish_non_exhaustive()
    }
}
