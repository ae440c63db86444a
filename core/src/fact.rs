//! The entries of a table's directory. Each is a signed list of *facts*, which take effect together.
//!
//! A *holder* is a view or a writer's certificate: something that is given the keys of streams.
//! Holders are numbered from 1 in the order of their facts, and resolutions from 0.

use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use crate::feed::{Tip, Track};
use crate::head::{put_widths, read_widths};
use crate::ids::{ColumnId, Hash, StreamId, Window};
use std::ops::Range;

/// The size of a signature.
pub const SIGNATURE_BYTES: usize = 64;

/// An identity's Ed25519 and X25519 keys.
pub type RawKey = [u8; 64];

/// Whom a view is granted to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grantee {
    /// One identity.
    Key(RawKey),
    /// Whoever is a member of this group.
    Group(String),
}

/// A set of the things that a view opens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Opens(u8);

impl Opens {
    /// The points.
    pub const POINTS: Self = Self(1);
    /// Minimum, maximum, first and last.
    pub const EXTREMES: Self = Self(2);
    /// Each field's count and sum.
    pub const TOTALS: Self = Self(4);
    /// Each field's sum of squares.
    pub const SQUARES: Self = Self(8);
    /// The number of rows.
    pub const ROWS: Self = Self(16);
    /// The histograms that are declared for its fields.
    pub const HISTOGRAMS: Self = Self(32);
    /// Their trends.
    pub const TRENDS: Self = Self(64);
    /// Its other statistics again, for each declared filter.
    pub const FILTERS: Self = Self(128);
    /// Their sketches, which have sums in their bins.
    pub const SKETCHES: Self = Self(Self::HISTOGRAMS.0 | Self::TOTALS.0);
    /// Their weights in time, which are sealed with sums and extremes.
    pub const COURSES: Self = Self(Self::TRENDS.0 | Self::TOTALS.0 | Self::SQUARES.0 | Self::EXTREMES.0);
    /// All but the points.
    pub const STATISTICS: Self = Self(254);
    /// Everything.
    pub const ALL: Self = Self(255);

    /// Whether it has all of `other`.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Both sets together.
    #[must_use]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a view allows of each of its streams.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ViewTerms {
    /// Its name.
    pub name: String,
    /// Its fields; `None` for all, future ones included.
    pub fields: Option<Vec<ColumnId>>,
    /// The only tags that its reader learns; `None` for all.
    pub tags: Option<Vec<ColumnId>>,
    /// In microseconds since 1970.
    pub times: Range<i64>,
    /// The resolution whose envelopes it opens, if it does not open the streams themselves.
    pub resolution: Option<u32>,
    /// What it opens.
    pub opens: Opens,
}

impl ViewTerms {
    /// Whether its reader learns this tag.
    pub fn shows(&self, tag: ColumnId) -> bool {
        self.tags.as_ref().is_none_or(|tags| tags.contains(&tag))
    }
}

/// A writer's certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WriterTerms {
    /// The writer.
    pub key: RawKey,
    /// Whether it may write and create any stream.
    pub is_table_wide: bool,
    /// For how many seconds each renewal lasts.
    pub lifetime: u32,
}

/// What a holder is.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Terms {
    View(ViewTerms),
    Writer(WriterTerms),
}

/// Begins a *restatement*: entries that say all that still holds, so that nobody needs those before.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Restate {
    /// The position of its entry.
    pub position: u64,
    /// The hashes of the last entries before it.
    pub hashes: Vec<Hash>,
    /// The salts of the last rotations.
    pub rotations: Vec<[u8; 16]>,
    /// The number of events of the history before it.
    pub events: u64,
    /// Goes into the keys of all holders from here on.
    pub salt: [u8; 16],
    /// The table's generation.
    pub generation: u32,
}

