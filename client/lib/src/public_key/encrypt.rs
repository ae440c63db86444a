//! What a writer needs, none of which is secret.

use std::fmt;
use std::str::FromStr;
use timecrypt_core::codec::{FormatError, Reader};
use timecrypt_core::public_key::{self as raw, Check, Kind, Width};
use timecrypt_seal::crypto::identity;
use timecrypt_seal::crypto::prf::{Key, Label};
use timecrypt_seal::data::decimal;
use timecrypt_seal::error::{Error, ErrorKind, Result, printable};

const TEXT_PREFIX: &str = "timecrypt-column1";
/// A `bigint` has 18 whole digits.
const MAX_PLACES: u8 = 18;

/// The two types of column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheme {
    /// `timecrypt.elgamal`, the standard type. Only the owner decrypts it.
    ElGamal,
    /// `timecrypt.shareable`, which the store can re-encrypt to readers. It is larger and slower.
    Shareable,
}

impl Scheme {
    pub(super) fn raw(self) -> raw::Scheme {
        match self {
            Self::ElGamal => raw::Scheme::ElGamal,
            Self::Shareable => raw::Scheme::Shareable,
        }
    }

    /// The SQL type of its columns.
    pub fn sql_type(self) -> String {
        format!("timecrypt.{}", Kind::Number(self.raw()).name())
    }
}

/// What is encrypted. The store sees which it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum NumberType {
    /// 32 bits with a sign.
    Integer,
    /// 64 bits with a sign.
    BigInt,
    /// A `bigint` of which this many digits follow the point, up to 18.
    Numeric(u8),
}

impl fmt::Display for NumberType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer => f.write_str("integer"),
            Self::BigInt => f.write_str("bigint"),
            Self::Numeric(places) => write!(f, "numeric:{places}"),
        }
    }
}

impl FromStr for NumberType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Integer, Self::BigInt].into_iter().chain((0..=MAX_PLACES).map(Self::Numeric));
        all.find(|known| known.to_string() == text).ok_or_else(|| {
            Error::usage(format!("{text:?} is not integer, bigint or numeric:PLACES, with up to {MAX_PLACES} places"))
        })
    }
}

/// The public key of a column. Give it to writers out of band: never take one from the store.
#[derive(Clone, PartialEq, Eq)]
pub struct EncryptionKey(pub(super) raw::Key);

impl EncryptionKey {
    /// The type of column that it encrypts for.
    pub fn scheme(&self) -> Scheme {
        if self.0.scheme() == raw::Scheme::ElGamal { Scheme::ElGamal } else { Scheme::Shareable }
    }

    /// What `timecrypt.key` gives for a value under it.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// How errors name it.
    pub fn id(&self) -> String {
        hex::encode(self.0.salt())
    }

    /// Encrypts an integer, or a decimal as text. One that does not fit is refused, and never rounded.
    pub fn encrypt(&self, number: impl fmt::Display, kind: NumberType) -> Result<Ciphertext> {
        let (width, places) = match kind {
            NumberType::Integer => (Width::Bits32, 0),
            NumberType::BigInt => (Width::Bits64, 0),
            NumberType::Numeric(places @ ..=MAX_PLACES) => (Width::Bits64, places),
            NumberType::Numeric(_) => return Err(Error::usage(format!("a number has at most {MAX_PLACES} places"))),
        };
        let text = number.to_string();
        let bad = |why: &str| Error::new(ErrorKind::BadValue, format!("{:?} {why}", printable(&text)));
        let plain = decimal::canonical(&text).filter(|plain| plain.ends_with(|c: char| c.is_ascii_digit()));
        let plain = plain.ok_or_else(|| bad("is not a finite number"))?;
        let plain = if plain.contains('.') { plain.trim_end_matches('0') } else { &plain };
        if plain.split_once('.').is_some_and(|(_, fraction)| fraction.len() > places.into()) {
            return Err(bad(&format!("has more decimal places than the type {kind}")));
        }
        let (seed, mut drawn) = (Key::new(timecrypt_seal::crypto::random()?), 0_u8);
        let mut random = || {
            let mut bytes = [0; 64];
            drawn += 1;
            seed.fill(Label::COLUMN_RANDOM, &[&[drawn]], &mut bytes);
            bytes
        };
        let units = decimal::to_fixed(plain, places.into()).and_then(|(units, _)| units.try_into().ok());
        let value = units.and_then(|units| raw::Ciphertext::encrypt(&self.0, units, places, width, &mut random).ok());
        value.map(Ciphertext).ok_or_else(|| bad(&format!("is out of range for the type {kind}")))
    }
}

impl fmt::Display for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&identity::format_key(TEXT_PREFIX, self.as_bytes()))
    }
}

impl fmt::Debug for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for EncryptionKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let read = |bytes: Vec<u8>| {
            raw::Key::read(&mut Reader::new(&bytes), Check::All).ok().filter(|key| key.as_bytes() == bytes)
        };
        let key = identity::parse_key(TEXT_PREFIX, text).and_then(read).map(Self);
        key.filter(|key| key.0.scheme() != raw::Scheme::Shared).ok_or_else(|| {
            Error::usage("not the public key of a column, or one that was not copied whole")
                .with_hint("Its owner prints it with `timecrypt column public-key NAME`.")
                .unless_newer(text, "timecrypt-column")
        })
    }
}

/// A value of the type `timecrypt.elgamal`, `shareable`, `shared` or `verdict`. It prints and parses as
/// that type's text.
#[derive(Clone)]
pub struct Ciphertext(pub(super) raw::Ciphertext);

impl Ciphertext {
    /// Whether `text` starts like one.
    pub fn recognises(text: &str) -> bool {
        let is_hexadecimal = |digits: &[u8]| digits.len() > 64 && digits.iter().all(u8::is_ascii_hexdigit);
        Kind::ALL.iter().any(|kind| kind.digits(text.as_bytes()).is_some_and(is_hexadecimal))
    }

    /// Reads the binary form, which a cast to `bytea` gives too.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(raw::Ciphertext::decode(bytes, Check::All)?))
    }

    /// The binary form.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.encode()
    }
}

impl fmt::Display for Ciphertext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.kind().name(), hex::encode(self.to_bytes()))
    }
}

impl fmt::Debug for Ciphertext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Ciphertext {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let kind = Kind::ALL.into_iter().find(|kind| kind.digits(text.as_bytes()).is_some());
        let kind = kind.ok_or(FormatError::Invalid("prefix"))?;
        Ok(Self(raw::Ciphertext::decode_as(&raw::Ciphertext::bytes_of_text(text.as_bytes(), kind)?, kind)?))
    }
}
