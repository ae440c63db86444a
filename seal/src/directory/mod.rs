//! The directory: a table's signed, hash-linked list of facts, as one identity sees it.
//!
//! Since every stream is listed here, the store cannot hide one. It can only show an earlier state
//! of the whole, and only to a client that has seen neither a later one nor a head that names one.
//! It only grows, until an owner [restates](restatement) what still holds.

pub mod amendment;
mod columns;
pub mod keyring;
pub mod leaks;
pub mod ledger;
pub mod listing;
pub mod log;
pub mod owners;
pub mod restatement;
pub mod terms;
pub mod token;

use crate::crypto::aead;
use crate::crypto::erasure::ErasureKey;
use crate::crypto::identity::PublicKey;
use crate::crypto::keychain::Keychain;
use crate::crypto::keys::{StreamKeys, no_key};
use crate::crypto::prf::{Label, hash};
use crate::data::time::Timestamp;
use crate::data::value::Value;
use crate::error::{Error, ErrorKind, Result, verify};
use crate::record::cipher::{Kept, StreamCipher};
use crate::schema::stream::{Stream, TagColumns, TagIndex, Tags};
use crate::schema::{Attribute, Definition, Role};
use columns::Columns;
use keyring::{Keyring, lacks_erasure_key};
use ledger::{Holder, Ledger, OWNER, Resolution};
use owners::Owners;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use timecrypt_core::codec::Reader;
use timecrypt_core::fact::{Entry, Erasable, Fact, Restate};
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

/// Gives the erasure key that an identity's home has for a table.
pub type Vault = Arc<dyn Fn(&Hash) -> Result<Option<ErasureKey>> + Send + Sync>;

/// The verified entries so far.
#[derive(Clone)]
pub struct Directory {
    pub table: Hash,
    /// The first key of the identity that made the table, which its id proves.
    pub creator: PublicKey,
    pub owners: Arc<Owners>,
    /// The keys that sign as an owner, from each position at which they changed.
    signers: Vec<(u64, Vec<PublicKey>)>,
    /// The hash of each entry after the first `skipped`.
    hashes: Vec<Hash>,
    skipped: u64,
    /// The first bytes of the last entry, with its time. By those a store can tell that it has the same directory.
    pub opening: Vec<u8>,
    vault: Option<Vault>,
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
    /// Streams and pools by the hash of their tags, where this identity has those in full.
    by_tags: HashMap<Hash, StreamId>,
    /// What it could open if it became a table-wide writer.
    sealed_tags: Vec<Arc<SealedTags>>,
    /// How many of each holder's tokens it has opened.
    pub(super) opened: BTreeMap<u32, usize>,
}

/// The error for a table that an owner's new key has not reached.
pub fn lags() -> Error {
    Error::unverified("An owner has replaced its key, and the store shows the table under the earlier one.").with_hint(
        "If the rotation or recovery was cut short, or made at another store, that owner repeats it with --resume.",
    )
}

/// What [`Directory::find`] goes by: the tags of a stream, or of a pool of some resolution.
fn tags_hash(resolution: Option<u32>, encoded: &[u8]) -> Hash {
    hash(Label::TAGS, &[&resolution.map_or(0, |number| u64::from(number) + 1).to_le_bytes(), encoded])
}

/// What is signed and does not decode may be a fact, a kind or a setting of a later release.
fn unknown(cause: timecrypt_core::codec::FormatError) -> Error {
    Error::from(cause).perhaps_newer()
}

impl Directory {
    pub fn new(table: Hash, creator: PublicKey, identity: Arc<Keychain>, vault: Option<Vault>) -> Self {
        let (hashes, definition, ledger, streams, by_id, by_tag, by_tags, sealed_tags, opened) = Default::default();
        let (encoded_definition, columns) = Default::default();
        let (owners, mut keys) = (Arc::new(Owners::first(table, creator)), Keyring::new(table, identity));
        keys.is_owner = owners.includes(&keys.identity);
        Self {
            table,
            creator,
            owners,
            signers: vec![(0, vec![creator])],
            hashes,
            skipped: 0,
            opening: Vec::new(),
            vault,
            definition,
            encoded_definition,
            columns,
            ledger,
            keys,
            streams,
            by_id,
            by_tag,
            by_tags,
            sealed_tags,
            opened,
        }
    }

