//! Making, sharing, rotating and re-keying column keys. Each change is one transaction, which stores the next
//! version of the record and exactly the tokens that it calls for.

use super::encrypt::Scheme;
use super::record::{ColumnKey, Record};
use super::secret::Seed;
use crate::groups::{Grantee, Group, went_back};
use crate::handle::client::Client;
use crate::handle::session::Session;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::check_name;

/// How `timecrypt.share` names a recipient.
fn sql_name(recipient: &Grantee) -> String {
    match recipient {
        Grantee::Key(key) => key.to_string(),
        Grantee::Group(name) => name.clone(),
    }
}

impl Client {
    /// Makes a key for public-key columns. Its secret derives from this identity, and is kept nowhere.
    pub fn create_column_key(&self, name: &str, scheme: Scheme) -> Result<ColumnKey> {
        check_name("column key", name)?;
        if self.records(Some(name))?.contains_key(name) {
            return Err(Error::new(ErrorKind::AlreadyExists, format!("there is a column key {name:?} already")));
        }
        let (salts, (readers, groups)) = (vec![timecrypt_seal::crypto::random()?], Default::default());
        self.store_record(Record { name: name.to_owned(), version: 0, scheme, salts, readers, groups }, None)?;
        // Reading it back has the home count it.
        self.column_key(name)
    }

    /// Gives the store a token with which `timecrypt.share` re-encrypts to a reader or a group. It can be
    /// used by this client's role and by `roles`, which replace any that were named before.
    /// Together with the store, or in one of those roles, a
    /// recipient can read every value under the key.
    pub fn share_column_key(&self, name: &str, recipient: &Grantee, roles: &[&str]) -> Result<ColumnKey> {
        let mut record = self.record(name)?;
        if record.scheme != Scheme::Shareable {
            return Err(Error::usage(format!("the column key {name:?} is not shareable"))
                .with_hint("Make one with `timecrypt column keygen --shareable`, and encrypt the values under it."));
        }
        match recipient {
            Grantee::Key(key) => drop(record.readers.insert(*key)),
            Grantee::Group(group) => drop(record.groups.entry(group.clone()).or_default()),
        }
        self.store_record(record, Some((recipient, roles)))
    }

    /// Takes recipients off a column key, and moves it to a new generation, for which the others get new
    /// tokens. Writers then need its new public key, and its columns [`Self::rekey_column`].
    pub fn rotate_column_key(&self, name: &str, revoked: &[Grantee]) -> Result<ColumnKey> {
        let mut record = self.record(name)?;
        for recipient in revoked {
            let was_there = match recipient {
                Grantee::Key(key) => record.readers.remove(key),
                Grantee::Group(group) => record.groups.remove(group).is_some(),
            };
            if !was_there {
                let message = format!("the column key {name:?} is not shared with {:?}", sql_name(recipient));
                return Err(
                    Error::new(ErrorKind::NotFound, message).with_hint("`timecrypt column list` shows who has it.")
                );
            }
        }
        record.salts.push(timecrypt_seal::crypto::random()?);
        self.store_record(record, None)
    }

    /// Moves each column key that an earlier key of this identity has signed to a new generation, and gives their names.
    pub(crate) fn succeed_column_keys(&self) -> Result<Vec<String>> {
        let (me, mut current) = (self.home().public_key(), std::collections::BTreeSet::new());
        let mut records = self.records(None)?;
        let mut rows = 0..records.len();
        Session::new(self).store.read_key_records(self.home().first_key(), &mut |signed| {
            current.extend(Record::verified(signed, me).map(|record| record.name));
            timecrypt_seal::error::verify(rows.next().is_some(), "The list of column keys does not end.")
        })?;
        records.retain(|name, _| !current.contains(name));
        records.into_keys().map(|name| self.rotate_column_key(&name, &[]).map(|_| name)).collect()
    }

    /// Replaces the tokens of a group whose members have changed.
    pub(crate) fn follow_with_column_keys(&self, group: &Group) -> Result<()> {
        let is_behind = |record: &Record| record.groups.get(&group.name).is_some_and(|&known| known != group.version);
        self.records(None)?
            .into_values()
            .filter(is_behind)
            .try_for_each(|record| self.store_record(record, None).map(drop))
    }

