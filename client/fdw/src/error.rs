//! Errors, and their SQLSTATEs. `docs/gateway.md` lists them.

use pgrx::PgLogLevel;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::pg_sys::{self, ErrorContextCallback};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use timecrypt::{Error, ErrorKind};

pub type SqlState = &'static [u8; 5];

/// The store's answer did not verify. The class is this extension's own.
pub const UNVERIFIED: SqlState = b"TC001";
pub const WARNING: SqlState = b"01000";
pub const NOT_SUPPORTED: SqlState = b"0A000";
pub const TIME_OUT_OF_RANGE: SqlState = b"22008";
pub const INVALID_PARAMETER: SqlState = b"22023";
pub const NOT_NULL_VIOLATION: SqlState = b"23502";
pub const CHANGED_TWICE: SqlState = b"27000";
pub const INSUFFICIENT_PRIVILEGE: SqlState = b"42501";
pub const DATATYPE_MISMATCH: SqlState = b"42804";
pub const UNDEFINED_TABLE: SqlState = b"42P01";
pub const DUPLICATE_TABLE: SqlState = b"42P07";
pub const INVALID_TABLE_DEFINITION: SqlState = b"42P16";
pub const NOT_IN_PREREQUISITE_STATE: SqlState = b"55000";
pub const INVALID_OPTION: SqlState = b"HV00D";

/// An error that has not been raised yet.
#[must_use]
pub struct Report(c_int, ErrorReport);

pub fn report(state: SqlState, message: impl AsRef<str>) -> Report {
    let code = state.iter().rev().fold(0, |code, character| code << 6 | c_int::from(character - b'0'));
    Report(code, ErrorReport::new(code.into(), message.as_ref().to_owned(), "timecrypt_fdw"))
}

unsafe extern "C-unwind" {
    fn errcode(code: c_int) -> c_int;
}

/// PostgreSQL calls this while it finishes an error.
unsafe extern "C-unwind" fn set_code(code: *mut c_void) {
    errcode(code.addr() as c_int);
}

thread_local! {
    static CALLBACK: Cell<ErrorContextCallback> = Cell::default();
}

impl Report {
    pub fn detail(self, detail: impl AsRef<str>) -> Self {
        Self(self.0, self.1.set_detail(detail.as_ref().to_owned()))
    }

    pub fn hint(self, hint: impl AsRef<str>) -> Self {
        Self(self.0, self.1.set_hint(hint.as_ref().to_owned()))
    }

    pub fn warn(self) {
        self.1.report(PgLogLevel::WARNING);
    }

    /// Unwinds to the guard of the current callback, which throws the error. pgrx knows only
    /// PostgreSQL's own SQLSTATEs, so a context callback puts this one in.
    pub fn raise(self) -> ! {
        let arg = std::ptr::without_provenance_mut(self.0 as usize);
        // SAFETY: the callback outlives the error. Nothing in this crate catches a panic, and
        // whatever catches the error takes the callback off the stack again.
        unsafe {
            CALLBACK.set(ErrorContextCallback { previous: pg_sys::error_context_stack, callback: Some(set_code), arg });
            pg_sys::error_context_stack = CALLBACK.with(Cell::as_ptr);
        }
        self.1.report(PgLogLevel::ERROR);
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
        ErrorKind::Concurrent => b"40001",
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
