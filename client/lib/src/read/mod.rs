//! Reading: plans the requests of a query or a scan, and puts its answer together from verified replies.

pub mod columns;
pub mod courses;
pub mod gather;
pub mod note;
pub mod pager;
pub mod query;
pub mod reach;
pub mod scan;
pub mod search;
pub mod selection;
pub mod subread;
