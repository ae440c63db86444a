//! Verifies a store's reply to a request.
//!
//! The range, the columns and the schemes that are checked come from the request and from signed
//! heads, never from the reply. [`walk`] checks each item by its hash, and only then does [`opener`]
//! decrypt it. Events are passed on as they arrive, so that memory stays bounded; they are all there
//! is only if the reply then ends in [`Verdict::Verified`].

pub mod opener;
pub mod walk;

use crate::data::time::{Timestamp, hull};
use crate::directory::Directory;
use crate::directory::log::{HeadVerifier, VerifiedHead};
use crate::error::{Error, ErrorKind, Result, verify};
use crate::record::cipher::Scratch;
use crate::schema::Definition;
use opener::{Event, Opener, Wanted};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec::{Format, Reader, Writer};
use timecrypt_core::head::Head;
use timecrypt_core::ids::{Hash, StreamId, Window};
use timecrypt_core::reply::Item;
use walk::{Genuine, Walk};

/// An honest store goes down a tree in batches, and never owes nearly as many branches at once.
const MAX_OWED: usize = 1 << 20;

/// How much was read from the store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadCounts {
    /// The earliest time at which a writer of its streams last vouched for them. The answer was true then, and may be still.
    pub as_of: Option<Timestamp>,
    /// Round trips.
    pub requests: u64,
    /// Bytes of all replies.
    pub bytes: u64,
    /// Heads.
    pub heads: u64,
    /// Stored sums of several records: those that the store says it added up, or else those that it sent.
    pub rollups: u64,
    /// Digests of single records, likewise.
    pub digests: u64,
    /// Sums that were opened.
    pub sums: u64,
    /// Records whose sealed extremes were opened.
    pub extremes: u64,
    /// Summaries that were opened in place of those.
    pub summaries: u64,
    /// Chunks that were opened.
    pub chunks: u64,
}

impl std::ops::AddAssign for ReadCounts {
    fn add_assign(&mut self, other: Self) {
        self.as_of = self.as_of.into_iter().chain(other.as_of).min();
        self.requests += other.requests;
        self.bytes += other.bytes;
        self.heads += other.heads;
        self.rollups = self.rollups.saturating_add(other.rollups);
        self.digests = self.digests.saturating_add(other.digests);
        self.sums += other.sums;
        self.extremes += other.extremes;
        self.summaries += other.summaries;
        self.chunks += other.chunks;
    }
}

/// How a read ended.
pub struct Outcome {
    pub counts: ReadCounts,
    /// If so, the events are void.
    pub is_over_budget: bool,
    /// For each stream of the request; `None` for one that has never been written.
    pub heads: Vec<Option<Arc<VerifiedHead>>>,
    /// Once their feeds have been read: the windows that those may have rows in, in order.
    pub fed: Vec<Window>,
}

impl Outcome {
    /// The windows from the streams' first row to their last, or wider.
    pub fn windows(&self) -> Option<Range<Window>> {
        let stored = self.heads.iter().flatten().filter_map(|verified| verified.head.windows());
        stored.chain(self.fed_within(&Window::ALL)).reduce(hull)
    }

    /// Those of [`Self::fed`] within `windows`, from the first to the last.
    pub fn fed_within(&self, windows: &Range<Window>) -> Option<Range<Window>> {
        let [start, end] = [windows.start, windows.end].map(|bound| self.fed.partition_point(|window| *window < bound));
        (start < end).then(|| self.fed[start]..self.fed[end - 1].plus(1))
    }
}

/// What a client has seen of a table, which the store must not go back on.
pub trait PriorStates {
    /// Called once the reply's directory is verified, and before [`Self::last_seen`].
    fn begin(&mut self, directory: &Directory) -> Result<()>;

    /// A stream's head, or with `None` the directory.
    fn last_seen(&self, stream: Option<StreamId>) -> Option<SeenState>;

    /// Takes the reply's directory, once the client has all keys that it names.
    fn advance(&mut self, directory: &Arc<Directory>) -> Result<()>;
}

/// What a whole reply comes to.
pub enum Verdict {
    /// There were no events. Ask again once the tokens that this directory names have been opened.
    LacksTokens(Arc<Directory>),
    /// There were no events: more has been downsampled than the request was planned for.
    Outdated,
    Verified {
        outcome: Outcome,
        directory_length: u64,
        /// The states that are newer than those seen before. The client must remember them.
        newer: Vec<(Option<StreamId>, SeenState)>,
    },
}

