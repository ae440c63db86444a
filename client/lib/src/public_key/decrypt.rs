//! Decrypting, as an owner or as a reader.

use super::encrypt::Ciphertext;
use super::secret::Seed;
use crate::handle::client::Client;
use crate::handle::session::Session;
use blstrs::{Fp12, G2Affine, G2Prepared, G2Projective, Gt};
use k256::elliptic_curve::BatchNormalize;
use k256::elliptic_curve::point::AffineCoordinates;
use std::collections::HashMap;
use std::fmt;
use std::iter::successors;
use std::ops::{Add, Neg};
use std::sync::LazyLock;
use timecrypt_core::public_key::groups::{Group, Secp, Target};
use timecrypt_core::public_key::{Form, Key, LIMB_BITS, LIMB_BOUND, Limbs, Scheme};
use timecrypt_seal::data::decimal;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use zeroize::Zeroizing;

/// Any role of the store can offer a reader a key.
const MAX_OFFERS: usize = 10_000;

static H: LazyLock<G2Prepared> = LazyLock::new(|| G2Affine::from(<G2Projective as group::Group>::generator()).into());

/// What a ciphertext holds. Nothing shows who made it, or from what.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unverified {
    /// A number, as PostgreSQL prints a `numeric`.
    Number(String),
    /// The outcome of `timecrypt.equal`.
    Equal(bool),
}

impl fmt::Display for Unverified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Equal(is_equal) => is_equal.fmt(f),
        }
    }
}

/// The inverses of the secret keys that have been met.
type Inverses<S> = HashMap<Key, Zeroizing<S>>;

/// Decrypts values of this identity's columns, and those that are shared with it. Only the latter need
/// the store, once for each key. Keep it for many values: its tables grow, to 40 MB each at most.
pub struct Decryptor {
    client: Client,
    elgamal: (Inverses<k256::Scalar>, Table<Secp>),
    pairing: (Inverses<blstrs::Scalar>, Table<Gt>),
}

impl Decryptor {
    /// For the client's identity.
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            elgamal: (HashMap::new(), Table::new()),
            pairing: (HashMap::new(), Table::new()),
        }
    }

    /// A number that is too large to find gives [`ErrorKind::Limit`], and never another number.
    pub fn decrypt(&mut self, value: &Ciphertext) -> Result<Unverified> {
        let (key, form) = (value.0.key(), value.0.form());
        if !self.elgamal.0.contains_key(key) && !self.pairing.0.contains_key(key) {
            let seed = self.seed(key)?;
            match key.scheme() {
                Scheme::ElGamal => drop(self.elgamal.0.insert(key.clone(), seed.inverse())),
                _ => drop(self.pairing.0.insert(key.clone(), seed.inverse())),
            }
        }
        let ((elgamal, points), (pairing, targets)) = (&mut self.elgamal, &mut self.pairing);
        match value.0.limbs() {
            Limbs::ElGamal(pairs) => {
                open(points, form, pairs.iter().map(|pair| pair.body - pair.mask.scaled(&elgamal[key])))
            }
            Limbs::Shareable(pairs) => {
                let masks = pairs.iter().map(|pair| Target::pairing(&pair.mask.scaled(&pairing[key]), &H));
                open(targets, form, pairs.iter().zip(masks).map(|(pair, mask)| (pair.body + -mask).into()))
            }
            Limbs::Shared(pairs) => {
                open(targets, form, pairs.iter().map(|pair| (pair.body + -pair.mask.scaled(&pairing[key])).into()))
            }
        }
    }

    fn seed(&self, key: &Key) -> Result<Seed> {
        let identities = self.client.home().identity().all();
        let own = |identity| Seed::derive(identity, key.scheme(), key.salt()).ok().filter(|own| own.key() == *key);
        let (mut found, mut rows) = (identities.iter().find_map(own), 0);
        for identity in identities.iter().filter(|_| key.scheme() == Scheme::Shared) {
            if found.is_none() {
                let session = &mut Session::new(&self.client);
                session.store.read_reader_keys(identity.public_key(), key.as_bytes(), &mut |sealed| {
                    rows += 1;
                    if found.is_none() {
                        found = Seed::open(identity, key, sealed);
                    }
                    verify(rows <= MAX_OFFERS, "The list of a reader's keys does not end.")
                })?;
            }
        }
        found.ok_or_else(|| {
            Error::new(ErrorKind::NotGranted, "the value is under a key that this identity does not have")
                .with_detail(format!("The key has the id {}.", hex::encode(key.salt())))
                .with_hint(match key.scheme() {
                    Scheme::ElGamal => "Only its owner can decrypt it.",
                    Scheme::Shareable => "If its owner has shared it, select timecrypt.share(value, recipient).",
                    Scheme::Shared => "It was shared with other readers.",
                })
        })
    }
}

/// The value whose limbs are these multiples of the base.
fn open<E: Element>(
    table: &mut Table<E>,
    form: Form,
    mut limbs: impl DoubleEndedIterator<Item = E>,
) -> Result<Unverified> {
    let Form::Number { places, weight } = form else {
        return Ok(Unverified::Equal(limbs.all(|limb| limb == E::multiple(0))));
    };
    let bound = weight.saturating_mul(LIMB_BOUND);
    let units = limbs.try_rfold(0_i128, |sum, limb| Some((sum << LIMB_BITS) + i128::from(table.find(limb, bound)?)));
    match units {
        Some(units) => Ok(Unverified::Number(decimal::format(&units.into(), places.into()))),
        None if bound <= MAX_LIMB => {
            Err(Error::unverified("An encrypted value holds no number: it, or one that went into it, is damaged."))
        }
        None => Err(Error::limit("the value is too large to decrypt")
            .with_detail("One of its limbs is beyond 2^40, or a value that went into it is damaged.")
            .with_hint("Sum fewer rows at a time, or multiply after decrypting.")),
    }
}

