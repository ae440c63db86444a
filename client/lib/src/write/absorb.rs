//! Moves the rows of feeds into records, and has the store delete the slabs that every head is past.

use super::batch::Batch;
use super::upkeep::{Compacted, Due, IDLE_MICROS, MAX_TAIL_RECORDS, RIPE_TAIL_RECORDS};
use crate::handle::Table;
use crate::handle::feeds::{Needed, Subscriber, least_absorbed, vouch};
use crate::handle::session::Session;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::feed::{Progress, Track};
use timecrypt_core::head::Head;
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::{SECOND, Timestamp, hull};
use timecrypt_seal::directory::ledger::OWNER;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::Result;
use timecrypt_seal::feed;
use timecrypt_seal::verify::opener::Record;

/// A new reader fetches every slab that waits. Maintenance absorbs a feed that has this many, and its writer one
/// that has twice as many.
const RIPE_SLABS: u64 = 4096;
/// A writer leaves at least this many rows to maintenance, however few its streams.
const LEAST_OVERGROWN_ROWS: u64 = 2048;
/// It looks after each so many slabs of a track.
const SLABS_BETWEEN_LOOKS: u64 = 64;
/// No row waits longer than this for maintenance, since a reader of statistics does not see it until then.
const MOST_MICROS: i64 = 3600 * SECOND;

/// The slabs of one feed that some of its subscribers have not absorbed.
pub(crate) struct Backlog {
    subscribers: u64,
    slabs: u64,
    pub rows: u64,
    pub windows: Range<Window>,
    /// When the first and the last of them were signed.
    pub times: Range<Timestamp>,
}

impl Backlog {
    pub(super) fn is_due(&self, due: Due) -> bool {
        let age = |time: Timestamp| Timestamp::now().0.saturating_sub(time.0);
        match due {
            Due::Overgrown => {
                self.slabs >= 2 * RIPE_SLABS
                    || self.rows >= LEAST_OVERGROWN_ROWS.max(MAX_TAIL_RECORDS * self.subscribers)
            }
            Due::Ripe => {
                self.slabs >= RIPE_SLABS
                    || self.rows >= RIPE_TAIL_RECORDS * self.subscribers
                    || self.windows.start.plus(2) < self.windows.end
                    || age(self.times.end) > IDLE_MICROS
                    || age(self.times.start) > MOST_MICROS
            }
            Due::All => true,
        }
    }
}

/// By writer, how far some feeds are to be absorbed at least.
#[derive(Default)]
pub(super) struct DueFeeds(BTreeMap<u32, Progress>);

