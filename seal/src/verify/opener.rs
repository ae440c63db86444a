//! Decrypts what is known to be genuine of one stream.

use super::ReadCounts;
use super::walk::{Extent, Genuine};
use crate::data::moments::Moments;
use crate::data::points::{Points, Series};
use crate::data::tally::Extremes;
use crate::data::time::WindowLength;
use crate::directory::log::VerifiedHead;
use crate::directory::{Ciphers, Directory};
use crate::error::{Error, Result, verify};
use crate::record::chunk;
use crate::record::cipher::Scratch;
use crate::record::proof::link_in;
use crate::schema::Attribute;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::digest::{self, GroupKey};
use timecrypt_core::head::Span;
use timecrypt_core::ids::Window;
use timecrypt_core::link::Node;
use timecrypt_core::request::Request;
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::Part;

/// A request, with what the reader knows of its columns.
#[derive(Clone)]
pub struct Wanted {
    pub request: Request,
    digests: Vec<Attribute>,
    extremes: Vec<Attribute>,
    pub chunks: Vec<Attribute>,
    /// Whether to open sums of squares.
    pub with_squares: bool,
    /// Whether only each window's latest rows matter, so that the others of a feed can stay sealed.
    pub only_latest: bool,
    /// Whether to pass ciphertext on as [`Event::Sealed`], which takes no key.
    pub stays_sealed: bool,
    /// For the upgrade: whether a table and heads of format 1 will do. Such a head leads to no record.
    pub takes_first_format: bool,
}

impl Wanted {
    /// Each list is in the order of its ids. Chunks begin with the time.
    pub fn new(request: Request, digests: &[Attribute], extremes: &[Attribute], chunks: &[Attribute]) -> Self {
        let ids = |attributes: &[Attribute]| attributes.iter().map(|attribute| attribute.id).collect();
        let request = Request { digests: ids(digests), extremes: ids(extremes), chunks: ids(chunks), ..request };
        let [digests, extremes, chunks] = [digests, extremes, chunks].map(<[Attribute]>::to_vec);
        Self { digests, extremes, chunks, stays_sealed: false, ..Self::sealed(request) }
    }

    /// For the columns that `request` has, as ciphertext.
    pub fn sealed(request: Request) -> Self {
        let (digests, extremes, chunks, with_squares, only_latest, takes_first_format) = Default::default();
        Self { request, digests, extremes, chunks, with_squares, only_latest, stays_sealed: true, takes_first_format }
    }
}

/// A record whose chunks have been authenticated and decrypted. Clones share them.
#[derive(Clone)]
pub struct Record {
    pub node: Node,
    content: Content,
}

#[derive(Clone)]
enum Content {
    /// Not yet decompressed. One is empty for a column that the record's schema version lacks.
    Chunks(Arc<[Vec<u8>]>),
    Points(Arc<Points>),
}

impl Record {
    /// Fails unless `points` are in time order, and in the window of `node`.
    pub fn of_points(node: Node, points: Points, window: WindowLength) -> Result<Self> {
        let bounds = window.times(&(node.window..node.window.plus(1)));
        let is_in_order = points.times().is_sorted() && points.columns[0].nulls.is_empty();
        verify(is_in_order && points.rows_in(&bounds).len() == points.len(), "A record has times outside its window.")?;
        Ok(Self { node, content: Content::Points(Arc::new(points)) })
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match &self.content {
                Content::Chunks(chunks) => chunks.iter().map(|chunk| size_of::<Vec<u8>>() + chunk.len()).sum(),
                Content::Points(points) => points.bytes(0..points.len()) + size_of_val(&points.columns[..]),
            }
    }

    pub fn is_compressed(&self) -> bool {
        matches!(self.content, Content::Chunks(_))
    }

    /// Whether the values of the chunk at `index` pass `test`. One that the record's schema version lacks does not.
    pub fn test(&self, index: usize, columns: &[Attribute], test: impl FnOnce(&Series) -> bool) -> Result<bool> {
        Ok(match &self.content {
            Content::Chunks(chunks) if chunks[index].is_empty() => false,
            Content::Chunks(chunks) => test(&chunk::decode(columns[index].column.kind, &chunks[index])?),
            Content::Points(points) => test(&points.columns[index]),
        })
    }

