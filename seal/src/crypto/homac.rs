//! Additive encryption with a homomorphic MAC, for one part of a digest.
//!
//! With `leaf` the key of record r's window, and all arithmetic mod 2^127 − 1:
//!
//! ```text
//! seed_r, k_r = PRF(leaf, node_r)
//! c_j  = m_j + pad_j(seed_{r-1}, node_{r-1}) − pad_j(seed_r, node_r)
//! tag  = s(node_{r-1}, seed_{r-1}) − s(node_r, seed_r) + Σ z_j·c_j
//! wrap = seed_{r-1} XOR k_r
//! ```
//!
//! The mask `s` and the weights `z_j` come from the integrity key. Inner pads and masks cancel in
//! a sum, so a run opens with the leaves of its first and last record. The seed inside `s` is what
//! authenticates the wrap. Tags are linear, so two records must never share a predecessor: see
//! the client's journal.

use super::keys::KeyTree;
use super::prf::{Key, Label, wipe};
use crate::error::{Result, verify};
use smallvec::SmallVec;
use std::ops::{Add, Sub};
use timecrypt_core::digest::Wrap;
use timecrypt_core::field::Element;
use timecrypt_core::link::{Link, Node, Run};

/// The lanes of one part.
pub type Lanes = SmallVec<[Element; 8]>;

struct Seed([u8; 16]);

impl Drop for Seed {
    fn drop(&mut self) {
        wipe(&mut self.0);
    }
}

fn xor(a: &[u8; 16], b: &[u8; 16]) -> [u8; 16] {
    (u128::from_le_bytes(*a) ^ u128::from_le_bytes(*b)).to_le_bytes()
}

pub fn elements(key: &Key, label: Label, inputs: &[&[u8]], count: usize) -> Lanes {
    let mut bytes: SmallVec<[[u8; 16]; 8]> = SmallVec::from_elem([0; 16], count);
    key.fill(label, inputs, bytes.as_flattened_mut());
    bytes.into_iter().map(Element::from_bytes).collect()
}

/// The keys of one part of one column of one stream.
pub struct PartCipher {
    tree: KeyTree,
    integrity: Key,
    weights: Lanes,
    /// The end of a run that was worked out last. That of one run is usually the start of the next.
    node: Option<Node>,
    seed: Seed,
    pads: Vec<[u8; 16]>,
    mask: Element,
}

impl Drop for PartCipher {
    fn drop(&mut self) {
        self.pads.iter_mut().for_each(wipe);
    }
}

impl PartCipher {
    pub fn new(tree: KeyTree, integrity: Key, lanes: usize) -> Self {
        let (weights, pads) = (elements(&integrity, Label::WEIGHTS, &[], lanes), vec![[0; 16]; lanes]);
        Self { tree, integrity, weights, node: None, seed: Seed([0; 16]), pads, mask: Element::default() }
    }

    /// A record's seed, and the key of the wrap that it carries.
    fn secrets(&mut self, node: &Node) -> Result<(Seed, Seed)> {
        let both = self.tree.leaf(node.window)?.derive(Label::SEED, &[&node.to_bytes()]);
        let half = |index: usize| Seed(both.expose().as_chunks().0[index]);
        Ok((half(0), half(1)))
    }

    /// Works out the pads and the mask after `node`.
    fn move_to(&mut self, node: Node, seed: Seed) {
        let (name, mut key) = (node.to_bytes(), [0; 32]);
        key[..16].copy_from_slice(&seed.0);
        Key::new(key).fill(Label::PAD, &[&name], self.pads.as_flattened_mut());
        wipe(&mut key);
        self.mask =
            Element::from_bytes(self.integrity.derive(Label::MASK, &[&name, &seed.0]).expose().as_chunks().0[0]);
        (self.node, self.seed) = (Some(node), seed);
    }

    fn is_before(&self, link: &Link) -> bool {
        self.node == Some(link.previous) && !link.starts_run
    }

    /// Adds the pads to `lanes`, or subtracts them.
    #[inline]
    fn pad(&self, lanes: &mut [Element], with: impl Fn(Element, Element) -> Element) {
        lanes.iter_mut().zip(&self.pads).for_each(|(lane, &pad)| *lane = with(*lane, Element::from_bytes(pad)));
    }

    #[inline]
    fn weigh(&self, lanes: &[Element]) -> Element {
        lanes.iter().zip(&self.weights[..]).fold(Element::default(), |sum, (&lane, &weight)| sum + lane * weight)
    }

    /// Encrypts `lanes` in place, and gives the tag and the wrap.
    pub fn seal(&mut self, link: &Link, lanes: &mut [Element]) -> Result<(Element, Wrap)> {
        if !self.is_before(link) {
            let seed = if link.starts_run { Seed(crate::crypto::random()?) } else { self.secrets(&link.previous)?.0 };
            self.move_to(link.previous, seed);
        }
        let (seed, wrap_key) = self.secrets(&link.node)?;
        let (start, wrap) = (self.mask, xor(&self.seed.0, &wrap_key.0));
        self.pad(lanes, Add::add);
        self.move_to(link.node, seed);
        self.pad(lanes, Sub::sub);
        Ok((start - self.mask + self.weigh(lanes), wrap))
    }

