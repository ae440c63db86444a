//! Talking to the store. Nothing in here trusts what comes back.

pub mod connection;
pub mod conninfo;
mod dial;
mod meter;
mod passfile;
mod tls;
