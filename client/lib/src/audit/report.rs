//! What an audit reports, and how the facts and batches of a history are put into words.

use std::ops::Range;
use timecrypt_core::fact::{Fact, Grantee, Terms};
use timecrypt_core::head::{Dead, Head, Span};
use timecrypt_core::ids::Window;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::buckets::describe_seconds;
use timecrypt_seal::data::time::{Timestamp, describe_ranges, hull, intersect, without};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::log::{Intent, SignedBatch};
use timecrypt_seal::directory::owners::Owners;
use timecrypt_seal::schema::{Attribute, Definition};

/// A report lists this many faults, and as many changes. It counts all.
const LISTED: usize = 10_000;

/// Something that no authorised writer signed, or that is missing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The stream's tags if this identity knows them, and else its id.
    pub stream: Option<String>,
    /// The times that it concerns.
    pub times: Option<Range<Timestamp>>,
    /// What is wrong, as a sentence.
    pub what: String,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stream.iter().try_for_each(|stream| write!(f, "stream {stream}: "))?;
        self.times.iter().try_for_each(|times| write!(f, "{}: ", describe_ranges(std::slice::from_ref(times))))?;
        f.write_str(&self.what)
    }
}

/// Why rows changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Rows were added to a time that the checkpoint had passed.
    LateRows,
    /// Rows were updated, deleted or replaced, or one of their columns was dropped or renamed.
    Correction,
    /// Rows were downsampled or have expired, in a range for which the owner had signed that.
    Retention,
    /// Signed as retention, but the heads leave room for rows outside the owner's range to have gone
    /// too. A gap in the rows beside that range looks the same.
    ClaimedRetention,
    /// Rows were sealed again. That they are the same rows is their signer's word.
    Compaction,
    /// Envelopes were sealed again or dropped.
    Envelopes,
    /// Rows were deleted, and their keys destroyed.
    Erasure,
    /// A part of the history since the checkpoint has been pruned, so rows of any stream may have changed or gone unlisted.
    Pruned,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::LateRows => "late rows",
            Self::Correction => "correction",
            Self::Retention => "retention",
            Self::ClaimedRetention => "claimed retention",
            Self::Compaction => "compaction",
            Self::Envelopes => "envelopes",
            Self::Erasure => "erasure",
            Self::Pruned => "pruned",
        })
    }
}

/// A signed change to rows that were there before.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// When it was signed, by the signer's clock.
    pub time: Timestamp,
    /// Who signed it.
    pub signer: PublicKey,
    /// As in [`Fault::stream`].
    pub stream: String,
    /// Times that contain all rows concerned.
    pub times: Range<Timestamp>,
    /// How many records it dropped or, for late rows, added.
    pub records: u64,
    /// Why.
    pub reason: Reason,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { time, signer, stream, records, reason, .. }, times) = (self, std::slice::from_ref(&self.times));
        let plural = if *records == 1 { "" } else { "s" };
        write!(f, "{time} {reason}: stream {stream} {}, {records} record{plural}, by {signer}", describe_ranges(times))
    }
}

/// A signed decision about who may read or write, or about what is kept.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// When it was signed, by the owner's clock.
    pub time: Timestamp,
    /// What was decided, in words.
    pub what: String,
    /// Whether it follows the checkpoint in the history, whatever its time says.
    pub is_after_checkpoint: bool,
}

/// The result of an audit. The table is sound if it has no faults.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// Events that have their place in the history.
    pub events: u64,
    /// Later ones that wait for it, and that no checkpoint covers.
    pub queued: u64,
    /// Records that were checked against the signed log.
    pub records: u64,
    /// Those whose digests and extremes were also computed again from their points.
    pub recomputed: u64,
    /// Rollup rows and summaries that were computed again from their records.
    pub rollups: u64,
    /// Envelopes that were compared with their rows.
    pub envelopes: u64,
    /// The first faults.
    pub faults: Vec<Fault>,
    /// How many there are.
    pub fault_count: u64,
    /// The first changes: to what the checkpoint covered, or without one, all corrections and retention.
    pub changes: Vec<Change>,
    /// How many there are.
    pub change_count: u64,
    /// Grants, revocations and policies, in order.
    pub decisions: Vec<Decision>,
}

