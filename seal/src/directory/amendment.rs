//! New entries of a directory, with the tokens and keys that follow from them.
//!
//! A caller states only what it decides, such as a grant. What that takes is worked out from the
//! ledger, in the same entry, so no state that the store can show is half way.

use super::Directory;
use super::keyring::token_hash;
use super::ledger::{Holder, OWNER};
use super::terms::{Filter, trees};
use crate::crypto::prf::Label;
use crate::crypto::{aead, random};
use crate::data::time::Timestamp;
use crate::error::{Error, Result};
use crate::schema::Definition;
use crate::schema::stream::Stream;
use std::collections::BTreeSet;
use std::sync::Arc;
use timecrypt_core::fact::{Entry, Fact, Terms};
use timecrypt_core::ids::StreamId;

/// With the longest tags, this many streams take 16 MiB.
const STREAMS_PER_ENTRY: usize = 1024;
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
    facts: Vec<Fact>,
    entries: Vec<Vec<u8>>,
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

    fn holders(&self) -> Vec<u32> {
        self.directory.ledger.holders().filter(|holder| holder.is_live()).map(|holder| holder.number).collect()
    }

    fn holder(&self, number: u32) -> Result<&Holder> {
        self.directory.ledger.holder(number).map(|holder| &**holder)
    }

    /// Views of all fields get the keys of new ones.
    pub fn define(&mut self, definition: &Definition) -> Result<()> {
        let mut bytes = Vec::new();
        definition.write(&mut bytes);
        self.add(Fact::Definition(bytes))?;
        self.renew_tokens()
    }

    /// Lists new streams, and gives them to the views that they match.
    pub fn list(&mut self, streams: &[Arc<Stream>]) -> Result<()> {
        for streams in streams.chunks(STREAMS_PER_ENTRY) {
            let (directory, salt, mut tags) = (&self.directory, random()?, Vec::new());
            for stream in streams {
                tags.extend(stream.encode_tags(directory.definition()?)?);
            }
            let key = directory.keys.tags_key(directory.ledger.generation(), &salt)?;
            let tags = aead::seal_padded(&key, &directory.tip(), &mut tags)?;
            self.add(Fact::Streams { ids: streams.iter().map(|stream| stream.id).collect(), salt, tags })?;
            self.share(streams)?;
            self.end_entry()?;
        }
        Ok(())
    }

    /// Gives the new holder's number.
    pub fn add_holder(&mut self, terms: Terms, filter: &Filter) -> Result<u32> {
        let (directory, salt) = (&self.directory, random()?);
        let key = directory.keys.derive_holder_key(directory.ledger.generation(), &salt)?;
        self.add(Fact::Holder { salt, terms, filter: filter.seal(directory.definition()?, &key)? })?;
        Ok(self.directory.ledger.holders().count() as u32)
    }

    fn issue(&mut self, number: u32, mut streams: &[Arc<Stream>]) -> Result<()> {
        while !streams.is_empty() {
            let (token, taken) = self.directory.make_token(self.holder(number)?, streams)?;
            streams = &streams[taken.len()..];
            self.add(Fact::Token { holder: number, streams: taken, hash: token_hash(&token) })?;
            self.tokens.push(token);
        }
        Ok(())
    }

    /// Gives each holder those of `streams` that it matches and lacks. Only the owner widens a
    /// writer's certificate.
    fn share(&mut self, streams: &[Arc<Stream>]) -> Result<()> {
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
            let width = trees.last().map_or(0, |(id, _)| id.0 + 1);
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
        self.add(Fact::Rotation {
            salt: random()?,
            holders: exposed.iter().map(|holder| holder.number).collect(),
            streams,
        })
    }

    fn send_keys(&mut self) -> Result<()> {
        for number in self.holders() {
            let (Directory { ledger, keys, .. }, holder) = (&*self.directory, self.holder(number)?);
            let needed = if holder.is_table_wide() { ledger.generation() } else { holder.generation() };
            let lacking = ledger.recipients(holder).into_iter().filter(|key| holder.delivered.get(key) < Some(&needed));
            let send =
                |key| Ok(Fact::Keys { holder: number, sealed: keys.send(ledger, holder, key)?, recipient: key.0 });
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
        self.send_keys()?;
        self.end_entry()
    }

    fn end_entry(&mut self) -> Result<()> {
        if self.facts.is_empty() {
            return Ok(());
        }
        let facts = std::mem::take(&mut self.facts);
        let mut entry = Entry::unsigned(self.directory.tip(), self.signer, self.time.0, &facts);
        if entry.len() > ENTRY_BYTES {
            return Err(Error::limit("one change concerns more than 4,000,000 pairs of a view and a stream"));
        }
        Arc::make_mut(&mut self.directory).end_entry(&entry);
        entry.extend(self.directory.keys.identity.sign(Label::ENTRY, &entry)?);
        self.entries.push(entry);
        Ok(())
    }

    /// Signs what is still open, and gives all entries after `base`.
    pub fn sign(&mut self) -> Result<&[Vec<u8>]> {
        self.end_entry().map(|()| &self.entries[..])
    }
}
