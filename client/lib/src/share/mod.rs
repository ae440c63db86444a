//! What an owner does to share a table: views, writers, groups and other owners.

mod deleted;
pub mod members;
mod owners;
pub mod policy;
pub mod reset;
pub mod successors;
#[cfg(test)]
mod tests;
pub mod views;
pub mod writers;

use crate::amend::follow_own_lineage;
use crate::handle::Table;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::error::Result;

impl Table {
    /// Renews certificates that are half spent, follows readers and writers to their new keys, applies groups
    /// as they are now, and gives holders the streams that they match and lack.
    pub(crate) fn maintain_sharing(&self) -> Result<()> {
        self.refresh()?;
        let successors = self.follow_successors()?;
        let directory = self.state().directory;
        let has_strays = !self.strays(&directory.ledger)?.is_empty();
        let groups = self.client().groups_of(&directory)?;
        let mut decide = |amendment: &mut Amendment| {
            successors.apply(amendment)?;
            writers::renew(amendment, false)?;
            groups.iter().try_for_each(|group| members::follow(amendment, group))
        };
        // The directory is locked only if there is something to do.
        let mut trial = Amendment::new(directory, Timestamp::now())?;
        follow_own_lineage(&mut trial).and_then(|()| decide(&mut trial)).and_then(|()| trial.settle(has_strays))?;
        if !trial.is_empty() {
            self.amend("maintain it", &mut decide)?;
        }
        successors.check_undisputed()
    }
}
