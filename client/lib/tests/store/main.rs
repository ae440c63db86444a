//! The library against a real store. Answers are compared with those of a plaintext table.

mod backup;
mod changes;
mod commits;
mod concurrency;
mod connecting;
mod examples;
mod existing;
mod forgery;
mod histories;
mod journal;
mod leaks;
mod limits;
mod live;
mod queries;
mod replays;
mod replies;
mod scale;
mod scene;
mod spools;
mod sums_in_sql;
mod tampering;
mod trust;
mod twin;
