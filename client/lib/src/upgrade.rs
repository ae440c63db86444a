//! Brings a table from format 1 to format 2.
//!
//! No ciphertext changes, so keys, grants and checkpoints stay good. Each record is checked against
//! the leaf that its own batch signed, and stored again with its proofs and a tree above it. A stream
//! and its envelopes change in one batch, and their new heads say that they are done.

use crate::audit::replay::{Lineage, SignedRecords};
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::store::{Kept, StreamRow};
use crate::write::batch::Batch;
use crate::write::pieces::Sealed;
use crate::write::upkeep::STREAMS_AT_ONCE;
use std::collections::{BTreeMap, BTreeSet};
use timecrypt_core::digest;
use timecrypt_core::fact::Fact;
use timecrypt_core::head::{Deleted, Head, Span};
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::record::Cells;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::{Ciphers, FORMAT};
use timecrypt_seal::error::{Error, Result, verify};
use timecrypt_seal::record::grower::{Grower, Grown, Tools};
use timecrypt_seal::schema::Attribute;

const ROWS_AT_ONCE: usize = 128;
/// A batch takes streams until they have about this many records, so that a kill loses little.
const RECORDS_AT_ONCE: u64 = 50_000;
/// Besides its records, a stream has rollups and may have dead rows.
const SPARE_ROWS: u64 = 10_000_000;

/// What an upgrade did.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Upgraded {
    /// False if the table was up to date.
    pub has_changed: bool,
    /// The records that it checked and kept.
    pub records: u64,
    /// Those that were missing, or not what their writers had signed.
    pub dropped: u64,
}

/// The genuine records of one stream, as they become spans with trees.
struct Rebuilding<'a> {
    old: Head,
    /// `None` if the history does not lead to its head.
    signed: Option<&'a Lineage>,
    ciphers: Ciphers,
    summed: Vec<Attribute>,
    /// By the index of its old span, the span that is growing. One of the tail has no grower.
    growing: BTreeMap<usize, (Span, Option<Grower>)>,
    spans: Vec<Span>,
}

impl Rebuilding<'_> {
    /// The record in a row with the index of its span, if it is live and is what its writer signed.
    fn genuine<'r>(&self, row: StreamRow<'r>, has_chunks: bool) -> Option<(usize, Sealed<'r>)> {
        let in_digest = || Some(digest::groups(row.digests.first()?).ok()?[0].first_run().first);
        let link = Link::decode(row.parts[0]).ok().or_else(in_digest).filter(|_| matches!(row.kept, Kept::Record))?;
        let at = self.old.span_of(&link.into())?;
        let (has_chunks, has_digests) =
            (has_chunks && self.old.spans[at].downsampled_width == 0, !self.old.spans[at].tail);
        let lists = [(row.chunks, has_chunks), (row.digests, has_digests), (row.extremes, has_digests)];
        let cells = lists.map(|(cells, is_there)| if is_there { cells.into() } else { Cells::new() });
        let record = Sealed { stream: self.old.stream, link, cells };
        let is_signed = |of_chunks: bool| {
            self.signed.is_some_and(|signed| signed.birth(record.stream, &link.node, record.leaf(of_chunks)).is_some())
        };
        let is_new = self.growing.get(&at).is_none_or(|(span, _)| span.last.seq < link.node.seq);
        (is_new && (!has_chunks || is_signed(true)) && (!has_digests || is_signed(false))).then_some((at, record))
    }

    /// Calls `work` with the tools for a span.
    fn with_tools<T>(
        &mut self,
        batch: &mut Batch,
        span: &Span,
        work: impl FnOnce(&mut Tools<'_>) -> Result<T>,
    ) -> Result<T> {
        let (Batch { levels, scratch, pieces, .. }, stream) = (batch, self.old.stream);
        let attributes = &self.summed[..self.summed.partition_point(|attribute| attribute.since <= span.scheme.schema)];
        let cipher = self.ciphers.of(span.scheme.generation, span.downsampled_width)?;
        work(&mut Tools { stream, levels, attributes, cipher, scratch, nodes: &mut pieces.nodes })
    }

    fn end_span(&mut self, batch: &mut Batch, at: usize) -> Result<()> {
        let Some((mut span, grower)) = self.growing.remove(&at) else { return Ok(()) };
        if let Some(grower) = grower {
            span.root = self.with_tools(batch, &span, |tools| grower.finish(tools))?;
        }
        self.spans.push(span);
        Ok(())
    }

    fn add(&mut self, batch: &mut Batch, at: usize, record: Sealed<'_>) -> Result<()> {
        let (link, old, [_, digests, extremes]) = (record.link, self.old.spans[at], record.cells.clone());
        if self.growing.get(&at).is_some_and(|(span, _)| span.last != link.previous) {
            self.end_span(batch, at)?;
        }
        let (before, mut grower) = self.growing.remove(&at).unzip();
        let previous = before.map_or(Hash::default(), |span| span.root.hashes[0]);
        let (root, mut grower) =
            (batch.pieces.add_again(record, old.tail.then_some(&previous)), grower.take().flatten());
        let first = before.unwrap_or(Span { first_seq: link.node.seq, first_window: link.node.window, ..old });
        if !old.tail {
            self.with_tools(batch, &old, |tools| {
                let mut totals = (Vec::new(), Vec::new());
                for attribute in tools.attributes {
                    let [digest, sealed] =
                        [&digests, &extremes].map(|cells| cells.get(usize::from(attribute.id.0)).copied());
                    let open = |sealed| tools.cipher.open_extremes(attribute, &link, sealed, tools.scratch);
                    totals.0.push(digest.unwrap_or_default().to_vec());
                    totals.1.push(sealed.filter(|_| attribute.is_like_field()).map(open).transpose()?.flatten());
                }
                let grown = Grown { branch: root, totals: Some(totals) };
                match &mut grower {
                    Some(grower) => grower.push(grown, tools)?,
                    None => grower = Some(Grower::new(grown)),
                }
                Ok(())
            })?;
        }
        self.growing.insert(at, (Span { last: link.node, root, ..first }, grower));
        Ok(())
    }
}

