//! What an answer leaves out: either its reader is told, or the read is refused.

use super::selection::Selection;
use super::subread::{Granularity, Subread};
use crate::handle::session::Session;
use crate::handle::{State, Table};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::ids::StreamId;
use timecrypt_seal::data::time::{Ranges, Timestamp, common, describe_ranges, hull, intersect, union};
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::schema::Definition;
use timecrypt_seal::schema::downsampling::Decayed;
use timecrypt_seal::schema::stream::Stream;

/// Something to show beside an answer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// For some streams, the views that can answer do not cover these times of the range.
    Clipped(Vec<Range<Timestamp>>),
    /// For some streams, the buckets from this time on have not closed yet, and are left out.
    Unsealed(Timestamp),
    /// Rows in these buckets were added or changed after they closed, and the answer lacks that.
    Incomplete(Vec<Range<Timestamp>>),
    /// Rows from this time on may be missing until their writer compacts them.
    Uncompacted(Timestamp),
    /// These parts of the range have been downsampled too far to answer this, and are left out.
    Decayed(Vec<Decayed>),
    /// A declared statistic was added after these times had lost their points. They are left out.
    Undeclared(Vec<Range<Timestamp>>),
    /// An end of the range lay within a bucket that is kept only whole, and was moved on to this border.
    Snapped(Timestamp),
    /// Some streams, or their envelopes, are newer than the image that an oblivious query read. They are left out.
    NewerThanImage,
    /// Some floats are very small, or very close together, and each was rounded by up to 2^-63.
    Rounded,
    /// Quantiles come from sketches, and are within this many thousandths of the exact ones. `None` if one is so near to
    /// zero, or so large, that it has no such bound.
    Approximate(Option<u32>),
}

impl std::fmt::Display for Note {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Clipped(times) => write!(f, "the range was clipped: no view answers this {}", describe_ranges(times)),
            Self::Unsealed(Timestamp(time)) if *time <= Timestamp::STORABLE.start.0 => {
                write!(f, "no bucket has closed yet in some stream")
            }
            Self::Unsealed(time) => write!(f, "buckets from {time} on have not all closed yet"),
            Self::Incomplete(times) => {
                write!(f, "buckets {} are incomplete: rows changed after they closed", describe_ranges(times))
            }
            Self::Approximate(Some(parts)) => {
                write!(
                    f,
                    "quantiles come from a sketch, and are within {}% of the exact ones",
                    f64::from(*parts) / 10.0
                )
            }
            Self::Approximate(None) => {
                write!(f, "quantiles come from a sketch, and some are too near 0 or too large for a relative error")
            }
            Self::Uncompacted(time) => write!(f, "rows from {time} on may be missing until their writer compacts them"),
            Self::Decayed(ranges) => {
                write!(
                    f,
                    "older rows are left out: {}",
                    ranges.iter().map(Decayed::to_string).collect::<Vec<_>>().join("; ")
                )
            }
            Self::Undeclared(times) => {
                write!(
                    f,
                    "rows {} are left out: their points were gone when the statistic was added",
                    describe_ranges(times)
                )
            }
            Self::Snapped(time) => {
                write!(f, "an end of the range was moved on to {time}, since only whole buckets are kept there")
            }
            Self::NewerThanImage => write!(f, "some streams or envelopes are newer than the image, and are left out"),
            Self::Rounded => write!(f, "each value was rounded by up to 1.1e-19, which is not negligible here"),
        }
    }
}

// Refuses a read that would leave out rows because they have been downsampled.
//
// The answer for the rest of a range would pass for that of all of it, and would depend on what
// else the read asks for.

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
                Note::Decayed(downsampled) => {
                    times.extend(common(&union(downsampled.iter().map(|coarse| coarse.times.clone())), range))
                }
                Note::Undeclared(ranges) => times.extend(ranges.iter().cloned()),
                Note::Snapped(border) if is_exact => times.push(definition.kept_bucket(Timestamp(border.0 - 1))),
                _ => return true,
            }
            false
        });
        let subread = |times| Subread::new(&state.directory.ledger, streams, times, Granularity::Points);
        let mut gone = Self::default();
        for subread in selection.unremoved(union(times).into_iter().map(subread).collect(), state) {
            session.isolate();
            let heads = session.heads(table, subread.streams.iter().map(|(id, _)| *id).collect())?.heads;
            for head in heads.iter().flatten().map(|verified| &verified.head) {
                for span in &head.spans {
                    let reach = span.first_window..span.last.window.plus(span.downsampled_width.max(1).into());
                    let times = intersect(&definition.window.times(&reach), &subread.range);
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
        let end = definition
            .downsampled
            .iter()
            .rfind(|coarse| coarse.times.start < times.end)
            .map_or(times.end, |coarse| coarse.times.end);
        definition.too_fine("the query", &[times]).with_hint(format!(
            "Start at {end} or later, or ask for statistics of number fields, by whole kept buckets and with no other \
             condition on values."
        ))
    }
}
