//! What a store can do to the items of a reply.

use crate::forger::{Depth, Forger};
use rand::prelude::*;
use timecrypt_core::codec::{Format, Reader};
use timecrypt_core::digest::{self, Wrap};
use timecrypt_core::field::Element;
use timecrypt_core::ids::ChainId;
use timecrypt_core::link::{Link, Node, Run};
use timecrypt_core::record::Cells;
use timecrypt_core::reply::{Item, Shown};
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::{Branch, Proof};

/// Each is encoded, and starts with its kind.
pub type Items = Vec<Vec<u8>>;

pub const KINDS: [&str; 8] =
    ["entry", "directory", "head", "children or chunks", "digests", "extremes", "over budget", "end"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mutation {
    Drop,
    Repeat,
    Reorder,
    Flip,
    Truncate,
    /// Gives an item to the other stream.
    Reassign,
    /// Exchanges the cells of two items.
    SwapCells,
    /// Exchanges two cells of one item, or empties one.
    SwapColumns,
    /// Moves an item, a child, a link or an end of a run to another window or position.
    Shift,
    /// Adds one sum to another.
    Add,
    /// Gives a sum the runs, the wraps or a part of another, or has it claim fewer runs.
    Splice,
    /// Puts an item of another reply in the place of one of its kind, or beside it.
    Replay,
    /// Takes one stream's records from another reply, with or without its head.
    Graft,
    /// Sends a whole reply of the past.
    GoBack,
    /// Says that the budget ran out.
    GiveUp,
    /// Changes a byte of PostgreSQL's protocol or cuts the reply short, and hangs up.
    Garble,
    /// Seals another value in place of a cell, under the right keys.
    Forge(Depth),
    /// Has a reader or a revoked writer sign a head that lacks spans.
    Omit,
}

use Mutation::*;

pub const MUTATIONS: [Mutation; 22] = [
    Drop,
    Repeat,
    Reorder,
    Flip,
    Truncate,
    Reassign,
    SwapCells,
    SwapColumns,
    Shift,
    Add,
    Splice,
    Replay,
    Graft,
    GoBack,
    GiveUp,
    Garble,
    Forge(Depth::Cell),
    Forge(Depth::Proof),
    Forge(Depth::Tree),
    Forge(Depth::Head),
    Forge(Depth::Signed),
    Omit,
];

pub fn items(frames: &[Vec<Vec<u8>>]) -> Items {
    let mut items = Vec::new();
    for frame in frames {
        let mut reader = Format::FRAME.reader(&frame[0]).unwrap();
        while let rest @ [_, ..] = reader.rest() {
            Item::read(&mut reader).unwrap();
            items.push(rest[..rest.len() - reader.rest().len()].to_vec());
        }
    }
    items
}

pub fn frames(items: &Items, items_in_each: usize) -> Vec<Vec<Vec<u8>>> {
    items.chunks(items_in_each).map(|items| vec![[Format::FRAME.begin(), items.concat()].concat()]).collect()
}

pub fn encode(item: &Item) -> Vec<u8> {
    let mut out = Vec::new();
    item.write(&mut out);
    out
}

/// `None` if an earlier mutation has spoilt it.
pub fn decode(item: &[u8]) -> Option<Item<'_>> {
    Item::read(&mut Reader::new(item)).ok()
}

fn cells<'a, 'b>(item: &'b mut Item<'a>) -> Option<&'b mut Cells<'a>> {
    if let Item::Part(shown) = item { Some(&mut shown.cells) } else { None }
}

fn stream_of(item: &[u8]) -> Option<usize> {
    match decode(item)? {
        Item::Head { stream, .. } | Item::Part(Shown { stream, .. }) => Some(stream),
        _ => None,
    }
}

fn cells_of(item: &[u8]) -> Option<Vec<Vec<u8>>> {
    Some(cells(&mut decode(item)?)?.iter().map(|cell| cell.to_vec()).collect())
}

fn with_cells(item: &[u8], new: &[Vec<u8>]) -> Option<Vec<u8>> {
    let mut item = decode(item)?;
    *cells(&mut item)? = new.iter().map(Vec::as_slice).collect();
    Some(encode(&item))
}

pub fn flip(bytes: &mut [u8], rng: &mut StdRng) {
    bytes.iter_mut().choose(rng).into_iter().for_each(|byte| *byte ^= 1 << rng.random_range(0..8));
}

fn shift_node(node: &mut Node, rng: &mut StdRng) {
    let step = *[-24, -1, 1, 24].choose(rng).unwrap();
    match rng.random() {
        true => node.window = node.window.plus(step),
        false => node.seq = node.seq.saturating_add_signed(step),
    }
}

