//! Sends extremes: from the widest summaries that are live, and record by record for the rest.

use super::records::{cells, link_in_digest};
use super::{Reading, find};
use std::ops::ControlFlow;
use timecrypt_core::codec::Format;
use timecrypt_core::ids::Window;
use timecrypt_core::record::Summary;
use timecrypt_core::reply::Item;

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
