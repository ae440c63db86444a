//! Honest servers and machines that fail, with real processes. Answers are compared with those of a
//! plaintext table that holds what was acknowledged.

mod clocks;
mod crowds;
mod disk;
mod disks;
mod keys;
mod kills;
mod outages;
mod overflow;
mod poolers;
mod replicas;
mod restores;
mod roles;
mod scene;
mod shards;
