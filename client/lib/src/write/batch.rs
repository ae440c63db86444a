//! A batch: one transaction with records, new heads and one signature over both.
//!
//! It locks its streams first, in the order of their ids, so an honest store has no conflict to
//! report. Records go out in pieces: the store inserts one while the next is sealed.

use super::chains::Chains;
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::home::seen::scope_of;
use crate::spool::in_doubt::Change;
use crate::spool::too_many_streams;
use crate::store::{NewBatch, NewPiece};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec::Format;
use timecrypt_core::digest::GroupKey;
use timecrypt_core::ids::{ColumnId, Hash, Nonce, Scheme, StreamId, Window};
use timecrypt_core::link::Link;
use timecrypt_core::record::{Cells, Row};
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::tally::Tally;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::log::{self, BatchTree, Intent, SignedBatch};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::record::chunk::{MAX_ROWS, TARGET_BYTES};
use timecrypt_seal::record::cipher::{Scratch, StreamCipher};
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::SeenState;

const PIECE_BYTES: usize = 1 << 20;
/// The first pieces are small, so that the store has work before a batch of middling size is sealed.
const FIRST_PIECES: usize = 8;
const FIRST_PIECE_BYTES: usize = 64 << 10;

struct Piece {
    chunks: Vec<u8>,
    digests: Vec<u8>,
    leaves: Vec<Hash>,
}

impl Default for Piece {
    fn default() -> Self {
        Self { chunks: Format::PIECE.begin(), digests: Format::PIECE.begin(), leaves: Vec::new() }
    }
}

/// The locked streams. Their tips go back to the journal exactly once, whatever becomes of the batch.
pub struct Locked {
    table: Table,
    pub streams: BTreeMap<StreamId, Chains>,
}

pub fn not_authorised(stream: &Stream) -> Error {
    Error::new(ErrorKind::NotGranted, format!("this writer is not authorised for the stream {:?}", stream.to_string()))
        .with_hint(
            "A writer for some streams cannot create others. The table's owner adds them with `timecrypt writer add`.",
        )
}

impl Locked {
    fn chains(&mut self, stream: StreamId) -> &mut Chains {
        self.streams.get_mut(&stream).unwrap_or_else(|| unreachable!("a batch changes only what it has locked"))
    }

    /// A stream's lock is also that of its envelopes.
    fn new(table: &Table, session: &mut Session, streams: &[Arc<Stream>]) -> Result<Self> {
        let sources: BTreeMap<_, _> = streams.iter().map(|stream| (stream.id, stream)).collect();
        session.store.queue_stream_locks(table.id(), &Vec::from_iter(sources.keys().copied()))?;
        let with_envelopes = || {
            let (directory, mut all) = (table.state().directory, sources.clone());
            for stream in streams {
                let listed = directory.ledger.listed.get(&stream.id);
                all.extend(listed.iter().flat_map(|listed| &listed.envelopes).map(|id| (*id, stream)));
            }
            all
        };
        let mut all = with_envelopes();
        let mut heads = session.heads(table, all.keys().copied().collect())?.heads;
        if with_envelopes().len() > all.len() {
            all = with_envelopes();
            heads = session.heads(table, all.keys().copied().collect())?.heads;
        }
        let tips = table.client().home().journal.take(&all.keys().copied().collect::<Vec<_>>());
        let chains = all.into_iter().zip(heads).zip(tips);
        let chains = chains.map(|(((id, stream), head), tips)| (id, Chains::new(id, stream.clone(), head, tips)));
        Ok(Self { table: table.clone(), streams: chains.collect() })
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let tips = self.streams.iter_mut().map(|(id, chains)| (*id, std::mem::take(&mut chains.tips)));
        // A tip that is not noted is lost, which costs a new chain and nothing else.
        let _ = self.table.client().home().journal.note(tips.filter(|(_, tips)| !tips.is_empty()));
    }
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
    summed: Vec<Attribute>,
    pub intent: Intent,
    nonce: Nonce,
    piece: Piece,
    /// The leaf of each piece that has been sent.
    pieces: Vec<Hash>,
    cipher: Option<((StreamId, u32), StreamCipher)>,
    scratch: Scratch,
}

/// A batch that is signed and about to be committed.
pub struct Signed {
    pub session: Session,
    table: Table,
    directory: Arc<Directory>,
    seen_states: Vec<(Option<StreamId>, SeenState)>,
    pub changes: Vec<Change>,
    pub new_streams: u64,
}

impl Batch {
    pub fn begin(table: &Table, streams: impl IntoIterator<Item = Arc<Stream>>) -> Result<Self> {
        Self::begin_in(Session::writing(table.client()), table, streams)
    }

