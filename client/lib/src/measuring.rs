//! Seals and opens digests without a store, for the benchmark. Not part of the API.

use std::sync::Arc;
use timecrypt_core::digest::{self, GroupKey};
use timecrypt_core::head::Head;
use timecrypt_core::ids::{ChainId, Nonce, Scheme, StreamId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_seal::crypto::keys::StreamKeys;
use timecrypt_seal::crypto::prf::Key;
use timecrypt_seal::data::moments::{Moments, Precision};
use timecrypt_seal::data::points::Series;
use timecrypt_seal::data::value::{Kind, Value};
use timecrypt_seal::error::Result;
use timecrypt_seal::record::cipher::StreamCipher;
use timecrypt_seal::schema::{Attribute, Column, Definition, TableSpec};

const STREAM: StreamId = StreamId([0; 16]);

/// The records of one `float8` field in one chain, under a key of their own.
pub struct Chain {
    keys: Arc<StreamKeys>,
    field: Attribute,
    records: Vec<(Link, Moments)>,
}

impl Chain {
    /// A record for each list of values, in consecutive windows.
    pub fn new<'a>(records: impl Iterator<Item = &'a [f64]>) -> Result<Self> {
        let spec = TableSpec::new("t", [Column::time("time"), Column::field("x", Kind::Float8)]);
        let keys = Arc::new(StreamKeys::whole(Key::new(timecrypt_seal::crypto::random()?)));
        let node =
            |seq| Node { chain: ChainId(1), seq, window: Window(173_568_960 + seq as i64), nonce: Nonce([0; 12]) };
        let record = |(values, seq): (&[f64], u64)| {
            let mut series = Series::new(Kind::Float8);
            values.iter().for_each(|&value| series.push(&value.into()));
            (keys.link(node(seq - 1), node(seq), seq == 1), Moments::of(&series, 0..values.len(), Precision::Fixed))
        };
        let records = records.zip(1..).map(record).collect();
        Ok(Self { keys, field: Definition::new(&spec)?.attribute("x")?.clone(), records })
    }

    /// Each record's digest, with both parts and their tags, as a batch seals it.
    pub fn seal(&self) -> Result<Vec<Vec<u8>>> {
        let key = GroupKey { stream: STREAM, column: self.field.id, scheme: Scheme { generation: 0, schema: 1 } };
        let mut cipher = StreamCipher::new(self.keys.clone());
        self.records.iter().map(|(link, moments)| cipher.seal_digest(&key, &self.field, link, moments)).collect()
    }

    /// Verifies and decrypts both parts of each digest, as a query does. The averages are worked out
    /// as they are taken.
    pub fn open(&self, digests: &[&[u8]]) -> Result<impl Iterator<Item = Value<'static>> + use<>> {
        let (mut cipher, head) = (StreamCipher::new(self.keys.clone()), Head::empty(STREAM));
        let mut opened = Vec::with_capacity(digests.len());
        for sealed in digests {
            opened.push(cipher.open_digest(&self.field, &digest::groups(sealed)?[0], &head, true)?);
        }
        Ok(opened.into_iter().map(|moments| moments.average(Kind::Float8)))
    }
}
