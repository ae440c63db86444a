//! Goes through a table's whole history, and checks that each head follows from the one before.

use super::checkpoint::{Checkpoint, Event, Frontier};
use super::report::{self, Change, Decision, Reason, Report, Step, Unplaced, count, span_of};
use crate::handle::Table;
use crate::handle::session::Session;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::fact::{Entry, Fact, Pruned};
use timecrypt_core::first_format;
use timecrypt_core::head::{Dead, Head, Span};
use timecrypt_core::ids::{ChainId, Hash, StreamId, Window};
use timecrypt_core::link::Node;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::time::{Timestamp, hull, intersect};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::ledger::OWNER;
use timecrypt_seal::directory::log::{
    BatchTree, Intent, SignedBatch, VerifiedHead, decode_leaves, piece_leaf, pieces_in, signed_batch_hash,
    signed_head_hash,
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
    signer: PublicKey,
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
    /// The window before which any of its heads has dropped rows for good.
    pub deleted_before: Option<Window>,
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
    /// The definition by the length of the directory.
    definitions: BTreeMap<u64, Arc<Definition>>,
    /// Where the history could be pruned.
    pub restatements: Vec<Pruned>,
    /// Where it has been.
    start: Option<Pruned>,
    open: Option<Open>,
    pub heads: HashMap<StreamId, Latest>,
    pub lineage: Lineage,
    pub tokens: Vec<Hash>,
    /// When the earliest batch without a place was signed.
    pub waiting_since: Option<Timestamp>,
    /// The directory before the restatement that is under way.
    before: Option<Directory>,
}

impl<'a> Replay<'a> {
    fn new(names: &'a Directory, checkpoint: Option<&'a Checkpoint>) -> Self {
        let directory = Directory::new(names.table, names.creator, names.keys.identity.clone(), None);
        let (report, covered, tree, definitions, open, heads, lineage, tokens, waiting_since) = Default::default();
        let (restatements, start) = (Vec::new(), names.ledger.pruned);
        Self {
            report,
            directory,
            names,
            checkpoint,
            covered,
            tree,
            definitions,
            restatements,
            start,
            open,
            heads,
            lineage,
            tokens,
            waiting_since,
            before: None,
        }
    }

    /// Goes through the history of `table`, whose verified directory is `names`.
    pub fn of(
        table: &Table,
        session: &mut Session,
        names: &'a Directory,
        checkpoint: Option<&'a Checkpoint>,
    ) -> Result<Self> {
        let mut replay = Self::new(names, checkpoint);
        if let Some(start) = replay.start {
            replay.skip_pruned(table, session, start)?;
        }
        session.store.read_history(table.id(), None, &mut |row| replay.row(row.is_placed, row.kind, row.body))?;
        replay.end_event();
        Ok(replay)
    }

    /// Takes the tree of the pruned events from the store, by way of the checkpoint if that is among them.
    fn skip_pruned(&mut self, table: &Table, session: &mut Session, start: Pruned) -> Result<()> {
        let checkpoint = self.checkpoint.filter(|checkpoint| checkpoint.events <= start.events);
        let middle = checkpoint.map_or(0, |checkpoint| checkpoint.events);
        let hashes = &mut session.subtrees(table, [0..middle, middle..start.events])?.0.into_iter();
        self.tree.extend(0..middle, hashes);
        let is_covered = checkpoint.is_none_or(|checkpoint| self.tree.root() == checkpoint.root);
        self.tree.extend(middle..start.events, hashes);
        if !is_covered || self.tree.root() != start.root {
            let what = [
                "The store's tree of the pruned history is not the one that was signed.",
                "The pruned history does not begin with the one that the checkpoint covers.",
            ];
            self.report.fault(None, None, what[usize::from(checkpoint.is_some())]);
        }
        if self.names.definition()?.append_only.is_some() && checkpoint.is_some() {
            self.report.fault(
                None,
                None,
                "The table is append-only, and its history since the checkpoint has been pruned.",
            );
        }
        self.report.events = start.events;
        let (entries, (windows, last)) = (start.entries + 1, Default::default());
        self.covered = checkpoint.map(|checkpoint| Covered { time: checkpoint.time, entries, windows, last });
        Ok(())
    }

