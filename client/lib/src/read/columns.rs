//! Which columns a query reads, and which of their keys that takes.

use super::opener::Wanted;
use super::query::Query;
use super::reach::Needs;
use super::tally::Statistic;
use crate::crypto::keys::Purpose;
use crate::data::buckets::Buckets;
use crate::error::{Error, Result};
use crate::table::definition::{Definition, Slot};
use timecrypt_core::ids::ColumnId;
use timecrypt_core::request::Request;

/// The lists of indices point into `slots`.
pub struct Columns {
    /// In the order of their ids, so time is first.
    pub slots: Vec<Slot>,
    pub moments: Vec<usize>,
    pub extremes: Vec<usize>,
    pub measures: Vec<(usize, Statistic)>,
    with_squares: bool,
}

impl Columns {
    pub fn new(query: &Query<'_>, definition: &Definition) -> Result<Self> {
        query.by.iter().try_for_each(|tag| definition.slot_as(tag, true).map(drop))?;
        let mut slots = vec![definition.time()];
        for (name, statistic) in &query.measures {
            let slot = definition.slot_as(name, false)?;
            if !statistic.applies_to(slot.column.kind) {
                let kind = slot.column.kind;
                return Err(Error::usage(format!("{name:?} is of type {kind}, which has no {statistic}")));
            }
            slots.push(slot.clone());
        }
        slots.sort_by_key(|slot| slot.id);
        slots.dedup();
        let index = |name: &str| slots.iter().position(|slot| slot.column.name == name).unwrap_or(0);
        let measures: Vec<_> = query.measures.iter().map(|(name, statistic)| (index(name), *statistic)).collect();

        let list = |of_moments: bool, with_time: bool| {
            let listed = measures.iter().filter(|(_, s)| s.needs_moments() == of_moments).map(|&(at, _)| at);
            let mut list: Vec<_> = listed.chain(with_time.then_some(0)).collect();
            list.sort_unstable();
            list.dedup();
            list
        };
        let needs_rows = measures.iter().any(|(_, s)| matches!(s, Statistic::FirstRow | Statistic::LastRow));
        let with_squares = measures.iter().any(|(_, statistic)| statistic.needs_squares());
        Ok(Self {
            moments: list(true, measures.is_empty()),
            extremes: list(false, needs_rows),
            slots,
            measures,
            with_squares,
        })
    }

    /// All that digests and extremes hold.
    pub fn summed(definition: &Definition) -> Self {
        let slots: Vec<_> = definition.stored().into_iter().filter(Slot::has_digests).collect();
        let all: Vec<_> = (0..slots.len()).collect();
        Self { moments: all.clone(), extremes: all, slots, measures: Vec::new(), with_squares: true }
    }

    pub fn have_digests(&self) -> bool {
        self.slots.iter().all(Slot::has_digests)
    }

    pub fn needs<'a>(&'a self, buckets: Option<&'a Buckets>) -> Needs<'a> {
        let of = |list: &'a [usize], purpose: Purpose| list.iter().map(move |&at| (self.slots[at].id, purpose));
        let squares = of(&self.moments, Purpose::Squares).filter(|(id, _)| self.with_squares && *id != ColumnId::TIME);
        let trees = of(&self.moments, Purpose::Totals).chain(squares).chain(of(&self.extremes, Purpose::Extremes));
        Needs { columns: &self.slots, trees: self.have_digests().then(|| trees.collect()), buckets }
    }

    /// Completes a request. Also gives the columns whose digests and whose extremes it asks for.
    pub fn wanted(&self, mut request: Request, has_points: bool) -> (Wanted, [Vec<usize>; 2]) {
        let since = |list: &Vec<usize>| list.iter().map(|&at| self.slots[at].since).min();
        let mut lists =
            [&self.moments, &self.extremes].map(|list| if self.have_digests() { list.clone() } else { Vec::new() });
        let oldest = if has_points { 1 } else { lists.iter().filter_map(since).min().unwrap_or(1) };
        // Time accounts for the records that are older than every other column of a list. A view
        // may lack its count, and digests can do without: a record that lacks them counts nothing.
        for list in lists.iter_mut().skip(usize::from(!has_points)).filter(|list| since(list) > Some(oldest)) {
            list.insert(0, 0);
        }
        request.digests_since = (!has_points).then_some(oldest);
        let [moments, extremes] =
            lists.each_ref().map(|list| list.iter().map(|&at| self.slots[at].clone()).collect::<Vec<_>>());
        let mut wanted = Wanted::new(request, &moments, &extremes, if has_points { &self.slots } else { &[] });
        wanted.with_squares = self.with_squares;
        (wanted, lists)
    }
}