    /// Checks that `lanes` with `tag` are the sum of exactly `runs`, and decrypts them in place. Each
    /// run comes with the downsampled width of its span.
    pub fn open(
        &mut self,
        lanes: &mut [Element],
        tag: Element,
        runs: impl Iterator<Item = (Run, Wrap, u32)>,
    ) -> Result<()> {
        verify(lanes.len() == self.weights.len(), "A digest has other lanes than its schema.")?;
        let mut expected = self.weigh(lanes);
        for (run, wrap, downsampled_width) in runs {
            self.tree.downsampled_width = downsampled_width;
            let start = (!self.is_before(&run.first)).then(|| self.secrets(&run.first.node)).transpose()?;
            let (seed, _) = self.secrets(&run.last)?;
            // Nothing can fail from here on, so a seed from an unchecked wrap is never the one that is kept.
            if let Some((_, wrap_key)) = start {
                self.move_to(run.first.previous, Seed(xor(&wrap, &wrap_key.0)));
            }
            expected += self.mask;
            self.pad(lanes, Sub::sub);
            self.move_to(run.last, seed);
            expected += -self.mask;
            self.pad(lanes, Add::add);
        }
        let is_genuine = openssl::memcmp::eq(&expected.to_bytes(), &tag.to_bytes());
        verify(is_genuine, "A digest is not the sum of the records that it names.")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crypto::keys::{Branch, Branches};
    use timecrypt_core::ids::{ChainId, Nonce, Window};

    fn cipher() -> PartCipher {
        PartCipher::new(KeyTree::new(Branches::new([Branch::root(Key::new([1; 32]))])), Key::new([2; 32]), 2)
    }

    fn link(seq: u64, starts_run: bool) -> Link {
        let node =
            |seq: u64| Node { chain: ChainId(5), seq, window: Window(seq as i64 * 1000 - 2500), nonce: Nonce([0; 12]) };
        Link { node: node(seq), previous: node(seq - 1), starts_run, mac: [0; 16] }
    }

    /// Record `seq` holds the lanes (seq, −10). Each is sealed by a writer that has just started.
    fn records(border: u64) -> Vec<(Link, Lanes, Wrap)> {
        let seal = |seq: u64| {
            let link = link(seq, seq == 1 || seq == border);
            let mut lanes: Lanes = [seq.into(), -10].into_iter().map(Element::from_signed).collect();
            let (tag, wrap) = cipher().seal(&link, &mut lanes).unwrap();
            lanes.push(tag);
            (link, lanes, wrap)
        };
        (1..=6).map(seal).collect()
    }

    fn sum(records: &[(Link, Lanes, Wrap)]) -> Lanes {
        (0..3).map(|lane| records.iter().fold(Element::default(), |sum, record| sum + record.1[lane])).collect()
    }

    fn run(records: &[(Link, Lanes, Wrap)]) -> (Run, Wrap) {
        (Run { first: records[0].0, last: records[records.len() - 1].0.node }, records[0].2)
    }

    fn open(mut lanes: Lanes, runs: &[(Run, Wrap)]) -> Option<Vec<i128>> {
        let tag = lanes.pop().unwrap();
        cipher().open(&mut lanes, tag, runs.iter().map(|&(run, wrap)| (run, wrap, 0))).ok()?;
        Some(lanes.iter().map(|lane| lane.to_signed()).collect())
    }

    #[test]
    fn a_sum_opens_as_its_own_run_and_no_other() {
        let records = records(0);
        let ranges: Vec<_> = (0..6).flat_map(|a| (a + 1..=6).map(move |b| a..b)).collect();
        for (summed, claimed) in ranges.iter().flat_map(|a| ranges.iter().map(move |b| (a, b))) {
            let plain = vec![summed.clone().map(|n| n as i128 + 1).sum(), -10 * summed.len() as i128];
            let opened = open(sum(&records[summed.clone()]), &[run(&records[claimed.clone()])]);
            assert_eq!(opened, (summed == claimed).then_some(plain));
        }
    }

    #[test]
    fn a_changed_lane_tag_or_wrap_is_caught() {
        let records = records(0);
        for lane in 0..3 {
            let mut sealed = sum(&records);
            sealed[lane] += Element::from_signed(1);
            assert_eq!(open(sealed, &[run(&records)]), None);
        }
        let (run, mut wrap) = run(&records);
        wrap[0] ^= 1;
        assert_eq!(open(sum(&records), &[(run, wrap)]), None);
    }

    #[test]
    fn the_seeds_on_either_side_do_not_open_a_sum_across_an_epoch_border() {
        let records = records(4);
        assert_eq!(open(sum(&records), &[run(&records)]), None);
        assert_eq!(open(sum(&records), &[run(&records[..3]), run(&records[3..])]), Some(vec![21, -60]));
    }
}
