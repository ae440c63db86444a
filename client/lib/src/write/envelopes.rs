//! Envelopes: each closed bucket's totals, of one stream or of a pool, sealed again as a record of a derived stream.
//!
//! Two versions of an envelope would reveal the late rows between them, and the store keeps even
//! those of a batch that it fails. So they have one sealer, which notes a *promise* on disk
//! before an envelope leaves. After a failure it seals the same totals again, or none.

use super::batch::Batch;
use super::upkeep::{MAX_SPANS, STREAMS_AT_ONCE};
use crate::handle::Table;
use crate::handle::session::Session;
use crate::read::columns::{Totals, slices};
use crate::read::query::Query;
use crate::read::selection::Selection;
use crate::read::subread::{Granularity, Subread};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::head::{Head, Sealed, Span};
use timecrypt_core::ids::{Hash, StreamId, Window};
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::data::buckets::Cut;
use timecrypt_seal::data::tally::{Statistic, Tally};
use timecrypt_seal::data::time::{Ranges, SECOND, Timestamp, common, hull, intersect, join_closest, union, without};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::leaks::Leaks;
use timecrypt_seal::directory::ledger::Resolution;
use timecrypt_seal::directory::log::Intent;
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::record::{cipher, lanes};
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::sync::lock;

/// A head joins its closest marks to stay at this many.
const MAX_MARKS: usize = 64;

/// Which buckets to close.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Closing {
    /// Those that a stream's own rows have passed by the grace period. The clock alone closes none,
    /// since a watch may sync days late.
    Passed,
    /// All that have ended: the streams are declared idle.
    Idle,
}

impl Closing {
    /// The end of the buckets that are closed for a stream whose last row is at `latest`.
    pub(crate) fn until(self, resolution: &Resolution, latest: Timestamp) -> Timestamp {
        let (cut, now) = (&resolution.cut, Timestamp::now());
        match self {
            // A row with a mistyped year must not close the future.
            Self::Passed => cut.floor(Timestamp(latest.min(now).0 - i64::from(resolution.grace) * SECOND)),
            Self::Idle => cut.ceil(Timestamp(latest.0 + 1)).min(cut.floor(now)),
        }
    }
}

/// Buckets whose envelopes may have reached the store, and the hash of their totals.
type Promise = (Range<Timestamp>, Hash);

pub fn closed_until(head: &Head) -> Timestamp {
    Timestamp(head.sealed.as_ref().map_or(Timestamp::STORABLE.start.0, |sealed| sealed.until))
}

pub fn marks(head: &Head) -> Ranges {
    let marks = head.sealed.iter().flat_map(|sealed| &sealed.incomplete);
    union(marks.map(|times| intersect(&(Timestamp(times.start)..Timestamp(times.end)), &Timestamp::STORABLE)))
}

fn set_state(head: &mut Head, until: Timestamp, marks: Ranges) {
    let marks = join_closest(marks, MAX_MARKS, |_| true);
    head.sealed =
        Some(Sealed { until: until.0, incomplete: marks.iter().map(|times| times.start.0..times.end.0).collect() });
}

/// The buckets that might close, by the heads alone. `rows` are the windows that its streams reach over.
fn closable(
    directory: &Directory,
    rows: Option<Range<Window>>,
    envelopes: &Head,
    closing: Closing,
) -> Option<Range<Timestamp>> {
    let (rows, (_, resolution)) =
        (directory.definition().ok()?.window.times(&rows?), directory.resolution_of(envelopes.stream));
    let rows = intersect(&rows, &Timestamp::STORABLE);
    let from = closed_until(envelopes).max(resolution.cut.floor(rows.start));
    Some(from..closing.until(&resolution, Timestamp(rows.end.0 - 1))).filter(|times| !times.is_empty())
}

/// Likewise, by the head of one of its streams. The others of a pool may reach further back.
fn may_close(directory: &Directory, source: &Head, envelopes: &Head, closing: Closing) -> bool {
    let is_alone = directory.ledger.members(&envelopes.stream).len() == 1;
    let rows = source.windows().map(|rows| if is_alone { rows } else { Window::ALL.start..rows.end });
    closable(directory, rows, envelopes, closing).is_some()
}

