//! Goes through a request span by span, and finds what answers it in an image.
//!
//! The same walk first lists the pages that it needs and later reads them. Where it looks depends
//! on the request and the manifest alone, so one batch is always enough.

use crate::handle::client::not_oblivious;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use timecrypt_core::codec::{Format, Reader};
use timecrypt_core::digest::{self, GroupKey};
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{ColumnId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_core::oblivious::image::{Border, Fence, Manifest, PAGE_BYTES, Place, Shelf, is_coarse, read_entry};
use timecrypt_core::record::read_cells;
use timecrypt_core::request::{Grain, Request};
use timecrypt_core::tree::{Branch, Part};
use timecrypt_seal::data::buckets::describe_seconds;
use timecrypt_seal::data::time::intersect;
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::limits;
use timecrypt_seal::schema::{Attribute, Definition};
use timecrypt_seal::verify::walk::Genuine;

/// Takes what a stream has, with its index in the request.
pub type Found<'a> = &'a mut dyn FnMut(usize, &Genuine<'_>) -> Result<()>;

/// Pages that have the hashes in their manifest.
#[derive(Default)]
pub struct Fetched {
    bytes: Vec<u8>,
    /// Where each page lies in them.
    starts: HashMap<u32, usize>,
}

impl Fetched {
    pub fn new(bytes: Vec<u8>, buckets: &[Option<u32>]) -> Self {
        let starts = buckets.iter().enumerate().filter_map(|(bucket, page)| Some(((*page)?, bucket * PAGE_BYTES)));
        Self { bytes, starts: starts.collect() }
    }

    fn payload(&self, fence: &Fence) -> Result<&[u8]> {
        let start = *self.starts.get(&fence.number).ok_or_else(lacking)?;
        Ok(Format::PAGE.reader(&self.bytes[start..][..PAGE_BYTES])?.rest())
    }
}

pub enum Pages<'a> {
    /// Look-ups find nothing, and note where they would have looked. The walk goes on after noting
    /// a refusal, so that a query has much the same size class whether or not it fails.
    Wanted(&'a mut BTreeSet<u32>, &'a mut Option<Error>),
    Fetched(&'a Fetched),
}

impl Pages<'_> {
    /// Visits a shelf's entries from `from` up to the first at or after `to`.
    pub fn entries(
        &mut self,
        manifest: &Manifest,
        (shelf, from, to): (Shelf, Place, Place),
        mut visit: impl FnMut(Place, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let fences = manifest.pages_of(shelf, from, to).ok_or_else(lacking)?;
        let fetched = match self {
            Self::Fetched(fetched) => *fetched,
            Self::Wanted(wanted, _) => {
                wanted.extend(fences.iter().map(|fence| fence.number));
                return Ok(());
            }
        };
        for fences in fences.chunk_by(|a, b| a.last == b.last) {
            let joined;
            let mut reader = Reader::new(match fences {
                [fence] => fetched.payload(fence)?,
                _ => {
                    joined = fences.iter().map(|fence| fetched.payload(fence)).collect::<Result<Vec<_>>>()?.concat();
                    &joined
                }
            });
            let mut body = Vec::new();
            while let Some(place) = read_entry(&mut reader, &mut body)? {
                if place >= from {
                    visit(place, &body)?;
                }
                if place >= to {
                    return Ok(());
                }
            }
        }
        Err(lacking())
    }
}

fn lacking() -> Error {
    Error::unverified("An image lacks records that its heads call live.")
}

/// A span, and how to find it.
struct Walked<'a> {
    /// Its stream's index in the request.
    stream: usize,
    head: &'a Head,
    number: usize,
    span: &'a Span,
}

pub struct Walk<'a> {
    manifest: &'a Manifest,
    definition: &'a Definition,
    summed: Vec<Attribute>,
    request: &'a Request,
    pages: Pages<'a>,
    send: Found<'a>,
    steps: usize,
    /// Whether the request is a search's, for the extremes of records or of the index's whole buckets.
    pub is_of_index: bool,
}

impl<'a> Walk<'a> {
    pub fn new(
        manifest: &'a Manifest,
        definition: &'a Definition,
        request: &'a Request,
        pages: Pages<'a>,
        send: Found<'a>,
    ) -> Self {
        Self { manifest, definition, summed: definition.summed(), request, pages, send, steps: 0, is_of_index: false }
    }

