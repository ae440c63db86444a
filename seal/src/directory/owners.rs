//! Who owns a table: a list of *deeds* that can be verified from the table's id alone.
//!
//! Each deed is signed over all that comes before it, so a key that has been replaced or removed cannot
//! slip one in. Owners are equals, but for one thing: the creator's recovery key has the last word, and
//! brings the creator back whoever has removed it.

use crate::crypto::identity::PublicKey;
use crate::crypto::keychain::Keychain;
use crate::crypto::lineage::Lineage;
use crate::crypto::prf::Label;
use crate::error::{Error, Result, verify};
use crate::limits;
use timecrypt_core::codec::{Format, FormatError, Reader, Writer};
use timecrypt_core::fact::SIGNATURE_BYTES;
use timecrypt_core::ids::Hash;

const SUCCEED: u8 = 0;
const ADD: u8 = 1;
const REMOVE: u8 = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
struct Owner {
    lineage: Lineage,
    is_removed: bool,
}

/// Every value of this type has been verified.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owners {
    table: Hash,
    bytes: Vec<u8>,
    /// The creator first.
    all: Vec<Owner>,
}

impl Owners {
    pub fn first(table: Hash, creator: PublicKey) -> Self {
        let all = vec![Owner { lineage: Lineage::of(creator), is_removed: false }];
        Self { table, bytes: Format::OWNERS.begin(), all }
    }

    /// Other deeds of the same table.
    pub fn read(&self, bytes: &[u8]) -> Result<Self> {
        Format::OWNERS.reader(bytes)?;
        let is_longer = bytes.starts_with(&self.bytes);
        let mut owners = if is_longer { self.clone() } else { Self::first(self.table, self.creator().origin()) };
        let mut reader = Reader::new(&bytes[owners.bytes.len()..]);
        while !reader.rest().is_empty() {
            owners.take_deed(&mut reader)?;
        }
        Ok(owners)
    }

    fn take_deed(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let (deed, kind) = (reader.rest(), reader.byte()?);
        let index: usize = reader.number()?;
        let owner = self.all.get(index).cloned().ok_or(FormatError::Invalid("owner"))?;
        let mut signer = Some(owner.lineage.present()).filter(|_| !owner.is_removed);
        match kind {
            SUCCEED => {
                let shared = owner.lineage.as_bytes().get(..reader.number()?).ok_or(FormatError::Invalid("lineage"))?;
                let lineage = Lineage::verified(&[shared, reader.bytes()?].concat())?;
                signer = Some(lineage.present()).filter(|_| self.can_become(index, &lineage));
                self.all[index] = Owner { lineage, is_removed: false };
            }
            ADD => {
                let key = PublicKey(reader.array()?);
                signer = signer.filter(|_| self.all.len() < limits::OWNERS && self.place(key).is_none());
                self.all.push(Owner { lineage: Lineage::of(key), is_removed: false });
            }
            REMOVE => {
                let other: usize = reader.number()?;
                self.all.get_mut(other).filter(|_| other != index).ok_or(FormatError::Invalid("owner"))?.is_removed =
                    true;
            }
            _ => return Err(Error::from(FormatError::Invalid("deed")).perhaps_newer()),
        }
        self.bytes.extend(&deed[..deed.len() - reader.rest().len()]);
        let (signed, signature) = ([&self.table[..], &self.bytes].concat(), reader.array::<SIGNATURE_BYTES>()?);
        self.bytes.extend(signature);
        let is_signed = signer.is_some_and(|signer| signer.verifies(Label::DEED, &signed, &signature));
        verify(is_signed, "A change of owners is not signed by one of them.")
    }

    /// Whether the owner at `index` is, or may go on as, `lineage`.
    fn can_become(&self, index: usize, lineage: &Lineage) -> bool {
        let Owner { lineage: known, is_removed } = &self.all[index];
        // It was added by a key that need not have been its first.
        let is_new_here = index > 0 && *known == Lineage::of(known.origin()) && lineage.has(known.origin());
        (is_new_here || lineage.follows(known))
            && (!is_removed || (index == 0 && lineage.recoveries() > known.recoveries()))
    }

    /// The present owner that has or had this key.
    fn place(&self, key: PublicKey) -> Option<usize> {
        self.all.iter().position(|owner| !owner.is_removed && owner.lineage.has(key))
    }

    fn place_of(&self, me: &Keychain) -> Option<usize> {
        (0..self.all.len()).find(|&index| self.can_become(index, me.lineage()))
    }

    fn with_deed(&self, me: &Keychain, kind: u8, write: impl FnOnce(&mut Vec<u8>, &Owner)) -> Result<Self> {
        let index = self.place_of(me).ok_or_else(|| Error::usage("this identity is not an owner of the table"))?;
        let mut bytes = [&self.bytes[..], &[kind]].concat();
        bytes.put_unsigned(index as u64);
        write(&mut bytes, &self.all[index]);
        bytes.extend(me.sign(Label::DEED, &[&self.table[..], &bytes].concat())?);
        self.read(&bytes)
    }

