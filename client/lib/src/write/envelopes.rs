//! Envelopes: each closed bucket's totals, sealed again as a record of a derived stream.
//!
//! Two versions of an envelope would reveal the late rows between them, and the store keeps even
//! those of a batch that it fails. So a stream has one sealer, which notes a *promise* on disk
//! before an envelope leaves. After a failure it seals the same totals again, or none.

use super::batch::Batch;
use super::upkeep::{MAX_SPANS, STREAMS_AT_ONCE};
use crate::handle::Table;
use crate::handle::session::Session;
use crate::read::columns::{Totals, slices};
use crate::read::query::Query;
use crate::read::selection::Selection;
use crate::read::subread::{Granularity, Subread};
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
use timecrypt_seal::error::{Error, ErrorKind, Result};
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

/// The buckets that might close, by the heads alone.
fn closable(directory: &Directory, source: &Head, envelopes: &Head, closing: Closing) -> Option<Range<Timestamp>> {
    let (rows, (_, resolution)) =
        (directory.definition().ok()?.window.times(&source.windows()?), directory.resolution_of(envelopes.stream));
    let rows = intersect(&rows, &Timestamp::STORABLE);
    let from = closed_until(envelopes).max(resolution.cut.floor(rows.start));
    Some(from..closing.until(&resolution, Timestamp(rows.end.0 - 1))).filter(|times| !times.is_empty())
}

