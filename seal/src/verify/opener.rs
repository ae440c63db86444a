//! Opens one stream's items of a reply, and checks that their runs tile its spans.

use super::ReadCounts;
use crate::crypto::prf::Label;
use crate::data::moments::Moments;
use crate::data::points::{Points, Series};
use crate::data::tally::Extremes;
use crate::data::time::WindowLength;
use crate::directory::log::record_leaf;
use crate::directory::{Ciphers, Directory};
use crate::error::{Error, Result, verify};
use crate::record::chunk;
use crate::record::cipher::{Scratch, StreamCipher};
use crate::schema::Attribute;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::coverage::Coverage;
use timecrypt_core::digest::{self, GroupKey};
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{Hash, Window};
use timecrypt_core::link::{Link, Node, Run};
use timecrypt_core::record::Summary;
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;

/// A request, with what the reader knows of its columns.
pub struct Wanted {
    pub request: Request,
    digests: Vec<Attribute>,
    extremes: Vec<Attribute>,
    chunks: Vec<Attribute>,
    /// Whether to open sums of squares.
    pub with_squares: bool,
    /// Whether to compute each record's leaf in the log, for which each list must be all there
    /// are. Digests have a leaf only one by one, so each cell must be a window.
    pub with_leaves: bool,
    /// Whether a downsampled record may reach beyond its cell, for a reader that knows its bucket.
    pub splits_downsampled: bool,
}

impl Wanted {
    /// Each list is in the order of its ids. Where one is not empty, it must have a column that
    /// every schema version that is read has, or nothing would account for older records. Only digests
    /// for a reader without points need none.
    pub fn new(request: Request, digests: &[Attribute], extremes: &[Attribute], chunks: &[Attribute]) -> Self {
        let ids = |attributes: &[Attribute]| attributes.iter().map(|attribute| attribute.id).collect();
        let is_whole = |list: &&[Attribute]| list.iter().any(|attribute| attribute.since <= request.oldest_summed());
        let mut lists = [digests, extremes, chunks].into_iter().skip(request.digests_since.is_some().into());
        assert!(lists.all(|list| list.is_empty() || is_whole(&list)));
        let request = Request { digests: ids(digests), extremes: ids(extremes), chunks: ids(chunks), ..request };
        let [digests, extremes, chunks] = [digests, extremes, chunks].map(<[Attribute]>::to_vec);
        Self { request, digests, extremes, chunks, with_squares: false, with_leaves: false, splits_downsampled: false }
    }

    /// Each column of digests must tile the spans, and so must the extremes. Chunks count for all.
    fn tilings(&self) -> impl Iterator<Item = Option<&Attribute>> {
        let rest = (!self.extremes.is_empty() || self.digests.is_empty()).then_some(None);
        self.digests.iter().map(Some).chain(rest)
    }
}

/// A record whose chunks have been authenticated and decrypted, but not yet decompressed.
pub struct Record {
    pub link: Link,
    /// Empty for a column that the record's schema version lacks.
    chunks: Vec<Vec<u8>>,
    pub leaf: Option<Hash>,
}

impl Record {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.chunks.iter().map(Vec::len).sum::<usize>()
    }

    /// The values of the chunk at `index`, unless the record's schema version lacks it.
    pub fn series(&self, index: usize, columns: &[Attribute]) -> Result<Option<Series>> {
        let plain = self.chunks.get(index).filter(|plain| !plain.is_empty());
        Ok(plain.map(|plain| chunk::decode(columns[index].column.kind, plain)).transpose()?)
    }

    /// `columns` are the chunks that were asked for, time first.
    pub fn points(&self, columns: &[Attribute], window: WindowLength) -> Result<Points> {
        let mut points = Points { columns: Vec::with_capacity(columns.len()) };
        for (attribute, plain) in columns.iter().zip(&self.chunks) {
            let (kind, rows) = (attribute.column.kind, points.columns.first().map(Series::len));
            let series =
                if plain.is_empty() { Series::of_nulls(kind, rows.unwrap_or(0)) } else { chunk::decode(kind, plain)? };
            verify(rows.is_none_or(|rows| rows == series.len()), "The chunks of a record differ in length.")?;
            points.columns.push(series);
        }
        let bounds = window.times(&(self.link.node.window..self.link.node.window.plus(1)));
        let is_in_order = points.times().is_sorted() && points.columns[0].nulls.is_empty();
        verify(is_in_order && points.rows_in(&bounds).len() == points.len(), "A record has times outside its window.")?;
        Ok(points)
    }
}

/// Something that has been opened. `column` is an index into the list that was asked for.
pub enum Event<'a> {
    /// Of some records in the cell that holds `window`.
    Moments {
        window: Window,
        column: usize,
        moments: Moments,
    },
    /// Of one record, or of a summary. `windows` are all that it can hold rows of.
    Extremes {
        run: &'a Run,
        span: &'a Span,
        windows: Range<Window>,
        column: usize,
        extremes: Option<Extremes>,
    },
    Record(Record),
    /// The leaf that a record's digests and extremes would have in the log.
    Leaf(Link, Hash),
    /// The stream is complete. This is what each of its spans has in the range.
    Tiled(&'a [Coverage]),
}

