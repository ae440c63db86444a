//! Keeps a spool's rows in a nameless file, under a key that only memory holds, and reads them back in order.

use super::Mark;
use super::removals::Overlay;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_seal::crypto::aead;
use timecrypt_seal::crypto::prf::{Key, Label};
use timecrypt_seal::data::points::{Points, Series};
use timecrypt_seal::data::time::{Timestamp, intersect};
use timecrypt_seal::data::value::Kind;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::record::chunk;
use timecrypt_seal::sync::lock;

/// Some rows of one stream in the file, in time order.
#[derive(Debug, Clone, Copy)]
pub struct Block {
    offset: u64,
    length: u32,
    pub first_time: i64,
    pub last_time: i64,
}

pub struct SpillFile {
    file: File,
    key: Key,
    /// The offset of the next block. An offset names a key, and is used once.
    next: Mutex<u64>,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Local, format!("cannot use a temporary file in {}: {cause}", std::env::temp_dir().display()))
        .with_hint("Set TMPDIR to a folder with room for the rows.")
}

/// Regular times and marks take no room. For anything else, compressing would cost more than the file does.
fn put_words(out: &mut Vec<u8>, words: &[i64]) {
    let regular = chunk::stride_of(words);
    let (kept, start) = (regular.as_ref().map_or(words, |regular| regular), out.len() + 1);
    out.push(regular.is_some().into());
    out.resize(start + 8 * kept.len(), 0);
    out[start..].as_chunks_mut().0.iter_mut().zip(kept).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
}

fn read_words(reader: &mut Reader<'_>, rows: usize) -> Result<Vec<i64>> {
    if reader.flag()? {
        return Ok(chunk::expand_stride([reader.array()?, reader.array()?].map(i64::from_le_bytes), rows));
    }
    Ok(reader.take(8 * rows)?.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)).collect())
}

impl SpillFile {
    pub fn new() -> Result<Self> {
        let (key, next) = (Key::new(timecrypt_seal::crypto::random()?), Mutex::new(0));
        Ok(Self { file: tempfile::tempfile().map_err(failed)?, key, next })
    }

    fn key(&self, offset: u64) -> Key {
        self.key.derive(Label::SPOOL, &[&offset.to_le_bytes()])
    }

    pub fn write(&self, points: &Points, rows: Range<usize>) -> Result<Block> {
        let points = points.slice(rows);
        let mut plain = Vec::with_capacity(points.bytes(0..points.len()) + 64);
        plain.put_unsigned(points.len() as u64);
        plain.put_list(&points.columns, |out, series| {
            put_words(out, &series.words);
            out.put_bytes(series.text.as_bytes());
            out.put_list(&series.nulls, |out, &null| out.push(null.into()));
        });
        let (offset, length) = self.put(&plain)?;
        Ok(Block { offset, length, first_time: points.times()[0], last_time: points.times()[points.len() - 1] })
    }

    /// Gives the offset and the length that the bytes have in the file.
    pub fn put(&self, plain: &[u8]) -> Result<(u64, u32)> {
        let mut next = lock(&self.next);
        let (offset, sealed) = (*next, aead::seal(&self.key(*next), &[], plain)?);
        *next += sealed.len() as u64;
        self.file.write_all_at(&sealed, offset).map_err(failed)?;
        Ok((offset, sealed.len() as u32))
    }

    pub fn get(&self, (offset, length): (u64, u32)) -> Result<Vec<u8>> {
        let mut sealed = vec![0; length as usize];
        self.file.read_exact_at(&mut sealed, offset).map_err(failed)?;
        aead::open(&self.key(offset), &[], &sealed).map_err(|_| failed("it is damaged"))
    }

    /// A block's rows with the columns of `like`. One that was added since is NULL.
    pub fn read(&self, block: &Block, like: &Points) -> Result<Points> {
        let plain = self.get((block.offset, block.length))?;
        let mut reader = Reader::new(&plain);
        let (rows, written): (usize, usize) = (reader.number()?, reader.number()?);
        let series = |(index, like): (usize, &Series)| {
            if index >= written {
                return Ok(Series::of_nulls(like.kind, rows));
            }
            let words = read_words(&mut reader, rows)?;
            Ok(Series { kind: like.kind, words, text: reader.text()?.to_owned(), nulls: reader.list(Reader::flag)? })
        };
        Ok(Points { columns: like.columns.iter().enumerate().map(series).collect::<Result<_>>()? })
    }
}

// Reads one stream's rows back from a spool in time order, by merging its sorted blocks.

/// Which of a spool's rows and columns are wanted.
pub struct Projection {
    pub file: Option<Arc<SpillFile>>,
    /// The columns that the spool has.
    pub shape: Points,
    /// For each wanted column, its kind and its index in `shape`, or `None` for NULLs.
    pub columns: Vec<(Kind, Option<usize>)>,
    /// The column with each row's mark.
    pub marks: Option<usize>,
    /// Marks whose rows are left out.
    pub hidden: Vec<Range<i64>>,
    pub times: Range<Timestamp>,
}

