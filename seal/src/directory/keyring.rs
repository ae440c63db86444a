//! The keys that one identity has for one table.
//!
//! ```text
//! root, for each generation ─┬─ directory key
//!                            ├─ a key for each holder, which opens its tokens
//!                            ├─ a key for each statistic's declaration
//!                            └─ a key for each stream and pool
//! ```
//!
//! Roots are random, and sent to the owners and to table-wide writers. Anyone else is sent a holder's
//! keys, and finds the rest in its tokens. An erasable table mixes [peppers](crate::crypto::erasure)
//! into them. Owners and writers do that themselves, so nothing that the store has for them is enough.

use super::ledger::{Holder, Ledger};
use crate::crypto::erasure::{self, ErasureKey, Pepper, Subject};
use crate::crypto::identity::PublicKey;
use crate::crypto::keychain::Keychain;
use crate::crypto::keys::{StreamKeys, mixed, no_key};
use crate::crypto::prf::{Key, Label};
use crate::error::{Error, ErrorKind, Result, verify};
use crate::sync::lock;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use timecrypt_core::codec::Reader;
use timecrypt_core::ids::{Hash, StreamId};
use zeroize::Zeroizing;

/// A root keeps the keys of at most this many streams.
const REMEMBERED_STREAMS: usize = 1 << 14;

/// The root key of one generation. Stream keys are kept with it, so that their trees keep their waypoints.
struct Root {
    key: Key,
    streams: Mutex<HashMap<StreamId, Arc<StreamKeys>>>,
}

#[derive(Clone)]
pub struct Keyring {
    table: Hash,
    pub identity: Arc<Keychain>,
    pub(super) is_owner: bool,
    roots: BTreeMap<u32, Arc<Root>>,
    /// The holders whose keys this identity was sent. A table-wide writer's has none here.
    pub holders: BTreeMap<u32, Vec<Key>>,
    /// What tokens gave, by stream and generation.
    granted: HashMap<(StreamId, u32), Arc<StreamKeys>>,
    pub erasure: Option<Arc<ErasureKey>>,
}

pub fn lacks_erasure_key(table: &Hash) -> Error {
    Error::new(ErrorKind::Local, "this home lacks the table's erasure key").with_hint(format!(
        "Copy the file erasure/{} into it, from a backup or from the home of an owner.",
        hex::encode(table)
    ))
}

impl Keyring {
    pub fn new(table: Hash, identity: Arc<Keychain>) -> Self {
        let (is_owner, roots, holders, granted, erasure) = Default::default();
        Self { table, identity, is_owner, roots, holders, granted, erasure }
    }

    pub fn is_owner(&self) -> bool {
        self.is_owner
    }

    pub fn has_roots(&self) -> bool {
        !self.roots.is_empty()
    }

    pub fn set_root(&mut self, generation: u32, key: Key) {
        self.roots.entry(generation).or_insert_with(|| Arc::new(Root { key, streams: Mutex::default() }));
    }

    /// In format 1, roots follow from the creator's secret and a salt.
    pub(super) fn derive_root(&mut self, creator: PublicKey, generation: u32, salt: &[u8; 16]) -> Result<()> {
        if let Some(secret) = self.identity.of(creator).map(|identity| identity.owner_secret()).transpose()? {
            self.set_root(generation, secret.derive(Label::ROOT, &[&self.table, &generation.to_le_bytes(), salt]));
        }
        Ok(())
    }

    pub fn root(&self, generation: u32) -> Result<&Key> {
        self.roots.get(&generation).map(|root| &root.key).ok_or_else(no_key)
    }

    pub fn pepper(&self, subject: Subject) -> Result<Pepper> {
        self.erasure.as_ref().and_then(|key| key.pepper(subject)).ok_or_else(|| lacks_erasure_key(&self.table))
    }

    /// `key` with the pepper of a stream's tags or a holder's filter, if the table has such.
    pub fn for_name(&self, ledger: &Ledger, key: Key, subject: Subject) -> Result<Key> {
        if ledger.erasable.is_some() { Ok(mixed(&key, &self.pepper(subject)?.name)) } else { Ok(key) }
    }

