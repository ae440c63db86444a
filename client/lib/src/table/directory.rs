//! The directory: a table's signed, append-only, hash-linked list of definitions and streams.
//!
//! Since every stream is listed here, the store cannot hide one. It can only show an earlier state
//! of the whole, and only to a client that has seen neither a later one nor a head that names one.

use super::definition::Definition;
use super::stream::{Stream, TagColumns};
use crate::crypto::aead::Aead;
use crate::crypto::identity::{Identity, PublicKey, SIGNATURE_BYTES};
use crate::crypto::keys::TableKeys;
use crate::crypto::prf::{Label, hash};
use crate::error::{Error, Result, verify};
use crate::seal::chunk::finish_padded;
use std::collections::HashMap;
use std::sync::Arc;
use timecrypt_core::codec::{self, FormatError, Reader, Writer};
use timecrypt_core::ids::{Hash, StreamId};

const DEFINITION: u8 = 0;
const STREAMS: u8 = 1;
/// With the longest tags, an entry of this many streams has 16 MiB.
pub const STREAMS_PER_ENTRY: usize = 1024;

/// The owner's number among a table's writers.
pub const OWNER: u32 = 0;

/// What an entry says.
pub enum Entry<'a> {
    /// The whole definition from here on.
    Definition(&'a Definition),
    /// New streams. Their ids are in the clear and their tags are sealed.
    Streams(&'a [Arc<Stream>]),
}

/// The verified entries so far.
#[derive(Clone)]
pub struct Directory {
    pub table: Hash,
    pub owner: PublicKey,
    /// The hash of each entry.
    hashes: Vec<Hash>,
    definition: Option<Arc<Definition>>,
    /// In the order in which they were listed.
    pub streams: Vec<Arc<Stream>>,
    by_id: HashMap<StreamId, usize>,
}

impl Directory {
    pub fn new(table: Hash, owner: PublicKey) -> Self {
        Self { table, owner, hashes: Vec::new(), definition: None, streams: Vec::new(), by_id: HashMap::new() }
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

    /// The key of the writer with this number.
    pub fn writer(&self, number: u32) -> Result<PublicKey> {
        verify(number == OWNER, "Something is signed by a writer that the owner has not named.").map(|()| self.owner)
    }

    /// Signs the next entry. The first links to the table's id, and each other to the one before.
    pub fn sign(&self, entry: &Entry<'_>, identity: &Identity, keys: &TableKeys) -> Result<Vec<u8>> {
        let mut out = codec::versioned();
        out.extend(self.tip());
        out.put_unsigned(OWNER.into());
        match entry {
            Entry::Definition(definition) => {
                out.push(DEFINITION);
                definition.write(&mut out);
            }
            Entry::Streams(streams) => {
                let (salt, definition, mut tags) = (crate::crypto::random()?, self.definition()?, Vec::new());
                for stream in *streams {
                    tags.extend(stream.encode_tags(definition)?);
                }
                out.push(STREAMS);
                out.put_list(*streams, |out, stream| out.extend(stream.id.0));
                out.extend(salt);
                out.put_bytes(&Aead::new()?.seal_padded(&keys.entry_key(&salt), &self.tip(), &mut tags)?);
            }
        }
        out.extend(identity.sign(Label::ENTRY, &out)?);
        Ok(out)
    }

    /// Verifies the next entry and takes it in. After an error this directory is of no use.
    pub fn apply(&mut self, entry: &[u8], keys: &TableKeys) -> Result<()> {
        let (signed, signature) = entry.split_last_chunk::<SIGNATURE_BYTES>().ok_or(FormatError::Truncated)?;
        let mut reader = Reader::versioned(signed)?;
        verify(reader.array()? == self.tip(), "A directory entry does not follow the one before.")?;
        let signer = self.writer(reader.number()?)?;
        verify(signer.verifies(Label::ENTRY, signed, signature), "A directory entry has a wrong signature.")?;
        match reader.byte()? {
            DEFINITION => self.definition = Some(Arc::new(Definition::read(&mut reader)?)),
            STREAMS => self.list_streams(&mut reader, keys)?,
            _ => {
                return Err(
                    Error::unverified("A directory entry is of an unknown kind.").with_hint("Upgrade timecrypt.")
                );
            }
        }
        reader.finish()?;
        self.hashes.push(hash(Label::ENTRY, &[signed]));
        Ok(())
    }

    fn list_streams(&mut self, reader: &mut Reader<'_>, keys: &TableKeys) -> Result<()> {
        let ids: Vec<StreamId> = reader.list(|reader| reader.array().map(StreamId))?;
        let plain = Aead::new()?.open(&keys.entry_key(&reader.array()?), &self.tip(), reader.bytes()?)?;
        let (mut tags, columns) = (Reader::new(&plain), TagColumns::of(self.definition()?));
        for id in ids {
            verify(self.by_id.insert(id, self.streams.len()).is_none(), "The directory lists a stream twice.")?;
            self.streams.push(Arc::new(Stream {
                id,
                tags: Stream::read_tags(&mut tags, &columns)?,
                listed: self.len(),
            }));
        }
        Ok(finish_padded(&tags)?)
    }
}
