//! Checks the layout of the source: which module may use which, and where SQL, I/O and `unsafe` may be.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The Rust files at `path` without their tests, each with its name.
fn files(path: &Path) -> Vec<(PathBuf, String)> {
    if path.file_stem().is_some_and(|name| name == "tests") {
        Vec::new()
    } else if path.is_dir() {
        path.read_dir().unwrap().flat_map(|entry| files(&entry.unwrap().path())).collect()
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let text = std::fs::read_to_string(path).unwrap();
        vec![(path.to_owned(), text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned())]
    } else {
        Vec::new()
    }
}

fn captured(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

/// A crate's top-level modules in the order of their declaration, each with the others that it uses.
struct Layers(Vec<(String, BTreeSet<String>)>);

impl Layers {
    fn of(source: &str) -> Self {
        let folder = root().join(source);
        let top =
            std::fs::read_to_string(folder.join("lib.rs")).or_else(|_| std::fs::read_to_string(folder.join("main.rs")));
        let (top, comment) = (top.unwrap(), Regex::new(r"(?m)//.*$").unwrap());
        let code_of = |name: &String| {
            let own = [folder.join(name), folder.join(format!("{name}.rs"))].into_iter().filter(|path| path.exists());
            let code = own.flat_map(|path| files(&path)).map(|(path, text)| {
                // From a module's first file, `super` is the crate.
                let depth = path.strip_prefix(&folder).unwrap().iter().count() - usize::from(path.ends_with("mod.rs"));
                comment.replace_all(&text, "").replace(&"super::".repeat(depth), "crate::")
            });
            code.collect::<String>()
        };
        let modules: Vec<_> =
            captured(r"(?m)^(?:pub )?mod (\w+);", &top).into_iter().map(|name| (code_of(&name), name)).collect();

        // A name that the crate re-exports, or a method that one module adds to another's type.
        let mut homes = BTreeMap::new();
        for found in Regex::new(r"(?m)^pub use (\w+)::([^;]+);").unwrap().captures_iter(&top) {
            homes.extend(captured(r"(\w+)", &found[2]).into_iter().map(|name| (name, found[1].to_owned())));
        }
        homes.extend(modules.iter().map(|(_, name)| (name.clone(), name.clone())));
        let mut methods = BTreeMap::<String, BTreeSet<&String>>::new();
        for (code, name) in &modules {
            captured(r"\bfn (\w+)", code)
                .into_iter()
                .for_each(|method| _ = methods.entry(method).or_default().insert(name));
        }
        let added = modules
            .iter()
            .flat_map(|(code, _)| captured(r"(?ms)^impl (?:Table|Client|Session|Snapshot|Batch) \{(.*?)^\}", code));
        let added: BTreeSet<_> = added.flat_map(|block| captured(r"\bfn (\w+_\w+)", &block)).collect();
        methods.retain(|method, definers| added.contains(method) && definers.len() == 1);

        let uses = |code: &String| {
            let grouped =
                captured(r"crate::\{([^;]*)\};", code).into_iter().flat_map(|list| captured(r"(?:^|,)\s*(\w+)", &list));
            let named = captured(r"crate::(\w+)", code).into_iter().chain(grouped).filter_map(|name| homes.get(&name));
            let called =
                captured(r"\.(\w+)\(", code).into_iter().filter_map(|method| methods.get(&method)?.first().copied());
            named.chain(called).cloned().collect()
        };
        Self(modules.iter().map(|(code, name)| (name.clone(), uses(code))).collect())
    }

    /// Each use of a module that is declared later.
    fn upward(&self) -> Vec<String> {
        let later = |at: usize| self.0[at + 1..].iter().filter(move |(name, _)| self.0[at].1.contains(name));
        (0..self.0.len())
            .flat_map(|at| later(at).map(move |(name, _)| format!("{} uses {name}", self.0[at].0)))
            .collect()
    }

    /// The modules that are on a cycle, or between two.
    fn entangled(mut self) -> Vec<String> {
        loop {
            let all = self.0.clone();
            self.0.retain(|(name, uses)| {
                let others = || all.iter().filter(|(other, _)| other != name);
                others().any(|(other, _)| uses.contains(other)) && others().any(|(_, theirs)| theirs.contains(name))
            });
            if self.0.len() == all.len() {
                return self.0.into_iter().map(|(name, _)| name).collect();
            }
        }
    }
}

const NONE: [&str; 0] = [];

#[test]
fn a_module_uses_only_those_that_are_declared_before_it() {
    for source in ["seal/src", "client/lib/src", "client/fdw/src"] {
        let mut layers = Layers::of(source);
        assert_eq!(layers.upward(), NONE, "in {source}");
        layers.0.reverse();
        assert!(layers.upward().len() >= layers.0.len(), "the uses in {source} were not found");
    }
}

#[test]
fn no_cycle_joins_two_modules_of_another_crate() {
    for source in ["core/src", "src", "client/cli/src", "testkit/src", "benchmark/src"] {
        assert_eq!(Layers::of(source).entangled(), NONE, "in {source}");
    }
    let using = |name: &str, other: &str| (name.to_owned(), BTreeSet::from([other.to_owned()]));
    assert_eq!(Layers(vec![using("a", "b"), using("b", "a"), using("c", "a")]).entangled(), ["a", "b"]);
}

fn files_with(pattern: &str, source: &str) -> Vec<PathBuf> {
    let (pattern, folder) = (Regex::new(pattern).unwrap(), root().join(source));
    let found = files(&folder).into_iter().filter(|(_, text)| pattern.is_match(text));
    found.map(|(path, _)| path.strip_prefix(&folder).unwrap().to_owned()).collect()
}

#[test]
fn the_librarys_sql_is_all_in_its_store() {
    let found = files_with(r#"tokio_postgres|\bStatement\b|"(SELECT|INSERT|UPDATE|DELETE|CALL) "#, "client/lib/src");
    assert!(!found.is_empty() && found.iter().all(|path| path.starts_with("store")), "{found:?}");
}

#[test]
fn the_scheme_does_no_io() {
    let io = r"std::(fs|io|net|env|process|thread)\b|SystemTime|Instant|[^:]Timestamp::now\(";
    assert_eq!(files_with(io, "seal/src"), Vec::<PathBuf>::new());
    assert!(!files_with(io, "client/lib/src").is_empty());

    let mut tree = std::process::Command::new(env!("CARGO"));
    tree.args(["tree", "--locked", "--package", "timecrypt-seal", "--edges", "normal", "--prefix", "none"]);
    let crates = captured(r"(?m)^(\S+)", &crate::user::Run::new(tree.current_dir(root()), "").ok());
    let is_io = |name: &&String| {
        ["tokio", "mio", "socket", "postgres", "rustix", "tempfile"].iter().any(|io| name.contains(io))
    };
    assert!(crates.contains(&"blake3".to_owned()) && crates.iter().filter(is_io).count() == 0, "{crates:?}");
}

#[test]
fn little_of_the_gateway_is_in_unsafe_functions() {
    let (mut all, mut within) = (0, 0);
    let signature = Regex::new(r#"^(\s*)(pub\S* )?unsafe (extern "[\w-]+" )?fn "#).unwrap();
    for (_, text) in files(&root().join("client/fdw/src")) {
        let mut end = None;
        for line in text.lines() {
            end = end.or_else(|| signature.captures(line).map(|found| format!("{}}}", &found[1])));
            (all, within) = (all + 1, within + usize::from(end.is_some()));
            end.take_if(|end| end == line);
        }
    }
    assert!(within > 0 && within * 100 < all * 15, "{within} of {all} lines");
}
