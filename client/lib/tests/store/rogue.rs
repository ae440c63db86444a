//! An owner who signs what the library never would. Keys and formats follow the documentation.

use crate::twin::Twin;
use openssl::pkey::{PKey, Private};
use openssl::sign::Signer;
use openssl::symm::{Cipher, decrypt_aead, encrypt_aead};
use timecrypt::Timestamp;
use timecrypt_core::codec::{Format, Writer};
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::field::Element;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::Hash;
use timecrypt_core::link::Link;
use timecrypt_core::record::Summary;

/// The id of the column `bytes`.
const BYTES: [u8; 2] = [3, 0];
pub const COMPACTION: u8 = 1;
pub const RETENTION: u8 = 2;

fn framed(label: &str, inputs: &[&[u8]]) -> Vec<u8> {
    let frame = |input: &&[u8]| match u8::try_from(input.len()) {
        Ok(length @ ..=0xfe) => [&[length], *input].concat(),
        _ => [&[0xff], &(input.len() as u64).to_le_bytes()[..], input].concat(),
    };
    [&[label.as_bytes()], inputs].concat().iter().flat_map(frame).collect()
}

fn hash(label: &str, inputs: &[&[u8]]) -> Hash {
    blake3::hash(&framed(label, inputs)).into()
}

fn prf(key: Hash, label: &str, inputs: &[&[u8]]) -> Hash {
    blake3::keyed_hash(&key, &framed(label, inputs)).into()
}

/// The child on the side that the lowest bit of `side` names.
pub fn child(node: Hash, side: i64) -> Hash {
    let mut both = [[0; 32]; 2];
    blake3::Hasher::new_keyed(&node).update(&framed("1 children", &[])).finalize_xof().fill(both.as_flattened_mut());
    both[side as usize & 1]
}

/// Of one leaf or two.
fn root(leaves: &[Hash]) -> Hash {
    leaves.iter().copied().reduce(|left, right| hash("1 merkle node", &[&left, &right])).unwrap()
}

/// A batch with one head.
pub struct Draft {
    pub head: Head,
    pub leaves: Vec<Hash>,
    pub intent: u8,
    pub time: Timestamp,
    pub entries: i64,
}

impl Twin {
    fn bytes(&mut self, sql: &str) -> Vec<u8> {
        hex::decode(self.store_says(&format!("SELECT encode(({sql})::bytea, 'hex')"))).unwrap()
    }

    fn secrets(&self) -> Vec<PKey<Private>> {
        let file = std::fs::read_to_string(self.store.owner.home().join("identity")).unwrap();
        let secret = |(at, _)| PKey::private_key_from_pem(&file.as_bytes()[at..]).unwrap();
        file.match_indices("-----BEGIN").map(secret).collect()
    }

    pub fn signature(&self, label: &str, message: &[u8]) -> Vec<u8> {
        Signer::new_without_digest(&self.secrets()[0]).unwrap().sign_oneshot_to_vec(&hash(label, &[message])).unwrap()
    }

    /// Of the only stream.
    fn stream_key(&self) -> Hash {
        let secrets: Vec<_> = self.secrets().iter().map(|key| key.raw_private_key().unwrap()).collect();
        let owner = hash("1 owner secret", &[&secrets[0], &secrets[1]]);
        let root = prf(owner, "1 root", &[&self.table.id(), &[0; 4], &[0; 16]]);
        prf(root, "1 stream key", &[&self.table.streams()[0].id().0])
    }

