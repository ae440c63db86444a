//! Keeps a spreadsheet from running exported text, in a way that an import can undo.
//!
//! A formula gets an apostrophe in front. So does a formula that already has apostrophes in front,
//! which is what makes the step reversible.

/// Whether `text` needs an apostrophe in front.
pub fn needs_guard(text: &str) -> bool {
    match text.trim_start_matches('\'').as_bytes() {
        [b'=' | b'@' | b'\t' | b'\r', _, ..] => true,
        [b'+' | b'-', rest @ ..] => !rest.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.'),
        _ => false,
    }
}

/// The text behind the apostrophe that an export added, if it has one.
pub fn unguarded(text: &str) -> Option<&str> {
    text.strip_prefix('\'').filter(|rest| needs_guard(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_guarded_and_come_back() {
        for text in ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "'=1", "''@a"] {
            assert!(needs_guard(text), "{text}");
            assert_eq!(unguarded(&format!("'{text}")), Some(text));
        }
    }

    #[test]
    fn other_text_is_left_alone() {
        for text in ["", "-", "-12.5", "a=b", "'tis", "'", "'-5"] {
            assert!(!needs_guard(text), "{text}");
            assert_eq!(unguarded(text), None);
        }
    }
}
