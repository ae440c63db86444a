//! Runs the gateway's own SQL, with the caller's rights.

use pgrx::datum::DatumWithOid;
use pgrx::{FromDatum, IntoDatum, Spi};

/// The first column of each row, but for NULLs.
pub fn query<T: FromDatum + IntoDatum>(sql: &str, arguments: &[DatumWithOid<'_>]) -> Vec<T> {
    let rows = Spi::connect_mut(|spi| {
        let rows = spi.update(sql, None, arguments)?;
        rows.filter_map(|row| row.get(1).transpose()).collect::<pgrx::spi::Result<_>>()
    });
    rows.unwrap_or_else(|cause| pgrx::error!("cannot run {sql}: {cause}"))
}

pub fn holds(sql: &str, arguments: &[DatumWithOid<'_>]) -> bool {
    query::<bool>(sql, arguments) == [true]
}

pub fn run(sql: &str, arguments: &[DatumWithOid<'_>]) {
    Spi::run_with_args(sql, arguments).unwrap_or_else(|cause| pgrx::error!("cannot run {sql}: {cause}"));
}
