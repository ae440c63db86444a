//! AES-256-GCM under keys that seal one message each, so the nonce can be fixed.

use super::prf::Key;
use crate::error::{Error, Result};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use timecrypt_core::codec::{self, Format, Reader, require};

const TAG_BYTES: usize = 16;
const NONCE: [u8; 12] = [0; 12];

/// The size that a plaintext of `length` bytes is padded to: by the Padmé rule (Nikitin et al.,
/// PETS 2019), in steps of at least 16. Past 128 bytes that adds at most 12%.
pub fn padded_length(length: usize) -> usize {
    let exponent = length.max(2).ilog2();
    length.max(1).next_multiple_of(1 << (exponent - exponent.ilog2() - 1).max(4))
}

fn expand(key: &Key) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.expose()).unwrap_or_else(|_| unreachable!("a key has 256 bits")))
}

/// The version, the ciphertext and the tag. `key` must never seal anything else.
pub fn seal(key: &Key, associated: &[u8], plain: &[u8]) -> Result<Vec<u8>> {
    let mut sealed = Vec::with_capacity(1 + plain.len() + TAG_BYTES);
    sealed.push(Format::SEALED.version());
    sealed.extend_from_slice(plain);
    let tag = expand(key).seal_in_place_separate_tag(
        Nonce::assume_unique_for_key(NONCE),
        Aad::from(associated),
        &mut sealed[1..],
    );
    sealed.extend_from_slice(tag.map_err(|_| Error::limit("a value is too large to seal"))?.as_ref());
    Ok(sealed)
}

/// Like [`seal`], after padding `plain` with zeros.
pub fn seal_padded(key: &Key, associated: &[u8], plain: &mut Vec<u8>) -> Result<Vec<u8>> {
    plain.resize(padded_length(plain.len()), 0);
    seal(key, associated, plain)
}

/// The plaintext, padding included.
pub fn open(key: &Key, associated: &[u8], sealed: &[u8]) -> Result<Vec<u8>> {
    let forged = || Error::unverified("A sealed value is not the one that was written.");
    let (ciphertext, tag) = Format::SEALED.reader(sealed)?.rest().split_last_chunk::<TAG_BYTES>().ok_or_else(forged)?;
    let (nonce, mut plain) = (Nonce::assume_unique_for_key(NONCE), ciphertext.to_vec());
    let opened = expand(key).open_in_place_separate_tag(nonce, Aad::from(associated), (*tag).into(), &mut plain, 0..);
    opened.map(drop).map_err(|_| forged()).map(|()| plain)
}

/// Fails unless only padding is left of a plaintext.
pub fn finish_padded(reader: &Reader<'_>) -> codec::Result<()> {
    require(reader.rest().iter().all(|&byte| byte == 0), "padding")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_data_and_bytes_open() {
        let key = Key::new([1; 32]);
        let sealed = seal(&key, b"link", b"points").unwrap();
        assert!(open(&Key::new([2; 32]), b"link", &sealed).is_err());
        assert!(open(&key, b"other", &sealed).is_err());
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert!(open(&key, b"link", &changed).is_err());
            assert!(open(&key, b"link", &sealed[..at]).is_err());
        }
        assert_eq!(open(&key, b"link", &sealed).unwrap(), b"points");
        assert_eq!(seal(&key, b"link", b"points").unwrap(), sealed);
    }

    #[test]
    fn padding_is_coarse_and_cheap() {
        let sizes: std::collections::BTreeSet<_> = (0..=65_536).map(padded_length).collect();
        assert!(sizes.len() < 160);
        assert!((129..100_000).all(|n| (n..=n + n / 8).contains(&padded_length(n))));
    }
}
