//! More owners of one table.

use crate::handle::Table;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::error::{Error, ErrorKind, Result};

impl Table {
    /// Makes `key` an owner, with all keys and all rights but that to drop the table. The recovery key of
    /// the identity that made the table keeps the last word.
    pub fn add_owner(&self, key: PublicKey) -> Result<()> {
        self.amend("add an owner", |amendment| {
            amendment.set_owners(amendment.directory.owners.adding(self.client().home().identity(), key)?)
        })
    }

    /// Removes another owner, and moves all streams to a new generation. It may still hold the keys of what
    /// was written before, until [`Self::rekey`].
    pub fn remove_owner(&self, key: PublicKey) -> Result<()> {
        let mut has_tried = false;
        self.amend("remove an owner", |amendment| {
            let owners = amendment.directory.owners.clone();
            if !std::mem::replace(&mut has_tried, true) && !owners.has(key) && !self.has_strayed_to(amendment, key)? {
                return Err(Error::new(ErrorKind::NotFound, "that key is not an owner of the table"));
            }
            amendment.set_owners(owners.removing(self.client().home().identity(), key)?)
        })
    }
}
