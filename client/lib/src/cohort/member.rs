//! Joining a cohort and publishing to it.
//!
//! Masks take no nonce, so two versions of a bucket would give the analyst their difference. A
//! member therefore notes what it is about to publish in a file that counts as lost if it was ever
//! restored or copied. Without that file it publishes only buckets that have not ended yet.

use super::{Cohort, KIND, contribution_key};
use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::read::selection::Selection;
use crate::read::subread::{Granularity, Subread};
use crate::write::envelopes::Closing;
use std::ops::Range;
use timecrypt_core::codec::{Format, Reader, Writer};
use timecrypt_core::field::Element;
use timecrypt_seal::crypto::aead;
use timecrypt_seal::crypto::homac::elements;
use timecrypt_seal::crypto::prf::{Key, Label};
use timecrypt_seal::data::moments::Moments;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::Value;
use timecrypt_seal::directory::leaks::Leaks;
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::record::lanes;
use timecrypt_seal::sync::lock;

const BUCKETS_AT_ONCE: usize = 512;

/// A cohort that an identity has joined.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Membership {
    /// The cohort.
    pub cohort: Cohort,
    /// The table whose fields go into it.
    pub table: String,
    /// The streams of that table that do.
    pub filter: Filter,
    /// What it published before it left can still be subtracted from the totals of another.
    has_left: bool,
}

/// The buckets before `until` have been sealed, and `unsent` may not have reached the store.
#[derive(Default)]
pub struct Progress {
    until: i64,
    unsent: Vec<(i64, Vec<u8>)>,
}

impl Progress {
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_signed(self.until);
        out.put_list(&self.unsent, |out, (bucket, sealed)| {
            out.put_signed(*bucket);
            out.put_bytes(sealed);
        });
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        Some(Self {
            until: reader.signed().ok()?,
            unsent: reader.list(|r| Ok((r.signed()?, r.bytes()?.to_vec()))).ok()?,
        })
    }
}

impl Membership {
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        [&self.cohort.text, &self.table].iter().for_each(|text| out.put_bytes(text.as_bytes()));
        out.put_list(self.filter.tags().collect::<Vec<_>>(), |out, (tag, values)| {
            out.put_bytes(tag.as_bytes());
            out.put_list(values, |out, value| {
                out.push(value.is_null().into());
                out.put_bytes(value.to_string().as_bytes());
            });
        });
        out.push(self.has_left.into());
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let value = |r: &mut Reader<'_>| {
            Ok((r.flag()?, r.text()?.to_owned())).map(|(is_null, text)| if is_null { Value::Null } else { text.into() })
        };
        let mut reader = Reader::new(bytes);
        let (cohort, table) = (reader.text().ok()?.parse().ok()?, reader.text().ok()?.to_owned());
        let tags: Vec<(&str, Vec<Value<'_>>)> = reader.list(|r| Ok((r.text()?, r.list(value)?))).ok()?;
        Some(Self {
            cohort,
            table,
            filter: tags.into_iter().fold(Filter::all(), |filter, (tag, values)| filter.tag(tag, values)),
            has_left: reader.flag().ok()?,
        })
    }

    /// Another store can have another table of the same name, and a bucket is published only once.
    /// So joining pins the table, with this in place of a store.
    fn place(&self) -> String {
        format!("cohort {}", hex::encode(self.cohort.id))
    }

    /// Whether `table` is the one that joined.
    pub(crate) fn is_of(&self, table: &Table) -> Result<bool> {
        Ok(table.is_own()
            && table.name() == self.table
            && table.client().home().pinned(&self.place(), &self.table)?.is_none_or(|id| id == table.id()))
    }

    /// The lanes of each bucket that starts at one of `starts` and ends at the next, or at `end`.
    fn lanes(&self, table: &Table, starts: &[Timestamp], end: Timestamp) -> Result<Vec<Vec<Element>>> {
        let (cohort, state) = (&self.cohort, table.state());
        let (filter, attributes) = (self.filter.checked(&state.definition)?, state.definition.summed());
        let streams: Vec<_> = state.directory.streams.iter().filter(|stream| filter.matches(stream)).cloned().collect();
        let subread = Subread::new(&state.directory.ledger, &streams, starts[0]..end, Granularity::Points);
        let totals = Session::new(table.client()).totals(table, &state, subread, &cohort.cut().buckets)?;
        let of_bucket = |start: &Timestamp| {
            let tallies = totals.binary_search_by_key(start, |(start, _)| *start).ok().map(|at| &totals[at].1);
            let of_field = |name: &String| {
                let tally = tallies.and_then(|tallies| {
                    attributes.iter().zip(tallies).find(|(attribute, _)| attribute.column.name == *name)
                });
                let moments = tally
                    .map_or_else(Moments::default, |(attribute, tally)| tally.moments.as_float(attribute.column.kind));
                lanes::PARTS
                    .into_iter()
                    .zip(cohort.shape())
                    .flat_map(move |(part, count)| lanes::encode(&moments, KIND, part).into_iter().take(count))
            };
            cohort.fields.iter().flat_map(of_field).collect()
        };
        Ok(starts.iter().map(of_bucket).collect())
    }
}