fn is_sealer(directory: &Directory, writer: u32, envelopes: StreamId) -> bool {
    directory.ledger.sealer(envelopes) == writer && directory.ledger.can_seal(writer, envelopes)
}

impl Batch {
    /// Marks the closed buckets that hold any of `times`, which are in order, as incomplete.
    pub fn note_change(&mut self, stream: StreamId, times: impl IntoIterator<Item = Range<Timestamp>> + Clone) {
        let (directory, window) = (self.amendment.directory.clone(), self.state.definition.window);
        if !directory.ledger.listed.contains_key(&stream)
            && directory.ledger.resolutions.iter().any(|of| of.by.is_some())
        {
            let written = &mut self.chains(stream).written_before_listing;
            for times in times.clone() {
                match written.last_mut() {
                    Some(last) if times.end <= last.end => {}
                    Some(last) if window.touched(&times).start == window.touched(last).end.plus(-1) => {
                        last.end = times.end
                    }
                    _ => written.push(times),
                }
            }
        }
        for &envelopes in directory.envelopes_of(stream) {
            let (cut, chains) = (&directory.resolution_of(envelopes).1.cut, self.chains(envelopes));
            let (until, mut late) = (closed_until(&chains.head), Ranges::new());
            for times in times.clone().into_iter().take_while(|times| times.start < until) {
                if late.last().is_none_or(|last| last.end < times.end) {
                    late.push(cut.around(&(times.start..times.end.min(until))));
                }
            }
            if !late.is_empty() {
                let marks = union(marks(&chains.head).into_iter().chain(late));
                set_state(&mut chains.head, until, marks);
                chains.is_changed = true;
            }
        }
    }

    /// Like [`Self::note_change`], where rows go. Each stream comes with the times that have changed, and
    /// those in which it has no rows left. A bucket in which none of its streams has is not incomplete but
    /// empty. Gives the windows of the envelopes that would still show those rows, for the caller to drop.
    /// Retention takes the same times from all streams, and lets a bucket stand until all of it has expired.
    pub fn note_removals(&mut self, removals: &[(StreamId, Ranges, Ranges)]) -> Vec<(StreamId, Range<Window>)> {
        let (directory, is_retention) = (self.state.directory.clone(), self.intent == Intent::Retention);
        let mut by_envelopes = BTreeMap::<StreamId, Vec<(Ranges, &Ranges)>>::new();
        for (stream, changed, erased) in removals {
            // The other streams of a pool keep their envelopes where this one never had rows.
            let (window, spans) =
                (self.state.definition.window, self.chains(*stream).base.iter().flat_map(|base| &base.head.spans));
            let reach = |span: &Span| {
                window.times(&(span.first_window..span.last.window.plus(span.downsampled_width.max(1).into())))
            };
            let changed = common(changed, &union(spans.map(reach)));
            self.note_change(*stream, changed.iter().cloned());
            directory
                .envelopes_of(*stream)
                .iter()
                .for_each(|&id| by_envelopes.entry(id).or_default().push((changed.clone(), erased)));
        }
        let mut windows = Vec::new();
        for (envelopes, removals) in by_envelopes {
            let is_of_all = is_retention || removals.len() == directory.ledger.members(&envelopes).len();
            let everything = Vec::from_iter(is_of_all.then_some(Timestamp::STORABLE));
            let erased = removals.iter().fold(everything, |all, (_, erased)| common(&all, erased));
            let changed =
                union(removals.iter().filter(|_| !is_retention).flat_map(|(changed, _)| changed.iter().cloned()));
            let cut = &directory.resolution_of(envelopes).1.cut;
            // There the totals of a pool's other streams could not be sealed again.
            let lost = if is_of_all { Vec::new() } else { self.state.definition.lost(cut, Timestamp::now()) };
            let chains = self.chains(envelopes);
            let (empty, until) = (union(erased.iter().map(|times| cut.within(times))), closed_until(&chains.head));
            let left = without(&marks(&chains.head), &empty);
            if left != marks(&chains.head) {
                set_state(&mut chains.head, until, left);
                chains.is_changed = true;
            }
            let closed = common(&without(&changed, &lost), &[Timestamp::STORABLE.start..until]);
            let stale = union(closed.iter().map(|times| cut.around(times)).chain(empty));
            windows.extend(stale.iter().map(|times| (envelopes, cut.windows(times))));
        }
        windows
    }

