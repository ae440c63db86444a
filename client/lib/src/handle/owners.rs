//! What a home knows of a table's owners, which no store can go back on.

use crate::home::Home;
use crate::home::seen::Memory;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::directory::owners::Owners;
use timecrypt_seal::directory::{Directory, lags};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::sync::lock;
use timecrypt_seal::verify::went_back;

/// Whether `shown` has the present key of `known`, or a later one. It may lack only the naming of a recovery key.
fn is_up_to(shown: &Lineage, known: &Lineage) -> bool {
    shown.follows(known) || (known.follows(shown) && known.present() == shown.present())
}

impl Home {
    /// A stolen key could hand a table to the thief's own, and have that remove it. So where the key of a removed
    /// owner is known to be replaced, the present owners must be trusted in their own right.
    fn check_removed(&self, memory: &Memory, owners: &Owners, removed: &Lineage) -> Result<()> {
        let me = self.identity().lineage();
        let is_replaced = if me.has(removed.origin()) {
            !self.is_succeeding && !removed.has(me.present()) && !removed.follows(me)
        } else {
            memory
                .lineage(removed.origin())
                .map(Lineage::verified)
                .transpose()?
                .is_some_and(|known| !is_up_to(removed, &known))
        };
        for owner in owners.lineages().filter(|_| is_replaced) {
            if !self.trusts(owner.origin())? && !self.trusts(owner.present())? {
                let error = Error::unverified("The table was handed on under a key that has since been replaced.");
                return Err(error.with_hint(format!(
                    "If {} is rightly its owner, run `timecrypt trust` with that key.",
                    owner.present()
                )));
            }
        }
        Ok(())
    }

    /// Fails if an owner's key in `directory` is known to be replaced or removed, and remembers those that are new.
    pub(super) fn check_owners(&self, memory: &Memory, directory: &Directory) -> Result<()> {
        let (owners, me) = (&directory.owners, self.identity().lineage());
        let known = memory.owners(&directory.table);
        let is_new = known != Some(owners.as_bytes());
        if is_new {
            let known = known.map(|known| owners.read(known)).transpose()?;
            if known.as_ref().is_some_and(|known| !owners.follows(known)) {
                return Err(went_back("a list of owners"));
            }
            let is_news = |removed: &&Lineage| known.iter().flat_map(Owners::removed).all(|known| known != *removed);
            owners.removed().filter(is_news).try_for_each(|removed| self.check_removed(memory, owners, removed))?;
        }
        for shown in owners.lineages() {
            let is_mine = me.has(shown.origin());
            if is_mine && self.is_succeeding {
                continue;
            } else if is_mine && !shown.has(me.present()) && !shown.follows(me) {
                let error = Error::new(ErrorKind::Stale, "the table is still under an earlier key of this identity");
                return Err(error.with_hint(
                    "Run `timecrypt identity rotate --resume`. If someone else has rotated it, recover it.",
                ));
            }
            let known = memory.lineage(shown.origin());
            if known == Some(shown.as_bytes()) {
                continue;
            } else if let Some(known) = known
                && !is_up_to(shown, &Lineage::verified(known)?)
            {
                return Err(lags());
            }
            // The key by which an owner was added need not be its first.
            if shown.origin() == directory.creator || *shown != Lineage::of(shown.origin()) {
                self.note_keys(shown)?;
                self.seen.remember_lineage(shown)?;
            }
        }
        if is_new && !owners.is_first() { self.seen.remember_owners(&directory.table, owners) } else { Ok(()) }
    }

    /// Lets go of all that a restatement has left behind.
    pub(super) fn follow_restatement(&self, directory: &Directory) -> Result<()> {
        self.follow_erasure(directory)?;
        let retired = self.seen.forget_retired(directory)?;
        self.journal.take(&retired);
        lock(&self.promises).update(|map| {
            retired.iter().filter(|id| map.contains_key(&id.0)).map(|id| (id.0.to_vec(), Vec::new())).collect()
        })
    }
}
