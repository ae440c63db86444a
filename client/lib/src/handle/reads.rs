//! A whole read: a verified reply, what the cache has in place of parts of it, and the rows of feeds.

use super::Table;
use super::cache::{self, Kept, Opened};
use super::feeds::{Subscriber, vouch};
use super::session::Session;
use std::sync::Arc;
use timecrypt_core::head::Head;
use timecrypt_core::ids::StreamId;
use timecrypt_core::link::Node;
use timecrypt_core::request::Request;
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::Result;
use timecrypt_seal::feed::{self, slab::Slab};
use timecrypt_seal::sync::lock;
use timecrypt_seal::verify::Outcome;
use timecrypt_seal::verify::opener::{Event, Record, Wanted};

type Sink<'s> = &'s mut dyn FnMut(usize, Event<'_>) -> Result<()>;

/// An entry of the cache, which of its streams have the heads that they had, and the bytes that it may grow by.
type Keeping<'a> = (&'a mut Kept, &'a [bool], usize);

/// The heads that have subscriptions, and their indices.
fn subscribed(heads: &[Option<Arc<VerifiedHead>>]) -> (Vec<usize>, Vec<&Head>) {
    let heads = heads.iter().enumerate().filter_map(|(at, verified)| Some((at, &verified.as_ref()?.head)));
    heads.filter(|(_, head)| !head.feeds.is_empty()).unzip()
}

impl Session {
    /// `sink` gets each event with its stream's index in the request. The rows that feeds have of a stream come
    /// after its other events, as one record for each window.
    pub fn read(
        &mut self,
        table: &Table,
        wanted: &Wanted,
        mut sink: impl FnMut(usize, Event<'_>) -> Result<()>,
    ) -> Result<Outcome> {
        self.read_whole(table, (wanted, false), &mut sink)
    }

    /// Like [`Self::read`], for a request that is likely to come again.
    pub fn read_cached(
        &mut self,
        table: &Table,
        wanted: &Wanted,
        mut sink: impl FnMut(usize, Event<'_>) -> Result<()>,
    ) -> Result<Outcome> {
        self.read_whole(table, (wanted, true), &mut sink)
    }

    /// The heads of `streams`, which are in order. Brings the directory up to date as well.
    pub fn heads(&mut self, table: &Table, streams: Vec<StreamId>) -> Result<Outcome> {
        let mut wanted = Wanted::sealed(Request::heads(streams));
        wanted.takes_first_format = self.takes_first_format;
        self.read_whole(table, (&wanted, !wanted.request.streams.is_empty()), &mut |_, _| Ok(()))
    }

    /// Like [`Self::heads`], with the windows of their feeds.
    pub fn survey(&mut self, table: &Table, streams: Vec<StreamId>) -> Result<Outcome> {
        self.in_one_state(table, |session| {
            session.foresee_feeds(table)?;
            let mut outcome = session.heads(table, streams)?;
            if session.source.is_none() {
                outcome.fed = session.fed_windows(table, session.directory_length, &subscribed(&outcome.heads).1)?;
            }
            outcome.counts += std::mem::take(&mut session.counted);
            Ok(outcome)
        })
    }

    /// Up to when the writers of `streams` vouch for them, by their heads and their slabs from `since` on.
    pub fn as_of(&mut self, table: &Table, streams: Vec<StreamId>, since: Timestamp) -> Result<Option<Timestamp>> {
        let Outcome { heads, counts, .. } = self.heads(table, streams)?;
        if counts.as_of.is_none_or(|as_of| as_of >= since) || self.source.is_some() {
            return Ok(counts.as_of);
        }
        let ((places, subscribed), mut vouched) = (subscribed(&heads), vec![Default::default(); heads.len()]);
        let subscribers: Vec<_> = subscribed.into_iter().map(|head| Subscriber { head, read: &[] }).collect();
        self.each_fed(
            (table, self.directory_length),
            &subscribers,
            |slab| slab.time >= since,
            |at, parcels| {
                vouch(&mut vouched[places[at]], parcels);
                Ok(())
            },
        )?;
        let directory = table.state().directory;
        Ok(heads.iter().zip(&vouched).filter_map(|(of, fed)| Some(of.as_ref()?.as_of_fed(fed, &directory))).min())
    }

    /// Heads and feeds take a statement each, and must be of one moment.
    fn in_one_state<T>(&mut self, table: &Table, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.in_transaction() || self.source.is_some() || table.client().is_oblivious() {
            return work(self);
        }
        self.isolate();
        let result = work(self);
        self.end_isolation();
        result.map_err(|error| error.in_table(table.name()))
    }

    fn read_whole(&mut self, table: &Table, (wanted, is_cached): (&Wanted, bool), sink: Sink<'_>) -> Result<Outcome> {
        let may_cache = is_cached && self.source.is_none() && table.is_stored();
        let capacity = if may_cache { lock(table.client().cache()).capacity } else { 0 };
        if wanted.request.plan.windows().is_empty() {
            return self.read_with(table, (wanted, capacity), sink);
        }
        self.in_one_state(table, |session| {
            session.foresee_feeds(table)?;
            session.read_with(table, (wanted, capacity), sink)
        })
    }

    fn read_with(&mut self, table: &Table, (wanted, capacity): (&Wanted, usize), sink: Sink<'_>) -> Result<Outcome> {
        if capacity == 0 {
            let mut outcome = self.exchange(table, (wanted, &[]), &mut *sink)?;
            return self.add_fed(table, (wanted, None), &mut outcome, sink).map(|()| outcome);
        }
        let key = cache::key(table.id(), table.state().directory.ledger.base(), wanted);
        let mut kept = lock(table.client().cache()).take(&key).unwrap_or_default();
        let (mut asked, mut new, mut bytes) = (wanted.clone(), Vec::new(), 0);
        asked
            .request
            .known
            .extend(kept.heads.iter().map(|head| head.as_ref().map(|head| head.stamp).unwrap_or_default()));
        new.resize_with(wanted.request.streams.len(), Opened::default);
        let mut outcome = self.exchange(table, (&asked, &kept.heads), |at, event| {
            bytes += if bytes <= capacity { new[at].add(&event) } else { 0 };
            sink(at, event)
        })?;
        if outcome.is_over_budget {
            return Ok(outcome);
        }

        let mut is_resumed = vec![false; new.len()];
        for (at, (old, opened)) in kept.heads.iter().zip(&mut kept.streams).enumerate() {
            if old.as_ref().zip(outcome.heads[at].as_ref()).is_some_and(|(old, now)| Arc::ptr_eq(old, now)) {
                replay(table, (wanted, (capacity / 4 * 3).saturating_sub(bytes)), opened, |event| sink(at, event))?;
                bytes += opened.bytes;
                (new[at], is_resumed[at]) = (std::mem::take(opened), true);
            }
        }
        let mut kept = Kept { heads: outcome.heads.clone(), streams: new, read: kept.read };
        self.add_fed(
            table,
            (wanted, capacity.checked_sub(bytes).map(|room| (&mut kept, &is_resumed[..], room))),
            &mut outcome,
            sink,
        )?;
        if bytes <= capacity {
            lock(table.client().cache()).put(key, kept);
        }
        Ok(outcome)
    }

    /// Gives `sink` the rows of the streams' feeds. `kept` has those that were read before for the streams that
    /// are resumed, and gets them all if they fit its room.
    fn add_fed(
        &mut self,
        table: &Table,
        (wanted, kept): (&Wanted, Option<Keeping<'_>>),
        outcome: &mut Outcome,
        sink: Sink<'_>,
    ) -> Result<()> {
        let (request, length) = (&wanted.request, self.directory_length);
        let (places, heads) = subscribed(&outcome.heads);
        let is_left_out = outcome.is_over_budget || self.source.is_some() || wanted.stays_sealed;
        if heads.is_empty() && !outcome.is_over_budget {
            self.unforesee_feeds(table);
        }
        if heads.is_empty() || is_left_out || request.plan.windows().is_empty() {
            return Ok(());
        }
        outcome.fed = self.fed_windows(table, length, &heads)?;
        let (feeds, directory) = (self.feeds_of(table, length, &heads)?, table.state().directory);
        let mut unkept = Kept::default();
        // One state of the feeds stands for all streams of an entry.
        let mut is_kept = kept.is_some() && feeds.iter().all(|tracks| Arc::ptr_eq(tracks, &feeds[0]));
        let (kept, is_resumed, mut room) = kept.unwrap_or((&mut unkept, &[], 0));
        kept.streams.resize_with(outcome.heads.len(), Opened::default);
        let mut read = std::mem::take(&mut kept.read);
        if !is_kept || read.is_empty() || read.iter().any(|read| feeds[0].check_subscription(read).is_err()) {
            read.clear();
            kept.streams.iter_mut().for_each(|opened| (opened.fed, opened.vouched) = Default::default());
        }

        let subscriber =
            |(&at, head)| Subscriber { head, read: if is_resumed.get(at) == Some(&true) { &read[..] } else { &[] } };
        let subscribers: Vec<_> = places.iter().zip(heads.iter().copied()).map(subscriber).collect();
        let is_wanted =
            |slab: &Slab| !wanted.chunks.is_empty() && slab.windows.iter().any(|&window| request.reads_fed(window));
        let (window, mut chunks) = (directory.definition()?.window, 0);
        self.each_fed((table, length), &subscribers, is_wanted, |index, parcels| {
            let (at, opened) = (places[index], &mut kept.streams[places[index]]);
            vouch(&mut opened.vouched, parcels);
            for parcels in
                parcels.chunk_by(|a, b| a.1.window == b.1.window).filter(|of| request.reads_fed(of[0].1.window))
            {
                let node = Node::fed(parcels[0].1.window);
                let earlier =
                    opened.fed.iter().position(|record| record.node == node).map(|at| opened.fed.swap_remove(at));
                let none = || Ok(Points::new(wanted.chunks[1..].iter().map(|attribute| attribute.column.kind)));
                let mut points = earlier.map_or_else(none, |record| record.points(&wanted.chunks, window))?;
                feed::open(parcels, &directory, (&wanted.chunks, wanted.only_latest), &mut points)?;
                opened.fed.push(Record::of_points(node, points, window)?);
                chunks += (parcels.len() * wanted.chunks.len()) as u64;
            }
            room = room.saturating_sub(opened.fed.iter().map(Record::bytes).sum());
            is_kept &= room > 0;
            if is_kept { Ok(()) } else { opened.fed.drain(..).try_for_each(|record| sink(at, Event::Record(record))) }
        })?;
        for (at, opened) in kept.streams.iter().enumerate() {
            opened.fed.iter().try_for_each(|record| sink(at, Event::Record(record.clone())))?;
        }
        if is_kept {
            let writers: std::collections::BTreeSet<_> =
                heads.iter().flat_map(|head| &head.feeds).map(|feed| feed.writer).collect();
            kept.read = writers.into_iter().map(|writer| feeds[0].subscription(writer)).collect();
        }

        let as_of = outcome.heads.iter().zip(&kept.streams);
        let as_of =
            as_of.filter_map(|(head, opened)| Some(head.as_ref()?.as_of_fed(&opened.vouched, &directory))).min();
        outcome.counts += std::mem::take(&mut self.counted);
        (outcome.counts.as_of, outcome.counts.chunks) = (as_of, outcome.counts.chunks + chunks);
        Ok(())
    }
}

/// Passes on what was kept of a stream. Its records have now been asked for twice, so they stay decompressed
/// while there is `room`.
fn replay(
    table: &Table,
    (wanted, room): (&Wanted, usize),
    opened: &mut Opened,
    mut sink: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<()> {
    for event in &mut opened.events {
        if let Event::Record(record) = event
            && record.is_compressed()
            && opened.bytes < room
        {
            let plain = record.decompressed(&wanted.chunks, table.state().definition.window)?;
            opened.bytes = opened.bytes + plain.bytes() - record.bytes();
            *record = plain;
        }
        sink(event.clone())?;
    }
    opened.extents.as_ref().map_or(Ok(()), |extents| sink(Event::Complete(extents)))
}
