//! Keeps values out of the server's log.
//!
//! An error's message, detail, context and statement can each quote a row. The client gets them
//! all. The log gets the SQLSTATE, and the message as it was before anything was filled in.

use pgrx::pg_sys::{self, BackendType, ErrorData};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

static LOGS_VALUES: GucSetting<bool> = GucSetting::<bool>::new(false);
static PREVIOUS: OnceLock<pg_sys::emit_log_hook_type> = OnceLock::new();

unsafe extern "C-unwind" {
    fn errstart(level: c_int, domain: *const c_char) -> bool;
    fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
    fn errcode(code: c_int) -> c_int;
    fn errmsg_internal(format: *const c_char, ...) -> c_int;
    fn errhidestmt(hides: bool) -> c_int;
    fn errhidecontext(hides: bool) -> c_int;
    fn unpack_sql_state(code: c_int) -> *const c_char;
}

/// Whether this process runs statements of users. The maintenance worker's warnings name only tables.
unsafe fn runs_statements() -> bool {
    let is_own =
        |worker: &pg_sys::BackgroundWorker| CStr::from_ptr(worker.bgw_library_name.as_ptr()) == c"timecrypt_fdw";
    matches!(pg_sys::MyBackendType, BackendType::B_BACKEND | BackendType::B_BG_WORKER)
        && pg_sys::MyDatabaseId != pg_sys::Oid::INVALID
        && !pg_sys::MyBgworkerEntry.as_ref().is_some_and(is_own)
}

/// It has no guard, since it runs while an error is being reported.
unsafe extern "C-unwind" fn emit(report: *mut ErrorData) {
    let level = (*report).elevel as u32;
    if LOGS_VALUES.get() {
        // As PostgreSQL would.
    } else if !(*report).funcname.is_null() && CStr::from_ptr((*report).funcname) == c"LogChildExit" {
        // After a crash, this is the statement that was running.
        (*report).detail = std::ptr::null_mut();
    } else if !matches!(level, pg_sys::LOG | pg_sys::LOG_SERVER_ONLY | pg_sys::PANIC) && runs_statements() {
        (*report).output_to_server = false;
        let template = Some((*report).message_id).filter(|text| !text.is_null()).unwrap_or(c"".as_ptr());
        if errstart(pg_sys::LOG_SERVER_ONLY as c_int, std::ptr::null()) {
            errcode((*report).sqlerrcode);
            errmsg_internal(
                c"SQLSTATE %s, without its values: %s".as_ptr(),
                unpack_sql_state((*report).sqlerrcode),
                template,
            );
            errhidestmt(true);
            errhidecontext(true);
            errfinish((*report).filename, (*report).lineno, (*report).funcname);
        }
    }
    if let Some(hook) = PREVIOUS.get().copied().flatten() {
        hook(report);
    }
}

/// Call once, while the library is preloaded.
pub unsafe fn install_hook() {
    GucRegistry::define_bool_guc(
        c"timecrypt.log_values",
        c"Logs errors and warnings in full, with the values that they may quote.",
        c"",
        &LOGS_VALUES,
        GucContext::Suset,
        GucFlags::default(),
    );
    PREVIOUS.get_or_init(|| pg_sys::emit_log_hook);
    pg_sys::emit_log_hook = Some(emit);
}
