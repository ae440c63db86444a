//! Checks a spool's rows against unique keys.
//!
//! Every key has the time, so a row can conflict only with those of its instant. A write locks each stream that can
//! hold one, reads the times of its rows there, and compares. So the store learns which streams agree in a key's tags.

use super::existing::Existing;
use super::removal::with_pending;
use super::taken::without_taken;
use crate::handle::Table;
use crate::handle::session::Session;
use crate::read::scan::{Cursor, Order, ScanRow};
use crate::read::selection::Selection;
use crate::spool::{Mark, Spool};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_seal::data::time::{Ranges, Timestamp, hull, join_closest, union};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result, printable};
use timecrypt_seal::schema::alteration::Key;
use timecrypt_seal::schema::stream::{Stream, Tags};
use timecrypt_seal::schema::{Definition, Role};

/// Each range of a spool's times takes a round trip. Past this many, the closest are joined.
const MAX_RANGES: usize = 32;

type Values = Vec<Value<'static>>;

/// The values that two rows share.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[cfg_attr(not(feature = "internals"), allow(unnameable_types))]
pub struct Duplicate {
    /// Their time.
    pub time: Timestamp,
    /// Those of the key's columns, each with its name. A column that has never had a value is left out.
    pub values: Vec<(String, Value<'static>)>,
}

impl From<Duplicate> for Error {
    fn from(Duplicate { time, values }: Duplicate) -> Self {
        let shown: Vec<_> = values.iter().map(|(name, value)| format!(", {name}={value}")).collect();
        Self::new(ErrorKind::Duplicate, "two rows would have the same unique key")
            .with_detail(printable(&format!("The key is {time}{}.", shown.concat())))
    }
}

/// The keys that hold once `spool` is written, under the names from before.
pub(super) fn keys_for(definition: &Definition, spool: &Spool) -> Vec<Key> {
    spool.deferred.alteration.as_ref().map_or_else(|| definition.keys.clone(), |of| of.keys_after(&definition.keys))
}

/// Whether rows of two streams can conflict.
pub(super) fn spans_streams(key: &Key, definition: &Definition) -> bool {
    let mut tags = definition.live().filter(|tag| tag.column.role == Role::Tag && !tag.is_draft());
    tags.any(|tag| !key.columns().contains(&tag.column.name))
}

/// What a stream has of a key. Its fields count as NULL.
fn part_of(key: &Key, stream: &Stream) -> Values {
    key.columns().iter().map(|name| stream.tag(name).clone()).collect()
}

impl Table {
    /// Fails if `next` is the first to have a key that its writers for some streams could not check.
    pub(super) fn check_writers_can_go_on(&self, next: &Definition) -> Result<()> {
        let (state, spans) = (self.state(), |of: &Definition| of.keys.iter().any(|key| spans_streams(key, of)));
        let mut writers = state.directory.ledger.holders().filter(|holder| holder.is_live() && holder.view().is_none());
        if spans(next) && !spans(&state.definition) && writers.any(|writer| !writer.is_table_wide()) {
            return Err(Error::usage(
                "a key would leave out a tag, and the table's writers for some streams could not check it",
            )
            .with_hint("Put every tag in the key, or make them writers for all streams."));
        }
        Ok(())
    }

    /// The streams that a write of `spool` must lock beside its `own`.
    pub(super) fn rivals(&self, spool: &Spool, own: &[Arc<Stream>]) -> Result<Vec<Arc<Stream>>> {
        let state = self.state();
        let adds_keys = spool.deferred.alteration.as_ref().is_some_and(|of| !of.added_keys.is_empty());
        let takes_all = adds_keys || spool.deferred.is_whole;
        let keys = keys_for(&state.definition, spool).into_iter().filter(|key| spans_streams(key, &state.definition));
        let parts = |key: Key| (own.iter().map(|stream| part_of(&key, stream)).collect::<BTreeSet<_>>(), key);
        let parts: Vec<_> = keys.map(parts).collect();
        if !takes_all && parts.is_empty() {
            return Ok(Vec::new());
        } else if !state.directory.keys.has_roots() && !state.directory.keys.is_owner() {
            return Err(Error::new(
                ErrorKind::NotGranted,
                "a writer for some streams cannot check a key that leaves out a tag",
            )
            .with_hint("The table's owner makes it a writer for all streams, or drops the key."));
        }
        let own: HashSet<_> = own.iter().map(|stream| stream.id).collect();
        let is_rival =
            |stream: &Stream| takes_all || parts.iter().any(|(parts, key)| parts.contains(&part_of(key, stream)));
        Ok(state
            .directory
            .streams
            .iter()
            .filter(|stream| !own.contains(&stream.id) && is_rival(stream))
            .cloned()
            .collect())
    }
}

/// One key against one spool.
pub(super) struct Check<'a> {
    pub table: &'a Table,
    pub key: &'a Key,
    pub spool: &'a Spool,
    /// Only the rows from this mark on are new. `None` compares all rows of the table.
    pub since: Option<Mark>,
    pub existing: Existing,
}

/// A row among those of one instant and key.
struct Met {
    stream: Arc<Stream>,
    is_pending: bool,
    /// What an import compares, to skip a row that is stored.
    compared: Values,
}

