//! Goes through a table's whole history, and checks that each head follows from the one before.

use super::checkpoint::{Checkpoint, Event, Frontier};
use super::report::{self, Change, Decision, Reason, Report, Step, Unplaced, count, span_of};
use crate::handle::Table;
use crate::handle::session::Session;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::first_format;
use timecrypt_core::head::{Dead, Head, Span};
use timecrypt_core::ids::{ChainId, Hash, StreamId, Window};
use timecrypt_core::link::Node;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::time::{Timestamp, hull, intersect};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::log::{
    BatchTree, SignedBatch, VerifiedHead, decode_leaves, piece_leaf, pieces_in, signed_batch_hash, signed_head_hash,
};
use timecrypt_seal::error::{Result, verify};
use timecrypt_seal::schema::Definition;
use timecrypt_seal::schema::append_only::MARGIN;

/// A history with more than this many rows that do not belong is not read to its end.
const MAX_FAULTS: u64 = 100_000;
/// PostgreSQL cannot keep more heads of one batch than this.
const MAX_HEAD_BYTES: usize = 1 << 30;

/// The batch whose parts are coming.
struct Open {
    batch: SignedBatch,
    bytes: Vec<u8>,
    /// The leaves of its pieces, and those that no piece has claimed yet.
    pieces: Option<Vec<Hash>>,
    unclaimed: HashSet<Hash>,
    /// They are checked together, once all have come.
    heads: Vec<Vec<u8>>,
    head_bytes: usize,
    /// How many rows its pieces sign, and how many its heads add.
    rows: [u64; 2],
}

/// A stream's latest head.
pub struct Latest {
    pub head: Head,
    /// Of its signed form.
    pub hash: Hash,
    /// Of its signed batch.
    batch: Hash,
    /// The length of the directory that its batch names.
    entries: u64,
    /// Whether each head so far has followed the one before.
    is_unbroken: bool,
}

/// The table as the checkpoint saw it.
struct Covered {
    time: Timestamp,
    entries: u64,
    windows: HashMap<StreamId, Range<Window>>,
    /// The last window of any stream.
    last: Option<Window>,
}

pub struct Replay<'a> {
    pub report: Report,
    /// As far as the history has come.
    pub directory: Directory,
    /// The table's verified directory, which may know streams' tags.
    names: &'a Directory,
    checkpoint: Option<&'a Checkpoint>,
    /// Set once the checkpoint has been passed.
    covered: Option<Covered>,
    pub tree: Frontier,
    /// The definition as of each entry.
    definitions: Vec<Arc<Definition>>,
    open: Option<Open>,
    pub heads: HashMap<StreamId, Latest>,
    pub lineage: Lineage,
    pub tokens: Vec<Hash>,
    /// When the earliest batch without a place was signed.
    pub waiting_since: Option<Timestamp>,
}

impl<'a> Replay<'a> {
    pub fn new(names: &'a Directory, checkpoint: Option<&'a Checkpoint>) -> Result<Self> {
        let directory = Directory::new(names.table, names.owner, names.keys.identity.clone())?;
        let (report, covered, tree, definitions, open, heads, lineage, tokens, waiting_since) = Default::default();
        Ok(Self {
            report,
            directory,
            names,
            checkpoint,
            covered,
            tree,
            definitions,
            open,
            heads,
            lineage,
            tokens,
            waiting_since,
        })
    }

    /// The number of the current event.
    fn event(&self) -> u64 {
        (self.report.events + self.report.queued).saturating_sub(1)
    }

