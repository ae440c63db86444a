//! A round of maintenance: all that an owner, a writer or a member of cohorts does now and then.

use crate::handle::Table;
use crate::handle::session::Session;
use crate::write::envelopes::Closing;
use crate::write::upkeep::{Compacted, Due};
use std::ops::Range;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{ErrorKind, Result};

/// How to maintain a table.
#[derive(Debug, Clone, Default)]
pub struct MaintainOptions {
    compacts_all: bool,
}

impl MaintainOptions {
    /// Only tails that are [ripe](Due::Ripe) are compacted.
    pub fn new() -> Self {
        Self::default()
    }

    /// Compacts every tail, also the most recent ones.
    #[must_use]
    pub fn compact_all(mut self) -> Self {
        self.compacts_all = true;
        self
    }
}

/// What a round of maintenance did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Maintained {
    /// The tails and spans that it merged.
    pub compacted: Compacted,
    /// One for each cohort that the table is in.
    pub published: Vec<Published>,
}

/// What a round of maintenance gave to one cohort.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Published {
    /// The cohort's name.
    pub cohort: String,
    /// The range of the buckets, which is empty if none has closed since the last time.
    pub times: Range<Timestamp>,
}

impl Table {
    /// Writes what dead live writers have left, compacts what is ripe, seals the envelopes that are due and signs idle streams. For the owner,
    /// it also upgrades the table, renews certificates, brings groups and tokens up to date, finishes adding statistics,
    /// applies the retention policy, shrinks the directory and the log, refreshes the rollups and publishes to the cohorts that the table
    /// was put into from this home. Run it every few minutes.
    ///
    /// In a home that was copied or restored, a cohort fails until [`Client::publish`](crate::handle::client::Client::publish)
    /// has been called there, or the cohort has been left.
    pub fn maintain(&self) -> Result<Maintained> {
        self.maintain_with(&MaintainOptions::new())
    }

    /// Like [`Self::maintain`], with options.
    pub fn maintain_with(&self, options: &MaintainOptions) -> Result<Maintained> {
        let needs_upgrade =
            |round: &Result<Maintained>| round.as_ref().is_err_and(|error| error.kind() == ErrorKind::NeedsUpgrade);
        let maintained = match self.state().directory.is_upgraded().then(|| self.round(options)) {
            Some(round) if !needs_upgrade(&round) || !self.is_own() => round,
            _ if self.is_own() => self.upgrade().and_then(|_| self.round(options)),
            _ => self.round(options),
        };
        maintained.map_err(|error| error.in_table(self.name()))
    }

    fn round(&self, options: &MaintainOptions) -> Result<Maintained> {
        // Each has its turn whatever becomes of the other. Cohorts come first, while the points
        // that retention is about to delete are still there.
        let published = self.publish_to_cohorts();
        let compacted = self.keep_up(if options.compacts_all { Due::All } else { Due::Ripe });
        match (compacted, published) {
            (_, Err(error)) if error.kind() == ErrorKind::Unverified => Err(error),
            (compacted, published) => Ok(Maintained { compacted: compacted?, published: published? }),
        }
    }

    /// Writes everything of an earlier generation again in the present one. The store can keep
    /// what this replaces, and a revoked reader what it has fetched.
    pub fn rekey(&self) -> Result<Compacted> {
        let absorbed = self.absorb()?;
        let rekeyed =
            self.rewrite(|state, id, span| span.scheme.generation < state.directory.ledger.generation_of(id))?;
        self.downsample(true)
            .map(|()| Compacted { streams: rekeyed.streams.max(absorbed.streams), rows: rekeyed.rows + absorbed.rows })
    }

    fn keep_up(&self, due: Due) -> Result<Compacted> {
        if self.is_own() {
            self.maintain_sharing()?;
        }
        let recovered = self.recover_rows();
        let compacted = self.compact(due)?;
        self.seal_envelopes(&Filter::all(), Closing::Passed)?;
        if self.is_own() {
            self.decay(self.agreed_time()?)?;
        }
        self.heartbeat().map_or(Ok(()), |every| self.beat(every))?;
        if self.is_own() { self.shrink() } else { self.extend_history().and_then(|()| self.refresh_rollups()) }
            .and(recovered)
            .map(|()| compacted)
    }

    /// Has the directory, the log and the partitions follow what is live, and refreshes the rollups.
    fn shrink(&self) -> Result<()> {
        let (oldest_point, store) = (self.restate_if_due(false)?, &mut Session::new(self.client()).store);
        self.extend_history()?;
        self.refresh_rollups()?;
        let ledger = &self.state().directory.ledger;
        if ledger.base() > ledger.pruned.map_or(0, |pruned| pruned.entries)
            && self.append_only().is_none()
            && let Some(events) = store.prunable(self.id(), oldest_point)?
        {
            self.prune(events)?;
        }
        store.tidy(self.id())
    }

    /// One cohort's failure does not keep the others from their turn.
    fn publish_to_cohorts(&self) -> Result<Vec<Published>> {
        let mut outcomes = Vec::new();
        for membership in self.client().memberships()? {
            if membership.is_of(self)? {
                let (cohort, times) = (&membership.cohort, self.client().publish_unattended(&membership));
                let times = times.map_err(|cause| cause.about(format_args!("cohort {:?}", cohort.name())));
                outcomes.push(times.map(|times| Published { cohort: cohort.name().to_owned(), times }));
            }
        }
        outcomes.into_iter().collect()
    }

    /// The earlier of this machine's time and the store's, so that one clock that jumps ahead expires
    /// nothing. A store that lies can only keep data longer, which it can anyway.
    fn agreed_time(&self) -> Result<Timestamp> {
        let stores = self.retention().map(|_| Session::new(self.client()).store.now()).transpose()?;
        Ok(stores.into_iter().fold(Timestamp::now(), Timestamp::min).max(Timestamp::STORABLE.start))
    }
}
