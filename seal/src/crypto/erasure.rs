//! The erasure key of a table: the one secret that never goes through the store, and so can be destroyed.
//!
//! It opens nothing alone. It gives *peppers*, which are mixed into keys that come from the directory.
//!
//! ```text
//! seed of an era ─┬─ the seed of the next era
//!                 └─ for each stream, pool, filter or set of tokens ─┬─ the pepper of its name
//!                    that began in the era                           └─ a tree of peppers over its windows
//! ```
//!
//! An erasure ends the era. The key then keeps the peppers of what lives on, and the next seed, and
//! nothing else. So whatever was deleted, and whatever a failed write left behind, is gone too. What an
//! erasure itself seals belongs to the era that it ends, so the same holds for one that failed. Any older
//! copy of the key gets to the same state, and any later one still opens what lives on in an old backup.

use super::keys::{Branch, Branches};
use super::prf::{Key, Label};
use crate::error::Result;
use std::collections::HashMap;
use std::sync::Arc;
use timecrypt_core::codec::{self, Format, Writer, require};
pub use timecrypt_core::fact::Subject;
use timecrypt_core::ids::{Hash, StreamId, Window};
use zeroize::Zeroizing;

/// Stands for the whole table, whose tree is mixed into all streams.
pub const TABLE: Subject = (StreamId([0; 16]), 0);

#[derive(Clone)]
pub struct Pepper {
    pub name: Key,
    pub windows: Arc<Branches>,
}

#[derive(Clone)]
pub struct ErasureKey {
    era: u32,
    /// From that of `era` on, as far as they have been needed.
    seeds: Vec<Key>,
    kept: HashMap<Subject, Pepper>,
}

impl ErasureKey {
    pub fn generate() -> Result<Self> {
        Ok(Self::from_seed(Key::new(super::random()?)))
    }

    pub fn from_seed(seed: Key) -> Self {
        let mut key = Self { era: 0, seeds: vec![seed], kept: HashMap::new() };
        key.kept.extend(key.pepper(TABLE).map(|pepper| (TABLE, pepper)));
        key
    }

    /// The first era whose seed it has.
    pub fn era(&self) -> u32 {
        self.era
    }

    /// Derives the seeds up to that of `era`.
    pub fn reach(&mut self, era: u32) {
        // Growing it in place could leave keys behind in freed memory.
        let count = era.saturating_sub(self.era) as usize + 1;
        let next = |seed: &Key| Some(seed.derive(Label::NEXT_ERA, &[]));
        let mut seeds = Vec::with_capacity(count);
        seeds.extend(std::iter::successors(self.seeds.first().cloned(), next).take(count));
        self.seeds = seeds;
    }

    fn seed(&self, era: u32) -> Option<&Key> {
        self.seeds.get(era.checked_sub(self.era)? as usize)
    }

    /// What the directory says of `era`.
    pub fn check(&self, era: u32) -> Option<Hash> {
        Some(self.seed(era)?.keyed_hash(Label::ERA_CHECK, &[]))
    }

    pub fn pepper(&self, subject @ (id, era): Subject) -> Option<Pepper> {
        self.kept.get(&subject).cloned().or_else(|| {
            let [name, root] =
                [Label::NAME_PEPPER, Label::TIME_PEPPER].map(|of| Some(self.seed(era)?.derive(of, &[&id.0])));
            Some(Pepper { name: name?, windows: Branches::new([Branch::root(root?)]) })
        })
    }

    /// The key of `era`, which it has reached. Of earlier eras it has only the peppers of `live`, each from a window on.
    pub fn after(&self, era: u32, live: impl Iterator<Item = (Subject, Window)>) -> Option<Self> {
        let keep = |(subject, from): (Subject, Window)| {
            let Pepper { name, windows } = self.pepper(subject).filter(|_| subject.1 < era || subject == TABLE)?;
            Some((subject, Pepper { name, windows: windows.within(&(from..Window::ALL.end)) }))
        };
        Some(Self { era, seeds: vec![self.seed(era)?.clone()], kept: live.filter_map(keep).collect() })
    }

    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        let room: usize = self.kept.values().map(|pepper| 64 + 40 * pepper.windows.granted.len()).sum();
        let (mut out, mut kept) = (Zeroizing::new(Vec::with_capacity(64 + room)), Vec::from_iter(&self.kept));
        kept.sort_unstable_by_key(|(subject, _)| **subject);
        out.push(Format::ERASURE_KEY.version());
        out.put_unsigned(self.era.into());
        out.extend(self.seeds[0].expose());
        out.put_list(kept, |out, ((id, era), pepper)| {
            out.extend(id.0);
            out.put_unsigned((*era).into());
            out.extend(pepper.name.expose());
            pepper.windows.write(out);
        });
        let checksum = super::prf::hash(Label::CHECKSUM, &[&out]);
        out.extend(&checksum[..8]);
        out
    }

    /// That of the key whose encoding begins with `start`.
    pub fn era_of(start: &[u8]) -> codec::Result<u32> {
        Format::ERASURE_KEY.reader(start)?.number()
    }

    pub fn decode(bytes: &[u8]) -> codec::Result<Self> {
        Format::ERASURE_KEY.reader(bytes)?;
        let (bytes, checksum) = bytes.split_at(bytes.len().saturating_sub(8));
        require(checksum == &super::prf::hash(Label::CHECKSUM, &[bytes])[..8], "checksum")?;
        Format::ERASURE_KEY.whole(bytes, |r| {
            let (era, seeds) = (r.number()?, vec![Key::new(r.array()?)]);
            let kept = r.list(|r| {
                let subject = (StreamId(r.array()?), r.number()?);
                Ok((subject, Pepper { name: Key::new(r.array()?), windows: Branches::read(r)? }))
            })?;
            Ok(Self { era, seeds, kept })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crypto::keys::KeyTree;

    fn leaf(key: &ErasureKey, subject: Subject, window: i64) -> Option<[u8; 32]> {
        KeyTree::new(key.pepper(subject)?.windows).leaf(Window(window)).ok().map(|leaf| *leaf.expose())
    }

    #[test]
    fn an_old_copy_reaches_the_same_key_and_that_keeps_only_what_lives() {
        let [erased, cut, later] = [(1, 0), (2, 0), (3, 1)].map(|(byte, era)| (StreamId([byte; 16]), era));
        let step = |key: &ErasureKey, era: u32, live: &[(Subject, Window)]| {
            let mut key = ErasureKey::decode(&key.encode()).unwrap();
            key.reach(era);
            key.after(era, live.iter().copied()).unwrap()
        };
        let first = ErasureKey::generate().unwrap();
        let second = step(&first, 1, &[(TABLE, Window::ALL.start), (cut, Window(5))]);
        let live = [(TABLE, Window(-3)), (cut, Window(9)), (later, Window::ALL.start)];
        let third = step(&second, 2, &live);
        assert_eq!(third.encode(), step(&first, 2, &live).encode());

        assert!(third.pepper(erased).is_none() && leaf(&third, TABLE, -4).is_none());
        assert_eq!([8, 9].map(|window| leaf(&third, cut, window)), [None, Some(leaf(&first, cut, 9).unwrap())]);
        assert_eq!(leaf(&third, later, 0), Some(leaf(&second, later, 0).unwrap()));
    }
}
