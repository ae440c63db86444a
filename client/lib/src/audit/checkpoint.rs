//! Checkpoints: signed statements of a table's history so far, for someone else to keep.

use crate::handle::Table;
use crate::handle::session::Session;
use openssl::sha::Sha256;
use std::ops::Range;
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{Error, Result, verify};

const HEADER: &str = "timecrypt checkpoint, format ";

/// The size and root of a table's history at one time. Its text is a few lines, and holds no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The table's id.
    pub table: [u8; 32],
    /// How many events it covers.
    pub events: u64,
    /// The root of their tree.
    pub root: [u8; 32],
    /// Until when it covers every batch, by its signer's clock.
    pub time: Timestamp,
    /// Whoever checked that history and signed this.
    pub signer: PublicKey,
    signature: Vec<u8>,
}

/// Hashes of subtrees: at most three for each doubling of the history.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Proof(pub(super) Vec<Hash>);

impl Proof {
    /// The proof that has these [`Self::hashes`]. Nothing is checked until it is used.
    pub fn new(hashes: Vec<[u8; 32]>) -> Self {
        Self(hashes)
    }

    /// Its hashes in order, to keep or to send.
    pub fn hashes(&self) -> &[[u8; 32]] {
        &self.0
    }
}

impl Checkpoint {
    pub(super) fn sign(table: &Table, events: u64, root: Hash, time: Timestamp) -> Result<Self> {
        let identity = table.client().home().identity();
        let unsigned =
            Self { table: table.id(), events, root, time, signer: identity.public_key(), signature: Vec::new() };
        Ok(Self { signature: identity.sign(Label::CHECKPOINT, unsigned.statement().as_bytes())?, ..unsigned })
    }

    fn statement(&self) -> String {
        let (Self { events, time, signer, .. }, [table, root]) = (self, [self.table, self.root].map(hex::encode));
        format!("{HEADER}1\ntable {table}\nevents {events}\nroot {root}\ntime {time}\nsigner {signer}\n")
    }

    pub(super) fn is_signed(&self) -> bool {
        self.signer.verifies(Label::CHECKPOINT, self.statement().as_bytes(), &self.signature)
    }

    /// Whether `proof` shows that `event` is at `position` of this history. It needs no store.
    pub fn includes(&self, position: u64, event: &Event, proof: &Proof) -> bool {
        let (mut tree, mut hashes) = (Frontier::default(), proof.0.iter().copied());
        position < self.events
            && tree.extend(0..position, &mut hashes).map(|()| tree.push(0, event.leaf())).is_some()
            && tree.extend(position + 1..self.events, &mut hashes).is_some()
            && (hashes.next(), tree.root()) == (None, self.root)
    }

    /// Whether `proof` shows that this history begins with all of `earlier`'s. It needs no store.
    pub fn extends(&self, earlier: &Self, proof: &Proof) -> bool {
        let (mut tree, mut hashes) = (Frontier::default(), proof.0.iter().copied());
        (earlier.table == self.table && earlier.events <= self.events)
            && tree.extend(0..earlier.events, &mut hashes).is_some_and(|()| tree.root() == earlier.root)
            && tree.extend(earlier.events..self.events, &mut hashes).is_some()
            && (hashes.next(), tree.root()) == (None, self.root)
    }
}

impl std::fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "{}signature {}", self.statement(), hex::encode(&self.signature))
    }
}

/// Reads what `Display` writes, and checks its signature.
impl std::str::FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        match lines.next().and_then(|line| line.strip_prefix(HEADER)) {
            Some("1") => {}
            Some(_) => return Err(Error::usage("the checkpoint has a newer format").with_hint("Upgrade timecrypt.")),
            None => return Err(Error::usage("that is not a checkpoint")),
        }
        let mut value = |key: &str| lines.next()?.strip_prefix(key).map(str::trim);
        let hash = |digits: &str| hex::decode(digits).ok()?.try_into().ok();
        let mut read = || {
            Some(Self {
                table: hash(value("table")?)?,
                events: value("events")?.parse().ok()?,
                root: hash(value("root")?)?,
                time: value("time")?.parse().ok()?,
                signer: value("signer")?.parse().ok()?,
                signature: hex::decode(value("signature")?).ok()?,
            })
        };
        read().filter(Self::is_signed).ok_or_else(|| Error::usage("the checkpoint is not the one that was signed"))
    }
}