    /// Takes in a row of `read_history`. Only what makes the rest meaningless is an error.
    pub fn row(&mut self, is_placed: bool, kind: i32, body: &[u8]) -> Result<()> {
        if matches!(kind, 0 | 1) {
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
                self.waiting_since = self.waiting_since.into_iter().chain((!is_placed).then_some(batch.time)).min();
                let (pieces, unclaimed, heads, head_bytes, rows) = Default::default();
                self.open = Some(Open { batch, bytes: body.to_vec(), pieces, unclaimed, heads, head_bytes, rows });
            }),
            _ => self.part(kind, body),
        };
        self.note(checked);
        verify(self.report.fault_count < MAX_FAULTS, "The history has too many faults to be read to its end.")
    }

    fn note(&mut self, checked: Result<()>) {
        if let Err(error) = checked {
            let what = format!("Event {} of the history: {}", self.event(), error.as_fault());
            self.report.fault(None, None, what);
        }
    }

    /// Takes in the open batch's heads, if they are those that it signed.
    fn end_heads(&mut self) -> bool {
        let Some(Open { batch, bytes, pieces: Some(pieces), heads, .. }) = &mut self.open else { return false };
        let (batch, bytes, mut heads) = (*batch, bytes.clone(), std::mem::take(heads));
        heads.sort_unstable();
        let tree = BatchTree::new(pieces, &heads);
        if tree.root() != batch.root {
            return false;
        }
        let batch_hash = signed_batch_hash(&bytes);
        for (index, head) in heads.iter().enumerate() {
            let hash = signed_head_hash(&tree.signed_head(index, head, &bytes));
            let checked = first_format::decode_any(head)
                .map_err(Into::into)
                .and_then(|head| self.head(head, [hash, batch_hash], &batch));
            self.note(checked);
        }
        true
    }

    /// Call after the last row too.
    pub fn end_event(&mut self) {
        let has_heads = self.end_heads();
        if let Some(Open { batch, unclaimed, rows: [signed, added], .. }) = self.open.take() {
            if !has_heads || !unclaimed.is_empty() {
                self.report.fault(None, None, format!("The log of the batch of {} is incomplete.", batch.time));
            } else if signed > added {
                // A spare leaf could be a second version of a record, for the store to swap in later.
                self.report.fault(None, None, format!("The batch of {} signs more rows than it adds.", batch.time));
            }
        }
        if let Some(checkpoint) = self.checkpoint.filter(|c| self.covered.is_none() && c.events == self.report.events) {
            let windows: HashMap<_, _> =
                self.heads.iter().filter_map(|(id, latest)| Some((*id, latest.head.windows()?))).collect();
            let last = windows.values().map(|windows| windows.end.plus(-1)).max();
            self.covered = Some(Covered { time: checkpoint.time, entries: self.directory.len(), windows, last });
            if self.tree.root() != checkpoint.root {
                self.report.fault(None, None, "The history that the checkpoint covers has been rewritten.");
            }
        }
    }

    fn entry(&mut self, bytes: &[u8]) -> Result<()> {
        self.directory.apply(bytes)?;
        let (entry, before) = (Entry::decode(bytes)?, self.definitions.last().cloned());
        let (time, is_after_checkpoint) = (Timestamp(entry.time), self.covered.is_some());
        for fact in entry.facts() {
            let fact = fact?;
            self.tokens.extend(if let Fact::Token { hash, .. } = fact { Some(hash) } else { None });
            let what = report::describe(&fact, time, before.as_deref(), &self.directory);
            self.report.decisions.extend(what.map(|what| Decision { time, what, is_after_checkpoint }));
        }
        let after = self.directory.definition()?;
        if before.is_some_and(|before| !report::keeps_meaning(&before, after)) {
            self.report.fault(None, None, format!("The definition of {time} changes what the stored records mean."));
        }
        self.definitions.push(after.clone());
        Ok(())
    }

    fn part(&mut self, kind: i32, body: &[u8]) -> Result<()> {
        let stray = || timecrypt_seal::error::Error::unverified("A part of the log is not in its batch.");
        let (event, open) = (self.event(), self.open.as_mut().ok_or_else(stray)?);
        let streams = self.directory.ledger.listed.len() + self.directory.ledger.derived.len();
        match (kind, &open.pieces) {
            (2, None) => {
                let pieces = pieces_in(decode_leaves(body)?, &open.batch.root).ok_or_else(stray)?;
                (open.pieces, open.unclaimed) = (Some(pieces.to_vec()), pieces.iter().copied().collect());
            }
            (3, Some(_)) => {
                let leaves = decode_leaves(body)?;
                open.unclaimed.take(&piece_leaf(leaves)).ok_or_else(stray)?;
                open.rows[0] += leaves.len() as u64;
                self.lineage.leaves.extend(leaves.iter().map(|leaf| (*leaf, event)));
            }
            (4, Some(_)) if open.heads.len() < streams && open.head_bytes < MAX_HEAD_BYTES => {
                open.head_bytes += body.len();
                open.heads.push(body.to_vec());
            }
            _ => return Err(stray()),
        }
        Ok(())
    }

    fn fault(&mut self, stream: StreamId, times: Option<Range<Timestamp>>, what: String) {
        self.report.fault(Some(self.names.stream_name(stream)), times, what);
    }

    fn head(&mut self, head: Head, [hash, batch_hash]: [Hash; 2], batch: &SignedBatch) -> Result<()> {
        let (stream, time) = (head.stream, batch.time);
        batch.check_stream(stream, &self.directory)?;
        let is_listed = self.directory.ledger.renewed_at(stream, batch.entries).is_some();
        verify(is_listed, "A head is of a stream that is not listed.")?;
        let signer = self.directory.writer(batch.writer, batch.entries, time)?;
        let zeros = Hash::default();
        let empty = || Latest { head: Head::empty(stream), hash: zeros, batch: zeros, entries: 0, is_unbroken: true };
        let (old, faults) = (self.heads.remove(&stream).unwrap_or_else(empty), self.report.fault_count);
        if (head.previous, head.version()) != (old.batch, old.head.version() + 1) {
            self.fault(stream, None, format!("The head of {time} does not follow the one before."));
        } else if batch.entries < old.entries {
            self.fault(stream, None, format!("{signer} signed the head of {time} under a superseded directory."));
        }

        let is_unbroken = old.is_unbroken && self.report.fault_count == faults;

        // A signer cannot evade a rule by naming a directory from before it.
        let entries = batch.entries.max(old.entries).max(self.covered.as_ref().map_or(0, |covered| covered.entries));
        let definition = self.definitions[entries as usize - 1].clone();
        for span in restated(&old.head, &head) {
            let what = format!("{signer} restated records in the head of {time}.");
            self.fault(stream, Some(definition.window.times(&span.windows())), what);
        }
        // What the old head lacks of the new one is what was added.
        let (dead, added) = (old.head.dead_in(&head), head.dead_in(&old.head));
        let step = Step { definition: &definition, batch, old: &old.head, new: &head, added: &added };
        let change = |records: &Dead, stream, reason| Change {
            time,
            signer,
            stream,
            times: definition.window.times(&records.windows),
            records: count(records),
            reason,
        };
        self.dropped(&step, &dead, change);
        self.added(&step, &dead, signer, change);
        self.heads.insert(stream, Latest { head, hash, batch: batch_hash, entries: batch.entries, is_unbroken });
        Ok(())
    }

    fn dropped(&mut self, step: &Step<'_>, dead: &[Dead], change: impl Fn(&Dead, String, Reason) -> Change) {
        let stream = step.new.stream;
        let is_derived = self.directory.ledger.derived.contains_key(&stream);
        // Nor by naming a time before the checkpoint, but for a batch that was under way then.
        let earliest = self.covered.as_ref().map(|covered| Timestamp(covered.time.0.saturating_sub(MARGIN)));
        let frozen = step.definition.frozen_before(step.batch.time.max(earliest.unwrap_or(step.batch.time)));
        for dead in dead {
            let reason = if is_derived { Reason::Envelopes } else { step.reason(dead) };
            let change = change(dead, self.names.stream_name(stream), reason);
            if !is_derived && frozen.is_some_and(|frozen| dead.windows.start < frozen) {
                let what =
                    format!("{} changed it at {}, although the table is append-only.", change.signer, change.time);
                self.fault(stream, Some(change.times.clone()), what);
            }
            let covered = self.covered.as_ref().and_then(|covered| covered.windows.get(&stream));
            let matters = match self.checkpoint {
                Some(_) => covered.is_some_and(|covered| !intersect(covered, &dead.windows).is_empty()),
                None => !matches!(reason, Reason::Compaction | Reason::Envelopes),
            };
            if matters {
                self.report.change(change);
            }
        }
    }

    fn added(
        &mut self,
        step: &Step<'_>,
        dead: &[Dead],
        signer: PublicKey,
        change: impl Fn(&Dead, String, Reason) -> Change,
    ) {
        let (stream, time, event) = (step.new.stream, step.batch.time, self.event());
        let is_derived = self.directory.ledger.derived.contains_key(&stream);
        // The rows of a stream that is new since are late wherever the table had got further.
        let horizon = self
            .covered
            .as_ref()
            .filter(|_| !is_derived)
            .and_then(|covered| covered.windows.get(&stream).map(|windows| windows.end.plus(-1)).or(covered.last));
        let replaced = dead.iter().map(|dead| dead.windows.clone()).reduce(hull);
        for (added, span) in step.added.iter().filter_map(|added| Some((added, span_of(step.new, added)?))) {
            let horizon = horizon.filter(|&horizon| added.windows.start < horizon);
            let is_all_late = dead.is_empty() && horizon.is_some_and(|horizon| added.windows.end <= horizon);
            if is_all_late {
                self.report.change(change(added, self.names.stream_name(stream), Reason::LateRows));
            }
            let unplaced = |horizon| Box::new(Unplaced { time, signer, horizon, replaced: replaced.clone() });
            if !self.lineage.add(stream, added, event, horizon.filter(|_| !is_all_late).map(unplaced)) {
                let what = format!("{signer} used the positions of earlier records again at {time}.");
                self.fault(stream, Some(step.definition.window.times(&added.windows)), what);
            }
            let rows = count(added) * if span.tail || span.downsampled_width > 0 || is_derived { 1 } else { 2 };
            self.open.iter_mut().for_each(|open| open.rows[1] = open.rows[1].saturating_add(rows));
        }
    }
}

