//! New entries of a directory, with the tokens and keys that follow from them.
//!
//! A caller states only what it decides, such as a grant. What that takes is worked out from the
//! ledger, in the same entry, so no state that the store can show is half way.

use super::ledger::{Holder, OWNER};
use super::owners::Owners;
use super::terms::{Filter, trees};
use super::token::token_hash;
use super::{Directory, FORMAT};
use crate::crypto::erasure::ErasureKey;
use crate::crypto::prf::{Key, Label};
use crate::crypto::{aead, random};
use crate::data::time::Timestamp;
use crate::error::{Error, Result};
use crate::schema::Definition;
use crate::schema::stream::Stream;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use timecrypt_core::codec::Writer;
use timecrypt_core::fact::{Entry, Erasable, Fact, Terms};
use timecrypt_core::ids::{ColumnId, StreamId, Window};

/// With the longest tags, this many streams take 16 MiB.
pub(super) const STREAMS_PER_ENTRY: usize = 1024;
/// A declaration is padded to a multiple of this, so that its length does not show its constants.
const DECLARATION_BYTES: usize = 256;
/// Half of what a client takes in one message.
const ENTRY_BYTES: usize = 64 << 20;

pub struct Amendment {
    /// With the facts so far.
    pub directory: Arc<Directory>,
    pub signer: u32,
    /// When the signer's certificate held. Signing a later time could make a head that nobody accepts.
    pub time: Timestamp,
    /// The length of the directory in the store.
    pub base: u64,
    pub(super) facts: Vec<Fact>,
    pub(super) entries: Vec<Vec<u8>>,
    /// The entries name these, and they must reach the store with them.
    pub tokens: Vec<Vec<u8>>,
}

impl Amendment {
    pub fn new(directory: Arc<Directory>, time: Timestamp) -> Result<Self> {
        let (facts, entries, tokens) = Default::default();
        Ok(Self { signer: directory.signer(time)?, time, base: directory.len(), directory, facts, entries, tokens })
    }

    pub fn is_empty(&self) -> bool {
        self.facts.is_empty() && self.entries.is_empty()
    }

    pub fn add(&mut self, fact: Fact) -> Result<()> {
        Arc::make_mut(&mut self.directory).take(&fact, self.signer)?;
        self.facts.push(fact);
        Ok(())
    }

    /// The first entry of a new table.
    pub fn begin(&mut self, definition: &Definition, erasure: Option<&ErasureKey>) -> Result<()> {
        self.set_owners(self.directory.owners.following(&self.directory.keys.identity)?)?;
        self.add(Fact::Format(FORMAT))?;
        Arc::make_mut(&mut self.directory).keys.set_root(0, Key::new(random()?));
        if let Some(check) = erasure.and_then(|key| key.check(0)) {
            self.add(Fact::Erasable(Erasable {
                since: 0,
                era: 0,
                check,
                before: Window::ALL.start,
                tokens: (StreamId(random()?), 0),
            }))?;
        }
        self.define(definition)?;
        self.send_keys()
    }

    /// Says who owns the table. It goes first in its entry, since it decides who may sign that.
    pub fn set_owners(&mut self, owners: Owners) -> Result<()> {
        if owners == *self.directory.owners {
            return Ok(());
        }
        let fact = Fact::Owners(owners.as_bytes().to_vec());
        Arc::make_mut(&mut self.directory).take(&fact, self.signer)?;
        self.facts.retain(|fact| !matches!(fact, Fact::Owners(_)));
        self.facts.insert(0, fact);
        Ok(())
    }

    fn holders(&self) -> Vec<u32> {
        self.directory.ledger.holders().filter(|holder| holder.is_live()).map(|holder| holder.number).collect()
    }

    fn holder(&self, number: u32) -> Result<&Holder> {
        self.directory.ledger.holder(number).map(|holder| &**holder)
    }

