//! A stream's signed state: which records are live.

use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use crate::feed::Subscription;
use crate::ids::{ChainId, ColumnId, Hash, Scheme, StreamId, Window};
use crate::link::{Node, Run, read_seq};
use crate::tree::Branch;
use std::ops::{Range, RangeInclusive};

/// A live stretch of a chain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The position of its first record.
    pub first_seq: u64,
    /// The window of its first record.
    pub first_window: Window,
    /// Its last record.
    pub last: Node,
    /// The chain's generation and schema version.
    pub scheme: Scheme,
    /// Whether the chain belongs to the tail, whose records have chunks and nothing else.
    pub tail: bool,
    /// If not 0, its records have no chunks, and each holds the totals of this many windows.
    pub downsampled_width: u32,
    /// A branch that holds all its records, and may hold dead ones. In the tail it is the last
    /// record, whose proof has the hash of the one before.
    pub root: Branch,
}

impl Span {
    /// How many records it holds.
    pub fn records(&self) -> u64 {
        self.last.seq - self.first_seq + 1
    }

    /// The windows from its first record to its last.
    pub fn windows(&self) -> Range<Window> {
        self.first_window..self.last.window.plus(1)
    }

    /// Whether it might have records in `windows`.
    pub fn overlaps(&self, windows: &Range<Window>) -> bool {
        !windows.is_empty() && self.first_window < windows.end && windows.start <= self.last.window
    }

    /// Whether all of `run` lies within it.
    #[inline]
    pub fn holds(&self, run: &Run) -> bool {
        run.last.chain == self.last.chain && self.first_seq <= run.first.node.seq && run.last.seq <= self.last.seq
    }

    /// Whether it has a record at the position of `node`.
    pub fn has(&self, node: &Node) -> bool {
        node.chain == self.last.chain && (self.first_seq..=self.last.seq).contains(&node.seq)
    }

    /// Whether all records of `branch`, which is of its chain, are live.
    #[inline]
    pub fn covers(&self, branch: &Branch) -> bool {
        self.first_seq <= branch.first_seq && branch.last.seq <= self.last.seq
    }

    /// 0 for ordinary records, 1 for the tail, and else 1 more than the downsampled width.
    pub fn form(&self) -> u64 {
        if self.downsampled_width > 0 { u64::from(self.downsampled_width) + 1 } else { self.tail.into() }
    }

    fn order(&self) -> (ChainId, u64) {
        (self.last.chain, self.first_seq)
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (first_seq, first_window, last) = (read_seq(reader)?, Window::read(reader)?, Node::read(reader)?);
        let (scheme, form) =
            (Scheme { generation: reader.number()?, schema: reader.number()? }, reader.number::<u32>()?);
        let (tail, downsampled_width, root) =
            (form == 1, form.saturating_sub(1), Branch::in_tail(last, Hash::default()));
        let span = Self { first_seq, first_window, last, scheme, tail, downsampled_width, root };
        require(span.first_seq <= span.last.seq && span.first_window <= span.last.window, "span").map(|()| span)
    }
}

/// Records of one chain that a new head no longer holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dead {
    /// Their chain.
    pub chain: ChainId,
    /// Their positions.
    pub seqs: RangeInclusive<u64>,
    /// Windows that contain them all.
    pub windows: Range<Window>,
}

/// How far a stream of envelopes has got. Times are in microseconds since 1970.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sealed {
    /// Every bucket before this time is closed.
    pub until: i64,
    /// The closed buckets whose rows have changed since, in order.
    pub incomplete: Vec<Range<i64>>,
}

/// Bounds the keys that open what was deleted from a stream, in the copies that a store may have kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deleted {
    /// The latest of their generations.
    pub generation: u32,
    /// Their windows are before this one.
    pub before: Window,
}

impl Deleted {
    /// The bounds of both together.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self { generation: self.generation.max(other.generation), before: self.before.max(other.before) }
    }

    /// Whether the records of `span` need some of those keys.
    pub fn meets(self, span: &Span) -> bool {
        span.scheme.generation <= self.generation && span.first_window < self.before
    }
}