impl Report {
    pub(super) fn fault(&mut self, stream: Option<String>, times: Option<Range<Timestamp>>, what: impl Into<String>) {
        let times = times.map(|times| intersect(&times, &Timestamp::STORABLE));
        self.fault_count += 1;
        self.faults.extend((self.faults.len() < LISTED).then(|| Fault { stream, times, what: what.into() }));
    }

    pub(super) fn check_sound(&self) -> timecrypt_seal::error::Result<()> {
        let error = |fault: &Fault| timecrypt_seal::error::Error::unverified(fault.to_string());
        self.faults.first().map_or(Ok(()), |fault| Err(error(fault).with_hint("`timecrypt audit` lists all faults.")))
    }

    pub(super) fn change(&mut self, change: Change) {
        let change = Change { times: intersect(&change.times, &Timestamp::STORABLE), ..change };
        self.change_count += 1;
        self.changes.extend((self.changes.len() < LISTED).then_some(change));
    }
}

// Puts the facts of a directory into words.

fn holder(directory: &Directory, number: u32) -> String {
    match directory.ledger.holder(number).map(|holder| &holder.terms) {
        Ok(Terms::View(view)) => format!("view {:?}", view.name),
        Ok(Terms::Writer(writer)) => format!("writer {}", PublicKey(writer.key)),
        Err(_) => String::new(),
    }
}

/// Whether `after` gives the stored records the meaning that they had.
pub fn keeps_meaning(before: &Definition, after: &Definition) -> bool {
    let is_alike = |a: &Attribute, b: &Attribute| a.id != b.id || a == b;
    let meaning = |of: &Attribute| (of.id, of.column.kind, of.column.role, of.since, of.salt);
    let is_kept = |old: &Attribute, new: &Attribute| meaning(old) == meaning(new) && new.is_dropped >= old.is_dropped;
    (before.window, before.epoch) == (after.window, after.epoch)
        && before.settled().into_iter().all(|old| after.attributes.iter().any(|new| is_kept(old, new)))
        && before.derived.iter().all(|old| after.derived.iter().all(|new| is_alike(old, new)))
}

/// The columns with values that have been dropped or renamed, in words.
pub fn altered<'a>(before: &'a Definition, after: &'a Definition) -> impl Iterator<Item = String> + 'a {
    before.settled().into_iter().filter_map(|old| {
        let new = after.attributes.iter().find(|new| new.id == old.id && new.column.name != old.column.name)?;
        let (old, name) = (&old.column.name, &new.column.name);
        Some(if new.is_dropped {
            format!("dropped the column {old:?}")
        } else {
            format!("renamed the column {old:?} to {name:?}")
        })
    })
}

fn policies(before: Option<&Definition>, after: &Definition, time: Timestamp) -> Option<String> {
    let retention = (before.and_then(|before| before.retention.as_ref()) != after.retention.as_ref()).then(|| {
        format!("set the retention to {}", after.retention.as_ref().map_or("none".into(), ToString::to_string))
    });
    // What the policy calls for by then is no new decision.
    let time = time.min(Timestamp::now()).max(Timestamp::STORABLE.start);
    let is_due = |before: &Definition| before.aged(time).is_ok_and(|(aged, _)| aged.downsampled == after.downsampled);
    let downsampled = before.filter(|before| before.downsampled != after.downsampled && !is_due(before));
    let downsampled = downsampled.map(|_| {
        format!("downsampled: {}", after.decayed().iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))
    });
    let grace = after.append_only.filter(|_| before.and_then(|before| before.append_only) != after.append_only);
    let grace = grace.map(|seconds| format!("made the table append-only after {}", describe_seconds(seconds.into())));
    let altered = before.into_iter().flat_map(|before| altered(before, after));
    [retention, downsampled, grace].into_iter().flatten().chain(altered).reduce(|a, b| format!("{a}, and {b}"))
}

