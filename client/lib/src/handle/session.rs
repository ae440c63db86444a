//! A client's use of its store for one task, and the verified round trips within it.

use super::client::{Client, not_oblivious};
use super::feeds::Foreseen;
use super::{ATTEMPTS, Table, just_reset};
use crate::home::seen::{Memory, scope_of, scope_within};
use crate::store::Store;
use crate::store::transaction::Mode;
use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::request::Request;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::feed::tracks::Tracks;
use timecrypt_seal::schema::Definition;
use timecrypt_seal::sync::lock;
use timecrypt_seal::verify::opener::{Event, Wanted};
use timecrypt_seal::verify::{Outcome, PriorStates, ReadCounts, Reply, SeenState, Verdict};

/// A part of a reply.
pub(crate) enum Received<'a> {
    Frame(&'a [u8]),
    /// What an image has for the stream with this index in the request.
    #[cfg(feature = "oblivious")]
    Imaged(usize, &'a timecrypt_seal::verify::walk::Genuine<'a>),
}

pub(crate) type Receiver<'a> = &'a mut dyn FnMut(Received<'_>) -> Result<()>;

/// Where a read's replies come from: the store, or an image that the table's owner has signed.
pub(crate) trait Source: Any + Send {
    /// Hands `take` the reply, for a client that knows `known_entries` of the directory.
    fn reply(&mut self, table: &Table, request: &Request, known_entries: u64, take: Receiver<'_>) -> Result<()>;

    /// True if it only notes the request for later. The read then gets heads and no records.
    fn defers(&mut self, _table: &Table, _request: &Request) -> Result<bool> {
        Ok(false)
    }

    /// For an image, whose states may rightly be older than the store's: a name to remember them under.
    fn image_name(&self) -> Option<&str> {
        None
    }
}

impl Source for Store {
    fn reply(&mut self, table: &Table, request: &Request, known_entries: u64, take: Receiver<'_>) -> Result<()> {
        self.read(table.id(), (request, known_entries), &mut |frame| take(Received::Frame(frame))).map_err(|error| {
            let is_reset = error.kind() == ErrorKind::Unverified && known_entries > 0 && table.follows_reset();
            if is_reset { just_reset() } else { error }
        })
    }
}

/// What the home had seen of a table when a read began.
struct Recalled<'a> {
    table: &'a Table,
    memory: Memory,
    replica: String,
    source: Option<String>,
    /// What the table's states are remembered under, once the directory is known.
    scope: Hash,
}

impl PriorStates for Recalled<'_> {
    fn begin(&mut self, directory: &Directory) -> Result<()> {
        let (table, reset) = (&directory.table, directory.ledger.reset);
        self.table.client().home().seen.check_reset(&self.memory, table, reset, &self.replica)?;
        self.table.client().home().check_owners(&self.memory, directory).map_err(|error| match &self.replica[..] {
            "" => error,
            _ => Error::new(ErrorKind::Unavailable, "the replica has yet to follow a change of the table's owners"),
        })?;
        self.scope =
            self.source.iter().fold(scope_of(table, reset, &self.replica), |scope, name| scope_within(scope, name));
        Ok(())
    }

    fn last_seen(&self, stream: Option<StreamId>) -> Option<SeenState> {
        self.memory.get(&self.scope, stream)
    }

    fn advance(&mut self, directory: &Arc<Directory>) -> Result<()> {
        self.table.client().home().seen.check_rotation(&self.memory, &self.scope, &directory.ledger)?;
        self.memory.check_fence(&self.scope, &directory.ledger)?;
        self.table.advance(directory)
    }
}

impl Table {
    /// What the home has seen of the table and under which scope, unless that is more than `directory` has.
    pub(crate) fn recall_if_current(&self, directory: &Directory) -> Result<Option<(Memory, Hash)>> {
        let (home, scope) = (self.client().home(), scope_of(&directory.table, directory.ledger.reset, ""));
        let memory = home.seen.recall()?;
        let is_current = memory.get(&scope, None).is_some_and(|seen| seen.hash == directory.tip())
            && memory.latest_reset(&directory.table, "") == directory.ledger.reset
            && directory.check_erasure_key().is_ok()
            && home.check_owners(&memory, directory).is_ok()
            && home.dropped(&directory.table)?.is_none();
        Ok(is_current.then_some((memory, scope)))
    }
}

