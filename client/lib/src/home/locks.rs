//! Identities whose secret is kept elsewhere.
//!
//! Such a file is sealed as under a passphrase, and one more line says where that comes from.

use super::files::lock_folder;
use super::journal::volatile_folder;
use super::key_command;
use super::pkcs11::{Uri, WRONG_PIN};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use timecrypt_seal::crypto::keychain::{Ask, has_passphrase};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

/// The first line of a file.
pub fn read_passphrase(path: impl AsRef<Path>) -> Result<Zeroizing<String>> {
    let text = std::fs::read_to_string(&path).map_err(|cause| Error::file(path.as_ref(), cause))?;
    Ok(Zeroizing::new(Zeroizing::new(text).lines().next().unwrap_or_default().to_owned()))
}

/// The file that is there once a token has refused the PIN that `pin_file` has now. Each session of a gateway
/// would try it again otherwise.
fn refusal_note(pin_file: &str) -> Option<PathBuf> {
    let of = std::fs::metadata(pin_file).ok()?;
    let name = format!("pin-{}-{}-{}-{}", of.dev(), of.ino(), of.ctime(), of.ctime_nsec());
    Some(volatile_folder()?.join(name))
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
                let pin = uri.pin_file.as_ref().map_or_else(ask, read_passphrase)?;
                // Processes take turns: SoftHSM shows no token to one while another logs in.
                let _turn = volatile_folder().as_deref().map(lock_folder).transpose()?;
                let refused = uri.pin_file.as_deref().and_then(refusal_note);
                if refused.as_ref().is_some_and(|note| note.exists()) {
                    return Err(Error::new(ErrorKind::Local, "the token has refused the PIN in its file").with_hint(
                        "It is not tried again until that file is written anew, or the token would lock itself.",
                    ));
                }
                let secret = uri.secret(challenge, is_new, &pin);
                if secret.as_ref().is_err_and(|error| error.message().ends_with(WRONG_PIN)) {
                    refused.iter().for_each(|note| drop(std::fs::write(note, "")));
                }
                secret
            }
        }
    }

    /// What `to_file` makes under this lock's secret. `ask` gives a token's PIN.
    pub(super) fn seal(&self, to_file: impl ToFile, ask: Ask<'_>) -> Result<Zeroizing<Vec<u8>>> {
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
        let mut file = to_file(Some(&secret))?;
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

/// Writes keys, with a passphrase or without.
pub(super) trait ToFile: FnOnce(Option<&str>) -> Result<Zeroizing<Vec<u8>>> {}

impl<F: FnOnce(Option<&str>) -> Result<Zeroizing<Vec<u8>>>> ToFile for F {}

type FromFile<T> = fn(&str, Ask<'_>) -> Result<T>;

/// What guards a file, so that another can be guarded alike.
pub(super) enum Guard {
    None,
    Passphrase(Zeroizing<String>),
    Lock(Lock),
}

impl Guard {
    pub fn of<T>(file: &str, ask: Ask<'_>, from_file: FromFile<T>) -> Result<Self> {
        match Lock::of(file) {
            Some((lock, _)) => Ok(Self::Lock(lock)),
            None if has_passphrase(file) => {
                let passphrase = ask()?;
                from_file(file, &mut || Ok(passphrase.clone())).map(|_| Self::Passphrase(passphrase))
            }
            None => Ok(Self::None),
        }
    }

    pub fn seal(&self, to_file: impl ToFile, ask: Ask<'_>) -> Result<Zeroizing<Vec<u8>>> {
        match self {
            Self::None => to_file(None),
            Self::Passphrase(passphrase) => to_file(Some(passphrase)),
            Self::Lock(lock) => lock.seal(to_file, ask),
        }
    }
}

/// Opens a file of keys, which belongs to the user `owner`. `ask` gives its passphrase, or a token's PIN.
pub(super) fn open<T>(file: &str, owner: u32, ask: Ask<'_>, from_file: FromFile<T>) -> Result<T> {
    let Some((lock, challenge)) = Lock::of(file) else { return from_file(file, ask) };
    // Or any user could have root run a command or load a module.
    if owner != rustix::process::geteuid().as_raw() {
        return Err(Error::new(ErrorKind::Local, "it names a key command or a token, and belongs to another user")
            .with_hint("Run this as the file's owner."));
    }
    let mut has_secret = false;
    let opened = from_file(file, &mut || lock.secret(&challenge, false, ask).inspect(|_| has_secret = true));
    opened.map_err(|error| match lock {
        _ if !has_secret => error,
        Lock::KeyCommand(_) => {
            Error::new(ErrorKind::Local, "its key command printed another secret than it was locked with")
        }
        Lock::Pkcs11(_) => Error::new(ErrorKind::Local, "the token has another key than it was locked with"),
    })
}