/// `directory` has the fact, and `before` is the definition without it.
pub fn describe(fact: &Fact, time: Timestamp, before: Option<&Definition>, directory: &Directory) -> Option<String> {
    Some(match fact {
        Fact::Definition(_) => return policies(before, directory.definition().ok()?, time),
        Fact::Holder { terms: Terms::View(view), .. } => {
            format!("created view {:?}: {}", view.name, directory.describe(view).ok()?)
        }
        Fact::Holder { terms: Terms::Writer(writer), .. } => {
            format!(
                "authorised writer {} for {} streams",
                PublicKey(writer.key),
                if writer.is_table_wide { "all" } else { "some" }
            )
        }
        Fact::Grant { holder: view, grantee, is_granted } => {
            let whom = match grantee {
                Grantee::Key(key) => PublicKey(*key).to_string(),
                Grantee::Group(name) => format!("group {name:?}"),
            };
            let (verb, preposition) = if *is_granted { ("granted", "to") } else { ("revoked", "from") };
            format!("{verb} {} {preposition} {whom}", holder(directory, *view))
        }
        Fact::Members { group, keys, .. } => {
            let members: Vec<_> = keys.iter().map(|key| PublicKey(*key).to_string()).collect();
            format!("set the members of group {group:?} to [{}]", members.join(", "))
        }
        Fact::Expiry { holder: writer, time } => {
            format!("let {} write until {}", holder(directory, *writer), Timestamp(*time))
        }
        Fact::End { holder: number } => format!("ended {}", holder(directory, *number)),
        Fact::Format(format) if before.is_some() => format!("upgraded the table to format {format}"),
        Fact::Reset { .. } if before.is_some() => RESET.into(),
        Fact::Erasable(erasable) => erasure(erasable.era),
        Fact::Pruned(pruned) => format!("pruned the first {} events of the history", pruned.events),
        _ => return None,
    })
}

const RESET: &str = "accepted a restored backup";

fn erasure(era: u32) -> String {
    if era == 0 { "made the table erasable".into() } else { format!("destroyed keys, in erasure {era}") }
}

pub fn describe_owners(before: &Owners, after: &Owners) -> Vec<String> {
    let mut decisions = Vec::new();
    for lineage in after.lineages().filter(|lineage| !before.keys().contains(&lineage.present())) {
        let (new, old) = (lineage.present(), before.lineages().find(|old| lineage.has(old.origin())));
        decisions.push(match old {
            Some(old) if old.recoveries() < lineage.recoveries() => {
                format!("recovered owner {} as {new}", old.present())
            }
            Some(old) => format!("rotated owner {} to {new}", old.present()),
            None => format!("added owner {new}"),
        });
    }
    let removed = before.lineages().filter(|old| !after.has(old.origin()));
    decisions.into_iter().chain(removed.map(|old| format!("removed owner {}", old.present()))).collect()
}

/// What a restatement says that was not so before, apart from the owners and the definition.
pub fn describe_restatement(before: &Directory, after: &Directory, time: Timestamp) -> Vec<String> {
    let (old, new) = (&before.ledger, &after.ledger);
    let mut decisions = Vec::from_iter((new.reset > old.reset).then(|| RESET.to_owned()));
    decisions.extend(
        new.erasable.filter(|erasable| Some(erasable.era) != old.erasable.map(|of| of.era)).map(|of| erasure(of.era)),
    );
    let ended = old.holders().filter(|known| known.is_live() && new.holder(known.number).is_err());
    decisions.extend(ended.map(|known| format!("ended {}", holder(before, known.number))));
    for now in new.holders() {
        let (known, holder) =
            (old.holder(now.number).ok().filter(|known| known.is_live() && known.terms == now.terms), now.number);
        let created =
            known.is_none().then(|| Fact::Holder { salt: now.salt, terms: now.terms.clone(), filter: Vec::new() });
        let (had, expiry) = (known.map(|known| known.grantees.clone()).unwrap_or_default(), now.expiry(u64::MAX));
        let renewed = Some(Fact::Expiry { holder, time: expiry.0 })
            .filter(|_| now.writer().is_some() && known.is_none_or(|known| known.expiry(u64::MAX) != expiry));
        let grants = had.symmetric_difference(&now.grantees).map(|grantee| Fact::Grant {
            holder,
            grantee: grantee.clone(),
            is_granted: !had.contains(grantee),
        });
        decisions.extend(
            created.into_iter().chain(renewed).chain(grants).filter_map(|fact| describe(&fact, time, None, after)),
        );
    }
    for (group, now) in
        new.groups.iter().filter(|(name, now)| old.groups.get(*name).is_none_or(|known| known.keys != now.keys))
    {
        let members = Fact::Members {
            group: group.clone(),
            version: now.version,
            keys: now.keys.iter().map(|key| key.0).collect(),
            keeper: None,
        };
        decisions.extend(describe(&members, time, None, after));
    }
    decisions
}

