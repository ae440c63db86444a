//! A lineage: the signed steps from an identity's first key, its *origin*, to its present one.
//!
//! A step is signed by the key that it replaces or by the recovery key, and also by the key that it
//! names, so that nobody is made the successor of a stranger. Only the recovery key can name another
//! recovery key. Each step has the new secrets sealed to the recovery key, which so restores all.

use super::identity::{Identity, PublicKey};
use super::prf::Label;
use crate::error::{Error, Result, verify};
use crate::limits;
use timecrypt_core::codec::{Format, Reader, Writer};
use timecrypt_core::fact::SIGNATURE_BYTES;

const ESCROW: &[u8] = b"escrow";

/// Every value of this type has been verified.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lineage {
    bytes: Vec<u8>,
    /// From the origin on, each with the length of the bytes up to the step that brought it.
    keys: Vec<(PublicKey, usize)>,
    recovery: Option<PublicKey>,
    /// The length up to the last step that named the recovery key, or that it signed.
    anchor: usize,
    recoveries: u32,
    escrows: Vec<Vec<u8>>,
}

impl Lineage {
    /// That of a key which has never been replaced, and has no recovery key.
    pub fn of(origin: PublicKey) -> Self {
        let bytes = [&Format::LINEAGE.begin()[..], &origin.0].concat();
        Self { keys: vec![(origin, bytes.len())], bytes, recovery: None, anchor: 0, recoveries: 0, escrows: Vec::new() }
    }

    pub fn verified(bytes: &[u8]) -> Result<Self> {
        let mut reader = Format::LINEAGE.reader(bytes)?;
        let mut lineage = Self::of(PublicKey(reader.array()?));
        while !reader.rest().is_empty() {
            lineage.take_step(&mut reader)?;
        }
        Ok(lineage)
    }

    fn take_step(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let step = reader.rest();
        let (key, is_recovery) = (PublicKey(reader.array()?), reader.flag()?);
        let (recovery, escrow) = (reader.flag()?.then(|| reader.array().map(PublicKey)).transpose()?, reader.bytes()?);
        self.bytes.extend(&step[..step.len() - reader.rest().len()]);
        let signatures: [[u8; SIGNATURE_BYTES]; 2] = [reader.array()?, reader.array()?];

        let signer = if is_recovery { self.recovery } else { Some(self.present()) };
        let is_signed = signer.is_some_and(|signer| signer.verifies(Label::LINEAGE, &self.bytes, &signatures[0]))
            && key.verifies(Label::LINEAGE, &self.bytes, &signatures[1]);
        let names_first_recovery = recovery.is_some() && self.recovery.is_none();
        let is_allowed = (is_recovery || names_first_recovery || recovery.is_none())
            && (!self.has(key) || (key == self.present() && names_first_recovery))
            && self.has_room(is_recovery);
        verify(is_signed && is_allowed, "A succession of keys is not signed by those that it concerns.")?;

        self.bytes.extend(signatures.as_flattened());
        if key != self.present() {
            self.keys.push((key, self.bytes.len()));
        }
        if is_recovery || names_first_recovery {
            (self.recovery, self.anchor) = (recovery.or(self.recovery), self.bytes.len());
        }
        self.recoveries += u32::from(is_recovery);
        self.escrows.push(escrow.to_vec());
        Ok(())
    }

    /// A thief cannot use up the recoveries.
    fn has_room(&self, is_recovery: bool) -> bool {
        ((if is_recovery { self.recoveries } else { self.rotations() - self.recoveries }) as usize)
            < limits::SUCCESSIONS
    }

    /// With a step to `next`. `signer` is the present key or the recovery key, and `escrowed` are
    /// sealed to the recovery key, which from now on is `recovery` if that is given.
    pub fn with_step(
        &self,
        signer: &Identity,
        next: &Identity,
        recovery: Option<PublicKey>,
        escrowed: &[&Identity],
    ) -> Result<Self> {
        if !self.has_room(Some(signer.public_key()) == self.recovery) {
            return Err(Error::limit(format!("an identity can be replaced at most {} times", limits::SUCCESSIONS)));
        }
        let mut secrets = zeroize::Zeroizing::new(Vec::with_capacity(64 * escrowed.len()));
        for identity in escrowed {
            secrets.extend(identity.secrets()?.iter());
        }
        let escrow = recovery.or(self.recovery).map(|recovery| recovery.seal(ESCROW, &secrets)).transpose()?;
        let mut bytes = self.bytes.clone();
        bytes.extend(next.public_key().0);
        bytes.extend([u8::from(Some(signer.public_key()) == self.recovery), recovery.is_some().into()]);
        bytes.extend(recovery.iter().flat_map(|key| key.0));
        bytes.put_bytes(&escrow.unwrap_or_default());
        let signatures = [signer.sign(Label::LINEAGE, &bytes)?, next.sign(Label::LINEAGE, &bytes)?];
        bytes.extend(signatures.concat());
        let mut longer = self.clone();
        longer.take_step(&mut Reader::new(&bytes[self.bytes.len()..])).map(|()| longer)
    }

