//! The command as a user runs it, against a real store.

mod admin;
mod audit;
mod catalogue;
mod delete;
mod export;
mod follow;
mod gateway;
mod help_files;
mod import;
mod keys;
mod layers;
mod locks;
mod machine;
mod migrate;
mod oblivious;
mod passphrase;
mod public_key;
mod query;
mod real_files;
mod scripts;
mod service;
mod sharing;
mod statistics;
mod status;
mod user;
mod watch;
