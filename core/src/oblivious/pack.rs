//! Packs a table's records into an image.

use super::image::{Border, Fence, MAX_PAGES, PAGE_BYTES, Place, Scope, Shelf, State, is_coarse, page_hash};
use crate::codec::{Format, FormatError, Writer};
use crate::digest::{self, Group};
use crate::field::Element;
use crate::head::{Head, Span};
use crate::ids::{ColumnId, StreamId};
use crate::link::{Link, Node};
use crate::record::write_cells;
use crate::tree::Branch;
use std::collections::BTreeMap;

/// What a page holds after its version.
const PAYLOAD: usize = PAGE_BYTES - 1;

/// A client takes no larger value from a store.
const MAX_MANIFEST_BYTES: usize = 120 << 20;

/// Why a table cannot be packed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PackError {
    /// A value does not decode.
    #[error("A value is malformed: {0}.")]
    Malformed(#[from] FormatError),
    /// The records are not exactly those of the heads.
    #[error("Records that a head calls live are missing, or are there twice.")]
    Incomplete,
    /// No reader could use its image.
    #[error("It would have more than {MAX_PAGES} pages, or a manifest of more than {MAX_MANIFEST_BYTES} bytes.")]
    TooLarge,
}

type Result<T> = std::result::Result<T, PackError>;

fn complete(condition: bool) -> Result<()> {
    condition.then_some(()).ok_or(PackError::Incomplete)
}

/// The pages so far.
#[derive(Default)]
struct Pages {
    count: usize,
    fences: Vec<u8>,
    untaken: Vec<Vec<u8>>,
}

/// A shelf that is being filled.
struct Filling {
    shelf: Shelf,
    /// The entries that are in no page yet, and the place of the last.
    entries: Vec<u8>,
    last: Option<Place>,
    /// The span of the last record, with its number, and that record.
    at: Option<(usize, Span, Node)>,
    border: Border,
    spans: usize,
    /// That of the next entry, and of the last.
    body: Vec<u8>,
    last_body: Vec<u8>,
}

impl Filling {
    fn new(shelf: Shelf) -> Self {
        let (entries, last, at, border, spans, body, last_body) = Default::default();
        Self { shelf, entries, last, at, border, spans, body, last_body }
    }

    /// Makes pages of the first `length` bytes of the entries.
    fn flush(&mut self, length: usize, pages: &mut Pages) -> Result<()> {
        let Some(last) = self.last else { return Ok(()) };
        for payload in self.entries[..length].chunks(PAYLOAD) {
            (pages.count < MAX_PAGES).then_some(()).ok_or(PackError::TooLarge)?;
            let mut page = vec![0; PAGE_BYTES];
            page[0] = Format::PAGE.version();
            page[1..][..payload.len()].copy_from_slice(payload);
            Fence { number: pages.count as u32, last, hash: page_hash(&page) }.write(self.shelf, &mut pages.fences);
            pages.count += 1;
            pages.untaken.push(page);
        }
        self.entries.drain(..length);
        Ok(())
    }

    fn write_entry(&mut self, place: Place, shared: usize) {
        self.entries.push(1);
        place.write(&mut self.entries);
        self.entries.put_unsigned(shared as u64);
        self.entries.put_bytes(&self.body[shared..]);
    }

    /// Appends `body` as an entry. One that does not fit its page starts the next, where it stands alone.
    fn put(&mut self, place: Place, pages: &mut Pages) -> Result<()> {
        let before = self.entries.len();
        self.write_entry(place, self.body.iter().zip(&self.last_body).take_while(|(a, b)| a == b).count());
        if self.entries.len() > PAYLOAD {
            self.entries.truncate(before);
            self.flush(before, pages)?;
            self.write_entry(place, 0);
        }
        std::mem::swap(&mut self.body, &mut self.last_body);
        self.body.clear();
        self.last = Some(place);
        Ok(())
    }

    fn end_span(&mut self, pages: &mut Pages) -> Result<()> {
        let Some((number, span, node)) = self.at.take() else { return Ok(()) };
        complete(node == span.last)?;
        self.spans += 1;
        if self.shelf == Shelf::Points {
            return Ok(());
        }
        Border { next: None, ..std::mem::take(&mut self.border) }.write(&mut self.body);
        self.put(Place::before(number, node.window.plus(1)), pages)
    }

    /// Moves on to the next record, and says whether it starts its span.
    fn advance(&mut self, number: usize, span: &Span, link: &Link, pages: &mut Pages) -> Result<bool> {
        let starts = self.at.is_none_or(|(before, ..)| before < number);
        if starts {
            self.end_span(pages)?;
            complete(link.node.seq == span.first_seq)?;
        } else {
            complete(self.at.is_some_and(|(before, _, node)| (before, node) == (number, link.previous)))?;
        }
        self.at = Some((number, *span, link.node));
        Ok(starts)
    }
}

/// Takes the rows of digests and of chunks, each by stream, chain and position. Those that no head
/// holds are passed over.
pub struct Packer {
    start: Vec<u8>,
    scope: Scope,
    streams: Vec<(Head, usize)>,
    shelves: BTreeMap<Shelf, Filling>,
    pages: Pages,
}

impl Packer {
    /// Starts an image of `state`.
    pub fn new(state: &State) -> Result<Self> {
        let (shelves, pages) = Default::default();
        Ok(Self { start: state.encode(), scope: state.scope, streams: state.streams()?, shelves, pages })
    }

    fn has_points(&self, head: &Head, span: &Span) -> bool {
        span.tail || (self.scope.has_points && !is_coarse(head, span))
    }

