//! From points to sealed records, and back.

pub mod chunk;
pub mod cipher;
pub mod lanes;