    /// The key of the declaration of a statistic that was added in `generation`.
    pub fn statistic_key(&self, generation: u32, salt: &[u8; 16]) -> Result<Key> {
        Ok(self.root(generation)?.derive(Label::STATISTIC, &[salt]))
    }

    /// The key for the tags of new streams that were listed with this random salt.
    pub fn tags_key(&self, generation: u32, salt: &[u8; 16]) -> Result<Key> {
        Ok(self.root(generation)?.derive(Label::DIRECTORY, &[]).derive(Label::ENTRY_KEY, &[salt]))
    }

    /// The key that the holder with this salt gets in `generation`, without a pepper.
    pub fn derive_holder_key(&self, ledger: &Ledger, generation: u32, salt: &[u8; 16]) -> Result<Key> {
        let root = self.root(generation)?;
        Ok(match &ledger.restated {
            Some(restated) => root.derive(Label::HOLDER, &[salt, &restated.salt]),
            None => root.derive(Label::HOLDER, &[salt]),
        })
    }

    /// What a view was sent, if that has its peppers in it.
    fn peppered(&self, ledger: &Ledger, holder: &Holder) -> Option<&[Key]> {
        self.holders
            .get(&holder.number)
            .filter(|_| ledger.erasable.is_some() && holder.view().is_some())
            .map(|keys| &keys[..])
    }

    fn plain_key(&self, ledger: &Ledger, holder: &Holder, index: usize) -> Result<Key> {
        let sent = self.holders.get(&holder.number).filter(|_| self.peppered(ledger, holder).is_none());
        let sent = sent.and_then(|keys| keys.get(index)).cloned();
        sent.map_or_else(|| self.derive_holder_key(ledger, holder.keyed[index], &holder.salt), Ok)
    }

    /// The key of a holder's tokens, by its index among those that the holder has had.
    pub fn holder_key(&self, ledger: &Ledger, holder: &Holder, index: usize) -> Result<Key> {
        if let Some(key) = self.peppered(ledger, holder).and_then(|keys| keys.get(index + 1)) {
            return Ok(key.clone());
        }
        let key = self.plain_key(ledger, holder, index)?;
        let Some(erasable) = &ledger.erasable else { return Ok(key) };
        self.for_name(ledger, key, erasable.tokens)
    }

    /// The key of a filter, from the first key of its holder.
    pub fn filter_key_from(&self, ledger: &Ledger, first: &Key, holder: Subject) -> Result<Key> {
        self.for_name(ledger, first.derive(Label::FILTER, &[]), holder)
    }

    pub fn filter_key(&self, ledger: &Ledger, holder: &Holder) -> Result<Key> {
        let derive = || self.filter_key_from(ledger, &self.plain_key(ledger, holder, 0)?, holder.subject());
        self.peppered(ledger, holder).and_then(<[Key]>::first).cloned().map_or_else(derive, Ok)
    }

    /// How many keys of tokens it was sent for a holder.
    pub(super) fn token_keys(&self, ledger: &Ledger, holder: &Holder) -> usize {
        self.holders.get(&holder.number).map_or(0, Vec::len) - usize::from(self.peppered(ledger, holder).is_some())
    }

    pub fn stream(&self, ledger: &Ledger, stream: StreamId, generation: u32) -> Result<Arc<StreamKeys>> {
        if let Some(derived) = ledger.derived.get(&stream).filter(|derived| !derived.is_pool())
            && let Ok(source) = self.stream(ledger, derived.members[0], generation)
            && let Some(keys) = source.envelopes(&ledger.resolution(derived.resolution).cut.name)
        {
            return Ok(Arc::new(keys));
        }
        let Some(root) = self.roots.get(&generation) else {
            return self.granted.get(&(stream, generation)).cloned().ok_or_else(no_key);
        };
        let mut streams = lock(&root.streams);
        if let Some(keys) = streams.get(&stream) {
            return Ok(keys.clone());
        }
        let mut keys = StreamKeys::whole(root.key.derive(Label::STREAM, &[&stream.0]));
        if ledger.erasable.is_some_and(|erasable| erasable.since <= generation) {
            keys =
                keys.peppered(vec![self.pepper(erasure::TABLE)?.windows, self.pepper(ledger.subject(stream))?.windows]);
        }
        let keys = Arc::new(keys);
        if streams.len() < REMEMBERED_STREAMS {
            streams.insert(stream, keys.clone());
        }
        Ok(keys)
    }

