//! The keys of one stream in one generation.
//!
//! ```text
//! stream key ─┬─ link key
//!             ├─ a key tree for each column and purpose
//!             ├─ an integrity key for each column and part
//!             └─ the stream key of its envelopes, for each resolution
//! ```
//!
//! In an erasable table, each leaf of those trees is mixed with the same leaf of the trees of its
//! [peppers](super::erasure).

use super::prf::{Key, Label};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use timecrypt_core::codec::{self, FormatError, Reader, Writer, require};
use timecrypt_core::ids::{ColumnId, Window};
use timecrypt_core::link::{Link, Node};

/// What a key tree opens. Separate trees let statistics be granted without points.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Chunks = 0,
    Extremes = 1,
    /// The part of a digest with the count and the sum.
    Totals = 2,
    /// The part of a digest with the sum of squares.
    Squares = 3,
}

impl Purpose {
    pub const ALL: [Self; 4] = [Self::Chunks, Self::Extremes, Self::Totals, Self::Squares];

    fn is_part(self) -> bool {
        self >= Self::Totals
    }
}

/// A column's id and salt. The store can fail the entry that adds a column and keep its tokens, and the
/// next column takes the same id. Columns from format 1 have no salt.
pub type Salted = (ColumnId, Option<[u8; 16]>);

/// What has been granted of one tree.
#[derive(Clone)]
struct Share {
    branches: Arc<Branches>,
    integrity: Option<Key>,
}

/// A process remembers at most this many derived trees, of about 400 bytes each.
const REMEMBERED_TREES: usize = 1 << 16;

static REMEMBERED: AtomicUsize = AtomicUsize::new(0);

/// The trees that have been derived from a stream key, kept for their waypoints, and the leaves that a feed last used.
#[derive(Default)]
struct Derived(Mutex<BTreeMap<(Salted, Purpose), Share>>, Mutex<Option<(Window, Leaves)>>);

/// Some columns, each with a leaf of its tree of chunks.
pub type Leaves = Arc<[(Salted, Key)]>;

impl Drop for Derived {
    fn drop(&mut self) {
        REMEMBERED.fetch_sub(lock(&self.0).len(), Relaxed);
    }
}

/// All keys of a stream, or the shares that views give.
#[derive(Clone)]
pub struct StreamKeys {
    link: Key,
    whole: Option<Key>,
    shares: BTreeMap<(ColumnId, Purpose), Share>,
    derived: Arc<Derived>,
    peppers: Vec<Arc<Branches>>,
}

impl StreamKeys {
    pub fn whole(key: Key) -> Self {
        let link = key.derive(Label::LINK_KEY, &[]);
        Self { whole: Some(key), ..Self::partial(link, BTreeMap::new()) }
    }

    fn partial(link: Key, shares: BTreeMap<(ColumnId, Purpose), Share>) -> Self {
        Self { link, whole: None, shares, derived: Arc::default(), peppers: Vec::new() }
    }

    #[must_use]
    pub fn peppered(self, peppers: Vec<Arc<Branches>>) -> Self {
        Self { peppers, ..self }
    }

    /// A key that is destroyed with those of `window`. It is zeros if they cannot be.
    pub fn erased_with(&self, window: Window) -> Result<Key> {
        let mix = |key: Key, pepper: &Arc<Branches>| Ok(mixed(&key, KeyTree::new(pepper.clone()).leaf(window)?));
        self.peppers.iter().try_fold(Key::default(), mix)
    }

    fn walker(&self, branches: Arc<Branches>) -> KeyTree {
        let mut tree = KeyTree::new(branches);
        tree.peppers = self.peppers.iter().cloned().map(KeyTree::new).collect();
        tree
    }

    /// The keys of the stream's envelopes. They are bound to the resolution's name, not to its
    /// number, which another resolution takes if the store fails the entry that defines it.
    pub fn envelopes(&self, resolution: &str) -> Option<Self> {
        let key = self.whole.as_ref()?.keyed_hash(Label::ENVELOPES, &[resolution.as_bytes()]);
        Some(Self::whole(Key::new(key)).peppered(self.peppers.clone()))
    }

