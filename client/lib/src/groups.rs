//! Groups: named lists of members that an owner signs, and that views of any table can be granted to.
//!
//! A table's directory repeats the version that its keys follow, so a store that shows an older
//! list cannot bring a member back.

use crate::handle::client::Client;
use crate::handle::session::Session;
use std::collections::BTreeMap;
use timecrypt_core::codec::{Format, Reader, Writer};
use timecrypt_core::fact::{self, SIGNATURE_BYTES};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::verify::SeenState;

pub(crate) const MAX_MEMBERS: usize = 100_000;

/// A named list of readers.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Its name, which the store sees.
    pub name: String,
    /// Counts its changes, from 1.
    pub version: u64,
    /// Its members, in order.
    pub members: Vec<PublicKey>,
}

impl Group {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Format::GROUP.begin();
        out.put_bytes(self.name.as_bytes());
        out.put_unsigned(self.version);
        out.put_list(&self.members, |out, member| out.extend(member.0));
        out
    }

    pub(crate) fn verified(bytes: &[u8], owner: PublicKey) -> Option<Self> {
        let (signed, signature) = bytes.split_last_chunk::<SIGNATURE_BYTES>()?;
        let read = |r: &mut Reader<'_>| {
            Ok(Self {
                name: r.text()?.to_owned(),
                version: r.unsigned()?,
                members: r.list(|r| r.array().map(PublicKey))?,
            })
        };
        owner.verifies(Label::GROUP, signed, signature).then(|| Format::GROUP.whole(signed, read).ok())?
    }
}

pub(crate) fn went_back(name: &str) -> Error {
    Error::unverified(format!("The store shows a list for the group {name:?} that is older than one it showed before."))
        .with_hint(
            "Connect in the role that made the group. If the store was restored from a backup, accept that \
             with `timecrypt group forget NAME`.",
        )
}

impl Client {
    /// What the home remembers the last key under that it has brought this store up to.
    pub(crate) fn succession_id(&self) -> Hash {
        hash(Label::LINEAGE, &[self.store_name().as_bytes(), &[]])
    }

    /// The keys whose signatures on groups and column keys count as this identity's, the present one first.
    pub(crate) fn own_signers(&self) -> Result<Vec<PublicKey>> {
        let lineage = self.home().identity().lineage();
        let last =
            self.home().seen.recall()?.get(&self.succession_id(), None).map_or(0, |seen| seen.version() as usize);
        let count = if self.home().is_succeeding { (lineage.rotations() as usize).saturating_sub(last) } else { 0 };
        Ok(lineage.keys().rev().take(count + 1).collect())
    }

    /// Signs a list, and stores it in the name of the role that has the group's last.
    pub(crate) fn store_group(&self, group: &Group) -> Result<()> {
        let mut signed = group.encode();
        signed.extend(self.home().identity().sign(Label::GROUP, &signed)?);
        // In the name of a member of the group's role, the others would go on seeing the list before.
        let role = self.groups_with_roles()?.remove(&group.name).map(|(_, role)| role);
        Session::new(self).store.put_group(self.home().first_key(), (&group.name, group.version), signed, role)?;
        self.remember(group)
    }

    /// Stands for a group where the home remembers what it has seen.
    fn group_id(&self, name: &str) -> Hash {
        hash(Label::GROUP, &[self.store_name().as_bytes(), name.as_bytes()])
    }

    fn remember(&self, group: &Group) -> Result<()> {
        let seen_state = SeenState::of_directory(group.version, hash(Label::GROUP, &[&group.encode()]));
        self.home().seen.remember(&self.group_id(&group.name), vec![(None, seen_state)])
    }

    /// This identity's groups, by name.
    pub fn groups(&self) -> Result<Vec<Group>> {
        Ok(self.groups_with_roles()?.into_values().map(|(group, _)| group).collect())
    }

    /// Each comes with the store's role that it belongs to.
    pub(crate) fn groups_with_roles(&self) -> Result<BTreeMap<String, (Group, String)>> {
        let (me, memory, mut groups) =
            (self.home().public_key(), self.home().seen.recall()?, BTreeMap::<String, (Group, String)>::new());
        let (signers, mut rows) = (self.own_signers()?, 0);
        Session::new(self).store.groups(self.home().first_key(), &mut |row| {
            rows += 1;
            // To pass over the owner's list in a newer format would bring back the one before.
            if let Some((signed, signature)) = row.signed.split_last_chunk::<SIGNATURE_BYTES>()
                && Format::GROUP.is_newer(signed)
                && (row.is_own_role || me.verifies(Label::GROUP, signed, signature))
            {
                Format::GROUP.reader(signed)?;
            }
            // A superuser sees the rows of every role, so what is not signed is passed over.
            if let Some(group) = signers.iter().find_map(|&signer| Group::verified(row.signed, signer))
                && groups.get(&group.name).is_none_or(|(known, _)| known.version < group.version)
            {
                groups.insert(group.name.clone(), (group, row.role.to_owned()));
            }
            verify(rows <= MAX_MEMBERS, "The list of groups does not end.")
        })?;
        for (group, _) in groups.values() {
            let is_behind = |seen: SeenState| {
                seen.version() > group.version
                    || (seen.version() == group.version && seen.hash != hash(Label::GROUP, &[&group.encode()]))
            };
            if memory.get(&self.group_id(&group.name), None).is_some_and(is_behind) {
                return Err(went_back(&group.name));
            }
            self.remember(group)?;
        }
        Ok(groups)
    }

    pub(crate) fn group_if_exists(&self, name: &str) -> Result<Option<Group>> {
        let was_seen = self.home().seen.recall()?.get(&self.group_id(name), None).is_some();
        let group = self.groups()?.into_iter().find(|group| group.name == name);
        if group.is_none() && was_seen { Err(went_back(name)) } else { Ok(group) }
    }

    /// One of this identity's groups.
    pub fn group(&self, name: &str) -> Result<Group> {
        self.group_if_exists(name)?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no group {name:?}"))
                .with_hint("`timecrypt group add` makes one.")
        })
    }

    /// Believes the store once more about a group, after it was restored from a backup.
    pub fn forget_group(&self, name: &str) -> Result<()> {
        self.home().seen.forget(&self.group_id(name))
    }
}

/// Whom to grant a view to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Grantee {
    /// One identity.
    Key(PublicKey),
    /// Whoever is a member of one of the owner's groups.
    Group(String),
}

impl From<PublicKey> for Grantee {
    fn from(key: PublicKey) -> Self {
        Self::Key(key)
    }
}

impl Grantee {
    pub(crate) fn to_fact(&self) -> fact::Grantee {
        match self {
            Self::Key(key) => fact::Grantee::Key(key.0),
            Self::Group(name) => fact::Grantee::Group(name.clone()),
        }
    }
}
