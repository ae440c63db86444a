//! The client's folder: one identity, and what it has pinned and seen.

mod erasure;
mod files;
pub mod health;
pub mod journal;
mod key_command;
pub mod keyed_log;
pub mod locks;
pub mod pins;
mod pkcs11;
pub mod seen;
pub mod succession;
pub mod tracks;
pub mod waiting;

use files::{create_folder, lock_folder, write_secret};
use health::Health;
use journal::Journal;
use keyed_log::KeyedLog;
use locks::{Guard, Lock, read_passphrase};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::{Identity, PublicKey};
use timecrypt_seal::crypto::keychain::{Ask, Keychain};
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::sync::lock;
use zeroize::Zeroizing;

fn checksum(file: &[u8]) -> Hash {
    hash(Label::CHECKSUM, &[file])
}

fn not_locked(folder: &Path, cause: Error) -> Error {
    let error =
        Error::new(cause.kind(), format!("cannot lock the identity in {}: {}", folder.display(), cause.message()));
    cause.hint().into_iter().fold(error, Error::with_hint)
}

/// An identity with its memory: the owners that it trusts, the tables that it has pinned, the heads
/// that it has seen and the chains that it may extend.
///
/// The file `identity` and the folder `erasure` are all there is to back up. Many processes can use one home at once.
pub struct Home {
    folder: PathBuf,
    identity: Arc<Keychain>,
    /// Of the file that holds `identity`.
    checksum: Arc<Mutex<Hash>>,
    /// Set while it brings a store up to its present key, and so accepts what it signed with earlier ones.
    pub(crate) is_succeeding: bool,
    pins: Mutex<KeyedLog>,
    pub(crate) seen: seen::Seen,
    pub(crate) journal: Journal,
    /// The envelopes and the sealed keys that may have reached the store.
    pub(crate) promises: Mutex<KeyedLog>,
    /// The cohorts that it has joined, and how far it has published in each.
    pub(crate) memberships: Mutex<KeyedLog>,
    pub(crate) published: Mutex<KeyedLog>,
    health: Health,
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
        Self::create_as(folder.as_ref(), Identity::generate()?.into(), |identity| identity.to_file(passphrase))
    }

    /// Like [`Self::create`], and locks the identity. `ask` gives a token's PIN, unless its URI names a file.
    pub fn create_locked(
        folder: impl AsRef<Path>,
        lock: &Lock,
        mut ask: impl FnMut() -> Result<Zeroizing<String>>,
    ) -> Result<Self> {
        let folder = folder.as_ref();
        Self::create_as(folder, Identity::generate()?.into(), |identity| {
            lock.seal(|secret| identity.to_file(secret), &mut ask).map_err(|cause| not_locked(folder, cause))
        })
    }

    fn create_as(
        folder: &Path,
        identity: Keychain,
        to_file: impl FnOnce(&Keychain) -> Result<Zeroizing<Vec<u8>>>,
    ) -> Result<Self> {
        let (path, text) = (folder.join("identity"), to_file(&identity)?);
        create_folder(folder)?;
        write_secret(&path, &text, false).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::new(
                ErrorKind::AlreadyExists,
                format!("{} holds an identity already", folder.display()),
            )
            .with_hint(
                "Its tables can be read with no other. For a second identity, set TIMECRYPT_HOME to another folder.",
            ),
            _ => Error::file(&path, cause),
        })?;
        Ok(Self::with_identity(folder, Arc::new(identity), checksum(&text)))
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
        let identity = locks::open(&text, metadata.uid(), &mut ask, Keychain::from_file).map_err(explain)?;
        Ok(Self::with_identity(folder, Arc::new(identity), checksum(text.as_bytes())))
    }

    /// The file `identity`, unless another process has replaced it. Writing over that could lose its new keys.
    fn own_file(&self) -> Result<Zeroizing<String>> {
        let path = self.folder.join("identity");
        let text = Zeroizing::new(std::fs::read_to_string(&path).map_err(|cause| Error::file(&path, cause))?);
        let is_same = checksum(text.as_bytes()) == *lock(&self.checksum);
        is_same.then_some(text).ok_or_else(|| Error::file(&path, "it has changed since it was opened"))
    }

    fn replace_file(&self, file: &[u8]) -> Result<()> {
        let (path, _alone) = (self.folder.join("identity"), lock_folder(&self.folder)?);
        self.own_file()?;
        write_secret(&path, file, true).map_err(|cause| Error::file(&path, cause))
    }

    /// How the file is guarded now.
    fn guard(&self, ask: Ask<'_>) -> Result<Guard> {
        Guard::of(&self.own_file()?, ask, Keychain::from_file)
    }

    fn set_file(&self, file: &[u8]) -> Result<()> {
        self.replace_file(file).map(|()| *lock(&self.checksum) = checksum(file))
    }

    /// Writes the identity anew under `lock`, in place of any other or of a passphrase.
    pub fn set_lock(&self, lock: &Lock, mut ask: impl FnMut() -> Result<Zeroizing<String>>) -> Result<()> {
        let file = lock.seal(|secret| self.identity.to_file(secret), &mut ask);
        self.set_file(&file.map_err(|cause| not_locked(&self.folder, cause))?)
    }

    /// Writes the identity anew with another passphrase, or with none. That takes any lock away.
    pub fn set_passphrase(&self, passphrase: Option<&str>) -> Result<()> {
        self.set_file(&self.identity.to_file(passphrase)?)
    }

    /// Makes a folder within the home. Root may be using another user's.
    pub(crate) fn create_own_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder.join(name);
        create_folder(&folder)?;
        let _ =
            self.folder.metadata().and_then(|own| std::os::unix::fs::chown(&folder, Some(own.uid()), Some(own.gid())));
        Ok(folder)
    }

    fn with_identity(folder: &Path, identity: Arc<Keychain>, checksum: Hash) -> Self {
        Self {
            checksum: Arc::new(Mutex::new(checksum)),
            is_succeeding: false,
            pins: Mutex::new(KeyedLog::durable(folder.join("pins"))),
            seen: seen::Seen::new(KeyedLog::durable(folder.join("seen"))),
            journal: Journal::open(folder),
            promises: Mutex::new(KeyedLog::durable(folder.join("promises"))),
            memberships: Mutex::new(KeyedLog::durable(folder.join("cohorts"))),
            published: Mutex::new(KeyedLog::unique(folder.join("published"))),
            health: Health::in_home(folder),
            folder: folder.to_owned(),
            identity,
        }
    }

    /// This home as if it had seen no state of any table. It keeps what it sees to itself.
    pub(crate) fn without_memory(&self) -> Self {
        Self { seen: seen::Seen::new(KeyedLog::stamped(None)), ..self.succeeding() }
    }

    pub(crate) fn succeeding(&self) -> Self {
        Self { is_succeeding: true, ..self.again() }
    }

    /// Another handle on the same files.
    pub(crate) fn again(&self) -> Self {
        Self {
            checksum: self.checksum.clone(),
            health: self.health.clone(),
            ..Self::with_identity(&self.folder, self.identity.clone(), Hash::default())
        }
    }

    /// Keeps the journal in this process alone. Its first write to each stream starts a new chain.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn with_private_journal(self) -> Self {
        Self { journal: Journal::private(), ..self }
    }

    /// Its record of failed verifications and audits.
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// The identity with no lock on it, for [`Self::create_from`].
    #[doc(hidden)]
    pub fn secret(&self) -> Result<Zeroizing<Vec<u8>>> {
        self.identity.to_file(None)
    }

    /// Like [`Self::create_with`], for an identity that exists elsewhere.
    #[doc(hidden)]
    pub fn create_from(folder: impl AsRef<Path>, secret: &str, passphrase: Option<&str>) -> Result<Self> {
        let identity = Keychain::from_file(secret, &mut || Err(Error::usage("the identity has a passphrase")))?;
        Self::create_as(folder.as_ref(), identity, |identity| identity.to_file(passphrase))
    }

    /// The key that others know this identity by.
    pub fn public_key(&self) -> PublicKey {
        self.identity.public_key()
    }

    /// The key that this identity had at first, and that the tables which it has made are listed under.
    pub fn first_key(&self) -> PublicKey {
        self.identity.lineage().origin()
    }

    pub(crate) fn identity(&self) -> &Arc<Keychain> {
        &self.identity
    }
}
