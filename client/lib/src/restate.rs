//! Restating a directory: what stays, what goes, and the new heads that go with it.
//!
//! Maintenance does that to shrink a table, a grant to leave old keys behind, and an erasure to begin an era.

use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::read::columns::Totals;
use crate::write::batch::Batch;
use crate::write::envelopes::marks;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::fact::Erasable;
use timecrypt_core::head::{Deleted, Head, Span};
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_seal::crypto::erasure::{self, ErasureKey};
use timecrypt_seal::crypto::random;
use timecrypt_seal::data::time::{Ranges, Timestamp, intersect, union, without};
use timecrypt_seal::directory::keyring::lacks_erasure_key;
use timecrypt_seal::directory::ledger::{Holder, Ledger};
use timecrypt_seal::directory::log::Intent;
use timecrypt_seal::directory::restatement::{Restatement, Stays};
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::limits;

/// Maintenance restates a table once one stream in this many is empty,
const EMPTY_SHARE: usize = 8;
/// or once it has had this many events since the last time, and four for each stream.
const EVENTS: u64 = 1024;

/// What an erasure destroys.
#[derive(Clone, Default)]
pub struct Erasure {
    /// Streams, each whole or before a window.
    pub streams: BTreeMap<StreamId, Option<Window>>,
    /// A window before which all streams are erased.
    pub before: Option<Window>,
    /// The pools that get new peppers, since their totals have had erased rows in them.
    pub pools: BTreeSet<StreamId>,
    /// Values that no filter may name any more.
    pub forgotten: Filter,
}

#[derive(Default)]
pub struct Plan {
    pub erasure: Option<Erasure>,
    /// Makes the table erasable.
    pub first_key: Option<ErasureKey>,
    /// Whether all streams move to a new generation.
    pub rotates: bool,
    /// By stream or pool, keys that no view is to get any more.
    pub buried: BTreeMap<StreamId, Deleted>,
}

pub struct Restated {
    /// The rows that an erasure took.
    pub rows: u64,
    /// The holders that have lost values of their filters, each with whether it has ended for that.
    pub narrowed: Vec<(Arc<Holder>, bool)>,
    /// How many of the plan's `buried` live records still need.
    pub unburied: usize,
    pub has_dropped_image: bool,
}

/// The streams that can go: they have no records, and nor have their envelopes. Those of a writer for some
/// streams stay, since it could not make them again.
fn empty_streams(ledger: &Ledger, is_empty: impl Fn(&StreamId) -> bool) -> BTreeSet<StreamId> {
    let writers: Vec<_> = ledger.holders().filter(|holder| holder.is_live() && holder.writer().is_some()).collect();
    let can_go = |id: &StreamId| {
        is_empty(id)
            && ledger.listed[id].envelopes.iter().all(|id| ledger.is_pool(*id) || is_empty(id))
            && writers.iter().all(|writer| !writer.held.contains_key(id))
    };
    let mut empty: BTreeSet<_> = ledger.listed.keys().copied().filter(can_go).collect();
    for pool in ledger.derived.keys().filter(|id| ledger.is_pool(**id) && !is_empty(id)) {
        if ledger.members(pool).iter().all(|id| empty.contains(id)) {
            empty.remove(&ledger.source(*pool));
        }
    }
    empty
}

impl Batch {
    fn head_of(&self, id: &StreamId) -> Option<&Head> {
        self.locked.streams.get(id).map(|chains| &chains.head)
    }

    /// The erasures that the home has followed and a restored directory lacks, as one.
    fn missed_erasure(&self) -> Erasure {
        let (directory, mut missed) = (&self.state.directory, Erasure::default());
        let start = |subject| directory.keys.pepper(subject).ok().map(|pepper| pepper.windows.start());
        missed.before =
            start(erasure::TABLE).filter(|start| directory.ledger.erasable.is_some_and(|of| of.before < *start));
        for (&id, listed) in &directory.ledger.listed {
            let start = start(listed.subject);
            missed.streams.extend(start.is_none_or(|start| start > listed.before).then_some((id, start)));
        }
        let pools = directory.ledger.derived.keys().filter(|id| directory.ledger.is_pool(**id));
        missed.pools.extend(pools.filter(|id| start(directory.ledger.subject(**id)).is_none()));
        missed
    }

