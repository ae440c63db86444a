//! What an owner does to share a table: views, writers and groups.
//!
//! Each call states facts in one batch, and [`Amendment::settle`] works out the keys.

pub mod members;
pub mod policy;
pub mod reset;
#[cfg(test)]
mod tests;
pub mod views;
pub mod writers;

use crate::handle::Table;
use crate::home::keyed_log::Map;
use crate::write::batch::Batch;
use crate::write::envelopes::Closing;
use std::collections::BTreeSet;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::error::{ErrorKind, Result};
use timecrypt_seal::sync::lock;

/// After a deadlock or a lost connection, a change starts again this often in all.
const TRIES: usize = 3;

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
            groups.iter().try_for_each(|group| members::follow(amendment, group))
        };
        // The directory is locked only if there is something to do.
        let mut trial = Amendment::new(directory, Timestamp::now())?;
        decide(&mut trial).and_then(|()| trial.settle(has_strays))?;
        if trial.is_empty() { Ok(()) } else { self.amend("maintain it", &mut decide) }
    }
}

// Keys that left with an entry that the store failed.
//
// The store may keep that entry and hand it to its recipient, whom the directory then does not
// know, so that no revocation would end it. The owner therefore notes each new delivery on disk
// before it leaves. One that the directory turns out to lack moves the table to a new generation.

/// Each is a holder's salt, the generation of its key, and who is sent that.
pub type Deliveries = BTreeSet<([u8; 16], u32, PublicKey)>;

/// Those to the recipients that `after` has and `before` lacks.
pub fn deliveries(before: &Ledger, after: &Ledger) -> Deliveries {
    let of_holders = after.holders().flat_map(|holder| {
        let known = before.holder(holder.number).map(|holder| before.recipients(holder)).unwrap_or_default();
        (&after.recipients(holder) - &known).into_iter().map(|key| (holder.salt, holder.generation(), key))
    });
    of_holders.collect()
}

fn noted(map: &Map, table: &Hash) -> Deliveries {
    let read = |r: &mut Reader<'_>| Ok((r.array()?, r.number()?, PublicKey(r.array()?)));
    map.get(&table[..]).and_then(|bytes| Reader::new(bytes).list(read).ok()).unwrap_or_default()
}

impl Table {
    /// What this home has sent and `ledger` does not show.
    pub(super) fn strays(&self, ledger: &Ledger) -> Result<Deliveries> {
        let mut strays = noted(&*lock(&self.client().home().promises).read()?, &self.id());
        for holder in if strays.is_empty() { Vec::new() } else { ledger.holders().collect() } {
            let recipients = ledger.recipients(holder);
            strays.retain(|(salt, generation, key)| {
                *salt != holder.salt || (!recipients.contains(key) && holder.delivered.get(key) < Some(generation))
            });
        }
        Ok(strays)
    }

    /// Notes `sent`, and forgets `settled`.
    pub(super) fn note_deliveries(&self, sent: &Deliveries, settled: &Deliveries) -> Result<()> {
        if sent.is_empty() && settled.is_empty() {
            return Ok(());
        }
        lock(&self.client().home().promises).update(|map| {
            let (open, mut bytes) = (&(&noted(map, &self.id()) | sent) - settled, Vec::new());
            if !open.is_empty() {
                bytes.put_list(&open, |out, (salt, generation, key)| {
                    out.extend(salt);
                    out.put_unsigned((*generation).into());
                    out.extend(key.0);
                });
            }
            vec![(self.id().to_vec(), bytes)]
        })
    }
}
