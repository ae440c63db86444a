//! Rows that can be looked up again by a number, in bounded memory.

use super::spill::SpillFile;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_seal::data::tagged;
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, Result};

/// A row begins within this many bytes of its page's start.
const PAGE_BYTES: usize = 1 << 15;
const MEMORY_BYTES: usize = 16 << 20;

enum Page {
    Kept(Vec<u8>),
    Spilled((u64, u32)),
}

/// Past 16 MiB it keeps its rows in a temporary file, encrypted.
#[derive(Default)]
pub struct RowLog {
    pages: Vec<Page>,
    open: Vec<u8>,
    kept_bytes: usize,
    file: Option<SpillFile>,
    /// The spilled page that was read last.
    loaded: Option<(usize, Vec<u8>)>,
}

impl RowLog {
    /// Appends bytes that are equal only for values that are the same bit for bit.
    pub fn encode(value: &Value<'_>, out: &mut Vec<u8>) {
        tagged::write(out, value);
    }

    /// The number that the next row gets.
    pub fn next_number(&self) -> u64 {
        (self.pages.len() * PAGE_BYTES + self.open.len()) as u64
    }

    /// Adds a row, and gives its number.
    pub fn push<'v>(&mut self, row: impl Iterator<Item = &'v Value<'v>> + Clone) -> Result<u64> {
        let number = self.next_number();
        self.open.put_unsigned(row.clone().count() as u64);
        row.for_each(|value| Self::encode(value, &mut self.open));
        if self.open.len() >= PAGE_BYTES {
            let page = std::mem::take(&mut self.open);
            self.kept_bytes += page.len();
            self.pages.push(Page::Kept(page));
            if let (true, Some(page)) = (self.kept_bytes > MEMORY_BYTES, self.pages.last_mut())
                && let Page::Kept(bytes) = page
            {
                let file = match &self.file {
                    Some(file) => file,
                    None => self.file.insert(SpillFile::new()?),
                };
                *page = Page::Spilled(file.put(bytes)?);
            }
        }
        Ok(number)
    }

    /// The row that [`Self::push`] gave this number.
    pub fn get(&mut self, number: u64) -> Result<Vec<Value<'static>>> {
        let (index, start) = (number as usize / PAGE_BYTES, number as usize % PAGE_BYTES);
        let bytes = match (self.pages.get(index), &self.file) {
            (Some(Page::Kept(bytes)), _) => bytes,
            (Some(Page::Spilled(place)), Some(file)) => match self.loaded.take().filter(|(loaded, _)| *loaded == index)
            {
                Some(loaded) => &self.loaded.insert(loaded).1,
                None => &self.loaded.insert((index, file.get(*place)?)).1,
            },
            _ => &self.open,
        };
        Reader::new(bytes.get(start..).unwrap_or_default())
            .list(tagged::read)
            .map_err(|_| Error::usage("no row has this number"))
    }
}

impl std::fmt::Debug for RowLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RowLog").field("pages", &self.pages.len()).finish_non_exhaustive()
    }
}
