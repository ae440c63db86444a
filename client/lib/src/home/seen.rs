//! The heads and directories that this home has seen, so that the store cannot go back on them.
//!
//! A version number alone would not do: a batch that lost leaves the store a validly signed rival.

use super::keyed_log::{KeyedLog, Map};
use std::sync::{Arc, Mutex};
use timecrypt_core::feed::Track;
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::directory::owners::Owners;
use timecrypt_seal::error::Result;
use timecrypt_seal::feed::slab::SeenTip;
use timecrypt_seal::sync::lock;
use timecrypt_seal::verify::{SeenState, went_back};

/// The memories of one table have this many bytes of its id in common.
const SHARED_BYTES: usize = 10;

fn key(table: &Hash, stream: Option<StreamId>) -> Vec<u8> {
    [&table[..16], stream.as_ref().map_or(&[], |stream| &stream.0)].concat()
}

/// What had been seen at one moment. Take it before asking the store: what another process sees
/// meanwhile may rightly be newer than the answer.
#[derive(Clone, Default)]
pub struct Memory(Arc<Map>);

impl Memory {
    /// A stream's head, or with `None` the directory.
    pub fn get(&self, table: &Hash, stream: Option<StreamId>) -> Option<SeenState> {
        let key = [table[..16].try_into().ok()?, stream.map_or([0; 16], |stream| stream.0)];
        SeenState::decode(self.0.get(&key.as_flattened()[..if stream.is_some() { 32 } else { 16 }])?)
    }
}

pub struct Seen(Mutex<KeyedLog>);

impl Seen {
    pub(super) fn new(log: KeyedLog) -> Self {
        Self(Mutex::new(log))
    }

    pub fn recall(&self) -> Result<Memory> {
        lock(&self.0).read().map(Memory)
    }

    /// Keeps each state unless a later one is known.
    pub fn remember(&self, table: &Hash, seen_states: Vec<(Option<StreamId>, SeenState)>) -> Result<()> {
        if seen_states.is_empty() {
            return Ok(());
        }
        lock(&self.0).update(|map| {
            let newer = seen_states.into_iter().filter_map(|(stream, seen_state)| {
                let key = key(table, stream);
                let known = map.get(&key[..]).and_then(|bytes| SeenState::decode(bytes));
                known.is_none_or(|known| known.version() < seen_state.version()).then(|| (key, seen_state.encode()))
            });
            newer.collect()
        })
    }

    pub fn forget(&self, table: &Hash) -> Result<()> {
        let prefix = &table[..SHARED_BYTES];
        lock(&self.0).update(|map| {
            map.keys().filter(|key| key.starts_with(prefix)).map(|key| (key.to_vec(), Vec::new())).collect()
        })
    }
}

/// What is remembered of a table as if it were a stream.
#[derive(Clone, Copy)]
enum Marker {
    Reset = 0xff,
    Owners = 0xfe,
    Restatement = 0xfd,
    Rotation = 0xfc,
}

fn marker(scope: &Hash, marker: Marker) -> Vec<u8> {
    [&scope[..16], &[0xff; 15], &[marker as u8]].concat()
}

fn number(map: &Map, key: &[u8]) -> u64 {
    map.get(key).and_then(|bytes| bytes[..].try_into().ok()).map_or(0, u64::from_le_bytes)
}

fn lineage_key(origin: PublicKey) -> Vec<u8> {
    key(&hash(Label::LINEAGE, &[&origin.0]), None)
}

fn scope(table: &Hash, inputs: &[&[u8]]) -> Hash {
    let mut scope = hash(Label::CHECKSUM, inputs);
    scope[..SHARED_BYTES].copy_from_slice(&table[..SHARED_BYTES]);
    scope
}

/// What a home remembers a table's states under. Each reset starts afresh, and so does a `replica`,
/// since that may rightly lag behind.
pub fn scope_of(table: &Hash, reset: u64, replica: &str) -> Hash {
    scope(table, &[&reset.to_le_bytes()[..if reset >> 32 == 0 { 4 } else { 8 }], replica.as_bytes()])
}

/// The scope for the states that a source called `name` shows.
pub fn scope_within(outer: Hash, name: &str) -> Hash {
    scope(&outer, &[&outer, name.as_bytes()])
}

impl Memory {
    pub fn latest_reset(&self, table: &Hash, replica: &str) -> u64 {
        let seen =
            self.0.get(&marker(&scope_of(table, 0, replica), Marker::Reset)).and_then(|bytes| SeenState::decode(bytes));
        seen.map_or(0, |seen| {
            seen.counters.iter().map(|&(recoveries, serial)| u64::from(recoveries) << 32 | u64::from(serial)).sum()
        })
    }

    /// The latest that it has seen of the identity with this first key.
    pub fn lineage(&self, origin: PublicKey) -> Option<&[u8]> {
        self.0.get(&lineage_key(origin)).map(|bytes| &bytes[..])
    }

    /// The latest deeds of a table. No reset goes back on those.
    pub fn owners(&self, table: &Hash) -> Option<&[u8]> {
        self.0.get(&marker(&scope_of(table, 0, ""), Marker::Owners)).map(|bytes| &bytes[..])
    }
}

impl Seen {
    /// Sets a value, if `is_later` holds of the present one or there is none.
    fn raise(&self, key: Vec<u8>, value: &[u8], is_later: impl FnOnce(&Memory, &[u8]) -> bool) -> Result<()> {
        lock(&self.0).update(|map| {
            let is_due = map
                .get(&key)
                .is_none_or(|known| known[..] != *value && is_later(&Memory(Arc::new(map.clone())), known));
            Vec::from_iter(is_due.then(|| (key, value.to_vec())))
        })
    }

