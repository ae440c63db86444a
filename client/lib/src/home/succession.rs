//! The files of a rotation and a recovery. Each is durable before a store hears of it, and a new identity
//! keeps the keys of the old one, so stopping at any point loses nothing.

use super::files::write_secret;
use super::locks::{self, Guard};
use super::{Home, checksum};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use timecrypt_seal::crypto::keychain::{Ask, Keychain, RecoveryKey};
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

/// A recovery key, with what guards its file.
pub struct Recovery {
    pub key: RecoveryKey,
    guard: Guard,
}

fn write_recovery_key(path: &Path, file: &[u8]) -> Result<()> {
    write_secret(path, file, false).map_err(|cause| Error::file(path, cause))
}

impl Recovery {
    pub fn open(path: &Path, ask: Ask<'_>) -> Result<Self> {
        let failed = |cause| Error::file(path, cause);
        let (text, owner) =
            (Zeroizing::new(std::fs::read_to_string(path).map_err(failed)?), path.metadata().map_err(failed)?.uid());
        let explain = |cause: Error| cause.hint().into_iter().fold(Error::file(path, &cause), Error::with_hint);
        let key = locks::open(&text, owner, ask, RecoveryKey::from_file).map_err(explain)?;
        Ok(Self { key, guard: Guard::of(&text, ask, RecoveryKey::from_file)? })
    }

    /// Makes the identity that follows `latest`, in place of `old` or else as the first in `folder`. With
    /// `next`, it gets another recovery key, which is written there.
    pub fn restore(
        &self,
        (folder, old): (&Path, Option<&Home>),
        latest: &Lineage,
        next: Option<&Path>,
        ask: Ask<'_>,
    ) -> Result<Home> {
        let known = old.map_or(&[][..], |old| old.identity.all());
        let (identity, key) = self.key.recover(latest, known, next.is_some())?;
        key.zip(next).into_iter().try_for_each(|(key, path)| write_recovery_key(path, &key.to_file(None)?))?;
        match old {
            Some(old) => old.replaced_by(identity, &old.guard(ask)?, ask),
            None => {
                Home::create_as(folder, identity, |identity| self.guard.seal(|secret| identity.to_file(secret), ask))
            }
        }
    }
}

impl Home {
    fn replaced_by(&self, identity: Keychain, guard: &Guard, ask: Ask<'_>) -> Result<Self> {
        let file = guard.seal(|secret| identity.to_file(secret), ask)?;
        self.replace_file(&file).map(|()| Self::with_identity(&self.folder, Arc::new(identity), checksum(&file)))
    }

    /// Writes the next identity in place of this one, guarded alike.
    pub(crate) fn rotated(&self, ask: Ask<'_>) -> Result<Self> {
        self.replaced_by(self.identity.rotated()?, &self.guard(ask)?, ask)
    }

    /// A home with these keys, for reading what is public before there is an identity.
    pub(crate) fn of_nobody(folder: &Path, identity: Keychain) -> Self {
        Self::with_identity(folder, Arc::new(identity), Default::default())
    }

    /// Also opens what is sealed to a recovery key.
    pub(crate) fn holding(&self, recovery: &Recovery) -> Self {
        Self { identity: Arc::new(Keychain::clone(&self.identity).holding(&recovery.key)), ..self.succeeding() }
    }

    /// Whether the identity has a recovery key.
    pub fn has_recovery_key(&self) -> bool {
        self.identity.lineage().recovery().is_some()
    }

    /// Where [`Self::add_recovery_key`] puts that key unless it is told otherwise.
    pub fn recovery_file(&self) -> PathBuf {
        self.folder.join("recovery-key")
    }

    /// Gives the identity its recovery key, and gives the home as it is then. The key is written to `file`
    /// in the clear, or else to [`Self::recovery_file`], guarded like the identity. It belongs offline.
    ///
    /// Tables that exist learn of it at their next [maintenance](crate::Table::maintain). `ask` gives the
    /// passphrase, or a token's PIN.
    pub fn add_recovery_key(
        &self,
        file: Option<&Path>,
        mut ask: impl FnMut() -> Result<Zeroizing<String>>,
    ) -> Result<Self> {
        if self.has_recovery_key() {
            return Err(Error::new(ErrorKind::AlreadyExists, "the identity has a recovery key already").with_hint(
                "Only that key can replace itself, with `timecrypt identity recover --new-recovery-file`.",
            ));
        }
        let ((identity, key), guard) = (self.identity.with_recovery_key()?, self.guard(&mut ask)?);
        let text = if file.is_some() { &Guard::None } else { &guard }.seal(|secret| key.to_file(secret), &mut ask)?;
        write_recovery_key(file.unwrap_or(&self.recovery_file()), &text)?;
        self.replaced_by(identity, &guard, &mut ask)
    }

    /// Whether another process has rotated or recovered the identity in this folder, and has brought a store
    /// up to it. The home should then be opened again.
    pub fn is_replaced(&self) -> bool {
        let known = self.seen.recall().ok().and_then(|memory| memory.lineage(self.first_key()).map(<[u8]>::to_vec));
        known.is_some_and(|known| !self.identity.lineage().as_bytes().starts_with(&known)) && self.own_file().is_err()
    }
}
