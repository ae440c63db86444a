//! Readers, writers and views for the table "t".

use crate::scene::{minute, rows, spec};
use crate::twin::{Question, Row, Twin};
use std::ops::Range;
use std::sync::Arc;
use timecrypt::Statistic::*;
use timecrypt::*;
use timecrypt_testkit::User;

pub const NOT_GRANTED: Option<ErrorKind> = Some(ErrorKind::NotGranted);
pub const UNVERIFIED: Option<ErrorKind> = Some(ErrorKind::Unverified);
pub const UNCONFIRMED: Option<ErrorKind> = Some(ErrorKind::Unconfirmed);

pub fn hour(hours: i64) -> Timestamp {
    minute(hours * 60)
}

/// A row of each host every 20 minutes.
pub fn hours_of(hosts: &[&str], hours: Range<i64>) -> Vec<Row> {
    hosts.iter().flat_map(|host| rows(host, (hours.start * 60..hours.end * 60).step_by(20))).collect()
}

/// The members of a policy for these hours.
pub fn during(hours: Range<i64>) -> String {
    format!(r#""from": "{}", "to": "{}""#, hour(hours.start), hour(hours.end))
}

pub fn hosts(hosts: &[&str]) -> Filter {
    Filter::all().tag("host", hosts.iter().copied())
}

pub fn policy(name: &str, members: &str) -> Policy {
    let comma = if members.is_empty() { "" } else { "," };
    format!(r#"{{"name": "{name}", "table": "t"{comma} {members}}}"#).parse().unwrap()
}

/// The count and the sum of `bytes` for each host and hour.
pub fn hourly() -> Question {
    Question { by: vec!["host"], every: Some(("1h", "1 h", "UTC")), ..Question::of("bytes", &[Count, Sum]) }
}

pub fn daily() -> Question {
    Question { every: Some(("1d", "1 day", "UTC")), ..hourly() }
}

impl Question {
    pub fn during(&self, hours: Range<i64>) -> Self {
        Self { from: Some(hour(hours.start)), to: Some(hour(hours.end)), ..self.clone() }
    }

    pub fn of_hosts(&self, hosts: &[&'static str]) -> Self {
        Self { only: Some(("host", hosts.iter().map(|&host| host.into()).collect())), ..self.clone() }
    }
}

/// An identity with its own role, which trusts the table's owner.
pub struct Guest {
    pub user: Arc<User>,
    pub key: PublicKey,
}

impl Guest {
    pub fn open(&self) -> Result<Table> {
        self.user.client().table("t")
    }

    pub fn table(&self) -> Table {
        self.open().unwrap()
    }
}

impl Twin {
    pub fn with_hours(hosts: &[&str], hours: Range<i64>) -> Self {
        let mut twin = Self::new(spec());
        twin.write(&hours_of(hosts, hours));
        twin
    }

    pub fn guest(&self, access: Access) -> Guest {
        let user = Arc::new(self.store.add_user());
        self.guests.lock().unwrap().push(user.clone());
        let client = user.client();
        client.home().accept_writing(self.table.owner(), "t").unwrap();
        self.table.set_access(&user.role, access).unwrap();
        Guest { key: client.home().public_key(), user }
    }

    pub fn view(&self, name: &str, members: &str) -> Vec<String> {
        self.table.create_view(&policy(name, members)).unwrap()
    }

    pub fn grant(&self, view: &str, reader: &Guest) -> Result<Vec<String>> {
        self.table.grant(view, &reader.key.into(), Leaks::Refuse)
    }

    /// Creates a view, and grants it to a new reader.
    pub fn reader(&self, name: &str, members: &str) -> Guest {
        let reader = self.guest(Access::Read);
        self.view(name, members);
        self.grant(name, &reader).unwrap();
        reader
    }

    pub fn writer(&self, filter: &Filter) -> Guest {
        let writer = self.guest(Access::Append);
        self.table.add_writer(writer.key, filter, Writer::LIFETIME).unwrap();
        writer
    }

    pub fn write_by(&mut self, table: &Table, rows: &[Row]) {
        table.write(&mut self.spool(rows)).unwrap();
        self.insert_plain(rows);
    }

    /// Checks that `table` answers `asked` as the plaintext table answers `granted`, and gives the notes.
    pub fn check_as(&mut self, table: &Table, asked: &Question, granted: &Question) -> Vec<Note> {
        let answer = table.query(&asked.query()).unwrap_or_else(|error| panic!("{asked:?}: {error}"));
        self.compare(granted, &answer).unwrap_or_else(|difference| panic!("{asked:?}:\n{difference}"));
        assert!(!answer.rows.is_empty());
        answer.notes
    }

    /// The generations of the keys that the stored digests of `bytes` are sealed under.
    pub fn generations(&mut self, condition: &str) -> Vec<u32> {
        let digests = self.store_says(&format!(
            "SELECT string_agg('digest:' || encode(bytes::bytea, 'hex'), '') FROM $.digests WHERE {condition}"
        ));
        let generation =
            |text| timecrypt_core::digest::groups(&hex::decode(text).unwrap()).unwrap()[0].key.scheme.generation;
        let all: std::collections::BTreeSet<_> = digests.split("digest:").skip(1).map(generation).collect();
        all.into_iter().collect()
    }
}

/// An error of this kind, with its message, detail and hint.
pub fn refusal<T>(result: Result<T>, kind: ErrorKind) -> String {
    let error = result.err().expect("it was not refused");
    assert_eq!(error.kind(), kind, "{error}");
    format!("{error} {}", error.hint().unwrap_or_default())
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