fn shift_link(link: &mut Link, rng: &mut StdRng) {
    match rng.random_range(0..3) {
        0 => link.starts_run ^= true,
        1 => shift_node(&mut link.previous, rng),
        _ => shift_node(&mut link.node, rng),
    }
}

fn shift_run(run: &mut Run, rng: &mut StdRng) {
    if rng.random() { shift_link(&mut run.first, rng) } else { shift_node(&mut run.last, rng) }
}

/// A digest's first group, taken apart.
struct Parts {
    elements: Vec<Element>,
    runs: Vec<(Run, Vec<Wrap>)>,
}

impl Parts {
    fn of(digest: &[u8]) -> Option<Self> {
        let group = digest::groups(digest).ok()?[0];
        let runs = group.runs().map(|(run, wraps)| (run, wraps.to_vec())).collect();
        Some(Self { elements: group.elements().collect(), runs })
    }

    fn put_in(&self, digest: &mut Vec<u8>) -> Option<()> {
        let (groups, mut out) = (digest::groups(digest).ok()?.into_vec(), digest::begin(1));
        let runs = self.runs.iter().map(|(run, wraps)| (run, &wraps[..]));
        digest::write_group(&mut out, &groups[0].key, groups[0].shape, &self.elements, runs);
        *digest = out;
        Some(())
    }

    fn splice(&mut self, other: Self, rng: &mut StdRng) {
        let (run, lane) = (rng.random_range(0..self.runs.len()), rng.random_range(0..self.elements.len()));
        match rng.random_range(0..7) {
            0 => self.runs[run].1 = other.runs[0].1.clone(),
            1 => self.runs[run].1.reverse(),
            2 => self.runs[run].0.last = other.runs[0].0.last,
            3 => self.runs = other.runs,
            4 => drop(self.runs.remove(run)),
            5 => self.elements[lane] += Element::from_signed(1),
            _ => self.elements.iter_mut().zip(other.elements).skip(lane).for_each(|(own, other)| *own = other),
        }
    }
}

fn change_digest(item: &[u8], column: usize, change: impl FnOnce(&mut Parts)) -> Option<Vec<u8>> {
    let mut cells = cells_of(item)?;
    let mut parts = Parts::of(cells.get(column)?)?;
    change(&mut parts);
    parts.put_in(&mut cells[column]).and_then(|()| with_cells(item, &cells))
}

/// A list of children or a proof, with one child or its link shifted.
fn shifted_within(bytes: &[u8], rng: &mut StdRng) -> Option<Vec<u8>> {
    if let Ok(mut reader) = Format::CHILDREN.reader(bytes) {
        let mut children: Vec<_> = std::iter::from_fn(|| Branch::read(&mut reader, ChainId(0)).ok()).collect();
        let child = children.choose_mut(rng)?;
        shift_node(&mut child.last, rng);
        (child.first_seq, child.first_window) =
            (child.first_seq.min(child.last.seq), child.first_window.min(child.last.window));
        return Some(Branch::encode_children(&children));
    }
    let mut link = Link::read(&mut Reader::new(Proof::decode(bytes).ok()?.context)).ok()?;
    let (old, mut out) = (link.encode(), bytes.to_vec());
    shift_link(&mut link, rng);
    let new = Some(link.encode()).filter(|new| new.len() == old.len())?;
    out.get_mut(2..new.len() + 1)?.copy_from_slice(&new[1..]);
    Some(out)
}

fn shifted(bytes: &[u8], column: usize, rng: &mut StdRng) -> Option<Vec<u8>> {
    let mut item = decode(bytes)?;
    match (&mut item, rng.random_range(0..5)) {
        (Item::Directory(length), _) => *length = length.saturating_add_signed(rng.random_range(-3..=1)),
        (Item::Part(shown), 0) => shown.address.0 ^= 1,
        (Item::Part(shown), 1) => shown.address.1 ^= rng.random_range(1..8),
        (Item::Part(shown), 2) => shown.address.2 = shown.address.2.saturating_add_signed(*[-1, 1].choose(rng)?),
        (Item::Part(shown), 3) => {
            let (bytes, cells) = (&shifted_within(shown.bytes, rng)?, shown.cells.to_vec().into());
            return Some(encode(&Item::Part(Shown { bytes, cells, ..*shown })));
        }
        _ => return change_digest(bytes, column, |parts| shift_run(&mut parts.runs[0].0, rng)),
    }
    Some(encode(&item))
}

fn add(a: &[u8], b: &[u8]) -> Option<Vec<u8>> {
    let mut sum = Sum::default();
    sum.add(a).and_then(|()| sum.add(b)).ok().and_then(|()| sum.encode())
}

