//! Checks `docs/errors.md` against the source.

use std::collections::BTreeSet;
use std::path::Path;

const PAGE: &str = include_str!("../../../../docs/errors.md");

/// The Rust and SQL in these files and folders of the checkout, without tests.
fn source(paths: &[&str]) -> String {
    fn read(path: &Path) -> String {
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if path.file_stem().is_some_and(|name| name == "tests") => String::new(),
            Some("rs" | "sql") => {
                std::fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().into()
            }
            None => path.read_dir().unwrap().map(|entry| read(&entry.unwrap().path())).collect(),
            Some(_) => String::new(),
        }
    }
    paths.iter().map(|path| read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path))).collect()
}

/// Undoes the escapes of string literals, and writes each placeholder as the page does.
fn as_quoted(source: &str) -> String {
    let source = source.replace("\\\"", "\"").replace("%s", "…");
    let mut parts = source.split('{');
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |text, part| match part.split_once('}') {
        Some((name, rest)) if name.chars().all(|c| c.is_alphanumeric() || "_:?".contains(c)) => text + "…" + rest,
        _ => text + "{" + part,
    })
}

/// The cells of the table rows under a heading that start with code.
fn rows(heading: &str) -> Vec<Vec<&'static str>> {
    let section = PAGE.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let rows: Vec<_> = rows.map(|row| row[1..].split('|').map(str::trim).collect()).collect();
    assert!(!rows.is_empty(), "{heading} has no rows");
    rows
}

fn quoted(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

#[test]
fn every_quoted_message_is_in_the_source() {
    let source = as_quoted(&source(&["src", "seal/src", "client/lib/src", "client/cli/src", "client/fdw/src"]));
    let is_literal = |message: &str| ['"', '\''].iter().any(|mark| source.contains(&format!("{mark}{message}{mark}")));
    let rows = rows("Messages");
    let gone: Vec<_> = rows.iter().flat_map(|row| quoted(row[0])).filter(|message| !is_literal(message)).collect();
    assert!(gone.is_empty(), "docs/errors.md quotes what the source does not say: {gone:#?}");
}

#[test]
fn the_kinds_are_those_of_the_library() {
    let source = source(&["seal/src/error.rs"]);
    let body = source.split_once("pub enum ErrorKind {").unwrap().1.split_once("\n}").unwrap().0;
    let lines = body.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let kinds: BTreeSet<_> = lines.filter_map(|line| line.strip_suffix(',')).collect();
    assert_eq!(rows("Kinds").iter().flat_map(|row| quoted(row[0])).collect::<BTreeSet<_>>(), kinds);
}

#[test]
fn the_sqlstates_are_those_of_the_gateway() {
    let source = source(&["client/fdw/src"]);
    let literals = source.split("b\"").skip(1).filter_map(|rest| Some(rest.split_once('"')?.0));
    let is_state = |text: &&str| text.len() == 5 && text.chars().all(|c| c.is_ascii_digit() || c.is_ascii_uppercase());
    let mut raised: BTreeSet<_> = literals.filter(is_state).filter(|code| !["00000", "01000"].contains(code)).collect();
    // PostgreSQL raises these two when the gateway asks it to check.
    for (code, check) in [("25001", "PreventInTransactionBlock"), ("25006", "PreventCommandIfReadOnly")] {
        raised.extend(source.contains(check).then_some(code));
    }
    let cells = rows("Kinds").into_iter().map(|row| row[2]).chain(rows("SQLSTATEs").into_iter().map(|row| row[0]));
    assert_eq!(cells.flat_map(quoted).collect::<BTreeSet<_>>(), raised);
}
