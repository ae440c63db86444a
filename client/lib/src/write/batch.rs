//! A batch: one transaction with records, new heads and one signature over both.
//!
//! It locks its streams first, in the order of their ids, so an honest store has no conflict to report.

use super::chains::Chains;
use super::feeding::Feeding;
use super::locks::Locked;
use super::pieces::Pieces;
use super::sealing::Growing;
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::home::seen::scope_of;
use crate::spool::in_doubt::Change;
use crate::spool::too_many_streams;
use crate::store::{NewBatch, NewHead};
use std::sync::Arc;
use timecrypt_core::fact::Fact;
use timecrypt_core::feed::Track;
use timecrypt_core::ids::StreamId;
use timecrypt_core::tree::Levels;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::directory::log::{self, BatchTree, Intent, SignedBatch};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::feed::slab::SeenTip;
use timecrypt_seal::limits;
use timecrypt_seal::record::cipher::Scratch;
use timecrypt_seal::record::padding::Widths;
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::alteration::Alteration;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::{SeenState, needs_upgrade};

pub fn not_authorised(stream: &Stream) -> Error {
    Error::new(ErrorKind::NotGranted, format!("this writer is not authorised for the stream {:?}", stream.to_string()))
        .with_hint(
            "A writer for some streams cannot create others. The table's owner adds them with `timecrypt writer add`.",
        )
}

/// The message if another client has listed or retired a stream since it was named.
pub const MISNAMED: &str = "the table's streams have just changed";

/// Fails unless `signer` may write `streams`, and the table has room for the new ones.
pub fn check_streams(ledger: &Ledger, signer: u32, streams: &[Arc<Stream>]) -> Result<()> {
    if let Some(stream) = streams.iter().find(|stream| !ledger.may_write(signer, stream.id, u64::MAX)) {
        return Err(not_authorised(stream));
    }
    let new = streams.iter().filter(|stream| !ledger.listed.contains_key(&stream.id));
    if ledger.listed.len() + new.count() > limits::STREAMS { Err(too_many_streams()) } else { Ok(()) }
}

pub struct Batch {
    // Dropped before the session, so that the tips are back when the store lets the next writer in.
    pub locked: Locked,
    pub session: Session,
    pub table: Table,
    /// As it is in the store.
    pub state: State,
    /// What the batch adds to the directory.
    pub amendment: Amendment,
    /// The columns of every record, time first.
    pub columns: Vec<Attribute>,
    /// Those that have digests, and the derived ones.
    pub(super) summed: Vec<Attribute>,
    pub intent: Intent,
    pub pieces: Pieces,
    pub levels: Levels,
    pub scratch: Scratch,
    pub(super) widths: Widths,
    /// The streams in the order in which they are likely to get records.
    pub(super) order: Vec<StreamId>,
    pub(super) growing: Option<Growing>,
    /// What it changes of the table, once it has listed its streams under the names from before.
    pub(super) alteration: Option<Alteration>,
    pub(super) feeding: Option<Feeding>,
}

/// A batch that is signed and about to be committed.
pub struct Signed {
    pub session: Session,
    table: Table,
    pub directory: Arc<Directory>,
    seen_states: Vec<(Option<StreamId>, SeenState)>,
    pub changes: Vec<Change>,
    pub slab: Option<(Track, SeenTip)>,
    pub new_streams: u64,
    /// The home learns of those by reading them.
    changes_owners: bool,
}

impl Batch {
    pub fn begin(table: &Table, streams: impl IntoIterator<Item = Arc<Stream>>) -> Result<Self> {
        Self::begin_in(Session::writing(table.client()), table, streams, &[])
    }

    /// Begins within a transaction that may hold batches of other tables. It is about to add digests to `extended`.
    pub fn begin_in(
        mut session: Session,
        table: &Table,
        streams: impl IntoIterator<Item = Arc<Stream>>,
        extended: &[StreamId],
    ) -> Result<Self> {
        let (streams, mut locked) = (Vec::from_iter(streams), Locked::none(table));
        locked.foresee(extended);
        locked.add(&mut session, &streams, &[])?;
        let mut batch = Self::new(session, table, locked)?;
        let directory = &batch.state.directory;
        for stream in &streams {
            if directory.is_misnamed(stream)? {
                return Err(Error::new(ErrorKind::Unavailable, MISNAMED));
            }
        }
        batch.order = streams
            .iter()
            .flat_map(|stream| [&stream.id].into_iter().chain(directory.envelopes_of(stream.id)))
            .copied()
            .collect();
        check_streams(&directory.ledger, batch.amendment.signer, &streams).map(|()| batch)
    }