/// A stream's state.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Head {
    /// The stream.
    pub stream: StreamId,
    /// The hash of the signed batch of the head that this one replaces; zeros for the first. Streams that are
    /// written together share it, so it costs the log next to nothing.
    pub previous: Hash,
    /// How many heads each writer has signed, by the writer's number. The owner is writer 0.
    pub counters: Vec<(u32, u32)>,
    /// Ordered by chain and position. Spans that touch are joined.
    pub spans: Vec<Span>,
    /// When each writer that feeds the stream last said that this is all it has written, by the writer's number.
    pub times: Vec<(u32, i64)>,
    /// The bits that a point of each column is padded to, where that is more than at first.
    pub widths: Vec<(ColumnId, u8)>,
    /// Only for a pool: the sum of the versions of its streams' heads.
    pub pooled_versions: u64,
    /// Set once records have been deleted, until the directory keeps their keys from new grants.
    pub deleted: Option<Deleted>,
    /// The feeds that can have more of its rows, by writer.
    pub feeds: Vec<Subscription>,
    /// The windows in which this head has dropped rows of those feeds, which no record ever held.
    pub unfed: Option<Range<Window>>,
    /// Only for a stream of envelopes, once a bucket has closed.
    pub sealed: Option<Sealed>,
}

impl Head {
    /// The state of a stream that nobody has written to.
    pub fn empty(stream: StreamId) -> Self {
        let (previous, counters, spans, times, widths, pooled_versions, deleted, sealed) = Default::default();
        let (feeds, unfed) = Default::default();
        Self { stream, previous, counters, spans, times, widths, pooled_versions, deleted, feeds, unfed, sealed }
    }

    /// The number of heads up to and including this one.
    pub fn version(&self) -> u64 {
        self.counters.iter().map(|&(_, count)| u64::from(count)).sum()
    }

    /// How many heads `writer` has signed.
    pub fn counter(&self, writer: u32) -> u32 {
        self.counters.iter().find(|(id, _)| *id == writer).map_or(0, |&(_, count)| count)
    }

    /// Its subscription to the feed of `writer`.
    #[inline]
    pub fn feed(&self, writer: u32) -> Option<&Subscription> {
        self.feeds.iter().find(|feed| feed.writer == writer)
    }

    /// Whether the stream might have rows in `windows`.
    pub fn may_have(&self, windows: &Range<Window>) -> bool {
        !windows.is_empty() && (!self.feeds.is_empty() || self.spans.iter().any(|span| span.overlaps(windows)))
    }

    /// The index of the span that holds all of `run`.
    #[inline]
    pub fn span_of(&self, run: &Run) -> Option<usize> {
        let start = (run.last.chain, run.first.node.seq);
        let index = self.spans.partition_point(|span| span.order() <= start).checked_sub(1)?;
        self.spans[index].holds(run).then_some(index)
    }

    /// The downsampled width of the span that holds `run`; 0 if none does.
    #[inline]
    pub fn width_of(&self, run: &Run) -> u32 {
        self.span_of(run).map_or(0, |span| self.spans[span].downsampled_width)
    }

    /// The windows from the stream's first record to its last.
    pub fn windows(&self) -> Option<Range<Window>> {
        self.spans.iter().map(Span::windows).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }

    /// Orders the spans and joins those that touch.
    pub fn normalize(&mut self) {
        self.spans.sort_by_key(Span::order);
        self.spans.dedup_by(|next, kept| {
            let touches = (kept.last.chain, kept.last.seq + 1) == next.order();
            if touches {
                (kept.last, kept.root) = (next.last, next.root);
            }
            touches
        });
    }

    /// The records of this head that `next` does not hold.
    pub fn dead_in(&self, next: &Self) -> Vec<Dead> {
        let mut dead = Vec::new();
        for span in &self.spans {
            let chain = span.last.chain;
            let (mut seq, mut window) = (span.first_seq, span.first_window);
            for kept in next.spans.iter().filter(|kept| kept.last.chain == chain) {
                if kept.last.seq < seq || kept.first_seq > span.last.seq {
                    continue;
                }
                if seq < kept.first_seq {
                    dead.push(Dead {
                        chain,
                        seqs: seq..=kept.first_seq - 1,
                        windows: window..kept.first_window.plus(1),
                    });
                }
                (seq, window) = (kept.last.seq + 1, kept.last.window);
            }
            if seq <= span.last.seq {
                dead.push(Dead { chain, seqs: seq..=span.last.seq, windows: window..span.last.window.plus(1) });
            }
        }
        dead
    }

