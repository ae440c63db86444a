//! The directory: a table's signed, append-only, hash-linked list of facts, as one identity sees it.
//!
//! Since every stream is listed here, the store cannot hide one. It can only show an earlier state
//! of the whole, and only to a client that has seen neither a later one nor a head that names one.

pub mod amendment;
mod columns;
pub mod keyring;
pub mod leaks;
pub mod ledger;
pub mod listing;
pub mod log;
pub mod terms;
pub mod token;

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
use columns::Columns;
use keyring::Keyring;
use ledger::{Holder, Ledger, OWNER, Resolution};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use timecrypt_core::codec::Reader;
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::ids::{Hash, StreamId};

/// The format of the tables that this release writes.
pub const FORMAT: u32 = 2;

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
    /// As it was signed, to be read again when more of it can be opened.
    encoded_definition: Arc<[u8]>,
    columns: Columns,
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
        let (keys, (encoded_definition, columns)) = (Keyring::new(table, owner, identity)?, Default::default());
        Ok(Self {
            table,
            owner,
            hashes,
            definition,
            encoded_definition,
            columns,
            ledger,
            keys,
            streams,
            by_id,
            by_tag,
            sealed_tags,
            opened,
        })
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

    pub fn is_upgraded(&self) -> bool {
        self.ledger.format == FORMAT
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
        let key = if number == OWNER { Some(self.owner) } else { self.ledger.valid_certificate(number, length, time) };
        key.ok_or_else(|| {
            Error::unverified("Something is signed by a writer that the owner has not authorised, or no longer does.")
        })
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
        let known = self.streams.len();
        for fact in entry.facts() {
            self.take(&fact.map_err(unknown)?, entry.signer)?;
        }
        if entry.signer != OWNER {
            self.streams[known..].iter().try_for_each(|stream| self.check_pools(stream))?;
        }
        self.end_entry(entry.signed);
        Ok(())
    }

    /// Or a writer could have a stream's later rows go to the totals of other tags, or to none.
    fn check_pools(&self, stream: &Stream) -> Result<()> {
        for (number, resolution) in (0..).zip(&self.ledger.resolutions) {
            let Some(by) = &resolution.by else { continue };
            let pool = self.keys.pool_id(resolution, &stream.encode_some_tags(self.definition()?, Some(by))?)?;
            let expected = self.ledger.derived.contains_key(&pool).then_some(pool);
            verify(self.ledger.pool_of(stream.id, number) == expected, "A stream is not in the pool of its tags.")?;
        }
        Ok(())
    }

    pub(super) fn end_entry(&mut self, signed: &[u8]) {
        self.hashes.push(hash(Label::ENTRY, &[signed]));
    }

    fn read_definition(&mut self) -> Result<Arc<Definition>> {
        self.columns.open_own(&self.keys)?;
        let mut reader = Reader::new(&self.encoded_definition);
        let definition = Definition::read(&mut reader, &self.columns.known).map_err(unknown)?;
        reader.finish().map(|()| Arc::new(definition)).map_err(unknown)
    }

    /// Gives the definition those statistics whose keys have come since it was read.
    fn open_declarations(&mut self) -> Result<()> {
        if !self.definition()?.unopened.is_empty() {
            self.definition = Some(self.read_definition()?);
        }
        Ok(())
    }

    /// Takes in a fact of the next entry.
    pub fn take(&mut self, fact: &Fact, signer: u32) -> Result<()> {
        match fact {
            Fact::Column { id, salt, declaration } => {
                let is_new = id.0 >= self.definition.as_ref().map_or(0, |definition| definition.width());
                verify(signer == OWNER && is_new, "A column is given another salt.")?;
                self.columns.add(*id, *salt, self.ledger.generation(), declaration);
                return Ok(());
            }
            Fact::Definition(bytes) => {
                self.encoded_definition = bytes[..].into();
                let definition = self.read_definition()?;
                let keeps_promises = definition.keeps_promises(self.definition.as_deref());
                verify(keeps_promises, "A definition goes back on being append-only.")?;
                self.definition = Some(definition);
            }
            _ => {}
        }
        let definition = self.definition()?;
        self.ledger.apply(fact, signer, self.len(), definition.window, definition.width())?;
        match fact {
            Fact::Streams { ids, salt, tags } => {
                let (ids, generation, sealed) = (ids.clone(), self.ledger.generation(), tags.clone());
                self.open_tags(Arc::new(SealedTags { ids, generation, salt: *salt, previous: self.tip(), sealed }))
            }
            Fact::Format(format) if *format > FORMAT => {
                Err(Error::unverified(format!("The table has format {format}.")).perhaps_newer())
            }
            Fact::Rotation { salt, .. } => {
                self.keys.begin_generation(salt);
                Ok(())
            }
            Fact::Keys { holder, recipient, sealed } if *recipient == self.keys.identity.public_key().0 => {
                self.keys.receive(&self.ledger, self.ledger.holder(*holder)?, sealed)?;
                self.open_declarations()?;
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

    /// Notes tags of a listed stream. Each view may show others.
    pub(super) fn name(&mut self, id: StreamId, mut tags: Tags) {
        let Some(known) = self.by_id.get(&id).map(|&index| &mut self.streams[index]) else {
            self.by_id.insert(id, self.streams.len());
            return self.streams.push(Arc::new(Stream { id, tags, listed: self.ledger.listed[&id].generations[0].1 }));
        };
        tags.retain(|(name, _)| known.tag(name).is_null());
        if !tags.is_empty() {
            Arc::make_mut(known).tags.extend(tags);
            self.by_tag = TagIndex::default();
        }
    }

    pub fn resolution_of(&self, envelopes: StreamId) -> (u32, Arc<Resolution>) {
        let number = self.ledger.derived[&envelopes].resolution;
        (number, self.ledger.resolution(number).clone())
    }

    pub fn envelopes_of(&self, stream: StreamId) -> &[StreamId] {
        self.ledger.listed.get(&stream).map_or(&[], |listed| &listed.envelopes)
    }

    pub fn stream_name(&self, id: StreamId) -> String {
        let name = self.shown(id).map(|stream| stream.to_string()).filter(|tags| !tags.is_empty());
        let name =
            name.unwrap_or_else(|| if self.ledger.is_pool(id) { id } else { self.ledger.source(id) }.to_string());
        let resolution =
            self.ledger.derived.get(&id).map(|derived| &self.ledger.resolution(derived.resolution).cut.name);
        resolution.map_or_else(|| name.clone(), |resolution| format!("{name} (envelopes per {resolution})"))
    }

    /// The stream with this id, or the one whose envelopes it holds. A pool has the tags that its streams share.
    pub fn shown(&self, id: StreamId) -> Option<Arc<Stream>> {
        let (first, definition) = (self.stream(self.ledger.source(id))?, self.definition.as_ref()?);
        let by = self.ledger.derived.get(&id).and_then(|of| self.ledger.resolution(of.resolution).by.as_ref());
        let Some(by) = by else { return Some(first.clone()) };
        let mut pool = Stream { id, ..Stream::clone(first) };
        pool.tags.retain(|(name, _)| definition.attribute(name).is_ok_and(|tag| by.contains(&tag.id)));
        Some(Arc::new(pool))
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
