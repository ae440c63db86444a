//! The streams that a batch has locked, with their verified heads.

use super::chains::Chains;
use crate::handle::Table;
use crate::handle::session::Session;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use timecrypt_core::ids::StreamId;
use timecrypt_core::ids::{ChainId, Window};
use timecrypt_core::link::Node;
use timecrypt_core::link::Positions;
use timecrypt_core::request::{Grain, Plan, Request, Source, join_positions};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::error::Result;
use timecrypt_seal::record::grower::Path;
use timecrypt_seal::schema::Definition;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::Outcome;
use timecrypt_seal::verify::opener::{Event, Wanted};

/// The open nodes of this many streams come with their heads.
const MOST_FORESEEN: usize = 2048;

/// The open nodes of chains.
pub type Paths = HashMap<(StreamId, ChainId), Path>;

/// The heads of `streams`, which are in order, and the nodes above `tips`.
pub fn read_paths(
    session: &mut Session,
    (table, definition): (&Table, &Definition),
    streams: Vec<StreamId>,
    tips: Vec<Positions>,
) -> Result<(Outcome, Paths)> {
    let (summed, mut paths) = (definition.summed(), Paths::new());
    let request = Request {
        only: join_positions(tips),
        plan: Plan::uniform(Window::ALL, Source::Total),
        digests: summed.iter().map(|attribute| attribute.id).collect(),
        extremes: summed.iter().filter(|attribute| attribute.is_like_field()).map(|attribute| attribute.id).collect(),
        digests_since: Some(definition.schema),
        grain: Grain::Paths,
        ..Request::heads(streams.clone())
    };
    let outcome = session.read(table, &Wanted::sealed(request), |at, event| match event {
        Event::Sealed(row) => {
            let path = paths.entry((streams[at], row.branch.last.chain)).or_default();
            path.add(&row.branch, row.part, row.context, row.cells)
        }
        _ => Ok(()),
    })?;
    Ok((outcome, paths))
}

/// Their tips go back to the journal exactly once, whatever becomes of the batch.
pub struct Locked {
    table: Table,
    pub streams: BTreeMap<StreamId, Chains>,
    /// Those of the chains that are likely to be extended next.
    pub paths: Paths,
    /// The tips whose paths are to come with the next heads.
    foreseen: Vec<Node>,
}

impl Locked {
    pub fn none(table: &Table) -> Self {
        Self { table: table.clone(), streams: BTreeMap::new(), paths: Paths::new(), foreseen: Vec::new() }
    }

    /// Spares a round trip, if these streams' chains end where the journal says before they are locked.
    pub fn foresee(&mut self, streams: &[StreamId]) {
        self.foreseen = self.table.client().home().journal.peek(&streams[..streams.len().min(MOST_FORESEEN)]);
    }

    fn heads(&mut self, session: &mut Session, ids: Vec<StreamId>) -> Result<Vec<Option<Arc<VerifiedHead>>>> {
        let (tips, definition) = (std::mem::take(&mut self.foreseen), self.table.state().definition);
        if tips.is_empty() {
            return Ok(session.heads(&self.table, ids)?.heads);
        }
        let positions = tips.iter().map(|tip| (tip.chain, tip.seq, tip.seq)).collect();
        let (Outcome { heads, .. }, mut paths) = read_paths(session, (&self.table, &definition), ids, positions)?;
        if self.table.state().definition == definition {
            let tips: HashMap<_, _> = tips.into_iter().map(|tip| (tip.chain, tip)).collect();
            for head in heads.iter().flatten().map(|verified| &verified.head) {
                let ended = head.spans.iter().filter(|span| tips.get(&span.last.chain) == Some(&span.last));
                self.paths.extend(ended.filter_map(|span| paths.remove_entry(&(head.stream, span.last.chain))));
            }
        }
        Ok(heads)
    }

    pub fn chains(&mut self, stream: StreamId) -> &mut Chains {
        self.streams.get_mut(&stream).unwrap_or_else(|| unreachable!("a batch changes only what it has locked"))
    }

    /// Locks `streams` with their envelopes, and `pools`, each of which comes with one of its streams. A
    /// stream's lock is also that of its own envelopes. Whoever changes a stream holds its pools' locks.
    pub fn add(
        &mut self,
        session: &mut Session,
        streams: &[Arc<Stream>],
        pools: &[(StreamId, Arc<Stream>)],
    ) -> Result<()> {
        loop {
            let directory: Arc<Directory> = self.table.state().directory;
            let mut new: BTreeMap<_, _> = pools.iter().map(|(id, stream)| (*id, stream)).collect();
            for stream in streams {
                new.extend(directory.envelopes_of(stream.id).iter().chain([&stream.id]).map(|id| (*id, stream)));
            }
            new.retain(|id, _| !self.streams.contains_key(id));
            if new.is_empty() {
                return Ok(());
            }
            let has_lock = |id: &StreamId| directory.ledger.derived.get(id).is_none_or(|derived| derived.is_pool());
            let ids: Vec<_> = new.keys().copied().collect();
            session.store.queue_stream_locks(self.table.id(), &Vec::from_iter(ids.iter().copied().filter(has_lock)))?;
            if streams.iter().any(|stream| directory.stream(stream.id).is_none()) {
                self.table.foresee_tip(session, directory.len())?;
            }
            let heads = self.heads(session, ids.clone())?;
            let chains = new.into_iter().zip(heads).zip(self.table.client().home().journal.take(&ids));
            self.streams
                .extend(chains.map(|(((id, stream), head), tips)| (id, Chains::new(id, stream.clone(), head, tips))));
            if self.table.state().directory.len() == directory.len() {
                return Ok(());
            }
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let tips = self.streams.iter_mut().map(|(id, chains)| (*id, std::mem::take(&mut chains.tips)));
        // A tip that is not noted is lost, which costs a new chain and nothing else.
        let _ = self.table.client().home().journal.note(tips.filter(|(_, tips)| !tips.is_empty()));
    }
}
