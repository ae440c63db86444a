//! The client's folder: one identity, and what it has pinned and seen.

pub mod journal;
mod key_command;
pub mod keyed_log;
pub mod locks;
pub mod pins;
mod pkcs11;
pub mod seen;

use journal::Journal;
use keyed_log::KeyedLog;
use locks::{Lock, read_passphrase};
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use timecrypt_seal::crypto::identity::{Identity, PublicKey};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

/// Makes the names in the folder that holds `path` outlast a crash.
fn sync_parent(path: &Path) -> io::Result<()> {
    std::fs::File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
}

fn create_folder(folder: &Path) -> Result<()> {
    let new: Vec<_> = folder.ancestors().take_while(|path| !path.exists() && *path != Path::new("")).collect();
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.and_then(|()| new.into_iter().try_for_each(sync_parent)).map_err(|cause| Error::file(folder, cause))
}

/// Puts an identity's file in place, whole and readable by its owner alone.
fn write_identity(folder: &Path, text: &[u8], replaces: bool) -> io::Result<()> {
    let (mut file, path) = (tempfile::NamedTempFile::new_in(folder)?, folder.join("identity"));
    file.write_all(text)?;
    file.as_file().sync_all()?;
    if replaces {
        let old = path.metadata()?;
        // Root may be using another user's home.
        let _ = std::os::unix::fs::fchown(file.as_file(), Some(old.uid()), Some(old.gid()));
        file.persist(path)?;
    } else {
        file.persist_noclobber(path)?;
    }
    std::fs::File::open(folder)?.sync_all()
}

fn not_locked(folder: &Path, cause: Error) -> Error {
    let error =
        Error::new(cause.kind(), format!("cannot lock the identity in {}: {}", folder.display(), cause.message()));
    cause.hint().into_iter().fold(error, Error::with_hint)
}

/// An identity with its memory: the owners that it trusts, the tables that it has pinned, the heads
/// that it has seen and the chains that it may extend.
///
/// The file `identity` is all there is to back up. Many processes can use one home at once.
pub struct Home {
    folder: PathBuf,
    identity: Arc<Identity>,
    pins: Mutex<KeyedLog>,
    pub(crate) seen: seen::Seen,
    pub(crate) journal: Journal,
    /// The envelopes and the sealed keys that may have reached the store.
    pub(crate) promises: Mutex<KeyedLog>,
    /// The cohorts that it has joined, and how far it has published in each.
    pub(crate) memberships: Mutex<KeyedLog>,
    pub(crate) published: Mutex<KeyedLog>,
}

