//! Keeps the library from working with the SQL objects of another release.

use crate::error::{self, report};
use crate::pg;

const LIBRARY: &str = env!("CARGO_PKG_VERSION");

fn of_catalog() -> Option<String> {
    pg::extension_version(pg::extension(c"timecrypt_fdw")?)
}

/// Whether the database has the extension, with the objects that this library expects.
pub fn is_current() -> bool {
    // While an extension's script runs, its version is ahead of its objects.
    pg::extension_in_creation().is_none() && of_catalog().as_deref() == Some(LIBRARY)
}

/// For an event trigger, which thereby also fails if the library is not preloaded.
#[pgrx::pg_extern(sql = false)]
fn check_library() {
    if pg::extension_in_creation().is_none() && !pg::is_binary_upgrade() {
        check();
    }
}

/// Raises an error that says whether to upgrade the extension or the library.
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
