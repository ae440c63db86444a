//! An *image*: one state of a table as pages of equal size, and the *manifest* that lists them.
//!
//! Pages belong to *shelves*, each a series of entries in the order of their places. A column's
//! shelf has an entry wherever a sum may start: the running total of the span so far, and the link
//! of the next record. So a range of any length takes two look-ups. The shelf of points has an
//! entry for each record's chunks. An image with points starts with its *index*: the sealed extremes
//! of wide buckets and of each record, by which a search finds those that it needs.

use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use crate::digest::{self, GroupKey, MAX_PARTS, Wrap};
use crate::field::Element;
use crate::head::{Head, SignedHead, Span};
use crate::ids::{ChainId, ColumnId, Hash, Nonce, Window};
use crate::link::{Link, Node, Run, checked_seq};
use smallvec::SmallVec;
use std::collections::BTreeMap;

/// The most that stays within one page of PostgreSQL's, in whole cache lines.
pub const PAGE_BYTES: usize = 8064;
/// The most pages in an image.
pub(super) const MAX_PAGES: usize = 1 << 21;

/// What a manifest says of a page.
pub fn page_hash(page: &[u8]) -> Hash {
    blake3::derive_key("timecrypt 1 page", page)
}

/// What an image is known by: the hash of its manifest with the owner's signature.
pub fn root(manifest: &[u8]) -> Hash {
    blake3::derive_key("timecrypt 1 manifest", manifest)
}

/// What an image can answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scope {
    /// Its resolution, in windows.
    pub width: i64,
    /// The first window of some bucket of that width.
    pub origin: Window,
    /// Whether it has the chunks of all records, and not only those of the tails.
    pub has_points: bool,
}

impl Scope {
    /// The start of the bucket that holds `window`.
    pub fn floor(&self, window: Window) -> Window {
        window.floor(self.width, self.origin)
    }
}

/// Whether the records of `span` are buckets already. They have no chunks, and each has an entry.
pub fn is_coarse(head: &Head, span: &Span) -> bool {
    span.downsampled_width > 0 || head.sealed.is_some()
}

/// The start of a manifest. All the rest follows from it, and from the records that its heads name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct State {
    /// When it was packed, by the owner's clock, in microseconds since 1970.
    pub time: i64,
    /// The length of the directory.
    pub entries: u64,
    /// What the image can answer.
    pub scope: Scope,
    /// Every stream's signed head, in the order of their ids.
    pub heads: Vec<Vec<u8>>,
}

impl State {
    /// The first bytes of the manifest.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Format::MANIFEST.begin();
        out.put_signed(self.time);
        out.put_unsigned(self.entries);
        out.put_signed(self.scope.width);
        out.put_signed(self.scope.origin.0);
        out.push(self.scope.has_points.into());
        out.put_list(&self.heads, |out, head| out.put_bytes(head));
        out
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (time, entries) = (reader.signed()?, reader.unsigned()?);
        let scope = Scope { width: reader.signed()?, origin: Window::read(reader)?, has_points: reader.flag()? };
        require((1..Window::ALL.end.0).contains(&scope.width), "resolution")?;
        let head =
            |reader: &mut Reader<'_>| reader.bytes().and_then(|head| SignedHead::decode(head).map(|_| head.into()));
        Ok(Self { time, entries, scope, heads: reader.list(head)? })
    }

    /// Its heads, each with the number of its first span. Their signatures are not checked.
    pub fn streams(&self) -> Result<Vec<(Head, usize)>> {
        let mut spans = 0;
        let streams = self.heads.iter().map(|signed| {
            let head = Head::decode(SignedHead::decode(signed)?.head)?;
            let first = spans;
            spans += head.spans.len();
            Ok((head, first))
        });
        let streams: Vec<_> = streams.collect::<Result<_>>()?;
        require(streams.is_sorted_by(|(a, _), (b, _)| a.stream < b.stream), "order of heads").map(|()| streams)
    }
}

