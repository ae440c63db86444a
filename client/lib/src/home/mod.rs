//! The client's folder: one identity, and what it has pinned and seen.

pub mod journal;
mod keyed_log;
pub mod seen;

use crate::crypto::identity::{Identity, PublicKey};
use crate::error::{Error, ErrorKind, Result};
use journal::Journal;
use keyed_log::KeyedLog;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use timecrypt_core::ids::Hash;
use zeroize::Zeroizing;

const TRUSTED: u8 = 0;
const PINNED: u8 = 1;

/// A panic cannot leave what these mutexes guard half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn create_folder(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|cause| Error::file(folder, cause))
}

/// An identity with its memory: the owners that it trusts, the tables that it has pinned, the heads
/// that it has seen and the chains that it may extend.
///
/// The file `identity` is all there is to back up. Many processes can use one home at once.
pub struct Home {
    identity: Identity,
    pins: Mutex<KeyedLog>,
    pub(crate) seen: seen::Seen,
    pub(crate) journal: Journal,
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
        let (folder, identity) = (folder.as_ref(), Identity::generate()?);
        let (path, text) = (folder.join("identity"), identity.to_file()?);
        create_folder(folder)?;
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&text)?;
            file.as_file().sync_all()?;
            file.persist_noclobber(&path)?;
            std::fs::File::open(folder)?.sync_all()
        };
        write().map_err(|cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::new(
                ErrorKind::AlreadyExists,
                format!("{} holds an identity already", folder.display()),
            )
            .with_hint(
                "Its tables can be read with no other. For a second identity, set TIMECRYPT_HOME to another folder.",
            ),
            _ => Error::file(&path, cause),
        })?;
        Self::with_identity(folder, identity)
    }

    /// Opens the identity in `folder`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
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
        if path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o007 != 0) {
            return Err(
                Error::file(&path, "every user of this machine has access to it").with_hint("Run `chmod 600` on it.")
            );
        }
        Self::with_identity(folder, Identity::from_file(&text).map_err(|cause| Error::file(&path, cause))?)
    }

    fn with_identity(folder: &Path, identity: Identity) -> Result<Self> {
        Ok(Self {
            pins: Mutex::new(KeyedLog::durable(folder.join("pins"))),
            seen: seen::Seen::new(KeyedLog::cached(folder.join("seen"))),
            journal: Journal::open(folder),
            identity,
        })
    }

    /// Keeps the journal in this process alone. Its first write to each stream starts a new chain.
    #[must_use]
    pub fn with_private_journal(self) -> Self {
        Self { journal: Journal::private(), ..self }
    }

    /// The key that others know this identity by.
    pub fn public_key(&self) -> PublicKey {
        self.identity.public_key()
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Accepts tables that `owner` has signed.
    pub fn trust(&self, owner: PublicKey) -> Result<()> {
        self.set_pin([&[TRUSTED][..], &owner.0].concat(), vec![1])
    }

    /// Whether `owner` is this identity or one that it trusts.
    pub fn trusts(&self, owner: PublicKey) -> Result<bool> {
        Ok(owner == self.public_key()
            || lock(&self.pins).read()?.contains_key(&[&[TRUSTED][..], &owner.0].concat()[..]))
    }

    fn set_pin(&self, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        lock(&self.pins).update(|_| vec![(key, value)])
    }

    fn pin_key(store: &str, name: &str) -> Vec<u8> {
        [&[PINNED], store.as_bytes(), &[0], name.as_bytes()].concat()
    }

    pub(crate) fn pinned(&self, store: &str, name: &str) -> Result<Option<Hash>> {
        Ok(lock(&self.pins).read()?.get(&Self::pin_key(store, name)[..]).and_then(|id| id[..].try_into().ok()))
    }

    pub(crate) fn pin(&self, store: &str, name: &str, table: Option<Hash>) -> Result<()> {
        self.set_pin(Self::pin_key(store, name), table.map(Vec::from).unwrap_or_default())
    }
}
