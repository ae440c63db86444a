//! The journal: the chains that this writer may extend.
//!
//! A position in a chain is sealed once. Tags are linear, so a store that held two branches of a
//! chain could subtract one from the other and still verify. A batch therefore *takes* a stream's
//! tips out of the journal before it seals anything, and *notes* the new ones before it commits.
//! A tip is extended only if the signed head ends in it. In every other case, a crash included,
//! the next batch starts a new chain.
//!
//! A journal restored from a backup would offer a tip twice. So it lives on tmpfs or in memory, and
//! is discarded if anything else has written to it. It holds no secret.

use super::keyed_log::KeyedLog;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use timecrypt_core::codec::{Reader, Writer};
use timecrypt_core::ids::StreamId;
use timecrypt_core::link::Node;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::error::Result;
use timecrypt_seal::sync::lock;

const TMPFS_MAGIC: i128 = 0x0102_1994;

pub struct Journal {
    log: Mutex<KeyedLog>,
    /// A forked child must not use its copy of a journal in memory, or of tips that were taken.
    process: u32,
}

/// A folder on tmpfs that is this user's alone.
pub(super) fn volatile_folder() -> Option<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let mut bases = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).into_iter().chain(["/dev/shm".into()]);
    bases.find_map(|base| {
        rustix::fs::statfs(&base).ok().filter(|system| i128::from(system.f_type) == TMPFS_MAGIC)?;
        let folder = base.join(format!("timecrypt-{user}"));
        super::files::create_folder(&folder).ok()?;
        let metadata = folder.symlink_metadata().ok()?;
        (metadata.is_dir() && metadata.uid() == user && metadata.mode() & 0o077 == 0).then_some(folder)
    })
}

impl Journal {
    /// The journal that the processes of one home share, or a private one without tmpfs.
    pub fn open(home: &Path) -> Self {
        let name = |home: PathBuf| hex::encode(&hash(Label::CHECKSUM, &[home.as_os_str().as_encoded_bytes()])[..12]);
        Self::at(volatile_folder().zip(home.canonicalize().ok()).map(|(folder, home)| folder.join(name(home))))
    }

    #[cfg(feature = "internals")]
    pub fn private() -> Self {
        Self::at(None)
    }

    fn at(path: Option<PathBuf>) -> Self {
        Self { log: Mutex::new(KeyedLog::stamped(path)), process: std::process::id() }
    }

    /// The tips of these streams. Only those from [`Self::take`] may be extended.
    pub fn peek(&self, streams: &[StreamId]) -> Vec<Node> {
        let Some(map) = (!streams.is_empty()).then(|| lock(&self.log).read().ok()).flatten() else { return Vec::new() };
        let tips = |stream: &StreamId| Reader::new(map.get(&stream.0[..])?).list::<_, Vec<_>>(Node::read).ok();
        streams.iter().filter_map(tips).flatten().collect()
    }

    /// Removes and returns each stream's tips. If the journal fails, there are none.
    pub fn take(&self, streams: &[StreamId]) -> Vec<Vec<Node>> {
        let mut tips = vec![Vec::new(); streams.len()];
        if self.process != std::process::id() {
            return tips;
        }
        let taken = lock(&self.log).update(|map| {
            let found = streams.iter().zip(&mut tips).filter_map(|(stream, tips)| {
                *tips = Reader::new(map.get(&stream.0[..])?).list(Node::read).unwrap_or_default();
                Some((stream.0.to_vec(), Vec::new()))
            });
            found.collect()
        });
        if taken.is_ok() { tips } else { vec![Vec::new(); streams.len()] }
    }

    /// Puts back the furthest position that has been sealed in each chain.
    pub fn note(&self, tips: impl Iterator<Item = (StreamId, Vec<Node>)>) -> Result<()> {
        if self.process != std::process::id() {
            return Ok(());
        }
        let encode = |(stream, tips): (StreamId, Vec<Node>)| {
            let mut value = Vec::new();
            value.put_list(tips, |out, tip| tip.write(out));
            (stream.0.to_vec(), value)
        };
        lock(&self.log).update(|_| tips.map(encode).collect())
    }
}
