//! One statement's work on one table: it inserts, locks, changes and looks up rows.
//!
//! A row is locked by its first key, or else by its time and tags. Whoever has had to wait for a lock, or finds that
//! its last holder is newer than the statement, reads the row again as it is now.

use super::log::{self, Entry, Origin};
use super::nearby::{Identity, Nearby, View, is_same};
use super::rewrite;
use crate::error::{self, report};
use crate::pg::{self, Claim, Index, Memory, Ref, Tuple};
use crate::rows::{Layout, Record, Sink};
use crate::shape::Shape;
use crate::transaction::Pending;
use crate::{keys, origin};
use pgrx::pg_sys::{CommandId, Oid, SnapshotData, SubTransactionId};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use timecrypt::{Key, Mark, Snapshot, Spool, Value};

/// Past this many rows of its own, an upsert forgets them, and finds them in the spool.
const MOST_TOUCHED: usize = 200_000;

type Local<'a> = Ref<'a, SnapshotData>;

/// What has become of a row since its statement read it.
pub enum Fate {
    Unchanged,
    /// This statement has written it.
    Own,
    ChangedBy(CommandId),
    Busy,
    /// Another transaction has updated it, to the row with this number if that is known.
    Updated(Option<u64>),
    Deleted,
}

struct UniqueKey {
    index: Option<Index>,
    key: Key,
    identity: Identity,
    nearby: Nearby,
    /// The numbers of the rows that this statement has put under each value, once it has looked one up.
    touched: BTreeMap<Record<'static>, Option<u64>>,
}

pub struct Target {
    shape: Shape,
    layout: Rc<Layout>,
    by: (CommandId, SubTransactionId),
    sink: Option<Sink>,
    keys: Vec<UniqueKey>,
    /// What rows are locked by.
    identity: Identity,
    /// Whether new rows need a number, for their triggers.
    pub is_logging: bool,
    /// Whether the table's indexes have been taken over.
    pub has_indexes: bool,
    is_upserting: bool,
    has_found: bool,
    /// Whether it has written a key that it has not looked up.
    is_unchecked: bool,
    may_change: bool,
    /// The spool's turn when this statement last wrote or looked.
    turn: usize,
    /// A state that is newer than the statement's, and the transactions that had ended before it.
    fresh: Option<(Rc<Snapshot>, HashSet<u32>)>,
    /// The rows as the statement saw them, and as they are in that state.
    versions: [Nearby; 2],
    /// The locks whose last holders are newer than the statement, and whether one of those moved its row.
    stale: HashMap<u64, bool>,
    prose: rewrite::Prose,
    /// Empty between rows. Kept so that a row allocates nothing.
    spare: Record<'static>,
}

impl Target {
    pub fn new(relation: Oid, user: Oid, by: (CommandId, SubTransactionId)) -> Self {
        let shape = Shape::load(relation, user);
        let layout = Rc::new(Layout::whole(&shape));
        let unique = |(index, key): (Option<Index>, Key)| {
            let identity = Identity::of_key(relation, &layout, &key);
            UniqueKey { index, key, identity, nearby: Nearby::default(), touched: BTreeMap::new() }
        };
        let keys: Vec<_> = keys::all(&shape).into_iter().map(unique).collect();
        Self {
            identity: keys.first().map_or_else(|| Identity::of_tags(relation, &layout), |key| key.identity.clone()),
            prose: rewrite::Prose::new(&shape, &layout),
            shape,
            layout,
            by,
            sink: None,
            keys,
            is_logging: false,
            has_indexes: false,
            is_upserting: false,
            has_found: false,
            is_unchecked: false,
            may_change: false,
            turn: 0,
            fresh: None,
            versions: Default::default(),
            stale: HashMap::new(),
            spare: Vec::new(),
        }
    }

    /// Takes the table's columns anew, after they have changed.
    fn reload(&mut self) {
        let Self { is_logging, is_upserting, .. } = *self;
        let (fresh, stale) = (self.fresh.take(), std::mem::take(&mut self.stale));
        let new = Self::new(self.shape.relation, self.shape.user, self.by);
        *self = Self { is_logging, is_upserting, is_unchecked: true, fresh, stale, ..new };
    }