pub(crate) struct Session {
    pub client: Client,
    pub store: Store,
    /// What answers reads in place of the store.
    pub source: Option<Box<dyn Source>>,
    /// By table, the source that has fixed the state which its reads see.
    #[cfg(feature = "oblivious")]
    pub fixed_sources: HashMap<Hash, Box<dyn Source>>,
    memory: Option<Memory>,
    /// Within a transaction, the head that the store has shown for each stream.
    pub heads: HashMap<StreamId, Option<Arc<VerifiedHead>>>,
    /// Likewise its feeds.
    pub(super) feeds: HashMap<StreamId, Arc<Tracks>>,
    pub(super) foreseen: Option<Foreseen>,
    /// What reading feeds has taken, until a read counts that as its own.
    pub(super) counted: ReadCounts,
    /// The length of the directory in the last reply.
    pub directory_length: u64,
    /// A length of a directory, and the hash that the store has shown this transaction for its last entry.
    pub shown_tip: (u64, Arc<OnceLock<Hash>>),
    /// While a read is being planned and made: the definition whose downsampled ranges it relies on.
    pub planned: Option<Arc<Definition>>,
    /// For the upgrade: whether [`Self::heads`] takes those of format 1.
    pub takes_first_format: bool,
}

impl Session {
    fn open(client: &Client, mode: Mode, permission: Result<()>) -> Self {
        Self {
            client: client.clone(),
            store: Store::open(client.pool(), mode, permission),
            source: None,
            #[cfg(feature = "oblivious")]
            fixed_sources: HashMap::new(),
            memory: None,
            heads: HashMap::new(),
            feeds: HashMap::new(),
            foreseen: None,
            counted: ReadCounts::default(),
            directory_length: 0,
            shown_tip: Default::default(),
            planned: None,
            takes_first_format: false,
        }
    }

    pub fn new(client: &Client) -> Self {
        Self::open(client, Mode::Plain, Ok(()))
    }

    /// For queries and scans, which a replica may answer.
    pub fn reading(client: &Client) -> Self {
        let mut session = Self::new(client);
        if !client.is_oblivious() {
            session.store.allow_replicas();
        }
        session
    }

    /// Forgets all that it has read, if it can then succeed where it has just failed.
    pub fn start_over(&mut self) -> bool {
        let can = self.store.start_over();
        if can {
            (self.memory, self.heads, self.feeds, self.foreseen) = Default::default();
        }
        can
    }

    pub fn writing(client: &Client) -> Self {
        Self::open(client, Mode::Writing, client.check_may_change())
    }

    /// Hands the transaction on, and leaves a session that has no connection.
    pub fn take(&mut self) -> Self {
        let unused = Self::new(&self.client);
        std::mem::replace(self, unused)
    }

    /// Makes all further reads see one state.
    pub fn isolate(&mut self) {
        self.store.isolate();
    }

    pub(super) fn end_isolation(&mut self) {
        self.store.end_isolation();
        (self.memory, self.heads, self.feeds, self.foreseen) = Default::default();
    }

    /// What the home remembers the states under that this session is shown of a table.
    pub fn scope(&self, directory: &Directory) -> Hash {
        scope_of(&directory.table, directory.ledger.reset, &self.replica())
    }

    pub fn in_transaction(&self) -> bool {
        self.store.mode() != Mode::Plain
    }

    /// Never sent twice: after a failure the transaction may have taken effect.
    pub fn commit(mut self) -> Result<()> {
        self.store.commit()
    }

    /// The address, if the user has said that it may be a replica; otherwise empty. No write builds
    /// on a state that lags, whatever the address says.
    fn replica(&self) -> String {
        let may_lag = self.store.mode() != Mode::Writing && self.client.address().wants_replica();
        if may_lag { self.client.store_name() } else { String::new() }
    }

    /// What had been seen before the state that the next read will show.
    pub fn memory(&mut self) -> Result<Memory> {
        let memory = self.memory.take().map_or_else(|| self.client.home().seen.recall(), Ok)?;
        self.memory = (self.store.mode() == Mode::Snapshot).then(|| memory.clone());
        Ok(memory)
    }

    /// Fails if an oblivious client is about to ask its store for more than the directory.
    fn check_may_ask(&self, table: &Table, request: &Request) -> Result<()> {
        let is_refresh = request.streams.is_empty() && request.plan.windows().is_empty() && !self.in_transaction();
        if table.client().is_oblivious() && self.source.is_none() && !is_refresh {
            return Err(not_oblivious("It reads or changes rows, and only statistics can be had obliviously.")
                .with_hint("Ask for count, sum, avg, variance or stddev, grouped by buckets of time and by tags."));
        }
        Ok(())
    }

