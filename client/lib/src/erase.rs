//! Erasing: deleting rows and tags, and destroying their keys.

use crate::handle::client::Client;
use crate::handle::{State, Table};
use crate::restate::{Erasure, Plan};
use crate::write::batch::Batch;
use serde_json::json;
use std::collections::BTreeSet;
use std::sync::Arc;
use timecrypt_core::ids::{StreamId, Window};
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::stream::Stream;

const HEADER: &str = "timecrypt erasure receipt, format ";
const SIGNER: &str = "signer ";
const SIGNATURE: &str = "signature ";
/// Retention erases in steps of this many seconds.
const DAY: i64 = 86_400;

/// An owner's signed word of an erasure. Its text is a few lines, and names what was erased.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receipt {
    /// All but the last line.
    statement: String,
    signer: PublicKey,
    signature: Vec<u8>,
}

impl Receipt {
    /// The owner that signed it.
    pub fn signer(&self) -> PublicKey {
        self.signer
    }

    fn sign(client: &Client, lines: &[String]) -> Result<Self> {
        let signer = client.home().public_key();
        let statement = format!("{HEADER}1\n{}\n{SIGNER}{signer}\n", lines.join("\n"));
        Ok(Self { signature: client.home().identity().sign(Label::RECEIPT, statement.as_bytes())?, statement, signer })
    }
}

impl std::fmt::Display for Receipt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "{}{SIGNATURE}{}", self.statement, hex::encode(&self.signature))
    }
}

/// Reads what `Display` writes, and checks its signature.
impl std::str::FromStr for Receipt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lines: Vec<_> = text.trim_start_matches('\u{feff}').trim().lines().map(str::trim).collect();
        match lines.first().and_then(|line| line.strip_prefix(HEADER)) {
            Some("1") => {}
            Some(_) => return Err(Error::usage("the receipt has a newer format").with_hint("Upgrade timecrypt.")),
            None => return Err(Error::usage("that is not a receipt")),
        }
        let read = || {
            let (last, signed @ [.., signer]) = lines.split_last()? else { return None };
            let (signer, signature) =
                (signer.strip_prefix(SIGNER)?.parse().ok()?, hex::decode(last.strip_prefix(SIGNATURE)?).ok()?);
            Some(Self { statement: signed.join("\n") + "\n", signer, signature })
        };
        let is_signed = |of: &Self| of.signer.verifies(Label::RECEIPT, of.statement.as_bytes(), &of.signature);
        read().filter(is_signed).ok_or_else(|| Error::usage("the receipt is not the one that was signed"))
    }
}

/// What an erasure did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Erased {
    /// The streams that matched.
    pub streams: u64,
    /// The rows that they lost.
    pub rows: u64,
    /// The time that it went up to, which is a border of windows or of downsampled buckets.
    pub before: Option<Timestamp>,
    /// Those who were given keys of these streams through a view, with its name. They may keep them.
    pub readers: Vec<(PublicKey, String)>,
    /// The other owners, and present and earlier writers. Each destroys its keys when it next opens the table.
    pub writers: Vec<PublicKey>,
    /// What the owner should be told.
    pub notes: Vec<String>,
    /// All that but the notes, signed.
    pub receipt: Receipt,
}

/// The values that `filter` names or `erased` have, and no other stream has.
fn forgotten(directory: &Directory, filter: &Filter, erased: &[&Arc<Stream>]) -> Filter {
    let ids: BTreeSet<_> = erased.iter().map(|stream| stream.id).collect();
    let named = filter.tags().flat_map(|(tag, values)| values.iter().map(move |value| (tag, value)));
    let values: BTreeSet<_> = erased.iter().flat_map(|stream| stream.tags()).chain(named).collect();
    let is_gone = |&(tag, value): &(&str, &Value<'static>)| {
        let mut others = directory.streams_with(tag, std::slice::from_ref(value)).into_iter();
        !value.is_null() && others.all(|stream| ids.contains(&stream.id) || stream.tag(tag) != value)
    };
    values.into_iter().filter(is_gone).fold(Filter::all(), |gone, (tag, value)| gone.tag(tag, [value.clone()]))
}

/// The pools that a stream which matches `filter` is or may have been in.
fn pools_of(directory: &Directory, filter: &Filter) -> Result<BTreeSet<StreamId>> {
    let mut pools = BTreeSet::new();
    for (&id, derived) in directory.ledger.derived.iter().filter(|(_, derived)| derived.is_pool()) {
        let by = directory.names(directory.ledger.resolution(derived.resolution).by.as_deref())?.unwrap_or_default();
        let is_other = |pool: Arc<Stream>| {
            filter.tags().any(|(tag, values)| by.iter().any(|name| name == tag) && !values.contains(pool.tag(tag)))
        };
        pools.extend((!directory.shown(id).is_some_and(is_other)).then_some(id));
    }
    Ok(pools)
}

