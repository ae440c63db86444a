//! What a home has settled about others: whom it trusts, which table a name means, which tables
//! were dropped, and whose tables it writes to.

use super::Home;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::Result;
use timecrypt_seal::sync::lock;

/// The first byte of each key.
const TRUSTED: u8 = 0;
const PINNED: u8 = 1;
const DROPPED: u8 = 2;
const ACCEPTED: u8 = 3;

fn key(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[kind], &parts.concat()[..]].concat()
}

fn pin_key(store: &str, name: &str) -> Vec<u8> {
    key(PINNED, &[store.as_bytes(), &[0], name.as_bytes()])
}

fn read_dropped(bytes: &[u8]) -> Option<Listing> {
    let mut reader = Reader::new(bytes);
    Some(Listing::new(PublicKey(reader.array().ok()?), reader.text().ok()?, reader.rest()))
}

impl Home {
    fn set_pin(&self, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        lock(&self.pins).update(|_| vec![(key, value)])
    }

    fn has_pin(&self, key: &[u8]) -> Result<bool> {
        Ok(lock(&self.pins).read()?.contains_key(key))
    }

    /// Accepts tables that `owner` has signed, for reading.
    pub fn trust(&self, owner: PublicKey) -> Result<()> {
        self.set_pin(key(TRUSTED, &[&owner.0]), vec![1])
    }

    /// Whether `owner` is this identity or one that it trusts.
    pub fn trusts(&self, owner: PublicKey) -> Result<bool> {
        Ok(owner == self.public_key() || self.has_pin(&key(TRUSTED, &[&owner.0]))?)
    }

    /// Trusts `owner`, and agrees to write to its table of this name. Without that, anyone who is
    /// trusted could have this identity's rows, by making it a writer of a table with the right name.
    pub fn accept_writing(&self, owner: PublicKey, table: &str) -> Result<()> {
        self.trust(owner)?;
        self.set_pin(key(ACCEPTED, &[&owner.0, table.as_bytes()]), vec![1])
    }

    pub(crate) fn accepts_writing(&self, owner: PublicKey, table: &str) -> Result<bool> {
        Ok(owner == self.public_key() || self.has_pin(&key(ACCEPTED, &[&owner.0, table.as_bytes()]))?)
    }

    pub(crate) fn pinned(&self, store: &str, name: &str) -> Result<Option<Hash>> {
        Ok(lock(&self.pins).read()?.get(&pin_key(store, name)[..]).and_then(|id| id[..].try_into().ok()))
    }

    /// The name and id of each table that is pinned at `store`, and not known to have been dropped.
    pub(crate) fn pinned_tables(&self, store: &str) -> Result<Vec<(String, Hash)>> {
        let (pins, prefix) = (lock(&self.pins).read()?, pin_key(store, ""));
        let tables = pins.iter().filter_map(|(key, id)| {
            Some((String::from_utf8_lossy(key.strip_prefix(&prefix[..])?).into_owned(), id[..].try_into().ok()?))
        });
        Ok(tables.filter(|(_, id): &(_, Hash)| !pins.contains_key(&key(DROPPED, &[id])[..])).collect())
    }

    pub(crate) fn pin(&self, store: &str, name: &str, table: Option<Hash>) -> Result<()> {
        self.set_pin(pin_key(store, name), table.map(Vec::from).unwrap_or_default())
    }

    /// The table with this id, if it is known to have been dropped.
    pub(crate) fn dropped(&self, id: &Hash) -> Result<Option<Listing>> {
        Ok(lock(&self.pins).read()?.get(&key(DROPPED, &[id])[..]).and_then(|bytes| read_dropped(bytes)))
    }

    /// The dropped tables of this name, of any owner.
    pub(crate) fn dropped_as(&self, name: &str) -> Result<Vec<Listing>> {
        let pins = lock(&self.pins).read()?;
        let dropped = pins.iter().filter(|(key, _)| key.first() == Some(&DROPPED));
        Ok(dropped.filter_map(|(_, bytes)| read_dropped(bytes)).filter(|listing| listing.name == name).collect())
    }

    pub(crate) fn note_dropped(&self, tables: &[Listing]) -> Result<()> {
        let entry = |listing: &Listing| {
            let mut value = listing.owner.0.to_vec();
            value.put_bytes(listing.name.as_bytes());
            value.extend(&listing.salt);
            (key(DROPPED, &[&listing.id]), value)
        };
        lock(&self.pins)
            .update(|pins| tables.iter().map(entry).filter(|(key, _)| !pins.contains_key(&key[..])).collect())
    }

    /// Says whether there were any.
    pub(crate) fn forget_dropped(&self, name: &str) -> Result<bool> {
        let dropped = self.dropped_as(name)?;
        lock(&self.pins)
            .update(|_| dropped.iter().map(|listing| (key(DROPPED, &[&listing.id]), Vec::new())).collect())?;
        Ok(!dropped.is_empty())
    }
}
