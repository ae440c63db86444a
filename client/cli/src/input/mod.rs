//! Reads files as people save them, and never guesses in silence.
//!
//! A file is read twice, in constant memory. The [`Survey`] looks at every cell, so that kinds,
//! decimal marks and the order of day and month follow from the whole file. The [`Converter`] then
//! turns each row into values, or says what is wrong with it.

mod convert;
pub mod feed;
pub mod format;
pub mod infer;
pub mod options;
pub mod rejects;
mod survey;
pub mod value;

#[cfg(test)]
mod tests;

pub use convert::{Converter, recycle};
pub use survey::Survey;

/// A small document, such as a policy. `-` is standard input.
pub fn read_text(path: &std::path::Path) -> crate::error::Result<String> {
    std::io::read_to_string(format::source::open(path)?).map_err(format::source::read_error)
}