impl Batch {
    fn erase(&mut self, filter: &Filter, before: Option<Timestamp>) -> Result<Erased> {
        let (State { directory, definition }, table) = (self.state.clone(), self.table.clone());
        let filter = filter.checked(&definition)?;
        let before =
            before.map(|time| definition.kept_bucket(time.clamp(Timestamp::STORABLE.start, Timestamp::now())).start);
        let matching: Vec<_> = directory.streams.iter().filter(|stream| filter.matches(stream)).collect();
        let window = before.map(|time| definition.window.window(time));
        let erasure = match window.filter(|_| filter.is_all()) {
            Some(window) => Erasure { before: Some(window), ..Erasure::default() },
            None => Erasure {
                streams: matching.iter().map(|stream| (stream.id, window)).collect(),
                before: None,
                pools: pools_of(&directory, &filter)?,
                forgotten: if before.is_some() { Filter::all() } else { forgotten(&directory, &filter, &matching) },
            },
        };

        let ids: BTreeSet<_> = matching.iter().map(|stream| stream.id).collect();
        let me = table.client().home().identity().clone();
        let (mut readers, mut writers) = (BTreeSet::new(), BTreeSet::from_iter(table.owners()));
        for had in directory
            .audience(|_, _| false)
            .into_iter()
            .filter(|had| had.view.is_none() || had.streams.iter().any(|id| ids.contains(id)))
        {
            let keys = had.keys.into_iter().map(PublicKey);
            match had.view {
                Some(view) => readers.extend(keys.map(|key| (key, view.name.clone()))),
                None => writers.extend(keys),
            }
        }
        writers.retain(|key| me.of(*key).is_none());

        let restated = self.restate(&Plan { erasure: Some(erasure), ..Plan::default() })?;
        let mut notes = Vec::from_iter(restated.has_dropped_image.then(|| table.needs_image()));
        for (holder, has_ended) in &restated.narrowed {
            let name = holder.view().map(|view| format!("view {:?}", view.name));
            let name = name.or(holder.writer().map(|writer| format!("the certificate of {}", PublicKey(writer.key))));
            let what =
                if *has_ended { "named only what is erased, and has ended" } else { "no longer names what is erased" };
            notes.extend(name.map(|name| format!("{name} {what}")));
        }

        let after = &self.amendment.directory;
        let chosen: serde_json::Map<_, _> = filter
            .tags()
            .map(|(tag, values)| (tag.to_owned(), values.iter().map(ToString::to_string).collect()))
            .collect();
        let mut lines = vec![
            format!("table {} {}", hex::encode(table.id()), json!(table.name())),
            format!("erasure {} {}", after.ledger.era(), hex::encode(after.tip())),
            format!("time {}", self.amendment.time),
            format!("where {}", json!(chosen)),
        ];
        lines.extend(before.map(|time| format!("before {time}")));
        lines.extend([format!("streams {}", matching.len()), format!("rows {}", restated.rows)]);
        if after.ledger.erasable.is_some_and(|erasable| erasable.since > 0) {
            lines.push("except copies from before the table was made erasable".into());
        }
        lines.extend(readers.iter().map(|(key, view)| format!("reader {key} {}", json!(view))));
        lines.extend(writers.iter().map(|key| format!("writer {key}")));
        Ok(Erased {
            streams: matching.len() as u64,
            rows: restated.rows,
            before,
            readers: Vec::from_iter(readers),
            writers: Vec::from_iter(writers),
            notes,
            receipt: Receipt::sign(table.client(), &lines)?,
        })
    }
}

impl Table {
    fn check_erasable(&self) -> Result<()> {
        self.refresh()?;
        self.check_own("erase from it")?;
        if self.state().definition.append_only.is_some() {
            return Err(Error::new(ErrorKind::NotGranted, "nothing can be erased from an append-only table"));
        }
        Ok(())
    }

    /// Lets the keys of all that is written from now on be destroyed, and writes its rows again under such
    /// keys. Copies that the store has made so far stay as they are. Back up [`Self::erasure_key_file`], and
    /// copy it to the homes of the other owners and the writers, who need it from now on.
    pub fn make_erasable(&self) -> Result<()> {
        self.check_erasable()?;
        self.change("make it erasable", |batch| {
            if batch.state.directory.ledger.erasable.is_some() {
                return Ok(());
            }
            let first_key = Some(self.client().home().create_erasure_key(&self.id())?);
            batch.restate(&Plan { first_key, rotates: true, ..Plan::default() }).map(drop)
        })?;
        let since = self.state().directory.ledger.erasable.map_or(0, |erasable| erasable.since);
        self.rewrite(|_, _, span| span.scheme.generation < since)?;
        if since > 0 { self.downsample(true) } else { Ok(()) }
    }

    /// Deletes the streams that `filter` matches, or their rows `before` a time, and destroys their keys in
    /// this home. No copy of those rows, nor of a whole stream's tags, opens with what it holds then. That goes
    /// for streams which maintenance has retired too. `before` is rounded down to a window.
    ///
    /// It takes effect whole or not at all, and can be repeated. Earlier copies of [`Self::erasure_key_file`]
    /// still have the keys.
    pub fn erase(&self, filter: &Filter, before: Option<Timestamp>) -> Result<Erased> {
        self.check_erasable()?;
        if self.erasure_key_file().is_none() {
            return Err(Error::usage(format!("the table {:?} is not erasable", self.name()))
                .with_detail("Its keys are in the store, sealed to its owners, and the store can keep them.")
                .with_hint("`timecrypt erasable` changes that from now on. `timecrypt delete` deletes rows."));
        }
        self.recover_rows()?;
        self.change("erase from it", |batch| batch.erase(filter, before))
    }

    /// Erases the whole days before `expired`, if the table is erasable.
    pub(crate) fn erase_expired(&self, expired: Timestamp) -> Result<()> {
        let day = Timestamp(expired.0 - expired.0.rem_euclid(DAY * SECOND)).max(Timestamp::STORABLE.start);
        let due = |state: &State| -> Option<Window> {
            let window = state.definition.window.window(state.definition.kept_bucket(day).start);
            state.directory.ledger.erasable.filter(|erasable| erasable.before < window).map(|_| window)
        };
        if due(&self.state()).is_none() {
            return Ok(());
        }
        self.change("apply its retention", |batch| {
            let erasure = due(&batch.state).map(|window| Erasure { before: Some(window), ..Erasure::default() });
            if erasure.is_none() { Ok(()) } else { batch.restate(&Plan { erasure, ..Plan::default() }).map(drop) }
        })
    }
}
