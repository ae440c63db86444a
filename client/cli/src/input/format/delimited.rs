//! Splits a row of CSV and its relatives.
//!
//! The `csv` crate does not tell which cells were quoted, which is all that sets NULL apart from
//! empty text, and it reads on through a stray quote where an import has to stop.

use std::ops::Range;

use memchr::{memchr, memchr_iter, memchr3};

use super::rows::{Cells, Form, MAX_COLUMNS, MAX_ROW, Span, line_end};
use crate::error::Error;

/// Splits the first row of `text`, and returns its length without the line end and its number of
/// lines, or `None` if more of it may come. A space as `separator` stands for any run of spaces.
pub fn split(text: &str, ended: bool, separator: u8, cells: &mut Cells) -> Option<(usize, u64)> {
    let bytes = text.as_bytes();
    let Some(end) = memchr3(b'\n', b'\r', b'"', bytes).filter(|&end| bytes[end] != b'"' && separator != b' ') else {
        return split_with_quotes(text, ended, separator, cells);
    };
    let mut start = 0;
    for at in memchr_iter(separator, &bytes[..end]).take(MAX_COLUMNS) {
        cells.spans.push(bare(text, start, at));
        start = at + 1;
    }
    cells.spans.push(bare(text, start, end));
    Some((end, 1))
}

#[inline(always)]
fn bare(text: &str, start: usize, end: usize) -> Span {
    let bytes = text.as_bytes();
    let tight = start == end || (bytes[start].is_ascii_graphic() && bytes[end - 1].is_ascii_graphic());
    Span { range: if tight { start..end } else { trimmed(text, start, end) }, form: Form::Bare, unescaped: false }
}

fn trimmed(text: &str, start: usize, end: usize) -> Range<usize> {
    // Fixed-width exports pad with NUL, and joined files leave byte-order marks inside.
    let padding = |c: char| c.is_whitespace() || c == '\0' || c == '\u{feff}';
    let start = end - text[start..end].trim_start_matches(padding).len();
    start..start + text[start..end].trim_end_matches(padding).len()
}

fn split_with_quotes(text: &str, ended: bool, separator: u8, cells: &mut Cells) -> Option<(usize, u64)> {
    let bytes = text.as_bytes();
    let blank = |byte: u8| byte == b' ' || (byte == b'\t' && separator != b'\t');
    let after_blanks = |at: usize| at + bytes[at..].iter().take_while(|&&byte| blank(byte)).count();
    let (mut at, mut lines) = (if text.starts_with('\u{feff}') { 3 } else { 0 }, 1);
    loop {
        at = after_blanks(at);
        let end = if bytes.get(at) == Some(&b'"') {
            let Some(close) = closing_quote(bytes, at + 1) else {
                let hopeless = ended || text.len() > MAX_ROW;
                return if hopeless {
                    malformed(text, ended, cells, "opens a quote that is never closed")
                } else {
                    None
                };
            };
            let end = if separator == b' ' { close + 1 } else { after_blanks(close + 1) };
            if bytes.get(end).is_some_and(|byte| ![separator, b'\n', b'\r'].contains(byte)) {
                return malformed(text, ended, cells, "has a stray quote");
            }
            lines += line_ends(&bytes[at..close]);
            push_quoted(text, at + 1, close, cells);
            end
        } else {
            let end = memchr3(separator, b'\n', b'\r', &bytes[at..]).map_or(bytes.len(), |length| at + length);
            if separator != b' ' || end > at {
                cells.spans.push(bare(text, at, end));
            }
            end
        };
        match bytes.get(end) {
            None => return ended.then_some((end, lines)),
            Some(&byte) if byte == separator && cells.spans.len() <= MAX_COLUMNS => at = end + 1,
            Some(_) => return Some((end, lines)),
        }
    }
}

fn closing_quote(bytes: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += memchr(b'"', &bytes[at..])?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}

fn line_ends(bytes: &[u8]) -> u64 {
    let starts_one = |&at: &usize| bytes[at] == b'\r' || !bytes[..at].ends_with(b"\r");
    memchr::memchr2_iter(b'\n', b'\r', bytes).filter(starts_one).count() as u64
}

fn push_quoted(text: &str, start: usize, end: usize, cells: &mut Cells) {
    let unescaped = text[start..end].contains('"');
    let mut range = start..end;
    if unescaped {
        range.start = cells.unescaped.len();
        // Quotes come in pairs here, so every other piece is the second quote of one.
        cells.unescaped.extend(text[start..end].split_inclusive('"').step_by(2));
        range.end = cells.unescaped.len();
    }
    cells.spans.push(Span { range, form: Form::Quoted, unescaped });
}

/// Gives up on the first line alone, so that the rows after it can still be read.
fn malformed(text: &str, ended: bool, cells: &mut Cells, what: &str) -> Option<(usize, u64)> {
    let fault = Error::failed(format!("column {} {what}", cells.spans.len() + 1))
        .hint("A cell that starts with a quote must end with one, and quotes inside it are written twice.");
    cells.fault = Some(fault);
    cells.spans.clear();
    Some((line_end(text, ended)?, 1))
}
