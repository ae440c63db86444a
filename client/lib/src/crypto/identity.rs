//! An identity: an Ed25519 key that signs and an X25519 key that others seal to.

use super::prf::{Key, Label, hash};
use crate::error::{Error, ErrorKind, Result};
use openssl::pkey::{Id, PKey, Private};
use openssl::sign::{Signer, Verifier};
use std::fmt;
use std::str::FromStr;
use zeroize::Zeroizing;

const FILE_HEADER: &str = "timecrypt identity, format ";
const PEM_BEGIN: &str = "-----BEGIN";
const TEXT_PREFIX: &str = "timecrypt1";

/// The size of a signature.
pub const SIGNATURE_BYTES: usize = 64;

/// The public half of an identity. Exchange it out of band: never take one from the store.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey(pub(crate) [u8; 64]);

impl PublicKey {
    /// Whether this key's identity signed `message` for the purpose `label`.
    pub(crate) fn verifies(&self, label: Label, message: &[u8], signature: &[u8]) -> bool {
        let check = || {
            let key = PKey::public_key_from_raw_bytes(&self.0[..32], Id::ED25519)?;
            Verifier::new_without_digest(&key)?.verify_oneshot(signature, &hash(label, &[message]))
        };
        check().unwrap_or(false)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let checksum = hash(Label::CHECKSUM, &[&self.0]);
        write!(f, "{TEXT_PREFIX}{}{}", hex::encode(self.0), hex::encode(&checksum[..4]))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let bytes = text.strip_prefix(TEXT_PREFIX).and_then(|digits| hex::decode(digits).ok());
        let key = bytes.and_then(|bytes| bytes.first_chunk().copied()).map(Self);
        key.filter(|key| key.to_string() == text).ok_or_else(|| {
            Error::usage("not a public key, or one that was not copied whole")
                .with_hint("Its holder prints it with `timecrypt whoami`.")
        })
    }
}

/// The secret keys of one person or device. An owner's table keys all derive from them.
pub struct Identity {
    signing: PKey<Private>,
    exchange: PKey<Private>,
    public: PublicKey,
}

impl Identity {
    pub(crate) fn generate() -> Result<Self> {
        Self::from_keys(PKey::generate_ed25519()?, PKey::generate_x25519()?)
    }

    fn from_keys(signing: PKey<Private>, exchange: PKey<Private>) -> Result<Self> {
        let public = [signing.raw_public_key()?, exchange.raw_public_key()?].concat().try_into().ok();
        let public = public.filter(|_| signing.id() == Id::ED25519 && exchange.id() == Id::X25519);
        let public = public.ok_or_else(|| Error::new(ErrorKind::Local, "it holds other kinds of key"))?;
        Ok(Self { signing, exchange, public: PublicKey(public) })
    }

    /// The key that others know this identity by.
    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    /// A version line, then both keys as PKCS #8 in PEM, which `openssl pkey` reads too.
    pub(crate) fn to_file(&self) -> Result<Zeroizing<Vec<u8>>> {
        let mut file = Zeroizing::new(Vec::with_capacity(1024));
        file.extend(format!("{FILE_HEADER}1\n").bytes());
        for key in [&self.signing, &self.exchange] {
            file.extend(Zeroizing::new(key.private_key_to_pem_pkcs8()?).iter());
        }
        Ok(file)
    }

    pub(crate) fn from_file(text: &str) -> Result<Self> {
        let damaged = |why: &str| Error::new(ErrorKind::Local, why);
        match text.lines().next().and_then(|line| line.strip_prefix(FILE_HEADER)) {
            Some("1") => {}
            Some(_) => return Err(damaged("it has a newer format; upgrade timecrypt")),
            None => return Err(damaged("it is not an identity file")),
        }
        let mut keys = text
            .match_indices(PEM_BEGIN)
            .map(|(at, _)| PKey::private_key_from_pem_passphrase(&text.as_bytes()[at..], b""));
        match (keys.next(), keys.next()) {
            (Some(Ok(signing)), Some(Ok(exchange))) => Self::from_keys(signing, exchange),
            _ => Err(damaged("its keys are damaged")),
        }
    }

    pub(crate) fn sign(&self, label: Label, message: &[u8]) -> Result<Vec<u8>> {
        Ok(Signer::new_without_digest(&self.signing)?.sign_oneshot_to_vec(&hash(label, &[message]))?)
    }

    /// The secret behind the keys of every table that this identity owns.
    pub(crate) fn owner_secret(&self) -> Result<Key> {
        let signing = Zeroizing::new(self.signing.raw_private_key()?);
        let exchange = Zeroizing::new(self.exchange.raw_private_key()?);
        Ok(Key::new(hash(Label::OWNER, &[&signing, &exchange])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_identity() {
        let identity = Identity::generate().unwrap();
        let text = String::from_utf8(identity.to_file().unwrap().to_vec()).unwrap();
        let again = Identity::from_file(&text).unwrap();
        assert_eq!(again.public_key(), identity.public_key());
        assert_eq!(again.owner_secret().unwrap().expose(), identity.owner_secret().unwrap().expose());
        assert!(Identity::from_file(&text[..text.len() - 60]).is_err());
        assert!(
            Identity::from_file(&text.replace("format 1", "format 2")).err().unwrap().message().contains("upgrade")
        );
    }

    #[test]
    fn a_signature_holds_for_one_key_purpose_and_message() {
        let (identity, other) = (Identity::generate().unwrap(), Identity::generate().unwrap());
        let signature = identity.sign(Label::BATCH, b"m").unwrap();
        assert!(identity.public_key().verifies(Label::BATCH, b"m", &signature));
        assert!(!identity.public_key().verifies(Label::ENTRY, b"m", &signature));
        assert!(!identity.public_key().verifies(Label::BATCH, b"n", &signature));
        assert!(!other.public_key().verifies(Label::BATCH, b"m", &signature));
    }

    #[test]
    fn a_typo_in_a_public_key_is_caught() {
        let key = Identity::generate().unwrap().public_key();
        let text = key.to_string();
        assert_eq!(text.parse::<PublicKey>().unwrap(), key);
        let typo = format!("{}{}{}", &text[..20], if &text[20..21] == "0" { "1" } else { "0" }, &text[21..]);
        assert!(typo.parse::<PublicKey>().is_err());
        assert!(text[..text.len() - 2].parse::<PublicKey>().is_err());
    }
}