impl DueFeeds {
    pub fn has(&self, head: &Head) -> bool {
        let is_behind =
            |absorbed: &Progress, due: &Progress| due.iter().any(|(index, number)| absorbed.of(index) < number);
        head.feeds.iter().any(|feed| self.0.get(&feed.writer).is_some_and(|due| is_behind(&feed.absorbed, due)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Batch {
    /// The locked heads of those of `streams` that have subscriptions.
    fn subscribed(&self, streams: impl Iterator<Item = StreamId>) -> Vec<Arc<VerifiedHead>> {
        let heads = streams.filter_map(|id| self.locked.streams.get(&id)?.base.clone());
        heads.filter(|base| !base.head.feeds.is_empty()).collect()
    }

    /// The locked streams for which feeds have rows that the batch has not dropped.
    pub(crate) fn fed_streams(&mut self) -> Result<BTreeSet<StreamId>> {
        let (heads, mut fed) = (self.subscribed(self.locked.streams.keys().copied()), BTreeSet::new());
        let subscribers: Vec<_> = heads.iter().map(|base| Subscriber { head: &base.head, read: &[] }).collect();
        self.session.each_fed(
            (&self.table, self.state.directory.len()),
            &subscribers,
            |_| true,
            |at, parcels| {
                let chains = &self.locked.streams[&heads[at].head.stream];
                fed.extend(
                    parcels
                        .iter()
                        .find(|(_, parcel)| !chains.has_unfed(parcel.window))
                        .map(|(_, parcel)| parcel.stream),
                );
                Ok(())
            },
        )?;
        Ok(fed)
    }

    /// The windows in which feeds have rows for `streams`, which are locked and in order, and the number of those parcels.
    pub(super) fn fed_reach(&mut self, streams: &[StreamId]) -> Result<(Option<Range<Window>>, u64)> {
        let (heads, mut reach, mut count) = (self.subscribed(streams.iter().copied()), None, 0);
        let subscribers: Vec<_> = heads.iter().map(|base| Subscriber { head: &base.head, read: &[] }).collect();
        self.session.each_fed(
            (&self.table, self.state.directory.len()),
            &subscribers,
            |_| true,
            |_, parcels| {
                reach = parcels
                    .iter()
                    .map(|(_, parcel)| parcel.window..parcel.window.plus(1))
                    .chain(reach.take())
                    .reduce(hull);
                count += parcels.len() as u64;
                Ok(())
            },
        )?;
        Ok((reach, count))
    }

    /// Has the heads of `streams`, which are in order, absorb their feeds. The caller must append the rows that
    /// `take` gets, which are those that the batch has not dropped.
    pub(super) fn absorb(
        &mut self,
        streams: impl Iterator<Item = StreamId>,
        mut take: impl FnMut(StreamId, Points) -> Result<()>,
    ) -> Result<()> {
        let (heads, directory, window) =
            (self.subscribed(streams), self.state.directory.clone(), self.state.definition.window);
        let subscribers: Vec<_> = heads.iter().map(|base| Subscriber { head: &base.head, read: &[] }).collect();
        let Self { session, table, locked, columns, amendment, .. } = self;
        session.each_fed(
            (table, directory.len()),
            &subscribers,
            |_| true,
            |at, parcels| {
                let chains = locked.chains(heads[at].head.stream);
                vouch(&mut chains.vouched, parcels);
                for parcels in
                    parcels.chunk_by(|a, b| a.1.window == b.1.window).filter(|of| !chains.has_unfed(of[0].1.window))
                {
                    let mut points = Points::new(columns[1..].iter().map(|attribute| attribute.column.kind));
                    feed::open(parcels, &directory, (columns, false), &mut points)?;
                    let record =
                        Record::of_points(timecrypt_core::link::Node::fed(parcels[0].1.window), points, window)?;
                    take(chains.head.stream, record.points(columns, window)?)?;
                }
                Ok(())
            },
        )?;

        // A subscription can end once a fence keeps further parcels out, and its writer must come to know of that.
        let is_restated = amendment.directory.ledger.base() >= directory.len();
        let has_ended = is_restated || !super::feeding::takes_feeds(&self.state.definition);
        let is_live =
            |writer: u32| writer == OWNER || directory.ledger.holder(writer).is_ok_and(|holder| holder.is_live());
        let feeds = session.feeds_of(table, directory.len(), &Vec::from_iter(heads.iter().map(|base| &base.head)))?;
        for (base, tracks) in heads.iter().zip(feeds) {
            let (chains, writers) = (locked.chains(base.head.stream), base.head.feeds.iter().map(|feed| feed.writer));
            let kept = writers.filter(|&writer| !has_ended && is_live(writer));
            chains.head.feeds = kept.map(|writer| tracks.subscription(writer)).collect();
            (chains.is_changed, chains.must_absorb) =
                (chains.is_changed || chains.head.feeds != base.head.feeds, false);
        }
        Ok(())
    }

    /// A head cannot drop a parcel but by absorbing it, and with it all others of its stream.
    pub(super) fn absorb_rest(&mut self) -> Result<()> {
        let has_ended = !super::feeding::takes_feeds(&self.state.definition);
        let due = self.locked.streams.iter().filter(|(_, chains)| !chains.head.feeds.is_empty());
        // Envelopes go by the records of their streams.
        let due = due.filter(|(_, chains)| {
            chains.must_absorb || (has_ended && chains.is_changed) || self.gains_envelopes(chains.base.as_deref())
        });
        let due: Vec<_> = due.map(|(id, _)| (*id, Vec::new())).collect();
        due.chunks(super::upkeep::STREAMS_AT_ONCE).try_for_each(|streams| self.merge(streams).map(drop))
    }
}

impl Table {
    /// The feeds of this identity's streams for whose backlog `is_due` holds, and whether others have slabs to delete.
    pub(super) fn due_feeds(&self, mut is_due: impl FnMut(u32, &Backlog) -> bool) -> Result<(DueFeeds, bool)> {
        let (streams, mut session) = (self.writable_streams()?, Session::new(self.client()));
        session.isolate();
        let heads = session.heads(self, streams.iter().map(|stream| stream.id).collect())?.heads;
        let heads = || heads.iter().flatten().map(|verified| &verified.head);
        let (needed, mut subscribers) = (least_absorbed(heads()), BTreeMap::<u32, u64>::new());
        if needed.is_empty() {
            return Ok(Default::default());
        }
        heads().flat_map(|head| &head.feeds).for_each(|feed| *subscribers.entry(feed.writer).or_default() += 1);
        let (tracks, mut due, mut is_untidy) =
            (session.read_tracks(self, session.directory_length, &needed)?, DueFeeds::default(), false);
        let mut last = None;
        let feeds = heads().map(|head| &head.feeds).filter(|&feeds| last.replace(feeds) != Some(feeds));
        feeds.flatten().try_for_each(|feed| tracks.check_subscription(feed))?;
        for (writer, absorbed) in needed {
            let (absorbed, subscribers) = (absorbed.unwrap_or_default(), subscribers[&writer]);
            let slabs = || tracks.beyond(writer, &absorbed);
            let Some(times) = slabs().map(|slab| slab.time..slab.time).reduce(hull) else {
                is_untidy =
                    is_untidy || (self.sees_all_of(writer) && session.store.count_slabs(self.id(), writer)? > 0);
                continue;
            };
            let windows = slabs().flat_map(|slab| &slab.windows).map(|&window| window..window.plus(1)).reduce(hull);
            let (windows, rows) = (windows.unwrap_or(Window::ALL.end..Window::ALL.end), slabs().map(|slab| slab.rows));
            let backlog = Backlog {
                subscribers,
                slabs: slabs().count() as u64,
                rows: rows.fold(0, u64::saturating_add),
                windows,
                times,
            };
            due.0.extend(is_due(writer, &backlog).then(|| (writer, tracks.progress(writer))));
        }
        Ok((due, is_untidy))
    }

    /// Whether this identity may write all streams that a writer may.
    fn sees_all_of(&self, writer: u32) -> bool {
        let directory = self.state().directory;
        let is_wide = |me: u32| me == OWNER || directory.ledger.holder(me).is_ok_and(|holder| holder.is_table_wide());
        directory.signer(Timestamp::now()).is_ok_and(|me| me == writer || is_wide(me))
    }

    /// Absorbs the feeds that may have rows before `end`, for work that goes by records alone.
    pub(crate) fn absorb_before(&self, end: Timestamp) -> Result<Compacted> {
        let window = self.state().definition.window;
        self.compact_where(None, |_, backlog| {
            backlog.windows.start < window.touched(&(Timestamp::STORABLE.start..end)).end
        })
    }

    pub(crate) fn absorb(&self) -> Result<Compacted> {
        self.compact_where(None, |_, _| true)
    }

    /// Has the store delete the slabs that no head needs, of the feeds whose subscribers this identity all knows.
    pub(super) fn tidy_feeds(&self) -> Result<()> {
        let mut session = Session::new(self.client());
        session.heads(self, Vec::new())?;
        let writers = self.state().directory.ledger.writers().into_iter().filter(|&writer| self.sees_all_of(writer));
        let writers: Needed = writers.map(|writer| (writer, None)).collect();
        let tracks = session.read_tracks(self, session.directory_length, &writers)?;
        // A subscription that was begun before those tips were read has been committed after this.
        let mut waiting = Session::writing(self.client());
        drop(session);
        waiting.store.queue_feed_lock(self.id(), None)?;
        waiting.commit()?;

        let ids = self.writable_streams()?.iter().map(|stream| stream.id).collect();
        let heads = Session::new(self.client()).heads(self, ids)?.heads;
        let needed = least_absorbed(heads.iter().flatten().map(|verified| &verified.head));
        let unneeded = |track: Track| {
            let absorbed = needed.get(&track.writer).into_iter().flatten().map(|absorbed| absorbed.of(track.index));
            (track, Some(absorbed.fold(tracks.tip(track).number, u64::min)))
        };
        let mut session = Session::writing(self.client());
        session
            .store
            .queue_slab_deletion(self.id(), &Vec::from_iter(tracks.iter().map(|(track, _)| unneeded(track))))?;
        session.commit()
    }

    /// Absorbs a writer's own feed if maintenance has let it grow too long. Its slab of `rows` rows has been
    /// committed, so a failure here is left to a later one.
    pub(super) fn absorb_after_write(&self, (track, number): (Track, u64), rows: u64) {
        let looks_long = |slabs: u64| {
            slabs >= 2 * RIPE_SLABS
                || (slabs >= MAX_TAIL_RECORDS / 4 && slabs.saturating_mul(rows) >= LEAST_OVERGROWN_ROWS)
        };
        if number.is_multiple_of(SLABS_BETWEEN_LOOKS)
            && let Some(_alone) = self.client().home().try_lock("absorbing")
            && Session::new(self.client())
                .store
                .count_slabs(self.id(), track.writer)
                .is_ok_and(|slabs| looks_long(slabs + 1))
        {
            let _ =
                self.compact_where(None, |writer, backlog| writer == track.writer && backlog.is_due(Due::Overgrown));
        }
    }
}