/// A member's keys in a cohort.
struct Masker {
    index: usize,
    /// With each member; that with itself is not used.
    pairs: Vec<Key>,
    analyst: Key,
}

impl Masker {
    fn new(client: &Client, cohort: &Cohort) -> Result<Self> {
        // A cohort's id has its members' keys, so they stay in it by the ones that they had.
        let me = client.home().identity();
        let identity = cohort.members.iter().find_map(|&member| me.of(member)).unwrap_or(me);
        let index = cohort.members.binary_search(&identity.public_key());
        Ok(Self {
            index: index
                .map_err(|_| Error::usage(format!("this identity is not a member of the cohort {:?}", cohort.name)))?,
            pairs: cohort.members.iter().map(|member| identity.pair_key(*member, &cohort.id)).collect::<Result<_>>()?,
            analyst: identity.pair_key(cohort.analyst, &cohort.id)?,
        })
    }

    fn seal(&self, bucket: Timestamp, mut lanes: Vec<Element>) -> Result<(i64, Vec<u8>)> {
        for (other, pair) in self.pairs.iter().enumerate().filter(|(other, _)| *other != self.index) {
            let masks = elements(pair, Label::COHORT_MASK, &[&bucket.0.to_le_bytes()], lanes.len());
            lanes
                .iter_mut()
                .zip(masks)
                .for_each(|(lane, mask)| *lane = if self.index < other { *lane + mask } else { *lane - mask });
        }
        let (salt, plain): (_, Vec<u8>) =
            (timecrypt_seal::crypto::random()?, lanes.iter().flat_map(|lane| lane.to_bytes()).collect());
        let sealed = aead::seal(&contribution_key(&self.analyst, self.index, bucket, &salt), &[], &plain)?;
        Ok((bucket.0, [&Format::CONTRIBUTION.begin()[..], &salt, &sealed].concat()))
    }
}

impl Client {
    /// The cohorts that this identity has joined from this home.
    pub fn memberships(&self) -> Result<Vec<Membership>> {
        Ok(self.ever_joined()?.into_iter().filter(|membership| !membership.has_left).collect())
    }

    fn ever_joined(&self) -> Result<Vec<Membership>> {
        let mut all: Vec<_> =
            lock(&self.home().memberships).read()?.values().filter_map(|bytes| Membership::decode(bytes)).collect();
        all.sort_by(|a, b| a.cohort.name.cmp(&b.cohort.name));
        Ok(all)
    }

    fn progress(&self, cohort: &Cohort) -> Result<Option<Progress>> {
        Ok(lock(&self.home().published).read()?.get(&cohort.id[..]).and_then(|bytes| Progress::decode(bytes)))
    }

    /// Replaces the progress that ends at `until`, unless another process has moved it on.
    fn advance(&self, cohort: &Cohort, until: Option<i64>, progress: &Progress) -> Result<bool> {
        let mut is_current = false;
        lock(&self.home().published).update(|map| {
            is_current =
                map.get(&cohort.id[..]).and_then(|bytes| Progress::decode(bytes)).map(|known| known.until) == until;
            is_current.then(|| (cohort.id.to_vec(), progress.encode())).into_iter().collect()
        })?;
        Ok(is_current)
    }

    /// Opts in with the streams of `table` that `filter` matches. Gives what the member should be told.
    ///
    /// Buckets that have ended are published only `with_past`. With that, the caller vouches that
    /// this identity has never joined the cohort, from any machine.
    pub fn join_cohort(
        &self,
        cohort: &Cohort,
        table: &Table,
        filter: &Filter,
        with_past: bool,
        leaks: Leaks,
    ) -> Result<Vec<String>> {
        table.check_own("put it into a cohort")?;
        let (masker, definition) = (Masker::new(self, cohort)?, table.state().definition);
        for name in &cohort.fields {
            if !definition.attribute_as(name, false)?.column.kind.is_number() {
                return Err(Error::usage(format!("a cohort adds up numbers, and {name:?} is not one")));
            }
        }
        let membership = Membership {
            cohort: cohort.clone(),
            table: table.name().to_owned(),
            filter: filter.checked(&definition)?,
            has_left: false,
        };
        let (same, others): (Vec<_>, Vec<_>) =
            self.ever_joined()?.into_iter().partition(|other| other.cohort.id == cohort.id);
        let overlaps = |other: &&Membership| {
            other.table == membership.table && other.cohort.fields.iter().any(|f| cohort.fields.contains(f))
        };
        let mut notes: Vec<_> = others
            .iter()
            .filter(overlaps)
            .map(|other| {
                format!(
                    "totals of {:?} and {:?} can be subtracted, which opens whatever only one of them holds",
                    cohort.name, other.cohort.name
                )
            })
            .collect();
        if leaks == Leaks::Refuse && !notes.is_empty() {
            return Err(Error::new(ErrorKind::Unconfirmed, "this table's fields are or were in another cohort")
                .with_detail(format!("The {}.", notes.join("; "))));
        }

        if self.progress(cohort)?.is_none() {
            let has_joined = Session::new(self).store.has_contributed(cohort.id, masker.index)? || !same.is_empty();
            if with_past && has_joined {
                return Err(Error::usage(
                    "this identity has joined the cohort before, and has lost track of what it published",
                )
                .with_hint(
                    "Join without the past. For the buckets that are then missing, start a cohort with another name.",
                ));
            }
            let until = if with_past { cohort.from } else { cohort.from.max(cohort.cut().floor(Timestamp::now())) };
            notes.extend((until > cohort.from).then(|| format!("buckets before {until} will not be published")));
            self.advance(cohort, None, &Progress { until: until.0, unsent: Vec::new() })?;
        }
        self.home().pin(&membership.place(), table.name(), Some(table.id()))?;
        lock(&self.home().memberships).update(|_| vec![(cohort.id.to_vec(), membership.encode())]).map(|()| notes)
    }

