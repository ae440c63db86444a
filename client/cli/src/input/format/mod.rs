//! From bytes to rows of cells, or to Arrow's batches.

pub mod columnar;
pub mod data;
pub mod delimited;
pub mod encoding;
pub mod flux;
pub mod header;
pub mod json;
pub mod keys;
pub mod layout;
pub mod line_protocol;
pub mod psql;
pub mod rows;
pub mod source;