    /// The same, decompressed. `columns` are the chunks that were asked for, or the first of them.
    pub fn decompressed(&self, columns: &[Attribute], window: WindowLength) -> Result<Self> {
        let Content::Chunks(chunks) = &self.content else { return Ok(self.clone()) };
        let mut points = Points { columns: Vec::with_capacity(columns.len()) };
        for (attribute, plain) in columns.iter().zip(&chunks[..]) {
            let (kind, rows) = (attribute.column.kind, points.columns.first().map(Series::len));
            let series =
                if plain.is_empty() { Series::of_nulls(kind, rows.unwrap_or(0)) } else { chunk::decode(kind, plain)? };
            verify(rows.is_none_or(|rows| rows == series.len()), "The chunks of a record differ in length.")?;
            points.columns.push(series);
        }
        Self::of_points(self.node, points, window)
    }

    /// Those of [`Self::decompressed`], which others may share.
    pub fn shared_points(self, columns: &[Attribute], window: WindowLength) -> Result<Arc<Points>> {
        match self.content {
            Content::Points(points) => Ok(points),
            Content::Chunks(_) => self.decompressed(columns, window)?.shared_points(columns, window),
        }
    }

    /// Likewise, to change.
    pub fn points(self, columns: &[Attribute], window: WindowLength) -> Result<Points> {
        self.shared_points(columns, window).map(Arc::unwrap_or_clone)
    }
}

/// Something that has been verified. `column` is an index into the list that was asked for.
#[derive(Clone)]
pub enum Event<'a> {
    /// Of some records in the cell that holds `window`.
    Moments {
        window: Window,
        column: usize,
        moments: Moments,
    },
    /// Likewise.
    Extremes {
        window: Window,
        column: usize,
        extremes: Option<Extremes>,
    },
    Record(Record),
    /// In place of the others, for [`Wanted::sealed`].
    Sealed(&'a Genuine<'a>),
    /// The stream is complete. This is what each of its spans has in the range.
    Complete(&'a [Extent]),
}

type Sink<'s> = &'s mut dyn FnMut(Event<'_>) -> Result<()>;

pub struct Opener<'a> {
    wanted: &'a Wanted,
    verified: Arc<VerifiedHead>,
    ciphers: Ciphers,
    /// A cell, and for each column the digests that wait to be opened together. Adding costs less than opening.
    waiting: Option<(Range<Window>, Vec<Sum>)>,
}

fn has(span: &Span, attribute: &Attribute) -> bool {
    attribute.since <= span.scheme.schema
}

impl<'a> Opener<'a> {
    pub fn new(wanted: &'a Wanted, directory: Arc<Directory>, verified: Arc<VerifiedHead>) -> Self {
        Self { wanted, ciphers: Ciphers::new(directory, verified.head.stream), verified, waiting: None }
    }

    #[inline]
    pub fn open(
        &mut self,
        row: &Genuine<'_>,
        scratch: &mut Scratch,
        counts: &mut ReadCounts,
        sink: Sink<'_>,
    ) -> Result<()> {
        match row.part {
            _ if self.wanted.stays_sealed => sink(Event::Sealed(row)),
            Part::Below if row.branch.level > 0 => Ok(()),
            Part::Below => {
                counts.chunks += row.cells.len() as u64;
                sink(Event::Record(self.record(row, scratch)?))
            }
            Part::Digests => self.digests(row, counts, sink),
            Part::Extremes => {
                *if row.branch.level > 0 { &mut counts.summaries } else { &mut counts.extremes } += 1;
                self.extremes(row, scratch, sink)
            }
        }
    }

    /// The cell that holds all of a branch.
    #[inline]
    fn cell(&self, row: &Genuine<'_>) -> Result<Range<Window>> {
        let reach = row.branch.reach(row.span.downsampled_width);
        let cell = self.wanted.request.plan.cell(reach.start).filter(|cell| reach.end <= cell.end);
        cell.ok_or_else(|| Error::unverified("A sum crosses the border of its bucket."))
    }

