//! Finds rows by what identifies them, and keeps their neighbours for the next look-up.

use super::log;
use crate::error::{self, report};
use crate::rows::{self, Layout, Record, time_of};
use crate::shape::Shape;
use crate::transaction::{self, Pending};
use crate::{label, pg};
use pgrx::pg_sys::Oid;
use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use timecrypt::{Key, Mark, RowLog, Selection, Snapshot, Timestamp, Value};

/// One read gives up past this many rows, and tries a shorter range. Twice as many are kept.
const MOST_ROWS: usize = 200_000;

/// The time and some more places of a record: those of a key, or else the tags.
#[derive(Clone, PartialEq)]
pub struct Identity {
    relation: Oid,
    places: Vec<usize>,
    /// Whether no two rows have it, unless it has a NULL.
    is_key: bool,
    has_equal_nulls: bool,
}

impl Identity {
    pub fn of_key(relation: Oid, layout: &Layout, key: &Key) -> Self {
        let places = key.columns().iter().filter_map(|name| layout.place_named(name)).collect();
        Self { relation, places, is_key: true, has_equal_nulls: key.has_equal_nulls() }
    }

    pub fn of_tags(relation: Oid, layout: &Layout) -> Self {
        Self { relation, places: (1..=layout.tags).collect(), is_key: false, has_equal_nulls: true }
    }

    pub fn is_unique(&self, record: &[Value<'_>]) -> bool {
        self.is_key && (self.has_equal_nulls || self.places.iter().all(|&at| !record[at].is_null()))
    }

    pub fn values(&self, record: &[Value<'_>]) -> Record<'static> {
        [0].iter().chain(&self.places).map(|&at| record[at].borrowed().into_owned()).collect()
    }

    pub fn is_same(&self, one: &[Value<'_>], other: &[Value<'_>]) -> bool {
        [0].iter().chain(&self.places).all(|&at| one[at] == other[at])
    }

    /// The same in every backend, and for numbers that are equal. NULLs are left out, as a new tag is in old rows.
    pub fn hash(&self, record: &[Value<'_>]) -> u64 {
        let sum = [0].iter().chain(&self.places).filter(|&&at| !record[at].is_null()).fold(0_u64, |sum, &at| {
            let (mut bytes, mut hasher) = (Vec::new(), DefaultHasher::new());
            match &record[at] {
                number @ (Value::Float(_) | Value::Numeric(_)) => {
                    RowLog::encode(&Value::Float(number.as_f64().unwrap_or(0.0) + 0.0), &mut bytes);
                }
                value => RowLog::encode(value, &mut bytes),
            }
            bytes.hash(&mut hasher);
            sum.rotate_left(23).wrapping_add(hasher.finish())
        });
        let mut hasher = DefaultHasher::new();
        (pg::database().to_u32(), self.relation.to_u32(), sum).hash(&mut hasher);
        hasher.finish()
    }
}

/// Which state of a table is looked at.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub shape: &'a Shape,
    pub layout: &'a Layout,
    pub snapshot: &'a Snapshot,
    pub end: &'a dyn Fn(&Pending) -> Mark,
}

/// The rows that have been read of one [`View`]. The first look-up reads one instant of one stream. Further ones read
/// longer ranges, and all streams, for as long as that is cheap.
#[derive(Default)]
pub struct Nearby {
    rows: HashMap<u64, Vec<Record<'static>>>,
    /// The ends of the ranges that are known, by their starts and by their tags. No tags stand for all streams.
    known: BTreeMap<(Record<'static>, Timestamp), Timestamp>,
    /// The range that was read last, and how many rows it had.
    last: Option<(Range<Timestamp>, usize)>,
    takes_all_streams: bool,
}

impl Nearby {
    /// The rows with the identity of `record`.
    pub fn find(&mut self, view: View<'_>, identity: &Identity, record: &[Value<'_>]) -> Vec<Record<'static>> {
        let places = identity.places.iter().copied().filter(|&at| at <= view.layout.tags);
        let (time, places): (_, Vec<_>) = (time_of(record), places.collect());
        let tags: Record<'static> = places.iter().map(|&at| record[at].borrowed().into_owned()).collect();
        let has = |tags: &Record<'static>| {
            let before = self.known.range(..=(tags.clone(), time)).next_back();
            before.is_some_and(|((known, _), &end)| known == tags && time < end)
        };
        if !has(&Vec::new()) && !has(&tags) {
            self.read(view, identity, time, places.into_iter().zip(tags).collect());
        }
        let alike = self.rows.get(&identity.hash(record)).into_iter().flatten();
        alike.filter(|row| identity.is_same(row, record)).cloned().collect()
    }

    fn read(&mut self, view: View<'_>, identity: &Identity, time: Timestamp, mut tags: Vec<(usize, Value<'static>)>) {
        let width = |range: &Range<Timestamp>| range.end.micros() - range.start.micros();
        let mut length = match &self.last {
            None => 1,
            Some((last, _)) if last.contains(&time) => (self.takes_all_streams = true, width(last)).1,
            Some((last, rows)) if *rows < MOST_ROWS / 16 => {
                (4 * width(last)).max(view.shape.table.window().as_micros() as i64)
            }
            Some((last, _)) => width(last),
        };
        tags.retain(|_| !self.takes_all_streams);
        if self.rows.len() > MOST_ROWS {
            (self.rows, self.known) = Default::default();
        }
        length = length.min(1 << 50);
        loop {
            let start = time.micros().div_euclid(length) * length;
            let range = Timestamp::from_micros(start)..Timestamp::from_micros(start + length);
            let selection =
                tags.iter().fold(Selection::all().from(range.start).to(range.end), |selection, (at, value)| {
                    selection.tag(&view.layout.columns[at - 1].name, [value.borrowed()])
                });
            let mut scan = rows::scan((view.shape, view.snapshot), view.layout, selection, view.end);
            let (mut found, mut count) = (HashMap::<_, Vec<_>>::new(), 0);
            while let Some(row) = view.shape.remote.check(scan.next_row()).filter(|_| count < MOST_ROWS || length == 1)
            {
                let record = view.layout.record_of(&row);
                found.entry(identity.hash(&record)).or_default().push(record);
                count += 1;
            }
            if count < MOST_ROWS || length == 1 {
                self.rows.extend(found);
                let tags: Record<'static> = tags.into_iter().map(|(_, value)| value).collect();
                // One that starts within it would hide the rest of it from a look-up.
                let within = self.known.extract_if((tags.clone(), range.start)..(tags.clone(), range.end), |_, _| true);
                let end = within.map(|(_, end)| end).fold(range.end, Timestamp::max);
                self.known.insert((tags, range.start), end);
                self.last = Some((range, count));
                return;
            }
            length = (length / 16).max(1);
        }
    }
}

