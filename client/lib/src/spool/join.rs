//! Joins rows that are parts of one.

use super::{Mark, Spool};
use std::sync::Arc;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, Result};

impl Spool {
    /// A spool in which the rows of one stream and time are joined, for input that has each field of a point in a
    /// row of its own. Rows that share a field stay apart, and none is split. Edits and deletions cannot be
    /// joined.
    pub fn joined(&self) -> Result<Self> {
        if self.size() != self.rows {
            return Err(Error::usage("a spool with edits or deletions cannot be joined"));
        }
        let mut joined = Self::new(&Vec::from_iter(self.columns().cloned()))?;
        let mut projection = self.projection(&[], Mark::END)?;
        let indices = [0].into_iter().chain(self.fields.iter().map(|(_, index, _)| *index));
        projection.columns = indices.map(|index| (self.shape.columns[index].kind, Some(index))).collect();
        let projection = Arc::new(projection);
        for buffer in self.buffers.iter().filter(|buffer| buffer.is_filled()) {
            let tags: Vec<_> = self.tags.iter().map(|(name, _)| buffer.stream.tag(name).borrowed()).collect();
            let (stream, mut reader) = (joined.stream(&tags)?, buffer.reader(projection.clone(), Mark::START));
            while let Some(points) = reader.next()? {
                let (fields, mut start) = (&points.columns[1..], 0);
                for times in points.times().chunk_by(|a, b| a == b) {
                    // For each field, the first joined row after all that have it.
                    let (mut free, mut rows) = (vec![0; fields.len()], Vec::<Vec<Value<'_>>>::new());
                    for row in start..start + times.len() {
                        let present = || (0..fields.len()).filter(|&field| !fields[field].is_null(row));
                        let place = present().map(|field| free[field]).max().unwrap_or(0);
                        rows.resize_with(rows.len().max(place + 1), || vec![Value::Null; fields.len()]);
                        present()
                            .for_each(|field| (rows[place][field], free[field]) = (fields[field].get(row), place + 1));
                    }
                    rows.iter().try_for_each(|values| joined.push_to(stream, Timestamp(times[0]), values))?;
                    start += times.len();
                }
            }
        }
        Ok(joined)
    }
}
