//! The commands for a program that embeds them, with Arrow's batches in place of files.
//!
//! Each takes the words that follow its name on the command line, so it has the command's defaults and checks.

use arrow_array::RecordBatch;
use clap::FromArgMatches;
use timecrypt::{Client, Written};

pub use crate::commands::export::Batches;
pub use crate::commands::query::Answer;
use crate::commands::{Command, export::Export, history::Audit, import::Import, query::Query};
use crate::context::Context;
use crate::error::{Error, Result};
pub use crate::passphrase::present as passphrase;
pub use crate::terminal::collect;

fn parse<T: FromArgMatches>(grammar: fn(clap::Command) -> clap::Command, words: &[String]) -> Result<T> {
    let matches = grammar(clap::Command::new("timecrypt").no_binary_name(true)).try_get_matches_from(words);
    matches.and_then(|matches| T::from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string();
        Error::usage(text.trim_start_matches("error: ").lines().next().unwrap_or_default())
    })
}

fn arguments<T: clap::Args>(words: &[String]) -> Result<T> {
    parse(T::augment_args, words)
}

/// Any command that has no result, by its whole name.
pub fn run(client: &Client, words: &[String]) -> Result<()> {
    parse::<Command>(<Command as clap::Subcommand>::augment_subcommands, words)?.run(&Context::of(client))
}

/// `import`, which reads `batches` and not its file.
pub fn import(
    client: &Client,
    words: &[String],
    batches: impl Iterator<Item = Result<RecordBatch>>,
) -> Result<Written> {
    arguments::<Import>(words)?.run_on(&Context::of(client), batches)
}

pub fn query(client: &Client, words: &[String]) -> Result<Answer> {
    arguments::<Query>(words)?.batches(&Context::of(client))
}

pub fn export(client: &Client, words: &[String]) -> Result<Batches> {
    arguments::<Export>(words)?.batches(&Context::of(client))
}

/// The report of `audit --format json`.
pub fn audit(client: &Client, words: &[String]) -> Result<String> {
    arguments::<Audit>(words)?.json(&Context::of(client))
}
