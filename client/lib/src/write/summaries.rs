//! Seals the extremes of whole buckets of the ladder, so that a reader opens O(log n) of them.
//!
//! One verified read gives the widest summaries that are live and the records that none covers.
//! Those add up to the summaries that are missing.

use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::store::NewSummary;
use std::collections::BTreeMap;
use timecrypt_core::codec::{Format, Writer};
use timecrypt_core::head::Head;
use timecrypt_core::ids::{ChainId, StreamId, Window};
use timecrypt_core::ladder::ladder;
use timecrypt_core::link::Run;
use timecrypt_core::record::Summary;
use timecrypt_core::request::{Plan, Request, Source};
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::data::tally::Extremes;
use timecrypt_seal::directory::Ciphers;
use timecrypt_seal::error::Result;
use timecrypt_seal::record::cipher::Scratch;
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::sync::lock;
use timecrypt_seal::verify::opener::{Event, Wanted};

const SUMMARIES_AT_ONCE: usize = 2048;
/// Streams are read together until they have about this many records.
const RECORDS_AT_ONCE: u64 = 200_000;

/// What one span has in one bucket.
struct Partial {
    run: Run,
    /// The records and the items that went into it.
    records: u64,
    items: u64,
    /// Unset if a downsampled record reaches beyond the bucket.
    fits: bool,
    extremes: Vec<Option<Extremes>>,
}

/// By width, bucket, and the span's chain and first position.
type Partials = BTreeMap<(i64, Window, ChainId, u64), Partial>;

/// Changes whenever a bucket of the first level closes, or a closed one gains or loses records.
fn fingerprint(head: &Head, width: i64) -> Vec<u8> {
    let open = head.windows().map_or(Window(0), |windows| windows.end.plus(-1).floor(width, Window(0)));
    let mut bytes = open.0.to_le_bytes().to_vec();
    for span in head.spans.iter().filter(|span| !span.tail) {
        bytes.put_signed(span.last.chain.0);
        bytes.put_unsigned(span.first_seq);
        bytes.put_unsigned(if span.last.window < open { span.last.seq } else { 0 });
    }
    hash(Label::CHECKSUM, &[&bytes])[..16].to_vec()
}

impl Table {
    fn partial_summaries(
        &self,
        session: &mut Session,
        streams: Vec<StreamId>,
        attributes: &[Attribute],
        widths: &[i64],
    ) -> Result<Vec<(Head, Partials)>> {
        let mut partials: Vec<_> = streams.iter().map(|_| Partials::new()).collect();
        let plan = Plan::uniform(Window::ALL, Source::Total);
        let request = Request { plan, digests_since: Some(1), takes_summaries: true, ..Request::heads(streams) };
        let outcome = session.read(self, &Wanted::new(request, &[], attributes, &[]), |stream, event| {
            let Event::Extremes { run, span, windows, column, extremes } = event else { return Ok(()) };
            for &width in widths.iter().filter(|&&width| width >= windows.end.0 - windows.start.0) {
                let bucket = windows.start.floor(width, Window(0));
                let new =
                    || Partial { run: *run, records: 0, items: 0, fits: true, extremes: vec![None; attributes.len()] };
                let partial =
                    partials[stream].entry((width, bucket, span.last.chain, span.first_seq)).or_insert_with(new);
                Extremes::merge(&mut partial.extremes[column], extremes.clone());
                if column == 0 {
                    partial.run.first =
                        if run.first.node.seq < partial.run.first.node.seq { run.first } else { partial.run.first };
                    partial.run.last = if run.last.seq > partial.run.last.seq { run.last } else { partial.run.last };
                    (partial.records, partial.items) = (partial.records + run.records(), partial.items + 1);
                    partial.fits &= windows.end <= bucket.plus(width);
                }
            }
            Ok(())
        })?;
        Ok(outcome
            .heads
            .into_iter()
            .zip(partials)
            .filter_map(|(head, partials)| Some((head?.head.clone(), partials)))
            .collect())
    }

