//! What a client has opened lately, so that a read which comes again fetches only what has changed.
//!
//! A head fixes all records of its stream. So what a request gave for a stream holds for as long as that is its
//! head, which each read still asks the store. The cache is in memory, of one identity, and bounded.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use timecrypt_core::feed::Subscription;
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::directory::log::{VerifiedHead, Vouched};
use timecrypt_seal::verify::opener::{Event, Record, Wanted};
use timecrypt_seal::verify::walk::Extent;

pub const DEFAULT_BYTES: usize = 64 << 20;

/// What one request has given for one stream.
#[derive(Default)]
pub struct Opened {
    pub events: Vec<Event<'static>>,
    pub extents: Option<Vec<Extent>>,
    /// About how much memory those take.
    pub bytes: usize,
    /// The rows of its feeds, by window.
    pub fed: Vec<Record>,
    pub vouched: Vouched,
}

impl Opened {
    /// Keeps a copy of an event, and gives its size.
    pub fn add(&mut self, event: &Event<'_>) -> usize {
        let (kept, bytes) = match event {
            Event::Complete(extents) => {
                self.extents = Some(extents.to_vec());
                self.events.shrink_to_fit();
                (None, size_of_val(*extents))
            }
            Event::Moments { window, column, moments } => (
                Some(Event::Moments { window: *window, column: *column, moments: moments.clone() }),
                moments.heap_bytes(),
            ),
            Event::Extremes { window, column, extremes } => {
                (Some(Event::Extremes { window: *window, column: *column, extremes: extremes.clone() }), 0)
            }
            Event::Record(record) => (Some(Event::Record(record.clone())), record.bytes()),
            Event::Sealed(_) => unreachable!("ciphertext is not kept"),
        };
        let bytes = bytes + size_of::<Event<'_>>();
        self.events.extend(kept);
        self.bytes += bytes;
        bytes
    }
}

/// What one request has given. Each list has an item for each of its streams.
#[derive(Default)]
pub struct Kept {
    pub heads: Vec<Option<Arc<VerifiedHead>>>,
    pub streams: Vec<Opened>,
    /// How far each feed has been read, by writer.
    pub read: Vec<Subscription>,
}

impl Kept {
    fn bytes(&self) -> usize {
        let heads =
            self.heads.iter().flatten().map(|of| size_of::<VerifiedHead>() + size_of_val(&of.head.spans[..]) + 256);
        let opened = |of: &Opened| size_of::<Opened>() + of.bytes + of.fed.iter().map(Record::bytes).sum::<usize>();
        256 + heads.chain(self.streams.iter().map(opened)).sum::<usize>()
    }
}

/// A table's id, the position of its latest restatement, and the hash of a request.
pub type Key = (Hash, u64, Hash);

pub fn key(table: Hash, base: u64, wanted: &Wanted) -> Key {
    (
        table,
        base,
        hash(Label::CHECKSUM, &[&wanted.request.encode(0), &[wanted.with_squares.into(), wanted.only_latest.into()]]),
    )
}

pub struct Cache {
    pub capacity: usize,
    bytes: usize,
    /// Each with its size, and its place in `order`.
    entries: HashMap<Key, (Kept, usize, u64)>,
    /// The one that was used longest ago comes first.
    order: BTreeMap<u64, Key>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, bytes: 0, entries: HashMap::new(), order: BTreeMap::new() }
    }

    /// A read takes its entry out, and puts back what it makes of it.
    pub fn take(&mut self, key: &Key) -> Option<Kept> {
        let (kept, bytes, place) = self.entries.remove(key)?;
        self.order.remove(&place);
        self.bytes -= bytes;
        Some(kept)
    }

    pub fn put(&mut self, key: Key, kept: Kept) {
        self.take(&key);
        let (bytes, place) = (kept.bytes(), self.order.last_key_value().map_or(0, |(last, _)| last + 1));
        if bytes <= self.capacity {
            self.entries.insert(key, (kept, bytes, place));
            self.order.insert(place, key);
            self.bytes += bytes;
            self.resize(self.capacity);
        }
    }

    pub fn resize(&mut self, capacity: usize) {
        self.capacity = capacity;
        while let Some(oldest) = self.order.first_key_value().map(|(_, key)| *key).filter(|_| self.bytes > capacity) {
            self.take(&oldest);
        }
    }

    /// Forgets what was read of a table before a restatement, which may have erased it.
    pub fn forget_before(&mut self, table: &Hash, base: u64) {
        let old: Vec<Key> = self.entries.keys().filter(|key| key.0 == *table && key.1 < base).copied().collect();
        old.iter().for_each(|key| drop(self.take(key)));
    }
}
