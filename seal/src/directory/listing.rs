//! A table's id, which proves its name and owner, and the tombstone that ends it.

use crate::crypto::identity::{Identity, PublicKey};
use crate::crypto::prf::{Label, hash};
use crate::error::Result;
use timecrypt_core::codec::Format;
use timecrypt_core::ids::Hash;

/// A table that the store says it has. Its id proves its name and its owner.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Listing {
    /// Its name.
    pub name: String,
    /// The first key of the identity that made it. That may have been rotated since, and there may be more owners.
    pub owner: PublicKey,
    /// Its id.
    pub id: [u8; 32],
    #[doc(hidden)]
    pub salt: Vec<u8>,
}

impl Listing {
    #[doc(hidden)]
    pub fn new(owner: PublicKey, name: &str, salt: &[u8]) -> Self {
        Self { name: name.to_owned(), owner, id: table_id(owner, name, salt), salt: salt.to_vec() }
    }

    /// What its tombstone's signature covers.
    fn epitaph(&self) -> Vec<u8> {
        [&Format::TOMBSTONE.begin()[..], &self.id].concat()
    }

    /// The signed word of its `owner` that the table is dropped.
    #[doc(hidden)]
    pub fn tombstone(&self, owner: &Identity) -> Result<Vec<u8>> {
        Ok([Format::TOMBSTONE.begin(), owner.sign(Label::TOMBSTONE, &self.epitaph())?].concat())
    }

    #[doc(hidden)]
    pub fn is_ended_by(&self, signer: PublicKey, tombstone: &[u8]) -> bool {
        Format::TOMBSTONE
            .reader(tombstone)
            .is_ok_and(|reader| signer.verifies(Label::TOMBSTONE, &self.epitaph(), reader.rest()))
    }
}

pub fn table_id(owner: PublicKey, name: &str, salt: &[u8]) -> Hash {
    hash(Label::TABLE_ID, &[&owner.0, name.as_bytes(), salt])
}
