//! Sends what is not summed: chunks, successor links and extremes.

use std::ops::{ControlFlow, Range};

use timecrypt_core::codec::Format;
use timecrypt_core::digest;
use timecrypt_core::head::Span;
use timecrypt_core::ids::Window;
use timecrypt_core::link::Link;
use timecrypt_core::record::{Cells, Summary};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Source;

use super::layout::{Wanted, want};
use super::{Reading, find};
use crate::spi::{Argument, Row};

/// A successor is looked for within this many windows, then within this many times as many.
const SEARCH_GROWTH: i64 = 64;

/// The link of a row of digests, which its digest of rows carries.
pub fn link_in_digest(digest: &[u8]) -> Option<Link> {
    Some(digest::groups(digest).ok()?.first()?.runs().next()?.0.first)
}

pub fn cells<'a>(row: &Row<'a>) -> Cells<'a> {
    (2..row.width()).map(|column| row.bytes(column)).collect()
}

impl Reading<'_> {
    /// The stretches of each span for which `wants` holds.
    fn wanted(&self, wants: impl Fn(&Span, Source) -> bool) -> Vec<Wanted> {
        let mut wanted = Vec::new();
        for stream in self.streams.iter() {
            for span in &stream.head.spans {
                let stretches = self.request.plan.stretches(span.windows());
                let stretches = stretches.filter(|&(_, source)| wants(span, source));
                stretches.for_each(|(windows, _)| want(&mut wanted, stream.head.stream, windows));
            }
        }
        wanted
    }

    /// Breaks if the chunks outgrow `budget`.
    pub(super) fn send_chunks(&mut self, budget: &mut u64) -> ControlFlow<()> {
        let wanted = self.wanted(|span, source| self.request.as_points(span) || source == Source::Points);
        let select = format!(", link{}", self.layout.select(&self.request.chunks));
        self.layout.fetch("chunks", &select, wanted, |row| {
            if let Some(stream) = find(self.streams, row.stream(0))
                && let Ok(link) = Link::decode(row.bytes(1))
                && let Some(span) = stream.head.span_of(&link.into())
                && (self.request.as_points(&stream.head.spans[span])
                    || self.request.plan.cell(link.node.window).is_none())
                && stream.tilings(span).all(|coverage| coverage.add(link.into()))
            {
                let cells = cells(row);
                let size = size_of::<Link>() + cells.iter().map(|cell| cell.len()).sum::<usize>();
                let Some(left) = budget.checked_sub(size as u64) else { return ControlFlow::Break(()) };
                *budget = left;
                self.frames.send(&Item::Chunks { stream: stream.index, link, cells });
            }
            ControlFlow::Continue(())
        })
    }

    /// An open-ended search would plan for every later partition, so this one widens step by step.
    pub(super) fn send_successors(&mut self) {
        for tail in [false, true] {
            let (mut from, mut reach) = (self.request.plan.windows().end, SEARCH_GROWTH);
            loop {
                let spans =
                    self.streams.iter().flat_map(|stream| stream.coverage.iter().map(|c| (stream.head.stream, c)));
                let spans = spans.filter(|(_, coverage)| coverage.needs_successor()).map(|(id, c)| (id, *c.span()));
                let spans: Vec<_> = spans.filter(|(_, span)| span.tail == tail && span.last.window >= from).collect();
                if spans.is_empty() {
                    break;
                }
                let arguments = [
                    Argument::new(self.layout.clock.start(from)),
                    Argument::new(self.layout.clock.start(from.plus(reach))),
                    Argument::streams(spans.iter().map(|(id, _)| *id)),
                    Argument::new(spans.iter().map(|(_, span)| span.last.chain.0).collect::<Vec<_>>()),
                ];
                self.search_successors(tail, &(from..from.plus(reach)), &arguments);
                (from, reach) = (from.plus(reach), reach.saturating_mul(SEARCH_GROWTH));
            }
        }
    }

    fn search_successors(&mut self, tail: bool, windows: &Range<Window>, arguments: &[Argument]) {
        // Chunks can expire before digests, but the tail has no digests.
        let (relation, column) = if tail { ("chunks", "link") } else { ("digests", "rows::bytea") };
        let (around, plan) = self.layout.around(relation, windows);
        let sql = format!(
            "SELECT span.stream, (SELECT {column} FROM {} AS record WHERE {around} AND time >= $1 AND time < $2 \
             AND record.stream = span.stream AND record.chain = span.chain ORDER BY time, seq LIMIT 1) \
             FROM unnest($3, $4) AS span(stream, chain)",
            self.layout.relation(relation)
        );
        plan.for_all_rows(&sql, arguments, |row| {
            let link = if tail { Link::decode(row.bytes(1)).ok() } else { link_in_digest(row.bytes(1)) };
            if let Some(link) = link
                && let Some(stream) = find(self.streams, row.stream(0))
                && let Some(span) = stream.head.span_of(&link.into())
                && stream.tilings(span).all(|coverage| coverage.set_successor(link))
            {
                self.frames.send(&Item::Successor { stream: stream.index, link });
            }
        });
    }
}

impl Reading<'_> {
    pub(super) fn send_extremes(&mut self) {
        if self.request.extremes.is_empty() {
            return;
        }
        self.swap_tilings();
        for (_, width) in self.layout.levels() {
            if width == 1 {
                self.send_record_extremes();
            } else if self.request.takes_summaries {
                self.send_summaries(width);
            }
        }
        self.swap_tilings();
    }

    fn swap_tilings(&mut self) {
        self.streams.iter_mut().for_each(|stream| std::mem::swap(&mut stream.coverage, &mut stream.of_extremes));
    }

    fn send_summaries(&mut self, width: i64) {
        let (wanted, request) = (self.missing_buckets(width, &Window::ALL), self.request);
        let _ = self.layout.fetch_where("summaries", &format!("width = {width}"), ", summary", wanted, |row| {
            if let Some(stream) = find(self.streams, row.stream(0))
                && let Ok(mut summary) = Format::SUMMARY.whole(row.bytes(1), Summary::read)
                && let bucket = summary.bucket()
                && request.plan.cell(bucket.start).is_some_and(|cell| bucket.end <= cell.end)
                && let Some(span) = stream.head.span_of(&summary.run)
                && stream.coverage[span].add(summary.run)
            {
                let cell = |id: usize| summary.cells.get(id).copied().unwrap_or_default();
                summary.cells = request.extremes.iter().map(|id| cell(id.0.into())).collect();
                self.frames.send(&Item::Summary { stream: stream.index, summary });
            }
            ControlFlow::Continue(())
        });
    }

    fn send_record_extremes(&mut self) {
        let columns = self.request.extremes.iter().map(|id| format!(", extremes[{}]", u32::from(id.0) + 1));
        let select = format!(", rows::bytea{}", columns.collect::<String>());
        let _ = self.layout.fetch("digests", &select, self.missing_buckets(1, &Window::ALL), |row| {
            if let Some(stream) = find(self.streams, row.stream(0))
                && let Some(link) = link_in_digest(row.bytes(1))
                && let Some(span) = stream.head.span_of(&link.into())
                && stream.coverage[span].add(link.into())
            {
                self.frames.send(&Item::Extremes { stream: stream.index, link, cells: cells(row) });
            }
            ControlFlow::Continue(())
        });
    }
}
