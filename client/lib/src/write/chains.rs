//! One stream within a batch: which chain each record goes on, and what its head will say.

use std::sync::Arc;
use timecrypt_core::coverage::Coverage;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{ChainId, Nonce, Scheme, StreamId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_seal::crypto::keys::StreamKeys;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::Definition;
use timecrypt_seal::schema::stream::Stream;

pub struct Chains {
    /// For envelopes, the stream that they are of.
    pub stream: Arc<Stream>,
    /// The head that was locked.
    pub base: Option<Arc<VerifiedHead>>,
    pub head: Head,
    /// The last nodes of the chains that this writer may extend. Each ends a span of `head`.
    pub tips: Vec<Node>,
    pub is_changed: bool,
}

impl Chains {
    /// Of the journal's `tips`, only one at which the head's chain ends can be extended.
    pub fn new(id: StreamId, stream: Arc<Stream>, base: Option<Arc<VerifiedHead>>, mut tips: Vec<Node>) -> Self {
        let head = base.as_ref().map_or_else(|| Head::empty(id), |base| base.head.clone());
        tips.retain(|tip| {
            head.spans.iter().rfind(|span| span.last.chain == tip.chain).is_some_and(|span| span.last == *tip)
        });
        Self { stream, base, head, tips, is_changed: false }
    }

    /// The link of a new record in `window`. It goes on the chain that ends latest but not after
    /// it, which makes for the fewest chains, or else starts one.
    pub fn next_link(
        &mut self,
        window: Window,
        like: (Scheme, bool, u32),
        nonce: Nonce,
        definition: &Definition,
        keys: &StreamKeys,
    ) -> Result<Link> {
        self.is_changed = true;
        let fits = |span: &&mut Span| {
            (span.scheme, span.tail, span.downsampled_width) == like
                && span.last.window <= window
                && self.tips.contains(&span.last)
        };
        if let Some(span) = self.head.spans.iter_mut().filter(fits).max_by_key(|span| span.last.window) {
            let previous = span.last;
            span.last = Node { seq: previous.seq + 1, window, nonce, ..previous };
            self.tips.iter_mut().filter(|tip| **tip == previous).for_each(|tip| *tip = span.last);
            return Ok(keys.link(previous, span.last, definition.crosses_epoch(previous.window, window)));
        }
        let chain = loop {
            let chain = ChainId(i64::from_le_bytes(timecrypt_seal::crypto::random()?));
            if self.head.spans.iter().all(|span| span.last.chain != chain) {
                break chain;
            }
        };
        let node = Node { chain, seq: 1, window, nonce };
        self.head.spans.push(Span {
            first_seq: 1,
            first_window: window,
            last: node,
            scheme: like.0,
            tail: like.1,
            downsampled_width: like.2,
        });
        self.tips.push(node);
        Ok(keys.link(Node { seq: 0, ..node }, node, true))
    }

    /// Drops every span of the chains for which `is_dropped` holds.
    pub fn drop_chains(&mut self, is_dropped: impl Fn(ChainId) -> bool) {
        self.head.spans.retain(|span| !is_dropped(span.last.chain));
        self.tips.retain(|tip| !is_dropped(tip.chain));
        self.is_changed = true;
    }

    /// Drops what each span has in the range that `tiled` was verified for. Nothing must have been
    /// appended yet, and ranges that were dropped before must not overlap it.
    pub fn drop_range(&mut self, tiled: &[Coverage]) {
        for (coverage, run) in tiled.iter().filter_map(|coverage| Some((coverage, coverage.whole()?))) {
            let at = self.head.span_of(run).unwrap_or_else(|| unreachable!("a record is dropped once"));
            let span = self.head.spans[at];
            let before = (run.first.node.seq > span.first_seq).then_some(Span { last: run.first.previous, ..span });
            let successor = coverage.successor().filter(|_| run.last.seq < span.last.seq);
            let after = successor.map(|link| Span { first_seq: link.node.seq, first_window: link.node.window, ..span });
            self.head.spans.splice(at..=at, before.into_iter().chain(after));
            self.is_changed = true;
        }
        self.tips.retain(|tip| self.head.spans.iter().any(|span| span.last == *tip));
    }

    /// Makes `head` the successor of the locked one, signed by `writer`.
    pub fn advance_head(&mut self, writer: u32) {
        self.head.normalize();
        self.head.previous = self.base.as_ref().map(|base| base.batch).unwrap_or_default();
        match self.head.counters.binary_search_by_key(&writer, |&(id, _)| id) {
            Ok(at) => self.head.counters[at].1 += 1,
            Err(at) => self.head.counters.insert(at, (writer, 1)),
        }
    }
}
