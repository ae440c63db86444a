//! What a reader asks of the store's `timecrypt.read`.

use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use crate::head::Span;
use crate::ids::{ChainId, ColumnId, StreamId, Window};
use crate::link::{Node, Positions};
use crate::tree::{Branch, Part};
use std::ops::Range;

/// How the records of a stretch are to be returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// As chunks, record by record.
    Points,
    /// As one sum for the whole stretch.
    Total,
    /// As one sum for each `width` windows, counted from `origin`.
    Buckets {
        /// Windows in a bucket.
        width: i64,
        /// The first window of some bucket.
        origin: Window,
    },
}

/// A range of windows, cut into stretches that are read in different ways.
///
/// A *cell* is a range of windows whose digests are added up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    start: Window,
    /// Each stretch's end, which is the next one's start.
    stretches: Vec<(Window, Source)>,
}

impl Plan {
    /// An empty plan that starts at `start`.
    pub fn starting_at(start: Window) -> Self {
        Self { start, stretches: Vec::new() }
    }

    /// A plan of one stretch.
    pub fn uniform(windows: Range<Window>, source: Source) -> Self {
        let mut plan = Self::starting_at(windows.start);
        plan.extend_to(windows.end, source);
        plan
    }

    /// Adds a stretch up to `end`, unless the plan reaches that far already.
    pub fn extend_to(&mut self, end: Window, source: Source) {
        if end <= self.windows().end {
            return;
        }
        match self.stretches.last_mut() {
            Some((last, Source::Points)) if source == Source::Points => *last = end,
            _ => self.stretches.push((end, source)),
        }
    }

    /// All windows of the plan.
    #[inline]
    pub fn windows(&self) -> Range<Window> {
        self.start..self.stretches.last().map_or(self.start, |&(end, _)| end)
    }

    /// The stretches that overlap `windows`, cut to them.
    pub fn stretches(&self, windows: Range<Window>) -> impl Iterator<Item = (Range<Window>, Source)> {
        (self.index(windows.start)..self.stretches.len())
            .map(move |index| {
                let (stretch, source) = self.stretch(index);
                (stretch.start.max(windows.start)..stretch.end.min(windows.end), source)
            })
            .take_while(|(stretch, _)| !stretch.is_empty())
    }

    /// Each stretch's end, which is the next one's start, and how it is read.
    pub fn ends(&self) -> &[(Window, Source)] {
        &self.stretches
    }

    fn index(&self, window: Window) -> usize {
        self.stretches.partition_point(|&(end, _)| end <= window)
    }

    fn stretch(&self, index: usize) -> (Range<Window>, Source) {
        let start = index.checked_sub(1).map_or(self.start, |before| self.stretches[before].0);
        let (end, source) = self.stretches[index];
        (start..end, source)
    }

    /// The cell that holds `window`; `None` outside the plan and where points are wanted.
    #[inline]
    pub fn cell(&self, window: Window) -> Option<Range<Window>> {
        if !self.windows().contains(&window) {
            return None;
        }
        match self.stretch(self.index(window)) {
            (_, Source::Points) => None,
            (stretch, Source::Total) => Some(stretch),
            (stretch, Source::Buckets { width, origin }) => {
                let start = window.floor(width, origin);
                Some(start.max(stretch.start)..start.plus(width).min(stretch.end))
            }
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.put_signed(self.start.0);
        out.put_list(&self.stretches, |out, (end, source)| {
            out.put_signed(end.0);
            match source {
                Source::Points => out.push(0),
                Source::Total => out.push(1),
                Source::Buckets { width, origin } => {
                    out.push(2);
                    out.put_signed(*width);
                    out.put_signed(origin.0);
                }
            }
        });
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let start = Window::read(reader)?;
        let mut reached = start;
        let stretches = reader.list(|reader| {
            let end = Window(reader.signed()?);
            require(reached < end && end <= Window::ALL.end, "stretch")?;
            reached = end;
            let source = match reader.byte()? {
                0 => Source::Points,
                1 => Source::Total,
                kind => {
                    let (width, origin) = (reader.signed()?, Window::read(reader)?);
                    require(kind == 2 && (1..1 << Window::BITS).contains(&width), "stretch")?;
                    Source::Buckets { width, origin }
                }
            };
            Ok((end, source))
        })?;
        Ok(Self { start, stretches })
    }
}

/// Which branches a read takes digests and extremes of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grain {
    /// The largest that each lie within a cell.
    Nodes = 0,
    /// Records only.
    Records = 1,
    /// All that hold a wanted record, as a writer needs them to extend a chain.
    Paths = 2,
}

