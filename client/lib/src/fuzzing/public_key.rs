//! The decoders of public-key columns.

use super::{OWNER, same, signed, text};
use crate::public_key::record::Record;
use crate::public_key::secret::Seed;
use timecrypt_core::public_key::{Check, Ciphertext, Constant, Scheme, ShareToken, UpdateToken, Width};
use timecrypt_seal::crypto::prf::Label;

pub fn seed(scheme: Scheme, salt: u8) -> Seed {
    Seed::derive(&OWNER, scheme, [salt; 16]).unwrap()
}

/// −1.50 under the key with the salt of ones. The nth r is read from 64 bytes of n.
pub fn value(scheme: Scheme) -> Ciphertext {
    let mut drawn = 0;
    let mut random = || {
        drawn += 1;
        [drawn; 64]
    };
    Ciphertext::encrypt(&seed(scheme, 1).key(), -150, 2, Width::Bits32, &mut random).unwrap()
}

/// Whatever the store computes from a value that it let in, it would let in again.
fn is_sound(result: &Ciphertext) {
    assert!(Ciphertext::decode(&result.encode(), Check::All).is_ok(), "a result is malformed");
}

pub fn ciphertext(bytes: &[u8]) -> Option<()> {
    let _ = Ciphertext::decode(bytes, Check::Stored).map(|unchecked| unchecked.encode());
    let mut value = Ciphertext::decode(bytes, Check::All).ok()?;
    same(&value.encode(), bytes)?;
    let constant = Constant { units: -70_001, places: 1 };
    if value
        .add(&mut value.clone())
        .and_then(|()| value.multiply(constant))
        .and_then(|()| value.add_constant(constant))
        .is_ok()
    {
        is_sound(&value);
    }
    value.is_zero(&mut || [7; 64]).iter().for_each(is_sound);
    Some(())
}

pub fn ciphertext_text(bytes: &[u8]) -> Option<()> {
    ciphertext(&text(bytes)?.parse::<crate::public_key::Ciphertext>().ok()?.to_bytes())
}

pub fn share_token(bytes: &[u8]) -> Option<()> {
    ShareToken::decode(bytes).ok()?.share(&value(Scheme::Shareable)).iter().for_each(is_sound);
    Some(())
}

pub fn update_token(bytes: &[u8]) -> Option<()> {
    let token = UpdateToken::decode(bytes).ok()?;
    token.rekey(&value(token.from().scheme()), &mut || [7; 64]).iter().for_each(is_sound);
    Some(())
}

pub fn record(bytes: &[u8]) -> Option<()> {
    let record = Record::verified(&signed(Label::COLUMN_KEY, bytes), OWNER.public_key())?;
    record.seed(&OWNER).unwrap();
    same(&record.encode(), bytes)
}