impl Check<'_> {
    pub fn run(&self, session: &mut Session) -> Result<Option<Duplicate>> {
        let Self { table, key, spool, .. } = *self;
        let used = spool.used_columns();
        let (definition, attributes) = with_pending(&table.state().definition, &used)?;
        let has_values = |name: &&String| {
            definition.attribute(name).is_ok_and(|of| !of.is_draft() || used.iter().any(|column| column.name == **name))
        };
        let names: Vec<&String> = key.columns().iter().filter(has_values).collect();
        if names.len() < key.columns().len() && !key.has_equal_nulls() {
            return Ok(None);
        }
        let (tags, fields): (Vec<&str>, Vec<&str>) =
            names.iter().map(|name| name.as_str()).partition(|name| definition.attribute_as(name, true).is_ok());

        let (mut times, mut parts, mut replaced) = (Ranges::new(), BTreeSet::new(), BTreeMap::new());
        let marks = self.since.unwrap_or(Mark::END)..Mark::END;
        for (stream, mut reader) in spool.readers_within(&attributes[..1], (marks, Timestamp::STORABLE), |_| true)? {
            let mut own = Ranges::new();
            while let Some(points) = reader.next()? {
                for time in points.times().iter().map(|&time| Timestamp(time)) {
                    match own.last_mut() {
                        Some(last) if time.0 - last.end.0 < definition.window.micros() => last.end.0 = time.0 + 1,
                        _ => own.push(time..Timestamp(time.0 + 1)),
                    }
                }
            }
            if let Some(range) = own.iter().cloned().reduce(hull) {
                parts.insert(part_of(key, &stream));
                replaced.extend((self.existing == Existing::Replace).then(|| (sorted(&stream), range)));
                times.extend(join_closest(own, MAX_RANGES, |_| true));
            }
        }
        let times = self.since.map_or(vec![Timestamp::STORABLE], |_| join_closest(union(times), MAX_RANGES, |_| true));

        let skips = matches!(self.existing, Existing::Skip | Existing::Append);
        let compared = spool.columns().filter(|column| skips && definition.attribute_as(&column.name, false).is_ok());
        let asked: Vec<&str> = fields.iter().copied().chain(compared.map(|column| column.name.as_str())).collect();
        let filter = |stream: &Stream| self.since.is_none() || parts.contains(&part_of(key, stream));
        let is_replaced = |row: &ScanRow<'_>| {
            let range = || replaced.get(&sorted(row.stream()));
            !replaced.is_empty()
                && !row.is_pending()
                && range().is_some_and(|range: &Range<_>| range.contains(&row.time()))
        };
        for range in times {
            let mut selection = Selection::all().from(range.start).to(range.end).streams(&filter).showing(&tags);
            (selection.drafts, selection.pending) = (&used, Some((spool, Mark::END)));
            let copy = without_taken(table, || &mut *session, &selection)?;
            selection.pending = Some((copy.as_ref().unwrap_or(spool), Mark::END));
            let mut cursor = Cursor::open(table, session, &selection, &asked, Order::Ascending)?;
            let (mut instant, mut met) = (range.start, BTreeMap::<Values, Option<Met>>::new());
            while let Some(row) = cursor.next(&mut |pager| pager.next(session))? {
                if std::mem::replace(&mut instant, row.time()) != row.time() {
                    met.clear();
                }
                let of_fields = |range: Range<usize>| range.map(|index| row.field(index).into_owned());
                let of_tags = tags.iter().map(|name| row.stream().tag(name).clone());
                let values: Values = of_tags.chain(of_fields(0..fields.len())).collect();
                if is_replaced(&row) || (!key.has_equal_nulls() && values.iter().any(Value::is_null)) {
                    continue;
                }
                let compared = of_fields(fields.len()..asked.len()).collect();
                let this = Met { stream: row.stream().clone(), is_pending: row.is_pending(), compared };
                match met.get_mut(&values).map(Option::take) {
                    None => drop(met.insert(values, Some(this))),
                    Some(Some(first)) if skips && first.is_skipped_for(&this) => {}
                    Some(_) => {
                        let names = tags.iter().chain(&fields).map(|&name| name.to_owned());
                        return Ok(Some(Duplicate { time: instant, values: names.zip(values).collect() }));
                    }
                }
            }
        }
        Ok(None)
    }
}

/// A spool's stream and the directory's list their tags in orders of their own.
fn sorted(stream: &Stream) -> Tags {
    let mut tags = stream.tags.clone();
    tags.sort();
    tags
}

impl Met {
    fn is_skipped_for(&self, other: &Self) -> bool {
        self.is_pending != other.is_pending
            && self.compared == other.compared
            && sorted(&self.stream) == sorted(&other.stream)
    }
}

#[cfg(feature = "internals")]
impl crate::handle::session::Snapshot {
    /// Two rows that would have the same `key` if `spool` were written now. Only the times of the spool's rows from
    /// `since` on are looked at, or with `None` all.
    pub fn find_duplicate(
        &self,
        table: &Table,
        key: &Key,
        spool: &Spool,
        since: Option<Mark>,
    ) -> Result<Option<Duplicate>> {
        Check { table, key, spool, since, existing: Existing::Ignore }.run(&mut self.session())
    }
}
