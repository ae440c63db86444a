//! The heads and directories that this home has seen, so that the store cannot go back on them.
//!
//! A version number alone would not do: a batch that lost leaves the store a validly signed rival.

use super::keyed_log::{KeyedLog, Map};
use std::sync::{Arc, Mutex};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::error::Result;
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
        SeenState::decode(self.0.get(&key(table, stream)[..])?)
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

/// Stands for the latest reset among the streams that a home has seen.
const RESETS: StreamId = StreamId([0xff; 16]);

fn scope(table: &Hash, inputs: &[&[u8]]) -> Hash {
    let mut scope = hash(Label::CHECKSUM, inputs);
    scope[..SHARED_BYTES].copy_from_slice(&table[..SHARED_BYTES]);
    scope
}

/// What a home remembers a table's states under. Each reset starts afresh, and so does a `replica`,
/// since that may rightly lag behind.
pub fn scope_of(table: &Hash, reset: u32, replica: &str) -> Hash {
    scope(table, &[&reset.to_le_bytes(), replica.as_bytes()])
}

/// The scope for the states that a source called `name` shows.
pub fn scope_within(outer: Hash, name: &str) -> Hash {
    scope(&outer, &[&outer, name.as_bytes()])
}

impl Memory {
    pub fn latest_reset(&self, table: &Hash, replica: &str) -> u32 {
        let seen = self.get(&scope_of(table, 0, replica), Some(RESETS));
        seen.map_or(0, |seen| seen.version().try_into().unwrap_or(u32::MAX))
    }
}

impl Seen {
    /// Fails if a later reset has been seen, and remembers this one.
    pub fn check_reset(&self, memory: &Memory, table: &Hash, reset: u32, replica: &str) -> Result<()> {
        match memory.latest_reset(table, replica).cmp(&reset) {
            std::cmp::Ordering::Less => self.remember(
                &scope_of(table, 0, replica),
                vec![(Some(RESETS), SeenState::of_directory(reset.into(), *table))],
            ),
            std::cmp::Ordering::Equal => Ok(()),
            std::cmp::Ordering::Greater => Err(went_back("a directory")),
        }
    }
}
