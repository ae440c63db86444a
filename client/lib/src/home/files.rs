//! Files that hold secrets: written whole, for their owner alone, and durably.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use timecrypt_seal::error::{Error, Result};

/// Makes the names in the folder that holds `path` outlast a crash.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
}

pub fn create_folder(folder: &Path) -> Result<()> {
    let new: Vec<_> = folder.ancestors().take_while(|path| !path.exists() && *path != Path::new("")).collect();
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.and_then(|()| new.into_iter().try_for_each(sync_parent)).map_err(|cause| Error::file(folder, cause))
}

/// Keeps other processes from replacing a secret in `folder`, until the result is dropped.
pub fn lock_folder(folder: &Path) -> Result<File> {
    File::open(folder).and_then(|file| file.lock().map(|()| file)).map_err(|cause| Error::file(folder, cause))
}

pub fn write_secret(path: &Path, bytes: &[u8], replaces: bool) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    if replaces {
        let old = path.metadata()?;
        // Root may be using another user's home.
        let _ = std::os::unix::fs::fchown(file.as_file(), Some(old.uid()), Some(old.gid()));
        file.persist(path)?;
    } else {
        file.persist_noclobber(path)?;
    }
    sync_parent(path)
}