    fn share(&self, column: Salted, purpose: Purpose) -> Result<Share> {
        let Some(key) = &self.whole else { return self.shares.get(&(column.0, purpose)).cloned().ok_or_else(no_key) };
        let mut derived = lock(&self.derived.0);
        if let Some(share) = derived.get(&(column, purpose)) {
            return Ok(share.clone());
        }
        let (id, of) = (column.0.0.to_le_bytes(), [purpose as u8]);
        let derive = |label: Label| match &column.1 {
            Some(salt) => key.derive(label, &[&id, &of, salt]),
            None => key.derive(label, &[&id, &of]),
        };
        let integrity = purpose.is_part().then(|| derive(Label::INTEGRITY));
        let share = Share { branches: Branches::new([Branch::root(derive(Label::TREE))]), integrity };
        if REMEMBERED.fetch_update(Relaxed, Relaxed, |count| (count < REMEMBERED_TREES).then_some(count + 1)).is_ok() {
            derived.insert((column, purpose), share.clone());
        }
        Ok(share)
    }

    pub fn tree(&self, column: Salted, purpose: Purpose) -> Result<KeyTree> {
        self.share(column, purpose).map(|share| self.walker(share.branches))
    }

    /// The leaves of some columns' chunks. A feed asks for the same ones until its window ends.
    pub fn chunk_leaves(&self, window: Window, columns: impl Iterator<Item = Salted> + Clone) -> Result<Leaves> {
        let mut last = lock(&self.derived.1);
        let is_it = |(of, leaves): &&(Window, Leaves)| {
            *of == window && leaves.iter().map(|(column, _)| *column).eq(columns.clone())
        };
        if let Some((_, leaves)) = last.as_ref().filter(is_it) {
            return Ok(leaves.clone());
        }
        let leaf = |column: Salted| Ok((column, self.tree(column, Purpose::Chunks)?.leaf(window)?.clone()));
        // Moving keys out of a vector would leave copies behind.
        let leaves = Leaves::from(&columns.map(leaf).collect::<Result<Vec<_>>>()?[..]);
        Ok(last.insert((window, leaves)).1.clone())
    }

    /// The tree and the integrity key of a part of a digest.
    pub fn part(&self, column: Salted, part: Purpose) -> Result<(KeyTree, Key)> {
        let share = self.share(column, part)?;
        Ok((self.walker(share.branches), share.integrity.ok_or_else(no_key)?))
    }

    /// The keys for these trees in these windows, and no others.
    pub fn restricted(&self, trees: &[(Salted, Purpose)], windows: &Range<Window>) -> Result<Self> {
        let restrict = |&(column, purpose): &(Salted, Purpose)| {
            let share = self.share(column, purpose)?;
            Ok(((column.0, purpose), Share { branches: share.branches.within(windows), ..share }))
        };
        let peppers = self.peppers.iter().map(|pepper| pepper.within(windows)).collect();
        Ok(Self::partial(self.link.clone(), trees.iter().map(restrict).collect::<Result<_>>()?).peppered(peppers))
    }

    /// Adds what another token gives of the same stream and generation.
    pub fn join(&mut self, other: Self) {
        if self.whole.is_none() {
            (self.whole, self.derived) = (other.whole, other.derived);
        }
        for (tree, share) in other.shares {
            let branches =
                self.shares.get(&tree).map_or(share.branches.clone(), |known| known.branches.and(&share.branches));
            self.shares.insert(tree, Share { branches, ..share });
        }
        self.peppers.iter_mut().zip(&other.peppers).for_each(|(known, more)| *known = known.and(more));
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(self.whole.is_some()) + 2 * self.peppers.len() as u8);
        out.extend(self.whole.as_ref().unwrap_or(&self.link).expose());
        out.put_list(&self.shares, |out, ((column, purpose), share)| {
            out.put_unsigned(column.0.into());
            out.push(*purpose as u8);
            out.extend(share.integrity.iter().flat_map(Key::expose));
            share.branches.write(out);
        });
        self.peppers.iter().for_each(|pepper| pepper.write(out));
    }

    pub fn read(reader: &mut Reader<'_>) -> codec::Result<Self> {
        let (form, key) = (reader.byte()?, Key::new(reader.array()?));
        require(matches!(form, 0 | 1 | 4 | 5), "form of keys")?;
        let shares = reader.list(|reader| {
            let column = ColumnId(reader.number()?);
            let purpose = *Purpose::ALL.get(usize::from(reader.byte()?)).ok_or(FormatError::Invalid("purpose"))?;
            let integrity = purpose.is_part().then(|| reader.array().map(Key::new)).transpose()?;
            Ok(((column, purpose), Share { branches: Branches::read(reader)?, integrity }))
        })?;
        let peppers = (0..form / 2).map(|_| Branches::read(reader)).collect::<codec::Result<_>>()?;
        Ok(if form % 2 == 1 { Self::whole(key) } else { Self::partial(key, shares) }.peppered(peppers))
    }

    pub fn link(&self, previous: Node, node: Node, starts_run: bool) -> Link {
        let mac = self.link.prf(Label::LINK, &[&node.to_bytes(), &previous.to_bytes(), &[starts_run.into()]]);
        Link { node, previous, starts_run, mac: std::array::from_fn(|index| mac[index]) }
    }

    pub fn is_genuine(&self, link: &Link) -> bool {
        openssl::memcmp::eq(&self.link(link.previous, link.node, link.starts_run).mac, &link.mac)
    }
}

