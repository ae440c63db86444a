//! Resets: the owner's signed word that a restored, older state is now the true one.

use crate::amend::{amend_together, follow_own_lineage, with_retries};
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::restate::Plan;
use crate::write::batch::Batch;
use std::sync::Arc;
use timecrypt_core::fact::Fact;
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::directory::ledger::Holder;
use timecrypt_seal::directory::owners::Owners;
use timecrypt_seal::error::{Error, ErrorKind, Result};

/// What a reset does with the grants and writers in the backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restored {
    /// Fails with [`ErrorKind::Unconfirmed`] if there are any.
    RefuseGrants,
    /// Gives them all new keys, also one that was revoked after the backup was made.
    KeepGrants,
    /// Revokes them all. Views stay, and can be granted again.
    RevokeGrants,
}

impl Client {
    /// For the owner, after the store was restored from an older backup: signs that its state is now
    /// the true one, so that every client accepts it, and moves all streams to new keys. Whatever came
    /// after the backup is lost, revocations included. What has been erased since stays erased.
    pub fn reset_table(&self, name: &str, restored: Restored) -> Result<()> {
        // This home forgets nothing, so a reset that fails leaves it as wary as it was.
        let client = self.clone();
        let home = self.home().without_memory();
        let table = Self::interruptible(home, self.address().clone(), move || client.is_interrupted());
        let table = table.table_without_keys(name)?;
        // The backup may lack an earlier reset that others have seen, hence also the clock.
        let memory = self.home().seen.recall()?;
        let seen = memory.latest_reset(&table.id(), "");
        let by_clock = u64::from(u32::try_from(Timestamp::now().0 / SECOND / 2).unwrap_or(0));
        let mut decide = |batch: &mut Batch| {
            let (amendment, directory) = (&mut batch.amendment, batch.state.directory.clone());
            // No client goes back on a change of owners, unless a recovery overrules it.
            let recoveries = self.home().identity().lineage().recoveries();
            let known = memory.owners(&table.id()).map(|known| directory.owners.read(known)).transpose()?;
            let is_overruled = |known: &Owners| {
                self.home().first_key() == directory.creator && known.creator().recoveries() < recoveries
            };
            let known = known.filter(|known| known.follows(&directory.owners) && !is_overruled(known));
            known.into_iter().try_for_each(|known| amendment.set_owners(known))?;
            follow_own_lineage(amendment)?;
            let is_held = |holder: &&Arc<Holder>| holder.writer().is_some() || !holder.grantees.is_empty();
            let held: Vec<_> = directory.ledger.holders().filter(|holder| holder.is_live()).filter(is_held).collect();
            if restored == Restored::RefuseGrants && !held.is_empty() {
                return Err(Error::new(
                    ErrorKind::Unconfirmed,
                    format!("the restored table {name:?} has grants or writers"),
                )
                .with_detail("Keeping them also gives new keys to anyone who was revoked after the backup was made."));
            }
            let least = u64::from(amendment.directory.owners.creator().recoveries()) << 32 | by_clock;
            amendment.add(Fact::Reset { serial: least.max(seen.max(directory.ledger.reset).saturating_add(1)) })?;
            for holder in held.into_iter().filter(|_| restored == Restored::RevokeGrants) {
                let revoked = holder.grantees.iter().map(|grantee| Fact::Grant {
                    holder: holder.number,
                    grantee: grantee.clone(),
                    is_granted: false,
                });
                revoked
                    .chain(holder.writer().map(|_| Fact::End { holder: holder.number }))
                    .try_for_each(|fact| amendment.add(fact))?;
            }
            if directory.lacks_erasure() {
                return batch.restate(&Plan { rotates: true, ..Plan::default() }).map(drop);
            }
            amendment.rotate(true)
        };
        table.check_own("reset it")?;
        with_retries(|| amend_together(Session::writing(table.client()), std::slice::from_ref(&table), &mut decide))?;
        // Reading it is what makes this home refuse the abandoned state.
        self.table(name).map(drop)
    }
}
