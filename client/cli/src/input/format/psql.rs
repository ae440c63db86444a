//! CSV as psql prints it and COPY takes it, where nothing has to be inferred.

use indicatif::ProgressBar;

use super::rows::{Row, Rows, Step, Syntax};
use super::source::Source;
use crate::error::Result;

/// Calls `visit` with each row after the first `skip`. Rows of NULLs count, but a blank line only if
/// there is just one column.
pub fn each_row(source: &Source, mut skip: usize, mut visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
    let mut rows = Rows::new(source.read(&ProgressBar::hidden())?, encoding_rs::UTF_8, Syntax::Delimited(b','));
    let mut columns = None;
    while rows.advance()? == Step::Row {
        rows.keeps_empty = true;
        let row = rows.row();
        match row.fault() {
            Some(fault) => return Err(fault.clone().at(format_args!("line {}", row.line))),
            None if *columns.get_or_insert(row.width()) > 1 && row.raw.trim().is_empty() => {}
            None if skip > 0 => skip -= 1,
            None => visit(&row)?,
        }
    }
    Ok(())
}