    /// The bytes that a batch signs.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Format::HEAD.begin();
        out.reserve(96 + 160 * self.spans.len());
        out.extend(self.stream.0);
        out.extend(self.previous);
        out.put_list(&self.counters, |out, &(writer, count)| {
            out.put_unsigned(writer.into());
            out.put_unsigned(count.into());
        });
        out.put_list(&self.spans, |out, span| {
            out.put_unsigned(span.first_seq);
            out.put_signed(span.first_window.0);
            span.last.write(out);
            out.put_unsigned(span.scheme.generation.into());
            out.put_unsigned(span.scheme.schema.into());
            out.put_unsigned(span.form());
        });
        for (at, span) in self.spans.iter().enumerate() {
            if span.tail {
                out.extend(span.root.hashes[0]);
            } else if at > 0 && self.spans[at - 1].root == span.root {
                out.push(0);
            } else {
                out.push(1);
                span.root.write(&mut out);
            }
        }
        out.put_list(&self.times, |out, &(writer, time)| {
            out.put_unsigned(writer.into());
            out.put_signed(time);
        });
        put_widths(&mut out, &self.widths);
        out.put_unsigned(self.pooled_versions);
        let present = [self.deleted.is_some(), !self.feeds.is_empty(), self.unfed.is_some()];
        out.push(present.into_iter().rfold(0, |bits, is_there| bits << 1 | u8::from(is_there)));
        if let Some(Deleted { generation, before }) = self.deleted {
            out.put_unsigned(generation.into());
            out.put_signed(before.0);
        }
        if !self.feeds.is_empty() {
            out.put_list(&self.feeds, |out, feed| feed.write(out));
        }
        if let Some(windows) = &self.unfed {
            [windows.start.0, windows.end.0 - 1].into_iter().for_each(|window| out.put_signed(window));
        }
        if let Some(sealed) = &self.sealed {
            out.put_signed(sealed.until);
            out.put_list(&sealed.incomplete, |out, times| {
                out.put_signed(times.start);
                out.put_signed(times.end);
            });
        }
        out
    }

    /// Reads what [`Self::encode`] gives. Spans that overlap or touch are refused, so a record
    /// lies in at most one, and a run of live records in exactly one.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Format::HEAD.whole(bytes, |reader| Self::read(reader, true))
    }

    fn read_roots(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let mut before = None;
        for span in &mut self.spans {
            if span.tail {
                (span.root.hashes[0], before) = (reader.array()?, None);
                continue;
            }
            let own = reader.flag()?.then(|| Branch::read(reader, span.last.chain)).transpose()?;
            let holds_it = |root: &Branch| {
                root.last.chain == span.last.chain && root.first_seq <= span.first_seq && span.last.seq <= root.last.seq
            };
            let root = own.or(before).filter(|root| holds_it(root) && own != before);
            span.root = root.ok_or(FormatError::Invalid("root"))?;
            before = root;
        }
        Ok(())
    }

    fn read_optional(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let present = reader.byte()?;
        if present & 1 != 0 {
            self.deleted = Some(Deleted { generation: reader.number()?, before: Window(reader.signed()?) });
        }
        if present & 2 != 0 {
            self.feeds = reader.list(Subscription::read)?;
            let is_sound = !self.feeds.is_empty() && self.feeds.is_sorted_by(|a, b| a.writer < b.writer);
            require(is_sound, "list of feeds")?;
        }
        if present & 4 != 0 {
            self.unfed = Some(Window::read(reader)?..Window::read(reader)?.plus(1));
        }
        require(present < 8, "flag")
    }

    pub(crate) fn read(reader: &mut Reader<'_>, has_roots: bool) -> Result<Self> {
        let mut head = Self::empty(StreamId(reader.array()?));
        head.previous = reader.array()?;
        head.counters = reader.list(|reader| Ok((reader.number()?, reader.number()?)))?;
        head.spans = reader.list(Span::read)?;
        if has_roots {
            head.read_roots(reader)?;
            head.times = reader.list(|reader| Ok((reader.number()?, reader.signed()?)))?;
            head.widths = read_widths(reader)?;
            head.pooled_versions = reader.unsigned()?;
            head.read_optional(reader)?;
        }
        if !reader.rest().is_empty() {
            let (until, incomplete) = (reader.signed()?, reader.list(|r| Ok(r.signed()?..r.signed()?))?);
            head.sealed = Some(Sealed { until, incomplete });
        }
        require(head.times.is_sorted_by(|a, b| a.0 < b.0), "order of times")?;
        require(head.counters.is_sorted_by(|a, b| a.0 < b.0), "order of counters")?;
        let apart = |a: &Span, b: &Span| (a.last.chain, a.last.seq + 1) < b.order();
        require(head.spans.is_sorted_by(apart), "order of spans").map(|()| head)
    }
}

