//! The streams that a batch has locked, with their verified heads.

use super::chains::Chains;
use crate::handle::Table;
use crate::handle::session::Session;
use std::collections::BTreeMap;
use std::sync::Arc;
use timecrypt_core::ids::StreamId;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::stream::Stream;

/// Their tips go back to the journal exactly once, whatever becomes of the batch.
pub struct Locked {
    table: Table,
    pub streams: BTreeMap<StreamId, Chains>,
}

impl Locked {
    pub fn none(table: &Table) -> Self {
        Self { table: table.clone(), streams: BTreeMap::new() }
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
            let heads = session.heads(&self.table, ids.clone())?.heads;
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
