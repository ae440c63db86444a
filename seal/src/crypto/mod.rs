//! Keys, and the constructions that use them.

pub mod aead;
pub mod erasure;
pub mod homac;
pub mod identity;
pub mod keychain;
pub mod keys;
pub mod lineage;
pub mod merkle;
pub mod prf;

use crate::error::Result;

/// Bytes from OpenSSL's generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    openssl::rand::rand_priv_bytes(&mut bytes)?;
    Ok(bytes)
}