    fn snapshot(&self, local: Local<'_>) -> Rc<Snapshot> {
        let fresh = self.fresh.as_ref().filter(|_| !pg::has_one_snapshot());
        fresh.map_or_else(|| self.shape.remote.snapshot(local), |(snapshot, _)| snapshot.clone())
    }

    fn forget_lookups(&mut self) {
        self.keys.iter_mut().for_each(|key| (key.nearby, key.touched) = Default::default());
    }

    /// Takes a lock. Says whether that has made it take a newer state, and `None` if it would wait and must not.
    fn lock(&mut self, hash: u64, claim: Claim, local: Local<'_>, may_wait: bool) -> Option<(bool, pg::Claimed)> {
        let claimed = pg::claim_row(hash, claim, local, may_wait)?;
        let unseen = claimed.unseen.iter().map(|id| id.into_inner());
        let is_newer = unseen.clone().any(|id| self.fresh.as_ref().is_none_or(|(_, covered)| !covered.contains(&id)));
        if is_newer {
            let covered = self.fresh.take().into_iter().flat_map(|(_, covered)| covered).chain(unseen).collect();
            self.fresh = Some((Rc::new(self.shape.remote.client.snapshot()), covered));
            self.versions[1] = Nearby::default();
            self.keys.iter_mut().for_each(|key| key.nearby = Nearby::default());
        }
        Some((is_newer, claimed))
    }

    /// Locks the keys of a new row, and says whether that has made it take a newer state.
    fn lock_keys(&mut self, record: &[Value<'_>], local: Local<'_>) -> bool {
        let unique = self.keys.iter().filter(|key| key.identity.is_unique(record));
        let hashes: Vec<_> = unique.map(|key| key.identity.hash(record)).collect();
        let is_newer = |hash| self.lock(hash, Claim::Exclusive, local, true).is_some_and(|(is_newer, _)| is_newer);
        hashes.into_iter().map(is_newer).fold(false, |any, is_newer| any | is_newer)
    }

    #[inline]
    fn put(&mut self, record: &[Value<'_>], is_new: bool) -> u64 {
        let sink = self.sink.get_or_insert_with(|| Sink::new(&self.shape, &self.layout));
        let was_current = self.is_upserting && sink.pending.borrow().turn() == self.turn;
        sink.put((&self.layout, record), self.by, if is_new { Spool::push } else { Spool::take_out });
        let is_logged = is_new && (self.is_logging || self.is_upserting);
        let number = is_logged.then(|| log::add(&self.layout, record, Origin::Written, (0, self.by.0 + 1)));
        if self.is_upserting {
            self.turn = if was_current { sink.pending.borrow().turn() } else { self.turn };
            self.keys.iter_mut().for_each(|key| _ = key.touched.insert(key.identity.values(record), number));
        }
        number.unwrap_or(0)
    }

    /// Adds the row of a slot, in place of `old` if there is one. Gives its number. COPY takes no locks.
    #[inline]
    pub fn add<'a>(
        &mut self,
        (row, memory): (&Tuple<'a>, Memory<'a>),
        old: Option<&Entry>,
        local: Option<Local<'_>>,
    ) -> u64 {
        let mut record: Record<'a> = std::mem::take(&mut self.spare);
        self.layout.read(&mut record, row, memory);
        if self.prose.is_too_long(&record) && rewrite::demote_long(&self.shape, &self.layout, &record, self.by.0) {
            self.reload();
            return self.add((row, memory), old, local);
        }
        let old = old.map(|old| self.layout.convert(&old.layout, old.record.clone()));
        if let (Some(old), Some(local)) = (&old, local) {
            self.layout.carry_hidden(old, &mut record);
            let is_in_place =
                self.identity.is_same(old, &record) && old[..=self.layout.tags] == record[..=self.layout.tags];
            if !is_in_place {
                pg::mark_moved(self.identity.hash(old), local);
            }
            self.put(old, false);
        }
        let is_known = |key: &UniqueKey| {
            old.as_ref().map_or(self.is_upserting && self.keys.len() == 1, |old| key.identity.is_same(old, &record))
        };
        if !self.keys.iter().all(is_known) {
            self.is_unchecked = true;
            local.map(|local| self.lock_keys(&record, local));
        }
        let number = self.put(&record, true);
        // Collecting in place keeps the allocation, and ends the borrow of the row.
        record.clear();
        self.spare = record.into_iter().map(|_| Value::Null).collect();
        let is_due = self.sink.as_ref().is_some_and(|sink| self.prose.is_due(&sink.pending.borrow().spool));
        if is_due && rewrite::demote_many(&self.shape, self.by.0) {
            self.reload();
        }
        number
    }

    /// Locks the keys of a row that ON CONFLICT has not found. False if it must look again.
    pub fn reserve<'a>(&mut self, (row, memory): (&Tuple<'a>, Memory<'a>), local: Local<'_>) -> bool {
        let mut record = Vec::new();
        self.layout.read(&mut record, row, memory);
        self.is_upserting = true;
        !self.lock_keys(&record, local)
    }