/// Whether two records are the same bit for bit.
pub fn is_same(one: &[Value<'_>], other: &[Value<'_>]) -> bool {
    log::fingerprint(Oid::INVALID, one, 0) == log::fingerprint(Oid::INVALID, other, 0)
}

/// A row's lock binds only the sessions of this gateway. Fails if another client has changed a row that is locked.
pub fn check_held_rows() {
    let mut held = log::take_held();
    held.sort_by_key(|held| (held.relation.to_u32(), held.user.to_u32()));
    for rows in held.chunk_by(|a, b| (a.relation, a.user) == (b.relation, b.user)) {
        let relation = rows[0].relation;
        if !label::is_encrypted(relation) || !transaction::reshaped(relation).is_empty() {
            continue;
        }
        let shape = Shape::load(relation, rows[0].user);
        let (layout, snapshot, mut nearby) = (Layout::whole(&shape), shape.remote.client.snapshot(), Nearby::default());
        let view = View { shape: &shape, layout: &layout, snapshot: &snapshot, end: &|_| Mark::START };
        let identity = Identity::of_tags(relation, &layout);
        for entry in rows.iter().map(|held| log::get(held.number)) {
            let record = layout.convert(&entry.layout, entry.record);
            if !nearby.find(view, &identity, &record).iter().any(|row| is_same(row, &record)) {
                report(
                    error::SERIALIZATION_FAILURE,
                    format!("another client has changed a locked row of \"{}\"", shape.table.name()),
                )
                .hint("Nothing was changed. Try again from the start.")
                .raise();
            }
        }
    }
}
