//! Replaces the records of a downsampled range by one for each of its buckets.

use crate::handle::{State, Table};
use crate::read::pager::LogCheck;
use crate::write::batch::Batch;
use crate::write::rewrite::count_and_tile;
use std::collections::BTreeMap;
use std::ops::Range;
use timecrypt_core::coverage::Coverage;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_core::request::{Plan, Request, Source};
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::tally::Tally;
use timecrypt_seal::data::time::{hull, intersect};
use timecrypt_seal::directory::log::{Intent, VerifiedHead};
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::downsampling::DownsampledRange;
use timecrypt_seal::verify::opener::{Event, Wanted};

/// A downsampled range with this many downsampled spans of one stream is downsampled anew into one.
const MAX_DOWNSAMPLED_SPANS: usize = 4;

/// The spans of `head` that may have records to downsample in `coarse`.
fn due(state: &State, head: &Head, coarse: &DownsampledRange, rekeys: bool) -> Vec<Span> {
    let windows = state.definition.downsampled_cut(coarse.width).windows(&coarse.times);
    let mut spans: Vec<_> = head.spans.iter().filter(|span| span.overlaps(&windows)).copied().collect();
    if spans.iter().filter(|span| span.downsampled_width > 0).count() < MAX_DOWNSAMPLED_SPANS {
        let generation = if rekeys { state.directory.ledger.generation_of(head.stream) } else { 0 };
        spans.retain(|span| span.downsampled_width != coarse.width || span.scheme.generation < generation);
    }
    spans
}

impl Batch {
    /// Nothing must have been appended to the stream yet.
    fn downsample(
        &mut self,
        stream: StreamId,
        coarse: &DownsampledRange,
        rekeys: bool,
        log: &mut LogCheck,
    ) -> Result<()> {
        let state = self.state.clone();
        let (cut, due) =
            (state.definition.downsampled_cut(coarse.width), due(&state, &self.chains(stream).head, coarse, rekeys));
        let around =
            |windows: Range<Window>| intersect(&cut.around(&state.definition.window.times(&windows)), &coarse.times);
        let Some(spanned) = due.iter().map(Span::windows).reduce(hull) else { return Ok(()) };
        // A span may pass over the downsampled range and have no record in it.
        let mut occupied = None;
        count_and_tile(
            &self.table,
            &mut self.session,
            vec![(stream, cut.windows(&around(spanned)))],
            |_, _, tiled| {
                let runs = tiled.iter().filter(|coverage| due.contains(coverage.span())).filter_map(Coverage::whole);
                occupied = runs.map(|run| run.first.node.window..run.last.window.plus(1)).reduce(hull);
            },
        )?;
        let Some(times) = occupied.map(around) else { return Ok(()) };

        self.intent = Intent::Retention;
        self.drop_windows(vec![(stream, cut.windows(&times))], |_, _| {})?;
        self.append_downsampled(stream, cut.windows(&times), coarse.width, log)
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
                let mut log = LogCheck::default();
                for stream in streams.iter().filter(|_| is_current) {
                    batch.downsample(stream.id, coarse, rekeys, &mut log)?;
                }
                log.settle(self, &mut batch.session)
            })?;
        }
        Ok(())
    }
}

// Adds up records one by one, each checked against the signed log.
//
// A sum's tag is symmetric, so a reader together with the store could forge one. Downsampling deletes
// the only evidence of that and signs the result, and so takes no sum, rollup or summary.

/// Records are read until they have about this many digests.
const DIGESTS_AT_ONCE: u64 = 20_000;

/// By a bucket's first window, a tally for each column that has digests.
type Buckets = BTreeMap<Window, Vec<Tally>>;

