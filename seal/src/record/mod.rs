//! From points to sealed records and their tree, and back.

pub mod chunk;
pub mod cipher;
pub mod grower;
pub mod lanes;
pub mod padding;
pub mod proof;
