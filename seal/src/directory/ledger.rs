//! What a directory says in the clear: which streams there are, who holds their keys, and who may
//! write them. It takes no key to follow this.
//!
//! Times here are positions in the directory. Something holds "as of" a length if its position is
//! below that.

use crate::crypto::erasure::{self, Subject};
use crate::crypto::identity::PublicKey;
use crate::crypto::prf::{Label, hash};
use crate::data::buckets::Cut;
use crate::data::time::{Timestamp, WindowLength};
use crate::error::{Error, Result, verify};
use crate::schema::stream::Stream;
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use timecrypt_core::fact::{Erasable, Fact, Former, Grantee, Past, Pruned, Terms, ViewTerms, WriterTerms};
use timecrypt_core::feed::{Tip, Track};
use timecrypt_core::ids::{ColumnId, Hash, StreamId, Window};

/// The owners' number among a table's writers.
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
    /// What its peppers go by, and the window before which it is erased.
    pub subject: Subject,
    pub before: Window,
    /// For some generations, the first window whose keys a view is given. Those before open deleted rows.
    floors: Vec<(u32, Window)>,
}

/// The latest restatement.
#[derive(Clone, Copy)]
pub struct Restated {
    pub position: u64,
    /// The length of the directory with its last entry.
    pub end: u64,
    /// The number of events of the history before it.
    pub events: u64,
    pub salt: [u8; 16],
}

/// What was fed under the entries before `position` ends with these slabs.
pub struct Fence {
    pub position: u64,
    pub tips: BTreeMap<Track, Tip>,
}

/// A group, as far as the keys follow it.
#[derive(Clone)]
pub struct Members {
    pub version: u64,
    pub keys: Vec<PublicKey>,
    /// The first key of the owner whose group it is, unless that is the creator.
    pub keeper: Option<PublicKey>,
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
    /// The era in which its filter got its pepper.
    pub era: u32,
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
    pub fn subject(&self) -> Subject {
        (StreamId(self.salt), self.era)
    }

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
    generation: u32,
    /// The salts of the latest generations, as far as they began with a rotation.
    pub salts: Vec<[u8; 16]>,
    /// The table's format; 0 for the first, which had no such fact.
    pub format: u32,
    /// The least widths of the chunks of a new stream.
    pub widths: Vec<(ColumnId, u8)>,
    /// The serial of the latest reset.
    pub reset: u64,
    /// The salts of the owner's dropped tables of the same name.
    pub predecessors: Vec<Vec<u8>>,
    pub listed: HashMap<StreamId, Listed>,
    pub derived: HashMap<StreamId, Derived>,
    pub resolutions: Vec<Arc<Resolution>>,
    /// The facts that those came from.
    pub stated_resolutions: Vec<Fact>,
    holders: BTreeMap<u32, Arc<Holder>>,
    /// How many holders there have been.
    pub numbered: u32,
    pub groups: BTreeMap<String, Members>,
    /// Everyone who was given the roots as an owner, and the table's generation when that last happened.
    pub delivered: BTreeMap<PublicKey, u32>,
    /// How often the creator has replaced its key.
    pub rotations: u32,
    /// For everyone who was given keys, what that number was at first.
    pub admitted: BTreeMap<PublicKey, u32>,
    /// Who had keys before the latest restatement, and has no more.
    pub former: Vec<Arc<Former>>,
    pub erasable: Option<Erasable>,
    pub restated: Option<Restated>,
    /// What a restatement has said of things that it has yet to list.
    pasts: HashMap<StreamId, Past>,
    pub pruned: Option<Pruned>,
    fences: Vec<Arc<Fence>>,
}

fn unknown() -> Error {
    Error::unverified("A directory entry names something that the directory lacks.")
}

impl Ledger {
    /// The table's latest generation.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// The salt that began a generation, unless a restatement has left it behind.
    pub fn salt_of(&self, generation: u32) -> Option<[u8; 16]> {
        self.salts.iter().rev().nth(self.generation.checked_sub(generation)? as usize).copied()
    }

    /// The position of the first entry that still counts.
    pub fn base(&self) -> u64 {
        self.restated.map_or(0, |restated| restated.position)
    }

    /// Whether a restatement has begun and not ended. Such a state answers nothing.
    pub fn is_restating(&self) -> bool {
        self.restated.is_some_and(|restated| restated.end == u64::MAX)
    }

    /// The latest fence as of `length`.
    pub fn fence(&self, length: u64) -> Option<&Fence> {
        self.fences.iter().rfind(|fence| fence.position < length).map(|fence| &**fence)
    }