    /// Each new column gets a salt, and views of all fields get its keys.
    pub fn define(&mut self, definition: &Definition) -> Result<()> {
        let (known, mut definition) =
            (self.directory.definition().map_or(0, |known| known.width()), definition.clone());
        let declared = definition.derived.iter().map(|attribute| attribute.id).zip(definition.declarations());
        let declared: BTreeMap<_, _> = declared.map(|(id, declaration)| (id, declaration.to_string())).collect();
        let all = definition.attributes.iter_mut().chain(&mut definition.derived);
        for attribute in all.filter(|attribute| !attribute.is_draft() && attribute.id.0 >= known) {
            let salt = *attribute.salt.insert(random()?);
            self.add_column(attribute.id, salt, declared.get(&attribute.id))?;
        }
        let mut bytes = Vec::new();
        definition.write(&mut bytes);
        self.add(Fact::Definition(bytes))?;
        self.renew_tokens()
    }

    pub(super) fn add_column(&mut self, id: ColumnId, salt: [u8; 16], declared: Option<&String>) -> Result<()> {
        let mut declaration = Vec::new();
        if let Some(declared) = declared {
            declaration.put_bytes(declared.as_bytes());
            declaration.resize(declaration.len().next_multiple_of(DECLARATION_BYTES), 0);
            let key = self.directory.keys.statistic_key(self.directory.ledger.generation(), &salt)?;
            declaration = aead::seal_padded(&key, &[], &mut declaration)?;
        }
        self.add(Fact::Column { id, salt, declaration })
    }

    pub(super) fn add_streams(&mut self, streams: &[Arc<Stream>]) -> Result<()> {
        let (directory, salt, mut tags) = (&self.directory, random()?, Vec::new());
        let (ledger, key) = (&directory.ledger, directory.keys.tags_key(directory.ledger.generation(), &salt)?);
        for stream in streams {
            let encoded = stream.encode_tags(directory.definition()?)?;
            if ledger.erasable.is_some() {
                let key = directory.keys.for_name(ledger, key.clone(), ledger.subject(stream.id))?;
                tags.put_bytes(&aead::seal(&key, &[], &encoded)?);
            } else {
                tags.extend(encoded);
            }
        }
        let tags = aead::seal_padded(&key, &directory.tip(), &mut tags)?;
        self.add(Fact::Streams { ids: streams.iter().map(|stream| stream.id).collect(), salt, tags })
    }

    /// Lists new streams, and gives them to the views that they match.
    pub fn list(&mut self, streams: &[Arc<Stream>]) -> Result<()> {
        for streams in streams.chunks(STREAMS_PER_ENTRY) {
            self.add_streams(streams)?;
            for resolution in 0..self.directory.ledger.resolutions.len() as u32 {
                self.pool(resolution, streams, false)?;
            }
            self.share(streams)?;
            self.end_entry()?;
        }
        Ok(())
    }

    /// Gives the new holder's number.
    pub fn add_holder(&mut self, terms: Terms, filter: &Filter) -> Result<u32> {
        self.add_holder_as(random()?, terms, filter)
    }

    pub(super) fn add_holder_as(&mut self, salt: [u8; 16], terms: Terms, filter: &Filter) -> Result<u32> {
        let Directory { ledger, keys, .. } = &*self.directory;
        let first = keys.derive_holder_key(ledger, ledger.generation(), &salt)?;
        let key = keys.filter_key_from(ledger, &first, ledger.subject(StreamId(salt)))?;
        self.add(Fact::Holder { salt, terms, filter: filter.seal(self.directory.definition()?, &key)? })?;
        Ok(self.directory.ledger.numbered)
    }

    /// Puts streams into the pools of a resolution that has such. A pool must have all streams with its
    /// tags, so one is made only where `streams` are all that a view matches and lacks.
    fn pool(&mut self, number: u32, streams: &[Arc<Stream>], makes_pools: bool) -> Result<()> {
        let (ledger, definition) = (&self.directory.ledger, self.directory.definition()?);
        let (resolution, mut pools) = (ledger.resolution(number), BTreeMap::<Vec<u8>, Vec<StreamId>>::new());
        let Some(by) = &resolution.by else { return Ok(()) };
        for stream in streams.iter().filter(|stream| ledger.pool_of(stream.id, number).is_none()) {
            pools.entry(stream.encode_some_tags(definition, Some(by))?).or_default().push(stream.id);
        }
        let mut facts = BTreeMap::new();
        for (tags, streams) in pools {
            let new = || makes_pools.then(|| random().map(StreamId)).transpose();
            facts.extend(
                self.directory.find(Some(number), &tags).map_or_else(new, |pool| Ok(Some(pool)))?.zip(Some(streams)),
            );
        }
        // In the order of their ids, which shows nothing of their tags.
        facts.into_iter().try_for_each(|(pool, streams)| self.add(Fact::Pooled { resolution: number, pool, streams }))
    }

