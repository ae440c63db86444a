//! What a directory says in the clear: which streams there are, who holds their keys, and who may
//! write them. It takes no key to follow this.
//!
//! Times here are positions in the directory. Something holds "as of" a length if its position is
//! below that.

use crate::crypto::identity::PublicKey;
use crate::crypto::prf::{Label, hash};
use crate::data::buckets::Cut;
use crate::data::time::{Timestamp, WindowLength};
use crate::error::{Error, Result, verify};
use crate::schema::stream::Stream;
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use timecrypt_core::fact::{Fact, Grantee, Terms, ViewTerms, WriterTerms};
use timecrypt_core::ids::{ColumnId, Hash, StreamId};

/// The owner's number among a table's writers.
pub const OWNER: u32 = 0;

pub struct Resolution {
    pub cut: Cut,
    /// How far a stream's data must have passed a bucket before it closes, in seconds.
    pub grace: u32,
    /// If set, its envelopes are those of *pools*: of all streams that agree in these tags.
    pub by: Option<Vec<ColumnId>>,
}

/// A stream of rows.
#[derive(Clone)]
pub struct Listed {
    creator: u32,
    /// Its generations, each with the position at which it began. The first began with the stream.
    pub generations: SmallVec<[(u32, u64); 1]>,
    /// The ids of its streams of envelopes, with those that it shares with others.
    pub envelopes: Vec<StreamId>,
    /// The writers that were authorised for it in particular.
    writers: Vec<u32>,
}

/// A stream of envelopes.
#[derive(Clone)]
pub struct Derived {
    /// The streams whose totals it holds. Only a pool has several, and only a pool's grow.
    pub members: SmallVec<[StreamId; 1]>,
    /// A pool has generations and writers of its own. Those writers are for all its streams, future ones included.
    pool: Option<Box<Listed>>,
    pub resolution: u32,
    /// Where it began, and where it gained a writer. It gets a new head there, so that a new sealer
    /// cannot be shown one from before its predecessor's last envelopes.
    renewals: SmallVec<[u64; 1]>,
}

impl Derived {
    pub fn is_pool(&self) -> bool {
        self.pool.is_some()
    }
}

/// What a holder's tokens give of one stream.
#[derive(Clone, Copy)]
pub struct Held {
    at: u64,
    /// The latest generation, and the number of column ids.
    pub generation: u32,
    pub width: u16,
}

/// A token that the directory names.
#[derive(Clone, Copy)]
pub struct Issued {
    pub hash: Hash,
    /// The index of the holder's key that it is sealed under.
    pub key: usize,
    /// The table's generation at the time. It can hold no keys of a later one.
    pub generation: u32,
    /// Set if a writer signed it: its entry's position. It is only for streams that were listed there.
    pub writers_entry: Option<u64>,
}

/// A view or a writer's certificate.
#[derive(Clone)]
pub struct Holder {
    pub number: u32,
    pub salt: [u8; 16],
    pub terms: Terms,
    /// Sealed under its first key.
    pub filter: Vec<u8>,
    since: u64,
    ended: Option<u64>,
    expiries: Vec<(u64, Timestamp)>,
    /// The generation of each key that it has had.
    pub keyed: Vec<u32>,
    pub held: HashMap<StreamId, Held>,
    /// For a writer: the pools whose keys it has, with the latest generation.
    pub pools: HashMap<StreamId, u32>,
    pub tokens: Vec<Issued>,
    pub grantees: BTreeSet<Grantee>,
    /// Everyone who was ever given its keys, and the table's generation when that last happened.
    pub delivered: BTreeMap<PublicKey, u32>,
}

impl Holder {
    pub fn is_live(&self) -> bool {
        self.ended.is_none()
    }

    pub fn view(&self) -> Option<&ViewTerms> {
        if let Terms::View(view) = &self.terms { Some(view) } else { None }
    }

    pub fn writer(&self) -> Option<&WriterTerms> {
        if let Terms::Writer(writer) = &self.terms { Some(writer) } else { None }
    }

    pub fn is_table_wide(&self) -> bool {
        self.writer().is_some_and(|writer| writer.is_table_wide)
    }

