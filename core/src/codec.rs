//! The byte encoding of every format: little-endian integers, LEB128 and length prefixes.
//!
//! A value has one encoding. A [`Reader`] refuses all others, trailing bytes, and any length that
//! the remaining input could not hold, so decoding never allocates out of proportion to its input.

/// A stored value or a message that begins with a version of its own, in one byte. To change one,
/// raise its number here and leave the others as they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Format(u8);

#[allow(missing_docs)]
impl Format {
    pub const LINK: Self = Self(1);
    pub const DIGEST: Self = Self(1);
    pub const SEALED: Self = Self(1);
    pub const CHILDREN: Self = Self(1);
    /// It took the place of a link in `chunks`.
    pub const PROOF: Self = Self(2);

    pub const ENTRY: Self = Self(1);
    /// The first entry of a restatement. Stores and readers tell it from other entries by this byte.
    pub const RESTATEMENT: Self = Self(2);
    pub const LINEAGE: Self = Self(1);
    pub const OWNERS: Self = Self(1);
    pub const TOKEN: Self = Self(1);
    pub const TOMBSTONE: Self = Self(1);
    pub const HEAD: Self = Self(2);
    pub const SIGNED_HEAD: Self = Self(1);
    pub const BATCH: Self = Self(1);
    pub const LEAVES: Self = Self(1);

    pub const SLAB: Self = Self(1);
    pub const SHEET: Self = Self(1);
    pub const PIECE: Self = Self(2);
    pub const REQUEST: Self = Self(2);
    pub const FRAME: Self = Self(2);

    pub const GROUP: Self = Self(1);
    pub const COHORT: Self = Self(1);
    pub const CONTRIBUTION: Self = Self(1);

    pub const MANIFEST: Self = Self(2);
    pub const PAGE: Self = Self(1);
    pub const PAGE_REQUEST: Self = Self(1);

    pub const CIPHERTEXT: Self = Self(1);
    pub const SHARE_TOKEN: Self = Self(1);
    pub const UPDATE_TOKEN: Self = Self(1);
    pub const COLUMN_KEY: Self = Self(1);

    pub const ERASURE_KEY: Self = Self(1);
    pub const WAITING: Self = Self(1);
    pub const HOME_MAP: Self = Self(1);
    pub const HOME_STAMP: Self = Self(1);
}

impl Format {
    /// The version that this release reads and writes.
    #[inline]
    pub const fn version(self) -> u8 {
        self.0
    }

    /// Starts a value.
    pub fn begin(self) -> Vec<u8> {
        vec![self.0]
    }

    /// Whether `bytes` claim a later version.
    pub fn is_newer(self, bytes: &[u8]) -> bool {
        bytes.first() > Some(&self.0)
    }

    /// Reads what follows the version.
    #[inline]
    pub fn reader(self, bytes: &[u8]) -> Result<Reader<'_>> {
        let mut reader = Reader::new(bytes);
        let found = reader.byte()?;
        if found == self.0 { Ok(reader) } else { Err(FormatError::Version { found, known: self.0 }) }
    }

    /// Decodes all of a value with `read`.
    #[inline]
    pub fn whole<'a, T>(self, bytes: &'a [u8], read: impl FnOnce(&mut Reader<'a>) -> Result<T>) -> Result<T> {
        let mut reader = self.reader(bytes)?;
        let value = read(&mut reader)?;
        reader.finish()?;
        Ok(value)
    }
}

/// Why bytes could not be decoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// The input ended in the middle of a value.
    #[error("it ends too early")]
    Truncated,
    /// Input remained after the value.
    #[error("it has trailing bytes")]
    Trailing,
    /// The format version is not one that this release reads.
    #[error("it has format version {found}, and this release reads version {known}")]
    #[allow(missing_docs)]
    Version { found: u8, known: u8 },
    /// The named item has a value that no writer produces.
    #[error("it has an invalid {0}")]
    Invalid(&'static str),
}

/// The result of decoding.
pub type Result<T> = std::result::Result<T, FormatError>;

/// Fails with [`FormatError::Invalid`] unless `condition` holds.
#[inline]
pub fn require(condition: bool, item: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(FormatError::Invalid(item)) }
}

