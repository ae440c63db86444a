//! Writes rows in aligned columns, with numbers to the right.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::{Line, Sort};
use crate::terminal::printable;

pub fn write(out: &mut impl Write, names: &[String], rows: &[Line]) -> io::Result<()> {
    let mut columns: Vec<_> = names.iter().map(|name| (printable(name).width(), false)).collect();
    for row in rows {
        for ((width, numbers), (sort, text)) in columns.iter_mut().zip(row.cells()) {
            *width = printable(text).width().max(*width);
            *numbers |= sort == Sort::Number;
        }
    }
    let rules: Vec<_> = columns.iter().map(|(width, _)| "-".repeat(*width)).collect();
    write_row(out, &columns, names.iter().map(|name| &**name))?;
    write_row(out, &columns, rules.iter().map(|rule| &**rule))?;
    rows.iter().try_for_each(|row| write_row(out, &columns, row.cells().map(|(_, text)| text)))
}

fn write_row<'a>(
    out: &mut impl Write,
    columns: &[(usize, bool)],
    cells: impl Iterator<Item = &'a str>,
) -> io::Result<()> {
    let mut line = String::new();
    for (&(width, numbers), text) in columns.iter().zip(cells) {
        let text = printable(text);
        let padding = " ".repeat(width - text.width());
        line.extend(if numbers { [&*padding, &text, "  "] } else { [&*text, &padding, "  "] });
    }
    writeln!(out, "{}", line.trim_end())
}
