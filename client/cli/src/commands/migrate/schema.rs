//! The script that makes the source's schema on the gateway: pg_dump's, with TimescaleDB's calls in their places.

use std::process::{Command, Stdio};

use serde_json::Value;

use super::psql::{Running, Server, file_error, literal};
use crate::error::{Error, Result};

/// Begins statements that name TimescaleDB's functions.
pub const PATH: &str = "SELECT pg_catalog.set_config('search_path', extnamespace::pg_catalog.regnamespace::text, true) FROM pg_catalog.pg_extension WHERE extname = 'timescaledb';\n";

pub struct Dump {
    folder: tempfile::TempDir,
    /// The lines of its table of contents, in the order of restoring.
    entries: Vec<String>,
}

/// An entry reads `215; 1259 16385 TABLE public cpu owner`.
fn object_of<'a>(entry: &'a str, catalog: &str) -> Option<&'a str> {
    let mut words = entry.split(' ').skip(1);
    words.next().filter(|&of| of == catalog).and(words.next())
}

fn relation_of(entry: &str) -> Option<&str> {
    object_of(entry, "1259")
}

fn is_wanted(entry: &&str) -> bool {
    let words: Vec<_> = entry.split(' ').skip(3).collect();
    let is_there = matches!(
        words[..],
        ["SCHEMA", "-", "public", ..] | ["COMMENT", "-", "EXTENSION", ..] | ["COMMENT", "-", "SCHEMA", "public", ..]
    );
    let is_internal = matches!(words[..], ["TRIGGER", .., "ts_insert_blocker" | "ts_cagg_invalidation_trigger", _]);
    !entry.starts_with(';') && !is_there && !is_internal
}

fn output(command: &mut Command) -> Result<String> {
    Running::start(command, Stdio::null(), "cannot dump the source's schema")?.finish()
}

impl Dump {
    /// `choices` are flags of pg_dump's.
    pub fn of(source: &Server, choices: impl Iterator<Item = String>) -> Result<Self> {
        let folder = tempfile::tempdir().map_err(file_error)?;
        let flags = "--schema-only --format=custom --strict-names --no-privileges --no-publications --no-subscriptions --no-security-labels \
                     --exclude-schema=_timescaledb_* --exclude-schema=timescaledb_* --file";
        output(source.command("pg_dump").args(choices).args(flags.split(' ')).arg(folder.path().join("dump")))?;
        let listed = output(Command::new("pg_restore").arg("--list").arg(folder.path().join("dump")))?;
        Ok(Self { entries: listed.lines().filter(is_wanted).map(str::to_owned).collect(), folder })
    }

    /// Asks the source for `plan.sql`.
    pub fn plan(&self, source: &Server) -> Result<Value> {
        let moved: Vec<_> = self.entries.iter().filter_map(|entry| relation_of(entry)).collect();
        let plan = source.run(&format!("\\set moved {{{}}}\n{}", moved.join(","), include_str!("plan.sql")))?;
        serde_json::from_str(&plan).map_err(|cause| Error::failed(format!("cannot read the source's tables: {cause}")))
    }

    /// What `plan` says of each relation that it has.
    pub fn relations<'a>(&self, plan: &'a Value) -> Vec<&'a Value> {
        self.entries.iter().filter_map(|entry| plan.get(relation_of(entry)?)).collect()
    }

    fn sql(&self, entries: &[&str]) -> Result<String> {
        let (list, flags) =
            (self.folder.path().join("list"), ["--no-owner", "--no-tablespaces", "--file=-", "--use-list"]);
        std::fs::write(&list, entries.join("\n") + "\n").map_err(file_error)?;
        let sql = output(Command::new("pg_restore").args(flags).arg(list).arg(self.folder.path().join("dump")))?;
        // A gateway may be older than the programs.
        Ok(sql.replacen("SET transaction_timeout = 0;\n", "", 1))
    }

    pub fn script(&self, plan: &Value) -> Result<String> {
        let (mut script, mut waiting) = (String::new(), Vec::new());
        for entry in &self.entries {
            let about = |key: &str| plan[relation_of(entry)?][key].as_str();
            waiting.extend(about("aggregate").is_none().then_some(entry.as_str()));
            if let (Some(name), Some(own)) = (about("name").map(literal), about("aggregate").or(about("hypertable"))) {
                script += &format!("{}{PATH}{own}\n", self.sql(&std::mem::take(&mut waiting))?);
                script += &format!(
                    "SELECT timecrypt._refuse_series({name}) WHERE NOT EXISTS (SELECT FROM pg_seclabel WHERE (objoid, provider) = ({name}::regclass, 'timecrypt'));\n"
                );
            }
        }
        let private = self.entries.iter().filter_map(|entry| plan["private"][object_of(entry, "1255")?].as_str());
        Ok(script + &self.sql(&waiting)? + &private.collect::<String>())
    }
}

/// A hash of a script, but for its comments and psql's commands, which differ between runs.
pub fn fingerprint(script: &str) -> String {
    let lines: Vec<_> = script.lines().filter(|line| !line.starts_with("--") && !line.starts_with('\\')).collect();
    openssl::base64::encode_block(&openssl::sha::sha256(lines.join("\n").as_bytes()))
}
