//! A slab: one commit of a feed, under one signature.
//!
//! Its parcels lie on *sheets*, by the first bits of their streams' ids. It has the hash of each, so a reader of
//! one stream fetches one sheet, which also proves where there is no parcel. A small slab holds its one sheet.

use super::parcel::{self, Parcel, Salt};
use crate::crypto::prf::{Label, hash};
use crate::crypto::random;
use crate::data::points::Points;
use crate::data::time::Timestamp;
use crate::directory::Directory;
use crate::error::{Result, verify};
use crate::schema::Attribute;
use std::collections::BTreeSet;
use std::ops::Range;
use timecrypt_core::codec::{Format, FormatError, Reader, Writer, require};
use timecrypt_core::fact::SIGNATURE_BYTES;
use timecrypt_core::feed::{Progress, Tip, Track};
use timecrypt_core::ids::{ColumnId, Hash, StreamId, Window};

/// A slab holds parcels of up to this many bytes itself.
const HELD_BYTES: usize = 1024;
/// Sheets have up to this many bytes on average, so that nearly each fits a page of the store.
const SHEET_BYTES: usize = 4096;
const MOST_SHEETS: usize = 4096;
/// A slab has at most this many rows, and so of windows.
pub const MOST_ROWS: u64 = 1 << 18;
/// That many windows fit, with the hashes of all sheets.
const MOST_BYTES: usize = 2 << 20;

#[derive(Debug)]
enum Sheets {
    Held(Box<[u8]>),
    /// A power of 2 of them, with zeros for one that has no parcel.
    Hashed(Box<[Hash]>),
}

/// Decoding does not make it genuine: [`Tracks`](super::tracks::Tracks) has only those that are.
#[derive(Debug)]
pub struct Slab {
    pub track: Track,
    pub tip: Tip,
    pub previous: Hash,
    /// The slabs from this number up to the one before were all acknowledged to their writer.
    pub since: u64,
    /// The length and the last hash of the directory that it was written under.
    pub entries: u64,
    directory_hash: Hash,
    /// By the writer's clock.
    pub time: Timestamp,
    pub salt: Salt,
    /// How far the writer knew its feed to have come.
    pub known: Progress,
    /// Those of each parcel's cells, in order.
    pub columns: Vec<ColumnId>,
    /// Those that it has parcels in, in order.
    pub windows: Vec<Window>,
    pub rows: u64,
    sheets: Sheets,
    signature: [u8; SIGNATURE_BYTES],
}

fn sheet_index(stream: StreamId, sheets: usize) -> usize {
    (usize::from(u16::from_be_bytes([stream.0[0], stream.0[1]])) * sheets) >> 16
}

fn sheet_hash(sheet: &[u8]) -> Hash {
    if sheet.is_empty() { Hash::default() } else { hash(Label::SHEET, &[sheet]) }
}

