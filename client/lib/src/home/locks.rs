//! Identities whose secret is kept elsewhere.
//!
//! Such a file is sealed as under a passphrase, and one more line says where that comes from.

use super::key_command;
use super::pkcs11::Uri;
use std::path::Path;
use timecrypt_seal::crypto::identity::{Ask, Identity};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

/// The first line of a file.
pub fn read_passphrase(path: impl AsRef<Path>) -> Result<Zeroizing<String>> {
    let text = std::fs::read_to_string(&path).map_err(|cause| Error::file(path.as_ref(), cause))?;
    Ok(Zeroizing::new(Zeroizing::new(text).lines().next().unwrap_or_default().to_owned()))
}

/// Where the secret is that opens an identity. Whoever opens the identity then asks there.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lock {
    /// A shell command that prints it on its first line, such as a password manager's or a KMS's.
    KeyCommand(String),
    /// The URI of an AES key on a PKCS #11 token, which makes the key if it has none of that name.
    Pkcs11(String),
}

impl Lock {
    /// `challenge` is a token's input.
    fn secret(&self, challenge: &[u8; 32], is_new: bool, ask: Ask<'_>) -> Result<Zeroizing<String>> {
        match self {
            Self::KeyCommand(command) => key_command::secret(command),
            Self::Pkcs11(uri) => {
                let uri = Uri::parse(uri)?;
                uri.secret(challenge, is_new, &mut || uri.pin_file.as_ref().map_or_else(&mut *ask, read_passphrase))
            }
        }
    }

    /// The file of an identity under this lock. `ask` gives a token's PIN.
    pub(super) fn seal(&self, identity: &Identity, ask: Ask<'_>) -> Result<Zeroizing<Vec<u8>>> {
        let challenge = timecrypt_seal::crypto::random()?;
        let line = match self {
            Self::KeyCommand(command) => format!("key_command {command}"),
            Self::Pkcs11(uri) => format!("pkcs11 {} {uri}", hex::encode(challenge)),
        };
        if line.contains(['\n', '\r']) {
            return Err(Error::usage("a key command or a URI must be one line"));
        }
        let secret = self.secret(&challenge, true, ask)?;
        // Or the identity would never open again.
        if matches!(self, Self::KeyCommand(_)) && self.secret(&challenge, false, ask)? != secret {
            return Err(Error::new(ErrorKind::Local, "its key command prints another secret each time"));
        }
        let mut file = identity.to_file(Some(&secret))?;
        file.extend(line.bytes().chain([b'\n']));
        Ok(file)
    }

    /// The lock of an identity's file, with its challenge.
    fn of(file: &str) -> Option<(Self, [u8; 32])> {
        match file.lines().nth(2)?.split_once(' ')? {
            ("key_command", command) => Some((Self::KeyCommand(command.to_owned()), [0; 32])),
            ("pkcs11", rest) => {
                let (challenge, uri) = rest.split_once(' ')?;
                Some((Self::Pkcs11(uri.to_owned()), hex::decode(challenge).ok()?.try_into().ok()?))
            }
            _ => None,
        }
    }
}

/// Opens an identity's file, which belongs to the user `owner`. `ask` gives its passphrase, or a token's PIN.
pub(super) fn open(file: &str, owner: u32, ask: Ask<'_>) -> Result<Identity> {
    let Some((lock, challenge)) = Lock::of(file) else { return Identity::from_file(file, ask) };
    // Or any user could have root run a command or load a module.
    if owner != rustix::process::geteuid().as_raw() {
        return Err(Error::new(ErrorKind::Local, "it names a key command or a token, and belongs to another user")
            .with_hint("Run this as the file's owner."));
    }
    let mut has_secret = false;
    let opened = Identity::from_file(file, &mut || lock.secret(&challenge, false, ask).inspect(|_| has_secret = true));
    opened.map_err(|error| match lock {
        _ if !has_secret => error,
        Lock::KeyCommand(_) => {
            Error::new(ErrorKind::Local, "its key command printed another secret than it was locked with")
        }
        Lock::Pkcs11(_) => Error::new(ErrorKind::Local, "the token has another key than it was locked with"),
    })
}
