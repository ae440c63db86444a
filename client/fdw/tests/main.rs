//! The gateway against a real store. Answers are compared with those of a plaintext hypertable.

mod age;
mod changes;
mod commits;
mod constraints;
mod copies;
mod ddl;
mod generated;
mod grafana;
mod hypertables;
mod identities;
mod keys;
mod leaks;
mod migration;
mod oblivious;
mod outages;
mod retention;
mod shapes;
mod sharing;
mod shortcuts;
mod snapshots;
mod statistics;
mod telegraf;
mod twin;
mod types;
mod versions;
mod writing;
