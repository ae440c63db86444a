//! How a store and its tables are doing, and whether anything needs a person.

use crate::handle::Table;
use crate::handle::client::Client;
use crate::home::health::NO_TABLE;
use crate::read::query::Query;
use crate::read::selection::Selection;
use crate::write::upkeep::Waiting;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::tally::Statistic;
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};

/// Maintenance leaves nothing waiting for half as long.
const MOST_WAITING: i64 = 2 * 3600 * SECOND;
const MOST_UNAUDITED: i64 = 7 * 86_400 * SECOND;

/// Something that needs a person. It shows as a sentence that says what to do, and has no tag or value.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// The store does not answer, for this reason.
    Unreachable(String),
    /// An answer has not verified since this time, and no audit has passed after it.
    Unverified(Timestamp),
    /// A table cannot be read, for a reason of this kind.
    Unreadable(ErrorKind),
    /// A certificate has less than a quarter of its lifetime left, although maintenance renews it at half.
    CertificateEnds(Certificate),
    /// Small writes have waited for over two hours.
    Uncompacted,
    /// No audit has ended for a week.
    Unaudited,
    /// The table has a heartbeat, and a stream has missed three.
    Silent,
}

impl Problem {
    /// One word for its kind, for programs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::Unverified(_) => "unverified",
            Self::Unreadable(_) => "unreadable",
            Self::CertificateEnds(_) => "certificate",
            Self::Uncompacted => "uncompacted",
            Self::Unaudited => "unaudited",
            Self::Silent => "silent",
        }
    }
}

fn to_second(time: Timestamp) -> Timestamp {
    Timestamp(time.0 - time.0.rem_euclid(SECOND))
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAINTAIN: &str = "See that a gateway or `timecrypt maintain` runs for the owner.";
        match self {
            Self::Unreachable(reason) => write!(f, "It cannot be used: {reason}."),
            Self::Unverified(since) => write!(
                f,
                "An answer did not verify at {}. Run `timecrypt audit` with the table's name: \
                 it lists the damage, or finds none and clears this.",
                to_second(*since)
            ),
            Self::Unreadable(ErrorKind::NeedsUpgrade) => f.write_str("Its owner has to run `timecrypt upgrade`."),
            Self::Unreadable(_) => f.write_str("It cannot be read. `timecrypt query` with its name says why."),
            Self::CertificateEnds(Certificate { writer, ends }) => {
                let verb = if *ends < Timestamp::now() { "ended" } else { "ends" };
                write!(f, "The certificate of {writer} {verb} at {}. {MAINTAIN}", to_second(*ends))
            }
            Self::Uncompacted => write!(f, "Small writes have waited for hours. {MAINTAIN}"),
            Self::Unaudited => write!(f, "It has had no audit for a week. {MAINTAIN}"),
            Self::Silent => write!(f, "Its heartbeat has stopped, or the store shows an old state. {MAINTAIN}"),
        }
    }
}

/// A writer's permission.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Certificate {
    /// The writer.
    pub writer: PublicKey,
    /// When it ends, unless it is renewed.
    pub ends: Timestamp,
}

/// How one table is doing. What this identity has no keys for is left out.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TableStatus {
    /// Its name.
    pub name: String,
    /// The time of its latest row, verified.
    pub newest_row: Option<Timestamp>,
    /// What waits for compaction.
    pub waiting: Option<Waiting>,
    /// Those of its writers, the first to end first.
    pub certificates: Vec<Certificate>,
    /// When this home last came to the end of an audit.
    pub last_audit: Option<Timestamp>,
    /// When it last made a checkpoint.
    pub last_checkpoint: Option<Timestamp>,
    /// How many failed verifications it has ever noted.
    pub failed_verifications: u64,
    /// What needs a person.
    pub problems: Vec<Problem>,
}

/// How a store is doing.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Status {
    /// Whether it answered.
    pub is_reachable: bool,
    /// The failed verifications that were of no one table.
    pub failed_verifications: u64,
    /// What needs a person, beside the tables' problems.
    pub problems: Vec<Problem>,
    /// The tables that this identity can read, by name. Without the store, those that it has used.
    pub tables: Vec<TableStatus>,
}

/// Finds out the [`Status`] of a client's store. It keeps the tables open, so a second look costs little.
#[derive(Debug)]
pub struct Monitor {
    client: Client,
    tables: HashMap<String, Table>,
    has_others: bool,
}

/// Whether an error is the store's as a whole, and would come again for each table.
fn is_outage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted)
}

/// `None` for what this identity or this kind of client cannot know.
fn if_known<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotGranted | ErrorKind::Decayed) => Ok(None),
        result => result.map(Some),
    }
}

impl Monitor {
    /// A monitor of all that `client` can read. An oblivious client reads no rows for it.
    pub fn new(client: Client) -> Self {
        Self { client, tables: HashMap::new(), has_others: true }
    }

    /// Leaves out the tables that the store lists under another identity.
    #[must_use]
    pub fn only_own(self) -> Self {
        Self { has_others: false, ..self }
    }

