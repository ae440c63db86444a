//! A batch: one transaction with records, new heads and one signature over both.
//!
//! It locks its streams first, in the order of their ids, so an honest store has no conflict to
//! report. Records go out in pieces: the store inserts one while the next is sealed.

use super::chains::Chains;
use super::doubt::Change;
use super::spool::too_many_streams;
use crate::crypto::merkle;
use crate::crypto::prf::Label;
use crate::data::extremes::Extremes;
use crate::data::moments::{Moments, Precision};
use crate::data::points::Points;
use crate::data::time::Timestamp;
use crate::error::Result;
use crate::home::seen::Sighting;
use crate::limits;
use crate::seal::chunk::{MAX_ROWS, TARGET_BYTES};
use crate::seal::cipher::{Scratch, StreamCipher};
use crate::session::Session;
use crate::table::definition::Slot;
use crate::table::directory::{Directory, Entry, OWNER, STREAMS_PER_ENTRY};
use crate::table::log::{self, SignedBatch};
use crate::table::stream::Stream;
use crate::table::{State, Table};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec;
use timecrypt_core::digest::GroupKey;
use timecrypt_core::head::SignedHead;
use timecrypt_core::ids::{ColumnId, Hash, Nonce, Scheme, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::record::{Cells, Row};
use tokio_postgres::types::Type;

const PIECE_BYTES: usize = 1 << 20;

struct Piece {
    chunks: Vec<u8>,
    digests: Vec<u8>,
    leaves: Vec<Hash>,
}

impl Default for Piece {
    fn default() -> Self {
        Self { chunks: codec::versioned(), digests: codec::versioned(), leaves: Vec::new() }
    }
}

/// The locked streams. Their tips go back to the journal exactly once, whatever becomes of the batch.
pub struct Locked {
    table: Table,
    pub streams: BTreeMap<StreamId, Chains>,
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
    pub state: State,
    /// The columns of every record, time first.
    pub columns: Vec<Slot>,
    nonce: Nonce,
    piece: Piece,
    /// The root of each piece that has been sent.
    pieces: Vec<Hash>,
    cipher: Option<(StreamId, StreamCipher)>,
    scratch: Scratch,
}

/// A batch that is signed and about to be committed.
pub struct Signed {
    pub session: Session,
    table: Table,
    directory: Arc<Directory>,
    sightings: Vec<(Option<StreamId>, Sighting)>,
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
        let streams: BTreeMap<_, _> = streams.into_iter().map(|stream| (stream.id, stream)).collect();
        let ids: Vec<StreamId> = streams.keys().copied().collect();
        let texts: Vec<String> = ids.iter().map(StreamId::to_string).collect();
        session.queue(table.call("lock_streams($1, $2::uuid[])").bind(Type::TEXT_ARRAY, texts))?;
        let heads = session.heads(table, ids.clone())?.heads;
        let (state, nonce, scratch) = (table.state(), Nonce(crate::crypto::random()?), Scratch::new()?);
        if state.directory.streams.len() + heads.iter().filter(|head| head.is_none()).count() > limits::STREAMS {
            return Err(too_many_streams());
        }

        let tips = table.client().home().journal.take(&ids);
        let chains = streams
            .into_iter()
            .zip(heads)
            .zip(tips)
            .map(|(((id, stream), head), tips)| (id, Chains::new(stream, head, tips)));
        let locked = Locked { table: table.clone(), streams: chains.collect() };
        let (table, columns) = (table.clone(), state.definition.stored());
        Ok(Self {
            locked,
            session,
            table,
            state,
            columns,
            nonce,
            piece: Piece::default(),
            pieces: Vec::new(),
            cipher: None,
            scratch,
        })
    }

    pub fn chains(&mut self, stream: StreamId) -> &mut Chains {
        self.locked.streams.get_mut(&stream).unwrap_or_else(|| unreachable!("a batch changes only what it has locked"))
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

    /// Takes rows out of `points` and seals them. With `more_follow`, it leaves those of the last
    /// record, which may fill up yet.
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
            if self.piece.chunks.len() + self.piece.digests.len() >= PIECE_BYTES {
                self.session.drain()?;
                self.queue_piece()?;
                self.session.send()?;
            }
        }
        if start > 0 {
            *points = points.slice(start..points.len());
        }
        Ok(())
    }

    fn seal(&mut self, stream: StreamId, points: &Points, rows: Range<usize>, tail: bool) -> Result<()> {
        let Self { state: State { definition, .. }, scratch, piece, .. } = self;
        let scheme = Scheme { generation: 0, schema: definition.schema };
        let cipher = match &mut self.cipher {
            Some((id, cipher)) if *id == stream => cipher,
            other => {
                &mut other.insert((stream, StreamCipher::new(self.table.keys().stream(stream, scheme.generation)))).1
            }
        };
        let window = definition.window.window(Timestamp(points.times()[rows.start]));
        let chains = self
            .locked
            .streams
            .get_mut(&stream)
            .unwrap_or_else(|| unreachable!("a batch changes only what it has locked"));
        let link = chains.next_link(window, (scheme, tail), self.nonce, definition, &cipher.keys)?;

        let [mut chunks, mut digests, mut extremes] = [(); 3].map(|()| vec![Vec::new(); definition.width().into()]);
        for (slot, series) in self.columns.iter().zip(&points.columns) {
            let (id, at, kind) = (slot.id, usize::from(slot.id.0), slot.column.kind);
            chunks[at] = cipher.seal_chunk(id, &link, series, rows.clone(), scratch)?;
            if !tail && slot.has_digests() {
                let moments = Moments::of(series, rows.clone(), Precision::Fixed);
                digests[at] = cipher.seal_digest(&GroupKey { stream, column: id, scheme }, kind, &link, &moments)?;
                extremes[at] = cipher.seal_extremes(
                    id,
                    kind,
                    &link,
                    Extremes::of(points.times(), series, rows.clone()).as_ref(),
                    scratch,
                )?;
            }
        }
        piece.leaves.push(put_row(&mut piece.chunks, Label::CHUNKS, stream, link, &chunks, &[]));
        if !tail {
            piece.leaves.push(put_row(&mut piece.digests, Label::DIGESTS, stream, link, &digests, &extremes));
        }
        Ok(())
    }

    fn queue_piece(&mut self) -> Result<()> {
        let Piece { chunks, digests, leaves } = std::mem::take(&mut self.piece);
        let call = self
            .table
            .call("put_piece($1, $2, $3, $4, $5, $6)")
            .bytes(self.nonce.0)
            .bind(Type::INT4, self.pieces.len() as i32);
        self.pieces.push(merkle::Tree::new(&leaves).root());
        self.session.queue(call.bytes(log::encode_leaves(&leaves)).bytes(chunks).bytes(digests))
    }

    /// Lists the streams that get their first head, and gives the directory with them.
    fn queue_entries(&mut self) -> Result<(Arc<Directory>, u64)> {
        let is_new = |chains: &&Chains| chains.is_changed && chains.base.is_none();
        let new: Vec<_> = self.locked.streams.values().filter(is_new).map(|chains| chains.stream.clone()).collect();
        let (mut directory, mut entries) = (self.state.directory.clone(), Vec::new());
        for streams in new.chunks(STREAMS_PER_ENTRY) {
            let entry =
                directory.sign(&Entry::Streams(streams), self.table.client().home().identity(), self.table.keys())?;
            Arc::make_mut(&mut directory).apply(&entry, self.table.keys())?;
            entries.push(entry);
        }
        if !entries.is_empty() {
            self.session.queue(self.table.append_entries(self.state.directory.len(), entries))?;
        }
        Ok((directory, new.len() as u64))
    }

    pub fn is_changed(&self) -> bool {
        self.locked.streams.values().any(|chains| chains.is_changed)
    }

    /// Signs the batch, unless it changes nothing. From here on it may take effect.
    pub fn sign(mut self) -> Result<Option<Signed>> {
        if !self.is_changed() {
            return Ok(None);
        }
        if !self.piece.leaves.is_empty() {
            self.queue_piece()?;
        }
        let (directory, new_streams) = self.queue_entries()?;
        let mut changed: Vec<_> = self.locked.streams.values_mut().filter(|chains| chains.is_changed).collect();
        changed.iter_mut().for_each(|chains| chains.advance_head(OWNER));
        let heads: Vec<_> = changed.iter().map(|chains| chains.head.encode()).collect();
        let leaves: Vec<Hash> =
            self.pieces.iter().copied().chain(heads.iter().map(|head| log::head_leaf(head))).collect();
        let tree = merkle::Tree::new(&leaves);
        let batch = SignedBatch { writer: OWNER, nonce: self.nonce, time: Timestamp::now(), root: tree.root() };
        let batch = batch.sign(&directory, self.table.client().home().identity())?;

        let mut sightings = vec![(None, Sighting::of_directory(directory.len(), directory.tip()))];
        let (mut signed_heads, mut changes) = (Vec::new(), Vec::new());
        for (index, (chains, head)) in changed.iter().zip(&heads).enumerate() {
            let signed = SignedHead { head, proof: &tree.proof(self.pieces.len() + index), batch: &batch }.encode();
            let (stream, hash, head) = (chains.head.stream, log::signed_head_hash(&signed), &chains.head);
            let record = chains.tips.iter().find(|tip| tip.nonce == self.nonce).copied();
            changes.push(Change {
                stream,
                hash,
                version: head.version(),
                counter: (OWNER, head.counter(OWNER)),
                record,
            });
            sightings.push((Some(stream), Sighting { hash, counters: head.counters.clone() }));
            signed_heads.push(signed);
        }
        let call = self.table.call("append_batch($1, $2, $3, $4, $5)").bytes(self.nonce.0).bytes(batch);
        let Self { locked, mut session, table, .. } = self;
        drop(locked);
        session.queue(call.bytes(log::encode_leaves(&leaves)).bind(Type::BYTEA_ARRAY, signed_heads))?;
        Ok(Some(Signed { session, table, directory, sightings, changes, new_streams }))
    }
}

impl Signed {
    pub fn commit(mut self) -> Result<()> {
        self.session.take().commit()?;
        self.acknowledged()
    }

    /// Once the store has acknowledged the batch, it is held to it.
    pub fn acknowledged(self) -> Result<()> {
        self.table.client().home().seen.remember(&self.directory.table, self.sightings)?;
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
