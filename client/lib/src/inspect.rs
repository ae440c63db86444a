//! Opens a digest that was summed by hand in SQL.
//!
//! Nothing says what was asked, so the answer says what the digest provably covers.

use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::digest::{self, GroupKey, TEXT_PREFIX};
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_core::link::Run;
use timecrypt_core::request::{Plan, Request, Source, join_positions};
use timecrypt_seal::data::moments::Moments;
use timecrypt_seal::data::tally::{Statistic, Tally};
use timecrypt_seal::data::time::{Timestamp, hull};
use timecrypt_seal::data::value::{Kind, Value};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::record::cipher::StreamCipher;
use timecrypt_seal::record::lanes;
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::verify::opener::{Event, Wanted};
use timecrypt_seal::verify::walk::Extent;

/// What a digest holds.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OpenedDigest {
    /// The name of its table.
    pub table: String,
    /// The field that it sums, or the time column if it counts rows.
    pub column: String,
    /// The kind of that column.
    pub kind: Kind,
    /// The streams whose records it holds.
    pub streams: Vec<Arc<Stream>>,
    /// From the start of its first window to the end of its last.
    pub times: Range<Timestamp>,
    /// How many records it holds. Each is live, and is in it once.
    pub records: u64,
    /// How many records those streams have in those times that it does not hold.
    pub left_out: u64,
    tally: Tally,
    has_squares: bool,
}

impl OpenedDigest {
    /// A statistic that follows from count, sum and squares. `None` for any other, and where the
    /// digest alone cannot give it closely enough, such as with a NaN among the values.
    pub fn statistic(&self, statistic: Statistic) -> Option<Value<'static>> {
        let is_known =
            statistic.needs_moments() && statistic.applies_to(self.kind) && statistic.follows_from(&self.tally.moments);
        (is_known && (self.has_squares || !statistic.needs_squares()))
            .then(|| self.tally.value(statistic, self.kind, None))
    }
}

/// Opens digests of any table that this identity can read.
#[derive(Debug)]
pub struct DigestOpener {
    client: Client,
    tables: Vec<Table>,
}

