//! Groups: named lists of members that an owner signs, and that views of any table can be granted to.
//!
//! A table's directory repeats the version that its keys follow, so a store that shows an older
//! list cannot bring a member back.

use super::{Leaks, leaks};
use crate::catalog::{Listing, vanished};
use crate::client::Client;
use crate::crypto::identity::PublicKey;
use crate::crypto::prf::{Label, hash};
use crate::error::{Error, ErrorKind, Result, verify};
use crate::home::seen::Sighting;
use crate::session::Session;
use crate::store::connection::Statement;
use crate::table::amendment::Amendment;
use crate::table::definition::check_name;
use crate::table::ledger::Ledger;
use std::collections::BTreeMap;
use timecrypt_core::codec::{self, Reader, Writer};
use timecrypt_core::fact::{Fact, Grantee, SIGNATURE_BYTES};
use timecrypt_core::ids::Hash;
use tokio_postgres::types::Type;

const MAX_MEMBERS: usize = 100_000;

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
    fn encode(&self) -> Vec<u8> {
        let mut out = codec::versioned();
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
        owner.verifies(Label::GROUP, signed, signature).then(|| Reader::whole(signed, read).ok())?
    }
}

pub(crate) fn went_back(name: &str) -> Error {
    Error::unverified(format!("The store shows a list for the group {name:?} that is older than one it showed before."))
        .with_hint(
            "Connect in the role that made the group. If the store was restored from a backup, accept that \
             with `timecrypt group forget NAME`.",
        )
}

fn is_granted(ledger: &Ledger, group: &str) -> bool {
    let grantee = Grantee::Group(group.to_owned());
    ledger.holders().any(|holder| holder.is_live() && holder.grantees.contains(&grantee))
}

/// Has a table's directory follow `group`, if a view is granted to it.
pub fn follow(amendment: &mut Amendment, group: &Group) -> Result<()> {
    let ledger = &amendment.directory.ledger;
    match ledger.groups.get(&group.name) {
        _ if !is_granted(ledger, &group.name) => Ok(()),
        Some((version, members)) if (*version, members) == (group.version, &group.members) => Ok(()),
        Some((version, _)) if *version >= group.version => Err(went_back(&group.name)),
        _ => {
            let keys = group.members.iter().map(|member| member.0).collect();
            amendment.add(Fact::Members { group: group.name.clone(), version: group.version, keys })
        }
    }
}

impl Client {
    /// Stands for a group where the home remembers what it has seen.
    fn group_id(&self, name: &str) -> Hash {
        hash(Label::GROUP, &[self.store_name().as_bytes(), name.as_bytes()])
    }

    fn remember(&self, group: &Group) -> Result<()> {
        let sighting = Sighting::of_directory(group.version, hash(Label::GROUP, &[&group.encode()]));
        self.home().seen.remember(&self.group_id(&group.name), vec![(None, sighting)])
    }

    /// This identity's groups, by name.
    pub fn groups(&self) -> Result<Vec<Group>> {
        Ok(self.groups_with_roles()?.into_values().map(|(group, _)| group).collect())
    }