/// A reply that is being read. `sink` gets each event with its stream's index in the request.
pub struct Reply<'a, F> {
    wanted: &'a Wanted,
    prior: &'a mut dyn PriorStates,
    directory: Arc<Directory>,
    /// The length of the store's directory, once it has said so.
    length: Option<u64>,
    verifier: HeadVerifier,
    seen_states: Vec<(Option<StreamId>, SeenState)>,
    /// The streams of the current group, and whether their records have begun.
    open: BTreeMap<usize, (Option<Walk<'a>>, Opener<'a>)>,
    owed: usize,
    /// Set if the records come from an image, through [`Self::imaged`].
    is_of_image: bool,
    has_records: bool,
    has_ended: bool,
    /// Set if the directory names tokens that must be fetched first. The rest is then passed over.
    lacks_tokens: bool,
    planned: Option<Arc<Definition>>,
    /// Set if more has been downsampled than `planned` says. The rest is then passed over too.
    is_outdated: bool,
    /// The heads whose stamps the request has.
    known: &'a [Option<Arc<VerifiedHead>>],
    scratch: Scratch,
    outcome: Outcome,
    sink: F,
}

impl<'a, F: FnMut(usize, Event<'_>) -> Result<()>> Reply<'a, F> {
    /// `directory` is the longest that the client has verified, and `planned` the definition that
    /// the request relies on.
    pub fn new(
        wanted: &'a Wanted,
        (directory, planned): (Arc<Directory>, Option<Arc<Definition>>),
        prior: &'a mut dyn PriorStates,
        sink: F,
    ) -> Self {
        let (counts, heads) =
            (ReadCounts { requests: 1, ..ReadCounts::default() }, vec![None; wanted.request.streams.len()]);
        Self {
            wanted,
            prior,
            directory,
            length: None,
            verifier: HeadVerifier::default(),
            seen_states: Vec::new(),
            open: BTreeMap::new(),
            owed: 0,
            is_of_image: false,
            has_records: false,
            has_ended: false,
            lacks_tokens: false,
            planned,
            is_outdated: false,
            scratch: Scratch::default(),
            outcome: Outcome { counts, is_over_budget: false, heads, fed: Vec::new() },
            known: &[],
            sink,
        }
    }

    /// For a reply whose frames have only the directory and heads.
    #[must_use]
    pub fn of_image(self) -> Self {
        Self { is_of_image: true, ..self }
    }

    /// For a request with the stamps of these heads. One that the reply lacks is taken as shown again, and
    /// has no events.
    #[must_use]
    pub fn knowing(self, known: &'a [Option<Arc<VerifiedHead>>]) -> Self {
        Self { known, ..self }
    }

    /// Takes what the caller has found in the pages of an image that the table's owner has signed.
    pub fn imaged(&mut self, stream: usize, row: &Genuine<'_>) -> Result<()> {
        match self.open.get_mut(&stream) {
            _ if self.lacks_tokens || self.is_outdated => Ok(()),
            Some((None, opener)) => {
                opener.open(row, &mut self.scratch, &mut self.outcome.counts, &mut |event| (self.sink)(stream, event))
            }
            _ => Err(out_of_place()),
        }
    }

    /// Takes the next frame.
    pub fn frame(&mut self, bytes: &[u8]) -> Result<()> {
        let mut reader = Format::FRAME.reader(bytes)?;
        self.outcome.counts.bytes += bytes.len() as u64;
        // Every item has a bounded number of times that it can come, so a reply that counts cannot go on for ever.
        verify(!reader.rest().is_empty(), "A reply has an empty frame.")?;
        while !reader.rest().is_empty() {
            self.item(Item::read(&mut reader)?)?;
        }
        Ok(())
    }

    fn item(&mut self, item: Item<'_>) -> Result<()> {
        match (self.length, item) {
            _ if self.outcome.is_over_budget || self.has_ended => Err(out_of_place()),
            _ if self.lacks_tokens || self.is_outdated => Ok(()),
            (None, Item::Entry(entry)) => Arc::make_mut(&mut self.directory).apply(entry),
            (None, Item::Directory(length)) => self.end_directory(length),
            (Some(length), Item::Head { stream, head }) => self.head(stream, head, length),
            (Some(_), Item::OverBudget) if self.wanted.request.budget < u64::MAX => {
                self.outcome.is_over_budget = true;
                Ok(())
            }
            (Some(_), Item::End { rollups, digests }) => {
                // A store that has added none up leaves the counts of those that it sent.
                if (rollups, digests) != (0, 0) {
                    (self.outcome.counts.rollups, self.outcome.counts.digests) = (rollups, digests);
                }
                self.has_ended = true;
                Ok(())
            }
            (Some(_), Item::Part(shown)) => {
                self.has_records = true;
                let Some((Some(walk), opener)) = self.open.get_mut(&shown.stream) else { return Err(out_of_place()) };
                self.owed -= walk.owed();
                if let Some(row) = walk.take(&shown)? {
                    let sink = &mut |event: Event<'_>| (self.sink)(shown.stream, event);
                    opener.open(&row, &mut self.scratch, &mut self.outcome.counts, sink)?;
                }
                self.owed += walk.owed();
                verify(self.owed <= MAX_OWED, "A reply opens nodes, and holds their records back.")
            }
            _ => Err(out_of_place()),
        }
    }

    fn end_directory(&mut self, length: u64) -> Result<()> {
        let directory = &self.directory;
        // A snapshot may be older than what this process has verified since it was taken.
        let tip = directory.hash_at(length).filter(|_| length > 0 && !directory.ledger.is_restating());
        let hash = tip.ok_or_else(|| Error::unverified("The directory lacks entries."))?;
        self.prior.begin(directory)?;
        let seen = self.prior.last_seen(None);
        if seen.as_ref().is_some_and(|seen| seen.version() > length || !directory.continues(seen.version(), seen.hash))
        {
            return Err(went_back("a directory"));
        }
        if length < directory.restated_length() {
            let error = Error::new(ErrorKind::Unavailable, "the snapshot is older than the table's directory");
            return Err(error.with_detail("An owner has since retired streams, erased keys or shrunk the directory."));
        }
        if seen.is_none_or(|seen| seen.version() < length) {
            self.seen_states.push((None, SeenState::of_directory(length, hash)));
        }
        let needs_format = !self.wanted.request.streams.is_empty() && !self.wanted.takes_first_format;
        if needs_format && !directory.is_upgraded() {
            return Err(needs_upgrade());
        }
        self.length = Some(length);
        let downsampled = &directory.definition()?.downsampled;
        self.is_outdated = self.planned.as_ref().is_some_and(|planned| planned.downsampled != *downsampled);
        self.lacks_tokens = directory.lacks_tokens();
        if self.lacks_tokens { Ok(()) } else { self.prior.advance(directory) }
    }

    fn head(&mut self, index: usize, bytes: &[u8], length: u64) -> Result<()> {
        if std::mem::take(&mut self.has_records) {
            self.close_group()?;
        }
        verify(
            self.outcome.heads.get(index).is_some_and(Option::is_none),
            "A head was not asked for, or comes twice.",
        )?;
        let stream = self.wanted.request.streams[index];
        let seen = self.prior.last_seen(Some(stream));
        let verified = Arc::new(self.verifier.verify(
            bytes,
            stream,
            (&self.directory, length),
            seen.as_ref().map(|seen| seen.hash),
        )?);
        self.accept(&verified, seen)?;
        if !self.wanted.request.plan.windows().is_empty() {
            let walk = (!self.is_of_image).then(|| Walk::new(&self.wanted.request, verified.clone()));
            self.owed += walk.as_ref().map_or(0, Walk::owed);
            self.open.insert(index, (walk, Opener::new(self.wanted, self.directory.clone(), verified.clone())));
        }
        self.outcome.heads[index] = Some(verified);
        Ok(())
    }

    fn accept(&mut self, verified: &VerifiedHead, seen: Option<SeenState>) -> Result<()> {
        let VerifiedHead { head, hash, batch, .. } = verified;
        match seen {
            Some(seen) if seen.hash == *hash => {}
            Some(seen) if !seen.can_precede(head) => return Err(went_back("a head")),
            _ => {
                self.seen_states.push((Some(head.stream), SeenState::of_head(head, [*hash, *batch], verified.entries)))
            }
        }
        if verified.is_first_format && !self.wanted.takes_first_format {
            return Err(needs_upgrade());
        }
        self.outcome.counts += ReadCounts { heads: 1, as_of: Some(verified.as_of), ..ReadCounts::default() };
        Ok(())
    }

    fn close_group(&mut self) -> Result<()> {
        for (index, (walk, mut opener)) in std::mem::take(&mut self.open) {
            let extents = walk.map(Walk::finish).transpose()?;
            opener.flush(&mut self.outcome.counts, &mut |event| (self.sink)(index, event))?;
            extents.map_or(Ok(()), |extents| (self.sink)(index, Event::Complete(&extents)))?;
        }
        Ok(())
    }

    /// Call after the last frame.
    pub fn finish(mut self) -> Result<Verdict> {
        if self.lacks_tokens {
            return Ok(Verdict::LacksTokens(self.directory));
        } else if self.is_outdated {
            return Ok(Verdict::Outdated);
        }
        let length = self.length.ok_or_else(|| Error::unverified("The reply has no directory."))?;
        if !self.outcome.is_over_budget {
            self.close_group()?;
            for (index, &stream) in self.wanted.request.streams.iter().enumerate() {
                if self.outcome.heads[index].is_none() && self.directory.ledger.renewed_at(stream, length).is_some() {
                    let known = self.known.get(index).cloned().flatten();
                    let known = known.ok_or_else(|| Error::unverified("The head of a stream is missing."))?;
                    known.check_current((&self.directory, length))?;
                    self.accept(&known, self.prior.last_seen(Some(stream)))?;
                    self.outcome.heads[index] = Some(known);
                }
            }
        }
        Ok(Verdict::Verified { outcome: self.outcome, directory_length: length, newer: self.seen_states })
    }
}