    /// The same table, with no entry.
    #[must_use]
    pub fn emptied(&self) -> Self {
        Self::new(self.table, self.creator, self.keys.identity.clone(), self.vault.clone())
    }

    pub fn len(&self) -> u64 {
        self.skipped + self.hashes.len() as u64
    }

    /// The hash of the first `length` entries, if there are as many and a restatement has not left it behind.
    pub fn hash_at(&self, length: u64) -> Option<Hash> {
        match length.checked_sub(1) {
            None => Some(self.table),
            Some(last) => self.hashes.get(usize::try_from(last.checked_sub(self.skipped)?).ok()?).copied(),
        }
    }

    /// Whether it began with the `length` entries that have this hash, as far as it can still tell.
    pub fn continues(&self, length: u64, hash: Hash) -> bool {
        self.hash_at(length).map_or(length <= self.skipped, |known| known == hash)
    }

    /// The length at which the latest restatement ended. It can tell nothing of a shorter state.
    pub fn restated_length(&self) -> u64 {
        self.ledger.restated.map_or(0, |restated| restated.end)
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

    /// The keys that can sign for a writer at `time`, as of `length` entries. Only the owners have several.
    pub fn writer(&self, number: u32, length: u64, time: Timestamp) -> Result<Vec<PublicKey>> {
        let keys = match number {
            OWNER => self.signers.iter().rfind(|(at, _)| *at < length.max(1)).map(|(_, keys)| keys.clone()),
            _ => self.ledger.valid_certificate(number, length, time).map(|key| vec![key]),
        };
        keys.ok_or_else(|| {
            Error::unverified("Something is signed by a writer that the owner has not authorised, or no longer does.")
        })
    }

    /// Signs as this writer, whose certificate may name an earlier key of this identity.
    pub fn sign(&self, writer: u32, label: Label, message: &[u8]) -> Result<Vec<u8>> {
        let (me, certificate) =
            (&self.keys.identity, self.ledger.holder(writer).ok().and_then(|holder| holder.writer()));
        match certificate {
            Some(certificate) => me.of(PublicKey(certificate.key)).ok_or_else(no_key)?.sign(label, message),
            None if self.owners.keys().contains(&me.public_key()) => me.sign(label, message),
            None => Err(lags()),
        }
    }

    /// Fails if this identity needs an erasure key that it lacks. It would then miss streams.
    pub fn check_erasure_key(&self) -> Result<()> {
        let has_all = self.keys.erasure.is_some() && self.streams.len() == self.ledger.listed.len();
        if has_all || self.ledger.erasable.is_none() || !self.keys.has_roots() {
            Ok(())
        } else if self.lacks_erasure() {
            Err(Error::unverified("The store shows the table from before an erasure that this home has followed.")
                .with_hint(
                    "If it was restored from a backup, an owner who has followed it too runs `timecrypt reset`.",
                ))
        } else {
            Err(lacks_erasure_key(&self.table))
        }
    }

    /// Whether the home has followed an erasure that this directory lacks, as it does after a restore.
    pub fn lacks_erasure(&self) -> bool {
        self.keys.erasure.as_ref().is_some_and(|key| key.era() > self.ledger.era())
    }

    /// The views and the certificate that this identity has now.
    pub fn own_holders(&self) -> Vec<&Arc<Holder>> {
        let sent = self.keys.holders.keys().filter_map(|&number| self.ledger.holder(number).ok());
        let is_mine = |recipients: std::collections::BTreeSet<PublicKey>| {
            self.keys.identity.all().iter().any(|me| recipients.contains(&me.public_key()))
        };
        sent.filter(|holder| is_mine(self.ledger.recipients(holder))).collect()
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
        let mut facts = entry.facts().peekable();
        // These say who may sign it.
        let restate = facts.next_if(|fact| entry.restates && matches!(fact, Ok(Fact::Restate(_))));
        let owners = facts.next_if(|fact| matches!(fact, Ok(Fact::Owners(_))));
        verify(restate.is_some() == entry.restates && owners.is_some() >= entry.restates, "An entry is malformed.")?;
        let reset = self.ledger.reset;
        restate.into_iter().chain(owners).try_for_each(|fact| self.take(&fact?, entry.signer))?;
        verify(entry.previous == self.tip(), "A directory entry does not follow the one before.")?;
        let length = self.len() + u64::from(entry.signer == OWNER);
        let signers = self.writer(entry.signer, length, Timestamp(entry.time))?;
        let may_sign = entry.signer == OWNER || self.ledger.holder(entry.signer)?.is_table_wide();
        let is_signed = may_sign && signers.iter().any(|key| key.verifies(Label::ENTRY, entry.signed, entry.signature));
        verify(is_signed, "A directory entry has a wrong signature.")?;
        let known = self.streams.len();
        for fact in facts {
            let fact = fact.map_err(unknown)?;
            verify(!matches!(fact, Fact::Restate(_) | Fact::Owners(_)), "An entry is malformed.")?;
            self.take(&fact, entry.signer)?;
        }
        verify(self.ledger.reset >= reset, "A restatement goes back on a reset.")?;
        if entry.signer != OWNER {
            self.streams[known..].iter().try_for_each(|stream| self.check_pools(stream))?;
        }
        self.end_entry(entry.signed);
        Ok(())
    }

    /// The stream that has exactly these tags or, with a resolution, the pool.
    pub fn find(&self, resolution: Option<u32>, encoded_tags: &[u8]) -> Option<StreamId> {
        self.by_tags.get(&tags_hash(resolution, encoded_tags)).copied()
    }

    /// A stream like `tagged` with its id, which is a random one if the directory lists no such stream.
    pub fn identify(&self, tagged: &Stream, definition: &Definition) -> Result<Arc<Stream>> {
        match self.find(None, &tagged.encode_tags(definition)?).and_then(|id| self.stream(id)) {
            Some(listed) => Ok(Arc::new(Stream { id: listed.id, listed: listed.listed, ..tagged.clone() })),
            None => Ok(Arc::new(Stream { id: StreamId(crate::crypto::random()?), listed: u64::MAX, ..tagged.clone() })),
        }
    }

    /// Whether [`Self::identify`] gave `stream` an id that no longer holds, since another client has listed
    /// or retired those tags.
    pub fn is_misnamed(&self, stream: &Stream) -> Result<bool> {
        Ok(!self.ledger.listed.contains_key(&stream.id)
            && (stream.listed < u64::MAX || self.find(None, &stream.encode_tags(self.definition()?)?).is_some()))
    }

    /// Notes the tags of the pools that begin with this stream.
    fn name_pools(&mut self, id: StreamId) -> Result<()> {
        let Some(stream) = self.stream(id).filter(|_| self.keys.has_roots()).cloned() else { return Ok(()) };
        for (number, resolution) in (0..).zip(&self.ledger.resolutions) {
            if let Some(pool) = self.ledger.pool_of(id, number).filter(|pool| self.ledger.source(*pool) == id) {
                let tags = stream.encode_some_tags(self.definition()?, resolution.by.as_deref())?;
                self.by_tags.entry(tags_hash(Some(number), &tags)).or_insert(pool);
            }
        }
        Ok(())
    }

    /// Or a writer could have a stream's later rows go to the totals of other tags, or to none.
    fn check_pools(&self, stream: &Stream) -> Result<()> {
        for (number, resolution) in (0..).zip(&self.ledger.resolutions) {
            let Some(by) = &resolution.by else { continue };
            let expected = self.find(Some(number), &stream.encode_some_tags(self.definition()?, Some(by))?);
            verify(self.ledger.pool_of(stream.id, number) == expected, "A stream is not in the pool of its tags.")?;
        }
        Ok(())
    }

    /// Forgets all but the owners and the last definition, which what follows must not go back on.
    fn restart(&mut self, restate: &Restate) -> Result<()> {
        let skipped = restate.position.checked_sub(restate.hashes.len() as u64).filter(|_| restate.position < 1 << 32);
        let is_later = skipped.is_some() && restate.position >= self.len().max(1) && !restate.hashes.is_empty();
        let (hashes, skipped) = (restate.hashes.clone(), skipped.unwrap_or(0));
        let (owners, signers, definition) = (self.owners.clone(), Vec::new(), self.definition.clone());
        let next = Self { hashes, skipped, owners, signers, definition, ..self.emptied() };
        verify(
            is_later && next.continues(self.len(), self.tip()),
            "A directory entry does not follow the one before.",
        )?;
        *self = next;
        Ok(())
    }

    fn take_owners(&mut self, bytes: &[u8]) -> Result<()> {
        let owners = self.owners.read(bytes)?;
        verify(owners.follows(&self.owners), "The directory goes back on a change of its owners.")?;
        (self.ledger.rotations, self.keys.is_owner) =
            (owners.creator().rotations(), owners.includes(&self.keys.identity));
        self.signers.push((self.len(), owners.keys()));
        self.owners = Arc::new(owners);
        Ok(())
    }

    /// Takes the home's erasure key, if that is this table's.
    fn open_vault(&mut self, erasable: &Erasable) -> Result<()> {
        let key = self.vault.as_ref().map(|vault| vault(&self.table)).transpose()?.flatten();
        self.keys.erasure = key.and_then(|mut key| {
            key.reach(erasable.era);
            key.check(erasable.era).is_none_or(|check| check == erasable.check).then(|| Arc::new(key))
        });
        Ok(())
    }

    /// Forgets what an erasure has destroyed. It is for the caller to have the home do so too.
    pub(super) fn follow_erasure(&mut self) {
        if let Some(key) = self.keys.erasure.as_ref().filter(|key| key.era() < self.ledger.era()) {
            self.keys.erasure = key.after(self.ledger.era(), self.ledger.subjects()).map(Arc::new);
            self.keys.forget_streams();
        }
    }

    pub(super) fn end_entry(&mut self, signed: &[u8]) {
        self.hashes.push(hash(Label::ENTRY, &[signed]));
        self.opening = signed.iter().take(48).copied().collect();
    }

    fn read_definition(&mut self) -> Result<Arc<Definition>> {
        self.columns.open_own(&self.keys)?;
        let mut reader = Reader::new(&self.encoded_definition);
        let definition = Definition::read(&mut reader, &self.columns.known).map_err(unknown)?;
        reader.finish().map(|()| Arc::new(definition)).map_err(unknown)
    }

    /// Gives the tags of the known streams the names that they have `now`.
    fn follow_names(&mut self, before: &Definition, now: &Definition) {
        let renamed = |old: &Attribute| {
            let new = now.attributes.iter().find(|new| new.id == old.id && new.column.name != old.column.name)?;
            Some((old.column.name.clone(), Arc::<str>::from(new.column.name.as_str())))
        };
        let tags = before.settled().into_iter().filter(|old| old.column.role == Role::Tag);
        let names: HashMap<_, _> = tags.filter_map(renamed).collect();
        if !names.is_empty() {
            for (name, _) in self.streams.iter_mut().flat_map(|stream| &mut Arc::make_mut(stream).tags) {
                *name = names.get(&**name).unwrap_or(name).clone();
            }
            self.by_tag = TagIndex::default();
        }
    }

    /// Gives the definition those statistics whose keys have come since it was read.
    fn open_declarations(&mut self) -> Result<()> {
        if !self.encoded_definition.is_empty() && !self.definition()?.unopened.is_empty() {
            self.definition = Some(self.read_definition()?);
        }
        Ok(())
    }

    /// Takes in a fact of the next entry.
    pub fn take(&mut self, fact: &Fact, signer: u32) -> Result<()> {
        match fact {
            Fact::Restate(restate) => self.restart(restate)?,
            Fact::Owners(owners) => self.take_owners(owners)?,
            Fact::Reset { serial } => {
                verify(
                    serial >> 32 <= self.owners.creator().recoveries().into(),
                    "A reset claims a recovery that there was not.",
                )?;
            }
            Fact::Column { id, salt, declaration } => {
                let defined = self.definition.as_ref().filter(|_| !self.encoded_definition.is_empty());
                let is_new = id.0 >= defined.map_or(0, |definition| definition.width());
                verify(signer == OWNER && is_new, "A column is given another salt.")?;
                self.columns.add(*id, *salt, self.ledger.generation(), declaration);
            }
            Fact::Definition(bytes) => {
                if self.ledger.format < 2 {
                    self.keys.derive_root(self.creator, 0, &[0; 16])?;
                }
                self.encoded_definition = bytes[..].into();
                let definition = self.read_definition()?;
                let keeps_promises = definition.keeps_promises(self.definition.as_deref());
                verify(keeps_promises, "A definition goes back on being append-only.")?;
                if let Some(before) = self.definition.replace(definition.clone()) {
                    self.follow_names(&before, &definition);
                }
            }
            _ => {}
        }
        let shape = self.definition.as_ref().map(|definition| (definition.window, definition.width()));
        self.ledger.apply(fact, signer, self.len(), shape)?;
        match fact {
            Fact::Streams { ids, salt, tags } => {
                let (ids, generation, sealed) = (ids.clone(), self.ledger.generation(), tags.clone());
                self.open_tags(Arc::new(SealedTags { ids, generation, salt: *salt, previous: self.tip(), sealed }))
            }
            Fact::Pooled { streams, .. } => streams.first().map_or(Ok(()), |&first| self.name_pools(first)),
            Fact::Format(format) if *format > FORMAT => {
                Err(Error::unverified(format!("The table has format {format}.")).perhaps_newer())
            }
            Fact::Rotation { salt, .. } if self.ledger.format < 2 => {
                self.keys.derive_root(self.creator, self.ledger.generation(), salt)
            }
            Fact::Erasable(erasable) => self.open_vault(erasable),
            Fact::Restated => {
                self.follow_erasure();
                verify(!self.encoded_definition.is_empty(), "The table has no definition.")
            }
            Fact::Keys { holder, recipient, sealed } if self.keys.identity.of(PublicKey(*recipient)).is_some() => {
                let holder = (*holder != OWNER).then(|| self.ledger.holder(*holder)).transpose()?;
                self.keys.receive(&self.ledger, holder.map(|holder| &**holder), (PublicKey(*recipient), sealed))?;
                self.open_declarations()?;
                std::mem::take(&mut self.sealed_tags).into_iter().try_for_each(|tags| self.open_tags(tags))
            }
            _ => Ok(()),
        }
    }

    /// In an erasable table, each stream's tags are sealed once more, with its pepper.
    fn open_tags(&mut self, tags: Arc<SealedTags>) -> Result<()> {
        let Ok(key) = self.keys.tags_key(tags.generation, &tags.salt) else {
            self.sealed_tags.push(tags);
            return Ok(());
        };
        let plain = aead::open(&key, &tags.previous, &tags.sealed)?;
        let (mut reader, columns) = (Reader::new(&plain), TagColumns::of(self.definition()?));
        for &id in &tags.ids {
            if self.ledger.erasable.is_none() {
                self.name(id, Stream::read_tags(&mut reader, &columns)?, true)?;
            } else if let (sealed, Ok(key)) =
                (reader.bytes()?, self.keys.for_name(&self.ledger, key.clone(), self.ledger.subject(id)))
            {
                self.name(id, Stream::read_tags(&mut Reader::new(&aead::open(&key, &[], sealed)?), &columns)?, true)?;
            }
            self.name_pools(id)?;
        }
        Ok(aead::finish_padded(&reader)?)
    }

    /// Notes tags of a listed stream. Each view may show others, but a writer has them `in_full`.
    pub(super) fn name(&mut self, id: StreamId, tags: Tags, in_full: bool) -> Result<()> {
        let mut stream = Stream { id, tags, listed: self.ledger.listed[&id].generations[0].1 };
        if in_full {
            let known = self.by_tags.insert(tags_hash(None, &stream.encode_tags(self.definition()?)?), id);
            verify(known.is_none_or(|known| known == id), "A stream is listed with the tags of another.")?;
        }
        let Some(known) = self.by_id.get(&id).map(|&index| &mut self.streams[index]) else {
            self.by_id.insert(id, self.streams.len());
            self.streams.push(Arc::new(stream));
            return Ok(());
        };
        stream.tags.retain(|(name, _)| known.tag(name).is_null());
        if !stream.tags.is_empty() {
            Arc::make_mut(known).tags.extend(stream.tags);
            self.by_tag = TagIndex::default();
        }
        Ok(())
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
