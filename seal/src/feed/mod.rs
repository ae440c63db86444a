//! Feeds: small commits that change no head.
//!
//! Such a commit is one signed [slab], with a [parcel] of rows for each stream and window. Slabs
//! follow each other on the tracks of their writer's feed. A stream has their rows only if its head
//! *subscribes* to that feed, so a writer is believed only for its own streams and no feed can be hidden.
//! Compaction *absorbs* parcels into records, and notes in the head how far it has got.

pub mod parcel;
pub mod slab;
pub mod tracks;

use crate::data::points::{Points, Series};
use crate::data::value::Kind;
use crate::directory::Directory;
use crate::error::Result;
use crate::schema::Attribute;
use parcel::Parcel;
use slab::Slab;
use timecrypt_core::codec::Reader;

/// Adds the rows of genuine parcels of one stream and window to `points`, which has `columns`, and leaves
/// them in time order. A column that is newer than a slab is NULL. With `only_latest`, it may pass over
/// parcels whose rows are all earlier than another's.
pub fn open(
    parcels: &[(&Slab, Parcel<'_>)],
    directory: &Directory,
    (columns, only_latest): (&[Attribute], bool),
    points: &mut Points,
) -> Result<()> {
    let rows = if only_latest { 0 } else { parcels.iter().map(|(_, parcel)| parcel.rows).sum() };
    points.columns.iter_mut().for_each(|series| series.words.reserve_exact(rows));
    for alike in parcels.chunk_by(|(a, of_a), (b, of_b)| of_a.generation == of_b.generation && a.columns == b.columns) {
        let (Slab { columns: ids, .. }, Parcel { stream, window, generation, .. }) = alike[0];
        let places: Vec<_> = columns.iter().map(|attribute| ids.binary_search(&attribute.id).ok()).collect();
        let present = columns.iter().zip(&places).filter(|(_, place)| place.is_some());
        let leaves =
            directory.stream_keys(stream, generation)?.chunk_leaves(window, present.map(|(of, _)| of.salted()))?;
        let mut cells = Vec::with_capacity(ids.len());
        let last_time = |(slab, parcel): &(&Slab, Parcel<'_>)| {
            let mut times = Series::new(Kind::Time);
            let cell = Reader::new(parcel.cells).bytes()?;
            parcel::open_cell(&leaves[0].1, &slab.salt, (cell, parcel.rows), &mut times)?;
            Ok(times.words.into_iter().max())
        };
        let ends = alike.iter().filter(|_| only_latest).map(last_time).collect::<Result<Vec<_>>>()?;
        let latest = ends.iter().max();
        for (_, (slab, parcel)) in alike.iter().enumerate().filter(|(at, _)| ends.get(*at) == latest) {
            let (mut reader, mut leaves) = (Reader::new(parcel.cells), leaves.iter());
            cells.clear();
            ids.iter().try_for_each(|_| reader.bytes().map(|cell| cells.push(cell)))?;
            reader.finish()?;
            for (series, place) in points.columns.iter_mut().zip(&places) {
                match place.and_then(|place| Some((cells[place], leaves.next()?))) {
                    Some((cell, (_, leaf))) => parcel::open_cell(leaf, &slab.salt, (cell, parcel.rows), series)?,
                    None => series.extend(&Series::of_nulls(series.kind, parcel.rows), 0..parcel.rows),
                }
            }
        }
    }
    points.sort();
    Ok(())
}