impl Home {
    /// `TIMECRYPT_HOME`, or else `timecrypt` in the XDG data folder.
    pub fn default_folder() -> Result<PathBuf> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = || variable("XDG_DATA_HOME").or_else(|| Some(variable("HOME")?.join(".local/share")));
        variable("TIMECRYPT_HOME")
            .or_else(|| Some(data()?.join("timecrypt")))
            .ok_or_else(|| Error::usage("there is no home folder").with_hint("Set TIMECRYPT_HOME."))
    }

    /// Makes a new identity in `folder`. It never replaces one.
    pub fn create(folder: impl AsRef<Path>) -> Result<Self> {
        Self::create_with(folder, None)
    }

    /// Like [`Self::create`], and seals the identity under a passphrase.
    pub fn create_with(folder: impl AsRef<Path>, passphrase: Option<&str>) -> Result<Self> {
        Self::create_as(folder.as_ref(), |identity| identity.to_file(passphrase))
    }

    /// Like [`Self::create`], and locks the identity. `ask` gives a token's PIN, unless its URI names a file.
    pub fn create_locked(
        folder: impl AsRef<Path>,
        lock: &Lock,
        mut ask: impl FnMut() -> Result<Zeroizing<String>>,
    ) -> Result<Self> {
        let folder = folder.as_ref();
        Self::create_as(folder, |identity| lock.seal(identity, &mut ask).map_err(|cause| not_locked(folder, cause)))
    }

    fn create_as(folder: &Path, to_file: impl FnOnce(&Identity) -> Result<Zeroizing<Vec<u8>>>) -> Result<Self> {
        let identity = Identity::generate()?;
        let (path, text) = (folder.join("identity"), to_file(&identity)?);
        create_folder(folder)?;
        write_identity(folder, &text, false).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::new(
                ErrorKind::AlreadyExists,
                format!("{} holds an identity already", folder.display()),
            )
            .with_hint(
                "Its tables can be read with no other. For a second identity, set TIMECRYPT_HOME to another folder.",
            ),
            _ => Error::file(&path, cause),
        })?;
        Ok(Self::with_identity(folder, Arc::new(identity)))
    }

    /// Opens the identity in `folder`. If it has a passphrase, `TIMECRYPT_PASSPHRASE_FILE` must name
    /// a file with it.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let unset =
            || Error::usage("it has a passphrase").with_hint("Set TIMECRYPT_PASSPHRASE_FILE to a file with it.");
        Self::open_with(folder, || read_passphrase(std::env::var_os("TIMECRYPT_PASSPHRASE_FILE").ok_or_else(unset)?))
    }

    /// Opens the identity in `folder`, and calls `ask` if it has a passphrase, or a token that needs its PIN.
    pub fn open_with(folder: impl AsRef<Path>, mut ask: impl FnMut() -> Result<Zeroizing<String>>) -> Result<Self> {
        let folder = folder.as_ref();
        let path = folder.join("identity");
        let text = Zeroizing::new(std::fs::read_to_string(&path).map_err(|cause| {
            match cause.kind() {
                io::ErrorKind::NotFound => {
                    Error::new(ErrorKind::NotFound, format!("there is no identity in {}", folder.display()))
                        .with_hint("Make one with `timecrypt keygen`, or set TIMECRYPT_HOME.")
                }
                _ => Error::file(&path, cause),
            }
        })?);
        let metadata = path.metadata().map_err(|cause| Error::file(&path, cause))?;
        if metadata.permissions().mode() & 0o077 != 0 {
            return Err(
                Error::file(&path, "other users of this machine have access to it").with_hint("Run `chmod 600` on it.")
            );
        }
        let explain = |cause: Error| cause.hint().into_iter().fold(Error::file(&path, &cause), Error::with_hint);
        Ok(Self::with_identity(folder, Arc::new(locks::open(&text, metadata.uid(), &mut ask).map_err(explain)?)))
    }

    /// Writes the identity anew under `lock`, in place of any other or of a passphrase.
    pub fn set_lock(&self, lock: &Lock, mut ask: impl FnMut() -> Result<Zeroizing<String>>) -> Result<()> {
        let file = lock.seal(&self.identity, &mut ask).map_err(|cause| not_locked(&self.folder, cause))?;
        write_identity(&self.folder, &file, true).map_err(|cause| Error::file(&self.folder.join("identity"), cause))
    }

    /// Writes the identity anew with another passphrase, or with none. That takes any lock away.
    pub fn set_passphrase(&self, passphrase: Option<&str>) -> Result<()> {
        write_identity(&self.folder, &self.identity.to_file(passphrase)?, true)
            .map_err(|cause| Error::file(&self.folder.join("identity"), cause))
    }

    fn with_identity(folder: &Path, identity: Arc<Identity>) -> Self {
        Self {
            pins: Mutex::new(KeyedLog::durable(folder.join("pins"))),
            seen: seen::Seen::new(KeyedLog::durable(folder.join("seen"))),
            journal: Journal::open(folder),
            promises: Mutex::new(KeyedLog::durable(folder.join("promises"))),
            memberships: Mutex::new(KeyedLog::durable(folder.join("cohorts"))),
            published: Mutex::new(KeyedLog::unique(folder.join("published"))),
            folder: folder.to_owned(),
            identity,
        }
    }

    /// This home as if it had seen no state of any table. It keeps what it sees to itself.
    pub(crate) fn without_memory(&self) -> Self {
        Self {
            seen: seen::Seen::new(KeyedLog::stamped(None)),
            ..Self::with_identity(&self.folder, self.identity.clone())
        }
    }

    /// Keeps the journal in this process alone. Its first write to each stream starts a new chain.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn with_private_journal(self) -> Self {
        Self { journal: Journal::private(), ..self }
    }

    /// The key that others know this identity by.
    pub fn public_key(&self) -> PublicKey {
        self.identity.public_key()
    }

    pub(crate) fn identity(&self) -> &Arc<Identity> {
        &self.identity
    }
}