/// The last bytes of a signed head, which are of its batch's signature.
pub type Stamp = [u8; 8];

/// One read of a table. Whatever the plan says, the tail comes as chunks. With no columns, it only
/// finds which records lie in the plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    /// The streams, in the order of their ids. The reply has their heads.
    pub streams: Vec<StreamId>,
    /// If not empty, for each stream the [`Stamp`] of a head that the reader has the answer for. While that
    /// is the stream's head, the reply has nothing of it.
    pub known: Vec<Stamp>,
    /// If not empty, the only records to read, in order. They do not overlap.
    pub only: Vec<Positions>,
    /// The windows, and how to read them.
    pub plan: Plan,
    /// The columns whose digests are wanted within cells.
    pub digests: Vec<ColumnId>,
    /// The columns whose extremes are wanted within cells.
    pub extremes: Vec<ColumnId>,
    /// The columns whose chunks are wanted of all other records.
    pub chunks: Vec<ColumnId>,
    /// The store gives up once it has gathered this many bytes of chunks and children.
    pub budget: u64,
    /// For a reader without points: leaves out the tail, and the spans of schema versions before this.
    pub digests_since: Option<u32>,
    /// Spans of earlier schema versions come as chunks, if they have any: they lack a statistic.
    pub points_before: u32,
    /// Which branches stand for the records in a cell.
    pub grain: Grain,
}

/// By [`Part`], whether a reply has it.
pub type Parts = [bool; 3];

const BELOW: Parts = [true, false, false];

impl Request {
    /// Asks for new directory entries and the heads of `streams`, and no records.
    pub fn heads(streams: Vec<StreamId>) -> Self {
        let (known, only, digests, extremes, chunks, digests_since, points_before) = Default::default();
        let (plan, budget, grain) = (Plan::starting_at(Window(0)), u64::MAX, Grain::Nodes);
        Self { streams, known, only, plan, digests, extremes, chunks, budget, digests_since, points_before, grain }
    }

    /// `None` if [`Self::only`] has none of these records, or else whether it has all.
    #[inline]
    fn lists(&self, (chain, first, last): Positions) -> Option<bool> {
        if self.only.is_empty() {
            return Some(true);
        }
        let &(of, from, to) = self.only.get(self.only.partition_point(|&(of, _, to)| (of, to) < (chain, first)))?;
        (of == chain && from <= last).then_some(from <= first && last <= to)
    }

    /// Whether it is for the rows that feeds have in `window`.
    #[inline]
    pub fn reads_fed(&self, window: Window) -> bool {
        self.digests_since.is_none()
            && self.plan.windows().contains(&window)
            && self.lists(Node::fed(window).positions()).is_some()
    }

    /// Whether the request is for records of `span`, in whatever windows.
    pub fn reads(&self, span: &Span) -> bool {
        self.lists((span.last.chain, span.first_seq, span.last.seq)).is_some()
            && self.digests_since.is_none_or(|schema| !span.tail && span.scheme.schema >= schema)
    }

    /// Whether all records of `span` come as chunks, whatever the plan says.
    #[inline]
    pub fn as_points(&self, span: &Span) -> bool {
        span.tail || (span.downsampled_width == 0 && span.scheme.schema < self.points_before)
    }

    /// The first schema version whose digests are read.
    pub fn oldest_summed(&self) -> u32 {
        self.digests_since.unwrap_or(1).max(self.points_before)
    }

    /// The columns whose cells come with a part.
    #[inline]
    pub fn columns(&self, part: Part) -> &[ColumnId] {
        [&self.chunks, &self.digests, &self.extremes][part as usize]
    }