// A binary key tree over window numbers (Goldreich, Goldwasser and Micali).
//
// A node's children are the two halves of PRF(node), and the leaves are the windows in order.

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
            for (key, side) in self.key.children().into_iter().zip(0..) {
                Self { height: self.height - 1, prefix: self.prefix << 1 | side, key }.cover(windows, out);
            }
        }
    }
}

pub fn mixed(key: &Key, pepper: &Key) -> Key {
    key.derive(Label::PEPPERED, &[pepper.expose()])
}

pub fn no_key() -> Error {
    Error::new(ErrorKind::NotGranted, "this identity has no key for some of the data")
}

/// The heights at which a path is remembered between one batch or query and the next.
const WAYPOINTS: [usize; 4] = [0, 6, 12, 18];

/// What is known of one tree.
pub struct Branches {
    pub granted: Vec<Branch>,
    /// Nodes below those, on the way to the leaf that was used last. Writers and dashboards come back
    /// to the same few windows, and would otherwise walk all of [`DEPTH`] for each column.
    waypoints: Mutex<[Option<Branch>; WAYPOINTS.len()]>,
}

impl Branches {
    pub fn new(granted: impl Into<Vec<Branch>>) -> Arc<Self> {
        Arc::new(Self { granted: granted.into(), waypoints: Mutex::default() })
    }

    /// The fewest nodes that open what it does of `windows`.
    pub fn within(&self, windows: &Range<Window>) -> Arc<Self> {
        let mut branches = Vec::new();
        self.granted.iter().for_each(|branch| branch.clone().cover(windows, &mut branches));
        Self::new(branches)
    }

    fn and(&self, other: &Self) -> Arc<Self> {
        let is_new =
            |new: &&Branch| !self.granted.iter().any(|old| (old.height, old.prefix) == (new.height, new.prefix));
        Self::new(self.granted.iter().chain(other.granted.iter().filter(is_new)).cloned().collect::<Vec<_>>())
    }

    /// The first window that it opens.
    pub fn start(&self) -> Window {
        let starts = self.granted.iter().map(|branch| Window::ALL.start.plus((branch.prefix << branch.height) as i64));
        starts.min().unwrap_or(Window::ALL.end)
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.put_list(&self.granted, |out, branch| {
            out.push(branch.height);
            out.put_unsigned(branch.prefix);
            out.extend(branch.key.expose());
        });
    }

    pub fn read(reader: &mut Reader<'_>) -> codec::Result<Arc<Self>> {
        let branches: Vec<_> = reader.list(|r| {
            let branch = Branch { height: r.byte()?, prefix: r.unsigned()?, key: Key::new(r.array()?) };
            let depth = DEPTH.checked_sub(branch.height.into());
            require(depth.is_some_and(|depth| branch.prefix >> depth == 0), "branch").map(|()| branch)
        })?;
        Ok(Self::new(branches))
    }

    /// A node that is, or is above, the one at `height` on the way to a leaf.
    fn above(&self, index: u64, height: usize) -> Option<Branch> {
        let opens = |branch: &&Branch| branch.holds(index) && usize::from(branch.height) >= height;
        lock(&self.waypoints).iter().flatten().chain(&self.granted).find(opens).cloned()
    }
}

/// Some branches of a tree, with the path to the last leaf kept: the next window costs one step
/// on average.
pub struct KeyTree {
    branches: Arc<Branches>,
    /// By height.
    path: Vec<Key>,
    /// Those of the path's lowest nodes, where it turns most often.
    siblings: [Key; 4],
    /// The last node's first leaf, and the heights between which the path leads to it.
    last: Option<(u64, usize, usize)>,
    /// Windows in each record.
    pub downsampled_width: u32,
    /// The last key that [`Self::leaf`] has given, unless that was a plain leaf.
    combined: Key,
    peppers: Vec<Self>,
}

fn index(window: Window) -> u64 {
    window.0.abs_diff(Window::ALL.start.0)
}

impl Drop for KeyTree {
    fn drop(&mut self) {
        let Some((index, low, top)) = self.last.filter(|(_, low, top)| low < top) else { return };
        for (waypoint, height) in lock(&self.branches.waypoints).iter_mut().zip(WAYPOINTS) {
            if (low..top).contains(&height) {
                *waypoint =
                    Some(Branch { height: height as u8, prefix: index >> height, key: self.path[height].clone() });
            }
        }
    }
}

