//! Turns a piece of a batch into rows to insert.

use crate::clock::Clock;
use crate::error::OrRaise;
use pgrx::Uuid;
use pgrx::prelude::*;
use timecrypt_core::codec::Format;
use timecrypt_core::record::Row;

const KEY_TYPES: [pg_sys::Oid; 4] = [pg_sys::TIMESTAMPTZOID, pg_sys::UUIDOID, pg_sys::INT8OID, pg_sys::INT8OID];

/// An empty cell is NULL.
fn present(cell: &[u8]) -> Option<&[u8]> {
    Some(cell).filter(|cell| !cell.is_empty())
}

/// Its caller lists the columns: time, stream, chain and seq; the link as `bytea` or the extremes as
/// `bytea[]`; and a `bytea` for each of `subscripts`, which count a row's cells from 1.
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
    let with_extremes = types.get(KEY_TYPES.len()) == Some(&pg_sys::BYTEAARRAYOID);
    let fifth = if with_extremes { pg_sys::BYTEAARRAYOID } else { pg_sys::BYTEAOID };
    if !KEY_TYPES.into_iter().chain([fifth]).chain(subscripts.iter().map(|_| pg_sys::BYTEAOID)).eq(types) {
        error!("the column list does not fit a piece");
    }

    let mut reader = Format::PIECE.reader(piece).or_raise("piece");
    let (scratch, mut values, mut nulls) = (crate::pg::scratch_context(), Vec::new(), Vec::new());
    while !reader.rest().is_empty() {
        let Row { stream, link, cells, extremes } = Row::read(&mut reader).or_raise("piece");
        let cell =
            |subscript: &i64| present(cells.get(usize::try_from(subscript.checked_sub(1)?).ok()?)?)?.into_datum();
        // SAFETY: the datums have the types that were checked above. The tuplestore copies them before
        // their context is reset.
        unsafe {
            let outer = pg_sys::MemoryContextSwitchTo(scratch);
            let key = [
                clock.start(link.node.window).into_datum(),
                Uuid::from_bytes(stream.0).into_datum(),
                link.node.chain.0.into_datum(),
                (link.node.seq as i64).into_datum(),
                match with_extremes {
                    true => extremes.iter().map(|cell| present(cell)).collect::<Vec<_>>().into_datum(),
                    false => link.encode().into_datum(),
                },
            ];
            values.clear();
            nulls.clear();
            for datum in key.into_iter().chain(subscripts.iter().map(cell)) {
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
