//! Rotating and recovering an identity, and bringing a store up to its new key.
//!
//! All tables follow in one transaction, since a client that has seen the new key in one refuses the old one in all.

use crate::amend::{amend_together, follow_own_lineage, with_retries};
use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::home::Home;
use crate::home::succession::Recovery;
use crate::restate::Plan;
use crate::share::members;
use crate::share::successors::Successors;
use crate::store::conninfo::StoreAddress;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use timecrypt_seal::crypto::identity::{Identity, PublicKey};
use timecrypt_seal::crypto::keychain::Keychain;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::verify::SeenState;
use zeroize::Zeroizing;

/// What a store was brought up to.
#[derive(Debug)]
#[non_exhaustive]
pub struct Succeeded {
    /// The client with the new identity.
    pub client: Client,
    /// The tables that it owns there. One that has not followed is an error in its place, and no
    /// up-to-date client accepts it until it has.
    pub tables: Vec<Result<Table>>,
    /// Those who lost their access, by the [`RecoverOptions`].
    pub revoked: Vec<PublicKey>,
    /// The column keys that have moved to a new generation, and whose writers need their new public keys.
    pub column_keys: Vec<String>,
}

/// How to recover an identity.
#[derive(Debug, Clone, Default)]
pub struct RecoverOptions {
    access: Option<Access>,
    resumes: bool,
    next_file: Option<PathBuf>,
}

impl RecoverOptions {
    /// Makes a new identity with the same recovery key. After a rotation that neither the home nor the
    /// recovery key knows of, all other owners lose their access, and whoever first got it since.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps that access too. It is for rotations that were one's own.
    #[must_use]
    pub fn keep_grants(self) -> Self {
        Self { access: Some(Access::Keep), ..self }
    }

    /// Revokes all readers, writers and other owners of the tables that this identity has made. A thief can have
    /// let some in before rotating, and those look like any other.
    #[must_use]
    pub fn revoke_grants(self) -> Self {
        Self { access: Some(Access::Revoke), ..self }
    }

    /// Makes no new identity, and brings the store up to the one that was recovered before.
    #[must_use]
    pub fn resume(self) -> Self {
        Self { resumes: true, ..self }
    }

    /// Replaces the recovery key by one that is written to `file`.
    #[must_use]
    pub fn new_recovery_key(self, file: impl Into<PathBuf>) -> Self {
        Self { next_file: Some(file.into()), ..self }
    }
}

/// What a recovery does with the access that it finds.
#[derive(Debug, Clone, Copy)]
enum Access {
    Keep,
    /// Trusts so many rotations of the creator's key. Any more are a thief's.
    RevokeAfter(u32),
    Revoke,
}

/// Those who lose their access to a table. After a thief's rotation, that is whoever came in since, and all other owners.
fn revoked_from(directory: &Directory, access: Access) -> Vec<PublicKey> {
    let (ledger, me) = (&directory.ledger, directory.keys.identity.lineage());
    let creator = directory.owners.creator();
    let trusted = match access {
        _ if me.origin() != directory.creator => return Vec::new(),
        Access::Revoke => None,
        Access::RevokeAfter(trusted) if creator.recoveries() < me.recoveries() => {
            let is_usurped = creator.rotations() > trusted || !directory.owners.has(creator.origin());
            if is_usurped { Some(trusted) } else { return Vec::new() }
        }
        _ => return Vec::new(),
    };
    let is_late = |key: &PublicKey| {
        me.has(*key) || trusted.zip(ledger.admitted.get(key)).is_none_or(|(trusted, at)| *at > trusted)
    };
    let owners = directory.owners.lineages().filter(|owner| owner.origin() != me.origin()).map(Lineage::present);
    ledger.holders().flat_map(|holder| ledger.recipients(holder)).filter(is_late).chain(owners).collect()
}

impl Client {
    /// `home` is this client's while it succeeds.
    fn succeed(&self, home: Home, access: Access) -> Result<Succeeded> {
        let (client, me) = (self.for_home(home), self.home().identity());
        let (mut tables, mut failures) = (Vec::new(), Vec::new());
        for table in client.own_among(&client.all_tables()?)? {
            match table.and_then(|table| table.upgrade().map(|_| table)) {
                Ok(table) => tables.push(table),
                Err(error) => failures.push(Err(error)),
            }
        }
        tables.sort_by_key(Table::id);
        let revoked: BTreeSet<_> =
            tables.iter().flat_map(|table| revoked_from(&table.state().directory, access)).collect();
        let mut signed = BTreeSet::new();
        if client.own_signers()?.len() > 1 {
            signed.extend(self.groups().unwrap_or_default().into_iter().map(|group| group.name));
            for group in client.groups()?.into_iter().filter(|group| !signed.contains(&group.name)) {
                client.replace_members(
                    &group,
                    group.members.iter().copied().filter(|key| !revoked.contains(key)).collect(),
                )?;
            }
        }

        let ended = Successors(revoked.iter().map(|&key| (key, None)).collect());
        let groups = client.groups()?;
        with_retries(|| {
            let mut session = Session::writing(&client);
            session.store.queue_lineage(me.lineage())?;
            amend_together(session, &tables, |batch| {
                let amendment = &mut batch.amendment;
                follow_own_lineage(amendment)?;
                for &key in revoked.iter().filter(|key| !me.lineage().has(**key)) {
                    amendment.set_owners(amendment.directory.owners.removing(me, key)?)?;
                }
                ended.apply(amendment)?;
                groups.iter().try_for_each(|group| members::follow(amendment, group))?;
                members::expel(amendment, &revoked)
            })
        })?;
        self.home().note_keys(me.lineage())?;
        self.home().seen.remember_lineage(me.lineage())?;

        #[cfg(feature = "public-key")]
        let column_keys = client.succeed_column_keys()?;
        #[cfg(not(feature = "public-key"))]
        let column_keys = Vec::new();
        let reached = SeenState::of_directory(me.lineage().rotations().into(), Default::default());
        self.home().seen.remember(&self.succession_id(), vec![(None, reached)])?;
        let tables = tables.iter().map(|table| self.table(table.name())).chain(failures).collect();
        Ok(Succeeded { client: self.clone(), tables, revoked: Vec::from_iter(revoked), column_keys })
    }

