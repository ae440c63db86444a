//! Refuses a read that would leave out rows because they have been rolled up.
//!
//! The answer for the rest of a range would pass for that of all of it, and would depend on what
//! else the read asks for.

use super::leg::{Grain, Leg};
use super::note::Note;
use super::selection::Selection;
use crate::data::ranges::{Ranges, common, union};
use crate::data::time::{Timestamp, hull, intersect};
use crate::error::{Error, Result};
use crate::session::Session;
use crate::table::definition::Definition;
use crate::table::stream::Stream;
use crate::table::{State, Table};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::StreamId;

/// For each stream that may have rows which a read leaves out, times that hold them all.
#[derive(Default)]
pub struct Gone(pub HashMap<StreamId, Range<Timestamp>>);

impl Gone {
    /// Takes the notes on times that are left out, and looks at the heads for rows there. With
    /// `is_exact`, that includes a kept bucket which an end of the range cuts.
    pub fn find(
        (table, state, session): (&Table, &State, &mut Session),
        (selection, streams): (&Selection<'_>, &[Arc<Stream>]),
        notes: &mut Vec<Note>,
        is_exact: bool,
    ) -> Result<Self> {
        let (definition, range, mut times) = (&state.definition, std::slice::from_ref(&selection.range), Ranges::new());
        notes.retain(|note| {
            match note {
                Note::Decayed(tiers) => {
                    times.extend(common(&union(tiers.iter().map(|tier| tier.times.clone())), range))
                }
                Note::Undeclared(ranges) => times.extend(ranges.iter().cloned()),
                Note::Snapped(border) if is_exact => times.push(definition.kept_bucket(Timestamp(border.0 - 1))),
                _ => return true,
            }
            false
        });
        let leg = |times| Leg::new(&state.directory.ledger, streams, times, Grain::Points);
        let mut gone = Self::default();
        for leg in selection.unmasked(union(times).into_iter().map(leg).collect(), state) {
            session.isolate();
            let heads = session.heads(table, leg.streams.iter().map(|(id, _)| *id).collect())?.heads;
            for head in heads.iter().flatten().map(|verified| &verified.head) {
                for span in &head.spans {
                    let reach = span.first_window..span.last.window.plus(span.fold.max(1).into());
                    let times = intersect(&definition.window.times(&reach), &leg.range);
                    if !times.is_empty() {
                        let known = gone.0.entry(head.stream).or_insert(times.clone());
                        *known = hull(known.clone(), times);
                    }
                }
            }
        }
        Ok(gone)
    }

    pub fn times(&self) -> Option<Range<Timestamp>> {
        self.0.values().cloned().reduce(hull)
    }

    pub fn error(definition: &Definition, times: Range<Timestamp>) -> Error {
        let end =
            definition.tiers.iter().rfind(|tier| tier.times.start < times.end).map_or(times.end, |tier| tier.times.end);
        definition.too_fine("the query", &[times]).with_hint(format!(
            "Start at {end} or later, or ask for statistics of number fields, by whole kept buckets and with no other \
             condition on values."
        ))
    }
}
