//! Keeps plaintext out of what the gateway's server writes to its disk: temporary files and the log.
//!
//! A sort, a hash or a cursor that outgrows `work_mem` writes its rows to `base/pgsql_tmp`. While the
//! server runs, that path is a link to a folder of the server's own in memory.
//!
//! An error's message, detail, context and statement can each quote a row. The client gets them
//! all. The log gets the SQLSTATE, and the message as it was before anything was filled in.

use crate::error::{self, report};
use crate::pg;
use pgrx::pg_sys::{self, BackendType, ErrorData};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::ffi::{CStr, CString, c_char, c_int};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::OnceLock;

static PARENT: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(Some(c"/dev/shm"));

/// From the data folder, which is the server's working directory.
const LINK: &str = "base/pgsql_tmp";
const PREFIX: &str = "timecrypt-gateway-";

/// Removes the link and its folder, if they were made here.
fn unlink() -> io::Result<()> {
    let is_own = |folder: &std::path::PathBuf| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
    };
    let Some(folder) = fs::read_link(LINK).ok().filter(is_own) else { return Ok(()) };
    // A copy of the data folder has the link too, so files may be another server's. The files are gone
    // after a shutdown, and so is the whole folder after a reboot.
    let _ = fs::remove_dir(folder);
    fs::remove_file(LINK)
}

fn link(parent: &Path) -> io::Result<()> {
    match fs::remove_dir_all(LINK) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
        _ => {}
    }
    let folder =
        tempfile::Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
    std::os::unix::fs::symlink(folder.keep(), LINK)
}

extern "C-unwind" fn at_exit(_status: c_int, _argument: pg_sys::Datum) {
    let _ = unlink();
}

/// Call once, while the library is preloaded.
pub fn keep_temporary_files_in_memory() {
    GucRegistry::define_string_guc(
        c"timecrypt.temp_folder",
        c"Where the server's temporary files go, which hold plaintext.",
        c"It should be in memory. If it is empty, they stay in the data directory.",
        &PARENT,
        GucContext::Postmaster,
        GucFlags::default(),
    );
    let parent = PARENT.get().map(|parent| parent.to_string_lossy().into_owned()).unwrap_or_default();
    if let Err(cause) = unlink().and_then(|()| if parent.is_empty() { Ok(()) } else { link(Path::new(&parent)) }) {
        report(error::NOT_IN_PREREQUISITE_STATE, format!("cannot keep temporary files in \"{parent}\": {cause}"))
            .hint(
                "Set timecrypt.temp_folder to a folder in memory, or to '' if the data directory's disk is encrypted.",
            )
            .raise();
    }
    // SAFETY: the callback does not use its argument.
    unsafe { pg_sys::on_proc_exit(Some(at_exit), 0.into()) };
}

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
fn runs_statements() -> bool {
    // SAFETY: reads two variables. A worker's entry lasts as long as its process.
    let (kind, worker) = unsafe { (pg_sys::MyBackendType, pg_sys::MyBgworkerEntry.as_ref()) };
    // SAFETY: the name ends in a NUL.
    let library = worker.map(|worker| unsafe { CStr::from_ptr(worker.bgw_library_name.as_ptr()) });
    matches!(kind, BackendType::B_BACKEND | BackendType::B_BG_WORKER)
        && pg::database() != pg_sys::Oid::INVALID
        && (library != Some(c"timecrypt_fdw") || EXPECTS_STATEMENTS.get())
}

thread_local! {
    static EXPECTS_STATEMENTS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// For the gateway's own worker, whose reports have no values until it runs a user's statements.
pub fn expect_statements() {
    EXPECTS_STATEMENTS.set(true);
}

/// Logs a report's SQLSTATE and the template of its message.
///
/// # Safety
/// The report's strings must be valid or NULL.
unsafe fn log_without_values(report: &ErrorData) {
    let template = Some(report.message_id).filter(|text| !text.is_null()).unwrap_or(c"".as_ptr());
    // SAFETY: these are the calls of an `ereport` below ERROR, and the format takes two strings.
    unsafe {
        if errstart(pg_sys::LOG_SERVER_ONLY as c_int, std::ptr::null()) {
            errcode(report.sqlerrcode);
            errmsg_internal(
                c"SQLSTATE %s, without its values: %s".as_ptr(),
                unpack_sql_state(report.sqlerrcode),
                template,
            );
            errhidestmt(true);
            errhidecontext(true);
            errfinish(report.filename, report.lineno, report.funcname);
        }
    }
}

/// This hook has no guard, since it runs while an error is being reported.
unsafe extern "C-unwind" fn emit(report: *mut ErrorData) {
    // SAFETY: PostgreSQL passes a valid report, which the hook may change.
    let data = unsafe { &mut *report };
    // SAFETY: the name is a string or NULL.
    let function = (!data.funcname.is_null()).then(|| unsafe { CStr::from_ptr(data.funcname) });
    if LOGS_VALUES.get() {
        // As PostgreSQL would.
    } else if function == Some(c"LogChildExit") {
        // After a crash, the detail is the statement that was running.
        data.detail = std::ptr::null_mut();
    } else if data.sqlerrcode == error::code(error::UNVERIFIED) {
        // The first was logged as it was counted.
        data.output_to_server = false;
    } else if data.sqlerrcode == pgrx::PgSqlErrorCode::ERRCODE_DATA_CORRUPTED as c_int
        && data.elevel <= pg_sys::LOG_SERVER_ONLY as c_int
    {
        // That one, which the statement or its context might add values to.
        (data.hide_stmt, data.hide_ctx) = (true, true);
    } else if !matches!(data.elevel as u32, pg_sys::LOG | pg_sys::LOG_SERVER_ONLY | pg_sys::PANIC) && runs_statements()
    {
        data.output_to_server = false;
        // SAFETY: the report is PostgreSQL's.
        unsafe { log_without_values(data) };
    }
    if let Some(hook) = PREVIOUS.get().copied().flatten() {
        // SAFETY: the earlier hook gets this one's argument.
        unsafe { hook(report) };
    }
}

/// Call once, while the library is preloaded.
pub fn redact_log() {
    GucRegistry::define_bool_guc(
        c"timecrypt.log_values",
        c"Logs errors and warnings in full, with the values that they may quote.",
        c"",
        &LOGS_VALUES,
        GucContext::Suset,
        GucFlags::default(),
    );
    // SAFETY: only this thread uses the variable.
    PREVIOUS.get_or_init(|| unsafe { (&raw mut pg_sys::emit_log_hook).replace(Some(emit)) });
}
