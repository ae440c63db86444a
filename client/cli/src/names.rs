//! Finds a column by a name that a person typed.

use unicode_normalization::UnicodeNormalization;

use crate::error::{Error, Result};
use crate::terminal::{listed, quoted};

/// A name without the differences that do not show or do not matter.
pub fn folded(name: &str) -> String {
    name.trim().to_uppercase().to_lowercase().nfc().collect()
}

/// The position of `wanted`, or else of the only name that differs from it just in letter case.
pub fn position<S: AsRef<str>>(names: &[S], wanted: &str) -> Option<usize> {
    names.iter().position(|name| name.as_ref() == wanted).or_else(|| {
        let wanted = folded(wanted);
        let mut alike = (0..names.len()).filter(|&index| folded(names[index].as_ref()) == wanted);
        alike.next().filter(|_| alike.next().is_none())
    })
}

/// Like [`position`], for a name that must be there. `what` is "column", "tag" or "field".
pub fn require<S: AsRef<str>>(names: &[S], wanted: &str, what: &str) -> Result<usize> {
    position(names, wanted).ok_or_else(|| {
        Error::usage(format!("there is no {what} {}", quoted(wanted))).hint(match names {
            [] => format!("There are no {what}s."),
            _ => format!("The {what}s are {}.", listed(names)),
        })
    })
}

/// `name`, or the first of `name_2`, `name_3`, ... that is not taken.
pub fn unused(name: &str, taken: impl Fn(&str) -> bool) -> String {
    unused_from(name, &mut 1, taken)
}

/// Like [`unused`], where the numbers below `number` are known to be taken. It is left at the one that is not.
pub fn unused_from(name: &str, number: &mut usize, taken: impl Fn(&str) -> bool) -> String {
    loop {
        let candidate = if *number <= 1 { name.to_owned() } else { format!("{name}_{number}") };
        if !taken(&candidate) {
            return candidate;
        }
        *number += 1;
    }
}

/// Splits `NAME=VALUE` at the first equals sign that ends a known name, since both may hold one.
pub fn assignment<'a, S: AsRef<str>>(names: &[S], text: &'a str, what: &str) -> Result<(usize, &'a str)> {
    let mut splits = text.match_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..]));
    if let Some(found) = splits.find_map(|(name, value)| Some((position(names, name)?, value))) {
        return Ok(found);
    }
    let (name, value) =
        text.split_once('=').ok_or_else(|| Error::usage(format!("{} has no equals sign", quoted(text))))?;
    Ok((require(names, name, what)?, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_name_wins_and_a_doubtful_one_loses() {
        let names = ["Temp", "temp", "Größe"];
        assert_eq!(position(&names, "temp"), Some(1));
        assert_eq!(position(&names, "TEMP"), None);
        assert_eq!(position(&names, "gro\u{308}ße"), Some(2));
        assert_eq!(position(&names, "GRÖSSE"), Some(2));
    }

    #[test]
    fn both_sides_of_an_assignment_may_hold_an_equals_sign() {
        assert_eq!(assignment(&["x", "T=20"], "T=20=a=b", "tag").unwrap(), (1, "a=b"));
        assert!(assignment(&["x"], "y=1", "tag").is_err());
    }

    #[test]
    fn a_search_for_an_unused_name_goes_on_where_the_last_ended() {
        let (mut taken, mut number, looks) = (std::collections::HashSet::new(), 1, std::cell::Cell::new(0));
        for _ in 0..16_000 {
            let name = unused_from("x", &mut number, |name| {
                looks.set(looks.get() + 1);
                taken.contains(name)
            });
            assert!(taken.insert(name));
        }
        assert!(looks.get() <= 32_000);
    }
}