    /// Drops the records that `erasure` takes. Gives the number of their rows, and what the pools that start anew keep.
    fn drop_erased(&mut self, erasure: &Erasure) -> Result<(u64, Vec<(StreamId, Totals)>)> {
        let (State { directory, definition }, mut rows, mut removals) = (self.state.clone(), Vec::new(), Vec::new());
        let times = |windows: Range<Window>| intersect(&definition.window.times(&windows), &Timestamp::STORABLE);
        let end_of = |id: &StreamId| {
            let own =
                erasure.streams.get(&directory.ledger.keyed_id(*id)).map(|before| before.unwrap_or(Window::ALL.end));
            own.max(erasure.before)
        };
        let mut gone = BTreeMap::<StreamId, Ranges>::new();
        for (id, end) in directory.ledger.listed.keys().filter_map(|id| Some((*id, end_of(id)?))) {
            let reach = |span: &Span| {
                times(span.first_window..span.last.window.plus(span.downsampled_width.max(1).into()).min(end))
            };
            let spans =
                self.head_of(&id).into_iter().flat_map(|head| &head.spans).filter(|span| span.first_window < end);
            let had = union(spans.map(reach));
            directory.envelopes_of(id).iter().for_each(|id| gone.entry(*id).or_default().extend(had.clone()));
            if self.head_of(&id).is_some() {
                removals.push((id, had, vec![times(Window::ALL.start..end)]));
                rows.push((id, Window::ALL.start..end));
            }
        }
        self.intent = Intent::Erasure;
        self.note_removals(&removals);
        let (mut envelopes, mut kept) = (Vec::new(), Vec::new());
        for id in directory.ledger.derived.keys().copied().filter(|id| self.head_of(id).is_some()).collect::<Vec<_>>() {
            let (cut, end) = (directory.resolution_of(id).1.cut.clone(), end_of(&id).unwrap_or(Window::ALL.start));
            let erased = times(Window::ALL.start..end);
            // The bucket that the erased time ends in goes with it.
            if !erased.is_empty() && !cut.is_border(erased.end) && erased.end < Timestamp::STORABLE.end {
                self.mark(id, &[erased.end..Timestamp(erased.end.0 + 1)]);
            }
            if !erasure.pools.contains(&id) {
                envelopes.push((id, Window::ALL.start..end));
                continue;
            }
            // An incomplete bucket may have rows that were deleted before, and the first one rows that have expired.
            let head = &self.chains(id).head;
            let first = head.windows().filter(|_| definition.retention.is_some());
            let first = Vec::from_iter(
                first.map(|windows| cut.start(windows.start)..Timestamp(cut.start(windows.start).0 + 1)),
            );
            self.mark(id, &first);
            let gone = gone.remove(&id).into_iter().flatten().chain([erased]).chain(marks(&self.chains(id).head));
            let gone = gone.filter(|times| !times.is_empty());
            let left = without(&[Timestamp::STORABLE], &union(gone.map(|times| cut.around(&times))));
            if directory.lacks_erasure() {
                let all =
                    self.chains(id).head.windows().map(|windows| cut.start(windows.start)..cut.start(windows.end));
                self.mark(id, all.as_slice());
            } else {
                kept.push((id, self.sealed_totals(id, &left)?));
            }
            self.chains(id).drop_chains(|_| true);
        }
        self.drop_windows(envelopes, |_, _| {})?;
        Ok((self.drop_windows(rows, |_, _| {})?, kept))
    }

