//! A call without the GIL, which Python's signals and exceptions can still stop.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use timecrypt_cli::{Error, embedded};

/// The library asks at every row, and taking the GIL can cost milliseconds.
const BETWEEN_CHECKS: Duration = Duration::from_millis(50);

thread_local! {
    /// When this thread's call last looked for signals. `None` outside a call, where Python must not be touched.
    static CHECKED: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The exception that is ending it.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// A result, with what its user should know.
pub type Noted<T> = (T, Vec<String>);

/// An error that ends the call, which then raises `exception`.
pub fn stop_for(exception: PyErr) -> Error {
    RAISED.set(Some(exception));
    Error::failed("interrupted")
}

pub fn is_interrupted() -> bool {
    if CHECKED.get().is_some_and(|checked| checked.elapsed() >= BETWEEN_CHECKS) {
        if let Some(Err(exception)) = Python::try_attach(|py| py.check_signals()) {
            stop_for(exception);
        }
        CHECKED.set(Some(Instant::now()));
    }
    RAISED.with_borrow(Option::is_some)
}

/// Calls nest where a write takes its batches from a read.
pub fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> timecrypt_cli::Result<T> + Send) -> PyResult<Noted<T>> {
    let outer = CHECKED.replace(Some(Instant::now()));
    let (result, notes) = py.detach(|| embedded::collect(work));
    CHECKED.set(outer);
    match (RAISED.take(), result) {
        (Some(exception), _) => Err(exception),
        (None, Ok(value)) => Ok((value, notes)),
        (None, Err(error)) => {
            let parts = (error.status as u8, &error.message, &error.details, &error.hint);
            Err(PyErr::from_value(py.import("timecrypt._errors")?.call_method1("of_status", parts)?))
        }
    }
}