impl Slab {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (signed, signature) = bytes.split_last_chunk().ok_or(FormatError::Truncated)?;
        require(bytes.len() <= MOST_BYTES, "length of a slab")?;
        let slab = Format::SLAB.whole(signed, |r| {
            let (entries, directory_hash, track, before) = (r.unsigned()?, r.array()?, Track::read(r)?, Tip::read(r)?);
            Ok(Self {
                track,
                tip: Tip { number: before.number + 1, hash: hash(Label::SLAB, &[signed]) },
                previous: before.hash,
                entries,
                directory_hash,
                since: r.unsigned()?,
                time: Timestamp(r.signed()?),
                salt: r.array()?,
                known: Progress::read(r)?,
                columns: r.list(|r| r.number().map(ColumnId))?,
                windows: r.list(Window::read)?,
                rows: r.unsigned()?,
                sheets: if r.flag()? {
                    Sheets::Hashed(r.list(Reader::array)?)
                } else {
                    Sheets::Held(r.bytes()?.into())
                },
                signature: *signature,
            })
        })?;
        require(
            slab.columns.first() == Some(&ColumnId::TIME) && slab.columns.is_sorted_by(|a, b| a < b),
            "order of columns",
        )?;
        require(slab.windows.is_sorted_by(|a, b| a < b), "order of windows")?;
        require(slab.sheets().is_power_of_two() && slab.sheets() <= MOST_SHEETS, "number of sheets")?;
        Ok(slab)
    }

    /// Fails unless its track's writer has signed it, under `directory` as far as it names that.
    pub(super) fn check_signature(&self, directory: &Directory) -> Result<()> {
        let is_under = directory.hash_at(self.entries) == Some(self.directory_hash);
        verify(is_under, "A slab was written under a later or another directory.")?;
        let signers = directory.writer(self.track.writer, self.entries, self.time)?;
        let is_signed = signers.iter().any(|key| key.verifies(Label::SIGNED_SLAB, &self.tip.hash, &self.signature));
        verify(is_signed, "A slab has a wrong signature.")
    }

    pub fn sheets(&self) -> usize {
        if let Sheets::Hashed(hashes) = &self.sheets { hashes.len() } else { 1 }
    }

    /// The one sheet of a small slab.
    #[inline]
    pub fn held(&self) -> Option<&[u8]> {
        if let Sheets::Held(sheet) = &self.sheets { Some(sheet) } else { None }
    }

    /// The sheet to fetch for a stream, unless it is held or empty.
    #[inline]
    pub fn sheet_of(&self, stream: StreamId) -> Option<usize> {
        let Sheets::Hashed(hashes) = &self.sheets else { return None };
        Some(sheet_index(stream, hashes.len())).filter(|&index| hashes[index] != Hash::default())
    }

    pub fn check_sheet(&self, index: usize, sheet: &[u8]) -> Result<()> {
        let is_signed = matches!(&self.sheets, Sheets::Hashed(hashes) if hashes.get(index) == Some(&sheet_hash(sheet)));
        verify(is_signed, "A value is not the one that its writer signed.")
    }

    /// Visits the parcels of a genuine sheet. Each reader must find the same ones, whichever streams and
    /// windows it asks for, so one that is out of place is an error.
    #[inline]
    pub fn each_parcel<'s>(
        &self,
        (index, sheet): (usize, &'s [u8]),
        mut visit: impl FnMut(Parcel<'s>) -> Result<()>,
    ) -> Result<()> {
        let (mut reader, mut last) = (Format::SHEET.reader(sheet)?, None);
        while !reader.rest().is_empty() {
            let parcel = Parcel::read(&mut reader)?;
            let is_in_place = last.replace((parcel.stream, parcel.window)) < Some((parcel.stream, parcel.window))
                && sheet_index(parcel.stream, self.sheets()) == index
                && self.windows.binary_search(&parcel.window).is_ok();
            verify(is_in_place, "A parcel is out of place in its slab.")?;
            visit(parcel)?;
        }
        Ok(())
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let lists = size_of_val(&self.columns[..]) + size_of_val(&self.windows[..]) + self.known.bytes();
        size_of::<Self>() + lists + self.held().map_or(32 * self.sheets(), <[u8]>::len)
    }
}

/// What a home remembers of a track: its latest slab, and the length of that slab's directory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SeenTip {
    pub tip: Tip,
    pub entries: u64,
    /// That slab's [`Slab::since`] if it was acknowledged to this home, and else 0.
    pub since: u64,
}

impl SeenTip {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        [self.entries, self.since].into_iter().for_each(|number| out.put_unsigned(number));
        self.tip.write(&mut out);
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        Some(Self {
            entries: reader.unsigned().ok()?,
            since: reader.unsigned().ok()?,
            tip: Tip::read(&mut reader).ok()?,
        })
    }
}

/// A signed slab on its way to the store.
pub struct NewSlab {
    pub track: Track,
    pub tip: Tip,
    pub entries: u64,
    pub since: u64,
    /// What the store must have for it to fit: the last entry that begins so, and the tracks this far.
    pub opening: Vec<u8>,
    pub known: Progress,
    pub signed: Vec<u8>,
    /// By their index, with an empty one where there is no parcel.
    pub sheets: Vec<Vec<u8>>,
}

impl NewSlab {
    /// What its writer's home remembers once it has been acknowledged.
    pub fn seen(&self) -> SeenTip {
        SeenTip { tip: self.tip, entries: self.entries, since: self.since }
    }
}

/// Seals the parcels of one slab.
pub struct Packer {
    columns: Vec<Attribute>,
    salt: Salt,
    /// Each parcel's stream and window, and where it is in `bytes`.
    parcels: Vec<(StreamId, Window, Range<usize>)>,
    bytes: Vec<u8>,
    cells: Vec<u8>,
    rows: u64,
}

