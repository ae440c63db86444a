//! A store that keeps every byte it ever held, and later gets hold of some homes.
//!
//! It follows the documented derivations and none of the client's rules: it tries each secret in the homes on
//! each grant, each key that comes out as a root and as a holder's key, and each of those with every pepper.

use crate::twin::Twin;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use timecrypt_core::codec::{self, Reader};
use timecrypt_core::fact::{Entry, Fact};
use timecrypt_core::ids::{ColumnId, Hash, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::tree::Proof;
use timecrypt_seal::crypto::aead;
use timecrypt_seal::crypto::erasure::{ErasureKey, Pepper, TABLE};
use timecrypt_seal::crypto::identity::Identity;
use timecrypt_seal::crypto::keychain::Keychain;
use timecrypt_seal::crypto::keys::{Purpose, StreamKeys, mixed};
use timecrypt_seal::crypto::prf::{Key, Label};

/// More than any table of these tests has.
const GENERATIONS: u32 = 12;
const ERAS: u32 = 6;
const RESOLUTION: &str = "1d";

/// The time column's chunk or extremes of one record.
type Cell = (StreamId, Purpose, Vec<u8>, Vec<u8>);

#[derive(Default)]
pub struct Hoard {
    table: Hash,
    entries: BTreeSet<Vec<u8>>,
    tokens: BTreeSet<Vec<u8>>,
    cells: BTreeSet<Cell>,
}

/// What came out.
#[derive(Default)]
pub struct Loot {
    /// The windows of each stream of which any record opened.
    pub windows: BTreeMap<StreamId, BTreeSet<i64>>,
    /// Every file of the homes, and all tags, filters and tokens that opened.
    texts: Vec<Vec<u8>>,
}

impl Loot {
    pub fn has_text(&self, text: &str) -> bool {
        self.texts.iter().any(|bytes| bytes.windows(text.len()).any(|part| part == text.as_bytes()))
    }

    /// Counted from the scene's first hour.
    pub fn hours(&self, stream: StreamId) -> Vec<i64> {
        let first = crate::sharing::hour(0).micros() / 3_600_000_000;
        self.windows.get(&stream).into_iter().flatten().map(|window| window - first).collect()
    }
}

/// A copy of a home, as a thief or a backup would have it.
pub fn copy_of(home: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    assert!(
        std::process::Command::new("cp").arg("-a").arg(home.join(".")).arg(copy.path()).status().unwrap().success()
    );
    copy
}

fn files(folder: &Path) -> Vec<Vec<u8>> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![std::fs::read(path).unwrap()] }).collect()
}

/// Every pair of keys in a file, of an identity or a recovery key.
fn pairs(file: &[u8]) -> Vec<Identity> {
    let text = String::from_utf8_lossy(file);
    let Some(start) = text.find("-----BEGIN") else { return Vec::new() };
    let bare = format!("timecrypt identity, format 1\n{}", &text[start..]);
    Keychain::from_file(&bare, &mut || unreachable!()).unwrap().all().to_vec()
}

struct Search<'a> {
    hoard: &'a Hoard,
    facts: Vec<(Hash, Fact)>,
    erasure_keys: Vec<ErasureKey>,
    /// What grants gave.
    sent: Vec<Key>,
    given: BTreeMap<StreamId, Vec<StreamKeys>>,
    loot: Loot,
}

