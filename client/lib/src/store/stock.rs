//! What differs for a stock store, which lacks the extension: its SQL cannot decode, so it gets arrays.

use super::calls::call;
use super::connection::Statement;
use super::{NewBatch, NewPiece};
use bytes::BytesMut;
use timecrypt_core::codec::Format;
use timecrypt_core::head::SignedHead;
use timecrypt_core::ids::{ColumnId, Hash, Nonce, StreamId, Window};
use timecrypt_core::outline;
use timecrypt_core::record::Row;
use timecrypt_core::request::{Request, Source};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

/// The store reads this many streams in each call, and sends them while it reads the next.
const STREAMS_AT_ONCE: usize = 128;

macro_rules! script {
    ($($file:literal)*) => { concat!($(include_str!(concat!("../../../../src/sql/", $file, ".sql")), "\n"),*) };
}

/// Makes a database a stock store.
pub const SCRIPT: &str = script!(
    "stock/schema" "catalog" "stock/shards" "stock/leases" "stock/moves" "stock/garbage" "stock/tables" "tables" "locks" "feeds" "stock/batches"
    "stock/read" "sharing" "history" "columnstore" "column_keys" "partitions" "shrinking" "backup" "monitoring"
);
/// Makes a database a shard.
pub const SHARD_SCRIPT: &str = script!("shard");

/// Gives a text, which is empty unless the database is a stock store.
pub fn version() -> Statement {
    Statement::new(
        "SELECT coalesce((SELECT prosrc FROM pg_catalog.pg_proc \
         WHERE oid = pg_catalog.to_regproc('timecrypt._stock_version')::pg_catalog.oid), '')",
    )
}

pub fn is_stock(version: &str) -> Result<bool> {
    match version {
        "" | "SELECT 1" => Ok(!version.is_empty()),
        _ => {
            Err(Error::new(ErrorKind::Store, "a newer release has prepared the store").with_hint("Upgrade timecrypt."))
        }
    }
}

/// An array of values that are in PostgreSQL's binary form already. An empty one is NULL.
#[derive(Debug)]
struct Packed(BytesMut);

impl Packed {
    fn of<'a>(element: &Type, count: usize, values: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut out, dimension) =
            (BytesMut::new(), postgres_protocol::types::ArrayDimension { len: count as i32, lower_bound: 1 });
        let write = |value: &[u8], out: &mut BytesMut| {
            out.extend_from_slice(value);
            Ok(if value.is_empty() { postgres_protocol::IsNull::Yes } else { postgres_protocol::IsNull::No })
        };
        postgres_protocol::types::array_to_sql([dimension], element.oid(), values, write, &mut out)
            .unwrap_or_else(|_| unreachable!("no value comes near 2 GB"));
        Self(out)
    }

    fn streams<'a>(streams: impl ExactSizeIterator<Item = &'a StreamId>) -> Self {
        Self::of(&Type::UUID, streams.len(), streams.map(|stream| &stream.0[..]))
    }
}