    /// Begins within a transaction that may hold batches of other tables.
    pub fn begin_in(
        mut session: Session,
        table: &Table,
        streams: impl IntoIterator<Item = Arc<Stream>>,
    ) -> Result<Self> {
        let streams: Vec<_> = streams.into_iter().collect();
        let locked = Locked::new(table, &mut session, &streams)?;
        let batch = Self::new(session, table, locked)?;
        let (ledger, signer) = (&batch.state.directory.ledger, batch.amendment.signer);
        if let Some(stream) = streams.iter().find(|stream| !ledger.may_write(signer, stream.id, u64::MAX)) {
            return Err(not_authorised(stream));
        }
        let new = streams.iter().filter(|stream| !ledger.listed.contains_key(&stream.id));
        if ledger.listed.len() + new.count() > limits::STREAMS { Err(too_many_streams()) } else { Ok(batch) }
    }

    /// Begins with the directory locked, and no stream.
    pub fn begin_amending(table: &Table) -> Result<Self> {
        let mut session = Session::writing(table.client());
        session.store.queue_directory_lock(table.id())?;
        session.heads(table, Vec::new())?;
        Self::new(session, table, Locked { table: table.clone(), streams: BTreeMap::new() })
    }

    fn new(session: Session, table: &Table, locked: Locked) -> Result<Self> {
        let state = table.state();
        let amendment = Amendment::new(state.directory.clone(), Timestamp::now())?;
        table.check_accepted()?;
        Ok(Self {
            locked,
            session,
            table: table.clone(),
            amendment,
            columns: state.definition.stored(),
            summed: state.definition.summed(),
            state,
            intent: Intent::Write,
            nonce: Nonce(timecrypt_seal::crypto::random()?),
            piece: Piece::default(),
            pieces: Vec::new(),
            cipher: None,
            scratch: Scratch::default(),
        })
    }

    /// Gives a new head to every stream that the amendment lists or moves to a new generation, and
    /// gives those streams.
    pub fn follow_amendment(&mut self) -> Result<Vec<StreamId>> {
        let (directory, base) = (self.amendment.directory.clone(), self.state.directory.len());
        let ledger = &directory.ledger;
        let is_renewed = |id: &&StreamId| ledger.renewed_at(**id, u64::MAX) >= Some(base);
        let renewed: Vec<StreamId> =
            ledger.listed.keys().chain(ledger.derived.keys()).filter(is_renewed).copied().collect();
        let source = |id: StreamId| directory.stream(ledger.source(id)).cloned();
        let is_stored = |stream: &Arc<Stream>| self.state.directory.ledger.listed.contains_key(&stream.id);
        let unlocked = renewed.iter().filter_map(|&id| source(id)).filter(is_stored);
        let unlocked: Vec<_> = unlocked.filter(|stream| !self.locked.streams.contains_key(&stream.id)).collect();
        if !unlocked.is_empty() {
            self.locked.streams.append(&mut Locked::new(&self.table, &mut self.session, &unlocked)?.streams);
        }
        for (id, source) in renewed.iter().filter_map(|&id| Some((id, source(id)?))) {
            self.locked.streams.entry(id).or_insert_with(|| Chains::new(id, source, None, Vec::new())).is_changed =
                true;
        }
        Ok(renewed)
    }

    pub fn chains(&mut self, stream: StreamId) -> &mut Chains {
        self.locked.chains(stream)
    }

    /// Seals all that `next` gives: points with [`Self::columns`], in time order throughout.
    pub fn append_all(
        &mut self,
        stream: StreamId,
        tail: bool,
        mut next: impl FnMut(&mut Self) -> Result<Option<Points>>,
    ) -> Result<()> {
        let mut waiting = Points::new([]);
        while let Some(points) = next(self)? {
            waiting.append(points);
            self.append(stream, &mut waiting, tail, true)?;
        }
        self.append(stream, &mut waiting, tail, false)
    }

    /// Seals rows of `points`. With `more_follow`, it leaves in `points` those of the last record,
    /// which may fill up yet.
    fn append(&mut self, stream: StreamId, points: &mut Points, tail: bool, more_follow: bool) -> Result<()> {
        let (window, mut start) = (self.state.definition.window, 0);
        while start < points.len() {
            let next_window = window.start(window.window(Timestamp(points.times()[start])).plus(1));
            let in_window = points.times()[start..].partition_point(|&time| time < next_window.0);
            let end = start + points.fitting(start, in_window.min(MAX_ROWS), TARGET_BYTES);
            if more_follow && end == points.len() {
                break;
            }
            self.seal(stream, points, start..end, tail)?;
            start = end;
            self.send_full_piece()?;
        }
        if start > 0 && more_follow {
            *points = points.slice(start..points.len());
        }
        Ok(())
    }

