//! Puts a small write into a slab of its writer's feed.
//!
//! The first time, a batch subscribes the streams' heads to that feed. From then on the write is one statement,
//! which takes no lock of a stream and reads nothing, unless it must compare its rows with the stored ones.

use super::batch::Batch;
use crate::handle::feeds::Needed;
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::home::tracks::Turn;
use crate::spool::spill::SpoolReader;
use crate::spool::{Mark, Spool};
use std::sync::Arc;
use timecrypt_core::fact::Fact;
use timecrypt_core::feed::{Progress, Track};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::Result;
use timecrypt_seal::feed::parcel;
use timecrypt_seal::feed::slab::{self, NewSlab, Packer, SeenTip};
use timecrypt_seal::feed::tracks::Tracks;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Column, Definition};

/// Readers hold a feed's rows in memory, so a spool whose rows take more than this on average goes to tails.
const ROW_BYTES: u64 = 4096;

/// A parcel would show how many rows it has, and an audit must find an append-only table's rows in its history.
pub(super) fn takes_feeds(definition: &Definition) -> bool {
    definition.chunk_bytes.is_none() && definition.append_only.is_none()
}

/// Whether a spool only adds a few rows to each of its streams.
pub(super) fn is_small(spool: &Spool) -> bool {
    let only_adds = !spool.has_removals() && spool.taken(Mark::END).is_none() && spool.deferred.alteration.is_none();
    only_adds
        && spool.rows() <= slab::MOST_ROWS
        && spool.unspilt_bytes().is_some_and(|bytes| bytes as u64 <= ROW_BYTES * spool.rows())
        && spool.occupied().all(|(stream, _)| spool.rows_of(stream) < parcel::ROWS as u64)
}

pub(super) fn all_of(mut reader: SpoolReader) -> Result<Points> {
    let mut points = Points::new([]);
    while let Some(more) = reader.next()? {
        points.append(more);
    }
    Ok(points)
}

/// The slab of a batch.
pub(super) struct Feeding {
    track: Track,
    /// The tips of its writer's feed.
    tracks: Tracks,
    packer: Packer,
    /// Whether to send it even if it is empty, so that an earlier try cannot take its place.
    pub is_due: bool,
    /// Whether all rows of the write fit.
    pub takes_rows: bool,
}

impl Table {
    /// The slab for all rows of a small spool, if the home knows enough to sign one without asking the store.
    /// Also gives the scope to remember it under, and the number of its rows. The streams were `named` under a definition.
    pub(super) fn pack(
        &self,
        (spool, streams, named): (&Spool, &[Arc<Stream>], &Arc<Definition>),
        turn: &Turn,
    ) -> Result<Option<((NewSlab, Hash), u64)>> {
        let State { directory, definition } = self.state();
        let is_known =
            |column: &Column| definition.attribute(&column.name).is_ok_and(|known| known.expect(column).is_ok());
        if !Arc::ptr_eq(named, &definition) || !definition.keys.is_empty() || !spool.used_columns().iter().all(is_known)
        {
            return Ok(None);
        }
        let Some((memory, scope)) = self.recall_if_current(&directory)? else { return Ok(None) };
        let (now, ledger, columns) = (Timestamp::now(), &directory.ledger, definition.stored());
        let (track, mut rows) = (Track { writer: directory.signer(now)?, index: turn.index }, 0);
        let mut packer = Packer::new(columns.clone())?;
        let mut ids = streams.iter().map(|stream| stream.id);
        let is_packed = spool.each_stream(&columns, |points| {
            let Some(id) = ids.next() else { return Ok(false) };
            // A restatement ends all subscriptions.
            let head = memory.get(&scope, Some(id)).filter(|head| head.subscribes(track.writer, ledger.base()));
            let is_plain = ledger.listed.get(&id).is_some_and(|listed| listed.envelopes.is_empty());
            let Some(head) = head.filter(|_| is_plain) else { return Ok(false) };
            rows += points.len() as u64;
            packer.add(&directory, (id, head.version()), points).map(|()| true)
        })?;
        let (mut known, mut before) = (Progress::default(), SeenTip::default());
        for (of, seen) in memory.tips(&scope).filter(|(of, _)| of.writer == track.writer) {
            known.raise(of.index, seen.tip.number);
            before = if of == track { seen } else { before };
        }
        (is_packed && rows > 0)
            .then(|| Ok(((packer.sign((&directory, now), (track, before), &known)?, scope), rows)))
            .transpose()
    }

    /// Has `amendment` end every feed where it is now. The session has locked them all.
    pub(super) fn fence(&self, session: &mut Session, amendment: &mut Amendment) -> Result<Tracks> {
        let needed: Needed = self.state().directory.ledger.writers().into_iter().map(|writer| (writer, None)).collect();
        let (tracks, writers) =
            (session.read_tracks(self, amendment.base, &needed)?, amendment.directory.ledger.writers());
        let kept = tracks.iter().map(|(track, _)| track).filter(|track| writers.binary_search(&track.writer).is_ok());
        let tips: Vec<_> = kept.map(|track| (track, tracks.tip(track))).collect();
        if !tips.is_empty() {
            amendment.add(Fact::Fence(tips))?;
        }
        Ok(tracks)
    }
}