// Finds m from m·B, by baby steps and giant steps.
//
// The search goes outwards from zero, and the table of baby steps doubles whenever as many giant steps
// have been taken as it has entries. So a limb m costs about √m, and many limbs cost less each.
// The time taken shows roughly how large m is.

/// The largest limb that is looked for.
pub const MAX_LIMB: u64 = 1 << 40;
const FIRST_TABLE: u32 = 1 << 9;
const MAX_TABLE: u32 = 1 << 20;
const MAX_BATCH: usize = 128;

/// A group's elements in a form that can be looked up.
pub trait Element: Copy + PartialEq + Add<Output = Self> + Neg<Output = Self> {
    fn multiple(of_base: i64) -> Self;
    /// Equal for equal elements, and seldom for others.
    fn fingerprints(elements: &[Self]) -> Vec<u64>;
}

fn fingerprint(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|at| bytes[at]))
}

impl Element for Secp {
    fn multiple(of_base: i64) -> Self {
        Self::base().times(of_base.into())
    }

    /// With one inversion for them all. A point and its negative differ only in y.
    fn fingerprints(elements: &[Self]) -> Vec<u64> {
        Self::batch_normalize(elements).iter().map(|point| fingerprint(&point.y())).collect()
    }
}

impl Element for Gt {
    fn multiple(of_base: i64) -> Self {
        Target::base().times(of_base.into()).into()
    }

    /// From the half of an element that differs from its inverse's.
    fn fingerprints(elements: &[Self]) -> Vec<u64> {
        elements.iter().map(|&element| fingerprint(&Fp12::from(element).c1().c0().c0().to_bytes_le())).collect()
    }
}

/// The baby steps 0·B to (`size` − 1)·B.
pub struct Table<E> {
    steps: HashMap<u64, u32>,
    size: u32,
    /// `size`·B.
    stride: E,
    giant_steps: usize,
}

impl<E: Element> Table<E> {
    pub fn new() -> Self {
        Self { steps: HashMap::new(), size: 0, stride: E::multiple(0), giant_steps: 0 }
    }

    fn grow(&mut self) {
        let (base, size) = (E::multiple(1), (self.size * 2).max(FIRST_TABLE));
        self.steps.reserve((size - self.size) as usize);
        let mut multiples = successors(Some(self.stride), |&multiple| Some(multiple + base));
        for first in (self.size..size).step_by(MAX_BATCH) {
            let batch: Vec<_> = multiples.by_ref().take(MAX_BATCH).collect();
            self.steps.extend(E::fingerprints(&batch).into_iter().zip(first..));
        }
        (self.size, self.stride, self.giant_steps) = (size, E::multiple(size.into()), 0);
    }

    /// The m of m·B. It is found if it is within `bound`, and at most [`MAX_LIMB`], of zero.
    pub fn find(&mut self, element: E, bound: u64) -> Option<i64> {
        let bound = bound.min(MAX_LIMB) as i64;
        // All of [−reach, reach) has been tried. These are `element` ∓ reach·B.
        let (mut reach, mut above, mut below, mut rounds) = (0, element, element, 1);
        while reach <= bound {
            if self.giant_steps >= self.size as usize && self.size < MAX_TABLE {
                self.grow();
            }
            let (mut batch, mut starts) = (Vec::with_capacity(2 * rounds), Vec::with_capacity(2 * rounds));
            while batch.len() < 2 * rounds && reach <= bound {
                below = below + self.stride;
                batch.extend([above, below]);
                starts.extend([reach, -reach - i64::from(self.size)]);
                above = above + -self.stride;
                reach += i64::from(self.size);
            }
            self.giant_steps += batch.len();
            let hits = E::fingerprints(&batch).into_iter().zip(starts);
            let mut hits = hits.filter_map(|(print, start)| Some(start + i64::from(*self.steps.get(&print)?)));
            // A fingerprint can match by chance.
            if let Some(found) = hits.find(|&found| E::multiple(found) == element) {
                return (found.abs() <= bound).then_some(found);
            }
            rounds = (rounds * 2).min(MAX_BATCH / 2);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds<E: Element>() {
        let edges = [0, 1, 511, 512, 513, 1024, 32_768, 5_000_000, rand::random_range(0..1 << 24)];
        let mut shared = Table::new();
        for limb in edges.into_iter().flat_map(|limb: i64| [limb, -limb]) {
            for table in [&mut Table::new(), &mut shared] {
                assert_eq!(table.find(E::multiple(limb), limb.unsigned_abs()), Some(limb));
            }
            assert_eq!(shared.find(E::multiple(limb + limb.signum()), limb.unsigned_abs()), (limb == 0).then_some(0));
        }
    }

    #[test]
    fn a_limb_is_found_exactly_if_it_is_within_the_bound() {
        finds::<Secp>();
        finds::<Gt>();
    }
}
