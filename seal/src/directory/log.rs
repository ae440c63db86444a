//! The log: each batch's one signature, over a Merkle root of its records and its heads.
//!
//! The root joins a tree of pieces, each of which is a tree of rows, and a tree of the new heads. Each
//! joint has a label of its own, so no part can be passed off as another. A head names its stream's
//! previous batch. Queries go by the heads alone. The pieces let an audit see that no later head has
//! given a record other bytes.

use super::Directory;
use crate::crypto::identity::PublicKey;
use crate::crypto::merkle;
use crate::crypto::prf::{Label, hash};
use crate::data::time::Timestamp;
use crate::error::{Error, Result, verify};
use smallvec::SmallVec;
use std::collections::HashMap;
use timecrypt_core::codec::{Format, FormatError, Reader, Writer};
use timecrypt_core::fact::SIGNATURE_BYTES;
use timecrypt_core::feed::Track;
use timecrypt_core::first_format;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::{ColumnId, Hash, Nonce, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::request::Stamp;

/// What a batch's signer says of the records that it drops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    /// Their rows are changed or deleted.
    Write = 0,
    /// Their rows are in its new records.
    Compaction = 1,
    /// Their rows are downsampled or have expired.
    Retention = 2,
    /// Their keys are destroyed.
    Erasure = 3,
}

/// What a batch's signature covers, besides the hash of its table's directory.
#[derive(Debug, Clone, Copy)]
pub struct SignedBatch {
    /// The length of the directory.
    pub entries: u64,
    pub writer: u32,
    pub nonce: Nonce,
    /// By the writer's clock.
    pub time: Timestamp,
    pub root: Hash,
    pub intent: Intent,
}

impl SignedBatch {
    pub fn unsigned(&self, directory: &Directory) -> Vec<u8> {
        let mut out = Format::BATCH.begin();
        // The directory's hash chain starts at the table's id.
        out.put_unsigned(self.entries);
        out.extend(directory.tip());
        out.put_unsigned(self.writer.into());
        out.extend(self.nonce.0);
        out.put_signed(self.time.0);
        out.extend(self.root);
        out.push(self.intent as u8);
        out
    }

    pub fn sign(&self, directory: &Directory) -> Result<Vec<u8>> {
        let mut out = self.unsigned(directory);
        out.extend(directory.sign(self.writer, Label::BATCH, &out)?);
        Ok(out)
    }

    /// Reads a batch, and verifies it unless the caller has verified these bytes before. Also gives its signer.
    fn read(bytes: &[u8], directory: &Directory, is_known: bool) -> Result<(Self, PublicKey)> {
        let (signed, signature) = bytes.split_last_chunk::<SIGNATURE_BYTES>().ok_or(FormatError::Truncated)?;
        let (tip, batch) = Format::BATCH.whole(signed, |r| {
            let (entries, tip, writer, nonce) = (r.unsigned()?, r.array()?, r.number()?, Nonce(r.array()?));
            let (time, root, intents) = (
                Timestamp(r.signed()?),
                r.array()?,
                [Intent::Write, Intent::Compaction, Intent::Retention, Intent::Erasure],
            );
            let intent = *intents.get(usize::from(r.byte()?)).ok_or(FormatError::Invalid("intent"))?;
            Ok((tip, Self { entries, writer, nonce, time, root, intent }))
        })?;
        verify(
            directory.hash_at(batch.entries) == Some(tip),
            "A batch was written under a later or another directory.",
        )?;
        let mut signers = directory.writer(batch.writer, batch.entries, batch.time)?.into_iter();
        let signer = signers.find(|key| is_known || key.verifies(Label::BATCH, signed, signature));
        Ok((batch, signer.ok_or_else(|| Error::unverified("A batch has a wrong signature."))?))
    }

    pub fn verify(bytes: &[u8], directory: &Directory) -> Result<(Self, PublicKey)> {
        Self::read(bytes, directory, false)
    }

    pub fn check_stream(&self, stream: StreamId, directory: &Directory) -> Result<()> {
        let may_write = directory.ledger.may_write(self.writer, stream, self.entries);
        verify(may_write, "A batch is signed by a writer that was not authorised for its stream.")
    }
}

/// A head that a writer of the table has signed.
#[derive(Debug)]
pub struct VerifiedHead {
    pub head: Head,
    /// Of the stored bytes.
    pub hash: Hash,
    /// The hash of its signed batch, which the next head names.
    pub batch: Hash,
    pub signed_at: Timestamp,
    /// Up to this time, the stream's writers had written nothing that it lacks.
    pub as_of: Timestamp,
    pub is_first_format: bool,
    /// The length of the directory that its batch names.
    pub entries: u64,
    /// The last hash of that directory. A reset can lead to another that is as long.
    directory_hash: Option<Hash>,
    pub stamp: Stamp,
}