    /// Begins with the directory locked, and no stream.
    pub fn begin_amending(mut session: Session, table: &Table) -> Result<Self> {
        session.store.queue_directory_lock(table.id())?;
        session.heads(table, Vec::new())?;
        Self::new(session, table, Locked::none(table))
    }

    fn new(mut session: Session, table: &Table, locked: Locked) -> Result<Self> {
        let state = table.state();
        if !state.directory.is_upgraded() {
            return Err(needs_upgrade());
        }
        // A reset gives up what has been erased since the backup.
        if !(table.client().home().is_succeeding && state.directory.lacks_erasure()) {
            state.directory.check_erasure_key()?;
        }
        let amendment = Amendment::new(state.directory.clone(), Timestamp::now())?;
        table.check_accepted()?;
        verify(state.definition.unopened.is_empty(), "This writer has not been given all declared statistics.")?;
        let mut widths = Widths::default();
        widths.join(&state.directory.ledger.widths);
        locked.streams.values().for_each(|chains| widths.join(&chains.head.widths));
        let ((scratch, order, growing), mut pieces) = (Default::default(), Pieces::new(table.id())?);
        pieces.nodes.keep_sums = session.store.is_stock()?;
        Ok(Self {
            locked,
            session,
            table: table.clone(),
            amendment,
            columns: state.definition.stored(),
            summed: state.definition.summed(),
            levels: Levels::new(state.definition.window.seconds()),
            state,
            intent: Intent::Write,
            pieces,
            scratch,
            widths,
            order,
            growing,
            alteration: None,
            feeding: None,
        })
    }

    /// Gives a new head to every stream that the amendment lists or moves to a new generation, and
    /// gives those streams. It locks the pools that new streams join, too.
    pub fn follow_amendment(&mut self) -> Result<Vec<StreamId>> {
        let (directory, stored) = (self.amendment.directory.clone(), &self.state.directory);
        let (ledger, mut streams, mut pools) = (&directory.ledger, Vec::new(), Vec::new());
        let is_renewed = |id: &&StreamId| ledger.renewed_at(**id, u64::MAX) >= Some(stored.len());
        let renewed: Vec<StreamId> =
            ledger.listed.keys().chain(ledger.derived.keys()).filter(is_renewed).copied().collect();
        let source = |id: StreamId| directory.stream(ledger.source(id)).cloned();
        for id in &renewed {
            let is_stored = |id: &&StreamId| stored.ledger.listed.contains_key(id);
            let members = ledger.members(id).iter().filter(|_| !stored.ledger.is_pool(*id));
            streams.extend(members.filter(is_stored).filter_map(|&id| source(id)));
            let related = directory.envelopes_of(*id).iter().chain([id]).filter(|id| stored.ledger.is_pool(**id));
            pools.extend(related.filter_map(|&id| Some((id, source(id)?))));
        }
        self.locked.add(&mut self.session, &streams, &pools)?;
        for (id, source) in renewed.iter().filter_map(|&id| Some((id, source(id)?))) {
            self.locked.streams.entry(id).or_insert_with(|| Chains::new(id, source, None, Vec::new())).is_changed =
                true;
        }
        Ok(renewed)
    }

    pub fn chains(&mut self, stream: StreamId) -> &mut Chains {
        self.locked.chains(stream)
    }

    /// Lists the streams that get their first head, and gives their number.
    fn list_new_streams(&mut self) -> Result<u64> {
        let ledger = &self.amendment.directory.ledger;
        let is_new = |chains: &&Chains| chains.is_changed && !ledger.listed.contains_key(&chains.stream.id);
        let new: Vec<_> = self.locked.streams.values().filter(is_new).map(|chains| chains.stream.clone()).collect();
        if new.is_empty() {
            return Ok(0);
        } else if self.widths.list() != ledger.widths {
            self.amendment.add(Fact::Widths(self.widths.list()))?;
        }
        self.amendment.list(&new)?;
        self.follow_amendment()?;
        for stream in &new {
            let written = std::mem::take(&mut self.chains(stream.id).written_before_listing);
            self.note_change(stream.id, written);
        }
        Ok(new.len() as u64)
    }

    /// Has each pool's head count the heads of its streams, so that its sealer cannot be shown an old one of those.
    fn count_in_pools(&mut self) {
        let (directory, stored) = (self.amendment.directory.clone(), self.state.directory.clone());
        let mut counts = Vec::new();
        for (id, chains) in &self.locked.streams {
            for &pool in directory.envelopes_of(*id).iter().filter(|id| directory.ledger.is_pool(**id)) {
                let uncounted = if stored.envelopes_of(*id).contains(&pool) { 0 } else { chains.head.version() };
                counts.push((pool, uncounted + u64::from(chains.is_changed), chains.has_new_rows));
            }
        }
        for (pool, count, has_new_rows) in counts.into_iter().filter(|(_, count, _)| *count > 0) {
            let chains = self.chains(pool);
            chains.head.pooled_versions = chains.head.pooled_versions.saturating_add(count);
            (chains.is_changed, chains.has_new_rows) = (true, chains.has_new_rows || has_new_rows);
        }
    }