    /// One verified round trip, for a request with the stamps of the `known` heads.
    pub(super) fn exchange(
        &mut self,
        table: &Table,
        (wanted, known): (&Wanted, &[Option<Arc<VerifiedHead>>]),
        mut sink: impl FnMut(usize, Event<'_>) -> Result<()>,
    ) -> Result<Outcome> {
        if !table.is_stored() {
            return Ok(Outcome {
                counts: ReadCounts::default(),
                is_over_budget: false,
                heads: Vec::new(),
                fed: Vec::new(),
            });
        }
        self.check_may_ask(table, &wanted.request)?;
        if table.client().home().dropped(&table.id())?.is_some() {
            return Err(Error::new(ErrorKind::NotFound, format!("the table {:?} has been dropped", table.name())));
        }
        if self.source.as_mut().map_or(Ok(false), |source| source.defers(table, &wanted.request))? {
            return self.heads(table, wanted.request.streams.clone());
        }
        for _ in 0..ATTEMPTS {
            let read = self.try_read(table, (wanted, known), &mut sink);
            if let Some(outcome) = read.map_err(|error| self.store.excuse(error).in_table(table.name()))? {
                return self.check_same_heads(&wanted.request.streams, &outcome).map(|()| outcome);
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "the table's keys keep changing"))
    }

    /// `None`, and no events, if there were new keys to fetch.
    fn try_read(
        &mut self,
        table: &Table,
        (wanted, heads): (&Wanted, &[Option<Arc<VerifiedHead>>]),
        sink: impl FnMut(usize, Event<'_>) -> Result<()>,
    ) -> Result<Option<Outcome>> {
        let (memory, replica, mut directory) = (self.memory()?, self.replica(), table.state().directory);
        // The key may have been put into the home since.
        if self.source.is_none() && directory.check_erasure_key().is_err() {
            directory = Arc::new(directory.emptied());
        }
        let source = self.source.as_deref_mut().unwrap_or(&mut self.store);
        let (name, is_image) = (source.image_name().map(str::to_owned), source.image_name().is_some());
        let (mut prior, known) =
            (Recalled { table, memory, replica, source: name, scope: Hash::default() }, directory.len());
        let mut reply = Reply::new(wanted, (directory, self.planned.clone()), &mut prior, sink).knowing(heads);
        if is_image {
            reply = reply.of_image();
        }
        source.reply(table, &wanted.request, known, &mut |received| match received {
            Received::Frame(frame) => reply.frame(frame),
            #[cfg(feature = "oblivious")]
            Received::Imaged(stream, row) => reply.imaged(stream, row),
        })?;
        match reply.finish()? {
            Verdict::LacksTokens(mut directory) => {
                match Arc::make_mut(&mut directory)
                    .open_tokens(|hashes, take| self.store.read_tokens(table.id(), hashes, take))
                {
                    // A restatement may have replaced them since the reply. Within one state it cannot.
                    Err(error) if error.kind() == ErrorKind::Unverified && !self.in_transaction() => {
                        let mut session = Self::new(&self.client);
                        session.isolate();
                        session.heads(table, Vec::new())?;
                        if table.state().directory.ledger.base() > directory.ledger.base() {
                            Ok(None)
                        } else {
                            Err(error)
                        }
                    }
                    opened => opened.and_then(|()| table.advance(&directory)).map(|()| None),
                }
            }
            Verdict::Outdated => Err(Error::new(ErrorKind::Unavailable, "the table has just been downsampled")),
            Verdict::Verified { outcome, directory_length, newer } => {
                // While the map is shared, changing it would copy parts of it.
                drop(prior.memory);
                table.client().home().seen.remember(&prior.scope, newer)?;
                self.directory_length = directory_length;
                Ok(Some(outcome))
            }
        }
    }

    fn check_same_heads(&mut self, streams: &[StreamId], outcome: &Outcome) -> Result<()> {
        if self.in_transaction() && !outcome.is_over_budget {
            for (stream, head) in streams.iter().zip(&outcome.heads) {
                let first = self.heads.entry(*stream).or_insert_with(|| head.clone());
                let hash = |head: &Option<Arc<VerifiedHead>>| head.as_ref().map(|head| head.hash);
                verify(hash(first) == hash(head), "A head changed within one transaction.")?;
            }
        }
        Ok(())
    }
}

/// One state of the store, for any number of queries and scans. It holds a transaction open there
/// until it and its scans are dropped.
#[derive(Clone)]
pub struct Snapshot(Arc<Mutex<Session>>);

impl Snapshot {
    pub(crate) fn new(client: &Client) -> Self {
        let mut session = Session::reading(client);
        session.isolate();
        Self(Arc::new(Mutex::new(session)))
    }

    /// Whether a read is under way, as it is while a query calls a filter. Another would wait for it.
    #[cfg(feature = "internals")]
    pub fn is_busy(&self) -> bool {
        matches!(self.0.try_lock(), Err(std::sync::TryLockError::WouldBlock))
    }

    /// Whether its state is fixed, and so whether it holds a connection.
    #[cfg(feature = "internals")]
    pub fn has_begun(&self) -> bool {
        self.session().store.has_begun()
    }

    /// Like [`Table::refresh`](Table::refresh), on this snapshot's connection. That fixes its state.
    #[cfg(feature = "internals")]
    pub fn refresh(&self, table: &Table) -> Result<()> {
        table.refresh_in(&mut self.session())
    }

    pub(crate) fn session(&self) -> MutexGuard<'_, Session> {
        lock(&self.0)
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot").finish_non_exhaustive()
    }
}
