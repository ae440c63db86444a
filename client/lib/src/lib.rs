//! The client of pg_timecrypt: it seals time series for a store that is not trusted, and verifies
//! and decrypts what comes back. A result is verified or it is an error.
//!
//! ```no_run
//! use timecrypt::{Client, Column, Kind, Query, Selection, Statistic, TableSpec, Timestamp};
//!
//! // The identity in TIMECRYPT_HOME, and the store in TIMECRYPT_STORE.
//! let client = Client::from_environment()?;
//! let columns = [Column::time("time"), Column::tag("patient", Kind::Text), Column::field("bpm", Kind::Float8)];
//! let table = client.create_table(&TableSpec::new("heart", columns))?;
//!
//! let mut spool = table.spool()?;
//! spool.push(Timestamp::now(), &["p1".into()], &[61.5.into()])?;
//! table.write(&mut spool)?;
//!
//! let query = Query::new(Selection::all()).measure("bpm", Statistic::Avg).by("patient").every("1h".parse()?);
//! for row in table.query(&query)?.rows {
//!     println!("{:?} {} {}", row.time, row.tags[0], row.values[0]);
//! }
//! # Ok::<(), timecrypt::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | make or open an identity | [`Home`] |
//! | replace or restore one | [`Client::rotate_identity`], [`Client::recover_identity`] |
//! | find, create and drop tables | [`Client`] |
//! | write many rows at once | [`Spool`], [`Table::write`] |
//! | write rows as they come | [`Table::live_writer`] |
//! | delete or change rows | [`Table::delete`], [`Edit`], [`Snapshot::deletion`] |
//! | drop or rename columns, add unique keys | [`Alteration`], [`Table::alter`] |
//! | destroy the keys of some rows | [`TableSpec::erasable`], [`Table::erase`] |
//! | compute statistics | [`Query`], [`Table::query`] |
//! | read points | [`Table::scan`] |
//! | keep histograms, trends and filters in digests | [`Declaration`], [`Table::add_statistics`] |
//! | drop old points and keep their statistics | [`Retention`], [`Table::roll_up`] |
//! | compact, seal, renew and expire what is due | [`Table::maintain`] |
//! | see whether anything needs a person | [`Monitor`] |
//! | bring a table of an earlier release up to date | [`Table::upgrade`] |
//! | share a part of a table | [`Policy`], [`Table::create_view`], [`Table::grant`] |
//! | let a device write | [`Table::add_writer`] |
//! | hide from the store what is asked | [`Table::build_image`], [`Client::mirror`], [`Client::oblivious`] |
//! | add up several owners' data | [`Cohort`] |
//! | check all that a store keeps, and prove its history | [`audit`] |
//! | open a digest that was summed in SQL | [`DigestOpener`] |
//! | encrypt numbers of an ordinary table with a public key, unverified | [`public_key`] |
//!
//! The folder `examples/` has whole programs.
//!
//! # Threads
//!
//! Calls block: from async code, make them with `spawn_blocking`. Every type is `Send` and `Sync`.
//! A closure in a [`Selection`] or in [`WriteOptions`] runs on the thread that makes the call.
//!
//! # Stability
//!
//! Later releases keep this API, with the versions of [`jiff`] and [`Zeroizing`] that it re-exports.
//! They may reword messages and notes, and raise [`limits`]. Whatever the feature `internals` adds is
//! for this project's gateway, benchmark, fuzzer and tests, and may change in any release.

#![forbid(unsafe_code)]
#![deny(missing_docs, unnameable_types)]

// From the bottom up: each module uses only those before it.

mod home;

mod spool;

mod store;

mod handle;

mod read;

mod write;

mod catalog;

mod inspect;

mod groups;

#[cfg(feature = "public-key")]
pub mod public_key;

mod amend;

mod restate;

mod share;

mod cohort;

mod erase;

mod retention;

pub mod audit;

mod upgrade;