impl Batch {
    /// The number of records that start in `windows`, and the windows from the first to the last.
    fn records_in(&mut self, stream: StreamId, windows: Range<Window>) -> Result<(u64, Range<Window>)> {
        let (time, mut runs) = ([self.state.definition.time()], Vec::new());
        let request = Request { plan: Plan::uniform(windows.clone(), Source::Total), ..Request::heads(vec![stream]) };
        let mut wanted = Wanted::new(request, &time, &[], &time);
        wanted.splits_downsampled = true;
        self.session.read(&self.table, &wanted, |_, event| {
            if let Event::Tiled(spans) = event {
                runs.extend(spans.iter().filter_map(Coverage::whole).copied());
            }
            Ok(())
        })?;
        let start = runs.iter().map(|run| run.first.node.window).min().unwrap_or(windows.end);
        let end = runs.iter().map(|run| run.last.window.plus(1)).max().unwrap_or(windows.end);
        Ok((runs.iter().map(|run| run.records()).sum(), start..end))
    }

    fn add_records(
        &mut self,
        stream: StreamId,
        windows: Range<Window>,
        bucket: impl Fn(Window) -> Window,
        (buckets, log): (&mut Buckets, &mut LogCheck),
    ) -> Result<()> {
        let definition = &self.state.definition;
        let attributes = definition.summed();
        let (positions, extremes): (Vec<usize>, Vec<Attribute>) =
            attributes.iter().cloned().enumerate().filter(|(_, attribute)| attribute.is_like_field()).unzip();
        let request = Request {
            plan: Plan::uniform(windows, Source::Buckets { width: 1, origin: Window(0) }),
            points_before: definition.derived.iter().map(|attribute| attribute.since).max().unwrap_or(0),
            ..Request::heads(vec![stream])
        };
        let mut wanted = Wanted::new(request, &attributes, &extremes, &self.columns);
        (wanted.with_squares, wanted.with_leaves, wanted.splits_downsampled) = (true, true, true);
        let mut add = |window: Window, at: usize, tally: Tally| {
            let tallies = buckets.entry(bucket(window)).or_insert_with(|| vec![Tally::default(); attributes.len()]);
            tallies[at].merge(tally, attributes[at].column.kind);
        };
        self.session.read(&self.table, &wanted, |_, event| {
            match event {
                Event::Moments { window, column, moments } => add(window, column, Tally { moments, extremes: None }),
                Event::Extremes { run, column, extremes, .. } => {
                    add(run.last.window, positions[column], Tally { extremes, ..Tally::default() });
                }
                Event::Leaf(link, leaf) => log.add_leaf(stream, &link, Some(leaf)),
                Event::Record(record) => {
                    log.add_leaf(stream, &record.link, record.leaf);
                    let points = record.points(&self.columns, definition.window)?;
                    for (at, attribute) in attributes.iter().enumerate() {
                        let tally =
                            attribute.tally((&self.columns, &points), 0..points.len(), Precision::Fixed, [true; 2]);
                        add(record.link.node.window, at, tally);
                    }
                }
                Event::Tiled(_) => {}
            }
            Ok(())
        })?;
        if log.is_full() { log.settle(&self.table, &mut self.session) } else { Ok(()) }
    }

    /// Appends a downsampled record for each bucket of `width` windows that has stored records in `windows`.
    /// The caller must settle `log` before it signs.
    pub(super) fn append_downsampled(
        &mut self,
        stream: StreamId,
        windows: Range<Window>,
        width: u32,
        log: &mut LogCheck,
    ) -> Result<()> {
        let origin = self.state.definition.downsampled_cut(width).window(timecrypt_seal::data::time::Timestamp(0));
        let bucket = |window: Window| window.floor(width.into(), origin);
        let most = DIGESTS_AT_ONCE / self.state.definition.summed().len() as u64;
        let (mut left, mut open) = (vec![windows], Buckets::new());
        while let Some(windows) = left.pop() {
            let (records, windows) = self.records_in(stream, windows)?;
            let middle = windows.start.plus((windows.end.0 - windows.start.0) / 2);
            if records > most && middle > windows.start {
                left.extend([middle..windows.end, windows.start..middle]);
                continue;
            } else if records > 0 {
                self.add_records(stream, windows, bucket, (&mut open, log))?;
            }
            let unfinished = left.last().map_or_else(Buckets::new, |next| open.split_off(&bucket(next.start)));
            for (window, tallies) in std::mem::replace(&mut open, unfinished) {
                self.append_tallies(stream, window, width, &tallies)?;
            }
        }
        Ok(())
    }
}