impl Batch {
    /// Gives a stream of format 1 its trees, and gives the numbers of records that it had and that it keeps.
    fn rebuild(&mut self, stream: StreamId, signed: Option<&Lineage>) -> Result<[u64; 2]> {
        let (State { directory, definition }, table) = (self.state.clone(), self.table.id());
        let (old, has_chunks) = (self.chains(stream).head.clone(), !directory.ledger.derived.contains_key(&stream));
        let had = old.spans.iter().map(Span::records).fold(0, u64::saturating_add);
        let (ciphers, summed, (growing, spans)) =
            (Ciphers::new(directory, stream), definition.summed(), Default::default());
        let mut rebuilding = Rebuilding { old, signed, ciphers, summed, growing, spans };
        self.session.store.queue_stream_cursor(table, stream)?;
        let mut rows = 0;
        loop {
            let (before, mut session) = (rows, self.session.take());
            let fetched = session.store.fetch_stream(ROWS_AT_ONCE, &mut |row| {
                rows += 1;
                verify(
                    rows - before <= ROWS_AT_ONCE as u64 && rows < had.saturating_add(SPARE_ROWS),
                    "The rows of a stream do not end.",
                )?;
                rebuilding.genuine(row, has_chunks).map_or(Ok(()), |(at, record)| rebuilding.add(self, at, record))
            });
            self.session = session;
            fetched?;
            if before == 0 {
                self.session.store.queue_clearing(table, &[stream])?;
            }
            self.pieces.send_if_full(&mut self.session.store)?;
            if rows - before < ROWS_AT_ONCE as u64 {
                break;
            }
        }
        (0..rebuilding.old.spans.len()).try_for_each(|at| rebuilding.end_span(self, at))?;
        let (kept, chains) = (rebuilding.spans.iter().map(Span::records).sum(), self.chains(stream));
        chains.tips.retain(|tip| rebuilding.spans.iter().any(|span| span.last == *tip));
        (chains.head.spans, chains.is_changed) = (rebuilding.spans, true);
        Ok([had, kept])
    }
}

fn for_upgrade(mut session: Session) -> Session {
    session.takes_first_format = true;
    session
}

