//! Real replies are changed on their way, so that nothing depends on the store's own checks.

use crate::scene::refusals;
use crate::twin::Twin;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use timecrypt_core::codec::{self, Reader};
use timecrypt_core::reply::Item;
use timecrypt_core::sum::Sum;

const ROUNDS: usize = 14;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mutation {
    Drop,
    Repeat,
    Reorder,
    Flip,
    Truncate,
    /// Gives an item to the other stream.
    Reassign,
    /// Exchanges the cells of two items.
    SwapCells,
    /// Adds one sum to another, as the store can.
    Add,
    /// Puts in an item of an earlier reply to another request, in the place of one of its kind.
    Replay,
}

fn items(frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut items = Vec::new();
    for frame in frames {
        let mut reader = Reader::versioned(frame).unwrap();
        while !reader.rest().is_empty() {
            items.push(encode(&Item::read(&mut reader).unwrap()));
        }
    }
    items
}

fn encode(item: &Item) -> Vec<u8> {
    let mut out = Vec::new();
    item.write(&mut out);
    out
}

fn decode(item: &[u8]) -> Item<'_> {
    Item::read(&mut Reader::new(item)).unwrap()
}

/// `item` with the cells of `other`, or with their sum.
fn with_cells(item: &[u8], other: &[u8], adds: bool) -> Vec<u8> {
    let add = |(a, b): (&&[u8], &&[u8])| {
        let mut sum = Sum::default();
        sum.add(a).and_then(|()| sum.add(b)).ok().and_then(|()| sum.encode()).unwrap_or_default()
    };
    match (decode(item), decode(other)) {
        (Item::Sums { stream, cells }, Item::Sums { cells: others, .. }) if adds => {
            let sums: Vec<_> = cells.iter().zip(&others).map(add).collect();
            encode(&Item::Sums { stream, cells: sums.iter().map(Vec::as_slice).collect() })
        }
        (Item::Sums { stream, .. }, Item::Sums { cells, .. }) => encode(&Item::Sums { stream, cells }),
        (Item::Chunks { stream, link, .. }, Item::Chunks { cells, .. }) => {
            encode(&Item::Chunks { stream, link, cells })
        }
        (Item::Extremes { stream, link, .. }, Item::Extremes { cells, .. }) => {
            encode(&Item::Extremes { stream, link, cells })
        }
        _ => other.to_vec(),
    }
}

fn mutate(mutation: Mutation, items: &mut Vec<Vec<u8>>, earlier: &[Vec<u8>], rng: &mut StdRng) {
    // The kind first, so that rare kinds are hit as often as common ones. The last item is advice.
    let mut kinds: Vec<u8> = items[..items.len() - 1].iter().map(|item| item[0]).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let kind = kinds[rng.random_range(0..kinds.len())];
    let mut pick = |items: &[Vec<u8>]| {
        let like: Vec<_> = (0..items.len()).filter(|&index| items[index][0] == kind).collect();
        like.get(rng.random_range(0..like.len().max(1))).copied()
    };
    let (a, b, old) = (pick(items).unwrap(), pick(items).unwrap(), pick(earlier));
    match mutation {
        Mutation::Drop => drop(items.remove(a)),
        Mutation::Repeat => items.insert(b, items[a].clone()),
        Mutation::Reorder => {
            let item = items.remove(a);
            items.insert(rng.random_range(0..=items.len()), item);
        }
        Mutation::Flip => {
            let at = rng.random_range(0..items[a].len());
            items[a][at] ^= 1 << rng.random_range(0..8);
        }
        Mutation::Truncate => items.truncate(a),
        Mutation::Reassign => items[a][1] ^= 1,
        Mutation::SwapCells => {
            (items[a], items[b]) = (with_cells(&items[a], &items[b], false), with_cells(&items[b], &items[a], false));
        }
        Mutation::Add => {
            items[a] = with_cells(&items[a], &items[b], true);
            items.remove(b);
        }
        Mutation::Replay => old.into_iter().for_each(|old| items[a] = earlier[old].clone()),
    }
}

#[test]
fn a_changed_reply_gives_the_right_answer_or_none() {
    use Mutation::*;
    let mut twin = Twin::eventful();
    let truth = twin.truth();
    let (proxy, table) = twin.behind_proxy();
    // With the share of reads that must be refused. A reader takes many orders, and an item can
    // meet itself.
    let mutations = [
        (Drop, 100),
        (Repeat, 100),
        (Truncate, 100),
        (Reassign, 90),
        (Flip, 85),
        (Add, 70),
        (Reorder, 25),
        (SwapCells, 10),
        (Replay, 25),
    ];
    for (seed, (mutation, percent)) in (0..).zip(mutations) {
        let (mut rng, mut earlier) = (StdRng::seed_from_u64(seed), Vec::new());
        proxy.rewrite_results(move |frames| {
            let mut changed = items(&frames);
            mutate(mutation, &mut changed, &earlier, &mut rng);
            earlier.extend(items(&frames));
            vec![[codec::versioned(), changed.concat()].concat()]
        });
        let refused: usize = (0..ROUNDS).map(|_| refusals(&format!("{mutation:?}"), twin.read(&table), &truth)).sum();
        println!("{mutation:?}: {refused} of {} refused", ROUNDS * truth.len());
        assert!(100 * refused >= percent * ROUNDS * truth.len(), "{mutation:?}: only {refused} were refused");
    }

    proxy
        .rewrite_results(|frames| items(&frames).into_iter().map(|item| [codec::versioned(), item].concat()).collect());
    assert_eq!(refusals("one item in each frame", twin.read(&table), &truth), 0);
}