pub(crate) fn put_widths(out: &mut Vec<u8>, widths: &[(ColumnId, u8)]) {
    out.put_list(widths, |out, (column, bits)| {
        out.put_unsigned(column.0.into());
        out.push(*bits);
    });
}

pub(crate) fn read_widths(reader: &mut Reader<'_>) -> Result<Vec<(ColumnId, u8)>> {
    let widths: Vec<_> = reader.list(|reader| Ok((ColumnId(reader.number()?), reader.byte()?)))?;
    require(widths.is_sorted_by(|a, b| a.0 < b.0), "order of widths").map(|()| widths)
}

/// A head as it is stored: with the proof that a signed batch holds it.
#[derive(Debug, Clone, Copy)]
pub struct SignedHead<'a> {
    /// The encoded [`Head`].
    pub head: &'a [u8],
    /// The head's path in the batch's Merkle tree.
    pub proof: &'a [u8],
    /// The signed batch.
    pub batch: &'a [u8],
}

impl<'a> SignedHead<'a> {
    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Format::SIGNED_HEAD.begin();
        [self.head, self.proof, self.batch].iter().for_each(|bytes| out.put_bytes(bytes));
        out
    }

    /// Splits the stored form.
    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        Format::SIGNED_HEAD
            .whole(bytes, |reader| Ok(Self { head: reader.bytes()?, proof: reader.bytes()?, batch: reader.bytes()? }))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::ids::Nonce;

    /// Record `seq` of the test chain lies in window `10 * seq`.
    pub fn node(seq: u64) -> Node {
        Node { chain: ChainId(1), seq, window: Window(10 * seq as i64), nonce: Nonce([0; 12]) }
    }

    pub fn span(first: u64, last: u64) -> Span {
        let scheme = Scheme { generation: 0, schema: 1 };
        Span {
            first_seq: first,
            first_window: node(first).window,
            last: node(last),
            scheme,
            tail: false,
            downsampled_width: 0,
            root: Branch { level: 9, first_seq: 1, first_window: node(1).window, last: node(99), hashes: [[1; 32]; 3] },
        }
    }

    fn head(spans: &[(u64, u64)]) -> Head {
        Head { spans: spans.iter().map(|&(a, b)| span(a, b)).collect(), ..Head::empty(StreamId([0; 16])) }
    }

    #[test]
    fn spans_are_joined_or_refused() {
        for spans in [[(1, 4), (5, 9)], [(1, 5), (5, 9)], [(7, 9), (1, 4)]] {
            assert!(Head::decode(&head(&spans).encode()).is_err());
        }
        let mut joined = head(&[(5, 9), (11, 12), (1, 4)]);
        joined.normalize();
        assert_eq!(Head::decode(&joined.encode()), Ok(head(&[(1, 9), (11, 12)])));
    }

    #[test]
    fn dead_records_are_the_difference() {
        let dead = |next: &[(u64, u64)]| -> Vec<_> {
            head(&[(1, 9), (20, 30)]).dead_in(&head(next)).into_iter().map(|dead| dead.seqs).collect()
        };
        assert_eq!(dead(&[(1, 9), (20, 35)]), []);
        assert_eq!(dead(&[(3, 4), (7, 9), (20, 22)]), [1..=2, 5..=6, 23..=30]);
        assert_eq!(dead(&[]), [1..=9, 20..=30]);
    }
}