    /// The table's state of erasure after `plan`.
    fn next_erasable(&self, plan: &Plan, erasure: Option<&Erasure>) -> Result<Option<Erasable>> {
        let (directory, id) = (&self.amendment.directory, StreamId(random()?));
        let Some(erasable) = directory.ledger.erasable else {
            let (since, before, check) = (
                directory.ledger.generation(),
                Window::ALL.start,
                plan.first_key.as_ref().and_then(|key| key.check(0)),
            );
            return Ok(check.map(|check| Erasable { since, era: 0, check, before, tokens: (id, 0) }));
        };
        let Some(erasure) = erasure else { return Ok(Some(Erasable { tokens: (id, erasable.era), ..erasable })) };
        let mut key =
            ErasureKey::clone(directory.keys.erasure.as_ref().ok_or_else(|| lacks_erasure_key(&directory.table))?);
        let era = key.era().max(erasable.era + 1);
        if era > limits::ERASURES {
            return Err(Error::limit(format!("a table can be erased from at most {} times", limits::ERASURES)));
        }
        key.reach(era);
        let before = erasure.before.map_or(erasable.before, |before| before.max(erasable.before));
        Ok(key.check(era).map(|check| Erasable { era, check, before, tokens: (id, key.era()), ..erasable }))
    }

    /// What stays of a stream or a pool, and whether the keys that are to be `buried` can be.
    fn stays(&mut self, id: StreamId, buried: Option<Deleted>) -> (Stays, bool) {
        let directory = self.amendment.directory.clone();
        let own = directory.envelopes_of(id).iter().filter(|id| !directory.ledger.is_pool(**id));
        let ids: Vec<_> = own.chain([&id]).copied().filter(|id| self.head_of(id).is_some()).collect();
        let spans = || ids.iter().flat_map(|id| &self.locked.streams[id].head.spans);
        let generations = spans().map(|span| span.scheme.generation).collect();
        let deleted = buried.filter(|deleted| {
            deleted.generation < directory.ledger.generation_of(id) && !spans().any(|span| deleted.meets(span))
        });
        for id in ids {
            self.chains(id).head.deleted.take_if(|own| deleted.is_some_and(|deleted| deleted.and(*own) == deleted));
        }
        (Stays { generations, deleted, ..Stays::default() }, deleted == buried)
    }

    /// Locks every stream, and makes the batch's amendment a restatement.
    pub(crate) fn restate(&mut self, plan: &Plan) -> Result<Restated> {
        let (stored, table) = (self.state.directory.clone(), self.table.id());
        self.locked.add(&mut self.session, &stored.streams, &[])?;
        // No batch can be under way now, so all that were signed under the old entries come before the new ones.
        let (events, has_dropped_image) =
            (self.session.store.extend_history(table)?, self.session.store.has_image(table)?);
        let missed = (stored.lacks_erasure() && plan.rotates).then(|| self.missed_erasure());
        if stored.lacks_erasure() && missed.is_none() {
            return Err(timecrypt_seal::verify::went_back("a directory"));
        }
        let erasure = missed.as_ref().or(plan.erasure.as_ref());
        let (rows, kept) = erasure.map(|erasure| self.drop_erased(erasure)).transpose()?.unwrap_or_default();
        self.amendment.rotate(plan.rotates)?;

        // Its heads have no subscriptions, so that no feed needs keys or fences from before it.
        let fed = self.fed_streams()?;
        self.locked.streams.values_mut().for_each(|chains| chains.must_absorb = true);
        let is_empty = |id: &StreamId| !fed.contains(id) && self.head_of(id).is_none_or(|head| head.spans.is_empty());
        let mut retired = empty_streams(&stored.ledger, is_empty);
        retired.extend(
            erasure.iter().flat_map(|of| &of.streams).filter(|(_, before)| before.is_none()).map(|(id, _)| *id),
        );
        let pools = stored.ledger.derived.keys().filter(|id| stored.ledger.is_pool(**id));
        let is_left = |id: &&StreamId| stored.ledger.members(id).iter().any(|id| !retired.contains(id));
        let (mut stays, mut unburied) = (BTreeMap::new(), 0);
        for &id in stored.ledger.listed.keys().chain(pools).filter(is_left) {
            let (mut of_it, is_buried) = self.stays(id, plan.buried.get(&id).copied());
            of_it.erased_before = erasure.and_then(|erasure| *erasure.streams.get(&id)?);
            if erasure.is_some_and(|erasure| erasure.pools.contains(&id)) {
                of_it.anew = Some(StreamId(random()?));
                self.chains(id).head.deleted = None;
            }
            unburied += usize::from(!is_buried);
            stays.insert(id, of_it);
        }
        let (erasable, forgotten) =
            (self.next_erasable(plan, erasure)?, erasure.map(|of| of.forgotten.clone()).unwrap_or_default());
        let narrowed = self.amendment.restate(&Restatement { events, erasable, stays, forgotten })?;

        self.leave_retired()?;
        for (pool, totals) in kept.iter().filter(|(pool, _)| self.head_of(pool).is_some()).collect::<Vec<_>>() {
            self.append_totals(*pool, totals)?;
        }
        Ok(Restated { rows, narrowed, unburied, has_dropped_image })
    }