/// The last slab of a track that has rows of one stream.
#[derive(Debug, Clone, Copy)]
pub struct LastFed {
    pub track: Track,
    pub number: u64,
    pub time: Timestamp,
    /// That of the stream's latest head that its writer knew.
    pub version: u64,
}

pub type Vouched = SmallVec<[LastFed; 1]>;

impl VerifiedHead {
    /// What [`Self::as_of`] is once its feeds have been read.
    pub fn as_of_fed(&self, vouched: &Vouched, directory: &Directory) -> Timestamp {
        if vouched.is_empty() {
            self.as_of
        } else {
            as_of(&self.head, (self.entries, self.signed_at), vouched, directory)
        }
    }

    /// Fails unless it can be a head of the state whose directory has `length` entries.
    pub fn check_current(&self, (directory, length): (&Directory, u64)) -> Result<()> {
        verify(self.entries <= length, "A head was written under a longer directory than comes with it.")?;
        let is_under = directory.hash_at(self.entries) == self.directory_hash;
        verify(is_under, "A batch was written under a later or another directory.")?;
        // A revocation signs new heads, so a revoked writer cannot go on under the directory that it knew.
        let is_current = directory.ledger.renewed_at(self.head.stream, length).is_some_and(|at| at < self.entries);
        verify(is_current, "A head is of a stream that is not listed, or is older than the stream's keys.")
    }
}

/// A writer speaks only for its own writes, so a head is as old as the oldest word of those that can
/// still write. The owner counts only where there is none, since it may have loaded the past and left.
fn as_of(head: &Head, (entries, signed_at): (u64, Timestamp), fed: &Vouched, directory: &Directory) -> Timestamp {
    let can_write = |writer: u32| directory.ledger.valid_certificate(writer, entries, signed_at).is_some();
    let latest = |&(writer, time): &(u32, i64)| {
        let fed = fed.iter().filter(|last| last.track.writer == writer);
        // A slab that follows the head is the later word, also where a clock has been set back.
        let is_followed = fed.clone().any(|last| last.version == head.version());
        let of_head = if is_followed { Timestamp(i64::MIN) } else { Timestamp(time).min(signed_at) };
        fed.fold(of_head, |time, last| time.max(last.time))
    };
    let oldest = head.times.iter().filter(|(writer, _)| can_write(*writer)).map(latest).min();
    oldest.or_else(|| head.times.iter().map(latest).max()).unwrap_or(Timestamp(0).min(signed_at))
}

fn head_leaf(encoded: &[u8]) -> Hash {
    hash(Label::HEAD, &[encoded])
}

/// A piece's leaf in its batch. With the count, no inner node can stand in for the rows below it.
pub fn piece_leaf(rows: &[Hash]) -> Hash {
    hash(Label::PIECE, &[&(rows.len() as u64).to_le_bytes(), &merkle::Tree::new(rows).root()])
}

fn join(pieces: &Hash, heads: &Hash) -> Hash {
    hash(Label::BATCH_ROOT, &[pieces, heads])
}

/// The leaves of a batch's pieces, if what the log has of it leads to its root.
pub fn pieces_in<'a>(leaves: &'a [Hash], root: &Hash) -> Option<&'a [Hash]> {
    let (heads, pieces) = leaves.split_last()?;
    (join(&merkle::Tree::new(pieces).root(), heads) == *root).then_some(pieces)
}

/// The root that a head's proof leads to.
fn root_above(signed: &SignedHead<'_>) -> Result<Hash> {
    let (siblings, pieces) = signed.proof.split_last_chunk().ok_or(FormatError::Truncated)?;
    Ok(join(pieces, &merkle::root_from(head_leaf(signed.head), siblings)?))
}

/// A batch's tree.
pub struct BatchTree {
    /// What the log keeps beside the heads themselves: the pieces' leaves, then the heads' root.
    pub leaves: Vec<Hash>,
    pieces: Hash,
    heads: merkle::Tree,
}

impl BatchTree {
    /// From the leaves of the pieces, and the encoded heads in the order of their streams.
    pub fn new(pieces: &[Hash], heads: &[Vec<u8>]) -> Self {
        let heads = merkle::Tree::new(&heads.iter().map(|head| head_leaf(head)).collect::<Vec<_>>());
        Self { leaves: [pieces, &[heads.root()]].concat(), pieces: merkle::Tree::new(pieces).root(), heads }
    }

    pub fn root(&self) -> Hash {
        join(&self.pieces, &self.heads.root())
    }