    /// The number of the row that has these values in a unique index, for ON CONFLICT.
    pub fn find<'a>(
        &mut self,
        index: Oid,
        values: &[Option<pg::Datum<'a>>],
        memory: Memory<'a>,
        local: Local<'_>,
    ) -> Option<u64> {
        let at = self.keys.iter().position(|key| key.index.as_ref().is_some_and(|own| own.oid == index))?;
        let (columns, mut record) = (&self.keys[at].index.as_ref()?.columns, Vec::new());
        self.layout.gather(&mut record, |place, codec| {
            let given = columns.iter().position(|&number| number as usize == place + 1).and_then(|at| values[at]);
            given.map_or(Value::Null, |datum| codec.value(datum, memory))
        });
        if !matches!(record[0], Value::Time(time) if timecrypt::Timestamp::STORABLE.contains(&time)) {
            return None;
        }
        self.is_upserting = true;
        let (_, claimed) = self.lock(self.keys[at].identity.hash(&record), Claim::None, local, true)?;
        if pg::has_one_snapshot() && !claimed.unseen.is_empty() {
            concurrent_update();
        }
        let turn = self.shape.pending().map_or(0, |pending| pending.borrow().turn());
        if std::mem::replace(&mut self.turn, turn) != turn || self.keys[at].touched.len() > MOST_TOUCHED {
            self.forget_lookups();
        }
        let snapshot = self.snapshot(local);
        let UniqueKey { identity, nearby, touched, .. } = &mut self.keys[at];
        if let Some(&number) = touched.get(&identity.values(&record)) {
            return number;
        }
        let view = View { shape: &self.shape, layout: &self.layout, snapshot: &snapshot, end: &|_| Mark::END };
        let found = nearby.find(view, identity, &record).pop()?;
        if !std::mem::replace(&mut self.has_found, true) && self.layout.is_outdated(&self.shape) {
            self.reload();
            return self.find(index, values, memory, local);
        }
        Some(log::add(&self.layout, &found, Origin::Found, (0, self.by.0 + 1)))
    }