    /// Sets `bytes` to 7 in a record of one row. Every reader of its points has the key for that.
    pub fn forge_chunk(&mut self, place: &str) {
        let link = self.bytes(&format!("SELECT link FROM $.chunks WHERE {place}"));
        let (node, tree) = (Link::decode(&link).unwrap().node, prf(self.stream_key(), "1 tree", &[&BYTES, &[0]]));
        let index = node.window.0 + (1 << 39);
        let leaf = (0..40).rev().fold(tree, |key, bit| child(key, index >> bit));
        let (key, mut tag) = (prf(leaf, "1 cell", &[&node.to_bytes(), &BYTES]), [0; 16]);
        let plain = [1, 0, 0, 14, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let forged = encrypt_aead(Cipher::aes_256_gcm(), &key, Some(&[0; 12]), &link, &plain, &mut tag).unwrap();
        let forged = hex::encode([&[1], &forged[..], &tag].concat());
        self.store_does(&format!("UPDATE $.chunks SET bytes = '\\x{forged}' WHERE {place}"));
    }

    /// Changes the last value of `bytes` in a summary from 1 to 7, as every reader of extremes can.
    pub fn forge_last(&mut self, place: &str) {
        let stored = self.bytes(&format!("SELECT summary FROM $.summaries WHERE {place}"));
        let (summary, mut run) = (Format::SUMMARY.whole(&stored, Summary::read).unwrap(), Vec::new());
        summary.run.write(&mut run);
        let tree = prf(self.stream_key(), "1 tree", &[&BYTES, &[1]]);
        let [mut next, end] = [summary.bucket().start, summary.bucket().end].map(|window| window.0 + (1 << 39));
        let mut key = [0; 32];
        while next < end {
            let height = next.trailing_zeros().min((end - next).ilog2());
            let node = (height..40).rev().fold(tree, |key, bit| child(key, next >> bit));
            (key, next) = (prf(node, "1 range", &[&key]), next + (1 << height));
        }
        let (key, cipher, nonce) = (prf(key, "1 summary", &[&summary.salt]), Cipher::aes_256_gcm(), Some(&[0; 12][..]));
        let (sealed, &(mut tag)) = summary.cells[3][1..].split_last_chunk::<16>().unwrap();
        let mut plain = decrypt_aead(cipher, &key, nonce, &run, sealed, &tag).unwrap();
        *plain.iter_mut().rfind(|byte| **byte != 0).unwrap() *= 7;
        let forged = hex::encode(encrypt_aead(cipher, &key, nonce, &run, &plain, &mut tag).unwrap());
        // That cell is the last.
        let (kept, tag) = (hex::encode(&stored[..stored.len() - plain.len() - 16]), hex::encode(tag));
        self.store_does(&format!("UPDATE $.summaries SET summary = '\\x{kept}{forged}{tag}' WHERE {place}"));
    }

    /// Adds to the sum of `bytes` in one digest, and mends its tag. Every reader of sums has the key for that.
    pub fn forge_sum(&mut self, relation: &str, place: &str, more: i128) {
        let mut digest = self.bytes(&format!("SELECT bytes FROM {relation} WHERE {place}"));
        let (integrity, mut weights) = (prf(self.stream_key(), "1 integrity key", &[&BYTES, &[2]]), [0; 32]);
        blake3::Hasher::new_keyed(&integrity).update(&framed("1 weights", &[])).finalize_xof().fill(&mut weights);
        let (more, weight) = (Element::from_signed(more), Element::from_bytes(*weights.last_chunk().unwrap()));
        // After the group's key and shape come the counters, the sum and their tag.
        for (element, change) in digest[40..].as_chunks_mut().0.iter_mut().zip([more, more * weight]) {
            *element = (Element::from_bytes(*element) + change).to_bytes();
        }
        let digest = hex::encode(digest);
        self.store_does(&format!("UPDATE {relation} SET bytes = timecrypt.digest('\\x{digest}'::bytea) WHERE {place}"));
    }

    /// The leaves of one record's chunks and digests, as they are stored now.
    pub fn leaves(&mut self, place: &str) -> Vec<Hash> {
        let (link, stream) = (self.bytes(&format!("SELECT link FROM $.chunks WHERE {place}")), self.table.streams());
        let mut leaf = |relation: &str, columns: &[&str]| {
            let cell = |column| self.bytes(&format!("SELECT {column} FROM $.{relation} WHERE {place}"));
            let mut inputs: Vec<_> = columns.iter().map(cell).collect();
            let ids = [0_u16, 2, 3].into_iter().cycle().take(columns.len()).flat_map(u16::to_le_bytes);
            inputs.extend([link.iter().copied().chain(ids).collect(), stream[0].id().0.to_vec()]);
            hash(&format!("1 {relation}"), &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>())
        };
        let columns = ["rows", "load", "bytes", "extremes[1]", "extremes[3]", "extremes[4]"];
        vec![leaf("chunks", &columns[..3]), leaf("digests", &columns)]
    }

    fn directory_hash(&mut self, entries: i64) -> Hash {
        let entry = self.bytes(&format!("SELECT entry FROM $.directory WHERE position = {entries} - 1"));
        entry.split_last_chunk::<64>().map_or(self.table.id(), |(signed, _)| hash("1 directory entry", &[signed]))
    }

    fn entries(&mut self) -> i64 {
        self.store_says("SELECT count(*) FROM $.directory").parse().unwrap()
    }

    /// Appends the next head of the stream of host "a", as `change` leaves it.
    pub fn owner_signs(&mut self, change: impl FnOnce(&mut Draft)) {
        let stored = self.bytes(&format!("SELECT head FROM $.heads WHERE stream = {}", self.stream("a")));
        let SignedHead { head, batch, .. } = SignedHead::decode(&stored).unwrap();
        let (mut head, previous) = (Head::decode(head).unwrap(), hash("1 signed batch", &[batch]));
        (head.previous, head.counters[0].1) = (previous, head.counters[0].1 + 1);
        let mut draft = Draft { head, leaves: Vec::new(), intent: 0, time: Timestamp::now(), entries: self.entries() };
        change(&mut draft);

        let (head, nonce) = (draft.head.encode(), rand::random::<[u8; 12]>());
        let piece = (!draft.leaves.is_empty())
            .then(|| hash("1 piece", &[&(draft.leaves.len() as u64).to_le_bytes(), &root(&draft.leaves)]));
        let (pieces, heads) = (piece.unwrap_or_default(), hash("1 head", &[&head]));
        let leaves: Vec<_> = piece.into_iter().chain([heads]).collect();
        let mut batch = vec![1];
        batch.put_unsigned(draft.entries as u64);
        batch.extend([&self.directory_hash(draft.entries)[..], &[0], &nonce].concat());
        batch.put_signed(draft.time.micros());
        batch.extend([&hash("1 batch root", &[&pieces, &heads])[..], &[draft.intent]].concat());
        batch.extend(self.signature("1 batch", &batch));
        let proof = [&[0], &pieces[..]].concat();

        let literal = |parts: &[&[u8]]| format!("'\\x{}'::bytea", hex::encode(parts.concat()));
        let signed = SignedHead { head: &head, proof: &proof, batch: &batch }.encode();
        let [id, nonce, batch, signed] = [&self.table.id()[..], &nonce, &batch, &signed].map(|bytes| literal(&[bytes]));
        let [rows, leaves] = [&draft.leaves, &leaves].map(|leaves| literal(&[&[1], leaves.as_flattened()]));
        self.store_does(&format!(
            "INSERT INTO $.pieces SELECT {nonce}, 0, {rows} WHERE {};
             SELECT timecrypt.append_batch({id}, {nonce}, {batch}, {leaves}, ARRAY[{signed}])",
            piece.is_some()
        ));
    }

    /// Appends the first definition again, with one name in place of another as long.
    pub fn owner_renames(&mut self, from: &str, to: &str) {
        let (first, entries) = (self.bytes("SELECT entry FROM $.directory WHERE position = 0"), self.entries());
        let Some(Ok(Fact::Definition(mut bytes))) = Entry::decode(&first).unwrap().facts().next() else { panic!() };
        let at = bytes.windows(from.len()).position(|text| text == from.as_bytes()).unwrap();
        bytes[at..at + to.len()].copy_from_slice(to.as_bytes());
        let entry = Entry::unsigned(self.directory_hash(entries), 0, 0, &[Fact::Definition(bytes)]);
        let entry = hex::encode([&entry[..], &self.signature("1 directory entry", &entry)].concat());
        self.store_does(&format!("INSERT INTO $.directory VALUES ({entries}, '\\x{entry}')"));
    }

    /// Runs `each` on each case, and puts every relation back as it was in between.
    pub fn for_each_undoing<T>(&mut self, cases: impl IntoIterator<Item = T>, mut each: impl FnMut(&mut Self, T)) {
        let names = "directory tokens heads batches pieces queued history tree chunks digests summaries".split(' ');
        let relations: Vec<_> = names.map(|name| format!("$.{name}")).chain(self.rollup_tables()).collect();
        let for_all = |sql: &str| -> String {
            relations
                .iter()
                .enumerate()
                .map(|(n, name)| sql.replace('@', name).replace('#', &format!("kept_{n}")))
                .collect()
        };
        self.store_does(&for_all("DROP TABLE IF EXISTS #; CREATE TEMP TABLE # AS TABLE @;"));
        for case in cases {
            each(self, case);
            self.store_does(&for_all("DELETE FROM @; INSERT INTO @ OVERRIDING SYSTEM VALUE TABLE #;"));
        }
    }
}
