//! The decoders of oblivious queries.

use super::{same, written};
use timecrypt_core::codec::Format;
use timecrypt_core::ids::{ColumnId, Window};
use timecrypt_core::oblivious::batch::Shares;
use timecrypt_core::oblivious::image::{Border, Manifest, PAGE_BYTES, Place, Shelf, read_entry};
use timecrypt_core::oblivious::pack::Packer;

/// The pages of the image that a batch is for.
pub const PAGES: usize = 3;

pub fn manifest(bytes: &[u8]) -> Option<()> {
    let manifest = Manifest::decode(bytes).ok()?;
    assert!(bytes.starts_with(&manifest.state.encode()) && manifest.hashes().len() == manifest.pages);
    let (from, to) = (Place::before(0, Window(0)), Place::before(0, Window(472_222)));
    for shelf in [Shelf::Points, Shelf::Totals(ColumnId::TIME)] {
        assert!(manifest.pages_of(shelf, from, to).is_none_or(|pages| !pages.is_empty()));
    }
    Packer::new(&manifest.state).ok().map(|packer| drop(packer.finish()))
}

/// A page of totals, which may lack its padding.
pub fn page(bytes: &[u8]) -> Option<()> {
    let (mut reader, mut body) = (Format::PAGE.reader(bytes).ok()?, Vec::new());
    while let Some(place) = read_entry(&mut reader, &mut body).ok()? {
        let border = Border::decode(place, &body).ok()?;
        same(&written(|out| border.write(out)), &body)?;
    }
    Some(())
}

pub fn batch(bytes: &[u8]) -> Option<()> {
    let mut shares = Shares::new(bytes, PAGES).ok()?;
    (0..PAGES).try_for_each(|number| shares.add(number, &[1; PAGE_BYTES])).ok()
}
