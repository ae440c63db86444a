//! Plaintext: times, values, columns of points, and the statistics of them.

pub mod buckets;
pub mod decimal;
pub mod extremes;
pub mod moments;
pub mod points;
pub mod time;
pub mod value;