    /// The client that it looks through.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Looks at the store now. What is wrong there is in the result; only a failure of the home's files is an error.
    /// A verification that fails here is noted in the home, and `tell` is called if it is its table's first.
    pub fn status(&mut self, mut tell: impl FnMut(&Error)) -> Result<Status> {
        let health = self.client.home().health().clone();
        let mut note = |error: &Error| health.note_failure(error).map(|is_first| is_first.then(|| tell(error)));
        // A store could leave a table out of its list.
        let pinned: HashMap<_, _> = self.client.home().pinned_tables(&self.client.store_name())?.into_iter().collect();
        let mut names: BTreeSet<_> = pinned.keys().filter(|name| !crate::catalog::is_unlisted(name)).cloned().collect();
        let mut status = Status { is_reachable: true, ..Status::default() };
        match self.client.tables() {
            Ok(listings) => {
                let (shown, others): (Vec<_>, Vec<_>) =
                    listings.into_iter().partition(|of| self.has_others || of.owner == self.client.home().first_key());
                others.iter().for_each(|listing| _ = names.remove(&listing.name));
                names.extend(shown.into_iter().map(|listing| listing.name));
            }
            Err(error) if error.kind() == ErrorKind::Unverified => _ = note(&error)?,
            Err(error) => status.set_unreachable(&error),
        }
        for name in names {
            let mut table = TableStatus { name, ..TableStatus::default() };
            let looked = if status.is_reachable { self.look_at(&mut table) } else { Ok(true) };
            match looked {
                Ok(true) => {}
                Ok(false) => continue,
                Err(error) if error.kind() == ErrorKind::Unverified => _ = note(&error.in_table(&table.name))?,
                Err(error) if is_outage(&error) && self.client.tables().is_err() => status.set_unreachable(&error),
                Err(error) if is_outage(&error) => {}
                Err(error) => table.problems.push(Problem::Unreadable(error.kind())),
            }
            if let Some(id) = self.tables.get(&table.name).map(Table::id).or(pinned.get(&table.name).copied()) {
                (table.last_audit, table.last_checkpoint) = (health.audits(&id)?.ended, health.checkpoint(&id)?);
            }
            let failures = health.failures(&table.name)?;
            table.failed_verifications = failures.count;
            table.problems.splice(..0, failures.open_since.map(Problem::Unverified));
            status.tables.push(table);
        }
        // The table may be unlisted, or one that only another home which reports here can read.
        for name in health.unsettled()?.into_iter().filter(|_| self.has_others && !self.client.is_lent()) {
            if status.tables.iter().all(|table| table.name != name) {
                let failures = health.failures(&name)?;
                let problems = failures.open_since.map(Problem::Unverified).into_iter().collect();
                status.tables.push(TableStatus {
                    name,
                    failed_verifications: failures.count,
                    problems,
                    ..TableStatus::default()
                });
            }
        }
        let failures = health.failures(NO_TABLE)?;
        status.failed_verifications = failures.count;
        status.problems.extend(failures.open_since.map(Problem::Unverified));
        Ok(status)
    }

    /// False if this identity has nothing of the table.
    fn look_at(&mut self, status: &mut TableStatus) -> Result<bool> {
        // The name may have come to mean another table.
        let open = self.tables.remove(&status.name).filter(|table| table.refresh().is_ok());
        let opened = open.map_or_else(|| self.client.table_if_exists(&status.name), |table| Ok(Some(table)));
        let Some(table) = if_known(opened)?.flatten() else { return Ok(false) };
        self.tables.insert(status.name.clone(), table.clone());
        let (definition, now) = (table.state().definition, Timestamp::now());
        let is_older = |time: Timestamp, micros: i64| now.0.saturating_sub(time.0) > micros;

        for writer in table.writers()? {
            let certificate = Certificate { writer: writer.key, ends: writer.expires };
            let is_ending = is_older(writer.expires, -(writer.lifetime.as_secs() as i64) * SECOND / 4);
            status.problems.extend(is_ending.then_some(Problem::CertificateEnds(certificate)));
            status.certificates.push(certificate);
        }
        status.certificates.sort_by_key(|certificate| certificate.ends);
        if self.client.is_oblivious() {
            return Ok(true);
        }

        if table.is_own() {
            let audits = self.client.home().health().audits(&table.id())?;
            let is_due = is_older(audits.ended.unwrap_or(audits.since), MOST_UNAUDITED);
            status.problems.extend(is_due.then_some(Problem::Unaudited));
        }
        let latest = Query::new(Selection::all()).measure(&definition.time().column.name, Statistic::Max);
        if let Some(answer) = if_known(table.query(&latest))? {
            if let Some(&Value::Time(time)) = answer.rows.first().and_then(|row| row.values.first()) {
                status.newest_row = Some(time);
            }
            let beats = table.heartbeat().zip(answer.read.as_of);
            let is_silent = beats.is_some_and(|(every, as_of)| is_older(as_of, 3 * every.as_secs() as i64 * SECOND));
            status.problems.extend(is_silent.then_some(Problem::Silent));
        }
        status.waiting = if_known(table.waiting())?;
        let is_stuck =
            status.waiting.and_then(|waiting| waiting.since).is_some_and(|since| is_older(since, MOST_WAITING));
        status.problems.extend(is_stuck.then_some(Problem::Uncompacted));
        Ok(true)
    }
}

impl Status {
    fn set_unreachable(&mut self, error: &Error) {
        self.is_reachable = false;
        let reason = if error.kind() == ErrorKind::Interrupted { "it does not answer" } else { error.message() };
        self.problems.push(Problem::Unreachable(reason.to_owned()));
    }
}