// Which batch made each record.
//
// A head names records by position, and a leaf by content. Any writer can sign another leaf for a
// position later on, so only the batch whose head first held the position counts.

/// The records that one batch added to one chain.
pub struct Birth {
    pub first_seq: u64,
    /// The batch's number among the events.
    pub event: u64,
    pub unplaced: Option<Box<Unplaced>>,
}

#[derive(Default)]
pub struct Lineage {
    /// By the position of their last record.
    births: BTreeMap<(StreamId, ChainId, u64), Birth>,
    /// Each row's leaf, with the event that signed it.
    pub leaves: HashSet<(Hash, u64)>,
}

impl Lineage {
    /// False if the chain has been that far before.
    #[must_use]
    pub fn add(&mut self, stream: StreamId, added: &Dead, event: u64, unplaced: Option<Box<Unplaced>>) -> bool {
        let (first_seq, at) = (*added.seqs.start(), |seq| (stream, added.chain, seq));
        let is_new = self.births.range(at(first_seq)..=at(u64::MAX)).next().is_none();
        if is_new {
            self.births.insert(at(*added.seqs.end()), Birth { first_seq, event, unplaced });
        }
        is_new
    }

    /// Where `node` came from, if that batch signed `leaf`.
    pub fn birth(&self, stream: StreamId, node: &Node, leaf: Hash) -> Option<&Birth> {
        let (_, birth) = self.births.range((stream, node.chain, node.seq)..=(stream, node.chain, u64::MAX)).next()?;
        (birth.first_seq <= node.seq && self.leaves.contains(&(leaf, birth.event))).then_some(birth)
    }
}