    /// Replaces the identity in this client's home by a new one, and has its tables, groups and column keys
    /// follow. The old file opens nothing that is written to them afterwards, and signs nothing that a client
    /// accepts who has seen the new key. What others have granted it follows at their next maintenance.
    ///
    /// The new file is guarded like the old one, for which `ask` gives the passphrase or the PIN. If this fails
    /// after that is written, or there is another store, open the home again and call [`Self::resume_rotation`].
    pub fn rotate_identity(&self, mut ask: impl FnMut() -> Result<Zeroizing<String>>) -> Result<Succeeded> {
        self.check_may_change()?;
        let me = self.home().identity().lineage();
        let published = Self::lineages(&mut Session::new(self), &[me.origin()])?;
        // A rival that the table's clients have not followed must not keep its owner from rotating.
        let tables = self.for_home(self.home().succeeding()).open_own_directories()?;
        let is_taken = |table: &Table| {
            !table.is_own()
                && published.iter().any(|other| !me.follows(other) && table.owners().contains(&other.present()))
        };
        if tables.iter().any(is_taken) {
            return Err(Error::new(ErrorKind::Conflict, "this identity has been replaced already").with_hint(
                "If that was not you, take it back with `timecrypt identity recover`. Otherwise use the new file.",
            ));
        }
        self.for_home(self.home().rotated(&mut ask)?).resume_rotation()
    }

    /// Brings this store up to the identity's present key. It is safe to repeat.
    pub fn resume_rotation(&self) -> Result<Succeeded> {
        self.check_may_change()?;
        self.succeed(self.home().succeeding(), Access::Keep)
    }

    /// Restores an identity from its recovery key in `file`, into the home `folder`, and has the store follow as
    /// in [`Self::rotate_identity`]. It overrules whoever has rotated the identity meanwhile. `ask` gives the
    /// passphrase or the PIN of that file, and of an identity that is in `folder`.
    pub fn recover_identity(
        folder: impl AsRef<Path>,
        address: StoreAddress,
        file: impl AsRef<Path>,
        options: &RecoverOptions,
        mut ask: impl FnMut() -> Result<Zeroizing<String>>,
    ) -> Result<Succeeded> {
        let (folder, recovery) = (folder.as_ref(), Recovery::open(file.as_ref(), &mut ask)?);
        let first = &recovery.key.lineage;
        let old = (options.resumes || folder.join("identity").exists())
            .then(|| Home::open_with(folder, &mut ask))
            .transpose()?;
        if old.as_ref().is_some_and(|old| old.first_key() != first.origin()) {
            return Err(Error::new(ErrorKind::AlreadyExists, format!("{} holds another identity", folder.display()))
                .with_hint("Set TIMECRYPT_HOME to a new folder."));
        }
        let own = old.as_ref().map(|old| old.identity().lineage().clone()).filter(|own| own.follows(first));
        let nobody = Self::new(Home::of_nobody(folder, Keychain::from(Identity::generate()?)), address);
        let mut lineages = Self::lineages(&mut Session::new(&nobody), &[first.origin()])?;
        lineages.retain(|lineage| lineage.follows(first));
        let latest = lineages
            .iter()
            .chain(&own)
            .max_by_key(|lineage| (lineage.recoveries(), lineage.rotations()))
            .unwrap_or(first);

        let (home, trusted) = match old.filter(|_| own.is_some() || !options.resumes) {
            Some(old) if options.resumes => (old, first.rotations()),
            old => {
                let shared =
                    own.iter().flat_map(|own| own.keys().zip(latest.keys())).take_while(|(a, b)| a == b).count();
                let trusted = latest.vouched_rotations().max(shared.saturating_sub(1) as u32);
                (recovery.restore((folder, old.as_ref()), latest, options.next_file.as_deref(), &mut ask)?, trusted)
            }
        };
        let holding = home.holding(&recovery);
        nobody.for_home(home).succeed(holding, options.access.unwrap_or(Access::RevokeAfter(trusted)))
    }
}

impl Table {
    /// After a rotation: writes all rows again, restates the directory and prunes the history, so that earlier
    /// keys open nothing that the store still has. Gives what the owner should be told.
    pub fn shed_old_keys(&self) -> Result<Vec<String>> {
        self.check_own("re-key it")?;
        self.rekey()?;
        let restated = self.change("re-key it", |batch| batch.restate(&Plan::default()))?;
        let (mut notes, ledger) =
            (Vec::from_iter(restated.has_dropped_image.then(|| self.needs_image())), &self.state().directory.ledger);
        if self.append_only().is_some() {
            notes.push(format!(
                "{:?} is append-only, so earlier keys still open its frozen rows and its tags",
                self.name()
            ));
        } else if let Some(restated) = ledger.restated {
            self.prune(restated.events)?;
        }
        self.refresh_rollups().map(|()| notes)
    }
}