impl ToSql for Packed {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Send + Sync>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// Arrays of different lengths go as text.
fn literal(numbers: &[i64]) -> String {
    format!("{numbers:?}").replace('[', "{").replace(']', "}")
}

pub fn read(table: Hash, request: &Request, known: u64) -> Statement {
    let (start, wants_totals) = (request.plan.windows().start.0, request.digests.len() + request.extremes.len() > 0);
    let (mut borders, mut widths, mut origins, mut cuts) = (vec![start], Vec::new(), Vec::new(), vec![start]);
    for &(Window(end), source) in request.plan.ends() {
        let from = borders[borders.len() - 1];
        let (width, origin) = match source {
            Source::Total if wants_totals => (end - from, from),
            Source::Buckets { width, origin } if wants_totals => (width, origin.0),
            _ => (0, 0),
        };
        if (width == 0) == cuts.len().is_multiple_of(2) {
            cuts.push(from);
        }
        borders.push(end);
        widths.push(width);
        origins.push(origin);
    }
    cuts.extend(borders.last());
    let position = |seq: u64| seq.min(1 << 62) as i64;
    let listed: Vec<_> =
        request.only.iter().flat_map(|&(chain, first, last)| [chain.0, position(first), position(last)]).collect();

    let arguments = "$4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16";
    let sql = match request.streams.len() {
        ..=STREAMS_AT_ONCE => format!("SELECT timecrypt.read($1, $2, $3, 0, true, {arguments})"),
        count => format!(
            "SELECT timecrypt.read($1, $2, $3[at + 1:at + {STREAMS_AT_ONCE}], at, at + {STREAMS_AT_ONCE} >= {count}, {arguments}) \
             FROM pg_catalog.generate_series(0, {count} - 1, {STREAMS_AT_ONCE}) AS at"
        ),
    };
    let read = Statement::new(sql).bytes(table).bind(Type::INT8, known as i64);
    let read = read.bind(Type::UUID_ARRAY, Packed::streams(request.streams.iter()));
    let read = [listed, borders, widths, origins, cuts]
        .into_iter()
        .fold(read, |read, numbers| read.bind(Type::INT8_ARRAY, numbers));
    let ids = |ids: &Vec<ColumnId>| ids.iter().map(|id| i32::from(id.0)).collect::<Vec<_>>();
    [&request.digests, &request.extremes, &request.chunks]
        .into_iter()
        .fold(read, |read, columns| read.bind(Type::INT4_ARRAY, ids(columns)))
        .bind(Type::INT8, i64::try_from(request.budget).ok())
        .bind(Type::INT8, i64::from(request.digests_since.unwrap_or(0)))
        .bind(Type::INT8, i64::from(request.points_before))
        .bind(Type::INT4, request.grain as i32)
        .bytes(request.known.as_flattened())
}

/// `None` if the piece has no rows.
fn rows(table: Hash, relation: &'static str, piece: &[u8]) -> Result<Option<Statement>> {
    let (mut reader, mut rows) = (Format::PIECE.reader(piece)?, Vec::new());
    while !reader.rest().is_empty() {
        rows.push(Row::read(&mut reader)?);
    }
    let Some(width) = rows.iter().map(|row| row.cells.len().max(row.extremes.len())).max() else { return Ok(None) };
    let keys: [fn(&Row<'_>) -> i64; 5] = [
        |row| row.last.chain.0,
        |row| row.last.seq as i64,
        |row| row.last.window.0,
        |row| row.level.into(),
        |row| row.first_seq as i64,
    ];
    let (mut numbers, mut runs) = (Vec::from_iter(keys.into_iter().flat_map(|key| rows.iter().map(key))), Vec::new());
    for node in rows.iter().filter(|row| row.level > 0) {
        let outline = outline::of_node(node.parts[0])?;
        numbers.push(outline[outline::RUN - 2]);
        runs.push(literal(&outline));
    }
    numbers.truncate(if runs.is_empty() { 3 * rows.len() } else { usize::MAX });

    let columns = 3 + width * if relation == "chunks" { 1 } else { 2 };
    let cells = (0..columns).flat_map(|column| {
        rows.iter().map(move |row| {
            let cell = match column.checked_sub(3) {
                None => row.parts.get(column),
                Some(id) if id < width => row.cells.get(id),
                Some(id) => row.extremes.get(id - width),
            };
            cell.copied().unwrap_or_default()
        })
    });
    let put = call(table, "put_rows($1, $2, $3, $4, $5, $6, $7)").bind(Type::TEXT, relation);
    let put =
        put.bind(Type::UUID_ARRAY, Packed::streams(rows.iter().map(|row| &row.stream))).bind(Type::INT8_ARRAY, numbers);
    let put = put.bind(Type::BYTEA_ARRAY, Packed::of(&Type::BYTEA, columns * rows.len(), cells));
    Ok(Some(put.bind(Type::INT4, width as i32).bind(Type::TEXT_ARRAY, runs)))
}

pub fn piece(table: Hash, nonce: Nonce, piece: NewPiece) -> Result<Vec<Statement>> {
    let leaves = (piece.leaves.len() > 1).then(|| {
        call(table, "put_leaves($1, $2, $3, $4)")
            .bytes(nonce.0)
            .bind(Type::INT4, piece.number as i32)
            .bytes(piece.leaves)
    });
    let [chunks, digests, nodes] = [("chunks", &piece.chunks), ("digests", &piece.digests), ("nodes", &piece.nodes)]
        .map(|(relation, piece)| rows(table, relation, piece));
    Ok([leaves, chunks?, digests?, nodes?].into_iter().flatten().collect())
}

pub fn batch(table: Hash, nonce: Nonce, NewBatch { signed, leaves, heads }: NewBatch) -> Result<Statement> {
    let (mut places, mut dropped) = (Vec::new(), Vec::new());
    for (subscript, new) in (1..).zip(&heads) {
        let body = SignedHead::decode(&new.signed)?.head;
        let start = body.as_ptr().addr() - new.signed.as_ptr().addr() + 1;
        places.extend([new.head.version() as i64, start as i64, body.len() as i64]);
        for (dead, is_tail) in &new.dead {
            dropped.extend([subscript, dead.chain.0, *dead.seqs.start() as i64, *dead.seqs.end() as i64]);
            dropped.extend([dead.windows.start.0, dead.windows.end.0 - 1, (*is_tail).into()]);
        }
    }
    let outlines: Vec<_> = heads.iter().map(|new| literal(&outline::of_head(&new.head))).collect();
    Ok(call(table, "append_batch($1, $2, $3, $4, $5, $6, $7, $8, $9)")
        .bytes(nonce.0)
        .bytes(signed)
        .bytes(leaves)
        .bind(Type::UUID_ARRAY, Packed::streams(heads.iter().map(|new| &new.head.stream)))
        .bind(Type::BYTEA_ARRAY, heads.into_iter().map(|new| new.signed).collect::<Vec<_>>())
        .bind(Type::TEXT_ARRAY, outlines)
        .bind(Type::INT8_ARRAY, places)
        .bind(Type::INT8_ARRAY, dropped))
}