    /// The number of the current event.
    fn event(&self) -> u64 {
        (self.report.events + self.report.queued).saturating_sub(1)
    }

    /// Takes in a row of `read_history`. Only what makes the rest meaningless is an error.
    fn row(&mut self, is_placed: bool, kind: i32, body: &[u8]) -> Result<()> {
        if matches!(kind, 0 | 1) {
            self.end_event();
            verify(!is_placed || self.report.queued == 0, "The history is out of order.")?;
            if kind == 0 && is_placed && Entry::decode(body)?.restates {
                self.restatements.push(Pruned { entries: 0, events: self.report.events, root: self.tree.root() });
            }
            if is_placed {
                self.tree
                    .push(0, if kind == 0 { Event::Entry(body.to_vec()) } else { Event::Batch(body.to_vec()) }.leaf());
            }
            *if is_placed { &mut self.report.events } else { &mut self.report.queued } += 1;
        }
        let checked = match kind {
            0 => return self.entry(body),
            1 => SignedBatch::verify(body, &self.directory).map(|(batch, signer)| {
                self.waiting_since = self.waiting_since.into_iter().chain((!is_placed).then_some(batch.time)).min();
                let (pieces, unclaimed, heads, head_bytes, rows) = Default::default();
                self.open =
                    Some(Open { batch, signer, bytes: body.to_vec(), pieces, unclaimed, heads, head_bytes, rows });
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
        let Some(Open { batch, signer, bytes, pieces: Some(pieces), heads, .. }) = &mut self.open else { return false };
        let (batch, signer, bytes, mut heads) = (*batch, *signer, bytes.clone(), std::mem::take(heads));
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
                .and_then(|head| self.head(head, [hash, batch_hash], (&batch, signer)));
            self.note(checked);
        }
        true
    }

    /// Call after the last row too.
    fn end_event(&mut self) {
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
        let entry = Entry::decode(bytes)?;
        if entry.restates {
            self.tokens.clear();
            self.before = self.before.take().or((self.directory.len() > 0).then(|| self.directory.clone()));
        }
        let (owners, length) = (self.directory.owners.clone(), self.directory.len());
        self.directory.apply(bytes)?;
        let ledger = &self.directory.ledger;
        let is_in_place = match (self.start.filter(|_| length == 0), ledger.restated.filter(|_| entry.restates)) {
            (Some(start), restated) => restated.is_some_and(|restated| restated.position == start.entries),
            (None, restated) => restated.is_none_or(|restated| restated.position == length),
        };
        verify(is_in_place, "The history lacks entries that no owner has pruned.")?;
        if let Some(last) = self.restatements.last_mut().filter(|last| entry.restates && last.entries == 0) {
            last.entries = ledger.base();
        }

        let (time, is_after_checkpoint) = (Timestamp(entry.time), self.covered.is_some());
        let before = self.definitions.last_key_value().map(|(_, definition)| definition.clone());
        let mut decisions = report::describe_owners(&owners, &self.directory.owners);
        for fact in entry.facts() {
            let fact = fact?;
            self.tokens.extend(if let Fact::Token { hash, .. } = fact { Some(hash) } else { None });
            if self.before.is_none() || matches!(fact, Fact::Definition(_)) {
                decisions.extend(report::describe(&fact, time, before.as_deref(), &self.directory));
            }
        }
        let after = self.directory.definition()?.clone();
        let signer = || {
            let mut signers = self.directory.owners.keys().into_iter();
            signers
                .find(|key| key.verifies(Label::ENTRY, entry.signed, entry.signature))
                .unwrap_or(self.directory.creator)
        };
        if let Some(covered) = self.covered.as_ref().filter(|_| length == 0 && self.start.is_some()) {
            let (stream, times) = ("any".into(), Timestamp::STORABLE.start..covered.time);
            self.report.change(Change { time, signer: signer(), stream, times, records: 0, reason: Reason::Pruned });
        }
        if is_after_checkpoint && before.as_ref().is_some_and(|before| report::altered(before, &after).next().is_some())
        {
            let (stream, times, reason) = ("any".into(), Timestamp::STORABLE, Reason::Correction);
            self.report.change(Change { time, signer: signer(), stream, times, records: 0, reason });
        }
        if let Some(old) = self.before.take_if(|_| !self.directory.ledger.is_restating()) {
            decisions.extend(report::describe_restatement(&old, &self.directory, time));
            self.retire(self.directory.ledger.era() > old.ledger.era(), (time, signer()))?;
        }
        self.report.decisions.extend(decisions.into_iter().map(|what| Decision { time, what, is_after_checkpoint }));
        if before.is_some_and(|before| !report::keeps_meaning(&before, &after)) {
            self.report.fault(None, None, format!("The definition of {time} changes what the stored records mean."));
        }
        self.definitions.insert(self.directory.len(), after);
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

    fn head(
        &mut self,
        head: Head,
        [hash, batch_hash]: [Hash; 2],
        (batch, signer): (&SignedBatch, PublicKey),
    ) -> Result<()> {
        let (stream, time) = (head.stream, batch.time);
        batch.check_stream(stream, &self.directory)?;
        let is_listed = self.directory.ledger.renewed_at(stream, batch.entries).is_some();
        verify(is_listed, "A head is of a stream that is not listed.")?;
        let zeros = Hash::default();
        let empty = || Latest {
            head: Head::empty(stream),
            hash: zeros,
            batch: zeros,
            entries: 0,
            is_unbroken: true,
            deleted_before: None,
        };
        let is_first = self.start.is_some_and(|start| start.entries == self.directory.ledger.base())
            && self
                .directory
                .ledger
                .keyed(stream)
                .is_some_and(|listed| listed.generations[0].1 < self.directory.restated_length());
        if is_first && batch.writer == OWNER && head.version() > 1 && !self.heads.contains_key(&stream) {
            self.take_as_restated(&head);
            self.heads.insert(stream, Latest { head, hash, batch: batch_hash, entries: batch.entries, ..empty() });
            return Ok(());
        }
        let (old, faults) = (self.heads.remove(&stream).unwrap_or_else(empty), self.report.fault_count);
        if (head.previous, head.version()) != (old.batch, old.head.version() + 1) {
            self.fault(stream, None, format!("The head of {time} does not follow the one before."));
        } else if batch.entries < old.entries {
            self.fault(stream, None, format!("{signer} signed the head of {time} under a superseded directory."));
        }

        let is_unbroken = old.is_unbroken && self.report.fault_count == faults;

        // A signer cannot evade a rule by naming a directory from before it.
        let entries = batch.entries.max(old.entries).max(self.covered.as_ref().map_or(0, |covered| covered.entries));
        let definition = self.definitions.get(&entries).unwrap_or(self.directory.definition()?).clone();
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
        let unfed = head.unfed.clone().map(|windows| Dead { chain: ChainId::FED, seqs: 1..=1, windows });
        self.dropped(&step, &[&dead, unfed.as_slice()].concat(), change);
        if definition.append_only.is_some() && !head.feeds.is_empty() {
            self.fault(stream, None, format!("{signer} gave it a feed at {time}, although the table is append-only."));
        }
        self.added(&step, &dead, signer, change);
        let deleted = dead.iter().filter(|_| batch.intent != Intent::Compaction).map(|dead| dead.windows.end);
        let deleted_before = deleted.max().max(old.deleted_before);
        self.heads.insert(
            stream,
            Latest { head, hash, batch: batch_hash, entries: batch.entries, is_unbroken, deleted_before },
        );
        Ok(())
    }

    /// Takes the first head after the pruned history on its owner's word.
    fn take_as_restated(&mut self, head: &Head) {
        let (stream, event) = (head.stream, self.event());
        for records in head.dead_in(&Head::empty(stream)) {
            self.open.iter_mut().for_each(|open| open.rows[1] = open.rows[1].saturating_add(2 * count(&records)));
            self.lineage.vouched = self.lineage.vouched.saturating_add(count(&records));
            let birth = Birth { first_seq: *records.seqs.start(), event, unplaced: None, is_vouched: true };
            self.lineage.births.insert((stream, records.chain, *records.seqs.end()), birth);
        }
        let (Some(covered), Some(windows)) = (&mut self.covered, head.windows()) else { return };
        covered.last = covered.last.max(Some(windows.end.plus(-1)));
        covered.windows.insert(stream, windows);
    }

    /// Lets go of the streams that a restatement has left out. Only an erasure may take rows that way.
    fn retire(&mut self, is_erasure: bool, (time, signer): (Timestamp, PublicKey)) -> Result<()> {
        let definition = self.directory.definition()?.clone();
        let mut retired: Vec<_> = self.heads.extract_if(|id, _| self.directory.ledger.keyed(*id).is_none()).collect();
        retired.sort_by_key(|(id, _)| *id);
        for (id, Latest { head, .. }) in retired {
            let Some(times) = head.windows().map(|windows| definition.window.times(&windows)) else { continue };
            if !is_erasure || definition.append_only.is_some() {
                self.fault(id, Some(times.clone()), format!("{signer} left it out of the directory at {time}."));
            }
            let records = head.spans.iter().map(Span::records).sum();
            self.report.change(Change {
                time,
                signer,
                stream: id.to_string(),
                times,
                records,
                reason: Reason::Erasure,
            });
        }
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
            let name =
                if step.batch.intent == Intent::Erasure { stream.to_string() } else { self.names.stream_name(stream) };
            let change = change(dead, name, reason);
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
    /// Set if they are older than the history that is left. Only their trees then say what they are.
    is_vouched: bool,
}

#[derive(Default)]
pub struct Lineage {
    /// By the position of their last record.
    births: BTreeMap<(StreamId, ChainId, u64), Birth>,
    /// Each row's leaf, with the event that signed it.
    pub leaves: HashSet<(Hash, u64)>,
    /// The number of records that have none.
    pub vouched: u64,
}

impl Lineage {
    /// False if the chain has been that far before.
    #[must_use]
    pub fn add(&mut self, stream: StreamId, added: &Dead, event: u64, unplaced: Option<Box<Unplaced>>) -> bool {
        let (first_seq, at) = (*added.seqs.start(), |seq| (stream, added.chain, seq));
        let is_new = self.births.range(at(first_seq)..=at(u64::MAX)).next().is_none();
        if is_new {
            self.births.insert(at(*added.seqs.end()), Birth { first_seq, event, unplaced, is_vouched: false });
        }
        is_new
    }

    /// Where `node` came from, if that batch signed `leaf`.
    pub fn birth(&self, stream: StreamId, node: &Node, leaf: Hash) -> Option<&Birth> {
        let (_, birth) = self.births.range((stream, node.chain, node.seq)..=(stream, node.chain, u64::MAX)).next()?;
        (birth.first_seq <= node.seq && (birth.is_vouched || self.leaves.contains(&(leaf, birth.event))))
            .then_some(birth)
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
        let replay = Replay::of(table, &mut Session::new(table.client()), &directory, None)?;
        Ok(Self { heads: replay.heads, lineage: replay.lineage })
    }

    pub fn deleted_before(&self, stream: StreamId) -> Option<Window> {
        self.heads.get(&stream)?.deleted_before
    }

    /// `None` unless each head of the stream names the one before, up to this one. Then no other batch,
    /// such as one that a revoked writer has dated back, can pass for the one that made a record.
    pub fn leading_to(&self, verified: &VerifiedHead) -> Option<&Lineage> {
        let latest = self.heads.get(&verified.head.stream)?;
        (latest.is_unbroken && latest.hash == verified.hash).then_some(&self.lineage)
    }
}
