//! Sends a request and verifies the reply.
//!
//! The range, the columns and the schemes that are checked come from the request and from signed
//! heads, never from the reply. Events are passed on as they arrive, so that memory stays bounded;
//! they mean nothing unless the read then returns `Ok`.

use super::opener::{Event, Opener, Wanted};
use crate::client::Client;
use crate::data::time::Timestamp;
use crate::error::{Error, Result, verify};
use crate::home::seen::{Memory, Sighting, went_back};
use crate::oblivious::StandIn;
use crate::seal::cipher::Scratch;
use crate::session::Session;
use crate::store::connection::Statement;
use crate::table::definition::Definition;
use crate::table::directory::Directory;
use crate::table::log::{HeadVerifier, VerifiedHead};
use crate::table::{ATTEMPTS, Table};
use std::collections::BTreeMap;
use std::sync::Arc;
use timecrypt_core::codec::Reader;
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;

/// How much was read from the store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadCounts {
    /// When the oldest of the heads was signed. The answer was true then, and may be still.
    pub as_of: Option<Timestamp>,
    /// Round trips.
    pub requests: u64,
    /// Bytes of all replies.
    pub bytes: u64,
    /// Heads.
    pub heads: u64,
    /// Rollup rows that the store says it summed.
    pub rollups: u64,
    /// Rows of digests that the store says it summed.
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
pub(crate) struct Outcome {
    pub counts: ReadCounts,
    /// If so, the events are void.
    pub is_over_budget: bool,
    /// For each stream of the request; `None` for one that has never been written.
    pub heads: Vec<Option<Arc<VerifiedHead>>>,
}

struct Reply<'a, F> {
    table: &'a Table,
    wanted: &'a Wanted,
    stand_in: Option<&'a StandIn>,
    memory: Memory,
    replica: String,
    /// What the table's states are remembered under, once the directory is known.
    scope: Hash,
    directory: Arc<Directory>,
    /// The length of the store's directory, once it has said so.
    length: Option<u64>,
    verifier: HeadVerifier,
    sightings: Vec<(Option<StreamId>, Sighting)>,
    /// The streams of the current group, and whether their records have begun.
    open: BTreeMap<usize, Opener<'a>>,
    has_records: bool,
    has_ended: bool,
    /// Set if the directory names tokens that must be fetched first. The rest is then passed over.
    lacks_tokens: bool,
    /// Likewise if more has been rolled up than the request allows for.
    planned: Option<Arc<Definition>>,
    is_outdated: bool,
    scratch: Scratch,
    outcome: Outcome,
    sink: F,
}

impl<'a, F: FnMut(usize, Event<'_>) -> Result<()>> Reply<'a, F> {
    fn frame(&mut self, bytes: &[u8]) -> Result<()> {
        let mut reader = Reader::versioned(bytes)?;
        self.outcome.counts.bytes += bytes.len() as u64;
        // Every item has a bounded number of times that it can come, so a reply that counts cannot go on for ever.
        verify(!reader.rest().is_empty(), "A reply has an empty frame.")?;
        while !reader.rest().is_empty() {
            self.item(Item::read(&mut reader)?)?;
        }
        Ok(())
    }

    fn item(&mut self, item: Item<'_>) -> Result<()> {
        let out_of_place = || Error::unverified("An item of the reply is out of place.");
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
                (self.outcome.counts.rollups, self.outcome.counts.digests, self.has_ended) = (rollups, digests, true);
                Ok(())
            }
            (_, item) => {
                self.has_records = true;
                let stream = item.stream().ok_or_else(out_of_place)?;
                let opener = self.open.get_mut(&stream).ok_or_else(out_of_place)?;
                opener.item(item, &mut self.scratch, &mut self.outcome.counts, &mut |event| (self.sink)(stream, event))
            }
        }
    }

    fn end_directory(&mut self, length: u64) -> Result<()> {
        let directory = &self.directory;
        // A snapshot may be older than what this process has verified since it was taken.
        let tip = directory.hash_at(length).filter(|_| length > 0);
        let hash = tip.ok_or_else(|| Error::unverified("The directory lacks entries."))?;
        self.table.client().check_reset(&self.memory, &directory.table, directory.ledger.reset, &self.replica)?;
        self.scope = Client::memory_of(&directory.table, directory.ledger.reset, &self.replica);
        self.scope = self.stand_in.map_or(self.scope, |stand_in| stand_in.memory_of(self.scope));
        let seen = self.memory.get(&self.scope, None);
        if seen
            .as_ref()
            .is_some_and(|seen| seen.version() > length || directory.hash_at(seen.version()) != Some(seen.hash))
        {
            return Err(went_back("a directory"));
        }
        if seen.is_none_or(|seen| seen.version() < length) {
            self.sightings.push((None, Sighting::of_directory(length, hash)));
        }
        self.length = Some(length);
        let tiers = &directory.definition()?.tiers;
        self.is_outdated = self.planned.as_ref().is_some_and(|planned| planned.tiers != *tiers);
        self.lacks_tokens = directory.lacks_tokens();
        if self.lacks_tokens { Ok(()) } else { self.table.advance(directory) }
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
        let seen = self.memory.get(&self.scope, Some(stream));
        let verified = Arc::new(self.verifier.verify(
            bytes,
            stream,
            (&self.directory, length),
            seen.as_ref().map(|seen| seen.hash),
        )?);
        match seen {
            Some(seen) if seen.hash == verified.hash => {}
            Some(seen) if !seen.can_precede(&verified.head) => return Err(went_back("a head")),
            _ => self.sightings.push((Some(stream), Sighting::of_head(&verified.head, verified.hash, verified.batch))),
        }
        self.outcome.counts += ReadCounts { heads: 1, as_of: Some(verified.signed_at), ..ReadCounts::default() };
        if !self.wanted.request.plan.windows().is_empty() {
            self.open.insert(index, Opener::new(self.wanted, self.directory.clone(), &verified.head));
        }
        self.outcome.heads[index] = Some(verified);
        Ok(())
    }

    fn close_group(&mut self) -> Result<()> {
        std::mem::take(&mut self.open)
            .into_iter()
            .try_for_each(|(index, opener)| opener.finish(|event| (self.sink)(index, event)))
    }

    /// Gives the length of the store's directory.
    fn finish(&mut self) -> Result<u64> {
        let length = self.length.ok_or_else(|| Error::unverified("The reply has no directory."))?;
        if !self.outcome.is_over_budget {
            self.close_group()?;
            for (stream, head) in self.wanted.request.streams.iter().zip(&self.outcome.heads) {
                let is_listed = self.directory.ledger.renewed_at(*stream, length).is_some();
                verify(head.is_some() || !is_listed, "The head of a stream is missing.")?;
            }
        }
        // While the map is shared, changing it would copy parts of it.
        self.memory = Memory::default();
        self.table.client().home().seen.remember(&self.scope, std::mem::take(&mut self.sightings))?;
        Ok(length)
    }
}