    /// The entry of a column at the start of `window`.
    fn border(&mut self, at: &Walked<'_>, column: ColumnId, window: Window) -> Result<Border> {
        let (place, mut border) = (Place::before(at.number, window), Border::default());
        self.pages.entries(self.manifest, (Shelf::Totals(column), place, place), |place, body| {
            Ok(Border::decode(place, body).map(|found| border = found)?)
        })?;
        Ok(border)
    }

    fn has(&self, span: &Span, column: ColumnId) -> bool {
        self.summed.iter().any(|attribute| attribute.id == column && attribute.since <= span.scheme.schema)
    }

    fn sums(&mut self, at: &Walked<'_>, windows: Range<Window>) -> Result<()> {
        let mut cells = vec![Vec::new(); self.request.digests.len()];
        for (cell, &column) in cells.iter_mut().zip(&self.request.digests) {
            if self.has(at.span, column) {
                let (start, end) = (self.border(at, column, windows.start)?, self.border(at, column, windows.end)?);
                let key = GroupKey { stream: at.head.stream, column, scheme: at.span.scheme };
                *cell = start.digest_to(&end, &key, at.span).unwrap_or_default();
            }
        }
        let Some(sum) = cells.iter().find(|cell| !cell.is_empty()) else { return Ok(()) };
        let (run, cells) = (digest::groups(sum)?[0].first_run(), Vec::from_iter(cells.iter().map(Vec::as_slice)));
        let (first, last) = (run.first.node, Branch::record(run.last, Default::default()));
        let branch = Branch { first_seq: first.seq, first_window: first.window, ..last };
        (self.send)(at.stream, &Genuine { span: at.span, branch, part: Part::Digests, context: &[], cells: &cells })
    }

    /// Sends the chunks in `windows`.
    fn points(&mut self, at: &Walked<'_>, windows: Range<Window>) -> Result<()> {
        let has_keys = !self.request.chunks.is_empty() && !is_coarse(at.head, at.span);
        if !has_keys || !(at.span.tail || self.manifest.state.scope.has_points) {
            if !matches!(self.pages, Pages::Wanted(_, Some(_))) {
                let error = self.needs_points(at, &windows, has_keys);
                let Pages::Wanted(_, refusal) = &mut self.pages else { return Err(error) };
                **refusal = Some(error);
            }
            return Ok(());
        }
        let to = Place::before(at.number, windows.end).min(Place::of(at.number, &at.span.last));
        let entries = (Shelf::Points, Place::before(at.number, windows.start), to);
        self.pages.entries(self.manifest, entries, |_, body| {
            let mut reader = Reader::new(body);
            let (link, all) = (Link::read(&mut reader)?, read_cells(&mut reader)?);
            reader.finish()?;
            if link.node.window >= windows.end {
                return Ok(());
            }
            let cells = self.request.chunks.iter().map(|id| all.get(usize::from(id.0)).copied().unwrap_or_default());
            let (branch, cells) = (Branch::record(link.node, Default::default()), &Vec::from_iter(cells));
            (self.send)(at.stream, &Genuine { span: at.span, branch, part: Part::Below, context: body, cells })
        })
    }

    /// Sends the extremes in `windows`, from the index.
    fn extremes(&mut self, at: &Walked<'_>, windows: Range<Window>) -> Result<()> {
        if self.manifest.index_pages() == 0 || is_coarse(at.head, at.span) {
            let error = not_oblivious("The table's image lacks points that a search needs.")
                .with_hint("Its owner runs `timecrypt image --points`.");
            let Pages::Wanted(_, refusal) = &mut self.pages else { return Err(error) };
            **refusal = Some(error);
            return Ok(());
        }
        let shelf = if self.request.grain == Grain::Records { Shelf::Extremes } else { Shelf::Summaries };
        let to = Place::before(at.number, windows.end).min(Place::of(at.number, &at.span.last));
        self.pages.entries(self.manifest, (shelf, Place::before(at.number, windows.start), to), |place, body| {
            let mut reader = Reader::new(body);
            let (level, length, context, all) =
                (reader.byte()?, reader.signed()?, reader.bytes()?, read_cells(&mut reader)?);
            if place.window >= windows.end {
                return Ok(());
            }
            let last = match level {
                0 => Link::read(&mut Reader::new(context))?.node,
                _ => Node { window: Window::checked(place.window.0)?, seq: place.seq, ..at.span.last },
            };
            let first_window = Window::checked(last.window.0.saturating_sub(length))?;
            let branch = Branch { level, first_window, ..Branch::record(last, Default::default()) };
            let cells = self.request.extremes.iter().map(|id| all.get(usize::from(id.0)).copied().unwrap_or_default());
            (self.send)(
                at.stream,
                &Genuine { span: at.span, branch, part: Part::Extremes, context, cells: &Vec::from_iter(cells) },
            )
        })
    }

