//! The scheme of pg_timecrypt: what is sealed under which key, what is signed, and how a store's
//! reply is verified. It opens no file or socket and reads no clock: bytes and times are arguments.
//!
//! | Read | For |
//! |---|---|
//! | [`crypto`] | The primitives: the PRF, the key trees, the homomorphic cipher and its MAC |
//! | [`data`], [`schema`] | The plaintext that is sealed. Neither has a key. |
//! | [`record`] | How a window's points become chunks, extremes and digests, and how those hash up to a root |
//! | [`directory`] | What owners and writers sign, and which keys each identity gets |
//! | [`verify`] | The only way from a store's reply to the value of a record |
//! | [`feed`] | Likewise for the rows of small commits, and how those are sealed |
//!
//! The crate is internal. Programs use `timecrypt`, and only what that re-exports is stable.

#![forbid(unsafe_code)]
// Its public items serve one crate, which has no use for these.
#![allow(clippy::len_without_is_empty, clippy::new_without_default)]

// From the bottom up: each module uses only those before it.

pub mod sync;

pub mod error;

pub mod limits;

pub mod crypto;

pub mod data;

pub mod schema;

pub mod record;

pub mod directory;

pub mod verify;

pub mod feed;