    /// The streams that have envelopes of which this writer is the sealer, and in which this batch may close a bucket.
    pub fn closing_streams(&self) -> Vec<Arc<Stream>> {
        let directory = &self.state.directory;
        if directory.ledger.resolutions.is_empty() {
            return Vec::new();
        }
        let changed = self.locked.streams.iter().filter(|(id, chains)| chains.is_changed && **id == chains.stream.id);
        let closes = |id: StreamId, head: &Head| {
            let own =
                directory.envelopes_of(id).iter().filter(|id| directory.ledger.sealer(**id) == self.amendment.signer);
            let mut envelopes = own.map(|id| &self.locked.streams[id].head);
            !directory.ledger.listed.contains_key(&id)
                || envelopes.any(|envelopes| may_close(directory, head, envelopes, Closing::Passed))
        };
        changed.filter(|(id, chains)| closes(**id, &chains.head)).map(|(_, chains)| chains.stream.clone()).collect()
    }

    /// The streams whose totals these envelopes hold, in the order of their ids.
    fn members(&self, envelopes: StreamId) -> Vec<Arc<Stream>> {
        let directory = &self.amendment.directory;
        let mut members: Vec<_> =
            directory.ledger.members(&envelopes).iter().filter_map(|&id| directory.stream(id)).cloned().collect();
        members.sort_unstable_by_key(|stream| stream.id);
        members
    }

    /// The windows that those streams reach over, and their number of records. A pool's lock keeps them still.
    fn rows_of(&mut self, envelopes: StreamId) -> Result<(Option<Range<Window>>, u64)> {
        let members = self.members(envelopes).into_iter().map(|stream| stream.id);
        let (locked, others): (Vec<_>, Vec<_>) = members.partition(|id| self.locked.streams.contains_key(id));
        let others = if others.is_empty() { Vec::new() } else { self.session.heads(&self.table, others)?.heads };
        // Only the batch that gives a stream envelopes meets rows of it in a feed.
        let is_new = !self.state.directory.ledger.derived.contains_key(&envelopes);
        let (fed, parcels) = if is_new { self.fed_reach(&locked)? } else { (None, 0) };
        let heads =
            locked.iter().map(|id| &self.locked.streams[id].head).chain(others.iter().flatten().map(|of| &of.head));
        let (versions, pool) = (heads.clone().map(Head::version).sum::<u64>(), &self.locked.streams[&envelopes]);
        let is_in_step = !self.state.directory.ledger.is_pool(envelopes) || pool.head.pooled_versions == versions;
        verify(is_in_step, "The head of a pool and those of its streams are not of one state.")?;
        let spans = heads.flat_map(|head| &head.spans);
        Ok((spans.clone().map(Span::windows).chain(fed).reduce(hull), spans.map(Span::records).sum::<u64>() + parcels))
    }

    /// The buckets that cannot be sealed from their rows: those are downsampled too far, or the bucket begins in erased time.
    fn lost(&self, envelopes: StreamId) -> Ranges {
        let (directory, definition) = (&self.amendment.directory, &self.state.definition);
        let (cut, before) = (&directory.resolution_of(envelopes).1.cut, directory.ledger.erased_before(envelopes));
        let erased =
            (before > Window::ALL.start).then(|| Timestamp::STORABLE.start..cut.ceil(definition.window.start(before)));
        union(definition.lost(cut, Timestamp::now()).into_iter().chain(erased))
    }

