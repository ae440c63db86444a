//! Errors, and their SQLSTATEs. `docs/errors.md` lists them.

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::pg_sys::{self, ErrorContextCallback};
use pgrx::{PgLogLevel, PgSqlErrorCode};
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int, c_void};
use timecrypt::{Error, ErrorKind, Health};

pub type SqlState = &'static [u8; 5];

/// The store's answer did not verify. The class is this extension's own.
pub const UNVERIFIED: SqlState = b"TC001";
/// A grant would open more than it says.
pub const UNCONFIRMED: SqlState = b"TC002";
/// The query needs more than is kept of a range that is downsampled.
pub const DOWNSAMPLED: SqlState = b"TC003";
/// The answer is older than `timecrypt.max_age`.
pub const STALE: SqlState = b"TC004";
pub const NOTICE: SqlState = b"00000";
pub const WARNING: SqlState = b"01000";
pub const NOT_SUPPORTED: SqlState = b"0A000";
pub const OUT_OF_RANGE: SqlState = b"22003";
pub const TIME_OUT_OF_RANGE: SqlState = b"22008";
pub const INVALID_PARAMETER: SqlState = b"22023";
pub const NOT_NULL_VIOLATION: SqlState = b"23502";
pub const UNIQUE_VIOLATION: SqlState = b"23505";
pub const SERIALIZATION_FAILURE: SqlState = b"40001";
pub const CHANGED_TWICE: SqlState = b"27000";
pub const INSUFFICIENT_PRIVILEGE: SqlState = b"42501";
pub const DATATYPE_MISMATCH: SqlState = b"42804";
pub const UNDEFINED_TABLE: SqlState = b"42P01";
pub const DUPLICATE_TABLE: SqlState = b"42P07";
pub const INVALID_TABLE_DEFINITION: SqlState = b"42P16";
pub const NOT_IN_PREREQUISITE_STATE: SqlState = b"55000";
pub const LOCK_NOT_AVAILABLE: SqlState = b"55P03";
pub const INVALID_OPTION: SqlState = b"HV00D";

/// An error that has not been raised yet.
#[must_use]
pub struct Report(c_int, ErrorReport, Vec<(u8, CString)>);

/// PostgreSQL's number for an SQLSTATE.
pub fn code(state: SqlState) -> c_int {
    state.iter().rev().fold(0, |code, character| code << 6 | c_int::from(character - b'0'))
}

pub fn report(state: SqlState, message: impl AsRef<str>) -> Report {
    let code = code(state);
    Report(code, ErrorReport::new(code.into(), message.as_ref().to_owned(), "timecrypt_fdw"), Vec::new())
}

unsafe extern "C-unwind" {
    fn errcode(code: c_int) -> c_int;
    fn geterrcode() -> c_int;
    fn err_generic_string(field: c_int, text: *const c_char) -> c_int;
}

thread_local! {
    /// The SQLSTATE of the last error that was raised here.
    static CODE: Cell<Option<c_int>> = const { Cell::new(None) };
    /// Its further fields, each with its letter in the protocol.
    static FIELDS: RefCell<Vec<(u8, CString)>> = RefCell::default();
    static CALLBACK: Cell<ErrorContextCallback> = Cell::default();
}

/// PostgreSQL calls this while it finishes an error.
unsafe extern "C-unwind" fn set_code(_argument: *mut c_void) {
    let Some(code) = CODE.get() else { return };
    // SAFETY: an error is being reported, which these functions need.
    unsafe {
        if geterrcode() == PgSqlErrorCode::ERRCODE_INTERNAL_ERROR as c_int {
            errcode(code);
        }
        for (letter, text) in FIELDS.take().iter().filter(|_| geterrcode() == code) {
            err_generic_string((*letter).into(), text.as_ptr());
        }
    }
}

/// pgrx knows only PostgreSQL's own SQLSTATEs, and throws any other as XX000. This has a context
/// callback put `CODE` back into the error that is on its way.
fn restore_code() {
    let callback = CALLBACK.with(Cell::as_ptr);
    // SAFETY: the callback outlives the error, and is on the stack at most once: nothing in this
    // crate catches a panic, and whatever catches the error resets the stack.
    unsafe {
        let previous = pg_sys::error_context_stack;
        if previous != callback {
            CALLBACK.set(ErrorContextCallback { previous, callback: Some(set_code), arg: std::ptr::null_mut() });
            pg_sys::error_context_stack = callback;
        }
    }
}

