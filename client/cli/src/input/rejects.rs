//! What becomes of bad rows: they stop the import, or are set aside if the user chose that.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::format::encoding::DAMAGE;
use crate::error::{Error, Result};
use crate::terminal::{counted, warn};

/// How many bad rows are reported one by one.
const SHOWN: usize = 10;

#[derive(Default)]
pub struct Rejects {
    /// Where bad rows go. `None` makes them an error.
    path: Option<PathBuf>,
    file: Option<BufWriter<File>>,
    /// The last header in that file. Each row has its own above it, so that the file can be corrected and imported.
    header: String,
    faults: Vec<Error>,
    count: u64,
}

impl Rejects {
    /// Refuses a `path` that is the `input` under some name.
    pub fn new(path: Option<&Path>, input: &File) -> Result<Self> {
        if let Some(Ok(output)) = path.map(fs::metadata)
            && input.metadata().is_ok_and(|input| (input.dev(), input.ino()) == (output.dev(), output.ino()))
        {
            return Err(
                Error::usage("--skip-bad-rows would overwrite the input").hint("Name a new file for the bad rows.")
            );
        }
        Ok(Self { path: path.map(PathBuf::from), ..Self::default() })
    }

    pub fn has_file(&self) -> bool {
        self.path.is_some()
    }

    /// Whether the import is going to fail.
    pub fn doomed(&self) -> bool {
        self.count > 0 && self.path.is_none()
    }

    /// Fails if bad rows are an error and enough have been seen to report.
    pub fn add(&mut self, header: &str, raw: &str, fault: Error) -> Result<()> {
        self.count += 1;
        if self.path.is_none() {
            self.faults.push(fault);
            return if self.faults.len() < SHOWN { Ok(()) } else { self.check() };
        }
        if self.count <= SHOWN as u64 {
            warn(format!("skipping {}", fault.message));
        }
        self.write(header, raw).map_err(|error| self.unwritable(error))
    }

    fn write(&mut self, header: &str, raw: &str) -> io::Result<()> {
        if let (None, Some(path)) = (&self.file, &self.path) {
            let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
            self.file = Some(BufWriter::new(file));
        }
        let Some(file) = &mut self.file else { return Ok(()) };
        if self.header != header {
            header.clone_into(&mut self.header);
            writeln!(file, "{header}")?;
        }
        writeln!(file, "{}", raw.replace(DAMAGE, "\u{fffd}"))
    }

    fn unwritable(&self, error: io::Error) -> Error {
        Error::failed(format!(
            "cannot write the bad rows to {}: {error}",
            self.path.clone().unwrap_or_default().display()
        ))
    }

    /// Fails if there were bad rows that are an error. Otherwise they are in their file after this.
    pub fn check(&mut self) -> Result<()> {
        self.file.iter_mut().try_for_each(Write::flush).map_err(|error| self.unwritable(error))?;
        let Some((first, others)) = self.faults.split_first() else { return Ok(()) };
        let mut error = others.iter().fold(first.clone(), |error, other| error.detail(&other.message));
        if self.faults.len() == SHOWN {
            error = error.detail(format!("Stopped reading after {SHOWN} bad rows."));
        }
        let skip = "--skip-bad-rows FILE sets such rows aside and imports the others.";
        Err(error.hint(first.hint.as_ref().map_or(skip.into(), |hint| format!("{hint} {skip}"))))
    }

    pub fn summary(&self) -> Option<String> {
        let path = self.path.as_ref().filter(|_| self.count > 0)?;
        Some(format!("skipped {}, now in {}", counted(self.count, "bad row"), path.display()))
    }
}