    /// The totals in `times`, from what is kept of the streams' rows or else from the stored envelopes.
    fn totals(&mut self, envelopes: StreamId, times: Range<Timestamp>, of_rows: bool) -> Result<Totals> {
        let ((number, resolution), members) =
            (self.amendment.directory.resolution_of(envelopes), self.members(envelopes));
        let granularity =
            if of_rows { Granularity::Points } else { Granularity::Envelopes(number, resolution.cut.clone()) };
        let (lost, mut totals) = (if of_rows { self.lost(envelopes) } else { Vec::new() }, Totals::new());
        for times in without(&[intersect(&times, &Timestamp::STORABLE)], &lost) {
            let subread = Subread::new(&self.state.directory.ledger, &members, times, granularity.clone());
            totals.extend(self.session.totals(&self.table, &self.state, subread, &resolution.cut.buckets)?);
        }
        Ok(totals)
    }

    pub(crate) fn append_totals(&mut self, envelopes: StreamId, totals: &Totals) -> Result<()> {
        let (_, resolution) = self.amendment.directory.resolution_of(envelopes);
        totals
            .iter()
            .try_for_each(|(start, tallies)| self.append_tallies(envelopes, resolution.cut.window(*start), 0, tallies))
    }

    /// All that envelopes with these totals would show. It confirms a guess of them, until they are erased.
    fn fingerprint(&self, envelopes: StreamId, totals: &Totals) -> Result<Hash> {
        let (attributes, mut bytes, mut plain) = (self.state.definition.summed(), Vec::new(), Vec::new());
        let directory = &self.amendment.directory;
        if let Some((start, _)) = totals.first().filter(|_| directory.ledger.erasable.is_some()) {
            let keys = directory.stream_keys(envelopes, directory.ledger.generation_of(envelopes))?;
            bytes.extend(keys.erased_with(directory.resolution_of(envelopes).1.cut.window(*start))?.expose());
        }
        for (start, tallies) in totals {
            for (attribute, tally) in attributes.iter().zip(tallies).filter(|(_, tally)| tally.moments.count > 0) {
                bytes.put_signed(start.0);
                bytes.put_unsigned(attribute.id.0.into());
                let parts = lanes::PARTS.map(|part| attribute.encode(&tally.moments, part));
                bytes.extend(parts.iter().flatten().flat_map(|lane| lane.to_bytes()));
                cipher::encode_extremes(tally.extremes.as_ref(), attribute.column.kind, &mut plain);
                bytes.put_bytes(&plain);
            }
        }
        Ok(hash(Label::TOTALS, &[&bytes]))
    }

    /// Gives sealed `totals` the `unfilled` columns, and returns the buckets that are left without.
    /// Were a bucket's rows not those of its envelope, the new columns would reveal the difference.
    fn fill(&self, totals: &mut Totals, of_rows: &Totals, unfilled: &[usize], cut: &Cut) -> Ranges {
        let (attributes, mut left) = (self.state.definition.summed(), Ranges::new());
        for (start, sealed) in totals {
            let is_same = |fresh: &&Vec<Tally>| {
                let sums =
                    |tally: &Tally| (tally.moments.count, tally.moments.sum.clone(), tally.moments.squares.clone());
                attributes
                    .iter()
                    .zip(&*sealed)
                    .zip(*fresh)
                    .all(|((attribute, a), b)| attribute.derivation.is_some() || sums(a) == sums(b))
            };
            let fresh = of_rows.binary_search_by_key(start, |(start, _)| *start).ok().map(|at| &of_rows[at].1);
            let bucket = [cut.around(&(*start..Timestamp(start.0 + 1)))];
            let is_read =
                |&at: &usize| attributes[at].derivation.iter().any(|of| common(&of.lacks, &bucket).is_empty());
            match fresh.filter(is_same) {
                Some(fresh) => unfilled.iter().for_each(|&at| sealed[at] = fresh[at].clone()),
                None if unfilled.iter().any(is_read) => left.extend(bucket),
                None => {}
            }
        }
        left
    }

