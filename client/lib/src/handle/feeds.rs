//! Reads feeds: their verified slabs, and the parcels that those have for some heads.

use super::Table;
use super::session::Session;
use crate::store::feeds::Firsts;
use crate::store::transaction::Mode;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use timecrypt_core::feed::{Progress, Subscription, TRACKS, Track};
use timecrypt_core::head::Head;
use timecrypt_core::ids::{Hash, StreamId, Window};
use timecrypt_seal::directory::log::{LastFed, Vouched};
use timecrypt_seal::error::{Error, Result, verify};
use timecrypt_seal::feed::parcel::Parcel;
use timecrypt_seal::feed::slab::{SeenTip, Slab};
use timecrypt_seal::feed::tracks::Tracks;
use timecrypt_seal::limits;
use timecrypt_seal::sync::lock;

/// A table keeps this many bytes of slabs from one read to the next.
const KEPT_BYTES: usize = 32 << 20;
/// A read asks for up to this many feeds along with its heads.
const MOST_FORESEEN: usize = 8;
/// The parcels of this many streams are held at a time.
const STREAMS_AT_ONCE: usize = 256;

/// The slabs that a table has verified, so that a read fetches only later ones.
#[derive(Default)]
pub(super) struct KnownSlabs {
    reset: u64,
    tracks: HashMap<Track, Vec<Arc<Slab>>>,
    bytes: usize,
    /// What the last read has needed, which the next is likely to.
    needed: Needed,
}

/// What to ask the store for, and the known slabs that come before that.
struct Asking {
    firsts: Vec<Firsts>,
    known: HashMap<Track, Vec<Arc<Slab>>>,
}

/// Feeds that a snapshot has asked for before it knew its heads.
pub(super) struct Foreseen {
    table: Hash,
    needed: Needed,
    known: HashMap<Track, Vec<Arc<Slab>>>,
    shown: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl KnownSlabs {
    /// Those after the slab with this number, if it has them from there on.
    fn after(&self, track: Track, number: u64) -> Option<&[Arc<Slab>]> {
        let slabs = self.tracks.get(&track)?;
        let skipped = usize::try_from((number + 1).checked_sub(slabs.first()?.tip.number)?).ok()?;
        slabs.get(skipped..)
    }

    fn ask(&self, needed: &Needed) -> Asking {
        let mut asking = Asking { firsts: Vec::new(), known: HashMap::new() };
        for (&writer, absorbed) in needed {
            let first = |index: usize| {
                let Some(number) = absorbed.as_ref().map(|absorbed| absorbed.of(index as u8)) else { return i64::MAX };
                let track = Track { writer, index: index as u8 };
                let slabs = self.after(track, number).unwrap_or_default();
                asking.known.extend((!slabs.is_empty()).then(|| (track, slabs.to_vec())));
                (number + slabs.len() as u64 + 1) as i64
            };
            let firsts = std::array::from_fn::<_, { TRACKS as usize }, _>(first);
            asking.firsts.push((writer, firsts));
        }
        asking
    }

    fn keep(&mut self, track: Track, slabs: &[Arc<Slab>]) {
        let size = |slabs: &[Arc<Slab>]| slabs.last().map_or(0, |slab| slab.bytes() * slabs.len());
        let old = self.tracks.insert(track, slabs.to_vec()).unwrap_or_default();
        self.bytes = self.bytes - size(&old) + size(slabs);
        if self.bytes > KEPT_BYTES {
            (self.tracks, self.bytes) = Default::default();
        }
    }
}

/// By writer: how far all heads of interest have absorbed its feed, or `None` for its tips alone.
pub type Needed = BTreeMap<u32, Option<Progress>>;

/// How far all of `heads` have absorbed each feed that any of them subscribes to.
pub fn least_absorbed<'a>(heads: impl Iterator<Item = &'a Head>) -> Needed {
    let mut needed = Needed::new();
    for feed in heads.flat_map(|head| &head.feeds) {
        let least = needed.entry(feed.writer).or_default().get_or_insert_with(|| feed.absorbed.clone());
        if *least != feed.absorbed {
            let known = std::mem::take(least);
            least.extend(known.iter().map(|(index, number)| (index, number.min(feed.absorbed.of(index)))));
        }
    }
    needed
}

/// A head whose parcels are wanted.
#[derive(Clone, Copy)]
pub struct Subscriber<'a> {
    pub head: &'a Head,
    /// By writer, how far they have been read already, if that is further than the head has absorbed them.
    pub read: &'a [Subscription],
}

impl Subscriber<'_> {
    #[inline]
    fn start(&self, writer: u32) -> Option<&Progress> {
        let feed = self.head.feed(writer)?;
        Some(&self.read.binary_search_by_key(&writer, |read| read.writer).map_or(feed, |at| &self.read[at]).absorbed)
    }
}