impl KeyTree {
    pub fn new(branches: Arc<Branches>) -> Self {
        Self {
            branches,
            path: Vec::new(),
            siblings: Default::default(),
            last: None,
            downsampled_width: 0,
            combined: Key::default(),
            peppers: Vec::new(),
        }
    }

    /// Has [`Self::leaf`] give the key of the `downsampled_width` windows that start there.
    #[must_use]
    pub fn downsampled(mut self, downsampled_width: u32) -> Self {
        self.downsampled_width = downsampled_width;
        self
    }

    fn node(&mut self, index: u64, height: usize) -> Result<&Key> {
        let known = self.last.map(|(last, low, top)| ((u64::BITS - (last ^ index).leading_zeros()) as usize, low, top));
        let (stale, top) = match known.filter(|&(fork, low, top)| fork.max(low).max(height) <= top) {
            Some((fork, low, top)) if fork > low.max(height) && fork <= self.siblings.len() => {
                std::mem::swap(&mut self.path[fork - 1], &mut self.siblings[fork - 1]);
                (fork - 1, top)
            }
            Some((fork, low, top)) => (fork.max(low), top),
            None => {
                let branch = self.branches.above(index, height).ok_or_else(no_key)?;
                let top = usize::from(branch.height);
                if self.path.len() <= top {
                    // Growing it in place could leave keys behind in freed memory.
                    self.path = vec![Key::default(); top + 1];
                }
                self.path[top] = branch.key;
                (top, top)
            }
        };
        self.last = Some((index, stale.min(height), top));
        for height in (height..stale).rev() {
            let [left, right] = self.path[height + 1].children();
            let (child, sibling) = if index >> height & 1 == 0 { (left, right) } else { (right, left) };
            self.path[height] = child;
            if let Some(kept) = self.siblings.get_mut(height) {
                *kept = sibling;
            }
        }
        Ok(&self.path[height])
    }

    pub fn leaf(&mut self, window: Window) -> Result<&Key> {
        if self.downsampled_width > 1 {
            self.combined = self.range(&(window..window.plus(self.downsampled_width.into())))?;
        } else if self.peppers.is_empty() {
            return self.node(index(window), 0);
        } else {
            let leaf = self.node(index(window), 0)?.clone();
            self.combined = self
                .peppers
                .iter_mut()
                .try_fold(leaf, |key, pepper| pepper.leaf(window).map(|pepper| mixed(&key, pepper)))?;
        }
        Ok(&self.combined)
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
        self.peppers.iter_mut().try_fold(key, |key, pepper| Ok(mixed(&key, &pepper.range(windows)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole() -> KeyTree {
        KeyTree::new(Branches::new([Branch::root(Key::new([9; 32]))]))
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
    fn waypoints_change_no_key_and_open_nothing_more() {
        use rand::{Rng, SeedableRng};
        let (mut random, mut granted) = (rand::rngs::StdRng::seed_from_u64(8), Vec::new());
        let grant = Window(-70)..Window(600_000);
        Branch::root(Key::new([9; 32])).cover(&grant, &mut granted);
        let (branches, mut window) = (Branches::new(granted), Window(0));
        for _ in 0..1000 {
            let mut tree = KeyTree::new(branches.clone());
            for _ in 0..random.random_range(1..9) {
                let reach = 1 << random.random_range(0..21);
                window = Window((window.0 + random.random_range(-reach..=reach)).clamp(-200, 600_200));
                let windows = window..window.plus(1 << (random.random_range(0..16) - 8).max(0));
                let is_granted = grant.contains(&window) && windows.end <= grant.end;
                let expected = is_granted.then(|| *whole().range(&windows).unwrap().expose());
                assert_eq!(tree.range(&windows).ok().map(|key| *key.expose()), expected);
            }
        }
        assert!(lock(&branches.waypoints).iter().all(Option::is_some));
    }

    #[test]
    fn a_cover_is_logarithmic_and_opens_exactly_its_range() {
        for (from, to) in (-9..9).flat_map(|from| (from + 1..24).map(move |to| (from, to))) {
            let mut branches = Vec::new();
            Branch::root(Key::new([9; 32])).cover(&(Window(from)..Window(to)), &mut branches);
            assert!(branches.len() <= 2 * (to - from).ilog2() as usize + 2);
            let (mut part, mut whole) = (KeyTree::new(Branches::new(branches)), whole());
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
