//! Turns a piece of a batch into rows to insert.

use crate::clock::Clock;
use crate::error::OrRaise;
use pgrx::Uuid;
use pgrx::prelude::*;
use timecrypt_core::codec::Format;
use timecrypt_core::record::Row;

const KEY_TYPES: [pg_sys::Oid; 4] = [pg_sys::TIMESTAMPTZOID, pg_sys::UUIDOID, pg_sys::INT8OID, pg_sys::INT8OID];
const CHUNKS_TYPES: &[pg_sys::Oid] = &[pg_sys::BYTEAOID];
const DIGESTS_TYPES: &[pg_sys::Oid] = &[pg_sys::BYTEAARRAYOID, pg_sys::BYTEAOID, pg_sys::BYTEAOID];

/// An empty cell is NULL.
fn present(cell: &[u8]) -> Option<&[u8]> {
    Some(cell).filter(|cell| !cell.is_empty())
}

fn array<'a>(cells: &[&'a [u8]]) -> Option<Vec<Option<&'a [u8]>>> {
    (!cells.is_empty()).then(|| cells.iter().map(|cell| present(cell)).collect())
}

/// Its caller lists the columns: time, stream, chain and seq; the proof of the chunks, or the extremes and
/// the two other proofs; and a `bytea` for each of `subscripts`, which count a row's cells from 1.
#[pg_extern(sql = false)]
fn unpack(piece: &[u8], window_seconds: i32, subscripts: Vec<i64>, fcinfo: pg_sys::FunctionCallInfo) -> Option<bool> {
    let clock = Clock::new(window_seconds);
    // SAFETY: `fcinfo` is the current call's. InitMaterializedSRF raises an error unless the caller
    // passed a ReturnSetInfo, and sets up its tuplestore and descriptor.
    let (result, types): (&pg_sys::ReturnSetInfo, Vec<_>) = unsafe {
        pg_sys::InitMaterializedSRF(fcinfo, pg_sys::MAT_SRF_USE_EXPECTED_DESC);
        let result: &pg_sys::ReturnSetInfo = &*(*fcinfo).resultinfo.cast();
        (result, (1..=(*result.setDesc).natts).map(|number| pg_sys::SPI_gettypeid(result.setDesc, number)).collect())
    };
    let of_digests = types.get(KEY_TYPES.len()) == Some(&pg_sys::BYTEAARRAYOID);
    let middle = if of_digests { DIGESTS_TYPES } else { CHUNKS_TYPES };
    if !KEY_TYPES.iter().chain(middle).chain(subscripts.iter().map(|_| &pg_sys::BYTEAOID)).eq(&types) {
        error!("the column list does not fit a piece");
    }

    let mut reader = Format::PIECE.reader(piece).or_raise("piece");
    let (scratch, mut values, mut nulls) = (crate::pg::scratch_context(), Vec::new(), Vec::new());
    while !reader.rest().is_empty() {
        let Row { stream, last, parts, cells, extremes, .. } = Row::read(&mut reader).or_raise("piece");
        let cell =
            |subscript: &i64| present(cells.get(usize::try_from(subscript.checked_sub(1)?).ok()?)?)?.into_datum();
        // SAFETY: the datums have the types that were checked above. The tuplestore copies them before
        // their context is reset.
        unsafe {
            let outer = pg_sys::MemoryContextSwitchTo(scratch);
            let key = [
                clock.start(last.window).into_datum(),
                Uuid::from_bytes(stream.0).into_datum(),
                last.chain.0.into_datum(),
                (last.seq as i64).into_datum(),
            ];
            let extremes = of_digests.then(|| array(&extremes).into_datum());
            let proofs = if of_digests { &parts[1..] } else { &parts[..1] }.iter().map(|proof| proof.into_datum());
            values.clear();
            nulls.clear();
            for datum in key.into_iter().chain(extremes).chain(proofs).chain(subscripts.iter().map(cell)) {
                values.push(datum.unwrap_or(pg_sys::Datum::null()));
                nulls.push(datum.is_none());
            }
            pg_sys::tuplestore_putvalues(result.setResult, result.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
            pg_sys::MemoryContextSwitchTo(outer);
            pg_sys::MemoryContextReset(scratch);
        }
    }
    None
}

type Array = Option<Vec<Option<Vec<u8>>>>;

/// Gives rows of the relation `nodes`.
#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn unpack_nodes(
    piece: &[u8],
) -> TableIterator<
    'static,
    (
        name!(stream, Uuid),
        name!(chain, i64),
        name!(first_seq, i64),
        name!(last_seq, i64),
        name!(level, i16),
        name!(digests_proof, Vec<u8>),
        name!(extremes_proof, Vec<u8>),
        name!(digests, Array),
        name!(extremes, Array),
        name!(children, Vec<u8>),
    ),
> {
    let (mut reader, mut rows) = (Format::PIECE.reader(piece).or_raise("piece"), Vec::new());
    while !reader.rest().is_empty() {
        let row = Row::read(&mut reader).or_raise("piece");
        let [children, of_digests, of_extremes] = row.parts.map(<[u8]>::to_vec);
        let owned = |cells: Vec<Option<&[u8]>>| cells.into_iter().map(|cell| cell.map(<[u8]>::to_vec)).collect();
        let [digests, extremes] = [&row.cells, &row.extremes].map(|cells| array(cells).map(owned));
        let (stream, [first, last]) =
            (Uuid::from_bytes(row.stream.0), [row.first_seq, row.last.seq].map(|seq| seq as i64));
        rows.push((
            stream,
            row.last.chain.0,
            first,
            last,
            row.level.into(),
            of_digests,
            of_extremes,
            digests,
            extremes,
            children,
        ));
    }
    TableIterator::new(rows)
}