/// The spans of `old` of whose records `new` keeps some, and says something else about them.
pub fn restated<'a>(old: &'a Head, new: &'a Head) -> impl Iterator<Item = &'a Span> {
    let contradicts = |a: &Span, b: &Span| {
        (a.last.chain == b.last.chain && a.first_seq <= b.last.seq && b.first_seq <= a.last.seq)
            && ((a.scheme, a.tail, a.downsampled_width) != (b.scheme, b.tail, b.downsampled_width)
                || (a.first_seq == b.first_seq && a.first_window != b.first_window)
                || (a.last.seq == b.last.seq && a.last != b.last))
    };
    old.spans.iter().filter(move |a| new.spans.iter().any(|b| contradicts(a, b)))
}

/// What a table's history says of its records.
pub struct SignedRecords {
    heads: HashMap<StreamId, Latest>,
    lineage: Lineage,
}

impl SignedRecords {
    pub fn read(table: &Table) -> Result<Self> {
        let directory = table.state().directory;
        let mut replay = Replay::new(&directory, None)?;
        let store = &mut Session::new(table.client()).store;
        store.read_history(table.id(), None, &mut |row| replay.row(row.is_placed, row.kind, row.body))?;
        replay.end_event();
        Ok(Self { heads: replay.heads, lineage: replay.lineage })
    }

    /// `None` unless each head of the stream names the one before, up to this one. Then no other batch,
    /// such as one that a revoked writer has dated back, can pass for the one that made a record.
    pub fn leading_to(&self, verified: &VerifiedHead) -> Option<&Lineage> {
        let latest = self.heads.get(&verified.head.stream)?;
        (latest.is_unbroken && latest.hash == verified.hash).then_some(&self.lineage)
    }
}
