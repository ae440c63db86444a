//! Finding, creating and dropping tables.
//!
//! A name means the table that was first found under it, until that table's owner signs its
//! *tombstone*. A home keeps the tombstones that it has seen, whichever store showed them, and a
//! table names those of its predecessors. So a dropped table cannot come back in a later one's place.

use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::store::{Access, TableRow};
use std::collections::BTreeSet;
use std::time::Duration;
use timecrypt_core::fact::Fact;
use timecrypt_seal::crypto::identity::{Identity, PublicKey};
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::listing::{Listing, table_id};
use timecrypt_seal::directory::owners::Owners;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::schema::{Column, Definition, TableSpec, check_name};

/// The table in which an identity's gateways keep their roles and their schema. No list shows it.
const OF_GATEWAYS: &str = "timecrypt.gateways";
const MAX_LISTED: usize = 100_000;
const MAX_SALT_BYTES: usize = 64;
const MAX_LINEAGE_BYTES: usize = 64 << 20;

pub(crate) fn is_unlisted(name: &str) -> bool {
    name == OF_GATEWAYS
}

pub(crate) fn vanished(name: &str) -> Error {
    Error::unverified(format!("The store no longer lists the table {name:?} that was used from here."))
        .with_hint("If it was dropped on purpose, run `timecrypt tables forget` with its name.")
}

impl Client {
    /// A salt that only this identity can make, so that no other role of the store can take a name
    /// from it by listing a table under its key.
    fn salt(me: &Identity, name: &str, random: &[u8; 16]) -> Result<Vec<u8>> {
        let proof = me.owner_secret()?.keyed_hash(Label::SALT, &[name.as_bytes(), random]);
        Ok([random, &proof[..16]].concat())
    }

    fn is_own_salt(&self, name: &str, salt: &[u8]) -> bool {
        let is_of = |me: &Identity| {
            salt.first_chunk().is_some_and(|random| Self::salt(me, name, random).is_ok_and(|own| own == salt))
        };
        self.home().identity().all().iter().any(is_of)
    }