    /// The owners, and all writers that it still knows of.
    pub fn writers(&self) -> Vec<u32> {
        let certified = self.holders().filter(|holder| holder.writer().is_some()).map(|holder| holder.number);
        std::iter::once(OWNER).chain(certified).collect()
    }

    /// The number of erasures.
    pub fn era(&self) -> u32 {
        self.erasable.map_or(0, |erasable| erasable.era)
    }

    /// What the pepper of a stream or a pool goes by, also if that is about to be listed.
    pub fn subject(&self, id: StreamId) -> Subject {
        let restated = || self.pasts.get(&id).map(|past| (past.alias.unwrap_or(id), past.era));
        self.keyed(id).map(|listed| listed.subject).or_else(restated).unwrap_or((id, self.era()))
    }

    /// All that has peppers, with the window from which it needs them.
    pub fn subjects(&self) -> impl Iterator<Item = (Subject, Window)> {
        let pools = self.derived.values().filter_map(|derived| derived.pool.as_deref());
        let streams = self.listed.values().chain(pools).map(|listed| (listed.subject, listed.before));
        let names = self.holders().filter(|holder| holder.is_live()).map(|holder| holder.subject());
        let names =
            names.chain(self.erasable.map(|erasable| erasable.tokens)).map(|subject| (subject, Window::ALL.end));
        names.chain(streams).chain(self.erasable.map(|erasable| (erasure::TABLE, erasable.before)))
    }

    /// The first window of a stream that is not erased.
    pub fn erased_before(&self, stream: StreamId) -> Window {
        let of_table = self.erasable.map_or(Window::ALL.start, |erasable| erasable.before);
        self.keyed(stream).map_or(of_table, |listed| listed.before.max(of_table))
    }

    /// The first window of a generation whose keys a view is given.
    pub fn floor(&self, stream: StreamId, generation: u32) -> Window {
        let floor = self.keyed(stream).and_then(|listed| listed.floors.iter().find(|(of, _)| *of == generation));
        floor.map_or(Window::ALL.start, |&(_, floor)| floor)
    }

    pub fn holders(&self) -> impl DoubleEndedIterator<Item = &Arc<Holder>> {
        self.holders.values()
    }

    pub fn holder(&self, number: u32) -> Result<&Arc<Holder>> {
        self.holders.get(&number).ok_or_else(unknown)
    }

