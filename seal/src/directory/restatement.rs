//! Restatements: an owner says anew all that still holds, and nobody needs the entries before.
//!
//! That leaves behind streams that are gone, holders that have ended, generations without records and
//! all tokens. Every holder gets a new key, and every stream needs a new head. An erasure is a
//! restatement that begins a new era.

use super::Directory;
use super::amendment::{Amendment, STREAMS_PER_ENTRY};
use super::ledger::{Holder, Ledger};
use super::terms::Filter;
use crate::crypto::identity::PublicKey;
use crate::crypto::random;
use crate::error::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use timecrypt_core::fact::{Erasable, Fact, Former, Grantee, Past, Restate};
use timecrypt_core::head::Deleted;
use timecrypt_core::ids::{StreamId, Window};

/// A restatement repeats this many hashes of entries and salts of rotations, so that a client which knew one can tell
/// a fork. A writer can add entries, and so push those out, but no rotations.
const HASHES: u64 = 1024;

/// A stream or a pool that stays.
#[derive(Default)]
pub struct Stays {
    /// Those of its records and its envelopes.
    pub generations: BTreeSet<u32>,
    /// Keys that no live record needs, and that views no longer get.
    pub deleted: Option<Deleted>,
    /// The window before which it is erased now.
    pub erased_before: Option<Window>,
    /// For a pool whose peppers are destroyed: a random id for its new ones.
    pub anew: Option<StreamId>,
}

pub struct Restatement {
    /// The size of the history.
    pub events: u64,
    pub erasable: Option<Erasable>,
    pub stays: BTreeMap<StreamId, Stays>,
    /// Values of tags that no filter may name any more.
    pub forgotten: Filter,
}

impl Restatement {
    /// The era of all that gets new peppers here.
    fn born(&self) -> u32 {
        self.erasable.map_or(0, |erasable| erasable.tokens.1)
    }

    fn past(&self, ledger: &Ledger, id: StreamId) -> Option<Past> {
        let (stays, listed) = (self.stays.get(&id)?, ledger.keyed(id)?);
        let is_needed =
            |generation: &u32| stays.generations.contains(generation) || *generation == ledger.generation_of(id);
        let floor = |generation: u32| {
            let deleted = stays.deleted.filter(|deleted| generation <= deleted.generation);
            (generation, deleted.iter().fold(ledger.floor(id, generation), |floor, deleted| floor.max(deleted.before)))
        };
        let own = listed.envelopes.iter().filter(|id| !ledger.is_pool(**id));
        let kept = Past {
            era: listed.subject.1,
            alias: Some(listed.subject.0).filter(|alias| *alias != id),
            before: stays.erased_before.map_or(listed.before, |before| before.max(listed.before)),
            creator: ledger.sealer(id),
            generations: ledger.generations(id).filter(is_needed).map(floor).collect(),
            resolutions: own.map(|id| ledger.derived[id].resolution).collect(),
        };
        let anew = stays.anew.map(|alias| Past {
            era: self.born(),
            alias: Some(alias),
            before: Window::ALL.start,
            ..kept.clone()
        });
        Some(anew.unwrap_or(kept))
    }
}

/// A holder that stays, with its filter as it is to be. One whose filter changes gets another salt.
struct Restated<'a> {
    holder: &'a Holder,
    filter: Filter,
    is_narrowed: bool,
}

impl Directory {
    /// A filter that matches the streams of a former view which are left.
    pub fn filter_of(&self, former: &Former) -> Result<Filter> {
        let streams = || former.streams.iter().filter_map(|&id| self.stream(id));
        let tags = self.names(Some(&former.chosen_by))?.unwrap_or_default();
        Ok(tags
            .iter()
            .fold(Filter::all(), |filter, tag| filter.tag(tag, streams().map(|stream| stream.tag(tag).clone()))))
    }