impl Table {
    /// Gives the store's table its new relations, and the directory its format. False if it has that.
    fn sign_format(&self) -> Result<bool> {
        self.refresh()?;
        if self.state().directory.is_upgraded() {
            return Ok(false);
        }
        let mut session = Session::writing(self.client());
        session.store.queue_upgrade(self.id())?;
        session.store.queue_directory_lock(self.id())?;
        session.heads(self, Vec::new())?;
        let mut amendment = Amendment::new(self.state().directory, Timestamp::now())?;
        if !amendment.directory.is_upgraded() {
            crate::amend::follow_own_lineage(&mut amendment)?;
            amendment.add(Fact::Format(FORMAT))?;
        }
        self.commit_definition(session, amendment).map(|()| true)
    }

    /// For the owner: brings a table that an earlier release wrote to the present format. It keeps all rows,
    /// views, grants, writers and checkpoints, and can be stopped and run again. [`Self::maintain`] calls it.
    ///
    /// A stream with records that are not what their writers signed stays as it is, and makes this fail
    /// once all others are done.
    pub fn upgrade(&self) -> Result<Upgraded> {
        self.upgrade_streams(false)
    }

    /// Like [`Self::upgrade`], but deletes those records, and goes on without the ones that are missing.
    pub fn upgrade_dropping_damaged(&self) -> Result<Upgraded> {
        self.upgrade_streams(true)
    }

    fn upgrade_streams(&self, drops_damaged: bool) -> Result<Upgraded> {
        self.check_own("upgrade it")?;
        let mut upgraded = Upgraded { has_changed: self.sign_format()?, ..Upgraded::default() };
        let directory = self.state().directory;
        let ids = directory.ledger.with_envelopes(&directory.streams);
        let heads = for_upgrade(Session::new(self.client())).heads(self, ids)?.heads;
        let mut sizes = BTreeMap::<StreamId, u64>::new();
        for old in heads.iter().flatten().filter(|verified| verified.is_first_format) {
            let size = sizes.entry(directory.ledger.source(old.head.stream)).or_default();
            *size = old.head.spans.iter().map(Span::records).fold(*size, u64::saturating_add);
        }
        if sizes.is_empty() {
            return Ok(upgraded);
        }

        let (signed, mut damaged) = (SignedRecords::read(self)?, BTreeSet::new());
        while !sizes.is_empty() {
            let (mut some, mut records) = (Vec::new(), 0_u64);
            for (id, size) in &sizes {
                if some.len() < STREAMS_AT_ONCE && records < RECORDS_AT_ONCE {
                    records = records.saturating_add(*size);
                    some.push(*id);
                }
            }
            let session = for_upgrade(Session::writing(self.client()));
            let mut batch =
                Batch::begin_in(session, self, some.iter().filter_map(|&id| directory.stream(id)).cloned(), &[])?;
            let old = batch
                .locked
                .streams
                .values()
                .filter_map(|chains| chains.base.clone().filter(|base| base.is_first_format));
            let (mut counts, mut is_whole) = ([0_u64; 2], true);
            for base in old.collect::<Vec<_>>() {
                let [had, kept] = batch.rebuild(base.head.stream, signed.leading_to(&base))?;
                let generation = directory.ledger.generation_of(base.head.stream);
                let deleted = signed.deleted_before(base.head.stream).map(|before| Deleted { generation, before });
                batch.chains(base.head.stream).head.deleted = deleted;
                counts = [counts[0] + kept, counts[1].saturating_add(had - kept)];
                if had > kept && !drops_damaged {
                    is_whole = false;
                    damaged.insert(directory.stream_name(base.head.stream));
                    sizes.remove(&directory.ledger.source(base.head.stream));
                }
            }
            if is_whole {
                batch.commit()?;
                some.iter().for_each(|id| _ = sizes.remove(id));
                upgraded = Upgraded {
                    has_changed: true,
                    records: upgraded.records + counts[0],
                    dropped: upgraded.dropped.saturating_add(counts[1]),
                };
            }
        }
        let Some(first) = damaged.first() else { return Ok(upgraded) };
        let others = if damaged.len() > 1 { format!(" and of {} more", damaged.len() - 1) } else { String::new() };
        Err(Error::unverified(format!("Records of the stream {first}{others} are missing, or are not those that their writers signed."))
            .with_hint("All other streams are upgraded. Restore the store from a backup, or give those records up with `timecrypt upgrade --drop-damaged`."))
    }
}
