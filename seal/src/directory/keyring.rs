//! The keys that one identity has for one table, and the tokens that carry them.
//!
//! ```text
//! owner's secret ─┬─ stream id key
//!                 └─ root, for each generation ─┬─ directory key
//!                                               ├─ a key for each holder, which opens its tokens
//!                                               └─ a key for each stream
//! ```
//!
//! The owner derives everything. A table-wide writer is sent the id key and the roots. Anyone else
//! is sent a holder's keys, and finds the rest in its tokens.

use super::Directory;
use super::ledger::{Holder, Issued, Ledger};
use super::terms::{times, trees};
use crate::crypto::aead::{self, padded_length};
use crate::crypto::identity::{Identity, PublicKey};
use crate::crypto::keys::{StreamKeys, no_key};
use crate::crypto::prf::{Key, Label, hash};
use crate::error::{Error, Result, verify};
use crate::schema::stream::{Stream, TagColumns};
use crate::sync::lock;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use timecrypt_core::codec::{Format, Reader, Writer};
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
        if let Some(derived) = ledger.derived.get(&stream)
            && let Ok(source) = self.stream(ledger, derived.source, generation)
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

// Tokens: the tags and keys of some streams, sealed under a holder's key.
//
// The store keeps them beside the directory, so a client fetches only its own. The signed fact
// that names a token's hash is what authenticates it.

/// A token takes no more streams once it has this size.
const TOKEN_BYTES: usize = 4 << 20;

pub fn token_hash(token: &[u8]) -> Hash {
    hash(Label::TOKEN, &[token])
}

fn token_key(holder_key: &Key, salt: &[u8; 16]) -> Key {
    holder_key.derive(Label::TOKEN_KEY, &[salt])
}

impl Directory {
    /// A token with what `holder` lacks of the first of `streams`, and the ids of those that it took.
    pub fn make_token(&self, holder: &Holder, streams: &[Arc<Stream>]) -> Result<(Vec<u8>, Vec<StreamId>)> {
        let definition = self.definition()?;
        let limits = holder.view().map(|view| {
            self.cut(view).map(|cut| (trees(view, definition), cut.windows(&times(view)), view.resolution.map(|_| cut)))
        });
        let limits = limits.transpose()?;
        // Reserved at once, since growing would leave copies of keys behind.
        let mut plain = Zeroizing::new(Vec::with_capacity(TOKEN_BYTES.min(streams.len() << 14) * 2));
        let mut taken = Vec::new();
        for stream in streams {
            let held = holder.held.get(&stream.id).map(|held| held.generation);
            let generations = self.ledger.listed[&stream.id].generations.iter().map(|&(generation, _)| generation);
            // Later columns exist only in the latest generation.
            let latest = self.ledger.generation_of(stream.id);
            let generations: Vec<u32> = generations.filter(|&g| g == latest || Some(g) > held).collect();
            plain.push(1);
            plain.extend(stream.id.0);
            plain.extend(stream.encode_tags(definition)?);
            plain.put_unsigned(generations.len() as u64);
            for generation in generations {
                plain.put_unsigned(generation.into());
                let whole = self.stream_keys(stream.id, generation)?;
                match &limits {
                    None => whole.write(&mut plain),
                    Some((trees, windows, None)) => whole.restricted(trees, windows)?.write(&mut plain),
                    Some((trees, windows, Some(cut))) => {
                        let envelopes = whole.envelopes(&cut.name).ok_or_else(crate::crypto::keys::no_key)?;
                        envelopes.restricted(trees, windows)?.write(&mut plain);
                    }
                }
            }
            taken.push(stream.id);
            if plain.len() >= TOKEN_BYTES {
                break;
            }
        }
        let length = padded_length(plain.len() + 1);
        plain.resize(length, 0);

        let (mut token, salt) = (Format::TOKEN.begin(), crate::crypto::random()?);
        let key = token_key(&self.keys.holder_key(holder, holder.keyed.len() - 1)?, &salt);
        token.extend(salt);
        token.extend(aead::seal(&key, &self.table, &plain)?);
        Ok((token, taken))
    }

    /// The tokens that this identity has the key of and has not opened, with their holders, by hash.
    fn unopened_tokens(&self) -> HashMap<Hash, (u32, Issued)> {
        let of_holder = |(&number, keys): (&u32, &Vec<Key>)| {
            let (known, tokens) = (keys.len(), self.ledger.holder(number).map_or(&[][..], |holder| &holder.tokens));
            let tokens = tokens.iter().skip(self.opened.get(&number).copied().unwrap_or(0));
            tokens.take_while(move |token| token.key < known).map(move |token| (token.hash, (number, *token)))
        };
        self.keys.holders.iter().flat_map(of_holder).collect()
    }

    pub fn lacks_tokens(&self) -> bool {
        !self.unopened_tokens().is_empty()
    }

    /// Opens the tokens that [`Self::lacks_tokens`]. `fetch` gets their hashes, and what to hand each token to.
    pub fn open_tokens(
        &mut self,
        fetch: impl FnOnce(&[Hash], &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut wanted = self.unopened_tokens();
        fetch(&wanted.keys().copied().collect::<Vec<_>>(), &mut |token| {
            let named = wanted.remove(&token_hash(token));
            let (holder, issued) = named.ok_or_else(|| Error::unverified("A token is not the one that was signed."))?;
            *self.opened.entry(holder).or_default() += 1;
            self.open_token(&self.ledger.holder(holder)?.clone(), issued, token)
        })?;
        verify(wanted.is_empty(), "A token is missing.")
    }

    fn open_token(&mut self, holder: &Holder, issued: Issued, token: &[u8]) -> Result<()> {
        let mut sealed = Format::TOKEN.reader(token)?;
        let key = token_key(&self.keys.holder_key(holder, issued.key)?, &sealed.array()?);
        let plain = Zeroizing::new(aead::open(&key, &self.table, sealed.rest())?);
        let (mut reader, columns) = (Reader::new(&plain), TagColumns::of(self.definition()?));
        while reader.flag()? {
            let id = StreamId(reader.array()?);
            verify(holder.held.contains_key(&id), "A token has a stream that the directory does not give it.")?;
            self.name(id, Stream::read_tags(&mut reader, &columns)?);
            let resolution = holder.view().and_then(|view| view.resolution);
            let opened = resolution.map_or(id, |resolution| self.ledger.envelope_id(id, resolution));
            for _ in 0..reader.count()? {
                let generation = reader.number()?;
                // Or a writer could choose the keys that follow its own revocation.
                verify(generation <= issued.generation, "A token has keys of a generation that had not begun.")?;
                self.keys.add(opened, generation, StreamKeys::read(&mut reader)?);
            }
        }
        Ok(aead::finish_padded(&reader)?)
    }
}