/// A series of entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    /// Records with their chunks.
    Points,
    /// The running totals of a column.
    Totals(ColumnId),
    /// The extremes of the largest nodes within each of the index's buckets.
    Summaries,
    /// The extremes of each record.
    Extremes,
}

impl Shelf {
    const INDEX: [Self; 2] = [Self::Summaries, Self::Extremes];

    fn number(self) -> u64 {
        match self {
            Self::Points => 0,
            Self::Totals(column) => u64::from(column.0) + 1,
            Self::Summaries => (1 << 16) + 1,
            Self::Extremes => (1 << 16) + 2,
        }
    }

    fn numbered(number: u64) -> Result<Self> {
        let totals = number.checked_sub(1).and_then(|id| id.try_into().ok()).map(|id| Self::Totals(ColumnId(id)));
        let other = [Self::Points].into_iter().chain(Self::INDEX).find(|shelf| shelf.number() == number);
        totals.or(other).ok_or(FormatError::Invalid("shelf"))
    }
}

/// Where an entry stands on its shelf.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The number of its span, among those of all heads.
    pub span: usize,
    /// The window of its record.
    pub window: Window,
    /// The position of its record.
    pub seq: u64,
}

impl Place {
    /// That of a record.
    pub fn of(span: usize, node: &Node) -> Self {
        Self { span, window: node.window, seq: node.seq }
    }

    /// Just before all records of a window.
    pub fn before(span: usize, window: Window) -> Self {
        Self { span, window, seq: 0 }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.put_unsigned(self.span as u64);
        out.put_signed(self.window.0);
        out.put_unsigned(self.seq);
    }

    #[inline]
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { span: reader.number()?, window: Window(reader.signed()?), seq: reader.unsigned()? })
    }
}

/// What a manifest says of a page, besides its shelf.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fence {
    /// Its number in the image.
    pub number: u32,
    /// The place of its last entry. The pages of an entry that fills several all have that entry's.
    pub last: Place,
    /// Its [`page_hash`].
    pub hash: Hash,
}

impl Fence {
    pub(super) fn write(&self, shelf: Shelf, out: &mut Vec<u8>) {
        out.put_unsigned(shelf.number());
        self.last.write(out);
        out.extend(self.hash);
    }
}

/// All that a reader fetches openly of an image.
#[derive(Debug, Clone)]
pub struct Manifest {
    /// What the image is of.
    pub state: State,
    /// The number of its pages.
    pub pages: usize,
    shelves: BTreeMap<Shelf, Vec<Fence>>,
}

impl Manifest {
    /// Reads what [`Packer::finish`](super::pack::Packer::finish) gives.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Format::MANIFEST.whole(bytes, |reader| {
            let (state, pages, mut shelves) = (State::read(reader)?, reader.count()?, BTreeMap::<_, Vec<Fence>>::new());
            require(pages <= MAX_PAGES, "number of pages")?;
            for number in 0..pages as u32 {
                let fences = shelves.entry(Shelf::numbered(reader.unsigned()?)?).or_default();
                let fence = Fence { number, last: Place::read(reader)?, hash: reader.array()? };
                require(fences.last().is_none_or(|before| before.last <= fence.last), "order of pages")?;
                fences.push(fence);
            }
            Ok(Self { state, pages, shelves })
        })
    }

    /// How many of its first pages hold its index.
    pub fn index_pages(&self) -> usize {
        let last = Shelf::INDEX.iter().filter_map(|shelf| self.shelves.get(shelf)?.last());
        last.map(|fence| fence.number as usize + 1).max().unwrap_or(0)
    }

    /// Each page's hash, in the order of their numbers.
    pub fn hashes(&self) -> Vec<Hash> {
        let mut hashes = vec![Hash::default(); self.pages];
        self.shelves.values().flatten().for_each(|fence| hashes[fence.number as usize] = fence.hash);
        hashes
    }

    /// The pages with a shelf's entries from `from` up to the first at or after `to`, which is no earlier.
    pub fn pages_of(&self, shelf: Shelf, from: Place, to: Place) -> Option<&[Fence]> {
        let fences = self.shelves.get(&shelf)?;
        let fences = &fences[fences.partition_point(|fence| fence.last < from)..];
        let last = fences.get(fences.partition_point(|fence| fence.last < to))?.last;
        Some(&fences[..fences.partition_point(|fence| fence.last <= last)])
    }
}

