//! Keeps PostgreSQL's temporary files off the disk.
//!
//! A sort, a hash or a cursor that outgrows `work_mem` writes its rows to `base/pgsql_tmp`. While the
//! server runs, that is a link to a folder of its own in memory.

use crate::error::{self, report};
use pgrx::pg_sys;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use std::ffi::{CString, c_int};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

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
    // A copy of the data folder has the link too, so files may be another server's. They are gone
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

unsafe extern "C-unwind" fn at_exit(_status: c_int, _argument: pg_sys::Datum) {
    let _ = unlink();
}

/// Call once, while the library is preloaded.
pub unsafe fn install() {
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
    pg_sys::on_proc_exit(Some(at_exit), 0.into());
}
