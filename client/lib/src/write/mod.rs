//! Writing. Rows gather in a [`spool::Spool`], and one batch seals and sends them.

#[cfg(feature = "internals")]
mod ahead;
pub mod batch;
pub mod chains;
mod doubt;
pub mod envelopes;
pub mod existing;
pub mod live;
pub mod masks;
mod matcher;
pub mod removal;
pub mod rewrite;
mod room;
pub mod sorted;
mod spill;
pub mod spool;
mod summaries;
mod together;
pub mod upkeep;
pub mod writer;
