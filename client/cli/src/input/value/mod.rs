//! From the text of one cell to what it may mean.

pub mod number;
pub mod stamp;
pub mod time;

/// Whether `text` is one of the usual ways to write that a number or boolean is missing.
pub fn is_missing(text: &str) -> bool {
    const MARKERS: [&str; 14] =
        ["", "na", "n/a", "#n/a", "<na>", "?", "-", "--", "–", "—", "null", "none", "nil", "\\n"];
    // Loggers write this for no reading. In any other case, it is the float.
    text == "NAN" || MARKERS.iter().any(|marker| marker.eq_ignore_ascii_case(text))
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

/// Whether text among numbers is plainly no number that was mistyped: it has no digit, or is a bound such
/// as `<5` or a spreadsheet's error.
pub fn is_word(text: &str) -> bool {
    !text.contains(|c: char| c.is_ascii_digit()) || text.starts_with(['<', '>', '≤', '≥', '#'])
}

/// Whether it is what devices write where they have no number.
pub fn is_state(text: &str) -> bool {
    const STATES: &str = "unavailable unknown on off open closed low high lo hi error err offline invalid";
    STATES.split(' ').any(|state| state.eq_ignore_ascii_case(text))
}