    fn needs_points(&self, at: &Walked<'_>, windows: &Range<Window>, has_keys: bool) -> Error {
        let (window, scope) = (self.definition.window, self.manifest.state.scope);
        let every = describe_seconds(scope.width.unsigned_abs().saturating_mul(window.seconds().into()));
        let (detail, hint) = if !self.request.extremes.is_empty() {
            let detail = "Min, max, first and last do not add up, so they need points.";
            (detail.to_owned(), "Ask for count, sum, avg, variance or stddev".to_owned())
        } else if self.request.digests.is_empty() || self.request.as_points(at.span) {
            let detail = "Digests do not hold what is asked for, so it needs points.";
            (detail.to_owned(), "Ask for statistics of number fields, with no condition on their values".to_owned())
        } else {
            let times = timecrypt_seal::data::time::describe_ranges(&[window.times(windows)]);
            let detail = format!("The table's image has totals per {every}, and this needs the points {times}.");
            (detail, format!("Have the range and the buckets start and end on multiples of {every}"))
        };
        let other = if has_keys { ", or ask the owner for an image with points" } else { "" };
        not_oblivious(detail).with_hint(format!("{hint}{other}."))
    }

    /// Whether the totals of the span can be cut at the start of `window`.
    fn is_border(&self, at: &Walked<'_>, window: Window) -> bool {
        is_coarse(at.head, at.span)
            || window <= at.span.first_window
            || window > at.span.last.window
            || self.manifest.state.scope.floor(window) == window
            || self.definition.crosses_epoch(window.plus(-1), window)
    }

    /// Where the stretch from `start` ends that is read in one way, and whether that is as a sum.
    fn stretch(&self, at: &Walked<'_>, Range { start, end }: Range<Window>) -> (Window, bool) {
        let (plan, scope) = (&self.request.plan, self.manifest.state.scope);
        if self.request.as_points(at.span) || !self.request.extremes.is_empty() {
            return (end, false);
        }
        let Some(cell) = plan.cell(start) else {
            return (plan.stretches(start..end).next().map_or(end, |(stretch, _)| stretch.end), false);
        };
        // Each epoch starts a run, which only its own first link opens.
        let epoch_end = self.definition.epoch.map_or(end, |epoch| start.floor(epoch, Window(0)).plus(epoch));
        let end = end.min(cell.end).min(epoch_end);
        if !self.is_border(at, start) {
            (end.min(scope.floor(start).plus(scope.width)), false)
        } else if self.is_border(at, end) {
            (end, true)
        } else if scope.floor(end) > start {
            (scope.floor(end), true)
        } else {
            (end, false)
        }
    }

    /// Sends all that the request wants of a span, which has this `number` in the image.
    pub fn span(&mut self, stream: usize, head: &Head, number: usize, span: &Span) -> Result<()> {
        let (at, all) = (Walked { stream, head, number, span }, self.request.plan.windows());
        if !self.request.reads(span) || !span.overlaps(&all) {
            return Ok(());
        }
        let mut left = intersect(&all, &span.windows());
        if self.is_of_index {
            return self.extremes(&at, left);
        }
        while !left.is_empty() {
            self.steps += 1;
            if self.steps > limits::ANSWER_ROWS {
                return Err(Error::limit(format!("the query has more than {} buckets", limits::ANSWER_ROWS))
                    .with_hint("Ask for wider buckets, a shorter range or fewer streams."));
            }
            let (end, is_sum) = self.stretch(&at, left.clone());
            let windows = std::mem::replace(&mut left.start, end)..end;
            if is_sum { self.sums(&at, windows)? } else { self.points(&at, windows)? }
        }
        Ok(())
    }
}