    /// The generation of its present key.
    pub fn generation(&self) -> u32 {
        self.keyed[self.keyed.len() - 1]
    }

    /// When a certificate expires, as of a directory of `length` entries.
    pub fn expiry(&self, length: u64) -> Timestamp {
        self.expiries.iter().rfind(|(at, _)| *at < length).map_or(Timestamp::STORABLE.start, |&(_, time)| time)
    }
}

#[derive(Clone, Default)]
pub struct Ledger {
    /// The salt of each generation after the first.
    pub salts: Vec<[u8; 16]>,
    /// The table's format; 0 for the first, which had no such fact.
    pub format: u32,
    /// The least widths of the chunks of a new stream.
    pub widths: Vec<(ColumnId, u8)>,
    /// The serial of the latest reset.
    pub reset: u32,
    /// The salts of the owner's dropped tables of the same name.
    pub predecessors: Vec<Vec<u8>>,
    pub listed: HashMap<StreamId, Listed>,
    pub derived: HashMap<StreamId, Derived>,
    pub resolutions: Vec<Arc<Resolution>>,
    holders: Vec<Arc<Holder>>,
    /// Each group's version and members.
    pub groups: BTreeMap<String, (u64, Vec<PublicKey>)>,
}

fn unknown() -> Error {
    Error::unverified("A directory entry names something that the directory lacks.")
}

impl Ledger {
    /// The table's latest generation.
    pub fn generation(&self) -> u32 {
        self.salts.len() as u32
    }

    pub fn holders(&self) -> impl DoubleEndedIterator<Item = &Arc<Holder>> {
        self.holders.iter()
    }

    pub fn holder(&self, number: u32) -> Result<&Arc<Holder>> {
        self.holders.get((number as usize).wrapping_sub(1)).ok_or_else(unknown)
    }

    fn holder_mut(&mut self, number: u32) -> Result<&mut Holder> {
        self.holders.get_mut((number as usize).wrapping_sub(1)).map(Arc::make_mut).ok_or_else(unknown)
    }

    pub fn resolution(&self, number: u32) -> &Arc<Resolution> {
        &self.resolutions[number as usize]
    }

    pub fn pool_of(&self, stream: StreamId, resolution: u32) -> Option<StreamId> {
        let is_it = |id: &StreamId| self.derived.get(id).is_some_and(|of| of.is_pool() && of.resolution == resolution);
        self.listed.get(&stream)?.envelopes.iter().copied().find(is_it)
    }

    pub fn is_pool(&self, stream: StreamId) -> bool {
        self.derived.get(&stream).is_some_and(Derived::is_pool)
    }

    /// The id of the envelopes that hold a stream's totals. Unless they are a pool's, they need not exist yet.
    pub fn envelope_id(&self, source: StreamId, resolution: u32) -> StreamId {
        if let Some(pool) = self.pool_of(source, resolution) {
            return pool;
        }
        let hash = hash(Label::ENVELOPE_ID, &[&source.0, self.resolution(resolution).cut.name.as_bytes()]);
        StreamId(std::array::from_fn(|index| hash[index]))
    }