/// A cursor over untrusted bytes.
#[derive(Debug, Clone)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Reads a fragment that has no version of its own.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// What has not been read yet.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    /// Fails if anything is left.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(FormatError::Trailing) }
    }

    /// The next `length` bytes.
    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(FormatError::Truncated)
    }

    /// The next `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(FormatError::Truncated)?;
        self.0 = rest;
        Ok(*array)
    }

    /// The next byte.
    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        self.array().map(|[byte]| byte)
    }

    /// A byte that is 0 or 1.
    #[inline]
    pub fn flag(&mut self) -> Result<bool> {
        let byte = self.byte()?;
        require(byte < 2, "flag").map(|()| byte == 1)
    }

    /// An unsigned LEB128 number in its shortest form.
    #[inline(always)]
    pub fn unsigned(&mut self) -> Result<u64> {
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*byte).into());
        }
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                let is_shortest = byte != 0 || shift == 0;
                return require(is_shortest && (shift < 63 || byte < 2), "number").map(|()| value);
            }
        }
        Err(FormatError::Invalid("number"))
    }

    /// An unsigned number that must fit `T`.
    #[inline(always)]
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        T::try_from(self.unsigned()?).map_err(|_| FormatError::Invalid("number"))
    }

    /// A signed number, zigzag-coded.
    #[inline(always)]
    pub fn signed(&mut self) -> Result<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// The number of items in a list, each of which takes at least a byte.
    #[inline(always)]
    pub fn count(&mut self) -> Result<usize> {
        let count: usize = self.number()?;
        if count <= self.0.len() { Ok(count) } else { Err(FormatError::Truncated) }
    }

    /// Bytes after their length.
    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.count()?;
        self.take(length)
    }

    /// UTF-8 after its length.
    pub fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| FormatError::Invalid("text"))
    }

    /// Items after their number. The collection grows only as items decode.
    #[inline]
    pub fn list<T, C: FromIterator<T>>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<C> {
        (0..self.count()?).map(|_| item(self)).collect()
    }
}

/// Appends what the method of the same name in [`Reader`] reads.
#[allow(missing_docs)]
pub trait Writer {
    fn put_unsigned(&mut self, value: u64);
    fn put_signed(&mut self, value: i64);
    fn put_bytes(&mut self, bytes: &[u8]);
    fn put_list<I>(&mut self, items: I, item: impl FnMut(&mut Self, I::Item))
    where
        I: IntoIterator<IntoIter: ExactSizeIterator>;
}

impl Writer for Vec<u8> {
    #[inline]
    fn put_unsigned(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn put_signed(&mut self, value: i64) {
        self.put_unsigned(((value << 1) ^ (value >> 63)) as u64);
    }

    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_unsigned(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    fn put_list<I>(&mut self, items: I, mut item: impl FnMut(&mut Self, I::Item))
    where
        I: IntoIterator<IntoIter: ExactSizeIterator>,
    {
        let items = items.into_iter();
        self.put_unsigned(items.len() as u64);
        items.for_each(|value| item(self, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_trip() {
        for value in [0, 1, -1, 63, 64, -64, -65, i64::MAX, i64::MIN] {
            let mut bytes = Format::LINK.begin();
            bytes.put_signed(value);
            bytes.put_unsigned(value as u64);
            let read = Format::LINK.whole(&bytes, |r| Ok((r.signed()?, r.unsigned()?)));
            assert_eq!(read, Ok((value, value as u64)));
        }
    }

    #[test]
    fn a_number_has_one_encoding() {
        let too_wide = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x02];
        for bytes in [&[0x80, 0x00][..], &too_wide, &[0xff; 11]] {
            assert_eq!(Reader::new(bytes).unsigned(), Err(FormatError::Invalid("number")));
        }
    }

    #[test]
    fn lengths_versions_and_trailing_bytes_are_checked() {
        assert_eq!(Reader::new(&[0xff, 0xff, 0xff, 0x7f, 0]).bytes(), Err(FormatError::Truncated));
        assert_eq!(Format::LINK.whole(&[2, 0], Reader::byte), Err(FormatError::Version { found: 2, known: 1 }));
        assert_eq!(Format::LINK.whole(&[1, 0, 0], Reader::byte), Err(FormatError::Trailing));
    }
}
