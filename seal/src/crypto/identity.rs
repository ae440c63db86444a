//! An identity: an Ed25519 key that signs and an X25519 key that others seal to.

use super::prf::{Key, Label, hash};
use crate::error::{Error, ErrorKind, Result};
use ed25519_dalek::{Signer, SigningKey, Verifier, VerifyingKey};
use hpke::{Deserializable, OpModeR, OpModeS, Serializable};
use openssl::pkey::{Id, PKey, Private};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use zeroize::Zeroizing;

const TEXT_PREFIX: &str = "timecrypt1";

type Kem = hpke::kem::X25519HkdfSha256;

type Kdf = hpke::kdf::HkdfSha256;

type Cipher = hpke::aead::ChaCha20Poly1305;

/// The public half of an identity. Exchange it out of band: never take one from the store.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey(#[doc(hidden)] pub [u8; 64]);

impl PublicKey {
    /// Whether this key's identity signed `message` for the purpose `label`.
    #[doc(hidden)]
    pub fn verifies(&self, label: Label, message: &[u8], signature: &[u8]) -> bool {
        let check = || VerifyingKey::try_from(&self.0[..32])?.verify(&hash(label, &[message]), &signature.try_into()?);
        check().is_ok()
    }

    /// HPKE (RFC 9180) in its base mode. Anyone can do this, so the result must also be signed.
    #[doc(hidden)]
    pub fn seal(&self, context: &[u8], plain: &[u8]) -> Result<Vec<u8>> {
        let info = hash(Label::GRANT, &[&self.0, context]);
        let sealed = Deserializable::from_bytes(&self.0[32..])
            .and_then(|key| hpke::single_shot_seal::<Cipher, Kdf, Kem>(&OpModeS::Base, &key, &info, plain, &[]));
        let (shared, sealed) = sealed.map_err(|_| Error::usage(format!("nothing can be sealed to the key {self}")))?;
        Ok([&shared.to_bytes()[..], &sealed].concat())
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_key(TEXT_PREFIX, &self.0))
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
        let key = parse_key(TEXT_PREFIX, text).and_then(|bytes| bytes.try_into().ok());
        key.map(Self).ok_or_else(|| {
            Error::usage("not a public key, or one that was not copied whole")
                .with_hint("Its holder prints it with `timecrypt whoami`.")
                .unless_newer(text, "timecrypt")
        })
    }
}

/// A pair of secret keys.
#[derive(Clone)]
pub struct Identity {
    signing: PKey<Private>,
    /// The same key, which is zeroed when dropped.
    signer: Arc<SigningKey>,
    exchange: PKey<Private>,
    public: PublicKey,
}

impl Identity {
    #[doc(hidden)]
    pub fn generate() -> Result<Self> {
        Self::from_keys(PKey::generate_ed25519()?, PKey::generate_x25519()?)
    }

    #[doc(hidden)]
    pub fn from_keys(signing: PKey<Private>, exchange: PKey<Private>) -> Result<Self> {
        let public = [signing.raw_public_key()?, exchange.raw_public_key()?].concat().try_into().ok();
        let public = public.filter(|_| signing.id() == Id::ED25519 && exchange.id() == Id::X25519);
        let signer = SigningKey::try_from(&Zeroizing::new(signing.raw_private_key()?)[..]).ok().map(Arc::new);
        let (public, signer) =
            public.zip(signer).ok_or_else(|| Error::new(ErrorKind::Local, "it holds other kinds of key"))?;
        Ok(Self { signing, signer, exchange, public: PublicKey(public) })
    }

    /// The key that others know this identity by.
    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    /// The two secrets, Ed25519 first.
    pub fn secrets(&self) -> Result<Zeroizing<Vec<u8>>> {
        let [signing, exchange] = [&self.signing, &self.exchange].map(|key| key.raw_private_key().map(Zeroizing::new));
        Ok(Zeroizing::new([&signing?[..], &exchange?[..]].concat()))
    }