mod succession;

#[cfg(feature = "oblivious")]
mod oblivious;

mod maintain;

mod status;

mod watch;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod measuring;

#[cfg(all(feature = "internals", feature = "oblivious", feature = "public-key"))]
#[doc(hidden)]
pub mod fuzzing;

pub use store::admin;
pub use timecrypt_seal::limits;

pub use cohort::Cohort;
pub use cohort::analyst::CohortQuery;
pub use cohort::member::Membership;
pub use erase::{Erased, Receipt};
pub use groups::{Grantee, Group};
pub use handle::Table;
pub use handle::client::Client;
pub use handle::session::Snapshot;
pub use home::Home;
pub use home::health::Health;
pub use home::locks::{Lock, read_passphrase};
pub use inspect::{DigestOpener, OpenedDigest};
pub use jiff;
pub use maintain::{MaintainOptions, Maintained, Published};
#[cfg(feature = "oblivious")]
pub use oblivious::mirror::{MirrorOptions, Mirrored};
pub use read::note::Note;
pub use read::query::{Answer, AnswerRow, Query};
pub use read::scan::{Order, Scan, ScanRow};
pub use read::search::Top;
pub use read::selection::Selection;
pub use share::policy::Policy;
pub use share::reset::Restored;
pub use share::views::{Grant, View};
pub use share::writers::Writer;
#[cfg(feature = "internals")]
pub use spool::log::RowLog;
pub use spool::{Mark, Spool, SpoolStream, Written};
pub use status::{Certificate, Monitor, Problem, Status, TableStatus};
pub use store::Access;
pub use store::conninfo::StoreAddress;
pub use succession::{RecoverOptions, Succeeded};
pub use timecrypt_core::ids::StreamId;
pub use timecrypt_seal::crypto::identity::PublicKey;
pub use timecrypt_seal::data::buckets::{Buckets, parse_duration};
pub use timecrypt_seal::data::course::Course;
pub use timecrypt_seal::data::sketch::{Bounds, Quantile, Sketch};
pub use timecrypt_seal::data::tally::Statistic;
pub use timecrypt_seal::data::time::Timestamp;
pub use timecrypt_seal::data::value::{Kind, Value};
pub use timecrypt_seal::directory::leaks::Leaks;
pub use timecrypt_seal::directory::listing::Listing;
pub use timecrypt_seal::directory::terms::Filter;
pub use timecrypt_seal::error::{Error, ErrorKind, Result};
pub use timecrypt_seal::schema::alteration::{Alteration, Key};
pub use timecrypt_seal::schema::condition::Condition;
pub use timecrypt_seal::schema::downsampling::{Decayed, Retention};
pub use timecrypt_seal::schema::histogram::{Bin, Bins, Histogram};
pub use timecrypt_seal::schema::statistics::Declaration;
pub use timecrypt_seal::schema::stream::Stream;
pub use timecrypt_seal::schema::{Column, Role, TableSpec};
pub use timecrypt_seal::verify::ReadCounts;
pub use upgrade::Upgraded;
pub use watch::{Looked, Match, Watch};
pub use write::envelopes::Closing;
pub use write::existing::Existing;
#[cfg(feature = "internals")]
pub use write::keys::Duplicate;
pub use write::live::{LiveOptions, LiveWriter};
pub use write::removal::{Deletion, Edit};
pub use write::upkeep::{Compacted, Due, Waiting};
pub use write::writer::WriteOptions;
pub use zeroize::Zeroizing;

// The types that a change could tie to one thread.
const _: fn() = || {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<(Client, Table, Snapshot, Scan, ScanRow<'_>, Query<'_>, Answer, Error, DigestOpener)>();
    is_shared::<(Spool, Edit, Deletion, WriteOptions<'_>, LiveWriter, Membership, Monitor, Health)>();
    #[cfg(feature = "public-key")]
    is_shared::<public_key::Decryptor>();
};
