//! The PRF and the hash: BLAKE3, keyed and unkeyed.
//!
//! The message is always a [`Label`] and a list of inputs, each after its length, so no two
//! derivations share one.

use timecrypt_core::ids::Hash;

/// What a derivation or hash is for. The digit is the version of the construction.
#[derive(Debug, Clone, Copy)]
pub struct Label(&'static str);

/// All labels, so that it is plain that they differ. Those on the hot path are short enough for
/// their message to fit one block.
#[rustfmt::skip]
impl Label {
    // Keys
    pub const OWNER: Self = Self("1 owner secret");
    pub const DIRECTORY: Self = Self("1 directory key");
    pub const ENTRY_KEY: Self = Self("1 entry key");
    pub const ROOT: Self = Self("1 root");
    pub const STREAM: Self = Self("1 stream key");
    pub const LINK_KEY: Self = Self("1 link key");
    pub const TREE: Self = Self("1 tree");
    pub const CHILDREN: Self = Self("1 children");
    pub const INTEGRITY: Self = Self("1 integrity key");
    pub const ENVELOPES: Self = Self("1 envelope key");
    pub const HOLDER: Self = Self("1 holder key");
    pub const TOKEN_KEY: Self = Self("1 token key");
    pub const FILTER: Self = Self("1 filter key");
    pub const STATISTIC: Self = Self("2 statistic key");
    pub const GRANT: Self = Self("1 grant");
    pub const PAIR: Self = Self("1 pair key");
    pub const COHORT_MASK: Self = Self("1 cohort mask");
    pub const CONTRIBUTION: Self = Self("1 contribution");
    pub const WAITING: Self = Self("2 waiting rows");
    pub const SPOOL: Self = Self("1 spool block");
    // Erasure
    pub const NEXT_ERA: Self = Self("2 next era");
    pub const ERA_CHECK: Self = Self("2 era check");
    pub const NAME_PEPPER: Self = Self("2 name pepper");
    pub const TIME_PEPPER: Self = Self("2 time pepper");
    pub const PEPPERED: Self = Self("2 peppered");
    // Public-key columns
    pub const COLUMN_SEED: Self = Self("1 column seed");
    pub const COLUMN_SCALAR: Self = Self("1 column scalar");
    pub const COLUMN_READERS: Self = Self("1 column readers");
    pub const COLUMN_CHECK: Self = Self("1 column check");
    pub const COLUMN_RANDOM: Self = Self("1 column random");
    pub const COLUMN_KEY: Self = Self("1 column key");
    // Records
    pub const SEED: Self = Self("1 seed");
    pub const PAD: Self = Self("1 pad");
    pub const MASK: Self = Self("1 mask");
    pub const WEIGHTS: Self = Self("1 weights");
    pub const LINK: Self = Self("1 link");
    pub const CELL: Self = Self("1 cell");
    pub const RANGE: Self = Self("1 range");
    pub const SUMMARY: Self = Self("2 summary");
    pub const PARCEL: Self = Self("2 parcel");
    // Hashes and signatures
    pub const TAGS: Self = Self("2 tags");
    pub const LINEAGE: Self = Self("2 lineage");
    pub const DEED: Self = Self("2 deed");
    pub const RECEIPT: Self = Self("2 receipt");
    pub const ENVELOPE_ID: Self = Self("1 envelope id");
    pub const TOKEN: Self = Self("1 token");
    pub const TOTALS: Self = Self("1 totals");
    pub const GROUP: Self = Self("1 group");
    pub const TOMBSTONE: Self = Self("1 tombstone");
    pub const COHORT: Self = Self("1 cohort");
    pub const SALT: Self = Self("1 table salt");
    pub const TABLE_ID: Self = Self("1 table id");
    pub const CHECKSUM: Self = Self("1 checksum");
    pub const ENTRY: Self = Self("1 directory entry");
    pub const CHECKPOINT: Self = Self("1 checkpoint");
    pub const BATCH: Self = Self("1 batch");
    pub const SIGNED_BATCH: Self = Self("1 signed batch");
    pub const BATCH_ROOT: Self = Self("1 batch root");
    pub const PIECE: Self = Self("1 piece");
    pub const HEAD: Self = Self("1 head");
    pub const SIGNED_HEAD: Self = Self("1 signed head");
    pub const CHUNKS: Self = Self("1 chunks");
    pub const DIGESTS: Self = Self("1 digests");
    pub const SHEET: Self = Self("2 sheet");
    pub const SLAB: Self = Self("2 slab");
    pub const SIGNED_SLAB: Self = Self("2 signed slab");
    pub const ABSORBED: Self = Self("2 absorbed");
    pub const MATCH: Self = Self("2 match");
    pub const IMAGE: Self = Self("2 image");
    pub const MERKLE_NODE: Self = Self("1 merkle node");
}

/// Feeds one part of a message to `sink`.
#[inline(always)]
fn frame(input: &[u8], sink: &mut impl FnMut(&[u8])) {
    if input.len() < 0xff {
        sink(&[input.len() as u8]);
    } else {
        sink(&[0xff]);
        sink(&(input.len() as u64).to_le_bytes());
    }
    sink(input);
}

/// Calls `use_it` with a message that is known to be short. Inlined, all its lengths are constants.
#[inline(always)]
fn with_short_message<T>(label: Label, inputs: &[&[u8]], use_it: impl FnOnce(&[u8]) -> T) -> T {
    let (mut message, mut length) = ([0; 128], 0);
    let mut sink = |bytes: &[u8]| {
        message[length..length + bytes.len()].copy_from_slice(bytes);
        length += bytes.len();
    };
    frame(label.0.as_bytes(), &mut sink);
    for input in inputs {
        frame(input, &mut sink);
    }
    use_it(&message[..length])
}

fn digest(hasher: &mut blake3::Hasher, label: Label, inputs: &[&[u8]]) -> Hash {
    let mut sink = |bytes: &[u8]| {
        hasher.update(bytes);
    };
    std::iter::once(label.0.as_bytes()).chain(inputs.iter().copied()).for_each(|input| frame(input, &mut sink));
    hasher.finalize().into()
}

/// A hash of `inputs`.
#[inline]
pub fn hash(label: Label, inputs: &[&[u8]]) -> Hash {
    digest(&mut blake3::Hasher::new(), label, inputs)
}

/// A 256-bit secret. It is zeroed when dropped.
#[derive(Clone, Default)]
pub struct Key([u8; 32]);

/// Zeroes a secret at once. `Zeroize` goes byte by byte, which is slow for the key tree.
#[inline]
pub fn wipe<const N: usize>(secret: &mut [u8; N]) {
    *secret = [0; N];
    zeroize::optimization_barrier(secret);
}

impl Drop for Key {
    #[inline]
    fn drop(&mut self) {
        wipe(&mut self.0);
    }
}

impl Key {
    #[inline]
    pub fn new(mut bytes: [u8; 32]) -> Self {
        let key = Self(bytes);
        wipe(&mut bytes);
        key
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    /// The PRF on ids and nodes, which take less than 128 bytes in all.
    #[inline(always)]
    pub fn prf(&self, label: Label, inputs: &[&[u8]]) -> [u8; 32] {
        with_short_message(label, inputs, |message| blake3::keyed_hash(&self.0, message).into())
    }

    /// [`Self::prf`] as a key.
    #[inline(always)]
    pub fn derive(&self, label: Label, inputs: &[&[u8]]) -> Self {
        Self(self.prf(label, inputs))
    }

    /// [`Self::prf`] with output of any length.
    #[inline(always)]
    pub fn fill(&self, label: Label, inputs: &[&[u8]], out: &mut [u8]) {
        with_short_message(label, inputs, |message| {
            blake3::Hasher::new_keyed(&self.0).update(message).finalize_xof().fill(out);
        });
    }

    /// This key's children in a key tree. One block of output holds both.
    #[inline]
    pub fn children(&self) -> [Self; 2] {
        let mut both = [[0; 32]; 2];
        self.fill(Label::CHILDREN, &[], both.as_flattened_mut());
        let children = both.map(Self);
        both.iter_mut().for_each(wipe);
        children
    }

    /// [`Self::prf`] on inputs of any length.
    pub fn keyed_hash(&self, label: Label, inputs: &[&[u8]]) -> Hash {
        digest(&mut blake3::Hasher::new_keyed(&self.0), label, inputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_cannot_be_cut_another_way() {
        let long = [0xff; 300];
        let cuts: [&[&[u8]]; 6] =
            [&[b"ab", b"c"], &[b"a", b"bc"], &[b"abc"], &[b"abc", b""], &[&long], &[&long[..255], &long[255..]]];
        let hashes: std::collections::HashSet<_> = cuts.iter().map(|inputs| hash(Label::HEAD, inputs)).collect();
        assert_eq!(hashes.len(), cuts.len());
    }

    #[test]
    fn the_three_forms_are_one_function() {
        let key = Key::new([7; 32]);
        let expected = *blake3::keyed_hash(&[7; 32], b"\x051 pad\x02ab").as_bytes();
        let mut long = [0; 48];
        key.fill(Label::PAD, &[b"ab"], &mut long);
        assert_eq!(key.prf(Label::PAD, &[b"ab"]), expected);
        assert_eq!(key.keyed_hash(Label::PAD, &[b"ab"]), expected);
        assert_eq!(long[..32], expected);
    }
}
