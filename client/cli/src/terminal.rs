//! Notes, warnings and progress on standard error, and text made safe to show.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

thread_local! {
    /// The notes and warnings so far, while a program collects them.
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Runs `work` without a word on standard error, and gives its notes and warnings.
pub fn collect<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let outer = COLLECTED.replace(Some(Vec::new()));
    (work(), COLLECTED.replace(outer).unwrap_or_default())
}

fn is_collected() -> bool {
    COLLECTED.with_borrow(Option::is_some)
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
pub fn say(line: impl Display) {
    if !is_collected() {
        let _ = writeln!(io::stderr().lock(), "{line}");
    }
}

fn remark(label: &str, text: &str) {
    COLLECTED.with_borrow_mut(|all| all.iter_mut().for_each(|all| all.push(printable(text).into())));
    say(format_args!("{label}: {}", printable(text)));
}

pub fn note(text: impl AsRef<str>) {
    remark("note", text.as_ref());
}

pub fn warn(text: impl AsRef<str>) {
    remark("warning", text.as_ref());
}

/// Whether a terminal would obey it instead of showing it.
pub fn is_obeyed(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells such characters out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_obeyed(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

/// A name or value in quotes, cut to a length that suits a message.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("\"{}…\"", &text[..end]),
        None => format!("\"{text}\""),
    }
}

/// Up to a dozen names in quotes.
pub fn listed<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(12).map(|name| quoted(name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A flag's value, written so that it can be pasted into a shell.
pub fn shell_word(text: &str) -> String {
    if !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-=.,:/+".contains(c)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// "1 row" or "1,024 rows".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// A bar that shows only on a terminal, and goes away when dropped.
pub fn progress(activity: &'static str, total: u64) -> ProgressBar {
    if is_collected() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg:9} {wide_bar} {percent:>3}%  {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(printable("a\x1b[2Jb\n\u{202e}é"), r"a\u{1b}[2Jb\n\u{202e}é");
    }

    #[test]
    fn hints_can_be_pasted() {
        assert_eq!(shell_word("temp=text"), "temp=text");
        assert_eq!(shell_word("it's $x"), r"'it'\''s $x'");
    }
}
