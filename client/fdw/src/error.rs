//! Errors, and their SQLSTATEs. `docs/gateway.md` lists them.

use crate::pg::c_text;
use pgrx::pg_sys;
use timecrypt::{Error, ErrorKind};

pub type SqlState = &'static [u8; 5];

/// The store's answer did not verify. The class is this extension's own.
pub const UNVERIFIED: SqlState = b"TC001";
pub const NOT_SUPPORTED: SqlState = b"0A000";
pub const TIME_OUT_OF_RANGE: SqlState = b"22008";
pub const INVALID_PARAMETER: SqlState = b"22023";
pub const NOT_NULL_VIOLATION: SqlState = b"23502";
pub const INSUFFICIENT_PRIVILEGE: SqlState = b"42501";
pub const DATATYPE_MISMATCH: SqlState = b"42804";
pub const UNDEFINED_TABLE: SqlState = b"42P01";
pub const DUPLICATE_TABLE: SqlState = b"42P07";
pub const INVALID_TABLE_DEFINITION: SqlState = b"42P16";
pub const NOT_IN_PREREQUISITE_STATE: SqlState = b"55000";
pub const INVALID_OPTION: SqlState = b"HV00D";

/// An error that has not been raised yet. pgrx's own reports cannot carry a new SQLSTATE.
#[must_use]
pub struct Report(pg_sys::ErrorData);

pub fn report(state: SqlState, message: impl AsRef<str>) -> Report {
    Report(pg_sys::ErrorData {
        elevel: pg_sys::PGERROR as i32,
        sqlerrcode: state.iter().rev().fold(0, |code, character| code << 6 | i32::from(character - b'0')),
        message: c_text(message.as_ref()),
        filename: c"timecrypt_fdw".as_ptr(),
        funcname: c"timecrypt_fdw".as_ptr(),
        ..Default::default()
    })
}

impl Report {
    pub fn detail(mut self, detail: impl AsRef<str>) -> Self {
        self.0.detail = c_text(detail.as_ref());
        self
    }

    pub fn hint(mut self, hint: impl AsRef<str>) -> Self {
        self.0.hint = c_text(hint.as_ref());
        self
    }

    pub fn raise(mut self) -> ! {
        // SAFETY: the strings are palloc'd or static. pgrx turns the error into a panic, which
        // unwinds to the callback's guard, where the error is thrown on unchanged.
        unsafe { pg_sys::ThrowErrorData(&mut self.0) };
        unreachable!("an ERROR does not return")
    }
}

#[cold]
fn raise(error: &Error) -> ! {
    let state = match error.kind() {
        ErrorKind::Interrupted => {
            pgrx::check_for_interrupts!();
            report(b"57014", "canceling statement due to statement timeout").raise()
        }
        ErrorKind::Unverified => UNVERIFIED,
        ErrorKind::NotGranted => INSUFFICIENT_PRIVILEGE,
        ErrorKind::Usage | ErrorKind::BadValue => INVALID_PARAMETER,
        ErrorKind::NotFound => UNDEFINED_TABLE,
        ErrorKind::AlreadyExists => DUPLICATE_TABLE,
        ErrorKind::Limit => b"54000",
        // Telegraf tries again after classes 53 and 57, and drops its batch after 08 and HV.
        ErrorKind::Unavailable => b"57P03",
        ErrorKind::Local => b"53000",
        ErrorKind::InDoubt => b"08007",
        _ => b"HV000",
    };
    let report = error.detail().into_iter().fold(report(state, error.message()), Report::detail);
    error.hint().into_iter().fold(report, Report::hint).raise()
}

pub trait OrRaise<T> {
    /// The value, or the library's error as an SQL error.
    fn or_raise(self) -> T;
}

impl<T> OrRaise<T> for timecrypt::Result<T> {
    #[inline]
    fn or_raise(self) -> T {
        self.unwrap_or_else(|error| raise(&error))
    }
}
