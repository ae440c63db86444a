//! A small map that processes share through an append-only file.
//!
//! The file is a version byte and a series of updates, each a length, a list of keys with values,
//! and a checksum. An empty value deletes its key. A process reads only what is new to it. An
//! update that was cut short is ignored, and a file that is mostly history is written anew.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use timecrypt_core::codec::{self, Format, Reader, Writer};
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::error::{Error, Result};

const HASTY_SYNCS: Duration = Duration::from_secs(1);

pub type Change = (Vec<u8>, Vec<u8>);

/// How far the file is to be believed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// Each update is synced.
    Durable,
    /// It counts as empty if anything but this code has touched it, a restore included: the lock
    /// file holds its inode and time of last change, which no copy can reproduce.
    Stamped,
    /// Both durable and stamped.
    Unique,
}

impl Trust {
    fn is_stamped(self) -> bool {
        matches!(self, Self::Stamped | Self::Unique)
    }
}

pub struct KeyedLog {
    /// `None` keeps the map in this process.
    path: Option<PathBuf>,
    trust: Trust,
    map: Arc<Map>,
    /// The file that has been read, held open so that its inode is not reused, and how far.
    file: Option<File>,
    inode: u64,
    offset: u64,
    /// The changes in the file, live or not.
    changes: usize,
    /// When this process last synced the file.
    synced: Option<Instant>,
}

fn open(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
    // Root may be using another user's home, and must not leave a file there that this user cannot open.
    if rustix::process::geteuid().is_root()
        && let (own, Some(folder)) = (file.metadata()?, path.parent().and_then(|folder| folder.metadata().ok()))
        && (own.len(), own.nlink(), own.uid()) == (0, 1, 0)
        && folder.uid() != 0
        && !path.is_symlink()
    {
        std::os::unix::fs::fchown(&file, Some(folder.uid()), Some(folder.gid()))?;
    }
    Ok(file)
}

fn stamp(file: &File) -> io::Result<Vec<u8>> {
    let m = file.metadata()?;
    let words = [m.ino(), m.len(), m.ctime() as u64, m.ctime_nsec() as u64];
    Ok(std::iter::once(Format::HOME_STAMP.version()).chain(words.into_iter().flat_map(u64::to_le_bytes)).collect())
}

fn refuse_newer(format: Format, bytes: &[u8]) -> io::Result<()> {
    if format.is_newer(bytes) {
        return Err(io::Error::other("it has a newer format; upgrade timecrypt"));
    }
    Ok(())
}

fn encode<K: AsRef<[u8]>>(changes: impl ExactSizeIterator<Item = (K, K)>, out: &mut Vec<u8>) {
    let mut update = Vec::new();
    update.put_list(changes, |out, (key, value)| {
        out.put_bytes(key.as_ref());
        out.put_bytes(value.as_ref());
    });
    out.put_bytes(&update);
    out.extend(&hash(Label::CHECKSUM, &[&update])[..8]);
}

pub fn decode<'a>(reader: &mut Reader<'a>) -> codec::Result<Vec<(&'a [u8], &'a [u8])>> {
    let update = reader.bytes()?;
    codec::require(reader.take(8)? == &hash(Label::CHECKSUM, &[update])[..8], "checksum")?;
    Reader::new(update).list(|reader| Ok((reader.bytes()?, reader.bytes()?)))
}

impl KeyedLog {
    fn new(path: Option<PathBuf>, trust: Trust) -> Self {
        Self { path, trust, map: Arc::default(), file: None, inode: 0, offset: 0, changes: 0, synced: None }
    }

    pub fn durable(path: PathBuf) -> Self {
        Self::new(Some(path), Trust::Durable)
    }

    pub fn stamped(path: Option<PathBuf>) -> Self {
        Self::new(path, Trust::Stamped)
    }

    pub fn unique(path: PathBuf) -> Self {
        Self::new(Some(path), Trust::Unique)
    }

    fn apply(&mut self, key: &[u8], value: &[u8]) {
        Arc::make_mut(&mut self.map).set(key, value);
        self.changes += 1;
    }

    /// Takes the lock, and reads what other processes have written.
    fn catch_up(&mut self, path: &Path) -> io::Result<(File, File)> {
        let lock = open(&path.with_extension("lock"))?;
        lock.lock()?;
        let mut file = open(path)?;
        if self.trust.is_stamped() && std::fs::read(path.with_extension("lock"))? != stamp(&file)? {
            refuse_newer(Format::HOME_STAMP, &std::fs::read(path.with_extension("lock"))?)?;
            std::fs::remove_file(path)?;
            file = open(path)?;
        }
        let metadata = file.metadata()?;
        if self.file.is_none() || self.inode != metadata.ino() || metadata.len() < self.offset {
            let (file, inode) = (Some(file.try_clone()?), metadata.ino());
            *self = Self { file, inode, ..Self::new(self.path.take(), self.trust) };
        }
        self.read_up_to(&file, metadata.len()).map(|()| (lock, file))
    }