    /// Each recipient's name and members. It brings the record's groups up to date.
    fn audiences(&self, record: &mut Record) -> Result<Vec<(String, Vec<PublicKey>)>> {
        let mut audiences: Vec<_> = record.readers.iter().map(|&reader| (reader.to_string(), vec![reader])).collect();
        for (name, followed) in &mut record.groups {
            let group = self.group(name)?;
            if group.version < std::mem::replace(followed, group.version) {
                return Err(went_back(name));
            }
            audiences.push((group.name, group.members));
        }
        Ok(audiences)
    }

    /// Stores the version after `record`'s. Of two that race, the table's primary key lets one through.
    /// `roles` are those that may use one recipient's token from now on.
    fn store_record(&self, mut record: Record, roles: Option<(&Grantee, &[&str])>) -> Result<ColumnKey> {
        let (owner, audiences) = (self.home().identity(), self.audiences(&mut record)?);
        record.version += 1;
        let (seed, mut signed) = (record.seed(owner)?, record.encode());
        signed.extend(owner.sign(Label::COLUMN_KEY, &signed)?);

        let (mut session, key) = (Session::writing(self), (self.home().first_key(), record.name.as_str()));
        let store = &mut session.store;
        store.queue_key_record(
            key,
            record.version,
            signed,
            audiences.iter().map(|(name, _)| name.clone()).collect(),
        )?;
        for (name, members) in audiences {
            let shared = seed.for_readers(owner, &members)?;
            let sealed: Vec<_> = members.iter().map(|&member| shared.seal(member)).collect::<Result<_>>()?;
            store.queue_reader_keys(shared.key().as_bytes(), &members, &sealed)?;
            store.queue_share_token(key, name, seed.key().as_bytes(), seed.share_token(&shared))?;
        }
        roles
            .into_iter()
            .try_for_each(|(recipient, roles)| store.queue_token_roles(key, sql_name(recipient), roles))?;
        session.store.drain()?;
        session.commit()?;
        self.remember_record(&record)?;
        ColumnKey::new(record, owner)
    }
}

// Moving a column to the newest generation of its key, within the store.

/// A column of an ordinary table, a hypertable or a continuous aggregate. Names are taken as they are.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SqlColumn<'a> {
    /// The schema's name.
    pub schema: Option<&'a str>,
    /// The relation's name.
    pub table: &'a str,
    /// The column's name.
    pub column: &'a str,
}

impl<'a> SqlColumn<'a> {
    /// Without a `schema`, the role's search path decides.
    pub fn new(schema: Option<&'a str>, table: &'a str, column: &'a str) -> Self {
        Self { schema, table, column }
    }
}

/// What the store says about a column that it has re-keyed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rekeyed {
    /// The generation that the update token was from.
    pub from: usize,
    /// The values that it moved.
    pub moved: u64,
    /// Those that are under some other key than the newest, and were left alone.
    pub others: u64,
}

impl Client {
    /// Has the store move a column's values from one generation of a key to the newest, in one transaction.
    /// Without `from`, that is the one before the newest. It can be repeated, for rows that came late.
    ///
    /// The store gets an update token between the two generations, which holds for all the key's columns.
    /// So the caller chooses the generation, and never a reply. A reader of that generation is revoked
    /// only if the store then discards the token and the old values.
    pub fn rekey_column(&self, key: &str, from: Option<usize>, of: SqlColumn<'_>) -> Result<Rekeyed> {
        let (record, owner) = (self.record(key)?, self.home().identity());
        let generation = record.salts.len() - 1;
        let Some(from) = from.or(generation.checked_sub(1)).filter(|&from| from < generation) else {
            return Err(Error::usage(format!("the column key {key:?} has no such earlier generation"))
                .with_detail(format!("Its newest is {generation}, and they count from 0.")));
        };
        let (newest, mut session, mut moved) = (record.seed(owner)?, Session::writing(self), 0);
        let store = session.store.extension()?;
        let column = store.begin_rekeying(of.schema, of.table, of.column)?;
        // That generation may be of an earlier key of this identity.
        for identity in owner.all() {
            let old = Seed::derive(identity, record.scheme.raw(), record.salts[from])?;
            if moved == 0 && store.count_values(&column, old.key().as_bytes(), true)? > 0 {
                moved = store.rekey_values(&column, old.key().as_bytes(), old.update_token(&newest))?;
            }
        }
        let others = store.count_values(&column, newest.key().as_bytes(), false)?;
        session.commit().map(|()| Rekeyed { from, moved, others })
    }
}
