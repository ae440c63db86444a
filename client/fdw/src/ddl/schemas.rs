//! Where tables are encrypted: all of an *encrypted* schema, and those with a time column in a
//! *guarded* one. In an encrypted database, every schema of a user's but `local` is guarded.

use crate::error::{self, report};
use pgrx::pg_sys::{self, Oid};
use pgrx::prelude::*;

fn server_in(view: &str, schema: Oid) -> Option<String> {
    let sql = format!("SELECT server::pg_catalog.text FROM timecrypt.{view} WHERE id OPERATOR(pg_catalog.=) $1");
    let found = Spi::connect(|spi| spi.select(&sql, None, &[schema.into()])?.next().map_or(Ok(None), |row| row.get(1)));
    found.unwrap_or_else(|cause| error!("cannot read timecrypt.{view}: {cause}"))
}

/// The server for a new table in `schema`, if it is to be encrypted.
pub fn server_of(schema: Oid, is_series: bool) -> Option<String> {
    let guarded = || (is_series && crate::version::is_current()).then(|| server_in("_guarded_schemas", schema))?;
    server_in("_encrypted_schemas", schema).or_else(guarded)
}

/// Whether a time series must be encrypted where `relation` is.
pub fn guards(relation: Oid) -> bool {
    // SAFETY: the look-up takes any OID.
    server_of(unsafe { pg_sys::get_rel_namespace(relation) }, true).is_some()
}

/// Whether a column of this type makes a table a time series.
pub fn is_time(oid: Oid) -> bool {
    // SAFETY: the look-up gives a type or raises an error.
    oid != Oid::INVALID
        && matches!(
            unsafe { pg_sys::getBaseType(oid) },
            pg_sys::TIMESTAMPTZOID | pg_sys::TIMESTAMPOID | pg_sys::DATEOID
        )
}

pub fn refuse_series(name: &str) -> ! {
    report(error::NOT_SUPPORTED, format!("\"{name}\" would be a time series in plaintext"))
        .hint("Make an encrypted table with CREATE TABLE and fill it with INSERT, or use the schema \"local\".")
        .raise()
}