    /// Has the store delete what the restatement lacks, and has the pools count without it.
    fn leave_retired(&mut self) -> Result<()> {
        let (directory, stored) = (self.amendment.directory.clone(), &self.state.directory.ledger);
        let all = stored.listed.keys().chain(stored.derived.keys()).copied();
        let retired: Vec<_> = all.filter(|id| directory.ledger.keyed(*id).is_none()).collect();
        self.session.store.queue_restating(self.table.id(), &retired)?;
        self.locked.streams.retain(|id, _| directory.ledger.keyed(*id).is_some());
        for pool in directory.ledger.derived.keys().filter(|id| directory.ledger.is_pool(**id) && stored.is_pool(**id))
        {
            let members = directory.ledger.members(pool);
            let versions = members.iter().filter_map(|id| self.head_of(id)).map(Head::version).sum();
            if let Some((chains, first)) = self.locked.streams.get_mut(pool).zip(directory.stream(members[0])) {
                (chains.head.pooled_versions, chains.stream) = (versions, first.clone());
            }
        }
        Ok(())
    }
}

impl Table {
    pub(crate) fn needs_image(&self) -> String {
        format!("oblivious queries of {:?} need a new image", self.name())
    }

    /// Restates the directory if much of it, or of the log, is of no more use. Gives the time of the oldest point.
    pub(crate) fn restate_if_due(&self, drops_image: bool) -> Result<Timestamp> {
        let mut session = Session::new(self.client());
        let events = session.store.extend_history(self.id())?;
        self.refresh()?;
        let State { directory, definition } = self.state();
        let ledger = &directory.ledger;
        let heads = session.heads(self, ledger.with_envelopes(&directory.streams))?.heads;
        let occupied: BTreeSet<_> =
            heads.iter().flatten().filter(|of| !of.head.spans.is_empty()).map(|of| of.head.stream).collect();
        let empty = empty_streams(ledger, |id| !occupied.contains(id)).len();
        let since = events.saturating_sub(ledger.restated.map_or(0, |restated| restated.events));
        // The log of an append-only table is never pruned.
        let is_long = definition.append_only.is_none() && since >= EVENTS.max(4 * ledger.listed.len() as u64);
        let is_due = is_long || (empty > 0 && empty * EMPTY_SHARE >= ledger.listed.len());
        if is_due && (drops_image || !session.store.has_image(self.id())?) {
            self.change("shrink it", |batch| batch.restate(&Plan::default()))?;
        }
        let of_rows = heads.iter().flatten().filter(|of| ledger.listed.contains_key(&of.head.stream));
        let points = of_rows.flat_map(|of| &of.head.spans).filter(|span| span.downsampled_width == 0);
        Ok(points.map(|span| definition.window.start(span.first_window)).min().unwrap_or(Timestamp::STORABLE.end))
    }
}