    /// Stops publishing, after which the cohort has no more totals.
    pub fn leave_cohort(&self, cohort: &Cohort) -> Result<()> {
        lock(&self.home().memberships).update(|map| {
            let joined = map.get(&cohort.id[..]).and_then(|bytes| Membership::decode(bytes));
            joined
                .map(|joined| (cohort.id.to_vec(), Membership { has_left: true, ..joined }.encode()))
                .into_iter()
                .collect()
        })
    }

    /// Publishes the buckets that have closed, and gives their range. Rows that come later are not counted.
    pub fn publish(&self, membership: &Membership, closing: Closing) -> Result<Range<Timestamp>> {
        let (cohort, table, now) = (&membership.cohort, self.table(&membership.table)?, Timestamp::now());
        if !membership.is_of(&table)? {
            return Err(Error::usage(format!("another table {:?} joined the cohort", membership.table))
                .with_hint("Use the store that has it, or join again with this table."));
        }
        let (masker, filter) = (Masker::new(self, cohort)?, membership.filter.checked(&table.state().definition)?);
        let latest = if closing == Closing::Idle { now } else { latest_row(&table, &filter)?.unwrap_or(cohort.from) };
        let until = closing.until(&cohort.resolution, latest);

        let after_loss = Progress { until: cohort.from.max(cohort.cut().floor(now)).0, unsent: Vec::new() };
        self.advance(cohort, None, &after_loss)?;
        let mut progress = self.progress(cohort)?.unwrap_or(after_loss);
        let first = Timestamp(progress.until);
        loop {
            if !progress.unsent.is_empty() {
                self.send(cohort, masker.index, std::mem::take(&mut progress.unsent))?;
                self.advance(cohort, Some(progress.until), &progress)?;
            }
            let next = |start: &Timestamp| Some(cohort.cut().ceil(Timestamp(start.0 + 1)));
            let borders =
                std::iter::successors(Some(Timestamp(progress.until)), next).take_while(|border| *border <= until);
            let borders: Vec<_> = borders.take(BUCKETS_AT_ONCE + 1).collect();
            let Some((&end, starts)) = borders.split_last().filter(|(_, starts)| !starts.is_empty()) else { break };
            let sealed = starts
                .iter()
                .zip(membership.lanes(&table, starts, end)?)
                .map(|(start, lanes)| masker.seal(*start, lanes));
            let next = Progress { until: end.0, unsent: sealed.collect::<Result<_>>()? };
            if !self.advance(cohort, Some(progress.until), &next)? {
                break;
            }
            progress = next;
        }
        Ok(first..Timestamp(progress.until))
    }

    /// Maintenance runs unattended. In a copy of a home, it would publish a second version of each
    /// bucket, so someone has to say first that this is the home that publishes.
    pub(crate) fn publish_unattended(&self, membership: &Membership) -> Result<Range<Timestamp>> {
        if self.progress(&membership.cohort)?.is_none() {
            return Err(Error::new(ErrorKind::Local, "this home was copied or restored since it joined").with_hint(
                "If no other copy publishes, run `timecrypt cohort publish` here once. Otherwise leave the cohort here.",
            ));
        }
        self.publish(membership, Closing::Passed)
    }

    fn send(&self, cohort: &Cohort, member: usize, contributions: Vec<(i64, Vec<u8>)>) -> Result<()> {
        Session::new(self).store.put_contributions(cohort.id, member, contributions)
    }
}

fn latest_row(table: &Table, filter: &Filter) -> Result<Option<Timestamp>> {
    let matches = |stream: &timecrypt_seal::schema::stream::Stream| filter.matches(stream);
    let mut scan = table.scan(&Selection::all().streams(&matches), &[], crate::read::scan::Order::Descending)?;
    Ok(scan.next_row()?.map(|row| row.time()))
}