// Says why a batch dropped records, as far as its heads bear out its signer's word.
//
// A head gives the windows at the ends of its spans only. Records that go from the middle of a span
// lie somewhere between the kept ones on either side.

/// Records that came after the checkpoint, and whose heads do not show whether any of them is late.
pub struct Unplaced {
    pub time: Timestamp,
    pub signer: PublicKey,
    /// A record before this window is late,
    pub horizon: Window,
    /// unless it stands for those that its batch dropped here.
    pub replaced: Option<Range<Window>>,
}

impl Unplaced {
    pub fn is_late(&self, windows: &Range<Window>) -> bool {
        windows.start < self.horizon && self.replaced.as_ref().is_none_or(|old| intersect(old, windows).is_empty())
    }
}

/// The span of `head` that holds `records`, which are what [`Head::dead_in`] gave for it.
pub fn span_of<'a>(head: &'a Head, records: &Dead) -> Option<&'a Span> {
    head.spans.iter().find(|span| span.last.chain == records.chain && *records.seqs.end() <= span.last.seq)
}

pub fn count(records: &Dead) -> u64 {
    records.seqs.end() - records.seqs.start() + 1
}

/// One head's step to the next.
pub struct Step<'a> {
    pub definition: &'a Definition,
    pub batch: &'a SignedBatch,
    pub old: &'a Head,
    pub new: &'a Head,
    pub added: &'a [Dead],
}

impl Step<'_> {
    /// The windows of what was added with points, or else downsampled.
    fn refilled(&self, downsampled: bool) -> Option<Range<Window>> {
        let is_alike =
            |added: &&Dead| span_of(self.new, added).is_some_and(|span| (span.downsampled_width > 0) == downsampled);
        self.added.iter().filter(is_alike).map(|added| added.windows.clone()).reduce(hull)
    }

    fn retention(&self, dead: &Dead) -> Reason {
        // Or a batch dated far ahead could expire everything.
        let time = self.batch.time.min(Timestamp::now()).max(Timestamp::STORABLE.start);
        let expired = self.definition.aged(time).ok().and_then(|(_, expired)| expired);
        let mut allowed = if self.refilled(true).is_some() { self.definition.downsampled_times() } else { Vec::new() };
        allowed.extend(expired.map(|expired| Timestamp::STORABLE.start..expired));
        let times = |windows: Range<Window>| intersect(&self.definition.window.times(&windows), &Timestamp::STORABLE);
        let is_allowed = |windows| without(&[times(windows)], &allowed).iter().all(Range::is_empty);

        let (Range { start, end }, span) = (dead.windows.clone(), span_of(self.old, dead));
        let starts = span.is_none_or(|span| span.first_seq == *dead.seqs.start());
        let ends = span.is_none_or(|span| span.last.seq == *dead.seqs.end());
        let is_possible = allowed.iter().any(|allowed| !intersect(allowed, &times(start..end)).is_empty())
            && (!starts || is_allowed(start..start.plus(1)))
            && (!ends || is_allowed(end.plus(-1)..end));
        match (is_possible, is_allowed(start.plus(1)..end.plus(-1))) {
            (false, _) => Reason::Correction,
            (true, false) => Reason::ClaimedRetention,
            (true, true) => Reason::Retention,
        }
    }

    pub fn reason(&self, dead: &Dead) -> Reason {
        let is_within = |all: Range<Window>| intersect(&all, &dead.windows) == dead.windows;
        match self.batch.intent {
            Intent::Compaction if self.refilled(false).is_some_and(is_within) => Reason::Compaction,
            Intent::Retention => self.retention(dead),
            Intent::Erasure => Reason::Erasure,
            _ => Reason::Correction,
        }
    }
}
