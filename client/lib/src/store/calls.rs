//! The calls of a store's functions. Most are the same with the extension and without.
//!
//! A pooler keeps no search path. So each operator and function here is qualified, or has an exact match in
//! `pg_catalog`: otherwise any role that can make a schema on the path could supply a better one.

use super::connection::{Row, Statement};
use super::transaction::Mode;
use super::{
    Access, ContributionRow, EachValue, GroupRow, HistoryRow, Kept, NewBatch, NewPiece, Store, StreamRow, TableRow,
};
use super::{shards, stock};
use std::ops::Range;
use std::time::Duration;
use timecrypt_core::fact::Pruned;
use timecrypt_core::ids::{ChainId, Hash, Nonce, StreamId};
use timecrypt_core::request::Request;
use timecrypt_core::tree::Branch;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::schema::{Attribute, Definition, Role};
use tokio_postgres::types::Type;

/// A round of maintenance has a store delete this many lots of garbage, and leaves the rest to the next.
const COLLECTIONS: usize = 256;

/// A call of `function`, whose first argument is the table's id.
pub(super) fn call(table: Hash, function: &str) -> Statement {
    Statement::new(format!("SELECT * FROM timecrypt.{function}")).bytes(table)
}

/// Binds the names of the columns from id `first` on, and whether each has digests.
fn bind_columns(statement: Statement, definition: &Definition, first: u16) -> Statement {
    let added = definition.numbered().into_iter().filter(|attribute| attribute.id.0 >= first);
    let describe = |attribute: &Attribute| {
        ((attribute.column.role == Role::Field).then(|| attribute.column.name.clone()), attribute.has_digests())
    };
    let (names, summed): (Vec<_>, Vec<_>) = added.map(describe).unzip();
    statement.bind(Type::TEXT_ARRAY, names).bind(Type::BOOL_ARRAY, summed)
}

fn bind_streams<'a>(statement: Statement, streams: impl IntoIterator<Item = &'a StreamId>) -> Statement {
    statement.bind(Type::TEXT_ARRAY, streams.into_iter().map(StreamId::to_string).collect::<Vec<_>>())
}

fn cells(row: &Row, column: usize) -> Result<Vec<&[u8]>> {
    let cells: Option<Vec<Option<&[u8]>>> = row.get(column)?;
    Ok(cells.unwrap_or_default().into_iter().map(Option::unwrap_or_default).collect())
}

fn stream_row(row: &Row) -> Result<StreamRow<'_>> {
    let (kinds, parts) = ([Kept::Rollup(row.get(2)?), Kept::Node(row.get(2)?)], cells(row, 5)?);
    Ok(StreamRow {
        kept: kinds.get(row.get::<i32>(0)? as usize).copied().unwrap_or(Kept::Record),
        seconds: row.get(1)?,
        chain: ChainId(row.get(3)?),
        seq: row.get::<i64>(4)? as u64,
        parts: [0, 1, 2].map(|part| parts.get(part).copied().unwrap_or_default()),
        chunks: cells(row, 6)?,
        digests: cells(row, 7)?,
        extremes: cells(row, 8)?,
    })
}

impl Store {
    /// Takes a lock for the transaction, unless another has it. The store ends a transaction that idles for `lease`.
    pub fn try_lock(&mut self, number: i64, lease: Duration) -> Result<bool> {
        let sql = "SELECT pg_catalog.pg_try_advisory_xact_lock($1) \
                   FROM pg_catalog.set_config('idle_in_transaction_session_timeout', $2, true)";
        let statement = Statement::new(sql).bind(Type::INT8, number).bind(Type::TEXT, lease.as_millis().to_string());
        self.0.one(statement, |row| row.get(0))
    }

    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// Makes all further reads see one state.
    pub fn isolate(&mut self) {
        self.0.isolate();
    }

    pub fn end_isolation(&mut self) {
        self.0.end_isolation();
    }

    /// Whether it holds a connection.
    pub fn has_begun(&self) -> bool {
        self.0.connection.is_some()
    }

    /// Lets a replica answer, if the address names any. It is for reading only.
    pub fn allow_replicas(&mut self) {
        self.0.allow_replicas();
    }

