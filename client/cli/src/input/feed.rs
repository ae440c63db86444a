//! A live feed: input that may pause for any time, and that ends when the user says so.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read, Seek};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use super::format::columnar::Columnar;
use super::format::source::{GZIP, Source, read_error};
use crate::error::{Error, Result};

/// How long a read waits before it reports [`ErrorKind::WouldBlock`].
const PATIENCE: Duration = Duration::from_millis(100);
/// How long and how much the first rows are gathered before anything is inferred from them.
const HEAD_TIME: Duration = Duration::from_millis(500);
const HEAD_BYTES: usize = 1 << 20;

pub struct Feed {
    pieces: Receiver<io::Result<Vec<u8>>>,
    /// What was received and not yet read.
    held: Cursor<Vec<u8>>,
    ended: bool,
    stop: Arc<AtomicBool>,
}

impl Feed {
    /// From here on, a first SIGINT or SIGTERM asks the feed to stop and a second ends the process.
    /// A file that was `named` is watched for more rows, where a pipe or standard input would end.
    pub fn new(mut input: File, named: bool) -> Result<Self> {
        let grows = named && input.metadata().map_err(read_error)?.is_file();
        let stop = crate::signals::stop_flag()?;
        let (sender, pieces) = sync_channel(16);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            loop {
                let piece = match input.read(&mut buffer) {
                    Ok(0) if !grows => return,
                    Ok(0) if has_shrunk(&input) => Err(io::Error::other("the file became shorter")),
                    Ok(0) => {
                        std::thread::sleep(PATIENCE);
                        continue;
                    }
                    Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                    read => read.map(|length| buffer[..length].to_vec()),
                };
                if sender.send(piece).is_err() {
                    return;
                }
            }
        });
        Ok(Self { pieces, held: Cursor::default(), ended: false, stop })
    }

    /// A flag that is set once the user has asked to stop.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    /// Whether the head can grow no more.
    pub fn head_is_final(&self) -> bool {
        self.ended || self.stop.load(Ordering::Relaxed) || self.held.get_ref().len() >= HEAD_BYTES
    }

    /// Waits for more input, and returns all whole lines so far. They will also be read again.
    pub fn head(&mut self) -> Result<Source> {
        let mut first: Option<Instant> = None;
        while !self.head_is_final() && first.is_none_or(|first| first.elapsed() < HEAD_TIME) {
            if let Some(piece) = self.receive().map_err(read_error)? {
                if piece.contains(&b'\n') {
                    first.get_or_insert_with(Instant::now);
                }
                self.held.get_mut().extend(piece);
            }
        }
        let held = self.held.get_ref();
        if held.starts_with(GZIP) {
            return Err(Error::usage("--follow cannot read gzip").hint("Pipe it in through `gzip -dc`."));
        }
        if let Some(format) = Columnar::of(held) {
            return Err(Error::usage(format!("--follow cannot read {}", format.name())));
        }
        // In UTF-16LE, a zero completes the line end.
        let whole = memchr::memrchr(b'\n', held).map_or(0, |at| at + 1 + usize::from(held.get(at + 1) == Some(&0)));
        Ok(Source::Memory(held[..if self.ended { held.len() } else { whole }].into()))
    }

    fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        let received = self.pieces.recv_timeout(PATIENCE);
        self.ended = matches!(received, Err(RecvTimeoutError::Disconnected));
        received.ok().transpose()
    }
}

fn has_shrunk(mut file: &File) -> bool {
    matches!((file.metadata(), file.stream_position()), (Ok(metadata), Ok(position)) if metadata.len() < position)
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.held.position() == self.held.get_ref().len() as u64 {
            // After a signal, the input may end in the middle of a number, which must not pass for a row.
            let piece = if self.stop.load(Ordering::Relaxed) { None } else { self.receive()? };
            match piece {
                Some(piece) => self.held = Cursor::new(piece),
                None if self.ended && !self.stop.load(Ordering::Relaxed) => return Ok(0),
                None => return Err(ErrorKind::WouldBlock.into()),
            }
        }
        self.held.read(buffer)
    }
}
