//! Which batch made each record.
//!
//! A head names records by position, and a leaf by content. Any writer can sign another leaf for a
//! position later on, so only the batch whose head first held the position counts.

use super::changes::Unplaced;
use std::collections::{BTreeMap, HashSet};
use timecrypt_core::head::{Dead, Head, Span};
use timecrypt_core::ids::{ChainId, Hash, StreamId};
use timecrypt_core::link::Node;

/// The records that one batch added to one chain.
pub struct Birth {
    pub first_seq: u64,
    /// The batch's number among the events.
    pub event: u64,
    pub unplaced: Option<Box<Unplaced>>,
}

#[derive(Default)]
pub struct Lineage {
    /// By the position of their last record.
    births: BTreeMap<(StreamId, ChainId, u64), Birth>,
    /// Each row's leaf, with the event that signed it.
    pub leaves: HashSet<(Hash, u64)>,
}

impl Lineage {
    /// False if the chain has been that far before.
    #[must_use]
    pub fn add(&mut self, stream: StreamId, added: &Dead, event: u64, unplaced: Option<Box<Unplaced>>) -> bool {
        let (first_seq, at) = (*added.seqs.start(), |seq| (stream, added.chain, seq));
        let is_new = self.births.range(at(first_seq)..=at(u64::MAX)).next().is_none();
        if is_new {
            self.births.insert(at(*added.seqs.end()), Birth { first_seq, event, unplaced });
        }
        is_new
    }

    /// Where `node` came from, if that batch signed `leaf`.
    pub fn birth(&self, stream: StreamId, node: &Node, leaf: Hash) -> Option<&Birth> {
        let (_, birth) = self.births.range((stream, node.chain, node.seq)..=(stream, node.chain, u64::MAX)).next()?;
        (birth.first_seq <= node.seq && self.leaves.contains(&(leaf, birth.event))).then_some(birth)
    }
}

/// The spans of `old` of whose records `new` keeps some, and says something else about them.
pub fn restated<'a>(old: &'a Head, new: &'a Head) -> impl Iterator<Item = &'a Span> {
    let contradicts = |a: &Span, b: &Span| {
        (a.last.chain == b.last.chain && a.first_seq <= b.last.seq && b.first_seq <= a.last.seq)
            && ((a.scheme, a.tail, a.fold) != (b.scheme, b.tail, b.fold)
                || (a.first_seq == b.first_seq && a.first_window != b.first_window)
                || (a.last.seq == b.last.seq && a.last != b.last))
    };
    old.spans.iter().filter(move |a| new.spans.iter().any(|b| contradicts(a, b)))
}
