//! Adding digests, without keys.
//!
//! Lanes and tags add in the field. Runs that touch merge, in whatever order they arrive, because
//! their inner pads cancel. A record that is added twice leaves two runs, which a reader refuses.

use crate::codec::{Reader, Result, require};
use crate::digest::{self, Group, GroupKey, Wrap};
use crate::field::Element;
use crate::link::Run;
use smallvec::SmallVec;
use std::collections::BTreeMap;

#[derive(Debug, Clone)]
struct WrappedRun {
    run: Run,
    wraps: SmallVec<[Wrap; 2]>,
}

impl WrappedRun {
    /// Takes in `next` if it carries on where this run ends.
    #[inline]
    fn extend(&mut self, next: &Run) -> bool {
        let touches = !next.first.starts_run && next.first.previous == self.run.last;
        if touches {
            self.run.last = next.last;
        }
        touches
    }
}

#[derive(Debug, Clone)]
struct GroupSum {
    shape: SmallVec<[u8; 8]>,
    elements: SmallVec<[Element; 8]>,
    runs: SmallVec<[WrappedRun; 1]>,
    /// How many runs were left after the last merge.
    merged: usize,
    /// How a digest of this group alone begins, up to its lanes.
    opening: SmallVec<[u8; 32]>,
}

impl GroupSum {
    fn empty(like: &Group<'_>) -> Self {
        let elements = SmallVec::from_elem(Element::default(), like.elements().len());
        let mut opening = digest::begin(1);
        digest::write_opening(&mut opening, &like.key, like.shape);
        Self { shape: like.shape.into(), elements, runs: SmallVec::new(), merged: 0, opening: opening[..].into() }
    }

    /// Adds a digest of this group alone whose one run carries on its last, as nearly each row of a scan is.
    /// `None` for any other, well formed or not, which leaves it as it was.
    #[inline(always)]
    fn carry_on(&mut self, encoded: &[u8]) -> Option<()> {
        let mut reader = Reader::new(encoded.strip_prefix(&self.opening[..])?);
        let elements = reader.take(self.elements.len() * Element::BYTES).ok()?.as_chunks().0;
        let run = Run::read(reader.byte().is_ok_and(|runs| runs == 1).then_some(&mut reader)?).ok()?;
        let is_whole = reader.rest().len() == self.shape.len() * size_of::<Wrap>();
        let is_next = is_whole
            && elements.iter().all(|&bytes| Element::is_canonical(bytes))
            && self.runs.last_mut()?.extend(&run);
        is_next.then(|| {
            self.elements.iter_mut().zip(elements).for_each(|(sum, &bytes)| *sum += Element::from_bytes(bytes))
        })
    }

    #[inline(always)]
    fn add(&mut self, group: &Group<'_>) -> Result<()> {
        require(self.shape.iter().eq(group.shape), "list of parts for its schema version")?;
        for (sum, element) in self.elements.iter_mut().zip(group.elements()) {
            *sum += element;
        }
        for (run, wraps) in group.runs() {
            if !self.runs.last_mut().is_some_and(|last| last.extend(&run)) {
                self.runs.push(WrappedRun { run, wraps: wraps.into() });
            }
        }
        if self.runs.len() > 2 * self.merged + 16 {
            self.merge_runs();
        }
        Ok(())
    }

    fn merge_runs(&mut self) {
        self.runs.sort_unstable_by_key(|wrapped| (wrapped.run.first.node, wrapped.run.last));
        self.runs.dedup_by(|next, kept| kept.extend(&next.run));
        self.merged = self.runs.len();
    }
}

/// A running sum of digests. For consecutive records of one field it allocates nothing.
#[derive(Debug, Clone, Default)]
pub struct Sum {
    first: Option<(GroupKey, GroupSum)>,
    others: BTreeMap<GroupKey, GroupSum>,
}

impl Sum {
    /// Adds an encoded digest. After an error the sum is of no use.
    #[inline]
    pub fn add(&mut self, encoded: &[u8]) -> Result<()> {
        if self.first.as_mut().and_then(|(_, first)| first.carry_on(encoded)).is_some() {
            return Ok(());
        }
        digest::for_each_group(encoded, |group| {
            let (key, first) = self.first.get_or_insert_with(|| (group.key, GroupSum::empty(group)));
            let sum = if *key == group.key {
                first
            } else {
                self.others.entry(group.key).or_insert_with(|| GroupSum::empty(group))
            };
            sum.add(group)
        })
    }

