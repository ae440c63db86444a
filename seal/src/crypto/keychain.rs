//! An identity with its past, and the files that hold it and its recovery key.

use super::aead;
use super::identity::{Identity, PublicKey};
use super::lineage::Lineage;
use super::prf::Key;
use crate::error::{Error, ErrorKind, Result};
use openssl::pkey::PKey;
use zeroize::Zeroizing;

const IDENTITY_HEADER: &str = "timecrypt identity, format ";
const RECOVERY_HEADER: &str = "timecrypt recovery key, format ";
const PEM_BEGIN: &str = "-----BEGIN";
const LINEAGE: &str = "lineage ";
/// Starts the second line of a file with a passphrase.
const LOCKED: &str = "scrypt ";
/// scrypt's cost: 128 MiB.
const LOG_COST: u32 = 17;

/// Asks for the passphrase of a file that has one.
pub type Ask<'a> = &'a mut dyn FnMut() -> Result<Zeroizing<String>>;

fn stretch(passphrase: &str, salt: &[u8]) -> Result<Key> {
    let mut key = [0; 32];
    openssl::pkcs5::scrypt(passphrase.as_bytes(), salt, 1 << LOG_COST, 8, 1, 2048 << LOG_COST, &mut key)?;
    Ok(Key::new(key))
}

fn damaged(why: &str) -> Error {
    Error::new(ErrorKind::Local, why)
}

/// A version line, the lineage and the keys. With a passphrase, that whole file is sealed and follows
/// another version line.
fn to_file(header: &str, lineage: &Lineage, keys: &[Identity], passphrase: Option<&str>) -> Result<Zeroizing<Vec<u8>>> {
    let start = format!("{header}2\n{LINEAGE}{}\n", hex::encode(lineage.as_bytes()));
    let mut file = Zeroizing::new(Vec::with_capacity(start.len() + 256 * keys.len()));
    file.extend(start.bytes());
    keys.iter().try_for_each(|identity| identity.write_pem(&mut file))?;
    let Some(passphrase) = passphrase else { return Ok(file) };
    let salt: [u8; 16] = super::random()?;
    let sealed = hex::encode(aead::seal(&stretch(passphrase, &salt)?, &[], &file)?);
    Ok(Zeroizing::new(format!("{header}2\n{LOCKED}{LOG_COST} {} {sealed}\n", hex::encode(salt)).into_bytes()))
}

/// A file of format 1 has one pair of keys and no lineage.
fn from_file(header: &str, text: &str, ask: Ask<'_>) -> Result<(Lineage, Vec<Identity>)> {
    let broken = || damaged("its keys are damaged");
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    let has_lineage = match lines.next().and_then(|line| line.strip_prefix(header)) {
        Some("1") => false,
        Some("2") => true,
        Some(_) => return Err(damaged("it has a newer format; upgrade timecrypt")),
        None if header == IDENTITY_HEADER => return Err(damaged("it is not an identity file")),
        None => return Err(damaged("it is not a recovery key")),
    };
    let second = lines.next().unwrap_or_default();
    if let Some(locked) = second.strip_prefix(LOCKED) {
        let parts = locked.strip_prefix(&format!("{LOG_COST} ")).and_then(|rest| rest.split_once(' '));
        let parts = parts.and_then(|(salt, sealed)| hex::decode(salt).ok().zip(hex::decode(sealed).ok()));
        let (salt, sealed) = parts.ok_or_else(broken)?;
        let plain = aead::open(&stretch(&ask()?, &salt)?, &[], &sealed);
        let plain = Zeroizing::new(plain.map_err(|_| damaged("the passphrase is wrong"))?);
        return from_file(header, std::str::from_utf8(&plain).unwrap_or_default(), ask);
    }
    let read = |(at, _): (usize, _)| PKey::private_key_from_pem_passphrase(&text.as_bytes()[at..], b"").ok();
    let halves = text.match_indices(PEM_BEGIN).map(read).collect::<Option<Vec<_>>>().ok_or_else(broken)?;
    let (pairs @ [_, ..], []) = halves.as_chunks() else { return Err(broken()) };
    let pair = |[signing, exchange]: &[PKey<_>; 2]| Identity::from_keys(signing.clone(), exchange.clone());
    let keys = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let lineage = || Lineage::verified(&hex::decode(second.strip_prefix(LINEAGE)?).ok()?).ok();
    Ok((if has_lineage { lineage().ok_or_else(broken)? } else { Lineage::of(keys[0].public_key()) }, keys))
}

/// Whether a file's keys are sealed.
pub fn has_passphrase(file: &str) -> bool {
    file.lines().nth(1).is_some_and(|line| line.starts_with(LOCKED))
}

/// The keys of one person or device. It stands for the present pair, and keeps the earlier ones for what
/// was sealed to them.
#[derive(Clone)]
pub struct Keychain {
    lineage: Lineage,
    /// The present pair first.
    keys: Vec<Identity>,
}

impl std::ops::Deref for Keychain {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.keys[0]
    }
}

impl From<Identity> for Keychain {
    fn from(identity: Identity) -> Self {
        Self { lineage: Lineage::of(identity.public_key()), keys: vec![identity] }
    }
}

impl Keychain {
    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    /// Its pairs of keys, the present one first.
    pub fn all(&self) -> &[Identity] {
        &self.keys
    }

    /// The pair that has this public key.
    pub fn of(&self, key: PublicKey) -> Option<&Identity> {
        self.keys.iter().find(|identity| identity.public_key() == key)
    }

