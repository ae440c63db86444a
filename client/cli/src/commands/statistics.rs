//! `timecrypt statistics`

use timecrypt::Declaration;

use crate::context::Context;
use crate::error::Result;
use crate::output::print;
use crate::terminal::{counted, note, printable, say};

#[derive(clap::Subcommand)]
pub enum Statistics {
    /// Declare statistics, and compute them for the stored points
    Add {
        /// The table
        table: String,
        /// What to keep, such as 'trend(bpm)', 'histogram(bpm, linear 40 200 16)' or 'filter(bpm > 160)'
        #[arg(required = true, value_name = "STATISTIC")]
        statistics: Vec<String>,
    },
    /// Print a table's declared statistics, one on each line
    List {
        /// The table
        table: String,
    },
}

/// Each text may hold several, with semicolons between them.
pub fn declarations(texts: &[String]) -> Result<Vec<Declaration>> {
    let lists = texts.iter().map(|text| Declaration::parse_list(text)).collect::<timecrypt::Result<Vec<_>>>()?;
    Ok(lists.concat())
}

impl Statistics {
    pub fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Add { table: name, statistics } => {
                let (declarations, table) = (declarations(&statistics)?, context.client()?.table(&name)?);
                let before = table.statistics().len();
                table.add_statistics(&declarations)?;
                let added = table.statistics().len() - before;
                say(format_args!("added {} to {}", counted(added as u64, "statistic"), printable(&name)));
                if added > 0 && !table.decayed().is_empty() {
                    note("ranges that are downsampled have no points, and so lack what was added");
                }
                super::refresh_rollups(&table);
                Ok(())
            }
            Self::List { table } => {
                let statistics = context.client()?.table(&table)?.statistics();
                statistics.iter().try_for_each(|statistic| print(printable(&statistic.to_string())))
            }
        }
    }
}