/// For `work` in which PostgreSQL may run another scan, whose error then passes through pgrx again.
pub fn keeping_code<T>(work: impl FnOnce() -> T) -> T {
    struct Keeper;
    impl Drop for Keeper {
        fn drop(&mut self) {
            if std::thread::panicking() {
                restore_code();
            }
        }
    }
    let _keeper = Keeper;
    CODE.set(None);
    work()
}

impl Report {
    pub fn detail(self, detail: impl AsRef<str>) -> Self {
        Self(self.0, self.1.set_detail(detail.as_ref().to_owned()), self.2)
    }

    pub fn hint(self, hint: impl AsRef<str>) -> Self {
        Self(self.0, self.1.set_hint(hint.as_ref().to_owned()), self.2)
    }

    /// Names the schema, the table and the constraint, for drivers that hand those on.
    pub fn of_constraint(self, names: [String; 3]) -> Self {
        let names = names.map(|name| CString::new(name).unwrap_or_default());
        Self(self.0, self.1, b"stn".iter().copied().zip(names).collect())
    }

    pub fn warn(self) {
        self.1.report(PgLogLevel::WARNING);
    }

    pub fn notify(self) {
        self.1.report(PgLogLevel::NOTICE);
    }

    /// Unwinds to the guard of the current callback, which throws the error.
    pub fn raise(self) -> ! {
        CODE.set(Some(self.0));
        FIELDS.set(self.2);
        restore_code();
        self.1.report(PgLogLevel::ERROR);
        unreachable!("an ERROR does not return")
    }
}

thread_local! {
    /// That of the identity which this process has used last.
    static HEALTH: RefCell<Option<Health>> = RefCell::default();
}

pub fn report_to(health: &Health) {
    HEALTH.set(Some(health.clone()));
}

/// Counts a failed verification, and logs it unless an earlier one of its table is still open.
pub fn note_failure(error: &Error) {
    let noted = HEALTH.with_borrow(|health| health.as_ref().map(|health| health.note_failure(error)));
    if error.kind() == ErrorKind::Unverified && !matches!(noted, Some(Ok(false))) {
        log_failure(error);
    }
}

/// The error's own detail may name a stream, so the log does not get it.
pub fn log_failure(error: &Error) {
    let (message, hint) = error.alarm();
    ErrorReport::new(PgSqlErrorCode::ERRCODE_DATA_CORRUPTED, message, "timecrypt_fdw")
        .set_hint(hint)
        .report(PgLogLevel::LOG_SERVER_ONLY);
}

#[cold]
fn raise(error: &Error) -> ! {
    note_failure(error);
    let state = match error.kind() {
        ErrorKind::Interrupted => {
            pgrx::check_for_interrupts!();
            report(b"57014", "canceling statement due to statement timeout").raise()
        }
        ErrorKind::Unverified => UNVERIFIED,
        ErrorKind::Decayed => DOWNSAMPLED,
        ErrorKind::Unconfirmed => report_as(UNCONFIRMED, error).hint("To accept that, add confirm => true.").raise(),
        ErrorKind::Stale => STALE,
        ErrorKind::Incomplete | ErrorKind::NeedsUpgrade => NOT_IN_PREREQUISITE_STATE,
        ErrorKind::NotGranted => INSUFFICIENT_PRIVILEGE,
        ErrorKind::Usage | ErrorKind::BadValue => INVALID_PARAMETER,
        ErrorKind::Overflow => OUT_OF_RANGE,
        ErrorKind::NotFound => UNDEFINED_TABLE,
        ErrorKind::AlreadyExists => DUPLICATE_TABLE,
        ErrorKind::Concurrent => SERIALIZATION_FAILURE,
        ErrorKind::Duplicate => UNIQUE_VIOLATION,
        ErrorKind::NotOblivious => NOT_SUPPORTED,
        ErrorKind::Limit => b"54000",
        // Telegraf tries again after classes 53 and 57, and drops its batch after 08 and HV.
        ErrorKind::Unavailable if error.sqlstate() == Some("53100") => b"53100",
        ErrorKind::Unavailable => b"57P03",
        ErrorKind::Local => b"53000",
        ErrorKind::InDoubt => b"08007",
        _ => b"HV000",
    };
    report_as(state, error).raise()
}

/// The library's error with this SQLSTATE.
pub fn report_as(state: SqlState, error: &Error) -> Report {
    let report = error.detail().into_iter().fold(report(state, error.message()), Report::detail);
    error.hint().into_iter().fold(report, Report::hint)
}

pub fn required<T>(name: &str, argument: Option<T>) -> T {
    argument.unwrap_or_else(|| report(b"22004", format!("the {name} must not be null")).raise())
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
