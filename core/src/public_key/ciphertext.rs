//! An encrypted number or verdict, and its arithmetic.

use super::groups::{G1, Group, Secp, Target};
use super::number::{LIMB_BOUND, MAX_PLACES, split};
use super::pairs::{self, Pair, Pairs};
use super::{Check, Constant, Key, Outcome, Random, Refusal, Scheme, Width};
use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use smallvec::smallvec;

/// The SQL type of a ciphertext.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A number.
    Number(Scheme),
    /// The outcome of an equality test, in any scheme.
    Verdict,
}

impl Kind {
    /// All of them.
    pub const ALL: [Self; 4] =
        [Self::Number(Scheme::ElGamal), Self::Number(Scheme::Shareable), Self::Number(Scheme::Shared), Self::Verdict];

    /// The type's name. A value's text is that, a colon and hexadecimal.
    pub fn name(self) -> &'static str {
        match self {
            Self::Number(Scheme::ElGamal) => "elgamal",
            Self::Number(Scheme::Shareable) => "shareable",
            Self::Number(Scheme::Shared) => "shared",
            Self::Verdict => "verdict",
        }
    }

    /// What follows the colon, if `text` starts like a value of this kind.
    pub fn digits(self, text: &[u8]) -> Option<&[u8]> {
        text.strip_prefix(self.name().as_bytes())?.strip_prefix(b":")
    }
}

/// What the limbs mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// A fixed-point number.
    Number {
        /// Its digits after the point.
        places: u8,
        /// No limb is further from zero than this times [`LIMB_BOUND`]. It is 1 for a new value, and
        /// follows the arithmetic. As it must stay below 2^64, nothing wraps around a group's order.
        weight: u64,
    },
    /// One limb, which is zero if two numbers were equal.
    Verdict,
}

/// The limbs of a value, in the groups of its scheme.
#[derive(Clone)]
#[allow(missing_docs, clippy::large_enum_variant)]
pub enum Limbs {
    ElGamal(Pairs<Secp, Secp>),
    Shareable(Pairs<G1, Target>),
    Shared(Pairs<Target, Target>),
}

/// Evaluates an expression on the pairs, whatever their groups.
macro_rules! with_pairs {
    ($limbs:expr, $pairs:ident => $expression:expr) => {
        match $limbs {
            Limbs::ElGamal($pairs) => $expression,
            Limbs::Shareable($pairs) => $expression,
            Limbs::Shared($pairs) => $expression,
        }
    };
}

/// An encrypted number or verdict. It owns no memory on the heap.
#[derive(Clone)]
pub struct Ciphertext {
    pub(super) key: Key,
    pub(super) form: Form,
    pub(super) limbs: Limbs,
}

fn read_pairs<M: Group, B: Group<Scalar = M::Scalar>>(
    reader: &mut Reader<'_>,
    count: u8,
    check: Check,
) -> Result<Pairs<M, B>> {
    (0..count).map(|_| Pair::read(reader, check)).collect()
}

impl Ciphertext {
    /// Encrypts `units` × 10^−`places`.
    pub fn encrypt(key: &Key, units: i64, places: u8, width: Width, random: Random<'_>) -> Outcome<Self> {
        if places > MAX_PLACES || (width == Width::Bits32 && i32::try_from(units).is_err()) {
            return Err(Refusal::Range);
        }
        let limbs = split(units.into(), width as usize).into_iter();
        let limbs = match key.scheme() {
            Scheme::ElGamal => {
                let point = key.point()?;
                Limbs::ElGamal(limbs.map(|limb| Pair::encrypt(&point, limb, random)).collect())
            }
            Scheme::Shareable => {
                let point = key.point()?;
                Limbs::Shareable(limbs.map(|limb| Pair::encrypt(&point, limb, random)).collect())
            }
            Scheme::Shared => return Err(Refusal::Kind),
        };
        Ok(Self { key: key.clone(), form: Form::Number { places, weight: 1 }, limbs })
    }

    /// Reads a value of any kind.
    pub fn decode(bytes: &[u8], check: Check) -> Result<Self> {
        Format::CIPHERTEXT.whole(bytes, |reader| {
            let (key, count) = (Key::read(reader, check)?, reader.byte()?);
            let form = match count {
                1 => Form::Verdict,
                2 | 4 => {
                    let places = reader.byte()?;
                    require(places <= MAX_PLACES, "number of places")?;
                    Form::Number { places, weight: reader.unsigned()? }
                }
                _ => return Err(FormatError::Invalid("number of limbs")),
            };
            let limbs = match key.scheme() {
                Scheme::ElGamal => Limbs::ElGamal(read_pairs(reader, count, check)?),
                Scheme::Shareable => Limbs::Shareable(read_pairs(reader, count, check)?),
                Scheme::Shared => Limbs::Shared(read_pairs(reader, count, check)?),
            };
            Ok(Self { key, form, limbs })
        })
    }

    /// Reads and checks a value that must be of `kind`.
    pub fn decode_as(bytes: &[u8], kind: Kind) -> Result<Self> {
        let value = Self::decode(bytes, Check::All)?;
        require(value.kind() == kind, "type").map(|()| value)
    }

