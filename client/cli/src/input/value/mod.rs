//! From the text of one cell to what it may mean.

pub mod number;
pub mod stamp;
pub mod time;

/// Whether `text` is one of the usual ways to write that a number or boolean is missing.
pub fn is_missing(text: &str) -> bool {
    const MARKERS: [&str; 14] =
        ["", "na", "n/a", "#n/a", "<na>", "?", "-", "--", "–", "—", "null", "none", "nil", "\\n"];
    MARKERS.iter().any(|marker| marker.eq_ignore_ascii_case(text))
}

/// The spellings that make a column boolean.
pub fn true_or_false(text: &str) -> Option<bool> {
    [("true", true), ("false", false)].iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|pair| pair.1)
}

/// The spellings that a boolean column takes.
pub fn boolean(text: &str) -> Option<bool> {
    let among = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if among(["true", "t", "yes", "y", "on", "1"]) {
        Some(true)
    } else {
        among(["false", "f", "no", "n", "off", "0"]).then_some(false)
    }
}