    /// Locks a row that has been read.
    pub fn claim(&mut self, entry: &Entry, claim: Claim, local: Local<'_>, (may_wait, is_asked): (bool, bool)) -> Fate {
        assert!(entry.origin != Origin::Partial, "a row that was read in part is to be changed");
        if entry.origin == Origin::Written && entry.since > self.by.0 {
            return Fate::Own;
        } else if let Some(command) = entry.changed_by(self.shape.relation) {
            return Fate::ChangedBy(command);
        }
        let record = self.layout.convert(&entry.layout, entry.record.clone());
        let hash = self.identity.hash(&record);
        let Some((is_newer, claimed)) = self.lock(hash, claim, local, may_wait) else { return Fate::Busy };
        // A change needs no lock to be safe: the commit finds any other.
        if is_asked && !claimed.is_held {
            report(b"54000", "too many rows of encrypted tables are locked")
                .hint("Lock the table, or fewer rows.")
                .raise();
        } else if !claimed.unseen.is_empty() {
            *self.stale.entry(hash).or_default() |= claimed.has_moved;
        }
        match (entry.origin, self.stale.get(&hash)) {
            (Origin::Found, _) if is_newer => Fate::Updated(None),
            (Origin::Found | Origin::Latest, _) | (_, None) => Fate::Unchanged,
            (_, Some(&has_moved)) => self.follow(&record, entry, has_moved, local),
        }
    }

    /// Finds what other transactions have made of `record`.
    fn follow(&mut self, record: &[Value<'_>], entry: &Entry, has_moved: bool, local: Local<'_>) -> Fate {
        let end = |pending: &Pending| pending.visible_at(self.by.0);
        let snapshots = [Some(self.shape.remote.snapshot(local)), self.fresh.as_ref().map(|(fresh, _)| fresh.clone())];
        let mut version = |which: usize| {
            let snapshot = snapshots[which].as_ref().expect("a stale lock comes with a newer state");
            let view = View { shape: &self.shape, layout: &self.layout, snapshot, end: &end };
            self.versions[which].find(view, &self.identity, record)
        };
        let mut new = version(1);
        if new.iter().filter(|row| is_same(row, record)).count() > entry.copy as usize {
            return Fate::Unchanged;
        }
        let mut gone = if self.identity.is_unique(record) { vec![entry.record.clone()] } else { version(0) };
        gone.retain(|old| new.iter().position(|row| is_same(row, old)).map(|at| new.swap_remove(at)).is_none());
        match (&gone[..], &new[..]) {
            _ if pg::has_one_snapshot() => Fate::Updated(None),
            (_, []) if !has_moved => Fate::Deleted,
            ([_], [latest]) if !has_moved => {
                Fate::Updated(Some(log::add(&self.layout, latest, Origin::Latest, (0, self.by.0))))
            }
            _ => concurrent_update(),
        }
    }

    /// Call before a row that has been claimed is deleted or replaced.
    pub fn note_change(&mut self, entry: &Entry) {
        if !std::mem::replace(&mut self.may_change, true) {
            origin::check_own(self.shape.relation, "change rows of");
        }
        entry.note_change(self.shape.relation, (self.by.1, self.by.0));
    }

    pub fn delete(&mut self, entry: Entry) {
        let record = self.layout.convert(&entry.layout, entry.record);
        self.put(&record, false);
    }

    pub fn hold(&self, number: u64) {
        log::hold(log::Held { relation: self.shape.relation, user: self.shape.user, number });
    }

    /// Fails where the commit would, unless that comes next anyway.
    pub fn end(&self, local: Local<'_>) {
        let Some(Sink { pending, .. }) = &self.sink else { return };
        pending.borrow_mut().check_ahead(&self.shape.table);
        pending.borrow_mut().has_upserts |=
            self.is_upserting && self.keys.iter().all(|key| key.index.as_ref().is_none_or(|of| !of.is_deferrable));
        let is_followed = pg::is_in_transaction_block() || pg::is_in_subtransaction();
        let since = pending.borrow().visible_at(self.by.0);
        for UniqueKey { index, key, .. } in self.keys.iter().filter(|_| self.is_unchecked) {
            let is_deferrable = index.as_ref().is_some_and(|index| index.is_deferrable);
            let is_checked_later = self.shape.table.keys().contains(key) && !is_followed && !self.is_upserting;
            if !is_deferrable && !is_checked_later {
                keys::check(&self.shape, &self.snapshot(local), (index.as_ref(), key), Some(since));
            }
        }
    }
}

fn concurrent_update() -> ! {
    report(error::SERIALIZATION_FAILURE, "could not serialize access due to concurrent update").raise()
}
