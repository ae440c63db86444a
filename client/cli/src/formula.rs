//! Keeps a spreadsheet from running exported text, in a way that an import can undo.
//!
//! A formula gets an apostrophe in front. So does a formula that already has apostrophes in front,
//! which is what makes the step reversible. A spreadsheet that expects another separator takes no
//! notice of our quotes, so to it a cell also begins after each semicolon, tab and line end.

use std::borrow::Cow;

const SEPARATORS: [char; 4] = [';', '\t', '\r', '\n'];

/// Whether a cell that begins with `text` needs an apostrophe in front.
fn is_formula(text: &str) -> bool {
    let text = text.trim_start_matches('\'');
    if text.len() > 1 && text.starts_with(['\t', '\r']) {
        return true;
    }
    let is_passed_over =
        |c: char| !SEPARATORS.contains(&c) && (c.is_whitespace() || c.is_control() || "\"\u{feff}".contains(c));
    let mut characters = text.trim_start_matches(is_passed_over).chars();
    match (characters.next(), characters.as_str()) {
        (Some('=' | '@' | '＝' | '＠'), rest) => !rest.is_empty(),
        (Some('+' | '-' | '＋' | '－'), rest) => !rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'),
        _ => false,
    }
}

/// `text` with `change` made to each piece at which a formula begins.
fn at_formulas<'a>(text: &'a str, change: impl Fn(&'a str, &mut String)) -> Cow<'a, str> {
    let pieces = || {
        text.split_inclusive(SEPARATORS)
            .scan(0, |start, piece| Some((piece, is_formula(&text[std::mem::replace(start, *start + piece.len())..]))))
    };
    if !pieces().any(|(_, is_formula)| is_formula) {
        return text.into();
    }
    let mut changed = String::with_capacity(text.len() + 1);
    pieces()
        .for_each(|(piece, is_formula)| if is_formula { change(piece, &mut changed) } else { changed.push_str(piece) });
    changed.into()
}

pub fn guarded(text: &str) -> Cow<'_, str> {
    at_formulas(text, |piece, out| out.extend(["'", piece]))
}

/// The text without the apostrophes that an export added, if it has any.
pub fn unguarded(text: &str) -> Option<String> {
    let plain = text
        .contains('\'')
        .then(|| at_formulas(text, |piece, out| out.push_str(piece.strip_prefix('\'').unwrap_or(piece))))?;
    (plain.len() < text.len()).then(|| plain.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_guarded_and_come_back() {
        for text in ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "'=1", "''@a", " =1", "\u{a0}=1", "＝1", "\"=1"] {
            assert_eq!(guarded(text), format!("'{text}"));
            assert_eq!(unguarded(&guarded(text)).as_deref(), Some(text));
        }
        assert_eq!(guarded("a;=1;b\n @x"), "a;'=1;b\n' @x");
    }

    #[test]
    fn other_text_is_left_alone() {
        for text in ["", "-", "-12.5", "a=b", "'tis", "'", "'-5", "a; b"] {
            assert_eq!((guarded(text), unguarded(text)), (text.into(), None));
        }
    }

    #[test]
    fn every_short_text_comes_back() {
        let letters = ["", "'", "=", "-", ";", "\t", " ", "1"];
        for number in 0..8_usize.pow(5) {
            let text: String = (0..5).map(|place| letters[number >> (3 * place) & 7]).collect();
            let guarded = guarded(&text);
            assert_eq!(unguarded(&guarded).unwrap_or(guarded.into_owned()), text);
        }
    }
}