    /// The bytes in the text of a value of `kind`. They have not been checked.
    pub fn bytes_of_text(text: &[u8], kind: Kind) -> Result<Vec<u8>> {
        let digits = kind.digits(text).ok_or(FormatError::Invalid("prefix"))?;
        hex::decode(digits).map_err(|_| FormatError::Invalid("hexadecimal digit"))
    }

    /// The key of an encoded value, without the cost of its limbs.
    pub fn key_of(bytes: &[u8]) -> Result<Key> {
        Key::read(&mut Format::CIPHERTEXT.reader(bytes)?, Check::Stored)
    }

    /// Its encoding.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Format::CIPHERTEXT.begin();
        out.extend(self.key.as_bytes());
        out.push(self.count() as u8);
        if let Form::Number { places, weight } = self.form {
            out.push(places);
            out.put_unsigned(weight);
        }
        with_pairs!(&self.limbs, pairs => pairs.iter().for_each(|pair| pair.write(&mut out)));
        out
    }

    /// The key that it is under.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// What its limbs mean.
    pub fn form(&self) -> Form {
        self.form
    }

    /// Its limbs.
    pub fn limbs(&self) -> &Limbs {
        &self.limbs
    }

    /// Its SQL type.
    pub fn kind(&self) -> Kind {
        if self.form == Form::Verdict { Kind::Verdict } else { Kind::Number(self.key.scheme()) }
    }

    fn count(&self) -> usize {
        with_pairs!(&self.limbs, pairs => pairs.len())
    }

    /// Its places and its weight.
    pub fn number(&self) -> Outcome<(u8, u64)> {
        match self.form {
            Form::Number { places, weight } => Ok((places, weight)),
            Form::Verdict => Err(Refusal::Kind),
        }
    }

    /// Multiplies it. The places add up, as those of a `numeric` do.
    pub fn multiply(&mut self, by: Constant) -> Outcome<()> {
        let (places, weight) = self.number()?;
        let places = places.checked_add(by.places).filter(|&places| places <= MAX_PLACES);
        let weight = by.units.unsigned_abs().checked_mul(weight.into()).and_then(|weight| weight.try_into().ok());
        self.form = Form::Number { places: places.ok_or(Refusal::Range)?, weight: weight.ok_or(Refusal::Range)? };
        with_pairs!(&mut self.limbs, pairs => pairs.iter_mut().for_each(|pair| *pair = pair.times(by.units)));
        Ok(())
    }

    /// Changes its sign.
    pub fn negate(&mut self) -> Outcome<()> {
        self.multiply(Constant { units: -1, places: 0 })
    }

    /// Gives it at least `places`.
    fn widen(&mut self, places: u8) -> Outcome<()> {
        match places.saturating_sub(self.number()?.0) {
            0 => Ok(()),
            more => {
                let units = Constant { units: 1, places: 0 }.at(more).ok_or(Refusal::Range)?;
                self.multiply(Constant { units, places: more })
            }
        }
    }

    fn add_weight(&mut self, more: u64) -> Outcome<()> {
        let (places, weight) = self.number()?;
        self.form = Form::Number { places, weight: weight.checked_add(more).ok_or(Refusal::Range)? };
        Ok(())
    }

    /// Adds a number under the same key, of any width and places.
    pub fn add(&mut self, other: &mut Self) -> Outcome<()> {
        if self.key != other.key {
            return Err(Refusal::Keys);
        }
        self.widen(other.number()?.0)?;
        other.widen(self.number()?.0)?;
        self.add_weight(other.number()?.1)?;
        match (&mut self.limbs, &other.limbs) {
            (Limbs::ElGamal(sum), Limbs::ElGamal(other)) => pairs::add(sum, other),
            (Limbs::Shareable(sum), Limbs::Shareable(other)) => pairs::add(sum, other),
            (Limbs::Shared(sum), Limbs::Shared(other)) => pairs::add(sum, other),
            _ => return Err(Refusal::Keys),
        }
        Ok(())
    }

    /// Adds a number that is not secret.
    pub fn add_constant(&mut self, constant: Constant) -> Outcome<()> {
        self.widen(constant.places)?;
        let limbs = split(constant.at(self.number()?.0).ok_or(Refusal::Range)?, self.count());
        let weight = limbs[limbs.len() - 1].unsigned_abs().div_ceil(LIMB_BOUND.into()).max(1);
        self.add_weight(weight.try_into().map_err(|_| Refusal::Range)?)?;
        with_pairs!(&mut self.limbs, pairs => {
            pairs.iter_mut().zip(limbs).for_each(|(pair, limb)| *pair = pair.plus_constant(limb));
        });
        Ok(())
    }

    /// The verdict on whether it is zero, which shows the key's holder nothing else.
    pub fn is_zero(&self, random: Random<'_>) -> Outcome<Self> {
        self.number()?;
        let limbs = match &self.limbs {
            Limbs::ElGamal(pairs) => Limbs::ElGamal(smallvec![Pair::blinded(pairs, &self.key.point()?, random)]),
            Limbs::Shareable(pairs) => Limbs::Shareable(smallvec![Pair::blinded(pairs, &self.key.point()?, random)]),
            Limbs::Shared(_) => return Err(Refusal::Kind),
        };
        Ok(Self { key: self.key.clone(), form: Form::Verdict, limbs })
    }
}
