//! Reading. [`verify`] is the only way from a reply of the store to a value.

mod cells;
mod columns;
mod gather;
mod gone;
pub mod inspect;
mod latest;
pub mod leg;
pub mod log_check;
pub mod note;
pub mod opener;
pub mod pager;
mod plan;
pub mod query;
pub mod reach;
pub mod scan;
pub mod selection;
mod sieve;
pub mod totals;
pub mod verify;
