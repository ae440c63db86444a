//! Puts the facts of a directory into words.

use crate::crypto::identity::PublicKey;
use crate::data::cut::describe_seconds;
use crate::data::time::Timestamp;
use crate::table::definition::{Definition, Slot};
use crate::table::directory::Directory;
use timecrypt_core::fact::{Fact, Grantee, Terms};

fn holder(directory: &Directory, number: u32) -> String {
    match directory.ledger.holder(number).map(|holder| &holder.terms) {
        Ok(Terms::View(view)) => format!("view {:?}", view.name),
        Ok(Terms::Writer(writer)) => format!("writer {}", PublicKey(writer.key)),
        Err(_) => String::new(),
    }
}

/// Whether `after` gives the stored records the meaning that they had.
pub fn keeps_meaning(before: &Definition, after: &Definition) -> bool {
    let is_alike = |a: &Slot, b: &Slot| a.id != b.id || a == b;
    (before.window, before.epoch) == (after.window, after.epoch)
        && before.settled().into_iter().all(|slot| after.slots.contains(slot))
        && before.derived.iter().all(|old| after.derived.iter().all(|new| is_alike(old, new)))
}

fn policies(before: Option<&Definition>, after: &Definition, time: Timestamp) -> Option<String> {
    let retention = (before.and_then(|before| before.retention.as_ref()) != after.retention.as_ref()).then(|| {
        format!("set the retention to {}", after.retention.as_ref().map_or("none".into(), ToString::to_string))
    });
    // What the policy calls for by then is no new decision.
    let time = time.min(Timestamp::now()).max(Timestamp::STORABLE.start);
    let is_due = |before: &Definition| before.aged(time).is_ok_and(|(aged, _)| aged.tiers == after.tiers);
    let tiers = before.filter(|before| before.tiers != after.tiers && !is_due(before));
    let tiers = tiers.map(|_| {
        format!("rolled up: {}", after.decayed().iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))
    });
    let grace = after.append_only.filter(|_| before.and_then(|before| before.append_only) != after.append_only);
    let grace = grace.map(|seconds| format!("made the table append-only after {}", describe_seconds(seconds.into())));
    [retention, tiers, grace].into_iter().flatten().reduce(|a, b| format!("{a}, and {b}"))
}

/// `directory` has the fact, and `before` is the definition without it.
pub fn describe(fact: &Fact, time: Timestamp, before: Option<&Definition>, directory: &Directory) -> Option<String> {
    Some(match fact {
        Fact::Definition(_) => return policies(before, directory.definition().ok()?, time),
        Fact::Holder { terms: Terms::View(view), .. } => {
            format!("created view {:?}: {}", view.name, directory.describe(view).ok()?)
        }
        Fact::Holder { terms: Terms::Writer(writer), .. } => {
            format!(
                "authorised writer {} for {} streams",
                PublicKey(writer.key),
                if writer.is_table_wide { "all" } else { "some" }
            )
        }
        Fact::Grant { holder: view, grantee, is_granted } => {
            let whom = match grantee {
                Grantee::Key(key) => PublicKey(*key).to_string(),
                Grantee::Group(name) => format!("group {name:?}"),
            };
            let (verb, preposition) = if *is_granted { ("granted", "to") } else { ("revoked", "from") };
            format!("{verb} {} {preposition} {whom}", holder(directory, *view))
        }
        Fact::Members { group, keys, .. } => {
            let members: Vec<_> = keys.iter().map(|key| PublicKey(*key).to_string()).collect();
            format!("set the members of group {group:?} to [{}]", members.join(", "))
        }
        Fact::Expiry { holder: writer, time } => {
            format!("let {} write until {}", holder(directory, *writer), Timestamp(*time))
        }
        Fact::End { holder: number } => format!("ended {}", holder(directory, *number)),
        Fact::Reset { .. } => "accepted a restored backup".into(),
        _ => return None,
    })
}
