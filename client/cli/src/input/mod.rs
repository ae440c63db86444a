//! Reads files as people save them, and never guesses in silence.
//!
//! A file is read twice, in constant memory. The [`Survey`] looks at every cell, so that kinds,
//! decimal marks and the order of day and month follow from the whole file. The [`Converter`] then
//! turns each row into values, or says what is wrong with it. Arrow and Parquet state their types, so
//! [`Frames`] reads them once.

pub mod arrays;
mod asides;
mod cell;
mod convert;
pub mod feed;
pub mod format;
mod frames;
pub mod infer;
pub mod options;
pub mod rejects;
mod survey;
pub mod value;

#[cfg(test)]
mod tests;

pub use convert::{Converter, recycle};
pub use frames::Frames;
pub use survey::Survey;

/// How some input is read, and how much of it has been.
pub struct Reading {
    pub plan: infer::plan::Plan,
    pub extent: infer::extent::Extent,
    /// In words: its format, and which columns hold the time and how that is read.
    pub input: String,
    pub time: String,
}

/// A small document, such as a policy. `-` is standard input.
pub fn read_text(path: &std::path::Path) -> crate::error::Result<String> {
    std::io::read_to_string(format::source::open(path)?).map_err(format::source::read_error)
}
