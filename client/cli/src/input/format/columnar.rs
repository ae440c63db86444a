//! Parquet, and Arrow's files and streams, as batches.

use std::io::{BufReader, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use super::source::{Source, Stored};
use crate::error::{Error, Result};

const BATCH_ROWS: usize = 8192;
const END_OF_STREAM: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";

#[derive(Clone, Copy)]
pub enum Columnar {
    Parquet,
    ArrowFile,
    ArrowStream,
}

type Cause = Box<dyn std::error::Error>;

impl Columnar {
    /// The format of input that begins with `head`.
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [b'P', b'A', b'R', b'1', 0x15, ..] => Some(Self::Parquet),
            [b'A', b'R', b'R', b'O', b'W', b'1', 0, 0, ..] => Some(Self::ArrowFile),
            [0xff, 0xff, 0xff, 0xff, ..] => Some(Self::ArrowStream),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        if matches!(self, Self::Parquet) { "Parquet" } else { "Arrow" }
    }

    pub fn batches(self, source: &Source) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let source = source.unpacked()?;
        let mut reader = self.guarded(|| -> std::result::Result<Box<dyn RecordBatchReader>, Cause> {
            Ok(match self {
                Self::Parquet => {
                    Box::new(ParquetRecordBatchReaderBuilder::try_new(source)?.with_batch_size(BATCH_ROWS).build()?)
                }
                Self::ArrowFile => Box::new(FileReader::try_new_buffered(source.stored(0), None)?),
                // The reader would take the end of the input for that of the stream.
                Self::ArrowStream if source.get_bytes(source.size().saturating_sub(8), 8)? != END_OF_STREAM => {
                    return Err("it lacks the mark of its end".into());
                }
                Self::ArrowStream => Box::new(StreamReader::try_new_buffered(source.stored(0), None)?),
            })
        })?;
        Ok(std::iter::from_fn(move || self.guarded(|| Ok(reader.next().transpose()?)).transpose()))
    }

    /// The readers panic at some kinds of damage.
    fn guarded<T>(self, read: impl FnOnce() -> std::result::Result<T, Cause>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err("it is damaged".into())).map_err(|cause| {
            Error::failed(format!("cannot read the input as {}: {cause}", self.name()))
                .hint("It may be cut off, or have been copied as text.")
        })
    }
}

impl Length for Source {
    fn len(&self) -> u64 {
        self.size()
    }
}

impl ChunkReader for Source {
    type T = BufReader<Stored>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::new(self.stored(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        if start.saturating_add(length as u64) > self.size() {
            return Err(ParquetError::EOF("a page lies beyond the end".into()));
        }
        let mut bytes = vec![0; length];
        self.stored(start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