pub struct Opener<'a> {
    wanted: &'a Wanted,
    /// With the spans that were asked for.
    head: Head,
    /// For each tiling, for each span.
    coverage: Vec<Vec<Coverage>>,
    ciphers: Ciphers,
    /// For leaves: the sealed extremes of the records whose digests have yet to come.
    unhashed: BTreeMap<Node, Vec<Vec<u8>>>,
}

fn has(span: &Span, attribute: &Attribute) -> bool {
    attribute.since <= span.scheme.schema
}

impl<'a> Opener<'a> {
    pub fn new(wanted: &'a Wanted, directory: Arc<Directory>, head: &Head) -> Self {
        let spans = head.spans.iter().filter(|span| wanted.request.reads(span)).copied().collect();
        let head = Head { spans, ..Head::empty(head.stream) };
        let untouched = || head.spans.iter().map(|span| Coverage::new(*span, wanted.request.plan.windows())).collect();
        Self {
            wanted,
            coverage: wanted.tilings().map(|_| untouched()).collect(),
            ciphers: Ciphers::new(directory, head.stream),
            head,
            unhashed: BTreeMap::new(),
        }
    }

    /// The windows whose rows a run can hold.
    fn reach(&self, run: &Run, span: &Span) -> Range<Window> {
        let width = if self.wanted.splits_downsampled { 1 } else { span.downsampled_width.max(1) };
        run.first.node.window..run.last.window.plus(width.into())
    }

    fn cipher(&mut self, span: &Span) -> Result<&mut StreamCipher> {
        self.ciphers.of(span.scheme.generation, span.downsampled_width)
    }

    #[inline]
    fn span_of(&self, run: &Run) -> Result<(usize, Span)> {
        let index = self
            .head
            .span_of(run)
            .ok_or_else(|| Error::unverified("A record is not among those that the head calls live."))?;
        Ok((index, self.head.spans[index]))
    }

    fn authenticate(&mut self, link: &Link) -> Result<(usize, Span)> {
        let (index, span) = self.span_of(&Run::from(*link))?;
        self.cipher(&span)?.check_link(link).map(|()| (index, span))
    }

    #[inline]
    fn cover(&mut self, tiling: usize, span: usize, run: Run) -> Result<()> {
        verify(
            self.coverage[tiling][span].add(run),
            "A record comes twice, or lies outside the range that was asked for.",
        )
    }

    pub fn item(
        &mut self,
        item: Item<'_>,
        scratch: &mut Scratch,
        counts: &mut ReadCounts,
        sink: &mut dyn FnMut(Event<'_>) -> Result<()>,
    ) -> Result<()> {
        let wanted = self.wanted;
        let check_cells = |cells: &[&[u8]], attributes: &[Attribute]| {
            verify(
                cells.len() == attributes.len() && cells.iter().any(|cell| !cell.is_empty()),
                "A row has other columns than were asked for.",
            )
        };
        match item {
            Item::Successor { link, .. } => {
                let (span, _) = self.authenticate(&link)?;
                let fits = self.coverage.iter_mut().all(|tiling| tiling[span].set_successor(link));
                verify(fits, "A link is not the one that crosses the end of the range.")
            }
            Item::Sums { cells, .. } => {
                check_cells(&cells, &wanted.digests)?;
                counts.sums += 1;
                let mut present = cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty());
                present.try_for_each(|(column, cell)| self.digest(column, cell, sink))?;
                if wanted.with_leaves { sink(self.leaf(&cells)?) } else { Ok(()) }
            }
            Item::Extremes { link, cells, .. } => {
                check_cells(&cells, &wanted.extremes)?;
                counts.extremes += 1;
                if wanted.with_leaves {
                    self.unhashed.insert(link.node, cells.iter().map(|cell| cell.to_vec()).collect());
                }
                self.extremes(link.into(), None, &cells, scratch, sink)
            }
            Item::Summary { summary, .. } if wanted.request.takes_summaries => {
                check_cells(&summary.cells, &wanted.extremes)?;
                counts.summaries += 1;
                self.extremes(summary.run, Some(&summary), &summary.cells, scratch, sink)
            }
            Item::Chunks { link, cells, .. } => {
                check_cells(&cells, &wanted.chunks)?;
                counts.chunks += cells.len() as u64;
                sink(Event::Record(self.record(link, &cells, scratch)?))
            }
            _ => Err(Error::unverified("An item of the reply is out of place.")),
        }
    }