    /// False if the file is no longer the one that was read. An update that is being written does not decode yet,
    /// and so is read the next time.
    fn catch_up_without_lock(&mut self) -> bool {
        let (Some(path), Trust::Durable) = (&self.path, self.trust) else { return false };
        let Some(file) = self.file.take() else { return false };
        let length = path.metadata().ok().filter(|named| named.ino() == self.inode && named.len() >= self.offset);
        let is_read =
            length.is_some_and(|named| named.len() == self.offset || self.read_up_to(&file, named.len()).is_ok());
        self.file = Some(file);
        is_read
    }

    fn read_up_to(&mut self, file: &File, length: u64) -> io::Result<()> {
        let mut bytes = vec![0; (length - self.offset) as usize];
        file.read_exact_at(&mut bytes, self.offset)?;
        let mut reader = Reader::new(&bytes);
        if self.offset == 0 {
            refuse_newer(Format::HOME_MAP, reader.take(1).unwrap_or_default())?;
        }
        while let Ok(changes) = decode(&mut reader) {
            changes.into_iter().for_each(|(key, value)| self.apply(key, value));
            self.offset = length - reader.rest().len() as u64;
        }
        Ok(())
    }

    fn append(&mut self, path: &Path, mut file: File, (changes, is_hasty): (&[Change], bool)) -> io::Result<File> {
        let mut has_new_name = self.offset == 0;
        let mut bytes = if has_new_name { Format::HOME_MAP.begin() } else { Vec::new() };
        encode(changes.iter().map(|(key, value)| (key, value)), &mut bytes);
        file.set_len(self.offset)?;
        file.write_all_at(&bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        changes.iter().for_each(|(key, value)| self.apply(key, value));

        let deletes_many = changes.iter().filter(|(_, value)| value.is_empty()).count() > 64 + self.map.len() / 16;
        if self.changes > 8 * self.map.len() + 4096 || (deletes_many && self.trust == Trust::Durable) {
            let mut bytes = Format::HOME_MAP.begin();
            encode(self.map.iter().collect::<Vec<_>>().into_iter(), &mut bytes);
            let mut fresh = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            // Root may be using another user's home. For anyone else this changes nothing, or fails.
            let old = file.metadata()?;
            let _ = std::os::unix::fs::fchown(fresh.as_file(), Some(old.uid()), Some(old.gid()));
            fresh.write_all(&bytes)?;
            fresh.as_file().sync_data()?;
            (file, has_new_name) = (fresh.persist(path)?, true);
            self.inode = file.metadata()?.ino();
            (self.file, self.offset, self.changes) = (Some(file.try_clone()?), bytes.len() as u64, self.map.len());
        }
        let can_wait = is_hasty && !has_new_name && self.synced.is_some_and(|synced| synced.elapsed() < HASTY_SYNCS);
        if matches!(self.trust, Trust::Durable | Trust::Unique) && !can_wait {
            self.synced = Some(Instant::now());
            file.sync_data()?;
            if has_new_name {
                super::files::sync_parent(path)?;
            }
        }
        Ok(file)
    }

    /// The map as it is now. Later updates do not change what is returned.
    pub fn read(&mut self) -> Result<Arc<Map>> {
        if !self.catch_up_without_lock() {
            self.update(|_| Vec::new())?;
        }
        Ok(self.map.clone())
    }

    /// Applies the changes that `decide` makes of the current map, with other processes locked out.
    pub fn update(&mut self, decide: impl FnOnce(&Map) -> Vec<Change>) -> Result<()> {
        self.change(decide, false)
    }

    /// Likewise, and syncs at most once a second. The others outlast their process, but maybe not a loss of power.
    pub fn update_hastily(&mut self, decide: impl FnOnce(&Map) -> Vec<Change>) -> Result<()> {
        self.change(decide, true)
    }

    fn change(&mut self, decide: impl FnOnce(&Map) -> Vec<Change>, is_hasty: bool) -> Result<()> {
        let Some(path) = self.path.clone() else {
            decide(&self.map).iter().for_each(|(key, value)| self.apply(key, value));
            return Ok(());
        };
        let updated = self.catch_up(&path).and_then(|(lock, mut file)| {
            let changes = decide(&self.map);
            if !changes.is_empty() {
                file = self.append(&path, file, (&changes, is_hasty))?;
            }
            if self.trust.is_stamped() { lock.write_all_at(&stamp(&file)?, 0) } else { Ok(()) }
        });
        updated.map_err(|cause| Error::file(&path, cause))
    }
}

// A map of bytes in shards, so that changing it while a snapshot holds it copies little.

type Bytes = Arc<[u8]>;

/// Keys end in ids and hashes, so their last byte spreads them evenly.
#[derive(Clone, Default)]
pub struct Map {
    shards: Vec<Arc<HashMap<Bytes, Bytes>>>,
    length: usize,
}

fn shard(key: &[u8]) -> usize {
    key.last().map_or(0, |&byte| byte.into())
}

impl Map {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.shards.get(shard(key))?.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Bytes, &Bytes)> {
        self.shards.iter().flat_map(|shard| shard.iter())
    }