/// The state of a table whose keys can be destroyed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Erasable {
    /// The first generation that needs the erasure key.
    pub since: u32,
    /// The number of erasures so far.
    pub era: u32,
    /// Tells this era's erasure key from any other.
    pub check: Hash,
    /// The windows before this one are erased in all streams.
    pub before: Window,
    /// Whose pepper the tokens have.
    pub tokens: Subject,
}

/// What peppers go by: a random id, and the era in which that was chosen.
pub type Subject = (StreamId, u32);

/// What a restatement carries over of a stream, a pool or a holder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Past {
    /// The era in which it got its peppers.
    pub era: u32,
    /// The id that those go by, unless that is its own.
    pub alias: Option<StreamId>,
    /// The windows before this one are erased.
    pub before: Window,
    /// The writer that counts as its creator.
    pub creator: u32,
    /// In order, each with the first window whose keys a view is given.
    pub generations: Vec<(u32, Window)>,
    /// The resolutions for which it has envelopes of its own.
    pub resolutions: Vec<u32>,
}

/// Identities that were given keys of some streams, and no longer are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Former {
    /// Their view, or `None` for writers and owners.
    pub view: Option<ViewTerms>,
    /// The tags by which that chose its streams.
    pub chosen_by: Vec<ColumnId>,
    /// The identities.
    pub keys: Vec<RawKey>,
    /// The streams.
    pub streams: Vec<StreamId>,
}

/// Where the history that a store must keep begins, which is at a restatement.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pruned {
    /// The number of entries before it.
    pub entries: u64,
    /// The number of events before it.
    pub events: u64,
    /// The root of their tree.
    pub root: Hash,
}

/// One statement about a table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Fact {
    /// The whole definition from here on.
    Definition(Vec<u8>),
    /// New streams, with their sealed tags.
    Streams { ids: Vec<StreamId>, salt: [u8; 16], tags: Vec<u8> },
    /// A way to cut time into the buckets of envelopes, and the seconds that a bucket stays open.
    /// With `by`, envelopes are those of *pools*: of all streams that agree in these tags.
    Resolution { every: String, zone: String, grace: u32, by: Option<Vec<ColumnId>> },
    /// A new holder, with its sealed filter on tags.
    Holder { salt: [u8; 16], terms: Terms, filter: Vec<u8> },
    /// A view gains a reader or a group, or loses it.
    Grant { holder: u32, grantee: Grantee, is_granted: bool },
    /// The members of a group from here on. The group is that of the owner `keeper`, or else of the table's creator.
    Members { group: String, version: u64, keys: Vec<RawKey>, keeper: Option<RawKey> },
    /// A writer's certificate lasts until this time.
    Expiry { holder: u32, time: i64 },
    /// A view is dropped, or a certificate revoked.
    End { holder: u32 },
    /// A new generation for some holders' keys and some streams; `None` for all streams.
    Rotation { salt: [u8; 16], holders: Vec<u32>, streams: Option<Vec<StreamId>> },
    /// The token with this hash gives a holder the keys of these streams, or a writer those of these pools, as they are now.
    Token { holder: u32, streams: Vec<StreamId>, hash: Hash },
    /// A holder's own keys, sealed to one identity. Holder 0 stands for the owners.
    Keys { holder: u32, recipient: RawKey, sealed: Vec<u8> },
    /// The state so far replaces any later one, unless that has a reset with a higher serial. Its high
    /// half is at most the number of the creator's recoveries, so that no thief can outbid those.
    Reset { serial: u64 },
    /// The owner has dropped its table of the same name that had this salt.
    Succeeds { salt: Vec<u8> },
    /// The table has this format from here on.
    Format(u32),
    /// The salt of a column that the next definition adds, and for a statistic its sealed declaration.
    Column { id: ColumnId, salt: [u8; 16], declaration: Vec<u8> },
    /// These streams belong to a pool, which is new unless an earlier fact names it.
    Pooled { resolution: u32, pool: StreamId, streams: Vec<StreamId> },
    /// The least bits that a point of each of these columns is padded to.
    Widths(Vec<(ColumnId, u8)>),
    /// Who owns the table from this entry on. Only [`Self::Restate`] comes before it in an entry.
    Owners(Vec<u8>),
    /// The first fact of a restatement.
    Restate(Restate),
    /// Its last.
    Restated,
    /// In a restatement, or a table's first entry: the table's keys need its erasure key.
    Erasable(Erasable),
    /// In a restatement: the past of streams, pools and holders that follow. A holder goes by its salt.
    Kept(Vec<(StreamId, Past)>),
    /// In a restatement: so many numbers of holders are taken.
    Numbered(u32),
    /// In a restatement: who had keys.
    Former(Former),
    /// In a restatement: these identities first got keys when the creator had replaced its own so often.
    Admitted { rotations: u32, keys: Vec<RawKey> },
    /// The store may delete the history before a restatement.
    Pruned(Pruned),
    /// What was fed under the entries so far ends with these slabs. They are in the order of their tracks.
    Fence(Vec<(Track, Tip)>),
}

