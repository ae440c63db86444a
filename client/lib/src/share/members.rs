//! Changing a group's members, in its signed list and in all that is shared with it.

use crate::catalog::vanished;
use crate::groups::{Group, MAX_MEMBERS, went_back};
use crate::handle::client::Client;
use timecrypt_core::fact::{Fact, Grantee};
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::leaks::{self, Leaks};
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::check_name;

fn is_granted(ledger: &Ledger, group: &str) -> bool {
    let grantee = Grantee::Group(group.to_owned());
    ledger.holders().any(|holder| holder.is_live() && holder.grantees.contains(&grantee))
}

/// How the directory names this identity as the keeper of a group.
fn me_as_keeper(directory: &Directory) -> Option<PublicKey> {
    Some(directory.keys.identity.lineage().origin()).filter(|me| *me != directory.creator)
}

/// Has a table's directory follow `group`, if a view is granted to it.
pub fn follow(amendment: &mut Amendment, group: &Group) -> Result<()> {
    let (ledger, keeper) = (&amendment.directory.ledger, me_as_keeper(&amendment.directory));
    match ledger.groups.get(&group.name) {
        _ if !is_granted(ledger, &group.name) => Ok(()),
        Some(known) if known.keeper != keeper => Ok(()),
        Some(known) if (known.version, &known.keys) == (group.version, &group.members) => Ok(()),
        Some(known) if known.version >= group.version => Err(went_back(&group.name)),
        _ => state(amendment, group),
    }
}

/// Has the name of `group` mean this identity's group in a table, before a view is granted to it.
pub fn adopt(amendment: &mut Amendment, group: &Group) -> Result<()> {
    let (ledger, keeper) = (&amendment.directory.ledger, me_as_keeper(&amendment.directory));
    match ledger.groups.get(&group.name) {
        Some(known) if known.keeper != keeper && is_granted(ledger, &group.name) => Err(Error::new(
            ErrorKind::AlreadyExists,
            format!("another owner has granted views to a group {:?} of its own", group.name),
        )
        .with_hint("Give this group another name, or revoke those grants first.")),
        Some(known) if known.keeper != keeper => state(amendment, group),
        _ => Ok(()),
    }
}

/// Takes `keys` out of the groups of other owners, as far as this table goes.
pub fn expel(amendment: &mut Amendment, keys: &std::collections::BTreeSet<PublicKey>) -> Result<()> {
    let directory = amendment.directory.clone();
    for (group, known) in
        directory.ledger.groups.iter().filter(|(_, known)| known.keys.iter().any(|key| keys.contains(key)))
    {
        let (left, keeper) = (known.keys.iter().filter(|key| !keys.contains(key)), known.keeper.map(|key| key.0));
        amendment.add(Fact::Members {
            group: group.clone(),
            version: known.version,
            keys: left.map(|key| key.0).collect(),
            keeper,
        })?;
    }
    Ok(())
}

fn state(amendment: &mut Amendment, group: &Group) -> Result<()> {
    let (keys, keeper) = (group.members.iter().map(|member| member.0).collect(), me_as_keeper(&amendment.directory));
    amendment.add(Fact::Members {
        group: group.name.clone(),
        version: group.version,
        keys,
        keeper: keeper.map(|key| key.0),
    })
}

impl Client {
    /// The groups of this identity that a table's views are granted to. Hiding one must not keep a member in it.
    pub(crate) fn groups_of(&self, directory: &Directory) -> Result<Vec<Group>> {
        let own = directory.ledger.groups.iter().filter(|(_, members)| members.keeper == me_as_keeper(directory));
        let names: Vec<_> = own.map(|(name, _)| name).filter(|name| is_granted(&directory.ledger, name)).collect();
        let all = if names.is_empty() { Vec::new() } else { self.groups()? };
        let find = |name: &String| all.iter().find(|group| group.name == *name).cloned().ok_or_else(|| went_back(name));
        names.into_iter().map(find).collect()
    }

    /// Signs the next list of a group, for the same people under other keys or for fewer. Each table's
    /// maintenance follows it.
    pub(crate) fn replace_members(&self, old: &Group, mut members: Vec<PublicKey>) -> Result<()> {
        members.sort_unstable();
        members.dedup();
        let group = Group { name: old.name.clone(), version: old.version + 1, members };
        self.store_group(&group)?;
        #[cfg(feature = "public-key")]
        if !self.home().is_succeeding {
            self.follow_with_column_keys(&group)?;
        }
        Ok(())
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

    /// If this stops half way, calling it again or [`crate::handle::Table::maintain`] does the rest.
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
        let gains_members = group.members.iter().any(|member| !old.members.contains(member));
        for table in self.own_among(listed)? {
            // A revocation must reach every table that it can.
            let table = match table {
                Err(error) if !gains_members => {
                    outcomes.push(Err(error));
                    continue;
                }
                table => table?,
            };
            let mut trial = Amendment::new(table.state().directory, Timestamp::now())?;
            follow(&mut trial, &group)?;
            accepted.extend(leaks::check(&trial, leaks)?);
            tables.extend((!trial.is_empty()).then_some(table));
        }
        for table in tables.iter().filter(|_| gains_members) {
            accepted
                .extend(table.bury_deleted(|view| view.grantees.contains(&Grantee::Group(group.name.clone())), leaks)?);
        }
        if version > old.version {
            self.store_group(&group)?;
        }
        outcomes
            .extend(tables.iter().map(|table| table.amend("grant its views", |amendment| follow(amendment, &group))));
        #[cfg(feature = "public-key")]
        outcomes.push(self.follow_with_column_keys(&group));
        outcomes.into_iter().collect::<Result<()>>().map(|()| accepted)
    }
}