    /// The spans whose chunks it takes.
    pub fn spans_with_points(&self) -> impl Iterator<Item = (StreamId, &Span)> {
        let spans = self.streams.iter().flat_map(|(head, _)| head.spans.iter().map(move |span| (head, span)));
        spans.filter(|(head, span)| self.has_points(head, span)).map(|(head, span)| (head.stream, span))
    }

    fn span_of(&self, stream: StreamId, link: Link) -> Option<(usize, &Head, Span)> {
        let (head, first) = &self.streams[self.streams.binary_search_by_key(&stream, |(head, _)| head.stream).ok()?];
        head.span_of(&link.into()).map(|index| (first + index, head, head.spans[index]))
    }

    /// Takes one column of a record's digests.
    pub fn digest(&mut self, stream: StreamId, column: ColumnId, encoded: &[u8]) -> Result<()> {
        let group: Group<'_> = digest::groups(encoded)?[0];
        let (link, shelf) = (group.first_run().first, Shelf::Totals(column));
        let Some((number, head, span)) = self.span_of(stream, link).filter(|(.., span)| !span.tail) else {
            return Ok(());
        };
        let starts_bucket = is_coarse(head, &span) || link.previous.window < self.scope.floor(link.node.window);
        let filling = self.shelves.entry(shelf).or_insert_with(|| Filling::new(shelf));
        let starts_span = filling.advance(number, &span, &link, &mut self.pages)?;
        if starts_span {
            let total = group.elements().map(|_| Element::default()).collect();
            filling.border = Border { shape: group.shape.into(), total, next: None };
        }
        crate::codec::require(filling.border.shape[..] == *group.shape, "list of parts for its schema version")?;
        if starts_span || starts_bucket || link.starts_run {
            filling.border.next = group.runs().next().map(|(_, wraps)| (link, wraps.into()));
            filling.border.write(&mut filling.body);
            filling.put(Place::of(number, &link.node), &mut self.pages)?;
        }
        filling.border.total.iter_mut().zip(group.elements()).for_each(|(total, element)| *total += element);
        Ok(())
    }

    /// Takes the sealed extremes of a record or a node for a shelf of the index, by column id. Those of a span come in
    /// order, and all before anything else.
    pub fn extremes(
        &mut self,
        shelf: Shelf,
        (stream, branch): (StreamId, &Branch),
        context: &[u8],
        cells: &[&[u8]],
    ) -> Result<()> {
        let found = self.streams.binary_search_by_key(&stream, |(head, _)| head.stream).ok().and_then(|at| {
            let ((head, first), last) = (&self.streams[at], &branch.last);
            let holds =
                |span: &Span| span.last.chain == last.chain && (span.first_seq..=span.last.seq).contains(&last.seq);
            Some(first + head.spans.iter().position(holds)?)
        });
        let place = Place::of(found.ok_or(PackError::Incomplete)?, &branch.last);
        let filling = self.shelves.entry(shelf).or_insert_with(|| Filling::new(shelf));
        complete(filling.last < Some(place))?;
        filling.body.push(branch.level);
        filling.body.put_signed(branch.last.window.0 - branch.first_window.0);
        filling.body.put_bytes(context);
        write_cells(&mut filling.body, cells);
        filling.put(place, &mut self.pages)
    }

    /// Gives the index its last pages, so that they come before all others.
    pub fn end_index(&mut self) -> Result<()> {
        self.shelves.values_mut().try_for_each(|filling| filling.flush(filling.entries.len(), &mut self.pages))
    }

    /// Takes a record's chunks, by column id.
    pub fn chunks(&mut self, stream: StreamId, link: Link, cells: &[&[u8]]) -> Result<()> {
        let found = self.span_of(stream, link).filter(|(_, head, span)| self.has_points(head, span));
        let Some((number, _, span)) = found else { return Ok(()) };
        let filling = self.shelves.entry(Shelf::Points).or_insert_with(|| Filling::new(Shelf::Points));
        filling.advance(number, &span, &link, &mut self.pages)?;
        link.write(&mut filling.body);
        // One store may know of later columns than the other.
        write_cells(
            &mut filling.body,
            &cells[..cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |at| at + 1)],
        );
        filling.put(Place::of(number, &link.node), &mut self.pages)
    }

    /// The next pages in the order of their numbers, once there are `least`.
    pub fn take_pages(&mut self, least: usize) -> Option<Vec<Vec<u8>>> {
        (self.pages.untaken.len() >= least).then(|| std::mem::take(&mut self.pages.untaken))
    }

    /// Gives the last pages and the manifest.
    pub fn finish(mut self) -> Result<(Vec<Vec<u8>>, Vec<u8>)> {
        for filling in self.shelves.values_mut() {
            filling.end_span(&mut self.pages)?;
            filling.flush(filling.entries.len(), &mut self.pages)?;
        }
        let packed = |shelf| self.shelves.get(&shelf).map_or(0, |filling| filling.spans);
        let summed = self.streams.iter().flat_map(|(head, _)| &head.spans).filter(|span| !span.tail).count();
        complete(packed(Shelf::Totals(ColumnId::TIME)) == summed)?;
        complete(packed(Shelf::Points) == self.spans_with_points().count())?;
        self.start.put_unsigned(self.pages.count as u64);
        self.start.extend(self.pages.fences);
        (self.start.len() <= MAX_MANIFEST_BYTES).then_some((self.pages.untaken, self.start)).ok_or(PackError::TooLarge)
    }
}
