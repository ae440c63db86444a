//! The gateway against a real store. Answers are compared with those of a plaintext hypertable.

mod generated;
mod shapes;
mod twin;
