//! Resets: the owner's signed word that a restored, older state is now the true one.

use super::Table;
use super::definition::Definition;
use super::ledger::Holder;
use crate::client::Client;
use crate::crypto::prf::{Label, hash};
use crate::data::time::{SECOND, Timestamp};
use crate::error::{Error, ErrorKind, Result, verify};
use crate::home::seen::{Memory, SHARED_BYTES, Sighting, went_back};
use crate::session::Session;
use std::sync::Arc;
use timecrypt_core::codec::Reader;
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;

/// Stands for the latest reset among the streams that a home has seen.
const RESETS: StreamId = StreamId([0xff; 16]);

/// One entry, the directory's length and the end of the reply.
const TIP_FRAMES: usize = 3;

/// For a call that began on the abandoned state. The next one will work.
pub fn just_reset() -> Error {
    Error::new(ErrorKind::Unavailable, "the table has just been reset")
}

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
    /// What this home remembers a table's states under. Each reset starts afresh, and so does a
    /// `replica`, since that may rightly lag behind.
    pub(crate) fn memory_of(table: &Hash, reset: u32, replica: &str) -> Hash {
        let mut scope = hash(Label::CHECKSUM, &[&reset.to_le_bytes(), replica.as_bytes()]);
        scope[..SHARED_BYTES].copy_from_slice(&table[..SHARED_BYTES]);
        scope
    }

    fn latest_reset(memory: &Memory, table: &Hash, replica: &str) -> u32 {
        let seen = memory.get(&Self::memory_of(table, 0, replica), Some(RESETS));
        seen.map_or(0, |seen| seen.version().try_into().unwrap_or(u32::MAX))
    }

    /// Fails if a later reset has been seen, and remembers this one.
    pub(crate) fn check_reset(&self, memory: &Memory, table: &Hash, reset: u32, replica: &str) -> Result<()> {
        let scope = Self::memory_of(table, 0, replica);
        match Self::latest_reset(memory, table, replica).cmp(&reset) {
            std::cmp::Ordering::Less => {
                self.home().seen.remember(&scope, vec![(Some(RESETS), Sighting::of_directory(reset.into(), *table))])
            }
            std::cmp::Ordering::Equal => Ok(()),
            std::cmp::Ordering::Greater => Err(went_back("a directory")),
        }
    }

    /// For the owner, after the store was restored from an older backup: signs that its state is now
    /// the true one, so that every client accepts it, and moves all streams to new keys. Whatever came
    /// after the backup is lost, revocations included.
    pub fn reset_table(&self, name: &str, restored: Restored) -> Result<()> {
        // This home forgets nothing, so a reset that fails leaves it as wary as it was.
        let client = self.clone();
        let home = self.home().without_memory();
        let table = Self::interruptible(home, self.address().clone(), move || client.is_interrupted());
        let table = table.table_without_keys(name)?;
        // The backup may lack an earlier reset that others have seen, hence also the clock.
        let seen = Self::latest_reset(&self.home().seen.recall()?, &table.id(), "");
        let by_clock = u32::try_from(Timestamp::now().0 / SECOND / 2).unwrap_or(0);
        table.amend("reset it", |amendment| {
            let directory = amendment.directory.clone();
            let is_held = |holder: &&Arc<Holder>| holder.writer().is_some() || !holder.grantees.is_empty();
            let held: Vec<_> = directory.ledger.holders().filter(|holder| holder.is_live()).filter(is_held).collect();
            if restored == Restored::RefuseGrants && !held.is_empty() {
                return Err(Error::new(
                    ErrorKind::Unconfirmed,
                    format!("the restored table {name:?} has grants or writers"),
                )
                .with_detail("Keeping them also gives new keys to anyone who was revoked after the backup was made."));
            }
            amendment.add(Fact::Reset { serial: by_clock.max(seen.max(directory.ledger.reset).saturating_add(1)) })?;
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
            amendment.rotate(true)
        })?;
        // Reading it is what makes this home refuse the abandoned state.
        self.table(name).map(drop)
    }
}

impl Table {
    /// After a directory that does not follow the known one: whether that is because of a reset,
    /// which is then taken in.
    pub(crate) fn follows_reset(&self) -> bool {
        let known = self.state().directory;
        let fresh = Self::new(
            self.client().clone(),
            self.name(),
            Some(known.table),
            known.owner,
            Definition::clone(&self.state().definition),
        );
        let fresh = fresh.and_then(|fresh| fresh.refresh().map(|()| fresh.state().directory));
        fresh.is_ok_and(|fresh| fresh.ledger.reset > known.ledger.reset && self.advance(&fresh).is_ok())
    }

    /// Fails unless the store's directory, which `session` has locked, has `tip` as its entry number
    /// `length`. After a reset it can be as long as the known one and still be another, and an entry
    /// that does not follow it would make the table unreadable.
    pub(super) fn check_tip(&self, session: &mut Session, length: u64, tip: Hash) -> Result<()> {
        let Some(before) = length.checked_sub(1) else { return Ok(()) };
        let (mut frames, mut is_same) = (0, false);
        session.query(self.call("read($1, $2)").bytes(Request::heads(Vec::new()).encode(before)), |row| {
            frames += 1;
            if frames == 1
                && let Item::Entry(entry) = Item::read(&mut Reader::versioned(row.get(0)?)?)?
            {
                is_same = hash(Label::ENTRY, &[Entry::decode(entry)?.signed]) == tip;
            }
            verify(frames <= TIP_FRAMES, "The directory has grown while it was locked.")
        })?;
        match is_same {
            true => Ok(()),
            false if self.follows_reset() => Err(just_reset()),
            false => Err(went_back("a directory")),
        }
    }
}
