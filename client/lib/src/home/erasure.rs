//! The folder `erasure`, which has a file for each erasable table that this home owns or writes.

use super::Home;
use super::files::{create_folder, lock_folder, write_secret};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::erasure::ErasureKey;
use timecrypt_seal::directory::{Directory, Vault};
use timecrypt_seal::error::{Error, Result};
use zeroize::Zeroizing;

fn read(folder: &Path, table: &Hash) -> Result<Option<ErasureKey>> {
    let path = folder.join(hex::encode(table));
    if !path.exists() {
        return Ok(None);
    }
    let _unchanged = lock_folder(folder)?;
    let bytes = Zeroizing::new(std::fs::read(&path).map_err(|cause| Error::file(&path, cause))?);
    let damaged = |cause| {
        Error::file(&path, cause).with_hint("Restore it from any backup, or from another owner's or writer's home.")
    };
    ErasureKey::decode(&bytes).map(Some).map_err(damaged)
}

/// The new key is durable before the old one is overwritten.
fn replace(path: &Path, key: &ErasureKey) -> io::Result<()> {
    let (mut old, mut start) = (File::open(path)?, Zeroizing::new([0; 6]));
    old.read_exact(&mut *start)?;
    if ErasureKey::era_of(&*start).is_ok_and(|era| era >= key.era()) {
        return Ok(());
    }
    // A copy that someone has made read-only is only unlinked.
    let writable = File::options().write(true).open(path).ok();
    write_secret(path, &key.encode(), true)?;
    // One that has another name may be a backup.
    if let Some(mut old) = writable.filter(|_| old.metadata().is_ok_and(|old| old.nlink() == 0)) {
        io::copy(&mut io::repeat(0).take(old.metadata()?.len()), &mut old)?;
        old.sync_all()?;
    }
    // A process that was killed may have left a key under a temporary name.
    for file in path.parent().unwrap_or(path).read_dir()? {
        let file = file?;
        if file.file_name().as_encoded_bytes().starts_with(b".tmp") {
            std::fs::remove_file(file.path())?;
        }
    }
    Ok(())
}

impl Home {
    fn erasure_folder(&self) -> PathBuf {
        self.folder.join("erasure")
    }

    pub(crate) fn erasure_file(&self, table: &Hash) -> PathBuf {
        self.erasure_folder().join(hex::encode(table))
    }

    pub(crate) fn vault(&self) -> Vault {
        let folder = self.erasure_folder();
        Arc::new(move |table| read(&folder, table))
    }

    /// The erasure key of a table that is about to be made erasable. An earlier attempt may have taken effect.
    pub(crate) fn create_erasure_key(&self, table: &Hash) -> Result<ErasureKey> {
        let (folder, path) = (self.erasure_folder(), self.erasure_file(table));
        create_folder(&folder)?;
        if let Some(key) = read(&folder, table)? {
            return Ok(key);
        }
        let (key, _alone) = (ErasureKey::generate()?, lock_folder(&folder)?);
        write_secret(&path, &key.encode(), false).map(|()| key).map_err(|cause| Error::file(&path, cause))
    }

    /// Destroys what the erasures in a verified directory have.
    pub(crate) fn follow_erasure(&self, directory: &Directory) -> Result<()> {
        let Some(key) = directory.keys.erasure.as_ref().filter(|key| key.era() > 0) else { return Ok(()) };
        let (path, _alone) = (self.erasure_file(&directory.table), lock_folder(&self.erasure_folder())?);
        // The file may be a link to another volume.
        path.canonicalize().and_then(|real| replace(&real, key)).map_err(|cause| Error::file(&path, cause))
    }
}
