//! Writes CSV that an import reads back as the same values.

use std::borrow::Cow;
use std::io::{self, Write};

use super::Sort;
use crate::formula;
use crate::input::value::number::{Mark, Number, special_float};
use crate::input::value::{is_missing, true_or_false};
use crate::terminal::printable;

pub struct Writer {
    /// Whether formulas get an apostrophe, and how many did.
    pub guard: bool,
    pub guarded: u64,
    /// Whether control characters are spelled out.
    pub escape: bool,
}

impl Writer {
    pub fn write<'a>(&mut self, out: &mut impl Write, cells: impl Iterator<Item = (Sort, &'a str)>) -> io::Result<()> {
        for (index, (sort, text)) in cells.enumerate() {
            if index > 0 {
                out.write_all(b",")?;
            }
            if !matches!(sort, Sort::Text | Sort::Name | Sort::Json) {
                out.write_all(text.as_bytes())?;
                continue;
            }
            let mut text = if self.escape { printable(text) } else { Cow::from(text) };
            if self.guard
                && let Cow::Owned(guarded) = formula::guarded(&text)
            {
                self.guarded += 1;
                text = guarded.into();
            }
            if needs_quotes(&text) || (sort != Sort::Name && passes_for_other_kind(&text)) {
                write!(out, "\"{}\"", text.replace('"', "\"\""))?;
            } else {
                out.write_all(text.as_bytes())?;
            }
        }
        out.write_all(b"\n")
    }
}

/// Whether text without quotes would be split, be trimmed or be read as missing.
fn needs_quotes(text: &str) -> bool {
    text.contains(|c: char| matches!(c, ',' | '"' | ';' | '|' | '\u{feff}') || c.is_control())
        || text.trim() != text
        || is_missing(text)
}

fn passes_for_other_kind(text: &str) -> bool {
    true_or_false(text).is_some() || special_float(text).is_some() || Number::parse(text, Mark::Point).is_some()
}