    fn send_full_piece(&mut self) -> Result<()> {
        let full = if self.pieces.len() < FIRST_PIECES { FIRST_PIECE_BYTES } else { PIECE_BYTES };
        if self.piece.chunks.len() + self.piece.digests.len() < full {
            return Ok(());
        }
        self.session.store.drain()?;
        self.queue_piece()?;
        self.session.store.send()
    }

    /// Puts a new record on one of a stream's chains, and sets [`Self::cipher`] for it.
    fn next_record(
        &mut self,
        stream: StreamId,
        window: Window,
        tail: bool,
        downsampled_width: u32,
    ) -> Result<(Link, Scheme)> {
        let (directory, definition) = (&self.amendment.directory, &self.state.definition);
        let scheme = Scheme { generation: directory.ledger.generation_of(stream), schema: definition.schema };
        let cipher = match &mut self.cipher {
            Some((id, cipher)) if *id == (stream, downsampled_width) => cipher,
            other => {
                &mut other
                    .insert((
                        (stream, downsampled_width),
                        StreamCipher::new(directory.stream_keys(stream, scheme.generation)?)
                            .downsampled(downsampled_width),
                    ))
                    .1
            }
        };
        let link = self.locked.chains(stream).next_link(
            window,
            (scheme, tail, downsampled_width),
            self.nonce,
            definition,
            &cipher.keys,
        )?;
        Ok((link, scheme))
    }

    /// Seals a record that has digests and extremes, and no chunks.
    pub fn append_tallies(
        &mut self,
        stream: StreamId,
        window: Window,
        downsampled_width: u32,
        tallies: &[Tally],
    ) -> Result<()> {
        let (link, scheme) = self.next_record(stream, window, false, downsampled_width)?;
        self.seal_tallies(stream, link, scheme, tallies)?;
        self.send_full_piece()
    }

    /// `tallies` are those of the columns that have digests.
    fn seal_tallies(&mut self, stream: StreamId, link: Link, scheme: Scheme, tallies: &[Tally]) -> Result<()> {
        let Some((_, cipher)) = &mut self.cipher else { unreachable!("a record has a cipher") };
        let [mut digests, mut extremes] = [(); 2].map(|()| vec![Vec::new(); self.state.definition.width().into()]);
        for (attribute, tally) in self.summed.iter().zip(tallies) {
            let (id, at, kind) = (attribute.id, usize::from(attribute.id.0), attribute.column.kind);
            digests[at] =
                cipher.seal_digest(&GroupKey { stream, column: id, scheme }, attribute, &link, &tally.moments)?;
            if attribute.is_like_field() {
                extremes[at] = cipher.seal_extremes(id, kind, &link, tally.extremes.as_ref(), &mut self.scratch)?;
            }
        }
        self.piece.leaves.push(put_row(&mut self.piece.digests, Label::DIGESTS, stream, link, &digests, &extremes));
        Ok(())
    }

    fn seal(&mut self, stream: StreamId, points: &Points, rows: Range<usize>, tail: bool) -> Result<()> {
        let window = self.state.definition.window.window(Timestamp(points.times()[rows.start]));
        let (link, scheme) = self.next_record(stream, window, tail, 0)?;
        let Self { state: State { definition, .. }, scratch, piece, cipher: Some((_, cipher)), .. } = self else {
            unreachable!("a record has a cipher")
        };
        let mut chunks = vec![Vec::new(); definition.width().into()];
        for (attribute, series) in self.columns.iter().zip(&points.columns) {
            chunks[usize::from(attribute.id.0)] =
                cipher.seal_chunk(attribute.id, &link, (series, rows.clone()), definition.chunk_bytes, scratch)?;
        }
        piece.leaves.push(put_row(&mut piece.chunks, Label::CHUNKS, stream, link, &chunks, &[]));
        if tail {
            return Ok(());
        }
        let tally =
            |attribute: &Attribute| attribute.tally((&self.columns, points), rows.clone(), Precision::Fixed, [true; 2]);
        self.seal_tallies(stream, link, scheme, &self.summed.iter().map(tally).collect::<Vec<_>>())
    }

