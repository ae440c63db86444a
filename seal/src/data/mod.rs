//! Plaintext: times, values, columns of points, and the statistics of them.

pub mod buckets;
pub mod course;
pub mod decimal;
pub mod moments;
pub mod points;
pub mod sketch;
pub mod tagged;
pub mod tally;
pub mod time;
pub mod value;
