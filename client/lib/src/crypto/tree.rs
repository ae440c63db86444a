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
    /// The last node's first leaf, and the heights between which the path leads to it.
    last: Option<(u64, usize, usize)>,
    /// Windows in each record, and the key of the last such range.
    pub fold: u32,
    folded: Key,
}

fn index(window: Window) -> u64 {
    window.0.abs_diff(Window::ALL.start.0)
}

impl KeyTree {
    pub fn new(branches: Arc<[Branch]>) -> Self {
        let path = Box::new(std::array::from_fn(|_| Key::default()));
        Self { branches, path, last: None, fold: 0, folded: Key::default() }
    }

    /// Has [`Self::leaf`] give the key of the `fold` windows that start there.
    #[must_use]
    pub fn folded(self, fold: u32) -> Self {
        Self { fold, ..self }
    }

    fn node(&mut self, index: u64, height: usize) -> Result<&Key> {
        let known =
            self.last.map(|(last, low, top)| (low.max((u64::BITS - (last ^ index).leading_zeros()) as usize), top));
        let (stale, top) = match known.filter(|&(stale, top)| stale.max(height) <= top) {
            Some(known) => known,
            None => {
                let opens = |branch: &&Branch| branch.holds(index) && usize::from(branch.height) >= height;
                let branch = self.branches.iter().find(opens).ok_or_else(no_key)?;
                let top = usize::from(branch.height);
                self.path[top] = branch.key.clone();
                (top, top)
            }
        };
        self.last = Some((index, stale.min(height), top));
        for height in (height..stale).rev() {
            self.path[height] = self.path[height + 1].derive(Label::CHILD, &[&[(index >> height) as u8 & 1]]);
        }
        Ok(&self.path[height])
    }

    pub fn leaf(&mut self, window: Window) -> Result<&Key> {
        if self.fold <= 1 {
            return self.node(index(window), 0);
        }
        self.folded = self.range(&(window..window.plus(self.fold.into())))?;
        Ok(&self.folded)
    }

    /// A key that takes every node of the cover of `windows`, and so a grant of all of them.
    pub fn range(&mut self, windows: &Range<Window>) -> Result<Key> {
        let [mut next, end] =
            [windows.start, windows.end].map(|window| index(window.clamp(Window::ALL.start, Window::ALL.end)));
        let mut key = Key::default();
        while next < end {
            let height = next.trailing_zeros().min((end - next).ilog2());
            key = self.node(next, height as usize)?.derive(Label::RANGE, &[key.expose()]);
            next += 1 << height;
        }
        Ok(key)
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
                let five = Window(window)..Window(window + 5);
                let expected = (from <= window && window + 5 <= to).then(|| *whole.range(&five).unwrap().expose());
                assert_eq!(part.range(&five).ok().map(|key| *key.expose()), expected);
            }
        }
    }
}