/// The next entry of a page, or of the pages of one entry, without their versions. `body` is that of
/// the entry before, and becomes this one's: every query scans every byte, so what they start with
/// in common is there once.
#[inline]
pub fn read_entry(reader: &mut Reader<'_>, body: &mut Vec<u8>) -> Result<Option<Place>> {
    if reader.rest().is_empty() || !reader.flag()? {
        return Ok(None);
    }
    let (place, shared) = (Place::read(reader)?, reader.number()?);
    require(shared <= body.len(), "entry")?;
    body.truncate(shared);
    body.extend_from_slice(reader.bytes()?);
    Ok(Some(place))
}

/// An entry on the shelf of a column.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Border {
    /// The number of lanes in each part.
    pub shape: SmallVec<[u8; 8]>,
    /// The sum of the lanes and tags of the span's records before it.
    pub total: SmallVec<[Element; 12]>,
    /// The link and the wraps of the record after it, unless the span ends here.
    pub next: Option<(Link, SmallVec<[Wrap; 2]>)>,
}

impl Border {
    /// Appends it, less what its place says. What neighbours have in common comes first.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.put_bytes(&self.shape);
        out.push(self.next.is_some().into());
        if let Some((link, wraps)) = &self.next {
            out.extend(link.node.chain.0.to_le_bytes());
            out.extend(link.node.nonce.0);
            link.write_after_node(out);
            out.extend(wraps.as_flattened());
        }
        self.total.iter().for_each(|element| out.extend(element.to_bytes()));
    }

    /// Reads all of an entry.
    pub fn decode(place: Place, bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        let shape = reader.bytes()?;
        require((1..=MAX_PARTS).contains(&shape.len()) && !shape.contains(&0), "list of parts")?;
        let mut next = None;
        if reader.flag()? {
            let (chain, nonce) = (ChainId(i64::from_le_bytes(reader.array()?)), Nonce(reader.array()?));
            let node = Node { chain, seq: checked_seq(place.seq)?, window: Window::checked(place.window.0)?, nonce };
            let link = Link::read_after(node, &mut reader)?;
            next = Some((link, shape.iter().map(|_| reader.array()).collect::<Result<_>>()?));
        }
        let count: usize = shape.iter().map(|&lanes| usize::from(lanes) + 1).sum();
        let total = reader.take(count * Element::BYTES)?.as_chunks().0;
        require(total.iter().all(|&bytes| Element::is_canonical(bytes)), "lane")?;
        let total = total.iter().map(|&bytes| Element::from_bytes(bytes)).collect();
        reader.finish().map(|()| Self { shape: shape.into(), total, next })
    }

    /// The digest of the records of `span` from here to `end`; `None` if there are none.
    pub fn digest_to(&self, end: &Self, key: &GroupKey, span: &Span) -> Option<Vec<u8>> {
        let (first, wraps) = self.next.as_ref().filter(|_| self.next != end.next)?;
        let run = Run { first: *first, last: end.next.as_ref().map_or(span.last, |(link, _)| link.previous) };
        let sum: SmallVec<[_; 12]> =
            end.total.iter().zip(&self.total).map(|(&after, &before)| after - before).collect();
        let mut out = digest::begin(1);
        digest::write_group(&mut out, key, &self.shape, &sum, [(&run, &wraps[..])].into_iter());
        Some(out)
    }
}
