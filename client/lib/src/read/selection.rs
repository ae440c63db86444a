//! Which rows a query or scan is about.

use super::reach::Reach;
use super::search::Top;
use super::subread::{Subread, without_removed};
use crate::handle::session::Session;
use crate::handle::{ATTEMPTS, State, Table};
use crate::spool::removals::before;
use crate::spool::spill::SpoolReader;
use crate::spool::{Mark, Spool};
use crate::store::transaction::Mode;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use timecrypt_core::ids::{ColumnId, StreamId};
use timecrypt_core::link::Positions;
use timecrypt_seal::data::buckets::describe_seconds;
use timecrypt_seal::data::time::{Timestamp, intersect};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::condition::Condition;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Attribute, Column, Definition};

/// A range of time and a set of streams. The default is everything.
#[derive(Clone)]
pub struct Selection<'a> {
    pub(crate) range: Range<Timestamp>,
    /// Each with its values in order.
    tags: Vec<(String, Vec<Value<'static>>)>,
    filter: Option<&'a (dyn Fn(&Stream) -> bool + Sync)>,
    /// Other tags that the caller goes by.
    shown: Vec<String>,
    pub(crate) drafts: &'a [Column],
    /// Only for a scan.
    pub(super) condition: Option<&'a Condition>,
    pub(super) top: Option<&'a Top>,
    /// If not empty, the only records to read.
    pub(crate) only: Vec<Positions>,
    pub(super) is_whole: bool,
    pub(crate) max_age: Option<Duration>,
    pub(crate) pending: Option<(&'a Spool, Mark)>,
}

impl Default for Selection<'_> {
    fn default() -> Self {
        Self {
            range: Timestamp::STORABLE,
            tags: Vec::new(),
            filter: None,
            shown: Vec::new(),
            drafts: &[],
            condition: None,
            top: None,
            only: Vec::new(),
            is_whole: false,
            max_age: None,
            pending: None,
        }
    }
}

impl<'a> Selection<'a> {
    /// Every row.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only rows at or after `time`.
    #[must_use]
    pub fn from(self, time: Timestamp) -> Self {
        let time = time.min(Timestamp::STORABLE.end);
        Self { range: intersect(&self.range, &(time..Timestamp::STORABLE.end)), ..self }
    }

    /// Only rows before `time`.
    #[must_use]
    pub fn to(self, time: Timestamp) -> Self {
        Self { range: intersect(&self.range, &(Timestamp::STORABLE.start..time)), ..self }
    }

