//! The keys that one identity has for one table.
//!
//! ```text
//! owner's secret ─┬─ stream id key
//!                 └─ root, for each generation ─┬─ directory key
//!                                               ├─ a key for each holder, which opens its tokens
//!                                               ├─ a key for each statistic's declaration
//!                                               └─ a key for each stream and pool
//! ```
//!
//! The owner derives everything. A table-wide writer is sent the id key and the roots. Anyone else
//! is sent a holder's keys, and finds the rest in its tokens.

use super::ledger::{Holder, Ledger, Resolution};
use crate::crypto::identity::{Identity, PublicKey};
use crate::crypto::keys::{StreamKeys, no_key};
use crate::crypto::prf::{Key, Label};
use crate::error::{Result, verify};
use crate::sync::lock;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use timecrypt_core::ids::{Hash, StreamId};
use zeroize::Zeroizing;

/// A root keeps the keys of at most this many streams.
const REMEMBERED_STREAMS: usize = 1 << 14;

/// The root key of one generation. Stream keys are kept with it, so that their trees keep their waypoints.
struct Root {
    key: Key,
    streams: Mutex<HashMap<StreamId, Arc<StreamKeys>>>,
}

impl Root {
    fn new(key: Key) -> Arc<Self> {
        Arc::new(Self { key, streams: Mutex::default() })
    }

    fn stream(&self, stream: StreamId) -> Arc<StreamKeys> {
        let mut streams = lock(&self.streams);
        if let Some(keys) = streams.get(&stream) {
            return keys.clone();
        }
        let keys = Arc::new(StreamKeys::whole(self.key.derive(Label::STREAM, &[&stream.0])));
        if streams.len() < REMEMBERED_STREAMS {
            streams.insert(stream, keys.clone());
        }
        keys
    }
}

#[derive(Clone)]
pub struct Keyring {
    table: Hash,
    pub identity: Arc<Identity>,
    owner_secret: Option<Key>,
    /// Whoever has this can test guesses of a stream's tags.
    ids: Option<Key>,
    roots: Vec<Arc<Root>>,
    /// The holders whose keys this identity was sent. A table-wide writer's has none here.
    pub holders: BTreeMap<u32, Vec<Key>>,
    /// What tokens gave, by stream and generation.
    granted: HashMap<(StreamId, u32), Arc<StreamKeys>>,
}

impl Keyring {
    pub fn new(table: Hash, owner: PublicKey, identity: Arc<Identity>) -> Result<Self> {
        let owner_secret = (identity.public_key() == owner).then(|| identity.owner_secret()).transpose()?;
        let ids = owner_secret.as_ref().map(|secret| secret.derive(Label::STREAM_IDS, &[&table]));
        let (roots, holders, granted) = Default::default();
        let mut keyring = Self { table, identity, owner_secret, ids, roots, holders, granted };
        keyring.begin_generation(&[0; 16]);
        Ok(keyring)
    }

    pub fn is_owner(&self) -> bool {
        self.owner_secret.is_some()
    }

    /// The salt matters: the store keeps the tokens of a rotation that it failed, and their holder
    /// may be the one that the next attempt revokes.
    pub fn begin_generation(&mut self, salt: &[u8; 16]) {
        let generation = (self.roots.len() as u32).to_le_bytes();
        let root = |secret: &Key| Root::new(secret.derive(Label::ROOT, &[&self.table, &generation, salt]));
        self.roots.extend(self.owner_secret.iter().map(root));
    }

    fn root(&self, generation: u32) -> Result<&Key> {
        self.roots.get(generation as usize).map(|root| &root.key).ok_or_else(no_key)
    }

    pub fn stream_id(&self, encoded_tags: &[u8]) -> Option<StreamId> {
        let hash = self.ids.as_ref()?.keyed_hash(Label::STREAM_ID, &[encoded_tags]);
        Some(StreamId(std::array::from_fn(|index| hash[index])))
    }