    /// What to report of a read that has failed. Nothing is a replica's fault but to be behind.
    pub fn excuse(&mut self, error: Error) -> Error {
        self.0.excuse(error)
    }

    /// Gives up the transaction, if its last failure was one that another server or another try does not have.
    pub fn start_over(&mut self) -> bool {
        self.0.start_over()
    }

    /// Whether it lacks the extension.
    pub fn is_stock(&mut self) -> Result<bool> {
        self.0.is_stock()
    }

    /// Lets the store work on what is queued while the caller goes on.
    pub fn send(&mut self) -> Result<()> {
        self.0.send()
    }

    /// Waits for what is queued.
    pub fn drain(&mut self) -> Result<()> {
        self.0.drain()
    }

    /// Never sent twice: after a failure the transaction may have taken effect.
    pub fn commit(&mut self) -> Result<()> {
        self.0.commit()
    }

    /// The store's clock.
    pub fn now(&mut self) -> Result<Timestamp> {
        let sql = "SELECT (extract(epoch FROM pg_catalog.clock_timestamp()) * 1e6)::bigint";
        self.0.one(Statement::new(sql), |row| row.get(0).map(Timestamp))
    }

    /// All tables and tombstones, or those of one name.
    pub fn tables(&mut self, name: Option<&str>, visit: &mut dyn FnMut(TableRow<'_>) -> Result<()>) -> Result<()> {
        let sql = "SELECT * FROM (SELECT id, name, owner_key, salt, ''::bytea FROM timecrypt.catalog \
                   UNION ALL SELECT id, name, owner_key, salt, tombstone FROM timecrypt.tombstones) AS listed \
                   WHERE name = coalesce($1, name) AND timecrypt._is_ready() ORDER BY name, id";
        self.0.query(Statement::new(sql).bind(Type::TEXT, name.map(str::to_owned)), |row| {
            let tombstone = Some(row.get::<&[u8]>(4)?).filter(|tombstone| !tombstone.is_empty());
            visit(TableRow { id: row.get(0)?, name: row.get(1)?, owner: row.get(2)?, salt: row.get(3)?, tombstone })
        })
    }

    #[cfg(feature = "internals")]
    pub fn may_create_tables(&mut self) -> Result<bool> {
        let sql = "SELECT pg_catalog.has_database_privilege(pg_catalog.current_database(), 'CREATE')";
        self.0.one(Statement::new(sql), |row| row.get(0))
    }

    #[cfg(feature = "internals")]
    pub fn size(&mut self, table: Hash) -> Result<i64> {
        let sql = "SELECT coalesce((SELECT total_bytes FROM timecrypt.tables WHERE id = $1), 0)";
        self.0.one(Statement::new(sql).bytes(table), |row| row.get(0))
    }

    /// Fails unless the role owns the table.
    #[cfg(feature = "internals")]
    pub fn check_owner(&mut self, table: Hash) -> Result<()> {
        self.0.execute(call(table, "_own_table($1)"))
    }

    pub fn queue_table(&mut self, listing: &Listing, definition: &Definition) -> Result<()> {
        let create =
            call(listing.id, "create_table($1, $2, $3, $4, $5, $6, $7)").bind(Type::TEXT, listing.name.clone());
        let create = create.bytes(listing.owner.0).bytes(&listing.salt[..]);
        self.0.queue(bind_columns(create.bind(Type::INT4, definition.window.seconds() as i32), definition, 1))
    }

    /// Adds the columns of `definition` from the id `first` on.
    pub fn queue_columns(&mut self, table: Hash, definition: &Definition, first: u16) -> Result<()> {
        self.0.queue(bind_columns(call(table, "add_columns($1, $2, $3)"), definition, first))
    }

    pub fn drop_table(&mut self, table: Hash) -> Result<()> {
        self.0.execute(call(table, "drop_table($1)"))
    }

    pub fn queue_tombstone(&mut self, listing: &Listing, tombstone: Vec<u8>) -> Result<()> {
        let sql = "INSERT INTO timecrypt.tombstones (id, name, owner_key, salt, tombstone) \
                   VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
        let insert = Statement::new(sql).bytes(listing.id).bind(Type::TEXT, listing.name.clone());
        self.0.queue(insert.bytes(listing.owner.0).bytes(&listing.salt[..]).bytes(tombstone))
    }

    /// With `may_lower`, the role loses any access beyond this one.
    pub fn set_access(&mut self, table: Hash, role: &str, access: Access, may_lower: bool) -> Result<()> {
        let change = call(table, if may_lower { "set_access($1, $2, $3)" } else { "add_access($1, $2, $3)" });
        self.0.execute(
            change.bind(Type::NAME, role.to_owned()).bind(Type::TEXT, ["none", "read", "append"][access as usize]),
        )
    }

    fn reading(&mut self, table: Hash, (request, known): (&Request, u64)) -> Result<Statement> {
        // In FROM, PostgreSQL would gather all frames before it sends the first.
        Ok(match self.is_stock()? {
            true => stock::read(table, request, known),
            false => Statement::new("SELECT timecrypt.read($1, $2)").bytes(table).bytes(request.encode(known)),
        })
    }

    /// The frames of the reply to a request, for a reader that has `known` entries of the directory.
    pub fn read(&mut self, table: Hash, request: (&Request, u64), visit: EachValue<'_>) -> Result<()> {
        let read = self.reading(table, request)?;
        self.0.values(read, visit)
    }

    /// Asks for the directory from `position` on, along with the next exchange. That gives `take` the first frame,
    /// unless it has had to connect again.
    pub fn ask_entry(&mut self, table: Hash, position: u64, take: impl FnOnce(&[u8]) + Send + 'static) -> Result<()> {
        let read = self.reading(table, (&Request::heads(Vec::new()), position))?;
        self.0.connection()?.ask(read, |row| take(row.get(0).unwrap_or_default()));
        Ok(())
    }

    pub fn read_tokens(&mut self, table: Hash, hashes: &[Hash], visit: EachValue<'_>) -> Result<()> {
        self.0.values(call(table, "read_tokens($1, $2)").byte_arrays(hashes), visit)
    }

    /// The whole history, or the event at one position.
    pub fn read_history(
        &mut self,
        table: Hash,
        position: Option<u64>,
        visit: &mut dyn FnMut(HistoryRow<'_>) -> Result<()>,
    ) -> Result<()> {
        let read = match position {
            None => call(table, "read_history($1)"),
            Some(position) => call(table, "read_history($1, $2)").bind(Type::INT8, position as i64),
        };
        self.0.query(read, |row| {
            visit(HistoryRow { is_placed: row.get::<Option<i64>>(0)?.is_some(), kind: row.get(1)?, body: row.get(2)? })
        })
    }

    /// Hashes of the history's tree, by level and index.
    pub fn read_tree(&mut self, table: Hash, nodes: &[(u32, u64)], visit: EachValue<'_>) -> Result<()> {
        let (levels, indices): (Vec<_>, Vec<_>) =
            nodes.iter().map(|&(level, index)| (level as i32, index as i64)).unzip();
        let read = call(table, "read_tree($1, $2, $3)").bind(Type::INT4_ARRAY, levels);
        self.0.values(read.bind(Type::INT8_ARRAY, indices), visit)
    }

    /// All that is stored of one stream.
    pub fn read_stream(
        &mut self,
        table: Hash,
        stream: StreamId,
        visit: &mut dyn FnMut(StreamRow<'_>) -> Result<()>,
    ) -> Result<()> {
        let read = call(table, "read_stream($1, $2::uuid)").bind(Type::TEXT, stream.to_string());
        self.0.query(read, |row| visit(stream_row(&row)?))
    }

    /// Like [`Self::read_stream`] within a transaction, so that other statements can come between its
    /// rows. It ends the last such read.
    pub fn queue_stream_cursor(&mut self, table: Hash, stream: StreamId) -> Result<()> {
        let sql = "DECLARE kept NO SCROLL CURSOR FOR SELECT * FROM timecrypt.read_stream($1, $2::uuid)";
        self.0.queue(Statement::new("CLOSE ALL"))?;
        self.0.queue(Statement::new(sql).bytes(table).bind(Type::TEXT, stream.to_string()))
    }

    pub fn fetch_stream(&mut self, rows: usize, visit: &mut dyn FnMut(StreamRow<'_>) -> Result<()>) -> Result<()> {
        self.0.query(Statement::new(format!("FETCH {rows} FROM kept")), |row| visit(stream_row(&row)?))
    }

    pub fn queue_stream_locks(&mut self, table: Hash, streams: &[StreamId]) -> Result<()> {
        self.0.queue(bind_streams(call(table, "lock_streams($1, $2::uuid[])"), streams))
    }

    pub fn queue_directory_lock(&mut self, table: Hash) -> Result<()> {
        self.0.queue(call(table, "lock_streams($1, '{}', with_directory => true)"))
    }

    pub fn queue_token(&mut self, table: Hash, hash: Hash, token: Vec<u8>) -> Result<()> {
        self.0.queue(call(table, "put_token($1, $2, $3)").bytes(hash).bytes(token))
    }

    /// Appends to a directory that must have `length` entries.
    pub fn queue_entries(&mut self, table: Hash, length: u64, entries: &[Vec<u8>]) -> Result<()> {
        self.0.queue(call(table, "append_entries($1, $2, $3)").bind(Type::INT8, length as i64).byte_arrays(entries))
    }

    pub fn queue_piece(&mut self, table: Hash, nonce: Nonce, piece: NewPiece) -> Result<()> {
        if self.is_stock()? {
            return stock::piece(table, nonce, piece)?.into_iter().try_for_each(|put| self.0.queue(put));
        }
        let put =
            call(table, "put_piece($1, $2, $3, $4, $5, $6, $7)").bytes(nonce.0).bind(Type::INT4, piece.number as i32);
        self.0.queue(put.bytes(piece.leaves).bytes(piece.chunks).bytes(piece.digests).bytes(piece.nodes))
    }

    /// Nodes that were open, each with whether it stays.
    pub fn queue_retired(&mut self, table: Hash, nodes: &[(StreamId, Branch, bool)]) -> Result<()> {
        let numbers = |of: fn(&Branch) -> i64| nodes.iter().map(|(_, node, _)| of(node)).collect::<Vec<_>>();
        let retire = call(table, "retire_nodes($1, $2::uuid[], $3, $4::smallint[], $5, $6)");
        let retire = bind_streams(retire, nodes.iter().map(|(stream, ..)| stream))
            .bind(Type::INT8_ARRAY, numbers(|node| node.last.chain.0))
            .bind(Type::INT8_ARRAY, numbers(|node| node.level.into()))
            .bind(Type::INT8_ARRAY, numbers(|node| node.last.seq as i64));
        self.0.queue(retire.bind(Type::BOOL_ARRAY, nodes.iter().map(|(.., stays)| *stays).collect::<Vec<_>>()))
    }

    pub fn queue_batch(&mut self, table: Hash, nonce: Nonce, batch: NewBatch) -> Result<()> {
        if self.is_stock()? {
            return self.0.queue(stock::batch(table, nonce, batch)?);
        }
        let append = call(table, "append_batch($1, $2, $3, $4, $5, $6)").bytes(nonce.0).bytes(batch.signed);
        let may_drop = batch.heads.iter().any(|head| !head.dead.is_empty());
        let heads: Vec<_> = batch.heads.into_iter().map(|head| head.signed).collect();
        self.0.queue(append.bytes(batch.leaves).bind(Type::BYTEA_ARRAY, heads).bind(Type::BOOL, may_drop))
    }

    /// Prepares for a write at these times, which are far apart.
    pub fn queue_partitions(&mut self, table: Hash, seconds: Vec<i64>) -> Result<()> {
        self.0.queue(call(table, "make_partitions($1, $2)").bind(Type::INT8_ARRAY, seconds))
    }

    /// Gives a table of format 1 the relations of format 2, unless it has them.
    pub fn queue_upgrade(&mut self, table: Hash) -> Result<()> {
        self.0.queue(call(table, "upgrade_table($1)"))
    }

    /// Deletes all records of some streams, which the batch then stores again.
    pub fn queue_clearing(&mut self, table: Hash, streams: &[StreamId]) -> Result<()> {
        self.0.queue(bind_streams(call(table, "clear_streams($1, $2::uuid[])"), streams))
    }

    pub fn refresh_rollups(&mut self, table: Hash) -> Result<()> {
        if self.is_stock()? {
            return Ok(());
        }
        self.0.execute(Statement::new("CALL timecrypt.refresh_rollups($1)").bytes(table))
    }

    /// Gives new entries and batches their positions in the history, and gives its size.
    pub fn extend_history(&mut self, table: Hash) -> Result<u64> {
        self.0.one(call(table, "extend_history($1)"), |row| Ok(row.get::<i64>(0)?.unsigned_abs()))
    }

    /// Keeps what an audit against a checkpoint needs, whose rows end before `until`.
    pub fn note_checkpoint(&mut self, table: Hash, events: u64, until: Timestamp) -> Result<()> {
        let note = call(table, "note_checkpoint($1, $2, $3)").bind(Type::INT8, events as i64);
        self.0.execute(note.bind(Type::INT8, until.0.div_euclid(SECOND)))
    }

    pub fn has_image(&mut self, table: Hash) -> Result<bool> {
        self.0.one(Statement::new("SELECT timecrypt._has_image($1)").bytes(table), |row| row.get(0))
    }

    /// Deletes all tokens and images, and all that is kept of some streams.
    pub fn queue_restating(&mut self, table: Hash, retired: &[StreamId]) -> Result<()> {
        self.0.queue(bind_streams(call(table, "begin_restating($1, $2::uuid[])"), retired))
    }

    /// The position of a restatement before which the history is large, and is not needed for a checkpoint.
    pub fn prunable(&mut self, table: Hash, oldest_point: Timestamp) -> Result<Option<u64>> {
        let ask = call(table, "prunable($1, $2)").bind(Type::INT8, oldest_point.0.div_euclid(SECOND));
        self.0.one(ask, |row| Ok(row.get::<Option<i64>>(0)?.map(i64::unsigned_abs)))
    }

    pub fn queue_pruning(&mut self, table: Hash, pruned: &Pruned) -> Result<()> {
        let prune = call(table, "prune_history($1, $2, $3)").bind(Type::INT8, pruned.entries as i64);
        self.0.queue(prune.bind(Type::INT8, pruned.events as i64))
    }

    /// Gives back the room of empty partitions, and of what shards have that nothing names.
    pub fn tidy(&mut self, table: Hash) -> Result<()> {
        self.0.execute(call(table, "drop_empty_partitions($1)"))?;
        if !self.is_stock()?
            || !self.0.one(Statement::new("SELECT EXISTS (SELECT FROM timecrypt.shards)"), |row| row.get(0))?
        {
            return Ok(());
        }
        shards::tend(&mut self.0)?;
        for _ in 0..COLLECTIONS {
            if !shards::alone(&mut self.0, call(table, "collect_garbage($1)"), |row| row.get(0))? {
                break;
            }
        }
        Ok(())
    }

    /// The lineages that are said to have one of these keys.
    pub fn lineages(&mut self, keys: &[PublicKey], visit: EachValue<'_>) -> Result<()> {
        let read = Statement::new("SELECT lineage FROM timecrypt.lineages WHERE keys OPERATOR(pg_catalog.&&) $1");
        self.0.values(read.byte_arrays(keys.iter().map(|key| key.0)), visit)
    }

    pub fn queue_lineage(&mut self, lineage: &Lineage) -> Result<()> {
        let sql = "INSERT INTO timecrypt.lineages (present, keys, lineage) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        let insert = Statement::new(sql).bytes(lineage.present().0).byte_arrays(lineage.keys().map(|key| key.0));
        self.0.queue(insert.bytes(lineage.as_bytes()))
    }

    /// Packs one partition that ended at least `age` ago, and says whether there was one.
    pub fn move_to_columnstore(&mut self, table: Hash, age: Duration) -> Result<bool> {
        let pack = call(table, "move_to_columnstore($1, make_interval(secs => $2), at_most => 1)");
        self.0.one(pack.bind(Type::FLOAT8, age.as_secs_f64()), |row| Ok(row.get::<i32>(0)? > 0))
    }

    pub fn groups(&mut self, owner: PublicKey, visit: &mut dyn FnMut(GroupRow<'_>) -> Result<()>) -> Result<()> {
        let sql = "SELECT DISTINCT ON (name, role) members, role = current_user, role::text FROM timecrypt.groups \
                   WHERE owner_key = $1 ORDER BY name, role, version DESC";
        self.0.query(Statement::new(sql).bytes(owner.0), |row| {
            visit(GroupRow { signed: row.get(0)?, is_own_role: row.get(1)?, role: row.get(2)? })
        })
    }

    /// Stores a signed list in the name of `role`, or else of the client's own.
    pub fn put_group(
        &mut self,
        owner: PublicKey,
        (name, version): (&str, u64),
        signed: Vec<u8>,
        role: Option<String>,
    ) -> Result<()> {
        let sql = "INSERT INTO timecrypt.groups (owner_key, name, version, members, role) \
                   VALUES ($1, $2, $3, $4, coalesce($5, current_user))";
        let insert = Statement::new(sql).bytes(owner.0).bind(Type::TEXT, name.to_owned());
        self.0.execute(insert.bind(Type::INT8, version as i64).bytes(signed).bind(Type::TEXT, role))
    }

    pub fn contributions(
        &mut self,
        cohort: Hash,
        times: &Range<Timestamp>,
        visit: &mut dyn FnMut(ContributionRow<'_>) -> Result<()>,
    ) -> Result<()> {
        let sql = "SELECT (extract(epoch FROM bucket) * 1e6)::bigint, member, envelope FROM timecrypt.contributions \
                   WHERE cohort = $1 AND bucket >= to_timestamp($2) AND bucket < to_timestamp($3)";
        let [from, to] = [times.start, times.end].map(|time| time.0 as f64 / 1e6);
        self.0.query(Statement::new(sql).bytes(cohort).bind(Type::FLOAT8, from).bind(Type::FLOAT8, to), |row| {
            visit(ContributionRow {
                bucket: Timestamp(row.get(0)?),
                member: row.get::<i32>(1)? as usize,
                sealed: row.get(2)?,
            })
        })
    }

    pub fn has_contributed(&mut self, cohort: Hash, member: usize) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM timecrypt.contributions WHERE cohort = $1 AND member = $2)";
        self.0.one(Statement::new(sql).bytes(cohort).bind(Type::INT4, member as i32), |row| row.get(0))
    }

    /// Each comes with its bucket's start in microseconds. One that is there already is left alone.
    pub fn put_contributions(&mut self, cohort: Hash, member: usize, sealed: Vec<(i64, Vec<u8>)>) -> Result<()> {
        let sql = "INSERT INTO timecrypt.contributions (cohort, member, bucket, envelope) \
                   SELECT $1, $2, to_timestamp(seconds), envelope FROM unnest($3, $4) AS new(seconds, envelope) \
                   ON CONFLICT DO NOTHING";
        let (seconds, envelopes): (Vec<_>, Vec<_>) =
            sealed.into_iter().map(|(bucket, sealed)| (bucket as f64 / 1e6, sealed)).unzip();
        let insert = Statement::new(sql).bytes(cohort).bind(Type::INT4, member as i32);
        self.0.execute(insert.bind(Type::FLOAT8_ARRAY, seconds).bind(Type::BYTEA_ARRAY, envelopes))
    }

    /// Itself, unless it lacks the extension.
    #[cfg(any(feature = "oblivious", feature = "public-key"))]
    pub fn extension(&mut self) -> Result<&mut Self> {
        if !self.is_stock()? {
            return Ok(self);
        }
        let message =
            "oblivious queries and arithmetic on public-key columns need the extension pg_timecrypt in the store";
        Err(Error::new(timecrypt_seal::error::ErrorKind::Store, message)
            .with_hint("Install it on the server, and run `timecrypt store init` as a superuser."))
    }
}
