//! With the keys: checks that each envelope that claims to be complete is the total of its rows.

use super::records::same_tally;
use super::report::Report;
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::read::columns::slices;
use crate::read::subread::{Granularity, Subread};
use crate::write::envelopes::{closed_until, marks};
use std::collections::BTreeMap;
use timecrypt_core::head::{Head, Span};
use timecrypt_seal::data::tally::Tally;
use timecrypt_seal::data::time::{Timestamp, hull, intersect, without};
use timecrypt_seal::error::Result;

impl Report {
    /// `envelopes` is the head of a derived stream, and `rows` those of its members.
    pub(super) fn compare_envelopes(
        &mut self,
        (table, state, session): (&Table, &State, &mut Session),
        rows: &[&Head],
        envelopes: &Head,
    ) -> Result<()> {
        let (State { directory, definition }, ledger) = (state, &state.directory.ledger);
        let number = ledger.derived[&envelopes.stream].resolution;
        let (cut, spans) =
            (&ledger.resolution(number).cut, || rows.iter().chain([&envelopes]).flat_map(|head| &head.spans));
        let members: Vec<_> = rows.iter().filter_map(|head| directory.stream(head.stream)).cloned().collect();
        let Some(stored) = spans().map(Span::windows).reduce(hull) else { return Ok(()) };
        let stored = cut.around(&intersect(&definition.window.times(&stored), &Timestamp::STORABLE));
        let closed = intersect(&stored, &(Timestamp::STORABLE.start..closed_until(envelopes)));
        let records = spans().map(Span::records).fold(0, u64::saturating_add);

        // A statistic that was declared later may have reached only one side so far.
        let attributes = definition.summed();
        let is_on_both = |at: &usize| {
            let is_filled = |span: &Span| !span.tail && attributes[*at].since <= span.scheme.schema;
            attributes[*at].derivation.as_ref().is_none_or(|of| of.lacks.is_empty() && spans().all(is_filled))
        };
        let compared: Vec<usize> = (0..attributes.len()).filter(is_on_both).collect();
        let complete = without(&[closed], &[marks(envelopes), definition.lost(cut, Timestamp::now())].concat())
            .into_iter()
            .map(|times| cut.within(&times));
        for times in complete.filter(|times| !times.is_empty()).flat_map(|times| slices(cut, times, records)) {
            let mut buckets = BTreeMap::<Timestamp, [Vec<Tally>; 2]>::new();
            for (side, granularity) in
                [Granularity::Points, Granularity::Envelopes(number, cut.clone())].into_iter().enumerate()
            {
                let subread = Subread::new(ledger, &members, times.clone(), granularity);
                for (start, tallies) in session.totals(table, state, subread, &cut.buckets)? {
                    buckets.entry(start).or_default()[side] = tallies;
                }
            }
            for (start, sides) in buckets {
                let tallies = |at: usize| sides.each_ref().map(|side| side.get(at).cloned().unwrap_or_default());
                self.envelopes += 1;
                if !compared.iter().all(|&at| same_tally(&attributes[at], &tallies(at))) {
                    let (stream, bucket) = (directory.stream_name(envelopes.stream), start..Timestamp(start.0 + 1));
                    self.fault(Some(stream), Some(cut.around(&bucket)), "An envelope is not the total of its rows.");
                }
            }
        }
        Ok(())
    }
}