fn put_keys(out: &mut Vec<u8>, keys: &[RawKey]) {
    out.put_list(keys, |out, key| out.extend(key));
}

impl Past {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_unsigned(self.era.into());
        put_option(out, self.alias, |out, alias| out.extend(alias.0));
        put_start(out, self.before);
        out.put_unsigned(self.creator.into());
        out.put_list(&self.generations, |out, &(generation, from)| {
            out.put_unsigned(generation.into());
            put_start(out, from);
        });
        out.put_list(&self.resolutions, |out, &number| out.put_unsigned(number.into()));
    }

    fn read(r: &mut Reader<'_>) -> Result<Self> {
        let past = Self {
            era: r.number()?,
            alias: option(r, Reader::array)?.map(StreamId),
            before: start(r)?,
            creator: r.number()?,
            generations: r.list(|r| Ok((r.number()?, start(r)?)))?,
            resolutions: r.list(Reader::number)?,
        };
        require(past.generations.is_sorted_by(|a, b| a.0 < b.0), "order of generations").map(|()| past)
    }
}

/// A window by its distance from the first of all.
fn put_start(out: &mut Vec<u8>, window: Window) {
    out.put_unsigned(window.0.abs_diff(Window::ALL.start.0));
}

fn start(reader: &mut Reader<'_>) -> Result<Window> {
    Window::checked(Window::ALL.start.plus(reader.number()?).0)
}

fn put_option<T>(out: &mut Vec<u8>, option: Option<T>, put: impl FnOnce(&mut Vec<u8>, T)) {
    out.push(option.is_some().into());
    option.into_iter().zip([put]).for_each(|(value, put)| put(out, value));
}

fn option<'a, T>(reader: &mut Reader<'a>, read: impl FnOnce(&mut Reader<'a>) -> Result<T>) -> Result<Option<T>> {
    reader.flag()?.then(|| read(reader)).transpose()
}

fn put_streams(out: &mut Vec<u8>, streams: &[StreamId]) {
    out.put_list(streams, |out, stream| out.extend(stream.0));
}

fn streams(reader: &mut Reader<'_>) -> Result<Vec<StreamId>> {
    reader.list(|reader| reader.array().map(StreamId))
}

fn put_columns(out: &mut Vec<u8>, columns: &Vec<ColumnId>) {
    out.put_list(columns, |out, id| out.put_unsigned(id.0.into()));
}

fn columns(reader: &mut Reader<'_>) -> Result<Vec<ColumnId>> {
    reader.list(|reader| reader.number().map(ColumnId))
}

