//! What an owner has decided about a column key. It is signed and kept in the store, and the home
//! remembers its version, so that the store can neither add a recipient nor bring one back.
//!
//! A key belongs to the role that made it, like its tokens. No other role can add to its records.

use super::encrypt::{EncryptionKey, Scheme};
use super::secret::Seed;
use crate::groups::Grantee;
use crate::handle::client::Client;
use crate::handle::session::Session;
use std::collections::{BTreeMap, BTreeSet};
use timecrypt_core::codec::{Format, Reader, Writer, require};
use timecrypt_core::fact::SIGNATURE_BYTES;
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::public_key::Salt;
use timecrypt_seal::crypto::identity::{Identity, PublicKey};
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::verify::SeenState;

const MAX_LISTED: usize = 100_000;
/// Where a home remembers a key's salts, beside its record.
const SALTS: Option<StreamId> = Some(StreamId([0; 16]));
/// Where it remembers how many keys there are. No key has this name.
const ALL_KEYS: &str = "";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    pub version: u64,
    pub scheme: Scheme,
    /// One for each generation, oldest first. There is at least one.
    pub salts: Vec<Salt>,
    pub readers: BTreeSet<PublicKey>,
    /// Each with the version of its list that its token follows.
    pub groups: BTreeMap<String, u64>,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Format::COLUMN_KEY.begin();
        out.put_bytes(self.name.as_bytes());
        out.put_unsigned(self.version);
        out.push((self.scheme == Scheme::Shareable).into());
        out.put_list(&self.salts, |out, salt| out.extend(salt));
        out.put_list(&self.readers, |out, reader| out.extend(reader.0));
        out.put_list(&self.groups, |out, (name, &version)| {
            out.put_bytes(name.as_bytes());
            out.put_unsigned(version);
        });
        out
    }

    pub fn verified(bytes: &[u8], owner: PublicKey) -> Option<Self> {
        let (signed, signature) = bytes.split_last_chunk::<SIGNATURE_BYTES>()?;
        let read = |r: &mut Reader<'_>| {
            let record = Self {
                name: r.text()?.to_owned(),
                version: r.unsigned()?,
                scheme: if r.flag()? { Scheme::Shareable } else { Scheme::ElGamal },
                salts: r.list(Reader::array)?,
                readers: r.list(|r| r.array().map(PublicKey))?,
                groups: r.list(|r| Ok((r.text()?.to_owned(), r.unsigned()?)))?,
            };
            require(!record.salts.is_empty() && record.encode() == signed, "list").map(|()| record)
        };
        owner.verifies(Label::COLUMN_KEY, signed, signature).then(|| Format::COLUMN_KEY.whole(signed, read).ok())?
    }

    /// That of the newest generation.
    pub fn seed(&self, owner: &Identity) -> Result<Seed> {
        Seed::derive(owner, self.scheme.raw(), self.salts[self.salts.len() - 1])
    }

    fn seen_state(&self) -> SeenState {
        SeenState::of_directory(self.version, hash(Label::COLUMN_KEY, &[&self.encode()]))
    }

    /// That of its first `count` salts. A record of the same name from another store, or from before a
    /// restore, may have a higher version, but it does not continue these.
    fn lineage(&self, count: u64) -> SeenState {
        let salts = &self.salts[..self.salts.len().min(count as usize)];
        SeenState::of_directory(salts.len() as u64, hash(Label::COLUMN_KEY, &[salts.as_flattened()]))
    }
}

/// A named key for public-key columns, as its owner sees it. Sharing it shares every column under it.
#[derive(Debug, Clone)]
pub struct ColumnKey {
    record: Record,
    key: EncryptionKey,
}

impl ColumnKey {
    pub(crate) fn new(record: Record, owner: &Identity) -> Result<Self> {
        Ok(Self { key: EncryptionKey(record.seed(owner)?.key()), record })
    }

    /// Its name, which the store sees.
    pub fn name(&self) -> &str {
        &self.record.name
    }

    /// How often it has been rotated.
    pub fn generation(&self) -> usize {
        self.record.salts.len() - 1
    }