    /// The ids of some streams and of their envelopes, in order.
    pub fn with_envelopes(&self, streams: &[Arc<Stream>]) -> Vec<StreamId> {
        let envelopes =
            streams.iter().filter_map(|stream| self.listed.get(&stream.id)).flat_map(|listed| &listed.envelopes);
        let mut ids: Vec<_> = streams.iter().map(|stream| stream.id).chain(envelopes.copied()).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The stream itself, or those whose envelopes it holds.
    pub fn members<'a>(&'a self, stream: &'a StreamId) -> &'a [StreamId] {
        self.derived.get(stream).map_or(std::slice::from_ref(stream), |derived| &derived.members)
    }

    /// The first of [`Self::members`].
    pub fn source(&self, stream: StreamId) -> StreamId {
        self.members(&stream)[0]
    }

    /// What has a stream's generations and writers: itself, or the stream whose envelopes it holds.
    fn keyed(&self, stream: StreamId) -> Option<&Listed> {
        self.derived
            .get(&stream)
            .and_then(|derived| derived.pool.as_deref())
            .or_else(|| self.listed.get(&self.source(stream)))
    }

    /// A stream's generations, oldest first.
    pub fn generations(&self, stream: StreamId) -> impl DoubleEndedIterator<Item = u32> {
        self.keyed(stream).into_iter().flat_map(|listed| &listed.generations).map(|&(generation, _)| generation)
    }

    /// The generation in which a stream's new records are sealed.
    pub fn generation_of(&self, stream: StreamId) -> u32 {
        self.generations(stream).next_back().unwrap_or(self.generation())
    }

    /// The position at which a stream was listed or last moved to a new generation, as of `length`.
    /// Each time it gets a new head. `None` if it is not listed by then.
    pub fn renewed_at(&self, stream: StreamId, length: u64) -> Option<u64> {
        let (_, at) = *self.keyed(stream)?.generations.iter().rfind(|(_, at)| *at < length)?;
        let Some(derived) = self.derived.get(&stream) else { return Some(at) };
        derived.renewals.iter().rfind(|at| **at < length).map(|&renewed| renewed.max(at))
    }

    /// Those who should have a holder's keys now.
    pub fn recipients(&self, holder: &Holder) -> BTreeSet<PublicKey> {
        let readers = holder.grantees.iter().flat_map(|grantee| match grantee {
            Grantee::Key(key) => vec![PublicKey(*key)],
            Grantee::Group(name) => self.groups.get(name).map(|(_, members)| members.clone()).unwrap_or_default(),
        });
        readers.chain(holder.writer().map(|writer| PublicKey(writer.key))).filter(|_| holder.is_live()).collect()
    }

    /// The key of a writer, if its certificate holds at `time` as of `length`.
    pub fn valid_certificate(&self, writer: u32, length: u64, time: Timestamp) -> Option<PublicKey> {
        let holder = self.holders.get((writer as usize).wrapping_sub(1)).filter(|holder| {
            holder.since < length && holder.ended.is_none_or(|ended| ended >= length) && time <= holder.expiry(length)
        });
        Some(PublicKey(holder?.writer()?.key))
    }

    /// Whoever may write a stream may sign the heads of its envelopes, to mark the buckets that it changes.
    pub fn may_write(&self, writer: u32, stream: StreamId, length: u64) -> bool {
        let holds = |holder: &Holder, id: &StreamId| holder.held.get(id).is_some_and(|held| held.at < length);
        let holds_one = |holder: &Holder| self.members(&stream).iter().any(|id| holds(holder, id));
        writer == OWNER || self.holder(writer).is_ok_and(|holder| holder.is_table_wide() || holds_one(holder))
    }

    /// Whether a writer has the keys of these envelopes, and of all streams that go into them.
    pub fn can_seal(&self, writer: u32, envelopes: StreamId) -> bool {
        let holds_all = |holder: &Holder| {
            (!self.is_pool(envelopes) || holder.pools.contains_key(&envelopes))
                && self.members(&envelopes).iter().all(|id| holder.held.contains_key(id))
        };
        writer == OWNER || self.holder(writer).is_ok_and(|holder| holder.is_table_wide() || holds_all(holder))
    }

    /// The one writer that is taken to feed a stream, and that seals its envelopes. It follows from the
    /// directory alone, so a store that shows two writers different heads cannot have both seal a bucket.
    pub fn sealer(&self, stream: StreamId) -> u32 {
        let Some((keyed, listed)) = self.keyed(stream).zip(self.listed.get(&self.source(stream))) else { return OWNER };
        let is_live = |number: &u32| self.holder(*number).is_ok_and(|holder| holder.is_live());
        let table_wide = || {
            let first = self.holders().find(|holder| holder.is_live() && holder.is_table_wide())?;
            // An owner who makes a stream beside that writer is taken to feed it.
            (listed.creator != OWNER || listed.generations[0].1 < first.since).then_some(first.number)
        };
        let mut named = keyed.writers.iter().copied().chain([listed.creator]).filter(|&number| number != OWNER);
        named.find(is_live).or_else(table_wide).unwrap_or(OWNER)
    }

    /// Takes in a fact of the entry at position `at`. `width` is the number of column ids.
    pub fn apply(&mut self, fact: &Fact, signer: u32, at: u64, window: WindowLength, width: u16) -> Result<()> {
        let generation = self.generation();
        let is_for_writers =
            matches!(fact, Fact::Streams { .. } | Fact::Token { .. } | Fact::Pooled { .. } | Fact::Widths(_));
        verify(signer == OWNER || is_for_writers, "A writer has signed what only the owner may.")?;
        match fact {
            Fact::Definition(_) | Fact::Column { .. } => {}
            Fact::Format(format) => self.format = self.format.max(*format),
            Fact::Widths(widths) => self.widths.clone_from(widths),
            Fact::Pooled { resolution, pool, streams } => {
                streams.iter().try_for_each(|&id| self.join(id, (*pool, *resolution), signer, at))?;
            }
            Fact::Reset { serial } => self.reset = self.reset.max(*serial),
            Fact::Succeeds { salt } => self.predecessors.push(salt.clone()),
            Fact::Streams { ids, .. } => {
                let generations = SmallVec::from([(generation, at)]);
                let listed = Listed { creator: signer, generations, envelopes: Vec::new(), writers: Vec::new() };
                let mut is_new =
                    |id| !self.derived.contains_key(id) && self.listed.insert(*id, listed.clone()).is_none();
                verify(ids.iter().all(&mut is_new), "The directory lists a stream twice.")?;
            }
            Fact::Resolution { every, zone, grace, by } => {
                let cut = Cut::new(every, zone, window)?;
                self.resolutions.push(Arc::new(Resolution { cut, grace: *grace, by: by.clone() }));
            }
            Fact::Holder { salt, terms, filter } => {
                let holder = Holder {
                    number: self.holders.len() as u32 + 1,
                    salt: *salt,
                    terms: terms.clone(),
                    filter: filter.clone(),
                    since: at,
                    ended: None,
                    expiries: Vec::new(),
                    keyed: vec![generation],
                    held: HashMap::new(),
                    pools: HashMap::new(),
                    tokens: Vec::new(),
                    grantees: BTreeSet::new(),
                    delivered: BTreeMap::new(),
                };
                let is_sound = |view: &ViewTerms| {
                    view.resolution
                        .is_none_or(|n| self.resolutions.get(n as usize).is_some_and(|of| of.by == view.tags))
                        && Timestamp::STORABLE.start.0 <= view.times.start
                        && view.times.end <= Timestamp::STORABLE.end.0
                };
                verify(holder.view().is_none_or(is_sound), "A view has terms that no owner makes.")?;
                if holder.is_table_wide() {
                    self.derived.values_mut().for_each(|derived| derived.renewals.push(at));
                }
                self.holders.push(Arc::new(holder));
            }
            Fact::Grant { holder, grantee, is_granted: true } => {
                self.holder_mut(*holder)?.grantees.insert(grantee.clone());
            }
            Fact::Grant { holder, grantee, is_granted: false } => {
                self.holder_mut(*holder)?.grantees.remove(grantee);
            }
            Fact::Members { group, version, keys } => {
                self.groups.insert(group.clone(), (*version, keys.iter().copied().map(PublicKey).collect()));
            }
            Fact::Expiry { holder, time } => self.holder_mut(*holder)?.expiries.push((at, Timestamp(*time))),
            Fact::End { holder } => drop(self.holder_mut(*holder)?.ended.get_or_insert(at)),
            Fact::Rotation { salt, holders, streams } => {
                self.salts.push(*salt);
                for &holder in holders {
                    self.holder_mut(holder)?.keyed.push(generation + 1);
                }
                for id in streams.clone().unwrap_or_else(|| self.listed.keys().copied().collect()) {
                    let (listed, next) = (self.listed.get_mut(&id).ok_or_else(unknown)?, (generation + 1, at));
                    listed.generations.push(next);
                    for envelopes in &listed.envelopes {
                        let pool = self.derived.get_mut(envelopes).and_then(|derived| derived.pool.as_mut());
                        let pool = pool.filter(|pool| pool.generations.last() != Some(&next));
                        pool.into_iter().for_each(|pool| pool.generations.push(next));
                    }
                }
            }
            Fact::Token { holder, streams, hash } => {
                verify(!streams.is_empty(), "A token is for no stream.")?;
                streams.iter().try_for_each(|&id| self.hold(*holder, id, signer, at, width))?;
                let (holder, writers_entry) = (self.holder_mut(*holder)?, (signer != OWNER).then_some(at));
                holder.tokens.push(Issued { hash: *hash, key: holder.keyed.len() - 1, generation, writers_entry });
            }
            Fact::Keys { holder, recipient, .. } => {
                self.holder_mut(*holder)?.delivered.insert(PublicKey(*recipient), generation);
            }
        }
        Ok(())
    }

    fn join(&mut self, id: StreamId, (pool, resolution): (StreamId, u32), signer: u32, at: u64) -> Result<()> {
        let is_pooled = self.resolutions.get(resolution as usize).is_some_and(|of| of.by.is_some());
        let is_free = self.pool_of(id, resolution).is_none() && !self.listed.contains_key(&pool);
        let generations = SmallVec::from([(self.generation(), at)]);
        let listed = self.listed.get_mut(&id).ok_or_else(unknown)?;
        let derived = self.derived.entry(pool).or_insert_with(|| {
            let pool = Listed { creator: signer, generations, envelopes: Vec::new(), writers: Vec::new() };
            Derived { members: SmallVec::new(), pool: Some(Box::new(pool)), resolution, renewals: [at].into() }
        });
        let fits = is_pooled && is_free && derived.is_pool() && derived.resolution == resolution;
        verify(
            fits && (signer == OWNER || listed.generations[0].1 == at),
            "A stream is put into a pool that is not for it.",
        )?;
        listed.envelopes.push(pool);
        derived.members.push(id);
        Ok(())
    }

    fn hold(&mut self, number: u32, id: StreamId, signer: u32, at: u64, width: u16) -> Result<()> {
        let (generation, holder) = (self.generation_of(id), self.holder(number)?);
        let (is_view, resolution) = (holder.view().is_some(), holder.view().and_then(|view| view.resolution));
        if self.is_pool(id) {
            verify(signer == OWNER && !is_view, "A pool is given to one that cannot seal it.")?;
            if self.holder_mut(number)?.pools.insert(id, generation).is_none() {
                self.derived.entry(id).and_modify(|derived| {
                    derived.renewals.push(at);
                    derived.pool.iter_mut().for_each(|pool| pool.writers.push(number));
                });
            }
            return Ok(());
        }
        let lacks_pool = |&number: &u32| self.resolution(number).by.is_some() && self.pool_of(id, number).is_none();
        verify(resolution.filter(lacks_pool).is_none(), "A view of pools is given a stream that is in none.")?;
        let envelopes = resolution.map(|resolution| (self.envelope_id(id, resolution), resolution));
        let first = holder.held.get(&id).map(|held| held.at);
        let listed = self.listed.get_mut(&id).ok_or_else(unknown)?;
        let is_own = is_view && listed.generations[0].1 == at;
        verify(signer == OWNER || is_own, "A writer has signed a token for a stream that it did not create.")?;
        if !is_view && first.is_none() {
            listed.writers.push(number);
            for envelopes in &listed.envelopes {
                let own = self.derived.get_mut(envelopes).filter(|derived| !derived.is_pool());
                own.into_iter().for_each(|derived| derived.renewals.push(at));
            }
        }
        if let Some((envelopes, resolution)) = envelopes.filter(|(id, _)| !self.derived.contains_key(id)) {
            listed.envelopes.push(envelopes);
            self.derived
                .insert(envelopes, Derived { members: [id].into(), pool: None, resolution, renewals: [at].into() });
        }
        self.holder_mut(number)?.held.insert(id, Held { at: first.unwrap_or(at), generation, width });
        Ok(())
    }
}
