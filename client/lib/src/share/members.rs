//! Changing a group's members, in its signed list and in all that is shared with it.

use crate::catalog::vanished;
use crate::groups::{Group, MAX_MEMBERS, went_back};
use crate::handle::client::Client;
use crate::handle::session::Session;
use timecrypt_core::fact::{Fact, Grantee};
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::leaks::{self, Leaks};
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::schema::check_name;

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
    /// The groups that a table's views are granted to. Hiding one must not keep a member in it.
    pub(super) fn groups_of(&self, ledger: &Ledger) -> Result<Vec<Group>> {
        let names: Vec<_> = ledger.groups.keys().filter(|name| is_granted(ledger, name)).collect();
        let all = if names.is_empty() { Vec::new() } else { self.groups()? };
        let find = |name: &String| all.iter().find(|group| group.name == *name).cloned().ok_or_else(|| went_back(name));
        names.into_iter().map(find).collect()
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
        for listing in listed.iter().filter(|listing| listing.owner == self.home().public_key()) {
            // A revocation must reach every table that it can.
            let table = match self.table(&listing.name) {
                Err(error) if group.members.iter().all(|member| old.members.contains(member)) => {
                    outcomes.push(Err(error.about(format_args!("table {:?}", listing.name))));
                    continue;
                }
                table => table?,
            };
            let mut trial = Amendment::new(table.state().directory, Timestamp::now())?;
            follow(&mut trial, &group)?;
            accepted.extend(leaks::check(&trial, leaks)?);
            tables.extend((!trial.is_empty()).then_some(table));
        }
        if version > old.version {
            let mut signed = group.encode();
            signed.extend(self.home().identity().sign(Label::GROUP, &signed)?);
            // In the name of a member of the group's role, the others would go on seeing the list before.
            let role = self.groups_with_roles()?.remove(&group.name).map(|(_, role)| role);
            Session::new(self).store.put_group(self.home().public_key(), (&group.name, version), signed, role)?;
            self.remember(&group)?;
        }
        outcomes
            .extend(tables.iter().map(|table| table.amend("grant its views", |amendment| follow(amendment, &group))));
        #[cfg(feature = "public-key")]
        outcomes.push(self.follow_with_column_keys(&group));
        outcomes.into_iter().collect::<Result<()>>().map(|()| accepted)
    }
}
