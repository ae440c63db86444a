//! Follows readers and writers that have replaced their keys.
//!
//! They cannot change a directory, so they leave their lineage in the store, and an owner's maintenance
//! moves what they were given to the new key.

use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use std::collections::{BTreeMap, BTreeSet};
use timecrypt_core::fact::{Fact, Grantee, Terms, WriterTerms};
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::error::{Error, ErrorKind, Result};

/// For each key that is replaced, its successor. There is none where two claim it and no recovery key decides.
#[derive(Default)]
pub struct Successors(pub BTreeMap<PublicKey, Option<PublicKey>>);

impl Successors {
    pub fn of(&self, key: PublicKey) -> Option<PublicKey> {
        self.0.get(&key).copied().unwrap_or(Some(key))
    }

    /// Moves grants and certificates, or ends them.
    pub fn apply(&self, amendment: &mut Amendment) -> Result<()> {
        let directory = amendment.directory.clone();
        for holder in directory.ledger.holders().filter(|holder| holder.is_live()) {
            for (old, new) in self.0.iter().filter(|(old, _)| holder.grantees.contains(&Grantee::Key(old.0))) {
                for (key, is_granted) in [(*old, false)].into_iter().chain(new.map(|new| (new, true))) {
                    amendment.add(Fact::Grant { holder: holder.number, grantee: Grantee::Key(key.0), is_granted })?;
                }
            }
            if let Some((terms, new)) =
                holder.writer().and_then(|terms| Some((terms, self.0.get(&PublicKey(terms.key))?)))
            {
                amendment.add(Fact::End { holder: holder.number })?;
                let is_writer =
                    |key: &PublicKey| super::writers::certificates(&amendment.directory).any(|(_, of)| of.key == key.0);
                if let Some(new) = new.filter(|new| !is_writer(new)) {
                    let terms = Terms::Writer(WriterTerms { key: new.0, ..terms.clone() });
                    let number = amendment.add_holder(terms, &directory.filter(holder)?)?;
                    amendment.add(Fact::Expiry { holder: number, time: holder.expiry(u64::MAX).0 })?;
                }
            }
        }
        Ok(())
    }

    pub fn check_undisputed(&self) -> Result<()> {
        let Some((key, _)) = self.0.iter().find(|(_, new)| new.is_none()) else { return Ok(()) };
        Err(Error::new(
            ErrorKind::Conflict,
            "two identities claim to succeed a reader or writer, and neither has its access",
        )
        .with_detail(format!("The key {key} has been in two hands."))
        .with_hint("Ask its true holder for the key that `timecrypt whoami` prints now, and grant that."))
    }
}

impl Client {
    pub(super) fn successors(&self, keys: &[PublicKey]) -> Result<Successors> {
        let (mut lineages, mut successors) = (Self::lineages(&mut Session::new(self), keys)?, Successors::default());
        if lineages.is_empty() {
            return Ok(successors);
        }
        // A recovery may have left out the very key that it overrules, and a rival need not name it.
        let origins: BTreeSet<_> = lineages.iter().map(Lineage::origin).collect();
        lineages.extend(Self::lineages(&mut Session::new(self), &Vec::from_iter(origins))?);
        let memory = self.home().seen.recall()?;
        for &key in keys {
            let origins: BTreeSet<_> =
                lineages.iter().filter(|lineage| lineage.has(key)).map(Lineage::origin).collect();
            let known = origins.iter().filter_map(|&origin| Lineage::verified(memory.lineage(origin)?).ok());
            let claims: Vec<_> =
                lineages.iter().filter(|of| origins.contains(&of.origin())).cloned().chain(known).collect();
            match claims.iter().find(|claim| claims.iter().all(|other| claim.follows(other))) {
                Some(latest) => {
                    self.home().seen.remember_lineage(latest)?;
                    successors.0.extend((latest.present() != key).then_some((key, Some(latest.present()))));
                }
                // A key that an owner names in spite of the dispute stands, until it is replaced itself.
                None if claims.is_empty()
                    || self.home().is_vouched_for(key)?
                        && claims.iter().all(|claim| !claim.has(key) || claim.present() == key) => {}
                None => drop(successors.0.insert(key, None)),
            }
        }
        Ok(successors)
    }

    /// The present key of the identity that an owner names by `key`.
    pub(super) fn present_key(&self, key: PublicKey) -> Result<PublicKey> {
        let mut successors = self.successors(&[key])?;
        if successors.of(key).is_none() {
            self.home().vouch_for(key)?;
            successors = self.successors(&[key])?;
        }
        successors.check_undisputed().map(|()| successors.of(key).unwrap_or(key))
    }
}

impl Table {
    /// Those of the table's readers and writers. It brings this identity's groups up to them.
    pub(super) fn follow_successors(&self) -> Result<Successors> {
        let (directory, client) = (self.state().directory, self.client());
        let keys: BTreeSet<_> =
            directory.ledger.holders().flat_map(|holder| directory.ledger.recipients(holder)).collect();
        let successors = client.successors(&Vec::from_iter(keys))?;
        for group in if successors.0.is_empty() { Vec::new() } else { client.groups_of(&directory)? } {
            if group.members.iter().any(|member| successors.0.contains_key(member)) {
                client.replace_members(
                    &group,
                    group.members.iter().filter_map(|&member| successors.of(member)).collect(),
                )?;
            }
        }
        Ok(successors)
    }
}
