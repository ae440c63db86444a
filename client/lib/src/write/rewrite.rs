//! Rewriting: check old records against the signed log, drop them from the spans, and append what
//! replaces them.
//!
//! A chunk's key is symmetric, so a reader together with the store could forge one. Without the
//! check, a rewrite would put the writer's signature on that forgery.

use super::batch::Batch;
use super::spool::{Mark, Spool};
use crate::crypto::merkle;
use crate::data::points::Points;
use crate::data::time::Timestamp;
use crate::data::value::Value;
use crate::error::{Error, Result, verify};
use crate::read::opener::{Event, Wanted};
use crate::read::pager::{Page, Pager};
use crate::table::definition::{Column, Role};
use crate::table::log::{Intent, SignedBatch, decode_leaves};
use crate::table::stream::Stream;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::{ChainId, StreamId, Window};
use timecrypt_core::request::{Plan, Request, Source};
use tokio_postgres::types::Type;

impl Batch {
    /// Fails unless each record of `page` is in a batch that a writer of its stream has signed.
    fn check_against_log(&mut self, page: &Page, streams: &[Arc<Stream>]) -> Result<()> {
        let mut unproven: HashMap<_, _> =
            page.iter().map(|(stream, record)| (record.leaf, streams[*stream].id)).collect();
        let (directory, mut signed) = (self.table.state().directory, None);
        let mut nonces: BTreeSet<Vec<u8>> = page.iter().map(|(_, record)| record.link.node.nonce.0.to_vec()).collect();
        let call =
            self.table.call("read_log($1, $2)").bind(Type::BYTEA_ARRAY, nonces.iter().cloned().collect::<Vec<_>>());
        // The leaves of the current batch that no piece has claimed yet.
        let mut unclaimed = HashSet::new();
        self.session.query(call, |row| {
            let leaves = decode_leaves(row.get(3)?)?;
            let root = merkle::Tree::new(leaves).root();
            if let Some(batch) = row.get(2)? {
                let batch = SignedBatch::verify(batch, &directory)?;
                verify(
                    batch.root == root && nonces.remove(&batch.nonce.0[..]),
                    "The log of a batch is not the signed one.",
                )?;
                (unclaimed, signed) = (leaves.iter().copied().collect(), Some(batch));
            } else {
                verify(unclaimed.remove(&root), "A piece of the log is not in its batch.")?;
                for stream in leaves.iter().filter_map(|leaf| unproven.remove(&Some(*leaf))) {
                    signed.iter().try_for_each(|batch: &SignedBatch| batch.check_stream(stream, &directory))?;
                }
            }
            Ok(())
        })?;
        verify(unproven.is_empty(), "A record is not the one that its writer signed.")
    }

    /// Calls `visit` with the checked points of each record that `pager` finds.
    fn for_each_checked(&mut self, mut pager: Pager, mut visit: impl FnMut(usize, Points) -> Result<()>) -> Result<()> {
        pager.with_leaves = true;
        while let Some(page) = pager.next(&mut self.session)? {
            if !page.is_empty() {
                self.check_against_log(&page, &pager.streams)?;
            }
            for (stream, record) in page {
                visit(stream, record.points(&self.columns, self.state.definition.window)?)?;
            }
        }
        Ok(())
    }

    /// Moves all records of some chains, in order of their streams, to as few records as hold them.
    /// Nothing must have been appended yet. Gives the number of rows.
    pub fn compact(&mut self, chosen: &[(StreamId, Vec<ChainId>)]) -> Result<u64> {
        self.intent = Intent::Compaction;
        let fields = self.columns.iter().map(|slot| slot.column.clone()).filter(|column| column.role == Role::Field);
        // The spool's one tag is the index of the stream.
        let name = (0..)
            .map(|n| format!("stream {n}"))
            .find(|name| self.state.definition.slot(name).is_err())
            .unwrap_or_default();
        let mut spool = Spool::new(&fields.chain([Column::tag(&name, crate::Kind::BigInt)]).collect::<Vec<_>>())?;
        let streams = chosen.iter().map(|(stream, _)| self.chains(*stream).stream.clone()).collect();
        let mut pager = Pager::new(&self.table, self.columns.clone(), streams, Window::ALL);
        pager.chains = chosen.iter().flat_map(|(_, chains)| chains).copied().collect();
        pager.chains.sort_unstable();
        let chains = pager.chains.clone();
        self.for_each_checked(pager, |stream, points| {
            let stream = spool.stream(&[Value::Int(stream as i64)])?;
            spool.extend(stream, &points)
        })?;

        for (stream, _) in chosen {
            self.chains(*stream).drop_chains(|chain| chains.binary_search(&chain).is_ok());
        }
        for (stream, mut reader) in spool.readers(&self.columns.clone(), Mark::END, |_| true)? {
            let Value::Int(index) = *stream.tag(&name) else { continue };
            self.append_all(chosen[index as usize].0, false, |_| reader.next())?;
        }
        Ok(spool.rows())
    }

    /// Deletes a stream's rows in `range`. Nothing must have been appended to it yet. Gives their
    /// number, and the other rows of the windows at its edges, which the caller must append again.
    pub fn delete(&mut self, stream: StreamId, range: &Range<Timestamp>) -> Result<(u64, [Points; 2])> {
        let (window, listed) = (self.state.definition.window, self.chains(stream).stream.clone());
        let (touched, mut kept) = (
            window.touched(range),
            [(); 2].map(|()| Points::new(self.columns[1..].iter().map(|slot| slot.column.kind))),
        );
        if !self.chains(stream).head.spans.iter().any(|span| span.overlaps(&touched)) {
            return Ok((0, kept));
        }
        for edge in BTreeSet::from([touched.start, touched.end.plus(-1)]) {
            let pager = Pager::new(&self.table, self.columns.clone(), vec![listed.clone()], edge..edge.plus(1));
            self.for_each_checked(pager, |_, points| {
                let deleted = points.rows_in(range);
                kept[0].extend(&points, 0..deleted.start);
                kept[1].extend(&points, deleted.end..points.len());
                Ok(())
            })?;
        }
        kept.iter_mut().for_each(Points::sort);

        let (time, mut rows, mut tiled) = ([self.state.definition.time()], 0, None);
        let request = Request { plan: Plan::uniform(touched, Source::Total), ..Request::heads(vec![stream]) };
        self.session.read(&self.table, &Wanted::new(request, &time, &[], &time), |_, event| {
            match event {
                Event::Moments { moments, .. } => rows += moments.count,
                Event::Record(record) => rows += record.points(&time, window)?.len() as u64,
                Event::Tiled(spans) => tiled = Some(spans.to_vec()),
                Event::Extremes { .. } => {}
            }
            Ok(())
        })?;
        self.chains(stream).drop_range(&tiled.ok_or_else(|| Error::unverified("The head of a stream is missing."))?);
        Ok((rows.saturating_sub((kept[0].len() + kept[1].len()) as u64), kept))
    }
}