    /// What writers need, until the next rotation.
    pub fn encryption_key(&self) -> &EncryptionKey {
        &self.key
    }

    /// The readers and groups that have a token.
    pub fn recipients(&self) -> Vec<Grantee> {
        let groups = self.record.groups.keys().cloned().map(Grantee::Group);
        self.record.readers.iter().copied().map(Grantee::Key).chain(groups).collect()
    }
}

fn went_back(what: &str) -> Error {
    Error::unverified(format!("The store does not show {what} as it did before.")).with_hint(
        "Connect in the role that made the column keys. If the store was restored from a backup, accept that \
         with `timecrypt column forget NAME`.",
    )
}

impl Client {
    /// Stands for a column key where the home remembers what it has seen.
    fn record_id(&self, name: &str) -> Hash {
        hash(Label::COLUMN_KEY, &[self.store_name().as_bytes(), name.as_bytes()])
    }

    pub(super) fn remember_record(&self, record: &Record) -> Result<()> {
        let seen_states = vec![(None, record.seen_state()), (SALTS, record.lineage(u64::MAX))];
        self.home().seen.remember(&self.record_id(&record.name), seen_states)
    }

    /// The newest record of each of this identity's keys. The one called `expected` must be among them
    /// if it has been seen.
    pub(super) fn records(&self, expected: Option<&str>) -> Result<BTreeMap<String, Record>> {
        let (signers, memory) = (self.own_signers()?, self.home().seen.recall()?);
        let mut records = BTreeMap::new();
        Session::new(self).store.read_key_records(self.home().first_key(), &mut |signed| {
            Format::COLUMN_KEY.reader(signed)?;
            let record = signers.iter().find_map(|&signer| Record::verified(signed, signer));
            let record = record.ok_or_else(|| Error::unverified("A column key's record is not the owner's."))?;
            let is_new = records.insert(record.name.clone(), record).is_none();
            verify(is_new && records.len() <= MAX_LISTED, "The list of column keys does not end.")
        })?;
        for name in records.keys().map(String::as_str).chain(expected) {
            let [seen, salts] = [None, SALTS].map(|part| memory.get(&self.record_id(name), part));
            let follows = records.get(name).map_or(seen.is_none(), |record| {
                seen.is_none_or(|seen| record.version > seen.version() || record.seen_state() == seen)
                    && salts.is_none_or(|salts| record.lineage(salts.version()) == salts)
            });
            if !follows {
                return Err(went_back(&format!("the column key {name:?}")));
            }
        }
        // Keys are never dropped, and one that is hidden would keep its token for a group that has changed.
        let (all, count) = (self.record_id(ALL_KEYS), records.len() as u64);
        if memory.get(&all, None).is_some_and(|seen| seen.version() > count) {
            return Err(went_back("all column keys"));
        }
        if count > 0 {
            self.home().seen.remember(&all, vec![(None, SeenState::of_directory(count, Hash::default()))])?;
        }
        records.values().try_for_each(|record| self.remember_record(record)).map(|()| records)
    }

    pub(super) fn record(&self, name: &str) -> Result<Record> {
        self.records(Some(name))?.remove(name).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no column key {name:?}"))
                .with_hint("`timecrypt column keygen` makes one.")
        })
    }

    /// This identity's column keys, by name.
    pub fn column_keys(&self) -> Result<Vec<ColumnKey>> {
        self.records(None)?.into_values().map(|record| ColumnKey::new(record, self.home().identity())).collect()
    }

    /// One of this identity's column keys.
    pub fn column_key(&self, name: &str) -> Result<ColumnKey> {
        ColumnKey::new(self.record(name)?, self.home().identity())
    }

    /// Believes the store once more about a column key, after it was restored from a backup. Whoever
    /// was revoked since the backup must be revoked again.
    pub fn forget_column_key(&self, name: &str) -> Result<()> {
        [name, ALL_KEYS].into_iter().try_for_each(|name| self.home().seen.forget(&self.record_id(name)))
    }
}