impl Packer {
    /// `columns` are in the order of their ids, time first.
    pub fn new(columns: Vec<Attribute>) -> Result<Self> {
        Ok(Self::with_salt(columns, random()?))
    }

    /// For test vectors. Two slabs with one salt share their pads.
    pub fn with_salt(columns: Vec<Attribute>, salt: Salt) -> Self {
        Self { columns, salt, parcels: Vec::new(), bytes: Vec::new(), cells: Vec::new(), rows: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    /// Seals all rows of a stream, which are in time order and fewer than [`parcel::ROWS`]. `version` is
    /// that of its latest head that the writer knows.
    pub fn add(&mut self, directory: &Directory, (stream, version): (StreamId, u64), points: &Points) -> Result<()> {
        let (generation, length) = (directory.ledger.generation_of(stream), directory.definition()?.window);
        let (keys, mut start) = (directory.stream_keys(stream, generation)?, 0);
        for times in points.times().chunk_by(|&a, &b| length.window(Timestamp(a)) == length.window(Timestamp(b))) {
            let (window, rows) = (length.window(Timestamp(times[0])), start..start + times.len());
            self.cells.clear();
            let leaves = keys.chunk_leaves(window, self.columns.iter().map(Attribute::salted))?;
            for ((_, leaf), series) in leaves.iter().zip(&points.columns) {
                parcel::seal_cell(leaf, &self.salt, (series, rows.clone()), &mut self.cells);
            }
            let at = self.bytes.len();
            Parcel { stream, window, generation, version, rows: rows.len(), cells: &self.cells }.write(&mut self.bytes);
            self.parcels.push((stream, window, at..self.bytes.len()));
            (start, self.rows) = (rows.end, self.rows + rows.len() as u64);
        }
        Ok(())
    }

    /// Signs the slab that follows `before` on `track`.
    pub fn sign(
        mut self,
        (directory, time): (&Directory, Timestamp),
        (track, SeenTip { tip: before, since, .. }): (Track, SeenTip),
        known: &Progress,
    ) -> Result<NewSlab> {
        self.parcels.sort_unstable_by_key(|&(stream, window, _)| (stream, window));
        let is_single = self.parcels.is_sorted_by(|a, b| (a.0, a.1) < (b.0, b.1));
        assert!(is_single, "two parcels of one slab would share their pads");
        let mut sheets = vec![Vec::new(); self.bytes.len().div_ceil(SHEET_BYTES).next_power_of_two().min(MOST_SHEETS)];
        for (stream, _, place) in &self.parcels {
            let index = sheet_index(*stream, sheets.len());
            let sheet = &mut sheets[index];
            sheet.extend(sheet.is_empty().then_some(Format::SHEET.version()));
            sheet.extend_from_slice(&self.bytes[place.clone()]);
        }

        let mut out = Format::SLAB.begin();
        out.put_unsigned(directory.len());
        out.extend(directory.tip());
        track.write(&mut out);
        before.write(&mut out);
        let since = if since == 0 { before.number + 1 } else { since };
        out.put_unsigned(since);
        out.put_signed(time.0);
        out.extend(self.salt);
        known.write(&mut out);
        out.put_list(&self.columns, |out, attribute| out.put_unsigned(attribute.id.0.into()));
        let windows: BTreeSet<_> = self.parcels.iter().map(|&(_, window, _)| window).collect();
        out.put_list(windows, |out, window| out.put_signed(window.0));
        out.put_unsigned(self.rows);
        out.push((self.bytes.len() > HELD_BYTES).into());
        if self.bytes.len() > HELD_BYTES {
            out.put_list(&sheets, |out, sheet| out.extend(sheet_hash(sheet)));
        } else {
            let sheet = sheets.remove(0);
            out.put_bytes(if sheet.is_empty() { const { &[Format::SHEET.version()] } } else { &sheet });
        }
        let tip = Tip { number: before.number + 1, hash: hash(Label::SLAB, &[&out]) };
        out.extend(directory.sign(track.writer, Label::SIGNED_SLAB, &tip.hash)?);
        let (entries, opening, known) = (directory.len(), directory.opening.clone(), known.clone());
        Ok(NewSlab { track, tip, entries, since, opening, known, signed: out, sheets })
    }
}