    fn latest_row(&mut self, envelopes: StreamId, rows: Option<Range<Window>>) -> Result<Option<Timestamp>> {
        let (Some(windows), members) = (rows, self.members(envelopes)) else { return Ok(None) };
        let is_it = |other: &Stream| members.binary_search_by_key(&other.id, |stream| stream.id).is_ok();
        let time = self.state.definition.time().column.name;
        let start = self.state.definition.kept_bucket(self.state.definition.window.start(windows.end.plus(-1))).start;
        let last_window = Selection::all().from(start).streams(&is_it);
        let answer = Query::new(last_window).measure(&time, Statistic::Max).run(&self.table, &mut self.session)?;
        Ok(answer.rows.first().and_then(|row| if let Value::Time(time) = row.values[0] { Some(time) } else { None }))
    }

    /// Seals the buckets that have closed, and gives their number.
    pub fn close_buckets(&mut self, envelopes: StreamId, closing: Closing) -> Result<u64> {
        let (directory, head) = (self.amendment.directory.clone(), self.chains(envelopes).head.clone());
        let (rows, records) = self.rows_of(envelopes)?;
        let (Some(closable), (_, resolution)) =
            (closable(&directory, rows.clone(), &head, closing), directory.resolution_of(envelopes))
        else {
            return Ok(0);
        };
        let Some(until) = self.latest_row(envelopes, rows)?.map(|latest| closing.until(&resolution, latest)) else {
            return Ok(0);
        };
        if until <= closable.start {
            return Ok(0);
        } else if head.spans.len() >= MAX_SPANS {
            self.rewrite_envelopes(envelopes, false)?;
        }

        let table = self.table.clone();
        let log = &table.client().home().promises;
        let noted = lock(log).read()?.get(&envelopes.0[..]).cloned().unwrap_or_default();
        let read = |r: &mut Reader<'_>| Ok((Timestamp(r.signed()?)..Timestamp(r.signed()?), r.array()?));
        let mut promises: Vec<Promise> = Reader::new(&noted).list(read).unwrap_or_default();
        let (mut reached, mut marks, mut count) = (closed_until(&head), marks(&self.chains(envelopes).head), 0);
        promises.retain(|(times, _)| times.end > reached);
        for (times, promised) in &promises {
            let totals = self.totals(envelopes, times.clone(), true)?;
            if times.start == reached && self.fingerprint(envelopes, &totals)? == *promised {
                self.append_totals(envelopes, &totals)?;
                count += totals.len() as u64;
            } else {
                marks.push(reached.max(closable.start)..times.end);
            }
            reached = times.end;
        }
        let from = reached.max(closable.start);
        for times in slices(&resolution.cut, from..until.max(from), records) {
            let totals = self.totals(envelopes, times.clone(), true)?;
            promises.push((reached..times.end, self.fingerprint(envelopes, &totals)?));
            let mut noted = Vec::new();
            noted.put_list(&promises, |out, (times, hash)| {
                [times.start, times.end].iter().for_each(|time| out.put_signed(time.0));
                out.extend(hash);
            });
            lock(log).update(|_| vec![(envelopes.0.to_vec(), noted)])?;
            self.append_totals(envelopes, &totals)?;
            (reached, count) = (times.end, count + totals.len() as u64);
        }
        marks.extend(common(&self.lost(envelopes), &[closable.start..reached]));
        let chains = self.chains(envelopes);
        set_state(&mut chains.head, reached, union(marks));
        chains.is_changed = true;
        Ok(count)
    }

    /// Marks the closed buckets that hold any of `times` as incomplete.
    pub(crate) fn mark(&mut self, envelopes: StreamId, times: &[Range<Timestamp>]) {
        let (cut, head) =
            (self.state.directory.resolution_of(envelopes).1.cut.clone(), &mut self.chains(envelopes).head);
        let closed = common(times, &[Timestamp::STORABLE.start..closed_until(head)]);
        if !closed.is_empty() {
            set_state(head, closed_until(head), union(closed.iter().map(|times| cut.around(times)).chain(marks(head))));
        }
    }

