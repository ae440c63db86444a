//! The directory: a table's signed, append-only, hash-linked list of facts, as one identity sees it.
//!
//! Since every stream is listed here, the store cannot hide one. It can only show an earlier state
//! of the whole, and only to a client that has seen neither a later one nor a head that names one.

pub mod amendment;
pub mod keyring;
pub mod leaks;
pub mod ledger;
pub mod listing;
pub mod log;
pub mod terms;

use crate::crypto::aead;
use crate::crypto::identity::{Identity, PublicKey};
use crate::crypto::keys::StreamKeys;
use crate::crypto::prf::{Label, hash};
use crate::data::time::Timestamp;
use crate::data::value::Value;
use crate::error::{Error, ErrorKind, Result, verify};
use crate::record::cipher::{Kept, StreamCipher};
use crate::schema::Definition;
use crate::schema::stream::{Stream, TagColumns, TagIndex, Tags};
use keyring::Keyring;
use ledger::{Holder, Ledger, OWNER, Resolution};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use timecrypt_core::codec::Reader;
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::ids::{Hash, StreamId};

/// The tags of streams that were listed together.
struct SealedTags {
    ids: Vec<StreamId>,
    generation: u32,
    salt: [u8; 16],
    previous: Hash,
    sealed: Vec<u8>,
}

/// The verified entries so far.
#[derive(Clone)]
pub struct Directory {
    pub table: Hash,
    pub owner: PublicKey,
    /// The hash of each entry.
    hashes: Vec<Hash>,
    definition: Option<Arc<Definition>>,
    pub ledger: Ledger,
    pub keys: Keyring,
    /// Those whose tags this identity knows, in the order in which it learnt them.
    pub streams: Vec<Arc<Stream>>,
    by_id: HashMap<StreamId, usize>,
    by_tag: TagIndex,
    /// What it could open if it became a table-wide writer.
    sealed_tags: Vec<Arc<SealedTags>>,
    /// How many of each holder's tokens it has opened.
    pub(super) opened: BTreeMap<u32, usize>,
}

/// What is signed and does not decode may be a fact, a kind or a setting of a later release.
fn unknown(cause: timecrypt_core::codec::FormatError) -> Error {
    Error::from(cause).perhaps_newer()
}

impl Directory {
    pub fn new(table: Hash, owner: PublicKey, identity: Arc<Identity>) -> Result<Self> {
        let (hashes, definition, ledger, streams, by_id, by_tag, sealed_tags, opened) = Default::default();
        let keys = Keyring::new(table, owner, identity)?;
        Ok(Self { table, owner, hashes, definition, ledger, keys, streams, by_id, by_tag, sealed_tags, opened })
    }

    pub fn len(&self) -> u64 {
        self.hashes.len() as u64
    }

    /// The hash of the first `length` entries, if there are as many.
    pub fn hash_at(&self, length: u64) -> Option<Hash> {
        match length.checked_sub(1) {
            None => Some(self.table),
            Some(last) => self.hashes.get(usize::try_from(last).ok()?).copied(),
        }
    }

    pub fn tip(&self) -> Hash {
        self.hashes.last().copied().unwrap_or(self.table)
    }

    pub fn definition(&self) -> Result<&Arc<Definition>> {
        self.definition.as_ref().ok_or_else(|| Error::unverified("The table has no definition."))
    }

    pub fn stream(&self, id: StreamId) -> Option<&Arc<Stream>> {
        self.by_id.get(&id).map(|&index| &self.streams[index])
    }

