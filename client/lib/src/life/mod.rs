//! Old data: dropping its points, rolling it up, and the policies that do so by age.
//!
//! The owner first signs which times are coarse from now on, so readers plan for that. Then each
//! stream's records there are *folded*: their verified totals are sealed again, one record for each
//! bucket, in place of the old ones. Rollups are sums of digests and never the only copy of
//! anything, so no refresh can lose history.

mod columnstore;
mod fold;
pub mod frozen;
pub mod retention;
mod signed;
mod summable;
pub mod tiers;

use crate::data::time::Timestamp;
use crate::error::Result;
use crate::table::log::{Intent, VerifiedHead};
use crate::table::{State, Table};
use retention::Retention;
use std::ops::Range;
use std::time::Duration;
use tiers::Decayed;

impl Table {
    /// Deletes the points in `range` and keeps their statistics, for each `every` or else for each
    /// window. This cannot be undone. The range is rounded inward, and ends in the past; this gives
    /// it as it is then.
    pub fn roll_up(&self, range: Range<Timestamp>, every: Option<Duration>) -> Result<Range<Timestamp>> {
        self.refresh()?;
        let definition = self.state().definition;
        let width = definition.fold_width(every)?;
        let times = definition
            .fold_cut(width)
            .within(&(range.start.max(Timestamp::STORABLE.start)..range.end.min(Timestamp::now())));
        if times.is_empty() {
            return Err(crate::Error::usage("the range holds no whole bucket of the past"));
        }
        self.check_own("roll it up")?;
        self.backfill()?;
        self.check_summable(&self.state().definition.with_tier(&times, width)?)?;
        self.change_definition("roll it up", |definition| definition.with_tier(&times, width))?;
        self.fold(false).map(|()| times)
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
            let next = crate::table::definition::Definition { retention: retention.cloned(), ..definition.clone() };
            next.aged(Timestamp::now()).map(|_| next)
        })
    }

    /// Applies the retention policy as of `now`, and folds rows that came late for a range without points.
    pub fn decay(&self, now: Timestamp) -> Result<()> {
        self.refresh()?;
        // First, so that nothing is folded only to be deleted.
        if let (_, Some(expired)) = self.state().definition.aged(now)? {
            self.check_own("apply its retention")?;
            let has_expired = |state: &State, verified: &VerifiedHead| {
                verified.head.windows().is_some_and(|windows| state.definition.window.start(windows.start) < expired)
            };
            self.for_streams_where(has_expired, |batch, streams| {
                batch.intent = Intent::Retention;
                batch.delete_all(streams, &(Timestamp::STORABLE.start..expired)).map(drop)
            })?;
        }
        // Envelopes can get a new statistic only while the points are there.
        self.backfill()?;
        self.check_summable(&self.state().definition.aged(now)?.0)?;
        self.change_definition("apply its retention", |definition| definition.aged(now).map(|(aged, _)| aged))?;
        self.fold(false)
    }
}
