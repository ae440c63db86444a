//! What a large or widely spread write does first, in short transactions of their own.

use super::batch::{Batch, MISNAMED};
use crate::handle::Table;
use crate::handle::session::Session;
use crate::spool::{Mark, Spool};
use std::collections::BTreeSet;
use std::sync::Arc;
use timecrypt_core::ladder;
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::stream::Stream;

/// A write of this many rows takes long enough for others to notice that it holds the directory.
const LARGE_ROWS: u64 = 50_000;
/// The store makes this many partitions as they are needed.
const FEW_PARTITIONS: usize = 64;

impl Table {
    /// Gives the number of streams that it has listed.
    pub(super) fn make_room(&self, spool: &Spool, streams: &[Arc<Stream>]) -> Result<u64> {
        self.make_partitions(spool)?;
        if spool.rows() < LARGE_ROWS { Ok(0) } else { self.list_ahead(spool, streams) }
    }

    /// A batch with a new stream locks the directory until it ends, and so keeps out all others that have one.
    fn list_ahead(&self, spool: &Spool, streams: &[Arc<Stream>]) -> Result<u64> {
        let directory = self.state().directory;
        let new: Vec<_> = streams.iter().filter(|stream| directory.stream(stream.id).is_none()).cloned().collect();
        if new.is_empty() {
            return Ok(0);
        }
        let mut batch = match Batch::begin(self, new.iter().cloned()) {
            Err(error) if error.message() == MISNAMED => return self.list_ahead(spool, &self.name_streams(spool)?),
            batch => batch?,
        };
        batch.survey(spool)?;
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
                let number = |&time: &i64| {
                    definition.window.start(definition.window.window(Timestamp(time))).0.div_euclid(width)
                };
                let mut times = points.times();
                while let Some(first) = times.first().map(number) {
                    partitions.insert(first);
                    times = &times[times.partition_point(|time| number(time) == first)..];
                }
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
