//! Plaintext: times, values, columns of points, and the statistics of them.

pub mod buckets;
pub mod cut;
pub mod decimal;
pub mod extremes;
mod jsonb;
pub mod moments;
pub mod points;
pub mod ranges;
pub mod tally;
pub mod time;
pub mod trend;
pub mod value;