    #[inline]
    fn digests(&mut self, row: &Genuine<'_>, counts: &mut ReadCounts, sink: Sink<'_>) -> Result<()> {
        let cell = self.cell(row)?;
        let mut present = self.wanted.digests.iter().zip(row.cells);
        let is_whole = present.all(|(attribute, cell)| has(row.span, attribute) != cell.is_empty());
        verify(is_whole, "A record has other digests than its schema version.")?;
        *if row.branch.level > 0 { &mut counts.rollups } else { &mut counts.digests } += 1;
        let mut present = row.cells.iter().enumerate().filter(|(_, digest)| !digest.is_empty());
        if 2 * (row.branch.last.window.0 - row.branch.first_window.0 + 1) > cell.end.0 - cell.start.0 {
            counts.sums += 1;
            return present.try_for_each(|(column, digest)| self.digest(&cell, column, digest, sink));
        } else if self.waiting.as_ref().is_some_and(|(other, _)| *other != cell) {
            self.flush(counts, sink)?;
        }
        let (_, sums) = self.waiting.get_or_insert_with(|| (cell, vec![Sum::default(); row.cells.len()]));
        Ok(present.try_for_each(|(column, digest)| sums[column].add(digest))?)
    }

    /// Opens the digests that wait.
    pub fn flush(&mut self, counts: &mut ReadCounts, sink: Sink<'_>) -> Result<()> {
        let Some((cell, mut sums)) = self.waiting.take() else { return Ok(()) };
        counts.sums += 1;
        let mut present = sums.iter_mut().enumerate().filter_map(|(column, sum)| Some((column, sum.encode()?)));
        present.try_for_each(|(column, digest)| self.digest(&cell, column, &digest, sink))
    }

    fn digest(&mut self, cell: &Range<Window>, column: usize, encoded: &[u8], sink: Sink<'_>) -> Result<()> {
        let (attribute, head) = (&self.wanted.digests[column], &self.verified.head);
        digest::try_each_group(encoded, |group| {
            let fits = group.runs().all(|(run, _)| {
                let key = |span: usize| GroupKey {
                    stream: head.stream,
                    column: attribute.id,
                    scheme: head.spans[span].scheme,
                };
                head.span_of(&run).map(key) == Some(group.key)
                    && cell.start <= run.first.node.window
                    && run.last.window < cell.end
            });
            verify(fits, "A digest is of other records than its writer says.")?;
            let cipher = self.ciphers.of(group.key.scheme.generation, 0)?;
            let moments = cipher.open_digest(attribute, group, head, self.wanted.with_squares)?;
            sink(Event::Moments { window: cell.start, column, moments })
        })
    }

    fn extremes(&mut self, row: &Genuine<'_>, scratch: &mut Scratch, sink: Sink<'_>) -> Result<()> {
        let (Genuine { span, branch, context, .. }, window) = (row, self.cell(row)?.start);
        let link = (branch.level == 0).then(|| link_in(context, branch)).transpose()?;
        let cipher = self.ciphers.of(span.scheme.generation, span.downsampled_width)?;
        for (column, (attribute, cell)) in self.wanted.extremes.iter().zip(row.cells).enumerate() {
            let extremes = match &link {
                _ if !has(span, attribute) => continue,
                Some((link, _)) => cipher.open_extremes(attribute, link, cell, scratch)?,
                None => cipher.open_summary(attribute, (branch, context), cell)?,
            };
            sink(Event::Extremes { window, column, extremes })?;
        }
        Ok(())
    }

    fn record(&mut self, row: &Genuine<'_>, scratch: &mut Scratch) -> Result<Record> {
        verify(!row.cells.is_empty(), "Points stand in for digests.")?;
        let (link, _) = link_in(row.context, &row.branch)?;
        let cipher = self.ciphers.of(row.span.scheme.generation, row.span.downsampled_width)?;
        let open = |(attribute, cell): (&Attribute, &&[u8])| {
            if has(row.span, attribute) { cipher.open_chunk(attribute, &link, cell, scratch) } else { Ok(Vec::new()) }
        };
        let chunks = self.wanted.chunks.iter().zip(row.cells).map(open).collect::<Result<_>>()?;
        Ok(Record { node: link.node, content: Content::Chunks(chunks) })
    }
}
