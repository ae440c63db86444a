//! Definitions that were changed out of turn, and have had to give way to another gateway's. Each is kept in a file,
//! which is a problem in the status until a person has dealt with it.

use std::path::PathBuf;

use super::parts::Body;
use crate::commands::gateway::folder::Folder;
use crate::error::Result;
use crate::terminal::printable;

const FOLDER: &str = "displaced";

/// `own` is the part as this gateway has it, unless it was dropped here.
pub fn keep(folder: &Folder, part: &str, own: Option<&Body>) -> Result<PathBuf> {
    let definition = own.map_or("-- It was dropped here.".to_owned(), |body| body.to_sql(part));
    let text = format!("-- Another gateway's {} has replaced this one's.\n{definition}", printable(part));
    // A part that fails to be restored comes here in every round.
    let hash = openssl::sha::sha256(text.as_bytes());
    let name: String = hash[..6].iter().map(|byte| format!("{byte:02x}")).collect();
    folder.write(&format!("{FOLDER}/{name}.sql"), &text)
}

pub fn files(folder: &Folder) -> Vec<PathBuf> {
    let entries = folder.join(FOLDER).read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|end| end == "sql")).collect()
}