    /// Only streams whose tag `name` has one of `values`. [`Value::Null`] matches a missing tag.
    #[must_use]
    pub fn tag<'v>(mut self, name: &str, values: impl IntoIterator<Item = impl Into<Value<'v>>>) -> Self {
        let mut values: Vec<_> = values.into_iter().map(|value| value.into().into_owned()).collect();
        values.sort_unstable();
        self.tags.push((name.to_owned(), values));
        self
    }

    /// Only streams for which `filter` holds.
    #[must_use]
    pub fn streams(self, filter: &'a (dyn Fn(&Stream) -> bool + Sync)) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// Reads only through views that show these tags, and fails if none does. Name those that a filter on
    /// streams or the reader of a scan looks at: a tag that a view hides looks like NULL.
    #[must_use]
    pub fn showing(mut self, tags: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.shown.extend(tags.into_iter().map(|tag| tag.as_ref().to_owned()));
        self
    }

    pub(crate) fn tags_used(&self, definition: &Definition) -> Vec<ColumnId> {
        let names = self.tags.iter().map(|(name, _)| name).chain(&self.shown);
        let tags = names.filter_map(|name| definition.attribute_as(name, true).ok());
        tags.filter(|tag| !tag.is_draft()).map(|tag| tag.id).collect()
    }

    /// As if the rows, edits and deletions that `spool` got before `mark` had been written.
    #[must_use]
    pub fn with_pending(self, spool: &'a Spool, mark: Mark) -> Self {
        Self { pending: Some((spool, mark)), ..self }
    }

    /// Fails with [`ErrorKind::Stale`] if a stream's writer last vouched for it longer ago than this.
    #[must_use]
    pub fn max_age(self, max_age: Duration) -> Self {
        Self { max_age: Some(max_age), ..self }
    }

    /// Makes a scan fail with [`ErrorKind::Decayed`] once it comes to rows that have been downsampled,
    /// as a query does. Otherwise it passes over them, with a [`Note`](crate::read::note::Note).
    #[must_use]
    pub fn whole(self) -> Self {
        Self { is_whole: true, ..self }
    }

    /// As if the table had these drafts as well. They are NULL, except in pending rows.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn with_drafts(self, drafts: &'a [Column]) -> Self {
        Self { drafts, ..self }
    }

    pub(crate) fn matches(&self, stream: &Stream) -> bool {
        self.tags.iter().all(|(name, values)| values.binary_search(stream.tag(name)).is_ok())
            && self.filter.is_none_or(|filter| filter(stream))
    }

    /// The selected rows that are pending, by stream.
    pub(crate) fn pending_rows<'s>(
        &'s self,
        attributes: &'s [Attribute],
    ) -> Result<impl Iterator<Item = (Arc<Stream>, SpoolReader)>> {
        let read = |(spool, mark): (&'s Spool, Mark)| {
            spool.readers_within(attributes, (Mark::START..mark, self.range.clone()), |stream| self.matches(stream))
        };
        Ok(self.pending.map(read).transpose()?.into_iter().flatten())
    }

    /// `subreads` without the stored rows that pending changes have taken away.
    pub(crate) fn unremoved(&self, subreads: Vec<Subread>, state: &State) -> Vec<Subread> {
        without_removed(subreads, self.pending, &state.directory.ledger)
    }

    /// In the order of their ids.
    fn select(&self, table: &Table, state: &State) -> Result<Vec<Arc<Stream>>> {
        for (name, values) in &self.tags {
            let kind = state.definition.attribute_as(name, true)?.column.kind;
            values.iter().try_for_each(|value| kind.accept(value).map(drop))?;
        }
        let reach = Reach::of(&state.directory);
        reach.check(table)?;
        let is_selected = |stream: &&Arc<Stream>| reach.holds(stream.id) && self.matches(stream);
        let listed = self.tags.iter().map(|(name, values)| state.directory.streams_with(name, values));
        let candidates = listed.min_by_key(Vec::len).unwrap_or_else(|| state.directory.streams.iter().collect());
        let mut streams: Vec<_> = candidates.into_iter().filter(is_selected).cloned().collect();
        streams.sort_unstable_by_key(|stream| stream.id);
        Ok(streams)
    }

    /// Marks the pending changes that hide selected windows of a stream that has been written since.
    pub(crate) fn note_outdated(&self, table: &Table, session: &mut Session, streams: &[Arc<Stream>]) -> Result<()> {
        let Some((spool, mark)) = self.pending.filter(|(spool, _)| spool.has_removals()) else { return Ok(()) };
        let hiding = |stream: &Stream| {
            let is_selected = |times: &Range<Timestamp>| !intersect(times, &self.range).is_empty();
            let removals = before(spool.removals(stream), mark).iter().map(|(_, removal)| removal);
            removals.filter(move |removal| removal.stored.iter().any(is_selected))
        };
        let streams: Vec<_> = streams.iter().filter(|stream| hiding(stream).next().is_some()).collect();
        if !streams.is_empty() {
            let heads = session.heads(table, streams.iter().map(|stream| stream.id).collect())?.heads;
            for (stream, found) in streams.into_iter().zip(heads) {
                let version = found.map_or(Ok(u64::MAX), |found| session.version_of(table, &found.head))?;
                hiding(stream).for_each(|removal| _ = removal.is_outdated.fetch_or(removal.version < version, Relaxed));
            }
        }
        Ok(())
    }

    /// Fails if the writers of `streams` last vouched for them too long ago, and otherwise gives that time. Without a
    /// maximum age it reads nothing.
    pub(super) fn check_vouched(
        &self,
        table: &Table,
        session: &mut Session,
        streams: Vec<StreamId>,
    ) -> Result<Option<Timestamp>> {
        let Some(max_age) = self.max_age else { return Ok(None) };
        let since = Timestamp(Timestamp::now().0.saturating_sub(max_age.as_micros().try_into().unwrap_or(i64::MAX)));
        let as_of = session.as_of(table, streams, since)?;
        check_age(as_of, self.max_age).map(|()| as_of)
    }

    /// Calls `read` with the selected streams, trusting that the directory is as it was last seen.
    /// The reply says if it has grown, and only if that matters is `read` called again.
    pub(crate) fn resolve<T>(
        &self,
        table: &Table,
        session: &mut Session,
        mut read: impl FnMut(&mut Session, &State, Vec<Arc<Stream>>) -> Result<T>,
    ) -> Result<T> {
        let is_first = !session.store.has_begun() && session.store.mode() != Mode::Writing;
        for attempt in 0..ATTEMPTS {
            let mut state = table.state();
            let known = state.definition.clone();
            if !self.drafts.is_empty() {
                state.definition = Arc::new(known.with(self.drafts, true)?);
            }
            let (reset, base) = (state.directory.ledger.reset, state.directory.ledger.base());
            let is_superseded =
                |now: &State| now.definition.downsampled != known.downsampled || now.directory.ledger.reset != reset;
            session.planned = Some(known.clone());
            let result = self.select(table, &state).and_then(|streams| {
                self.note_outdated(table, session, &streams)?;
                read(session, &state, streams)
            });
            session.planned = None;
            match result {
                Err(_) if is_first && session.start_over() => continue,
                Err(error) if error.kind() == ErrorKind::Unavailable && is_superseded(&table.state()) => {}
                Err(error) if error.sqlstate().is_some() => return Err(error),
                // The column or the grant may be newer than what is known here.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotGranted) && attempt == 0 => {
                    drop(session.heads(table, Vec::new())?)
                }
                Err(error) => return Err(error),
                Ok(result) => {
                    let now = table.state();
                    let mut added = now.directory.streams.iter().skip(state.directory.streams.len());
                    let missed = added.any(|stream| stream.listed < session.directory_length && self.matches(stream));
                    let may_be_regranted = !table.is_own() && now.directory.len() > state.directory.len();
                    if !missed && !may_be_regranted && now.definition == known && now.directory.ledger.base() == base {
                        return now.directory.check_erasure_key().map(|()| result);
                    }
                }
            }
            session.isolate();
        }
        Err(Error::unverified("The directory keeps changing within one snapshot."))
    }
}

impl std::fmt::Debug for Selection<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Selection").field("range", &self.range).field("tags", &self.tags).finish_non_exhaustive()
    }
}

/// Fails if an answer that holds as of `as_of` is older than `max_age`.
pub fn check_age(as_of: Option<Timestamp>, max_age: Option<Duration>) -> Result<()> {
    match as_of.zip(max_age) {
        Some((as_of, max_age)) if i128::from(Timestamp::now().0) - i128::from(as_of.0) > max_age.as_micros() as i128 => {
            Err(Error::new(ErrorKind::Stale, format!("the answer is older than {}", describe_seconds(max_age.as_secs().max(1))))
                .with_detail(format!("A writer of one of its streams last signed it at {as_of}."))
                .with_hint("The store may be behind, or the stream idle. With a heartbeat, each writer's `timecrypt maintain` signs its idle streams."))
        }
        _ => Ok(()),
    }
}
