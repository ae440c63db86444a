//! Keeps the library from working with the SQL objects of another release.

use crate::error::{self, report};
use pgrx::pg_sys;
use pgrx::prelude::FromDatum;

const LIBRARY: &str = env!("CARGO_PKG_VERSION");

/// Without SPI, since a commit has no snapshot to run a query in.
fn of_catalog() -> Option<String> {
    // SAFETY: this runs within a transaction. The row is a copy, and its column `extversion` is text.
    unsafe {
        let extension = pg_sys::get_extension_oid(c"timecrypt_fdw".as_ptr(), true);
        if extension == pg_sys::Oid::INVALID {
            return None;
        }
        let catalog = pg_sys::table_open(pg_sys::ExtensionRelationId, pg_sys::AccessShareLock as i32);
        let row = pg_sys::get_catalog_object_by_oid(catalog, pg_sys::Anum_pg_extension_oid as i16, extension);
        let (column, mut is_null) = (pg_sys::Anum_pg_extension_extversion as i32, false);
        let datum = (!row.is_null()).then(|| pg_sys::heap_getattr(row, column, (*catalog).rd_att, &mut is_null));
        pg_sys::table_close(catalog, pg_sys::AccessShareLock as i32);
        String::from_datum(datum?, is_null)
    }
}

/// Whether the database has the extension, with the objects that this library expects.
pub fn is_current() -> bool {
    // SAFETY: reads a variable. While an extension's script runs, its version is ahead of its objects.
    !unsafe { pg_sys::creating_extension } && of_catalog().as_deref() == Some(LIBRARY)
}

/// Raises an error that says which of the two to upgrade.
pub fn check() {
    let Some(catalog) = of_catalog().filter(|catalog| catalog != LIBRARY) else { return };
    let numbers = |version: &str| version.split('.').map(|number| number.parse::<u32>().ok()).collect::<Vec<_>>();
    let hint = if numbers(&catalog) < numbers(LIBRARY) {
        "To upgrade it, run ALTER EXTENSION timecrypt_fdw UPDATE as a superuser."
    } else {
        "Upgrade the package of timecrypt_fdw, and restart the server."
    };
    report(error::NOT_IN_PREREQUISITE_STATE, "timecrypt_fdw has another version in this database than its library")
        .detail(format!("The database has {catalog}, and the library is {LIBRARY}."))
        .hint(hint)
        .raise();
}
