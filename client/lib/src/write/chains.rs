//! One stream within a batch: which chain each record goes on, and what its head will say.

use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::head::{Dead, Deleted, Head, Span};
use timecrypt_core::ids::{ChainId, ColumnId, Nonce, Scheme, StreamId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_core::tree::Branch;
use timecrypt_seal::crypto::keys::StreamKeys;
use timecrypt_seal::data::time::{Ranges, Timestamp, hull};
use timecrypt_seal::directory::ledger::{Ledger, OWNER};
use timecrypt_seal::directory::log::{VerifiedHead, Vouched};
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::Definition;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::walk::Extent;

/// Whether a signature of `writer` says that the head has all that is its to write. That takes one who
/// feeds the stream: the store can show anyone else an old head, and would have it signed as new.
pub fn vouches_for(ledger: &Ledger, writer: u32, head: &Head) -> bool {
    (writer != OWNER && head.times.iter().any(|(id, _)| *id == writer)) || ledger.sealer(head.stream) == writer
}

pub struct Chains {
    /// For envelopes, a stream that they are of.
    pub stream: Arc<Stream>,
    /// The head that was locked.
    pub base: Option<Arc<VerifiedHead>>,
    pub head: Head,
    /// The last nodes of the chains that this writer may extend. Each ends a span of `head`.
    pub tips: Vec<Node>,
    /// The chains whose trees this batch has completed. The store does not have those yet, so they take no more.
    finished: Vec<ChainId>,
    pub is_changed: bool,
    pub has_new_chunks: bool,
    /// Whether the batch adds rows that the stream did not have.
    pub has_new_rows: bool,
    /// The windows that a new stream gets rows in. Its pools are known only once it is listed.
    pub written_before_listing: Ranges,
    /// The windows whose rows in feeds the batch drops.
    unfed: Vec<Range<Window>>,
    /// Whether the batch has yet to absorb the stream's feeds, and what their slabs vouch for once it has.
    pub must_absorb: bool,
    pub vouched: Vouched,
}

impl Chains {
    /// Of the journal's `tips`, only one at which the head's chain ends can be extended.
    pub fn new(id: StreamId, stream: Arc<Stream>, base: Option<Arc<VerifiedHead>>, mut tips: Vec<Node>) -> Self {
        let head = base.as_ref().map_or_else(|| Head::empty(id), |base| Head { unfed: None, ..base.head.clone() });
        tips.retain(|tip| {
            head.spans.iter().rfind(|span| span.last.chain == tip.chain).is_some_and(|span| span.last == *tip)
        });
        let (finished, is_changed, has_new_chunks, has_new_rows, written_before_listing) = Default::default();
        let (unfed, must_absorb, vouched) = Default::default();
        Self {
            stream,
            base,
            head,
            tips,
            finished,
            is_changed,
            has_new_chunks,
            has_new_rows,
            written_before_listing,
            unfed,
            must_absorb,
            vouched,
        }
    }

    /// Drops the rows that feeds have in `windows`. `generation` is the stream's present one.
    pub fn drop_fed(&mut self, windows: Range<Window>, generation: u32) {
        self.head.deleted =
            self.head.deleted.into_iter().chain([Deleted { generation, before: windows.end }]).reduce(Deleted::and);
        self.head.unfed = self.head.unfed.take().into_iter().chain([windows.clone()]).reduce(hull);
        self.unfed.push(windows);
        (self.must_absorb, self.is_changed) = (true, true);
    }

    pub fn has_unfed(&self, window: Window) -> bool {
        self.unfed.iter().any(|windows| windows.contains(&window))
    }

    /// The spans that end as they did in the store, and that can take more records.
    pub fn extensible(&self) -> impl Iterator<Item = &Span> {
        let is_open = |span: &&Span| span.root.last == span.last && !self.finished.contains(&span.last.chain);
        self.head.spans.iter().filter(is_open).filter(|span| self.tips.contains(&span.last))
    }

    /// The records of the locked head that `head` lacks, each with whether they are of the tail. The upgrade
    /// has deleted all that it does not store again.
    pub fn dead(&self) -> Vec<(Dead, bool)> {
        let Some(base) = self.base.as_ref().filter(|base| !base.is_first_format) else { return Vec::new() };
        let is_tail = |chain: ChainId| base.head.spans.iter().any(|span| span.last.chain == chain && span.tail);
        base.head
            .dead_in(&self.head)
            .into_iter()
            .map(|dead| (is_tail(dead.chain), dead))
            .map(|(tail, dead)| (dead, tail))
            .collect()
    }

    /// Gives the spans that have one root another.
    pub fn move_root(&mut self, old: &Branch, new: Branch) {
        for span in self.head.spans.iter_mut().filter(|span| span.root == *old) {
            span.root = new;
            self.finished.extend((!span.tail).then_some(new.last.chain));
        }
    }

    /// The link of a new record in `window`. It goes on the chain that ends latest but not after
    /// it, which makes for the fewest chains, or else starts one. Also gives its span as it was before.
    pub fn next_link(
        &mut self,
        window: Window,
        like: (Scheme, bool, u32),
        nonce: Nonce,
        definition: &Definition,
        keys: &StreamKeys,
    ) -> Result<(Link, Span)> {
        self.is_changed = true;
        let fits = |span: &&mut Span| {
            (span.scheme, span.tail, span.downsampled_width) == like
                && span.last.window <= window
                && self.tips.contains(&span.last)
                && !self.finished.contains(&span.last.chain)
        };
        if let Some(span) = self.head.spans.iter_mut().filter(fits).max_by_key(|span| span.last.window) {
            let (before, previous) = (*span, span.last);
            span.last = Node { seq: previous.seq + 1, window, nonce, ..previous };
            self.tips.iter_mut().filter(|tip| **tip == previous).for_each(|tip| *tip = span.last);
            return Ok((keys.link(previous, span.last, definition.crosses_epoch(previous.window, window)), before));
        }
        let chain = loop {
            let chain = ChainId(i64::from_le_bytes(timecrypt_seal::crypto::random()?));
            if chain != ChainId::FED && self.head.spans.iter().all(|span| span.last.chain != chain) {
                break chain;
            }
        };
        let node = Node { chain, seq: 1, window, nonce };
        let ((scheme, tail, downsampled_width), root) = (like, Branch::record(node, Default::default()));
        let span = Span { first_seq: 1, first_window: window, last: node, scheme, tail, downsampled_width, root };
        self.head.spans.push(span);
        self.tips.push(node);
        Ok((keys.link(Node { seq: 0, ..node }, node, true), span))
    }

    /// Drops every span of the chains for which `is_dropped` holds.
    pub fn drop_chains(&mut self, is_dropped: impl Fn(ChainId) -> bool) {
        self.head.spans.retain(|span| !is_dropped(span.last.chain));
        self.tips.retain(|tip| !is_dropped(tip.chain));
        self.is_changed = true;
    }

    /// Drops the records of `extents`, which are of the locked head. Nothing must have been appended yet.
    /// `generation` is the stream's present one.
    pub fn drop_extents(&mut self, extents: &[Extent], generation: u32) {
        let deleted =
            extents.iter().filter_map(Extent::windows).map(|windows| Deleted { generation, before: windows.end });
        self.head.deleted = deleted.chain(self.head.deleted).reduce(Deleted::and);
        for (extent, (chain, first, last)) in extents.iter().filter_map(|extent| Some((extent, extent.positions()?))) {
            let cut = |span: Span| {
                if span.last.chain != chain || span.last.seq < first || last < span.first_seq {
                    return [Some(span), None];
                }
                let before = extent.before.filter(|_| span.first_seq < first);
                let after = extent.after.filter(|_| last < span.last.seq);
                [
                    before.map(|end| Span { last: end.last, root: if span.tail { end } else { span.root }, ..span }),
                    after.map(|start| Span { first_seq: start.first_seq, first_window: start.first_window, ..span }),
                ]
            };
            self.head.spans = std::mem::take(&mut self.head.spans).into_iter().flat_map(cut).flatten().collect();
            self.is_changed = true;
        }
        self.tips.retain(|tip| self.head.spans.iter().any(|span| span.last == *tip));
    }

    /// Makes `head` the successor of the locked one, signed by `writer` at `now`.
    pub fn advance_head(&mut self, ledger: &Ledger, (writer, now): (u32, Timestamp), widths: &[(ColumnId, u8)]) {
        let Self { base, head, .. } = self;
        head.normalize();
        head.previous = base.as_ref().map(|base| base.batch).unwrap_or_default();
        match head.counters.binary_search_by_key(&writer, |&(id, _)| id) {
            Ok(at) => head.counters[at].1 += 1,
            Err(at) => head.counters.insert(at, (writer, 1)),
        }
        // A time from the future would otherwise come true with each new signature.
        let signed_at = base.as_ref().map_or(now, |base| base.signed_at);
        head.times.iter_mut().for_each(|(_, time)| *time = signed_at.0.min(*time));
        for (of, time) in &mut head.times {
            let fed = self.vouched.iter().filter(|last| last.track.writer == *of);
            *time = fed.fold(*time, |time, last| time.max(last.time.0.min(now.0)));
        }
        if self.has_new_rows || base.is_none() || vouches_for(ledger, writer, head) {
            head.times.retain(|(id, _)| *id != writer);
            head.times.push((writer, now.0));
            head.times.sort_unstable();
        }
        if self.has_new_chunks {
            head.widths = widths.to_vec();
        }
    }
}