    /// If `digests` are not those of one record whose extremes have come, no log has this leaf.
    fn leaf(&mut self, digests: &[&[u8]]) -> Result<Event<'static>> {
        let link = digest::groups(digests[0])?[0].first_run().first;
        let extremes = self.unhashed.remove(&link.node).unwrap_or_default();
        let of_extremes = self.wanted.extremes.iter().zip(extremes.iter().map(Vec::as_slice));
        let cells = self.wanted.digests.iter().zip(digests.iter().copied()).chain(of_extremes);
        let leaf =
            record_leaf(Label::DIGESTS, self.head.stream, &link, cells.map(|(attribute, cell)| (attribute.id, cell)));
        Ok(Event::Leaf(link, leaf))
    }

    fn digest(&mut self, column: usize, encoded: &[u8], sink: &mut dyn FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        let wanted = self.wanted;
        let attribute = &wanted.digests[column];
        digest::try_each_group(encoded, |group| {
            let cell = wanted.request.plan.cell(group.first_run().first.node.window);
            let cell = cell.ok_or_else(|| Error::unverified("A sum lies in no bucket."))?;
            for (run, _) in group.runs() {
                let (index, span) = self.span_of(&run)?;
                let key = GroupKey { stream: self.head.stream, column: attribute.id, scheme: span.scheme };
                verify(
                    group.key == key && has(&span, attribute) && !wanted.request.as_points(&span),
                    "A sum belongs to another stream, field or scheme.",
                )?;
                verify(
                    cell.start <= run.first.node.window && self.reach(&run, &span).end <= cell.end,
                    "A sum crosses the border of its bucket.",
                )?;
                self.cover(column, index, run)?;
            }
            let cipher = self.ciphers.of(group.key.scheme.generation, 0)?;
            let moments = cipher.open_digest(attribute, group, &self.head, wanted.with_squares)?;
            sink(Event::Moments { window: cell.start, column, moments })
        })
    }

    fn extremes(
        &mut self,
        run: Run,
        summary: Option<&Summary<'_>>,
        cells: &[&[u8]],
        scratch: &mut Scratch,
        sink: &mut dyn FnMut(Event<'_>) -> Result<()>,
    ) -> Result<()> {
        let (wanted, (index, span)) = (self.wanted, self.authenticate(&run.first)?);
        let windows = summary.map_or_else(|| self.reach(&run, &span), Summary::bucket);
        let fits = wanted.request.plan.cell(windows.start).is_some_and(|cell| windows.end <= cell.end);
        verify(
            fits && !wanted.request.as_points(&span),
            "Extremes stand in for points, or cross the border of their bucket.",
        )?;
        self.cover(wanted.digests.len(), index, run)?;
        for (column, (attribute, cell)) in
            wanted.extremes.iter().zip(cells).enumerate().filter(|(_, (attribute, _))| has(&span, attribute))
        {
            let extremes = match summary {
                Some(summary) => self.cipher(&span)?.open_summary(attribute, summary, cell)?,
                None => {
                    self.cipher(&span)?.open_extremes(attribute.id, attribute.column.kind, &run.first, cell, scratch)?
                }
            };
            sink(Event::Extremes { run: &run, span: &span, windows: windows.clone(), column, extremes })?;
        }
        Ok(())
    }

    fn record(&mut self, link: Link, cells: &[&[u8]], scratch: &mut Scratch) -> Result<Record> {
        let wanted = self.wanted;
        let (index, span) = self.authenticate(&link)?;
        (0..self.coverage.len()).try_for_each(|tiling| self.cover(tiling, index, link.into()))?;
        let cipher = self.cipher(&span)?;
        let open = |(attribute, cell): (&Attribute, &&[u8])| {
            if has(&span, attribute) { cipher.open_chunk(attribute.id, &link, cell, scratch) } else { Ok(Vec::new()) }
        };
        let chunks = wanted.chunks.iter().zip(cells).map(open).collect::<Result<_>>()?;
        let ids = wanted.chunks.iter().map(|attribute| attribute.id);
        let leaf = wanted
            .with_leaves
            .then(|| record_leaf(Label::CHUNKS, self.head.stream, &link, ids.zip(cells.iter().copied())));
        Ok(Record { link, chunks, leaf })
    }

    pub fn finish(self, sink: impl FnOnce(Event<'_>) -> Result<()>) -> Result<()> {
        let mut complete = None;
        for (attribute, tiling) in self.wanted.tilings().zip(&self.coverage) {
            let is_owed = |span: &Span| {
                attribute.is_none_or(|attribute| has(span, attribute)) || self.wanted.request.as_points(span)
            };
            let mut spans = tiling.iter().filter(|coverage| is_owed(coverage.span()));
            verify(
                spans.all(|coverage| coverage.missing().is_empty()),
                "Records that the head calls live are missing.",
            )?;
            complete = complete.or(attribute
                .is_none_or(|attribute| attribute.since <= self.wanted.request.oldest_summed())
                .then_some(tiling));
        }
        complete.map_or(Ok(()), |tiling| sink(Event::Tiled(tiling)))
    }
}