    /// Everyone who has or had keys of some streams, apart from the present owners and the recovery key.
    /// `is_current` picks those of a holder's recipients that are to be left out.
    pub fn audience(&self, is_current: impl Fn(&Holder, &PublicKey) -> bool) -> Vec<Former> {
        let all = || self.ledger.listed.keys().copied().collect::<Vec<_>>();
        let id_of = |tag: &str| Some(self.definition().ok()?.attribute(tag).ok()?.id);
        let of_holder = |holder: &Arc<Holder>| Former {
            view: holder.view().cloned(),
            chosen_by: self.filter(holder).iter().flat_map(Filter::tags).filter_map(|(name, _)| id_of(name)).collect(),
            keys: holder.delivered.keys().filter(|key| !is_current(holder, key)).map(|key| key.0).collect(),
            streams: if holder.is_table_wide() { all() } else { holder.held.keys().copied().collect() },
        };
        let owners = self.ledger.delivered.keys().filter(|key| self.owners.recipients().all(|owner| owner != **key));
        let owners =
            Former { view: None, chosen_by: Vec::new(), keys: owners.map(|key| key.0).collect(), streams: all() };
        let earlier = self.ledger.former.iter().map(|former| Former::clone(former));
        earlier
            .chain(self.ledger.holders().map(of_holder))
            .chain([owners])
            .filter(|former| !former.keys.is_empty())
            .collect()
    }
}

impl Amendment {
    /// Replaces this amendment, which has no entry yet, by a restatement of the state that it has led to.
    /// Gives the holders that have lost values of their filters, each with whether it has ended for that.
    pub fn restate(&mut self, plan: &Restatement) -> Result<Vec<(Arc<Holder>, bool)>> {
        let old = self.directory.clone();
        let (ledger, mut holders, mut changed) = (&old.ledger, Vec::new(), Vec::new());
        for holder in ledger.holders().filter(|holder| holder.is_live()) {
            // After a restore, a filter can have been erased.
            let is_erased = old.lacks_erasure() && old.keys.pepper(holder.subject()).is_err();
            let before = if is_erased { None } else { Some(old.filter(holder)?) };
            let after = before.as_ref().and_then(|filter| filter.without(&plan.forgotten));
            let is_narrowed = after.is_none() || after != before;
            changed.extend(is_narrowed.then(|| (holder.clone(), after.is_none())));
            holders.extend(after.map(|filter| Restated { holder, filter, is_narrowed }));
        }
        let pasts: BTreeMap<_, _> = plan.stays.keys().filter_map(|&id| Some((id, plan.past(ledger, id)?))).collect();

        (self.facts, self.tokens) = Default::default();
        self.restate_table(&old, plan, &pasts)?;
        self.restate_holders(&old, (&holders, plan.born()), &pasts)?;
        self.send_keys()?;
        self.restate_streams(&old, &pasts)?;
        // Or the new tokens would carry the peppers of erased times on.
        Arc::make_mut(&mut self.directory).follow_erasure();
        self.share(&self.directory.streams.clone())?;
        self.share_pools()?;
        self.add(Fact::Restated)?;
        self.end_entry().map(|()| changed)
    }

    fn restate_table(&mut self, old: &Directory, plan: &Restatement, pasts: &BTreeMap<StreamId, Past>) -> Result<()> {
        let (ledger, position) = (&old.ledger, old.len());
        let hashes = (position.saturating_sub(HASHES)..position).filter_map(|at| old.hash_at(at + 1)).collect();
        let (generation, rotations) =
            (ledger.generation(), ledger.salts[ledger.salts.len().saturating_sub(HASHES as usize)..].to_vec());
        self.add(Fact::Restate(Restate {
            position,
            hashes,
            rotations,
            events: plan.events,
            salt: random()?,
            generation,
        }))?;
        self.add(Fact::Owners(old.owners.as_bytes().to_vec()))?;
        let needed = pasts.values().flat_map(|past| &past.generations).map(|&(generation, _)| generation);
        for generation in needed.chain([generation]).collect::<BTreeSet<_>>() {
            Arc::make_mut(&mut self.directory).keys.set_root(generation, old.keys.root(generation)?.clone());
        }

        let facts = [Fact::Format(ledger.format), Fact::Reset { serial: ledger.reset }].into_iter();
        let facts = facts.chain(plan.erasable.map(Fact::Erasable)).chain(ledger.pruned.map(Fact::Pruned));
        let facts = facts.chain(ledger.predecessors.iter().map(|salt| Fact::Succeeds { salt: salt.clone() }));
        facts.chain([Fact::Widths(ledger.widths.clone())]).try_for_each(|fact| self.add(fact))?;
        for (id, salt) in &old.columns.known.salts {
            // The very text that was sealed before, since the key may be the same.
            self.add_column(*id, *salt, old.columns.known.declarations.get(id))?;
        }
        self.add(Fact::Definition(old.encoded_definition.to_vec()))?;
        ledger.stated_resolutions.iter().try_for_each(|fact| self.add(fact.clone()))
    }