impl Search<'_> {
    fn peppers(&self, id: StreamId) -> Vec<Pepper> {
        self.erasure_keys.iter().flat_map(|key| (0..ERAS).filter_map(move |era| key.pepper((id, era)))).collect()
    }

    fn open_grants(&mut self, identities: &[Identity]) {
        let (table, mut sent) = (self.hoard.table, BTreeSet::new());
        let salts = self
            .facts
            .iter()
            .filter_map(|(_, fact)| if let Fact::Holder { salt, .. } = fact { Some(*salt) } else { None });
        let salts: BTreeSet<_> = salts.chain([[0; 16]]).collect();
        for (_, fact) in &self.facts {
            let Fact::Keys { recipient, sealed, .. } = fact else { continue };
            let Some(identity) = identities.iter().find(|identity| identity.public_key().0 == *recipient) else {
                continue;
            };
            let contexts = salts
                .iter()
                .flat_map(|salt| (0..GENERATIONS).map(move |g| [&table[..], salt, &g.to_le_bytes()].concat()));
            let plain = contexts.into_iter().find_map(|context| identity.open(&context, sealed).ok()).unwrap();
            sent.extend(plain.as_chunks::<32>().0.iter().copied().filter(|_| plain.len() % 32 == 0));
            sent.extend(
                plain
                    .as_chunks::<36>()
                    .0
                    .iter()
                    .map(|root| <[u8; 32]>::try_from(&root[4..]).unwrap())
                    .filter(|_| plain.len() % 36 == 0),
            );
        }
        for identity in identities {
            sent.insert(
                *identity.owner_secret().unwrap().derive(Label::ROOT, &[&self.hoard.table, &[0; 4], &[0; 16]]).expose(),
            );
        }
        self.sent = sent.into_iter().map(Key::new).collect();
    }

    fn open_tags(&mut self) {
        for (previous, fact) in &self.facts {
            let Fact::Streams { ids, salt, tags } = fact else { continue };
            for key in self.sent.iter().map(|root| root.derive(Label::DIRECTORY, &[]).derive(Label::ENTRY_KEY, &[salt]))
            {
                let Ok(plain) = aead::open(&key, previous, tags) else { continue };
                let mut reader = Reader::new(&plain);
                for (&id, sealed) in ids.iter().zip(std::iter::from_fn(|| reader.bytes().ok())) {
                    let inner = self
                        .peppers(id)
                        .into_iter()
                        .filter_map(|pepper| aead::open(&mixed(&key, &pepper.name), &[], sealed).ok());
                    self.loot.texts.extend(inner);
                }
                self.loot.texts.push(plain);
            }
        }
    }

    fn open_holders(&mut self) {
        let restatements: Vec<_> = self
            .facts
            .iter()
            .filter_map(|(_, fact)| if let Fact::Restate(of) = fact { Some(of.salt) } else { None })
            .collect();
        let of_tokens: Vec<_> = self
            .facts
            .iter()
            .flat_map(|(_, fact)| if let Fact::Erasable(of) = fact { self.peppers(of.tokens.0) } else { Vec::new() })
            .map(|pepper| pepper.name)
            .collect();
        let mut token_keys = BTreeSet::new();
        for (_, fact) in &self.facts {
            let Fact::Holder { salt, filter, .. } = fact else { continue };
            let derived = self.sent.iter().flat_map(|root| {
                restatements
                    .iter()
                    .map(|more| root.derive(Label::HOLDER, &[salt, more]))
                    .chain([root.derive(Label::HOLDER, &[salt])])
            });
            let peppers = self.peppers(StreamId(*salt));
            for key in derived.chain(self.sent.iter().cloned()) {
                let plain = key.derive(Label::FILTER, &[]);
                let of_filter =
                    peppers.iter().map(|pepper| mixed(&plain, &pepper.name)).chain([plain.clone(), key.clone()]);
                self.loot.texts.extend(of_filter.filter_map(|key| aead::open(&key, &[], filter).ok()));
                token_keys.extend(of_tokens.iter().map(|pepper| *mixed(&key, pepper).expose()).chain([*key.expose()]));
            }
        }
        for token in &self.hoard.tokens {
            let open = |key: &[u8; 32]| {
                aead::open(&Key::new(*key).derive(Label::TOKEN_KEY, &[&token[1..17]]), &self.hoard.table, &token[17..])
                    .ok()
            };
            if let Some(plain) = token_keys.iter().find_map(open) {
                self.read_token(&mut Reader::new(&plain)).unwrap();
                self.loot.texts.push(plain);
            }
        }
    }

    fn read_token(&mut self, r: &mut Reader<'_>) -> codec::Result<()> {
        while let kind @ 1.. = r.byte()? {
            if kind == 2 {
                r.unsigned().and_then(|_| r.take(32))?;
                continue;
            }
            let id = StreamId(r.array()?);
            if kind == 1 {
                r.list::<_, Vec<_>>(|r| r.unsigned().and_then(|_| r.text()))?;
            }
            let keys: Vec<_> = r.list(|r| r.unsigned().and_then(|_| StreamKeys::read(r)))?;
            self.given.entry(id).or_default().extend(keys);
        }
        Ok(())
    }

    /// All keys that might be those of `id`: as a stream or a pool, or as the envelopes of any stream.
    fn candidates(&self, id: StreamId) -> Vec<StreamKeys> {
        let listed =
            self.facts.iter().flat_map(|(_, fact)| if let Fact::Streams { ids, .. } = fact { &ids[..] } else { &[] });
        let envelope_id = |of: &&StreamId| {
            timecrypt_seal::crypto::prf::hash(Label::ENVELOPE_ID, &[&of.0, RESOLUTION.as_bytes()]).starts_with(&id.0)
        };
        let source = listed.clone().find(envelope_id).copied();
        let keyed = source.unwrap_or(id);
        let pasts = self.facts.iter().flat_map(|(_, fact)| if let Fact::Kept(pasts) = fact { &pasts[..] } else { &[] });
        let aliases: BTreeSet<_> =
            pasts.filter(|(id, _)| *id == keyed).filter_map(|(_, past)| past.alias).chain([keyed]).collect();
        let mut peppers = vec![Vec::new()];
        for table in self.erasure_keys.iter().filter_map(|key| key.pepper(TABLE)) {
            peppers.extend(
                aliases.iter().flat_map(|&id| self.peppers(id)).map(|own| vec![table.windows.clone(), own.windows]),
            );
        }
        let whole = self.sent.iter().flat_map(|root| {
            peppers
                .iter()
                .map(|peppers| StreamKeys::whole(root.derive(Label::STREAM, &[&keyed.0])).peppered(peppers.clone()))
        });
        let is_pool = listed.clone().all(|listed| *listed != keyed);
        let given = self.given.iter().filter(|(of, _)| **of == keyed || is_pool).flat_map(|(_, keys)| keys.clone());
        // A token's peppers go with keys from a root too.
        let joined = given.clone().flat_map(|given| {
            self.sent.iter().map(move |root| {
                let mut keys = given.clone();
                keys.join(StreamKeys::whole(root.derive(Label::STREAM, &[&keyed.0])));
                keys
            })
        });
        whole
            .chain(given)
            .chain(joined)
            .map(|keys| source.and_then(|_| keys.envelopes(RESOLUTION)).unwrap_or(keys))
            .collect()
    }

    fn open_cells(&mut self) {
        let salt = self.facts.iter().find_map(|(_, fact)| {
            if let Fact::Column { id: ColumnId::TIME, salt, .. } = fact { Some(*salt) } else { None }
        });
        let mut candidates = BTreeMap::new();
        for (id, purpose, context, sealed) in &self.hoard.cells {
            let link = Link::read(&mut Reader::new(Proof::decode(context).unwrap().context)).unwrap();
            let opens = |keys: &StreamKeys| {
                let key = keys.tree((ColumnId::TIME, salt), *purpose).and_then(|mut tree| {
                    Ok(tree.leaf(link.node.window)?.derive(Label::CELL, &[&link.node.to_bytes(), &[0; 2]]))
                });
                key.is_ok_and(|key| aead::open(&key, &link.encode(), sealed).is_ok())
            };
            if candidates.entry(*id).or_insert_with(|| self.candidates(*id)).iter().any(opens) {
                self.loot.windows.entry(*id).or_default().insert(link.node.window.0);
            }
        }
    }
}