    fn issue(&mut self, number: u32, streams: &[Arc<Stream>]) -> Result<()> {
        if let Some(resolution) = self.holder(number)?.view().and_then(|view| view.resolution) {
            self.pool(resolution, streams, true)?;
        }
        self.issue_by_id(number, &streams.iter().map(|stream| stream.id).collect::<Vec<_>>())
    }

    fn issue_by_id(&mut self, number: u32, mut streams: &[StreamId]) -> Result<()> {
        while !streams.is_empty() {
            let (token, taken) = self.directory.make_token(self.holder(number)?, streams)?;
            self.add(Fact::Token { holder: number, streams: streams[..taken].to_vec(), hash: token_hash(&token) })?;
            self.tokens.push(token);
            streams = &streams[taken..];
        }
        Ok(())
    }

    /// Gives each writer the present keys of the pools that can have no stream which is not its own.
    pub(super) fn share_pools(&mut self) -> Result<()> {
        for number in self.holders() {
            let (ledger, holder) = (&self.directory.ledger, self.holder(number)?);
            if holder.view().is_some() || holder.held.is_empty() {
                continue;
            }
            let (definition, filter) = (self.directory.definition()?, self.directory.filter(holder)?);
            let tags =
                filter.tags().map(|(name, _)| Ok(definition.attribute(name)?.id)).collect::<Result<Vec<ColumnId>>>()?;
            let is_due = |id: &StreamId| {
                let by = &ledger.resolution(ledger.derived[id].resolution).by;
                by.as_ref().is_some_and(|by| tags.iter().all(|tag| by.contains(tag)))
                    && holder.pools.get(id) != Some(&ledger.generation_of(*id))
            };
            let pools = holder.held.keys().flat_map(|&id| self.directory.envelopes_of(id)).copied().filter(is_due);
            self.issue_by_id(number, &Vec::from_iter(pools.collect::<BTreeSet<_>>()))?;
        }
        Ok(())
    }

    /// Gives each holder those of `streams` that it matches and lacks. Only the owner widens a
    /// writer's certificate.
    pub(super) fn share(&mut self, streams: &[Arc<Stream>]) -> Result<()> {
        for number in self.holders() {
            let holder = self.holder(number)?;
            if holder.view().is_some() || (self.signer == OWNER && !holder.is_table_wide()) {
                let filter = self.directory.filter(holder)?;
                let lacks = |stream: &&Arc<Stream>| !holder.held.contains_key(&stream.id) && filter.matches(stream);
                self.issue(number, &streams.iter().filter(lacks).cloned().collect::<Vec<_>>())?;
            }
        }
        Ok(())
    }

    /// Brings the tokens of the streams that are held up to their generation and the table's columns.
    fn renew_tokens(&mut self) -> Result<()> {
        for number in self.holders() {
            let (directory, holder) = (&self.directory, self.holder(number)?);
            let definition = directory.definition()?;
            let trees = holder.view().map(|view| trees(view, definition)).unwrap_or_default();
            let needed = trees.iter().map(|((id, _), _)| *id).chain(directory.statistics_of(holder)?);
            let width = needed.max().map_or(0, |id| id.0 + 1);
            let held = holder.held.iter();
            let stale =
                held.filter(|(id, held)| held.generation < directory.ledger.generation_of(**id) || held.width < width);
            let mut stale: Vec<_> = stale.filter_map(|(id, _)| directory.stream(*id)).cloned().collect();
            if !stale.is_empty() {
                // A table-wide writer can have given a view a stream that it does not match.
                let filter = directory.filter(holder)?;
                stale.retain(|stream| filter.matches(stream));
            }
            self.issue(number, &stale)?;
        }
        Ok(())
    }