/// Changes `items`, with `other` as the reply to borrow from, and gives the kind of item that it
/// chose. `None` if the mutation does not apply to that.
pub fn mutate(
    mutation: Mutation,
    items: &mut Items,
    (other, forger): (&Items, &Forger),
    rng: &mut StdRng,
) -> Option<&'static str> {
    // The kind first, so that rare kinds are hit as often as common ones. The end is only advice.
    let has = |kind: &u8| KINDS[usize::from(*kind)] != "end" && items.iter().any(|item| item[0] == *kind);
    let kind = (0..KINDS.len() as u8).filter(has).choose(rng)?;
    let mut pick = |items: &Items| (0..items.len()).filter(|&index| items[index][0] == kind).choose(rng);
    let (a, b, borrowed) = (pick(items)?, pick(items)?, pick(other).map(|index| &other[index]));
    let width = cells_of(&items[a]).map_or(1, |cells| cells.len().max(1));
    let column = rng.random_range(0..width);
    match mutation {
        Drop => drop(items.remove(a)),
        Repeat => items.insert(b, items[a].clone()),
        Reorder => {
            let item = items.remove(a);
            items.insert(rng.random_range(0..=items.len()), item);
        }
        Flip | Garble => flip(&mut items[a], rng),
        Truncate => items.truncate(a),
        Reassign => {
            stream_of(&items[a])?;
            items[a][1] ^= 1;
        }
        SwapCells => {
            (items[a], items[b]) =
                (with_cells(&items[a], &cells_of(&items[b])?)?, with_cells(&items[b], &cells_of(&items[a])?)?);
        }
        SwapColumns => {
            let mut cells = cells_of(&items[a]).filter(|cells| !cells.is_empty())?;
            if rng.random() {
                cells.swap(column, (column + 1) % width)
            } else {
                cells[column].clear()
            }
            items[a] = with_cells(&items[a], &cells)?;
        }
        Shift => items[a] = shifted(&items[a], column, rng)?,
        Add => {
            let sums: Option<Vec<_>> =
                cells_of(&items[a])?.iter().zip(cells_of(&items[b])?).map(|(a, b)| add(a, &b)).collect();
            items[a] = with_cells(&items[a], &sums?)?;
            items.remove(b);
        }
        Splice => {
            let donor = Parts::of(cells_of(borrowed.filter(|_| rng.random()).unwrap_or(&items[b]))?.get(column)?)?;
            items[a] = change_digest(&items[a], column, |parts| parts.splice(donor, rng))?;
        }
        Replay if rng.random() => items[a] = borrowed?.clone(),
        Replay => items.insert(a, borrowed?.clone()),
        Graft => {
            let stream = Some(stream_of(&items[a])?);
            let is_its = |item: &&Vec<u8>| stream_of(item) == stream;
            let is_head = |item: &&Vec<u8>| KINDS.get(usize::from(item[0])) == Some(&"head");
            if KINDS[usize::from(kind)] == "head" {
                items[a] = other.iter().filter(is_its).find(is_head)?.clone();
            }
            items.retain(|item| !is_its(&item) || is_head(&item));
            let end = items.len().saturating_sub(1);
            items.splice(end..end, other.iter().filter(|item| is_its(item) && !is_head(item)).cloned());
        }
        Forge(depth) => forger.forge(items, a, depth, rng)?,
        Omit => forger.omit(items, a, rng)?,
        GoBack => *items = other.clone(),
        GiveUp => drop(items.splice(a.., [encode(&Item::OverBudget)])),
    }
    Some(KINDS[usize::from(kind)])
}

/// Likewise for rows that are not frames: tokens and the catalog.
pub fn mutate_rows(
    mutation: Mutation,
    rows: &mut Vec<Vec<Vec<u8>>>,
    other: &[Vec<Vec<u8>>],
    rng: &mut StdRng,
) -> Option<()> {
    let (a, b) = ((0..rows.len()).choose(rng)?, (0..rows.len()).choose(rng)?);
    match mutation {
        Drop => drop(rows.remove(a)),
        Repeat => rows.insert(b, rows[a].clone()),
        Reorder => rows.swap(a, b),
        Flip => flip(rows[a].choose_mut(rng)?, rng),
        Truncate => rows[a].choose_mut(rng).map(|cell| cell.truncate(rng.random_range(0..=cell.len())))?,
        SwapColumns => rows[a].shuffle(rng),
        Replay => rows[a] = other.choose(rng)?.clone(),
        _ => return None,
    }
    Some(())
}
