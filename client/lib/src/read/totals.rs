//! Whole buckets in the form that a digest holds, for sealing them again.

use super::columns::Columns;
use super::gather::Gathering;
use super::leg::Leg;
use super::query::Query;
use super::selection::Selection;
use super::tally::Tally;
use super::verify::ReadCounts;
use crate::data::buckets::Buckets;
use crate::data::moments::Precision;
use crate::data::time::Timestamp;
use crate::error::Result;
use crate::session::Session;
use crate::table::definition::Slot;
use crate::table::{State, Table};

/// The buckets that have rows, in order: each one's start, and a tally for each of [`summed`].
pub type Totals = Vec<(Timestamp, Vec<Tally>)>;

/// The columns that have digests, time first.
pub fn summed(state: &State) -> Vec<Slot> {
    Columns::summed(&state.definition).slots
}

impl Session {
    /// The totals of all the leg's streams together, in fixed point.
    pub fn totals(&mut self, table: &Table, state: &State, leg: Leg, buckets: &Buckets) -> Result<Totals> {
        let (query, columns) =
            (Query::new(Selection::all()).every(buckets.clone()), Columns::summed(&state.definition));
        let mut gathering = Gathering::new(&query, &columns, state);
        gathering.precision = Precision::Fixed;
        gathering.read(table, self, &mut [leg], &mut ReadCounts::default())?;
        Ok(gathering.into_tallies())
    }
}