    fn restate_holders(
        &mut self,
        old: &Directory,
        (holders, born): (&[Restated<'_>], u32),
        pasts: &BTreeMap<StreamId, Past>,
    ) -> Result<()> {
        let ledger = &old.ledger;
        for (group, members) in &ledger.groups {
            let (keys, keeper) = (members.keys.iter().map(|key| key.0).collect(), members.keeper.map(|key| key.0));
            let is_granted = |of: &Restated<'_>| of.holder.grantees.contains(&Grantee::Group(group.clone()));
            let keys = if holders.iter().any(is_granted) { keys } else { continue };
            self.add(Fact::Members { group: group.clone(), version: members.version, keys, keeper })?;
        }
        for Restated { holder, filter, is_narrowed } in holders {
            let (number, salt) = (holder.number, if *is_narrowed { random()? } else { holder.salt });
            if self.directory.ledger.erasable.is_some() {
                let (generations, resolutions) = Default::default();
                let past = Past {
                    era: if *is_narrowed { born } else { holder.era },
                    alias: None,
                    before: Window::ALL.start,
                    creator: 0,
                    generations,
                    resolutions,
                };
                self.add(Fact::Kept(vec![(StreamId(salt), past)]))?;
            }
            self.add(Fact::Numbered(number - 1))?;
            self.add_holder_as(salt, holder.terms.clone(), filter)?;
            if holder.writer().is_some() {
                self.add(Fact::Expiry { holder: number, time: holder.expiry(u64::MAX).0 })?;
            }
            for grantee in holder.grantees.iter().cloned() {
                self.add(Fact::Grant { holder: number, grantee, is_granted: true })?;
            }
        }
        self.add(Fact::Numbered(ledger.numbered))?;

        let recipients: BTreeMap<_, _> =
            holders.iter().map(|of| (of.holder.number, ledger.recipients(of.holder))).collect();
        for mut former in
            old.audience(|holder, key| recipients.get(&holder.number).is_some_and(|all| all.contains(key)))
        {
            former.streams.retain(|id| pasts.contains_key(id));
            former.streams.sort_unstable();
            if !former.streams.is_empty() {
                self.add(Fact::Former(former))?;
            }
        }
        let mut admitted = BTreeMap::<u32, Vec<_>>::new();
        for key in recipients.into_values().flatten().chain(old.owners.recipients()).collect::<BTreeSet<_>>() {
            let earlier = ledger.admitted.get(&key).filter(|rotations| **rotations < ledger.rotations);
            earlier.into_iter().for_each(|rotations| admitted.entry(*rotations).or_default().push(key.0));
        }
        admitted.into_iter().try_for_each(|(rotations, keys)| self.add(Fact::Admitted { rotations, keys }))
    }

    fn restate_streams(&mut self, old: &Directory, pasts: &BTreeMap<StreamId, Past>) -> Result<()> {
        let past = |id: &StreamId| Some((*id, pasts.get(id)?.clone()));
        let streams: Vec<_> = old.streams.iter().filter(|stream| pasts.contains_key(&stream.id)).cloned().collect();
        for streams in streams.chunks(STREAMS_PER_ENTRY) {
            self.end_entry()?;
            self.add(Fact::Kept(streams.iter().filter_map(|stream| past(&stream.id)).collect()))?;
            self.add_streams(streams)?;
        }
        for (pool, past) in pasts.keys().filter(|id| old.ledger.is_pool(**id)).filter_map(past) {
            let streams = old.ledger.members(&pool).iter().copied().filter(|id| pasts.contains_key(id)).collect();
            self.add(Fact::Kept(vec![(pool, past)]))?;
            self.add(Fact::Pooled { resolution: old.ledger.derived[&pool].resolution, pool, streams })?;
        }
        Ok(())
    }
}