    /// `encoded_tags` are those of its streams that the resolution is by.
    pub fn pool_id(&self, resolution: &Resolution, encoded_tags: &[u8]) -> Result<StreamId> {
        let by: Vec<u8> = resolution.by.iter().flatten().flat_map(|tag| tag.0.to_le_bytes()).collect();
        let inputs = [resolution.cut.name.as_bytes(), &by, encoded_tags];
        let hash = self.ids.as_ref().ok_or_else(no_key)?.keyed_hash(Label::POOL_ID, &inputs);
        Ok(StreamId(std::array::from_fn(|index| hash[index])))
    }

    /// The key of the declaration of a statistic that was added in `generation`.
    pub fn statistic_key(&self, generation: u32, salt: &[u8; 16]) -> Result<Key> {
        Ok(self.root(generation)?.derive(Label::STATISTIC, &[salt]))
    }

    /// The key for the tags of new streams that were listed with this random salt.
    pub fn tags_key(&self, generation: u32, salt: &[u8; 16]) -> Result<Key> {
        Ok(self.root(generation)?.derive(Label::DIRECTORY, &[]).derive(Label::ENTRY_KEY, &[salt]))
    }

    /// The key that the holder with this salt gets in `generation`.
    pub fn derive_holder_key(&self, generation: u32, salt: &[u8; 16]) -> Result<Key> {
        Ok(self.root(generation)?.derive(Label::HOLDER, &[salt]))
    }

    /// A holder's key, by its index among those that the holder has had.
    pub fn holder_key(&self, holder: &Holder, index: usize) -> Result<Key> {
        let sent = self.holders.get(&holder.number).and_then(|keys| keys.get(index));
        sent.cloned().map_or_else(|| self.derive_holder_key(holder.keyed[index], &holder.salt), Ok)
    }

    pub fn stream(&self, ledger: &Ledger, stream: StreamId, generation: u32) -> Result<Arc<StreamKeys>> {
        if let Some(derived) = ledger.derived.get(&stream).filter(|derived| !derived.is_pool())
            && let Ok(source) = self.stream(ledger, derived.members[0], generation)
            && let Some(keys) = source.envelopes(&ledger.resolution(derived.resolution).cut.name)
        {
            return Ok(Arc::new(keys));
        }
        match self.roots.get(generation as usize) {
            Some(root) => Ok(root.stream(stream)),
            None => self.granted.get(&(stream, generation)).cloned().ok_or_else(no_key),
        }
    }

    pub fn add(&mut self, stream: StreamId, generation: u32, keys: StreamKeys) {
        match self.granted.get_mut(&(stream, generation)) {
            Some(known) => Arc::make_mut(known).join(keys),
            None => drop(self.granted.insert((stream, generation), Arc::new(keys))),
        }
    }

    /// What a sealed key is bound to: the table, the holder and the table's generation.
    fn context(&self, holder: &Holder, ledger: &Ledger) -> Vec<u8> {
        [&self.table[..], &holder.salt, &ledger.generation().to_le_bytes()].concat()
    }

    /// All keys that `holder` has had, sealed to `recipient`.
    pub fn send(&self, ledger: &Ledger, holder: &Holder, recipient: PublicKey) -> Result<Vec<u8>> {
        let keys: Vec<Key> = if holder.is_table_wide() {
            self.ids.iter().chain(self.roots.iter().map(|root| &root.key)).cloned().collect()
        } else {
            (0..holder.keyed.len()).map(|index| self.holder_key(holder, index)).collect::<Result<_>>()?
        };
        let mut plain = Zeroizing::new(Vec::with_capacity(32 * keys.len()));
        plain.extend(keys.iter().flat_map(Key::expose));
        recipient.seal(&self.context(holder, ledger), &plain)
    }

    /// Takes in what [`Self::send`] gave.
    pub fn receive(&mut self, ledger: &Ledger, holder: &Holder, sealed: &[u8]) -> Result<()> {
        let plain = self.identity.open(&self.context(holder, ledger), sealed)?;
        let count = if holder.is_table_wide() { ledger.generation() as usize + 2 } else { holder.keyed.len() };
        verify(plain.len() == 32 * count, "A grant has the wrong number of keys.")?;
        let mut keys = plain.as_chunks().0.iter().map(|key| Key::new(*key));
        if holder.is_table_wide() {
            (self.ids, self.roots) = (keys.next(), keys.by_ref().map(Root::new).collect());
        }
        self.holders.insert(holder.number, keys.collect());
        Ok(())
    }
}