    pub fn is_changed(&self) -> bool {
        self.alteration.is_some()
            || self.has_slab()
            || !self.amendment.is_empty()
            || self.locked.streams.values().any(|chains| chains.is_changed)
    }

    /// Signs the batch, unless it changes nothing. From here on it may take effect.
    pub fn sign(mut self) -> Result<Option<Signed>> {
        if !self.is_changed() {
            return Ok(None);
        }
        self.absorb_rest()?;
        self.finish_trees()?;
        self.pieces.finish(&mut self.session.store)?;
        let new_streams = self.list_new_streams()?;
        self.count_in_pools();
        if let Some(alteration) = &self.alteration {
            self.amendment.define(&self.state.definition.altered(alteration)?)?;
        }
        self.fence_if_due()?;
        let new_slab = self.finish_feeding()?;
        self.table.queue_amendment(&mut self.amendment, &mut self.session)?;
        let (directory, writer) = (self.amendment.directory.clone(), self.amendment.signer);
        let mut changed: Vec<_> = self.locked.streams.values_mut().filter(|chains| chains.is_changed).collect();
        let (time, nonce, widths) = (self.amendment.time, self.pieces.nonce, self.widths.list());
        changed.iter_mut().for_each(|chains| chains.advance_head(&directory.ledger, (writer, time), &widths));
        for chains in changed.iter().filter(|chains| chains.head.stream == chains.stream.id) {
            // What an upgrade gives up was lost already, and an audit says so.
            chains
                .base
                .iter()
                .filter(|base| !base.is_first_format)
                .try_for_each(|base| self.state.definition.check_thawed(&base.head, &chains.head, time))?;
        }
        let heads: Vec<_> = changed.iter().map(|chains| chains.head.encode()).collect();
        let tree = BatchTree::new(&self.pieces.logged, &heads);
        let batch =
            SignedBatch { entries: directory.len(), writer, nonce, time, root: tree.root(), intent: self.intent };
        let batch = batch.sign(&directory)?;
        let batch_hash = log::signed_batch_hash(&batch);

        let mut seen_states = vec![(None, SeenState::of_directory(directory.len(), directory.tip()))];
        let (mut signed_heads, mut changes) = (Vec::new(), Vec::new());
        for (index, (chains, head)) in changed.iter().zip(&heads).enumerate() {
            let signed = tree.signed_head(index, head, &batch);
            let (stream, hash, head) = (chains.head.stream, log::signed_head_hash(&signed), &chains.head);
            let record = chains.tips.iter().find(|tip| tip.nonce == nonce).copied();
            changes.push(Change {
                stream,
                batch: batch_hash,
                version: head.version(),
                counter: (writer, head.counter(writer)),
                record,
            });
            seen_states.push((Some(stream), SeenState::of_head(head, [hash, batch_hash], directory.len())));
            signed_heads.push(NewHead { head: head.clone(), signed, dead: chains.dead() });
        }
        let changes_owners = directory.owners != self.state.directory.owners;
        let Self { locked, mut session, table, .. } = self;
        drop(locked);
        if !signed_heads.is_empty() {
            let batch = NewBatch { signed: batch, leaves: log::encode_leaves(&tree.leaves), heads: signed_heads };
            session.store.queue_batch(table.id(), nonce, batch)?;
        }
        let slab = new_slab.as_ref().map(|slab| (slab.track, slab.seen()));
        new_slab.into_iter().try_for_each(|slab| session.store.queue_slab(table.id(), slab))?;
        Ok(Some(Signed { session, table, directory, seen_states, changes, slab, new_streams, changes_owners }))
    }

    /// Signs and commits. Only for a batch that can safely be made again after any failure.
    pub fn commit(self) -> Result<()> {
        self.sign()?.map_or(Ok(()), Signed::commit)
    }
}

impl Signed {
    pub fn commit(mut self) -> Result<()> {
        self.session.take().commit()?;
        self.acknowledged()
    }

    /// Once the store has acknowledged the batch, it is held to it.
    pub fn acknowledged(self) -> Result<()> {
        let client = self.table.client();
        let scope = scope_of(&self.directory.table, self.directory.ledger.reset, "");
        // A full disk must not make a committed batch look failed. The next read remembers it, or fails.
        let _ = client.home().seen.remember(&scope, self.seen_states);
        let _ = client.home().seen.remember_tips(&scope, Vec::from_iter(self.slab));
        self.table.advance(&self.directory)?;
        if self.changes_owners { self.table.refresh() } else { Ok(()) }
    }
}
