//! Measures pg_timecrypt beside plaintext TimescaleDB, on the servers that `scripts/bench.sh` starts.
//!
//! Prints a Markdown table. A missed target gives exit status 1, and answers that differ a panic.

mod answers;
mod bench;
mod binary;
mod chart;
mod devops;
mod grid;
mod health;
mod meters;
mod paillier;
mod peers;
mod pgbench;
mod profile;
mod report;
mod results;
mod samples;
mod servers;
mod suites;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use bench::{Bench, Effort};

/// As in the command and the gateway.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Any failure ends the run, so its type does not matter.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Measures pg_timecrypt beside plaintext TimescaleDB
#[derive(Parser)]
struct Arguments {
    /// The suites to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(suites::ALL.iter().map(|suite| suite.name)))]
    suites: Vec<String>,
    #[command(flatten)]
    effort: Effort,
    /// Keeps the rows here, with a table of both editions and charts
    #[arg(long, value_name = "FOLDER")]
    results: Option<PathBuf>,
}

fn main() -> Result<ExitCode> {
    let Arguments { suites: chosen, effort, results } = Arguments::parse();
    println!("{}; {effort}.\n\n{}", servers::describe()?, report::HEADER);
    timecrypt_testkit::turn_caches_off();
    let (mut bench, mut missed) = (Bench::new(effort), Vec::new());
    for suite in suites::ALL.iter().filter(|suite| chosen.is_empty() || chosen.iter().any(|name| name == suite.name)) {
        let (seconds, ()) = samples::timed(|| (suite.run)(&mut bench))?;
        eprintln!("({} took {seconds:.0} s)", suite.name);
        let lines = std::mem::take(&mut bench.lines);
        results.iter().try_for_each(|folder| results::save(folder, servers::is_community(), suite.name, &lines))?;
        missed.extend(lines.into_iter().filter(|line| line.is_met == Some(false)));
    }
    println!();
    if let Some(folder) = results {
        let pairs = results::pairs(&folder)?;
        std::fs::write(folder.join("table.md"), results::table(&pairs))?;
        chart::draw_all(&folder, &pairs)?;
        eprintln!("The table of both editions and the charts are in {}", folder.display());
    }
    missed.iter().for_each(|line| eprintln!("missed: {}", line.measure));
    Ok(if missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