impl Hoard {
    pub fn of(twin: &mut Twin) -> Self {
        let mut hoard = Self { table: twin.table.id(), ..Self::default() };
        hoard.watch(twin);
        hoard
    }

    /// Keeps the entries and tokens that the store has now.
    pub fn watch_keys(&mut self, twin: &mut Twin) {
        let mut rows = |sql: &str| twin.plain.query(sql, &[]).unwrap();
        self.entries.extend(rows("SELECT entry FROM tc_t.directory WHERE entry <> ''").iter().map(|row| row.get(0)));
        self.tokens.extend(rows("SELECT token FROM tc_t.tokens").iter().map(|row| row.get(0)));
    }

    /// Likewise, with its records.
    pub fn watch(&mut self, twin: &mut Twin) {
        self.watch_keys(twin);
        let mut rows = |sql: &str| twin.plain.query(sql, &[]).unwrap();
        let cells = [
            (Purpose::Chunks, "link, rows FROM tc_t.chunks"),
            (Purpose::Extremes, "extremes_proof, extremes[1] FROM tc_t.digests"),
        ];
        for (purpose, from) in cells {
            for row in rows(&format!("SELECT uuid_send(stream), {from}")) {
                self.cells.insert((
                    StreamId(row.get::<_, &[u8]>(0).try_into().unwrap()),
                    purpose,
                    row.get(1),
                    row.get(2),
                ));
            }
        }
    }

    /// The ids of all streams, envelopes and pools of which it has records.
    pub fn ids(&self) -> BTreeSet<StreamId> {
        self.cells.iter().map(|(id, ..)| *id).collect()
    }

    pub fn open(&self, homes: &[&Path]) -> Loot {
        let texts: Vec<_> = homes.iter().flat_map(|home| files(home)).collect();
        let identities: Vec<_> = texts.iter().flat_map(|file| pairs(file)).collect();
        let mut erasure_keys: Vec<_> = texts.iter().filter_map(|file| ErasureKey::decode(file).ok()).collect();
        erasure_keys.iter_mut().for_each(|key| key.reach(ERAS));
        let entries = self.entries.iter().map(|entry| Entry::decode(entry).unwrap());
        let facts = entries.flat_map(|entry| entry.facts().map(move |fact| (entry.previous, fact.unwrap()))).collect();
        let loot = Loot { texts, ..Loot::default() };
        let mut search = Search { hoard: self, facts, erasure_keys, sent: Vec::new(), given: BTreeMap::new(), loot };
        search.open_grants(&identities);
        search.open_tags();
        search.open_holders();
        search.open_cells();
        search.loot
    }
}

impl Twin {
    pub fn id_of(&self, host: &str) -> StreamId {
        self.table.refresh().unwrap();
        self.table.streams().iter().find(|stream| *stream.tag("host") == host.into()).unwrap().id()
    }

    #[track_caller]
    pub fn audit_by(&self, client: &timecrypt::Client) -> timecrypt::audit::Report {
        let report = client.auditor("t").unwrap().audit(None).unwrap();
        assert_eq!(report.faults, []);
        report
    }
}