    /// The secrets that `recovery` finds. A thief need not have left any.
    pub fn escrowed(&self, recovery: &Identity) -> Vec<Identity> {
        let opened = self.escrows.iter().filter_map(|escrow| recovery.open(ESCROW, escrow).ok());
        let of_step = |secrets: zeroize::Zeroizing<Vec<u8>>| -> Vec<Identity> {
            secrets.as_chunks().0.iter().filter_map(|secrets| Identity::from_secrets(secrets).ok()).collect()
        };
        opened.flat_map(of_step).filter(|identity| self.has(identity.public_key())).collect()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// From the origin to the present one.
    pub fn keys(&self) -> impl DoubleEndedIterator<Item = PublicKey> {
        self.keys.iter().map(|(key, _)| *key)
    }

    pub fn has(&self, key: PublicKey) -> bool {
        self.keys().any(|known| known == key)
    }

    pub fn origin(&self) -> PublicKey {
        self.keys[0].0
    }

    pub fn present(&self) -> PublicKey {
        self.keys[self.keys.len() - 1].0
    }

    pub fn recovery(&self) -> Option<PublicKey> {
        self.recovery
    }

    /// How often its key has been replaced.
    pub fn rotations(&self) -> u32 {
        self.keys.len() as u32 - 1
    }

    /// How many of those the recovery key vouches for, by having signed that step or a later one.
    pub fn vouched_rotations(&self) -> u32 {
        self.keys[1..].iter().filter(|(_, end)| *end <= self.anchor).count() as u32
    }

    pub fn recoveries(&self) -> u32 {
        self.recoveries
    }

    /// As it was when `key` came. Nobody but that key's predecessors had a say in that.
    pub fn up_to(&self, key: PublicKey) -> Option<Self> {
        Self::verified(&self.bytes[..self.keys.iter().find(|(known, _)| *known == key)?.1]).ok()
    }

    /// Whether it is `earlier`, continues it, or overrules its last rotations by a recovery.
    pub fn follows(&self, earlier: &Self) -> bool {
        let overrules = earlier.recovery.is_some() && self.recoveries > earlier.recoveries;
        self.bytes.starts_with(if overrules { &earlier.bytes[..earlier.anchor] } else { &earlier.bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys<const N: usize>() -> [Identity; N] {
        [(); N].map(|()| Identity::generate().unwrap())
    }

    #[test]
    fn the_recovery_key_overrules_a_thief_who_cannot_replace_it() {
        let [first, recovery, thief, rogue, next] = keys();
        let start = Lineage::of(first.public_key()).with_step(&first, &first, Some(recovery.public_key()), &[&first]);
        let start = start.unwrap();
        let stolen = start.with_step(&first, &thief, None, &[]).unwrap();
        let rotated = start.with_step(&first, &next, None, &[&next]).unwrap();
        let recovered = start.with_step(&recovery, &next, None, &[&next]).unwrap();
        assert!(stolen.follows(&start) && !start.follows(&stolen));
        assert!(!stolen.follows(&rotated) && !rotated.follows(&stolen));
        assert!(recovered.follows(&stolen) && !stolen.follows(&recovered));
        assert_eq!(
            recovered.escrowed(&recovery).iter().map(Identity::public_key).collect::<Vec<_>>(),
            [first.public_key(), next.public_key()]
        );
        assert!(recovered.escrowed(&thief).is_empty());

        assert!(start.with_step(&first, &thief, Some(rogue.public_key()), &[]).is_err());
        let rival = Lineage::of(first.public_key()).with_step(&first, &first, Some(rogue.public_key()), &[]).unwrap();
        assert!(!rival.with_step(&rogue, &thief, None, &[]).unwrap().follows(&start));
        assert!(recovered.with_step(&first, &thief, None, &[]).is_err());
    }

    #[test]
    fn no_byte_of_a_lineage_can_change() {
        let [first, recovery, next] = keys();
        let start = Lineage::of(first.public_key()).with_step(&first, &first, Some(recovery.public_key()), &[&first]);
        let lineage = start.unwrap().with_step(&first, &next, None, &[&next]).unwrap();
        assert_eq!(Lineage::verified(lineage.as_bytes()).unwrap(), lineage);
        for at in 0..lineage.as_bytes().len() {
            let mut bytes = lineage.as_bytes().to_vec();
            bytes[at] ^= 1;
            assert!(Lineage::verified(&bytes).is_err(), "{at}");
        }
    }
}
