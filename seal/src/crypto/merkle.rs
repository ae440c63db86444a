//! Merkle trees with the shape of RFC 6962. Leaves are hashes under labels of their own, so a leaf
//! cannot pass for an inner node.

use super::prf::{Label, hash};
use smallvec::SmallVec;
use timecrypt_core::codec::{Reader, Result, Writer, require};
use timecrypt_core::ids::Hash;

fn parent(left: &Hash, right: &Hash) -> Hash {
    hash(Label::MERKLE_NODE, &[left, right])
}

/// Every level of a tree, leaves first.
pub struct Tree(Vec<Vec<Hash>>);

impl Tree {
    pub fn new(leaves: &[Hash]) -> Self {
        let mut levels = vec![leaves.to_vec()];
        while let Some(level) = levels.last().filter(|level| level.len() > 1) {
            let (pairs, odd) = level.as_chunks();
            let above = pairs.iter().map(|[left, right]| parent(left, right)).chain(odd.iter().copied()).collect();
            levels.push(above);
        }
        Self(levels)
    }

    /// All zeros for no leaves.
    pub fn root(&self) -> Hash {
        self.0.last().and_then(|top| top.first()).copied().unwrap_or_default()
    }

    /// The siblings on the way from a leaf to the root, each with its side.
    pub fn proof(&self, leaf: usize) -> Vec<u8> {
        let sibling = |(height, level): (usize, &Vec<Hash>)| {
            let index = (leaf >> height) ^ 1;
            level.get(index).map(|hash| (index.is_multiple_of(2), *hash))
        };
        let siblings: SmallVec<[_; 24]> = self.0.iter().enumerate().filter_map(sibling).collect();
        let mut out = Vec::with_capacity(33 * (siblings.len() + 1));
        out.put_list(siblings, |out, (is_left, hash)| {
            out.push(is_left.into());
            out.extend(hash);
        });
        out
    }
}

/// The root that `proof` leads to from `leaf`.
pub fn root_from(leaf: Hash, proof: &[u8]) -> Result<Hash> {
    let mut reader = Reader::new(proof);
    let height = reader.count()?;
    require(height <= 64, "proof")?;
    let mut node = leaf;
    for _ in 0..height {
        let (is_left, sibling) = (reader.flag()?, reader.array()?);
        node = if is_left { parent(&sibling, &node) } else { parent(&node, &sibling) };
    }
    reader.finish().map(|()| node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_its_leaf_alone() {
        for count in 1..20 {
            let leaves: Vec<Hash> = (0..count).map(|n| [n; 32]).collect();
            let tree = Tree::new(&leaves);
            for (index, leaf) in (0..leaves.len()).flat_map(|index| leaves.iter().map(move |leaf| (index, leaf))) {
                assert_eq!(root_from(*leaf, &tree.proof(index)) == Ok(tree.root()), *leaf == leaves[index]);
            }
        }
    }
}
