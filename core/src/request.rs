//! What a reader asks of the store's `timecrypt.read`.

use crate::codec::{Format, Reader, Result, Writer, require};
use crate::head::Span;
use crate::ids::{ChainId, ColumnId, StreamId, Window};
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
/// A *cell* is a range of windows whose digests the store adds up.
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

/// One read of a table. Whatever the plan says, the tail comes as chunks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    /// The streams, in the order of their ids. The reply has their heads.
    pub streams: Vec<StreamId>,
    /// If not empty, the only chains to read, in the order of their ids.
    pub chains: Vec<ChainId>,
    /// The windows, and how to read them.
    pub plan: Plan,
    /// The columns whose digests are summed for each cell.
    pub digests: Vec<ColumnId>,
    /// The columns whose extremes are returned for each record in a cell.
    pub extremes: Vec<ColumnId>,
    /// The columns whose chunks are returned for all other records.
    pub chunks: Vec<ColumnId>,
    /// The store gives up once it has gathered this many bytes of chunks.
    pub budget: u64,
    /// For a reader without points: leaves out the tail, and the spans of schema versions before this.
    pub digests_since: Option<u32>,
    /// Spans of earlier schema versions come as chunks, if they have any: they lack a statistic.
    pub points_before: u32,
    /// Whether a summary may stand in for the extremes of its records.
    pub takes_summaries: bool,
}

impl Request {
    /// Asks for new directory entries and the heads of `streams`, and no records.
    pub fn heads(streams: Vec<StreamId>) -> Self {
        let (plan, chains, none) = (Plan::starting_at(Window(0)), Vec::new(), Vec::new);
        Self {
            streams,
            chains,
            plan,
            digests: none(),
            extremes: none(),
            chunks: none(),
            budget: u64::MAX,
            digests_since: None,
            points_before: 0,
            takes_summaries: false,
        }
    }

    /// Whether the request is for records of `span`.
    pub fn reads(&self, span: &Span) -> bool {
        (self.chains.is_empty() || self.chains.binary_search(&span.last.chain).is_ok())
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

    /// The argument of `timecrypt.read`, for a reader that has `directory` entries and wants the rest.
    pub fn encode(&self, directory: u64) -> Vec<u8> {
        let mut out = Format::REQUEST.begin();
        out.put_unsigned(directory);
        out.put_list(&self.streams, |out, stream| out.extend(stream.0));
        out.put_list(&self.chains, |out, chain| out.put_signed(chain.0));
        self.plan.write(&mut out);
        for columns in [&self.digests, &self.extremes, &self.chunks] {
            out.put_list(columns, |out, column| out.put_unsigned(column.0.into()));
        }
        out.put_unsigned(self.budget);
        let options = [self.digests_since.unwrap_or(0), self.points_before, self.takes_summaries.into()];
        let length = options.iter().rposition(|&option| option > 0).map_or(0, |last| last + 1);
        options[..length].iter().for_each(|&option| out.put_unsigned(option.into()));
        out
    }

    /// Reads what [`Self::encode`] gives.
    pub fn decode(bytes: &[u8]) -> Result<(u64, Self)> {
        let columns = |reader: &mut Reader<'_>| {
            let columns: Vec<ColumnId> = reader.list(|reader| reader.number().map(ColumnId))?;
            require(columns.is_sorted_by(|a, b| a < b), "order of columns").map(|()| columns)
        };
        // Options at the end are left out if they are 0.
        let option = |reader: &mut Reader<'_>, most: u32| match reader.rest() {
            [] => Ok(0),
            rest => reader.number().and_then(|n| require(n <= most && rest != [0], "option").map(|()| n)),
        };
        let (directory, request) = Format::REQUEST.whole(bytes, |reader| {
            Ok((
                reader.unsigned()?,
                Self {
                    streams: reader.list(|reader| reader.array().map(StreamId))?,
                    chains: reader.list(|reader| reader.signed().map(ChainId))?,
                    plan: Plan::read(reader)?,
                    digests: columns(reader)?,
                    extremes: columns(reader)?,
                    chunks: columns(reader)?,
                    budget: reader.unsigned()?,
                    digests_since: Some(option(reader, u32::MAX)?).filter(|&schema| schema > 0),
                    points_before: option(reader, u32::MAX)?,
                    takes_summaries: option(reader, 1)? > 0,
                },
            ))
        })?;
        require(request.chains.is_sorted(), "order of chains")?;
        require(request.streams.is_sorted_by(|a, b| a < b), "order of streams").map(|()| (directory, request))
    }
}