impl Terms {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::View(view) => {
                out.push(if view.tags.is_some() { 2 } else { 0 });
                view.tags.iter().for_each(|tags| put_columns(out, tags));
                out.put_bytes(view.name.as_bytes());
                put_option(out, view.fields.as_ref(), put_columns);
                out.put_signed(view.times.start);
                out.put_signed(view.times.end);
                put_option(out, view.resolution, |out, number| out.put_unsigned(number.into()));
                out.push(view.opens.0);
            }
            Self::Writer(writer) => {
                out.push(1);
                out.extend(writer.key);
                out.push(writer.is_table_wide.into());
                out.put_unsigned(writer.lifetime.into());
            }
        }
    }

    fn read_view(r: &mut Reader<'_>) -> Result<ViewTerms> {
        if let Self::View(view) = Self::read(r)? { Ok(view) } else { Err(FormatError::Invalid("view")) }
    }

    fn read(r: &mut Reader<'_>) -> Result<Self> {
        let kind = r.byte()?;
        require(kind < 3, "kind of holder")?;
        if kind == 1 {
            return Ok(Self::Writer(WriterTerms { key: r.array()?, is_table_wide: r.flag()?, lifetime: r.number()? }));
        }
        let view = ViewTerms {
            tags: (kind == 2).then(|| columns(r)).transpose()?,
            name: r.text()?.to_owned(),
            fields: option(r, columns)?,
            times: r.signed()?..r.signed()?,
            resolution: option(r, Reader::number)?,
            opens: Opens(r.byte()?),
        };
        require(!view.times.is_empty(), "view").map(|()| Self::View(view))
    }
}

impl Fact {
    fn write(&self, out: &mut Vec<u8>) {
        let mut start = |kind: u8, holder: Option<&u32>| {
            out.push(kind);
            holder.into_iter().for_each(|&holder| out.put_unsigned(holder.into()));
        };
        match self {
            Self::Definition(definition) => {
                start(0, None);
                out.put_bytes(definition);
            }
            Self::Streams { ids, salt, tags } => {
                start(1, None);
                put_streams(out, ids);
                out.extend(salt);
                out.put_bytes(tags);
            }
            Self::Resolution { every, zone, grace, by } => {
                start(if by.is_some() { 13 } else { 2 }, None);
                out.put_bytes(every.as_bytes());
                out.put_bytes(zone.as_bytes());
                out.put_unsigned((*grace).into());
                by.iter().for_each(|tags| put_columns(out, tags));
            }
            Self::Format(number) => start(14, Some(number)),
            Self::Column { id, salt, declaration } => {
                start(15, Some(&id.0.into()));
                out.extend(salt);
                out.put_bytes(declaration);
            }
            Self::Pooled { resolution, pool, streams } => {
                start(16, Some(resolution));
                out.extend(pool.0);
                put_streams(out, streams);
            }
            Self::Widths(widths) => {
                start(17, None);
                put_widths(out, widths);
            }
            Self::Holder { salt, terms, filter } => {
                start(3, None);
                out.extend(salt);
                terms.write(out);
                out.put_bytes(filter);
            }
            Self::Grant { holder, grantee, is_granted } => {
                start(4, Some(holder));
                out.extend([u8::from(*is_granted), matches!(grantee, Grantee::Group(_)).into()]);
                match grantee {
                    Grantee::Key(key) => out.extend(key),
                    Grantee::Group(name) => out.put_bytes(name.as_bytes()),
                }
            }
            Self::Members { group, version, keys, keeper } => {
                start(if keeper.is_some() { 27 } else { 5 }, None);
                out.put_bytes(group.as_bytes());
                out.put_unsigned(*version);
                put_keys(out, keys);
                out.extend(keeper.iter().flatten());
            }
            Self::Owners(owners) => {
                start(18, None);
                out.put_bytes(owners);
            }
            Self::Restate(Restate { position, hashes, rotations, events, salt, generation }) => {
                start(19, None);
                out.put_unsigned(*position);
                out.put_list(hashes, |out, hash| out.extend(hash));
                out.put_list(rotations, |out, salt| out.extend(salt));
                out.put_unsigned(*events);
                out.extend(salt);
                out.put_unsigned((*generation).into());
            }
            Self::Restated => start(20, None),
            Self::Erasable(Erasable { since, era, check, before, tokens: (id, born) }) => {
                start(21, Some(since));
                out.put_unsigned((*era).into());
                out.extend(check);
                put_start(out, *before);
                out.extend(id.0);
                out.put_unsigned((*born).into());
            }
            Self::Kept(pasts) => {
                start(22, None);
                out.put_list(pasts, |out, (id, past)| {
                    out.extend(id.0);
                    past.write(out);
                });
            }
            Self::Numbered(count) => start(23, Some(count)),
            Self::Former(Former { view, chosen_by, keys, streams }) => {
                start(24, None);
                put_option(out, view.clone(), |out, view| Terms::View(view).write(out));
                put_columns(out, chosen_by);
                put_keys(out, keys);
                put_streams(out, streams);
            }
            Self::Admitted { rotations, keys } => {
                start(25, Some(rotations));
                put_keys(out, keys);
            }
            Self::Pruned(Pruned { entries, events, root }) => {
                start(26, None);
                out.put_unsigned(*entries);
                out.put_unsigned(*events);
                out.extend(root);
            }
            Self::Fence(tips) => {
                start(28, None);
                out.put_list(tips, |out, (track, tip)| {
                    track.write(out);
                    tip.write(out);
                });
            }
            Self::Expiry { holder, time } => {
                start(6, Some(holder));
                out.put_signed(*time);
            }
            Self::Reset { serial } => {
                start(11, None);
                out.put_unsigned(*serial);
            }
            Self::Succeeds { salt } => {
                start(12, None);
                out.put_bytes(salt);
            }
            Self::End { holder } => start(7, Some(holder)),
            Self::Rotation { salt, holders, streams } => {
                start(8, None);
                out.extend(salt);
                out.put_list(holders, |out, &holder| out.put_unsigned(holder.into()));
                put_option(out, streams.as_deref(), put_streams);
            }
            Self::Token { holder, streams, hash } => {
                start(9, Some(holder));
                put_streams(out, streams);
                out.extend(hash);
            }
            Self::Keys { holder, recipient, sealed } => {
                start(10, Some(holder));
                out.extend(recipient);
                out.put_bytes(sealed);
            }
        }
    }