    /// The stored envelopes in `times`.
    pub(crate) fn sealed_totals(&mut self, envelopes: StreamId, times: &[Range<Timestamp>]) -> Result<Totals> {
        let (cut, head) = (self.state.directory.resolution_of(envelopes).1.cut.clone(), &self.chains(envelopes).head);
        let stored = Vec::from_iter(head.windows().map(|windows| cut.start(windows.start)..cut.start(windows.end)));
        let (records, mut totals) = (head.spans.iter().map(Span::records).sum(), Totals::new());
        for times in common(times, &stored).into_iter().flat_map(|times| slices(&cut, times, records)) {
            totals.extend(self.totals(envelopes, times, false)?);
        }
        Ok(totals)
    }

    /// Moves a stream's envelopes to one new chain. With `reseal`, the incomplete ones get the
    /// totals that their rows have now.
    pub fn rewrite_envelopes(&mut self, envelopes: StreamId, reseal: bool) -> Result<()> {
        let (_, resolution) = self.amendment.directory.resolution_of(envelopes);
        let head = self.chains(envelopes).head.clone();
        let (cut, changed, mut incomplete) = (&resolution.cut, marks(&head), marks(&head));
        let stale = if reseal { without(&changed, &self.lost(envelopes)) } else { Vec::new() };
        let stored = head.windows().map(|windows| cut.start(windows.start)..cut.start(windows.end));
        let Some(all) = stored.into_iter().chain(stale.clone()).reduce(hull) else { return Ok(()) };
        let records = head.spans.iter().map(Span::records).sum::<u64>() + self.rows_of(envelopes)?.1;
        let (attributes, definition) = (self.state.definition.summed(), &self.state.definition);
        let is_unfilled = |&at: &usize| head.spans.iter().any(|span| attributes[at].is_missing_from(span, definition));
        let unfilled: Vec<usize> = (0..attributes.len()).filter(is_unfilled).collect();
        self.chains(envelopes).drop_chains(|_| true);
        for times in slices(&resolution.cut, all, records) {
            let mut totals = self.totals(envelopes, times.clone(), false)?;
            if !unfilled.is_empty() {
                let mut of_rows = self.totals(envelopes, times.clone(), true)?;
                of_rows.retain(|(start, _)| !changed.iter().any(|mark| mark.contains(start)));
                incomplete.extend(self.fill(&mut totals, &of_rows, &unfilled, cut));
            }
            for stale in stale.iter().map(|stale| intersect(stale, &times)).filter(|stale| !stale.is_empty()) {
                totals.retain(|(start, _)| !stale.contains(start));
                totals.extend(self.totals(envelopes, stale, true)?);
            }
            totals.sort_by_key(|(start, _)| *start);
            self.append_totals(envelopes, &totals)?;
        }
        set_state(&mut self.chains(envelopes).head, closed_until(&head), without(&union(incomplete), &stale));
        Ok(())
    }
}

impl Table {
    /// The envelopes of `streams` for which `is_due` holds, given the head of one of those and their own.
    /// Each comes with that stream. With `are_whole`, a pool counts only if all its streams are among them.
    fn due_envelopes(
        &self,
        mut streams: Vec<Arc<Stream>>,
        (is_wanted, are_whole): (impl Fn(StreamId) -> bool, bool),
        mut is_due: impl FnMut(&Head, &Head) -> bool,
    ) -> Result<Vec<(Arc<Stream>, StreamId)>> {
        let (directory, given) =
            (self.state().directory, streams.iter().map(|stream| stream.id).collect::<HashSet<_>>());
        let mut wanted: BTreeSet<_> = given.iter().flat_map(|&id| directory.envelopes_of(id)).copied().collect();
        wanted.retain(|id| {
            is_wanted(*id) && (!are_whole || directory.ledger.members(id).iter().all(|id| given.contains(id)))
        });
        streams.retain(|stream| directory.envelopes_of(stream.id).iter().any(|id| wanted.contains(id)));
        if streams.is_empty() {
            return Ok(Vec::new());
        }
        let ids = directory.ledger.with_envelopes(&streams);
        let heads = Session::new(self.client()).heads(self, ids.clone())?.heads;
        let head = |id: &StreamId| Some(&heads[ids.binary_search(id).ok()?].as_ref()?.head);
        let mut due = Vec::new();
        for (stream, id) in
            streams.iter().flat_map(|stream| directory.envelopes_of(stream.id).iter().map(move |id| (stream, id)))
        {
            if wanted.contains(id)
                && head(&stream.id).zip(head(id)).is_some_and(|(source, envelopes)| is_due(source, envelopes))
            {
                wanted.remove(id);
                due.push((stream.clone(), *id));
            }
        }
        Ok(due)
    }