impl Session {
    pub(super) fn subtrees(&mut self, table: &Table, ranges: [Range<u64>; 2]) -> Result<Proof> {
        let (wanted, mut hashes) = (Vec::from_iter(ranges.into_iter().flat_map(subtrees)), Vec::new());
        self.store.read_tree(table.id(), &wanted, &mut |hash| {
            hashes.push(hash.try_into().unwrap_or_default());
            verify(hashes.len() <= wanted.len(), "A proof is longer than was asked for.")
        })?;
        Ok(Proof(hashes))
    }
}

impl crate::audit::Auditor {
    /// The event at `position` of a checkpoint's history, with the proof of that.
    pub fn prove_inclusion(&self, checkpoint: &Checkpoint, position: u64) -> Result<(Event, Proof)> {
        if position >= checkpoint.events {
            return Err(Error::usage(format!("the checkpoint covers only {} events", checkpoint.events)));
        }
        let (mut session, mut event) = (Session::new(self.0.client()), None);
        session.store.read_history(self.0.id(), Some(position), &mut |row| {
            let read = if row.kind == 0 { Event::Entry(row.body.to_vec()) } else { Event::Batch(row.body.to_vec()) };
            verify(event.replace(read).is_none(), "The history has two events in one place.")
        })?;
        let proof = session.subtrees(&self.0, [0..position, position + 1..checkpoint.events])?;
        let event = event.filter(|event| checkpoint.includes(position, event, &proof));
        Ok((event.ok_or_else(|| Error::unverified("An event is not the one that the checkpoint covers."))?, proof))
    }

    /// The proof that `later` covers all that `earlier` does, unchanged.
    pub fn prove_consistency(&self, earlier: &Checkpoint, later: &Checkpoint) -> Result<Proof> {
        let proof =
            Session::new(self.0.client()).subtrees(&self.0, [0..earlier.events, earlier.events..later.events])?;
        verify(later.extends(earlier, &proof), "The later checkpoint's history does not begin with the earlier one's.")
            .map(|()| proof)
    }
}

// The Merkle tree over a table's history, as in RFC 6962, and proofs about it.

fn sha256(parts: &[&[u8]]) -> Hash {
    let mut hasher = Sha256::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finish()
}

/// One event of a table's history, as its writer signed it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An entry of the directory: a definition, new streams, grants or revocations.
    Entry(Vec<u8>),
    /// A batch of records and heads.
    Batch(Vec<u8>),
}

impl Event {
    pub(super) fn leaf(&self) -> Hash {
        match self {
            Self::Entry(entry) => sha256(&[&[0, 0], entry]),
            Self::Batch(batch) => sha256(&[&[0, 1], batch]),
        }
    }
}

/// The fewest whole subtrees that hold exactly `leaves`, in order: each one's level and index.
pub fn subtrees(Range { mut start, end }: Range<u64>) -> impl Iterator<Item = (u32, u64)> {
    std::iter::from_fn(move || {
        let level = start.trailing_zeros().min(end.checked_sub(start)?.checked_ilog2()?);
        start += 1 << level;
        Some((level, (start >> level) - 1))
    })
}

/// The whole subtrees of the leaves so far, which is all that it takes to go on.
#[derive(Default)]
pub struct Frontier(Vec<(u32, Hash)>);

impl Frontier {
    pub fn push(&mut self, mut level: u32, mut hash: Hash) {
        while let Some((_, left)) = self.0.pop_if(|(last, _)| *last == level) {
            (level, hash) = (level + 1, sha256(&[&[1], &left, &hash]));
        }
        self.0.push((level, hash));
    }

    /// Takes the next hashes of a proof as the subtrees of `leaves`.
    pub fn extend(&mut self, leaves: Range<u64>, hashes: &mut impl Iterator<Item = Hash>) -> Option<()> {
        subtrees(leaves).try_for_each(|(level, _)| hashes.next().map(|hash| self.push(level, hash)))
    }

    pub fn root(&self) -> Hash {
        let hashes = self.0.iter().rev().map(|(_, hash)| *hash);
        hashes.reduce(|right, left| sha256(&[&[1], &left, &right])).unwrap_or_else(|| sha256(&[]))
    }
}
