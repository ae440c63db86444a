//! Goes through a table's whole history, and checks that each head follows from the one before.

use super::checkpoint::Checkpoint;
use super::decisions;
use super::report::{Change, Decision, Reason, Report};
use super::tree::{Event, Frontier};
use crate::crypto::merkle;
use crate::data::time::{Timestamp, intersect};
use crate::error::{Result, verify};
use crate::table::definition::Definition;
use crate::table::directory::Directory;
use crate::table::log::{Intent, SignedBatch, decode_leaves, head_leaf, signed_head_hash};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::{Hash, StreamId, Window};

/// A history with more than this many rows that do not belong is not read to its end.
const MAX_FAULTS: u64 = 10_000_000;

/// The batch whose parts are coming.
struct Open {
    batch: SignedBatch,
    bytes: Vec<u8>,
    tree: Option<merkle::Tree>,
    /// The leaves that no piece or head has claimed yet, with their indices.
    unclaimed: HashMap<Hash, usize>,
}

pub struct Replay<'a> {
    pub report: Report,
    /// As far as the history has come.
    pub directory: Directory,
    /// The table's verified directory, which may know streams' tags.
    names: &'a Directory,
    checkpoint: Option<&'a Checkpoint>,
    /// Once the checkpoint has been passed, the windows that each stream had then.
    covered: Option<HashMap<StreamId, Range<Window>>>,
    pub tree: Frontier,
    /// The definition as of each entry.
    definitions: Vec<Arc<Definition>>,
    open: Option<Open>,
    /// Each stream's latest head, and the hash of its signed form.
    pub heads: HashMap<StreamId, (Head, Hash)>,
    /// The leaf of every row that was ever signed, and its writer.
    pub rows: HashMap<Hash, u32>,
    pub tokens: Vec<Hash>,
}

impl<'a> Replay<'a> {
    pub fn new(names: &'a Directory, checkpoint: Option<&'a Checkpoint>) -> Result<Self> {
        let directory = Directory::new(names.table, names.owner, names.keys.identity.clone())?;
        let (report, covered, tree, definitions, open, heads, rows, tokens) = Default::default();
        Ok(Self { report, directory, names, checkpoint, covered, tree, definitions, open, heads, rows, tokens })
    }

    /// Takes in a row of `read_history`. Only what makes the rest meaningless is an error.
    pub fn row(&mut self, is_placed: bool, kind: i32, body: &[u8]) -> Result<()> {
        if kind < 2 {
            self.end_event();
            verify(!is_placed || self.report.queued == 0, "The history is out of order.")?;
            if is_placed {
                self.tree
                    .push(0, if kind == 0 { Event::Entry(body.to_vec()) } else { Event::Batch(body.to_vec()) }.leaf());
            }
            *if is_placed { &mut self.report.events } else { &mut self.report.queued } += 1;
        }
        let checked = match kind {
            0 => return self.entry(body),
            1 => SignedBatch::verify(body, &self.directory).map(|batch| {
                self.open = Some(Open { batch, bytes: body.to_vec(), tree: None, unclaimed: HashMap::new() });
            }),
            _ => self.part(kind, body),
        };
        if let Err(error) = checked {
            let what = format!(
                "event {} of the history: {}",
                self.report.events + self.report.queued - 1,
                error.detail().unwrap_or_default()
            );
            self.report.fault(None, None, what);
        }
        verify(self.report.fault_count < MAX_FAULTS, "The history does not end.")
    }

    /// Call after the last row too.
    pub fn end_event(&mut self) {
        if let Some(open) = self.open.take().filter(|open| open.tree.is_none() || !open.unclaimed.is_empty()) {
            self.report.fault(
                None,
                None,
                format!("the log of the batch that was signed at {} is incomplete", open.batch.time),
            );
        }
        if let Some(checkpoint) = self.checkpoint.filter(|c| self.covered.is_none() && c.events == self.report.events) {
            self.covered = Some(self.heads.iter().filter_map(|(id, (head, _))| Some((*id, head.windows()?))).collect());
            if self.tree.root() != checkpoint.root {
                self.report.fault(None, None, "the history that the checkpoint covers has been rewritten");
            }
        }
    }

    fn entry(&mut self, bytes: &[u8]) -> Result<()> {
        self.directory.apply(bytes)?;
        let (entry, before) = (Entry::decode(bytes)?, self.definitions.last().cloned());
        for fact in entry.facts() {
            let fact = fact?;
            self.tokens.extend(if let Fact::Token { hash, .. } = fact { Some(hash) } else { None });
            let what = decisions::describe(&fact, before.as_deref(), &self.directory);
            self.report.decisions.extend(what.map(|what| Decision { time: Timestamp(entry.time), what }));
        }
        self.definitions.push(self.directory.definition()?.clone());
        Ok(())
    }