    fn queue_piece(&mut self) -> Result<()> {
        let Piece { chunks, digests, leaves } = std::mem::take(&mut self.piece);
        let piece = NewPiece { number: self.pieces.len(), leaves: log::encode_leaves(&leaves), chunks, digests };
        self.pieces.push(log::piece_leaf(&leaves));
        self.session.store.queue_piece(self.table.id(), self.nonce, piece)
    }

    /// Lists the streams that get their first head, and gives their number.
    fn list_new_streams(&mut self) -> Result<u64> {
        let ledger = &self.amendment.directory.ledger;
        let is_new = |chains: &&Chains| chains.is_changed && !ledger.listed.contains_key(&chains.stream.id);
        let new: Vec<_> = self.locked.streams.values().filter(is_new).map(|chains| chains.stream.clone()).collect();
        if !new.is_empty() {
            self.amendment.list(&new)?;
            self.follow_amendment()?;
        }
        Ok(new.len() as u64)
    }

    pub fn is_changed(&self) -> bool {
        !self.amendment.is_empty() || self.locked.streams.values().any(|chains| chains.is_changed)
    }

    /// Signs the batch, unless it changes nothing. From here on it may take effect.
    pub fn sign(mut self) -> Result<Option<Signed>> {
        if !self.is_changed() {
            return Ok(None);
        }
        if !self.piece.leaves.is_empty() {
            self.queue_piece()?;
        }
        let new_streams = self.list_new_streams()?;
        self.table.queue_amendment(&mut self.amendment, &mut self.session)?;
        let (directory, writer) = (self.amendment.directory.clone(), self.amendment.signer);
        let mut changed: Vec<_> = self.locked.streams.values_mut().filter(|chains| chains.is_changed).collect();
        changed.iter_mut().for_each(|chains| chains.advance_head(writer));
        let time = self.amendment.time;
        for chains in changed.iter().filter(|chains| chains.head.stream == chains.stream.id) {
            chains
                .base
                .iter()
                .try_for_each(|base| self.state.definition.check_thawed(&base.head, &chains.head, time))?;
        }
        let drops = |chains: &&mut Chains| chains.base.iter().any(|base| !base.head.dead_in(&chains.head).is_empty());
        let may_drop = changed.iter().any(drops);
        let heads: Vec<_> = changed.iter().map(|chains| chains.head.encode()).collect();
        let tree = BatchTree::new(&self.pieces, &heads);
        let batch = SignedBatch {
            entries: directory.len(),
            writer,
            nonce: self.nonce,
            time: self.amendment.time,
            root: tree.root(),
            intent: self.intent,
        };
        let batch = batch.sign(&directory, self.table.client().home().identity())?;
        let batch_hash = log::signed_batch_hash(&batch);

        let mut seen_states = vec![(None, SeenState::of_directory(directory.len(), directory.tip()))];
        let (mut signed_heads, mut changes) = (Vec::new(), Vec::new());
        for (index, (chains, head)) in changed.iter().zip(&heads).enumerate() {
            let signed = tree.signed_head(index, head, &batch);
            let (stream, hash, head) = (chains.head.stream, log::signed_head_hash(&signed), &chains.head);
            let record = chains.tips.iter().find(|tip| tip.nonce == self.nonce).copied();
            changes.push(Change {
                stream,
                batch: batch_hash,
                version: head.version(),
                counter: (writer, head.counter(writer)),
                record,
            });
            seen_states.push((Some(stream), SeenState::of_head(head, hash, batch_hash)));
            signed_heads.push(signed);
        }
        let Self { locked, mut session, table, nonce, .. } = self;
        drop(locked);
        if !signed_heads.is_empty() {
            let batch =
                NewBatch { signed: batch, leaves: log::encode_leaves(&tree.leaves), heads: signed_heads, may_drop };
            session.store.queue_batch(table.id(), nonce, batch)?;
        }
        Ok(Some(Signed { session, table, directory, seen_states, changes, new_streams }))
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
        self.table.advance(&self.directory)
    }
}

/// Appends a row to a piece, and gives its leaf in the log.
fn put_row(
    piece: &mut Vec<u8>,
    label: Label,
    stream: StreamId,
    link: Link,
    cells: &[Vec<u8>],
    extremes: &[Vec<u8>],
) -> Hash {
    let [cells, extremes]: [Cells<'_>; 2] = [cells, extremes].map(|cells| cells.iter().map(Vec::as_slice).collect());
    let row = Row { stream, link, cells, extremes };
    row.write(piece);
    let numbered = [&row.cells, &row.extremes]
        .into_iter()
        .flat_map(|cells| (0..=u16::MAX).map(ColumnId).zip(cells.iter().copied()));
    log::record_leaf(label, stream, &link, numbered)
}