    /// Commits what `change` does to each of these streams of envelopes.
    fn change_envelopes(
        &self,
        due: &[(Arc<Stream>, StreamId)],
        mut change: impl FnMut(&mut Batch, StreamId) -> Result<()>,
    ) -> Result<()> {
        for due in due.chunks(STREAMS_AT_ONCE) {
            let mut batch = Batch::begin(self, due.iter().map(|(stream, _)| stream.clone()))?;
            due.iter().try_for_each(|(_, id)| change(&mut batch, *id))?;
            batch.commit()?;
        }
        Ok(())
    }

    fn close_buckets(&self, streams: Vec<Arc<Stream>>, closing: Closing) -> Result<u64> {
        let may_seal = |directory: &Directory, envelopes: StreamId| {
            (closing == Closing::Idle && self.is_own())
                || directory.signer(Timestamp::now()).is_ok_and(|me| is_sealer(directory, me, envelopes))
        };
        let (directory, mut sealed) = (self.state().directory, 0);
        let due = self.due_envelopes(
            streams,
            (|id| may_seal(&directory, id), closing == Closing::Idle),
            |source, envelopes| may_close(&directory, source, envelopes, closing),
        )?;
        self.change_envelopes(&due, |batch, id| {
            if may_seal(&batch.state.directory, id) {
                sealed += batch.close_buckets(id, closing)?;
            }
            Ok(())
        })?;
        Ok(sealed)
    }

    /// The rows are committed by now, so a failure here must not look like theirs. The next write
    /// tries again, and [`Self::maintain`] reports it.
    pub(super) fn seal_after_write(&self, streams: Vec<Arc<Stream>>) {
        if !streams.is_empty() {
            let _ = self.close_buckets(streams, Closing::Passed);
        }
    }

    fn writable_matching(&self, filter: &Filter) -> Result<Vec<Arc<Stream>>> {
        let (streams, filter) = (self.writable_streams()?, filter.checked(&self.state().definition)?);
        Ok(streams.into_iter().filter(|stream| filter.matches(stream)).collect())
    }

    /// Seals the buckets that have closed in the streams of which this identity is the sealer, and
    /// gives their number. Writes do this by themselves. The owner can declare any stream idle.
    pub fn seal_envelopes(&self, streams: &Filter, closing: Closing) -> Result<u64> {
        self.close_buckets(self.writable_matching(streams)?, closing)
    }

    /// Seals incomplete buckets again, and gives the number of streams that had any. A reader who
    /// has both versions of a bucket learns the total of the rows that changed, so this must be confirmed.
    pub fn reseal_envelopes(&self, streams: &Filter, leaks: Leaks) -> Result<u64> {
        self.check_own("seal a bucket again")?;
        let mut stale = Ranges::new();
        let streams = self.due_envelopes(self.writable_matching(streams)?, (|_| true, true), |_, envelopes| {
            stale.extend(marks(envelopes));
            !marks(envelopes).is_empty()
        })?;
        if !streams.is_empty() && leaks == Leaks::Refuse {
            let times = timecrypt_seal::data::time::describe_ranges(&union(stale));
            return Err(Error::new(ErrorKind::Unconfirmed, "sealing a bucket again reveals the rows that came late").with_detail(format!(
                "Buckets {times} are incomplete, in {} streams. A reader can subtract the old totals from the new ones, \
                 and where one row came late, that is its value.",
                streams.len()
            )));
        }
        self.change_envelopes(&streams, |batch, id| {
            if marks(&batch.chains(id).head).is_empty() { Ok(()) } else { batch.rewrite_envelopes(id, true) }
        })?;
        Ok(streams.len() as u64)
    }
}