    /// Forgets the stream keys that it has derived, which may have peppers that are now erased.
    pub(super) fn forget_streams(&mut self) {
        let fresh = |root: &Root| Arc::new(Root { key: root.key.clone(), streams: Mutex::default() });
        self.roots.values_mut().for_each(|root| *root = fresh(root));
    }

    pub fn add(&mut self, stream: StreamId, generation: u32, keys: StreamKeys) {
        match self.granted.get_mut(&(stream, generation)) {
            Some(known) => Arc::make_mut(known).join(keys),
            None => drop(self.granted.insert((stream, generation), Arc::new(keys))),
        }
    }

    /// What a sealed key is bound to: the table, the holder and the table's generation.
    fn context(&self, holder: Option<&Holder>, ledger: &Ledger) -> Vec<u8> {
        [&self.table[..], &holder.map_or([0; 16], |holder| holder.salt), &ledger.generation().to_le_bytes()].concat()
    }

    /// All keys that `holder` has had, sealed to `recipient`. The owners, who are `None`, and a table-wide
    /// writer get the roots after the generation that `recipient` has.
    pub fn send(&self, ledger: &Ledger, holder: Option<&Holder>, recipient: PublicKey) -> Result<Vec<u8>> {
        let mut plain =
            Zeroizing::new(Vec::with_capacity(36 * (self.roots.len() + holder.map_or(0, |of| of.keyed.len() + 1))));
        match holder.filter(|holder| !holder.is_table_wide()) {
            None => {
                let has = holder.map_or(&ledger.delivered, |holder| &holder.delivered).get(&recipient);
                for (generation, root) in self.roots.iter().filter(|(generation, _)| Some(*generation) > has) {
                    plain.extend(generation.to_le_bytes().iter().chain(root.key.expose()));
                }
            }
            Some(view) if view.view().is_some() && ledger.erasable.is_some() => {
                plain.extend(self.filter_key(ledger, view)?.expose());
                for index in 0..view.keyed.len() {
                    plain.extend(self.holder_key(ledger, view, index)?.expose());
                }
            }
            Some(holder) => {
                for index in 0..holder.keyed.len() {
                    plain.extend(self.plain_key(ledger, holder, index)?.expose());
                }
            }
        }
        recipient.seal(&self.context(holder, ledger), &plain)
    }

    /// Takes in what [`Self::send`] gave for one of this identity's keys.
    pub fn receive(
        &mut self,
        ledger: &Ledger,
        holder: Option<&Holder>,
        (to, sealed): (PublicKey, &[u8]),
    ) -> Result<()> {
        let plain = self.identity.of(to).ok_or_else(no_key)?.open(&self.context(holder, ledger), sealed)?;
        let mut keys = Vec::from_iter(plain.as_chunks().0.iter().map(|key| Key::new(*key)));
        match holder.filter(|holder| !holder.is_table_wide()) {
            Some(holder) => {
                let count = holder.keyed.len() + usize::from(holder.view().is_some() && ledger.erasable.is_some());
                verify(plain.len() == 32 * count, "A grant has the wrong number of keys.")?;
            }
            // There a key that is of no more use comes first.
            None if ledger.format < 2 => (0..).zip(keys.drain(..).skip(1)).for_each(|(at, key)| self.set_root(at, key)),
            None => {
                let mut reader = Reader::new(&plain);
                while !reader.rest().is_empty() {
                    let generation = u32::from_le_bytes(reader.array()?);
                    verify(
                        generation <= ledger.generation(),
                        "A grant has the root of a generation that has not begun.",
                    )?;
                    self.set_root(generation, Key::new(reader.array()?));
                }
                keys.clear();
            }
        }
        self.holders.extend(holder.map(|holder| (holder.number, keys)));
        Ok(())
    }
}