    fn holder_mut(&mut self, number: u32) -> Result<&mut Holder> {
        self.holders.get_mut(&number).map(Arc::make_mut).ok_or_else(unknown)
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
    pub fn keyed(&self, stream: StreamId) -> Option<&Listed> {
        self.derived
            .get(&stream)
            .and_then(|derived| derived.pool.as_deref())
            .or_else(|| self.listed.get(&self.source(stream)))
    }

    /// The id of that.
    pub fn keyed_id(&self, stream: StreamId) -> StreamId {
        if self.is_pool(stream) { stream } else { self.source(stream) }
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
            Grantee::Group(name) => self.groups.get(name).map(|members| members.keys.clone()).unwrap_or_default(),
        });
        readers.chain(holder.writer().map(|writer| PublicKey(writer.key))).filter(|_| holder.is_live()).collect()
    }

    /// The key of a writer, if its certificate holds at `time` as of `length`.
    pub fn valid_certificate(&self, writer: u32, length: u64, time: Timestamp) -> Option<PublicKey> {
        let holder = self.holders.get(&writer).filter(|holder| {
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
        // A restatement makes each sealer the creator. A later pool goes by its first stream.
        let is_restated = self.restated.is_some_and(|restated| keyed.generations[0].1 < restated.end);
        let listed = if is_restated { keyed } else { listed };
        let creator = Some(listed.creator)
            .filter(|&number| std::ptr::eq(listed, keyed) || self.holder(number).is_ok_and(|of| of.is_table_wide()));
        let is_live = |number: &u32| self.holder(*number).is_ok_and(|holder| holder.is_live());
        let table_wide = || {
            let first = self.holders().find(|holder| holder.is_live() && holder.is_table_wide())?;
            // An owner who makes a stream beside that writer is taken to feed it.
            (listed.creator != OWNER || listed.generations[0].1 < first.since).then_some(first.number)
        };
        let mut named = keyed.writers.iter().copied().chain(creator).filter(|&number| number != OWNER);
        named.find(is_live).or_else(table_wide).unwrap_or(OWNER)
    }

    /// A stream or a pool that `signer` lists at position `at`, with the resolutions of its own envelopes.
    fn begin(&mut self, id: StreamId, signer: u32, at: u64) -> Result<(Listed, Vec<u32>)> {
        let new = || Past {
            era: self.era(),
            alias: None,
            before: Window::ALL.start,
            creator: signer,
            generations: vec![(self.generation, Window::ALL.start)],
            resolutions: Vec::new(),
        };
        let Past { era, alias, before, creator, generations, resolutions } =
            self.pasts.get(&id).cloned().unwrap_or_else(new);
        let is_own = |number: &u32| self.resolutions.get(*number as usize).is_some_and(|of| of.by.is_none());
        let is_sound = generations.last().is_some_and(|(last, _)| *last <= self.generation)
            && era <= self.era()
            && resolutions.iter().all(is_own)
            && ![[0; 15], [0xff; 15]].iter().any(|reserved| id.0.starts_with(reserved));
        verify(is_sound, "A stream has a past that no owner gives.")?;
        let floors = generations.iter().copied().filter(|(_, floor)| *floor > Window::ALL.start).collect();
        let generations = generations.iter().map(|&(generation, _)| (generation, at)).collect();
        Ok((
            Listed {
                creator,
                generations,
                envelopes: Vec::new(),
                writers: Vec::new(),
                subject: (alias.unwrap_or(id), era),
                before,
                floors,
            },
            resolutions,
        ))
    }

    fn check_view(&self, view: Option<&ViewTerms>) -> Result<()> {
        let is_sound = |view: &ViewTerms| {
            view.resolution.is_none_or(|n| self.resolutions.get(n as usize).is_some_and(|of| of.by == view.tags))
                && Timestamp::STORABLE.start.0 <= view.times.start
                && view.times.end <= Timestamp::STORABLE.end.0
        };
        verify(view.is_none_or(is_sound), "A view has terms that no owner makes.")
    }

    /// Gives a listed stream envelopes of its own, unless it has such or is in a pool.
    fn derive(&mut self, id: StreamId, resolution: u32, at: u64) {
        let envelopes = self.envelope_id(id, resolution);
        if let Some(listed) = self.listed.get_mut(&id).filter(|_| !self.derived.contains_key(&envelopes)) {
            listed.envelopes.push(envelopes);
            self.derived
                .insert(envelopes, Derived { members: [id].into(), pool: None, resolution, renewals: [at].into() });
        }
    }

    /// Takes in a fact of the entry at position `at`. `shape` has the table's window and the number of
    /// its column ids, once it has a definition.
    pub fn apply(&mut self, fact: &Fact, signer: u32, at: u64, shape: Option<(WindowLength, u16)>) -> Result<()> {
        let (generation, shape) =
            (self.generation(), || shape.ok_or_else(|| Error::unverified("The table has no definition.")));
        let is_restated = matches!(
            fact,
            Fact::Restated | Fact::Kept(_) | Fact::Numbered(_) | Fact::Former(_) | Fact::Admitted { .. }
        ) || (matches!(fact, Fact::Erasable(_)) && at > 0);
        let is_in_place = if self.is_restating() { signer == OWNER } else { !is_restated };
        verify(is_in_place, "A fact is not in the restatement that it belongs to.")?;
        let is_for_writers =
            matches!(fact, Fact::Streams { .. } | Fact::Token { .. } | Fact::Pooled { .. } | Fact::Widths(_));
        verify(signer == OWNER || is_for_writers, "A writer has signed what only the owner may.")?;
        match fact {
            Fact::Definition(_) | Fact::Column { .. } | Fact::Owners(_) => {}
            Fact::Restate(restate) => {
                let restated =
                    Some(Restated { position: at, end: u64::MAX, events: restate.events, salt: restate.salt });
                *self = Self {
                    generation: restate.generation,
                    salts: restate.rotations.clone(),
                    restated,
                    ..Self::default()
                };
            }
            Fact::Restated => {
                self.restated.iter_mut().for_each(|restated| restated.end = at + 1);
                self.pasts = HashMap::new();
            }
            Fact::Erasable(erasable) => {
                let is_first = self.listed.is_empty() && self.holders.is_empty() && self.erasable.is_none();
                verify(is_first && erasable.era <= crate::limits::ERASURES, "An erasure is out of place.")?;
                self.erasable = Some(*erasable);
            }
            Fact::Kept(pasts) => self.pasts.extend(pasts.iter().cloned()),
            Fact::Numbered(count) => self.numbered = self.numbered.max(*count),
            Fact::Former(former) => {
                self.check_view(former.view.as_ref())?;
                self.former.push(Arc::new(former.clone()));
            }
            Fact::Admitted { rotations, keys } => {
                self.admitted.extend(keys.iter().map(|key| (PublicKey(*key), *rotations)))
            }
            Fact::Fence(tips) => {
                self.fences.push(Arc::new(Fence { position: at, tips: tips.iter().copied().collect() }))
            }
            Fact::Pruned(pruned) => self.pruned = Some(*pruned),
            Fact::Format(format) => self.format = self.format.max(*format),
            Fact::Widths(widths) => self.widths.clone_from(widths),
            Fact::Pooled { resolution, pool, streams } => {
                streams.iter().try_for_each(|&id| self.join(id, (*pool, *resolution), signer, at))?;
            }
            Fact::Reset { serial } => self.reset = self.reset.max(*serial),
            Fact::Succeeds { salt } => self.predecessors.push(salt.clone()),
            Fact::Streams { ids, .. } => {
                for &id in ids {
                    let (listed, resolutions) = self.begin(id, signer, at)?;
                    let is_new = !self.derived.contains_key(&id) && self.listed.insert(id, listed).is_none();
                    verify(is_new, "The directory lists a stream twice.")?;
                    resolutions.into_iter().for_each(|resolution| self.derive(id, resolution, at));
                }
            }
            Fact::Resolution { every, zone, grace, by } => {
                let cut = Cut::new(every, zone, shape()?.0)?;
                self.resolutions.push(Arc::new(Resolution { cut, grace: *grace, by: by.clone() }));
                self.stated_resolutions.push(fact.clone());
            }
            Fact::Holder { salt, terms, filter } => {
                self.numbered = self.numbered.checked_add(1).ok_or_else(unknown)?;
                let holder = Holder {
                    number: self.numbered,
                    salt: *salt,
                    era: self.subject(StreamId(*salt)).1,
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
                self.check_view(holder.view())?;
                if holder.is_table_wide() {
                    self.derived.values_mut().for_each(|derived| derived.renewals.push(at));
                }
                self.holders.insert(holder.number, Arc::new(holder));
            }
            Fact::Grant { holder, grantee, is_granted: true } => {
                self.holder_mut(*holder)?.grantees.insert(grantee.clone());
            }
            Fact::Grant { holder, grantee, is_granted: false } => {
                self.holder_mut(*holder)?.grantees.remove(grantee);
            }
            Fact::Members { group, version, keys, keeper } => {
                let (keys, keeper) = (keys.iter().copied().map(PublicKey).collect(), keeper.map(PublicKey));
                self.groups.insert(group.clone(), Members { version: *version, keys, keeper });
            }
            Fact::Expiry { holder, time } => self.holder_mut(*holder)?.expiries.push((at, Timestamp(*time))),
            Fact::End { holder } => drop(self.holder_mut(*holder)?.ended.get_or_insert(at)),
            Fact::Rotation { salt, holders, streams } => {
                self.salts.push(*salt);
                self.generation = generation.checked_add(1).ok_or_else(unknown)?;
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
                streams.iter().try_for_each(|&id| self.hold(*holder, id, signer, at, shape()?.1))?;
                let (holder, writers_entry) = (self.holder_mut(*holder)?, (signer != OWNER).then_some(at));
                holder.tokens.push(Issued { hash: *hash, key: holder.keyed.len() - 1, generation, writers_entry });
            }
            Fact::Keys { holder, recipient, .. } => {
                let delivered =
                    if *holder == OWNER { &mut self.delivered } else { &mut self.holder_mut(*holder)?.delivered };
                delivered.insert(PublicKey(*recipient), generation);
                self.admitted.entry(PublicKey(*recipient)).or_insert(self.rotations);
            }
        }
        // These end every feed, also one that the store has hidden from the owner. A fence of their own follows.
        if matches!(fact, Fact::Rotation { .. } | Fact::End { .. } | Fact::Restated) {
            self.fences.push(Arc::new(Fence { position: at, tips: BTreeMap::new() }));
        }
        Ok(())
    }

    fn join(&mut self, id: StreamId, (pool, resolution): (StreamId, u32), signer: u32, at: u64) -> Result<()> {
        let is_pooled = self.resolutions.get(resolution as usize).is_some_and(|of| of.by.is_some());
        let is_free = self.pool_of(id, resolution).is_none() && !self.listed.contains_key(&pool);
        let (new, _) = self.begin(pool, signer, at)?;
        let listed = self.listed.get_mut(&id).ok_or_else(unknown)?;
        let derived = self.derived.entry(pool).or_insert_with(|| Derived {
            members: SmallVec::new(),
            pool: Some(Box::new(new)),
            resolution,
            renewals: [at].into(),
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
        resolution.into_iter().for_each(|resolution| self.derive(id, resolution, at));
        self.holder_mut(number)?.held.insert(id, Held { at: first.unwrap_or(at), generation, width });
        Ok(())
    }
}
