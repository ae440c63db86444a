//! `timecrypt tables` and `statistics`

use timecrypt::{Client, Declaration, Role, Table};

use crate::allowance::readable_fields;
use crate::context::{Context, columns, time_name};
use crate::error::{Error, Result};
use crate::output::{Format, Line, Printer, Sort, print, text};
use crate::terminal::{counted, note, printable, quoted, say};

#[derive(clap::Args)]
pub struct Tables {
    #[command(subcommand)]
    action: Option<Action>,
    /// How to print the list [default: table]
    #[arg(long)]
    format: Option<Format>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the tables of this identity and of the owners that it trusts [default]
    List {
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
    /// List the columns of a table that this identity can read, its statistics, retention and downsampled ranges
    Show {
        /// The table
        table: String,
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
    /// Have the store delete a table with all its rows
    Drop {
        /// The table
        table: String,
    },
    /// Forget which table a name means and which of its states were seen, and believe the store anew
    Forget {
        /// The table
        table: String,
    },
}

impl Tables {
    pub fn run(self, context: &Context) -> Result<()> {
        if self.action.is_some() && self.format.is_some() {
            return Err(Error::usage("--format cannot come before a subcommand").hint("Put it after list or show."));
        }
        let client = context.client()?;
        match self.action.unwrap_or(Action::List { format: self.format.unwrap_or(Format::Table) }) {
            Action::List { format } => list(&client, format),
            Action::Show { table, format } => show(&client.table(&table)?, format),
            Action::Drop { table } => Ok(client.drop_table(&table)?),
            Action::Forget { table } => {
                if !client.forget_table(&table)? {
                    note(format!("nothing was pinned for {}", quoted(&table)));
                }
                Ok(())
            }
        }
    }
}

/// A table that does not verify is listed by name, and fails the command once the list is out.
fn list(client: &Client, format: Format) -> Result<()> {
    let names = ["name", "window", "streams", "tags", "fields", "owner"];
    let (mut printer, mut line) = (Printer::new(format, names.map(String::from).into(), false), Line::default());
    let mut failure = None;
    for listing in client.tables()? {
        line.push(Sort::Text, &listing.name);
        let (mut owner, mut is_own) = (listing.owner, listing.owner == client.home().first_key());
        match client.table(&listing.name) {
            Ok(table) if table.id() == listing.id => {
                (owner, is_own) = (table.owner(), table.is_own());
                line.push(Sort::Text, &text::length(table.window().as_secs()));
                for count in [table.streams().len(), columns(&table, Role::Tag).len(), readable_fields(&table).len()] {
                    line.push(Sort::Number, &count.to_string());
                }
            }
            other => {
                (0..4).for_each(|_| line.push(Sort::Null, ""));
                if let Some(error) = other.err().filter(|error| error.kind() != timecrypt::ErrorKind::NotGranted) {
                    failure.get_or_insert(Error::from(error).at(format_args!("table {}", quoted(&listing.name))));
                }
            }
        }
        line.push(Sort::Text, &if format == Format::Table && is_own { "you".into() } else { owner.to_string() });
        printer.row(&mut line)?;
    }
    printer.finish()?;
    failure.map_or(Ok(()), Err)
}

fn show(table: &Table, format: Format) -> Result<()> {
    let (mut printer, mut line) =
        (Printer::new(format, ["name", "role", "kind"].map(String::from).into(), false), Line::default());
    let (columns, time) = (table.readable_columns(), time_name(table));
    let mut row = |cells: [&str; 3]| {
        cells.iter().for_each(|cell| line.push(Sort::Text, cell));
        printer.row(&mut line)
    };
    columns.iter().try_for_each(|column| row([&column.name, text::role(column.role), column.kind.name()]))?;
    for statistic in table.statistics() {
        let field = statistic.field();
        if columns.iter().any(|column| column.name == field) {
            row([field, "statistic", &statistic.to_string()])?;
        }
    }
    table.retention().iter().try_for_each(|policy| row([&time, "retention", &policy.to_string()]))?;
    table.erasure_key_file().iter().try_for_each(|file| row([&time, "erasure key", &file.to_string_lossy()]))?;
    table.decayed().iter().try_for_each(|range| row([&time, "rolled up", &range.to_string()]))?;
    printer.finish()
}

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
