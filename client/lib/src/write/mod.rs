//! Writing. Rows gather in a [`Spool`](crate::Spool), and one batch seals and sends them.

mod absorb;
#[cfg(feature = "internals")]
mod ahead;
mod alter;
pub mod batch;
pub mod chains;
pub mod define;
mod downsample;
pub mod envelopes;
pub mod existing;
mod feeding;
pub mod keys;
pub mod live;
pub mod locks;
pub mod pieces;
mod rebase;
pub mod removal;
pub mod rewrite;
mod room;
mod sealing;
mod taken;
pub mod upkeep;
pub mod writer;