    /// The sum as a digest, or `None` if nothing was added. More can be added afterwards.
    pub fn encode(&mut self) -> Option<Vec<u8>> {
        let (key, first) = self.first.as_mut()?;
        let mut groups: SmallVec<[_; 1]> = self.others.iter_mut().chain([(&*key, first)]).collect();
        groups.sort_by_key(|(key, _)| **key);
        let mut out = digest::begin(groups.len());
        for (key, group) in groups {
            group.merge_runs();
            let runs = group.runs.iter().map(|wrapped| (&wrapped.run, &wrapped.wraps[..]));
            digest::write_group(&mut out, key, &group.shape, &group.elements, runs);
        }
        Some(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::*;
    use crate::link::{Link, Node};
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

    fn record(stream: u8, seq: u64, starts_run: bool) -> Vec<u8> {
        let node = |seq| Node { chain: ChainId(7), seq, window: Window(seq as i64 - 9), nonce: Nonce([seq as u8; 12]) };
        let run = Link { node: node(seq), previous: node(seq - 1), starts_run, mac: [3; 16] }.into();
        let key = GroupKey {
            stream: StreamId([stream; 16]),
            column: ColumnId(1),
            scheme: Scheme { generation: 0, schema: 1 },
        };
        let elements = [Element::from_signed(seq.into()), Element::from_signed(-1)];
        let mut out = digest::begin(1);
        digest::write_group(&mut out, &key, &[1], &elements, [(&run, &[[seq as u8; 16]][..])].into_iter());
        out
    }

    fn sum<'a>(digests: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<u8> {
        let mut sum = Sum::default();
        digests.into_iter().for_each(|digest| sum.add(digest).unwrap());
        sum.encode().unwrap()
    }

    fn runs(encoded: &[u8]) -> Vec<(u64, u64)> {
        let groups = digest::groups(encoded).unwrap();
        groups.iter().flat_map(Group::runs).map(|(run, _)| (run.first.node.seq, run.last.seq)).collect()
    }

    #[test]
    fn order_and_grouping_do_not_matter() {
        let mut records: Vec<_> = (1..=200).flat_map(|seq| [1, 2].map(|s| record(s, seq, seq == 101))).collect();
        let in_order = sum(&records);
        assert_eq!(runs(&in_order), [(1, 100), (101, 200), (1, 100), (101, 200)]);
        let lanes: Vec<_> = digest::groups(&in_order).unwrap()[1].elements().take(2).map(Element::to_signed).collect();
        assert_eq!(lanes, [20100, -200]);

        records.shuffle(&mut StdRng::seed_from_u64(2));
        let partial: Vec<_> = records.chunks(37).map(sum).collect();
        assert_eq!(sum(&records), in_order);
        assert_eq!(sum(&partial), in_order);
    }

    #[test]
    fn gaps_and_repeats_stay_visible() {
        assert_eq!(runs(&sum(&[1, 2, 4].map(|seq| record(1, seq, false)))), [(1, 2), (4, 4)]);
        assert_eq!(runs(&sum(&[1, 2, 2].map(|seq| record(1, seq, false)))), [(1, 2), (2, 2)]);
    }

    #[test]
    fn a_changed_next_record_is_taken_only_if_it_is_well_formed() {
        let (first, next) = (record(1, 1, true), record(1, 2, false));
        let changed = (0..next.len())
            .flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| [&next[..at], &[byte], &next[at + 1..]].concat()));
        for bytes in changed.chain([next[..next.len() - 1].into(), [&next[..], &[0]].concat()]) {
            let mut both = Sum::default();
            both.add(&first).unwrap();
            match both.add(&bytes) {
                Ok(()) => assert_eq!(both.encode().unwrap(), sum([&bytes, &first])),
                Err(_) => assert!(digest::groups(&bytes).is_err()),
            }
        }
    }

    #[test]
    fn mutated_digests_are_refused_or_add_up_to_a_digest() {
        let good = sum(&[record(1, 1, true), record(1, 2, false), record(1, 5, false), record(2, 9, false)]);
        let mut rng = StdRng::seed_from_u64(3);
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut bytes = good.clone();
            let at = rng.random_range(0..bytes.len());
            match rng.random_range(0..3) {
                0 => bytes[at] = rng.random(),
                1 => bytes.truncate(at),
                _ => bytes.insert(at, rng.random()),
            }
            let mut sum = Sum::default();
            match sum.add(&good).and_then(|()| sum.add(&bytes)) {
                Ok(()) => assert!(digest::groups(&sum.encode().unwrap()).is_ok()),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 10_000);
    }
}
