//! Forgeries in the store's rows, and an owner who signs what the library never would.

use crate::forger::Forger;
use crate::twin::Twin;
use openssl::pkey::{PKey, Private};
use openssl::sign::Signer;
use timecrypt::Timestamp;
use timecrypt_core::codec::{Format, Reader, Writer};
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::{ChainId, ColumnId, Hash, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::tree::{Branch, Proof};
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::directory::log::record_leaf;
use timecrypt_seal::record::proof::{context_of, part_hashes, prove};

/// The id of the column `bytes`.
const BYTES: ColumnId = ColumnId(3);
pub const COMPACTION: u8 = 1;
pub const RETENTION: u8 = 2;

pub fn framed(label: &str, inputs: &[&[u8]]) -> Vec<u8> {
    let frame = |input: &&[u8]| match u8::try_from(input.len()) {
        Ok(length @ ..=0xfe) => [&[length], *input].concat(),
        _ => [&[0xff], &(input.len() as u64).to_le_bytes()[..], input].concat(),
    };
    [&[label.as_bytes()], inputs].concat().iter().flat_map(frame).collect()
}

fn hash(label: &str, inputs: &[&[u8]]) -> Hash {
    blake3::hash(&framed(label, inputs)).into()
}

fn link_of(proof: &[u8]) -> Link {
    Link::read(&mut Reader::new(Proof::decode(proof).unwrap().context)).unwrap()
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

    /// Adds 6 to the last value of `bytes` in a record. Every reader of its points has the key for that.
    pub fn forge_chunk(&mut self, place: &str) {
        let [proof, cell] =
            ["link", "bytes"].map(|name| self.bytes(&format!("SELECT {name} FROM $.chunks WHERE {place}")));
        let (forger, link) = (Forger::new(self), link_of(&proof));
        let forged = Forger::chunk(&mut forger.cipher(self.only_stream(), 0), forger.attribute(BYTES), &link, &cell);
        self.store_does(&format!("UPDATE $.chunks SET bytes = '\\x{}' WHERE {place}", hex::encode(forged.unwrap())));
    }

    /// Raises the maximum of `bytes` in a node's summary, as every reader of extremes can.
    pub fn forge_summary(&mut self, place: &str) {
        let of = |name| format!("SELECT {name} FROM $.nodes WHERE {place}");
        let [proof, cell, children] = ["extremes_proof", "extremes[4]", "children"].map(|name| self.bytes(&of(name)));
        let mut reader = Format::CHILDREN.reader(&children).unwrap();
        let children: Vec<_> = std::iter::from_fn(|| Branch::read(&mut reader, ChainId(0)).ok()).collect();
        let (node, forger) = (Branch { last: children.last().unwrap().last, ..children[0] }, Forger::new(self));
        let (cipher, salt) = (&mut forger.cipher(self.only_stream(), 0), Proof::decode(&proof).unwrap().context);
        let forged = hex::encode(Forger::extremes(cipher, forger.attribute(BYTES), (&node, salt), &cell).unwrap());
        self.store_does(&format!("UPDATE $.nodes SET extremes[4] = '\\x{forged}' WHERE {place}"));
    }

    /// Adds a row of 600 to one digest of `bytes`, and mends its tag. Every reader of sums has the key for that.
    pub fn forge_sum(&mut self, relation: &str, place: &str) {
        let digest = self.bytes(&format!("SELECT bytes FROM {relation} WHERE {place}"));
        let digest = hex::encode(Forger::new(self).digest(&digest).unwrap());
        self.store_does(&format!("UPDATE {relation} SET bytes = timecrypt.digest('\\x{digest}'::bytea) WHERE {place}"));
    }

    fn only_stream(&self) -> StreamId {
        self.table.streams()[0].id()
    }

    /// Gives one record the proofs of its cells as they are stored now. Gives its leaves and its branch.
    pub fn mend(&mut self, place: &str) -> (Vec<Hash>, Branch) {
        let link = link_of(&self.bytes(&format!("SELECT link FROM $.chunks WHERE {place}")));
        let plain = ["rows", "NULL", "load", "bytes"];
        let extremes = ["extremes[1]", "NULL", "extremes[3]", "extremes[4]"];
        let cells = [("chunks", plain), ("digests", plain), ("digests", extremes)].map(|(relation, names)| {
            names.map(|name| self.bytes(&format!("SELECT {name} FROM $.{relation} WHERE {place}")))
        });
        let context = context_of(&link, None);
        let proofs = [prove(&context, &cells[0]), prove(&[], &cells[1]), prove(&context, &cells[2])];
        let [of_chunks, of_digests, of_extremes] = proofs.each_ref().map(hex::encode);
        self.store_does(&format!(
            "UPDATE $.chunks SET link = '\\x{of_chunks}' WHERE {place};
             UPDATE $.digests SET digests_proof = '\\x{of_digests}', extremes_proof = '\\x{of_extremes}' WHERE {place}"
        ));
        let leaf = |label, lists: &[[Vec<u8>; 4]]| {
            let numbered = lists.iter().flat_map(|cells| (0..).map(ColumnId).zip(cells.iter().map(Vec::as_slice)));
            record_leaf(label, self.only_stream(), &link, numbered)
        };
        let leaves = vec![leaf(Label::CHUNKS, &cells[..1]), leaf(Label::DIGESTS, &cells[1..])];
        (leaves, Branch::record(link.node, part_hashes(0, proofs.each_ref().map(Vec::as_slice))))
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
        let mut heads = format!("ARRAY[{}]", literal(&[&signed]));
        if timecrypt_testkit::is_stock() {
            let start = signed.windows(head.len()).position(|bytes| bytes == head).unwrap() + 1;
            let (outline, place) =
                (timecrypt_core::outline::of_head(&draft.head), [draft.head.version() as usize, start, head.len()]);
            heads = format!(
                "'{{{}}}', {heads}, ARRAY[ARRAY{outline:?}::int8[]::text], ARRAY{place:?}, '{{}}'",
                draft.head.stream
            );
        }
        let [id, nonce, batch] = [&self.table.id()[..], &nonce, &batch].map(|bytes| literal(&[bytes]));
        let [rows, leaves] = [&draft.leaves, &leaves].map(|leaves| literal(&[&[1], leaves.as_flattened()]));
        self.store_does(&format!(
            "INSERT INTO $.pieces SELECT {nonce}, 0, {rows} WHERE {};
             SELECT timecrypt.append_batch({id}, {nonce}, {batch}, {leaves}, {heads})",
            piece.is_some()
        ));
        // The extension finds the dropped records by itself.
        for (relation, first, last) in
            [("chunks", "seq", "seq"), ("digests", "seq", "seq"), ("nodes", "first_seq", "last_seq")]
        {
            if timecrypt_testkit::is_stock() {
                self.store_does(&format!(
                    "DELETE FROM $.{relation} r WHERE NOT EXISTS (SELECT FROM $.heads h, timecrypt.spans(spans) s
                     WHERE (h.stream, s.chain) = (r.stream, r.chain) AND s.first_seq <= r.{last} AND r.{first} <= s.last_seq)"
                ));
            }
        }
    }

    /// Appends the first definition again, with some bytes in place of as many others.
    pub fn owner_redefines(&mut self, from: &str, to: &str) {
        let (first, entries) = (self.bytes("SELECT entry FROM $.directory WHERE position = 0"), self.entries());
        let definition = |fact| if let Ok(Fact::Definition(bytes)) = fact { Some(bytes) } else { None };
        let mut bytes = Entry::decode(&first).unwrap().facts().find_map(definition).unwrap();
        let at = bytes.windows(from.len()).position(|text| text == from.as_bytes()).unwrap();
        bytes[at..at + to.len()].copy_from_slice(to.as_bytes());
        let entry = Entry::unsigned(self.directory_hash(entries), 0, 0, &[Fact::Definition(bytes)]);
        let entry = hex::encode([&entry[..], &self.signature("1 directory entry", &entry)].concat());
        self.store_does(&format!("INSERT INTO $.directory VALUES ({entries}, '\\x{entry}')"));
    }

    /// Runs `each` on each case, and puts every relation back as it was in between.
    pub fn for_each_undoing<T>(&mut self, cases: impl IntoIterator<Item = T>, mut each: impl FnMut(&mut Self, T)) {
        let names = "directory tokens heads batches pieces queued history tree chunks digests nodes".split(' ');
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
