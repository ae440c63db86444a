//! A store that keeps every row, together with some identities. It tries each key that it can find
//! on each stored value, in every role that the key might have.

use super::Scene;
use crate::StreamId;
use crate::handle::client::Client;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec::{self, Reader};
use timecrypt_core::digest::{self, Wrap};
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::field::Element;
use timecrypt_core::ids::{ChainId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_core::tree::Proof;
use timecrypt_seal::crypto::aead;
use timecrypt_seal::crypto::homac::elements;
use timecrypt_seal::crypto::keychain::Keychain;
use timecrypt_seal::crypto::keys::{DEPTH, Purpose};
use timecrypt_seal::crypto::prf::{Key, Label};

/// The columns with keys: their ids, their names in the store, and their names here.
const COLUMNS: [(u16, &str, &str); 3] = [(0, "rows", "time"), (2, "x", "x"), (3, "y", "y")];
/// More than any table of these tests has.
const GENERATIONS: u32 = 4;
/// No sum of these tests is larger, and two random elements are hardly ever this close.
const LARGEST_SUM: i128 = 1 << 48;

/// What opened: a stream such as `a` or `a per 2h`, a column, a purpose, and the first and last window.
pub type Opened = BTreeSet<(String, &'static str, Purpose, i64, i64)>;

/// Each window of `windows` on its own.
pub fn each(
    stream: &str,
    columns: &[&'static str],
    purposes: &[Purpose],
    windows: impl IntoIterator<Item = i64>,
) -> Opened {
    let trees: Vec<_> =
        columns.iter().flat_map(|&column| purposes.iter().map(move |&purpose| (column, purpose))).collect();
    let trees = trees.iter().filter(|&&tree| tree != ("time", Purpose::Squares));
    let of_window =
        |window| trees.clone().map(move |&(column, purpose)| (stream.to_owned(), column, purpose, window, window));
    windows.into_iter().flat_map(of_window).collect()
}

/// A stream, a column and a purpose.
type Tree = (StreamId, u16, Purpose);

/// One lane of one part of a record's digest.
struct Lane {
    link: Link,
    wrap: Wrap,
    index: usize,
    sealed: Element,
}

#[derive(Default)]
pub struct Coalition {
    identities: Vec<Arc<Keychain>>,
    pub entries: BTreeSet<Vec<u8>>,
    tokens: BTreeSet<Vec<u8>>,
    cells: BTreeMap<(Tree, Node), (Link, Vec<u8>)>,
    chains: BTreeMap<(Tree, ChainId), BTreeMap<u64, Lane>>,
    /// Every key, with the height of its node if a token gives one.
    pub keys: BTreeMap<[u8; 32], Option<u8>>,
    /// The values of all tags in its tokens.
    pub tags: BTreeSet<String>,
    /// The sums that [`Self::open`] has found, by their stream, column and first and last window.
    pub sums: BTreeMap<(String, &'static str, i64, i64), i128>,
}

impl Coalition {
    pub fn of(clients: &[&Client]) -> Self {
        Self { identities: clients.iter().map(|client| client.home().identity().clone()).collect(), ..Self::default() }
    }

    /// Keeps what the store has now. Rollups are only sums of this.
    pub fn watch(&mut self, scene: &Scene) {
        let mut admin = scene.store.database.admin();
        let mut rows = |sql: &str| admin.query(sql, &[]).unwrap();
        self.entries.extend(rows("SELECT entry FROM tc_t.directory").iter().map(|row| row.get(0)));
        self.tokens.extend(rows("SELECT token FROM tc_t.tokens").iter().map(|row| row.get(0)));
        for (column, name, _) in COLUMNS {
            for row in rows(&format!("SELECT uuid_send(stream), link, {name} FROM tc_t.chunks")) {
                let stream = StreamId(row.get::<_, &[u8]>(0).try_into().unwrap());
                let link = Link::read(&mut Reader::new(Proof::decode(row.get(1)).unwrap().context)).unwrap();
                self.cells.insert(((stream, column, Purpose::Chunks), link.node), (link, row.get(2)));
            }
            for row in rows(&format!("SELECT {name}::text, extremes[{}] FROM tc_t.digests", column + 1)) {
                let bytes = hex::decode(&row.get::<_, &str>(0)[digest::TEXT_PREFIX.len()..]).unwrap();
                let group = digest::groups(&bytes).unwrap()[0];
                let (stream, (run, wraps)) = (group.key.stream, group.runs().next().unwrap());
                self.cells.insert(((stream, column, Purpose::Extremes), run.last), (run.first, row.get(1)));
                for (part, (purpose, &wrap)) in [Purpose::Totals, Purpose::Squares].into_iter().zip(wraps).enumerate() {
                    // The number of rows, the sum, or the low limb of the squares.
                    let index = usize::from(column != 0 && part == 0);
                    let sealed = group.elements().nth(part * (usize::from(group.shape[0]) + 1) + index).unwrap();
                    let lane = Lane { link: run.first, wrap, index, sealed };
                    self.chains
                        .entry(((stream, column, purpose), run.last.chain))
                        .or_default()
                        .insert(run.last.seq, lane);
                }
            }
        }
    }

    /// Opens every grant and token that it can, whoever they are for.
    fn gather_keys(&mut self, table: &[u8]) {
        let facts: Vec<_> =
            self.entries.iter().flat_map(|entry| Entry::decode(entry).unwrap().facts()).flatten().collect();
        let salts =
            facts.iter().filter_map(|fact| if let Fact::Holder { salt, .. } = fact { Some(salt) } else { None });
        let contexts =
            salts.clone().flat_map(|salt| (0..GENERATIONS).map(move |g| [table, salt, &g.to_le_bytes()].concat()));
        let mut sent = Vec::new();
        for (fact, identity) in
            facts.iter().flat_map(|fact| self.identities.iter().map(move |identity| (fact, identity)))
        {
            let Fact::Keys { sealed, .. } = fact else { continue };
            for plain in contexts.clone().filter_map(|context| identity.open(&context, sealed).ok()) {
                sent.extend(plain.as_chunks().0.iter().copied().map(Key::new));
                // Roots follow their generations.
                sent.extend(plain.as_chunks::<36>().0.iter().map(|root| Key::new(root[4..].try_into().unwrap())));
            }
        }
        self.keys.extend(sent.iter().map(|key| (*key.expose(), None)));
        let as_roots: Vec<_> =
            sent.iter().flat_map(|key| salts.clone().map(|salt| key.derive(Label::HOLDER, &[salt]))).collect();
        for (token, key) in
            self.tokens.clone().iter().flat_map(|token| sent.iter().chain(&as_roots).map(move |key| (token, key)))
        {
            if let Ok(plain) = aead::open(&key.derive(Label::TOKEN_KEY, &[&token[1..17]]), table, &token[17..]) {
                self.read_token(&mut Reader::new(&plain)).unwrap();
            }
        }
    }

    /// By the documented format, and not by the library's own reading of it.
    fn read_token(&mut self, r: &mut Reader<'_>) -> codec::Result<()> {
        while let kind @ 1.. = r.byte()? {
            r.take(16)?;
            if kind == 1 {
                self.tags.extend(r.list::<_, Vec<_>>(|r| r.unsigned().and_then(|_| r.text()).map(String::from))?);
            }
            for _ in 0..r.count()? {
                r.unsigned().and_then(|_| r.flag())?;
                self.keys.insert(r.array()?, None);
                for _ in 0..r.count()? {
                    if r.unsigned().and_then(|_| r.byte())? >= Purpose::Totals as u8 {
                        self.keys.insert(r.array()?, None);
                    }
                    for _ in 0..r.count()? {
                        let (height, _) = (r.byte()?, r.unsigned()?);
                        self.keys.insert(r.array()?, Some(height));
                    }
                }
            }
        }
        assert!(r.rest().iter().all(|&byte| byte == 0));
        Ok(())
    }

    /// What each key gives for `window`, taken as a node of the heights in `heights` and of its own.
    fn leaves(&self, window: Window, heights: Range<u8>) -> Vec<Key> {
        let as_node = |(key, own): (&[u8; 32], &Option<u8>)| {
            let (key, heights) = (*key, heights.clone().chain(own.filter(|own| !heights.contains(own))));
            heights.map(move |height| descend(Key::new(key), height, window))
        };
        self.keys.iter().flat_map(as_node).collect()
    }

    /// The tops of `tree`, if a key that is no node were a root or the key of a stream.
    fn tops(&self, (_, column, purpose): Tree, source: StreamId, resolution: Option<&str>) -> Vec<Key> {
        let keys = self.keys.iter().filter(|(_, height)| height.is_none()).map(|(key, _)| Key::new(*key));
        let streams = keys.flat_map(|key| [key.derive(Label::STREAM, &[&source.0]), key]);
        let with_envelopes = streams.flat_map(|key| {
            resolution.map(|name| key.derive(Label::ENVELOPES, &[name.as_bytes()])).into_iter().chain([key])
        });
        let mut facts = self.entries.iter().flat_map(|entry| Entry::decode(entry).unwrap().facts()).flatten();
        let salt = facts.find_map(|fact| match fact {
            Fact::Column { id, salt, .. } => Some(salt).filter(|_| id.0 == column),
            _ => None,
        });
        with_envelopes
            .map(|key| key.derive(Label::TREE, &[&column.to_le_bytes(), &[purpose as u8], &salt.unwrap()]))
            .collect()
    }

    /// All that it can open. The owner's directory serves only to name it.
    pub fn open(&mut self, scene: &Scene) -> Opened {
        self.watch(scene);
        self.gather_keys(&scene.table.id());
        scene.table.refresh().unwrap();
        let directory = scene.table.state().directory;
        let ledger = &directory.ledger;
        let resolution =
            |id: StreamId| ledger.derived.get(&id).map(|d| ledger.resolution(d.resolution).cut.name.as_str());
        let name = |(id, column, _): Tree| {
            let host = Some(directory.shown(id).unwrap().tag("host").clone()).filter(|host| !host.is_null());
            let host = host.map_or("all".into(), |host| host.to_string());
            let stream = resolution(id).map_or(host.clone(), |every| format!("{host} per {every}"));
            (stream, COLUMNS.iter().find(|known| known.0 == column).unwrap().2)
        };
        // The windows of these tests are below 16, so the nodes above them differ only up to height 4.
        let (mut nodes, mut tops) = (BTreeMap::new(), BTreeMap::new());
        let mut leaves = |tree: Tree, window: Window| {
            assert!((0..16).contains(&window.0));
            let above = |top| (0..DEPTH - 4).fold(top, |key: Key, step| key.children()[usize::from(step == 0)].clone());
            let tops = tops.entry(tree).or_insert_with(|| {
                self.tops(tree, if ledger.is_pool(tree.0) { tree.0 } else { ledger.source(tree.0) }, resolution(tree.0))
                    .into_iter()
                    .map(above)
                    .collect::<Vec<_>>()
            });
            let nodes = nodes.entry(window).or_insert_with(|| self.leaves(window, 0..5));
            tops.iter().map(|top| descend(top.clone(), 4, window)).chain(nodes.clone()).collect::<Vec<_>>()
        };

        let (mut opened, mut sums) = (Opened::new(), Vec::new());
        for (&(tree, node), (link, sealed)) in &self.cells {
            let (inputs, link) = ([&node.to_bytes()[..], &tree.1.to_le_bytes()], link.encode());
            if leaves(tree, node.window)
                .iter()
                .any(|leaf| aead::open(&leaf.derive(Label::CELL, &inputs), &link, sealed).is_ok())
            {
                opened.insert((name(tree).0, name(tree).1, tree.2, node.window.0, node.window.0));
            }
        }
        for (&(tree, _), chain) in &self.chains {
            let ((stream, column), chain) = (name(tree), chain.values().collect::<Vec<_>>());
            for (first, last, sum) in stretches(&chain, |window| leaves(tree, window)) {
                opened.insert((stream.clone(), column, tree.2, first, last));
                sums.extend((tree.2 == Purpose::Totals).then(|| ((stream.clone(), column, first, last), sum)));
            }
        }
        self.sums.extend(sums);
        opened
    }
}

fn descend(node: Key, height: u8, window: Window) -> Key {
    let index = window.0.abs_diff(Window::ALL.start.0);
    (0..height).rev().fold(node, |node, bit| node.children()[(index >> bit) as usize & 1].clone())
}

/// The shortest stretches of a chain whose sums open, as their first and last window and the sum.
///
/// Each leaf gives a guess of the pads before and after a record. With the right pad, the sum of the
/// ciphertext up to there is that of the plaintext plus a constant, so right guesses lie close together.
fn stretches(chain: &[&Lane], mut leaves: impl FnMut(Window) -> Vec<Key>) -> Vec<(i64, i64, i128)> {
    let (mut guesses, mut before) = (Vec::new(), Element::default());
    for (position, &&Lane { link, wrap, index, sealed }) in chain.iter().enumerate() {
        let pad = |seed: u128, node: Node| {
            let key = Key::new([seed.to_le_bytes(), [0; 16]].as_flattened().try_into().unwrap());
            elements(&key, Label::PAD, &[&node.to_bytes()], index + 1)[index]
        };
        for leaf in leaves(link.node.window) {
            let both = leaf.prf(Label::SEED, &[&link.node.to_bytes()]);
            let [seed, wrap_key] = [0, 1].map(|half| u128::from_le_bytes(both.as_chunks().0[half]));
            guesses.push(((before + pad(u128::from_le_bytes(wrap) ^ wrap_key, link.previous)).to_signed(), position));
            guesses.push(((before + sealed + pad(seed, link.node)).to_signed(), position + 1));
        }
        before += sealed;
    }
    guesses.sort_unstable();
    let close = guesses.windows(2).filter(|pair| pair[0].1 < pair[1].1 && pair[1].0 - pair[0].0 < LARGEST_SUM);
    let window = |position: usize| chain[position].link.node.window.0;
    close.map(|pair| (window(pair[0].1), window(pair[1].1 - 1), pair[1].0 - pair[0].0)).collect()
}
