//! What every release owes to those before it, and what it says to those after it.

mod catalogs;
mod freeze;
mod migration;
mod newer;
mod release;
mod scene;
mod server;
mod service;
mod stored;
// Shared with the target `cli`, which uses all of it.
#[allow(dead_code)]
#[path = "../cli/user.rs"]
mod user;
