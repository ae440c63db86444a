//! Runs the examples of README.md and docs/, follows their links, and keeps the manual short.
//!
//! `docs/reference/testing.md` says how a page marks its blocks.

mod links;
mod page;
mod session;
mod shown;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use page::{Action, Page};

const MOST_NOT_RUN: usize = 20;
const MOST_WORDS: usize = 12_000;
/// The pages of the reference that lie among the manual's.
const REFERENCE_IN_DOCS: [&str; 3] = ["docs/errors.md", "docs/formats.md", "docs/security.md"];

fn root() -> PathBuf {
    let package = std::env::var("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package).ancestors().nth(2).unwrap().to_owned()
}

/// The Markdown files in a folder, as paths from the root.
fn markdown_in(folder: &str) -> Vec<PathBuf> {
    let files = root().join(folder).read_dir().unwrap().map(|file| Path::new(folder).join(file.unwrap().file_name()));
    let mut files: Vec<_> = files.filter(|file| file.extension().is_some_and(|extension| extension == "md")).collect();
    files.sort();
    files
}

fn read(path: impl AsRef<Path>) -> String {
    let path = root().join(path);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The pages in `docs/`: the manual's and the reference's.
fn docs() -> Vec<PathBuf> {
    [markdown_in("docs"), markdown_in("docs/reference")].concat()
}

/// Every page, or those whose paths end in one of the names in `PAGES`, such as `sql` or `reference/sql`.
fn pages() -> Vec<Page> {
    let mut paths = docs();
    paths.push("README.md".into());
    if let Ok(names) = std::env::var("PAGES") {
        let endings: Vec<String> = names.split_whitespace().map(|name| format!("{name}.md")).collect();
        for ending in &endings {
            assert!(paths.iter().any(|path| path.ends_with(ending)), "there is no page {ending}");
        }
        paths.retain(|path| endings.iter().any(|ending| path.ends_with(ending)));
    }
    let parse = |path: &PathBuf| Page::parse(path.display().to_string(), &read(path));
    paths.iter().map(|path| parse(path).unwrap_or_else(|error| panic!("{error}"))).collect()
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

fn differs_by_edition(page: &Page) -> bool {
    page.blocks.iter().any(|block| block.needs_community)
}

#[test]
fn examples_print_what_the_pages_show() {
    run_examples(pages().into_iter().filter(|page| !differs_by_edition(page)).collect());
}

#[test]
#[ignore = "needs TimescaleDB's Community edition"]
fn pages_with_its_examples_run_whole_needs_community() {
    run_examples(pages().into_iter().filter(differs_by_edition).collect());
}

#[test]
#[ignore = "needs TimescaleDB's Apache edition"]
fn pages_run_without_the_examples_of_the_other_edition_needs_apache() {
    let mut pages: Vec<_> = pages().into_iter().filter(differs_by_edition).collect();
    pages.iter_mut().for_each(|page| page.blocks.retain(|block| !block.needs_community));
    run_examples(pages);
}

fn run_examples(pages: Vec<Page>) {
    let waiting = Mutex::new(pages);
    let work = || std::iter::from_fn(|| waiting.lock().unwrap().pop()).flat_map(session::run).collect::<Vec<_>>();
    let faults = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let workers: Vec<_> = (0..cores.min(4)).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect::<Vec<_>>()
    });
    assert_none(&faults);
}

#[test]
fn rust_is_taken_from_programs_that_are_tested() {
    let (tested, mut faults) = (read("client/lib/tests/store/examples.rs"), Vec::new());
    for block in pages().iter().flat_map(|page| &page.blocks) {
        let Action::Excerpt(name) = &block.action else { continue };
        let excerpt = format!("…\n{}…", block.code.replace("// …", "…"));
        if !shown::matches(&excerpt, &read(format!("client/lib/examples/{name}.rs"))) {
            faults.push(format!("{}: this is not in examples/{name}.rs", block.place));
        }
        if !tested.contains(&format!("{name}::run(")) {
            faults.push(format!("{}: no test runs examples/{name}.rs", block.place));
        }
    }
    assert_none(&faults);
}

#[test]
fn few_examples_are_not_run() {
    let blocks = pages().into_iter().flat_map(|page| page.blocks);
    let not_run: Vec<_> = blocks.filter(|block| matches!(block.action, Action::NotRun { .. })).collect();
    let places: Vec<_> = not_run.iter().map(|block| &block.place).collect();
    assert!(places.len() <= MOST_NOT_RUN, "{places:#?}");
    for block in not_run.iter().filter(|block| block.action == Action::NotRun { is_bash: true }) {
        let parsed = std::process::Command::new("bash").args(["-nc", &block.code]).output().unwrap();
        assert!(parsed.status.success(), "{}: {}", block.place, String::from_utf8_lossy(&parsed.stderr));
    }
}

#[test]
fn links_resolve() {
    let paths = [markdown_in(""), docs()].concat();
    assert_none(&paths.iter().flat_map(|path| links::broken(path, &read(path))).collect::<Vec<_>>());
}

/// Words are counted as `wc -w` counts them, examples included.
#[test]
fn the_manual_is_short() {
    let mut paths = markdown_in("docs");
    paths.retain(|path| !REFERENCE_IN_DOCS.iter().any(|page| path.ends_with(page)));
    paths.push("README.md".into());
    let counts: Vec<(&PathBuf, usize)> =
        paths.iter().map(|path| (path, read(path).split_whitespace().count())).collect();
    let words: usize = counts.iter().map(|(_, count)| count).sum();
    assert!(words <= MOST_WORDS, "the manual has {words} words, and may have {MOST_WORDS}: {counts:?}");
}