    /// Starts a generation for whatever is open to someone who should no longer have it.
    pub fn rotate(&mut self, everything: bool) -> Result<()> {
        let ledger = &self.directory.ledger;
        let has_lost_someone = |holder: &&Arc<Holder>| {
            let recipients = ledger.recipients(holder);
            holder.delivered.iter().any(|(key, &sent)| sent >= holder.generation() && !recipients.contains(key))
        };
        // In format 1 the creator derived its roots, and was sent none.
        let generation = ledger.generation();
        let first = Some((&self.directory.creator, &generation)).filter(|_| ledger.delivered.is_empty());
        let is_out = |key: &_| self.directory.owners.recipients().all(|recipient| recipient != *key);
        let has_lost_owner = ledger.delivered.iter().chain(first).any(|(key, sent)| *sent == generation && is_out(key));
        let everything = everything || has_lost_owner;
        let mut exposed: Vec<_> = ledger.holders().filter(has_lost_someone).collect();
        if exposed.is_empty() && !everything {
            return Ok(());
        }
        let streams = if everything || exposed.iter().any(|holder| holder.is_table_wide()) {
            exposed = ledger.holders().collect();
            None
        } else {
            let mut streams = BTreeSet::<StreamId>::new();
            for holder in &exposed {
                // The store may have passed on the token of a matching stream, and failed the entry that names it.
                let filter = self.directory.filter(holder)?;
                let matching = self.directory.streams.iter().filter(|stream| filter.matches(stream));
                streams.extend(matching.map(|stream| stream.id).chain(holder.held.keys().copied()));
            }
            Some(streams.into_iter().collect())
        };
        self.begin_generation(exposed.iter().map(|holder| holder.number).collect(), streams)
    }

    /// For the keys of `holders`, and for `streams` or else all.
    pub fn begin_generation(&mut self, holders: Vec<u32>, streams: Option<Vec<StreamId>>) -> Result<()> {
        self.add(Fact::Rotation { salt: random()?, holders, streams })?;
        let directory = Arc::make_mut(&mut self.directory);
        directory.keys.set_root(directory.ledger.generation(), Key::new(random()?));
        Ok(())
    }

    pub(super) fn send_keys(&mut self) -> Result<()> {
        for key in self.directory.owners.clone().recipients() {
            let Directory { ledger, keys, .. } = &*self.directory;
            if ledger.delivered.get(&key) < Some(&ledger.generation()) {
                self.add(Fact::Keys { holder: OWNER, sealed: keys.send(ledger, None, key)?, recipient: key.0 })?;
            }
        }
        for number in self.holders() {
            let (Directory { ledger, keys, .. }, holder) = (&*self.directory, self.holder(number)?);
            let needed = if holder.is_table_wide() { ledger.generation() } else { holder.generation() };
            let lacking = ledger.recipients(holder).into_iter().filter(|key| holder.delivered.get(key) < Some(&needed));
            let send = |key| {
                Ok(Fact::Keys { holder: number, sealed: keys.send(ledger, Some(holder), key)?, recipient: key.0 })
            };
            lacking.map(send).collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|fact| self.add(fact))?;
        }
        Ok(())
    }

    /// For the owner: makes the keys that everyone has agree with what the ledger grants. With
    /// `has_strays`, someone has keys that the ledger does not know of.
    pub fn settle(&mut self, has_strays: bool) -> Result<()> {
        self.rotate(has_strays)?;
        self.renew_tokens()?;
        self.share(&self.directory.streams.clone())?;
        self.share_pools()?;
        self.send_keys()?;
        self.end_entry()
    }

    pub(super) fn end_entry(&mut self) -> Result<()> {
        if self.facts.is_empty() {
            return Ok(());
        }
        let facts = std::mem::take(&mut self.facts);
        let mut entry = Entry::unsigned(self.directory.tip(), self.signer, self.time.0, &facts);
        if entry.len() > ENTRY_BYTES {
            return Err(Error::limit("one change concerns more than 4,000,000 pairs of a view and a stream"));
        }
        Arc::make_mut(&mut self.directory).end_entry(&entry);
        entry.extend(self.directory.sign(self.signer, Label::ENTRY, &entry)?);
        self.entries.push(entry);
        Ok(())
    }

    /// Signs what is still open, and gives all entries after `base`.
    pub fn sign(&mut self) -> Result<&[Vec<u8>]> {
        self.end_entry().map(|()| &self.entries[..])
    }
}
