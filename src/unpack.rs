//! Turns a piece of a batch into rows to insert.

use crate::clock::Clock;
use crate::error::OrRaise;
use pgrx::Uuid;
use pgrx::prelude::*;
use timecrypt_core::codec::Reader;
use timecrypt_core::record::{Cells, Row};

/// An array with NULL for each empty cell.
fn array<'a>(cells: &Cells<'a>) -> Vec<Option<&'a [u8]>> {
    cells.iter().map(|&cell| Some(cell).filter(|cell| !cell.is_empty())).collect()
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn unpack<'a>(
    piece: &'a [u8],
    window_seconds: i32,
) -> TableIterator<
    'a,
    (
        name!(time, TimestampWithTimeZone),
        name!(stream, Uuid),
        name!(chain, i64),
        name!(seq, i64),
        name!(link, Vec<u8>),
        name!(cells, Vec<Option<&'a [u8]>>),
        name!(extremes, Vec<Option<&'a [u8]>>),
    ),
> {
    let clock = Clock::new(window_seconds);
    let mut reader = Reader::versioned(piece).or_raise("piece");
    TableIterator::new(std::iter::from_fn(move || {
        if reader.rest().is_empty() {
            return None;
        }
        let Row { stream, link, cells, extremes } = Row::read(&mut reader).or_raise("piece");
        let (node, stream) = (link.node, Uuid::from_bytes(stream.0));
        let time = clock.start(node.window);
        Some((time, stream, node.chain.0, node.seq as i64, link.encode(), array(&cells), array(&extremes)))
    }))
}