    /// The stored form of the head at `index`.
    pub fn signed_head(&self, index: usize, head: &[u8], batch: &[u8]) -> Vec<u8> {
        let mut proof = self.heads.proof(index);
        proof.extend(self.pieces);
        SignedHead { head, proof: &proof, batch }.encode()
    }
}

pub fn signed_batch_hash(signed: &[u8]) -> Hash {
    hash(Label::SIGNED_BATCH, &[signed])
}

pub fn signed_head_hash(signed: &[u8]) -> Hash {
    hash(Label::SIGNED_HEAD, &[signed])
}

/// Verifies heads, and each batch's signature once.
#[derive(Default)]
pub struct HeadVerifier(HashMap<Vec<u8>, (SignedBatch, Hash)>);

impl HeadVerifier {
    /// `length` is that of the store's directory, and `known` is the hash of a head of this stream
    /// that has been verified before.
    pub fn verify(
        &mut self,
        bytes: &[u8],
        stream: StreamId,
        (directory, length): (&Directory, u64),
        known: Option<Hash>,
    ) -> Result<VerifiedHead> {
        let (signed, hash) = (SignedHead::decode(bytes)?, signed_head_hash(bytes));
        let is_known = known == Some(hash);
        let (batch, batch_hash) = match self.0.get(signed.batch) {
            Some(read) => *read,
            // The hash of a known head covers its batch.
            None => {
                let read = (SignedBatch::read(signed.batch, directory, is_known)?.0, signed_batch_hash(signed.batch));
                *self.0.entry(signed.batch.to_vec()).or_insert(read)
            }
        };
        verify(is_known || root_above(&signed)? == batch.root, "A head is not in its batch.")?;
        batch.check_stream(stream, directory)?;
        let (mut head, is_first_format) = (first_format::decode_any(signed.head)?, first_format::is_first(signed.head));
        head.times.extend(is_first_format.then_some((batch.writer, batch.time.0)));
        verify(head.stream == stream, "A head belongs to another stream.")?;
        let (entries, signed_at, stamp) = (batch.entries, batch.time, bytes.last_chunk().copied().unwrap_or_default());
        let as_of = as_of(&head, (entries, signed_at), &Vouched::new(), directory);
        let directory_hash = directory.hash_at(entries);
        let verified = VerifiedHead {
            head,
            hash,
            batch: batch_hash,
            signed_at,
            as_of,
            is_first_format,
            entries,
            directory_hash,
            stamp,
        };
        verified.check_current((directory, length)).map(|()| verified)
    }
}

/// The leaf for a record's chunks, or for its digests and extremes. Empty cells are left out, so
/// a new column changes no hash.
pub fn record_leaf<'a>(
    label: Label,
    stream: StreamId,
    link: &Link,
    cells: impl Iterator<Item = (ColumnId, &'a [u8])>,
) -> Hash {
    let (mut ids, mut inputs) = (link.encode(), SmallVec::<[&[u8]; 32]>::new());
    for (id, cell) in cells.filter(|(_, cell)| !cell.is_empty()) {
        ids.extend(id.0.to_le_bytes());
        inputs.push(cell);
    }
    inputs.extend([&ids, &stream.0[..]]);
    hash(label, &inputs)
}

/// Leaves as they are stored.
pub fn encode_leaves(leaves: &[Hash]) -> Vec<u8> {
    [&[Format::LEAVES.version()], leaves.as_flattened()].concat()
}

pub fn decode_leaves(bytes: &[u8]) -> Result<&[Hash]> {
    let (leaves, rest) = Format::LEAVES.reader(bytes)?.rest().as_chunks();
    Ok(Reader::new(rest).finish().map(|()| leaves)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_batch_passes_for_another() {
        let (heads, rival) = ([b"a".to_vec(), b"b".to_vec()], b"rival");
        let rows = [[1; 32], head_leaf(rival)];
        let tree = BatchTree::new(&[piece_leaf(&rows)], &heads);
        let root = tree.root();
        assert_eq!(pieces_in(&tree.leaves, &root), Some(&tree.leaves[..1]));
        assert_eq!(root_above(&SignedHead::decode(&tree.signed_head(1, b"b", b"")).unwrap()).unwrap(), root);

        // A head as a piece, which would hide it from an audit, and rows as their parent.
        assert_eq!(pieces_in(&[tree.leaves[0], head_leaf(b"a"), head_leaf(b"b")], &root), None);
        assert_ne!(piece_leaf(&[merkle::Tree::new(&rows).root()]), piece_leaf(&rows));
        // A second head among the rows.
        let proof = [merkle::Tree::new(&rows).proof(1), tree.heads.root().to_vec()].concat();
        assert_ne!(root_above(&SignedHead { head: rival, proof: &proof, batch: b"" }).unwrap(), root);
    }
}
