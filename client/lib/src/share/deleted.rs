//! Keeps what was deleted from a later grant.
//!
//! The store may have kept it, under the same keys as the rows beside it. So before a view gets a new
//! reader, those streams move to a new generation, their rows up to the last deletion are written again,
//! and a restatement leaves the old keys of that time out of all tokens. What retention has deleted
//! comes before all rows, and so takes no rewriting.

use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::restate::Plan;
use std::collections::BTreeMap;
use timecrypt_core::head::Deleted;
use timecrypt_core::ids::StreamId;
use timecrypt_seal::directory::leaks::Leaks;
use timecrypt_seal::directory::ledger::Holder;
use timecrypt_seal::directory::terms::times;
use timecrypt_seal::error::{Error, ErrorKind, Result};

impl Table {
    /// By stream or pool, what the keys of the views that `is_granted` picks would open of deleted rows.
    fn exposed(&self, is_granted: impl Fn(&Holder) -> bool) -> Result<BTreeMap<StreamId, Deleted>> {
        self.refresh()?;
        let (State { directory, definition }, mut starts) = (self.state(), BTreeMap::new());
        let ledger = &directory.ledger;
        for holder in ledger.holders().filter(|holder| holder.is_live() && is_granted(holder)) {
            let Some(view) = holder.view() else { continue };
            let start = definition.window.window(times(view).start);
            for id in holder
                .held
                .keys()
                .flat_map(|&id| [Some(id), view.resolution.map(|of| ledger.envelope_id(id, of))])
                .flatten()
            {
                starts.entry(id).and_modify(|first| *first = start.min(*first)).or_insert(start);
            }
        }
        let mut exposed = BTreeMap::<StreamId, Deleted>::new();
        for head in
            Session::new(self.client()).heads(self, starts.keys().copied().collect())?.heads.into_iter().flatten()
        {
            let (id, is_erased) = (head.head.stream, ledger.erasable.is_some_and(|erasable| erasable.since == 0));
            let start = if is_erased { starts[&id].max(ledger.erased_before(id)) } else { starts[&id] };
            if let Some(deleted) = head.head.deleted.filter(|deleted| start < deleted.before) {
                exposed.entry(ledger.keyed_id(id)).and_modify(|known| *known = known.and(deleted)).or_insert(deleted);
            }
        }
        Ok(exposed)
    }

    /// Call before those views get a new reader. Gives what the owner should be told.
    pub(super) fn bury_deleted(&self, is_granted: impl Fn(&Holder) -> bool, leaks: Leaks) -> Result<Vec<String>> {
        let buried = self.exposed(is_granted)?;
        if buried.is_empty() {
            return Ok(Vec::new());
        }
        self.amend("grant its views", |amendment| {
            let ledger = &amendment.directory.ledger;
            let stale = buried.iter().filter(|(id, deleted)| {
                ledger.keyed(**id).is_some() && ledger.generation_of(**id) <= deleted.generation
            });
            let streams: std::collections::BTreeSet<_> = stale.map(|(id, _)| ledger.source(*id)).collect();
            if streams.is_empty() {
                Ok(())
            } else {
                amendment.begin_generation(Vec::new(), Some(Vec::from_iter(streams)))
            }
        })?;
        self.rewrite(|state, id, span| {
            buried.get(&state.directory.ledger.keyed_id(id)).is_some_and(|deleted| deleted.meets(span))
        })?;
        self.downsample(true)?;
        let plan = Plan { buried, ..Plan::default() };
        let restated = self.change("grant its views", |batch| batch.restate(&plan))?;
        let leak = "the reader could open deleted rows in a copy that the store has kept";
        let mut notes = Vec::from_iter(restated.has_dropped_image.then(|| self.needs_image()));
        match leaks {
            _ if restated.unburied == 0 => {}
            Leaks::Accept => notes.push(leak.to_owned()),
            Leaks::Refuse => {
                let detail =
                    "They share their keys with rows that cannot be written again, as in an append-only table.";
                return Err(Error::new(ErrorKind::Unconfirmed, leak).with_detail(detail));
            }
        }
        Ok(notes)
    }
}