    /// Fails if a later reset has been seen, and remembers this one.
    pub fn check_reset(&self, memory: &Memory, table: &Hash, reset: u64, replica: &str) -> Result<()> {
        match memory.latest_reset(table, replica).cmp(&reset) {
            std::cmp::Ordering::Less => {
                let mut state = SeenState::of_directory(0, *table);
                state.counters = vec![((reset >> 32) as u32, reset as u32)];
                let key = marker(&scope_of(table, 0, replica), Marker::Reset);
                self.raise(key, &state.encode(), |now, _| now.latest_reset(table, replica) < reset)
            }
            std::cmp::Ordering::Equal => Ok(()),
            std::cmp::Ordering::Greater => Err(went_back("a directory")),
        }
    }

    /// Fails unless `ledger` has the latest rotation that was seen in `scope`, and remembers its own. A restatement
    /// may have too few hashes to tell a branch that lacks a revocation.
    pub fn check_rotation(&self, memory: &Memory, scope: &Hash, ledger: &Ledger) -> Result<()> {
        let key = marker(scope, Marker::Rotation);
        let read = |bytes: &[u8]| {
            bytes.split_first_chunk().map(|(generation, salt)| (u32::from_le_bytes(*generation), salt.to_vec()))
        };
        let (seen, salt) = memory.0.get(&key).and_then(|bytes| read(bytes)).unwrap_or_default();
        if seen > ledger.generation() || (seen > 0 && ledger.salt_of(seen).is_some_and(|own| own[..] != salt)) {
            return Err(went_back("a directory"));
        }
        let Some(salt) = ledger.salts.last().filter(|_| seen < ledger.generation()) else { return Ok(()) };
        let value = [&ledger.generation().to_le_bytes()[..], salt].concat();
        self.raise(key, &value, |_, known| read(known).is_none_or(|(known, _)| known < ledger.generation()))
    }

    pub fn remember_lineage(&self, lineage: &Lineage) -> Result<()> {
        let is_later = |_: &Memory, known: &[u8]| Lineage::verified(known).is_ok_and(|known| lineage.follows(&known));
        self.raise(lineage_key(lineage.origin()), lineage.as_bytes(), is_later)
    }

    pub fn remember_owners(&self, table: &Hash, owners: &Owners) -> Result<()> {
        let is_later = |_: &Memory, known: &[u8]| owners.read(known).is_ok_and(|known| owners.follows(&known));
        self.raise(marker(&scope_of(table, 0, ""), Marker::Owners), owners.as_bytes(), is_later)
    }

    /// Forgets the streams that a restatement has left out, when it is first seen, and gives those.
    pub fn forget_retired(&self, directory: &Directory) -> Result<Vec<StreamId>> {
        let (ledger, mut retired) = (&directory.ledger, Vec::new());
        let noted = marker(&scope_of(&directory.table, ledger.reset, ""), Marker::Restatement);
        lock(&self.0).update(|map| {
            if number(map, &noted) >= ledger.base() {
                return Vec::new();
            }
            let mut changes = vec![(noted, ledger.base().to_le_bytes().to_vec())];
            for key in map.keys().filter(|key| key.starts_with(&directory.table[..SHARED_BYTES])) {
                let stream = key[16..].try_into().map(StreamId).ok().filter(|id| id.0[..15] != [0xff; 15]);
                if let Some(stream) = stream.filter(|id| ledger.keyed(*id).is_none()) {
                    retired.push(stream);
                    changes.push((key.to_vec(), Vec::new()));
                }
            }
            changes
        })?;
        Ok(retired)
    }
}

/// The key of a track ends in this byte.
const TRACK: u8 = 0xfb;

impl Memory {
    /// The tracks of a table's feeds.
    pub fn tips<'a>(&'a self, scope: &'a Hash) -> impl Iterator<Item = (Track, SeenTip)> + 'a {
        self.0.ending_in(TRACK).filter_map(|(key, value)| {
            let id = key.strip_prefix(&scope[..16])?.strip_suffix(&[TRACK])?;
            Track::of(i64::from_le_bytes(id.try_into().ok()?)).zip(SeenTip::decode(value))
        })
    }

    /// Fails if the latest fence leaves out a slab that was seen before it.
    pub fn check_fence(&self, scope: &Hash, ledger: &Ledger) -> Result<()> {
        let Some(fence) = ledger.fence(u64::MAX) else { return Ok(()) };
        let is_lost = |(track, seen): (Track, SeenTip)| {
            let end = fence.tips.get(&track).copied().unwrap_or_default();
            let is_listed =
                track.writer == timecrypt_seal::directory::ledger::OWNER || ledger.holder(track.writer).is_ok();
            is_listed && seen.entries <= fence.position && seen.tip != end && seen.tip.number >= end.number
        };
        if self.tips(scope).any(is_lost) { Err(went_back("a feed")) } else { Ok(()) }
    }
}

impl Seen {
    /// Keeps each tip unless a later one is known. A sync would double the time of a small commit.
    pub fn remember_tips(&self, scope: &Hash, tips: Vec<(Track, SeenTip)>) -> Result<()> {
        if tips.is_empty() {
            return Ok(());
        }
        lock(&self.0).update_hastily(|map| {
            let newer = tips.into_iter().filter_map(|(track, seen)| {
                let key = [&scope[..16], &track.id().to_le_bytes(), &[TRACK]].concat();
                let known = map.get(&key).and_then(|bytes| SeenTip::decode(bytes));
                known
                    .is_none_or(|known| (known.tip.number, known.since) < (seen.tip.number, seen.since))
                    .then(|| (key, seen.encode()))
            });
            newer.collect()
        })
    }
}