    fn read(r: &mut Reader<'_>) -> Result<Self> {
        Ok(match r.byte()? {
            0 => Self::Definition(r.bytes()?.to_vec()),
            1 => Self::Streams { ids: streams(r)?, salt: r.array()?, tags: r.bytes()?.to_vec() },
            kind @ (2 | 13) => Self::Resolution {
                every: r.text()?.to_owned(),
                zone: r.text()?.to_owned(),
                grace: r.number()?,
                by: (kind == 13).then(|| columns(r)).transpose()?,
            },
            3 => Self::Holder { salt: r.array()?, terms: Terms::read(r)?, filter: r.bytes()?.to_vec() },
            4 => Self::Grant {
                holder: r.number()?,
                is_granted: r.flag()?,
                grantee: if r.flag()? { Grantee::Group(r.text()?.to_owned()) } else { Grantee::Key(r.array()?) },
            },
            kind @ (5 | 27) => Self::Members {
                group: r.text()?.to_owned(),
                version: r.unsigned()?,
                keys: r.list(Reader::array)?,
                keeper: (kind == 27).then(|| r.array()).transpose()?,
            },
            6 => Self::Expiry { holder: r.number()?, time: r.signed()? },
            7 => Self::End { holder: r.number()? },
            8 => Self::Rotation { salt: r.array()?, holders: r.list(Reader::number)?, streams: option(r, streams)? },
            9 => Self::Token { holder: r.number()?, streams: streams(r)?, hash: r.array()? },
            10 => Self::Keys { holder: r.number()?, recipient: r.array()?, sealed: r.bytes()?.to_vec() },
            11 => Self::Reset { serial: r.unsigned()? },
            12 => Self::Succeeds { salt: r.bytes()?.to_vec() },
            14 => Self::Format(r.number()?),
            15 => Self::Column { id: ColumnId(r.number()?), salt: r.array()?, declaration: r.bytes()?.to_vec() },
            16 => Self::Pooled { resolution: r.number()?, pool: StreamId(r.array()?), streams: streams(r)? },
            17 => Self::Widths(read_widths(r)?),
            18 => Self::Owners(r.bytes()?.to_vec()),
            19 => Self::Restate(Restate {
                position: r.unsigned()?,
                hashes: r.list(Reader::array)?,
                rotations: r.list(Reader::array)?,
                events: r.unsigned()?,
                salt: r.array()?,
                generation: r.number()?,
            }),
            20 => Self::Restated,
            21 => Self::Erasable(Erasable {
                since: r.number()?,
                era: r.number()?,
                check: r.array()?,
                before: start(r)?,
                tokens: (StreamId(r.array()?), r.number()?),
            }),
            22 => Self::Kept(r.list(|r| Ok((StreamId(r.array()?), Past::read(r)?)))?),
            23 => Self::Numbered(r.number()?),
            24 => Self::Former(Former {
                view: option(r, Terms::read_view)?,
                chosen_by: columns(r)?,
                keys: r.list(Reader::array)?,
                streams: streams(r)?,
            }),
            25 => Self::Admitted { rotations: r.number()?, keys: r.list(Reader::array)? },
            26 => Self::Pruned(Pruned { entries: r.unsigned()?, events: r.unsigned()?, root: r.array()? }),
            28 => {
                let tips: Vec<_> = r.list(|r| Ok((Track::read(r)?, Tip::read(r)?)))?;
                require(tips.is_sorted_by(|a, b| a.0 < b.0), "order of tracks").map(|()| Self::Fence(tips))?
            }
            _ => return Err(FormatError::Invalid("kind of fact")),
        })
    }
}

