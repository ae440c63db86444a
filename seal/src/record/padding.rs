//! How large a chunk is made, so that its size does not show what its values are.
//!
//! A column has a *width*: the bits that each point is given. It starts at the least for its kind, and
//! grows in steps when a chunk does not fit.

use super::chunk;
use crate::crypto::aead::padded_length;
use crate::data::points::Series;
use crate::data::value::Kind;
use crate::error::Result;
use crate::schema::{Attribute, Definition};
use std::collections::BTreeMap;
use std::ops::Range;
use timecrypt_core::ids::ColumnId;

/// The last bounds what one long text can cost all later points.
const STEPS: [u8; 13] = [0, 1, 2, 4, 8, 16, 24, 32, 48, 64, 72, 96, 128];

/// Times at a fixed interval take nothing, and most readings fit 16 bits.
fn least_width(kind: Kind) -> u8 {
    match kind {
        Kind::Time => 0,
        Kind::Boolean => 2,
        _ => 16,
    }
}

/// The first point and the headers have room of their own. So do the next few, which compress badly.
fn room(kind: Kind, rows: usize, width: u8) -> usize {
    let (first, others) = (if kind.is_textual() { 48 } else { 16 }, rows.saturating_sub(1));
    padded_length(first + 4 * others.min(12) + (others * usize::from(width)).div_ceil(8))
}

/// The widths that are above the least.
#[derive(Default, Clone, PartialEq, Eq)]
pub struct Widths(BTreeMap<ColumnId, u8>);

impl Widths {
    /// Takes the greater for each column.
    pub fn join(&mut self, others: &[(ColumnId, u8)]) {
        for &(column, width) in others {
            let known = self.0.entry(column).or_default();
            *known = width.max(*known);
        }
    }

    pub fn list(&self) -> Vec<(ColumnId, u8)> {
        self.0.iter().map(|(&column, &width)| (column, width)).collect()
    }

    /// Replaces `out` by the padded plaintext of some rows, and widens the column if they need that.
    pub fn encode(
        &mut self,
        (definition, attribute): (&Definition, &Attribute),
        (series, rows): (&Series, Range<usize>),
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (kind, count) = (attribute.column.kind, rows.len());
        chunk::encode(series, rows, out)?;
        let size = match definition.chunk_bytes {
            Some(fixed) => out.len().next_multiple_of(fixed as usize),
            None if definition.has_compact_chunks => padded_length(out.len()),
            None => {
                let mut width = self.0.get(&attribute.id).copied().unwrap_or(0).max(least_width(kind));
                for step in STEPS {
                    if step > width && count > 1 && room(kind, count, width) < out.len() {
                        width = step;
                        self.0.insert(attribute.id, width);
                    }
                }
                Some(room(kind, count, width))
                    .filter(|&room| room >= out.len())
                    .unwrap_or(out.len().next_power_of_two())
            }
        };
        out.resize(size, 0);
        Ok(())
    }
}
