//! What a home has settled about others: whom it trusts, which table a name means, which tables
//! were dropped, and whose tables it writes to.

use super::Home;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::Result;
use timecrypt_seal::sync::lock;

/// The first byte of each key.
const TRUSTED: u8 = 0;
const PINNED: u8 = 1;
const DROPPED: u8 = 2;
const ACCEPTED: u8 = 3;
const ORIGIN: u8 = 4;
const KEYS: u8 = 5;
const VOUCHED: u8 = 6;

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

    /// Whether there is a pin of this kind for any key of the identity whose first key is `origin`. A later
    /// key is never taken for a first one, or whoever stole it could begin a lineage of their own with it.
    fn has_pin_for(&self, kind: u8, origin: PublicKey, rest: &[u8]) -> Result<bool> {
        let pins = lock(&self.pins).read()?;
        let is_its = |other: &&[u8]| pins.get(&key(ORIGIN, &[other])).is_none_or(|first| first[..] == origin.0);
        let later = pins.get(&key(KEYS, &[&origin.0])).map_or(&[][..], |keys| keys).chunks(64);
        let is_own_later = origin != self.first_key() && self.identity.lineage().has(origin);
        let mut keys = [&origin.0[..]].into_iter().chain(later).filter(is_its);
        Ok(origin == self.first_key()
            || (!is_own_later && keys.any(|known| pins.contains_key(&key(kind, &[known, rest])))))
    }

    /// Notes which keys are those of one identity. A key stays with the first that it was seen in.
    pub(crate) fn note_keys(&self, lineage: &Lineage) -> Result<()> {
        let origin = lineage.origin().0;
        lock(&self.pins).update(|pins| {
            let new: Vec<_> = lineage.keys().filter(|known| !pins.contains_key(&key(ORIGIN, &[&known.0]))).collect();
            let mut keys = pins.get(&key(KEYS, &[&origin])).map(|keys| keys.to_vec()).unwrap_or_default();
            keys.extend(new.iter().flat_map(|known| known.0));
            let origins = new.iter().map(|known| (key(ORIGIN, &[&known.0]), origin.to_vec()));
            origins.chain((!new.is_empty()).then(|| (key(KEYS, &[&origin]), keys))).collect()
        })
    }

    /// Notes that a person has named a key whose succession is in dispute.
    pub(crate) fn vouch_for(&self, named: PublicKey) -> Result<()> {
        self.set_pin(key(VOUCHED, &[&named.0]), vec![1])
    }

    pub(crate) fn is_vouched_for(&self, named: PublicKey) -> Result<bool> {
        Ok(lock(&self.pins).read()?.contains_key(&key(VOUCHED, &[&named.0])))
    }

    /// Whether tables that are listed under `owner` are accepted.
    pub(crate) fn trusts_creator(&self, owner: PublicKey) -> Result<bool> {
        self.has_pin_for(TRUSTED, owner, &[])
    }

    /// Accepts tables that `owner` has signed, for reading.
    pub fn trust(&self, owner: PublicKey) -> Result<()> {
        self.set_pin(key(TRUSTED, &[&owner.0]), vec![1])
    }

    /// Whether `owner` is or was the key of this identity, or of one that it trusts.
    pub fn trusts(&self, owner: PublicKey) -> Result<bool> {
        let origin =
            lock(&self.pins).read()?.get(&key(ORIGIN, &[&owner.0])).and_then(|first| first[..].try_into().ok());
        Ok(self.identity.lineage().has(owner) || self.trusts_creator(origin.map_or(owner, PublicKey))?)
    }

    /// Trusts `owner`, and agrees to write to its table of this name. Without that, anyone who is
    /// trusted could have this identity's rows, by making it a writer of a table with the right name.
    pub fn accept_writing(&self, owner: PublicKey, table: &str) -> Result<()> {
        self.trust(owner)?;
        self.set_pin(key(ACCEPTED, &[&owner.0, table.as_bytes()]), vec![1])
    }

    pub(crate) fn accepts_writing(&self, owner: PublicKey, table: &str) -> Result<bool> {
        Ok(owner == self.first_key() || self.has_pin_for(ACCEPTED, owner, table.as_bytes())?)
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
