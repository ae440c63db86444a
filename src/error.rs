//! Turns decoding failures into SQL errors.

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};
use timecrypt_core::codec::FormatError;

/// Raises an error with a detail.
pub fn raise(code: PgSqlErrorCode, message: String, detail: String, hint: Option<&str>) -> ! {
    let mut report = ErrorReport::new(code, message, "timecrypt").set_detail(detail);
    if let Some(hint) = hint {
        report = report.set_hint(hint);
    }
    report.report(PgLogLevel::ERROR);
    unreachable!("an ERROR does not return")
}

/// Raises the error for a value that could not be decoded.
#[cold]
pub fn malformed(code: PgSqlErrorCode, what: &str, error: FormatError) -> ! {
    let is_newer = matches!(error, FormatError::Version { found, known } if found > known);
    let hint = is_newer.then_some("Upgrade pg_timecrypt.");
    raise(code, format!("invalid {what}"), format!("The {what} is malformed: {error}."), hint)
}

pub trait OrRaise<T> {
    /// The decoded value, or an SQL error that calls it `what`.
    fn or_raise(self, what: &str) -> T;
}

impl<T> OrRaise<T> for Result<T, FormatError> {
    #[inline]
    fn or_raise(self, what: &str) -> T {
        self.unwrap_or_else(|error| malformed(PgSqlErrorCode::ERRCODE_INVALID_BINARY_REPRESENTATION, what, error))
    }
}