    /// Those whose keys end in this byte.
    pub fn ending_in(&self, byte: u8) -> impl Iterator<Item = (&Bytes, &Bytes)> {
        self.shards.get(shard(&[byte])).into_iter().flat_map(|shard| shard.iter())
    }

    pub fn keys(&self) -> impl Iterator<Item = &Bytes> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &Bytes> {
        self.iter().map(|(_, value)| value)
    }

    pub fn contains_key(&self, key: &[u8]) -> bool {
        self.get(key).is_some()
    }

    /// An empty value deletes its key.
    pub fn set(&mut self, key: &[u8], value: &[u8]) {
        if self.shards.is_empty() {
            self.shards.resize(256, Arc::default());
        }
        let shard = Arc::make_mut(&mut self.shards[shard(key)]);
        let old = if value.is_empty() { shard.remove(key) } else { shard.insert(key.into(), value.into()) };
        self.length = self.length + usize::from(!value.is_empty()) - usize::from(old.is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(log: &mut KeyedLog, key: u8, value: &[u8]) {
        log.update(|_| vec![(vec![key], value.to_vec())]).unwrap();
    }

    fn get(log: &mut KeyedLog, key: u8) -> Option<Vec<u8>> {
        log.read().unwrap().get(&[key][..]).map(|value| value.to_vec())
    }

    #[test]
    fn two_users_of_a_file_see_each_other_through_its_rewriting() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut logs = [KeyedLog::stamped(Some(path.clone())), KeyedLog::stamped(Some(path.clone()))];
        set(&mut logs[0], 9, b"kept");
        for round in 0..5000_usize {
            set(&mut logs[round % 2], 1, &round.to_le_bytes());
            assert_eq!(get(&mut logs[1 - round % 2], 1).unwrap(), round.to_le_bytes());
        }
        set(&mut logs[0], 1, b"");
        assert_eq!((get(&mut logs[1], 1), get(&mut logs[1], 9)), (None, Some(b"kept".to_vec())));
        assert!(path.metadata().unwrap().len() < 30_000);
    }

    #[test]
    #[ignore = "needs root, to give a file away"]
    fn a_file_that_is_written_anew_keeps_its_owner_needs_root() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut log = KeyedLog::durable(path.clone());
        set(&mut log, 1, b"first");
        std::os::unix::fs::chown(&path, Some(12_345), None).unwrap();
        let old = File::open(&path).unwrap();
        log.update(|_| vec![(vec![1], vec![2]); 5000]).unwrap();
        assert_ne!(path.metadata().unwrap().ino(), old.metadata().unwrap().ino());
        assert_eq!(path.metadata().unwrap().uid(), 12_345);
    }

    #[test]
    fn an_update_that_was_cut_short_is_ignored() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        set(&mut KeyedLog::durable(path.clone()), 1, b"old");
        set(&mut KeyedLog::durable(path.clone()), 1, b"new");
        open(&path).unwrap().set_len(path.metadata().unwrap().len() - 3).unwrap();
        set(&mut KeyedLog::durable(path.clone()), 2, b"later");
        let mut log = KeyedLog::durable(path);
        assert_eq!((get(&mut log, 1), get(&mut log, 2)), (Some(b"old".to_vec()), Some(b"later".to_vec())));
    }

    #[test]
    fn a_stamped_file_that_was_restored_counts_as_empty() {
        let folder = tempfile::tempdir().unwrap();
        let files = [folder.path().join("log"), folder.path().join("log.lock")];
        let mut log = KeyedLog::stamped(Some(files[0].clone()));
        set(&mut log, 1, b"tip");
        let backup = files.clone().map(|file| std::fs::read(file).unwrap());
        set(&mut log, 1, b"");
        std::thread::sleep(std::time::Duration::from_millis(20));
        files.iter().zip(backup).for_each(|(file, bytes)| std::fs::write(file, bytes).unwrap());
        assert_eq!(get(&mut KeyedLog::stamped(Some(files[0].clone())), 1), None);
        assert_eq!(get(&mut log, 1), None);
    }
}