    fn put_summaries(
        &self,
        session: &mut Session,
        state: &State,
        attributes: &[Attribute],
        head: &Head,
        partials: Partials,
    ) -> Result<()> {
        let (end, mut scratch, mut ciphers) = (
            head.windows().map(|windows| windows.end),
            Scratch::default(),
            Ciphers::new(state.directory.clone(), head.stream),
        );
        let is_due = |((width, bucket, ..), partial): &((i64, Window, ChainId, u64), Partial)| {
            partial.fits
                && partial.items > 1
                && partial.records == partial.run.records()
                && Some(bucket.plus(*width)) < end
        };
        for partials in partials.into_iter().filter(is_due).collect::<Vec<_>>().chunks(SUMMARIES_AT_ONCE) {
            let mut summaries = Vec::new();
            for ((width, bucket, chain, _), Partial { run, extremes, .. }) in partials {
                let Some(scheme) = head.span_of(run).map(|span| head.spans[span].scheme) else { continue };
                let cipher = ciphers.of(scheme.generation, 0)?;
                let summary = Summary {
                    width: *width,
                    run: *run,
                    salt: timecrypt_seal::crypto::random()?,
                    cells: Default::default(),
                };
                let mut cells = vec![Vec::new(); state.definition.width().into()];
                for (attribute, extremes) in
                    attributes.iter().zip(extremes).filter(|(attribute, _)| attribute.since <= scheme.schema)
                {
                    cells[usize::from(attribute.id.0)] =
                        cipher.seal_summary(attribute, &summary, extremes.as_ref(), &mut scratch)?;
                }
                let mut bytes = Format::SUMMARY.begin();
                Summary { cells: cells.iter().map(Vec::as_slice).collect(), ..summary }.write(&mut bytes);
                let seqs = [run.first.node.seq, run.last.seq];
                summaries.push(NewSummary { width: *width, bucket: *bucket, chain: *chain, seqs, encoded: bytes });
            }
            session.store.put_summaries(self.id(), head.stream, summaries)?;
        }
        Ok(())
    }

    /// Seals the missing summaries of the streams that this identity may write, and of their envelopes.
    pub(super) fn summarise(&self) -> Result<()> {
        let (streams, state, mut session) = (self.writable_streams()?, self.state(), Session::new(self.client()));
        let seconds = state.definition.window.seconds();
        let widths: Vec<i64> = ladder(seconds).into_iter().map(|width| (width / u64::from(seconds)) as i64).collect();
        let attributes: Vec<_> = state.definition.summed().into_iter().filter(Attribute::is_like_field).collect();
        let (log, heads) = (
            &self.client().home().summarised,
            session.heads(self, state.directory.ledger.with_envelopes(&streams))?.heads,
        );
        let done = lock(log).read()?;
        let is_new =
            |head: &&Head| done.get(&head.stream.0[..]).is_none_or(|known| **known != *fingerprint(head, widths[0]));
        let mut left = heads.iter().flatten().map(|verified| &verified.head).filter(is_new).peekable();
        while left.peek().is_some() {
            let (mut some, mut records) = (Vec::new(), 0);
            while let Some(head) = left.next_if(|_| records < RECORDS_AT_ONCE) {
                records += head.spans.iter().map(|span| span.records()).sum::<u64>() + 1;
                some.push(head.stream);
            }
            let mut noted = Vec::new();
            for (head, partials) in self.partial_summaries(&mut session, some, &attributes, &widths)? {
                // A column that is newer than `attributes` would be missing from the summary for good.
                if head.spans.iter().all(|span| span.scheme.schema <= state.definition.schema) {
                    self.put_summaries(&mut session, &state, &attributes, &head, partials)?;
                    noted.push((head.stream.0.to_vec(), fingerprint(&head, widths[0])));
                }
            }
            lock(log).update(|_| noted)?;
        }
        Ok(())
    }
}