    /// With `next` as the present pair.
    fn succeeded(&self, signer: &Identity, next: Identity, recovery: Option<PublicKey>) -> Result<Self> {
        let earlier = self.keys.iter().filter(|identity| identity.public_key() != next.public_key());
        let keys: Vec<_> = [next.clone()].into_iter().chain(earlier.cloned()).collect();
        let escrowed: Vec<_> = keys.iter().take(if recovery.is_some() { keys.len() } else { 1 }).collect();
        Ok(Self { lineage: self.lineage.with_step(signer, &next, recovery, &escrowed)?, keys })
    }

    pub fn rotated(&self) -> Result<Self> {
        self.succeeded(self, Identity::generate()?, None)
    }

    /// Gives an identity that has no recovery key its first.
    pub fn with_recovery_key(&self) -> Result<(Self, RecoveryKey)> {
        let identity = Identity::generate()?;
        let keychain = self.succeeded(self, self.keys[0].clone(), Some(identity.public_key()))?;
        let lineage = keychain.lineage.clone();
        Ok((keychain, RecoveryKey { lineage, identity }))
    }

    /// Also able to open what is sealed to `recovery`. This is never written to a file.
    #[must_use]
    pub fn holding(mut self, recovery: &RecoveryKey) -> Self {
        self.keys.push(recovery.identity.clone());
        self
    }

    pub fn to_file(&self, passphrase: Option<&str>) -> Result<Zeroizing<Vec<u8>>> {
        to_file(IDENTITY_HEADER, &self.lineage, &self.keys, passphrase)
    }

    pub fn from_file(text: &str, ask: Ask<'_>) -> Result<Self> {
        let (lineage, keys) = from_file(IDENTITY_HEADER, text, ask)?;
        let is_whole = keys[0].public_key() == lineage.present();
        is_whole.then_some(Self { lineage, keys }).ok_or_else(|| damaged("its keys are damaged"))
    }
}

/// The secret that restores an identity, with the lineage as it was when that was made.
pub struct RecoveryKey {
    pub lineage: Lineage,
    identity: Identity,
}

impl RecoveryKey {
    pub fn public_key(&self) -> PublicKey {
        self.identity.public_key()
    }

    /// A new identity that follows `latest`, with the secrets that the lineage and `known` have. With
    /// `replaces`, it has another recovery key.
    pub fn recover(&self, latest: &Lineage, known: &[Identity], replaces: bool) -> Result<(Keychain, Option<Self>)> {
        if latest.recovery() != Some(self.public_key()) {
            return Err(Error::new(ErrorKind::NotGranted, "this recovery key has been replaced by another"));
        }
        let mut keys = [latest.escrowed(&self.identity), known.to_vec()].concat();
        keys.sort_by_key(Identity::public_key);
        keys.dedup_by_key(|identity| identity.public_key());
        let (lost, next) = (Keychain { lineage: latest.clone(), keys }, replaces.then(Identity::generate).transpose()?);
        let keychain =
            lost.succeeded(&self.identity, Identity::generate()?, next.as_ref().map(Identity::public_key))?;
        let next = next.map(|identity| Self { lineage: keychain.lineage.clone(), identity });
        Ok((keychain, next))
    }

    pub fn to_file(&self, passphrase: Option<&str>) -> Result<Zeroizing<Vec<u8>>> {
        to_file(RECOVERY_HEADER, &self.lineage, std::slice::from_ref(&self.identity), passphrase)
    }

    pub fn from_file(text: &str, ask: Ask<'_>) -> Result<Self> {
        let (lineage, mut keys) = from_file(RECOVERY_HEADER, text, ask)?;
        let identity = keys.pop().filter(|identity| lineage.recovery() == Some(identity.public_key()));
        Ok(Self { identity: identity.ok_or_else(|| damaged("its keys are damaged"))?, lineage })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(text: &str, passphrase: &str) -> Result<Keychain> {
        Keychain::from_file(text, &mut || Ok(passphrase.to_owned().into()))
    }

    #[test]
    fn a_file_gives_the_same_identity() {
        let first = Keychain::from(Identity::generate().unwrap());
        let keychain = first.rotated().unwrap();
        for passphrase in [None, Some("correct horse")] {
            let text = String::from_utf8(keychain.to_file(passphrase).unwrap().to_vec()).unwrap();
            let again = open(&text, "correct horse").unwrap();
            assert_eq!((again.public_key(), again.lineage()), (keychain.public_key(), keychain.lineage()));
            assert_eq!(again.of(first.public_key()).unwrap().secrets().unwrap(), first.secrets().unwrap());
            assert_eq!(
                (open(&text, "wrong").is_ok(), text.contains(PEM_BEGIN)),
                (passphrase.is_none(), passphrase.is_none())
            );
            assert!(open(&text[..text.len() - 60], "correct horse").is_err());
            assert!(open(&text.replace("format 2", "format 3"), "").err().unwrap().message().contains("upgrade"));
        }
    }

    #[test]
    fn a_recovery_key_restores_every_pair_and_can_be_replaced() {
        let first = Keychain::from(Identity::generate().unwrap()).rotated().unwrap();
        let (keychain, recovery) = first.with_recovery_key().unwrap();
        let lost = keychain.rotated().unwrap();
        let text = String::from_utf8(recovery.to_file(None).unwrap().to_vec()).unwrap().replace('\n', "\r\n");
        assert!(open(&text, "").is_err());
        let recovery = RecoveryKey::from_file(&text, &mut || unreachable!()).unwrap();
        let (found, next) = recovery.recover(lost.lineage(), &[], true).unwrap();
        assert!(lost.all().len() == 3 && lost.all().iter().all(|pair| found.of(pair.public_key()).is_some()));
        assert!(found.lineage().follows(lost.lineage()) && found.public_key() != lost.public_key());
        assert!(recovery.recover(found.lineage(), &[], false).is_err());
        assert_eq!(next.unwrap().recover(found.lineage(), &[], false).unwrap().0.all().len(), 5);
    }
}
