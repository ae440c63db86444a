//! The secret keys of columns. Each derives from the owner's identity and a salt, which values carry.

use blstrs::G2Projective;
use timecrypt_core::public_key::groups::{G1, Group, Scalar, Secp};
use timecrypt_core::public_key::{Key, Salt, Scheme, ShareToken, UpdateToken};
use timecrypt_seal::crypto::identity::{Identity, PublicKey};
use timecrypt_seal::crypto::prf::{self, Label, hash};
use timecrypt_seal::error::Result;
use zeroize::{Zeroize, Zeroizing};

/// What the secret scalar of one key is drawn from.
pub struct Seed {
    scheme: Scheme,
    salt: Salt,
    secret: prf::Key,
}

impl Seed {
    /// An owner's. That of shared values too, so an owner reads whatever it shares.
    pub fn derive(owner: &Identity, scheme: Scheme, salt: Salt) -> Result<Self> {
        Ok(Self { scheme, salt, secret: owner.owner_secret()?.derive(Label::COLUMN_SEED, &[&[scheme as u8], &salt]) })
    }

    /// For the values that are shared from this key with exactly these readers. It is of no use for
    /// any other column, generation or list of members.
    pub fn for_readers(&self, owner: &Identity, readers: &[PublicKey]) -> Result<Self> {
        let readers: Vec<_> = readers.iter().flat_map(|reader| reader.0).collect();
        let salt = self.secret.keyed_hash(Label::COLUMN_READERS, &[&readers]);
        Self::derive(owner, Scheme::Shared, std::array::from_fn(|at| salt[at]))
    }

    /// For a reader of shared values.
    pub fn seal(&self, reader: PublicKey) -> Result<Vec<u8>> {
        reader.seal(self.key().as_bytes(), self.secret.expose())
    }

    /// The seed of `key`, if that is what was sealed. The key holds its hash, so no signature is needed.
    pub fn open(reader: &Identity, key: &Key, sealed: &[u8]) -> Option<Self> {
        let secret = prf::Key::new(reader.open(key.as_bytes(), sealed).ok()?[..].try_into().ok()?);
        Some(Self { scheme: Scheme::Shared, salt: key.salt(), secret }).filter(|seed| seed.key() == *key)
    }

    fn scalar<S: Scalar + Zeroize>(&self) -> Zeroizing<S> {
        let mut wide = Zeroizing::new([0; 64]);
        self.secret.fill(Label::COLUMN_SCALAR, &[], &mut *wide);
        Zeroizing::new(S::from_wide(&wide))
    }

    /// 1/a, which is what decrypts.
    pub fn inverse<S: Scalar + Zeroize>(&self) -> Zeroizing<S> {
        Zeroizing::new(self.scalar::<S>().inverse())
    }

    /// The public half.
    pub fn key(&self) -> Key {
        match self.scheme {
            Scheme::ElGamal => Key::new(self.scheme, &self.salt, Secp::base_scaled(&self.scalar())),
            Scheme::Shareable => Key::new(self.scheme, &self.salt, G1::base_scaled(&self.scalar())),
            Scheme::Shared => {
                let check = hash(Label::COLUMN_CHECK, &[self.secret.expose()]);
                Key::shared(&self.salt, &std::array::from_fn(|at| check[at]))
            }
        }
    }

    fn ratio<S: Scalar + Zeroize>(&self, to: &Self) -> Zeroizing<S> {
        Zeroizing::new(*to.scalar::<S>() * *self.inverse())
    }

    /// From this shareable key to a shared one.
    pub fn share_token(&self, to: &Self) -> Vec<u8> {
        let point = <G2Projective as group::Group>::generator() * *self.ratio::<blstrs::Scalar>(to);
        ShareToken::encode(&self.key(), &to.key(), &point.into())
    }

    /// From this key to another of its scheme.
    pub fn update_token(&self, to: &Self) -> Vec<u8> {
        match self.scheme {
            Scheme::ElGamal => UpdateToken::encode(&self.key(), &to.key(), &*self.ratio::<k256::Scalar>(to)),
            _ => UpdateToken::encode(&self.key(), &to.key(), &*self.ratio::<blstrs::Scalar>(to)),
        }
    }
}
