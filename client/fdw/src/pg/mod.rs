//! A safe layer over PostgreSQL's nodes, lists, datums, tuples and catalogs.
//!
//! # Safety
//!
//! - A pointer of PostgreSQL's becomes a handle ([`Ref`], [`List`], [`Memory`], [`Tuple`], [`Row`]) only
//!   through an `unsafe` constructor. A callback calls that, and passes the handle to safe code that is
//!   generic in its lifetime, so no handle outlives what it points to.
//! - PostgreSQL changes nodes while handles to them exist. So a handle never lends a Rust reference: each
//!   field is read or written through the pointer, as in a `Cell`.
//! - Whatever allocates a node or a datum takes the [`Memory`] to put it in, and has that lifetime.
//! - A [`Datum`] carries its type, which is checked wherever the datum is followed or stored.
//! - No `Drop` in this crate calls PostgreSQL.
//!
//! The layer takes two things on trust: that catalogs are read within a transaction, and that a plan or a
//! statement which is built from valid nodes means something to PostgreSQL.

mod backend;
mod catalog;
mod datum;
mod executor;
mod function;
mod index;
mod major;
mod node;
mod planner;
mod row_locks;
mod slot;
mod statement;

pub use backend::*;
pub use catalog::*;
pub use datum::*;
pub use executor::*;
pub use function::*;
pub use index::*;
pub use major::{SET_EXPRESSION, Storage, Updated, fill_routine, is_virtual, parse_type};
pub use node::*;
pub use planner::*;
pub use row_locks::*;
pub use slot::*;
pub use statement::*;

use std::ffi::{CStr, CString, c_char};

/// Empty for NULL.
///
/// # Safety
/// Any other pointer must be to a string that ends in a NUL.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}
