//! What pg_timecrypt's store and client share: field arithmetic and byte formats.
//!
//! This crate holds no keys and does no I/O. Decoding a value here says only that it is well
//! formed; the client decides whether it is genuine.
//!
//! It is internal, and has no stable Rust API: any release may change any item but [`ids::StreamId`],
//! which `timecrypt` re-exports. The bytes that it reads and writes are stable. Programs use `timecrypt`.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

pub mod codec;
pub mod digest;
pub mod fact;
pub mod feed;
pub mod field;
pub mod first_format;
pub mod head;
pub mod ids;
pub mod ladder;
pub mod link;
#[cfg(feature = "oblivious")]
pub mod oblivious;
pub mod outline;
#[cfg(feature = "public-key")]
pub mod public_key;
pub mod record;
pub mod reply;
pub mod request;
pub mod sum;
pub mod tree;
