//! Old data: downsampling it, deleting it, and the policies that do so by age.
//!
//! The owner first signs which times are coarse from now on, so readers plan for that. Then each
//! stream's records there are *downsampled*: their verified totals are sealed again, one record for each
//! bucket, in place of the old ones. Rollups are sums of digests and never the only copy of
//! anything, so no refresh can lose history.

use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::read::columns::slices;
use crate::read::subread::{Granularity, Subread};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use timecrypt_seal::data::buckets::Buckets;
use timecrypt_seal::data::tally::Tally;
use timecrypt_seal::data::time::{SECOND, Timestamp, describe_ranges, hull, intersect, without};
use timecrypt_seal::directory::log::{Intent, VerifiedHead};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::downsampling::{Decayed, Retention};
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Attribute, Definition};

impl Table {
    /// Deletes the points in `range` and keeps their statistics, for each `every` or else for each
    /// window. This cannot be undone. The range is rounded inward, and ends in the past; this gives
    /// it as it is then.
    pub fn roll_up(&self, range: Range<Timestamp>, every: Option<Duration>) -> Result<Range<Timestamp>> {
        self.refresh()?;
        let definition = self.state().definition;
        let width = definition.downsampled_width(every)?;
        let times = definition
            .downsampled_cut(width)
            .within(&(range.start.max(Timestamp::STORABLE.start)..range.end.min(Timestamp::now())));
        if times.is_empty() {
            return Err(timecrypt_seal::error::Error::usage("the range holds no whole bucket of the past"));
        }
        self.check_own("downsample it")?;
        self.backfill()?;
        self.check_summable(&self.state().definition.with_downsampled(&times, width)?)?;
        self.change_definition("downsample it", |definition| definition.with_downsampled(&times, width))?;
        self.absorb_before(times.end)?;
        self.downsample(false).map(|()| times)
    }

    /// The ranges whose points are gone, in order, as of the last exchange with the store.
    pub fn decayed(&self) -> Vec<Decayed> {
        self.state().definition.decayed()
    }

    /// Its retention policy, as of the last exchange with the store.
    pub fn retention(&self) -> Option<Retention> {
        self.state().definition.retention.clone()
    }

    /// Signs a policy, or none. The owner's [`Self::maintain`] applies it.
    pub fn set_retention(&self, retention: Option<&Retention>) -> Result<()> {
        self.refresh()?;
        self.change_definition("set its retention", |definition| {
            let next = timecrypt_seal::schema::Definition { retention: retention.cloned(), ..definition.clone() };
            next.aged(Timestamp::now()).map(|_| next)
        })
    }

    /// Applies the retention policy as of `now`, and downsamples rows that came late for a range without points.
    /// In an erasable table it erases the days that have expired.
    pub fn decay(&self, now: Timestamp) -> Result<()> {
        self.refresh()?;
        // First, so that nothing is downsampled only to be deleted.
        if let (_, Some(expired)) = self.state().definition.aged(now)? {
            self.check_own("apply its retention")?;
            self.absorb_before(expired)?;
            let has_expired = |state: &State, verified: &VerifiedHead| {
                verified.head.windows().is_some_and(|windows| state.definition.window.start(windows.start) < expired)
            };
            self.for_streams_where(has_expired, |batch, streams| {
                batch.intent = Intent::Retention;
                batch.delete_all(streams, &(Timestamp::STORABLE.start..expired)).map(drop)
            })?;
            self.erase_expired(expired)?;
        }
        // Envelopes can get a new statistic only while the points are there.
        self.backfill()?;
        self.check_summable(&self.state().definition.aged(now)?.0)?;
        self.change_definition("apply its retention", |definition| definition.aged(now).map(|(aged, _)| aged))?;
        if let Some(last) = self.state().definition.downsampled.last().filter(|_| self.is_own()) {
            self.absorb_before(last.times.end)?;
        }
        self.downsample(false)
    }
}

// Keeps a range from losing its points while a sum still needs them.

const DAY: i64 = 86_400 * SECOND;

fn out_of_scale(attribute: &Attribute, stream: &Stream, times: Range<Timestamp>) -> Error {
    let of = if stream.tags.is_empty() { String::new() } else { format!(" of {stream}") };
    Error::new(ErrorKind::BadValue, format!("the sum of {:?} would be lost with its points", attribute.column.name))
        .with_detail(format!(
            "A value{of} {} is too large for a digest, or has too many decimals.",
            describe_ranges(&[times])
        ))
        .with_hint("Round that value or delete its row. Nothing was downsampled.")
}

impl Table {
    /// Fails if `next` downsamples a value that digests count and do not sum. The sum of a bucket with
    /// NaN or an infinity follows from its extremes, so those are no loss.
    pub(super) fn check_summable(&self, next: &Definition) -> Result<()> {
        let (state, streams, mut session) = (self.state(), self.streams(), Session::new(self.client()));
        let (attributes, days) = (state.definition.summed(), Buckets::micros(DAY)?);
        let mut totals = |streams: &[Arc<Stream>], times: Range<Timestamp>, buckets: &Buckets| {
            session.totals(
                self,
                &state,
                Subread::new(&state.directory.ledger, streams, times, Granularity::Points),
                buckets,
            )
        };
        for coarse in &next.downsampled {
            let cut = next.downsampled_cut(coarse.width);
            for times in without(std::slice::from_ref(&coarse.times), &state.definition.downsampled_times()) {
                let mut suspect = totals(&streams, times.clone(), &days)?;
                suspect.retain(|(_, tallies)| tallies.iter().any(|tally| tally.moments.incomplete));
                let Some(suspect) = suspect.iter().map(|(day, _)| *day..Timestamp(day.0 + DAY)).reduce(hull) else {
                    continue;
                };
                let suspect = slices(&cut, intersect(&cut.around(&suspect), &times), u64::MAX);
                for (stream, times) in
                    streams.iter().flat_map(|stream| suspect.iter().map(move |times| (stream, times)))
                {
                    for (start, tallies) in totals(std::slice::from_ref(stream), times.clone(), &cut.buckets)? {
                        let is_lost = |(attribute, tally): &(&Attribute, &Tally)| {
                            attribute.is_like_field()
                                && tally.moments.incomplete
                                && tally.extremes.as_ref().and_then(|extremes| extremes.non_finite()).is_none()
                        };
                        if let Some((attribute, _)) = attributes.iter().zip(&tallies).find(is_lost) {
                            return Err(out_of_scale(attribute, stream, cut.around(&(start..Timestamp(start.0 + 1)))));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

// Asking the store to pack old partitions. That changes no ciphertext, and so no answer.

impl Table {
    /// Has the store move the partitions that ended at least `age` ago to TimescaleDB's columnstore,
    /// and gives their number. That takes the Community edition, and the role that owns the table there.
    pub fn move_to_columnstore(&self, age: Duration) -> Result<u64> {
        // One in each transaction, since readers and writers wait for it.
        let (mut session, mut moved) = (Session::new(self.client()), 0);
        while session.store.move_to_columnstore(self.id(), age)? {
            moved += 1;
        }
        Ok(moved)
    }
}
