//! A binary key tree over window numbers (Goldreich, Goldwasser and Micali).
//!
//! A node's children are PRF(node, 0) and PRF(node, 1), and the leaves are the windows in order.

use super::prf::{Key, Label};
use timecrypt_core::ids::Window;

const DEPTH: usize = Window::BITS as usize;

/// A tree, with the path to the last leaf kept: the next window costs two steps on average.
pub struct KeyTree {
    path: Box<[Key; DEPTH + 1]>,
    leaf: Option<u64>,
}

impl KeyTree {
    pub fn new(root: Key) -> Self {
        let mut path: Box<[Key; DEPTH + 1]> = Box::new(std::array::from_fn(|_| Key::default()));
        path[0] = root;
        Self { path, leaf: None }
    }

    pub fn leaf(&mut self, window: Window) -> &Key {
        let index = window.0.abs_diff(Window::ALL.start.0);
        let stale =
            self.leaf.replace(index).map_or(DEPTH, |last| (u64::BITS - (last ^ index).leading_zeros()) as usize);
        for depth in DEPTH - stale..DEPTH {
            let side = (index >> (DEPTH - 1 - depth)) as u8 & 1;
            self.path[depth + 1] = self.path[depth].derive(Label::CHILD, &[&[side]]);
        }
        &self.path[DEPTH]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaves_differ_and_do_not_depend_on_the_path_before() {
        let windows = [0, 1, -1, 2, 1 << 20, Window::ALL.start.0, Window::ALL.end.0 - 1, 3].map(Window);
        let mut tree = KeyTree::new(Key::new([9; 32]));
        let mut leaves = std::collections::HashSet::new();
        for window in windows {
            let leaf = *tree.leaf(window).expose();
            assert_eq!(&leaf, KeyTree::new(Key::new([9; 32])).leaf(window).expose());
            assert!(leaves.insert(leaf));
        }
    }
}
