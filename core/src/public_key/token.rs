//! What an owner gives the store so that it can change the key of a value.

use super::groups::{G1, Group, Scalar, Secp, Target};
use super::pairs::{Pair, Pairs};
use super::{Check, Ciphertext, Key, Limbs, Outcome, Random, Refusal, Scheme};
use crate::codec::{Format, FormatError, Result, require};
use blstrs::{G2Affine, G2Prepared};

fn encode(format: Format, from: &Key, to: &Key, factor: &[u8]) -> Vec<u8> {
    [&format.begin(), from.as_bytes(), to.as_bytes(), factor].concat()
}

/// (b/a)·H, which turns shareable values under the key a into shared ones under b. No pairing takes
/// an element of GT, so that is as far as they go.
pub struct ShareToken {
    from: Key,
    to: Key,
    point: G2Prepared,
}

impl ShareToken {
    /// The bytes of a token.
    pub fn encode(from: &Key, to: &Key, point: &G2Affine) -> Vec<u8> {
        encode(Format::SHARE_TOKEN, from, to, &point.to_compressed())
    }

    /// Reads and checks a token.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Format::SHARE_TOKEN.whole(bytes, |reader| {
            let (from, to) = (Key::read(reader, Check::All)?, Key::read(reader, Check::All)?);
            require((from.scheme(), to.scheme()) == (Scheme::Shareable, Scheme::Shared), "scheme")?;
            let point = G2Affine::from_compressed(&reader.array()?).into_option().map(G2Prepared::from);
            let point = point.filter(|point| !bool::from(point.is_identity()));
            Ok(Self { from, to, point: point.ok_or(FormatError::Invalid("point of G2"))? })
        })
    }

    /// The key of the values that it takes.
    pub fn from(&self) -> &Key {
        &self.from
    }

    /// Re-encrypts a value, with one pairing for each limb.
    pub fn share(&self, value: &Ciphertext) -> Outcome<Ciphertext> {
        let Limbs::Shareable(pairs) = &value.limbs else { return Err(Refusal::Kind) };
        if value.key != self.from {
            return Err(Refusal::Keys);
        }
        let pairs = pairs.iter().map(|pair| Pair { mask: Target::pairing(&pair.mask, &self.point), body: pair.body });
        Ok(Ciphertext { key: self.to.clone(), form: value.form, limbs: Limbs::Shared(pairs.collect()) })
    }
}

/// a′/a, which moves values from the key a to a′. It works as well backwards, and on sharing tokens.
pub struct UpdateToken {
    from: Key,
    to: Key,
    factor: [u8; 32],
}

impl UpdateToken {
    /// The bytes of a token.
    pub fn encode(from: &Key, to: &Key, factor: &impl Scalar) -> Vec<u8> {
        encode(Format::UPDATE_TOKEN, from, to, &factor.to_bytes())
    }

    /// Reads a token, and checks that it leads from its one key to its other: a wrong one would ruin a column.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let token = Format::UPDATE_TOKEN.whole(bytes, |reader| {
            let (from, to) = (Key::read(reader, Check::All)?, Key::read(reader, Check::All)?);
            Ok(Self { from, to, factor: reader.array()? })
        })?;
        let leads = match (token.from.scheme(), token.to.scheme()) {
            (Scheme::ElGamal, Scheme::ElGamal) => token.leads::<Secp>(),
            (Scheme::Shareable, Scheme::Shareable) => token.leads::<G1>(),
            _ => return Err(FormatError::Invalid("scheme")),
        };
        require(leads == Ok(true), "factor").map(|()| token)
    }

    fn factor<G: Group>(&self) -> Outcome<G::Scalar> {
        G::Scalar::from_bytes(self.factor).ok_or(Refusal::Kind)
    }

    fn leads<G: Group>(&self) -> Outcome<bool> {
        Ok(self.from.point::<G>()?.scaled(&self.factor::<G>()?) == self.to.point()?)
    }

    /// The key of the values that it takes.
    pub fn from(&self) -> &Key {
        &self.from
    }

    /// Each pair gets a new r, since a reader learns r·Z from every value that it decrypts, and that
    /// would go on opening the body.
    fn moved<M: Group, B: Group<Scalar = M::Scalar>>(
        &self,
        pairs: &Pairs<M, B>,
        random: Random<'_>,
    ) -> Outcome<Pairs<M, B>> {
        let (factor, key) = (self.factor::<M>()?, self.to.point()?);
        Ok(pairs.iter().map(|pair| Pair { mask: pair.mask.scaled(&factor), ..*pair }.refreshed(&key, random)).collect())
    }

    /// The value under the new key. One that is there already stays as it is.
    pub fn rekey(&self, value: &Ciphertext, random: Random<'_>) -> Outcome<Ciphertext> {
        let limbs = match &value.limbs {
            Limbs::Shared(_) => return Err(Refusal::Kind),
            limbs if value.key == self.to => limbs.clone(),
            _ if value.key != self.from => return Err(Refusal::Keys),
            Limbs::ElGamal(pairs) => Limbs::ElGamal(self.moved(pairs, random)?),
            Limbs::Shareable(pairs) => Limbs::Shareable(self.moved(pairs, random)?),
        };
        Ok(Ciphertext { key: self.to.clone(), form: value.form, limbs })
    }
}