impl Session {
    /// One verified round trip. `sink` gets each event with its stream's index in the request.
    pub fn read(
        &mut self,
        table: &Table,
        wanted: &Wanted,
        mut sink: impl FnMut(usize, Event<'_>) -> Result<()>,
    ) -> Result<Outcome> {
        if !table.is_stored() {
            return Ok(Outcome { counts: ReadCounts::default(), is_over_budget: false, heads: Vec::new() });
        }
        self.check_open(table, &wanted.request)?;
        if table.client().home().dropped(&table.id())?.is_some() {
            return Err(Error::new(
                crate::ErrorKind::NotFound,
                format!("the table {:?} has been dropped", table.name()),
            ));
        }
        if self.stand_in.as_mut().map_or(Ok(false), |stand_in| Arc::make_mut(stand_in).plans(table, &wanted.request))? {
            return self.heads(table, wanted.request.streams.clone());
        }
        for _ in 0..ATTEMPTS {
            if let Some(outcome) = self.try_read(table, wanted, &mut sink)? {
                return Ok(outcome);
            }
        }
        Err(Error::new(crate::ErrorKind::Unavailable, "the table's keys keep changing"))
    }

    /// `None`, and no events, if there were new keys to fetch.
    fn try_read(
        &mut self,
        table: &Table,
        wanted: &Wanted,
        sink: impl FnMut(usize, Event<'_>) -> Result<()>,
    ) -> Result<Option<Outcome>> {
        let (memory, directory, streams) = (self.memory()?, table.state().directory, &wanted.request.streams);
        // In FROM, PostgreSQL would gather all frames before it sends the first.
        let call = Statement::new("SELECT timecrypt.read($1, $2)").bytes(directory.table);
        let call = call.bytes(wanted.request.encode(directory.len()));
        let counts = ReadCounts { requests: 1, ..ReadCounts::default() };
        let stand_in = self.stand_in.clone();
        let mut reply = Reply {
            table,
            wanted,
            stand_in: stand_in.as_deref(),
            memory,
            replica: self.replica(),
            scope: Hash::default(),
            directory,
            length: None,
            verifier: HeadVerifier::default(),
            sightings: Vec::new(),
            open: BTreeMap::new(),
            has_records: false,
            has_ended: false,
            lacks_tokens: false,
            planned: self.planned.clone(),
            is_outdated: false,
            scratch: Scratch::default(),
            outcome: Outcome { counts, is_over_budget: false, heads: vec![None; streams.len()] },
            sink,
        };
        let was_read = reply.directory.len() > 0;
        if let Some(stand_in) = &stand_in {
            // Nothing that fails here may send a store anything.
            stand_in.reply(table, &wanted.request, |frame| reply.frame(frame))?;
        } else if let Err(error) = self.query(call, |row| reply.frame(row.get(0)?)) {
            let is_reset = error.kind() == crate::ErrorKind::Unverified && was_read && table.follows_reset();
            return Err(if is_reset { crate::table::reset::just_reset() } else { error });
        }
        if reply.lacks_tokens {
            Arc::make_mut(&mut reply.directory).fetch_tokens(table, self)?;
            return table.advance(&reply.directory).map(|()| None);
        } else if reply.is_outdated {
            return Err(Error::new(crate::ErrorKind::Unavailable, "the table has just been rolled up"));
        }
        self.directory_length = reply.finish()?;

        if self.in_transaction() && !reply.outcome.is_over_budget {
            for (stream, head) in streams.iter().zip(&reply.outcome.heads) {
                let first = self.heads.entry(*stream).or_insert_with(|| head.clone());
                let hash = |head: &Option<Arc<VerifiedHead>>| head.as_ref().map(|head| head.hash);
                verify(hash(first) == hash(head), "A head changed within one transaction.")?;
            }
        }
        Ok(Some(reply.outcome))
    }

    /// The heads of `streams`, which are in order. Brings the directory up to date as well.
    pub fn heads(&mut self, table: &Table, streams: Vec<StreamId>) -> Result<Outcome> {
        self.read(table, &Wanted::new(Request::heads(streams), &[], &[], &[]), |_, _| Ok(()))
    }
}
