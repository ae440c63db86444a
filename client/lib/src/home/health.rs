//! What a home has found out about its store: the answers that did not verify, and how far audits have come.
//!
//! It holds names of tables, counts and times, and nothing that an error says. So a status can show all of it.

use super::keyed_log::KeyedLog;
use std::path::Path;
use std::sync::{Arc, Mutex};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::sync::lock;

/// The first byte of each key. Failures go by a table's name, since a store can withhold its id.
const FAILURES: u8 = 0;
const AUDITS: u8 = 1;
const CHECKPOINT: u8 = 2;

/// Stands for the name in a failure that is of no one table.
pub(crate) const NO_TABLE: &str = "";

/// The record of failed verifications and audits in a home. Many processes can use it at once.
#[derive(Clone)]
pub struct Health(Arc<Mutex<KeyedLog>>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Failures {
    pub count: u64,
    /// When the first came that no audit has followed.
    pub open_since: Option<Timestamp>,
}

#[derive(Clone, Copy)]
pub(crate) struct Audits {
    /// When this home began to count on audits of the table.
    pub since: Timestamp,
    /// When the last one came to its end.
    pub ended: Option<Timestamp>,
    /// The first stream that the audit under way has yet to check.
    pub next: Option<StreamId>,
    pub rests_until: Timestamp,
}

fn key(kind: u8, rest: &[u8]) -> Vec<u8> {
    [&[kind], rest].concat()
}

fn word(bytes: &[u8], at: usize) -> Option<i64> {
    bytes.as_chunks().0.get(at).copied().map(i64::from_le_bytes)
}

/// A time that is not there is kept as zero.
fn time(bytes: &[u8], at: usize) -> Option<Timestamp> {
    word(bytes, at).filter(|&micros| micros != 0).map(Timestamp)
}

fn words<const N: usize>(words: [Option<i64>; N]) -> Vec<u8> {
    words.into_iter().flat_map(|word| word.unwrap_or(0).to_le_bytes()).collect()
}

impl Failures {
    fn read(bytes: Option<&Arc<[u8]>>) -> Self {
        let bytes = bytes.map_or(&[][..], |bytes| bytes);
        Self { count: word(bytes, 0).unwrap_or(0) as u64, open_since: time(bytes, 1) }
    }

    fn bytes(self) -> Vec<u8> {
        words([Some(self.count as i64), self.open_since.map(|time| time.0)])
    }
}

impl Health {
    /// A file of a home that names another home, whose record it then shares. So one status covers several identities.
    pub const SHARED: &str = "reports-to";

    /// That of the home in `folder`. It takes no identity.
    pub fn in_home(folder: impl AsRef<Path>) -> Self {
        let other = std::fs::read_to_string(folder.as_ref().join(Self::SHARED)).unwrap_or_default();
        Self(Arc::new(Mutex::new(KeyedLog::durable(folder.as_ref().join(other.trim_end()).join("health")))))
    }

    /// Counts `error` if it is a failed verification. True if it is its table's first since the last audit without
    /// faults, and so the one to tell a person of.
    pub fn note_failure(&self, error: &Error) -> Result<bool> {
        let (key, mut is_first) = (key(FAILURES, error.table().unwrap_or(NO_TABLE).as_bytes()), false);
        if error.kind() == ErrorKind::Unverified {
            lock(&self.0).update_hastily(|map| {
                let Failures { count, open_since } = Failures::read(map.get(&key));
                is_first = open_since.is_none();
                vec![(key, Failures { count: count + 1, open_since: open_since.or(Some(Timestamp::now())) }.bytes())]
            })?;
        }
        Ok(is_first)
    }

    pub(crate) fn failures(&self, table: &str) -> Result<Failures> {
        Ok(Failures::read(lock(&self.0).read()?.get(&key(FAILURES, table.as_bytes()))))
    }

    /// The tables that have a failure which no audit has followed.
    pub(crate) fn unsettled(&self) -> Result<Vec<String>> {
        let mut log = lock(&self.0);
        let map = log.read()?;
        let open = map.iter().filter(|(_, value)| Failures::read(Some(value)).open_since.is_some());
        let names = open.filter_map(|(key, _)| key.strip_prefix(&[FAILURES]).filter(|name| !name.is_empty()));
        Ok(names.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
    }

    /// Closes the failures that were open when an audit began which has found no fault.
    pub(crate) fn settle(&self, table: &str, began: Timestamp) -> Result<()> {
        lock(&self.0).update(|map| {
            let settled = |key: Vec<u8>| {
                let Failures { count, open_since } = Failures::read(map.get(&key));
                open_since.filter(|&since| since <= began).map(|_| (key, Failures { count, open_since: None }.bytes()))
            };
            [table, NO_TABLE].into_iter().filter_map(|name| settled(key(FAILURES, name.as_bytes()))).collect()
        })
    }

    /// The first call for a table starts its clock.
    pub(crate) fn audits(&self, table: &Hash) -> Result<Audits> {
        let known = lock(&self.0).read()?.get(&key(AUDITS, table)).and_then(|bytes| {
            let next = bytes.get(24..).and_then(|id| id.try_into().ok()).map(StreamId);
            Some(Audits { since: time(bytes, 0)?, ended: time(bytes, 1), rests_until: time(bytes, 2)?, next })
        });
        let now = Timestamp::now();
        let new = Audits { since: now, ended: None, next: None, rests_until: now };
        known.map_or_else(|| self.set_audits(table, new).map(|()| new), Ok)
    }

    pub(crate) fn set_audits(&self, table: &Hash, audits: Audits) -> Result<()> {
        let mut value = words([Some(audits.since.0), audits.ended.map(|time| time.0), Some(audits.rests_until.0)]);
        value.extend(audits.next.iter().flat_map(|stream| stream.0));
        lock(&self.0).update(|_| vec![(key(AUDITS, table), value)])
    }

    pub(crate) fn checkpoint(&self, table: &Hash) -> Result<Option<Timestamp>> {
        Ok(lock(&self.0).read()?.get(&key(CHECKPOINT, table)).and_then(|bytes| time(bytes, 0)))
    }

    pub(crate) fn note_checkpoint(&self, table: &Hash) -> Result<()> {
        lock(&self.0).update(|_| vec![(key(CHECKPOINT, table), words([Some(Timestamp::now().0)]))])
    }
}

impl std::fmt::Debug for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Health").finish_non_exhaustive()
    }
}
