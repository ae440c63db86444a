//! What an owner does to share a table: views, writers and groups.
//!
//! Each call states facts in one batch, and [`Amendment::settle`] works out the keys.

pub mod groups;
mod leaks;
pub mod policy;
mod strays;
#[cfg(test)]
mod tests;
pub mod views;
pub mod writers;

use crate::crypto::identity::PublicKey;
use crate::error::{ErrorKind, Result};
use crate::table::Table;
use crate::table::amendment::Amendment;
use crate::write::batch::Batch;
use crate::write::envelopes::Closing;
use strays::{Deliveries, deliveries};

/// After a deadlock or a lost connection, a change starts again this often in all.
const TRIES: usize = 3;

/// What to do where a call would reveal more than it says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Leaks {
    /// Fail with [`ErrorKind::Unconfirmed`], and explain.
    Refuse,
    /// Go ahead.
    Accept,
}

impl Table {
    /// Commits the facts that `decide` states with the directory locked. It may be called again,
    /// also when its facts have taken effect.
    pub(crate) fn amend<T>(&self, action: &str, mut decide: impl FnMut(&mut Amendment) -> Result<T>) -> Result<T> {
        self.check_own(action)?;
        let mut attempt = || {
            let mut batch = Batch::begin_amending(self)?;
            let decided = decide(&mut batch.amendment)?;
            let strays = self.strays(&batch.amendment.directory.ledger)?;
            batch.amendment.settle(!strays.is_empty())?;
            // The owner seals the past before any writer can know of the envelopes.
            let (stored, renewed) = (batch.state.directory.clone(), batch.follow_amendment()?);
            for id in renewed {
                if batch.amendment.directory.ledger.derived.contains_key(&id)
                    && !stored.ledger.derived.contains_key(&id)
                {
                    batch.close_buckets(id, Closing::Passed)?;
                }
            }
            let sent = deliveries(&stored.ledger, &batch.amendment.directory.ledger);
            self.note_deliveries(&sent, &Deliveries::new())?;
            batch.commit()?;
            self.note_deliveries(&Deliveries::new(), &(&sent | &strays)).map(|()| decided)
        };
        let mut tries = 1;
        loop {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::Unavailable && tries < TRIES => tries += 1,
                result => return result,
            }
        }
    }

    /// Whether `key` was sent keys in an entry that the directory lacks.
    fn has_strayed_to(&self, amendment: &Amendment, key: PublicKey) -> Result<bool> {
        Ok(self.strays(&amendment.directory.ledger)?.iter().any(|(.., recipient)| *recipient == key))
    }

    /// Renews certificates that are half spent, applies groups as they are now, and gives holders
    /// the streams that they match and lack.
    pub(crate) fn maintain_sharing(&self) -> Result<()> {
        self.refresh()?;
        let directory = self.state().directory;
        let has_strays = !self.strays(&directory.ledger)?.is_empty();
        if !has_strays && directory.ledger.holders().all(|holder| !holder.is_live()) {
            return Ok(());
        }
        let groups = self.client().groups_of(&directory.ledger)?;
        let mut decide = |amendment: &mut Amendment| {
            writers::renew(amendment, false)?;
            groups.iter().try_for_each(|group| groups::follow(amendment, group))
        };
        // The directory is locked only if there is something to do.
        let mut trial = Amendment::new(directory)?;
        decide(&mut trial).and_then(|()| trial.settle(has_strays))?;
        if trial.is_empty() { Ok(()) } else { self.amend("maintain it", &mut decide) }
    }
}
