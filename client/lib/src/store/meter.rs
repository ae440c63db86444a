//! A socket that limits how much the store can send without completing a row.
//!
//! The driver buffers a message whole, however long the server says that it is.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Several times the largest record.
const MAX_ROW_BYTES: usize = 128 << 20;

#[derive(Debug, Default)]
pub struct Meter {
    since_row: AtomicUsize,
    write_blocked: AtomicBool,
    heard: AtomicBool,
}

impl Meter {
    pub fn row_arrived(&self) {
        self.since_row.store(0, Relaxed);
    }

    pub fn is_exceeded(&self) -> bool {
        self.since_row.load(Relaxed) > MAX_ROW_BYTES
    }

    /// Whether the store has sent or taken anything since the last call.
    pub fn take_heard(&self) -> bool {
        self.heard.swap(false, Relaxed)
    }

    /// Whether the last write found the socket full.
    pub fn is_write_blocked(&self) -> bool {
        self.write_blocked.load(Relaxed)
    }
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync + std::fmt::Debug {}

impl Socket for tokio::net::TcpStream {}
impl Socket for tokio::net::UnixStream {}

#[derive(Debug)]
pub struct Metered {
    pub socket: Box<dyn Socket>,
    pub meter: Arc<Meter>,
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.meter.is_exceeded() {
            return Poll::Ready(Err(io::ErrorKind::InvalidData.into()));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        self.meter.since_row.fetch_add(buffer.filled().len() - before, Relaxed);
        self.meter.heard.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.meter.write_blocked.store(written.is_pending(), Relaxed);
        self.meter.heard.fetch_or(written.is_ready(), Relaxed);
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
