//! Input that can be read more than once: a file, or a copy of what came through a pipe.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;
use openssl::cipher::Cipher;
use openssl::cipher_ctx::CipherCtx;
use timecrypt::Zeroizing;

use crate::error::{Error, Result};

pub const GZIP: &[u8] = b"\x1f\x8b";

/// How formats begin that people take for text files, and what to do with each.
const OTHER_FORMATS: [(&[u8], &str, &str); 8] = [
    (b"\xff\xfe\0\0", "UTF-32", "Pipe it in through `iconv -f utf-32 -t utf-8`."),
    (b"\0\0\xfe\xff", "UTF-32", "Pipe it in through `iconv -f utf-32 -t utf-8`."),
    (b"PK\x03\x04", "a ZIP archive or a spreadsheet", "Unpack it, or save the sheet as CSV."),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook", "Save the sheet as CSV."),
    (b"SQLite format 3\0", "an SQLite database", "Pipe in the output of `sqlite3 -csv -header`."),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "Pipe it in through `zstd -dc`."),
    (b"\xfd7zXZ\0", "compressed with xz", "Pipe it in through `xz -dc`."),
    (b"BZh91AY", "compressed with bzip2", "Pipe it in through `bzip2 -dc`."),
];

#[derive(Clone)]
pub enum Source {
    /// The length is fixed at opening, so that every pass sees the same rows of a growing file.
    File {
        file: Arc<File>,
        start: u64,
        end: u64,
        /// A copy is encrypted under this, which only memory holds.
        key: Option<Zeroizing<[u8; 32]>>,
    },
    Memory(Arc<[u8]>),
}

/// Opens `path`, where `-` is standard input.
pub fn open(path: &Path) -> Result<File> {
    let file = if path == "-" { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) };
    file.map_err(|error| Error::failed(format!("cannot open {}: {error}", path.display())))
}

pub fn read_error(error: io::Error) -> Error {
    Error::failed(format!("cannot read the input: {error}"))
}

impl Source {
    pub fn new(mut file: File) -> Result<Self> {
        let metadata = file.metadata().map_err(read_error)?;
        if metadata.is_file() {
            let start = file.stream_position().map_err(read_error)?;
            return Ok(Self::File { file: file.into(), start, end: metadata.len().max(start), key: None });
        }
        Self::copy(file)
    }

    fn copy(input: impl Read) -> Result<Self> {
        let mut key = Zeroizing::new([0; 32]);
        openssl::rand::rand_priv_bytes(&mut *key).map_err(|cause| read_error(cause.into()))?;
        let copied = tempfile::tempfile()
            .and_then(|mut copy| Ok((io::copy(&mut Xored(input, cipher(&key, 0)?), &mut copy)?, copy)));
        let (end, copy) = copied.map_err(|error| match error.kind() {
            io::ErrorKind::IsADirectory => read_error(error),
            _ => read_error(error).hint("Piped input is first copied to TMPDIR, which needs room for it."),
        })?;
        Ok(Self::File { file: copy.into(), start: 0, end, key: Some(key) })
    }

    /// The number of bytes that a pass reads, before any decompression.
    pub fn size(&self) -> u64 {
        match self {
            Self::File { start, end, .. } => end - start,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    /// Its bytes from `at` on, as they are stored.
    pub fn stored(&self, at: u64) -> Stored {
        Stored { source: self.clone(), at }
    }

    fn magic(&self) -> Result<Vec<u8>> {
        let mut magic = Vec::new();
        self.stored(0).take(16).read_to_end(&mut magic).map_err(read_error).map(|_| magic)
    }

    /// Starts a pass over the decompressed bytes.
    pub fn read(&self, progress: &ProgressBar) -> Result<Box<dyn Read>> {
        let (magic, bytes) = (self.magic()?, progress.wrap_read(self.stored(0)));
        if let Some((_, what, hint)) = OTHER_FORMATS.iter().find(|(start, ..)| magic.starts_with(start)) {
            return Err(Error::failed(format!("the input is {what}")).hint(*hint));
        }
        Ok(if magic.starts_with(GZIP) { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) })
    }

    /// One whose stored bytes are not compressed with gzip.
    pub fn unpacked(&self) -> Result<Self> {
        if self.magic()?.starts_with(GZIP) { Self::copy(self.read(&ProgressBar::hidden())?) } else { Ok(self.clone()) }
    }

    /// At most `limit` decompressed bytes from the start.
    pub fn head(&self, limit: usize) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.read(&ProgressBar::hidden())?.take(limit as u64).read_to_end(&mut head).map_err(read_error)?;
        Ok(head)
    }
}

/// AES in counter mode, from the byte `at` on.
fn cipher(key: &[u8; 32], at: u64) -> io::Result<CipherCtx> {
    let (mut cipher, passed) = (CipherCtx::new()?, (at % 16) as usize);
    cipher.encrypt_init(Some(Cipher::aes_256_ctr()), Some(key), Some(&u128::from(at / 16).to_be_bytes()))?;
    cipher.cipher_update_inplace(&mut [0; 16], passed)?;
    Ok(cipher)
}

/// Encrypts what it reads.
struct Xored<R>(R, CipherCtx);

impl<R: Read> Read for Xored<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        Ok(self.1.cipher_update_inplace(buffer, length)?)
    }
}

/// A source's bytes, with a position of its own.
pub struct Stored {
    source: Source,
    at: u64,
}

impl Read for Stored {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.source.size().saturating_sub(self.at).min(buffer.len() as u64) as usize;
        let read = match &self.source {
            _ if wanted == 0 => return Ok(0),
            Source::Memory(bytes) => (&bytes[self.at as usize..]).read(buffer)?,
            Source::File { file, start, key, .. } => {
                let read = file.read_at(&mut buffer[..wanted], start + self.at)?;
                key.as_ref().map_or(Ok(read), |key| {
                    io::Result::Ok(cipher(key, self.at)?.cipher_update_inplace(buffer, read)?)
                })?
            }
        };
        if read == 0 {
            return Err(io::Error::other("the file became shorter while it was being read"));
        }
        self.at += read as u64;
        Ok(read)
    }
}

impl Seek for Stored {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
            SeekFrom::End(by) => self.source.size().checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
