//! What comes before a write: checks that it can succeed, and room for a large one.
//!
//! A gateway writes at commit, and a client such as Telegraf repeats a failed commit for ever. It
//! gives up only what fails at its statement.

use super::batch::{Batch, not_authorised};
use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::spool::{Mark, Spool, too_many_streams};
use std::collections::BTreeSet;
use std::sync::Arc;
use timecrypt_core::ladder;
use timecrypt_seal::data::time::SECOND;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::schema::Column;
use timecrypt_seal::schema::stream::Stream;

impl Table {
    /// Fails where writing `spool` would, as far as that follows from what is known of the table.
    /// Of the spool's streams it passes over the first `checked`.
    pub fn check_write(&self, spool: &Spool, checked: usize) -> Result<()> {
        let check = || {
            let directory = self.state().directory;
            let (ledger, signer) = (&directory.ledger, directory.signer(Timestamp::now())?);
            if !self.is_own() {
                self.check_columns(&spool.used_columns(), false)?;
            }
            if signer == timecrypt_seal::directory::ledger::OWNER
                && ledger.listed.len() + spool.streams() <= limits::STREAMS
            {
                return Ok(());
            }
            let streams = self.name_some(spool.occupied_from(checked).map(|(_, stream)| stream))?;
            if let Some(stream) = streams.iter().find(|stream| !ledger.may_write(signer, stream.id, u64::MAX)) {
                return Err(not_authorised(stream));
            }
            let new = streams.iter().filter(|stream| !ledger.listed.contains_key(&stream.id));
            if ledger.listed.len() + new.count() > limits::STREAMS { Err(too_many_streams()) } else { Ok(()) }
        };
        check().or_else(|_| self.refresh().and_then(|()| check()))
    }

    /// Has the store begin a batch, which is then given up.
    pub fn probe_write(&self) -> Result<()> {
        Batch::begin_amending(self).map(drop)
    }

    fn check_columns(&self, columns: &[Column], as_drafts: bool) -> Result<bool> {
        let definition = self.state().definition;
        let is_change = definition.with(columns, as_drafts)? != *definition;
        if is_change { self.check_own("add columns to it").map(|()| true) } else { Ok(false) }
    }

    /// Fails where [`Self::add_drafts`] would, also if the store is out of reach.
    pub fn check_drafts(&self, columns: &[Column]) -> Result<()> {
        if self.is_stored() && self.check_columns(columns, true)? {
            return Session::new(self.client()).store.check_owner(self.id());
        }
        self.state().definition.with(columns, true).map(drop)
    }
}

impl Client {
    /// Fails if its role cannot create tables in the store.
    pub fn check_may_create(&self) -> Result<()> {
        if Session::new(self).store.may_create_tables()? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::NotGranted, "this role cannot create tables in the store")
            .with_hint("The store's administrator grants it CREATE on the database."))
    }
}

// What a large or widely spread write does first, in short transactions of their own.

/// A write of this many rows takes long enough for others to notice that it holds the directory.
const LARGE_ROWS: u64 = 50_000;
/// The store makes this many partitions as they are needed.
const FEW_PARTITIONS: usize = 64;

impl Table {
    /// Gives the number of streams that it has listed.
    pub(super) fn make_room(&self, spool: &Spool, streams: &[Arc<Stream>]) -> Result<u64> {
        self.make_partitions(spool)?;
        if spool.rows() < LARGE_ROWS { Ok(0) } else { self.list_ahead(streams) }
    }

    /// A batch with a new stream locks the directory until it ends, and so keeps out all others that have one.
    fn list_ahead(&self, streams: &[Arc<Stream>]) -> Result<u64> {
        let directory = self.state().directory;
        let new: Vec<_> = streams.iter().filter(|stream| directory.stream(stream.id).is_none()).cloned().collect();
        if new.is_empty() {
            return Ok(0);
        }
        let mut batch = Batch::begin(self, new.iter().cloned())?;
        for stream in &new {
            let chains = batch.chains(stream.id);
            chains.is_changed = chains.base.is_none();
        }
        let Some(signed) = batch.sign()? else { return Ok(0) };
        let listed = signed.new_streams;
        signed.commit().map(|()| listed)
    }

    fn make_partitions(&self, spool: &Spool) -> Result<()> {
        let definition = self.state().definition;
        let width = ladder::partition(definition.window.seconds()) as i64 * SECOND;
        if spool.rows() <= FEW_PARTITIONS as u64 || spool.reach() / width < FEW_PARTITIONS as i64 {
            return Ok(());
        }
        let mut partitions = BTreeSet::new();
        for (_, mut reader) in spool.readers(&[definition.time()], Mark::END, |_| true)? {
            while let Some(points) = reader.next()? {
                let start = |&time: &i64| {
                    definition.window.start(definition.window.window(timecrypt_seal::data::time::Timestamp(time))).0
                };
                let numbers = points.times().iter().map(|time| start(time).div_euclid(width));
                partitions.extend(numbers);
            }
        }
        if partitions.len() <= FEW_PARTITIONS {
            return Ok(());
        }
        let seconds: Vec<i64> = partitions.into_iter().map(|number| number * (width / SECOND)).collect();
        let mut session = Session::writing(self.client());
        session.store.queue_partitions(self.id(), seconds)?;
        session.commit()
    }
}
