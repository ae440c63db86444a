//! The `timecrypt` command. Sealing, verifying and planning are the library's; this crate reads
//! files and flags, and prints results.
//!
//! It is a library only for the Python package, and any release may change what it exports.

#![forbid(unsafe_code)]

mod allowance;
mod buckets;
mod calendar;
mod commands;
mod context;
pub mod embedded;
mod error;
mod formula;
mod input;
mod names;
mod oblivious;
mod output;
mod passphrase;
mod selection;
mod signals;
mod terminal;

use std::ffi::OsString;

use clap::Parser;

pub use error::{Error, Report, Result, Status};

/// Keeps time series encrypted in a PostgreSQL server that is not trusted.
#[derive(Parser)]
#[command(name = "timecrypt", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(flatten)]
    context: context::Context,
    #[command(subcommand)]
    command: commands::Command,
}

const AFTER_HELP: &str = "\
To start: `timecrypt keygen`, then `timecrypt import TABLE FILE` and `timecrypt query TABLE`.
A LENGTH or an AGE is a number and a unit, such as 10s, 5m, 1h, 7d or 2w.

TIMECRYPT_HOME names the folder with the identity [default: ~/.local/share/timecrypt].
TIMECRYPT_PASSPHRASE_FILE names a file with its passphrase, if it has one [default: ask].

Exit status: 0 done, 1 failed, 2 bad usage, 3 the store's answer did not verify, 4 not granted.";

/// The words that run this program again. With Python's package, the first is the interpreter.
static PROGRAM: std::sync::OnceLock<Vec<OsString>> = std::sync::OnceLock::new();

/// Runs a command line, and gives its exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let (words, all) = (Vec::from_iter(words), std::env::args_os());
    let count = (all.len() + 1).saturating_sub(words.len());
    PROGRAM.get_or_init(|| all.take(count).collect());
    let Arguments { context, command } = Arguments::parse_from(words);
    let Err(error) = command.run(&context) else { return 0 };
    if error.status != Status::PipeClosed {
        error.tell();
    }
    error.status as u8
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    /// Man pages are made from this text.
    #[test]
    fn every_command_and_argument_has_help() {
        let (mut commands, mut bare) = (vec![super::Arguments::command()], Vec::new());
        while let Some(command) = commands.pop() {
            let name = command.get_name();
            bare.extend(command.get_about().is_none().then(|| name.to_owned()));
            let arguments = command.get_arguments().filter(|argument| argument.get_help().is_none());
            bare.extend(arguments.map(|argument| format!("{name} {}", argument.get_id())));
            commands.extend(command.get_subcommands().cloned());
        }
        assert_eq!(bare, [""; 0]);
    }
}