/// An entry, with its facts still encoded so that its signature can be checked first.
#[derive(Debug, Clone, Copy)]
pub struct Entry<'a> {
    /// Whether it begins a restatement.
    pub restates: bool,
    /// The hash of the entry before, or the table's id.
    pub previous: Hash,
    /// The writer's number; 0 for the owner.
    pub signer: u32,
    /// By the signer's clock, in microseconds since 1970.
    pub time: i64,
    /// All bytes before the signature.
    pub signed: &'a [u8],
    /// The signature.
    pub signature: &'a [u8; SIGNATURE_BYTES],
    facts: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The bytes to sign. The entry is these and then the signature.
    pub fn unsigned(previous: Hash, signer: u32, time: i64, facts: &[Fact]) -> Vec<u8> {
        let restates = matches!(facts.first(), Some(Fact::Restate(_)));
        let mut out = if restates { Format::RESTATEMENT } else { Format::ENTRY }.begin();
        out.extend(previous);
        out.put_unsigned(signer.into());
        out.put_signed(time);
        facts.iter().for_each(|fact| fact.write(&mut out));
        out
    }

    /// Splits a stored entry.
    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let (signed, signature) = bytes.split_last_chunk().ok_or(FormatError::Truncated)?;
        let restates = Format::ENTRY.is_newer(signed);
        let mut r = if restates { Format::RESTATEMENT } else { Format::ENTRY }.reader(signed)?;
        let (previous, signer, time) = (r.array()?, r.number()?, r.signed()?);
        Ok(Self { restates, previous, signer, time, signed, signature, facts: r.rest() })
    }

    /// Its facts. Stop at the first error.
    pub fn facts(&self) -> impl Iterator<Item = Result<Fact>> + use<'a> {
        let mut reader = Reader::new(self.facts);
        std::iter::from_fn(move || (!reader.rest().is_empty()).then(|| Fact::read(&mut reader)))
    }
}