impl Projection {
    fn apply(&self, points: &Points, overlay: &Overlay) -> Points {
        let project = |points: &Points| {
            let series = |&(kind, index): &(Kind, Option<usize>)| {
                index.map_or_else(|| Series::of_nulls(kind, points.len()), |index| points.columns[index].clone())
            };
            Points { columns: self.columns.iter().map(series).collect() }
        };
        let marks = self.marks.map(|index| &points.columns[index].words);
        if marks.is_none() && self.times == Timestamp::STORABLE && !self.hidden.iter().any(|hidden| hidden.contains(&0))
        {
            return project(points);
        }
        let mut last = (-1, false);
        let mut is_visible = |mark: i64| {
            if mark != last.0 {
                last = (mark, !self.hidden.iter().any(|hidden| hidden.contains(&mark)));
            }
            last.1
        };
        let is_wanted = |&row: &usize| {
            let (time, mark) = (points.times()[row], marks.map_or(0, |marks| marks[row]));
            self.times.contains(&Timestamp(time)) && is_visible(mark) && Mark(mark) >= overlay.at(time)
        };
        let wanted: Vec<usize> = (0..points.len()).filter(is_wanted).collect();
        if wanted.len() == points.len() { project(points) } else { project(&points.pick(&wanted)) }
    }
}

/// Rows in time order, a stretch at a time. Rows of one time are never split.
pub struct SpoolReader {
    projection: Arc<Projection>,
    overlay: Overlay,
    /// The next to load is last.
    blocks: Vec<Block>,
    /// The rows that were still in memory, in order, and those of them that have not been returned.
    recent: Points,
    recent_left: Range<usize>,
    /// Loaded, and not yet known to be next.
    carry: Points,
    backward: bool,
}

impl SpoolReader {
    pub(super) fn new(projection: Arc<Projection>, overlay: Overlay, blocks: &[Block], recent: &Points) -> Self {
        let mut recent = projection.apply(recent, &overlay);
        recent.sort();
        let (mut blocks, times) = (blocks.to_vec(), &projection.times);
        blocks.retain(|block| block.first_time < times.end.0 && times.start.0 <= block.last_time);
        blocks.sort_by_key(|block| block.first_time);
        blocks.reverse();
        Self {
            carry: recent.emptied(),
            projection,
            overlay,
            blocks,
            recent_left: 0..recent.len(),
            recent,
            backward: false,
        }
    }

    /// Spares it the blocks outside `range`. Some rows outside it may still come.
    pub fn within(mut self, range: &Range<Timestamp>) -> Self {
        self.blocks.retain(|block| block.first_time < range.end.0 && range.start.0 <= block.last_time);
        self
    }

    /// Makes the stretches come latest first. Within one, rows stay in order.
    pub fn reverse(&mut self) {
        self.backward = true;
        self.blocks.sort_by_key(|block| block.last_time);
    }

    /// From the first time to just after the last, rows that were taken back included.
    pub fn range(&self) -> Range<Timestamp> {
        let recent = self.recent.times().first().copied().zip(self.recent.times().last().copied());
        let bounds = self.blocks.iter().map(|block| (block.first_time, block.last_time)).chain(recent);
        let (first, last) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0, -1));
        Timestamp(first)..Timestamp(last + 1)
    }

    /// The times that no block that has not been loaded can hold.
    fn settled(&self) -> Range<Timestamp> {
        match self.blocks.last() {
            None => Timestamp(i64::MIN)..Timestamp(i64::MAX),
            Some(block) if self.backward => Timestamp(block.last_time + 1)..Timestamp(i64::MAX),
            Some(block) => Timestamp(i64::MIN)..Timestamp(block.first_time),
        }
    }

    pub fn next(&mut self) -> Result<Option<Points>> {
        loop {
            // Loading as much as is carried keeps the cost of sorting in proportion to the rows.
            let carried = self.carry.len();
            while self.carry.len() <= 2 * carried
                && let (Some(block), Some(file)) = (self.blocks.pop(), &self.projection.file)
            {
                self.carry.append(self.projection.apply(&file.read(&block, &self.projection.shape)?, &self.overlay));
            }
            let settled = self.settled();
            self.carry.sort();
            let mut points = self.carry.take(self.carry.rows_in(&settled));
            let rows = intersect(&self.recent.rows_in(&settled), &self.recent_left);
            if !rows.is_empty() {
                let left = self.recent_left.clone();
                self.recent_left = if self.backward { left.start..rows.start } else { rows.end..left.end };
                points.append(if rows.len() == self.recent.len() {
                    self.recent.take(rows)
                } else {
                    self.recent.slice(rows)
                });
                points.sort();
            }
            let too_many =
                |times: &[i64]| times.iter().zip(times.iter().skip(limits::EQUAL_TIMES)).any(|(a, b)| a == b);
            if too_many(self.carry.times()) || too_many(points.times()) {
                return Err(Error::limit(format!(
                    "more than {} rows of one stream have the same time",
                    limits::EQUAL_TIMES
                ))
                .with_hint("Check that the time column is the right one."));
            }
            if !points.is_empty() || self.blocks.is_empty() {
                return Ok(Some(points).filter(|points| !points.is_empty()));
            }
        }
    }
}