    /// The genuine lineages in the store that have one of `keys`.
    pub(crate) fn lineages(session: &mut Session, keys: &[PublicKey]) -> Result<Vec<Lineage>> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        if !keys.is_empty() {
            session.store.lineages(keys, &mut |lineage| {
                bytes += lineage.len().max(1024);
                // Any role of the store can add some.
                found
                    .extend(Lineage::verified(lineage).ok().filter(|lineage| keys.iter().any(|key| lineage.has(*key))));
                verify(bytes <= MAX_LINEAGE_BYTES, "The list of lineages does not end.")
            })?;
        }
        Ok(found)
    }

    /// Has the home trust the first key of an identity if it trusts a later one, which has signed its way there.
    fn trust_predecessors(&self, lineages: &[Lineage]) -> Result<()> {
        for lineage in lineages {
            let is_trusted = |key: &PublicKey| self.home().trusts_creator(*key).unwrap_or(false);
            if let Some(lineage) = lineage.keys().skip(1).filter(is_trusted).last().and_then(|key| lineage.up_to(key)) {
                self.home().note_keys(&lineage)?;
                self.home().seen.remember_lineage(&lineage)?;
            }
        }
        Ok(())
    }

    /// A key that has been replaced can still have dropped a table before that, but not one that is there, or
    /// that has been seen under a later key.
    fn is_ended(
        &self,
        (listing, tombstone): &(Listing, Vec<u8>),
        lineages: &[Lineage],
        live: &[Listing],
    ) -> Result<bool> {
        let (memory, own) = (self.home().seen.recall()?, self.home().identity().lineage());
        let known = memory.lineage(listing.owner).map(Lineage::verified).transpose()?;
        let known =
            if listing.owner == own.origin() { own.clone() } else { known.unwrap_or(Lineage::of(listing.owner)) };
        let is_live = live.iter().any(|other| other.id == listing.id);
        let mut later =
            lineages.iter().filter(|lineage| lineage.follows(&known)).chain([&known]).flat_map(Lineage::keys);
        let is_replaced = |key: PublicKey| key != known.present() && known.has(key);
        let deeds =
            memory.owners(&listing.id).map(|known| Owners::first(listing.id, listing.owner).read(known)).transpose()?;
        let is_outlived = |key: PublicKey| {
            deeds.as_ref().is_some_and(|deeds| deeds.creator().has(key) && !deeds.keys().contains(&key))
        };
        Ok(later.any(|key| !(is_outlived(key) || is_live && is_replaced(key)) && listing.is_ended_by(key, tombstone)))
    }

    /// What the store lists, dropped or not. The home notes the tombstones of owners that it trusts.
    fn list(&self, session: &mut Session, name: Option<&str>) -> Result<Vec<Listing>> {
        let (home, mut listings, mut ended, mut rows) = (self.home(), Vec::new(), Vec::new(), 0);
        session.store.tables(name, &mut |TableRow { id, name: listed, owner, salt, tombstone }| {
            rows += 1;
            verify(rows <= MAX_LISTED, "The list of tables does not end.")?;
            // Any role of the store can list anything, so what does not add up is passed over.
            if let Ok(listing) = owner.try_into().map(|owner| Listing::new(PublicKey(owner), listed, salt))
                && listing.id == id
                && check_name("table", listed).is_ok()
                && name.is_none_or(|name| name == listed)
                && salt.len() <= MAX_SALT_BYTES
                && (listing.owner != home.first_key() || self.is_own_salt(listed, salt))
            {
                match tombstone {
                    None => listings.push(listing),
                    Some(tombstone) if tombstone.len() > MAX_SALT_BYTES * 4 || home.dropped(&listing.id)?.is_some() => {
                    }
                    Some(tombstone) => ended.push((listing, tombstone.to_vec())),
                }
            }
            Ok(())
        })?;
        let strangers = listings.iter().filter(|listing| !home.trusts_creator(listing.owner).unwrap_or(true));
        let asked: BTreeSet<_> =
            strangers.chain(ended.iter().map(|(listing, _)| listing)).map(|listing| listing.owner).collect();
        let (lineages, mut dropped) = (Self::lineages(session, &Vec::from_iter(asked))?, Vec::new());
        self.trust_predecessors(&lineages)?;
        for ended in ended {
            if home.trusts_creator(ended.0.owner)? && self.is_ended(&ended, &lineages, &listings)? {
                dropped.push(ended.0);
            }
        }
        home.note_dropped(&dropped).map(|()| listings)
    }

    /// Those of trusted owners: the ones that live, and the ones that are known to have been dropped.
    fn sort_out(&self, listings: Vec<Listing>) -> Result<[Vec<Listing>; 2]> {
        let mut sorted = [Vec::new(), Vec::new()];
        for listing in listings {
            if self.home().trusts_creator(listing.owner)? {
                sorted[usize::from(self.home().dropped(&listing.id)?.is_some())].push(listing);
            }
        }
        Ok(sorted)
    }

    /// The tables of this identity and of the owners that it trusts, by name.
    pub fn tables(&self) -> Result<Vec<Listing>> {
        Ok(self.all_tables()?.into_iter().filter(|listing| !is_unlisted(&listing.name)).collect())
    }

    pub(crate) fn all_tables(&self) -> Result<Vec<Listing>> {
        self.sort_out(self.list(&mut Session::new(self), None)?).map(|[live, _]| live)
    }

    /// The table that `name` means, or else a dropped one that the store shows under it.
    fn resolve(&self, session: &mut Session, name: &str) -> Result<Option<Listing>> {
        check_name("table", name)?;
        if name == OF_GATEWAYS && self.is_lent() {
            return Err(Error::new(ErrorKind::NotGranted, format!("the table {name:?} is closed to SQL")));
        }
        let (me, [mut live, mut dropped]) = (self.home().first_key(), self.sort_out(self.list(session, Some(name))?)?);
        if let Some(id) = self.home().pinned(&self.store_name(), name)? {
            let Some(predecessor) = self.home().dropped(&id)? else {
                return live.into_iter().find(|listing| listing.id == id).map(Some).ok_or_else(|| vanished(name));
            };
            live.retain(|listing| [predecessor.owner, me].contains(&listing.owner));
        }
        if live.iter().any(|listing| listing.owner == me) {
            live.retain(|listing| listing.owner == me);
        }
        if live.len() > 1 {
            return Err(Error::usage(format!("the store has several tables {name:?} of trusted owners")));
        }
        Ok(live.pop().or(dropped.pop()))
    }

    fn find(&self, session: &mut Session, name: &str) -> Result<Option<Listing>> {
        match self.resolve(session, name)? {
            Some(listing) if self.home().dropped(&listing.id)?.is_some() => {
                Err(Error::unverified(format!("The store shows a table {name:?} that its owner has dropped.")).with_hint(
                    "Drop it again with `timecrypt tables drop`. If it was restored on purpose, run `timecrypt tables forget`.",
                ))
            }
            found => Ok(found),
        }
    }

    fn missing(&self, name: &str) -> Error {
        let error = Error::new(ErrorKind::NotFound, format!("there is no table {name:?}"));
        match self.list(&mut Session::new(self), Some(name)) {
            Ok(others) if !others.is_empty() => error
                .with_detail("The store has one of an owner that this identity does not trust.")
                .with_hint("Ask the owner for their public key, and run `timecrypt trust` with it."),
            _ => error.with_hint("`timecrypt tables` lists the tables."),
        }
    }

    /// Opens a table.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_if_exists(name)?.ok_or_else(|| self.missing(name))
    }

    /// Opens a table, if there is one of this name.
    pub fn table_if_exists(&self, name: &str) -> Result<Option<Table>> {
        self.table_in(&mut Session::new(self), name)
    }

    pub(crate) fn table_in(&self, session: &mut Session, name: &str) -> Result<Option<Table>> {
        let mut open =
            || self.find(session, name)?.map(|listing| self.pinned(self.open(session, &listing)?)).transpose();
        open().map_err(|error| error.in_table(name))
    }

    /// The table of this identity's gateways, which is made if there are `columns` for it. A gateway runs what it
    /// finds there as a superuser, so another owner's never stands in for it.
    #[doc(hidden)]
    pub fn table_of_gateways(&self, columns: Option<Vec<Column>>) -> Result<Option<Table>> {
        let is_own = |listing: &Listing| listing.owner == self.home().first_key();
        let found = self.find(&mut Session::new(self), OF_GATEWAYS).map_err(|error| error.in_table(OF_GATEWAYS))?;
        match found.filter(is_own) {
            Some(listing) => self.pinned(self.open(&mut Session::new(self), &listing)?).map(Some),
            None => columns.map(|columns| self.create_table(&TableSpec::new(OF_GATEWAYS, columns))).transpose(),
        }
    }

    /// Gives a function that tries to take a lock in the store, or confirms that it has it. The lock ends when that is
    /// dropped, or has not been called for `lease`.
    #[doc(hidden)]
    pub fn lock_of_gateways(&self, number: i64, lease: Duration) -> impl FnMut() -> Result<bool> + Send + use<> {
        let mut store = Session::writing(self).store;
        move || store.try_lock(number, lease)
    }

    /// Opens a table of which this identity may be able to read nothing.
    pub(crate) fn table_without_keys(&self, name: &str) -> Result<Table> {
        let session = &mut Session::new(self);
        let listing = self.find(session, name)?.ok_or_else(|| self.missing(name))?;
        self.pinned(self.read_directory(session, &listing)?)
    }

    fn pinned(&self, table: Table) -> Result<Table> {
        if self.home().pinned(&self.store_name(), table.name())? != Some(table.id()) {
            self.home().pin(&self.store_name(), table.name(), Some(table.id()))?;
        }
        Ok(table)
    }

    fn read_directory(&self, session: &mut Session, listing: &Listing) -> Result<Table> {
        let unread = Definition::new(&TableSpec::new("", [Column::time("time")]))?;
        let table = Table::new(self.clone(), &listing.name, Some(listing.id), listing.owner, unread)?;
        table.refresh_in(session)?;
        let salts = table.state().directory.ledger.predecessors.clone();
        let predecessors: Vec<_> = salts.iter().map(|salt| Listing::new(listing.owner, &listing.name, salt)).collect();
        self.home().note_dropped(&predecessors).map(|()| table)
    }

    pub(crate) fn open(&self, session: &mut Session, listing: &Listing) -> Result<Table> {
        let table = self.read_directory(session, listing)?;
        crate::read::reach::Reach::of(&table.state().directory).check(&table).map(|()| table)
    }

    /// Opens each of [`Self::tables`] that this identity has keys for. One that fails is an error
    /// in its place, which names it, and keeps none of the others from opening.
    pub fn open_tables(&self) -> Result<Vec<Result<Table>>> {
        self.open_each(&self.tables()?)
    }

    /// Likewise for its own tables.
    pub fn own_tables(&self) -> Result<Vec<Result<Table>>> {
        self.own_among(&self.tables()?)
    }

    pub(crate) fn own_among(&self, listings: &[Listing]) -> Result<Vec<Result<Table>>> {
        let mut own = Vec::new();
        for listing in listings {
            // Another's table is this identity's too only if its directory says so.
            let is_shared = || self.read_directory(&mut Session::new(self), listing).is_ok_and(|table| table.is_own());
            if listing.owner == self.home().first_key() || is_shared() {
                own.extend(self.open_each(std::slice::from_ref(listing))?);
            }
        }
        own.retain(|table| table.as_ref().map_or(true, Table::is_own));
        Ok(own)
    }

    /// The tables that this identity has made and that can be read, whether or not it still has keys.
    pub(crate) fn open_own_directories(&self) -> Result<Vec<Table>> {
        let own = self.all_tables()?.into_iter().filter(|listing| listing.owner == self.home().first_key());
        Ok(own.filter_map(|listing| self.read_directory(&mut Session::new(self), &listing).ok()).collect())
    }

    fn open_each(&self, listings: &[Listing]) -> Result<Vec<Result<Table>>> {
        let mut opened = Vec::new();
        for listing in listings {
            let is_own = listing.owner == self.home().first_key();
            match if is_own { self.table(&listing.name) } else { self.open(&mut Session::new(self), listing) } {
                Err(error) if error.kind() == ErrorKind::NotGranted && (!is_own || error.sqlstate().is_none()) => {}
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Unavailable) => {
                    return Err(error);
                }
                table => opened.push(table.map_err(|error| error.about(format_args!("table {:?}", listing.name)))),
            }
        }
        Ok(opened)
    }

    /// Creates a table that this identity owns.
    pub fn create_table(&self, spec: &TableSpec) -> Result<Table> {
        let definition = Definition::new(spec)?;
        if self.find(&mut Session::new(self), &spec.name)?.is_some() {
            return Err(Error::new(ErrorKind::AlreadyExists, format!("there is a table {:?} already", spec.name)));
        }
        let owner = self.home().first_key();
        let salt = Self::salt(self.home().identity(), &spec.name, &timecrypt_seal::crypto::random()?)?;
        let table =
            Table::new(self.clone(), &spec.name, Some(table_id(owner, &spec.name, &salt)), owner, definition.clone())?;
        let mut amendment = Amendment::new(table.state().directory, Timestamp::now())?;
        let erasure = spec.erasable.then(|| self.home().create_erasure_key(&table.id())).transpose()?;
        amendment.begin(&definition, erasure.as_ref())?;
        for predecessor in self.home().dropped_as(&spec.name)?.into_iter().filter(|listing| listing.owner == owner) {
            amendment.add(Fact::Succeeds { salt: predecessor.salt })?;
        }
        let mut session = Session::writing(self);
        session.store.queue_table(&Listing::new(owner, &spec.name, &salt), &definition)?;
        table.commit_definition(session, amendment)?;
        self.pinned(table)
    }

    /// The table that [`Self::create_table`] would make, without making it. It can be read, which
    /// shows no rows but those that are pending.
    #[cfg(feature = "internals")]
    pub fn unstored_table(&self, spec: &TableSpec) -> Result<Table> {
        check_name("table", &spec.name)?;
        Table::new(self.clone(), &spec.name, None, self.home().first_key(), Definition::new(spec)?)
    }

    /// Asks the store to drop a table of this identity, with all its data, and signs that it is gone.
    pub fn drop_table(&self, name: &str) -> Result<()> {
        self.check_may_change()?;
        let listing = self.resolve(&mut Session::new(self), name)?.ok_or_else(|| self.missing(name))?;
        // A table that cannot be read can still be dropped.
        let is_out = self.read_directory(&mut Session::new(self), &listing).is_ok_and(|table| !table.is_own());
        if listing.owner != self.home().first_key() || is_out {
            return Err(Error::new(
                ErrorKind::NotGranted,
                format!("only the owner that made it can drop the table {name:?}"),
            ));
        }
        let mut session = Session::writing(self);
        session.store.drop_table(listing.id)?;
        // Once the tombstone has left, it counts, whatever the store says of it.
        self.home().note_dropped(std::slice::from_ref(&listing))?;
        session.store.queue_tombstone(&listing, listing.tombstone(self.home().identity())?)?;
        session.commit()?;
        self.unpin(name).map(drop)
    }

    fn unpin(&self, name: &str) -> Result<bool> {
        let Some(id) = self.home().pinned(&self.store_name(), name)? else { return Ok(false) };
        self.home().seen.forget(&id)?;
        self.home().pin(&self.store_name(), name, None).map(|()| true)
    }

    /// Forgets which table `name` is, which of its states were seen and which tables of that name were
    /// dropped, and says whether there was anything to forget. The store is then believed once more.
    /// After a restore from a backup, [`Self::reset_table`] does that for all clients of a table that lives.
    pub fn forget_table(&self, name: &str) -> Result<bool> {
        Ok(self.unpin(name)? | self.home().forget_dropped(name)?)
    }
}

impl Table {
    /// Issues the store's ordinary GRANTs that give `role` this access, and no more.
    pub fn set_access(&self, role: &str, access: Access) -> Result<()> {
        Session::new(self.client()).store.set_access(self.id(), role, access, true)
    }

    /// Like [`Self::set_access`], but takes nothing away: a role that appends goes on doing so.
    pub fn add_access(&self, role: &str, access: Access) -> Result<()> {
        Session::new(self.client()).store.set_access(self.id(), role, access, false)
    }
}

#[cfg(feature = "internals")]
impl crate::handle::session::Snapshot {
    /// Like [`Client::table_if_exists`], on this snapshot's connection.
    pub fn table(&self, name: &str) -> Result<Option<Table>> {
        let mut session = self.session();
        session.client.clone().table_in(&mut session, name)
    }
}
