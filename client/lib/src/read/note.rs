//! What the reader of an answer should know about it.

use crate::data::ranges::describe;
use crate::data::time::Timestamp;
use std::ops::Range;

/// Something to show beside an answer. An owner's answers have none.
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
    /// Some floats are very small, or very close together, and each was rounded by up to 2^-63.
    Rounded,
}

impl std::fmt::Display for Note {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Clipped(times) => write!(f, "the range was clipped: no view answers this {}", describe(times)),
            Self::Unsealed(Timestamp(time)) if *time <= Timestamp::STORABLE.start.0 => {
                write!(f, "no bucket has closed yet in some stream")
            }
            Self::Unsealed(time) => write!(f, "buckets from {time} on have not all closed yet"),
            Self::Incomplete(times) => {
                write!(f, "buckets {} are incomplete: rows changed after they closed", describe(times))
            }
            Self::Uncompacted(time) => write!(f, "rows from {time} on may be missing until their writer compacts them"),
            Self::Rounded => write!(f, "each value was rounded by up to 1.1e-19, which is not negligible here"),
        }
    }
}
