//! Keys that left with an entry that the store failed.
//!
//! The store may keep that entry and hand it to its recipient, whom the directory then does not
//! know, so that no revocation would end it. The owner therefore notes each first delivery on disk
//! before it leaves. One that the directory turns out to lack moves the table to a new generation.

use crate::crypto::identity::PublicKey;
use crate::error::Result;
use crate::home::keyed_log::Map;
use crate::home::lock;
use crate::table::Table;
use crate::table::ledger::Ledger;
use std::collections::BTreeSet;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::ids::Hash;

/// Each is a holder's salt, and who is sent its keys.
pub type Deliveries = BTreeSet<([u8; 16], PublicKey)>;

/// The deliveries that `ledger` has made, or is about to.
pub fn deliveries(ledger: &Ledger) -> Deliveries {
    let of_holders = ledger.holders().flat_map(|holder| {
        holder.delivered.keys().copied().chain(ledger.recipients(holder)).map(|key| (holder.salt, key))
    });
    of_holders.collect()
}

fn noted(map: &Map, table: &Hash) -> Deliveries {
    let read = |r: &mut Reader<'_>| Ok((r.array()?, PublicKey(r.array()?)));
    map.get(&table[..]).and_then(|bytes| Reader::new(bytes).list(read).ok()).unwrap_or_default()
}

impl Table {
    /// What this home has sent and `ledger` does not show.
    pub(super) fn strays(&self, ledger: &Ledger) -> Result<Deliveries> {
        let noted = noted(&*lock(&self.client().home().promises).read()?, &self.id());
        Ok(if noted.is_empty() { noted } else { &noted - &deliveries(ledger) })
    }

    /// Notes `sent`, and forgets `settled`.
    pub(super) fn note_deliveries(&self, sent: &Deliveries, settled: &Deliveries) -> Result<()> {
        if sent.is_empty() && settled.is_empty() {
            return Ok(());
        }
        lock(&self.client().home().promises).update(|map| {
            let (open, mut bytes) = (&(&noted(map, &self.id()) | sent) - settled, Vec::new());
            if !open.is_empty() {
                bytes.put_list(&open, |out, (salt, key)| out.extend(salt.iter().chain(&key.0)));
            }
            vec![(self.id().to_vec(), bytes)]
        })
    }
}
