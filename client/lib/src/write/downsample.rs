//! Replaces the records of a downsampled range by one for each of its buckets.

use crate::handle::{State, Table};
use crate::read::columns::slices;
use crate::read::subread::{Granularity, Subread};
use crate::write::batch::Batch;
use crate::write::rewrite::count_and_find;
use std::ops::Range;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_seal::data::time::{Timestamp, hull, intersect};
use timecrypt_seal::directory::log::{Intent, VerifiedHead};
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::downsampling::DownsampledRange;
use timecrypt_seal::verify::walk::Extent;

/// A downsampled range with this many downsampled spans of one stream is downsampled anew into one.
const MAX_DOWNSAMPLED_SPANS: usize = 4;

/// A bucket that begins in erased time has no key, so its later records stay as they are.
fn unerased(state: &State, stream: StreamId, coarse: &DownsampledRange) -> Range<Timestamp> {
    let (definition, before) = (&state.definition, state.directory.ledger.erased_before(stream));
    let start = (before > Window::ALL.start)
        .then(|| definition.downsampled_cut(coarse.width).ceil(definition.window.start(before)));
    intersect(&coarse.times, &(start.unwrap_or(coarse.times.start)..coarse.times.end))
}

/// The spans of `head` that may have records to downsample in `coarse`.
fn due(state: &State, head: &Head, coarse: &DownsampledRange, rekeys: bool) -> Vec<Span> {
    let windows = state.definition.downsampled_cut(coarse.width).windows(&unerased(state, head.stream, coarse));
    let mut spans: Vec<_> = head.spans.iter().filter(|span| span.overlaps(&windows)).copied().collect();
    if spans.iter().filter(|span| span.downsampled_width > 0).count() < MAX_DOWNSAMPLED_SPANS {
        let generation = if rekeys { state.directory.ledger.generation_of(head.stream) } else { 0 };
        spans.retain(|span| span.downsampled_width != coarse.width || span.scheme.generation < generation);
    }
    spans
}

impl Batch {
    /// Nothing must have been appended to the stream yet.
    fn downsample(&mut self, stream: StreamId, coarse: &DownsampledRange, rekeys: bool) -> Result<()> {
        let state = self.state.clone();
        let (cut, due) =
            (state.definition.downsampled_cut(coarse.width), due(&state, &self.chains(stream).head, coarse, rekeys));
        let around = |windows: Range<Window>| {
            intersect(&cut.around(&state.definition.window.times(&windows)), &unerased(&state, stream, coarse))
        };
        let Some(spanned) = due.iter().map(Span::windows).reduce(hull) else { return Ok(()) };
        // A span may pass over the downsampled range and have no record in it.
        let (mut occupied, mut records) = (None, 0);
        count_and_find(
            &self.table,
            &mut self.session,
            vec![(stream, cut.windows(&around(spanned)))],
            |_, _, extents, _| {
                occupied =
                    extents.iter().filter(|extent| due.contains(&extent.span)).filter_map(Extent::windows).reduce(hull);
                records = extents.iter().map(|extent| extent.records).sum();
            },
        )?;
        let Some(times) = occupied.map(around) else { return Ok(()) };

        self.intent = Intent::Retention;
        let deleted = self.chains(stream).head.deleted;
        self.drop_windows(vec![(stream, cut.windows(&times))], |_, _| {})?;
        // Buckets that are only sealed again lose nothing.
        if due.iter().all(|span| span.downsampled_width == coarse.width) {
            self.chains(stream).head.deleted = deleted;
        }
        let source = [self.chains(stream).stream.clone()];
        for times in slices(&cut, times, records) {
            let subread = Subread::new(&state.directory.ledger, &source, times, Granularity::Downsampled(cut.clone()));
            for (start, tallies) in self.session.totals(&self.table, &state, subread, &cut.buckets)? {
                self.append_tallies(stream, cut.window(start), coarse.width, &tallies)?;
            }
        }
        Ok(())
    }
}

impl Table {
    /// Downsamples whatever is finer than the definition says or, with `rekeys`, of an earlier generation.
    pub(crate) fn downsample(&self, rekeys: bool) -> Result<()> {
        let definition = self.state().definition;
        for coarse in definition.downsampled.iter().filter(|_| definition.append_only.is_none()) {
            let is_due = |state: &State, VerifiedHead { head, .. }: &VerifiedHead| {
                !state.directory.ledger.derived.contains_key(&head.stream)
                    && !due(state, head, coarse, rekeys).is_empty()
            };
            self.for_streams_where(is_due, |batch, streams| {
                // Another client may have made the downsampled range coarser, and then downsamples it.
                let is_current = batch.state.definition.downsampled.contains(coarse);
                for stream in streams.iter().filter(|_| is_current) {
                    batch.downsample(stream.id, coarse, rekeys)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
