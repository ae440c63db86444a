//! How an owner changes a directory: it states facts, and [`Amendment::settle`] works out the keys.

use crate::handle::Table;
use crate::handle::session::Session;
use crate::home::keyed_log::Map;
use crate::write::batch::Batch;
use crate::write::envelopes::Closing;
use std::collections::BTreeSet;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::ledger::Ledger;
use timecrypt_seal::error::{ErrorKind, Result};
use timecrypt_seal::sync::lock;
use timecrypt_seal::verify::went_back;

/// After a deadlock or a lost connection, a change starts again this often in all.
const TRIES: usize = 3;

pub(crate) fn with_retries<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut tries = 1;
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Unavailable && tries < TRIES => tries += 1,
            result => return result,
        }
    }
}

/// Has the owners' deeds name this identity as it is now.
pub(crate) fn follow_own_lineage(amendment: &mut Amendment) -> Result<()> {
    amendment.set_owners(amendment.directory.owners.following(&amendment.directory.keys.identity)?)
}

/// Commits what `decide` does to each of `tables`, whose directories are locked, together with what `session` has queued.
pub(crate) fn amend_together<T>(
    mut session: Session,
    tables: &[Table],
    mut decide: impl FnMut(&mut Batch) -> Result<T>,
) -> Result<Vec<T>> {
    let (mut decided, mut signed, mut settled) = (Vec::new(), Vec::new(), Vec::new());
    for table in tables {
        session.store.queue_feed_lock(table.id(), None)?;
        let mut batch = Batch::begin_amending(session, table)?;
        table.check_own("change it")?;
        decided.push(decide(&mut batch)?);
        if batch.amendment.directory.lacks_erasure() {
            return Err(went_back("a directory"));
        }
        let strays = table.strays(&batch.amendment.directory.ledger)?;
        batch.amendment.settle(!strays.is_empty())?;
        // The owner seals the past before any writer can know of the envelopes.
        let (stored, renewed) = (batch.state.directory.clone(), batch.follow_amendment()?);
        for id in renewed {
            if batch.amendment.directory.ledger.derived.contains_key(&id) && !stored.ledger.derived.contains_key(&id) {
                batch.close_buckets(id, Closing::Passed)?;
            }
        }
        let sent = deliveries(&stored, &batch.amendment.directory);
        table.note_deliveries(&sent, &Deliveries::new())?;
        settled.push(&sent | &strays);
        session = batch.session.take();
        if batch.is_changed() {
            batch.session = session;
            let mut batch = batch.sign()?.unwrap_or_else(|| unreachable!("a batch with changes is signed"));
            session = batch.session.take();
            signed.push(batch);
        }
    }
    session.commit()?;
    signed.into_iter().try_for_each(|batch| batch.acknowledged())?;
    tables.iter().zip(settled).try_for_each(|(table, settled)| table.note_deliveries(&Deliveries::new(), &settled))?;
    Ok(decided)
}

impl Table {
    /// Commits what `decide` does with the directory locked. It may be called again, also when that has taken effect.
    pub(crate) fn change<T>(&self, action: &str, mut decide: impl FnMut(&mut Batch) -> Result<T>) -> Result<T> {
        self.check_own(action)?;
        let mut decide = |batch: &mut Batch| follow_own_lineage(&mut batch.amendment).and_then(|()| decide(batch));
        let attempt = || amend_together(Session::writing(self.client()), std::slice::from_ref(self), &mut decide);
        with_retries(attempt).map(|mut decided| decided.remove(0))
    }

    /// Likewise, where that is only to state facts.
    pub(crate) fn amend<T>(&self, action: &str, mut decide: impl FnMut(&mut Amendment) -> Result<T>) -> Result<T> {
        self.change(action, |batch| decide(&mut batch.amendment))
    }

    /// Whether `key` was sent keys in an entry that the directory lacks.
    pub(crate) fn has_strayed_to(&self, amendment: &Amendment, key: PublicKey) -> Result<bool> {
        Ok(self.strays(&amendment.directory.ledger)?.iter().any(|(.., recipient)| *recipient == key))
    }
}

// Keys that left with an entry that the store failed.
//
// The store may keep that entry and hand it to its recipient, whom the directory then does not
// know, so that no revocation would end it. The owner therefore notes each new delivery on disk
// before it leaves. One that the directory turns out to lack moves the table to a new generation.

/// Each is a holder's salt, the generation of its key, and who is sent that.
pub type Deliveries = BTreeSet<([u8; 16], u32, PublicKey)>;

/// Stands for the salt of the owners, who are no holder.
const OWNERS: [u8; 16] = [0; 16];

/// Those to the recipients that `after` has and `before` lacks.
fn deliveries(before: &Directory, after: &Directory) -> Deliveries {
    let is_new = |key: &PublicKey| before.owners.recipients().all(|known| known != *key);
    let of_owners = after.owners.recipients().filter(is_new).map(|key| (OWNERS, after.ledger.generation(), key));
    let (before, after) = (&before.ledger, &after.ledger);
    let of_holders = after.holders().flat_map(|holder| {
        let known = before.holder(holder.number).map(|holder| before.recipients(holder)).unwrap_or_default();
        (&after.recipients(holder) - &known).into_iter().map(|key| (holder.salt, holder.generation(), key))
    });
    of_holders.chain(of_owners).collect()
}

fn noted(map: &Map, table: &Hash) -> Deliveries {
    let read = |r: &mut Reader<'_>| Ok((r.array()?, r.number()?, PublicKey(r.array()?)));
    map.get(&table[..]).and_then(|bytes| Reader::new(bytes).list(read).ok()).unwrap_or_default()
}

impl Table {
    /// What this home has sent and `ledger` does not show.
    pub(crate) fn strays(&self, ledger: &Ledger) -> Result<Deliveries> {
        let mut strays = noted(&*lock(&self.client().home().promises).read()?, &self.id());
        strays.retain(|(salt, generation, key)| *salt != OWNERS || ledger.delivered.get(key) < Some(generation));
        for holder in if strays.is_empty() { Vec::new() } else { ledger.holders().collect() } {
            let recipients = ledger.recipients(holder);
            strays.retain(|(salt, generation, key)| {
                *salt != holder.salt || (!recipients.contains(key) && holder.delivered.get(key) < Some(generation))
            });
        }
        Ok(strays)
    }

    /// Notes `sent`, and forgets `settled`.
    fn note_deliveries(&self, sent: &Deliveries, settled: &Deliveries) -> Result<()> {
        if sent.is_empty() && settled.is_empty() {
            return Ok(());
        }
        lock(&self.client().home().promises).update(|map| {
            let (open, mut bytes) = (&(&noted(map, &self.id()) | sent) - settled, Vec::new());
            if !open.is_empty() {
                bytes.put_list(&open, |out, (salt, generation, key)| {
                    out.extend(salt);
                    out.put_unsigned((*generation).into());
                    out.extend(key.0);
                });
            }
            vec![(self.id().to_vec(), bytes)]
        })
    }
}