    /// Each comes with the store's role that it belongs to.
    fn groups_with_roles(&self) -> Result<BTreeMap<String, (Group, String)>> {
        let (me, memory, mut groups) =
            (self.home().public_key(), self.home().seen.recall()?, BTreeMap::<String, (Group, String)>::new());
        let sql = "SELECT DISTINCT ON (name, role) members, role = current_user, role::text FROM timecrypt.groups \
                   WHERE owner_key = $1 ORDER BY name, role, version DESC";
        let mut rows = 0;
        Session::new(self).query(Statement::new(sql).bytes(me.0), |row| {
            rows += 1;
            // To pass over the owner's list in a newer format would bring back the one before.
            if let Some((signed, signature)) = row.get::<&[u8]>(0)?.split_last_chunk::<SIGNATURE_BYTES>()
                && signed.first() > Some(&codec::VERSION)
                && (row.get(1)? || me.verifies(Label::GROUP, signed, signature))
            {
                Reader::versioned(signed)?;
            }
            // A superuser sees the rows of every role, so what is not signed is passed over.
            if let Some(group) = Group::verified(row.get(0)?, me)
                && groups.get(&group.name).is_none_or(|(known, _)| known.version < group.version)
            {
                groups.insert(group.name.clone(), (group, row.get(2)?));
            }
            verify(rows <= MAX_MEMBERS, "The list of groups does not end.")
        })?;
        for (group, _) in groups.values() {
            let is_behind = |seen: Sighting| {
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

    /// The groups that a table's views are granted to. Hiding one must not keep a member in it.
    pub(super) fn groups_of(&self, ledger: &Ledger) -> Result<Vec<Group>> {
        let names: Vec<_> = ledger.groups.keys().filter(|name| is_granted(ledger, name)).collect();
        let all = if names.is_empty() { Vec::new() } else { self.groups()? };
        let find = |name: &String| all.iter().find(|group| group.name == *name).cloned().ok_or_else(|| went_back(name));
        names.into_iter().map(find).collect()
    }

    fn group_if_exists(&self, name: &str) -> Result<Option<Group>> {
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

    /// Adds members to a group, which is created if it is new, and gives them all its views. Gives
    /// the leaks that were accepted.
    pub fn join_group(&self, name: &str, members: &[PublicKey], leaks: Leaks) -> Result<Vec<String>> {
        check_name("group", name)?;
        for member in members {
            self.home().identity().pair_key(*member, &[])?;
        }
        let old =
            self.group_if_exists(name)?.unwrap_or(Group { name: name.to_owned(), version: 0, members: Vec::new() });
        self.change_group(&old, [&old.members, members].concat(), &self.tables()?, leaks)
    }

    /// Removes members from a group, and revokes all its views from them.
    pub fn leave_group(&self, name: &str, members: &[PublicKey]) -> Result<()> {
        let old = self.group(name)?;
        let left = old.members.iter().filter(|member| !members.contains(member));
        let listed = self.tables()?;
        self.change_group(&old, left.copied().collect(), &listed, Leaks::Accept)?;
        // They would keep the views of a table that the store has left out of its list.
        let mut pinned = self.home().pinned_tables(&self.store_name())?.into_iter();
        pinned
            .find(|(_, id)| listed.iter().all(|table| table.id != *id))
            .map_or(Ok(()), |(name, _)| Err(vanished(&name)))
    }

    /// If this stops half way, calling it again or [`crate::Table::maintain`] does the rest.
    fn change_group(
        &self,
        old: &Group,
        mut members: Vec<PublicKey>,
        listed: &[Listing],
        leaks: Leaks,
    ) -> Result<Vec<String>> {
        members.sort_unstable();
        members.dedup();
        if members.len() > MAX_MEMBERS {
            return Err(Error::limit(format!("a group can have at most {MAX_MEMBERS} members")));
        }
        let version = old.version + u64::from(old.version == 0 || members != old.members);
        let (group, mut accepted, mut tables) =
            (Group { name: old.name.clone(), version, members }, Vec::new(), Vec::new());
        let mut outcomes = Vec::new();
        for listing in listed.iter().filter(|listing| listing.owner == self.home().public_key()) {
            // A revocation must reach every table that it can.
            let table = match self.table(&listing.name) {
                Err(error) if group.members.iter().all(|member| old.members.contains(member)) => {
                    outcomes.push(Err(error.about(format_args!("table {:?}", listing.name))));
                    continue;
                }
                table => table?,
            };
            let mut trial = Amendment::new(table.state().directory)?;
            follow(&mut trial, &group)?;
            accepted.extend(leaks::check(&trial.directory, leaks)?);
            tables.extend((!trial.is_empty()).then_some(table));
        }
        if version > old.version {
            let mut signed = group.encode();
            signed.extend(self.home().identity().sign(Label::GROUP, &signed)?);
            // In the name of a member of the group's role, the others would go on seeing the list before.
            let role = self.groups_with_roles()?.remove(&group.name).map(|(_, role)| role);
            let insert = Statement::new(
                "INSERT INTO timecrypt.groups (owner_key, name, version, members, role) \
                 VALUES ($1, $2, $3, $4, coalesce($5, current_user))",
            );
            let insert = insert.bytes(self.home().public_key().0).bind(Type::TEXT, group.name.clone());
            Session::new(self).execute(insert.bind(Type::INT8, version as i64).bytes(signed).bind(Type::TEXT, role))?;
            self.remember(&group)?;
        }
        outcomes
            .extend(tables.iter().map(|table| table.amend("grant its views", |amendment| follow(amendment, &group))));
        outcomes.push(self.follow_with_column_keys(&group));
        outcomes.into_iter().collect::<Result<()>>().map(|()| accepted)
    }
}