impl Batch {
    /// Marks the closed buckets that hold any of `times`, which are in order, as incomplete.
    pub fn note_change(&mut self, stream: StreamId, times: impl IntoIterator<Item = Range<Timestamp>> + Clone) {
        let directory = self.state.directory.clone();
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

    /// Like [`Self::note_change`], where rows go and `erased` has none left. A bucket that lies wholly
    /// in that is not incomplete but empty. Gives the windows of the envelopes that would still show
    /// those rows, for the caller to drop. Retention lets a bucket stand until all of it has expired.
    pub fn note_removal(
        &mut self,
        stream: StreamId,
        changed: Ranges,
        erased: &Ranges,
    ) -> Vec<(StreamId, Range<Window>)> {
        self.note_change(stream, changed.iter().cloned());
        let changed = if self.intent == Intent::Retention { Vec::new() } else { changed };
        let (directory, mut windows) = (self.state.directory.clone(), Vec::new());
        for &envelopes in directory.envelopes_of(stream) {
            let (cut, chains) = (&directory.resolution_of(envelopes).1.cut, self.chains(envelopes));
            let (empty, until) = (union(erased.iter().map(|times| cut.within(times))), closed_until(&chains.head));
            let left = without(&marks(&chains.head), &empty);
            if left != marks(&chains.head) {
                set_state(&mut chains.head, until, left);
                chains.is_changed = true;
            }
            let closed = common(&changed, &[Timestamp::STORABLE.start..until]);
            let stale = union(closed.iter().map(|times| cut.around(times)).chain(empty));
            windows.extend(stale.iter().map(|times| (envelopes, cut.windows(times))));
        }
        windows
    }

    /// The streams of which this writer is the sealer, and in which this batch may close a bucket.
    pub fn closing_streams(&self) -> Vec<Arc<Stream>> {
        let directory = &self.state.directory;
        if directory.ledger.resolutions.is_empty() {
            return Vec::new();
        }
        let changed = self.locked.streams.iter().filter(|(id, chains)| chains.is_changed && **id == chains.stream.id);
        let closes = |id: StreamId, head: &Head| {
            let mut envelopes = directory.envelopes_of(id).iter().map(|id| &self.locked.streams[id].head);
            !directory.ledger.listed.contains_key(&id)
                || (directory.ledger.sealer(id) == self.amendment.signer
                    && envelopes.any(|envelopes| closable(directory, head, envelopes, Closing::Passed).is_some()))
        };
        changed.filter(|(id, chains)| closes(**id, &chains.head)).map(|(_, chains)| chains.stream.clone()).collect()
    }

    /// The totals in `times`, from what is kept of the stream's rows or else from its stored envelopes.
    fn totals(&mut self, envelopes: StreamId, times: Range<Timestamp>, of_rows: bool) -> Result<Totals> {
        let ((number, resolution), source) =
            (self.amendment.directory.resolution_of(envelopes), self.chains(envelopes).stream.clone());
        let granularity =
            if of_rows { Granularity::Points } else { Granularity::Envelopes(number, resolution.cut.clone()) };
        let (lost, mut totals) = (
            if of_rows { self.state.definition.lost(&resolution.cut, Timestamp::now()) } else { Vec::new() },
            Totals::new(),
        );
        for times in without(&[intersect(&times, &Timestamp::STORABLE)], &lost) {
            let subread =
                Subread::new(&self.state.directory.ledger, std::slice::from_ref(&source), times, granularity.clone());
            totals.extend(self.session.totals(&self.table, &self.state, subread, &resolution.cut.buckets)?);
        }
        Ok(totals)
    }

    fn append_totals(&mut self, envelopes: StreamId, totals: &Totals) -> Result<()> {
        let (_, resolution) = self.amendment.directory.resolution_of(envelopes);
        totals
            .iter()
            .try_for_each(|(start, tallies)| self.append_tallies(envelopes, resolution.cut.window(*start), 0, tallies))
    }

    /// All that envelopes with these totals would show.
    fn fingerprint(&self, totals: &Totals) -> Hash {
        let (attributes, mut bytes, mut plain) = (self.state.definition.summed(), Vec::new(), Vec::new());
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
        hash(Label::TOTALS, &[&bytes])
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

    fn latest_row(&mut self, stream: StreamId) -> Result<Option<Timestamp>> {
        let Some(windows) = self.chains(stream).head.windows() else { return Ok(None) };
        let (is_it, time) = (|other: &Stream| other.id == stream, self.state.definition.time().column.name);
        let start = self.state.definition.kept_bucket(self.state.definition.window.start(windows.end.plus(-1))).start;
        let last_window = Selection::all().from(start).streams(&is_it);
        let answer = Query::new(last_window).measure(&time, Statistic::Max).run(&self.table, &mut self.session)?;
        Ok(answer.rows.first().and_then(|row| if let Value::Time(time) = row.values[0] { Some(time) } else { None }))
    }

    /// Seals the buckets that have closed, and gives their number.
    pub fn close_buckets(&mut self, envelopes: StreamId, closing: Closing) -> Result<u64> {
        let (directory, source) = (self.amendment.directory.clone(), self.chains(envelopes).stream.id);
        let (rows, head) = (self.chains(source).head.clone(), self.chains(envelopes).head.clone());
        let (Some(closable), (_, resolution)) =
            (closable(&directory, &rows, &head, closing), directory.resolution_of(envelopes))
        else {
            return Ok(0);
        };
        let Some(until) = self.latest_row(source)?.map(|latest| closing.until(&resolution, latest)) else {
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
        let (mut reached, mut marks, mut count) = (closed_until(&head), marks(&head), 0);
        promises.retain(|(times, _)| times.end > reached);
        for (times, promised) in &promises {
            let totals = self.totals(envelopes, times.clone(), true)?;
            if times.start == reached && self.fingerprint(&totals) == *promised {
                self.append_totals(envelopes, &totals)?;
                count += totals.len() as u64;
            } else {
                marks.push(reached.max(closable.start)..times.end);
            }
            reached = times.end;
        }
        let from = reached.max(closable.start);
        for times in slices(&resolution.cut, from..until.max(from), rows.spans.iter().map(Span::records).sum()) {
            let totals = self.totals(envelopes, times.clone(), true)?;
            promises.push((reached..times.end, self.fingerprint(&totals)));
            let mut noted = Vec::new();
            noted.put_list(&promises, |out, (times, hash)| {
                [times.start, times.end].iter().for_each(|time| out.put_signed(time.0));
                out.extend(hash);
            });
            lock(log).update(|_| vec![(envelopes.0.to_vec(), noted)])?;
            self.append_totals(envelopes, &totals)?;
            (reached, count) = (times.end, count + totals.len() as u64);
        }
        marks
            .extend(common(&self.state.definition.lost(&resolution.cut, Timestamp::now()), &[closable.start..reached]));
        let chains = self.chains(envelopes);
        set_state(&mut chains.head, reached, union(marks));
        chains.is_changed = true;
        Ok(count)
    }

    /// Moves a stream's envelopes to one new chain. With `reseal`, the incomplete ones get the
    /// totals that their rows have now.
    pub fn rewrite_envelopes(&mut self, envelopes: StreamId, reseal: bool) -> Result<()> {
        let (_, resolution) = self.amendment.directory.resolution_of(envelopes);
        let (head, source) = (self.chains(envelopes).head.clone(), self.chains(envelopes).stream.id);
        let (cut, changed, mut incomplete) = (&resolution.cut, marks(&head), marks(&head));
        let stale =
            if reseal { without(&changed, &self.state.definition.lost(cut, Timestamp::now())) } else { Vec::new() };
        let stored = head.windows().map(|windows| cut.start(windows.start)..cut.start(windows.end));
        let Some(all) = stored.into_iter().chain(stale.clone()).reduce(hull) else { return Ok(()) };
        let records = head.spans.iter().chain(&self.chains(source).head.spans).map(Span::records).sum();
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
    /// The streams of `candidates` that have envelopes for which `is_due` holds, given both heads.
    fn with_envelopes(
        &self,
        mut candidates: Vec<Arc<Stream>>,
        mut is_due: impl FnMut(&Head, &Head) -> bool,
    ) -> Result<Vec<Arc<Stream>>> {
        let directory = self.state().directory;
        candidates.retain(|stream| !directory.envelopes_of(stream.id).is_empty());
        if candidates.is_empty() {
            return Ok(candidates);
        }
        let ids = candidates.iter().flat_map(|stream| directory.envelopes_of(stream.id).iter().chain([&stream.id]));
        let mut ids: Vec<StreamId> = ids.copied().collect();
        ids.sort_unstable();
        let heads = Session::new(self.client()).heads(self, ids.clone())?.heads;
        let head = |id: &StreamId| Some(&heads[ids.binary_search(id).ok()?].as_ref()?.head);
        candidates.retain(|stream| {
            let pairs = directory.envelopes_of(stream.id).iter().filter_map(|id| head(&stream.id).zip(head(id)));
            pairs.filter(|(source, envelopes)| is_due(source, envelopes)).count() > 0
        });
        Ok(candidates)
    }

    /// Commits what `change` does to each stream of envelopes of `streams`.
    fn change_envelopes(
        &self,
        streams: &[Arc<Stream>],
        mut change: impl FnMut(&mut Batch, StreamId) -> Result<()>,
    ) -> Result<()> {
        for streams in streams.chunks(STREAMS_AT_ONCE) {
            let mut batch = Batch::begin(self, streams.iter().cloned())?;
            let directory = batch.state.directory.clone();
            streams
                .iter()
                .flat_map(|stream| directory.envelopes_of(stream.id))
                .try_for_each(|&id| change(&mut batch, id))?;
            batch.commit()?;
        }
        Ok(())
    }

    fn close_buckets(&self, mut streams: Vec<Arc<Stream>>, closing: Closing) -> Result<u64> {
        let may_seal = |directory: &Directory, stream: StreamId| {
            (closing == Closing::Idle && self.is_own())
                || directory.signer(Timestamp::now()).is_ok_and(|me| me == directory.ledger.sealer(stream))
        };
        let (directory, mut sealed) = (self.state().directory, 0);
        streams.retain(|stream| may_seal(&directory, stream.id));
        let due = self
            .with_envelopes(streams, |source, envelopes| closable(&directory, source, envelopes, closing).is_some())?;
        self.change_envelopes(&due, |batch, id| {
            if may_seal(&batch.state.directory, batch.state.directory.ledger.source(id)) {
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
        let streams = self.with_envelopes(self.writable_matching(streams)?, |_, envelopes| {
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