impl Batch {
    fn own_tips(&mut self) -> Result<Tracks> {
        self.session.read_tracks(&self.table, self.state.directory.len(), &[(self.amendment.signer, None)].into())
    }

    /// Lets small writes go to `track`, which was locked before the streams were.
    pub(super) fn begin_feeding(&mut self, track: Track) -> Result<()> {
        if track.writer == self.amendment.signer && takes_feeds(&self.state.definition) {
            let (tracks, packer) = (self.own_tips()?, Packer::new(self.columns.clone())?);
            self.feeding = Some(Feeding { track, tracks, packer, is_due: false, takes_rows: false });
        }
        Ok(())
    }

    /// A new stream needs a head anyway, and may never get another row. Envelopes go by the heads of their streams.
    pub(super) fn can_feed(&mut self, stream: StreamId) -> bool {
        self.feeding.as_ref().is_some_and(|feeding| feeding.takes_rows)
            && self.chains(stream).base.is_some()
            && self.state.directory.envelopes_of(stream).is_empty()
    }

    /// Adds all of a stream's new rows to the slab, if [`Self::can_feed`] holds.
    pub(super) fn feed(&mut self, stream: StreamId, points: &Points) -> Result<()> {
        let Some(Feeding { track, tracks, packer, .. }) = self.feeding.as_mut().filter(|_| !points.is_empty()) else {
            return Ok(());
        };
        let chains = self.locked.chains(stream);
        if let Err(at) = chains.head.feeds.binary_search_by_key(&track.writer, |feed| feed.writer) {
            chains.head.feeds.insert(at, tracks.subscription(track.writer));
            (chains.is_changed, chains.has_new_rows) = (true, true);
        }
        packer.add(&self.state.directory, (stream, chains.head.version()), points)
    }

    pub(super) fn has_slab(&self) -> bool {
        self.feeding.as_ref().is_some_and(|feeding| feeding.is_due || !feeding.packer.is_empty())
    }

    /// Whether the amendment gives envelopes to a stream whose stored head has subscriptions.
    pub(super) fn gains_envelopes(&self, base: Option<&VerifiedHead>) -> bool {
        base.map(|base| &base.head).filter(|head| !self.amendment.is_empty() && !head.feeds.is_empty()).is_some_and(
            |head| {
                let listed = self.amendment.directory.ledger.listed.get(&head.stream);
                listed.is_some_and(|of| of.envelopes != self.state.directory.envelopes_of(head.stream))
            },
        )
    }

    /// Puts up a fence, if the amendment takes keys from anyone or gives stored streams envelopes.
    pub(super) fn fence_if_due(&mut self) -> Result<()> {
        let (stored, ledger) = (&self.state.directory, &self.amendment.directory.ledger);
        let has_ended = ledger.fence(u64::MAX).is_some_and(|fence| fence.position >= stored.len());
        if has_ended || self.locked.streams.values().any(|chains| self.gains_envelopes(chains.base.as_deref())) {
            let tracks = self.table.fence(&mut self.session, &mut self.amendment)?;
            let ledger = &self.amendment.directory.ledger;
            // A restatement absorbs every feed.
            if ledger.base() >= self.state.directory.len() && tracks.iter().next().is_some() {
                let is_kept =
                    |track: &Track| ledger.fence(u64::MAX).is_some_and(|fence| fence.tips.contains_key(track));
                let absorbed =
                    tracks.iter().map(|(track, _)| (track, is_kept(&track).then(|| tracks.tip(track).number)));
                self.session.store.queue_slab_deletion(self.table.id(), &Vec::from_iter(absorbed))?;
            }
        }
        Ok(())
    }

    /// Signs the slab. A new head also says how far its signer's feed has come, since it vouches for that writer's rows.
    pub(super) fn finish_feeding(&mut self) -> Result<Option<NewSlab>> {
        let (writer, has_slab) = (self.amendment.signer, self.has_slab());
        let is_subscribed = |chains: &super::chains::Chains| chains.is_changed && chains.head.feed(writer).is_some();
        let (mut reached, mut slab) = (Progress::default(), None);
        if let Some(Feeding { track, tracks, packer, .. }) = self.feeding.take() {
            reached = tracks.progress(writer);
            if has_slab {
                let (directory, tip) = (&*self.state.directory, tracks.tip(track));
                let (memory, scope) = (self.session.memory()?, self.session.scope(directory));
                let own = memory.tips(&scope).find(|(of, seen)| *of == track && seen.tip == tip);
                let before = own.map_or(SeenTip { tip, ..SeenTip::default() }, |(_, seen)| seen);
                let signed = packer.sign((directory, self.amendment.time), (track, before), &reached)?;
                reached.raise(track.index, slab.insert(signed).tip.number);
            }
        } else if self.locked.streams.values().any(is_subscribed) {
            reached = self.own_tips()?.progress(writer);
        }
        let heads = self
            .locked
            .streams
            .values_mut()
            .filter(|chains| chains.is_changed)
            .flat_map(|chains| &mut chains.head.feeds);
        heads.filter(|feed| feed.writer == writer).for_each(|feed| feed.reached.extend(reached.iter()));
        Ok(slab)
    }
}