/// A state: its hash, and each writer's counter. A directory has one counter, its length.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SeenState {
    pub hash: Hash,
    pub counters: Vec<(u32, u32)>,
    /// For a head, that of its batch.
    batch: Option<Hash>,
    /// For a head with subscriptions: the length of its directory, and their writers.
    feeds: Option<(u64, Vec<u32>)>,
}

impl SeenState {
    pub fn of_directory(length: u64, hash: Hash) -> Self {
        Self { hash, counters: vec![(0, u32::try_from(length).unwrap_or(u32::MAX))], batch: None, feeds: None }
    }

    pub fn of_head(head: &Head, [hash, batch]: [Hash; 2], entries: u64) -> Self {
        let feeds = (!head.feeds.is_empty()).then(|| (entries, head.feeds.iter().map(|feed| feed.writer).collect()));
        Self { hash, counters: head.counters.clone(), batch: Some(batch), feeds }
    }

    /// Whether it is of a head that subscribes to the feed of `writer`, and is later than the entry at `position`.
    pub fn subscribes(&self, writer: u32, position: u64) -> bool {
        self.feeds.as_ref().is_some_and(|(entries, writers)| position < *entries && writers.contains(&writer))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        let (hash, counters) = (reader.array().ok()?, reader.list(|r| Ok((r.number()?, r.number()?))).ok()?);
        let (batch, entries) = (reader.array().ok(), reader.unsigned().ok());
        Some(Self { hash, counters, batch, feeds: entries.zip(reader.list(Reader::number).ok()) })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(80);
        out.extend(self.hash);
        out.put_list(&self.counters, |out, &(writer, count)| {
            out.put_unsigned(writer.into());
            out.put_unsigned(count.into());
        });
        out.extend(self.batch.iter().flatten());
        if let Some((entries, writers)) = &self.feeds {
            out.put_unsigned(*entries);
            out.put_list(writers, |out, &writer| out.put_unsigned(writer.into()));
        }
        out
    }

    pub fn version(&self) -> u64 {
        self.counters.iter().map(|&(_, count)| u64::from(count)).sum()
    }

    /// Whether `head`, which has another hash, can come after this state.
    pub fn can_precede(&self, head: &Head) -> bool {
        self.counters.iter().all(|&(writer, count)| head.counter(writer) >= count)
            && head.version() > self.version()
            && (head.version() > self.version() + 1 || Some(head.previous) == self.batch)
    }
}

fn out_of_place() -> Error {
    Error::unverified("An item of the reply is out of place.")
}

pub fn needs_upgrade() -> Error {
    Error::new(ErrorKind::NeedsUpgrade, "the table has the format of release 0.1.0")
        .with_hint("Its owner upgrades it with `timecrypt upgrade`.")
}

/// The error for a state that is older than, or a rival of, one that was seen.
pub fn went_back(what: &str) -> Error {
    Error::unverified(format!("The store shows {what} that is older than, or a rival of, one that it showed before."))
        .with_hint(
            "If the store was restored from a backup, the table's owner accepts that with `timecrypt reset`. \
             If it is a replica that lags, add target_session_attrs=standby to its address.",
        )
}
