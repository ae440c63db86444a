//! The blocks of a page, and what their fences say of them.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub struct Page {
    pub blocks: Vec<Block>,
}

pub struct Block {
    /// The file and the line.
    pub place: String,
    pub code: String,
    pub action: Action,
    /// The exit status that it must end with.
    pub status: u8,
    pub needs_community: bool,
    /// The place and the text of its output.
    pub shown: Option<(String, String)>,
}

#[derive(PartialEq)]
pub enum Action {
    Bash,
    /// With the variable that holds the URL.
    Psql(&'static str),
    File(String),
    Excerpt(String),
    NotRun {
        is_bash: bool,
    },
}

pub fn parser(text: &str) -> Parser<'_> {
    Parser::new_ext(text, Options::ENABLE_TABLES)
}

impl Page {
    pub fn parse(name: String, text: &str) -> Result<Self, String> {
        let (mut page, mut fence, mut body) = (Self { blocks: Vec::new() }, String::new(), String::new());
        for (event, range) in parser(text).into_offset_iter() {
            let place = || format!("{name}:{}", text[..range.start].matches('\n').count() + 1);
            let added = match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(words))) => {
                    (fence, body) = (words.into_string(), String::new());
                    continue;
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Indented) | Tag::HtmlBlock) => {
                    (fence, body) = Default::default();
                    continue;
                }
                Event::Text(part) | Event::Html(part) => {
                    body.push_str(&part);
                    continue;
                }
                Event::End(TagEnd::CodeBlock) => page.add(place(), &fence, &body),
                Event::End(TagEnd::HtmlBlock) => match body.trim().strip_prefix("<!-- setup") {
                    Some(rest) => page.add(place(), "sh", rest.trim_end_matches("-->")),
                    None => continue,
                },
                _ => continue,
            };
            added.map_err(|error| format!("{}: {error}; see docs/reference/testing.md", place()))?;
        }
        Ok(page)
    }

    fn add(&mut self, place: String, fence: &str, code: &str) -> Result<(), String> {
        let mut words: Vec<_> = fence.split_whitespace().collect();
        let mut take = |word: &str| words.iter().position(|other| *other == word).map(|at| words.remove(at)).is_some();
        let needs_community = take("community");
        // This is how psql ends after an error in a script.
        let mut status = if fence.starts_with("sql") && take("fails") { 3 } else { 0 };
        let action = match words[..] {
            // The Python package's tests run its examples.
            ["text", "figure"] | ["python"] => return Ok(()),
            ["text"] => {
                let last = self.blocks.last_mut().filter(|block| block.prints() && block.shown.is_none());
                last.ok_or("this output follows no command")?.shown = Some((place, code.into()));
                return Ok(());
            }
            ["sh"] => Action::Bash,
            ["sh", word] if let Some(Ok(number)) = word.strip_prefix("fails=").map(str::parse) => {
                status = number;
                Action::Bash
            }
            ["sql"] => Action::Psql("TIMECRYPT_GATEWAY"),
            ["sql", "admin"] => Action::Psql("TIMECRYPT_GATEWAY_ADMIN"),
            ["sql", "store"] => Action::Psql("TIMECRYPT_STORE"),
            ["sql", "store-admin"] => Action::Psql("TIMECRYPT_STORE_ADMIN"),
            ["rust", word] if let Some(name) = word.strip_prefix("example=") => Action::Excerpt(name.into()),
            [_, word] if let Some(name) = word.strip_prefix("file=") => Action::File(name.into()),
            [language, "norun"] => Action::NotRun { is_bash: language == "sh" },
            _ => return Err(format!("a block that is marked {fence:?} can be neither run nor passed over")),
        };
        self.blocks.push(Block { place, code: code.into(), action, status, needs_community, shown: None });
        Ok(())
    }
}

impl Block {
    pub fn prints(&self) -> bool {
        matches!(self.action, Action::Bash | Action::Psql(_))
    }
}

#[test]
fn a_block_that_would_go_unchecked_is_refused() {
    let fenced = |fences: &[&str]| fences.iter().map(|fence| format!("```{fence}\nx\n```\n")).collect::<String>();
    let unchecked: [&[&str]; 7] =
        [&[""], &["rust"], &["console"], &["sh fails"], &["text"], &["sh norun", "text"], &["sh", "text", "text"]];
    for text in unchecked.map(fenced).into_iter().chain(["    indented\n".into()]) {
        assert!(Page::parse("page".into(), &text).is_err(), "{text}");
    }
}