impl DigestOpener {
    /// It looks tables up as it needs them.
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), tables: Vec::new() }
    }

    /// Whether `text` starts like the text form of a `timecrypt.digest`.
    pub fn recognises(text: &str) -> bool {
        text.starts_with(TEXT_PREFIX)
    }

    fn table_of(&mut self, stream: StreamId) -> Result<Table> {
        let has_it = |table: &&Table| table.state().directory.shown(stream).is_some();
        if !self.tables.iter().any(|table| has_it(&table)) {
            // A table that cannot be opened matters only if no other has the stream.
            let (mut failure, listings) = (None, self.client.tables()?);
            self.tables = listings
                .iter()
                .filter_map(|listing| {
                    self.client
                        .open(&mut Session::new(&self.client), listing)
                        .map_err(|error| failure = Some(error))
                        .ok()
                })
                .collect();
            if let Some(error) = failure.filter(|_| !self.tables.iter().any(|table| has_it(&table))) {
                return Err(error);
            }
        }
        self.tables.iter().find(has_it).cloned().ok_or_else(|| {
            Error::new(ErrorKind::Unverified, "a digest is of no stream that this identity can read")
                .with_hint("It belongs to another identity or store, or it has been changed.")
        })
    }

    /// Verifies and decrypts the text form of a digest of one field.
    pub fn open(&mut self, text: &str) -> Result<OpenedDigest> {
        let bytes = text.strip_prefix(TEXT_PREFIX).and_then(|digits| hex::decode(digits).ok());
        let bytes = bytes.ok_or_else(|| Error::unverified("The text is not a whole digest."))?;
        let groups = digest::groups(&bytes)?;
        let table = self.table_of(groups[0].key.stream)?;
        let known = table.state();
        let is_known = |key: GroupKey| {
            known.directory.shown(key.stream).is_some()
                && known.directory.stream_keys(key.stream, key.scheme.generation).is_ok()
                && key.scheme.schema <= known.definition.schema
        };
        if !groups.iter().all(|group| is_known(group.key)) {
            table.refresh()?;
        }
        let state = table.state();
        let attribute = state.definition.summed().into_iter().find(|attribute| attribute.id == groups[0].key.column);
        let attribute = attribute.ok_or_else(|| Error::unverified("A digest is of a field that its table lacks."))?;
        let stream = |key: GroupKey| {
            Some((key.stream, state.directory.shown(key.stream).filter(|_| key.column == attribute.id)?))
        };
        let streams = groups.iter().map(|group| stream(group.key)).collect::<Option<BTreeMap<_, _>>>();
        let streams = streams.ok_or_else(|| Error::unverified("A digest mixes fields or tables."))?;
        let resolution_of = |id: &StreamId| state.directory.ledger.derived.get(id).map(|derived| derived.resolution);
        let resolution = resolution_of(&groups[0].key.stream);
        if streams.keys().any(|id| resolution_of(id) != resolution) {
            return Err(Error::usage("a digest mixes streams with their envelopes, and so counts rows twice")
                .with_hint("Select or group by the column \"stream\"."));
        }

        if !attribute.is_like_field() {
            return Err(Error::usage("a histogram or a trend is read with a query, not from a digest"));
        }
        let heads = Session::new(&self.client).heads(&table, streams.keys().copied().collect())?.heads;
        let heads: BTreeMap<_, _> =
            heads.iter().flatten().map(|verified| (verified.head.stream, &verified.head)).collect();
        verify(heads.len() == streams.len(), "The head of a stream is missing.")?;
        let (mut claimed, mut has_squares, mut runs) = (Moments::default(), true, Vec::new());
        for group in &groups {
            let keys = state.directory.stream_keys(group.key.stream, group.key.scheme.generation)?;
            verify(group.runs().all(|(run, _)| keys.is_genuine(&run.first)), "A link between two records is forged.")?;
            let (mut cipher, head) = (StreamCipher::new(keys), heads[&group.key.stream]);
            let moments = cipher.open_digest(&attribute, group, head, true).or_else(|error| {
                has_squares = false;
                let lacks_key = error.kind() == ErrorKind::NotGranted;
                if lacks_key { cipher.open_digest(&attribute, group, head, false) } else { Err(error) }
            });
            claimed.merge(moments?, attribute.column.kind);
            runs.extend(group.runs().map(|(run, _)| run));
        }

        // A reader can forge a tag, so the same records are summed again through their signed tree.
        let mut session = Session::new(&self.client);
        session.isolate();
        let request = Request {
            only: join_positions(runs.iter().map(Run::positions).collect()),
            plan: Plan::uniform(Window::ALL, Source::Total),
            digests_since: Some(attribute.since),
            ..Request::heads(streams.keys().copied().collect())
        };
        let mut wanted = Wanted::new(request.clone(), std::slice::from_ref(&attribute), &[], &[]);
        wanted.with_squares = has_squares;
        let (mut tally, mut records, mut windows) = (Tally::default(), 0, None);
        session.read(&table, &wanted, |_, event| {
            match event {
                Event::Moments { moments, .. } => tally.moments.merge(moments, attribute.column.kind),
                Event::Complete(extents) => {
                    let reach = |of: &Extent| {
                        Some(
                            of.windows()?.start
                                ..of.windows()?.end.plus(i64::from(of.span.downsampled_width.max(1)) - 1),
                        )
                    };
                    windows = extents.iter().filter_map(reach).chain(windows.take()).reduce(hull);
                    records += extents.iter().map(|extent| extent.records).sum::<u64>();
                }
                _ => {}
            }
            Ok(())
        })?;
        let named = runs.iter().map(Run::records).fold(0, u64::saturating_add);
        let windows = windows.filter(|_| records == named);
        let windows =
            windows.ok_or_else(|| Error::unverified("A digest holds a record twice, or one that is not live."))?;
        let mut parts = lanes::PARTS.into_iter().take(1 + usize::from(has_squares));
        let is_same = parts.all(|part| attribute.encode(&claimed, part) == attribute.encode(&tally.moments, part));
        verify(is_same, "A digest is not the sum of the records that its writers signed.")?;

        let (plan, mut stored) = (Plan::uniform(windows.clone(), Source::Total), 0);
        let request = Request { only: Vec::new(), plan, digests_since: None, ..request };
        let outcome = session.read(&table, &Wanted::sealed(request), |_, event| {
            if let Event::Complete(extents) = event {
                let with_it = extents.iter().filter(|extent| attribute.since <= extent.span.scheme.schema);
                stored += with_it.map(|extent| extent.records).sum::<u64>();
            }
            Ok(())
        })?;
        let heads = outcome.heads.iter().flatten().map(|verified| &verified.head).filter(|head| !head.feeds.is_empty());
        let subscribers: Vec<_> = heads.map(|head| crate::handle::feeds::Subscriber { head, read: &[] }).collect();
        session.each_fed(
            (&table, session.directory_length),
            &subscribers,
            |_| true,
            |_, parcels| {
                stored += parcels.iter().filter(|(_, parcel)| windows.contains(&parcel.window)).count() as u64;
                Ok(())
            },
        )?;
        Ok(OpenedDigest {
            table: table.name().to_owned(),
            column: attribute.column.name,
            kind: attribute.column.kind,
            streams: streams.into_values().collect(),
            times: match resolution.map(|number| &state.directory.ledger.resolution(number).cut) {
                Some(cut) => cut.start(windows.start)..cut.start(windows.end),
                None => state.definition.window.times(&windows),
            },
            has_squares,
            records,
            left_out: stored.saturating_sub(records),
            tally,
        })
    }
}