    /// All streams whose `tag` has one of `values`, and rarely another.
    pub fn streams_with(&self, tag: &str, values: &[Value<'_>]) -> Vec<&Arc<Stream>> {
        self.by_tag.find(&self.streams, tag, values).into_iter().map(|place| &self.streams[place]).collect()
    }

    pub fn stream_keys(&self, stream: StreamId, generation: u32) -> Result<Arc<StreamKeys>> {
        self.keys.stream(&self.ledger, stream, generation)
    }

    /// The key of a writer whose certificate holds at `time`, as of `length` entries.
    pub fn writer(&self, number: u32, length: u64, time: Timestamp) -> Result<PublicKey> {
        if number == OWNER { Ok(self.owner) } else { self.ledger.certificate(number, length, time).map(|(_, key)| key) }
    }

    /// The views and the certificate that this identity has now.
    pub fn own_holders(&self) -> Vec<&Arc<Holder>> {
        let (me, sent) = (self.keys.identity.public_key(), self.keys.holders.keys());
        let sent = sent.filter_map(|&number| self.ledger.holder(number).ok());
        sent.filter(|holder| self.ledger.recipients(holder).contains(&me)).collect()
    }

    /// This identity's number as a writer.
    pub fn signer(&self, now: Timestamp) -> Result<u32> {
        if self.keys.is_owner() {
            return Ok(OWNER);
        }
        let refusal = |message: String| Error::new(ErrorKind::NotGranted, message);
        match self.own_holders().into_iter().find(|holder| holder.writer().is_some()) {
            Some(holder) if now <= holder.expiry(self.len()) => Ok(holder.number),
            Some(holder) => Err(refusal(format!("this writer's certificate expired at {}", holder.expiry(self.len())))
                .with_hint("The table's owner renews it with `timecrypt maintain`.")
                .temporary()),
            None => Err(refusal("this identity is not, or no longer, a writer of the table".into())
                .with_hint("Its owner can authorise it with `timecrypt writer add`.")),
        }
    }

    /// Verifies the next entry and takes it in. After an error this directory is of no use.
    pub fn apply(&mut self, entry: &[u8]) -> Result<()> {
        let entry = Entry::decode(entry)?;
        verify(entry.previous == self.tip(), "A directory entry does not follow the one before.")?;
        let signer = self.writer(entry.signer, self.len(), Timestamp(entry.time))?;
        let may_sign = entry.signer == OWNER || self.ledger.holder(entry.signer)?.is_table_wide();
        let is_signed = may_sign && signer.verifies(Label::ENTRY, entry.signed, entry.signature);
        verify(is_signed, "A directory entry has a wrong signature.")?;
        for fact in entry.facts() {
            self.take(&fact.map_err(unknown)?, entry.signer)?;
        }
        self.end_entry(entry.signed);
        Ok(())
    }

    pub(super) fn end_entry(&mut self, signed: &[u8]) {
        self.hashes.push(hash(Label::ENTRY, &[signed]));
    }

    /// Takes in a fact of the next entry.
    pub fn take(&mut self, fact: &Fact, signer: u32) -> Result<()> {
        if let Fact::Definition(bytes) = fact {
            let mut reader = Reader::new(bytes);
            let definition = Definition::read(&mut reader).map_err(unknown)?;
            verify(
                definition.keeps_promises(self.definition.as_deref()),
                "A definition goes back on being append-only.",
            )?;
            self.definition = Some(Arc::new(definition));
            reader.finish().map_err(unknown)?;
        }
        let definition = self.definition()?;
        self.ledger.apply(fact, signer, self.len(), definition.window, definition.width())?;
        match fact {
            Fact::Streams { ids, salt, tags } => {
                let (ids, generation, sealed) = (ids.clone(), self.ledger.generation(), tags.clone());
                self.open_tags(Arc::new(SealedTags { ids, generation, salt: *salt, previous: self.tip(), sealed }))
            }
            Fact::Rotation { salt, .. } => {
                self.keys.begin_generation(salt);
                Ok(())
            }
            Fact::Keys { holder, recipient, sealed } if *recipient == self.keys.identity.public_key().0 => {
                self.keys.receive(&self.ledger, self.ledger.holder(*holder)?, sealed)?;
                std::mem::take(&mut self.sealed_tags).into_iter().try_for_each(|tags| self.open_tags(tags))
            }
            _ => Ok(()),
        }
    }

    fn open_tags(&mut self, tags: Arc<SealedTags>) -> Result<()> {
        let Ok(key) = self.keys.tags_key(tags.generation, &tags.salt) else {
            self.sealed_tags.push(tags);
            return Ok(());
        };
        let plain = aead::open(&key, &tags.previous, &tags.sealed)?;
        let (mut reader, columns) = (Reader::new(&plain), TagColumns::of(self.definition()?));
        for &id in &tags.ids {
            let rest = reader.rest();
            let read = Stream::read_tags(&mut reader, &columns)?;
            // Or a writer could have a stream's later rows go to the views of other tags.
            let is_its_id = self.keys.stream_id(&rest[..rest.len() - reader.rest().len()]) == Some(id);
            verify(is_its_id, "A stream is listed with the tags of another.")?;
            self.name(id, read);
        }
        Ok(aead::finish_padded(&reader)?)
    }

    /// Notes the tags of a listed stream.
    pub(super) fn name(&mut self, id: StreamId, tags: Tags) {
        self.by_id.entry(id).or_insert_with(|| {
            self.streams.push(Arc::new(Stream { id, tags, listed: self.ledger.listed[&id].generations[0].1 }));
            self.streams.len() - 1
        });
    }

    pub fn resolution_of(&self, envelopes: StreamId) -> (u32, Arc<Resolution>) {
        let number = self.ledger.derived[&envelopes].resolution;
        (number, self.ledger.resolution(number).clone())
    }

    pub fn envelopes_of(&self, stream: StreamId) -> &[StreamId] {
        self.ledger.listed.get(&stream).map_or(&[], |listed| &listed.envelopes)
    }

    pub fn stream_name(&self, id: StreamId) -> String {
        let source = self.ledger.source(id);
        let name = self
            .stream(source)
            .map(ToString::to_string)
            .filter(|tags| !tags.is_empty())
            .unwrap_or_else(|| source.to_string());
        let resolution =
            self.ledger.derived.get(&id).map(|derived| &self.ledger.resolution(derived.resolution).cut.name);
        resolution.map_or_else(|| name.clone(), |resolution| format!("{name} (envelopes per {resolution})"))
    }
}

// The ciphers that a directory's keys give for one stream.

pub struct Ciphers {
    directory: Arc<Directory>,
    stream: StreamId,
    made: Kept<(u32, u32), StreamCipher>,
}

impl Ciphers {
    pub fn new(directory: Arc<Directory>, stream: StreamId) -> Self {
        Self { directory, stream, made: Kept::new() }
    }

    #[inline]
    pub fn of(&mut self, generation: u32, downsampled_width: u32) -> Result<&mut StreamCipher> {
        let make = || {
            Ok(StreamCipher::new(self.directory.stream_keys(self.stream, generation)?).downsampled(downsampled_width))
        };
        self.made.get_or_make((generation, downsampled_width), make)
    }
}
