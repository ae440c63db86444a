//! Keeps a range from losing its points while a sum still needs them.

use crate::data::buckets::Buckets;
use crate::data::ranges::{describe, without};
use crate::data::tally::Tally;
use crate::data::time::{SECOND, Timestamp, hull, intersect};
use crate::error::{Error, ErrorKind, Result};
use crate::read::leg::{Grain, Leg};
use crate::read::totals::slices;
use crate::session::Session;
use crate::table::Table;
use crate::table::definition::{Definition, Slot};
use crate::table::stream::Stream;
use std::ops::Range;
use std::sync::Arc;

const DAY: i64 = 86_400 * SECOND;

fn out_of_scale(slot: &Slot, stream: &Stream, times: Range<Timestamp>) -> Error {
    let of = if stream.tags.is_empty() { String::new() } else { format!(" of {stream}") };
    Error::new(ErrorKind::BadValue, format!("the sum of {:?} would be lost with its points", slot.column.name))
        .with_detail(format!("A value{of} {} is too large for a digest, or has too many decimals.", describe(&[times])))
        .with_hint("Round that value or delete its row. Nothing was rolled up.")
}

impl Table {
    /// Fails if `next` rolls up a value that digests count and do not sum. The sum of a bucket with
    /// NaN or an infinity follows from its extremes, so those are no loss.
    pub(super) fn check_summable(&self, next: &Definition) -> Result<()> {
        let (state, streams, mut session) = (self.state(), self.streams(), Session::new(self.client()));
        let (slots, days) = (state.definition.summed(), Buckets::micros(DAY)?);
        let mut totals = |streams: &[Arc<Stream>], times: Range<Timestamp>, buckets: &Buckets| {
            session.totals(self, &state, Leg::new(&state.directory.ledger, streams, times, Grain::Points), buckets)
        };
        for tier in &next.tiers {
            let cut = next.fold_cut(tier.width);
            for times in without(std::slice::from_ref(&tier.times), &state.definition.tier_times()) {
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
                        let is_lost = |(slot, tally): &(&Slot, &Tally)| {
                            slot.is_like_field()
                                && tally.moments.incomplete
                                && tally.extremes.as_ref().and_then(|extremes| extremes.non_finite()).is_none()
                        };
                        if let Some((slot, _)) = slots.iter().zip(&tallies).find(is_lost) {
                            return Err(out_of_scale(slot, stream, cut.around(&(start..Timestamp(start.0 + 1)))));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
