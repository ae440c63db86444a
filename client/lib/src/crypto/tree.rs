//! A binary key tree over window numbers (Goldreich, Goldwasser and Micali).
//!
//! A node's children are PRF(node, 0) and PRF(node, 1), and the leaves are the windows in order.

use super::prf::{Key, Label};
use crate::error::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::Window;

pub const DEPTH: usize = Window::BITS as usize;

/// A node, which opens the 2^`height` leaves whose indices start with `prefix`.
#[derive(Clone)]
pub struct Branch {
    pub height: u8,
    pub prefix: u64,
    pub key: Key,
}

impl Branch {
    pub fn root(key: Key) -> Self {
        Self { height: DEPTH as u8, prefix: 0, key }
    }

    fn holds(&self, index: u64) -> bool {
        index >> self.height == self.prefix
    }

    /// Adds the fewest nodes below this one that open exactly its leaves in `windows`.
    pub fn cover(self, windows: &Range<Window>, out: &mut Vec<Self>) {
        let first = Window::ALL.start.plus((self.prefix << self.height) as i64);
        let end = first.plus(1 << self.height);
        if windows.start <= first && end <= windows.end {
            out.push(self);
        } else if windows.start < end && first < windows.end {
            for side in [0, 1] {
                let key = self.key.derive(Label::CHILD, &[&[side]]);
                Self { height: self.height - 1, prefix: self.prefix << 1 | u64::from(side), key }.cover(windows, out);
            }
        }
    }
}

pub fn no_key() -> Error {
    Error::new(ErrorKind::NotGranted, "this identity has no key for some of the data")
}

/// Some branches of a tree, with the path to the last leaf kept: the next window costs two steps
/// on average.
pub struct KeyTree {
    branches: Arc<[Branch]>,
    /// By height.
    path: Box<[Key; DEPTH + 1]>,
    /// The last leaf, and the height of its branch.
    last: Option<(u64, usize)>,
}

impl KeyTree {
    pub fn new(branches: Arc<[Branch]>) -> Self {
        Self { branches, path: Box::new(std::array::from_fn(|_| Key::default())), last: None }
    }

    pub fn leaf(&mut self, window: Window) -> Result<&Key> {
        let index = window.0.abs_diff(Window::ALL.start.0);
        let known = self.last.map(|(last, top)| ((u64::BITS - (last ^ index).leading_zeros()) as usize, top));
        let (stale, top) = match known.filter(|(stale, top)| stale <= top) {
            Some(known) => known,
            None => {
                let branch = self.branches.iter().find(|branch| branch.holds(index)).ok_or_else(no_key)?;
                let top = usize::from(branch.height);
                self.path[top] = branch.key.clone();
                (top, top)
            }
        };
        self.last = Some((index, top));
        for height in (0..stale).rev() {
            self.path[height] = self.path[height + 1].derive(Label::CHILD, &[&[(index >> height) as u8 & 1]]);
        }
        Ok(&self.path[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole() -> KeyTree {
        KeyTree::new([Branch::root(Key::new([9; 32]))].into())
    }

    #[test]
    fn leaves_differ_and_do_not_depend_on_the_path_before() {
        let windows = [0, 1, -1, 2, 1 << 20, Window::ALL.start.0, Window::ALL.end.0 - 1, 3].map(Window);
        let (mut tree, mut leaves) = (whole(), std::collections::HashSet::new());
        for window in windows {
            let leaf = *tree.leaf(window).unwrap().expose();
            assert_eq!(&leaf, whole().leaf(window).unwrap().expose());
            assert!(leaves.insert(leaf));
        }
    }

    #[test]
    fn a_cover_is_logarithmic_and_opens_exactly_its_range() {
        for (from, to) in (-9..9).flat_map(|from| (from + 1..24).map(move |to| (from, to))) {
            let mut branches = Vec::new();
            Branch::root(Key::new([9; 32])).cover(&(Window(from)..Window(to)), &mut branches);
            assert!(branches.len() <= 2 * (to - from).ilog2() as usize + 2);
            let (mut part, mut whole) = (KeyTree::new(branches.into()), whole());
            for window in -12..26 {
                let expected = (from..to).contains(&window).then(|| *whole.leaf(Window(window)).unwrap().expose());
                assert_eq!(part.leaf(Window(window)).ok().map(|leaf| *leaf.expose()), expected);
            }
        }
    }
}
