//! The heads of format 1, which have no roots. No query takes one: the upgrade reads them, and an
//! audit meets them in the history of a table that has been upgraded.

use crate::codec::{Reader, Result};
use crate::head::Head;

/// Whether an encoded head is of format 1.
pub fn is_first(head: &[u8]) -> bool {
    head.first() == Some(&1)
}

/// Reads a head of any format. One of format 1 gets no times, and roots that nothing hashes to.
pub fn decode_any(head: &[u8]) -> Result<Head> {
    if !is_first(head) {
        return Head::decode(head);
    }
    let mut reader = Reader::new(&head[1..]);
    Head::read(&mut reader, false).and_then(|head| reader.finish().map(|()| head))
}
