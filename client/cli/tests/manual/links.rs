//! Relative links and their anchors.

use std::path::Path;

use pulldown_cmark::{Event, Tag, TagEnd};

use crate::page::parser;
use crate::{read, root};

/// The anchors that GitHub gives a page's headings.
fn anchors(text: &str) -> Vec<String> {
    let (mut anchors, mut words) = (Vec::new(), String::new());
    for event in parser(text) {
        match event {
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::Text(part) | Event::Code(part) => words.push_str(&part),
            Event::End(TagEnd::Heading(_)) => {
                let mut first = words.to_lowercase().replace(' ', "-");
                first.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                let mut names = std::iter::once(first.clone()).chain((1..).map(|number| format!("{first}-{number}")));
                anchors.push(names.find(|name| !anchors.contains(name)).unwrap());
            }
            _ => {}
        }
    }
    anchors
}

/// The links in the text of `page` that lead nowhere.
pub fn broken(page: &Path, text: &str) -> Vec<String> {
    let resolves = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
        root().join(&target).exists() && (anchor.is_empty() || anchors(&read(target)).iter().any(|name| name == anchor))
    };
    let links = parser(text).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url),
        _ => None,
    });
    let broken = links.filter(|link| !link.contains(':') && !resolves(link));
    broken.map(|link| format!("{}: {link} leads nowhere", page.display())).collect()
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let text = "[a](concepts.md#words) [b](../Makefile) [c](concepts.md#absent) [d](#absent) ![e](absent.png)";
    let expected =
        ["concepts.md#absent", "#absent", "absent.png"].map(|link| format!("docs/sql.md: {link} leads nowhere"));
    assert_eq!(broken(Path::new("docs/sql.md"), text), expected);
}
