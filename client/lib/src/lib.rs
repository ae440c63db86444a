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
//! | find, create and drop tables | [`Client`] |
//! | write many rows at once | [`Spool`], [`Table::write`] |
//! | write rows as they come | [`Table::live_writer`] |
//! | delete or change rows | [`Table::delete`], [`Edit`], [`Snapshot::deletion`] |
//! | compute statistics | [`Query`], [`Table::query`] |
//! | read points | [`Table::scan`] |
//! | keep histograms, trends and filters in digests | [`Declaration`], [`Table::add_statistics`] |
//! | drop old points and keep their statistics | [`Retention`], [`Table::roll_up`] |
//! | compact, seal, renew and expire what is due | [`Table::maintain`] |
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

pub mod admin;
pub mod audit;
mod catalog;
mod client;
mod cohort;
mod crypto;
mod data;
mod derived;
mod error;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod fuzzing;
mod home;
mod json;
mod life;
pub mod limits;
mod maintain;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod measuring;
mod oblivious;
pub mod public_key;
mod read;
mod seal;
mod session;
mod share;
mod store;
mod sync;
mod table;
mod write;

pub use catalog::Listing;
pub use client::Client;
pub use cohort::member::Membership;
pub use cohort::{Cohort, CohortQuery};
pub use crypto::identity::PublicKey;
pub use data::buckets::{Buckets, parse_duration};
pub use data::tally::Statistic;
pub use data::time::Timestamp;
pub use data::value::{Kind, Value};
pub use derived::Declaration;
pub use derived::condition::Condition;
pub use derived::histogram::{Bin, Bins, Histogram, Quantile};
pub use error::{Error, ErrorKind, Result};
pub use home::{Home, read_passphrase};
pub use jiff;
pub use life::retention::Retention;
pub use life::tiers::Decayed;
pub use maintain::{MaintainOptions, Maintained, Published};
pub use oblivious::mirror::{MirrorOptions, Mirrored};
pub use read::inspect::{DigestOpener, OpenedDigest};
pub use read::note::Note;
pub use read::query::{Answer, AnswerRow, Query};
pub use read::scan::{Order, Scan, ScanRow};
pub use read::selection::Selection;
pub use read::verify::ReadCounts;
pub use session::Snapshot;
pub use share::Leaks;
pub use share::groups::Group;
pub use share::policy::Policy;
pub use share::views::{Grant, Grantee, View};
pub use share::writers::Writer;
pub use store::conninfo::StoreAddress;
pub use table::definition::{Column, Role, TableSpec};
pub use table::filter::Filter;
pub use table::reset::Restored;
pub use table::stream::Stream;
pub use table::{Access, Table};
pub use timecrypt_core::ids::StreamId;
pub use write::envelopes::Closing;
pub use write::existing::Existing;
pub use write::live::{LiveOptions, LiveWriter};
pub use write::removal::{Deletion, Edit};
pub use write::spool::{Mark, Spool, SpoolStream};
pub use write::upkeep::{Compacted, Due};
pub use write::writer::{WriteOptions, Written};
pub use zeroize::Zeroizing;

// The types that a change could tie to one thread.
const _: fn() = || {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<(Client, Table, Snapshot, Scan, ScanRow<'_>, Query<'_>, Answer, Error, DigestOpener)>();
    is_shared::<(Spool, Edit, Deletion, WriteOptions<'_>, LiveWriter, Membership, public_key::Decryptor)>();
};
