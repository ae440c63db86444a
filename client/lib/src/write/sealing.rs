//! Seals a batch's records, and grows the trees of their chains.

use super::batch::Batch;
use super::locks::read_paths;
use super::pieces::Sealed;
use crate::spool::{Mark, Spool};
use std::ops::Range;
use timecrypt_core::digest::GroupKey;
use timecrypt_core::head::Span;
use timecrypt_core::ids::{Scheme, StreamId, Window};
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::tally::Tally;
use timecrypt_seal::data::time::{Timestamp, WindowLength};
use timecrypt_seal::directory::Ciphers;
use timecrypt_seal::error::Result;
use timecrypt_seal::record::chunk::{MAX_ROWS, TARGET_BYTES};
use timecrypt_seal::record::grower::{Grower, Grown, Path, Tools};
use timecrypt_seal::schema::Attribute;

/// The open nodes of this many streams are read together.
const PATHS_AT_ONCE: usize = 256;
/// About this many values of a write are compressed beforehand, to find the widths of its columns.
const SURVEYED_VALUES: u64 = 400_000;

/// The stream that records are being added to.
pub struct Growing {
    stream: StreamId,
    ciphers: Ciphers,
    /// Each with its span as it was before.
    growers: Vec<(Span, Grower)>,
}

/// Where the record ends that begins at row `start`.
fn record_end(window: WindowLength, points: &Points, start: usize) -> usize {
    let next_window = window.start(window.window(Timestamp(points.times()[start])).plus(1));
    let in_window = points.times()[start..].partition_point(|&time| time < next_window.0);
    start + points.fitting(start, in_window.min(MAX_ROWS), TARGET_BYTES)
}