    /// Which parts of a branch of `span` the reply has; `None` if none of its records is wanted.
    /// The store and the verifier both go by this, so the store has no choice in what it shows.
    #[inline]
    pub fn parts(&self, span: &Span, branch: &Branch) -> Option<Parts> {
        let (windows, (first, last)) =
            (self.plan.windows(), (branch.first_seq.max(span.first_seq), branch.last.seq.min(span.last.seq)));
        if first > last || branch.last.window < windows.start || windows.end <= branch.first_window {
            return None;
        }
        let is_whole = self.lists((span.last.chain, first, last))? && span.covers(branch);
        let totals = [false, !self.digests.is_empty(), !self.extremes.is_empty()];
        let wants_totals = totals != [false; 3];
        if !wants_totals && self.chunks.is_empty() && !span.tail {
            let is_inside = is_whole && windows.start <= branch.first_window && branch.last.window < windows.end;
            return Some(if is_inside { totals } else { BELOW });
        }
        let Some(cell) = self.plan.cell(branch.first_window).filter(|_| wants_totals && !self.as_points(span)) else {
            return Some(BELOW);
        };
        let has_totals = span.covers(branch) && branch.has(Part::Digests);
        Some(match self.grain {
            _ if branch.level == 0 => totals,
            Grain::Nodes if is_whole && has_totals && branch.reach(span.downsampled_width).end <= cell.end => totals,
            Grain::Paths if has_totals => [true, totals[1], totals[2]],
            _ => BELOW,
        })
    }

    /// The argument of `timecrypt.read`, for a reader that has `directory` entries and wants the rest.
    pub fn encode(&self, directory: u64) -> Vec<u8> {
        let mut out = Format::REQUEST.begin();
        out.put_unsigned(directory);
        out.put_list(&self.streams, |out, stream| out.extend(stream.0));
        out.put_list(&self.only, |out, &(chain, first, last)| {
            out.put_signed(chain.0);
            out.put_unsigned(first);
            out.put_unsigned(last);
        });
        self.plan.write(&mut out);
        for columns in [&self.digests, &self.extremes, &self.chunks] {
            out.put_list(columns, |out, column| out.put_unsigned(column.0.into()));
        }
        out.put_unsigned(self.budget);
        out.put_unsigned(self.digests_since.unwrap_or(0).into());
        out.put_unsigned(self.points_before.into());
        out.push(self.grain as u8);
        out.extend(self.known.as_flattened());
        out
    }

    /// Reads what [`Self::encode`] gives.
    pub fn decode(bytes: &[u8]) -> Result<(u64, Self)> {
        let columns = |reader: &mut Reader<'_>| {
            let columns: Vec<ColumnId> = reader.list(|reader| reader.number().map(ColumnId))?;
            require(columns.is_sorted_by(|a, b| a < b), "order of columns").map(|()| columns)
        };
        let grains = [Grain::Nodes, Grain::Records, Grain::Paths];
        let (directory, request) = Format::REQUEST.whole(bytes, |reader| {
            Ok((
                reader.unsigned()?,
                Self {
                    streams: reader.list(|reader| reader.array().map(StreamId))?,
                    only: reader.list(|r| Ok((ChainId(r.signed()?), r.unsigned()?, r.unsigned()?)))?,
                    plan: Plan::read(reader)?,
                    digests: columns(reader)?,
                    extremes: columns(reader)?,
                    chunks: columns(reader)?,
                    budget: reader.unsigned()?,
                    digests_since: Some(reader.number()?).filter(|&schema| schema > 0),
                    points_before: reader.number()?,
                    grain: *grains.get(usize::from(reader.byte()?)).ok_or(FormatError::Invalid("grain"))?,
                    known: reader.take(reader.rest().len() / 8 * 8)?.as_chunks().0.to_vec(),
                },
            ))
        })?;
        require([0, request.streams.len()].contains(&request.known.len()), "number of stamps")?;
        let ends = request.only.iter().flat_map(|&(chain, first, last)| [(chain, first, 0), (chain, last, 1)]);
        require(ends.is_sorted_by(|a, b| a < b), "order of positions")?;
        require(request.streams.is_sorted_by(|a, b| a < b), "order of streams").map(|()| (directory, request))
    }
}

/// Orders `positions`, and joins those that overlap or touch.
pub fn join_positions(mut positions: Vec<Positions>) -> Vec<Positions> {
    positions.sort_unstable();
    positions.dedup_by(|next, kept| {
        let touches = kept.0 == next.0 && next.1 <= kept.2.saturating_add(1);
        if touches {
            kept.2 = kept.2.max(next.2);
        }
        touches
    });
    positions
}