    fn part(&mut self, kind: i32, body: &[u8]) -> Result<()> {
        let stray = || crate::Error::unverified("A part of the log is not in its batch.");
        let open = self.open.as_mut().ok_or_else(stray)?;
        match (kind, &open.tree) {
            (2, None) => {
                let leaves = decode_leaves(body)?;
                let tree =
                    Some(merkle::Tree::new(leaves)).filter(|tree| tree.root() == open.batch.root).ok_or_else(stray)?;
                (open.tree, open.unclaimed) = (Some(tree), leaves.iter().copied().zip(0..).collect());
            }
            (3, Some(_)) => {
                let leaves = decode_leaves(body)?;
                open.unclaimed.remove(&merkle::Tree::new(leaves).root()).ok_or_else(stray)?;
                self.rows.extend(leaves.iter().map(|leaf| (*leaf, open.batch.writer)));
            }
            (4, Some(tree)) => {
                let proof = tree.proof(open.unclaimed.remove(&head_leaf(body)).ok_or_else(stray)?);
                let (hash, batch) = (
                    signed_head_hash(&SignedHead { head: body, proof: &proof, batch: &open.bytes }.encode()),
                    open.batch,
                );
                self.head(Head::decode(body)?, hash, &batch)?;
            }
            _ => return Err(stray()),
        }
        Ok(())
    }

    fn head(&mut self, head: Head, hash: Hash, batch: &SignedBatch) -> Result<()> {
        let (stream, ledger) = (head.stream, &self.directory.ledger);
        batch.check_stream(stream, &self.directory)?;
        let (old, previous) = self.heads.remove(&stream).unwrap_or((Head::empty(stream), Hash::default()));
        if (head.previous, head.version()) != (previous, old.version() + 1) {
            let what = format!("has a head, signed at {}, that does not follow the one before", batch.time);
            self.report.fault(Some(self.names.stream_name(stream)), None, what);
        }
        if !ledger.derived.contains_key(&stream) {
            self.changes(&old, &head, batch)?;
        }
        self.heads.insert(stream, (head, hash));
        Ok(())
    }

    fn changes(&mut self, old: &Head, new: &Head, batch: &SignedBatch) -> Result<()> {
        // An owner could sign under an earlier directory, or with an earlier time, to evade the rules.
        let renewed = self.directory.ledger.renewed_at(new.stream, u64::MAX).unwrap_or(0);
        let definition =
            self.definitions[(batch.entries.max(renewed + 1).min(self.directory.len()) - 1) as usize].clone();
        let time = self
            .checkpoint
            .filter(|_| self.covered.is_some())
            .map_or(batch.time, |checkpoint| checkpoint.time.max(batch.time));
        let (signer, dead) = (self.directory.writer(batch.writer, batch.entries, batch.time)?, old.dead_in(new));
        let covered = self.covered.as_ref().and_then(|covered| covered.get(&new.stream));
        let mut found = Vec::new();
        for dead in &dead {
            let times = definition.window.times(&dead.windows);
            let is_decayed = definition.tiers.iter().any(|tier| tier.times.contains(&times.start))
                || definition.aged(batch.time).is_ok_and(|(_, expired)| Some(times.start) < expired);
            let reason = match batch.intent {
                Intent::Compaction => Reason::Compaction,
                Intent::Retention if is_decayed => Reason::Retention,
                _ => Reason::Correction,
            };
            if definition.frozen_before(time).is_some_and(|frozen| dead.windows.start < frozen) {
                let what = format!("was changed by {signer} at {}, although the table is append-only", batch.time);
                self.report.fault(Some(self.names.stream_name(new.stream)), Some(times.clone()), what);
            }
            let matters = match self.checkpoint {
                Some(_) => covered.is_some_and(|covered| !intersect(covered, &dead.windows).is_empty()),
                None => reason != Reason::Compaction,
            };
            found.extend(matters.then_some((times, dead.seqs.end() - dead.seqs.start() + 1, reason)));
        }
        // What the old head lacks of the new one is what was added.
        let is_late = |windows: &Range<Window>| covered.is_some_and(|covered| windows.start < covered.end.plus(-1));
        for added in new.dead_in(old).into_iter().filter(|added| dead.is_empty() && is_late(&added.windows)) {
            found.push((
                definition.window.times(&added.windows),
                added.seqs.end() - added.seqs.start() + 1,
                Reason::LateRows,
            ));
        }
        for (times, records, reason) in found {
            self.report.change(Change {
                time: batch.time,
                signer,
                stream: self.names.stream_name(new.stream),
                times,
                records,
                reason,
            });
        }
        Ok(())
    }
}
