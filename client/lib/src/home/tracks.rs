//! Shares a feed's tracks out among the threads and processes of a home, so that their commits do not wait
//! for each other. The store's own locks keep a track in order, so nothing but speed rests on this.

use super::Home;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use timecrypt_core::feed::TRACKS;

/// The track that this process tries first.
static PREFERRED: AtomicU8 = AtomicU8::new(0);

/// The use of the tracks with one index, in every table, until it is dropped.
pub struct Turn {
    pub index: u8,
    _lock: File,
}

impl Turn {
    /// Has the next commit try another track first, since another machine may be using this one.
    pub fn give_way(&self) {
        PREFERRED.store(timecrypt_seal::crypto::random().map_or(0, |[byte]| byte % TRACKS), Relaxed);
    }
}

impl Home {
    /// `None` if another thread or process has this lock.
    pub(crate) fn try_lock(&self, name: &str) -> Option<File> {
        let path = self.folder.join("turns").join(name);
        let open = || File::options().write(true).create(true).truncate(false).mode(0o600).open(&path).ok();
        let file = open().or_else(|| self.create_own_folder("turns").ok().and_then(|_| open()))?;
        file.try_lock().ok().map(|()| file)
    }

    /// `None` if all tracks are in use.
    pub(crate) fn take_turn(&self) -> Option<Turn> {
        let take = |index: u8| Some(Turn { index, _lock: self.try_lock(&index.to_string())? });
        let turn = std::iter::once(PREFERRED.load(Relaxed)).chain(0..TRACKS).find_map(take)?;
        PREFERRED.store(turn.index, Relaxed);
        Some(turn)
    }
}