/// Notes the last slab of each track among some of one stream.
pub fn vouch(vouched: &mut Vouched, parcels: &[(&Slab, Parcel<'_>)]) {
    for (slab, parcel) in parcels {
        let new = LastFed { track: slab.track, number: slab.tip.number, time: slab.time, version: parcel.version };
        match vouched.binary_search_by_key(&slab.track, |last| last.track) {
            Ok(at) if vouched[at].number < new.number => vouched[at] = new,
            Ok(_) => {}
            Err(at) => vouched.insert(at, new),
        }
    }
}

impl Session {
    /// Fetches and verifies some feeds. `length` is that of the directory in this session's last reply of the table.
    pub fn read_tracks(&mut self, table: &Table, length: u64, needed: &Needed) -> Result<Tracks> {
        let tracks =
            self.fetch_tracks(table, length, needed).inspect_err(|_| *lock(&table.0.slabs) = KnownSlabs::default());
        tracks.map_err(|error| self.store.excuse(error))
    }

    /// Spares a snapshot's first read a round trip, if it needs no more of the feeds than the table's last one did.
    pub(super) fn foresee_feeds(&mut self, table: &Table) -> Result<()> {
        let kept = lock(&table.0.slabs);
        let is_first = self.store.mode() == Mode::Snapshot && !self.store.has_begun() && self.source.is_none();
        if is_first
            && (1..=MOST_FORESEEN).contains(&kept.needed.len())
            && kept.reset == table.state().directory.ledger.reset
        {
            let (Asking { firsts, known }, shown) = (kept.ask(&kept.needed), Arc::<Mutex<Vec<_>>>::default());
            self.foreseen =
                Some(Foreseen { table: table.id(), needed: kept.needed.clone(), known, shown: shown.clone() });
            drop(kept);
            self.memory()?;
            self.store.ask_feeds(table.id(), &firsts, move |slab| lock(&shown).push(slab.to_vec()))?;
        }
        Ok(())
    }

    fn fetch_tracks(&mut self, table: &Table, length: u64, needed: &Needed) -> Result<Tracks> {
        let (memory, directory) = (self.memory()?, table.state().directory);
        let mut kept = lock(&table.0.slabs);
        if kept.reset != directory.ledger.reset {
            (*kept, self.foreseen) = (KnownSlabs { reset: directory.ledger.reset, ..KnownSlabs::default() }, None);
        }
        let covers = |foreseen: &mut Foreseen| {
            let is_within =
                |(writer, absorbed): (&u32, &Option<Progress>)| match (foreseen.needed.get(writer), absorbed) {
                    (Some(Some(asked)), Some(absorbed)) => {
                        asked.iter().all(|(index, number)| number <= absorbed.of(index))
                    }
                    _ => false,
                };
            foreseen.table == table.id() && needed.iter().all(is_within) && !lock(&foreseen.shown).is_empty()
        };
        let foreseen = self.foreseen.take_if(covers);
        let Asking { firsts, mut known } = kept.ask(foreseen.as_ref().map_or(needed, |_| const { &Needed::new() }));
        drop(kept);

        let (mut shown, mut bytes) = (BTreeMap::<Track, Vec<Arc<Slab>>>::new(), 0);
        let mut take = |encoded: &[u8]| {
            let slab = Slab::decode(encoded)?;
            bytes += slab.bytes();
            verify(bytes <= limits::WINDOW_BYTES, "The slabs do not end.")?;
            shown.entry(slab.track).or_default().push(Arc::new(slab));
            Ok(())
        };
        if let Some(foreseen) = foreseen {
            lock(&foreseen.shown).iter().try_for_each(|slab| take(slab))?;
            known = foreseen.known;
        } else {
            self.store.read_feeds(table.id(), &firsts, &mut take)?;
            self.counted.requests += 1;
        }
        shown.retain(|track, _| needed.contains_key(&track.writer));
        self.counted.bytes += bytes as u64;
        // Each statement of a writer sees what has been committed by then.
        let is_ahead = |slabs: &Vec<Arc<Slab>>| slabs.last().is_some_and(|last| last.entries > directory.len());
        if self.store.mode() != Mode::Snapshot && shown.values().any(is_ahead) {
            self.heads(table, Vec::new())?;
        }

        let (directory, mut tracks) = (table.state().directory, Tracks::default());
        let scope = self.scope(&directory);
        let seen: BTreeMap<_, _> =
            memory.tips(&scope).filter(|(track, _)| needed.contains_key(&track.writer)).collect();
        drop(memory);
        for (track, new) in shown {
            let mut slabs = known.remove(&track).unwrap_or_default();
            let verified = slabs.last().map(|last| last.tip).filter(|tip| *tip == new[new.len() - 1].tip);
            slabs.truncate(slabs.partition_point(|slab| slab.tip.number < new[0].tip.number));
            if slabs.last().is_some_and(|last| last.tip.number + 1 < new[0].tip.number) {
                slabs.clear();
            }
            slabs.extend(new);
            // The store may have deleted those that are no longer needed.
            let absorbed = needed[&track.writer].as_ref().map_or(0, |absorbed| absorbed.of(track.index));
            slabs.drain(..slabs.iter().take_while(|slab| slab.tip.number <= absorbed).count().min(slabs.len() - 1));
            tracks.add((track, slabs), (&directory, length), verified.or(seen.get(&track).map(|seen| seen.tip)))?;
        }
        needed.keys().try_for_each(|&writer| tracks.check_feed(writer, (&directory, length)))?;
        seen.iter().try_for_each(|(track, seen)| tracks.check_reaches(*track, seen.tip))?;

        let last = needed.keys().flat_map(|&writer| tracks.of(writer));
        let newer = last.filter(|(track, last)| seen.get(track).is_none_or(|seen| seen.tip != last.tip));
        let newer = newer.map(|(track, last)| (track, SeenTip { tip: last.tip, entries: last.entries, since: 0 }));
        table.client().home().seen.remember_tips(&scope, newer.collect())?;
        let mut kept = lock(&table.0.slabs);
        tracks
            .iter()
            .filter(|(track, _)| needed[&track.writer].is_some())
            .for_each(|(track, slabs)| kept.keep(track, slabs));
        Ok(tracks)
    }

    /// The feeds of each of `heads`, which have subscriptions and are of this transaction. What a transaction has
    /// once been shown of a stream's feeds is all that it sees of them.
    pub fn feeds_of(&mut self, table: &Table, length: u64, heads: &[&Head]) -> Result<Vec<Arc<Tracks>>> {
        let new: Vec<_> = heads.iter().copied().filter(|head| !self.feeds.contains_key(&head.stream)).collect();
        if !new.is_empty() {
            let needed = least_absorbed(new.iter().copied());
            let tracks = Arc::new(self.read_tracks(table, length, &needed)?);
            if self.store.mode() == Mode::Snapshot {
                lock(&table.0.slabs).needed = needed;
            }
            for alike in new.chunk_by(|a, b| a.feeds == b.feeds) {
                alike[0].feeds.iter().try_for_each(|feed| tracks.check_subscription(feed))?;
            }
            self.feeds.extend(new.iter().map(|head| (head.stream, tracks.clone())));
        }
        Ok(heads.iter().map(|head| self.feeds[&head.stream].clone()).collect())
    }

    /// Stops asking for feeds ahead, after a read that has had no use for them.
    pub(super) fn unforesee_feeds(&mut self, table: &Table) {
        if self.foreseen.take_if(|foreseen| foreseen.table == table.id()).is_some() {
            lock(&table.0.slabs).needed.clear();
        }
    }

    /// A number that grows with each write that may have changed a stream.
    pub fn version_of(&mut self, table: &Table, head: &Head) -> Result<u64> {
        if head.feeds.is_empty() {
            return Ok(head.version() << 32);
        }
        let tracks = self.feeds_of(table, self.directory_length, &[head])?.remove(0);
        let slabs = head.feeds.iter().map(|feed| tracks.beyond(feed.writer, &feed.absorbed).count() as u64);
        Ok((head.version() << 32) + slabs.sum::<u64>())
    }

    /// The windows that the feeds of `heads` may have rows of theirs in, in order.
    pub fn fed_windows(&mut self, table: &Table, length: u64, heads: &[&Head]) -> Result<Vec<Window>> {
        let (feeds, mut windows, mut start) = (self.feeds_of(table, length, heads)?, BTreeSet::new(), 0);
        for alike in feeds.chunk_by(Arc::ptr_eq) {
            for (writer, absorbed) in least_absorbed(heads[start..start + alike.len()].iter().copied()) {
                let (absorbed, mut last) = (absorbed.unwrap_or_default(), None);
                let slabs = alike[0].beyond(writer, &absorbed).map(|slab| &slab.windows);
                windows.extend(slabs.filter(|&windows| last.replace(windows) != Some(windows)).flatten());
            }
            start += alike.len();
        }
        Ok(Vec::from_iter(windows))
    }

    /// Calls `visit` with the index of each of `subscribers` that has parcels in a slab for which `is_wanted`
    /// holds, and with those parcels by window. They are in the order of their ids.
    pub fn each_fed(
        &mut self,
        (table, length): (&Table, u64),
        subscribers: &[Subscriber<'_>],
        is_wanted: impl Fn(&Slab) -> bool,
        mut visit: impl FnMut(usize, &[(&Slab, Parcel<'_>)]) -> Result<()>,
    ) -> Result<()> {
        let feeds = self.feeds_of(table, length, &Vec::from_iter(subscribers.iter().map(|of| of.head)))?;
        let mut start = 0;
        for alike in feeds.chunk_by(Arc::ptr_eq).flat_map(|alike| alike.chunks(STREAMS_AT_ONCE)) {
            let group = &subscribers[start..start + alike.len()];
            let mut slabs = slabs_for(&alike[0], group);
            slabs.retain(|slab| is_wanted(slab));
            self.visit_parcels((table, length), group, &slabs, |at, parcels| visit(start + at, parcels))?;
            start += alike.len();
        }
        Ok(())
    }

    fn visit_parcels(
        &mut self,
        (table, length): (&Table, u64),
        group: &[Subscriber<'_>],
        slabs: &[&Slab],
        mut visit: impl FnMut(usize, &[(&Slab, Parcel<'_>)]) -> Result<()>,
    ) -> Result<()> {
        let ids: Vec<StreamId> = group.iter().map(|of| of.head.stream).collect();
        let mut places = Vec::new();
        for &slab in slabs.iter().filter(|slab| slab.held().is_none()) {
            let mut last = None;
            let indices = ids.iter().filter_map(|&id| slab.sheet_of(id)).filter(|&at| last.replace(at) != Some(at));
            places.extend(indices.map(|index| (slab, index)));
        }
        let sheets = self.read_sheets(table, &places)?;
        let held = slabs.iter().filter_map(|&slab| Some((slab, 0, slab.held()?)));
        let fetched = places.iter().zip(&sheets).map(|(&(slab, index), sheet)| (slab, index, &sheet[..]));

        let mut found = vec![Vec::new(); group.len()];
        for (slab, index, sheet) in held.chain(fetched) {
            slab.each_parcel((index, sheet), |parcel| {
                let Ok(at) = ids.binary_search(&parcel.stream) else { return Ok(()) };
                if group[at].start(slab.track.writer).is_some_and(|start| start.of(slab.track.index) < slab.tip.number)
                {
                    // A writer that knew of a later head may have written between a restore and its reset.
                    let renewed = || table.state().directory.ledger.renewed_at(parcel.stream, length);
                    let is_in_step = parcel.version <= group[at].head.version() || renewed() >= Some(slab.entries);
                    verify(is_in_step, "A head is older than rows that follow it.")?;
                    found[at].push((slab, parcel));
                }
                Ok(())
            })?;
        }
        for (at, mut parcels) in found.into_iter().enumerate().filter(|(_, parcels)| !parcels.is_empty()) {
            // Rows of one time then keep the order in which they were written.
            parcels.sort_by_key(|(slab, parcel)| (parcel.window, slab.time));
            visit(at, &parcels)?;
        }
        Ok(())
    }

    fn read_sheets(&mut self, table: &Table, places: &[(&Slab, usize)]) -> Result<Vec<Vec<u8>>> {
        let (mut sheets, missing) = (Vec::new(), || Error::unverified("Slabs that a head calls live are missing."));
        if !places.is_empty() {
            let asked: Vec<_> = places.iter().map(|&(slab, index)| (slab.track, slab.tip.number, index)).collect();
            self.store.read_sheets(table.id(), &asked, &mut |sheet| {
                let (slab, index) = places.get(sheets.len()).ok_or_else(missing)?;
                slab.check_sheet(*index, sheet).map(|()| sheets.push(sheet.to_vec()))
            })?;
            self.counted.requests += 1;
            self.counted.bytes += sheets.iter().map(|sheet| sheet.len() as u64).sum::<u64>();
        }
        if sheets.len() == places.len() { Ok(sheets) } else { Err(missing()) }
    }
}

/// The slabs that can have parcels for any of `group`.
fn slabs_for<'t>(tracks: &'t Tracks, group: &[Subscriber<'_>]) -> Vec<&'t Slab> {
    let writers: BTreeSet<u32> = group.iter().flat_map(|of| &of.head.feeds).map(|feed| feed.writer).collect();
    let of_track = |(track, _): (Track, _)| {
        let start = group.iter().filter_map(|of| of.start(track.writer)).map(|start| start.of(track.index)).min();
        start.and_then(|start| tracks.after(track, start)).unwrap_or_default()
    };
    writers.into_iter().flat_map(|writer| tracks.of(writer)).flat_map(of_track).map(|slab| &**slab).collect()
}