    pub fn from_secrets(secrets: &[u8; 64]) -> Result<Self> {
        let key = |at: usize, id| PKey::private_key_from_raw_bytes(&secrets[at..at + 32], id);
        Self::from_keys(key(0, Id::ED25519)?, key(32, Id::X25519)?)
    }

    /// Appends both keys as PKCS #8 in PEM, which `openssl pkey` reads too.
    pub fn write_pem(&self, out: &mut Vec<u8>) -> Result<()> {
        for key in [&self.signing, &self.exchange] {
            out.extend(Zeroizing::new(key.private_key_to_pem_pkcs8()?).iter());
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn sign(&self, label: Label, message: &[u8]) -> Result<Vec<u8>> {
        Ok(self.signer.sign(&hash(label, &[message])).to_bytes().into())
    }

    /// Opens what [`PublicKey::seal`] gave.
    #[doc(hidden)]
    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let (info, secret) = (hash(Label::GRANT, &[&self.public.0, context]), self.exchange.raw_private_key()?);
        let (secret, (shared, sealed)) = (Zeroizing::new(secret), sealed.split_at(sealed.len().min(32)));
        let open = || {
            let (key, shared) =
                (<Kem as hpke::Kem>::PrivateKey::from_bytes(&secret)?, Deserializable::from_bytes(shared)?);
            hpke::single_shot_open::<Cipher, Kdf, Kem>(&OpModeR::Base, &key, &shared, &info, sealed, &[])
        };
        open().map(Zeroizing::new).map_err(|_| Error::unverified("A grant does not open."))
    }

    /// A key that only this identity and `other` can derive.
    #[doc(hidden)]
    pub fn pair_key(&self, other: PublicKey, context: &[u8]) -> Result<Key> {
        let agree = || {
            let peer = PKey::public_key_from_raw_bytes(&other.0[32..], Id::X25519)?;
            let mut deriver = openssl::derive::Deriver::new(&self.exchange)?;
            deriver.set_peer(&peer)?;
            deriver.derive_to_vec().map(Zeroizing::new)
        };
        let shared = agree().map_err(|_| Error::usage(format!("no secret can be shared with the key {other}")))?;
        Ok(Key::new(hash(Label::PAIR, &[&shared, &self.public.min(other).0, &self.public.max(other).0, context])))
    }

    /// The secret behind its column keys, the salts of its tables, and the generations of format 1.
    #[doc(hidden)]
    pub fn owner_secret(&self) -> Result<Key> {
        let secrets = self.secrets()?;
        Ok(Key::new(hash(Label::OWNER, &[&secrets[..32], &secrets[32..]])))
    }
}

// The text of a public key: a prefix, then the key and a checksum in hexadecimal.

const CHECKSUM_BYTES: usize = 4;

pub fn format_key(prefix: &str, key: &[u8]) -> String {
    format!("{prefix}{}{}", hex::encode(key), hex::encode(&hash(Label::CHECKSUM, &[key])[..CHECKSUM_BYTES]))
}

/// The key, if `text` is exactly what [`format_key()`] gives for it.
pub fn parse_key(prefix: &str, text: &str) -> Option<Vec<u8>> {
    let mut key = hex::decode(text.strip_prefix(prefix)?).ok()?;
    key.truncate(key.len().checked_sub(CHECKSUM_BYTES)?);
    (format_key(prefix, &key) == text).then_some(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_sealed_opens_for_one_identity_and_context() {
        let (identity, other) = (Identity::generate().unwrap(), Identity::generate().unwrap());
        let sealed = identity.public_key().seal(b"table", b"keys").unwrap();
        assert_eq!(*identity.open(b"table", &sealed).unwrap(), b"keys");
        assert!(identity.open(b"other", &sealed).is_err() && other.open(b"table", &sealed).is_err());
        assert!(identity.open(b"table", &sealed[..20]).is_err());
        assert!(PublicKey([0; 64]).seal(b"", b"keys").is_err() && identity.pair_key(PublicKey([0; 64]), b"").is_err());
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