    /// With the present lineage of `me`.
    pub fn following(&self, me: &Keychain) -> Result<Self> {
        if self.lineages().any(|lineage| lineage == me.lineage()) {
            return Ok(self.clone());
        }
        self.with_deed(me, SUCCEED, |out, known| {
            let bytes = me.lineage().as_bytes();
            let shared = bytes.iter().zip(known.lineage.as_bytes()).take_while(|(a, b)| a == b).count();
            out.put_unsigned(shared as u64);
            out.put_bytes(&bytes[shared..]);
        })
    }

    /// With `key` as an owner, if it is none.
    pub fn adding(&self, me: &Keychain, key: PublicKey) -> Result<Self> {
        if self.place(key).is_some() {
            return Ok(self.clone());
        } else if self.all.len() >= limits::OWNERS {
            return Err(Error::limit(format!("a table can have had at most {} owners", limits::OWNERS)));
        }
        self.with_deed(me, ADD, |out, _| out.extend(key.0))
    }

    /// Without the owner that has or had `key`, if there is one.
    pub fn removing(&self, me: &Keychain, key: PublicKey) -> Result<Self> {
        match self.place(key) {
            None => Ok(self.clone()),
            Some(other) if Some(other) == self.place_of(me) => {
                Err(Error::usage("an owner cannot remove itself").with_hint("Have another owner remove it."))
            }
            Some(other) => self.with_deed(me, REMOVE, |out, _| out.put_unsigned(other as u64)),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether there is nothing to say but what the table's id does.
    pub fn is_first(&self) -> bool {
        self.bytes.len() == 1
    }

    pub fn creator(&self) -> &Lineage {
        &self.all[0].lineage
    }

    /// Those of the present owners.
    pub fn lineages(&self) -> impl Iterator<Item = &Lineage> {
        self.all.iter().filter(|owner| !owner.is_removed).map(|owner| &owner.lineage)
    }

    /// Those of the owners that were removed, as they were then.
    pub fn removed(&self) -> impl Iterator<Item = &Lineage> {
        self.all.iter().filter(|owner| owner.is_removed).map(|owner| &owner.lineage)
    }

    /// The keys that sign as an owner.
    pub fn keys(&self) -> Vec<PublicKey> {
        self.lineages().map(Lineage::present).collect()
    }

    /// Whether `key` is or was that of a present owner.
    pub fn has(&self, key: PublicKey) -> bool {
        self.place(key).is_some()
    }

    /// Those that get every root: the owners, and the creator's recovery key.
    pub fn recipients(&self) -> impl Iterator<Item = PublicKey> {
        self.lineages().map(Lineage::present).chain(self.creator().recovery())
    }

    /// Whether `me` is an owner, or is once it has signed [`Self::following`].
    pub fn includes(&self, me: &Keychain) -> bool {
        self.place_of(me).is_some() || self.keys().contains(&me.public_key())
    }

    /// Whether these deeds are those of `earlier`, continue them, or overrule them by a recovery.
    pub fn follows(&self, earlier: &Self) -> bool {
        let [creator, before] = [self.creator(), earlier.creator()];
        self.bytes.starts_with(&earlier.bytes)
            || (creator.recoveries() > before.recoveries() && creator.follows(before))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crypto::identity::Identity;

    fn keychain() -> Keychain {
        Identity::generate().unwrap().into()
    }

    #[test]
    fn a_replaced_or_removed_key_signs_no_deed_and_the_creators_recovery_key_has_the_last_word() {
        let ((creator, recovery), partner, thief) = (keychain().with_recovery_key().unwrap(), keychain(), keychain());
        let first = Owners::first([1; 32], creator.public_key());
        let two = first.following(&creator).unwrap().adding(&creator, partner.public_key()).unwrap();
        let rotated = two.following(&creator.rotated().unwrap()).unwrap();
        assert!(rotated.follows(&two) && !two.follows(&rotated));
        assert!(!rotated.includes(&creator) && rotated.adding(&creator, thief.public_key()).is_err());

        // The deed of the rotation does not fit after one that the old key has slipped in.
        let slipped = two.adding(&creator, thief.public_key()).unwrap();
        assert!(first.read(&[slipped.as_bytes(), &rotated.as_bytes()[two.as_bytes().len()..]].concat()).is_err());
        assert!(Owners::first([2; 32], creator.public_key()).read(two.as_bytes()).is_err());

        let usurped = slipped.removing(&thief, creator.public_key()).unwrap();
        assert!(!usurped.includes(&creator) && !usurped.includes(&creator.rotated().unwrap()));
        let (recovered, _) = recovery.recover(creator.lineage(), &[], false).unwrap();
        assert!(usurped.following(&recovered).unwrap().keys().contains(&recovered.public_key()));
        assert!(two.following(&recovered).unwrap().follows(&usurped));
    }
}
