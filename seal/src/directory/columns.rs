//! The salts of a table's columns, and the sealed declarations of its statistics.
//!
//! A declaration has constants, such as a threshold. Only those who compute or may read the statistic
//! get its key, and for anyone else the definition has a column that is merely there.

use super::keyring::Keyring;
use crate::crypto::aead;
use crate::crypto::keys::no_key;
use crate::crypto::prf::Key;
use crate::error::{Error, Result};
use crate::schema::statistics::Known;
use std::collections::BTreeMap;
use timecrypt_core::codec::Reader;
use timecrypt_core::ids::ColumnId;

#[derive(Clone, Default)]
pub struct Columns {
    pub known: Known,
    /// Each with the generation in which it was declared.
    sealed: BTreeMap<ColumnId, (u32, Vec<u8>)>,
}

impl Columns {
    pub fn add(&mut self, id: ColumnId, salt: [u8; 16], generation: u32, declaration: &[u8]) {
        self.known.salts.insert(id, salt);
        self.sealed.extend((!declaration.is_empty()).then(|| (id, (generation, declaration.to_vec()))));
    }

    pub fn key(&self, id: ColumnId, keys: &Keyring) -> Result<Key> {
        keys.statistic_key(self.sealed.get(&id).ok_or_else(no_key)?.0, &self.known.salts[&id])
    }

    pub fn open(&mut self, id: ColumnId, key: &Key) -> Result<()> {
        let (_, sealed) =
            self.sealed.get(&id).ok_or_else(|| Error::unverified("A token has the key of no statistic."))?;
        if let std::collections::btree_map::Entry::Vacant(place) = self.known.declarations.entry(id) {
            place.insert(Reader::new(&aead::open(key, &[], sealed)?).text()?.to_owned());
        }
        Ok(())
    }

    /// Opens all whose keys follow from the roots that `keys` has.
    pub fn open_own(&mut self, keys: &Keyring) -> Result<()> {
        let own: Vec<_> = self.sealed.keys().filter_map(|&id| Some((id, self.key(id, keys).ok()?))).collect();
        own.iter().try_for_each(|(id, key)| self.open(*id, key))
    }
}