impl Batch {
    /// Widens the columns for the first records of each stream of `spool`, so that the quiet windows of a
    /// write get the size of its busy ones.
    pub fn survey(&mut self, spool: &Spool) -> Result<()> {
        let (definition, streams) = (&*self.state.definition, spool.streams().max(1));
        if definition.chunk_bytes.is_some() || definition.has_compact_chunks || spool.rows() <= streams as u64 {
            return Ok(());
        }
        let rows = (SURVEYED_VALUES / self.columns.len() as u64) as usize;
        let mut left = rows;
        for (_, mut reader) in spool.readers(&self.columns, Mark::END, |_| true)? {
            let stop = if spool.rows() as usize <= rows { 0 } else { left.saturating_sub(rows.div_ceil(streams)) };
            while left > stop
                && let Some(points) = reader.next()?
            {
                let mut start = 0;
                while start < points.len() && left > stop {
                    let end = record_end(definition.window, &points, start);
                    for (attribute, series) in self.columns.iter().zip(&points.columns) {
                        self.widths.encode((definition, attribute), (series, start..end), &mut self.scratch.plain)?;
                    }
                    (left, start) = (left.saturating_sub(end - start), end);
                }
            }
            if left == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Seals all that `next` gives: points with [`Self::columns`], in time order throughout.
    pub fn append_all(
        &mut self,
        stream: StreamId,
        tail: bool,
        mut next: impl FnMut(&mut Self) -> Result<Option<Points>>,
    ) -> Result<()> {
        let mut waiting = Points::new([]);
        while let Some(points) = next(self)? {
            waiting.append(points);
            self.append(stream, &mut waiting, tail, true)?;
        }
        self.append(stream, &mut waiting, tail, false)
    }

    /// Seals rows of `points`. With `more_follow`, it leaves in `points` those of the last record,
    /// which may fill up yet.
    fn append(&mut self, stream: StreamId, points: &mut Points, tail: bool, more_follow: bool) -> Result<()> {
        let (window, mut start) = (self.state.definition.window, 0);
        while start < points.len() {
            let rows = start..record_end(window, points, start);
            if more_follow && rows.end == points.len() {
                break;
            }
            let tally = |attribute: &Attribute| {
                attribute.tally((&self.columns, points), rows.clone(), Precision::Fixed, [true; 2])
            };
            let tallies: Vec<_> = self.summed.iter().filter(|_| !tail).map(tally).collect();
            start = rows.end;
            self.seal(
                stream,
                (window.window(Timestamp(points.times()[rows.start])), 0),
                Some((points, rows)),
                &tallies,
            )?;
        }
        if start > 0 && more_follow {
            *points = points.slice(start..points.len());
        }
        Ok(())
    }

    /// Seals a record that has digests and extremes, and no chunks. `tallies` are of the columns that have digests.
    pub fn append_tallies(
        &mut self,
        stream: StreamId,
        window: Window,
        downsampled_width: u32,
        tallies: &[Tally],
    ) -> Result<()> {
        self.seal(stream, (window, downsampled_width), None, tallies)
    }

    /// Without `tallies`, the record goes to the tail.
    fn seal(
        &mut self,
        stream: StreamId,
        (window, downsampled_width): (Window, u32),
        points: Option<(&Points, Range<usize>)>,
        tallies: &[Tally],
    ) -> Result<()> {
        let mut growing = match self.growing.take_if(|growing| growing.stream == stream) {
            Some(growing) => growing,
            None => {
                self.finish_trees()?;
                Growing { stream, ciphers: Ciphers::new(self.amendment.directory.clone(), stream), growers: Vec::new() }
            }
        };
        let (definition, tail) = (self.state.definition.clone(), tallies.is_empty());
        let scheme =
            Scheme { generation: self.amendment.directory.ledger.generation_of(stream), schema: definition.schema };
        let cipher = growing.ciphers.of(scheme.generation, downsampled_width)?;
        let like = (scheme, tail, downsampled_width);
        let (link, before) =
            self.locked.chains(stream).next_link(window, like, self.pieces.nonce, &definition, &cipher.keys)?;

        let width = |is_there: bool| if is_there { usize::from(definition.width()) } else { 0 };
        let [mut chunks, mut digests, mut extremes] =
            [points.is_some(), !tail, !tail].map(|is_there| vec![Vec::new(); width(is_there)]);
        if let Some((points, rows)) = points {
            for (attribute, series) in self.columns.iter().zip(&points.columns) {
                self.widths.encode((&definition, attribute), (series, rows.clone()), &mut self.scratch.plain)?;
                chunks[usize::from(attribute.id.0)] = cipher.seal_chunk(attribute, &link, &mut self.scratch)?;
            }
            self.locked.chains(stream).has_new_chunks = true;
        }
        for (attribute, tally) in self.summed.iter().zip(tallies) {
            let (key, at) = (GroupKey { stream, column: attribute.id, scheme }, usize::from(attribute.id.0));
            digests[at] = cipher.seal_digest(&key, attribute, &link, &tally.moments)?;
            if attribute.is_like_field() {
                extremes[at] = cipher.seal_extremes(attribute, &link, tally.extremes.as_ref(), &mut self.scratch)?;
            }
        }
        let cells = [&chunks, &digests, &extremes].map(|cells| cells.iter().map(Vec::as_slice).collect());
        let branch = self.pieces.add(Sealed { stream, link, cells }, tail.then_some(&before.root.hashes[0]));

        if tail {
            self.locked.chains(stream).move_root(&before.root, branch);
        } else {
            let known = growing.growers.iter().position(|(span, _)| span.last.chain == link.node.chain);
            let path = (known.is_none() && link.node.seq > 1).then(|| self.path(stream, &before)).transpose()?;
            let Self { levels, summed: attributes, scratch, pieces, .. } = self;
            let tools = &mut Tools { stream, levels, attributes, cipher, scratch, nodes: &mut pieces.nodes };
            digests.retain(|digest| !digest.is_empty());
            let record =
                Grown { branch, totals: Some((digests, tallies.iter().map(|tally| tally.extremes.clone()).collect())) };
            match (known, path) {
                (Some(at), _) => growing.growers[at].1.push(record, tools)?,
                (None, None) => growing.growers.push((before, Grower::new(record))),
                (None, Some(path)) => {
                    let mut grower = Grower::resume(path, &before, tools)?;
                    grower.push(record, tools)?;
                    growing.growers.push((before, grower));
                }
            }
        }
        self.growing = Some(growing);
        self.pieces.send_if_full(&mut self.session.store)
    }

    /// The open nodes above the last record of `span`. Those of the next streams are read with them.
    fn path(&mut self, stream: StreamId, span: &Span) -> Result<Path> {
        if !self.locked.paths.contains_key(&(stream, span.last.chain)) {
            let tip = |span: &Span| (span.last.chain, span.last.seq, span.last.seq);
            let (mut streams, mut only) = (vec![stream], vec![tip(span)]);
            let next = self.order.iter().skip_while(|id| **id != stream).take(PATHS_AT_ONCE);
            for (id, chains) in next.filter_map(|id| self.locked.streams.get_key_value(id)) {
                for span in chains.extensible().filter(|other| !other.tail && other.scheme.schema == span.scheme.schema)
                {
                    streams.push(*id);
                    only.push(tip(span));
                }
            }
            streams.sort_unstable();
            streams.dedup();
            let known = (&self.table, &*self.state.definition);
            self.locked.paths = read_paths(&mut self.session, known, streams, only)?.1;
        }
        Ok(self.locked.paths.remove(&(stream, span.last.chain)).unwrap_or_default())
    }

    /// Completes the trees of the stream that records were last added to, and gives its spans their roots.
    pub(super) fn finish_trees(&mut self) -> Result<()> {
        let Some(Growing { stream, mut ciphers, growers }) = self.growing.take() else { return Ok(()) };
        let Self { levels, summed: attributes, scratch, pieces, locked, .. } = self;
        for (before, grower) in growers {
            let cipher = ciphers.of(before.scheme.generation, before.downsampled_width)?;
            let root =
                grower.finish(&mut Tools { stream, levels, attributes, cipher, scratch, nodes: &mut pieces.nodes })?;
            locked.chains(stream).move_root(&before.root, root);
        }
        Ok(())
    }
}
