//! The identifiers that every format uses.

use crate::codec::{FormatError, Reader, Result};
use std::ops::Range;

/// A 256-bit hash.
pub type Hash = [u8; 32];

/// A stream's random name. In SQL it is a `uuid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub [u8; 16]);

impl std::fmt::Display for StreamId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, byte)| {
            write!(f, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" })
        })
    }
}

/// A chain's random name within its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChainId(pub i64);

impl ChainId {
    /// No chain has this name. It stands for a stream's rows in feeds.
    pub const FED: Self = Self(0);
}

/// A column's number within its table. Numbers are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ColumnId(pub u16);

impl ColumnId {
    /// The time column, whose digests count rows.
    pub const TIME: Self = Self(0);
}

/// Fresh randomness that names a batch and is part of each of its nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nonce(pub [u8; 12]);

/// What all records of a chain have in common, and what a record's keys and lanes depend on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scheme {
    /// The generation of the keys.
    pub generation: u32,
    /// The version of the table's schema.
    pub schema: u32,
}

/// A fixed slice of time, numbered from 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Window(pub i64);

impl Window {
    /// Window numbers take this many bits: enough for the years 1 to 9999 by the second.
    pub const BITS: u32 = 40;
    /// Every window that can hold a record.
    pub const ALL: Range<Self> = Self(-(1 << (Self::BITS - 1)))..Self(1 << (Self::BITS - 1));

    /// The window `count` windows later.
    #[inline]
    #[must_use]
    pub fn plus(self, count: i64) -> Self {
        Self(self.0.saturating_add(count))
    }

    /// The start of the bucket of `width` windows that holds this one, where one starts at `origin`.
    #[inline]
    #[must_use]
    pub fn floor(self, width: i64, origin: Self) -> Self {
        Self(self.0 - (self.0 - origin.0).rem_euclid(width))
    }

    /// Checks that a window of this number can hold a record.
    #[inline]
    pub fn checked(number: i64) -> Result<Self> {
        Some(Self(number)).filter(|window| Self::ALL.contains(window)).ok_or(FormatError::Invalid("window"))
    }

    /// Reads the number of a window that can hold a record.
    #[inline]
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Self::checked(reader.signed()?)
    }
}
