//! A parcel: the rows that one slab has of one stream and window.
//!
//! Each column's cell is padded under a key from that column's tree of chunks, so grants hold as for
//! records. The slab's signature covers the ciphertext, so a cell needs no tag.

use crate::crypto::prf::{Key, Label};
use crate::data::points::Series;
use crate::data::value::Value;
use crate::error::Result;
use smallvec::SmallVec;
use std::ops::Range;
use timecrypt_core::codec::{self, FormatError, Reader, Writer, require};
use timecrypt_core::ids::{StreamId, Window};

/// Fresh for each slab. With a leaf it names a pad, since a slab has one cell for each stream, window and column.
pub type Salt = [u8; 16];
/// A parcel has fewer rows than this. As many are worth a record with digests.
pub const ROWS: usize = 64;
/// A cell's texts take this many bytes together, or else a power of 2.
const LEAST_TEXT_BYTES: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Parcel<'a> {
    pub stream: StreamId,
    pub window: Window,
    /// That of its keys.
    pub generation: u32,
    /// Its writer knew of a head of the stream with this version.
    pub version: u64,
    pub rows: usize,
    /// One for each column of the slab, each after its length.
    pub cells: &'a [u8],
}

impl<'a> Parcel<'a> {
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.stream.0);
        out.put_signed(self.window.0);
        [self.generation.into(), self.version, self.rows as u64]
            .into_iter()
            .for_each(|number| out.put_unsigned(number));
        out.put_bytes(self.cells);
    }

    #[inline]
    pub fn read(reader: &mut Reader<'a>) -> codec::Result<Self> {
        let (stream, window) = (StreamId(reader.array()?), Window::read(reader)?);
        let (generation, version, rows) = (reader.number()?, reader.unsigned()?, reader.number()?);
        require((1..ROWS).contains(&rows), "number of rows")?;
        Ok(Self { stream, window, generation, version, rows, cells: reader.bytes()? })
    }
}

#[inline]
fn apply_pad(leaf: &Key, salt: &Salt, cell: &mut [u8]) {
    let mut xor = |pad: &[u8]| cell.iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
    xor(&leaf.prf(Label::PARCEL, &[salt]));
    if let Some(rest) = cell.get_mut(32..).filter(|rest| !rest.is_empty()) {
        let mut pad = zeroize::Zeroizing::new(vec![0; 32 + rest.len()]);
        leaf.fill(Label::PARCEL, &[salt], &mut pad);
        rest.iter_mut().zip(&pad[32..]).for_each(|(byte, pad)| *byte ^= pad);
    }
}

/// Appends the cell of some rows. Its length shows nothing of numbers, nor which values are NULL.
#[inline]
pub fn seal_cell(leaf: &Key, salt: &Salt, (series, rows): (&Series, Range<usize>), out: &mut Vec<u8>) {
    let text = series.text_of(rows.clone());
    let room = if series.kind.is_textual() { text.len().next_power_of_two().max(LEAST_TEXT_BYTES) } else { 0 };
    let length = rows.len().div_ceil(8) + 8 * rows.len() + room;
    out.put_unsigned(length as u64);
    let start = out.len();
    let nulls = rows.clone().rfold(0_u64, |nulls, row| nulls << 1 | u64::from(series.is_null(row)));
    out.extend_from_slice(&nulls.to_le_bytes()[..rows.len().div_ceil(8)]);
    for row in rows {
        let word = if series.kind.is_textual() { series.text_of(row..row + 1).len() as i64 } else { series.words[row] };
        out.extend(word.to_le_bytes());
    }
    out.extend_from_slice(text.as_bytes());
    out.resize(start + length, 0);
    apply_pad(leaf, salt, &mut out[start..]);
}

/// Appends the values of a genuine cell to `series`.
#[inline]
pub fn open_cell(leaf: &Key, salt: &Salt, (cell, rows): (&[u8], usize), series: &mut Series) -> Result<()> {
    if let (Ok(cell), 1, false) = (<[u8; 9]>::try_from(cell), rows, series.kind.is_textual()) {
        // Nearly every cell is one number.
        let pad = leaf.prf(Label::PARCEL, &[salt]);
        let [is_null, word @ ..]: [u8; 9] = std::array::from_fn(|at| cell[at] ^ pad[at]);
        if is_null & 1 == 0 {
            series.words.push(i64::from_le_bytes(word))
        } else {
            series.push(&Value::Null)
        }
        return Ok(());
    }
    let mut plain = SmallVec::<[u8; 32]>::from_slice(cell);
    apply_pad(leaf, salt, &mut plain);
    let mut reader = Reader::new(&plain);
    let (nulls, words) = (reader.take(rows.div_ceil(8))?, reader.take(8 * rows)?);
    for (row, word) in words.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)).enumerate() {
        if nulls[row / 8] >> (row % 8) & 1 == 1 {
            series.push(&Value::Null);
        } else if series.kind.is_textual() {
            let text = str::from_utf8(reader.take(word as usize)?).ok().filter(|text| !text.contains('\0'));
            series.text.push_str(text.ok_or(FormatError::Invalid("text"))?);
            series.words.push(series.text.len() as i64);
        } else {
            series.words.push(word);
        }
    }
    Ok(crate::crypto::aead::finish_padded(&reader)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::value::Kind;

    fn sealed(kind: Kind, values: &[Value<'_>], salt: u8) -> Vec<u8> {
        let (mut series, mut out) = (Series::new(kind), Vec::new());
        values.iter().for_each(|value| series.push(value));
        seal_cell(&Key::new([1; 32]), &[salt; 16], (&series, 0..values.len()), &mut out);
        Reader::new(&out).bytes().unwrap().to_vec()
    }

    #[test]
    fn a_cell_gives_its_values_back() {
        let long = "ü".repeat(300);
        let texts = [Value::Text("a".into()), Value::Null, Value::Text("".into()), Value::Text(long.into())];
        let numbers: Vec<_> = (1..ROWS as i64).map(|n| if n % 5 == 0 { Value::Null } else { Value::Int(-n) }).collect();
        for (kind, values) in [(Kind::Text, &texts[..]), (Kind::BigInt, &numbers)] {
            let mut series = Series::new(kind);
            series.push(&values[0]);
            open_cell(&Key::new([1; 32]), &[2; 16], (&sealed(kind, values, 2), values.len()), &mut series).unwrap();
            assert_eq!((1..series.len()).map(|row| series.get(row)).collect::<Vec<_>>(), values);
        }
    }

    #[test]
    fn a_cell_shows_neither_its_numbers_nor_its_nulls() {
        let lengths = [Value::Null, Value::Int(0), Value::Int(i64::MIN)].map(|n| sealed(Kind::BigInt, &[n], 0).len());
        assert_eq!(lengths, [9; 3]);
        let texts = [Value::Null, Value::Text("on".into()), Value::Text("unavailable".into())];
        assert_eq!(texts.map(|text| sealed(Kind::Text, &[text], 0).len()), [41; 3]);

        let zeros = vec![Value::Int(0); ROWS - 1];
        let [one, other] = [0, 1].map(|salt| sealed(Kind::BigInt, &zeros, salt));
        let words: std::collections::HashSet<_> = one.chunks(8).chain(other.chunks(8)).collect();
        assert_eq!(words.len(), 2 * ROWS);
    }
}
