//! The library against a real store. Answers are compared with those of a plaintext table.

mod histories;
mod twin;
